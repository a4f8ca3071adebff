/* The steps of reading a graph, shared by the files that carry them out. */
#ifndef DT_CORE_GRAPH_GRAPH_BUILD_H
#define DT_CORE_GRAPH_GRAPH_BUILD_H

#include "core/graph/graph.h"

/* Until the references are checked, a name that is not yet defined is held as DT_UNRESOLVED plus
 * its number in `unresolved_names`, and a node's group as its number in `group_names`. */
#define DT_UNRESOLVED (UINT32_C(1) << 31)

typedef struct {
    dt_graph *graph;
    size_t node_capacity;
    int64_t edge_count, tensor_count;
    dt_names unresolved_names;
    dt_names group_names;
    dt_error
        wire_fault; /* the first bad "wire_us", which matters only to a plan that shares links */
} dt_graph_builder;

/* Starts zeroed but for the path. */
typedef struct {
    const char *path;
    dt_graph_builder builder;
    dt_error node_fault;
    uint32_t skipped_count;
} dt_graph_reader;

/* For dt_json_read(). Once it has read the graph's object, take the graph and reset the reader. */
dt_json_stream dt_graph_reader_nodes(dt_graph_reader *reader);
dt_status dt_graph_reader_take(dt_graph_reader *reader, const dt_json *root, dt_graph **out,
                               dt_error *err);
void dt_graph_reader_reset(dt_graph_reader *reader);

/* Adds one element of "nodes". The message names the node. */
dt_status dt_graph_add_node(dt_graph_builder *builder, const dt_json *value, dt_error *err);

/* A field that is true, false or absent. */
dt_status dt_graph_read_switch(const char *field, const dt_json *value, bool *out, dt_error *err);

/* Explains why some reference is unresolved: an unknown name, a cycle, or a node out of order. */
dt_status dt_graph_explain_unresolved(dt_graph_builder *builder, dt_error *err);

/* Works out what the file only implies: operators, waits, fences, storages and fusion. */
dt_status dt_graph_derive(dt_graph *graph, dt_error *err);

#endif
