// Reads MessagePack in place, as untrusted data.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace kp {

// One value, as a view of its bytes. Asking for another kind than it is, or for more than it holds,
// throws std::invalid_argument.
class PackedValue {
 public:
  enum Kind { kNil, kFlag, kInteger, kReal, kText, kBytes, kList, kMap };

  // Checks that `bytes` are exactly one value, with every length inside them.
  static PackedValue whole(std::string_view bytes);

  Kind kind() const { return kind_; }
  bool nil() const { return kind_ == kNil; }
  bool flag() const { return expect(kFlag), number_ != 0; }
  std::int64_t integer() const { return expect(kInteger), number_; }
  // An integer is a real number too.
  double real() const;
  std::string_view text() const { return expect(kText), body_; }
  std::string_view bytes() const { return expect(kBytes), body_; }

  // Calls visit(item) for each item of a list.
  template <class Visit>
  void each(const Visit& visit) const {
    expect(kList);
    for (std::string_view rest = body_; !rest.empty();) visit(take(rest));
  }

  // Calls visit(key, value) for each entry of a map whose keys are text.
  template <class Visit>
  void each_entry(const Visit& visit) const {
    expect(kMap);
    for (std::string_view rest = body_; !rest.empty();) {
      const std::string_view key = take(rest).text();
      visit(key, take(rest));
    }
  }

  // Of a list.
  std::int64_t length() const { return expect(kList), number_; }
  PackedValue item(std::int64_t place) const;

  // Of a map.
  std::optional<PackedValue> find(std::string_view key) const;
  PackedValue operator[](std::string_view key) const;

 private:
  // These remove what they read from the front of `bytes`. The first leaves a list's or a map's items.
  static PackedValue take_head(std::string_view& bytes);
  static PackedValue take(std::string_view& bytes);

  std::uint64_t items() const { return kind_ == kList ? number_ : kind_ == kMap ? 2 * number_ : 0; }
  void expect(Kind) const;

  Kind kind_ = kNil;
  std::int64_t number_ = 0;  // A flag, an integer, the bits of a double, or a count of items or entries.
  std::string_view body_;
};

// Removes so many bytes from the front, and returns them as a big-endian number.
std::uint64_t take_big_endian(std::string_view& bytes, std::size_t count);

}  // namespace kp
