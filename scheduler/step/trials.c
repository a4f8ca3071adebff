#include "scheduler/step/trials.h"

/* The unit of work is interleaving one segment. These say what other tasks cost in that unit. */
enum {
    WORK_PER_EFFORT = 28 * 1000 * 1000,
    MIN_INTERLEAVE_WORK = 50000,
    WORK_PER_COARSE_SEGMENT = 3,
    WORK_PER_SAMPLED_SEGMENT = 2, /* to leave time for the trials in full that follow */
    WORK_PER_UNROLLED_NODE = 8,
    WORK_PER_COMPACT_NODE = 5,
    WORK_PER_TRACED_NODE = 10,
    WORK_PER_SCHEDULED_NODE = 60,
    WORK_PER_SEARCHED_RUN = 300,
    WORK_PER_LONG_SEARCHED_RUN = 100 /* much of a search does not grow with the step */
};

typedef struct known_outcome {
    dt_step_outcome outcome;
    struct known_outcome *next;
} known_outcome;

typedef struct dt_known_outline {
    dt_outline outline;
    dt_timetable_request request;
    dt_outline sample; /* in a long step, once it has had a trial */
    known_outcome *outcomes;
    struct dt_known_outline *next;
} known_outline;

static dt_status build_template(dt_step_search *search, uint32_t stage, int level, dt_error *err)
{
    dt_stage_cache *cache = &search->caches[stage];
    DT_TRY(dt_template_build(search->stages, stage, &cache->hoisting, level,
                             search->template_costers ? &search->template_costers[stage]
                                                      : search->coster,
                             &cache->templates[level], err));
    cache->numbers[level] = dt_template_number(&cache->templates[level], &search->template_keys);
    return cache->numbers[level] == DT_NONE ? DT_NO_MEMORY(err) : DT_OK;
}

/* Most stages of a deep model are alike, and one may have this variant already. */
static const dt_variant *find_twin(const dt_trials *trials, uint32_t stage, int level,
                                   dt_order_style style)
{
    const dt_stage_cache *caches = trials->search->caches;
    for (const dt_stage_cache *it = caches; it < caches + trials->search->stages->count; it++)
        if (it->variants[trials->grain][level][style] &&
            it->numbers[level] == caches[stage].numbers[level])
            return it->variants[trials->grain][level][style];
    return NULL;
}

dt_status dt_trials_variant(dt_trials *trials, uint32_t stage, int level, dt_order_style style,
                            const dt_variant **out, dt_error *err)
{
    dt_step_search *search = trials->search;
    dt_stage_cache *cache = &search->caches[stage];
    level = cache->hoisting.first_equal[level];
    const dt_template *template = &cache->templates[level];
    if (!template->graph)
        DT_TRY(build_template(search, stage, level, err));
    const dt_variant **known = &cache->variants[trials->grain][level][style];
    if (!*known) {
        dt_variant *variant = DT_NEW(&search->arena, dt_variant, 1);
        if (!variant)
            return DT_NO_MEMORY(err);
        const dt_order_rules rules = {style, search->options->effort, search->is_coarse,
                                      trials->grain};
        const dt_variant *twin = find_twin(trials, stage, level, style);
        if (twin)
            *variant = *twin;
        else
            DT_TRY(dt_variant_build(template, rules, &search->host, &search->arena, variant, err));
        variant->template = template;
        *known = variant;
        bool is_quick =
            rules.is_coarse || !dt_order_is_searched(style) || (twin && trials->sample_count);
        trials->work += (int64_t) template->graph->node_count *
                        (is_quick ? WORK_PER_TRACED_NODE : WORK_PER_SCHEDULED_NODE);
    }
    *out = *known;
    return DT_OK;
}

static bool are_equal(const dt_outline *a, const dt_outline *b, uint32_t rank_count)
{
    uint32_t count = a->starts[rank_count];
    if (a->layout != b->layout || count != b->starts[rank_count])
        return false;
    for (uint32_t s = 0; s < a->layout->pipeline.stage_count; s++)
        if (a->variants[s] != b->variants[s])
            return false;
    for (uint32_t at = 0; at < count; at++)
        if (a->actions[at].body != b->actions[at].body ||
            a->actions[at].microbatch != b->actions[at].microbatch ||
            a->actions[at].opens_pair != b->actions[at].opens_pair)
            return false;
    return true;
}

