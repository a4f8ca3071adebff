/* The figures of a whole report. docs/reference/commands.md lists the fields. */
#include "api/report/report.h"

#include "api/report/tally.h"
#include "core/base/heap.h"

#include <errno.h>

enum { OPERATORS_LISTED = 8, STREAMS_LISTED = 12, PIECES_LISTED = 8 };

static void write_heading(const dt_report *report, dt_writer *writer)
{
    const dt_job *job = report->analysis.rank_classes.job;
    dt_write_string(writer, "name", dt_report_title(report));
    dt_write_string(writer, "dovetail", dt_version());
    dt_write_integer(writer, "ranks", job ? (int64_t)job->rank_count * dt_job_width(job) : 1);
    dt_write_array(writer, "conclusions");
    for (int k = 0; k < report->conclusions.count; k++)
        dt_write_string(writer, NULL, report->conclusions.texts[k]);
    dt_write_array_end(writer);
    dt_plan_write_scores(report->source.plan, writer);
    dt_write_string(writer, "baseline", report->baseline);
    dt_write_us(writer, "baseline_step_us", report->baseline_ns);
    if (dt_report_step(report))
        dt_write_value(writer, "step", dt_report_step(report));
}

static void write_costs(const dt_report *report, dt_writer *writer)
{
    const dt_plan *plan = report->source.plan;
    dt_write_object(writer, "costs");
    dt_write_string(writer, "device", plan->graph->recorded_device);
    dt_write_string(writer, "network", plan->graph->recorded_network);
    dt_write_string(writer, "contention", dt_contention_describe(&plan->costs->contention).text);
    if (plan->graph->is_fused)
        dt_write_string(writer, "fusion", DT_FUSION_NOTE);
    dt_write_array(writer, "origins");
    for (unsigned origin = 0; origin < DT_FIRST_ORIGIN_COUNT; origin++) {
        const dt_origin_sum *sum = &report->origins[origin];
        if (!sum->node_count)
            continue;
        dt_write_object(writer, NULL);
        dt_write_string(writer, "origin", dt_first_origin_name(origin));
        dt_write_integer(writer, "nodes", sum->node_count);
        dt_write_us(writer, "time_us", sum->time_ns);
        dt_write_us(writer, "critical_us", sum->critical_ns);
        dt_write_object_end(writer);
    }
    dt_write_array_end(writer);
    dt_write_object_end(writer);
}

static void write_longest_pieces(const dt_report *report, dt_writer *writer)
{
    const dt_critical_path *path = &report->critical;
    dt_arena scratch = {0};
    dt_heap longest = {DT_NEW(&scratch, dt_ranked, path->count), 0};
    if (!longest.items)
        dt_output_fail(writer->output, ENOMEM);
    for (uint32_t k = 0; longest.items && k < path->count; k++)
        dt_heap_push(&longest, path->pieces[k].start_ns - path->pieces[k].end_ns, k);
    dt_write_array(writer, "longest");
    for (int listed = 0; listed < PIECES_LISTED && longest.count; listed++) {
        const dt_path_piece *piece = &path->pieces[dt_heap_pop(&longest).task];
        const dt_graph *graph = dt_report_graph(report, piece->place.rank);
        const dt_node *node = &graph->nodes[piece->place.node];
        dt_write_object(writer, NULL);
        dt_write_string(writer, "name", node->name);
        dt_write_string(writer, "op", dt_node_op_name(graph, node));
        dt_write_integer(writer, "lane", piece->place.rank);
        dt_write_us(writer, "start_us", piece->start_ns);
        dt_write_us(writer, "time_us", piece->end_ns - piece->start_ns);
        dt_write_object_end(writer);
    }
    dt_write_array_end(writer);
    dt_arena_free(&scratch);
}

