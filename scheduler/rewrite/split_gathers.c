/* Finds the gathers that need run only once a step. A node is invariant if it gives the same value
 * in every microbatch, and nothing depends on when it runs. A duplicate repeats an earlier node,
 * its original, as when the backward gathers a parameter again. */
#include "scheduler/rewrite/split_find.h"

#include "core/graph/operator_arguments.h"
#include "scheduler/rewrite/effects.h"

/* A node is compared with at most so many others. A duplicate that is missed is gathered twice. */
enum { MAX_DUPLICATE_TRIES = 256 };
#define MANY_READERS (DT_NONE - 1)

void dt_find_gathered_inputs(const dt_graph *graph, bool *is_gathered)
{
    memset(is_gathered, 0, graph->node_count * sizeof *is_gathered);
    for (uint32_t i = graph->node_count; i-- > 0;) {
        const dt_node *node = &graph->nodes[i];
        dt_op_kind kind = dt_node_kind(graph, node);
        bool copies = kind == DT_OP_VIEW || kind == DT_OP_GETITEM || kind == DT_OP_COPY;
        if ((is_gathered[i] && copies) || dt_node_moves(graph, node, DT_ALL_GATHER))
            for (uint32_t k = 0; k < node->input_count; k++)
                is_gathered[node->needs[k]] = true;
        const dt_tensor *tensor = dt_node_tensor(node);
        is_gathered[i] &= node->is_input && node->keep && tensor && tensor->dtype->is_float;
    }
}

typedef struct {
    const dt_graph *graph;
    bool *is_invariant, *is_hoisted;
    uint32_t *same_as;
    uint32_t *value_of; /* as `same_as`, but also looking through aliases */
    dt_arena arena;
} finder;

static bool is_repeatable(const dt_graph *graph, uint32_t i)
{
    const dt_node *node = &graph->nodes[i];
    if (node->is_fence || dt_node_is_random(graph, node) ||
        dt_node_host_sync(graph, i) != DT_SYNC_NONE)
        return false;
    if (node->group != DT_NONE)
        return node->is_awaited && (dt_node_moves(graph, node, DT_ALL_GATHER) ||
                                    dt_node_moves(graph, node, DT_ALL_REDUCE));
    dt_op_kind kind = dt_node_kind(graph, node);
    return kind == DT_OP_VIEW || kind == DT_OP_GETITEM || kind == DT_OP_WAIT ||
           kind == DT_OP_COPY || kind == DT_OP_FILL || kind == DT_OP_ELEMENTWISE ||
           kind == DT_OP_REDUCTION || kind == DT_OP_SCALAR;
}

/* A wait or a getitem goes wherever its first input goes. */
static bool follows(const dt_graph *graph, const dt_node *node)
{
    return dt_node_kind(graph, node) == DT_OP_GETITEM || dt_node_kind(graph, node) == DT_OP_WAIT;
}

/* Rules nodes out by what they are, before looking at their inputs. */
static void rule_out(finder *f, const bool *is_parameter)
{
    const dt_graph *graph = f->graph;
    const dt_lists writes = dt_list_writes(graph, &f->arena);
    bool *is_written = DT_NEW(&f->arena, bool, graph->storage_count);
    if (f->arena.failed)
        return;
    for (uint32_t k = 0; k < writes.starts[graph->node_count]; k++)
        is_written[writes.items[k]] = true;
    bool is_fenced = false;
    for (uint32_t i = 0; i < graph->node_count; i++) {
        const dt_node *node = &graph->nodes[i];
        is_fenced |= node->is_fence;
        f->is_invariant[i] = node->is_input ? is_parameter[i] : is_repeatable(graph, i);
        f->is_invariant[i] &= !is_fenced || (node->group == DT_NONE && node->awaits == DT_NONE);
        for (uint32_t k = 0; k < node->output_count; k++)
            if (node->outputs[k].storage != DT_NONE && is_written[node->outputs[k].storage])
                f->is_invariant[i] = false;
        /* An "after" edge may stand for a write that the results do not show. */
        for (uint32_t k = node->input_count; !node->is_fence && k < node->need_count; k++)
            f->is_invariant[node->needs[k]] = false;
    }
}

