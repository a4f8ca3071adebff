/* What a run is taken to be where it does not say: what its framework does unless told otherwise.
 * A field that is not mentioned here stays 0, false or NULL. */
#include "core/training/finish.h"

#include <inttypes.h>

enum { GPT2_VOCAB = 50257 };

/* Gives a member of the run a value and an origin, unless it has them. */
#define FILL(finished, member, origin, value)                                                      \
    do {                                                                                           \
        if (claims((finished), &(member), (origin)))                                               \
            (member) = (value);                                                                    \
    } while (0)

static bool claims(dt_finished_run *finished, const void *member, dt_field_origin origin)
{
    dt_field_origin *current = dt_origin_of(finished, member);
    if (*current != DT_NOT_SAID)
        return false;
    *current = origin;
    return true;
}

static bool is_said(dt_finished_run *finished, const void *member)
{
    return *dt_origin_of(finished, member) == DT_SAID;
}

static void force(dt_finished_run *finished, int64_t *member, int64_t value)
{
    if (*member != value)
        *dt_origin_of(finished, member) = DT_IMPLIED;
    *member = value;
}

/* Turning a feature of a named model off takes its other sizes along. */
static void drop_unless_said(dt_finished_run *finished, int64_t *const *members)
{
    for (; *members; members++)
        if (!is_said(finished, *members))
            force(finished, *members, 0);
}

/* A model without a gate is taken for a GPT, and one with a gate for a Llama. */
static void fill_habits(dt_finished_run *finished)
{
    dt_decoder *model = &finished->run.model;
    FILL(finished, model->gated, DT_ASSUMED, true);
    const bool is_gpt = !model->gated;
    const dt_field_origin of_extras = is_gpt ? DT_ASSUMED : DT_IMPLIED;
    FILL(finished, model->tied, DT_ASSUMED, is_gpt);
    FILL(finished, model->layer_norm, of_extras, is_gpt);
    FILL(finished, model->rope, of_extras, !is_gpt);
    FILL(finished, model->bias, of_extras, is_gpt);
    FILL(finished, model->dropout, of_extras, is_gpt && finished->run.framework == DT_MEGATRON);
    if (model->bias && !is_said(finished, &model->qkv_bias))
        model->qkv_bias = true;
    if (is_gpt) {
        FILL(finished, model->ffn, DT_ASSUMED, 4 * model->hidden);
        FILL(finished, model->vocab, DT_ASSUMED, GPT2_VOCAB);
    }
}

static void fill_experts(dt_finished_run *finished)
{
    dt_decoder *model = &finished->run.model;
    int64_t *const sizes[] = {&model->top_k, &model->expert_ffn, &model->shared_expert_ffn,
                              &model->dense_layers, NULL};
    if (!is_said(finished, &model->dense_layers) && model->dense_layers > model->layers)
        force(finished, &model->dense_layers, model->layers);
    if (model->dense_layers == model->layers) {
        if (model->experts)
            dt_finished_note(finished, "Every layer is a dense one, so no experts are counted.");
        force(finished, &model->experts, 0);
        for (int64_t *const *size = sizes; *size; size++)
            force(finished, *size, 0);
    }
    if (!model->experts) {
        drop_unless_said(finished, sizes);
        return;
    }
    if (is_said(finished, &model->ffn) && !model->dense_layers &&
        *dt_origin_of(finished, &model->expert_ffn) == DT_FROM_MODEL &&
        model->ffn != model->expert_ffn)
        dt_finished_note(finished, "No layer is a dense one, so ffn changes nothing; expert_ffn is "
                                   "the width of an expert.");
    FILL(finished, model->top_k, DT_ASSUMED, dt_min(2, model->experts));
    FILL(finished, model->expert_ffn, DT_ASSUMED, model->ffn);
    if (!model->dense_layers)
        FILL(finished, model->ffn, DT_IMPLIED, model->expert_ffn);
}

