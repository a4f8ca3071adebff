#include "api/layout/unit_bounds.h"

#include "api/predict/whole_step.h"

#include <math.h>
#include <stdlib.h>

void dt_bounder_free(dt_bounder *bounder)
{
    dt_names_free(&bounder->simulated_keys);
    dt_names_free(&bounder->weighed_keys);
    free(bounder->simulated.items);
    free(bounder->weighed.items);
}

static bool is_layer(dt_unit_kind kind)
{
    return kind < DT_EMBEDDING_UNIT;
}

static bool is_checkpointed(dt_unit_kind kind)
{
    return kind == DT_CHECKPOINTED_DENSE_LAYER || kind == DT_CHECKPOINTED_EXPERT_LAYER;
}

static dt_stage_contents contents_of(dt_unit_kind kind)
{
    return (dt_stage_contents){.dense_layers = kind <= DT_CHECKPOINTED_DENSE_LAYER,
                               .expert_layers = is_layer(kind) && kind >= DT_EXPERT_LAYER,
                               .has_embedding = kind == DT_EMBEDDING_UNIT,
                               .has_head = kind == DT_HEAD_UNIT};
}

/* How many the model has, whether or not they are checkpointed. */
static int64_t count_of(const dt_decoder *model, dt_unit_kind kind)
{
    const int64_t dense = model->experts ? model->dense_layers : model->layers;
    return !is_layer(kind) ? 1 : kind >= DT_EXPERT_LAYER ? model->layers - dense : dense;
}

/* A unit's own work */

/* The most bytes of activations that are live from the usual forward to the unit's last gradient.
 * After that, the units before it would have freed theirs. */
static dt_status peak_activations(const dt_simulated_stage *stage, const dt_timeline *timeline,
                                  dt_arena *scratch, int64_t *out, dt_error *err)
{
    const dt_graph *graph = stage->step.graph;
    int64_t *changes = DT_NEW(scratch, int64_t, graph->node_count + 1);
    if (!changes)
        return DT_NO_MEMORY(err);
    for (uint32_t s = 0; s < graph->storage_count; s++) {
        const dt_storage *storage = &graph->storages[s];
        const uint32_t last = timeline->last_use[s];
        if (stage->step.purposes[storage->owner].memory != DT_MEMORY_ACTIVATIONS || last == DT_NONE)
            continue;
        changes[storage->owner] += storage->size_bytes;
        changes[stage->simulator.own_order[last] + 1] -= storage->size_bytes;
    }
    int64_t live_bytes = 0, most_bytes = 0;
    *out = stage->activation_bytes;
    for (uint32_t i = 0; i < graph->node_count; i++) {
        live_bytes += changes[i];
        if (i > stage->step.ends[DT_USUAL_BACKWARD])
            most_bytes = dt_max(most_bytes, live_bytes);
        if (stage->step.purposes[i].is_weight_gradient)
            *out = dt_max(*out, most_bytes);
    }
    return DT_OK;
}

/* Where the host reads a result it loses its lead, so from there on its delay is certain. */
static double delay_after_read_ns(const dt_simulated_stage *stage, dt_step_part part,
                                  const dt_timeline *with_host, const dt_timeline *without)
{
    const dt_graph *graph = stage->step.graph;
    const uint32_t end = stage->step.ends[part];
    for (uint32_t i = stage->step.ends[part - 1]; i < end; i++)
        if (dt_node_kind(graph, &graph->nodes[i]) == DT_OP_HOST_READ)
            return (double)(with_host->events[end].end_ns - with_host->events[i].end_ns -
                            (without->events[end].end_ns - without->events[i].end_ns));
    return 0;
}

