/* clusters.h finds the cluster's measured runs, and estimator/calibration/whole_runs.h weighs their
 * errors. This file predicts the nearest of them, and applies the result. It scales all of a step's
 * parts alike, since a whole run's time cannot tell which of them was off. */
#include "api/predict/correction.h"

#include "api/predict/clusters.h"
#include "api/predict/predictor.h"
#include "core/base/statistics.h"
#include "estimator/calibration/arithmetic.h"
#include "profiles/db/lookup.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Each measured run that is used costs a prediction, so few are: the nearest, as many from among
 * the others, and the nearest peaks. MAX_WORK takes under half a second. */
enum { NEAR_RUNS = 4, MAX_STEP_RUNS = 8, MIN_PEAK_RUNS = 2, MAX_FAILURES = 4, MAX_WORK = 110000 };
_Static_assert(MAX_STEP_RUNS + MIN_PEAK_RUNS <= DT_MAX_RUN_SITES, "the sites must fit");

/* A reading that is further than this from its prediction is in another unit, or of another run. */
static const double MAX_STEP_RATIO = 10, MAX_PEAK_RATIO = 2;
/* The same job's step varies by about this much from one launch to the next. */
static const double REPEAT_SPREAD = 1.03;

typedef struct {
    dt_stored_run *run;
    double closeness;
    bool is_same; /* as the run asked for */
} neighbour;

struct dt_corrector {
    const dt_options *options;
    dt_database *database;
    dt_stored_runs stored;
    dt_stored_run **found; /* these two have room for all runs */
    neighbour *neighbours;
    size_t found_count; /* of the cluster that was last asked for */
};

/* The errors of one figure's predictions. */
typedef struct {
    dt_site sites[DT_MAX_RUN_SITES];
    size_t count;
    double widest_spread; /* of the sites' own predictions */
    bool has_same;        /* the first site is the run asked for */
} evidence;

typedef struct {
    evidence of[DT_MEASURED_COUNT];
    size_t cluster_runs;
    bool has_strays;                   /* readings past the ratios above */
    bool has_repeats, has_own_repeats; /* in any run that is used, and in the one asked for */
    uint32_t failures;                 /* runs that cannot be predicted */
    const char *fault;                 /* of the first of those */
} findings;

dt_status dt_corrector_open(const dt_options *options, dt_database *database, dt_corrector **out,
                            dt_error *err)
{
    dt_corrector *it = calloc(1, sizeof *it);
    if (!it)
        return DT_NO_MEMORY(err);
    it->options = options;
    it->database = database;
    dt_status status = database ? dt_stored_runs_read(database, &it->stored, err) : DT_OK;
    it->found = DT_NEW(&it->stored.arena, dt_stored_run *, it->stored.runs.count);
    it->neighbours = DT_NEW(&it->stored.arena, neighbour, it->stored.runs.count);
    if (status == DT_OK && it->stored.arena.failed)
        status = DT_NO_MEMORY(err);
    if (status == DT_OK)
        *out = it;
    else
        dt_corrector_close(it);
    return status;
}

void dt_corrector_close(dt_corrector *corrector)
{
    if (corrector)
        dt_stored_runs_free(&corrector->stored);
    free(corrector);
}

/* Their clusters are known to be one, however each is described. The first field is a label. */
static bool is_same_run(const dt_training *a, const dt_training *b)
{
    for (const dt_run_field *it = dt_run_fields + 1; it < dt_run_fields + DT_RUN_FIELD_COUNT;
         it++) {
        dt_label first, second;
        const char *in_a = dt_run_field_text(it, a, &first);
        const char *in_b = dt_run_field_text(it, b, &second);
        if (it->group != DT_OF_CLUSTER && strcmp(in_a ? in_a : "", in_b ? in_b : "") != 0)
            return false;
    }
    return true;
}

