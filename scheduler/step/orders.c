#include "scheduler/step/orders.h"

#include "scheduler/overlap/bound.h"
#include "scheduler/overlap/reorder.h"
#include "scheduler/sim/precedence.h"
#include "scheduler/step/coarse.h"

#include <stdlib.h>

/* A phase that runs once issues so many collectives before it waits for the first. */
enum { QUEUE_DEPTH = 6 };

/* A stage has many phases and variants, so below this effort each gets a quick search. */
enum { THOROUGH_EFFORT = 8 };

uint8_t *dt_template_free_phases(const dt_template *it, bool is_fused, dt_arena *arena)
{
    const dt_graph *graph = it->graph;
    uint8_t *free_phases = DT_NEW(arena, uint8_t, graph->storage_count);
    for (uint32_t i = 0; free_phases && i < graph->node_count; i++)
        DT_EACH (s, it->simulator.uses, i)
            free_phases[*s] = (uint8_t)dt_max(free_phases[*s], dt_template_phase(it, i, is_fused));
    for (uint32_t s = 0; free_phases && s < graph->storage_count; s++) {
        dt_phase owner = it->nodes[graph->storages[s].owner].phase;
        if (graph->storages[s].is_kept ||
            (dt_phase_runs_once(owner) && !dt_phase_runs_once(free_phases[s])))
            free_phases[s] = DT_PHASE_COUNT;
    }
    return free_phases;
}

/* The template as one phase sees it: all other nodes are inputs. */
typedef struct {
    const dt_template *whole;
    dt_graph graph;
    dt_costs costs;
    int64_t widest_bytes; /* the largest storage that a collective uses */
} slice;

static void cut_slice(const dt_template *it, dt_phase phase, bool is_fused, dt_arena *arena,
                      slice *out)
{
    const dt_graph *whole = it->graph;
    *out = (slice){it, *it->graph, *it->costs, 0};
    dt_graph *graph = &out->graph;
    graph->nodes = dt_arena_copy(arena, whole->nodes, whole->node_count * sizeof *whole->nodes);
    graph->storages = DT_NEW(arena, dt_storage, whole->storage_count);
    out->costs.node_ns = DT_NEW(arena, int64_t, whole->node_count);
    const uint8_t *free_phases = dt_template_free_phases(it, is_fused, arena);
    if (arena->failed)
        return;
    for (uint32_t s = 0; s < whole->storage_count; s++) {
        graph->storages[s] = whole->storages[s];
        graph->storages[s].size_bytes = 0;
        graph->storages[s].is_kept = free_phases[s] != phase;
    }
    graph->collective_count = graph->result_count = 0;
    for (uint32_t i = 0; i < whole->node_count; i++) {
        dt_node *node = &graph->nodes[i];
        if (node->is_input || dt_template_phase(it, i, is_fused) != phase) {
            node->input_count = node->need_count = 0;
            node->group = node->awaits = DT_NONE;
            node->is_awaited = node->is_fence = false;
            node->is_input = true;
            continue;
        }
        if (node->awaits != DT_NONE && graph->nodes[node->awaits].is_input)
            node->awaits = DT_NONE;
        graph->collective_count += node->group != DT_NONE;
        out->costs.node_ns[i] = it->costs->node_ns[i];
        DT_EACH (s, it->simulator.uses, i) {
            const dt_storage *storage = &whole->storages[*s];
            bool is_persistent = dt_phase_runs_once(it->nodes[storage->owner].phase);
            graph->storages[*s].size_bytes = is_persistent ? 0 : storage->size_bytes;
            if (node->group != DT_NONE)
                out->widest_bytes = dt_max(out->widest_bytes, storage->size_bytes);
        }
    }
}

typedef struct {
    int64_t key;
    uint32_t position, node;
} keyed_node;

static int compare_keys(const void *a, const void *b)
{
    const keyed_node *first = a;
    const keyed_node *second = b;
    if (first->key != second->key)
        return first->key < second->key ? -1 : 1;
    return first->position < second->position ? -1 : 1;
}

void dt_phase_order_sort(dt_phase_order *order, const int64_t *keys, dt_arena *scratch)
{
    keyed_node *items = DT_NEW(scratch, keyed_node, order->count);
    if (!items)
        return;
    for (uint32_t at = 0; at < order->count; at++)
        items[at] = (keyed_node){keys[order->nodes[at]], at, order->nodes[at]};
    qsort(items, order->count, sizeof *items, compare_keys);
    for (uint32_t at = 0; at < order->count; at++)
        order->nodes[at] = items[at].node;
}

/* The scheduler puts views of a graph's inputs first. Here those inputs come from other phases, so
 * each view moves down to its first reader, and the phase waits for them as late as it can. */
static void sink_views(const dt_simulator *simulator, dt_phase_order *order, dt_arena *scratch)
{
    const dt_graph *graph = simulator->graph;
    int64_t *keys = DT_NEW(scratch, int64_t, graph->node_count);
    bool *floats = DT_NEW(scratch, bool, graph->node_count);
    if (scratch->failed)
        return;
    for (uint32_t at = 0; at < order->count; at++) {
        uint32_t i = order->nodes[at];
        const dt_node *node = &graph->nodes[i];
        dt_op_kind kind = dt_node_kind(graph, node);
        floats[i] = simulator->node_ns[i] == 0 && node->awaits == DT_NONE && !node->is_fence &&
                    (kind == DT_OP_VIEW || kind == DT_OP_GETITEM || kind == DT_OP_WAIT);
        for (uint32_t k = 0; k < node->need_count; k++)
            floats[i] &= floats[node->needs[k]] || graph->nodes[node->needs[k]].is_input;
        keys[i] = floats[i] ? order->count : at;
    }
    for (uint32_t at = order->count; at-- > 0;) {
        const dt_node *node = &graph->nodes[order->nodes[at]];
        for (uint32_t k = 0; k < node->need_count; k++)
            keys[node->needs[k]] = dt_min(keys[node->needs[k]], keys[order->nodes[at]]);
    }
    dt_phase_order_sort(order, keys, scratch);
}

