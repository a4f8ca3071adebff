/* Says in a few sentences what limits a job, and what to try. Exposed time is not gain, so a cause
 * counts for no more than its removal gains in the replay. */
#include "api/explain/explain.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

typedef enum {
    HOST,
    LOADER,
    SYNC,
    STRAGGLER,
    COMMUNICATION,
    PIPELINE,
    MISSING_RANKS,
    COPIES,
    UNKNOWN,
    COMPUTE,
    CAUSE_COUNT
} cause;

static const struct {
    const char *word, *subject, *symptom, *advice;
    dt_usual_try proof; /* DT_TRY_COUNT if none */
    const char *premise;
} causes[CAUSE_COUNT] = {
    [HOST] = {"host", "The host limits this job", "the GPU idles, waiting for launches,",
              "Launch less from Python: try CUDA graphs, torch.compile, a fused optimizer or a "
              "larger batch. None of dovetail's schedulers helps until then.",
              DT_TRY_HOST, "A host that took no time"},
    [LOADER] = {"loader", "The data loader limits this job", "compute waits for data",
                "Give the DataLoader more workers, and pin_memory=True. None of dovetail's "
                "schedulers helps until then.",
                DT_TRY_LOADER, "A loader that took no time"},
    [SYNC] = {"sync", "Synchronisations limit this job",
              "they keep the host from running ahead, and the GPU idles",
              "Remove item(), cpu() and blocking copies from the step; "
              "torch.cuda.set_sync_debug_mode() finds them. None of dovetail's schedulers helps "
              "until then.",
              DT_TRY_SYNC, "Removing them"},
    [STRAGGLER] = {"straggler", "Late ranks limit this job", "collectives are exposed",
                   "Even out the ranks before tuning communication. 'dovetail costs stragglers' "
                   "follows them over many imported traces.",
                   DT_TRY_STRAGGLER, "Ranks that never waited for each other"},
    [COMMUNICATION] = {"communication", "Communication limits this job", "it is exposed",
                       "Overlap more of it: dovetail.torch.enable() does so under torch.compile, "
                       "and 'dovetail predict' compares layouts that send less.",
                       DT_TRY_FREE_LINK, "A free link"},
    [PIPELINE] = {"pipeline", "The pipeline limits this job", "ranks wait in sends and receives",
                  "Try more microbatches, or another schedule: 'dovetail pipeline' compares them.",
                  DT_TRY_COUNT, NULL},
    [MISSING_RANKS] = {"missing ranks", "Ranks that were not recorded probably limit this job",
                       "collectives, slower than their bytes explain, are exposed",
                       "Give the other ranks' traces too, to learn which is late and why.",
                       DT_TRY_COUNT, NULL},
    [COPIES] = {"copies", "Copies limit this job", "nothing else runs",
                "Copy from pinned memory with non_blocking=True, on a stream of its own.",
                DT_TRY_COUNT, NULL},
    [UNKNOWN] = {"unknown", "The trace does not show what limits this job",
                 "the GPU idles without a known cause",
                 "Record it again, with the activity of both CPU and GPU, and leave the trace "
                 "whole.",
                 DT_TRY_COUNT, NULL},
    [COMPUTE] =
        {"compute", "Compute limits this job", "it runs",
         "Start with the slow kernels. 'dovetail import' and 'dovetail costs top' list all "
         "operators, and 'dovetail predict' compares checkpointing, precisions and devices.",
         DT_TRY_COMPUTE, "Kernels twice as fast"},
};

static bool has_figures(const dt_explanation *it, dt_usual_try which)
{
    return which != DT_TRY_COUNT && it->usual[which].name[0] && !it->usual[which].withheld;
}

/* A change that could not be tried may gain all its part. */
static int64_t gain_ns(const dt_explanation *it, dt_usual_try which)
{
    return has_figures(it, which) ? it->run.mean.step_ns - it->usual[which].step_ns : INT64_MAX;
}