/* Settings break a tie, so the order of the imports does not matter. */
static int nearest_first(const void *left, const void *right)
{
    const neighbour *a = left, *b = right;
    if (a->is_same != b->is_same)
        return a->is_same ? -1 : 1;
    if (a->closeness != b->closeness)
        return a->closeness > b->closeness ? -1 : 1;
    return strcmp(a->run->settings, b->run->settings);
}

static void sort_neighbours(dt_corrector *corrector, size_t count, const dt_training *run)
{
    const dt_site site = dt_site_of_run(run);
    const double closest = dt_run_closeness(&site, &site);
    for (size_t i = 0; i < count; i++) {
        dt_stored_run *it = corrector->found[i];
        const double closeness = dt_run_closeness(&site, &it->site);
        corrector->neighbours[i] =
            (neighbour){it, closeness, closeness == closest && is_same_run(run, &it->canonical)};
    }
    qsort(corrector->neighbours, count, sizeof *corrector->neighbours, nearest_first);
    /* The nearest runs may all share one oddity, so the next are taken at even steps. */
    const size_t far_count = MAX_STEP_RUNS - NEAR_RUNS;
    for (size_t k = 0; count > MAX_STEP_RUNS && k < far_count; k++) {
        neighbour *others = corrector->neighbours + NEAR_RUNS;
        const size_t place = (2 * k + 1) * (count - NEAR_RUNS) / (2 * far_count);
        const neighbour chosen = others[place];
        memmove(others + k + 1, others + k, (place - k) * sizeof *others);
        others[k] = chosen;
    }
}

/* Fails only if memory or the database does. Any other fault stays with the run. */
static dt_status predict_stored(dt_corrector *corrector, dt_stored_run *it, dt_error *err)
{
    if (it->is_predicted || it->fault)
        return DT_OK;
    dt_prediction prediction;
    dt_error why;
    const dt_status status = dt_prediction_make(&it->run, corrector->options, corrector->database,
                                                false, &prediction, &why);
    DT_TRY(dt_lookup_status(corrector->database, err));
    if (status != DT_OK) {
        it->fault = dt_arena_text(&corrector->stored.arena, why.message, strlen(why.message));
        return status == DT_ERR_NOMEM || !it->fault ? DT_NO_MEMORY(err) : DT_OK;
    }
    it->is_predicted = true;
    it->spread = prediction.spread;
    it->work = prediction.work;
    it->predicted[DT_RUN_STEP] = prediction.step_ns;
    it->predicted[DT_RUN_ALLOCATED] = prediction.allocated_bytes;
    it->predicted[DT_RUN_RESERVED] = prediction.reserved_bytes;
    return DT_OK;
}

/* Peaks follow from what a framework keeps alive, so those of another say nothing. */
static bool has_figure(const dt_stored_run *it, dt_measured_figure figure, const dt_training *run)
{
    return it->measured[figure] > 0 &&
           (figure == DT_RUN_STEP || it->run.framework == run->framework);
}

static void add_errors(const neighbour *near, const dt_training *run, findings *found)
{
    const dt_stored_run *it = near->run;
    found->has_repeats |= it->has_repeats;
    found->has_own_repeats |= it->has_repeats && near->is_same;
    for (dt_measured_figure figure = 0; figure < DT_MEASURED_COUNT; figure++) {
        if (!has_figure(it, figure, run))
            continue;
        const double ratio =
            (double)it->measured[figure] / (double)dt_max(it->predicted[figure], 1);
        if (fmax(ratio, 1 / ratio) > (figure == DT_RUN_STEP ? MAX_STEP_RATIO : MAX_PEAK_RATIO)) {
            found->has_strays = true;
            continue;
        }
        evidence *of = &found->of[figure];
        of->widest_spread = fmax(of->widest_spread, it->spread);
        of->has_same |= near->is_same;
        of->sites[of->count] = it->site;
        of->sites[of->count++].error = dt_log(ratio);
    }
}

