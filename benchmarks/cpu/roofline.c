// The two roofs: multiply-adds from registers, and the traffic of a product with no arithmetic.
#include <stddef.h>

#if defined(__AVX512F__)
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
#define SUMS 12

typedef float vector __attribute__((vector_size(BYTES), aligned(4)));

// Returns the float32 operations that it did.
double multiply_add(long steps, int threads, float* sink) {
#pragma omp parallel num_threads(threads)
  {
    vector sum[SUMS], factor = (vector){0} + sink[0], term = (vector){0} + sink[1];
    for (int i = 0; i < SUMS; ++i) sum[i] = term + (float)i;
    for (long step = 0; step < steps; ++step)
#pragma GCC unroll 12
      for (int i = 0; i < SUMS; ++i) sum[i] = sum[i] * factor + term;
    for (int i = 1; i < SUMS; ++i) sum[0] += sum[i];
#pragma omp atomic
    sink[2] += sum[0][0];
  }
  return 2.0 * steps * SUMS * (BYTES / 4) * threads;
}

// Reads a and b and writes c, as a batch of square products must.
void stream(const vector* a, const vector* b, vector* c, size_t bytes, int threads) {
#pragma omp parallel for num_threads(threads) schedule(static)
  for (size_t i = 0; i < bytes / BYTES; ++i) c[i] = a[i] + b[i];
}
