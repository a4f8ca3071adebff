#include "api/source.h"

#include "core/graph/fusion.h"
#include "scheduler/ranks/job.h"

#include <string.h>

static dt_status cost_graph(void *estimator, const dt_graph *graph, dt_costs **out, dt_error *err)
{
    return dt_estimator_cost_graph(estimator, graph, out, err);
}

dt_coster dt_estimator_coster(dt_estimator *estimator)
{
    return (dt_coster){cost_graph, estimator};
}

static dt_status schedule_job(dt_job *job, const dt_options *options, dt_job_plan *plan,
                              dt_error *err)
{
    DT_TRY(dt_job_schedule(job, options, plan, err));
    if (!options->bucket)
        return DT_OK;
    dt_pricer pricer;
    DT_TRY(dt_bucket_open_pricer(&job->graphs[0].costs->maker, options, &pricer, err));
    dt_status status = dt_bucket_job_plan(&pricer, options, plan, err);
    pricer.close(pricer.context);
    return status;
}

/* A limit in the options replaces those that the ranks' plans record. */
static dt_status plan_job(bool schedules, const dt_options *options, dt_source *source,
                          dt_error *err)
{
    dt_job *job = &source->job;
    for (uint32_t r = 0; r < job->rank_count && options->limit_kind != DT_LIMIT_UNSET; r++)
        job->ranks[r].limit = *options;
    DT_TRY((schedules ? schedule_job : dt_job_check)(job, options, &source->job_plan, err));
    source->plan = source->job_plan.whole;
    return DT_OK;
}

/* Whether a collective of one class's first rank has the first rank of each class that is in it. */
static bool joins_first_ranks(const dt_instance *it, uint32_t width)
{
    uint32_t classes = 0;
    uint32_t firsts = 0;
    for (uint32_t k = 0; k < it->count; k++) {
        classes += k == 0 || it->places[k].rank / width != it->places[k - 1].rank / width;
        firsts += it->places[k].rank % width == 0;
    }
    return firsts == 0 || firsts == classes;
}

/* The size of the rank classes, if they are equal runs of consecutive ranks, and their first ranks
 * are each other's partners; else 1. */
static uint32_t find_width(const dt_job_plan *plan)
{
    uint32_t width = plan->job->rank_count / plan->part_count;
    for (uint32_t r = 0; r < plan->job->rank_count; r++)
        if (plan->part_of[r] != r / width)
            return 1;
    for (uint32_t m = 0; m < plan->job->instance_count; m++)
        if (!joins_first_ranks(&plan->job->instances[m], width))
            return 1;
    return width;
}

/* All ranks are checked in compact form before any is left out. */
static dt_status unroll_job(const dt_options *options, dt_source *source, dt_error *err)
{
    if (source->compact_use == DT_UNROLL_CLASSES) {
        DT_TRY(plan_job(false, options, source, err));
        dt_job_narrow(&source->job, find_width(&source->job_plan));
        dt_job_plan_free(&source->job_plan);
        source->plan = NULL;
    }
    return dt_job_unroll(&source->job, err);
}

static dt_status read_input(const char *path, unsigned kinds, const dt_options *options,
                            dt_source *source, dt_error *err)
{
    dt_input *input = source->input;
    if (kinds & DT_MAY_BE_STAGES && strcmp(source->format.text, DT_STAGES_FORMAT) == 0) {
        DT_TRY(dt_stages_read(input, path, &source->stages, err));
        return dt_stages_check_size(&source->stages, err);
    }
    if (!(kinds & DT_MAY_BE_JOB_PLAN && strcmp(source->format.text, DT_JOB_PLAN_FORMAT) == 0))
        return dt_graph_read_input(input, path, &source->graph, &source->arena, &source->root, err);
    if (dt_options_text(options, "fusion"))
        return DT_BAD_INPUT(err, "a job's plan records its fusion; give --fusion when you make it");
    dt_estimator estimator;
    DT_TRY(dt_estimator_init(options, &estimator, err));
    const dt_coster coster = dt_estimator_coster(&estimator);
    dt_status status = dt_job_plan_read(input, path, &coster, &source->job, err);
    dt_estimator_free(&estimator);
    DT_TRY(status);
    if (dt_job_is_compact(&source->job) && source->compact_use != DT_STAY_COMPACT)
        DT_TRY(unroll_job(options, source, err));
    return plan_job(false, options, source, err);
}

dt_status dt_source_open(const char *path, dt_source *source, dt_error *err)
{
    dt_status status = dt_input_open(path, &source->input, err);
    if (status == DT_OK)
        source->format = dt_json_find_format(source->input);
    else
        dt_error_prefix(err, "%s", path);
    return status;
}

dt_status dt_source_read(const char *path, unsigned kinds, const dt_options *options,
                         dt_source *source, dt_error *err)
{
    if (!source->input)
        DT_TRY(dt_source_open(path, source, err));
    dt_status status = read_input(path, kinds, options, source, err);
    dt_input_close(source->input);
    source->input = NULL;
    if (status != DT_OK)
        dt_error_prefix(err, "%s", path);
    return status;
}

dt_status dt_source_take_order(dt_source *source, dt_error *err)
{
    dt_status status = dt_order_from_json(&source->root, source->graph, &source->order, err);
    if (status != DT_OK)
        dt_error_prefix(err, "%s", source->graph->path);
    return status;
}

static dt_status estimate(const dt_options *options, dt_source *source, dt_error *err)
{
    DT_TRY(dt_graph_choose_fusion(options, source->graph, err));
    return dt_estimate(source->graph, options, &source->costs, err);
}

