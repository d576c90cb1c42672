// One level of Strassen's algorithm for a constant B, whose seven sums are made once. A call is then
// left with an eighth fewer multiplications, and with sums of A and C that stay in the cache.
//
// The halves are interleaved: the two rows of a pair, and the two panels of a pair of panels.
//
// Strassen's sums add unrelated elements, so a large one would drown a small one. Every term of the
// depth, row of A and column of B is therefore first scaled by a power of two to a like size, which
// rounds nothing. A row that holds a NaN or an infinity is left out of the sums, and comes out as NaN.
#include "core/balance.h"
#include "core/matmul.h"

namespace kp::KP_ISA {
namespace {

using V = Vec<float>;
constexpr Index L = kLanes<float>, kProducts = 7, kSlice = 384, kMostPairs = 12 * kMR, kRowsAhead = 6;

// The power of two at or below a norm, whose inverse is a float too. 0 and NaN stand for themselves.
float scale_of(double squares) {
  if (!std::isfinite(squares)) return std::numeric_limits<float>::quiet_NaN();
  const float norm = std::clamp(std::sqrt(squares), 0x1p-126, 0x1p126);
  return squares ? bit_cast<float>(bit_cast<std::uint32_t>(norm) & 0x7f800000) : 0;
}

float inverse_of(float scale) { return scale ? 1 / scale : 0; }

// The sum of the squares of values[j] * factors[j].
double squares_of(const float* values, const float* factors, Index count) {
  V sums[2] = {};
  each_vector<float>(count, [&](Index j, auto part) KP_LAMBDA {
    const V value = part.load(values + j) * part.load(factors + j);
    sums[0] = std::exchange(sums[1], sums[0] + value * value);
  });
  float total = 0;
  for (Index lane = 0; lane < L; ++lane) total += sums[0][lane] + sums[1][lane];
  if (total > 1e-28f && total < 1e36f) return total;
  double wide = 0;  // float32 may have overflowed, or lost the small terms.
  for (Index j = 0; j < count; ++j) wide += std::pow(double(values[j]) * factors[j], 2);
  return wide;
}

// The left panel of a pair is whole vectors. The right one has the rest, and is padded to match.
Index half_of(Index size) { return round_up(ceil_div(size, 2), L); }

Grid grid_for(const Matmul& p, Index panels, int threads) {
  return Grid::over(ceil_div(p.m, 2 * kMR), panels, threads, 2 * p.n > p.m);
}

class ConstantStrassen final : public MatmulAlgorithm<float> {
 public:
  static constexpr bool kPacksConstant = true;

  explicit ConstantStrassen(const MatmulSetup<float>& setup)
      : g(setup),
        half_k_(half_of(g.k)),
        panels_({0, g.n}, 2 * kNR<float>, 2 * L),
        slices_({0, half_k_}, kSlice, L),
        grid_(grid_for(g, panels_.count(), g.threads)),
        block_(std::min(kMostPairs, ceil_div(g.m, 2))),
        pitch_(odd_pitch<float>(slices_[0].size())),
        sums_(layout_.add<float>(kProducts * slices_.count() * block_ * pitch_)),
        products_(layout_.add<float>(kProducts * odd_pitch<float>(block_ * kNR<float>))),
        row_scales_(layout_.add<float>(2 * block_)),
        zeros_(g.k),
        b_(g.weights->get<float>(panels_at(round_up(g.n, 2 * L)), [&](float* to) { prepare(to, g.constant[0], g.threads); })) {}

  Index workspace() const override { return grid_.size() * layout_.bytes(); }

  void run(Index, Matrices<float> a, Matrices<float>, float* c, std::byte* scratch) const override { run_adding(1, a, nullptr, c, scratch); }

  bool adds() const override { return true; }

  void run_adding(Index, Matrices<float> a, const float* residual, float* c, std::byte* scratch) const override {
    balanced(grid_, {ceil_div(g.m, 2), 1, block_, 1}, panels_.count(), [&](int thread, Cell cell) {
      std::byte* mine = scratch + thread * layout_.bytes();
      const Range rows{2 * cell.rows.begin, std::min(g.m, 2 * cell.rows.end)}, columns = panels_[cell.panel];
      if (cell.fresh) sum_rows(a.data, a.step, rows, sums_.in(mine), row_scales_.in(mine));
      multiply_sums(sums_.in(mine), cell.rows.size(), columns, products_.in(mine));
      combine(products_.in(mine), row_scales_.in(mine), rows.size(), columns, g.output(c, 0, residual).at(rows.begin, columns.begin));
    });
  }

 private:
  // Prepared B is the terms' scales, the columns' scales, and then seven sums for each pair of panels.
  Index column_scales_at() const { return 2 * half_k_; }
  Index panels_at(Index column) const { return column_scales_at() + round_up(g.n, 2 * L) + column / 2 * kProducts * half_k_; }

