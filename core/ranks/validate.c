/* Runs the orders as if every collective blocked its rank until all members had issued it. If that
 * finishes, the collectives have one order that all ranks follow, across communicators too, which
 * is what NCCL asks for. In a compact job, the members of an instance must also be at the same
 * microbatch. */
#include "core/ranks/job.h"
#include "core/ranks/lockstep.h"

#include <inttypes.h>

enum { CYCLE_RANKS_SHOWN = 6 };

/* A compact job may have this many collectives, summed over its ranks and microbatches. */
#define MAX_CALLS (INT64_C(1) << 33)

typedef struct {
    const uint32_t *next; /* in its order of copies */
    uint32_t microbatch;  /* of the collective where it is blocked */
    uint32_t left_count;  /* collectives that it has not issued */
    uint32_t instance;    /* where it is blocked, or DT_NONE */
    bool is_visited;
} runner;

typedef struct {
    const dt_job *job;
    runner *runners;
    uint32_t *present_counts; /* by instance */
    uint32_t *full;           /* a stack of instances at which all are present */
    uint32_t full_count;
} execution;

static void run_to_next_collective(execution *e, uint32_t r)
{
    const dt_graph *graph = dt_job_graph(e->job, &e->job->ranks[r]);
    const dt_repetition *repetition = dt_job_repetition(e->job, r);
    runner *it = &e->runners[r];
    it->instance = DT_NONE;
    if (it->left_count == 0)
        return;
    while (!repetition && graph->nodes[*it->next].group == DT_NONE)
        it->next++;
    it->left_count--;
    it->microbatch = dt_copy_microbatch(repetition, *it->next);
    it->instance = dt_job_instance_at(e->job, (dt_place){r, dt_copy_node(repetition, *it->next++)});
    if (++e->present_counts[it->instance] == e->job->instances[it->instance].count)
        e->full[e->full_count++] = it->instance;
}

/* A member that rank `r` waits for, with its node for that instance. It is blocked elsewhere. */
static dt_place absentee(const execution *e, uint32_t r)
{
    const dt_place *place = e->job->instances[e->runners[r].instance].places;
    while (e->runners[place->rank].instance == e->runners[r].instance)
        place++;
    return (dt_place){place->rank, dt_copy_of(dt_job_repetition(e->job, place->rank), place->node,
                                              e->runners[r].microbatch)};
}

static const char *consequence(const execution *e, uint32_t r)
{
    uint32_t other = absentee(e, r).rank;
    const dt_instance *mine = &e->job->instances[e->runners[r].instance];
    const dt_instance *theirs = &e->job->instances[e->runners[other].instance];
    if (mine->channel != theirs->channel)
        return "the ranks would deadlock, each waiting for the next";
    if (mine->signature == theirs->signature)
        return "collectives of one size are swapped, so the ranks would exchange the wrong data";
    return "collectives of one group are swapped, so the ranks would deadlock or corrupt data";
}

static dt_status explain(const execution *e, uint32_t r, dt_error *err)
{
    for (; !e->runners[r].is_visited; r = absentee(e, r).rank)
        e->runners[r].is_visited = true;
    uint32_t last = r; /* the rank of the cycle that waits for `r` */
    uint32_t length = 1;
    for (; absentee(e, last).rank != r; length++)
        last = absentee(e, last).rank;
    dt_status status = DT_BAD_INPUT(err, "the orders disagree: %s:", consequence(e, r));
    for (uint32_t shown = 0; shown < length && shown < CYCLE_RANKS_SHOWN; shown++) {
        dt_place wanted = absentee(e, last);
        dt_place issued = {wanted.rank, e->runners[wanted.rank].next[-1]};
        dt_error_append(err, "\n  %s issues %s before %s",
                        dt_job_label_rank(e->job, wanted.rank).text,
                        dt_job_label_collective(e->job, issued).text,
                        dt_job_label_collective(e->job, wanted).text);
        last = wanted.rank;
    }
    if (length > CYCLE_RANKS_SHOWN)
        dt_error_append(err, "\n  and so on, in a cycle of %" PRIu32 " ranks", length);
    return status;
}

static dt_status refuse_swap(const execution *e, uint32_t a, uint32_t b, dt_error *err)
{
    const dt_job *job = e->job;
    return DT_BAD_INPUT(
        err,
        "the orders disagree: microbatches are swapped, so the ranks would exchange the wrong "
        "data:\n  %s issues %s where %s issues %s",
        dt_job_label_rank(job, a).text,
        dt_job_label_collective(job, (dt_place){a, e->runners[a].next[-1]}).text,
        dt_job_label_rank(job, b).text,
        dt_job_label_collective(job, (dt_place){b, e->runners[b].next[-1]}).text);
}

