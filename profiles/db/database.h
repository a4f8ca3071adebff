/* The cost database is one SQLite file of measurements; docs/reference/database.md describes its
 * tables. This header opens it and changes it. Messages start with the file's path, and a handle
 * belongs to one thread.
 *
 * An import takes a batch through fingerprint.h (was it imported before?), runs.h (which run does
 * it join?) and store.h. At the commit, waits.h and match.h take out the time that ranks spent
 * waiting for each other, and summarise.c and operator_costs.h reduce the samples to medians. The
 * estimator reads those through lookup.h. listing.h, diff.h, stragglers.h and user_query.h answer
 * the user's queries. All of them speak to SQLite through sql.h. */
#ifndef DT_PROFILES_DB_DATABASE_H
#define DT_PROFILES_DB_DATABASE_H

#include "profiles/batch.h"

/* The device of measurements whose file names none. */
#define DT_UNNAMED_DEVICE "unknown"
/* The format of what dovetail's own executor measured. */
#define DT_OWN_FORMAT "dovetail"

typedef struct dt_database dt_database;

typedef enum {
    DT_DATABASE_READ, /* sees one moment's contents until it is closed */
    DT_DATABASE_WRITE
} dt_database_mode;

/* A missing or empty file, or a NULL path, reads as an empty database. Writing creates the file
 * with the first change. Another program's file, or a newer release's, is refused untouched. An
 * older release's is read as it is, and migrated with the first change. */
dt_status dt_database_open(const char *path, dt_database_mode mode, dt_database **out,
                           dt_error *err);
/* The same, but waits for a lock and long statements fail from this time of dt_clock_ns() on. */
dt_status dt_database_open_until(const char *path, dt_database_mode mode, int64_t deadline_ns,
                                 dt_database **out, dt_error *err);
/* Copies what lookup.h reads into memory, and lets go of the file and its lock. For a handle that
 * reads and has no lookup under way. Other queries then find nothing. */
dt_status dt_database_freeze(dt_database *database, dt_error *err);
/* Undoes whatever was not committed. */
void dt_database_close(dt_database *database);
/* False if it was opened for reading and there was no such file. */
bool dt_database_exists(const dt_database *database);
const char *dt_database_path(const dt_database *database);

/* The functions below change the database. The first change waits for other writers, and then
 * holds the lock until the commit, which makes all changes or none. After a failure the handle can
 * only be closed. */

typedef struct {
    bool is_new; /* false if the same measurements were there already; nothing is added then */
    int64_t run_id;
    char run_name[256];
} dt_stored;

/* With `run_name` NULL, a trace joins the run of the other ranks that were recorded with it, and
 * anything else starts a run named after the file. The batch's operator samples may be freed as
 * they are stored, so afterwards only their count may be read. */
dt_status dt_database_add(dt_database *database, dt_batch *batch, const char *path,
                          const char *run_name, dt_stored *out, dt_error *err);
dt_status dt_database_forget(dt_database *database, int64_t run_id, dt_error *err);

/* Matches collectives across ranks and brings the summaries up to date. The commit does so too;
 * call this to read the results inside the transaction. */
dt_status dt_database_summarise(dt_database *database, dt_error *err);
dt_status dt_database_commit(dt_database *database, dt_error *err);
/* Whether there is a change to commit. */
bool dt_database_has_changes(const dt_database *database);

#endif
