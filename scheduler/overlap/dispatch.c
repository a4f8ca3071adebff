/* Each decision looks at a bounded number of tasks, which keeps a pass linear. A task's priority is
 * its index among all tasks, sorted by stream and then by urgency: lower goes first. */
#include "scheduler/overlap/dispatch.h"

#include "core/base/bitset.h"
#include "core/base/heap.h"
#include "core/base/number.h"
#include "scheduler/overlap/memory_guard.h"

/* Each decision looks at a bounded number of tasks, which keeps a pass linear. */
enum {
    MAX_SCANNED = 32,   /* ready tasks of one stream */
    MAX_WEIGHED = 6,    /* of those, the ones that memory does not block */
    MAX_LOOKAHEAD = 24, /* more urgent transfers that a filler could delay */
    MAX_WAITS_SEEN = 7, /* the top three levels of the heap */
};

/* A feeder is a short computation that only leads to one transfer, such as the cast of a weight
 * shard. A stream that would go idle may call for it out of turn. */
enum { FEEDER_SHARE_OF_TRANSFER = 8, MAX_FEEDER_DEPTH = 4 };

typedef struct {
    uint32_t priority;
    uint32_t unmet;   /* dependencies not yet taken */
    uint32_t unarmed; /* the same, without the feeders that could run now */
    uint32_t blocker; /* memory blocks it until this task is taken, or live bytes fall */
    int64_t blocked_at_bytes;
    bool is_blocked_as_filler;
    bool is_held_back; /* until it is nearly due */
    uint32_t feeds;    /* for a feeder, the transfer */
    uint32_t feeder_depth;
    int64_t feed_ns; /* for a transfer: its feeders that have not run */
    int64_t end_ns;
    int64_t wait_tail_ns; /* the longest tail among its waits */
} task_state;

/* A stream's tasks have the priorities from `first` up to `end`. */
typedef struct {
    uint32_t first; /* not yet taken */
    uint32_t end;
    int64_t clock_ns;
} stream_state;

struct dt_dispatcher {
    const dt_tasks *tasks;
    const dt_policy *policy;
    dt_memory_guard guard;
    task_state *states;
    stream_state *streams;
    uint32_t *hungry_streams;
    dt_ranked *ranked;
    dt_bitset ready, remaining; /* of priorities */
    dt_heap waits;              /* by the time at which they would no longer stall */
    uint32_t *order;
    uint32_t taken_count;
    int64_t now_ns;
    int64_t projected_ns; /* negative when out of date */
    bool met_limit;
};

dt_dispatcher *dt_dispatcher_new(const dt_tasks *tasks, dt_arena *arena)
{
    dt_dispatcher *d = DT_NEW(arena, dt_dispatcher, 1);
    if (!d)
        return NULL;
    dt_memory_guard_init(&d->guard, tasks, arena);
    d->states = DT_NEW(arena, task_state, tasks->count);
    d->streams = DT_NEW(arena, stream_state, tasks->stream_count);
    d->hungry_streams = DT_NEW(arena, uint32_t, tasks->stream_count);
    d->ranked = DT_NEW(arena, dt_ranked, tasks->count);
    d->waits.items = DT_NEW(arena, dt_ranked, tasks->count);
    d->ready = dt_bitset_new(arena, tasks->count);
    d->remaining = dt_bitset_new(arena, tasks->count);
    return d;
}

static void sort_tasks(dt_dispatcher *d)
{
    const dt_tasks *tasks = d->tasks;
    memset(d->streams, 0, tasks->stream_count * sizeof *d->streams);
    for (uint32_t t = 0; t < tasks->count; t++)
        d->streams[tasks->items[t].stream].end++;
    for (uint32_t s = 0, first = 0; s < tasks->stream_count; s++) {
        d->streams[s].first = first;
        first += d->streams[s].end;
        d->streams[s].end = d->streams[s].first;
    }
    for (uint32_t position = 0; position < tasks->count; position++) {
        uint32_t t = d->policy->reference[position];
        d->ranked[d->streams[tasks->items[t].stream].end++] =
            (dt_ranked){-d->policy->tail_ns[t], t};
    }
    for (uint32_t s = 0; s < tasks->stream_count; s++)
        dt_ranked_sort(d->ranked + d->streams[s].first, d->waits.items,
                       d->streams[s].end - d->streams[s].first);
    for (uint32_t priority = 0; priority < tasks->count; priority++) {
        d->states[d->ranked[priority].task].priority = priority;
        dt_bitset_add(&d->remaining, priority);
    }
}

