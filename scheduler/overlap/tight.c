#include "scheduler/overlap/tight.h"

#include "core/base/number.h"
#include "scheduler/overlap/local_search.h"
#include "scheduler/overlap/memory_guard.h"
#include "scheduler/overlap/min_peak.h"
#include "scheduler/overlap/sweep.h"

/* Numbers of passes. */
enum {
    AFTER_EACH_START = 6,
    AT_LOWEST_LIMIT = 24,
    AT_EACH_LIMIT = 8, /* at least */
    BETWEEN_SWEEPS = 3,
    BEFORE_GOING_BACK = 12, /* to the best order, if none of them improves it */
};

enum {
    LOWEST_PEAK_BUDGET_TASKS = 20000,
    /* In a graph of few layers, one poor choice is a large share of the step, and passes are cheap.
     * So far from the bound each limit gets passes over this many tasks, but at most one for every
     * few of them. */
    LIMIT_BUDGET_TASKS = 24000,
    TASKS_PER_PASS = 6,
    /* Each limit adds one part in this many of a typical transfer's bytes, and a third of the
     * memory that is already spare: the first bytes gain the most. */
    FIRST_RISE = 8,
    MAX_RISES = 24,
    PRICED_TRANSFERS = 4, /* memory has a price within this many typical transfers of the limit */
    CLOSE_ENOUGH = 2 * DT_CLEAR_GAP,
    LONG_TRANSFER_TASKS = 32, /* a long transfer takes as long as this many mean tasks */
    LONG_TRANSFER_TRIES = 3,
    PUT_OFF_LENGTHS = 8, /* it is put off by this many times its own length */
};

typedef struct {
    dt_searcher *searcher;
    dt_sweeper *sweeper;
    int64_t transfer_bytes; /* what a typical transfer holds */
    int64_t task_ns;
    int64_t pass_count;
    int failed_count; /* of passes since the last gain */
} refiner;

/* The busier of compute and communication, divided among all tasks. At least 1. */
static int64_t mean_task_ns(const dt_tasks *tasks)
{
    int64_t compute_ns = 0;
    int64_t transfer_ns = 0;
    for (uint32_t t = 0; t < tasks->count; t++) {
        compute_ns += tasks->items[t].compute_ns;
        transfer_ns += tasks->items[t].transfer_ns;
    }
    return dt_max(compute_ns, transfer_ns) / dt_max(tasks->count, 1) + 1;
}

static refiner refiner_new(dt_searcher *s, dt_arena *arena)
{
    double byte_ns = 0;
    double transfer_ns = 1;
    for (uint32_t t = 0; t < s->tasks->count; t++) {
        double own_ns = (double)s->tasks->items[t].transfer_ns;
        byte_ns += (double)dt_tasks_own_bytes(s->tasks, t) * own_ns;
        transfer_ns += own_ns;
    }
    return (refiner){.searcher = s,
                     .sweeper = dt_sweeper_new(s->tasks, arena),
                     .transfer_bytes = (int64_t)(byte_ns / transfer_ns) + 1,
                     .task_ns = mean_task_ns(s->tasks)};
}

static int random_below(dt_searcher *s, int bound)
{
    return (int)dt_random_below(&s->random, (uint64_t)bound);
}

/* To hold a typical transfer's bytes during one task costs from an eighth of its time to all. */
static void sweep_latest(refiner *r, bool backwards)
{
    dt_searcher *s = r->searcher;
    const dt_tasks *tasks = backwards ? s->mirror : s->tasks;
    const dt_sweep_rules rules = {
        .limit_bytes = s->limit_bytes,
        .free_bytes = s->limit_bytes - PRICED_TRANSFERS * r->transfer_bytes,
        .ns_per_byte = (double)r->task_ns / (double)r->transfer_bytes / (1 << random_below(s, 4)),
    };
    dt_tasks_orient(tasks, s->latest.order, s->result);
    dt_sweep(r->sweeper, tasks, rules, s->result);
    dt_tasks_orient(tasks, s->result, s->latest.order);
    s->latest.step_ns = dt_scorer_step(&s->scorer, s->latest.order);
    s->latest.peak_bytes = dt_scorer_peak(&s->scorer, s->latest.order);
    dt_candidate_keep_better(s->tasks, &s->latest, s->limit_bytes, &s->best);
}

