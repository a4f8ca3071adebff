#include "scheduler/rewrite/effects.h"

#include "core/graph/operator_arguments.h"
#include "scheduler/sim/precedence.h"

/* As in "aten.t_.default". */
static bool is_named_in_place(const char *op)
{
    const char *name = strchr(op, '.');
    return name && name[strcspn(name + 1, ".")] == '_';
}

static bool allocates_nothing(const dt_node *node)
{
    for (uint32_t k = 0; k < node->output_count; k++)
        if (node->outputs[k].view_of == DT_NONE)
            return false;
    return node->output_count > 0 && node->input_count > 0 && !node->keep;
}

bool dt_node_is_view(const dt_graph *graph, const dt_node *node)
{
    if (dt_node_kind(graph, node) == DT_OP_GETITEM && allocates_nothing(node))
        node = &graph->nodes[node->needs[0]];
    return dt_node_kind(graph, node) == DT_OP_VIEW && allocates_nothing(node) &&
           node->group == DT_NONE && !node->is_fence &&
           !is_named_in_place(dt_node_op_name(graph, node));
}

bool dt_node_is_random(const dt_graph *graph, const dt_node *node)
{
    const dt_operator *op = graph->operators[node->op];
    double dropout = 0;
    if (dt_operator_kind(op) == DT_OP_ATTENTION && !op->is_backward)
        return dt_json_double(dt_json_get(node->attrs, "dropout_p"), &dropout) && dropout > 0;
    return op ? op->is_random : dt_operator_seems_random(dt_node_op_name(graph, node));
}

bool dt_node_moves(const dt_graph *graph, const dt_node *node, dt_pattern pattern)
{
    const dt_operator *op = graph->operators[node->op];
    return node->group != DT_NONE && op && op->rule == DT_RULE_COLLECTIVE && op->pattern == pattern;
}

/* Counts them, and lists them too unless `items` is NULL. */
static uint32_t collect_writes(const dt_graph *graph, uint32_t writer, uint32_t *items)
{
    const dt_node *node = &graph->nodes[writer];
    if (node->awaits != DT_NONE)
        node = &graph->nodes[writer = node->awaits];
    dt_op_kind kind = dt_node_kind(graph, node);
    if (node->is_input || kind == DT_OP_GETITEM || kind == DT_OP_WAIT ||
        (kind == DT_OP_VIEW && !is_named_in_place(dt_node_op_name(graph, node))))
        return 0;
    uint32_t count = 0;
    dt_operands walk = {.graph = graph, .node = node};
    for (uint32_t k = 0; node->is_fence || k < node->holder_count; k++) {
        const dt_tensor *tensor = node->is_fence ? dt_operands_next(&walk) : &node->outputs[k];
        if (!tensor)
            break;
        if (tensor->storage == DT_NONE || graph->storages[tensor->storage].owner == writer)
            continue;
        if (items)
            items[count] = tensor->storage;
        count++;
    }
    return count;
}

dt_lists dt_list_writes(const dt_graph *graph, dt_arena *arena)
{
    dt_lists writes = {.starts = DT_NEW(arena, uint32_t, (size_t)graph->node_count + 1)};
    if (!writes.starts)
        return writes;
    for (uint32_t i = 0; i < graph->node_count; i++)
        writes.starts[i + 1] = writes.starts[i] + collect_writes(graph, i, NULL);
    writes.items = DT_NEW(arena, uint32_t, writes.starts[graph->node_count]);
    for (uint32_t i = 0; writes.items && i < graph->node_count; i++)
        (void)collect_writes(graph, i, writes.items + writes.starts[i]);
    return writes;
}

static dt_lists copy_lists(dt_lists lists, uint32_t count, dt_arena *arena)
{
    return (dt_lists){dt_arena_copy(arena, lists.starts, (count + 1) * sizeof(uint32_t)),
                      dt_arena_copy(arena, lists.items, lists.starts[count] * sizeof(uint32_t))};
}

dt_status dt_list_dependencies(const dt_graph *graph, dt_arena *arena, dt_lists *uses,
                               dt_lists *precedence, dt_error *err)
{
    dt_costs *no_costs = NULL;
    DT_TRY(dt_costs_new(graph->node_count, &no_costs, err));
    dt_simulator simulator;
    dt_status status = dt_simulator_init(graph, no_costs, &simulator, err);
    if (status == DT_OK && uses)
        *uses = copy_lists(simulator.uses, graph->node_count, arena);
    if (status == DT_OK && precedence)
        *precedence = dt_precedence_list(&simulator, true, arena);
    dt_simulator_free(&simulator);
    dt_costs_free(no_costs);
    return status == DT_OK && arena->failed ? DT_NO_MEMORY(err) : status;
}

bool dt_node_may_be_gradient(const dt_graph *graph, uint32_t node)
{
    const dt_tensor *tensor = dt_node_tensor(&graph->nodes[node]);
    if (!tensor || !tensor->dtype->is_float || tensor->storage == DT_NONE)
        return false;
    const dt_node *owner = &graph->nodes[graph->storages[tensor->storage].owner];
    return !owner->is_input || !owner->keep;
}

static bool same_sizes(const int64_t *a, const int64_t *b, uint32_t count)
{
    return count == 0 || a == b || (a && b && memcmp(a, b, count * sizeof *a) == 0);
}

bool dt_nodes_look_alike(const dt_node *a, const dt_node *b)
{
    for (uint32_t k = 0; a->output_count == b->output_count && k < a->output_count; k++) {
        const dt_tensor *x = &a->outputs[k];
        const dt_tensor *y = &b->outputs[k];
        if (x->dtype != y->dtype || x->rank != y->rank ||
            !same_sizes(x->shape, y->shape, x->rank) || !same_sizes(x->stride, y->stride, x->rank))
            return false;
    }
    return a->output_count == b->output_count;
}

/* NOLINTNEXTLINE(misc-no-recursion): no deeper than the reader allows */
static bool same_json(const dt_json *a, const dt_json *b)
{
    if (!a || !b)
        return a == b;
    if (a->type != b->type || (a->key && b->key && strcmp(a->key, b->key) != 0))
        return false;
    if (a->type == DT_JSON_NUMBER || a->type == DT_JSON_STRING)
        return a->count == b->count && memcmp(a->text, b->text, a->count) == 0;
    if (a->type != DT_JSON_ARRAY && a->type != DT_JSON_OBJECT)
        return true;
    for (uint32_t k = 0; a->count == b->count && k < a->count; k++)
        if (!same_json(&a->items[k], &b->items[k]))
            return false;
    return a->count == b->count;
}

bool dt_nodes_share_attrs(const dt_node *a, const dt_node *b)
{
    return same_json(a->attrs, b->attrs);
}

bool dt_tensor_is_packed(const dt_tensor *tensor)
{
    int64_t elements = dt_tensor_elements(tensor);
    int64_t covered = 1;
    for (uint32_t round = 0; tensor->stride && covered < elements && round < tensor->rank; round++)
        for (uint32_t d = 0; d < tensor->rank; d++)
            if (tensor->shape[d] > 1 && tensor->stride[d] == covered)
                covered *= tensor->shape[d];
    return covered == elements;
}
