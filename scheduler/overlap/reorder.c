#include "scheduler/overlap/reorder.h"

#include "scheduler/overlap/memory_bound.h"
#include "scheduler/overlap/min_peak.h"
#include "scheduler/overlap/search.h"
#include "scheduler/sim/peak.h"

#include <inttypes.h>
#include <string.h>

enum { MIN_PEAK_BUDGET_TASKS = 300000 }; /* for each unit of effort */
enum { QUICK_MIN_PEAK_PASSES = 32 };

static bool is_natural(const uint32_t *order, uint32_t count)
{
    for (uint32_t position = 0; position < count; position++)
        if (order[position] != position)
            return false;
    return true;
}

/* `bound` may be NULL. Otherwise it is found here, and takes the place of the goal's. */
static dt_status find_order(const dt_simulator *simulator, const dt_reorder_goal *goal,
                            dt_arena *arena, dt_bound *bound, uint32_t *node_order,
                            bool *is_unchanged, dt_with_more_memory *with_more_memory,
                            dt_error *err)
{
    dt_tasks tasks;
    dt_tasks mirror;
    const dt_task_rules rules = {true, goal->start, goal->fixes_collectives};
    DT_TRY(dt_tasks_build(simulator, rules, arena, &tasks, err));
    DT_TRY(dt_tasks_mirror(&tasks, arena, &mirror, err));
    if (bound)
        DT_TRY(dt_bound_find(simulator, &tasks, arena, bound, err));
    dt_candidate found = {.order = DT_NEW(arena, uint32_t, tasks.count)};
    if (!found.order)
        return DT_NO_MEMORY(err);
    int64_t min_peak_budget = MIN_PEAK_BUDGET_TASKS * dt_max(goal->effort, 1);
    if (goal->is_quick)
        min_peak_budget = dt_min(min_peak_budget, QUICK_MIN_PEAK_PASSES * (int64_t)tasks.count);
    if (goal->steps != DT_ONLY_SLACK)
        DT_TRY(dt_min_peak_order(&tasks, &mirror, dt_max(goal->limit_bytes, simulator->input_bytes),
                                 min_peak_budget, found.order, &found.peak_bytes, err));
    bool fits = dt_max(found.peak_bytes, simulator->input_bytes) <= goal->limit_bytes;
    if (fits && simulator->graph->collective_count > 0)
        DT_TRY(dt_search(goal, &tasks, &mirror, bound, &found, with_more_memory, err));
    dt_tasks_expand(&tasks, found.order, node_order);
    *is_unchanged = fits && is_natural(found.order, tasks.count);
    return DT_OK;
}

static void record_bound(const dt_bound *bound, dt_plan *plan)
{
    plan->lower_bound_ns = bound->step_ns;
    plan->bound_needs_limit = bound->step_ns > bound->unlimited_ns;
}

/* `bounded` may be NULL. Otherwise it gets the lower bound. */
static dt_status reorder(const dt_simulator *simulator, const dt_reorder_goal *goal,
                         uint32_t *order, dt_score *score, dt_with_more_memory *with_more_memory,
                         dt_plan *bounded, dt_error *err)
{
    bool start_fits = goal->start_score.peak_bytes <= goal->limit_bytes;
    bool keeps_start = start_fits && simulator->graph->collective_count == 0;
    if (with_more_memory)
        *with_more_memory = (dt_with_more_memory){0};
    if (keeps_start && bounded)
        DT_TRY(dt_lower_bound(simulator, &bounded->lower_bound_ns, NULL, err));
    if (!keeps_start) {
        dt_arena arena = {0};
        dt_bound bound = {0};
        bool is_unchanged = false;
        dt_status status = find_order(simulator, goal, &arena, bounded ? &bound : NULL, order,
                                      &is_unchanged, with_more_memory, err);
        dt_arena_free(&arena);
        DT_TRY(status);
        if (bounded)
            record_bound(&bound, bounded);
        DT_TRY(dt_simulate_score(simulator, order, score, err));
        /* Folding nodes into tasks moves views about. That alone is no reason to change an order.
         * Under contention it can also change the rounding. */
        keeps_start = (is_unchanged && score->peak_bytes == goal->start_score.peak_bytes) ||
                      (start_fits && score->step_ns > goal->start_score.step_ns);
    }
    if (keeps_start) {
        memcpy(order, goal->start, simulator->order_length * sizeof *order);
        *score = goal->start_score;
    }
    return DT_OK;
}

dt_status dt_reorder(const dt_simulator *simulator, const dt_reorder_goal *goal, uint32_t *order,
                     dt_score *score, dt_with_more_memory *with_more_memory, dt_error *err)
{
    return reorder(simulator, goal, order, score, with_more_memory, NULL, err);
}

dt_status dt_reorder_plan(const dt_simulator *simulator, const dt_options *options, dt_plan *plan,
                          dt_error *err)
{
    const dt_reorder_goal goal = {
        .start = simulator->own_order,
        .start_score = plan->original,
        .limit_bytes = plan->limit_bytes,
        .effort = options->effort,
        .is_quick = options->is_quick,
    };
    return reorder(simulator, &goal, plan->order, &plan->score, &plan->with_more_memory, plan, err);
}

dt_status dt_bound_plan(const dt_simulator *simulator, dt_plan *plan, dt_error *err)
{
    dt_arena arena = {0};
    dt_bound bound = {0};
    dt_status status = dt_bound_find(simulator, NULL, &arena, &bound, err);
    if (status == DT_OK)
        status = dt_bound_raise_by_memory(&bound, plan->limit_bytes, plan->score.step_ns, err);
    record_bound(&bound, plan);
    dt_arena_free(&arena);
    return status;
}

dt_status dt_refuse_limit(const dt_simulator *simulator, const uint32_t *order, int64_t peak_bytes,
                          int64_t limit_bytes, const char *whose, dt_error *err)
{
    dt_status status = DT_FAIL(err, DT_ERR_INFEASIBLE,
                               "the memory limit of %" PRId64
                               " bytes (%s) is not met: %s is %" PRId64 " bytes (%s)",
                               limit_bytes, dt_label_bytes(limit_bytes).text, whose, peak_bytes,
                               dt_label_bytes(peak_bytes).text);
    dt_peak_describe(simulator, order, err);
    return status;
}
