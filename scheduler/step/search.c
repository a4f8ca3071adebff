#include "scheduler/step/search.h"

#include "scheduler/pipeline/schedule.h"
#include "scheduler/step/trials.h"

#include <inttypes.h>
#include <string.h>

static int plain_1f1b(void)
{
    size_t schedule = 0;
    (void)dt_pipeline_schedule_find("1f1b", &schedule, NULL);
    return (int)schedule;
}

static dt_status interleave_baseline(dt_trials *trials, dt_baseline baseline,
                                     const dt_outline *outline, dt_step_outcome *out, dt_error *err)
{
    dt_interleave_policy policy = DT_IN_TURN;
    policy.waits_for_whole =
        baseline < DT_BASELINE_OVERLAPPED || trials->search->stages->has_fences;
    policy.takes_turns = baseline == DT_BASELINE_MEGATRON;
    return dt_trials_interleave(trials, baseline, outline, policy, out, err);
}

static dt_status try_baseline(dt_trials *trials, dt_baseline baseline, const dt_outline *outline,
                              dt_error *err)
{
    dt_step_outcome it;
    return interleave_baseline(trials, baseline, outline, &it, err);
}

/* NULL when out of memory. */
static uint8_t *same_levels(const dt_trials *trials, int level)
{
    uint8_t *levels = DT_NEW(&trials->search->arena, uint8_t, trials->rank_count);
    return levels ? memset(levels, level, trials->rank_count) : NULL;
}

static dt_status try_1f1b(dt_trials *trials, const uint8_t *none, dt_error *err)
{
    dt_step_search *search = trials->search;
    const dt_step_layout *layout = search->layouts;
    while (!layout->is_consecutive)
        layout++;
    static const dt_order_style styles[] = {DT_ORDER_TRACED, DT_ORDER_SAME_PEAK,
                                            DT_ORDER_MORE_MEMORY};
    for (size_t k = 0; k < DT_COUNT(styles); k++) {
        const dt_outline *outline = NULL;
        DT_TRY(dt_trials_outline(
            trials, &(dt_outline_config){layout, none, styles[k], dt_timetable_from(plain_1f1b())},
            &outline, err));
        if (k == 0)
            search->cap_bytes =
                dt_min(dt_options_limit_bytes(search->options, dt_outline_peak(outline),
                                              search->cap_bytes),
                       DT_NO_CAP);
        DT_TRY(try_baseline(trials, k ? DT_BASELINE_SCHEDULED : DT_BASELINE_1F1B, outline, err));
    }
    return DT_OK;
}

/* Starts at `level`, and lowers it through FSDP's settings on each rank that is too full. The
 * outline may still be over the cap. */
static dt_status hoist_what_fits(dt_trials *trials, dt_outline_config *config, int level,
                                 const dt_outline **out, dt_error *err)
{
    static const uint8_t next_less[DT_HOIST_COUNT] = {
        [DT_HOIST_ALL] = DT_HOIST_GATHERS, [DT_HOIST_GATHERS] = DT_HOIST_REDUCTIONS};
    uint8_t *levels = same_levels(trials, level);
    if (!(config->levels = levels))
        return DT_NO_MEMORY(err);
    for (bool can_lower = true, has_lowered = true; can_lower && has_lowered;) {
        DT_TRY(dt_trials_outline(trials, config, out, err));
        has_lowered = false;
        for (uint32_t rank = 0; rank < trials->rank_count; rank++) {
            if ((*out)->peak_bytes[rank] <= trials->search->cap_bytes)
                continue;
            has_lowered = true;
            can_lower &= levels[rank] != DT_HOIST_NONE;
            levels[rank] = next_less[levels[rank]];
        }
    }
    return DT_OK;
}

/* No rank hoists more than `top`. Orders that take less memory are tried only if they may help. */
static dt_status try_named(dt_trials *trials, const dt_step_layout *layout, int source, int top,
                           dt_error *err)
{
    bool is_done = false;
    for (dt_order_style style = DT_ORDER_MORE_MEMORY; style >= DT_ORDER_MIN_PEAK && !is_done;
         style--) {
        dt_outline_config config = {layout, NULL, style, dt_timetable_from(source)};
        const dt_outline *outline = NULL;
        DT_TRY(hoist_what_fits(trials, &config, top, &outline, err));
        is_done =
            dt_outline_peak(outline) - trials->search->cap_bytes > trials->search->cap_bytes / 4;
        if (!dt_trials_fit(trials, outline))
            continue;
        is_done = true;
        for (uint32_t rank = 0; style == DT_ORDER_MORE_MEMORY && rank < trials->rank_count; rank++)
            is_done &= config.levels[rank] == top;
        if (trials->sample_count) {
            dt_trials_shortlist(trials,
                                top == DT_HOIST_NONE ? DT_BASELINE_NAMED : DT_BASELINE_NAMED_ONCE,
                                &config, outline);
            continue;
        }
        if (top == DT_HOIST_NONE) {
            DT_TRY(try_baseline(trials, DT_BASELINE_NAMED, outline, err));
            continue;
        }
        DT_TRY(try_baseline(trials, DT_BASELINE_NAMED_ONCE, outline, err));
        dt_trial it = {.config = config};
        DT_TRY(interleave_baseline(trials, DT_BASELINE_OVERLAPPED, outline, &it.outcome, err));
        if (!trials->seeds->outcome.outline ||
            dt_trials_can_go_on(trials, top == DT_HOIST_ALL ? 90 : 40))
            DT_TRY(dt_trials_seed(trials, &config, outline, err));
        else
            dt_trials_defer(trials, it);
    }
    return DT_OK;
}

