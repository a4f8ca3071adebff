#include "api/step/step.h"

#include "api/plan_file.h"
#include "api/run_stages.h"
#include "api/source.h"
#include "api/step/calibration.h"
#include "core/graph/fusion.h"
#include "core/io/named_file.h"
#include "estimator/models/frameworks.h"
#include "scheduler/analysis/trace.h"

#include <inttypes.h>
#include <stdio.h>
#include <strings.h>

enum { PLAN_FILE, TRACE_FILE };

/* A long step is compact, unless even unrolled its file would be under about 20 MB. */
enum { SMALL_STEP_NODES = 40000 };

static dt_status choose_form(dt_planned_step *job, dt_error *err)
{
    const dt_stages *stages = &job->stages;
    const char *form = dt_options_text(&job->options, "form");
    int64_t nodes = dt_stages_step_nodes(stages);
    bool has_trace = job->files.paths[TRACE_FILE] != NULL;
    bool must_unroll = has_trace || (form && strcasecmp(form, "unrolled") == 0);
    bool must_not = form && strcasecmp(form, "compact") == 0;
    if (has_trace && must_not)
        return DT_BAD_INPUT(err, "--trace lists every node, so it does not go with --form compact; "
                                 "'dovetail check PLAN --trace' writes one from a compact plan");
    job->step.is_compact =
        must_not || (!must_unroll && (nodes > DT_MAX_NODES ||
                                      (dt_stages_are_long(stages) && nodes > SMALL_STEP_NODES)));
    int64_t count = stages->pipeline->microbatch_count;
    if (must_unroll && dt_stages_check_size(stages, err) != DT_OK) {
        dt_error_append(err, " for %s; --microbatches can be at most %" PRId64,
                        has_trace ? "--trace" : "--form unrolled", DT_MAX_NODES / (nodes / count));
        return DT_ERR_INPUT;
    }
    int64_t most = dt_most_planned_microbatches(nodes / count);
    if (count > most)
        return DT_BAD_INPUT(err,
                            "the stages' %" PRId64 " nodes times %" PRId64 " microbatches pass the "
                            "limit; --microbatches can be at most %" PRId64,
                            nodes / count, count, most);
    return DT_OK;
}

static dt_status read_job(const char *path, const char *microbatches, dt_planned_step *job,
                          dt_error *err)
{
    dt_stages *stages = &job->stages;
    dt_input *input = NULL;
    dt_status status = dt_input_open(path, &input, err);
    if (status == DT_OK)
        status = dt_stages_read(input, path, stages, err);
    dt_input_close(input);
    DT_TRY(status);
    for (uint32_t s = 0; s < stages->count; s++) {
        DT_TRY(dt_graph_choose_fusion(&job->options, stages->items[s].forward, err));
        DT_TRY(dt_graph_choose_fusion(&job->options, stages->items[s].backward, err));
    }
    int64_t count = stages->pipeline->microbatch_count;
    DT_TRY(dt_option_whole("microbatches", microbatches, 1, DT_MAX_STAGE_RUNS, &count, err));
    stages->pipeline->microbatch_count = (uint32_t)count;
    DT_TRY(dt_pipeline_check(stages->pipeline, err));
    return choose_form(job, err);
}

/* Finds how many GPUs each pipeline rank has. If the job gives no "gpus", each process group is
 * taken for one dimension of the device mesh, unless its "members" show how many GPUs it spans. */
static dt_status find_width(dt_planned_step *job, uint32_t *out, dt_error *err)
{
    dt_stages *stages = &job->stages;
    uint32_t ranks = stages->pipeline->rank_count;
    int64_t width = stages->settings.gpus / ranks;
    if (width == 0) {
        int64_t product = 1;
        for (const dt_group *it = stages->groups; it < stages->groups + stages->group_count; it++)
            if (it->members && it->size > 1)
                width = dt_max(width, ((int64_t)it->members[1] - it->members[0]) * it->size);
            else
                product = dt_min(product * it->size, DT_MAX_RANKS + 1);
        width = dt_max(width, product);
        if (width * ranks > DT_MAX_RANKS)
            return DT_BAD_INPUT(err, "the groups make more than %d processes; give \"gpus\"",
                                DT_MAX_RANKS);
        if (stages->group_count > 1)
            dt_notes_add(&job->notes, "The job has no \"gpus\"; its groups suggest %" PRId64 ".",
                         width * ranks);
    }
    *out = (uint32_t)width;
    dt_status status = dt_stages_check_width(stages, *out, err);
    if (status == DT_ERR_INPUT)
        dt_error_append(err, "\nHere \"gpus\" gives the number of processes.");
    return status;
}

/* Takes the device or the network from the job's file, unless an option has named it. A file of
 * hardware is found relative to the job's. */
