#include "api/layout/stages.h"

/* How many layers are recomputed */

static bool trainer_takes(const dt_layout_space *space, const dt_training *run, int64_t layers)
{
    dt_training changed = *run;
    changed.recompute_layers = layers;
    return !space->has_trainer || dt_trainer_check(space->trainer, &changed, NULL) == DT_OK;
}

/* Sets the least allowed number that is at least `least`, or else all. False if neither is. */
static bool recompute_at_least(const dt_layout_space *space, int64_t least, dt_training *run)
{
    const dt_listed_values *listed = &space->listed[DT_CHOOSE_RECOMPUTE_LAYERS];
    const bool is_some = !listed->count && least < dt_training_most_layers(run);
    run->recompute_layers = is_some && trainer_takes(space, run, least) ? least : 0;
    for (const int64_t *it = listed->values; it < listed->values + listed->count; it++)
        if (*it >= least && (!run->recompute_layers || *it < run->recompute_layers) &&
            trainer_takes(space, run, *it))
            run->recompute_layers = *it;
    return !listed->count || run->recompute_layers > 0;
}

bool dt_recompute_more(const dt_layout_space *space, dt_training *run)
{
    return run->recompute_layers && recompute_at_least(space, run->recompute_layers + 1, run);
}

static dt_layout_bound bound_of(dt_stage_scan *scan, const dt_training *run)
{
    scan->bounded++;
    return dt_layout_bound_of(run, scan->bounds);
}

/* Each further layer that is recomputed takes time and gives memory, so this bisects. */
static dt_status try_stages(dt_stage_scan *scan, dt_training *run, dt_error *err)
{
    const bool is_full = run->recompute == DT_RECOMPUTE_FULL;
    int64_t low = 1, high = is_full ? dt_training_most_layers(run) : 1;
    for (int64_t middle = low; low < high; middle = (low + high) / 2) {
        run->recompute_layers = middle;
        const dt_layout_bound bound = bound_of(scan, run);
        if (bound.allocated_bytes <= scan->limit.allocated_bytes)
            high = middle;
        else if (bound.step_ns > scan->limit.step_ns)
            return DT_OK;
        else
            low = middle + 1;
    }
    if (is_full && !recompute_at_least(scan->space, low, run))
        return DT_OK;
    const dt_layout_bound bound = bound_of(scan, run);
    const bool is_within = bound.step_ns <= scan->limit.step_ns &&
                           bound.allocated_bytes <= scan->limit.allocated_bytes;
    return is_within && dt_layout_space_admits(scan->space, run)
               ? scan->visit(scan, run, bound, err)
               : DT_OK;
}

/* The layers on each stage */

static dt_status try_even_stages(void *context, const dt_training *plain, dt_error *err)
{
    dt_stage_scan *scan = context;
    const dt_listed_values *listed = scan->space->listed;
    dt_training run = *plain;
    if (run.first_stage_layers != DT_EVEN_SHARE || listed[DT_CHOOSE_FIRST_STAGE_LAYERS].count ||
        listed[DT_CHOOSE_LAST_STAGE_LAYERS].count || !dt_layout_space_admits(scan->space, &run))
        return DT_OK;
    return try_stages(scan, &run, err);
}

static dt_status try_uneven_stages(void *context, const dt_training *plain, dt_error *err)
{
    dt_stage_scan *scan = context;
    dt_training run = *plain;
    if (run.pp == 1 || !dt_layout_space_admits(scan->space, &run))
        return DT_OK;
    const int64_t middles = dt_training_stage_count(&run) - 2, others = run.virtual_stages - 1;
    const int64_t spare = run.model.layers - middles;
    const int64_t top = dt_rank_capacity(&run, scan->bounds, 0, scan->limit),
                  bottom = dt_rank_capacity(&run, scan->bounds, run.pp - 1, scan->limit);
    /* The rank before the last holds the fewest microbatches of those between the two. */
    const int64_t inner =
        run.pp > 2 ? dt_rank_capacity(&run, scan->bounds, run.pp - 2, scan->limit) : INT64_MAX;
    for (int64_t first = 0; first <= dt_min(spare, top - others); first++) {
        if (!dt_layout_space_allows(scan->space, DT_CHOOSE_FIRST_STAGE_LAYERS, first))
            continue;
        for (int64_t last = dt_min(spare - first, bottom - others); last >= 0; last--) {
            const int64_t shared = run.model.layers - first - last;
            const int64_t each = middles ? shared / middles : 0;
            const int64_t fuller = middles ? shared % middles : 0;
            if ((!middles && shared) || first + others * each + fuller / run.pp > top ||
                run.virtual_stages * each + (fuller + run.pp - 1) / run.pp > inner)
                break;
            if (last + others * each + (fuller + 1) / run.pp > bottom ||
                !dt_layout_space_allows(scan->space, DT_CHOOSE_LAST_STAGE_LAYERS, last))
                continue;
            run.first_stage_layers = first;
            run.last_stage_layers = last;
            DT_TRY(try_stages(scan, &run, err));
        }
    }
    return DT_OK;
}

/* The even shares go first: they are few, and let the visitor lower the limit for the others. */
dt_status dt_stages_scan(dt_stage_scan *scan, const dt_training *run, dt_error *err)
{
    DT_TRY(dt_layout_space_walk(scan->space, DT_CHOOSE_SCHEDULE, DT_CHOOSE_VIRTUAL_STAGES, run,
                                (dt_layout_visitor){try_even_stages, scan}, err));
    return dt_layout_space_walk(scan->space, DT_CHOOSE_SCHEDULE, DT_CHOOSE_VIRTUAL_STAGES, run,
                                (dt_layout_visitor){try_uneven_stages, scan}, err);
}
