/* The graph as the searches see it. A node that takes no time and no memory is best run as soon as
 * it can be, so it is folded into the task that it waits for: about half the nodes of a real graph.
 *
 * A task may wait for a transfer, then computes, then may start a transfer. A buffer is live from
 * its first user to its last. Both rules read the same backwards, so every search can also run on
 * the mirror image of the problem. */
#ifndef DT_SCHEDULER_OVERLAP_TASKS_H
#define DT_SCHEDULER_OVERLAP_TASKS_H

#include "scheduler/sim/simulate.h"

typedef struct {
    int64_t size_bytes;
    bool is_live_at_start, is_live_at_end;
    uint32_t user_count;
} dt_buffer;

typedef struct {
    uint32_t count, transfer_count, buffer_count;
    uint32_t stream_count; /* with the compute stream */
    dt_task *items;
    dt_lists before, after; /* direct dependencies; a wait's include its transfer's task */
    dt_buffer *buffers;
    dt_lists uses, users; /* buffers by task, and tasks by buffer */
    int64_t start_bytes, end_bytes;
    bool is_mirror;
    const dt_task *forward_items; /* `items`, or for a mirror those of the original */
    dt_contention contention;     /* its wire times are by task, forwards */
    const dt_link *links;         /* by stream */
    bool is_cautious;             /* some dependency is there only by the cautious rules */
    bool has_fixed_transfers;     /* dependencies chain all transfers in their given order */
    dt_lists nodes; /* by task; list number `count` has the nodes that come before any task */
} dt_tasks;

typedef struct {
    /* Adds dependencies that the file does not state but a real run relies on; a lower bound must
     * do without them. */
    bool is_cautious;
    const uint32_t *start; /* the order of nodes to number the tasks in; NULL for the graph's own */
    bool fixes_transfers;  /* collectives keep the order that they have there */
} dt_task_rules;

dt_status dt_tasks_build(const dt_simulator *simulator, dt_task_rules rules, dt_arena *arena,
                         dt_tasks *out, dt_error *err);

/* The same problem with time reversed. An order of it, read backwards, is an order of `tasks` with
 * the same peak, and about the same step. */
dt_status dt_tasks_mirror(const dt_tasks *tasks, dt_arena *arena, dt_tasks *out, dt_error *err);

/* The task at `position` in the order of numbering, or in its reverse for a mirror. */
static inline uint32_t dt_tasks_natural(const dt_tasks *tasks, uint32_t position)
{
    return tasks->is_mirror ? tasks->count - 1 - position : position;
}

/* Runs `task`, and returns the bytes that are live meanwhile. `users_seen` is by buffer. */
static inline int64_t dt_tasks_use_buffers(const dt_tasks *tasks, uint32_t task,
                                           uint32_t *users_seen, int64_t *live_bytes)
{
    int64_t during_bytes = *live_bytes;
    int64_t freed_bytes = 0;
    DT_EACH (b, tasks->uses, task) {
        const dt_buffer *buffer = &tasks->buffers[*b];
        uint32_t seen = users_seen[*b]++;
        during_bytes += buffer->size_bytes * ((seen == 0) & !buffer->is_live_at_start);
        freed_bytes +=
            buffer->size_bytes * ((seen + 1 == buffer->user_count) & !buffer->is_live_at_end);
    }
    *live_bytes = during_bytes - freed_bytes;
    return during_bytes;
}

/* Takes that back in `users_seen`. */
static inline void dt_tasks_unuse_buffers(const dt_tasks *tasks, uint32_t task,
                                          uint32_t *users_seen)
{
    DT_EACH (b, tasks->uses, task)
        users_seen[*b]--;
}

static inline int64_t dt_tasks_own_bytes(const dt_tasks *tasks, uint32_t task)
{
    int64_t bytes = 0;
    DT_EACH (b, tasks->uses, task)
        bytes += tasks->buffers[*b].size_bytes;
    return bytes;
}

/* Copies an order, reversed for a mirror, so it converts both to and from the mirror's order. */
void dt_tasks_orient(const dt_tasks *tasks, const uint32_t *from, uint32_t *to);

/* Turns an order of tasks into one of nodes. */
void dt_tasks_expand(const dt_tasks *tasks, const uint32_t *order, uint32_t *node_order);

#endif
