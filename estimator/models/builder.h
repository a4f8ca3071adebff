/* Emits the nodes of a graph that is built from sizes, each with one call. A node stands for its
 * one result. After a failure every call gives DT_NONE, and the composer reports it at the end. */
#ifndef DT_ESTIMATOR_MODELS_BUILDER_H
#define DT_ESTIMATOR_MODELS_BUILDER_H

#include "core/graph/graph_compose.h"
#include "core/graph/operator_table.h"
#include "estimator/models/stage_graph.h"

enum { DT_MOST_BUILT_DIMENSIONS = 4 };

typedef struct {
    const dt_dtype *dtype;
    uint32_t rank;
    int64_t sizes[DT_MOST_BUILT_DIMENSIONS];
    int64_t strides[DT_MOST_BUILT_DIMENSIONS]; /* all 0 if it is contiguous */
} dt_tensor_type;

typedef struct {
    const uint32_t *nodes; /* DT_NONE entries are skipped */
    uint32_t count;
} dt_node_list;

#define DT_NODES(...)                                                                              \
    ((dt_node_list){(const uint32_t[]){__VA_ARGS__},                                               \
                    sizeof((const uint32_t[]){__VA_ARGS__}) / sizeof(uint32_t)})

typedef struct {
    dt_composer composer;
    const dt_dtype *half, *single, *narrow, *index, *mask; /* `narrow` has 8 bits */
    int64_t ranks[DT_MESH_COUNT], strides[DT_MESH_COUNT], hosts[DT_MESH_COUNT];
    uint32_t groups[DT_MESH_COUNT]; /* DT_NONE for a dimension of one rank */
    DT_VECTOR(dt_node_purpose) purposes;
    uint32_t part_start; /* the node that ended the last part; DT_NONE in the first */

    /* These apply to the nodes that are emitted next. */
    const char *scope; /* starts their names */
    dt_node_purpose purpose;
    bool may_fuse;
} dt_builder;

/* `shards` is the number of ranks that share each dense parameter or its optimizer's state. */
void dt_builder_start(dt_builder *b, const dt_training *run, const dt_network *network,
                      int64_t shards);
/* Hands over the graph and the purposes, which the caller frees whatever the status. */
dt_status dt_builder_finish(dt_builder *b, dt_graph **graph, dt_node_purpose **purposes,
                            dt_error *err);

/* Part of finishing: adds the "after" edges that writes in place need. */
void dt_builder_order_writes(dt_builder *b);
/* Lists each group's ranks, which a job needs where the groups are not those of one mesh. */
void dt_builder_list_members(dt_builder *b);

static inline dt_tensor_type dt_matrix(const dt_dtype *dtype, int64_t rows, int64_t columns)
{
    return (dt_tensor_type){dtype, 2, {rows, columns}, {0}};
}

static inline dt_tensor_type dt_flat(const dt_dtype *dtype, int64_t elements)
{
    return (dt_tensor_type){dtype, 1, {elements}, {0}};
}

static inline int64_t dt_type_elements(dt_tensor_type shape)
{
    int64_t elements = 1;
    for (uint32_t d = 0; d < shape.rank; d++)
        elements *= shape.sizes[d];
    return elements;
}

/* A node's type and sizes, as a contiguous tensor. */
dt_tensor_type dt_type_of(const dt_builder *b, uint32_t node);
dt_tensor_type dt_type_as(const dt_builder *b, uint32_t node, const dt_dtype *dtype);

/* An input that is never freed. Its name is the scope's, a dot and `name`. */
uint32_t dt_emit_input(dt_builder *b, const char *name, dt_tensor_type shape,
                       dt_memory_kind memory);
uint32_t dt_emit_op(dt_builder *b, const char *op, dt_tensor_type result, dt_node_list inputs);
/* The result has the type and sizes of the first input. */
uint32_t dt_emit_like(dt_builder *b, const char *op, dt_node_list inputs);
/* The result is the first input itself. */
uint32_t dt_emit_in_place(dt_builder *b, const char *op, dt_node_list inputs);
/* Gives each result a getitem in `nodes`, and returns the call itself. */
uint32_t dt_emit_several(dt_builder *b, const char *op, const dt_tensor_type *results,
                         uint32_t count, dt_node_list inputs, uint32_t *nodes);
/* For an operator that changes its inputs and returns nothing. */
void dt_emit_effect(dt_builder *b, const char *op, dt_node_list inputs);

uint32_t dt_emit_view(dt_builder *b, uint32_t node, dt_tensor_type shape);
/* Swaps the last two dimensions. */
uint32_t dt_emit_transpose(dt_builder *b, uint32_t node);
/* Returns the node itself if it has that type already. */
uint32_t dt_emit_cast(dt_builder *b, uint32_t node, const dt_dtype *dtype);
/* Keeps a tensor allocated until here, as a Python variable would. */
void dt_emit_hold(dt_builder *b, uint32_t node);
/* Makes the host wait for a node, to read it. */
uint32_t dt_emit_host_read(dt_builder *b, uint32_t node);
/* Ends a part of the step. */
uint32_t dt_emit_part_end(dt_builder *b);

/* Starts a collective, which gathers or scatters along the first dimension. For a dimension of one
 * rank it returns `node`, as does a wait for anything but a collective. */
uint32_t dt_emit_start(dt_builder *b, dt_pattern pattern, dt_mesh_dimension over, uint32_t node);
/* The same where the result lies in the buffer `into`. */
uint32_t dt_emit_start_into(dt_builder *b, dt_pattern pattern, dt_mesh_dimension over,
                            uint32_t node, uint32_t into);
uint32_t dt_emit_wait(dt_builder *b, uint32_t node);

static inline uint32_t dt_emit_collective(dt_builder *b, dt_pattern pattern, dt_mesh_dimension over,
                                          uint32_t node)
{
    return dt_emit_wait(b, dt_emit_start(b, pattern, over, node));
}

/* Each of these returns the node. */
uint32_t dt_node_with_attrs(dt_builder *b, uint32_t node, const dt_json *members, uint32_t count);
uint32_t dt_node_in_place_of(dt_builder *b, uint32_t node, uint32_t target);
/* Fusion must leave the node's result in memory. */
uint32_t dt_node_stored(dt_builder *b, uint32_t node);
/* An input that may be freed after its last use. */
uint32_t dt_node_transient(dt_builder *b, uint32_t node);

#endif
