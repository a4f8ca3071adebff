/* The tables of --compare and --sweep-memory. */
#include "api/pipeline/pipeline.h"

#include "scheduler/pipeline/bound.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

enum { BUBBLE_DECIMALS = 4, SWEEP_STEPS = 8 };

static void add_figures(dt_rows *table, const dt_pipeline_plan *plan)
{
    if (plan)
        dt_rows_time(table, plan->run.step_ns);
    else
        dt_rows_text(table, NULL);
    dt_rows_real(table, plan ? dt_bubble_rate(plan) : (double)NAN, BUBBLE_DECIMALS);
    dt_rows_bytes(table, plan ? plan->run.peak_bytes : -1);
}

/* A schedule that does not fit the limit still gets a row, with the memory that it would need. */
static dt_status plan_row(dt_pipeline_source *source, dt_pipeline_plan **plan, char *note,
                          size_t size, dt_error *err)
{
    const dt_pipeline *pipeline = source->pipeline;
    size_t schedule = source->goal.schedule;
    if (schedule != DT_SCHEDULE_AUTO &&
        !dt_pipeline_has_shape(pipeline, dt_named_schedules[schedule].shape)) {
        (void)snprintf(note, size, "needs %s",
                       dt_pipeline_shape_name(dt_named_schedules[schedule].shape));
        return DT_OK;
    }
    if (source->layers.count && source->layers.count < pipeline->stage_count) {
        (void)snprintf(note, size, "needs %" PRIu32 " layers", pipeline->stage_count);
        return DT_OK;
    }
    dt_status status = dt_pipeline_source_plan(source, plan, err);
    if (status != DT_ERR_INFEASIBLE)
        return status;
    dt_pipeline_goal with_more_memory = source->goal;
    with_more_memory.limit_bytes = INT64_MAX;
    if (schedule == DT_SCHEDULE_AUTO)
        DT_TRY(dt_pipeline_least_limit(pipeline, &with_more_memory.limit_bytes, NULL, err));
    (void)snprintf(note, size, "over the memory limit");
    return dt_pipeline_plan_find(pipeline, with_more_memory, plan, err);
}

static dt_status add_schedule(dt_pipeline_source *source, size_t schedule, dt_rows *table,
                              dt_error *err)
{
    char note[80] = "";
    dt_pipeline_plan *plan = NULL;
    source->goal.schedule = schedule;
    DT_TRY(plan_row(source, &plan, note, sizeof note, err));
    dt_rows_text(table, plan ? plan->name : dt_named_schedules[schedule].name);
    dt_rows_text(table, plan ? dt_placement_name(source->pipeline) : NULL);
    dt_rows_count(table, plan ? (int64_t)source->pipeline->stage_count : -1);
    add_figures(table, plan);
    dt_rows_bool(table, !*note);
    if (!*note && plan && plan->run.step_ns == plan->lower_bound_ns)
        (void)snprintf(note, sizeof note, "optimal for these stages");
    dt_rows_text(table, *note ? note : NULL);
    dt_pipeline_plan_free(plan);
    return DT_OK;
}

/* If the flags leave the placement open, the named schedules use several. The searched schedule,
 * `auto`, gets a row for each of those placements. */
static dt_status add_schedules(dt_pipeline_source *source, dt_rows *table, dt_error *err)
{
    struct {
        const char *name;
        uint32_t stage_count;
    } seen[DT_NAMED_SCHEDULE_COUNT];
    for (size_t k = 0; k < DT_NAMED_SCHEDULE_COUNT; k++) {
        DT_TRY(dt_pipeline_source_place(source, k, err));
        seen[k].name = dt_placement_name(source->pipeline);
        seen[k].stage_count = source->pipeline->stage_count;
        bool is_new =
            k == 0 || (dt_pipeline_has_shape(source->pipeline, dt_named_schedules[k].shape) &&
                       (!source->layers.count || source->layers.count >= seen[k].stage_count));
        for (size_t earlier = 0; earlier < k; earlier++)
            is_new &= seen[earlier].stage_count != seen[k].stage_count ||
                      strcmp(seen[earlier].name, seen[k].name) != 0;
        if (is_new)
            DT_TRY(add_schedule(source, DT_SCHEDULE_AUTO, table, err));
    }
    for (size_t k = 0; k < DT_NAMED_SCHEDULE_COUNT; k++) {
        DT_TRY(dt_pipeline_source_place(source, k, err));
        DT_TRY(add_schedule(source, k, table, err));
    }
    return DT_OK;
}

