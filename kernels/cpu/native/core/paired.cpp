#include "core/paired.h"

namespace kp::KP_ISA {
namespace {

using V = Vec<float>;
constexpr int L = kLanes<float>;

// Rounding adds at most half the square root of a slice's depth to a norm, and the product of the
// two then stays under 2^31. No element of a row can exceed its norm; a column's are checked.
constexpr float kRowNorm = 32700, kColumnNorm = 65400, kLargest = 32767;
static_assert((kRowNorm + 12.0) * (kColumnNorm + 12.0) < 0x1p31 && kPairedSlice < 4 * 12 * 12);

// Outside this range, a float32 sum of squares may have overflowed or lost its small terms.
constexpr float kLeastSquares = 1e-28f, kMostSquares = 1e36f;

// Values that are half a run apart make a pair, so pairing needs no shuffle. Runs are two vectors
// long, except for the last. Calls body(first, second, their two parts) with the runs' offsets.
template <class Body>
KP_INLINE void each_run(Index count, const Body& body) {
  Index at = 0;
  for (; at + 2 * L <= count; at += 2 * L) body(at, at + L, Whole<float>{}, Whole<float>{});
  const Index half = ceil_div(count - at, 2);
  if (half) body(at, at + half, Part<float>(half), Part<float>(count - at - half));
}

KP_INLINE Pairs int16_pairs(V first, V second, V factor) {
  constexpr float kRounder = 0x1.8p23f;  // Adding it leaves round(v) in the low bits.
  return Pairs((Bits(first * factor + kRounder) & 0xffff) | Bits(second * factor + kRounder) << 16);
}

KP_INLINE Pairs bfloat16_pairs(V first, V second) { return Pairs(Bits(first) >> 16 | (Bits(second) & 0xffff0000)); }

KP_INLINE V square_root(V values) {
  KP_UNROLL for (int i = 0; i < L; ++i) values[i] = __builtin_sqrtf(values[i]);
  return values;
}

// One slice of the rows of A.
struct RowSlice {
  const FloatRows& rows;
  const PairedProduct::PackedSlice& slice;
  const float* equalisers;
  Index length;

  // Calls body(values of each of the rows, equalisers, offset in a packed row) for each segment.
  template <int Rows, class Body>
  KP_INLINE void each_segment(const Index (&which)[Rows], const Body& body) const {
    Index packed = slice.in_row;
    for (Index segment = slice.segments.begin; segment < slice.segments.end; ++segment) {
      const float* values[Rows];
      KP_UNROLL for (int r = 0; r < Rows; ++r) values[r] = rows.row(segment, which[r]) + slice.part.begin;
      body(values, equalisers + segment * length + slice.part.begin, packed);
      packed += ceil_div(slice.part.size(), 2);
    }
  }
};

bool is_zero(const RowSlice& from, Index row) {
  Bits any = {};
  from.each_segment({row}, [&](const float* const* values, const float*, Index) KP_LAMBDA {
    each_vector<float>(from.slice.part.size(), [&](Index j, auto part) KP_LAMBDA { any |= Bits(part.load(*values + j)) << 1; });
  });
  std::uint32_t all = 0;
  for (int lane = 0; lane < L; ++lane) all |= any[lane];
  return !all;
}

// In float64, for a row that is huge, tiny or not finite. Returns its norm.
__attribute__((noinline)) float round_extreme_row(Pair* to, const RowSlice& from, Index row) {
  const Index count = from.slice.part.size();
  double squares = 0;
  from.each_segment({row}, [&](const float* const* values, const float* equalisers, Index) {
    for (Index j = 0; j < count; ++j) squares += std::pow(double((*values)[j]) * equalisers[j], 2);
  });
  if (!std::isfinite(squares)) return std::numeric_limits<float>::quiet_NaN();
  const double norm = std::sqrt(squares), inverse = norm ? 1 / norm : 0;
  from.each_segment({row}, [&](const float* const* values, const float* equalisers, Index packed) {
    float unit[kPairedSlice];
    for (Index j = 0; j < count; ++j) unit[j] = float(inverse * (*values)[j] * equalisers[j]);
    each_run(count, [&](Index i, Index j, auto first, auto second) {
      store(to + packed + i / 2, int16_pairs(first.load(unit + i), second.load(unit + j), splat(kRowNorm)));
    });
  });
  return float(norm);
}

// The norms of a vector's worth of rows, and what brings each to kRowNorm.
struct RowNorms {
  V norms, factors;  // The factor is 0 where float32 could not find the norm.

