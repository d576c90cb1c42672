// The transposed convolutions that run on an ordinary convolution's kernel (phases.h).
#include "conv_transpose2d/phase_runner.h"
#include "conv_transpose2d/transposed_kernel.h"

namespace kp::KP_ISA {
namespace {

// The taps that a Winograd kernel needs in the longest phase.
struct PhaseFilter {
  Index rows, columns;
  bool or_longer = false;
};

Device device_of(const Machine& machine, Index threads) {
  const auto matches = [&](const InstructionSet& isa) {
    return isa.registers == machine.registers && isa.vector_bytes == machine.lanes * machine.itemsize;
  };
  return {"", "cpu", std::find_if(std::begin(kInstructionSets), std::end(kInstructionSets), matches)->name, int(threads), machine.capabilities};
}

class PhaseKernel final : public TransposedKernel {
 public:
  PhaseKernel(const std::string& form, PhaseTuning tuning, PhaseFilter filter, Precision precision)
      : TransposedKernel(tuning.tiled() ? "winograd" : "implicit_gemm", form + (tuning.shared ? "shared" : "bricks"),
                         tuning.tiled() ? kSummedInFloat32 : kFloatingPoint),
        tuning_(std::move(tuning)),
        filter_(filter) {
    exact = !tuning_.tiled();
    packing = family + ".transposed." + form;
    set_precision(precision);
    if (precision == Precision::int16) tuning_.convolution += ".int16";
  }

  // The dilation decides which taps make a phase.
  std::string weight_form(const Problem& problem, const Device& device) const override {
    const Conv2d& p = own(problem);
    return CpuKernel::weight_form(p, device) + " " + std::to_string(TransposedAxis::down(p).tap_step) + " " +
           std::to_string(TransposedAxis::across(p).tap_step);
  }

 private:
  // No catalog can be searched while this one is being built.
  const CpuKernel& convolution() const {
    if (!convolution_) convolution_ = &catalogs().front().kernel(tuning_.convolution);
    return *convolution_;
  }
  Device brick_device(const Machine& machine) const { return device_of(machine, tuning_.shared ? machine.threads : 1); }

  template <class Body>
  void each_computed(const Conv2d& p, const Body& body) const {
    each_stack(p, tuning_, [&](int, const Stack& stack) {
      if (!stack.empty()) body(stack);
    });
  }

  Reason refuses(const Conv2d& p, const Machine& machine) const override {
    const Index rows = TransposedAxis::down(p).taps_of(0), columns = TransposedAxis::across(p).taps_of(0);
    if (tuning_.tiled() && (rows != filter_.rows || columns < filter_.columns || (columns > filter_.columns && !filter_.or_longer)))
      return {filter_.or_longer ? "it needs %gx%g taps or more along a row to reach an output" : "it needs %gx%g taps to reach an output",
              double(filter_.rows), double(filter_.columns)};
    Reason reason;
    each_computed(p, [&](const Stack& stack) {
      const BrickSize size = PhaseBricks::largest(p, stack, tuning_);
      if (stack.elements(p, size) >= 0x1p31) reason = "a brick would have 2**31 elements or more";
      else if (!reason) reason = convolution().declines(stack.convolution(p, size), brick_device(machine));
    });
    return reason;
  }

  double error_bound(const Conv2d& p) const override {
    double most = sum_error(p.dtype, 1);
    each_computed(p, [&](const Stack& stack) {
      Conv2d one = stack.convolution(p, {1, 1, 1});
      one.dtype = p.dtype;
      // A tile's error does not shrink where a small input or a short phase leaves a sum with few of its terms.
      double thinning = 1;
      for (const AxisPhases& each : {stack.down, stack.across}) {
        const double present = double(each.axis.taps) / each.phases.size();
        if (tuning_.tiled()) thinning *= each.taps / std::clamp<double>(each.axis.size / each.gap(), 1, present);
      }
      const double rounding = traits(p.dtype).unit_roundoff, error = convolution().error(one);
      most = std::max(most, error + (std::sqrt(thinning) - 1) * std::max(0.0, error - rounding));
    });
    return most;
  }

  // With shared bricks, this is a thread's share.
  double scratch(const Conv2d& p, const Machine& machine) const override {
    double inputs = 0, results = 0, inner = 0;
    each_computed(p, [&](const Stack& stack) {
      const Conv2d brick = stack.convolution(p, PhaseBricks::largest(p, stack, tuning_));
      inputs = std::max<double>(inputs, brick.n * brick.input_size()), results = std::max<double>(results, brick.n * brick.output_size());
      inner = std::max(inner, convolution().workspace(brick, brick_device(machine)));
    });
    return (machine.block_bytes(inputs) + machine.block_bytes(results) + inner + kCacheLine) / (tuning_.shared ? machine.threads : 1);
  }

