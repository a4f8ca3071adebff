#include "scheduler/step/template.h"

#include "core/graph/graph_compose.h"
#include "core/ranks/pack.h"
#include "scheduler/rewrite/effects.h"
#include "scheduler/step/experts.h"

#include <stdlib.h>
#include <string.h>

#define CAST_OP "aten._to_copy.default"

typedef struct {
    const dt_stages *stages;
    const dt_stage_graphs *stage;
    const dt_hoisting *hoisting;
    const dt_graph *joint;
    int level;
    dt_composer composer;
    dt_template *out;
    size_t capacity;
    uint32_t *group_map;
    /* By node of the joint graph. */
    uint32_t *map;                  /* its copy in the template */
    uint32_t *arrival;              /* its receive, until that is awaited */
    uint32_t *sum;                  /* its accumulator, if it is summed over the microbatches */
    uint32_t *first_due, *next_due; /* linked lists of the sums that can be added after it */
    bool *is_read_in_microbatch;
    dt_arena scratch;
} builder;

dt_tensor dt_input_layout(const dt_graph *graph, uint32_t input)
{
    dt_tensor layout = graph->nodes[input].outputs[0];
    if (layout.view_of != DT_NONE && layout.stride)
        layout.stated_bytes = graph->storages[layout.storage].unfused_bytes;
    return layout;
}

static uint32_t label(builder *b, uint32_t node, dt_template_node it)
{
    if (node != DT_NONE && DT_RESERVE(b->out->nodes, b->capacity, node + 1))
        b->out->nodes[node] = it;
    else if (node != DT_NONE)
        (void)DT_NO_MEMORY(&b->composer.failure);
    return node;
}

/* The new node is named after node `i` of the joint graph. */
static uint32_t add(builder *b, const dt_new_node *node, uint32_t i, const char *suffix,
                    dt_template_node it)
{
    dt_node_name wanted = dt_name_node("%.900s%s", b->joint->nodes[i].name, suffix);
    dt_node_name name = dt_compose_free_name(&b->composer, wanted.text);
    it.origin = i;
    return label(b, dt_compose_add(&b->composer, node, name.text), it);
}

static uint32_t add_wait(builder *b, uint32_t transfer, uint32_t i, dt_phase phase)
{
    const dt_new_node wait = {DT_WAIT_OP, {transfer}, 1, .is_view = true};
    return add(b, &wait, i, ".wait", (dt_template_node){.phase = (uint8_t)phase});
}

/* What was received is awaited only when it is first needed. */
static uint32_t value_of(builder *b, uint32_t i)
{
    if (b->arrival[i] != DT_NONE && b->composer.failure.status == DT_OK)
        b->map[i] = add_wait(b, b->arrival[i], i, b->out->nodes[b->arrival[i]].phase + 1);
    b->arrival[i] = DT_NONE;
    return b->map[i];
}

static void copy(builder *b, uint32_t i, dt_template_node it)
{
    const dt_node *node = &b->joint->nodes[i];
    for (uint32_t k = 0; k < node->need_count; k++)
        (void)value_of(b, node->needs[k]);
    dt_node_name name = dt_compose_free_name(&b->composer, node->name);
    it.is_reduction = b->hoisting->split.piece_of[i] == DT_PIECE_REDUCE;
    it.is_gather = b->hoisting->hoisted_at[i] && !it.is_reduction;
    it.origin = i;
    it.is_traced = true;
    b->map[i] =
        label(b, dt_compose_copy(&b->composer, b->joint, i, b->map, b->group_map, name.text), it);
}

static bool is_hoisted(const builder *b, uint32_t i)
{
    return b->hoisting->hoisted_at[i] >> b->level & 1;
}

static dt_phase phase_of(const builder *b, uint32_t i)
{
    dt_piece_kind piece = b->hoisting->split.piece_of[i];
    if (is_hoisted(b, i))
        return piece == DT_PIECE_REDUCE ? DT_PHASE_REDUCE : DT_PHASE_GATHER;
    if (piece <= DT_PIECE_FORWARD)
        return DT_PHASE_FORWARD;
    return piece == DT_PIECE_INPUT ? DT_PHASE_INPUT : DT_PHASE_WEIGHT;
}

