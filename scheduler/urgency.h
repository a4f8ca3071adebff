/* How urgent each task is: its tail, the time from its start to the end of the step. */
#ifndef DT_SCHEDULER_URGENCY_H
#define DT_SCHEDULER_URGENCY_H

#include "scheduler/random.h"
#include "scheduler/ranking.h"
#include "scheduler/tasks.h"

typedef struct {
    int64_t *tail_ns; /* by task */
    int64_t *queue_ns;
    uint32_t *gate;
    int64_t *unlocked_ns;
    dt_ranked *openers, *spare;
} dt_urgency;

/* Sized for `tasks` or its mirror. Check `arena->failed` afterwards. */
dt_urgency dt_urgency_new(const dt_tasks *tasks, dt_arena *arena);

/* Tails if every stream kept the sequence that it has in `guide`. Without `counts_compute_queue`
 * the compute stream's sequence is ignored, which favours long paths. With `jitter`, some tasks
 * seem longer than they are, which varies the ranking. */
void dt_urgency_from_order(dt_urgency *urgency, const dt_tasks *tasks, const uint32_t *guide,
                           bool counts_compute_queue, dt_random *jitter);

/* When the step opens with a long transfer, compute has nothing to do. This puts short transfers
 * that each unlock more compute than they take in front of it, as Johnson's rule for two machines
 * does, until `share` eighths of it are covered. */
void dt_urgency_open_with_short_transfers(dt_urgency *urgency, const dt_tasks *tasks, int share);

#endif
