#include "core/pipeline/stages.h"

#include "core/pipeline/pipeline_files.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

const char *dt_stages_locate(const char *path, const char *name, dt_arena *arena)
{
    const char *slash = strrchr(path, '/');
    int folder_length = slash && name[0] != '/' ? (int)(slash + 1 - path) : 0;
    size_t size = (size_t)folder_length + strlen(name) + 1;
    char *full = DT_NEW(arena, char, size);
    if (full)
        (void)snprintf(full, size, "%.*s%s", folder_length, path, name);
    return full;
}

uint32_t dt_stages_find_group(const dt_stages *stages, const char *name)
{
    uint32_t k = 0;
    while (k < stages->group_count && strcmp(stages->groups[k].name, name) != 0)
        k++;
    return k;
}

static dt_status note_groups(dt_stages *stages, const dt_graph *graph, dt_error *err)
{
    for (uint32_t i = 0; i < graph->node_count; i++)
        stages->has_fences |= graph->nodes[i].is_fence;
    for (const dt_group *group = graph->groups; group < graph->groups + graph->group_count;
         group++) {
        uint32_t k = dt_stages_find_group(stages, group->name);
        if (k == DT_MAX_GROUPS)
            return DT_BAD_INPUT(err, "the stages have more than %d groups", DT_MAX_GROUPS);
        if (k == stages->group_count)
            stages->groups[stages->group_count++] = *group;
        if (stages->groups[k].size != group->size)
            return DT_BAD_INPUT(err, "%s: group '%.100s' has another size in an earlier graph",
                                graph->path, group->name);
    }
    return DT_OK;
}

int64_t dt_stages_step_nodes(const dt_stages *stages)
{
    int64_t node_count = 0;
    for (uint32_t s = 0; s < stages->count; s++)
        node_count +=
            (int64_t)stages->items[s].forward->node_count + stages->items[s].backward->node_count;
    return node_count * stages->pipeline->microbatch_count;
}

/* A step that is too large to unroll is planned in compact form, but its search still takes memory
 * for each action. */
int64_t dt_most_planned_microbatches(int64_t node_count)
{
    enum { MAX_COMPACT_NODES = 20 * 1000 * 1000, MAX_COMPACT_MICROBATCHES = 8192 };
    node_count = dt_max(node_count, 1);
    return dt_max(DT_MAX_NODES / node_count,
                  dt_min(MAX_COMPACT_NODES / node_count, MAX_COMPACT_MICROBATCHES));
}

dt_status dt_stages_check_size(const dt_stages *stages, dt_error *err)
{
    if (dt_stages_step_nodes(stages) > DT_MAX_NODES)
        return DT_BAD_INPUT(err, "the stages' nodes times the microbatches pass the limit of %d",
                            DT_MAX_NODES);
    return DT_OK;
}

static dt_status load_graph(const char *path, const dt_json *entry, const char *key,
                            dt_arena *arena, dt_graph **out, dt_error *err)
{
    const dt_json *value = dt_json_get(entry, key);
    const char *name = dt_json_string(value);
    if (!name)
        return DT_BAD_INPUT(err, "\"%s\" must name a graph file, but is %s", key,
                            dt_json_describe(value));
    const char *full = dt_stages_locate(path, name, arena);
    return full ? dt_graph_load(full, out, err) : DT_NO_MEMORY(err);
}

static dt_status read_stage(const char *path, const dt_json *entry, dt_stages *stages,
                            dt_error *err)
{
    dt_stage_graphs *stage = &stages->items[stages->count++];
    DT_TRY(load_graph(path, entry, "forward", &stages->arena, &stage->forward, err));
    DT_TRY(load_graph(path, entry, "backward", &stages->arena, &stage->backward, err));
    DT_TRY(note_groups(stages, stage->forward, err));
    DT_TRY(note_groups(stages, stage->backward, err));
    DT_TRY(dt_stage_connect(entry, stage, &stages->arena, err));
    return dt_stage_join(stages->count > 1 ? stage - 1 : NULL, stage, err);
}

static dt_status read_pipeline(const dt_json *root, dt_pipeline *pipeline, dt_error *err)
{
    int64_t ranks = pipeline->stage_count;
    DT_TRY(dt_pipeline_read_whole(root, "ranks", 1, DT_MAX_PIPELINE_STAGES, &ranks, err));
    int64_t microbatches = ranks;
    DT_TRY(dt_pipeline_read_whole(root, "microbatches", 1, DT_MAX_STAGE_RUNS, &microbatches, err));
    DT_TRY(dt_pipeline_read_whole(root, "memory_limit_bytes", 0, INT64_MAX, &pipeline->limit_bytes,
                                  err));
    pipeline->rank_count = (uint32_t)ranks;
    pipeline->microbatch_count = (uint32_t)microbatches;
    const dt_json *placement = dt_json_get(root, "placement");
    if (placement && !dt_json_string(placement))
        return DT_BAD_INPUT(err, "placement must be a string such as \"v\", but is %s",
                            dt_json_describe(placement));
    DT_TRY(dt_pipeline_assign(pipeline, placement ? dt_json_string(placement) : "loop", err));
    return dt_pipeline_check(pipeline, err);
}

dt_status dt_stages_read(dt_input *input, const char *path, dt_stages *out, dt_error *err)
{
    dt_json root;
    DT_TRY(dt_json_read(input, NULL, &out->arena, &root, err));
    DT_TRY(dt_json_check_format(&root, DT_STAGES_FORMAT, DT_STAGES_VERSION, err));
    const dt_json *entries = dt_json_get(&root, "stages");
    if (!dt_json_is(entries, DT_JSON_ARRAY) || entries->count < 1 ||
        entries->count > DT_MAX_PIPELINE_STAGES)
        return DT_BAD_INPUT(err, "\"stages\" must be a list of 1 to %d stages",
                            DT_MAX_PIPELINE_STAGES);
    DT_TRY(dt_pipeline_new(path, &out->pipeline, err));
    dt_pipeline *pipeline = out->pipeline;
    pipeline->stages = DT_NEW(&pipeline->arena, dt_stage, entries->count);
    out->items = DT_NEW(&out->arena, dt_stage_graphs, entries->count);
    out->groups = DT_NEW(&out->arena, dt_group, DT_MAX_GROUPS);
    if (!pipeline->stages || out->arena.failed)
        return DT_NO_MEMORY(err);
    pipeline->stage_count = entries->count;
    DT_TRY(read_pipeline(&root, pipeline, err));
    for (uint32_t s = 0; s < entries->count; s++) {
        dt_status status = read_stage(path, &entries->items[s], out, err);
        if (status != DT_OK) {
            dt_error_prefix(err, "stage %" PRIu32, s);
            return status;
        }
        if (dt_stages_step_nodes(out) / pipeline->microbatch_count > DT_MAX_NODES)
            return dt_stages_check_size(out, err);
    }
    return dt_stages_read_settings(&root, out, err);
}

void dt_stages_free(dt_stages *stages)
{
    for (uint32_t s = 0; s < stages->count; s++) {
        dt_graph_free(stages->items[s].forward);
        dt_graph_free(stages->items[s].backward);
    }
    dt_pipeline_free(stages->pipeline);
    dt_arena_free(&stages->arena);
}
