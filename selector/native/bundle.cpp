// A bundle's contents. The limits on a model's numbers are those of model.py.
#include "selector/native/bundle.h"

#include "kernels/native/arguments.h"
#include "selector/native/stored.h"

namespace kp {
namespace {

constexpr double kLargest = std::numeric_limits<double>::max(), kSmallest = std::numeric_limits<double>::denorm_min();

double number_of(PackedValue value, double least, double most = kLargest) {
  const double number = value.real();
  require(number >= least && number <= most, "a number is out of range");
  return number;
}

std::optional<double> optional_number_of(PackedValue value) {
  return value.nil() ? std::nullopt : std::optional(number_of(value, -kLargest));
}

// Names go into messages, so they hold no control characters.
std::string name_of(PackedValue value) {
  constexpr std::size_t kMostBytes = 800;  // 200 characters of UTF-8.
  const std::string_view name = value.text();
  const auto is_control = [](unsigned char letter) { return letter < ' ' || letter == 0x7f; };
  require(!name.empty() && name.size() <= kMostBytes && std::none_of(name.begin(), name.end(), is_control),
          "a name is empty, too long or not printable");
  return std::string(name);
}

// No list that is read whole has more items than a ranker may have kernels or features.
template <class Read>
auto list_of(PackedValue list, const Read& read) {
  require(list.length() <= std::max<std::int64_t>(kMaxOutputs, Features::kMost), "a list is too long");
  std::vector<decltype(read(list))> values;
  list.each([&](PackedValue item) { values.push_back(read(item)); });
  return values;
}

template <std::size_t kCount>
std::array<double, kCount> numbers_of(PackedValue list, double least, double most) {
  require(list.length() == kCount, "a list has the wrong length");
  std::array<double, kCount> numbers;
  for (std::size_t i = 0; i < kCount; ++i) numbers[i] = number_of(list.item(i), least, most);
  return numbers;
}

Device device_of(PackedValue description) {
  Device device{name_of(description["name"]), std::string(description["backend"].text()), std::string(description["isa"].text())};
  device.threads = number_of(description["threads"], 0, kMaxSize);
  if (const auto capabilities = description.find("capabilities"))
    capabilities->each([&](PackedValue name) { device.capabilities |= capability_bit(name.text()); });
  return device;
}

Forest forest_of(PackedValue trees, std::size_t inputs, std::size_t outputs) {
  return {values_of<std::int16_t>(trees["splits"].bytes()), values_of<float>(trees["thresholds"].bytes()),
          values_of<std::int16_t>(trees["leaves"].bytes()), number_of(trees["unit"], kSmallest, 1), inputs, outputs};
}

Ranker::Head head_of(PackedValue head, std::size_t inputs) {
  const auto columns = list_of(head["columns"], [](PackedValue column) { return std::size_t(column.integer()); });
  const PackedValue gate = head["gate"];
  const auto power = head.find("power");
  return {columns, forest_of(head["trees"], inputs, columns.size()), number_of(head["ceiling"], kSmallest, 1e3),
          power ? number_of(*power, 1, 16) : 1, gate.nil() ? std::nullopt : std::optional(forest_of(gate, inputs, 1))};
}

Ranker ranker_of(PackedValue ranker, std::string_view op) {
  const auto features = list_of(ranker["features"], [](PackedValue name) { return name.text(); });
  const std::vector<const char*> known = feature_names(op);
  if (features.size() > known.size() || !std::equal(features.begin(), features.end(), known.begin()))
    throw std::invalid_argument("a model's features for " + std::string(op) + " are unknown");
  std::vector<std::string> kernels;
  std::vector<Index> versions;
  ranker["kernels"].each_entry([&](std::string_view name, PackedValue version) {
    require(kernels.size() < kMaxOutputs, "a model ranks too many kernels");
    kernels.emplace_back(name), versions.push_back(version.integer());
  });
  const auto feature = [](PackedValue value) { return float(number_of(value, 0, 1e38)); };
  return {std::move(kernels),
          list_of(ranker["heads"], [&](PackedValue head) { return head_of(head, features.size()); }),
          numbers_of<3>(ranker["roofline"], 0, 1e30),
          forest_of(ranker["slowdown"], features.size(), 1),
          numbers_of<4>(ranker["calibration"], -1e6, 1e6),
          list_of(ranker["low"], feature),
          list_of(ranker["high"], feature),
          list_of(ranker["workspace"], optional_number_of),
          std::move(versions)};
}

// A field is at most a list of lists, as a padding is.
Argument argument_of(PackedValue value, int depth = 0) {
  switch (value.kind()) {
    case PackedValue::kNil: return {};
    case PackedValue::kFlag: return {Index(value.flag())};
    case PackedValue::kInteger: return {Index(value.integer())};
    case PackedValue::kReal: return {value.real()};
    case PackedValue::kText: return {std::string(value.text())};
    default:
      require(depth < 2, "a field is nested too deeply");
      return {list_of(value, [&](PackedValue item) { return argument_of(item, depth + 1); })};
  }
}

// A stored problem has its fields in its constructor's order, and goes through its operation's checks.
// If they refuse it, or give other fields, it is of an operation that is written in Python or from a
// later version. Nobody can ask about it here, and the result is absent.
std::optional<std::string> packed_problem(PackedValue description) {
  constexpr std::size_t kMostFields = 64;
  const std::string_view op = description["op"].text();
  try {
    std::vector<std::string_view> names;
    Argument::List arguments;
    description.each_entry([&](std::string_view name, PackedValue value) {
      require(names.size() < kMostFields, "a problem has too many fields");
      if (name != "op") names.push_back(name), arguments.push_back(argument_of(value));
    });
    const CheckedProblem checked = check_problem(op, arguments);
    const auto known = [&](std::string_view name) {
      return std::any_of(checked.fields.begin(), checked.fields.end(), [&](const CheckedField& field) { return name == field.name; });
    };
    return std::all_of(names.begin(), names.end(), known) ? std::optional(checked.packed) : std::nullopt;
  } catch (const std::logic_error&) {
    return {};
  }
}

// A row has the fields of records.py's Timing, in their order.
void add_timing(Facts& facts, PackedValue row, const Bundle::IsCurrent& is_current) {
  enum { kKernel, kVersion, kTime, kWorkspace, kSpread, kRepeats, kError, kPrepare, kFailure };
  std::string kernel = name_of(row.item(kKernel));
  if (!is_current(kernel, row.item(kVersion).integer())) return;
  const auto number = [&](int place) { return optional_number_of(row.item(place)); };
  const PackedValue failure = row.item(kFailure);
  facts.timings.push_back({std::move(kernel), number(kTime), number(kWorkspace), number(kError), number(kPrepare),
                           std::string(failure.nil() ? "" : failure.text())});
}

}  // namespace

Bundle::Bundle(std::string_view contents) : given_(true) {
  const PackedValue root = PackedValue::whole(contents);
  root["devices"].each([&](PackedValue entry) { devices_.push_back(device_of(entry["device"])), device_entries_.push_back(entry); });
  root["models"].each([&](PackedValue entry) { model_devices_.push_back(device_of(entry["device"])), model_entries_.push_back(entry); });
}

StoredFacts Bundle::facts(std::size_t device, const IsCurrent& is_current) const {
  StoredFacts stored;
  const PackedValue entry = device_entries_.at(device);
  entry["problems"].each([&](PackedValue timed) {
    const auto packed = packed_problem(timed["problem"]);
    if (!packed) return;
    Facts& facts = stored.by_problem[*packed];
    timed["timings"].each([&](PackedValue row) { add_timing(facts, row, is_current); });
  });
  entry["rules"].each([&](PackedValue rule) {
    const std::string_view action = rule["action"].text();
    const PackedValue problem = rule["problem"], kernel = rule["kernel"];
    require(action == "deny" || action == "pin", "a rule neither pins nor denies");
    if (problem.nil()) {
      if (action == "deny") stored.denied.emplace_back(kernel.text());
    } else if (const auto packed = packed_problem(problem)) {
      Facts& facts = stored.by_problem[*packed];
      if (action == "deny") facts.denied.emplace_back(kernel.text());
      else facts.pins.push_back(name_of(kernel));
    }
  });
  // The last pin binds most.
  for (auto& [_, facts] : stored.by_problem) std::reverse(facts.pins.begin(), facts.pins.end());
  return stored;
}

std::shared_ptr<const Ranker> Bundle::ranker(std::size_t model, std::string_view op) const {
  const std::lock_guard lock(mutex_);
  std::shared_ptr<const Ranker>& ranker = rankers_[{model, std::string(op)}];
  if (!ranker)
    if (const auto found = model_entries_.at(model)["rankers"].find(op)) ranker = std::make_shared<Ranker>(ranker_of(*found, op));
  return ranker;
}

}  // namespace kp
