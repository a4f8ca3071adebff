#include "scheduler/overlap/knapsack_bound.h"

#include "core/base/heap.h"
#include "core/base/number.h"

#include <math.h>
#include <string.h>

enum { MIN_TARGETS = 3, TARGET_BUDGET_TASKS = 10000 };

/* One stream's transfers, the most compute for each unit of its time first. */
typedef struct {
    uint32_t next, end;
    double full_at_ns; /* how long after the target's start `next` has been taken whole */
} knapsack;

typedef struct {
    dt_ranked *releases; /* ascending */
    uint32_t count;
} release_list;

typedef struct {
    const dt_tasks *tasks;
    const int64_t *head_ns, *after_transfer_ns;
    dt_known_idle idle;
    uint32_t *charged_to; /* by task: one transfer that cannot start before it ends, or DT_NONE */
    int64_t *charge_ns;   /* by transfer: the compute charged to it */
    dt_ranked *items, *spare;
    knapsack *knapsacks; /* by stream */
} target_search;

/* Chooses the transfer to charge some compute to. Any choice is valid, but the target gives the
 * highest bound, and after it the longest transfer. */
static uint32_t stronger(const dt_task *items, uint32_t target, uint32_t a, uint32_t b)
{
    if (a == target || b == DT_NONE)
        return a;
    if (b == target || a == DT_NONE)
        return b;
    return items[b].transfer_ns > items[a].transfer_ns ? b : a;
}

/* Returns the compute that can be put off at no cost. */
static int64_t charge_compute(target_search *search, uint32_t target)
{
    const dt_tasks *tasks = search->tasks;
    int64_t free_ns = 0;
    for (uint32_t position = tasks->count; position-- > 0;) {
        uint32_t t = dt_tasks_natural(tasks, position);
        uint32_t transfer = t == target || tasks->items[t].transfer_ns > 0 ? t : DT_NONE;
        DT_EACH (later, tasks->after, t)
            transfer = stronger(tasks->items, target, transfer, search->charged_to[*later]);
        search->charged_to[t] = transfer;
        search->charge_ns[t] = 0;
        *(transfer == DT_NONE ? &free_ns : &search->charge_ns[transfer]) +=
            tasks->items[t].compute_ns;
    }
    return free_ns;
}

static double yield_of(const target_search *search, uint32_t t)
{
    return (double)search->charge_ns[t] / (double)search->tasks->items[t].transfer_ns;
}

static void fill_knapsacks(target_search *search, uint32_t target)
{
    const dt_tasks *tasks = search->tasks;
    uint32_t count = 0;
    for (uint32_t t = 0; t < tasks->count; t++) {
        if (t == target || search->charge_ns[t] == 0)
            continue;
        double yield = yield_of(search, t);
        int64_t bits; /* positive doubles sort as their bits do */
        memcpy(&bits, &yield, sizeof bits);
        search->items[count++] = (dt_ranked){-bits, t};
    }
    dt_ranked_sort(search->items, search->spare, count);
    for (uint32_t k = 0; k < count; k++)
        search->items[k].key = tasks->items[search->items[k].task].stream;
    dt_ranked_sort(search->items, search->spare, count);
    memset(search->knapsacks, 0, tasks->stream_count * sizeof *search->knapsacks);
    for (uint32_t k = count; k-- > 0;) {
        const dt_task *task = &tasks->items[search->items[k].task];
        knapsack *sack = &search->knapsacks[task->stream];
        sack->end = sack->end ? sack->end : k + 1;
        sack->next = k;
        sack->full_at_ns = (double)task->transfer_ns;
    }
}

/* The least, over the time from the target's start to the step's end, of that time less the compute
 * put off into it. Their difference is convex, so it is followed until it stops falling. */
static double least_idle_ns(target_search *search, uint32_t target, int64_t free_ns)
{
    const dt_tasks *tasks = search->tasks;
    const dt_task *target_task = &tasks->items[target];
    double target_ns = (double)target_task->transfer_ns;
    double least_span_ns = target_ns + (double)search->after_transfer_ns[target];
    search->knapsacks[target_task->stream].full_at_ns += target_ns;
    double span_ns = 0;
    double put_off_ns = (double)free_ns;
    for (;;) {
        double yield = 0;
        double until_ns = span_ns < target_ns       ? target_ns
                          : span_ns < least_span_ns ? least_span_ns
                                                    : INFINITY;
        for (uint32_t s = 1; s < tasks->stream_count; s++) {
            knapsack *sack = &search->knapsacks[s];
            if (sack->next < sack->end && sack->full_at_ns <= span_ns && ++sack->next < sack->end)
                sack->full_at_ns +=
                    (double)tasks->items[search->items[sack->next].task].transfer_ns;
            if (sack->next == sack->end || (s == target_task->stream && span_ns < target_ns))
                continue;
            yield += yield_of(search, search->items[sack->next].task);
            until_ns = fmin(until_ns, sack->full_at_ns);
        }
        if (span_ns >= least_span_ns && (yield <= 1 || put_off_ns >= span_ns))
            return span_ns - put_off_ns;
        put_off_ns += yield * (until_ns - span_ns);
        span_ns = until_ns;
    }
}

