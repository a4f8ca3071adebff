#include "scheduler/slack.h"

#include "scheduler/headroom.h"

enum { BISECTIONS = 4, NEGLIGIBLE_PARTS = 200 };

typedef struct {
    const dt_scorer *scorer;
    const dt_tasks *mirror;
    dt_headroom headroom;
    uint32_t *unmet;          /* by task: dependencies not yet taken */
    uint32_t *next_on_stream; /* by task */
    uint32_t *upcoming;       /* by stream: its first transfer that is not taken */
    uint32_t *reversed;  /* the result, written back to front for the pass in the other direction */
    uint32_t *backwards; /* holds it between the two passes */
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

/* Starts each transfer as soon as memory allows. In a mirror, that delays its wait. */
static void start_early(widener *w, const dt_tasks *tasks, const uint32_t *order,
                        int64_t limit_bytes)
{
    dt_headroom_start(&w->headroom, tasks, order);
    for (uint32_t s = 0; s < tasks->stream_count; s++)
        w->upcoming[s] = DT_NONE;
    for (uint32_t position = tasks->count; position-- > 0;) {
        uint32_t t = order[position];
        w->unmet[t] = dt_lists_length(tasks->before, t);
        w->next_on_stream[t] = w->upcoming[tasks->items[t].stream];
        w->upcoming[tasks->items[t].stream] = t;
    }
    for (w->left_count = tasks->count; w->left_count > 0;) {
        uint32_t front = order[w->headroom.front];
        for (uint32_t s = 1; s < tasks->stream_count; s++)
            for (uint32_t t = w->upcoming[s]; t != DT_NONE && w->unmet[t] == 0 &&
                                              tasks->items[t].compute_ns == 0 &&
                                              take(w, tasks, t, limit_bytes);)
                t = w->upcoming[s];
        if (!w->headroom.is_taken[front])
            (void)take(w, tasks, front, limit_bytes);
    }
}

/* Returns the result's step under stress. */
static int64_t widen(widener *w, const uint32_t *order, int64_t limit_bytes, dt_candidate *result)
{
    w->reversed = w->backwards;
    start_early(w, w->scorer->tasks, order, limit_bytes);
    w->reversed = result->order;
    start_early(w, w->mirror, w->backwards, limit_bytes);
    result->peak_bytes = w->headroom.peak_bytes;
    result->step_ns = dt_scorer_step(w->scorer, result->order);
    return dt_scorer_stressed_step(w->scorer, result->order);
}

/* Slack below the order's own peak is free. Above it, the lowest peak is sought that does nearly as
 * well under stress as the whole limit. */
static void add_slack(widener *w, int64_t limit_bytes, dt_candidate *tight, dt_candidate *trial,
                      dt_candidate *best)
{
    const dt_tasks *tasks = w->scorer->tasks;
    dt_candidate_copy(tasks, best, tight);
    int64_t stressed_ns = widen(w, tight->order, tight->peak_bytes, best);
    if (limit_bytes == tight->peak_bytes)
        return;
    int64_t wanted_ns = widen(w, tight->order, limit_bytes, trial);
    wanted_ns += wanted_ns / NEGLIGIBLE_PARTS;
    if (stressed_ns <= wanted_ns && trial->step_ns == best->step_ns)
        return;
    dt_candidate_copy(tasks, trial, best);
    int64_t low_bytes = tight->peak_bytes;
    for (int attempt = 0; attempt < BISECTIONS && low_bytes < best->peak_bytes; attempt++) {
        int64_t middle_bytes = low_bytes + (best->peak_bytes - low_bytes) / 3;
        if (widen(w, tight->order, middle_bytes, trial) <= wanted_ns &&
            trial->step_ns == best->step_ns)
            dt_candidate_copy(tasks, trial, best);
        else
            low_bytes = middle_bytes;
    }
}

dt_status dt_slack_add(const dt_scorer *scorer, const dt_tasks *mirror, int64_t limit_bytes,
                       dt_candidate *best, dt_error *err)
{
    const dt_tasks *tasks = scorer->tasks;
    dt_arena arena = {0};
    widener w = {
        .scorer = scorer,
        .mirror = mirror,
        .unmet = DT_NEW(&arena, uint32_t, tasks->count),
        .next_on_stream = DT_NEW(&arena, uint32_t, tasks->count),
        .upcoming = DT_NEW(&arena, uint32_t, tasks->stream_count),
        .backwards = DT_NEW(&arena, uint32_t, tasks->count),
    };
    dt_headroom_init(&w.headroom, tasks, &arena);
    dt_candidate tight = {.order = DT_NEW(&arena, uint32_t, tasks->count)};
    dt_candidate trial = {.order = DT_NEW(&arena, uint32_t, tasks->count)};
    bool failed = arena.failed;
    if (!failed)
        add_slack(&w, limit_bytes, &tight, &trial, best);
    dt_arena_free(&arena);
    return failed ? DT_NO_MEMORY(err) : DT_OK;
}
