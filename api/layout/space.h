/* The layouts that a search may choose among: which fields of a run are open, the values that each
 * can have, and those to which the user has narrowed it. */
#ifndef DT_API_LAYOUT_SPACE_H
#define DT_API_LAYOUT_SPACE_H

#include "api/trainers/trainer.h"
#include "core/training/draft.h"

/* In the order in which they are made, since the values of each depend on the earlier ones. */
typedef enum {
    /* The shape: these settle a layer's kernels, and the collectives between them. */
    DT_CHOOSE_TP,
    DT_CHOOSE_CP,
    DT_CHOOSE_PP,
    DT_CHOOSE_EP,
    DT_CHOOSE_EXPERT_TP,
    DT_CHOOSE_CP_EXCHANGE,
    DT_CHOOSE_SEQUENCE_PARALLEL,
    DT_CHOOSE_ASYNC_TP,
    DT_CHOOSE_ZERO,
    DT_CHOOSE_MICROBATCH,

    DT_CHOOSE_RECOMPUTE,

    /* The sharding. */
    DT_CHOOSE_DP_SHARD,
    DT_CHOOSE_DP_REPLICATE,
    DT_CHOOSE_OVERLAP_GRAD_REDUCE,
    DT_CHOOSE_OVERLAP_PARAM_GATHER,

    /* The stages. */
    DT_CHOOSE_SCHEDULE,
    DT_CHOOSE_VIRTUAL_STAGES,
    DT_CHOOSE_FIRST_STAGE_LAYERS,
    DT_CHOOSE_LAST_STAGE_LAYERS,
    DT_CHOOSE_RECOMPUTE_LAYERS,
    DT_CHOICE_COUNT
} dt_choice;

enum { DT_MAX_LISTED_VALUES = 64, DT_MAX_STEP_TOKENS = 1 << 28 };

typedef struct {
    int64_t values[DT_MAX_LISTED_VALUES];
    size_t count; /* 0 leaves the choice open */
} dt_listed_values;

typedef struct {
    dt_training base; /* has the model, the cluster, the batch and whatever else is no choice */
    const dt_run_field *fields[DT_CHOICE_COUNT];
    dt_listed_values listed[DT_CHOICE_COUNT];
    bool must_interleave; /* the schedule's name says so */
    bool has_trainer;
    dt_trainer trainer;
} dt_layout_space;

/* Leaves every choice open, and `base` zeroed. */
void dt_layout_space_init(dt_layout_space *space);
/* DT_CHOICE_COUNT for a field that is none. */
dt_choice dt_layout_space_choice(const dt_layout_space *space, const dt_run_field *field);
/* `text` is one value, or several with commas between them. */
dt_status dt_layout_space_narrow(dt_layout_space *space, dt_choice choice, const char *text,
                                 dt_error *err);
void dt_layout_space_fix(dt_layout_space *space, dt_choice choice, int64_t value);
bool dt_layout_space_allows(const dt_layout_space *space, dt_choice choice, int64_t value);
/* A choice's value as its flag takes it. The result is in `buffer`, or is static. */
const char *dt_layout_space_text(const dt_layout_space *space, dt_choice choice, int64_t value,
                                 dt_label *buffer);

/* Sets a choice, and gives the later ones that depend on it values that go with it. */
void dt_layout_space_choose(const dt_layout_space *space, dt_choice choice, int64_t value,
                            dt_training *run);

/* In `run`, the choices that are still open have their plainest values: the most sharding, one
 * stage on a rank, and no recomputation. */
typedef struct {
    dt_status (*visit)(void *context, const dt_training *run, dt_error *err);
    void *context;
} dt_layout_visitor;

/* Visits each way to make the choices from `first` to `last`, where `run` has the earlier ones.
 * `last` is at most DT_CHOOSE_VIRTUAL_STAGES. Not all of the runs are possible. */
dt_status dt_layout_space_walk(const dt_layout_space *space, dt_choice first, dt_choice last,
                               const dt_training *run, dt_layout_visitor visitor, dt_error *err);

/* Whether the run is possible, and the trainer takes it. */
bool dt_layout_space_admits(const dt_layout_space *space, const dt_training *run);
/* Whether the choices from `first` on can be made so that the run is admitted. If not, `why` gets
 * the commonest refusal: the trainer's if there is one, or else of an impossible run. Its message
 * is empty if there was no run to refuse. `why` may be NULL. */
bool dt_layout_space_can_finish(const dt_layout_space *space, dt_choice first,
                                const dt_training *run, dt_error *why);

#endif
