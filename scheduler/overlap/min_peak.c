/* Running a group of tasks early never raises memory later on, if the group frees at least what it
 * allocates. Passes that do so, forwards and in the mirror, improve each of several starts: the
 * graph's own order, depth-first orders, the best cut at the peak, and random changes around it. */
#include "scheduler/overlap/min_peak.h"

#include "core/base/number.h"
#include "core/base/random.h"
#include "scheduler/overlap/cut.h"

#include <string.h>

enum {
    MAX_CHAIN = 6,
    MAX_CUTS = 64,
    MIN_ROUNDS = 3,       /* the graph's own order, and the two depth-first ones */
    ROUND_OVERHEAD = 100, /* what a round costs besides its tasks, in tasks */
};

typedef struct {
    uint32_t *tasks; /* forwards */
    int64_t peak_bytes;
    uint32_t peak_count; /* of tasks that reach it */
    uint32_t peak_task;  /* the last of them */
} measured_order;

typedef struct {
    const dt_tasks *directions[2];
    const dt_tasks *tasks; /* of the pass under way, as is the rest */
    uint32_t *unmet;       /* by task */
    uint32_t *users_seen;  /* by buffer */
    uint8_t *marks;        /* by task */
    uint32_t *stack, *guide, *result;
    uint32_t stack_size, result_size;
    int64_t live_bytes;
    dt_random random;
    dt_cut cut;
} minimizer;

enum { TAKEN = 1, STACKED = 2 };

static void start_pass(minimizer *m, bool backwards)
{
    const dt_tasks *tasks = m->tasks = m->directions[backwards];
    memset(m->users_seen, 0, tasks->buffer_count * sizeof *m->users_seen);
    memset(m->marks, 0, tasks->count);
    for (uint32_t t = 0; t < tasks->count; t++)
        m->unmet[t] = dt_lists_length(tasks->before, t);
    m->live_bytes = tasks->start_bytes;
    m->stack_size = m->result_size = 0;
}

/* Returns the bytes live while the task runs. */
static inline int64_t run(minimizer *m, uint32_t t)
{
    DT_EACH (later, m->tasks->after, t)
        m->unmet[*later]--;
    m->result[m->result_size++] = t;
    return dt_tasks_use_buffers(m->tasks, t, m->users_seen, &m->live_bytes);
}

/* The caller restores `live_bytes`. */
static inline void undo_last(minimizer *m)
{
    uint32_t t = m->result[--m->result_size];
    dt_tasks_unuse_buffers(m->tasks, t, m->users_seen);
    DT_EACH (later, m->tasks->after, t)
        m->unmet[*later]++;
}

static inline void consider(minimizer *m, uint32_t t)
{
    if (m->unmet[t] == 0 && !m->marks[t]) {
        m->marks[t] = STACKED;
        m->stack[m->stack_size++] = t;
    }
}

/* Keeps the tasks run from position `first` on, and notes those that they make worth a try. */
static void keep_from(minimizer *m, uint32_t first)
{
    for (uint32_t position = first; position < m->result_size; position++)
        m->marks[m->result[position]] = TAKEN;
    for (uint32_t position = first; position < m->result_size; position++) {
        DT_EACH (later, m->tasks->after, m->result[position])
            consider(m, *later);
        DT_EACH (b, m->tasks->uses, m->result[position])
            if (m->users_seen[*b] + 1 == m->tasks->buffers[*b].user_count)
                DT_EACH (user, m->tasks->users, *b)
                    consider(m, *user);
    }
}

static uint32_t ready_successor(const minimizer *m, uint32_t t)
{
    DT_EACH (later, m->tasks->after, t)
        if (m->unmet[*later] == 0)
            return *later;
    return DT_NONE;
}

/* Runs `t` and the tasks that it frees up, if that lowers memory without passing the ceiling. */
static void try_chain(minimizer *m, uint32_t t, int64_t ceiling_bytes)
{
    uint32_t first = m->result_size;
    int64_t before_bytes = m->live_bytes;
    for (int length = 0; length < MAX_CHAIN && t != DT_NONE; length++) {
        int64_t during_bytes = run(m, t);
        if (during_bytes > dt_max(ceiling_bytes, before_bytes))
            break;
        if (m->live_bytes < before_bytes || (length == 0 && during_bytes == before_bytes)) {
            keep_from(m, first);
            return;
        }
        t = ready_successor(m, t);
    }
    while (m->result_size > first)
        undo_last(m);
    m->live_bytes = before_bytes;
}

