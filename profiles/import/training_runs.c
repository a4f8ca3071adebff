#include "profiles/import/training_runs.h"

#include "core/io/named_file.h"
#include "core/training/run_table.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const dt_import_request *request;
    dt_batch *batch;
    dt_names origins;
    dt_arena arena; /* for one row */
    int64_t unmeasured_rows, peaks_without_kind, rows_without_gpus, rows_without_batch;
    bool has_used_device, has_used_system, has_used_host_size; /* of the hints */
} run_reader;

/* Defaults are written too, so the run stays the same if a later release changes them. The first
 * field, `model`, is left out: it may name a file that will be gone. */
static const char *spell_settings(const dt_training *run, dt_arena *arena)
{
    dt_writer writer;
    dt_write_start_text(&writer);
    dt_write_object(&writer, NULL);
    for (size_t i = 1; i < DT_RUN_FIELD_COUNT; i++) {
        dt_label buffer;
        if (dt_run_field_text(&dt_run_fields[i], run, &buffer))
            dt_run_field_write(&dt_run_fields[i], run, &writer);
    }
    dt_write_object_end(&writer);
    return dt_write_finish_text(&writer, arena);
}

dt_status dt_training_from_settings(const char *settings, dt_arena *arena, dt_training *out,
                                    dt_error *err)
{
    dt_json object;
    DT_TRY(dt_json_parse(settings, strlen(settings), arena, &object, err));
    if (object.type != DT_JSON_OBJECT)
        return DT_BAD_INPUT(err, "its settings are not a JSON object");
    dt_draft draft = {0};
    for (const dt_json *it = object.items; it < object.items + object.count; it++) {
        const char *text = dt_json_string(it);
        DT_TRY(dt_draft_set(&draft, it->key, text ? text : dt_json_describe(it), err));
    }
    dt_finished_run finished;
    DT_TRY(dt_draft_finish(&draft, arena, &finished, err));
    *out = finished.run;
    return DT_OK;
}

static dt_field_origin origin_of(const dt_field_origin *origins, const char *name)
{
    return origins[dt_run_field_find(name) - dt_run_fields];
}

static dt_status fill_in(dt_draft *draft, const char *name, const char *hint, bool *is_used,
                         dt_error *err)
{
    if (!hint || origin_of(draft->origins, name) != DT_NOT_SAID)
        return DT_OK;
    *is_used = true;
    return dt_draft_set(draft, name, hint, err);
}

static dt_status apply_hints(run_reader *r, dt_draft *draft, dt_error *err)
{
    const dt_import_hints *hints = &r->request->hints;
    char host_size[24];
    (void)snprintf(host_size, sizeof host_size, "%" PRId64, hints->ranks_per_host);
    DT_TRY(fill_in(draft, "device", hints->device, &r->has_used_device, err));
    DT_TRY(fill_in(draft, "cluster", hints->system, &r->has_used_system, err));
    DT_TRY(fill_in(draft, "gpus_per_host", hints->ranks_per_host ? host_size : NULL,
                   &r->has_used_host_size, err));
    if (!draft->run.cluster.device)
        return DT_BAD_INPUT(err, "the run names no device; add a device column, or give --device");
    return DT_OK;
}

/* A device's or a network's file must still be found from another folder. */
static const char *with_whole_path(dt_arena *arena, const char *name)
{
    char *path = name && dt_names_a_file(name) ? realpath(name, NULL) : NULL;
    if (path)
        name = dt_arena_text(arena, path, strlen(path));
    free(path);
    return name;
}

