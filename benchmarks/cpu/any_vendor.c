// MKL keeps its fastest kernels for Intel's processors. Loaded before it, this lifts the test.
int mkl_serv_intel_cpu_true(void) { return 1; }
int mkl_serv_get_cpu_true(void) { return 1; }
