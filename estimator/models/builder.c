#include "estimator/models/builder.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_INPUTS = 40, MOST_RESULTS = 3 };

typedef struct {
    const char *name;
    int64_t size, stride;
} mesh_row;

/* Every framework numbers its ranks by tp first, then cp, dp and pp. The ranks that hold different
 * experts are the first of those that cp and dp span, and tp too if it does not divide an expert.
 */
static void lay_out_mesh(const dt_training *run, int64_t shards, mesh_row rows[DT_MESH_COUNT])
{
    int64_t copies = dt_training_data_ranks(run) * run->cp;
    int64_t expert_shards = run->zero ? shards * (run->tp / run->expert_tp) : 1;
    expert_shards /= dt_gcd(expert_shards, run->ep);
    int64_t expert_stride = run->expert_tp * run->ep;
    const mesh_row all[DT_MESH_COUNT] = {
        {"tp", run->tp, 1},
        {"cp", run->cp, run->tp},
        {"ep", run->ep, run->expert_tp},
        {"dp_shard", shards, run->tp},
        {"dp_replicate", copies / shards, run->tp * shards},
        {"expert_shard", expert_shards, expert_stride},
        {"expert_replicate", dt_training_expert_ranks(run) / run->ep / expert_shards,
         expert_stride * expert_shards},
    };
    memcpy(rows, all, sizeof all);
}

/* Groups that do not divide a host or a rack lie across two here and there, even if the first does
 * not. Every rank then waits for those. */
static dt_group slowest_group(const dt_training *run, const dt_network *network, mesh_row row)
{
    const int64_t host = run->cluster.gpus_per_host, span = row.size * row.stride;
    const int64_t rack = host * (int64_t)network->hosts_per_domain;
    dt_group group = dt_network_group(network, host, row.size, row.stride);
    if (row.size > 1 && group.hosts == 1 && run->cluster.gpus > host && host % span)
        group.hosts = 2;
    if (row.size > 1 && group.domains == 1 && run->cluster.gpus > rack && rack % span)
        group.domains = 2;
    return group;
}

dt_group dt_training_group(const dt_training *run, const dt_network *network,
                           dt_mesh_dimension dimension)
{
    mesh_row rows[DT_MESH_COUNT];
    lay_out_mesh(run, dt_training_shards(run), rows);
    return slowest_group(run, network, rows[dimension]);
}

void dt_builder_start(dt_builder *b, const dt_training *run, const dt_network *network,
                      int64_t shards)
{
    *b = (dt_builder){
        .half = dt_dtype_of_type(run->precision == DT_FP16 ? DT_FLOAT16 : DT_BFLOAT16),
        .single = dt_dtype_of_type(DT_FLOAT32),
        .narrow = dt_dtype_find("float8_e4m3fn"),
        .index = dt_dtype_of_type(DT_INT64),
        .mask = dt_dtype_of_type(DT_BOOL),
        .part_start = DT_NONE,
        .scope = "step",
        .purpose = {DT_TIME_OTHER_KERNELS, DT_MEMORY_ACTIVATIONS, DT_POOL_COMPUTE, false},
    };
    mesh_row rows[DT_MESH_COUNT];
    lay_out_mesh(run, shards, rows);
    dt_group groups[DT_MESH_COUNT];
    uint32_t count = 0;
    for (int d = 0; d < DT_MESH_COUNT; d++) {
        groups[count] = slowest_group(run, network, rows[d]);
        groups[count].name = rows[d].name;
        b->ranks[d] = rows[d].size;
        b->strides[d] = rows[d].stride;
        b->hosts[d] = groups[count].hosts;
        bool exists = rows[d].size > 1 && (d < DT_MESH_EXPERT_SHARD || run->ep > 1);
        b->groups[d] = exists ? count++ : DT_NONE;
    }
    dt_compose_start(&b->composer, "the run's graph", groups, count);
}

void dt_builder_list_members(dt_builder *b)
{
    dt_graph *graph = b->composer.graph;
    for (int d = 0; d < DT_MESH_COUNT && graph && !graph->arena.failed; d++) {
        if (b->groups[d] == DT_NONE)
            continue;
        uint32_t *members = DT_NEW(&graph->arena, uint32_t, (size_t)b->ranks[d]);
        for (int64_t k = 0; members && k < b->ranks[d]; k++)
            members[k] = (uint32_t)(k * b->strides[d]);
        graph->groups[b->groups[d]].members = members;
    }
}

