#include "profiles/db/listing.h"

#include "core/base/statistics.h"
#include "profiles/trace/capture.h"

#include <string.h>

#define TRAINING_RUNS "(SELECT count(*) FROM training_samples WHERE recording_id = r.id)"

sqlite3_stmt *dt_list_runs(dt_database *database, int64_t run_id)
{
    return dt_sql(database,
                  "SELECT u.id, u.name, max(imported_at), group_concat(DISTINCT format), "
                  "group_concat(DISTINCT d.name), count(DISTINCT f.id), "
                  "nullif(count(DISTINCT rank), 0), max(world_size), "
                  "coalesce(sum(operator_count), 0), coalesce(sum(collective_count), 0), "
                  "sum(" TRAINING_RUNS ") "
                  "FROM runs u JOIN files f ON run_id = u.id "
                  "LEFT JOIN recordings r ON file_id = f.id "
                  "LEFT JOIN devices d ON d.id = device_id "
                  "WHERE u.id = coalesce(?, u.id) GROUP BY u.id ORDER BY u.id",
                  "u", run_id);
}

sqlite3_stmt *dt_list_recordings(dt_database *database, int64_t run_id)
{
    return dt_sql(database,
                  "SELECT path, format, d.name, system, source, host, rank, operator_count, "
                  "collective_count, versions, " TRAINING_RUNS " "
                  "FROM files f JOIN recordings r ON file_id = f.id "
                  "JOIN devices d ON d.id = device_id WHERE run_id = ? ORDER BY rank, r.id",
                  "i", run_id);
}

#define CHOSEN "run_id = coalesce(?2, run_id) AND " DT_AMONG_SQL("device_id", "?3")
#define SELECTED "FROM run_totals WHERE kind = ?1 AND " CHOSEN
#define CHOSEN_RECORDINGS                                                                          \
    "(SELECT r.id FROM recordings r JOIN files f ON f.id = file_id WHERE " CHOSEN ")"

typedef struct {
    int64_t calls;
    double total_ns;
} total;

/* The kernels that compute, and that no operator launched. */
static total total_unowned(dt_database *database, const dt_selection *selection)
{
    total sum = {0};
    sqlite3_stmt *rows =
        dt_sql(database,
               "SELECT name, total(calls), total(total_ns) FROM kernel_totals WHERE "
               "launched_by IS ?1 AND recording_id IN " CHOSEN_RECORDINGS " GROUP BY name",
               "tue", NULL, selection->run_id, selection->devices);
    while (dt_sql_row(database, rows)) {
        if (!dt_sql_text(rows, 0) || dt_kernel_kind_of(dt_sql_text(rows, 0)) != DT_WORK_COMPUTE)
            continue;
        sum.calls = dt_nearest((double)sum.calls + sqlite3_column_double(rows, 1));
        sum.total_ns += sqlite3_column_double(rows, 2);
    }
    return sum;
}

/* No wait at all is a finding only if some call was a benchmark's, or was matched across ranks. */
sqlite3_stmt *dt_list_totals(dt_database *database, const char *kind, const dt_selection *selection)
{
    const total unowned =
        strcmp(kind, "operator") == 0 ? total_unowned(database, selection) : (total){0};
    return dt_sql(
        database,
        "WITH chosen AS (SELECT name, calls, total_ns, wait_ns " SELECTED
        " UNION ALL SELECT '(no operator)', ?4, ?5, 0 WHERE ?5 > 0) "
        "SELECT name, sum(calls), total(total_ns), "
        "CASE WHEN ?1 != 'collective' OR total(wait_ns) > 0 OR EXISTS (SELECT 1 FROM transfers t "
        "CROSS JOIN collective_samples ON transfer_id = t.id WHERE collective = name AND "
        "(start_ns IS NULL OR instance NOT NULL OR ranks = 1) AND +recording_id "
        "IN " CHOSEN_RECORDINGS ") THEN total(wait_ns) END, (SELECT total(total_ns) FROM chosen) "
        "FROM chosen GROUP BY name ORDER BY 3 DESC, name",
        "tueid", kind, selection->run_id, selection->devices, unowned.calls, unowned.total_ns);
}

int64_t dt_count_runs(dt_database *database, const char *kind, const dt_selection *selection)
{
    return dt_sql_value(database,
                        dt_sql(database, "SELECT count(DISTINCT run_id) " SELECTED, "tue", kind,
                               selection->run_id, selection->devices),
                        0);
}

int64_t dt_newest_job(dt_database *database)
{
    return dt_sql_value(database,
                        dt_sql(database,
                               "SELECT run_id FROM files f JOIN recordings r ON file_id = f.id "
                               "GROUP BY run_id HAVING count(DISTINCT " DT_MEMBER_SQL ") > 1 "
                               "ORDER BY run_id DESC",
                               ""),
                        DT_UNKNOWN);
}
