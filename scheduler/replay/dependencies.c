/* Infers what a rank's work and its host waited for. Work that starts late, just as work on another
 * stream ends, waited for that. So did a synchronisation that returns just then. Further edges are
 * assumed around collectives, but only where the recorded times allow them.
 *
 * The host's threads count as one, as the main thread stands still while autograd's runs. */
#include "core/base/lists.h"
#include "core/base/sort_in_place.h"
#include "core/base/statistics.h"
#include "scheduler/replay/recorded_job.h"

#include <stdlib.h>
#include <string.h>

enum {
    OVERLAP_NS = 3000,      /* by which work may seem to start before its cause has ended */
    LEAST_DELAY_NS = 10000, /* that calls for a cause */
    MOST_SKEW_NS = 200000,  /* between the clocks of the host and the device */
    LONG_COPY_CALL_NS = 100000,
    LEAST_GLOO_WAIT_NS = 200000,
    DEEP_QUEUE = 256,   /* launches; CUDA holds about a thousand, with their events */
    HELD_PER_WAIT = 64, /* of the launches that a full queue holds up, one waits for them all */
    IF_WORST = 1 << DT_ASSUME_WORST,
    UNLESS_BEST = IF_WORST | 1 << DT_ASSUME_LIKELY,
    ALWAYS = UNLESS_BEST | 1 << DT_ASSUME_BEST,
};

typedef struct {
    int64_t sum_ns, count;
} mean;

typedef struct {
    dt_recorded_rank *rank;
    dt_traced_work *work;
    uint32_t count, stream_count, main_stream;
    dt_lists streams;                         /* the work of each */
    uint32_t launched[DT_MAX_TRACED_STREAMS]; /* so far, on each */
    uint32_t awaited[DT_MAX_TRACED_STREAMS];  /* likewise, at the last wait for the whole device */
    uint32_t held_count;
    mean latency, gap, lag;
    bool failed;
} inference;

static void add_edge(inference *s, uint32_t work, uint32_t follows, unsigned assumptions)
{
    if (work < s->count && follows != DT_NONE)
        s->failed |= !DT_APPEND(s->rank->edges, (dt_stream_edge){work, follows, assumptions});
}

static void add_wait(inference *s, dt_host_wait wait)
{
    wait.end_ns = dt_max(wait.end_ns, wait.start_ns);
    s->failed |= !DT_APPEND(s->rank->waits, wait);
}

static const uint32_t *work_on(const inference *s, uint32_t stream)
{
    return s->streams.items + s->streams.starts[stream];
}

static uint32_t last_launched(const inference *s, uint32_t stream)
{
    return s->launched[stream] ? work_on(s, stream)[s->launched[stream] - 1] : DT_NONE;
}

/* Of the work launched so far on other streams than `except`, the last to end by then. */
static uint32_t last_ended(const inference *s, int64_t time_ns, uint32_t except)
{
    uint32_t found = DT_NONE;
    for (uint32_t stream = 0; stream < s->stream_count; stream++) {
        const uint32_t *items = work_on(s, stream);
        uint32_t low = 0;
        for (uint32_t high = stream == except ? 0 : s->launched[stream]; low < high;) {
            const uint32_t middle = low + (high - low) / 2;
            if (s->work[items[middle]].end_ns <= time_ns)
                low = middle + 1;
            else
                high = middle;
        }
        if (low && (found == DT_NONE || s->work[items[low - 1]].end_ns > s->work[found].end_ns))
            found = items[low - 1];
    }
    return found;
}

