#include "kernels/operations/attention/problem.h"

#include "kernels/native/product_features.h"
#include "kernels/native/reader.h"

namespace kp {

CheckedFields check_attention(Reader& reader, const std::vector<Reader::Value>& given) {
  enum { kQuery, kKey, kValue, kMask, kCausal, kScale, kDtype, kLayout };
  constexpr const char* kLayouts[] = {"bhld", "blhd"};
  const auto require = [&](bool holds, const char* field, int place, const std::string& rule) {
    if (!holds) reader.reject(field, reader.shown(given.at(place)), rule);
  };
  const auto shape = [&](const char* field, int place, const char* names) {
    const Shape read = reader.sizes(field, given.at(place), names, Shape{0, 1, 0, 1});
    const std::string rule = elements_rule(read.data(), read.size());
    require(rule.empty(), field, place, rule);
    return read;
  };
  const Shape query = shape("query", kQuery, "(batch, heads, queries, width)");
  const Shape key = shape("key", kKey, "(batch, heads, keys, width)");
  const Shape value = reader.is_none(given.at(kValue)) ? key : shape("value", kValue, "(batch, heads, keys, width)");
  if (key[0] != query[0] || key[3] != query[3])
    require(false, "key", kKey, "its batch and width must be those of the query, " + tuple_text(query));
  if (query[1] % key[1]) require(false, "key", kKey, "its heads must divide the query's " + std::to_string(query[1]));
  if (!std::equal(key.begin(), key.end() - 1, value.begin()))
    require(false, "value", kValue, "its batch, heads and keys must be those of the key, " + tuple_text(key));
  for (const Index last : {key[2], value[3]}) {
    const Shape derived{query[0], query[1], query[2], last};
    const std::string rule = elements_rule(derived.data(), derived.size());
    require(rule.empty(), "query", kQuery, rule);
  }
  const auto scale = reader.is_none(given.at(kScale)) ? 1 / std::sqrt(double(query[3])) : reader.real(given[kScale]);
  require(scale && std::isfinite(*scale), "scale", kScale, "scale must be a finite number");
  return {{"query", CheckedField::kShape, query},
          {"key", CheckedField::kShape, key},
          {"value", CheckedField::kShape, value},
          {"mask", CheckedField::kFlag, {reader.flag("mask", given.at(kMask))}},
          {"causal", CheckedField::kFlag, {reader.flag("causal", given.at(kCausal))}},
          CheckedField::of_real("scale", *scale),
          {"dtype", CheckedField::kText, {}, reader.dtype("dtype", given.at(kDtype))},
          {"layout", CheckedField::kText, {}, reader.one_of("layout", given.at(kLayout), kLayouts)}};
}

Attention::Attention(const Fields& fields) {
  Index repeated;
  op = "attention";
  dtype = dtype_named(fields.text("dtype"));
  fields.sizes("query", batch, heads, queries, width);
  fields.sizes("value", repeated, key_heads, keys, value_width);
  masked = fields.size("mask"), causal = fields.size("causal");
  scale = fields.real("scale");
  heads_last = fields.text("layout") == "blhd";
  flops = 2.0 * batch * heads * queries * keys * (width + value_width);
  const double tokens = double(batch) * (heads * queries + key_heads * keys);
  bytes = (tokens * (width + value_width) + masked * queries * keys) * traits(dtype).bytes;
}

void Attention::describe(Features& f, Index units) const {
  const auto at_least_one = [](Index size) { return std::max<Index>(size, 1); };
  const Index rows = at_least_one(queries), columns = at_least_one(keys), count = at_least_one(batch) * heads;
  describe_products(f, rows, columns, width + value_width, count, std::max(bytes, 1.0), dtype, units);
  f.add("width", width), f.add("value_width", value_width), f.add("group", group());
  f.add("shared_rows", rows * group());
  f.add("mask", masked), f.add("causal", causal), f.add("heads_last", heads_last);
  f.add("keys_seen", keys_seen());
  f.add("rows_fill_16", fill(rows, 16));
  f.add("cache_bytes", double(columns) * (width + value_width) * traits(dtype).bytes);
}

std::unique_ptr<Problem> read_attention(const Fields& fields) { return std::make_unique<Attention>(fields); }

}  // namespace kp
