/* Searches for the order with the lowest peak, time aside. */
#ifndef DT_SCHEDULER_LEAN_H
#define DT_SCHEDULER_LEAN_H

#include "scheduler/tasks.h"

/* Writes an order whose peak is at most that of the graph's own. A few quick passes always run;
 * the search goes on, for as long as `effort` allows, only while the peak is above `goal_bytes`.
 * Its course does not depend on the goal, so asking for the peak that it reached succeeds. */
dt_status dt_lean_order(const dt_tasks *tasks, const dt_tasks *mirror, int64_t goal_bytes,
                        int effort, uint32_t *order, int64_t *peak_bytes, dt_error *err);

#endif