static dt_status study_neighbours(dt_corrector *corrector, const dt_training *run, findings *found,
                                  dt_error *err)
{
    sort_neighbours(corrector, found->cluster_runs, run);
    int steps = 0, peaks = 0;
    int64_t work = 0;
    for (size_t i = 0; i < found->cluster_runs && found->failures < MAX_FAILURES; i++) {
        dt_stored_run *it = corrector->neighbours[i].run;
        const bool has_step = has_figure(it, DT_RUN_STEP, run);
        const bool has_peak =
            has_figure(it, DT_RUN_ALLOCATED, run) || has_figure(it, DT_RUN_RESERVED, run);
        if (!(has_step && steps < MAX_STEP_RUNS) && !(has_peak && peaks < MIN_PEAK_RUNS))
            continue;
        DT_TRY(predict_stored(corrector, it, err));
        if (it->fault) {
            found->fault = found->failures++ ? found->fault : it->fault;
            continue;
        }
        steps += has_step;
        peaks += has_peak;
        add_errors(&corrector->neighbours[i], run, found);
        /* Runs that were predicted earlier count too, or a table's rows would affect each other. */
        work += it->work;
        if (work + it->work > MAX_WORK)
            break;
    }
    return DT_OK;
}

static int64_t scaled(int64_t value, double factor)
{
    return dt_nearest((double)value * factor);
}

/* Makes the parts add up to `total`, in the same proportions. The largest takes the rounding. */
static void scale_parts(int64_t *parts, size_t count, int64_t total)
{
    double sum = 0;
    size_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        sum += (double)parts[i];
        largest = parts[i] > parts[largest] ? i : largest;
    }
    int64_t rest = total;
    for (size_t i = 0; i < count; i++) {
        parts[i] = parts[i] > 0 ? scaled(parts[i], (double)total / sum) : 0;
        rest -= parts[i];
    }
    parts[largest] += rest;
}

static void correct_step(const evidence *steps, const dt_site *site, dt_prediction *it,
                         dt_run_correction *applied)
{
    const dt_correction by = dt_correct_step(steps->sites, steps->count, site);
    applied->was_measured = steps->has_same;
    applied->step_runs = steps->has_same ? 1 : (uint32_t)steps->count;
    applied->step_factor = dt_exp(steps->has_same ? steps->sites[0].error : by.shift);
    /* A doubt that no measured run shares, as of a network that none of them waits for, remains. */
    const double own = dt_log(it->spread), tested = dt_log(steps->widest_spread);
    const double half_width =
        sqrt(by.half_width * by.half_width + fmax(own * own - tested * tested, 0));
    it->spread = steps->has_same ? REPEAT_SPREAD : fmax(dt_exp(half_width), REPEAT_SPREAD);
    it->step_ns = scaled(it->step_ns, applied->step_factor);
    it->planned_step_ns = scaled(it->planned_step_ns, applied->step_factor);
    scale_parts(it->times_ns, DT_TIME_KIND_COUNT, it->step_ns);
}

static double peak_factor(const evidence *peaks, const dt_site *site)
{
    return dt_exp(peaks->has_same ? peaks->sites[0].error
                                  : dt_correct_peak(peaks->sites, peaks->count, site).shift);
}

/* Parameters, gradients and the optimizer's states are counted exactly, so the other kinds take the
 * difference where they can. */
static void set_allocated(dt_prediction *it, int64_t allocated_bytes)
{
    int64_t exact_bytes = 0;
    for (int kind = 0; kind < DT_MEMORY_ACTIVATIONS; kind++)
        exact_bytes += it->memory_bytes[kind];
    const int first = allocated_bytes > exact_bytes ? DT_MEMORY_ACTIVATIONS : 0;
    scale_parts(it->memory_bytes + first, (size_t)(DT_MEMORY_KIND_COUNT - first),
                allocated_bytes - (first ? exact_bytes : 0));
    it->allocated_bytes = allocated_bytes;
}

