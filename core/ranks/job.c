#include "core/ranks/job.h"

#include "core/ranks/pack.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char *copy_text(dt_job *job, const char *text)
{
    return dt_arena_text(&job->arena, text, strlen(text));
}

dt_status dt_job_add_graph(dt_job *job, dt_graph *graph, dt_costs *costs, dt_error *err)
{
    dt_rank_graph shared = {graph, costs, DT_NEW(&job->arena, uint32_t, graph->collective_count),
                            DT_NEW(&job->arena, uint32_t, graph->node_count), NULL};
    if (!DT_RESERVE(job->graphs, job->graph_capacity, job->graph_count + 1) || job->arena.failed) {
        dt_costs_free(costs);
        dt_graph_free(graph);
        return DT_NO_MEMORY(err);
    }
    for (uint32_t i = 0, count = 0; i < graph->node_count; i++) {
        shared.ordinal_of[i] = graph->nodes[i].group == DT_NONE ? DT_NONE : count;
        if (graph->nodes[i].group != DT_NONE)
            shared.collectives[count++] = i;
    }
    job->graphs[job->graph_count++] = shared;
    return DT_OK;
}

static dt_status add_communicator(dt_job *job, const dt_group *group, dt_error *err)
{
    dt_communicator added = {.group = *group};
    added.group.name = copy_text(job, group->name);
    if (group->members)
        added.group.members = dt_arena_copy(&job->arena, group->members,
                                            (size_t)group->size * sizeof *group->members);
    if (!DT_RESERVE(job->communicators, job->communicator_capacity, job->communicator_count + 1) ||
        job->arena.failed)
        return DT_NO_MEMORY(err);
    job->communicators[job->communicator_count++] = added;
    return DT_OK;
}

dt_status dt_job_join(dt_job *job, const dt_group *group, uint32_t *out, dt_error *err)
{
    DT_TRY(dt_group_check_members(group, err));
    dt_packer packer = {0};
    dt_pack_text(&packer, group->name);
    for (int64_t k = 0; group->members && k < group->size; k++)
        dt_pack_number(&packer, group->members[k]);
    *out = dt_pack_intern(&packer, &job->communicator_keys);
    free(packer.bytes);
    if (*out == DT_NONE)
        return DT_NO_MEMORY(err);
    if (*out == job->communicator_count)
        return add_communicator(job, group, err);
    int64_t size = job->communicators[*out].group.size;
    if (size == group->size)
        return DT_OK;
    return DT_BAD_INPUT(err,
                        "group '%.100s' has size %" PRId64 " here, but %" PRId64 " on an earlier "
                        "rank; if these are different communicators, list their \"members\"",
                        group->name, group->size, size);
}

static bool gives_same_costs(const dt_graph *a, const dt_graph *b)
{
    for (uint32_t i = 0; i < a->node_count; i++)
        if (a->nodes[i].given_ns != b->nodes[i].given_ns)
            return false;
    return true;
}

void dt_rank_use_costs(const dt_costs *costs, dt_rank *rank)
{
    rank->node_ns = costs->node_ns;
    rank->origins = costs->origins;
    rank->slowdown_millionths = costs->contention.slowdown_millionths;
}

dt_status dt_job_copy_costs(dt_job *job, const dt_costs *costs, dt_rank *rank, dt_error *err)
{
    dt_rank_use_costs(costs, rank);
    rank->node_ns = dt_arena_copy(&job->arena, rank->node_ns, costs->node_count * sizeof(int64_t));
    rank->origins = dt_arena_copy(&job->arena, rank->origins, costs->node_count);
    return job->arena.failed ? DT_NO_MEMORY(err) : DT_OK;
}

/* For a rank whose graph is known already. */
static dt_status cost_twin(dt_job *job, const dt_graph *graph, const dt_coster *coster,
                           dt_rank *rank, dt_error *err)
{
    const dt_rank_graph *shared = &job->graphs[rank->graph_index];
    if (shared->costs->source == DT_COSTS_MODEL || gives_same_costs(graph, shared->graph)) {
        dt_rank_use_costs(shared->costs, rank);
        return DT_OK;
    }
    dt_costs *costs = NULL;
    DT_TRY(coster->cost(coster->context, graph, &costs, err));
    dt_status status = dt_job_copy_costs(job, costs, rank, err);
    dt_costs_free(costs);
    return status;
}

