#include "context.h"

#include <cstring>

#include "kernels/cpu/native/catalog.h"
#include "kernels/cpu/native/host.h"
#include "kernels/cpu/native/own_pool.h"

namespace kp::c {
namespace {

class CallersPool final : public ThreadPool {
 public:
  explicit CallersPool(const kp_context_options& options) : parallel_for_(options.parallel_for), pool_(options.pool) {}

  void run(int parts, Body body, const void* context) override {
    std::pair work{body, context};
    parallel_for_(pool_, parts, [](void* given, std::int32_t part) {
      const auto& [body, context] = *static_cast<decltype(work)*>(given);
      body(context, part);
    }, &work);
  }

 private:
  kp_parallel_for parallel_for_;
  void* pool_;
};

std::shared_ptr<ThreadPool> pool_for(const kp_context_options& options, const Device& device) {
  if (options.parallel_for) return std::make_shared<CallersPool>(options);
  if (options.pool) refuse("cannot use a pool without its parallel_for");
  return {&own_pool(std::max(device.threads, host_threads())), [](ThreadPool*) {}};
}

std::shared_ptr<const Selector> selector_for(const Device& device, const char* bundle) {
  if (!bundle) return Selector::open(device);
  return *bundle ? Selector::open_file(device, bundle) : Selector::open_bytes(device, {});
}

std::optional<double> limit_of(const char* field, double value) {
  if (value == KP_UNSET) return {};
  if (!(value >= 0)) refuse("cannot select with " + std::string(field) + Reason("=%g", value).text() + ": " + field + " must be KP_UNSET, or zero or more");
  return value;
}

Ranking ranking_of(const kp_context& context, const kp_problem& problem, const Constraints& constraints) {
  return context.selector->rank(*problem.problem, problem.packed, {constraints});
}

const CpuKernel* find_kernel(std::string_view name) {
  for (const auto& kernel : catalogs().front().kernels)
    if (kernel->name == name) return kernel.get();
  return nullptr;
}

Choice choice_of(const Ranking& ranking, const Problem& problem, const Device& device) {
  if (const std::optional<Choice> choice = ranking.choice()) return *choice;
  // The reasons that help most are those of kernels that could run it.
  constexpr std::size_t kMostShown = 3;
  auto excluded = ranking.excluded();
  std::stable_partition(excluded.begin(), excluded.end(), [&](const auto& each) {
    const CpuKernel* kernel = find_kernel(each.first);
    return kernel && !kAnyError.exclusion(*kernel, problem, device);
  });
  std::string reasons;
  for (std::size_t i = 0; i < std::min(kMostShown, excluded.size()); ++i)
    reasons += (i ? "; " : "") + excluded[i].first + ": " + excluded[i].second;
  throw Failure(KP_NO_KERNEL, "cannot select for this " + std::string(problem.op) + " on " + device.name + ": all " +
                                  std::to_string(excluded.size()) + " kernels are ruled out (" + reasons + ")");
}

// A ranking's names last only as long as it does, and the catalog's for good.
kp_choice described(const Entry& entry) {
  static_assert(int(Source::pinned) == KP_SOURCE_PINNED && int(Source::measured) == KP_SOURCE_MEASURED &&
                int(Source::model) == KP_SOURCE_MODEL && int(Source::heuristic) == KP_SOURCE_HEURISTIC);
  kp_choice choice = KP_CHOICE_INIT;
  choice.source = int(entry.source), choice.kernel = kernel_named(*entry.kernel).name.c_str();
  choice.predicted_ms = entry.ms.value_or(KP_UNSET);
  return choice;
}

kp_choice described_first(const Choice& first, const kp_context& context, std::string_view op) {
  kp_choice choice = described(first);
  choice.confidence = first.confidence.value_or(KP_UNSET), choice.out_of_distribution = first.out_of_distribution;
  if (const auto lender = context.borrowed_from.find(op); first.source == Source::model && lender != context.borrowed_from.end())
    choice.borrowed_from = lender->second.c_str();
  return choice;
}

// Into an array of the caller's structs, each of `size` bytes. Fields that are newer than this library get zeros.
void write(kp_choice choice, kp_choice* choices, std::size_t place, std::size_t size) {
  char* const to = reinterpret_cast<char*>(choices) + place * size;
  choice.size = size;
  std::memset(to, 0, size);
  std::memcpy(to, &choice, std::min(size, sizeof choice));
}

}  // namespace

Constraints constraints_of(const kp_limits* given) {
  if (!given) return {};
  const kp_limits limits = read_struct(given, "kp_limits");
  if (limits.exact != 0 && limits.exact != 1) refuse("cannot select with exact=" + std::to_string(limits.exact) + ": exact must be 0 or 1");
  return {limit_of("max_workspace", limits.max_workspace), limit_of("max_error", limits.max_error), bool(limits.exact)};
}

const CpuKernel& kernel_named(std::string_view name) {
  if (const CpuKernel* kernel = find_kernel(name)) return *kernel;
  const auto starts_with = [&](std::string_view start) { return name.substr(0, start.size()) == start; };
  const std::string reason = starts_with("cuda.")         ? "it runs on a GPU, and only from Python. Ask the service for this machine's device"
                             : starts_with("cpu.vendor.") ? "it calls a vendor's library, and only from Python. Ask the service with \"vendor\": false"
                             : starts_with("cpu.custom.") ? "it is written in Python"
                                                          : std::string("version ") + kp_version() + " has no kernel of that name";
  throw Failure(KP_NO_KERNEL, "cannot plan with kernel=" + std::string(name.substr(0, 100)) + ": " + reason);
}

const CpuKernel& best_kernel(const kp_context& context, const kp_problem& problem, const Constraints& constraints) {
  const Ranking ranking = ranking_of(context, problem, constraints);
  return kernel_named(*choice_of(ranking, *problem.problem, context.selector->device()).kernel);
}

}  // namespace kp::c

