/* One pipeline stage's short step in the node simulator, and what is read from its timeline. */
#ifndef DT_API_PREDICT_STAGE_H
#define DT_API_PREDICT_STAGE_H

#include "api/predict/predictor.h"
#include "scheduler/sim/simulate.h"

typedef struct {
    int64_t parts_ns[DT_STEP_PART_COUNT];
    int64_t kinds_ns[DT_STEP_PART_COUNT][DT_TIME_KIND_COUNT];
    int64_t launches_ns[DT_STEP_PART_COUNT]; /* the host's time, whether or not the GPU waits */
    int64_t peak_bytes;

    /* These are 0 unless a plan may put off the weight gradients. */
    int64_t input_ns, weight_ns; /* a usual backward without them, and they alone */
    int64_t reductions_ns;       /* in the last backward, were nothing to hide them */
    int64_t deferred_bytes;      /* of the activations that they read */

    int64_t pair_saving_ns; /* when a usual forward and a usual backward are multiplexed */
} dt_stage_times;

/* Starts zeroed, and must not move. */
typedef struct {
    dt_stage_contents contents;
    dt_short_step step;
    dt_costs *costs;
    dt_simulator simulator;
    dt_stage_times times; /* in the framework's order */
    /* By kind: what is live between microbatches, and at the peak. */
    int64_t resident_bytes[DT_MEMORY_KIND_COUNT], peak_bytes[DT_MEMORY_KIND_COUNT];
    int64_t activation_bytes;    /* that a forward leaves for its backward */
    int64_t cached_bytes;        /* that the allocator reserves beyond the peak */
    int64_t slowdown_millionths; /* of compute beside a collective; 0 for none */
    uint32_t group_count;
} dt_simulated_stage;

/* Free the stage whatever the status. */
dt_status dt_stage_simulate(dt_predictor *predictor, dt_stage_contents contents, bool is_hoisted,
                            dt_simulated_stage *out, dt_error *err);
/* Reads the times of any valid order, apart from those that only a plan has. */
dt_stage_times dt_stage_read_times(const dt_simulated_stage *stage, const dt_timeline *timeline);
void dt_simulated_stage_free(dt_simulated_stage *stage);

#endif
