// Runs a 3-D convolution one brick at a time: some rows and columns of some slabs (depth_schemes.h).
//
// A brick's input is gathered through the depth scheme into channels-last planes of the arithmetic
// type, with its padding written out. A 2-D kernel convolves each plane, and the results go through
// the scheme into the output. So types and layouts are converted in cache, and the workspace does
// not grow with the volume.
#pragma once

#include "conv3d/depth_schemes.h"
#include "core/balance.h"
#include "core/bricks.h"
#include "core/halves.h"
#include "core/pack.h"
#include "core/tiling.h"

namespace kp::KP_ISA {

struct BrickTuning {
  DepthScheme scheme;
  std::string plane_kernel;
  Index tile;   // The side of that kernel's tiles, or 1.
  Index tiles;  // The most in a brick's plane.
  bool shared;  // All threads work on one brick. Otherwise each has its own.
};

// The sizes that a kernel's description and its runner agree on.
struct Bricks {
  TileAxis depth;
  Cut columns, rows, slabs;

  // A brick is at least two tiles high where it can be, since neighbours read the same border.
  // Stacked taps prefer whole rows, which the 2-D kernel can write in place.
  Bricks(const Conv3d& p, const BrickTuning& tuning)
      : depth{tuning.scheme.outputs(), tuning.scheme.transform ? p.d.dilation : 1, p.d.outputs},
        columns(p.w.outputs, tuning.tiles / (tuning.tile > 1 ? 2 * p.w.dilation : 1), grain(p.w, tuning)),
        rows(p.h.outputs, tuning.tiles * tuning.tile / round_up(columns.step, tuning.tile) * tuning.tile / grain(p.h, tuning), grain(p.h, tuning)),
        slabs(std::max<Index>(p.n, 1) * depth.count(),
              rows.parts() > 1 ? 1 : tuning.tiles / (ceil_div(rows.step, tuning.tile) * ceil_div(columns.step, tuning.tile))) {}

  Index count() const { return columns.parts() * rows.parts() * slabs.parts(); }

  // The elements of one product's plane, which holds its input and then another's result.
  double plane_size(const Conv3d& p, const DepthScheme& scheme) const {
    const double inputs = double(p.h.span(rows.step)) * p.w.span(columns.step) * scheme.channels(p);
    return slabs.step * std::max(inputs, double(rows.step) * columns.step * p.k);
  }
  // The elements of one line of the input or the result, and how many lines a thread converts.
  double line_size(const Conv3d& p) const { return std::max(double(p.w.span(columns.step)) * p.c, double(columns.step) * p.k); }
  static Index lines(const Conv3d& p, const DepthScheme& scheme) { return 1 + (scheme.transform ? scheme.inputs(p) : 1); }

 private:
  // A dilated convolution's tiles interleave.
  static Index grain(const Conv3d::Axis& axis, const BrickTuning& tuning) { return tuning.tile > 1 ? tuning.tile * axis.dilation : 1; }
};

// The unpadded 2-D convolution that gives `rows` x `columns` results for so many slabs.
inline Conv2d plane_problem(const Conv3d& p, const DepthScheme& scheme, Index slabs, Index rows, Index columns) {
  struct PlaneFields final : Fields {
    Index input[4], weight[4], stride[2], dilation[2], groups, zeros[4];
    const char* dtype;

    void read(const char* name, Index* values, int count) const override {
      const std::pair<std::string_view, const Index*> all[] = {
          {"input", input}, {"weight", weight}, {"stride", stride}, {"dilation", dilation}, {"groups", &groups}};
      const auto found = std::find_if(std::begin(all), std::end(all), [&](const auto& each) { return each.first == name; });
      std::copy_n(found == std::end(all) ? zeros : found->second, count, values);
    }
    std::string_view text(const char* name) const override { return std::string_view(name) == "dtype" ? dtype : "nhwc"; }
    double real(const char*) const override { return 0; }
  };
  const Index channels = scheme.channels(p);
  PlaneFields fields{};
  const auto set = [](Index* to, std::initializer_list<Index> values) { std::copy(values.begin(), values.end(), to); };
  set(fields.input, {slabs, channels, p.h.span(rows), p.w.span(columns)});
  set(fields.weight, {p.k, channels / p.groups, p.h.taps, p.w.taps});
  set(fields.stride, {p.h.stride, p.w.stride});
  set(fields.dilation, {p.h.dilation, p.w.dilation});
  fields.groups = p.groups, fields.dtype = traits(traits(p.dtype).accumulator).name;
  return Conv2d(fields);
}

template <class Stored>
class BrickRunner final : public Runner {
  using T = Arithmetic<Stored>;
  static constexpr bool kWidens = !std::is_same_v<Stored, T>;