static uint32_t only_successor(const dt_tasks *tasks, uint32_t t)
{
    return dt_lists_length(tasks->after, t) == 1 ? tasks->after.items[tasks->after.starts[t]]
                                                 : DT_NONE;
}

static void mark_if_feeder(dt_dispatcher *d, uint32_t t)
{
    const dt_task *items = d->tasks->items;
    uint32_t next = only_successor(d->tasks, t);
    if (next == DT_NONE || items[t].awaits != DT_NONE)
        return;
    uint32_t transfer = items[next].stream ? next : d->states[next].feeds;
    if (transfer == DT_NONE || d->states[next].feeder_depth == MAX_FEEDER_DEPTH)
        return;
    int64_t feed_ns = d->states[transfer].feed_ns + items[t].compute_ns;
    if (feed_ns > items[transfer].transfer_ns / FEEDER_SHARE_OF_TRANSFER)
        return;
    d->states[transfer].feed_ns = feed_ns;
    d->states[t].feeds = transfer;
    d->states[t].feeder_depth = d->states[next].feeder_depth + 1;
}

static void reset_states(dt_dispatcher *d)
{
    const dt_tasks *tasks = d->tasks;
    for (uint32_t position = tasks->count; position-- > 0;) {
        uint32_t t = dt_tasks_natural(tasks, position);
        uint32_t unmet = dt_lists_length(tasks->before, t);
        task_state *state = &d->states[t];
        *state = (task_state){
            .unmet = unmet, .unarmed = unmet, .blocked_at_bytes = INT64_MAX, .feeds = DT_NONE};
        if (!tasks->items[t].stream) {
            mark_if_feeder(d, t);
            continue;
        }
        DT_EACH (later, tasks->after, t) {
            if (tasks->items[*later].awaits != t)
                continue;
            state->wait_tail_ns = dt_max(state->wait_tail_ns, d->policy->tail_ns[*later]);
            state->is_held_back = d->policy->is_just_in_time &&
                                  dt_memory_guard_planned_change(&d->guard, t) +
                                          dt_memory_guard_planned_change(&d->guard, *later) >
                                      0;
        }
    }
}

/* Only feeders are left to run before `t`, so the transfer that it leads to may count as ready. */
static void arm(dt_dispatcher *d, uint32_t t)
{
    while (d->states[t].feeds != DT_NONE) {
        t = only_successor(d->tasks, t);
        if (--d->states[t].unarmed > 0)
            return;
    }
    if (d->tasks->items[t].stream)
        dt_bitset_add(&d->ready, d->states[t].priority);
}

static void make_ready(dt_dispatcher *d, uint32_t t)
{
    const dt_task *task = &d->tasks->items[t];
    if (task->awaits != DT_NONE)
        dt_heap_push(&d->waits, d->states[task->awaits].end_ns, t);
    else if (task->compute_ns == 0 && !task->stream)
        dt_heap_push(&d->waits, 0, t);
    else
        dt_bitset_add(&d->ready, d->states[t].priority);
}

static uint32_t front_task(const dt_dispatcher *d)
{
    return d->policy->reference[d->guard.front];
}

static inline bool is_blocked(const dt_dispatcher *d, uint32_t t)
{
    const task_state *state = &d->states[t];
    return d->guard.live_bytes >= state->blocked_at_bytes && t != front_task(d) &&
           !(state->is_blocked_as_filler && state->priority == d->streams[0].first) &&
           (state->blocker == DT_NONE || !d->guard.is_taken[state->blocker]);
}