dt_status dt_trials_outline(dt_trials *trials, const dt_outline_config *config,
                            const dt_outline **out, dt_error *err)
{
    dt_step_search *search = trials->search;
    const dt_pipeline *pipeline = &config->layout->pipeline;
    known_outline *made = DT_NEW(&search->arena, known_outline, 1);
    const dt_variant **variants = DT_NEW(&search->arena, const dt_variant *, pipeline->stage_count);
    if (!made || !variants || !config->levels)
        return DT_NO_MEMORY(err);
    for (uint32_t s = 0; s < pipeline->stage_count; s++)
        DT_TRY(dt_trials_variant(trials, s, config->levels[pipeline->stages[s].rank], config->style,
                                 &variants[s], err));
    *made = (known_outline){
        {.layout = config->layout, .variants = variants}, config->request, .next = trials->known};
    if (config->request.source == DT_TIMETABLE_SEARCHED)
        trials->work += (int64_t)pipeline->stage_count * pipeline->microbatch_count *
                        (trials->sample_count ? WORK_PER_LONG_SEARCHED_RUN : WORK_PER_SEARCHED_RUN);
    DT_TRY(
        dt_outline_fill(&made->outline, config->request, search->cap_bytes, &search->arena, err));
    const known_outline *twin = trials->known;
    while (twin && !are_equal(&twin->outline, &made->outline, trials->rank_count))
        twin = twin->next;
    if (!twin)
        twin = trials->known = made;
    *out = &twin->outline;
    return DT_OK;
}

void dt_trials_charge_unrolling(dt_trials *trials)
{
    trials->work += dt_stages_step_nodes(trials->search->stages) * WORK_PER_UNROLLED_NODE;
}

void dt_trials_charge_checking(dt_trials *trials)
{
    trials->work = dt_stages_step_nodes(trials->search->stages) * WORK_PER_COMPACT_NODE;
}

static int64_t share_of_work(const dt_trials *trials, int percent)
{
    return (int64_t)WORK_PER_EFFORT / 100 * percent * trials->search->options->effort;
}

void dt_trials_cap_work(dt_trials *trials, int percent)
{
    trials->work = dt_min(trials->work, share_of_work(trials, percent));
}

bool dt_trials_can_go_on(const dt_trials *trials, int percent)
{
    return trials->work < share_of_work(trials, percent);
}

static bool is_better(const dt_step_outcome *a, const dt_step_outcome *b)
{
    if (!b->outline || a->fits != b->fits)
        return !b->outline || a->fits;
    if (a->fits && a->step_ns != b->step_ns)
        return a->step_ns < b->step_ns;
    return a->peak_bytes < b->peak_bytes;
}

static dt_status run_trial(dt_trials *trials, known_outline *known, dt_interleave_policy policy,
                           dt_step_outcome *out, dt_error *err)
{
    const dt_step_search *search = trials->search;
    const bool is_sampled = trials->sample_count > 0;
    if (is_sampled && !known->sample.layout)
        DT_TRY(dt_sample_outline(trials, &known->outline, known->request, &known->sample, err));
    const dt_outline *outline = is_sampled ? &known->sample : &known->outline;
    dt_interleaving it;
    DT_TRY(dt_interleave(outline, policy, dt_max(search->cap_bytes, dt_outline_peak(outline)), NULL,
                         &it, err));
    int64_t weight = (search->is_coarse ? WORK_PER_COARSE_SEGMENT : 1) *
                     (int64_t)(is_sampled ? WORK_PER_SAMPLED_SEGMENT : 1);
    trials->work += dt_max(it.segment_count * weight, MIN_INTERLEAVE_WORK);
    if (is_sampled)
        dt_sample_extend(&known->outline, outline, &it);
    *out = (dt_step_outcome){&known->outline,
                             policy,
                             it.step_ns,
                             it.peak_bytes,
                             dt_trials_fit(trials, &known->outline),
                             it.stressed_ns,
                             is_sampled};
    return DT_OK;
}

void dt_trials_record(dt_trials *trials, dt_baseline baseline, dt_step_outcome outcome)
{
    dt_step_search *search = trials->search;
    bool is_open = outcome.fits && outcome.outline->layout < search->layouts + search->open_count;
    for (dt_baseline k = baseline; k < DT_BASELINE_COUNT && (is_open || k == baseline); k++)
        if ((k == baseline || k != DT_BASELINE_MEGATRON) &&
            is_better(&outcome, &search->baselines[k]))
            search->baselines[k] = outcome;
}

dt_status dt_trials_interleave(dt_trials *trials, dt_baseline baseline, const dt_outline *outline,
                               dt_interleave_policy policy, dt_step_outcome *out, dt_error *err)
{
    known_outline *known = trials->known;
    while (&known->outline != outline)
        known = known->next;
    known_outcome *it = known->outcomes;
    while (it && !dt_is_same_policy(it->outcome.policy, policy))
        it = it->next;
    if (!it) {
        if (!(it = DT_NEW(&trials->search->arena, known_outcome, 1)))
            return DT_NO_MEMORY(err);
        DT_TRY(run_trial(trials, known, policy, &it->outcome, err));
        it->next = known->outcomes;
        known->outcomes = it;
    }
    *out = it->outcome;
    dt_trials_record(trials, baseline, *out);
    return DT_OK;
}
