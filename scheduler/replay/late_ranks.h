/* Which ranks the others wait for, and how each differs from a typical one. */
#ifndef DT_SCHEDULER_REPLAY_LATE_RANKS_H
#define DT_SCHEDULER_REPLAY_LATE_RANKS_H

#include "scheduler/replay/recorded_job.h"

enum { DT_MAX_LATE_RANKS = 4 };

typedef enum {
    DT_LATE_START,  /* its first work of a step comes later */
    DT_LATE_SLOWER, /* the same kernels take longer */
    DT_LATE_WORK,   /* it has more kernels, or others */
    DT_LATE_LOADER,
    DT_LATE_HOST,
    DT_LATE_CAUSE_COUNT /* also stands for none that is large enough */
} dt_late_cause;

/* Times are means for a step. */
typedef struct {
    uint32_t rank;                          /* its place in the job */
    int64_t awaited_ns;                     /* by another member of its collectives */
    int64_t excess_ns[DT_LATE_CAUSE_COUNT]; /* over the median of the other ranks */
    dt_late_cause cause;
} dt_late_rank;

typedef struct {
    dt_late_rank items[DT_MAX_LATE_RANKS]; /* the most awaited first */
    uint32_t count;
} dt_late_ranks;

dt_status dt_find_late_ranks(const dt_recorded_job *job, dt_late_ranks *out, dt_error *err);

#endif
