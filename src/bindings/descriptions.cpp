// Dtypes, features, what kernels say of themselves, and the rule that admits them.
#include "python.h"

namespace kp {

void bind_descriptions(nb::module_& module) {
  nb::class_<DtypeTraits>(module, "Dtype")
      .def_ro("name", &DtypeTraits::name)
      .def_prop_ro("accumulator", [](const DtypeTraits& dtype) { return traits(dtype.accumulator).name; })
      .def_ro("unit_roundoff", &DtypeTraits::unit_roundoff)
      .def_ro("default_max_error", &DtypeTraits::default_max_error);
  module.def("dtypes", [] { return std::vector<DtypeTraits>(std::begin(kDtypes), std::end(kDtypes)); });
  module.def("varied_sum_error", [](std::string_view dtype, double terms, double amplification) {
    return varied_sum_error(dtype_named(dtype), terms, amplification);
  });
  module.def("sum_error", [](std::string_view dtype, double terms) { return sum_error(dtype_named(dtype), terms); });

  module.def("feature_names", feature_names);
  module.def("features", [](nb::handle problem, Index units) {
    Features features;
    problem_of(problem)->describe(features, std::max<Index>(units, 1));
    return nb::bytes(features.values, features.count * sizeof(float));
  });

  const auto on_device = [](auto method) {
    return [method](const Kernel& kernel, nb::handle problem, nb::handle device) {
      const auto answer = (kernel.*method)(*problem_for(kernel, problem), device_of(device));
      if constexpr (std::is_same_v<decltype(answer), const Reason>) return to_python(answer);
      else return answer;
    };
  };
  nb::class_<Kernel>(module, "Kernel")
      .def_ro("name", &Kernel::name)
      .def_ro("op", &Kernel::op)
      .def_ro("family", &Kernel::family)
      .def_ro("version", &Kernel::version)
      .def_ro("exact", &Kernel::exact)
      .def_ro("arithmetic", &Kernel::arithmetic)
      .def_ro("counterpart", &Kernel::counterpart)
      .def_prop_ro("dtypes", [](const Kernel& kernel) {
        std::vector<const char*> names;
        for (const DtypeTraits& dtype : kDtypes)
          if (kernel.dtypes.has(Dtype(&dtype - kDtypes))) names.push_back(dtype.name);
        return names;
      })
      .def("declines", on_device(&Kernel::declines))
      .def("workspace", on_device(&Kernel::workspace))
      .def("estimate_ms", on_device(&Kernel::estimate_ms))
      .def("estimate_prepare_ms", on_device(&Kernel::estimate_prepare_ms))
      .def("error", [](const Kernel& kernel, nb::handle problem) { return kernel.error(*problem_for(kernel, problem)); });

  module.def("exclusion", [](nb::handle constraints, nb::handle kernel, nb::handle problem, nb::handle device) {
    return to_python(constraints_of(constraints).exclusion(*KernelHandle(kernel), *problem_of(problem), device_of(device)));
  });
}

}  // namespace kp
