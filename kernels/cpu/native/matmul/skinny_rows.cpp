// A few rows times a large row-major B, which is read once and in order: a few of its rows at a
// time are swept from end to end, and added to a stretch of C that stays in cache.
#include "core/in_place.h"
#include "core/matmul.h"

namespace kp::KP_ISA {
namespace {

template <class T>
class SkinnyRows final : public Matmul<T> {
  static constexpr Index kStretch = 64 * kNR<T>;

 public:
  explicit SkinnyRows(const MatmulSetup<T>& setup)
      : g(setup), whole_(g.m, kNR<T>), last_(g.m, (g.n - 1) % kNR<T> + 1) {}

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
    // Fewer rows at once stream better, but C is then loaded and stored more often.
    const Index rows_at_once = g.m <= 4 ? 8 : 16;
    // One panel's rows are too short to stream, so nothing is gained by leaving the registers.
    for (const Range depth : Blocks({0, g.k}, columns.size() <= kNR<T> ? 512 : rows_at_once))
      for (Index j = columns.begin; j < columns.end; j += kNR<T>) {
        const Index width = std::min<Index>(kNR<T>, columns.end - j), step = b.step * sizeof(T);
        const char* next = reinterpret_cast<const char*>(b.at(depth.begin, j).data) + 5 * kNR<T> * sizeof(T);
        Streams streams{{next, next + 2 * kCacheLine, next + kCacheLine}, {step, step, step}};
        (width == kNR<T> ? whole_ : last_)
            .run({a[0].at(0, depth.begin).data, a.row_step(), a.column_step(), b.at(depth.begin, j).data,
                  b.step, c + j, g.n, depth.size(), width, depth.begin > 0},
                 streams);
      }
  }

  MatmulSetup<T> g;
  InPlacePanel<T> whole_, last_;
};

}  // namespace

std::unique_ptr<MatmulOp> make_skinny_rows(const MatmulSpec& spec) {
  return staged_matmul<SkinnyRows>(spec);
}

}  // namespace kp::KP_ISA
