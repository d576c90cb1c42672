// The 3-D convolutions that run on a 2-D kernel, a brick at a time (brick_runner.h).
#include "conv3d/brick_runner.h"

namespace kp::KP_ISA {
namespace {

// What the 2-D kernel's tiles do to errors and to weights.
struct PlaneTile {
  double amplification = 1;
  Index weights = 0;  // For each pair of channels, or 0 if filters keep their size.
};

class BrickKernel final : public CpuKernel {
 public:
  BrickKernel(const char* family, const std::string& variant, DtypeSet dtypes, BrickTuning tuning, PlaneTile tile, Precision precision)
      : CpuKernel("conv3d", family, "3d." + variant, dtypes), tuning_(std::move(tuning)), scheme_(tuning_.scheme), tile_(tile) {
    exact = !tiled();
    packing = family + (".3d." + variant.substr(0, variant.find('.')));
    set_precision(precision);
    if (rounds()) tuning_.plane_kernel += ".int16";
  }

  Reason declines(const Problem& problem, const Device& device) const override {
    const Conv3d& p = own(problem);
    if (const DepthTransform* along = scheme_.transform) {
      if (p.d.taps != along->taps) return {"it needs a filter of depth %g", double(along->taps)};
      if (p.d.stride != along->stride) return {"it needs stride %g", double(along->stride)};
      if (p.d.stride > 1 && p.d.dilation > 1) return "it cannot combine stride with dilation";
    }
    if (scheme_.products(p) > kMostPlanes) return {"it needs a filter of depth %g at most", kMostPlanes};
    const Bricks bricks(p, tuning_);
    if (bricks.plane_size(p, scheme_) >= 0x1p31) return "a brick would have 2**31 elements or more";
    return plane_kernel().declines(brick_problem(p, bricks), device);
  }

  double workspace(const Problem& problem, const Device& device) const override {
    const Conv3d& p = own(problem);
    const Machine machine(device, p.dtype);
    const Bricks bricks(p, tuning_);
    const double planes = (scheme_.products(p) + 1) * machine.block_bytes(bricks.plane_size(p, scheme_));
    const double lines = converts(p) ? Bricks::lines(p, scheme_) * machine.block_bytes(bricks.line_size(p)) : 0;
    const double inner = plane_kernel().workspace(brick_problem(p, bricks), plane_device(device)) + kCacheLine;
    return (tuning_.shared ? 1 : machine.threads) * (planes + inner) + machine.threads * lines;
  }

  double error(const Problem& problem) const override {
    const Conv3d& p = own(problem);
    const double plane = plane_kernel().error(plane_problem(p, scheme_, 1, 1, 1));
    const double rest = equal_sum_error(p.dtype, scheme_.products(p) - 1);
    if (!tiled()) return plane + rest;
    // A tile's error does not shrink where padding leaves a sum with few of its terms.
    double amplification = scheme_.transform ? scheme_.transform->amplification : 1;
    for (const Conv3d::Axis& axis : {p.d, p.h, p.w})
      amplification *= std::sqrt(double(axis.taps) / std::clamp<Index>(axis.size / axis.dilation, 1, axis.taps));
    if (rounds()) return amplification * plane + rest;
    // The 2-D bound is mostly that of equal terms, which a transform magnifies less than varied ones.
    const double terms = sliced_terms(scheme_.channels(p) / p.groups, 256);
    return std::max(varied_sum_error(p.dtype, terms, amplification * tile_.amplification), 1.5 * plane + rest);
  }