static dt_status read_unit(dt_simulated_stage *stage, dt_arena *scratch, dt_unit_bound *out,
                           dt_error *err)
{
    dt_timeline with_host, timeline;
    DT_TRY(dt_simulate(&stage->simulator, stage->simulator.own_order, scratch, &with_host, err));
    stage->simulator.launches = NULL;
    DT_TRY(dt_simulate(&stage->simulator, stage->simulator.own_order, scratch, &timeline, err));
    const dt_stage_times without_host = dt_stage_read_times(stage, &timeline);
    int64_t peak_bytes = 0;
    DT_TRY(peak_activations(stage, &timeline, scratch, &peak_bytes, err));
    *out = (dt_unit_bound){.saved_bytes = (double)stage->activation_bytes,
                           .transient_bytes = (double)(peak_bytes - stage->activation_bytes)};
    for (int pass = 0; pass < DT_PASS_COUNT; pass++) {
        const dt_step_part part = pass == DT_FORWARD_PASS ? DT_USUAL_FORWARD : DT_USUAL_BACKWARD;
        dt_pass_bound *it = &out->passes[pass];
        it->waits_ns = delay_after_read_ns(stage, part, &with_host, &timeline);
        it->gpu_ns = (double)without_host.parts_ns[part] + it->waits_ns;
        it->host_ns = (double)stage->times.launches_ns[part];
        for (uint32_t i = stage->step.ends[part - 1]; i < stage->step.ends[part]; i++)
            if (stage->step.graph->nodes[i].group != DT_NONE)
                it->waits_ns += (double)stage->simulator.node_ns[i];
    }
    return DT_OK;
}

/* The usual parts of a hoisted step neither gather nor reduce, so no sharding changes them. */
static dt_status simulate_unit(dt_bounder *bounder, const dt_training *run, dt_unit_kind kind,
                               dt_unit_bound *out, dt_error *err)
{
    dt_training *alone = &bounder->predictor->run;
    *alone = *run;
    alone->pp = alone->virtual_stages = 1;
    alone->global_batch = 2 * run->microbatch * dt_training_data_ranks(run);
    alone->recompute_layers = 0;
    alone->recompute = !is_checkpointed(kind)                           ? DT_RECOMPUTE_NONE
                       : run->recompute == DT_RECOMPUTE_SELECTIVE_LAYER ? DT_RECOMPUTE_FULL
                                                                        : run->recompute;
    const bool routes = contents_of(kind).expert_layers > 0;
    const int64_t traits[] = {kind,
                              alone->recompute,
                              run->tp,
                              run->cp,
                              routes ? run->ep : 0,
                              routes ? run->expert_tp : 0,
                              is_layer(kind) ? run->cp_exchange : 0,
                              run->sequence_parallel,
                              run->async_tp,
                              run->microbatch,
                              dt_predictor_reach(bounder->predictor),
                              dt_training_has_flat_buffers(run)};
    char key[DT_MAX_KEY_BYTES];
    const size_t length = dt_spell_numbers(traits, DT_COUNT(traits), key);
    const uint32_t known = dt_names_find(&bounder->simulated_keys, key, length);
    if (known != DT_NONE) {
        *out = bounder->simulated.items[known];
        return DT_OK;
    }
    dt_simulated_stage stage = {0};
    dt_arena scratch = {0};
    dt_status status = dt_stage_simulate(bounder->predictor, contents_of(kind), true, &stage, err);
    if (status == DT_OK)
        status = read_unit(&stage, &scratch, out, err);
    if (stage.slowdown_millionths)
        bounder->lost_share = 1 - DT_MILLION / (double)stage.slowdown_millionths;
    dt_arena_free(&scratch);
    dt_simulated_stage_free(&stage);
    if (status == DT_OK && (!DT_APPEND(bounder->simulated, *out) ||
                            dt_names_add(&bounder->simulated_keys, key, length) == DT_NONE))
        return DT_NO_MEMORY(err);
    return status;
}

/* What data parallelism adds */

/* Gives each kind's weights. Without a pipeline, a tied head has only its norm. */
static dt_status weigh_units(dt_bounder *bounder, const dt_training *run,
                             dt_weight_elements out[DT_UNIT_KIND_COUNT], dt_error *err)
{
    const int64_t traits[] = {run->tp, run->ep, run->expert_tp};
    char key[DT_MAX_KEY_BYTES];
    const size_t length = dt_spell_numbers(traits, DT_COUNT(traits), key);
    const uint32_t known = dt_names_add(&bounder->weighed_keys, key, length);
    if (known == DT_NONE)
        return DT_NO_MEMORY(err);
    const size_t first = (size_t)known * DT_UNIT_KIND_COUNT;
    for (dt_unit_kind kind = 0; kind < DT_UNIT_KIND_COUNT; kind++) {
        if (first + kind == bounder->weighed.count) {
            dt_weight_elements elements = {0};
            if (count_of(&run->model, kind))
                DT_TRY(dt_stage_weight_elements(run, &bounder->predictor->estimator.network,
                                                contents_of(kind), &elements, err));
            if (!DT_APPEND(bounder->weighed, elements))
                return DT_NO_MEMORY(err);
        }
        out[kind] = bounder->weighed.items[first + kind];
    }
    if (run->model.tied && run->pp == 1)
        out[DT_HEAD_UNIT].dense -= dt_training_embedding_elements(run);
    return DT_OK;
}

