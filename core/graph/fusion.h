/* How a compiler such as Inductor runs a graph's elementwise work and reductions.
 *
 * A result that only such nodes read is a temporary. It is never allocated: each reader computes it
 * anew from its sources, which must therefore live as long as it would have. That rule does not
 * depend on the order, so an order is valid with fusion exactly if it is valid without.
 *
 * The other results are stored. Nodes that store one share a kernel if they loop over the same
 * data, and the kernel reads and writes each tensor once. Each pays for the bytes that it adds.
 *
 * Left out: fusion into matrix products, and kernels that write over their inputs. */
#ifndef DT_CORE_GRAPH_FUSION_H
#define DT_CORE_GRAPH_FUSION_H

#include "core/base/options.h"
#include "core/graph/work.h"

/* A node's part in a kernel. */
typedef struct {
    uint32_t kernel; /* DT_NONE if the node stores nothing, or runs as a call of its own */
    bool is_fused;
    double bytes, flops;
} dt_fused_part;

typedef struct {
    dt_work work;
    uint32_t first; /* of the nodes that store its results */
} dt_fused_kernel;

typedef struct dt_fusion {
    dt_fused_part *parts; /* by node */
    dt_fused_kernel *kernels;
} dt_fusion;

/* NULL unless the graph is fused and the node is fusible. */
static inline const dt_fused_part *dt_node_fused_part(const dt_graph *graph, uint32_t node)
{
    return graph->fusion && graph->fusion->parts[node].is_fused ? &graph->fusion->parts[node]
                                                                : NULL;
}

/* What the node adds to the graph's work: for a fused one, its part of a kernel. */
dt_work dt_node_added_work(const dt_graph *graph, uint32_t node);

/* The last step of dt_graph_set_fusion(), once the temporaries are known. */
void dt_form_kernels(dt_graph *graph, dt_arena *scratch);

/* Inductor stores a result that takes more loads than this, rather than compute it in its reader. A
 * node with more operands than this, such as a long cat, copies them one by one and is not fused.
 */
enum { DT_MAX_LOADS = 8, DT_MAX_NODE_LOADS = DT_MAX_LOADS * DT_MAX_LOADS };
/* Inductor's limit on the loads of a result that several nodes read. */
enum { DT_MAX_SHARED_LOADS = 4 };

/* Lists what a fused node loads, through any temporaries, and returns how many that is. */
uint32_t dt_list_loads(const dt_graph *graph, uint32_t index, dt_load loads[DT_MAX_NODE_LOADS]);
/* False for a view, and for a node that takes only a tensor's shape. */
bool dt_node_touches_data(const dt_graph *graph, uint32_t index);

/* Lets the option "fusion", if it was set, override the graph's own "fusion". */
dt_status dt_graph_choose_fusion(const dt_options *options, dt_graph *graph, dt_error *err);

#endif
