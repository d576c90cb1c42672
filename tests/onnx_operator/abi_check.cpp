// It compiles only if src/onnxruntime/abi.h agrees with ONNX Runtime's own header.
#include <onnxruntime_c_api.h>

#include "src/onnxruntime/abi.h"

namespace ours = kp::onnx::abi;

// One of our types, as the real header names it.
template <class T>
struct Real {
  using type = T;
};
template <class T>
using RealOf = typename Real<T>::type;

#define REAL(mine, theirs)      \
  template <>                   \
  struct Real<ours::mine> {     \
    using type = theirs;        \
  };                            \
  static_assert(std::is_class_v<theirs> || sizeof(ours::mine) == sizeof(theirs));
REAL(ErrorCode, OrtErrorCode)
REAL(Level, OrtLoggingLevel)
REAL(ElementType, ONNXTensorElementDataType)
REAL(Characteristic, OrtCustomOpInputOutputCharacteristic)
REAL(MemoryType, OrtMemType)
REAL(CustomOp, OrtCustomOp)

template <class T>
struct Real<const T> {
  using type = const RealOf<T>;
};
template <class T>
struct Real<T*> {
  using type = RealOf<T>*;
};
template <class Result, class... Arguments>
struct Real<Result(Arguments...)> {
  using type = RealOf<Result>(RealOf<Arguments>...);
};

// Their function may be noexcept where ours is not.
template <class Mine, class Theirs>
constexpr bool kAgree = std::is_convertible_v<Theirs, RealOf<Mine>> && sizeof(Mine) == sizeof(Theirs);

#define FUNCTION(place, name, ...)                                                   \
  static_assert(offsetof(OrtApi, name) == place * sizeof(void*), "place of " #name); \
  static_assert(kAgree<decltype(ours::Api::name), decltype(OrtApi::name)>, "type of " #name);
KP_ORT_FUNCTIONS(FUNCTION)

#define MEMBER(type, name)                                                                 \
  static_assert(offsetof(ours::type, name) == offsetof(Ort##type, name), "place of " #name); \
  static_assert(kAgree<decltype(ours::type::name), decltype(Ort##type::name)>, "type of " #name);
MEMBER(ApiBase, GetApi)
MEMBER(ApiBase, GetVersionString)
MEMBER(CustomOp, version)
MEMBER(CustomOp, CreateKernel)
MEMBER(CustomOp, GetName)
MEMBER(CustomOp, GetExecutionProviderType)
MEMBER(CustomOp, GetInputType)
MEMBER(CustomOp, GetInputTypeCount)
MEMBER(CustomOp, GetOutputType)
MEMBER(CustomOp, GetOutputTypeCount)
MEMBER(CustomOp, KernelCompute)
MEMBER(CustomOp, KernelDestroy)
MEMBER(CustomOp, GetInputCharacteristic)
MEMBER(CustomOp, GetOutputCharacteristic)
MEMBER(CustomOp, GetInputMemoryType)
MEMBER(CustomOp, GetVariadicInputMinArity)
MEMBER(CustomOp, GetVariadicInputHomogeneity)
MEMBER(CustomOp, GetVariadicOutputMinArity)
MEMBER(CustomOp, GetVariadicOutputHomogeneity)
MEMBER(CustomOp, CreateKernelV2)
MEMBER(CustomOp, KernelComputeV2)
MEMBER(CustomOp, InferOutputShapeFn)
MEMBER(CustomOp, GetStartVersion)
MEMBER(CustomOp, GetEndVersion)
// Version 18 added the next member.
static_assert(ours::kVersion == 17 && sizeof(ours::CustomOp) == offsetof(OrtCustomOp, GetMayInplace));

#define VALUE(mine, theirs) static_assert(int(ours::mine) == theirs, "value of " #mine);
VALUE(ErrorCode::fail, ORT_FAIL)
VALUE(ErrorCode::invalid_argument, ORT_INVALID_ARGUMENT)
VALUE(Level::verbose, ORT_LOGGING_LEVEL_VERBOSE)
VALUE(Level::info, ORT_LOGGING_LEVEL_INFO)
VALUE(Level::warning, ORT_LOGGING_LEVEL_WARNING)
VALUE(ElementType::any, ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED)
VALUE(ElementType::float32, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT)
VALUE(ElementType::int32, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32)
VALUE(ElementType::int64, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64)
VALUE(ElementType::boolean, ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL)
VALUE(Characteristic::variadic, INPUT_OUTPUT_VARIADIC)
VALUE(MemoryType::usual, OrtMemTypeDefault)
