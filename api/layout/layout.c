#include "api/layout/layout.h"

#include <inttypes.h>
#include <string.h>

/* Of a search at effort 1, as dt_predictor counts work. It takes about a minute. */
static const int64_t USUAL_WORK = 60000000;
/* Predicted peaks are off by about as much; the benchmarks give the figures. */
enum { TIGHT_MEMORY_PERCENT = 5 };

static int64_t allowance(const dt_layouts *it)
{
    const int effort = it->options->effort;
    return effort ? effort * USUAL_WORK : USUAL_WORK / 20;
}

/* Gives the space its run, on a cluster that the measured runs may complete. */
static dt_status settle(dt_layouts *it, dt_error *err)
{
    DT_TRY(dt_layout_request_describe(&it->request, &it->arena, &it->described, err));
    dt_finished_run settled = it->described;
    dt_least_correction least;
    DT_TRY(dt_corrector_settle(it->corrector, &settled, &least, err));
    DT_TRY(dt_layout_searcher_open(&settled.run, it->options, it->database, it->corrector,
                                   &it->searcher, err));
    it->searcher.least = least;
    it->request.space.base = it->searcher.predictor.run;
    const dt_device *device = &it->searcher.predictor.estimator.device;
    if (!dt_device_memory_bytes(device))
        return DT_BAD_INPUT(err, "the memory of the device '%.80s' is not known; give --memory-gb",
                            device->id.name);
    return DT_OK;
}

/* Flags that leave no layout */

static dt_status refuse_space(const dt_layout_space *space, const dt_error *why, dt_error *err)
{
    const dt_training *run = &space->base;
    if (why->message[0])
        return DT_BAD_INPUT(err, "no layout is possible: %s", why->message);
    dt_status status =
        DT_BAD_INPUT(err, "no layout is possible on %" PRId64 " GPUs", run->cluster.gpus);
    const char *joint = " with ";
    for (dt_choice choice = 0; choice < DT_CHOICE_COUNT; choice++)
        for (size_t k = 0; k < space->listed[choice].count; k++) {
            dt_label buffer;
            dt_error_append(
                err, "%s%s%s%s", k ? "" : joint, k ? " or" : space->fields[choice]->name, " ",
                dt_layout_space_text(space, choice, space->listed[choice].values[k], &buffer));
            joint = ", ";
        }
    dt_error_append(
        err,
        ": dp_shard x dp_replicate x tp x cp x pp must be gpus, ep must divide gpus / pp, "
        "and microbatch x dp_shard x dp_replicate must divide global_batch %" PRId64,
        run->global_batch);
    return status;
}

static bool is_possible(const dt_layout_space *space, dt_error *why)
{
    return dt_layout_space_can_finish(space, DT_CHOOSE_TP, &space->base, why);
}

static void note_unused_values(dt_layouts *it)
{
    const dt_layout_space *space = &it->request.space;
    dt_error unused = {0}, why;
    for (dt_choice choice = 0; choice < DT_CHOICE_COUNT; choice++)
        for (size_t k = 0; space->listed[choice].count > 1 && k < space->listed[choice].count;
             k++) {
            dt_layout_space fixed = *space;
            dt_label buffer;
            dt_layout_space_fix(&fixed, choice, space->listed[choice].values[k]);
            if (is_possible(&fixed, &why))
                continue;
            dt_error_append(
                &unused, "%s--%s %s", unused.message[0] ? ", " : "", space->fields[choice]->flag,
                dt_layout_space_text(space, choice, space->listed[choice].values[k], &buffer));
        }
    if (unused.message[0])
        dt_notes_add(&it->notes, "No layout is possible with %.300s; give one alone to see why.",
                     unused.message);
}

/* A trainer that the user did not name gives way to flags that it cannot run. */
static dt_status check_space(dt_layouts *it, dt_error *err)
{
    dt_layout_space *space = &it->request.space;
    dt_layout_space without_trainer = *space;
    without_trainer.has_trainer = false;
    dt_error why;
    if (!is_possible(&without_trainer, &why))
        return refuse_space(space, &why, err);
    if (!is_possible(space, &why)) {
        if (it->request.has_own_trainer)
            return DT_BAD_INPUT(err, "%s; --trainer none searches without settings", why.message);
        dt_notes_add(&it->notes, "There are no settings to paste, since %.300s.", why.message);
        space->has_trainer = false;
    }
    note_unused_values(it);
    return DT_OK;
}

/* The answer */

/* Predicts the layout once more, this time with its notes. */
static dt_status list_layout(dt_layouts *it, const dt_found_layout *found,
                             const char *schedule_path, dt_listed_layout *out, dt_error *err)
{
    dt_finished_run described = it->described;
    described.run = found->run;
    described.run.cluster = it->described.run.cluster;
    described.run.cluster.gpus = found->run.cluster.gpus;
    dt_run_correction correction;
    DT_TRY(
        dt_corrector_predict(it->corrector, &described, false, &out->prediction, &correction, err));
    DT_TRY(dt_assume_hardware(&out->prediction, &it->arena, &described, err));
    out->run = described.run;
    dt_run_correction_note(&correction, &out->prediction.notes);
    const dt_layout_space *space = &it->request.space;
    const dt_settings_request request = {&out->run, schedule_path, found->room_bytes};
    return space->has_trainer
               ? dt_trainer_settings_make(space->trainer, request, &it->arena, &out->settings, err)
               : DT_OK;
}

