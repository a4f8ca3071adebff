/* The bound is the largest of several relaxations: each stream or link alone, and all streams
 * around one long transfer. Contention only adds time, so a bound that ignores it still holds. */
#include "scheduler/overlap/bound.h"

#include "core/base/number.h"
#include "scheduler/overlap/heads.h"
#include "scheduler/overlap/jackson.h"
#include "scheduler/overlap/knapsack_bound.h"

typedef struct {
    const dt_tasks *tasks;
    const int64_t *head_ns;
    dt_jackson jackson;
} relaxation;

static int64_t one_stream_bound(relaxation *r, uint32_t stream, const int64_t *tail_ns)
{
    for (uint32_t t = 0; t < r->tasks->count; t++) {
        const dt_task *task = &r->tasks->items[t];
        if (stream && task->stream != stream)
            continue;
        int64_t release_ns = r->head_ns[t] + (stream ? task->compute_ns : 0);
        int64_t length_ns = stream ? task->transfer_ns : task->compute_ns;
        dt_jackson_add(&r->jackson, release_ns, length_ns, tail_ns[t]);
    }
    return dt_jackson_run(&r->jackson);
}

/* Jackson's rule holds for a link, since sharing it is one way of interrupting its users. */
static int64_t one_link_bound(relaxation *r, dt_link link, const int64_t *tail_ns)
{
    for (uint32_t t = 0; t < r->tasks->count; t++) {
        const dt_task *task = &r->tasks->items[t];
        int64_t wire_ns = r->tasks->contention.wire_ns[t];
        if (r->tasks->links[task->stream] == link)
            dt_jackson_add(&r->jackson, r->head_ns[t] + task->transfer_ns - wire_ns, wire_ns,
                           tail_ns[t]);
    }
    return dt_jackson_run(&r->jackson);
}

/* While a stream or a link is busy, compute does at most 1 / slowdown of its work. */
static int64_t slowdown_bound(const dt_tasks *tasks, int64_t *stream_ns)
{
    int64_t link_ns[DT_LINK_COUNT] = {0};
    int64_t compute_ns = 0;
    int64_t busiest_ns = 0;
    for (uint32_t t = 0; t < tasks->count; t++) {
        const dt_task *task = &tasks->items[t];
        dt_link link = tasks->links[task->stream];
        compute_ns += task->compute_ns;
        stream_ns[task->stream] += task->transfer_ns;
        link_ns[link] += tasks->contention.wire_ns ? tasks->contention.wire_ns[t] : 0;
        busiest_ns = dt_max(busiest_ns, dt_max(stream_ns[task->stream], link_ns[link]));
    }
    int64_t factor = tasks->contention.slowdown_millionths;
    __extension__ __int128 lost_ns = (__int128)busiest_ns * (factor - DT_MILLION) / factor;
    return compute_ns + (int64_t)lost_ns;
}

/* By task: the least time from the end of its transfer to the end of the step. */
static int64_t *transfer_tails(const dt_tasks *tasks, const int64_t *tail_ns, dt_arena *arena)
{
    int64_t *transfer_tail_ns = DT_NEW(arena, int64_t, tasks->count);
    for (uint32_t t = 0; transfer_tail_ns && t < tasks->count; t++) {
        const dt_task *wait = &tasks->items[t];
        if (wait->awaits != DT_NONE)
            transfer_tail_ns[wait->awaits] =
                dt_max(transfer_tail_ns[wait->awaits], wait->compute_ns + tail_ns[t]);
    }
    return transfer_tail_ns;
}

dt_status dt_bound_find(const dt_simulator *simulator, const dt_tasks *tasks, dt_arena *arena,
                        dt_bound *out, dt_error *err)
{
    dt_bound_view *forwards = &out->views[0];
    dt_bound_view *mirror = &out->views[1];
    if (tasks && !tasks->is_cautious)
        forwards->tasks = *tasks;
    else
        DT_TRY(dt_tasks_build(simulator, (dt_task_rules){0}, arena, &forwards->tasks, err));
    tasks = &forwards->tasks;
    DT_TRY(dt_tasks_mirror(tasks, arena, &mirror->tasks, err));
    forwards->head_ns = dt_heads_find(tasks, arena);
    mirror->head_ns = dt_heads_find(&mirror->tasks, arena);
    if (arena->failed)
        return DT_NO_MEMORY(err);
    forwards->after_transfer_ns = transfer_tails(tasks, mirror->head_ns, arena);
    mirror->after_transfer_ns = transfer_tails(&mirror->tasks, forwards->head_ns, arena);
    relaxation r = {tasks, forwards->head_ns, dt_jackson_new(tasks->count, arena)};
    int64_t *stream_ns = DT_NEW(arena, int64_t, tasks->stream_count);
    if (arena->failed)
        return DT_NO_MEMORY(err);

    int64_t compute_ns = one_stream_bound(&r, 0, mirror->head_ns);
    int64_t bound_ns = compute_ns;
    for (uint32_t stream = 1; stream < tasks->stream_count; stream++)
        bound_ns = dt_max(bound_ns, one_stream_bound(&r, stream, forwards->after_transfer_ns));
    for (dt_link link = DT_HOST_LINK; tasks->contention.wire_ns && link < DT_LINK_COUNT; link++)
        bound_ns = dt_max(bound_ns, one_link_bound(&r, link, forwards->after_transfer_ns));
    if (tasks->contention.slowdown_millionths)
        bound_ns = dt_max(bound_ns, slowdown_bound(tasks, stream_ns));
    out->step_ns = bound_ns;
    out->is_mostly_compute = bound_ns == compute_ns;
    DT_TRY(dt_knapsack_bound(forwards, (dt_known_idle){0}, &out->step_ns, err));
    DT_TRY(dt_knapsack_bound(mirror, (dt_known_idle){0}, &out->step_ns, err));
    out->unlimited_ns = out->step_ns;
    return DT_OK;
}

int64_t dt_bound_idle_ns(const dt_bound *bound, int64_t until_ns)
{
    const dt_bound_view *view = &bound->views[0];
    int64_t idle_ns = until_ns;
    for (uint32_t t = 0; bound->is_mostly_compute && t < view->tasks.count; t++)
        idle_ns -= view->head_ns[t] < until_ns ? view->tasks.items[t].compute_ns : 0;
    return dt_max(0, idle_ns);
}

dt_status dt_lower_bound(const dt_simulator *simulator, int64_t *bound_ns, dt_reach *reaches,
                         dt_error *err)
{
    dt_arena arena = {0};
    dt_bound bound = {0};
    dt_status status = dt_bound_find(simulator, NULL, &arena, &bound, err);
    const dt_bound_view *view = &bound.views[0];
    const dt_tasks *tasks = &view->tasks;
    for (uint32_t t = 0; status == DT_OK && reaches && t < tasks->count; t++)
        if (tasks->items[t].stream)
            reaches[tasks->nodes.items[tasks->nodes.starts[t]]] = (dt_reach){
                view->head_ns[t] + tasks->items[t].transfer_ns, view->after_transfer_ns[t]};
    if (status == DT_OK)
        *bound_ns = bound.step_ns;
    dt_arena_free(&arena);
    return status;
}
