#include "kernels/operations/conv_transpose2d/problem.h"

#include "kernels/native/product_features.h"
#include "kernels/native/reader.h"

namespace kp {
namespace {

using Sides = std::array<Index, 4>;  // Top, bottom, left and right.

Sides read_padding(Reader& reader, Reader::Value value) {
  const std::optional<Index> length = reader.length(value);
  if (reader.lower_case(value) || (length && length != 2))
    reader.reject("padding", reader.shown(value), "padding must be an int, (h, w) or ((top, bottom), (left, right))");
  if (!length) {
    const Index all = reader.size("padding", value, 0);
    return {all, all, all, all};
  }
  const Pair down = reader.pair("padding", reader.item(value, 0), 0, "(top, bottom)");
  const Pair across = reader.pair("padding", reader.item(value, 1), 0, "(left, right)");
  return {down[0], down[1], across[0], across[1]};
}

}  // namespace

CheckedFields check_conv_transpose2d(Reader& reader, const std::vector<Reader::Value>& given) {
  using std::to_string;
  enum { kInput, kWeight, kStride, kPadding, kOutputPadding, kGroups, kDilation, kDtype, kLayout };
  const Shape input = reader.sizes<4>("input", given.at(kInput), "(N, C, H, W)", {0, 1, 1, 1});
  const Shape weight = reader.sizes<4>("weight", given.at(kWeight), "(C, K/groups, R, S)", {1, 1, 1, 1});
  const Pair stride = reader.pair("stride", given.at(kStride), 1);
  const Sides padding = read_padding(reader, given.at(kPadding));
  const Pair output_padding = reader.pair("output_padding", given.at(kOutputPadding), 0);
  const Index groups = reader.size("groups", given.at(kGroups), 1);
  const Pair dilation = reader.pair("dilation", given.at(kDilation), 1);
  const char* dtype = reader.dtype("dtype", given.at(kDtype));
  const char* layout = reader.one_of("layout", given.at(kLayout), {"nchw", "nhwc"});

  if (input[1] % groups) reader.reject("groups", to_string(groups), "groups must divide " + to_string(input[1]) + " input channels");
  if (weight[0] != input[1]) reader.reject("weight", tuple_text(weight), "its first size must be the " + to_string(input[1]) + " input channels");
  for (const auto& [field, shape] : {std::pair{"input", input}, {"weight", weight}})
    if (const std::string rule = elements_rule(shape.data(), shape.size()); !rule.empty()) reader.reject(field, tuple_text(shape), rule);

  Shape output = {input[0], weight[1] * groups};
  if (output[1] > kMaxSize) reader.reject("weight", tuple_text(weight), "the result would have 2**31 channels or more");
  for (const int axis : {0, 1}) {
    if (output_padding[axis] >= std::max(stride[axis], dilation[axis]))
      reader.reject("output_padding", tuple_text(output_padding), "output_padding must be smaller than either stride or dilation");
    const Index whole = (input[2 + axis] - 1) * stride[axis] + (weight[2 + axis] - 1) * dilation[axis] + 1 + output_padding[axis];
    const std::string lines = to_string(whole) + (axis ? " columns" : " rows");
    output[2 + axis] = whole - padding[2 * axis] - padding[2 * axis + 1];
    if (output[2 + axis] < 1)
      reader.reject("padding", "(" + tuple_text(&padding[0], 2) + ", " + tuple_text(&padding[2], 2) + ")",
                    "padding crops the result, and must leave some of its " + lines);
    if (whole > kMaxSize) reader.reject("stride", tuple_text(stride), "the result must have under 2**31 on a side, not " + lines);
  }
  if (const std::string rule = elements_rule(output.data(), output.size()); !rule.empty()) reader.reject("stride", tuple_text(stride), rule);

  return {{"input", CheckedField::kShape, input},
          {"weight", CheckedField::kShape, weight},
          {"stride", CheckedField::kShape, stride},
          {"padding", CheckedField::kPairs, padding},
          {"output_padding", CheckedField::kShape, output_padding},
          {"groups", CheckedField::kSize, {groups}},
          {"dilation", CheckedField::kShape, dilation},
          {"dtype", CheckedField::kText, {}, dtype},
          {"layout", CheckedField::kText, {}, layout},
          {"_output", CheckedField::kShape, output}};
}

ConvTranspose2d::ConvTranspose2d(const Fields& fields) {
  Index repeated, extra_h, extra_w;
  op = "conv_transpose2d";
  dtype = dtype_named(fields.text("dtype"));
  fields.sizes("input", n, c, h, w);
  fields.sizes("weight", repeated, k, r, s);
  fields.sizes("stride", stride_h, stride_w);
  fields.sizes("padding", pad_top, pad_bottom, pad_left, pad_right);
  fields.sizes("output_padding", extra_h, extra_w);
  k *= groups = fields.size("groups");
  fields.sizes("dilation", dilation_h, dilation_w);
  channels_last = fields.text("layout") == "nhwc";
  max_pool = false;
  out_h = (h - 1) * stride_h + (r - 1) * dilation_h + 1 + extra_h - pad_top - pad_bottom;
  out_w = (w - 1) * stride_w + (s - 1) * dilation_w + 1 + extra_w - pad_left - pad_right;
  flops = 2.0 * n * input_size() * group_k() * taps();
  bytes = double(n * (input_size() + output_size()) + c * group_k() * taps()) * traits(dtype).bytes;
}

// As the product that its phases make when they are stacked.
void ConvTranspose2d::describe(Features& f, Index units) const {
  const TransposedAxis down = TransposedAxis::down(*this), across = TransposedAxis::across(*this);
  const Index n = std::max<Index>(this->n, 1), phases = down.phases() * across.phases(), depth = transposed_depth(*this);
  const double rows = n * h * w, itemsize = traits(dtype).bytes;
  const double x_bytes = itemsize * rows * c, w_bytes = itemsize * c * group_k() * taps(), y_bytes = itemsize * n * output_size();

  describe_products(f, n * h * w, phases * group_k(), depth, groups, x_bytes + w_bytes + y_bytes, dtype, units);
  f.add("n", n), f.add("c", c), f.add("k", k), f.add("h", h), f.add("w", w), f.add("group_c", group_c()), f.add("nhwc", channels_last);
  f.add("stride_h", stride_h), f.add("stride_w", stride_w), f.add("dilation", double(dilation_h) * dilation_w);
  f.add("phases", phases), f.add("phase_r", down.taps_of(0)), f.add("phase_s", across.taps_of(0));
  f.add("taps_fill", double(group_c()) * taps() / (double(phases) * depth));
  f.add("input_bytes", x_bytes), f.add("weight_bytes", w_bytes), f.add("output_bytes", y_bytes);
  f.add("c_alignment", alignment(group_c())), f.add("k_alignment", alignment(group_k()));
  f.add("channel_mean", double(group_c()) * phases * group_k() / (group_c() + phases * group_k()));
  f.add("depth_to_rows", depth / rows);
}

std::unique_ptr<Problem> read_conv_transpose2d(const Fields& fields) { return std::make_unique<ConvTranspose2d>(fields); }

}  // namespace kp
