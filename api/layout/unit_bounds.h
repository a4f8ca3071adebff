/* The least time and memory that one unit of a stage takes: a layer, the embedding or the head.
 * They add up, so they bound any stage without building its graph.
 *
 * A unit's own work comes from simulating it alone, without the host and without data parallelism.
 * What data parallelism adds is worked out from its weights, by the rules of estimator/models/
 * fsdp.c and flat_buffers.c. Leaving a cost out only makes the search slower, but one that is too
 * high can hide the best layout. tests/api/test_layout_bounds.c compares them with predictions. */
#ifndef DT_API_LAYOUT_UNIT_BOUNDS_H
#define DT_API_LAYOUT_UNIT_BOUNDS_H

#include "api/predict/known_stages.h"

typedef enum {
    DT_DENSE_LAYER,
    DT_CHECKPOINTED_DENSE_LAYER,
    DT_EXPERT_LAYER,
    DT_CHECKPOINTED_EXPERT_LAYER,
    DT_EMBEDDING_UNIT,
    DT_HEAD_UNIT,
    DT_UNIT_KIND_COUNT
} dt_unit_kind;

enum { DT_HALF_BYTES = 2, DT_SINGLE_BYTES = 4 };
enum { DT_FORWARD_PASS, DT_BACKWARD_PASS, DT_PASS_COUNT };
enum { DT_DATA_STREAM_COUNT = DT_MESH_COUNT - DT_MESH_SHARD };

typedef struct {
    double gpu_ns;   /* with its own collectives; it waits for the host only after a host read */
    double waits_ns; /* the most of that in which another collective slows nothing further */
    double host_ns;
    double data_ns[DT_DATA_STREAM_COUNT]; /* its gathers or reductions, on each group's stream */
    double exposed_ns; /* of those, what no compute of its own stage can run beside */
} dt_pass_bound;

typedef struct {
    dt_pass_bound passes[DT_PASS_COUNT];
    double update_ns;
    double state_bytes;     /* weights, gradients and the optimizer's states */
    double saved_bytes;     /* that a forward leaves for its backward */
    double transient_bytes; /* of activations beyond those, while its backward runs */
    /* With one microbatch in a pipeline, these are held only while their own stage runs. */
    double gathered_bytes, gradient_bytes;
} dt_unit_bound;

typedef enum {
    DT_EACH_MICROBATCH, /* beside the compute */
    DT_ONCE_BESIDE,     /* once a step, beside the first forward or the last backward */
    DT_ONCE_EXPOSED
} dt_data_timing;

typedef struct {
    dt_unit_bound units[DT_UNIT_KIND_COUNT];
    dt_data_timing timings[DT_PASS_COUNT];
    double lost_share; /* of the time that compute runs beside a collective */
    double message_ns;
} dt_unit_bounds;

/* Remembers what it has worked out, for runs of one model on one cluster. Starts zeroed but for the
 * predictor, whose run it overwrites. */
typedef struct {
    dt_predictor *predictor;
    dt_names simulated_keys, weighed_keys;
    DT_VECTOR(dt_unit_bound) simulated;
    DT_VECTOR(dt_weight_elements) weighed;
    double lost_share;
} dt_bounder;

void dt_bounder_free(dt_bounder *bounder);

/* Unless the run `has_sharding`, the result holds for every sharding that is no finer than its. */
dt_status dt_unit_bounds_make(dt_bounder *bounder, const dt_training *run, bool has_sharding,
                              dt_unit_bounds *out, dt_error *err);
/* The `state_bytes` of all the model's units, for which nothing is simulated. */
dt_status dt_model_state_bytes(dt_bounder *bounder, const dt_training *run, double *out,
                               dt_error *err);
/* `bytes` is the whole buffer. It is 0 for a dimension of one rank. */
double dt_mesh_collective_ns(const dt_bounder *bounder, const dt_training *run,
                             dt_mesh_dimension over, const char *name, double bytes);

#endif
