#include "scheduler/overlap/local_search.h"

#include "core/base/number.h"
#include "core/base/random.h"

#include <string.h>

enum {
    /* For each unit of effort. */
    BUDGET_TASKS = 1000000,
    MAX_MOVES_PER_TASK = 400,
    MIN_MOVES_PER_TASK = 4,
    MOVES_PER_TASK_IN_CYCLE = 40,
};

typedef struct {
    const dt_scorer *scorer;
    const dt_tasks *directions[2];
    dt_candidate current, trial;
    bool *is_dragged;
    dt_random random;
} walker;

void dt_move_task(const dt_tasks *tasks, const uint32_t *order, uint32_t from, uint32_t to,
                  bool *is_dragged, uint32_t *result)
{
    memcpy(result, order, tasks->count * sizeof *order);
    memset(is_dragged, 0, tasks->count * sizeof(bool));
    is_dragged[order[dt_tasks_natural(tasks, from)]] = true;
    uint32_t slot = from + 1;
    for (int dragged = 0; dragged <= 1; dragged++) {
        for (uint32_t position = from + 1; position-- > to;) {
            uint32_t t = order[dt_tasks_natural(tasks, position)];
            if (is_dragged[t] == dragged)
                result[dt_tasks_natural(tasks, --slot)] = t;
            else if (!dragged)
                DT_EACH (earlier, tasks->before, t)
                    is_dragged[*earlier] = true;
        }
    }
}

static void move_random_task(walker *w)
{
    const dt_tasks *tasks = w->directions[dt_random_below(&w->random, 2)];
    uint32_t from = 1 + (uint32_t)dt_random_below(&w->random, tasks->count - 1);
    int64_t reach = dt_min(from, INT64_C(2) << dt_random_below(&w->random, 7));
    uint32_t to = from - 1 - (uint32_t)dt_random_below(&w->random, (uint64_t)reach);
    dt_move_task(tasks, w->current.order, from, to, w->is_dragged, w->trial.order);
}

/* Time over the best step plus memory over the goal, each as a share. */
static double badness(const dt_candidate *candidate, int64_t step_ns, int64_t goal_bytes)
{
    return (double)candidate->step_ns / (double)(step_ns + 1) +
           (double)dt_max(0, candidate->peak_bytes - goal_bytes) / (double)(goal_bytes + 1) +
           (candidate->peak_bytes > goal_bytes ? 0.02 : 0);
}

/* One cycle of annealing from the best order. The losses that it accepts shrink as it goes. */
static void run_cycle(walker *w, int64_t moves, int64_t goal_bytes, int64_t limit_bytes,
                      dt_candidate *best)
{
    const dt_tasks *tasks = w->directions[0];
    dt_candidate_copy(tasks, best, &w->current);
    double heat = (double)(1 << dt_random_below(&w->random, 4)) / (double)tasks->count;
    for (int64_t left = moves; left > 0; left--) {
        move_random_task(w);
        w->trial.step_ns = dt_scorer_step(w->scorer, w->trial.order);
        w->trial.peak_bytes = 0;
        double allowed = badness(&w->current, best->step_ns, goal_bytes) +
                         heat * (double)dt_random_below(&w->random, (uint64_t)left) * (double)left /
                             (double)moves / (double)moves;
        if (badness(&w->trial, best->step_ns, goal_bytes) > allowed)
            continue;
        w->trial.peak_bytes = dt_scorer_peak(w->scorer, w->trial.order);
        if (badness(&w->trial, best->step_ns, goal_bytes) > allowed)
            continue;
        dt_candidate_keep_better(tasks, &w->trial, limit_bytes, best);
        dt_candidate left_behind = w->current;
        w->current = w->trial;
        w->trial = left_behind;
    }
}

dt_status dt_local_search(const dt_scorer *scorer, const dt_tasks *mirror, int64_t limit_bytes,
                          int64_t bound_ns, int effort, dt_candidate *best, dt_error *err)
{
    const dt_tasks *tasks = scorer->tasks;
    int64_t count = tasks->count;
    int64_t moves = dt_min(BUDGET_TASKS / count, MAX_MOVES_PER_TASK * count) * effort;
    if (count < 2 || moves < MIN_MOVES_PER_TASK * count)
        return DT_OK;
    dt_arena arena = {0};
    walker w = {
        .scorer = scorer,
        .directions = {tasks, mirror},
        .current.order = DT_NEW(&arena, uint32_t, tasks->count),
        .trial.order = DT_NEW(&arena, uint32_t, tasks->count),
        .is_dragged = DT_NEW(&arena, bool, tasks->count),
    };
    bool failed = arena.failed;
    for (int cycle = 1; !failed && moves > 0; cycle++) {
        int64_t cycle_moves = dt_min(moves, MOVES_PER_TASK_IN_CYCLE * count);
        bool seeks_speed = best->step_ns > bound_ns && cycle % 3 != 0;
        run_cycle(&w, cycle_moves, seeks_speed ? limit_bytes : dt_max(0, best->peak_bytes - 1),
                  limit_bytes, best);
        moves -= cycle_moves;
    }
    dt_arena_free(&arena);
    return failed ? DT_NO_MEMORY(err) : DT_OK;
}