static dt_status fill_attention(dt_finished_run *finished, dt_error *err)
{
    dt_decoder *model = &finished->run.model;
    FILL(finished, model->kv_heads, DT_IMPLIED, model->heads);
    if (model->kv_lora_rank) {
        FILL(finished, model->head_dim, DT_IMPLIED,
             model->qk_nope_head_dim + model->qk_rope_head_dim);
        return DT_OK;
    }
    drop_unless_said(finished,
                     (int64_t *const[]){&model->q_lora_rank, &model->qk_nope_head_dim,
                                        &model->qk_rope_head_dim, &model->v_head_dim, NULL});
    if (!model->head_dim && model->hidden % model->heads)
        return DT_BAD_INPUT(err,
                            "heads %" PRId64 " does not divide hidden %" PRId64
                            "; give head_dim if the heads have a size of their own",
                            model->heads, model->hidden);
    FILL(finished, model->head_dim, DT_IMPLIED, model->hidden / model->heads);
    return DT_OK;
}

static dt_status require(int64_t size, const char *name, dt_error *err)
{
    return size ? DT_OK
                : DT_BAD_INPUT(err,
                               "%s is missing; give the model's sizes, or name a model such as "
                               "llama3-8b or a config.json",
                               name);
}

dt_status dt_fill_model(dt_finished_run *finished, dt_error *err)
{
    const dt_decoder *model = &finished->run.model;
    if (!model->layers && !model->hidden && !model->heads)
        return require(0, "the model", err);
    DT_TRY(require(model->layers, "layers", err));
    DT_TRY(require(model->hidden, "hidden", err));
    DT_TRY(require(model->heads, "heads", err));
    fill_habits(finished);
    fill_experts(finished);
    DT_TRY(require(model->ffn, "ffn", err));
    DT_TRY(require(model->vocab, "vocab", err));
    return fill_attention(finished, err);
}

/* The GPUs that the other degrees leave over are data-parallel. If they do not come out even, the
 * check says so. */
static void fill_degrees(dt_finished_run *finished, bool is_interleaved)
{
    dt_training *run = &finished->run;
    FILL(finished, run->tp, DT_IMPLIED, 1);
    FILL(finished, run->cp, DT_IMPLIED, 1);
    FILL(finished, run->pp, DT_IMPLIED, 1);
    FILL(finished, run->ep, DT_ASSUMED, 1);
    if (is_interleaved && run->pp > 1)
        FILL(finished, run->virtual_stages, DT_ASSUMED, 2);
    FILL(finished, run->virtual_stages, DT_ASSUMED, 1);
    FILL(finished, run->first_stage_layers, DT_IMPLIED, DT_EVEN_SHARE);
    FILL(finished, run->last_stage_layers, DT_IMPLIED, DT_EVEN_SHARE);

    const bool has_data_ranks = run->dp_shard || run->dp_replicate;
    const bool replicates =
        run->framework == DT_MEGATRON || (is_said(finished, &run->zero) && !run->zero);
    int64_t *rest =
        run->dp_shard || (replicates && !run->dp_replicate) ? &run->dp_replicate : &run->dp_shard;
    /* The ranges allow 2^70, so a product past any number of GPUs is cut short. */
    const int64_t taken =
        dt_min(dt_max(run->dp_shard, 1) * dt_max(run->dp_replicate, 1), INT32_MAX) * run->tp *
        run->cp * run->pp;
    FILL(finished, run->cluster.gpus, has_data_ranks ? DT_IMPLIED : DT_ASSUMED, taken);
    FILL(finished, *rest, DT_IMPLIED, run->cluster.gpus % taken ? 1 : run->cluster.gpus / taken);
    FILL(finished, run->dp_shard, DT_IMPLIED, 1);
    FILL(finished, run->dp_replicate, DT_IMPLIED, 1);
}

/* An `ep` that the other ranks cannot hold must be meant to span the tensor-parallel ones. */
static void fill_expert_tp(dt_finished_run *finished)
{
    dt_training *run = &finished->run;
    const int64_t others = dt_training_data_ranks(run) * run->cp;
    const bool needs_tp = others % run->ep && others * run->tp % run->ep == 0;
    FILL(finished, run->expert_tp, DT_ASSUMED, needs_tp ? 1 : run->tp);
}

