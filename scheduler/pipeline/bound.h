/* A step that no schedule of a pipeline can beat. docs/internals/scheduler.md says why. */
#ifndef DT_SCHEDULER_PIPELINE_BOUND_H
#define DT_SCHEDULER_PIPELINE_BOUND_H

#include "core/pipeline/pipeline.h"

/* One microbatch's activations in the whole model. A limit in percent is a change to this. */
int64_t dt_stages_activation_bytes(const dt_stage *stages, size_t count);

/* The least memory limit that some schedule fits, and the first rank that needs that much.
 * `fullest_rank` may be NULL. */
dt_status dt_pipeline_least_limit(const dt_pipeline *pipeline, int64_t *limit_bytes,
                                  uint32_t *fullest_rank, dt_error *err);

/* If no schedule fits, returns DT_ERR_INFEASIBLE, and the message gives the least limit. */
dt_status dt_pipeline_check_limit(const dt_pipeline *pipeline, int64_t limit_bytes, dt_error *err);

/* No schedule that fits the limit has a shorter step. Checks the limit first. */
dt_status dt_pipeline_bound(const dt_pipeline *pipeline, int64_t limit_bytes, int64_t *bound_ns,
                            dt_error *err);

#endif
