/* A training run while it is being described. Callers set fields by name and text, and then finish
 * the draft, which gives a complete and checked dt_training. */
#ifndef DT_CORE_TRAINING_DRAFT_H
#define DT_CORE_TRAINING_DRAFT_H

#include "core/base/arena.h"
#include "core/training/fields.h"

typedef enum {
    DT_NOT_SAID,   /* only in a draft */
    DT_SAID,       /* by a flag, a keyword or a cell */
    DT_FROM_MODEL, /* a built-in one, or a config.json */
    DT_IMPLIED,    /* by other fields, or it is the absence of a feature, such as `tp` 1 */
    DT_ASSUMED     /* a default that the real run may well not share, which a report should show */
} dt_field_origin;

/* Starts zeroed, owns nothing and may be copied. */
typedef struct {
    dt_training run;
    dt_field_origin origins[DT_RUN_FIELD_COUNT]; /* in the order of dt_run_fields */
    bool is_interleaved;                         /* the schedule's name says so */
} dt_draft;

/* Replaces any earlier value; an empty text changes nothing. The texts of `model`, `cluster`,
 * `device` and `network` are not copied, and must outlive the finished run. The message of a bad
 * value starts with the field's name; that of an unknown name suggests a near one. */
dt_status dt_draft_set(dt_draft *draft, const char *name, const char *text, dt_error *err);
/* The same for a caller that has its own way to read numbers; see dt_run_field_parse(). */
dt_status dt_draft_set_field(dt_draft *draft, const dt_run_field *field, const char *text,
                             const dt_decimal *number, dt_error *err);
/* The field of that name or flag. Fails as dt_draft_set() does. */
dt_status dt_run_field_named(const char *name, const dt_run_field **out, dt_error *err);
/* A new draft of these texts, which are numbered as dt_run_fields and may be NULL. */
dt_status dt_draft_read(const char *const *texts, dt_draft *out, dt_error *err);
/* Sets in `draft` each field that `over` has. */
void dt_draft_overlay(dt_draft *draft, const dt_draft *over);

enum { DT_MAX_RUN_NOTES = 7 };

typedef struct {
    dt_training run;
    dt_field_origin origins[DT_RUN_FIELD_COUNT]; /* DT_ASSUMED only for fields that apply */
    const char *notes[DT_MAX_RUN_NOTES];         /* whole sentences, on what is not counted */
    int note_count;
} dt_finished_run;

/* Takes the sizes that were not said from `model`, which is a built-in model's name, a config.json
 * or its folder, or only a label if the draft has sizes of its own. Then fills in the defaults, and
 * refuses a run that is impossible. The result's notes and name may be in `arena`. */
dt_status dt_draft_finish(const dt_draft *draft, dt_arena *arena, dt_finished_run *out,
                          dt_error *err);

/* Refuses a complete run that is impossible, or too large to predict. `err` may be NULL. */
dt_status dt_training_check(const dt_training *run, dt_error *err);

typedef enum { DT_DEGREE_TP, DT_DEGREE_CP, DT_DEGREE_PP } dt_degree;

/* Whether a finished run could have more of that parallelism: in place of data-parallel ranks if it
 * keeps its GPUs, and else on more GPUs. */
bool dt_training_can_raise(const dt_training *run, dt_degree degree, bool keeps_gpus);

#endif
