/* This folder works out why a recorded job's steps took as long as they did, and what a change
 * would gain. dt_recorded_job_study() runs four files in turn:
 *
 *   steps.c         cuts each rank's trace into steps
 *   instances.c     matches the ranks' collectives, which tells waiting from transferring
 *   dependencies.c  infers what each piece of work, and the host, waited for
 *   breakdown.c     gives every moment of a step to one cause
 *
 * replay.h then runs all ranks on the node simulator, and late_ranks.h says who holds up the rest.
 * A trace does not name tensors, so nothing here reorders work. */
#ifndef DT_SCHEDULER_REPLAY_RECORDED_JOB_H
#define DT_SCHEDULER_REPLAY_RECORDED_JOB_H

#include "core/base/number.h"
#include "core/trace/job_trace.h"

/* A moment belongs to the first of these that applies. The last four are idle time. */
typedef enum {
    DT_PART_COMPUTE,
    DT_PART_TRANSFER, /* a collective runs, and all its recorded ranks have arrived */
    DT_PART_WAITING,  /* a collective waits for a later rank */
    DT_PART_COPIES,
    DT_PART_LOADER,
    DT_PART_SYNC,
    DT_PART_HOST,
    DT_PART_UNKNOWN,
    DT_PART_COUNT
} dt_time_part;

/* A step ends when its mark on the host has, and all work that was launched before then. */
typedef struct {
    int64_t number; /* negative for a recording without marks */
    int64_t start_ns, end_ns, host_end_ns;
    int64_t parts_ns[DT_PART_COUNT];
    uint32_t work_end;    /* work from this number on belongs to later steps */
    bool is_counted;      /* in means: it is neither empty nor holds much of an earlier step */
    bool follows_gap;     /* it holds the time of steps that were not recorded */
    bool is_wait_unknown; /* it has collectives, and no other rank's side of any */
} dt_recorded_step;

typedef struct {
    int64_t net_ns;  /* without the wait for later ranks */
    int64_t solo_ns; /* what that would be if it did not share its link */
    /* What its bytes take of that, at its group's usual bandwidth and at its best. */
    int64_t usual_wire_ns, least_wire_ns;
    int64_t exposed_ns;
    uint32_t instance; /* DT_NONE if no other rank's side of it is known */
    uint32_t step;     /* or DT_NONE */
    bool is_complete;  /* all its ranks were recorded */
    bool is_pairwise;  /* a send or a receive */
} dt_recorded_collective;

/* A wait that delayed nothing leaves no mark in a trace. So each replay assumes something: that all
 * such waits lie as early as the trace allows, where PyTorch tends to put them, or late. */
typedef enum {
    DT_ASSUME_WORST,
    DT_ASSUME_LIKELY,
    DT_ASSUME_BEST,
    DT_ASSUMPTION_COUNT
} dt_assumption;

/* `work` starts only after `follows`, which was launched before it on another stream. */
typedef struct {
    uint32_t work, follows;
    uint64_t assumptions; /* a bit for each under which it holds */
} dt_stream_edge;

/* The host does nothing of its own from `start_ns` to `end_ns`. */
typedef struct {
    int64_t start_ns, end_ns;
    uint32_t launched; /* how much work it has launched by then */
    uint32_t awaits;   /* DT_NONE if the trace does not show what */
    bool is_sync;      /* else the queue of launches is full, or it waits for gloo */
} dt_host_wait;

typedef struct {
    dt_rank_trace *trace;
    dt_recorded_step *steps;
    uint32_t step_count;
    uint32_t replayed_count;             /* of its first steps: all, unless the job is very large */
    bool sees_launches;                  /* any at all */
    dt_recorded_collective *collectives; /* numbered as the trace's */
    int64_t offset_ns;                   /* from its clock to that of the ranks it works with */
    DT_VECTOR(dt_stream_edge) edges;     /* by work */
    DT_VECTOR(dt_host_wait) waits;       /* in the host's order */
    /* The mean delays of work: after its launch, after the work before it, and after an edge. */
    int64_t latency_ns, gap_ns, lag_ns;
    int64_t call_ns; /* the usual length of a launch */
} dt_recorded_rank;

typedef struct {
    dt_job_trace trace;
    dt_recorded_rank *ranks; /* numbered as the trace's */
    uint32_t rank_count, instance_count;
    uint32_t counted_steps; /* of all ranks */
    bool has_backlog;       /* so the first step is not counted */
    dt_arena arena;
} dt_recorded_job;

/* The job starts zeroed, but for its trace, which has a rank or more. Free it whatever the status.
 */
dt_status dt_recorded_job_study(dt_recorded_job *job, dt_error *err);
void dt_recorded_job_free(dt_recorded_job *job);

/* The parts of that study. They may leave `scratch` full, and mark the job's arena on failure. */
void dt_find_steps(dt_recorded_job *job);
void dt_match_instances(dt_recorded_job *job, dt_arena *scratch);
bool dt_infer_dependencies(dt_recorded_rank *rank, const dt_job_trace *job, dt_arena *scratch);

/* Calls `visit` for the slices that make up a rank's steps, in order. `work` is what runs, or
 * DT_NONE. Check `scratch->failed` afterwards. */
typedef struct {
    int64_t start_ns, end_ns;
    uint32_t step, work;
    dt_time_part part;
} dt_step_slice;

typedef void dt_slice_visitor(void *context, const dt_step_slice *slice);
void dt_visit_slices(const dt_recorded_rank *rank, dt_slice_visitor *visit, void *context,
                     dt_arena *scratch);

/* The bytes that a rank sends, as in nccl-tests' bus bandwidth; 0 if they are not known. */
double dt_bus_bytes(const dt_job_trace *job, const dt_traced_collective *collective);

/* When the device could first see the work. */
static inline int64_t dt_issue_ns(const dt_traced_work *work)
{
    return dt_min(work->return_ns, work->start_ns);
}

static inline int64_t dt_traced_ns(const dt_traced_work *work)
{
    return work->end_ns - work->start_ns;
}

static inline bool dt_is_counted(const dt_recorded_rank *rank, uint32_t step)
{
    return step != DT_NONE && rank->steps[step].is_counted;
}

/* The first work of a step. */
static inline uint32_t dt_step_work(const dt_recorded_rank *rank, uint32_t step)
{
    return step ? rank->steps[step - 1].work_end : 0;
}

#endif
