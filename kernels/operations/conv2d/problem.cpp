#include "kernels/operations/conv2d/problem.h"

#include "kernels/native/product_features.h"
#include "kernels/operations/convolution.h"

namespace kp {

CheckedFields check_conv2d(Reader& reader, const std::vector<Reader::Value>& given) {
  enum { kDtype = 6, kLayout, kMaxPool };
  static constexpr ConvolutionNames<2> kNames = {
      "(N, C, H, W)", "(K, C/groups, R, S)", "(h, w)", "((top, bottom), (left, right))", {"(top, bottom)", "(left, right)"}};
  const ConvolutionFields<2> fields(reader, given, kNames);
  const char* dtype = reader.dtype("dtype", given.at(kDtype));
  const char* layout = reader.one_of("layout", given.at(kLayout), {"nchw", "nhwc"});
  const bool max_pool = reader.flag("max_pool", given.at(kMaxPool));
  const Shape unpooled = fields.checked_output();
  if (const Index height = unpooled[2], width = unpooled[3]; max_pool && std::min(height, width) < 2)
    reader.reject("max_pool", "True", "pooling needs 2x2 outputs, not " + std::to_string(height) + "x" + std::to_string(width));
  return {{"input", CheckedField::kShape, fields.input},
          {"weight", CheckedField::kShape, fields.weight},
          {"stride", CheckedField::kShape, fields.stride},
          {"padding", CheckedField::kPairs, fields.padding},
          {"dilation", CheckedField::kShape, fields.dilation},
          {"groups", CheckedField::kSize, {fields.groups}},
          {"dtype", CheckedField::kText, {}, dtype},
          {"layout", CheckedField::kText, {}, layout},
          {"max_pool", CheckedField::kFlag, {max_pool}},
          {"_unpooled", CheckedField::kShape, unpooled}};
}

Conv2d::Conv2d(const Fields& fields) {
  Index repeated;
  op = "conv2d";
  dtype = dtype_named(fields.text("dtype"));
  fields.sizes("input", n, c, h, w);
  fields.sizes("weight", k, repeated, r, s);
  fields.sizes("stride", stride_h, stride_w);
  fields.sizes("padding", pad_top, pad_bottom, pad_left, pad_right);
  fields.sizes("dilation", dilation_h, dilation_w);
  groups = fields.size("groups");
  channels_last = fields.text("layout") == "nhwc";
  max_pool = fields.size("max_pool");
  out_h = (pad_top + h + pad_bottom - (r - 1) * dilation_h - 1) / stride_h + 1;
  out_w = (pad_left + w + pad_right - (s - 1) * dilation_w - 1) / stride_w + 1;
  flops = 2.0 * n * k * pixels() * depth();
  bytes = double(n * (input_size() + output_size()) + k * depth()) * traits(dtype).bytes;
}

void Conv2d::describe(Features& f, Index units) const {
  const Index n = std::max<Index>(this->n, 1), itemsize = traits(dtype).bytes;
  const Index pixels = this->pixels(), depth = this->depth();
  const Index group_c = this->group_c(), group_k = this->group_k();
  const Index x_bytes = n * input_size() * itemsize, w_bytes = k * depth * itemsize;
  const Index y_bytes = n * k * pixels * itemsize, all_bytes = x_bytes + w_bytes + y_bytes;
  // A dilated convolution is tiled as that many interleaved smaller ones.
  const double phases = double(dilation_h) * dilation_w;
  const Index phase_h = ceil_div(out_h, dilation_h), phase_w = ceil_div(out_w, dilation_w);
  const auto tiles = [&](Index side) { return phases * ceil_div(phase_h, side) * ceil_div(phase_w, side); };
  const auto tile_fill = [&](Index side) { return pixels / (side * side * tiles(side)); };

  describe_products(f, n * pixels, group_k, depth, groups, all_bytes, dtype, units);
  f.add("n", n), f.add("c", c), f.add("h", h), f.add("w", w), f.add("k", k), f.add("r", r), f.add("s", s);
  f.add("stride_h", stride_h), f.add("stride_w", stride_w);
  f.add("pad_h", pad_top), f.add("pad_w", pad_left), f.add("dilation", phases);
  f.add("groups", groups), f.add("nhwc", channels_last), f.add("max_pool", max_pool);
  f.add("group_c", group_c), f.add("taps", taps());
  f.add("out_h", out_h), f.add("out_w", out_w), f.add("pixels", pixels);
  f.add("input_bytes", x_bytes), f.add("weight_bytes", w_bytes), f.add("output_bytes", y_bytes);
  f.add("n_alignment", alignment(n));
  f.add("c_alignment", alignment(group_c));
  f.add("pixels_alignment", alignment(pixels));
  f.add("channel_ratio", double(group_k) / group_c);
  f.add("channel_mean", double(group_c) * group_k / (group_c + group_k));
  f.add("tiles_2", n * tiles(2)), f.add("tiles_4", n * tiles(4)), f.add("tiles_6", n * tiles(6));
  f.add("fill_2", tile_fill(2)), f.add("fill_3", tile_fill(3)), f.add("fill_4", tile_fill(4));
  f.add("fill_5", tile_fill(5)), f.add("fill_6", tile_fill(6));
  f.add("fill_6_to_4", tiles(4) / tiles(6));
  f.add("fill_5_to_4", tiles(4) / tiles(5));
  f.add("fill_5_to_6", tiles(6) / tiles(5));
  f.add("column_bytes", double(pixels) * depth * groups * itemsize);

  // A tree cannot divide, and libraries' rules turn on such products and ratios.
  const double rows = n * pixels, flops = 2 * rows * k * depth;
  f.add("image_flops", flops / n);
  f.add("image_bytes", double(all_bytes) / n);
  f.add("image_outputs", pixels * group_k);
  f.add("outputs", rows * k);
  f.add("lowered", rows * depth * groups);
  f.add("depth_to_rows", depth / rows);
  f.add("columns_to_rows", group_k / rows);
  f.add("depth_to_columns", double(depth) / group_k);
  f.add("pixels_to_n", double(pixels) / n);
  f.add("depth_to_pixels", double(depth) / pixels);
  f.add("columns_to_pixels", double(group_k) / pixels);
  f.add("area", h * w), f.add("aspect", double(h) / w);
  f.add("tap_flops", flops / taps());
  f.add("n_c", n * c), f.add("n_k", n * k);
  f.add("coverage", double(out_h) * stride_h / h);
  f.add("pixels_fill_64", fill(pixels, 64));
  f.add("c_fill_8", fill(group_c, 8));
  f.add("columns_fill_32", fill(group_k, 32));
  f.add("taps_fill_3", fill(r, 3) * fill(s, 3));
  f.add("taps_fill_2", fill(r, 2) * fill(s, 2));
  f.add("channel_alignment", alignment(group_c | group_k));
}

std::unique_ptr<Problem> read_conv2d(const Fields& fields) { return std::make_unique<Conv2d>(fields); }

}  // namespace kp
