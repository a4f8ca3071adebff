/* The steps of a search, in their order. Each runs only if those before it leave enough of a gap to
 * the lower bound. */
#include "scheduler/overlap/search.h"

#include "core/base/number.h"
#include "scheduler/overlap/components.h"
#include "scheduler/overlap/local_search.h"
#include "scheduler/overlap/memory_bound.h"
#include "scheduler/overlap/min_peak.h"
#include "scheduler/overlap/slack.h"
#include "scheduler/overlap/tight.h"

enum {
    /* For each unit of effort, random rounds go on until they have visited this many tasks. */
    ROUND_BUDGET_TASKS = 40000,
    MAX_ROUNDS = 400,
    MIN_PEAK_BUDGET_TASKS = 10000,
    QUICK_ROUNDS = 4,
    /* Far from the bound after the climb, random rounds and its refining passes take turns. */
    FAR_TURNS = 3,
    MAX_FAR_ROUNDS = 30,
    REFINING_PASSES_PER_ROUND = 4,
    QUICK_MIN_PEAK_PASSES = 4,
    TIGHTENING_TRIES = 4,
    SETTLING_PASSES = 4,
    /* Savings below these parts of the peak are not worth passes: in general, and where the peak is
     * already no more than the input's. */
    NEGLIGIBLE_MEMORY = 100,
    NEGLIGIBLE_SAVING = 32,
};

/* A min-peak reference leaves the most freedom; the latest order is surest not to be slower.
 * These passes are all that effort 0 gets. */
static const dt_pass first_passes[] = {
    {.guide = DT_FROM_START, .reference = DT_FROM_MIN_PEAK},
    {.backwards = true, .reference = DT_FROM_MIN_PEAK},
    {.backwards = false},
};

/* These hide a long transfer at either end of the step. */
static const dt_pass opening_passes[] = {
    {.backwards = true, .opening_share = 8, .opens_with_other_streams = true},
    {.opening_share = 8},
};

/* The same with a reference that leaves more freedom, and by the other rule. */
static const dt_pass more_opening_passes[] = {
    {.backwards = true,
     .guide = DT_FROM_BEST,
     .reference = DT_FROM_MIN_PEAK,
     .opening_share = 8,
     .opens_with_other_streams = true},
    {.opening_share = 8, .opens_with_other_streams = true},
    {.backwards = true, .opening_share = 8},
};

/* A second start, from the other end, that deals differently with scarce memory. */
static const dt_pass second_passes[] = {
    {.backwards = true,
     .guide = DT_FROM_START,
     .reference = DT_FROM_MIN_PEAK,
     .compute_impatience = 4,
     .saves_memory_for_transfers = true},
    {.reference = DT_FROM_MIN_PEAK, .compute_impatience = 4, .saves_memory_for_transfers = true},
    {.backwards = true, .compute_impatience = 4},
    {.compute_impatience = 4},
};

/* A third, which does not let early prefetches fill the memory. */
static const dt_pass third_passes[] = {
    {.guide = DT_FROM_MIN_PEAK, .reference = DT_FROM_MIN_PEAK, .is_just_in_time = true},
    {.backwards = true, .is_just_in_time = true},
};

/* A start from as much of the graph's own order as fits. */
static const dt_pass spliced_passes[] = {
    {.backwards = true, .guide = DT_FROM_OTHER, .reference = DT_FROM_OTHER},
    {.backwards = false},
    {.guide = DT_FROM_OTHER,
     .reference = DT_FROM_OTHER,
     .saves_memory_for_transfers = true,
     .is_just_in_time = true},
    {.backwards = true},
};

static bool may_lack_memory(const dt_searcher *s)
{
    return s->met_limit && dt_searcher_has_gap(s, DT_CLEAR_GAP);
}

/* A reference with a lower peak leaves more freedom, even if the first one fits. */
static dt_status find_lower_reference(dt_searcher *s, const dt_reorder_goal *goal, dt_error *err)
{
    dt_candidate *found = &s->latest;
    int64_t budget = MIN_PEAK_BUDGET_TASKS * (int64_t)goal->effort;
    if (goal->is_quick)
        budget = dt_min(budget, QUICK_MIN_PEAK_PASSES * (int64_t)s->tasks->count);
    DT_TRY(
        dt_min_peak_order(s->tasks, s->mirror, 0, budget, found->order, &found->peak_bytes, err));
    if (found->peak_bytes >= s->min_peak.peak_bytes)
        return DT_OK;
    dt_candidate_copy(s->tasks, found, &s->min_peak);
    return dt_min_peak_straighten(s->tasks, s->min_peak.order, err);
}

