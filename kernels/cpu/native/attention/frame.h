// What the attention kernels share. A runner's inputs are q, k, v and a mask that is added to the
// scores. Each has four axes, of which the last is contiguous, and the others have any stride.
#pragma once

#include "core/balance.h"
#include "core/halves.h"
#include "core/pack.h"
#include "kernels/operations/attention/problem.h"

namespace kp::KP_ISA {

using AttentionSpec = Spec<Attention>;

constexpr float kMinusInfinity = -std::numeric_limits<float>::infinity();

// Neighbouring values of an operand, which are read and written as float32.
struct Values {
  void* data;
  Dtype dtype;

  Values from(Index offset) const { return {data ? static_cast<char*>(data) + offset * (dtype == Dtype::float32 ? 4 : 2) : nullptr, dtype}; }

  KP_INLINE void copy_to(float* to, Index count) const {
    if (dtype == Dtype::float32) copy(to, static_cast<const float*>(data), count);
    else widen(to, count);
  }

  // Where they lie if they are float32, and otherwise in `room`.
  KP_INLINE const float* read(Index count, float* room) const {
    if (dtype == Dtype::float32 || !data) return static_cast<const float*>(data);
    return widen(room, count), room;
  }

  // May overwrite `values`.
  KP_INLINE void write_scaled(float* values, float factor, Index count) const {
    float* const to = dtype == Dtype::float32 ? static_cast<float*>(data) : values;
    each_vector<float>(count, [&](Index i, auto part) KP_LAMBDA { part.store(to + i, factor * part.load(values + i)); });
    if (dtype != Dtype::float32) narrow(values, count);
  }

 private:
  __attribute__((noinline)) void widen(float* to, Index count) const {
    if (dtype == Dtype::float16) convert(to, static_cast<const Float16*>(data), count);
    else convert(to, static_cast<const BFloat16*>(data), count);
  }
  __attribute__((noinline)) void narrow(const float* values, Index count) const {
    if (dtype == Dtype::float16) convert(static_cast<Float16*>(data), values, count);
    else convert(static_cast<BFloat16*>(data), values, count);
  }
};

// The tokens of one head, each a row of `width` values.
struct Tokens {
  Values first;
  Index step, width;

  Values row(Index token) const { return first.from(token * step); }

  // Where they lie if they are float32, and otherwise in `room`.
  Operand<float> read(Range tokens, float* room) const {
    if (first.dtype == Dtype::float32) return {row(tokens.begin).read(width, nullptr), step};
    for (Index i = 0; i < tokens.size(); ++i) row(tokens.begin + i).copy_to(room + i * width, width);
    return {room, width};
  }
};

// One row of the result, and what it is made from.
struct Query {
  Values q, mask, out;
  Index keys;  // It sees none past these.
};

// Some of the queries that share one head of keys. They are numbered token by token, and within a
// token head by head, so a later one never sees fewer keys.
class Task {
 public:
  Task(const Attention& p, const Tensor* inputs, const Tensor& out, const Blocks& row_blocks, Index index)
      : rows(row_blocks[index % row_blocks.count()]), p_(p), inputs_(inputs), out_(out) {
    const Index head = index / row_blocks.count();
    batch_ = head / p.key_heads, key_head_ = head % p.key_heads;
  }

  Tokens keys() const { return tokens(inputs_[1], key_head_, p_.width); }
  Tokens values() const { return tokens(inputs_[2], key_head_, p_.value_width); }

  // Of the group's first head.
  Tokens queries() const { return tokens(inputs_[0], key_head_ * p_.group(), p_.width); }
  Tokens results() const { return tokens(out_, key_head_ * p_.group(), p_.value_width); }
  Range query_tokens() const { return {rows.begin / p_.group(), ceil_div(rows.end, p_.group())}; }

  // By the last query.
  Index keys_seen() const { return p_.causal ? std::min(p_.keys, query_tokens().end) : p_.keys; }

  void list_queries(Query* to) const {
    const Index group = p_.group();
    for (Index first = 0; first < std::min(group, rows.size()); ++first) {
      const auto of = [&](const Tensor& tensor) { return tokens(tensor, key_head_ * group + (rows.begin + first) % group, 0); };
      const Tokens q = of(inputs_[0]), mask = of(inputs_[3]), out = of(out_);
      const Index keys = p_.keys, end = rows.size(), later = p_.causal ? 1 : keys;
      for (Index row = first, token = (rows.begin + first) / group; row < end; row += group, ++token)
        to[row] = {q.row(token), mask.row(token), out.row(token), std::min(keys, token + later)};
    }
  }

  Range rows;

 private:
  Tokens tokens(const Tensor& of, Index head, Index width) const {
    return {Values{of.data, p_.dtype}.from(batch_ * of.strides[0] + head * of.strides[1]), of.strides[2], width};
  }

  const Attention& p_;
  const Tensor *inputs_, &out_;
  Index batch_, key_head_;
};

// Draws tokens into L2 a few at a time. A head's tokens may lie too far apart for the processor to
// foresee them.
class Prefetcher {
 public:
  void add(const Tokens& tokens, Range some) {
    const Index bytes = traits(tokens.first.dtype).bytes;
    if (some.size() <= 0) return;
    runs_[count_++] = {static_cast<const char*>(tokens.row(some.begin).data), tokens.step * bytes, tokens.width * bytes, some.size()};
  }

  // After the last `add`.
  void spread_over(Index calls) {
    Index tokens = 0;
    for (int i = 0; i < count_; ++i) tokens += runs_[i].tokens;
    each_call_ = ceil_div(tokens, std::max<Index>(calls, 1));
  }

  KP_INLINE void operator()() {
    for (Index left = each_call_; left && next_ < count_; --left) {
      Run& run = runs_[next_];
      for (Index at = 0; at < run.bytes; at += kCacheLine) prefetch_to_l2(run.at + at);
      if (--run.tokens) run.at += run.step;
      else ++next_;
    }
  }

 private:
  struct Run {
    const char* at;
    Index step, bytes, tokens;
  };
  Run runs_[4];
  int count_ = 0, next_ = 0;
  Index each_call_ = 0;
};

class AttentionKernel : public KernelOf<Attention> {
 protected:
  AttentionKernel(const char* variant, DtypeSet dtypes) : KernelOf("attention", "attention", variant, dtypes) {}

  static double to_ms(const Attention& p, const Machine& machine, double cycles, Index tasks) {
    return machine.to_ms(overlapped(cycles, machine.operand_cycles(p.bytes, p.bytes)), tasks);
  }
};

}  // namespace kp::KP_ISA
