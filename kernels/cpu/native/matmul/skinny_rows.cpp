// A few rows times a large row-major B, which is read once and in order: a few of its rows at a
// time are swept from end to end, and added to a stretch of C that stays in cache.
#include "core/in_place.h"
#include "core/matmul.h"

namespace kp::KP_ISA {
namespace {

constexpr int kSwept = kRegisters / 4, kAcross = 3;
constexpr Index kStretchPanels = 66;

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
class SkinnyRows final : public MatmulAlgorithm<T> {
  static constexpr Index kStretch = kStretchPanels * kNR<T>, kCachedBytes = 8 << 20;

 public:
  explicit SkinnyRows(const MatmulSetup<T>& setup)
      : g(setup), whole_(g.m, kNR<T>), pitch_(g.k > kSkinnySlice<T> ? odd_pitch<T>(std::min(g.n, kStretch)) : 0) {}

  Index workspace() const override { return g.threads * g.m * pitch_ * sizeof(T); }

  void run(Index batch, Matrices<T> a, Matrices<T> b, T* c, std::byte* scratch) const override {
    const Index panels = ceil_div(g.n, kNR<T>);
    parallel(g.threads, [&](int thread) {
      const Range mine = share({0, batch * panels}, g.threads, thread);
      for (Index task = mine.begin; task < mine.end;) {
        const Index i = task / panels, count = std::min(mine.end, (i + 1) * panels) - task;
        const Index first = task % panels * kNR<T>;
        for (const Range columns : Blocks({first, std::min(g.n, first + count * kNR<T>)}, kStretch, kNR<T>))
          multiply(a.from(i), b[i].at(0, columns.begin), c + i * g.m * g.n + columns.begin, columns.size(),
                   reinterpret_cast<T*>(scratch) + thread * g.m * pitch_);
        task += count;
      }
    });
    g.finish_in_parallel(c, batch * g.m);
  }

 private:
  // One stretch of C. Each slice of the depth after the first is summed in `partial`, and then added.
  void multiply(const Matrices<T>& a, const Operand<T>& b, T* c, Index width, T* partial) const {
    for (Index p = 0; p < g.k; p += kSkinnySlice<T>) {
      sweep({a[0].at(0, p).data, a.row_step(), a.column_step(), b.at(p, 0).data, b.step, p ? partial : c,
             p ? pitch_ : g.n, std::min(g.k - p, kSkinnySlice<T>), width, false});
      for (Index i = 0; p && i < g.m; ++i)
        each_vector<T>(width, [&](Index j, auto lanes) KP_LAMBDA {
          lanes.store(c + i * g.n + j, lanes.load(c + i * g.n + j) + lanes.load(partial + i * pitch_ + j));
        });
    }
  }

  void sweep(const InPlace<T>& all) const {
    // With more rows, loading and storing C would cost more than B's order gains.
    const Index width = g.m <= 8 && all.width > kNR<T> ? all.width - all.width % (kAcross * kLanes<T>) : 0;
    const Index swept = all.depth - all.depth % kSwept;
    const Index ahead = g.n * g.k * Index(sizeof(T)) > kCachedBytes ? kSwept * all.b_row : 0;
    for (Index p = 0; p < swept && width; p += kSwept) add_rows(part(all, {0, width}, {p, p + kSwept}), g.m, ahead);
    if (width && swept < all.depth) by_panels(all, {0, width}, {swept, all.depth});
    if (width < all.width) by_panels(all, {width, all.width}, {0, all.depth});
  }

  void by_panels(const InPlace<T>& all, Range columns, Range rows) const {
    const InPlacePanel<T> last(g.m, (columns.size() - 1) % kNR<T> + 1);
    // One panel's rows are too short to stream, so nothing is gained by leaving the registers.
    for (const Range depth : Blocks(rows, columns.size() <= kNR<T> ? kKC<T> : 16))
      for (Index j = columns.begin; j < columns.end; j += kNR<T>) {
        const InPlace<T> panel = part(all, {j, std::min(j + kNR<T>, columns.end)}, depth);
        const Index step = all.b_row * sizeof(T);
        const char* next = reinterpret_cast<const char*>(panel.b) + 5 * kNR<T> * sizeof(T);
        Streams streams{{next, next + 2 * kCacheLine, next + kCacheLine}, {step, step, step}};
        (panel.width == kNR<T> ? whole_ : last).run(panel, streams);
      }
  }

  static InPlace<T> part(InPlace<T> all, Range columns, Range depth) {
    all.a += depth.begin * all.a_column, all.b += depth.begin * all.b_row + columns.begin, all.c += columns.begin;
    all.depth = depth.size(), all.width = columns.size(), all.accumulate = depth.begin > 0;
    return all;
  }

  MatmulSetup<T> g;
  InPlacePanel<T> whole_;
  Index pitch_;
};

class SkinnyRowsKernel final : public MatmulKernel {
 public:
  SkinnyRowsKernel() : MatmulKernel("skinny", "rows") { packing = "plain"; }

 private:
  Reason refuses(const Matmul& p, const Machine&) const override {
    if (p.m <= kSkinnyMost && !p.trans_b) return {};
    return {"it needs m of at most %g, and a row-major b", kSkinnyMost};
  }
  double error_bound(const Matmul& p) const override { return packed_product_error(p); }
  Index tasks(const Matmul& p, const Machine& machine) const override { return p.batch * ceil_div(p.n, machine.nr); }
  double scratch(const Matmul& p, const Machine& machine) const override {
    if (p.k <= (p.dtype == Dtype::float64 ? kSkinnySlice<double> : kSkinnySlice<float>)) return 0;
    return machine.threads * p.m * machine.block_bytes(std::min(p.n, kStretchPanels * machine.nr));
  }
  double cycles(const Matmul& p, const Machine& machine) const override {
    return p.batch * (machine.product_cycles(std::max<Index>(p.m, 2), p.n, p.k, ceil_div(p.k, 16)) + 150);
  }
  std::unique_ptr<Runner> make(const MatmulSpec& spec) const override { return staged_in_any_type<SkinnyRows>(spec); }
};

}  // namespace

void add_skinny_rows(Catalog& catalog) { catalog.add<SkinnyRowsKernel>(); }

}  // namespace kp::KP_ISA
