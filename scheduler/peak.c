#include "scheduler/peak.h"

#include "core/number.h"
#include "scheduler/ranking.h"

#include <inttypes.h>

enum { TENSORS_SHOWN = 10 };

typedef enum { KEPT_INPUT, INPUT, RESULT, INTERMEDIATE, ROLE_COUNT } role;
static const char *const role_names[] = {"kept input", "input", "graph output", "intermediate"};

static role role_of(const dt_graph *graph, const dt_timeline *timeline, uint32_t storage)
{
    bool is_kept = timeline->last_use[storage] == DT_NONE;
    if (graph->nodes[graph->storages[storage].owner].is_input)
        return is_kept ? KEPT_INPUT : INPUT;
    return is_kept ? RESULT : INTERMEDIATE;
}

static void describe_tensor(const dt_graph *graph, uint32_t storage, role kind, dt_error *err)
{
    const dt_node *owner = &graph->nodes[graph->storages[storage].owner];
    uint32_t output = 0;
    while (owner->outputs[output].storage != storage)
        output++;
    const dt_tensor *tensor = &owner->outputs[output];
    dt_error_append(err, "\n  %10s  %.100s",
                    dt_label_bytes(graph->storages[storage].size_bytes).text, owner->name);
    if (output)
        dt_error_append(err, ":%" PRIu32, output);
    dt_error_append(err, "  %s[", tensor->dtype->name);
    for (uint32_t d = 0; d < tensor->rank; d++)
        dt_error_append(err, "%s%" PRId64, d ? ", " : "", tensor->shape[d]);
    dt_error_append(err, "], %s", role_names[kind]);
}

static void describe(const dt_graph *graph, const dt_timeline *timeline, const bool *has_run,
                     dt_heap *largest, dt_error *err)
{
    int64_t role_bytes[ROLE_COUNT] = {0};
    uint32_t peak = timeline->peak_position;
    for (uint32_t s = 0; s < graph->storage_count; s++) {
        const dt_storage *storage = &graph->storages[s];
        bool is_allocated = has_run[storage->owner] || graph->nodes[storage->owner].is_input;
        if (is_allocated && storage->size_bytes &&
            (peak == DT_NONE || timeline->last_use[s] >= peak)) {
            role_bytes[role_of(graph, timeline, s)] += storage->size_bytes;
            dt_heap_push(largest, -storage->size_bytes, s);
        }
    }
    dt_error_append(err, "\nIt holds");
    for (int kind = 0, shown = 0; kind < ROLE_COUNT; kind++)
        if (role_bytes[kind])
            dt_error_append(err, "%s %s of %ss", shown++ ? "," : "",
                            dt_label_bytes(role_bytes[kind]).text, role_names[kind]);
    dt_error_append(err, ". The largest tensors:");
    for (int shown = 0; shown < TENSORS_SHOWN && largest->count; shown++) {
        uint32_t storage = dt_heap_pop(largest).task;
        describe_tensor(graph, storage, role_of(graph, timeline, storage), err);
    }
    if (largest->count)
        dt_error_append(err, "\n  and %" PRIu32 " more", largest->count);
}

void dt_peak_describe(const dt_simulator *simulator, const uint32_t *order, dt_error *err)
{
    const dt_graph *graph = simulator->graph;
    dt_arena arena = {0};
    bool *has_run = DT_NEW(&arena, bool, graph->node_count);
    dt_heap largest = {DT_NEW(&arena, dt_ranked, graph->storage_count), 0};
    dt_timeline timeline;
    if (!arena.failed && dt_simulate(simulator, order, &arena, &timeline, NULL) == DT_OK) {
        uint32_t peak = timeline.peak_position;
        for (uint32_t position = 0; peak != DT_NONE && position <= peak; position++)
            has_run[order[position]] = true;
        if (peak == DT_NONE)
            dt_error_append(err, ", from the inputs alone.");
        else
            dt_error_append(err, ", at node '%.100s'.", graph->nodes[order[peak]].name);
        describe(graph, &timeline, has_run, &largest, err);
    }
    dt_arena_free(&arena);
}
