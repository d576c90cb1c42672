// Graphs and their schedules. A form travels as (shape, strides), and memory as its address.
#include <nanobind/stl/tuple.h>

#include "cpu.h"
#include "kernels/cpu/native/graph/planner.h"

namespace kp {
namespace {

using namespace graph;
using SentForm = std::pair<Shape, Shape>;

nb::object tuple_of(const Shape& sizes) { return nb::tuple(nb::cast(sizes)); }
nb::object tuple_of(const Form& form) { return nb::make_tuple(tuple_of(form.shape), tuple_of(form.strides)); }

nb::list list_of(const std::vector<Form>& forms) {
  nb::list all;
  for (const Form& form : forms) all.append(tuple_of(form));
  return all;
}

// Calls plan_layer(node, forms), which answers with the fields of a PlannedLayer.
struct PythonLayers final : LayerPlanner {
  nb::handle plan_layer;
  nb::list runners;

  explicit PythonLayers(nb::handle plan_layer) : plan_layer(plan_layer) {}

  PlannedLayer plan(int node, const std::vector<Form>& operands) override {
    using Answer = std::tuple<nb::object, SentForm, std::vector<std::optional<Order>>, std::vector<std::tuple<int, Index, Shape>>, Shape, int>;
    auto [runner, result, orders, arguments, result_strides, followers] = nb::cast<Answer>(plan_layer(node, nb::tuple(list_of(operands))));
    PlannedLayer planned{nullptr, {result.first, result.second}, std::move(orders), {}, std::move(result_strides), followers};
    for (auto& [operand, offset, strides] : arguments) planned.arguments.push_back({operand, offset, std::move(strides)});
    if (!runner.is_none()) {
      runners.append(runner);
      planned.runner = {&runner_of(runner), [](const Runner*) {}};
    }
    return planned;
  }
};

struct PythonSchedule {
  Schedule schedule;
  nb::list runners;  // They own what the schedule's layers point to.
  int threads;       // The device's.
};

}  // namespace

void bind_graph(nb::module_& module) {
  nb::class_<Graph>(module, "Graph")
      .def(nb::init<>())
      .def("add",
           [](Graph& graph, std::string_view op, std::vector<int> inputs, std::vector<int> integers, std::vector<int> sizes,
              double number) { return graph.add({op_named(op), inputs, integers, sizes, number}); })
      .def("add_output", [](Graph& graph, int node, std::optional<Order> order) { graph.add_output({node, order}); },
           nb::arg(), nb::arg().none())
      .def("plan", [](const Graph& graph, const std::vector<SentForm>& sent, const Shape& sizes, nb::handle device,
                      nb::handle plan_layer) {
        std::vector<Form> inputs;
        for (const auto& [shape, strides] : sent) inputs.push_back({shape, strides});
        PythonLayers layers(plan_layer);
        const Device described = device_of(device);
        return PythonSchedule{plan(graph, inputs, sizes, described, layers), layers.runners, described.threads};
      });

  nb::class_<PythonSchedule>(module, "Schedule")
      .def_prop_ro("arena_bytes", [](const PythonSchedule& self) { return self.schedule.arena_bytes(); })
      .def_prop_ro("outputs", [](const PythonSchedule& self) { return list_of(self.schedule.outputs()); })
      .def_prop_ro("instructions",
                   [](const PythonSchedule& self) {
                     nb::list all;
                     for (const Instruction& each : self.schedule.instructions()) all.append(nb::make_tuple(each.node, interned(each.name)));
                     return all;
                   })
      // The buffer, offset and form of each operand, and then of the result.
      .def("views",
           [](const PythonSchedule& self, std::size_t index) {
             const Instruction& instruction = self.schedule.instructions().at(index);
             nb::list all;
             const auto add = [&](const View& view) { all.append(nb::make_tuple(view.buffer, view.offset, tuple_of(view))); };
             std::for_each(instruction.operands.begin(), instruction.operands.end(), add);
             add(instruction.result);
             return all;
           })
      .def("run", [](const PythonSchedule& self, std::uintptr_t arena, const std::vector<std::uintptr_t>& addresses,
                     std::size_t first, std::size_t end) {
        require(addresses.size() == self.schedule.tensors(), "a schedule takes the address of each input and output");
        std::vector<void*> tensors(addresses.size());
        std::transform(addresses.begin(), addresses.end(), tensors.begin(), [](auto at) { return reinterpret_cast<void*>(at); });
        const Computing computing(self.threads);
        self.schedule.run({reinterpret_cast<std::byte*>(arena), tensors.data()}, first, end);
      });
}

}  // namespace kp
