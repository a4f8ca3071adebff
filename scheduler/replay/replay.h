/* Runs all ranks of a recorded job on the node simulator, as recorded or with a change.
 *
 * The host keeps its recorded time between launches, without what it spent waiting. Work keeps its
 * length, and a collective its length without the wait for other ranks. Every other delay comes
 * from the dependencies and from three means for each rank, so what they do not explain is lost. */
#ifndef DT_SCHEDULER_REPLAY_REPLAY_H
#define DT_SCHEDULER_REPLAY_REPLAY_H

#include "scheduler/replay/recorded_job.h"

/* Each number multiplies a time. */
typedef struct {
    double compute, link, host, loader;
    const double *kernels[DT_ASSUMPTION_COUNT]; /* further factors, by kernel; or NULL */
    bool drops_syncs;
    bool drops_waiting; /* no rank waits for another, but for a send or a receive */
} dt_replay_change;

#define DT_NO_CHANGE ((dt_replay_change){.compute = 1, .link = 1, .host = 1, .loader = 1})

/* Fills `steps_ns` with every step of every rank, in their order, but leaves those past a rank's
 * `replayed_count` alone. Returns DT_ERR_INFEASIBLE if the
 * ranks would deadlock or the times overflow, with the reason as the message. */
dt_status dt_replay(const dt_recorded_job *job, const dt_replay_change *change,
                    dt_assumption assumption, int64_t *steps_ns, dt_error *err);

#endif
