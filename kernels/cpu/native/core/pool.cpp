#include "core/pool.h"

#include "core/activation.h"
#include "core/partition.h"

namespace kp::KP_ISA {
namespace {

Range window(Index output, Index stride, Index padding, Index taps, Index size) {
  const Index first = output * stride - padding;
  return {std::max<Index>(first, 0), std::min(first + taps, size)};
}

template <class T>
void pool(const PoolSpec g, const T* x, T* y) {
  const int threads = threads_for(8.0 * g.n * g.c * g.h * g.w, g.threads);
  parallel(threads, [=](int thread) {
    const Range mine = share({0, g.n * g.out_h}, threads, thread);
    T* to = y + mine.begin * g.out_w * g.c;
    for (Index row = mine.begin; row < mine.end; ++row) {
      const T* image = x + row / g.out_h * g.h * g.w * g.c;
      const Range down = window(row % g.out_h, g.stride_h, g.pad_top, g.r, g.h);
      for (Index column = 0; column < g.out_w; ++column, to += g.c) {
        const Range across = window(column, g.stride_w, g.pad_left, g.s, g.w);
        each_vector<T>(g.c, [&](Index c, auto part) KP_LAMBDA {
          Vec<T> most = splat(-std::numeric_limits<T>::infinity());
          for (Index h = down.begin; h < down.end; ++h)
            for (Index w = across.begin; w < across.end; ++w)
              most = pool_max(part.load(image + (h * g.w + w) * g.c + c), most);
          part.store(to + c, most);
        });
      }
    }
  });
}

}  // namespace

void max_pool(const PoolSpec& spec, const float* x, float* y) { pool(spec, x, y); }
void max_pool(const PoolSpec& spec, const double* x, double* y) { pool(spec, x, y); }

}  // namespace kp::KP_ISA
