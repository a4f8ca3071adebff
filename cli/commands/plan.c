#include "api/step/step.h"
#include "cli/command.h"
#include "cli/print.h"

#include <inttypes.h>

enum { OWN_COMPARE, OWN_MICROBATCHES, OWN_CUTS, OWN_FORM, OWN_RECOMPUTE, OWN_COUNT };

static const cli_flag_row own_flags[OWN_COUNT] = {
    [OWN_COMPARE] = {"compare", NULL, "show the baselines, and what each technique adds", 0,
                     FLAG_IS_OPTION},
    [OWN_MICROBATCHES] = {"microbatches", "N", "in place of the job's", 0, FLAG_IS_OPTION},
    [OWN_CUTS] = {"cuts", "fine|coarse", "coarse makes few pieces to compile (default fine)", 0,
                  FLAG_IS_OPTION},
    [OWN_FORM] = {"form", "WORD",
                  "of the plan: unrolled lists every node, compact has one\n"
                  "microbatch; auto (default) is compact for a long step",
                  0, FLAG_IS_OPTION},
    [OWN_RECOMPUTE] = {"recompute", NULL, "choose what to recompute, where memory is short", 0,
                       FLAG_IS_OPTION},
};

static void print_ranks(const dt_planned_step *job)
{
    bool is_coarse = job->step.search.is_coarse;
    printf("\n%4s %11s %11s %11s %11s %11s %11s%s\n", "rank", "computes", "parameters", "optimizer",
           "gathered", "gradients", "peak", is_coarse ? "   pieces distinct" : "");
    for (uint32_t r = 0; r < job->step.job.rank_count; r++) {
        dt_rank_memory it = dt_planned_step_memory(job, r);
        printf("%4" PRIu32 " %11s %11s %11s %11s %11s %11s", r,
               dt_label_time(job->step.times[r].compute_ns).text,
               dt_label_bytes(it.parameters).text, dt_label_bytes(it.optimizer).text,
               dt_label_bytes(it.gathered).text, dt_label_bytes(it.gradients).text,
               dt_label_bytes(it.peak).text);
        if (is_coarse)
            printf(" %8" PRId64 " %8" PRIu32, job->step.pieces[r].calls,
                   job->step.pieces[r].distinct);
        printf("\n");
    }
}

static void print_recomputed(const dt_recomputed_job *job)
{
    if (job->plain_step_ns < 0)
        printf("\nNothing fits without recomputation.");
    else
        printf("\nWithout recomputation the step takes %s.",
               dt_label_time(job->plain_step_ns).text);
    printf(" For each microbatch, the backward repeats:\n%5s %8s %8s %11s %11s %13s\n", "stage",
           "products", "gathers", "saved", "instead of", "more compute");
    for (uint32_t s = 0; s < job->stage_count; s++) {
        const dt_recomputed_stage *it = &job->stages[s];
        if (it->graphs.stage.forward)
            printf("%5" PRIu32 " %8" PRIu32 " %8" PRIu32 " %11s %11s %12.1f%%\n", s,
                   it->after.products, it->after.gathers,
                   dt_label_bytes(it->after.saved_bytes).text,
                   dt_label_bytes(it->before.saved_bytes).text,
                   100 * (speed_up(it->after.compute_ns, it->before.compute_ns) - 1));
    }
}

static void print_baseline(const dt_best_existing *best, int64_t step_ns)
{
    printf("%-24s ", "baseline");
    if (best->key)
        printf("%s, for %s\n%-24s %.3f\n", dt_label_time(best->step_ns).text, best->name,
               "speed-up", speed_up(best->step_ns, step_ns));
    else
        printf("no named schedule fits\n");
}

static void print_row(const dt_step_outcome *it, int64_t before_ns)
{
    printf("%-17s %11s %8.3f %11s%s%s\n", it->outline->schedule, dt_label_time(it->step_ns).text,
           speed_up(before_ns, it->step_ns), dt_label_bytes(it->peak_bytes).text,
           it->is_sampled ? "  estimated" : "", it->fits ? "" : "  over the cap");
}

/* Speed-ups are over the best existing baseline, or over the first row if there is none. */
static void print_comparison(const dt_step_search *search, const dt_best_existing *best)
{
    const dt_step_outcome *outcomes = search->baselines;
    int64_t before_ns = best->key ? best->step_ns : outcomes->step_ns;
    bool has_estimate = false;
    printf("\n%-45s %-17s %11s %8s %11s\n", "", "schedule", "step", "speed-up", "peak");
    for (dt_baseline baseline = 0; baseline < DT_BASELINE_COUNT; baseline++) {
        const dt_step_outcome *it = &outcomes[baseline];
        if (!dt_step_search_offers(search, baseline))
            continue;
        printf("%-45s ", dt_baseline_names[baseline].label);
        if (it->outline)
            print_row(it, before_ns);
        else
            printf("none fits\n");
        has_estimate |= it->is_sampled;
    }
    if (has_estimate)
        printf("An estimated row was simulated for the first %" PRIu32
               " microbatches, and extended.\n",
               dt_sample_microbatches(search->stages));
}

