/* The programs that can run a layout: which runs each takes, and the settings that make it run what
 * was predicted. The model's own sizes are left to the user. docs/reference/trainers.md lists the
 * rules and the releases that they were read from. Each trainer has a file, and adapter.h is what
 * those share. */
#ifndef DT_API_TRAINERS_TRAINER_H
#define DT_API_TRAINERS_TRAINER_H

#include "core/base/arena.h"
#include "core/training/training.h"

typedef enum {
    DT_TRAINER_MEGATRON,
    DT_TRAINER_TORCHTITAN,
    DT_TRAINER_TRAIN_STEP,
    DT_TRAINER_COUNT
} dt_trainer;

extern const char *const dt_trainer_names[]; /* ends with NULL */

/* Whose rules predict it. */
dt_framework_kind dt_trainer_framework(dt_trainer trainer);

/* Refuses a finished run that the trainer would not accept, or would not run as predicted, and says
 * why. With a NULL `err` it takes only a few comparisons. */
dt_status dt_trainer_check(dt_trainer trainer, const dt_training *run, dt_error *err);

typedef struct {
    const char *text;             /* ready to paste, in lines that each end with a newline */
    const char *const *arguments; /* the same as an argv; only Megatron takes one */
    uint32_t argument_count;
    const char *schedule_csv; /* the contents of the schedule file, or NULL if `text` names none */
    const char *const *notes; /* whole sentences, on what is left to the user */
    uint32_t note_count;
} dt_trainer_settings;

typedef struct {
    const dt_training *run;
    /* Where the caller writes `schedule_csv`. With NULL, the settings name the trainer's own equal
     * schedule instead. */
    const char *schedule_path;
    int64_t memory_limit_bytes; /* within which the layout was chosen */
} dt_settings_request;

/* Refuses what dt_trainer_check() does. `arena` owns the result. */
dt_status dt_trainer_settings_make(dt_trainer trainer, dt_settings_request request, dt_arena *arena,
                                   dt_trainer_settings *out, dt_error *err);

#endif
