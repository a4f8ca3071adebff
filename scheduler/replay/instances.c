/* Matches the ranks' collectives. An instance ends at about the same time on all its ranks, so the
 * shortest of its kernels is its transfer, and the rest of each other is waiting. The same fact
 * aligns the ranks' clocks. A match whose kernels then never ran at once is dropped. */
#include "core/base/heap.h"
#include "core/base/sort_in_place.h"
#include "core/base/statistics.h"
#include "scheduler/replay/recorded_job.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CLOCK_DRIFT_NS = 200000 };

typedef struct {
    int64_t net_ns, latest_start_ns, earliest_end_ns;
    int64_t reference_ns; /* its end on the first rank that was aligned; else INT64_MAX */
    double solo_sum_ns;
    uint32_t member_count, last_rank;
    bool is_refuted;
} instance;

/* Calls that look alike are matched in their order within a step. */
typedef struct {
    uint32_t rank, step;
    int64_t count;
} tally;

typedef struct {
    dt_recorded_job *job;
    dt_names likenesses, keys;
    DT_VECTOR(tally) tallies;      /* by likeness */
    DT_VECTOR(instance) instances; /* by key */
    bool failed;
} matcher;

static bool is_named(const dt_job_trace *job, const dt_traced_collective *it, const char *name)
{
    return it->name != DT_NONE && strcmp(dt_job_trace_spell(job, it->name), name) == 0;
}

double dt_bus_bytes(const dt_job_trace *job, const dt_traced_collective *collective)
{
    const double bytes = (double)dt_max(collective->bytes, 0);
    const double others = collective->ranks > 0 ? 1 - 1 / (double)collective->ranks : 1;
    if (is_named(job, collective, "all_reduce"))
        return 2 * others * bytes;
    const bool is_divided = is_named(job, collective, "all_gather") ||
                            is_named(job, collective, "reduce_scatter") ||
                            is_named(job, collective, "all_to_all");
    return is_divided ? others * bytes : bytes;
}

static const dt_traced_work *work_of(const dt_recorded_rank *rank, size_t collective)
{
    return &rank->trace->work.items[rank->trace->collectives.items[collective].work];
}

static uint32_t find_instance(matcher *m, uint32_t r, size_t c)
{
    const dt_job_trace *job = &m->job->trace;
    const dt_recorded_rank *rank = &m->job->ranks[r];
    const dt_traced_collective *it = &rank->trace->collectives.items[c];
    const dt_recorded_collective *own = &rank->collectives[c];
    const bool sizes_differ = own->is_pairwise || is_named(job, it, "all_to_all");
    char key[96];
    int length = snprintf(key, sizeof key, "%x %x %" PRId64, it->group,
                          own->is_pairwise ? DT_NONE : it->name, sizes_differ ? 0 : it->bytes);
    const uint32_t likeness = dt_names_add(&m->likenesses, key, (size_t)length);
    if (likeness == DT_NONE ||
        (likeness == m->tallies.count && !DT_APPEND(m->tallies, (tally){.rank = DT_NONE})))
        return DT_NONE;
    tally *seen = &m->tallies.items[likeness];
    if (seen->rank != r || seen->step != own->step)
        *seen = (tally){r, own->step, 0};
    if (it->sequence >= 0 && !own->is_pairwise)
        length = snprintf(key, sizeof key, "%x %" PRId64, likeness, it->sequence);
    else
        length = snprintf(key, sizeof key, "%x %" PRId64 " %" PRId64, likeness,
                          rank->steps[own->step].number, seen->count++);
    const uint32_t number = dt_names_add(&m->keys, key, (size_t)length);
    const instance blank = {INT64_MAX, INT64_MIN, INT64_MAX, INT64_MAX, .last_rank = DT_NONE};
    return number == m->instances.count && !DT_APPEND(m->instances, blank) ? DT_NONE : number;
}

static void match_rank(matcher *m, uint32_t r)
{
    dt_recorded_rank *rank = &m->job->ranks[r];
    const dt_job_trace *job = &m->job->trace;
    uint32_t step = 0;
    for (size_t c = 0; c < rank->trace->collectives.count && !m->failed; c++) {
        const dt_traced_collective *it = &rank->trace->collectives.items[c];
        const dt_traced_work *work = work_of(rank, c);
        while (step < rank->step_count && it->work >= rank->steps[step].work_end)
            step++;
        const bool is_in_step = step < rank->step_count && work->end_ns >= rank->steps[0].start_ns;
        dt_recorded_collective *own = &rank->collectives[c];
        *own = (dt_recorded_collective){
            .net_ns = dt_traced_ns(work),
            .instance = DT_NONE,
            .step = is_in_step ? step : DT_NONE,
            .is_complete = it->ranks == 1,
            .is_pairwise = is_named(job, it, "send") || is_named(job, it, "recv") ||
                           is_named(job, it, "send_recv"),
        };
        const bool is_earlier = work->call_ns < rank->steps[0].start_ns ||
                                (rank->sees_launches && work->traits & DT_LAUNCH_UNSEEN);
        if (!is_in_step || is_earlier || own->is_complete || m->job->rank_count == 1)
            continue;
        own->instance = find_instance(m, r, c);
        m->failed = own->instance == DT_NONE;
        if (m->failed)
            return;
        instance *shared = &m->instances.items[own->instance];
        shared->member_count++;
        shared->is_refuted |=
            shared->last_rank == r || (it->ranks > 0 && shared->member_count > it->ranks);
        shared->last_rank = r;
        shared->net_ns = dt_min(shared->net_ns, own->net_ns);
    }
}

