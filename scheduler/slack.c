#include "scheduler/slack.h"

#include "core/number.h"
#include "scheduler/headroom.h"

typedef struct {
    dt_headroom headroom;
    uint32_t *unmet;          /* by task: dependencies not yet taken */
    uint32_t *next_on_stream; /* by task */
    uint32_t *upcoming;       /* by stream: its first transfer that is not taken */
    int64_t *compute_before_ns;
    uint32_t *reversed; /* the result, written back to front for the pass in the other direction */
    uint32_t left_count;
} widener;

static bool take(widener *w, const dt_tasks *tasks, uint32_t t, int64_t limit_bytes)
{
    uint32_t blocker;
    if (!dt_headroom_take(&w->headroom, t, limit_bytes, &blocker))
        return false;
    w->reversed[--w->left_count] = t;
    w->upcoming[tasks->items[t].stream] = w->next_on_stream[t];
    DT_EACH (later, tasks->after, t)
        w->unmet[*later]--;
    return true;
}

/* Moves each transfer ahead of at most `lead_ns` of compute. In a mirror, that delays waits. */
static void start_early(widener *w, const dt_tasks *tasks, const uint32_t *order,
                        int64_t limit_bytes, int64_t lead_ns)
{
    dt_headroom_start(&w->headroom, tasks, order);
    for (uint32_t s = 0; s < tasks->stream_count; s++)
        w->upcoming[s] = DT_NONE;
    int64_t compute_ns = 0;
    for (uint32_t position = tasks->count; position-- > 0;) {
        uint32_t t = order[position];
        w->unmet[t] = dt_lists_length(tasks->before, t);
        w->next_on_stream[t] = w->upcoming[tasks->items[t].stream];
        w->upcoming[tasks->items[t].stream] = t;
        w->compute_before_ns[t] = compute_ns -= tasks->items[t].compute_ns;
    }
    for (w->left_count = tasks->count; w->left_count > 0;) {
        uint32_t front = order[w->headroom.front];
        int64_t reach_ns = w->compute_before_ns[front] + lead_ns;
        for (uint32_t s = 1; s < tasks->stream_count; s++)
            for (uint32_t t = w->upcoming[s];
                 t != DT_NONE && w->unmet[t] == 0 && tasks->items[t].compute_ns == 0 &&
                 w->compute_before_ns[t] <= reach_ns && take(w, tasks, t, limit_bytes);)
                t = w->upcoming[s];
        if (!w->headroom.is_taken[front])
            (void)take(w, tasks, front, limit_bytes);
    }
}

dt_status dt_slack_widen(const dt_tasks *tasks, const dt_tasks *mirror, int64_t limit_bytes,
                         uint32_t *order, int64_t *peak_bytes, dt_error *err)
{
    dt_arena arena = {0};
    uint32_t *backwards = DT_NEW(&arena, uint32_t, tasks->count);
    widener w = {
        .unmet = DT_NEW(&arena, uint32_t, tasks->count),
        .next_on_stream = DT_NEW(&arena, uint32_t, tasks->count),
        .upcoming = DT_NEW(&arena, uint32_t, tasks->stream_count),
        .compute_before_ns = DT_NEW(&arena, int64_t, tasks->count),
    };
    dt_headroom_init(&w.headroom, tasks, &arena);
    bool failed = arena.failed;
    if (!failed) {
        /* Enough for any one transfer to take twice its estimate. */
        int64_t lead_ns = 0;
        for (uint32_t t = 0; t < tasks->count; t++)
            lead_ns = dt_max(lead_ns, tasks->items[t].transfer_ns);
        w.reversed = backwards;
        start_early(&w, tasks, order, limit_bytes, lead_ns);
        w.reversed = order;
        start_early(&w, mirror, backwards, limit_bytes, lead_ns);
        *peak_bytes = w.headroom.peak_bytes;
    }
    dt_arena_free(&arena);
    return failed ? DT_NO_MEMORY(err) : DT_OK;
}