dt_status dt_job_adopt_unjoined(dt_job *job, dt_graph *graph, const dt_coster *coster, dt_rank *out,
                                dt_error *err)
{
    dt_packer packer = {0};
    dt_pack_graph(&packer, graph);
    *out = (dt_rank){.path = copy_text(job, graph->path),
                     .graph_index = dt_pack_intern(&packer, &job->graph_keys)};
    free(packer.bytes);
    dt_costs *costs = NULL;
    dt_status status = out->graph_index == DT_NONE || job->arena.failed ? DT_NO_MEMORY(err) : DT_OK;
    if (status == DT_OK)
        status = out->graph_index < job->graph_count
                     ? cost_twin(job, graph, coster, out, err)
                     : coster->cost(coster->context, graph, &costs, err);
    if (!costs) {
        dt_graph_free(graph);
        return status;
    }
    dt_rank_use_costs(costs, out);
    return dt_job_add_graph(job, graph, costs, err);
}

dt_status dt_job_adopt(dt_job *job, dt_graph *graph, const dt_coster *coster, dt_rank *out,
                       dt_error *err)
{
    uint32_t *communicators = DT_NEW(&job->arena, uint32_t, graph->group_count);
    dt_status status = communicators ? DT_OK : DT_NO_MEMORY(err);
    for (uint32_t k = 0; k < graph->group_count && status == DT_OK; k++)
        status = dt_job_join(job, &graph->groups[k], &communicators[k], err);
    if (status != DT_OK) {
        dt_error_prefix(err, "%s", graph->path);
        dt_graph_free(graph);
        return status;
    }
    DT_TRY(dt_job_adopt_unjoined(job, graph, coster, out, err));
    out->communicators = communicators;
    return DT_OK;
}

dt_status dt_job_add_rank(dt_job *job, const dt_rank *rank, dt_error *err)
{
    if (job->rank_count == DT_MAX_RANKS)
        return DT_BAD_INPUT(err, "more than the limit of %d ranks", DT_MAX_RANKS);
    if (!DT_RESERVE(job->ranks, job->rank_capacity, job->rank_count + 1))
        return DT_NO_MEMORY(err);
    job->ranks[job->rank_count++] = *rank;
    return DT_OK;
}

static void free_graphs(dt_rank_graph *graphs, uint32_t count)
{
    for (uint32_t s = 0; s < count; s++) {
        dt_costs_free(graphs[s].costs);
        dt_graph_free(graphs[s].graph);
    }
    free(graphs);
}

void dt_job_free(dt_job *job)
{
    free_graphs(job->graphs, job->graph_count);
    free_graphs(job->templates, job->template_count);
    free(job->ranks);
    free(job->communicators);
    free(job->instances);
    dt_names_free(&job->graph_keys);
    dt_names_free(&job->communicator_keys);
    dt_arena_free(&job->arena);
    *job = (dt_job){0};
}

dt_job_label dt_job_label_rank(const dt_job *job, uint32_t rank)
{
    dt_job_label label;
    const char *path = job->ranks[rank].path;
    (void)snprintf(label.text, sizeof label.text, "rank %" PRIu32 "%s%.250s%s", rank,
                   path ? " (" : "", path ? path : "", path ? ")" : "");
    return label;
}

dt_job_label dt_job_label_collective(const dt_job *job, dt_place place)
{
    dt_job_label label;
    const dt_rank *rank = &job->ranks[place.rank];
    const dt_graph *graph = dt_job_graph(job, rank);
    const dt_repetition *repetition = dt_job_repetition(job, place.rank);
    const dt_node *node = &graph->nodes[dt_copy_node(repetition, place.node)];
    (void)snprintf(label.text, sizeof label.text, "'%.100s' on group '%.100s'",
                   dt_copy_name(graph, repetition, place.node).text,
                   job->communicators[rank->communicators[node->group]].group.name);
    return label;
}