using namespace kp;
using namespace kp::c;

kp_status kp_context_create(const kp_context_options* given, kp_context** place) {
  return create(place, [&] {
    const kp_context_options options = given ? read_struct(given, "kp_context_options") : kp_context_options KP_CONTEXT_OPTIONS_INIT;
    const Device device = host_device(options.threads);
    auto context = std::make_unique<kp_context>();
    context->pool = pool_for(options, device);
    context->selector = failing_as(KP_INVALID_BUNDLE, [&] { return selector_for(device, options.bundle); });
    for (const auto& kernel : catalogs().front().kernels)
      if (const std::string_view home = context->selector->model_device(kernel->op); !home.empty() && home != device.name)
        context->borrowed_from.emplace(kernel->op, home);
    return context;
  });
}

void kp_context_destroy(kp_context* context) { delete context; }

const char* kp_context_device(const kp_context* context) { return context ? context->selector->device().name.c_str() : nullptr; }

const char* kp_context_warning(const kp_context* context, size_t index) {
  return context && index < context->selector->warnings().size() ? context->selector->warnings()[index].c_str() : nullptr;
}

kp_status kp_select(const kp_context* context, const kp_problem* problem, const kp_limits* limits, kp_choice* choice) {
  size_t count;
  return kp_rank(context, problem, limits, choice, 1, &count);
}

kp_status kp_rank(const kp_context* context, const kp_problem* problem, const kp_limits* limits, kp_choice* choices, size_t capacity,
                  size_t* count) {
  return guarded([&] {
    size_t& written = required(count, "count") = 0;
    if (!capacity) refuse("capacity must be at least 1");
    const size_t size = size_of_struct(choices, "kp_choice", sizeof(kp_choice));
    const Ranking ranking = ranking_of(required(context, "context"), required(problem, "problem"), constraints_of(limits));
    const Choice first = choice_of(ranking, *problem->problem, context->selector->device());
    write(described_first(first, *context, problem->problem->op), choices, written++, size);
    if (capacity == 1) return;
    for (const Entry& entry : ranking.entries(capacity, true))
      if (written < capacity && *entry.kernel != *first.kernel) write(described(entry), choices, written++, size);
  });
}
