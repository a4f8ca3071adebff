/* Turns times that the executor measured into samples for the cost database. */
#ifndef DT_API_PROFILE_SAMPLES_H
#define DT_API_PROFILE_SAMPLES_H

#include "executor/run/run.h"
#include "profiles/db/database.h"

/* This rank's recording, without its times. With --slow-link it names a system of its own, so that
 * those times are never taken for the real network's. */
dt_recording dt_describe_recording(dt_batch *batch, const dt_world *world, const char *device,
                                   const char *versions, const dt_run_settings *settings);

typedef struct {
    uint32_t recording;
    int64_t start_ns; /* since 1970; DT_UNKNOWN for a collective whose time holds no waiting */
    int64_t time_ns;
    int8_t is_overlapped; /* compute by a collective, or the reverse: 1, 0 or DT_UNKNOWN */
    const char *group;    /* of a collective: the same on all members and on no others; or NULL */
} dt_node_sample;

/* Adds the sample under the signature by which the estimator looks this node up. A node that the
 * estimator would not look up, or that took no time, adds nothing. */
void dt_add_node_sample(dt_batch *batch, const dt_graph *graph, uint32_t node,
                        const dt_node_sample *sample);

/* All ranks call it together, each with a batch of one recording. Rank 0's gets the others', unless
 * they are too large to gather. */
dt_status dt_gather_batches(dt_world *world, dt_batch *batch, dt_error *err);

/* Adds the batch, unless it is empty, to the database at `path`, as if from the file `source`. */
dt_status dt_store_batch(const char *path, dt_batch *batch, const char *source,
                         const char *run_name, dt_stored *out, dt_error *err);

/* Stores the times of a run's nodes. All ranks call it together; rank 0 writes. `out` is filled
 * there alone. */
dt_status dt_store_run(const char *database, dt_world *world, const dt_part *part,
                       const dt_run_settings *settings, const dt_run_result *result, dt_stored *out,
                       dt_error *err);

#endif
