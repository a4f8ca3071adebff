#include "api/predict/stage.h"

#include "scheduler/sim/allocator.h"

#include <math.h>

/* Whether the step has several microbatches, so that its usual parts are not empty. */
static bool repeats(const dt_short_step *step)
{
    return step->ends[DT_USUAL_BACKWARD] > step->ends[DT_FIRST_FORWARD] + 1;
}

static const dt_host_launch *list_launches(const dt_predictor *predictor, dt_simulated_stage *stage)
{
    const dt_training *run = &predictor->run;
    const dt_graph *graph = stage->step.graph;
    dt_host_launch *launches = DT_NEW(&stage->simulator.arena, dt_host_launch, graph->node_count);
    if (!launches)
        return NULL;
    for (uint32_t i = 0; i < graph->node_count; i++) {
        bool launches_kernel = dt_simulator_launches_kernel(&stage->simulator, i);
        double host_us = graph->nodes[i].group != DT_NONE ? predictor->host.collective_us
                         : launches_kernel                ? predictor->host.kernel_us
                                                          : 0;
        launches[i].host_ns = llround(1000 * host_us);
        launches[i].follows_sync = dt_node_kind(graph, &graph->nodes[i]) == DT_OP_HOST_READ;
    }
    /* Clipping reads the gradients' norm, and a blocking message waits for the GPU. */
    launches[stage->step.ends[DT_LAST_BACKWARD]].follows_sync = true;
    for (int part = 0; part < DT_LAST_BACKWARD && dt_training_blocks_on_messages(run); part++)
        launches[stage->step.ends[part]].follows_sync = true;
    return launches;
}

/* The lead that the host gains in the first forward lasts through a short step, but a long one uses
 * it up. So the usual parts together take at least as long as their launches. */
static void wait_for_launches(dt_stage_times *it)
{
    const dt_step_part usual[] = {DT_USUAL_FORWARD, DT_USUAL_BACKWARD};
    int64_t lags_ns[2];
    for (int k = 0; k < 2; k++)
        lags_ns[k] = it->launches_ns[usual[k]] - it->parts_ns[usual[k]];
    for (int k = 0; k < 2; k++) {
        int64_t wait_ns = dt_max(lags_ns[k] + dt_min(lags_ns[1 - k], 0), 0);
        it->parts_ns[usual[k]] += wait_ns;
        it->kinds_ns[usual[k]][DT_TIME_HOST] += wait_ns;
    }
}

dt_stage_times dt_stage_read_times(const dt_simulated_stage *stage, const dt_timeline *timeline)
{
    const dt_short_step *step = &stage->step;
    dt_stage_times it = {.peak_bytes = timeline->score.peak_bytes};
    int64_t start_ns = 0;
    for (uint32_t part = 0, i = 0; part < DT_STEP_PART_COUNT; part++) {
        int64_t *kinds_ns = it.kinds_ns[part];
        it.parts_ns[part] = kinds_ns[DT_TIME_HOST] =
            timeline->events[step->ends[part]].end_ns - start_ns;
        start_ns += it.parts_ns[part];
        for (; i <= step->ends[part]; i++) {
            if (stage->simulator.launches)
                it.launches_ns[part] += stage->simulator.launches[i].host_ns;
            if (step->graph->nodes[i].group != DT_NONE)
                continue;
            int64_t time_ns = timeline->events[i].end_ns - timeline->events[i].issue_ns;
            kinds_ns[step->purposes[i].time] += time_ns;
            kinds_ns[DT_TIME_HOST] -= time_ns;
        }
    }
    wait_for_launches(&it);
    /* With one microbatch, the only forward and backward stand for the usual ones. A neighbouring
     * stage does not wait for what they gather or reduce. */
    const dt_step_part copies[][2] = {{DT_USUAL_FORWARD, DT_FIRST_FORWARD},
                                      {DT_USUAL_BACKWARD, DT_LAST_BACKWARD}};
    for (size_t k = 0; k < DT_COUNT(copies) && !repeats(step); k++)
        it.parts_ns[copies[k][0]] =
            it.parts_ns[copies[k][1]] - it.kinds_ns[copies[k][1]][DT_TIME_DP];
    return it;
}

