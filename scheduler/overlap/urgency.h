/* How urgent each task is: its tail, the time from its start to the end of the step. */
#ifndef DT_SCHEDULER_OVERLAP_URGENCY_H
#define DT_SCHEDULER_OVERLAP_URGENCY_H

#include "core/base/heap.h"
#include "core/base/random.h"
#include "scheduler/overlap/tasks.h"

typedef struct {
    int64_t *tail_ns; /* by task */
    int64_t *queue_ns;
    uint32_t *gate;
    int64_t *unlocked_ns;
    dt_ranked *openers, *spare;
} dt_urgency;

/* Sized for `tasks` or its mirror. Check `arena->failed` afterwards. */
dt_urgency dt_urgency_new(const dt_tasks *tasks, dt_arena *arena);

/* A ranking may ignore the sequence of compute, which favours long paths, or that of transfers,
 * which ranks them by when they are needed. */
typedef enum { DT_ALL_QUEUES, DT_NO_COMPUTE_QUEUE, DT_NO_TRANSFER_QUEUES } dt_queues;

/* Tails if the streams kept the sequences that they have in `guide`. With `jitter`, some tasks seem
 * longer than they are, which varies the ranking. */
void dt_urgency_from_order(dt_urgency *urgency, const dt_tasks *tasks, const uint32_t *guide,
                           dt_queues queues, dt_random *jitter);

/* When the step opens with a long transfer, compute has nothing to do. This puts short transfers
 * that each unlock more compute than they take in front of it, as Johnson's rule for two machines
 * does, until `share` eighths of it are covered. With `counts_other_streams`, a transfer need only
 * unlock what the other streams leave uncovered meanwhile. */
void dt_urgency_open_with_short_transfers(dt_urgency *urgency, const dt_tasks *tasks, int share,
                                          bool counts_other_streams);

#endif
