#include "api/predict/whole_step.h"
#include "api/trainers/adapter.h"
#include "core/pipeline/pipeline_files.h"
#include "core/training/fields.h"

#include <stdlib.h>
#include <string.h>

const char *const dt_trainer_names[] = {"megatron", "torchtitan", "train_step", NULL};

static const dt_trainer_adapter *const adapters[DT_TRAINER_COUNT] = {
    &dt_megatron_adapter, &dt_torchtitan_adapter, &dt_train_step_adapter};

dt_framework_kind dt_trainer_framework(dt_trainer trainer)
{
    return adapters[trainer]->framework;
}

dt_status dt_trainer_check(dt_trainer trainer, const dt_training *run, dt_error *err)
{
    const dt_trainer_adapter *adapter = adapters[trainer];
    const dt_trainer_rule rule =
        run->framework == adapter->framework
            ? adapter->find_refusal(run)
            : (dt_trainer_rule){true, "framework", "it follows the rules of another"};
    if (!rule.refuses)
        return DT_OK;
    if (!err)
        return DT_ERR_INPUT;
    dt_label value;
    return DT_BAD_INPUT(err, "%s cannot run %s %s: %s", dt_trainer_names[trainer], rule.field,
                        dt_run_field_text(dt_run_field_find(rule.field), run, &value), rule.reason);
}

/* Moves a memory output's text to the arena, and frees the output. */
static dt_status keep_text(dt_output *output, dt_arena *arena, const char **out, dt_error *err)
{
    char *text = NULL;
    DT_TRY(dt_output_take_text(output, DT_OK, &text, err));
    *out = dt_arena_text(arena, text, strlen(text));
    free(text);
    return DT_OK;
}

static dt_status write_schedule(const dt_training *run, dt_arena *arena, const char **out,
                                dt_error *err)
{
    dt_pipeline pipeline = {.rank_count = (uint32_t)run->pp,
                            .stage_count = (uint32_t)dt_training_stage_count(run),
                            .microbatch_count = (uint32_t)dt_training_microbatches(run)};
    pipeline.stages = DT_NEW(arena, dt_stage, pipeline.stage_count);
    if (!pipeline.stages)
        return DT_NO_MEMORY(err);
    for (uint32_t stage = 0; stage < pipeline.stage_count; stage++)
        pipeline.stages[stage].rank = stage % pipeline.rank_count;
    dt_timetable timetable;
    DT_TRY(dt_named_build(dt_own_schedule(run), &pipeline, arena, &timetable, err));
    dt_output *output = dt_output_to_memory();
    if (!output)
        return DT_NO_MEMORY(err);
    dt_timetable_write(&pipeline, &timetable, output);
    return keep_text(output, arena, out, err);
}

/* Moves a list to the arena. */
static const char *const *keep_list(dt_setting_texts texts, dt_arena *arena, uint32_t *count)
{
    const char **kept = DT_NEW(arena, const char *, texts.count);
    for (size_t k = 0; kept && k < texts.count; k++)
        kept[k] = texts.items[k];
    *count = (uint32_t)texts.count;
    free((void *)texts.items);
    return kept;
}

dt_status dt_trainer_settings_make(dt_trainer trainer, dt_settings_request request, dt_arena *arena,
                                   dt_trainer_settings *out, dt_error *err)
{
    const dt_training *run = request.run;
    DT_TRY(dt_trainer_check(trainer, run, err));
    dt_settings_writer writer = {.run = run,
                                 .schedule_path = request.schedule_path,
                                 .memory_limit_bytes = request.memory_limit_bytes,
                                 .text = dt_output_to_memory(),
                                 .arena = arena};
    if (!writer.text)
        return DT_NO_MEMORY(err);
    adapters[trainer]->write(&writer);
    if (run->async_tp && run->tp > run->cluster.gpus_per_host)
        dt_settings_note(&writer, "async_tp works only if NVLink joins all the ranks of tp.");

    dt_trainer_settings settings = {0};
    settings.arguments = keep_list(writer.arguments, arena, &settings.argument_count);
    settings.notes = keep_list(writer.notes, arena, &settings.note_count);
    DT_TRY(keep_text(writer.text, arena, &settings.text, err));
    if (writer.names_schedule_file)
        DT_TRY(write_schedule(run, arena, &settings.schedule_csv, err));
    if (arena->failed)
        return DT_NO_MEMORY(err);
    *out = settings;
    return DT_OK;
}
