/* From a graph and its costs to a validated plan. */
#include "core/plan/validate.h"
#include "scheduler/bucket/bucket.h"
#include "scheduler/overlap/reorder.h"

/* Gives the plan everything but its order, that order's score and the bound. */
static dt_status start_plan(const dt_graph *graph, const dt_costs *costs, dt_simulator *simulator,
                            dt_plan **out, dt_error *err)
{
    if (costs->node_count != graph->node_count)
        return DT_BAD_INPUT(err, "the costs were made for another graph");
    DT_TRY(dt_simulator_init(graph, costs, simulator, err));
    DT_TRY(dt_plan_new(graph, costs, simulator->order_length, out, err));
    return dt_simulate_score(simulator, simulator->own_order, &(*out)->original, err);
}

static dt_status finish_plan(dt_status status, const dt_graph *graph, dt_plan *plan, dt_plan **out,
                             dt_error *err)
{
    if (status == DT_OK) {
        *out = plan;
        return DT_OK;
    }
    dt_error_prefix(err, "%s", graph->path);
    dt_plan_free(plan);
    return status;
}

static dt_status refuse_limit(const dt_simulator *simulator, const dt_plan *plan, const char *whose,
                              dt_error *err)
{
    return dt_refuse_limit(simulator, plan->order, plan->score.peak_bytes, plan->limit_bytes, whose,
                           err);
}

static dt_status schedule(const dt_simulator *simulator, const dt_options *options, dt_plan *plan,
                          dt_error *err)
{
    int64_t own_peak_bytes = plan->original.peak_bytes;
    plan->limit_bytes = dt_options_limit_bytes(options, own_peak_bytes, own_peak_bytes);
    DT_TRY(dt_reorder_plan(simulator, options, plan, err));
    if (plan->score.peak_bytes > plan->limit_bytes)
        return refuse_limit(simulator, plan, "the smallest peak found", err);
    return dt_blame_scheduler(
        dt_validate(plan->graph, plan->order, plan->length, plan->limit_bytes, NULL, err), err);
}

static dt_status add_buckets(const dt_options *options, dt_plan **plan, dt_error *err)
{
    dt_pricer pricer;
    DT_TRY(dt_bucket_open_pricer(&(*plan)->costs->maker, options, &pricer, err));
    dt_status status = dt_bucket_plan(&pricer, options, plan, err);
    pricer.close(pricer.context);
    return status;
}

dt_status dt_schedule(const dt_graph *graph, const dt_costs *costs, const dt_options *options,
                      dt_plan **out, dt_error *err)
{
    dt_simulator simulator = {0};
    dt_plan *plan = NULL;
    dt_status status = start_plan(graph, costs, &simulator, &plan, err);
    if (status == DT_OK)
        status = schedule(&simulator, dt_options_or_defaults(options), plan, err);
    dt_simulator_free(&simulator);
    if (status == DT_OK && options && options->bucket)
        status = add_buckets(options, &plan, err);
    return finish_plan(status, graph, plan, out, err);
}

static dt_status check(const dt_simulator *simulator, const dt_options *options,
                       const uint32_t *order, size_t length, dt_plan *plan, dt_error *err)
{
    plan->limit_bytes = dt_options_limit_bytes(options, plan->original.peak_bytes, DT_UNLIMITED);
    dt_status status =
        dt_validate(plan->graph, order, length, plan->limit_bytes, &plan->early_host_read, err);
    if (status != DT_OK && status != DT_ERR_INFEASIBLE)
        return status;
    uint32_t kept = 0;
    for (size_t position = 0; position < length; position++)
        if (!plan->graph->nodes[order[position]].is_input)
            plan->order[kept++] = order[position];
    DT_TRY(dt_simulate_score(simulator, plan->order, &plan->score, err));
    return status == DT_OK ? dt_bound_plan(simulator, plan, err)
                           : refuse_limit(simulator, plan, "the order's peak", err);
}

dt_status dt_check(const dt_graph *graph, const dt_costs *costs, const dt_options *options,
                   const uint32_t *order, size_t length, dt_plan **out, dt_error *err)
{
    dt_simulator simulator = {0};
    dt_plan *plan = NULL;
    dt_status status = start_plan(graph, costs, &simulator, &plan, err);
    if (status == DT_OK)
        status = check(&simulator, dt_options_or_defaults(options), order, length, plan, err);
    dt_simulator_free(&simulator);
    return finish_plan(status, graph, plan, out, err);
}
