/* Hill climbing changes one setting of a good trial at a time, and keeps what gains. */
#include "scheduler/step/trials.h"

#define ALWAYS (INT64_MAX - 1)

/* A gain of less than one part in so many does not prolong a climb. */
enum { NEGLIGIBLE_SHARE = 2000 };

/* The climb's share of the budget, even in a job so large that the baselines spend all of it. */
enum { LEAST_CLIMB_PERCENT = 35 };

/* Each finer grain of coarse cuts gets this share of the budget. It has more pieces to compile, so
 * it must shorten the step by one part in so many. */
enum { GRAIN_PERCENT = 12, GRAIN_SHARE = 50 };

typedef enum {
    WINDOW,
    PREFERENCE,
    EAGERNESS,
    SPARE,
    STRETCH,
    SPLIT,
    STYLE,
    DELAY, /* this and the next two switch to a searched timetable */
    EXPOSURE,
    ROOM,
    LEVELS
} setting;

typedef struct {
    setting setting;
    int64_t value;
} change;

/* Every seed gets the first few, which gain most often. The last few are for coarse cuts. */
enum { FIRST_CHANGES = 6, COARSE_CHANGES = 3 };
static const change changes[] = {
    {WINDOW, 3},
    {PREFERENCE, DT_FORWARDS_FIRST},
    {EAGERNESS, 200000},
    {WINDOW, 1},
    {SPLIT, 0},
    {DELAY, 100},
    {DELAY, 50},
    {DELAY, 0},
    {ROOM, 115},
    {WINDOW, 2},
    {WINDOW, 5},
    {EAGERNESS, ALWAYS},
    {PREFERENCE, DT_INPUTS_FIRST},
    {PREFERENCE, DT_WEIGHTS_LAST},
    {PREFERENCE, DT_IN_ROW_ORDER},
    {EXPOSURE, 0},
    {EXPOSURE, 50},
    {EXPOSURE, 100},
    {STYLE, DT_ORDER_SAME_PEAK},
    {STYLE, DT_ORDER_MORE_MEMORY},
    {LEVELS, 1},
    {LEVELS, -1},
    {LEVELS, -3},
    {ROOM, 80},
    {ROOM, 100},
    {WINDOW, 10},
    {EAGERNESS, -1},
    {SPARE, 40},
    {SPARE, 100},
    {STYLE, DT_ORDER_TRACED},
    {STRETCH, 2},
    {STRETCH, 4},
    {STRETCH, 1},
};

static size_t count_changes(const dt_trials *trials)
{
    return DT_COUNT(changes) - (trials->search->is_coarse ? 0 : COARSE_CHANGES);
}

/* Keeps the fastest trials in order. Two with the same step time count as one. */
static void rank_trial(dt_trial *best, dt_trial it)
{
    for (dt_trial *place = best; place < best + DT_SEED_COUNT && it.outcome.outline; place++) {
        if (place->outcome.outline && place->outcome.step_ns == it.outcome.step_ns)
            break;
        if (!place->outcome.outline || it.outcome.step_ns < place->outcome.step_ns) {
            const dt_trial slower = *place;
            *place = it;
            it = slower;
        }
    }
}

void dt_trials_defer(dt_trials *trials, dt_trial it)
{
    rank_trial(trials->deferred, it);
}

dt_status dt_trials_seed(dt_trials *trials, const dt_outline_config *config,
                         const dt_outline *outline, dt_error *err)
{
    static const dt_interleave_policy usual = {2, false, DT_WEIGHTS_LAST, ALWAYS, 100, false, 1, 1};
    if (trials->search->stages->has_fences)
        return DT_OK;
    dt_trial it = {.config = *config};
    DT_TRY(dt_trials_interleave(trials, DT_BASELINE_MULTIPLEXED, outline, usual, &it.outcome, err));
    rank_trial(trials->seeds, it);
    return DT_OK;
}

/* For the ranks from `first` up to `end`. */
static void shift_levels(const dt_trials *trials, dt_outline_config *config, uint32_t first,
                         uint32_t end, int64_t shift)
{
    uint8_t *levels = dt_arena_copy(&trials->search->arena, config->levels, trials->rank_count);
    for (uint32_t rank = first; levels && rank < end; rank++) {
        int level = levels[rank] > DT_HOIST_ALL ? DT_HOIST_ALL / 2 : levels[rank];
        levels[rank] = (uint8_t)dt_max(DT_HOIST_NONE, dt_min(DT_HOIST_ALL, level + shift));
    }
    config->levels = levels;
}