static dt_status take_hardware(const char *path, dt_planned_step *job, bool is_device,
                               dt_error *err)
{
    const char *name = is_device ? job->stages.settings.device : job->stages.settings.network;
    char **option = is_device ? &job->options.device : &job->options.network;
    if (!name || *option)
        return DT_OK;
    if (!*name)
        return DT_BAD_INPUT(err, "%s '': expected a name or a file",
                            is_device ? "device" : "network");
    bool is_built_in = is_device ? !!dt_device_find(name) : !!dt_network_find(name);
    if (!is_built_in && dt_names_a_file(name))
        name = dt_stages_locate(path, name, &job->stages.arena);
    *option = (char *)name;
    return name ? DT_OK : DT_NO_MEMORY(err);
}

static int64_t default_cap(const dt_planned_step *job)
{
    if (job->stages.settings.memory_bytes >= 0)
        return job->stages.settings.memory_bytes;
    return job->device.memory_gb > 0 ? (int64_t)(job->device.memory_gb * 1e9) : DT_NO_CAP;
}

static void note_experts(dt_planned_step *job)
{
    static const char *const needs[DT_EXPERTS_COUNT] = {
        [DT_EXPERTS_ARE_RECOMPUTED] = "layers whose all-to-alls are not recomputed",
        [DT_EXPERTS_NEED_LOOP] = "a loop with equally many stages on each rank, and at least two",
        [DT_EXPERTS_NEED_MICROBATCHES] = "at least as many microbatches as pipeline ranks",
    };
    const char *need = needs[job->step.search.experts];
    if (need)
        dt_notes_add(&job->notes,
                     "Megatron's overlap for experts is not among the baselines: it needs %s. With "
                     "that, it may be much faster than they are.",
                     need);
}

static void add_notes(dt_planned_step *job)
{
    const dt_step *step = &job->step;
    dt_costs costs = *step->outline->variants[0]->template->costs;
    costs.contention = step->plan.whole->costs->contention;
    for (uint32_t s = 1; s < job->stages.count; s++) {
        costs.missing_count += step->outline->variants[s]->template->costs->missing_count;
        costs.unknown_count += step->outline->variants[s]->template->costs->unknown_count;
    }
    dt_notes_add_costs(&job->notes, &costs, &job->options);
    dt_notes_add_fusion(&job->notes, step->outline->variants[0]->template->graph);
    if (step->search.cap_bytes == DT_NO_CAP)
        dt_notes_add(&job->notes, "The device's memory size is not known, so there is no cap; give "
                                  "\"memory_bytes\" or --memory-limit.");
    if (job->stages.pipeline->limit_bytes != INT64_MAX)
        dt_notes_add(&job->notes, "\"memory_limit_bytes\" limits only activations, and is not used "
                                  "here; \"memory_bytes\" is the cap.");
    if (job->stages.settings.unknown_field)
        dt_notes_add(&job->notes, "The job's field \"%.60s\" is unknown, and was not used.",
                     job->stages.settings.unknown_field);
    const dt_step_outcome *plain = &step->search.baselines[DT_BASELINE_SCHEDULED];
    if (plain->fits && plain->step_ns < step->search.baselines[DT_BASELINE_MULTIPLEXED].step_ns)
        dt_notes_add(&job->notes,
                     "Consecutive stages would be faster than the job's \"placement\"; "
                     "leave that out to let the planner choose.");
    note_experts(job);
    if (step->is_compact && job->files.paths[PLAN_FILE])
        dt_notes_add(
            &job->notes,
            "The plan's file is compact: it has each stage's nodes once, and no \"order\". "
            "--form unrolled lists every node of every microbatch.");
    if (job->may_recompute && !job->recomputed.stages)
        dt_notes_add(&job->notes, "Nothing is recomputed, since that gave no shorter step.");
    if (job->stages.has_fences)
        dt_notes_add(&job->notes,
                     "A stage has a node with hidden effects, so nothing is multiplexed.");
}

/* Kernels and collectives are launched as under FSDP2. A CPU's operators have their own overhead in
 * their costs, and its measured pieces and collectives have all of it. */
static dt_host_model model_host(const dt_planned_step *job)
{
    enum { PIECE_NS = 40000, WAIT_NS = 10000 };
    const dt_host_costs *usual = &dt_framework_of(&(dt_training){.framework = DT_FSDP2})->host;
    bool is_cpu =
        dt_hardware_is_same_name(job->device.id.name, "CPU") || job->device.compute_units == 1;
    if (is_cpu && job->measurements)
        return (dt_host_model){.is_in_line = true};
    return (dt_host_model){PIECE_NS, is_cpu ? 0 : (int64_t)(1000 * usual->kernel_us),
                           (int64_t)(1000 * usual->collective_us), WAIT_NS, is_cpu};
}

static dt_status search(dt_planned_step *job, const dt_coster *coster, uint32_t width,
                        dt_error *err)
{
    dt_step_search *it = &job->step.search;
    const char *cuts = dt_options_text(&job->options, "cuts");
    *it = (dt_step_search){&job->stages,
                           coster,
                           width,
                           default_cap(job),
                           .options = &job->options,
                           .is_coarse = cuts && strcasecmp(cuts, "coarse") == 0,
                           .host = model_host(job)};
    dt_step_calibration calibration = {0};
    dt_status status =
        job->measurements ? dt_step_calibrate(job->measurements, it, &calibration, err) : DT_OK;
    if (status == DT_OK && job->may_recompute)
        status = dt_recompute_job(it, &job->stages, &job->options, &job->recomputed, err);
    if (status == DT_OK)
        status = dt_step_plan(&job->step, err);
    it->coster = it->template_costers = it->layout_coster = NULL;
    dt_step_calibration_free(&calibration);
    return status;
}