static void free_early(minimizer *m, bool backwards, int64_t ceiling_bytes, uint32_t *order)
{
    start_pass(m, backwards);
    dt_tasks_orient(m->tasks, order, m->guide);
    for (uint32_t position = m->tasks->count; position-- > 0;)
        consider(m, m->guide[position]);
    for (uint32_t position = 0; position < m->tasks->count; position++) {
        while (m->stack_size > 0) {
            uint32_t t = m->stack[--m->stack_size];
            if (m->marks[t] == TAKEN)
                continue;
            m->marks[t] = 0;
            try_chain(m, t, ceiling_bytes);
        }
        if (m->marks[m->guide[position]] != TAKEN) {
            (void)run(m, m->guide[position]);
            keep_from(m, m->result_size - 1);
        }
    }
    dt_tasks_orient(m->tasks, m->result, order);
}

static void measure(minimizer *m, measured_order *order)
{
    start_pass(m, false);
    order->peak_bytes = m->live_bytes;
    order->peak_count = 0;
    for (uint32_t position = 0; position < m->tasks->count; position++) {
        int64_t during_bytes =
            dt_tasks_use_buffers(m->tasks, order->tasks[position], m->users_seen, &m->live_bytes);
        order->peak_count = during_bytes > order->peak_bytes ? 0 : order->peak_count;
        order->peak_bytes = dt_max(order->peak_bytes, during_bytes);
        order->peak_count += during_bytes == order->peak_bytes;
        if (during_bytes == order->peak_bytes)
            order->peak_task = order->tasks[position];
    }
}

static void keep_lower(minimizer *m, measured_order *trial, measured_order *best)
{
    measure(m, trial);
    if (trial->peak_bytes < best->peak_bytes ||
        (trial->peak_bytes == best->peak_bytes && trial->peak_count <= best->peak_count)) {
        measured_order beaten = *best;
        *best = *trial;
        *trial = beaten;
    }
}

/* Stacks the next dependency of `t`: first the one with the longest chain behind it, then each. */
static void push_dependencies(minimizer *m, uint32_t t, const uint32_t *depth, uint32_t *cursor)
{
    uint32_t deepest = DT_NONE;
    const dt_lists before = m->tasks->before;
    if (cursor[t] == 0)
        DT_EACH (earlier, before, t)
            if (deepest == DT_NONE || depth[*earlier] > depth[deepest])
                deepest = *earlier;
    uint32_t next = cursor[t]++ == 0 ? deepest : before.items[before.starts[t] + cursor[t] - 2];
    if (next != DT_NONE && m->marks[next] != TAKEN)
        m->stack[m->stack_size++] = next;
}

/* Runs each task only when a result needs it. This undoes an order that starts everything early. */
static void order_by_demand(minimizer *m, bool backwards, uint32_t *order)
{
    start_pass(m, backwards);
    const dt_tasks *tasks = m->tasks;
    uint32_t *depth = m->guide;
    uint32_t *cursor = memset(m->unmet, 0, tasks->count * sizeof *cursor);
    for (uint32_t position = 0; position < tasks->count; position++) {
        uint32_t t = dt_tasks_natural(tasks, position);
        depth[t] = 0;
        DT_EACH (earlier, tasks->before, t)
            depth[t] = depth[*earlier] >= depth[t] ? depth[*earlier] + 1 : depth[t];
    }
    for (uint32_t position = 0; position < tasks->count; position++) {
        if (dt_lists_length(tasks->after, dt_tasks_natural(tasks, position)) == 0)
            m->stack[m->stack_size++] = dt_tasks_natural(tasks, position);
        while (m->stack_size > 0) {
            uint32_t t = m->stack[m->stack_size - 1];
            if (cursor[t] <= dt_lists_length(tasks->before, t)) {
                push_dependencies(m, t, depth, cursor);
                continue;
            }
            m->marks[t] = TAKEN;
            m->result[m->result_size++] = m->stack[--m->stack_size];
        }
    }
    dt_tasks_orient(m->tasks, m->result, order);
}

/* A buffer that is live now and could be freed, chosen with a weight of its size. */
static uint32_t pick_live_buffer(minimizer *m)
{
    uint32_t picked = DT_NONE;
    uint64_t total_bytes = 0;
    for (uint32_t b = 0; b < m->tasks->buffer_count; b++) {
        const dt_buffer *buffer = &m->tasks->buffers[b];
        if (m->users_seen[b] == buffer->user_count || buffer->is_live_at_end ||
            (m->users_seen[b] == 0 && !buffer->is_live_at_start))
            continue;
        uint64_t size_bytes = (uint64_t)buffer->size_bytes;
        total_bytes += size_bytes;
        picked = dt_random_below(&m->random, total_bytes) < size_bytes ? b : picked;
    }
    return picked;
}

