/* The queries that only show what was measured: runs, top, diff, stragglers and sql. */
#include "api/costs/answers.h"
#include "core/base/statistics.h"
#include "estimator/calibration/calibration.h"
#include "profiles/db/diff.h"
#include "profiles/db/listing.h"
#include "profiles/db/stragglers.h"
#include "profiles/db/user_query.h"

#include <inttypes.h>
#include <stdio.h>
#include <strings.h>

static void note_rows_left_out(dt_rows *rows, int64_t row_count, int64_t limit)
{
    if (row_count > limit)
        dt_rows_note(rows, "Showing %" PRId64 " of %" PRId64 " rows; --limit 0 shows all.", limit,
                     row_count);
}

static void add_listed(dt_rows *rows, sqlite3_stmt *row)
{
    for (int k = 0; k < sqlite3_column_count(row); k++) {
        if (sqlite3_column_type(row, k) == SQLITE_INTEGER)
            dt_rows_integer(rows, dt_sql_integer(row, k));
        else
            dt_rows_text(rows, dt_sql_text(row, k));
    }
}

dt_status dt_answer_runs(const dt_query_request *request, dt_database *database, dt_rows *rows,
                         dt_error *err)
{
    int64_t run_id = DT_UNKNOWN;
    if (request->count)
        DT_TRY(dt_select_run(database, request->operands[0], &run_id, err));
    rows->key = request->count ? "recordings" : "runs";
    dt_rows_columns(rows, request->count
                              ? "file format device system source host rank operators collectives "
                                "versions training_runs"
                              : "id name imported_at formats devices files ranks world_size "
                                "operators collectives training_runs");
    sqlite3_stmt *found =
        request->count ? dt_list_recordings(database, run_id) : dt_list_runs(database, DT_UNKNOWN);
    while (dt_sql_row(database, found))
        add_listed(rows, found);
    return dt_sql_status(database, err);
}

/* The first kind by default; NULL if --by names none of them. */
static const char *kind_of(const dt_query_request *request)
{
    static const char *const kinds[] = {"operator", "kernel", "collective"};
    const char *word = dt_options_text(request->options, "by");
    for (size_t i = 0; i < DT_COUNT(kinds); i++)
        if (!word || strcasecmp(word, kinds[i]) == 0)
            return kinds[i];
    return NULL;
}

dt_status dt_check_top(const dt_query_request *request, dt_error *err)
{
    if (!kind_of(request))
        return DT_BAD_INPUT(err, "--by '%s': expected operator, kernel or collective",
                            dt_options_text(request->options, "by"));
    return DT_OK;
}

/* The columns of dt_list_totals(). */
enum { NAME, CALLS, TOTAL, WAIT, GRAND_TOTAL };

static void add_time_if(dt_rows *rows, bool is_known, double time_ns)
{
    if (is_known)
        dt_rows_time(rows, dt_nearest(time_ns));
    else
        dt_rows_unknown(rows);
}

static void add_total(dt_rows *rows, sqlite3_stmt *row, bool has_wait)
{
    double total_ns = sqlite3_column_double(row, TOTAL);
    dt_rows_time(rows, dt_nearest(total_ns));
    dt_rows_real(rows, 100 * total_ns / sqlite3_column_double(row, GRAND_TOTAL), 1);
    dt_rows_integer(rows, dt_sql_integer(row, CALLS));
    dt_rows_time(rows, dt_nearest(total_ns / (double)dt_max(1, dt_sql_integer(row, CALLS))));
    if (has_wait)
        add_time_if(rows, sqlite3_column_type(row, WAIT) != SQLITE_NULL,
                    sqlite3_column_double(row, WAIT));
    dt_rows_long_text(rows, dt_sql_text(row, NAME));
}

/* A name stands for every stored spelling of its model, as it does for the estimator. */
static bool select_model(dt_database *database, const char *name, dt_selection *selection)
{
    dt_arena arena = {0};
    dt_device_list devices = {0};
    if (dt_devices_read(database, &arena, &devices, NULL) == DT_OK)
        devices = dt_devices_named(devices, name, &arena);
    for (size_t i = 0; i < devices.count; i++)
        dt_selection_add_device(selection, devices.items[i].id);
    dt_arena_free(&arena);
    return devices.count > 0;
}

static dt_status select_devices(dt_database *database, const char *name, dt_selection *selection,
                                dt_error *err)
{
    return select_model(database, name, selection)
               ? DT_OK
               : dt_select_device(database, name, selection, err);
}

/* Two spellings of one model can be compared, so a stored name goes first. */
static dt_status select_side(dt_database *database, const char *text, dt_selection *selection,
                             dt_error *err)
{
    static const char prefix[] = "device:";
    const dt_status status = dt_select_either(database, text, selection, err);
    text += strncmp(text, prefix, strlen(prefix)) == 0 ? strlen(prefix) : 0;
    return status == DT_ERR_INPUT && select_model(database, text, selection) ? DT_OK : status;
}

