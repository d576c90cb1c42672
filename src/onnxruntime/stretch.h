// One of our nodes in a session: its program, and its plans for the sizes that it met last.
#pragma once

#include <list>

#include "src/onnxruntime/layouts.h"
#include "src/onnxruntime/session.h"

namespace kp::onnx {

// One call of a node: its tensors, and the session's threads.
class Call : public ThreadPool {
 public:
  virtual Input input(int number) const = 0;
  virtual const void* input_data(int number) const = 0;
  // Has ONNX Runtime allocate it.
  virtual void* output(int number, const Shape&) = 0;

 protected:
  ~Call() = default;
};

class Stretch {
 public:
  // Of the plans that are kept. The latest is kept whatever its steps.
  static constexpr std::size_t kMostPlans = 512, kMostSteps = 16384;

  // `constant` says of each input whether every call brings the same.
  Stretch(std::string name, Program, Constraints, std::vector<bool> constant, std::shared_ptr<Session>);

  // Any number of threads may call it at once.
  void run(Call&);

 private:
  struct Plan;
  using Key = std::vector<Index>;  // The threads, and all that a call's inputs say of sizes.

  Key key_of(const Call&, const Device&) const;
  std::shared_ptr<Plan> find(const Key&);
  void keep(Key, std::shared_ptr<Plan>);
  std::shared_ptr<Plan> plan_for(const Call&, const Selector&);
  std::shared_ptr<Plan> make_plan(const Call&, const Selector&, bool settles);
  void execute(const Plan&, Call&);
  void run_timed(const Plan&, const graph::Schedule::Memory&) const;

  const std::string name_;
  const Program program_;
  const Constraints constraints_;
  const std::vector<bool> constant_;
  const std::shared_ptr<Session> session_;

  std::mutex planning_;  // Guards the weights. Calls of sizes that have a plan do not wait for it.
  KeptWeights weights_;
  std::mutex finding_;
  std::list<std::pair<Key, std::shared_ptr<Plan>>> plans_;  // The latest used is first.
};

}  // namespace kp::onnx
