/* A policy has too many numbers to search one by one, so it is made from a few knobs. Those mean
 * the same for any pipeline, because they scale with its period, its passes and its memory. */
#include "scheduler/pipeline/policy.h"

#include "core/base/number.h"
#include "scheduler/pipeline/greedy.h"

#include <math.h>
#include <string.h>

/* Each is from 0 to 1. The last two matter only where fusing pays. */
enum {
    BY_TAIL,
    STRETCH,
    FORWARD_BIAS,
    DEPTH,
    SPARE,
    PACE,
    BURST,
    PATIENCE,
    OVERRUN,
    EAGERNESS,
    SPLIT_FIRST,
    SPLIT_LAST,
    KNOB_COUNT
};

struct dt_policy_traits {
    double knobs[KNOB_COUNT];
    int32_t *extra_in_flight; /* for each stage */
};

struct dt_tuner {
    const dt_pipeline_model *model;
    dt_greedy *greedy;
    dt_greedy_policy policy;
    dt_cutoff cutoff;
    dt_policy_traits best, trial;
    dt_action_order built;
    double *trips;    /* from each stage's F to the end of its I, in periods */
    double fit_depth; /* the multiple of those that, as microbatches in flight, fills a rank */
    dt_random *random;
};

static void measure_trips(dt_tuner *t)
{
    const dt_pipeline_model *model = t->model;
    double most_bytes = 1;
    for (uint32_t rank = 0; rank < model->rank_count; rank++) {
        double bytes = 0;
        for (uint32_t i = model->rank_starts[rank]; i < model->rank_starts[rank + 1]; i++) {
            uint32_t s = model->rank_stages[i];
            t->trips[s] = (double)dt_trip_ns(model, s) / (double)dt_max(model->period_ns, 1);
            bytes += t->trips[s] * (double)model->pipeline->stages[s].activation_bytes;
        }
        most_bytes = fmax(bytes, most_bytes);
    }
    t->fit_depth = (double)dt_max(model->limit_bytes, 1) / most_bytes;
}

dt_tuner *dt_tuner_make(const dt_pipeline_model *model, const dt_windows *windows, dt_arena *arena)
{
    dt_tuner t = {.model = model,
                  .greedy = dt_greedy_make(model, windows, arena),
                  .policy.due_ns = DT_NEW(arena, int64_t, model->pass_count),
                  .policy.in_flight = DT_NEW(arena, uint32_t, model->stage_count),
                  .cutoff.give_up_ns = DT_NEW(arena, int64_t, model->microbatch_count + 1),
                  .cutoff.least_steps_ns = DT_NEW(arena, int64_t, model->microbatch_count + 1),
                  .best.extra_in_flight = DT_NEW(arena, int32_t, model->stage_count),
                  .trial.extra_in_flight = DT_NEW(arena, int32_t, model->stage_count),
                  .built = dt_action_order_make(model, arena),
                  .trips = DT_NEW(arena, double, model->stage_count)};
    if (arena->failed)
        return NULL;
    measure_trips(&t);
    return dt_arena_copy(arena, &t, sizeof t);
}

dt_policy_traits *dt_policy_traits_make(const dt_pipeline_model *model, dt_arena *arena)
{
    dt_policy_traits tuning = {.extra_in_flight = DT_NEW(arena, int32_t, model->stage_count)};
    return dt_arena_copy(arena, &tuning, sizeof tuning);
}

/* Stays 0 up to `from`, and then rises to 1. */
static double ramp(double knob, double from)
{
    return knob > from ? (knob - from) / (1 - from) : 0;
}

static double squared(double value)
{
    return value * value;
}

/* More stretch makes later passes due later. With none, the oldest microbatch goes first. */
static void set_due_times(dt_tuner *t, const double *knobs)
{
    const dt_pipeline_model *model = t->model;
    t->policy.due_by_tail = knobs[BY_TAIL] < 0.5;
    double stretch = 3 * knobs[STRETCH];
    if (t->policy.due_by_tail)
        stretch = 2 * ramp(knobs[STRETCH], 0.3) - 0.3 * ramp(1 - knobs[STRETCH], 0.7);
    double bias = 2 * knobs[FORWARD_BIAS] - 1;
    double bias_ns = bias * squared(bias) * (double)(dt_trip_ns(model, 0) + model->period_ns);
    for (uint32_t pass = 0; pass < model->pass_count; pass++)
        t->policy.due_ns[pass] = (int64_t)(stretch * (double)model->passes[pass].offset_ns +
                                           (pass < model->stage_count ? bias_ns : 0));
}

/* A stage's share of the memory follows the time for which it must hold a microbatch. */
static void set_in_flight(dt_tuner *t, const dt_policy_traits *r)
{
    const dt_pipeline_model *model = t->model;
    double depth = fmin(t->fit_depth, 2.5) * (0.6 + 0.8 * r->knobs[DEPTH]);
    double spare = 0.3 + 3 * squared(r->knobs[SPARE]), most = model->microbatch_count;
    for (uint32_t s = 0; s < model->stage_count; s++) {
        double count = depth * t->trips[s] + spare + r->extra_in_flight[s];
        t->policy.in_flight[s] =
            (uint32_t)(r->knobs[DEPTH] > 0.9 ? most : fmax(1, fmin(count, most)));
    }
}