/* What is reserved holds what is allocated, so it follows that unless it was measured itself. */
static void correct_memory(const findings *found, const dt_site *site, dt_prediction *it,
                           dt_run_correction *applied)
{
    const evidence *allocated = &found->of[DT_RUN_ALLOCATED];
    const evidence *reserved = &found->of[DT_RUN_RESERVED];
    const int64_t own_allocated = it->allocated_bytes, own_reserved = it->reserved_bytes;
    const double factor = allocated->count ? peak_factor(allocated, site) : 1;
    const int64_t allocated_bytes = scaled(own_allocated, factor);
    int64_t reserved_bytes =
        scaled(own_reserved, reserved->count ? peak_factor(reserved, site) : factor);
    if (allocated->count && !reserved->has_same)
        reserved_bytes = dt_max(reserved_bytes, allocated_bytes);
    set_allocated(it, dt_min(allocated_bytes, reserved_bytes));
    it->reserved_bytes = reserved_bytes;
    dt_prediction_judge_fit(it);
    if (reserved->has_same) /* the device evidently had that much room */
        it->reserved_bytes = reserved_bytes;
    applied->peak_runs = (uint32_t)((allocated->has_same ? 1 : allocated->count) +
                                    (reserved->has_same ? 1 : reserved->count));
    applied->allocated_factor = (double)it->allocated_bytes / (double)own_allocated;
    applied->reserved_factor = (double)it->reserved_bytes / (double)own_reserved;
}

int dt_percent_change(double factor)
{
    return (int)dt_nearest(100 * (factor - 1));
}

void dt_run_correction_note(const dt_run_correction *correction, dt_notes *notes)
{
    const uint32_t steps = correction->step_runs, peaks = correction->peak_runs;
    if (correction->was_measured)
        dt_notes_add(notes, "This very run was measured, which changes the step by %+d%%.",
                     dt_percent_change(correction->step_factor));
    else if (steps)
        dt_notes_add(notes,
                     "The step is corrected by %+d%%, from %u measured run%s of this cluster%s.",
                     dt_percent_change(correction->step_factor), steps, dt_plural(steps),
                     correction->has_unused_steps ? ", with the most alike among them" : "");
    if (peaks)
        dt_notes_add(notes,
                     "Allocated memory is corrected by %+d%% and reserved memory by %+d%%, from %u "
                     "measured peak%s.",
                     dt_percent_change(correction->allocated_factor),
                     dt_percent_change(correction->reserved_factor), peaks, dt_plural(peaks));
}

static void add_warnings(const findings *found, dt_prediction *it)
{
    if (it->fits && it->reserved_bytes >= dt_prediction_room_bytes(it))
        dt_notes_add(&it->notes,
                     "The allocator's cache would outgrow the device. Without "
                     "expandable_segments, the run may stall to release it, or run out.");
    if (found->has_repeats)
        dt_notes_add(&it->notes,
                     "%s was measured more than once, so the median counts. If one import "
                     "corrected another, remove the old one with 'dovetail costs forget'.",
                     found->has_own_repeats ? "This run" : "A run of this cluster");
    if (found->has_strays)
        dt_notes_add(&it->notes,
                     "Some measured steps or peaks lay too far from any prediction to be used; "
                     "check that step_s is in seconds, and peak_gib in GiB of one GPU.");
    if (found->failures)
        dt_notes_add(&it->notes, "Some measured runs cannot be predicted, and went unused: %.300s.",
                     found->fault);
}

/* Completes the run's cluster from the measured runs, unless the hardware that they name does not
 * open: a slip in an imported table must not stop the runs that do not repeat it. */