dt_status dt_answer_top(const dt_query_request *request, dt_database *database, dt_rows *rows,
                        dt_error *err)
{
    const char *kind = kind_of(request);
    dt_selection selection = {DT_UNKNOWN, ""};
    DT_TRY(
        dt_select_run(database, dt_options_text(request->options, "run"), &selection.run_id, err));
    if (request->options->device)
        DT_TRY(select_devices(database, request->options->device, &selection, err));
    bool has_wait = kind && strcmp(kind, "collective") == 0;
    dt_rows_columns(rows, "total_us percent calls mean_us");
    dt_rows_columns(rows, has_wait ? "wait_us name" : "name");
    sqlite3_stmt *totals = dt_list_totals(database, kind, &selection);
    int64_t count = 0;
    bool lacks_wait = false;
    for (; dt_sql_row(database, totals); count++) {
        lacks_wait |= has_wait && sqlite3_column_type(totals, WAIT) == SQLITE_NULL;
        if (count < request->limit)
            add_total(rows, totals, has_wait);
    }
    if (lacks_wait)
        dt_rows_note(rows, "A wait is known only where other ranks' traces have the same call.");
    int64_t run_count = dt_count_runs(database, kind, &selection);
    if (run_count > 1)
        dt_rows_note(rows, "Summed over %" PRId64 " runs; --run chooses one.", run_count);
    note_rows_left_out(rows, count, request->limit);
    return dt_sql_status(database, err);
}

static void add_change(dt_rows *rows, const dt_diff_row *row)
{
    dt_rows_time(rows, dt_nearest(row->change_ns));
    dt_rows_time(rows, row->before.time_ns);
    dt_rows_time(rows, row->after.time_ns);
    dt_rows_real(rows, (double)row->after.time_ns / (double)row->before.time_ns, 3);
    dt_rows_integer(rows, row->after.calls);
    dt_rows_text(rows, row->name);
    dt_rows_bytes(rows, row->bytes);
    dt_rows_count(rows, row->ranks);
    dt_rows_count(rows, row->hosts);
    dt_rows_long_text(rows, row->shapes);
    dt_rows_long_text(rows, row->dtypes);
}

static void add_changes(dt_rows *rows, const dt_diff *diff, int64_t limit)
{
    dt_rows_columns(rows, "change_us before_us after_us ratio calls name bytes ranks hosts shapes "
                          "dtypes");
    size_t slower = 0;
    size_t faster = 0;
    for (size_t i = 0; i < diff->count; i++) {
        slower += diff->rows[i].change_ns > 0;
        faster += diff->rows[i].change_ns < 0;
        if ((int64_t)i < limit)
            add_change(rows, &diff->rows[i]);
    }
    dt_rows_note(rows,
                 "Measured in both: %zu, of which %zu slower and %zu faster. Only before: %zu. "
                 "Only after: %zu.",
                 diff->count, slower, faster, diff->only_before, diff->only_after);
    note_rows_left_out(rows, (int64_t)diff->count, limit);
}

dt_status dt_answer_diff(const dt_query_request *request, dt_database *database, dt_rows *rows,
                         dt_error *err)
{
    dt_selection before;
    dt_selection after;
    DT_TRY(select_side(database, request->operands[0], &before, err));
    DT_TRY(select_side(database, request->operands[1], &after, err));
    dt_arena arena = {0};
    dt_diff diff;
    dt_status status = dt_diff_compare(database, before, after, &arena, &diff, err);
    if (status == DT_OK)
        add_changes(rows, &diff, request->limit);
    dt_arena_free(&arena);
    return status;
}

static void add_verdict(dt_rows *rows, const char *run, const dt_rank_delay *ranks, size_t count)
{
    enum { NAMED_RANKS = 16 };
    dt_error names = {0};
    size_t stragglers = 0;
    int64_t matched = 0;
    bool are_numbered = true;
    for (const dt_rank_delay *it = ranks; it < ranks + count; it++) {
        matched += it->collectives;
        if (!it->is_straggler || stragglers++ >= NAMED_RANKS)
            continue;
        are_numbered &= !it->label;
        dt_error_append(&names, "%s", stragglers > 1 ? ", " : "");
        if (it->label)
            dt_error_append(&names, "%s", it->label);
        else
            dt_error_append(&names, "%" PRId64, it->rank);
    }
    const char *noun = stragglers > 1 ? "ranks " : "rank ";
    if (stragglers)
        dt_rows_note(rows, "In run '%s', the others wait for %s%s%s.", run,
                     are_numbered ? noun : "", names.message,
                     stragglers > NAMED_RANKS ? " and more" : "");
    else
        dt_rows_note(rows, "In run '%s', no rank stands out.", run);
    if (!matched)
        dt_rows_note(rows, "No collective could be matched across ranks, so only compute time was "
                           "compared.");
}

