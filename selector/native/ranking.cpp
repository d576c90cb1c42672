#include "selector/native/ranking.h"

#include <cmath>
#include <tuple>
#include <utility>

#include "kernels/cpu/native/machine.h"

namespace kp {
namespace {

// Unless the threads differ, a borrowed model's kernels are corrected so many at a time, from its best down.
constexpr std::size_t kCorrectedTogether = 5;

// How many numbers all of a CPU's threads work on at once, relative to another's.
double lanes_in_all(const Device& cpu) { return double(cpu.threads) * instruction_set(cpu.isa).vector_bytes; }

void sort_by_time(std::vector<Entry>& entries) {
  std::stable_sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) { return *a.ms < *b.ms; });
}

const Entry* find(const std::vector<Entry>& entries, const std::string& kernel) {
  for (const Entry& entry : entries)
    if (*entry.kernel == kernel) return &entry;
  return nullptr;
}

void add_new(std::vector<Entry>& entries, const std::vector<Entry>& more) {
  for (const Entry& entry : more)
    if (!find(entries, *entry.kernel)) entries.push_back(entry);
}

// The estimates of a GPU's kernels are untested. So the best vendor kernel goes ahead of every
// kernel whose lead over it could be their error.
void prefer_vendor(std::vector<Entry>& sorted, const Eligibility& eligibility) {
  constexpr double kSureLead = 2;
  const auto is_vendor = [&](const Entry& entry) { return eligibility.find(*entry.kernel)->kernel->family == "vendor"; };
  const auto vendor = std::find_if(sorted.begin(), sorted.end(), is_vendor);
  if (vendor == sorted.end()) return;
  const auto unsure = std::find_if(sorted.begin(), vendor, [&](const Entry& entry) { return kSureLead * *entry.ms > *vendor->ms; });
  std::rotate(unsure, vendor, vendor + 1);
}

}  // namespace

Ranking::Ranking(const Chooser& chooser, const Problem& problem, Request request, Facts facts)
    : chooser_(chooser), eligibility_(chooser.eligibility), problem_(problem), request_(request), facts_(std::move(facts)) {
  if (!chooser.ranker) return;
  Features features;
  problem.describe(features, std::max(chooser.home.threads, 1));
  const Row row(features.values, features.count);
  const auto wanted = [this](std::size_t column) {
    const Candidate& candidate = eligibility_.in_column(column);
    return !candidate.counterpart || allows(candidate);
  };
  score_candidates(chooser.ranker->scores(row, wanted));
  score_newcomers();
  best_ms_ = chooser.ranker->best_ms(row, problem.flops, problem.bytes);
  covered_ = chooser.ranker->covers(row);
  if (chooser.other_threads()) score_for_threads();
}

// On another number of threads any kernel may be the best, so every one is scored again. What the
// model knows beyond the estimates is how well a kernel uses a core. That counts as far as the kernel
// still spreads over the threads, and the estimates alone speak for the time that it loses otherwise.
void Ranking::score_for_threads() {
  const Device &device = eligibility_.device, &home = chooser_.home;
  covered_ = covered_ && device.threads <= 2 * home.threads && home.threads <= 2 * device.threads;
  std::stable_sort(scored_.begin(), scored_.end(), [](const Scored& a, const Scored& b) { return a.score > b.score; });
  const double ideal_speedup = lanes_in_all(device) / lanes_in_all(home);
  std::vector<Scored> kept;
  double top = 0, new_top = 0, usual_factor = 0, usual_gain = 1;  // All but new_top are the favourite's.
  for (Scored each : scored_) {
    const Kernel* kernel = each.learnt->kernel;
    // A vendor's kernel is slow to ask, so one that is far behind just stays there.
    const bool far_behind = kernel && kernel->family == "vendor" && 2 * each.score < top;
    if (!far_behind && !allows(*each.candidate)) continue;
    const double there = far_behind || !kernel || kernel->declines(problem_, home) ? 0 : kernel->estimate_ms(problem_, home);
    double gain = usual_gain;
    if (there) {
      const double here = kernel->estimate_ms(problem_, device), learnt_ms = best_ms_ / each.learnt_score;
      // A model hardly tells slow kernels from very slow ones, so a low score cannot beat the estimate.
      const double factor = std::max(learnt_ms / there, top ? usual_factor * (1 - each.score / top) : 0);
      each.carried = std::min(1.0, there / (here * ideal_speedup));
      gain = learnt_ms / (here * std::pow(factor, each.carried));
      if (!top) usual_factor = factor, usual_gain = gain;
    }
    top = std::max(top, each.score);
    new_top = std::max(new_top, each.score *= gain);
    kept.push_back(each);
  }
  scored_ = std::move(kept);
  if (scored_.empty()) return;
  // The best keeps the score that the model gave its favourite, for which confidence is calibrated.
  for (Scored& each : scored_) each.score *= top / new_top;
  best_ms_ *= top / new_top;
}

