/* Puts the stages' short steps together into a whole one. The pipeline simulator runs the usual
 * forwards and backwards, and what happens once a step is added at each rank's two ends. */
#ifndef DT_API_PREDICT_WHOLE_STEP_H
#define DT_API_PREDICT_WHOLE_STEP_H

#include "api/predict/stage.h"
#include "scheduler/pipeline/named.h"

typedef struct {
    const dt_training *run;
    const dt_simulated_stage **stages; /* in model order; rank r has r, r + pp and so on */
    const dt_stage_times **times;      /* likewise */
    int64_t message_ns;                /* from one stage to the next */
    int64_t tie_ns;                    /* to sum the gradients of a tied embedding's two copies */
    bool blocks_on_messages;
    bool overlaps_gathers, overlaps_reductions; /* of one stage, with another of its rank */
    dt_simulated_stage *distinct;               /* stages with equal contents share one */
    uint32_t count, distinct_count;
    dt_arena arena;
} dt_step_stages;

typedef struct {
    int64_t step_ns;
    int64_t times_ns[DT_TIME_KIND_COUNT];       /* of the busiest rank */
    int64_t memory_bytes[DT_MEMORY_KIND_COUNT]; /* of the fullest */
    int64_t allocated_bytes, reserved_bytes;
} dt_whole_step;

/* Simulates each stage in its framework's order. Free the result whatever the status. */
dt_status dt_step_stages_simulate(dt_predictor *predictor, bool is_hoisted, dt_step_stages *out,
                                  dt_error *err);
void dt_step_stages_free(dt_step_stages *stages);
/* Of the distinct stages, which is what simulating or reordering them costs. */
int64_t dt_step_stages_nodes(const dt_step_stages *stages);

/* From one stage of the predictor's run to the next; 0 without a pipeline. */
dt_status dt_message_ns(const dt_predictor *predictor, int64_t *out_ns, dt_error *err);
const dt_named_schedule *dt_own_schedule(const dt_training *run);
dt_status dt_whole_step_simulate(const dt_step_stages *stages, const dt_named_schedule *schedule,
                                 dt_whole_step *out, dt_error *err);

#endif
