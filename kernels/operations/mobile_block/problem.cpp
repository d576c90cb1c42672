#include "kernels/operations/mobile_block/problem.h"

#include "kernels/native/product_features.h"
#include "kernels/native/reader.h"

namespace kp {
namespace {

constexpr const char* kBetween[] = {"relu", "relu6", "silu", "gelu", "hardswish"};

Index outputs_along(Index size, Index window, Index stride, Index padding) { return (size + padding - window) / stride + 1; }

}  // namespace

CheckedFields check_mobile_block(Reader& reader, const std::vector<Reader::Value>& given) {
  enum { kInput, kExpanded, kProjected, kWindow, kStride, kPadding, kBetweenLayers, kDtype };
  const auto require = [&](bool holds, const char* field, int place, const std::string& rule) {
    if (!holds) reader.reject(field, reader.shown(given.at(place)), rule);
  };
  const Shape input = reader.sizes("input", given.at(kInput), "(N, C, H, W)", Shape{0, 1, 1, 1});
  const Index expanded = reader.size("expanded", given.at(kExpanded), 0), projected = reader.size("projected", given.at(kProjected), 0);
  require(expanded || projected, "projected", kProjected, "a block must expand or project");
  const Index window = reader.size("window", given.at(kWindow), 3, 7), stride = reader.size("stride", given.at(kStride), 1, 2);
  require(window % 2, "window", kWindow, "window must be 3, 5 or 7");
  const Pair padding = reader.pair("padding", given.at(kPadding), 0, "(before, after)");
  require(std::max(padding[0], padding[1]) < window, "padding", kPadding, "padding must be less than the window");
  require(std::min(input[2], input[3]) + padding[0] + padding[1] >= window, "window", kWindow, "it must fit in the padded input");
  const Index widest = std::max({input[1], expanded, projected});
  for (const Shape& largest : {Shape{input[0], widest, input[2] + window, input[3] + window}, Shape{3, widest, widest, 1}}) {
    const std::string rule = elements_rule(largest.data(), largest.size());
    require(rule.empty(), "input", kInput, rule);
  }
  return {{"input", CheckedField::kShape, input},
          {"expanded", CheckedField::kSize, {expanded}},
          {"projected", CheckedField::kSize, {projected}},
          {"window", CheckedField::kSize, {window}},
          {"stride", CheckedField::kSize, {stride}},
          {"padding", CheckedField::kShape, padding},
          {"between", CheckedField::kText, {}, reader.one_of("between", given.at(kBetweenLayers), kBetween)},
          {"dtype", CheckedField::kText, {}, reader.dtype("dtype", given.at(kDtype))}};
}

MobileBlock::MobileBlock(const Fields& fields) {
  op = "mobile_block";
  dtype = dtype_named(fields.text("dtype"));
  fields.sizes("input", n, c, h, w);
  hidden = fields.size("expanded"), outputs = fields.size("projected");
  expands = hidden > 0;
  if (!expands) hidden = c;
  window = fields.size("window"), stride = fields.size("stride");
  fields.sizes("padding", pad_before, pad_after);
  for (const char* name : kBetween)
    if (fields.text("between") == name) between = name;
  out_h = outputs_along(h, window, stride, pad_before + pad_after);
  out_w = outputs_along(w, window, stride, pad_before + pad_after);
  const double before = double(n) * h * w, after = double(n) * out_h * out_w, later_depth = window * window + outputs;
  flops = 2.0 * hidden * (expands * before * c + after * later_depth);
  bytes = (before * c + after * result_channels() + hidden * (expands * c + later_depth)) * traits(dtype).bytes;
}

void MobileBlock::describe(Features& f, Index units) const {
  const Index rows = std::max<Index>(n, 1) * out_h;
  const double itemsize = traits(dtype).bytes, row_bytes = w * hidden * itemsize;
  describe_products(f, rows * out_w, hidden, expands * c + window * window + outputs, 1, bytes, dtype, units);
  f.add("n", n), f.add("c", c), f.add("w", w), f.add("out_w", out_w), f.add("outputs", outputs);
  f.add("expands", expands), f.add("window", window), f.add("stride", stride);
  f.add("is_clamped", between.substr(0, 4) == "relu");
  f.add("row_bytes", row_bytes), f.add("window_bytes", window * row_bytes);
  f.add("hidden_bytes", (expands * stride * stride + projects()) * double(rows) * out_w * hidden * itemsize / units);
  f.add("weight_bytes", hidden * (expands * c + outputs) * itemsize);
  f.add("rows_a_unit", double(rows) / units);
}

std::unique_ptr<Problem> read_mobile_block(const Fields& fields) { return std::make_unique<MobileBlock>(fields); }

}  // namespace kp
