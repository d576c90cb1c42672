#include "kernels/operations/conv3d/problem.h"

#include "kernels/native/product_features.h"
#include "kernels/operations/convolution.h"

namespace kp {

CheckedFields check_conv3d(Reader& reader, const std::vector<Reader::Value>& given) {
  enum { kDtype = 6, kLayout };
  static constexpr ConvolutionNames<3> kNames = {"(N, C, D, H, W)", "(K, C/groups, T, R, S)", "(d, h, w)",
                                                 "((front, back), (top, bottom), (left, right))",
                                                 {"(front, back)", "(top, bottom)", "(left, right)"}};
  const ConvolutionFields<3> fields(reader, given, kNames);
  const char* dtype = reader.dtype("dtype", given.at(kDtype));
  const char* layout = reader.one_of("layout", given.at(kLayout), {"ncdhw", "ndhwc"});
  return {{"input", CheckedField::kShape, fields.input},
          {"weight", CheckedField::kShape, fields.weight},
          {"stride", CheckedField::kShape, fields.stride},
          {"padding", CheckedField::kPairs, fields.padding},
          {"dilation", CheckedField::kShape, fields.dilation},
          {"groups", CheckedField::kSize, {fields.groups}},
          {"dtype", CheckedField::kText, {}, dtype},
          {"layout", CheckedField::kText, {}, layout},
          {"_output", CheckedField::kShape, fields.checked_output()}};
}

Conv3d::Conv3d(const Fields& fields) {
  Index repeated;
  op = "conv3d";
  dtype = dtype_named(fields.text("dtype"));
  fields.sizes("input", n, c, d.size, h.size, w.size);
  fields.sizes("weight", k, repeated, d.taps, h.taps, w.taps);
  fields.sizes("stride", d.stride, h.stride, w.stride);
  fields.sizes("padding", d.before, d.after, h.before, h.after, w.before, w.after);
  fields.sizes("dilation", d.dilation, h.dilation, w.dilation);
  groups = fields.size("groups");
  channels_last = fields.text("layout") == "ndhwc";
  for (Axis* axis : {&d, &h, &w})
    axis->outputs = (axis->before + axis->size + axis->after - axis->span(1)) / axis->stride + 1;
  flops = 2.0 * n * k * voxels() * depth();
  bytes = double(n * (c * input_voxels() + k * voxels()) + k * depth()) * traits(dtype).bytes;
}

void Conv3d::describe(Features& f, Index units) const {
  const Index n = std::max<Index>(this->n, 1);
  const double rows = n * voxels(), itemsize = traits(dtype).bytes;
  const double x_bytes = itemsize * n * c * input_voxels(), w_bytes = itemsize * k * depth(), y_bytes = itemsize * rows * k;
  const auto tiles = [&](Index side) {
    return double(n) * ceil_div(d.outputs, side) * ceil_div(h.outputs, side) * ceil_div(w.outputs, side);
  };

  describe_products(f, n * voxels(), group_k(), depth(), groups, x_bytes + w_bytes + y_bytes, dtype, units);
  f.add("n", n), f.add("c", c), f.add("k", k), f.add("group_c", group_c()), f.add("ndhwc", channels_last);
  f.add("out_d", d.outputs), f.add("out_h", h.outputs), f.add("out_w", w.outputs);
  f.add("t", d.taps), f.add("plane_taps", h.taps * w.taps);
  f.add("stride_d", d.stride), f.add("plane_stride", double(h.stride) * w.stride);
  f.add("dilation", double(d.dilation) * h.dilation * w.dilation);
  f.add("input_bytes", x_bytes), f.add("weight_bytes", w_bytes), f.add("output_bytes", y_bytes);
  f.add("c_alignment", alignment(group_c()));
  f.add("channel_mean", double(group_c()) * group_k() / (group_c() + group_k()));
  f.add("tiles_2", tiles(2)), f.add("tiles_4", tiles(4));
  f.add("fill_2", rows / (8 * tiles(2))), f.add("fill_4", rows / (64 * tiles(4)));
  f.add("depth_fill_4", fill(d.outputs, 4));
  f.add("depth_to_rows", depth() / rows);
}

std::unique_ptr<Problem> read_conv3d(const Fields& fields) { return std::make_unique<Conv3d>(fields); }

}  // namespace kp
