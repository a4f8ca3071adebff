#include "scheduler/analysis/critical_path.h"

/* For each node of one rank class, the node whose end let it start. That is the compute before it,
 * unless it was held up: a collective by the one ahead on its stream, or a wait by its own. */
static uint32_t *find_causes(const dt_simulation *simulation, uint32_t c, dt_arena *arena)
{
    uint32_t *cause = dt_stream_predecessors(simulation, c, arena);
    uint32_t last_compute = DT_NONE;
    for (uint32_t position = 0; cause && position < dt_simulation_length(simulation, c);
         position++) {
        uint32_t i = simulation->orders[c][position];
        const dt_task task = dt_simulation_task(simulation, (dt_place){c, i});
        const dt_event *event = &simulation->timelines[c].events[i];
        if (event->start_ns == event->issue_ns)
            cause[i] = last_compute;
        else if (task.stream == 0)
            cause[i] = task.awaits;
        last_compute = task.stream == 0 ? i : last_compute;
    }
    return cause;
}

/* The first node to end with the step. The node is DT_NONE if the step takes no time. */
static dt_place ends_last(const dt_simulation *simulation)
{
    int64_t step_ns = simulation->plan->score.step_ns;
    for (dt_place at = {0, 0}; step_ns > 0 && at.rank < simulation->class_count; at.rank++) {
        uint32_t node_count = dt_simulation_size(simulation, at.rank);
        for (at.node = 0; at.node < node_count; at.node++)
            if (dt_simulation_event(simulation, at)->end_ns == step_ns)
                return at;
    }
    return (dt_place){0, DT_NONE};
}

/* Walks back from the end of the step, and stores the pieces in front of `end`. A collective leads
 * to the rank that held it up. Returns the first piece. */
static dt_path_piece *walk(const dt_simulation *simulation, uint32_t *const *causes,
                           dt_path_piece *end)
{
    for (dt_place at = ends_last(simulation); at.node != DT_NONE;) {
        if (dt_simulation_task(simulation, at).stream)
            at = dt_simulation_last_member(simulation, at);
        const dt_event *event = dt_simulation_event(simulation, at);
        if (event->end_ns > event->start_ns)
            *--end = (dt_path_piece){at, event->start_ns, event->end_ns};
        at.node = causes[at.rank][at.node];
    }
    return end;
}

dt_status dt_find_critical_path(const dt_simulation *simulation, dt_arena *arena,
                                dt_critical_path *out, dt_error *err)
{
    uint32_t **causes = DT_NEW(arena, uint32_t *, simulation->class_count);
    size_t most = 0;
    for (uint32_t c = 0; causes && c < simulation->class_count; c++) {
        causes[c] = find_causes(simulation, c, arena);
        most += dt_simulation_length(simulation, c);
    }
    dt_path_piece *pieces = DT_NEW(arena, dt_path_piece, most);
    if (!causes || arena->failed)
        return DT_NO_MEMORY(err);
    dt_path_piece *first = walk(simulation, causes, pieces + most);
    *out = (dt_critical_path){first, (size_t)(pieces + most - first)};
    return DT_OK;
}
