#include "scheduler/sim/timing.h"

#include "core/base/options.h"
#include "core/base/tournament.h"

#include <string.h>

typedef enum { IDLE, AWAITING_HOST, STALLED, COMPUTING, FOLLOWING, IN_LATENCY, ON_WIRE } phase;

/* A stream of one rank. It is IDLE also while its transfer waits for other ranks. */
typedef struct {
    int64_t left_ns; /* of compute or wire time, at full speed */
    uint32_t rank;
    uint32_t first, last; /* its queue of transfers */
    uint32_t next_member; /* the stream that reached the same instance before it */
    phase phase;
} stream_state;

typedef struct {
    int64_t since_ns; /* when its users' `left_ns` were last brought up to date */
    int64_t user_count;
} resource;

typedef struct {
    const dt_program *program;
    uint32_t *next_in_queue; /* by task */
    uint32_t compute;        /* its first stream */
    uint32_t position, launched_count;
    int64_t host_ns;    /* when the last of those was launched */
    resource processor; /* its users are the running transfers */
    resource links[DT_LINK_COUNT];
} rank_state;

typedef struct {
    uint32_t last_member, arrived_count, finished_count;
} instance_state;

struct dt_timer {
    rank_state *ranks;
    stream_state *streams;
    instance_state *instances;
    const uint32_t *member_counts;
    uint32_t rank_count, instance_count;
    dt_tournament due; /* by stream: when its phase ends, if nothing changes */
    int64_t now_ns;
    bool is_open; /* the caller chooses the tasks */
};

dt_timer *dt_timer_new(const dt_program *programs, uint32_t count, const uint32_t *member_counts,
                       uint32_t instance_count, dt_arena *arena)
{
    dt_timer *timer = DT_NEW(arena, dt_timer, 1);
    rank_state *ranks = DT_NEW(arena, rank_state, count);
    if (arena->failed)
        return NULL;
    uint32_t stream_count = 0;
    for (uint32_t r = 0; r < count; r++) {
        ranks[r].program = &programs[r];
        ranks[r].next_in_queue = DT_NEW(arena, uint32_t, programs[r].item_count);
        ranks[r].compute = stream_count;
        stream_count += programs[r].stream_count;
    }
    *timer = (dt_timer){
        .ranks = ranks,
        .streams = DT_NEW(arena, stream_state, stream_count),
        .instances = DT_NEW(arena, instance_state, instance_count),
        .member_counts = member_counts,
        .rank_count = count,
        .instance_count = instance_count,
        .due = dt_tournament_new(stream_count, arena),
    };
    return timer;
}

static void set_due(dt_timer *timer, uint32_t s, int64_t due_ns)
{
    dt_tournament_set(&timer->due, s, due_ns);
}

static bool is_slowed(const rank_state *rank)
{
    return rank->program->slowdown_millionths && rank->processor.user_count > 0;
}

/* The time that some compute takes at the present speed. The product is split lest it overflow. */
static int64_t time_for(const rank_state *rank, int64_t work_ns)
{
    if (!is_slowed(rank))
        return work_ns;
    int64_t factor = rank->program->slowdown_millionths;
    return work_ns / DT_MILLION * factor +
           (work_ns % DT_MILLION * factor + DT_MILLION - 1) / DT_MILLION;
}

static int64_t work_in(const rank_state *rank, int64_t time_ns)
{
    if (!is_slowed(rank))
        return time_ns;
    int64_t factor = rank->program->slowdown_millionths;
    return time_ns / factor * DT_MILLION + time_ns % factor * DT_MILLION / factor;
}

static void count_running(dt_timer *timer, rank_state *rank, int change)
{
    stream_state *compute = &timer->streams[rank->compute];
    resource *processor = &rank->processor;
    bool changes_speed = rank->program->slowdown_millionths && compute->phase == COMPUTING &&
                         (processor->user_count == 0 || processor->user_count + change == 0);
    if (changes_speed) {
        compute->left_ns -= work_in(rank, timer->now_ns - processor->since_ns);
        processor->since_ns = timer->now_ns;
    }
    processor->user_count += change;
    if (changes_speed)
        set_due(timer, rank->compute, timer->now_ns + time_for(rank, compute->left_ns));
}

static int64_t wire_of(const dt_program *program, uint32_t t)
{
    return program->wire_ns ? program->wire_ns[t] : 0;
}

/* Stream `s` has just started or stopped using its link, which changes the share of every user. */
static void share_link(dt_timer *timer, rank_state *rank, uint32_t s, int change)
{
    const dt_program *program = rank->program;
    dt_link which = program->links[s - rank->compute];
    resource *link = &rank->links[which];
    int64_t sent_ns = link->user_count ? (timer->now_ns - link->since_ns) / link->user_count : 0;
    *link = (resource){timer->now_ns, link->user_count + change};
    for (uint32_t k = 1; link->user_count && k < program->stream_count; k++) {
        stream_state *stream = &timer->streams[rank->compute + k];
        if (stream->phase != ON_WIRE || program->links[k] != which)
            continue;
        stream->left_ns -= rank->compute + k == s ? 0 : sent_ns;
        set_due(timer, rank->compute + k, timer->now_ns + stream->left_ns * link->user_count);
    }
}

