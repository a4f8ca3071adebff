/* Every field of a run. A new one needs a member in training.h, a row here, any default other than
 * 0 in defaults.c, and a row in docs/reference/formats.md. */
#include "core/training/fields.h"

#include <assert.h>

enum { MAX_GPUS = 1 << 20, MAX_WIDTH = 1 << 20, MAX_HEAD_DIM = 4096, MAX_LORA_RANK = 1 << 16 };

#define AT(member) offsetof(dt_training, member)
#define WHOLE(member, least, most) DT_TAKES_WHOLE, AT(member), (least), (most), NULL
#define REAL(member, least, most) DT_TAKES_REAL, AT(member), (least), (most), NULL
#define SWITCH(member) DT_TAKES_SWITCH, AT(member), 0, 1, NULL
#define WORD(member, words) DT_TAKES_WORD, AT(member), 0, 0, (words)
#define TEXT(member) DT_TAKES_TEXT, AT(member), 0, 0, NULL

static_assert(sizeof(dt_framework_kind) == sizeof(int), "a word's number is stored as an int");

static const char *const frameworks[] = {"fsdp2", "fsdp1", "megatron", NULL};
static const char *const exchanges[] = {"ring", "all-to-all", NULL};
static const char *const schedules[] = {"1f1b", "gpipe", NULL};
static const char *const recomputations[] = {
    "none", "full", "attention", "selective-op", "selective-layer", NULL};
static const char *const kernel_styles[] = {"eager", "compiled", "fused", NULL};
static const char *const attentions[] = {"flash", "unfused", "flash2", "cudnn", NULL};
static const char *const losses[] = {"eager", "fused", NULL};
static const char *const precisions[] = {"bf16", "fp16", "fp8", NULL};
static const char *const reductions[] = {"fp32", "bf16", "fp16", NULL};
static const char *const optimizers[] = {"adam", "momentum", "sgd", NULL};

