#include "core/costs.h"

#include <stdlib.h>

dt_status dt_costs_new(uint32_t node_count, dt_costs **out, dt_error *err)
{
    dt_costs *costs = calloc(1, sizeof *costs);
    if (costs)
        costs->node_ns = DT_NEW(&costs->arena, int64_t, node_count);
    if (!costs || !costs->node_ns) {
        dt_costs_free(costs);
        return DT_NO_MEMORY(err);
    }
    costs->node_count = node_count;
    *out = costs;
    return DT_OK;
}

int64_t dt_costs_node_ns(const dt_costs *costs, size_t node)
{
    return node < costs->node_count ? costs->node_ns[node] : -1;
}

void dt_costs_free(dt_costs *costs)
{
    if (!costs)
        return;
    dt_arena_free(&costs->arena);
    free(costs);
}
