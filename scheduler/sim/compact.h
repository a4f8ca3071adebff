/* The node simulator, for ranks whose plans are compact (core/plan/repetition.h). Its figures are
 * those of the unrolled plans, but it builds no graph. */
#ifndef DT_SCHEDULER_SIM_COMPACT_H
#define DT_SCHEDULER_SIM_COMPACT_H

#include "core/ranks/job.h"
#include "scheduler/sim/simulate.h"

typedef struct {
    const dt_simulator *simulator; /* of the template; its `launches` are by copy */
    const dt_repetition *repetition;
    const uint32_t *instance_of; /* by node of the template, for collectives */
} dt_compact_rank;

typedef struct {
    const dt_compact_rank *ranks;
    uint32_t rank_count;
    const uint32_t *member_counts; /* by collective instance of the templates */
    uint32_t instance_count;
} dt_compact_job;

typedef struct {
    dt_timeline *timelines; /* by rank; each has only `score`, `timed` and the events' times */
    /* By instance, of those that have several members. The places hold tasks. */
    uint32_t *member_counts;
    dt_place **members;
} dt_compact_run;

/* Both take the ranks' input orders or else their plans' orders, which must have been validated. */
dt_status dt_simulate_compact(const dt_compact_job *job, bool is_input, dt_arena *arena,
                              dt_compact_run *out, dt_error *err);
dt_status dt_compact_peak(const dt_compact_rank *rank, bool is_input, int64_t *out, dt_error *err);

#endif
