#include "cli/commands/summary.h"

#include "cli/print.h"
#include "core/plan/graph_write.h"

#include <inttypes.h>

enum { MAX_ROWS = 12, RANKS_WIDTH = 24 };

static bool is_listed(const dt_diagnosis *diagnosis, uint32_t stream)
{
    const dt_stream_load *load = &diagnosis->streams[stream];
    return stream == 0 || load->collective_count > 0 || load->critical_ns > 0;
}

static double percent(int64_t part, int64_t whole)
{
    return whole ? 100.0 * (double)part / (double)whole : 0;
}

static void write_buckets(const dt_plan *plan, dt_writer *writer)
{
    const dt_plan_buckets *buckets = &plan->buckets;
    const dt_plan *unbucketed = plan->unbucketed ? plan->unbucketed : plan;
    const dt_graph *source = unbucketed->graph;
    if (plan->job) {
        const dt_job *job = unbucketed->job->job;
        source = dt_job_graph(job, &job->ranks[plan->job->busiest_rank]);
    }
    dt_write_us(writer, "unbucketed_step_us", unbucketed->score.step_ns);
    dt_write_array(writer, "buckets");
    for (uint32_t b = 0; b < buckets->count; b++) {
        dt_write_object(writer, NULL);
        dt_write_string(writer, "name", plan->graph->nodes[buckets->merged[b]].name);
        dt_graph_write_names(writer, "members", source, buckets->members + buckets->starts[b],
                             buckets->starts[b + 1] - buckets->starts[b]);
        dt_write_object_end(writer);
    }
    dt_write_array_end(writer);
}

static void write_job_ranks(const dt_plan *plan, dt_writer *writer)
{
    const dt_job *job = plan->job->job;
    dt_write_bool(writer, "input_orders_agree", plan->job->inputs_agree);
    dt_write_integer(writer, "busiest_rank", plan->job->busiest_rank);
    dt_write_array(writer, "stragglers");
    for (uint32_t r = 0; r < job->rank_count; r++) {
        if (!job->ranks[r].is_straggler)
            continue;
        dt_write_object(writer, NULL);
        dt_write_integer(writer, "rank", r);
        dt_write_us(writer, "slower_us", dt_max(0, job->ranks[r].slower_ns));
        dt_write_us(writer, "kept_waiting_us", job->ranks[r].kept_waiting_ns);
        dt_write_object_end(writer);
    }
    dt_write_array_end(writer);
    dt_write_array(writer, "ranks");
    for (uint32_t r = 0; r < job->rank_count; r++) {
        const dt_plan *own = plan->job->parts[plan->job->part_of[r]].plan;
        dt_write_object(writer, NULL);
        dt_write_integer(writer, "rank", r);
        dt_write_string(writer, "file", job->ranks[r].path);
        dt_plan_write_scores(own, writer);
        dt_write_object_end(writer);
    }
    dt_write_array_end(writer);
}

static void print_job_ranks(const dt_job_plan *plan)
{
    uint32_t count = plan->job->rank_count;
    printf("%" PRIu32 " rank%s. Their collectives are in one order, so none can deadlock.\n\n",
           count, dt_plural(count));
    printf("%-*s %14s %14s %14s %14s\n", RANKS_WIDTH, "ranks", "ends at", "exposed", "peak memory",
           "limit");
    for (uint32_t k = 0; k < plan->part_count && k < MAX_ROWS; k++) {
        const dt_plan *own = plan->parts[k].plan;
        char ranks[RANKS_WIDTH + sizeof ",..."];
        dt_job_list_ranks(plan->part_of, count, k, ranks, sizeof ranks);
        printf("%-*s %14s %14s %14s %14s\n", RANKS_WIDTH, ranks,
               dt_label_time(own->score.step_ns).text, dt_label_time(own->score.exposed_ns).text,
               dt_label_bytes(own->score.peak_bytes).text,
               own->limit_bytes == DT_UNLIMITED ? "none" : dt_label_bytes(own->limit_bytes).text);
    }
    if (plan->part_count > MAX_ROWS)
        printf("and others; --json lists all\n");
    printf("\nBelow are the job's step and highest peak, and the graph and streams of rank %" PRIu32
           ".\n\n",
           plan->busiest_rank);
}

