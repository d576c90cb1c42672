/* What the C interface's calls cost, and how its threads share cores.
 *
 *   cc -O2 -fopenmp benchmarks/cpu/c_calls.c $(kernelpick config --cflags --libs) -o build/c_calls
 *   build/c_calls           the median time of each call
 *   build/c_calls own       the mean time of a layer on the library's threads, for two seconds
 *   build/c_calls openmp    the same on OpenMP's
 *
 * Start two of the last kind at once to see them compete.
 */
#include <kernelpick.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { kValues = 1 << 20, kTurns = 31 };

static float x[kValues], weight[kValues], y[kValues];
static kp_context_options settings = KP_CONTEXT_OPTIONS_INIT;
static kp_conv2d conv = {sizeof conv, KP_FLOAT32, {1, 64, 28, 28}, {64, 64, 3, 3}, {1, 1}, {{1, 1}, {1, 1}}, {1, 1}, 1, KP_NHWC, 0};
static kp_context* context;
static kp_problem* problem;
static kp_plan* plan;

static void check(kp_status status) {
  if (status) fprintf(stderr, "%s\n", kp_last_error()), exit(1);
}

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

static double mean_microseconds(void (*call)(void), double duration, int between_clocks) {
  const double start = seconds();
  long calls = 0;
  for (; seconds() < start + duration; calls += between_clocks)
    for (int i = 0; i < between_clocks; ++i) call();
  return 1e6 * (seconds() - start) / calls;
}

static int ascending(const void* a, const void* b) { return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b); }

static void report(const char* name, void (*call)(void), int between_clocks) {
  double times[kTurns];
  for (int turn = 0; turn < kTurns; ++turn) times[turn] = mean_microseconds(call, 0.01, between_clocks);
  qsort(times, kTurns, sizeof *times, ascending);
  printf("%-28s %9.2f us\n", name, times[kTurns / 2]);
}

static void make_context(void) { kp_context_destroy(context), check(kp_context_create(&settings, &context)); }
static void make_problem(void) { kp_problem_destroy(problem), check(kp_problem_conv2d(&conv, &problem)); }

static void choose(void) {
  kp_choice choice = KP_CHOICE_INIT;
  check(kp_select(context, problem, NULL, &choice));
}

static void make_plan(void) {
  kp_plan_options options = KP_PLAN_OPTIONS_INIT;
  options.weight.data = weight;
  kp_plan_destroy(plan), check(kp_plan_create(context, problem, &options, &plan));
}

static void run(void) {
  const kp_tensor input = {x, NULL};
  check(kp_plan_run(plan, &input, 1, y, NULL, 0));
}

static void on_openmp(void* unused, int32_t parts, kp_task task, void* work) {
#pragma omp parallel for num_threads(parts)
  for (int32_t part = 0; part < parts; ++part) task(work, part);
}

int main(int count, char** arguments) {
  for (int i = 0; i < kValues; ++i) x[i] = i % 7 - 3, weight[i] = i % 5 - 2;
  if (count > 1 && !strcmp(arguments[1], "openmp")) settings.parallel_for = on_openmp;
  make_context(), make_problem(), make_plan();
  if (count > 1) return printf("%s: %.0f us\n", arguments[1], mean_microseconds(run, 2, 1)), 0;

  puts(kp_context_device(context));
  report("kp_context_create", make_context, 1);
  report("kp_problem_conv2d", make_problem, 100);
  report("kp_select", choose, 100);
  kp_matmul tiny = KP_MATMUL_INIT;
  tiny.m = tiny.n = tiny.k = 4, tiny.constant_b = 1;
  kp_problem_destroy(problem), check(kp_problem_matmul(&tiny, &problem));
  make_plan();
  report("kp_plan_run, 4x4 by 4x4", run, 100);
  return 0;
}
