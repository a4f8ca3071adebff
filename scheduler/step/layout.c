#include "scheduler/step/layout.h"

#include "core/graph/graph_compose.h"
#include "scheduler/pipeline/named.h"

#include <inttypes.h>
#include <string.h>

typedef struct {
    dt_step_layout *layout;
    uint32_t width;
    dt_composer composer;
} builder;

static dt_status place(dt_step_layout *layout, const char *placement, dt_error *err)
{
    dt_pipeline *pipeline = &layout->pipeline;
    uint32_t count = pipeline->stage_count;
    if (placement)
        DT_TRY(dt_pipeline_assign(pipeline, placement, err));
    layout->is_consecutive = true;
    for (uint32_t s = 1; s < count; s++)
        layout->is_consecutive &= pipeline->stages[s].rank >= pipeline->stages[s - 1].rank;
    layout->name = layout->is_consecutive                         ? "consecutive"
                   : dt_pipeline_has_shape(pipeline, DT_LOOPED)   ? "loop"
                   : dt_pipeline_has_shape(pipeline, DT_V_SHAPED) ? "v"
                   : placement                                    ? placement
                                                                  : "explicit";
    return DT_OK;
}

/* How many hosts or domains, of `box_gpus` GPUs each, a group of these sorted ranks spans. */
static int64_t count_boxes(const builder *b, const uint32_t *ranks, uint32_t size, int64_t box_gpus)
{
    int64_t boxes = 1;
    for (uint32_t k = 1; k < size; k++)
        boxes += (int64_t)ranks[k - 1] * b->width / box_gpus !=
                 (((int64_t)ranks[k] + 1) * b->width - 1) / box_gpus;
    return boxes;
}

/* Sorts `ranks` and drops its repeats. Returns DT_NONE if only one is left. */
static uint32_t find_pp_group(const builder *b, uint32_t *ranks, uint32_t count, const char *kind)
{
    dt_step_layout *layout = b->layout;
    dt_ranks_sort(ranks, count);
    uint32_t size = 1;
    for (uint32_t k = 1; k < count; k++)
        if (ranks[k] != ranks[size - 1])
            ranks[size++] = ranks[k];
    if (size == 1)
        return DT_NONE;
    dt_node_name name = dt_name_node("%s %" PRIu32, kind, ranks[0]);
    for (uint32_t k = 1; k < size; k++)
        name = dt_name_node("%s-%" PRIu32, name.text, ranks[k]);
    for (uint32_t k = 0; k < layout->pp_group_count; k++)
        if (layout->arena.failed || strcmp(layout->pp_groups[k].group.name, name.text) == 0)
            return k;
    const dt_job_settings *job = &layout->stages->settings;
    dt_group group = {.name = dt_arena_text(&layout->arena, name.text, strlen(name.text)),
                      .size = size,
                      .hosts = count_boxes(b, ranks, size, job->gpus_per_host)};
    if (job->hosts_per_domain > 1)
        group.domains = count_boxes(b, ranks, size, job->gpus_per_host * job->hosts_per_domain);
    layout->pp_groups[layout->pp_group_count] =
        (dt_pp_group){group, dt_arena_copy(&layout->arena, ranks, size * sizeof *ranks)};
    return layout->pp_group_count++;
}

static void find_pp_groups(const builder *b)
{
    dt_step_layout *layout = b->layout;
    const dt_stages *stages = layout->stages;
    for (uint32_t s = 0; s < stages->count; s++) {
        uint32_t ends[] = {dt_step_layout_rank(layout, s),
                           dt_step_layout_rank(layout, s + (s + 1 < stages->count))};
        layout->pp_group_after[s] = find_pp_group(b, ends, 2, "pipeline");
    }
    size_t total = 2 * (size_t)stages->count;
    for (uint32_t t = 0; t < stages->settings.tie_count; t++) {
        const dt_tie *tie = &stages->settings.ties[t];
        uint32_t *ranks = DT_NEW(&layout->arena, uint32_t, tie->count);
        for (uint32_t k = 0; ranks && k < tie->count; k++)
            ranks[k] = dt_step_layout_rank(layout, tie->members[k].stage);
        layout->ties[t].pp_group = ranks ? find_pp_group(b, ranks, tie->count, "tied") : DT_NONE;
        total += tie->count;
    }
    dt_lists ranks = {DT_NEW(&layout->arena, uint32_t, (size_t)layout->pp_group_count + 1),
                      DT_NEW(&layout->arena, uint32_t, total)};
    if (layout->arena.failed)
        return;
    for (uint32_t k = 0, at = 0; k < layout->pp_group_count; ranks.starts[++k] = at)
        for (int64_t j = 0; j < layout->pp_groups[k].group.size; j++)
            ranks.items[at++] = layout->pp_groups[k].ranks[j];
    layout->pp_groups_of =
        dt_lists_invert(&layout->arena, ranks, layout->pp_group_count, layout->pipeline.rank_count);
}

