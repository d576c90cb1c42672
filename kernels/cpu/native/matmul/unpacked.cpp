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

class UnpackedKernel final : public BatchedKernel {
 public:
  UnpackedKernel() : BatchedKernel("unpacked") {}

 private:
  Reason refuses(const Matmul& p, const Machine&) const override {
    return std::max(p.n, p.k) > 512 ? "it needs k and n of at most 512" : Reason();
  }
  double room(const Matmul& p, const Machine& machine) const override { return p.trans_b * p.k * machine.padded(p.n); }
  double cycles(const Matmul& p, const Machine& machine) const override {
    const double crowding = std::min(1.0, p.n * p.k / 0x1p17), spills = 1 + 0.3 * crowding * crowding;
    const double products = machine.product_cycles(std::max<Index>(p.m, 4), p.n, p.k);
    return p.batch * (spills * products + p.trans_b * 2 * machine.transpose_cycles(p.k, p.n) + 30);
  }
  std::unique_ptr<Runner> make(const MatmulSpec& spec) const override { return staged_in_any_type<Unpacked>(spec); }
};

}  // namespace

void add_unpacked(Catalog& catalog) { catalog.add<UnpackedKernel>(); }

}  // namespace kp::KP_ISA