dt_status dt_source_check_order(const dt_options *options, dt_source *source, dt_error *err)
{
    const dt_order *order = &source->order;
    dt_options limited = *options;
    if (limited.limit_kind == DT_LIMIT_UNSET && order->limit_bytes >= 0) {
        limited.limit_kind = DT_LIMIT_BYTES;
        limited.limit_bytes = order->limit_bytes;
    }
    DT_TRY(estimate(options, source, err));
    DT_TRY(dt_check(source->graph, source->costs, &limited, order->nodes, order->length,
                    &source->own_plan, err));
    source->plan = source->own_plan;
    return DT_OK;
}

void dt_source_free(dt_source *source)
{
    dt_input_close(source->input);
    dt_plan_free(source->own_plan);
    dt_costs_free(source->costs);
    dt_order_free(&source->order);
    dt_graph_free(source->graph);
    dt_job_plan_free(&source->job_plan);
    dt_job_free(&source->job);
    dt_step_free(&source->step);
    dt_stages_free(&source->stages);
    dt_arena_free(&source->arena);
}

/* `order_path` is NULL if the order is in the rank's own file, whose document is `root`. */
static dt_status read_rank_order(const char *order_path, const dt_json *root, dt_job *job,
                                 dt_rank *rank, dt_error *err)
{
    const dt_graph *graph = dt_job_graph(job, rank);
    dt_order order = {0};
    dt_status status = order_path
                           ? dt_order_read_rank(order_path, graph, job->rank_count, &order, err)
                           : dt_order_from_json(root, graph, &order, err);
    if (status == DT_OK)
        status = dt_job_set_order(job, &order, rank, err);
    else if (!order_path)
        dt_error_prefix(err, "%s", rank->path);
    if (order_path)
        rank->path = order_path;
    dt_order_free(&order);
    return status;
}

static dt_status read_rank(const char *const *paths, dt_path_layout layout,
                           const dt_options *options, const dt_coster *coster, dt_job *job,
                           dt_error *err)
{
    dt_arena document = {0};
    dt_json root;
    dt_graph *graph = NULL;
    dt_rank rank;
    dt_status status = dt_graph_read(paths[0], &graph, &document, &root, err);
    if (status == DT_ERR_INPUT && layout == DT_RANK_PLANS)
        dt_error_append(err,
                        "\nEach file must be a rank's plan or graph; for orders, see --pairs.");
    if (status == DT_OK && (status = dt_graph_choose_fusion(options, graph, err)) != DT_OK)
        dt_graph_free(graph);
    if (status == DT_OK)
        status = dt_job_adopt(job, graph, coster, &rank, err);
    if (status == DT_OK && layout == DT_RANK_PAIRS)
        status = read_rank_order(paths[1], NULL, job, &rank, err);
    else if (status == DT_OK && layout == DT_RANK_PLANS && dt_graph_is_plan(&root))
        status = read_rank_order(NULL, &root, job, &rank, err);
    dt_arena_free(&document);
    return status == DT_OK ? dt_job_add_rank(job, &rank, err) : status;
}

static dt_status plan_ranks(dt_paths paths, dt_path_layout layout, const dt_options *options,
                            dt_source *source, dt_error *err)
{
    size_t stride = layout == DT_RANK_PAIRS ? 2 : 1;
    if (paths.count / stride > DT_MAX_RANKS)
        return DT_BAD_INPUT(err, "more than the limit of %d ranks", DT_MAX_RANKS);
    dt_estimator estimator;
    dt_status status = DT_OK;
    DT_TRY(dt_estimator_init(options, &estimator, err));
    const dt_coster coster = dt_estimator_coster(&estimator);
    for (size_t k = 0; k < paths.count && status == DT_OK; k += stride)
        status = read_rank(paths.items + k, layout, options, &coster, &source->job, err);
    dt_estimator_free(&estimator);
    return status == DT_OK ? plan_job(layout == DT_GRAPHS, options, source, err) : status;
}

dt_status dt_source_estimate(const char *path, const dt_options *options, dt_source *source,
                             dt_error *err)
{
    DT_TRY(dt_graph_load(path, &source->graph, err));
    return estimate(options, source, err);
}

static dt_status schedule_graph(const char *path, const dt_options *options, dt_source *source,
                                dt_error *err)
{
    DT_TRY(dt_source_estimate(path, options, source, err));
    DT_TRY(dt_schedule(source->graph, source->costs, options, &source->own_plan, err));
    source->plan = source->own_plan;
    return DT_OK;
}

dt_status dt_source_plan(dt_paths paths, dt_path_layout layout, const dt_options *options,
                         dt_source *source, dt_error *err)
{
    if (layout == DT_GRAPHS && paths.count == 1)
        return schedule_graph(paths.items[0], options, source, err);
    if (layout != DT_ONE_PLAN)
        return plan_ranks(paths, layout, options, source, err);
    const char *order_path = paths.count > 1 ? paths.items[1] : NULL;
    DT_TRY(
        dt_source_read(paths.items[0], order_path ? 0 : DT_MAY_BE_JOB_PLAN, options, source, err));
    if (source->plan)
        return DT_OK;
    DT_TRY(order_path ? dt_order_read(order_path, source->graph, &source->order, err)
                      : dt_source_take_order(source, err));
    dt_status status = dt_source_check_order(options, source, err);
    if (status != DT_OK && order_path && source->costs)
        dt_error_prefix(err, "%s does not suit the graph", order_path);
    return status;
}
