#include "selector/native/selector.h"

#include <set>

#include "kernels/cpu/native/catalog.h"
#include "kernels/native/least_error.h"
#include "selector/native/bundle.h"
#include "selector/native/lending.h"

namespace kp {
namespace {

struct Model {
  const Bundle* bundle;
  std::size_t place;

  const Device& device() const { return bundle->model_devices()[place]; }
};

// In the order in which they are asked for an operation: the device's own, and then the lenders'.
std::vector<Model> models_for(const Device& device, const Bundle& tuned, const Bundle& shipped) {
  std::vector<Model> models, others;
  std::vector<Device> lenders;
  for (const Bundle* bundle : {&tuned, &shipped})
    for (Model model{bundle, 0}; model.place < bundle->model_devices().size(); ++model.place) {
      if (bundle == &tuned && model.device().name == device.name) models.push_back(model);
      else others.push_back(model), lenders.push_back(model.device());
    }
  for (const std::size_t place : lending_order(device, lenders)) models.push_back(others[place]);
  return models;
}

std::optional<std::size_t> place_of(const std::string& name, const std::vector<Device>& devices) {
  for (std::size_t place = 0; place < devices.size(); ++place)
    if (devices[place].name == name) return place;
  return {};
}

}  // namespace

struct Selector::Operation {
  std::shared_ptr<const Ranker> ranker;
  Chooser chooser;
};

Selector::Selector(Device device, const Bundle& tuned, const Bundle& shipped) : device_(std::move(device)) {
  std::map<std::string_view, const Kernel*> kernels;
  std::map<std::string, std::vector<Eligibility::Listed>> by_op;
  for (const auto& kernel : catalogs().at(0).kernels) {
    kernels[kernel->name] = kernel.get();
    by_op[kernel->op].push_back({kernel.get(), "", least_error(*kernel)});
  }

  StoredFacts stored;
  const auto place = place_of(device_.name, tuned.devices());
  if (place)
    stored = tuned.facts(*place, [&](std::string_view name, std::int64_t version) {
      const auto found = kernels.find(name);
      return found == kernels.end() || found->second->version == version;
    });
  facts_ = std::move(stored.by_problem);

  const std::vector<Model> models = models_for(device_, tuned, shipped);
  for (const auto& [op, listed] : by_op) {
    std::shared_ptr<const Ranker> ranker;
    const Device* home = &device_;
    for (auto model = models.begin(); !ranker && model != models.end(); ++model)
      if ((ranker = model->bundle->ranker(model->place, op))) home = &model->device();
    if (home->name != device_.name) instruction_set(home->isa);  // A wrong one throws now, and not in a ranking.
    operations_[op].reset(new Operation{ranker, {{device_, listed, stored.denied, ranker.get()}, ranker.get(), *home}});
  }

  if (tuned.given() && !place) warnings_.push_back(nothing_in_bundle(device_.name, models.empty() ? "" : models[0].device().name));
  std::set<std::string> absent;
  for (const auto& [_, facts] : facts_)
    for (const std::string& pin : facts.pins)
      if (!kernels.count(pin) && absent.insert(pin).second)
        warnings_.push_back("passing over the pins of " + pin + ": this library has no kernel of that name");
}

Selector::~Selector() = default;

Ranking Selector::rank(const Problem& problem, std::string_view packed, const Request& request) const {
  const auto operation = operations_.find(problem.op);
  if (operation == operations_.end()) throw std::invalid_argument("no CPU kernel computes " + std::string(problem.op));
  const auto facts = facts_.find(packed);
  return {operation->second->chooser, problem, request, facts == facts_.end() ? Facts() : facts->second};
}

std::string_view Selector::model_device(std::string_view op) const {
  const auto operation = operations_.find(op);
  if (operation == operations_.end() || !operation->second->ranker) return {};
  return operation->second->chooser.home.name;
}

std::string nothing_in_bundle(const std::string& device, const std::string& lender) {
  return "the bundle holds no measurements or rules of " + device + ", so " +
         (lender.empty() ? "estimates answer" : "the model of " + lender + " answers");
}

}  // namespace kp
