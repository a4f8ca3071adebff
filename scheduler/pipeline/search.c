/* First the step: greedy orders, each annealed, then branch and bound if the pipeline is small.
 * Then the memory: the same search under lower limits, for an order that is just as fast. */
#include "scheduler/pipeline/search.h"

#include "core/base/number.h"
#include "scheduler/pipeline/anneal.h"
#include "scheduler/pipeline/bound.h"
#include "scheduler/pipeline/exact.h"
#include "scheduler/pipeline/policy.h"

#include <math.h>

/* Placing or moving one action is about four units of work. A round is what an effort of 1 buys. */
enum {
    USUAL_ROUND = 16 * 1000 * 1000,
    LARGEST_ROUND = 100 * 1000 * 1000,
    LEAST_ROUND_PER_ACTION = 700,
    MOST_ROUND_PER_ACTION = 100 * 1000,
    FIRST_LOOK_SHARE = 64, /* of a round: all that an effort of 0 does */
    START_PER_ACTION = 2000,
    MOST_STARTS = 16,
    EXACT_SHARE = 4,
    FEWEST_LEAVES = 25,
    FLOOR_SHARE = 4,      /* of the work on memory: for the least limit that the bound allows */
    FIRST_TRY_SHARE = 16, /* of the same: for one lower limit, at first */
    LAST_TRY_SHARE = 4,
};

#define FULL_HEAT 1.0
#define REPAIR_HEAT 0.55 /* for an order that is nearly fast enough */
/* Limits are tried at most this far above one that failed, and this far below the best peak. */
#define LARGEST_RISE 1.5
#define SMALLEST_SAVING 1.05

/* The search under one memory limit. */
typedef struct {
    dt_arena arena;
    dt_pipeline_model model;
    dt_windows windows;
    dt_tuner *tuner;
    dt_policy_traits *tuning; /* behind the fastest order that began as a greedy one */
    int64_t tuned_ns;         /* that order's step; INT64_MAX if there is none */
    dt_sweep *sweep;
    dt_action_order best, trial, first_look;
    dt_random random;
    int64_t bound_ns;
    int64_t goal_ns; /* a step to stop at; at least the bound */
} search;

static int64_t action_count(const dt_pipeline_model *model)
{
    return (int64_t)dt_order_start(model, model->rank_count);
}

static int64_t round_work(const dt_pipeline_model *model)
{
    int64_t work = dt_max(USUAL_ROUND, LEAST_ROUND_PER_ACTION * action_count(model));
    return dt_min(dt_min(work, LARGEST_ROUND), MOST_ROUND_PER_ACTION * action_count(model));
}

/* The work that finding the windows and the bound takes. */
static int64_t bound_work(const dt_pipeline_model *model)
{
    int64_t work = 10 * action_count(model);
    for (uint32_t rank = 0; rank < model->rank_count; rank++) {
        int64_t stage_count = model->rank_starts[rank + 1] - model->rank_starts[rank];
        work += 32 * stage_count * stage_count;
    }
    return work;
}

/* The caller frees the arena, also on failure. */
static dt_status open_search(search *s, const dt_pipeline *pipeline, int64_t limit_bytes,
                             dt_error *err)
{
    s->model = dt_pipeline_model_make(pipeline, limit_bytes, &s->arena);
    if (s->arena.failed)
        return DT_NO_MEMORY(err);
    s->windows = dt_windows_make(&s->model, &s->arena);
    s->tuner = dt_tuner_make(&s->model, &s->windows, &s->arena);
    s->tuning = dt_policy_traits_make(&s->model, &s->arena);
    s->tuned_ns = INT64_MAX;
    s->sweep = dt_sweep_make(&s->model, &s->arena);
    s->best = dt_action_order_make(&s->model, &s->arena);
    s->trial = dt_action_order_make(&s->model, &s->arena);
    s->first_look = dt_action_order_make(&s->model, &s->arena);
    s->goal_ns = s->bound_ns = s->windows.bound_ns;
    return s->arena.failed ? DT_NO_MEMORY(err) : DT_OK;
}

