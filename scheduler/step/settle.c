/* Many interleavings of the best outline are about as fast. This takes one that needs little memory
 * and, under coarse cuts, one that loses little if the links are slower than the costs say. Those
 * plans run on whatever machine a job has, often with a rough model of it. */
#include "scheduler/step/trials.h"

/* The step may take longer by one part in so many, to save memory and to withstand slow links. A
 * difference under stress of less than one part in STRESS_SHARE does not count. */
enum { TRIM_SHARE = 2000, CAUTION_SHARE = 200, STRESS_SHARE = 100 };

/* The plan stays as fast as the baselines. */
static int64_t longest_step(const dt_step_search *search, int64_t share)
{
    const dt_step_outcome *plan = &search->baselines[DT_BASELINE_MULTIPLEXED];
    int64_t most_ns = plan->step_ns + plan->step_ns / share;
    for (const dt_step_outcome *it = search->baselines + DT_BASELINE_SEARCHED; it < plan; it++)
        most_ns = it->fits ? dt_min(most_ns, it->step_ns) : most_ns;
    return most_ns;
}

/* The order matters most when the stages' collectives take as long as their compute. */
static int64_t choose_stress(const dt_outline *outline)
{
    enum { LEAST = 2, MOST = 1000 };
    double compute_ns = 0;
    double transfer_ns = 0;
    for (uint32_t at = 0; at < outline->starts[outline->layout->pipeline.rank_count]; at++) {
        const dt_phase_body *body = outline->actions[at].body;
        compute_ns += (double)body->compute_ns;
        for (uint32_t k = 0; k < body->count; k++)
            transfer_ns += (double)body->segments[k].task.transfer_ns;
    }
    return compute_ns >= MOST * transfer_ns ? MOST
                                            : dt_max(LEAST, (int64_t)(compute_ns / transfer_ns));
}

static dt_status try_policy(dt_trials *trials, const dt_step_outcome *plan,
                            dt_interleave_policy policy, dt_step_outcome *out, dt_error *err)
{
    return dt_trials_interleave(trials, DT_BASELINE_MULTIPLEXED, plan->outline, policy, out, err);
}

static dt_status harden(dt_trials *trials, dt_step_outcome *plan, dt_error *err)
{
    int64_t most_ns = longest_step(trials->search, CAUTION_SHARE);
    dt_interleave_policy policy = plan->policy;
    policy.stress = choose_stress(plan->outline);
    DT_TRY(try_policy(trials, plan, policy, plan, err));
    const uint32_t windows[] = {policy.window, 3, 5};
    const int64_t stretches[] = {2, 4, policy.stress};
    policy.waits_for_whole = policy.takes_turns = false;
    for (size_t k = 0; k < DT_COUNT(windows) * DT_COUNT(stretches); k++) {
        policy.window = windows[k / DT_COUNT(stretches)];
        policy.stretch = stretches[k % DT_COUNT(stretches)];
        dt_step_outcome it;
        DT_TRY(try_policy(trials, plan, policy, &it, err));
        if (it.step_ns <= most_ns &&
            it.stressed_ns < plan->stressed_ns - plan->stressed_ns / STRESS_SHARE)
            *plan = it;
    }
    return DT_OK;
}

/* The interleaver uses all the memory that it is offered, so see whether less does as well. */
static dt_status trim(dt_trials *trials, dt_step_outcome *plan, dt_error *err)
{
    static const int percents[] = {0, 10, 40, 70};
    int64_t most_ns = longest_step(trials->search, TRIM_SHARE);
    dt_interleave_policy policy = plan->policy;
    for (size_t k = !trials->search->is_coarse;
         k < DT_COUNT(percents) && percents[k] < plan->policy.spare_percent; k++) {
        policy.spare_percent = percents[k];
        dt_step_outcome it;
        DT_TRY(try_policy(trials, plan, policy, &it, err));
        if (it.step_ns <= most_ns && it.peak_bytes < plan->peak_bytes &&
            it.stressed_ns <= plan->stressed_ns + plan->stressed_ns / STRESS_SHARE) {
            trials->search->baselines[DT_BASELINE_MULTIPLEXED] = *plan = it;
            break;
        }
    }
    return DT_OK;
}

dt_status dt_trials_settle(dt_trials *trials, dt_error *err)
{
    dt_step_outcome *best = &trials->search->baselines[DT_BASELINE_MULTIPLEXED];
    dt_step_outcome plan = *best;
    if (!trials->search->is_coarse || trials->search->stages->has_fences)
        return trim(trials, &plan, err);
    /* A trial that is faster becomes the best, however it does under stress. */
    DT_TRY(harden(trials, &plan, err));
    *best = plan;
    DT_TRY(trim(trials, &plan, err));
    *best = plan;
    return DT_OK;
}
