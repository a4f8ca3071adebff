/* dovetail.torch.train_step(), on a whole decoder. It plans its own schedule, prefetches and stage
 * boundaries, so FSDP2's order is only what it sets out to beat. What lies within the layers, such
 * as tensor parallelism and checkpoints, is the model's to do. */
#include "api/trainers/adapter.h"
#include "core/ranks/job.h"

#include <inttypes.h>

static dt_trainer_rule find_refusal(const dt_training *run)
{
    const dt_trainer_rule rules[] = {
        {run->cluster.gpus > DT_MAX_RANKS, "gpus", "it cannot plan for so many"},
        {run->cp > 1, "cp", "it has no context parallelism"},
        {run->zero == 1 && dt_training_shards(run) > 1, "zero",
         "it shards the weights themselves or nothing; zero can be 0, 2 or 3"},
        {run->pp > 1 && run->schedule != DT_1F1B, "schedule",
         "it plans its own, for which 1f1b stands"},
        {run->async_tp, "async_tp", "it overlaps whole collectives, and cuts none into pieces"},
        {run->ep > 1 && run->tp > 1, "ep", "experts are not tested beside tensor parallelism"},
        {!dt_experts_fit_replica(run) && run->zero > 0, "ep", "it needs ep to divide dp_shard"},
        {run->recompute == DT_RECOMPUTE_ATTENTION || run->recompute == DT_RECOMPUTE_SELECTIVE_OP,
         "recompute", "it takes checkpoints of whole layers: full or selective-layer"},
        {run->pp > 1 && dt_recomputes_some_layers(run), "recompute_layers",
         "it chooses the stages, so the model cannot know their first layers"},
        {run->kernels == DT_HAND_FUSED, "kernels", "they can be eager or compiled"},
        {run->kernels == DT_EAGER && run->loss == DT_LOSS_FUSED, "loss",
         "it fuses the loss only if kernels is compiled"},
        {run->precision != DT_BF16, "precision", "it has no fp8, and does not scale the loss"},
        {run->reduce_precision != dt_dtype_of_type(DT_FLOAT32), "reduce_precision",
         "it reduces in the weights' own type, which is float32"},
    };
    return dt_first_refusal(rules, DT_COUNT(rules));
}

static void write_mesh(dt_settings_writer *writer, const char *variable, int64_t shards,
                       const char *inner, int64_t inner_size)
{
    const dt_training *run = writer->run;
    dt_settings_print(writer,
                      "%s = dist.init_device_mesh(\n"
                      "    \"cuda\", (%" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64
                      "), mesh_dim_names=(\"pp\", \"dp_replicate\", \"dp_shard\", \"%s\"))\n",
                      variable, run->pp, run->cluster.gpus / (run->pp * shards * inner_size),
                      shards, inner_size, inner);
}

static void write_shard(dt_settings_writer *writer)
{
    const dt_training *run = writer->run;
    if (dt_training_data_ranks(run) == 1)
        return;
    const char *axes =
        run->dp_replicate > 1 ? "[\"dp_replicate\", \"dp_shard\"]" : "[\"dp_shard\"]";
    if (run->ep > 1)
        dt_settings_print(
            writer, "    shard=lambda name: (experts if \".experts.\" in name else mesh)%s,\n",
            axes);
    else
        dt_settings_print(writer, "    shard=mesh%s,\n", axes);
}

static void write_call(dt_settings_writer *writer)
{
    const dt_training *run = writer->run;
    dt_settings_print(writer,
                      "tokens = torch.zeros(%" PRId64 ", %" PRId64
                      ", dtype=torch.int64, device=\"cuda\")  # one microbatch\n"
                      "step = dovetail.torch.train_step(\n"
                      "    model,\n"
                      "    inputs=tokens,\n"
                      "    targets=tokens,\n"
                      "    microbatches=%" PRId64 ",\n",
                      run->microbatch, run->seq_len, dt_training_microbatches(run));
    if (run->pp > 1)
        dt_settings_print(writer, "    ranks=%" PRId64 ",\n    stages_per_rank=%" PRId64 ",\n",
                          run->pp, run->virtual_stages);
    write_shard(writer);
    dt_settings_print(writer,
                      "    dtype=torch.bfloat16,\n"
                      "    fusion=%s,\n"
                      "    optimizer_bytes_per_parameter=%d,\n"
                      "    memory_limit=\"%" PRId64 "MiB\",\n"
                      ")\n",
                      run->kernels == DT_COMPILED ? "True" : "False",
                      4 * dt_training_optimizer_states(run), writer->memory_limit_bytes >> 20);
}

static void note_model(dt_settings_writer *writer)
{
    const dt_training *run = writer->run;
    dt_settings_note(
        writer,
        "model is your decoder, with float32 weights and %s attention. Each step takes "
        "%" PRId64 " sequences on each of the %" PRId64 " GPUs.",
        run->attention == DT_ATTENTION_UNFUSED ? "unfused"
        : run->attention == DT_ATTENTION_CUDNN ? "cuDNN's"
                                               : "flash",
        run->global_batch / dt_training_data_ranks(run), run->cluster.gpus);
    if (run->tp > 1)
        dt_settings_note(writer,
                         "Before the call, apply parallelize_module() over mesh[\"tp\"], %s "
                         "sequence parallelism, and shard the vocabulary too.",
                         run->sequence_parallel ? "with" : "without");
    if (run->ep > 1)
        dt_settings_note(writer,
                         "Each rank's model must hold %" PRId64
                         " of a layer's experts, with \".experts.\" in their names, and exchange "
                         "the tokens by functional all-to-alls over experts[\"ep\"].",
                         run->model.experts / run->ep);
    const char *call = "with checkpoint(use_reentrant=False)";
    if (run->recompute_layers)
        dt_settings_note(writer, "The model must run %" PRId64 " of its layers %s, the first ones.",
                         run->recompute_layers, call);
    else if (run->recompute != DT_RECOMPUTE_NONE)
        dt_settings_note(writer, "The model must run every %slayer %s.",
                         run->recompute == DT_RECOMPUTE_FULL ? "" : "second ", call);
}

static void note_plan(dt_settings_writer *writer)
{
    const dt_training *run = writer->run;
    dt_settings_note(writer,
                     "train_step plans its own order, and may take all of memory_limit. That "
                     "leaves nothing for fragmentation, unless the layout was chosen with a "
                     "--memory-limit.");
    if (run->pp > 1)
        dt_settings_note(writer,
                         "It also chooses the stages' layers, by their times. The prediction has "
                         "%" PRId64 " on the first, %" PRId64
                         " on the last, and the rest shared evenly. To fix them, pass a list of "
                         "stages and a loss in place of model and stages_per_rank.",
                         dt_stage_layer_count(run, 0),
                         dt_stage_layer_count(run, dt_training_stage_count(run) - 1));
}

static void write_settings(dt_settings_writer *writer)
{
    const dt_training *run = writer->run;
    dt_settings_print(writer,
                      "import torch\nimport torch.distributed as dist\nimport dovetail.torch\n\n");
    write_mesh(writer, "mesh", run->dp_shard, "tp", run->tp);
    if (run->ep > 1)
        write_mesh(writer, "experts", dt_max(run->dp_shard / run->ep, 1), "ep", run->ep);
    dt_settings_print(writer, "# Build the model here.\n");
    write_call(writer);
    note_model(writer);
    note_plan(writer);
}

const dt_trainer_adapter dt_train_step_adapter = {DT_FSDP2, find_refusal, write_settings};
