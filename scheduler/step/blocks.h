/* Divides a phase's traced order into blocks, whose compute is each one call of a compiled
 * function. A block ends at a collective that the compute waits for, such as tensor parallelism's.
 * A long run without one is cut where few bytes pass, which in a stack of layers is between them.
 *
 * Only operators and shapes decide, never times. So equal layers are cut alike, in every stage and
 * under any costs, and are compiled once. */
#ifndef DT_SCHEDULER_STEP_BLOCKS_H
#define DT_SCHEDULER_STEP_BLOCKS_H

#include "scheduler/step/orders.h"

/* What a node is to its block. A block runs its slots in this order. */
typedef enum {
    DT_SLOT_CASTS,   /* what the gathers need */
    DT_SLOT_GATHERS, /* of weights, for this block or a later one */
    DT_SLOT_REDUCED, /* the waits for earlier blocks' DT_SLOT_REDUCTIONS */
    DT_SLOT_SUMS,    /* what follows those */
    DT_SLOT_WAITS,   /* for all that the block's compute reads */
    DT_SLOT_COMPUTE,
    DT_SLOT_BLOCKING,   /* the collectives that end the block */
    DT_SLOT_LATE,       /* compute that those do not need, and that runs beside them */
    DT_SLOT_REDUCTIONS, /* of gradients; in a phase that runs once, all collectives */
    DT_SLOT_COUNT
} dt_block_slot;

typedef struct {
    uint32_t block;
    uint8_t slot;
    bool floats;     /* a view or a getitem, which goes with its reader or its source */
    bool is_anchor;  /* blocks are measured in these: mostly matrix products and attention */
    bool is_reduced; /* it comes after a collective of DT_SLOT_REDUCTIONS */
} dt_block_node;

typedef struct {
    const dt_template *template;
    const dt_phase_order *order; /* as traced */
    dt_phase phase;
    dt_lists needs;       /* by node: what must run before it */
    dt_block_node *nodes; /* by node, zeroed; those of the order are filled in */
} dt_blocks;

/* Check `scratch->failed` afterwards. */
void dt_blocks_find(const dt_blocks *it, int grain, dt_arena *scratch);

#endif