static void measure_causes(const dt_explanation *it, int64_t times_ns[CAUSE_COUNT])
{
    const int64_t *parts_ns = it->run.mean.parts_ns;
    times_ns[HOST] = times_ns[SYNC] = parts_ns[DT_PART_HOST] + parts_ns[DT_PART_SYNC];
    times_ns[LOADER] = parts_ns[DT_PART_LOADER];
    /* A wait that is hidden may expose a later transfer, and a slow link may make a rank late. */
    const int64_t exposed_ns = parts_ns[DT_PART_TRANSFER] + parts_ns[DT_PART_WAITING];
    times_ns[STRAGGLER] =
        has_figures(it, DT_TRY_STRAGGLER) ? exposed_ns : parts_ns[DT_PART_WAITING];
    times_ns[MISSING_RANKS] = parts_ns[DT_PART_TRANSFER];
    times_ns[COMMUNICATION] =
        has_figures(it, DT_TRY_FREE_LINK) ? exposed_ns : parts_ns[DT_PART_TRANSFER];
    times_ns[PIPELINE] = it->pairwise_exposed_ns;
    times_ns[COPIES] = parts_ns[DT_PART_COPIES];
    times_ns[UNKNOWN] = parts_ns[DT_PART_UNKNOWN];
    times_ns[COMPUTE] = parts_ns[DT_PART_COMPUTE];
}

/* For a job with two limits at once, where removing either alone gains nothing. */
static cause longest_cause(const int64_t times_ns[CAUSE_COUNT])
{
    static const cause others[] = {HOST, LOADER, COMMUNICATION};
    cause longest = COMPUTE;
    for (size_t k = 0; k < DT_COUNT(others); k++)
        longest = times_ns[others[k]] > times_ns[longest] ? others[k] : longest;
    return longest;
}

static cause find_limit(const dt_explanation *it, const int64_t times_ns[CAUSE_COUNT])
{
    const int64_t step_ns = it->run.mean.step_ns;
    int64_t weights_ns[CAUSE_COUNT];
    for (int k = 0; k < CAUSE_COUNT; k++)
        weights_ns[k] = dt_min(times_ns[k], gain_ns(it, causes[k].proof));
    /* Synchronisations are the easier cure, if removing them gains most of what the host costs. */
    const bool syncs_suffice =
        has_figures(it, DT_TRY_SYNC) && 3 * weights_ns[SYNC] >= 2 * weights_ns[HOST];
    weights_ns[SYNC] = syncs_suffice ? weights_ns[HOST] + 1 : 0;
    if (times_ns[PIPELINE] > 0)
        weights_ns[PIPELINE] -= has_figures(it, DT_TRY_FREE_LINK) ? weights_ns[COMMUNICATION] : -1;
    weights_ns[MISSING_RANKS] =
        it->lacks_members && has_figures(it, DT_TRY_FREE_LINK)
            ? dt_min(times_ns[MISSING_RANKS], step_ns - it->usual[DT_TRY_FREE_LINK].low_ns) -
                  weights_ns[COMMUNICATION] - it->pairwise_exposed_ns
            : 0;
    cause largest = HOST;
    for (int k = 0; k < COMPUTE; k++)
        largest = weights_ns[k] > weights_ns[largest] ? (cause)k : largest;
    if (weights_ns[largest] < step_ns / 10 && 2 * times_ns[COMPUTE] > step_ns)
        return COMPUTE;
    return weights_ns[largest] > step_ns / 100 ? largest : longest_cause(times_ns);
}

/* Such as "12 to 15%". */
static dt_label label_gain(const dt_explanation *it, dt_usual_try which)
{
    const int64_t step_ns = it->run.mean.step_ns;
    const double least = dt_percent(dt_max(step_ns - it->usual[which].high_ns, 0), step_ns);
    const double most = dt_percent(dt_max(step_ns - it->usual[which].low_ns, 0), step_ns);
    dt_label label;
    if (most < 1)
        (void)snprintf(label.text, sizeof label.text, "less than 1%%");
    else if ((int)(least + 0.5) == (int)(most + 0.5))
        (void)snprintf(label.text, sizeof label.text, "about %d%%", (int)(most + 0.5));
    else
        (void)snprintf(label.text, sizeof label.text, "%d to %d%%", (int)(least + 0.5),
                       (int)(most + 0.5));
    return label;
}

static bool is_fsdp(const dt_explanation *it)
{
    return it->top_collective && (strcmp(it->top_collective, "all_gather") == 0 ||
                                  strcmp(it->top_collective, "reduce_scatter") == 0);
}

