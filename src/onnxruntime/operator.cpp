#include "src/onnxruntime/operator.h"

#include "src/onnxruntime/stretch.h"

namespace kp::onnx {
namespace {

using graph::require;

class RuntimeCall final : public Call {
 public:
  RuntimeCall(const Runtime& runtime, OrtKernelContext* context) : runtime_(runtime), context_(context) {}

  Input input(int number) const override {
    const OrtValue* value = input_value(number);
    OrtTensorTypeAndShapeInfo* info;
    runtime_.check(runtime_.GetTensorTypeAndShape(value, &info));
    const std::unique_ptr<OrtTensorTypeAndShapeInfo, void (*)(OrtTensorTypeAndShapeInfo*)> owned(info, runtime_.ReleaseTensorTypeAndShapeInfo);
    abi::ElementType type;
    std::size_t rank;
    runtime_.check(runtime_.GetTensorElementType(info, &type));
    runtime_.check(runtime_.GetDimensionsCount(info, &rank));
    Shape shape(rank);
    runtime_.check(runtime_.GetDimensions(info, shape.data(), rank));
    return {type_of(type, number), std::move(shape), data_of(value), false};
  }

  const void* input_data(int number) const override { return data_of(input_value(number)); }

  void* output(int number, const Shape& shape) override {
    OrtValue* value = nullptr;
    runtime_.check(runtime_.KernelContext_GetOutput(context_, number, shape.data(), shape.size(), &value));
    if (!value) refuse("its output " + std::to_string(number) + " is left out");
    return data_of(value);
  }

  void run(int parts, Body body, const void* context) override {
    std::pair task(body, context);
    const auto call = [](void* given, std::size_t part) {
      const auto [body, context] = *static_cast<decltype(task)*>(given);
      body(context, int(part));
    };
    runtime_.check(runtime_.KernelContext_ParallelFor(context_, call, parts, 0, &task));
  }

 private:
  static Input::Type type_of(abi::ElementType type, int number) {
    switch (type) {
      case abi::ElementType::float32: return Input::float32;
      case abi::ElementType::int32: return Input::int32;
      case abi::ElementType::int64: return Input::int64;
      case abi::ElementType::boolean: return Input::boolean;
      default: refuse("its input " + std::to_string(number) + " is not float32, int32, int64 or bool");
    }
  }

  const OrtValue* input_value(int number) const {
    const OrtValue* value = nullptr;
    runtime_.check(runtime_.KernelContext_GetInput(context_, number, &value));
    if (!value) refuse("its input " + std::to_string(number) + " is left out");
    return value;
  }

  void* data_of(const OrtValue* value) const {
    void* data;
    runtime_.check(runtime_.GetTensorMutableData(const_cast<OrtValue*>(value), &data));
    return data;
  }

