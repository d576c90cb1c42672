#include "problems.h"

#include "kernels/operations/attention/problem.h"
#include "kernels/operations/conv3d/problem.h"
#include "kernels/operations/conv_transpose2d/problem.h"
#include "kernels/operations/matmul/problem.h"
#include "kernels/operations/mobile_block/problem.h"

namespace kp::c {
namespace {

// In the order of the KP_ constants.
constexpr const char* kDtypeWords[] = {"float32", "float64", "float16", "bfloat16"};
constexpr const char* kLayoutWords[] = {"nchw", "nhwc", "ncdhw", "ndhwc", "bhld", "blhd"};
constexpr const char* kActivationWords[] = {"", "relu", "relu6", "silu", "gelu", "hardswish"};

Argument number(Index value) { return {value}; }

// A number that is no constant stays a number, which the operation's rules then reject.
template <std::size_t kCount>
Argument word(const char* const (&words)[kCount], std::int32_t constant) {
  return std::size_t(constant) < kCount ? Argument{std::string(words[constant])} : number(constant);
}

template <std::size_t kCount>
Argument sizes(const std::int64_t (&values)[kCount]) { return Argument::sizes(values, kCount); }

template <std::size_t kCount>
Argument sides(const std::int64_t (&pairs)[kCount][2]) {
  Argument::List list;
  for (const auto& pair : pairs) list.push_back(sizes(pair));
  return {std::move(list)};
}

template <class Fields>
Fields read_fields(const Fields* given, const char* type) {
  const Fields fields = read_struct(given, type);
  if (fields.reserved) refuse(std::string("cannot use a ") + type + ": reserved must be 0");
  return fields;
}

// Of a convolution of any kind. `result` is the shape of the residual too.
Operands layer_operands(Dtype dtype, bool channels_last, const std::vector<std::int64_t>& input, const std::vector<std::int64_t>& weight,
                        Index biases, const std::vector<std::int64_t>& result) {
  std::vector<int> order;
  if (channels_last) order = input.size() == 4 ? std::vector{0, 2, 3, 1} : std::vector{0, 2, 3, 4, 1};
  Operands all{{{"x", dtype, input, order}, {"residual", dtype, result, order}},
               Operand("weight", dtype, weight), Operand("bias", dtype, {biases}), {"output", dtype, result, order}};
  all.inputs[1].optional = true;
  return all;
}

Operands operands_of(const Conv2d& p) {
  const Index shrink = p.max_pool ? 2 : 1;
  Operands all = layer_operands(p.dtype, p.channels_last, {p.n, p.c, p.h, p.w}, {p.k, p.group_c(), p.r, p.s}, p.k,
                                {p.n, p.k, p.out_h / shrink, p.out_w / shrink});
  if (p.max_pool) all.inputs.pop_back();
  return all;
}

Operands operands_of(const ConvTranspose2d& p) {
  return layer_operands(p.dtype, p.channels_last, {p.n, p.c, p.h, p.w}, {p.c, p.group_k(), p.r, p.s}, p.k, {p.n, p.k, p.out_h, p.out_w});
}

Operands operands_of(const Conv3d& p) {
  return layer_operands(p.dtype, p.channels_last, {p.n, p.c, p.d.size, p.h.size, p.w.size}, {p.k, p.group_c(), p.d.taps, p.h.taps, p.w.taps},
                        p.k, {p.n, p.k, p.d.outputs, p.h.outputs, p.w.outputs});
}

Operands operands_of(const MobileBlock& p) {
  const Index weights = p.hidden * (p.expands * p.c + p.window * p.window + p.outputs);
  return layer_operands(p.dtype, true, {p.n, p.c, p.h, p.w}, {weights}, (1 + p.expands) * p.hidden + p.outputs,
                        {p.n, p.result_channels(), p.out_h, p.out_w});
}

Operands operands_of(const Matmul& p) {
  const auto matrices = [&](const char* name, Index rows, Index columns, bool transposed) {
    return Operand(name, p.dtype, {p.batch, rows, columns}, {0, 1 + transposed, 2 - transposed}, Operand::kRowsApart);
  };
  Operands all{{matrices("a", p.m, p.k, p.trans_a)}, {}, Operand("bias", p.dtype, {p.n}), {"output", p.dtype, {p.batch, p.m, p.n}}};
  if (p.constant_b) all.weight = matrices("weight", p.k, p.n, p.trans_b);
  else all.inputs.push_back(matrices("b", p.k, p.n, p.trans_b));
  return all;
}

Operands operands_of(const Attention& p) {
  const auto tokens = [&](const char* name, Index heads, Index count, Index width) {
    return Operand(name, p.dtype, {p.batch, heads, count, width}, {0, 1 + p.heads_last, 2 - p.heads_last, 3}, Operand::kAnyOuter);
  };
  Operands all{{tokens("q", p.heads, p.queries, p.width), tokens("k", p.key_heads, p.keys, p.width), tokens("v", p.key_heads, p.keys, p.value_width)},
               {}, {}, tokens("output", p.heads, p.queries, p.value_width)};
  if (p.masked) all.inputs.push_back(Operand("mask", p.dtype, {p.batch, p.heads, p.queries, p.keys}, {}, Operand::kAnyOuter).shared_along(2));
  return all;
}

template <class P>
std::unique_ptr<kp_problem> make(const char* op, const Argument::List& arguments) {
  CheckedProblem checked = failing_as(KP_INVALID_PROBLEM, [&] { return check_problem(op, arguments); });
  Operands operands = operands_of(static_cast<const P&>(*checked.problem));
  return std::unique_ptr<kp_problem>(new kp_problem{std::move(checked), std::move(operands)});
}

}  // namespace

Activation activation_of(std::int32_t constant) {
  if (std::size_t(constant) >= std::size(kActivationWords))
    refuse("cannot use activation=" + std::to_string(constant) + ": it must be from KP_NO_ACTIVATION to KP_HARDSWISH");
  return activation_named(kActivationWords[constant]);
}

}  // namespace kp::c

