/* dt_choose_recomputation(): the choice for a forward and a backward that AOTAutograd has
 * partitioned. */
#include "api/api.h"
#include "api/source.h"
#include "scheduler/recompute/recompute.h"

#include <string.h>

typedef struct {
    dt_stage_graphs stage;
    dt_recompute_rules rules;
    dt_recomputer recomputer;
    int64_t cap_bytes;
    bool *choice;
    dt_recompute_figures figures;
    dt_arena arena;
} request;

static uint32_t find(const dt_graph *graph, const char *name)
{
    return name ? dt_names_find(&graph->node_names, name, strlen(name)) : DT_NONE;
}

/* Reads a list of the forward's nodes, which may be absent. */
static dt_status read_nodes(const dt_json *root, const char *key, request *it, dt_ports *out,
                            dt_error *err)
{
    const dt_json *list = dt_json_get(root, key);
    if (list && list->type != DT_JSON_ARRAY)
        return DT_BAD_INPUT(err, "\"%s\" must be a list of names, but is %s", key,
                            dt_json_describe(list));
    *out = (dt_ports){DT_NEW(&it->arena, dt_port, list ? list->count : 0), list ? list->count : 0};
    if (!out->items)
        return DT_NO_MEMORY(err);
    for (uint32_t k = 0; list && k < list->count; k++) {
        const char *name = dt_json_string(&list->items[k]);
        out->items[k] = (dt_port){find(it->stage.forward, name), DT_NONE};
        if (out->items[k].value == DT_NONE)
            return DT_BAD_INPUT(err, "\"%s\": '%.200s' is not a node of %s", key,
                                name ? name : dt_json_describe(&list->items[k]),
                                it->stage.forward->path);
    }
    return DT_OK;
}

static dt_status read_start(const dt_json *root, request *it, dt_error *err)
{
    dt_ports nodes = {0};
    DT_TRY(read_nodes(root, "start", it, &nodes, err));
    bool *start = DT_NEW(&it->arena, bool, it->stage.forward->node_count);
    if (!start)
        return DT_NO_MEMORY(err);
    for (uint32_t k = 0; k < nodes.count; k++)
        start[nodes.items[k].value] = true;
    it->rules.start = dt_json_get(root, "start") ? start : NULL;
    return DT_OK;
}

static dt_status read_rules(const char *text, request *it, dt_error *err)
{
    static const char *const keys[] = {
        [DT_MUST_SAVE] = "saved", [DT_MUST_RECOMPUTE] = "recomputed"};
    dt_json root;
    DT_TRY(dt_json_parse(text, strlen(text), &it->arena, &root, err));
    if (root.type != DT_JSON_OBJECT)
        return DT_BAD_INPUT(err, "the rules must be an object, but are %s",
                            dt_json_describe(&root));
    uint8_t *tags = DT_NEW(&it->arena, uint8_t, it->stage.forward->node_count);
    if (!tags)
        return DT_NO_MEMORY(err);
    for (int tag = DT_MUST_RECOMPUTE; tag >= DT_MUST_SAVE; tag--) {
        dt_ports nodes = {0};
        DT_TRY(read_nodes(&root, keys[tag], it, &nodes, err));
        for (uint32_t k = 0; k < nodes.count; k++)
            tags[nodes.items[k].value] = (uint8_t)tag;
    }
    it->rules.tags = tags;
    it->rules.keeps_collectives = dt_json_is(dt_json_get(&root, "keeps_collectives"), DT_JSON_TRUE);
    DT_TRY(read_start(&root, it, err));
    return read_nodes(&root, "outputs", it, &it->stage.outputs, err);
}

/* All the forward's inputs last through the step, as parameters do. */
static dt_status connect(request *it, dt_error *err)
{
    dt_stage_graphs *stage = &it->stage;
    const dt_graph *forward = stage->forward;
    const dt_graph *backward = stage->backward;
    bool *is_handed_on = DT_NEW(&it->arena, bool, forward->node_count);
    stage->parameters.items = DT_NEW(&it->arena, dt_port, forward->node_count);
    stage->saved_as = DT_NEW(&it->arena, uint32_t, backward->node_count);
    stage->is_constant = DT_NEW(&it->arena, bool, backward->node_count);
    if (it->arena.failed)
        return DT_NO_MEMORY(err);
    for (uint32_t i = 0; i < forward->node_count; i++)
        if ((is_handed_on[i] = forward->nodes[i].is_input))
            stage->parameters.items[stage->parameters.count++] = (dt_port){i, DT_NONE};
    for (uint32_t k = 0; k < forward->result_count; k++)
        is_handed_on[forward->results[k]] = true;
    for (uint32_t i = 0; i < backward->node_count; i++) {
        const dt_node *node = &backward->nodes[i];
        uint32_t saved = node->is_input ? find(forward, node->name) : DT_NONE;
        bool is_saved = saved != DT_NONE && is_handed_on[saved] && node->output_count <= 1 &&
                        forward->nodes[saved].output_count == node->output_count;
        stage->saved_as[i] = is_saved ? saved : DT_NONE;
    }
    return DT_OK;
}