 public:
  BrickRunner(const Spec<Conv3d>& spec, const BrickTuning& tuning, const Device& device)
      : g(spec),
        scheme_(tuning.scheme),
        bricks_(g, tuning),
        shared_(tuning.shared),
        threads_(threads_for(g.flops + 4 * g.bytes, g.threads)),
        converts_(kWidens || !g.channels_last),
        writes_in_place_(!converts_ && scheme_.kind == DepthScheme::stacked && bricks_.columns.parts() == 1),
        products_(scheme_.products(g)),
        plane_step_(odd_pitch<T>(Index(bricks_.plane_size(g, scheme_)))),
        line_step_(odd_pitch<T>(Index(bricks_.line_size(g)))),
        zeros_(line_step_),
        biases_(bricks_.columns.step * g.k),
        lines_size_(converts_ ? Bricks::lines(g, scheme_) * line_step_ : 0) {
    for (Index column = 0; g.bias.data && column < bricks_.columns.step; ++column)
      convert(biases_.data() + column * g.k, static_cast<const Stored*>(g.bias.data), g.k);
    const Index plane_scratch = plan_planes(tuning.plane_kernel, with_threads(device, shared_ ? threads_ : 1));
    planes_ = layout_.add<T>((products_ + 1) * plane_step_);
    lines_ = layout_.add<T>((shared_ ? threads_ : 1) * lines_size_);
    plane_scratch_ = layout_.add<std::byte>(plane_scratch);
  }

  Index workspace() const override { return (shared_ ? 1 : threads_) * layout_.bytes(); }

  void run(const Tensor* inputs, const Tensor* outputs, std::byte* scratch) const override {
    const Arrays arrays{static_cast<const Stored*>(inputs[0].data), static_cast<const Stored*>(inputs[1].data),
                        static_cast<Stored*>(outputs[0].data)};
    if (shared_) {
      for (Index brick = 0; brick < bricks_.count(); ++brick) run_brick(arrays, brick, threads_, scratch);
      return;
    }
    balanced(threads_, bricks_.count(), 1, [&](int thread, Range some) {
      for (Index brick = some.begin; brick < some.end; ++brick) run_brick(arrays, brick, 1, scratch + thread * layout_.bytes());
    });
  }

 private:
  struct Arrays {
    const Stored *x, *residual;
    Stored* y;
  };

  // Plans the 2-D kernel for each filter and each size of brick. Returns the largest workspace.
  Index plan_planes(const std::string& kernel, const Device& device) {
    const auto filters = allocate<T>(g.k * scheme_.channels(g) / g.groups * g.h.taps * g.w.taps);
    Index most = 0;
    for (Index weight = 0; weight < scheme_.weights(g); ++weight) {
      fill_filters(filters.get(), weight);
      Constants constants{{filters.get()}, {}, Activation::none, g.weights->part(weight)};
      if (writes_in_place_) constants.bias.data = biases_.data(), constants.activation = g.activation;
      each_brick_size(bricks_.slabs, bricks_.rows, bricks_.columns, [&](int size, Index slabs, Index rows, Index columns) {
        runners_[size].push_back(plan(kernel, plane_problem(g, scheme_, slabs, rows, columns), device, constants));
        most = std::max(most, runners_[size].back()->workspace());
      });
    }
    return most;
  }

  // One of the scheme's 2-D filters, row-major. Stacked taps are a group's slowest axis.
  void fill_filters(T* to, Index weight) const {
    const Index area = g.h.taps * g.w.taps, taps = g.d.taps, channels = g.group_c();
    float factors[kMostPlanes];
    for (Index t = 0; scheme_.transform && t < taps; ++t) factors[t] = scheme_.transform->factor(weight, t);
    balanced(threads_for(8.0 * g.k * g.depth(), g.threads), g.k, 1, [&](int, Range some) {
      for (Index k = some.begin; k < some.end; ++k)
        for (Index c = 0; c < channels; ++c) {
          const Stored* from = static_cast<const Stored*>(g.weight.data) + (k * channels + c) * taps * area;
          T* plane = to + (k * channels + c) * area;
          if (scheme_.kind == DepthScheme::separate) {
            convert(plane, from + weight * area, area);
          } else if (scheme_.kind == DepthScheme::stacked) {
            for (Index t = 0; t < taps; ++t) convert(to + ((k * taps + t) * channels + c) * area, from + t * area, area);
          } else {
            for (Index i = 0; i < area; ++i) {
              T sum = 0;
              for (Index t = 0; t < taps; ++t) sum += factors[t] * T(from[t * area + i]);
              plane[i] = sum;
            }
          }
        }
    });
  }

