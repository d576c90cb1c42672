/* kernelpick's C interface: selects, plans and runs the CPU kernels. It is C99, and may be included from C++.
 *
 * - A program built against this header works with every later libkernelpick.so.
 * - Start each struct from its KP_..._INIT, which sets `size` and the defaults. Later versions add fields only at the
 *   end, and the library knows from `size` which ones a program has.
 * - A function that fails returns a status other than KP_OK, and leaves NULL where it would have put a handle.
 * - What a function is given is read during the call only, unless its comment says otherwise.
 * - Handles never change, so any number of threads may use one at once. They may be destroyed in any order, and
 *   destroying NULL does nothing.
 */
#ifndef KERNELPICK_H
#define KERNELPICK_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Statuses. Treat any that you do not know as a failure. */

typedef int32_t kp_status;
enum {
  KP_OK = 0,
  KP_INVALID_ARGUMENT = 1, /* A pointer, a struct, an operand or a KERNELPICK_ setting cannot be used. */
  KP_INVALID_PROBLEM = 2,  /* A problem's fields break a rule of its operation. */
  KP_NO_KERNEL = 3,        /* The limits leave no kernel, or the named one cannot run the problem here. */
  KP_INVALID_BUNDLE = 4,   /* The bundle cannot be read, or is damaged. */
  KP_OUT_OF_MEMORY = 5,
  KP_INTERNAL_ERROR = 6
};

/* Why this thread's latest failed call failed. The text lasts until its next failure. */
const char* kp_last_error(void);

/* The library's, such as "0.1.0". */
const char* kp_version(void);

/* Stands for a number that is not given. */
#define KP_UNSET (-1e308)

/* Contexts: this machine as a device, what is known of its kernels' speed, and threads. */

typedef struct kp_context kp_context;

/* Calls task(work, part) once for each part from 0 to parts - 1, and returns when all those calls have. They may run
 * on any threads and in any order: none waits for another. Threads that run plans at once call this at once. */
typedef void (*kp_task)(void* work, int32_t part);
typedef void (*kp_parallel_for)(void* pool, int32_t parts, kp_task task, void* work);

typedef struct kp_context_options {
  uint32_t size;
  int32_t threads;              /* 0: KERNELPICK_THREADS, or else one for each CPU that the process may use. */
  const char* bundle;           /* A file from `kernelpick bundle`. NULL: KERNELPICK_BUNDLE's, if set. "": none. */
  kp_parallel_for parallel_for; /* NULL: the library's own threads. */
  void* pool;                   /* For parallel_for. It must last as long as the context or its plans are used. */
} kp_context_options;
#define KP_CONTEXT_OPTIONS_INIT {sizeof(kp_context_options), 0, NULL, NULL, NULL}

/* `options` may be NULL. */
kp_status kp_context_create(const kp_context_options* options, kp_context** context);
void kp_context_destroy(kp_context* context);

/* The texts of these two last as long as the context. */

/* The device's name, such as "amd-epyc-f23m49-avx2-2t". */
const char* kp_context_device(const kp_context* context);
/* What to log once, such as that the bundle holds nothing of this device. NULL after the last. */
const char* kp_context_warning(const kp_context* context, size_t index);

/* Problems: what to compute. The fields are those of the Python classes. Shapes and strides list their axes in the
 * order that is given here, whatever the layout, which is memory order. A padding is {before, after} for each axis. */

typedef struct kp_problem kp_problem;

enum { KP_FLOAT32 = 0, KP_FLOAT64 = 1, KP_FLOAT16 = 2, KP_BFLOAT16 = 3 };
enum { KP_NCHW = 0, KP_NHWC = 1, KP_NCDHW = 2, KP_NDHWC = 3, KP_BHLD = 4, KP_BLHD = 5 };
enum { KP_NO_ACTIVATION = 0, KP_RELU = 1, KP_RELU6 = 2, KP_SILU = 3, KP_GELU = 4, KP_HARDSWISH = 5 };

/* Inputs: x, and optionally a residual, which has the result's shape and layout. */
typedef struct kp_conv2d {
  uint32_t size;
  int32_t dtype;
  int64_t input[4];  /* N, C, H, W */
  int64_t weight[4]; /* K, C/groups, R, S */
  int64_t stride[2], padding[2][2], dilation[2], groups;
  int32_t layout;   /* KP_NCHW or KP_NHWC */
  int32_t max_pool; /* 1: 2x2 max pooling of stride 2 follows the activation. */
} kp_conv2d;
#define KP_CONV2D_INIT {sizeof(kp_conv2d), KP_FLOAT32, {0}, {0}, {1, 1}, {{0}}, {1, 1}, 1, KP_NCHW, 0}