static int64_t tail_at(const dt_dispatcher *d, uint32_t priority)
{
    return -d->ranked[priority].key;
}

/* False, and the task is marked as blocked, if memory does not allow it. */
static bool take(dt_dispatcher *d, uint32_t t, bool is_filler)
{
    const dt_task *task = &d->tasks->items[t];
    task_state *state = &d->states[t];
    int64_t limit_bytes = is_filler ? d->policy->filler_limit_bytes : d->policy->limit_bytes;
    if (!dt_memory_guard_take(&d->guard, t, limit_bytes, &state->blocker)) {
        state->is_blocked_as_filler = is_filler;
        state->blocked_at_bytes = d->guard.live_bytes;
        d->met_limit = true;
        return false;
    }
    d->order[d->taken_count++] = t;
    d->projected_ns = -1;
    stream_state *stream = &d->streams[task->stream];
    dt_bitset_remove(&d->ready, state->priority);
    dt_bitset_remove(&d->remaining, state->priority);
    if (state->priority == stream->first)
        stream->first = dt_bitset_next(&d->remaining, state->priority, stream->end);
    d->now_ns += task->compute_ns;
    if (task->stream)
        state->end_ns = stream->clock_ns = dt_max(stream->clock_ns, d->now_ns) + task->transfer_ns;
    if (state->feeds != DT_NONE)
        d->states[state->feeds].feed_ns -= task->compute_ns;
    DT_EACH (later, d->tasks->after, t) {
        if (state->feeds == DT_NONE && --d->states[*later].unarmed == 0)
            arm(d, *later);
        if (--d->states[*later].unmet == 0)
            make_ready(d, *later);
    }
    return true;
}

/* NOLINTNEXTLINE(misc-no-recursion): no deeper than MAX_FEEDER_DEPTH */
static bool take_with_feeders(dt_dispatcher *d, uint32_t t)
{
    DT_EACH (earlier, d->tasks->before, t) {
        if (d->states[t].unmet == 0)
            break;
        if (!d->guard.is_taken[*earlier] && !take_with_feeders(d, *earlier)) {
            d->states[t].blocker = d->states[*earlier].blocker;
            d->states[t].blocked_at_bytes = d->guard.live_bytes;
            return false;
        }
    }
    return take(d, t, false);
}

/* A task that costs no time and no memory is taken as soon as it would not stall. */
static void release_waits(dt_dispatcher *d)
{
    while (d->waits.count > 0 && d->waits.items[0].key <= d->now_ns) {
        uint32_t t = dt_heap_pop(&d->waits).task;
        if (d->guard.is_taken[t])
            continue;
        if (d->tasks->items[t].compute_ns > 0 || dt_memory_guard_change(&d->guard, t) > 0 ||
            !take(d, t, false))
            dt_bitset_add(&d->ready, d->states[t].priority);
    }
}

/* When the step would end if nothing more were delayed. */
static int64_t projected_step(dt_dispatcher *d)
{
    if (d->projected_ns >= 0)
        return d->projected_ns;
    int64_t step_ns = 0;
    for (uint32_t s = 0; s < d->tasks->stream_count; s++) {
        const stream_state *stream = &d->streams[s];
        if (stream->first < stream->end)
            step_ns =
                dt_max(step_ns, dt_max(stream->clock_ns, d->now_ns) + tail_at(d, stream->first));
    }
    for (uint32_t k = 0; k < d->waits.count && k < MAX_WAITS_SEEN; k++)
        step_ns =
            dt_max(step_ns, d->waits.items[k].key + d->policy->tail_ns[d->waits.items[k].task]);
    return d->projected_ns = step_ns;
}

