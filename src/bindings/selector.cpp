// Models and rankings. A row of features travels as the bytes of its float32 values.
#include <cstring>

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

// A Chooser, with the Python objects that it points into.
class PythonChooser {
 public:
  PythonChooser(nb::handle device, nb::handle kernels, nb::handle denied, nb::handle ranker, nb::handle home)
      : kept_(nb::make_tuple(device, kernels, ranker, home)),
        chooser{{device_of(device), listed(kernels), texts_of(denied), ranker_of(ranker)}, ranker_of(ranker), device_of(home)},
        device_name(field(device, "name")),
        lender_name(chooser.home.name == chooser.eligibility.device.name ? nb::none() : field(home, "name")) {}
  PythonChooser(const PythonChooser&) = delete;

 private:
  static const Ranker* ranker_of(nb::handle ranker) { return ranker.is_none() ? nullptr : nb::cast<const Ranker*>(ranker); }

  // From pairs of a kernel and what it lacks here.
  std::vector<Eligibility::Listed> listed(nb::handle kernels) {
    std::vector<Eligibility::Listed> all;
    for (const nb::handle pair : kernels) all.push_back({&*handles_.emplace_back(pair[0]), nb::cast<std::string>(pair[1])});
    return all;
  }

  nb::object kept_;
  std::vector<KernelHandle> handles_;

 public:
  const Chooser chooser;
  const nb::object device_name, lender_name;
};

class PythonRanking {
 public:
  PythonRanking(nb::handle_t<PythonChooser> chooser, nb::handle problem, nb::handle request, nb::handle facts)
      : kept_{nb::borrow(chooser), nb::borrow(problem)},
        chooser_(nb::cast<const PythonChooser&>(chooser)),
        problem_(problem_of(problem)),
        ranking(chooser_.chooser, *problem_, request_of(request), facts_of(facts)) {}

  // Sets the fields of a Python Choice in `fields`, or returns false if every kernel is ruled out.
  bool choose(nb::dict fields) const {
    const std::optional<Choice> choice = ranking.choice();
    if (!choice) return false;
    fields[interned("kernel")] = *choice->kernel;
    fields[interned("source")] = interned(kSourceNames[int(choice->source)]);
    fields[interned("predicted_ms")] = choice->ms;
    fields[interned("device")] = chooser_.device_name;
    if (choice->source != Source::model) return true;
    fields[interned("confidence")] = choice->confidence;
    fields[interned("out_of_distribution")] = choice->out_of_distribution;
    fields[interned("borrowed_from")] = chooser_.lender_name;
    return true;
  }

  nb::list entries(std::optional<std::size_t> most, bool every) const {
    nb::list all;
    for (const Entry& entry : ranking.entries(most.value_or(Ranking::kAll), every))
      all.append(nb::make_tuple(*entry.kernel, entry.ms, interned(kSourceNames[int(entry.source)])));
    return all;
  }

 private:
  nb::object kept_[2];
  const PythonChooser& chooser_;
  std::unique_ptr<Problem> problem_;

 public:
  const Ranking ranking;
};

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
      .def(nb::init<nb::handle, nb::handle, nb::handle, nb::handle, nb::handle>(), nb::arg(), nb::arg(), nb::arg(), optional, nb::arg());

  nb::class_<PythonRanking>(module, "Ranking")
      .def(nb::init<nb::handle_t<PythonChooser>, nb::handle, nb::handle, nb::handle>(), nb::arg(), nb::arg(), optional, optional)
      .def("choose", &PythonRanking::choose)
      .def("entries", &PythonRanking::entries, optional, nb::arg())
      .def("exclusion", [](const PythonRanking& self, const std::string& kernel) { return to_python(self.ranking.exclusion(kernel)); })
      .def("excluded", [](const PythonRanking& self) { return self.ranking.excluded(); });
}

}  // namespace kp