  // Successive bricks go down the depth, where they share input planes. Product i reads plane
  // i + 1 and writes plane i, which the one before it has just had in cache.
  void run_brick(const Arrays& arrays, Index index, int threads, std::byte* scratch) const {
    const Index patch = index / bricks_.slabs.parts();
    const Range slabs = bricks_.slabs[index % bricks_.slabs.parts()];
    const Range rows = bricks_.rows[patch / bricks_.columns.parts()], columns = bricks_.columns[patch % bricks_.columns.parts()];
    T* const planes = planes_.in(scratch);
    const auto each_line = [&](Index height, const auto& body) {
      balanced(threads, slabs.size() * height, 1, [&](int thread, Range some) {
        for (Index line = some.begin; line < some.end; ++line)
          body(line, slabs.begin + line / height, line % height, lines_.in(scratch) + thread * lines_size_);
      });
    };

    const Index width = g.w.span(columns.size());
    each_line(g.h.span(rows.size()), [&](Index line, Index slab, Index row, T* lines) {
      gather(arrays.x, slab, g.h.source(rows.begin) + row, g.w.source(columns.begin), width,
             planes + plane_step_ + line * width * scheme_.channels(g), lines);
    });

    const auto& runners = runners_[brick_size(bricks_.slabs, slabs, bricks_.rows, rows, bricks_.columns, columns)];
    for (Index product = 0; product < products_; ++product) {
      Tensor inputs[2] = {{planes + (product + 1) * plane_step_}}, output{planes + product * plane_step_};
      if (writes_in_place_) {
        const Index at = (slabs.begin * g.h.outputs + rows.begin) * g.w.outputs * g.k;
        output.data = arrays.y + at;
        if (arrays.residual) inputs[1].data = const_cast<Stored*>(arrays.residual + at);
      }
      runners[scheme_.weight_of(product)]->run(inputs, &output, plane_scratch_.in(scratch));
    }

    if (!writes_in_place_)
      each_line(rows.size(), [&](Index line, Index slab, Index row, T* lines) {
        scatter(arrays, slab, rows.begin + row, columns, planes + line * columns.size() * g.k, lines);
      });
  }

  // One line of each product's input: `width` voxels of row `h` from column `left` on.
  void gather(const Stored* x, Index slab, Index h, Index left, Index width, T* to, T* lines) const {
    const Index channels = scheme_.channels(g), per_volume = bricks_.depth.count();
    const Index begin = inside(h, g.h.size) ? std::clamp<Index>(-left, 0, width) : width;
    const Index end = std::clamp<Index>(g.w.size - left, begin, width), count = end - begin;
    for (Index product = 0; product < products_; ++product) {
      zero(to + product * plane_step_, begin * channels);
      zero(to + product * plane_step_ + end * channels, (width - end) * channels);
    }
    if (!count) return;
    to += begin * channels;

    const Index first = bricks_.depth.first_output(slab % per_volume);
    const auto input = [&](Index i, Index buffer) -> const T* {
      const Index d = g.d.source(first, i);
      if (!inside(d, g.d.size)) return zeros_.data();
      const Index voxel = (d * g.h.size + h) * g.w.size + left + begin;
      return read(x, {slab / per_volume, voxel, count, g.c, g.input_voxels()}, lines + (1 + buffer) * line_step_, lines);
    };
    if constexpr (std::is_same_v<T, float>)
      if (const DepthTransform* transform = scheme_.transform) {
        const float* inputs[kMostPlanes];
        for (Index i = 0; i < transform->inputs; ++i) inputs[i] = input(i, i);
        return transform->input(inputs, count * g.c, to, plane_step_);
      }
    for (Index t = 0; t < g.d.taps; ++t) {
      const T* from = input(t, 0);
      if (channels == g.c) copy(to + t * plane_step_, from, count * g.c);
      else interleave(to + t * g.group_c(), g.d.taps * g.group_c(), from, count * g.groups, g.group_c());
    }
  }