/* NULL unless the match still stands. */
static instance *instance_of(const matcher *m, const dt_recorded_rank *rank, size_t c)
{
    const uint32_t number = rank->collectives[c].instance;
    instance *it = number < m->instances.count ? &m->instances.items[number] : NULL;
    return it && it->member_count > 1 && !it->is_refuted ? it : NULL;
}

/* False if the rank shares nothing with those that are aligned, unless it is to start anew. */
static bool align_rank(matcher *m, dt_recorded_rank *rank, bool starts_anew, int64_t *differences)
{
    size_t count = 0;
    for (size_t c = 0; c < rank->trace->collectives.count; c++) {
        const instance *it = instance_of(m, rank, c);
        if (it && it->reference_ns != INT64_MAX)
            differences[count++] = it->reference_ns - work_of(rank, c)->end_ns;
    }
    if (count == 0 && !starts_anew)
        return false;
    dt_sort_integers(differences, count);
    rank->offset_ns = count ? differences[count / 2] : -rank->steps[0].start_ns;
    for (size_t c = 0; c < rank->trace->collectives.count; c++) {
        instance *it = instance_of(m, rank, c);
        if (!it)
            continue;
        const int64_t end_ns = work_of(rank, c)->end_ns + rank->offset_ns;
        it->reference_ns = it->reference_ns == INT64_MAX ? end_ns : it->reference_ns;
        it->earliest_end_ns = dt_min(it->earliest_end_ns, end_ns);
        it->latest_start_ns =
            dt_max(it->latest_start_ns, work_of(rank, c)->start_ns + rank->offset_ns);
    }
    return true;
}

static void align_clocks(matcher *m, size_t most_collectives, dt_arena *scratch)
{
    dt_recorded_job *job = m->job;
    int64_t *differences = DT_NEW(scratch, int64_t, most_collectives);
    bool *is_aligned = DT_NEW(scratch, bool, job->rank_count);
    bool is_stuck = true;
    for (uint32_t left = job->rank_count; left > 0 && !scratch->failed;) {
        const uint32_t left_before = left;
        for (uint32_t r = 0; r < job->rank_count; r++) {
            if (is_aligned[r] || !align_rank(m, &job->ranks[r], is_stuck, differences))
                continue;
            is_aligned[r] = true;
            is_stuck = is_stuck && job->ranks[r].trace->collectives.count == 0;
            left--;
        }
        is_stuck = left == left_before;
    }
    for (size_t k = 0; k < m->instances.count; k++) {
        instance *it = &m->instances.items[k];
        it->is_refuted |= it->reference_ns != INT64_MAX &&
                          it->latest_start_ns > it->earliest_end_ns + CLOCK_DRIFT_NS;
    }
}

static void settle_rank(matcher *m, dt_recorded_rank *rank)
{
    uint32_t known_step = DT_NONE;
    for (size_t c = 0; c < rank->trace->collectives.count; c++) {
        dt_recorded_collective *own = &rank->collectives[c];
        const instance *it = instance_of(m, rank, c);
        const int64_t stated = rank->trace->collectives.items[c].ranks;
        const int64_t ranks = stated > 0                    ? stated
                              : rank->trace->world_size > 0 ? rank->trace->world_size
                                                            : m->job->rank_count;
        own->instance = it ? own->instance : DT_NONE;
        own->solo_ns = own->net_ns = it ? it->net_ns : own->net_ns;
        own->is_complete |= it && it->member_count >= ranks;
        known_step = it || own->is_complete ? own->step : known_step;
        if (own->step != DT_NONE)
            rank->steps[own->step].is_wait_unknown = known_step != own->step;
    }
}

