/* Orders a phase for coarse cuts. Its compute keeps the traced order, in the blocks of blocks.h,
 * and all that communicates moves to the cuts between them: gathers and their casts up, reductions
 * and the sums that follow them down. */
#ifndef DT_SCHEDULER_STEP_COARSE_H
#define DT_SCHEDULER_STEP_COARSE_H

#include "scheduler/step/orders.h"

/* `order` comes as traced, and gets its `opens_piece` from `arena`. `needs` lists what must run
 * before each node. Check both arenas afterwards. */
void dt_coarse_order(const dt_template *template, dt_phase phase, dt_order_rules rules,
                     dt_lists needs, dt_arena *arena, dt_arena *scratch, dt_phase_order *order);

#endif