  KP_INLINE explicit RowNorms(V* sums) {
    const V squares = lane_sums<float>(sums);
    norms = square_root(squares);
    factors = (squares > kLeastSquares) & (squares < kMostSquares) ? kRowNorm / norms : V{};
  }
};

// The norm of a row whose factor was 0, which is rounded again unless it is all zeros.
float mend_row(Pair* to, const RowSlice& from, Index row, float norm) {
  return norm == 0 && is_zero(from, row) ? 0 : round_extreme_row(to, from, row);
}

// At most a vector's worth of rows, whose norms are found together.
void round_rows(Pair* to, Index pitch, const RowSlice& from, Range rows) {
  constexpr int kAbreast = 4;
  const Index count = from.slice.part.size();
  // The last row stands in for those that are missing from a set.
  const auto each_set = [&](const auto& body) KP_LAMBDA {
    for (Index first = rows.begin; first < rows.end; first += kAbreast) {
      Index which[kAbreast];
      KP_UNROLL for (int r = 0; r < kAbreast; ++r) which[r] = std::min(first + r, rows.end - 1);
      body(which, first - rows.begin);
    }
  };

  V sums[L] = {};
  each_set([&](const Index (&which)[kAbreast], Index lane) KP_LAMBDA {
    V sum[kAbreast] = {};
    from.each_segment(which, [&](const float* const* values, const float* equalisers, Index) KP_LAMBDA {
      each_vector<float>(count, [&](Index j, auto part) KP_LAMBDA {
        const V equaliser = part.load(equalisers + j);
        KP_UNROLL for (int r = 0; r < kAbreast; ++r) {
          const V value = part.load(values[r] + j) * equaliser;
          sum[r] += value * value;
        }
      });
    });
    KP_UNROLL for (int r = 0; r < kAbreast; ++r) sums[lane + r] = sum[r];
  });
  const RowNorms found(sums);

  each_set([&](const Index (&which)[kAbreast], Index lane) KP_LAMBDA {
    V factor[kAbreast];
    Pair* row[kAbreast];
    KP_UNROLL for (int r = 0; r < kAbreast; ++r) factor[r] = splat(found.factors[lane + r]), row[r] = to + which[r] * pitch;
    from.each_segment(which, [&](const float* const* values, const float* equalisers, Index packed) KP_LAMBDA {
      each_run(count, [&](Index i, Index j, auto first, auto second) KP_LAMBDA {
        const V low = first.load(equalisers + i), high = second.load(equalisers + j);
        KP_UNROLL for (int r = 0; r < kAbreast; ++r)
          store(row[r] + packed + (i >> 1), int16_pairs(first.load(values[r] + i) * low, second.load(values[r] + j) * high, factor[r]));
      });
    });
  });

  for (Index row = rows.begin, lane = 0; row < rows.end; ++row, ++lane) {
    float norm = found.norms[lane];
    if (__builtin_expect(found.factors[lane] == 0, 0)) norm = mend_row(to + row * pitch, from, row, norm);
    to[row * pitch + from.slice.in_row + from.slice.pairs] = bit_cast<Pair>(norm);
  }
}

void pair_bfloat16_row(Pair* to, const RowSlice& from, Index row) {
  from.each_segment({row}, [&](const float* const* values, const float*, Index packed) KP_LAMBDA {
    each_run(from.slice.part.size(), [&](Index i, Index j, auto first, auto second) KP_LAMBDA {
      store(to + packed + (i >> 1), bfloat16_pairs(first.load(*values + i), second.load(*values + j)));
    });
  });
}

}  // namespace

// Where the sums of one slice go, and what they are multiplied by. A row's scale is its whole norm,
// and the fixed norms are divided out of the column's, which keeps both within float32's range.
struct PairedProduct::Scales {
  Output<float> output;
  const Pair *of_rows, *of_columns;
  Index row_pitch;
};

namespace {

template <bool Scaled>
struct PairedOutput {
  const PairedProduct::Scales& scales;
  bool cached = scales.output.cached;

