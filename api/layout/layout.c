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
            dt_training listed = *run;
            dt_label buffer;
            dt_run_field_set_number(space->fields[choice], space->listed[choice].values[k],
                                    &listed);
            dt_error_append(err, "%s%s%s%s", k ? "" : joint,
                            k ? " or" : space->fields[choice]->name, " ",
                            dt_run_field_text(space->fields[choice], &listed, &buffer));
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
            dt_run_field_set_number(space->fields[choice], fixed.listed[choice].values[0],
                                    &fixed.base);
            dt_error_append(&unused, "%s--%s %s", unused.message[0] ? ", " : "",
                            space->fields[choice]->flag,
                            dt_run_field_text(space->fields[choice], &fixed.base, &buffer));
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
        if (it->request.has_own_trainer || dt_options_text(it->options, "schedule-file"))
            return DT_BAD_INPUT(err, "%s; --trainer none searches without settings", why.message);
        dt_notes_add(&it->notes, "There are no settings to paste, since %.300s.", why.message);
        space->has_trainer = false;
    }
    note_unused_values(it);
    return DT_OK;
}

/* The answer */

/* Predicts the layout once more, this time with its notes. */
static dt_status list_layout(dt_layouts *it, const dt_found_layout *found, bool is_best,
                             dt_listed_layout *out, dt_error *err)
{
    dt_finished_run described = it->described;
    const dt_cluster cluster = described.run.cluster;
    described.run = found->run;
    described.run.cluster = cluster;
    dt_run_correction correction;
    DT_TRY(
        dt_corrector_predict(it->corrector, &described, false, &out->prediction, &correction, err));
    DT_TRY(dt_assume_hardware(&out->prediction, &it->arena, &described, err));
    out->run = described.run;
    if (is_best)
        dt_run_correction_note(&correction, &out->prediction.notes);
    const dt_layout_space *space = &it->request.space;
    const char *path = is_best ? dt_options_text(it->options, "schedule-file") : NULL;
    return space->has_trainer ? dt_trainer_settings_make(space->trainer, &out->run, path,
                                                         &it->arena, &out->settings, err)
                              : DT_OK;
}

static dt_status write_schedule(const void *result, size_t which, dt_output *output, dt_error *err)
{
    (void)which;
    (void)err;
    dt_output_text(output, ((const dt_layouts *)result)->layouts->settings.schedule_csv);
    return DT_OK;
}

static void note_best(dt_layouts *it, const dt_found_layout *best)
{
    const dt_prediction *prediction = &it->layouts->prediction;
    for (int k = 0; k < prediction->notes.count; k++)
        dt_notes_add_once(&it->notes, prediction->notes.texts[k]);
    const int64_t spare_bytes = dt_prediction_room_bytes(prediction) - best->allocated_bytes;
    if (100 * spare_bytes < TIGHT_MEMORY_PERCENT * prediction->device_bytes)
        dt_notes_add(&it->notes,
                     "The best leaves only %s of memory. To keep some spare, give a "
                     "--memory-limit such as -10%%.",
                     dt_label_bytes(spare_bytes).text);
}

static dt_status list_layouts(dt_layouts *it, const dt_layout_search *search, dt_error *err)
{
    const dt_found_layout *best = search->found;
    if (!(it->layouts = DT_NEW(&it->arena, dt_listed_layout, search->count)))
        return DT_NO_MEMORY(err);
    for (; it->count < search->count; it->count++) {
        const dt_found_layout *found = &search->found[it->count];
        dt_listed_layout *listed = &it->layouts[it->count];
        DT_TRY(list_layout(it, found, found == best, listed, err));
        listed->is_indistinguishable =
            found != best && 100 * found->step_ns < (100 + DT_RESOLUTION_PERCENT) * best->step_ns;
        listed->loses_because = found == best ? NULL : dt_layout_loss(found, best, &it->arena);
    }
    note_best(it, best);
    return dt_layouts_compare(it, best, allowance(it) / 200, err);
}

/* Up to one host any number of GPUs will do, and beyond that only whole hosts. */
static dt_status find_fewest_gpus(dt_layouts *it, dt_error *err)
{
    const int64_t host = it->searcher.predictor.run.cluster.gpus_per_host;
    const int64_t most = dt_run_field_find("gpus")->most;
    const dt_finished_run asked = it->described;
    dt_layout_space space = it->request.space;
    dt_found_layout found;
    dt_layout_search search = {&found, 0, it->searcher.predictor.work + allowance(it) / 2,
                               .count = 0};
    int64_t gpus = 0;
    while (!search.count && !search.is_cut_short && gpus + host <= most) {
        gpus += gpus < host ? 1 : host;
        dt_layout_request_resize(&it->request, gpus, &space.base);
        DT_TRY(dt_layouts_search(&it->searcher, &space, &search, err));
    }
    if (!search.count) {
        dt_notes_add(&it->notes,
                     "No layout fits on any number of GPUs up to %" PRId64 "%s. Fix fewer choices, "
                     "or try a shorter --seq-len or a device with more memory.",
                     gpus, search.is_cut_short ? ", where the search stopped" : "");
        return DT_OK;
    }
    const dt_found_layout first = found;
    search = (dt_layout_search){&found, 1, it->searcher.predictor.work + allowance(it), .count = 0};
    DT_TRY(dt_layouts_search(&it->searcher, &space, &search, err));
    if (!(it->on_fewest_gpus = DT_NEW(&it->arena, dt_listed_layout, 1)))
        return DT_NO_MEMORY(err);
    it->described.run.cluster.gpus = gpus;
    DT_TRY(list_layout(it, search.count ? &found : &first, false, it->on_fewest_gpus, err));
    it->described = asked;
    return DT_OK;
}

static void note_search(dt_layouts *it, const dt_layout_search *search)
{
    if (search->is_cut_short && search->count)
        dt_notes_add(
            &it->notes,
            "The search stopped at its limit of work. No layout that it left is over %d%% "
            "faster than the best; raise --effort, or fix some choices.",
            -dt_percent_change((double)dt_min(search->unsearched_ns, search->found->step_ns) /
                               (double)search->found->step_ns));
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

    dt_layout_search search = {DT_NEW(&out->arena, dt_found_layout, (size_t)out->request.top),
                               (size_t)out->request.top, allowance(out), .count = 0};
    if (!search.found)
        return DT_NO_MEMORY(err);
    DT_TRY(dt_layouts_search(&out->searcher, &out->request.space, &search, err));
    if (search.is_cut_short && !search.count)
        return DT_FAIL(err, DT_ERR_INFEASIBLE,
                       "the search reached its limit of work before it found a layout that fits; "
                       "raise --effort, or fix some choices");
    DT_TRY(search.count ? list_layouts(out, &search, err) : find_fewest_gpus(out, err));
    note_search(out, &search);
    out->predictions = out->searcher.predictions;
    const dt_estimator *estimator = &out->searcher.predictor.estimator;
    const dt_prediction hardware = {.device = estimator->device, .network = estimator->network};
    const dt_cluster *settled = &out->request.space.base.cluster;
    out->described.run.cluster.device = settled->device;
    return dt_assume_hardware(&hardware, &out->arena, &out->described, err);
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
