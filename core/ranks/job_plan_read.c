/* Reads a job's plan. Its "plans" are streamed, and so are the nodes of each. */
#include "core/ranks/job_plan.h"

#include "core/graph/graph_build.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* A job's plan holds a graph for each rank that differs. */
enum { MAX_JOB_PLAN_GIB = 1024 };

typedef struct {
    dt_rank rank;
    const char **group_names; /* the entry's own; its graph may have come with others */
} entry;

typedef struct {
    dt_job *job;
    dt_graph_reader graph;
    const dt_coster *coster;
    entry *entries;
    size_t entry_count, entry_capacity;
    dt_error entry_fault;    /* held back until the version is known */
    uint32_t *communicators; /* by place in the file's list */
    uint32_t communicator_count;
    bool has_ordinary; /* some plan is not compact */
    int64_t room;      /* for further copies, in a compact job */
    dt_arena document;
} job_reader;

dt_status dt_job_set_order(dt_job *job, const dt_order *order, dt_rank *rank, dt_error *err)
{
    size_t size = order->length * sizeof *order->nodes;
    const dt_rank *last = job->rank_count ? &job->ranks[job->rank_count - 1] : NULL;
    bool repeats = last && last->order && last->order_length == order->length &&
                   (size == 0 || memcmp(last->order, order->nodes, size) == 0);
    rank->order = repeats ? last->order : dt_arena_copy(&job->arena, order->nodes, size);
    rank->order_length = order->length;
    if (order->limit_bytes >= 0)
        rank->limit = (dt_options){.limit_kind = DT_LIMIT_BYTES, .limit_bytes = order->limit_bytes};
    return rank->order ? DT_OK : DT_NO_MEMORY(err);
}

/* Each template is a graph of its own, since the graph holds the orders. */
static dt_status read_template(job_reader *reader, const dt_json *value, dt_graph *graph,
                               dt_rank *out, dt_error *err)
{
    dt_job *job = reader->job;
    dt_costs *costs = NULL;
    dt_repetition *repetition = NULL;
    dt_status status =
        dt_repetition_read(value, graph, &reader->room, &job->arena, &repetition, err);
    if (status == DT_OK)
        status = reader->coster->cost(reader->coster->context, graph, &costs, err);
    if (status != DT_OK) {
        dt_graph_free(graph);
        return status;
    }
    *out = (dt_rank){.graph_index = job->graph_count};
    DT_TRY(dt_job_add_graph(job, graph, costs, err));
    job->graphs[out->graph_index].repetition = repetition;
    dt_rank_use_costs(costs, out);
    if (repetition->microbatch_count != job->graphs[0].repetition->microbatch_count)
        return DT_BAD_INPUT(err, "it has other \"microbatches\" than the first plan");
    int64_t limit_bytes = -1;
    DT_TRY(dt_order_read_limit(value, &limit_bytes, err));
    if (limit_bytes >= 0)
        out->limit = (dt_options){.limit_kind = DT_LIMIT_BYTES, .limit_bytes = limit_bytes};
    return DT_OK;
}

static dt_status read_entry(job_reader *reader, const dt_json *value, entry *out, dt_error *err)
{
    bool is_compact = dt_json_get(value, "compact_order") != NULL;
    reader->has_ordinary |= !is_compact;
    if (reader->entry_count > 0 && is_compact != dt_job_is_compact(reader->job))
        return DT_BAD_INPUT(err, "either all plans have a \"compact_order\", or none");
    dt_graph *graph = NULL;
    DT_TRY(dt_graph_reader_take(&reader->graph, value, &graph, err));
    dt_arena *arena = &reader->job->arena;
    out->group_names = DT_NEW(arena, const char *, graph->group_count);
    for (uint32_t k = 0; !arena->failed && k < graph->group_count; k++)
        out->group_names[k] =
            dt_arena_text(arena, graph->groups[k].name, strlen(graph->groups[k].name));
    if (is_compact)
        return read_template(reader, value, graph, &out->rank, err);
    DT_TRY(dt_job_adopt_unjoined(reader->job, graph, reader->coster, &out->rank, err));
    out->rank.path = NULL;
    dt_order order = {0};
    dt_status status =
        dt_order_from_json(value, dt_job_graph(reader->job, &out->rank), &order, err);
    if (status == DT_OK)
        status = dt_job_set_order(reader->job, &order, &out->rank, err);
    dt_order_free(&order);
    return status;
}