static size_t find_cluster(dt_corrector *corrector, dt_finished_run *run, dt_notes *notes)
{
    if (corrector->stored.runs.count == 0)
        return 0;
    const dt_finished_run asked = *run;
    const size_t count = dt_stored_runs_find(&corrector->stored, run, corrector->found, notes);
    const dt_cluster *before = &asked.run.cluster, *after = &run->run.cluster;
    if (after->device == before->device && after->network == before->network)
        return count;
    dt_predictor predictor;
    dt_error why;
    const dt_status status =
        dt_predictor_open(&run->run, corrector->options, corrector->database, &predictor, &why);
    dt_predictor_close(&predictor);
    if (status != DT_ERR_INPUT)
        return count;
    *run = asked;
    *notes = (dt_notes){0};
    dt_notes_add(notes, "The cluster's measured runs cannot be predicted, and went unused: %.300s.",
                 why.message);
    return 0;
}

dt_status dt_corrector_apply(dt_corrector *corrector, const dt_training *run, dt_prediction *it,
                             dt_run_correction *correction, dt_error *err)
{
    findings found = {.cluster_runs = corrector->found_count};
    const dt_training canonical = dt_training_canonical(run);
    DT_TRY(study_neighbours(corrector, &canonical, &found, err));
    const dt_site site = dt_site_of_run(&canonical);
    dt_run_correction applied = {.step_factor = 1, .allocated_factor = 1, .reserved_factor = 1};
    if (found.of[DT_RUN_STEP].count)
        correct_step(&found.of[DT_RUN_STEP], &site, it, &applied);
    if (found.of[DT_RUN_ALLOCATED].count || found.of[DT_RUN_RESERVED].count)
        correct_memory(&found, &site, it, &applied);
    applied.has_unused_steps = applied.step_runs < found.cluster_runs;
    add_warnings(&found, it);
    *correction = applied;
    return DT_OK;
}

dt_status dt_corrector_predict(dt_corrector *corrector, dt_finished_run *run, bool wants_plan,
                               dt_prediction *out, dt_run_correction *correction, dt_error *err)
{
    dt_notes notes = {0};
    corrector->found_count = find_cluster(corrector, run, &notes);
    dt_prediction it;
    DT_TRY(dt_prediction_make(&run->run, corrector->options, corrector->database, wants_plan, &it,
                              err));
    DT_TRY(dt_corrector_apply(corrector, &run->run, &it, correction, err));
    for (int k = 0; k < notes.count; k++)
        dt_notes_add(&it.notes, "%s", notes.texts[k]);
    *out = it;
    return DT_OK;
}

/* The least ratio of measured to predicted among the figures from `first` to `last`. A regression
 * can overshoot its data, so this allows for half of their range again. */
static double least_ratio(const dt_corrector *corrector, dt_measured_figure first,
                          dt_measured_figure last)
{
    const double most = first == DT_RUN_STEP ? MAX_STEP_RATIO : MAX_PEAK_RATIO;
    double low = most, high = 1 / most;
    for (size_t i = 0; i < corrector->found_count; i++)
        for (dt_measured_figure figure = first; figure <= last; figure++) {
            const dt_stored_run *it = corrector->found[i];
            double ratio = (double)it->measured[figure] / (double)dt_max(it->predicted[figure], 1);
            if (it->fault || !it->measured[figure] || fmax(ratio, 1 / ratio) > most)
                ratio = 1;
            low = fmin(low, ratio);
            high = fmax(high, ratio);
        }
    return corrector->found_count ? low * sqrt(low / high) : 1;
}

dt_status dt_corrector_settle(dt_corrector *corrector, dt_finished_run *run,
                              dt_least_correction *out, dt_error *err)
{
    dt_notes unused = {0};
    corrector->found_count = find_cluster(corrector, run, &unused);
    for (size_t i = 0; i < corrector->found_count; i++)
        DT_TRY(predict_stored(corrector, corrector->found[i], err));
    /* Far from the measured runs, a peak's correction fades to none. */
    *out = (dt_least_correction){
        corrector->found_count > 0, least_ratio(corrector, DT_RUN_STEP, DT_RUN_STEP),
        fmin(least_ratio(corrector, DT_RUN_ALLOCATED, DT_RUN_RESERVED), 1)};
    return DT_OK;
}
