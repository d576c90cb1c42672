// Answers for one problem from a pin, a measurement, a model or an estimate, in that order.
#pragma once

#include "selector/native/eligibility.h"

namespace kp {

enum class Source { pinned, measured, model, heuristic };
inline constexpr const char* kSourceNames[] = {"pinned", "measured", "model", "heuristic"};

// What is known of one operation on one device. Any number of threads may read it.
struct Chooser {
  Eligibility eligibility;
  const Ranker* ranker;  // Null if no model covers the operation.
  Device home;           // Where the model was trained.

  // Whether the model is borrowed from a device so different that its times need correcting.
  bool rescales() const {
    const Device& device = eligibility.device;
    return home.name != device.name &&
           (home.isa != device.isa || home.threads != device.threads || home.capabilities != device.capabilities);
  }
  // Whether it is from a CPU with another number of threads.
  bool other_threads() const { return rescales() && home.backend == "cpu" && home.threads != eligibility.device.threads; }
};

struct Entry {
  const std::string* kernel;
  std::optional<double> ms;  // Absent only for a pinned kernel of which nothing else is known.
  Source source;
};

struct Choice : Entry {
  // For a model's answer.
  std::optional<double> confidence = {};
  bool out_of_distribution = false;
};

// The kernels that may run a problem, best first. Finding out that a kernel may run can cost more
// than predicting its time, so only as many are examined as the caller asks for.
//
// A kernel in a narrower arithmetic is not hidden by timings or a model that are older than it:
// its time then follows from its counterpart's, by the ratio of their estimates.
//
// The chooser and the problem must outlive it, and entries are valid as long as it is.
class Ranking {
 public:
  static constexpr std::size_t kAll = -1;

  Ranking(const Chooser&, const Problem&, Request, Facts);

  // Absent if every kernel is ruled out.
  std::optional<Choice> choice() const;

  // The first `most`: those of one source before any of the next. Unless `every` kernel is wanted,
  // estimates only fill a ranking that would be empty.
  std::vector<Entry> entries(std::size_t most, bool every) const;

  Reason exclusion(const std::string& kernel) const { return eligibility_.exclusion(kernel, problem_, request_, facts_); }

  // Each kernel that is ruled out, with the reason.
  std::vector<std::pair<std::string, std::string>> excluded() const;

 private:
  struct Scored {
    const Candidate* candidate;
    double score;
    const Candidate* learnt;  // Whose score it is, or follows from.
    double learnt_score;
    double carried = 1;       // How much of what the model learnt of it holds on this many threads.
  };

  bool allows(const Candidate& candidate) const { return eligibility_.allows(candidate, problem_, request_, facts_); }
  double preparing_ms(const Candidate*) const;
  double correction(const Candidate&) const;
  double speedup(const Candidate&) const;
  void score_candidates(const std::vector<double>& scores);
  void score_newcomers();
  void score_for_threads();

  double confidence(const Scored&) const;

  std::vector<Entry> measured() const;
  void add_inferred(std::vector<Entry>& entries) const;
  void add_modelled(std::vector<Entry>& entries, std::size_t most) const;
  std::vector<Entry> estimated() const;

  const Chooser& chooser_;
  const Eligibility& eligibility_;
  const Problem& problem_;
  Request request_;
  Facts facts_;
  // The model's prediction, if there is a model.
  std::vector<Scored> scored_;
  double best_ms_ = 0;
  bool covered_ = true;
};

}  // namespace kp
