/* `dovetail predict` and dt_predict(): from a run's sizes, or a table of them, to steps and peaks.
 *
 * predict.c answers for one run, and figures.c works out what is reported about it. table.c answers
 * for a table. Both get each prediction from correction.h, which adjusts that of prediction.h by
 * the runs that were measured. See docs/guides/predicting.md. */
#ifndef DT_API_PREDICT_PREDICT_H
#define DT_API_PREDICT_PREDICT_H

#include "api/api.h"
#include "api/predict/correction.h"
#include "api/rows.h"

/* Starts zeroed. */
typedef struct {
    dt_finished_run described;
    dt_prediction prediction; /* its notes include those on the description */
    dt_run_correction correction;
    const char *job_path; /* of the job.json that the option "job" asked for; or NULL */
    /* The description may borrow texts from these. */
    dt_database *database;
    dt_corrector *corrector;
    dt_arena arena;
} dt_predicted_run;

/* Numbers the values of a public function's NAME=VALUE fields as dt_run_fields are. */
dt_status dt_sort_fields(const char *const *fields, size_t count,
                         const char *texts[DT_RUN_FIELD_COUNT], dt_error *err);

/* Refuses options that do not go together. */
dt_status dt_predict_check_options(const dt_options *options, dt_error *err);

/* The result borrows the draft's texts. Free it whatever the status. */
dt_status dt_predicted_run_make(const dt_draft *draft, const dt_options *options,
                                dt_predicted_run *out, dt_error *err);
void dt_predicted_run_free(dt_predicted_run *it);
/* Writes what --json prints. */
dt_result_writer dt_predicted_run_write;

/* Writes the member "assumed", which lists the fields that were. */
void dt_write_assumed(const dt_finished_run *it, dt_writer *writer);

/* Records the device and the size of a host as assumptions, where the run left them open. */
dt_status dt_assume_hardware(const dt_prediction *prediction, dt_arena *arena, dt_finished_run *it,
                             dt_error *err);

/* Predicts each row of the file that the option "table" names. `defaults` has the values for what a
 * row leaves out. `is_compact` gives a few columns for people, with the errors of the rows that
 * were measured, and not the file's own. Free the rows whatever the status. */
dt_status dt_predict_table(const dt_draft *defaults, const dt_options *options, bool is_compact,
                           dt_rows *out, dt_error *err);

/* The built-in models and their main sizes. */
dt_status dt_list_models(dt_rows *out, dt_error *err);

typedef struct {
    int64_t low_ns, high_ns; /* the step's 90% interval */
    double tokens_per_s, tokens_per_s_per_gpu;
    double peak_flops_per_s; /* of one GPU, dense, in 16 bits, whatever the run's precision */
    double mfu;              /* from 0 to 1; not finite if that peak is unknown */
} dt_run_figures;

dt_run_figures dt_run_figures_of(const dt_training *run, const dt_prediction *prediction);

/* The columns that a table's row gains: some numbers, and then whether it fits. */
enum { DT_PREDICTED_NUMBER_COUNT = 7 };

typedef struct {
    const char *name;
    int decimals;
} dt_predicted_column;

extern const dt_predicted_column dt_predicted_columns[DT_PREDICTED_NUMBER_COUNT + 1];

typedef struct {
    double numbers[DT_PREDICTED_NUMBER_COUNT]; /* rounded to their decimals */
} dt_predicted_row;

dt_predicted_row dt_predicted_row_of(const dt_training *run, const dt_prediction *prediction);

extern const dt_figure_name dt_time_names[DT_TIME_KIND_COUNT],
    dt_memory_names[DT_MEMORY_KIND_COUNT];

/* What to change in a run that does not fit, as sentences; empty for any other run. */
typedef struct {
    char text[400];
} dt_memory_advice;

dt_memory_advice dt_advise_on_memory(const dt_training *run, const dt_prediction *prediction);

#endif
