/* The runs that no framework can execute, and those too large to predict. Each refusal names the
 * fields at fault and what would work. Whether a run fits in memory is a result, not a check. */
#include "core/pipeline/pipeline.h"
#include "core/training/finish.h"
#include "core/training/models.h"

#include <inttypes.h>

enum { MAX_SUGGESTED_DEGREE = 128 };
enum { MAX_RING_TURNS = 1 << 14 }; /* in all layers; each has nodes of its own in the graph */
/* These keep a sum of bytes over every tensor of every layer far below 2^63. */
#define MAX_PARAMETERS INT64_C(100000000000000)
#define MAX_TENSOR_ITEMS 1e12

typedef struct {
    const char *name;
    int64_t value;
} named_size;

/* A degree must divide each of some sizes, of which those that are 0 are unused. */
static dt_status check_divides(named_size degree, const named_size *sizes, size_t count,
                               dt_error *err)
{
    int64_t common = 0;
    const named_size *fault = NULL;
    for (const named_size *at = sizes; at < sizes + count; at++) {
        common = dt_gcd(common, at->value);
        if (!fault && at->value % degree.value)
            fault = at;
    }
    if (!fault)
        return DT_OK;
    dt_status status =
        DT_BAD_INPUT(err, "%s %" PRId64 " does not divide %s %" PRId64 "; %s can be 1", degree.name,
                     degree.value, fault->name, fault->value, degree.name);
    int64_t last = dt_min(common, MAX_SUGGESTED_DEGREE);
    while (last > 1 && common % last)
        last--;
    for (int64_t divisor = 2; divisor <= last; divisor++)
        if (common % divisor == 0)
            dt_error_append(err, "%s%" PRId64, divisor < last ? ", " : " or ", divisor);
    return status;
}

/* `unit.name` says what the unit is the product of. */
static dt_status check_multiple(named_size total, named_size unit, dt_error *err)
{
    if (total.value % unit.value == 0)
        return DT_OK;
    const int64_t below = total.value - total.value % unit.value;
    dt_status status =
        DT_BAD_INPUT(err, "%s %" PRId64 " is not a multiple of %" PRId64 ", which is %s; ",
                     total.name, total.value, unit.value, unit.name);
    if (below)
        dt_error_append(err, "%" PRId64 " or ", below);
    dt_error_append(err, "%" PRId64 " would work", below + unit.value);
    return status;
}

/* A feature's other sizes are given if and only if it is on. */
static dt_status check_feature(named_size feature, const named_size *sizes, size_t count,
                               size_t required, dt_error *err)
{
    for (size_t i = 0; i < count; i++) {
        if (!feature.value && sizes[i].value)
            return DT_BAD_INPUT(err,
                                "%s %" PRId64 " means nothing without %s; give both or neither",
                                sizes[i].name, sizes[i].value, feature.name);
        if (feature.value && !sizes[i].value && i < required)
            return DT_BAD_INPUT(err, "%s %" PRId64 " needs %s too, of at least 1", feature.name,
                                feature.value, sizes[i].name);
    }
    return DT_OK;
}

static dt_status check_at_most(named_size part, named_size whole, dt_error *err)
{
    return part.value <= whole.value ? DT_OK
                                     : DT_BAD_INPUT(err, "%s %" PRId64 " is more than %s %" PRId64,
                                                    part.name, part.value, whole.name, whole.value);
}

static dt_status check_model(const dt_decoder *model, dt_error *err)
{
    const named_size experts = {"experts", model->experts};
    const named_size of_experts[] = {{"top_k", model->top_k},
                                     {"expert_ffn", model->expert_ffn},
                                     {"shared_expert_ffn", model->shared_expert_ffn},
                                     {"dense_layers", model->dense_layers}};
    DT_TRY(check_feature(experts, of_experts, DT_COUNT(of_experts), 2, err));
    DT_TRY(check_at_most(of_experts[0], experts, err));
    DT_TRY(check_at_most(of_experts[3], (named_size){"layers", model->layers}, err));

    const named_size of_latent[] = {{"qk_nope_head_dim", model->qk_nope_head_dim},
                                    {"qk_rope_head_dim", model->qk_rope_head_dim},
                                    {"v_head_dim", model->v_head_dim},
                                    {"q_lora_rank", model->q_lora_rank}};
    DT_TRY(check_feature((named_size){"kv_lora_rank", model->kv_lora_rank}, of_latent,
                         DT_COUNT(of_latent), 3, err));
    if (model->kv_lora_rank && model->kv_heads != model->heads)
        return DT_BAD_INPUT(err,
                            "latent attention has a key for each head, so kv_heads must be %" PRId64
                            ", not %" PRId64,
                            model->heads, model->kv_heads);
    if (model->kv_lora_rank && model->head_dim != model->qk_nope_head_dim + model->qk_rope_head_dim)
        return DT_BAD_INPUT(
            err, "latent attention takes its sizes from qk_nope_head_dim, qk_rope_head_dim "
                 "and v_head_dim; leave head_dim out");
    if (model->bias && !model->qkv_bias)
        return DT_BAD_INPUT(err, "bias is on every projection, so qkv_bias cannot be false");
    return check_divides((named_size){"kv_heads", model->kv_heads},
                         &(named_size){"heads", model->heads}, 1, err);
}