dt_status dt_builder_finish(dt_builder *b, dt_graph **graph, dt_node_purpose **purposes,
                            dt_error *err)
{
    *purposes = b->purposes.items;
    dt_builder_order_writes(b);
    return dt_compose_finish(&b->composer, graph, err);
}

/* NULL after a failure. The pointer lasts until the next node is emitted. */
static dt_node *node_at(const dt_builder *b, uint32_t node)
{
    bool exists = b->composer.failure.status == DT_OK && node < b->composer.graph->node_count;
    return exists ? &b->composer.graph->nodes[node] : NULL;
}

static dt_tensor_type layout_of(const dt_builder *b, uint32_t node)
{
    const dt_node *it = node_at(b, node);
    if (!it)
        return dt_matrix(b->half, 1, 1);
    const dt_tensor *tensor = it->outputs;
    dt_tensor_type shape = {.dtype = tensor->dtype, .rank = tensor->rank};
    for (uint32_t d = 0; d < tensor->rank; d++) {
        shape.sizes[d] = tensor->shape[d];
        shape.strides[d] = tensor->stride ? tensor->stride[d] : 0;
    }
    return shape;
}

dt_tensor_type dt_type_of(const dt_builder *b, uint32_t node)
{
    dt_tensor_type shape = layout_of(b, node);
    memset(shape.strides, 0, sizeof shape.strides);
    return shape;
}

dt_tensor_type dt_type_as(const dt_builder *b, uint32_t node, const dt_dtype *dtype)
{
    dt_tensor_type shape = dt_type_of(b, node);
    shape.dtype = dtype;
    return shape;
}

static dt_tensor tensor_of(dt_builder *b, dt_tensor_type shape)
{
    dt_tensor tensor = dt_compose_tensor(&b->composer, shape.dtype, shape.sizes, shape.rank);
    if (shape.strides[0])
        tensor.stride = dt_compose_tensor(&b->composer, NULL, shape.strides, shape.rank).shape;
    return tensor;
}

static uint32_t add_named(dt_builder *b, dt_node_spec spec, dt_node_list inputs, const char *name)
{
    uint32_t given[MOST_INPUTS];
    bool follows_part_start = b->part_start == DT_NONE || spec.keep;
    spec.inputs = given;
    assert(inputs.count <= MOST_INPUTS);
    for (uint32_t k = 0; k < inputs.count; k++) {
        const dt_node *input = node_at(b, inputs.nodes[k]);
        if (!input)
            continue;
        given[spec.input_count++] = inputs.nodes[k];
        follows_part_start |= inputs.nodes[k] > b->part_start && input->need_count > 0;
    }
    if (!follows_part_start) {
        spec.after = &b->part_start;
        spec.after_count = 1;
    }
    uint32_t node = dt_compose_node(&b->composer, &spec, name);
    if (node == DT_NONE)
        return DT_NONE;
    dt_graph *graph = b->composer.graph;
    graph->arena.failed |= !DT_APPEND(b->purposes, b->purpose);
    graph->nodes[node].is_stored = graph->nodes[node].is_eager = !b->may_fuse;
    graph->is_fused |= b->may_fuse;
    return graph->arena.failed ? DT_NONE : node;
}

/* Names the node after its scope and its operator's own name, as in "layers.0.mm_12". */
static uint32_t add(dt_builder *b, dt_node_spec spec, dt_node_list inputs)
{
    const char *word = strchr(spec.op, '.');
    word = word ? word + 1 : spec.op;
    char name[160];
    (void)snprintf(name, sizeof name, "%s.%.*s_%zu", b->scope, (int)strcspn(word, "."), word,
                   b->purposes.count);
    return add_named(b, spec, inputs, name);
}

static uint32_t add_one(dt_builder *b, const char *op, dt_tensor result, dt_node_list inputs)
{
    return add(b, (dt_node_spec){.op = op, .outputs = &result, .output_count = 1}, inputs);
}

