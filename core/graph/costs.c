#include "core/graph/costs.h"

#include "core/graph/graph.h"

#include <stdlib.h>
#include <string.h>

dt_status dt_costs_new(uint32_t node_count, dt_costs **out, dt_error *err)
{
    dt_costs *costs = calloc(1, sizeof *costs);
    if (costs) {
        costs->node_ns = DT_NEW(&costs->arena, int64_t, node_count);
        costs->origins = DT_NEW(&costs->arena, uint8_t, node_count);
        costs->limiters = DT_NEW(&costs->arena, uint8_t, node_count);
        costs->spreads = DT_NEW(&costs->arena, dt_spread, node_count);
    }
    if (!costs || costs->arena.failed) {
        dt_costs_free(costs);
        return DT_NO_MEMORY(err);
    }
    costs->node_count = node_count;
    *out = costs;
    return DT_OK;
}

uint32_t *dt_costs_count_of(dt_costs *costs, dt_origin origin)
{
    uint32_t *const counts[DT_ORIGIN_COUNT] = {[DT_ORIGIN_MODELLED] = &costs->modelled_count,
                                               [DT_ORIGIN_GIVEN] = &costs->given_count,
                                               [DT_ORIGIN_MISSING] = &costs->missing_count,
                                               [DT_ORIGIN_MEASURED] = &costs->measured_count,
                                               [DT_ORIGIN_FITTED] = &costs->fitted_count};
    return counts[origin];
}

dt_status dt_costs_gather_start(const dt_costs *like, uint32_t node_count, dt_cost_gatherer *it,
                                dt_error *err)
{
    dt_costs *costs = NULL;
    DT_TRY(dt_costs_new(node_count, &costs, err));
    *it = (dt_cost_gatherer){costs, DT_NEW(&costs->arena, int64_t, node_count), 0};
    if (!it->wire_ns) {
        dt_costs_free(costs);
        return DT_NO_MEMORY(err);
    }
    costs->source = like->source;
    costs->contention.slowdown_millionths = like->contention.slowdown_millionths;
    costs->device_name = like->device_name;
    costs->network_name = like->network_name;
    memcpy(costs->notes, like->notes, sizeof costs->notes);
    costs->note_count = like->note_count;
    costs->lacks_database = like->lacks_database;
    return DT_OK;
}

dt_status dt_costs_gather(dt_cost_gatherer *it, uint32_t to, const dt_costs *from, uint32_t node,
                          dt_error *err)
{
    dt_costs *costs = it->out;
    if ((it->total_ns += costs->node_ns[to] = from->node_ns[node]) > DT_MAX_TOTAL_NS)
        return DT_BAD_INPUT(err, "the time overflows: a rank's costs pass 1e12 us");
    costs->limiters[to] = from->limiters[node];
    costs->spreads[to] = from->spreads[node];
    ++*dt_costs_count_of(costs, costs->origins[to] = from->origins[node]);
    it->wire_ns[to] = from->contention.wire_ns ? from->contention.wire_ns[node] : 0;
    if (it->wire_ns[to] > 0)
        costs->contention.wire_ns = it->wire_ns;
    return DT_OK;
}

int64_t dt_costs_node_ns(const dt_costs *costs, size_t node)
{
    return node < costs->node_count ? costs->node_ns[node] : -1;
}

void dt_costs_write(const dt_costs *costs, dt_writer *writer)
{
    bool is_estimated = dt_costs_estimated_count(costs) > 0;
    dt_write_object(writer, "costs");
    dt_write_string(writer, "source", dt_cost_source_name(costs->source));
    dt_write_string(writer, "device", is_estimated ? costs->device_name : NULL);
    dt_write_string(writer, "network", is_estimated ? costs->network_name : NULL);
    dt_write_integer(writer, "given_nodes", costs->given_count);
    dt_write_integer(writer, "measured_nodes", costs->measured_count);
    dt_write_integer(writer, "fitted_nodes", costs->fitted_count);
    dt_write_integer(writer, "modelled_nodes", costs->modelled_count);
    dt_write_integer(writer, "missing_nodes", costs->missing_count);
    dt_write_integer(writer, "unknown_nodes", costs->unknown_count);
    dt_contention_write(&costs->contention, writer);
    dt_write_object_end(writer);
}

void dt_costs_free(dt_costs *costs)
{
    if (!costs)
        return;
    dt_arena_free(&costs->arena);
    free(costs);
}