/* When one component is ranked behind the other, it can only fill gaps, and takes the memory that
 * it needs for that too early or too late. So start again with both advancing together. */
static dt_status interleave_components(dt_searcher *s, dt_error *err)
{
    bool is_interleaved = false;
    DT_TRY(dt_components_interleave(s->tasks, s->min_peak.order, s->other, &is_interleaved, err));
    if (!is_interleaved)
        return DT_OK;
    dt_pass_source reference =
        dt_scorer_peak(&s->scorer, s->other) <= s->limit_bytes ? DT_FROM_OTHER : DT_FROM_MIN_PEAK;
    const dt_pass starts[] = {
        {.guide = DT_FROM_OTHER, .reference = reference, .queues = DT_NO_COMPUTE_QUEUE},
        {.guide = DT_FROM_OTHER, .reference = reference, .is_just_in_time = true}};
    for (size_t k = 0; k < DT_COUNT(starts) && dt_searcher_has_gap(s, DT_CLEAR_GAP); k++) {
        dt_pass_run(s, starts[k], s->limit_bytes);
        for (int turn = 0; turn < SETTLING_PASSES; turn++)
            dt_passes_run(s, &(dt_pass){.backwards = turn % 2 == 0}, 1);
    }
    return DT_OK;
}

/* Each unit of effort buys the same work on any graph, so a large one may get no round. */
static int64_t count_rounds(const dt_searcher *s, const dt_reorder_goal *goal)
{
    int64_t rounds = dt_min(MAX_ROUNDS * (int64_t)goal->effort,
                            ROUND_BUDGET_TASKS * (int64_t)goal->effort / s->tasks->count / 2);
    return goal->is_quick ? dt_min(rounds, QUICK_ROUNDS) : rounds;
}

/* So small that it gets all the rounds, which with the local search nearly always find the best. */
static bool is_tiny(const dt_searcher *s)
{
    return ROUND_BUDGET_TASKS / s->tasks->count / 2 >= MAX_ROUNDS;
}

/* Whether even a negligible gap is worth more rounds. */
static bool wants_the_bound(const dt_searcher *s, const dt_reorder_goal *goal)
{
    return goal->effort > DT_DEFAULT_EFFORT || is_tiny(s);
}

static bool has_gap_to_close(const dt_searcher *s, const dt_reorder_goal *goal)
{
    return dt_searcher_gap_ns(s) > (wants_the_bound(s, goal) ? 0 : s->bound_ns / DT_NEGLIGIBLE_GAP);
}

static dt_status make_first_passes(dt_searcher *s, const dt_reorder_goal *goal, dt_bound *bound,
                                   dt_error *err)
{
    dt_passes_run(s, first_passes, DT_COUNT(first_passes));
    if (goal->effort && has_gap_to_close(s, goal))
        dt_passes_run(s, opening_passes, DT_COUNT(opening_passes));
    if (bound) {
        DT_TRY(dt_bound_raise_by_memory(bound, s->limit_bytes, s->best.step_ns, err));
        s->bound_ns = bound->step_ns;
    }
    return DT_OK;
}

/* How long compute first idles in the best order, beyond what the bound allows for. */
static int64_t opening_stall_ns(const dt_searcher *s, const dt_bound *bound)
{
    const dt_task *items = s->tasks->items;
    const uint32_t *order = s->best.order;
    int64_t now_ns = 0;
    for (uint32_t position = 0; position < s->tasks->count; position++) {
        uint32_t awaited = items[order[position]].awaits;
        if (awaited != DT_NONE && items[awaited].transfer_ns > now_ns)
            return items[awaited].transfer_ns - now_ns -
                   dt_bound_idle_ns(bound, items[awaited].transfer_ns);
        now_ns += items[order[position]].compute_ns;
    }
    return 0;
}

/* Whether the gap may be the passes' doing. A backward has its peak at the start, where little may
 * fit beside its first gather. The bound seldom proves that, but no longer search would help. */