static uint32_t add_prototype(builder *b, const dt_new_node *node)
{
    uint32_t number = b->composer.graph ? b->composer.graph->node_count : 0;
    return dt_compose_add(&b->composer, node, dt_name_node("%s %" PRIu32, node->op, number).text);
}

static void add_message(builder *b, const dt_graph *graph, uint32_t input, uint32_t pp_group)
{
    const dt_tensor layout = dt_input_layout(graph, input);
    uint32_t tensor = add_prototype(b, &(dt_new_node){"input", .layout = &layout});
    bool is_sent = pp_group != DT_NONE;
    (void)add_prototype(b, &(dt_new_node){is_sent ? DT_SEND_OP : DT_CLONE_OP,
                                          {tensor},
                                          1,
                                          .is_view = is_sent,
                                          .has_group = is_sent,
                                          .group = pp_group});
}

static void add_tie(builder *b, dt_tie_member member, dt_tie_link *link)
{
    const dt_stage_graphs *stage = &b->layout->stages->items[member.stage];
    dt_tensor layout =
        stage->backward->nodes[stage->parameters.items[member.parameter].gradient].outputs[0];
    layout.stride = NULL;
    layout.stated_bytes = -1;
    uint32_t own = add_prototype(b, &(dt_new_node){"input", .layout = &layout});
    uint32_t other = add_prototype(b, &(dt_new_node){"input", .layout = &layout});
    link->add = add_prototype(b, &(dt_new_node){DT_ADD_OP, {own, other}, 2, .is_view = true});
    link->copy =
        add_prototype(b, &(dt_new_node){"aten.copy_.default", {other, own}, 2, .is_view = true});
    if (link->pp_group == DT_NONE)
        return;
    link->reduce = add_prototype(b, &(dt_new_node){"_c10d_functional.all_reduce_.default",
                                                   {own},
                                                   1,
                                                   .is_view = true,
                                                   .has_group = true,
                                                   .group = link->pp_group});
    const dt_json sum = dt_attr_text("reduce_op", "sum");
    if (link->reduce != DT_NONE)
        b->composer.graph->nodes[link->reduce].attrs = dt_compose_attrs(&b->composer, &sum, 1);
}

static dt_status build_prototypes(builder *b, dt_error *err)
{
    dt_step_layout *layout = b->layout;
    const dt_stages *stages = layout->stages;
    dt_group *groups = DT_NEW(&layout->arena, dt_group, layout->pp_group_count);
    if (layout->arena.failed)
        return DT_NO_MEMORY(err);
    for (uint32_t k = 0; k < layout->pp_group_count; k++)
        groups[k] = layout->pp_groups[k].group;
    dt_compose_start(&b->composer, "the pipeline's messages", groups, layout->pp_group_count);
    for (uint32_t s = 0; s + 1 < stages->count && b->composer.graph; s++) {
        const dt_stage_graphs *early = &stages->items[s];
        layout->first_prototype[s] = b->composer.graph->node_count;
        for (uint32_t p = 0; p < early->outputs.count; p++) {
            uint32_t gradient = early->outputs.items[p].gradient;
            uint32_t taken = early[1].inputs.items[p].value;
            add_message(b, early[1].forward, taken, layout->pp_group_after[s]);
            add_message(b, gradient == DT_NONE ? early[1].forward : early->backward,
                        gradient == DT_NONE ? taken : gradient, layout->pp_group_after[s]);
        }
    }
    for (uint32_t t = 0; t < stages->settings.tie_count; t++)
        add_tie(b, stages->settings.ties[t].members[0], &layout->ties[t]);
    return dt_compose_finish(&b->composer, &layout->prototypes, err);
}

static void reserve_optimizer(dt_step_layout *layout)
{
    const dt_stages *stages = layout->stages;
    for (uint32_t s = 0; s < stages->count; s++) {
        const dt_stage_graphs *stage = &stages->items[s];
        double elements = 0;
        for (const dt_port *port = stage->parameters.items;
             port < stage->parameters.items + stage->parameters.count; port++)
            if (port->gradient != DT_NONE)
                elements += (double)dt_tensor_elements(stage->forward->nodes[port->value].outputs);
        double size_bytes = elements * stages->settings.optimizer_bytes_per_parameter;
        layout->optimizer_bytes[dt_step_layout_rank(layout, s)] +=
            size_bytes < (double)DT_MAX_STAGE_BYTES ? (int64_t)size_bytes : DT_MAX_STAGE_BYTES;
    }
}

