// What the bindings of the CPU kernels and of the graph share.
#pragma once

#include "kernels/cpu/native/catalog.h"
#include "kernels/cpu/native/openmp_pool.h"
#include "kernels/cpu/native/own_pool.h"
#include "python.h"

namespace kp {

// While it lives, the kernels have threads, and other Python threads may run.
struct Computing {
  explicit Computing(int threads) : openmp(threads), lent(uses_openmp() ? openmp : own_pool(threads)) {}

  // PyTorch's threads spin between its calls, and a second pool would fight them for the cores.
  // Without them our own pool is better: it wakes only whom it needs, and gives way to other processes.
  static bool uses_openmp() {
    static const nb::handle torch = PyUnicode_InternFromString("torch");
    return openmp_binds_threads() || PyDict_Contains(PyImport_GetModuleDict(), torch.ptr()) == 1;
  }

  OpenMpPool openmp;
  UsingPool lent;
  nb::gil_scoped_release unlocked;
};

// Of a _native.Runner, which must outlive it.
const Runner& runner_of(nb::handle runner);

void bind_graph(nb::module_& module);

}  // namespace kp