static void print_scores(const dt_plan *plan, const char *title)
{
    const dt_score *before = &plan->original;
    const dt_score *after = &plan->score;
    printf("%-12s %14s %14s\n", "", "input order", title);
    printf("%-12s %14s %14s", "step", dt_label_time(before->step_ns).text,
           dt_label_time(after->step_ns).text);
    if (after->step_ns > 0 && after->step_ns != before->step_ns)
        printf("   %.2f times as fast", (double)before->step_ns / (double)after->step_ns);
    if (plan->unbucketed)
        printf("\n%-12s %14s %14s   the buckets save %.1f%% of that", "unbucketed", "",
               dt_label_time(plan->unbucketed->score.step_ns).text,
               percent(plan->unbucketed->score.step_ns - after->step_ns,
                       plan->unbucketed->score.step_ns));
    printf("\n%-12s %14s %14s\n", "exposed", dt_label_time(before->exposed_ns).text,
           dt_label_time(after->exposed_ns).text);
    printf("%-12s %14s %14s", "peak memory", dt_label_bytes(before->peak_bytes).text,
           dt_label_bytes(after->peak_bytes).text);
    if (plan->limit_bytes != DT_UNLIMITED)
        printf("   the limit is %s", dt_label_bytes(plan->limit_bytes).text);
    printf("\n%-12s %14s %14s   ", "lower bound", "", dt_label_time(plan->lower_bound_ns).text);
    double gap = percent(after->step_ns - plan->lower_bound_ns, plan->lower_bound_ns);
    if (after->step_ns == plan->lower_bound_ns)
        printf("no order%s is faster\n", plan->bound_needs_limit ? " that fits" : "");
    else
        printf("the step is %s%.2f%% above it\n", gap < 0.01 ? "under " : "",
               gap < 0.01 ? 0.01 : gap);
}

static void print_streams(const dt_plan *plan, const dt_diagnosis *diagnosis)
{
    int width = 12;
    for (uint32_t stream = 1; stream < diagnosis->stream_count; stream++)
        width = widen_for(width, diagnosis->streams[stream].name);
    printf("\n%-*s %14s %14s %14s %14s\n", width, "stream", "collectives", "busy", "of the step",
           "critical path");
    for (uint32_t stream = 0; stream < diagnosis->stream_count; stream++) {
        const dt_stream_load *load = &diagnosis->streams[stream];
        if (!is_listed(diagnosis, stream))
            continue;
        print_text(diagnosis->streams[stream].name, width);
        printf(" %14.0" PRIu32 " %14s %13.1f%% %13.1f%%\n", load->collective_count,
               dt_label_time(load->busy_ns).text, percent(load->busy_ns, plan->score.step_ns),
               percent(load->critical_ns, plan->score.step_ns));
    }
}

static void print_limit(const dt_plan *plan, const dt_diagnosis *diagnosis)
{
    uint32_t stream = diagnosis->limiting_stream;
    if (plan->score.step_ns == 0) {
        printf("\nNothing limits the step: no node takes any time.\n");
        return;
    }
    printf("\nThe step is limited by ");
    if (diagnosis->is_limited_by_memory)
        printf("memory: with a --memory-limit of %s it can take %s.\n"
               "In this order the bottleneck is ",
               dt_label_bytes(plan->with_more_memory.peak_bytes).text,
               dt_label_time(plan->with_more_memory.step_ns).text);
    printf(stream ? "the stream of group '" : "the ");
    print_text(diagnosis->streams[stream].name, 0);
    printf("%s, with %.1f%% of the critical path.\n", stream ? "'" : " stream",
           percent(diagnosis->streams[stream].critical_ns, plan->score.step_ns));
}

static void print_exposures(const dt_plan *plan, const dt_diagnosis *diagnosis)
{
    const dt_graph *graph = plan->graph;
    if (diagnosis->exposure_count == 0) {
        printf("No collective is exposed.\n");
        return;
    }
    const char *heading = "most exposed collectives";
    int name_width = widen_for(0, heading);
    int group_width = widen_for(0, "group");
    for (uint32_t k = 0; k < diagnosis->exposure_count; k++) {
        const dt_node *node = &graph->nodes[diagnosis->exposures[k].node];
        name_width =
            widen_for(name_width, dt_plan_copy_name(plan, diagnosis->exposures[k].copy).text);
        group_width = widen_for(group_width, diagnosis->streams[node->group + 1].name);
    }
    printf("\n%-*s  %-*s %12s %12s\n", name_width, heading, group_width, "group", "exposed",
           "takes");
    for (uint32_t k = 0; k < diagnosis->exposure_count; k++) {
        dt_exposure exposure = diagnosis->exposures[k];
        const dt_node *node = &graph->nodes[exposure.node];
        print_text(dt_plan_copy_name(plan, exposure.copy).text, name_width);
        printf("  ");
        print_text(diagnosis->streams[node->group + 1].name, group_width);
        printf(" %12s %12s\n", dt_label_time(exposure.exposed_ns).text,
               dt_label_time(plan->costs->node_ns[exposure.node]).text);
    }
}

