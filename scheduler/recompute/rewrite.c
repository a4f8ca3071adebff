#include "scheduler/recompute/rewrite.h"

#include "core/graph/graph_compose.h"

#include <string.h>

typedef struct {
    const dt_sketch *sketch;
    const dt_recompute_model *model;
    const dt_stage_graphs *old;
    dt_rewritten_stage *out;
    dt_composer composer;
    /* By old node: its number in a new graph, or DT_LEFT_OUT. The second is by node of the forward,
     * and gives its copy in the backward or the input that takes it. */
    uint32_t *to_forward, *forward_to_backward, *to_backward;
    uint32_t *old_input; /* by node of the forward: the input that took it, or DT_NONE */
    uint32_t *sharer;    /* by storage of the forward: the first input with it, or DT_NONE */
} rewriter;

static uint32_t *new_map(dt_arena *arena, uint32_t count, uint32_t value)
{
    uint32_t *map = DT_NEW(arena, uint32_t, count);
    for (uint32_t i = 0; map && i < count; i++)
        map[i] = value;
    return map;
}

/* A view names the node that allocated its storage. That node may have stayed in the forward, so
 * the view is made to name the operand through which it came. */
static void view_operand(const dt_graph *source, const dt_node *old, uint32_t output, dt_node *copy)
{
    uint32_t storage = old->outputs[output].storage;
    for (uint32_t k = 0; storage != DT_NONE && k < old->input_count; k++) {
        const dt_node *operand = &source->nodes[old->needs[k]];
        for (uint32_t j = 0; j < operand->output_count; j++)
            if (operand->outputs[j].storage == storage) {
                copy->outputs[output].view_of = copy->needs[k];
                copy->outputs[output].view_of_output = j;
                return;
            }
    }
}

/* Fusion decides anew what is stored. NULL on failure. */
static dt_node *copy_node(rewriter *r, const dt_graph *source, uint32_t i, uint32_t *map,
                          const uint32_t *groups, const char *name)
{
    map[i] = dt_compose_copy(&r->composer, source, i, map, groups, name);
    if (map[i] == DT_NONE)
        return NULL;
    dt_node *copy = &r->composer.graph->nodes[map[i]];
    r->out->origins[r->out->stage.forward != NULL][map[i]] = (dt_traced_node){source, i};
    copy->is_stored = false;
    for (uint32_t k = 0; k < copy->output_count; k++)
        if (source->nodes[i].outputs[k].view_of != DT_NONE)
            view_operand(source, &source->nodes[i], k, copy);
    return copy;
}

static bool is_saved(const rewriter *r, uint32_t i)
{
    return r->sketch->first_user[i] != DT_NONE &&
           r->sketch->position[r->model->forward_count + i] == DT_NONE;
}

static dt_status build_forward(rewriter *r, dt_error *err)
{
    const dt_graph *old = r->old->forward;
    dt_compose_start(&r->composer, old->path, old->groups, old->group_count);
    for (uint32_t i = 0; i < old->node_count; i++) {
        if (r->sketch->end[i] == DT_NONE)
            continue;
        (void)copy_node(r, old, i, r->to_forward, NULL, old->nodes[i].name);
        if (r->model->nodes[i].is_result || is_saved(r, i))
            dt_compose_mark_result(&r->composer, r->to_forward[i]);
    }
    DT_TRY(dt_compose_finish(&r->composer, &r->out->stage.forward, err));
    r->out->stage.forward->name = old->name;
    return DT_OK;
}

static dt_node_name name_in_backward(const rewriter *r, uint32_t original)
{
    const char *name = r->old->forward->nodes[original].name;
    uint32_t other = dt_names_find(&r->old->backward->node_names, name, strlen(name));
    bool is_taken = other != DT_NONE && r->model->stands_for[other] == DT_NONE;
    return dt_compose_free_name(&r->composer,
                                dt_name_node("%s%s", name, is_taken ? ".again" : "").text);
}

static void add_input(rewriter *r, uint32_t i)
{
    const dt_node *node = &r->old->forward->nodes[i];
    const dt_recompute_node *holder = &r->model->nodes[r->model->nodes[i].holder];
    const dt_node *old =
        r->old_input[i] == DT_NONE ? NULL : &r->old->backward->nodes[r->old_input[i]];
    dt_tensor tensor = node->output_count ? node->outputs[0] : (dt_tensor){.storage = DT_NONE};
    tensor.view_of = DT_NONE;
    uint32_t *sharer = tensor.storage == DT_NONE ? NULL : &r->sharer[tensor.storage];
    if (sharer && *sharer != DT_NONE) {
        tensor = dt_tensor_as_view(tensor, *sharer, 0);
    } else if (sharer) {
        tensor.stated_bytes = r->old->forward->storages[tensor.storage].unfused_bytes;
        r->out->outside_bytes -= holder->is_lasting ? tensor.stated_bytes : 0;
    }
    const dt_node_spec spec = {.op = "input",
                               .outputs = &tensor,
                               .output_count = node->output_count > 0,
                               .attrs = old              ? old->attrs
                                        : node->is_input ? node->attrs
                                                         : NULL,
                               .keep = holder->is_lasting || (old && old->keep)};
    uint32_t input = dt_compose_node(&r->composer, &spec, name_in_backward(r, i).text);
    r->forward_to_backward[i] = input;
    if (sharer && *sharer == DT_NONE)
        *sharer = input;
}

