/* Megatron-Core 0.21.0 with Transformer Engine. The flags are those of
 * megatron/training/arguments.py. The rules are from there, and from the checks that its layers,
 * optimizer and process groups make when they are built. */
#include "api/trainers/adapter.h"

#include <inttypes.h>
#include <stdio.h>

static dt_type half_type(const dt_training *run)
{
    return run->precision == DT_FP16 ? DT_FLOAT16 : DT_BFLOAT16;
}

static bool reduces_in(const dt_training *run, dt_type type)
{
    return run->reduce_precision == dt_dtype_of_type(type);
}

/* The copies of the optimizer's state, where that is sharded. */
static int64_t optimizer_instances(const dt_training *run)
{
    return run->zero ? dt_training_data_ranks(run) * run->cp / dt_training_shards(run) : 1;
}

static dt_trainer_rule find_refusal(const dt_training *run)
{
    const dt_decoder *model = &run->model;
    const dt_trainer_rule rules[] = {
        {run->pp > 1 && run->schedule != DT_1F1B, "schedule",
         "it has only 1F1B, plain or interleaved"},
        {run->recompute == DT_RECOMPUTE_SELECTIVE_OP ||
             run->recompute == DT_RECOMPUTE_SELECTIVE_LAYER,
         "recompute", "it takes none, attention or full, and the last with recompute_layers too"},
        {run->kernels != DT_HAND_FUSED, "kernels", "it runs Transformer Engine's fused ones"},
        {run->zero > 1 && run->pp > 1, "zero",
         "in a pipeline its FSDP gathers in every microbatch, which is not what is predicted; "
         "zero can be 0 or 1"},
        {run->zero > 0 && run->optimizer != DT_ADAM, "optimizer",
         "its distributed optimizer does not take SGD; zero can be 0"},
        {!reduces_in(run, DT_FLOAT32) && !reduces_in(run, half_type(run)), "reduce_precision",
         "it reduces in float32 or in the weights' type"},
        {run->cp > 1 && run->seq_len % (2 * run->cp), "seq_len",
         "it needs a multiple of 2 x cp, whatever cp_exchange is"},
        {run->cp > 1 && run->attention == DT_ATTENTION_UNFUSED, "attention",
         "its context parallelism needs a fused kernel"},
        {model->kv_lora_rank && model->v_head_dim != model->head_dim &&
             run->attention == DT_ATTENTION_FLASH2,
         "attention", "Transformer Engine does not use that kernel for latent attention"},
        {model->kv_lora_rank && run->async_tp, "async_tp",
         "it turns that off in a model with latent attention"},
        {model->experts && run->tp > 1 && !run->sequence_parallel, "sequence_parallel",
         "its experts need that beside tensor parallelism"},
        {model->experts && model->bias && run->expert_tp > 1, "expert_tp",
         "it cannot divide experts that have a bias"},
        {optimizer_instances(run) > 1 && !dt_experts_fit_replica(run), "ep",
         "each copy of the optimizer must have all the experts, so dp_replicate must be smaller"},
    };
    return dt_first_refusal(rules, DT_COUNT(rules));
}

/* Such as "Et*4|(t*5|)*6,t*2L": the embedding, the layers and the loss, with a bar between two
 * stages. Stage i goes to rank i mod pp. */
static void write_stages(dt_settings_writer *writer)
{
    enum { GROUP_BYTES = 64 };
    const dt_training *run = writer->run;
    const int64_t last = dt_training_stage_count(run) - 1;
    char *const layout = DT_NEW(writer->arena, char, (size_t)(last + 1) * GROUP_BYTES);
    char *end = layout;
    for (int64_t stage = 0, alike = 0; layout && stage <= last; stage += alike) {
        const int64_t layers = dt_stage_layer_count(run, stage);
        for (alike = 1;
             stage && stage + alike < last && dt_stage_layer_count(run, stage + alike) == layers;)
            alike++;
        char text[24] = "";
        if (layers)
            (void)snprintf(text, sizeof text, layers > 1 ? "t*%d" : "t", (int)layers);
        if (alike > 1)
            end += snprintf(end, GROUP_BYTES, "(%s|)*%d,", text, (int)alike);
        else
            end += snprintf(end, GROUP_BYTES, "%s%s%s", stage ? "" : "E", text,
                            stage < last ? "|" : "L");
    }
    if (layout)
        dt_settings_flags(writer, "--pipeline-model-parallel-layout %s", layout);
}

static void write_model_parallelism(dt_settings_writer *writer)
{
    const dt_training *run = writer->run;
    dt_settings_flags(writer, "--tensor-model-parallel-size %" PRId64 "%s%s", run->tp,
                      run->sequence_parallel ? " --sequence-parallel" : "",
                      run->async_tp ? " --tp-comm-overlap" : "");
    dt_settings_flags(writer, "--pipeline-model-parallel-size %" PRId64, run->pp);
    if (run->pp > 1)
        write_stages(writer);
    if (run->cp > 1)
        dt_settings_flags(writer, "--context-parallel-size %" PRId64 " --cp-comm-type %s", run->cp,
                          run->cp_exchange == DT_CP_RING ? "p2p" : "a2a");
    if (!run->model.experts)
        return;
    dt_settings_flags(
        writer, "--expert-model-parallel-size %" PRId64 " --expert-tensor-parallel-size %" PRId64,
        run->ep, run->expert_tp);
    dt_settings_flags(
        writer, "--moe-token-dispatcher-type alltoall --moe-grouped-gemm --moe-permute-fusion");
}

