#include "api/predict/whole_step.h"

#include "api/predict/known_stages.h"
#include "scheduler/pipeline/simulate.h"

#include <math.h>
#include <string.h>

static bool is_alike(dt_stage_contents a, dt_stage_contents b, const dt_training *run)
{
    bool alternates = run->recompute == DT_RECOMPUTE_SELECTIVE_LAYER;
    return a.dense_layers == b.dense_layers && a.expert_layers == b.expert_layers &&
           a.has_embedding == b.has_embedding && a.has_head == b.has_head &&
           (!alternates || a.first_layer % 2 == b.first_layer % 2);
}

static dt_status simulate_stages(dt_predictor *predictor, bool is_hoisted, dt_step_stages *it,
                                 dt_error *err)
{
    const dt_training *run = it->run;
    it->count = (uint32_t)dt_training_stage_count(run);
    it->distinct = DT_NEW(&it->arena, dt_simulated_stage, it->count);
    it->stages = DT_NEW(&it->arena, const dt_simulated_stage *, it->count);
    it->times = DT_NEW(&it->arena, const dt_stage_times *, it->count);
    if (it->arena.failed)
        return DT_NO_MEMORY(err);
    for (uint32_t s = 0; s < it->count; s++) {
        const dt_stage_contents contents = dt_training_stage(run, s);
        uint32_t k = 0;
        while (k < it->distinct_count && !is_alike(it->distinct[k].contents, contents, run))
            k++;
        if (k == it->distinct_count) {
            dt_simulated_stage *stage = &it->distinct[it->distinct_count++];
            DT_TRY(predictor->cache && !is_hoisted
                       ? dt_known_stages_get(predictor->cache, predictor, contents, stage, err)
                       : dt_stage_simulate(predictor, contents, is_hoisted, stage, err));
        }
        it->stages[s] = &it->distinct[k];
        it->times[s] = &it->distinct[k].times;
    }
    return DT_OK;
}

/* Between two pipeline ranks. If any two are joined only by the network, all are taken to be. */
static dt_status cost_pair(const dt_predictor *predictor, const char *collective, int64_t bytes,
                           int64_t *out_ns, dt_error *err)
{
    const dt_training *run = &predictor->run;
    const dt_group group =
        dt_network_group(&predictor->estimator.network, run->cluster.gpus_per_host, run->pp,
                         run->cluster.gpus / run->pp);
    dt_collective_call call =
        dt_collective_named(collective, NULL, bytes, 2, dt_min(group.hosts, 2));
    call.domains = dt_group_link(&group) == DT_NETWORK_LINK ? 2 : 1;
    dt_cost cost;
    DT_TRY(dt_estimator_cost_alone(&predictor->estimator, NULL, &call, &cost, err));
    *out_ns = cost.time_ns;
    return DT_OK;
}

dt_status dt_message_ns(const dt_predictor *predictor, int64_t *out_ns, dt_error *err)
{
    *out_ns = 0;
    return predictor->run.pp == 1
               ? DT_OK
               : cost_pair(predictor, "send_recv", dt_training_message_bytes(&predictor->run),
                           out_ns, err);
}

static dt_status cost_messages(const dt_predictor *predictor, dt_step_stages *it, dt_error *err)
{
    const dt_training *run = it->run;
    it->blocks_on_messages = dt_training_blocks_on_messages(run);
    if (run->pp == 1)
        return DT_OK;
    DT_TRY(dt_message_ns(predictor, &it->message_ns, err));
    int64_t shards = run->zero >= 2 ? dt_training_shards(run) : 1; /* of the reduced gradient */
    int64_t tied_bytes =
        dt_training_embedding_elements(run) * run->reduce_precision->item_bytes / shards;
    return run->model.tied ? cost_pair(predictor, "all_reduce", tied_bytes, &it->tie_ns, err)
                           : DT_OK;
}

