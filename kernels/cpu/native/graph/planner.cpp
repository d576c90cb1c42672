// A value is not computed when its node is met, but when something needs it in memory. Its reader
// can then choose the layout and the place: a layer's order, a part of a concatenation, or an output.
#include "kernels/cpu/native/graph/planner.h"

#include <deque>
#include <functional>
#include <map>
#include <utility>

#include "kernels/cpu/native/graph/taps.h"

namespace kp::graph {
namespace {

struct Value {
  int node;
  Shape shape;
  Order order;  // In which it is cheapest to compute.
  // The layouts in which it is in memory. While there is none, one of the next two says how to get it.
  std::vector<View> stored = {};
  std::function<void(const View&)> write = {};
  Chain::Term term = {};
  Value* operands[2] = {};
  int terms = 1;         // At most so many in the chain that would compute it.
  int waits = 0;         // The longest line of values before it that are not in memory.
  bool shared = false;   // Whether it has several readers.
  bool chained = true;   // Whether all of its readers are functions in one chain.

  bool is_constant() const { return term.op == Op::constant; }
  bool is_pending_function() const { return stored.empty() && operands[0]; }
};

class Planner {
 public:
  Planner(const Graph& graph, const std::vector<Form>& inputs, const Shape& sizes, const Device& device, LayerPlanner& layers)
      : graph_(graph),
        inputs_(inputs),
        sizes_(sizes),
        threads_(device.threads),
        passes_(passes_of(device.isa)),
        layers_(layers),
        builder_(inputs.size() + graph.outputs().size()) {}

  Schedule run() && {
    const std::vector<Readers> readers = find_readers();
    for (const Node& node : graph_.nodes()) {
      node_ = int(of_node_.size());
      const bool done = node_ <= block_end_;
      require(!done || (node.op == Op::layer && node.inputs[0] == node_ - 1 && readers[node_ - 1].count == 1),
              "a block must be a chain of layers");
      Value& value = done ? *of_node_.back() : visit(node);
      value.shared = readers[node_].count > 1, value.chained = readers[node_].chain != node_;
      of_node_.push_back(&value);
      limit_deferral(node, value);
    }
    require(inputs_used_ == inputs_.size(), "a graph was given too many inputs");
    std::vector<Form> outputs;
    for (const Output& output : graph_.outputs()) {
      Value& value = *of_node_[output.node];
      const Order order = output.order.value_or(value.order);
      require(is_order(order, value.shape.size()), "an output's order must name each axis once");
      outputs.push_back(dense(value.shape, order));
      write_to(value, {outputs.back(), int(inputs_.size() + outputs.size()) - 1});
    }
    return std::move(builder_).finish(std::move(outputs), std::max(threads_, 1));
  }

 private:
  struct Readers {
    int count = 0;
    int chain = -1;  // The node that ends the one chain in which it is read, or else itself.
  };

  std::vector<Readers> find_readers() const {
    const std::vector<Node>& nodes = graph_.nodes();
    std::vector<Readers> readers(nodes.size());
    for (const Output& output : graph_.outputs()) ++readers[output.node].count, readers[output.node].chain = output.node;
    for (int index = int(nodes.size()); index--;) {
      if (readers[index].chain < 0) readers[index].chain = index;
      for (const int input : nodes[index].inputs) {
        Readers& read = readers[input];
        const bool joins = is_function(nodes[index].op) && (!read.count || read.chain == readers[index].chain);
        ++read.count, read.chain = joins ? readers[index].chain : input;
      }
    }
    return readers;
  }

  // Producing a value first produces those that it waits for, so a long line of them would overflow the stack.
  void limit_deferral(const Node& node, Value& value) {
    constexpr int kLongestWait = 100;
    for (const int input : node.inputs)
      if (of_node_[input]->stored.empty()) value.waits = std::max(value.waits, of_node_[input]->waits + 1);
    if (value.waits > kLongestWait) stored(value);
  }

