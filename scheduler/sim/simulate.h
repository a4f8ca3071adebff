/* Simulates graph nodes on streams. dovetail has two simulators: every time and peak that it
 * reports for a graph comes from this one, and those of a pipeline's actions from
 * scheduler/pipeline/simulate.h.
 *
 * A rank has a compute stream and a stream for each process group. A collective starts once the
 * compute stream has reached it and its own stream is idle; only a wait stalls the compute stream.
 * A node allocates its outputs, then frees each storage that no later node uses. The allocator's
 * cache is added by allocator.h, and core/graph/fusion.h says what a compiler never allocates.
 *
 * timing.h is the clock, which also makes ranks wait for each other and streams slow each other.
 * precedence.h lists what must run before each node, and peak.h explains an order's peak.
 * compact.h applies the same rules to a template that is repeated for each microbatch. */
#ifndef DT_SCHEDULER_SIM_SIMULATE_H
#define DT_SCHEDULER_SIM_SIMULATE_H

#include "core/base/lists.h"
#include "core/graph/graph.h"
#include "core/plan/plan.h"
#include "scheduler/sim/timing.h"

typedef struct {
    const dt_graph *graph;
    const int64_t *node_ns;
    dt_contention contention;
    dt_task *items;                 /* by node */
    const dt_host_launch *launches; /* by node; NULL unless the caller sets it */
    dt_link *links;                 /* by stream */
    dt_lists uses;       /* for each node but inputs, the storages that it allocates or reads */
    int64_t input_bytes; /* live at the start */
    uint32_t *own_order; /* the graph's nodes without its inputs */
    uint32_t order_length;
    dt_arena arena;
} dt_simulator;

/* The copies of a compact order that the clock was given, in that order. Arrays are by task. */
typedef struct {
    uint32_t *copies;
    dt_task *tasks;
    uint32_t *instance_of; /* DT_NONE unless it is a collective between several participants */
    uint32_t *order;       /* 0, 1, 2 and so on */
    uint32_t count;
} dt_timed_copies;

typedef struct dt_timeline {
    dt_score score;
    int64_t input_bytes;    /* live at the start */
    uint32_t peak_position; /* in the order; DT_NONE when the inputs alone make the peak */
    dt_event *events;       /* by node */
    uint32_t *last_use;     /* by storage: its last position in the order; DT_NONE if never freed */
    dt_timed_copies *timed; /* NULL unless the order is compact; `events` are then by task */
} dt_timeline;

/* The step and the exposed time of a program that has run. */
dt_score dt_program_score(const dt_program *program);

/* Borrows `graph` and `costs`. Free the simulator whatever the status. */
dt_status dt_simulator_init(const dt_graph *graph, const dt_costs *costs, dt_simulator *simulator,
                            dt_error *err);
void dt_simulator_free(dt_simulator *simulator);
/* For a node that is no collective. Of those that share a fused kernel, the first launches it. */
bool dt_simulator_launches_kernel(const dt_simulator *simulator, uint32_t node);

/* `order` is a valid order without inputs. The timeline's arrays go in `arena`. */
dt_status dt_simulate(const dt_simulator *simulator, const uint32_t *order, dt_arena *arena,
                      dt_timeline *out, dt_error *err);
dt_status dt_simulate_score(const dt_simulator *simulator, const uint32_t *order, dt_score *out,
                            dt_error *err);

typedef struct {
    const dt_simulator *simulator;
    const uint32_t *order;
    const uint32_t *instance_of; /* by node, for collectives */
} dt_participant;

/* Simulates several ranks together, in orders that are free of deadlock. `member_counts` is by
 * collective instance. Each rank gets a timeline, whose step ends with its own last stream. */
dt_status dt_simulate_together(const dt_participant *ranks, uint32_t count,
                               const uint32_t *member_counts, uint32_t instance_count,
                               dt_arena *arena, dt_timeline *out, dt_error *err);

#endif
