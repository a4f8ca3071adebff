/* Schedules a graph through libdovetail and prints the figures and the new order.
 *
 *     cc schedule.c $(pkg-config --cflags --libs dovetail) -o schedule
 *     ./schedule transformer_fsdp_tp.json.gz +10%
 */
#include <dovetail.h>

#include <inttypes.h>
#include <stdio.h>

static void print_plan(const dt_graph *graph, const dt_plan *plan)
{
    printf("original_step_ns %" PRId64 "\n", dt_plan_figure(plan, DT_ORIGINAL_STEP_NS));
    printf("step_ns %" PRId64 "\n", dt_plan_figure(plan, DT_STEP_NS));
    printf("lower_bound_ns %" PRId64 "\n", dt_plan_figure(plan, DT_LOWER_BOUND_NS));
    printf("peak_bytes %" PRId64 "\n\n", dt_plan_figure(plan, DT_PEAK_BYTES));

    size_t length = 0;
    const uint32_t *order = dt_plan_order(plan, &length);
    for (size_t i = 0; i < length; i++)
        puts(dt_graph_node_name(graph, order[i]));
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        (void)fputs("Usage: schedule GRAPH MEMORY_LIMIT\n", stderr);
        return 2;
    }

    dt_options *options = NULL;
    dt_graph *graph = NULL;
    dt_costs *costs = NULL;
    dt_plan *plan = NULL;
    dt_error err;

    dt_status status = dt_options_new(&options, &err);
    if (status == DT_OK)
        status = dt_options_set(options, "memory-limit", argv[2], &err);
    if (status == DT_OK)
        status = dt_graph_load(argv[1], &graph, &err);
    if (status == DT_OK)
        status = dt_estimate(graph, options, &costs, &err);
    if (status == DT_OK)
        status = dt_schedule(graph, costs, options, &plan, &err);

    if (status == DT_OK)
        print_plan(graph, plan);
    else
        (void)fprintf(stderr, "schedule: %s\n", err.message);

    dt_plan_free(plan); /* first, since it borrows the graph and the costs */
    dt_costs_free(costs);
    dt_graph_free(graph);
    dt_options_free(options);
    return status == DT_OK ? 0 : 1;
}