static dt_group group_of(const dt_bounder *bounder, const dt_training *run, dt_mesh_dimension over)
{
    return dt_training_group(run, &bounder->predictor->estimator.network, over);
}

/* `bytes` is the whole buffer. A collective that cannot be costed is left for a prediction to
 * refuse. */
static double collective_ns(const dt_bounder *bounder, dt_group group, const char *name,
                            double bytes)
{
    if (group.size == 1 || bytes < 1)
        return 0;
    dt_collective_call call =
        dt_collective_named(name, NULL, (int64_t)bytes, group.size, group.hosts);
    call.domains = group.domains;
    dt_cost cost;
    const dt_status status =
        dt_estimator_cost_alone(&bounder->predictor->estimator, NULL, &call, &cost, NULL);
    return status == DT_OK ? (double)cost.time_ns : 0;
}

/* A flat buffer's collective carries any number of units, which may then each take less. */
static double unit_collective_ns(const dt_bounder *bounder, const dt_training *run, dt_group group,
                                 const char *name, double bytes)
{
    const double own_ns = collective_ns(bounder, group, name, bytes);
    if (!dt_training_has_flat_buffers(run))
        return own_ns;
    const double most = 2 * (double)run->model.layers + 2;
    return fmin(own_ns, collective_ns(bounder, group, name, most * bytes) / most);
}

static double gathered_item_bytes(const dt_training *run, dt_unit_kind kind)
{
    const bool is_narrow = run->precision == DT_FP8 && dt_framework_of(run)->gathers_fp8;
    return is_narrow && is_layer(kind) ? 1 : DT_HALF_BYTES;
}

/* What stays allocated for each element between the microbatches, or after the only forward. */
static double item_state_bytes(const dt_training *run, dt_unit_kind kind, double shards)
{
    const double gradient = run->reduce_precision->item_bytes;
    const double updated = DT_SINGLE_BYTES * (1.0 + dt_training_optimizer_states(run)) / shards;
    if (dt_training_has_flat_buffers(run))
        return updated + DT_HALF_BYTES + gradient;
    const bool repeats = dt_training_microbatches(run) > 1;
    const bool reduces_each = run->pp == 1 && run->zero >= 2 && shards > 1;
    const bool stays_gathered = run->pp == 1 ? run->zero < 3 : repeats;
    return updated + (run->zero == 1 ? DT_SINGLE_BYTES * (1 - 1 / shards) : 0) +
           (!repeats       ? 0
            : reduces_each ? DT_SINGLE_BYTES / shards
                           : gradient) +
           (stays_gathered ? gathered_item_bytes(run, kind) : 0);
}

/* Clipping reads a gradient twice and writes it, and the step reads it and rewrites the rest. */
static double update_ns(const dt_bounder *bounder, const dt_training *run,
                        dt_weight_elements weights)
{
    const double elements =
        (double)weights.dense / (double)dt_training_shards(run) +
        (double)weights.expert / (double)group_of(bounder, run, DT_MESH_EXPERT_SHARD).size;
    return elements * DT_SINGLE_BYTES * (4 + 2 * (1.0 + dt_training_optimizer_states(run))) /
           bounder->predictor->estimator.device.memory_gb_per_s;
}

static double state_bytes(const dt_bounder *bounder, const dt_training *run, dt_unit_kind kind,
                          dt_weight_elements weights)
{
    const double shards = (double)dt_training_shards(run);
    double bytes = (double)weights.dense * item_state_bytes(run, kind, shards);
    if (weights.expert)
        bytes +=
            (double)weights.expert *
            item_state_bytes(run, kind, (double)group_of(bounder, run, DT_MESH_EXPERT_SHARD).size);
    /* Transformer Engine keeps each 8-bit matrix and its transpose. */
    return bytes + (dt_training_has_flat_buffers(run) ? 2 * (double)weights.narrow : 0);
}

