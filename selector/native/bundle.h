// Reads a bundle, as untrusted data. docs/data.md describes the file. Nothing here needs the kernels.
//
// All of it throws std::invalid_argument, with a cause that follows "cannot read the bundle: ".
#pragma once

#include <mutex>

#include "selector/native/eligibility.h"
#include "selector/native/msgpack.h"

namespace kp {

inline constexpr std::string_view kBundleMagic = "\x89KPBUN\r\n";
constexpr std::uint32_t kBundleFormat = 1;
// The magic, and then big-endian: the format and the contents' CRC-32 in 4 bytes each, and their size in 8.
constexpr std::size_t kBundleHeaderBytes = 24;
constexpr std::size_t kMaxBundleBytes = 1 << 30;

// The size that a whole file has, from its first kBundleHeaderBytes.
std::size_t bundle_size(std::string_view start);
// What follows the header of a whole file, once its size and checksum are found right.
std::string_view bundle_contents(std::string_view file);
// Reads no more of a file than its header asks for, so a wrong one is refused at once.
std::string read_bundle_file(const std::string& path);

// The pins, denials and measurements of one device.
struct StoredFacts {
  std::vector<std::string> denied;                       // For every problem.
  std::map<std::string, Facts, std::less<>> by_problem;  // By PackedFields::pack.
};

// A view of a bundle's contents, which must outlive it. Rankers and facts are read and checked when
// they are asked for. Any number of threads may use it.
class Bundle {
 public:
  // Whether a timing of this version of a kernel still counts.
  using IsCurrent = std::function<bool(std::string_view kernel, std::int64_t version)>;

  Bundle() = default;  // No bundle at all.
  explicit Bundle(std::string_view contents);

  bool given() const { return given_; }

  // The devices that it holds measurements and rules of.
  const std::vector<Device>& devices() const { return devices_; }
  // Problems of an operation, field or dtype that is unknown here are left out.
  StoredFacts facts(std::size_t device, const IsCurrent&) const;

  // The devices that it holds a model of.
  const std::vector<Device>& model_devices() const { return model_devices_; }
  // Null if the model lacks the operation. It outlives the bundle.
  std::shared_ptr<const Ranker> ranker(std::size_t model, std::string_view op) const;

 private:
  bool given_ = false;
  std::vector<Device> devices_, model_devices_;
  std::vector<PackedValue> device_entries_, model_entries_;
  mutable std::mutex mutex_;
  mutable std::map<std::pair<std::size_t, std::string>, std::shared_ptr<const Ranker>> rankers_;
};

}  // namespace kp
