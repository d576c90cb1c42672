// kernelpick._native. The Python callers check shapes, strides and types; _native.pyi lists it all.
#include "python.h"

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // The kernels and the default selector last until exit.
  kp::bind_contents(module);
  kp::bind_descriptions(module);
  kp::bind_fields(module);
  kp::bind_host(module);
  kp::bind_cpu(module);
  kp::bind_selector(module);
}
