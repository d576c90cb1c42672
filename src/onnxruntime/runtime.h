// ONNX Runtime's functions, with exceptions on our side of them and statuses on theirs.
#pragma once

#include <stdexcept>
#include <string>

#include "src/onnxruntime/abi.h"

namespace kp::onnx {

struct Runtime : abi::Api {
  using Api::Api;

  // Both release the status.
  bool succeeded(OrtStatus* status) const {
    if (status) ReleaseStatus(status);
    return !status;
  }
  void check(OrtStatus* status) const {
    if (!status) return;
    const std::runtime_error error(GetErrorMessage(status));
    ReleaseStatus(status);
    throw error;
  }

  // From a function that ends in a buffer and its size, and gives the size first.
  template <class Function, class... Arguments>
  std::string text(Function read, Arguments... arguments) const {
    std::size_t size = 0;
    check(read(arguments..., nullptr, &size));
    std::string held(size, 0);
    check(read(arguments..., held.data(), &size));
    held.pop_back();
    return held;
  }

  // Null if body() returns.
  template <class Body>
  OrtStatus* status_of(const Body& body) const noexcept {
    try {
      body();
      return nullptr;
    } catch (const std::bad_alloc&) {
      return CreateStatus(abi::ErrorCode::fail, "kernelpick: out of memory");
    } catch (const std::invalid_argument& error) {
      return failure(abi::ErrorCode::invalid_argument, error.what());
    } catch (const std::exception& error) {
      return failure(abi::ErrorCode::fail, error.what());
    }
  }

 private:
  OrtStatus* failure(abi::ErrorCode code, const char* cause) const {
    char message[1024];
    std::snprintf(message, sizeof message, "kernelpick: %s", cause);
    return CreateStatus(code, message);
  }
};

// A session's log.
struct Log {
  const Runtime& runtime;
  const OrtLogger* logger;

  bool shows(abi::Level level) const {
    abi::Level least;
    runtime.check(runtime.Logger_GetLoggingSeverityLevel(logger, &least));
    return least <= level;
  }
  void write(abi::Level level, const std::string& message) const {
    runtime.check(runtime.Logger_LogMessage(logger, level, ("kernelpick " + message).c_str(), "kernelpick", 0, "Graph"));
  }
};

}  // namespace kp::onnx
