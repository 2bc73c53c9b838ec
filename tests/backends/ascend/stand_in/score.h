// The training pair, in all its versions. There are no prefixes, no layout SBH, and no bias in layout TND.
#pragma once

#include "stand_in.h"

using Tensor = const aclTensor*;
using IntArray = const aclIntArray*;

// The parameters of the first phase, in the groups that the versions add.
struct Inputs {
  Tensor query, key, value, pse, drop_mask, padding_mask, mask;
  IntArray prefix;
};

struct Scalars {
  double scale, keep_probability;
  int64_t pre_tokens, next_tokens, heads;
  char* layout;
  int64_t inner_precise, sparse_mode;
};

struct Results {
  Tensor row_max, row_sum, softmax, out;
};

struct Gradients {
  Tensor d_out, d_query, d_key, d_value, d_pse;
};

struct Additions {
  Tensor sinks = nullptr;
  IntArray query_ends = nullptr, key_ends = nullptr, query_start = nullptr, key_start = nullptr;
  int64_t pse_type = 1;
  const char* statistics_layout = "";
};

// `function` is the first phase's name. The forward operators have no gradients.
int PlanScore(const char* function, const Inputs&, const Scalars&, const Results&, const Gradients*, const Additions&,
              uint64_t* workspace_bytes, aclOpExecutor** executor);

#define FORWARD_INPUTS Tensor q, Tensor k, Tensor v, Tensor pse, Tensor drop, Tensor padding, Tensor mask
#define BACKWARD_INPUTS                                                                                      \
  Tensor q, Tensor k, Tensor v, Tensor dy, Tensor pse, Tensor drop, Tensor padding, Tensor mask, Tensor max, \
      Tensor sum, Tensor softmax, Tensor out
#define SCALARS \
  double scale, double keep, int64_t pre, int64_t next, int64_t heads, char *layout, int64_t precise, int64_t mode
#define FORWARD_RESULTS Tensor max, Tensor sum, Tensor softmax, Tensor out
#define BACKWARD_RESULTS Tensor dq, Tensor dk, Tensor dv, Tensor dpse
#define PLAN_RESULTS uint64_t *bytes, aclOpExecutor **executor

// The body of a first phase. Its further arguments are fields of `Additions`.
#define PLAN(gradients, ...)                                                                             \
  PlanScore(__func__, {q, k, v, pse, drop, padding, mask, prefix},                                       \
            {scale, keep, pre, next, heads, layout, precise, mode}, {max, sum, softmax, out}, gradients, \
            {__VA_ARGS__}, bytes, executor)
#define PLAN_FORWARD(...) return PLAN(nullptr, __VA_ARGS__)
#define PLAN_BACKWARD(...)                         \
  const Gradients gradients{dy, dq, dk, dv, dpse}; \
  return PLAN(&gradients, __VA_ARGS__)