static void start_transfer(dt_timer *timer, uint32_t s)
{
    stream_state *stream = &timer->streams[s];
    rank_state *rank = &timer->ranks[stream->rank];
    stream->phase = IN_LATENCY;
    stream->left_ns = wire_of(rank->program, stream->first);
    set_due(timer, s,
            timer->now_ns + rank->program->items[stream->first].transfer_ns - stream->left_ns);
    count_running(timer, rank, 1);
}

static uint32_t instance_of(const dt_program *program, uint32_t t)
{
    return program->instance_of ? program->instance_of[t] : DT_NONE;
}

/* Holds back the stream's first transfer if the one that it follows does not yet allow it. */
static bool must_follow(dt_timer *timer, uint32_t s)
{
    stream_state *stream = &timer->streams[s];
    const dt_program *program = timer->ranks[stream->rank].program;
    const uint32_t before = program->follows[stream->first];
    if (before == DT_NONE)
        return false;
    const int64_t end_ns = program->events[before].end_ns;
    const int64_t ready_ns = end_ns == DT_NEVER ? DT_NEVER : end_ns + program->follow_ns;
    if (ready_ns <= timer->now_ns)
        return false;
    stream->phase = FOLLOWING;
    set_due(timer, s, ready_ns);
    return true;
}

static void release_followers(dt_timer *timer, const rank_state *rank, uint32_t t)
{
    const dt_program *program = rank->program;
    for (uint32_t s = rank->compute + 1; s < rank->compute + program->stream_count; s++)
        if (timer->streams[s].phase == FOLLOWING && program->follows[timer->streams[s].first] == t)
            set_due(timer, s, timer->now_ns + program->follow_ns);
}

/* The stream has reached its first transfer. That starts once all its members are ready. */
static void arrive(dt_timer *timer, uint32_t s)
{
    stream_state *stream = &timer->streams[s];
    const dt_program *program = timer->ranks[stream->rank].program;
    if (program->follows && must_follow(timer, s))
        return;
    program->events[stream->first].start_ns = timer->now_ns;
    stream->next_member = DT_NONE;
    const uint32_t m = instance_of(program, stream->first);
    if (m != DT_NONE) {
        instance_state *instance = &timer->instances[m];
        stream->next_member = instance->arrived_count ? instance->last_member : DT_NONE;
        instance->last_member = s;
        if (++instance->arrived_count < timer->member_counts[m])
            return;
    }
    for (; s != DT_NONE; s = timer->streams[s].next_member)
        start_transfer(timer, s);
}

static void end_transfer(dt_timer *timer, uint32_t s)
{
    stream_state *stream = &timer->streams[s];
    const rank_state *rank = &timer->ranks[stream->rank];
    const dt_program *program = rank->program;
    uint32_t t = stream->first;
    program->events[t].end_ns = timer->now_ns;
    if (timer->streams[rank->compute].phase == STALLED &&
        program->items[program->order[rank->position]].awaits == t)
        set_due(timer, rank->compute, timer->now_ns);
    if (program->follows)
        release_followers(timer, rank, t);
    if (timer->is_open)
        dt_timer_wake(timer, stream->rank);
    stream->first = t == stream->last ? DT_NONE : rank->next_in_queue[t];
    if (stream->first != DT_NONE)
        arrive(timer, s);
}

static void advance_transfer(dt_timer *timer, uint32_t s)
{
    stream_state *stream = &timer->streams[s];
    rank_state *rank = &timer->ranks[stream->rank];
    if (stream->phase == FOLLOWING) {
        stream->phase = IDLE;
        set_due(timer, s, DT_NEVER);
        arrive(timer, s);
        return;
    }
    if (stream->phase == IN_LATENCY && stream->left_ns > 0) {
        stream->phase = ON_WIRE;
        share_link(timer, rank, s, 1);
        return;
    }
    bool was_on_wire = stream->phase == ON_WIRE;
    stream->phase = IDLE;
    set_due(timer, s, DT_NEVER);
    if (was_on_wire)
        share_link(timer, rank, s, -1);
    count_running(timer, rank, -1);
    const uint32_t m = instance_of(rank->program, stream->first);
    if (m != DT_NONE) {
        if (++timer->instances[m].finished_count < timer->member_counts[m])
            return;
        s = timer->instances[m].last_member;
    }
    while (s != DT_NONE) {
        uint32_t next = timer->streams[s].next_member;
        end_transfer(timer, s);
        s = next;
    }
}

static void issue(dt_timer *timer, rank_state *rank, uint32_t t)
{
    uint32_t s = rank->compute + rank->program->items[t].stream;
    stream_state *stream = &timer->streams[s];
    rank->program->events[t].end_ns = DT_NEVER;
    if (stream->first != DT_NONE) {
        stream->last = rank->next_in_queue[stream->last] = t;
        return;
    }
    stream->first = stream->last = t;
    arrive(timer, s);
}

