/* The fields of a training run, as text. One table gives the columns of a table of runs, the flags
 * of `dovetail predict`, Python's keywords and their help. draft.h sets fields by these names. */
#ifndef DT_CORE_TRAINING_FIELDS_H
#define DT_CORE_TRAINING_FIELDS_H

#include "core/io/json_write.h"
#include "core/training/training.h"

enum { DT_RUN_FIELD_COUNT = 64 };

typedef enum {
    DT_TAKES_WHOLE,
    DT_TAKES_REAL,
    DT_TAKES_SWITCH, /* 1, true, yes or on; 0, false, no or off */
    DT_TAKES_WORD,   /* one of `words` */
    DT_TAKES_DTYPE,  /* likewise, kept as a dt_dtype */
    DT_TAKES_TEXT
} dt_run_field_kind;

typedef enum { DT_OF_MODEL, DT_OF_CLUSTER, DT_OF_LAYOUT, DT_OF_STEP } dt_field_group;

typedef struct {
    const char *name; /* "seq_len" */
    const char *flag; /* "seq-len" */
    const char *help; /* a phrase without a full stop, which leaves out `words` */
    dt_field_group group;
    dt_run_field_kind kind;
    size_t offset;            /* in dt_training */
    int64_t least, most;      /* of a number */
    const char *const *words; /* ends with NULL; in the order of the member's enum */
} dt_run_field;

/* Group by group. The first is `model`. */
extern const dt_run_field dt_run_fields[DT_RUN_FIELD_COUNT];

/* By its name, its flag or a heading such as "Seq Len". NULL if there is none. */
const dt_run_field *dt_run_field_find(const char *name);
/* The same, or by another name that leaves no doubt, such as "Tensor Parallel" or "tp_size". */
const dt_run_field *dt_run_field_of_heading(const char *heading);

/* The name of the field that an unknown name was probably meant as, or NULL. */
const char *dt_run_field_meant(const char *name);

/* Reads `text` into the field's member. `number` is its value as a number, or NULL if it is none.
 * A text field's text is not copied. The message leaves out the field's name. */
dt_status dt_run_field_parse(const dt_run_field *field, const char *text, const dt_decimal *number,
                             dt_training *run, dt_error *err);
/* The value of a field that takes a whole number, a switch or a word, as a number. */
int64_t dt_run_field_number(const dt_run_field *field, const dt_training *run);
void dt_run_field_set_number(const dt_run_field *field, int64_t number, dt_training *run);
void dt_run_field_copy(const dt_run_field *field, const dt_training *from, dt_training *to);

/* A field's value as dt_draft_set() reads it, with switches as "true" and "false". NULL for a text
 * that was not given, and for a figure that is left to the device or the network. The result is in
 * `buffer`, or lives as long as the run's texts. The fields other than `model` give the same run
 * again, whatever the defaults are. */
const char *dt_run_field_text(const dt_run_field *field, const dt_training *run, dt_label *buffer);
/* The same as a member of a JSON object: a number, a switch, a string or null. */
void dt_run_field_write(const dt_run_field *field, const dt_training *run, dt_writer *writer);

/* Whether the field bears on the run, and so is worth showing: `top_k` does not in a dense model,
 * nor `cp_exchange` if `cp` is 1. */
bool dt_run_field_applies(const dt_run_field *field, const dt_training *run);

#endif