static bool has_scattered_gap(const dt_searcher *s, const dt_bound *bound)
{
    if (!may_lack_memory(s) || !bound || dt_searcher_has_gap(s, DT_SEARCH_MARGIN))
        return may_lack_memory(s);
    return dt_searcher_gap_ns(s) - opening_stall_ns(s, bound) > s->bound_ns / DT_CLEAR_GAP;
}

/* A lucky random round could make this limit faster than a higher one. So rounds follow the climb
 * only far from the bound, where they gain several percent, and near it, where it is this limit
 * that may have to catch up with a lower one. */
static dt_status search_under_tight_memory(dt_searcher *s, const dt_bound *bound, int64_t rounds,
                                           dt_error *err)
{
    if (has_scattered_gap(s, bound))
        DT_TRY(dt_tight_put_off_long_transfers(s, err));
    if (!has_scattered_gap(s, bound))
        return DT_OK;
    DT_TRY(dt_tight_climb(s, err));
    int64_t far_rounds = dt_min(rounds, MAX_FAR_ROUNDS);
    for (int turn = 0; turn < FAR_TURNS && !is_tiny(s) && dt_searcher_has_gap(s, DT_SEARCH_MARGIN);
         turn++) {
        for (int64_t round = 0; round < far_rounds; round++)
            dt_passes_run_random(s);
        DT_TRY(dt_tight_refine(s, REFINING_PASSES_PER_ROUND * far_rounds, err));
    }
    for (; rounds > 0 && may_lack_memory(s) && !dt_searcher_has_gap(s, DT_CLEAR_GAP / 2); rounds--)
        dt_passes_run_random(s);
    return DT_OK;
}

static dt_status shorten_step(dt_searcher *s, const dt_reorder_goal *goal, const dt_bound *bound,
                              dt_error *err)
{
    int64_t rounds = count_rounds(s, goal);
    bool lacks_memory = may_lack_memory(s);
    if (lacks_memory)
        DT_TRY(find_lower_reference(s, goal, err));
    if (lacks_memory || (rounds > 0 && has_gap_to_close(s, goal)))
        dt_passes_run(s, second_passes, DT_COUNT(second_passes));
    if (rounds > 0 && !goal->is_quick && has_gap_to_close(s, goal))
        dt_passes_run(s, more_opening_passes, DT_COUNT(more_opening_passes));
    if (lacks_memory && has_scattered_gap(s, bound))
        dt_passes_run(s, third_passes, DT_COUNT(third_passes));
    if (goal->start_score.peak_bytes > s->limit_bytes && has_scattered_gap(s, bound)) {
        DT_TRY(dt_splice_own_order(s->tasks, s->mirror, s->limit_bytes, s->min_peak.order, s->other,
                                   err));
        dt_passes_run(s, spliced_passes, DT_COUNT(spliced_passes));
    }

    /* Under contention most of the gap is the bound's, which no climb would close. */
    if (lacks_memory && rounds > 0 && goal->steps == DT_ALL_STEPS && !goal->is_quick &&
        !dt_contention_exists(&s->tasks->contention)) {
        DT_TRY(search_under_tight_memory(s, bound, rounds, err));
        if (may_lack_memory(s) && !wants_the_bound(s, goal))
            return DT_OK;
    }
    for (int64_t round = 0; round < rounds && has_gap_to_close(s, goal); round++)
        dt_passes_run_random(s);
    return goal->effort > DT_DEFAULT_EFFORT && s->met_limit ? dt_tight_refine(s, rounds, err)
                                                            : DT_OK;
}

/* Whether two passes find an order within the limit that is as fast as the best. */
static bool is_as_fast_within(dt_searcher *s, dt_pass first, dt_pass_source second_reference,
                              int64_t limit_bytes)
{
    dt_pass_run(s, first, limit_bytes);
    if (s->best.peak_bytes > limit_bytes)
        dt_pass_run(s,
                    (dt_pass){.backwards = !first.backwards,
                              .reference = second_reference,
                              .is_just_in_time = first.is_just_in_time},
                    limit_bytes);
    return s->best.peak_bytes <= limit_bytes;
}

/* Bisects for the lowest limit that is just as fast. An order that prefetches far ahead is a poor
 * guide to one with much less memory, so after a big step down it also starts afresh. */
