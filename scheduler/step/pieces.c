#include "scheduler/step/pieces.h"

#include "core/graph/operator_arguments.h"
#include "core/ranks/pack.h"
#include "scheduler/rewrite/effects.h"

#include <stdlib.h>

static bool is_remade(const dt_graph *graph, uint32_t i)
{
    const dt_node *node = &graph->nodes[i];
    const dt_tensor *result = dt_node_result(node);
    return !node->is_input && node->awaits == DT_NONE &&
           (dt_node_is_view(graph, node) || (result && result->storage != DT_NONE &&
                                             graph->storages[result->storage].is_temporary));
}

static bool is_compiled(const dt_graph *graph, uint32_t i)
{
    const dt_node *node = &graph->nodes[i];
    dt_op_kind kind = dt_node_kind(graph, node);
    return !node->is_eager && node->group == DT_NONE && kind != DT_OP_WAIT &&
           kind != DT_OP_GETITEM && !is_remade(graph, i);
}

static bool is_piece(const dt_graph *graph, const uint32_t *nodes, uint32_t count)
{
    for (uint32_t k = 0; k < count; k++)
        if (is_compiled(graph, nodes[k]))
            return true;
    return false;
}

dt_host_launch dt_segment_launch(const dt_template *template, const dt_host_model *host,
                                 const uint32_t *nodes, uint32_t count)
{
    const dt_graph *graph = template->graph;
    dt_host_launch it = {is_piece(graph, nodes, count) ? host->piece_ns : 0, host->is_in_line};
    for (const uint32_t *i = nodes; i < nodes + count; i++) {
        const dt_node *node = &graph->nodes[*i];
        /* A message pays for its wait too, as neither is there between stages of one rank. */
        if (node->group != DT_NONE)
            it.host_ns += host->collective_ns +
                          (template->nodes[*i].role == DT_ROLE_MESSAGE ? host->wait_ns : 0);
        else if (node->awaits != DT_NONE)
            it.host_ns += template->nodes[node->awaits].role == DT_ROLE_MESSAGE ? 0 : host->wait_ns;
        else if (dt_simulator_launches_kernel(&template->simulator, *i))
            it.host_ns += host->kernel_ns;
        it.follows_sync |= dt_node_host_sync(graph, *i) == DT_SYNC_BLOCKING;
    }
    return it;
}

/* Writes out the pieces of one body, so that equal ones have equal texts. Arrays are by node. */
typedef struct {
    const dt_graph *graph;
    dt_lists readers;
    uint32_t piece;    /* counts those that were described */
    uint32_t *owner;   /* the piece whose segment has it */
    uint32_t *seen_in; /* the last piece that has or reads it */
    uint32_t *numbers; /* its number there */
    uint32_t *by_number;
    bool *is_output;
    dt_packer packer;
} describer;

/* A node is an output if another segment reads it, itself or through what is remade there. One that
 * nothing reads is a result of the step. */
static void find_outputs(const describer *d, const uint32_t *nodes, uint32_t count)
{
    for (uint32_t at = count; at-- > 0;) {
        uint32_t i = nodes[at];
        d->owner[i] = d->piece;
        d->is_output[i] = dt_lists_length(d->readers, i) == 0 && !is_remade(d->graph, i);
        DT_EACH (reader, d->readers, i)
            d->is_output[i] |= d->owner[*reader] != d->piece ||
                               (is_remade(d->graph, *reader) && d->is_output[*reader]);
    }
}

static uint32_t number_of(const describer *d, uint32_t i, uint32_t *count)
{
    if (d->seen_in[i] != d->piece) {
        d->seen_in[i] = d->piece;
        d->by_number[d->numbers[i] = (*count)++] = i;
    }
    return d->numbers[i];
}

