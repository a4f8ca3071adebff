/* A move takes a task, and those of its descendants that it meets, past some of the tasks behind
 * it. The order outside that window stays as it is. So the clocks at the window's start and the
 * tails at its end give the move's effect on the step, in time that depends only on the window. */
#include "scheduler/overlap/sweep.h"

#include "core/base/number.h"

#include <string.h>

enum {
    REACH = 32,    /* the longest window, in tasks */
    MAX_MOVED = 6, /* of those */
    MAX_TRIES = 4, /* a task that moved as far as it could may move again */
};

/* There is one more than there are tasks, which stands for the end of the step. */
typedef struct {
    uint32_t position;
    uint32_t moves_in; /* the number of the last trial in which it had to move */
    uint32_t tries_left;
    uint32_t wait, next;      /* for a transfer: its first wait, and the next on its stream */
    int64_t tail_ns;          /* from its start to the end of the step */
    int64_t transfer_tail_ns; /* likewise from the start of its transfer */
    int64_t live_bytes;       /* while it runs */
} task_state;

typedef struct {
    int64_t now_ns;
    int64_t *stream_ns;
    int64_t *end_ns; /* by task, of its transfer */
} clocks;

struct dt_sweeper {
    const dt_tasks *tasks;
    dt_sweep_rules rules;
    uint32_t *order;
    task_state *states;
    uint32_t *users_seen; /* by buffer */
    uint32_t *following;  /* by stream */
    int64_t live_bytes;   /* at the window's start */
    /* At the window's start, and at its end: as it is, without the moved tasks, and with them. */
    clocks start, old, passed, trial;
    uint32_t trial_number;
    uint32_t moved[MAX_MOVED], moved_count;
    uint32_t open[REACH], open_count; /* the window's transfers that matter beyond it */
};

dt_sweeper *dt_sweeper_new(const dt_tasks *tasks, dt_arena *arena)
{
    dt_sweeper *w = DT_NEW(arena, dt_sweeper, 1);
    if (!w)
        return NULL;
    w->states = DT_NEW(arena, task_state, (size_t)tasks->count + 1);
    w->users_seen = DT_NEW(arena, uint32_t, tasks->buffer_count);
    w->following = DT_NEW(arena, uint32_t, tasks->stream_count);
    clocks *all[] = {&w->start, &w->old, &w->passed, &w->trial};
    for (size_t k = 0; k < DT_COUNT(all); k++)
        all[k]->stream_ns = DT_NEW(arena, int64_t, tasks->stream_count);
    w->start.end_ns = w->old.end_ns = DT_NEW(arena, int64_t, tasks->count);
    w->passed.end_ns = w->trial.end_ns = DT_NEW(arena, int64_t, tasks->count);
    return w;
}

static inline void advance(const dt_tasks *tasks, clocks *at, uint32_t t)
{
    const dt_task *task = &tasks->items[t];
    if (task->awaits != DT_NONE)
        at->now_ns = dt_max(at->now_ns, at->end_ns[task->awaits]);
    at->now_ns += task->compute_ns;
    if (task->stream)
        at->end_ns[t] = at->stream_ns[task->stream] =
            dt_max(at->stream_ns[task->stream], at->now_ns) + task->transfer_ns;
}

static inline void copy_clocks(const dt_tasks *tasks, const clocks *from, clocks *to)
{
    to->now_ns = from->now_ns;
    for (uint32_t s = 1; s < tasks->stream_count; s++)
        to->stream_ns[s] = from->stream_ns[s];
}

static int64_t tail_at(const dt_sweeper *w, uint32_t position)
{
    return position < w->tasks->count ? w->states[w->order[position]].tail_ns : 0;
}

