/* A step time that no valid order can beat, whatever memory it uses. It is built from each task's
 * earliest start (heads.h), Jackson's rule on each stream (jackson.h), and knapsack_bound.h.
 * memory_bound.h raises it for the orders that fit a limit. */
#ifndef DT_SCHEDULER_OVERLAP_BOUND_H
#define DT_SCHEDULER_OVERLAP_BOUND_H

#include "scheduler/overlap/tasks.h"

/* The problem in one direction of time. The arrays are by task. */
typedef struct {
    dt_tasks tasks;
    const int64_t *head_ns;           /* the earliest start */
    const int64_t *after_transfer_ns; /* the least time after the end of its transfer */
} dt_bound_view;

typedef struct {
    dt_bound_view views[2]; /* forwards, and the mirror */
    int64_t step_ns;
    int64_t unlimited_ns;   /* the same before any limit raised it */
    bool is_mostly_compute; /* no other stream alone gives a higher bound */
} dt_bound;

/* `tasks` may be NULL. Otherwise they are the simulator's in its own order, and save building them
 * again unless they have cautious dependencies. The arrays go in `arena`. */
dt_status dt_bound_find(const dt_simulator *simulator, const dt_tasks *tasks, dt_arena *arena,
                        dt_bound *out, dt_error *err);

/* The idle time of compute that the bound allows for up to `until_ns`. That is all of it if another
 * stream is busier, since then idle compute need not lengthen the step. */
int64_t dt_bound_idle_ns(const dt_bound *bound, int64_t until_ns);

/* The earliest end of a collective, and the least time from there to the end of the step. */
typedef struct {
    int64_t end_ns, after_ns;
} dt_reach;

/* Only the figures of dt_bound_find(). `reaches` is by node, and may be NULL. */
dt_status dt_lower_bound(const dt_simulator *simulator, int64_t *bound_ns, dt_reach *reaches,
                         dt_error *err);

#endif
