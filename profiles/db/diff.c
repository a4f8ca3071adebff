/* Strides and scalar arguments are left out of the comparison: whether a trace has them depends on
 * PyTorch's version, and two versions are what people most often compare. */
#include "profiles/db/diff.h"

#include "core/base/statistics.h"
#include "profiles/db/connection.h"

#include <stdlib.h>
#include <string.h>

enum { NAME, SHAPES, DTYPES, BYTES, RANKS, HOSTS, KEY_COLUMNS, SIDE = KEY_COLUMNS, TIME };

typedef struct {
    dt_database *database;
    dt_arena *arena;
    DT_VECTOR(dt_diff_row) rows;
    dt_ids times[2];
    size_t only[2];
} differ;

static const char *keep_text(differ *d, sqlite3_stmt *rows, int column)
{
    const char *text = dt_sql_text(rows, column);
    return text ? dt_arena_text(d->arena, text, strlen(text)) : NULL;
}

static bool same_text(const char *a, const char *b)
{
    return a && b ? strcmp(a, b) == 0 : a == b;
}

static bool continues(const dt_diff_row *row, sqlite3_stmt *rows)
{
    return same_text(row->name, dt_sql_text(rows, NAME)) &&
           same_text(row->shapes, dt_sql_text(rows, SHAPES)) &&
           same_text(row->dtypes, dt_sql_text(rows, DTYPES)) &&
           row->bytes == dt_sql_integer(rows, BYTES) && row->ranks == dt_sql_integer(rows, RANKS) &&
           row->hosts == dt_sql_integer(rows, HOSTS);
}

static dt_diff_side side_of(const dt_diff_row *row, dt_ids *times)
{
    dt_diff_side side = {(int64_t)times->count, dt_median(times->items, times->count)};
    if (!row->shapes && row->bytes == DT_UNKNOWN) {
        double total_ns = 0;
        for (size_t i = 0; i < times->count; i++)
            total_ns += (double)times->items[i];
        side.time_ns = dt_nearest(total_ns / (double)times->count);
    }
    return side;
}

static void finish_row(differ *d, dt_diff_row *row)
{
    if (d->times[0].count && d->times[1].count) {
        row->before = side_of(row, &d->times[0]);
        row->after = side_of(row, &d->times[1]);
        row->change_ns =
            ((double)row->after.time_ns - (double)row->before.time_ns) * (double)row->after.calls;
        DT_SQL_APPEND(d->database, d->rows, *row);
    } else if (d->times[0].count || d->times[1].count) {
        d->only[d->times[1].count > 0]++;
    }
    d->times[0].count = d->times[1].count = 0;
}

static void compare(differ *d, const char *sql, dt_selection before, dt_selection after)
{
    sqlite3_stmt *rows = dt_sql(d->database, sql, "ueue", before.run_id, before.devices,
                                after.run_id, after.devices);
    dt_diff_row row = {0};
    while (dt_sql_row(d->database, rows)) {
        if (!continues(&row, rows)) {
            finish_row(d, &row);
            row = (dt_diff_row){.name = keep_text(d, rows, NAME),
                                .shapes = keep_text(d, rows, SHAPES),
                                .dtypes = keep_text(d, rows, DTYPES),
                                .bytes = dt_sql_integer(rows, BYTES),
                                .ranks = dt_sql_integer(rows, RANKS),
                                .hosts = dt_sql_integer(rows, HOSTS)};
        }
        DT_SQL_APPEND(d->database, d->times[sqlite3_column_int(rows, SIDE) != 0],
                      dt_sql_integer(rows, TIME));
    }
    finish_row(d, &row);
}

static int by_time_lost(const void *left, const void *right)
{
    const dt_diff_row *a = *(const dt_diff_row *const *)left;
    const dt_diff_row *b = *(const dt_diff_row *const *)right;
    int order = (a->change_ns < b->change_ns) - (a->change_ns > b->change_ns);
    return order ? order : dt_compare(a - b, 0);
}

static dt_diff sorted(differ *d)
{
    dt_diff diff = {DT_NEW(d->arena, dt_diff_row, d->rows.count), d->rows.count, d->only[0],
                    d->only[1]};
    const dt_diff_row **order = DT_NEW(d->arena, const dt_diff_row *, diff.count);
    if (d->arena->failed) {
        dt_sql_out_of_memory(d->database);
        return diff;
    }
    for (size_t i = 0; i < diff.count; i++)
        order[i] = &d->rows.items[i];
    qsort(order, diff.count, sizeof(const dt_diff_row *), by_time_lost);
    for (size_t i = 0; i < diff.count; i++)
        diff.rows[i] = *order[i];
    return diff;
}

dt_status dt_diff_compare(dt_database *database, dt_selection before, dt_selection after,
                          dt_arena *arena, dt_diff *out, dt_error *err)
{
#define WITH_SIDES                                                                                 \
    "WITH sides (side, run, device) AS (VALUES (0, ?1, ?2), (1, ?3, ?4)), "                        \
    "chosen AS (SELECT side, run_id, r.id AS recording_id FROM sides CROSS JOIN recordings r "     \
    "CROSS JOIN files f ON f.id = file_id "                                                        \
    "WHERE run_id = coalesce(run, run_id) AND " DT_AMONG_SQL("device_id", "device") ") "
    differ d = {.database = database, .arena = arena};
    /* An operator's own time is compared, so that a slower kernel shows once, and not again in each
     * operator around it. */
    compare(&d,
            WITH_SIDES
            "SELECT operator, shapes, dtypes, NULL, NULL, NULL, side, own_ns FROM chosen "
            "CROSS JOIN operator_samples USING (recording_id) CROSS JOIN signatures s "
            "ON s.id = signature_id WHERE own_ns > 0 ORDER BY 1, 2, 3",
            before, after);
    compare(&d,
            WITH_SIDES "SELECT collective, NULL, dtype, bytes, ranks, hosts, side, " DT_NET_NS_SQL
                       " FROM chosen f CROSS JOIN collective_samples c USING (recording_id) "
                       "CROSS JOIN transfers t ON t.id = transfer_id" DT_JOIN_INSTANCES_SQL
                       "WHERE NOT in_place "
                       "ORDER BY 1, 3, 4, 5, 6",
            before, after);
#undef WITH_SIDES
    dt_diff diff = sorted(&d);
    free(d.rows.items);
    free(d.times[0].items);
    free(d.times[1].items);
    DT_TRY(dt_sql_status(database, err));
    *out = diff;
    return DT_OK;
}
