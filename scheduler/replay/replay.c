/* In the simulator's terms, the host is a rank's compute stream, and all work is a transfer on one
 * of its other streams. Work that follows on one stream, with no edge or wait in between, becomes a
 * single task that ends at the same time. That keeps a large job small. */
#include "scheduler/replay/replay.h"

#include "core/base/statistics.h"
#include "core/base/tournament.h"
#include "scheduler/sim/timing.h"

#include <stdlib.h>
#include <string.h>

#define MAX_TOTAL_NS 1e18

typedef struct {
    dt_task task;
    uint32_t follows, instance;
} entry;

typedef struct {
    const dt_recorded_job *job;
    const dt_replay_change *change;
    dt_assumption assumption;
    uint32_t *member_counts; /* by instance */
    double total_ns;         /* of all tasks */

    /* The rank at hand. */
    const dt_recorded_rank *rank;
    double peer_factor;
    DT_VECTOR(entry) entries;
    uint32_t *task_of; /* by work */
    bool *is_awaited;  /* likewise */
    uint32_t *marks;   /* the host's tasks at the first step's start and at each step's end */
    size_t edge, wait, span, mark_count;
    int64_t recorded_ns; /* how far the host has come in the trace */
    int64_t owed_ns;     /* its time since its last task */
    entry run;           /* work that is not yet a task, if it has a stream */
    int64_t run_at_ns;   /* within `owed_ns`: when that has to be launched to end on time */
    bool failed;
} builder;

static int64_t scaled(builder *b, int64_t time_ns, double factor)
{
    b->total_ns += (double)time_ns * factor;
    return b->total_ns < MAX_TOTAL_NS ? dt_nearest((double)time_ns * factor) : 0;
}

static uint32_t add_entry(builder *b, entry it)
{
    b->failed |= !DT_APPEND(b->entries, it);
    return (uint32_t)b->entries.count - 1;
}

static uint32_t add_host_task(builder *b, int64_t time_ns, uint32_t awaits)
{
    b->owed_ns -= time_ns;
    return add_entry(b, (entry){{.compute_ns = time_ns, .awaits = awaits}, DT_NONE, DT_NONE});
}

/* Returns the run's task. */
static uint32_t end_run(builder *b)
{
    if (!b->run.task.stream)
        return DT_NONE;
    if (b->run_at_ns > 0)
        (void)add_host_task(b, b->run_at_ns, DT_NONE);
    const uint32_t task = add_entry(b, b->run);
    b->run.task.stream = 0;
    return task;
}

static void skip_until(builder *b, int64_t time_ns)
{
    b->recorded_ns = dt_max(b->recorded_ns, time_ns);
}

/* The host does its own work up to a time of the trace. */
static void work_until(builder *b, int64_t time_ns)
{
    const dt_rank_trace *trace = b->rank->trace;
    while (b->recorded_ns < time_ns) {
        while (b->span < trace->spans.count &&
               (trace->spans.items[b->span].kind != DT_SPAN_LOADER ||
                trace->spans.items[b->span].end_ns <= b->recorded_ns))
            b->span++;
        const dt_host_span *loader =
            b->span < trace->spans.count ? &trace->spans.items[b->span] : NULL;
        const bool loads = loader && loader->start_ns <= b->recorded_ns;
        const int64_t end_ns =
            loader ? dt_min(time_ns, loads ? loader->end_ns : loader->start_ns) : time_ns;
        b->owed_ns +=
            scaled(b, end_ns - b->recorded_ns, loads ? b->change->loader : b->change->host);
        b->recorded_ns = end_ns;
    }
}

static void await_work(builder *b, uint32_t work)
{
    (void)end_run(b);
    if (b->owed_ns > 0)
        (void)add_host_task(b, b->owed_ns, DT_NONE);
    (void)add_host_task(b, 0, b->task_of[work]);
}

static void add_mark(builder *b)
{
    const dt_recorded_step *steps = b->rank->steps;
    work_until(b, b->mark_count ? steps[b->mark_count - 1].host_end_ns : steps[0].start_ns);
    (void)end_run(b);
    b->marks[b->mark_count++] = add_host_task(b, b->owed_ns, DT_NONE);
}

/* The time of the next mark if it comes before this work is launched; else DT_NEVER. */
static int64_t next_mark_ns(const builder *b, uint32_t work)
{
    const dt_recorded_rank *rank = b->rank;
    if (b->mark_count > rank->replayed_count)
        return DT_NEVER;
    if (b->mark_count > 0)
        return rank->steps[b->mark_count - 1].work_end <= work
                   ? rank->steps[b->mark_count - 1].host_end_ns
                   : DT_NEVER;
    const bool is_due = work >= rank->steps[0].work_end ||
                        rank->trace->work.items[work].call_ns >= rank->steps[0].start_ns;
    return is_due ? rank->steps[0].start_ns : DT_NEVER;
}

