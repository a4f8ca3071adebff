/* Reorders one rank's graph so that compute hides its collectives, within a memory limit.
 *
 * dt_reorder() is the way in. It folds the nodes into tasks (tasks.h), finds an order that fits
 * (min_peak.h), and searches from there (search.h). The search is mostly passes of list scheduling
 * (dispatch.h), which take tasks by urgency (urgency.h) as memory allows (memory_guard.h). Where
 * memory holds the step back, it works its way up from the lowest limit (tight.h). Then it moves
 * single tasks (local_search.h), and adds slack against wrong estimates (slack.h).
 * candidate.h scores an order, and bound.h says how much faster any order could be. */
#ifndef DT_SCHEDULER_OVERLAP_REORDER_H
#define DT_SCHEDULER_OVERLAP_REORDER_H

#include "core/base/options.h"
#include "scheduler/sim/simulate.h"

/* The orders of a job get their slack last, once all ranks agree. With DT_ONLY_SLACK, `start` must
 * fit the limit. */
typedef enum { DT_ALL_STEPS, DT_NO_SLACK, DT_ONLY_SLACK } dt_search_steps;

typedef struct {
    const uint32_t *start; /* valid, also by the cautious rules of precedence.h */
    dt_score start_score;
    bool fixes_collectives; /* they keep the order that they have in `start` */
    dt_search_steps steps;
    int64_t limit_bytes;
    int64_t bound_ns; /* the search stops when it gets here */
    int effort;
    bool is_quick; /* no part of the search may take longer than a few passes */
} dt_reorder_goal;

/* If `start` fits, so does the result, and it is no slower. If nothing that fits is found, the
 * result has the lowest peak found. `order` must not be `start`. `with_more_memory` may be NULL. */
dt_status dt_reorder(const dt_simulator *simulator, const dt_reorder_goal *goal, uint32_t *order,
                     dt_score *score, dt_with_more_memory *with_more_memory, dt_error *err);

/* The same from the graph's own order, for a plan that has that order's score and its limit. It
 * also finds the plan's lower bound, which holds for orders within the limit. */
dt_status dt_reorder_plan(const dt_simulator *simulator, const dt_options *options, dt_plan *plan,
                          dt_error *err);
/* Only that bound, for a plan whose order is given, scored and within its limit. */
dt_status dt_bound_plan(const dt_simulator *simulator, dt_plan *plan, dt_error *err);

/* Returns DT_ERR_INFEASIBLE. `whose` names the peak, as in "the order's peak". */
dt_status dt_refuse_limit(const dt_simulator *simulator, const uint32_t *order, int64_t peak_bytes,
                          int64_t limit_bytes, const char *whose, dt_error *err);

#endif