static dt_status write_schedule(const void *result, size_t which, dt_output *output, dt_error *err)
{
    (void)which;
    (void)err;
    dt_output_text(output, ((const dt_layouts *)result)->layouts->settings.schedule_csv);
    return DT_OK;
}

static void note_best(dt_layouts *it, const dt_listed_layout *best, const dt_layout_search *search)
{
    const dt_prediction *prediction = &best->prediction;
    for (int k = 0; k < prediction->notes.count; k++)
        dt_notes_add_once(&it->notes, prediction->notes.texts[k]);
    const int64_t spare_bytes = dt_prediction_room_bytes(prediction) - prediction->allocated_bytes;
    if (100 * spare_bytes < TIGHT_MEMORY_PERCENT * prediction->device_bytes)
        dt_notes_add(&it->notes,
                     "The best leaves only %s of memory. To keep some spare, give a "
                     "--memory-limit such as -10%%.",
                     dt_label_bytes(spare_bytes).text);
    if (dt_options_limit_bytes(it->options, prediction->device_bytes, 0) > prediction->device_bytes)
        dt_notes_add(&it->notes,
                     "--memory-limit is above the device's memory, and changes nothing; "
                     "--memory-gb describes a larger device.");
    if (search->is_cut_short && search->unsearched_ns < prediction->step_ns)
        dt_notes_add(
            &it->notes,
            "The search stopped at its limit of work, and a layout that it left may have a "
            "step up to %d%% shorter. Raise --effort, or fix some choices.",
            100 - (int)(100 * search->unsearched_ns / prediction->step_ns));
}

static dt_status list_layouts(dt_layouts *it, const dt_layout_search *search, dt_error *err)
{
    const dt_found_layout *best = search->found;
    if (!(it->layouts = DT_NEW(&it->arena, dt_listed_layout, search->count)))
        return DT_NO_MEMORY(err);
    for (; it->count < search->count; it->count++) {
        const dt_found_layout *found = &search->found[it->count];
        dt_listed_layout *listed = &it->layouts[it->count];
        DT_TRY(list_layout(it, found, found == best ? it->files.paths[0] : NULL, listed, err));
        listed->is_indistinguishable =
            found != best && 100 * found->step_ns < (100 + DT_RESOLUTION_PERCENT) * best->step_ns;
        listed->loses_because = found == best ? NULL : dt_layout_loss(found, best, &it->arena);
    }
    note_best(it, it->layouts, search);
    /* Against a layout that may not be the best, an alternative need not lose. */
    return search->is_cut_short ? DT_OK : dt_layouts_compare(it, best, allowance(it) / 200, err);
}

static dt_layout_search new_search(const dt_layouts *it, dt_found_layout *found, size_t wanted)
{
    return (dt_layout_search){found, wanted, it->searcher.predictor.work + allowance(it),
                              .count = 0};
}

/* If the work runs out before a layout is found, any that fits has to do. */
static dt_status search_space(dt_layouts *it, const dt_layout_space *space,
                              dt_layout_search *search, dt_error *err)
{
    DT_TRY(dt_layouts_search(&it->searcher, space, search, err));
    if (search->count || !search->is_cut_short)
        return DT_OK;
    dt_layout_search any = new_search(it, search->found, 0);
    DT_TRY(dt_layouts_search(&it->searcher, space, &any, err));
    search->count = any.count;
    if (any.count || !any.is_cut_short)
        return DT_OK;
    return DT_FAIL(err, DT_ERR_INFEASIBLE,
                   "the search reached its limit of work before it found a layout that fits; "
                   "raise --effort, or fix some choices");
}

/* It may be only the trainer's rules that keep every layout from fitting. */
static dt_status search_without_trainer(dt_layouts *it, dt_layout_search *search, dt_error *err)
{
    dt_layout_space *space = &it->request.space, without_trainer = *space;
    without_trainer.has_trainer = false;
    dt_layout_search any = new_search(it, search->found, 0);
    DT_TRY(dt_layouts_search(&it->searcher, &without_trainer, &any, err));
    dt_error why;
    if (!any.count || dt_trainer_check(space->trainer, &any.found->run, &why) == DT_OK)
        return DT_OK;
    if (it->request.has_own_trainer) {
        dt_notes_add(&it->notes, "With --trainer none a layout fits on these GPUs, but %.300s.",
                     why.message);
        return DT_OK;
    }
    dt_notes_add(&it->notes,
                 "There are no settings to paste, since of the layouts that fit, %.300s.",
                 why.message);
    space->has_trainer = false;
    *search = new_search(it, search->found, search->wanted);
    return search_space(it, space, search, err);
}