static dt_status try_all_named(dt_trials *trials, const dt_step_layout *layout, dt_error *err)
{
    static const int tops[] = {DT_HOIST_NONE, DT_HOIST_GATHERS, DT_HOIST_ALL};
    for (int source = 0; source < DT_NAMED_SCHEDULE_COUNT; source++)
        for (size_t k = 0;
             k < DT_COUNT(tops) && dt_step_layout_suits(layout, &dt_named_schedules[source]); k++)
            DT_TRY(try_named(trials, layout, source, tops[k], err));
    return DT_OK;
}

/* The highest level that leaves room for `percent` of the microbatches that fill the pipeline. */
static dt_status choose_level(dt_trials *trials, const dt_step_layout *layout, uint32_t rank,
                              int percent, const dt_variant **variants, uint8_t *out, dt_error *err)
{
    int64_t most_bytes = INT64_MIN;
    for (int level = DT_HOIST_ALL; level >= 0 && most_bytes < 0; level--) {
        for (uint32_t k = 0; k < layout->pipeline.stage_count; k++)
            if (dt_step_layout_rank(layout, k) == rank)
                DT_TRY(dt_trials_variant(trials, k, level, DT_ORDER_TRACED, &variants[k], err));
        dt_rank_room room = dt_rank_room_find(layout, variants, rank, trials->search->cap_bytes);
        int64_t spare_bytes = room.room_bytes - room.steady_bytes / 100 * percent;
        if (spare_bytes > most_bytes) {
            most_bytes = spare_bytes;
            *out = (uint8_t)level;
        }
    }
    return DT_OK;
}

static dt_status try_config(dt_trials *trials, const dt_outline_config *config, dt_error *err)
{
    const dt_outline *outline = NULL;
    DT_TRY(dt_trials_outline(trials, config, &outline, err));
    if (!dt_trials_fit(trials, outline))
        return DT_OK;
    /* Where memory is tight, no estimate tells which of these gains most from multiplexing. */
    if (trials->sample_count)
        dt_trials_shortlist(trials, DT_BASELINE_SEARCHED, config, outline);
    else
        DT_TRY(try_baseline(trials, DT_BASELINE_SEARCHED, outline, err));
    return dt_trials_seed(trials, config, outline, err);
}

/* In a long step, each baseline has had only estimates so far. */
static dt_status try_shortlist(dt_trials *trials, dt_error *err)
{
    if (!trials->sample_count)
        return DT_OK;
    for (dt_baseline k = 0; k < DT_BASELINE_COUNT; k++) {
        const dt_trial *it = &trials->shortlist[k];
        if (it->outcome.outline)
            DT_TRY(try_baseline(trials, k, it->outcome.outline, err));
    }
    /* The speed-up is mostly stated over this baseline, and estimates misorder close rivals. */
    const dt_trial *best = trials->deferred;
    for (const dt_trial *it = best; it < best + DT_SEED_COUNT && it->outcome.outline; it++)
        DT_TRY(try_baseline(trials, DT_BASELINE_OVERLAPPED, it->outcome.outline, err));
    /* Whatever the effort, one named schedule is multiplexed. */
    return best->outcome.outline ? dt_trials_seed(trials, &best->config, best->outcome.outline, err)
                                 : DT_OK;
}