  Value& visit(const Node& node) {
    std::vector<Value*> in;
    for (const int input : node.inputs) in.push_back(of_node_[input]);
    Shape sizes;
    for (const int place : node.sizes) {
      require(std::size_t(place) < sizes_.size(), "a graph was given too few sizes");
      sizes.push_back(sizes_[place]);
    }
    if (node.op == Op::add)
      for (const int side : {0, 1})
        if (joins_layer(*in[side], *in[1 - side])) return viewing(in[side]->stored.front());
    if (is_function(node.op)) return function(node.op, *in.front(), *in.back());
    switch (node.op) {
      case Op::input: return input();
      case Op::constant: return constant(node.number, {});
      case Op::layer: return layer(in);
      case Op::reshape: return reshape(*in[0], sizes);
      case Op::expand: return expand(*in[0], sizes);
      case Op::permute:
        require(is_order(node.integers, in[0]->shape.size()), "a permutation must name each axis once");
        return viewing(permuted(stored(*in[0]), node.integers));
      case Op::slice: return slice(*in[0], node.integers[0], sizes[0], sizes[1], node.integers[1]);
      case Op::flip: return flip(*in[0], node.integers[0]);
      case Op::concat: return concat(in, node.integers[0]);
      case Op::pad: return pad(*in[0], sizes, node.number);
      case Op::sum:
      case Op::mean: return reduce(node.op, *in[0], node.integers);
      case Op::softmax:
      case Op::log_softmax: return along_rows(node, in, node.integers[0], node.integers[0] + Index(1));
      case Op::layer_norm:
      case Op::rms_norm: return along_rows(node, in, Index(in[0]->shape.size()) - node.integers[0], in[0]->shape.size());
      case Op::group_norm: return group_norm(in, node.integers[0], node.number);
      default: return resample(node, *in[0], sizes);
    }
  }

  // Making values.

  Value& add(Shape shape, Order order) {
    elements(shape);
    return values_.emplace_back(Value{node_, std::move(shape), std::move(order)});
  }

  Value& viewing(View view) {
    Value& value = add(view.shape, order_of(view));
    value.stored.push_back(std::move(view));
    return value;
  }

  Value& deferred(Shape shape, Order order, std::function<void(const View&)> write) {
    Value& value = add(std::move(shape), std::move(order));
    value.write = std::move(write);
    return value;
  }

  Value& computed(std::shared_ptr<const Runner> runner, std::vector<View> operands, const Form& result, bool in_place = false) {
    const View view = builder_.allocate(result);
    builder_.add({node_, name_of(graph_.nodes()[node_].op), std::move(runner), std::move(operands), view, {}, {}, in_place});
    return viewing(view);
  }

  // Bringing values into memory.

  // In any layout.
  View stored(Value& value) { return value.stored.empty() ? stored(value, value.order) : value.stored.front(); }

  View stored(Value& value, const Order& order) {
    for (const View& view : value.stored)
      if (is_dense(view, order)) return view;
    const View view = builder_.allocate(dense(value.shape, order));
    if (value.stored.empty()) produce(value, view);
    else copy(value.node, value.stored.front(), view);
    value.stored.push_back(view);
    return view;
  }

  // As it is, or as it would be if nobody asked for another layout.
  static View likely(const Value& value) { return value.stored.empty() ? View{dense(value.shape, value.order)} : value.stored.front(); }

  void write_to(Value& value, const View& to) {
    if (value.stored.empty() && (!value.shared || value.is_constant())) return produce(value, to);
    stored(value);
    for (const View& view : value.stored)
      if (builder_.relocate(view, to)) return;
    copy(value.node, value.stored.front(), to);
  }

  void copy(int node, const View& from, const View& to) {
    builder_.add({node, "copy", passes_.chain({{{Op::input, 0, 0, 0}}, {from.strides}, to}, threads_), {from}, to});
  }

  void produce(Value& value, const View& to) {
    if (value.write) return value.write(to);
    Gathering gathering{{{}, {}, to}, {}, {}};
    gather(value, true, gathering);
    const char* name = value.is_constant() ? "fill" : "element-wise";
    builder_.add({value.node, name, passes_.chain(gathering.chain, threads_), std::move(gathering.inputs), to, {}, {}, true});
  }

  // Chains of functions.

