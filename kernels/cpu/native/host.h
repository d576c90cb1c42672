// Describes the processor that this process runs on.
#pragma once

#include "kernels/native/kernel.h"

namespace kp {

constexpr int kMostThreads = 1024;

// This machine with so many threads or, for 0, with host_threads(). Another number of threads makes
// it another device. It reads files and settings, so keep the result. Throws std::invalid_argument
// if `threads`, KERNELPICK_THREADS or KERNELPICK_ISA cannot be used.
Device host_device(int threads = 0);

// Virtual machines often give one name to many generations, so the numbers go with it.
const std::string& host_processor();

// KERNELPICK_ISA, or else the best that this processor runs.
std::string host_instruction_set();

// KERNELPICK_THREADS, or else one for each of `cpus` logical CPUs, within the control groups' quotas
// and OpenMP's settings. 0 stands for the CPUs that the calling thread may run on. `root` goes
// before the paths of /proc and /sys.
int host_threads(int cpus = 0, const std::string& root = "");

// A name that is safe in paths and URLs, such as intel-xeon-gold-6338-avx512-8t.
std::string cpu_name(std::string_view processor, std::string_view isa, int threads);

}  // namespace kp
