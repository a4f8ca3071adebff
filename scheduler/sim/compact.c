/* Simulates compact orders by the rules of simulate.h. The clock gets a task for each copy that can
 * affect it. A copy that takes no time, such as a view, counts only for memory. */
#include "scheduler/sim/compact.h"

#include "core/base/number.h"

static const dt_compact_order *order_of(const dt_compact_rank *rank, bool is_input)
{
    return is_input ? &rank->repetition->input_order : &rank->repetition->order;
}

dt_status dt_compact_peak(const dt_compact_rank *rank, bool is_input, int64_t *out, dt_error *err)
{
    const dt_simulator *simulator = rank->simulator;
    const dt_graph *graph = simulator->graph;
    const dt_repetition *it = rank->repetition;
    const dt_compact_order *order = order_of(rank, is_input);
    dt_arena scratch = {0};
    uint32_t *users_left = DT_NEW(&scratch, uint32_t, dt_storage_span(graph, it));
    if (!users_left)
        return DT_NO_MEMORY(err);
    for (const uint32_t *copy = order->copies; copy < order->copies + order->length; copy++)
        DT_EACH (s, simulator->uses, dt_copy_node(it, *copy))
            users_left[dt_storage_copy(graph, it, *s, dt_copy_microbatch(it, *copy))]++;
    int64_t live_bytes = 0;
    for (const dt_storage *s = graph->storages; s < graph->storages + graph->storage_count; s++)
        if (graph->nodes[s->owner].is_input)
            live_bytes += s->size_bytes * dt_copy_count(it, s->owner);
    *out = live_bytes;
    for (const uint32_t *copy = order->copies; copy < order->copies + order->length; copy++) {
        uint32_t i = dt_copy_node(it, *copy);
        int64_t freed_bytes = 0;
        DT_EACH (s, simulator->uses, i) {
            const dt_storage *storage = &graph->storages[*s];
            size_t k = dt_storage_copy(graph, it, *s, dt_copy_microbatch(it, *copy));
            live_bytes += storage->owner == i ? storage->size_bytes : 0;
            freed_bytes += --users_left[k] == 0 && !storage->is_kept ? storage->size_bytes : 0;
        }
        *out = dt_max(*out, live_bytes);
        live_bytes -= freed_bytes;
    }
    dt_arena_free(&scratch);
    return DT_OK;
}

static bool is_timed(const dt_compact_rank *rank, uint32_t copy)
{
    const dt_task *task = &rank->simulator->items[dt_copy_node(rank->repetition, copy)];
    const dt_host_launch *launches = rank->simulator->launches;
    return task->compute_ns || task->stream || task->awaits != DT_NONE ||
           (launches && (launches[copy].host_ns || launches[copy].follows_sync));
}

typedef struct {
    const dt_compact_job *job;
    bool is_input;
    uint32_t *first_instance; /* by instance of the templates; DT_NONE if it has one member */
    uint32_t instance_count;
    dt_compact_run *out;
    dt_arena *arena;
    dt_arena scratch;
} lister;

/* Gives each collective between ranks an instance for each microbatch. */
static void number_instances(lister *l)
{
    const dt_compact_job *job = l->job;
    const uint32_t microbatches = job->ranks->repetition->microbatch_count;
    size_t place_count = 0;
    for (uint32_t m = 0; m < job->instance_count; m++) {
        bool is_shared = job->member_counts[m] > 1;
        l->first_instance[m] = is_shared ? l->instance_count : DT_NONE;
        l->instance_count += is_shared ? microbatches : 0;
        place_count += is_shared ? (size_t)microbatches * job->member_counts[m] : 0;
    }
    l->out->member_counts = DT_NEW(l->arena, uint32_t, l->instance_count);
    l->out->members = DT_NEW(l->arena, dt_place *, l->instance_count);
    dt_place *places = DT_NEW(l->arena, dt_place, place_count);
    for (uint32_t m = 0; !l->arena->failed && m < job->instance_count; m++)
        for (uint32_t k = 0; l->first_instance[m] != DT_NONE && k < microbatches; k++) {
            l->out->members[l->first_instance[m] + k] = places;
            places += job->member_counts[m];
        }
}

static uint32_t join_instance(const lister *l, uint32_t copy, dt_place place)
{
    const dt_compact_rank *rank = &l->job->ranks[place.rank];
    uint32_t m = l->first_instance[rank->instance_of[dt_copy_node(rank->repetition, copy)]];
    if (m == DT_NONE)
        return m;
    m += dt_copy_microbatch(rank->repetition, copy);
    l->out->members[m][l->out->member_counts[m]++] = place;
    return m;
}