dt_status dt_step_stages_simulate(dt_predictor *predictor, bool is_hoisted, dt_step_stages *out,
                                  dt_error *err)
{
    const dt_training *run = &predictor->run;
    bool is_flat = dt_training_has_flat_buffers(run);
    *out = (dt_step_stages){
        .run = run,
        .overlaps_gathers = is_flat && (is_hoisted || run->overlap_param_gather),
        .overlaps_reductions = is_flat && (is_hoisted || run->overlap_grad_reduce)};
    DT_TRY(simulate_stages(predictor, is_hoisted, out, err));
    return cost_messages(predictor, out, err);
}

void dt_step_stages_free(dt_step_stages *stages)
{
    for (uint32_t k = 0; k < stages->distinct_count; k++)
        dt_simulated_stage_free(&stages->distinct[k]);
    dt_arena_free(&stages->arena);
}

int64_t dt_step_stages_nodes(const dt_step_stages *stages)
{
    int64_t count = 0;
    for (uint32_t k = 0; k < stages->distinct_count; k++)
        count += stages->distinct[k].step.graph->node_count;
    return count;
}

const dt_named_schedule *dt_own_schedule(const dt_training *run)
{
    static const char *const names[][2] = {
        [DT_1F1B] = {"1f1b", "interleaved-1f1b"}, [DT_GPIPE] = {"gpipe", "looped-bfs"}};
    const char *name = names[run->pp > 1 ? run->schedule : DT_1F1B][run->virtual_stages > 1];
    const dt_named_schedule *schedule = dt_named_schedules;
    while (strcmp(schedule->name, name) != 0)
        schedule++;
    return schedule;
}

static dt_status describe_pipeline(const dt_step_stages *it, bool splits, dt_pipeline *out,
                                   dt_error *err)
{
    const dt_training *run = it->run;
    out->rank_count = (uint32_t)run->pp;
    out->stage_count = (uint32_t)dt_training_stage_count(run);
    out->microbatch_count = (uint32_t)dt_training_microbatches(run);
    /* A blocking message holds up both ranks. A pair of them, one each way, shares that time. */
    int64_t blocked_ns = it->blocks_on_messages ? it->message_ns : 0;
    out->transfer_ns = it->message_ns - blocked_ns;
    int64_t *savings_ns = DT_NEW(&out->arena, int64_t, out->stage_count);
    out->pair_savings_ns = savings_ns;
    out->stages = DT_NEW(&out->arena, dt_stage, out->stage_count);
    if (out->arena.failed)
        return DT_NO_MEMORY(err);
    double total_ns = 0, total_bytes = 0;
    for (uint32_t s = 0; s < out->stage_count; s++) {
        const dt_stage_times *times = it->times[s];
        dt_stage *stage = &out->stages[s];
        stage->rank = s % out->rank_count;
        stage->forward_ns = times->parts_ns[DT_USUAL_FORWARD] + blocked_ns;
        stage->backward_ns = times->parts_ns[DT_USUAL_BACKWARD] + blocked_ns;
        stage->input_ns = times->input_ns;
        stage->weight_ns = times->weight_ns;
        savings_ns[s] = times->pair_saving_ns;
        /* In the pipeline's model only a forward takes memory, so it is charged for both. */
        stage->weight_grad_bytes = splits ? times->deferred_bytes : 0;
        stage->activation_bytes = dt_max(it->stages[s]->activation_bytes, stage->weight_grad_bytes);
        total_ns += (double)(stage->forward_ns + stage->backward_ns + 2 * out->transfer_ns);
        total_bytes += (double)times->peak_bytes;
    }
    if (total_ns * out->microbatch_count > (double)DT_MAX_TOTAL_NS)
        return DT_BAD_INPUT(err, "the step's work passes the limit of 1e6 s");
    if (total_bytes * out->microbatch_count > (double)DT_MAX_TOTAL_BYTES)
        return DT_BAD_INPUT(err, "the step's tensors pass the limit of 2^60 bytes");
    return DT_OK;
}

/* How often a part's time counts. The first forward and the last backward replace a usual one. */
static int64_t times_run(const dt_training *run, int part)
{
    bool is_usual = part == DT_USUAL_FORWARD || part == DT_USUAL_BACKWARD;
    return is_usual ? dt_training_microbatches(run) - 1 : 1;
}