uint32_t dt_emit_input(dt_builder *b, const char *name, dt_tensor_type shape, dt_memory_kind memory)
{
    char full_name[160];
    (void)snprintf(full_name, sizeof full_name, "%s.%s", b->scope, name);
    const dt_tensor tensor = tensor_of(b, shape);
    const dt_node_spec spec = {.op = "input", .outputs = &tensor, .output_count = 1, .keep = true};
    uint32_t node =
        add_named(b, spec, (dt_node_list){0}, dt_compose_free_name(&b->composer, full_name).text);
    if (node != DT_NONE)
        b->purposes.items[node].memory = (uint8_t)memory;
    return node;
}

uint32_t dt_emit_op(dt_builder *b, const char *op, dt_tensor_type result, dt_node_list inputs)
{
    return add_one(b, op, tensor_of(b, result), inputs);
}

uint32_t dt_emit_like(dt_builder *b, const char *op, dt_node_list inputs)
{
    return dt_emit_op(b, op, dt_type_of(b, inputs.nodes[0]), inputs);
}

uint32_t dt_emit_in_place(dt_builder *b, const char *op, dt_node_list inputs)
{
    uint32_t target = inputs.nodes[0];
    return dt_node_in_place_of(b, dt_emit_op(b, op, layout_of(b, target), inputs), target);
}

uint32_t dt_emit_several(dt_builder *b, const char *op, const dt_tensor_type *results,
                         uint32_t count, dt_node_list inputs, uint32_t *nodes)
{
    dt_tensor tensors[MOST_RESULTS];
    for (uint32_t k = 0; k < count; k++)
        tensors[k] = tensor_of(b, results[k]);
    uint32_t call =
        add(b, (dt_node_spec){.op = op, .outputs = tensors, .output_count = count}, inputs);
    for (uint32_t k = 0; k < count; k++)
        nodes[k] = add_one(b, "getitem", dt_tensor_as_view(tensors[k], call, k), DT_NODES(call));
    return call;
}

void dt_emit_effect(dt_builder *b, const char *op, dt_node_list inputs)
{
    (void)add(b, (dt_node_spec){.op = op}, inputs);
}

uint32_t dt_emit_view(dt_builder *b, uint32_t node, dt_tensor_type shape)
{
    return dt_node_in_place_of(b, dt_emit_op(b, "aten.as_strided.default", shape, DT_NODES(node)),
                               node);
}

uint32_t dt_emit_transpose(dt_builder *b, uint32_t node)
{
    dt_tensor_type from = layout_of(b, node);
    bool is_contiguous = from.strides[0] == 0;
    int64_t stride = 1;
    for (uint32_t d = from.rank; is_contiguous && d-- > 0; stride *= from.sizes[d])
        from.strides[d] = stride;
    dt_tensor_type to = from;
    for (uint32_t k = 1; k <= 2; k++) {
        to.sizes[to.rank - k] = from.sizes[to.rank - 3 + k];
        to.strides[to.rank - k] = from.strides[to.rank - 3 + k];
    }
    return dt_node_in_place_of(b, dt_emit_op(b, "aten.transpose.int", to, DT_NODES(node)), node);
}

uint32_t dt_emit_cast(dt_builder *b, uint32_t node, const dt_dtype *dtype)
{
    if (dt_type_of(b, node).dtype == dtype)
        return node;
    return dt_emit_op(b, "aten._to_copy.default", dt_type_as(b, node, dtype), DT_NODES(node));
}

static uint32_t add_scalar(dt_builder *b, const char *op, dt_node_list inputs)
{
    return add_one(b, op, (dt_tensor){.view_of = DT_NONE, .stated_bytes = -1}, inputs);
}

void dt_emit_hold(dt_builder *b, uint32_t node)
{
    (void)add_scalar(b, "aten.sym_numel.default", DT_NODES(node));
}

uint32_t dt_emit_host_read(dt_builder *b, uint32_t node)
{
    uint32_t value = dt_emit_view(b, node, dt_flat(dt_type_of(b, node).dtype, 1));
    return add_scalar(b, "aten._local_scalar_dense.default", DT_NODES(value));
}

