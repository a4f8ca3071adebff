/* Scores orders of tasks. It gives the simulator's step and peak, but fast enough for a search. */
#ifndef DT_SCHEDULER_OVERLAP_CANDIDATE_H
#define DT_SCHEDULER_OVERLAP_CANDIDATE_H

#include "scheduler/overlap/tasks.h"

typedef struct {
    uint32_t *order;
    int64_t step_ns, peak_bytes;
} dt_candidate;

typedef struct {
    const dt_tasks *tasks;
    int64_t *end_ns;      /* by task */
    int64_t *clock_ns;    /* by stream */
    uint32_t *users_seen; /* by buffer */
    /* Under contention the simulator's own clock scores an order. Otherwise these are NULL. */
    dt_timer *timer;
    dt_program *program; /* its events are those of the last order that was timed */
    dt_program plain, stressed;
} dt_scorer;

/* Check `arena->failed` afterwards. */
dt_scorer dt_scorer_new(const dt_tasks *tasks, dt_arena *arena);

int64_t dt_scorer_step(const dt_scorer *scorer, const uint32_t *order);
/* The step if transfers took half as long again, and each cost were off by up to a fifth. */
int64_t dt_scorer_stressed_step(const dt_scorer *scorer, const uint32_t *order);
int64_t dt_scorer_peak(const dt_scorer *scorer, const uint32_t *order);

void dt_candidate_copy(const dt_tasks *tasks, const dt_candidate *from, dt_candidate *to);
/* Copies `trial` over `best` if it fits and is faster, or is as fast in less memory. */
void dt_candidate_keep_better(const dt_tasks *tasks, const dt_candidate *trial, int64_t limit_bytes,
                              dt_candidate *best);

#endif
