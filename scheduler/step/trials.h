/* A trial builds an outline and interleaves it. Results are cached, and work is counted instead of
 * timed, so that the search gives the same plan on every machine. */
#ifndef DT_SCHEDULER_STEP_TRIALS_H
#define DT_SCHEDULER_STEP_TRIALS_H

#include "scheduler/step/search.h"

typedef struct {
    const dt_step_layout *layout;
    const uint8_t *levels; /* of hoisting, by rank */
    dt_order_style style;
    dt_timetable_request request;
} dt_outline_config;

typedef struct {
    dt_outline_config config;
    dt_step_outcome outcome;
} dt_trial;

enum { DT_SEED_COUNT = 4 };

/* Starts zeroed but for its first two fields. */
typedef struct {
    dt_step_search *search;
    uint32_t rank_count;
    int64_t work;
    int grain;                     /* of the variants that are asked for, under coarse cuts */
    dt_trial seeds[DT_SEED_COUNT]; /* where hill climbing starts, the fastest first */
    /* These become seeds if there is work to spare. Their times are without multiplexing. */
    dt_trial deferred[DT_SEED_COUNT];
    struct dt_known_outline *known;
    /* In a long step: the microbatches of a trial, else 0, and each baseline's best estimate. */
    uint32_t sample_count;
    dt_trial shortlist[DT_BASELINE_COUNT];
} dt_trials;

dt_status dt_trials_variant(dt_trials *trials, uint32_t stage, int level, dt_order_style style,
                            const dt_variant **out, dt_error *err);
/* Equal outlines are one object, which the search owns. NULL `levels` means out of memory. */
dt_status dt_trials_outline(dt_trials *trials, const dt_outline_config *config,
                            const dt_outline **out, dt_error *err);
/* If the outcome beats `baseline`, it replaces that, and also later ones if it could be the plan,
 * except Megatron's. An outline that is over the cap gets the memory that it needs. */
dt_status dt_trials_interleave(dt_trials *trials, dt_baseline baseline, const dt_outline *outline,
                               dt_interleave_policy policy, dt_step_outcome *out, dt_error *err);

/* The second half of that, for an outcome that is known. */
void dt_trials_record(dt_trials *trials, dt_baseline baseline, dt_step_outcome outcome);

/* Counts the work of unrolling and checking the result, so that a large job searches less. */
void dt_trials_charge_unrolling(dt_trials *trials);
/* In a long step, forgets the baselines' work, which takes far less time than it counts for. */
void dt_trials_charge_checking(dt_trials *trials);
/* Lowers the count to `percent` of the effort's budget, to leave the rest for what follows. */
void dt_trials_cap_work(dt_trials *trials, int percent);
/* Whether less than `percent` of the effort's budget is spent. */
bool dt_trials_can_go_on(const dt_trials *trials, int percent);

static inline bool dt_trials_fit(const dt_trials *trials, const dt_outline *outline)
{
    return dt_outline_peak(outline) <= trials->search->cap_bytes;
}

/* Multiplexes an outline that fits, and keeps it as a seed if it is among the best. */
dt_status dt_trials_seed(dt_trials *trials, const dt_outline_config *config,
                         const dt_outline *outline, dt_error *err);
/* Keeps a trial that is not yet multiplexed, if it is among the best, to be a seed later. */
void dt_trials_defer(dt_trials *trials, dt_trial it);
/* Improves the seeds for as long as there is work left. */
dt_status dt_trials_climb(dt_trials *trials, dt_error *err);
/* Gives up a little of the plan's speed for less memory, and under coarse cuts for safer overlap.
 */
dt_status dt_trials_settle(dt_trials *trials, dt_error *err);

/* The rest is for long steps (long_step.c). A sample is an outline's first `sample_count`
 * microbatches. */
dt_status dt_sample_outline(dt_trials *trials, const dt_outline *outline,
                            dt_timetable_request request, dt_outline *out, dt_error *err);
/* Turns the step and the peak of a sample's interleaving into guesses for the outline's. */
void dt_sample_extend(const dt_outline *outline, const dt_outline *sample, dt_interleaving *it);
/* Keeps an outline that fits if it has the baseline's best estimate, or may become a seed. */
void dt_trials_shortlist(dt_trials *trials, dt_baseline baseline, const dt_outline_config *config,
                         const dt_outline *outline);
/* Interleaves the plan and the best existing baseline in full, and keeps the faster. */
dt_status dt_trials_confirm(dt_trials *trials, dt_error *err);

#endif
