#include "scheduler/analysis/stalls.h"

typedef struct {
    const dt_simulation *simulation;
    uint32_t rank_class;
    const uint32_t *previous;
    dt_stalls found;
} stall_finder;

static void add(stall_finder *f, dt_stall stall)
{
    if (stall.end_ns > stall.start_ns)
        f->found.items[f->found.count++] = stall;
}

/* Compute stalls at `position` from `from_ns` until `awaited` ends. */
static void share_wait(stall_finder *f, uint32_t position, uint32_t awaited, int64_t from_ns)
{
    const dt_event *events = f->simulation->timelines[f->rank_class].events;
    uint32_t first = f->found.count;
    for (uint32_t i = awaited; i != DT_NONE && events[i].end_ns > from_ns; i = f->previous[i]) {
        dt_place last = dt_simulation_last_member(f->simulation, (dt_place){f->rank_class, i});
        int64_t start_ns = dt_max(from_ns, events[i].start_ns);
        int64_t met_ns = dt_max(start_ns, dt_simulation_event(f->simulation, last)->start_ns);
        add(f, (dt_stall){met_ns, events[i].end_ns, i, position, DT_STALL_DEPENDENCY, DT_NONE, 0});
        add(f, (dt_stall){start_ns, met_ns, i, position, DT_STALL_PEERS, last.rank, 0});
    }
    for (uint32_t end = f->found.count; first + 1 < end; first++) { /* into the order of time */
        dt_stall latest = f->found.items[first];
        f->found.items[first] = f->found.items[--end];
        f->found.items[end] = latest;
    }
}

static void list_stalls(stall_finder *f)
{
    const dt_timeline *timeline = &f->simulation->timelines[f->rank_class];
    int64_t compute_end_ns = 0;
    uint32_t ends_last = DT_NONE;
    const uint32_t length = dt_simulation_length(f->simulation, f->rank_class);
    for (uint32_t position = 0; position < length; position++) {
        uint32_t i = f->simulation->orders[f->rank_class][position];
        const dt_event *event = &timeline->events[i];
        const dt_task task = dt_simulation_task(f->simulation, (dt_place){f->rank_class, i});
        share_wait(f, position, task.awaits, event->issue_ns);
        if (task.stream == 0)
            compute_end_ns = event->end_ns;
        else if (event->end_ns == timeline->score.step_ns)
            ends_last = i;
    }
    share_wait(f, length, ends_last, compute_end_ns);
}

/* Only one wait can stall for a collective, so each collective has two stalls at most. */
dt_status dt_find_stalls(const dt_simulation *simulation, uint32_t rank_class, dt_arena *arena,
                         dt_stalls *out, dt_error *err)
{
    const dt_plan *plan = dt_class_plan(simulation->plan, rank_class);
    stall_finder f = {simulation, rank_class,
                      .previous = dt_stream_predecessors(simulation, rank_class, arena)};
    f.found.items = DT_NEW(arena, dt_stall, 2 * (size_t)dt_plan_collective_count(plan));
    if (arena->failed)
        return DT_NO_MEMORY(err);
    list_stalls(&f);
    *out = f.found;
    return DT_OK;
}

const char *dt_stall_reason_name(dt_stall_reason reason)
{
    static const char *const names[DT_STALL_REASON_COUNT] = {
        [DT_STALL_DEPENDENCY] = "dependency", [DT_STALL_QUEUE] = "queue",
        [DT_STALL_SPENT] = "spent",           [DT_STALL_MEMORY] = "memory",
        [DT_STALL_ORDER] = "order",           [DT_STALL_END] = "end",
        [DT_STALL_PEERS] = "peers",
    };
    return names[reason];
}
