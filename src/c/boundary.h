// What every function of the C interface does with its caller's arguments, and with its own failures.
#pragma once

#include <stdexcept>
#include <string>

#pragma GCC visibility push(default)
#include "kernelpick.h"
#pragma GCC visibility pop

namespace kp::c {

struct Failure : std::runtime_error {
  kp_status status;

  Failure(kp_status status, const std::string& message) : std::runtime_error(message), status(status) {}
};

// Throws KP_INVALID_ARGUMENT.
[[noreturn]] void refuse(const std::string& message);

// For a catch block: keeps the exception's message for kp_last_error.
kp_status status_of_exception() noexcept;

template <class Body>
kp_status guarded(const Body& body) noexcept {
  try {
    return body(), KP_OK;
  } catch (...) {
    return status_of_exception();
  }
}

// The core says only that an argument is invalid. This says of what kind.
template <class Body>
auto failing_as(kp_status status, const Body& body) {
  try {
    return body();
  } catch (const std::invalid_argument& error) {
    throw Failure(status, error.what());
  }
}

template <class T>
T& required(T* pointer, const char* name) {
  if (!pointer) refuse(std::string(name) + " must not be NULL");
  return *pointer;
}

// For a function that makes a handle, which `make` returns as a unique_ptr.
template <class Handle, class Make>
kp_status create(Handle** place, const Make& make) noexcept {
  return guarded([&] {
    required(place, "the place for the new handle") = nullptr;
    *place = make().release();
  });
}

// The size that a caller's struct gives itself, which must be at least `first_size`.
std::size_t size_of_struct(const void* given, const char* type, std::size_t first_size);

void copy_struct(void* known, std::size_t known_size, const void* given, const char* type, std::size_t first_size);

// A caller's struct as this version knows it. Once a struct has grown, pass the size that it first
// had: the fields that an older caller lacks are then zero, so zero must be their default.
template <class Struct>
Struct read_struct(const Struct* given, const char* type, std::size_t first_size = sizeof(Struct)) {
  Struct known{};
  copy_struct(&known, sizeof known, given, type, first_size);
  return known;
}

}  // namespace kp::c
