/* The longer search for a step that memory holds back.
 *
 * Passes spend memory greedily, so their results scatter, and more memory could give a slower step.
 * Here one search climbs a fixed series of limits, from the lowest peak found. The user's limit
 * only ends it, and tells it through the bound how much is left to gain. So a higher limit gets the
 * orders that a lower one gets, but for those of the passes at that limit itself. */
#ifndef DT_SCHEDULER_OVERLAP_TIGHT_H
#define DT_SCHEDULER_OVERLAP_TIGHT_H

#include "scheduler/overlap/passes.h"

/* An order that was chosen for its peak may put every weight gradient behind that peak. A pass can
 * bring one back only if the whole gradient would fit there, although only its shard would stay.
 * So this moves many tasks at once: `to` begins with as much of the graph's own order as fits, and
 * then ends with as much. The tasks between are in the order of `from`, which must fit. */
dt_status dt_splice_own_order(const dt_tasks *tasks, const dt_tasks *mirror, int64_t limit_bytes,
                              const uint32_t *from, uint32_t *to, dt_error *err);

/* Each of the others improves `s->best`. */

dt_status dt_tight_climb(dt_searcher *s, dt_error *err);

/* Goes on from the best order as the climb does, but at the searcher's own limit. */
dt_status dt_tight_refine(dt_searcher *s, int64_t pass_count, dt_error *err);

/* A long reduction blocks its stream, and hiding it takes the memory to prefetch past it. No pass
 * would let the stream do other work first, so this puts it off in the reference and starts anew.
 */
dt_status dt_tight_put_off_long_transfers(dt_searcher *s, dt_error *err);

#endif