/* Whether starting the transfer of this priority now would make a more urgent one end too late. */
static bool delays_transfers(dt_dispatcher *d, const stream_state *stream, uint32_t priority,
                             int patience)
{
    uint32_t urgent = stream->first;
    if (urgent == priority)
        return false;
    int64_t cost_ns = d->tasks->items[d->ranked[priority].task].transfer_ns;
    int64_t free_ns = dt_max(stream->clock_ns, d->now_ns) + cost_ns;
    int64_t deadline_ns = projected_step(d) + cost_ns * patience / DT_FULL_PATIENCE;
    for (int seen = 0; urgent < priority && seen < MAX_LOOKAHEAD; seen++) {
        if (free_ns + tail_at(d, urgent) <= deadline_ns)
            return false;
        uint32_t t = d->ranked[urgent].task;
        free_ns += d->tasks->items[t].transfer_ns;
        if (free_ns + d->states[t].wait_tail_ns > deadline_ns)
            return true;
        urgent = dt_bitset_next(&d->remaining, urgent + 1, priority);
    }
    return false;
}

/* The stream would stand idle while the feeders of this priority ran. A transfer with shorter
 * feeders can cover that time, if it delays nothing. */
static uint32_t quickest_to_start(dt_dispatcher *d, const stream_state *stream, uint32_t priority)
{
    uint32_t quickest = d->ranked[priority].task;
    int64_t spare_ns = dt_max(0, stream->clock_ns - d->now_ns);
    for (int scanned = 0; scanned < MAX_SCANNED && d->states[quickest].feed_ns > spare_ns;
         scanned++) {
        priority = dt_bitset_next(&d->ready, priority + 1, stream->end);
        if (priority >= stream->end)
            break;
        uint32_t t = d->ranked[priority].task;
        if (d->states[t].feed_ns < d->states[quickest].feed_ns && !is_blocked(d, t) &&
            !delays_transfers(d, stream, priority, 0))
            quickest = t;
    }
    return quickest;
}

/* Whether the transfer could start at the next decision with its own length to spare. */
static bool is_too_early(dt_dispatcher *d, uint32_t t, int64_t horizon_ns)
{
    return d->states[t].is_held_back && horizon_ns < projected_step(d) - d->policy->tail_ns[t] -
                                                         d->states[t].feed_ns -
                                                         d->tasks->items[t].transfer_ns;
}

/* Starts a transfer if the stream would go idle before `horizon_ns`. False if nothing changed. */
static bool feed_stream(dt_dispatcher *d, const stream_state *stream, int64_t horizon_ns)
{
    uint32_t priority = dt_bitset_next(&d->ready, stream->first, stream->end);
    for (int scanned = 0, weighed = 0;
         priority < stream->end && scanned < MAX_SCANNED && weighed < MAX_WEIGHED;
         scanned++, priority = dt_bitset_next(&d->ready, priority + 1, stream->end)) {
        uint32_t t = d->ranked[priority].task;
        if (stream->clock_ns - d->states[t].feed_ns >= horizon_ns)
            return false;
        if (is_blocked(d, t))
            continue;
        weighed++;
        if (is_too_early(d, t, horizon_ns) ||
            delays_transfers(d, stream, priority, d->policy->transfer_patience))
            continue;
        uint32_t taken_count = d->taken_count;
        bool is_critical =
            stream->clock_ns <= d->now_ns &&
            d->now_ns + d->states[t].feed_ns + tail_at(d, priority) >= projected_step(d);
        uint32_t first = is_critical ? quickest_to_start(d, stream, priority) : t;
        if (take_with_feeders(d, first) || (first != t && take_with_feeders(d, t)) ||
            d->taken_count != taken_count)
            return true;
    }
    return false;
}

/* The stream with the most urgent work gets the first claim on memory. */
static bool feed_streams(dt_dispatcher *d, int64_t horizon_ns)
{
    uint32_t count = 0;
    for (uint32_t s = 1; s < d->tasks->stream_count; s++) {
        const stream_state *stream = &d->streams[s];
        if (stream->first >= stream->end ||
            stream->clock_ns - d->states[d->ranked[stream->first].task].feed_ns >= horizon_ns)
            continue;
        d->hungry_streams[count++] = s;
        uint32_t most_urgent = d->hungry_streams[0];
        if (tail_at(d, stream->first) > tail_at(d, d->streams[most_urgent].first)) {
            d->hungry_streams[0] = s;
            d->hungry_streams[count - 1] = most_urgent;
        }
    }
    for (uint32_t k = 0; k < count; k++)
        if (feed_stream(d, &d->streams[d->hungry_streams[k]], horizon_ns))
            return true;
    return false;
}

