/* Finds the outline and the interleaving policy with the shortest step. It starts from 1F1B, adds
 * one technique at a time, and keeps the best result so far as a baseline. It ends with hill
 * climbing. The plan is the last baseline, so it is no slower than the others. */
#ifndef DT_SCHEDULER_STEP_SEARCH_H
#define DT_SCHEDULER_STEP_SEARCH_H

#include "scheduler/step/experts.h"
#include "scheduler/step/interleave.h"

typedef enum {
    DT_BASELINE_1F1B,        /* on consecutive stages, as they were traced */
    DT_BASELINE_SCHEDULED,   /* each phase is reordered */
    DT_BASELINE_NAMED,       /* the best named schedule */
    DT_BASELINE_NAMED_ONCE,  /* gathers and reductions are hoisted */
    DT_BASELINE_OVERLAPPED,  /* those overlap the stage's own compute */
    DT_BASELINE_SEARCHED,    /* searched schedules, and finer levels of hoisting */
    DT_BASELINE_MEGATRON,    /* its overlap for experts, which takes over no earlier result */
    DT_BASELINE_MULTIPLEXED, /* actions are interleaved */
    DT_BASELINE_COUNT
} dt_baseline;

typedef struct {
    const dt_outline *outline; /* NULL if there is none */
    dt_interleave_policy policy;
    int64_t step_ns, peak_bytes;
    bool fits;
    int64_t stressed_ns;
    bool is_sampled; /* the figures are extended from a trial with fewer microbatches */
} dt_step_outcome;

#define DT_NO_CAP DT_MAX_TOTAL_BYTES
enum { DT_MAX_LAYOUTS = 3 };

/* One stage's templates and variants, each built when it is first needed. */
typedef struct {
    dt_hoisting hoisting;
    dt_template templates[DT_HOIST_COUNT];
    uint32_t numbers[DT_HOIST_COUNT]; /* of those, by dt_template_number() */
    const dt_variant *variants[DT_GRAIN_COUNT][DT_HOIST_COUNT][DT_ORDER_STYLE_COUNT];
} dt_stage_cache;

/* Starts zeroed, but for its inputs, which come first. */
typedef struct {
    const dt_stages *stages;
    const dt_coster *coster;
    uint32_t width; /* how many processes share each rank */
    /* Each process's memory. A limit in the options outranks it; +0% there is 1F1B's peak. */
    int64_t cap_bytes;
    const dt_options *options;
    bool is_coarse;     /* each segment of compute is to be one call of a compiled function */
    dt_host_model host; /* read only if so */
    /* Unless NULL, these take the place of `coster`. The first is by stage. */
    const dt_coster *template_costers, *layout_coster;

    dt_stage_cache *caches;
    dt_names template_keys;
    dt_step_layout layouts[DT_MAX_LAYOUTS];
    uint32_t layout_count;
    uint32_t open_count; /* the plan may use so many of them; one more may be there for 1F1B */
    dt_step_outcome baselines[DT_BASELINE_COUNT];
    dt_expert_overlap experts;
    dt_interleaving confirmed; /* in a long step, the last one that was to be the plan */
    dt_arena arena;
} dt_step_search;

/* Whether the baseline applies to this job. Even then, nothing may have fitted. */
static inline bool dt_step_search_offers(const dt_step_search *search, dt_baseline baseline)
{
    return baseline != DT_BASELINE_MEGATRON || search->experts == DT_EXPERTS_CAN_OVERLAP;
}

/* The microbatches of a trial in a long step, or 0 if trials take all of them. */
uint32_t dt_sample_microbatches(const dt_stages *stages);

/* DT_ERR_INFEASIBLE names the least cap that fits. Free the search whatever the status. */
dt_status dt_step_search_run(dt_step_search *search, dt_error *err);
void dt_step_search_free(dt_step_search *search);

/* After a search: the outline to compare its result with. It has the same layout and hoisting, but
 * the traced orders, under 1F1B or else the next named schedule that suits the layout. */
dt_status dt_step_search_reference(dt_step_search *search, dt_outline *out, dt_error *err);

/* Frees the templates that no baseline from `first` on uses. No other can be run after that. */
void dt_step_search_keep(dt_step_search *search, dt_baseline first);

/* Instead of a search: the stages as they were traced, on the file's placement. The outline gets
 * only its layout and variants. */
dt_status dt_step_search_skip(dt_step_search *search, dt_outline *out, dt_error *err);

#endif