/* `following` must hold the first transfer from `end` on, for each stream that the window uses. */
static void measure(dt_sweeper *w, uint32_t first, uint32_t end)
{
    const dt_tasks *tasks = w->tasks;
    task_state *states = w->states;
    int64_t live_bytes = w->live_bytes;
    for (uint32_t position = first; position < end; position++) {
        uint32_t t = w->order[position];
        states[t].position = position;
        states[t].live_bytes = dt_tasks_use_buffers(tasks, t, w->users_seen, &live_bytes);
    }
    int64_t tail_ns = tail_at(w, end);
    for (uint32_t position = end; position-- > first;) {
        uint32_t t = w->order[position];
        const dt_task *task = &tasks->items[t];
        task_state *state = &states[t];
        dt_tasks_unuse_buffers(tasks, t, w->users_seen);
        if (task->stream) {
            state->next = w->following[task->stream];
            w->following[task->stream] = t;
            state->transfer_tail_ns =
                task->transfer_ns +
                dt_max(states[state->wait].tail_ns, states[state->next].transfer_tail_ns);
            tail_ns = dt_max(tail_ns, state->transfer_tail_ns);
        }
        state->tail_ns = tail_ns += task->compute_ns;
        if (task->awaits != DT_NONE)
            states[task->awaits].wait = t;
    }
}

/* How much the move lengthens the longest path through a window that stops before `end`. */
static inline int64_t time_lost_ns(dt_sweeper *w, uint32_t end)
{
    copy_clocks(w->tasks, &w->passed, &w->trial);
    for (uint32_t k = 0; k < w->moved_count; k++)
        advance(w->tasks, &w->trial, w->moved[k]);
    int64_t old_ns = w->old.now_ns + tail_at(w, end);
    int64_t new_ns = w->trial.now_ns + tail_at(w, end);
    uint32_t kept = 0;
    for (uint32_t k = 0; k < w->open_count; k++) {
        uint32_t t = w->open[k];
        const task_state *wait = &w->states[w->states[t].wait];
        const task_state *next = &w->states[w->states[t].next];
        if (wait->position >= end) {
            old_ns = dt_max(old_ns, w->old.end_ns[t] + wait->tail_ns);
            new_ns = dt_max(new_ns, w->trial.end_ns[t] + wait->tail_ns);
        }
        if (next->position >= end) {
            uint32_t stream = w->tasks->items[t].stream;
            old_ns = dt_max(old_ns, w->old.stream_ns[stream] + next->transfer_tail_ns);
            new_ns = dt_max(new_ns, w->trial.stream_ns[stream] + next->transfer_tail_ns);
        }
        w->open[kept] = t;
        kept += wait->position >= end || next->position >= end;
    }
    w->open_count = kept;
    return new_ns - old_ns;
}

/* Runs `t` in its new place. Adds the price of the change in its memory, and says if it fits. */
static inline bool pay_for(dt_sweeper *w, uint32_t t, int64_t *live_bytes, double *cost_ns)
{
    int64_t during_bytes = dt_tasks_use_buffers(w->tasks, t, w->users_seen, live_bytes);
    int64_t added_bytes = dt_max(during_bytes, w->rules.free_bytes) -
                          dt_max(w->states[t].live_bytes, w->rules.free_bytes);
    *cost_ns += w->rules.ns_per_byte * (double)added_bytes;
    return during_bytes <= w->rules.limit_bytes;
}

static bool pay_for_moved(dt_sweeper *w, int64_t live_bytes, double *cost_ns)
{
    bool fits = true;
    for (uint32_t k = 0; k < w->moved_count; k++)
        fits &= pay_for(w, w->moved[k], &live_bytes, cost_ns);
    for (uint32_t k = 0; k < w->moved_count; k++)
        dt_tasks_unuse_buffers(w->tasks, w->moved[k], w->users_seen);
    return fits;
}

static bool must_move(const dt_sweeper *w, uint32_t t)
{
    return w->states[t].moves_in == w->trial_number;
}