void Ranking::score_candidates(const std::vector<double>& scores) {
  // Of kernels that the model expects nothing from, the estimates know more, if there are any.
  const double least = eligibility_.device.imported() ? -1 : kLeastScore;
  scored_.reserve(eligibility_.candidates().size());
  for (const Candidate& candidate : eligibility_.candidates()) {
    const Candidate* learnt = candidate.column < 0 ? candidate.counterpart : &candidate;
    if (!learnt || learnt->column < 0 || scores[learnt->column] <= least) continue;
    // An arithmetic that the caller has not asked for is no rival, and has no say in the confidence.
    // Nor is a kernel that the caller cannot run, as a vendor's from C.
    const bool absent = candidate.kernel ? !request_.vendor && candidate.kernel->family == "vendor" : !eligibility_.device.imported();
    if (absent || (candidate.counterpart && !allows(candidate))) continue;
    scored_.push_back({&candidate, scores[learnt->column] * (learnt == &candidate ? 1 : speedup(candidate)), learnt, scores[learnt->column]});
  }
}

// A kernel of ours that is newer than the model, or has changed since, takes the lead that the
// estimates give it over the model's favourite, if that lead is too wide to be their error. A model
// that knows less than half of the algorithms was made to choose among just those.
void Ranking::score_newcomers() {
  constexpr double kSureLead = 1.3;
  const Device& device = eligibility_.device;
  if (device.backend != "cpu") return;  // Other estimates are too rough.
  std::optional<Scored> favourite;
  double to_beat = 0;
  for (const Candidate& candidate : eligibility_.candidates()) {
    const Candidate* learnt = candidate.column < 0 && candidate.counterpart ? candidate.counterpart : &candidate;
    if (!candidate.kernel || learnt->is_known()) continue;
    if (candidate.kernel->family == "vendor" || candidate.kernel->family == "custom" || !allows(candidate)) continue;
    if (!favourite) {
      const auto& all = eligibility_.candidates();
      const std::size_t algorithms = std::count_if(all.begin(), all.end(), [](const Candidate& each) { return !each.counterpart; });
      if (2 * chooser_.ranker->kernels.size() < algorithms) return;
      for (const Scored& each : scored_)
        if ((!favourite || each.score > favourite->score) && allows(*each.candidate)) favourite = each;
      if (!favourite || favourite->candidate->kernel->family == "custom") return;
      to_beat = favourite->candidate->kernel->estimate_ms(problem_, device);
    }
    // The favourite's estimate may be a poor one, so the lead must hold over every known kernel.
    const double own = candidate.kernel->estimate_ms(problem_, device);
    for (auto each = scored_.begin(); each != scored_.end() && to_beat > kSureLead * own; ++each)
      if (each->candidate->is_known() && allows(*each->candidate))
        to_beat = std::min(to_beat, each->candidate->kernel->estimate_ms(problem_, device));
    if (to_beat <= kSureLead * own) continue;
    const auto is_own = [&](const Scored& each) { return each.candidate == &candidate; };
    scored_.erase(std::remove_if(scored_.begin(), scored_.end(), is_own), scored_.end());
    scored_.push_back({&candidate, favourite->score * to_beat / own, favourite->learnt, favourite->learnt_score});
  }
}