static uint32_t in_backward(const rewriter *r, uint32_t old)
{
    if (old == DT_NONE)
        return DT_NONE;
    uint32_t original = r->model->stands_for[old];
    return original == DT_NONE ? r->to_backward[old] : r->forward_to_backward[original];
}

static void add_to_backward(rewriter *r, uint32_t node, const uint32_t *groups)
{
    uint32_t first = dt_recompute_first_backward(r->model);
    if (node < first) {
        uint32_t i = node - r->model->forward_count;
        dt_node *copy = copy_node(r, r->old->forward, i, r->forward_to_backward, groups,
                                  name_in_backward(r, i).text);
        if (copy)
            copy->need_count = copy->input_count;
        return;
    }
    const dt_node *old = &r->old->backward->nodes[node - first];
    for (uint32_t k = 0; k < old->need_count; k++)
        r->to_backward[old->needs[k]] = in_backward(r, old->needs[k]);
    (void)copy_node(r, r->old->backward, node - first, r->to_backward, NULL,
                    dt_compose_free_name(&r->composer, old->name).text);
}

static dt_status build_backward(rewriter *r, bool frees_gradients, dt_error *err)
{
    const dt_graph *old = r->old->backward;
    const uint32_t *groups = dt_compose_start_pair(&r->composer, old, r->old->forward);
    for (uint32_t i = 0; i < old->node_count; i++)
        if (r->old->saved_as[i] != DT_NONE)
            r->old_input[r->old->saved_as[i]] = i;
    for (uint32_t i = 0; i < r->model->forward_count; i++) {
        r->out->outside_bytes += r->model->nodes[i].is_lasting ? r->model->nodes[i].bytes : 0;
        if (is_saved(r, i))
            add_input(r, i);
    }
    for (uint32_t at = r->model->forward_count; at + 1 < r->sketch->length; at++)
        add_to_backward(r, r->sketch->order[at], groups);
    for (uint32_t k = 0; k < old->result_count && !frees_gradients; k++)
        dt_compose_mark_result(&r->composer, in_backward(r, old->results[k]));
    DT_TRY(dt_compose_finish(&r->composer, &r->out->stage.backward, err));
    r->out->stage.backward->name = old->name;
    r->out->stage.backward->path = old->path;
    return DT_OK;
}

static dt_ports move_ports(const rewriter *r, dt_ports old)
{
    dt_ports ports = {DT_NEW(&r->out->arena, dt_port, old.count), old.count};
    for (uint32_t k = 0; ports.items && k < old.count; k++)
        ports.items[k] =
            (dt_port){r->to_forward[old.items[k].value], in_backward(r, old.items[k].gradient)};
    return ports;
}

static void connect(const rewriter *r)
{
    dt_stage_graphs *stage = &r->out->stage;
    stage->inputs = move_ports(r, r->old->inputs);
    stage->outputs = move_ports(r, r->old->outputs);
    stage->data = move_ports(r, r->old->data);
    stage->parameters = move_ports(r, r->old->parameters);
    stage->saved_as = new_map(&r->out->arena, stage->backward->node_count, DT_NONE);
    stage->is_constant = DT_NEW(&r->out->arena, bool, stage->backward->node_count);
    if (r->out->arena.failed)
        return;
    for (uint32_t i = 0; i < r->model->forward_count; i++)
        if (is_saved(r, i))
            stage->saved_as[r->forward_to_backward[i]] = r->to_forward[i];
    for (uint32_t i = 0; i < r->old->backward->node_count; i++)
        if (r->old->is_constant[i])
            stage->is_constant[r->to_backward[i]] = true;
}

dt_status dt_recompute_rewrite(const dt_sketch *sketch, bool frees_gradients,
                               dt_rewritten_stage *out, dt_error *err)
{
    const dt_stage_graphs *old = sketch->model->stage;
    rewriter r = {
        .sketch = sketch,
        .model = sketch->model,
        .old = old,
        .out = out,
        .to_forward = new_map(&out->arena, old->forward->node_count, DT_LEFT_OUT),
        .forward_to_backward = new_map(&out->arena, old->forward->node_count, DT_LEFT_OUT),
        .to_backward = new_map(&out->arena, old->backward->node_count, DT_LEFT_OUT),
        .old_input = new_map(&out->arena, old->forward->node_count, DT_NONE),
        .sharer = new_map(&out->arena, old->forward->storage_count, DT_NONE),
    };
    out->origins[0] = DT_NEW(&out->arena, dt_traced_node, old->forward->node_count);
    out->origins[1] = DT_NEW(&out->arena, dt_traced_node, sketch->length);
    if (out->arena.failed)
        return DT_NO_MEMORY(err);
    DT_TRY(build_forward(&r, err));
    DT_TRY(build_backward(&r, frees_gradients, err));
    connect(&r);
    return out->arena.failed ? DT_NO_MEMORY(err) : DT_OK;
}

void dt_rewritten_stage_free(dt_rewritten_stage *it)
{
    dt_graph_free(it->stage.forward);
    dt_graph_free(it->stage.backward);
    dt_arena_free(&it->arena);
    *it = (dt_rewritten_stage){0};
}