static void follow_tuning(dt_tuner *t, const dt_policy_traits *r)
{
    const dt_pipeline_model *model = t->model;
    const double *knobs = r->knobs;
    dt_greedy_policy *policy = &t->policy;
    set_due_times(t, knobs);
    set_in_flight(t, r);
    double typical_ns = (double)model->typical_ns, microbatches = model->microbatch_count;
    double steady_ns = (double)model->period_ns / fmin(t->fit_depth, 1);
    policy->pace_ns =
        knobs[PACE] < 0.5 ? 0 : (int64_t)(steady_ns * (0.75 + 0.6 * ramp(knobs[PACE], 0.5)));
    policy->burst = (uint32_t)(ramp(knobs[BURST], 0.3) * policy->in_flight[0]);
    policy->patience_ns = (int64_t)(squared(ramp(knobs[PATIENCE], 0.3)) * typical_ns);
    policy->overrun_ns = (int64_t)(1.3 * ramp(knobs[OVERRUN], 0.1) * typical_ns);
    policy->frees_eagerly = knobs[EAGERNESS] < 0.5;
    policy->split_first = (uint32_t)(1.1 * squared(ramp(knobs[SPLIT_FIRST], 0.4)) * microbatches);
    policy->split_last = (uint32_t)(1.2 * squared(knobs[SPLIT_LAST]) * microbatches);
}

static double uniform(dt_tuner *t)
{
    return (double)dt_random_below(t->random, 1U << 30) * 0x1p-30;
}

static void draw_tuning(dt_tuner *t)
{
    for (int i = 0; i < KNOB_COUNT; i++)
        t->trial.knobs[i] = uniform(t);
    memset(t->trial.extra_in_flight, 0, t->model->stage_count * sizeof(int32_t));
}

/* Lets one stage, or a run of them, hold one more or one fewer. */
static void vary_in_flight(dt_tuner *t)
{
    uint32_t stage_count = t->model->stage_count;
    uint64_t first = dt_random_below(t->random, stage_count), end = first + 1;
    if (dt_random_below(t->random, 3))
        end += dt_random_below(t->random, stage_count - first);
    int32_t change = dt_random_below(t->random, 2) ? 1 : -1;
    for (uint64_t s = first; s < end; s++)
        t->trial.extra_in_flight[s] += change;
}

static void copy_tuning(const dt_pipeline_model *model, const dt_policy_traits *from,
                        dt_policy_traits *to)
{
    memcpy(to->knobs, from->knobs, sizeof from->knobs);
    memcpy(to->extra_in_flight, from->extra_in_flight, model->stage_count * sizeof(int32_t));
}

void dt_tuner_save(const dt_tuner *tuner, dt_policy_traits *out)
{
    copy_tuning(tuner->model, &tuner->best, out);
}

static void vary_tuning(dt_tuner *t)
{
    copy_tuning(t->model, &t->best, &t->trial);
    uint64_t knob_count = t->model->fusing_pays ? KNOB_COUNT : SPLIT_FIRST;
    do {
        uint64_t i = dt_random_below(t->random, knob_count + 3);
        if (i < knob_count) {
            double share = uniform(t);
            t->trial.knobs[i] += (uniform(t) - t->trial.knobs[i]) * share;
        } else {
            vary_in_flight(t);
        }
    } while (dt_random_below(t->random, 2));
}

/* From now on, a trial that falls well behind this one is given up. */
static void adopt_trial(dt_tuner *t, dt_action_order *order)
{
    dt_policy_traits spare = t->best;
    t->best = t->trial;
    t->trial = spare;
    dt_action_order_copy(t->model, &t->built, order);
    for (uint32_t k = 0; k <= t->model->microbatch_count; k++) {
        int64_t least_ns = t->cutoff.least_steps_ns[k];
        t->cutoff.give_up_ns[k] = least_ns + (order->step_ns - least_ns) / 4;
    }
}

int64_t dt_tune(dt_tuner *tuner, const dt_policy_traits *first, int64_t work, int64_t goal_ns,
                dt_random *random, dt_action_order *order)
{
    tuner->random = random;
    order->step_ns = INT64_MAX;
    for (uint32_t k = 0; k <= tuner->model->microbatch_count; k++)
        tuner->cutoff.give_up_ns[k] = INT64_MAX;
    int64_t done = 0;
    do {
        if (first && done == 0)
            copy_tuning(tuner->model, first, &tuner->trial);
        else if (done <= work / 3)
            draw_tuning(tuner);
        else
            vary_tuning(tuner);
        follow_tuning(tuner, &tuner->trial);
        done += tuner->model->pass_count +
                dt_greedy_run(tuner->greedy, &tuner->policy, &tuner->cutoff, &tuner->built);
        if (tuner->built.step_ns <= order->step_ns)
            adopt_trial(tuner, order);
    } while (done < work && order->step_ns > goal_ns);
    return done;
}
