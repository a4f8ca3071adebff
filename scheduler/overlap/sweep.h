/* One sweep through an order, which puts off each task near a stall to wherever that pays most. In
 * a mirror it brings tasks forward.
 *
 * A pass of list scheduling decides everything anew, so what it gains in one layer it may lose in
 * the next. A sweep judges each move by itself. It also gives memory a price, which clears out what
 * was started earlier than it need be, and leaves the next pass room. It ignores contention. */
#ifndef DT_SCHEDULER_OVERLAP_SWEEP_H
#define DT_SCHEDULER_OVERLAP_SWEEP_H

#include "scheduler/overlap/tasks.h"

typedef struct {
    int64_t limit_bytes;
    int64_t free_bytes; /* memory up to here has no price */
    double ns_per_byte; /* the price above it, for each task that runs meanwhile */
} dt_sweep_rules;

typedef struct dt_sweeper dt_sweeper;

/* Working memory for `tasks` or its mirror. Check `arena->failed` afterwards. */
dt_sweeper *dt_sweeper_new(const dt_tasks *tasks, dt_arena *arena);

/* `order` fits the limit, and is rewritten in place. It may get slower. */
void dt_sweep(dt_sweeper *sweeper, const dt_tasks *tasks, dt_sweep_rules rules, uint32_t *order);

#endif
