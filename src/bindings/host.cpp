// The rules that describe this machine.
#include "kernels/cpu/native/host.h"

#include "python.h"

namespace kp {

void bind_host(nb::module_& module) {
  module.attr("MAX_THREADS") = kMostThreads;
  module.def("host_processor", host_processor);
  module.def("host_instruction_set", host_instruction_set);
  module.def("host_threads", host_threads, nb::arg("cpus"), nb::arg("root") = "");
  module.def("cpu_name", cpu_name);
}

}  // namespace kp
