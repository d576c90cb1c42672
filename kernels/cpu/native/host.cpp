#include "kernels/cpu/native/host.h"

#include <sched.h>
#include <sys/utsname.h>

#include <charconv>
#include <climits>
#include <fstream>
#include <map>
#include <thread>

#include "kernels/cpu/native/catalog.h"

namespace kp {
namespace {

std::string setting(const char* name) {
  const char* text = std::getenv(name);
  return text ? text : "";
}

std::string trimmed(const std::string& text) {
  const std::size_t first = text.find_first_not_of(" \t");
  return first == text.npos ? "" : text.substr(first, text.find_last_not_of(" \t") + 1 - first);
}

// 0 unless the whole text is a positive number.
Index positive(const std::string& text) {
  Index value = 0;
  const char* end = text.data() + text.size();
  return std::from_chars(text.data(), end, value).ptr == end ? std::max<Index>(value, 0) : 0;
}

int allowed_cpus() {
#ifdef __linux__
  cpu_set_t masks[8];  // Linux has at most 8,192 CPUs.
  if (sched_getaffinity(0, sizeof masks, masks) == 0) return CPU_COUNT_S(sizeof masks, masks);
#endif
  return std::max<int>(std::thread::hardware_concurrency(), 1);
}

// Of one control group, in whole CPUs, or 0 if it has none.
int quota_in(const std::string& folder, bool version_2) {
  std::string quota, period;
  if (version_2) {
    std::ifstream(folder + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (!positive(quota) || !positive(period)) return 0;
  return int(std::min<Index>((positive(quota) - 1) / positive(period) + 1, INT_MAX));
}

// Of this process's control group, and of each above it.
std::vector<int> cpu_quotas(const std::string& root) {
  std::vector<int> quotas;
  std::ifstream membership(root + "/proc/self/cgroup");
  for (std::string number, controllers, group;
       std::getline(membership, number, ':') && std::getline(membership, controllers, ':') && std::getline(membership, group);) {
    const bool version_2 = controllers.empty();
    if (!version_2 && ("," + controllers + ",").find(",cpu,") == controllers.npos) continue;
    const std::string mount = root + (version_2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    if (group == "/") group.clear();
    for (;; group.erase(group.rfind('/'))) {
      if (const int quota = quota_in(mount + group, version_2)) quotas.push_back(quota);
      if (group.find('/') == group.npos) break;
    }
  }
  return quotas;
}

}  // namespace

Device host_device(int threads) {
  if (threads < 0 || threads > kMostThreads)
    throw std::invalid_argument("cannot use " + std::to_string(threads) + " threads: a CPU has 1 to " + std::to_string(kMostThreads));
  const std::string isa = host_instruction_set();
  if (!threads) threads = host_threads();
  return {cpu_name(host_processor(), isa, threads), "cpu", isa, threads, host_capabilities()};
}

const std::string& host_processor() {
  static const std::string processor = [] {
    std::map<std::string, std::string> fields;
    std::ifstream info("/proc/cpuinfo");
    for (std::string line; std::getline(info, line);)
      if (const std::size_t colon = line.find(':'); colon != line.npos)
        fields[trimmed(line.substr(0, colon))] = trimmed(line.substr(colon + 1));
    if (fields.count("cpu family")) return fields["model name"] + " f" + fields["cpu family"] + "m" + fields["model"];
    utsname system;
    uname(&system);
    const std::string machine = system.machine;
    return fields.empty() ? machine : machine + " " + fields["CPU implementer"] + " " + fields["CPU part"];
  }();
  return processor;
}

std::string host_instruction_set() {
  const std::string wanted = setting("KERNELPICK_ISA");
  std::string available;
  for (const Catalog& catalog : catalogs()) {
    if (wanted.empty() || wanted == catalog.isa) return catalog.isa;
    available += (available.empty() ? "" : ", ") + std::string(catalog.isa);
  }
  throw std::invalid_argument("cannot use KERNELPICK_ISA=" + wanted + ": this processor runs " + available);
}

int host_threads(int cpus, const std::string& root) {
  if (const std::string text = setting("KERNELPICK_THREADS"); !text.empty()) {
    if (!positive(text) || positive(text) > kMostThreads)
      throw std::invalid_argument("cannot use KERNELPICK_THREADS=" + text + ": it must be from 1 to " + std::to_string(kMostThreads));
    return int(positive(text));
  }
  Index threads = std::min(cpus ? cpus : allowed_cpus(), kMostThreads);
  for (const int quota : cpu_quotas(root)) threads = std::min<Index>(threads, quota);
  // These hold without OpenMP too, so that one environment gives one device in every host.
  for (const char* name : {"OMP_NUM_THREADS", "OMP_THREAD_LIMIT"}) {
    const std::string levels = setting(name);
    if (const Index outermost = positive(trimmed(levels.substr(0, levels.find(','))))) threads = std::min(threads, outermost);
  }
  return int(threads);
}

std::string cpu_name(std::string_view processor, std::string_view isa, int threads) {
  std::string text = std::string(processor) + " " + std::string(isa) + " " + std::to_string(threads) + "t", name;
  for (char& letter : text)
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (text.compare(at, 3, "(r)") == 0 || text.compare(at, 4, "(tm)") == 0) at = text.find(')', at);
    else if ((letter >= 'a' && letter <= 'z') || (letter >= '0' && letter <= '9') || letter == '_') name += letter;
    else if (!name.empty() && name.back() != '-') name += '-';
  }
  return name;
}

}  // namespace kp
