#include "api/layout/search.h"

#include "core/base/heap.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A partial layout's whole ones are predicted in bands of this width in their bounds. */
static const double BAND = 1.02;
/* Any layout but the best is kept unless another with its degrees may be this much faster. Most of
 * the time would otherwise go to differences that no prediction can be trusted for. */
static const double TOLERANCE = 1.015;

/* What a prediction takes besides its simulations, as dt_predictor counts work. */
enum { PREDICTION_WORK = 30 };

typedef enum {
    HAS_SHAPE,     /* bounded by formulas */
    HAS_RECOMPUTE, /* bounded as if it neither recomputed nor needed memory */
    MISSED_ONCE,   /* the same choices, after no stages were found close to that bound */
    MISSED_TWICE,
    MAY_FIT,     /* bounded by their best stages that may fit */
    HAS_SHARDING /* likewise; only the stages are left */
} progress_kind;

typedef struct {
    int32_t choices[DT_CHOOSE_SCHEDULE];
    progress_kind progress;
    double predicted_ns; /* its layouts with bounds up to this have been predicted */
} partial_layout;

typedef struct {
    dt_training run;
    dt_layout_bound bound;
    size_t number;
} whole_layout;

typedef struct {
    dt_layout_searcher *searcher;
    const dt_layout_space *space;
    dt_layout_search *result;
    DT_VECTOR(partial_layout) partials;
    dt_heap heap;
    size_t heap_capacity;
    double parent_ns; /* the bound of the partial layout in hand */
    /* While its stages are scanned: those within a band, and the least bound above it. */
    DT_VECTOR(whole_layout) band;
    double band_low_ns, band_high_ns, next_ns;
} search;

dt_status dt_layout_searcher_open(const dt_training *run, const dt_options *options,
                                  dt_database *database, dt_corrector *corrector,
                                  dt_layout_searcher *out, dt_error *err)
{
    *out = (dt_layout_searcher){
        .bounder.predictor = &out->predictor, .corrector = corrector, .least = {false, 1, 1}};
    DT_TRY(dt_predictor_open(run, options, database, &out->predictor, err));
    dt_predictor_load(&out->predictor);
    out->predictor.cache = &out->cache;
    return DT_OK;
}

void dt_layout_searcher_close(dt_layout_searcher *searcher)
{
    dt_bounder_free(&searcher->bounder);
    dt_known_stages_free(&searcher->cache);
    dt_predictor_close(&searcher->predictor);
}

/* What may be allocated, beside the runtime's memory. */
static int64_t room_bytes(const dt_layout_searcher *searcher, int64_t runtime_bytes)
{
    const int64_t device_bytes = dt_device_memory_bytes(&searcher->predictor.estimator.device);
    const int64_t own_bytes = device_bytes - runtime_bytes;
    return dt_min(own_bytes, dt_options_limit_bytes(&searcher->predictor.options,
                                                    dt_max(own_bytes, 0), own_bytes));
}

static int64_t least_runtime_bytes(const dt_training *run)
{
    return dt_runtime_bytes((run->tp > 1) + (run->cp > 1) + (run->pp > 1) + (run->ep > 1) +
                            (dt_training_data_ranks(run) * run->cp > 1));
}

static dt_status correct(dt_layout_searcher *searcher, const dt_training *run, dt_prediction *it,
                         dt_error *err)
{
    dt_run_correction unused;
    return searcher->least.has_runs ? dt_corrector_apply(searcher->corrector, run, it, &unused, err)
                                    : DT_OK;
}

dt_status dt_layout_predict(dt_layout_searcher *searcher, const dt_training *run,
                            dt_found_layout *out, dt_error *err)
{
    dt_prediction prediction;
    searcher->predictor.run = *run;
    searcher->predictions++;
    searcher->predictor.work += PREDICTION_WORK;
    DT_TRY(dt_predictor_run(&searcher->predictor, false, &prediction, err));
    DT_TRY(correct(searcher, run, &prediction, err));
    *out =
        (dt_found_layout){*run, prediction.step_ns, .allocated_bytes = prediction.allocated_bytes,
                          .room_bytes = room_bytes(searcher, prediction.runtime_bytes)};
    memcpy(out->times_ns, prediction.times_ns, sizeof out->times_ns);
    return DT_OK;
}

/* The list of the best */

static bool has_same_degrees(const dt_training *a, const dt_training *b)
{
    return a->tp == b->tp && a->cp == b->cp && a->pp == b->pp && a->ep == b->ep;
}