/* The host's waits and marks before it launches `work`. */
static void add_pauses(builder *b, uint32_t work)
{
    const dt_recorded_rank *rank = b->rank;
    while (b->mark_count <= rank->replayed_count) {
        const dt_host_wait *wait = b->wait < rank->waits.count ? &rank->waits.items[b->wait] : NULL;
        const int64_t mark_ns = next_mark_ns(b, work);
        if (wait && wait->launched <= work && wait->start_ns < mark_ns) {
            work_until(b, wait->start_ns);
            if (wait->awaits != DT_NONE && !(wait->is_sync && b->change->drops_syncs))
                await_work(b, wait->awaits);
            skip_until(b, wait->end_ns);
            b->wait++;
        } else if (mark_ns != DT_NEVER) {
            add_mark(b);
        } else {
            return;
        }
    }
}

/* What the change would do to the own time of a rank like this one, as a factor. */
static double peer_factor(const dt_recorded_rank *rank, const dt_replay_change *change)
{
    const double factors[DT_PART_COUNT] = {[DT_PART_COMPUTE] = change->compute,
                                           [DT_PART_COPIES] = 1,
                                           [DT_PART_LOADER] = change->loader,
                                           [DT_PART_SYNC] = change->host,
                                           [DT_PART_HOST] = change->host};
    double before_ns = 0, after_ns = 0;
    for (const dt_recorded_step *it = rank->steps; it < rank->steps + rank->step_count; it++) {
        for (int part = 0; part < DT_PART_UNKNOWN; part++) {
            if (part == DT_PART_TRANSFER || part == DT_PART_WAITING)
                continue;
            before_ns += (double)it->parts_ns[part];
            after_ns += (double)it->parts_ns[part] * factors[part];
        }
    }
    return before_ns > 0 ? after_ns / before_ns : 1;
}

/* A link's speed bears on a collective's bytes, and at most on all of its time. Where ranks are
 * missing, the rest may be waiting for them, which changes with their speed. For a send or a
 * receive, that is likely. */
static int64_t collective_ns(builder *b, const dt_recorded_collective *it)
{
    const double link = b->change->link;
    if (b->assumption == DT_ASSUME_LIKELY && it->is_pairwise && !it->is_complete)
        return scaled(b, it->least_wire_ns, link) +
               scaled(b, it->solo_ns - it->least_wire_ns, b->peer_factor);
    if (b->assumption == DT_ASSUME_LIKELY)
        return scaled(b, it->usual_wire_ns, link) + scaled(b, it->solo_ns - it->usual_wire_ns, 1);
    const double others[] = {link, it->is_complete ? 1 : b->peer_factor};
    double rest = 1;
    for (size_t k = 0; k < DT_COUNT(others); k++)
        if ((others[k] < rest) == (b->assumption == DT_ASSUME_BEST))
            rest = others[k];
    return scaled(b, it->least_wire_ns, link) + scaled(b, it->solo_ns - it->least_wire_ns, rest);
}

static int64_t work_ns(builder *b, const dt_traced_work *it)
{
    if (it->kind == DT_TRACED_COLLECTIVE)
        return collective_ns(b, &b->rank->collectives[it->detail]);
    const double *kernels = b->change->kernels[b->assumption];
    const double factor = b->change->compute * (kernels ? kernels[it->detail] : 1);
    return scaled(b, dt_traced_ns(it), it->kind == DT_TRACED_COMPUTE ? factor : 1);
}

/* The next work that `work` follows, or DT_NONE. */
static uint32_t take_edge(builder *b, uint32_t work)
{
    const dt_stream_edge *edges = b->rank->edges.items;
    for (; b->edge < b->rank->edges.count && edges[b->edge].work == work; b->edge++)
        if (edges[b->edge].assumptions >> b->assumption & 1)
            return edges[b->edge++].follows;
    return DT_NONE;
}

static void compute_on_host(builder *b, uint32_t i)
{
    const dt_traced_work *it = &b->rank->trace->work.items[i];
    work_until(b, it->start_ns);
    for (uint32_t follows; (follows = take_edge(b, i)) != DT_NONE;)
        await_work(b, follows);
    /* Operators on several threads may overlap. */
    dt_traced_work rest = *it;
    rest.start_ns = dt_min(b->recorded_ns, it->end_ns);
    b->owed_ns += work_ns(b, &rest);
    skip_until(b, it->end_ns);
}

