// Python's problems, devices and kernels as the core sees them. All of this needs the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "kernels/native/kernel.h"

namespace kp {

namespace nb = nanobind;

// An interned string. `name` must be a literal, or last as long as one.
nb::handle interned(const char* name);
inline nb::object field(nb::handle object, const char* name) { return nb::getattr(object, interned(name)); }
// Sets an attribute, even of a frozen dataclass.
void set_field(nb::handle object, const char* name, nb::handle value);
std::string_view text_of(nb::handle text);

// Takes over the result of a function of Python's C interface, or throws its error.
inline nb::object owned(PyObject* result) {
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

// Each of these points back at its argument, which must outlive it.
std::unique_ptr<Problem> problem_of(nb::handle problem);
// The same, but throws unless the problem is of the kernel's op.
std::unique_ptr<Problem> problem_for(const Kernel& kernel, nb::handle problem);
Device device_of(nb::handle device);

Constraints constraints_of(nb::handle constraints);
nb::object to_python(const Reason& reason);

// The C++ kernel behind a Python one or, if it describes itself in Python, one that asks it.
class KernelHandle {
 public:
  explicit KernelHandle(nb::handle kernel);
  const Kernel& operator*() const { return *kernel_; }

 private:
  std::unique_ptr<Kernel> adapter_;
  const Kernel* kernel_;
};

void bind_contents(nb::module_& module);
void bind_descriptions(nb::module_& module);
void bind_fields(nb::module_& module);
void bind_host(nb::module_& module);
void bind_cpu(nb::module_& module);
void bind_selector(nb::module_& module);

}  // namespace kp
