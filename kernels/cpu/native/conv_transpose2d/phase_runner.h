// Runs the stacks of phases.h. A brick's input is gathered with its padding written out, an
// ordinary kernel convolves it, and each phase's results go from the cache to their places.
#pragma once

#include "conv_transpose2d/phases.h"
#include "core/balance.h"
#include "core/conv.h"

namespace kp::KP_ISA {

template <class T>
class PhaseRunner final : public ConvAlgorithm<T> {
 public:
  PhaseRunner(const ConvSetup<T>& setup, const PhaseTuning& tuning) : g(setup), shared_(tuning.shared) {
    Index inputs = 0, results = 0, scratch = 0;
    each_stack(g, tuning, [&](int number, const Stack& stack) {
      has_holes_ = has_holes_ || stack.down.leaves_holes() || stack.across.leaves_holes();
      if (stack.empty()) return;
      Planned& planned = stacks_.emplace_back(Planned{stack, {g, stack, tuning, g.threads}, {}});
      const Conv2d brick = stack.convolution(g, planned.bricks.size());
      inputs = std::max(inputs, brick.n * brick.input_size()), results = std::max(results, brick.n * brick.output_size());
      scratch = std::max(scratch, plan_bricks(planned, tuning.convolution, g.weights->part(number)));
    });
    inputs_ = layout_.add<T>(inputs), results_ = layout_.add<T>(results), scratch_ = layout_.add<std::byte>(scratch);
  }

  Index workspace() const override { return (shared_ ? 1 : g.threads) * layout_.bytes(); }

  void run(Index images, const T* x, const T* residual, T* y, std::byte* scratch) const override {
    const Call call{images, x, residual, y};
    if (has_holes_) fill_with_bias(call);
    for (const Planned& planned : stacks_)
      balanced(shared_ ? 1 : g.threads, planned.bricks.count(), 1, [&](int thread, Range some) {
        for (Index brick = some.begin; brick < some.end; ++brick) run_brick(call, planned, brick, scratch + thread * layout_.bytes());
      });
  }

 private:
  struct Call {
    Index images;
    const T *x, *residual;
    T* y;
  };
  struct Planned {
    Stack stack;
    PhaseBricks bricks;
    std::unique_ptr<Runner> runners[kBrickSizes];
  };

  // Plans the convolution for each size of brick. Returns the largest workspace.
  Index plan_bricks(Planned& planned, const std::string& kernel, std::shared_ptr<Weights> weights) const {
    const Stack& stack = planned.stack;
    const auto filters = allocate<T>(g.k * stack.phases() * g.group_c() * stack.down.taps * stack.across.taps);
    // A kernel does not read filters that it has prepared for another plan.
    if (weights->spans().empty()) fill_filters(filters.get(), stack);
    std::vector<T> biases(g.biases ? g.k * stack.phases() : 0);
    for (Index run = 0; g.biases && run < g.groups * stack.phases(); ++run)
      copy(biases.data() + run * g.group_k(), g.biases + run / stack.phases() * g.group_k(), g.group_k());

    const Constants constants{{filters.get()}, {g.biases ? biases.data() : nullptr}, Activation::none, std::move(weights)};
    const Device device{"", "cpu", kIsa.name, shared_ ? g.threads : 1, g.capabilities};
    Index most = 0;
    each_brick_size(planned.bricks.images, planned.bricks.rows, planned.bricks.columns, [&](int size, Index images, Index rows, Index columns) {
      planned.runners[size] = plan(kernel, stack.convolution(g, {images, rows, columns}), device, constants);
      most = std::max(most, planned.runners[size]->workspace());
    });
    return most;
  }

  // The convolution's filters, row-major. A phase's taps are in reverse order.
  void fill_filters(T* to, const Stack& stack) const {
    const auto &down = stack.down, &across = stack.across;
    std::vector<Index> sources;  // For each phase and tap, its place in a filter, or -1 for a zero.
    for (Index i = down.phases.begin; i < down.phases.end; ++i)
      for (Index j = across.phases.begin; j < across.phases.end; ++j)
        for (Index r = i + (down.taps - 1) * down.axis.tap_step; r >= 0; r -= down.axis.tap_step)
          for (Index s = j + (across.taps - 1) * across.axis.tap_step; s >= 0; s -= across.axis.tap_step)
            sources.push_back(r < g.r && s < g.s ? r * g.s + s : -1);

    const Index channels = g.group_c(), width = g.group_k(), phases = stack.phases(), area = down.taps * across.taps, pitch = width * g.taps();
    balanced(threads_for(16.0 * g.k * channels * sources.size(), g.threads), g.k, 1, [&](int, Range some) {
      for (const Range block : Blocks({0, channels}, 8))
        for (Index k = some.begin; k < some.end; ++k) {
          const Index group = k / width;
          const T* from = g.filters + (group * channels + block.begin) * pitch + k % width * g.taps();
          for (Index phase = 0; phase < phases; ++phase)
            for (Index tap = 0; tap < area; ++tap) {
              T* target = to + (((group * phases + phase) * width + k % width) * channels + block.begin) * area + tap;
              const Index source = sources[phase * area + tap];
              for (Index c = 0; c < block.size(); ++c) target[c * area] = source < 0 ? 0 : from[c * pitch + source];
            }
        }
    });
  }