static void lower_peak(dt_searcher *s, int64_t start_peak_bytes)
{
    const dt_pass from_best = {
        .backwards = true, .guide = DT_FROM_BEST, .reference = DT_FROM_MIN_PEAK};
    const dt_pass afresh = {
        .guide = DT_FROM_MIN_PEAK, .reference = DT_FROM_MIN_PEAK, .is_just_in_time = true};
    int64_t low_bytes = s->min_peak.peak_bytes;
    for (int attempt = 0; attempt < TIGHTENING_TRIES; attempt++) {
        int64_t spread_bytes = s->best.peak_bytes - low_bytes;
        int parts = s->best.peak_bytes > start_peak_bytes ? NEGLIGIBLE_MEMORY : NEGLIGIBLE_SAVING;
        if (spread_bytes <= s->best.peak_bytes / parts)
            break;
        int64_t limit_bytes = low_bytes + spread_bytes / (attempt ? 3 : 12);
        bool is_big_step = spread_bytes > s->best.peak_bytes / 8;
        if (!is_as_fast_within(s, from_best, DT_FROM_LATEST, limit_bytes) &&
            !(is_big_step && is_as_fast_within(s, afresh, DT_FROM_MIN_PEAK, limit_bytes)))
            low_bytes = limit_bytes;
    }
}

/* Whether it is memory that keeps the best order from `step_ns`, and not the search: the bound
 * proves it, or the difference is more than a longer search would close. */
static bool needs_more_memory(const dt_searcher *s, int64_t step_ns)
{
    int64_t gain_ns = s->best.step_ns - step_ns;
    return gain_ns > s->best.step_ns /
                         (step_ns < s->bound_ns || is_tiny(s) ? DT_CLEAR_GAP : DT_SEARCH_MARGIN);
}

/* Tries a tenth more memory, and then any amount. Far from the bound, the best order may be a poor
 * guide to using more, so a last try starts from the graph's own. */
static dt_with_more_memory try_more_memory(dt_searcher *s, const dt_reorder_goal *goal)
{
    int64_t limit_bytes = dt_min(s->limit_bytes, DT_MAX_TOTAL_BYTES);
    const struct {
        int64_t limit_bytes;
        dt_pass_source from;
    } tries[] = {{limit_bytes + limit_bytes / 10, DT_FROM_BEST},
                 {DT_UNLIMITED, DT_FROM_BEST},
                 {DT_UNLIMITED, DT_FROM_START}};
    bool skips_last = goal->is_quick || !dt_searcher_has_gap(s, DT_SEARCH_MARGIN);
    for (size_t k = 0; k < DT_COUNT(tries) - skips_last; k++) {
        dt_pass_run(s,
                    (dt_pass){.backwards = true,
                              .guide = tries[k].from,
                              .reference = tries[k].from,
                              .opening_share = 8},
                    tries[k].limit_bytes);
        dt_with_more_memory found = {s->latest.step_ns, s->latest.peak_bytes};
        dt_pass_run(s, (dt_pass){.opening_share = 8}, tries[k].limit_bytes);
        if (s->latest.step_ns < found.step_ns)
            found = (dt_with_more_memory){s->latest.step_ns, s->latest.peak_bytes};
        if (needs_more_memory(s, found.step_ns))
            return found;
    }
    return (dt_with_more_memory){0};
}

/* A forward pass also moves compute, such as the cast that feeds a gather, so it can make room for
 * slack that moving collectives alone cannot. */
static void start_feeders_early(dt_searcher *s)
{
    dt_pass_run(s,
                (dt_pass){.guide = DT_FROM_BEST,
                          .reference = DT_FROM_BEST,
                          .compute_impatience = DT_FULL_PATIENCE,
                          .transfer_impatience = DT_FULL_PATIENCE},
                s->best.peak_bytes);
    if (s->latest.step_ns == s->best.step_ns &&
        dt_scorer_stressed_step(&s->scorer, s->latest.order) <
            dt_scorer_stressed_step(&s->scorer, s->best.order))
        dt_candidate_copy(s->tasks, &s->latest, &s->best);
}

static void start_from_given_orders(dt_searcher *s, const dt_candidate *min_peak,
                                    int64_t start_peak_bytes)
{
    dt_candidate_copy(s->tasks, min_peak, &s->min_peak);
    s->min_peak.step_ns = dt_scorer_step(&s->scorer, min_peak->order);
    dt_candidate_copy(s->tasks, &s->min_peak, &s->best);
    const dt_candidate start = {s->start, dt_scorer_step(&s->scorer, s->start), start_peak_bytes};
    dt_candidate_keep_better(s->tasks, &start, s->limit_bytes, &s->best);
}

