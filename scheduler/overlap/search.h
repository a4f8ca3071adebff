/* Finds the order of tasks with the shortest step within a memory limit. Among equally fast orders
 * it prefers less memory, and spends memory on slack only where that pays. */
#ifndef DT_SCHEDULER_OVERLAP_SEARCH_H
#define DT_SCHEDULER_OVERLAP_SEARCH_H

#include "scheduler/overlap/bound.h"
#include "scheduler/overlap/candidate.h"
#include "scheduler/overlap/reorder.h"

/* The tasks are numbered as in `goal->start`. `order` comes in as the min-peak order with its peak,
 * which must fit the limit (DT_ONLY_SLACK ignores it), and goes out as the result.
 * `bound` may be NULL. Otherwise it stands in for the goal's, and is raised for the limit.
 * `with_more_memory` may be NULL too. */
dt_status dt_search(const dt_reorder_goal *goal, const dt_tasks *tasks, const dt_tasks *mirror,
                    dt_bound *bound, dt_candidate *order, dt_with_more_memory *with_more_memory,
                    dt_error *err);

#endif
