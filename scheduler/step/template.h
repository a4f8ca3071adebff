/* A template is one graph of all that a stage does in a step of one microbatch, messages and
 * gradient accumulation included. A longer step repeats some of its phases. */
#ifndef DT_SCHEDULER_STEP_TEMPLATE_H
#define DT_SCHEDULER_STEP_TEMPLATE_H

#include "scheduler/sim/simulate.h"
#include "scheduler/step/hoist.h"

#define DT_WAIT_OP "_c10d_functional.wait_tensor.default"
#define DT_SEND_OP "_c10d_functional.isend.default"
#define DT_RECEIVE_OP "_c10d_functional.irecv.default"
#define DT_CLONE_OP "aten.clone.default"
#define DT_ALIAS_OP "aten.alias.default"
#define DT_ADD_OP "aten.add_.Tensor"

/* The layout for a copy of an input in its own storage. If it was a view, it may have gaps. */
dt_tensor dt_input_layout(const dt_graph *graph, uint32_t input);

/* These are listed in an order in which they can run. */
typedef enum {
    DT_PHASE_GATHER, /* the hoisted all-gathers */
    DT_PHASE_ZERO,   /* zeroes the accumulators of the gradients */
    DT_PHASE_RECEIVE_F,
    DT_PHASE_FORWARD,
    DT_PHASE_SEND_F,
    DT_PHASE_RECEIVE_B,
    DT_PHASE_INPUT, /* I: the part of the backward that the stage before waits for */
    DT_PHASE_SEND_B,
    DT_PHASE_WEIGHT, /* W: the rest of it, and the adds to the accumulators */
    DT_PHASE_REDUCE, /* the hoisted reductions */
    DT_PHASE_COUNT
} dt_phase;

static inline bool dt_phase_runs_once(dt_phase phase)
{
    return phase <= DT_PHASE_ZERO || phase == DT_PHASE_REDUCE;
}

static inline bool dt_phase_sends(dt_phase phase)
{
    return phase == DT_PHASE_SEND_F || phase == DT_PHASE_SEND_B;
}

static inline bool dt_phase_receives(dt_phase phase)
{
    return phase == DT_PHASE_RECEIVE_F || phase == DT_PHASE_RECEIVE_B;
}

static inline bool dt_phase_computes(dt_phase phase)
{
    return phase == DT_PHASE_FORWARD || phase == DT_PHASE_INPUT || phase == DT_PHASE_WEIGHT;
}

typedef enum {
    DT_ROLE_PLAIN,
    DT_ROLE_PARAMETER, /* or a constant */
    DT_ROLE_DATA,
    DT_ROLE_LOSS,
    DT_ROLE_MESSAGE, /* a send or a receive */
    DT_ROLE_ADD,     /* to the accumulator that is its first input */
    DT_ROLE_GRADIENT
} dt_role;

typedef struct {
    uint8_t phase, role;
    uint32_t port;     /* which tensor a message carries, or which parameter has this gradient */
    const char *name;  /* in the file of stages; NULL for plain nodes, adds and messages */
    bool moves_tokens; /* an all-to-all to or from experts */
    bool is_gather, is_reduction; /* it is part of one that could be hoisted */
    bool is_traced;               /* a copy of `origin`, and not a node that was added for it */
    uint32_t origin;              /* a node of the hoisting's joint graph */
} dt_template_node;

/* Starts zeroed. The graph has the groups of all stages, and a last one for every message. */
typedef struct {
    dt_graph *graph;
    dt_costs *costs;
    dt_template_node *nodes;
    dt_simulator simulator;
} dt_template;

/* Borrows from `stages` and `hoisting`. Free the template whatever the status. */
dt_status dt_template_build(const dt_stages *stages, uint32_t stage, const dt_hoisting *hoisting,
                            int level, const dt_coster *coster, dt_template *out, dt_error *err);
/* Numbers templates in `known`. Those with one number differ only in their names, so they have the
 * same variants. DT_NONE when out of memory. */
uint32_t dt_template_number(const dt_template *it, dt_names *known);
void dt_template_free(dt_template *it);

#endif