static void add_ranks(dt_rows *rows, const dt_rank_delay *ranks, size_t count)
{
    bool has_labels = false;
    for (size_t i = 0; i < count; i++)
        has_labels |= ranks[i].label != NULL;
    dt_rows_columns(rows, "rank straggler late_us times_last collectives waited_us compute_us "
                          "compute_ratio host");
    dt_rows_columns(rows, has_labels ? "process" : "");
    for (const dt_rank_delay *it = ranks; it < ranks + count; it++) {
        dt_rows_count(rows, it->rank);
        dt_rows_bool(rows, it->is_straggler);
        add_time_if(rows, it->collectives > 0, it->late_ns);
        dt_rows_integer(rows, it->times_last);
        dt_rows_integer(rows, it->collectives);
        add_time_if(rows, it->collectives > 0, it->waited_ns);
        dt_rows_time(rows, dt_nearest(it->compute_ns));
        dt_rows_real(rows, it->compute_ratio, 3);
        dt_rows_text(rows, it->host);
        if (has_labels)
            dt_rows_text(rows, it->label);
    }
}

dt_status dt_answer_stragglers(const dt_query_request *request, dt_database *database,
                               dt_rows *rows, dt_error *err)
{
    int64_t run_id = dt_newest_job(database);
    if (request->count)
        DT_TRY(dt_select_run(database, request->operands[0], &run_id, err));
    DT_TRY(dt_sql_status(database, err));
    if (run_id == DT_UNKNOWN)
        return DT_BAD_INPUT(err,
                            "%s has no run with traces of two or more ranks; import a job's traces "
                            "with one --run NAME to join them",
                            dt_database_path(database));
    dt_arena arena = {0};
    dt_rank_delay *ranks = NULL;
    size_t count = 0;
    dt_status status = dt_stragglers_find(database, run_id, &arena, &ranks, &count, err);
    sqlite3_stmt *run = dt_list_runs(database, run_id);
    if (status == DT_OK && dt_sql_row(database, run)) {
        add_ranks(rows, ranks, count);
        add_verdict(rows, dt_sql_text(run, 1), ranks, count);
    }
    dt_arena_free(&arena);
    return status == DT_OK ? dt_sql_status(database, err) : status;
}

static void add_selected(dt_rows *rows, sqlite3_stmt *row, int column)
{
    char size[48];
    switch (sqlite3_column_type(row, column)) {
    case SQLITE_INTEGER:
        dt_rows_integer(rows, sqlite3_column_int64(row, column));
        break;
    case SQLITE_FLOAT:
        dt_rows_real(rows, sqlite3_column_double(row, column), -1);
        break;
    case SQLITE_BLOB:
        (void)snprintf(size, sizeof size, "(%d bytes; use hex())",
                       sqlite3_column_bytes(row, column));
        dt_rows_text(rows, size);
        break;
    default:
        dt_rows_text(rows, (const char *)sqlite3_column_text(row, column));
    }
}

static const char *name_of(sqlite3_stmt *query, int column)
{
    const char *name = sqlite3_column_name(query, column);
    return name ? name : "";
}

/* A reader of JSON would keep only one of two equal keys. */
static dt_status check_names(sqlite3_stmt *query, dt_error *err)
{
    for (int k = 0; k < sqlite3_column_count(query); k++)
        for (int earlier = 0; earlier < k; earlier++)
            if (strcmp(name_of(query, earlier), name_of(query, k)) == 0)
                return DT_BAD_INPUT(err,
                                    "two columns are named '%s'; for --json, rename one with AS",
                                    name_of(query, k));
    return DT_OK;
}

dt_status dt_answer_sql(const dt_query_request *request, dt_database *database, dt_rows *rows,
                        dt_error *err)
{
    sqlite3_stmt *query = NULL;
    DT_TRY(dt_user_query_prepare(database, request->operands[0], &query, err));
    for (int k = 0; k < sqlite3_column_count(query); k++)
        dt_rows_column(rows, name_of(query, k));
    dt_status status = request->is_for_json ? check_names(query, err) : DT_OK;
    for (bool has_row = status == DT_OK; has_row && dt_rows_status(rows, NULL) == DT_OK;) {
        status = dt_user_query_next(database, query, &has_row, err);
        for (int k = 0; has_row && k < sqlite3_column_count(query); k++)
            add_selected(rows, query, k);
    }
    (void)sqlite3_finalize(query);
    return status;
}
