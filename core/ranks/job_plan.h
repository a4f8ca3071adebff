/* Validated orders for all the ranks of a job, with their figures from simulating them together. */
#ifndef DT_CORE_RANKS_JOB_PLAN_H
#define DT_CORE_RANKS_JOB_PLAN_H

#include "core/plan/order.h"
#include "core/plan/plan.h"
#include "core/ranks/job.h"

/* A compact job's file has this version. An ordinary job's keeps DT_JOB_PLAN_VERSION. */
enum { DT_COMPACT_JOB_PLAN_VERSION = 2 };

/* A part is one rank class: ranks whose graph, costs, order, limit and timeline are the same. */
typedef struct {
    dt_plan *plan; /* its steps end with these ranks' own last stream */
    uint32_t first_rank;
    uint32_t *input_order;
    const uint32_t *instance_of; /* by node, for collectives: see `members` */
} dt_job_part;

/* Starts zeroed, and borrows the job. */
typedef struct dt_job_plan {
    const dt_job *job;
    dt_job_part *parts;
    uint32_t part_count;
    uint32_t *part_of; /* by rank */
    /* What was simulated, kept for scheduler/analysis: the timelines by part, and the members of
     * each collective instance. Their places hold a part instead of a rank. A compact job keeps
     * only the scores of its input timelines, and its instances are between the timelines' tasks.
     */
    struct dt_timeline *input_timelines, *timelines;
    const uint32_t *member_counts;
    dt_place *const *members;
    /* Stands for the job in summaries. It is a copy of the plan of the rank with the most compute,
     * but with the job's step and bound, and its highest peak and limit. */
    dt_plan *whole;
    uint32_t busiest_rank;
    bool inputs_agree; /* else the input orders were made to agree, and `original` is of those */
    /* Where the graphs were bucketed, the plan owns these. The first is in `arena`. */
    struct dt_job_plan *unbucketed;
    dt_job *own_job;
    dt_arena arena;
} dt_job_plan;

void dt_job_plan_free(dt_job_plan *plan);

/* Writes a file in which ranks that have the same plan share it. */
dt_status dt_job_plan_write(const dt_job_plan *plan, dt_output *output, dt_error *err);
/* The same, with further members at the top of the file. */
typedef void dt_member_writer(const void *context, dt_writer *writer);
dt_status dt_job_plan_write_with(const dt_job_plan *plan, dt_member_writer *add,
                                 const void *context, dt_output *output, dt_error *err);
/* Writes each distinct order once, under a heading that lists its ranks. */
dt_status dt_job_plan_write_orders(const dt_job_plan *plan, dt_output *output, dt_error *err);

/* Adds the plan's ranks to an empty job, each with its order and memory limit. Messages leave out
 * the path. */
dt_status dt_job_plan_read(dt_input *input, const char *path, const dt_coster *coster, dt_job *job,
                           dt_error *err);

/* Gives the rank a copy of the order, and the order's limit if it has one. */
dt_status dt_job_set_order(dt_job *job, const dt_order *order, dt_rank *rank, dt_error *err);

/* Lists the ranks whose label is `wanted` as in "0-3,8", and cuts it short with "..." if need be.
 * `labels` is by rank. */
void dt_job_list_ranks(const uint32_t *labels, uint32_t count, uint32_t wanted, char *text,
                       size_t size);

#endif
