#include "api/report/report.h"

#include <stdlib.h>

static dt_status analyse_rank_class(dt_report *report, uint32_t l, dt_error *err)
{
    const dt_analysis *analysis = &report->analysis;
    dt_class_stalls *rank_class = &report->rank_classes[l];
    DT_TRY(dt_find_stalls(&analysis->before, l, &report->arena, &rank_class->before, err));
    DT_TRY(dt_find_stalls(&analysis->after, l, &report->arena, &rank_class->after, err));
    DT_TRY(dt_explain_stalls(analysis, l, &rank_class->after, err));
    for (uint32_t k = 0; k < rank_class->after.count; k++) {
        const dt_stall *stall = &rank_class->after.items[k];
        rank_class->reason_ns[stall->reason] += stall->end_ns - stall->start_ns;
    }
    const dt_graph *graph = dt_report_graph(report, l);
    for (uint32_t i = 0; i < graph->node_count; i++) {
        dt_origin_sum *origin =
            &report->origins[dt_first_origin(graph, dt_report_costs(report, l), i)];
        origin->node_count += !graph->nodes[i].is_input;
        origin->time_ns += dt_report_costs(report, l)->node_ns[i];
    }
    return DT_OK;
}

static dt_status analyse_plan(dt_report *report, dt_error *err)
{
    const dt_analysis *analysis = &report->analysis;
    const dt_job_plan *job = analysis->plan->job;
    report->main_class = job ? analysis->rank_classes.class_of[job->busiest_rank] : 0;
    report->rank_classes = DT_NEW(&report->arena, dt_class_stalls, analysis->rank_classes.count);
    if (!report->rank_classes)
        return DT_NO_MEMORY(err);
    for (uint32_t l = 0; l < analysis->rank_classes.count; l++)
        DT_TRY(analyse_rank_class(report, l, err));
    DT_TRY(dt_find_critical_path(&analysis->after, &report->arena, &report->critical, err));
    for (size_t k = 0; k < report->critical.count; k++) {
        const dt_path_piece *piece = &report->critical.pieces[k];
        uint32_t l = piece->place.rank;
        unsigned origin = dt_first_origin(dt_report_graph(report, l), dt_report_costs(report, l),
                                          piece->place.node);
        report->origins[origin].critical_ns += piece->end_ns - piece->start_ns;
    }
    return DT_OK;
}

dt_status dt_report_make(const dt_report_request *request, dt_report *report, dt_error *err)
{
    report->path = request->paths.items[0];
    report->source.compact_use = request->paths.count > 1 ? DT_UNROLL_ALL : DT_UNROLL_CLASSES;
    DT_TRY(dt_report_read_plan(report, err));
    DT_TRY(dt_analysis_init(report->source.plan, &report->analysis, err));
    for (size_t k = 1; k < request->paths.count; k++)
        DT_TRY(dt_report_read_run(request->paths.items[k], report, err));
    DT_TRY(analyse_plan(report, err));
    DT_TRY(dt_report_try_changes(report, request, err));
    dt_report_conclude(report);
    return DT_OK;
}

void dt_report_free(dt_report *report)
{
    free(report->runs);
    dt_arena_free(&report->arena);
    dt_analysis_free(&report->analysis);
    dt_source_free(&report->source);
}
