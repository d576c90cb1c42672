#include "src/onnxruntime/stretch.h"

#include <atomic>
#include <chrono>

namespace kp::onnx {
namespace {

// Calls at one size, after which weights are prepared again for a faster kernel.
constexpr int kSettleAfter = 8;

using Clock = std::chrono::steady_clock;

std::string microseconds(Clock::duration time) { return std::to_string(std::chrono::duration_cast<std::chrono::microseconds>(time).count()) + " us"; }

// Adds the field "ms" to a JSON object. An integer with an exponent reads the same in every locale.
std::string with_time(std::string object, std::chrono::nanoseconds time) {
  return object.insert(object.size() - 1, ", \"ms\": " + std::to_string(time.count()) + "e-6");
}

}  // namespace

struct Stretch::Plan {
  graph::Schedule schedule;
  std::vector<int> inputs, lines;
  std::vector<Shape> outputs;
  // For each of the graph's inputs, the place in the arena of its float32 copy, if it needs one.
  std::vector<std::optional<Index>> copies;
  Index arena_bytes;
  std::vector<std::string> layers;  // Their descriptions, in the order of their steps, if the session traces.
  bool reusable, provisional = false;
  std::atomic<int> calls{1};
};

Stretch::Stretch(std::string name, Program program, Constraints constraints, std::vector<bool> constant, std::shared_ptr<Session> session)
    : name_(std::move(name)), program_(std::move(program)), constraints_(constraints), constant_(std::move(constant)), session_(std::move(session)) {
  session_->arenas.add_node();
}

void Stretch::run(Call& call) {
  session_->compute(call, [&](const Selector& selector) { execute(*plan_for(call, selector), call); });
}

Stretch::Key Stretch::key_of(const Call& call, const Device& device) const {
  Key key{device.threads};
  for (int number = 0; number < program_.inputs(); ++number) {
    if (constant_[number]) continue;
    const Input input = call.input(number);
    key.push_back(input.type), key.push_back(input.shape.size());
    key.insert(key.end(), input.shape.begin(), input.shape.end());
    if (!program_.holds_sizes(number) || input.type == Input::float32) continue;
    for (Index place = 0, count = count_elements(input.shape); place < count; ++place) key.push_back(input.integer(place));
  }
  return key;
}

std::shared_ptr<Stretch::Plan> Stretch::find(const Key& key) {
  const std::lock_guard<std::mutex> lock(finding_);
  const auto found = std::find_if(plans_.begin(), plans_.end(), [&](const auto& each) { return each.first == key; });
  if (found == plans_.end() || !found->second->reusable) return nullptr;
  plans_.splice(plans_.begin(), plans_, found);
  return found->second;
}

// A plan that cannot be used again is kept too, since it holds the weights of its constant layers.
void Stretch::keep(Key key, std::shared_ptr<Plan> plan) {
  const std::lock_guard<std::mutex> lock(finding_);
  plans_.remove_if([&](const auto& each) { return each.first == key || !each.second->reusable; });
  plans_.emplace_front(std::move(key), std::move(plan));
  std::size_t kept = 0, steps = 0;
  plans_.remove_if([&](const auto& each) {
    steps += each.second->schedule.instructions().size();
    return ++kept > kMostPlans || (kept > 1 && steps > kMostSteps);
  });
}

std::shared_ptr<Stretch::Plan> Stretch::plan_for(const Call& call, const Selector& selector) {
  Key key = key_of(call, selector.device());
  std::shared_ptr<Plan> plan = find(key);
  const bool settles = plan && plan->provisional && ++plan->calls == kSettleAfter;
  if (plan && !settles) return plan;
  const std::lock_guard<std::mutex> lock(planning_);
  if (!settles && (plan = find(key))) return plan;  // Another call has just made it.
  plan = make_plan(call, selector, settles);
  keep(std::move(key), plan);
  return plan;
}

std::shared_ptr<Stretch::Plan> Stretch::make_plan(const Call& call, const Selector& selector, bool settles) {
  const auto start = Clock::now();
  std::vector<Input> inputs;
  for (int number = 0; number < program_.inputs(); ++number) inputs.emplace_back(call.input(number)).constant = constant_[number];
  Lowered lowered = lower(program_, inputs);
  Planned planned = plan_in_cheaper_layout(lowered, inputs, {selector, constraints_, settles}, weights_);

  const auto plan = std::make_shared<Plan>();
  plan->schedule = std::move(planned.schedule), plan->reusable = planned.reusable;
  plan->inputs = std::move(lowered.inputs), plan->outputs = std::move(lowered.outputs), plan->lines = std::move(lowered.lines);
  plan->arena_bytes = plan->schedule.arena_bytes();
  for (const int number : plan->inputs) {
    std::optional<Index>& copy = plan->copies.emplace_back();
    if (inputs[number].type == Input::float32) continue;
    copy = round_up(plan->arena_bytes, kCacheLine);
    plan->arena_bytes = *copy + count_elements(inputs[number].shape) * Index(sizeof(float));
  }
  const Log& log = session_->log;
  if (log.shows(abi::Level::info)) {
    std::string shapes;
    for (const Input& input : inputs) shapes += input.constant ? "" : " " + shape_text(input.shape);
    log.write(abi::Level::info, "planned " + name_ + " for" + shapes + " in " + microseconds(Clock::now() - start) + ": " +
                                    std::to_string(plan->schedule.instructions().size()) + " steps, " + std::to_string(plan->arena_bytes) + " bytes");
  }
  for (const Selection& each : planned.selections) {
    plan->provisional |= each.provisional;
    if (log.shows(abi::Level::info)) log.write(abi::Level::info, "chose " + describe(name_, each));
    if (session_->traces()) plan->layers.push_back(describe(name_, each));
  }
  return plan;
}

void Stretch::execute(const Plan& plan, Call& call) {
  const Arenas::Lease arena(session_->arenas, plan.arena_bytes);
  std::vector<void*> tensors;
  for (std::size_t i = 0; i < plan.inputs.size(); ++i) {
    tensors.push_back(plan.copies[i] ? arena.get() + *plan.copies[i] : const_cast<void*>(call.input_data(plan.inputs[i])));
    if (!plan.copies[i]) continue;
    const Input input = call.input(plan.inputs[i]);
    float* const copy = static_cast<float*>(tensors.back());
    for (Index place = 0, count = count_elements(input.shape); place < count; ++place) copy[place] = input.integer(place);
  }
  for (int number = 0; number < program_.outputs(); ++number) {
    void* const output = call.output(number, plan.outputs[number]);
    if (count_elements(plan.outputs[number])) tensors.push_back(output);
  }
  const graph::Schedule::Memory memory{arena.get(), tensors.data()};
  if (session_->traces() || session_->log.shows(abi::Level::verbose)) run_timed(plan, memory);
  else plan.schedule.run(memory, 0, plan.schedule.instructions().size());
}

void Stretch::run_timed(const Plan& plan, const graph::Schedule::Memory& memory) const {
  const std::vector<graph::Instruction>& steps = plan.schedule.instructions();
  std::vector<Clock::time_point> times(steps.size() + 1, Clock::now());
  auto latest = times.begin();
  plan.schedule.run(memory, 0, steps.size(), [&] { *++latest = Clock::now(); });
  if (session_->traces()) {
    std::string lines;
    auto layer = plan.layers.begin();
    for (std::size_t i = 0; i < steps.size(); ++i)
      if (steps[i].name == std::string_view("layer")) lines += with_time(*layer++, times[i + 1] - times[i]) + "\n";
    session_->trace(lines);
  }
  if (!session_->log.shows(abi::Level::verbose)) return;
  for (std::size_t i = 0; i < steps.size(); ++i)
    session_->log.write(abi::Level::verbose, "ran line " + std::to_string(plan.lines[steps[i].node]) + " of " + name_ + " in " +
                                                 microseconds(times[i + 1] - times[i]) + ": " + steps[i].name + " " + shape_text(steps[i].result.shape));
}

}  // namespace kp::onnx
