/* The longer search for a step that memory holds back.
 *
 * Passes spend memory greedily, so their results scatter, and more memory could give a slower step.
 * Here one search climbs a fixed series of limits, from the lowest peak found. It does the same
 * whatever the user's limit is, and only stops there. So a higher limit gets all the orders that a
 * lower one gets, but for those of the passes at that limit itself. */
#ifndef DT_SCHEDULER_OVERLAP_TIGHT_H
#define DT_SCHEDULER_OVERLAP_TIGHT_H

#include "scheduler/overlap/passes.h"

/* Each of these improves `s->best`. */

dt_status dt_tight_climb(dt_searcher *s, dt_error *err);

/* Goes on from the best order as the climb does, but at the searcher's own limit. */
dt_status dt_tight_refine(dt_searcher *s, int64_t pass_count, dt_error *err);

/* A long reduction blocks its stream, and hiding it takes the memory to prefetch past it. No pass
 * would let the stream do other work first, so this puts it off in the reference and starts anew.
 */
dt_status dt_tight_put_off_long_transfers(dt_searcher *s, dt_error *err);

#endif
