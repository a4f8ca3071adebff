/* A random walk over orders, one moved task at a time. Passes of list scheduling take memory
 * greedily; on a small graph this can afford to try what they would never choose. */
#ifndef DT_SCHEDULER_OVERLAP_LOCAL_SEARCH_H
#define DT_SCHEDULER_OVERLAP_LOCAL_SEARCH_H

#include "scheduler/overlap/candidate.h"

/* Moves a task earlier, along with the ancestors that it passes. In a mirror it moves later with
 * its descendants, and the positions count from the end. `is_dragged` is working memory, by task.
 */
void dt_move_task(const dt_tasks *tasks, const uint32_t *order, uint32_t from, uint32_t to,
                  bool *is_dragged, uint32_t *result);

/* Improves `best` in step until that reaches `bound_ns`, and in peak. Does nothing on a graph so
 * large that `effort` would not pay for a useful number of moves. */
dt_status dt_local_search(const dt_scorer *scorer, const dt_tasks *mirror, int64_t limit_bytes,
                          int64_t bound_ns, int effort, dt_candidate *best, dt_error *err);

#endif
