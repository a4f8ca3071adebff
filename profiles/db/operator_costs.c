/* An operator's cost is the median over recordings of each one's median, so that a rank with more
 * samples has no more say. Samples beside communication count only if there are no others.
 *
 * A summary of many recordings keeps its quantiles' neighbours (quantile.h). One more rank's trace
 * then updates it exactly, without reading the other ranks' samples. */
#include "profiles/db/operator_costs.h"

#include "core/base/number.h"
#include "core/base/sort_in_place.h"
#include "core/base/statistics.h"
#include "profiles/db/quantile.h"

#include <stdlib.h>

enum { MEDIANS, LOW, HIGH, ALONE, BESIDE, QUANTILE_COUNT };
static const int percents[QUANTILE_COUNT] = {50, DT_LOW_PERCENT, DT_HIGH_PERCENT, 50, 50};
/* A quantile keeps this many values on each side, and as many as so many recordings have. */
enum { LEAST_REACH = 8, RECORDINGS_IN_REACH = 2 };

typedef struct {
    int64_t device_id, recording_id, time_ns;
    int64_t beside; /* 1, 0 or DT_UNKNOWN */
} operator_row;

typedef struct {
    dt_database *database;
    int64_t signature_id;
    DT_VECTOR(operator_row) rows;
    dt_ids times;
    /* The summary of one device. */
    dt_quantile quantiles[QUANTILE_COUNT];
    int64_t slowest_ns;
    bool is_all_beside;
} summariser;

static void add(summariser *s, int quantile, int64_t time_ns)
{
    if (!dt_quantile_add(&s->quantiles[quantile], time_ns))
        dt_sql_out_of_memory(s->database);
}

static void add_rows(summariser *s, const operator_row *rows, size_t count)
{
    s->times.count = 0;
    for (const operator_row *it = rows; it < rows + count; it++) {
        if (it->beside == 0 || it->beside == 1)
            add(s, it->beside ? BESIDE : ALONE, it->time_ns);
        if (it->beside != 1 || s->is_all_beside) {
            add(s, LOW, it->time_ns);
            add(s, HIGH, it->time_ns);
            DT_SQL_APPEND(s->database, s->times, it->time_ns);
        }
        if (s->times.count && (it + 1 == rows + count || it[1].recording_id != it->recording_id)) {
            const int64_t median_ns = dt_median(s->times.items, s->times.count);
            add(s, MEDIANS, median_ns);
            s->slowest_ns = dt_max(s->slowest_ns, median_ns);
            s->times.count = 0;
        }
    }
}

/* False if the summary must be made afresh. */
static bool load_quantiles(summariser *s, int64_t device_id)
{
    sqlite3_stmt *row = dt_sql(s->database,
                               "SELECT neighbours, slowest_ns, is_all_beside FROM "
                               "operator_quantiles JOIN operator_summaries USING (signature_id, "
                               "device_id) WHERE signature_id = ? AND device_id = ?",
                               "ii", s->signature_id, device_id);
    const char *text = dt_sql_row(s->database, row) ? dt_sql_text(row, 0) : NULL;
    if (!text || (sqlite3_column_int(row, 2) && !s->is_all_beside))
        return false;
    s->slowest_ns = dt_sql_integer(row, 1);
    s->is_all_beside = sqlite3_column_int(row, 2);
    for (int k = 0; k < QUANTILE_COUNT; k++)
        if (!dt_quantile_read(&s->quantiles[k], &text))
            return false;
    return true;
}

static void save_quantiles(summariser *s, int64_t device_id, int64_t recordings)
{
    sqlite3_str *builder = sqlite3_str_new(NULL);
    for (int k = 0; k < QUANTILE_COUNT; k++) {
        const int64_t each = dt_quantile_count(&s->quantiles[k]) / recordings;
        dt_quantile_write(&s->quantiles[k], percents[k], LEAST_REACH + RECORDINGS_IN_REACH * each,
                          builder);
    }
    char *text = sqlite3_str_finish(builder);
    if (!text)
        dt_sql_out_of_memory(s->database);
    dt_sql_run(s->database,
               dt_sql(s->database, "REPLACE INTO operator_quantiles VALUES (?,?,?,?)", "iiit",
                      s->signature_id, device_id, (int64_t)s->is_all_beside, text));
    sqlite3_free(text);
}

