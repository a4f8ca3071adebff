/* The rules and limits of a template, which make it behave as the graph that it stands for. */
#include "core/plan/repetition.h"

#include "core/graph/fusion.h"
#include "core/graph/operator_arguments.h"

#include <inttypes.h>
#include <string.h>

/* Checking and simulating visit each output of each input of each copy. */
#define MAX_READS (INT64_C(32) * DT_MAX_COPIES)

dt_node_name dt_copy_name(const dt_graph *graph, const dt_repetition *it, uint32_t copy)
{
    const char *name = graph->nodes[dt_copy_node(it, copy)].name;
    const char *mark = it ? strstr(name, DT_MICROBATCH_MARK) : NULL;
    if (!mark)
        return dt_name_node("%s", name);
    return dt_name_node("%.*s%" PRIu32 "%s", (int)(mark - name), name, copy >> it->node_bits,
                        mark + strlen(DT_MICROBATCH_MARK));
}

static int64_t count_reads(const dt_graph *graph, const dt_node *node)
{
    int64_t count = (int64_t)node->need_count + node->output_count;
    for (uint32_t k = 0; k < node->input_count; k++)
        count += graph->nodes[node->needs[k]].output_count;
    return count;
}

static dt_status check_size(const dt_graph *graph, int64_t microbatches, dt_error *err)
{
    int64_t reads = 0;
    int64_t size_bytes = 0;
    for (const dt_node *it = graph->nodes; it < graph->nodes + graph->node_count; it++)
        reads += count_reads(graph, it) +
                 (it->awaits == DT_NONE ? 0 : count_reads(graph, &graph->nodes[it->awaits]));
    for (uint32_t s = 0; s < graph->storage_count; s++)
        size_bytes += graph->storages[s].unfused_bytes;
    if (dt_max(dt_max(graph->node_count, graph->storage_count), 1) > DT_MAX_COPIES / microbatches)
        return DT_BAD_INPUT(err, "the nodes or tensors times the microbatches pass the limit of %d",
                            DT_MAX_COPIES);
    if (reads > MAX_READS / microbatches)
        return DT_BAD_INPUT(err, "the reads times the microbatches pass the limit of %" PRId64,
                            MAX_READS);
    if (size_bytes > DT_MAX_TOTAL_BYTES / microbatches)
        return DT_BAD_INPUT(err, "the size overflows: the tensors of all microbatches pass the "
                                 "limit of 2^60 bytes");
    return DT_OK;
}

dt_status dt_repetition_start(const dt_graph *graph, int64_t microbatches, dt_arena *arena,
                              dt_repetition **out, dt_error *err)
{
    DT_TRY(check_size(graph, microbatches, err));
    dt_repetition *it = DT_NEW(arena, dt_repetition, 1);
    uint8_t *kinds = DT_NEW(arena, uint8_t, graph->node_count);
    if (!it || !kinds)
        return DT_NO_MEMORY(err);
    *it = (dt_repetition){.microbatch_count = (uint32_t)microbatches, .kinds = kinds};
    while (UINT32_C(1) << it->node_bits < graph->node_count)
        it->node_bits++;
    for (uint32_t i = 0; i < graph->node_count; i++) {
        kinds[i] = strstr(graph->nodes[i].name, DT_MICROBATCH_MARK) ? DT_REPEATS : DT_RUNS_ONCE;
        it->node_count += dt_copy_count(it, i);
        it->collective_count += graph->nodes[i].group == DT_NONE ? 0 : dt_copy_count(it, i);
    }
    *out = it;
    return DT_OK;
}

/* Each copy must then have the same storage as the first input, and no other role. */
static bool can_accumulate(const dt_graph *graph, const dt_repetition *it, const dt_node *node)
{
    dt_op_kind kind = dt_node_kind(graph, node);
    return strstr(node->name, DT_MICROBATCH_MARK) && node->input_count > 0 &&
           it->kinds[node->needs[0]] == DT_RUNS_ONCE &&
           graph->nodes[node->needs[0]].output_count == 1 && node->output_count == 1 &&
           node->outputs[0].view_of == node->needs[0] && node->group == DT_NONE &&
           kind != DT_OP_WAIT && kind != DT_OP_GETITEM;
}

/* `is_late` marks the nodes that run once and follow a repeated one. */
static dt_status check_node(const dt_graph *graph, const dt_repetition *it, uint32_t i,
                            bool *is_late, dt_error *err)
{
    const dt_node *node = &graph->nodes[i];
    bool runs_once = it->kinds[i] == DT_RUNS_ONCE;
    if (it->kinds[i] == DT_ACCUMULATES && !can_accumulate(graph, it, node))
        return DT_BAD_INPUT(err,
                            "node '%s': an accumulator repeats, and computes in place on its first "
                            "input, which runs once",
                            node->name);
    if (runs_once && node->awaits != DT_NONE && it->kinds[node->awaits] != DT_RUNS_ONCE)
        return DT_BAD_INPUT(err, "node '%s' runs once, but waits for '%s', which repeats",
                            node->name, graph->nodes[node->awaits].name);
    for (uint32_t k = 0; k < node->need_count + node->output_count; k++) {
        uint32_t target =
            k < node->need_count ? node->needs[k] : node->outputs[k - node->need_count].view_of;
        if (target == DT_NONE)
            continue;
        if (!runs_once && is_late[target])
            return DT_BAD_INPUT(err,
                                "node '%s' repeats, but needs '%s', which follows the last "
                                "microbatch",
                                node->name, graph->nodes[target].name);
        is_late[i] |= runs_once && (is_late[target] || it->kinds[target] != DT_RUNS_ONCE);
    }
    return DT_OK;
}