static dt_status execute(execution *e, const uint32_t *const *orders, dt_error *err)
{
    const dt_job *job = e->job;
    for (uint32_t r = 0; r < job->rank_count; r++) {
        e->runners[r].next = orders[r];
        const dt_repetition *repetition = dt_job_repetition(job, r);
        e->runners[r].left_count = repetition ? repetition->collective_count
                                              : dt_job_graph(job, &job->ranks[r])->collective_count;
        run_to_next_collective(e, r);
    }
    while (e->full_count > 0) {
        const uint32_t m = e->full[--e->full_count];
        const dt_instance *instance = &job->instances[m];
        const uint32_t first = instance->places[0].rank;
        for (uint32_t k = 1; k < instance->count; k++)
            if (e->runners[instance->places[k].rank].microbatch != e->runners[first].microbatch)
                return refuse_swap(e, first, instance->places[k].rank, err);
        e->present_counts[m] = 0;
        for (uint32_t k = 0; k < instance->count; k++)
            run_to_next_collective(e, instance->places[k].rank);
    }
    for (uint32_t r = 0; r < job->rank_count; r++)
        if (e->runners[r].instance != DT_NONE)
            return explain(e, r, err);
    return DT_OK;
}

dt_status dt_job_validate(const dt_job *job, const uint32_t *const *orders, dt_error *err)
{
    dt_arena arena = {0};
    execution e = {
        .job = job,
        .runners = DT_NEW(&arena, runner, job->rank_count),
        .present_counts = DT_NEW(&arena, uint32_t, job->instance_count),
        .full = DT_NEW(&arena, uint32_t, job->rank_count),
    };
    dt_status status = arena.failed ? DT_NO_MEMORY(err) : execute(&e, orders, err);
    dt_arena_free(&arena);
    return status;
}

static uint32_t count_copies(const dt_job *job, dt_place place)
{
    return dt_copy_count(dt_job_repetition(job, place.rank), place.node);
}

static dt_status check_counts(const dt_job *job, dt_error *err)
{
    int64_t calls = 0;
    for (uint32_t m = 0; m < job->instance_count; m++) {
        const dt_instance *it = &job->instances[m];
        for (const dt_place *place = it->places; place < it->places + it->count; place++) {
            if (count_copies(job, *place) != count_copies(job, it->places[0]))
                return DT_BAD_INPUT(
                    err, "%s issues %s %" PRIu32 " times, but %s issues it %" PRIu32,
                    dt_job_label_rank(job, it->places[0].rank).text,
                    dt_job_label_collective(job, it->places[0]).text,
                    count_copies(job, it->places[0]), dt_job_label_rank(job, place->rank).text,
                    count_copies(job, *place));
            if ((calls += count_copies(job, *place)) > MAX_CALLS)
                return DT_BAD_INPUT(err, "the ranks issue more than the limit of 2^33 collectives");
        }
    }
    return DT_OK;
}

/* Many ranks share an order, so its collectives are picked out once. NULL when out of memory. */
static const uint32_t *list_collectives(const dt_rank_graph *shared, bool is_input, dt_arena *arena)
{
    const dt_repetition *it = shared->repetition;
    const dt_compact_order *order = is_input ? &it->input_order : &it->order;
    uint32_t *copies = DT_NEW(arena, uint32_t, it->collective_count);
    for (uint32_t at = 0, count = 0; copies && at < order->length; at++)
        if (shared->ordinal_of[dt_copy_node(it, order->copies[at])] != DT_NONE)
            copies[count++] = order->copies[at];
    return copies;
}

static dt_status validate_compact(const dt_job *job, bool is_input, dt_error *err)
{
    dt_arena arena = {0};
    const uint32_t **by_graph = DT_NEW(&arena, const uint32_t *, job->graph_count);
    const uint32_t **by_rank = DT_NEW(&arena, const uint32_t *, job->rank_count);
    bool has_room = by_graph && by_rank;
    for (uint32_t r = 0; r < job->rank_count && has_room; r++) {
        uint32_t g = job->ranks[r].graph_index;
        if (!by_graph[g])
            by_graph[g] = list_collectives(&job->graphs[g], is_input, &arena);
        by_rank[r] = by_graph[g];
        has_room = by_rank[r] != NULL;
    }
    dt_status status = has_room ? dt_job_validate(job, by_rank, err) : DT_NO_MEMORY(err);
    dt_arena_free(&arena);
    return status;
}

dt_status dt_job_validate_compact(const dt_job *job, bool is_input, dt_error *err)
{
    DT_TRY(check_counts(job, err));
    dt_arena arena = {0};
    dt_job merged;
    bool is_proved = job->rank_count > job->graph_count &&
                     dt_job_merge_ranks(job, &arena, &merged) &&
                     validate_compact(&merged, is_input, NULL) == DT_OK;
    dt_arena_free(&arena);
    dt_status status = is_proved ? DT_OK : validate_compact(job, is_input, err);
    if (status != DT_OK && is_input)
        dt_error_prefix(err, "the input orders");
    return status;
}
