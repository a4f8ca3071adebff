#include "api/predict/predict.h"

#include "api/predict/job_folder.h"
#include "core/training/models.h"

#include <stdio.h>

dt_status dt_predict_check_options(const dt_options *options, dt_error *err)
{
    if (dt_options_text(options, "table") && dt_options_text(options, "job"))
        return DT_BAD_INPUT(err, "--job writes one run's job, and does not go with --table");
    return DT_OK;
}

static void mark_assumed(dt_finished_run *it, const char *field)
{
    it->origins[dt_run_field_find(field) - dt_run_fields] = DT_ASSUMED;
}

dt_status dt_assume_hardware(const dt_prediction *prediction, dt_arena *arena, dt_finished_run *it,
                             dt_error *err)
{
    dt_cluster *cluster = &it->run.cluster;
    if (!cluster->gpus_per_host && cluster->gpus > 1) {
        cluster->gpus_per_host = (int64_t)prediction->network.gpus_per_host;
        mark_assumed(it, "gpus_per_host");
    }
    if (!cluster->device) {
        const char *name = prediction->device.id.name;
        cluster->device = dt_arena_text(arena, name, strlen(name));
        mark_assumed(it, "device");
    }
    return arena->failed ? DT_NO_MEMORY(err) : DT_OK;
}

static dt_status write_job(const char *folder, const dt_options *options, dt_predicted_run *it,
                           dt_error *err)
{
    size_t length = strlen(folder);
    size_t size = length + sizeof "/" DT_JOB_FILE;
    char *path = DT_NEW(&it->arena, char, size);
    if (!path)
        return DT_NO_MEMORY(err);
    (void)snprintf(path, size, "%s%s" DT_JOB_FILE, folder, folder[length - 1] == '/' ? "" : "/");
    it->job_path = path;
    return dt_training_write_job(&it->described.run, options, it->database, folder, &it->prediction,
                                 err);
}

dt_status dt_predicted_run_make(const dt_draft *draft, const dt_options *options,
                                dt_predicted_run *out, dt_error *err)
{
    DT_TRY(dt_draft_finish(draft, &out->arena, &out->described, err));
    DT_TRY(dt_database_open(options->database, DT_DATABASE_READ, &out->database, err));
    DT_TRY(dt_corrector_open(options, out->database, &out->corrector, err));
    DT_TRY(dt_corrector_predict(out->corrector, &out->described, true, &out->prediction,
                                &out->correction, err));
    dt_notes *notes = &out->prediction.notes;
    dt_run_correction_note(&out->correction, notes);
    for (int k = 0; k < out->described.note_count; k++)
        dt_notes_add_once(notes, out->described.notes[k]);
    dt_notes_add_once(notes, dt_missing_database_note(!dt_database_exists(out->database), options));
    const char *folder = dt_options_text(options, "job");
    if (folder)
        DT_TRY(write_job(folder, options, out, err));
    return dt_assume_hardware(&out->prediction, &out->arena, &out->described, err);
}

void dt_predicted_run_free(dt_predicted_run *it)
{
    dt_corrector_close(it->corrector);
    dt_database_close(it->database);
    dt_arena_free(&it->arena);
}

static dt_status list_model(const char *name, dt_arena *arena, dt_rows *rows, dt_error *err)
{
    /* Only the model is read, so any run will do. */
    dt_draft draft = {0};
    dt_finished_run it;
    DT_TRY(dt_draft_set(&draft, "model", name, err));
    DT_TRY(dt_draft_set(&draft, "gpus", "1", err));
    DT_TRY(dt_draft_set(&draft, "seq_len", "1024", err));
    DT_TRY(dt_draft_finish(&draft, arena, &it, err));
    const dt_decoder *model = &it.run.model;
    dt_parameter_count count = dt_decoder_parameters(model, it.run.seq_len);
    dt_rows_text(rows, name);
    dt_rows_real(rows, 1e-9 * (double)count.total, 2);
    dt_rows_real(rows, 1e-9 * (double)count.active, 2);
    const int64_t sizes[] = {model->layers, model->hidden, model->heads, model->kv_heads,
                             model->experts};
    for (size_t k = 0; k < DT_COUNT(sizes); k++)
        dt_rows_integer(rows, sizes[k]);
    return DT_OK;
}

dt_status dt_list_models(dt_rows *out, dt_error *err)
{
    out->key = "models";
    dt_rows_columns(out, "model billions active_billions layers hidden heads kv_heads experts");
    dt_arena arena = {0};
    dt_status status = DT_OK;
    for (size_t k = 0; status == DT_OK && dt_model_name(k); k++)
        status = list_model(dt_model_name(k), &arena, out, err);
    dt_arena_free(&arena);
    return status;
}

dt_status dt_sort_fields(const char *const *fields, size_t count,
                         const char *texts[DT_RUN_FIELD_COUNT], dt_error *err)
{
    for (size_t k = 0; k < count; k++) {
        char name[64];
        const size_t length = strcspn(fields[k], "=");
        if (!fields[k][length])
            return DT_BAD_INPUT(err, "expected NAME=VALUE, such as gpus=8, not '%.100s'",
                                fields[k]);
        (void)snprintf(name, sizeof name, "%.*s", (int)dt_min((int64_t)length, sizeof name),
                       fields[k]);
        if (!fields[k][length + 1])
            return DT_BAD_INPUT(err, "%s needs a value", name);
        const dt_run_field *field = NULL;
        DT_TRY(dt_run_field_named(name, &field, err));
        texts[field - dt_run_fields] = fields[k] + length + 1;
    }
    return DT_OK;
}

static dt_status table_as_json(const dt_draft *draft, const dt_options *options, char **json,
                               dt_error *err)
{
    dt_rows rows = {0};
    dt_status status = dt_predict_table(draft, options, false, &rows, err);
    if (status == DT_OK)
        status = dt_result_text(dt_rows_write, &rows, json, err);
    dt_rows_free(&rows);
    return status;
}

dt_status dt_predict(const char *const *fields, size_t count, const dt_options *options,
                     char **json, dt_error *err)
{
    static const char *const known[] = {"db",  "links", "overlap-slowdown", "effort", "table",
                                        "job", NULL};
    options = dt_options_or_defaults(options);
    DT_TRY(dt_options_check_known(options, known, err));
    DT_TRY(dt_predict_check_options(options, err));
    const char *texts[DT_RUN_FIELD_COUNT] = {0};
    dt_draft draft;
    DT_TRY(dt_sort_fields(fields, count, texts, err));
    DT_TRY(dt_draft_read(texts, &draft, err));
    if (dt_options_text(options, "table"))
        return table_as_json(&draft, options, json, err);
    dt_predicted_run it = {0};
    dt_status status = dt_predicted_run_make(&draft, options, &it, err);
    if (status == DT_OK)
        status = dt_result_text(dt_predicted_run_write, &it, json, err);
    dt_predicted_run_free(&it);
    return status;
}
