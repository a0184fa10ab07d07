/* The C interface. Its names and meanings are those of the C++ headers.
 *
 * It is stable: constants keep their values, and structs that start with `size` only gain fields at
 * their end. Start each of those from its OCTOMOE_DEFAULT_ macro. A tensor that may be absent is a
 * pointer. The descriptions are copied, but the memory that they describe is read at each call.
 */
#ifndef OCTOMOE_C_H
#define OCTOMOE_C_H

/* NOLINTBEGIN(modernize-*,performance-enum-size) */
#include <math.h>
#include <stddef.h>
#include <stdint.h>

#include "octomoe/export.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef int32_t octomoe_status;
enum {
  OCTOMOE_OK,
  OCTOMOE_VALUE_ERROR,
  OCTOMOE_TYPE_ERROR,
  OCTOMOE_DEVICE_ERROR,
  OCTOMOE_OTHER_ERROR
};

/* What the last call that failed on this thread had to say. It lasts until the next such call. */
OCTOMOE_API const char* octomoe_last_error(void);
OCTOMOE_API const char* octomoe_version(void);

enum {
  OCTOMOE_FP8,
  OCTOMOE_E8M0,
  OCTOMOE_UINT8,
  OCTOMOE_INT8,
  OCTOMOE_BF16,
  OCTOMOE_FP16,
  OCTOMOE_FP32,
  OCTOMOE_FP64,
  OCTOMOE_INT32,
  OCTOMOE_INT64
};
enum { OCTOMOE_CPU = -1 };

typedef struct {
  void* data;
  int32_t dtype;
  int32_t device; /* OCTOMOE_CPU, or a GPU's index. */
  int32_t rank;
  int64_t shape[8];
  int64_t stride[8]; /* In elements. */
} octomoe_tensor;

/* A row-major view without gaps. */
static inline octomoe_tensor octomoe_contiguous(void* data, int32_t dtype, int32_t device,
                                                int32_t rank, const int64_t* shape) {
  octomoe_tensor tensor = {data, dtype, device, rank, {0}, {0}};
  int64_t stride = 1;
  for (int32_t axis = rank <= 8 ? rank - 1 : -1; axis >= 0; --axis) {
    tensor.shape[axis] = shape[axis];
    tensor.stride[axis] = stride;
    stride *= shape[axis];
  }
  return tensor;
}

/* Where a call's work goes. NULL stands for zeros. */
typedef struct {
  void* stream;    /* A cudaStream_t. */
  int32_t threads; /* 0 takes OpenMP's default. */
} octomoe_context;

enum {
  OCTOMOE_FORMAT_INFERRED = -1,
  OCTOMOE_FORMAT_BF16,
  OCTOMOE_FORMAT_FP16,
  OCTOMOE_FORMAT_FP32,
  OCTOMOE_FORMAT_FP8,
  OCTOMOE_FORMAT_INT8,
  OCTOMOE_FORMAT_UINT8,
  OCTOMOE_FORMAT_INT4,
  OCTOMOE_FORMAT_MXFP4,
  OCTOMOE_FORMAT_NVFP4
};

typedef struct {
  size_t size;
  const octomoe_tensor* data;
  const octomoe_tensor* scale;
  const octomoe_tensor* zero;
  const octomoe_tensor* bias;
  int32_t format;
  int64_t block[2]; /* Zeros for none. */
  int64_t offset[2];
  const octomoe_tensor* global_scale;
} octomoe_weight;
#define OCTOMOE_DEFAULT_WEIGHT \
  {sizeof(octomoe_weight), NULL, NULL, NULL, NULL, OCTOMOE_FORMAT_INFERRED, {0, 0}, {0, 0}, NULL}

OCTOMOE_API octomoe_status octomoe_quantize(const octomoe_tensor* values,
                                            const octomoe_weight* into,
                                            const octomoe_context* context);
OCTOMOE_API octomoe_status octomoe_dequantize(const octomoe_weight* weight,
                                              const octomoe_tensor* out,
                                              const octomoe_context* context);

enum {
  OCTOMOE_LAYOUT_GATE_UP,
  OCTOMOE_LAYOUT_UP_GATE,
  OCTOMOE_LAYOUT_INTERLEAVED,
  OCTOMOE_LAYOUT_UNGATED
};
enum { OCTOMOE_SILU, OCTOMOE_GELU, OCTOMOE_GELU_TANH, OCTOMOE_RELU2, OCTOMOE_SITU };
enum { OCTOMOE_CLAMP_INPUT, OCTOMOE_CLAMP_OUTPUT };
enum {
  OCTOMOE_PRECISION_AUTO,
  OCTOMOE_PRECISION_A16,
  OCTOMOE_PRECISION_A8,
  OCTOMOE_PRECISION_FAST
};

/* An [experts] tensor, or without one, `value` for all. */
typedef struct {
  float value;
  const octomoe_tensor* each;
} octomoe_per_expert;

typedef struct {
  size_t size;
  int32_t layout;
  int32_t activation;
  octomoe_per_expert alpha;
  octomoe_per_expert beta;
  octomoe_per_expert limit;
  int32_t clamp;
  int32_t precision;
  int32_t batch_invariant;
  int64_t first_expert;
  int64_t num_experts; /* 0 if unknown. */
  const octomoe_tensor* expert_map;
  int64_t max_sms; /* 0 for all. */
  float gate_cap;  /* 0 for none. */
  float up_cap;    /* 0 for none. */
} octomoe_experts_options;
#define OCTOMOE_DEFAULT_EXPERTS_OPTIONS \
  {sizeof(octomoe_experts_options),     \
   OCTOMOE_LAYOUT_GATE_UP,              \
   OCTOMOE_SILU,                        \
   {1, NULL},                           \
   {0, NULL},                           \
   {INFINITY, NULL},                    \
   OCTOMOE_CLAMP_INPUT,                 \
   OCTOMOE_PRECISION_AUTO,              \
   0,                                   \
   0,                                   \
   0,                                   \
   NULL,                                \
   0,                                   \
   0,                                   \
   0}