static bool is_done(const search *s)
{
    return s->best.step_ns <= s->goal_ns;
}

static int64_t peak_bytes(const search *s, const dt_action_order *order)
{
    return dt_action_order_peak_bytes(&s->model, order);
}

static void keep_if_better(search *s, const dt_action_order *order)
{
    if (order->step_ns < s->best.step_ns ||
        (order->step_ns == s->best.step_ns && peak_bytes(s, order) < peak_bytes(s, &s->best)))
        dt_action_order_copy(&s->model, order, &s->best);
}

static void take_seeds(search *s, const dt_search_request *request)
{
    for (size_t i = 0; i < request->seed_count; i++) {
        dt_action_order_read(&s->model, &request->seeds[i], &s->trial);
        if (peak_bytes(s, &s->trial) > s->model.limit_bytes)
            continue;
        s->trial.step_ns = dt_sweep_load(s->sweep, &s->trial, 0);
        keep_if_better(s, &s->trial);
    }
}

static void keep_tuning(search *s, const dt_tuner *tuner, int64_t step_ns)
{
    if (step_ns > s->tuned_ns)
        return;
    s->tuned_ns = step_ns;
    dt_tuner_save(tuner, s->tuning);
}

static void start_afresh(search *s, int64_t work)
{
    if (is_done(s))
        return;
    work -= dt_tune(s->tuner, NULL, work / 2, s->goal_ns, &s->random, &s->trial);
    dt_anneal(&s->model, s->sweep, FULL_HEAT, work, s->goal_ns, &s->random, &s->trial);
    keep_tuning(s, s->tuner, s->trial.step_ns);
    keep_if_better(s, &s->trial);
}

static void anneal_best(search *s, int64_t work)
{
    if (!is_done(s))
        dt_anneal(&s->model, s->sweep, FULL_HEAT, work, s->goal_ns, &s->random, &s->best);
}

static dt_status solve_exactly(search *s, int64_t work, dt_error *err)
{
    if (is_done(s))
        return DT_OK;
    dt_exact_task task = {.work = work, .goal_ns = s->goal_ns};
    DT_TRY(dt_exact_solve(&s->model, &s->windows, &task, &s->best, err));
    if (task.exhausted)
        s->goal_ns = s->bound_ns = s->best.step_ns;
    return DT_OK;
}

static void run_round(search *s, int64_t work)
{
    int64_t starts =
        dt_max(1, dt_min(work / action_count(&s->model) / START_PER_ACTION, MOST_STARTS));
    for (int64_t i = 0; i < starts; i++)
        start_afresh(s, work * 7 / 10 / starts);
    anneal_best(s, work * 3 / 10);
}

static dt_status find_fastest(search *s, int effort, dt_error *err)
{
    int64_t work = round_work(&s->model);
    DT_TRY(solve_exactly(s, work / FIRST_LOOK_SHARE, err));
    for (int round = 0; round < effort && !is_done(s); round++)
        run_round(s, work);
    /* One leaf costs about the square of the number of actions, and only a few would be useless. */
    work = work / EXACT_SHARE * effort;
    bool is_promising = work / action_count(&s->model) >= FEWEST_LEAVES * action_count(&s->model);
    return is_promising ? solve_exactly(s, work, err) : DT_OK;
}

/* The search for less memory. */
typedef struct {
    int64_t floor_bytes; /* no lower limit can give the best step */
    int64_t low_bytes;   /* lower limits seem not to give it */
    int64_t spent, try_work;
    dt_action_order *nearest; /* the fastest of the orders that were too slow */
    bool is_stuck;            /* the last try came no nearer */
} saving;

/* The policy that did best under a higher limit is often as fast under this one, at the cost of one
 * greedy order. Failing that, the nearest order so far is annealed further. */