// Over its counterpart, by their estimates.
double Ranking::speedup(const Candidate& candidate) const {
  const Device& device = eligibility_.device;
  return candidate.counterpart->kernel->estimate_ms(problem_, device) / candidate.kernel->estimate_ms(problem_, device);
}

std::optional<Choice> Ranking::choice() const {
  for (const std::string& pin : facts_.pins) {
    if (exclusion(pin)) continue;
    const std::vector<Entry> all = entries(kAll, true);
    const Entry* known = find(all, pin);
    return Choice{{&pin, known ? known->ms : std::nullopt, Source::pinned}};
  }
  const std::vector<Entry> best = entries(1, false);
  if (best.empty()) return {};
  if (best[0].source != Source::model) return Choice{best[0]};
  const Scored& own = *std::find_if(scored_.begin(), scored_.end(), [&](const Scored& s) { return &s.candidate->name == best[0].kernel; });
  return Choice{best[0], confidence(own), !covered_ || own.learnt != own.candidate};
}

std::vector<Entry> Ranking::entries(std::size_t most, bool every) const {
  std::vector<Entry> entries = measured();
  add_modelled(entries, most);
  if (entries.size() < most && (every || entries.empty())) add_new(entries, estimated());
  if (entries.size() > most) entries.resize(most);
  return entries;
}

std::vector<Entry> Ranking::measured() const {
  std::vector<Entry> entries;
  if (facts_.timings.empty()) return entries;
  for (const Timing& timing : facts_.timings) {
    if (!timing.time_ms || exclusion(timing.kernel)) continue;
    const double extra = request_.one_shot && timing.prepare_ms ? *timing.prepare_ms : preparing_ms(eligibility_.find(timing.kernel));
    entries.push_back({&timing.kernel, *timing.time_ms + extra, Source::measured});
  }
  add_inferred(entries);
  std::sort(entries.begin(), entries.end(),
            [](const Entry& a, const Entry& b) { return std::tie(*a.ms, *a.kernel) < std::tie(*b.ms, *b.kernel); });
  return entries;
}

// To the measured entries, adds the kernels in a narrower arithmetic that have no timing.
void Ranking::add_inferred(std::vector<Entry>& entries) const {
  double fastest = INFINITY;
  for (const Entry& entry : entries) fastest = std::min(fastest, *entry.ms);
  bool raced = false, left_out = false;
  for (const Candidate& candidate : eligibility_.candidates()) {
    if (!candidate.counterpart || !allows(candidate)) continue;
    const Timing* known = facts_.timing(candidate.counterpart->name);
    if (facts_.timing(candidate.name)) raced = true;
    else if (!known || !known->time_ms) left_out = true;
    else entries.push_back({&candidate.name, *known->time_ms / speedup(candidate) + preparing_ms(&candidate), Source::heuristic});
  }
  if (raced || !left_out || fastest == INFINITY) return;
  // None was in the race, and some counterparts were not either. Those keep the lead that is
  // predicted for them over the best kernel in the problem's own arithmetic.
  std::vector<Entry> predicted;
  add_modelled(predicted, kAll);
  if (predicted.empty()) predicted = estimated();
  const auto plain = std::find_if(predicted.begin(), predicted.end(), [&](const Entry& e) { return !eligibility_.find(*e.kernel)->counterpart; });
  for (auto ahead = predicted.begin(); plain != predicted.end() && ahead != plain; ++ahead)
    if (!find(entries, *ahead->kernel)) entries.push_back({ahead->kernel, fastest * *ahead->ms / *plain->ms, Source::heuristic});
}

