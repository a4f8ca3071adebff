#include "cli/notes.h"
#include "cli/print.h"
#include "estimator/estimator.h"

#include <inttypes.h>

typedef struct {
    const dt_graph *graph;
    const dt_costs *costs;
    const dt_estimator *estimator;
    cli_notes notes;
    int64_t compute_ns, communication_ns;
} estimation_log;

static dt_label label_flops(double flops)
{
    static const char prefixes[] = " kMGTPE";
    size_t power = 0;
    for (; flops >= 1000 && prefixes[power + 1]; power++)
        flops /= 1000;
    dt_label label;
    (void)snprintf(label.text, sizeof label.text, "%.4g %c", flops, prefixes[power]);
    return label;
}

static void print_table(const estimation_log *log)
{
    const dt_graph *graph = log->graph;
    int name_width = widen_for(0, "node");
    int op_width = widen_for(0, "operator");
    for (uint32_t i = 0; i < graph->node_count; i++) {
        name_width = widen_for(name_width, graph->nodes[i].name);
        op_width = widen_for(op_width, dt_node_op_name(graph, &graph->nodes[i]));
    }
    printf("%-*s  %-*s %9s %11s  %-8s %12s  %s\n", name_width, "node", op_width, "operator",
           "flops", "bytes", "limiter", "cost", "origin");
    for (uint32_t i = 0; i < graph->node_count; i++) {
        if (graph->nodes[i].is_input)
            continue;
        dt_explanation why = dt_estimator_explain(log->estimator, graph, i);
        int64_t size_bytes = why.bytes < (double)INT64_MAX ? (int64_t)why.bytes : INT64_MAX;
        print_text(graph->nodes[i].name, name_width);
        printf("  ");
        print_text(dt_node_op_name(graph, &graph->nodes[i]), op_width);
        printf(" %9s %11s  %-8s %12s  %s%s\n", label_flops(why.flops).text,
               dt_label_bytes(size_bytes).text, dt_limiter_name(why.limiter),
               dt_label_time(why.cost_ns).text, dt_origin_name(why.origin),
               why.is_unknown ? ", unknown operator" : "");
    }
    printf("\nIn all, %s of compute and %s of communication.\n",
           dt_label_time(log->compute_ns).text, dt_label_time(log->communication_ns).text);
    print_cost_origin(log->costs);
    printf("\n");
    print_notes(&log->notes);
}

static void write_node(const estimation_log *log, uint32_t index, dt_writer *writer)
{
    const dt_node *node = &log->graph->nodes[index];
    dt_explanation why = dt_estimator_explain(log->estimator, log->graph, index);
    dt_write_line(writer);
    dt_write_object(writer, NULL);
    dt_write_string(writer, "name", node->name);
    dt_write_string(writer, "op", dt_node_op_name(log->graph, node));
    dt_write_string(writer, "kind", why.kind);
    dt_write_string(writer, "group",
                    node->group == DT_NONE ? NULL : log->graph->groups[node->group].name);
    dt_write_double(writer, "flops", why.flops);
    dt_write_double(writer, "bytes", why.bytes);
    dt_write_string(writer, "limiter", dt_limiter_name(why.limiter));
    dt_write_us(writer, "cost_us", why.cost_ns);
    dt_write_string(writer, "origin", dt_origin_name(why.origin));
    dt_write_bool(writer, "unknown", why.is_unknown);
    dt_write_object_end(writer);
}

static dt_status print_json(const estimation_log *log, dt_error *err)
{
    dt_writer writer;
    DT_TRY(start_json(&writer, err));
    dt_write_string(&writer, "name", log->graph->name);
    dt_write_us(&writer, "compute_us", log->compute_ns);
    dt_write_us(&writer, "communication_us", log->communication_ns);
    dt_costs_write(log->costs, &writer);
    write_notes(&log->notes, &writer);
    dt_write_array(&writer, "nodes");
    for (uint32_t i = 0; i < log->graph->node_count; i++)
        if (!log->graph->nodes[i].is_input)
            write_node(log, i, &writer);
    dt_write_array_end(&writer);
    return finish_json(&writer, err);
}

static dt_status print_log(const dt_estimator *estimator, const dt_graph *graph,
                           const dt_costs *costs, const cli_arguments *arguments, dt_error *err)
{
    estimation_log log = {.graph = graph, .costs = costs, .estimator = estimator};
    add_cost_notes(&log.notes, costs, arguments);
    for (uint32_t i = 0; i < graph->node_count; i++)
        *(graph->nodes[i].group == DT_NONE ? &log.compute_ns : &log.communication_ns) +=
            costs->node_ns[i];
    if (arguments->values[FLAG_JSON])
        return print_json(&log, err);
    print_table(&log);
    return DT_OK;
}

static dt_status run(const cli_arguments *arguments, dt_error *err)
{
    dt_graph *graph = NULL;
    dt_estimator estimator;
    dt_costs *costs = NULL;
    dt_status status = dt_graph_load(arguments->operands[0], &graph, err);
    if (status == DT_OK)
        status = dt_estimator_init(arguments->options, &estimator, err);
    if (status == DT_OK)
        status = dt_estimator_cost_graph(&estimator, graph, &costs, err);
    if (status == DT_OK)
        status = print_log(&estimator, graph, costs, arguments, err);
    dt_costs_free(costs);
    dt_graph_free(graph);
    return status;
}

const cli_command estimate_command = {
    .name = "estimate",
    .operands = "GRAPH",
    .min_operands = 1,
    .max_operands = 1,
    .flags = COST_FLAGS,
    .summary = "list each node's flops, bytes and cost",
    .description =
        "Prints the estimation log: each node's flops, bytes, limiter and cost, and where\n"
        "the cost came from. These are the costs that 'schedule' uses. No GPU is needed.\n",
    .examples = "  dovetail estimate graph.json.gz --device A100\n"
                "  dovetail estimate graph.json.gz --costs model --json\n",
    .run = run,
};
