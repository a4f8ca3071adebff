/* Opening, locking and committing. The journal is SQLite's rollback journal: unlike its
 * write-ahead log, that works on the network file systems of a cluster. */
#include "profiles/db/connection.h"

#include "core/base/clock.h"
#include "profiles/db/schema.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* A reader may be part of a training job, which is better told of a lock than left waiting. */
enum { READER_PATIENCE_MS = 60 * 1000, WRITER_PATIENCE_MS = 30 * 60 * 1000 };
enum { RETRY_MS = 50, STEPS_BETWEEN_CHECKS = 100000 };

const char *dt_database_path(const dt_database *database)
{
    return database->path ? database->path : "(no database)";
}

bool dt_database_exists(const dt_database *database)
{
    return database->exists;
}

bool dt_database_has_changes(const dt_database *database)
{
    return database->has_changes;
}

static bool is_well(const dt_database *database)
{
    return dt_sql_status(database, NULL) == DT_OK;
}

static void disconnect(dt_database *database)
{
    dt_sql_forget_statements(database);
    (void)sqlite3_close(database->handle);
    database->handle = NULL;
}

static int is_late(void *database)
{
    return dt_clock_ns() >= ((const dt_database *)database)->deadline_ns;
}

static int wait_for_lock(void *database, int tries)
{
    (void)sqlite3_sleep(tries < RETRY_MS ? tries + 1 : RETRY_MS);
    return !is_late(database);
}

static void connect_to(dt_database *database, const char *name, int flags)
{
    disconnect(database);
    flags |= SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX;
    if (!dt_sql_check(database, sqlite3_open_v2(name, &database->handle, flags, NULL)))
        return;
    bool reads = database->mode == DT_DATABASE_READ;
    (void)sqlite3_busy_timeout(database->handle, reads ? READER_PATIENCE_MS : WRITER_PATIENCE_MS);
    if (database->deadline_ns < INT64_MAX) {
        (void)sqlite3_busy_handler(database->handle, wait_for_lock, database);
        sqlite3_progress_handler(database->handle, STEPS_BETWEEN_CHECKS, is_late, database);
    }
    (void)sqlite3_db_config(database->handle, SQLITE_DBCONFIG_DEFENSIVE, 1, NULL);
    (void)sqlite3_db_config(database->handle, SQLITE_DBCONFIG_ENABLE_TRIGGER, 0, NULL);
}

/* A reader opens the file for writing too, where it may, since only then can SQLite roll back an
 * import that was killed. */
static void connect_to_file(dt_database *database, int flags)
{
    /* Without "./", SQLite gives names such as ":memory:" and "file:x" a meaning. */
    char *name = sqlite3_mprintf("%s%s", database->path[0] == '/' ? "" : "./", database->path);
    if (name)
        connect_to(database, name, flags);
    else
        dt_sql_out_of_memory(database);
    sqlite3_free(name);
}

static bool has_name(dt_database *database, const char *name)
{
    static const char sql[] = "SELECT 1 FROM sqlite_master WHERE name = ? COLLATE NOCASE";
    return dt_sql_value(database, dt_sql(database, sql, "t", name), 0);
}

/* Adds what came after `version`: to the file, or for this connection alone. People may have
 * tables of their own, and one of those keeps its name against a view, which dovetail never reads.
 */
static void add_newer_tables(dt_database *database, int64_t version, bool is_temporary)
{
    for (size_t i = 0; dt_schema_added(i) && is_well(database); i++) {
        const dt_schema_addition *it = dt_schema_added(i);
        if (it->version <= version)
            continue;
        dt_sql_reset_all(database); /* nothing can be dropped while a query is under way */
        if (it->preparation && !is_temporary)
            dt_sql_script(database, it->preparation);
        const bool is_taken = has_name(database, it->name);
        if (is_taken && strcmp(it->kind, "VIEW") == 0 && !it->preparation)
            continue;
        if (is_taken && !is_temporary)
            (void)DT_BAD_INPUT(&database->failure,
                               "this release needs the name of your own '%s'; rename that with any "
                               "SQLite client, and try again; nothing was changed",
                               it->name);
        char *sql = sqlite3_mprintf("CREATE %s%s %s %s", is_temporary ? "TEMP " : "", it->kind,
                                    it->name, it->definition);
        if (sql)
            dt_sql_script(database, sql);
        else
            dt_sql_out_of_memory(database);
        sqlite3_free(sql);
    }
}