static void print_table(const void *result, const cli_arguments *arguments)
{
    (void)arguments;
    const dt_summary *summary = result;
    const dt_plan *plan = summary->plan;
    const dt_diagnosis *diagnosis = &summary->diagnosis;
    const dt_graph *graph = plan->graph;
    if (plan->job)
        print_job_ranks(plan->job);
    print_text(graph->path, 0);
    printf(": %" PRIu32 " node%s, %" PRIu32 " collective%s. The %s is valid.\n",
           dt_plan_node_count(plan), dt_plural(dt_plan_node_count(plan)),
           dt_plan_collective_count(plan), dt_plural(dt_plan_collective_count(plan)),
           summary->title);
    print_cost_origin(plan->costs);
    printf(" All times are simulated.\n");
    print_shares(plan->costs, diagnosis->critical_by_origin_ns, "the step's critical path");
    print_notes(&summary->notes);
    printf("\n");
    print_scores(plan, summary->title);
    print_streams(plan, diagnosis);
    print_limit(plan, diagnosis);
    print_exposures(plan, diagnosis);
}

static void write_diagnosis(const dt_plan *plan, const dt_diagnosis *diagnosis, dt_writer *writer)
{
    const dt_graph *graph = plan->graph;
    uint32_t limiting = diagnosis->limiting_stream;
    const char *limiter = limiting ? "communication" : "compute";
    dt_write_string(writer, "limited_by", diagnosis->is_limited_by_memory ? "memory" : limiter);
    dt_write_string(writer, "limiting_group", limiting ? diagnosis->streams[limiting].name : NULL);
    if (diagnosis->is_limited_by_memory) {
        dt_write_us(writer, "step_with_more_memory_us", plan->with_more_memory.step_ns);
        dt_write_integer(writer, "more_memory_bytes", plan->with_more_memory.peak_bytes);
    } else {
        dt_write_string(writer, "step_with_more_memory_us", NULL);
        dt_write_string(writer, "more_memory_bytes", NULL);
    }
    dt_write_array(writer, "streams");
    for (uint32_t stream = 0; stream < diagnosis->stream_count; stream++) {
        if (!is_listed(diagnosis, stream))
            continue;
        dt_write_object(writer, NULL);
        dt_write_string(writer, "group", stream ? diagnosis->streams[stream].name : NULL);
        dt_write_integer(writer, "collectives", diagnosis->streams[stream].collective_count);
        dt_write_us(writer, "busy_us", diagnosis->streams[stream].busy_ns);
        dt_write_us(writer, "critical_us", diagnosis->streams[stream].critical_ns);
        dt_write_object_end(writer);
    }
    dt_write_array_end(writer);
    dt_write_array(writer, "most_exposed");
    for (uint32_t k = 0; k < diagnosis->exposure_count; k++) {
        dt_exposure exposure = diagnosis->exposures[k];
        dt_write_object(writer, NULL);
        dt_write_string(writer, "name", dt_plan_copy_name(plan, exposure.copy).text);
        dt_write_string(writer, "group",
                        diagnosis->streams[graph->nodes[exposure.node].group + 1].name);
        dt_write_us(writer, "exposed_us", exposure.exposed_ns);
        dt_write_us(writer, "cost_us", plan->costs->node_ns[exposure.node]);
        dt_write_object_end(writer);
    }
    dt_write_array_end(writer);
}

static void write_summary(const void *result, dt_writer *writer)
{
    const dt_summary *summary = result;
    const dt_plan *plan = summary->plan;
    dt_write_string(writer, "name", plan->graph->name);
    dt_write_integer(writer, "nodes", dt_plan_node_count(plan));
    dt_write_integer(writer, "collectives", dt_plan_collective_count(plan));
    dt_plan_write_figures(plan, writer);
    write_shares(summary->diagnosis.critical_by_origin_ns, writer);
    write_diagnosis(plan, &summary->diagnosis, writer);
    if (summary->tried_buckets)
        write_buckets(plan, writer);
    if (plan->job)
        write_job_ranks(plan, writer);
    dt_notes_write(&summary->notes, writer);
}

dt_status summarise(const cli_arguments *arguments, dt_path_layout layout, dt_source *source,
                    dt_error *err)
{
    const char *const *values = arguments->values;
    dt_summary summary = {.title = layout == DT_GRAPHS ? "schedule" : "order"};
    dt_files files = {.paths = {[DT_PLAN_FILE] = values[FLAG_OUTPUT],
                                [DT_ORDER_FILE] = values[FLAG_ORDER],
                                [DT_TRACE_FILE] = values[FLAG_TRACE],
                                [DT_GRAPH_FILE] = values[FLAG_GRAPH]},
                      .write = dt_summary_write_file,
                      .result = &summary};
    DT_TRY(dt_files_check(&files, operand_paths(arguments), arguments->options, err));
    source->compact_use = values[FLAG_TRACE] ? DT_UNROLL_ALL : DT_STAY_COMPACT;
    DT_TRY(dt_source_plan(operand_paths(arguments), layout, arguments->options, source, err));
    DT_TRY(dt_summarise(source->plan, arguments->options, &summary, err));
    return present(arguments, &files, write_summary, print_table, err);
}