static dt_status try_searched(dt_trials *trials, const dt_step_layout *layout, dt_error *err)
{
    static const int percents[] = {100, 150, 60};
    const uint8_t *tried[DT_COUNT(percents)];
    for (size_t k = 0; k < DT_COUNT(percents); k++) {
        uint8_t *levels = same_levels(trials, 0);
        const dt_variant **variants =
            DT_NEW(&trials->search->arena, const dt_variant *, layout->pipeline.stage_count);
        if (!levels || !variants)
            return DT_NO_MEMORY(err);
        for (uint32_t rank = 0; rank < trials->rank_count; rank++)
            DT_TRY(choose_level(trials, layout, rank, percents[k], variants, &levels[rank], err));
        tried[k] = levels;
        bool is_new = k == 0 || dt_trials_can_go_on(trials, 70);
        for (size_t j = 0; j < k; j++)
            is_new &= memcmp(tried[j], levels, trials->rank_count) != 0;
        dt_outline_config config = {layout, levels, DT_ORDER_MORE_MEMORY,
                                    dt_timetable_from(DT_TIMETABLE_SEARCHED)};
        if (is_new)
            DT_TRY(try_config(trials, &config, err));
        /* The pipeline's search overestimates memory, so offer it a little more than there is. */
        config.style = DT_ORDER_SAME_PEAK;
        config.request.room_percent = 115;
        if (k == 0)
            DT_TRY(try_config(trials, &config, err));
    }
    return DT_OK;
}

/* Takes the layout and the hoisting from `like`. Without one, nothing is hoisted. */
static dt_status choose_traced(dt_step_search *search, const dt_outline *like, dt_outline *out,
                               dt_error *err)
{
    dt_trials trials = {.search = search};
    uint32_t count = search->stages->count;
    *out = (dt_outline){.layout = like ? like->layout : search->layouts,
                        .variants = DT_NEW(&search->arena, const dt_variant *, count)};
    if (!out->variants)
        return DT_NO_MEMORY(err);
    for (uint32_t k = 0; k < count; k++) {
        int level =
            like ? (int)(like->variants[k]->template - search->caches[k].templates) : DT_HOIST_NONE;
        DT_TRY(dt_trials_variant(&trials, k, level, DT_ORDER_TRACED, &out->variants[k], err));
    }
    return DT_OK;
}

/* Megatron's own order of a stage competes with the scheduled ones, which the other baselines have
 * too. Its distributed optimizer hoists everything, and its FSDP may hoist less. */
static dt_status try_megatron(dt_trials *trials, dt_error *err)
{
    static const dt_order_style styles[] = {DT_ORDER_LATE_WEIGHTS, DT_ORDER_MORE_MEMORY,
                                            DT_ORDER_SAME_PEAK};
    dt_step_search *search = trials->search;
    dt_outline traced;
    DT_TRY(choose_traced(search, NULL, &traced, err));
    search->experts = dt_experts_judge(&traced);
    for (size_t k = 0; k < DT_COUNT(styles) && search->experts == DT_EXPERTS_CAN_OVERLAP; k++) {
        dt_outline_config config = {traced.layout, NULL, styles[k],
                                    dt_timetable_from(DT_TIMETABLE_PAIRED)};
        const dt_outline *outline = NULL;
        DT_TRY(hoist_what_fits(trials, &config, DT_HOIST_ALL, &outline, err));
        if (!dt_trials_fit(trials, outline))
            continue;
        dt_trial it = {.config = config};
        DT_TRY(interleave_baseline(trials, DT_BASELINE_MEGATRON, outline, &it.outcome, err));
        dt_trials_defer(trials, it);
    }
    return DT_OK;
}

/* One microbatch at a time takes the least memory. */
static dt_status try_least(dt_trials *trials, dt_error *err)
{
    dt_step_search *search = trials->search;
    int64_t least_bytes = INT64_MAX;
    trials->grain = search->is_coarse ? DT_GRAIN_COUNT - 1 : 0;
    for (uint32_t k = 0; k < 4 * search->open_count; k++) {
        dt_outline_config config = {
            &search->layouts[k / 4], same_levels(trials, k & 1 ? DT_HOIST_GATHERS : DT_HOIST_NONE),
            k & 2 ? DT_ORDER_TRACED : DT_ORDER_MIN_PEAK, dt_timetable_from(DT_TIMETABLE_SERIAL)};
        const dt_outline *outline = NULL;
        DT_TRY(dt_trials_outline(trials, &config, &outline, err));
        least_bytes = dt_min(least_bytes, dt_outline_peak(outline));
        DT_TRY(try_config(trials, &config, err));
    }
    DT_TRY(try_shortlist(trials, err));
    if (search->baselines[DT_BASELINE_MULTIPLEXED].outline)
        return DT_OK;
    return DT_FAIL(err, DT_ERR_INFEASIBLE,
                   "no plan fits in %" PRId64 " bytes (%s); the least that one needs is %" PRId64
                   " bytes (%s), with one microbatch at a time",
                   search->cap_bytes, dt_label_bytes(search->cap_bytes).text, least_bytes,
                   dt_label_bytes(least_bytes).text);
}

static dt_status add_layout(dt_step_search *search, const char *placement, dt_error *err)
{
    return dt_step_layout_build(search->stages, placement, search->width,
                                search->layout_coster ? search->layout_coster : search->coster,
                                &search->layouts[search->layout_count++], err);
}

