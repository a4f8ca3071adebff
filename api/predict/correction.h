/* Predictions that have learnt from the runs measured on the same cluster. The database holds those
 * runs themselves, so they are predicted as the run asked for is, and the ratios of their measured
 * to their predicted steps and peaks correct it. See docs/guides/predicting.md#learn-a-cluster. */
#ifndef DT_API_PREDICT_CORRECTION_H
#define DT_API_PREDICT_CORRECTION_H

#include "api/predict/prediction.h"
#include "core/training/draft.h"

/* What was applied to a prediction. */
typedef struct {
    uint32_t step_runs, peak_runs; /* how many measured runs were used; 0 if none */
    /* Corrected over uncorrected: the step, the allocated and the reserved bytes. Else 1. */
    double step_factor, allocated_factor, reserved_factor;
    bool was_measured;     /* the step is that of this very run */
    bool has_unused_steps; /* the cluster has more runs than were used */
} dt_run_correction;

/* Says the same in words. A prediction's own notes do not, so that a table's rows can share them.
 */
void dt_run_correction_note(const dt_run_correction *correction, dt_notes *notes);

/* A factor as a change in whole per cent, since printing a double would follow the locale. */
int dt_percent_change(double factor);

/* Holds the database's measured runs, and predicts each at most once. Keep one for a table. */
typedef struct dt_corrector dt_corrector;

/* The options and the database must outlive it. `database` may be NULL. */
dt_status dt_corrector_open(const dt_options *options, dt_database *database, dt_corrector **out,
                            dt_error *err);
void dt_corrector_close(dt_corrector *corrector);

/* dt_prediction_make(), and then the correction. The result does not depend on earlier calls.
 * What `run` leaves unsaid of its cluster may be filled in from the measured runs, with texts that
 * the corrector owns. So report the run, and write its job, after this call. */
dt_status dt_corrector_predict(dt_corrector *corrector, dt_finished_run *run, bool wants_plan,
                               dt_prediction *out, dt_run_correction *correction, dt_error *err);

/* For a search over the runs of one cluster, which corrects its own predictions. */
typedef struct {
    bool has_runs;                        /* if not, nothing is corrected */
    double step_factor, allocated_factor; /* no correction is expected to be below these */
} dt_least_correction;

/* Completes the run's cluster as dt_corrector_predict() does, and predicts all its measured runs.
 */
dt_status dt_corrector_settle(dt_corrector *corrector, dt_finished_run *run,
                              dt_least_correction *out, dt_error *err);
/* Corrects a prediction for a run on the cluster that was last settled or predicted for. */
dt_status dt_corrector_apply(dt_corrector *corrector, const dt_training *run, dt_prediction *it,
                             dt_run_correction *correction, dt_error *err);

#endif
