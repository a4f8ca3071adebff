/* Queries that are listed as they come. Step through them with dt_sql_row(). */
#ifndef DT_PROFILES_DB_LISTING_H
#define DT_PROFILES_DB_LISTING_H

#include "profiles/db/selection.h"
#include "profiles/db/sql.h"

/* Columns: id, name, imported_at, formats, devices, files, ranks, world_size, operators,
 * collectives, training_runs. */
sqlite3_stmt *dt_list_runs(dt_database *database, int64_t run_id);

/* Columns: file, format, device, system, source, host, rank, operators, collectives, versions,
 * training_runs. */
sqlite3_stmt *dt_list_recordings(dt_database *database, int64_t run_id);

/* `kind` is "operator", "kernel" or "collective". Columns, the most time first: name, calls,
 * total_ns, wait_ns or NULL if that is unknown, and total_ns over all names. Among the operators,
 * "(no operator)" has the kernels that none launched. `selection` must outlast the rows. */
sqlite3_stmt *dt_list_totals(dt_database *database, const char *kind,
                             const dt_selection *selection);

/* How many runs those totals come from. */
int64_t dt_count_runs(dt_database *database, const char *kind, const dt_selection *selection);

/* What tells the members of a job apart, for a recording `r`: its rank, or a negative number for a
 * trace of collectives that states none. */
#define DT_MEMBER_SQL "coalesce(rank, iif(r.start_ns NOT NULL AND collective_count, -r.id, NULL))"

/* The newest run that has traces of several ranks, or DT_UNKNOWN. */
int64_t dt_newest_job(dt_database *database);

#endif
