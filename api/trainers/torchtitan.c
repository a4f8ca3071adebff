/* torchtitan 0.4.0. It has no flags for its options, so the settings are lines for a recipe, which
 * is a Python function that returns a Trainer.Config. The rules are from config/validation.py,
 * distributed/parallelism_context.py and PyTorch's pipeline schedules. */
#include "api/predict/whole_step.h"
#include "api/trainers/adapter.h"
#include "core/io/text.h"

#include <inttypes.h>
#include <string.h>

enum { NAMES_IN_LINE = 6 };

static dt_trainer_rule find_refusal(const dt_training *run)
{
    const bool has_experts = run->model.experts > 0;
    const dt_trainer_rule rules[] = {
        {dt_training_shards(run) != run->dp_shard * run->cp ||
             (run->zero == 1 && dt_training_shards(run) > 1),
         "zero", "it shards the weights themselves, over dp_shard x cp; zero can be 2 or 3"},
        {run->cp > 1 && run->cp_exchange == DT_CP_RING, "cp_exchange",
         "it has no ring; cp_exchange can be all-to-all"},
        {run->pp > 1 && run->model.tied, "pp", "it cannot tie the embedding across a pipeline"},
        {run->schedule == DT_1F1B && run->virtual_stages == 1 &&
             dt_training_microbatches(run) < run->pp,
         "pp", "PyTorch's 1F1B needs as many microbatches as stages"},
        {has_experts && run->expert_tp > 1, "expert_tp",
         "it divides no expert; with tensor parallelism, expert_tp must be 1 and ep at least tp"},
        {has_experts && run->ep < run->tp, "ep", "it needs ep to be at least tp"},
        {!dt_experts_fit_replica(run), "ep", "it needs ep to divide dp_shard x cp x tp"},
        {run->recompute != DT_RECOMPUTE_NONE && run->recompute != DT_RECOMPUTE_FULL, "recompute",
         "of its policies, only none and full are as predicted"},
        {dt_recomputes_some_layers(run), "recompute_layers", "it has one policy for all layers"},
        {run->kernels == DT_COMPILED, "kernels",
         "it compiles single functions and no whole layer; kernels can be eager or fused"},
        {run->attention == DT_ATTENTION_UNFUSED, "attention", "it has only fused kernels"},
        {run->precision != DT_BF16, "precision",
         "it has no fp16, and its fp8 is scaled by blocks, which is not predicted"},
        {run->reduce_precision == dt_dtype_of_type(DT_FLOAT16), "reduce_precision",
         "it reduces in float32 or bfloat16"},
        {run->optimizer != DT_ADAM, "optimizer", "it has no SGD"},
    };
    return dt_first_refusal(rules, DT_COUNT(rules));
}

/* Bytes that are no UTF-8 become the surrogates by which Python names them in a path. */
static void print_python_path(dt_settings_writer *writer, const char *path)
{
    const size_t length = strlen(path);
    const bool is_utf8 = dt_is_utf8(path, length);
    dt_settings_print(writer, "\"");
    for (size_t k = 0; k < length; k++) {
        const size_t control = dt_control_length(path + k, length - k);
        const unsigned char byte = (unsigned char)path[k];
        if (!is_utf8 && byte >= 0x80) {
            dt_settings_print(writer, "\\udc%02x", byte);
        } else if (control) {
            k += control - 1;
            dt_settings_print(writer, "\\x%02x", (unsigned char)path[k]);
        } else {
            dt_settings_print(writer, "%s%c", byte == '"' || byte == '\\' ? "\\" : "", byte);
        }
    }
    dt_settings_print(writer, "\"");
}

static void write_imports(dt_settings_writer *writer)
{
    const dt_training *run = writer->run;
    dt_settings_print(writer, "from torchtitan.components.loss import CrossEntropyLoss\n");
    if (run->cp > 1 || run->async_tp)
        dt_settings_print(writer, "from torchtitan.config import transform\n");
    dt_settings_print(writer, "from torchtitan.config.parallelism import ParallelismConfig\n");
    if (run->recompute == DT_RECOMPUTE_FULL)
        dt_settings_print(
            writer,
            "from torchtitan.distributed.activation_remat import FullActivationRematConfig\n");
    if (run->cp > 1)
        dt_settings_print(writer, "from torchtitan.models.common.attention import %s\n",
                          run->model.kv_lora_rank ? "cp_mla, mla" : "attention, cp_attention");
    dt_settings_print(writer, "\n");
}

static void write_stage(dt_settings_writer *writer, dt_stage_contents stage)
{
    const int64_t layers = stage.dense_layers + stage.expert_layers;
    dt_settings_print(writer, "        [%s", stage.has_embedding ? "\"tok_embeddings\"" : "");
    for (int64_t k = 0; k < layers; k++) {
        const int64_t names = k + stage.has_embedding;
        const char *gap = names % NAMES_IN_LINE ? ", " : ",\n         ";
        dt_settings_print(writer, "%s\"layers.%" PRId64 "\"", names ? gap : "",
                          stage.first_layer + k);
    }
    if (stage.has_head)
        dt_settings_print(writer, "%s\"norm\", \"lm_head\"", layers ? ", " : "");
    dt_settings_print(writer, "],\n");
}

