/* A training run as sizes alone: a decoder, a cluster, and how the one is laid out on the other.
 * Each field has the name of its flag and of its column (docs/reference/formats.md).
 * estimator/models/ builds graphs from it, and api/predict/ predicts its step. */
#ifndef DT_CORE_TRAINING_TRAINING_H
#define DT_CORE_TRAINING_TRAINING_H

#include "core/base/error.h"
#include "core/graph/dtype.h"

typedef struct {
    int64_t layers, hidden, ffn, heads, kv_heads, head_dim, vocab;
    bool gated;      /* SwiGLU, with three matrices; else GELU, with two */
    bool tied;       /* the head shares the embedding's matrix */
    bool layer_norm; /* with a bias; else RMSNorm */
    bool rope;       /* else a learned embedding of `seq_len` positions */
    bool bias;       /* on every projection within a layer */
    bool qkv_bias;   /* on the queries, keys and values; true wherever `bias` is */
    bool qk_norm;    /* an RMSNorm on each head's queries and keys */
    bool dropout;    /* on the attention's scores, and before each residual sum */
    /* All 0 in a dense model. The first `dense_layers` use `ffn`, and the others experts. */
    int64_t experts, top_k, expert_ffn, shared_expert_ffn, dense_layers;
    /* Attention is latent if `kv_lora_rank` is not 0. `q_lora_rank` may be 0 even then. */
    int64_t q_lora_rank, kv_lora_rank, qk_nope_head_dim, qk_rope_head_dim, v_head_dim;
} dt_decoder;

typedef struct {
    const char *name;             /* the column "cluster"; NULL if not given */
    const char *device, *network; /* names or paths; NULL for the default */
    /* These four are 0 for the device's or the network's own. */
    double memory_gb, memory_gb_per_s, power_w, host_network_gbit;
    int64_t gpus, gpus_per_host;
} dt_cluster;

typedef enum { DT_FSDP2, DT_FSDP1, DT_MEGATRON } dt_framework_kind;

typedef enum {
    DT_RECOMPUTE_NONE,
    DT_RECOMPUTE_FULL,
    DT_RECOMPUTE_ATTENTION,      /* its scores only */
    DT_RECOMPUTE_SELECTIVE_OP,   /* all but attention, reduce-scatters and every second product */
    DT_RECOMPUTE_SELECTIVE_LAYER /* every second layer */
} dt_recompute;

typedef enum { DT_EAGER, DT_COMPILED, DT_HAND_FUSED } dt_kernel_style;

typedef enum {
    DT_ATTENTION_FLASH, /* the fused kernel that the framework uses unless told otherwise */
    DT_ATTENTION_UNFUSED,
    DT_ATTENTION_FLASH2,
    DT_ATTENTION_CUDNN /* or FlashAttention 3, which is as fast */
} dt_attention_kernel;

typedef enum { DT_BF16, DT_FP16, DT_FP8 } dt_precision;     /* with fp8, the rest is in bf16 */
typedef enum { DT_ADAM, DT_MOMENTUM, DT_SGD } dt_optimizer; /* two, one or no states */
typedef enum { DT_LOSS_EAGER, DT_LOSS_FUSED } dt_loss_kernel;
typedef enum { DT_CP_RING, DT_CP_ALL_TO_ALL } dt_cp_exchange;
typedef enum { DT_1F1B, DT_GPIPE } dt_training_schedule; /* interleaved if `virtual_stages` > 1 */

enum { DT_EVEN_SHARE = -1 };

/* Complete and checked: every default has been filled in, and all that must divide does. */
typedef struct {
    const char *name; /* of the model, for reports; may be NULL */
    dt_decoder model;
    dt_cluster cluster;
    dt_framework_kind framework;
    int64_t dp_shard, dp_replicate, tp, cp, pp; /* their product is `cluster.gpus` */
    int64_t ep, expert_tp;                      /* the second is `tp` or 1 */
    int64_t virtual_stages;                     /* on one rank */
    /* The layers beside the embedding, and beside the head; or DT_EVEN_SHARE. */
    int64_t first_stage_layers, last_stage_layers;
    int64_t zero;
    bool sequence_parallel; /* never true if `tp` is 1 */
    bool async_tp;          /* likewise */
    /* Megatron's flags of these names. They are false under the other frameworks. */
    bool overlap_grad_reduce, overlap_param_gather;
    dt_cp_exchange cp_exchange;
    dt_training_schedule schedule;
    int64_t seq_len, microbatch, global_batch;
    dt_recompute recompute;
    int64_t recompute_layers; /* the first of each stage that DT_RECOMPUTE_FULL covers; 0: all */
    dt_kernel_style kernels;
    dt_attention_kernel attention;
    dt_loss_kernel loss;
    dt_precision precision;
    const dt_dtype *reduce_precision;
    dt_optimizer optimizer;
} dt_training;

static inline int64_t dt_training_data_ranks(const dt_training *run)
{
    return run->dp_shard * run->dp_replicate;
}

static inline int64_t dt_training_microbatches(const dt_training *run)
{
    return run->global_batch / (run->microbatch * dt_training_data_ranks(run));
}

static inline int64_t dt_training_stage_count(const dt_training *run)
{
    return run->pp * run->virtual_stages;
}

/* The optimizer keeps so many float32 numbers for each parameter. */
static inline int dt_training_optimizer_states(const dt_training *run)
{
    return run->optimizer == DT_ADAM ? 2 : run->optimizer == DT_MOMENTUM;
}

/* The ranks of one stage that `ep` divides. Tensor-parallel ranks are among them if each has whole
 * experts. */
static inline int64_t dt_training_expert_ranks(const dt_training *run)
{
    return dt_training_data_ranks(run) * run->cp * (run->tp / run->expert_tp);
}

/* On one GPU. Under Megatron, several tensor-parallel ranks may share one. */
static inline int64_t dt_training_key_heads(const dt_training *run)
{
    return (run->model.kv_heads + run->tp - 1) / run->tp;
}

/* The ranks that divide among them whatever `zero` shards. ZeRO 1, and any stage under Megatron,
 * shards over the replicas if there is no `dp_shard`. */
static inline int64_t dt_training_shards(const dt_training *run)
{
    if (run->zero == 0)
        return 1;
    bool takes_replicas = run->dp_shard == 1 && (run->zero == 1 || run->framework == DT_MEGATRON);
    return (takes_replicas ? run->dp_replicate : run->dp_shard) * run->cp;
}

#endif