static dt_status search(dt_searcher *s, const dt_reorder_goal *goal, dt_bound *bound,
                        dt_arena *arena, dt_with_more_memory *with_more_memory, dt_error *err)
{
    int64_t unlimited_bound_ns = s->bound_ns;
    DT_TRY(make_first_passes(s, goal, bound, err));
    if (goal->effort)
        DT_TRY(shorten_step(s, goal, bound, err));
    if (goal->effort && dt_contention_exists(&s->tasks->contention))
        DT_TRY(dt_passes_allow_for_contention(s, arena, err));
    if (goal->effort && dt_searcher_has_gap(s, DT_CLEAR_GAP))
        DT_TRY(interleave_components(s, err));
    bool may_gain = s->met_limit && needs_more_memory(s, unlimited_bound_ns);
    dt_with_more_memory found =
        goal->effort && may_gain ? try_more_memory(s, goal) : (dt_with_more_memory){0};
    if (goal->effort && !found.step_ns)
        lower_peak(s, goal->start_score.peak_bytes);
    if (!goal->is_quick &&
        (dt_searcher_gap_ns(s) > 0 || s->best.peak_bytes > s->min_peak.peak_bytes))
        DT_TRY(dt_local_search(&s->scorer, s->mirror, s->limit_bytes, s->bound_ns, goal->effort,
                               &s->best, err));
    if (goal->effort && goal->steps != DT_NO_SLACK)
        start_feeders_early(s);
    if (goal->steps != DT_NO_SLACK)
        DT_TRY(dt_slack_add(&s->scorer, s->mirror, s->limit_bytes, &s->best, err));
    if (with_more_memory && found.step_ns && needs_more_memory(s, found.step_ns))
        *with_more_memory = found;
    return DT_OK;
}

static dt_status set_up_and_search(const dt_reorder_goal *goal, const dt_tasks *tasks,
                                   const dt_tasks *mirror, dt_bound *bound, dt_arena *arena,
                                   dt_candidate *order, dt_with_more_memory *with_more_memory,
                                   dt_error *err)
{
    dt_searcher s = dt_searcher_new(tasks, mirror, arena);
    if (arena->failed)
        return DT_NO_MEMORY(err);
    s.limit_bytes = goal->limit_bytes;
    s.bound_ns = bound ? bound->step_ns : goal->bound_ns;
    if (goal->start_score.peak_bytes > goal->limit_bytes) {
        DT_TRY(dt_min_peak_straighten(tasks, order->order, err));
        order->peak_bytes = dt_scorer_peak(&s.scorer, order->order);
    }
    start_from_given_orders(&s, order, goal->start_score.peak_bytes);
    DT_TRY(search(&s, goal, bound, arena, with_more_memory, err));
    dt_candidate_copy(tasks, &s.best, order);
    return DT_OK;
}

static dt_status only_add_slack(const dt_tasks *tasks, const dt_tasks *mirror, int64_t limit_bytes,
                                dt_arena *arena, dt_candidate *own, dt_error *err)
{
    dt_scorer scorer = dt_scorer_new(tasks, arena);
    if (arena->failed)
        return DT_NO_MEMORY(err);
    for (uint32_t t = 0; t < tasks->count; t++)
        own->order[t] = t;
    own->step_ns = dt_scorer_step(&scorer, own->order);
    own->peak_bytes = dt_scorer_peak(&scorer, own->order);
    return dt_slack_add(&scorer, mirror, limit_bytes, own, err);
}

dt_status dt_search(const dt_reorder_goal *goal, const dt_tasks *tasks, const dt_tasks *mirror,
                    dt_bound *bound, dt_candidate *order, dt_with_more_memory *with_more_memory,
                    dt_error *err)
{
    dt_arena arena = {0};
    dt_status status =
        goal->steps == DT_ONLY_SLACK
            ? only_add_slack(tasks, mirror, goal->limit_bytes, &arena, order, err)
            : set_up_and_search(goal, tasks, mirror, bound, &arena, order, with_more_memory, err);
    dt_arena_free(&arena);
    return status;
}