/* The total of one part over a rank's stages. */
static int64_t part_ns(const dt_step_stages *it, const dt_pipeline *pipeline, uint32_t rank,
                       dt_step_part part)
{
    int64_t sum_ns = 0;
    for (uint32_t s = rank; s < pipeline->stage_count; s += pipeline->rank_count)
        sum_ns += it->times[s]->parts_ns[part];
    return sum_ns;
}

/* Megatron gathers a virtual stage beside the first forwards of the rank's previous one, and
 * reduces it beside that one's last backwards. Gives what this saves in the first forward or the
 * last backward, which is the compute that gets done meanwhile. */
static int64_t hidden_ns(const dt_step_stages *it, const dt_pipeline *pipeline, uint32_t rank,
                         dt_step_part part)
{
    bool is_forward = part == DT_FIRST_FORWARD;
    if (!(is_forward ? it->overlaps_gathers : it->overlaps_reductions))
        return 0;
    uint32_t ranks = pipeline->rank_count;
    int64_t passes = dt_min(ranks, pipeline->microbatch_count), sum_ns = 0;
    for (uint32_t s = rank + ranks; s < pipeline->stage_count; s += ranks) {
        int64_t millionths = it->stages[s]->slowdown_millionths;
        double slowdown = millionths ? (double)millionths / DT_MILLION : 1;
        const int64_t *beside_ns = it->times[s - ranks]->parts_ns;
        sum_ns += dt_min(llround((double)it->times[s]->kinds_ns[part][DT_TIME_DP] / slowdown),
                         passes * beside_ns[is_forward ? DT_USUAL_FORWARD : DT_USUAL_BACKWARD]);
    }
    return sum_ns;
}

/* What a rank's first forwards take beyond usual ones. */
static int64_t opening_ns(const dt_step_stages *it, const dt_pipeline *pipeline, uint32_t rank)
{
    return part_ns(it, pipeline, rank, DT_FIRST_FORWARD) -
           part_ns(it, pipeline, rank, DT_USUAL_FORWARD) -
           hidden_ns(it, pipeline, rank, DT_FIRST_FORWARD);
}

/* Likewise for its last backwards. If the schedule `splits` each backward and puts off the weight
 * gradients, only they are left to hide the step's reductions. */
static int64_t closing_ns(const dt_step_stages *it, const dt_pipeline *pipeline, uint32_t rank,
                          bool splits)
{
    int64_t exposed_ns = 0;
    for (uint32_t s = rank; splits && s < pipeline->stage_count; s += pipeline->rank_count)
        exposed_ns += it->times[s]->reductions_ns - it->times[s]->weight_ns;
    int64_t unsplit_ns = part_ns(it, pipeline, rank, DT_LAST_BACKWARD) -
                         part_ns(it, pipeline, rank, DT_USUAL_BACKWARD) -
                         hidden_ns(it, pipeline, rank, DT_LAST_BACKWARD);
    return splits ? dt_max(exposed_ns, unsplit_ns) : unsplit_ns;
}

/* Whatever the rank's own stages leave of the step is its wait for the others. */
static void break_down_time(const dt_step_stages *it, const dt_pipeline *pipeline, uint32_t rank,
                            dt_whole_step *out)
{
    int64_t own_ns = out->times_ns[DT_TIME_DP] = -hidden_ns(it, pipeline, rank, DT_FIRST_FORWARD) -
                                                 hidden_ns(it, pipeline, rank, DT_LAST_BACKWARD);
    for (uint32_t s = rank; s < pipeline->stage_count; s += pipeline->rank_count)
        for (int part = 0; part < DT_STEP_PART_COUNT; part++) {
            own_ns += times_run(it->run, part) * it->times[s]->parts_ns[part];
            for (int kind = 0; kind < DT_TIME_KIND_COUNT; kind++)
                out->times_ns[kind] +=
                    times_run(it->run, part) * it->times[s]->kinds_ns[part][kind];
        }
    out->times_ns[DT_TIME_PIPELINE] = out->step_ns - own_ns;
}