static void add_brief_bytes(const dt_training *run, dt_unit_kind kind, dt_weight_elements weights,
                            dt_unit_bound *unit)
{
    if (dt_training_has_flat_buffers(run) || run->pp == 1 || dt_training_microbatches(run) > 1)
        return;
    const double elements = (double)(weights.dense + weights.expert);
    unit->gathered_bytes = elements * gathered_item_bytes(run, kind);
    unit->gradient_bytes = elements * run->reduce_precision->item_bytes;
}

/* Without a pipeline, the peak may come as the last layer's gradients are copied into one tensor,
 * while the layer before it is being gathered. */
static void add_reduction_bytes(const dt_bounder *bounder, const dt_training *run,
                                const dt_weight_elements *weights, dt_unit_bounds *out)
{
    const dt_unit_kind kind = run->model.experts ? DT_EXPERT_LAYER : DT_DENSE_LAYER;
    if (run->pp > 1 || run->zero < 3 || dt_training_shards(run) == 1)
        return;
    const bool shards_experts = group_of(bounder, run, DT_MESH_EXPERT_SHARD).size > 1;
    const double elements =
        (double)dt_max(weights[kind].dense, shards_experts ? weights[kind].expert : 0);
    const double item_bytes = DT_HALF_BYTES + run->reduce_precision->item_bytes +
                              (count_of(&run->model, kind) > 1) * gathered_item_bytes(run, kind);
    dt_unit_bound *head = &out->units[DT_HEAD_UNIT];
    const double freed_bytes =
        head->saved_bytes + fmax(out->units[kind].saved_bytes, out->units[kind + 1].saved_bytes);
    head->transient_bytes = fmax(head->transient_bytes, elements * item_bytes - freed_bytes);
}

static bool gathers_each_microbatch(const dt_training *run)
{
    return !dt_training_has_flat_buffers(run) && run->pp == 1;
}

/* Adds the collectives and the copies of a unit's dense weights, or of its experts. */
static void add_data_parallelism(const dt_bounder *bounder, const dt_training *run,
                                 dt_unit_kind kind, dt_mesh_dimension over, double elements,
                                 dt_unit_bound *unit)
{
    const dt_group shards = group_of(bounder, run, over);
    const dt_group replicas = group_of(bounder, run, over + 1);
    const size_t stream = over - DT_MESH_SHARD;
    const bool is_flat = dt_training_has_flat_buffers(run);
    const bool gathers = shards.size > 1 && (is_flat || run->zero >= 2);
    const double gathered_bytes = elements * gathered_item_bytes(run, kind);
    const double reduced_bytes = elements * run->reduce_precision->item_bytes;
    dt_pass_bound *forward = &unit->passes[DT_FORWARD_PASS];
    dt_pass_bound *backward = &unit->passes[DT_BACKWARD_PASS];
    forward->data_ns[stream] =
        gathers ? unit_collective_ns(bounder, run, shards, "all_gather", gathered_bytes) : 0;
    backward->data_ns[stream] = unit_collective_ns(
        bounder, run, shards, gathers ? "reduce_scatter" : "all_reduce", reduced_bytes);
    backward->data_ns[stream + 1] = unit_collective_ns(bounder, run, replicas, "all_reduce",
                                                       reduced_bytes / (double)shards.size);
    /* Megatron waits for a scatter before it sums over the replicas. The embedding's collectives
     * come before and after all compute. */
    const bool is_end = kind == DT_EMBEDDING_UNIT;
    const bool waits_for_all = is_end || (is_flat && !run->overlap_grad_reduce);
    forward->exposed_ns += is_end * forward->data_ns[stream];
    backward->exposed_ns +=
        (waits_for_all || (is_flat && replicas.size > 1)) * backward->data_ns[stream] +
        waits_for_all * backward->data_ns[stream + 1];
    if (!gathers_each_microbatch(run))
        return;
    const double cast_bytes =
        (elements * DT_SINGLE_BYTES + gathered_bytes) / (gathers ? (double)shards.size : 1);
    const double copied_bytes =
        gathers && dt_framework_of(run)->copies_out ? 2 * gathered_bytes : 0;
    const double copies_ns =
        (cast_bytes + copied_bytes) / bounder->predictor->estimator.device.memory_gb_per_s;
    forward->gpu_ns += copies_ns;
    if (run->zero == 3 && is_layer(kind)) {
        backward->gpu_ns += copies_ns;
        backward->data_ns[stream] += forward->data_ns[stream];
    }
    /* An unsharded part is reduced only once, even if the other is in each microbatch. */
    if (!gathers && run->zero >= 2 && dt_training_shards(run) > 1)
        backward->data_ns[stream] = backward->data_ns[stream + 1] = 0;
}

