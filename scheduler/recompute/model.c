#include "scheduler/recompute/model.h"

#include "core/graph/operator_arguments.h"
#include "scheduler/rewrite/effects.h"

enum { MOST_SIBLINGS = 64 }; /* a copy that is missed is merely not shared */

/* What limits the nodes of one of the two graphs. */
typedef struct {
    const dt_graph *graph;
    bool *is_changed; /* by storage: it does not keep the value that it was given */
    bool *is_ordered; /* by node: at either end of an "after" edge */
    bool *is_pure;    /* by node: it gives the same value later, and does nothing else */
    uint32_t *holder; /* by storage */
} hazards;

static bool follows(const dt_graph *graph, const dt_node *node)
{
    dt_op_kind kind = dt_node_kind(graph, node);
    return kind == DT_OP_GETITEM || kind == DT_OP_WAIT || dt_node_is_view(graph, node);
}

static void mark_results(const dt_node *node, bool *by_storage)
{
    for (uint32_t k = 0; k < node->output_count; k++)
        if (node->outputs[k].storage != DT_NONE)
            by_storage[node->outputs[k].storage] = true;
}

static bool has_marked_result(const dt_node *node, const bool *by_storage)
{
    for (uint32_t k = 0; k < node->output_count; k++)
        if (node->outputs[k].storage != DT_NONE && by_storage[node->outputs[k].storage])
            return true;
    return false;
}

/* An unknown operator that has to keep its turn may change whatever it touches. */
static hazards find_changes(const dt_graph *graph, dt_arena *arena)
{
    const hazards it = {
        graph, DT_NEW(arena, bool, graph->storage_count), DT_NEW(arena, bool, graph->node_count),
        DT_NEW(arena, bool, graph->node_count), DT_NEW(arena, uint32_t, graph->storage_count)};
    const dt_lists writes = dt_list_writes(graph, arena);
    if (arena->failed)
        return it;
    for (uint32_t s = 0; s < graph->storage_count; s++)
        it.is_changed[s] = graph->storages[s].is_on_host;
    for (uint32_t k = 0; k < writes.starts[graph->node_count]; k++)
        it.is_changed[writes.items[k]] = true;
    for (uint32_t i = graph->node_count; i-- > 0;) {
        const dt_node *node = &graph->nodes[i];
        for (uint32_t k = node->input_count; k < node->need_count; k++)
            it.is_ordered[i] = it.is_ordered[node->needs[k]] = true;
        if (!it.is_ordered[i] || dt_node_kind(graph, node) != DT_OP_UNKNOWN)
            continue;
        mark_results(node, it.is_changed);
        for (uint32_t k = 0; k < node->input_count; k++)
            mark_results(&graph->nodes[node->needs[k]], it.is_changed);
    }
    return it;
}

static bool has_pure_operator(const dt_graph *graph, uint32_t i)
{
    const dt_node *node = &graph->nodes[i];
    const dt_operator *op = graph->operators[node->op];
    if (!op || op->is_untrusted || op->communicates || op->is_host_copy || op->written_lists ||
        op->traits & (DT_TRAIT_HIDDEN_WRITE | DT_TRAIT_OPAQUE) || node->is_fence || node->keep ||
        dt_node_is_random(graph, node) || dt_node_host_sync(graph, i) != DT_SYNC_NONE)
        return false;
    if (node->group != DT_NONE)
        return node->is_awaited && dt_node_tensor(node) &&
               dt_node_moves(graph, node, DT_ALL_GATHER);
    switch (op->kind) {
    case DT_OP_WAIT:
        return node->awaits != DT_NONE;
    case DT_OP_NORMALIZATION: /* those over a batch may update their running statistics */
        return op->stream != DT_STREAM_CHANNEL_NORM && op->stream != DT_STREAM_LIBRARY_NORM;
    case DT_OP_GETITEM:
    case DT_OP_VIEW:
    case DT_OP_FILL:
    case DT_OP_COPY:
    case DT_OP_ELEMENTWISE:
    case DT_OP_REDUCTION:
    case DT_OP_INDEX:
    case DT_OP_MATMUL:
    case DT_OP_CONVOLUTION:
    case DT_OP_ATTENTION:
        return true;
    default:
        return false;
    }
}

/* An "after" edge may stand for a write that no result shows. One of a collective or a wait only
 * keeps its turn among the ranks. */
