/* Lower bounds on the step and the memory of a layout, and of all that share its first choices. */
#ifndef DT_API_LAYOUT_BOUNDS_H
#define DT_API_LAYOUT_BOUNDS_H

#include "api/layout/unit_bounds.h"

typedef struct {
    double step_ns;         /* as simulated, without what dt_predictor_step_ns() adds */
    double allocated_bytes; /* on the fullest rank */
} dt_layout_bound;

/* For any layout of the run's shape. */
dt_status dt_shape_bound(dt_bounder *bounder, const dt_training *run, dt_layout_bound *out,
                         dt_error *err);
/* For the run's own stages. */
dt_layout_bound dt_layout_bound_of(const dt_training *run, const dt_unit_bounds *bounds);
/* Another for the step, which sees the stalls between uneven stages: the pipeline's simulator runs
 * their bounds. */
dt_status dt_simulated_step_bound(const dt_training *run, const dt_unit_bounds *bounds,
                                  double *step_ns, dt_error *err);

/* The least step, however the stages divide what one microbatch takes of a GPU and of its host. */
double dt_shared_step_ns(const dt_training *run, double gpu_ns, double host_ns);
/* The same, where these units give those two times. */
double dt_balanced_step_ns(const dt_training *run, const dt_unit_bounds *bounds);
/* The most layers that a pipeline rank can have within the limit; -1 if not even none. */
int64_t dt_rank_capacity(const dt_training *run, const dt_unit_bounds *bounds, int64_t rank,
                         dt_layout_bound limit);

#endif
