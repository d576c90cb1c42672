#include "selector/native/msgpack.h"

#include <cstring>
#include <string>

#include "selector/native/forest.h"

namespace kp {
namespace {

constexpr const char* kKindNames[] = {"nothing", "a flag", "an integer", "a number", "text", "bytes", "a list", "a map"};

std::string_view take_bytes(std::string_view& bytes, std::uint64_t count) {
  require(count <= bytes.size(), "a value runs past its end");
  const std::string_view taken = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return taken;
}

template <class To, class From>
To with_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace

std::uint64_t take_big_endian(std::string_view& bytes, std::size_t count) {
  std::uint64_t number = 0;
  for (const unsigned char byte : take_bytes(bytes, count)) number = number << 8 | byte;
  return number;
}

PackedValue PackedValue::take_head(std::string_view& bytes) {
  const auto made = [&](Kind kind, std::int64_t number) {
    PackedValue value;
    value.kind_ = kind, value.number_ = number;
    if (kind == kText || kind == kBytes) value.body_ = take_bytes(bytes, number);
    return value;
  };
  const int tag = take_big_endian(bytes, 1);
  // Within a family of tags, each is followed by twice as many bytes as the one before.
  const auto following = [&](int first_tag, int first_size) { return take_big_endian(bytes, first_size << (tag - first_tag)); };
  switch (tag) {
    case 0x00 ... 0x7f: return made(kInteger, tag);
    case 0x80 ... 0x8f: return made(kMap, tag - 0x80);
    case 0x90 ... 0x9f: return made(kList, tag - 0x90);
    case 0xa0 ... 0xbf: return made(kText, tag - 0xa0);
    case 0xc0: return made(kNil, 0);
    case 0xc2 ... 0xc3: return made(kFlag, tag - 0xc2);
    case 0xc4 ... 0xc6: return made(kBytes, following(0xc4, 1));
    case 0xca: return made(kReal, with_bits<std::int64_t>(double(with_bits<float>(std::uint32_t(following(0xca, 4))))));
    case 0xcb: return made(kReal, following(0xcb, 8));
    case 0xcc ... 0xcf: {
      const std::int64_t number = following(0xcc, 1);
      require(number >= 0, "an integer is too large");
      return made(kInteger, number);
    }
    case 0xd0 ... 0xd3: {
      const int unused_bits = 64 - (8 << (tag - 0xd0));
      return made(kInteger, std::int64_t(following(0xd0, 1) << unused_bits) >> unused_bits);
    }
    case 0xd9 ... 0xdb: return made(kText, following(0xd9, 1));
    case 0xdc ... 0xdd: return made(kList, following(0xdc, 2));
    case 0xde ... 0xdf: return made(kMap, following(0xde, 2));
    case 0xe0 ... 0xff: return made(kInteger, tag - 0x100);
    default: throw std::invalid_argument("a value is of an unknown kind");
  }
}

// It counts the items that are still to come, where recursion would let a file overflow the stack.
PackedValue PackedValue::take(std::string_view& bytes) {
  PackedValue value = take_head(bytes);
  if (!value.items()) return value;
  const std::string_view from = bytes;
  for (std::uint64_t left = value.items(); left; left += take_head(bytes).items() - 1)
    require(left <= bytes.size(), "a value runs past its end");
  value.body_ = from.substr(0, from.size() - bytes.size());
  return value;
}

PackedValue PackedValue::whole(std::string_view bytes) {
  const PackedValue value = take(bytes);
  require(bytes.empty(), "something follows its last value");
  return value;
}

double PackedValue::real() const { return kind_ == kInteger ? double(number_) : (expect(kReal), with_bits<double>(number_)); }

PackedValue PackedValue::item(std::int64_t place) const {
  require(place >= 0 && place < length(), "a list is too short");
  std::string_view rest = body_;
  while (place--) take(rest);
  return take(rest);
}

std::optional<PackedValue> PackedValue::find(std::string_view key) const {
  expect(kMap);
  for (std::string_view rest = body_; !rest.empty(); take(rest))
    if (take(rest).text() == key) return take(rest);
  return {};
}

PackedValue PackedValue::operator[](std::string_view key) const {
  if (const auto found = find(key)) return *found;
  throw std::invalid_argument("it lacks the field " + std::string(key));
}

void PackedValue::expect(Kind kind) const {
  if (kind_ != kind) throw std::invalid_argument(std::string("it has ") + kKindNames[kind_] + " in place of " + kKindNames[kind]);
}

}  // namespace kp