static dt_status add_entry(job_reader *reader, const dt_json *value, dt_error *err)
{
    if (reader->entry_fault.status != DT_OK)
        return DT_OK;
    if (reader->entry_count == DT_MAX_RANKS)
        return DT_BAD_INPUT(err, "more than the limit of %d plans", DT_MAX_RANKS);
    if (!DT_RESERVE(reader->entries, reader->entry_capacity, reader->entry_count + 1))
        return DT_NO_MEMORY(err);
    if (read_entry(reader, value, &reader->entries[reader->entry_count], &reader->entry_fault) !=
        DT_OK)
        dt_error_prefix(&reader->entry_fault, "plans[%zu]", reader->entry_count);
    reader->entry_count++;
    return DT_OK;
}

static dt_status on_entry(void *context, const dt_json *value, dt_error *err)
{
    job_reader *reader = context;
    dt_status status = add_entry(reader, value, err);
    dt_graph_reader_reset(&reader->graph);
    return status;
}

static dt_status read_communicator(job_reader *reader, const dt_json *value, uint32_t *out,
                                   dt_error *err)
{
    dt_group group = {.name = dt_json_string(dt_json_get(value, "name"))};
    if (!group.name || !dt_json_integer(dt_json_get(value, "size"), &group.size) ||
        group.size < 1 || group.size > DT_MAX_GROUP_SIZE)
        return DT_BAD_INPUT(err, "needs a \"name\", and a \"size\" from 1 to %d",
                            DT_MAX_GROUP_SIZE);
    DT_TRY(dt_group_read_members(dt_json_get(value, "members"), &group, &reader->document, err));
    return dt_job_join(reader->job, &group, out, err);
}

static dt_status read_index(const dt_json *value, const char *list, size_t count, size_t *out,
                            dt_error *err)
{
    int64_t index = 0;
    if (!dt_json_integer(value, &index) || index < 0 || (size_t)index >= count)
        return DT_BAD_INPUT(err, "expected an index into the %zu \"%s\", but found %s", count, list,
                            dt_json_describe(value));
    *out = (size_t)index;
    return DT_OK;
}

static dt_status bind_group(const job_reader *reader, const dt_json *value, const dt_group *group,
                            const dt_rank *rank, uint32_t k, dt_error *err)
{
    size_t index = 0;
    DT_TRY(read_index(value, "communicators", reader->communicator_count, &index, err));
    rank->communicators[k] = reader->communicators[index];
    if (reader->job->communicators[rank->communicators[k]].group.size != group->size)
        return DT_BAD_INPUT(err, "its communicator has another size");
    for (uint32_t earlier = 0; earlier < k; earlier++)
        if (rank->communicators[earlier] == rank->communicators[k])
            return DT_BAD_INPUT(err, "another group has the same communicator");
    return DT_OK;
}

static dt_status read_rank(job_reader *reader, const dt_json *value, dt_error *err)
{
    dt_job *job = reader->job;
    size_t index = 0;
    DT_TRY(read_index(dt_json_get(value, "plan"), "plans", reader->entry_count, &index, err));
    dt_rank rank = reader->entries[index].rank;
    const dt_graph *graph = dt_job_graph(job, &rank);
    rank.communicators = DT_NEW(&job->arena, uint32_t, graph->group_count);
    if (!rank.communicators)
        return DT_NO_MEMORY(err);
    for (uint32_t k = 0; k < graph->group_count; k++) {
        const char *name = reader->entries[index].group_names[k];
        dt_status status = bind_group(reader, dt_json_get(dt_json_get(value, "groups"), name),
                                      &graph->groups[k], &rank, k, err);
        if (status != DT_OK) {
            dt_error_prefix(err, "group '%.100s'", name);
            return status;
        }
    }
    return dt_job_add_rank(job, &rank, err);
}

