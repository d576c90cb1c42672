/* Runs one plan from many threads, across forks, and on a pool of its own. Each result must be the first one. */
#define _POSIX_C_SOURCE 200809L
#include <kernelpick.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define REQUIRE(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, kp_last_error()), _exit(1)))

enum { kChannels = 64, kSide = 28, kValues = kChannels * kSide * kSide, kCallers = 4 };

static float x[2][kValues], weight[kChannels * kChannels * 9], expected[2][kValues];
static kp_plan *plan, *on_own_pool;

static kp_plan* planned(kp_parallel_for parallel_for, void* pool) {
  kp_context_options settings = KP_CONTEXT_OPTIONS_INIT;
  kp_conv2d conv = {sizeof conv, KP_FLOAT32, {1, kChannels, kSide, kSide}, {kChannels, kChannels, 3, 3}, {1, 1}, {{1, 1}, {1, 1}}, {1, 1}, 1, KP_NCHW, 0};
  kp_plan_options options = KP_PLAN_OPTIONS_INIT;
  kp_context* context;
  kp_problem* problem;
  kp_plan* made;
  settings.threads = 3, settings.parallel_for = parallel_for, settings.pool = pool;
  options.weight.data = weight;
  REQUIRE(!kp_context_create(&settings, &context) && !kp_problem_conv2d(&conv, &problem));
  REQUIRE(!kp_plan_create(context, problem, &options, &made) && kp_plan_scratch_bytes(made));
  kp_context_destroy(context), kp_problem_destroy(problem);
  return made;
}

static void run(const kp_plan* which, int image, float* y) {
  const kp_tensor input = {x[image], NULL};
  REQUIRE(!kp_plan_run(which, &input, 1, y, NULL, 0));
}

static void check(const kp_plan* which, int image) {
  float* y = calloc(kValues, sizeof *y);
  run(which, image, y);
  REQUIRE(!memcmp(y, expected[image], sizeof expected[image]));
  free(y);
}

/* The pauses let the library's threads fall asleep. */
static void* keep_checking(void* unused) {
  const struct timespec pause = {0, 1000000};
  for (int turn = 0; turn < 24; ++turn) {
    check(plan, turn % 2);
    if (turn % 4 == 0) nanosleep(&pause, NULL);
  }
  return unused;
}

/* Runs the parts backwards. Then, as a work-stealing pool may, it starts another run before it returns. */
static void backwards(void* calls, int32_t parts, kp_task task, void* work) {
  ++*(int*)calls;
  while (parts--) task(work, parts);
  if (on_own_pool) check(plan, 1);
}

int main(void) {
  pthread_t callers[kCallers];
  int calls = 0, status;
  for (int i = 0; i < kValues; ++i) x[0][i] = i % 7 - 3, x[1][i] = i % 11 - 5;
  for (size_t i = 0; i < sizeof weight / sizeof *weight; ++i) weight[i] = (int)(i % 5) - 2;
  plan = planned(NULL, NULL);
  run(plan, 0, expected[0]), run(plan, 1, expected[1]);
  REQUIRE(memcmp(expected[0], expected[1], sizeof expected[0]));

  for (int i = 0; i < kCallers; ++i) REQUIRE(!pthread_create(callers + i, NULL, keep_checking, NULL));
  for (int i = 0; i < 4; ++i) {
    if (!fork()) check(plan, 0), check(planned(NULL, NULL), 1), _exit(0);
    REQUIRE(wait(&status) > 0 && status == 0);
  }
  for (int i = 0; i < kCallers; ++i) pthread_join(callers[i], NULL);

  on_own_pool = planned(backwards, &calls);
  calls = 0;
  check(on_own_pool, 0);
  REQUIRE(calls > 0);
  kp_plan_destroy(plan), kp_plan_destroy(on_own_pool);
  puts("same");
  return 0;
}