/* Whether the host has yet to launch the task that the compute stream has reached. */
static bool is_host_late(const dt_timer *timer, rank_state *rank, uint32_t t)
{
    const dt_host_launch *launch = &rank->program->launches[t];
    if (rank->launched_count == rank->position) {
        rank->launched_count++;
        rank->host_ns = (launch->follows_sync ? timer->now_ns : rank->host_ns) + launch->host_ns;
    }
    return rank->host_ns > timer->now_ns;
}

/* Runs tasks until one stalls, or lasts until something else is due. */
static void advance_compute(dt_timer *timer, rank_state *rank)
{
    const dt_program *program = rank->program;
    stream_state *compute = &timer->streams[rank->compute];
    if (compute->phase == COMPUTING)
        program->events[program->order[rank->position++]].end_ns = timer->now_ns;
    uint32_t stalled_at = compute->phase == STALLED ? rank->position : DT_NONE;
    compute->phase = IDLE;
    set_due(timer, rank->compute, DT_NEVER);
    for (; rank->position < program->length; rank->position++) {
        uint32_t t = program->order[rank->position];
        const dt_task *task = &program->items[t];
        dt_event *event = &program->events[t];
        if (program->launches && is_host_late(timer, rank, t)) {
            compute->phase = AWAITING_HOST;
            set_due(timer, rank->compute, rank->host_ns);
            return;
        }
        if (rank->position != stalled_at)
            event->issue_ns = timer->now_ns;
        if (task->stream) {
            issue(timer, rank, t);
            continue;
        }
        if (task->awaits != DT_NONE && program->events[task->awaits].end_ns == DT_NEVER) {
            compute->phase = STALLED;
            return;
        }
        event->start_ns = timer->now_ns;
        event->end_ns = timer->now_ns + time_for(rank, task->compute_ns);
        if (task->compute_ns > 0 && event->end_ns >= dt_tournament_first_ns(&timer->due)) {
            compute->phase = COMPUTING;
            compute->left_ns = task->compute_ns;
            rank->processor.since_ns = timer->now_ns;
            set_due(timer, rank->compute, event->end_ns);
            return;
        }
        timer->now_ns = event->end_ns;
    }
}

static void reset(dt_timer *timer)
{
    timer->now_ns = 0;
    timer->is_open = false;
    memset(timer->instances, 0, timer->instance_count * sizeof *timer->instances);
    for (uint32_t r = 0; r < timer->rank_count; r++) {
        rank_state *rank = &timer->ranks[r];
        rank->position = rank->launched_count = 0;
        rank->host_ns = 0;
        for (uint32_t k = 0; k < rank->program->stream_count; k++)
            timer->streams[rank->compute + k] = (stream_state){.rank = r, .first = DT_NONE};
    }
    dt_tournament_clear(&timer->due);
    for (uint32_t r = 0; r < timer->rank_count; r++)
        set_due(timer, timer->ranks[r].compute, 0);
}

int64_t dt_timer_run(dt_timer *timer)
{
    reset(timer);
    for (uint32_t s = 0; dt_tournament_first(&timer->due, &s);) {
        rank_state *rank = &timer->ranks[timer->streams[s].rank];
        timer->now_ns = dt_tournament_first_ns(&timer->due);
        if (s == rank->compute)
            advance_compute(timer, rank);
        else
            advance_transfer(timer, s);
    }
    return timer->now_ns;
}

void dt_timer_open(dt_timer *timer)
{
    reset(timer);
    timer->is_open = true;
}

uint32_t dt_timer_next_idle(dt_timer *timer)
{
    for (uint32_t s = 0; dt_tournament_first(&timer->due, &s);) {
        stream_state *stream = &timer->streams[s];
        timer->now_ns = dt_tournament_first_ns(&timer->due);
        if (s == timer->ranks[stream->rank].compute) {
            stream->phase = IDLE;
            set_due(timer, s, DT_NEVER);
            return stream->rank;
        }
        advance_transfer(timer, s);
    }
    return DT_NONE;
}

void dt_timer_begin(dt_timer *timer, uint32_t rank, uint32_t task)
{
    rank_state *state = &timer->ranks[rank];
    const dt_task *item = &state->program->items[task];
    if (item->stream) {
        issue(timer, state, task);
        return;
    }
    timer->streams[state->compute].phase = COMPUTING;
    timer->streams[state->compute].left_ns = item->compute_ns;
    state->processor.since_ns = timer->now_ns;
    set_due(timer, state->compute, timer->now_ns + time_for(state, item->compute_ns));
}

void dt_timer_wake(dt_timer *timer, uint32_t rank)
{
    if (timer->streams[timer->ranks[rank].compute].phase == IDLE)
        set_due(timer, timer->ranks[rank].compute, timer->now_ns);
}
