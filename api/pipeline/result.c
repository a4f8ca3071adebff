#include "api/pipeline/pipeline.h"

#include "scheduler/pipeline/lower.h"

double dt_bubble_rate(const dt_pipeline_plan *plan)
{
    int64_t busy_ns = 0;
    for (uint32_t rank = 0; rank < plan->pipeline->rank_count; rank++)
        busy_ns = dt_max(busy_ns, plan->run.ranks[rank].busy_ns);
    int64_t step_ns = plan->run.step_ns;
    return step_ns ? (double)(step_ns - busy_ns) / (double)step_ns : 0;
}

const char *dt_placement_name(const dt_pipeline *pipeline)
{
    static const char *const names[] = {"loop", "v"};
    uint32_t ranks[DT_MAX_PIPELINE_STAGES];
    for (size_t k = 0; k < DT_COUNT(names); k++) {
        bool matches = dt_pipeline_place(names[k], pipeline->rank_count, pipeline->stage_count,
                                         ranks, NULL) == DT_OK;
        for (uint32_t stage = 0; matches && stage < pipeline->stage_count; stage++)
            matches = ranks[stage] == pipeline->stages[stage].rank;
        if (matches)
            return names[k];
    }
    return "explicit";
}

static void add_notes(dt_pipeline_result *result)
{
    const dt_pipeline_plan *plan = result->plan;
    const dt_pipeline *pipeline = plan->pipeline;
    bool splits_first_stage = false;
    int64_t lost_ns = 0;
    for (uint32_t k = 0; k < plan->timetable.starts[pipeline->rank_count]; k++) {
        dt_action action = plan->timetable.actions[k];
        const dt_stage *stage = &pipeline->stages[action.stage];
        if (action.kind != DT_INPUT_GRAD)
            continue;
        splits_first_stage |= action.stage == 0;
        lost_ns += dt_max(0, stage->input_ns + stage->weight_ns - stage->backward_ns);
    }
    for (size_t k = 0; k < DT_COUNT(result->source.layers.notes); k++)
        dt_notes_add_once(&result->notes, result->source.layers.notes[k]);
    const dt_stage *first = &pipeline->stages[0];
    if (splits_first_stage &&
        (first->input_ns || first->weight_grad_bytes < first->activation_bytes))
        dt_notes_add(&result->notes, "In PyTorch stage 0's I does nothing, and its W all the work; "
                                     "these costs say otherwise.");
    if (lost_ns)
        dt_notes_add(&result->notes,
                     "Splitting backwards into I and W adds %s of work over all ranks.",
                     dt_label_time(lost_ns).text);
    if (plan->limit_bytes != INT64_MAX && !plan->run.peak_bytes)
        dt_notes_add(&result->notes,
                     "No stage has activation bytes, so the limit made no difference.");
    else if (result->source.layers.count && !plan->run.peak_bytes)
        dt_notes_add(&result->notes, "No layer has activation bytes, so the peak is not known.");
    if (result->lowered && result->lowered_step_ns > plan->run.step_ns)
        dt_notes_add(&result->notes,
                     "If each rank's messages leave in order, late ones lengthen the step to %s; "
                     "'dovetail pipeline --lower' avoids that.",
                     dt_label_time(result->lowered_step_ns).text);
}

dt_status dt_pipeline_result_finish(dt_pipeline_result *result, dt_error *err)
{
    if (result->lowered)
        DT_TRY(dt_lowered_step(result->plan->pipeline, result->lowered, &result->lowered_step_ns,
                               err));
    add_notes(result);
    return DT_OK;
}

dt_status dt_pipeline_result_schedule(dt_pipeline_result *result, dt_error *err)
{
    const dt_pipeline_request *request = &result->source.request;
    dt_schedule_file *file = &result->file;
    DT_TRY(dt_pipeline_source_plan(&result->source, &result->plan, err));
    result->plan->has_waits = request->options->pytorch_needs_waits;
    if (request->lowers) {
        result->lowered = &file->timetable;
        DT_TRY(dt_pipeline_plan_lower(result->plan, &file->arena, &file->timetable, err));
    }
    return dt_pipeline_result_finish(result, err);
}

void dt_pipeline_result_free(dt_pipeline_result *result)
{
    dt_pipeline_plan_free(result->plan);
    dt_arena_free(&result->file.arena);
    dt_pipeline_free(result->source.pipeline);
    dt_arena_free(&result->source.layers.arena);
}

dt_status dt_pipeline_write_file(const void *context, size_t which, dt_output *output,
                                 dt_error *err)
{
    (void)err;
    const dt_pipeline_result *result = context;
    const dt_pipeline_plan *plan = result->plan;
    if (which == DT_PIPELINE_CSV_FILE)
        dt_timetable_write(plan->pipeline, result->lowered ? result->lowered : &plan->timetable,
                           output);
    else if (which == DT_PIPELINE_TRACE_FILE)
        dt_pipeline_write_trace(plan, output);
    else
        dt_pipeline_write(plan->pipeline, output);
    return DT_OK;
}
