/* Thousands of a compact job's ranks share each order. Suppose that they moved in lockstep, so that
 * all waited as long as any did. That only adds waiting: if even then no rank waits for ever, none
 * does. So the ranks of one graph are taken as one, and the instances that they are in are merged.
 */
#include "core/ranks/lockstep.h"

#include "core/base/union_find.h"

/* `first_call` is by graph. A call is one collective of one graph. */
static uint32_t call_at(const dt_job *job, const uint32_t *first_call, dt_place place)
{
    uint32_t g = job->ranks[place.rank].graph_index;
    return first_call[g] + job->graphs[g].ordinal_of[place.node];
}

/* By call, the one that stands for all that meet it. NULL when out of memory. */
static uint32_t *merge_calls(const dt_job *job, const uint32_t *first_call, dt_arena *arena)
{
    uint32_t count = first_call[job->graph_count];
    uint32_t *parent = DT_NEW(arena, uint32_t, count);
    uint32_t *roots = DT_NEW(arena, uint32_t, count);
    if (!parent || !roots)
        return NULL;
    dt_sets_start(parent, count);
    for (uint32_t m = 0; m < job->instance_count; m++) {
        const dt_instance *it = &job->instances[m];
        for (uint32_t k = 1; k < it->count; k++)
            dt_sets_join(parent, call_at(job, first_call, it->places[0]),
                         call_at(job, first_call, it->places[k]));
    }
    for (uint32_t call = 0; call < count; call++)
        roots[call] = dt_set_root(parent, call);
    return roots;
}

/* False if a graph would have to be at two of its nodes at once. */
static bool list_places(dt_job *merged, dt_lists calls, const dt_place *by_call, dt_place *places)
{
    for (uint32_t m = 0; m < merged->instance_count; m++) {
        dt_instance *it = &merged->instances[m];
        it->places = places;
        DT_EACH (call, calls, m) {
            if (it->count > 0 && places[-1].rank == by_call[*call].rank)
                return false;
            *places++ = by_call[*call];
            it->count++;
        }
    }
    return true;
}

bool dt_job_merge_ranks(const dt_job *job, dt_arena *arena, dt_job *out)
{
    uint32_t *first_call = DT_NEW(arena, uint32_t, (size_t)job->graph_count + 1);
    if (!first_call)
        return false;
    for (uint32_t g = 0; g < job->graph_count; g++)
        first_call[g + 1] = first_call[g] + job->graphs[g].graph->collective_count;
    const uint32_t count = first_call[job->graph_count];
    uint32_t *roots = merge_calls(job, first_call, arena);
    dt_place *by_call = DT_NEW(arena, dt_place, count);
    dt_place *places = DT_NEW(arena, dt_place, count);
    *out = (dt_job){.ranks = DT_NEW(arena, dt_rank, job->graph_count),
                    .graphs = job->graphs,
                    .communicators = job->communicators,
                    .instances = DT_NEW(arena, dt_instance, count),
                    .rank_count = job->graph_count,
                    .graph_count = job->graph_count,
                    .instance_count = count};
    if (arena->failed)
        return false;
    for (const dt_rank *it = job->ranks; it < job->ranks + job->rank_count; it++) {
        out->ranks[it->graph_index] = *it;
        out->ranks[it->graph_index].instance_of = roots + first_call[it->graph_index];
    }
    for (uint32_t g = 0; g < job->graph_count; g++) {
        if (!out->ranks[g].instance_of) /* no rank has this graph */
            return false;
        for (uint32_t k = 0; k < job->graphs[g].graph->collective_count; k++)
            by_call[first_call[g] + k] = (dt_place){g, job->graphs[g].collectives[k]};
    }
    const dt_lists calls = dt_lists_group(arena, roots, count, count);
    return !arena->failed && list_places(out, calls, by_call, places);
}