/* The schedule's name is needed beside its file, since that decides where the stages go. */
static void write_pipeline(dt_settings_writer *writer)
{
    const dt_training *run = writer->run;
    dt_settings_print(writer,
                      "    pipeline_parallel_degree=%" PRId64 ",\n"
                      "    num_pp_microbatches=%" PRId64 ",\n"
                      "    pipeline_parallel_schedule=\"%s\",\n",
                      run->pp, dt_training_microbatches(run), dt_own_schedule(run)->pytorch_name);
    if (writer->schedule_path) {
        writer->names_schedule_file = true;
        dt_settings_print(writer, "    pipeline_parallel_schedule_csv=");
        print_python_path(writer, writer->schedule_path);
        dt_settings_print(writer, ",\n");
    }
    dt_settings_print(writer, "    pipeline_parallel_module_fqns_per_model_part=[\n");
    for (int64_t s = 0; s < dt_training_stage_count(run); s++)
        write_stage(writer, dt_training_stage(run, s));
    dt_settings_print(writer, "    ],\n");
}

static void write_degree(dt_settings_writer *writer, const char *name, int64_t degree)
{
    if (degree > 1)
        dt_settings_print(writer, "    %s_degree=%" PRId64 ",\n", name, degree);
}

static void write_parallelism(dt_settings_writer *writer)
{
    const dt_training *run = writer->run;
    dt_settings_print(writer,
                      "config.parallelism = ParallelismConfig(\n"
                      "    data_parallel_shard_degree=%" PRId64 ",\n",
                      run->dp_shard);
    write_degree(writer, "data_parallel_replicate", run->dp_replicate);
    if (run->zero == 2)
        dt_settings_print(writer, "    fsdp_reshard_after_forward=\"never\",\n");
    write_degree(writer, "tensor_parallel", run->tp);
    if (run->tp > 1 && !run->sequence_parallel)
        dt_settings_print(writer, "    enable_sequence_parallel=False,\n");
    write_degree(writer, "context_parallel", run->cp);
    write_degree(writer, "expert_parallel", run->ep);
    if (run->pp > 1)
        write_pipeline(writer);
    dt_settings_print(writer, ")\n");
}

/* A model's config holds its sharding, so it has to be built again. By default it compiles its
 * loss, activations and rotary embeddings, each alone. */
static void write_model(dt_settings_writer *writer)
{
    const dt_training *run = writer->run;
    dt_settings_print(writer,
                      "config.model = build_model_config(flavor, seq_len=%" PRId64
                      ", parallelism=config.parallelism)\n",
                      run->seq_len);
    if (run->kernels == DT_EAGER)
        dt_settings_print(writer, "config.model.local_compile_regions = [%s]\n",
                          run->loss == DT_LOSS_FUSED ? "\"loss\"" : "");
    else if (run->loss == DT_LOSS_EAGER)
        dt_settings_print(writer, "config.model.local_compile_regions.remove(\"loss\")\n");
    dt_settings_print(
        writer,
        "config.loss = CrossEntropyLoss.Config(global_vocab_size=config.model.vocab_size)\n"
        "config.activation_remat = %s\n",
        run->recompute == DT_RECOMPUTE_FULL ? "FullActivationRematConfig()" : "None");
}

/* The prediction has no CUDA graphs, which torchtitan also refuses with expert parallelism. */
static void write_training(dt_settings_writer *writer)
{
    const dt_training *run = writer->run;
    dt_settings_print(writer,
                      "config.training.max_context_length = %" PRId64 "\n"
                      "config.training.num_tokens_per_microbatch_per_dp_rank = %" PRId64
                      " * %" PRId64 "\n"
                      "config.training.num_tokens_per_train_step = %" PRId64 " * %" PRId64 "\n"
                      "config.training.mixed_precision_reduce = \"%s\"\n"
                      "config.training.disable_cuda_graphs = True\n",
                      run->seq_len, run->microbatch, run->seq_len, run->global_batch, run->seq_len,
                      run->reduce_precision->name);
}

static void write_transforms(dt_settings_writer *writer)
{
    const dt_training *run = writer->run;
    if (run->cp == 1 && !run->async_tp)
        return;
    dt_settings_print(writer, "config = transform.apply_transforms(config, [\n");
    if (run->cp > 1)
        dt_settings_print(
            writer, "    transform.ContextParallelTransform(inner_attention_map={\n        %s}),\n",
            run->model.kv_lora_rank
                ? "mla.MLAAttention: cp_mla.UlyssesMLAAttention"
                : "attention.VarlenInnerAttention: cp_attention.UlyssesVarlenInnerAttention");
    if (run->async_tp)
        dt_settings_print(
            writer, "    transform.AsyncTensorParallelTransform(\n"
                    "        enable_sequence_parallel=True, disable_inplace_wgrad_accum=True),\n");
    dt_settings_print(writer, "])\n");
}

static void write_settings(dt_settings_writer *writer)
{
    write_imports(writer);
    write_parallelism(writer);
    write_model(writer);
    write_training(writer);
    write_transforms(writer);
    dt_settings_note(writer,
                     "These lines are for torchtitan 0.4 on %" PRId64
                     " GPUs. Put them in your recipe, before it returns config. flavor is the "
                     "first argument of the model's build_model_config(), such as \"70B\".",
                     writer->run->cluster.gpus);
    if (writer->run->attention != DT_ATTENTION_CUDNN)
        dt_settings_note(writer, "On Hopper and later, torchtitan runs FlashAttention 3 or 4. That "
                                 "is faster than predicted here; --attention cudnn stands for it.");
}

const dt_trainer_adapter dt_torchtitan_adapter = {DT_FSDP2, find_refusal, write_settings};
