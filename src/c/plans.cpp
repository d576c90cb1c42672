// The plans of the C interface.
#include <cstring>

#include "context.h"
#include "kernels/cpu/native/catalog.h"
#include "kernels/operations/attention/problem.h"
#include "kernels/operations/matmul/problem.h"

struct kp_plan {
  const kp::CpuKernel& kernel;
  kp::c::Operands operands;
  std::shared_ptr<kp::ThreadPool> pool;
  std::unique_ptr<kp::Runner> runner;
  kp::Index workspace;
  int threads;
};

namespace kp::c {
namespace {

// For an empty result, and for attention with no keys.
class Zeros final : public Runner {
 public:
  explicit Zeros(Index bytes) : bytes_(bytes) {}

  Index workspace() const override { return 0; }
  void run(const Tensor*, const Tensor* outputs, std::byte*) const override { std::fill_n(static_cast<char*>(outputs->data), bytes_, 0); }

 private:
  Index bytes_;
};

// With k = 0 only the bias and the activation are left, which is the product of zeros with k = 1.
class ProductOfNothing final : public Runner {
 public:
  ProductOfNothing(const CpuKernel& kernel, Matmul product, const Device& device, const Constants& constants)
      : zeros_(std::max(product.m, product.n)) {
    product.k = 1, product.trans_a = product.trans_b = product.constant_b = false;
    operands_[0] = {zeros_.data(), {0, product.m > 1, 0}}, operands_[1] = {zeros_.data(), {0, 0, product.n > 1}};
    runner_ = plan(kernel.name, product, device, constants);
  }

  Index workspace() const override { return runner_->workspace(); }
  void run(const Tensor*, const Tensor* outputs, std::byte* scratch) const override { runner_->run(operands_, outputs, scratch); }

 private:
  std::vector<double> zeros_;  // Wide enough for any dtype.
  Tensor operands_[2];
  std::unique_ptr<Runner> runner_;
};

std::unique_ptr<Runner> runner_for(const CpuKernel& kernel, const kp_problem& checked, const Device& device, const Constants& constants) {
  const Problem& problem = *checked.problem;
  const Index bytes = checked.operands.output.bytes();
  if (!bytes || (problem.op == "attention" && !static_cast<const Attention&>(problem).keys)) return std::make_unique<Zeros>(bytes);
  if (problem.op == "matmul" && !static_cast<const Matmul&>(problem).k)
    return std::make_unique<ProductOfNothing>(kernel, static_cast<const Matmul&>(problem), device, constants);
  return plan(kernel.name, problem, device, constants);
}

const CpuKernel& kernel_for(const kp_context& context, const kp_problem& checked, const kp_plan_options& options) {
  const Constraints constraints = constraints_of(options.limits);
  if (!options.kernel) return best_kernel(context, checked, constraints);
  const CpuKernel& kernel = kernel_named(options.kernel);
  if (const Reason reason = constraints.exclusion(kernel, *checked.problem, context.selector->device()))
    throw Failure(KP_NO_KERNEL, "cannot plan with kernel=" + kernel.name + ": " + reason.text());
  return kernel;
}

// `weight_copy` holds the weight if it has to be rearranged.
Constants constants_for(const kp_problem& checked, const kp_plan_options& options, Buffer<std::byte>& weight_copy) {
  const Operands& operands = checked.operands;
  const auto refuse_with = [&](const char* what) {
    refuse("cannot plan " + std::string(checked.problem->op) + " with " + what + ": the problem has none");
  };
  Constants constants;
  constants.activation = activation_of(options.activation);
  if (options.weight.data && !operands.weight) refuse_with("a weight");
  if (options.bias && !operands.bias) refuse_with("a bias");
  if (options.activation && !operands.bias) refuse_with("an activation");
  if (operands.weight) constants.weight = operands.weight->readable(operands.weight->view(options.weight), weight_copy);
  if (options.bias) constants.bias = operands.bias->view({options.bias, nullptr});
  return constants;
}

// A caller's pool may start another run on a thread that waits in this one. The two must not share
// the thread's scratch.
void run_in_own_scratch(const kp_plan& plan, const Tensor* inputs, const Tensor& output) {
  thread_local bool in_use = false;
  if (in_use) return plan.runner->run(inputs, &output, allocate<std::byte>(plan.workspace).get());
  struct Use {
    Use() { in_use = true; }
    ~Use() { in_use = false; }
  } use;
  plan.runner->run(inputs, &output, Scratch(plan.workspace, plan.threads).get());
}

std::string too_many(const Operands& operands, std::size_t count) {
  std::string names;
  for (const Operand& operand : operands.inputs) names += (names.empty() ? "" : ", ") + std::string(operand.name);
  return "cannot run with " + std::to_string(count) + " inputs: this plan takes only " + names;
}

}  // namespace
}  // namespace kp::c