  // Of gathering and scattering. `call_ms` adds the convolutions.
  double cycles(const Conv2d& p, const Machine& machine) const override {
    double total = 0;
    bool holes = false;
    each_computed(p, [&](const Stack& stack) {
      const PhaseBricks bricks(p, stack, tuning_, machine.threads);
      const double bytes = stack.elements(p, bricks.size()) * machine.itemsize;
      const double runs = p.groups == 1 && p.dilation_w == 1 ? stack.down.phases.size() : p.groups * stack.phases();
      const double positions = double(bricks.images.step) * bricks.rows.step * bricks.columns.step;
      // Threads that share a brick read what the others have written.
      const double passes = tuning_.shared && machine.threads > 1 ? 16 : 3;
      total += bricks.count() * (passes * machine.stream_cycles(bytes, 0) + 10 * runs * positions + 500);
      holes = holes || stack.down.leaves_holes() || stack.across.leaves_holes();
    });
    const double result = double(p.n) * p.output_size() * machine.itemsize;
    // No arithmetic hides the wait for the result's memory.
    return total + (1 + holes) * machine.stream_cycles(result, p.bytes);
  }

  double call_ms(const Conv2d& p, const Machine& machine) const override {
    double total = TransposedKernel::call_ms(p, machine);
    each_computed(p, [&](const Stack& stack) {
      const PhaseBricks bricks(p, stack, tuning_, machine.threads);
      const double full = PhaseBricks::tiles(stack.whole(p), tuning_) / PhaseBricks::tiles(bricks.size(), tuning_);
      const double each = convolution().estimate_ms(stack.convolution(p, bricks.size()), brick_device(machine)), start = machine.to_ms(0);
      if (tuning_.shared) total += full * (each + 2 * start);
      else total += (each - start + meeting_ms(machine.threads)) * std::max(1.0, full / bricks.count() * ceil_div(bricks.count(), machine.threads)) + start;
    });
    return total;
  }

  double prepare_ms(const Conv2d& p, const Machine& machine) const override {
    double total = machine.to_ms(3 * packed_weights(p, machine));
    each_computed(p, [&](const Stack& stack) { total += convolution().estimate_prepare_ms(stack.convolution(p, {1, 1, 1}), brick_device(machine)); });
    return total;
  }

  std::unique_ptr<Runner> make(const ConvSpec& spec) const override { return staged_in_any_type<PhaseRunner>(spec, tuning_); }

  PhaseTuning tuning_;
  PhaseFilter filter_;
  mutable std::atomic<const CpuKernel*> convolution_ = nullptr;
};

}  // namespace

void add_stacked_phases(Catalog& catalog) {
  constexpr bool own = false, shared = true, int16 = true;
  const auto add = [&](const char* form, PhaseFilter filter, const PhaseTuning& tuning, bool also_int16 = false) {
    catalog.add<PhaseKernel>(form, tuning, filter, Precision::full);
    if (also_int16) catalog.add<PhaseKernel>(form, tuning, filter, Precision::int16);
  };
  add("", {}, {"cpu.implicit_gemm.b96.pixels", 1, 1, 96, own}, int16);
  add("", {}, {"cpu.implicit_gemm.b192.channels", 1, 1, 384, shared}, int16);
  add("f5k2x2.", {2, 2}, {"cpu.winograd.f5k2x2.b54.channels", 5, 5, 24, own}, int16);
  add("f5k2x2.", {2, 2}, {"cpu.winograd.f5k2x2.b54.channels", 5, 5, 48, shared}, int16);
  add("f3k2x2.", {2, 2}, {"cpu.winograd.f3k2x2.b54.channels", 3, 3, 48, shared}, int16);
  add("f4k3x3.", {3, 3}, {"cpu.winograd.f4.b54.channels", 4, 4, 24, own}, int16);
  add("f4k3x3.", {3, 3}, {"cpu.winograd.f4.b54.channels", 4, 4, 48, shared});
  add("f6k2.", {1, 2}, {"cpu.winograd.segments.f6k2.b48.channels", 1, 6, 48, own}, int16);
  add("f6k2.", {1, 2}, {"cpu.winograd.segments.f6k2.b48.channels", 1, 6, 48, shared}, int16);
  add("f4k4.", {1, 3, true}, {"cpu.winograd.segments.f4k4.b48.tiles", 1, 4, 96, own});
}

}  // namespace kp::KP_ISA
