#include "kernels/native/reader.h"

#include <cstdint>
#include <cstring>
#include <stdexcept>

#include "operation_list.h"

namespace kp {
namespace {

std::string range_rule(const std::string& subject, Index least, Index most) {
  return subject + " must be an integer from " + std::to_string(least) + " to " + std::to_string(most);
}

}  // namespace

void Reader::reject(const char* field, const std::string& shown, const std::string& rule) {
  fail(field, shown, rule);
  throw std::logic_error("a Reader's fail must throw");
}

Index Reader::size(const char* field, Value value, Index least, Index most) {
  const std::optional<Index> number = integer(value);
  if (!number || *number < least || *number > most) reject(field, shown(value), range_rule(field, least, most));
  return *number;
}

void Reader::read_sizes(const char* field, Value value, const char* names, const Index* least, Index* sizes, Index count) {
  if (length(value) != count)
    reject(field, shown(value), std::string(field) + " must be " + std::to_string(count) + " integers, " + names);
  for (Index i = 0; i < count; ++i) {
    sizes[i] = integer(item(value, i)).value_or(-1);
    if (sizes[i] >= least[i] && sizes[i] <= kMaxSize) continue;
    const std::string rule = size_rule(names, shown(item(value, i)), least[i]);
    reject(field, shown(value), rule);
  }
}

bool Reader::flag(const char* field, Value value) {
  const std::optional<bool> on = truth(value);
  if (!on) reject(field, shown(value), std::string(field) + " must be true or false");
  return *on;
}

std::size_t Reader::one_of(const char* field, Value value, const char* const* allowed, std::size_t count) {
  const std::optional<std::string> word = lower_case(value);
  for (std::size_t i = 0; i < count; ++i)
    if (word == allowed[i]) return i;
  std::string rule = std::string(field) + " must be one of ";
  for (std::size_t i = 0; i < count; ++i) rule += (i ? ", " : "") + std::string(allowed[i]);
  reject(field, shown(value), rule);
}

const char* Reader::dtype(const char* field, Value value) {
  const char* names[std::size(kDtypes)];
  for (std::size_t i = 0; i < std::size(kDtypes); ++i) names[i] = kDtypes[i].name;
  return one_of(field, value, names);
}

std::string size_rule(const char* names, const std::string& shown, Index least) {
  return range_rule("in " + std::string(names) + ", " + shown, least, kMaxSize);
}

// An empty tensor is held to the limit too, so that the products of its other sizes fit.
std::string elements_rule(const Index* shape, std::size_t axes) {
  double elements = 1;
  for (std::size_t i = 0; i < axes; ++i) elements *= std::max<Index>(shape[i], 1);
  return elements <= 0x1p48 ? "" : "a tensor of shape " + tuple_text(shape, axes) + " would exceed 2**48 elements";
}

std::string tuple_text(const Index* sizes, std::size_t count) {
  std::string text = "(";
  for (std::size_t i = 0; i < count; ++i) text += (i ? ", " : "") + std::to_string(sizes[i]);
  return text + ")";
}

// Each problem.cpp defines check_OP.
#define KP_DECLARE(name) CheckedFields check_##name(Reader&, const std::vector<Reader::Value>&);
KP_OPERATIONS(KP_DECLARE)

CheckedFields check_fields(std::string_view op, Reader& reader, const std::vector<Reader::Value>& arguments) {
#define KP_TRY(name) \
  if (op == #name) return check_##name(reader, arguments);
  KP_OPERATIONS(KP_TRY)
  throw std::invalid_argument(std::string(op) + " has no native half");
}

// Each field is a byte with the length of its name, a byte with the length of its value, the name
// and the value. A value is text, a double, or 32-bit integers.
std::string PackedFields::pack(std::string_view op, const CheckedFields& fields) {
  std::string bytes;
  bytes.reserve(32 * fields.size());
  const auto add = [&](std::string_view name, std::string_view value) {
    bytes += char(name.size()), bytes += char(value.size()), bytes += name, bytes += value;
  };
  for (const CheckedField& field : fields) {
    if (field.derived()) continue;
    std::int32_t numbers[Integers::kMost];
    std::copy_n(field.numbers.values, field.numbers.count, numbers);
    std::string_view value(reinterpret_cast<char*>(numbers), field.numbers.count * sizeof *numbers);
    if (field.kind == CheckedField::kText) value = field.text;
    if (field.kind == CheckedField::kReal) value = {reinterpret_cast<const char*>(&field.real), sizeof field.real};
    add(field.name, value);
  }
  add("op", op);
  return bytes;
}

std::string_view PackedFields::text(const char* name) const {
  const std::string_view wanted = name;
  for (std::size_t passed = 0; passed < bytes_.size();) {
    const std::size_t at = next_, name_size = std::uint8_t(bytes_.at(at)), value_size = std::uint8_t(bytes_.at(at + 1));
    const std::size_t size = 2 + name_size + value_size;
    passed += size, next_ = at + size < bytes_.size() ? at + size : 0;
    if (name_size == wanted.size() && bytes_.substr(at + 2, name_size) == wanted) return bytes_.substr(at + 2 + name_size, value_size);
  }
  throw std::invalid_argument("a problem has no " + std::string(wanted));
}

const char* PackedFields::value_of_size(const char* name, std::size_t size) const {
  const std::string_view value = text(name);
  if (value.size() != size) throw std::invalid_argument("a problem's " + std::string(name) + " has the wrong size");
  return value.data();
}

void PackedFields::read(const char* name, Index* values, int count) const {
  std::int32_t number;
  const char* bytes = value_of_size(name, count * sizeof number);
  for (int i = 0; i < count; ++i) std::memcpy(&number, bytes + i * sizeof number, sizeof number), values[i] = number;
}

double PackedFields::real(const char* name) const {
  double value;
  std::memcpy(&value, value_of_size(name, sizeof value), sizeof value);
  return value;
}

}  // namespace kp
