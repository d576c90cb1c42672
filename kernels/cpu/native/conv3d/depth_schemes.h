// How a 3-D convolution is reduced along its depth to 2-D ones.
//
// A slab is `outputs` planes of the result, and reads `inputs` planes. A scheme turns those into
// `products` planes, each of which is convolved in 2-D, and turns the results into the slab.
#pragma once

#include "core/activation.h"
#include "kernels/operations/conv3d/problem.h"
#include "winograd_transforms.h"

namespace kp::KP_ISA {

// The most planes that a slab has on its way, unless its taps are stacked.
constexpr int kMostPlanes = 16;

// The same line of each of a slab's planes: to[i] = clamp(sum + biases + residual[i]).
template <class T>
struct ResultLines {
  Index planes, count;
  const T* biases;  // One for each of the `count` values.
  Activation activation;
  T* to[kMostPlanes];
  const T* residual[kMostPlanes];  // Null, or `to` itself, or apart from it.

  // sums(at, part, out) gives a vector for each plane.
  template <int Planes, class Sums>
  KP_INLINE void write(const Sums& sums) const {
    const Clamp<T> clamp(activation);
    const ResultLines lines = *this;  // Stores cannot change a copy, so it stays in registers.
    each_vector<T>(count, [&](Index at, auto part) KP_LAMBDA {
      Vec<T> out[Planes];
      sums(at, part, out);
      const Vec<T> bias = part.load(lines.biases + at);
      KP_UNROLL for (int i = 0; i < Planes; ++i) {
        if (i >= lines.planes) break;
        const Vec<T> value = out[i] + bias;
        part.store(lines.to[i] + at, clamp(lines.residual[0] ? value + part.load(lines.residual[i] + at) : value));
      }
    });
  }
};

// Winograd's transforms along the depth, over lines of `count` values. Products are `step` apart.
struct DepthTransform {
  Index outputs, taps, stride, inputs, products, weights;
  double amplification;
  int (*weight_of)(int product);
  float (*factor)(Index weight, Index tap);  // A tap's part in a transformed weight.
  void (*input)(const float* const* lines, Index count, float* to, Index step);
  void (*output)(const float* from, Index step, const ResultLines<float>& lines);
};

template <class D>
struct AlongDepth {
  using V = Vec<float>;
  static_assert(D::kInputs <= kMostPlanes && D::kProducts <= kMostPlanes);

  static float factor(Index weight, Index tap) {
    float unit[D::kTaps] = {}, weights[D::kWeights];
    unit[tap] = 1;
    D::filter(unit, weights);
    return weights[weight];
  }

  static void input(const float* const* lines, Index count, float* to, Index step) {
    const float* line[D::kInputs];
    std::copy_n(lines, D::kInputs, line);
    each_vector<float>(count, [&](Index at, auto part) KP_LAMBDA {
      V in[D::kInputs], out[D::kProducts];
      KP_UNROLL for (int i = 0; i < D::kInputs; ++i) in[i] = in_register(part.load(line[i] + at));
      D::input(in, out);
      float* target = to + at;
      KP_UNROLL for (int i = 0; i < D::kProducts; ++i, target = opaque(target + step)) part.store(target, out[i]);
    });
  }

  static void output(const float* from, Index step, const ResultLines<float>& lines) {
    lines.write<D::kOutputs>([&](Index at, auto part, V* out) KP_LAMBDA {
      V in[D::kProducts];
      const float* source = from + at;
      KP_UNROLL for (int i = 0; i < D::kProducts; ++i, source = opaque(source + step)) in[i] = in_register(part.load(source));
      D::output(in, out);
    });
  }

  static constexpr DepthTransform kTransform = {D::kOutputs,       D::kTaps,     D::kStride, D::kInputs, D::kProducts, D::kWeights,
                                                D::kAmplification, D::weight_of, factor,     input,      output};
};

struct DepthScheme {
  enum Kind {
    stacked,   // The depth taps become channels of one convolution, which sums them.
    separate,  // Each tap has its own convolution, so narrow groups stay narrow.
    winograd,
  } kind;
  const DepthTransform* transform = nullptr;

  Index outputs() const { return transform ? transform->outputs : 1; }
  Index inputs(const Conv3d& p) const { return transform ? transform->inputs : p.d.taps; }
  Index products(const Conv3d& p) const { return transform ? transform->products : kind == stacked ? 1 : p.d.taps; }
  // Distinct 2-D filters, and the one that a product uses.
  Index weights(const Conv3d& p) const { return transform ? transform->weights : products(p); }
  Index weight_of(Index product) const { return transform ? transform->weight_of(int(product)) : product; }
  // The input channels of the 2-D convolutions.
  Index channels(const Conv3d& p) const { return kind == stacked ? p.c * p.d.taps : p.c; }
};

}  // namespace kp::KP_ISA
