/* The inside of a database handle, for the files that implement database.h. */
#ifndef DT_PROFILES_DB_CONNECTION_H
#define DT_PROFILES_DB_CONNECTION_H

#include "profiles/db/sql.h"

typedef DT_VECTOR(int64_t) dt_ids;

typedef struct {
    const char *sql;
    sqlite3_stmt *statement;
} dt_prepared;

struct dt_database {
    sqlite3 *handle;
    char *path;
    dt_database_mode mode;
    int64_t deadline_ns; /* INT64_MAX for none */
    bool exists;         /* else `handle` is an empty database in memory */
    bool is_changing, has_changes;
    bool hides_own_times; /* from lookups */
    DT_VECTOR(dt_prepared) prepared;
    dt_ids stale_runs, stale_signatures, stale_transfers; /* whose summaries are out of date */
    int64_t first_unsummarised; /* the lowest id of a recording added since, or 0 */
    dt_error failure;           /* the first */
};

/* The ids of the recordings of the run that is the first parameter. */
#define DT_RECORDINGS_OF_RUN_SQL                                                                   \
    "(SELECT r.id FROM recordings r JOIN files f ON f.id = file_id WHERE run_id = ?1)"
/* For samples `c` of the files `f`: their instances, and the net time. Before version 3, the
 * samples themselves held that and the number of ranks matched. */
#define DT_JOIN_INSTANCES_SQL                                                                      \
    " LEFT JOIN collective_instances i ON i.run_id = f.run_id AND i.instance = c.instance "
#define DT_NET_NS_SQL "coalesce(i.net_ns, c.net_ns)"
#define DT_RANKS_MATCHED_SQL "coalesce(i.ranks_matched, c.ranks_matched)"

/* Takes the write lock, creating the file if need be. */
dt_status dt_database_begin(dt_database *database, dt_error *err);

/* Records a result code of SQLite's, unless it means success. Returns whether all is well. */
bool dt_sql_check(dt_database *database, int code);
/* Runs statements that are used once. */
void dt_sql_script(dt_database *database, const char *sql);
/* Ends every query that was left unfinished, as a commit needs. */
void dt_sql_reset_all(dt_database *database);
void dt_sql_forget_statements(dt_database *database);

/* As DT_APPEND, with a failure recorded in the database. */
#define DT_SQL_APPEND(database, vector, item)                                                      \
    (DT_APPEND(vector, item) ? (void)0 : dt_sql_out_of_memory(database))

/* Adds to a list of what is out of date, in which repeats do no harm but take room. */
void dt_sql_note_stale(dt_database *database, dt_ids *stale, int64_t id);
/* Appends the first column of each row. */
void dt_sql_collect(dt_database *database, sqlite3_stmt *rows, dt_ids *ids);

#endif
