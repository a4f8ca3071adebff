/* Plans a whole pipelined training step from each stage's forward and backward graph. All the
 * processes that share a rank of the pipeline do the same, so here one stands for them.
 *
 * A step is too large to search node by node, so the planner works on one microbatch of each stage:
 *
 * 1. hoist.h finds the all-gathers and gradient reductions that can run once a step.
 * 2. template.h makes a stage into one graph, whose nodes are divided into phases such as F, I, W.
 * 3. orders.h schedules each phase by itself, and variant.h cuts those orders into segments.
 *    For a runtime that compiles the segments (pieces.h), coarse.h makes the orders instead.
 * 4. layout.h places the stages on ranks, and costs the messages between them.
 * 5. outline.h turns a pipeline schedule into a row of actions for each rank.
 * 6. interleave.h simulates the rows, and lets one action compute while another waits.
 * 7. search.h repeats steps 2 to 6 with other choices (trials.h), and keeps the fastest that fits.
 * 8. unroll.h joins each rank's templates into one, with a compact order (runs.h), and unrolls that
 *    unless the step is to stay compact.
 *
 * The result is validated and simulated like any other job. See docs/internals/scheduler.md. */
#ifndef DT_SCHEDULER_STEP_STEP_H
#define DT_SCHEDULER_STEP_STEP_H

#include "core/ranks/job_plan.h"
#include "scheduler/step/pieces.h"
#include "scheduler/step/search.h"

/* Where a rank's time goes. These add up to the step. */
typedef struct {
    int64_t compute_ns;
    int64_t collectives_ns; /* stalls at the microbatches' collectives */
    int64_t once_ns;        /* stalls at those that run once a step */
    int64_t host_ns;        /* waiting for the host's launches, under coarse cuts */
    int64_t bubble_ns;      /* waiting for other ranks of the pipeline */
} dt_step_times;

/* Starts zeroed, but for `is_compact` and the inputs in `search`. Free it whatever the status,
 * before the stages. */
typedef struct {
    bool is_compact; /* the job and its plan are not unrolled */
    dt_step_search search;
    const dt_outline *outline;       /* the one that was chosen */
    dt_outline traced, reference;    /* for a caller's timetable, and to compare the plan with */
    dt_interleaving planned, listed; /* of `outline` and `reference`, for dt_step_unroll() */
    dt_job job;                      /* has a rank for each of the pipeline's */
    dt_job_plan plan;
    dt_step_times *times;    /* by rank */
    dt_piece_counts *pieces; /* likewise; zero unless the cuts are coarse */
} dt_step;

dt_status dt_step_plan(dt_step *step, dt_error *err);

/* These two take the place of dt_step_plan() to run the stages as they were traced. The first gives
 * `pipeline` the stages' times and bytes, so that the caller can find a valid timetable for it. The
 * second follows that timetable up to step 6, with one microbatch at a time as the reference. */
dt_status dt_step_measure(dt_step *step, dt_pipeline *pipeline, dt_error *err);
dt_status dt_step_follow(dt_step *step, const dt_timetable *timetable, dt_error *err);

/* Includes the memory that is reserved for the optimizer's state. */
int64_t dt_step_peak_bytes(const dt_step *step, uint32_t rank);
void dt_step_free(dt_step *step);

#endif
