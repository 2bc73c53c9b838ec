// The versions of the training pair that older releases lack.
#include "score.h"

extern "C" {

int aclnnFlashAttentionScoreV2GetWorkspaceSize(FORWARD_INPUTS, IntArray prefix, IntArray q_start, IntArray k_start,
                                               SCALARS, int64_t pse_type, FORWARD_RESULTS, PLAN_RESULTS) {
  PLAN_FORWARD(.query_start = q_start, .key_start = k_start, .pse_type = pse_type);
}

int aclnnFlashAttentionScoreGradV2GetWorkspaceSize(BACKWARD_INPUTS, IntArray prefix, IntArray q_start, IntArray k_start,
                                                   SCALARS, int64_t pse_type, BACKWARD_RESULTS, PLAN_RESULTS) {
  PLAN_BACKWARD(.query_start = q_start, .key_start = k_start, .pse_type = pse_type);
}

int aclnnFlashAttentionScoreV3GetWorkspaceSize(FORWARD_INPUTS, Tensor sinks, IntArray prefix, IntArray q_start,
                                               IntArray k_start, SCALARS, int64_t pse_type, FORWARD_RESULTS,
                                               PLAN_RESULTS) {
  PLAN_FORWARD(.sinks = sinks, .query_start = q_start, .key_start = k_start, .pse_type = pse_type);
}

int aclnnFlashAttentionVarLenScoreV2GetWorkspaceSize(FORWARD_INPUTS, IntArray prefix, IntArray q_ends, IntArray k_ends,
                                                     IntArray q_start, IntArray k_start, SCALARS, int64_t pse_type,
                                                     FORWARD_RESULTS, PLAN_RESULTS) {
  PLAN_FORWARD(.query_ends = q_ends, .key_ends = k_ends, .query_start = q_start, .key_start = k_start,
               .pse_type = pse_type);
}

int aclnnFlashAttentionUnpaddingScoreGradV2GetWorkspaceSize(BACKWARD_INPUTS, IntArray prefix, IntArray q_ends,
                                                            IntArray k_ends, IntArray q_start, IntArray k_start,
                                                            SCALARS, int64_t pse_type, BACKWARD_RESULTS, PLAN_RESULTS) {
  PLAN_BACKWARD(.query_ends = q_ends, .key_ends = k_ends, .query_start = q_start, .key_start = k_start,
                .pse_type = pse_type);
}

int aclnnFlashAttentionVarLenScoreV4GetWorkspaceSize(FORWARD_INPUTS, IntArray prefix, IntArray q_ends, IntArray k_ends,
                                                     SCALARS, char* order, FORWARD_RESULTS, PLAN_RESULTS) {
  PLAN_FORWARD(.query_ends = q_ends, .key_ends = k_ends, .statistics_layout = order);
}

int aclnnFlashAttentionUnpaddingScoreGradV4GetWorkspaceSize(BACKWARD_INPUTS, IntArray prefix, IntArray q_ends,
                                                            IntArray k_ends, SCALARS, BACKWARD_RESULTS, char* order,
                                                            PLAN_RESULTS) {
  PLAN_BACKWARD(.query_ends = q_ends, .key_ends = k_ends, .statistics_layout = order);
}

SECOND_PHASE(aclnnFlashAttentionScoreV2)
SECOND_PHASE(aclnnFlashAttentionScoreGradV2)
SECOND_PHASE(aclnnFlashAttentionScoreV3)
SECOND_PHASE(aclnnFlashAttentionVarLenScoreV2)
SECOND_PHASE(aclnnFlashAttentionUnpaddingScoreGradV2)
SECOND_PHASE(aclnnFlashAttentionVarLenScoreV4)
SECOND_PHASE(aclnnFlashAttentionUnpaddingScoreGradV4)

}  // extern "C"
