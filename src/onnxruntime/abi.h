// The part of ONNX Runtime's C ABI that the library uses. That ABI only ever grows, so a function
// keeps its place in the table. tests/onnxruntime/abi_check.cpp holds all of this to the real header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

struct OrtApi;
struct OrtCustomOpDomain;
struct OrtKernelContext;
struct OrtKernelInfo;
struct OrtLogger;
struct OrtSessionOptions;
struct OrtShapeInferContext;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtValue;

namespace kp::onnx::abi {

using std::int64_t;
using std::size_t;

// Of ONNX Runtime 1.17, the first that lends its threads.
constexpr std::uint32_t kVersion = 17;

enum class ErrorCode { fail = 1, invalid_argument = 2 };
enum class Level { verbose = 0, info = 1, warning = 2 };
enum class ElementType { any = 0, float32 = 1, int32 = 6, int64 = 7, boolean = 9 };
enum class Characteristic { variadic = 2 };
enum class MemoryType { usual = 0 };

struct ApiBase {
  const OrtApi* (*GetApi)(std::uint32_t);
  const char* (*GetVersionString)();
};

struct CustomOp {
  std::uint32_t version;
  void* (*CreateKernel)(const CustomOp*, const OrtApi*, const OrtKernelInfo*);
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  ElementType (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  ElementType (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void (*KernelCompute)(void*, OrtKernelContext*);
  void (*KernelDestroy)(void*);
  Characteristic (*GetInputCharacteristic)(const CustomOp*, size_t);
  Characteristic (*GetOutputCharacteristic)(const CustomOp*, size_t);
  MemoryType (*GetInputMemoryType)(const CustomOp*, size_t);
  int (*GetVariadicInputMinArity)(const CustomOp*);
  int (*GetVariadicInputHomogeneity)(const CustomOp*);
  int (*GetVariadicOutputMinArity)(const CustomOp*);
  int (*GetVariadicOutputHomogeneity)(const CustomOp*);
  OrtStatus* (*CreateKernelV2)(const CustomOp*, const OrtApi*, const OrtKernelInfo*, void**);
  OrtStatus* (*KernelComputeV2)(void*, OrtKernelContext*);
  OrtStatus* (*InferOutputShapeFn)(const CustomOp*, OrtShapeInferContext*);
  int (*GetStartVersion)(const CustomOp*);
  int (*GetEndVersion)(const CustomOp*);
};

// X(place in the table, name, type)
#define KP_ORT_FUNCTIONS(X)                                                                                        \
  X(0, CreateStatus, OrtStatus*(ErrorCode, const char*))                                                           \
  X(2, GetErrorMessage, const char*(const OrtStatus*))                                                             \
  X(26, CreateCustomOpDomain, OrtStatus*(const char*, OrtCustomOpDomain**))                                        \
  X(27, CustomOpDomain_Add, OrtStatus*(OrtCustomOpDomain*, const CustomOp*))                                       \
  X(28, AddCustomOpDomain, OrtStatus*(OrtSessionOptions*, OrtCustomOpDomain*))                                     \
  X(51, GetTensorMutableData, OrtStatus*(OrtValue*, void**))                                                       \
  X(60, GetTensorElementType, OrtStatus*(const OrtTensorTypeAndShapeInfo*, ElementType*))                          \
  X(61, GetDimensionsCount, OrtStatus*(const OrtTensorTypeAndShapeInfo*, size_t*))                                 \
  X(62, GetDimensions, OrtStatus*(const OrtTensorTypeAndShapeInfo*, int64_t*, size_t))                             \
  X(65, GetTensorTypeAndShape, OrtStatus*(const OrtValue*, OrtTensorTypeAndShapeInfo**))                           \
  X(85, KernelInfoGetAttribute_float, OrtStatus*(const OrtKernelInfo*, const char*, float*))                       \
  X(86, KernelInfoGetAttribute_int64, OrtStatus*(const OrtKernelInfo*, const char*, int64_t*))                     \
  X(87, KernelInfoGetAttribute_string, OrtStatus*(const OrtKernelInfo*, const char*, char*, size_t*))              \
  X(90, KernelContext_GetInput, OrtStatus*(const OrtKernelContext*, size_t, const OrtValue**))                     \
  X(91, KernelContext_GetOutput, OrtStatus*(OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**))        \
  X(93, ReleaseStatus, void(OrtStatus*))                                                                           \
  X(99, ReleaseTensorTypeAndShapeInfo, void(OrtTensorTypeAndShapeInfo*))                                           \
  X(130, AddSessionConfigEntry, OrtStatus*(OrtSessionOptions*, const char*, const char*))                          \
  X(230, KernelInfo_GetInputCount, OrtStatus*(const OrtKernelInfo*, size_t*))                                      \
  X(231, KernelInfo_GetOutputCount, OrtStatus*(const OrtKernelInfo*, size_t*))                                     \
  X(237, HasSessionConfigEntry, OrtStatus*(const OrtSessionOptions*, const char*, int*))                           \
  X(238, GetSessionConfigEntry, OrtStatus*(const OrtSessionOptions*, const char*, char*, size_t*))                 \
  X(244, KernelInfo_GetNodeName, OrtStatus*(const OrtKernelInfo*, char*, size_t*))                                 \
  X(245, KernelInfo_GetLogger, OrtStatus*(const OrtKernelInfo*, const OrtLogger**))                                \
  X(247, Logger_LogMessage, OrtStatus*(const OrtLogger*, Level, const char*, const char*, int, const char*))       \
  X(248, Logger_GetLoggingSeverityLevel, OrtStatus*(const OrtLogger*, Level*))                                     \
  X(249, KernelInfoGetConstantInput_tensor, OrtStatus*(const OrtKernelInfo*, size_t, int*, const OrtValue**))      \
  X(274, KernelContext_ParallelFor, OrtStatus*(const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t, void*))

struct Api {
#define KP_MEMBER(place, name, ...) std::add_pointer_t<__VA_ARGS__> name;
  KP_ORT_FUNCTIONS(KP_MEMBER)
#undef KP_MEMBER

  explicit Api(const OrtApi* table) {
    using Entry = void (*)();
#define KP_READ(place, name, ...) name = reinterpret_cast<decltype(name)>(reinterpret_cast<const Entry*>(table)[place]);
    KP_ORT_FUNCTIONS(KP_READ)
#undef KP_READ
  }
};

// CreateStatus, from a table that may be too short for `Api`.
inline auto first_entry(const OrtApi* table) { return *reinterpret_cast<const decltype(Api::CreateStatus)*>(table); }

}  // namespace kp::onnx::abi
