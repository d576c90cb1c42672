#include "core/matmul.h"

#include "core/halves.h"

namespace kp::KP_ISA {
namespace {

// Matrices as they are stored: `step` elements between rows, `batch_step` between matrices.
struct Stack {
  const void* data;
  Index step, batch_step;
};

// The shape in which an operand is stored.
struct Extent {
  Index rows, columns;
  bool transposed;

  Extent(Index down, Index across, bool transposed)
      : rows(transposed ? across : down), columns(transposed ? down : across), transposed(transposed) {}
  Index size() const { return rows * columns; }

  Stack of(const Tensor& tensor) const {
    return {tensor.data, rows > 1 ? tensor.strides[transposed ? 2 : 1] : columns, tensor.strides[0]};
  }
};

template <class Stored>
class Staged final : public Runner {
  using T = Arithmetic<Stored>;
  static constexpr bool kWiden = !std::is_same_v<Stored, T>;

 public:
  Staged(const MatmulSpec& spec, const MatmulFactory<T>& factory)
      : g(spec),
        a_shape_(g.m, g.k, g.trans_a),
        b_shape_(g.k, g.n, g.trans_b),
        biases_(widened<Stored>(g.bias.data, g.n)),
        has_constant_(g.weight.data),
        batch_(g.batch) {
    const Stack weight = b_shape_.of(g.weight);
    // Different constants must keep their places in the batch, so then it is staged whole.
    if (kWiden && !(has_constant_ && weight.batch_step)) {
      const Index bytes = (a_shape_.size() + b_shape_.size() + g.m * g.n) * sizeof(T);
      batch_ = std::clamp<Index>(kStagedProductBytes / bytes, 1, g.batch);
    }
    a_ = layout_.add<T>(kWiden * batch_ * a_shape_.size());
    b_ = layout_.add<T>((kWiden && !has_constant_) * batch_ * b_shape_.size());
    c_ = layout_.add<T>(kWiden * batch_ * g.m * g.n);

    const Index constant_size = (weight.batch_step ? g.batch : 1) * b_shape_.size();
    Buffer<T> wide;
    if (has_constant_ && !factory.packs_constant) {
      const auto fill = [&](T* to) { copied(to, weight, {0, g.batch}, b_shape_); };
      constant_ = dense(g.weights->template get<T>(constant_size, fill), weight, b_shape_);
    } else if (has_constant_ && kWiden) {
      wide = allocate<T>(constant_size);
      constant_ = copied(wide.get(), weight, {0, g.batch}, b_shape_);
    } else if (has_constant_) {
      constant_ = viewed(weight, b_shape_);
    }
    MatmulSetup<T> setup{spec, constant_, biases_.get()};
    setup.batch = batch_;
    const double flops = 2.0 * g.m * g.n * g.k, elements = a_shape_.size() + b_shape_.size() + g.m * g.n;
    setup.threads = threads_for(batch_ * std::max(flops, 8 * elements), g.threads);
    inner_.reset(factory.make(setup));
    inner_scratch_ = layout_.add<std::byte>(inner_->workspace());
    if (factory.packs_constant) constant_ = {};
  }

  Index workspace() const override { return layout_.bytes(); }

  void run(const Tensor* inputs, const Tensor* outputs, std::byte* scratch) const override {
    const Stack a = a_shape_.of(inputs[0]), b = b_shape_.of(inputs[1]);
    void* const c = outputs[0].data;
    if constexpr (!kWiden) {
      inner_->run(g.batch, viewed(a, a_shape_), has_constant_ ? constant_ : viewed(b, b_shape_),
                  static_cast<T*>(c), scratch);
    } else {
      for (const Range part : Blocks({0, g.batch}, batch_)) {
        inner_->run(part.size(), copied(a_.in(scratch), a, part, a_shape_),
                    has_constant_ ? constant_ : copied(b_.in(scratch), b, part, b_shape_),
                    c_.in(scratch), inner_scratch_.in(scratch));
        convert_rows(static_cast<Stored*>(c) + part.begin * g.m * g.n, c_.in(scratch), g.n,
                     g.m * g.n, part.size(), Extent(g.m, g.n, false));
      }
    }
  }

  // A kernel would add the residual before the activation.
  bool adds() const override { return g.dtype == Dtype::float32 && g.activation == Activation::none && inner_->adds(); }

  void run_adding(const Tensor* inputs, const float* residual, const Tensor* outputs, std::byte* scratch) const override {
    if constexpr (std::is_same_v<Stored, float>)
      inner_->run_adding(g.batch, viewed(a_shape_.of(inputs[0]), a_shape_), residual, static_cast<T*>(outputs[0].data), scratch);
  }

 private:
  static Matrices<T> viewed(Stack from, Extent shape) {
    return {static_cast<const T*>(from.data), from.step, from.batch_step, shape.transposed};
  }

  // A dense copy of part of the batch. An operand that the batch shares stays shared.
  Matrices<T> copied(T* to, Stack from, Range part, Extent shape) const {
    convert_rows(to, static_cast<const Stored*>(from.data) + part.begin * from.batch_step,
                 from.step, from.batch_step, from.batch_step ? part.size() : 1, shape);
    return dense(to, from, shape);
  }

  static Matrices<T> dense(const T* copy, Stack original, Extent shape) {
    return {copy, shape.columns, original.batch_step ? shape.size() : 0, shape.transposed};
  }

  template <class To, class From>
  void convert_rows(To* to, const From* from, Index step, Index batch_step, Index count,
                    Extent shape) const {
    const int threads = threads_for(8.0 * count * shape.size(), g.threads);
    const bool gapless = step == shape.columns && (count == 1 || batch_step == shape.size());
    parallel(threads, [&](int thread) {
      const Range mine = share({0, count * shape.rows}, threads, thread);
      if (gapless) return convert(to + mine.begin * step, from + mine.begin * step, mine.size() * step);
      for (Index row = mine.begin; row < mine.end; ++row)
        convert(to + row * shape.columns,
                from + row / shape.rows * batch_step + row % shape.rows * step, shape.columns);
    });
  }

  MatmulSpec g;
  Extent a_shape_, b_shape_;
  Buffer<T> biases_;
  Matrices<T> constant_{};
  bool has_constant_;
  Index batch_;
  Layout layout_;
  Slot<T> a_, b_, c_;
  Slot<std::byte> inner_scratch_;
  std::unique_ptr<MatmulAlgorithm<T>> inner_;
};

}  // namespace

std::unique_ptr<Runner> stage(const MatmulSpec& spec, const MatmulFactory<float>& factory) {
  return runner_in_float32<Staged>(spec, factory);
}

std::unique_ptr<Runner> stage(const MatmulSpec& spec, const MatmulFactory<double>& factory) {
  return std::make_unique<Staged<double>>(spec, factory);
}

}  // namespace kp::KP_ISA