  template <int MR, int NV>
  KP_INLINE void prefetch(Index row) const { scales.output.template prefetch<MR, NV>(row); }

  template <int MR, int NV>
  KP_INLINE void write(Tile<Pair, MR, NV>& sums, Index row, Index width) const {
    Tile<float, MR, NV> tile;
    const Pair* of_row = scales.of_rows + row * scales.row_pitch;
    KP_UNROLL for (int i = 0; i < MR; ++i, of_row = opaque(of_row + scales.row_pitch)) {
      KP_UNROLL for (int v = 0; v < NV; ++v) {
        if constexpr (Scaled)
          tile.sum[i][v] = __builtin_convertvector(sums.sum[i][v], V) * V(load(scales.of_columns + v * L)) * V(splat(*of_row));
        else tile.sum[i][v] = V(sums.sum[i][v]);
      }
    }
    scales.output.write(tile, row, width);
  }
};

// Null where this instruction set has no such instruction.
template <class Dot, bool Scaled, int Vectors = kNV>
PairedProduct::Multiply multiplier() {
  if constexpr (std::is_void_v<Dot>) return nullptr;
  else
    return [](Index count, const StridedRows<Pair>& rows, const Panel<Pair>& panel, const PairedProduct::Scales& scales, Ahead ahead) {
      multiply<Dot, Vectors>(count, rows, panel, PairedOutput<Scaled>{scales}, ahead);
    };
}

// Without VNNI, AVX2 has no slot to spare for six broadcasts a step, so its tile is half as tall and
// twice as wide.
constexpr int plain_vectors(int vector_bytes, int registers) { return tile_vectors(registers) * (vector_bytes == 32 ? 2 : 1); }

Index panel_vectors(Precision precision, int vector_bytes, int registers, unsigned capabilities) {
  const bool plain = precision == Precision::int16 && !has_vnni(vector_bytes, capabilities);
  return plain ? plain_vectors(vector_bytes, registers) : tile_vectors(registers);
}

Index slice_count(const PairedShape& shape) {
  return ceil_div(shape.segments, std::max<Index>(1, shape.slice_depth / std::max<Index>(shape.length, 1))) *
         ceil_div(shape.length, shape.slice_depth);
}

}  // namespace

PairedProduct::PairedProduct(Precision precision, PairedShape shape, unsigned capabilities)
    : precision_(precision), shape_(shape), panel_width_(L * panel_vectors(precision, kVectorBytes, kRegisters, capabilities)) {
  for (const Range columns : Blocks({0, shape.columns}, panel_width_, L)) panels_.push_back(columns);
  for (const Slice& slice : slices_of(shape.segments, shape.length, shape.slice_depth, 2 * L)) {
    const Index pairs = slice.segments.size() * ceil_div(slice.part.size(), 2);
    slices_.push_back({slice, pairs, row_size_, panel_rows_});
    // A row's pairs are stored in whole vectors, the last of which may reach past them.
    row_size_ += round_up(pairs, L) + (shape.measured ? 0 : L), panel_rows_ += pairs + 1;
  }
  if (precision == Precision::bfloat16) multiply_ = multiplier<Bfloat16Dot, false>();
  else if (has_vnni(kVectorBytes, capabilities)) multiply_ = multiplier<VnniDot, true>();
  else multiply_ = multiplier<Int16Dot, true, plain_vectors(kVectorBytes, kRegisters)>();
}

// Packed B is the equalisers, and then the panels.
Index PairedProduct::offset_of(Range columns, Index matrix) const {
  return round_up(depth(), kCacheLine / sizeof(Pair)) +
         (columns.begin * shape_.matrices + round_up(columns.size(), L) * matrix) * panel_rows_;
}

Index PairedProduct::size() const { return offset_of({round_up(shape_.columns, L), round_up(shape_.columns, L)}, 0); }

void PairedProduct::find_equalisers(float* to, Range rows, const float* panels) const {
  const auto each_vector_of = [&](Range some, const auto& body) KP_LAMBDA {
    for (const Range columns : panels_) {
      const Index pitch = round_up(columns.size(), L);
      for (Index matrix = 0; matrix < shape_.matrices; ++matrix) {
        const float* next = panels + (columns.begin * shape_.matrices + matrix * pitch) * depth() + some.begin * pitch;
        for (Index row = 0; row < some.size(); ++row)
          for (Index j = 0; j < pitch; j += L, next += L) body(row, load(next));
      }
    }
  };
  constexpr Index kTogether = 8 * L;
  for (const Range some : Blocks(rows, kTogether, L)) {
    V sums[kTogether] = {};
    each_vector_of(some, [&](Index row, V values) KP_LAMBDA { sums[row] += values * values; });
    for (Index first = 0; first < some.size(); first += L) {
      const V squares = lane_sums<float>(sums + first);
      for (Index lane = 0, row = some.begin + first; lane < L && row < some.end; ++lane, ++row) {
        double total = squares[lane];
        if (!(total > kLeastSquares && total < kMostSquares)) {
          total = 0;
          each_vector_of({row, row + 1}, [&](Index, V values) {
            for (int i = 0; i < L; ++i) total += double(values[i]) * values[i];
          });
        }
        // Any equaliser is right, so it is kept where its inverse is a normal number.
        if (!std::isfinite(total)) to[row] = std::numeric_limits<float>::quiet_NaN();
        else to[row] = total ? float(std::clamp(std::sqrt(total), 1e-37, 1e37)) : 0;
      }
    }
  }
}

void PairedProduct::pack_panel_slice(Pair* to, const float* from, Index pitch, const PackedSlice& slice, const float* inverses) const {
  const bool rounds = precision_ == Precision::int16;
  const auto each_segment = [&](const auto& body) KP_LAMBDA {
    for (Index segment = slice.segments.begin; segment < slice.segments.end; ++segment)
      body(segment * shape_.length + slice.part.begin);
  };
  for (Index column = 0; column < pitch; column += L) {
    const auto row = [&](Index index) KP_LAMBDA {
      const V values = load(from + index * pitch + column);
      return rounds ? values * inverses[index] : values;
    };
    V squares = {}, largest = {};
    each_segment([&](Index first) KP_LAMBDA {
      for (Index i = first; rounds && i < first + slice.part.size(); ++i) {
        const V square = row(i) * row(i);
        squares += square, largest = square > largest ? square : largest;
      }
    });
    // A column this far below the largest of its rows adds nothing that the budget could show.
    const auto matters = largest > 1e-35f;
    const V by_norm = kColumnNorm / square_root(squares), by_element = kLargest / square_root(largest);
    const V factor = matters ? (by_norm < by_element ? by_norm : by_element) : V{};
    Pair* next = to + column;
    each_segment([&](Index first) KP_LAMBDA {
      each_run(slice.part.size(), [&](Index i, Index j, auto, auto) KP_LAMBDA {
        for (const Index middle = j; i < middle; ++i, ++j, next += pitch) {
          const V low = row(first + i), high = j < slice.part.size() ? row(first + j) : V{};
          store(next, rounds ? int16_pairs(low, high, factor) : bfloat16_pairs(low, high));
        }
      });
    });
    store(next, Pairs(matters ? 1 / (factor * kRowNorm) : V{}));
  }
}

void PairedProduct::pack_b(Pair* to, const float* panels, int threads) const {
  threads = threads_for(16.0 * size(), threads);
  // A call may pack a varying B, so the inverses take the equalisers' place for now.
  float* equalisers = reinterpret_cast<float*>(to);
  const auto invert = [&](Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row) equalisers[row] = equalisers[row] ? 1 / equalisers[row] : 0;
  };
  if (precision_ == Precision::int16)
    parallel(threads, [&](int thread) {
      const Range rows = share({0, depth()}, threads, thread, L);
      find_equalisers(equalisers, rows, panels), invert(rows);
    });
  const Index slices = slices_.size();
  parallel(threads, [&](int thread) {
    const Range tasks = share({0, Index(panels_.size()) * shape_.matrices * slices}, threads, thread);
    for (Index task = tasks.begin; task < tasks.end; ++task) {
      const Range columns = panels_[task / slices / shape_.matrices];
      const Index matrix = task / slices % shape_.matrices, pitch = round_up(columns.size(), L);
      const PackedSlice& slice = slices_[task % slices];
      pack_panel_slice(to + offset_of(columns, matrix) + slice.in_panel * pitch,
                       panels + (columns.begin * shape_.matrices + matrix * pitch) * depth(), pitch, slice, equalisers);
    }
  });
  if (precision_ == Precision::int16) invert({0, depth()});
}

