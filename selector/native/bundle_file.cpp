// A bundle's header and checksum.
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "selector/native/bundle.h"

namespace kp {
namespace {

// zlib's CRC-32. Table i holds the effect of a byte that i more follow, so eight go in one step.
std::uint32_t crc32(std::string_view text) {
  static const auto tables = [] {
    std::array<std::array<std::uint32_t, 256>, 8> made{};
    for (std::uint32_t byte = 0; byte < 256; ++byte) {
      std::uint32_t crc = byte;
      for (auto& table : made) {
        for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
        table[byte] = crc;
      }
    }
    return made;
  }();
  std::uint32_t crc = ~0u;
  for (; text.size() >= 8; text.remove_prefix(8)) {
    const std::uint64_t before = crc;
    crc = 0;
    for (int i = 0; i < 8; ++i) crc ^= tables[7 - i][std::uint8_t(text[i] ^ (before >> 8 * i))];
  }
  for (const char byte : text) crc = crc >> 8 ^ tables[0][std::uint8_t(byte ^ crc)];
  return ~crc;
}

struct Header {
  std::uint32_t checksum;
  std::size_t file_size;
};

Header header_of(std::string_view bytes) {
  require(!bytes.empty(), "it is empty");
  require(bytes.substr(0, kBundleMagic.size()) == kBundleMagic.substr(0, bytes.size()),
          "it is not a bundle, or its start is damaged; `kernelpick bundle` writes one");
  require(bytes.size() >= kBundleHeaderBytes, "it is truncated inside its header");
  bytes.remove_prefix(kBundleMagic.size());
  if (const std::uint64_t format = take_big_endian(bytes, 4); format != kBundleFormat)
    throw std::invalid_argument("its format is " + std::to_string(format) + ", and this kernelpick reads " +
                                std::to_string(kBundleFormat) + ": it is from a later version, or damaged");
  const std::uint32_t checksum = take_big_endian(bytes, 4);
  const std::uint64_t size = take_big_endian(bytes, 8);
  require(size <= kMaxBundleBytes - kBundleHeaderBytes, "it is damaged: its header gives a size above the limit of 1 GiB");
  return {checksum, kBundleHeaderBytes + size};
}

}  // namespace

std::size_t bundle_size(std::string_view start) { return header_of(start).file_size; }

std::string_view bundle_contents(std::string_view file) {
  const Header header = header_of(file);
  if (file.size() < header.file_size)
    throw std::invalid_argument("it is truncated: it has " + std::to_string(file.size()) + " of its " +
                                std::to_string(header.file_size) + " bytes");
  require(file.size() == header.file_size, "it is damaged: it is longer than its header says");
  file.remove_prefix(kBundleHeaderBytes);
  require(crc32(file) == header.checksum, "it is damaged: its checksum does not match");
  return file;
}

std::string read_bundle_file(const std::string& path) {
  const auto close = [](std::FILE* file) { std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "rbe"), close);
  const auto failure = [] { return std::invalid_argument(std::generic_category().message(errno)); };
  if (!file) throw failure();
  std::string bytes;
  const auto read_up_to = [&](std::size_t size) {
    for (char chunk[1 << 14]; bytes.size() < size && !std::feof(file.get());) {
      const std::size_t count = std::fread(chunk, 1, std::min(sizeof chunk, size - bytes.size()), file.get());
      if (std::ferror(file.get())) throw failure();
      bytes.append(chunk, count);
    }
  };
  read_up_to(kBundleHeaderBytes);
  read_up_to(bundle_size(bytes) + 1);  // One more byte shows a file that is too long.
  return bytes;
}

}  // namespace kp