static dt_status plan(const char *path, const char *microbatches, dt_planned_step *job,
                      dt_error *err)
{
    uint32_t width = 1;
    DT_TRY(read_job(path, microbatches, job, err));
    DT_TRY(find_width(job, &width, err));
    DT_TRY(take_hardware(path, job, true, err));
    DT_TRY(take_hardware(path, job, false, err));
    job->options.sustained |= job->stages.settings.sustained;
    if (!job->options.slowdown_millionths)
        job->options.slowdown_millionths = job->stages.settings.slowdown_millionths;
    dt_estimator estimator;
    DT_TRY(dt_estimator_init(&job->options, &estimator, err));
    estimator.contention.is_for_part = true;
    if (estimator.fallback)
        estimator.fallback->contention.is_for_part = true;
    job->device = estimator.device;
    dt_job_settings *settings = &job->stages.settings;
    settings->hosts_per_domain = (int64_t)estimator.network.hosts_per_domain;
    if (!settings->has_gpus_per_host)
        settings->gpus_per_host = (int64_t)estimator.network.gpus_per_host;
    job->has_device = estimator.has_device;
    const dt_coster coster = dt_estimator_coster(&estimator);
    dt_status status = search(job, &coster, width, err);
    if (status == DT_OK)
        add_notes(job);
    dt_estimator_free(&estimator);
    return status;
}

static void add_step(const void *job, dt_writer *writer)
{
    dt_write_line(writer);
    dt_write_object(writer, "step");
    dt_planned_step_write(job, writer);
    dt_write_object_end(writer);
}

static dt_status write_file(const void *result, size_t which, dt_output *output, dt_error *err)
{
    const dt_planned_step *job = result;
    return which == PLAN_FILE ? dt_step_write_plan(&job->step, add_step, job, output, err)
                              : dt_plan_write_trace(job->step.plan.whole, "plan", output, err);
}

dt_status dt_planned_step_make(const char *path, const dt_options *options, dt_planned_step *job,
                               dt_error *err)
{
    job->options = *options;
    job->may_recompute = dt_option_is_on(options, "recompute");
    job->files = (dt_files){.paths = {[PLAN_FILE] = dt_options_text(options, "output"),
                                      [TRACE_FILE] = dt_options_text(options, "trace")},
                            .write = write_file,
                            .result = job};
    DT_TRY(dt_files_check(&job->files, (dt_paths){&path, 1}, options, err));
    dt_status status = plan(path, dt_options_text(options, "microbatches"), job, err);
    if (status == DT_OK)
        return dt_files_check_stages(&job->files, &job->stages, &job->options, err);
    if (status == DT_ERR_INFEASIBLE && !job->may_recompute)
        dt_error_append(err, "; %s may fit it",
                        job->is_for_training ? "recompute=True" : "--recompute");
    dt_error_prefix(err, "%s", path);
    return status;
}

void dt_planned_step_free(dt_planned_step *job)
{
    dt_step_free(&job->step);
    dt_recomputed_job_free(&job->recomputed, &job->stages);
    dt_stages_free(&job->stages);
}

dt_status dt_score_step(const char *path, const dt_options *options, int64_t microbatches,
                        int64_t cap_bytes, dt_score *out, dt_error *err)
{
    char count[24];
    (void)snprintf(count, sizeof count, "%" PRId64, microbatches);
    dt_planned_step job = {.options = *options};
    job.options.limit_kind = DT_LIMIT_BYTES;
    job.options.limit_bytes = cap_bytes;
    dt_status status = plan(path, count, &job, err);
    if (status == DT_OK)
        *out = job.step.plan.whole->score;
    dt_planned_step_free(&job);
    return status;
}

dt_status dt_planned_step_check_options(const dt_options *options, dt_error *err)
{
    static const char *const known[] = {
        "costs",        "device",    "network", "db",    "require-measured",
        "align",        "kernels",   "fusion",  "links", "overlap-slowdown",
        "memory-limit", "effort",    "output",  "trace", "compare",
        "microbatches", "sustained", "cuts",    "form",  "recompute",
        NULL,
    };
    return dt_options_check_known(options, known, err);
}

dt_status dt_plan_step(const char *job_path, const dt_options *options, char **json, dt_error *err)
{
    options = dt_options_or_defaults(options);
    DT_TRY(dt_planned_step_check_options(options, err));
    dt_planned_step job = {0};
    dt_status status = dt_planned_step_make(job_path, options, &job, err);
    if (status == DT_OK)
        status = dt_deliver(&job.files, dt_planned_step_write, json, err);
    dt_planned_step_free(&job);
    return status;
}