/* The place that a layout with these degrees competes for. It may be one past the list's end. */
static size_t rival_of(const dt_layout_search *result, const dt_training *run)
{
    size_t place = 0;
    while (place < result->count && !has_same_degrees(&result->found[place].run, run))
        place++;
    return place == result->wanted && place ? place - 1 : place;
}

static bool is_better(const dt_found_layout *a, const dt_found_layout *b)
{
    return a->step_ns != b->step_ns ? a->step_ns < b->step_ns
                                    : a->allocated_bytes < b->allocated_bytes;
}

static void offer(dt_layout_search *result, const dt_found_layout *layout)
{
    size_t place = rival_of(result, &layout->run);
    if (place < result->count && !is_better(layout, &result->found[place]))
        return;
    result->count += place == result->count;
    for (; place > 0 && is_better(layout, &result->found[place - 1]); place--)
        result->found[place] = result->found[place - 1];
    result->found[place] = *layout;
}

/* The step that a layout with these degrees has to reach. */
static double goal_ns(const search *it, const dt_training *run)
{
    const size_t place = rival_of(it->result, run);
    if (place >= it->result->count)
        return INFINITY;
    const dt_found_layout *found = it->result->found;
    return fmax((double)found[place].step_ns / TOLERANCE,
                (double)(it->result->known_best_ns ? it->result->known_best_ns : found->step_ns));
}

/* The same goal and the memory limit, as they apply to bounds. */
static dt_layout_bound limit_of(const search *it, const dt_training *run)
{
    const dt_layout_searcher *searcher = it->searcher;
    const int64_t long_ns = INT64_C(1) << 40;
    const int64_t fixed_ns = dt_predictor_step_ns(&searcher->predictor, 0);
    const double slope =
        (double)(dt_predictor_step_ns(&searcher->predictor, long_ns) - fixed_ns) / (double)long_ns;
    return (dt_layout_bound){
        (goal_ns(it, run) / searcher->least.step_factor - (double)fixed_ns) / slope,
        (double)room_bytes(searcher, least_runtime_bytes(run)) / searcher->least.allocated_factor};
}

static bool is_over(const search *it)
{
    return (it->result->count && !it->result->wanted) ||
           it->searcher->predictor.work > it->result->work_limit;
}

/* Partial layouts */

static dt_status push(search *it, const dt_training *run, progress_kind progress, double bound_ns,
                      double predicted_ns, dt_error *err)
{
    if (!isfinite(bound_ns) || bound_ns > limit_of(it, run).step_ns)
        return DT_OK;
    partial_layout partial = {.progress = progress, .predicted_ns = predicted_ns};
    for (dt_choice choice = 0; choice < DT_CHOOSE_SCHEDULE; choice++)
        partial.choices[choice] = (int32_t)dt_run_field_number(it->space->fields[choice], run);
    if (!DT_APPEND(it->partials, partial) ||
        !DT_RESERVE(it->heap.items, it->heap_capacity, it->heap.count + 1))
        return DT_NO_MEMORY(err);
    /* To find any layout that fits, it is quicker to finish one than to compare many. */
    const int64_t key = it->result->wanted ? (int64_t)fmin(fmax(bound_ns, it->parent_ns), 0x1p62)
                                           : HAS_SHARDING - (int64_t)progress;
    dt_heap_push(&it->heap, key, (uint32_t)(it->partials.count - 1));
    return DT_OK;
}

static dt_training run_of(const search *it, const partial_layout *partial)
{
    dt_training run = it->space->base;
    for (dt_choice choice = 0; choice < DT_CHOOSE_SCHEDULE; choice++)
        dt_layout_space_choose(it->space, choice, partial->choices[choice], &run);
    return run;
}

static dt_status sort_into_band(dt_stage_scan *scan, const dt_training *run, dt_layout_bound bound,
                                dt_error *err)
{
    search *it = scan->context;
    if (bound.step_ns > it->band_high_ns)
        it->next_ns = scan->limit.step_ns = bound.step_ns;
    else if (bound.step_ns > it->band_low_ns &&
             !DT_APPEND(it->band, (whole_layout){*run, bound, it->band.count}))
        return DT_NO_MEMORY(err);
    return DT_OK;
}

/* Sets `band` and `next_ns`. With an empty band, the second bounds the partial layout. */
static dt_status scan_stages(search *it, const dt_layout_space *space, const dt_training *run,
                             const dt_unit_bounds *bounds, dt_layout_bound limit, dt_error *err)
{
    dt_stage_scan scan = {space, bounds, limit, sort_into_band, it, 0};
    it->band.count = 0;
    it->next_ns = INFINITY;
    const dt_status status = dt_stages_scan(&scan, run, err);
    it->searcher->predictor.work += scan.bounded; /* each takes as long as a node */
    return status;
}

