/* The one simulator: every time and peak that dovetail reports comes from here.
 *
 * There is a compute stream and a stream for each group. A collective starts once the compute
 * stream has reached it and its own stream is idle; only a wait stalls the compute stream. A node
 * allocates its outputs, then frees each storage that no later node uses. Fusion, allocator
 * fragmentation and streams that slow each other down are left out. */
#ifndef DT_SCHEDULER_SIMULATE_H
#define DT_SCHEDULER_SIMULATE_H

#include "core/graph.h"
#include "core/plan.h"
#include "scheduler/lists.h"

typedef struct {
    const dt_graph *graph;
    const int64_t *node_ns;
    dt_lists uses;       /* for each node but inputs, the storages that it allocates or reads */
    int64_t input_bytes; /* live at the start */
    uint32_t *own_order; /* the graph's nodes without its inputs */
    uint32_t order_length;
    dt_arena arena;
} dt_simulator;

typedef struct {
    int64_t start_ns;   /* on the node's own stream */
    int64_t issue_ns;   /* when the compute stream reached it; a wait stalls until `start_ns` */
    int64_t live_bytes; /* with the node's outputs, before anything is freed */
} dt_event;

typedef struct {
    dt_score score;
    uint32_t peak_position; /* in the order; DT_NONE when the inputs alone make the peak */
    dt_event *events;       /* by node */
    uint32_t *last_use;     /* by storage: its last position in the order; DT_NONE if never freed */
} dt_timeline;

/* Borrows `graph` and `node_ns`. Free the simulator whatever the status. */
dt_status dt_simulator_init(const dt_graph *graph, const int64_t *node_ns, dt_simulator *simulator,
                            dt_error *err);
void dt_simulator_free(dt_simulator *simulator);

/* `order` is a valid order without inputs. The timeline's arrays go in `arena`. */
dt_status dt_simulate(const dt_simulator *simulator, const uint32_t *order, dt_arena *arena,
                      dt_timeline *out, dt_error *err);
dt_status dt_simulate_score(const dt_simulator *simulator, const uint32_t *order, dt_score *out,
                            dt_error *err);

#endif
