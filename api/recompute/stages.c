#include "api/recompute/stages.h"

#include "core/base/digest.h"
#include "scheduler/step/outline.h"

/* The microbatches in flight that the stages are rewritten for, in percent of those under 1F1B.
 * More leave room for interleaving, for deferred weight gradients and for hoisting. */
static const int deeper[] = {100, 120, 150, 200, 300};
static const int shallower[] = {80, 60, 40};
enum { LEAST_MEMORY = 0 }; /* as a depth */

typedef struct {
    dt_step_search inputs;
    const dt_stages *stages;
    dt_options options;    /* with the limit in bytes */
    dt_step_search traced; /* gives the layout */
    dt_outline outline;
    int64_t *saved_bytes; /* by stage */
    dt_digest last;       /* of the choices at the depth before */
    dt_arena arena;
} rewriting;

typedef struct {
    int64_t step_ns; /* INT64_MAX if nothing fits */
    int64_t cap_bytes;
    dt_error refusal;
} verdict;

static dt_status search_step(const rewriting *r, dt_stage_graphs *items, int effort, verdict *out,
                             dt_error *err)
{
    dt_stages stages = *r->stages;
    dt_options options = r->options;
    dt_step_search search = r->inputs;
    stages.items = items;
    options.effort = effort;
    search.stages = &stages;
    search.options = &options;
    dt_status status = dt_step_search_run(&search, &out->refusal);
    out->step_ns = status == DT_OK ? search.baselines[DT_BASELINE_MULTIPLEXED].step_ns : INT64_MAX;
    out->cap_bytes = search.cap_bytes;
    dt_step_search_free(&search);
    if (status == DT_ERR_INFEASIBLE)
        return DT_OK;
    if (status != DT_OK && err)
        *err = out->refusal;
    return status;
}

/* In percent of a microbatch. */
static int64_t in_flight_percent(const rewriting *r, uint32_t stage, int depth)
{
    const dt_pipeline *pipeline = &r->outline.layout->pipeline;
    int64_t count = pipeline->stage_count;
    int64_t under_1f1b = ((count - stage) * pipeline->rank_count + count - 1) / count;
    int64_t most = 100 * (int64_t)pipeline->microbatch_count;
    return dt_max(100, dt_min(under_1f1b * depth, most + dt_max(depth - 100, 0)));
}

/* The stage's share of what its rank lacks at this depth. It is negative if there is room. */
static double bytes_to_free(const rewriting *r, uint32_t stage, int depth)
{
    const dt_step_layout *layout = r->outline.layout;
    uint32_t rank = dt_step_layout_rank(layout, stage);
    double own_bytes = 0;
    double all_bytes = 0;
    for (uint32_t s = 0; s < r->stages->count; s++) {
        double bytes = (double)r->saved_bytes[s] * (double)in_flight_percent(r, s, depth) / 100;
        all_bytes += dt_step_layout_rank(layout, s) == rank ? bytes : 0;
        own_bytes += s == stage ? bytes : 0;
    }
    dt_rank_room room =
        dt_rank_room_find(layout, r->outline.variants, rank, r->options.limit_bytes);
    return own_bytes > 0 ? (all_bytes - (double)room.room_bytes) * own_bytes / all_bytes : 0;
}

static void list_names(const dt_recomputer *it, dt_recomputed_stage *out)
{
    const dt_graph *forward = it->model.stage->forward;
    out->names = DT_NEW(&out->graphs.arena, const char *, forward->node_count);
    for (uint32_t i = 0; out->names && i < forward->node_count; i++)
        if (it->model.nodes[i].root == i && it->sketch.position[forward->node_count + i] != DT_NONE)
            out->names[out->name_count++] = forward->nodes[i].name;
}

static dt_status choose(dt_recomputer *it, double fewer_bytes, dt_recomputed_stage *out,
                        dt_digest *digest, dt_error *err)
{
    bool *choice = DT_NEW(&it->model.arena, bool, it->model.forward_count);
    if (!choice)
        return DT_NO_MEMORY(err);
    double cap_bytes = (double)it->given.peak_bytes - fewer_bytes;
    out->before = it->given;
    DT_TRY(
        dt_recomputer_choose(it, cap_bytes > 0 ? (int64_t)cap_bytes : 0, choice, &out->after, err));
    if (!dt_recomputer_changes(it, choice))
        return DT_OK;
    dt_digest_bytes(digest, choice, it->model.forward_count * sizeof *choice);
    DT_TRY(dt_recompute_rewrite(&it->sketch, false, &out->graphs, err));
    list_names(it, out);
    return out->names ? DT_OK : DT_NO_MEMORY(err);
}