static bool is_pure(const hazards *of, uint32_t i)
{
    const dt_graph *graph = of->graph;
    const dt_node *node = &graph->nodes[i];
    bool communicates = node->group != DT_NONE || node->awaits != DT_NONE;
    if (!has_pure_operator(graph, i) || (of->is_ordered[i] && !communicates) ||
        has_marked_result(node, of->is_changed))
        return false;
    for (uint32_t k = 0; k < node->input_count; k++) {
        const dt_node *input = &graph->nodes[node->needs[k]];
        /* Neither a list of tensors nor a collective that is still running can be saved. */
        bool can_be_saved = input->output_count == 1 && input->group == DT_NONE;
        if (has_marked_result(input, of->is_changed) ||
            (!can_be_saved && (k > 0 || !follows(graph, node))) ||
            (k > 0 && follows(graph, node) && dt_node_tensor(input)))
            return false;
    }
    dt_op_kind kind = dt_node_kind(graph, node);
    return (kind != DT_OP_GETITEM && kind != DT_OP_WAIT) || of->is_pure[node->needs[0]];
}

static void find_pure(const hazards *of, const uint8_t *tags)
{
    for (uint32_t i = 0; i < of->graph->node_count; i++)
        of->is_pure[i] = is_pure(of, i) && !(tags && tags[i] == DT_MUST_SAVE);
}

/* Fills in a node of either graph. `first` is the number of that graph's first node. */
static void describe(const hazards *of, const dt_costs *costs, uint32_t first, uint32_t i,
                     dt_recompute_node *nodes)
{
    const dt_graph *graph = of->graph;
    const dt_node *node = &graph->nodes[i];
    dt_recompute_node *it = &nodes[first + i];
    it->root = follows(graph, node) ? nodes[first + node->needs[0]].root : first + i;
    it->holder = first + i;
    it->is_collective = node->group != DT_NONE;
    it->link = it->is_collective ? dt_group_link(&graph->groups[node->group]) : DT_NO_LINK;
    nodes[it->root].time_ns += costs->node_ns[i];
    for (uint32_t k = 0; k < node->output_count; k++) {
        uint32_t s = node->outputs[k].storage;
        if (s == DT_NONE)
            continue;
        const dt_storage *storage = &graph->storages[s];
        if (node->outputs[k].view_of == DT_NONE) {
            of->holder[s] = first + i;
            it->bytes += storage->unfused_bytes;
            it->is_temporary = storage->is_temporary;
        } else if (dt_node_kind(graph, node) == DT_OP_GETITEM && node->output_count == 1 &&
                   storage->owner == node->needs[0] && of->holder[s] == first + storage->owner &&
                   !storage->is_temporary && graph->nodes[storage->owner].group == DT_NONE) {
            nodes[of->holder[s]].bytes -= storage->unfused_bytes;
            of->holder[s] = first + i;
            it->bytes = storage->unfused_bytes;
        } else if (storage->owner != i) {
            it->holder = of->holder[s];
            it->is_alias = true;
        }
    }
}

static bool is_same_operand(const dt_recompute_model *model, uint32_t in_backward, uint32_t wanted)
{
    const dt_node *given = &model->stage->backward->nodes[in_backward];
    const dt_node *own = &model->stage->forward->nodes[wanted];
    return model->stands_for[in_backward] == wanted ||
           (dt_node_kind(model->stage->forward, own) == DT_OP_SCALAR &&
            strcmp(given->name, own->name) == 0);
}

static bool repeats(const dt_recompute_model *model, const dt_node *copy, const dt_node *node)
{
    const dt_graph *forward = model->stage->forward;
    const dt_graph *backward = model->stage->backward;
    if (strcmp(dt_node_op_name(forward, node), dt_node_op_name(backward, copy)) != 0 ||
        node->input_count != copy->input_count || !dt_nodes_look_alike(node, copy) ||
        !dt_nodes_share_attrs(node, copy) || (node->group == DT_NONE) != (copy->group == DT_NONE) ||
        (node->group != DT_NONE &&
         strcmp(forward->groups[node->group].name, backward->groups[copy->group].name) != 0))
        return false;
    for (uint32_t k = 0; k < node->input_count; k++)
        if (!is_same_operand(model, copy->needs[k], node->needs[k]))
            return false;
    return true;
}

/* The nodes of the forward that a node of the backward may be a copy of. */
typedef struct {
    bool *is_free;                    /* it can be recomputed, and no copy of it was found yet */
    uint32_t *first_reader, *sibling; /* chains of the nodes that have the same first operand */
} originals;

/* A stage's graphs may have been traced apart, so there a copy may have any name. */
static uint32_t find_original(const dt_recompute_model *model, const originals *all,
                              const dt_node *copy)
{
    const dt_graph *forward = model->stage->forward;
    uint32_t i = dt_names_find(&forward->node_names, copy->name, strlen(copy->name));
    if (i != DT_NONE && all->is_free[i] && repeats(model, copy, &forward->nodes[i]))
        return i;
    uint32_t operand = copy->input_count ? model->stands_for[copy->needs[0]] : DT_NONE;
    i = operand == DT_NONE || !model->rules.in_flight ? DT_NONE : all->first_reader[operand];
    for (int tries = 0; i != DT_NONE && tries < MOST_SIBLINGS; tries++, i = all->sibling[i])
        if (all->is_free[i] && repeats(model, copy, &forward->nodes[i]))
            return i;
    return DT_NONE;
}