  struct Gathering {
    Chain chain;
    std::vector<View> inputs;
    std::map<const Value*, int> terms;
  };

  // One that is broadcast would be computed many times over.
  static bool joins_chain(const Value& value, const Shape& shape) {
    return value.is_pending_function() && value.chained && value.shape == shape;
  }

  int gather(Value& value, bool is_result, Gathering& gathering) {
    if (const auto found = gathering.terms.find(&value); found != gathering.terms.end()) return found->second;
    const Form& result = gathering.chain.result;
    Chain::Term term = value.term;
    if (value.is_pending_function() && (is_result || joins_chain(value, result.shape))) {
      term.a = gather(*value.operands[0], false, gathering), term.b = gather(*value.operands[1], false, gathering);
    } else if (!value.is_constant()) {
      const bool whole = value.shape == result.shape;
      View view = whole && value.stored.empty() && !value.shared ? stored(value, order_of(result)) : stored(value);
      for (const View& other : value.stored)
        if (whole && is_dense(other, order_of(result))) view = other;
      gathering.inputs.push_back(expanded(view, result.shape));
      gathering.chain.strides.push_back(gathering.inputs.back().strides);
      term = {Op::input, 0, 0, 0};
    }
    gathering.chain.terms.push_back(term);
    return gathering.terms[&value] = int(gathering.chain.terms.size()) - 1;
  }

  Value& function(Op op, Value& a, Value& b) {
    const Shape shape = broadcast_shape(a.shape, b.shape);
    const auto terms = [&](const Value& operand) { return joins_chain(operand, shape) ? operand.terms : 1; };
    const auto total = [&] { return 1 + terms(a) + (&a == &b ? 0 : terms(b)); };
    while (total() > Chain::kMostTerms) stored(terms(a) > terms(b) ? a : b);
    Value& value = add(shape, order_of(expanded(likely(leader({&a, &b})), shape)));
    value.term.op = op, value.operands[0] = &a, value.operands[1] = &b, value.terms = total();
    return value;
  }

  // The operand whose layout the result takes: the largest, and a layer's result before an input.
  const Value& leader(const std::vector<Value*>& operands) const {
    const auto weight = [&](const Value* value) {
      const View view = likely(*value);
      Index moved = !value->is_constant();
      for (std::size_t axis = 0; axis < view.shape.size(); ++axis) moved *= view.strides[axis] ? view.shape[axis] : 1;
      return std::pair(moved, std::size_t(view.buffer) >= inputs_.size());
    };
    return **std::max_element(operands.begin(), operands.end(), [&](auto a, auto b) { return weight(a) < weight(b); });
  }

  // The other kinds of node.

  static void check_axis(const Value& value, int axis) { require(std::size_t(axis) < value.shape.size(), "an axis is out of range"); }

  Value& input() {
    require(inputs_used_ < inputs_.size(), "a graph was given too few inputs");
    const Form& form = inputs_[inputs_used_];
    require(form.shape.size() == form.strides.size(), "an input needs a stride for each axis");
    for (const Index stride : form.strides) require(stride >= 0, "an input's strides cannot be negative");
    return viewing({form, int(inputs_used_++)});
  }

  Value& constant(double number, const Shape& shape) {
    Value& value = add(shape, row_major(shape.size()));
    value.term = {Op::constant, 0, 0, float(number)};
    return value;
  }

  Value& layer(const std::vector<Value*>& in) {
    std::vector<Form> offered;
    for (const Value* value : in) offered.push_back(likely(*value));
    PlannedLayer planned = layers_.plan(node_, offered);
    block_end_ = node_ + planned.followers;
    std::vector<View> operands;
    for (std::size_t i = 0; i < in.size(); ++i) {
      const std::optional<Order>& order = planned.orders.at(i);
      require(!order || is_order(*order, in[i]->shape.size()), "an operand's order must name each axis once");
      // Storing an earlier operand may have stored this one too, in another layout than was offered.
      const bool as_offered = !order && same_strides(likely(*in[i]), offered[i]);
      operands.push_back(as_offered ? stored(*in[i]) : stored(*in[i], order.value_or(in[i]->order)));
    }
    for (const Argument& each : planned.arguments)
      require(each.operand < int(in.size()) && each.strides.size() <= Tensor::kMostAxes, "a runner's input is out of range");
    require(planned.arguments.size() <= Chain::kMostTerms && planned.result_strides.size() <= Tensor::kMostAxes,
            "a runner has too many inputs or axes");
    require(is_dense(planned.result, order_of(planned.result)), "a layer's result must be dense");
    const View result = builder_.allocate(planned.result);
    builder_.add({node_, "layer", std::move(planned.runner), std::move(operands), result, std::move(planned.arguments),
                  std::move(planned.result_strides)});
    return viewing(result);
  }

