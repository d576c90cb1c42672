// The library's one export, which ONNX Runtime calls when a user registers it with a session's options.
#include <charconv>
#include <deque>

#include "kernels/cpu/native/host.h"
#include "selector/native/bundle.h"
#include "src/onnxruntime/operator.h"
#include "src/onnxruntime/program.h"

namespace kp::onnx {
namespace {

struct Registration {
  const OrtApi* table;  // A process may hold several copies of ONNX Runtime.
  Operator op;
  OrtCustomOpDomain* domain = nullptr;

  Registration(const OrtApi* table, Settings settings) : table(table), op(table, std::move(settings)) {
    op.runtime.check(op.runtime.CreateCustomOpDomain("ai.kernelpick", &domain));
    op.runtime.check(op.runtime.CustomOpDomain_Add(domain, &op));
  }
};

std::optional<std::string> entry(const Runtime& runtime, const OrtSessionOptions* options, const char* key) {
  int present;
  runtime.check(runtime.HasSessionConfigEntry(options, key, &present));
  return present ? std::optional(runtime.text(runtime.GetSessionConfigEntry, options, key)) : std::nullopt;
}

int read_threads(const std::string& text) {
  int threads = -1;
  const char* end = text.data() + text.size();
  if (std::from_chars(text.data(), end, threads).ptr != end || threads < 0 || threads > kMostThreads)
    refuse("kernelpick.threads must be an integer from 0 to " + std::to_string(kMostThreads) + ", not '" + text + "'");
  return threads;
}

// It is read and checked now, so that a bad one stops a model from loading, and not its first call.
std::string read_bundle(const std::string& path) {
  if (path.empty()) return {};
  Selector::open_file(host_device(1), path);
  return read_bundle_file(path);
}

Settings read_settings(const Runtime& runtime, const OrtSessionOptions* options) {
  const char* named = std::getenv("KERNELPICK_BUNDLE");
  return {read_bundle(entry(runtime, options, "kernelpick.bundle").value_or(named ? named : "")),
          entry(runtime, options, "kernelpick.trace").value_or(""), read_threads(entry(runtime, options, "kernelpick.threads").value_or("0"))};
}

void register_with(const OrtApi* table, OrtSessionOptions* options) {
  // ONNX Runtime never says when it is done with a domain, so these outlast even static destructors.
  static auto& all = *new std::deque<Registration>;
  static std::mutex registering;
  const Runtime runtime(table);
  Settings settings = read_settings(runtime, options);
  const std::lock_guard<std::mutex> lock(registering);
  std::size_t number = 0;
  while (number < all.size() && !(all[number].table == table && all[number].op.settings == settings)) ++number;

  // Options that had the domain twice would open no session.
  constexpr char kMark[] = "kernelpick.registration";
  if (const std::optional<std::string> earlier = entry(runtime, options, kMark))
    return graph::require(*earlier == std::to_string(number), "these options already have the library, with other settings or another bundle");
  if (number == all.size()) all.emplace_back(table, std::move(settings));
  runtime.check(runtime.AddCustomOpDomain(options, all[number].domain));
  runtime.check(runtime.AddSessionConfigEntry(options, kMark, std::to_string(number).c_str()));
}

}  // namespace
}  // namespace kp::onnx

extern "C" __attribute__((visibility("default"))) OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const kp::onnx::abi::ApiBase* base) {
  using namespace kp::onnx;
  const OrtApi* table = base->GetApi(kp::onnx::abi::kVersion);
  if (!table) return kp::onnx::abi::first_entry(base->GetApi(1))(kp::onnx::abi::ErrorCode::fail, "kernelpick needs ONNX Runtime 1.17 or later");
  return Runtime(table).status_of([&] { register_with(table, options); });
}
