/* What `dovetail layout --json` prints. docs/reference/commands.md lists the members. */
#include "api/layout/layout.h"

static void write_fields(const dt_training *run, dt_writer *writer)
{
    for (size_t k = 0; k < DT_RUN_FIELD_COUNT; k++)
        dt_run_field_write(&dt_run_fields[k], run, writer);
}

static void write_texts(const char *key, const char *const *texts, uint32_t count,
                        dt_writer *writer)
{
    dt_write_array(writer, key);
    for (uint32_t k = 0; k < count; k++)
        dt_write_string(writer, NULL, texts[k]);
    dt_write_array_end(writer);
}

static void write_settings(const dt_layout_space *space, const dt_trainer_settings *settings,
                           dt_writer *writer)
{
    dt_write_line(writer);
    if (!space->has_trainer) {
        dt_write_string(writer, "settings", NULL);
        return;
    }
    dt_write_object(writer, "settings");
    dt_write_string(writer, "trainer", dt_trainer_names[space->trainer]);
    dt_write_string(writer, "text", settings->text);
    write_texts("arguments", settings->arguments, settings->argument_count, writer);
    write_texts("notes", settings->notes, settings->note_count, writer);
    dt_write_object_end(writer);
}

/* The members are a row of `predict --table --json`, and then the search's own. */
static void write_layout(const dt_layouts *it, const char *key, const dt_listed_layout *layout,
                         dt_writer *writer)
{
    dt_write_line(writer);
    dt_write_object(writer, key);
    write_fields(&layout->run, writer);
    dt_write_line(writer);
    const dt_predicted_row row = dt_predicted_row_of(&layout->run, &layout->prediction);
    for (int k = 0; k < DT_PREDICTED_NUMBER_COUNT; k++)
        dt_write_double(writer, dt_predicted_columns[k].name, row.numbers[k]);
    dt_write_bool(writer, dt_predicted_columns[DT_PREDICTED_NUMBER_COUNT].name,
                  layout->prediction.fits);
    dt_write_double(writer, "predicted_tokens_per_s",
                    dt_run_figures_of(&layout->run, &layout->prediction).tokens_per_s);
    dt_write_bool(writer, "indistinguishable", layout->is_indistinguishable);
    dt_write_string(writer, "loses_because", layout->loses_because);
    write_settings(&it->request.space, &layout->settings, writer);
    dt_write_object_end(writer);
}

static void write_alternative(const dt_layout_alternative *it, dt_writer *writer)
{
    dt_write_line(writer);
    dt_write_object(writer, NULL);
    dt_write_string(writer, "change", it->change.text);
    dt_write_bool(writer, "fits", it->fits);
    dt_write_us(writer, "step_us", it->layout.step_ns);
    dt_write_integer(writer, "allocated_bytes", it->layout.allocated_bytes);
    dt_write_string(writer, "loses_because", it->loses_because);
    dt_write_object(writer, "run");
    write_fields(&it->layout.run, writer);
    dt_write_object_end(writer);
    dt_write_object_end(writer);
}

void dt_layouts_write(const void *result, dt_writer *writer)
{
    const dt_layouts *it = result;
    dt_write_array(writer, "layouts");
    for (size_t k = 0; k < it->count; k++)
        write_layout(it, NULL, &it->layouts[k], writer);
    dt_write_array_end(writer);
    dt_write_line(writer);
    dt_write_array(writer, "alternatives");
    for (size_t k = 0; k < it->alternative_count; k++)
        write_alternative(&it->alternatives[k], writer);
    dt_write_array_end(writer);
    dt_write_line(writer);
    dt_write_limit(writer, "fewest_gpus",
                   it->on_fewest_gpus ? it->on_fewest_gpus->run.cluster.gpus : INT64_MAX);
    if (it->on_fewest_gpus)
        write_layout(it, "on_fewest_gpus", it->on_fewest_gpus, writer);
    else
        dt_write_string(writer, "on_fewest_gpus", NULL);
    dt_write_line(writer);
    dt_write_assumed(&it->described, writer);
    dt_write_integer(writer, "predictions", it->predictions);
    dt_write_string(writer, "schedule_file", it->files.paths[0]);
    dt_notes_write(&it->notes, writer);
}