  // Whether the layer that gives `sum` now adds `residual` too, which saves a pass.
  bool joins_layer(const Value& sum, const Value& residual) {
    if (graph_.nodes()[sum.node].op != Op::layer || sum.shared || sum.stored.empty()) return false;
    return std::any_of(residual.stored.begin(), residual.stored.end(),
                       [&](const View& view) { return builder_.add_to_latest(sum.stored.front(), view); });
  }

  Value& reshape(Value& x, const Shape& shape) {
    require(elements(shape) == elements(x.shape), "a reshape must keep the number of elements");
    const std::optional<View> view = reshaped(likely(x), shape);
    if (view && (x.shared || !x.stored.empty())) return viewing(*reshaped(stored(x), shape));
    return deferred(shape, view ? order_of(*view) : order_for_copy(x, shape), [this, &x, node = node_](const View& to) {
      if (const std::optional<View> place = reshaped(to, x.shape)) return write_to(x, *place);
      std::optional<View> from = reshaped(stored(x), to.shape);
      if (!from) from = reshaped(stored(x, row_major(x.shape.size())), to.shape);
      copy(node, *from, to);
    });
  }

  // A reshape that has to copy keeps adjacent elements on its innermost axis, so channels stay last.
  static Order order_for_copy(const Value& x, const Shape& shape) {
    const Index inside = elements(x.shape, x.order.back() + 1);
    int axis = 0;
    while (elements(shape, axis + 1) > inside) ++axis;
    const Order order = with_innermost(row_major(shape.size()), {axis});
    return reshaped({dense(shape, order)}, x.shape) ? order : row_major(shape.size());
  }

  Value& expand(Value& x, const Shape& shape) {
    elements(shape);
    require(broadcast_shape(x.shape, shape) == shape, "a tensor does not expand to that shape");
    return x.is_constant() ? constant(x.term.number, shape) : viewing(expanded(stored(x), shape));
  }

  Value& slice(Value& x, int axis, Index start, Index count, Index step) {
    check_axis(x, axis);
    const Index size = x.shape[axis], first = start < 0 ? std::max<Index>(start + size, 0) : start;
    require(count > 0 && first < size, "a tensor is empty");
    require(step > 0 && count <= ceil_div(size - first, step), "a slice is out of range");
    return viewing(sliced(stored(x), axis, first, count, step));
  }

  Value& flip(Value& x, int axis) {
    check_axis(x, axis);
    return viewing(sliced(stored(x), axis, x.shape[axis] - 1, x.shape[axis], -1));
  }

  Value& concat(const std::vector<Value*>& parts, int axis) {
    check_axis(*parts[0], axis);
    Shape shape = parts[0]->shape;
    Index total = 0;
    for (const Value* part : parts) {
      check_axis(*part, axis);
      total += shape[axis] = part->shape[axis];
      require(part->shape == shape, "the parts of a concatenation differ in shape");
    }
    shape[axis] = total;
    // A part says nothing of where an axis lies on which it has size 1. Here it keeps its place.
    const Value& model = leader(parts);
    const Order plain = row_major(shape.size());
    const Order order = is_dense(dense(model.shape, model.order), plain) ? plain : model.order;
    return deferred(shape, order, [this, parts, axis](const View& to) {
      Index at = 0;
      for (Value* part : parts) write_to(*part, sliced(to, axis, at, part->shape[axis])), at += part->shape[axis];
    });
  }

