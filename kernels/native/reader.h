// Turns the spellings that callers give for a problem's fields into canonical values, or rejects them.
#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string>

#include "kernels/native/problem.h"

namespace kp {

constexpr Index kMaxSize = (Index(1) << 31) - 1;

using Pair = std::array<Index, 2>;
using Shape = std::array<Index, 4>;

// The rules for fields. A host derives from it to say what its own values are.
class Reader {
 public:
  using Value = void*;  // One of the host's values, as a caller spelled it.

  // Whether the caller left the field out, for one whose default follows from the others.
  virtual bool is_none(Value) = 0;

  // Each of these is absent for a value of another kind.
  virtual std::optional<Index> integer(Value) = 0;  // Also absent if it does not fit.
  virtual std::optional<double> real(Value) = 0;    // An integer is a real number too.
  virtual std::optional<bool> truth(Value) = 0;
  virtual std::optional<Index> length(Value) = 0;
  virtual std::optional<std::string> lower_case(Value) = 0;

  virtual Value item(Value sequence, Index place) = 0;
  // A short form of the value, for a message.
  virtual std::string shown(Value) = 0;
  // Throws the host's error, which names the action, the field, its value and the rule.
  virtual void fail(const char* field, const std::string& shown, const std::string& rule) = 0;

  [[noreturn]] void reject(const char* field, const std::string& shown, const std::string& rule);

  Index size(const char* field, Value, Index least, Index most = kMaxSize);
  // `names` says what the sizes are, as in "(h, w)".
  template <std::size_t kCount>
  std::array<Index, kCount> sizes(const char* field, Value value, const char* names, std::array<Index, kCount> least) {
    std::array<Index, kCount> read;
    read_sizes(field, value, names, least.data(), read.data(), kCount);
    return read;
  }
  // A size for each axis, or one that stands for them all.
  template <std::size_t kCount>
  std::array<Index, kCount> per_axis(const char* field, Value value, Index least, const char* names) {
    std::array<Index, kCount> all;
    const bool listed = length(value).has_value();
    all.fill(listed ? least : size(field, value, least));
    return listed ? sizes(field, value, names, all) : all;
  }
  Pair pair(const char* field, Value value, Index least, const char* names = "(h, w)") { return per_axis<2>(field, value, least, names); }
  bool flag(const char* field, Value);
  // The place in `allowed` of a word in any case.
  std::size_t one_of(const char* field, Value, const char* const* allowed, std::size_t count);
  template <std::size_t kCount>
  const char* one_of(const char* field, Value value, const char* const (&allowed)[kCount]) {
    return allowed[one_of(field, value, allowed, kCount)];
  }
  const char* dtype(const char* field, Value);

 protected:
  ~Reader() = default;

 private:
  void read_sizes(const char* field, Value, const char* names, const Index* least, Index* sizes, Index count);
};

// The rule that one of several sizes breaks if it is out of range.
std::string size_rule(const char* names, const std::string& shown, Index least);
// The rule that a tensor of this shape breaks by having too many elements, or nothing.
std::string elements_rule(const Index* shape, std::size_t axes);
// As in "(3, 4)".
std::string tuple_text(const Index* sizes, std::size_t count);
template <std::size_t kCount>
std::string tuple_text(const std::array<Index, kCount>& sizes) { return tuple_text(sizes.data(), kCount); }

// The integers of one field.
struct Integers {
  static constexpr int kMost = 6;

  Index values[kMost];
  int count = 0;

  Integers() = default;
  template <class... Rest>
  Integers(Index first, Rest... rest) : values{first, rest...}, count(1 + sizeof...(rest)) {}
  template <std::size_t kCount>
  Integers(const std::array<Index, kCount>& sizes) : count(kCount) {
    static_assert(kCount <= kMost);
    std::copy(sizes.begin(), sizes.end(), values);
  }
  Index operator[](int place) const { return values[place]; }
};

// A field in its canonical form. The name and the text are literals.
struct CheckedField {
  // A shape is any tuple of sizes, such as a stride. Pairs are a tuple of (before, after), as a padding is.
  enum Kind { kSize, kFlag, kText, kReal, kShape, kPairs };

  const char* name;
  Kind kind;
  Integers numbers = {};
  const char* text = nullptr;
  double real = 0;

  // Adding zero makes minus zero the same field as zero.
  static CheckedField of_real(const char* name, double value) { return {name, kReal, {}, nullptr, value + 0.0}; }

  // A name that starts with an underscore marks a value that follows from the fields proper.
  bool derived() const { return name[0] == '_'; }
};

using CheckedFields = std::vector<CheckedField>;

// Applies all of an operation's rules. `arguments` has a value for each field, in the order of the
// constructor in its problem.py. Throws std::invalid_argument if the operation has no native half.
CheckedFields check_fields(std::string_view op, Reader& reader, const std::vector<Reader::Value>& arguments);

// An operation's name and checked fields as one string of bytes, which only equal problems share.
class PackedFields final : public Fields {
 public:
  static std::string pack(std::string_view op, const CheckedFields& fields);

  // The bytes must outlive it.
  explicit PackedFields(std::string_view bytes) : bytes_(bytes) {}

  void read(const char* name, Index* values, int count) const override;
  std::string_view text(const char* name) const override;
  double real(const char* name) const override;

 private:
  const char* value_of_size(const char* name, std::size_t size) const;

  std::string_view bytes_;
  mutable std::size_t next_ = 0;  // Where a search starts: fields are mostly read in their order.
};

}  // namespace kp
