// Selects among the CPU catalog's kernels with no Python, from a bundle and the shipped models.
#pragma once

#include "selector/native/ranking.h"

namespace kp {

class Bundle;

// What is known of one CPU device. It is immutable, so any number of threads may use it. Opening
// one takes milliseconds, and a ranking microseconds.
class Selector {
 public:
  // These three are in the CMake target kernelpick_shipped, which embeds the shipped models. They
  // throw std::invalid_argument, with the cause, for a bundle that cannot be read or is damaged.
  //
  // From the file that KERNELPICK_BUNDLE names, or without it from the shipped models alone.
  static std::shared_ptr<const Selector> open(const Device&);
  static std::shared_ptr<const Selector> open_file(const Device&, const std::string& path);
  // The bytes are read during the call only. With none, the shipped models alone answer.
  static std::shared_ptr<const Selector> open_bytes(const Device&, std::string_view bundle);

  // Neither bundle need outlive it.
  Selector(Device, const Bundle& tuned, const Bundle& shipped);
  Selector(const Selector&) = delete;
  ~Selector();

  const Device& device() const { return device_; }

  // `packed` is PackedFields::pack of the problem's checked fields, by which its pins and
  // measurements are found. The selector and the problem must outlive the ranking.
  Ranking rank(const Problem&, std::string_view packed, const Request& = {}) const;

  // The name of the device whose model answers for an operation, or nothing if no model does.
  std::string_view model_device(std::string_view op) const;

  // What the user should hear once, such as that the bundle holds nothing of this device.
  const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  struct Operation;

  Device device_;
  std::map<std::string, std::unique_ptr<Operation>, std::less<>> operations_;
  std::map<std::string, Facts, std::less<>> facts_;  // By packed problem.
  std::vector<std::string> warnings_;
};

// The warning for a device that a bundle lacks. `lender` is empty if no model answers for it.
std::string nothing_in_bundle(const std::string& device, const std::string& lender);

}  // namespace kp
