#include "src/onnxruntime/choosing.h"

#include <charconv>

namespace kp::onnx {
namespace {

// Weights that are kept go to new pages, whose first touch costs more than their transform.
constexpr double kPaging = 4;
constexpr std::size_t kAlternatives = 8;

// Only a pinned kernel may have no time.
Answer answer_of(const Entry& entry) { return {&catalogs().front().kernel(*entry.kernel), entry.source, entry.ms.value_or(0)}; }

std::string json_text(const std::string& text) {
  std::string quoted = "\"";
  for (const unsigned char each : text) {
    char escape[7];
    std::snprintf(escape, sizeof escape, "\\u%04x", each);
    quoted += each < ' ' || each == '"' || each == '\\' ? escape : std::string(1, each);
  }
  return quoted + '"';
}

std::string json_list(const Index* numbers, int count, bool in_pairs = false) {
  std::string text;
  for (int at = 0; at < count; at += 1 + in_pairs) text += (at ? ", " : "") + (in_pairs ? json_list(numbers + at, 2) : std::to_string(numbers[at]));
  return "[" + text + "]";
}

std::string json_value(const CheckedField& field) {
  char digits[32];
  switch (field.kind) {
    case CheckedField::kSize: return std::to_string(field.numbers[0]);
    case CheckedField::kFlag: return field.numbers[0] ? "true" : "false";
    case CheckedField::kText: return json_text(field.text);
    case CheckedField::kReal: return {digits, std::to_chars(digits, std::end(digits), field.real).ptr};
    default: return json_list(field.numbers.values, field.numbers.count, field.kind == CheckedField::kPairs);
  }
}

}  // namespace

std::size_t WeightForms::count() {
  for (auto each = forms_.begin(); each != forms_.end();) each = each->second.expired() ? forms_.erase(each) : std::next(each);
  return forms_.size();
}

std::shared_ptr<Weights> WeightForms::get(const std::string& form) {
  std::shared_ptr<Weights> weights = forms_[form].lock();
  if (!weights) forms_[form] = weights = std::make_shared<Weights>(), lost_ms = 0;
  return weights;
}

std::optional<Selection> Choosing::try_select(int line, CheckedProblem& checked, WeightForms* forms, bool one_shot) const {
  const Problem& problem = *checked.problem;
  const Device& device = selector.device();
  const auto rank = [&] { return selector.rank(problem, checked.packed, {constraints, one_shot, false}); };
  const auto [answer, is_new] = answers.try_emplace({checked.packed, one_shot});
  if (is_new) {
    const Ranking ranking = rank();
    if (const std::optional<Choice> choice = ranking.choice()) answer->second = answer_of(*choice);
  }
  const std::optional<Answer>& best = answer->second;
  if (!best) return {};
  const auto taking = [&](const Answer& it, bool provisional) { return Selection{line, std::move(checked), it.kernel, it.source, it.ms, provisional}; };
  const auto is_ready = [&](const Answer& it) { return forms->has(it.kernel->weight_form(problem, device)); };
  if (!forms || !forms->count() || best->source == Source::pinned || is_ready(*best)) return taking(*best, false);

  // Another form is made once the lack of it has cost as much as making it would.
  const bool is_full = forms->count() >= WeightForms::kMost;
  if (settles && !is_full) return taking(*best, false);
  const Ranking ranking = rank();
  for (const Entry& entry : ranking.entries(is_full ? Ranking::kAll : kAlternatives, is_full)) {
    const Answer other = answer_of(entry);
    if (!is_ready(other)) continue;
    forms->lost_ms += std::max(other.ms - best->ms, 0.0);
    if (is_full || forms->lost_ms <= kPaging * best->kernel->estimate_prepare_ms(problem, device)) return taking(other, !is_full);
    break;
  }
  return taking(*best, false);
}

Selection Choosing::select(int line, CheckedProblem checked, WeightForms* forms, bool one_shot) const {
  if (std::optional<Selection> selection = try_select(line, checked, forms, one_shot)) return std::move(*selection);
  std::string message = "no kernel may run its " + std::string(checked.problem->op);
  const auto excluded = selector.rank(*checked.problem, checked.packed, {constraints, one_shot, false}).excluded();
  for (std::size_t i = 0; i < std::min<std::size_t>(excluded.size(), 3); ++i) message += "; " + excluded[i].first + ": " + excluded[i].second;
  throw std::invalid_argument(message);
}

std::shared_ptr<const Runner> Choosing::plan(const Selection& selection, Constants constants, WeightForms* forms) const {
  const Device& device = selector.device();
  if (forms) constants.weights = forms->get(selection.kernel->weight_form(selection.problem(), device));
  std::unique_ptr<Runner> runner = kp::plan(selection.kernel->name, selection.problem(), device, constants);
  return {runner.release(), [held = constants.weights](const Runner* done) { delete done; }};
}

std::string describe(const std::string& node, const Selection& selection) {
  std::string fields;
  for (const CheckedField& field : selection.checked.fields)
    if (!field.derived()) fields += (fields.empty() ? "" : ", ") + json_text(field.name) + ": " + json_value(field);
  return "{\"node\": " + json_text(node) + ", \"line\": " + std::to_string(selection.line) + ", \"op\": \"" + std::string(selection.problem().op) +
         "\", \"problem\": {" + fields + "}, \"kernel\": " + json_text(selection.kernel->name) + ", \"source\": \"" +
         kSourceNames[int(selection.source)] + "\"}";
}

}  // namespace kp::onnx
