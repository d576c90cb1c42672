#include "kernels/native/arguments.h"

#include <stdexcept>

#include "kernels/native/kernel.h"

namespace kp {
namespace {

class ArgumentReader final : public Reader {
 public:
  explicit ArgumentReader(std::string_view op) : op_(op) {}

  static Value value_of(const Argument& argument) { return const_cast<Argument*>(&argument); }

  bool is_none(Value value) override { return held<std::monostate>(value); }

  std::optional<Index> integer(Value value) override { return copied(held<Index>(value)); }

  std::optional<double> real(Value value) override {
    if (const Index* whole = held<Index>(value)) return double(*whole);
    return copied(held<double>(value));
  }

  std::optional<bool> truth(Value value) override {
    const Index number = integer(value).value_or(-1);
    return number == 0 || number == 1 ? std::optional<bool>(number) : std::nullopt;
  }

  std::optional<Index> length(Value value) override {
    const auto* list = held<Argument::List>(value);
    return list ? std::optional<Index>(list->size()) : std::nullopt;
  }

  std::optional<std::string> lower_case(Value value) override {
    std::optional<std::string> word = copied(held<std::string>(value));
    if (!word) return word;
    for (char& letter : *word)
      if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
    return word;
  }

  Value item(Value sequence, Index place) override { return value_of(held<Argument::List>(sequence)->at(place)); }

  std::string shown(Value value) override {
    if (const Index* whole = held<Index>(value)) return std::to_string(*whole);
    if (const double* number = held<double>(value)) return Reason("%g", *number).text();
    if (const auto* word = held<std::string>(value)) return "'" + *word + "'";
    if (is_none(value)) return "None";
    std::string text;
    for (const Argument& each : *held<Argument::List>(value)) text += (text.empty() ? "" : ", ") + shown(value_of(each));
    return "(" + text + ")";
  }

  void fail(const char* field, const std::string& shown, const std::string& rule) override {
    throw std::invalid_argument("cannot plan " + std::string(op_) + " with " + field + "=" + shown + ": " + rule);
  }

 private:
  template <class T>
  static const T* held(Value value) { return std::get_if<T>(&static_cast<const Argument*>(value)->value); }

  template <class T>
  static std::optional<T> copied(const T* found) { return found ? std::optional<T>(*found) : std::nullopt; }

  std::string_view op_;
};

}  // namespace

CheckedProblem check_problem(std::string_view op, const Argument::List& arguments) {
  ArgumentReader reader(op);
  std::vector<Reader::Value> values;
  for (const Argument& argument : arguments) values.push_back(ArgumentReader::value_of(argument));
  CheckedProblem checked{check_fields(op, reader, values), {}, {}};
  checked.packed = PackedFields::pack(op, checked.fields);
  checked.problem = read_problem(op, PackedFields(checked.packed));
  return checked;
}

}  // namespace kp