static void write_path_by(const dt_report *report, bool by_stream, dt_writer *writer)
{
    dt_tally tally = {0};
    for (size_t k = 0; k < report->critical.count; k++) {
        const dt_path_piece *piece = &report->critical.pieces[k];
        const dt_graph *graph = dt_report_graph(report, piece->place.rank);
        const dt_node *node = &graph->nodes[piece->place.node];
        int64_t time_ns = piece->end_ns - piece->start_ns;
        dt_tally_add(&tally,
                     by_stream ? dt_stream_name(report->analysis.plan, piece->place.rank,
                                                dt_node_stream(node))
                               : dt_node_op_name(graph, node),
                     time_ns, node->group == DT_NONE ? 0 : time_ns);
    }
    const dt_tally_format format = {by_stream ? "streams" : "operators", "time_us",
                                    "communication_us",
                                    by_stream ? STREAMS_LISTED : OPERATORS_LISTED};
    dt_tally_write(&tally, format, writer);
}

static void write_critical_path(const dt_report *report, dt_writer *writer)
{
    dt_write_object(writer, "critical_path");
    dt_write_integer(writer, "nodes", (int64_t)report->critical.count);
    write_path_by(report, true, writer);
    write_path_by(report, false, writer);
    write_longest_pieces(report, writer);
    dt_write_object_end(writer);
}

static void write_what_ifs(const dt_report *report, dt_writer *writer)
{
    static const char *const methods[] = {[DT_SAME_ORDER] = "same order",
                                          [DT_RESCHEDULED] = "rescheduled",
                                          [DT_PLANNED_AGAIN] = "planned again"};
    dt_write_string(writer, "latency_network", report->latency_network);
    dt_write_array(writer, "what_if");
    for (uint32_t k = 0; k < report->what_if_count; k++) {
        const dt_tried_change *tried = &report->what_ifs[k];
        dt_write_object(writer, NULL);
        dt_write_string(writer, "key", tried->key);
        dt_write_string(writer, "label", tried->label);
        dt_write_string(writer, "method", methods[tried->method]);
        dt_write_us(writer, "same_order_us", tried->result.same_order_ns);
        dt_write_us(writer, "step_us", tried->result.step_ns);
        dt_write_integer(writer, "peak_bytes", tried->result.peak_bytes);
        dt_write_object_end(writer);
    }
    dt_write_array_end(writer);
}

static void write_run(const dt_report *report, const dt_measured_run *run, dt_writer *writer)
{
    const dt_simulation *simulation =
        run->is_input_order ? &report->analysis.before : &report->analysis.after;
    const dt_timeline *predicted = &simulation->timelines[run->rank_class];
    const dt_graph *graph = dt_report_graph(report, run->rank_class);
    dt_tally tally = {0};
    for (uint32_t i = 0; i < graph->node_count; i++) {
        int64_t measured_ns = run->events[i].end_ns - run->events[i].start_ns;
        int64_t predicted_ns = predicted->events[i].end_ns - predicted->events[i].start_ns;
        if ((measured_ns || predicted_ns) && !run->is_stand_in[i])
            dt_tally_add(&tally, dt_node_op_name(graph, &graph->nodes[i]), measured_ns,
                         predicted_ns);
    }
    dt_write_object(writer, NULL);
    dt_write_integer(writer, "rank", run->rank);
    dt_write_integer(writer, "lane", run->rank_class);
    dt_write_string(writer, "order", run->is_input_order ? "input" : "plan");
    dt_write_us(writer, "measured_us", run->step_ns);
    dt_write_us(writer, "predicted_us", predicted->score.step_ns);
    dt_write_integer(writer, "replayed_nodes", run->stand_in_count);
    const dt_tally_format format = {"operators", "measured_us", "predicted_us", OPERATORS_LISTED};
    dt_tally_write(&tally, format, writer);
    dt_write_object_end(writer);
}

void dt_report_write_summary(const void *result, dt_writer *writer)
{
    const dt_report *report = result;
    write_heading(report, writer);
    write_costs(report, writer);
    write_what_ifs(report, writer);
    write_critical_path(report, writer);
    dt_write_integer(writer, "main_lane", report->main_class);
    dt_write_array(writer, "lanes");
    for (uint32_t l = 0; l < report->analysis.rank_classes.count; l++) {
        dt_write_object(writer, NULL);
        dt_report_write_rank_class(report, l, writer);
        dt_write_object_end(writer);
    }
    dt_write_array_end(writer);
    dt_write_array(writer, "runs");
    for (size_t k = 0; k < report->run_count; k++)
        write_run(report, &report->runs[k], writer);
    dt_write_array_end(writer);
}
