/* Reads a graph document. Nodes are streamed; the other fields may come before or after them. */
#include "core/graph/graph_build.h"

#include "core/base/statistics.h"
#include "core/graph/origins.h"
#include "core/io/chrome_trace.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* A newer format's nodes may look broken, and its "version" may follow them. So a node's fault is
 * held back while this many more nodes go by. */
enum { NODES_SKIPPED_TO_FIND_VERSION = 100000 };

static dt_status report_fault(const dt_error *fault, dt_error *err)
{
    if (err && fault->status != DT_OK)
        *err = *fault;
    return fault->status;
}

static bool has_format(const dt_json *root, const char *wanted)
{
    const char *format = dt_json_string(dt_json_get(root, "format"));
    return format && strcasecmp(format, wanted) == 0;
}

bool dt_graph_is_plan(const dt_json *root)
{
    return has_format(root, DT_PLAN_FORMAT);
}

static dt_status check_format(const dt_json *root, dt_error *err)
{
    if (has_format(root, DT_JOB_PLAN_FORMAT))
        return DT_BAD_INPUT(err, "this is a plan for several ranks; only 'dovetail check', 'run' "
                                 "and 'report' read one");
    if (dt_graph_is_plan(root))
        return dt_json_check_format(root, DT_PLAN_FORMAT, DT_PLAN_VERSION, err);
    return dt_json_check_format(root, DT_GRAPH_FORMAT, DT_GRAPH_VERSION, err);
}

static int compare_ranks(const void *a, const void *b)
{
    return dt_compare(*(const uint32_t *)a, *(const uint32_t *)b);
}

void dt_ranks_sort(uint32_t *ranks, size_t count)
{
    qsort(ranks, count, sizeof *ranks, compare_ranks);
}

static dt_status refuse_repeated_member(const dt_group *group, dt_error *err)
{
    size_t count = (size_t)group->size;
    uint32_t *sorted = malloc((count + 1) * sizeof *sorted);
    if (!sorted)
        return DT_NO_MEMORY(err);
    dt_ranks_sort(memcpy(sorted, group->members, count * sizeof *sorted), count);
    dt_status status = DT_OK;
    for (size_t k = 1; k < count && status == DT_OK; k++)
        if (sorted[k] == sorted[k - 1])
            status = DT_BAD_INPUT(err, "group '%s': \"members\" lists rank %" PRIu32 " twice",
                                  group->name, sorted[k]);
    free(sorted);
    return status;
}

dt_status dt_group_read_members(const dt_json *list, dt_group *group, dt_arena *arena,
                                dt_error *err)
{
    if (!list)
        return DT_OK;
    if (list->type != DT_JSON_ARRAY || list->count != group->size)
        return DT_BAD_INPUT(err, "group '%s': \"members\" must list its %" PRId64 " ranks",
                            group->name, group->size);
    uint32_t *members = DT_NEW(arena, uint32_t, list->count);
    if (!members)
        return DT_NO_MEMORY(err);
    for (uint32_t k = 0; k < list->count; k++) {
        int64_t rank = 0;
        if (!dt_json_integer(&list->items[k], &rank) || rank < 0 || rank >= DT_MAX_GROUP_SIZE)
            return DT_BAD_INPUT(err, "group '%s': \"members\" takes ranks from 0, but holds %s",
                                group->name, dt_json_describe(&list->items[k]));
        members[k] = (uint32_t)rank;
    }
    group->members = members;
    return refuse_repeated_member(group, err);
}

/* A bad "members" is an error only in a job, since a graph that is used alone never reads it. */
static dt_status try_members(const dt_json *list, dt_group *group, dt_arena *arena, dt_error *err)
{
    dt_error fault;
    dt_status status = dt_group_read_members(list, group, arena, &fault);
    if (status == DT_OK)
        return DT_OK;
    group->members = NULL;
    group->members_fault = dt_arena_text(arena, fault.message, strlen(fault.message));
    return status == DT_ERR_NOMEM || arena->failed ? DT_NO_MEMORY(err) : DT_OK;
}

dt_status dt_group_check_members(const dt_group *group, dt_error *err)
{
    return group->members_fault ? DT_BAD_INPUT(err, "%s", group->members_fault) : DT_OK;
}

