/* Improves an order by many small changes, each of which keeps it valid and within the limit. */
#ifndef DT_SCHEDULER_PIPELINE_ANNEAL_H
#define DT_SCHEDULER_PIPELINE_ANNEAL_H

#include "core/base/random.h"
#include "scheduler/pipeline/sweep.h"

/* Replaces the order by the fastest that it meets, with its true step. Stops at `goal_ns`, or when
 * the work is spent. Returns the work done. The heat that it starts with is at most 1; a lower one
 * keeps more of the order as it is. */
int64_t dt_anneal(const dt_pipeline_model *model, dt_sweep *sweep, double heat, int64_t work,
                  int64_t goal_ns, dt_random *random, dt_action_order *order);

/* Uses the slack of an order to free memory sooner and to fuse backwards. It gets no slower. */
void dt_tidy(const dt_pipeline_model *model, dt_sweep *sweep, dt_action_order *order);

#endif
