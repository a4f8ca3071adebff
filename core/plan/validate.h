/* Checks an order against its graph. It shares no logic with the schedulers or the simulator. */
#ifndef DT_CORE_PLAN_VALIDATE_H
#define DT_CORE_PLAN_VALIDATE_H

#include "core/plan/repetition.h"

/* A read of a non-blocking copy to the host that has moved in front of the blocking operation which
 * completed the copy in the graph's own order. `reader` is DT_NONE if there is none. */
typedef struct {
    uint32_t reader, copy;
} dt_early_read;

/* Each node but the inputs appears once, behind its dependencies; collectives and their waits keep
 * their side of each fence; and the peak is within the limit (else DT_ERR_INFEASIBLE).
 * An early read is an error only when `early_read` is NULL, since the file does not forbid it. */
dt_status dt_validate(const dt_graph *graph, const uint32_t *order, size_t length,
                      int64_t limit_bytes, dt_early_read *early_read, dt_error *err);
/* The same for the two orders of a compact plan. The input order takes the place of the graph's
 * own, so check it first. `early_read` gets copies. */
dt_status dt_validate_input_order(const dt_graph *graph, const dt_repetition *repetition,
                                  dt_error *err);
dt_status dt_validate_compact(const dt_graph *graph, const dt_repetition *repetition,
                              int64_t limit_bytes, dt_early_read *early_read, dt_error *err);

#endif
