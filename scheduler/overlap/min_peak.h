/* Searches for the min-peak order: the one that needs the least memory, however slow it is. */
#ifndef DT_SCHEDULER_OVERLAP_MIN_PEAK_H
#define DT_SCHEDULER_OVERLAP_MIN_PEAK_H

#include "scheduler/overlap/tasks.h"

/* Writes an order whose peak is at most that of the graph's own. One round always runs. More follow
 * while the peak is above `goal_bytes`, until they have visited about `budget_tasks` tasks. The
 * goal only stops the rounds, so asking again for a peak that they reached always succeeds. */
dt_status dt_min_peak_order(const dt_tasks *tasks, const dt_tasks *mirror, int64_t goal_bytes,
                            int64_t budget_tasks, uint32_t *order, int64_t *peak_bytes,
                            dt_error *err);

/* An order that was chosen for its peak is arbitrary elsewhere. It may put every all-reduce behind
 * the peak, and a pass with it as the reference could not bring one back, because its wait would
 * stay behind. So this runs transfers early where they free what they allocate, which never raises
 * the peak. */
dt_status dt_min_peak_straighten(const dt_tasks *tasks, uint32_t *order, dt_error *err);

#endif
