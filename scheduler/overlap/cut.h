/* The least memory that can be live while one task, the pivot, runs.
 *
 * The tasks before the pivot are a set that includes whatever its members depend on. The set that
 * leaves the fewest bytes live is a minimum cut in a network, which a maximum flow finds. Any flow
 * is at most that cut, so the answer is still a lower bound if the search for the flow gives up. */
#ifndef DT_SCHEDULER_OVERLAP_CUT_H
#define DT_SCHEDULER_OVERLAP_CUT_H

#include "scheduler/overlap/tasks.h"

typedef enum { DT_EITHER_SIDE, DT_BEFORE_PIVOT, DT_AFTER_PIVOT } dt_side;

typedef struct {
    const dt_tasks *tasks; /* not a mirror */
    uint8_t *sides;        /* by task: a dt_side. The pivot counts as after itself. */
    uint32_t pivot;
    struct dt_network *network;
} dt_cut;

/* Check `arena->failed` afterwards. */
dt_cut dt_cut_new(const dt_tasks *tasks, dt_arena *arena);

/* Puts the pivot's ancestors before it and its descendants after it. */
void dt_cut_start(dt_cut *cut, uint32_t pivot);

/* A lower bound on `scale` times the live bytes, plus the prices of the tasks before the pivot.
 * `prices` is by task, is read only where the side is open, and may be NULL. The scaled sizes and
 * the prices must each sum to at most DT_MAX_TOTAL_BYTES. */
int64_t dt_cut_least(dt_cut *cut, int64_t scale, const int64_t *prices);

/* Whether a task comes before the pivot in the best set that dt_cut_least() found. */
bool dt_cut_is_before(const dt_cut *cut, uint32_t task);

/* Changes an order so that just that set comes before the pivot. Tasks that were behind it move as
 * one block to the first place that their dependencies allow, since they may need room to run. */
void dt_cut_apply(const dt_cut *cut, const uint32_t *from, uint32_t *to);

/* Fixes the side of each task that would otherwise add over `spare` to what dt_cut_least() gave. */
void dt_cut_fix_sides(dt_cut *cut, int64_t spare);

#endif