  Value& pad(Value& x, const Shape& margins, double number) {
    require(margins.size() == 2 * x.shape.size(), "padding needs two sizes for each axis");
    Shape shape = x.shape;
    for (std::size_t i = 0; i < margins.size(); ++i) {
      require(margins[i] >= 0 && margins[i] < Index(1) << 48, "padding is out of range");
      shape[i / 2] += margins[i];
    }
    return deferred(shape, x.order, [this, &x, margins, number, node = node_](View inside) {
      for (int axis = 0; axis < int(x.shape.size()); ++axis) {
        const Index before = margins[2 * axis], after = margins[2 * axis + 1];
        for (const auto& [first, count] : {std::pair(Index(0), before), std::pair(before + x.shape[axis], after)}) {
          if (!count) continue;
          const View margin = sliced(inside, axis, first, count);
          Value& fill = constant(number, margin.shape);
          fill.node = node, produce(fill, margin);
        }
        inside = sliced(inside, axis, before, x.shape[axis]);
      }
      write_to(x, inside);
    });
  }

  Value& reduce(Op op, Value& x, const Order& axes) {
    Shape shape = x.shape;
    for (const int axis : axes) check_axis(x, axis), shape[axis] = 1;
    // The summed axes must be neighbours in memory.
    Reduction reduction{1, 1, 1, op};
    bool apart = false;
    for (const int axis : x.order) {
      const bool summed = shape[axis] < x.shape[axis];
      apart |= summed && reduction.inner > 1;
      (summed ? reduction.length : reduction.length > 1 ? reduction.inner : reduction.outer) *= x.shape[axis];
    }
    if (apart) reduction = {elements(shape), reduction.length, 1, op};
    const Order order = apart ? with_innermost(x.order, axes) : x.order;
    return computed(passes_.reduction(reduction, threads_), {stored(x, order)}, dense(shape, order));
  }

  // Each row is the axes from `first` up to `end`.
  Value& along_rows(const Node& node, const std::vector<Value*>& in, Index first, Index end) {
    Value& x = *in[0];
    require(0 <= first && first < end && end <= Index(x.shape.size()), "an axis is out of range");
    const Shape row(x.shape.begin() + first, x.shape.begin() + end);
    Order axes;
    for (Index axis = first; axis < end; ++axis) axes.push_back(int(axis));
    const Order order = with_innermost(x.order, axes);
    std::vector<View> operands{stored(x, order)};
    for (std::size_t i = 1; i < in.size(); ++i) {
      require(in[i]->shape == row, "a norm's scale and shift must have the shape of a row");
      operands.push_back(stored(*in[i], row_major(row.size())));
    }
    const Rows rows{elements(x.shape) / elements(row), elements(row), node.op, int(in.size()), node.number};
    return computed(passes_.rows(rows, threads_), std::move(operands), dense(x.shape, order), true);
  }

  // One pass finds the statistics. Applying them is a chain, which an activation can join.
  Value& group_norm(const std::vector<Value*>& in, Index groups, double eps) {
    Value& x = *in[0];
    const std::size_t rank = x.shape.size();
    require(rank >= 2 && groups > 0 && x.shape[1] % groups == 0, "the groups must divide the channels");
    const Index images = x.shape[0], channels = x.shape[1], pixels = elements(x.shape, 2);
    const bool planar = x.order.back() != 1;
    const Reduction reduction{planar ? images * channels : images, pixels, planar ? 1 : channels, Op::group_norm, channels / groups, eps};
    const View source = stored(x, planar ? row_major(rank) : channels_last(rank));
    const View both = stored(computed(passes_.reduction(reduction, threads_), {source}, dense({2, images, channels}, row_major(3))));
    Shape each_channel(rank, 1);
    each_channel[0] = images, each_channel[1] = channels;
    const auto statistic = [&](Index index) -> Value& { return viewing(*reshaped(sliced(both, 0, index, 1), each_channel)); };
    const auto parameter = [&](std::size_t index) -> Value& {
      require(in[index]->shape == Shape{channels}, "a norm's scale and shift need one value for each channel");
      return viewing(*reshaped(stored(*in[index]), Shape(each_channel.begin() + 1, each_channel.end())));
    };
    Value& gain = in.size() > 1 ? function(Op::multiply, statistic(1), parameter(1)) : statistic(1);
    Value& scaled = function(Op::multiply, function(Op::subtract, x, statistic(0)), gain);
    return in.size() > 2 ? function(Op::add, scaled, parameter(2)) : scaled;
  }

