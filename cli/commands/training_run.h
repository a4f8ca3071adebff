/* What `predict` and `layout` share: reading a training run's flags, and printing its fields. */
#ifndef DT_CLI_COMMANDS_TRAINING_RUN_H
#define DT_CLI_COMMANDS_TRAINING_RUN_H

#include "cli/command.h"
#include "core/training/draft.h"

enum { PAGE_WIDTH = 96 };

#define RUN_SLOWDOWN_FLAG                                                                          \
    {                                                                                              \
        "overlap-slowdown", "FACTOR",                                                              \
            "how much longer compute takes beside a collective\n"                                  \
            "(default: what the database shows, else published runs)",                             \
            0, FLAG_IS_OPTION                                                                      \
    }

/* The flags' values, numbered as dt_run_fields. The operand is the field `model`. */
dt_status read_run_texts(const cli_arguments *arguments, const char *texts[DT_RUN_FIELD_COUNT],
                         dt_error *err);

/* Prints one group's fields under a title; or with a negative `group`, all that were assumed. */
void print_run_fields(const dt_finished_run *it, const char *title, int group);
/* Prints each field that has an origin and bears on the run, in lines that a shell takes as one. */
void print_run_flags(const char *title, const dt_finished_run *it);

#endif
