#include "core/conv.h"

#include "core/halves.h"
#include "core/pack.h"
#include "core/pool.h"

namespace kp::KP_ISA {
namespace {

// A batch of matrices of `rows` x `columns` in another type, each transposed if asked.
template <class To, class From>
void restage(To* to, const From* from, Index images, Index rows, Index columns, bool transposed,
             int threads) {
  const Index total = images * rows * columns;
  threads = threads_for(8.0 * total, threads);
  if (!transposed || rows == 1 || columns == 1)
    return parallel(threads, [&](int thread) {
      const Range mine = share({0, total}, threads, thread, kCacheLine);
      convert(to + mine.begin, from + mine.begin, mine.size());
    });
  constexpr Index kEdge = 64;
  const Index down = ceil_div(rows, kEdge), across = ceil_div(columns, kEdge);
  parallel(threads, [&](int thread) {
    const Range mine = share({0, images * down * across}, threads, thread);
    for (Index block = mine.begin; block < mine.end; ++block) {
      const Index image = block / (down * across) * rows * columns;
      const Index i = block % down * kEdge, j = block / down % across * kEdge;
      const Index height = std::min(kEdge, rows - i), width = std::min(kEdge, columns - j);
      const From* source = from + image + i * columns + j;
      To* target = to + image + j * rows + i;
      if constexpr (std::is_same_v<To, From>) {
        pack(target, rows, Operand<To>{source, columns, true}, width, height, false);
      } else if constexpr (std::is_same_v<To, float>) {
        float wide[kEdge * kEdge];
        for (Index r = 0; r < height; ++r) convert(wide + r * kEdge, source + r * columns, width);
        pack(target, rows, Operand<float>{wide, kEdge, true}, width, height, false);
      } else {
        float wide[kEdge * kEdge];
        pack(wide, kEdge, Operand<float>{source, columns, true}, width, height, false);
        for (Index r = 0; r < width; ++r) convert(target + r * rows, wide + r * kEdge, height);
      }
    }
  });
}

template <class Stored>
class Staged final : public Runner {
  using T = Arithmetic<Stored>;

 public:
  Staged(const ConvSpec& spec, const ConvFactory<T>& factory)
      : spec_(spec),
        biases_(widened<Stored>(spec.bias.data, spec.k)),
        inner_channels_last_(factory.channels_last),
        pool_(spec.max_pool && !factory.pools),
        x_pixels_(spec.h * spec.w),
        y_pixels_(spec.max_pool ? spec.out_h / 2 * (spec.out_w / 2) : spec.out_h * spec.out_w) {
    const bool widen = !std::is_same_v<Stored, T>;
    transpose_ = spec.channels_last != factory.channels_last;
    stage_x_ = widen || (transpose_ && spec.c > 1 && x_pixels_ > 1);
    stage_y_ = widen || (transpose_ && spec.k > 1 && y_pixels_ > 1);
    const Index x_size = stage_x_ ? spec.c * x_pixels_ : 0;
    const Index y_size = stage_y_ ? spec.k * y_pixels_ : 0;
    const Index unpooled_size = pool_ ? spec.k * spec.out_h * spec.out_w : 0;
    const Index image_bytes = (x_size + 2 * y_size + unpooled_size) * sizeof(T);
    images_ = image_bytes ? std::clamp<Index>(kStagedImageBytes / image_bytes, 1, spec.n) : spec.n;
    x_ = layout_.add<T>(images_ * x_size);
    y_ = layout_.add<T>(images_ * y_size);
    residual_ = layout_.add<T>(images_ * y_size);
    unpooled_ = layout_.add<T>(images_ * unpooled_size);

    const Index weights = spec.k * (spec.c / spec.groups) * spec.r * spec.s;
    const auto wide = widened<Stored>(widen ? spec.weight.data : nullptr, weights);
    ConvSetup<T> setup{spec, widen ? wide.get() : static_cast<const T*>(spec.weight.data), biases_.get()};
    setup.n = images_;
    setup.max_pool = spec.max_pool && factory.pools;
    const double moved = 16.0 * (spec.c * x_pixels_ + spec.k * y_pixels_);
    setup.threads = threads_for(images_ * (2.0 * setup.pixels() * weights + moved), spec.threads);
    inner_.reset(factory.make(setup));
    inner_scratch_ = layout_.add<std::byte>(inner_->workspace());
  }

  Index workspace() const override { return layout_.bytes(); }

  void run(const Tensor* inputs, const Tensor* outputs, std::byte* scratch) const override {
    const void *x = inputs[0].data, *residual = inputs[1].data;
    for (const Range part : Blocks({0, spec_.n}, images_)) {
      const Index x_at = part.begin * spec_.c * x_pixels_, y_at = part.begin * spec_.k * y_pixels_;
      run_images(part.size(), static_cast<const Stored*>(x) + x_at,
                 residual ? static_cast<const Stored*>(residual) + y_at : nullptr,
                 static_cast<Stored*>(outputs[0].data) + y_at, scratch);
    }
  }

 private:
  template <class To, class From>
  To* move(To* to, const From* from, Index images, Index channels, Index pixels,
           bool from_channels_last) const {
    restage(to, from, images, from_channels_last ? pixels : channels,
            from_channels_last ? channels : pixels, transpose_, spec_.threads);
    return to;
  }

  void run_images(Index images, const Stored* x, const Stored* residual, Stored* y,
                  std::byte* scratch) const {
    const bool outer = spec_.channels_last;
    const T* input = stage_x_ ? move(x_.in(scratch), x, images, spec_.c, x_pixels_, outer)
                              : reinterpret_cast<const T*>(x);
    const T* added = stage_y_ && residual
                         ? move(residual_.in(scratch), residual, images, spec_.k, y_pixels_, outer)
                         : reinterpret_cast<const T*>(residual);
    T* result = stage_y_ ? y_.in(scratch) : reinterpret_cast<T*>(y);
    T* unpooled = pool_ ? unpooled_.in(scratch) : result;
    inner_->run(images, input, added, unpooled, inner_scratch_.in(scratch));
    if (pool_) {
      const Index depth = inner_channels_last_ ? spec_.k : 1;
      max_pool({images * spec_.k / depth, depth, spec_.out_h, spec_.out_w, spec_.out_h / 2,
                spec_.out_w / 2, 2, 2, 2, 2, 0, 0, spec_.threads},
               unpooled, result);
    }
    if (stage_y_) move(y, result, images, spec_.k, y_pixels_, inner_channels_last_);
  }

  ConvSpec spec_;
  Buffer<T> biases_;
  bool inner_channels_last_, pool_, transpose_, stage_x_, stage_y_;
  Index x_pixels_, y_pixels_, images_;
  Layout layout_;
  Slot<T> x_, y_, residual_, unpooled_;
  Slot<std::byte> inner_scratch_;
  std::unique_ptr<ConvAlgorithm<T>> inner_;
};

}  // namespace

std::unique_ptr<Runner> stage(const ConvSpec& spec, const ConvFactory<float>& factory) {
  return runner_in_float32<Staged>(spec, factory);
}

std::unique_ptr<Runner> stage(const ConvSpec& spec, const ConvFactory<double>& factory) {
  return std::make_unique<Staged<double>>(spec, factory);
}

}  // namespace kp::KP_ISA
