// Features and forests for Python. A row of features travels as the bytes of its float32 values.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <utility>

#include "features.h"
#include "forest.h"

namespace nb = nanobind;
using namespace kernelpick;

namespace {

template <typename T>
std::vector<T> values_of(const nb::bytes& bytes) {
  if (bytes.size() % sizeof(T)) throw std::invalid_argument("an array ends inside a value");
  std::vector<T> values(bytes.size() / sizeof(T));
  if (!values.empty()) std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

template <typename T>
nb::bytes bytes_of(const std::vector<T>& values) {
  return nb::bytes(values.data(), values.size() * sizeof(T));
}

Features row_of(const nb::bytes& row, std::size_t least) {
  Features features = values_of<float>(row);
  if (features.size() < least) throw std::invalid_argument("a row has too few features");
  return features;
}

struct Box {
  Features low, high;

  bool holds(const nb::bytes& row) const {
    const Features features = row_of(row, low.size());
    for (std::size_t i = 0; i < low.size(); ++i) {
      if (features[i] < low[i] || features[i] > high[i]) return false;
    }
    return true;
  }
};

std::vector<double> sums(const Forest& forest, const nb::bytes& row) {
  std::vector<double> outputs(forest.outputs());
  forest.predict(row_of(row, forest.inputs()).data(), outputs.data());
  return outputs;
}

std::vector<double> scores(const Scorer& scorer, const nb::bytes& row) {
  return scorer.predict(row_of(row, scorer.inputs()).data());
}

// The index of the highest score, that score, and the next.
nb::tuple leaders(const Scorer& scorer, const nb::bytes& row) {
  std::vector<double> all = scores(scorer, row);
  const auto first = std::max_element(all.begin(), all.end());
  const double highest = std::exchange(*first, 0);
  return nb::make_tuple(first - all.begin(), highest, *std::max_element(all.begin(), all.end()));
}

}  // namespace

NB_MODULE(_forest, module) {
  module.def("conv_features", [](Shape input, Shape weight, Shape output, Pair stride,
                                 std::array<Pair, 2> padding, Pair dilation, Size groups, bool nhwc,
                                 bool max_pool, Size itemsize, bool bfloat16, Size units) {
    return bytes_of(conv_features(input, weight, output, stride, padding, dilation, groups, nhwc,
                                  max_pool, {itemsize, bfloat16}, std::max<Size>(units, 1)));
  });
  module.def("matmul_features", [](Shape sizes, bool trans_a, bool trans_b, bool constant_b,
                                   Size itemsize, bool bfloat16, Size units) {
    return bytes_of(matmul_features(sizes, trans_a, trans_b, constant_b, {itemsize, bfloat16},
                                    std::max<Size>(units, 1)));
  });

  nb::class_<Forest>(module, "Forest")
      .def("__init__",
           [](Forest* self, nb::bytes splits, nb::bytes thresholds, nb::bytes leaves, double unit,
              std::size_t inputs, std::size_t outputs) {
             new (self) Forest(values_of<std::int16_t>(splits), values_of<float>(thresholds),
                               values_of<std::int16_t>(leaves), unit, inputs, outputs);
           })
      .def("predict", &sums);

  nb::class_<Scorer>(module, "Scorer")
      .def(nb::init<std::size_t>())
      .def("add", &Scorer::add, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("predict", &scores)
      .def("leaders", &leaders);

  nb::class_<Box>(module, "Box")
      .def("__init__",
           [](Box* self, Features low, Features high) {
             if (low.size() != high.size()) throw std::invalid_argument("a box's sides differ");
             new (self) Box{std::move(low), std::move(high)};
           })
      .def("holds", &Box::holds);
}