/* Why removing the limit gains far less than its share of the step; or "". */
static const char *next_limit(const dt_explanation *it, cause limit, int64_t time_ns)
{
    if (limit == COMPUTE && gain_ns(it, DT_TRY_COMPUTE) < time_ns / 4)
        return it->top_collective ? ", as the host or the link would then limit it"
                                  : ", as the host would then limit it";
    if (limit == COMMUNICATION && gain_ns(it, DT_TRY_FREE_LINK) < time_ns / 2)
        return ", as the host or a late rank would then limit it";
    return "";
}

static const char *further_advice(const dt_explanation *it, cause limit)
{
    if (limit == COMMUNICATION && is_fsdp(it))
        return " For FSDP2, dovetail.torch.tune_fsdp() chooses the prefetching.";
    if (limit == HOST && it->run.job.ranks[0].trace->has_python_calls)
        return " But first record again without with_stack, which may be what slows the host.";
    if (limit == HOST && !it->usual[DT_TRY_LOADER].name[0])
        return " The trace shows no DataLoader, so any other wait for data counts as the host's.";
    return "";
}

static cause state_limit(dt_explanation *it)
{
    const int64_t step_ns = it->run.mean.step_ns;
    int64_t times_ns[CAUSE_COUNT];
    measure_causes(it, times_ns);
    const cause limit = find_limit(it, times_ns);
    const bool is_python = limit == HOST && it->run.job.ranks[0].trace->is_on_host;
    it->limit = causes[limit].word;
    dt_notes_add(&it->conclusions, "%s%s: %s for %.0f%% of a step of %s.", causes[limit].subject,
                 it->after.job.rank_count ? " before the change" : "",
                 is_python ? "no operator runs" : causes[limit].symptom,
                 dt_percent(times_ns[limit], step_ns), dt_label_time(step_ns).text);
    char gain[160] = "";
    if (has_figures(it, causes[limit].proof))
        (void)snprintf(gain, sizeof gain, "%s would shorten the step by %s%s. ",
                       causes[limit].premise, label_gain(it, causes[limit].proof).text,
                       next_limit(it, limit, times_ns[limit]));
    dt_notes_add(&it->conclusions, "%s%s%s", gain, causes[limit].advice, further_advice(it, limit));
    return limit;
}

static void state_communication(dt_explanation *it)
{
    const dt_step_breakdown *mean = &it->run.mean;
    const int64_t exposed_ns = mean->parts_ns[DT_PART_TRANSFER] + mean->parts_ns[DT_PART_WAITING];
    if (has_figures(it, DT_TRY_FREE_LINK))
        dt_notes_add(
            &it->conclusions,
            "Collectives are exposed for %.0f%% of the step, and a free link would gain %s.",
            dt_percent(exposed_ns, mean->step_ns), label_gain(it, DT_TRY_FREE_LINK).text);
}

/* What else could look like this cause; or "". */
static const char *doubt_about(const dt_explanation *it, const dt_explained_run *run,
                               dt_late_cause why)
{
    if (why == DT_LATE_WORK && run->mean.parts_ns[DT_PART_UNKNOWN] > run->mean.step_ns / 10)
        return " Kernels that the other traces lack would look the same.";
    return why == DT_LATE_SLOWER && it->lacks_shapes
               ? " Without shapes, larger inputs would look the same."
               : "";
}

static void state_late_rank(dt_explanation *it, const dt_explained_run *run, uint32_t which)
{
    static const char *const phrases[DT_LATE_CAUSE_COUNT][2] = {
        [DT_LATE_START] = {"starts late: its first work comes", "after a typical rank's"},
        [DT_LATE_SLOWER] = {"computes slower: the same kernels take it", "longer in a step"},
        [DT_LATE_WORK] = {"has more work: it computes", "longer in a step than a typical rank"},
        [DT_LATE_LOADER] = {"waits for its data loader,", "longer in a step than a typical rank"},
        [DT_LATE_HOST] = {"has a slower host: it idles", "longer in a step than a typical rank"},
    };
    const dt_late_rank *late = &run->late.items[which];
    const char *opening = !it->after.job.rank_count ? "Rank"
                          : run == &it->run         ? "Before the change, rank"
                                                    : "After the change, rank";
    const int64_t rank = run->job.ranks[late->rank].trace->rank;
    const dt_label awaited = dt_label_time(late->awaited_ns);
    if (late->cause == DT_LATE_CAUSE_COUNT)
        dt_notes_add(&it->conclusions,
                     "%s %" PRId64 " is late, though not slower in all: it may be waiting in "
                     "another group. The others wait %s a step for it.",
                     opening, rank, awaited.text);
    else
        dt_notes_add(&it->conclusions,
                     "%s %" PRId64 " %s %s %s. The others wait %s a step for it.%s", opening, rank,
                     phrases[late->cause][0], dt_label_time(late->excess_ns[late->cause]).text,
                     phrases[late->cause][1], awaited.text, doubt_about(it, run, late->cause));
}

