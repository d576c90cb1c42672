// Models and rankings. A row of features travels as the bytes of its float32 values.
#include <cstring>
#include <unordered_map>

#include "python.h"
#include "selector/native/ranking.h"

namespace kp {
namespace {

template <class T>
std::vector<T> values_of(const nb::bytes& bytes) {
  if (bytes.size() % sizeof(T)) throw std::invalid_argument("an array ends inside a value");
  std::vector<T> values(bytes.size() / sizeof(T));
  if (!values.empty()) std::memcpy(values.data(), bytes.data(), bytes.size());
  return values;
}

Row row_of(const nb::bytes& bytes) {
  const std::vector<float> values = values_of<float>(bytes);
  return {values.data(), values.size()};
}

std::vector<std::string> texts_of(nb::handle sequence) {
  std::vector<std::string> texts;
  for (const nb::handle text : sequence) texts.emplace_back(text_of(text));
  return texts;
}

Request request_of(nb::handle request) {
  if (request.is_none()) return {};
  const auto flag = [&](const char* name) { return bool(nb::bool_(field(request, name))); };
  return {constraints_of(field(request, "constraints")), flag("one_shot"), flag("vendor")};
}

Facts facts_of(nb::handle facts) {
  if (facts.is_none()) return {};
  Facts read{texts_of(field(facts, "pins")), texts_of(field(facts, "denied")), {}};
  for (const nb::handle row : field(facts, "timings")) {
    const auto number = [&](const char* name) { return nb::cast<std::optional<double>>(field(row, name)); };
    const nb::object failure = field(row, "failure");
    read.timings.push_back({std::string(text_of(field(row, "kernel"))), number("time_ms"), number("workspace_bytes"),
                            number("error"), number("prepare_ms"), std::string(failure.is_none() ? "" : text_of(failure))});
  }
  return read;
}

// A ranking, with the problem that it points into.
struct Ranked {
  Ranked(const Chooser& chooser, nb::handle problem, nb::handle request, nb::handle facts)
      : problem(problem_of(problem)), ranking(chooser, *this->problem, request_of(request), facts_of(facts)) {}

  const std::unique_ptr<Problem> problem;
  const Ranking ranking;
};

// A Chooser, with the Python objects that it points into.
class PythonChooser {
 public:
  PythonChooser(nb::handle device, nb::handle kernels, nb::handle denied, nb::handle ranker, nb::handle home, nb::type_object choice_class)
      : kept_(nb::make_tuple(device, kernels, ranker, home)),
        chooser{{device_of(device), listed(kernels), texts_of(denied), ranker_of(ranker)}, ranker_of(ranker), device_of(home)},
        device_name(field(device, "name")),
        lender_name(chooser.home.name == chooser.eligibility.device.name ? nb::none() : field(home, "name")),
        choice_class(std::move(choice_class)) {
    for (const Candidate& each : chooser.eligibility.candidates()) names_.emplace(&each.name, nb::cast(each.name));
  }
  PythonChooser(const PythonChooser&) = delete;

  // One Python string for each candidate's name. Others, from pins and timings, are made afresh.
  nb::object name_of(const std::string* kernel) const {
    const auto known = names_.find(kernel);
    return known == names_.end() ? nb::cast(*kernel) : known->second;
  }

 private:
  static const Ranker* ranker_of(nb::handle ranker) { return ranker.is_none() ? nullptr : nb::cast<const Ranker*>(ranker); }

  // From pairs of a kernel and what it lacks here.
  std::vector<Eligibility::Listed> listed(nb::handle kernels) {
    std::vector<Eligibility::Listed> all;
    for (const nb::handle pair : kernels)
      all.push_back({&*handles_.emplace_back(pair[0]), nb::cast<std::string>(pair[1]), nb::cast<double>(field(pair[0], "least_error"))});
    return all;
  }

  nb::object kept_;
  std::vector<KernelHandle> handles_;
  std::unordered_map<const std::string*, nb::object> names_;

 public:
  const Chooser chooser;
  const nb::object device_name, lender_name, choice_class;
  std::shared_ptr<const Ranked> latest;
};

// A question, and the ranking that answers it. A selector caches thousands of these, so only a
// chooser's latest ranking stays in memory. An earlier one is worked out again if it is read.
class PythonRanking {
 public:
  PythonRanking(nb::pointer_and_handle<PythonChooser> chooser, nb::handle problem, nb::handle request, nb::handle facts)
      : chooser_(*chooser.p), kept_(nb::borrow(chooser.h)), problem_(nb::borrow(problem)), request_(nb::borrow(request)), facts_(nb::borrow(facts)) {}

  // Hold the result while it is in use: a kernel that describes itself in Python lets other threads run.
  std::shared_ptr<const Ranked> ranked() {
    if (auto known = ranked_.lock()) return known;
    // Not make_shared, whose one block would last as long as the weak pointer.
    const std::shared_ptr<const Ranked> fresh(new Ranked(chooser_.chooser, problem_, request_, facts_));
    ranked_ = chooser_.latest = fresh;
    return fresh;
  }

  // The first `most` kernels other than `chosen`, each as `Choice.to_dict` gives it.
  nb::list alternatives(std::string_view chosen, std::optional<std::size_t> most) {
    nb::list others;
    const auto held = ranked();
    for (const Entry& entry : held->ranking.entries(most ? *most + 1 : Ranking::kAll, false)) {
      if (*entry.kernel == chosen || others.size() == most) continue;
      nb::dict other;
      other[interned("kernel")] = chooser_.name_of(entry.kernel), other[interned("predicted_ms")] = entry.ms;
      others.append(other);
    }
    return others;
  }

