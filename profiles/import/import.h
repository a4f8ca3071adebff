/* This folder has a reader for each kind of file that `dovetail import` takes. Each turns one file
 * into a dt_batch (profiles/batch.h), and dt_profile_read() picks the reader by the file's content.
 *
 *   kineto*   the PyTorch profiler's JSON traces
 *   nsight*   SQLite exports of Nsight Systems
 *   cupti*    the files that dovetail's own collector writes
 *   nccl_*    the text and the JSON that nccl-tests prints
 *   table*    CSV tables of measured times
 *   training* CSV tables of whole training runs
 *
 * The first three only decode their format, and leave its meaning to profiles/trace/capture.h. */
#ifndef DT_PROFILES_IMPORT_IMPORT_H
#define DT_PROFILES_IMPORT_IMPORT_H

#include "profiles/import/nccl_log.h"
#include "profiles/import/table.h"

typedef enum {
    DT_PROFILE_NONE, /* the file is plainly something else */
    DT_PROFILE_KINETO,
    DT_PROFILE_NSIGHT,
    DT_PROFILE_CUPTI,
    DT_PROFILE_NCCL_LOG,
    DT_PROFILE_NCCL_JSON,
    DT_PROFILE_TABLE,
    DT_PROFILE_TRAINING_RUNS,
    DT_PROFILE_UNREADABLE /* so it may have been any of them */
} dt_profile_kind;

/* Only the summary that suits the kind is filled in. */
typedef struct {
    dt_profile_kind kind;
    dt_batch batch;
    dt_trace_summary trace;
    dt_nccl_summary log;
    dt_table_summary table;
    const char *placeholder; /* a device's name that tells no model, or NULL */
} dt_profile;

/* The file may be gzipped or a pipe, unless it is a database. After a failure only `out->kind`
 * counts. Free `*out` whatever the status. Messages leave out the path. */
dt_status dt_profile_read(const dt_import_request *request, dt_profile *out, dt_error *err);
void dt_profile_free(dt_profile *profile);

#endif
