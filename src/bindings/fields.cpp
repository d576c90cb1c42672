// Python's values as the rules for fields read them, and checked fields as Python's values.
#include "kernels/native/reader.h"
#include "python.h"

namespace kp {
namespace {

bool is_numpy(nb::handle value, const char* type) {
  return nb::isinstance(value, field(nb::module_::import_("numpy"), type));
}

bool is_sequence(nb::handle value) {
  if (PyTuple_Check(value.ptr()) || PyList_Check(value.ptr())) return true;
  return PySequence_Check(value.ptr()) && is_numpy(value, "ndarray") && nb::cast<int>(field(value, "ndim")) > 0;
}

// The result of one of Python's conversions, which is absent if the value was of another kind or too large.
template <class Number>
std::optional<Number> unless_refused(Number number) {
  if (number != -1 || !PyErr_Occurred()) return number;
  if (!PyErr_ExceptionMatches(PyExc_TypeError) && !PyErr_ExceptionMatches(PyExc_OverflowError)) throw nb::python_error();
  PyErr_Clear();
  return {};
}

// Reads on behalf of a Python `Fields`, which words the errors.
class PythonReader final : public Reader {
 public:
  explicit PythonReader(nb::handle fields) : fields_(fields) {}

  bool is_none(Value value) override { return value == Py_None; }

  std::optional<Index> integer(Value value) override {
    if (PyBool_Check(object(value))) return {};
    const Index number = PyLong_CheckExact(object(value)) ? PyLong_AsSsize_t(object(value))
                                                          : PyNumber_AsSsize_t(object(value), PyExc_OverflowError);
    return unless_refused(number);
  }

  std::optional<double> real(Value value) override {
    if (PyBool_Check(object(value)) || length(value)) return {};
    return unless_refused(PyFloat_AsDouble(object(value)));
  }

  std::optional<bool> truth(Value value) override {
    if (PyBool_Check(object(value))) return value == Py_True;
    if (is_numpy(object(value), "bool_")) return bool(nb::bool_(nb::handle(object(value))));
    const Index number = PyLong_Check(object(value)) ? integer(value).value_or(-1) : -1;
    return number == 0 || number == 1 ? std::optional<bool>(number) : std::nullopt;
  }

  std::optional<Index> length(Value value) override {
    return is_sequence(object(value)) ? std::optional<Index>(nb::len(object(value))) : std::nullopt;
  }

  // Every word that a rule allows is in ASCII.
  std::optional<std::string> lower_case(Value value) override {
    if (!PyUnicode_Check(object(value))) return {};
    std::string word(PyUnicode_IS_ASCII(object(value)) ? text_of(object(value)) : "?");
    for (char& letter : word) letter = Py_TOLOWER(letter);
    return word;
  }

  Value item(Value sequence, Index place) override {
    nb::object found = owned(PySequence_GetItem(object(sequence), place));
    // A number is read at once, but a sequence is in use while its own items are fetched.
    return (PyLong_CheckExact(found.ptr()) ? number_ = std::move(found) : items_.emplace_back(std::move(found))).ptr();
  }

  std::string shown(Value value) override {
    const nb::object text = nb::module_::import_("reprlib").attr("repr")(nb::handle(object(value)));
    return nb::bytes(text.attr("encode")("utf-8", "backslashreplace")).c_str();
  }

  void fail(const char* name, const std::string& shown, const std::string& rule) override {
    fields_.attr("reject_shown")(name, shown, rule);
  }

 private:
  static PyObject* object(Value value) { return static_cast<PyObject*>(value); }

  nb::handle fields_;
  nb::object number_;
  std::vector<nb::object> items_;
};

// Tuples of integers can be in no cycle, so the garbage collector need never look at them.
template <class Item>
nb::object tuple_of(int count, const Item& item) {
  nb::object tuple = owned(PyTuple_New(count));
  for (int i = 0; i < count; ++i) PyTuple_SET_ITEM(tuple.ptr(), i, item(i).release().ptr());
  PyObject_GC_UnTrack(tuple.ptr());
  return tuple;
}

nb::object integers(const Index* numbers, int count) {
  return tuple_of(count, [&](int i) { return owned(PyLong_FromSsize_t(numbers[i])); });
}

// Most strides, dilations and paddings are two equal small numbers, and problems share those.
nb::object pair_of(const Index* numbers) {
  static nb::handle shared[8];
  if (numbers[0] != numbers[1] || std::size_t(numbers[0]) >= std::size(shared)) return integers(numbers, 2);
  nb::handle& pair = shared[numbers[0]];
  if (!pair) pair = integers(numbers, 2).release();
  return nb::borrow(pair);
}

nb::object value_of(const CheckedField& field) {
  const Index* numbers = field.numbers.values;
  const int count = field.numbers.count;
  switch (field.kind) {
    case CheckedField::kSize: return nb::int_(numbers[0]);
    case CheckedField::kFlag: return nb::bool_(numbers[0] != 0);
    case CheckedField::kText: return nb::borrow(interned(field.text));
    case CheckedField::kReal: return nb::float_(field.real);
    case CheckedField::kPairs: return tuple_of(count / 2, [&](int i) { return pair_of(numbers + 2 * i); });
    default: return count == 2 ? pair_of(numbers) : integers(numbers, count);
  }
}

void set_fields(nb::handle problem, nb::handle fields, std::string_view op, nb::tuple given) {
  if (!PyObject_IS_GC(problem.ptr())) throw nb::type_error("a problem must be an instance of a Python class");
  PythonReader reader(fields);
  PyObject** first = PySequence_Fast_ITEMS(given.ptr());
  const CheckedFields checked = check_fields(op, reader, std::vector<Reader::Value>(first, first + given.size()));
  for (const CheckedField& each : checked) set_field(problem, each.name, value_of(each));
  const std::string packed = PackedFields::pack(op, checked);
  set_field(problem, "_packed", nb::bytes(packed.data(), packed.size()));
  PyObject_GC_UnTrack(problem.ptr());  // It is frozen, and holds only numbers and text.
}

}  // namespace

void bind_fields(nb::module_& module) {
  const auto any = nb::arg().none();
  const auto given = nb::arg();
  module.attr("MAX_SIZE") = kMaxSize;
  module.def("set_fields", set_fields);
  module.def("is_sequence", is_sequence, any);
  module.def("read_size", [](nb::handle fields, const char* name, nb::handle value, Index least, Index most) {
    return PythonReader(fields).size(name, value.ptr(), least, most);
  }, given, given, any, given, given);
  module.def("read_flag", [](nb::handle fields, const char* name, nb::handle value) {
    return PythonReader(fields).flag(name, value.ptr());
  }, given, given, any);
  module.def("read_word", [](nb::handle fields, const char* name, nb::handle value, nb::tuple allowed) {
    std::vector<const char*> words;
    for (const nb::handle word : allowed) words.push_back(text_of(word).data());
    return nb::object(allowed[PythonReader(fields).one_of(name, value.ptr(), words.data(), words.size())]);
  }, given, given, any, given);
}

}  // namespace kp
