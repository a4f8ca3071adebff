#include "scheduler/pipeline/schedule.h"

#include "core/pipeline/pipeline_files.h"
#include "core/plan/plan.h"
#include "scheduler/pipeline/bound.h"
#include "scheduler/pipeline/lower.h"
#include "scheduler/pipeline/partition.h"
#include "scheduler/pipeline/search.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static bool is_same_name(const char *given, const char *known)
{
    for (;; given++, known++) {
        given += strspn(given, "-_ ");
        known += strspn(known, "-");
        if (!*given || strncasecmp(given, known, 1) != 0)
            return !*given && !*known;
    }
}

static const char *schedule_name(size_t schedule)
{
    if (schedule < DT_NAMED_SCHEDULE_COUNT)
        return dt_named_schedules[schedule].name;
    return schedule == DT_SCHEDULE_AUTO ? "auto" : "zb";
}

dt_status dt_pipeline_schedule_find(const char *name, size_t *schedule, dt_error *err)
{
    static const char class_prefix[] = "Schedule";
    const char *given = name ? name : "auto";
    if (strncasecmp(given, class_prefix, strlen(class_prefix)) == 0)
        given += strlen(class_prefix);
    for (size_t k = 0; k <= DT_SCHEDULE_BEST_ZERO_BUBBLE; k++) {
        const char *alias = k < DT_NAMED_SCHEDULE_COUNT ? dt_named_schedules[k].pytorch_name : NULL;
        if (is_same_name(given, schedule_name(k)) || (alias && is_same_name(given, alias))) {
            *schedule = k;
            return DT_OK;
        }
    }
    dt_status status = DT_BAD_INPUT(err, "unknown schedule '%.100s'; expected auto, zb", name);
    for (size_t k = 0; k < DT_NAMED_SCHEDULE_COUNT; k++)
        dt_error_append(err, ", %s", schedule_name(k));
    dt_error_append(err, ", or PyTorch's name for one");
    return status;
}

dt_status dt_pipeline_goal_read(const dt_pipeline *pipeline, const dt_options *options,
                                dt_pipeline_goal *out, dt_error *err)
{
    options = dt_options_or_defaults(options);
    DT_TRY(dt_pipeline_schedule_find(options->schedule, &out->schedule, err));
    int64_t model_bytes = dt_stages_activation_bytes(pipeline->stages, pipeline->stage_count);
    out->limit_bytes = dt_options_limit_bytes(options, model_bytes, pipeline->limit_bytes);
    out->effort = options->effort;
    return DT_OK;
}

/* A named schedule, laid out and simulated. */
typedef struct {
    size_t schedule;
    dt_timetable timetable;
    int64_t step_ns, peak_bytes;
} pattern;

typedef struct {
    pattern items[DT_NAMED_SCHEDULE_COUNT];
    size_t count;
    dt_arena arena;
} pattern_list;

static bool stands_for(size_t schedule, size_t named)
{
    return schedule == named || schedule == DT_SCHEDULE_AUTO ||
           (schedule == DT_SCHEDULE_BEST_ZERO_BUBBLE && dt_named_schedules[named].is_zero_bubble);
}

/* Those that `schedule` stands for and the placement allows. Free the list's arena in any case. */
static dt_status list_patterns(const dt_pipeline *pipeline, size_t schedule, pattern_list *list,
                               dt_error *err)
{
    for (size_t named = 0; named < DT_NAMED_SCHEDULE_COUNT; named++) {
        if (!stands_for(schedule, named) ||
            !dt_pipeline_has_shape(pipeline, dt_named_schedules[named].shape))
            continue;
        dt_timetable timetable;
        DT_TRY(dt_named_build(&dt_named_schedules[named], pipeline, &list->arena, &timetable, err));
        dt_arena scratch = {0};
        dt_pipeline_run run;
        dt_status status = dt_pipeline_simulate(pipeline, &timetable, &scratch, &run, err);
        dt_arena_free(&scratch);
        DT_TRY(status);
        list->items[list->count++] = (pattern){named, timetable, run.step_ns, run.peak_bytes};
    }
    return DT_OK;
}