static void go_back_to_best(refiner *r)
{
    dt_candidate_copy(r->searcher->tasks, &r->searcher->best, &r->searcher->latest);
    r->failed_count = 0;
}

/* Each pass continues from the one before, even if that was slower. */
static void refine(refiner *r, int64_t pass_count, int64_t gap_parts)
{
    dt_searcher *s = r->searcher;
    for (; pass_count > 0 && dt_searcher_has_gap(s, gap_parts); pass_count--) {
        if (r->failed_count >= BEFORE_GOING_BACK)
            go_back_to_best(r);
        int64_t best_ns = s->best.step_ns;
        dt_pass settings = {.backwards = r->pass_count++ % 2 == 0};
        if (r->pass_count % BETWEEN_SWEEPS == 0)
            sweep_latest(r, settings.backwards);
        /* Mostly the plain rules: only half the passes vary the first, and fewer the others. */
        settings.compute_impatience = 4 * random_below(s, 2);
        settings.transfer_impatience = 4 * (int)dt_max(0, random_below(s, 6) - 3);
        settings.queues = (dt_queues)dt_max(0, random_below(s, 8) - 5);
        settings.opening_share = random_below(s, 4) ? 0 : 8;
        settings.opens_with_other_streams = random_below(s, 2);
        dt_pass_run(s, settings, s->limit_bytes);
        r->failed_count = s->best.step_ns < best_ns ? 0 : r->failed_count + 1;
    }
}

/* The most tasks of the own order that can be taken out of the guard's reference and run first. */
static uint32_t longest_beginning(dt_memory_guard *guard, int64_t limit_bytes)
{
    uint32_t length = 0;
    for (uint32_t k = 0; k < guard->tasks->count && guard->peak_bytes <= limit_bytes; k++) {
        uint32_t blocker;
        (void)dt_memory_guard_take(guard, dt_tasks_natural(guard->tasks, k), DT_UNLIMITED,
                                   &blocker);
        length = dt_memory_guard_planned_peak(guard) <= limit_bytes ? k + 1 : length;
    }
    return length;
}

dt_status dt_splice_own_order(const dt_tasks *tasks, const dt_tasks *mirror, int64_t limit_bytes,
                              const uint32_t *from, uint32_t *to, dt_error *err)
{
    dt_arena arena = {0};
    dt_memory_guard guard;
    dt_memory_guard_init(&guard, tasks, &arena);
    uint32_t *reference = DT_NEW(&arena, uint32_t, tasks->count);
    bool failed = arena.failed;
    const dt_tasks *const directions[] = {tasks, mirror};
    for (size_t k = 0; !failed && k < DT_COUNT(directions); k++, from = to) {
        const dt_tasks *it = directions[k];
        dt_tasks_orient(it, from, reference);
        dt_memory_guard_start(&guard, it, reference);
        uint32_t length = longest_beginning(&guard, limit_bytes);
        for (uint32_t t = 0; t < it->count; t++)
            to[t] = t;
        for (uint32_t position = 0, next = length; position < it->count; position++)
            if (dt_tasks_natural(it, reference[position]) >= length)
                to[dt_tasks_natural(it, next++)] = reference[position];
    }
    dt_arena_free(&arena);
    return failed ? DT_NO_MEMORY(err) : DT_OK;
}

/* Goes on from a new start, in the other direction than its last pass. */
static void refine_start(refiner *r, bool was_backwards)
{
    r->pass_count = was_backwards;
    r->failed_count = 0;
    refine(r, AFTER_EACH_START, CLOSE_ENOUGH);
}

