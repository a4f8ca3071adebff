/* What a prediction rests on besides the run itself: its cluster's costs, and the constants that
 * only whole runs can show. scripts/fit/ changes these between opening and predicting. */
#ifndef DT_API_PREDICT_PREDICTOR_H
#define DT_API_PREDICT_PREDICTOR_H

#include "api/predict/prediction.h"
#include "estimator/models/frameworks.h"

/* These are taken to hold for every GPU. */
typedef struct {
    double overlap_slowdown; /* of compute beside a collective, which takes some of its units */
    double speed_spread;     /* the standard deviation of one GPU's step, as a share of it */
    double power_share;      /* of a product's time, the part that scales with 1 / power */
} dt_load_constants;

typedef struct {
    dt_training run; /* with its `gpus_per_host` */
    dt_options options;
    dt_estimator estimator;
    dt_host_costs host;
    dt_load_constants load;
    struct dt_known_stages *cache; /* NULL unless a search sets it; then there are no notes */
    int64_t work;                  /* all that it has simulated, as in dt_prediction */
} dt_predictor;

/* Borrows the run's texts and the database. Close it whatever the status. */
dt_status dt_predictor_open(const dt_training *run, const dt_options *options,
                            dt_database *database, dt_predictor *out, dt_error *err);
/* Applies the cluster's own figures and the load to the estimator. Call it once, before any cost.
 */
void dt_predictor_load(dt_predictor *predictor);
void dt_predictor_close(dt_predictor *predictor);

/* The predicted step, where the simulators give `simulated_ns`. */
int64_t dt_predictor_step_ns(const dt_predictor *predictor, int64_t simulated_ns);
/* What CUDA and NCCL hold outside the allocator. */
int64_t dt_runtime_bytes(int64_t communicators);

dt_status dt_predictor_run(dt_predictor *predictor, bool wants_plan, dt_prediction *out,
                           dt_error *err);

#endif
