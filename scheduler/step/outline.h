/* An outline chooses a variant for each stage, and gives each rank a row of actions from a pipeline
 * schedule. If every rank runs its row in order, none deadlocks, and each one's peak is known. */
#ifndef DT_SCHEDULER_STEP_OUTLINE_H
#define DT_SCHEDULER_STEP_OUTLINE_H

#include "scheduler/pipeline/named.h"
#include "scheduler/step/layout.h"
#include "scheduler/step/variant.h"

/* One phase of a stage for one microbatch. DT_PHASE_REDUCE counts as the last microbatch's. */
typedef struct {
    const dt_phase_body *body; /* never empty */
    uint32_t stage, microbatch;
    uint8_t phase;
    bool is_fused;
    bool opens_pair; /* a backward that is paired with the next forward of its row */
} dt_step_action;

typedef struct {
    const dt_step_layout *layout;
    const dt_variant **variants; /* by stage */
    const char *schedule;
    dt_step_action *actions;
    uint32_t *starts;                  /* by rank, into `actions` */
    int64_t *input_bytes, *peak_bytes; /* by rank, with the optimizer's reserve */
    /* The pipeline simulator's step, with each action as long as it takes alone. It leaves out
     * multiplexing, and what runs once a step. */
    int64_t estimate_ns;
    dt_timetable timetable; /* that the rows were made from */
} dt_outline;

/* A timetable's source is a row of dt_named_schedules, or one of these. The last is
 * dt_paired_schedule, and needs a layout that suits it. */
enum { DT_TIMETABLE_SEARCHED = DT_NAMED_SCHEDULE_COUNT, DT_TIMETABLE_SERIAL, DT_TIMETABLE_PAIRED };

typedef struct {
    int source;
    bool splits_all; /* no backward is fused */
    /* These tune what the pipeline's search is told. */
    int exposed_percent;       /* how much of a phase's own stalls counts as its time */
    int room_percent;          /* how much of the memory for activations it may take */
    int delay_percent;         /* slack on each message, as a share of the mean forward */
    const dt_timetable *given; /* a valid timetable to use instead of `source`, or NULL */
} dt_timetable_request;

static inline dt_timetable_request dt_timetable_from(int source)
{
    return (dt_timetable_request){.source = source, .exposed_percent = 100, .room_percent = 100};
}

bool dt_step_layout_suits(const dt_step_layout *layout, const dt_named_schedule *schedule);

typedef struct {
    int64_t room_bytes;   /* what the cap leaves for microbatches in flight */
    int64_t steady_bytes; /* what those take when the pipeline is just full, as under 1F1B */
} dt_rank_room;

/* `variants` is by stage, and only the rank's own are read. */
dt_rank_room dt_rank_room_find(const dt_step_layout *layout, const dt_variant *const *variants,
                               uint32_t rank, int64_t cap_bytes);

/* Gives the pipeline the times of the stages and of a message. */
void dt_outline_time_stages(const dt_outline *outline, dt_timetable_request request,
                            dt_pipeline *pipeline);

/* Adds the rows to an outline that has its layout and variants. `cap_bytes` only guides a search,
 * so the rows may pass it. If not even one microbatch fits, they run one microbatch at a time. */
dt_status dt_outline_fill(dt_outline *outline, dt_timetable_request request, int64_t cap_bytes,
                          dt_arena *arena, dt_error *err);

int64_t dt_outline_peak(const dt_outline *outline);
/* How much a collective slows the compute beside it, in millionths as in dt_contention. */
int64_t dt_outline_slowdown(const dt_outline *outline);

#endif
