/* Bounds every layout of one shape from formulas alone, so that most shapes are never simulated. */
#include "api/layout/bounds.h"

#include <math.h>

/* A layer has four products, each with two in the backward, two norms and attention, each with a
 * backward, and two sums. */
enum { LEAST_LAYER_KERNELS = 20 };

/* Of one block's column and row products, whose input and output have so many bytes. */
static double tp_waits_ns(const dt_bounder *bounder, const dt_training *run, double bytes,
                          bool has_wide_input, bool overlaps_backward)
{
    const double sum_ns = dt_mesh_collective_ns(
        bounder, run, DT_MESH_TP, run->sequence_parallel ? "reduce_scatter" : "all_reduce", bytes);
    const double gather_ns =
        run->sequence_parallel
            ? dt_mesh_collective_ns(bounder, run, DT_MESH_TP, "all_gather", bytes)
            : 0;
    return sum_ns + gather_ns + has_wide_input * (gather_ns + !overlaps_backward * sum_ns);
}

static double routing_waits_ns(const dt_bounder *bounder, const dt_training *run, double bytes)
{
    const double copies_bytes = bytes * (double)run->model.top_k;
    const double own_bytes = copies_bytes / (run->sequence_parallel ? (double)run->tp : 1);
    return 4 * dt_mesh_collective_ns(bounder, run, DT_MESH_EP, "all_to_all", own_bytes) +
           (run->expert_tp > 1 ? tp_waits_ns(bounder, run, copies_bytes, true, false) : 0);
}

/* Of one microbatch in all layers: the collectives that compute surely waits for. */
static double waits_ns(const dt_bounder *bounder, const dt_training *run, double tokens)
{
    const dt_decoder *model = &run->model;
    const double bytes = DT_HALF_BYTES * tokens * (double)model->hidden;
    const bool overlaps = dt_framework_of(run)->overlaps_tp_backward;
    const int64_t routed = model->experts ? model->layers - model->dense_layers : 0;
    const int64_t mlps = model->layers - (model->shared_expert_ffn ? 0 : routed);
    double sum_ns = routed ? (double)routed * routing_waits_ns(bounder, run, bytes) : 0;
    if (!run->async_tp)
        sum_ns += (double)mlps * tp_waits_ns(bounder, run, bytes, true, overlaps) +
                  (double)model->layers *
                      tp_waits_ns(bounder, run, bytes, !model->kv_lora_rank, overlaps);
    if (run->cp_exchange == DT_CP_RING)
        return sum_ns;
    const int64_t value_dim = model->kv_lora_rank ? model->v_head_dim : model->head_dim;
    const int64_t heads[] = {model->heads / run->tp, dt_training_key_heads(run)};
    for (int k = 0; k < 4; k++) /* queries, keys, the result and values, and their gradients */
        sum_ns += 2 * (double)model->layers *
                  dt_mesh_collective_ns(
                      bounder, run, DT_MESH_CP, "all_to_all",
                      DT_HALF_BYTES * tokens *
                          (double)(heads[k % 2] * (k < 2 ? model->head_dim : value_dim)));
    return sum_ns;
}

/* How often a layer's forward and backward pass keys and values, or their gradients, on. */
static int64_t ring_turns(const dt_training *run)
{
    const bool has_ring = run->cp_exchange == DT_CP_RING && run->attention != DT_ATTENTION_UNFUSED;
    return has_ring ? 3 * (run->cp - 1) : 0;
}

static double ring_ns(const dt_bounder *bounder, const dt_training *run, double tokens)
{
    const dt_decoder *model = &run->model;
    const int64_t features =
        model->head_dim + (model->kv_lora_rank ? model->v_head_dim : model->head_dim);
    const double bytes = DT_HALF_BYTES * tokens * (double)(dt_training_key_heads(run) * features);
    return (double)(ring_turns(run) * model->layers) *
           dt_mesh_collective_ns(bounder, run, DT_MESH_CP, "send_recv", bytes);
}

/* Measured products may beat the built-in efficiency. */
static double least_step_ns(const dt_bounder *bounder, const dt_training *run, double tokens)
{
    const dt_estimator *estimator = &bounder->predictor->estimator;
    const dt_device *device = &estimator->device;
    const double peak_per_ns =
        1000 * fmax(device->tflops_16bit, run->precision == DT_FP8 ? device->tflops_8bit : 0);
    const double efficiency =
        estimator->evidence ? 1 : device->sustained_efficiency * device->matmul_efficiency;
    dt_training short_run = *run;
    short_run.seq_len = 1;
    const double share = tokens / (double)(run->global_batch * run->tp);
    const double product_flops = share * dt_training_model_flops(&short_run);
    const double attention_flops =
        share * dt_training_model_flops(run) / (double)run->seq_len - product_flops;
    const double gpu_ns = product_flops / peak_per_ns / efficiency +
                          waits_ns(bounder, run, tokens) +
                          fmax(attention_flops / peak_per_ns, ring_ns(bounder, run, tokens));
    const dt_host_costs *host = &bounder->predictor->host;
    const double layer_us = LEAST_LAYER_KERNELS * host->kernel_us +
                            (double)ring_turns(run) * (host->collective_us + host->kernel_us);
    return dt_shared_step_ns(run, gpu_ns, 1000 * layer_us * (double)run->model.layers);
}

dt_status dt_shape_bound(dt_bounder *bounder, const dt_training *run, dt_layout_bound *out,
                         dt_error *err)
{
    double bytes = 0;
    DT_TRY(dt_model_state_bytes(bounder, run, &bytes, err));
    const double tokens = (double)run->microbatch * (double)run->seq_len / (double)run->cp;
    const double hidden_bytes = DT_HALF_BYTES * tokens * (double)run->model.hidden /
                                (run->sequence_parallel ? (double)run->tp : 1);
    /* Even a checkpoint saves its input, and the head has its logits. */
    bytes += hidden_bytes * (double)run->model.layers;
    const double logits_bytes = DT_HALF_BYTES * tokens * (double)run->model.vocab / (double)run->tp;
    out->allocated_bytes = fmax((bytes + logits_bytes) / (double)run->pp, logits_bytes);
    out->step_ns = least_step_ns(bounder, run, tokens);
    return DT_OK;
}
