#include "api/explain/explain.h"

#include <stdlib.h>

static const char *const table_keys[DT_EXPLAIN_TABLE_COUNT] = {
    [DT_TABLE_WHAT_IFS] = "what_if",
    [DT_TABLE_CHANGES] = "changes",
    [DT_TABLE_OPERATOR_CHANGES] = "operator_changes",
    [DT_TABLE_COLLECTIVES] = "collectives",
    [DT_TABLE_LATE_RANKS] = "late_ranks",
    [DT_TABLE_SLOW_KERNELS] = "slow_kernels",
    [DT_TABLE_STEPS] = "steps",
};

dt_status dt_explanation_make(const dt_explain_task *task, dt_explanation *out, dt_error *err)
{
    const dt_options *options = task->options;
    const char *against = dt_options_text(options, "against");
    dt_explain_task later = *task;
    later.paths = (dt_paths){&against, 1};
    for (size_t k = 0; k < DT_COUNT(table_keys); k++)
        out->tables[k].key = table_keys[k];
    DT_TRY(dt_explain_check(options, err));
    if (task->outputs)
        DT_TRY(dt_files_check(task->outputs, later.paths, options, err));
    DT_TRY(dt_explain_load(task, against ? "Before: " : "", &out->run, &out->notes, err));
    if (against)
        DT_TRY(dt_explain_load(&later, "After: ", &out->after, &out->notes, err));
    if (task->progress)
        task->progress(task->context, true, "Replaying");
    DT_TRY(dt_explain_what_ifs(out, options, err));
    DT_TRY(dt_explain_slow_kernels(out, options, err));
    dt_explain_tabulate(out);
    if (against)
        dt_explain_compare(out);
    if (out->arena.failed)
        return DT_NO_MEMORY(err);
    dt_explain_conclude(out);
    for (size_t k = 0; k < DT_COUNT(table_keys); k++)
        DT_TRY(dt_rows_status(&out->tables[k], err));
    return DT_OK;
}

void dt_explanation_free(dt_explanation *explanation)
{
    dt_recorded_job_free(&explanation->run.job);
    dt_recorded_job_free(&explanation->after.job);
    for (size_t k = 0; k < DT_COUNT(table_keys); k++)
        dt_rows_free(&explanation->tables[k]);
    dt_arena_free(&explanation->arena);
}

static void write_run(const dt_explained_run *run, dt_writer *writer)
{
    const dt_job_trace *trace = &run->job.trace;
    dt_write_integer(writer, "ranks", run->job.rank_count);
    dt_write_limit(writer, "world_size", run->world_size > 0 ? run->world_size : INT64_MAX);
    dt_write_string(writer, "device", dt_job_trace_spell(trace, trace->ranks.items[0].device));
    dt_write_us(writer, "step_us", run->mean.step_ns);
    dt_write_us(writer, "median_step_us", run->median_ns);
    dt_write_object(writer, "parts");
    for (int part = 0; part < DT_PART_COUNT; part++) {
        if (part == DT_PART_WAITING && run->mean.is_wait_unknown)
            dt_write_string(writer, dt_time_part_names[part].key, NULL);
        else
            dt_write_us(writer, dt_time_part_names[part].key, run->mean.parts_ns[part]);
    }
    dt_write_object_end(writer);
}

static void write_replay(const dt_explanation *it, dt_writer *writer)
{
    dt_write_object(writer, "replay");
    if (it->replayed_ns[0]) {
        dt_write_us(writer, "step_us", it->replayed_mean_ns);
        dt_write_us(writer, "error_us", it->error_ns);
    } else {
        dt_write_string(writer, "step_us", NULL);
        dt_write_string(writer, "error_us", NULL);
    }
    dt_write_us(writer, "unexplained_us", it->unexplained_ns);
    dt_write_string(writer, "refusal", it->refusal[0] ? it->refusal : NULL);
    dt_write_object_end(writer);
}

void dt_explanation_write(const void *explanation, dt_writer *writer)
{
    const dt_explanation *it = explanation;
    dt_write_array(writer, "conclusions");
    for (int k = 0; k < it->conclusions.count; k++)
        dt_write_string(writer, NULL, it->conclusions.texts[k]);
    dt_write_array_end(writer);
    dt_write_string(writer, "limit", it->limit);
    write_run(&it->run, writer);
    write_replay(it, writer);
    if (it->after.job.rank_count) {
        dt_write_object(writer, "against");
        write_run(&it->after, writer);
        dt_write_object_end(writer);
    }
    for (size_t k = 0; k < DT_COUNT(table_keys); k++)
        dt_rows_write_list(&it->tables[k], writer);
    dt_notes_write(&it->notes, writer);
}

dt_status dt_explain(const char *const *paths, size_t count, const dt_options *options, char **json,
                     dt_error *err)
{
    static const char *const known[] = {"what-if", "against", "device", NULL};
    options = dt_options_or_defaults(options);
    DT_TRY(dt_options_check_known(options, known, err));
    dt_explanation *it = calloc(1, sizeof *it);
    if (!it)
        return DT_NO_MEMORY(err);
    dt_status status =
        dt_explanation_make(&(dt_explain_task){{paths, count}, .options = options}, it, err);
    if (status == DT_OK)
        status = dt_result_text(dt_explanation_write, it, json, err);
    dt_explanation_free(it);
    free(it);
    return status;
}