static dt_program list_tasks(lister *l, uint32_t r, uint32_t *task_of)
{
    const dt_compact_rank *rank = &l->job->ranks[r];
    const dt_simulator *simulator = rank->simulator;
    const dt_repetition *it = rank->repetition;
    const dt_compact_order *order = order_of(rank, l->is_input);
    uint32_t count = 0;
    for (uint32_t at = 0; at < order->length; at++)
        count += is_timed(rank, order->copies[at]);
    dt_timeline *timeline = &l->out->timelines[r];
    const dt_timed_copies timed = {DT_NEW(l->arena, uint32_t, count),
                                   DT_NEW(l->arena, dt_task, count),
                                   DT_NEW(l->arena, uint32_t, count), .count = count};
    timeline->timed = dt_arena_copy(l->arena, &timed, sizeof timed);
    timeline->events = DT_NEW(l->arena, dt_event, count);
    int64_t *wire_ns = simulator->contention.wire_ns ? DT_NEW(&l->scratch, int64_t, count) : NULL;
    dt_host_launch *launches =
        simulator->launches ? DT_NEW(&l->scratch, dt_host_launch, count) : NULL;
    for (uint32_t at = 0, t = 0; t < count && !l->arena->failed && !l->scratch.failed; at++) {
        uint32_t copy = order->copies[at];
        uint32_t i = dt_copy_node(it, copy);
        if (!is_timed(rank, copy))
            continue;
        dt_task *task = &timed.tasks[t];
        *task = simulator->items[i];
        if (task->awaits != DT_NONE)
            task->awaits = task_of[dt_copy_target(simulator->graph, it, copy, task->awaits)];
        timed.copies[t] = copy;
        timed.instance_of[t] = task->stream ? join_instance(l, copy, (dt_place){r, t}) : DT_NONE;
        if (wire_ns)
            wire_ns[t] = simulator->contention.wire_ns[i];
        if (launches)
            launches[t] = simulator->launches[copy];
        task_of[copy] = t++;
    }
    return (dt_program){.items = timed.tasks,
                        .item_count = count,
                        .length = count,
                        .stream_count = simulator->graph->group_count + 1,
                        .wire_ns = wire_ns,
                        .links = simulator->links,
                        .slowdown_millionths = simulator->contention.slowdown_millionths,
                        .instance_of = timed.instance_of,
                        .launches = launches,
                        .events = timeline->events};
}

static dt_status simulate(lister *l, dt_error *err)
{
    const dt_compact_job *job = l->job;
    size_t widest = 0;
    for (const dt_compact_rank *it = job->ranks; it < job->ranks + job->rank_count; it++) {
        size_t span = dt_copy_span(it->simulator->graph, it->repetition);
        widest = span > widest ? span : widest;
    }
    l->out->timelines = DT_NEW(l->arena, dt_timeline, job->rank_count);
    l->first_instance = DT_NEW(&l->scratch, uint32_t, job->instance_count);
    dt_program *programs = DT_NEW(&l->scratch, dt_program, job->rank_count);
    uint32_t *task_of = DT_NEW(&l->scratch, uint32_t, widest);
    uint32_t *in_turn = DT_NEW(l->arena, uint32_t, widest);
    if (!l->arena->failed && !l->scratch.failed)
        number_instances(l);
    for (uint32_t r = 0; r < job->rank_count && !l->arena->failed && !l->scratch.failed; r++)
        programs[r] = list_tasks(l, r, task_of);
    dt_timer *timer = l->arena->failed || l->scratch.failed
                          ? NULL
                          : dt_timer_new(programs, job->rank_count, l->out->member_counts,
                                         l->instance_count, &l->scratch);
    if (!timer || l->scratch.failed)
        return DT_NO_MEMORY(err);
    for (uint32_t t = 0; t < widest; t++)
        in_turn[t] = t;
    for (uint32_t r = 0; r < job->rank_count; r++)
        programs[r].order = l->out->timelines[r].timed->order = in_turn;
    (void)dt_timer_run(timer);
    for (uint32_t r = 0; r < job->rank_count; r++) {
        dt_score *score = &l->out->timelines[r].score;
        *score = dt_program_score(&programs[r]);
        DT_TRY(dt_compact_peak(&job->ranks[r], l->is_input, &score->peak_bytes, err));
    }
    return DT_OK;
}

dt_status dt_simulate_compact(const dt_compact_job *job, bool is_input, dt_arena *arena,
                              dt_compact_run *out, dt_error *err)
{
    lister l = {job, is_input, .out = out, .arena = arena};
    dt_status status = simulate(&l, err);
    dt_arena_free(&l.scratch);
    return status;
}