static void append_alternatives(const dt_pipeline *pipeline, int64_t limit_bytes, dt_error *err)
{
    int64_t least_bytes = 0;
    pattern_list list = {0};
    if (dt_pipeline_least_limit(pipeline, &least_bytes, NULL, NULL) != DT_OK)
        return;
    if (least_bytes > limit_bytes) {
        dt_error_append(err, "; no schedule fits the limit, and auto needs %" PRId64 " bytes (%s)",
                        least_bytes, dt_label_bytes(least_bytes).text);
    } else if (list_patterns(pipeline, DT_SCHEDULE_AUTO, &list, NULL) == DT_OK) {
        dt_error_append(err, "; what fits as it is: auto");
        for (size_t k = 0; k < list.count; k++)
            if (list.items[k].peak_bytes <= limit_bytes)
                dt_error_append(err, ", %s", schedule_name(list.items[k].schedule));
    }
    dt_arena_free(&list.arena);
}

static dt_status refuse_placement(const dt_pipeline *pipeline, size_t schedule, dt_error *err)
{
    enum { STAGES_SHOWN = 32 };
    const char *need = schedule < DT_NAMED_SCHEDULE_COUNT
                           ? dt_pipeline_shape_name(dt_named_schedules[schedule].shape)
                           : "a loop or V placement";
    dt_status status = DT_BAD_INPUT(err, "%s needs %s, but the %" PRIu32 " stages are on ranks ",
                                    schedule_name(schedule), need, pipeline->stage_count);
    for (uint32_t stage = 0; stage < pipeline->stage_count && stage < STAGES_SHOWN; stage++)
        dt_error_append(err, "%s%" PRIu32, stage ? "," : "", pipeline->stages[stage].rank);
    dt_error_append(err, "%s", pipeline->stage_count > STAGES_SHOWN ? ",..." : "");
    return status;
}

static dt_status choose_pattern(const dt_pipeline *pipeline, dt_pipeline_goal goal,
                                const pattern_list *list, pattern *out, dt_error *err)
{
    if (!list->count)
        return refuse_placement(pipeline, goal.schedule, err);
    const pattern *best = NULL;
    int64_t least_bytes = INT64_MAX;
    for (const pattern *item = list->items; item < list->items + list->count; item++) {
        least_bytes = dt_min(least_bytes, item->peak_bytes);
        if (item->peak_bytes <= goal.limit_bytes &&
            (!best || item->step_ns < best->step_ns ||
             (item->step_ns == best->step_ns && item->peak_bytes < best->peak_bytes)))
            best = item;
    }
    if (!best)
        return DT_FAIL(err, DT_ERR_INFEASIBLE,
                       "%s needs a memory limit of %" PRId64 " bytes (%s), but it is %" PRId64,
                       schedule_name(goal.schedule), least_bytes, dt_label_bytes(least_bytes).text,
                       goal.limit_bytes);
    *out = *best;
    return DT_OK;
}

/* The result lies in the list's arena. Only `auto` sets the bound. */
static dt_status choose(const dt_pipeline *pipeline, dt_pipeline_goal goal, pattern_list *list,
                        pattern *out, int64_t *bound_ns, dt_error *err)
{
    DT_TRY(list_patterns(pipeline, goal.schedule, list, err));
    if (goal.schedule != DT_SCHEDULE_AUTO)
        return choose_pattern(pipeline, goal, list, out, err);
    dt_timetable seeds[DT_NAMED_SCHEDULE_COUNT];
    for (size_t k = 0; k < list->count; k++)
        seeds[k] = list->items[k].timetable;
    dt_search_request request = {.limit_bytes = goal.limit_bytes,
                                 .effort = goal.effort,
                                 .seeds = seeds,
                                 .seed_count = list->count};
    dt_pipeline_found found;
    DT_TRY(dt_pipeline_search(pipeline, &request, &list->arena, &found, err));
    *out = (pattern){DT_SCHEDULE_AUTO, found.timetable, .step_ns = found.step_ns};
    *bound_ns = found.bound_ns;
    return DT_OK;
}

static dt_status copy_computation(const dt_timetable *timetable, dt_pipeline_plan *plan,
                                  dt_error *err)
{
    uint32_t ranks = plan->pipeline->rank_count;
    dt_action *actions = DT_NEW(&plan->arena, dt_action, timetable->starts[ranks]);
    uint32_t *starts = DT_NEW(&plan->arena, uint32_t, ranks + 1);
    if (plan->arena.failed)
        return DT_NO_MEMORY(err);
    for (uint32_t rank = 0, count = 0; rank < ranks; starts[++rank] = count)
        for (uint32_t k = timetable->starts[rank]; k < timetable->starts[rank + 1]; k++)
            if (dt_action_computes(timetable->actions[k]))
                actions[count++] = timetable->actions[k];
    plan->timetable = (dt_timetable){actions, starts};
    return DT_OK;
}

