/* What may be recomputed in a stage, and what each node holds in memory.
 *
 * A *root* is a node that makes new values. Its getitems, waits and views follow it. A *choice*
 * says for each root of the forward whether the backward reads a copy of it instead. Views are
 * always made again, so that only whole tensors are saved.
 *
 * Nodes are numbered through both graphs: the forward's, then a copy of each, then the backward's.
 * A node of the backward that repeats one of the forward counts as that node's copy. */
#ifndef DT_SCHEDULER_RECOMPUTE_MODEL_H
#define DT_SCHEDULER_RECOMPUTE_MODEL_H

#include "core/base/lists.h"
#include "core/pipeline/stages.h"
#include "core/ranks/job.h"

typedef enum { DT_FREE_TO_CHOOSE, DT_MUST_SAVE, DT_MUST_RECOMPUTE } dt_recompute_tag;

typedef struct {
    const uint8_t *tags; /* by node of the forward, a dt_recompute_tag; or NULL */
    const bool *start;   /* a choice to take the place of the graphs' own; or NULL */
    /* In a pipeline, how many microbatches hold saved tensors at once. Outputs and gradients then
     * leave as they are made. With 0, the graphs are a whole step, and those stay to its end. */
    int64_t in_flight;
    bool keeps_collectives; /* the backward's stay the same ones, in the same order */
} dt_recompute_rules;

typedef struct {
    int64_t bytes;   /* that it allocates if it is stored; a getitem takes over its item's */
    int64_t time_ns; /* for a root, with its followers' */
    uint32_t root;
    uint32_t holder; /* the node that has the bytes of its result */
    dt_link link;    /* that a collective uses; DT_NO_LINK stands for compute */
    bool is_collective;
    bool is_alias;     /* its result is its operand's memory */
    bool is_temporary; /* of a fused kernel, unless it is saved */
    bool is_result;    /* it is needed, whoever reads it */
    bool is_lasting;   /* its memory is never freed */
    bool is_view;      /* one that is always made again */
    bool is_optional;  /* it may leave the forward once nothing there reads it */
    bool is_open;      /* a root that may be recomputed or saved */
} dt_recompute_node;

/* Starts zeroed. */
typedef struct {
    const dt_stage_graphs *stage;
    dt_recompute_rules rules;
    uint32_t forward_count, count;
    dt_recompute_node *nodes;
    /* By node. One that reads a node of the forward lists that, even if it will read the copy. */
    dt_lists inputs;
    uint32_t *stands_for; /* by node of the backward graph: a node of the forward, or DT_NONE */
    bool *given;          /* the choice to start from, with what the tags demand */
    dt_arena arena;
} dt_recompute_model;

/* Borrows the stage and the tags. Free `out->arena` whatever the status. */
dt_status dt_recompute_model_build(const dt_stage_graphs *stage, dt_recompute_rules rules,
                                   const dt_coster *coster, dt_recompute_model *out, dt_error *err);

static inline uint32_t dt_recompute_first_backward(const dt_recompute_model *model)
{
    return 2 * model->forward_count;
}

static inline bool dt_recompute_repeats(const dt_recompute_model *model, const bool *choice,
                                        uint32_t node)
{
    return model->nodes[node].is_view || choice[model->nodes[node].root];
}

/* How often a saved byte counts beyond its own microbatch's peak. */
static inline int64_t dt_recompute_others_in_flight(const dt_recompute_model *model)
{
    return dt_max(model->rules.in_flight - 1, 0);
}

/* One microbatch's peak, with what the others have saved. It stops short of overflowing. */
static inline int64_t dt_recompute_total_bytes(const dt_recompute_model *model, int64_t peak_bytes,
                                               int64_t saved_bytes)
{
    int64_t others = dt_recompute_others_in_flight(model);
    return peak_bytes + others * dt_min(saved_bytes, DT_MAX_TOTAL_BYTES / dt_max(others, 1));
}

#endif