static dt_status add_row(void *context, const dt_run_row *row, dt_error *err)
{
    run_reader *r = context;
    static const char *const kinds[] = {
        [DT_PEAK_ALLOCATED] = "allocated", [DT_PEAK_RESERVED] = "reserved"};
    if (!row->step_ns && !row->peak_bytes) {
        r->unmeasured_rows++;
        return DT_OK;
    }
    r->peaks_without_kind += row->peak_bytes && row->peak_kind == DT_PEAK_NOT_SAID;
    dt_arena_reset(&r->arena);
    dt_draft draft = row->draft;
    dt_finished_run finished;
    DT_TRY(apply_hints(r, &draft, err));
    DT_TRY(dt_draft_finish(&draft, &r->arena, &finished, err));
    /* A time means nothing without these two, unlike the other defaults. */
    r->rows_without_gpus += origin_of(finished.origins, "gpus") == DT_ASSUMED;
    r->rows_without_batch += origin_of(finished.origins, "global_batch") == DT_ASSUMED;
    dt_cluster *cluster = &finished.run.cluster;
    cluster->device = with_whole_path(&r->arena, cluster->device);
    cluster->network = with_whole_path(&r->arena, cluster->network);
    dt_batch *batch = r->batch;
    const dt_text device = dt_batch_text(batch, cluster->device);
    const dt_text system = dt_batch_text(batch, cluster->name);
    dt_training_sample sample = {
        .recording = dt_batch_find_recording(batch, &r->origins, device, system, 0),
        .step_ns = row->step_ns ? row->step_ns : DT_UNKNOWN,
        .peak_bytes = row->peak_bytes ? row->peak_bytes : DT_UNKNOWN,
    };
    sample.model = dt_batch_text(batch, finished.run.name);
    sample.settings = dt_batch_text(batch, spell_settings(&finished.run, &r->arena));
    sample.peak_kind = dt_batch_text(batch, row->peak_bytes ? kinds[row->peak_kind] : NULL);
    dt_batch_add_training_run(batch, &sample);
    return r->arena.failed ? DT_NO_MEMORY(err) : dt_batch_status(batch, err);
}

static void warn(const run_reader *r, const char *text)
{
    if (r->request->warn)
        r->request->warn(r->request->context, text);
}

static void warn_of_count(const run_reader *r, const char *what, int64_t count)
{
    char text[200];
    (void)snprintf(text, sizeof text, "%s: %" PRId64, what, count);
    if (count > 0)
        warn(r, text);
}

static void warn_of_gaps(const run_reader *r, const dt_run_table *table)
{
    const dt_import_hints *hints = &r->request->hints;
    if (table->note)
        warn(r, table->note);
    warn_of_count(r, "rows that are left out, since they have no step_s and no peak_gib",
                  r->unmeasured_rows);
    warn_of_count(r, "peaks that correct nothing, since no peak_kind says allocated or reserved",
                  r->peaks_without_kind);
    warn_of_count(r, "runs that give no gpus, and are taken to have no data parallelism",
                  r->rows_without_gpus);
    warn_of_count(r, "runs that give no global_batch, and are taken to have pp microbatches a step",
                  r->rows_without_batch);
    if (hints->device && !r->has_used_device)
        warn(r, "--device is not used: every row names its device");
    if (hints->system && !r->has_used_system)
        warn(r, "--system is not used: every row names its cluster");
    if (hints->ranks_per_host && !r->has_used_host_size)
        warn(r, "--ranks-per-host is not used: every row has gpus_per_host");
}

static dt_status check_table(run_reader *r, const dt_run_table *table, bool *is_unmeasured,
                             dt_error *err)
{
    const dt_import_request *request = r->request;
    *is_unmeasured = r->batch->training_runs.count == 0;
    if (*is_unmeasured)
        return DT_BAD_INPUT(err,
                            "no training run in this table has a measured step_s or peak_gib; "
                            "'dovetail predict --table' predicts such runs%s%s",
                            table->note ? ". " : "", table->note ? table->note : "");
    const dt_import_hints *hints = &request->hints;
    if (hints->collective || hints->ranks || hints->hosts)
        return DT_BAD_INPUT(err,
                            "--%s describes collectives, and this is a table of training runs; "
                            "import it without that flag",
                            hints->collective ? "collective" : (hints->ranks ? "ranks" : "hosts"));
    warn_of_gaps(r, table);
    return DT_OK;
}

dt_status dt_training_runs_read(dt_input *input, const dt_import_request *request, dt_batch *batch,
                                bool *is_unmeasured, dt_error *err)
{
    batch->format = "training-runs";
    dt_run_table table = {0};
    run_reader r = {.request = request, .batch = batch};
    dt_status status =
        dt_run_table_read(input, request->path, true, (dt_row_visitor){add_row, &r}, &table, err);
    if (status == DT_OK)
        status = check_table(&r, &table, is_unmeasured, err);
    dt_names_free(&r.origins);
    dt_arena_free(&r.arena);
    dt_run_table_free(&table);
    return status;
}