/* With `adds`, the rows are only the new ones, and false means that those did not suffice. */
static bool summarise_device(summariser *s, const operator_row *rows, size_t count, bool adds)
{
    s->is_all_beside = true;
    s->slowest_ns = 0;
    for (size_t i = 0; i < count; i++)
        s->is_all_beside &= rows[i].beside == 1;
    for (int k = 0; k < QUANTILE_COUNT; k++)
        dt_quantile_clear(&s->quantiles[k]);
    if (adds && !load_quantiles(s, rows->device_id))
        return false;
    add_rows(s, rows, count);
    int64_t counts[QUANTILE_COUNT], found_ns[QUANTILE_COUNT];
    for (int k = 0; k < QUANTILE_COUNT; k++) {
        counts[k] = dt_quantile_count(&s->quantiles[k]);
        found_ns[k] = dt_quantile_find(&s->quantiles[k], percents[k]);
        if (found_ns[k] == DT_UNKNOWN && (counts[k] > 0 || k < ALONE))
            return false;
    }
    dt_sql_run(
        s->database,
        dt_sql(s->database, "REPLACE INTO operator_summaries VALUES (?,?,?,?,?,?,?,?,?,?,?,?)",
               "iiiiiiiiiuiu", s->signature_id, rows->device_id, counts[LOW], counts[MEDIANS],
               found_ns[MEDIANS], s->slowest_ns, dt_min(found_ns[MEDIANS], found_ns[LOW]),
               dt_max(found_ns[MEDIANS], found_ns[HIGH]), counts[ALONE], found_ns[ALONE],
               counts[BESIDE], found_ns[BESIDE]));
    if (adds || counts[MEDIANS] >= DT_FEW_RECORDINGS)
        save_quantiles(s, rows->device_id, counts[MEDIANS]);
    return true;
}

static bool comes_before(const void *left, const void *right)
{
    const operator_row *a = left;
    const operator_row *b = right;
    return a->device_id != b->device_id ? a->device_id < b->device_id
                                        : a->recording_id < b->recording_id;
}

/* Returns false as summarise_device() does. */
static bool summarise_rows(summariser *s, bool adds)
{
    dt_database *database = s->database;
    sqlite3_stmt *rows =
        dt_sql(database,
               "SELECT device_id, recording_id, time_ns, beside_communication "
               "FROM operator_samples CROSS JOIN recordings r "
               "ON r.id = recording_id WHERE signature_id = ? AND recording_id >= ?",
               "ii", s->signature_id, adds ? database->first_unsummarised : 0);
    s->rows.count = 0;
    while (dt_sql_row(database, rows)) {
        const operator_row row = {dt_sql_integer(rows, 0), dt_sql_integer(rows, 1),
                                  dt_sql_integer(rows, 2), dt_sql_integer(rows, 3)};
        DT_SQL_APPEND(database, s->rows, row);
    }
    dt_sort_in_place(s->rows.items, s->rows.count, sizeof *s->rows.items, comes_before);
    for (size_t start = 0, end = 0; start < s->rows.count; start = end) {
        while (end < s->rows.count &&
               s->rows.items[end].device_id == s->rows.items[start].device_id)
            end++;
        if (!summarise_device(s, s->rows.items + start, end - start, adds) && adds)
            return false;
    }
    return true;
}

static void run_on_signature(const summariser *s, const char *sql)
{
    dt_sql_run(s->database, dt_sql(s->database, sql, "i", s->signature_id));
}

void dt_summarise_signatures(dt_database *database, const int64_t *ids, size_t count)
{
    summariser s = {.database = database};
    for (size_t i = 0; i < count && dt_sql_status(database, NULL) == DT_OK; i++) {
        s.signature_id = ids[i];
        const bool has_quantiles =
            dt_sql_value(database,
                         dt_sql(database, "SELECT 1 FROM operator_quantiles WHERE signature_id = ?",
                                "i", ids[i]),
                         0);
        if (has_quantiles && summarise_rows(&s, true))
            continue;
        if (has_quantiles)
            run_on_signature(&s, "DELETE FROM operator_quantiles WHERE signature_id = ?");
        run_on_signature(&s, "DELETE FROM operator_summaries WHERE signature_id = ?");
        (void)summarise_rows(&s, false);
        if (s.rows.count == 0)
            run_on_signature(&s, "DELETE FROM signatures WHERE id = ?");
    }
    for (int k = 0; k < QUANTILE_COUNT; k++)
        free(s.quantiles[k].near.items);
    free(s.rows.items);
    free(s.times.items);
}