static void start_afresh(refiner *r, bool backwards)
{
    const dt_pass passes[] = {
        {.backwards = backwards, .guide = DT_FROM_START, .reference = DT_FROM_MIN_PEAK},
        {.backwards = !backwards, .reference = backwards ? DT_FROM_LATEST : DT_FROM_MIN_PEAK},
    };
    dt_passes_run(r->searcher, passes, DT_COUNT(passes));
    refine_start(r, !backwards);
}

static dt_status start_near_own_order(refiner *r, bool backwards, dt_error *err)
{
    dt_searcher *s = r->searcher;
    DT_TRY(
        dt_splice_own_order(s->tasks, s->mirror, s->limit_bytes, s->min_peak.order, s->other, err));
    dt_pass settings = {.backwards = backwards, .guide = DT_FROM_OTHER, .reference = DT_FROM_OTHER};
    settings.is_just_in_time = random_below(s, 2);
    settings.saves_memory_for_transfers = random_below(s, 2);
    settings.compute_impatience = DT_FULL_PATIENCE * random_below(s, 2);
    settings.transfer_impatience = settings.compute_impatience;
    dt_pass_run(s, settings, s->limit_bytes);
    refine_start(r, backwards);
    return DT_OK;
}

/* An order that was shaped by less memory may never learn to use more, so some passes start anew.
 * Near the bound there is little to gain, and fewer do. */
static dt_status search_at_limit(refiner *r, int rise, dt_error *err)
{
    dt_searcher *s = r->searcher;
    bool is_far = dt_searcher_has_gap(s, DT_SEARCH_MARGIN);
    if (rise % (is_far ? 2 : 4) == 0)
        start_afresh(r, rise == 0 || random_below(s, 2));
    if (is_far || rise % 4 == 2)
        DT_TRY(start_near_own_order(r, random_below(s, 2), err));
    go_back_to_best(r);
    int64_t count = s->tasks->count;
    int64_t passes = is_far ? dt_min(LIMIT_BUDGET_TASKS / count, count / TASKS_PER_PASS) : 0;
    refine(r, dt_max(passes, rise ? AT_EACH_LIMIT : AT_LOWEST_LIMIT), CLOSE_ENOUGH);
    return DT_OK;
}

/* `min_peak` comes in as it was found. The first start has it so, and the others straightened. */
static dt_status climb(refiner *r, int64_t limit_bytes, dt_error *err)
{
    dt_searcher *s = r->searcher;
    int64_t lowest_bytes = s->limit_bytes = s->min_peak.peak_bytes;
    s->random = (dt_random){0};
    s->min_peak.step_ns = dt_scorer_step(&s->scorer, s->min_peak.order);
    dt_candidate_copy(s->tasks, &s->min_peak, &s->best);
    start_afresh(r, false);
    DT_TRY(dt_min_peak_straighten(s->tasks, s->min_peak.order, err));
    DT_TRY(search_at_limit(r, 0, err));
    for (int rise = 1; s->limit_bytes < limit_bytes && dt_searcher_has_gap(s, CLOSE_ENOUGH);
         rise++) {
        int64_t rise_bytes =
            r->transfer_bytes / FIRST_RISE + (s->limit_bytes - lowest_bytes) / 3 + 1;
        int64_t left_bytes = limit_bytes - s->limit_bytes;
        s->limit_bytes += rise < MAX_RISES ? dt_min(rise_bytes, left_bytes) : left_bytes;
        DT_TRY(search_at_limit(r, rise, err));
    }
    s->limit_bytes = limit_bytes;
    return DT_OK;
}

