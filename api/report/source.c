/* Opens a plan as `check` does, but with only the costs that its file holds. */
#include "api/report/report.h"

#include <stdio.h>
#include <string.h>

static const dt_options own_costs = {.costs = DT_COSTS_GIVEN};

/* A whole step is compared with the best existing baseline. If none fits, 1F1B has to do. */
static void choose_row(dt_report *report, const dt_json *rows)
{
    dt_best_existing *best = &report->best_existing;
    for (const dt_json *row = rows->items; row < rows->items + rows->count; row++) {
        const char *key = dt_json_string(dt_json_get(row, "key"));
        int64_t step_ns = dt_recorded_ns(dt_json_get(row, "step_us"));
        dt_baseline baseline = 0;
        while (key && baseline < DT_BASELINE_COUNT &&
               strcmp(key, dt_baseline_names[baseline].key) != 0)
            baseline++;
        if (!key || baseline == DT_BASELINE_COUNT || step_ns <= 0)
            continue;
        if (dt_json_is(dt_json_get(row, "fits"), DT_JSON_TRUE)) {
            dt_best_existing_offer(best, baseline, dt_json_string(dt_json_get(row, "schedule")),
                                   step_ns);
        } else if (baseline == DT_BASELINE_1F1B) {
            report->baseline =
                dt_json_is(dt_json_get(row, "estimated"), DT_JSON_TRUE)
                    ? "an estimate for 1F1B with unscheduled stages, which does not fit"
                    : "1F1B with unscheduled stages, which does not fit";
            report->baseline_ns = step_ns;
        }
    }
    if (best->key) {
        report->baseline = best->name;
        report->baseline_ns = best->step_ns;
    }
}

/* The baseline that the file records is used only if the file still gives the step that it records.
 * Otherwise someone has edited it, and the baseline is the input order as simulated here. */
static void choose_baseline(dt_report *report)
{
    const dt_source *source = &report->source;
    const dt_json *root = source->graph ? &source->root : NULL;
    const dt_json *step_us = root ? dt_json_get(root, "step_us") : source->job.step_us;
    const dt_json *rows = dt_json_get(source->job.step, "comparison");
    report->baseline = "the input order";
    report->baseline_ns = source->plan->original.step_ns;
    if (dt_recorded_ns(step_us) != source->plan->score.step_ns)
        return;
    int64_t recorded_ns =
        dt_recorded_ns(root ? dt_json_get(root, "original_step_us") : source->job.original_step_us);
    if (recorded_ns > 0)
        report->baseline_ns = recorded_ns;
    if (dt_json_is(rows, DT_JSON_ARRAY))
        choose_row(report, rows);
}

dt_status dt_report_read_plan(dt_report *report, dt_error *err)
{
    dt_source *source = &report->source;
    DT_TRY(dt_source_read(report->path, DT_MAY_BE_JOB_PLAN, &own_costs, source, err));
    if (source->graph && !dt_graph_is_plan(&source->root))
        return DT_BAD_INPUT(err,
                            "%s: this is a graph, not a plan; make one with 'dovetail schedule "
                            "GRAPH -o PLAN'",
                            report->path);
    if (source->graph) {
        DT_TRY(dt_source_take_order(source, err));
        DT_TRY(dt_source_check_order(&own_costs, source, err));
    }
    choose_baseline(report);
    return DT_OK;
}

size_t dt_action_prefix_length(const char *name)
{
    size_t stage = strspn(name, "0123456789");
    size_t kind = strspn(name + stage, "ABCDEFGHIJKLMNOPQRSTUVWXYZ_");
    size_t length = stage + kind + strspn(name + stage + kind, "0123456789");
    return stage && kind && name[length] == '.' ? length : 0;
}

dt_label dt_action_prefix_kind(const char *node_name)
{
    dt_label kind = {""};
    const char *start = node_name + strspn(node_name, "0123456789");
    if (dt_action_prefix_length(node_name))
        (void)snprintf(kind.text, sizeof kind.text, "%.*s", (int)strcspn(start, "0123456789."),
                       start);
    return kind;
}

const char *dt_report_title(const dt_report *report)
{
    const char *name = dt_report_step(report)
                           ? dt_json_string(dt_json_get(dt_report_step(report), "name"))
                           : report->source.plan->graph->name;
    const char *slash = strrchr(report->path, '/');
    if (name && *name)
        return name;
    return slash ? slash + 1 : report->path;
}
