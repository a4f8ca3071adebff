/* A plan file is a graph file with an order, in which every node has the cost that it was
 * scheduled with. */
#include "core/plan/plan.h"

#include "core/plan/graph_write.h"

void dt_plan_write_scores(const dt_plan *plan, dt_writer *writer)
{
    dt_write_us(writer, "step_us", plan->score.step_ns);
    dt_write_us(writer, "exposed_us", plan->score.exposed_ns);
    dt_write_integer(writer, "peak_bytes", plan->score.peak_bytes);
    dt_write_us(writer, "lower_bound_us", plan->lower_bound_ns);
    dt_write_us(writer, "original_step_us", plan->original.step_ns);
    dt_write_us(writer, "original_exposed_us", plan->original.exposed_ns);
    dt_write_integer(writer, "original_peak_bytes", plan->original.peak_bytes);
    dt_write_limit(writer, "memory_limit_bytes", plan->limit_bytes);
}

void dt_plan_write_figures(const dt_plan *plan, dt_writer *writer)
{
    dt_plan_write_scores(plan, writer);
    dt_costs_write(plan->costs, writer);
}

void dt_plan_write_fields(const dt_plan *plan, bool stands_alone, dt_writer *writer)
{
    dt_write_string(writer, "format", DT_PLAN_FORMAT);
    dt_write_integer(writer, "version", DT_PLAN_VERSION);
    if (plan->graph->name)
        dt_write_string(writer, "name", plan->graph->name);
    if (stands_alone) {
        dt_plan_write_figures(plan, writer);
    } else {
        dt_write_limit(writer, "memory_limit_bytes", plan->limit_bytes);
        dt_costs_write(plan->costs, writer);
    }
    dt_graph_write_body(writer, plan->graph, plan->costs, stands_alone);
    dt_write_line(writer);
    if (plan->repetition)
        dt_repetition_write(plan->graph, plan->repetition, writer);
    else
        dt_graph_write_names(writer, "order", plan->graph, plan->order, plan->length);
}

void dt_plan_write(const dt_plan *plan, dt_output *output)
{
    dt_writer writer;
    dt_write_start(&writer, output);
    dt_plan_write_fields(plan, true, &writer);
    dt_write_finish(&writer);
}

dt_status dt_plan_save(const dt_plan *plan, const char *path, dt_error *err)
{
    dt_output *output = NULL;
    DT_TRY(dt_output_open(path, &output, err));
    dt_plan_write(plan, output);
    dt_status status = dt_output_commit(output, err);
    dt_output_free(output);
    return status;
}