  // Copies consecutive runs of `length` values to places that are `step` apart.
  static void interleave(T* to, Index step, const T* from, Index runs, Index length) {
    if (length >= kLanes<T>) return pack(to, step, Operand<T>{from, length}, runs, length, false);
    for (Index j = 0; j < length; ++j)
      for (Index i = 0; i < runs; ++i) to[i * step + j] = from[i * length + j];
  }

  // One line of each of a slab's planes of the result, from that line of each product.
  void scatter(const Arrays& arrays, Index slab, Index h, Range columns, const T* from, T* lines) const {
    const Index per_volume = bricks_.depth.count(), first = bricks_.depth.first_output(slab % per_volume);
    if (first >= g.d.outputs) return;
    const auto place = [&](Index i) {
      const Index voxel = ((first + i * bricks_.depth.dilation) * g.h.outputs + h) * g.w.outputs + columns.begin;
      return Line{slab / per_volume, voxel, columns.size(), g.k, g.voxels()};
    };
    ResultLines<T> result{bricks_.depth.valid(first), columns.size() * g.k, biases_.data(), g.activation, {}, {}};
    for (Index i = 0; i < result.planes; ++i) {
      result.to[i] = converts_ ? lines + (1 + i) * line_step_ : reinterpret_cast<T*>(arrays.y + place(i).offset(true));
      if (arrays.residual) result.residual[i] = read(arrays.residual, place(i), result.to[i], lines);
    }
    if constexpr (std::is_same_v<T, float>)
      if (scheme_.transform) scheme_.transform->output(from, plane_step_, result);
    if (!scheme_.transform)
      result.template write<1>([&, products = products_, step = plane_step_](Index at, auto part, Vec<T>* sum) KP_LAMBDA {
        *sum = part.load(from + at);
        for (Index product = 1; product < products; ++product) *sum += part.load(from + product * step + at);
      });
    for (Index i = 0; i < result.planes; ++i) {
      if (is_curved(g.activation)) activate(g.activation, result.to[i], 1, result.count, 0);
      if (converts_) write(arrays.y, place(i), result.to[i], lines);
    }
  }

  // `count` voxels from `voxel` on, in an array whose volumes have so many channels and voxels.
  struct Line {
    Index volume, voxel, count, channels, voxels;

    Index offset(bool channels_last) const { return volume * channels * voxels + voxel * (channels_last ? channels : 1); }
  };

  // The line, channels-last in the arithmetic type: in the array itself, or else in `buffer`.
  const T* read(const Stored* array, const Line& line, T* buffer, T* spare) const {
    const Stored* from = array + line.offset(g.channels_last);
    if (g.channels_last || line.channels == 1) {
      if constexpr (!kWidens) return from;
      convert(buffer, from, line.count * line.channels);
    } else if constexpr (kWidens) {
      for (Index c = 0; c < line.channels; ++c) convert(spare + c * line.count, from + c * line.voxels, line.count);
      pack(buffer, line.channels, Operand<T>{spare, line.count, true}, line.count, line.channels, false);
    } else {
      pack(buffer, line.channels, Operand<T>{from, line.voxels, true}, line.count, line.channels, false);
    }
    return buffer;
  }

  void write(Stored* array, const Line& line, const T* from, T* spare) const {
    Stored* to = array + line.offset(g.channels_last);
    const Operand<T> transposed{from, line.channels, true};
    if (g.channels_last || line.channels == 1) {
      convert(to, from, line.count * line.channels);
    } else if constexpr (kWidens) {
      pack(spare, line.count, transposed, line.channels, line.count, false);
      for (Index c = 0; c < line.channels; ++c) convert(to + c * line.voxels, spare + c * line.count, line.count);
    } else {
      pack(to, line.voxels, transposed, line.channels, line.count, false);
    }
  }

  Spec<Conv3d> g;
  DepthScheme scheme_;
  Bricks bricks_;
  bool shared_;
  int threads_;
  bool converts_, writes_in_place_;
  Index products_, plane_step_, line_step_;
  std::vector<T> zeros_;   // The line that padding reads.
  std::vector<T> biases_;  // Repeated for each voxel of a line.
  Index lines_size_;
  std::vector<std::unique_ptr<Runner>> runners_[kBrickSizes];  // By size of brick, and by filter.
  Layout layout_;
  Slot<T> planes_, lines_;
  Slot<std::byte> plane_scratch_;
};

}  // namespace kp::KP_ISA