/* When all compute could be done, counting only the idle time that falls before `until_ns`. */
static int64_t compute_finish_ns(const dt_tasks *tasks, const release_list *compute,
                                 int64_t until_ns)
{
    int64_t finish_ns = 0;
    for (uint32_t k = 0; k < compute->count; k++) {
        dt_ranked next = compute->releases[k];
        finish_ns =
            dt_max(finish_ns, dt_min(next.key, until_ns)) + tasks->items[next.task].compute_ns;
    }
    return finish_ns;
}

static void try_targets(target_search *search, const release_list *compute, dt_heap *candidates,
                        int64_t *bound_ns)
{
    const dt_tasks *tasks = search->tasks;
    /* The best targets are long transfers that must start late. */
    for (uint32_t t = 0; t < tasks->count; t++) {
        if (!tasks->items[t].stream)
            continue;
        double lateness = (double)search->head_ns[t] / (double)dt_max(*bound_ns, 1);
        dt_heap_push(candidates, -(int64_t)((double)tasks->items[t].transfer_ns * lateness), t);
    }
    for (uint32_t tries = MIN_TARGETS + TARGET_BUDGET_TASKS / (tasks->count + 1);
         tries > 0 && candidates->count > 0; tries--) {
        uint32_t target = dt_heap_pop(candidates).task;
        int64_t finish_ns = compute_finish_ns(tasks, compute, search->head_ns[target]);
        if (search->idle.until_ns <= search->head_ns[target])
            finish_ns = dt_max(finish_ns, search->idle.finish_ns);
        int64_t most_idle_ns = tasks->items[target].transfer_ns + search->after_transfer_ns[target];
        if (finish_ns + most_idle_ns <= *bound_ns)
            continue;
        int64_t free_ns = charge_compute(search, target);
        fill_knapsacks(search, target);
        double rounding_ns = 0.01 + 1e-9 * (double)most_idle_ns;
        double idle_ns = fmax(0, ceil(least_idle_ns(search, target, free_ns) - rounding_ns));
        *bound_ns = dt_max(*bound_ns, finish_ns + (int64_t)idle_ns);
    }
}

static release_list list_compute(const dt_tasks *tasks, const int64_t *head_ns, dt_arena *arena)
{
    release_list compute = {DT_NEW(arena, dt_ranked, tasks->count), 0};
    dt_ranked *spare = DT_NEW(arena, dt_ranked, tasks->count);
    for (uint32_t position = 0; !arena->failed && position < tasks->count; position++) {
        uint32_t t = dt_tasks_natural(tasks, position);
        if (tasks->items[t].compute_ns > 0)
            compute.releases[compute.count++] = (dt_ranked){head_ns[t], t};
    }
    dt_ranked_sort(compute.releases, spare, compute.count);
    return compute;
}

dt_status dt_knapsack_bound(const dt_bound_view *view, dt_known_idle idle, int64_t *bound_ns,
                            dt_error *err)
{
    const dt_tasks *tasks = &view->tasks;
    dt_arena arena = {0};
    target_search search = {
        .tasks = tasks,
        .head_ns = view->head_ns,
        .after_transfer_ns = view->after_transfer_ns,
        .idle = idle,
        .charged_to = DT_NEW(&arena, uint32_t, tasks->count),
        .charge_ns = DT_NEW(&arena, int64_t, tasks->count),
        .items = DT_NEW(&arena, dt_ranked, tasks->transfer_count),
        .spare = DT_NEW(&arena, dt_ranked, tasks->transfer_count),
        .knapsacks = DT_NEW(&arena, knapsack, tasks->stream_count),
    };
    dt_heap candidates = {DT_NEW(&arena, dt_ranked, tasks->transfer_count), 0};
    release_list compute = list_compute(tasks, view->head_ns, &arena);
    bool failed = arena.failed;
    if (!failed)
        try_targets(&search, &compute, &candidates, bound_ns);
    dt_arena_free(&arena);
    return failed ? DT_NO_MEMORY(err) : DT_OK;
}
