// Tells whether Python's containers still hold the very same objects. It runs before each call of a
// model, when the last call has flushed the caches, so it compares addresses and reads ahead.
#include "python.h"

namespace kp {
namespace {

// Passes each object in `container` to `take`, until that returns false.
template <class Take>
bool each_in(PyObject* container, Take take) {
  if (PyDict_Check(container)) {
    PyObject *key, *value;
    for (Py_ssize_t position = 0; PyDict_Next(container, &position, &key, &value);)
      if (!take(key) || !take(value)) return false;
    return true;
  }
  if (PyList_Check(container)) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(container); ++i)
      if (!take(PyList_GET_ITEM(container, i))) return false;
    return true;
  }
  return take(reinterpret_cast<PyObject*>(Py_TYPE(container))) && take(owned(PyObject_GenericGetDict(container, nullptr)).ptr());
}

// The tuple itself marks the end of each container, since none of them can hold it.
template <class Take>
bool each_in_all(const nb::tuple& containers, Take take) {
  constexpr Py_ssize_t kAhead = 8;
  const auto at = [&](Py_ssize_t i) { return PyTuple_GET_ITEM(containers.ptr(), i); };
  const Py_ssize_t count = PyTuple_GET_SIZE(containers.ptr());
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (i + kAhead < count) __builtin_prefetch(at(i + kAhead));
    if (!each_in(at(i), take) || !take(containers.ptr())) return false;
  }
  return true;
}

nb::list contents(const nb::tuple& containers) {
  nb::list found;
  each_in_all(containers, [&](PyObject* object) {
    found.append(nb::handle(object));
    return true;
  });
  return found;
}

bool have_contents(const nb::tuple& containers, const nb::list& expected) {
  Py_ssize_t next = 0;
  return each_in_all(containers, [&](PyObject* object) {
    return next < PyList_GET_SIZE(expected.ptr()) && PyList_GET_ITEM(expected.ptr(), next++) == object;
  });
}

}  // namespace

void bind_contents(nb::module_& module) {
  module.def("contents", contents);
  module.def("have_contents", have_contents);
}

}  // namespace kp
