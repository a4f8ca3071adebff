#include "api/import/import.h"

#include "api/costs/changes.h"
#include "api/import/report.h"
#include "api/import/walk.h"
#include "core/base/clock.h"

#include <stdlib.h>
#include <sys/stat.h>

enum { MAX_RANKS = 1 << 24, MAX_NAME_BYTES = 255 };

typedef struct {
    const dt_import_task *task;
    dt_import_hints hints;
    int64_t deadline_ns;
    dt_database *database;
    dt_file_list list;
    size_t current, refused;
    dt_error only_refusal; /* with a single file, its fault becomes the call's error */
    dt_import_report report;
} importer;

dt_status dt_check_name_option(const dt_options *options, const char *option, dt_error *err)
{
    const char *name = dt_options_text(options, option);
    if (name && (!*name || *name == '-' || strlen(name) > MAX_NAME_BYTES))
        return DT_BAD_INPUT(err, "--%s needs a name of 1 to %d bytes that does not start with '-'",
                            option, MAX_NAME_BYTES);
    return DT_OK;
}

static dt_status read_count(const dt_options *options, const char *option, int64_t most,
                            int64_t *out, dt_error *err)
{
    return dt_option_whole(option, dt_options_text(options, option), 1, most, out, err);
}

static dt_status read_hints(const dt_options *options, dt_import_hints *hints, dt_error *err)
{
    if (!options->database)
        return DT_BAD_INPUT(err, "there is no database to import into; give --db FILE");
    DT_TRY(dt_check_name_option(options, "run", err));
    DT_TRY(dt_check_name_option(options, "device", err));
    DT_TRY(dt_check_name_option(options, "system", err));
    const char *collective = dt_options_text(options, "collective");
    *hints = (dt_import_hints){.device = options->device,
                               .system = dt_options_text(options, "system"),
                               .collective = collective ? dt_collective_name(collective) : NULL};
    if (collective && !hints->collective)
        return DT_BAD_INPUT(err,
                            "--collective '%s': expected all_reduce, all_gather, reduce_scatter, "
                            "all_to_all, broadcast, reduce, gather, scatter or send_recv",
                            collective);
    DT_TRY(read_count(options, "ranks", MAX_RANKS, &hints->ranks, err));
    DT_TRY(
        read_count(options, "hosts", hints->ranks ? hints->ranks : MAX_RANKS, &hints->hosts, err));
    return read_count(options, "ranks-per-host", MAX_RANKS, &hints->ranks_per_host, err);
}

dt_status dt_import_check(const dt_options *options, dt_error *err)
{
    dt_import_hints hints;
    return read_hints(options, &hints, err);
}

static dt_status read_deadline(const char *timeout, int64_t *deadline_ns, dt_error *err)
{
    dt_decimal seconds = {0};
    const char *rest = timeout ? dt_decimal_parse(timeout, &seconds) : "";
    if (!rest || *rest || seconds.negative)
        return DT_BAD_INPUT(err, "timeout '%s': expected seconds, such as 0.5", timeout);
    int64_t time_ns = 0;
    bool has_limit = timeout && dt_decimal_scale(seconds, DT_SECOND, &time_ns, NULL);
    *deadline_ns = has_limit ? dt_clock_after(time_ns) : INT64_MAX;
    return DT_OK;
}

static dt_status check_time(const importer *im, dt_error *err)
{
    if (dt_clock_ns() < im->deadline_ns)
        return DT_OK;
    return DT_FAIL(err, DT_ERR_IO, "the import was stopped after %s s",
                   dt_options_text(im->task->options, "timeout"));
}

static dt_status on_progress(void *context, int64_t read_bytes, dt_error *err)
{
    importer *im = context;
    im->task->progress(im->task->context, false, "Importing file %zu of %zu: %s read",
                       im->current + 1, im->list.files.count, dt_label_bytes(read_bytes).text);
    return check_time(im, err);
}

static void on_warning(void *context, const char *text)
{
    dt_import_report_note(&((importer *)context)->report, text);
}

/* The database must not even be opened as an input: closing any descriptor of a file drops the
 * locks that this process holds on it. */
static dt_status read_file(importer *im, const dt_found_file *file, dt_profile *profile,
                           dt_error *err)
{
    *profile = (dt_profile){.kind = DT_PROFILE_UNREADABLE};
    if (file->folder_errno)
        return DT_SYSTEM_FAILURE(err, file->folder_errno, "cannot list the folder");
    if (dt_is_same_entry(file->path, dt_database_path(im->database), S_IFREG)) {
        profile->kind = DT_PROFILE_NONE;
        return DT_BAD_INPUT(err, "this is the database itself");
    }
    const dt_import_request request = {file->path, im->hints, on_progress, on_warning, im, NULL};
    DT_TRY(on_progress(im, 0, err));
    return dt_profile_read(&request, profile, err);
}

