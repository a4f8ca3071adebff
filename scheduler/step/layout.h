/* A layout places the stages on the pipeline's ranks. It has the process groups that link those
 * ranks, and the costs of sending activations and of summing the gradients of tied weights. */
#ifndef DT_SCHEDULER_STEP_LAYOUT_H
#define DT_SCHEDULER_STEP_LAYOUT_H

#include "scheduler/step/template.h"

/* A pipeline-parallel group: one process from each of several ranks of the pipeline. */
typedef struct {
    dt_group group;  /* without members */
    uint32_t *ranks; /* ascending, `group.size` of them */
} dt_pp_group;

/* The nodes that give every copy of a tied parameter the sum of their gradients. */
typedef struct {
    uint32_t pp_group;          /* DT_NONE if all copies are on one rank */
    uint32_t add, reduce, copy; /* nodes of `prototypes` */
} dt_tie_link;

/* A layout's prototypes start with these: for each output of each stage but the last, an input and
 * a message each way. */
enum { DT_PROTOTYPES_PER_PORT = 4 };

/* Starts zeroed. */
typedef struct {
    const dt_stages *stages;
    const char *name;
    dt_pipeline pipeline; /* without costs */
    bool is_consecutive;  /* each rank holds one run of stages */
    dt_pp_group *pp_groups;
    uint32_t pp_group_count;
    dt_lists pp_groups_of;    /* by rank, ascending */
    uint32_t *pp_group_after; /* by stage; DT_NONE if the next stage is on the same rank */
    dt_tie_link *ties;
    int64_t *optimizer_bytes; /* by rank */
    dt_graph *prototypes;     /* one of each node that depends on the layout, to be costed */
    dt_costs *costs;
    uint32_t *first_prototype; /* by stage */
    dt_arena arena;
} dt_step_layout;

/* `placement` is as a stages file's, or "consecutive", or NULL for the one in `stages`. Each rank
 * is `width` processes. Free the layout whatever the status. */
dt_status dt_step_layout_build(const dt_stages *stages, const char *placement, uint32_t width,
                               const dt_coster *coster, dt_step_layout *out, dt_error *err);
void dt_step_layout_free(dt_step_layout *layout);

static inline uint32_t dt_step_layout_rank(const dt_step_layout *layout, uint32_t stage)
{
    return layout->pipeline.stages[stage].rank;
}

/* A group's number in a rank's graph, which lists the stages' own groups first. */
uint32_t dt_step_layout_group(const dt_step_layout *layout, uint32_t rank, uint32_t pp_group);

/* The other end of a phase that sends or receives. */
typedef struct {
    uint32_t stage;
    dt_phase phase;
    uint32_t boundary; /* the earlier of the two stages */
    uint32_t pp_group;
    bool is_forward;
} dt_peer;

dt_peer dt_step_layout_peer(const dt_step_layout *layout, uint32_t stage, dt_phase phase);

/* The node of `prototypes` for a message: a send, or on one rank a copy. */
static inline uint32_t dt_step_layout_prototype(const dt_step_layout *layout, dt_peer with,
                                                uint32_t port)
{
    return layout->first_prototype[with.boundary] + DT_PROTOTYPES_PER_PORT * port +
           (with.is_forward ? 1 : 3);
}

/* Adds the time that summing tied gradients takes to each rank's end. */
void dt_step_layout_add_ties(const dt_step_layout *layout, int64_t *ends_ns);

#endif
