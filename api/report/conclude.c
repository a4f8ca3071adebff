/* Puts a report's findings into the sentences that head the page. */
#include "api/report/report.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* A gain of less than one part in this many is not worth a reader's time. */
enum { NEGLIGIBLE_PARTS = 200 };

/* Gives four significant digits, as the page's scripts do. */
static dt_label label_time(int64_t time_ns)
{
    static const char *const units[] = {"µs", "ms", "s"};
    dt_label label;
    double value = (double)time_ns / 1000;
    size_t unit = 0;
    for (; value >= 999.95 && unit + 1 < DT_COUNT(units); unit++)
        value /= 1000;
    (void)snprintf(label.text, sizeof label.text, value < 9999 ? "%.4g %s" : "%.0f %s", value,
                   units[unit]);
    return label;
}

static double ratio(int64_t part, int64_t whole)
{
    return whole ? (double)part / (double)whole : 0;
}

static dt_label label_share(int64_t part, int64_t whole)
{
    dt_label label;
    double percent = 100 * ratio(part, whole);
    (void)snprintf(label.text, sizeof label.text, percent < 9.95 ? "%.1f%%" : "%.0f%%", percent);
    return label;
}

static bool is_worthwhile(int64_t step_ns, int64_t faster_ns)
{
    return step_ns - faster_ns > step_ns / NEGLIGIBLE_PARTS;
}

static void add_headline(const dt_report *report, dt_notes *notes)
{
    const dt_plan *plan = report->source.plan;
    int64_t step_ns = plan->score.step_ns;
    int64_t before_ns = report->baseline_ns;
    const char *before = report->baseline;
    const char *why = report->best_existing.key ? ", the best existing schedule that fits" : "";
    if (step_ns == before_ns || step_ns == 0)
        dt_notes_add(notes, "The simulated step takes %s, as long as with %s%s.",
                     label_time(step_ns).text, before, why);
    else
        dt_notes_add(notes, "The simulated step takes %s, %.2f times as fast as %s (%s)%s.",
                     label_time(step_ns).text, ratio(before_ns, step_ns), before,
                     label_time(before_ns).text, why);
}

static void add_bound(const dt_report *report, dt_notes *notes)
{
    const dt_plan *plan = report->source.plan;
    int64_t step_ns = plan->score.step_ns;
    const char *which = plan->bound_needs_limit ? "within the memory limit" : "of these nodes";
    double utilisation = 0;
    if (dt_json_double(dt_json_get(dt_report_step(report), "mfu"), &utilisation))
        dt_notes_add(notes, "Model flops utilisation is %.1f%%.", 100 * utilisation);
    else if (step_ns == plan->lower_bound_ns)
        dt_notes_add(notes, "No order %s is faster: the step is at its lower bound.", which);
    else if (ratio(plan->lower_bound_ns, step_ns) > 0.999)
        dt_notes_add(notes, "No order %s is faster by as much as 0.1%%.", which);
    else
        dt_notes_add(notes,
                     "No order %s can beat %s, so reordering has at most %s left to "
                     "gain.",
                     which, label_time(plan->lower_bound_ns).text,
                     label_share(step_ns - plan->lower_bound_ns, step_ns).text);
}

static void add_waiting(const dt_report *report, dt_notes *notes)
{
    static const char *const causes[DT_STALL_REASON_COUNT] = {
        [DT_STALL_DEPENDENCY] = "collectives that all the nearby work depends on",
        [DT_STALL_QUEUE] = "collectives queued behind others of their group",
        [DT_STALL_SPENT] = "too little independent work to hide every collective",
        [DT_STALL_MEMORY] = "the memory limit, which keeps other work from running meanwhile",
        [DT_STALL_ORDER] = "this order, which leaves work for later that could run meanwhile",
        [DT_STALL_END] = "collectives that come after the last compute",
        [DT_STALL_PEERS] = "waiting for other ranks",
    };
    const dt_score *score = &report->source.plan->score;
    int64_t reason_ns[DT_STALL_REASON_COUNT];
    memcpy(reason_ns, report->rank_classes[report->main_class].reason_ns, sizeof reason_ns);
    reason_ns[DT_STALL_PEERS] +=
        score->step_ns - report->analysis.after.timelines[report->main_class].score.step_ns;
    size_t chief = 0;
    for (size_t reason = 0; reason < DT_STALL_REASON_COUNT; reason++)
        chief = reason_ns[reason] > reason_ns[chief] ? reason : chief;
    const char *subject =
        report->analysis.rank_classes.count > 1 ? "On the busiest rank, compute" : "Compute";
    if (score->exposed_ns == 0)
        dt_notes_add(notes, "%s never waits for communication.", subject);
    else
        dt_notes_add(notes,
                     "%s waits for %s, %s of the step. The largest cause (%s of that) is %s.",
                     subject, label_time(score->exposed_ns).text,
                     label_share(score->exposed_ns, score->step_ns).text,
                     label_share(reason_ns[chief], score->exposed_ns).text, causes[chief]);
}