/* Version 0 is an empty file. */
static void migrate_from(dt_database *database, int64_t version)
{
    if (version == DT_DATABASE_VERSION)
        return;
    for (size_t i = 0; version == 0 && dt_schema_statement(i); i++)
        dt_sql_script(database, dt_schema_statement(i));
    add_newer_tables(database, version, false);
    char stamp[96];
    (void)snprintf(stamp, sizeof stamp, "PRAGMA application_id = %d; PRAGMA user_version = %d",
                   DT_DATABASE_ID, DT_DATABASE_VERSION);
    dt_sql_script(database, stamp);
}

static void connect_to_nothing(dt_database *database)
{
    connect_to(database, ":memory:", 0);
    migrate_from(database, 0);
}

static void check_identity(dt_database *database, int64_t id, int64_t version)
{
    if (!is_well(database))
        return;
    if (id != DT_DATABASE_ID || version < 1)
        (void)DT_BAD_INPUT(&database->failure, "this is another program's SQLite file, not a "
                                               "cost database; it was left as it is");
    else if (version > DT_DATABASE_VERSION)
        (void)DT_BAD_INPUT(&database->failure,
                           "this cost database is of version %" PRId64 ", from a newer release; "
                           "this one reads up to version %d, and left it as it is",
                           version, DT_DATABASE_VERSION);
}

static int64_t big_endian(const unsigned char *bytes)
{
    return (int64_t)bytes[0] << 24 | bytes[1] << 16 | bytes[2] << 8 | bytes[3];
}

/* Checks the file's header before SQLite does, which would recover or checkpoint another program's
 * database. It reads through SQLite's descriptor, since closing a second one would drop this
 * process's locks on the file. */
static void check_header(dt_database *database)
{
    enum { VERSION_AT = 60, ID_AT = 68 };
    static const char magic[] = "SQLite format 3";
    sqlite3_file *file = NULL;
    sqlite3_int64 size = 0;
    unsigned char header[100] = {0};
    if (!is_well(database) ||
        !dt_sql_check(database, sqlite3_file_control(database->handle, "main",
                                                     SQLITE_FCNTL_FILE_POINTER, &file)) ||
        !dt_sql_check(database, file->pMethods->xFileSize(file, &size)) || size == 0)
        return;
    (void)file->pMethods->xRead(file, header, sizeof header, 0);
    if (memcmp(header, magic, sizeof magic) == 0)
        check_identity(database, big_endian(header + ID_AT), big_endian(header + VERSION_AT));
    else
        (void)DT_BAD_INPUT(&database->failure, "this is not a cost database; it was left as it is");
}

/* Call this inside a transaction. Returns 0 for a file that is still empty. */
static int64_t check_version(dt_database *database)
{
    int64_t id = dt_sql_value(database, dt_sql(database, "PRAGMA application_id", ""), 0);
    int64_t version = dt_sql_value(database, dt_sql(database, "PRAGMA user_version", ""), 0);
    int64_t edits = dt_sql_value(database, dt_sql(database, "PRAGMA schema_version", ""), 0);
    if (id == 0 && version == 0 && edits == 0)
        return 0;
    check_identity(database, id, version);
    return version;
}

/* Lets every query run on a file of an older version, without writing to it. */
static bool prepare_to_read(dt_database *database)
{
    dt_sql_script(database, "BEGIN");
    const int64_t version = check_version(database);
    if (version > 0)
        add_newer_tables(database, version, true);
    if (database->mode == DT_DATABASE_WRITE)
        dt_sql_script(database, "COMMIT");
    return version > 0;
}

static void find_file(dt_database *database)
{
    struct stat status;
    if (!database->path)
        return;
    if (stat(database->path, &status) == 0) {
        database->exists = true;
        if (!S_ISREG(status.st_mode))
            (void)DT_BAD_INPUT(&database->failure, "a cost database is a file, and this is %s",
                               S_ISDIR(status.st_mode) ? "a folder" : "a pipe or a device");
    } else if (errno != ENOENT) {
        int code = errno;
        (void)DT_FAIL(&database->failure, DT_ERR_IO, "cannot open the cost database");
        dt_error_append_errno(&database->failure, code);
    }
}

static void open_database(dt_database *database)
{
    find_file(database);
    bool has_tables = false;
    if (database->exists && is_well(database)) {
        connect_to_file(database, 0);
        check_header(database);
        has_tables = prepare_to_read(database);
    }
    if (!has_tables && is_well(database))
        connect_to_nothing(database);
    if (database->mode == DT_DATABASE_READ)
        dt_sql_script(database, "PRAGMA query_only = 1");
}