static void write_data_parallelism(dt_settings_writer *writer)
{
    const dt_training *run = writer->run;
    const bool is_fsdp = run->zero > 1;
    if (run->zero)
        dt_settings_flags(writer, "--use-distributed-optimizer");
    if (optimizer_instances(run) > 1)
        dt_settings_flags(writer, "--num-distributed-optimizer-instances %" PRId64,
                          optimizer_instances(run));
    if (is_fsdp) {
        dt_settings_flags(writer, "--use-megatron-fsdp --ckpt-format fsdp_dtensor");
        dt_settings_flags(writer, "--data-parallel-sharding-strategy %s",
                          run->zero == 2 ? "optim_grads" : "optim_grads_params");
    }
    /* FSDP is predicted to overlap both, whatever the run's own fields say. */
    if (run->overlap_grad_reduce || is_fsdp)
        dt_settings_flags(writer, "--overlap-grad-reduce%s",
                          run->overlap_param_gather || is_fsdp ? " --overlap-param-gather" : "");
}

static void write_precision(dt_settings_writer *writer)
{
    const dt_training *run = writer->run;
    const bool is_wide = reduces_in(run, DT_FLOAT32);
    if (run->precision == DT_FP16)
        dt_settings_flags(writer, "--fp16%s",
                          is_wide ? " --accumulate-allreduce-grads-in-fp32" : "");
    else
        dt_settings_flags(writer, "--bf16%s", is_wide ? "" : " --grad-reduce-in-bf16");
    /* Megatron-FSDP has a flag of its own, and by default keeps the weights' type. */
    if (run->zero > 1 && is_wide)
        dt_settings_flags(writer, "--megatron-fsdp-main-grads-dtype fp32");
    if (run->precision == DT_FP8)
        dt_settings_flags(writer, "--fp8-format hybrid --fp8-recipe tensorwise");
}

static void write_step(dt_settings_writer *writer)
{
    static const char *const backends[] = {[DT_ATTENTION_FLASH] = "fused",
                                           [DT_ATTENTION_UNFUSED] = "unfused",
                                           [DT_ATTENTION_FLASH2] =
                                               "flash --flash-attention-version 2",
                                           [DT_ATTENTION_CUDNN] = "fused"};
    const dt_training *run = writer->run;
    dt_settings_flags(writer,
                      "--seq-length %" PRId64 " --micro-batch-size %" PRId64
                      " --global-batch-size %" PRId64,
                      run->seq_len, run->microbatch, run->global_batch);
    if (run->recompute == DT_RECOMPUTE_ATTENTION)
        dt_settings_flags(writer,
                          "--recompute-granularity selective --recompute-modules core_attn");
    if (run->recompute == DT_RECOMPUTE_FULL)
        dt_settings_flags(
            writer,
            "--recompute-granularity full --recompute-method %s --recompute-num-layers %" PRId64,
            run->recompute_layers ? "block" : "uniform", dt_max(run->recompute_layers, 1));
    write_precision(writer);
    dt_settings_flags(writer, "--attention-backend %s", backends[run->attention]);
    if (run->loss == DT_LOSS_FUSED)
        dt_settings_flags(writer, "--cross-entropy-loss-fusion --cross-entropy-fusion-impl te");
    if (run->optimizer != DT_ADAM)
        dt_settings_flags(writer, "--optimizer sgd%s",
                          run->optimizer == DT_SGD ? " --sgd-momentum 0" : "");
    /* Both are 0.1 unless they are given. */
    if (!run->model.dropout)
        dt_settings_flags(writer, "--attention-dropout 0 --hidden-dropout 0");
}

static void write_notes(dt_settings_writer *writer)
{
    const dt_training *run = writer->run;
    dt_settings_note(writer,
                     "These flags are for Megatron-Core 0.21 on %" PRId64
                     " GPUs. Add those of the model, the data and the learning rate.",
                     run->cluster.gpus);
    if (run->zero > 1)
        dt_settings_note(writer,
                         "Leave CUDA_DEVICE_MAX_CONNECTIONS unset: Megatron-FSDP refuses 1.");
    else if (run->tp > 1 || run->cp > 1)
        dt_settings_note(writer, "Set CUDA_DEVICE_MAX_CONNECTIONS=1 on GPUs older than Blackwell.");
    if (run->loss == DT_LOSS_FUSED)
        dt_settings_note(writer,
                         "The fused loss needs Transformer Engine 2.19. With an older one, give "
                         "--cross-entropy-fusion-impl native, which takes more memory.");
}

static void write_settings(dt_settings_writer *writer)
{
    write_model_parallelism(writer);
    write_data_parallelism(writer);
    write_step(writer);
    dt_settings_print(writer, "\n");
    write_notes(writer);
}

const dt_trainer_adapter dt_megatron_adapter = {DT_MEGATRON, find_refusal, write_settings};
