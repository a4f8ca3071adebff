#include "estimator/calibration/whole_runs.h"

#include "estimator/calibration/arithmetic.h"

#include <math.h>

/* Weights are in the order of the features in dt_site_of_run(), and then of its tags. Their
 * proportions are assumed. For steps, their scale and the sizes were chosen by leaving whole models
 * out of the published runs that are used for fitting. */
/* clang-format off */
static const dt_similarity steps = {14, 2, 1, {
    {.75, .3, .45, .3, .6, .45, .2, .2, .45, .45, 1.5, 1, 1, 1, 1.5, .75},
    {2, 1, 1, 1, 1, 1, .7, .7, 1, 1, 2, 2, 2, 2, 2, 1}},
    {.07, .03}, .01, .25, .08, 1.9};
static const dt_similarity peaks = {14, 2, 1, {
    {.5, .3, .3, .3, .5, .5, .15, .1, .5, .5, 1, .3, 1.5, 1, 3, .5},
    {2, 1, 1, 1, 1, 1, .7, .3, 1, 1, 2, 1, 2, 2, 3, 1}},
    {.05, .03}, .003, .02, .1, 1.9};
/* clang-format on */

static double size(int64_t count)
{
    return dt_log((double)count);
}

/* Roughly the share of the forward pass that runs twice. */
static double recomputed_share(const dt_training *run)
{
    const dt_recompute recompute = run->recompute;
    if (run->recompute_layers)
        return fmin(1, (double)(run->recompute_layers * dt_training_stage_count(run)) /
                           (double)run->model.layers);
    if (recompute == DT_RECOMPUTE_NONE || recompute == DT_RECOMPUTE_FULL)
        return recompute == DT_RECOMPUTE_FULL;
    return recompute == DT_RECOMPUTE_ATTENTION ? 0.25 : 0.5;
}

dt_site dt_site_of_run(const dt_training *run)
{
    const bool switches[] = {run->sequence_parallel,   run->async_tp,
                             run->overlap_grad_reduce, run->overlap_param_gather,
                             run->virtual_stages > 1,  run->expert_tp < run->tp};
    uint32_t habits = (uint32_t)run->zero * 4 + run->attention;
    for (size_t k = 0; k < DT_COUNT(switches); k++)
        habits = 2 * habits + switches[k];
    return (dt_site){.features =
                         {
                             size(run->model.hidden),
                             size(run->model.layers),
                             size(run->microbatch * run->seq_len),
                             size(run->seq_len),
                             size(run->tp),
                             size(run->pp),
                             size(dt_training_data_ranks(run)),
                             size(dt_training_microbatches(run)),
                             size(run->cp),
                             size(run->ep),
                             run->model.experts > 0,
                             run->precision == DT_FP8,
                             recomputed_share(run),
                             run->kernels == DT_EAGER,
                         },
                     .tags = {run->framework, habits}};
}

double dt_run_closeness(const dt_site *a, const dt_site *b)
{
    return dt_closeness(&steps, a, b);
}

/* The median. Of two middle errors it is the smaller, so that the model settles a tie. */
static double typical_error(const dt_site *sites, size_t count)
{
    double typical = INFINITY;
    for (size_t i = 0; i < count; i++) {
        size_t below = 0, above = 0;
        for (size_t j = 0; j < count; j++) {
            below += sites[j].error < sites[i].error;
            above += sites[j].error > sites[i].error;
        }
        if (2 * below <= count && 2 * above <= count && fabs(sites[i].error) < fabs(typical))
            typical = sites[i].error;
    }
    return typical;
}

/* Errors are taken from the typical one, so a run is doubted for leaving the cluster's other runs
 * and not for leaving the model. */
dt_correction dt_correct_step(const dt_site *sites, size_t count, const dt_site *wanted)
{
    const double typical = typical_error(sites, count);
    dt_site centred[DT_MAX_RUN_SITES];
    for (size_t i = 0; i < count; i++) {
        centred[i] = sites[i];
        centred[i].error -= typical;
    }
    dt_correction correction = dt_correct_by(&steps, centred, count, wanted, 0);
    correction.shift += typical;
    return correction;
}

dt_correction dt_correct_peak(const dt_site *sites, size_t count, const dt_site *wanted)
{
    return dt_correct_by(&peaks, sites, count, wanted, 0);
}
