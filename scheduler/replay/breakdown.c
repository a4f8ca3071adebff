/* Gives every moment of a rank's steps to one cause. While nothing runs, the question is whether
 * any work had been launched: if not, the host is the cause, and otherwise the trace shows none. */
#include "core/base/heap.h"
#include "scheduler/replay/recorded_job.h"

enum { BUSY_PARTS = DT_PART_COPIES + 1 };

typedef struct {
    const dt_recorded_rank *rank;
    const dt_traced_work *work;
    dt_slice_visitor *visit;
    void *context;
    /* For each busy part, its work by start, from the first that has not ended. */
    const dt_ranked *next[BUSY_PARTS], *end[BUSY_PARTS];
    int64_t now_ns;
    uint32_t step;
    size_t pending, span, wait; /* the first of each that may still matter */
    int64_t blocked_ns;         /* how far the last synchronisation set the host back */
} sweep;

typedef struct {
    int64_t start_ns, end_ns;
} interval;

/* When a piece of work counts as `part`. It may be empty. */
static interval interval_of(const dt_recorded_rank *rank, uint32_t i, dt_time_part part)
{
    const dt_traced_work *it = &rank->trace->work.items[i];
    if (it->kind != DT_TRACED_COLLECTIVE)
        return part == (it->kind == DT_TRACED_COPY ? DT_PART_COPIES : DT_PART_COMPUTE)
                   ? (interval){it->start_ns, it->end_ns}
                   : (interval){0};
    const int64_t arrived_ns = it->end_ns - rank->collectives[it->detail].net_ns;
    return part == DT_PART_TRANSFER  ? (interval){arrived_ns, it->end_ns}
           : part == DT_PART_WAITING ? (interval){it->start_ns, arrived_ns}
                                     : (interval){0};
}

static void list_work(sweep *s, dt_arena *scratch)
{
    const dt_rank_trace *trace = s->rank->trace;
    dt_ranked *items = DT_NEW(scratch, dt_ranked, trace->work.count + trace->collectives.count);
    dt_ranked *spare = DT_NEW(scratch, dt_ranked, trace->work.count);
    for (int part = 0; part < BUSY_PARTS && !scratch->failed; part++) {
        uint32_t count = 0;
        for (uint32_t i = 0; i < trace->work.count; i++) {
            const interval when = interval_of(s->rank, i, (dt_time_part)part);
            if (when.end_ns > when.start_ns)
                items[count++] = (dt_ranked){when.start_ns, i};
        }
        dt_ranked_sort(items, spare, count);
        s->next[part] = items;
        s->end[part] = items += count;
    }
}

/* Moves on to `until_ns`, and gives the time to `part` in each step that it crosses. */
static void pass(sweep *s, int64_t until_ns, dt_time_part part, uint32_t work)
{
    while (s->now_ns < until_ns && s->step < s->rank->step_count) {
        const int64_t step_end_ns = s->rank->steps[s->step].end_ns;
        const dt_step_slice slice = {s->now_ns, dt_min(until_ns, step_end_ns), s->step, work, part};
        if (slice.end_ns > slice.start_ns)
            s->visit(s->context, &slice);
        s->now_ns = slice.end_ns;
        s->step += slice.end_ns == step_end_ns;
    }
}

/* The loader's next span that has not ended, or one that never starts. */
static interval next_loading(sweep *s)
{
    const dt_rank_trace *trace = s->rank->trace;
    for (; s->span < trace->spans.count; s->span++) {
        const dt_host_span *it = &trace->spans.items[s->span];
        if (it->kind == DT_SPAN_LOADER && it->end_ns > s->now_ns)
            return (interval){it->start_ns, it->end_ns};
    }
    return (interval){INT64_MAX, INT64_MAX};
}

/* A synchronisation lets the device run dry. The pause that follows is its doing, for as long as
 * it had kept the host waiting. */
static void pass_without_launch(sweep *s, int64_t until_ns, dt_time_part otherwise)
{
    const dt_host_wait *waits = s->rank->waits.items;
    for (; s->wait < s->rank->waits.count && waits[s->wait].start_ns < until_ns; s->wait++)
        if (waits[s->wait].is_sync && waits[s->wait].end_ns + DT_USUAL_DELAY_NS >= s->now_ns)
            s->blocked_ns += waits[s->wait].end_ns - waits[s->wait].start_ns;
    while (s->now_ns < until_ns && s->step < s->rank->step_count) {
        const interval loading = next_loading(s);
        const int64_t end_ns = dt_min(until_ns, loading.start_ns);
        const int64_t sync_ns = dt_min(s->blocked_ns, dt_max(end_ns - s->now_ns, 0));
        s->blocked_ns -= sync_ns;
        pass(s, s->now_ns + sync_ns, DT_PART_SYNC, DT_NONE);
        pass(s, end_ns, otherwise, DT_NONE);
        pass(s, dt_min(until_ns, loading.end_ns), DT_PART_LOADER, DT_NONE);
    }
    s->blocked_ns = 0;
}

static void pass_idle(sweep *s, int64_t until_ns)
{
    const dt_rank_trace *trace = s->rank->trace;
    while (s->pending < trace->work.count && s->work[s->pending].start_ns < until_ns)
        s->pending++;
    if (s->pending == trace->work.count || trace->is_on_host) {
        pass_without_launch(s, until_ns, DT_PART_HOST);
        return;
    }
    const dt_traced_work *first = &s->work[s->pending];
    const bool is_unseen =
        first->traits & DT_LAUNCH_UNSEEN && until_ns - s->now_ns > DT_USUAL_DELAY_NS;
    if (dt_issue_ns(first) > s->now_ns)
        pass_without_launch(s, dt_min(dt_issue_ns(first), until_ns),
                            is_unseen ? DT_PART_UNKNOWN : DT_PART_HOST);
    pass(s, until_ns, until_ns - s->now_ns > DT_USUAL_DELAY_NS ? DT_PART_UNKNOWN : DT_PART_HOST,
         DT_NONE);
}

static void pass_next(sweep *s)
{
    int64_t until_ns = s->rank->steps[s->rank->step_count - 1].end_ns;
    for (int k = 0; k < BUSY_PARTS; k++) {
        const dt_time_part part = (dt_time_part)k;
        while (s->next[k] < s->end[k] &&
               interval_of(s->rank, s->next[k]->task, part).end_ns <= s->now_ns)
            s->next[k]++;
        if (s->next[k] == s->end[k])
            continue;
        const uint32_t i = s->next[k]->task;
        if (s->next[k]->key <= s->now_ns) {
            pass(s, dt_min(until_ns, interval_of(s->rank, i, part).end_ns), part, i);
            return;
        }
        until_ns = dt_min(until_ns, s->next[k]->key);
    }
    pass_idle(s, until_ns);
}

void dt_visit_slices(const dt_recorded_rank *rank, dt_slice_visitor *visit, void *context,
                     dt_arena *scratch)
{
    sweep s = {rank, rank->trace->work.items, visit, context, .now_ns = rank->steps[0].start_ns};
    list_work(&s, scratch);
    while (!scratch->failed && s.now_ns < rank->steps[rank->step_count - 1].end_ns)
        pass_next(&s);
}