static void set_timings(const dt_training *run, dt_data_timing timings[DT_PASS_COUNT])
{
    const bool is_flat = dt_training_has_flat_buffers(run);
    const bool repeats =
        gathers_each_microbatch(run) && run->zero >= 2 && dt_training_shards(run) > 1;
    const bool overlaps[] = {!is_flat || run->overlap_param_gather,
                             is_flat ? run->overlap_grad_reduce : run->pp == 1};
    for (int pass = 0; pass < DT_PASS_COUNT; pass++)
        timings[pass] = repeats          ? DT_EACH_MICROBATCH
                        : overlaps[pass] ? DT_ONCE_BESIDE
                                         : DT_ONCE_EXPOSED;
}

dt_status dt_unit_bounds_make(dt_bounder *bounder, const dt_training *run, bool has_sharding,
                              dt_unit_bounds *out, dt_error *err)
{
    *out = (dt_unit_bounds){0};
    dt_weight_elements weights[DT_UNIT_KIND_COUNT];
    DT_TRY(weigh_units(bounder, run, weights, err));
    const bool has_both =
        run->recompute == DT_RECOMPUTE_FULL || run->recompute == DT_RECOMPUTE_SELECTIVE_LAYER;
    for (dt_unit_kind kind = 0; kind < DT_UNIT_KIND_COUNT; kind++) {
        dt_unit_bound *unit = &out->units[kind];
        if (!count_of(&run->model, kind) ||
            (is_layer(kind) && !has_both &&
             is_checkpointed(kind) == (run->recompute == DT_RECOMPUTE_NONE)))
            continue;
        DT_TRY(simulate_unit(bounder, run, kind, unit, err));
        unit->state_bytes = state_bytes(bounder, run, kind, weights[kind]);
        unit->update_ns = update_ns(bounder, run, weights[kind]);
        add_brief_bytes(run, kind, weights[kind], unit);
        if (has_sharding)
            add_data_parallelism(bounder, run, kind, DT_MESH_SHARD, (double)weights[kind].dense,
                                 unit);
        if (has_sharding && weights[kind].expert)
            add_data_parallelism(bounder, run, kind, DT_MESH_EXPERT_SHARD,
                                 (double)weights[kind].expert, unit);
    }
    if (has_sharding)
        add_reduction_bytes(bounder, run, weights, out);
    /* Both would count the copy of a matrix's gradient that they share. */
    if (run->model.tied && run->pp == 1)
        out->units[DT_EMBEDDING_UNIT].passes[DT_BACKWARD_PASS].gpu_ns =
            out->units[DT_EMBEDDING_UNIT].passes[DT_BACKWARD_PASS].host_ns = 0;
    set_timings(run, out->timings);
    out->lost_share = bounder->lost_share;
    bounder->predictor->run = *run;
    int64_t message_ns = 0;
    DT_TRY(dt_message_ns(bounder->predictor, &message_ns, err));
    out->message_ns = (double)message_ns;
    return DT_OK;
}

dt_status dt_model_state_bytes(dt_bounder *bounder, const dt_training *run, double *out,
                               dt_error *err)
{
    dt_weight_elements weights[DT_UNIT_KIND_COUNT];
    DT_TRY(weigh_units(bounder, run, weights, err));
    *out = 0;
    for (dt_unit_kind kind = 0; kind < DT_UNIT_KIND_COUNT; kind++)
        if (!is_checkpointed(kind))
            *out += (double)count_of(&run->model, kind) *
                    state_bytes(bounder, run, kind, weights[kind]);
    return DT_OK;
}

double dt_mesh_collective_ns(const dt_bounder *bounder, const dt_training *run,
                             dt_mesh_dimension over, const char *name, double bytes)
{
    return collective_ns(bounder, group_of(bounder, run, over), name, bytes);
}