void PairedProduct::pack_rows(Pair* to, Index pitch, const FloatRows& rows, Index count, const Pair* b) const {
  for (Index first = 0; first < count; first += L)
    for (const PackedSlice& slice : slices_) {
      const RowSlice from{rows, slice, reinterpret_cast<const float*>(b), shape_.length};
      const Range some{first, std::min(count, first + L)};
      if (precision_ == Precision::int16) round_rows(to, pitch, from, some);
      else
        for (Index row = some.begin; row < some.end; ++row) pair_bfloat16_row(to + row * pitch, from, row);
    }
}

void PairedProduct::pack_measured(Pair* to, Index pitch, Pair* norms, const MeasuredRows& rows, Index count, Index index) const {
  const PackedSlice& slice = slices_[index];
  const Index depth = slice.part.size();
  // All the norms come first, so that their square roots and divisions overlap.
  float* const factors = reinterpret_cast<float*>(rows.squares);
  for (Index first = 0; first < count; first += L) {
    for (Index row = count; row < first + L; ++row) rows.squares[row] = V{};
    const RowNorms found(rows.squares + first);
    store(norms + first, Pairs(found.norms)), store(factors + first, found.factors);
  }
  const float* values = rows.values;
  Pair* packed = to + slice.in_row;
  bool ordinary = true;
  for (Index row = 0; row < count; ++row, values += rows.kPitch, packed += pitch) {
    const V factor = splat(factors[row]);
    ordinary &= bit_cast<Pair>(factors[row]) != 0;
    each_run(depth, [&](Index i, Index j, auto first, auto second) KP_LAMBDA {
      store(packed + (i >> 1), int16_pairs(first.load(values + i), second.load(values + j), factor));
    });
  }
  if (ordinary) return;
  float ones[rows.kMostDepth];
  std::fill_n(ones, depth, 1);
  const PackedSlice alone{{{0, 1}, {0, depth}}, slice.pairs, slice.in_row, 0};
  const FloatRows equalised{rows.values, rows.kPitch};
  for (Index row = 0; row < count; ++row)
    if (factors[row] == 0)
      norms[row] = bit_cast<Pair>(mend_row(to + row * pitch, {equalised, alone, ones, depth}, row, bit_cast<float>(norms[row])));
}