/* Sets `next_ns` to the least bound of any stages, if that is within `most_ns`. */
static dt_status bound_stages(search *it, const dt_training *run, bool has_sharding, double most_ns,
                              dt_error *err)
{
    dt_unit_bounds bounds;
    DT_TRY(dt_unit_bounds_make(&it->searcher->bounder, run, has_sharding, &bounds, err));
    /* The trainer may refuse the sharding that stands in for the open ones, and accept another. */
    dt_layout_space space = *it->space;
    space.has_trainer &= has_sharding;
    it->band_low_ns = it->band_high_ns = -1;
    dt_layout_bound limit = limit_of(it, run);
    limit.step_ns = fmin(limit.step_ns, most_ns);
    return scan_stages(it, &space, run, &bounds, limit, err);
}

/* A scan is quicker the lower its limit, and most partial layouts are not taken up again. */
static dt_status look_for_stages(search *it, const dt_training *run, progress_kind progress,
                                 dt_error *err)
{
    const bool is_last = progress == MISSED_TWICE || !it->result->wanted || run->pp == 1;
    const double most_ns =
        is_last ? INFINITY : (progress == HAS_RECOMPUTE ? 1.1 : 1.4) * it->parent_ns;
    DT_TRY(bound_stages(it, run, false, most_ns, err));
    return isfinite(it->next_ns) ? push(it, run, MAY_FIT, it->next_ns, -1, err)
                                 : push(it, run, progress + 1, most_ns, -1, err);
}

static dt_status add_shape(void *context, const dt_training *run, dt_error *err)
{
    search *it = context;
    it->searcher->predictor.work += 2;
    if (dt_training_check(run, NULL) != DT_OK)
        return DT_OK;
    dt_layout_bound bound;
    DT_TRY(dt_shape_bound(&it->searcher->bounder, run, &bound, err));
    return bound.allocated_bytes <= limit_of(it, run).allocated_bytes
               ? push(it, run, HAS_SHAPE, bound.step_ns, -1, err)
               : DT_OK;
}

static dt_status add_recompute(void *context, const dt_training *run, dt_error *err)
{
    search *it = context;
    return dt_layout_space_can_finish(it->space, DT_CHOOSE_DP_SHARD, run, NULL)
               ? push(it, run, HAS_RECOMPUTE, it->parent_ns, -1, err)
               : DT_OK;
}

static dt_status add_sharding(void *context, const dt_training *run, dt_error *err)
{
    search *it = context;
    if (!dt_layout_space_can_finish(it->space, DT_CHOOSE_SCHEDULE, run, NULL))
        return DT_OK;
    DT_TRY(bound_stages(it, run, true, INFINITY, err));
    return push(it, run, HAS_SHARDING, it->next_ns, -1, err);
}

/* Recomputing only adds work, so the shape's units are simulated without it first. */
static dt_status expand_shape(search *it, const dt_training *run, dt_error *err)
{
    if (!dt_layout_space_can_finish(it->space, DT_CHOOSE_RECOMPUTE, run, NULL))
        return DT_OK;
    dt_unit_bounds bounds;
    DT_TRY(dt_unit_bounds_make(&it->searcher->bounder, run, false, &bounds, err));
    it->parent_ns = fmax(it->parent_ns, dt_balanced_step_ns(run, &bounds));
    return it->parent_ns > limit_of(it, run).step_ns
               ? DT_OK
               : dt_layout_space_walk(it->space, DT_CHOOSE_RECOMPUTE, DT_CHOOSE_RECOMPUTE, run,
                                      (dt_layout_visitor){add_recompute, it}, err);
}

/* Whole layouts */

/* Corrects a layout's bounds as its prediction would be, which is closer than the least factors. */
static dt_status judge_bound(search *it, const dt_training *run, dt_layout_bound bound,
                             bool *may_win, bool *may_fit, dt_error *err)
{
    dt_layout_searcher *searcher = it->searcher;
    const int64_t bytes = dt_max((int64_t)bound.allocated_bytes, 1);
    dt_prediction least = {
        .step_ns = dt_predictor_step_ns(&searcher->predictor, (int64_t)fmin(bound.step_ns, 0x1p60)),
        .spread = 1,
        .allocated_bytes = bytes,
        .reserved_bytes = bytes};
    DT_TRY(correct(searcher, run, &least, err));
    *may_win = (double)least.step_ns <= goal_ns(it, run);
    *may_fit = least.allocated_bytes <= room_bytes(searcher, least_runtime_bytes(run));
    return DT_OK;
}

static int64_t stage_runs(const dt_training *run)
{
    return dt_training_stage_count(run) * dt_training_microbatches(run);
}