static void note_layers(const dt_pipeline_source *source, dt_rows *table)
{
    for (size_t k = 0; k < DT_COUNT(source->layers.notes); k++)
        if (source->layers.notes[k])
            dt_rows_note(table, "%s", source->layers.notes[k]);
}

dt_status dt_compare_schedules(dt_pipeline_source *source, dt_rows *table, dt_error *err)
{
    table->key = "schedules";
    dt_rows_columns(table, "schedule placement stages step_us bubble_rate peak_bytes fits note");
    dt_rows_note(table, "All times are simulated.");
    note_layers(source, table);
    if (source->goal.limit_bytes != INT64_MAX)
        dt_rows_note(table, "The memory limit is %s.",
                     dt_label_bytes(source->goal.limit_bytes).text);
    return add_schedules(source, table, err);
}

/* The limits rise by an eighth of one microbatch's activations in the whole model, and later by
 * larger steps. The user's own limit is always among them. */
static int64_t next_limit(const dt_pipeline *pipeline, int64_t limit_bytes)
{
    int64_t model_bytes = dt_stages_activation_bytes(pipeline->stages, pipeline->stage_count);
    int64_t next_bytes = 0;
    for (int64_t eighths = 1; next_bytes <= limit_bytes;) {
        next_bytes =
            model_bytes / SWEEP_STEPS * eighths + model_bytes % SWEEP_STEPS * eighths / SWEEP_STEPS;
        eighths += eighths < SWEEP_STEPS ? 1 : eighths < 2 * (int64_t)SWEEP_STEPS ? 2 : eighths / 2;
    }
    return pipeline->limit_bytes > limit_bytes ? dt_min(next_bytes, pipeline->limit_bytes)
                                               : next_bytes;
}

static void add_limit(dt_rows *table, int64_t limit_bytes, const dt_pipeline_plan *plan,
                      int64_t bound_ns)
{
    dt_rows_bytes(table, limit_bytes);
    dt_rows_text(table, plan->name);
    add_figures(table, plan);
    dt_rows_time(table, bound_ns);
}

/* What fits a lower limit fits this one too, so `*best` is replaced only by a faster plan. */
static dt_status try_limit(const dt_pipeline *pipeline, dt_pipeline_goal goal,
                           dt_pipeline_plan **best, dt_rows *table, dt_error *err)
{
    dt_pipeline_plan *plan = NULL;
    dt_status status = dt_pipeline_plan_find(pipeline, goal, &plan, err);
    if (status != DT_OK)
        return status == DT_ERR_INFEASIBLE ? DT_OK : status;
    int64_t bound_ns = plan->lower_bound_ns;
    bool is_faster = !*best || plan->run.step_ns < (*best)->run.step_ns;
    dt_pipeline_plan_free(is_faster ? *best : plan);
    if (is_faster)
        *best = plan;
    add_limit(table, goal.limit_bytes, *best, bound_ns);
    return DT_OK;
}

static dt_status add_limits(const dt_pipeline_source *source, const dt_pipeline_plan *unlimited,
                            dt_rows *table, dt_error *err)
{
    const dt_pipeline *pipeline = source->pipeline;
    dt_pipeline_goal goal = source->goal;
    dt_pipeline_plan *best = NULL;
    dt_status status = dt_pipeline_least_limit(pipeline, &goal.limit_bytes, NULL, err);
    while (status == DT_OK && (!best || best->run.step_ns > unlimited->run.step_ns)) {
        if (goal.limit_bytes >= unlimited->run.peak_bytes) {
            add_limit(table, unlimited->run.peak_bytes, unlimited, unlimited->lower_bound_ns);
            break;
        }
        status = try_limit(pipeline, goal, &best, table, err);
        goal.limit_bytes = next_limit(pipeline, goal.limit_bytes);
    }
    dt_pipeline_plan_free(best);
    return status;
}

dt_status dt_sweep_memory(dt_pipeline_source *source, dt_rows *table, dt_error *err)
{
    dt_pipeline_plan *unlimited = NULL;
    source->goal.limit_bytes = INT64_MAX;
    DT_TRY(dt_pipeline_source_plan(source, &unlimited, err));
    table->key = "limits";
    dt_rows_columns(table,
                    "memory_limit_bytes schedule step_us bubble_rate peak_bytes lower_bound_us");
    dt_rows_note(table, "All times are simulated. More memory than the last row's gave no gain.");
    note_layers(source, table);
    if (source->layers.count)
        dt_rows_note(table, "Every row has the stage boundaries that were best without a limit.");
    dt_status status = add_limits(source, unlimited, table, err);
    dt_pipeline_plan_free(unlimited);
    return status;
}
