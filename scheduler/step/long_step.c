/* A trial takes time in proportion to the microbatches. So in a long step, the pipeline's simulator
 * picks the outlines that are worth one, and each trial runs on a sample: the outline's first
 * microbatches. Only the winners are then interleaved in full. */
#include "scheduler/step/trials.h"

/* A smaller step can afford its trials in full. */
enum { LEAST_NODES = 400 * 1000, LEAST_MICROBATCHES = 32 };

uint32_t dt_sample_microbatches(const dt_stages *stages)
{
    uint32_t ranks = stages->pipeline->rank_count;
    uint32_t all = stages->pipeline->microbatch_count;
    /* Schedules go round in groups as large as the pipeline, and are steady from the second. */
    uint32_t rounds = (uint32_t)dt_max(2, (LEAST_MICROBATCHES + ranks - 1) / ranks);
    uint32_t count = rounds * ranks + all % ranks;
    bool is_long = dt_stages_are_long(stages) && dt_stages_step_nodes(stages) > LEAST_NODES;
    return is_long && 2 * count <= all ? count : 0;
}

/* What is left of a valid timetable is valid too. Check `arena->failed` afterwards. */
static dt_timetable keep_first(const dt_outline *outline, uint32_t count, dt_arena *arena)
{
    const dt_timetable *whole = &outline->timetable;
    uint32_t ranks = outline->layout->pipeline.rank_count;
    const dt_timetable it = {DT_NEW(arena, dt_action, whole->starts[ranks]),
                             DT_NEW(arena, uint32_t, (size_t)ranks + 1)};
    for (uint32_t r = 0, kept = 0; !arena->failed && r < ranks; it.starts[++r] = kept)
        for (uint32_t at = whole->starts[r]; at < whole->starts[r + 1]; at++) {
            dt_action action = whole->actions[at];
            action.joins_next = action.joins_next && whole->actions[at + 1].microbatch < count;
            if (action.microbatch < count)
                it.actions[kept++] = action;
        }
    return it;
}

dt_status dt_sample_outline(dt_trials *trials, const dt_outline *outline,
                            dt_timetable_request request, dt_outline *out, dt_error *err)
{
    dt_arena *arena = &trials->search->arena;
    dt_arena scratch = {0};
    const dt_timetable first = keep_first(outline, trials->sample_count, &scratch);
    dt_step_layout *layout = dt_arena_copy(arena, outline->layout, sizeof *layout);
    *out = (dt_outline){.layout = layout, .variants = outline->variants};
    request.given = &first;
    dt_status status = layout && !scratch.failed ? DT_OK : DT_NO_MEMORY(err);
    if (status == DT_OK) {
        layout->pipeline.microbatch_count = trials->sample_count;
        status = dt_outline_fill(out, request, DT_NO_CAP, arena, err);
    }
    dt_arena_free(&scratch);
    return status;
}

/* The compute of the busiest rank in one microbatch. */
static int64_t least_microbatch_ns(const dt_outline *outline)
{
    const dt_pipeline *pipeline = &outline->layout->pipeline;
    int64_t most_ns = 0;
    for (uint32_t r = 0; r < pipeline->rank_count; r++) {
        int64_t own_ns = 0;
        for (uint32_t at = outline->starts[r]; at < outline->starts[r + 1]; at++)
            if (!dt_phase_runs_once(outline->actions[at].phase))
                own_ns += outline->actions[at].body->compute_ns;
        most_ns = dt_max(most_ns, own_ns);
    }
    return most_ns / pipeline->microbatch_count;
}

/* The further microbatches take what the pipeline's simulator says. If they are multiplexed, they
 * gain the same share over that as the sample did, but take at least their compute. Any other
 * difference is taken to arise once a step. */