static const dt_json *keep(dt_job *job, const dt_json *root, const char *key, dt_json_type type)
{
    if (!dt_json_is(dt_json_get(root, key), type))
        return NULL;
    const dt_json copy = dt_json_copy(&job->arena, dt_json_get(root, key));
    return dt_arena_copy(&job->arena, &copy, sizeof copy);
}

static dt_status finish_job(job_reader *reader, const dt_json *root, dt_error *err)
{
    DT_TRY(dt_json_check_format(root, DT_JOB_PLAN_FORMAT, DT_COMPACT_JOB_PLAN_VERSION, err));
    int64_t version = 0;
    (void)dt_json_integer(dt_json_get(root, "version"), &version);
    if (version == DT_COMPACT_JOB_PLAN_VERSION && reader->has_ordinary)
        return DT_BAD_INPUT(err, "version 2 needs a \"compact_order\" in each of its \"plans\"");
    if (err && reader->entry_fault.status != DT_OK)
        *err = reader->entry_fault;
    DT_TRY(reader->entry_fault.status);
    const dt_json *communicators = dt_json_get(root, "communicators");
    const dt_json *ranks = dt_json_get(root, "ranks");
    if (!dt_json_is(communicators, DT_JSON_ARRAY) || !dt_json_is(ranks, DT_JSON_ARRAY) ||
        ranks->count == 0)
        return DT_BAD_INPUT(err, "\"communicators\" and \"ranks\" must be lists, with some rank");
    reader->communicator_count = communicators->count;
    reader->communicators = DT_NEW(&reader->document, uint32_t, communicators->count);
    reader->job->step = keep(reader->job, root, "step", DT_JSON_OBJECT);
    reader->job->keeps_costs = reader->job->step || dt_job_is_compact(reader->job);
    reader->job->step_us = keep(reader->job, root, "step_us", DT_JSON_NUMBER);
    reader->job->original_step_us = keep(reader->job, root, "original_step_us", DT_JSON_NUMBER);
    dt_status status =
        reader->communicators && !reader->job->arena.failed ? DT_OK : DT_NO_MEMORY(err);
    for (uint32_t c = 0; c < communicators->count && status == DT_OK; c++) {
        status =
            read_communicator(reader, &communicators->items[c], &reader->communicators[c], err);
        if (status != DT_OK)
            dt_error_prefix(err, "communicators[%" PRIu32 "]", c);
    }
    for (uint32_t r = 0; r < ranks->count && status == DT_OK; r++) {
        status = read_rank(reader, &ranks->items[r], err);
        if (status != DT_OK)
            dt_error_prefix(err, "ranks[%" PRIu32 "]", r);
    }
    return status;
}

dt_status dt_job_plan_read(dt_input *input, const char *path, const dt_coster *coster, dt_job *job,
                           dt_error *err)
{
    dt_input_set_limit(input, MAX_JOB_PLAN_GIB);
    dt_input_allow_any_ratio(input);
    job_reader reader = {.job = job, .graph.path = path, .coster = coster, .room = DT_MAX_COPIES};
    const dt_json_stream nodes = dt_graph_reader_nodes(&reader.graph);
    const dt_json_stream plans = {"plans", on_entry, &reader, &nodes};
    dt_json root;
    dt_status status = dt_json_read(input, &plans, &reader.document, &root, err);
    if (status == DT_OK)
        status = finish_job(&reader, &root, err);
    dt_graph_reader_reset(&reader.graph);
    free(reader.entries);
    dt_arena_free(&reader.document);
    return status;
}
