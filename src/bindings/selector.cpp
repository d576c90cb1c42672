// Models, rankings and bundles. A row of features travels as the bytes of its float32 values.
#include <unordered_map>

#include "kernels/native/least_error.h"
#include "python.h"
#include "selector/native/bundle.h"
#include "selector/native/lending.h"
#include "selector/native/selector.h"
#include "selector/native/stored.h"

namespace kp {
namespace {

std::string_view view_of(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

Row row_of(const nb::bytes& bytes) {
  const std::vector<float> values = values_of<float>(view_of(bytes));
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

// The ranking for a question, which is a tuple of a problem, a request and facts.
struct PythonRanking {
  PythonRanking(const Chooser& chooser, nb::tuple asked)
      : question(std::move(asked)), problem(problem_of(question[0])), ranking(chooser, *problem, request_of(question[1]), facts_of(question[2])) {}

  const nb::tuple question;
  const std::unique_ptr<Problem> problem;
  const Ranking ranking;
};

// A Chooser, with the Python objects that it points into.
class PythonChooser {
 public:
  PythonChooser(nb::handle device, nb::handle kernels, nb::handle denied, nb::handle ranker, nb::handle home, nb::type_object choice_class)
      : kept_(nb::make_tuple(device, kernels, ranker, home)),
        chooser_{{device_of(device), listed(kernels), texts_of(denied), ranker_of(ranker)}, ranker_of(ranker), device_of(home)},
        device_name_(field(device, "name")),
        lender_name_(chooser_.home.name == chooser_.eligibility.device.name ? nb::none() : field(home, "name")),
        choice_class_(std::move(choice_class)) {
    for (const Candidate& each : chooser_.eligibility.candidates()) names_.emplace(&each.name, nb::cast(each.name));
  }
  PythonChooser(const PythonChooser&) = delete;

  // A selector caches thousands of choices, so they keep only their questions. The latest ranking
  // stays here, and an earlier one is worked out again if it is read. Hold the result while it is in
  // use: a kernel that describes itself in Python lets other threads run.
  std::shared_ptr<const PythonRanking> rank(const nb::tuple& question) {
    if (latest_ && latest_->question.is(question)) return latest_;
    auto fresh = std::make_shared<const PythonRanking>(chooser_, question);
    latest_ = fresh;
    return fresh;
  }

  // A Python Choice, or None if every kernel is ruled out. `self` is this object in Python.
  nb::object choose(nb::handle self, const nb::tuple& question) {
    const auto held = rank(question);
    const std::optional<Choice> best = held->ranking.choice();
    if (!best) return nb::none();
    auto* type = reinterpret_cast<PyTypeObject*>(choice_class_.ptr());
    nb::object choice = owned(type->tp_new(type, nb::tuple().ptr(), nullptr));
    // Both are frozen, and nothing that they hold leads back to them, so the collector need not look.
    PyObject_GC_UnTrack(choice.ptr()), PyObject_GC_UnTrack(question.ptr());
    set_field(choice, "_chooser", self);
    set_field(choice, "_question", question);
    set_field(choice, "kernel", name_of(best->kernel));
    set_field(choice, "source", interned(kSourceNames[int(best->source)]));
    set_field(choice, "predicted_ms", nb::cast(best->ms));
    set_field(choice, "device", device_name_);
    if (best->source != Source::model) return choice;
    set_field(choice, "confidence", nb::cast(best->confidence));
    if (best->out_of_distribution) set_field(choice, "out_of_distribution", Py_True);
    if (!lender_name_.is_none()) set_field(choice, "borrowed_from", lender_name_);
    return choice;
  }

  // The first `most` kernels other than `chosen`, each as `Choice.to_dict` gives it.
  nb::list alternatives(const nb::tuple& question, std::string_view chosen, std::optional<std::size_t> most) {
    nb::list others;
    const auto held = rank(question);
    for (const Entry& entry : held->ranking.entries(most ? *most + 1 : Ranking::kAll, false)) {
      if (*entry.kernel == chosen || others.size() == most) continue;
      nb::dict other;
      other[interned("kernel")] = name_of(entry.kernel), other[interned("predicted_ms")] = entry.ms;
      others.append(other);
    }
    return others;
  }

  // Every kernel that may run, with its time and the source of that.
  nb::list entries(const nb::tuple& question) {
    nb::list all;
    const auto held = rank(question);
    for (const Entry& entry : held->ranking.entries(Ranking::kAll, true))
      all.append(nb::make_tuple(name_of(entry.kernel), entry.ms, interned(kSourceNames[int(entry.source)])));
    return all;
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

  // Each candidate's name is one Python string. Others, from pins and timings, are made afresh.
  nb::object name_of(const std::string* kernel) const {
    const auto known = names_.find(kernel);
    return known == names_.end() ? nb::cast(*kernel) : known->second;
  }

  nb::object kept_;
  std::vector<KernelHandle> handles_;
  const Chooser chooser_;
  const nb::object device_name_, lender_name_, choice_class_;
  std::unordered_map<const std::string*, nb::object> names_;
  std::shared_ptr<const PythonRanking> latest_;
};

void bind_bundles(nb::module_& module) {
  module.attr("BUNDLE_MAGIC") = nb::bytes(kBundleMagic.data(), kBundleMagic.size());
  module.attr("BUNDLE_FORMAT") = kBundleFormat;
  module.attr("MAX_BUNDLE_BYTES") = kMaxBundleBytes;
  module.def("bundle_size", [](const nb::bytes& start) { return bundle_size(view_of(start)); });
  module.def("check_bundle", [](const nb::bytes& file) { Bundle{bundle_contents(view_of(file))}; });
  module.def("nothing_in_bundle", nothing_in_bundle);
  module.def("lending_order", [](nb::handle device, nb::handle lenders) {
    std::vector<Device> all;
    for (const nb::handle lender : lenders) all.push_back(device_of(lender));
    return lending_order(device_of(device), all);
  });

  // The selector of the libraries that have no Python, so that tests can hold it to Python's.
  nb::class_<Selector>(module, "Selector")
      .def("__init__",
           [](Selector* self, nb::handle device, const nb::bytes& file, const nb::bytes& shipped) {
             new (self) Selector(device_of(device), file.size() ? Bundle(bundle_contents(view_of(file))) : Bundle(), Bundle(view_of(shipped)));
           })
      .def("choose",
           [](const Selector& self, nb::handle problem, nb::handle request) -> nb::object {
             const std::unique_ptr<Problem> read = problem_of(problem);
             const Ranking ranking = self.rank(*read, view_of(nb::cast<nb::bytes>(field(problem, "_packed"))), request_of(request));
             const std::optional<Choice> best = ranking.choice();
             return best ? nb::object(nb::make_tuple(*best->kernel, kSourceNames[int(best->source)], best->ms)) : nb::none();
           },
           nb::arg(), nb::arg().none())
      .def("model_device", &Selector::model_device)
      .def("warnings", &Selector::warnings);
}

}  // namespace

void bind_selector(nb::module_& module) {
  bind_bundles(module);
  const auto optional = nb::arg().none();
  module.attr("LEAST_SCORE") = kLeastScore;
  module.attr("MAX_KERNELS") = kMaxOutputs;
  module.attr("UNKNOWN_KERNEL") = kUnknownKernel;
  module.def("confidence_terms", confidence_terms);
  module.def("least_error", least_error);
  module.def("pattern_covers", pattern_covers);

  nb::class_<Forest>(module, "Forest")
      .def("__init__",
           [](Forest* self, nb::bytes splits, nb::bytes thresholds, nb::bytes leaves, double unit,
              std::size_t inputs, std::size_t outputs) {
             new (self) Forest(values_of<std::int16_t>(view_of(splits)), values_of<float>(view_of(thresholds)),
                               values_of<std::int16_t>(view_of(leaves)), unit, inputs, outputs);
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
                    std::array<double, 4>, std::vector<float>, std::vector<float>, std::vector<std::optional<double>>,
                    std::vector<Index>>())
      .def("scores", [](const Ranker& ranker, const nb::bytes& row) { return ranker.scores(row_of(row)); })
      .def("best_ms", [](const Ranker& ranker, const nb::bytes& row, double flops, double bytes) {
        return ranker.best_ms(row_of(row), flops, bytes);
      })
      .def("covers", [](const Ranker& ranker, const nb::bytes& row) { return ranker.covers(row_of(row)); })
      .def("confidence", &Ranker::confidence);

  nb::class_<PythonChooser>(module, "Chooser")
      .def(nb::init<nb::handle, nb::handle, nb::handle, nb::handle, nb::handle, nb::type_object>(), nb::arg(), nb::arg(),
           nb::arg(), optional, nb::arg(), nb::arg())
      .def("choose", [](nb::pointer_and_handle<PythonChooser> self, const nb::tuple& question) { return self.p->choose(self.h, question); })
      .def("alternatives", &PythonChooser::alternatives, nb::arg(), nb::arg(), optional)
      .def("entries", &PythonChooser::entries)
      .def("exclusion", [](PythonChooser& self, const nb::tuple& question, const std::string& kernel) {
        return to_python(self.rank(question)->ranking.exclusion(kernel));
      })
      .def("excluded", [](PythonChooser& self, const nb::tuple& question) { return self.rank(question)->ranking.excluded(); });
}

}  // namespace kp
