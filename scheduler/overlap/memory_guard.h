/* Keeps a growing order within its memory limit by construction.
 *
 * It starts from a reference order that fits. A task may be taken out of turn only if the tasks
 * that remain, run in the reference order, still fit. So the first remaining task can always be
 * taken, and a search can always finish. */
#ifndef DT_SCHEDULER_OVERLAP_MEMORY_GUARD_H
#define DT_SCHEDULER_OVERLAP_MEMORY_GUARD_H

#include "scheduler/overlap/tasks.h"

typedef struct {
    const dt_tasks *tasks;
    const uint32_t *reference;
    uint32_t *position; /* by task, in the reference */
    uint32_t front;     /* the position of the first remaining task */
    bool *is_taken;     /* by task */
    int64_t live_bytes, peak_bytes;
    struct dt_user_span *spans;       /* by buffer */
    uint32_t *user_positions;         /* laid out as tasks->users, each list ascending */
    struct dt_memory_change *profile; /* a tree over the reference's positions */
    uint32_t leaf_count;
} dt_memory_guard;

/* Sized for `tasks` or its mirror. Check `arena->failed` afterwards. */
void dt_memory_guard_init(dt_memory_guard *guard, const dt_tasks *tasks, dt_arena *arena);
/* Borrows `reference` until the next start. */
void dt_memory_guard_start(dt_memory_guard *guard, const dt_tasks *tasks,
                           const uint32_t *reference);

/* The peak of the whole order, if the remaining tasks run in their turn. */
int64_t dt_memory_guard_planned_peak(const dt_memory_guard *guard);
/* How much `task` changes the live bytes if it runs in its turn. */
int64_t dt_memory_guard_planned_change(const dt_memory_guard *guard, uint32_t task);
/* How much taking `task` would change the live bytes. */
int64_t dt_memory_guard_change(dt_memory_guard *guard, uint32_t task);

/* Takes `task`, whose dependencies are taken, if that keeps memory within `limit_bytes` up to its
 * place in the reference. Otherwise `*blocker` gets the remaining task at which memory would run
 * out, or DT_NONE if it would run out at once. */
bool dt_memory_guard_take(dt_memory_guard *guard, uint32_t task, int64_t limit_bytes,
                          uint32_t *blocker);

#endif
