/* Writes a batch into the tables. */
#ifndef DT_PROFILES_DB_STORE_H
#define DT_PROFILES_DB_STORE_H

#include "profiles/db/runs.h"

typedef struct {
    const char *path;
    const char *digest;
    const char *imported_at; /* NULL for now */
} dt_file_entry;

/* dt_database_add(), for a caller that knows more about the file. */
dt_status dt_store(dt_database *database, dt_batch *batch, const dt_file_entry *file,
                   const dt_run_target *run, dt_stored *out, dt_error *err);

#endif
