#include "scheduler/sim/simulate.h"

#include "core/base/number.h"
#include "core/graph/fusion.h"

#include <stdlib.h>

typedef struct {
    const dt_graph *graph;
    uint32_t *seen_by; /* by storage: the last node that listed it, plus one */
    DT_VECTOR(uint32_t) found;
    dt_arena *arena;
} use_collector;

static void use(use_collector *collector, uint32_t user, uint32_t storage)
{
    if (collector->seen_by[storage] == user + 1)
        return;
    collector->seen_by[storage] = user + 1;
    collector->arena->failed |= !DT_APPEND(collector->found, storage);
}

static void use_outputs(use_collector *collector, uint32_t user, uint32_t holder)
{
    const dt_node *node = &collector->graph->nodes[holder];
    for (uint32_t k = 0; k < node->holder_count; k++) {
        if (node->outputs[k].storage == DT_NONE)
            continue;
        const dt_storage *storage = &collector->graph->storages[node->outputs[k].storage];
        if (holder == user && storage->owner != user)
            continue; /* making a view is not a read */
        use(collector, user, node->outputs[k].storage);
        for (uint32_t j = 0; j < storage->source_count; j++)
            use(collector, user, storage->sources[j].storage);
    }
}

static void use_inputs(use_collector *collector, uint32_t user, uint32_t reader)
{
    const dt_node *node = &collector->graph->nodes[reader];
    for (uint32_t k = 0; k < node->input_count; k++)
        use_outputs(collector, user, node->needs[k]);
}

static void collect_uses(use_collector *collector, uint32_t *starts)
{
    for (uint32_t i = 0; i < collector->graph->node_count; i++) {
        const dt_node *node = &collector->graph->nodes[i];
        if (!node->is_input)
            use_outputs(collector, i, i);
        use_inputs(collector, i, i);
        if (node->awaits != DT_NONE) /* a collective reads its inputs until it ends */
            use_inputs(collector, i, node->awaits);
        starts[i + 1] = (uint32_t)collector->found.count;
    }
}

static void list_items(dt_simulator *simulator)
{
    const dt_graph *graph = simulator->graph;
    for (uint32_t i = 0; i < graph->node_count; i++) {
        const dt_node *node = &graph->nodes[i];
        dt_task *item = &simulator->items[i];
        *item = (dt_task){.stream = dt_node_stream(node), .awaits = node->awaits};
        *(item->stream ? &item->transfer_ns : &item->compute_ns) = simulator->node_ns[i];
        if (!node->is_input)
            simulator->own_order[simulator->order_length++] = i;
    }
    for (uint32_t k = 0; k < graph->group_count; k++)
        simulator->links[k + 1] = dt_group_link(&graph->groups[k]);
}

dt_status dt_simulator_init(const dt_graph *graph, const dt_costs *costs, dt_simulator *simulator,
                            dt_error *err)
{
    *simulator =
        (dt_simulator){.graph = graph, .node_ns = costs->node_ns, .contention = costs->contention};
    dt_arena *arena = &simulator->arena;
    simulator->own_order = DT_NEW(arena, uint32_t, graph->node_count);
    simulator->items = DT_NEW(arena, dt_task, graph->node_count);
    simulator->links = DT_NEW(arena, dt_link, (size_t)graph->group_count + 1);
    simulator->uses.starts = DT_NEW(arena, uint32_t, (size_t)graph->node_count + 1);
    use_collector uses = {graph, DT_NEW(arena, uint32_t, graph->storage_count), .arena = arena};
    if (!arena->failed)
        collect_uses(&uses, simulator->uses.starts);
    simulator->uses.items =
        dt_arena_copy(arena, uses.found.items, uses.found.count * sizeof(uint32_t));
    free(uses.found.items);
    if (arena->failed)
        return DT_NO_MEMORY(err);
    list_items(simulator);
    for (uint32_t s = 0; s < graph->storage_count; s++)
        if (graph->nodes[graph->storages[s].owner].is_input)
            simulator->input_bytes += graph->storages[s].size_bytes;
    return DT_OK;
}

void dt_simulator_free(dt_simulator *simulator)
{
    dt_arena_free(&simulator->arena);
}

bool dt_simulator_launches_kernel(const dt_simulator *simulator, uint32_t node)
{
    const dt_graph *graph = simulator->graph;
    const dt_fused_part *part = dt_node_fused_part(graph, node);
    return part ? part->kernel != DT_NONE && graph->fusion->kernels[part->kernel].first == node
                : simulator->node_ns[node] > 0;
}

