// Opens selectors over the shipped models, which this file embeds. Python has them as files, so
// only the libraries without Python link it.
#include <cstdlib>

#include "selector/native/bundle.h"
#include "selector/native/selector.h"

asm(".pushsection .rodata\n"
    "kp_shipped_start: .incbin \"" KP_SHIPPED_MODELS "\"\n"
    "kp_shipped_end:\n"
    ".globl kp_shipped_start, kp_shipped_end\n"
    ".hidden kp_shipped_start, kp_shipped_end\n"
    ".popsection");
extern "C" __attribute__((visibility("hidden"))) const char kp_shipped_start[], kp_shipped_end[];

namespace kp {
namespace {

const Bundle& shipped() {
  static const Bundle bundle({kp_shipped_start, std::uintptr_t(kp_shipped_end) - std::uintptr_t(kp_shipped_start)});
  return bundle;
}

// `read` gives the whole file.
template <class Read>
std::shared_ptr<const Selector> open_bundle(const Device& device, const std::string& label, const Read& read) {
  try {
    const auto file = read();
    return std::make_shared<Selector>(device, Bundle(bundle_contents(file)), shipped());
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument("cannot read " + label + ": " + error.what());
  }
}

}  // namespace

std::shared_ptr<const Selector> Selector::open(const Device& device) {
  const char* path = std::getenv("KERNELPICK_BUNDLE");
  return path && *path ? open_file(device, path) : open_bytes(device, {});
}

std::shared_ptr<const Selector> Selector::open_file(const Device& device, const std::string& path) {
  return open_bundle(device, "the bundle " + path, [&] { return read_bundle_file(path); });
}

std::shared_ptr<const Selector> Selector::open_bytes(const Device& device, std::string_view bundle) {
  if (bundle.empty()) return std::make_shared<Selector>(device, Bundle(), shipped());
  return open_bundle(device, "the bundle", [&] { return bundle; });
}

}  // namespace kp