static dt_status rewrite_stage(const rewriting *r, uint32_t stage, int depth,
                               dt_recomputed_stage *out, dt_digest *digest, dt_error *err)
{
    bool is_least = depth == LEAST_MEMORY;
    double fewer_bytes = is_least ? (double)INT64_MAX : bytes_to_free(r, stage, depth);
    dt_digest_integer(digest, stage);
    if (fewer_bytes <= 0)
        return DT_OK;
    /* Even with one microbatch at a time, a rank holds what each of its stages has saved. */
    uint32_t ranks = r->stages->pipeline->rank_count;
    const dt_recompute_rules rules = {
        .in_flight = is_least ? (r->stages->count - stage + ranks - 1) / ranks
                              : (in_flight_percent(r, stage, depth) + 50) / 100};
    dt_recomputer it = {.coster = r->inputs.coster, .is_quick = true};
    dt_status status = dt_recomputer_open(&it, &r->stages->items[stage], rules, err);
    if (status == DT_OK)
        status = choose(&it, fewer_bytes, out, digest, err);
    dt_recomputer_free(&it);
    return status;
}

static dt_status rewrite_stages(const rewriting *r, int depth, dt_recomputed_job *out,
                                dt_digest *digest, dt_error *err)
{
    out->stages = DT_NEW(&out->arena, dt_recomputed_stage, r->stages->count);
    out->items = DT_NEW(&out->arena, dt_stage_graphs, r->stages->count);
    if (out->arena.failed)
        return DT_NO_MEMORY(err);
    out->stage_count = r->stages->count;
    *digest = dt_digest_start();
    for (uint32_t s = 0; s < r->stages->count; s++) {
        DT_TRY(rewrite_stage(r, s, depth, &out->stages[s], digest, err));
        const dt_stage_graphs *rewritten = &out->stages[s].graphs.stage;
        out->items[s] = rewritten->forward ? *rewritten : r->stages->items[s];
    }
    return DT_OK;
}

static bool changes_any(const dt_recomputed_job *job)
{
    for (uint32_t s = 0; s < job->stage_count; s++)
        if (job->stages[s].graphs.stage.forward)
            return true;
    return false;
}

/* Replaces `best` if the stages for this depth are faster than `found`, or if neither fits.
 * `misses` counts the depths in a row that were slower. */
static dt_status try_depth(rewriting *r, int depth, dt_recomputed_job *best, verdict *found,
                           int *misses, dt_error *err)
{
    dt_recomputed_job job = {0};
    dt_digest digest = r->last;
    verdict it = {0};
    dt_status status = rewrite_stages(r, depth, &job, &digest, err);
    bool is_new = status == DT_OK && changes_any(&job) &&
                  (digest.high != r->last.high || digest.low != r->last.low);
    if (is_new)
        status = search_step(r, job.items, 0, &it, err);
    r->last = digest;
    if (is_new)
        *misses = it.step_ns > found->step_ns ? *misses + 1 : 0;
    if (is_new && status == DT_OK && (it.step_ns < found->step_ns || found->step_ns == INT64_MAX)) {
        const dt_recomputed_job worse = *best;
        *best = job;
        job = worse;
        *found = it;
    }
    dt_recomputed_job_free(&job, NULL);
    return status;
}

static dt_status measure(rewriting *r, dt_error *err)
{
    r->traced = r->inputs;
    DT_TRY(dt_step_search_skip(&r->traced, &r->outline, err));
    if (!(r->saved_bytes = DT_NEW(&r->arena, int64_t, r->stages->count)))
        return DT_NO_MEMORY(err);
    for (uint32_t s = 0; s < r->stages->count; s++)
        r->saved_bytes[s] = r->traced.caches[s].hoisting.split.saved_bytes;
    return DT_OK;
}