/* `gpus` is 0 to leave them out. */
static dt_status check_tp_divides(const dt_training *run, int64_t gpus, dt_error *err)
{
    const dt_decoder *model = &run->model;
    /* Megatron lets ranks share a key head, and cuts the projections' matrix wherever it falls. */
    const bool shares_keys = run->framework == DT_MEGATRON && run->tp % model->kv_heads == 0;
    const named_size keys = {"kv_heads", model->kv_heads};
    const named_size features = {"2 x kv_heads x head_dim, which is",
                                 2 * model->kv_heads * model->head_dim};
    const named_size split[] = {{"heads", model->heads},
                                shares_keys ? features : keys,
                                {"ffn", !model->experts || model->dense_layers ? model->ffn : 0},
                                {"expert_ffn", run->expert_tp > 1 ? model->expert_ffn : 0},
                                {"shared_expert_ffn", model->shared_expert_ffn},
                                {"gpus", gpus}};
    return check_divides((named_size){"tp", run->tp}, split, DT_COUNT(split), err);
}

static dt_status check_degrees_divide_gpus(const dt_training *run, dt_error *err)
{
    const int64_t gpus = run->cluster.gpus;
    DT_TRY(check_tp_divides(run, gpus, err));
    DT_TRY(check_divides((named_size){"cp", run->cp},
                         &(named_size){"gpus / tp, which is", gpus / run->tp}, 1, err));
    return check_divides((named_size){"pp", run->pp},
                         &(named_size){"gpus / (tp x cp), which is", gpus / run->tp / run->cp}, 1,
                         err);
}

dt_status dt_training_check_gpus(const dt_training *run, dt_error *err)
{
    const int64_t most = dt_run_field_find("gpus")->most;
    const int64_t others = run->tp * run->cp * run->pp;
    if (dt_training_data_ranks(run) > most / others)
        return DT_BAD_INPUT(
            err,
            "dp_shard x dp_replicate x tp x cp x pp is more than the limit of %" PRId64 " GPUs",
            most);
    const int64_t product = dt_training_data_ranks(run) * others;
    if (product == run->cluster.gpus)
        return DT_OK;
    if (run->cluster.gpus % others)
        DT_TRY(check_degrees_divide_gpus(run, err));
    return DT_BAD_INPUT(
        err,
        "gpus is %" PRId64 ", but dp_shard %" PRId64 " x dp_replicate %" PRId64 " x tp %" PRId64
        " x cp %" PRId64 " x pp %" PRId64 " is %" PRId64
        "; leave out dp_shard and dp_replicate, and they take the GPUs that are left",
        run->cluster.gpus, run->dp_shard, run->dp_replicate, run->tp, run->cp, run->pp, product);
}

static dt_status check_tensor_parallelism(const dt_training *run, dt_error *err)
{
    DT_TRY(check_tp_divides(run, 0, err));
    if (run->async_tp && !run->sequence_parallel)
        return DT_BAD_INPUT(
            err,
            "async_tp needs sequence_parallel, whose all-gathers and reduce-scatters it overlaps");
    return DT_OK;
}

static dt_status check_sequence(const dt_training *run, dt_error *err)
{
    const named_size seq_len = {"seq_len", run->seq_len};
    if (run->cp > 1 && run->cp_exchange == DT_CP_RING)
        DT_TRY(check_multiple(
            seq_len, (named_size){"2 x cp, as a ring gives each rank two pieces", 2 * run->cp},
            err));
    DT_TRY(check_multiple(seq_len, (named_size){"cp", run->cp}, err));
    if (run->sequence_parallel)
        DT_TRY(check_multiple(
            seq_len, (named_size){"tp x cp, with sequence_parallel", run->tp * run->cp}, err));
    if (run->cp_exchange == DT_CP_RING)
        return DT_OK;
    dt_status status =
        check_divides((named_size){"cp", run->cp},
                      &(named_size){"kv_heads / tp, which is", dt_training_key_heads(run)}, 1, err);
    if (status != DT_OK)
        dt_error_append(err, ", or cp_exchange can be ring");
    return status;
}

