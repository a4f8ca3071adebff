/* Chooses which of a forward's saved tensors its backward makes again, so that both fit a cap at
 * the shortest step. It repeats compute and all-gathers, and nothing that is random, is unknown,
 * writes in place or reads what is written. It leaves out offloading, and recomputing a tensor
 * twice.
 *
 * model.h finds what may be repeated. greedy.h lists moves that lower the peak, by the quick
 * figures of sketch.h. recompute.c searches for how many of them to make: it has rewrite.h build
 * the graphs of each choice, and schedules and simulates those. See docs/internals/rewrites.md. */
#ifndef DT_SCHEDULER_RECOMPUTE_RECOMPUTE_H
#define DT_SCHEDULER_RECOMPUTE_RECOMPUTE_H

#include "scheduler/recompute/greedy.h"
#include "scheduler/recompute/rewrite.h"

/* Of the forward and then the backward. */
typedef struct {
    int64_t step_ns, compute_ns;
    int64_t peak_bytes;  /* with all that lasts, and what the other microbatches have saved */
    int64_t saved_bytes; /* by one microbatch */
    uint32_t products, gathers; /* that the backward repeats; attention counts as a product */
} dt_recompute_figures;

enum { DT_RECOMPUTE_PRICINGS = 3 };

/* Starts zeroed but for its inputs, which come first, and must not move. */
typedef struct {
    const dt_coster *coster;
    int effort; /* for each order, as is the next */
    bool is_quick;

    dt_recompute_model model;
    dt_sketch sketch;
    dt_recompute_figures given; /* of the graphs as they came, in their own orders */
    int64_t lasting_bytes;      /* of the parameters */
    dt_recompute_moves moves[DT_RECOMPUTE_PRICINGS];
} dt_recomputer;

/* Borrows the stage and the rules' tags. Free the recomputer whatever the status. */
dt_status dt_recomputer_open(dt_recomputer *it, const dt_stage_graphs *stage,
                             dt_recompute_rules rules, dt_error *err);
void dt_recomputer_free(dt_recomputer *it);

/* Fills `choice`, which is by node of the forward, and leaves it sketched. If nothing fits, the
 * figures' peak is over the cap, and is the least that was found. */
dt_status dt_recomputer_choose(dt_recomputer *it, int64_t cap_bytes, bool *choice,
                               dt_recompute_figures *out, dt_error *err);
/* Whether it differs from the choice that the search started from. */
bool dt_recomputer_changes(const dt_recomputer *it, const bool *choice);

#endif