/* Leaves `out` empty unless recomputing is faster at the caller's effort. */
static dt_status run(rewriting *r, dt_recomputed_job *out, dt_error *err)
{
    int effort = r->options.effort;
    verdict found;
    DT_TRY(search_step(r, r->stages->items, 0, &found, err));
    if (found.cap_bytes == DT_NO_CAP)
        return DT_OK;
    r->options.limit_kind = DT_LIMIT_BYTES;
    r->options.limit_bytes = found.cap_bytes;
    verdict plain = found;
    int misses = 0;
    DT_TRY(measure(r, err));
    for (size_t k = 0; k < DT_COUNT(deeper) && misses < 2; k++)
        DT_TRY(try_depth(r, deeper[k], out, &found, &misses, err));
    misses = 0;
    for (size_t k = 0; k < DT_COUNT(shallower) && misses < 1; k++)
        DT_TRY(try_depth(r, shallower[k], out, &found, &misses, err));
    if (found.step_ns == INT64_MAX)
        DT_TRY(try_depth(r, LEAST_MEMORY, out, &found, &misses, err));
    if (found.step_ns == INT64_MAX)
        return DT_FAIL(err, DT_ERR_INFEASIBLE, "%s and the most recomputation",
                       found.refusal.message);
    if (out->stages && effort > 0 && plain.step_ns != INT64_MAX) {
        DT_TRY(search_step(r, r->stages->items, effort, &plain, err));
        DT_TRY(search_step(r, out->items, effort, &found, err));
    }
    if (found.step_ns >= plain.step_ns)
        dt_recomputed_job_free(out, NULL);
    out->plain_step_ns = plain.step_ns == INT64_MAX ? -1 : plain.step_ns;
    return DT_OK;
}

dt_status dt_recompute_job(const dt_step_search *search, dt_stages *stages, dt_options *options,
                           dt_recomputed_job *out, dt_error *err)
{
    rewriting r = {.inputs = *search, .stages = stages, .options = *options};
    dt_status status = run(&r, out, err);
    dt_step_search_free(&r.traced);
    dt_arena_free(&r.arena);
    if (status != DT_OK || !out->stages)
        return status;
    *options = r.options;
    out->earlier = stages->items;
    stages->items = out->items;
    return DT_OK;
}

void dt_recomputed_job_free(dt_recomputed_job *job, dt_stages *stages)
{
    if (stages && job->earlier)
        stages->items = job->earlier;
    for (uint32_t s = 0; s < job->stage_count; s++)
        dt_rewritten_stage_free(&job->stages[s].graphs);
    dt_arena_free(&job->arena);
    *job = (dt_recomputed_job){0};
}

static void write_stage(const dt_recomputed_stage *it, uint32_t stage, dt_writer *writer)
{
    dt_write_line(writer);
    dt_write_object(writer, NULL);
    dt_write_integer(writer, "stage", stage);
    dt_write_integer(writer, "products", it->after.products);
    dt_write_integer(writer, "gathers", it->after.gathers);
    dt_write_integer(writer, "saved_bytes", it->after.saved_bytes);
    dt_write_integer(writer, "original_saved_bytes", it->before.saved_bytes);
    dt_write_us(writer, "compute_us", it->after.compute_ns);
    dt_write_us(writer, "original_compute_us", it->before.compute_ns);
    dt_write_array(writer, "nodes");
    for (uint32_t k = 0; k < it->name_count; k++)
        dt_write_string(writer, NULL, it->names[k]);
    dt_write_array_end(writer);
    dt_write_object_end(writer);
}

void dt_recomputed_job_write(const dt_recomputed_job *job, dt_writer *writer)
{
    if (!job->stages)
        return;
    dt_write_object(writer, "recomputation");
    if (job->plain_step_ns < 0)
        dt_write_string(writer, "step_without_us", NULL);
    else
        dt_write_us(writer, "step_without_us", job->plain_step_ns);
    dt_write_array(writer, "stages");
    for (uint32_t s = 0; s < job->stage_count; s++)
        if (job->stages[s].graphs.stage.forward)
            write_stage(&job->stages[s], s, writer);
    dt_write_array_end(writer);
    dt_write_object_end(writer);
}