static void approach_goal(search *s, saving *v, search *tighter, int64_t work)
{
    const dt_policy_traits *first = s->tuned_ns < INT64_MAX ? s->tuning : NULL;
    dt_action_order *order = &tighter->best;
    int64_t done = dt_tune(tighter->tuner, first, work / 2, tighter->goal_ns, &s->random, order);
    if (peak_bytes(s, v->nearest) > tighter->model.limit_bytes)
        v->nearest->step_ns = INT64_MAX;
    bool resumes = !v->is_stuck && v->nearest->step_ns < order->step_ns;
    if (resumes)
        dt_action_order_copy(&s->model, v->nearest, order);
    v->spent += done + dt_anneal(&tighter->model, tighter->sweep, REPAIR_HEAT, work - done,
                                 tighter->goal_ns, &s->random, order);
    v->is_stuck = !is_done(tighter) && order->step_ns >= v->nearest->step_ns;
    if (is_done(tighter) && !resumes)
        keep_tuning(s, tighter->tuner, order->step_ns);
    if (!is_done(tighter) && !v->is_stuck)
        dt_action_order_copy(&s->model, order, v->nearest);
}

/* Looks for an order that is as fast as the best, within a lower limit. */
static dt_status try_limit(search *s, saving *v, int64_t limit_bytes, int64_t work, dt_error *err)
{
    search tighter = {0};
    dt_status status = open_search(&tighter, s->model.pipeline, limit_bytes, err);
    v->spent += bound_work(&s->model);
    if (status == DT_OK && tighter.bound_ns <= s->best.step_ns) {
        tighter.goal_ns = s->best.step_ns;
        approach_goal(s, v, &tighter, work);
        /* A slower order is of no use, so branch and bound need not look for one. */
        tighter.best.step_ns = dt_min(tighter.best.step_ns, tighter.goal_ns + 1);
        status = solve_exactly(&tighter, work / EXACT_SHARE, err);
        if (tighter.best.step_ns <= s->best.step_ns)
            keep_if_better(s, &tighter.best);
    }
    if (tighter.bound_ns > s->best.step_ns)
        v->floor_bytes = limit_bytes + 1;
    dt_arena_free(&tighter.arena);
    return status;
}

static int64_t between(int64_t low_bytes, int64_t high_bytes)
{
    int64_t middle_bytes = (int64_t)sqrt((double)low_bytes * (double)high_bytes);
    return dt_max(low_bytes, dt_min(middle_bytes, high_bytes - 1));
}

/* Closes in on the least limit at which the bound allows the best step, from both sides. */
static dt_status find_floor(const search *s, int64_t work, int64_t *low_bytes, int64_t *high_bytes,
                            dt_error *err)
{
    DT_TRY(dt_pipeline_least_limit(s->model.pipeline, low_bytes, NULL, err));
    *high_bytes = peak_bytes(s, &s->best);
    /* The usual answer is that no lower limit will do, so that is tried first. */
    int64_t limit_bytes = *high_bytes - 1;
    for (; *low_bytes < *high_bytes - *high_bytes / 256 && work > 0;
         work -= bound_work(&s->model)) {
        int64_t bound_ns = 0;
        DT_TRY(dt_pipeline_bound(s->model.pipeline, limit_bytes, &bound_ns, err));
        if (bound_ns > s->best.step_ns)
            *low_bytes = limit_bytes + 1;
        else
            *high_bytes = limit_bytes;
        limit_bytes = between(*low_bytes, *high_bytes);
    }
    return DT_OK;
}

/* A bisection. A failed try proves nothing, so once it has closed in, it opens again. */
static int64_t next_limit(saving *v, int64_t high_bytes)
{
    v->low_bytes = dt_max(v->low_bytes, v->floor_bytes);
    int64_t useful_bytes = (int64_t)((double)high_bytes / SMALLEST_SAVING);
    if (v->low_bytes < useful_bytes)
        return dt_min(between(v->low_bytes, high_bytes),
                      (int64_t)((double)v->low_bytes * LARGEST_RISE));
    v->low_bytes = between(v->floor_bytes, useful_bytes);
    return dt_max(useful_bytes, v->floor_bytes);
}

/* All the work if the peak is a seventh above the floor, and less as there is less to gain. */
static int64_t work_worth_doing(const saving *v, int64_t high_bytes, int64_t work)
{
    double share = 8 * ((double)high_bytes / (double)dt_max(v->floor_bytes, 1) - 1.02);
    return dt_max((int64_t)(fmin(share, 1) * (double)work), work / FIRST_TRY_SHARE);
}