static uint32_t join_instance(builder *b, const dt_traced_work *it)
{
    const dt_recorded_collective *own =
        it->kind == DT_TRACED_COLLECTIVE ? &b->rank->collectives[it->detail] : NULL;
    if (!own || own->instance == DT_NONE || (b->change->drops_waiting && !own->is_pairwise))
        return DT_NONE;
    b->member_counts[own->instance]++;
    return own->instance;
}

static void start_run(builder *b, uint32_t stream, uint32_t follows)
{
    (void)end_run(b);
    b->run = (entry){{.stream = stream, .awaits = DT_NONE},
                     follows == DT_NONE ? DT_NONE : b->task_of[follows],
                     DT_NONE};
    b->run_at_ns = 0;
}

/* Each task starts with the gap after the one before, so a launch adds only the rest of its own. */
static void launch(builder *b, uint32_t i)
{
    const dt_recorded_rank *rank = b->rank;
    const dt_traced_work *it = &rank->trace->work.items[i];
    if (it->traits & DT_LAUNCH_HELD) {
        work_until(b, it->call_ns + rank->call_ns);
        skip_until(b, dt_issue_ns(it));
    }
    work_until(b, dt_issue_ns(it) + rank->latency_ns - rank->gap_ns);
    const uint32_t stream = it->stream + 1U, instance = join_instance(b, it);
    uint32_t follows = take_edge(b, i);
    if (stream != b->run.task.stream || follows != DT_NONE || it->kind == DT_TRACED_COLLECTIVE)
        start_run(b, stream, follows);
    while ((follows = take_edge(b, i)) != DT_NONE)
        start_run(b, stream, follows);
    b->run.instance = instance;
    b->run_at_ns = dt_max(b->run_at_ns, b->owed_ns - b->run.task.transfer_ns);
    b->run.task.transfer_ns += dt_max(work_ns(b, it) + rank->gap_ns, 0);
    if (b->is_awaited[i] || it->kind == DT_TRACED_COLLECTIVE)
        b->task_of[i] = end_run(b);
}

static int64_t first_event_ns(const dt_recorded_rank *rank)
{
    return dt_min(rank->steps[0].start_ns, rank->trace->work.items[0].call_ns);
}

static void list_tasks(builder *b, int64_t origin_ns)
{
    const dt_recorded_rank *rank = b->rank;
    const dt_rank_trace *trace = rank->trace;
    memset(b->is_awaited, 0, trace->work.count);
    for (size_t k = 0; k < rank->edges.count; k++)
        if (rank->edges.items[k].assumptions >> b->assumption & 1)
            b->is_awaited[rank->edges.items[k].follows] = true;
    for (size_t k = 0; k < rank->waits.count; k++)
        if (rank->waits.items[k].awaits != DT_NONE)
            b->is_awaited[rank->waits.items[k].awaits] = true;
    b->entries.count = b->edge = b->wait = b->span = b->mark_count = 0;
    b->peer_factor = peer_factor(rank, b->change);
    b->recorded_ns = first_event_ns(rank);
    b->owed_ns = scaled(b, b->recorded_ns + rank->offset_ns - origin_ns, 1);
    const uint32_t count = rank->steps[rank->replayed_count - 1].work_end;
    for (uint32_t i = 0; i < count; i++) {
        add_pauses(b, i);
        if (trace->is_on_host && trace->work.items[i].kind == DT_TRACED_COMPUTE)
            compute_on_host(b, i);
        else
            launch(b, i);
    }
    add_pauses(b, count);
}

static dt_program make_program(const builder *b, dt_arena *arena)
{
    const dt_recorded_rank *rank = b->rank;
    const uint32_t count = (uint32_t)b->entries.count, streams = rank->trace->stream_count + 1;
    dt_task *tasks = DT_NEW(arena, dt_task, count);
    uint32_t *order = DT_NEW(arena, uint32_t, count), *follows = DT_NEW(arena, uint32_t, count);
    uint32_t *instance_of = DT_NEW(arena, uint32_t, count);
    int64_t *wire_ns = rank->trace->is_on_host ? DT_NEW(arena, int64_t, count) : NULL;
    dt_link *links = DT_NEW(arena, dt_link, streams);
    for (uint32_t t = 0; t < count && !arena->failed; t++) {
        order[t] = t;
        tasks[t] = b->entries.items[t].task;
        follows[t] = b->entries.items[t].follows;
        instance_of[t] = b->entries.items[t].instance;
        if (wire_ns)
            wire_ns[t] = dt_max(tasks[t].transfer_ns - rank->gap_ns, 0);
    }
    return (dt_program){.items = tasks,
                        .order = order,
                        .item_count = count,
                        .length = count,
                        .stream_count = streams,
                        .wire_ns = wire_ns,
                        .links = links,
                        .instance_of = instance_of,
                        .events = DT_NEW(arena, dt_event, count),
                        .follows = follows,
                        .follow_ns = dt_max(rank->lag_ns - rank->gap_ns, 0)};
}

