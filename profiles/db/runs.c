#include "profiles/db/runs.h"

#include "core/base/number.h"
#include "core/io/text.h"
#include "profiles/db/connection.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

/* Hosts' clocks differ, and ranks do not start recording at one moment. */
static const int64_t SAME_RUN_GAP_NS = INT64_C(60) * 1000000000;

static size_t without_endings(const char *name, size_t length)
{
    static const char *const endings[] = {".gz",  ".json", ".trace", ".pt",    ".csv",
                                          ".tsv", ".log",  ".txt",   ".sqlite"};
    for (size_t i = 0; i < DT_COUNT(endings); i++) {
        size_t size = strlen(endings[i]);
        if (length > size && strncasecmp(name + length - size, endings[i], size) == 0)
            length -= size;
    }
    return length;
}

static size_t without_rank(const char *name, size_t length)
{
    size_t end = length;
    while (end > 0 && name[end - 1] >= '0' && name[end - 1] <= '9')
        end--;
    if (end == length)
        return length;
    end -= end > 0 && strchr("-_", name[end - 1]);
    if (end < 4 || strncasecmp(name + end - 4, "rank", 4) != 0)
        return length;
    end -= 4;
    if (end == 0)
        return 0;
    return strchr("-_.", name[end - 1]) ? end - 1 : length;
}

/* The start of the last part of the first `end` bytes of a path. */
static size_t part_start(const char *path, size_t end)
{
    while (end > 0 && path[end - 1] != '/')
        end--;
    return end;
}

void dt_run_suggest_name(const char *path, char name[DT_MAX_RUN_NAME_BYTES + 1])
{
    size_t start = part_start(path, strlen(path));
    size_t length = without_rank(path + start, without_endings(path + start, strlen(path + start)));
    if (length == 0 && start > 0) { /* "job/rank3.json" */
        size_t end = start - 1;
        start = part_start(path, end);
        length = path[start] == '.' ? 0 : end - start;
    }
    length = (size_t)dt_min((int64_t)length, DT_MAX_RUN_NAME_BYTES);
    length = dt_make_utf8(memcpy(name, path + start, length), length);
    name[length] = '\0';
    if (length == 0)
        memcpy(name, "run", sizeof "run");
}

/* The run, nearest in time, of other ranks of a job like this one. */
static int64_t find_other_ranks(dt_database *database, const dt_batch *batch)
{
    const dt_recording *first = batch->recordings.count ? &batch->recordings.items[0] : NULL;
    if (!first || first->rank == DT_UNKNOWN)
        return DT_UNKNOWN;
    const char *device = dt_batch_spell(batch, first->device);
    sqlite3_stmt *runs =
        dt_sql(database,
               "SELECT run_id FROM recordings r JOIN files f ON f.id = file_id "
               "JOIN runs u ON u.id = run_id JOIN devices d ON d.id = device_id "
               "WHERE NOT named_by_user AND world_size IS ?1 AND rank IS NOT NULL GROUP BY run_id "
               "HAVING max(d.name = ?2) AND NOT max(rank = ?3) AND min(start_ns) - ?6 <= ?5 AND "
               "max(end_ns) + ?6 >= ?4 ORDER BY min(abs(1.0 * start_ns - ?4)), run_id",
               "utuuui", first->world_size, device ? device : DT_UNNAMED_DEVICE, first->rank,
               first->start_ns, first->end_ns, SAME_RUN_GAP_NS);
    return dt_sql_value(database, runs, DT_UNKNOWN);
}

static int64_t find_by_name(dt_database *database, const char *name)
{
    return dt_sql_value(database, dt_sql(database, "SELECT id FROM runs WHERE name = ?", "t", name),
                        DT_UNKNOWN);
}

int64_t dt_run_choose(dt_database *database, const dt_batch *batch, const dt_run_target *target)
{
    int64_t id = target->id;
    if (id == DT_UNKNOWN)
        id = target->is_named_by_user ? find_by_name(database, target->name)
                                      : find_other_ranks(database, batch);
    if (id != DT_UNKNOWN)
        return id;
    char name[DT_MAX_RUN_NAME_BYTES + 32];
    (void)snprintf(name, sizeof name, "%s", target->name);
    for (int copy = 2; find_by_name(database, name) != DT_UNKNOWN; copy++)
        (void)snprintf(name, sizeof name, "%.*s~%d", DT_MAX_RUN_NAME_BYTES, target->name, copy);
    dt_sql_run(database, dt_sql(database, "INSERT INTO runs (name, named_by_user) VALUES (?, ?)",
                                "ti", name, (int64_t)target->is_named_by_user));
    return sqlite3_last_insert_rowid(database->handle);
}

dt_status dt_database_forget(dt_database *database, int64_t run_id, dt_error *err)
{
    static const char *const deletions[] = {
        ("UPDATE devices SET revision = revision + 1 WHERE id IN "
         "(SELECT device_id FROM recordings WHERE id IN " DT_RECORDINGS_OF_RUN_SQL ")"),
        ("DELETE FROM operator_samples WHERE recording_id IN " DT_RECORDINGS_OF_RUN_SQL),
        ("DELETE FROM collective_samples WHERE recording_id IN " DT_RECORDINGS_OF_RUN_SQL),
        ("DELETE FROM kernel_totals WHERE recording_id IN " DT_RECORDINGS_OF_RUN_SQL),
        ("DELETE FROM training_samples WHERE recording_id IN " DT_RECORDINGS_OF_RUN_SQL),
        ("DELETE FROM recordings WHERE id IN " DT_RECORDINGS_OF_RUN_SQL),
        "DELETE FROM run_totals WHERE run_id = ?1",
        "DELETE FROM group_members WHERE run_id = ?1",
        "DELETE FROM collective_instances WHERE run_id = ?1",
        "DELETE FROM files WHERE run_id = ?1",
        "DELETE FROM runs WHERE id = ?1",
    };
    DT_TRY(dt_database_begin(database, err));
    dt_sql_collect(database,
                   dt_sql(database,
                          "SELECT DISTINCT signature_id FROM operator_samples "
                          "WHERE recording_id IN " DT_RECORDINGS_OF_RUN_SQL,
                          "i", run_id),
                   &database->stale_signatures);
    dt_sql_collect(database,
                   dt_sql(database,
                          "SELECT DISTINCT transfer_id FROM collective_samples "
                          "WHERE recording_id IN " DT_RECORDINGS_OF_RUN_SQL,
                          "i", run_id),
                   &database->stale_transfers);
    for (size_t i = 0; i < DT_COUNT(deletions); i++)
        dt_sql_run(database, dt_sql(database, deletions[i], "i", run_id));
    dt_sql_script(database,
                  "DELETE FROM fits; DELETE FROM operator_quantiles; "
                  "DELETE FROM devices WHERE id NOT IN (SELECT device_id FROM recordings)");
    database->has_changes = true;
    return dt_sql_status(database, err);
}
