/* Lowers a sketch's peak one move at a time, until no move helps. A move drops the saved tensor
 * that frees the most bytes at the peak for the least time, and recomputes it from what is there
 * anyway or is smaller. The moves do not depend on the cap, so one list serves every cap. */
#ifndef DT_SCHEDULER_RECOMPUTE_GREEDY_H
#define DT_SCHEDULER_RECOMPUTE_GREEDY_H

#include "scheduler/recompute/sketch.h"

typedef struct {
    uint32_t first, count; /* in `flipped` */
    int64_t peak_bytes;    /* after it */
    double price;          /* of the time that it adds */
} dt_recompute_move;

/* Starts zeroed but for `overlap`. */
typedef struct {
    /* How far to count on overlap. Time on a link or in compute is priced by how busy that is
     * beside the busiest of them, to this power. So with 0, all time is alike. */
    int overlap;
    DT_VECTOR(dt_recompute_move) moves; /* the first changes nothing */
    DT_VECTOR(uint32_t) flipped;        /* roots that a move puts into the choice, or takes out */
} dt_recompute_moves;

/* Free the moves whatever the status. */
dt_status dt_recompute_moves_find(dt_sketch *sketch, dt_recompute_moves *moves, dt_error *err);
void dt_recompute_moves_free(dt_recompute_moves *moves);

/* Makes as many moves as the target needs, or all, and then takes back those that it can spare.
 * `trial` is scratch of the size of `choice`. */
void dt_recompute_moves_choose(const dt_recompute_moves *moves, int64_t target_bytes,
                               dt_sketch *sketch, bool *choice, bool *trial);

#endif
