/* A lower bound from how little compute can hide behind a late, long transfer: the target.
 *
 * The target's ancestors run before it starts. Other compute can be put off, but then the transfers
 * that it feeds start later too, and each stream has only so much time before the step ends. So
 * the work put off is at most a fractional knapsack on each stream. This is what limits a backward
 * graph, whose weight gradients take less time to compute than to reduce. */
#ifndef DT_SCHEDULER_OVERLAP_KNAPSACK_BOUND_H
#define DT_SCHEDULER_OVERLAP_KNAPSACK_BOUND_H

#include "scheduler/overlap/bound.h"

/* Compute and its idle time before `until_ns` take at least `finish_ns`. All zero says nothing. */
typedef struct {
    int64_t until_ns, finish_ns;
} dt_known_idle;

/* Raises `*bound_ns` if it can. */
dt_status dt_knapsack_bound(const dt_bound_view *view, dt_known_idle idle, int64_t *bound_ns,
                            dt_error *err);

#endif