static void fill_sharding(dt_finished_run *finished)
{
    dt_training *run = &finished->run;
    const bool only_replicates = run->dp_replicate > 1 && run->dp_shard * run->cp == 1;
    if (run->framework == DT_MEGATRON) {
        FILL(finished, run->zero, DT_ASSUMED, run->dp_shard > 1 || run->overlap_param_gather);
        FILL(finished, run->overlap_grad_reduce, DT_ASSUMED, run->overlap_param_gather);
        FILL(finished, run->overlap_param_gather, DT_ASSUMED, false);
    }
    FILL(finished, run->zero, DT_ASSUMED, only_replicates ? 0 : 3);
    if (run->zero == 0 && run->dp_shard > 1) {
        dt_finished_note(
            finished,
            "With zero 0 nothing is sharded, so the ranks of dp_shard count as replicas.");
        force(finished, &run->dp_replicate, dt_training_data_ranks(run));
        force(finished, &run->dp_shard, 1);
    } else if (run->zero > 0 && only_replicates && dt_training_shards(run) == 1) {
        dt_finished_note(finished, "With dp_shard 1 nothing is sharded, whatever zero is.");
    }

    const bool is_usual =
        run->framework == DT_FSDP2 || (run->framework == DT_MEGATRON && run->model.experts);
    const bool is_needed = run->async_tp || run->expert_tp < run->tp;
    FILL(finished, run->sequence_parallel, DT_ASSUMED, is_usual || is_needed);
    run->sequence_parallel &= run->tp > 1;
    run->async_tp &= run->tp > 1;
    FILL(finished, run->cp_exchange, DT_ASSUMED, DT_CP_RING);
    FILL(finished, run->schedule, DT_ASSUMED, DT_1F1B);
}

static void fill_kernels(dt_finished_run *finished)
{
    dt_training *run = &finished->run;
    if (run->recompute_layers)
        FILL(finished, run->recompute, DT_IMPLIED, DT_RECOMPUTE_FULL);
    FILL(finished, run->recompute, DT_ASSUMED, DT_RECOMPUTE_NONE);
    FILL(finished, run->kernels, DT_ASSUMED,
         run->framework == DT_MEGATRON ? DT_HAND_FUSED : DT_EAGER);
    FILL(finished, run->attention, DT_ASSUMED, DT_ATTENTION_FLASH);
    const bool fuses_loss = run->framework != DT_FSDP2 || run->kernels == DT_HAND_FUSED;
    FILL(finished, run->loss, DT_ASSUMED, fuses_loss ? DT_LOSS_FUSED : DT_LOSS_EAGER);
    FILL(finished, run->precision, DT_ASSUMED, DT_BF16);
    FILL(finished, run->optimizer, DT_ASSUMED, DT_ADAM);

    const dt_type half = run->precision == DT_FP16 ? DT_FLOAT16 : DT_BFLOAT16;
    const bool reduces_halves =
        run->framework == DT_FSDP1 || (run->framework == DT_MEGATRON && half == DT_FLOAT16);
    FILL(finished, run->reduce_precision, DT_ASSUMED,
         dt_dtype_of_type(reduces_halves ? half : DT_FLOAT32));
}

dt_status dt_fill_layout(dt_finished_run *finished, bool is_interleaved, dt_error *err)
{
    dt_training *run = &finished->run;
    if (!run->seq_len)
        return DT_BAD_INPUT(err, "seq_len is missing; give the tokens in a sequence, such as 4096");
    FILL(finished, run->framework, DT_ASSUMED, DT_FSDP2);
    fill_degrees(finished, is_interleaved);
    DT_TRY(dt_training_check_gpus(run, err));
    fill_expert_tp(finished);
    fill_sharding(finished);
    fill_kernels(finished);
    FILL(finished, run->microbatch, DT_ASSUMED, 1);
    FILL(finished, run->global_batch, DT_ASSUMED,
         run->microbatch * dt_training_data_ranks(run) * run->pp);
    return DT_OK;
}
