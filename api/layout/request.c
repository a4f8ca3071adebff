/* Sorts a run's fields into those that describe the job, and those that narrow the search. */
#include "api/layout/layout.h"

#include "core/io/csv_table.h"

#include <inttypes.h>
#include <string.h>

enum { USUAL_TOP = 5, MOST_TOP = 50 };

/* False if the text names none. */
static bool find_trainer(const char *text, dt_trainer *out)
{
    for (dt_trainer trainer = 0; text && trainer < DT_TRAINER_COUNT; trainer++)
        if (strcmp(dt_heading_name(text).text, dt_trainer_names[trainer]) == 0) {
            *out = trainer;
            return true;
        }
    return false;
}

static dt_field_origin *origin_of(dt_field_origin *origins, const char *name)
{
    return &origins[dt_run_field_find(name) - dt_run_fields];
}

/* A trainer's name may stand for its framework, and a framework has a usual trainer. */
static dt_status read_trainer(const char *framework, const char *trainer, dt_layout_request *it,
                              dt_error *err)
{
    dt_layout_space *space = &it->space;
    dt_framework_kind *kind = &it->draft.run.framework;
    dt_field_origin *origin = origin_of(it->draft.origins, "framework");
    it->has_own_trainer = space->has_trainer = find_trainer(framework, &space->trainer);
    if (space->has_trainer) {
        *kind = dt_trainer_framework(space->trainer);
        *origin = DT_SAID;
    } else if (framework) {
        DT_TRY(dt_draft_set(&it->draft, "framework", framework, err));
    }
    if (!trainer) {
        if (!space->has_trainer)
            space->trainer = *kind == DT_MEGATRON ? DT_TRAINER_MEGATRON : DT_TRAINER_TORCHTITAN;
        space->has_trainer = dt_trainer_framework(space->trainer) == *kind;
        return DT_OK;
    }
    it->has_own_trainer = space->has_trainer = find_trainer(trainer, &space->trainer);
    if (!space->has_trainer)
        return strcmp(dt_heading_name(trainer).text, "none") == 0
                   ? DT_OK
                   : DT_BAD_INPUT(err,
                                  "--trainer '%.100s': expected megatron, torchtitan, train_step "
                                  "or none",
                                  trainer);
    if (framework && *kind != dt_trainer_framework(space->trainer))
        return DT_BAD_INPUT(err, "--trainer %s does not go with --framework %.100s; give only one",
                            dt_trainer_names[space->trainer], framework);
    *kind = dt_trainer_framework(space->trainer);
    *origin = DT_SAID;
    return DT_OK;
}

dt_status dt_layout_request_read(const char *const *texts, const dt_options *options,
                                 dt_layout_request *out, dt_error *err)
{
    *out = (dt_layout_request){.top = USUAL_TOP};
    dt_layout_space_init(&out->space);
    const dt_run_field *framework = dt_run_field_find("framework");
    for (size_t k = 0; k < DT_RUN_FIELD_COUNT; k++) {
        const dt_choice choice = dt_layout_space_choice(&out->space, &dt_run_fields[k]);
        if (texts[k] && choice < DT_CHOICE_COUNT)
            DT_TRY(dt_layout_space_narrow(&out->space, choice, texts[k], err));
        else if (texts[k] && &dt_run_fields[k] != framework)
            DT_TRY(dt_draft_set(&out->draft, dt_run_fields[k].name, texts[k], err));
    }
    DT_TRY(read_trainer(texts[framework - dt_run_fields], dt_options_text(options, "trainer"), out,
                        err));
    DT_TRY(dt_option_whole("top", dt_options_text(options, "top"), 1, MOST_TOP, &out->top, err));
    if (!out->draft.run.cluster.gpus)
        return DT_BAD_INPUT(err, "gpus is missing; give the number of GPUs to lay the run out on");
    if (options->limit_kind == DT_LIMIT_BYTES && options->limit_bytes < DT_MILLION)
        return DT_BAD_INPUT(err,
                            "--memory-limit '%.40s' is %" PRId64 " bytes; give a unit, as in 70GiB",
                            dt_options_text(options, "memory-limit"), options->limit_bytes);
    if (dt_options_text(options, "schedule-file") &&
        !(out->space.has_trainer && out->space.trainer == DT_TRAINER_TORCHTITAN))
        return DT_BAD_INPUT(err, "--schedule-file goes only with the trainer torchtitan; for "
                                 "another, 'dovetail pipeline' writes schedules");
    out->has_own_trainer |= dt_options_text(options, "schedule-file") != NULL;
    return DT_OK;
}

/* Steps can be compared only if their batches are equal. This one lets every layout have a
 * microbatch on each rank. */
static int64_t usual_batch(const dt_layout_space *space, int64_t gpus)
{
    const dt_listed_values *sizes = &space->listed[DT_CHOOSE_MICROBATCH];
    int64_t multiple = 1;
    for (size_t k = 0; k < sizes->count && multiple <= space->fields[DT_CHOOSE_MICROBATCH]->most;
         k++)
        multiple *= sizes->values[k] / dt_max(dt_gcd(multiple, sizes->values[k]), 1);
    return dt_min(gpus * multiple, DT_MAX_STEP_TOKENS);
}

void dt_layout_request_resize(const dt_layout_request *request, int64_t gpus, dt_training *run)
{
    const int64_t batch = request->draft.run.global_batch;
    run->cluster.gpus = run->dp_shard = gpus;
    run->global_batch = batch ? batch : usual_batch(&request->space, gpus);
}

/* The defaults and the model's checks are those of the same run on one GPU. */
dt_status dt_layout_request_describe(const dt_layout_request *request, dt_arena *arena,
                                     dt_finished_run *out, dt_error *err)
{
    dt_draft alone = request->draft;
    DT_TRY(dt_draft_set(&alone, "gpus", "1", err));
    DT_TRY(dt_draft_set(&alone, "global_batch", "1", err));
    DT_TRY(dt_draft_finish(&alone, arena, out, err));
    if (request->draft.run.global_batch > DT_MAX_STEP_TOKENS / out->run.seq_len)
        return DT_BAD_INPUT(err,
                            "global_batch %" PRId64 " makes a step of more than the limit of 268 "
                            "million tokens; it counts sequences, not tokens",
                            request->draft.run.global_batch);
    dt_layout_request_resize(request, request->draft.run.cluster.gpus, &out->run);
    *origin_of(out->origins, "global_batch") =
        request->draft.run.global_batch ? DT_SAID : DT_ASSUMED;
    for (dt_choice choice = 0; choice < DT_CHOICE_COUNT; choice++)
        out->origins[request->space.fields[choice] - dt_run_fields] = DT_NOT_SAID;
    return DT_OK;
}