static dt_status check_expert_parallelism(const dt_training *run, dt_error *err)
{
    if (run->ep > 1 && !run->model.experts)
        return DT_BAD_INPUT(err, "ep is %" PRId64 ", but the model has no experts; leave ep out",
                            run->ep);
    const bool spans_tp = run->expert_tp != run->tp;
    if (spans_tp && (run->expert_tp > 1 || run->ep == 1))
        return DT_BAD_INPUT(err,
                            "expert_tp is %" PRId64 ", but must be tp, which is %" PRId64
                            ", or else 1 with an ep above 1",
                            run->expert_tp, run->tp);
    if (spans_tp && !run->sequence_parallel)
        return DT_BAD_INPUT(err,
                            "ep %" PRId64 " spans the tensor-parallel ranks, and so needs "
                            "sequence_parallel to give each its own tokens",
                            run->ep);
    const named_size split[] = {{"experts", run->model.experts},
                                {spans_tp ? "dp_shard x dp_replicate x cp x tp, which is"
                                          : "dp_shard x dp_replicate x cp, which is",
                                 dt_training_expert_ranks(run)}};
    return check_divides((named_size){"ep", run->ep}, split, DT_COUNT(split), err);
}

static dt_status check_overlap(const dt_training *run, dt_error *err)
{
    if (run->framework != DT_MEGATRON && (run->overlap_grad_reduce || run->overlap_param_gather))
        return DT_BAD_INPUT(
            err, "%s is only for framework megatron; FSDP overlaps by its own rules",
            run->overlap_grad_reduce ? "overlap_grad_reduce" : "overlap_param_gather");
    if (run->overlap_param_gather && run->zero == 0)
        return DT_BAD_INPUT(
            err,
            "overlap_param_gather needs zero 1 or more; with zero 0 no parameters are gathered");
    if (run->overlap_param_gather && !run->overlap_grad_reduce)
        return DT_BAD_INPUT(
            err, "overlap_param_gather needs overlap_grad_reduce, as it does in Megatron");
    return DT_OK;
}

static dt_status check_batch(const dt_training *run, dt_error *err)
{
    const named_size batch = {"global_batch", run->global_batch};
    const int64_t round = run->microbatch * dt_training_data_ranks(run);
    if (run->virtual_stages > 1 && run->framework == DT_MEGATRON && run->schedule == DT_1F1B)
        return check_multiple(batch,
                              (named_size){"microbatch x dp_shard x dp_replicate x pp, as Megatron "
                                           "interleaves pp microbatches at a time",
                                           round * run->pp},
                              err);
    return check_multiple(batch, (named_size){"microbatch x dp_shard x dp_replicate", round}, err);
}

/* Only a stage with the embedding or the head may have no layer, and only if the run says so. */
static dt_status check_stage_layers(const dt_training *run, dt_error *err)
{
    const named_size ends[] = {{"first_stage_layers", run->first_stage_layers},
                               {"last_stage_layers", run->last_stage_layers}};
    const int64_t all_stages = dt_training_stage_count(run);
    int64_t stages = all_stages, layers = run->model.layers;
    for (const named_size *end = ends; end < ends + 2; end++) {
        if (end->value == DT_EVEN_SHARE)
            continue;
        if (run->pp == 1)
            return DT_BAD_INPUT(err, "%s needs a pipeline; give pp, or leave it out", end->name);
        stages--;
        layers -= end->value;
    }
    if (stages ? layers >= stages : layers == 0)
        return DT_OK;
    dt_status status =
        DT_BAD_INPUT(err, "pp %" PRId64 " x virtual_stages %" PRId64 " makes %" PRId64 " stages, ",
                     run->pp, run->virtual_stages, all_stages);
    if (stages == all_stages)
        dt_error_append(err, "but each needs a layer and layers is %" PRId64 "%s", layers,
                        stages <= layers + 2 ? "; first_stage_layers and last_stage_layers can be 0"
                                             : "");
    else
        dt_error_append(err,
                        "so first_stage_layers and last_stage_layers must take %s %" PRId64
                        " of the %" PRId64 " layers, not %" PRId64,
                        stages ? "at most" : "all", run->model.layers - stages, run->model.layers,
                        run->model.layers - layers);
    return status;
}