/* Moves some tasks, with their ancestors, from behind a point to in front of it. Mostly the point
 * is at the peak, and the tasks are those that would free a buffer. */
static void disturb(minimizer *m, bool backwards, const measured_order *from, uint32_t *to)
{
    start_pass(m, backwards);
    const dt_tasks *tasks = m->tasks;
    dt_tasks_orient(m->tasks, from->tasks, m->guide);
    uint32_t point = 0;
    while (run(m, m->guide[point]) < from->peak_bytes && point + 1 < tasks->count)
        point++;
    uint64_t reach = UINT64_C(1) << dt_random_below(&m->random, 7);
    point -= (uint32_t)dt_random_below(&m->random, reach < point + 1 ? reach : point + 1);
    while (m->result_size > point)
        undo_last(m);

    uint32_t buffer = dt_random_below(&m->random, 4) ? pick_live_buffer(m) : DT_NONE;
    if (buffer == DT_NONE)
        m->marks[m->guide[point + dt_random_below(&m->random, tasks->count - point)]] = TAKEN;
    else
        DT_EACH (user, tasks->users, buffer)
            m->marks[*user] = TAKEN;
    for (uint32_t position = tasks->count; position-- > point;)
        if (m->marks[m->guide[position]] == TAKEN)
            DT_EACH (earlier, tasks->before, m->guide[position])
                m->marks[*earlier] = TAKEN;
    for (int wanted = TAKEN; wanted >= 0; wanted--)
        for (uint32_t position = point; position < tasks->count; position++)
            if (m->marks[m->guide[position]] == wanted)
                m->result[m->result_size++] = m->guide[position];
    dt_tasks_orient(m->tasks, m->result, to);
}

/* Runs `t` and the tasks that it frees up, if that lowers memory, or ends a transfer and leaves
 * memory as it was. Returns whether only the ceiling stood in the way. */
static bool try_balanced_chain(minimizer *m, uint32_t t, int64_t ceiling_bytes)
{
    uint32_t first = m->result_size;
    int64_t before_bytes = m->live_bytes;
    int64_t peak_bytes = 0;
    bool has_waited = false;
    bool is_balanced = false;
    for (int length = 0; length < MAX_CHAIN && t != DT_NONE && !is_balanced; length++) {
        peak_bytes = dt_max(peak_bytes, run(m, t));
        has_waited |= m->tasks->items[t].awaits != DT_NONE;
        is_balanced = m->live_bytes < before_bytes + has_waited;
        t = ready_successor(m, t);
    }
    if (is_balanced && peak_bytes <= ceiling_bytes) {
        keep_from(m, first);
        return false;
    }
    while (m->result_size > first)
        undo_last(m);
    m->live_bytes = before_bytes;
    return is_balanced;
}

/* Chains that find no room queue up in `guide`. After each task, the first of them tries again. */
static void run_balanced_chains_early(minimizer *m, const measured_order *lowest)
{
    start_pass(m, false);
    uint32_t count = m->tasks->count;
    uint32_t queue_start = 0;
    uint32_t queue_length = 0;
    for (uint32_t position = 0; position < count; position++) {
        if (m->marks[lowest->tasks[position]] == TAKEN)
            continue;
        (void)run(m, lowest->tasks[position]);
        keep_from(m, m->result_size - 1);
        if (queue_length > 0) {
            m->stack[m->stack_size++] = m->guide[queue_start++ % count];
            queue_length--;
        }
        while (m->stack_size > 0) {
            uint32_t t = m->stack[--m->stack_size];
            if (m->marks[t] != TAKEN && try_balanced_chain(m, t, lowest->peak_bytes))
                m->guide[(queue_start + queue_length++) % count] = t;
        }
    }
}

/* No order's peak is below this. */
static int64_t floor_bytes(const dt_tasks *tasks)
{
    int64_t permanent_bytes = 0;
    for (uint32_t b = 0; b < tasks->buffer_count; b++)
        if (tasks->buffers[b].is_live_at_start && tasks->buffers[b].is_live_at_end)
            permanent_bytes += tasks->buffers[b].size_bytes;
    int64_t least_bytes = dt_max(tasks->start_bytes, tasks->end_bytes);
    for (uint32_t t = 0; t < tasks->count; t++)
        least_bytes = dt_max(least_bytes, permanent_bytes + dt_tasks_own_bytes(tasks, t));
    return least_bytes;
}

/* Returns the least memory that can be live at the task at the peak. No order's peak is less. */
static int64_t cut_at_peak(minimizer *m, const measured_order *from, uint32_t *to)
{
    dt_cut_start(&m->cut, from->peak_task);
    int64_t least_bytes = dt_cut_least(&m->cut, 1, NULL);
    dt_cut_apply(&m->cut, from->tasks, to);
    return least_bytes;
}