  // The bricks then overwrite all but the holes.
  void fill_with_bias(const Call& call) const {
    balanced(g.threads, call.images * g.pixels(), 1, [&](int, Range some) {
      for (Index pixel = some.begin; pixel < some.end; ++pixel) {
        T* to = call.y + pixel * g.k;
        if (!g.biases) zero(to, g.k);
        finish(call, pixel * g.k, g.biases ? g.biases : to, g.k);
      }
    });
  }

  void run_brick(const Call& call, const Planned& planned, Index index, std::byte* scratch) const {
    const auto& [stack, bricks, runners] = planned;
    const AxisPhases &down = stack.down, &across = stack.across;
    const Index band = index / bricks.columns.parts();
    const Range images = bricks.images[band / bricks.rows.parts()], rows = bricks.rows[band % bricks.rows.parts()];
    const Range columns = bricks.columns[index % bricks.columns.parts()];
    if (images.begin >= call.images) return;  // The last call for a batch may have fewer images.

    // A brick of one line, as in 1-D, is shared out too: threads get runs of its pixels.
    const auto each_run = [&](Index height, Index width, const auto& body) {
      balanced(shared_ ? g.threads : 1, images.size() * height * width, g.k < 64 ? 8 : 1, [&](int, Range some) {
        Pixel at(some.begin, height, width);
        for (Index done = some.begin, count; done < some.end; done += count, at.advance(count, height, width))
          body(done, images.begin + at.image, at.row, at.column, count = std::min(some.end - done, width - at.column));
      });
    };
    const Index top = down.positions.begin + rows.begin, left = across.positions.begin + columns.begin;
    T *const inputs = inputs_.in(scratch), *const results = results_.in(scratch);

    each_run(rows.size() + down.reach(), columns.size() + across.reach(), [&](Index pixel, Index image, Index row, Index column, Index count) {
      gather(call, image, top - down.reach() + row, left - across.reach() + column, count, inputs + pixel * g.c);
    });
    const Tensor operands[2] = {{inputs}}, result{results};
    const int size = brick_size(bricks.images, images, bricks.rows, rows, bricks.columns, columns);
    runners[size]->run(operands, &result, scratch_.in(scratch));
    each_run(rows.size(), columns.size(), [&](Index pixel, Index image, Index row, Index column, Index count) {
      if (image >= call.images) return;
      scatter(call, down, across, image, top + row, {left + column, left + column + count}, results + pixel * g.k * planned.stack.phases());
    });
  }

  // `count` pixels of row `h` from column `left` on, with zeros for those outside the input.
  void gather(const Call& call, Index image, Index h, Index left, Index count, T* to) const {
    const Index begin = image < call.images && inside(h, g.h) ? std::clamp<Index>(-left, 0, count) : count;
    const Index end = std::clamp<Index>(g.w - left, begin, count);
    zero(to, begin * g.c);
    if (begin < end) copy(to + begin * g.c, call.x + ((image * g.h + h) * g.w + left + begin) * g.c, (end - begin) * g.c);
    zero(to + end * g.c, (count - end) * g.c);
  }

  // The results at some positions along a row, an output row at a time.
  void scatter(const Call& call, const AxisPhases& down, const AxisPhases& across, Index image, Index row, Range columns, const T* from) const {
    const Index k = g.k, width = g.group_k(), phases = across.phases.size(), group_step = down.phases.size() * phases * width;
    // Then a position's phases follow each other in the result as they do here.
    const bool adjacent = g.groups == 1 && g.dilation_w == 1;
    for (Index phase = down.phases.begin; phase < down.phases.end; ++phase, from += phases * width) {
      const Index h = down.axis.output(row, phase), line = (image * g.out_h + h) * g.out_w;
      if (!inside(h, g.out_h)) continue;
      const T* source = from;
      for (Index column = columns.begin; column < columns.end; ++column, source += g.groups * group_step) {
        const Index first = across.axis.output(column, across.phases.begin);
        if (adjacent) {
          const Index begin = std::max<Index>(first, 0), end = std::min(first + phases, g.out_w);
          finish(call, (line + begin) * k, source + (begin - first) * k, (end - begin) * k);
          continue;
        }
        for (Index i = 0, w = first; i < phases; ++i, w += g.dilation_w)
          for (Index group = 0; inside(w, g.out_w) && group < g.groups; ++group)
            finish(call, (line + w) * k + group * width, source + group * group_step + i * width, width);
      }
    }
  }

  // Writes `count` sums to the result from element `at` on, through the residual and the activation.
  KP_INLINE void finish(const Call& call, Index at, const T* sums, Index count) const {
    const Clamp<T> clamp(g.activation);
    T* const to = call.y + at;
    const T* const residual = call.residual ? call.residual + at : nullptr;
    each_vector<T>(count, [&](Index i, auto part) KP_LAMBDA {
      const Vec<T> sum = part.load(sums + i);
      part.store(to + i, clamp(residual ? sum + part.load(residual + i) : sum));
    });
    if (is_curved(g.activation)) activate(g.activation, to, 1, count, 0);
  }

  ConvSetup<T> g;
  bool shared_, has_holes_ = false;
  std::vector<Planned> stacks_;
  Layout layout_;
  Slot<T> inputs_, results_;
  Slot<std::byte> scratch_;
};

}  // namespace kp::KP_ISA