static dt_status check_pipeline(const dt_training *run, dt_error *err)
{
    const int64_t stages = dt_training_stage_count(run);
    if (run->virtual_stages > 1 && run->pp == 1)
        return DT_BAD_INPUT(err,
                            "virtual_stages %" PRId64
                            " needs a pipeline; give pp, or leave virtual_stages out",
                            run->virtual_stages);
    DT_TRY(check_stage_layers(run, err));
    const dt_status status = check_batch(run, err);
    if (status != DT_OK && dt_batch_seems_tokens(run))
        dt_error_append(err, ", but it counts sequences, not tokens");
    DT_TRY(status);

    const int64_t microbatches = dt_training_microbatches(run);
    const int64_t most = dt_min(DT_MAX_STAGE_RUNS / stages, DT_MAX_RANK_RUNS / run->virtual_stages);
    if (microbatches > most)
        return DT_BAD_INPUT(
            err,
            "global_batch %" PRId64 " makes %" PRId64 " microbatches for each rank, "
            "past the limit of %" PRId64 " for this layout; it counts sequences, not tokens",
            run->global_batch, microbatches, most);
    /* PyTorch's ScheduleInterleaved1F1B runs the microbatches in equal rounds of pp or more. */
    const int64_t rounds = dt_max(1, microbatches / run->pp);
    if (run->virtual_stages > 1 && run->schedule == DT_1F1B && microbatches % rounds)
        return DT_BAD_INPUT(
            err,
            "global_batch %" PRId64 " makes %" PRId64 " microbatches, which PyTorch's interleaving "
            "cannot divide into %" PRId64 " equal rounds; a multiple of %" PRId64 " would work",
            run->global_batch, microbatches, rounds, run->global_batch / microbatches * run->pp);
    return DT_OK;
}

static dt_status check_magnitude(const dt_training *run, dt_error *err)
{
    const dt_decoder *model = &run->model;
    if (dt_decoder_parameters(model, run->seq_len).total > MAX_PARAMETERS)
        return DT_BAD_INPUT(err, "the model has more than the limit of 100 trillion parameters");
    if (run->cp_exchange == DT_CP_RING && model->layers * run->cp > MAX_RING_TURNS)
        return DT_BAD_INPUT(err,
                            "layers %" PRId64 " x cp %" PRId64
                            " is more than a ring's limit of %d; "
                            "lower cp, or predict fewer layers",
                            model->layers, run->cp, MAX_RING_TURNS);
    const int64_t widths[] = {
        model->hidden,
        model->ffn,
        model->vocab,
        model->shared_expert_ffn,
        model->q_lora_rank,
        model->kv_lora_rank,
        model->heads * (model->head_dim + model->v_head_dim),
        model->top_k * dt_max(model->hidden, model->expert_ffn),
        run->attention == DT_ATTENTION_UNFUSED ? model->heads / run->tp * run->seq_len : 0};
    const int64_t tokens = run->microbatch * run->seq_len / run->cp;
    for (size_t i = 0; i < DT_COUNT(widths); i++)
        if ((double)tokens * (double)widths[i] > MAX_TENSOR_ITEMS)
            return DT_BAD_INPUT(err,
                                "microbatch %" PRId64 " x seq_len %" PRId64
                                " makes an activation of more than "
                                "the limit of a trillion numbers; lower either, or raise cp",
                                run->microbatch, run->seq_len);
    return DT_OK;
}

dt_status dt_training_check(const dt_training *run, dt_error *err)
{
    DT_TRY(check_model(&run->model, err));
    DT_TRY(check_tensor_parallelism(run, err));
    DT_TRY(check_sequence(run, err));
    DT_TRY(check_expert_parallelism(run, err));
    DT_TRY(check_overlap(run, err));
    DT_TRY(check_pipeline(run, err));
    if (run->recompute_layers && run->recompute != DT_RECOMPUTE_FULL)
        return DT_BAD_INPUT(err, "recompute_layers goes only with recompute full");
    return check_magnitude(run, err);
}

bool dt_training_can_raise(const dt_training *run, dt_degree degree, bool keeps_gpus)
{
    dt_training other = *run;
    int64_t *const degrees[] = {
        [DT_DEGREE_TP] = &other.tp, [DT_DEGREE_CP] = &other.cp, [DT_DEGREE_PP] = &other.pp};
    int64_t *value = degrees[degree];
    const int64_t own = *value, ranks = own * dt_training_data_ranks(run);
    for (++*value; *value <= 8 * own; ++*value) {
        if (keeps_gpus && ranks % *value)
            continue;
        other.dp_replicate = 1;
        other.dp_shard = ranks / (keeps_gpus ? *value : own);
        other.expert_tp = run->expert_tp == run->tp ? other.tp : 1;
        other.global_batch = other.microbatch * other.dp_shard * other.pp;
        if (dt_training_check(&other, NULL) == DT_OK)
            return true;
    }
    return false;
}