void PairedProduct::multiply(Index count, const StridedRows<Pair>& rows, const Pair* b, Index panel, Index matrix,
                             const Output<float>& output, const Norms& norms) const {
  const Range columns = panels_[panel];
  const Index pitch = round_up(columns.size(), L);
  b += offset_of(columns, matrix);
  for (const PackedSlice& slice : slices_) {
    const Pair *a = rows.data + slice.in_row, *end = b + (slice.pairs + 1) * pitch;
    const Index index = &slice - slices_.data();
    const Scales scales{output.slice(index == 0, &slice == &slices_.back()),
                        shape_.measured ? norms.data + index * norms.slice_step : a + slice.pairs, end - pitch,
                        shape_.measured ? norms.row_step : rows.step};
    // What follows in B is fetched meanwhile. A few rows take too few steps to do that in one run.
    Ahead next{end, (end - b) * Index(sizeof(Pair))}, other = rows.ahead;
    if (other.bytes && slices_.size() > 1) other = other.part(index, slices_.size());
    if (!other.bytes) next.bytes /= 2, other = {end + (end - b) / 2, next.bytes};
    // One tile of the widest vectors would fetch only half of it, which upsets the processor's own prefetcher.
    if (kVectorBytes == 64 && count <= kMR) next = other = {};
    // Scratch has room for whole vectors, which are quicker to write.
    multiply_(count, {a, rows.step, other}, {b, slice.pairs, output.cached ? pitch : columns.size()}, scales, next);
    b = end;
  }
}

