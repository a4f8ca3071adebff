/* Joins the choice of what to recompute (scheduler/recompute/) to its two uses. pair.c serves
 * enable(recompute=True). This header serves `dovetail plan --recompute`, which rewrites a job's
 * stages before they are planned.
 *
 * A stage holds its saved tensors once for each microbatch in flight, and how many those should be
 * depends on the schedule. So the stages are rewritten for several depths of the pipeline, and a
 * quick search of the step planner judges each. */
#ifndef DT_API_RECOMPUTE_STAGES_H
#define DT_API_RECOMPUTE_STAGES_H

#include "scheduler/recompute/recompute.h"
#include "scheduler/step/search.h"

typedef struct {
    dt_rewritten_stage graphs; /* zeroed if the stage stays as it is */
    dt_recompute_figures before, after;
    const char **names; /* of the forward's nodes that the backward repeats, without their views */
    uint32_t name_count;
} dt_recomputed_stage;

/* Starts zeroed. */
typedef struct {
    dt_recomputed_stage *stages; /* NULL if nothing is recomputed */
    uint32_t stage_count;
    int64_t plain_step_ns;    /* of the plan without recomputation; -1 if none fits */
    dt_stage_graphs *items;   /* for dt_stages: the new graphs, and the old ones that stay */
    dt_stage_graphs *earlier; /* the job's own, while `items` stand in for them */
    dt_arena arena;
} dt_recomputed_job;

/* `search` has its inputs, and has not run. Where recomputing pays, `stages`, which it refers to,
 * get the new graphs. `options`, which it refers to as well, get their limit in bytes.
 * DT_ERR_INFEASIBLE names the least cap that fits. Free the result whatever the status. */
dt_status dt_recompute_job(const dt_step_search *search, dt_stages *stages, dt_options *options,
                           dt_recomputed_job *out, dt_error *err);
/* Gives `stages`, which may be NULL, their own graphs back. */
void dt_recomputed_job_free(dt_recomputed_job *job, dt_stages *stages);

/* Writes the member "recomputation" of the open object. */
void dt_recomputed_job_write(const dt_recomputed_job *job, dt_writer *writer);

#endif