static dt_status read_group(const dt_json *value, dt_group *group, dt_error *err)
{
    const dt_json *size = dt_json_get(value, "size");
    const dt_json *hosts = dt_json_get(value, "hosts");
    if (!dt_json_integer(size, &group->size) || group->size < 1 || group->size > DT_MAX_GROUP_SIZE)
        return DT_BAD_INPUT(err, "group '%s': \"size\" must be 1 to %d ranks, but is %s",
                            value->key, DT_MAX_GROUP_SIZE, dt_json_describe(size));
    group->hosts = (group->size + 7) / 8;
    if (hosts &&
        (!dt_json_integer(hosts, &group->hosts) || group->hosts < 1 || group->hosts > group->size))
        return DT_BAD_INPUT(err,
                            "group '%s': \"hosts\" must be 1 to its size, %" PRId64 ", but is %s",
                            value->key, group->size, dt_json_describe(hosts));
    const dt_json *domains = dt_json_get(value, "domains");
    if (domains && (!dt_json_integer(domains, &group->domains) || group->domains < 1 ||
                    group->domains > group->hosts))
        return DT_BAD_INPUT(
            err, "group '%s': \"domains\" must be 1 to its hosts, %" PRId64 ", but is %s",
            value->key, group->hosts, dt_json_describe(domains));
    return DT_OK;
}

static dt_status read_groups(dt_graph *graph, const dt_json *groups, dt_names *names, dt_error *err)
{
    if (!groups)
        return DT_OK;
    if (groups->type != DT_JSON_OBJECT)
        return DT_BAD_INPUT(err, "\"groups\" must be an object, but is %s",
                            dt_json_describe(groups));
    if (groups->count > DT_MAX_GROUPS)
        return DT_BAD_INPUT(err, "more than the limit of %d groups", DT_MAX_GROUPS);
    graph->groups = DT_NEW(&graph->arena, dt_group, groups->count);
    for (uint32_t k = 0; k < groups->count; k++) {
        const dt_json *value = &groups->items[k];
        uint32_t number = dt_names_add(names, value->key, strlen(value->key));
        const char *name = dt_arena_text(&graph->arena, value->key, strlen(value->key));
        if (number == DT_NONE || graph->arena.failed)
            return DT_NO_MEMORY(err);
        if (number != k)
            return DT_BAD_INPUT(err, "group '%s' is defined twice", name);
        graph->groups[graph->group_count++].name = name;
        DT_TRY(read_group(value, &graph->groups[k], err));
        DT_TRY(try_members(dt_json_get(value, "members"), &graph->groups[k], &graph->arena, err));
    }
    return DT_OK;
}

static dt_status link_groups(dt_graph_builder *builder, const dt_names *defined, dt_error *err)
{
    for (uint32_t i = 0; i < builder->graph->node_count; i++) {
        dt_node *node = &builder->graph->nodes[i];
        if (node->group == DT_NONE)
            continue;
        const char *name = builder->group_names.texts[node->group];
        node->group = dt_names_find(defined, name, strlen(name));
        if (node->group == DT_NONE)
            return DT_BAD_INPUT(err, "node '%s': unknown group '%s'; add it to \"groups\"",
                                node->name, name);
        builder->graph->collective_count++;
    }
    return DT_OK;
}

static dt_status read_results(dt_graph *graph, const dt_json *list, dt_error *err)
{
    if (!list)
        return DT_OK;
    if (list->type != DT_JSON_ARRAY)
        return DT_BAD_INPUT(err, "the graph's \"outputs\" must be a list, but is %s",
                            dt_json_describe(list));
    graph->results = DT_NEW(&graph->arena, uint32_t, list->count);
    if (!graph->results)
        return DT_NO_MEMORY(err);
    for (uint32_t k = 0; k < list->count; k++) {
        const dt_json *name = &list->items[k];
        if (!dt_json_string(name))
            return DT_BAD_INPUT(err, "the graph's \"outputs\" must list node names, but holds %s",
                                dt_json_describe(name));
        graph->results[k] = dt_names_find(&graph->node_names, name->text, name->count);
        if (graph->results[k] == DT_NONE)
            return DT_BAD_INPUT(err, "the graph's \"outputs\": unknown node '%s'", name->text);
    }
    graph->result_count = list->count;
    return DT_OK;
}

