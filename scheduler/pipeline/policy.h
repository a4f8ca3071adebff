/* Searches the greedy builder's policies: random ones first, then changes to the best. */
#ifndef DT_SCHEDULER_PIPELINE_POLICY_H
#define DT_SCHEDULER_PIPELINE_POLICY_H

#include "core/base/random.h"
#include "scheduler/pipeline/relax.h"

typedef struct dt_tuner dt_tuner;
/* What a policy is made from. It serves under any memory limit. */
typedef struct dt_policy_traits dt_policy_traits;

/* Borrows its arguments. The caller checks `arena->failed`. */
dt_tuner *dt_tuner_make(const dt_pipeline_model *model, const dt_windows *windows, dt_arena *arena);
dt_policy_traits *dt_policy_traits_make(const dt_pipeline_model *model, dt_arena *arena);

/* Leaves in `order` the best that it builds, beginning with `first` unless that is NULL. Builds at
 * least one, and stops at `goal_ns`. Returns the work done, in the search's units. */
int64_t dt_tune(dt_tuner *tuner, const dt_policy_traits *first, int64_t work, int64_t goal_ns,
                dt_random *random, dt_action_order *order);
/* Gets the tuning behind the last result of dt_tune(). */
void dt_tuner_save(const dt_tuner *tuner, dt_policy_traits *out);

#endif