static void find_invariant(finder *f)
{
    const dt_graph *graph = f->graph;
    for (uint32_t i = graph->node_count; i-- > 0;) {
        const dt_node *node = &graph->nodes[i];
        if (follows(graph, node) && (!f->is_invariant[i] || node->need_count > 1))
            f->is_invariant[node->needs[0]] = false;
    }
    for (uint32_t i = 0; i < graph->node_count; i++)
        for (uint32_t k = 0; k < graph->nodes[i].need_count; k++)
            f->is_invariant[i] &= f->is_invariant[graph->nodes[i].needs[k]];
}

static bool are_duplicates(const finder *f, const dt_node *a, const dt_node *b)
{
    if (a->op != b->op || a->group != b->group || a->keep != b->keep ||
        a->input_count != b->input_count || a->need_count != b->need_count)
        return false;
    for (uint32_t k = 0; k < a->need_count; k++)
        if (f->value_of[a->needs[k]] != f->value_of[b->needs[k]])
            return false;
    return dt_nodes_look_alike(a, b) && dt_nodes_share_attrs(a, b);
}

/* Recomputation detaches its inputs, so duplicates are found through such aliases. */
static bool is_alias(const dt_graph *graph, const dt_node *node)
{
    return dt_node_is_view(graph, node) && graph->operators[node->op]->is_identity &&
           dt_nodes_look_alike(node, &graph->nodes[node->needs[0]]);
}

/* Only siblings are compared: nodes with the same first input, or with none. */
static void find_duplicates(finder *f)
{
    const dt_graph *graph = f->graph;
    uint32_t *last_child = DT_NEW(&f->arena, uint32_t, (size_t)graph->node_count + 1);
    uint32_t *sibling = DT_NEW(&f->arena, uint32_t, graph->node_count);
    if (f->arena.failed)
        return;
    memset(last_child, 0xff, ((size_t)graph->node_count + 1) * sizeof *last_child);
    for (uint32_t i = 0; i < graph->node_count; i++) {
        const dt_node *node = &graph->nodes[i];
        f->same_as[i] = f->value_of[i] = i;
        if (!f->is_invariant[i] || node->is_input)
            continue;
        uint32_t parent = node->input_count ? f->value_of[node->needs[0]] : graph->node_count;
        uint32_t other = last_child[parent];
        for (int tries = 0; other != DT_NONE && f->same_as[i] == i && tries < MAX_DUPLICATE_TRIES;
             tries++, other = sibling[other])
            if (are_duplicates(f, node, &graph->nodes[other]))
                f->same_as[i] = other;
        if (f->same_as[i] == i) {
            sibling[i] = last_child[parent];
            last_child[parent] = i;
        }
        f->value_of[i] = is_alias(graph, node) ? parent : f->same_as[i];
    }
}

/* The original of the node that allocates a tensor, or DT_NONE. */
static uint32_t base_of(const finder *f, const dt_tensor *tensor)
{
    return tensor && tensor->storage != DT_NONE
               ? f->same_as[f->graph->storages[tensor->storage].owner]
               : DT_NONE;
}

/* For each result of base_of(): the one node that reads it, not counting duplicates. */
static void find_readers(const finder *f, uint32_t *reader)
{
    const dt_graph *graph = f->graph;
    memset(reader, 0xff, graph->node_count * sizeof *reader);
    for (uint32_t i = 0; i < graph->node_count; i++) {
        const dt_node *node = &graph->nodes[i];
        if (follows(graph, node) || dt_node_is_view(graph, node))
            continue;
        dt_operands walk = {.graph = graph, .node = node};
        for (const dt_tensor *operand; (operand = dt_operands_next(&walk));) {
            uint32_t base = base_of(f, operand);
            if (base != DT_NONE && reader[base] != f->same_as[i])
                reader[base] = reader[base] == DT_NONE ? f->same_as[i] : MANY_READERS;
        }
    }
    for (uint32_t s = 0; s < graph->storage_count; s++)
        if (graph->storages[s].is_kept)
            reader[f->same_as[graph->storages[s].owner]] = MANY_READERS;
}