static dt_status choose(const dt_options *options, request *it, dt_error *err)
{
    dt_recomputer *recomputer = &it->recomputer;
    recomputer->effort = options->effort;
    recomputer->is_quick = options->is_quick;
    DT_TRY(dt_recomputer_open(recomputer, &it->stage, it->rules, err));
    /* A percentage is of what the step allocates. */
    int64_t apart_bytes = options->limit_kind == DT_LIMIT_BYTES ? 0 : recomputer->lasting_bytes;
    int64_t given_bytes = recomputer->given.peak_bytes - apart_bytes;
    it->cap_bytes =
        dt_min(dt_options_limit_bytes(options, given_bytes, given_bytes), INT64_MAX - apart_bytes) +
        apart_bytes;
    if (!(it->choice = DT_NEW(&it->arena, bool, it->stage.forward->node_count)))
        return DT_NO_MEMORY(err);
    return dt_recomputer_choose(recomputer, it->cap_bytes, it->choice, &it->figures, err);
}

static void write_figures(const dt_recompute_figures *figures, dt_writer *writer)
{
    dt_write_us(writer, "step_us", figures->step_ns);
    dt_write_us(writer, "compute_us", figures->compute_ns);
    dt_write_integer(writer, "peak_bytes", figures->peak_bytes);
    dt_write_integer(writer, "saved_bytes", figures->saved_bytes);
    dt_write_integer(writer, "products", figures->products);
    dt_write_integer(writer, "gathers", figures->gathers);
}

/* The backward may repeat a node in a way that the choice has no say in, and that is listed too. */
static void write_choice(const void *result, dt_writer *writer)
{
    const request *it = result;
    const dt_recomputer *recomputer = &it->recomputer;
    const dt_graph *forward = it->stage.forward;
    dt_write_bool(writer, "fits", it->figures.peak_bytes <= it->cap_bytes);
    dt_write_bool(writer, "changed", dt_recomputer_changes(recomputer, it->choice));
    dt_write_limit(writer, "memory_limit_bytes", it->cap_bytes);
    dt_write_integer(writer, "input_bytes", recomputer->lasting_bytes);
    write_figures(&it->figures, writer);
    dt_write_object(writer, "original");
    write_figures(&recomputer->given, writer);
    dt_write_object_end(writer);
    dt_write_array(writer, "recomputed");
    for (uint32_t i = 0; i < forward->node_count; i++) {
        uint32_t twin = find(it->stage.backward, forward->nodes[i].name);
        if (recomputer->sketch.position[forward->node_count + i] != DT_NONE ||
            (twin != DT_NONE && recomputer->model.stands_for[twin] == DT_NONE &&
             !forward->nodes[i].is_input))
            dt_write_string(writer, NULL, forward->nodes[i].name);
    }
    dt_write_array_end(writer);
}

dt_status dt_choose_recomputation(const dt_graph *forward, const dt_graph *backward,
                                  const char *rules, const dt_options *options, char **json,
                                  dt_error *err)
{
    options = dt_options_or_defaults(options);
    dt_estimator estimator;
    DT_TRY(dt_estimator_init(options, &estimator, err));
    const dt_coster coster = dt_estimator_coster(&estimator);
    request it = {.stage = {.forward = (dt_graph *)forward, .backward = (dt_graph *)backward},
                  .recomputer = {.coster = &coster}};
    dt_status status = read_rules(rules ? rules : "{}", &it, err);
    if (status == DT_OK)
        status = connect(&it, err);
    if (status == DT_OK)
        status = choose(options, &it, err);
    if (status == DT_OK)
        status = dt_result_text(write_choice, &it, json, err);
    dt_recomputer_free(&it.recomputer);
    dt_arena_free(&it.arena);
    dt_estimator_free(&estimator);
    return status;
}