  double team_ms(const Problem& problem, const Device& device) const override {
    const Conv3d& p = own(problem);
    const Machine machine(device, p.dtype);
    const Bricks bricks(p, tuning_);
    const double products = scheme_.products(p), count = bricks.count();
    const Index patches = bricks.rows.parts() * bricks.columns.parts();

    // The 2-D kernel sees one filter, and is asked about the bricks of all the slabs at one place.
    const Conv2d pile = plane_problem(p, scheme_, std::min<Index>(bricks.slabs.count, 8 * bricks.slabs.step), bricks.rows.step, bricks.columns.step);
    const auto tiles = [&](Index rows, Index columns) { return double(ceil_div(rows, tuning_.tile)) * ceil_div(columns, tuning_.tile); };
    const double piles = bricks.slabs.count * tiles(p.h.outputs, p.w.outputs) / (pile.n * tiles(pile.out_h, pile.out_w));
    const double planes_ms = products * piles * plane_kernel().estimate_ms(pile, plane_device(device));

    // Each brick reads all the filters again.
    const double weights = prepared_weights(p, machine) * (rounds() ? 2 : machine.itemsize);
    const double inputs = double(bricks.slabs.count) * patches * pile.h * pile.w;
    const double results = double(bricks.slabs.count) * p.h.outputs * p.w.outputs * p.k;
    const double moved = products * (inputs * pile.c + results), footprint = products * bricks.plane_size(p, scheme_) * machine.itemsize;
    double cycles = 0.5 * machine.stream_cycles((count - 1) * weights, weights) + machine.stream_cycles(p.bytes, p.bytes) +
                    machine.stream_cycles(moved * machine.itemsize, footprint);
    if (converts(p)) cycles += 0.5 * (inputs * scheme_.inputs(p) * p.c + results * scheme_.outputs());
    if (tuning_.shared) return planes_ms + machine.to_ms(cycles) + count * (products + 2) * machine.to_ms(0);
    return planes_ms * ceil_div(bricks.count(), machine.threads) / count + machine.to_ms(cycles + 500 * count * products, bricks.count());
  }

  double estimate_prepare_ms(const Problem& problem, const Device& device) const override {
    const Conv3d& p = own(problem);
    const double each = plane_kernel().estimate_prepare_ms(plane_problem(p, scheme_, 1, 1, 1), plane_device(device));
    return scheme_.weights(p) * (each + Machine(device, p.dtype).to_ms(3.0 * p.k * p.depth()));
  }

  std::string weight_form(const Problem& problem, const Device& device) const override {
    return packing + " " + plane_kernel().weight_form(plane_problem(own(problem), scheme_, 1, 1, 1), device);
  }

  std::unique_ptr<Runner> plan_team(const Problem& problem, const Device& device, const Constants& constants) const override {
    const Spec<Conv3d> spec(own(problem), {constants, std::max(device.threads, 1), device.capabilities, precision});
    if (spec.dtype == Dtype::float64) return std::make_unique<BrickRunner<double>>(spec, tuning_, device);
    return runner_in_float32<BrickRunner>(spec, tuning_, device);
  }

 private:
  static const Conv3d& own(const Problem& problem) { return static_cast<const Conv3d&>(problem); }
  static bool converts(const Conv3d& p) { return !p.channels_last || p.dtype != traits(p.dtype).accumulator; }
  bool rounds() const { return precision == Precision::int16; }
  bool tiled() const { return tuning_.tile > 1; }

  // No catalog can be searched while this one is being built.
  const CpuKernel& plane_kernel() const {
    if (!plane_kernel_) plane_kernel_ = &catalogs().front().kernel(tuning_.plane_kernel);
    return *plane_kernel_;
  }
  Device plane_device(const Device& device) const { return with_threads(device, tuning_.shared ? device.threads : 1); }
  Conv2d brick_problem(const Conv3d& p, const Bricks& bricks) const {
    return plane_problem(p, scheme_, bricks.slabs.step, bricks.rows.step, bricks.columns.step);
  }
  double prepared_weights(const Conv3d& p, const Machine& machine) const {
    const double taps = tile_.weights ? tile_.weights : p.h.taps * p.w.taps;
    const Index filters = scheme_.kind == DepthScheme::separate ? p.k : p.groups * machine.padded(p.group_k());
    return taps * scheme_.weights(p) * (scheme_.channels(p) / p.groups) * filters;
  }