/* Inputs: as for kp_conv2d. */
typedef struct kp_conv3d {
  uint32_t size;
  int32_t dtype;
  int64_t input[5];  /* N, C, D, H, W */
  int64_t weight[5]; /* K, C/groups, T, R, S */
  int64_t stride[3], padding[3][2], dilation[3], groups;
  int32_t layout; /* KP_NCDHW or KP_NDHWC */
  int32_t reserved;
} kp_conv3d;
#define KP_CONV3D_INIT {sizeof(kp_conv3d), KP_FLOAT32, {0}, {0}, {1, 1, 1}, {{0}}, {1, 1, 1}, 1, KP_NCDHW, 0}

/* Inputs: as for kp_conv2d. The padding crops the result, and output_padding extends it at the bottom and right. */
typedef struct kp_conv_transpose2d {
  uint32_t size;
  int32_t dtype;
  int64_t input[4];  /* N, C, H, W */
  int64_t weight[4]; /* C, K/groups, R, S */
  int64_t stride[2], padding[2][2], output_padding[2], dilation[2], groups;
  int32_t layout; /* KP_NCHW or KP_NHWC */
  int32_t reserved;
} kp_conv_transpose2d;
#define KP_CONV_TRANSPOSE2D_INIT \
  {sizeof(kp_conv_transpose2d), KP_FLOAT32, {0}, {0}, {1, 1}, {{0}}, {0}, {1, 1}, 1, KP_NCHW, 0}

/* Inputs: a (batch, m, k), and b (batch, k, n) unless it is constant. The result is (batch, m, n). */
typedef struct kp_matmul {
  uint32_t size;
  int32_t dtype;
  int64_t m, n, k, batch;
  int32_t trans_a, trans_b; /* 1: that operand's matrices are column-major. */
  int32_t constant_b;       /* 1: b is the plan's weight. */
  int32_t reserved;
} kp_matmul;
#define KP_MATMUL_INIT {sizeof(kp_matmul), KP_FLOAT32, 0, 0, 0, 1, 0, 0, 0, 0}

/* softmax(scale * q k' + mask) v. Inputs: q, k, v and, if `mask` is 1, the mask (batch, heads, queries, keys). */
typedef struct kp_attention {
  uint32_t size;
  int32_t dtype;
  int64_t query[4], key[4], value[4]; /* batch, heads, tokens, width. Keys and values may have fewer heads. */
  double scale;                       /* KP_UNSET: one over the square root of the width. */
  int32_t mask;
  int32_t causal; /* 1: query i sees keys 0 to i. */
  int32_t layout; /* KP_BHLD, or KP_BLHD, which has the heads of a token side by side. */
  int32_t reserved;
} kp_attention;
#define KP_ATTENTION_INIT {sizeof(kp_attention), KP_FLOAT32, {0}, {0}, {0}, KP_UNSET, 0, 0, KP_BHLD, 0}

/* A 1x1 convolution, a depthwise one and a 1x1 one, in KP_NHWC. Inputs: as for kp_conv2d. The weight has one axis,
 * along which the layers' own lie end to end, and so has the bias. */
typedef struct kp_mobile_block {
  uint32_t size;
  int32_t dtype;
  int64_t input[4];            /* N, C, H, W */
  int64_t expanded, projected; /* The channels after each 1x1 layer. 0 leaves that layer out. */
  int64_t window, stride, padding[2]; /* Of the depthwise layer, on both axes. */
  int32_t between;                    /* The activation after each layer but the last. */
  int32_t reserved;
} kp_mobile_block;
#define KP_MOBILE_BLOCK_INIT {sizeof(kp_mobile_block), KP_FLOAT32, {0}, 0, 0, 3, 1, {1, 1}, KP_RELU6, 0}

kp_status kp_problem_conv2d(const kp_conv2d* fields, kp_problem** problem);
kp_status kp_problem_conv3d(const kp_conv3d* fields, kp_problem** problem);
kp_status kp_problem_conv_transpose2d(const kp_conv_transpose2d* fields, kp_problem** problem);
kp_status kp_problem_matmul(const kp_matmul* fields, kp_problem** problem);
kp_status kp_problem_attention(const kp_attention* fields, kp_problem** problem);
kp_status kp_problem_mobile_block(const kp_mobile_block* fields, kp_problem** problem);
void kp_problem_destroy(kp_problem* problem);