static void add_inputs(builder *b)
{
    const dt_split_graphs *split = &b->hoisting->split;
    const dt_stage_graphs *stage = b->stage;
    for (uint32_t p = 0; p < stage->parameters.count; p++) {
        uint32_t i = split->from_forward[stage->parameters.items[p].value];
        copy(b, i, (dt_template_node){.role = DT_ROLE_PARAMETER, .name = b->joint->nodes[i].name});
    }
    for (uint32_t i = 0; i < stage->backward->node_count; i++)
        if (stage->is_constant[i])
            copy(b, split->from_backward[i],
                 (dt_template_node){.role = DT_ROLE_PARAMETER,
                                    .name = stage->backward->nodes[i].name});
    for (uint32_t p = 0; p < stage->data.count; p++) {
        uint32_t i = split->from_forward[stage->data.items[p].value];
        const dt_tensor layout = dt_input_layout(b->joint, i);
        b->map[i] = add(
            b, &(dt_new_node){"input", .layout = &layout}, i, "",
            (dt_template_node){DT_PHASE_FORWARD, DT_ROLE_DATA, .name = b->joint->nodes[i].name});
    }
    for (uint32_t i = 0; b->composer.graph && i < b->composer.graph->node_count; i++)
        b->composer.graph->nodes[i].keep = true;
}

/* The node of the joint graph at a port, or DT_NONE. */
static uint32_t at_port(const builder *b, const dt_ports *ports, uint32_t p, bool is_forward)
{
    const dt_split_graphs *split = &b->hoisting->split;
    dt_port port = ports->items[p];
    if (is_forward)
        return split->from_forward[port.value];
    return port.gradient == DT_NONE ? DT_NONE : split->from_backward[port.gradient];
}

static bool is_last_stage(const builder *b)
{
    return b->stage == &b->stages->items[b->stages->count - 1];
}

static void receive(builder *b, bool is_forward)
{
    const dt_ports *ports = is_forward ? &b->stage->inputs : &b->stage->outputs;
    for (uint32_t p = 0; p < ports->count; p++) {
        uint32_t i = at_port(b, ports, p, is_forward);
        if (i == DT_NONE)
            continue;
        const dt_tensor layout = dt_input_layout(b->joint, i);
        const dt_new_node node = {DT_RECEIVE_OP, .layout = &layout, .has_group = true,
                                  .group = b->stages->group_count};
        if (!is_forward && is_last_stage(b))
            b->map[i] = add(b, &(dt_new_node){"aten.ones.default", .layout = &layout}, i, "",
                            (dt_template_node){.phase = DT_PHASE_INPUT});
        else
            b->arrival[i] =
                add(b, &node, i, "",
                    (dt_template_node){is_forward ? DT_PHASE_RECEIVE_F : DT_PHASE_RECEIVE_B,
                                       DT_ROLE_MESSAGE, .port = p});
    }
}

/* Orders `reader` after the nodes so far that write in place to the result of node `i`. */
static void follow_writers(builder *b, dt_lists writers, uint32_t i, uint32_t reader,
                           dt_phase last_phase)
{
    uint32_t storage = b->joint->nodes[i].outputs[0].storage;
    if (storage != DT_NONE)
        DT_EACH (w, writers, storage)
            if (*w > i && b->map[*w] != DT_NONE && phase_of(b, *w) <= last_phase)
                dt_compose_after(&b->composer, reader, &b->map[*w], 1);
}

/* Sends the stage's outputs or input gradients. The last stage keeps its outputs, the losses. */
static void hand_on(builder *b, dt_lists writers, bool is_forward)
{
    for (uint32_t i = 0; i < b->joint->node_count; i++)
        (void)value_of(b, i);
    const dt_ports *ports = is_forward ? &b->stage->outputs : &b->stage->inputs;
    dt_phase phase = is_forward ? DT_PHASE_SEND_F : DT_PHASE_SEND_B;
    uint32_t first = b->composer.graph ? b->composer.graph->node_count : 0;
    for (uint32_t p = 0; p < ports->count; p++) {
        uint32_t i = at_port(b, ports, p, is_forward);
        if (i == DT_NONE)
            continue;
        dt_new_node node = {DT_SEND_OP,      {b->map[i]},       1,
                            .is_view = true, .has_group = true, .group = b->stages->group_count};
        dt_template_node it = {(uint8_t)phase, DT_ROLE_MESSAGE, .port = p};
        dt_tensor dense = b->joint->nodes[i].outputs[0];
        dense.stride = NULL;
        dense.stated_bytes = -1;
        if (is_forward && is_last_stage(b)) {
            node = (dt_new_node){DT_CLONE_OP, {b->map[i]}, 1, .layout = &dense};
            it =
                (dt_template_node){DT_PHASE_FORWARD, DT_ROLE_LOSS, .name = b->joint->nodes[i].name};
        }
        uint32_t added = add(b, &node, i, ".out", it);
        follow_writers(b, writers, i, added, phase - 1);
        if (it.role == DT_ROLE_LOSS)
            dt_compose_mark_result(&b->composer, added);
    }
    for (uint32_t p = 0; p < ports->count && !(is_forward && is_last_stage(b)); p++)
        if (at_port(b, ports, p, is_forward) != DT_NONE)
            (void)add_wait(b, first++, at_port(b, ports, p, is_forward), phase);
}

