/* A lower bound from the memory limit. It looks at a task that needs much memory: the pivot.
 *
 * Until the pivot's earliest start, a stream can work only on tasks that come before the pivot, and
 * what those leave live must fit beside it. The stream idles for the rest of that time. This is
 * what exposes a backward's first gather when its peak follows at once. The mirror image covers a
 * peak near the end, behind which little can be put off. Memory that is scarce all through the
 * step, layer after layer, is not seen. */
#ifndef DT_SCHEDULER_OVERLAP_MEMORY_BOUND_H
#define DT_SCHEDULER_OVERLAP_MEMORY_BOUND_H

#include "scheduler/overlap/bound.h"

/* Raises `bound->step_ns` if it can, so that it holds only for orders within the limit. It does not
 * try where an order that fits, and takes `known_step_ns`, shows that there is little to gain. */
dt_status dt_bound_raise_by_memory(dt_bound *bound, int64_t limit_bytes, int64_t known_step_ns,
                                   dt_error *err);

#endif