/* False if the rank never got to its end. */
static bool read_steps(const dt_program *program, const uint32_t *marks, uint32_t step_count,
                       int64_t *steps_ns)
{
    int64_t start_ns = program->events[marks[0]].end_ns, end_ns = start_ns;
    for (uint32_t k = 0, t = 0; k < step_count; k++) {
        for (; t <= marks[k + 1]; t++)
            end_ns = dt_max(end_ns, program->events[t].end_ns);
        steps_ns[k] = end_ns - start_ns;
        start_ns = end_ns;
    }
    return end_ns != DT_NEVER;
}

/* A device that works off a backlog can outrun its host, but only until the backlog is gone. So the
 * steps after the first are given the lead that the host lost over them, beyond the recorded one.
 */
static void keep_lead(const dt_program *program, const uint32_t *marks,
                      const dt_recorded_rank *rank, int64_t *steps_ns)
{
    const dt_recorded_step *first = rank->steps, *last = &rank->steps[rank->replayed_count - 1];
    int64_t lost_ns =
        program->events[marks[rank->replayed_count]].end_ns - program->events[marks[1]].end_ns;
    for (uint32_t k = 1; k < rank->replayed_count; k++)
        lost_ns -= steps_ns[k];
    lost_ns -= dt_max((first->end_ns - first->host_end_ns) - (last->end_ns - last->host_end_ns), 0);
    for (uint32_t k = 1; k < rank->replayed_count && lost_ns > 0; k++)
        steps_ns[k] += lost_ns / (rank->replayed_count - 1);
}

static dt_status run(builder *b, dt_arena *arena, int64_t *steps_ns, dt_error *err)
{
    const dt_recorded_job *job = b->job;
    size_t most_work = 0;
    int64_t origin_ns = INT64_MAX;
    for (const dt_recorded_rank *it = job->ranks; it < job->ranks + job->rank_count; it++) {
        most_work = it->trace->work.count > most_work ? it->trace->work.count : most_work;
        origin_ns = dt_min(origin_ns, first_event_ns(it) + it->offset_ns);
    }
    b->task_of = DT_NEW(arena, uint32_t, most_work);
    b->is_awaited = DT_NEW(arena, bool, most_work);
    b->member_counts = DT_NEW(arena, uint32_t, job->instance_count);
    dt_program *programs = DT_NEW(arena, dt_program, job->rank_count);
    uint32_t **marks = DT_NEW(arena, uint32_t *, job->rank_count);
    for (uint32_t r = 0; r < job->rank_count && !arena->failed && !b->failed; r++) {
        b->rank = &job->ranks[r];
        b->marks = marks[r] = DT_NEW(arena, uint32_t, b->rank->replayed_count + 1);
        if (b->marks)
            list_tasks(b, origin_ns);
        programs[r] = make_program(b, arena);
    }
    dt_timer *timer =
        arena->failed || b->failed
            ? NULL
            : dt_timer_new(programs, job->rank_count, b->member_counts, job->instance_count, arena);
    if (!timer || arena->failed)
        return DT_NO_MEMORY(err);
    if (b->total_ns * DT_MAX_TRACED_STREAMS >= MAX_TOTAL_NS)
        return DT_FAIL(err, DT_ERR_INFEASIBLE, "the times are too long to simulate");
    (void)dt_timer_run(timer);
    for (uint32_t r = 0; r < job->rank_count; steps_ns += job->ranks[r++].step_count) {
        if (!read_steps(&programs[r], marks[r], job->ranks[r].replayed_count, steps_ns))
            return DT_FAIL(err, DT_ERR_INFEASIBLE,
                           "the ranks' collectives, as they were matched, would deadlock");
        if (job->has_backlog)
            keep_lead(&programs[r], marks[r], &job->ranks[r], steps_ns);
    }
    return DT_OK;
}

dt_status dt_replay(const dt_recorded_job *job, const dt_replay_change *change,
                    dt_assumption assumption, int64_t *steps_ns, dt_error *err)
{
    builder b = {.job = job, .change = change, .assumption = assumption};
    dt_arena arena = {0};
    const dt_status status = run(&b, &arena, steps_ns, err);
    free(b.entries.items);
    dt_arena_free(&arena);
    return status;
}
