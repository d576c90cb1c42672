// The operator `Graph`, as ONNX Runtime calls it.
#pragma once

#include "src/onnxruntime/runtime.h"
#include "src/onnxruntime/session.h"

namespace kp::onnx {

// There is one for each distinct Settings. It must outlive every session that it is registered with.
class Operator : public abi::CustomOp {
 public:
  Operator(const OrtApi*, Settings);

  const Runtime runtime;
  const Settings settings;

  // A logger belongs to one session, and is all that a node is told of that.
  std::shared_ptr<Session> session_of(const OrtLogger*) const;

 private:
  mutable std::mutex finding_;
  mutable std::map<const OrtLogger*, std::weak_ptr<Session>> sessions_;
};

}  // namespace kp::onnx