dt_score dt_program_score(const dt_program *program)
{
    int64_t step_ns = 0;
    int64_t compute_ns = 0;
    for (uint32_t i = 0; i < program->item_count; i++) {
        const dt_event *event = &program->events[i];
        step_ns = dt_max(step_ns, event->end_ns);
        compute_ns += program->items[i].stream ? 0 : event->end_ns - event->start_ns;
    }
    return (dt_score){.step_ns = step_ns, .exposed_ns = step_ns - compute_ns};
}

static void simulate_memory(const dt_simulator *simulator, const uint32_t *order,
                            dt_timeline *timeline)
{
    const dt_storage *storages = simulator->graph->storages;
    for (uint32_t s = 0; s < simulator->graph->storage_count; s++)
        timeline->last_use[s] = DT_NONE;
    for (uint32_t position = 0; position < simulator->order_length; position++)
        DT_EACH (s, simulator->uses, order[position])
            timeline->last_use[*s] = storages[*s].is_kept ? DT_NONE : position;

    int64_t live_bytes = simulator->input_bytes;
    timeline->input_bytes = timeline->score.peak_bytes = live_bytes;
    timeline->peak_position = DT_NONE;
    for (uint32_t position = 0; position < simulator->order_length; position++) {
        uint32_t i = order[position];
        int64_t freed_bytes = 0;
        DT_EACH (s, simulator->uses, i) {
            live_bytes += storages[*s].owner == i ? storages[*s].size_bytes : 0;
            freed_bytes += timeline->last_use[*s] == position ? storages[*s].size_bytes : 0;
        }
        timeline->events[i].live_bytes = live_bytes;
        if (live_bytes > timeline->score.peak_bytes) {
            timeline->score.peak_bytes = live_bytes;
            timeline->peak_position = position;
        }
        live_bytes -= freed_bytes;
    }
}

static dt_program program_of(const dt_participant *rank, dt_event *events)
{
    const dt_simulator *simulator = rank->simulator;
    return (dt_program){
        .items = simulator->items,
        .order = rank->order,
        .item_count = simulator->graph->node_count,
        .length = simulator->order_length,
        .stream_count = simulator->graph->group_count + 1,
        .wire_ns = simulator->contention.wire_ns,
        .links = simulator->links,
        .slowdown_millionths = simulator->contention.slowdown_millionths,
        .instance_of = rank->instance_of,
        .launches = simulator->launches,
        .events = events,
    };
}

dt_status dt_simulate_together(const dt_participant *ranks, uint32_t count,
                               const uint32_t *member_counts, uint32_t instance_count,
                               dt_arena *arena, dt_timeline *out, dt_error *err)
{
    dt_program *programs = DT_NEW(arena, dt_program, count);
    if (!programs)
        return DT_NO_MEMORY(err);
    for (uint32_t r = 0; r < count; r++) {
        const dt_graph *graph = ranks[r].simulator->graph;
        out[r] = (dt_timeline){
            .events = DT_NEW(arena, dt_event, graph->node_count),
            .last_use = DT_NEW(arena, uint32_t, graph->storage_count),
        };
        programs[r] = program_of(&ranks[r], out[r].events);
    }
    dt_timer *timer = dt_timer_new(programs, count, member_counts, instance_count, arena);
    if (arena->failed)
        return DT_NO_MEMORY(err);
    (void)dt_timer_run(timer);
    for (uint32_t r = 0; r < count; r++) {
        out[r].score = dt_program_score(&programs[r]);
        simulate_memory(ranks[r].simulator, ranks[r].order, &out[r]);
    }
    return DT_OK;
}

dt_status dt_simulate(const dt_simulator *simulator, const uint32_t *order, dt_arena *arena,
                      dt_timeline *out, dt_error *err)
{
    const dt_participant alone = {simulator, order, NULL};
    return dt_simulate_together(&alone, 1, NULL, 0, arena, out, err);
}

dt_status dt_simulate_score(const dt_simulator *simulator, const uint32_t *order, dt_score *out,
                            dt_error *err)
{
    dt_arena scratch = {0};
    dt_timeline timeline;
    dt_status status = dt_simulate(simulator, order, &scratch, &timeline, err);
    if (status == DT_OK)
        *out = timeline.score;
    dt_arena_free(&scratch);
    return status;
}