void dt_sample_extend(const dt_outline *outline, const dt_outline *sample, dt_interleaving *it)
{
    int64_t more_ns = dt_max(outline->estimate_ns - sample->estimate_ns, 0);
    if (it->policy.window > 1 || it->policy.takes_turns) {
        int64_t more_count =
            outline->layout->pipeline.microbatch_count - sample->layout->pipeline.microbatch_count;
        if (it->step_ns < sample->estimate_ns)
            more_ns =
                (int64_t)((double)more_ns * (double)it->step_ns / (double)sample->estimate_ns);
        more_ns = dt_max(more_ns, more_count * least_microbatch_ns(sample));
    }
    it->step_ns += more_ns;
    it->peak_bytes += dt_outline_peak(outline) - dt_outline_peak(sample);
}

void dt_trials_shortlist(dt_trials *trials, dt_baseline baseline, const dt_outline_config *config,
                         const dt_outline *outline)
{
    const dt_trial it = {*config, {.outline = outline, .step_ns = outline->estimate_ns}};
    dt_trial *best = &trials->shortlist[baseline];
    if (!best->outcome.outline || it.outcome.step_ns < best->outcome.step_ns)
        *best = it;
    if (baseline == DT_BASELINE_NAMED_ONCE)
        dt_trials_defer(trials, it);
}

/* Other rows of the same outline move with it, as they share its error. */
static dt_status confirm(dt_trials *trials, dt_step_outcome *row, dt_error *err)
{
    dt_step_search *search = trials->search;
    const dt_step_outcome guess = *row;
    const bool is_plan = row == &search->baselines[DT_BASELINE_MULTIPLEXED];
    dt_interleaving full;
    DT_TRY(dt_interleave(row->outline, row->policy, search->cap_bytes,
                         is_plan ? &search->arena : NULL, &full, err));
    for (dt_step_outcome *it = search->baselines; it < search->baselines + DT_BASELINE_COUNT;
         it++) {
        if (it->outline != guess.outline || !it->is_sampled)
            continue;
        it->is_sampled = !dt_is_same_policy(it->policy, guess.policy);
        if (!it->is_sampled)
            it->peak_bytes = full.peak_bytes;
        if (it->policy.window == guess.policy.window)
            it->step_ns += full.step_ns - guess.step_ns;
    }
    if (is_plan)
        search->confirmed = full;
    return DT_OK;
}

/* Goes on until the fastest of the rows that fit, before `end`, is not a sample's. */
static dt_status confirm_fastest(dt_trials *trials, dt_baseline end, bool only_existing,
                                 dt_error *err)
{
    for (dt_step_outcome *rows = trials->search->baselines;;) {
        dt_step_outcome *best = NULL;
        for (dt_baseline k = 0; k < end; k++)
            if (rows[k].fits && !(only_existing && k == DT_BASELINE_SEARCHED) &&
                (!best || rows[k].step_ns < best->step_ns))
                best = &rows[k];
        if (!best || !best->is_sampled)
            return DT_OK;
        DT_TRY(confirm(trials, best, err));
    }
}

dt_status dt_trials_confirm(dt_trials *trials, dt_error *err)
{
    dt_step_search *search = trials->search;
    dt_step_outcome *plan = &search->baselines[DT_BASELINE_MULTIPLEXED];
    dt_step_search_keep(search, DT_BASELINE_1F1B); /* to make room for the trials in full */
    DT_TRY(confirm(trials, plan, err));
    DT_TRY(confirm_fastest(trials, DT_BASELINE_MULTIPLEXED, true, err));
    DT_TRY(confirm_fastest(trials, DT_BASELINE_COUNT, false, err));
    for (dt_baseline k = 0; k < DT_BASELINE_MULTIPLEXED; k++) {
        dt_step_outcome *row = &search->baselines[k];
        if (!row->fits)
            continue;
        /* In full the interleaver would keep to the cap, which an extended peak can pass. */
        row->peak_bytes = dt_min(row->peak_bytes, search->cap_bytes);
        dt_trials_record(trials, k, *row);
    }
    return plan->is_sampled ? confirm(trials, plan, err) : DT_OK;
}