/* Up to one host any number of GPUs will do, and beyond that only whole hosts. */
static dt_status find_fewest_gpus(dt_layouts *it, dt_error *err)
{
    const int64_t host = it->request.space.base.cluster.gpus_per_host;
    const int64_t most = dt_run_field_find("gpus")->most;
    dt_layout_space space = it->request.space;
    dt_found_layout found;
    dt_layout_search search = new_search(it, &found, 0);
    int64_t gpus = 0;
    while (!search.count && !search.is_cut_short && gpus + host <= most) {
        gpus += gpus < host ? 1 : host;
        dt_layout_request_resize(&it->request, gpus, &space.base);
        DT_TRY(dt_layouts_search(&it->searcher, &space, &search, err));
    }
    if (!search.count) {
        dt_notes_add(&it->notes,
                     "No layout fits on any number of GPUs up to %" PRId64 "%s. Fix fewer choices, "
                     "or try a shorter --seq-len or %s.",
                     gpus, search.is_cut_short ? ", where the search stopped" : "",
                     it->options->limit_kind ? "a higher --memory-limit"
                                             : "a device with more memory");
        return DT_OK;
    }
    search = new_search(it, &found, 1);
    DT_TRY(search_space(it, &space, &search, err));
    if (!(it->on_fewest_gpus = DT_NEW(&it->arena, dt_listed_layout, 1)))
        return DT_NO_MEMORY(err);
    DT_TRY(list_layout(it, &found, NULL, it->on_fewest_gpus, err));
    note_best(it, it->on_fewest_gpus, &search);
    return DT_OK;
}

static void note_request(dt_layouts *it)
{
    for (int k = 0; k < it->described.note_count; k++)
        dt_notes_add_once(&it->notes, it->described.notes[k]);
    dt_notes_add_once(&it->notes,
                      dt_missing_database_note(!dt_database_exists(it->database), it->options));
    if (it->count && it->layouts->settings.schedule_csv)
        return;
    if (it->files.paths[0])
        dt_notes_add(&it->notes, "No schedule file was written, since %s.",
                     it->count ? "the best layout has no pipeline" : "no layout fits");
    it->files.paths[0] = NULL;
}

static dt_status answer(dt_layouts *it, dt_error *err)
{
    const size_t top = (size_t)it->request.top;
    dt_layout_search search = new_search(it, DT_NEW(&it->arena, dt_found_layout, top), top);
    if (!search.found)
        return DT_NO_MEMORY(err);
    DT_TRY(search_space(it, &it->request.space, &search, err));
    if (!search.count && it->request.space.has_trainer)
        DT_TRY(search_without_trainer(it, &search, err));
    DT_TRY(search.count ? list_layouts(it, &search, err) : find_fewest_gpus(it, err));
    note_request(it);
    it->predictions = it->searcher.predictions;
    const dt_estimator *estimator = &it->searcher.predictor.estimator;
    const dt_prediction hardware = {.device = estimator->device, .network = estimator->network};
    it->described.run.cluster.device = it->request.space.base.cluster.device;
    return dt_assume_hardware(&hardware, &it->arena, &it->described, err);
}

dt_status dt_layouts_make(const char *const *texts, const dt_options *options, dt_layouts *out,
                          dt_error *err)
{
    out->options = options;
    out->files =
        (dt_files){{dt_options_text(options, "schedule-file")}, write_schedule, .result = out};
    DT_TRY(dt_layout_request_read(texts, options, &out->request, err));
    const dt_training *said = &out->request.draft.run;
    const char *const inputs[] = {said->name, said->cluster.device, said->cluster.network};
    DT_TRY(dt_files_check(&out->files, (dt_paths){inputs, DT_COUNT(inputs)}, options, err));
    DT_TRY(dt_database_open(options->database, DT_DATABASE_READ, &out->database, err));
    DT_TRY(dt_corrector_open(options, out->database, &out->corrector, err));
    DT_TRY(settle(out, err));
    DT_TRY(check_space(out, err));
    return answer(out, err);
}

void dt_layouts_free(dt_layouts *it)
{
    dt_layout_searcher_close(&it->searcher);
    dt_corrector_close(it->corrector);
    dt_database_close(it->database);
    dt_arena_free(&it->arena);
}

dt_status dt_choose_layout(const char *const *fields, size_t count, const dt_options *options,
                           char **json, dt_error *err)
{
    static const char *const known[] = {"db",           "links",         "overlap-slowdown",
                                        "effort",       "top",           "trainer",
                                        "memory-limit", "schedule-file", NULL};
    options = dt_options_or_defaults(options);
    DT_TRY(dt_options_check_known(options, known, err));
    const char *texts[DT_RUN_FIELD_COUNT] = {0};
    DT_TRY(dt_sort_fields(fields, count, texts, err));
    dt_layouts it = {0};
    dt_status status = dt_layouts_make(texts, options, &it, err);
    if (status == DT_OK)
        status = dt_deliver(&it.files, dt_layouts_write, json, err);
    dt_layouts_free(&it);
    return status;
}