  void prepare(float* to, const Operand<float>& b, int threads) const {
    const Index n = g.n, k = g.k;
    float *term_scales = to, *column_scales = to + column_scales_at();
    zero(to, panels_at(0));
    const std::vector<float> ones(n, 1);
    // Each thread copies a strip of B at a time, across and then down.
    const Index room = std::max(L * n, 2 * half_k_ * 2 * kNR<float>);
    const auto strips = allocate<float>(threads * room);
    balanced(threads, k, L, [&](int thread, Range terms) {
      float* strip = strips.get() + thread * room;
      for (const Range some : Blocks(terms, L, L)) {
        pack(strip, n, b.at(some.begin, 0), some.size(), n, false);
        for (Index j = 0; j < some.size(); ++j) term_scales[some.begin + j] = scale_of(squares_of(strip + j * n, ones.data(), n));
      }
    });
    balanced(threads, panels_.count(), 1, [&](int thread, Range panels) {
      float* strip = strips.get() + thread * room;
      for (Index panel = panels.begin; panel < panels.end; ++panel) {
        const Range columns = panels_[panel];
        const Index half = half_of(columns.size()), width = 2 * half;
        zero(strip, 2 * half_k_ * width);
        pack(strip, width, b.at(0, columns.begin), k, columns.size(), false);
        double squares[2 * kNR<float>] = {};
        for (Index j = 0; j < k; ++j) {
          const float inverse = inverse_of(term_scales[j]);
          for (Index i = 0; i < width; ++i) squares[i] += std::pow(double(strip[j * width + i] *= inverse), 2);
        }
        float inverses[2 * kNR<float>];
        for (Index i = 0; i < width; ++i) inverses[i] = inverse_of(column_scales[columns.begin + i] = scale_of(squares[i]));
        for (Index j = 0; j < half_k_; ++j)
          for (Index i = 0; i < half; i += L) {
            const auto at = [&](Index row, Index column) KP_LAMBDA { return load(strip + row * width + column) * load(inverses + column); };
            const V b11 = at(j, i), b12 = at(j, half + i), b21 = at(half_k_ + j, i), b22 = at(half_k_ + j, half + i);
            const V sums[kProducts] = {b11 + b22, b11, b12 - b22, b21 - b11, b22, b11 + b12, b21 + b22};
            KP_UNROLL for (Index p = 0; p < kProducts; ++p) store(to + panels_at(columns.begin) + (p * half_k_ + j) * half + i, sums[p]);
          }
      }
    });
  }

  // The sums are laid out as [product][slice][pair], in the order that they are multiplied in.
  void sum_rows(const float* a, Index step, Range rows, float* sums, float* row_scales) const {
    const Index k = g.k, slice_step = ceil_div(rows.size(), 2) * pitch_, product_step = slices_.count() * slice_step;
    for (Index first = 0; first < rows.size(); first += 2, sums += pitch_) {
      const float* row[2];
      V inverse[2];
      for (const Index i : {0, 1}) {
        row[i] = first + i < rows.size() ? a + (rows.begin + first + i) * step : nullptr;
        const float scale = row_scales[first + i] = row[i] ? scale_of(squares_of(row[i], b_, k)) : 0;
        if (!(scale > 0)) row[i] = zeros_.data();
        inverse[i] = splat(scale > 0 ? 1 / scale : 0);
      }
      float* of_slice = sums;
      for (const Range slice : slices_) {
        for (Index j = slice.begin; j < slice.end; j += L) {
          const auto at = [&](int i, Index term) KP_LAMBDA {
            prefetch_to_l2(row[i] + term + 4 * step);
            return Part<float>(std::max<Index>(0, k - term)).load(row[i] + term) * load(b_ + term) * inverse[i];
          };
          const V a11 = at(0, j), a12 = at(0, half_k_ + j), a21 = at(1, j), a22 = at(1, half_k_ + j);
          const V all[kProducts] = {a11 + a22, a21 + a22, a11, a22, a11 + a12, a21 - a11, a12 - a22};
          float* to = of_slice + j - slice.begin;
          KP_UNROLL for (Index p = 0; p < kProducts; ++p, to = opaque(to + product_step)) store(to, all[p]);
        }
        of_slice += slice_step;
      }
    }
  }

  void multiply_sums(const float* sums, Index pairs, Range columns, float* products) const {
    const Index half = half_of(columns.size()), slice_step = pairs * pitch_;
    const float *a = sums, *b = b_ + panels_at(columns.begin), *const end = sums + kProducts * slices_.count() * slice_step;
    for (Index p = 0; p < kProducts; ++p) {
      Output<float> output{products + p * odd_pitch<float>(block_ * kNR<float>), half};
      output.cached = true;
      for (const Range slice : slices_) {
        const Index size = slice.size() * half;
        const float* next = a + slice_step < end ? a + slice_step : sums;
        multiply(pairs, StridedRows<float>{a, pitch_, {next, slice_step * Index(sizeof(float))}}, Panel<float>{b, slice.size(), half},
                 output.slice(slice.begin == 0, false), Ahead{b + size, size * Index(sizeof(float))});
        a = next, b += size;
      }
    }
  }

