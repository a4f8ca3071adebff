/* Spares a search over runs from simulating a stage twice. The runs may differ only in their
 * layouts, their batches and what they recompute. */
#ifndef DT_API_PREDICT_KNOWN_STAGES_H
#define DT_API_PREDICT_KNOWN_STAGES_H

#include "api/predict/stage.h"
#include "core/base/keys.h"

/* Starts zeroed. */
typedef struct dt_known_stages {
    dt_names keys;
    DT_VECTOR(dt_simulated_stage) stages;
} dt_known_stages;

/* dt_stage_simulate() in the framework's order. The result has only figures, and no graph. */
dt_status dt_known_stages_get(dt_known_stages *cache, dt_predictor *predictor,
                              dt_stage_contents contents, dt_simulated_stage *out, dt_error *err);
void dt_known_stages_free(dt_known_stages *cache);

/* Whether the run fills one host (0), one rack (1) or more (2). Groups can straddle only those. */
static inline int dt_predictor_reach(const dt_predictor *it)
{
    const dt_cluster *cluster = &it->run.cluster;
    const int64_t rack = cluster->gpus_per_host * (int64_t)it->estimator.network.hosts_per_domain;
    return (cluster->gpus > cluster->gpus_per_host) + (cluster->gpus > rack);
}

enum { DT_MAX_KEY_BYTES = 32 * DT_KEY_BYTES_PER_NUMBER };

#endif