static void pass_over(importer *im, const dt_found_file *file, dt_profile_kind kind, dt_error *why)
{
    const bool is_skipped =
        kind == DT_PROFILE_NONE && !file->is_named && !im->task->refuses_unknown_files;
    im->refused += !is_skipped;
    im->report.notes.count = 0;
    if (is_skipped)
        why->message[strcspn(why->message, ";")] = '\0'; /* without the advice */
    dt_error_prefix(why, "%s%s", is_skipped ? "skipped " : "", file->path);
    if (is_skipped || im->list.files.count > 1)
        im->task->tell(im->task->context, why);
    else
        im->only_refusal = *why;
}

/* Fails only if the database does or the time runs out, which ends the whole import. */
static dt_status import_file(importer *im, const dt_found_file *file, dt_error *err)
{
    dt_profile profile;
    dt_error why = {0};
    dt_status status = DT_OK;
    if (read_file(im, file, &profile, &why) == DT_OK) {
        dt_stored stored = {0};
        im->task->progress(im->task->context, true, "Importing file %zu of %zu: storing",
                           im->current + 1, im->list.files.count);
        /* A trace without kernels would make an empty run. */
        if (dt_batch_measurements(&profile.batch) > 0 || profile.batch.kernels.count > 0)
            status = dt_database_add(im->database, &profile.batch, file->path,
                                     dt_options_text(im->task->options, "run"), &stored, err);
        if (status == DT_OK)
            dt_import_report_add(&im->report, file->path, &profile, &stored);
    } else if ((status = check_time(im, err)) == DT_OK) {
        pass_over(im, file, profile.kind, &why);
    }
    dt_profile_free(&profile);
    return status;
}

static dt_status add_and_commit(importer *im, dt_error *err)
{
    for (; im->current < im->list.files.count; im->current++)
        DT_TRY(import_file(im, &im->list.files.items[im->current], err));
    im->task->progress(im->task->context, true, "Summarising and saving");
    DT_TRY(dt_import_report_status(&im->report, err));
    return dt_commit_changes(im->database, err);
}

static dt_status verdict(const importer *im, dt_error *err)
{
    const size_t taken = im->report.file_count;
    if (im->only_refusal.status != DT_OK) {
        *err = im->only_refusal;
        return err->status;
    }
    if (im->refused && taken)
        return DT_BAD_INPUT(err, "%zu of %zu files could not be imported", im->refused,
                            im->refused + taken);
    if (im->refused)
        return DT_BAD_INPUT(err, "nothing was imported");
    return taken ? DT_OK : DT_BAD_INPUT(err, "found no trace, log or table to import");
}

static dt_status import_all(importer *im, dt_imported *out, dt_error *err)
{
    const dt_options *options = im->task->options;
    DT_TRY(read_hints(options, &im->hints, err));
    DT_TRY(read_deadline(dt_options_text(options, "timeout"), &im->deadline_ns, err));
    DT_TRY(dt_database_open_until(options->database, DT_DATABASE_WRITE, im->deadline_ns,
                                  &im->database, err));
    DT_TRY(dt_list_files(im->task->paths.items, im->task->paths.count, &im->list, err));
    im->report.hints = &im->hints;
    DT_TRY(dt_import_report_start(&im->report, &out->rows, err));
    dt_status status = add_and_commit(im, err);
    if (status != DT_OK) {
        dt_error_append(err, "\nNothing was imported.");
        return status;
    }
    DT_TRY(dt_import_report_finish(&im->report, im->task, &out->json, err));
    return verdict(im, err);
}

dt_status dt_import_files(const dt_import_task *task, dt_imported *out, dt_error *err)
{
    importer im = {.task = task};
    dt_status status = import_all(&im, out, err);
    dt_database_close(im.database);
    dt_import_report_free(&im.report);
    dt_file_list_free(&im.list);
    return status;
}

static void ignore_progress(void *context, bool is_urgent, const char *format, ...)
{
    (void)context, (void)is_urgent, (void)format;
}

static void collect(void *told, const dt_error *message)
{
    dt_error_append(told, "%s\n", message->message);
}

dt_status dt_import(const char *const *paths, size_t count, const dt_options *options, char **json,
                    dt_error *err)
{
    static const char *const known[] = {"db",    "run",   "device",         "system",  "collective",
                                        "ranks", "hosts", "ranks-per-host", "timeout", NULL};
    options = dt_options_or_defaults(options);
    DT_TRY(dt_options_check_known(options, known, err));
    if (count == 0)
        return DT_BAD_INPUT(err, "expected FILE|FOLDER...");
    dt_error told = {0}, fault = {0};
    const dt_import_task task = {{paths, count}, options, false, ignore_progress, collect, &told};
    dt_imported imported = {0};
    dt_status status = dt_import_files(&task, &imported, &fault);
    dt_rows_free(&imported.rows);
    if (status == DT_OK) {
        *json = imported.json;
        return DT_OK;
    }
    free(imported.json);
    /* The message lists the files' faults, cut short if need be, and ends with the summary. */
    const char *cut = "...\n";
    const size_t room = (size_t)dt_max(0, (int64_t)sizeof fault.message -
                                              (int64_t)(strlen(fault.message) + strlen(cut) + 1));
    dt_error_set(err, status, fault.file, fault.line, "%.*s%s%s", (int)room, told.message,
                 strlen(told.message) > room ? cut : "", fault.message);
    return status;
}