/* Whether running the task of this priority now would hold up a more urgent wait for too long. */
static bool delays_waits(dt_dispatcher *d, uint32_t priority)
{
    int64_t cost_ns = d->tasks->items[d->ranked[priority].task].compute_ns;
    int64_t free_ns = d->now_ns + cost_ns;
    int64_t allowed_ns = cost_ns * d->policy->compute_patience / DT_FULL_PATIENCE;
    for (uint32_t k = 0; k < d->waits.count && k < MAX_WAITS_SEEN; k++) {
        dt_ranked wait = d->waits.items[k];
        if (wait.key >= free_ns)
            continue;
        int64_t tail_ns = d->policy->tail_ns[wait.task];
        if (tail_ns > tail_at(d, priority) && free_ns + tail_ns > projected_step(d) + allowed_ns)
            return true;
    }
    return false;
}

/* DT_NONE when it is better to stall, or nothing can run. */
static uint32_t choose_compute(dt_dispatcher *d)
{
    const stream_state *stream = &d->streams[0];
    bool saw_blocked = false;
    uint32_t priority = dt_bitset_next(&d->ready, stream->first, stream->end);
    for (int scanned = 0, weighed = 0;
         priority < stream->end && scanned < MAX_SCANNED && weighed < MAX_WEIGHED;
         scanned++, priority = dt_bitset_next(&d->ready, priority + 1, stream->end)) {
        uint32_t t = d->ranked[priority].task;
        if (is_blocked(d, t)) {
            saw_blocked = true;
            continue;
        }
        weighed++;
        if (!delays_waits(d, priority))
            return t;
    }
    /* The next task of the reference order always fits, and following that order frees memory. */
    const dt_task *front = &d->tasks->items[front_task(d)];
    bool front_stalls = front->awaits != DT_NONE && d->states[front->awaits].end_ns > d->now_ns;
    return saw_blocked && !front->stream && !front_stalls ? front_task(d) : DT_NONE;
}

/* Takes a task, marks one as blocked, or moves the clock on. */
static void decide(dt_dispatcher *d)
{
    uint32_t chosen = choose_compute(d);
    int64_t horizon_ns = d->waits.count ? d->waits.items[0].key : INT64_MAX;
    if (chosen != DT_NONE)
        horizon_ns = d->now_ns + d->tasks->items[chosen].compute_ns;
    if (feed_streams(d, horizon_ns))
        return;
    if (chosen != DT_NONE || d->waits.count == 0) {
        uint32_t t = chosen != DT_NONE ? chosen : front_task(d);
        (void)take(d, t, d->states[t].priority != d->streams[0].first);
        return;
    }
    d->now_ns = horizon_ns;
    d->projected_ns = -1;
}

dt_dispatch_result dt_dispatch(dt_dispatcher *dispatcher, const dt_tasks *tasks,
                               const dt_policy *policy, uint32_t *order)
{
    dt_dispatcher *d = dispatcher;
    d->tasks = tasks;
    d->policy = policy;
    d->order = order;
    d->taken_count = d->waits.count = 0;
    d->now_ns = 0;
    d->projected_ns = -1;
    d->met_limit = false;
    dt_memory_guard_start(&d->guard, tasks, policy->reference);
    reset_states(d);
    sort_tasks(d);
    for (uint32_t t = 0; t < tasks->count; t++) {
        if (dt_lists_length(tasks->before, t) == 0) {
            arm(d, t);
            make_ready(d, t);
        }
    }
    for (release_waits(d); d->taken_count < tasks->count; release_waits(d))
        decide(d);
    return (dt_dispatch_result){d->guard.peak_bytes, d->met_limit};
}
