/* Schedules all the ranks of a job together, so that they issue their collectives in one order.
 *
 * rank_classes.h reduces the ranks to those that behave differently. job_search.h schedules one
 * class, copies its order to similar ones (order_transfer.h), and makes all the orders agree
 * (collective_order.h). cross_rank_bound.h gives a lower bound for the job.
 *
 * Ranks that are running can agree in two ways. A C program calls dt_schedule_ranks(), in
 * api/schedule_ranks.c, which gathers the whole job on every rank and comes here. PyTorch's ranks
 * compile at different times and cannot wait for that, so python/dovetail/torch/_agreement
 * schedules each graph alone, and shares the order of its collectives through the job's store. */
#ifndef DT_SCHEDULER_RANKS_JOB_H
#define DT_SCHEDULER_RANKS_JOB_H

#include "core/ranks/job_plan.h"
#include "scheduler/sim/timing.h"

/* Both match and align the job first, and the plan must be freed whatever the status. This one
 * reads the options "align" and "effort". Each rank has its own memory limit. */
dt_status dt_job_schedule(dt_job *job, const dt_options *options, dt_job_plan *plan, dt_error *err);

/* Validates and scores the ranks' own orders. Reads the option "align". */
dt_status dt_job_check(dt_job *job, const dt_options *options, dt_job_plan *plan, dt_error *err);
/* The same, with the hosts' time. `launches` is by graph of the job, and then by node, or
 * in a compact job by copy. */
dt_status dt_job_check_with_hosts(dt_job *job, const dt_host_launch *const *launches,
                                  dt_job_plan *plan, dt_error *err);

#endif
