/* The compact form of one rank's plan for a step of many microbatches. Its graph is a template,
 * which has one microbatch and all that runs once a step. A copy is a node of the template in one
 * microbatch, and the orders list copies. docs/reference/formats.md gives the rules.
 *
 * validate.h and the simulator work on this form as it is. Only dt_repetition_unroll() builds the
 * graph that it stands for. Where a repetition is NULL, a graph is ordinary and a copy is a node.
 */
#ifndef DT_CORE_PLAN_REPETITION_H
#define DT_CORE_PLAN_REPETITION_H

#include "core/base/lists.h"
#include "core/graph/costs.h"
#include "core/graph/graph_compose.h"

/* A node repeats if its name has this mark, which stands for the microbatch's number. */
#define DT_MICROBATCH_MARK "{m}"

/* These limit the templates' nodes times the microbatches, over all the plans of a job. */
enum { DT_MAX_COPIES = 32 * 1000 * 1000, DT_MAX_UNROLLED_NODES = 8 * 1000 * 1000 };

/* An accumulator's first input is, from the second microbatch on, its own copy before. */
typedef enum { DT_RUNS_ONCE, DT_REPEATS, DT_ACCUMULATES } dt_repeat_kind;

typedef struct {
    uint32_t sequence, microbatch;
} dt_order_action;

/* The next `count` nodes of an action. */
typedef struct {
    uint32_t action, count;
} dt_order_run;

typedef struct {
    dt_lists sequences;       /* of the template's nodes */
    dt_order_action *actions; /* in the order of their first runs */
    dt_order_run *runs;
    uint32_t sequence_count, action_count, run_count;
    uint32_t *copies; /* the same, spelt out by dt_repetition_finish() */
    uint32_t length;
} dt_compact_order;

typedef struct dt_repetition {
    uint32_t microbatch_count;
    unsigned node_bits; /* a copy has its node in so many low bits, and its microbatch above */
    uint8_t *kinds;     /* by node, a dt_repeat_kind */
    uint32_t node_count, collective_count; /* of the unrolled graph */
    dt_compact_order order, input_order;   /* without inputs */
} dt_repetition;

/* Finds the nodes that repeat, and refuses a step that is too large. The caller then marks the
 * accumulators and fills in the orders, whose indices must be in range. */
dt_status dt_repetition_start(const dt_graph *graph, int64_t microbatches, dt_arena *arena,
                              dt_repetition **out, dt_error *err);
/* Checks the rules of a template, but not the orders, and fuses it as it would be when unrolled. */
dt_status dt_repetition_finish(dt_graph *graph, dt_repetition *it, dt_arena *arena, dt_error *err);

/* `plan` is the object that has the template. `*room` is how many of DT_MAX_COPIES are left. */
dt_status dt_repetition_read(const dt_json *plan, dt_graph *graph, int64_t *room, dt_arena *arena,
                             dt_repetition **out, dt_error *err);
void dt_repetition_write(const dt_graph *graph, const dt_repetition *it, dt_writer *writer);

typedef struct {
    dt_graph *graph; /* has its nodes in the input order, and borrows from the template */
    dt_costs *costs;
    uint32_t *order;
    uint32_t length;
    uint32_t *copies; /* by node */
} dt_unrolled;

/* The input order must be valid. The caller frees the graph and the costs, whatever the status; the
 * rest goes in `arena`. */
dt_status dt_repetition_unroll(const dt_graph *graph, const dt_costs *costs,
                               const dt_repetition *it, dt_arena *arena, dt_unrolled *out,
                               dt_error *err);

dt_node_name dt_copy_name(const dt_graph *graph, const dt_repetition *it, uint32_t copy);

static inline uint32_t dt_copy_node(const dt_repetition *it, uint32_t copy)
{
    return it ? copy & ((UINT32_C(1) << it->node_bits) - 1) : copy;
}

static inline uint32_t dt_copy_count(const dt_repetition *it, uint32_t node)
{
    return it && it->kinds[node] != DT_RUNS_ONCE ? it->microbatch_count : 1;
}

/* The microbatch whose results a copy reads. For a node that runs once, that is the last. */
static inline uint32_t dt_copy_microbatch(const dt_repetition *it, uint32_t copy)
{
    if (!it)
        return 0;
    return it->kinds[dt_copy_node(it, copy)] == DT_RUNS_ONCE ? it->microbatch_count - 1
                                                             : copy >> it->node_bits;
}

static inline uint32_t dt_copy_of(const dt_repetition *it, uint32_t node, uint32_t microbatch)
{
    return it && it->kinds[node] != DT_RUNS_ONCE ? microbatch << it->node_bits | node : node;
}

/* The copy of node `target` that `copy` means by it. */
static inline uint32_t dt_copy_target(const dt_graph *graph, const dt_repetition *it, uint32_t copy,
                                      uint32_t target)
{
    uint32_t node = dt_copy_node(it, copy);
    uint32_t microbatch = dt_copy_microbatch(it, copy);
    if (microbatch > 0 && it->kinds[node] == DT_ACCUMULATES &&
        target == graph->nodes[node].needs[0])
        return dt_copy_of(it, node, microbatch - 1);
    return dt_copy_of(it, target, microbatch);
}

/* The length of an array by copy. */
static inline size_t dt_copy_span(const dt_graph *graph, const dt_repetition *it)
{
    return (it ? (size_t)(it->microbatch_count - 1) << it->node_bits : 0) + graph->node_count;
}

/* A storage has a copy for each of its owner's. These are their numbers, and how many there are. */
static inline size_t dt_storage_copy(const dt_graph *graph, const dt_repetition *it,
                                     uint32_t storage, uint32_t microbatch)
{
    bool repeats = it && it->kinds[graph->storages[storage].owner] != DT_RUNS_ONCE;
    return (repeats ? (size_t)microbatch * graph->storage_count : 0) + storage;
}

static inline size_t dt_storage_span(const dt_graph *graph, const dt_repetition *it)
{
    return (size_t)graph->storage_count * (it ? it->microbatch_count : 1);
}

#endif