/* For a timetable that the validator has passed. A `bound_ns` below 0 is yet to be worked out. */
static dt_status new_plan(const dt_pipeline *pipeline, const dt_timetable *timetable,
                          int64_t limit_bytes, int64_t bound_ns, dt_pipeline_plan **out,
                          dt_error *err)
{
    if (bound_ns < 0)
        DT_TRY(dt_pipeline_bound(pipeline, limit_bytes, &bound_ns, err));
    dt_pipeline_plan *plan = malloc(sizeof *plan);
    if (!plan)
        return DT_NO_MEMORY(err);
    *plan = (dt_pipeline_plan){pipeline, .limit_bytes = limit_bytes, .lower_bound_ns = bound_ns};
    dt_status status = copy_computation(timetable, plan, err);
    if (status == DT_OK)
        status = dt_pipeline_simulate(pipeline, &plan->timetable, &plan->arena, &plan->run, err);
    if (status == DT_OK && plan->run.step_ns < bound_ns)
        status = DT_FAIL(err, DT_ERR_INTERNAL, "a step of %s us is below its lower bound of %s us",
                         dt_label_us(plan->run.step_ns).text, dt_label_us(bound_ns).text);
    if (status != DT_OK) {
        dt_pipeline_plan_free(plan);
        return status;
    }
    *out = plan;
    return DT_OK;
}

static dt_status validate_own(const dt_pipeline *pipeline, const dt_timetable *timetable,
                              int64_t limit_bytes, dt_error *err)
{
    dt_timetable_facts facts;
    return dt_blame_scheduler(
        dt_timetable_validate(pipeline, timetable, NULL, limit_bytes, &facts, err), err);
}

dt_status dt_pipeline_plan_find(const dt_pipeline *pipeline, dt_pipeline_goal goal,
                                dt_pipeline_plan **out, dt_error *err)
{
    pattern_list list = {0};
    pattern chosen = {0};
    int64_t bound_ns = -1;
    dt_status status = choose(pipeline, goal, &list, &chosen, &bound_ns, err);
    if ((status == DT_ERR_INPUT || status == DT_ERR_INFEASIBLE) &&
        goal.schedule != DT_SCHEDULE_AUTO)
        append_alternatives(pipeline, goal.limit_bytes, err);
    if (status == DT_OK)
        status = validate_own(pipeline, &chosen.timetable, goal.limit_bytes, err);
    if (status == DT_OK)
        status = new_plan(pipeline, &chosen.timetable, goal.limit_bytes, bound_ns, out, err);
    if (status == DT_OK)
        (*out)->name = schedule_name(chosen.schedule);
    dt_arena_free(&list.arena);
    return status;
}

dt_status dt_pipeline_schedule(const dt_pipeline *pipeline, const dt_options *options,
                               dt_pipeline_plan **out, dt_error *err)
{
    dt_pipeline_goal goal;
    DT_TRY(dt_pipeline_goal_read(pipeline, options, &goal, err));
    dt_status status = dt_pipeline_plan_find(pipeline, goal, out, err);
    if (status == DT_OK)
        (*out)->has_waits = dt_options_or_defaults(options)->pytorch_needs_waits;
    else if (*pipeline->path)
        dt_error_prefix(err, "%s", pipeline->path);
    return status;
}

dt_status dt_pipeline_plan_check(const dt_pipeline *pipeline, const dt_timetable *timetable,
                                 const dt_cell *cells, int64_t limit_bytes,
                                 dt_timetable_facts *facts, dt_pipeline_plan **out, dt_error *err)
{
    DT_TRY(dt_timetable_validate(pipeline, timetable, cells, limit_bytes, facts, err));
    return new_plan(pipeline, timetable, limit_bytes, -1, out, err);
}

dt_status dt_pipeline_plan_lower(const dt_pipeline_plan *plan, dt_arena *arena, dt_timetable *out,
                                 dt_error *err)
{
    DT_TRY(dt_timetable_lower(plan->pipeline, &plan->timetable, &plan->run, arena, out, err));
    if (plan->has_waits)
        DT_TRY(dt_timetable_add_waits(plan->pipeline, arena, out, err));
    return validate_own(plan->pipeline, out, plan->limit_bytes, err);
}

