/* Which tensors make an order's peak. */
#ifndef DT_SCHEDULER_PEAK_H
#define DT_SCHEDULER_PEAK_H

#include "scheduler/simulate.h"

/* Appends to the message where the peak is, what is live there, and the largest tensors. */
void dt_peak_describe(const dt_simulator *simulator, const uint32_t *order, dt_error *err);

#endif