  nb::list entries(std::optional<std::size_t> most, bool every) {
    nb::list all;
    const auto held = ranked();
    for (const Entry& entry : held->ranking.entries(most.value_or(Ranking::kAll), every))
      all.append(nb::make_tuple(*entry.kernel, entry.ms, interned(kSourceNames[int(entry.source)])));
    return all;
  }

 private:
  PythonChooser& chooser_;
  nb::object kept_, problem_, request_, facts_;
  std::weak_ptr<const Ranked> ranked_;
};

nb::object rank(nb::pointer_and_handle<PythonChooser> chooser, nb::handle problem, nb::handle request, nb::handle facts) {
  static const nb::handle type = nb::type<PythonRanking>();
  nb::object ranking = nb::inst_alloc(type);
  new (nb::inst_ptr<PythonRanking>(ranking)) PythonRanking(chooser, problem, request, facts);
  nb::inst_mark_ready(ranking);
  return ranking;
}

// A Python Choice, which keeps its ranking for the alternatives, or None if every kernel is ruled out.
nb::object choose(nb::pointer_and_handle<PythonChooser> chooser, nb::handle problem, nb::handle request, nb::handle facts) {
  const nb::object ranking = rank(chooser, problem, request, facts);
  const auto held = nb::inst_ptr<PythonRanking>(ranking)->ranked();
  const std::optional<Choice> best = held->ranking.choice();
  if (!best) return nb::none();
  auto* type = reinterpret_cast<PyTypeObject*>(chooser.p->choice_class.ptr());
  nb::object choice = owned(type->tp_new(type, nb::tuple().ptr(), nullptr));
  PyObject_GC_UnTrack(choice.ptr());  // It is frozen, and can be in no cycle that the collector could see.
  set_field(choice, "_ranking", ranking);
  set_field(choice, "kernel", chooser.p->name_of(best->kernel));
  set_field(choice, "source", interned(kSourceNames[int(best->source)]));
  set_field(choice, "predicted_ms", nb::cast(best->ms));
  set_field(choice, "device", chooser.p->device_name);
  if (best->source != Source::model) return choice;
  set_field(choice, "confidence", nb::cast(best->confidence));
  set_field(choice, "out_of_distribution", nb::bool_(best->out_of_distribution));
  set_field(choice, "borrowed_from", chooser.p->lender_name);
  return choice;
}

}  // namespace

void bind_selector(nb::module_& module) {
  const auto optional = nb::arg().none();
  module.attr("LEAST_SCORE") = kLeastScore;
  module.attr("MAX_KERNELS") = kMaxOutputs;
  module.attr("UNKNOWN_KERNEL") = kUnknownKernel;
  module.def("confidence_terms", confidence_terms);
  module.def("pattern_covers", pattern_covers);

  nb::class_<Forest>(module, "Forest")
      .def("__init__",
           [](Forest* self, nb::bytes splits, nb::bytes thresholds, nb::bytes leaves, double unit,
              std::size_t inputs, std::size_t outputs) {
             new (self) Forest(values_of<std::int16_t>(splits), values_of<float>(thresholds),
                               values_of<std::int16_t>(leaves), unit, inputs, outputs);
           })
      .def("predict", [](const Forest& forest, const nb::bytes& features) {
        const Row row = row_of(features);
        require(row.count >= forest.inputs(), "a row has too few features");
        std::vector<double> outputs(forest.outputs());
        forest.predict(row, outputs.data());
        return outputs;
      });

  nb::class_<Ranker::Head>(module, "Head")
      .def(nb::init<std::vector<std::size_t>, Forest, double, double, std::optional<Forest>>(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg(), optional);

  nb::class_<Ranker>(module, "Ranker")
      .def(nb::init<std::vector<std::string>, std::vector<Ranker::Head>, std::array<double, 3>, Forest,
                    std::array<double, 4>, std::vector<float>, std::vector<float>, std::vector<std::optional<double>>>())
      .def("scores", [](const Ranker& ranker, const nb::bytes& row) { return ranker.scores(row_of(row)); })
      .def("best_ms", [](const Ranker& ranker, const nb::bytes& row, double flops, double bytes) {
        return ranker.best_ms(row_of(row), flops, bytes);
      })
      .def("covers", [](const Ranker& ranker, const nb::bytes& row) { return ranker.covers(row_of(row)); })
      .def("confidence", &Ranker::confidence);

  nb::class_<PythonChooser>(module, "Chooser")
      .def(nb::init<nb::handle, nb::handle, nb::handle, nb::handle, nb::handle, nb::type_object>(), nb::arg(), nb::arg(),
           nb::arg(), optional, nb::arg(), nb::arg())
      .def("rank", rank, nb::arg(), optional, optional)
      .def("choose", choose, nb::arg(), optional, optional);

  nb::class_<PythonRanking>(module, "Ranking")
      .def("alternatives", &PythonRanking::alternatives, nb::arg(), optional)
      .def("entries", &PythonRanking::entries, optional, nb::arg())
      .def("exclusion", [](PythonRanking& self, const std::string& kernel) { return to_python(self.ranked()->ranking.exclusion(kernel)); })
      .def("excluded", [](PythonRanking& self) { return self.ranked()->ranking.excluded(); });
}

}  // namespace kp
