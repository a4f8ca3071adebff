/* The simulator's clock: runs the orders of one or more ranks, event by event.
 *
 * A transfer is ready once compute has issued it, its stream is idle, and any transfer that it
 * follows has ended. It starts when it is ready on all its members, and ends when it has run on all
 * of them. On each, it first spends its latency, then its wire time, which is shared evenly with
 * the other transfers on that link.
 * Compute is slowed while any transfer of its rank runs. Rounding never makes anything faster.
 * The host may be modelled too. It then launches the tasks in order, as far ahead as it can. */
#ifndef DT_SCHEDULER_SIM_TIMING_H
#define DT_SCHEDULER_SIM_TIMING_H

#include "core/base/names.h"
#include "core/graph/contention.h"

typedef struct {
    int64_t compute_ns;
    int64_t transfer_ns;
    uint32_t stream; /* of its transfer, from 1; 0 if it starts none */
    uint32_t awaits; /* the task whose transfer it waits for, or DT_NONE */
} dt_task;

typedef struct {
    int64_t host_ns;
    bool follows_sync; /* the host first waits for the compute stream to get here */
} dt_host_launch;

typedef struct dt_event {
    int64_t issue_ns; /* when the compute stream reached it; a wait stalls until `start_ns` */
    int64_t start_ns, end_ns; /* on the node's own stream, with any wait for other ranks */
    int64_t live_bytes;       /* with the node's outputs, before anything is freed */
} dt_event;

/* One rank's work. A transfer is the part of a collective that runs on its group's stream, and a
 * task that starts one neither waits nor computes. */
typedef struct {
    const dt_task *items;
    const uint32_t *order;
    uint32_t item_count, length;
    uint32_t stream_count;          /* with the compute stream */
    const int64_t *wire_ns;         /* by task; NULL if no link is shared */
    const dt_link *links;           /* by stream */
    int64_t slowdown_millionths;    /* 0 for none */
    const uint32_t *instance_of;    /* by task, or DT_NONE; NULL for a rank on its own */
    dt_event *events;               /* by task: gets the times */
    const dt_host_launch *launches; /* by task; NULL for a host that is never late */
    /* By task: a transfer that was issued before it on another stream, or DT_NONE. It is ready only
     * `follow_ns` after that has ended. NULL if none follows another. */
    const uint32_t *follows;
    int64_t follow_ns;
} dt_program;

typedef struct dt_timer dt_timer;

/* Borrows the programs, whose orders and items may change between runs. `member_counts` is by
 * instance. Check `arena->failed` afterwards. */
dt_timer *dt_timer_new(const dt_program *programs, uint32_t count, const uint32_t *member_counts,
                       uint32_t instance_count, dt_arena *arena);

/* Returns when the last stream ends. The orders must be free of deadlock. */
int64_t dt_timer_run(dt_timer *timer);

/* The rest is for a caller that has no orders, but chooses each task as time goes by. It must
 * honour waits itself: a transfer has ended once its `end_ns` is below INT64_MAX. */
void dt_timer_open(dt_timer *timer);
/* Runs until an idle rank has a new choice, and returns it; DT_NONE once nothing runs. */
uint32_t dt_timer_next_idle(dt_timer *timer);
/* Issues a transfer, at any time, or has an idle rank compute. */
void dt_timer_begin(dt_timer *timer, uint32_t rank, uint32_t task);
/* Has dt_timer_next_idle() return the rank again, if it is idle. */
void dt_timer_wake(dt_timer *timer, uint32_t rank);

#endif
