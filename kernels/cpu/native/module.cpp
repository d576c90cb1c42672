// Python's view of the kernels. The callers in kernels/cpu check shapes, strides and types.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include <cstdint>

#include "runtime.h"

namespace nb = nanobind;

namespace kp {
namespace {

// The memory of an array, or null for None. The buffer protocol costs less than DLPack, and
// carries bfloat16.
class View {
 public:
  explicit View(nb::handle array, int flags = PyBUF_STRIDES) {
    if (!array.is_none() && PyObject_GetBuffer(array.ptr(), &view_, flags)) throw nb::python_error();
  }
  View(const View&) = delete;
  ~View() { PyBuffer_Release(&view_); }

  void* data() const { return view_.buf; }

  Stack stack(bool transposed) const {
    if (!data()) return {};
    const int rows = transposed ? 2 : 1;
    const auto step = [&](int axis, Index if_alone) {
      return view_.shape[axis] > 1 ? view_.strides[axis] / view_.itemsize : if_alone;
    };
    return {data(), step(rows, view_.shape[3 - rows]), step(0, 0)};
  }

 private:
  Py_buffer view_{};
};

const Catalog& catalog_of(const std::string& isa) {
  for (const Catalog* catalog : catalogs())
    if (isa == catalog->isa) return *catalog;
  throw std::invalid_argument("this processor does not run " + isa);
}

struct SharedWeights {
  std::shared_ptr<Weights> weights = std::make_shared<Weights>();
};

// Holding the Python object keeps it in any weak mapping through which plans share it.
struct Runner {
  nb::object shared;

  std::pair<std::uintptr_t, Index> span() const {
    const Weights& weights = *nb::cast<const SharedWeights&>(shared).weights;
    return {reinterpret_cast<std::uintptr_t>(weights.data()), weights.bytes()};
  }
};

struct Conv : Runner {
  std::unique_ptr<ConvOp> op;

  nb::object run(nb::handle x, nb::handle residual, nb::object y) const {
    const View input(x), added(residual), result(y, PyBUF_STRIDES | PyBUF_WRITABLE);
    {
      nb::gil_scoped_release unlocked;
      op->run(input.data(), added.data(), result.data(), Scratch(op->workspace()).get());
    }
    return y;
  }
};

struct Matmul : Runner {
  std::unique_ptr<MatmulOp> op;
  bool trans_a, trans_b;

  nb::object run(nb::handle a, nb::handle b, nb::object c) const {
    const View left(a), right(b), result(c, PyBUF_STRIDES | PyBUF_WRITABLE);
    {
      nb::gil_scoped_release unlocked;
      op->run(left.stack(trans_a), right.stack(trans_b), result.data(), Scratch(op->workspace()).get());
    }
    return c;
  }
};

// What kernels/cpu/native_kernel.py calls a Recipe.
Spec read_recipe(nb::handle recipe, const View& bias) {
  return {Dtype(nb::cast<int>(recipe.attr("dtype"))),
          Activation(nb::cast<int>(recipe.attr("activation"))),
          nb::cast<int>(recipe.attr("threads")), nb::cast<std::vector<int>>(recipe.attr("tuning")),
          bias.data(), nb::cast<const SharedWeights&>(recipe.attr("weights")).weights};
}

std::string text(nb::handle recipe, const char* field) {
  return nb::cast<std::string>(recipe.attr(field));
}

Conv plan_conv(nb::handle recipe, const std::array<Index, 16>& s, bool channels_last, bool max_pool,
               nb::handle weight, nb::handle bias) {
  const View weights(weight), biases(bias);
  const ConvSpec spec{read_recipe(recipe, biases), s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7],
                      s[8], s[9], s[10], s[11], s[12], s[13], s[14], s[15], channels_last, max_pool,
                      weights.data()};
  const Catalog& catalog = catalog_of(text(recipe, "isa"));
  const std::string algorithm = text(recipe, "algorithm");
  Conv conv{{recipe.attr("weights")}, nullptr};
  {
    nb::gil_scoped_release unlocked;
    conv.op = catalog.conv(algorithm, spec);
  }
  return conv;
}

Matmul plan_matmul(nb::handle recipe, const std::array<Index, 4>& s, bool trans_a, bool trans_b,
                   nb::handle weight, nb::handle bias) {
  const View weights(weight), biases(bias);
  const MatmulSpec spec{read_recipe(recipe, biases), s[0], s[1], s[2], s[3], trans_a, trans_b,
                        weights.stack(trans_b)};
  const Catalog& catalog = catalog_of(text(recipe, "isa"));
  const std::string algorithm = text(recipe, "algorithm");
  Matmul matmul{{recipe.attr("weights")}, nullptr, trans_a, trans_b};
  {
    nb::gil_scoped_release unlocked;
    matmul.op = catalog.matmul(algorithm, spec);
  }
  return matmul;
}

}  // namespace
}  // namespace kp

NB_MODULE(_native, module) {
  using namespace kp;
  const auto optional = nb::arg().none();
  prepare_for_fork();

  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Catalog* catalog : catalogs()) names.push_back(catalog->isa);
    return names;
  });
  module.def("bytes_to_cache_line", [](nb::handle array) {
    return -reinterpret_cast<std::uintptr_t>(View(array).data()) % kCacheLine;
  });
  module.def("activate", [](int activation, int dtype, nb::handle array, Index count) {
    static const Catalog& best = *catalogs().front();
    const View values(array, PyBUF_STRIDES | PyBUF_WRITABLE);
    nb::gil_scoped_release unlocked;
    best.activate(Activation(activation), Dtype(dtype), values.data(), count);
  });
  module.def("max_pool", [](nb::handle x, nb::handle y, const std::array<Index, 12>& s, int threads) {
    static const Catalog& best = *catalogs().front();
    const View input(x), result(y, PyBUF_STRIDES | PyBUF_WRITABLE);
    nb::gil_scoped_release unlocked;
    best.max_pool({s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7], s[8], s[9], s[10], s[11], threads},
                  static_cast<const float*>(input.data()), static_cast<float*>(result.data()));
  });
  module.def("evict", [](std::uintptr_t address, Index bytes, int threads) {
    // By the threads that compute, which would otherwise fall asleep meanwhile.
    const Index each = bytes / threads;
    parallel(threads, [=](int thread) { evict(reinterpret_cast<const char*>(address) + thread * each, each); });
  });
  nb::class_<SharedWeights>(module, "Weights", nb::is_weak_referenceable()).def(nb::init<>());
  nb::class_<Conv>(module, "Conv")
      .def("__call__", &Conv::run, nb::arg(), optional, nb::arg())
      .def_prop_ro("span", [](const Conv& conv) { return conv.span(); })
      .def_prop_ro("workspace", [](const Conv& conv) { return conv.op->workspace(); });
  nb::class_<Matmul>(module, "Matmul")
      .def("__call__", &Matmul::run, nb::arg(), optional, nb::arg())
      .def_prop_ro("span", [](const Matmul& matmul) { return matmul.span(); })
      .def_prop_ro("workspace", [](const Matmul& matmul) { return matmul.op->workspace(); });
  module.def("plan_conv", plan_conv, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), optional);
  module.def("plan_matmul", plan_matmul, nb::arg(), nb::arg(), nb::arg(), nb::arg(), optional, optional);
}