/* Keeps several hoisted collectives in flight, in the order in which other phases use them. */
static void put_off_waits(const dt_graph *graph, dt_phase_order *order, dt_arena *scratch)
{
    int64_t *keys = DT_NEW(scratch, int64_t, graph->node_count);
    int64_t issued = 0;
    for (uint32_t at = 0; keys && at < order->count; at++) {
        uint32_t i = order->nodes[at];
        const dt_node *node = &graph->nodes[i];
        keys[i] = node->awaits == DT_NONE ? issued : keys[node->awaits] + QUEUE_DEPTH;
        for (uint32_t k = 0; k < node->need_count; k++)
            keys[i] = dt_max(keys[i], keys[node->needs[k]]);
        issued += node->group != DT_NONE;
    }
    if (keys)
        dt_phase_order_sort(order, keys, scratch);
}

/* As with Megatron's --delay-wgrad-compute, each node of W moves down to the next wait for tokens,
 * and so runs while they travel. */
static void put_off_weights(const dt_template *it, dt_phase_order *order, dt_arena *scratch)
{
    int64_t *keys = DT_NEW(scratch, int64_t, it->graph->node_count);
    if (!keys)
        return;
    for (uint32_t at = order->count, next_wait = at; at-- > 0;) {
        uint32_t i = order->nodes[at];
        uint32_t awaited = it->graph->nodes[i].awaits;
        bool is_weight = it->nodes[i].phase == DT_PHASE_WEIGHT;
        if (!is_weight && awaited != DT_NONE && it->nodes[awaited].moves_tokens)
            next_wait = at;
        keys[i] = is_weight ? next_wait : at;
    }
    dt_phase_order_sort(order, keys, scratch);
}

static dt_status schedule(const dt_simulator *simulator, const slice *cut, dt_order_style style,
                          int effort, dt_phase_order *out, dt_error *err)
{
    bool is_quick = effort < THOROUGH_EFFORT;
    dt_reorder_goal goal = {.start = simulator->own_order,
                            .steps = DT_NO_SLACK,
                            .effort = is_quick ? effort > 0 : effort / THOROUGH_EFFORT,
                            .is_quick = is_quick};
    DT_TRY(dt_simulate_score(simulator, out->nodes, &goal.start_score, err));
    dt_score score = goal.start_score;
    if (dt_order_is_searched(style)) {
        goal.limit_bytes = style == DT_ORDER_MIN_PEAK ? 0 : score.peak_bytes;
        if (style == DT_ORDER_MORE_MEMORY)
            goal.limit_bytes += score.peak_bytes / 4 + 2 * cut->widest_bytes;
        dt_with_more_memory with_more_memory;
        DT_TRY(dt_lower_bound(simulator, &goal.bound_ns, NULL, err));
        DT_TRY(dt_reorder(simulator, &goal, out->nodes, &score, &with_more_memory, err));
    }
    out->alone_ns = score.step_ns;
    return DT_OK;
}

static dt_status order_slice(const slice *cut, dt_phase phase, dt_order_rules rules,
                             dt_simulator *simulator, dt_arena *arena, dt_phase_order *out,
                             dt_error *err)
{
    DT_TRY(dt_simulator_init(&cut->graph, &cut->costs, simulator, err));
    *out = (dt_phase_order){
        dt_arena_copy(arena, simulator->own_order, simulator->order_length * sizeof *out->nodes),
        .count = simulator->order_length};
    if (!out->nodes)
        return DT_NO_MEMORY(err);
    if (rules.is_coarse && out->count > 0) {
        dt_lists needs = dt_precedence_list(simulator, true, &simulator->arena);
        dt_coarse_order(cut->whole, phase, rules, needs, arena, &simulator->arena, out);
        DT_TRY(schedule(simulator, cut, DT_ORDER_TRACED, 0, out, err));
    } else if (dt_phase_computes(phase) && out->count > 0) {
        if (rules.style == DT_ORDER_LATE_WEIGHTS)
            put_off_weights(cut->whole, out, &simulator->arena);
        DT_TRY(schedule(simulator, cut, rules.style, rules.effort, out, err));
        sink_views(simulator, out, &simulator->arena);
    } else if (dt_phase_runs_once(phase) && rules.style != DT_ORDER_MIN_PEAK) {
        put_off_waits(&cut->graph, out, &simulator->arena);
    }
    return simulator->arena.failed || arena->failed ? DT_NO_MEMORY(err) : DT_OK;
}

dt_status dt_phase_order_find(const dt_template *it, dt_phase phase, bool is_fused,
                              dt_order_rules rules, dt_arena *arena, dt_phase_order *out,
                              dt_error *err)
{
    dt_arena scratch = {0};
    dt_simulator simulator = {0};
    slice cut;
    cut_slice(it, phase, is_fused, &scratch, &cut);
    dt_status status = scratch.failed
                           ? DT_NO_MEMORY(err)
                           : order_slice(&cut, phase, rules, &simulator, arena, out, err);
    dt_simulator_free(&simulator);
    dt_arena_free(&scratch);
    return status;
}
