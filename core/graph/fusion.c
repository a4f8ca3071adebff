/* Finds the nodes that are fused, and the temporaries among their results. */
#include "core/graph/fusion.h"

#include "core/graph/work_rules.h"

#include <math.h>

typedef struct {
    uint32_t count; /* of fused nodes that read it */
    bool is_needed; /* in memory, by a library call or a write in place */
} readers;

static bool is_fusible(const dt_graph *graph, uint32_t index)
{
    const dt_node *node = &graph->nodes[index];
    if (node->is_eager)
        return false;
    const dt_work work = dt_node_work(graph, index);
    if (work.kernels != 1 || work.sync != DT_SYNC_NONE || node->is_fence || !dt_node_result(node) ||
        dt_node_operand(graph, node, DT_MAX_LOADS))
        return false;
    switch (work.kind) {
    case DT_OP_FILL:
    case DT_OP_COPY:
    case DT_OP_ELEMENTWISE:
    case DT_OP_REDUCTION:
    case DT_OP_NORMALIZATION:
    case DT_OP_INDEX:
        return graph->operators[node->op]->rule != DT_RULE_LISTS &&
               graph->operators[node->op]->rule != DT_RULE_BAG;
    default:
        return false;
    }
}

/* A reduction or a scatter has to finish before any element of its result is known. */
static bool can_be_recomputed(const dt_graph *graph, const dt_node *node)
{
    const dt_operator *op = graph->operators[node->op];
    return op->kind != DT_OP_REDUCTION && (op->kind != DT_OP_INDEX || op->rule == DT_RULE_GATHER);
}

bool dt_node_touches_data(const dt_graph *graph, uint32_t index)
{
    const dt_op_kind kind = dt_node_work(graph, index).kind;
    return graph->nodes[index].is_fence || (kind != DT_OP_VIEW && kind != DT_OP_GETITEM &&
                                            kind != DT_OP_SCALAR && kind != DT_OP_ALLOCATE);
}

static void count_readers(dt_graph *graph, readers *of)
{
    for (uint32_t i = 0; i < graph->node_count; i++) {
        const dt_node *node = &graph->nodes[i];
        bool is_fused = is_fusible(graph, i);
        graph->fusion->parts[i] = (dt_fused_part){.kernel = DT_NONE, .is_fused = is_fused};
        if (!is_fused && !dt_node_touches_data(graph, i))
            continue;
        dt_operands walk = {.graph = graph, .node = node};
        uint32_t previous = DT_NONE;
        for (const dt_tensor *it; (it = dt_operands_next(&walk)); previous = it->storage)
            if (it->storage != DT_NONE) {
                of[it->storage].count += it->storage != previous;
                of[it->storage].is_needed |= !is_fused;
            }
        for (uint32_t k = 0; k < node->output_count; k++)
            if (node->outputs[k].view_of != DT_NONE && node->outputs[k].storage != DT_NONE)
                of[node->outputs[k].storage].is_needed = true;
    }
}

static uint32_t add_load(dt_load *loads, uint32_t count, dt_load load)
{
    for (uint32_t k = 0; k < count; k++)
        if (loads[k].storage == load.storage && loads[k].node == load.node) {
            loads[k].bytes = fmax(loads[k].bytes, load.bytes);
            return count;
        }
    loads[count] = load;
    return count + 1;
}

static double loaded_bytes(const dt_graph *graph, const dt_node *node, uint32_t position,
                           const dt_tensor *operand)
{
    const dt_operator *op = graph->operators[node->op];
    const dt_tensor *result = dt_node_result(node);
    bool is_target = op->rule == DT_RULE_SCATTER || op->rule == DT_RULE_PUT;
    if (op->rule == DT_RULE_FILL || (op->unread >> position & 1U) ||
        (position == 0 && is_target && result->storage == operand->storage))
        return 0;
    double bytes = dt_distinct_bytes(operand);
    if (position == 0 && (op->rule == DT_RULE_GATHER || op->rule == DT_RULE_VIEW))
        bytes = fmin(bytes, (double)dt_tensor_elements(result) * operand->dtype->item_bytes);
    return bytes;
}

