/* `dovetail plan` and dt_plan_step(): from a job's file to a plan for one whole training step.
 * plan.c reads the job, chooses the hardware and calls the step planner in scheduler/step.
 * figures.c works out what is reported about the result, and baseline.c what it is compared with.
 * See docs/guides/planning.md. */
#ifndef DT_API_STEP_STEP_H
#define DT_API_STEP_STEP_H

#include "api/api.h"
#include "api/recompute/stages.h"
#include "estimator/hardware/hardware.h"
#include "scheduler/step/step.h"

/* Starts zeroed, and must not move. */
typedef struct {
    const char *measurements; /* an input: the JSON of calibration.h, or NULL */
    bool is_for_training;     /* likewise: messages are for a caller of train_step() */
    dt_options options;       /* the caller's, with the job's hardware where they name none */
    dt_stages stages;
    bool may_recompute;
    dt_recomputed_job recomputed; /* if it has stages, `stages` has their graphs */
    dt_step step;
    dt_device device; /* blank if it has no data sheet */
    bool has_device;
    dt_notes notes;
    dt_files files; /* checked, but not yet saved */
} dt_planned_step;

/* Refuses an option that `plan` does not have. */
dt_status dt_planned_step_check_options(const dt_options *options, dt_error *err);
/* The result borrows from the options. Free it whatever the status. */
dt_status dt_planned_step_make(const char *path, const dt_options *options, dt_planned_step *job,
                               dt_error *err);
void dt_planned_step_free(dt_planned_step *job);
/* Writes what --json prints. A plan's file has the same in its "step" object. */
dt_result_writer dt_planned_step_write;

/* Plans the job with these microbatches and this memory for each GPU, and gives only its score. */
dt_status dt_score_step(const char *path, const dt_options *options, int64_t microbatches,
                        int64_t cap_bytes, dt_score *out, dt_error *err);

/* A rank's time is divided into shares that add up to the step. The last is the pipeline bubble. */
enum { DT_SHARE_COUNT = 6, DT_HOST_SHARE = 4, DT_BUBBLE_SHARE = DT_SHARE_COUNT - 1 };
typedef struct {
    int64_t ns[DT_SHARE_COUNT];
} dt_time_shares;

static inline bool dt_planned_step_has_share(const dt_planned_step *job, int share)
{
    return share != DT_HOST_SHARE || job->step.search.is_coarse;
}

typedef struct {
    int64_t peak, parameters, optimizer, gathered, gradients;
} dt_rank_memory;

extern const dt_figure_name dt_baseline_names[DT_BASELINE_COUNT], dt_share_names[DT_SHARE_COUNT];

/* The fastest baseline that fits, of those that need no plan of the whole step. Starts zeroed. */
typedef struct {
    const char *key; /* of its row; NULL if none fits */
    int64_t step_ns;
    char name[80]; /* for use in a sentence */
} dt_best_existing;

/* Takes the baselines that fit, in order. Of two with the same step, the first is kept. */
void dt_best_existing_offer(dt_best_existing *best, dt_baseline baseline, const char *schedule,
                            int64_t step_ns);
dt_best_existing dt_planned_step_best_existing(const dt_planned_step *job);

/* The MFU, from 0 to 1. It is not finite if the device's peak rate is unknown. */
double dt_planned_step_mfu(const dt_planned_step *job);
dt_time_shares dt_planned_step_mean_shares(const dt_planned_step *job);
dt_rank_memory dt_planned_step_memory(const dt_planned_step *job, uint32_t rank);

#endif
