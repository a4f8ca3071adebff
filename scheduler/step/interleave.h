/* Turns an outline into one order of segments for each rank. All ranks run together on the
 * simulator's clock, and an idle rank issues the next segment of some action near the head of its
 * row. So one microbatch computes while another communicates, which is called multiplexing.
 *
 * A segment may go out of turn only if the rest of the row still fits in memory, and a send only
 * together with its receive. So the cap holds, all ranks issue their messages in one order, and
 * none can deadlock. */
#ifndef DT_SCHEDULER_STEP_INTERLEAVE_H
#define DT_SCHEDULER_STEP_INTERLEAVE_H

#include "scheduler/step/outline.h"

typedef enum { DT_IN_ROW_ORDER, DT_WEIGHTS_LAST, DT_INPUTS_FIRST, DT_FORWARDS_FIRST } dt_preference;

typedef struct {
    uint32_t window;      /* how many of F, I and W may be under way; 1 is no multiplexing */
    bool waits_for_whole; /* an action waits for all of another, not just for the nodes it reads */
    dt_preference preference; /* which goes first when several can */
    int64_t eager_ns; /* an action this close to a collective on an idle stream goes first; or -1 */
    int spare_percent; /* how much of the memory above the outline's peak may be used */
    /* The two actions of a pair count as one in the window. They alternate, the backward first, and
     * each goes on until it must wait for tokens. That is Megatron's fixed order of their layers.
     */
    bool takes_turns;
    /* The order is chosen as if transfers took `stretch` times as long, which puts more work before
     * their waits. If `stress` is above 1, the order is also timed with that factor. */
    int64_t stretch, stress;
} dt_interleave_policy;

bool dt_is_same_policy(dt_interleave_policy a, dt_interleave_policy b);

/* Each rank computes one action at a time, in the order of its row. */
#define DT_IN_TURN ((dt_interleave_policy){1, true, DT_IN_ROW_ORDER, -1, 100, false, 1, 1})

typedef struct {
    uint32_t action, segment;
} dt_segment_ref;

typedef struct {
    const dt_outline *outline;
    dt_interleave_policy policy;
    int64_t step_ns, peak_bytes;
    int64_t stressed_ns; /* without the host and tied gradients; 0 unless the policy asks for it */
    dt_segment_ref *entries;  /* in the order in which they are issued */
    dt_host_launch *launches; /* by entry; NULL unless the cuts are coarse */
    uint32_t *starts;         /* by rank, into `entries` */
    uint32_t segment_count;
} dt_interleaving;

/* The outline must fit `cap_bytes`. `arena` owns the result; if it is NULL, there are only the
 * figures. */
dt_status dt_interleave(const dt_outline *outline, dt_interleave_policy policy, int64_t cap_bytes,
                        dt_arena *arena, dt_interleaving *out, dt_error *err);
/* The same without the times, which saves a simulation. */
dt_status dt_interleave_untimed(const dt_outline *outline, dt_interleave_policy policy,
                                int64_t cap_bytes, dt_arena *arena, dt_interleaving *out,
                                dt_error *err);

#endif