/* No order can hide a stream that is busy for nearly the whole step. */
static void add_saturation(const dt_report *report, dt_notes *notes)
{
    const dt_simulator *simulator = dt_analysis_simulator(&report->analysis, report->main_class);
    const dt_score *score = &report->source.plan->score;
    int64_t busy_ns[DT_MAX_GROUPS + 1] = {0};
    uint32_t busiest = 0;
    for (uint32_t i = 0; i < simulator->graph->node_count; i++) {
        uint32_t stream = simulator->items[i].stream;
        busy_ns[stream] += simulator->node_ns[i];
    }
    for (uint32_t stream = 1; stream <= simulator->graph->group_count; stream++)
        busiest = busy_ns[stream] > busy_ns[busiest] ? stream : busiest;
    if (busiest && ratio(busy_ns[busiest], score->step_ns) >= 0.9)
        dt_notes_add(notes,
                     "Communication sets the pace: group '%.100s' is busy for %s of the step.",
                     dt_stream_name(report->analysis.plan, report->main_class, busiest),
                     label_share(busy_ns[busiest], score->step_ns).text);
}

static const dt_tried_change *find_what_if(const dt_report *report, const char *key)
{
    for (uint32_t k = 0; k < report->what_if_count; k++)
        if (strcmp(report->what_ifs[k].key, key) == 0)
            return &report->what_ifs[k];
    return NULL;
}

typedef struct {
    char text[200];
} sentence;

/* The gain is counted from the step that a second search reaches without more memory. */
static sentence weigh_memory(const dt_report *report)
{
    sentence said = {""};
    const dt_tried_change *unlimited = find_what_if(report, "memory-unlimited");
    if (!unlimited)
        return said;
    int64_t step_ns = find_what_if(report, "search")->result.step_ns;
    const dt_tried_change *enough = find_what_if(report, "memory+10");
    while (is_worthwhile(enough->result.step_ns, unlimited->result.step_ns))
        enough++;
    const char *how = unlimited->method == DT_PLANNED_AGAIN ? "Planned again" : "Rescheduled";
    if (is_worthwhile(step_ns, unlimited->result.step_ns))
        (void)snprintf(said.text, sizeof said.text,
                       " %s with a peak of %s, the step would be %s shorter.", how,
                       dt_label_bytes(enough->result.peak_bytes).text,
                       label_share(step_ns - enough->result.step_ns, step_ns).text);
    else
        (void)snprintf(said.text, sizeof said.text,
                       " %s without a limit, the step gains under 0.5%%.", how);
    return said;
}

static void add_memory(const dt_report *report, dt_notes *notes)
{
    const dt_analysis *analysis = &report->analysis;
    uint32_t fullest = 0;
    for (uint32_t l = 0; l < analysis->rank_classes.count; l++)
        if (analysis->after.timelines[l].score.peak_bytes >
            analysis->after.timelines[fullest].score.peak_bytes)
            fullest = l;
    dt_label peak = dt_label_bytes(analysis->after.timelines[fullest].score.peak_bytes);
    const char *subject =
        analysis->rank_classes.count > 1 ? "On the fullest rank, memory" : "Memory";
    if (dt_class_plan(analysis->plan, fullest)->limit_bytes == DT_UNLIMITED)
        dt_notes_add(notes, "%s peaks at %s, and has no limit.", subject, peak.text);
    else
        dt_notes_add(notes, "%s peaks at %s of the %s allowed%s.%s", subject, peak.text,
                     dt_label_bytes(dt_class_plan(analysis->plan, fullest)->limit_bytes).text,
                     dt_report_step(report) ? " beside the optimizer's state" : "",
                     weigh_memory(report).text);
}