/* A piece's inputs show in the tensors of the nodes that read them. */
static void describe(describer *d, const uint32_t *nodes, uint32_t node_count)
{
    const dt_graph *graph = d->graph;
    uint32_t count = 0;
    d->piece++;
    find_outputs(d, nodes, node_count);
    for (const uint32_t *i = nodes; i < nodes + node_count; i++)
        if (dt_node_kind(graph, &graph->nodes[*i]) != DT_OP_WAIT && !is_remade(graph, *i))
            (void)number_of(d, *i, &count);
    for (uint32_t at = 0, own_count = count; at < count; at++) {
        uint32_t i = d->by_number[at];
        if (at >= own_count && !is_remade(graph, i))
            continue;
        dt_pack_number(&d->packer, at);
        dt_pack_work(&d->packer, graph, i);
        dt_pack_number(&d->packer, at < own_count && d->is_output[i]);
        for (uint32_t k = 0; k < graph->nodes[i].input_count; k++)
            dt_pack_number(&d->packer, number_of(d, graph->nodes[i].needs[k], &count));
    }
}

static dt_lists list_readers(const dt_graph *graph, dt_arena *arena)
{
    dt_lists inputs = {.starts = DT_NEW(arena, uint32_t, (size_t)graph->node_count + 1)};
    for (uint32_t i = 0; inputs.starts && i < graph->node_count; i++)
        inputs.starts[i + 1] = inputs.starts[i] + graph->nodes[i].input_count;
    if (!inputs.starts ||
        !(inputs.items = DT_NEW(arena, uint32_t, inputs.starts[graph->node_count])))
        return inputs;
    for (uint32_t i = 0; i < graph->node_count; i++)
        for (uint32_t k = 0; k < graph->nodes[i].input_count; k++)
            inputs.items[inputs.starts[i] + k] = graph->nodes[i].needs[k];
    return dt_lists_invert(arena, inputs, graph->node_count, graph->node_count);
}

/* `calls` has how often the step runs each of the variant's bodies. */
static dt_status count_stage(const dt_variant *variant, int64_t calls[2][DT_PHASE_COUNT],
                             dt_names *texts, dt_piece_counts *out, dt_error *err)
{
    const dt_graph *graph = variant->template->graph;
    dt_arena scratch = {0};
    describer d = {.graph = graph, .readers = list_readers(graph, &scratch)};
    uint32_t **arrays[] = {&d.owner, &d.seen_in, &d.numbers, &d.by_number};
    for (size_t k = 0; k < DT_COUNT(arrays); k++)
        *arrays[k] = DT_NEW(&scratch, uint32_t, graph->node_count);
    d.is_output = DT_NEW(&scratch, bool, graph->node_count);
    bool failed = scratch.failed;
    for (int k = 0; k < 2 * DT_PHASE_COUNT; k++) {
        const dt_phase_body *body = &variant->bodies[k % 2][k / 2];
        for (uint32_t at = 0; !failed && calls[k % 2][k / 2] && at < body->count; at++) {
            const uint32_t *nodes = body->order.nodes + body->segments[at].first;
            uint32_t count = body->segments[at + 1].first - body->segments[at].first;
            if (!is_piece(graph, nodes, count))
                continue;
            describe(&d, nodes, count);
            failed = dt_pack_intern(&d.packer, texts) == DT_NONE;
            out->calls += calls[k % 2][k / 2];
        }
    }
    free(d.packer.bytes);
    dt_arena_free(&scratch);
    return failed ? DT_NO_MEMORY(err) : DT_OK;
}

dt_status dt_pieces_count(const dt_outline *outline, uint32_t rank, dt_piece_counts *out,
                          dt_error *err)
{
    dt_names texts = {0};
    dt_status status = DT_OK;
    *out = (dt_piece_counts){0};
    for (uint32_t s = 0; status == DT_OK && s < outline->layout->pipeline.stage_count; s++) {
        if (dt_step_layout_rank(outline->layout, s) != rank)
            continue;
        int64_t calls[2][DT_PHASE_COUNT] = {{0}};
        for (const dt_step_action *it = outline->actions + outline->starts[rank];
             it < outline->actions + outline->starts[rank + 1]; it++)
            calls[it->is_fused][it->phase] += it->stage == s;
        status = count_stage(outline->variants[s], calls, &texts, out, err);
    }
    out->distinct = texts.count;
    dt_names_free(&texts);
    return status;
}
