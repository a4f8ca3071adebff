#include "scheduler/analysis/diagnose.h"

#include "core/base/heap.h"
#include "scheduler/analysis/critical_path.h"
#include "scheduler/analysis/stalls.h"

#include <string.h>

/* The row for a group of another rank. Once the rows run out, the last one takes the rest. */
static uint32_t row_named(dt_diagnosis *out, const char *name)
{
    uint32_t row = 1;
    while (row < out->stream_count && strcmp(out->streams[row].name, name) != 0)
        row++;
    if (row == out->stream_count && row < DT_COUNT(out->streams))
        out->streams[out->stream_count++].name = row + 1 < DT_COUNT(out->streams) ? name : "others";
    return row < out->stream_count ? row : row - 1;
}

static dt_status add_critical_path(const dt_simulation *simulation, uint32_t busiest,
                                   dt_arena *arena, dt_diagnosis *out, dt_error *err)
{
    dt_critical_path path;
    DT_TRY(dt_find_critical_path(simulation, arena, &path, err));
    for (const dt_path_piece *piece = path.pieces; piece < path.pieces + path.count; piece++) {
        dt_place at = piece->place;
        const dt_plan *own = dt_class_plan(simulation->plan, at.rank);
        uint32_t row = dt_simulation_task(simulation, at).stream;
        if (row > 0 && at.rank != busiest)
            row = row_named(out, dt_stream_name(simulation->plan, at.rank, row));
        out->streams[row].critical_ns += piece->end_ns - piece->start_ns;
        out->critical_by_origin_ns[own->costs->origins[dt_simulation_node(simulation, at)]] +=
            piece->end_ns - piece->start_ns;
    }
    for (uint32_t row = 1; row < out->stream_count; row++)
        if (out->streams[row].critical_ns > out->streams[out->limiting_stream].critical_ns)
            out->limiting_stream = row;
    return DT_OK;
}

/* A collective's stalls are adjacent: the wait for other ranks, then the transfer. */
static dt_status add_exposures(const dt_simulation *simulation, uint32_t busiest, dt_arena *arena,
                               dt_diagnosis *out, dt_error *err)
{
    dt_stalls stalls;
    DT_TRY(dt_find_stalls(simulation, busiest, arena, &stalls, err));
    dt_heap longest = {DT_NEW(arena, dt_ranked, stalls.count), 0};
    if (!longest.items)
        return DT_NO_MEMORY(err);
    for (uint32_t first = 0, k = 0; k < stalls.count; k++) {
        const dt_stall *stall = &stalls.items[k];
        if (k + 1 < stalls.count && stall[1].collective == stall->collective)
            continue;
        dt_heap_push(&longest, stalls.items[first].start_ns - stall->end_ns, stall->collective);
        first = k + 1;
    }
    while (longest.count > 0 && out->exposure_count < DT_MAX_EXPOSURES) {
        dt_ranked next = dt_heap_pop(&longest);
        const dt_place at = {busiest, next.task};
        out->exposures[out->exposure_count++] = (dt_exposure){
            dt_simulation_node(simulation, at), dt_simulation_copy(simulation, at), -next.key};
    }
    return DT_OK;
}

static dt_status diagnose(const dt_plan *plan, dt_arena *arena, dt_diagnosis *out, dt_error *err)
{
    const dt_graph *graph = plan->graph;
    uint32_t busiest = plan->job ? plan->job->part_of[plan->job->busiest_rank] : 0;
    dt_simulation simulation;
    DT_TRY(dt_simulation_init(plan, false, arena, &simulation, err));

    *out = (dt_diagnosis){.stream_count = graph->group_count + 1,
                          .is_limited_by_memory = plan->with_more_memory.step_ns > 0};
    for (uint32_t stream = 0; stream < out->stream_count; stream++)
        out->streams[stream].name = dt_stream_name(plan, busiest, stream);
    for (uint32_t i = 0; i < dt_simulation_size(&simulation, busiest); i++) {
        uint32_t stream = dt_simulation_task(&simulation, (dt_place){busiest, i}).stream;
        const dt_event *event = &simulation.timelines[busiest].events[i];
        dt_stream_load *load = &out->streams[stream];
        load->busy_ns += event->end_ns - event->start_ns;
        load->collective_count += stream > 0;
    }
    DT_TRY(add_critical_path(&simulation, busiest, arena, out, err));
    return add_exposures(&simulation, busiest, arena, out, err);
}

dt_status dt_diagnose(const dt_plan *plan, dt_diagnosis *out, dt_error *err)
{
    dt_arena arena = {0};
    dt_status status = diagnose(plan, &arena, out, err);
    dt_arena_free(&arena);
    return status;
}