/* All ranks gather at once, at the start. They meet again for the norm of the gradients. */
static void add_up_time(const dt_step_stages *it, const dt_pipeline *pipeline,
                        const dt_pipeline_run *run, bool splits, dt_whole_step *out)
{
    int64_t start_ns = INT64_MIN, end_ns = 0, update_ns = 0;
    uint32_t busiest = 0;
    for (uint32_t r = 0; r < pipeline->rank_count; r++) {
        const dt_rank_run *own = &run->ranks[r];
        start_ns = dt_max(start_ns, opening_ns(it, pipeline, r) - own->first_start_ns);
        end_ns = dt_max(end_ns, own->last_end_ns + closing_ns(it, pipeline, r, splits));
        update_ns = dt_max(update_ns, part_ns(it, pipeline, r, DT_UPDATE));
        busiest = own->busy_ns > run->ranks[busiest].busy_ns ? r : busiest;
    }
    out->step_ns = start_ns + end_ns + it->tie_ns + update_ns;
    break_down_time(it, pipeline, busiest, out);
}

static int64_t total_bytes(const int64_t bytes[DT_MEMORY_KIND_COUNT])
{
    int64_t sum = 0;
    for (int kind = 0; kind < DT_MEMORY_KIND_COUNT; kind++)
        sum += bytes[kind];
    return sum;
}

/* A rank is fullest when it holds the most microbatches, whose activations take `held_bytes`, and
 * one of its stages is at its peak. */
static void add_up_memory(const dt_step_stages *it, const dt_pipeline *pipeline, uint32_t rank,
                          int64_t held_bytes, dt_whole_step *out)
{
    int64_t resident[DT_MEMORY_KIND_COUNT] = {0};
    for (uint32_t s = rank; s < pipeline->stage_count; s += pipeline->rank_count)
        for (int kind = 0; kind < DT_MEMORY_KIND_COUNT; kind++) {
            /* Transformer Engine's blank gradients serve all the stages of a process. */
            bool is_shared = kind == DT_MEMORY_BUFFERS && dt_training_has_flat_buffers(it->run);
            int64_t own = it->stages[s]->resident_bytes[kind];
            resident[kind] = is_shared ? dt_max(resident[kind], own) : resident[kind] + own;
        }
    for (uint32_t s = rank; s < pipeline->stage_count; s += pipeline->rank_count) {
        const dt_simulated_stage *stage = it->stages[s];
        int64_t bytes[DT_MEMORY_KIND_COUNT];
        for (int kind = 0; kind < DT_MEMORY_KIND_COUNT; kind++)
            bytes[kind] = resident[kind] - stage->resident_bytes[kind] + stage->peak_bytes[kind];
        bytes[DT_MEMORY_ACTIVATIONS] += held_bytes - stage->activation_bytes;
        /* Another order than the framework's holds more, by prefetching further. */
        bytes[DT_MEMORY_BUFFERS] += it->times[s]->peak_bytes - stage->times.peak_bytes;
        out->reserved_bytes = dt_max(out->reserved_bytes, total_bytes(bytes) + stage->cached_bytes);
        if (total_bytes(bytes) > out->allocated_bytes) {
            out->allocated_bytes = total_bytes(bytes);
            memcpy(out->memory_bytes, bytes, sizeof bytes);
        }
    }
}

dt_status dt_whole_step_simulate(const dt_step_stages *stages, const dt_named_schedule *schedule,
                                 dt_whole_step *out, dt_error *err)
{
    dt_pipeline pipeline = {.path = "the run's pipeline"};
    dt_timetable timetable;
    dt_pipeline_run run;
    dt_status status = describe_pipeline(stages, schedule->is_zero_bubble, &pipeline, err);
    if (status == DT_OK)
        status = dt_named_build(schedule, &pipeline, &pipeline.arena, &timetable, err);
    if (status == DT_OK)
        status = dt_pipeline_simulate(&pipeline, &timetable, &pipeline.arena, &run, err);
    if (status == DT_OK) {
        *out = (dt_whole_step){0};
        add_up_time(stages, &pipeline, &run, schedule->is_zero_bubble, out);
        for (uint32_t r = 0; r < pipeline.rank_count; r++)
            add_up_memory(stages, &pipeline, r, run.ranks[r].peak_bytes, out);
    }
    dt_arena_free(&pipeline.arena);
    return status;
}