uint32_t dt_emit_part_end(dt_builder *b)
{
    uint32_t first = b->part_start == DT_NONE ? 0 : b->part_start + 1;
    uint32_t end = add_scalar(b, "scalar.end_of_part", (dt_node_list){0});
    uint32_t *earlier =
        node_at(b, end) ? DT_NEW(&b->composer.graph->arena, uint32_t, end - first) : NULL;
    if (!earlier)
        return DT_NONE;
    for (uint32_t i = first; i < end; i++)
        earlier[i - first] = i;
    dt_compose_after(&b->composer, end, earlier, end - first);
    return b->part_start = end;
}

static uint32_t start(dt_builder *b, dt_pattern pattern, dt_mesh_dimension over,
                      dt_node_list inputs)
{
    static const char *const ops[] = {
        [DT_ALL_GATHER] = "_c10d_functional.all_gather_into_tensor.default",
        [DT_REDUCE_SCATTER] = "_c10d_functional.reduce_scatter_tensor.default",
        [DT_ALL_REDUCE] = "_c10d_functional.all_reduce.default",
        [DT_ALL_TO_ALL] = "_c10d_functional.all_to_all_single.default",
        [DT_SEND] = "_c10d_functional.batch_p2p_ops.default",
    };
    static const uint8_t times[] = {DT_TIME_TP, DT_TIME_CP, DT_TIME_EP};
    dt_tensor_type shape = dt_type_of(b, inputs.nodes[0]);
    if (pattern == DT_ALL_GATHER)
        shape.sizes[0] *= b->ranks[over];
    if (pattern == DT_REDUCE_SCATTER)
        shape.sizes[0] /= b->ranks[over];
    const dt_tensor result = tensor_of(b, shape);
    const dt_json ring = {"ring", {NULL}, 0, DT_JSON_TRUE};
    const dt_node_spec spec = {
        .op = ops[pattern],
        .attrs = pattern == DT_SEND ? dt_compose_attrs(&b->composer, &ring, 1) : NULL,
        .outputs = &result,
        .output_count = 1,
        .has_group = true,
        .group = b->groups[over]};
    uint32_t node = add(b, spec, inputs);
    if (node != DT_NONE)
        b->purposes.items[node].time = over < DT_COUNT(times) ? times[over] : (uint8_t)DT_TIME_DP;
    return node;
}

uint32_t dt_emit_start(dt_builder *b, dt_pattern pattern, dt_mesh_dimension over, uint32_t node)
{
    return b->groups[over] == DT_NONE ? node : start(b, pattern, over, DT_NODES(node));
}

uint32_t dt_emit_start_into(dt_builder *b, dt_pattern pattern, dt_mesh_dimension over,
                            uint32_t node, uint32_t into)
{
    uint32_t started = dt_emit_start(b, pattern, over, node);
    return started == node ? node : dt_node_in_place_of(b, started, into);
}

uint32_t dt_emit_wait(dt_builder *b, uint32_t node)
{
    if (!node_at(b, node) || node_at(b, node)->group == DT_NONE)
        return node;
    uint32_t wait = dt_emit_in_place(b, "_c10d_functional.wait_tensor.default", DT_NODES(node));
    if (wait != DT_NONE)
        b->purposes.items[wait].time = b->purposes.items[node].time;
    return wait;
}

uint32_t dt_node_with_attrs(dt_builder *b, uint32_t node, const dt_json *members, uint32_t count)
{
    const dt_json *attrs = dt_compose_attrs(&b->composer, members, count);
    if (node_at(b, node))
        node_at(b, node)->attrs = attrs;
    return node;
}

uint32_t dt_node_in_place_of(dt_builder *b, uint32_t node, uint32_t target)
{
    dt_node *it = node_at(b, node);
    if (it)
        it->outputs[0] = dt_tensor_as_view(it->outputs[0], target, 0);
    return node;
}

uint32_t dt_node_stored(dt_builder *b, uint32_t node)
{
    for (dt_node *it = node_at(b, node); it; it = node_at(b, it->outputs[0].view_of))
        it->is_stored = true;
    return node;
}

uint32_t dt_node_transient(dt_builder *b, uint32_t node)
{
    if (node_at(b, node))
        node_at(b, node)->keep = false;
    return node;
}