/* Makes an accumulator for node `i`. `reader` is the hoisted reduction of it, or DT_NONE. */
static void start_sum(builder *b, dt_lists writers, uint32_t i, uint32_t reader)
{
    if (b->sum[i] != DT_NONE)
        return;
    dt_tensor layout = b->joint->nodes[i].outputs[0];
    uint32_t due = i;
    if (layout.storage != DT_NONE)
        DT_EACH (w, writers, layout.storage)
            due = *w > due && phase_of(b, *w) != DT_PHASE_REDUCE ? *w : due;
    if (b->joint->nodes[due].is_input || phase_of(b, due) < DT_PHASE_INPUT)
        due = b->joint->node_count;
    b->next_due[i] = b->first_due[due];
    b->first_due[due] = i;
    const dt_dtype *widest = reader == DT_NONE ? NULL : b->hoisting->widest[reader];
    layout.dtype = widest && widest->item_bytes > layout.dtype->item_bytes ? widest : layout.dtype;
    layout.stride = reader != DT_NONE && dt_tensor_is_packed(&layout) ? layout.stride : NULL;
    layout.stated_bytes = -1;
    b->sum[i] = add(b, &(dt_new_node){"aten.zeros.default", .layout = &layout}, i, ".sum",
                    (dt_template_node){.phase = DT_PHASE_ZERO});
}

static void start_sums(builder *b, dt_lists writers)
{
    const dt_split_graphs *split = &b->hoisting->split;
    for (uint32_t i = 0; i < b->joint->node_count; i++) {
        const dt_node *node = &b->joint->nodes[i];
        for (uint32_t k = 0; phase_of(b, i) != DT_PHASE_REDUCE && k < node->need_count; k++)
            b->is_read_in_microbatch[node->needs[k]] = true;
        for (uint32_t k = 0; phase_of(b, i) == DT_PHASE_REDUCE && k < node->input_count; k++)
            if (phase_of(b, node->needs[k]) != DT_PHASE_REDUCE)
                start_sum(b, writers, node->needs[k], i);
    }
    for (uint32_t p = 0; p < split->gradient_count; p++) {
        uint32_t i = split->gradients[p].node;
        if (i != DT_NONE && phase_of(b, i) != DT_PHASE_REDUCE)
            start_sum(b, writers, i, DT_NONE);
    }
}

static void add_to_sums(builder *b, dt_lists writers, uint32_t due)
{
    for (uint32_t i = b->first_due[due]; i != DT_NONE; i = b->next_due[i]) {
        const dt_new_node node = {DT_ADD_OP, {b->sum[i], value_of(b, i)}, 2, .is_view = true};
        b->sum[i] =
            add(b, &node, i, ".add", (dt_template_node){DT_PHASE_WEIGHT, DT_ROLE_ADD, .port = 0});
        follow_writers(b, writers, i, b->sum[i], DT_PHASE_WEIGHT);
    }
}

/* A widening cast that only an accumulator reads is left out. The add widens, as FSDP's does. */
static bool is_needless_cast(const builder *b, uint32_t i)
{
    const dt_node *node = &b->joint->nodes[i];
    if (b->first_due[i] != i || b->is_read_in_microbatch[i] || node->need_count != 1 ||
        strcmp(dt_node_op_name(b->joint, node), CAST_OP) != 0)
        return false;
    const dt_tensor *source = dt_node_tensor(&b->joint->nodes[node->needs[0]]);
    return source && source->dtype->is_float && source->dtype->value_bits >= 16 &&
           source->dtype->value_bits < node->outputs[0].dtype->value_bits;
}

