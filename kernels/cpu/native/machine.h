// A processor's geometry and nominal speed, from its description alone.
#pragma once

#include <stdexcept>

#include "kernels/cpu/native/memory.h"
#include "kernels/native/kernel.h"

namespace kp {

struct InstructionSet {
  const char* name;
  int vector_bytes, registers;
};

inline constexpr InstructionSet kInstructionSets[] = {
    {"avx512", 64, 32}, {"avx2", 32, 16}, {"sse2", 16, 16}, {"neon", 16, 32}};

constexpr const InstructionSet& instruction_set(std::string_view name) {
  for (const InstructionSet& each : kInstructionSets)
    if (name == each.name) return each;
  throw std::invalid_argument("no instruction set has that name");
}

// The register tile of a product is MR rows by this many vectors.
constexpr int kMR = 6;
constexpr int tile_vectors(int registers) { return registers / 8; }

constexpr double kCyclesPerMs = 3e6;

// What each thread beyond a pair adds to the cost of starting them all and waiting for them.
constexpr double kMeetingCycles = 256;
constexpr double meeting_ms(Index threads) { return threads > 2 ? (threads - 2) * kMeetingCycles / kCyclesPerMs : 0; }

// A device as seen by the kernels that compute in one dtype. A kernel's description uses this, and
// never the constants of the instruction set that it is compiled for: it answers for all of them.
//
// Cycles are those of one nominal core. Estimates rank kernels where nothing has been measured;
// they are not timings.
struct Machine {
  Index registers, threads, itemsize, lanes, nr;
  unsigned capabilities;

  Machine(const Device& device, Dtype dtype) {
    const InstructionSet& isa = instruction_set(device.isa);
    registers = isa.registers, threads = std::max(device.threads, 1), capabilities = device.capabilities;
    itemsize = traits(traits(dtype).accumulator).bytes;
    lanes = isa.vector_bytes / itemsize;
    nr = tile_vectors(isa.registers) * lanes;
  }

  Index vectors(Index elements) const { return (elements + lanes - 1) >> __builtin_ctzl(lanes); }
  Index padded(Index elements) const { return vectors(elements) * lanes; }

  // The most that an array takes in scratch, with padding to an odd number of lines.
  double block_bytes(double elements) const { return elements * itemsize + 2 * kCacheLine; }

  // Two vector multiply-adds a cycle, and a cost for each vector of sums that is stored.
  double product_cycles(double rows, Index columns, double depth, double slices = 1) const {
    return rows * vectors(columns) * (depth * (columns > lanes ? 0.5 : 0.7) + 3 * slices);
  }

  // To transpose a matrix, a square of vectors at a time.
  double transpose_cycles(Index rows, Index columns) const {
    return double(vectors(rows)) * vectors(columns) * (4 * lanes + 20);
  }

  // To read `bytes` of data from the cache level that `footprint` bytes fit in.
  double stream_cycles(double bytes, double footprint) const {
    return footprint <= kL2Bytes ? bytes / 32 : footprint <= kL3Bytes ? bytes / 16 : memory_cycles(bytes);
  }

  // To read `bytes` of operands, which take `footprint` bytes in all and are divided among the
  // threads. Other cores wrote them, so the threads get in each other's way in the caches too.
  double operand_cycles(double bytes, double footprint) const {
    const double pair = std::min<Index>(threads, 2), shared_cache = std::max(pair * kL3Bytes, threads * 2 * kL2Bytes);
    return footprint > shared_cache ? memory_cycles(bytes) : crowding() * bytes / (footprint <= pair * kL2Bytes ? 32 : 16);
  }

  // To read weights so many times. Inside a network the first time is from memory.
  double weight_cycles(double bytes, double passes, double footprint) const {
    return memory_cycles(bytes) + stream_cycles((passes - 1) * bytes, footprint);
  }

  double memory_cycles(double bytes) const { return crowding() * bytes / 7; }

  // The time for `cycles` of work that divides into so many equal tasks, or freely if that is 0.
  double to_ms(double cycles, Index tasks = 0) const {
    constexpr double kCallMs = 0.002;
    const double share = tasks ? double(ceil_div(tasks, threads)) / tasks : 1.0 / threads;
    return kCallMs + meeting_ms(threads) + cycles * share / kCyclesPerMs;
  }

 private:
  static constexpr double kL2Bytes = 1 << 20, kL3Bytes = 16 << 20;

  // How much slower memory is for each thread when all use it. Its bandwidth grows with the root of
  // their number, to a nominal 170 GB/s for 16 threads and 480 GB/s for 128.
  double crowding() const { return threads <= 4 ? 1 : std::sqrt(double(threads)) / 2; }
};

// Arithmetic and memory traffic overlap, but not perfectly.
inline double overlapped(double first, double second) { return std::sqrt(first * first + second * second); }

}  // namespace kp