void Ranking::add_modelled(std::vector<Entry>& entries, std::size_t most) const {
  std::vector<Scored> left = scored_;
  const bool rescales = chooser_.rescales() && !chooser_.other_threads();
  // What a narrower arithmetic gains differs most between devices, so all such kernels are
  // corrected with the first of the others.
  const auto extra = [&](const Candidate* candidate) { return rescales && candidate->counterpart; };
  const auto worse = [&](const Scored& a, const Scored& b) {
    if (extra(a.candidate) != extra(b.candidate)) return extra(b.candidate);
    return a.score != b.score ? a.score < b.score : a.learnt->column > b.learnt->column;
  };
  const std::size_t together = request_.one_shot ? kAll : rescales ? kCorrectedTogether : 1;
  for (std::vector<Entry> batch; !left.empty() && entries.size() < most; batch.clear()) {
    for (std::size_t counted = 0; !left.empty() && counted < together;) {
      const Scored next = std::exchange(*std::max_element(left.begin(), left.end(), worse), Scored(left.back()));
      const Candidate* candidate = next.candidate;
      left.pop_back();
      if (!allows(*candidate)) continue;
      const double ms = best_ms_ / std::max(next.score, kLeastScore) * (rescales ? correction(*next.learnt) : 1);
      batch.push_back({&candidate->name, ms + preparing_ms(candidate), Source::model});
      counted += !extra(candidate);
    }
    if (batch.size() > 1) sort_by_time(batch);
    add_new(entries, batch);
  }
}

std::vector<Entry> Ranking::estimated() const {
  std::vector<Entry> entries;
  for (const Candidate& candidate : eligibility_.candidates())
    if (candidate.kernel && allows(candidate)) {
      const double ms = candidate.kernel->estimate_ms(problem_, eligibility_.device);
      entries.push_back({&candidate.name, ms + preparing_ms(&candidate), Source::heuristic});
    }
  sort_by_time(entries);
  if (eligibility_.device.backend != "cpu") prefer_vendor(entries, eligibility_);
  return entries;
}

double Ranking::preparing_ms(const Candidate* candidate) const {
  if (!request_.one_shot || !candidate || !candidate->kernel) return 0;
  return candidate->kernel->estimate_prepare_ms(problem_, eligibility_.device);
}

// How much longer a kernel takes here than on the device that lent the model, by its estimates.
double Ranking::correction(const Candidate& candidate) const {
  if (!candidate.kernel || candidate.kernel->declines(problem_, chooser_.home)) return 1;
  const double there = candidate.kernel->estimate_ms(problem_, chooser_.home);
  return there ? candidate.kernel->estimate_ms(problem_, eligibility_.device) / there : 1;
}

double Ranking::confidence(const Scored& own) const {
  const double score = own.score;
  double runner_up = 0, highest = 0;
  for (const Scored& other : scored_) {
    if (&other == &own) continue;
    highest = std::max(highest, other.score);
    if (other.score <= score) runner_up = std::max(runner_up, other.score);
  }
  // With the model's favourites ruled out, the kernel competes only with those behind it.
  const double scale = std::max(1.0, std::min(1.0, highest) / std::max(score, kLeastScore));
  // Where only the estimates speak, it is halved.
  return (1 + own.carried) / 2 * chooser_.ranker->confidence(score * scale, runner_up * scale);
}

std::vector<std::pair<std::string, std::string>> Ranking::excluded() const {
  std::vector<std::pair<std::string, std::string>> all;
  const auto examine = [&](const std::string& name) {
    if (std::any_of(all.begin(), all.end(), [&](const auto& seen) { return seen.first == name; })) return;
    if (const Reason reason = exclusion(name)) all.emplace_back(name, reason.text());
  };
  for (const Candidate& candidate : eligibility_.candidates())
    if (candidate.kernel || eligibility_.device.imported()) examine(candidate.name);
  for (const std::string& pin : facts_.pins) examine(pin);
  for (const Timing& timing : facts_.timings) examine(timing.kernel);
  return all;
}

}  // namespace kp
