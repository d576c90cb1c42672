// What the bindings of the CPU kernels and of the graph share.
#pragma once

#include "kernels/cpu/native/catalog.h"
#include "kernels/cpu/native/openmp_pool.h"
#include "python.h"

namespace kp {

// While it lives, the kernels have threads, and other Python threads may run.
struct Computing {
  explicit Computing(int threads) : pool(threads) {}

  OpenMpPool pool;
  UsingPool lent{pool};
  nb::gil_scoped_release unlocked;
};

// Of a _native.Runner, which must outlive it.
const Runner& runner_of(nb::handle runner);

void bind_graph(nb::module_& module);

}  // namespace kp