/* Whether the limit may be what keeps the step above the bound. A schedule without bubbles
 * needs room for at most about twice the whole model's activations. */
static bool is_short_of_memory(const search *s)
{
    const dt_pipeline *pipeline = s->model.pipeline;
    int64_t model_bytes = dt_stages_activation_bytes(pipeline->stages, pipeline->stage_count);
    int64_t limit_bytes = s->model.limit_bytes;
    return s->best.step_ns > s->bound_ns && peak_bytes(s, &s->best) > limit_bytes / 8 * 7 &&
           limit_bytes <= 2 * model_bytes;
}

static dt_status save_memory(search *s, int64_t work, dt_error *err)
{
    saving v = {.try_work = work / FIRST_TRY_SHARE, .nearest = &s->trial};
    if (is_short_of_memory(s) || v.try_work < bound_work(&s->model))
        return DT_OK;
    v.nearest->step_ns = INT64_MAX;
    int64_t allowed_bytes = 0;
    DT_TRY(find_floor(s, work / FLOOR_SHARE, &v.floor_bytes, &allowed_bytes, err));
    /* The bound is often right about memory, and then this is the only try. */
    if (allowed_bytes < peak_bytes(s, &s->best))
        DT_TRY(try_limit(s, &v, allowed_bytes, v.try_work / 2, err));
    for (;;) {
        int64_t high_bytes = peak_bytes(s, &s->best);
        int64_t left = work_worth_doing(&v, high_bytes, work) - v.spent;
        if (high_bytes - high_bytes / 256 <= v.floor_bytes || left <= 0)
            return DT_OK;
        int64_t limit_bytes = next_limit(&v, high_bytes);
        DT_TRY(try_limit(s, &v, limit_bytes, dt_min(v.try_work, left), err));
        if (peak_bytes(s, &s->best) <= limit_bytes) {
            /* A long pipeline can afford few tries, so one that succeeds at once does not count. */
            v.spent -= 2 * bound_work(&s->model);
            continue;
        }
        /* A narrow miss, or one that more memory did not lessen, calls for more work. */
        if (v.is_stuck || v.nearest->step_ns - s->best.step_ns < s->model.typical_ns / 20)
            v.try_work = dt_min(2 * v.try_work, work / LAST_TRY_SHARE);
        v.low_bytes = limit_bytes + 1;
    }
}

static dt_status run_search(search *s, const dt_search_request *request, dt_error *err)
{
    take_seeds(s, request);
    start_afresh(s, round_work(&s->model) / FIRST_LOOK_SHARE);
    /* Tidying can shorten a step by chance, so a higher effort must beat the tidied first look. */
    dt_action_order_copy(&s->model, &s->best, &s->first_look);
    dt_tidy(&s->model, s->sweep, &s->first_look);
    if (request->effort > 0) {
        DT_TRY(find_fastest(s, request->effort, err));
        DT_TRY(save_memory(s, round_work(&s->model) * request->effort, err));
        dt_tidy(&s->model, s->sweep, &s->best);
    }
    if (request->effort == 0 || s->first_look.step_ns < s->best.step_ns)
        s->best = s->first_look;
    return DT_OK;
}

dt_status dt_pipeline_search(const dt_pipeline *pipeline, const dt_search_request *request,
                             dt_arena *arena, dt_pipeline_found *out, dt_error *err)
{
    DT_TRY(dt_pipeline_check_limit(pipeline, request->limit_bytes, err));
    search s = {0};
    dt_status status = open_search(&s, pipeline, request->limit_bytes, err);
    if (status == DT_OK)
        status = run_search(&s, request, err);
    if (status == DT_OK) {
        dt_timetable timetable = dt_action_order_timetable(&s.model, &s.best, arena);
        if (arena->failed)
            status = DT_NO_MEMORY(err);
        else
            *out = (dt_pipeline_found){timetable, s.best.step_ns, s.bound_ns};
    }
    dt_arena_free(&s.arena);
    return status;
}
