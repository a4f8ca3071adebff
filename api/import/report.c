#include "api/import/report.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

dt_status dt_import_report_start(dt_import_report *report, dt_rows *rows, dt_error *err)
{
    dt_rows_columns(rows, "file format device operators collectives run new");
    report->rows = rows;
    report->json = dt_output_to_memory();
    return report->json ? DT_OK : DT_NO_MEMORY(err);
}

static void add_note(dt_import_report *report, const char *text, bool is_remark)
{
    const char *copy = dt_arena_text(&report->arena, text, strlen(text));
    report->arena.failed |= !copy || !DT_APPEND(report->notes, ((dt_import_note){copy, is_remark}));
}

void dt_import_report_note(dt_import_report *report, const char *text)
{
    add_note(report, text, false);
}

void dt_import_report_remark(dt_import_report *report, const char *text)
{
    add_note(report, text, true);
}

static void write_if_known(dt_writer *writer, const char *key, int64_t value, int64_t unknown)
{
    if (value == unknown)
        dt_write_string(writer, key, NULL);
    else
        dt_write_integer(writer, key, value);
}

static dt_recording first_recording(const dt_batch *batch)
{
    return batch->recordings.count ? batch->recordings.items[0] : dt_recording_blank();
}

static void write_trace(dt_writer *writer, const dt_batch *batch, const dt_trace_summary *trace)
{
    const dt_recording first = first_recording(batch);
    write_if_known(writer, "rank", first.rank, DT_UNKNOWN);
    dt_write_string(writer, "device", dt_batch_spell(batch, first.device));
    dt_write_integer(writer, "kernels", trace->kernels);
    dt_write_us(writer, "kernel_us", trace->kernel_ns);
    dt_write_integer(writer, "nccl_kernels", trace->nccl_kernels);
    dt_write_us(writer, "nccl_us", trace->nccl_ns);
    dt_write_us(writer, "exposed_nccl_us", trace->exposed_nccl_ns);
    dt_write_integer(writer, "empty_kernels", trace->empty_kernels);
    dt_write_integer(writer, "unattributed_kernels", trace->unattributed_kernels);
}

static void write_table(dt_writer *writer, const dt_table_summary *table)
{
    int64_t rows = 0;
    dt_write_object(writer, "layouts");
    for (dt_table_layout layout = 0; layout < DT_TABLE_LAYOUT_COUNT; layout++) {
        rows += table->rows[layout];
        if (table->rows[layout])
            dt_write_integer(writer, dt_table_layout_name(layout), table->rows[layout]);
    }
    dt_write_object_end(writer);
    dt_write_integer(writer, "rows", rows);
    dt_write_integer(writer, "empty_rows", table->empty_rows);
}

static void write_setting(dt_writer *writer, const dt_nccl_setting *setting)
{
    dt_write_string(writer, "collective", setting->collective);
    dt_write_string(writer, "device", setting->device);
    write_if_known(writer, "ranks", setting->ranks, 0);
    write_if_known(writer, "hosts", setting->hosts, 0);
}

static void write_log_table(dt_writer *writer, const dt_nccl_table *table)
{
    dt_write_integer(writer, "table", table->number);
    write_setting(writer, &table->stated);
    dt_write_string(writer, "dtype", table->dtype);
    dt_write_integer(writer, "rows", table->rows);
    dt_write_integer(writer, "zero_byte_rows", table->zero_byte_rows);
    dt_write_integer(writer, "wrong_rows", table->wrong_rows);
    dt_write_integer(writer, "max_bytes", table->max_bytes);
    dt_write_us(writer, "time_us_at_max", table->time_at_max_ns);
    dt_write_us(writer, "sum_time_us", table->total_ns);
    if (table->in_place_total_ns == DT_UNKNOWN)
        dt_write_string(writer, "sum_in_place_time_us", NULL);
    else
        dt_write_us(writer, "sum_in_place_time_us", table->in_place_total_ns);
    dt_write_object(writer, "stored_as");
    write_setting(writer, &table->stored);
    dt_write_object_end(writer);
}

/* An nccl-tests log has a line for each table, and its notes stand on the first. */
static void write_line(const dt_import_report *report, const char *path, const dt_profile *profile,
                       const dt_stored *stored, size_t table)
{
    const dt_batch *batch = &profile->batch;
    const char *slash = strrchr(path, '/');
    dt_writer writer;
    dt_write_start(&writer, report->json);
    dt_write_string(&writer, "file", slash ? slash + 1 : path);
    if (profile->log.tables.count) {
        write_log_table(&writer, &profile->log.tables.items[table]);
    } else {
        if (profile->kind == DT_PROFILE_TABLE)
            write_table(&writer, &profile->table);
        else if (profile->kind == DT_PROFILE_TRAINING_RUNS)
            dt_write_integer(&writer, "training_runs", (int64_t)batch->training_runs.count);
        else
            write_trace(&writer, batch, &profile->trace);
        dt_write_integer(&writer, "operators", (int64_t)batch->operators.count);
        dt_write_integer(&writer, "collectives", (int64_t)batch->collectives.count);
    }
    dt_write_string(&writer, "path", path);
    dt_write_string(&writer, "format", batch->format);
    dt_write_string(&writer, "run", stored->run_name[0] ? stored->run_name : NULL);
    dt_write_bool(&writer, "new", stored->is_new);
    dt_write_array(&writer, "notes");
    for (size_t i = 0; i < report->notes.count && table == 0; i++)
        dt_write_string(&writer, NULL, report->notes.items[i].text);
    dt_write_array_end(&writer);
    dt_write_finish(&writer);
}