static void copy_phases(builder *b, dt_lists writers, dt_phase first, dt_phase last)
{
    for (uint32_t i = 0; i < b->joint->node_count; i++) {
        dt_phase phase = phase_of(b, i);
        if (b->joint->nodes[i].is_input || phase < first || phase > last)
            continue;
        if (phase == DT_PHASE_GATHER && b->hoisting->same_as[i] != i)
            b->map[i] = b->map[b->hoisting->same_as[i]];
        else if (phase == DT_PHASE_WEIGHT && is_needless_cast(b, i))
            b->map[i] = value_of(b, b->joint->nodes[i].needs[0]);
        else
            copy(b, i, (dt_template_node){.phase = (uint8_t)phase});
        add_to_sums(b, writers, i);
    }
}

/* From here on, a node that was summed stands for its sum, in its own type. */
static void take_sum(builder *b, uint32_t i)
{
    if (b->sum[i] == DT_NONE || b->composer.failure.status != DT_OK)
        return;
    dt_tensor layout = b->composer.graph->nodes[b->sum[i]].outputs[0];
    b->map[i] = b->sum[i];
    b->sum[i] = DT_NONE;
    if (layout.dtype == b->joint->nodes[i].outputs[0].dtype)
        return;
    layout.dtype = b->joint->nodes[i].outputs[0].dtype;
    b->map[i] = add(b, &(dt_new_node){CAST_OP, {b->map[i]}, 1, .layout = &layout}, i, ".cast",
                    (dt_template_node){.phase = DT_PHASE_REDUCE});
}

static void reduce(builder *b)
{
    for (uint32_t i = 0; i < b->joint->node_count; i++) {
        if (phase_of(b, i) != DT_PHASE_REDUCE)
            continue;
        for (uint32_t k = 0; k < b->joint->nodes[i].input_count; k++)
            take_sum(b, b->joint->nodes[i].needs[k]);
        copy(b, i, (dt_template_node){.phase = DT_PHASE_REDUCE});
    }
    for (uint32_t p = 0; p < b->hoisting->split.gradient_count; p++) {
        const dt_split_gradient *it = &b->hoisting->split.gradients[p];
        if (it->node == DT_NONE)
            continue;
        take_sum(b, it->node);
        const dt_new_node alias = {DT_ALIAS_OP, {b->map[it->node]}, 1, .is_view = true};
        dt_compose_mark_result(
            &b->composer,
            add(b, &alias, it->node, ".grad",
                (dt_template_node){DT_PHASE_REDUCE, DT_ROLE_GRADIENT, p, .name = it->parameter}));
    }
}

static uint32_t *new_map(builder *b)
{
    size_t count = (size_t)b->joint->node_count + 1;
    uint32_t *map = DT_NEW(&b->scratch, uint32_t, count);
    return map ? memset(map, 0xff, count * sizeof *map) : NULL;
}

static dt_status compose(builder *b, dt_error *err)
{
    const dt_stages *stages = b->stages;
    uint32_t **maps[] = {&b->map, &b->arrival, &b->sum, &b->first_due, &b->next_due};
    for (size_t k = 0; k < DT_COUNT(maps); k++)
        *maps[k] = new_map(b);
    b->is_read_in_microbatch = DT_NEW(&b->scratch, bool, b->joint->node_count);
    b->group_map = DT_NEW(&b->scratch, uint32_t, b->joint->group_count);
    dt_group *groups = DT_NEW(&b->scratch, dt_group, (size_t)stages->group_count + 1);
    dt_lists writers = dt_list_writes(b->joint, &b->scratch);
    if (!b->scratch.failed)
        writers =
            dt_lists_invert(&b->scratch, writers, b->joint->node_count, b->joint->storage_count);
    if (b->scratch.failed)
        return DT_NO_MEMORY(err);
    for (uint32_t k = 0; k < b->joint->group_count; k++)
        b->group_map[k] = dt_stages_find_group(stages, b->joint->groups[k].name);
    memcpy(groups, stages->groups, stages->group_count * sizeof *groups);
    groups[stages->group_count] = (dt_group){.name = "pipeline", .size = 2, .hosts = 2};
    dt_compose_start(&b->composer, b->joint->path, groups, stages->group_count + 1);
    add_inputs(b);
    copy_phases(b, writers, DT_PHASE_GATHER, DT_PHASE_GATHER);
    start_sums(b, writers);
    receive(b, true);
    copy_phases(b, writers, DT_PHASE_FORWARD, DT_PHASE_FORWARD);
    hand_on(b, writers, true);
    receive(b, false);
    copy_phases(b, writers, DT_PHASE_INPUT, DT_PHASE_WEIGHT);
    add_to_sums(b, writers, b->joint->node_count);
    hand_on(b, writers, false);
    reduce(b);
    return dt_compose_finish(&b->composer, &b->out->graph, err);
}