static void improve(minimizer *m, bool backwards, measured_order *trial, measured_order *best)
{
    free_early(m, backwards, best->peak_bytes - 1, trial->tasks);
    free_early(m, !backwards, best->peak_bytes - 1, trial->tasks);
    keep_lower(m, trial, best);
}

/* From round `cuts_from` on, each new peak gets an extra round with its best cut. */
static void run_rounds(minimizer *m, int64_t goal_bytes, int64_t rounds, int64_t cuts_from,
                       measured_order *best, measured_order *trial)
{
    int64_t cuts_left = MAX_CUTS;
    int64_t cut_bytes = INT64_MAX; /* the peak at the last cut */
    for (int64_t round = 1; best->peak_bytes > goal_bytes;) {
        bool backwards = round % 2;
        if (round >= cuts_from && best->peak_bytes < cut_bytes && cuts_left-- > 0) {
            cut_bytes = best->peak_bytes;
            goal_bytes = dt_max(goal_bytes, cut_at_peak(m, best, trial->tasks));
            if (best->peak_bytes <= goal_bytes)
                break;
        } else if (round >= rounds) {
            break;
        } else if (round++ < MIN_ROUNDS) {
            order_by_demand(m, backwards, trial->tasks);
        } else {
            disturb(m, backwards, best, trial->tasks);
        }
        improve(m, backwards, trial, best);
    }
}

static dt_status search(minimizer *m, int64_t goal_bytes, int64_t budget_tasks, dt_arena *arena,
                        measured_order *best, measured_order *trial, dt_error *err)
{
    const dt_tasks *tasks = m->directions[0];
    for (uint32_t t = 0; t < tasks->count; t++)
        best->tasks[t] = trial->tasks[t] = t;
    measure(m, best);
    improve(m, false, trial, best);
    if (best->peak_bytes <= goal_bytes || tasks->count == 0)
        return DT_OK;
    m->cut = dt_cut_new(tasks, arena);
    if (arena->failed)
        return DT_NO_MEMORY(err);
    int64_t rounds = MIN_ROUNDS + budget_tasks / (tasks->count + ROUND_OVERHEAD);
    /* Cuts lower a peak fast, but into a dead end that random changes might have passed. So where a
     * limit must be met, they come last. */
    int64_t cuts_from = goal_bytes > 0 ? rounds : MIN_ROUNDS;
    run_rounds(m, dt_max(goal_bytes, floor_bytes(tasks)), rounds, cuts_from, best, trial);
    return DT_OK;
}

static minimizer minimizer_new(const dt_tasks *tasks, const dt_tasks *mirror, dt_arena *arena)
{
    return (minimizer){
        .directions = {tasks, mirror},
        .unmet = DT_NEW(arena, uint32_t, tasks->count),
        .users_seen = DT_NEW(arena, uint32_t, tasks->buffer_count),
        .marks = DT_NEW(arena, uint8_t, tasks->count),
        .stack = DT_NEW(arena, uint32_t, tasks->count),
        .guide = DT_NEW(arena, uint32_t, tasks->count),
        .result = DT_NEW(arena, uint32_t, tasks->count),
    };
}

dt_status dt_min_peak_order(const dt_tasks *tasks, const dt_tasks *mirror, int64_t goal_bytes,
                            int64_t budget_tasks, uint32_t *order, int64_t *peak_bytes,
                            dt_error *err)
{
    dt_arena arena = {0};
    minimizer m = minimizer_new(tasks, mirror, &arena);
    measured_order best = {.tasks = DT_NEW(&arena, uint32_t, tasks->count)};
    measured_order trial = {.tasks = DT_NEW(&arena, uint32_t, tasks->count)};
    dt_status status = arena.failed
                           ? DT_NO_MEMORY(err)
                           : search(&m, goal_bytes, budget_tasks, &arena, &best, &trial, err);
    if (status == DT_OK) {
        memcpy(order, best.tasks, tasks->count * sizeof *order);
        *peak_bytes = best.peak_bytes;
    }
    dt_arena_free(&arena);
    return status;
}

dt_status dt_min_peak_straighten(const dt_tasks *tasks, uint32_t *order, dt_error *err)
{
    dt_arena arena = {0};
    minimizer m = minimizer_new(tasks, NULL, &arena);
    bool failed = arena.failed;
    if (!failed) {
        measured_order lowest = {.tasks = order};
        measure(&m, &lowest);
        run_balanced_chains_early(&m, &lowest);
        memcpy(order, m.result, tasks->count * sizeof *order);
    }
    dt_arena_free(&arena);
    return failed ? DT_NO_MEMORY(err) : DT_OK;
}