static originals list_originals(dt_recompute_model *model)
{
    uint32_t count = model->forward_count;
    const originals all = {DT_NEW(&model->arena, bool, count),
                           DT_NEW(&model->arena, uint32_t, count),
                           DT_NEW(&model->arena, uint32_t, count)};
    if (model->arena.failed)
        return all;
    memset(all.first_reader, 0xff, count * sizeof(uint32_t));
    for (uint32_t i = count; i-- > 0;) {
        const dt_node *node = &model->stage->forward->nodes[i];
        all.is_free[i] = model->nodes[i].is_view || model->nodes[model->nodes[i].root].is_open;
        if (node->input_count) {
            all.sibling[i] = all.first_reader[node->needs[0]];
            all.first_reader[node->needs[0]] = i;
        }
    }
    return all;
}

/* A root is open only if all that follows it can go along. */
static void find_open(dt_recompute_model *model, const hazards *forward)
{
    const dt_graph *graph = forward->graph;
    for (uint32_t i = 0; i < graph->node_count; i++) {
        dt_recompute_node *it = &model->nodes[i];
        it->is_view = forward->is_pure[i] && dt_node_is_view(graph, &graph->nodes[i]);
        it->is_open = it->root == i;
        model->nodes[it->root].is_open &= forward->is_pure[i];
        for (uint32_t k = 0; k < graph->nodes[i].input_count; k++)
            model->nodes[graph->nodes[i].needs[k]].is_optional = true;
    }
    for (uint32_t k = 0; k < graph->result_count; k++)
        model->nodes[graph->results[k]].is_optional = true;
    for (uint32_t i = 0; i < graph->node_count; i++)
        model->nodes[i].is_optional &= forward->is_pure[i];
}

static void find_copies(dt_recompute_model *model, const hazards *backward)
{
    const dt_graph *graph = backward->graph;
    const originals all = list_originals(model);
    for (uint32_t i = 0; i < graph->node_count && !model->arena.failed; i++) {
        model->stands_for[i] = model->stage->saved_as[i];
        if (!backward->is_pure[i] || backward->is_ordered[i])
            continue;
        uint32_t original = model->stands_for[i] = find_original(model, &all, &graph->nodes[i]);
        if (original == DT_NONE)
            continue;
        all.is_free[original] = model->nodes[original].is_view;
        model->given[original] = model->nodes[original].root == original;
        model->nodes[model->forward_count + original].is_temporary =
            model->nodes[dt_recompute_first_backward(model) + i].is_temporary;
    }
}

/* Closes the roots whose list of results or running collective the backward reads as it is, and
 * those that the rules decide. A gather that is repeated already stays so. */
static void apply_rules(dt_recompute_model *model)
{
    const dt_stage_graphs *stage = model->stage;
    for (uint32_t i = dt_recompute_first_backward(model); i < model->count; i++)
        DT_EACH (input, model->inputs, i)
            if (*input < model->forward_count && (stage->forward->nodes[*input].output_count != 1 ||
                                                  model->nodes[*input].is_collective))
                model->nodes[model->nodes[*input].root].is_open = false;
    for (uint32_t i = 0; i < model->forward_count; i++) {
        dt_recompute_node *it = &model->nodes[i];
        bool is_demanded = model->rules.tags && model->rules.tags[i] == DT_MUST_RECOMPUTE;
        if (model->rules.start && it->is_open)
            model->given[i] = model->rules.start[i];
        model->given[i] |= is_demanded && it->is_open;
        it->is_open &= !is_demanded && !(it->is_collective && model->given[i]) &&
                       !(it->is_collective && model->rules.keeps_collectives);
    }
}

static uint32_t number_of(const dt_recompute_model *model, uint32_t in_backward)
{
    uint32_t original = model->stands_for[in_backward];
    return original == DT_NONE ? dt_recompute_first_backward(model) + in_backward : original;
}

