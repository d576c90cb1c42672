// The CPU kernels.
#include "cpu.h"

#include <cstdint>

namespace kp {
namespace {

// The memory of an array, or null for None. The buffer protocol costs less than DLPack, and
// carries bfloat16.
class View {
 public:
  View() = default;
  explicit View(nb::handle array, bool writable = false) { open(array, writable); }
  View(const View&) = delete;
  ~View() { PyBuffer_Release(&view_); }

  Tensor open(nb::handle array, bool writable) {
    const int flags = PyBUF_STRIDES | (writable ? PyBUF_WRITABLE : 0);
    if (!array.is_none() && PyObject_GetBuffer(array.ptr(), &view_, flags)) throw nb::python_error();
    return tensor();
  }

  void* data() const { return view_.buf; }

  Tensor tensor() const {
    if (view_.ndim > Tensor::kMostAxes) throw std::invalid_argument("an operand has too many axes");
    Tensor tensor{view_.buf};
    for (int axis = 0; axis < view_.ndim; ++axis)
      if (view_.shape[axis] > 1) tensor.strides[axis] = view_.strides[axis] >> __builtin_ctzl(view_.itemsize);
    return tensor;
  }

 private:
  Py_buffer view_{};
};

// The inputs of a call, and then its result.
struct Arrays {
  static constexpr std::size_t kMost = 8;

  explicit Arrays(const nb::args& arrays) : count(arrays.size()) {
    if (count < 2 || count > kMost) throw std::invalid_argument("a runner takes its inputs and its result");
    for (std::size_t i = 0; i < count; ++i) tensors[i] = views[i].open(arrays[i], i + 1 == count);
  }

  std::size_t count;
  View views[kMost];
  Tensor tensors[kMost];
};

// Shows how work is divided among more threads than this machine has.
struct InTurns final : ThreadPool {
  explicit InTurns(nb::handle after) : after(after) { neighbours = 0; }

  void run(int parts, Body body, const void* context) override {
    for (int part = 0; part < parts; ++part) body(context, part), after(part, parts);
  }

  nb::handle after;
};

struct SharedWeights {
  std::shared_ptr<Weights> weights = std::make_shared<Weights>();
};

struct PythonRunner {
  std::unique_ptr<Runner> runner;
  nb::object shared;  // Holding the Python object keeps it in any weak mapping through which plans share it.
  int threads;        // The device's.

  nb::object run(nb::args arrays) const {
    const Arrays call(arrays);
    {
      const Computing computing(threads);
      run_on(call);
    }
    return arrays[call.count - 1];
  }

  // Runs one thread's part after another, and calls after(part, parts) behind each.
  void run_in_turns(nb::callable after, nb::args arrays) const {
    InTurns pool(after);
    const UsingPool lent(pool);
    run_on(Arrays(arrays));
  }

  void run_on(const Arrays& call) const {
    runner->run(call.tensors, call.tensors + call.count - 1, Scratch(runner->workspace(), threads).get());
  }