/* Stalls matter most to such a pipeline, and simulating it costs far less than a new stage does. */
static bool is_short_pipeline(const dt_training *run)
{
    return run->pp > 1 && stage_runs(run) <= 2048;
}

/* Recomputes more and more layers until the layout fits or is too slow. */
static dt_status predict_whole(search *it, whole_layout *layout, const dt_unit_bounds *bounds,
                               dt_error *err)
{
    for (;;) {
        bool may_win = false, may_fit = false;
        DT_TRY(judge_bound(it, &layout->run, layout->bound, &may_win, &may_fit, err));
        if (may_win && may_fit && is_short_pipeline(&layout->run)) {
            it->searcher->predictor.work += PREDICTION_WORK + stage_runs(&layout->run) / 12;
            DT_TRY(dt_simulated_step_bound(&layout->run, bounds, &layout->bound.step_ns, err));
            DT_TRY(judge_bound(it, &layout->run, layout->bound, &may_win, &may_fit, err));
        }
        if (may_win && may_fit) {
            dt_found_layout found;
            DT_TRY(dt_layout_predict(it->searcher, &layout->run, &found, err));
            if (found.allocated_bytes <= found.room_bytes) {
                offer(it->result, &found);
                return DT_OK;
            }
            may_win = (double)found.step_ns <= goal_ns(it, &layout->run);
        }
        if (!may_win || !dt_recompute_more(it->space, &layout->run))
            return DT_OK;
        layout->bound = dt_layout_bound_of(&layout->run, bounds);
    }
}

static int least_bound_first(const void *left, const void *right)
{
    const whole_layout *a = left, *b = right;
    if (a->bound.step_ns != b->bound.step_ns)
        return a->bound.step_ns < b->bound.step_ns ? -1 : 1;
    return a->number < b->number ? -1 : 1;
}

static dt_status predict_band(search *it, const dt_training *run, double predicted_ns,
                              dt_error *err)
{
    dt_unit_bounds bounds;
    DT_TRY(dt_unit_bounds_make(&it->searcher->bounder, run, true, &bounds, err));
    it->band_low_ns = predicted_ns;
    it->band_high_ns = it->result->wanted ? BAND * (it->parent_ns + 1) : INFINITY;
    DT_TRY(scan_stages(it, it->space, run, &bounds, limit_of(it, run), err));
    if (it->band.count)
        qsort(it->band.items, it->band.count, sizeof *it->band.items, least_bound_first);
    for (size_t k = 0; k < it->band.count; k++) {
        if (is_over(it))
            return push(it, run, HAS_SHARDING, it->parent_ns, predicted_ns, err);
        DT_TRY(predict_whole(it, &it->band.items[k], &bounds, err));
    }
    return push(it, run, HAS_SHARDING, it->next_ns, it->band_high_ns, err);
}

static dt_status take_next(search *it, dt_error *err)
{
    const dt_ranked next = dt_heap_pop(&it->heap);
    const partial_layout partial = it->partials.items[next.task];
    const dt_training run = run_of(it, &partial);
    it->parent_ns = (double)next.key;
    if (it->parent_ns > limit_of(it, &run).step_ns)
        return DT_OK;
    switch (partial.progress) {
    case HAS_SHAPE:
        return expand_shape(it, &run, err);
    case MAY_FIT:
        return dt_layout_space_walk(it->space, DT_CHOOSE_DP_SHARD, DT_CHOOSE_OVERLAP_PARAM_GATHER,
                                    &run, (dt_layout_visitor){add_sharding, it}, err);
    case HAS_SHARDING:
        return predict_band(it, &run, partial.predicted_ns, err);
    default:
        return look_for_stages(it, &run, partial.progress, err);
    }
}

dt_status dt_layouts_search(dt_layout_searcher *searcher, const dt_layout_space *space,
                            dt_layout_search *result, dt_error *err)
{
    search it = {searcher, space, result, .parent_ns = 0};
    result->count = 0;
    dt_status status = dt_layout_space_walk(space, DT_CHOOSE_TP, DT_CHOOSE_MICROBATCH, &space->base,
                                            (dt_layout_visitor){add_shape, &it}, err);
    while (status == DT_OK && it.heap.count && !is_over(&it))
        status = take_next(&it, err);
    result->is_cut_short = searcher->predictor.work > result->work_limit && it.heap.count;
    if (result->is_cut_short)
        result->unsearched_ns =
            (int64_t)(searcher->least.step_factor *
                      (double)dt_predictor_step_ns(&searcher->predictor, it.heap.items[0].key));
    free(it.partials.items);
    free(it.heap.items);
    free(it.band.items);
    return status;
}