const dt_run_field dt_run_fields[] = {
    {"model", "model", "a built-in model, a config.json or its folder, or a label", DT_OF_MODEL,
     TEXT(name)},
    {"layers", "layers", "transformer layers", DT_OF_MODEL, WHOLE(model.layers, 1, 1024)},
    {"hidden", "hidden", "the hidden size", DT_OF_MODEL, WHOLE(model.hidden, 1, 1 << 17)},
    {"ffn", "ffn", "the width of a dense layer's FFN", DT_OF_MODEL, WHOLE(model.ffn, 1, MAX_WIDTH)},
    {"heads", "heads", "attention heads", DT_OF_MODEL, WHOLE(model.heads, 1, 1024)},
    {"kv_heads", "kv-heads", "heads of keys and values", DT_OF_MODEL,
     WHOLE(model.kv_heads, 1, 1024)},
    {"head_dim", "head-dim", "the size of one head", DT_OF_MODEL,
     WHOLE(model.head_dim, 1, 1 << 17)},
    {"vocab", "vocab", "the vocabulary's size", DT_OF_MODEL, WHOLE(model.vocab, 1, 1 << 22)},
    {"gated", "gated", "the FFN is SwiGLU, not GELU", DT_OF_MODEL, SWITCH(model.gated)},
    {"tied", "tied", "the head shares the embedding's matrix", DT_OF_MODEL, SWITCH(model.tied)},
    {"layer_norm", "layer-norm", "LayerNorm, not RMSNorm", DT_OF_MODEL, SWITCH(model.layer_norm)},
    {"rope", "rope", "rotary positions, not learned ones", DT_OF_MODEL, SWITCH(model.rope)},
    {"bias", "bias", "a bias on every projection in a layer", DT_OF_MODEL, SWITCH(model.bias)},
    {"qkv_bias", "qkv-bias", "a bias on queries, keys and values", DT_OF_MODEL,
     SWITCH(model.qkv_bias)},
    {"qk_norm", "qk-norm", "an RMSNorm on each head's queries and keys", DT_OF_MODEL,
     SWITCH(model.qk_norm)},
    {"dropout", "dropout", "dropout on attention's scores and before residual sums", DT_OF_MODEL,
     SWITCH(model.dropout)},
    {"experts", "experts", "routed experts in a layer", DT_OF_MODEL, WHOLE(model.experts, 0, 4096)},
    {"top_k", "top-k", "experts that a token is sent to", DT_OF_MODEL, WHOLE(model.top_k, 0, 4096)},
    {"expert_ffn", "expert-ffn", "the width of one expert", DT_OF_MODEL,
     WHOLE(model.expert_ffn, 0, MAX_WIDTH)},
    {"shared_expert_ffn", "shared-expert-ffn", "the width of all shared experts together",
     DT_OF_MODEL, WHOLE(model.shared_expert_ffn, 0, MAX_WIDTH)},
    {"dense_layers", "dense-layers", "first layers that have no experts", DT_OF_MODEL,
     WHOLE(model.dense_layers, 0, 1024)},
    {"q_lora_rank", "q-lora-rank", "latent attention: the rank of queries", DT_OF_MODEL,
     WHOLE(model.q_lora_rank, 0, MAX_LORA_RANK)},
    {"kv_lora_rank", "kv-lora-rank", "latent attention: the rank of keys and values", DT_OF_MODEL,
     WHOLE(model.kv_lora_rank, 0, MAX_LORA_RANK)},
    {"qk_nope_head_dim", "qk-nope-head-dim", "latent attention: a key's size without positions",
     DT_OF_MODEL, WHOLE(model.qk_nope_head_dim, 0, MAX_HEAD_DIM)},
    {"qk_rope_head_dim", "qk-rope-head-dim", "latent attention: a key's rotary size", DT_OF_MODEL,
     WHOLE(model.qk_rope_head_dim, 0, MAX_HEAD_DIM)},
    {"v_head_dim", "v-head-dim", "latent attention: a value's size", DT_OF_MODEL,
     WHOLE(model.v_head_dim, 0, MAX_HEAD_DIM)},

    {"cluster", "cluster", "a name that ties the run to measured ones", DT_OF_CLUSTER,
     TEXT(cluster.name)},
    {"device", "device", "the GPU, by name or file", DT_OF_CLUSTER, TEXT(cluster.device)},
    {"network", "network", "the network, by name or file", DT_OF_CLUSTER, TEXT(cluster.network)},
    {"memory_gb", "memory-gb", "a GPU's memory, if not the usual", DT_OF_CLUSTER,
     REAL(cluster.memory_gb, 1, 4096)},
    {"memory_gb_per_s", "memory-gb-per-s", "its bandwidth, if not the usual", DT_OF_CLUSTER,
     REAL(cluster.memory_gb_per_s, 10, 1000000)},
    {"power_w", "power-w", "a GPU's power limit, if not the usual", DT_OF_CLUSTER,
     REAL(cluster.power_w, 10, 10000)},
    {"host_network_gbit", "host-network-gbit", "all of a host's network cards together, in Gb/s",
     DT_OF_CLUSTER, REAL(cluster.host_network_gbit, 1, 1000000)},
    {"gpus", "gpus", "GPUs in all", DT_OF_CLUSTER, WHOLE(cluster.gpus, 1, MAX_GPUS)},
    {"gpus_per_host", "gpus-per-host", "GPUs in one host", DT_OF_CLUSTER,
     WHOLE(cluster.gpus_per_host, 1, 1024)},

    {"framework", "framework", "whose rules order the communication", DT_OF_LAYOUT,
     WORD(framework, frameworks)},
    {"dp_shard", "dp-shard", "data-parallel ranks that shard the model", DT_OF_LAYOUT,
     WHOLE(dp_shard, 1, MAX_GPUS)},
    {"dp_replicate", "dp-replicate", "data-parallel replicas", DT_OF_LAYOUT,
     WHOLE(dp_replicate, 1, MAX_GPUS)},
    {"tp", "tp", "tensor-parallel ranks", DT_OF_LAYOUT, WHOLE(tp, 1, 1024)},
    {"cp", "cp", "context-parallel ranks", DT_OF_LAYOUT, WHOLE(cp, 1, 1024)},
    {"pp", "pp", "pipeline ranks", DT_OF_LAYOUT, WHOLE(pp, 1, 1024)},
    {"ep", "ep", "expert-parallel ranks, within the data-parallel ones", DT_OF_LAYOUT,
     WHOLE(ep, 1, 4096)},
    {"expert_tp", "expert-tp", "ranks that divide one expert: tp, or 1 if ep spans those too",
     DT_OF_LAYOUT, WHOLE(expert_tp, 1, 1024)},
    {"virtual_stages", "virtual-stages", "pipeline stages on one rank", DT_OF_LAYOUT,
     WHOLE(virtual_stages, 1, 512)},
    {"first_stage_layers", "first-stage-layers", "layers in the stage that has the embedding",
     DT_OF_LAYOUT, WHOLE(first_stage_layers, 0, 1024)},
    {"last_stage_layers", "last-stage-layers", "layers in the stage that has the head",
     DT_OF_LAYOUT, WHOLE(last_stage_layers, 0, 1024)},
    {"zero", "zero", "1 shards the optimizer, 2 gradients too, 3 parameters too", DT_OF_LAYOUT,
     WHOLE(zero, 0, 3)},
    {"sequence_parallel", "sequence-parallel", "tensor-parallel ranks divide the norms by sequence",
     DT_OF_LAYOUT, SWITCH(sequence_parallel)},
    {"async_tp", "async-tp", "tensor-parallel collectives overlap their products", DT_OF_LAYOUT,
     SWITCH(async_tp)},
    {"overlap_grad_reduce", "overlap-grad-reduce",
     "Megatron reduces gradients during the backward pass", DT_OF_LAYOUT,
     SWITCH(overlap_grad_reduce)},
    {"overlap_param_gather", "overlap-param-gather",
     "Megatron gathers parameters during the forward pass", DT_OF_LAYOUT,
     SWITCH(overlap_param_gather)},
    {"cp_exchange", "cp-exchange", "how context-parallel ranks communicate", DT_OF_LAYOUT,
     WORD(cp_exchange, exchanges)},
    {"schedule", "schedule",
     "the pipeline's schedule; interleaved-1f1b is 1f1b with virtual stages", DT_OF_LAYOUT,
     WORD(schedule, schedules)},

    {"seq_len", "seq-len", "tokens in a sequence", DT_OF_STEP, WHOLE(seq_len, 1, 1 << 24)},
    {"microbatch", "microbatch", "sequences in one rank's forward pass", DT_OF_STEP,
     WHOLE(microbatch, 1, 1 << 16)},
    {"global_batch", "global-batch", "sequences in a step", DT_OF_STEP,
     WHOLE(global_batch, 1, INT64_C(1) << 36)},
    {"recompute", "recompute", "activation checkpointing", DT_OF_STEP,
     WORD(recompute, recomputations)},
    {"recompute_layers", "recompute-layers", "recompute only so many layers of each stage, in full",
     DT_OF_STEP, WHOLE(recompute_layers, 1, 1024)},
    {"kernels", "kernels", "how elementwise work runs", DT_OF_STEP, WORD(kernels, kernel_styles)},
    {"attention", "attention", "the attention kernel; flash3 is taken for cudnn", DT_OF_STEP,
     WORD(attention, attentions)},
    {"loss", "loss", "the cross-entropy kernel", DT_OF_STEP, WORD(loss, losses)},
    {"precision", "precision", "the type of matrix products", DT_OF_STEP,
     WORD(precision, precisions)},
    {"reduce_precision", "reduce-precision", "the type in which gradients are reduced", DT_OF_STEP,
     DT_TAKES_DTYPE, AT(reduce_precision), 0, 0, reductions},
    {"optimizer", "optimizer", "the optimizer", DT_OF_STEP, WORD(optimizer, optimizers)},
};