  BrickTuning tuning_;
  DepthScheme scheme_;
  PlaneTile tile_;
  mutable std::atomic<const CpuKernel*> plane_kernel_ = nullptr;
};

struct Variant {
  const char* name;
  const char* plane_kernel;
  Index tiles;
  bool shared = false, also_int16 = false;
};

void add_variants(Catalog& catalog, const char* family, const std::string& prefix, DtypeSet dtypes, DepthScheme scheme, Index side,
                  PlaneTile tile, std::initializer_list<Variant> variants) {
  for (const Variant& each : variants) {
    const BrickTuning tuning{scheme, each.plane_kernel, side, each.tiles, each.shared};
    catalog.add<BrickKernel>(family, prefix + each.name, dtypes, tuning, tile, Precision::full);
    if (each.also_int16) catalog.add<BrickKernel>(family, prefix + each.name, dtypes, tuning, tile, Precision::int16);
  }
}

// Tiles of Depth x Side x Side results. With a depth of 1, the filter's depth may be any.
template <int Depth, int Side, int Taps = 3, int Stride = 1>
void add_tiles(Catalog& catalog, std::initializer_list<Variant> variants, bool keeps_filters = false) {
  using Plane = Transform<Side, Taps, Stride>;
  DepthScheme scheme{DepthScheme::stacked};
  if constexpr (Depth > 1) scheme = {DepthScheme::winograd, &AlongDepth<Transform<Depth, Taps, Stride>>::kTransform};
  const std::string side = "x" + std::to_string(Side);
  const std::string name = "f" + std::to_string(Depth) + side + side + (Taps == 3 ? "" : "k" + std::to_string(Taps)) + (Stride == 2 ? "s2." : ".");
  const PlaneTile tile{Plane::kAmplification * Plane::kAmplification, keeps_filters ? 0 : Plane::kWeights * Plane::kWeights};
  add_variants(catalog, "winograd", name, kSummedInFloat32, scheme, Side, tile, variants);
}

}  // namespace

void add_bricks(Catalog& catalog) {
  constexpr bool own = false, shared = true, int16 = true;
  constexpr DepthScheme stacked{DepthScheme::stacked}, separate{DepthScheme::separate};
  add_variants(catalog, "implicit_gemm", "", kFloatingPoint, stacked, 1, {},
               {{"bricks", "cpu.implicit_gemm.b96.pixels", 384, own, int16},
                {"shared", "cpu.implicit_gemm.b192.channels", 2048, shared, int16},
                {"rows", "cpu.implicit_gemm.rows.b192.pixels", 1024}});
  add_variants(catalog, "depthwise", "", kSummedInFloat32, separate, 1, {}, {{"bricks", "cpu.depthwise.runs", 256}});

  add_tiles<4, 4>(catalog, {{"b24", "cpu.winograd.f4.b24.tiles", 24, own, int16},
                            {"b54", "cpu.winograd.f4.b54.tiles", 54, own, int16},
                            {"shared", "cpu.winograd.f4.b54.channels", 216, shared, int16}});
  add_tiles<4, 4>(catalog, {{"streamed", "cpu.winograd.f4.streamed", 24, shared}}, true);
  add_tiles<4, 6>(catalog, {{"b36", "cpu.winograd.f6.b36.tiles", 36}});
  add_tiles<2, 4>(catalog, {{"b24", "cpu.winograd.f4.b24.tiles", 24}, {"shared", "cpu.winograd.f4.b54.channels", 216, shared, int16}});
  add_tiles<2, 2>(catalog, {{"shared", "cpu.winograd.f2.b54.channels", 216, shared, int16}});
  add_tiles<1, 4>(catalog, {{"b24", "cpu.winograd.f4.b24.tiles", 48, own, int16}, {"shared", "cpu.winograd.f4.b54.channels", 216, shared}});
  add_tiles<4, 4, 3, 2>(catalog, {{"b12", "cpu.winograd.f4s2.b12.tiles", 12, own, int16}, {"shared", "cpu.winograd.f4s2.b54.channels", 54, shared}});
  add_tiles<2, 4, 5>(catalog, {{"b24", "cpu.winograd.f4k5x5.b24.tiles", 24}});
}

}  // namespace kp::KP_ISA