/* Whether a cast or copy is the only reader of a hoisted tensor, and gives one no larger. */
static bool takes_its_place(const finder *f, const uint32_t *reader, uint32_t i)
{
    const dt_graph *graph = f->graph;
    const dt_node *node = &graph->nodes[i];
    const dt_tensor *source = dt_node_operand(graph, node, 0);
    const dt_tensor *result = dt_node_tensor(node);
    uint32_t base = base_of(f, source);
    return node->group == DT_NONE && base != DT_NONE && f->is_hoisted[base] && reader[base] == i &&
           base_of(f, result) == i &&
           graph->storages[result->storage].unfused_bytes <=
               graph->storages[source->storage].unfused_bytes;
}

static bool has_only_hoisted_needs(const finder *f, const dt_node *node)
{
    for (uint32_t k = 0; k < node->need_count; k++)
        if (!f->is_hoisted[f->same_as[node->needs[k]]] && !f->graph->nodes[node->needs[k]].is_input)
            return false;
    return node->input_count > 0 && f->is_hoisted[f->same_as[node->needs[0]]];
}

/* Decides for each original, and its duplicates do the same. */
static void hoist(finder *f, const uint32_t *reader)
{
    const dt_graph *graph = f->graph;
    for (uint32_t i = graph->node_count; i-- > 0;) {
        const dt_node *node = &graph->nodes[i];
        f->is_hoisted[i] |= f->is_invariant[i] && dt_node_moves(graph, node, DT_ALL_GATHER);
        f->is_hoisted[i] &= !node->is_input;
        for (uint32_t k = 0; f->is_hoisted[i] && k < node->need_count; k++)
            f->is_hoisted[node->needs[k]] = f->is_hoisted[f->same_as[node->needs[k]]] = true;
    }
    for (uint32_t i = 0; i < graph->node_count; i++) {
        const dt_node *node = &graph->nodes[i];
        if (f->same_as[i] != i)
            f->is_hoisted[i] = f->is_hoisted[f->same_as[i]];
        else if (f->is_invariant[i] && has_only_hoisted_needs(f, node))
            f->is_hoisted[i] |= follows(graph, node) || dt_node_is_view(graph, node) ||
                                takes_its_place(f, reader, i);
    }
    for (uint32_t i = 0; i < graph->node_count; i++)
        if (!f->is_hoisted[i])
            f->same_as[i] = i;
}

dt_status dt_find_gathers(const dt_graph *graph, const bool *is_parameter, bool *is_hoisted,
                          uint32_t *same_as, dt_error *err)
{
    finder f = {.graph = graph, .is_hoisted = is_hoisted};
    f.same_as = same_as;
    f.is_invariant = DT_NEW(&f.arena, bool, graph->node_count);
    f.value_of = DT_NEW(&f.arena, uint32_t, graph->node_count);
    uint32_t *reader = DT_NEW(&f.arena, uint32_t, graph->node_count);
    memset(is_hoisted, 0, graph->node_count * sizeof *is_hoisted);
    rule_out(&f, is_parameter);
    if (!f.arena.failed) {
        find_invariant(&f);
        find_duplicates(&f);
    }
    dt_status status = f.arena.failed ? DT_NO_MEMORY(err) : DT_OK;
    if (status == DT_OK) {
        find_readers(&f, reader);
        hoist(&f, reader);
    }
    dt_arena_free(&f.arena);
    return status;
}
