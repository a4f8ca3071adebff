#include "scheduler/overlap/candidate.h"

#include "core/base/number.h"
#include "core/base/random.h"

#include <string.h>

static inline dt_task under_stress(dt_task task, uint32_t t)
{
    int64_t percent = 80 + (int64_t)dt_random_below(&(dt_random){t}, 41);
    task.compute_ns = task.compute_ns * percent / 100;
    task.transfer_ns = task.transfer_ns * percent * 3 / 200;
    return task;
}

/* A wait without nodes stands for the end of the step, and stalls nothing. */
static inline bool stalls(const dt_tasks *tasks, uint32_t t)
{
    return tasks->items[t].awaits != DT_NONE && dt_lists_length(tasks->nodes, t) > 0;
}

static dt_program program_of(const dt_tasks *tasks, bool is_stressed, dt_event *events,
                             dt_arena *arena)
{
    const int64_t *plain_wire_ns = tasks->contention.wire_ns;
    dt_task *items = DT_NEW(arena, dt_task, tasks->count);
    int64_t *wire_ns = plain_wire_ns ? DT_NEW(arena, int64_t, tasks->count) : NULL;
    for (uint32_t t = 0; !arena->failed && t < tasks->count; t++) {
        items[t] = is_stressed ? under_stress(tasks->items[t], t) : tasks->items[t];
        items[t].awaits = stalls(tasks, t) ? items[t].awaits : DT_NONE;
        dt_task wire = {.transfer_ns = wire_ns ? plain_wire_ns[t] : 0};
        if (wire_ns)
            wire_ns[t] = (is_stressed ? under_stress(wire, t) : wire).transfer_ns;
    }
    return (dt_program){
        .items = items,
        .item_count = tasks->count,
        .length = tasks->count,
        .stream_count = tasks->stream_count,
        .wire_ns = wire_ns,
        .links = tasks->links,
        .slowdown_millionths = tasks->contention.slowdown_millionths,
        .events = events,
    };
}

dt_scorer dt_scorer_new(const dt_tasks *tasks, dt_arena *arena)
{
    dt_scorer scorer = {
        .tasks = tasks,
        .end_ns = DT_NEW(arena, int64_t, tasks->count),
        .clock_ns = DT_NEW(arena, int64_t, tasks->stream_count),
        .users_seen = DT_NEW(arena, uint32_t, tasks->buffer_count),
    };
    if (dt_contention_exists(&tasks->contention)) {
        dt_event *events = DT_NEW(arena, dt_event, tasks->count);
        scorer.plain = program_of(tasks, false, events, arena);
        scorer.stressed = program_of(tasks, true, events, arena);
        scorer.program = dt_arena_copy(arena, &scorer.plain, sizeof scorer.plain);
        scorer.timer = dt_timer_new(scorer.program, 1, NULL, 0, arena);
    }
    return scorer;
}

static inline int64_t step_of(const dt_scorer *scorer, const uint32_t *order, bool is_stressed)
{
    if (scorer->timer) {
        *scorer->program = is_stressed ? scorer->stressed : scorer->plain;
        scorer->program->order = order;
        return dt_timer_run(scorer->timer);
    }
    const dt_tasks *tasks = scorer->tasks;
    int64_t *clock_ns = memset(scorer->clock_ns, 0, tasks->stream_count * sizeof *clock_ns);
    int64_t now_ns = 0;
    for (uint32_t position = 0; position < tasks->count; position++) {
        uint32_t t = order[position];
        dt_task task = is_stressed ? under_stress(tasks->items[t], t) : tasks->items[t];
        if (stalls(tasks, t))
            now_ns = dt_max(now_ns, scorer->end_ns[task.awaits]);
        now_ns += task.compute_ns;
        if (task.stream)
            scorer->end_ns[t] = clock_ns[task.stream] =
                dt_max(clock_ns[task.stream], now_ns) + task.transfer_ns;
    }
    for (uint32_t stream = 1; stream < tasks->stream_count; stream++)
        now_ns = dt_max(now_ns, clock_ns[stream]);
    return now_ns;
}

int64_t dt_scorer_step(const dt_scorer *scorer, const uint32_t *order)
{
    return step_of(scorer, order, false);
}

int64_t dt_scorer_stressed_step(const dt_scorer *scorer, const uint32_t *order)
{
    return step_of(scorer, order, true);
}

int64_t dt_scorer_peak(const dt_scorer *scorer, const uint32_t *order)
{
    const dt_tasks *tasks = scorer->tasks;
    int64_t live_bytes = tasks->start_bytes;
    int64_t peak_bytes = live_bytes;
    memset(scorer->users_seen, 0, tasks->buffer_count * sizeof *scorer->users_seen);
    for (uint32_t position = 0; position < tasks->count; position++)
        peak_bytes = dt_max(peak_bytes, dt_tasks_use_buffers(tasks, order[position],
                                                             scorer->users_seen, &live_bytes));
    return peak_bytes;
}

void dt_candidate_copy(const dt_tasks *tasks, const dt_candidate *from, dt_candidate *to)
{
    memcpy(to->order, from->order, tasks->count * sizeof *to->order);
    to->step_ns = from->step_ns;
    to->peak_bytes = from->peak_bytes;
}

void dt_candidate_keep_better(const dt_tasks *tasks, const dt_candidate *trial, int64_t limit_bytes,
                              dt_candidate *best)
{
    if (trial->peak_bytes <= limit_bytes &&
        (trial->step_ns < best->step_ns ||
         (trial->step_ns == best->step_ns && trial->peak_bytes < best->peak_bytes)))
        dt_candidate_copy(tasks, trial, best);
}
