/* Explains why a finished plan takes as long as it does. Nothing here changes a plan.
 *
 * A dt_simulation holds the times of every node on every rank class; the plan of one graph counts
 * as a job with one class. From it, critical_path.h finds the chain of work that sets the step, and
 * stalls.h finds when compute stands idle and why. diagnose.h sums those two up for `schedule` and
 * `check`. `report` also needs a dt_analysis, which can simulate and search again: what_if.h uses
 * it to try other hardware. trace.h writes the timelines for Perfetto. */
#ifndef DT_SCHEDULER_ANALYSIS_ANALYSIS_H
#define DT_SCHEDULER_ANALYSIS_ANALYSIS_H

#include "core/ranks/job_plan.h"
#include "scheduler/ranks/rank_classes.h"

/* The arrays are by rank class. In this folder, the `rank` of a dt_place is a rank class too. */
typedef struct {
    const dt_plan *plan; /* of one graph, or a job's `whole` */
    uint32_t class_count;
    uint32_t **orders;
    dt_timeline *timelines;
} dt_simulation;

/* Simulates the plan's orders, or else its input orders. It borrows the plan, and for a job also
 * the timelines that the plan has kept. */
dt_status dt_simulation_init(const dt_plan *plan, bool is_input, dt_arena *arena,
                             dt_simulation *out, dt_error *err);

/* The plan that one rank class runs. */
static inline const dt_plan *dt_class_plan(const dt_plan *plan, uint32_t rank_class)
{
    return plan->job ? plan->job->parts[rank_class].plan : plan;
}

/* "compute", or the name of a process group. Streams are numbered as by dt_node_stream(). */
const char *dt_stream_name(const dt_plan *plan, uint32_t rank_class, uint32_t stream);

/* A compact plan's simulation is by task and not by node (scheduler/sim/compact.h), and has only
 * the plan's orders. The critical path, the stalls and the diagnosis read it through these. */
static inline uint32_t dt_simulation_length(const dt_simulation *simulation, uint32_t rank_class)
{
    const dt_timed_copies *timed = simulation->timelines[rank_class].timed;
    return timed ? timed->count : dt_class_plan(simulation->plan, rank_class)->length;
}

/* The length of an array by node. */
static inline uint32_t dt_simulation_size(const dt_simulation *simulation, uint32_t rank_class)
{
    const dt_timed_copies *timed = simulation->timelines[rank_class].timed;
    return timed ? timed->count : dt_class_plan(simulation->plan, rank_class)->graph->node_count;
}

/* Has the stream and what is awaited, but need not have the times. */
static inline dt_task dt_simulation_task(const dt_simulation *simulation, dt_place place)
{
    const dt_timed_copies *timed = simulation->timelines[place.rank].timed;
    if (timed)
        return timed->tasks[place.node];
    const dt_node *node = &dt_class_plan(simulation->plan, place.rank)->graph->nodes[place.node];
    return (dt_task){.stream = dt_node_stream(node), .awaits = node->awaits};
}

static inline uint32_t dt_simulation_copy(const dt_simulation *simulation, dt_place place)
{
    const dt_timed_copies *timed = simulation->timelines[place.rank].timed;
    return timed ? timed->copies[place.node] : place.node;
}

/* The node of the plan's graph, which may be a template. */
static inline uint32_t dt_simulation_node(const dt_simulation *simulation, dt_place place)
{
    return dt_copy_node(dt_class_plan(simulation->plan, place.rank)->repetition,
                        dt_simulation_copy(simulation, place));
}

static inline const dt_event *dt_simulation_event(const dt_simulation *simulation, dt_place place)
{
    return &simulation->timelines[place.rank].events[place.node];
}

/* The member that reaches a collective last, which is when data starts to move. Among members that
 * arrive together, `place` itself is preferred. */
dt_place dt_simulation_last_member(const dt_simulation *simulation, dt_place place);

/* For each node, the one before it on its own stream, or DT_NONE. NULL when out of memory. */
uint32_t *dt_stream_predecessors(const dt_simulation *simulation, uint32_t rank_class,
                                 dt_arena *arena);

typedef struct {
    const dt_plan *plan;
    dt_rank_classes rank_classes; /* has no job and no instances for the plan of one graph */
    dt_kind_model *models;
    uint32_t model_count;
    dt_simulation before, after; /* of the input orders, and of the plan's */
    dt_arena arena;
} dt_analysis;

/* Borrows the plan. Free the analysis whatever the status. */
dt_status dt_analysis_init(const dt_plan *plan, dt_analysis *analysis, dt_error *err);
void dt_analysis_free(dt_analysis *analysis);

static inline const dt_simulator *dt_analysis_simulator(const dt_analysis *analysis,
                                                        uint32_t rank_class)
{
    return dt_class_simulator(&analysis->rank_classes, rank_class);
}

#endif
