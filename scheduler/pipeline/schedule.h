/* Schedules a pipeline: the order of each rank's forwards (F) and backwards (B), where a backward
 * may be split into its input gradient (I) and its weight gradient (W).
 *
 * This file goes from a schedule's name to a validated plan. named.h lays out the schedules from
 * the papers, such as 1F1B. search.h finds the `auto` schedule: it builds orders greedily
 * (greedy.h, policy.h), anneals them (anneal.h, sweep.h), and solves small cases exactly (exact.h),
 * all on the model in order.h. bound.h gives a lower bound, from relax.h and in_flight.h.
 * simulate.h times a schedule, lower.h adds its sends and receives, and partition.h shares layers
 * among stages. */
#ifndef DT_SCHEDULER_PIPELINE_SCHEDULE_H
#define DT_SCHEDULER_PIPELINE_SCHEDULE_H

#include "core/base/options.h"
#include "core/pipeline/pipeline_validate.h"
#include "scheduler/pipeline/named.h"
#include "scheduler/pipeline/simulate.h"

struct dt_pipeline_plan {
    const dt_pipeline *pipeline;
    const char *name;       /* of the schedule that was chosen; NULL for one that was checked */
    dt_timetable timetable; /* computation only */
    dt_pipeline_run run;
    int64_t limit_bytes, lower_bound_ns;
    bool has_waits; /* once it is lowered */
    dt_arena arena;
};

/* A schedule is a row of dt_named_schedules, or one of these. */
enum { DT_SCHEDULE_AUTO = DT_NAMED_SCHEDULE_COUNT, DT_SCHEDULE_BEST_ZERO_BUBBLE };

typedef struct {
    size_t schedule;
    int64_t limit_bytes;
    int effort;
} dt_pipeline_goal;

/* NULL is `auto`. Letter case and hyphens do not count. */
dt_status dt_pipeline_schedule_find(const char *name, size_t *schedule, dt_error *err);

dt_status dt_pipeline_goal_read(const dt_pipeline *pipeline, const dt_options *options,
                                dt_pipeline_goal *out, dt_error *err);

/* dt_pipeline_schedule(), with the options read and without the path in messages. */
dt_status dt_pipeline_plan_find(const dt_pipeline *pipeline, dt_pipeline_goal goal,
                                dt_pipeline_plan **out, dt_error *err);

/* Validates and scores anyone's timetable, plain or lowered. `cells` may be NULL. */
dt_status dt_pipeline_plan_check(const dt_pipeline *pipeline, const dt_timetable *timetable,
                                 const dt_cell *cells, int64_t limit_bytes,
                                 dt_timetable_facts *facts, dt_pipeline_plan **out, dt_error *err);

/* The plan with sends and receives, validated. `arena` owns it. */
dt_status dt_pipeline_plan_lower(const dt_pipeline_plan *plan, dt_arena *arena, dt_timetable *out,
                                 dt_error *err);

/* dt_pipeline_partition(), with each trial scheduled for `goal`. Each stage needs a layer. Where a
 * named schedule does not fit, it fails, and leaves the stages that needed the least memory. */
dt_status dt_pipeline_share_layers(const dt_stage *layers, uint32_t layer_count,
                                   dt_pipeline_goal goal, dt_pipeline *pipeline,
                                   uint32_t *first_layers, dt_error *err);

#endif