/* gloo's threads share one link evenly, so what ran at once would have been quicker alone. */
static void undo_sharing(matcher *m, dt_recorded_rank *rank, dt_arena *scratch)
{
    const uint32_t count = 2 * (uint32_t)rank->trace->collectives.count;
    dt_ranked *moments = DT_NEW(scratch, dt_ranked, 2 * (size_t)count);
    for (uint32_t k = 0; moments && k < count; k++)
        moments[k] = (dt_ranked){
            work_of(rank, k / 2)->end_ns - (k % 2 ? 0 : rank->collectives[k / 2].net_ns), k};
    if (!moments)
        return;
    dt_ranked_sort(moments, moments + count, count);
    int64_t served_ns = 0, running = 0;
    for (uint32_t k = 0; k < count; k++) {
        served_ns += running ? (moments[k].key - moments[k - 1].key) / running : 0;
        const bool ends = moments[k].task % 2;
        dt_recorded_collective *own = &rank->collectives[moments[k].task / 2];
        own->solo_ns = ends ? served_ns - own->solo_ns : served_ns;
        running += ends ? -1 : 1;
        instance *it = ends ? instance_of(m, rank, moments[k].task / 2) : NULL;
        if (it)
            it->solo_sum_ns += (double)own->solo_ns;
    }
}

static void agree_on_solo_times(const matcher *m, dt_recorded_rank *rank)
{
    for (size_t c = 0; c < rank->trace->collectives.count; c++) {
        const instance *it = instance_of(m, rank, c);
        if (it)
            rank->collectives[c].solo_ns = dt_nearest(it->solo_sum_ns / it->member_count);
    }
}

typedef struct {
    double ns_per_byte, bytes;
    dt_recorded_collective *own;
    uint64_t group;
} rate;

static bool rate_comes_before(const void *left, const void *right)
{
    const rate *a = left, *b = right;
    if (a->group != b->group)
        return a->group < b->group;
    return a->ns_per_byte != b->ns_per_byte ? a->ns_per_byte < b->ns_per_byte : a->bytes < b->bytes;
}

/* The rate that `share` of a group's bytes reach. Large messages thus decide it. */
static double rate_reached(const rate *rates, size_t count, double share)
{
    double bytes = 0;
    for (size_t k = 0; k < count; k++)
        bytes += rates[k].bytes;
    size_t at = 0;
    for (double sum = rates[0].bytes; at + 1 < count && sum < share * bytes;)
        sum += rates[++at].bytes;
    return rates[at].ns_per_byte;
}

static void find_wire_times(const dt_job_trace *job, dt_recorded_rank *rank, rate *rates)
{
    size_t count = 0;
    for (size_t c = 0; c < rank->trace->collectives.count; c++) {
        const dt_traced_collective *it = &rank->trace->collectives.items[c];
        dt_recorded_collective *own = &rank->collectives[c];
        const double bytes = dt_bus_bytes(job, it);
        own->usual_wire_ns = it->bytes < 0 ? own->solo_ns : 0;
        /* Where groups have no names, each has a stream of its own. */
        const uint64_t stream = rank->trace->is_on_host ? 0 : work_of(rank, c)->stream;
        if (bytes > 0 && own->solo_ns > 0)
            rates[count++] = (rate){(double)own->solo_ns / bytes, bytes, own,
                                    it->group == DT_NONE ? DT_NONE + stream : it->group};
    }
    dt_sort_in_place(rates, count, sizeof *rates, rate_comes_before);
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && rates[end].group == rates[first].group)
            end++;
        const double usual = rate_reached(rates + first, end - first, 0.5);
        const double best = rate_reached(rates + first, end - first, 0.1);
        for (size_t k = first; k < end; k++) {
            dt_recorded_collective *own = rates[k].own;
            own->usual_wire_ns = dt_min(own->solo_ns, dt_nearest(usual * rates[k].bytes));
            own->least_wire_ns = dt_min(own->solo_ns, dt_nearest(best * rates[k].bytes));
        }
    }
}

void dt_match_instances(dt_recorded_job *job, dt_arena *scratch)
{
    matcher m = {.job = job};
    size_t most = 0;
    for (uint32_t r = 0; r < job->rank_count && !m.failed; r++) {
        const size_t count = job->ranks[r].trace->collectives.count;
        most = count > most ? count : most;
        job->ranks[r].collectives = DT_NEW(&job->arena, dt_recorded_collective, count);
        m.failed = job->arena.failed;
        match_rank(&m, r);
    }
    rate *rates = DT_NEW(scratch, rate, most);
    if (!m.failed)
        align_clocks(&m, most, scratch);
    for (uint32_t r = 0; r < job->rank_count && !m.failed && !scratch->failed; r++) {
        settle_rank(&m, &job->ranks[r]);
        if (job->ranks[r].trace->is_on_host)
            undo_sharing(&m, &job->ranks[r], scratch);
    }
    for (uint32_t r = 0; r < job->rank_count && !m.failed && !scratch->failed; r++) {
        if (job->ranks[r].trace->is_on_host)
            agree_on_solo_times(&m, &job->ranks[r]);
        find_wire_times(&job->trace, &job->ranks[r], rates);
    }
    job->instance_count = (uint32_t)m.instances.count;
    job->arena.failed |= m.failed;
    dt_names_free(&m.likenesses);
    dt_names_free(&m.keys);
    free(m.tallies.items);
    free(m.instances.items);
}
