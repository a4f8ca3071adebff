/* A shortcut for the proof against deadlock. */
#ifndef DT_CORE_RANKS_LOCKSTEP_H
#define DT_CORE_RANKS_LOCKSTEP_H

#include "core/ranks/job.h"

/* Gives a matched job with one rank for each graph, which borrows from `job` and must not be freed.
 * If it is free of deadlock, so is `job`, but not the other way round. False if there is none, or
 * when out of memory. */
bool dt_job_merge_ranks(const dt_job *job, dt_arena *arena, dt_job *out);

#endif
