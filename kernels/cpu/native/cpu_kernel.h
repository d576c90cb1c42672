// What a CPU kernel provides, whatever its operation.
#pragma once

#include "kernels/cpu/native/machine.h"

namespace kp {

struct Activation {
  // Those after hardswish are for the layers of a graph, and are no part of the public interface.
  enum Kind { none, relu, relu6, silu, gelu, hardswish, gelu_tanh, sigmoid, leaky_relu };

  Kind kind;
  float slope;  // Of leaky_relu.

  constexpr Activation(Kind kind = none, float slope = 0) : kind(kind), slope(slope) {}
  constexpr operator Kind() const { return kind; }
};
inline constexpr const char* kActivationNames[] = {"", "relu", "relu6", "silu", "gelu", "hardswish", "gelu_tanh", "sigmoid", "leaky_relu"};

// A slope follows the name, as in "leaky_relu 0.1". Throws std::invalid_argument if there is no such activation.
Activation activation_named(std::string_view name);

// What a product multiplies: the type that its dtype is summed in, or pairs of 16-bit numbers.
enum class Precision { full, int16, bfloat16 };

// An operand, whose shape and dtype the problem gives. An absent one has null data.
struct Tensor {
  static constexpr int kMostAxes = 6;

  void* data = nullptr;
  Index strides[kMostAxes] = {};  // In elements, and 0 on an axis of size 1.
};

// What a plan fixes. The arrays are read during planning only.
struct Constants {
  Tensor weight, bias;
  Activation activation = Activation::none;
  std::shared_ptr<Weights> weights = std::make_shared<Weights>();  // Gets the prepared form.
};

// A kernel prepared for one problem. It is immutable: any number of threads may run it, each with
// its own scratch of `workspace()` bytes on a cache-line boundary.
//
// The operands are in the order that the operation declares. No size is zero. Results are dense and
// overlap nothing. Operands need only their element's alignment, and are never read past their ends.
class Runner {
 public:
  virtual ~Runner() = default;
  virtual Index workspace() const = 0;
  virtual void run(const Tensor* inputs, const Tensor* outputs, std::byte* scratch) const = 0;

  // Whether it has `run_adding`: `run`, with a float32 residual that is laid out as the result added to it.
  virtual bool adds() const { return false; }
  virtual void run_adding(const Tensor*, const float* /*residual*/, const Tensor*, std::byte*) const {}
};

class CpuKernel : public Kernel {
 public:
  // Equal for kernels that prepare weights into the same form.
  std::string packing;

  // Plans with equal forms may be given the same Weights.
  virtual std::string weight_form(const Problem&, const Device& device) const { return packing + " " + device.isa; }

  // How many of the device's threads a plan uses at most: no more than its estimates say will help.
  int threads(const Problem& p, const Device& device) const { return best_team(p, device).threads; }
  double estimate_ms(const Problem& p, const Device& device) const final { return best_team(p, device).ms; }

  // For a problem that is neither ruled out nor empty, on a device of this catalog's instruction set.
  std::unique_ptr<Runner> plan(const Problem&, const Device&, const Constants&) const;

 protected:
  // The estimate and the plan with all of the device's threads. Fewer must need no more workspace.
  virtual double team_ms(const Problem&, const Device&) const = 0;
  virtual std::unique_ptr<Runner> plan_team(const Problem&, const Device&, const Constants&) const = 0;

  // The name is cpu.FAMILY.VARIANT.
  CpuKernel(const char* op, const char* family, const std::string& variant, DtypeSet dtypes);

  // Makes it the form of this precision of the kernel that it has been so far.
  void set_precision(Precision);

  Precision precision = Precision::full;

 private:
  struct TeamSize {
    int threads;
    double ms;
  };
  TeamSize best_team(const Problem&, const Device&) const;
};

// A nameless device like this one, to plan or estimate a part of a kernel's work on.
inline Device with_threads(const Device& device, int threads) { return {"", device.backend, device.isa, threads, device.capabilities}; }

// Everything about a plan but its problem.
struct PlanOptions : Constants {
  int threads;
  unsigned capabilities;
  Precision precision;
};

// What the algorithms of one operation are made from.
template <class P>
struct Spec : P, PlanOptions {
  Spec(const P& problem, const PlanOptions& options) : P(problem), PlanOptions(options) {}
};

// Hands a kernel its own kind of problem, and the device as a Machine.
template <class P>
class KernelOf : public CpuKernel {
 public:
  Reason declines(const Problem& p, const Device& device) const final { return refuses(own(p), {device, p.dtype}); }
  double error(const Problem& p) const final { return error_bound(own(p)); }
  double workspace(const Problem& p, const Device& device) const final {
    return workspace_bytes(own(p), {device, p.dtype});
  }
  double estimate_prepare_ms(const Problem& p, const Device& device) const final {
    return prepare_ms(own(p), {device, p.dtype});
  }

 protected:
  using CpuKernel::CpuKernel;

  static const P& own(const Problem& problem) { return static_cast<const P&>(problem); }

  double team_ms(const Problem& p, const Device& device) const final { return call_ms(own(p), {device, p.dtype}); }
  std::unique_ptr<Runner> plan_team(const Problem& p, const Device& device, const Constants& constants) const final {
    return make({own(p), {constants, device.threads, device.capabilities, precision}});
  }

  virtual Reason refuses(const P&, const Machine&) const { return {}; }
  virtual double error_bound(const P&) const = 0;
  virtual double workspace_bytes(const P&, const Machine&) const = 0;
  virtual double call_ms(const P&, const Machine&) const = 0;
  virtual double prepare_ms(const P&, const Machine&) const { return 0; }
  virtual std::unique_ptr<Runner> make(const Spec<P>&) const = 0;
};

}  // namespace kp