static dt_status finish_graph(dt_graph_reader *reader, const dt_json *root, dt_error *err)
{
    dt_graph *graph = reader->builder.graph;
    DT_TRY(check_format(root, err));
    DT_TRY(report_fault(&reader->node_fault, err));
    const dt_json *nodes = dt_json_get(root, "nodes");
    if (!dt_json_is(nodes, DT_JSON_ARRAY))
        return DT_BAD_INPUT(err, "\"nodes\" must be a list, but is %s", dt_json_describe(nodes));
    if (reader->builder.unresolved_names.count > 0)
        return dt_graph_explain_unresolved(&reader->builder, err);

    dt_names defined = {0};
    dt_status status = read_groups(graph, dt_json_get(root, "groups"), &defined, err);
    if (status == DT_OK)
        status = link_groups(&reader->builder, &defined, err);
    dt_names_free(&defined);
    DT_TRY(status);

    const char *name = dt_json_string(dt_json_get(root, "name"));
    if (name)
        graph->name = dt_arena_text(&graph->arena, name, strlen(name));
    DT_TRY(read_results(graph, dt_json_get(root, "outputs"), err));
    DT_TRY(dt_graph_read_switch("fusion", dt_json_get(root, "fusion"), &graph->is_fused, err));
    if (dt_graph_is_plan(root)) {
        DT_TRY(dt_contention_read(dt_json_get(root, "costs"), &graph->contention, err));
        dt_graph_read_origins(dt_json_get(root, "costs"), graph);
    }
    if (graph->contention.shares_links)
        DT_TRY(report_fault(&reader->builder.wire_fault, err));
    return dt_graph_derive(graph, err);
}

static dt_status start_graph(dt_graph_reader *reader, dt_error *err)
{
    if (reader->builder.graph)
        return DT_OK;
    dt_graph *graph = reader->builder.graph = calloc(1, sizeof *graph);
    if (graph)
        graph->path = dt_arena_text(&graph->arena, reader->path, strlen(reader->path));
    return graph && graph->path ? DT_OK : DT_NO_MEMORY(err);
}

static dt_status on_node(void *context, const dt_json *value, dt_error *err)
{
    dt_graph_reader *reader = context;
    DT_TRY(start_graph(reader, err));
    if (reader->node_fault.status == DT_OK)
        (void)dt_graph_add_node(&reader->builder, value, &reader->node_fault);
    else if (++reader->skipped_count > NODES_SKIPPED_TO_FIND_VERSION)
        return report_fault(&reader->node_fault, err);
    return DT_OK;
}

dt_json_stream dt_graph_reader_nodes(dt_graph_reader *reader)
{
    return (dt_json_stream){.key = "nodes", .element = on_node, .context = reader};
}

dt_status dt_graph_reader_take(dt_graph_reader *reader, const dt_json *root, dt_graph **out,
                               dt_error *err)
{
    DT_TRY(start_graph(reader, err));
    DT_TRY(finish_graph(reader, root, err));
    *out = reader->builder.graph;
    reader->builder.graph = NULL;
    return DT_OK;
}

void dt_graph_reader_reset(dt_graph_reader *reader)
{
    dt_names_free(&reader->builder.unresolved_names);
    dt_names_free(&reader->builder.group_names);
    dt_graph_free(reader->builder.graph);
    *reader = (dt_graph_reader){.path = reader->path};
}

dt_status dt_graph_read_input(dt_input *input, const char *path, dt_graph **out, dt_arena *document,
                              dt_json *root, dt_error *err)
{
    dt_graph_reader reader = {.path = path};
    const dt_json_stream nodes = dt_graph_reader_nodes(&reader);
    dt_chunk start;
    DT_TRY(dt_input_peek(input, &start, err));
    if (!dt_chunk_holds(start, "\"nodes\"") && dt_starts_like_trace(start))
        return DT_BAD_INPUT(err, "this is a profiler's trace, not a graph; 'dovetail explain' says "
                                 "where its step goes, and 'dovetail import' adds its times to the "
                                 "cost database");
    dt_status status = dt_json_read(input, &nodes, document, root, err);
    if (status == DT_OK)
        status = dt_graph_reader_take(&reader, root, out, err);
    dt_graph_reader_reset(&reader);
    return status;
}

dt_status dt_graph_read(const char *path, dt_graph **out, dt_arena *document, dt_json *root,
                        dt_error *err)
{
    dt_input *input = NULL;
    dt_status status = dt_input_open(path, &input, err);
    if (status == DT_OK)
        status = dt_graph_read_input(input, path, out, document, root, err);
    dt_input_close(input);
    if (status != DT_OK)
        dt_error_prefix(err, "%s", path);
    return status;
}

dt_status dt_graph_parse(const char *text, size_t length, const char *name, dt_graph **out,
                         dt_error *err)
{
    dt_input *input = NULL;
    dt_arena document = {0};
    dt_json root;
    dt_status status = dt_input_open_text(text, length, &input, err);
    if (status == DT_OK)
        status = dt_graph_read_input(input, name, out, &document, &root, err);
    dt_arena_free(&document);
    dt_input_close(input);
    if (status != DT_OK)
        dt_error_prefix(err, "%s", name);
    return status;
}
