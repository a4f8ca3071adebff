/* Puts measured times in place of a job's estimated ones. They come as JSON:
 *
 *     {"pieces": [{"stage": 0, "nodes": ["mm", "relu"], "ns": 123}],
 *      "messages": [{"stage": 0, "port": 0, "ns": 456}]}
 *
 * A piece names nodes of its stage's template, and a collective is a piece of one node. A message
 * is for that output of its stage, and for the output's gradient. The next plan may hoist and cut
 * otherwise, so the times are spread over nodes:
 *
 * - A piece's nodes share its time in proportion to their estimates. A node in several pieces gets
 *   the mean of its shares. A piece of only views and waits stays free.
 * - Other compute is scaled as its stage's measured compute was on the whole.
 * - Another collective is scaled as those of its group with the same estimate, or else as all of
 *   its group.
 *
 * The choice of what to hoist first stays with the estimates, so that the same pieces come again.
 */
#ifndef DT_API_STEP_CALIBRATION_H
#define DT_API_STEP_CALIBRATION_H

#include "scheduler/step/search.h"

/* Starts zeroed, and must not move. */
typedef struct {
    const dt_stages *stages;
    const dt_coster *estimates;
    struct dt_measured_stage *measured; /* by stage */
    dt_coster *template_costers;        /* by stage */
    dt_coster layout_coster;
    dt_arena arena;
} dt_step_calibration;

/* Has the search take its costs from the calibration, which must outlive the search's run. Free it
 * whatever the status. */
dt_status dt_step_calibrate(const char *measurements, dt_step_search *search,
                            dt_step_calibration *it, dt_error *err);
void dt_step_calibration_free(dt_step_calibration *it);

#endif