static void add_row(dt_rows *rows, const char *path, const dt_batch *batch, const dt_stored *stored)
{
    const dt_text device = first_recording(batch).device;
    bool has_several = false;
    for (size_t i = 1; i < batch->recordings.count; i++)
        has_several |= batch->recordings.items[i].device != device;
    dt_rows_text(rows, path);
    dt_rows_text(rows, batch->format);
    dt_rows_text(rows, has_several ? "(several)" : dt_batch_spell(batch, device));
    dt_rows_integer(rows, (int64_t)batch->operators.count);
    dt_rows_integer(rows, (int64_t)batch->collectives.count);
    dt_rows_text(rows, stored->run_name);
    dt_rows_bool(rows, stored->is_new);
    if (batch->training_runs.count)
        dt_rows_note(rows, "%s holds %zu training run%s, which 'dovetail predict' learns from.",
                     path, batch->training_runs.count,
                     dt_plural((uint32_t)batch->training_runs.count));
}

/* Where a log does not state its collective or its ranks, the user should hear what was assumed. */
static void note_assumptions(dt_rows *rows, const char *path, const dt_nccl_summary *log)
{
    for (size_t i = 0; i < log->tables.count; i++) {
        const dt_nccl_table *test = &log->tables.items[i];
        dt_label place = {""};
        if (test->line)
            (void)snprintf(place.text, sizeof place.text, ", line %" PRId64, test->line);
        if (!test->stated.collective || test->stated.ranks != test->stored.ranks)
            dt_rows_note(rows, "%s%s: read as %s on %" PRId64 " rank%s.", path, place.text,
                         test->stored.collective, test->stored.ranks,
                         dt_plural((uint32_t)test->stored.ranks));
    }
}

/* A note that holds for every rank of a job makes one warning. */
static void count_warning(dt_import_report *report, const char *path, dt_import_note note)
{
    const uint32_t number = dt_names_add(&report->warnings, note.text, strlen(note.text));
    if (number < report->warned.count)
        report->warned.items[number].others++;
    else if (number == DT_NONE ||
             !DT_APPEND(report->warned, ((dt_warned_files){path, 0, note.is_remark})))
        report->arena.failed = true;
}

void dt_import_report_add(dt_import_report *report, const char *path, const dt_profile *profile,
                          const dt_stored *stored)
{
    const dt_batch *batch = &profile->batch;
    dt_import_report_note_gaps(report, profile);
    for (size_t table = 0; table == 0 || table < profile->log.tables.count; table++)
        write_line(report, path, profile, stored, table);
    add_row(report->rows, path, batch, stored);
    note_assumptions(report->rows, path, &profile->log);
    for (size_t i = 0; i < report->notes.count; i++)
        count_warning(report, path, report->notes.items[i]);
    report->notes.count = 0;
    report->file_count++;
    report->new_files += stored->is_new;
    report->has_known_file |= !stored->is_new && stored->run_name[0];
    if (stored->is_new)
        report->new_measurements += dt_batch_measurements(batch);
}

dt_status dt_import_report_status(const dt_import_report *report, dt_error *err)
{
    return report->arena.failed ? DT_NO_MEMORY(err) : dt_rows_status(report->rows, err);
}

dt_status dt_import_report_finish(dt_import_report *report, const dt_import_task *task, char **json,
                                  dt_error *err)
{
    for (size_t i = 0; i < report->warned.count; i++) {
        const dt_warned_files *files = &report->warned.items[i];
        dt_error warning;
        (void)DT_FAIL(&warning, DT_OK, "%s%s",
                      files->is_remark ? "" : "warning: ", files->first_path);
        if (files->others)
            dt_error_append(&warning, " and %" PRIu32 " more", files->others);
        dt_error_append(&warning, ": %s", report->warnings.texts[i]);
        if (files->is_remark)
            dt_rows_note(report->rows, "%s", warning.message);
        else
            task->tell(task->context, &warning);
    }
    const char *database = task->options->database;
    if (report->new_files)
        dt_rows_note(report->rows, "Added %" PRId64 " measurement%s from %" PRIu32 " file%s to %s.",
                     report->new_measurements, report->new_measurements == 1 ? "" : "s",
                     report->new_files, dt_plural(report->new_files), database);
    else if (report->has_known_file)
        dt_rows_note(report->rows, "Nothing new: %s holds these measurements already.", database);
    else
        dt_rows_note(report->rows, "Nothing was added to %s.", database);
    dt_output *output = report->json;
    report->json = NULL;
    return dt_output_take_text(output, DT_OK, json, err);
}

void dt_import_report_free(dt_import_report *report)
{
    dt_output_free(report->json);
    free(report->notes.items);
    free(report->warned.items);
    dt_names_free(&report->warnings);
    dt_arena_free(&report->arena);
}
