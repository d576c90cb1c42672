// A matrix to a thread, multiplied where it lies, while the next one is fetched.
#include "core/batch.h"
#include "core/in_place.h"

namespace kp::KP_ISA {
namespace {

template <class T>
class Unpacked final : public Batched<T> {
  using Batched<T>::g;

 public:
  explicit Unpacked(const MatmulSetup<T>& s) : Batched<T>(s, s.trans_b * s.k * round_up(s.n, kLanes<T>)) {
    for (const Range columns : Blocks({0, g.n}, kNR<T>, kLanes<T>)) {
      panels_.push_back({columns, InPlacePanel<T>(g.m, columns.size())});
      steps_ += panels_.back().second.tiles() * g.k;
    }
  }

 private:
  void multiply(Index count, Matrices<T> a, Matrices<T> b, T* c, T* room) const override {
    const Index size = g.m * g.n, pitch = round_up(g.n, kLanes<T>);
    const auto pace = [&](Index elements) { return ceil_div(elements * Index(sizeof(T)), steps_); };
    // Small matrices are done before the next could arrive, so they look further ahead.
    const Index ahead = ceil_div(512, std::max({g.m * g.k, g.k * g.n, size}));
    Streams streams{{}, {pace(g.m * g.k), pace(g.k * g.n), pace(size)}};
    for (Index i = 0; i < count; ++i) {
      const Index next = i + ahead;
      streams.at[0] = reinterpret_cast<const char*>(a[next].data);
      streams.at[1] = reinterpret_cast<const char*>(b[next].data);
      streams.at[2] = reinterpret_cast<const char*>(c + next * size);
      if (b.transposed && (b.batch_step || !i)) pack(room, pitch, b[i], g.k, g.n, true);
      const T* right = b.transposed ? room : b[i].data;
      for (const auto& [columns, panel] : panels_)
        panel.run({a[i].data, a.row_step(), a.column_step(), right + columns.begin,
                   b.transposed ? pitch : b.step, c + i * size + columns.begin, g.n, g.k,
                   columns.size(), false},
                  streams);
    }
  }

  std::vector<std::pair<Range, InPlacePanel<T>>> panels_;
  Index steps_ = 0;
};

}  // namespace

std::unique_ptr<MatmulOp> make_unpacked(const MatmulSpec& spec) {
  return staged_matmul<Unpacked>(spec);
}

}  // namespace kp::KP_ISA
