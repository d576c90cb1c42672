// The lines that run on a selected kernel.
#include "src/onnxruntime/lowering_context.h"

namespace kp::onnx {
namespace {

Activation read_activation(const Context& c) {
  const auto found = std::find(std::begin(kActivationNames), std::end(kActivationNames), c.word("activation"));
  const auto kind = Activation::Kind(found - kActivationNames);
  return {kind, kind == Activation::leaky_relu ? c.real("alpha", 0.01f) : 0};
}

// The number of an input that a plan will hold.
int held(const Context& c, std::size_t place) {
  require(c.input_at(place)->type == Input::float32, "a weight or a bias must be float32");
  return c.source(place).input;
}

void check_bias(const Context& c, Index channels) {
  if (c.operands() > 2 && c.shape(2) != Shape{channels})
    refuse("the bias has the shape " + shape_text(c.shape(2)) + ", not " + shape_text({channels}));
}

Shape convolved_shape(const Layer& layer, const Shape& x, const Shape& weight) {
  const bool transposed = layer.kind == Layer::conv_transpose;
  require(layer.groups > 0 && weight[0] % layer.groups == 0, "the groups must divide the weight's first axis");
  count_elements({weight[1], layer.groups});
  const Index grouped = weight[1] * layer.groups;
  if (x[1] != (transposed ? weight[0] : grouped))
    refuse("a weight of shape " + shape_text(weight) + " in " + std::to_string(layer.groups) + " groups does not suit a tensor of shape " + shape_text(x));
  Shape shape{x[0], transposed ? grouped : weight[0]};
  for (const Window& w : layer.windows) {
    const Index size = x[shape.size()], padding = w.before + w.after;
    require(size < Index(1) << 31, "an image's side must be under 2**31");
    shape.push_back(transposed ? (size - 1) * w.stride + w.span() + w.extra - padding : (size + padding - w.span() + w.stride) / w.stride);
    if (shape.back() <= 0) refuse("a weight of shape " + shape_text(weight) + " leaves nothing of a tensor of shape " + shape_text(x));
  }
  return shape;
}

Value convolution(Context& c, Layer::Kind kind) {
  const Value x = c.tensor(0);
  const Shape& weight = c.shape(1);
  require(weight.size() >= 3, "a weight needs at least three axes");
  require(kind == Layer::conv || weight.size() <= 4, "it takes one or two spatial axes");
  Layer layer{kind, c.number(), {}, held(c, 1), c.operands() > 2 ? held(c, 2) : -1};
  layer.windows = read_windows(c, x.shape, {weight.begin() + 2, weight.end()});
  layer.groups = c.integer("group", 1);
  layer.result = convolved_shape(layer, x.shape, weight);
  check_bias(c, layer.result[1]);

  std::vector<Value> operands{x};
  if (c.has("residual")) operands.push_back(c.tensor(c.line().option("residual")->integers[0]));
  if (!x.empty() && (operands.size() == 1 || operands[1].shape == layer.result)) {
    layer.activation = read_activation(c);
    return c.layer(std::move(layer), operands);
  }
  Value y = x.empty() ? c.constant(0, layer.result) : c.layer(layer, {x});
  if (x.empty() && layer.bias >= 0) {
    Shape each_channel(x.rank() - 1, 1);
    each_channel[0] = layer.result[1];
    y = c.function(Op::add, y, c.reshape(c.tensor(2), each_channel));
  }
  return c.activate(read_activation(c), operands.size() > 1 ? c.function(Op::add, y, operands[1]) : y);
}

// An operand of a product with at least two axes, the last of which are as it is multiplied.
Value matrices(Context& c, std::size_t place) {
  const Value x = c.tensor(place);
  require(x.rank() > 0, "an operand needs at least one axis");
  if (x.rank() == 1) return c.reshape(x, place ? Shape{x.shape[0], 1} : Shape{1, x.shape[0]});
  if (!c.integer(place ? "transpose_b" : "transpose_a")) return x;
  return c.permute(x, graph::with_innermost(graph::row_major(x.rank()), {x.rank() - 2}));
}

Shape joined(Shape leading, const Shape& last) {
  leading.insert(leading.end(), last.begin(), last.end());
  return leading;
}

Value matmul(Context& c) {
  const Value a = matrices(c, 0);
  const Input* weight = c.input_at(1);
  const bool is_linear = weight && weight->constant && weight->type == Input::float32 && weight->shape.size() == 2;
  Layer layer{is_linear ? Layer::linear : Layer::product, c.number()};
  Value b = is_linear ? Value{weight->shape} : matrices(c, 1);
  if (is_linear && (layer.transpose_b = c.integer("transpose_b"))) std::swap(b.shape[0], b.shape[1]);
  const Index m = a.shape.end()[-2], k = a.shape.back(), n = b.shape.back();
  if (b.shape.end()[-2] != k) refuse("cannot multiply " + shape_text(a.shape) + " by " + shape_text(b.shape));
  check_bias(c, n);
  const Shape b_stack(b.shape.begin(), b.shape.end() - 2), stack = broadcast({a.shape.begin(), a.shape.end() - 2}, b_stack);
  layer.result = joined(stack, {m, n});

  // A bias that varies would make a plan of constant weights useless after one call.
  const bool has_bias = c.operands() > 2, fuses = k && (!has_bias || (is_linear && c.input_at(2)->constant));
  if (is_linear) layer.weight = held(c, 1);
  if (fuses) layer.bias = has_bias ? held(c, 2) : -1, layer.activation = read_activation(c);
  std::vector<Value> operands{c.expand(a, joined(stack, {m, k}))};
  if (!is_linear) operands.push_back(count_elements(b_stack) == 1 ? c.reshape(b, {k, n}) : c.expand(b, joined(stack, {k, n})));
  Value y = k ? c.layer(layer, operands) : c.constant(0, layer.result);
  if (!fuses) y = c.activate(read_activation(c), has_bias ? c.function(Op::add, y, c.tensor(2)) : y);

  Shape shape = stack;
  if (c.shape(0).size() > 1) shape.push_back(m);
  if (c.shape(1).size() > 1) shape.push_back(n);
  return c.reshape(y, shape);
}

Value attention(Context& c) {
  Value q = c.tensor(0), k = c.tensor(1), v = c.tensor(2);
  require(q.rank() == 4 && k.rank() == 4 && v.rank() == 4, "queries, keys and values need four axes");
  if (q.shape[3] != k.shape[3] || k.shape[2] != v.shape[2])
    refuse("the shapes " + shape_text(q.shape) + ", " + shape_text(k.shape) + " and " + shape_text(v.shape) + " do not agree");
  const Shape cached = broadcast({k.shape[0], k.shape[1]}, {v.shape[0], v.shape[1]});
  const bool grouped = cached[1] && q.shape[1] % cached[1] == 0;
  Shape scores = joined(broadcast({q.shape[0], q.shape[1]}, {cached[0], grouped ? 1 : cached[1]}), {q.shape[2], k.shape[2]});
  if (c.operands() > 3) scores = broadcast(scores, c.shape(3));
  require(scores.size() == 4 && scores[3] == k.shape[2], "the mask does not broadcast to the scores");

  Layer layer{Layer::attention, c.number(), {scores[0], scores[1], scores[2], v.shape[3]}};
  if (!count_elements(layer.result) || !scores[3]) return c.constant(0, layer.result);
  if (!q.shape[3]) q = k = c.constant(0, {1, 1, 1, 1});  // Every score is 0.
  const Index width = q.shape[3];
  layer.causal = c.integer("causal"), layer.scale = c.has("scale") ? c.real("scale") : 1 / std::sqrt(double(width));
  std::vector<Value> operands{c.expand(q, {scores[0], scores[1], scores[2], width}), c.expand(k, {scores[0], cached[1], scores[3], width}),
                              c.expand(v, {scores[0], cached[1], scores[3], v.shape[3]})};
  if (c.operands() > 3) operands.push_back(c.expand(c.tensor(3), broadcast(c.shape(3), {1, 1, 1, scores[3]})));
  return c.layer(std::move(layer), operands);
}

}  // namespace

std::optional<Value> lower_layer(Context& c) {
  const std::string_view name = c.line().name;
  if (name == "conv") return convolution(c, Layer::conv);
  if (name == "conv_transpose") return convolution(c, Layer::conv_transpose);
  if (name == "matmul") return matmul(c);
  if (name == "attention") return attention(c);
  return {};
}

}  // namespace kp::onnx
