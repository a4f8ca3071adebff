/* The state of one search, and its passes of list scheduling.
 *
 * A forward pass starts everything as early as it can, so it fills idle time with work from later
 * on. A pass in the mirror fills it with work from earlier, such as weight gradients that can be
 * put off. Alternating the two, each ranked by the last one's result, settles in a few passes. */
#ifndef DT_SCHEDULER_OVERLAP_PASSES_H
#define DT_SCHEDULER_OVERLAP_PASSES_H

#include "scheduler/overlap/candidate.h"
#include "scheduler/overlap/dispatch.h"
#include "scheduler/overlap/urgency.h"

/* Differences below these parts of a step are not worth more passes, or a much longer search. */
enum { DT_NEGLIGIBLE_GAP = 1000, DT_CLEAR_GAP = 200 };
/* A longer search seldom shortens a step by more than one part in this many. */
enum { DT_SEARCH_MARGIN = 50 };

typedef enum {
    DT_FROM_LATEST,
    DT_FROM_START,
    DT_FROM_MIN_PEAK,
    DT_FROM_BEST,
    DT_FROM_OTHER, /* whatever the caller has put in `other` */
} dt_pass_source;

/* All zero is a plain forward pass that continues from the latest order. */
typedef struct {
    bool backwards;
    dt_pass_source guide;     /* ranks the tasks */
    dt_pass_source reference; /* keeps memory within the limit */
    int opening_share;
    bool opens_with_other_streams;
    int compute_impatience, transfer_impatience;
    bool saves_memory_for_transfers;
    dt_queues queues;
    bool is_just_in_time, jitters;
} dt_pass;

typedef struct {
    const dt_tasks *tasks, *mirror;
    const dt_tasks *forwards, *backwards; /* the tasks as passes see them */
    int64_t limit_bytes;                  /* for `best` */
    int64_t bound_ns;
    dt_dispatcher *dispatcher;
    dt_urgency urgency;
    dt_scorer scorer;
    dt_random random;
    dt_candidate best, latest, min_peak;
    uint32_t *start, *other, *guide, *reference, *result;
    bool met_limit;
} dt_searcher;

/* Has no orders yet but `start`. Check `arena->failed` afterwards. */
dt_searcher dt_searcher_new(const dt_tasks *tasks, const dt_tasks *mirror, dt_arena *arena);

static inline int64_t dt_searcher_gap_ns(const dt_searcher *s)
{
    return s->best.step_ns - s->bound_ns;
}

static inline bool dt_searcher_has_gap(const dt_searcher *s, int64_t parts)
{
    return dt_searcher_gap_ns(s) > s->bound_ns / parts;
}

/* Leaves the result in `latest`, and in `best` if it is better. */
void dt_pass_run(dt_searcher *s, dt_pass settings, int64_t limit_bytes);
/* Runs them in turn within the searcher's limit, until the bound is reached. */
void dt_passes_run(dt_searcher *s, const dt_pass *passes, size_t count);

/* Two passes from the best order, with random rules. */
void dt_passes_run_random(dt_searcher *s);

/* Passes ignore contention, so these get tasks that allow for it: either each takes as long as it
 * did in the best order, or all the groups on a link take turns on one stream. */
dt_status dt_passes_allow_for_contention(dt_searcher *s, dt_arena *arena, dt_error *err);

#endif
