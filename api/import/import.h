/* Adds traces, logs and tables to the cost database, for `dovetail import` and dt_import().
 *
 * walk.c turns the paths into a list of files. import.c has profiles/ read each of them, adds them
 * all in one transaction, and passes over those that are bad. report.c describes the ones taken,
 * and gaps.c warns of what they lack. */
#ifndef DT_API_IMPORT_IMPORT_H
#define DT_API_IMPORT_IMPORT_H

#include "api/api.h"
#include "api/rows.h"

/* Gets a short line on how far long work is. An urgent one starts a step that may be slow. */
typedef DT_PRINTF(3, 4) void dt_progress(void *context, bool is_urgent, const char *format, ...);

typedef struct {
    dt_paths paths;
    const dt_options *options;
    bool refuses_unknown_files; /* in folders too, where they are otherwise skipped */
    dt_progress *progress;
    /* Gets each warning, and the reason for each file that is skipped or refused. */
    void (*tell)(void *context, const dt_error *message);
    void *context;
} dt_import_task;

/* The files that were taken, in two forms. */
typedef struct {
    dt_rows rows;
    char *json; /* a line for each trace or table; NULL unless the import was committed */
} dt_imported;

/* Finds the faults of usage in the options, without opening any file. */
dt_status dt_import_check(const dt_options *options, dt_error *err);
/* Checks an option, if it is set, whose value is to be stored as a name. */
dt_status dt_check_name_option(const dt_options *options, const char *option, dt_error *err);

/* A bad file makes it fail after the others were added, so `out` may describe files whatever the
 * status. It starts zeroed, and the caller frees both of its parts. */
dt_status dt_import_files(const dt_import_task *task, dt_imported *out, dt_error *err);

#endif