/* The result's shape, which lasts as long as the problem. `axes`, unless it is NULL, gets its length. */
const int64_t* kp_problem_output_shape(const kp_problem* problem, size_t* axes);
size_t kp_problem_output_bytes(const kp_problem* problem);

/* Selection. Nothing runs, and no file is read. */

typedef struct kp_limits {
  uint32_t size;
  int32_t exact;        /* 1: an output must depend on its own inputs alone, and an infinity must stay one. */
  double max_error;     /* Relative L2. KP_UNSET: the dtype's default. 2e-3 admits 16-bit arithmetic. */
  double max_workspace; /* Bytes of scratch. KP_UNSET: any number. */
} kp_limits;
#define KP_LIMITS_INIT {sizeof(kp_limits), 0, KP_UNSET, KP_UNSET}

enum { KP_SOURCE_PINNED = 0, KP_SOURCE_MEASURED = 1, KP_SOURCE_MODEL = 2, KP_SOURCE_HEURISTIC = 3 };

/* Its texts last as long as the context. */
typedef struct kp_choice {
  uint32_t size;
  int32_t source;
  const char* kernel;
  double predicted_ms; /* KP_UNSET only for a pinned kernel of which nothing else is known. */
  /* These three are of a model's first choice. Otherwise they are KP_UNSET, NULL and 0. */
  double confidence;           /* The chance that the kernel is within 5% of the fastest. */
  const char* borrowed_from;   /* The device whose model answered, if this one has none of its own. */
  int32_t out_of_distribution; /* 1: the problem lies outside what the model was trained on. */
  int32_t reserved;
} kp_choice;
#define KP_CHOICE_INIT {sizeof(kp_choice), 0, NULL, KP_UNSET, KP_UNSET, NULL, 0, 0}

/* The fastest kernel within the limits, which may be NULL. */
kp_status kp_select(const kp_context* context, const kp_problem* problem, const kp_limits* limits, kp_choice* choice);

/* kp_select's choice, and then the other kernels within the limits, best first. Writes at most `capacity` choices, and
 * sets `count` to the number that it wrote. Only the first needs its KP_CHOICE_INIT. */
kp_status kp_rank(const kp_context* context, const kp_problem* problem, const kp_limits* limits, kp_choice* choices,
                  size_t capacity, size_t* count);

/* Plans: a kernel prepared for one problem, with its own copy of the weight and the bias. */

typedef struct kp_plan kp_plan;

/* An operand, whose shape and dtype the problem gives. This struct will never grow. */
typedef struct kp_tensor {
  const void* data;       /* On a multiple of the element's size. NULL if it is absent, and may be if it is empty. */
  const int64_t* strides; /* In elements, one for each axis, and none negative. NULL: dense, in the problem's layout.
                           * A weight is then row-major, and a mask is one matrix for all batches and heads. */
} kp_tensor;

typedef struct kp_plan_options {
  uint32_t size;
  int32_t activation;      /* The result is activation(sum + bias + residual). */
  kp_tensor weight;        /* With any strides. A batch stride of 0 gives every product the same constant b. */
  const void* bias;        /* A value for each output channel or column, or NULL. */
  const char* kernel;      /* A name, such as the service gives. NULL: kp_select's choice. */
  const kp_limits* limits; /* They hold for a named kernel too. May be NULL. */
} kp_plan_options;
#define KP_PLAN_OPTIONS_INIT {sizeof(kp_plan_options), KP_NO_ACTIVATION, {NULL, NULL}, NULL, NULL, NULL}

/* `options` may be NULL for a problem that has no weight. */
kp_status kp_plan_create(const kp_context* context, const kp_problem* problem, const kp_plan_options* options,
                         kp_plan** plan);
void kp_plan_destroy(kp_plan* plan);

/* The name of its kernel, which lasts as long as the plan. */
const char* kp_plan_kernel(const kp_plan* plan);
/* The scratch that one run needs: the kernel's workspace, and 63 bytes to align it if there is any. */
size_t kp_plan_scratch_bytes(const kp_plan* plan);

/* Writes the result, dense in the problem's layout, to `output`.
 *
 * Inputs are never copied to suit the kernel, so those of a convolution must be dense. The others need a stride of 1
 * along their innermost axis, and the rows of a product's matrix must not overlap.
 *
 * With NULL for `scratch`, the library keeps some for the calling thread. The output and the scratch must overlap
 * neither each other nor an input. */
kp_status kp_plan_run(const kp_plan* plan, const kp_tensor* inputs, size_t input_count, void* output, void* scratch,
                      size_t scratch_bytes);

#ifdef __cplusplus
}
#endif

#endif