/* Within these limits, no sum over a step overflows. */
static dt_status check_totals(const dt_template *it, dt_error *err)
{
    int64_t size_bytes = 0;
    int64_t time_ns = 0;
    for (uint32_t s = 0; s < it->graph->storage_count; s++)
        size_bytes += it->graph->storages[s].size_bytes;
    for (uint32_t i = 0; i < it->graph->node_count; i++)
        time_ns += it->costs->node_ns[i];
    if (size_bytes > DT_MAX_STAGE_BYTES || time_ns > DT_MAX_STAGE_NS)
        return DT_BAD_INPUT(
            err,
            "%s: with its forward, it passes the limit of 4 TiB of tensors or 100 s "
            "for one microbatch",
            it->graph->path);
    return DT_OK;
}

dt_status dt_template_build(const dt_stages *stages, uint32_t stage, const dt_hoisting *hoisting,
                            int level, const dt_coster *coster, dt_template *out, dt_error *err)
{
    builder b = {stages, &stages->items[stage], hoisting, hoisting->split.joint, level, .out = out};
    dt_status status = compose(&b, err);
    dt_arena_free(&b.scratch);
    DT_TRY(status);
    dt_experts_mark(out);
    DT_TRY(coster->cost(coster->context, out->graph, &out->costs, err));
    DT_TRY(check_totals(out, err));
    return dt_simulator_init(out->graph, out->costs, &out->simulator, err);
}

static void pack_numbers(dt_packer *packer, const int64_t *numbers, size_t count)
{
    for (size_t k = 0; k < count; k++)
        dt_pack_number(packer, numbers[k]);
}

static void pack_node(dt_packer *packer, const dt_template *it, uint32_t i)
{
    const dt_node *node = &it->graph->nodes[i];
    const dt_template_node *own = &it->nodes[i];
    const int64_t *wire_ns = it->costs->contention.wire_ns;
    const int64_t fields[] = {
        node->input_count,        node->need_count, node->group,       node->keep,
        node->is_stored,          node->is_eager,   own->phase,        own->role,
        own->moves_tokens,        own->is_gather,   own->is_reduction, it->costs->node_ns[i],
        wire_ns ? wire_ns[i] : -1};
    dt_pack_work(packer, it->graph, i);
    pack_numbers(packer, fields, DT_COUNT(fields));
    for (uint32_t k = 0; k < node->need_count; k++)
        dt_pack_number(packer, node->needs[k]);
    for (uint32_t k = 0; k < node->output_count; k++) {
        dt_pack_number(packer, node->outputs[k].view_of);
        dt_pack_number(packer, node->outputs[k].storage);
    }
}

uint32_t dt_template_number(const dt_template *it, dt_names *known)
{
    const dt_graph *graph = it->graph;
    dt_packer packer = {0};
    const int64_t fields[] = {graph->node_count, graph->is_fused,
                              it->costs->contention.slowdown_millionths};
    pack_numbers(&packer, fields, DT_COUNT(fields));
    for (uint32_t i = 0; i < graph->node_count; i++)
        pack_node(&packer, it, i);
    for (const dt_storage *s = graph->storages; s < graph->storages + graph->storage_count; s++)
        pack_numbers(&packer, (int64_t[]){s->size_bytes, s->is_kept}, 2);
    uint32_t number = dt_pack_intern(&packer, known);
    free(packer.bytes);
    return number;
}

void dt_template_free(dt_template *it)
{
    dt_simulator_free(&it->simulator);
    dt_costs_free(it->costs);
    dt_graph_free(it->graph);
    free(it->nodes);
}
