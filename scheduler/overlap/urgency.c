#include "scheduler/overlap/urgency.h"

#include "core/base/number.h"

#include <string.h>

enum { JITTERED_TASKS = 8 };

/* A task's gate is the only transfer that it depends on. Otherwise it is DT_NONE, or this. */
#define SEVERAL_GATES (DT_NONE - 1)

dt_urgency dt_urgency_new(const dt_tasks *tasks, dt_arena *arena)
{
    return (dt_urgency){
        .tail_ns = DT_NEW(arena, int64_t, tasks->count),
        .queue_ns = DT_NEW(arena, int64_t, tasks->stream_count),
        .gate = DT_NEW(arena, uint32_t, tasks->count),
        .unlocked_ns = DT_NEW(arena, int64_t, tasks->count),
        .openers = DT_NEW(arena, dt_ranked, tasks->transfer_count),
        .spare = DT_NEW(arena, dt_ranked, tasks->transfer_count),
    };
}

static int64_t tail_through_successors(const dt_urgency *urgency, const dt_tasks *tasks, uint32_t t)
{
    int64_t tail_ns = 0;
    DT_EACH (later, tasks->after, t) {
        int64_t between_ns = tasks->items[*later].awaits == t ? tasks->items[t].transfer_ns : 0;
        tail_ns = dt_max(tail_ns, between_ns + urgency->tail_ns[*later]);
    }
    return tail_ns;
}

void dt_urgency_from_order(dt_urgency *urgency, const dt_tasks *tasks, const uint32_t *guide,
                           dt_queues queues, dt_random *jitter)
{
    int64_t *queue_ns = urgency->queue_ns;
    memset(queue_ns, 0, tasks->stream_count * sizeof *queue_ns);
    uint64_t jitter_period = tasks->count / JITTERED_TASKS + 3;
    int64_t longest_ns = 0;
    for (uint32_t t = 0; jitter && t < tasks->count; t++)
        longest_ns = dt_max(longest_ns, tasks->items[t].compute_ns + tasks->items[t].transfer_ns);

    for (uint32_t position = tasks->count; position-- > 0;) {
        uint32_t t = guide[position];
        const dt_task *task = &tasks->items[t];
        int64_t tail_ns = tail_through_successors(urgency, tasks, t);
        if (task->stream && queues != DT_NO_TRANSFER_QUEUES)
            tail_ns = queue_ns[task->stream] =
                dt_max(tail_ns, queue_ns[task->stream] + task->transfer_ns);
        tail_ns += task->compute_ns;
        if (task->compute_ns > 0 && queues != DT_NO_COMPUTE_QUEUE)
            tail_ns = queue_ns[0] = dt_max(tail_ns, queue_ns[0] + task->compute_ns);
        if (jitter && dt_random_below(jitter, jitter_period) == 0)
            tail_ns += (int64_t)dt_random_below(jitter, (uint64_t)longest_ns * 3 + 1);
        urgency->tail_ns[t] = tail_ns;
    }
}

/* Also sums, for each transfer, the compute that needs it alone. */
static void find_gates(dt_urgency *urgency, const dt_tasks *tasks)
{
    for (uint32_t position = 0; position < tasks->count; position++) {
        uint32_t t = dt_tasks_natural(tasks, position);
        uint32_t gate = tasks->items[t].awaits;
        DT_EACH (earlier, tasks->before, t) {
            uint32_t other = urgency->gate[*earlier];
            if (other != DT_NONE && other != gate)
                gate = gate == DT_NONE ? other : SEVERAL_GATES;
        }
        urgency->gate[t] = gate;
        urgency->unlocked_ns[t] = 0;
        if (gate < SEVERAL_GATES)
            urgency->unlocked_ns[gate] += tasks->items[t].compute_ns;
    }
}

/* The share of its time that compute would idle if only the other streams' openers gave it work. */
static double idle_share(const dt_urgency *urgency, const dt_tasks *tasks, uint32_t count,
                         uint32_t own_stream)
{
    double idle = 1;
    for (uint32_t stream = 1; stream < tasks->stream_count; stream++) {
        int64_t unlocked_ns = 0;
        int64_t transfer_ns = 1;
        for (uint32_t k = 0; k < count && stream != own_stream; k++) {
            uint32_t t = urgency->openers[k].task;
            unlocked_ns += tasks->items[t].stream == stream ? urgency->unlocked_ns[t] : 0;
            transfer_ns += tasks->items[t].stream == stream ? tasks->items[t].transfer_ns : 0;
        }
        idle -= (double)unlocked_ns / (double)transfer_ns;
    }
    return idle > 0 ? idle : 0;
}

/* The most compute for their time first. Those that are about equal stay as they are. */
static void sort_by_yield(dt_urgency *urgency, const dt_tasks *tasks, uint32_t count)
{
    for (dt_ranked *it = urgency->openers; it < urgency->openers + count; it++)
        it->key = -urgency->unlocked_ns[it->task] / (tasks->items[it->task].transfer_ns / 16 + 1);
    dt_ranked_sort(urgency->openers, urgency->spare, count);
}

void dt_urgency_open_with_short_transfers(dt_urgency *urgency, const dt_tasks *tasks, int share,
                                          bool counts_other_streams)
{
    find_gates(urgency, tasks);
    int64_t *tail_ns = urgency->tail_ns;
    uint32_t count = 0;
    for (uint32_t t = 0; t < tasks->count; t++)
        if (tasks->items[t].stream && urgency->gate[t] == DT_NONE)
            urgency->openers[count++] = (dt_ranked){-tail_ns[t], t};
    dt_ranked_sort(urgency->openers, urgency->spare, count);

    /* The transfer to hide is the one that the most work hangs on. */
    uint32_t target = DT_NONE;
    int64_t target_path_ns = -1;
    for (uint32_t k = 0; k < count; k++) {
        uint32_t t = urgency->openers[k].task;
        int64_t path_ns = tail_through_successors(urgency, tasks, t);
        if (path_ns > target_path_ns) {
            target = t;
            target_path_ns = path_ns;
        }
    }
    if (target == DT_NONE)
        return;
    uint32_t stream = tasks->items[target].stream;
    double idle = counts_other_streams ? idle_share(urgency, tasks, count, stream) : 1;
    if (counts_other_streams)
        sort_by_yield(urgency, tasks, count);
    int64_t uncovered_ns = (int64_t)((double)tasks->items[target].transfer_ns * idle) * share / 8;
    bool changed = false;
    for (uint32_t k = 0; k < count && uncovered_ns > 0; k++) {
        uint32_t t = urgency->openers[k].task;
        int64_t gain_ns =
            urgency->unlocked_ns[t] - (int64_t)((double)tasks->items[t].transfer_ns * idle);
        if (t == target || tasks->items[t].stream != stream || gain_ns <= 0)
            continue;
        changed |= tail_ns[t] <= tail_ns[target];
        tail_ns[t] = dt_max(tail_ns[t], tail_ns[target] + 1);
        uncovered_ns -= gain_ns;
    }
    for (uint32_t position = tasks->count; changed && position-- > 0;) {
        uint32_t t = dt_tasks_natural(tasks, position);
        tail_ns[t] = dt_max(tail_ns[t], tasks->items[t].compute_ns +
                                            tail_through_successors(urgency, tasks, t));
    }
}