static dt_status start(dt_step_search *search, dt_error *err)
{
    const dt_stages *stages = search->stages;
    if (!(search->caches = DT_NEW(&search->arena, dt_stage_cache, stages->count)))
        return DT_NO_MEMORY(err);
    for (uint32_t k = 0; k < stages->count; k++)
        DT_TRY(
            dt_hoisting_find(&stages->items[k], search->coster, &search->caches[k].hoisting, err));
    return add_layout(search, NULL, err);
}

static dt_status add_other_layouts(dt_step_search *search, dt_error *err)
{
    const dt_stages *stages = search->stages;
    bool has_choice = !stages->settings.has_placement && !search->layouts->is_consecutive;
    if (has_choice && stages->count % stages->pipeline->rank_count == 0)
        DT_TRY(add_layout(search, "v", err));
    if (!search->layouts->is_consecutive)
        DT_TRY(add_layout(search, "consecutive", err));
    search->open_count = has_choice ? search->layout_count : 1;
    return DT_OK;
}

static dt_status run(dt_trials *trials, dt_error *err)
{
    dt_step_search *search = trials->search;
    DT_TRY(start(search, err));
    DT_TRY(add_other_layouts(search, err));
    DT_TRY(try_1f1b(trials, same_levels(trials, DT_HOIST_NONE), err));
    for (const dt_step_layout *it = search->layouts; it < search->layouts + search->open_count;
         it++)
        DT_TRY(try_all_named(trials, it, err));
    for (const dt_step_layout *it = search->layouts; it < search->layouts + search->open_count;
         it++)
        DT_TRY(try_searched(trials, it, err));
    DT_TRY(try_shortlist(trials, err));
    if (!search->baselines[DT_BASELINE_MULTIPLEXED].outline)
        DT_TRY(try_least(trials, err));
    DT_TRY(try_megatron(trials, err));
    if (trials->sample_count)
        dt_trials_charge_checking(trials);
    DT_TRY(dt_trials_climb(trials, err));
    DT_TRY(dt_trials_settle(trials, err));
    if (trials->sample_count)
        DT_TRY(dt_trials_confirm(trials, err));
    return search->arena.failed ? DT_NO_MEMORY(err) : DT_OK;
}

dt_status dt_step_search_run(dt_step_search *search, dt_error *err)
{
    dt_trials trials = {.search = search,
                        .rank_count = search->stages->pipeline->rank_count,
                        .sample_count = dt_sample_microbatches(search->stages)};
    dt_trials_charge_unrolling(&trials);
    return run(&trials, err);
}

dt_status dt_step_search_skip(dt_step_search *search, dt_outline *out, dt_error *err)
{
    DT_TRY(start(search, err));
    return choose_traced(search, NULL, out, err);
}

dt_status dt_step_search_reference(dt_step_search *search, dt_outline *out, dt_error *err)
{
    DT_TRY(choose_traced(search, search->baselines[DT_BASELINE_MULTIPLEXED].outline, out, err));
    int source = plain_1f1b();
    while (source < DT_NAMED_SCHEDULE_COUNT &&
           !dt_step_layout_suits(out->layout, &dt_named_schedules[source]))
        source++;
    return dt_outline_fill(out, dt_timetable_from(source), search->cap_bytes, &search->arena, err);
}

static bool is_used(const dt_step_search *search, dt_baseline first, uint32_t stage,
                    const dt_template *template)
{
    for (dt_baseline k = first; k < DT_BASELINE_COUNT; k++) {
        const dt_outline *outline = search->baselines[k].outline;
        if (outline && outline->variants[stage]->template == template)
            return true;
    }
    return false;
}

void dt_step_search_keep(dt_step_search *search, dt_baseline first)
{
    for (uint32_t k = 0; k < search->stages->count; k++)
        for (int level = 0; level < DT_HOIST_COUNT; level++) {
            dt_template *it = &search->caches[k].templates[level];
            if (is_used(search, first, k, it))
                continue;
            dt_template_free(it);
            *it = (dt_template){0};
        }
    dt_names_free(&search->template_keys);
    search->template_keys = (dt_names){0};
}

void dt_step_search_free(dt_step_search *search)
{
    for (uint32_t k = 0; search->caches && k < search->stages->count; k++) {
        for (int level = 0; level < DT_HOIST_COUNT; level++)
            dt_template_free(&search->caches[k].templates[level]);
        dt_split_free(&search->caches[k].hoisting.split);
    }
    for (uint32_t k = 0; k < search->layout_count; k++)
        dt_step_layout_free(&search->layouts[k]);
    dt_names_free(&search->template_keys);
    dt_arena_free(&search->arena);
}
