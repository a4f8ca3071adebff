#include "core/training/draft.h"

#include "core/io/csv_table.h"
#include "core/training/config.h"
#include "core/training/finish.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

dt_status dt_draft_set_field(dt_draft *draft, const dt_run_field *field, const char *text,
                             const dt_decimal *number, dt_error *err)
{
    if (!*text)
        return DT_OK;
    dt_status status = dt_run_field_parse(field, text, number, &draft->run, err);
    if (status != DT_OK) {
        dt_error_prefix(err, "%s", field->name);
        return status;
    }
    draft->origins[field - dt_run_fields] = DT_SAID;
    if (field->offset == offsetof(dt_training, schedule))
        draft->is_interleaved = strstr(dt_heading_name(text).text, "interleaved") != NULL;
    return DT_OK;
}

dt_status dt_run_field_named(const char *name, const dt_run_field **out, dt_error *err)
{
    if ((*out = dt_run_field_find(name)))
        return DT_OK;
    dt_status status = DT_BAD_INPUT(err, "a run has no field '%.100s'", name);
    const char *meant = dt_run_field_meant(name);
    if (meant)
        dt_error_append(err, "; did you mean %s?", meant);
    return status;
}

dt_status dt_draft_set(dt_draft *draft, const char *name, const char *text, dt_error *err)
{
    const dt_run_field *field = NULL;
    DT_TRY(dt_run_field_named(name, &field, err));
    dt_decimal number;
    const char *rest = dt_decimal_parse(text, &number);
    return dt_draft_set_field(draft, field, text, rest && !*rest ? &number : NULL, err);
}

dt_status dt_draft_read(const char *const *texts, dt_draft *out, dt_error *err)
{
    *out = (dt_draft){0};
    for (size_t k = 0; k < DT_RUN_FIELD_COUNT; k++)
        if (texts[k])
            DT_TRY(dt_draft_set(out, dt_run_fields[k].name, texts[k], err));
    return DT_OK;
}

void dt_draft_overlay(dt_draft *draft, const dt_draft *over)
{
    for (size_t i = 0; i < DT_RUN_FIELD_COUNT; i++) {
        if (over->origins[i] == DT_NOT_SAID)
            continue;
        dt_run_field_copy(&dt_run_fields[i], &over->run, &draft->run);
        draft->origins[i] = over->origins[i];
        if (dt_run_fields[i].offset == offsetof(dt_training, schedule))
            draft->is_interleaved = over->is_interleaved;
    }
}

dt_field_origin *dt_origin_of(dt_finished_run *finished, const void *member)
{
    const size_t offset = (size_t)((const char *)member - (const char *)&finished->run);
    size_t i = 0;
    while (i + 1 < DT_RUN_FIELD_COUNT && dt_run_fields[i].offset != offset)
        i++;
    assert(dt_run_fields[i].offset == offset);
    return &finished->origins[i];
}

void dt_finished_note(dt_finished_run *finished, const char *note)
{
    if (!note)
        return;
    assert(finished->note_count < DT_MAX_RUN_NOTES);
    finished->notes[finished->note_count++] = note;
}

/* Leaves `*out` alone if the run's model is only a label. A bare name is a built-in model's before
 * it is a file's, but "meta-llama/Llama-3.1-8B" may well be a folder with a changed copy. */
static dt_status find_model(const dt_training *run, dt_arena *arena, dt_model *out, dt_error *err)
{
    const dt_model *built_in = dt_model_find(run->name);
    const bool has_sizes = run->model.layers && run->model.hidden && run->model.heads;
    if ((!built_in || strchr(run->name, '/')) && dt_config_exists(run->name))
        return dt_config_load(run->name, arena, out, err);
    if (built_in) {
        *out = *built_in;
        return DT_OK;
    }
    struct stat entry;
    if (!has_sizes && stat(run->name, &entry) == 0 && S_ISDIR(entry.st_mode))
        return DT_BAD_INPUT(err, "the folder '%.200s' has no config.json", run->name);
    const bool is_path = strchr("./", run->name[0]) || strstr(run->name, ".json");
    if (is_path)
        return dt_config_load(run->name, arena, out, err);
    return has_sizes ? DT_OK : dt_model_refuse(run->name, err);
}

static void take_model(const dt_model *model, dt_finished_run *finished)
{
    dt_training *run = &finished->run;
    const dt_training source = {.model = model->sizes};
    run->name = model->name;
    for (size_t i = 0; dt_run_fields[i].group == DT_OF_MODEL; i++) {
        dt_label buffer;
        const char *text = dt_run_field_text(&dt_run_fields[i], &source, &buffer);
        if (finished->origins[i] == DT_NOT_SAID && text && strcmp(text, "0") != 0) {
            dt_run_field_copy(&dt_run_fields[i], &source, run);
            finished->origins[i] = DT_FROM_MODEL;
        }
    }
    if (model->positions && !run->seq_len) {
        run->seq_len = model->positions;
        *dt_origin_of(finished, &run->seq_len) = DT_ASSUMED;
    }
    for (size_t i = 0; i < DT_COUNT(model->notes); i++)
        dt_finished_note(finished, model->notes[i]);
}

static void note_sequence(const dt_model *model, dt_arena *arena, dt_finished_run *finished)
{
    const dt_training *run = &finished->run;
    char note[200] = "";
    if (model->window && model->window < run->seq_len)
        (void)snprintf(note, sizeof note,
                       "The sliding window of %" PRId64 " tokens is not counted: attention is "
                       "costed over the whole sequence, which is slower.",
                       model->window);
    else if (model->positions && model->positions != run->seq_len && !run->model.rope)
        (void)snprintf(note, sizeof note,
                       "The model has %" PRId64 " learned positions; seq_len of them are counted.",
                       model->positions);
    if (note[0])
        dt_finished_note(finished, dt_arena_text(arena, note, strlen(note)));
}

dt_status dt_draft_finish(const dt_draft *draft, dt_arena *arena, dt_finished_run *out,
                          dt_error *err)
{
    dt_finished_run finished = {.run = draft->run};
    memcpy(finished.origins, draft->origins, sizeof finished.origins);
    dt_model model = {0};
    if (draft->run.name)
        DT_TRY(find_model(&draft->run, arena, &model, err));
    if (model.name)
        take_model(&model, &finished);
    DT_TRY(dt_fill_model(&finished, err));
    DT_TRY(dt_fill_layout(&finished, draft->is_interleaved, err));
    DT_TRY(dt_training_check(&finished.run, err));
    note_sequence(&model, arena, &finished);
    if (dt_batch_seems_tokens(&finished.run))
        dt_finished_note(&finished, "A step has over 268 million tokens, which is unusual: "
                                    "global_batch and microbatch count sequences, not tokens.");
    if (arena->failed)
        return DT_NO_MEMORY(err);

    for (size_t i = 0; i < DT_RUN_FIELD_COUNT; i++) {
        dt_field_origin *origin = &finished.origins[i];
        if (*origin == DT_NOT_SAID ||
            (*origin == DT_ASSUMED && !dt_run_field_applies(&dt_run_fields[i], &finished.run)))
            *origin = DT_IMPLIED;
    }
    *out = finished;
    return DT_OK;
}
