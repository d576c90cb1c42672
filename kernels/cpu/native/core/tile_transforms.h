// Winograd's transforms of one tile, vectorised across channels. kernels/winograd.py derives them.
#pragma once

#include "core/tiling.h"
#include "winograd_transforms.h"

namespace kp::KP_ISA {

// H transforms down the columns of a tile, and W along its rows.
template <class H, class W>
struct Nested {
  using V = Vec<float>;
  static constexpr int L = kLanes<float>;

  static void input(const ConvSetup<float>& g, const float* image, Index top, Index left,
                    const float* zeros, float* to, Index step, Index vector_step) {
    const Index channels = g.c;
    const float* pixel[W::kInputs][H::kInputs];
    for (int i = 0; i < H::kInputs; ++i) {
      const Index h = top + i * g.dilation_h, width = inside(h, g.h) ? g.w : 0;
      KP_UNROLL for (int j = 0; j < W::kInputs; ++j) {
        const Index w = left + j * g.dilation_w;
        pixel[j][i] = inside(w, width) ? image + (h * g.w + w) * channels : zeros;
      }
    }
    each_vector<float>(channels, [&](Index c, auto part) KP_LAMBDA {
      V half[H::kProducts][W::kInputs];
      for (int j = 0; j < W::kInputs; ++j) {
        V in[H::kInputs], out[H::kProducts];
        KP_UNROLL for (int i = 0; i < H::kInputs; ++i) in[i] = in_register(part.load(pixel[j][i] + c));
        H::input(in, out);
        KP_UNROLL for (int i = 0; i < H::kProducts; ++i) half[i][j] = out[i];
      }
      float* target = to;
      to += vector_step;
      for (int i = 0; i < H::kProducts; ++i) {
        V out[W::kProducts];
        W::input(half[i], out);
        KP_UNROLL for (int j = 0; j < W::kProducts; ++j, target = opaque(target + step)) store(target, out[j]);
      }
    });
  }

  // Down each column and then along each row, in place, so that the squares stay in registers.
  static void measured_input(const ConvSetup<float>& g, const float* image, Index top, Index left, const float* zeros,
                             Range channels, const float* equalisers, const MeasuredRows& to) {
    static_assert(W::kInputs <= W::kProducts);
    constexpr Index kPitch = MeasuredRows::kPitch, kLine = W::kProducts * kPitch;
    const Index count = channels.size(), down = g.dilation_h * g.w * g.c, across = g.dilation_w * g.c;
    const bool whole_columns = top >= 0 && top + (H::kInputs - 1) * g.dilation_h < g.h;
    float* const values = to.values;
    V* const squares = to.squares;
    equalisers += channels.begin;
    Index at = (top * g.w + left) * g.c + channels.begin;
    for (Index j = 0, w = left; j < W::kInputs; ++j, w += g.dilation_w, at += across) {
      const float* pixel[H::kInputs];
      if (whole_columns && inside(w, g.w)) {
        KP_UNROLL for (int i = 0; i < H::kInputs; ++i) pixel[i] = image + at + i * down;
      } else {
        KP_UNROLL for (int i = 0; i < H::kInputs; ++i)
          pixel[i] = inside(w, g.w) && inside(top + i * g.dilation_h, g.h) ? image + (at + i * down) : zeros;
      }
      float* const column = opaque(values + j * kPitch);
      each_vector<float>(count, [&](Index c, auto part) KP_LAMBDA {
        const V equaliser = part.load(equalisers + c);
        V in[H::kInputs], out[H::kProducts];
        KP_UNROLL for (int i = 0; i < H::kInputs; ++i) in[i] = in_register(part.load(pixel[i] + c) * equaliser);
        H::input(in, out);
        KP_UNROLL for (int i = 0; i < H::kProducts; ++i) store(column + i * kLine + c, out[i]);
      });
    }
    for (int i = 0; i < H::kProducts; ++i) {
      V sums[W::kProducts] = {};
      for (float *row = opaque(values + i * kLine), *end = row + count; row < end; row += L) {
        V in[W::kInputs], out[W::kProducts];
        KP_UNROLL for (int j = 0; j < W::kInputs; ++j) in[j] = in_register(load(row + j * kPitch));
        W::input(in, out);
        KP_UNROLL for (int j = 0; j < W::kProducts; ++j) store(row + j * kPitch, out[j]), sums[j] += out[j] * out[j];
      }
      KP_UNROLL for (int j = 0; j < W::kProducts; ++j) squares[i * W::kProducts + j] = sums[j];
    }
  }