/* What is live while a node runs, in the graph's own order. With DT_NONE, only the inputs. */
static void count_live(const dt_simulated_stage *stage, const dt_timeline *timeline, uint32_t node,
                       int64_t bytes[DT_MEMORY_KIND_COUNT])
{
    const dt_graph *graph = stage->step.graph;
    for (uint32_t s = 0; s < graph->storage_count; s++) {
        const dt_storage *storage = &graph->storages[s];
        uint32_t last = timeline->last_use[s];
        bool is_live = node != DT_NONE && storage->owner <= node &&
                       (last == DT_NONE || stage->simulator.own_order[last] >= node);
        if (is_live || graph->nodes[storage->owner].is_input)
            bytes[stage->step.purposes[storage->owner].memory] += storage->size_bytes;
    }
}

static dt_status read_memory(dt_simulated_stage *stage, const dt_timeline *timeline,
                             dt_arena *scratch, dt_error *err)
{
    const dt_short_step *step = &stage->step;
    const uint32_t *order = stage->simulator.own_order;
    uint32_t peak = timeline->peak_position == DT_NONE ? DT_NONE : order[timeline->peak_position];
    count_live(stage, timeline, peak, stage->peak_bytes);
    count_live(stage, timeline, repeats(step) ? step->ends[DT_USUAL_BACKWARD] : DT_NONE,
               stage->resident_bytes);
    int64_t after_forward[DT_MEMORY_KIND_COUNT] = {0};
    count_live(stage, timeline, step->ends[DT_USUAL_FORWARD], after_forward);
    stage->activation_bytes = after_forward[DT_MEMORY_ACTIVATIONS];

    uint8_t *pools = DT_NEW(scratch, uint8_t, step->graph->node_count);
    if (!pools)
        return DT_NO_MEMORY(err);
    for (uint32_t i = 0; i < step->graph->node_count; i++)
        pools[i] = step->purposes[i].pool;
    int64_t reserved_bytes = 0;
    DT_TRY(dt_reserved_bytes(&stage->simulator, order, timeline, pools, &reserved_bytes, err));
    stage->cached_bytes = reserved_bytes - timeline->score.peak_bytes;
    return DT_OK;
}

dt_status dt_stage_simulate(dt_predictor *predictor, dt_stage_contents contents, bool is_hoisted,
                            dt_simulated_stage *out, dt_error *err)
{
    dt_estimator *estimator = &predictor->estimator;
    out->contents = contents;
    DT_TRY((is_hoisted ? dt_hoisted_step_build : dt_short_step_build)(
        &predictor->run, &estimator->network, contents, &out->step, err));
    DT_TRY(dt_estimator_cost_graph(estimator, out->step.graph, &out->costs, err));
    DT_TRY(dt_simulator_init(out->step.graph, out->costs, &out->simulator, err));
    out->slowdown_millionths = out->simulator.contention.slowdown_millionths;
    out->group_count = out->step.graph->group_count;
    predictor->work += out->step.graph->node_count;
    if (!(out->simulator.launches = list_launches(predictor, out)))
        return DT_NO_MEMORY(err);
    dt_arena scratch = {0};
    dt_timeline timeline;
    dt_status status =
        dt_simulate(&out->simulator, out->simulator.own_order, &scratch, &timeline, err);
    if (status == DT_OK) {
        out->times = dt_stage_read_times(out, &timeline);
        status = read_memory(out, &timeline, &scratch, err);
    }
    dt_arena_free(&scratch);
    return status;
}

void dt_simulated_stage_free(dt_simulated_stage *stage)
{
    dt_simulator_free(&stage->simulator);
    dt_costs_free(stage->costs);
    dt_short_step_free(&stage->step);
}