dt_status dt_step_layout_build(const dt_stages *stages, const char *placement, uint32_t width,
                               const dt_coster *coster, dt_step_layout *out, dt_error *err)
{
    dt_arena *arena = &out->arena;
    out->stages = stages;
    out->pipeline = *stages->pipeline;
    out->pipeline.arena = (dt_arena){0};
    out->pipeline.stages =
        dt_arena_copy(arena, stages->pipeline->stages, stages->count * sizeof(dt_stage));
    out->pp_groups = DT_NEW(arena, dt_pp_group, stages->count + stages->settings.tie_count);
    out->pp_group_after = DT_NEW(arena, uint32_t, stages->count);
    out->first_prototype = DT_NEW(arena, uint32_t, stages->count);
    out->ties = DT_NEW(arena, dt_tie_link, stages->settings.tie_count);
    out->optimizer_bytes = DT_NEW(arena, int64_t, out->pipeline.rank_count);
    if (arena->failed)
        return DT_NO_MEMORY(err);
    DT_TRY(place(out, placement, err));
    reserve_optimizer(out);
    builder b = {.layout = out, .width = width};
    find_pp_groups(&b);
    DT_TRY(build_prototypes(&b, err));
    return coster->cost(coster->context, out->prototypes, &out->costs, err);
}

void dt_step_layout_free(dt_step_layout *layout)
{
    dt_costs_free(layout->costs);
    dt_graph_free(layout->prototypes);
    dt_arena_free(&layout->arena);
}

uint32_t dt_step_layout_group(const dt_step_layout *layout, uint32_t rank, uint32_t pp_group)
{
    uint32_t group = layout->stages->group_count;
    DT_EACH (other, layout->pp_groups_of, rank)
        group += *other < pp_group;
    return group;
}

dt_peer dt_step_layout_peer(const dt_step_layout *layout, uint32_t stage, dt_phase phase)
{
    static const dt_phase others[] = {[DT_PHASE_RECEIVE_F] = DT_PHASE_SEND_F,
                                      [DT_PHASE_SEND_F] = DT_PHASE_RECEIVE_F,
                                      [DT_PHASE_RECEIVE_B] = DT_PHASE_SEND_B,
                                      [DT_PHASE_SEND_B] = DT_PHASE_RECEIVE_B};
    bool is_later = phase == DT_PHASE_SEND_F || phase == DT_PHASE_RECEIVE_B;
    uint32_t boundary = is_later ? stage : stage - 1;
    return (dt_peer){is_later ? stage + 1 : stage - 1, others[phase], boundary,
                     layout->pp_group_after[boundary], phase <= DT_PHASE_SEND_F};
}

/* Adds `time_ns` for each of a tie's members but the first on its rank. */
static void add_locally(const dt_step_layout *layout, const dt_tie *tie, int64_t time_ns,
                        int64_t *ends_ns)
{
    for (uint32_t k = 1; k < tie->count; k++) {
        uint32_t rank = dt_step_layout_rank(layout, tie->members[k].stage);
        uint32_t first = 0;
        while (dt_step_layout_rank(layout, tie->members[first].stage) != rank)
            first++;
        ends_ns[rank] += first < k ? time_ns : 0;
    }
}

/* Nothing else runs by then, so each node takes just its cost. */
void dt_step_layout_add_ties(const dt_step_layout *layout, int64_t *ends_ns)
{
    const int64_t *node_ns = layout->costs->node_ns;
    for (uint32_t t = 0; t < layout->stages->settings.tie_count; t++) {
        const dt_tie *tie = &layout->stages->settings.ties[t];
        const dt_tie_link *link = &layout->ties[t];
        add_locally(layout, tie, node_ns[link->add], ends_ns);
        if (link->pp_group != DT_NONE) {
            const dt_pp_group *pp_group = &layout->pp_groups[link->pp_group];
            int64_t start_ns = 0;
            for (int64_t k = 0; k < pp_group->group.size; k++)
                start_ns = dt_max(start_ns, ends_ns[pp_group->ranks[k]]);
            for (int64_t k = 0; k < pp_group->group.size; k++)
                ends_ns[pp_group->ranks[k]] = start_ns + node_ns[link->reduce];
        }
        add_locally(layout, tie, node_ns[link->copy], ends_ns);
    }
}
