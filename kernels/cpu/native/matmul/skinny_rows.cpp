// A few rows times a large row-major B, which is read once and in order: a few of its rows at a
// time are swept from end to end, and added to a stretch of C that stays in cache.
#include "core/in_place.h"
#include "core/matmul.h"

namespace kp::KP_ISA {
namespace {

constexpr int kSwept = kRegisters / 4, kAcross = 3;

// Adds kSwept rows of B, over a multiple of kAcross vectors, to every row of C. Each load keeps to
// one row of B: one that stepped down the rows would lead the processor's prefetcher astray.
template <class T>
void add_rows(const InPlace<T>& p, Index rows, Index ahead) {
  constexpr int L = kLanes<T>;
  for (Index j = 0; j < p.width; j += kAcross * L) {
    Vec<T> held[kSwept][kAcross];
    const T* b = p.b + j;
    KP_UNROLL for (int r = 0; r < kSwept; ++r, b = opaque(b + p.b_row)) {
      KP_UNROLL for (int v = 0; v < kAcross; ++v) {
        held[r][v] = in_register(load(b + v * L));
        if (ahead && v * kVectorBytes % kCacheLine == 0) prefetch_to_l2(b + v * L + ahead);
      }
    }
    for (Index i = 0; i < rows; ++i) {
      const T* a = p.a + i * p.a_row;
      T* c = p.c + i * p.c_row + j;
      Vec<T> sum[kAcross] = {};
      KP_UNROLL for (int r = 0; r < kSwept; ++r, a = opaque(a + p.a_column)) {
        const Vec<T> element = splat(*a);
        KP_UNROLL for (int v = 0; v < kAcross; ++v) sum[v] += element * held[r][v];
      }
      KP_UNROLL for (int v = 0; v < kAcross; ++v)
        store(c + v * L, p.accumulate ? sum[v] + load(c + v * L) : sum[v]);
    }
  }
}

template <class T>
class SkinnyRows final : public Matmul<T> {
  static constexpr Index kStretch = 66 * kNR<T>, kCachedBytes = 8 << 20;

 public:
  explicit SkinnyRows(const MatmulSetup<T>& setup) : g(setup), whole_(g.m, kNR<T>) {}

  Index workspace() const override { return 0; }

  void run(Index batch, Matrices<T> a, Matrices<T> b, T* c, std::byte*) const override {
    const Index panels = ceil_div(g.n, kNR<T>);
    parallel(g.threads, [&](int thread) {
      const Range mine = share({0, batch * panels}, g.threads, thread);
      for (Index task = mine.begin; task < mine.end;) {
        const Index i = task / panels, count = std::min(mine.end, (i + 1) * panels) - task;
        const Index first = task % panels * kNR<T>;
        for (const Range columns : Blocks({first, std::min(g.n, first + count * kNR<T>)}, kStretch, kNR<T>))
          sweep(a.from(i), b[i], c + i * g.m * g.n, columns);
        task += count;
      }
    });
    g.finish_in_parallel(c, batch * g.m);
  }

 private:
  void sweep(const Matrices<T>& a, const Operand<T>& b, T* c, Range columns) const {
    // With more rows, loading and storing C would cost more than B's order gains.
    const Index width =
        g.m <= 8 && columns.size() > kNR<T> ? columns.size() - columns.size() % (kAcross * kLanes<T>) : 0;
    const Index swept = g.k - g.k % kSwept;
    const Index ahead = g.n * g.k * Index(sizeof(T)) > kCachedBytes ? kSwept * b.step : 0;
    for (Index p = 0; p < swept && width; p += kSwept)
      add_rows(part(a, b, c, {columns.begin, columns.begin + width}, {p, p + kSwept}), g.m, ahead);
    if (width && swept < g.k) by_panels(a, b, c, {columns.begin, columns.begin + width}, {swept, g.k});
    if (width < columns.size()) by_panels(a, b, c, {columns.begin + width, columns.end}, {0, g.k});
  }

  void by_panels(const Matrices<T>& a, const Operand<T>& b, T* c, Range columns, Range rows) const {
    const InPlacePanel<T> last(g.m, (columns.size() - 1) % kNR<T> + 1);
    // One panel's rows are too short to stream, so nothing is gained by leaving the registers.
    for (const Range depth : Blocks(rows, columns.size() <= kNR<T> ? 512 : 16))
      for (Index j = columns.begin; j < columns.end; j += kNR<T>) {
        const InPlace<T> panel = part(a, b, c, {j, std::min(j + kNR<T>, columns.end)}, depth);
        const Index step = b.step * sizeof(T);
        const char* next = reinterpret_cast<const char*>(panel.b) + 5 * kNR<T> * sizeof(T);
        Streams streams{{next, next + 2 * kCacheLine, next + kCacheLine}, {step, step, step}};
        (panel.width == kNR<T> ? whole_ : last).run(panel, streams);
      }
  }

  InPlace<T> part(const Matrices<T>& a, const Operand<T>& b, T* c, Range columns, Range depth) const {
    return {a[0].at(0, depth.begin).data, a.row_step(), a.column_step(), b.at(depth.begin, columns.begin).data,
            b.step, c + columns.begin, g.n, depth.size(), columns.size(), depth.begin > 0};
  }

  MatmulSetup<T> g;
  InPlacePanel<T> whole_;
};

}  // namespace

std::unique_ptr<MatmulOp> make_skinny_rows(const MatmulSpec& spec) {
  return staged_matmul<SkinnyRows>(spec);
}

}  // namespace kp::KP_ISA
