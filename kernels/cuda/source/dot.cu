// Products with very few rows or columns, which only stream the other operand: a warp to an output.
#include <epilogue.cuh>

// Vectors along the depth. Strides are in elements.
struct Vectors {
  const void* data;
  Long batch_stride, stride, step;
};

// The operand with few vectors varies fastest, so that neighbouring warps read the same long one.
struct Pairs {
  Vectors few, many;
  void* result;
  Long outputs, few_count, many_count;
  Word depth;
  int few_are_rows;
};

// A Width above 1 needs vectors that are contiguous, aligned and whole.
template <class T, int Width> struct Dots {
  static constexpr int kThreads = 256, kSharedBytes = 0;

  static DEVICE void run(const Pairs& p, const Epilogue& epilogue) {
    Long batch = Long(block_index()) * (kThreads / kWarp) + warp_index();
    if (batch >= p.outputs) return;
    const Long i = peel(batch, p.few_count), j = peel(batch, p.many_count);
    const T *const few = start(p.few, batch, i), *const many = start(p.many, batch, j);
    Sum<T> sum = 0;
#pragma unroll 4
    for (Word k = lane_index() * Width; k < p.depth; k += kWarp * Width) {
      const auto a = load_vector<Width>(few + k * p.few.step);
      const auto b = load_vector<Width>(many + k * p.many.step);
#pragma unroll
      for (int e = 0; e < Width; ++e) sum += widen(a.at[e]) * widen(b.at[e]);
    }
#pragma unroll
    for (int distance = kWarp / 2; distance; distance /= 2) sum += from_above(sum, distance);
    if (lane_index()) return;
    const Long inside = p.few_are_rows ? i * p.many_count + j : j * p.few_count + i;
    const Vector<Sum<T>, 1> sums = {sum + epilogue.bias_of<T>(p.few_are_rows ? j : i)};
    epilogue.emit(static_cast<T*>(p.result), batch * p.few_count * p.many_count + inside, sums);
  }

 private:
  static DEVICE const T* start(const Vectors& v, Long batch, Long index) {
    return static_cast<const T*>(v.data) + batch * v.batch_stride + index * v.stride;
  }

  static DEVICE Sum<T> from_above(Sum<T> value, int distance) {
    constexpr int kWords = sizeof(Sum<T>) / sizeof(Word);
    auto words = bit_cast<Vector<Word, kWords>>(value);
#pragma unroll
    for (int i = 0; i < kWords; ++i) words.at[i] = shuffle_down(words.at[i], distance);
    return bit_cast<Sum<T>>(words);
  }
};