/* The end of the window in which it pays most to put off the task at `first`, or 0. */
static uint32_t find_move(dt_sweeper *w, uint32_t first)
{
    const dt_tasks *tasks = w->tasks;
    w->states[w->order[first]].moves_in = ++w->trial_number;
    w->moved_count = w->open_count = 0;
    copy_clocks(tasks, &w->start, &w->old);
    copy_clocks(tasks, &w->start, &w->passed);
    int64_t live_bytes = w->live_bytes;
    double passed_ns = 0;
    double least_ns = 0;
    uint32_t best_end = 0;
    uint32_t end = first;
    while (end < tasks->count && end < first + REACH) {
        uint32_t t = w->order[end++];
        advance(tasks, &w->old, t);
        if (tasks->items[t].stream)
            w->open[w->open_count++] = t;
        if (must_move(w, t)) {
            if (w->moved_count == MAX_MOVED)
                break;
            w->moved[w->moved_count++] = t;
            DT_EACH (later, tasks->after, t)
                w->states[*later].moves_in = w->trial_number;
            continue;
        }
        advance(tasks, &w->passed, t);
        if (!pay_for(w, t, &live_bytes, &passed_ns))
            break;
        double cost_ns = passed_ns + (double)time_lost_ns(w, end);
        if (cost_ns < least_ns && pay_for_moved(w, live_bytes, &cost_ns) && cost_ns < least_ns) {
            least_ns = cost_ns;
            best_end = end;
        }
    }
    while (end-- > first)
        if (!must_move(w, w->order[end]))
            dt_tasks_unuse_buffers(tasks, w->order[end], w->users_seen);
    return best_end;
}

static void move(dt_sweeper *w, uint32_t first, uint32_t end)
{
    uint32_t to = first;
    for (uint32_t position = first; position < end; position++) {
        uint32_t t = w->order[position];
        w->following[w->tasks->items[t].stream] = w->states[t].next;
        if (!must_move(w, t))
            w->order[to++] = t;
        else if (end + MAX_MOVED < first + REACH)
            w->states[t].tries_left = 0;
    }
    memcpy(w->order + to, w->moved, (end - to) * sizeof *w->order);
    measure(w, first, end);
}

/* Gives tries to the tasks within reach of a stall. */
static void choose_tasks(dt_sweeper *w)
{
    const dt_tasks *tasks = w->tasks;
    uint32_t chosen_end = 0;
    copy_clocks(tasks, &w->start, &w->old);
    for (uint32_t position = 0; position < tasks->count; position++) {
        uint32_t t = w->order[position];
        int64_t unstalled_ns = w->old.now_ns + tasks->items[t].compute_ns;
        advance(tasks, &w->old, t);
        if (w->old.now_ns == unstalled_ns)
            continue;
        chosen_end = (uint32_t)dt_max(chosen_end, (int64_t)position - REACH);
        for (; chosen_end < tasks->count && chosen_end < position + REACH; chosen_end++)
            w->states[w->order[chosen_end]].tries_left = MAX_TRIES;
    }
}

static void start_sweep(dt_sweeper *w)
{
    const dt_tasks *tasks = w->tasks;
    w->start.now_ns = w->trial_number = 0;
    w->live_bytes = tasks->start_bytes;
    for (uint32_t t = 0; t <= tasks->count; t++)
        w->states[t] = (task_state){.position = tasks->count, .wait = tasks->count};
    memset(w->users_seen, 0, tasks->buffer_count * sizeof *w->users_seen);
    for (uint32_t s = 0; s < tasks->stream_count; s++) {
        w->following[s] = tasks->count;
        w->start.stream_ns[s] = 0;
    }
    measure(w, 0, tasks->count);
    choose_tasks(w);
}

void dt_sweep(dt_sweeper *sweeper, const dt_tasks *tasks, dt_sweep_rules rules, uint32_t *order)
{
    dt_sweeper *w = sweeper;
    w->tasks = tasks;
    w->rules = rules;
    w->order = order;
    start_sweep(w);
    for (uint32_t position = 0; position < tasks->count;) {
        uint32_t t = order[position];
        uint32_t end = 0;
        if (w->states[t].tries_left > 0) {
            w->states[t].tries_left--;
            end = find_move(w, position);
        }
        if (end) {
            move(w, position, end);
            continue;
        }
        advance(tasks, &w->start, t);
        w->trial.end_ns[t] = w->start.end_ns[t];
        (void)dt_tasks_use_buffers(tasks, t, w->users_seen, &w->live_bytes);
        position++;
    }
}
