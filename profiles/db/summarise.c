/* Keeps the derived tables in step with the samples. A summary depends on which samples there are,
 * never on the order in which they were imported. */
#include "core/base/statistics.h"
#include "profiles/db/connection.h"
#include "profiles/db/operator_costs.h"
#include "profiles/db/waits.h"

#include <stdlib.h>
#include <string.h>

enum { LEAST_WAITING_PERCENT = 10 };

typedef struct {
    dt_database *database;
    dt_ids times, more_times;
} summariser;

/* Summarises one collective on one device and system. If some ranks were not profiled, the last to
 * arrive may be among them, and then every sample holds some waiting. Waiting only ever adds time,
 * so the cost is then one of the shortest samples. */
static void summarise_system(summariser *s, int64_t transfer_id, int64_t device_id,
                             const char *system)
{
    bool is_wait_free = s->times.count > 0;
    dt_ids *times = is_wait_free ? &s->times : &s->more_times;
    if (times->count > 0) {
        int64_t cost_ns = is_wait_free
                              ? dt_median(times->items, times->count)
                              : dt_percentile(times->items, times->count, LEAST_WAITING_PERCENT);
        dt_sql_run(s->database,
                   dt_sql(s->database, "INSERT INTO collective_summaries VALUES (?,?,?,?,?,?,?,?)",
                          "iieiiiii", transfer_id, device_id, system, (int64_t)times->count,
                          (int64_t)is_wait_free, cost_ns,
                          dt_percentile(times->items, times->count, DT_LOW_PERCENT),
                          dt_percentile(times->items, times->count, DT_HIGH_PERCENT)));
    }
    s->times.count = s->more_times.count = 0;
}

static void summarise_transfer(summariser *s, int64_t id)
{
    dt_database *database = s->database;
    dt_sql_run(database,
               dt_sql(database, "DELETE FROM collective_summaries WHERE transfer_id = ?", "i", id));
    sqlite3_stmt *rows = dt_sql(
        database,
        "SELECT device_id, system, " DT_NET_NS_SQL ", c.start_ns IS NULL OR " DT_RANKS_MATCHED_SQL
        " >= coalesce(nullif(t.ranks, -1), world_size), in_place, f.run_id, c.instance "
        "FROM transfers t CROSS JOIN collective_samples c ON transfer_id = t.id "
        "CROSS JOIN recordings r ON r.id = recording_id CROSS JOIN files f ON f.id = "
        "file_id" DT_JOIN_INSTANCES_SQL "WHERE t.id = ? AND is_repeat = 0 ORDER BY 1, 2, 6, 7, 4",
        "i", id);
    s->times.count = s->more_times.count = 0;
    int64_t device_id = DT_UNKNOWN;
    int64_t run_id = DT_UNKNOWN;
    int64_t instance = DT_UNKNOWN;
    char *system = NULL;
    while (dt_sql_row(database, rows)) {
        const char *row_system = dt_sql_text(rows, 1) ? dt_sql_text(rows, 1) : "";
        if (!system || device_id != dt_sql_integer(rows, 0) || strcmp(system, row_system) != 0) {
            summarise_system(s, id, device_id, system);
            device_id = dt_sql_integer(rows, 0);
            instance = DT_UNKNOWN;
            free(system);
            if (!(system = strdup(row_system)))
                dt_sql_out_of_memory(database);
        }
        dt_ids *times = sqlite3_column_int(rows, 3) ? &s->times : &s->more_times;
        /* All the ranks of an instance have its net time, which was measured only once. */
        bool is_repeat = instance != DT_UNKNOWN && run_id == dt_sql_integer(rows, 5) &&
                         instance == dt_sql_integer(rows, 6);
        run_id = dt_sql_integer(rows, 5);
        instance = dt_sql_integer(rows, 6);
        if (!is_repeat && !sqlite3_column_int(rows, 4))
            DT_SQL_APPEND(database, *times, dt_sql_integer(rows, 2));
    }
    summarise_system(s, id, device_id, system);
    free(system);
    if (device_id == DT_UNKNOWN)
        dt_sql_run(database, dt_sql(database, "DELETE FROM transfers WHERE id = ?", "i", id));
}

/* Sorts the ids, and returns how many are different. The list then counts as empty. */
static size_t take_distinct(dt_ids *stale)
{
    size_t count = 0;
    dt_sort_integers(stale->items, stale->count);
    for (size_t i = 0; i < stale->count; i++)
        if (count == 0 || stale->items[i] != stale->items[count - 1])
            stale->items[count++] = stale->items[i];
    stale->count = 0;
    return count;
}

dt_status dt_database_summarise(dt_database *database, dt_error *err)
{
    for (size_t i = 0, count = take_distinct(&database->stale_runs); i < count; i++) {
        const int64_t id = database->stale_runs.items[i];
        dt_waits_remove(database, id);
        dt_sql_run(database,
                   dt_sql(database,
                          "UPDATE devices SET revision = revision + 1 WHERE id IN (SELECT "
                          "device_id FROM recordings WHERE id IN " DT_RECORDINGS_OF_RUN_SQL ")",
                          "i", id));
    }
    const size_t signatures = take_distinct(&database->stale_signatures);
    dt_summarise_signatures(database, database->stale_signatures.items, signatures);
    database->first_unsummarised = 0;
    summariser s = {.database = database};
    for (size_t i = 0, count = take_distinct(&database->stale_transfers); i < count; i++)
        summarise_transfer(&s, database->stale_transfers.items[i]);
    free(s.times.items);
    free(s.more_times.items);
    return dt_sql_status(database, err);
}