static dt_status judge_trial(void *context, const dt_pipeline *trial, int effort, int64_t *step_ns,
                             dt_error *err)
{
    dt_pipeline_goal goal = *(const dt_pipeline_goal *)context;
    goal.effort = effort;
    pattern_list list = {0};
    pattern chosen = {0};
    int64_t bound_ns = 0;
    dt_status status = choose(trial, goal, &list, &chosen, &bound_ns, err);
    if (status == DT_ERR_INPUT)
        append_alternatives(trial, INT64_MAX, err);
    dt_arena_free(&list.arena);
    *step_ns = chosen.step_ns;
    return status;
}

static dt_status pattern_need(void *context, const dt_pipeline *trial, int64_t *limit_bytes,
                              dt_error *err)
{
    pattern_list list = {0};
    dt_status status =
        list_patterns(trial, ((const dt_pipeline_goal *)context)->schedule, &list, err);
    *limit_bytes = INT64_MAX;
    for (size_t k = 0; k < list.count; k++)
        *limit_bytes = dt_min(*limit_bytes, list.items[k].peak_bytes);
    dt_arena_free(&list.arena);
    return status;
}

/* Other schedules would get other boundaries, so these say nothing of what they need. */
static void append_layer_alternatives(dt_partition_request request, const dt_pipeline *pipeline,
                                      dt_error *err)
{
    dt_pipeline_goal goal = {.schedule = DT_SCHEDULE_AUTO, .limit_bytes = request.limit_bytes};
    request.context = &goal;
    request.need = NULL;
    request.effort = 0;
    dt_arena arena = {0};
    dt_pipeline other = *pipeline;
    other.stages =
        dt_arena_copy(&arena, pipeline->stages, pipeline->stage_count * sizeof(dt_stage));
    uint32_t *first_layers = DT_NEW(&arena, uint32_t, pipeline->stage_count + 1);
    if (!arena.failed && dt_pipeline_partition(&request, &other, first_layers, NULL) == DT_OK)
        append_alternatives(&other, goal.limit_bytes, err);
    dt_arena_free(&arena);
}

dt_status dt_pipeline_share_layers(const dt_stage *layers, uint32_t layer_count,
                                   dt_pipeline_goal goal, dt_pipeline *pipeline,
                                   uint32_t *first_layers, dt_error *err)
{
    dt_partition_request request = {.layers = layers,
                                    .layer_count = layer_count,
                                    .limit_bytes = goal.limit_bytes,
                                    .effort = goal.effort,
                                    .judge = judge_trial,
                                    .context = &goal,
                                    .need =
                                        goal.schedule == DT_SCHEDULE_AUTO ? NULL : pattern_need};
    DT_TRY(dt_pipeline_partition(&request, pipeline, first_layers, err));
    DT_TRY(dt_pipeline_check(pipeline, err));
    int64_t step_ns = 0;
    if (!request.need || judge_trial(&goal, pipeline, 0, &step_ns, err) != DT_ERR_INFEASIBLE)
        return DT_OK;
    append_layer_alternatives(request, pipeline, err);
    return DT_ERR_INFEASIBLE;
}

int64_t dt_pipeline_plan_figure(const dt_pipeline_plan *plan, dt_figure figure)
{
    switch (figure) {
    case DT_STEP_NS:
        return plan->run.step_ns;
    case DT_PEAK_BYTES:
        return plan->run.peak_bytes;
    case DT_LOWER_BOUND_NS:
        return plan->lower_bound_ns;
    case DT_MEMORY_LIMIT_BYTES:
        return plan->limit_bytes;
    default:
        return -1;
    }
}

dt_status dt_pipeline_plan_save(const dt_pipeline_plan *plan, int lowered, const char *path,
                                dt_error *err)
{
    dt_arena arena = {0};
    dt_timetable timetable = plan->timetable;
    dt_output *output = NULL;
    dt_status status = lowered ? dt_pipeline_plan_lower(plan, &arena, &timetable, err) : DT_OK;
    if (status == DT_OK)
        status = dt_output_open(path, &output, err);
    if (status == DT_OK) {
        dt_timetable_write(plan->pipeline, &timetable, output);
        status = dt_output_commit(output, err);
    }
    dt_output_free(output);
    dt_arena_free(&arena);
    return status;
}

void dt_pipeline_plan_free(dt_pipeline_plan *plan)
{
    if (plan)
        dt_arena_free(&plan->arena);
    free(plan);
}