bool has_vnni(Index vector_bytes, unsigned capabilities) {
  return vector_bytes > 16 && has(capabilities, vector_bytes == 64 ? Capability::avx512_vnni : Capability::avx_vnni);
}

Reason refuses_pairs(Precision precision, const Machine& machine) {
#ifdef KP_EMULATE
  const bool wide_enough = true;
#else
  const bool wide_enough = machine.lanes * machine.itemsize == 64;
#endif
  if (precision != Precision::bfloat16 || (wide_enough && has(machine.capabilities, Capability::avx512_bf16))) return {};
  return "it needs AVX-512 with the capability avx512_bf16";
}

// Each rounding is uniform within half a step. The margin is for real activations, which cancel
// more than random ones do.
double varied_int16_error(double depth) {
  return 1.5 * std::sqrt(depth / 12 * (1 / (kRowNorm * kRowNorm) + 1 / (kColumnNorm * kColumnNorm)));
}

// All of them may be half a step off in the same direction.
double equal_int16_error(double depth) { return 0.5 * std::sqrt(depth) * (1 / kRowNorm + 1 / kColumnNorm); }

double paired_error(Precision precision, Dtype dtype, Index depth) {
  if (precision == Precision::bfloat16) return sum_error(dtype, sliced_terms(depth, kPairedSlice));
  // Integer sums are exact. Only the scales and the adding up of slices round.
  return equal_int16_error(std::min(depth, kPairedSlice)) + sum_error(dtype, 16 + 2.0 * depth / kPairedSlice);
}

Index panel_width(Precision precision, const Machine& machine) {
  return machine.lanes * panel_vectors(precision, machine.lanes * machine.itemsize, machine.registers, machine.capabilities);
}

double paired_bytes(const Machine& machine, const PairedShape& shape) {
  const double pairs = shape.segments * (shape.length / 2.0 + ceil_div(shape.length, shape.slice_depth));
  return (pairs + 2.0 * machine.lanes * slice_count(shape)) * sizeof(Pair);
}

double pair_step(Precision precision, const Machine& machine) {
  // Without VNNI it is two instructions. SSE2's float32 step is two as well, and NEON runs the emulation.
  const Index vector_bytes = machine.lanes * machine.itemsize;
  double step = vector_bytes == 64 ? 2.0 : vector_bytes == 32 ? 1.2 : machine.registers == 16 ? 1.0 : 5.0;
  if (has_vnni(vector_bytes, machine.capabilities)) step = 1;
  // Intel's processors, which are those with AMX, issue one of these for four multiply-adds.
  if (precision == Precision::bfloat16) step = has(machine.capabilities, Capability::amx_bf16) ? 4 : 1;
  return step;
}

double paired_cycles(Precision precision, const Machine& machine, double rows, const PairedShape& shape) {
  const double step = pair_step(precision, machine), pairs = shape.segments * ceil_div(shape.length, 2);
  return machine.product_cycles(rows, shape.columns, step * pairs, 1.5 * slice_count(shape));
}

double pairing_cycles(Precision precision, const Machine& machine, const PairedShape& shape) {
  const double vectors = shape.segments * (machine.vectors(shape.length) + 1.0);
  if (shape.measured) return 1.5 * vectors + 4 * slice_count(shape);
  return precision == Precision::int16 ? 3 * vectors + 20 * slice_count(shape) : vectors;
}

}  // namespace kp::KP_ISA