/* The last node stands for the end of the backward, which reads its results. */
static void list_inputs(dt_recompute_model *model)
{
    const dt_graph *forward = model->stage->forward;
    const dt_graph *backward = model->stage->backward;
    const dt_ports *gradients[] = {&model->stage->inputs, &model->stage->parameters};
    size_t total = (size_t)backward->result_count + gradients[0]->count + gradients[1]->count;
    for (uint32_t i = 0; i < forward->node_count; i++)
        total += 2 * (size_t)forward->nodes[i].input_count;
    for (uint32_t i = 0; i < backward->node_count; i++)
        total += backward->nodes[i].need_count;
    dt_lists *lists = &model->inputs;
    *lists = (dt_lists){DT_NEW(&model->arena, uint32_t, (size_t)model->count + 1),
                        DT_NEW(&model->arena, uint32_t, total)};
    if (model->arena.failed)
        return;
    uint32_t used = 0;
    uint32_t *start = lists->starts;
    for (uint32_t i = 0; i < 2 * forward->node_count; i++, *++start = used) {
        const dt_node *node =
            &forward->nodes[i < forward->node_count ? i : i - forward->node_count];
        for (uint32_t k = 0; k < node->input_count; k++)
            lists->items[used++] = node->needs[k];
    }
    for (uint32_t i = 0; i < backward->node_count; i++, *++start = used)
        for (uint32_t k = 0; model->stands_for[i] == DT_NONE && k < backward->nodes[i].input_count;
             k++)
            lists->items[used++] = number_of(model, backward->nodes[i].needs[k]);
    for (uint32_t k = 0; k < backward->result_count; k++) {
        uint32_t result = number_of(model, backward->results[k]);
        if (!model->rules.in_flight || result < model->forward_count)
            lists->items[used++] = result;
    }
    for (size_t p = 0; p < DT_COUNT(gradients); p++)
        for (const dt_port *it = gradients[p]->items;
             it < gradients[p]->items + gradients[p]->count; it++)
            if (it->gradient != DT_NONE && model->stands_for[it->gradient] != DT_NONE)
                lists->items[used++] = number_of(model, it->gradient);
    *++start = used;
}

static void mark_lasting(dt_recompute_model *model)
{
    const dt_stage_graphs *stage = model->stage;
    dt_recompute_node *nodes = model->nodes;
    for (uint32_t k = 0; k < stage->forward->result_count; k++)
        nodes[stage->forward->results[k]].is_result = true;
    for (uint32_t i = 0; i < stage->backward->node_count; i++) {
        if (stage->saved_as[i] != DT_NONE)
            nodes[stage->saved_as[i]].is_result = false;
        nodes[dt_recompute_first_backward(model) + i].is_lasting = stage->backward->nodes[i].keep;
    }
    for (uint32_t k = 0; k < stage->outputs.count; k++)
        nodes[stage->outputs.items[k].value].is_result = true;
    for (uint32_t k = 0; k < stage->parameters.count; k++)
        nodes[nodes[stage->parameters.items[k].value].holder].is_lasting = true;
    for (uint32_t i = 0; i < model->forward_count; i++)
        nodes[nodes[i].holder].is_lasting |= nodes[i].is_result && !model->rules.in_flight;
}

/* What the backward changes in a saved tensor, it changes in the forward's. */
static void share_changes(const dt_stage_graphs *stage, const hazards *forward,
                          const hazards *backward)
{
    for (uint32_t i = 0; i < stage->backward->node_count; i++)
        if (stage->saved_as[i] != DT_NONE &&
            has_marked_result(&stage->backward->nodes[i], backward->is_changed))
            mark_results(&stage->forward->nodes[stage->saved_as[i]], forward->is_changed);
}

static dt_status describe_all(const hazards *of, const dt_coster *coster, uint32_t first,
                              dt_recompute_model *model, dt_error *err)
{
    dt_costs *costs = NULL;
    DT_TRY(coster->cost(coster->context, of->graph, &costs, err));
    for (uint32_t i = 0; i < of->graph->node_count; i++)
        describe(of, costs, first, i, model->nodes);
    dt_costs_free(costs);
    return DT_OK;
}

dt_status dt_recompute_model_build(const dt_stage_graphs *stage, dt_recompute_rules rules,
                                   const dt_coster *coster, dt_recompute_model *out, dt_error *err)
{
    uint32_t count = stage->forward->node_count;
    *out = (dt_recompute_model){stage, rules, count,
                                .count = 2 * count + stage->backward->node_count + 1};
    out->nodes = DT_NEW(&out->arena, dt_recompute_node, out->count);
    out->stands_for = DT_NEW(&out->arena, uint32_t, stage->backward->node_count);
    out->given = DT_NEW(&out->arena, bool, count);
    const hazards forward = find_changes(stage->forward, &out->arena);
    const hazards backward = find_changes(stage->backward, &out->arena);
    if (out->arena.failed)
        return DT_NO_MEMORY(err);
    share_changes(stage, &forward, &backward);
    find_pure(&forward, rules.tags);
    find_pure(&backward, NULL);
    DT_TRY(describe_all(&forward, coster, 0, out, err));
    DT_TRY(describe_all(&backward, coster, 2 * count, out, err));
    memcpy(out->nodes + count, out->nodes, count * sizeof *out->nodes);
    find_open(out, &forward);
    find_copies(out, &backward);
    mark_lasting(out);
    list_inputs(out);
    if (out->arena.failed)
        return DT_NO_MEMORY(err);
    apply_rules(out);
    return DT_OK;
}
