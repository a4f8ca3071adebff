#include "scheduler/step/trials.h"

/* The unit of work is interleaving one segment. These say what other tasks cost in that unit. */
enum {
    WORK_PER_EFFORT = 28 * 1000 * 1000,
    MIN_INTERLEAVE_WORK = 50000,
    WORK_PER_COARSE_SEGMENT = 3,
    WORK_PER_UNROLLED_NODE = 8,
    WORK_PER_TRACED_NODE = 10,
    WORK_PER_SCHEDULED_NODE = 60,
    WORK_PER_SEARCHED_RUN = 300
};

typedef struct known_outcome {
    dt_step_outcome outcome;
    struct known_outcome *next;
} known_outcome;

typedef struct dt_known_outline {
    dt_outline outline;
    known_outcome *outcomes;
    struct dt_known_outline *next;
} known_outline;

dt_status dt_trials_variant(dt_trials *trials, uint32_t stage, int level, dt_order_style style,
                            const dt_variant **out, dt_error *err)
{
    dt_step_search *search = trials->search;
    dt_stage_cache *cache = &search->caches[stage];
    level = cache->hoisting.first_equal[level];
    dt_template *template = &cache->templates[level];
    if (!template->graph)
        DT_TRY(dt_template_build(search->stages, stage, &cache->hoisting, level,
                                 search->template_costers ? &search->template_costers[stage]
                                                          : search->coster,
                                 template, err));
    const dt_variant **known = &cache->variants[trials->grain][level][style];
    if (!*known) {
        dt_variant *variant = DT_NEW(&search->arena, dt_variant, 1);
        if (!variant)
            return DT_NO_MEMORY(err);
        const dt_order_rules rules = {style, search->options->effort, search->is_coarse,
                                      trials->grain};
        DT_TRY(dt_variant_build(template, rules, &search->host, &search->arena, variant, err));
        *known = variant;
        trials->work += (int64_t) template->graph->node_count *
                        (rules.is_coarse || !dt_order_is_searched(style) ? WORK_PER_TRACED_NODE
                                                                         : WORK_PER_SCHEDULED_NODE);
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
    *made = (known_outline){{.layout = config->layout, .variants = variants}, NULL, trials->known};
    if (config->request.source == DT_TIMETABLE_SEARCHED)
        trials->work +=
            (int64_t)pipeline->stage_count * pipeline->microbatch_count * WORK_PER_SEARCHED_RUN;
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

static bool is_same_policy(dt_interleave_policy a, dt_interleave_policy b)
{
    return a.window == b.window && a.waits_for_whole == b.waits_for_whole &&
           a.preference == b.preference && a.eager_ns == b.eager_ns &&
           a.spare_percent == b.spare_percent && a.takes_turns == b.takes_turns &&
           a.stretch == b.stretch && a.stress == b.stress;
}

dt_status dt_trials_interleave(dt_trials *trials, dt_baseline baseline, const dt_outline *outline,
                               dt_interleave_policy policy, dt_step_outcome *out, dt_error *err)
{
    dt_step_search *search = trials->search;
    known_outline *known = trials->known;
    while (&known->outline != outline)
        known = known->next;
    known_outcome *it = known->outcomes;
    while (it && !is_same_policy(it->outcome.policy, policy))
        it = it->next;
    if (!it) {
        dt_interleaving interleaved;
        dt_arena_reset(&trials->scratch);
        DT_TRY(dt_interleave(outline, policy, dt_max(search->cap_bytes, dt_outline_peak(outline)),
                             &trials->scratch, &interleaved, err));
        int64_t segments = interleaved.starts[trials->rank_count];
        trials->work += dt_max(segments * (search->is_coarse ? WORK_PER_COARSE_SEGMENT : 1),
                               MIN_INTERLEAVE_WORK);
        if (!(it = DT_NEW(&search->arena, known_outcome, 1)))
            return DT_NO_MEMORY(err);
        *it = (known_outcome){{outline, policy, interleaved.step_ns, interleaved.peak_bytes,
                               dt_trials_fit(trials, outline), interleaved.stressed_ns},
                              known->outcomes};
        known->outcomes = it;
    }
    *out = it->outcome;
    bool is_open = out->fits && outline->layout < search->layouts + search->open_count;
    for (dt_baseline k = baseline; k < DT_BASELINE_COUNT && (is_open || k == baseline); k++)
        if ((k == baseline || k != DT_BASELINE_MEGATRON) && is_better(out, &search->baselines[k]))
            search->baselines[k] = *out;
    return DT_OK;
}