static bool yields_repeated(const dt_graph *graph, const dt_repetition *it, uint32_t i)
{
    const dt_node *node = &graph->nodes[i];
    for (uint32_t k = 0; k < node->output_count; k++) {
        uint32_t storage = node->outputs[k].storage;
        if (storage != DT_NONE && dt_copy_count(it, graph->storages[storage].owner) > 1)
            return true;
    }
    return false;
}

/* Node `i` would keep only the last copy of a tensor, and a template keeps all of them or none. */
static dt_status check_keeper(const dt_graph *graph, const dt_repetition *it, uint32_t i,
                              uint32_t kept, dt_error *err)
{
    if (it->kinds[i] != DT_RUNS_ONCE || !yields_repeated(graph, it, kept))
        return DT_OK;
    return DT_BAD_INPUT(err,
                        "node '%s' runs once, but keeps a tensor that repeats to the end of the "
                        "step, as an output, by \"keep\" or for want of a wait",
                        graph->nodes[i].name);
}

static dt_status check_keepers(const dt_graph *graph, const dt_repetition *it, dt_error *err)
{
    for (uint32_t k = 0; k < graph->result_count; k++)
        DT_TRY(check_keeper(graph, it, graph->results[k], graph->results[k], err));
    for (uint32_t i = 0; i < graph->node_count; i++) {
        const dt_node *node = &graph->nodes[i];
        bool is_never_awaited = node->group != DT_NONE && !node->is_awaited;
        if (node->keep || is_never_awaited)
            DT_TRY(check_keeper(graph, it, i, i, err));
        for (uint32_t k = 0; is_never_awaited && k < node->input_count; k++)
            DT_TRY(check_keeper(graph, it, i, node->needs[k], err));
    }
    return DT_OK;
}

/* Fusion stores a result of many loads if several nodes read it. It has seen a node that repeats as
 * one reader, so it has left out memory that the step takes. */
static dt_status store_shared_results(dt_graph *graph, const dt_repetition *it, dt_error *err)
{
    bool has_changed = false;
    for (uint32_t i = 0; graph->is_fused && i < graph->node_count; i++) {
        dt_operands walk = {.graph = graph, .node = &graph->nodes[i]};
        for (const dt_tensor *read; dt_copy_count(it, i) > 1 && (read = dt_operands_next(&walk));) {
            const dt_storage *s = read->storage == DT_NONE ? NULL : &graph->storages[read->storage];
            if (s && s->source_count > DT_MAX_SHARED_LOADS && it->kinds[s->owner] == DT_RUNS_ONCE)
                has_changed = graph->nodes[s->owner].is_stored = true;
        }
    }
    return has_changed ? dt_graph_set_fusion(graph, true, err) : DT_OK;
}

/* An order that is too long is cut short where some node must have been repeated. */
static dt_status spell_out(const dt_repetition *it, dt_compact_order *order, dt_arena *arena,
                           dt_arena *scratch, dt_error *err)
{
    uint64_t length = 0;
    for (uint32_t r = 0; r < order->run_count; r++)
        length += order->runs[r].count;
    length = length > it->node_count ? (uint64_t)it->node_count + 1 : length;
    uint32_t *done = DT_NEW(scratch, uint32_t, order->action_count);
    order->copies = DT_NEW(arena, uint32_t, length);
    if (!done || !order->copies)
        return DT_NO_MEMORY(err);
    for (const dt_order_run *run = order->runs; order->length < length; run++) {
        const dt_order_action action = order->actions[run->action];
        const uint32_t *nodes = order->sequences.items + order->sequences.starts[action.sequence];
        if (run->count > dt_lists_length(order->sequences, action.sequence) - done[run->action])
            return DT_BAD_INPUT(err, "run %td goes past the end of sequence %" PRIu32,
                                run - order->runs, action.sequence);
        for (uint32_t k = 0; k < run->count && order->length < length; k++)
            order->copies[order->length++] =
                dt_copy_of(it, nodes[done[run->action]++], action.microbatch);
    }
    return DT_OK;
}

dt_status dt_repetition_finish(dt_graph *graph, dt_repetition *it, dt_arena *arena, dt_error *err)
{
    dt_arena scratch = {0};
    bool *is_late = DT_NEW(&scratch, bool, graph->node_count);
    dt_status status = is_late ? DT_OK : DT_NO_MEMORY(err);
    for (uint32_t i = 0; i < graph->node_count && status == DT_OK; i++)
        status = check_node(graph, it, i, is_late, err);
    if (status == DT_OK)
        status = check_keepers(graph, it, err);
    if (status == DT_OK)
        status = store_shared_results(graph, it, err);
    if (status == DT_OK)
        status = spell_out(it, &it->order, arena, &scratch, err);
    if (status == DT_OK &&
        (status = spell_out(it, &it->input_order, arena, &scratch, err)) != DT_OK)
        dt_error_prefix(err, "the input order");
    dt_arena_free(&scratch);
    return status;
}