using namespace kp;
using namespace kp::c;

kp_status kp_problem_conv2d(const kp_conv2d* fields, kp_problem** problem) {
  return create(problem, [&] {
    const kp_conv2d f = read_struct(fields, "kp_conv2d");
    return make<Conv2d>("conv2d", {sizes(f.input), sizes(f.weight), sizes(f.stride), sides(f.padding), sizes(f.dilation), number(f.groups),
                                   word(kDtypeWords, f.dtype), word(kLayoutWords, f.layout), number(f.max_pool)});
  });
}

kp_status kp_problem_conv3d(const kp_conv3d* fields, kp_problem** problem) {
  return create(problem, [&] {
    const kp_conv3d f = read_fields(fields, "kp_conv3d");
    return make<Conv3d>("conv3d", {sizes(f.input), sizes(f.weight), sizes(f.stride), sides(f.padding), sizes(f.dilation), number(f.groups),
                                   word(kDtypeWords, f.dtype), word(kLayoutWords, f.layout)});
  });
}

kp_status kp_problem_conv_transpose2d(const kp_conv_transpose2d* fields, kp_problem** problem) {
  return create(problem, [&] {
    const kp_conv_transpose2d f = read_fields(fields, "kp_conv_transpose2d");
    return make<ConvTranspose2d>("conv_transpose2d", {sizes(f.input), sizes(f.weight), sizes(f.stride), sides(f.padding), sizes(f.output_padding),
                                                      number(f.groups), sizes(f.dilation), word(kDtypeWords, f.dtype), word(kLayoutWords, f.layout)});
  });
}

kp_status kp_problem_matmul(const kp_matmul* fields, kp_problem** problem) {
  return create(problem, [&] {
    const kp_matmul f = read_fields(fields, "kp_matmul");
    return make<Matmul>("matmul", {number(f.m), number(f.n), number(f.k), number(f.batch), number(f.trans_a), number(f.trans_b),
                                   word(kDtypeWords, f.dtype), number(f.constant_b)});
  });
}

kp_status kp_problem_attention(const kp_attention* fields, kp_problem** problem) {
  return create(problem, [&] {
    const kp_attention f = read_fields(fields, "kp_attention");
    return make<Attention>("attention", {sizes(f.query), sizes(f.key), sizes(f.value), number(f.mask), number(f.causal),
                                         f.scale == KP_UNSET ? Argument{} : Argument{f.scale}, word(kDtypeWords, f.dtype), word(kLayoutWords, f.layout)});
  });
}

kp_status kp_problem_mobile_block(const kp_mobile_block* fields, kp_problem** problem) {
  return create(problem, [&] {
    const kp_mobile_block f = read_fields(fields, "kp_mobile_block");
    return make<MobileBlock>("mobile_block", {sizes(f.input), number(f.expanded), number(f.projected), number(f.window), number(f.stride),
                                              sizes(f.padding), word(kActivationWords, f.between), word(kDtypeWords, f.dtype)});
  });
}

void kp_problem_destroy(kp_problem* problem) { delete problem; }

const int64_t* kp_problem_output_shape(const kp_problem* problem, size_t* axes) {
  if (axes) *axes = problem ? problem->operands.output.shape.size() : 0;
  return problem ? problem->operands.output.shape.data() : nullptr;
}

size_t kp_problem_output_bytes(const kp_problem* problem) { return problem ? problem->operands.output.bytes() : 0; }
