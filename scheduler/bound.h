/* A step time that no valid order can beat, whatever memory it uses. */
#ifndef DT_SCHEDULER_BOUND_H
#define DT_SCHEDULER_BOUND_H

#include "scheduler/simulate.h"

dt_status dt_lower_bound(const dt_simulator *simulator, int64_t *bound_ns, dt_error *err);

#endif
