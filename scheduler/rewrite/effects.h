/* What nodes do besides giving their results, which a rewrite has to respect. */
#ifndef DT_SCHEDULER_REWRITE_EFFECTS_H
#define DT_SCHEDULER_REWRITE_EFFECTS_H

#include "core/graph/operator_table.h"
#include "scheduler/sim/simulate.h"

/* Gives only other names for its operand's memory, and so can be made again at no cost. */
bool dt_node_is_view(const dt_graph *graph, const dt_node *node);
bool dt_node_is_random(const dt_graph *graph, const dt_node *node);
bool dt_node_moves(const dt_graph *graph, const dt_node *node, dt_pattern pattern);

/* For each node, the storages of other nodes that it may change. A fence may change all that it
 * reads, and a collective goes on writing until its wait. Check `arena->failed` afterwards. */
dt_lists dt_list_writes(const dt_graph *graph, dt_arena *arena);

/* For each node, the storages that it allocates or reads, and all that must come before it. Either
 * may be NULL. */
dt_status dt_list_dependencies(const dt_graph *graph, dt_arena *arena, dt_lists *uses,
                               dt_lists *precedence, dt_error *err);

/* The node's one result if that is a tensor, else NULL. */
static inline const dt_tensor *dt_node_tensor(const dt_node *node)
{
    return node->output_count == 1 && node->outputs[0].dtype ? node->outputs : NULL;
}

/* False for a scalar, an integer tensor, and the new value of a buffer. */
bool dt_node_may_be_gradient(const dt_graph *graph, uint32_t node);

/* Whether two nodes' results have the same types, shapes and strides. */
bool dt_nodes_look_alike(const dt_node *a, const dt_node *b);
/* Whether they have the same "attrs", in the same order. */
bool dt_nodes_share_attrs(const dt_node *a, const dt_node *b);

/* Whether its strides are those of a contiguous tensor with the dimensions in some order. */
bool dt_tensor_is_packed(const dt_tensor *tensor);

#endif