  Value& resample(const Node& node, Value& x, const Shape& sizes) {
    const int axes = resampled_axes(node);
    require(int(x.shape.size()) == 2 + axes, "an image needs four axes, and a volume five");
    if (node.op == Op::adaptive_pool && sizes == Shape(axes, 1)) return reduce(Op::mean, x, axes == 2 ? Order{2, 3} : Order{2, 3, 4});
    const bool maximum = node.op == Op::max_pool || (node.op == Op::resample && node.integers[0]);
    std::vector<Taps> taps;
    for (int axis = 0; axis < axes; ++axis) taps.push_back(taps_of(node, sizes, axis, x.shape[2 + axis]));
    if (!is_quicker_in_two_passes(taps)) return resample(x, {{}, {}, std::move(taps), maximum});
    std::vector<Taps> last_axis;
    for (int axis = 0; axis < axes; ++axis) last_axis.push_back(unchanged(taps[axis].outputs()));
    last_axis.back() = std::exchange(taps.back(), unchanged(x.shape.back()));
    return resample(resample(x, {{}, {}, std::move(taps), maximum}), {{}, {}, std::move(last_axis), maximum});
  }

  // Whether the elements that a resampling's vectors hold are adjacent.
  static bool suits_resampling(const Form& form, bool planar) {
    const std::size_t axis = planar ? form.shape.size() - 1 : 1;
    return form.shape[axis] == 1 || form.strides[axis] == 1;
  }

  // In elements that are moved, the idle lanes of vectors included. Starting a row costs about a vector.
  static double resampling_price(const Form& x, const Form& result, bool planar) {
    constexpr Index kVector = 16;
    const Index along = planar ? result.shape.back() : result.shape[1];
    const double lanes = double(round_up(along, kVector) + planar * kVector) / along;
    return !suits_resampling(x, planar) * double(elements(x.shape)) + (!suits_resampling(result, planar) + lanes) * elements(result.shape);
  }

  Value& resample(Value& x, Resampling spec) {
    Shape shape = x.shape;
    for (std::size_t axis = 2; axis < shape.size(); ++axis) shape[axis] = spec.taps[axis - 2].outputs();
    elements(shape);
    const auto order = [rank = shape.size()](bool planar) { return planar ? row_major(rank) : channels_last(rank); };
    const auto price = [&](bool planar) { return resampling_price(likely(x), dense(shape, order(planar)), planar); };
    const bool stays_planar = suits_resampling(likely(x), true) && price(true) < price(false);
    const char* name = name_of(graph_.nodes()[node_].op);
    return deferred(shape, order(stays_planar), [this, &x, spec, order, name, node = node_](const View& to) mutable {
      const bool planar = spec.planar = resampling_price(likely(x), to, true) < resampling_price(likely(x), to, false);
      const View from = suits_resampling(likely(x), planar) ? stored(x) : stored(x, order(planar));
      const View result = suits_resampling(to, planar) ? to : builder_.allocate(dense(to.shape, order(planar)));
      spec.x = from, spec.result = result;
      builder_.add({node, name, passes_.resampling(spec, threads_), {from}, result});
      if (!suits_resampling(to, planar)) copy(node, result, to);
    });
  }

  const Graph& graph_;
  const std::vector<Form>& inputs_;
  const Shape& sizes_;
  int threads_;
  const Passes& passes_;
  LayerPlanner& layers_;
  ScheduleBuilder builder_;
  std::deque<Value> values_;
  std::vector<Value*> of_node_;
  int node_ = 0, block_end_ = -1;
  std::size_t inputs_used_ = 0;
};

}  // namespace

Schedule plan(const Graph& graph, const std::vector<Form>& inputs, const Shape& sizes, const Device& device, LayerPlanner& layers) {
  return Planner(graph, inputs, sizes, device, layers).run();
}

}  // namespace kp::graph