using namespace kp;
using namespace kp::c;

kp_status kp_plan_create(const kp_context* context, const kp_problem* problem, const kp_plan_options* given, kp_plan** place) {
  return create(place, [&] {
    const kp_plan_options options = given ? read_struct(given, "kp_plan_options") : kp_plan_options KP_PLAN_OPTIONS_INIT;
    const CpuKernel& kernel = kernel_for(required(context, "context"), required(problem, "problem"), options);
    Buffer<std::byte> weight_copy;
    const Constants constants = constants_for(*problem, options, weight_copy);
    const UsingPool threads(*context->pool);
    const Device& device = context->selector->device();
    auto runner = failing_as(KP_NO_KERNEL, [&] { return runner_for(kernel, *problem, device, constants); });
    const Index workspace = runner->workspace();
    return std::unique_ptr<kp_plan>(new kp_plan{kernel, problem->operands, context->pool, std::move(runner), workspace, device.threads});
  });
}

void kp_plan_destroy(kp_plan* plan) { delete plan; }

const char* kp_plan_kernel(const kp_plan* plan) { return plan ? plan->kernel.name.c_str() : nullptr; }

size_t kp_plan_scratch_bytes(const kp_plan* plan) { return plan && plan->workspace ? plan->workspace + kCacheLine - 1 : 0; }

kp_status kp_plan_run(const kp_plan* plan, const kp_tensor* inputs, size_t input_count, void* output, void* scratch, size_t scratch_bytes) {
  return guarded([&] {
    const Operands& operands = required(plan, "plan").operands;
    if (input_count) required(inputs, "inputs");
    if (input_count > operands.inputs.size()) refuse(too_many(operands, input_count));
    const size_t needed = kp_plan_scratch_bytes(plan);
    if (!scratch && scratch_bytes) refuse("scratch is NULL, so scratch_bytes must be 0");
    if (scratch && scratch_bytes < needed)
      refuse("cannot run with " + std::to_string(scratch_bytes) + " bytes of scratch: this plan needs " + std::to_string(needed));

    const View result = operands.output.view({output, nullptr});
    const auto address = reinterpret_cast<std::uintptr_t>(scratch);
    const Span room{address, address + (scratch ? needed : 0)};
    if (room.overlaps(result.span)) refuse("the output must not overlap the scratch");
    Tensor tensors[Operands::kMostInputs];
    for (size_t i = 0; i < operands.inputs.size(); ++i) {
      const View input = operands.inputs[i].input(i < input_count ? inputs[i] : kp_tensor{});
      if (input.span.overlaps(result.span) || input.span.overlaps(room))
        refuse(std::string(operands.inputs[i].name) + " must overlap neither the output nor the scratch");
      tensors[i] = input;
    }

    const UsingPool threads(*plan->pool);
    if (!scratch) return run_in_own_scratch(*plan, tensors, result);
    plan->runner->run(tensors, &result, static_cast<std::byte*>(scratch) + (needed ? -address % kCacheLine : 0));
  });
}