static void print_step(const void *result, const cli_arguments *arguments)
{
    const dt_planned_step *job = result;
    const dt_step *step = &job->step;
    const dt_step_layout *layout = step->outline->layout;
    uint32_t microbatches = layout->pipeline.microbatch_count;
    uint32_t ranks = step->job.rank_count;
    int64_t step_ns = step->plan.whole->score.step_ns;
    uint32_t gpus = ranks * step->search.width;
    printf("%" PRIu32 " stage%s on %" PRIu32 " pipeline rank%s (%s), %" PRIu32 " GPU%s, %" PRIu32
           " microbatch%s. All times are simulated.\n",
           job->stages.count, dt_plural(job->stages.count), ranks, dt_plural(ranks), layout->name,
           gpus, dt_plural(gpus), microbatches, microbatches == 1 ? "" : "es");
    print_cost_origin(step->plan.whole->costs);
    printf("\n%-24s %s\n", "step", dt_label_time(step_ns).text);
    const dt_best_existing best = dt_planned_step_best_existing(job);
    print_baseline(&best, step_ns);
    printf("%-24s %s\n", "lower bound", dt_label_time(step->plan.whole->lower_bound_ns).text);
    if (job->has_device && step_ns > 0)
        printf("%-24s %.1f%%\n", "model flops utilisation", 100 * dt_planned_step_mfu(job));
    printf("%-24s %s", "peak memory",
           dt_label_bytes(step->search.baselines[DT_BASELINE_MULTIPLEXED].peak_bytes).text);
    if (step->search.cap_bytes != DT_NO_CAP)
        printf(" of %s", dt_label_bytes(step->search.cap_bytes).text);
    printf("\n\nThe mean rank's time goes to:\n");
    dt_time_shares mean = dt_planned_step_mean_shares(job);
    for (int k = 0; k < DT_SHARE_COUNT; k++)
        if (dt_planned_step_has_share(job, k))
            printf("  %-46s %11s %5.1f%%\n", dt_share_names[k].label,
                   dt_label_time(mean.ns[k]).text,
                   100 * (double)mean.ns[k] / (double)dt_max(step_ns, 1));
    print_ranks(job);
    if (job->recomputed.stages)
        print_recomputed(&job->recomputed);
    if (arguments->own[OWN_COMPARE])
        print_comparison(&step->search, &best);
    print_notes(&job->notes);
}

static dt_status check_usage(const cli_arguments *arguments, dt_error *err)
{
    return dt_option_whole("microbatches", arguments->own[OWN_MICROBATCHES], 1, DT_MAX_STAGE_RUNS,
                           &(int64_t){0}, err);
}

static dt_status run(const cli_arguments *arguments, dt_error *err)
{
    dt_planned_step job = {0};
    dt_status status = dt_planned_step_make(arguments->operands[0], arguments->options, &job, err);
    if (status == DT_OK)
        status = present(arguments, &job.files, dt_planned_step_write, print_step, err);
    dt_planned_step_free(&job);
    return status;
}

const cli_command plan_command = {
    .name = "plan",
    .operands = "JOB.json",
    .min_operands = 1,
    .max_operands = 1,
    .flags = COST_FLAGS | FLAG_BIT(FLAG_FUSION) | CONTENTION_FLAGS | FLAG_BIT(FLAG_MEMORY_LIMIT) |
             FLAG_BIT(FLAG_EFFORT) | FLAG_BIT(FLAG_OUTPUT) | FLAG_BIT(FLAG_TRACE),
    .own_flags = own_flags,
    .own_flag_count = OWN_COUNT,
    .summary = "plan a whole pipelined step from its stages' graphs",
    .description =
        "From each stage's forward and backward graph to one validated plan for the step.\n"
        "It splits the backward, gathers and reduces once a step where memory allows, finds\n"
        "a pipeline schedule, and lets microbatches hide each other's collectives. 'check',\n"
        "'run' and 'report' take the plan. Its speed-up is over the best existing schedule\n"
        "that fits: a named one, or Megatron's overlap for experts.\n"
        "\n"
        "--memory-limit is all of one GPU's memory, the optimizer's state included. In\n"
        "percent, it is a change to the peak of 1F1B with unscheduled stages.\n",
    .examples = "  dovetail plan examples/jobs/llama_x2.json --compare\n"
                "  dovetail plan examples/jobs/llama_x2.json --memory-limit 40GiB --effort 0 -o "
                "step.json\n",
    .check_usage = check_usage,
    .run = run,
};