  // The addresses and sizes of its prepared weights.
  std::vector<std::pair<std::uintptr_t, Index>> spans() const {
    std::vector<std::pair<std::uintptr_t, Index>> all;
    for (const auto& [data, bytes] : nb::cast<const SharedWeights&>(shared).weights->spans())
      all.emplace_back(reinterpret_cast<std::uintptr_t>(data), bytes);
    return all;
  }
};

PythonRunner plan_runner(std::string_view kernel, nb::handle problem, nb::handle device, nb::handle weight,
                         nb::handle bias, std::optional<std::string_view> activation, nb::object shared) {
  const View weights(weight), biases(bias);
  const Constants constants{weights.tensor(), biases.tensor(), activation_named(activation.value_or("")),
                            nb::cast<const SharedWeights&>(shared).weights};
  const auto read = problem_of(problem);
  const Device described = device_of(device);
  PythonRunner planned{nullptr, std::move(shared), described.threads};
  {
    const Computing computing(described.threads);
    planned.runner = plan(kernel, *read, described, constants);
  }
  return planned;
}

}  // namespace

const Runner& runner_of(nb::handle runner) { return *nb::cast<const PythonRunner&>(runner).runner; }

void bind_cpu(nb::module_& module) {
  const auto optional = nb::arg().none();
  static const Catalog& best = catalogs().front();
  OpenMpPool(1);  // A fork is safe from here on, even if only PyTorch has used the threads.

  nb::list known, runnable, capabilities, activations;
  for (const InstructionSet& isa : kInstructionSets) known.append(isa.name);
  for (const Catalog& catalog : catalogs()) runnable.append(catalog.isa);
  for (std::size_t bit = 0; bit < std::size(kCapabilityNames); ++bit)
    if (host_capabilities() >> bit & 1) capabilities.append(kCapabilityNames[bit]);
  for (int kind = Activation::relu; kind <= Activation::hardswish; ++kind) activations.append(kActivationNames[kind]);
  module.attr("INSTRUCTION_SETS") = nb::tuple(known);
  module.attr("HOST_INSTRUCTION_SETS") = nb::tuple(runnable);
  module.attr("HOST_CAPABILITIES") = nb::tuple(capabilities);
  module.attr("ACTIVATIONS") = nb::tuple(activations);
  module.attr("CACHE_LINE") = kCacheLine;

  nb::class_<Machine>(module, "Machine")
      .def("__init__", [](Machine* self, nb::handle device, std::string_view dtype) {
        new (self) Machine(device_of(device), dtype_named(dtype));
      })
      .def_ro("threads", &Machine::threads)
      .def("product_cycles", [](const Machine& machine, double rows, Index columns, double depth) {
        return machine.product_cycles(rows, columns, depth);
      })
      .def("stream_cycles", &Machine::stream_cycles)
      .def("to_ms", [](const Machine& machine, double cycles) { return machine.to_ms(cycles); });

  nb::class_<CpuKernel, Kernel>(module, "CpuKernel")
      .def_ro("packing", &CpuKernel::packing)
      .def("threads", [](const CpuKernel& kernel, nb::handle problem, nb::handle device) {
        return kernel.threads(*problem_for(kernel, problem), device_of(device));
      })
      .def("weight_form", [](const CpuKernel& kernel, nb::handle problem, nb::handle device) {
        return kernel.weight_form(*problem_for(kernel, problem), device_of(device));
      });
  module.def("cpu_kernels", [] {
    nb::list kernels;
    for (const auto& kernel : best.kernels) kernels.append(nb::cast(kernel.get(), nb::rv_policy::reference));
    return kernels;
  });

  nb::class_<SharedWeights>(module, "Weights", nb::is_weak_referenceable()).def(nb::init<>());
  nb::class_<PythonRunner>(module, "Runner")
      .def("__call__", &PythonRunner::run)
      .def("in_turns", &PythonRunner::run_in_turns)
      .def_prop_ro("spans", &PythonRunner::spans)
      .def_prop_ro("workspace", [](const PythonRunner& self) { return self.runner->workspace(); });
  module.def("plan", plan_runner, nb::arg(), nb::arg(), nb::arg(), optional, optional, optional, nb::arg());

  module.def("bytes_to_cache_line", [](nb::handle array) {
    return -reinterpret_cast<std::uintptr_t>(View(array).data()) % kCacheLine;
  });
  module.def("activate", [](std::string_view activation, std::string_view dtype, nb::handle array, Index count) {
    const View values(array, true);
    const Computing computing(1);
    best.activate(activation_named(activation), dtype_named(dtype), values.data(), count);
  });
  module.def("max_pool", [](nb::handle x, nb::handle y, const std::array<Index, 12>& s, int threads) {
    const View input(x), result(y, true);
    const Computing computing(threads);
    best.max_pool({s[0], s[1], s[2], s[3], s[4], s[5], s[6], s[7], s[8], s[9], s[10], s[11], threads},
                  static_cast<const float*>(input.data()), static_cast<float*>(result.data()));
  });
  module.def("evict", [](std::uintptr_t address, Index bytes, int threads) {
    // By the threads that compute, which would otherwise fall asleep meanwhile.
    const Computing computing(threads);
    const Index each = bytes / threads;
    parallel(threads, [=](int thread) { evict(reinterpret_cast<const char*>(address) + thread * each, each); });
  });
  bind_graph(module);
}

}  // namespace kp
