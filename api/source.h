/* Reads a command's input files: a graph, a plan, the ranks of a job, or a pipeline's stages. It
 * then costs them, and schedules or checks them. Every message names the file at fault. */
#ifndef DT_API_SOURCE_H
#define DT_API_SOURCE_H

#include "api/api.h"
#include "core/ranks/job_plan.h"
#include "estimator/estimator.h"
#include "scheduler/bucket/bucket.h"
#include "scheduler/step/step.h"

/* What becomes of a compact job's plan. */
typedef enum {
    DT_UNROLL_ALL,
    DT_UNROLL_CLASSES, /* only one process is kept of each pipeline rank; see dt_job_narrow() */
    DT_STAY_COMPACT
} dt_compact_use;

/* Starts zeroed, but for its input. Free it whatever the status. */
typedef struct {
    dt_compact_use compact_use; /* an input */
    dt_input *input;            /* the file, from when it is opened until it is read */
    dt_label format;            /* what its "format" says */
    const dt_plan *plan;        /* once it is scheduled or checked; for a job, `job_plan.whole` */
    /* For one rank. */
    dt_graph *graph;
    dt_json root; /* of the graph's file */
    dt_order order;
    dt_costs *costs;
    dt_plan *own_plan;
    /* For several ranks. */
    dt_stages stages;
    dt_step step; /* those stages, unrolled for a run */
    dt_job job;
    dt_job_plan job_plan;
    dt_arena arena;
} dt_source;

/* For a caller that must know the file's format first. The functions below go on with this input
 * instead of opening the file again, since it may be a pipe. */
dt_status dt_source_open(const char *path, dt_source *source, dt_error *err);

enum { DT_MAY_BE_JOB_PLAN = 1, DT_MAY_BE_STAGES = 2 };

/* Reads a file into `graph`, unless it is of one of these `kinds`. Stages are only read. A job's
 * plan is also costed and checked. */
dt_status dt_source_read(const char *path, unsigned kinds, const dt_options *options,
                         dt_source *source, dt_error *err);
/* Takes `order` from the graph's file. Fails unless that is a plan. */
dt_status dt_source_take_order(dt_source *source, dt_error *err);
/* Costs the graph and checks `order`, under the options' memory limit or else the order's own. */
dt_status dt_source_check_order(const dt_options *options, dt_source *source, dt_error *err);
void dt_source_free(dt_source *source);

/* Reads a graph and costs it. */
dt_status dt_source_estimate(const char *path, const dt_options *options, dt_source *source,
                             dt_error *err);

/* What the operands of `schedule` or `check` are. */
typedef enum {
    DT_GRAPHS,     /* one graph, or each rank's, to be scheduled; the others are to be checked */
    DT_ONE_PLAN,   /* a plan of one rank or of a job; or a graph and then its order */
    DT_RANK_PLANS, /* each rank's plan, or its graph in its input order */
    DT_RANK_PAIRS  /* each rank's graph and then its order */
} dt_path_layout;

/* Reads and costs the files, and makes `plan` by scheduling or checking them. */
dt_status dt_source_plan(dt_paths paths, dt_path_layout layout, const dt_options *options,
                         dt_source *source, dt_error *err);

/* Lets a job cost its graphs with this estimator. */
dt_coster dt_estimator_coster(dt_estimator *estimator);

#endif