static dt_status climb_from_lowest_peak(dt_searcher *s, dt_arena *arena, dt_error *err)
{
    refiner r = refiner_new(s, arena);
    dt_candidate earlier = {.order = DT_NEW(arena, uint32_t, s->tasks->count)};
    if (arena->failed)
        return DT_NO_MEMORY(err);
    dt_candidate_copy(s->tasks, &s->best, &earlier);
    int64_t limit_bytes = s->limit_bytes;
    dt_candidate *lowest = &s->latest;
    DT_TRY(dt_min_peak_order(s->tasks, s->mirror, 0, LOWEST_PEAK_BUDGET_TASKS, lowest->order,
                             &lowest->peak_bytes, err));
    if (lowest->peak_bytes <= limit_bytes)
        dt_candidate_copy(s->tasks, lowest, &s->min_peak);
    DT_TRY(climb(&r, limit_bytes, err));
    dt_candidate_keep_better(s->tasks, &s->best, limit_bytes, &earlier);
    dt_candidate_copy(s->tasks, &earlier, &s->best);
    return DT_OK;
}

dt_status dt_tight_climb(dt_searcher *s, dt_error *err)
{
    dt_arena arena = {0};
    dt_status status = climb_from_lowest_peak(s, &arena, err);
    dt_arena_free(&arena);
    return status;
}

dt_status dt_tight_refine(dt_searcher *s, int64_t pass_count, dt_error *err)
{
    dt_arena arena = {0};
    refiner r = refiner_new(s, &arena);
    bool failed = arena.failed;
    if (!failed) {
        go_back_to_best(&r);
        refine(&r, pass_count, DT_NEGLIGIBLE_GAP);
    }
    dt_arena_free(&arena);
    return failed ? DT_NO_MEMORY(err) : DT_OK;
}

/* Writes `other`: the min-peak order with the transfer put off, along with any task that only feeds
 * it. False if that does not fit, or if most of the tasks behind it had to come along. */
static bool put_off(dt_searcher *s, uint32_t transfer, int64_t length_tasks, bool *is_dragged)
{
    const dt_tasks *tasks = s->tasks;
    uint32_t first = transfer;
    DT_EACH (earlier, tasks->before, transfer)
        first = dt_lists_length(tasks->after, *earlier) == 1 ? *earlier : first;
    uint32_t behind = 0;
    while (s->min_peak.order[tasks->count - 1 - behind] != first)
        behind++;
    uint32_t distance = (uint32_t)dt_min(behind, PUT_OFF_LENGTHS * length_tasks);
    dt_move_task(s->mirror, s->min_peak.order, behind, behind - distance, is_dragged, s->other);
    uint32_t dragged_count = 0;
    for (uint32_t t = 0; t < tasks->count; t++)
        dragged_count += is_dragged[t];
    return dragged_count < distance / 2 && dt_scorer_peak(&s->scorer, s->other) <= s->limit_bytes;
}

dt_status dt_tight_put_off_long_transfers(dt_searcher *s, dt_error *err)
{
    static const dt_pass passes[] = {
        {.backwards = true, .guide = DT_FROM_OTHER, .reference = DT_FROM_OTHER, .opening_share = 8},
        {.backwards = false},
    };
    dt_arena arena = {0};
    const dt_tasks *tasks = s->tasks;
    bool *is_dragged = DT_NEW(&arena, bool, tasks->count);
    dt_heap longest = {DT_NEW(&arena, dt_ranked, tasks->transfer_count), 0};
    bool failed = arena.failed;
    int64_t task_ns = mean_task_ns(tasks);
    for (uint32_t t = 0; !failed && t < tasks->count; t++)
        if (tasks->items[t].transfer_ns / task_ns >= LONG_TRANSFER_TASKS)
            dt_heap_push(&longest, -tasks->items[t].transfer_ns / task_ns, t);
    for (int k = 0; k < LONG_TRANSFER_TRIES && longest.count > 0; k++) {
        dt_ranked transfer = dt_heap_pop(&longest);
        if (put_off(s, transfer.task, -transfer.key, is_dragged))
            dt_passes_run(s, passes, DT_COUNT(passes));
    }
    dt_arena_free(&arena);
    return failed ? DT_NO_MEMORY(err) : DT_OK;
}
