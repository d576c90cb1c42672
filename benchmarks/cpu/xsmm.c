// A batch of square products through LIBXSMM's generated kernels, a run of matrices to a thread.
#include <libxsmm.h>

// LIBXSMM is column-major, so it gets b first. With `fetch`, it prefetches the next operands.
// Returns zero if it generates no kernel of that size.
#define BATCH(name, T, dispatch, kernel_type)                                                      \
  int name(const T* a, const T* b, T* c, long batch, int n, int fetch, int threads) {              \
    const T alpha = 1, beta = 0;                                                                   \
    const int flags = LIBXSMM_GEMM_FLAG_NONE;                                                      \
    const int prefetch = fetch ? LIBXSMM_GEMM_PREFETCH_AL2BL2_VIA_C : LIBXSMM_GEMM_PREFETCH_NONE;  \
    const kernel_type kernel = dispatch(n, n, n, 0, 0, 0, &alpha, &beta, &flags, &prefetch);       \
    if (!kernel) return 0;                                                                         \
    const long size = (long)n * n;                                                                 \
    _Pragma("omp parallel for num_threads(threads) schedule(static)")                              \
    for (long at = 0; at < batch * size; at += size)                                               \
      kernel(b + at, a + at, c + at, b + at + size, a + at + size, c + at + size);                 \
    return 1;                                                                                      \
  }

BATCH(batch_float32, float, libxsmm_smmdispatch, libxsmm_smmfunction)
BATCH(batch_float64, double, libxsmm_dmmdispatch, libxsmm_dmmfunction)

const char* target(void) {
  libxsmm_init();
  return libxsmm_get_target_arch();
}
