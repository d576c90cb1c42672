// The packed GEMM on pairs of 16-bit numbers. B is always packed whole, because equalising needs
// all of it: once if it is constant, and otherwise on every call.
//
// With a few rows and a constant B, this reads half the memory that a float32 product does.
#include "core/prepacked.h"

namespace kp::KP_ISA {
namespace {

class PackedPairs final : public MatmulAlgorithm<float> {
 public:
  static constexpr bool kPacksConstant = true;

  explicit PackedPairs(const MatmulSetup<float>& setup) : g(setup), prepacked_(for_each_run(setup)) {
    layout_.add<std::byte>(prepacked_.workspace());
    packed_ = layout_.add<float>(g.constant.data ? 0 : prepacked_.size());
    room_ = layout_.add<float>(g.constant.data ? 0 : prepacked_.fill_room());
    if (g.constant.data) constant_ = prepacked_.constant();
  }

  Index workspace() const override { return layout_.bytes(); }

  void run(Index batch, Matrices<float> a, Matrices<float> b, float* c, std::byte* scratch) const override {
    if (constant_) return run_adding(batch, a, nullptr, c, scratch);
    for (Index i = 0; i < batch; ++i) {
      if (i == 0 || b.batch_step) prepacked_.fill(packed_.in(scratch), b.from(i), 1, room_.in(scratch));
      prepacked_.run(1, a.from(i), packed_.in(scratch), 0, c + i * g.m * g.n, scratch);
    }
  }

  bool adds() const override { return constant_; }

  void run_adding(Index batch, Matrices<float> a, const float* residual, float* c, std::byte* scratch) const override {
    prepacked_.run(batch, a, constant_, g.constant.batch_step ? prepacked_.size() : 0, c, scratch, residual);
  }

 private:
  // A varying B is multiplied one matrix at a time.
  static MatmulSetup<float> for_each_run(MatmulSetup<float> setup) {
    if (!setup.constant.data) setup.batch = 1;
    return setup;
  }

  MatmulSetup<float> g;
  Prepacked<float> prepacked_;
  Layout layout_;  // The threads' own scratch comes first.
  Slot<float> packed_, room_;
  const float* constant_ = nullptr;
};

class PackedPairsKernel final : public MatmulKernel {
 public:
  explicit PackedPairsKernel(Precision precision) : MatmulKernel("gemm", "packed") { set_precision(precision); }

 private:
  static PairedShape shape(const Matmul& p) { return {1, p.k, p.n}; }

  Reason refuses(const Matmul&, const Machine& machine) const override { return refuses_pairs(precision, machine); }
  double error_bound(const Matmul& p) const override { return paired_error(precision, p.dtype, p.k); }
  double scratch(const Matmul& p, const Machine& machine) const override {
    const double packed = paired_bytes(machine, shape(p)), columns = machine.padded(p.n);
    const double row = packed + machine.block_bytes(0) + p.trans_a * machine.block_bytes(p.k);
    const double of_b = packed * columns + machine.block_bytes(p.k) + machine.block_bytes(p.k * columns);
    return machine.threads * std::min(p.m, kMC) * row + (p.constant_b ? 0 : of_b);
  }
  double bytes_read(const Matmul& p) const override {
    return p.bytes - (p.constant_b ? double(p.batch) * p.k * p.n * (traits(p.dtype).bytes - 2) : 0);
  }
  double cycles(const Matmul& p, const Machine& machine) const override {
    const double products = paired_cycles(precision, machine, std::max<Index>(p.m, 2), shape(p));
    // Threads that share rows each pack them.
    const double across = p.n > p.batch * p.m ? std::min(machine.threads, ceil_div(p.n, machine.nr)) : 1;
    const double of_a = across * p.m * (pairing_cycles(precision, machine, shape(p)) + p.trans_a * 5 * machine.vectors(p.k));
    return p.batch * (products + of_a + (p.constant_b ? 0 : packing_cycles(p, machine)) + 200 * machine.threads + 250);
  }
  double prepare_ms(const Matmul& p, const Machine& machine) const override {
    return p.constant_b ? machine.to_ms(packing_cycles(p, machine)) : 0;
  }
  static double packing_cycles(const Matmul& p, const Machine& machine) {
    const double bytes = 4.0 * p.k * p.n;
    return (p.trans_b ? 15.0 : 12.0) * p.k * machine.vectors(p.n) + machine.stream_cycles(3 * bytes, bytes) + 6000 * machine.threads;
  }
  std::unique_ptr<Runner> make(const MatmulSpec& spec) const override { return staged<PackedPairs>(spec); }
};

}  // namespace

void add_packed_pairs(Catalog& catalog) {
  for (const Precision precision : {Precision::int16, Precision::bfloat16}) catalog.add<PackedPairsKernel>(precision);
}

}  // namespace kp::KP_ISA