typedef struct octomoe_experts octomoe_experts;

/* Without `up`, `gate_up` has both. Here and below, NULL options are the defaults. */
OCTOMOE_API octomoe_status octomoe_experts_create(const octomoe_weight* gate_up,
                                                  const octomoe_weight* up,
                                                  const octomoe_weight* down,
                                                  const octomoe_experts_options* options,
                                                  octomoe_experts** experts);
OCTOMOE_API void octomoe_experts_destroy(octomoe_experts* experts);

OCTOMOE_API octomoe_status octomoe_experts_workspace_bytes(const octomoe_experts* experts,
                                                           int64_t tokens, int64_t top_k,
                                                           size_t* bytes);

typedef struct {
  char kernel[64];
  char reason[256];
  int32_t precision;
  int64_t chunk_tokens;
} octomoe_plan;

OCTOMOE_API octomoe_status octomoe_experts_explain(const octomoe_experts* experts, int64_t tokens,
                                                   int64_t top_k, octomoe_plan* plan);

enum { OCTOMOE_WEIGHT_ON_OUTPUT, OCTOMOE_WEIGHT_ON_INPUT, OCTOMOE_WEIGHT_ON_GATE_UP };

typedef struct {
  size_t size;
  float scale;
  int32_t weight_on;
  int32_t combine;
  const octomoe_tensor* x_scale;
  const octomoe_tensor* add;
  const octomoe_tensor* live_tokens;
  const octomoe_tensor* ids_out;
} octomoe_call_options;
#define OCTOMOE_DEFAULT_CALL_OPTIONS \
  {sizeof(octomoe_call_options), 1, OCTOMOE_WEIGHT_ON_OUTPUT, 1, NULL, NULL, NULL, NULL}

OCTOMOE_API octomoe_status octomoe_experts_run(
    const octomoe_experts* experts, const octomoe_tensor* x, const octomoe_tensor* ids,
    const octomoe_tensor* weights, const octomoe_tensor* out, const octomoe_tensor* workspace,
    const octomoe_call_options* options, const octomoe_context* context);

/* `starts` and `x_scale` may be NULL. */
OCTOMOE_API octomoe_status octomoe_experts_grouped(
    const octomoe_experts* experts, const octomoe_tensor* x, const octomoe_tensor* starts,
    const octomoe_tensor* counts, const octomoe_tensor* out, const octomoe_tensor* workspace,
    const octomoe_tensor* x_scale, const octomoe_context* context);

OCTOMOE_API octomoe_status octomoe_reference(const octomoe_experts* experts,
                                             const octomoe_tensor* x, const octomoe_tensor* ids,
                                             const octomoe_tensor* weights,
                                             const octomoe_tensor* out,
                                             const octomoe_call_options* options,
                                             const octomoe_context* context);

enum {
  OCTOMOE_SCORE_SOFTMAX,
  OCTOMOE_SCORE_SIGMOID,
  OCTOMOE_SCORE_SQRT_SOFTPLUS,
  OCTOMOE_SCORE_NONE
};
enum { OCTOMOE_GROUP_TOP2, OCTOMOE_GROUP_MAX };

typedef struct {
  size_t size;
  int32_t score;
  int32_t renormalize;
  int32_t group_score;
  float scale;
  int64_t groups;
  int64_t top_groups;
  const octomoe_tensor* bias;
} octomoe_router_options;
#define OCTOMOE_DEFAULT_ROUTER_OPTIONS \
  {sizeof(octomoe_router_options), OCTOMOE_SCORE_SOFTMAX, 1, OCTOMOE_GROUP_TOP2, 1, 1, 1, NULL}

typedef struct octomoe_router octomoe_router;

OCTOMOE_API octomoe_status octomoe_router_create(int64_t top_k,
                                                 const octomoe_router_options* options,
                                                 octomoe_router** router);
OCTOMOE_API void octomoe_router_destroy(octomoe_router* router);
OCTOMOE_API octomoe_status octomoe_router_run(const octomoe_router* router,
                                              const octomoe_tensor* logits,
                                              const octomoe_tensor* ids,
                                              const octomoe_tensor* weights,
                                              const octomoe_context* context);

OCTOMOE_API octomoe_status octomoe_moe(const octomoe_tensor* x, const octomoe_tensor* logits,
                                       const octomoe_router* router, const octomoe_experts* experts,
                                       const octomoe_tensor* out, const octomoe_tensor* workspace,
                                       const octomoe_call_options* options,
                                       const octomoe_context* context);

OCTOMOE_API octomoe_status octomoe_sort_sizes(int64_t ids, int64_t num_experts, int64_t align,
                                              int64_t* slots, size_t* workspace_bytes);
OCTOMOE_API octomoe_status octomoe_sort(const octomoe_tensor* ids, int64_t num_experts,
                                        int64_t align, const octomoe_tensor* slots,
                                        const octomoe_tensor* starts, const octomoe_tensor* counts,
                                        const octomoe_tensor* workspace,
                                        const octomoe_context* context);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size) */

#endif