/* How much work was launched before a time. */
static uint32_t launched_before(const inference *s, int64_t time_ns)
{
    uint32_t low = 0;
    for (uint32_t high = s->count; low < high;) {
        const uint32_t middle = low + (high - low) / 2;
        if (s->work[middle].call_ns < time_ns)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static void take_sync(inference *s, const dt_host_span *span, uint32_t launched)
{
    /* If launches go on meanwhile, the thread that waits is not the one that matters. */
    if (launched == 0 || (launched < s->count && s->work[launched].call_ns < span->end_ns))
        return;
    const int64_t skew_ns = dt_min((span->end_ns - span->start_ns) / 20, MOST_SKEW_NS);
    const int64_t limit_ns = span->end_ns + dt_max(skew_ns, OVERLAP_NS);
    const uint32_t last = last_ended(s, limit_ns, DT_NONE);
    const bool blocks = last != DT_NONE && s->work[last].end_ns > span->start_ns;
    if (span->kind == DT_SPAN_FREE && !blocks)
        return;
    dt_host_wait wait = {span->start_ns, span->start_ns, launched, DT_NONE, true};
    if (blocks)
        wait = (dt_host_wait){span->start_ns, dt_min(s->work[last].end_ns, span->end_ns), launched,
                              last, true};
    else if (span->kind == DT_SPAN_STREAM_SYNC && s->work[launched - 1].end_ns <= limit_ns)
        wait.awaits = launched - 1;
    if (span->kind != DT_SPAN_FREE) /* the call has no other work, so any more is not kept */
        wait.end_ns = dt_max(wait.end_ns, span->end_ns - DT_USUAL_DELAY_NS);
    if (wait.awaits != DT_NONE || wait.end_ns > wait.start_ns)
        add_wait(s, wait);
    for (uint32_t k = 0; k < s->stream_count && span->kind >= DT_SPAN_DEVICE_SYNC; k++) {
        const uint32_t other = last_launched(s, k);
        if (s->launched[k] > s->awaited[k] && s->work[other].end_ns <= limit_ns)
            add_wait(s, (dt_host_wait){wait.end_ns, wait.end_ns, launched, other, true});
        s->awaited[k] = s->launched[k];
    }
}

/* A launch that finds the device's queue full returns only once there is room. */
static void take_full_queue(inference *s, uint32_t i)
{
    dt_traced_work *it = &s->work[i];
    const uint32_t depth = s->launched[it->stream];
    const int64_t usual_return_ns = it->call_ns + s->rank->call_ns;
    const bool repeats_call = i > 0 && it->call_ns == it[-1].call_ns; /* as a graph's kernels do */
    if (depth < DEEP_QUEUE || repeats_call || it->return_ns < usual_return_ns + LEAST_DELAY_NS ||
        s->work[work_on(s, it->stream)[depth - DEEP_QUEUE]].end_ns <= it->call_ns)
        return;
    it->traits |= DT_LAUNCH_HELD;
    if (s->held_count++ % HELD_PER_WAIT == 0)
        add_wait(s, (dt_host_wait){usual_return_ns, it->return_ns, i,
                                   last_ended(s, it->return_ns, DT_NONE), false});
}

static void add_to_mean(mean *it, int64_t delay_ns)
{
    if (llabs(delay_ns) <= DT_USUAL_DELAY_NS)
        *it = (mean){it->sum_ns + delay_ns, it->count + 1};
}

/* The work on another stream whose end explains why this started late; or DT_NONE. */
static uint32_t find_cause(const inference *s, const dt_traced_work *it, int64_t ready_ns)
{
    if (it->start_ns - ready_ns <= LEAST_DELAY_NS)
        return DT_NONE;
    const uint32_t cause = last_ended(s, it->start_ns + OVERLAP_NS, it->stream);
    const int64_t end_ns = cause == DT_NONE ? ready_ns : s->work[cause].end_ns;
    return end_ns > ready_ns &&
                   it->start_ns - end_ns <= dt_max(DT_USUAL_DELAY_NS, end_ns - ready_ns)
               ? cause
               : DT_NONE;
}

/* A copy that ends inside its call holds the host up until then. Either the device kept it waiting
 * from the call's start, or the host was still preparing it. */
static void take_blocking_copy(inference *s, uint32_t i, int64_t free_ns)
{
    dt_traced_work *it = &s->work[i];
    const bool is_long = it->return_ns - it->call_ns > LONG_COPY_CALL_NS;
    if (it->kind != DT_TRACED_COPY || it->end_ns > it->return_ns ||
        it->traits & DT_LAUNCH_OF_GRAPH || !(is_long || it->traits & DT_LAUNCH_MAY_BLOCK) ||
        (i + 1 < s->count && it[1].call_ns < it->end_ns))
        return;
    const uint32_t cause = find_cause(s, it, dt_max(it->call_ns, free_ns));
    const int64_t ready_ns = cause == DT_NONE ? free_ns : s->work[cause].end_ns;
    if (ready_ns > it->call_ns && it->start_ns - ready_ns <= ready_ns - it->call_ns)
        it->return_ns = it->call_ns;
    add_wait(s, (dt_host_wait){dt_issue_ns(it), it->end_ns, i + 1, i, true});
}

/* A collective waits for the stream that made its input. Other work on a side stream tends to. */
static void assume_input(inference *s, uint32_t i, uint32_t cause)
{
    const dt_traced_work *it = &s->work[i];
    if (i == 0 || it[-1].stream == it->stream)
        return;
    uint32_t input = it[-1].end_ns <= it->start_ns + OVERLAP_NS ? i - 1 : DT_NONE;
    if (it->kind != DT_TRACED_COLLECTIVE) {
        const bool is_aside = it->stream != s->main_stream && it->kind == DT_TRACED_COMPUTE;
        if (input != cause)
            add_edge(s, i, input, is_aside ? UNLESS_BEST : IF_WORST);
        return;
    }
    const uint32_t on_main = last_launched(s, s->main_stream);
    if (input == DT_NONE || it[-1].kind == DT_TRACED_COLLECTIVE)
        input = on_main != DT_NONE && it->stream != s->main_stream &&
                        s->work[on_main].end_ns <= it->start_ns + OVERLAP_NS
                    ? on_main
                    : DT_NONE;
    if (input != cause)
        add_edge(s, i, input, ALWAYS);
}

static void take_work(inference *s, uint32_t i)
{
    dt_traced_work *it = &s->work[i];
    const uint32_t before = last_launched(s, it->stream);
    const int64_t free_ns = before == DT_NONE ? INT64_MIN : s->work[before].end_ns;
    const size_t wait_count = s->rank->waits.count;
    take_blocking_copy(s, i, free_ns);
    if (s->rank->waits.count == wait_count)
        take_full_queue(s, i);
    const int64_t issue_ns = dt_issue_ns(it);
    const uint32_t cause = find_cause(s, it, dt_max(issue_ns, free_ns));
    add_edge(s, i, cause, ALWAYS);
    if (cause != DT_NONE)
        add_to_mean(&s->lag, it->start_ns - s->work[cause].end_ns);
    else if (free_ns > issue_ns)
        add_to_mean(&s->gap, it->start_ns - free_ns);
    else if (!(it->traits & DT_LAUNCH_UNSEEN))
        add_to_mean(&s->latency, it->start_ns - issue_ns);
    assume_input(s, i, cause);
    s->launched[it->stream]++;
}

static void follow_device(inference *s)
{
    const dt_host_span *span = s->rank->trace->spans.items;
    size_t spans_left = s->rank->trace->spans.count;
    for (uint32_t i = 0; i <= s->count; i++) {
        for (; spans_left > 0 && (i == s->count || (span->start_ns <= s->work[i].call_ns &&
                                                    span->start_ns < s->work[i].return_ns));
             span++, spans_left--)
            if (span->kind >= DT_SPAN_STREAM_SYNC)
                take_sync(s, span, i);
        if (i < s->count)
            take_work(s, i);
    }
}

/* Waiting for gloo leaves only a pause between operators, in which the collective ends. Its threads
 * have one delay, the time that they take to wake. */
static void follow_gloo(inference *s)
{
    const dt_rank_trace *trace = s->rank->trace;
    for (size_t c = 0; c < trace->collectives.count; c++) {
        const uint32_t i = trace->collectives.items[c].work;
        const uint32_t before = last_launched(s, s->work[i].stream);
        const int64_t ready_ns =
            dt_max(s->work[i].call_ns, before == DT_NONE ? INT64_MIN : s->work[before].end_ns);
        s->gap =
            (mean){s->gap.sum_ns + dt_max(s->work[i].start_ns - ready_ns, 0), s->gap.count + 1};
        s->launched[s->work[i].stream]++;
        const int64_t end_ns = s->work[i].end_ns;
        const uint32_t launched = (uint32_t)dt_max(launched_before(s, end_ns), i + 1);
        const dt_traced_work *last = &s->work[launched - 1];
        const int64_t idle_ns = last->kind == DT_TRACED_COMPUTE ? last->end_ns : last->call_ns;
        const int64_t resumed_ns = launched < s->count ? last[1].call_ns : end_ns;
        if (end_ns - idle_ns >= dt_max(LEAST_GLOO_WAIT_NS, (resumed_ns - end_ns) / 4))
            add_wait(s, (dt_host_wait){idle_ns, end_ns, launched, i, false});
    }
}

/* The first work on the main stream from number `first` on that starts no sooner than `time_ns`. */
static uint32_t first_on_main(const inference *s, uint32_t first, int64_t time_ns)
{
    const uint32_t *items = work_on(s, s->main_stream);
    const uint32_t count = dt_lists_length(s->streams, s->main_stream);
    uint32_t low = 0;
    for (uint32_t high = count; low < high;) {
        const uint32_t middle = low + (high - low) / 2;
        if (items[middle] < first || s->work[items[middle]].start_ns < time_ns)
            low = middle + 1;
        else
            high = middle;
    }
    return low < count ? items[low] : DT_NONE;
}

/* A collective that ended before the next kernel is probably waited for there. Otherwise a gather
 * is needed about when the next one is launched, and a reduction by the optimizer. */
static void assume_consumers(inference *s, const dt_job_trace *job)
{
    const dt_rank_trace *trace = s->rank->trace;
    const uint32_t gather = dt_names_find(&job->texts, "all_gather", strlen("all_gather"));
    uint32_t next_gather = DT_NONE, optimizer = DT_NONE;
    size_t span = trace->spans.count;
    for (size_t c = trace->collectives.count; c-- > 0;) {
        const dt_traced_collective *collective = &trace->collectives.items[c];
        const uint32_t i = collective->work, step = s->rank->collectives[c].step;
        for (; span > 0 && trace->spans.items[span - 1].start_ns > s->work[i].call_ns; span--)
            if (trace->spans.items[span - 1].kind == DT_SPAN_OPTIMIZER)
                optimizer = launched_before(s, trace->spans.items[span - 1].start_ns);
        const uint32_t latest = step == DT_NONE ? s->count : s->rank->steps[step].work_end;
        uint32_t likely = (uint32_t)dt_min(latest, optimizer);
        if (gather != DT_NONE && collective->name == gather) {
            likely = next_gather < likely ? next_gather : i;
            next_gather = i;
        }
        const int64_t end_ns = s->work[i].end_ns - OVERLAP_NS;
        const uint32_t first = first_on_main(s, i + 1, end_ns);
        if (s->work[i].stream == s->main_stream || first == DT_NONE)
            continue;
        const bool is_next = first == first_on_main(s, i + 1, INT64_MIN);
        add_edge(s, first, i, is_next ? UNLESS_BEST : IF_WORST);
        if (!is_next)
            add_edge(s, first_on_main(s, (uint32_t)dt_max(likely, first), end_ns), i,
                     1 << DT_ASSUME_LIKELY);
        add_edge(s, first_on_main(s, latest, end_ns), i, 1 << DT_ASSUME_BEST);
    }
}

static void survey(inference *s, dt_arena *scratch)
{
    enum { SAMPLED_CALLS = 1024 };
    int64_t busy_ns[DT_MAX_TRACED_STREAMS] = {0}, calls_ns[SAMPLED_CALLS];
    size_t call_count = 0;
    uint32_t *stream_of = DT_NEW(scratch, uint32_t, s->count);
    for (uint32_t i = 0; stream_of && i < s->count; i++) {
        const dt_traced_work *it = &s->work[i];
        stream_of[i] = it->stream;
        busy_ns[it->stream] += it->kind == DT_TRACED_COMPUTE ? dt_traced_ns(it) : 0;
        if (busy_ns[it->stream] > busy_ns[s->main_stream])
            s->main_stream = it->stream;
        const bool has_room = i < DEEP_QUEUE || it[-DEEP_QUEUE].end_ns <= it->call_ns;
        if (has_room && call_count < SAMPLED_CALLS && !(it->traits & DT_LAUNCH_UNSEEN))
            calls_ns[call_count++] = it->return_ns - it->call_ns;
    }
    s->rank->call_ns = call_count ? dt_median(calls_ns, call_count) : 0;
    if (stream_of)
        s->streams = dt_lists_group(scratch, stream_of, s->count, s->stream_count);
}

static bool edge_comes_before(const void *left, const void *right)
{
    const dt_stream_edge *a = left, *b = right;
    return a->work != b->work ? a->work < b->work : a->follows < b->follows;
}

static bool wait_comes_before(const void *left, const void *right)
{
    const dt_host_wait *a = left, *b = right;
    if (a->launched != b->launched)
        return a->launched < b->launched;
    return a->start_ns != b->start_ns ? a->start_ns < b->start_ns : a->end_ns < b->end_ns;
}

bool dt_infer_dependencies(dt_recorded_rank *rank, const dt_job_trace *job, dt_arena *scratch)
{
    inference s = {.rank = rank,
                   .work = rank->trace->work.items,
                   .count = (uint32_t)rank->trace->work.count,
                   .stream_count = rank->trace->stream_count};
    survey(&s, scratch);
    if (!s.streams.starts || scratch->failed)
        return false;
    (rank->trace->is_on_host ? follow_gloo : follow_device)(&s);
    assume_consumers(&s, job);
    dt_sort_in_place(rank->edges.items, rank->edges.count, sizeof(dt_stream_edge),
                     edge_comes_before);
    dt_sort_in_place(rank->waits.items, rank->waits.count, sizeof(dt_host_wait), wait_comes_before);
    rank->gap_ns = s.gap.sum_ns / dt_max(s.gap.count, 1);
    rank->latency_ns = s.latency.count ? s.latency.sum_ns / s.latency.count : rank->gap_ns;
    rank->lag_ns = s.lag.count ? s.lag.sum_ns / s.lag.count : rank->gap_ns;
    return !s.failed;
}
