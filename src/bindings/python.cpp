#include "python.h"

#include <cstdint>

#include "kernels/native/reader.h"
#include "selector/native/stored.h"

namespace kp {
namespace {

// A problem of an operation that is written in Python alone.
class PythonProblem final : public Problem {
 public:
  explicit PythonProblem(nb::handle problem) : op_(text_of(field(problem, "op"))) {
    op = op_;
    dtype = dtype_named(text_of(field(problem, "dtype")));
    flops = nb::cast<double>(field(problem, "flops")), bytes = nb::cast<double>(field(problem, "nbytes"));
  }

  void describe(Features& features, Index units) const override {
    const nb::object operation = nb::module_::import_("kernelpick.kernels.operations").attr("OPERATIONS")[op_.c_str()];
    for (const nb::handle value : operation.attr("features")(nb::handle(static_cast<PyObject*>(host)), units)) {
      if (features.count == Features::kMost) throw std::invalid_argument("an operation has too many features");
      features.add("", nb::cast<double>(nb::float_(value)));
    }
  }

 private:
  std::string op_;
};

class PythonKernel final : public Kernel {
 public:
  explicit PythonKernel(nb::handle kernel) : kernel_(nb::borrow(kernel)) {
    name = text_of(field(kernel, "name")), op = text_of(field(kernel, "op"));
    backend = text_of(field(kernel, "backend")), family = text_of(field(kernel, "family"));
    counterpart = text_of(field(kernel, "counterpart"));
    exact = nb::cast<bool>(field(kernel, "exact"));
    for (const nb::handle dtype : field(kernel, "dtypes")) dtypes.add(dtype_named(text_of(dtype)));
  }

  Reason declines(const Problem& problem, const Device& device) const override {
    const nb::object reason = ask("declines", problem, device);
    return reason.is_none() ? Reason() : Reason(std::string(text_of(reason)));
  }
  double error(const Problem& problem) const override { return number(ask("error", problem)); }
  double workspace(const Problem& p, const Device& d) const override { return number(ask("workspace", p, d)); }
  double estimate_ms(const Problem& p, const Device& d) const override { return number(ask("estimate_ms", p, d)); }
  double estimate_prepare_ms(const Problem& p, const Device& d) const override {
    return number(ask("estimate_prepare_ms", p, d));
  }

 private:
  template <class... Arguments>
  nb::object ask(const char* method, const Arguments&... arguments) const {
    return kernel_.attr(interned(method))(nb::handle(static_cast<PyObject*>(arguments.host))...);
  }
  static double number(nb::handle value) { return double(nb::float_(value)); }

  nb::object kernel_;
};

std::optional<double> limit_of(nb::handle value) {
  if (value.is_none()) return {};
  const double limit = PyFloat_AsDouble(value.ptr());
  if (limit != -1 || !PyErr_Occurred()) return limit;
  if (!PyErr_ExceptionMatches(PyExc_OverflowError)) throw nb::python_error();
  PyErr_Clear();  // An integer too large for a double limits nothing.
  return std::numeric_limits<double>::infinity();
}

}  // namespace

// A small table, indexed by the literal's address, stands before Python's own table of names.
nb::handle interned(const char* name) {
  static std::pair<const char*, PyObject*> recent[1024];
  auto& [known, text] = recent[std::uint64_t(std::uintptr_t(name)) * 0x9e3779b97f4a7c15 >> 54];
  // A name that is displaced keeps its reference, as its handle may still be in use.
  if (known != name) text = owned(PyUnicode_InternFromString(name)).release().ptr(), known = name;
  return text;
}

void set_field(nb::handle object, const char* name, nb::handle value) {
  if (PyObject_GenericSetAttr(object.ptr(), interned(name).ptr(), value.ptr())) throw nb::python_error();
}

std::string_view text_of(nb::handle text) {
  Py_ssize_t size;
  const char* data = PyUnicode_AsUTF8AndSize(text.ptr(), &size);
  if (!data) throw nb::python_error();
  return {data, std::size_t(size)};
}

std::unique_ptr<Problem> problem_of(nb::handle problem) {
  const nb::bytes packed = nb::cast<nb::bytes>(field(problem, "_packed"));
  std::unique_ptr<Problem> read = read_problem(text_of(field(problem, "op")), PackedFields({packed.c_str(), packed.size()}));
  if (!read) read = std::make_unique<PythonProblem>(problem);
  read->host = problem.ptr();
  return read;
}

std::unique_ptr<Problem> problem_for(const Kernel& kernel, nb::handle problem) {
  std::unique_ptr<Problem> read = problem_of(problem);
  if (read->op != kernel.op) throw std::invalid_argument(kernel.name + " computes " + kernel.op);
  return read;
}

Device device_of(nb::handle device) {
  const auto text = [&](const char* name) { return std::string(text_of(field(device, name))); };
  Device read{text("name"), text("backend"), text("isa"), nb::cast<int>(field(device, "threads")), 0, device.ptr()};
  for (const nb::handle name : field(device, "capabilities")) read.capabilities |= capability_bit(text_of(name));
  return read;
}

Constraints constraints_of(nb::handle constraints) {
  return {limit_of(field(constraints, "max_workspace")), limit_of(field(constraints, "max_error")),
          bool(nb::bool_(field(constraints, "exact")))};
}

nb::object to_python(const Reason& reason) { return reason ? nb::cast(reason.text()) : nb::none(); }

KernelHandle::KernelHandle(nb::handle kernel) {
  const nb::object native = field(kernel, "native");
  if (native.is_none()) adapter_ = std::make_unique<PythonKernel>(kernel);
  kernel_ = adapter_ ? adapter_.get() : nb::cast<const Kernel*>(native);
}

}  // namespace kp