static void add_gains(const dt_report *report, dt_notes *notes)
{
    static const char *const keys[] = {"network", "host-links", "latency"};
    int64_t step_ns = report->source.plan->score.step_ns;
    const dt_tried_change *search = find_what_if(report, "search");
    if (search && is_worthwhile(step_ns, search->result.step_ns))
        dt_notes_add(notes, "Another search on the same hardware found a step of %s.",
                     label_time(search->result.step_ns).text);
    step_ns = search ? search->result.step_ns : step_ns;
    const dt_tried_change *best = NULL;
    for (size_t k = 0; k < DT_COUNT(keys); k++) {
        const dt_tried_change *tried = find_what_if(report, keys[k]);
        best = tried && (!best || tried->result.step_ns < best->result.step_ns) ? tried : best;
    }
    if (best && is_worthwhile(step_ns, best->result.step_ns))
        dt_notes_add(notes, "%s would shorten the step by %s, to %s (%s).", best->label,
                     label_share(step_ns - best->result.step_ns, step_ns).text,
                     label_time(best->result.step_ns).text,
                     best->method == DT_RESCHEDULED ? "rescheduled"
                                                    : "simulated in the same order");
    else if (best)
        dt_notes_add(notes, "Twice the bandwidth or half the latency would gain under 0.5%%%s.",
                     best->method == DT_RESCHEDULED ? "" : " in this order");
}

static void add_origins(const dt_report *report, dt_notes *notes)
{
    static const char *const sources[DT_FIRST_ORIGIN_COUNT] = {
        [DT_ORIGIN_MODELLED] = "come from dovetail's model, not from measurements",
        [DT_ORIGIN_GIVEN] = "were given in the graph",
        [DT_ORIGIN_MISSING] = "are missing",
        [DT_ORIGIN_MEASURED] = "were measured",
        [DT_ORIGIN_FITTED] = "come from a model fitted to measurements",
        [DT_ORIGIN_UNRECORDED] = "have an origin that the plan does not record",
    };
    const dt_origin_sum *origins = report->origins;
    int64_t step_ns = report->source.plan->score.step_ns;
    size_t chief = 0;
    for (size_t k = 0; k < DT_FIRST_ORIGIN_COUNT; k++)
        chief = origins[k].critical_ns > origins[chief].critical_ns ? k : chief;
    if (step_ns > 0 && origins[chief].critical_ns == step_ns)
        dt_notes_add(notes, "All costs on the critical path %s.", sources[chief]);
    else if (step_ns > 0)
        dt_notes_add(notes, "The costs of %s of the critical path %s.",
                     label_share(origins[chief].critical_ns, step_ns).text, sources[chief]);
    uint32_t missing = origins[DT_ORIGIN_MISSING].node_count;
    if (missing)
        dt_notes_add(notes,
                     "%" PRIu32 " node%s no cost and count%s as 0, so the step may be too short.",
                     missing, missing == 1 ? " has" : "s have", missing == 1 ? "s" : "");
}

static void add_run(const dt_report *report, dt_notes *notes)
{
    const dt_measured_run *run = dt_report_slowest_run(report, DT_NONE, false);
    if (!run)
        return;
    int64_t predicted_ns = report->analysis.after.timelines[run->rank_class].score.step_ns;
    const char *kind = run->stand_in_count ? "partly replayed" : "measured";
    if (run->step_ns >= 2 * predicted_ns && predicted_ns > 0)
        dt_notes_add(notes, "A %s step took %s on rank %" PRIu32 ", %.1f times the prediction.",
                     kind, label_time(run->step_ns).text, run->rank,
                     ratio(run->step_ns, predicted_ns));
    else
        dt_notes_add(notes, "A %s step took %s on rank %" PRIu32 ", against a predicted %s.", kind,
                     label_time(run->step_ns).text, run->rank, label_time(predicted_ns).text);
    if (run->is_on_host)
        dt_notes_add(notes, "That run was on the host's processor, not on a GPU.");
}

void dt_report_conclude(dt_report *report)
{
    dt_notes *notes = &report->conclusions;
    add_headline(report, notes);
    add_run(report, notes);
    add_bound(report, notes);
    add_saturation(report, notes);
    add_waiting(report, notes);
    add_memory(report, notes);
    add_gains(report, notes);
    add_origins(report, notes);
}