static void state_change(dt_explanation *it)
{
    static const char *const culprits[DT_PART_COUNT] = {"compute",
                                                        "exposed communication",
                                                        "waiting for late ranks",
                                                        "copying",
                                                        "the data loader",
                                                        "idling after synchronisations",
                                                        "the host's launches",
                                                        "idling without a known cause"};
    const int64_t before_ns = it->run.mean.step_ns, after_ns = it->after.mean.step_ns;
    const bool names_operator = it->top_part == DT_PART_COMPUTE && it->top_change;
    char offset[120] = "";
    if ((it->opposite_change_ns < 0) != (it->top_part_change_ns < 0) &&
        llabs(it->opposite_change_ns) > llabs(it->top_part_change_ns) / 4)
        (void)snprintf(offset, sizeof offset, " That is partly offset by %s: %s %s.",
                       culprits[it->opposite_part],
                       dt_label_time(llabs(it->opposite_change_ns)).text,
                       it->opposite_change_ns > 0 ? "more" : "less");
    if (llabs(after_ns - before_ns) <= before_ns / 200)
        dt_notes_add(&it->conclusions, "The step has hardly changed: from %s to %s.",
                     dt_label_time(before_ns).text, dt_label_time(after_ns).text);
    else
        dt_notes_add(&it->conclusions,
                     "The step went from %s to %s, mainly because of %s: %s %s%s%.100s.%s",
                     dt_label_time(before_ns).text, dt_label_time(after_ns).text,
                     culprits[it->top_part], dt_label_time(llabs(it->top_part_change_ns)).text,
                     after_ns > before_ns ? "more" : "less", names_operator ? ", led by " : "",
                     names_operator ? it->top_change : "", offset);
}

static void state_replay(dt_explanation *it)
{
    const dt_label unexplained = dt_label_time(it->unexplained_ns);
    const double percent = dt_percent(it->unexplained_ns, it->run.mean.step_ns);
    if (it->refusal[0])
        dt_notes_add(&it->conclusions,
                     "The run cannot be replayed: %s. With %s a step unexplained, what-ifs are "
                     "withheld.",
                     it->refusal, unexplained.text);
    else
        dt_notes_add(&it->conclusions,
                     "Replayed unchanged, a step takes %s. The replay cannot explain %s (%.1f%%).",
                     dt_label_time(it->replayed_mean_ns).text, unexplained.text, percent);
}

static void note_spread(dt_explanation *it, const dt_explained_run *run, const char *prefix)
{
    if (llabs(run->mean.step_ns - run->median_ns) > run->mean.step_ns / 20)
        dt_notes_add(&it->notes, "%sThe steps vary: their mean is %s, and their median %s.", prefix,
                     dt_label_time(run->mean.step_ns).text, dt_label_time(run->median_ns).text);
}

void dt_explain_conclude(dt_explanation *it)
{
    const bool compares = it->after.job.rank_count > 0;
    if (compares)
        state_change(it);
    if (it->after.late.count > 0)
        state_late_rank(it, &it->after, 0);
    if (state_limit(it) != COMMUNICATION)
        state_communication(it);
    for (uint32_t k = 0; k < it->run.late.count && k < 2; k++)
        state_late_rank(it, &it->run, k);
    state_replay(it);
    note_spread(it, &it->run, compares ? "Before: " : "");
    note_spread(it, &it->after, "After: ");
    if (!it->lacks_members)
        return;
    char recorded[80] = "Some collectives could not be matched on all their ranks";
    if (it->run.world_size > it->run.job.rank_count)
        (void)snprintf(recorded, sizeof recorded,
                       "The traces cover %" PRIu32 " of %" PRId64 " ranks", it->run.job.rank_count,
                       it->run.world_size);
    dt_notes_add(&it->notes,
                 "%s. A wait for any other rank counts as communication, which lowers the "
                 "bandwidths and widens the ranges.",
                 recorded);
}