  const Runtime& runtime_;
  OrtKernelContext* context_;
};

Program read_program(const Runtime& runtime, const OrtKernelInfo* info) {
  std::int64_t version;
  std::size_t size, inputs, outputs;
  require(runtime.succeeded(runtime.KernelInfoGetAttribute_int64(info, "version", &version)), "it needs the integer attribute version");
  if (version < 1 || version > kFormatVersion)
    refuse("its version is " + std::to_string(version) + ", and this kernelpick reads 1 to " + std::to_string(kFormatVersion));
  require(runtime.succeeded(runtime.KernelInfoGetAttribute_string(info, "program", nullptr, &size)), "it needs the string attribute program");
  Program program(runtime.text(runtime.KernelInfoGetAttribute_string, info, "program"));
  runtime.check(runtime.KernelInfo_GetInputCount(info, &inputs));
  runtime.check(runtime.KernelInfo_GetOutputCount(info, &outputs));
  const auto counts = [](std::size_t in, std::size_t out) { return std::to_string(in) + " inputs and " + std::to_string(out) + " outputs"; };
  if (int(inputs) != program.inputs() || int(outputs) != program.outputs())
    refuse("it has " + counts(inputs, outputs) + ", but its program has " + counts(program.inputs(), program.outputs()));
  return program;
}

Constraints read_constraints(const Runtime& runtime, const OrtKernelInfo* info) {
  float max_error;
  if (!runtime.succeeded(runtime.KernelInfoGetAttribute_float(info, "max_error", &max_error))) return {};
  require(max_error > 0, "its max_error must be positive");
  return {std::nullopt, max_error};
}

// What ONNX Runtime calls a kernel.
struct Node {
  const Runtime& runtime;
  Stretch stretch;
};

Node* read_node(const Operator& op, const OrtKernelInfo* info) {
  const Runtime& runtime = op.runtime;
  const std::string name = runtime.text(runtime.KernelInfo_GetNodeName, info);
  try {
    Program program = read_program(runtime, info);
    const Constraints constraints = read_constraints(runtime, info);
    std::vector<bool> constant;
    for (int number = 0; number < program.inputs(); ++number) {
      int is_constant;
      const OrtValue* value;
      runtime.check(runtime.KernelInfoGetConstantInput_tensor(info, number, &is_constant, &value));
      constant.push_back(is_constant);
    }
    const OrtLogger* logger;
    runtime.check(runtime.KernelInfo_GetLogger(info, &logger));
    return new Node{runtime, {name, std::move(program), constraints, std::move(constant), op.session_of(logger)}};
  } catch (const std::invalid_argument& error) {
    refuse("cannot load the node '" + name.substr(0, 200) + "': " + error.what());
  }
}

}  // namespace

Operator::Operator(const OrtApi* table, Settings given) : CustomOp{}, runtime(table), settings(std::move(given)) {
  const auto yes = [](const CustomOp*) { return 1; };
  const auto one = [](const CustomOp*) -> std::size_t { return 1; };
  version = abi::kVersion;
  GetName = [](const CustomOp*) { return "Graph"; };
  GetExecutionProviderType = [](const CustomOp*) { return "CPUExecutionProvider"; };
  // One list of inputs of any types, and one of float32 outputs.
  GetInputTypeCount = GetOutputTypeCount = one;
  GetInputCharacteristic = GetOutputCharacteristic = [](const CustomOp*, std::size_t) { return abi::Characteristic::variadic; };
  GetInputType = [](const CustomOp*, std::size_t) { return abi::ElementType::any; };
  GetOutputType = [](const CustomOp*, std::size_t) { return abi::ElementType::float32; };
  GetInputMemoryType = [](const CustomOp*, std::size_t) { return abi::MemoryType::usual; };
  GetVariadicInputHomogeneity = [](const CustomOp*) { return 0; };
  GetVariadicOutputHomogeneity = GetVariadicInputMinArity = GetVariadicOutputMinArity = yes;
  CreateKernelV2 = [](const CustomOp* self, const OrtApi*, const OrtKernelInfo* info, void** node) {
    const Operator& op = *static_cast<const Operator*>(self);
    return op.runtime.status_of([&] { *node = read_node(op, info); });
  };
  KernelComputeV2 = [](void* given, OrtKernelContext* context) {
    Node& node = *static_cast<Node*>(given);
    RuntimeCall call(node.runtime, context);
    return node.runtime.status_of([&] { node.stretch.run(call); });
  };
  KernelDestroy = [](void* node) { delete static_cast<Node*>(node); };
}

std::shared_ptr<Session> Operator::session_of(const OrtLogger* logger) const {
  const std::lock_guard<std::mutex> lock(finding_);
  for (auto each = sessions_.begin(); each != sessions_.end();) each = each->second.expired() ? sessions_.erase(each) : std::next(each);
  std::shared_ptr<Session> session = sessions_[logger].lock();
  if (!session) sessions_[logger] = session = std::make_shared<Session>(settings, Log{runtime, logger});
  return session;
}

}  // namespace kp::onnx