  static void filter(const float* taps, Index pitch, float* to, Index step) {
    for (Index k = 0; k < pitch; k += L) {
      V half[H::kWeights][W::kTaps];
      for (int j = 0; j < W::kTaps; ++j) {
        V in[H::kTaps], out[H::kWeights];
        for (int i = 0; i < H::kTaps; ++i) in[i] = load(taps + (i * W::kTaps + j) * pitch + k);
        H::filter(in, out);
        for (int i = 0; i < H::kWeights; ++i) half[i][j] = out[i];
      }
      for (int i = 0; i < H::kWeights; ++i) {
        V out[W::kWeights];
        W::filter(half[i], out);
        for (int j = 0; j < W::kWeights; ++j) store(to + (i * W::kWeights + j) * step + k, out[j]);
      }
    }
  }

  static void output(const ConvSetup<float>& g, const float* from, Index step, Index width,
                     const Output<float>& corner, Index rows, Index columns) {
    const Clamp<float> clamp(corner.activation);
    const bool pooled = g.max_pool;
    const Index across = g.dilation_w * g.k, down = g.dilation_h * (g.out_w >> pooled) * g.k;
    const float *const biases = corner.bias, *const residual = corner.residual;
    float* const y = corner.c;
    const Index next = (W::kOutputs >> pooled) * across;  // To the next tile, whose lines are fetched meanwhile.
    for (Index k = 0; k < width; k += L) {
      const Part<float> part(width - k);
      V half[H::kOutputs][W::kProducts];
      for (int j = 0; j < W::kProducts; ++j) {
        V in[H::kProducts], out[H::kOutputs];
        const float* source = from + j * step + k;
        KP_UNROLL for (int i = 0; i < H::kProducts; ++i, source = opaque(source + W::kProducts * step))
          in[i] = in_register(load(source));
        H::output(in, out);
        KP_UNROLL for (int i = 0; i < H::kOutputs; ++i) half[i][j] = out[i];
      }
      const V bias = biases ? part.load(biases + k) : V{};
      for (Index i = 0; i < rows && !pooled; ++i) {
        V out[W::kOutputs];
        W::output(half[i], out);
        Index at = i * down + k;
        KP_UNROLL for (int j = 0; j < W::kOutputs; ++j, at = opaque(at + across)) {
          if (j >= columns) break;
          V value = out[j] + bias;
          if (residual) value += part.load(residual + at), prefetch_to_l1(residual + at + next);
          part.store(y + at, clamp(value)), prefetch_to_l1(y + at + next);
        }
      }
      if constexpr (H::kOutputs % 2 == 0 && W::kOutputs % 2 == 0)
        for (Index i = 0; i < rows && pooled; i += 2) {
          V upper[W::kOutputs], lower[W::kOutputs];
          W::output(half[i], upper);
          W::output(half[i + 1], lower);
          KP_UNROLL for (int j = 0; j < W::kOutputs; j += 2) {
            if (j >= columns) break;
            const V most = pool_max(pool_max(upper[j], lower[j]), pool_max(upper[j + 1], lower[j + 1]));
            float* const to = y + i / 2 * down + j / 2 * across + k;
            part.store(to, clamp(most + bias)), prefetch_to_l1(to + next);
          }
        }
    }
    for (Index i = 0; i < rows && is_curved(corner.activation); ++i)
      activate(corner.activation, y + i * down, columns, width, across);
  }

  static TileTransforms transforms() {
    TileTransforms all{{H::kOutputs, H::kTaps, H::kStride}, {W::kOutputs, W::kTaps, W::kStride},
                       H::kAmplification * W::kAmplification, H::kProducts * W::kProducts,
                       H::kWeights * W::kWeights, {}, input, measured_input, filter, output};
    for (int i = 0; i < H::kProducts; ++i)
      for (int j = 0; j < W::kProducts; ++j) all.weight_of.push_back(H::weight_of(i) * W::kWeights + W::weight_of(j));
    return all;
  }
};

template <int Outputs, int Taps, int Stride = 1>
TileTransforms square_tile() {
  return Nested<Transform<Outputs, Taps, Stride>, Transform<Outputs, Taps, Stride>>::transforms();
}
template <int Outputs, int Taps>
TileTransforms row_tile() {
  return Nested<Transform<1, 1>, Transform<Outputs, Taps>>::transforms();
}
template <int Outputs, int Taps>
TileTransforms column_tile() {
  return Nested<Transform<Outputs, Taps>, Transform<1, 1>>::transforms();
}

}  // namespace kp::KP_ISA
