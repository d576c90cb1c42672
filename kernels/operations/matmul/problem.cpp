#include "kernels/operations/matmul/problem.h"

#include "kernels/native/product_features.h"
#include "kernels/native/reader.h"

namespace kp {

CheckedFields check_matmul(Reader& reader, const std::vector<Reader::Value>& given) {
  enum { kM, kN, kK, kBatch, kTransA, kTransB, kDtype, kConstantB };
  const auto size = [&](const char* name, int place) {
    return CheckedField{name, CheckedField::kSize, {reader.size(name, given.at(place), 0)}};
  };
  const auto flag = [&](const char* name, int place) {
    return CheckedField{name, CheckedField::kFlag, {reader.flag(name, given.at(place))}};
  };
  CheckedFields fields = {size("m", kM), size("n", kN), size("k", kK), size("batch", kBatch),
                          flag("trans_a", kTransA), flag("trans_b", kTransB), flag("constant_b", kConstantB),
                          {"dtype", CheckedField::kText, {}, reader.dtype("dtype", given.at(kDtype))}};
  const Index m = fields[kM].numbers[0], n = fields[kN].numbers[0], k = fields[kK].numbers[0];
  const auto check_elements = [&](int blamed, Index rows, Index columns) {
    const Index shape[] = {fields[kBatch].numbers[0], rows, columns};
    if (const std::string rule = elements_rule(shape, 3); !rule.empty())
      reader.reject(fields[blamed].name, reader.shown(given[blamed]), rule);
  };
  check_elements(kM, m, std::max(n, k));
  check_elements(kN, k, n);
  return fields;
}

Matmul::Matmul(const Fields& fields) {
  op = "matmul";
  dtype = dtype_named(fields.text("dtype"));
  batch = fields.size("batch"), m = fields.size("m"), n = fields.size("n"), k = fields.size("k");
  trans_a = fields.size("trans_a"), trans_b = fields.size("trans_b");
  constant_b = fields.size("constant_b");
  flops = 2.0 * batch * m * n * k;
  bytes = double(batch) * (m * k + k * n + m * n) * traits(dtype).bytes;
}

void Matmul::describe(Features& f, Index units) const {
  const auto at_least_one = [](Index size) { return std::max<Index>(size, 1); };
  const Index batch = at_least_one(this->batch), m = at_least_one(this->m);
  const Index n = at_least_one(this->n), k = at_least_one(this->k);
  const double bytes = double(batch) * (m * k + k * n + m * n) * traits(dtype).bytes;
  describe_products(f, m, n, k, batch, bytes, dtype, units);
  f.add("trans_a", trans_a), f.add("trans_b", trans_b), f.add("constant_b", constant_b);
  f.add("a_size", m * k), f.add("b_size", k * n), f.add("c_size", m * n);
  f.add("volume", double(m) * n * k);
  f.add("smallest", std::min({m, n, k})), f.add("largest", std::max({m, n, k}));
  f.add("depth_ratio", double(k) * k / (m * n));
  f.add("aspect", double(m) / n);
}

std::unique_ptr<Problem> read_matmul(const Fields& fields) { return std::make_unique<Matmul>(fields); }

}  // namespace kp
