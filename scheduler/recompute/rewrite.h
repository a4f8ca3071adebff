/* Builds the forward and the backward graph of a choice. A copy has its original's name, unless the
 * backward has another node of that name, and keeps its given cost. */
#ifndef DT_SCHEDULER_RECOMPUTE_REWRITE_H
#define DT_SCHEDULER_RECOMPUTE_REWRITE_H

#include "scheduler/recompute/sketch.h"

typedef struct {
    const dt_graph *graph; /* a stage's forward or backward */
    uint32_t node;
} dt_traced_node;

/* Starts zeroed. Borrows shapes and attributes from the stage that it was made of. */
typedef struct {
    dt_stage_graphs stage;
    /* By node of the forward, and of the backward: what it copies. Zeroed for a saved tensor. */
    dt_traced_node *origins[2];
    int64_t outside_bytes; /* that last through the backward, and are none of its inputs */
    dt_arena arena;
} dt_rewritten_stage;

/* Rewrites the choice that was sketched last. With `frees_gradients`, those of the parameters are
 * no results, as if each were added to a sum at once. Free the stage whatever the status. */
dt_status dt_recompute_rewrite(const dt_sketch *sketch, bool frees_gradients,
                               dt_rewritten_stage *out, dt_error *err);
void dt_rewritten_stage_free(dt_rewritten_stage *it);

#endif
