/* Writes one rank's part of an interleaving as a compact order of its template. */
#ifndef DT_SCHEDULER_STEP_RUNS_H
#define DT_SCHEDULER_STEP_RUNS_H

#include "core/plan/repetition.h"
#include "scheduler/step/interleave.h"

typedef struct {
    uint32_t rank;
    /* By stage, and node of its template: the node of the rank's that runs for it, or DT_NONE. */
    uint32_t *const *nodes;
    uint32_t first_tie, node_count; /* the nodes between these come last */
} dt_rank_template;

/* Check `arena->failed` afterwards. */
dt_compact_order dt_step_list_runs(const dt_interleaving *it, const dt_rank_template *template,
                                   dt_arena *arena);

/* Gives each segment's launch to its first copy. `launches` is by copy. */
void dt_step_list_launches(const dt_interleaving *it, const dt_rank_template *template,
                           const dt_repetition *repetition, dt_host_launch *launches);

#endif
