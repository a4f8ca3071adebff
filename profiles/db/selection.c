#include "profiles/db/selection.h"

#include "profiles/db/sql.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { LISTED_NAMES = 12 };

static void list_names(dt_database *database, const char *what, sqlite3_stmt *names, dt_error *err)
{
    int count = 0;
    for (; count <= LISTED_NAMES && dt_sql_row(database, names); count++) {
        const char *name = dt_sql_text(names, 0);
        if (count == 0)
            dt_error_append(err, "; the %s are ", what);
        dt_error_append(err, "%s%s", count ? ", " : "",
                        count < LISTED_NAMES && name ? name : "...");
    }
    if (count == 0)
        dt_error_append(err, "; it has no %s", what);
}

static void list_runs(dt_database *database, dt_error *err)
{
    list_names(database, "runs", dt_sql(database, "SELECT name FROM runs ORDER BY id DESC", ""),
               err);
}

/* A device that has only whole training runs has nothing to list, and must not hide another. */
static sqlite3_stmt *devices_with(dt_database *database, const char *part)
{
    return dt_sql(database,
                  "WITH timed AS (SELECT name, id FROM devices WHERE id IN (SELECT device_id FROM "
                  "recordings WHERE id NOT IN (SELECT recording_id FROM training_samples))) "
                  "SELECT name, id FROM timed WHERE instr(lower(name), lower(?1)) AND "
                  "(name = ?1 OR NOT EXISTS (SELECT 1 FROM timed WHERE name = ?1)) ORDER BY name",
                  "t", part);
}

/* This and find_device() select nothing if there is none, and fail if there are several. */
static dt_status find_run(dt_database *database, const char *text, int64_t *out, dt_error *err)
{
    int64_t by_name = dt_sql_value(
        database, dt_sql(database, "SELECT id FROM runs WHERE name = ?", "t", text), DT_UNKNOWN);
    int64_t by_number = dt_sql_value(
        database,
        dt_sql(database, "SELECT id FROM runs WHERE ? IN (id || '', '#' || id)", "t", text),
        DT_UNKNOWN);
    if (by_name != DT_UNKNOWN && by_number != DT_UNKNOWN && by_name != by_number && text[0] != '#')
        return DT_BAD_INPUT(err,
                            "%s: '%s' is the name of one run and the number of another; write "
                            "'#%" PRId64 "' for the first or '#%" PRId64 "' for the second",
                            dt_database_path(database), text, by_name, by_number);
    *out = by_number != DT_UNKNOWN ? by_number : by_name;
    return dt_sql_status(database, err);
}

void dt_selection_add_device(dt_selection *selection, int64_t device_id)
{
    const size_t used = strlen(selection->devices);
    (void)snprintf(selection->devices + used, sizeof selection->devices - used, "%s%" PRId64 ",",
                   used ? "" : ",", device_id);
}

static dt_status find_device(dt_database *database, const char *text, dt_selection *out,
                             dt_error *err)
{
    sqlite3_stmt *devices = devices_with(database, text);
    if (!dt_sql_row(database, devices))
        return dt_sql_status(database, err);
    const int64_t id = dt_sql_integer(devices, 1);
    if (!dt_sql_row(database, devices)) {
        dt_selection_add_device(out, id);
        return dt_sql_status(database, err);
    }
    dt_status status =
        DT_BAD_INPUT(err, "%s: '%s' fits several devices", dt_database_path(database), text);
    list_names(database, "candidates", devices_with(database, text), err);
    return status;
}

dt_status dt_select_run(dt_database *database, const char *text, int64_t *out, dt_error *err)
{
    *out = DT_UNKNOWN;
    if (text)
        DT_TRY(find_run(database, text, out, err));
    if (!text || *out != DT_UNKNOWN)
        return DT_OK;
    dt_status status = DT_BAD_INPUT(err, "%s has no run '%s'", dt_database_path(database), text);
    list_runs(database, err);
    return status;
}

dt_status dt_select_device(dt_database *database, const char *text, dt_selection *out,
                           dt_error *err)
{
    DT_TRY(find_device(database, text, out, err));
    if (out->devices[0])
        return DT_OK;
    dt_status status = DT_BAD_INPUT(err, "%s has no device '%s'", dt_database_path(database), text);
    list_names(database, "devices", devices_with(database, ""), err);
    return status;
}

dt_status dt_select_either(dt_database *database, const char *text, dt_selection *out,
                           dt_error *err)
{
    static const char prefix[] = "device:";
    *out = (dt_selection){DT_UNKNOWN, ""};
    if (strncmp(text, prefix, strlen(prefix)) == 0)
        return dt_select_device(database, text + strlen(prefix), out, err);
    DT_TRY(find_run(database, text, &out->run_id, err));
    /* A run's number that was mistyped should not find "A100". */
    if (out->run_id == DT_UNKNOWN && text[strspn(text, "0123456789")])
        DT_TRY(find_device(database, text, out, err));
    if (out->run_id != DT_UNKNOWN || out->devices[0])
        return DT_OK;
    dt_status status =
        DT_BAD_INPUT(err, "%s has no run or device '%s'", dt_database_path(database), text);
    list_runs(database, err);
    list_names(database, "devices", devices_with(database, ""), err);
    return status;
}
