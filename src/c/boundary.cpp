#include "boundary.h"

#include <algorithm>
#include <cstdio>
#include <cstring>

namespace kp::c {
namespace {

thread_local char last_error[2048];  // Of a fixed size, so that it can tell of a lack of memory.

kp_status failed(kp_status status, const char* message) {
  std::snprintf(last_error, sizeof last_error, "%s", message);
  return status;
}

}  // namespace

void refuse(const std::string& message) { throw Failure(KP_INVALID_ARGUMENT, message); }

kp_status status_of_exception() noexcept {
  try {
    throw;
  } catch (const Failure& failure) {
    return failed(failure.status, failure.what());
  } catch (const std::invalid_argument& error) {
    return failed(KP_INVALID_ARGUMENT, error.what());
  } catch (const std::bad_alloc&) {
    return failed(KP_OUT_OF_MEMORY, "there is not enough memory");
  } catch (const std::length_error&) {
    return failed(KP_OUT_OF_MEMORY, "there is not enough memory");
  } catch (const std::exception& error) {
    return failed(KP_INTERNAL_ERROR, error.what());
  } catch (...) {
    return failed(KP_INTERNAL_ERROR, "an exception of an unknown type was thrown");
  }
}

std::size_t size_of_struct(const void* given, const char* type, std::size_t first_size) {
  constexpr std::size_t kLargest = 4096;
  if (!given) refuse(std::string("the ") + type + " must not be NULL");
  const std::size_t size = *static_cast<const std::uint32_t*>(given);
  if (size < first_size || size > kLargest || size % 8)
    refuse(std::string("cannot use a ") + type + " with size=" + std::to_string(size) + ": start it from its KP_..._INIT");
  return size;
}

void copy_struct(void* known, std::size_t known_size, const void* given, const char* type, std::size_t first_size) {
  const std::size_t size = size_of_struct(given, type, first_size), common = std::min(size, known_size);
  const char* bytes = static_cast<const char*>(given);
  if (std::any_of(bytes + common, bytes + size, [](char byte) { return byte; }))
    refuse(std::string("cannot use a ") + type + ": it sets a field that is newer than this library, version " + kp_version());
  std::memcpy(known, given, common);
}

}  // namespace kp::c

const char* kp_last_error() { return kp::c::last_error; }

const char* kp_version() { return KP_VERSION; }
