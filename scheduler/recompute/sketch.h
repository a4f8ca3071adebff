/* A quick view of one choice, without building its graphs: the nodes that it needs, in order, and
 * the memory that they take in that order. Each copy stands just before the first node that needs
 * it, which is where PyTorch's partitioner puts it too. Nothing overlaps or is prefetched, so a
 * sketch only ranks choices, and the node simulator judges them. */
#ifndef DT_SCHEDULER_RECOMPUTE_SKETCH_H
#define DT_SCHEDULER_RECOMPUTE_SKETCH_H

#include "scheduler/recompute/model.h"

typedef struct {
    const dt_recompute_model *model;
    uint32_t *order; /* every node of the forward, then those of the backward */
    uint32_t length;
    /* By node: its position, and the last at which its result is needed. DT_NONE if it is left out,
     * except that each node of the forward has a position. */
    uint32_t *position, *end;
    /* By node of the forward: the first node of the backward that needs it, or DT_NONE. */
    uint32_t *first_user;
    uint32_t peak_position;
    int64_t peak_bytes;             /* with what the other microbatches in flight have saved */
    int64_t saved_bytes;            /* by one microbatch */
    int64_t busy_ns[DT_LINK_COUNT]; /* in the backward, on each link and in compute */
    uint64_t collectives;           /* a digest of the backward's, in their order */
    uint32_t *next_place;           /* scratch, as is the next */
    int64_t *change_bytes;
} dt_sketch;

/* Check `arena->failed` afterwards. */
dt_sketch dt_sketch_new(const dt_recompute_model *model, dt_arena *arena);

/* Also takes the open roots out of the choice that the backward does not need. */
void dt_sketch_choice(dt_sketch *sketch, bool *choice);

/* Whether the memory that a node of the forward holds is still needed when the forward ends. */
static inline bool dt_sketch_saves(const dt_sketch *sketch, uint32_t node)
{
    return sketch->end[node] != DT_NONE && sketch->end[node] >= sketch->model->forward_count;
}

#endif