/* Numbers past the table raise or lower one rank's level. Returns whether the config changed. */
static bool apply(const dt_trials *trials, size_t number, dt_trial *it)
{
    dt_interleave_policy *policy = &it->outcome.policy;
    dt_timetable_request *request = &it->config.request;
    if (number >= count_changes(trials)) {
        uint32_t rank = (uint32_t)(number - count_changes(trials)) / 2;
        shift_levels(trials, &it->config, rank, rank + 1,
                     (number - count_changes(trials)) % 2 ? -1 : 1);
        return true;
    }
    setting which = changes[number].setting;
    int64_t value = changes[number].value;
    if (which >= DELAY && which <= ROOM) {
        int *percents[] = {&request->delay_percent, &request->exposed_percent,
                           &request->room_percent};
        bool is_new = request->source != DT_TIMETABLE_SEARCHED || *percents[which - DELAY] != value;
        *percents[which - DELAY] = (int)value;
        request->source = DT_TIMETABLE_SEARCHED;
        return is_new;
    }
    if (which == WINDOW)
        policy->window = (uint32_t)value;
    else if (which == PREFERENCE)
        policy->preference = (dt_preference)value;
    else if (which == EAGERNESS)
        policy->eager_ns = value;
    else if (which == SPARE)
        policy->spare_percent = (int)value;
    else if (which == STRETCH)
        policy->stretch = value;
    else if (which == SPLIT)
        request->splits_all = !request->splits_all;
    else if (which == STYLE)
        it->config.style = (dt_order_style)value;
    else
        shift_levels(trials, &it->config, 0, trials->rank_count, value);
    return which >= SPLIT;
}

/* Replaces `best` if `it` is faster. */
static dt_status try_trial(dt_trials *trials, dt_trial it, bool has_new_config, dt_trial *best,
                           dt_error *err)
{
    if (has_new_config)
        DT_TRY(dt_trials_outline(trials, &it.config, &it.outcome.outline, err));
    if (!dt_trials_fit(trials, it.outcome.outline))
        return DT_OK;
    DT_TRY(dt_trials_interleave(trials, DT_BASELINE_MULTIPLEXED, it.outcome.outline,
                                it.outcome.policy, &it.outcome, err));
    if (it.outcome.step_ns < best->outcome.step_ns)
        *best = it;
    return DT_OK;
}

static dt_status climb(dt_trials *trials, dt_trial *best, size_t count, int work_percent,
                       dt_error *err)
{
    for (size_t number = 0, fruitless = 0;
         fruitless < count && dt_trials_can_go_on(trials, work_percent);
         number = (number + 1) % count, fruitless++) {
        int64_t step_ns = best->outcome.step_ns;
        dt_trial it = *best;
        bool has_new_config = apply(trials, number, &it);
        DT_TRY(try_trial(trials, it, has_new_config, best, err));
        if (best->outcome.step_ns < step_ns - step_ns / NEGLIGIBLE_SHARE)
            fruitless = 0;
    }
    return DT_OK;
}

static dt_status climb_fully(dt_trials *trials, dt_trial *best, dt_error *err)
{
    return climb(trials, best, count_changes(trials) + 2 * (size_t)trials->rank_count, 100, err);
}

/* Climbs on from `best` with each finer grain. */
static dt_status refine(dt_trials *trials, dt_trial best, dt_error *err)
{
    dt_step_outcome *plan = &trials->search->baselines[DT_BASELINE_MULTIPLEXED];
    while (++trials->grain < DT_GRAIN_COUNT) {
        const dt_step_outcome coarser = *plan;
        dt_trials_cap_work(trials, 100 - GRAIN_PERCENT);
        DT_TRY(dt_trials_outline(trials, &best.config, &best.outcome.outline, err));
        best.outcome.step_ns = INT64_MAX;
        DT_TRY(try_trial(trials, best, false, &best, err));
        DT_TRY(climb_fully(trials, &best, err));
        if (plan->step_ns > coarser.step_ns - coarser.step_ns / GRAIN_SHARE)
            *plan = coarser;
    }
    return DT_OK;
}

dt_status dt_trials_climb(dt_trials *trials, dt_error *err)
{
    dt_trials_cap_work(trials, 100 - LEAST_CLIMB_PERCENT);
    for (const dt_trial *it = trials->deferred; it < trials->deferred + DT_SEED_COUNT; it++)
        if (it->outcome.outline && dt_trials_can_go_on(trials, 85))
            DT_TRY(dt_trials_seed(trials, &it->config, it->outcome.outline, err));
    dt_trial *end = trials->seeds;
    while (end < trials->seeds + DT_SEED_COUNT && end->outcome.outline)
        end++;
    for (dt_trial *seed = trials->seeds; seed < end; seed++)
        DT_TRY(climb(trials, seed, FIRST_CHANGES, seed == trials->seeds ? 100 : 85, err));
    dt_trial fastest = {0};
    while (end > trials->seeds) {
        dt_trial *best = trials->seeds;
        for (dt_trial *seed = trials->seeds; seed < end; seed++)
            best = seed->outcome.step_ns < best->outcome.step_ns ? seed : best;
        DT_TRY(climb_fully(trials, best, err));
        if (!fastest.outcome.outline || best->outcome.step_ns < fastest.outcome.step_ns)
            fastest = *best;
        *best = *--end;
    }
    if (trials->search->is_coarse && fastest.outcome.outline)
        DT_TRY(refine(trials, fastest, err));
    return DT_OK;
}
