/* Builds the ordinary graph, costs and order that a template stands for. */
#include "core/plan/repetition.h"

#include <string.h>

typedef struct {
    const dt_graph *template;
    const dt_repetition *repetition;
    dt_composer composer;
    uint32_t *node_of;  /* by copy */
    uint32_t *node_map; /* by node of the template: what the copy in hand means by it */
    bool *is_result;    /* likewise */
    dt_unrolled *out;
} unroller;

static void map_target(const unroller *u, uint32_t copy, uint32_t target)
{
    if (target != DT_NONE)
        u->node_map[target] = u->node_of[dt_copy_target(u->template, u->repetition, copy, target)];
}

static void add_copy(unroller *u, uint32_t copy)
{
    uint32_t i = dt_copy_node(u->repetition, copy);
    const dt_node *node = &u->template->nodes[i];
    for (uint32_t k = 0; k < node->need_count; k++)
        map_target(u, copy, node->needs[k]);
    for (uint32_t k = 0; k < node->output_count; k++)
        map_target(u, copy, node->outputs[k].view_of);
    uint32_t added = dt_compose_copy(&u->composer, u->template, i, u->node_map, NULL,
                                     dt_copy_name(u->template, u->repetition, copy).text);
    if (added == DT_NONE)
        return;
    u->node_of[copy] = added;
    u->out->copies[added] = copy;
    if (u->is_result[i])
        dt_compose_mark_result(&u->composer, added);
}

static dt_status unroll_graph(unroller *u, dt_error *err)
{
    const dt_graph *template = u->template;
    const dt_repetition *it = u->repetition;
    memset(u->node_of, 0xff, dt_copy_span(template, it) * sizeof *u->node_of);
    for (uint32_t k = 0; k < template->result_count; k++)
        u->is_result[template->results[k]] = true;
    dt_compose_start(&u->composer, template->path, template->groups, template->group_count);
    for (uint32_t i = 0; i < template->node_count; i++)
        for (uint32_t m = 0; template->nodes[i].is_input && m < dt_copy_count(it, i); m++)
            add_copy(u, dt_copy_of(it, i, m));
    for (uint32_t at = 0; at < it->input_order.length; at++)
        add_copy(u, it->input_order.copies[at]);
    DT_TRY(dt_compose_finish(&u->composer, &u->out->graph, err));
    dt_graph *graph = u->out->graph;
    graph->name = template->name;
    graph->contention = template->contention;
    graph->recorded_device = template->recorded_device;
    graph->recorded_network = template->recorded_network;
    for (; u->out->length < it->order.length; u->out->length++)
        u->out->order[u->out->length] = u->node_of[it->order.copies[u->out->length]];
    return DT_OK;
}

/* The planner adds a few nodes that run once and were never costed. Those stay uncounted. */
static uint32_t count_uncosted(const dt_graph *template, const dt_costs *costs)
{
    uint32_t count = 0;
    for (uint32_t i = 0; i < template->node_count; i++)
        count += !template->nodes[i].is_input && costs->origins[i] == DT_ORIGIN_MODELLED;
    return count - costs->modelled_count;
}

static dt_status unroll_costs(const dt_graph *template, const dt_costs *like,
                              const dt_repetition *it, dt_unrolled *out, dt_error *err)
{
    const dt_graph *graph = out->graph;
    dt_cost_gatherer costs;
    DT_TRY(dt_costs_gather_start(like, graph->node_count, &costs, err));
    out->costs = costs.out;
    for (uint32_t i = 0; i < graph->node_count; i++)
        if (!graph->nodes[i].is_input)
            DT_TRY(dt_costs_gather(&costs, i, like, dt_copy_node(it, out->copies[i]), err));
    out->costs->modelled_count -= count_uncosted(template, like);
    return DT_OK;
}

dt_status dt_repetition_unroll(const dt_graph *graph, const dt_costs *costs,
                               const dt_repetition *it, dt_arena *arena, dt_unrolled *out,
                               dt_error *err)
{
    dt_arena scratch = {0};
    *out = (dt_unrolled){.order = DT_NEW(arena, uint32_t, it->order.length),
                         .copies = DT_NEW(arena, uint32_t, it->node_count)};
    unroller u = {graph,
                  it,
                  .node_of = DT_NEW(&scratch, uint32_t, dt_copy_span(graph, it)),
                  .node_map = DT_NEW(&scratch, uint32_t, graph->node_count),
                  .is_result = DT_NEW(&scratch, bool, graph->node_count),
                  .out = out};
    dt_status status = scratch.failed || arena->failed ? DT_NO_MEMORY(err) : unroll_graph(&u, err);
    dt_arena_free(&scratch);
    return status == DT_OK ? unroll_costs(graph, costs, it, out, err) : status;
}
