/* What an import says of the files that it took. None of it leaves before the commit. */
#ifndef DT_API_IMPORT_REPORT_H
#define DT_API_IMPORT_REPORT_H

#include "api/import/import.h"
#include "profiles/db/database.h"
#include "profiles/import/import.h"

/* A warning goes to standard error. A remark needs no action, and goes below the results. */
typedef struct {
    const char *text;
    bool is_remark;
} dt_import_note;

/* The files that one note holds for. */
typedef struct {
    const char *first_path;
    uint32_t others;
    bool is_remark;
} dt_warned_files;

/* Starts zeroed but for `hints`. A failure sticks, and dt_import_report_status() reports it. */
typedef struct {
    const dt_import_hints *hints;
    dt_rows *rows;
    dt_output *json;
    size_t file_count;
    uint32_t new_files;
    bool has_known_file;
    int64_t new_measurements;
    DT_VECTOR(dt_import_note) notes; /* on the file being read */
    dt_names warnings;               /* the distinct notes of all files */
    DT_VECTOR(dt_warned_files) warned;
    dt_arena arena;
} dt_import_report;

dt_status dt_import_report_start(dt_import_report *report, dt_rows *rows, dt_error *err);
void dt_import_report_note(dt_import_report *report, const char *text);
void dt_import_report_remark(dt_import_report *report, const char *text);
void dt_import_report_note_gaps(dt_import_report *report, const dt_profile *profile);
/* Describes the file being read, with its notes. `path` must outlive the report. */
void dt_import_report_add(dt_import_report *report, const char *path, const dt_profile *profile,
                          const dt_stored *stored);
dt_status dt_import_report_status(const dt_import_report *report, dt_error *err);
/* Tells the task of the warnings, ends the rows with the totals, and gives up the JSON. */
dt_status dt_import_report_finish(dt_import_report *report, const dt_import_task *task, char **json,
                                  dt_error *err);
void dt_import_report_free(dt_import_report *report);

#endif