uint32_t dt_list_loads(const dt_graph *graph, uint32_t index, dt_load loads[DT_MAX_NODE_LOADS])
{
    const dt_node *node = &graph->nodes[index];
    dt_operands walk = {.graph = graph, .node = node};
    uint32_t count = 0;
    uint32_t position = 0;
    for (const dt_tensor *operand; (operand = dt_operands_next(&walk)); position++) {
        double bytes = loaded_bytes(graph, node, position, operand);
        if (bytes == 0 || operand->storage == DT_NONE)
            continue;
        const dt_storage *storage = &graph->storages[operand->storage];
        if (!storage->is_temporary)
            count =
                add_load(loads, count, (dt_load){operand->storage, node->needs[walk.input], bytes});
        for (uint32_t k = 0; k < storage->source_count; k++)
            count = add_load(loads, count, storage->sources[k]);
    }
    return count;
}

static bool must_store(const dt_graph *graph, const dt_node *node, const readers *of,
                       uint32_t load_count)
{
    if (node->is_stored || !can_be_recomputed(graph, node) || load_count > DT_MAX_LOADS)
        return true;
    for (uint32_t k = 0; k < node->output_count; k++) {
        uint32_t storage = node->outputs[k].storage;
        if (storage != DT_NONE && (graph->storages[storage].is_kept || of[storage].is_needed ||
                                   (of[storage].count > 1 && load_count > DT_MAX_SHARED_LOADS)))
            return true;
    }
    return false;
}

static void find_temporaries(dt_graph *graph, dt_arena *scratch)
{
    readers *of = DT_NEW(scratch, readers, graph->storage_count);
    if (!of)
        return;
    count_readers(graph, of);
    for (uint32_t i = 0; i < graph->node_count && !graph->arena.failed; i++) {
        dt_node *node = &graph->nodes[i];
        if (!graph->fusion->parts[i].is_fused)
            continue;
        dt_load loads[DT_MAX_NODE_LOADS];
        uint32_t count = dt_list_loads(graph, i, loads);
        node->is_stored = must_store(graph, node, of, count);
        if (node->is_stored)
            continue;
        const dt_load *sources = dt_arena_copy(&graph->arena, loads, count * sizeof *loads);
        for (uint32_t k = 0; sources && k < node->output_count; k++) {
            if (node->outputs[k].storage == DT_NONE)
                continue;
            dt_storage *storage = &graph->storages[node->outputs[k].storage];
            storage->is_temporary = true;
            storage->size_bytes = 0;
            storage->sources = sources;
            storage->source_count = (uint8_t)count;
        }
    }
}

dt_status dt_graph_set_fusion(dt_graph *graph, int is_fused, dt_error *err)
{
    for (dt_storage *it = graph->storages; it < graph->storages + graph->storage_count; it++) {
        it->size_bytes = it->unfused_bytes;
        it->is_temporary = false;
        it->source_count = 0;
    }
    graph->is_fused = is_fused;
    graph->fusion = NULL;
    if (!is_fused)
        return DT_OK;
    const dt_fusion fusion = {.parts = DT_NEW(&graph->arena, dt_fused_part, graph->node_count)};
    graph->fusion = dt_arena_copy(&graph->arena, &fusion, sizeof fusion);
    dt_arena scratch = {0};
    if (!graph->arena.failed)
        find_temporaries(graph, &scratch);
    if (!graph->arena.failed && !scratch.failed)
        dt_form_kernels(graph, &scratch);
    bool failed = graph->arena.failed || scratch.failed;
    dt_arena_free(&scratch);
    return failed ? DT_NO_MEMORY(err) : DT_OK;
}

dt_work dt_node_added_work(const dt_graph *graph, uint32_t node)
{
    dt_work work = dt_node_work(graph, node);
    const dt_fused_part *part = dt_node_fused_part(graph, node);
    if (part) {
        work.flops = part->flops;
        work.bytes = part->bytes;
    }
    return work;
}

dt_status dt_graph_choose_fusion(const dt_options *options, dt_graph *graph, dt_error *err)
{
    return dt_options_text(options, "fusion") ? dt_graph_set_fusion(graph, options->is_fused, err)
                                              : DT_OK;
}
