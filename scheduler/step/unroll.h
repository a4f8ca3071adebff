/* Joins the templates of a pipeline rank's stages into one, with the sums of tied gradients at its
 * end, and gives it compact orders (core/plan/repetition.h). That can then be unrolled into an
 * ordinary graph. */
#ifndef DT_SCHEDULER_STEP_UNROLL_H
#define DT_SCHEDULER_STEP_UNROLL_H

#include "core/plan/repetition.h"
#include "scheduler/step/interleave.h"

typedef struct {
    dt_graph *graph;
    dt_costs *costs;
    const dt_repetition *repetition; /* NULL once it is unrolled */
    uint32_t *order;                 /* only then; without inputs */
    uint32_t length;
    uint8_t *phases;          /* by node; DT_PHASE_COUNT for those that sum tied gradients */
    dt_host_launch *launches; /* by copy; NULL unless the cuts are coarse */
} dt_unrolled_rank;

/* The input order is that of `listed`, and the order that of `planned`. Their outlines must have
 * the same layout and templates, from which the graph borrows. The caller frees the graph and the
 * costs, whatever the status; the rest goes in `arena`. */
dt_status dt_step_join(const dt_interleaving *listed, const dt_interleaving *planned, uint32_t rank,
                       dt_arena *arena, dt_unrolled_rank *out, dt_error *err);
/* The same, and then unrolls it. */
dt_status dt_step_unroll(const dt_interleaving *listed, const dt_interleaving *planned,
                         uint32_t rank, dt_arena *arena, dt_unrolled_rank *out, dt_error *err);

/* An action's name in PyTorch's notation: "2F5", "2SEND_B5", "2UNSHARD". */
dt_label dt_phase_label(uint32_t stage, dt_phase phase, uint32_t microbatch);

#endif