dt_status dt_database_open(const char *path, dt_database_mode mode, dt_database **out,
                           dt_error *err)
{
    return dt_database_open_until(path, mode, INT64_MAX, out, err);
}

dt_status dt_database_open_until(const char *path, dt_database_mode mode, int64_t deadline_ns,
                                 dt_database **out, dt_error *err)
{
    if (!path && mode == DT_DATABASE_WRITE)
        return DT_BAD_INPUT(err, "there is no cost database to write to; name one with --db");
    dt_database *database = calloc(1, sizeof *database);
    if (!database)
        return DT_NO_MEMORY(err);
    database->mode = mode;
    database->deadline_ns = deadline_ns;
    database->path = path ? strdup(path) : NULL;
    if (path && !database->path)
        dt_sql_out_of_memory(database);
    open_database(database);
    dt_status status = dt_sql_status(database, err);
    if (status == DT_OK)
        *out = database;
    else
        dt_database_close(database);
    return status;
}

/* SQLite would report any failure to create the file as the file's absence. */
static void make_folders(dt_database *database)
{
    char *path = database->path;
    int code = strchr(path, '/') || access(".", W_OK) == 0 ? 0 : errno;
    for (char *slash = strchr(path, '/'); slash && !code; slash = strchr(slash + 1, '/')) {
        char held = slash[1];
        bool is_last = !strchr(slash + 1, '/');
        slash[1] = '\0';
        bool is_there = access(path, F_OK) == 0 || mkdir(path, 0777) == 0 || errno == EEXIST;
        if (!is_there || (is_last && access(path, W_OK) != 0))
            code = errno;
        slash[1] = held;
    }
    if (!code)
        return;
    (void)DT_FAIL(&database->failure, DT_ERR_IO, "cannot create the cost database");
    dt_error_append_errno(&database->failure, code);
}

dt_status dt_database_begin(dt_database *database, dt_error *err)
{
    if (database->is_changing || !is_well(database))
        return dt_sql_status(database, err);
    if (database->mode != DT_DATABASE_WRITE)
        return DT_FAIL(err, DT_ERR_INTERNAL, "the database was opened for reading");
    database->is_changing = true;
    if (!database->exists)
        make_folders(database);
    DT_TRY(dt_sql_status(database, err));
    connect_to_file(database, SQLITE_OPEN_CREATE);
    check_header(database);
    /* Writing to the file locks readers out, so up to 2 GiB of changes wait in memory for the
     * commit. Pages that are only read get 32 MiB. */
    dt_sql_script(database,
                  "PRAGMA cache_size = -32768; PRAGMA cache_spill = -2097152; BEGIN IMMEDIATE");
    /* A migration is part of the change, and is undone with it. A new file's tables get a commit of
     * their own, so that the header reaches the disk first. */
    const int64_t version = check_version(database);
    migrate_from(database, version);
    if (version == 0)
        dt_sql_script(database, "COMMIT; BEGIN IMMEDIATE");
    database->exists = true;
    return dt_sql_status(database, err);
}

dt_status dt_database_commit(dt_database *database, dt_error *err)
{
    if (!database->is_changing)
        return dt_sql_status(database, err);
    DT_TRY(dt_database_summarise(database, err));
    dt_sql_reset_all(database);
    /* An import that found nothing new leaves an older file fit for older releases. */
    dt_sql_script(database, database->has_changes ? "COMMIT" : "ROLLBACK");
    if (!database->has_changes)
        (void)prepare_to_read(database);
    DT_TRY(dt_sql_status(database, err));
    database->is_changing = database->has_changes = false;
    return DT_OK;
}

void dt_database_close(dt_database *database)
{
    if (!database)
        return;
    if (database->is_changing && database->handle) {
        /* After a failed write, SQLite plays the journal back only at the next read. */
        dt_sql_reset_all(database);
        (void)sqlite3_busy_timeout(database->handle, 0);
        (void)sqlite3_exec(database->handle, "ROLLBACK", NULL, NULL, NULL);
        (void)sqlite3_exec(database->handle, "PRAGMA user_version", NULL, NULL, NULL);
    }
    disconnect(database);
    free(database->stale_runs.items);
    free(database->stale_signatures.items);
    free(database->stale_transfers.items);
    free(database->path);
    free(database);
}