  void combine(const float* products, const float* row_scales, Index rows, Range columns, const Output<float>& c) const {
    const Index half = half_of(columns.size()), product_step = odd_pitch<float>(block_ * kNR<float>);
    const Index width = columns.size(), step = c.step;
    const float *const column_scales = b_ + column_scales_at() + columns.begin, *const bias = c.bias, *const residual = c.residual;
    float* const y = c.c;
    const Clamp<float> clamp(c.activation);
    for (Index row = 0; row < rows; row += 2, products += half) {
      const bool paired = row + 1 < rows;
      const V scale[2] = {splat(row_scales[row]), splat(row_scales[row + 1])};
      const auto quadrants = [&](Index j, auto left, auto right) KP_LAMBDA {
        V m[1 + kProducts];  // From 1, as they are usually numbered.
        const float* from = products + j;
        KP_UNROLL for (Index p = 1; p <= kProducts; ++p, from = opaque(from + product_step)) m[p] = load(from);
        const auto write = [&](int i, Index column, auto part, V sum) KP_LAMBDA {
          const Index at = (row + i) * step + column;
          V value = sum * load(column_scales + column) * scale[i];
          if (bias) value += part.load(bias + column);
          if (residual) value += part.load(residual + at), prefetch_to_l1(residual + at + kRowsAhead * step);
          part.store(y + at, clamp(value)), prefetch_to_l1(y + at + kRowsAhead * step);
        };
        write(0, j, left, m[1] + m[4] - m[5] + m[7]), write(0, half + j, right, m[3] + m[5]);
        if (paired) write(1, j, left, m[2] + m[4]), write(1, half + j, right, m[1] - m[2] + m[3] + m[6]);
      };
      Index j = 0;
      for (; half + j + L <= width; j += L) quadrants(j, Whole<float>{}, Whole<float>{});
      for (; j < half; j += L) quadrants(j, Part<float>(width - j), Part<float>(std::max<Index>(0, width - half - j)));
      if (is_curved(c.activation)) activate(c.activation, y + row * step, 1 + paired, width, step);
    }
  }

  MatmulSetup<float> g;
  Index half_k_;
  Blocks panels_, slices_;
  Grid grid_;
  Index block_, pitch_;  // Pairs of rows, and the room for a slice of one sum.
  Layout layout_;
  Slot<float> sums_, products_, row_scales_;
  std::vector<float> zeros_;
  const float* b_;
};

class ConstantStrassenKernel final : public MatmulKernel {
 public:
  ConstantStrassenKernel() : MatmulKernel("strassen", "constant", kSummedInFloat32) { exact = false; }

 private:
  Reason refuses(const Matmul& p, const Machine&) const override {
    if (!p.constant_b || p.batch > 1) return "it needs one constant b";
    return p.trans_a ? "it cannot read a transposed a" : Reason();
  }
  // The scales leave two rows, or two columns, up to a factor of two apart.
  double error_bound(const Matmul& p) const override {
    const double terms = sliced_terms(ceil_div(p.k, 2), kSlice);
    return std::max(varied_sum_error(p.dtype, terms, 5), equal_sum_error(p.dtype, 2.5 * terms));
  }
  double scratch(const Matmul& p, const Machine& machine) const override {
    const Index pairs = std::min(kMostPairs, ceil_div(p.m, 2)), half_k = machine.padded(ceil_div(p.k, 2));
    const Index slices = std::max<Index>(1, ceil_div(half_k, kSlice));
    const double sums = slices * pairs * machine.block_bytes(half_k / slices + machine.lanes);
    return machine.threads * (kProducts * (sums + machine.block_bytes(pairs * machine.nr)) + machine.block_bytes(2 * pairs));
  }
  // Seven quarters of b, once for each block of rows.
  double bytes_read(const Matmul& p) const override { return p.bytes + 7.0 * p.k * p.n * (1 + p.m / (2 * kMostPairs)); }
  double cycles(const Matmul& p, const Machine& machine) const override {
    const Index pairs = ceil_div(p.m, 2), half_k = machine.padded(ceil_div(p.k, 2)), half_n = ceil_div(p.n, 2);
    const Grid grid = grid_for(p, ceil_div(half_n, machine.nr), machine.threads);
    const double products = kProducts * machine.product_cycles(pairs + 1, half_n, half_k, ceil_div(half_k, kSlice));
    const double sums = pairs * (grid.across * (50.0 * machine.vectors(half_k) + 150) + 40.0 * machine.vectors(half_n));
    return products + sums + 2000.0 * machine.threads;
  }
  double prepare_ms(const Matmul& p, const Machine& machine) const override { return machine.to_ms(4.0 * p.n * p.k); }
  std::unique_ptr<Runner> make(const MatmulSpec& spec) const override { return staged<ConstantStrassen>(spec); }
};

}  // namespace

void add_strassen_constant(Catalog& catalog) { catalog.add<ConstantStrassenKernel>(); }

}  // namespace kp::KP_ISA
