/* Lists a decoder's modules, at the sizes that one GPU sees, and marks what is recomputed. */
#include "estimator/models/modules.h"

#include "core/training/models.h"

#include <inttypes.h>
#include <stdio.h>

typedef struct {
    dt_tape *tape;
    const dt_training *run;
    const dt_decoder *model;
    int64_t product_count; /* in this layer so far */
    bool keeps_some;       /* its checkpoint is selective-op, and so keeps some results */
} layer;

/* torchtitan's policy keeps every second product, and whatever a reduce-scatter gave. */
static dt_module *add_product(layer *it, dt_value *input, dt_linear linear)
{
    dt_module *module = dt_add_linear(it->tape, input, linear);
    bool is_its_turn = !linear.experts && it->product_count++ % 2 == 0;
    bool is_scattered = linear.style == DT_ROW && it->run->sequence_parallel;
    module->out[0].is_kept = it->keeps_some && (is_its_turn || is_scattered);
    module->out[2].is_kept = it->keeps_some && is_its_turn && module->out[2].columns;
    return module;
}

static dt_value *add_mlp(layer *it, dt_value *input, int64_t features, int64_t experts)
{
    bool merges = it->model->gated && it->tape->framework->merges_projections;
    int64_t ranks = experts ? it->run->expert_tp : it->run->tp;
    bool is_whole = ranks < it->run->tp;
    dt_linear linear = {.style = is_whole ? DT_LOCAL : DT_COLUMN,
                        .features = features / ranks * (merges ? 2 : 1),
                        .experts = experts,
                        .has_bias = it->model->bias};
    dt_module *gate = add_product(it, input, linear);
    linear.style = DT_LOCAL;
    dt_value *up = it->model->gated && !merges ? add_product(it, gate->out + 1, linear)->out : NULL;
    dt_value *activated = dt_add_activation(it->tape, gate->out, up);
    linear.style = is_whole ? DT_LOCAL : DT_ROW;
    linear.features = it->model->hidden;
    return add_product(it, activated, linear)->out;
}

static dt_value *add_experts(layer *it, dt_value *input)
{
    const dt_decoder *model = it->model;
    /* torchtitan's policy neither keeps nor counts the router's product. */
    const dt_linear router = {.features = model->experts, .is_wide = true};
    dt_value *scores = dt_add_linear(it->tape, input, router)->out;
    dt_module *dispatch = dt_add_dispatch(it->tape, input, scores);
    dt_value *x = dispatch->out;
    x = dt_add_all_to_all(it->tape, x, DT_MESH_EP, x->rows);
    x->is_kept = it->keeps_some && it->run->ep > 1;
    x = add_mlp(it, x, model->expert_ffn, model->experts / it->run->ep);
    x = dt_add_all_to_all(it->tape, x, DT_MESH_EP, x->rows);
    x->is_kept |= it->keeps_some && it->run->ep > 1;
    x = dt_add_combine(it->tape, x, dispatch);
    if (!model->shared_expert_ffn)
        return x;
    return dt_add_sum(it->tape, x, add_mlp(it, input, model->shared_expert_ffn, 0), false);
}

static void add_projections(layer *it, dt_value *input, dt_value *out[3])
{
    const dt_decoder *model = it->model;
    int64_t key_features = dt_training_key_heads(it->run) * model->head_dim;
    const int64_t features[] = {model->heads / it->run->tp * model->head_dim, key_features,
                                key_features};
    bool merges = it->tape->framework->merges_projections;
    int64_t merged = (model->heads + 2 * model->kv_heads) * model->head_dim / it->run->tp;
    dt_linear linear = {
        .style = DT_COLUMN, .features = merges ? merged : features[0], .has_bias = model->qkv_bias};
    dt_module *first = add_product(it, input, linear);
    dt_value *own = first->out;
    /* A rank that shares its key head has computed only a part of it. */
    if (model->kv_heads < it->run->tp)
        own = dt_add_feature_gather(it->tape, own, features[0] + 2 * key_features);
    dt_module *split = merges ? dt_add_split(it->tape, own, features) : NULL;
    linear.style = DT_LOCAL;
    linear.features = key_features;
    for (int k = 0; k < 3; k++)
        out[k] =
            split ? &split->out[k] : (k ? add_product(it, first->out + 1, linear) : first)->out;
    for (int k = 0; k < 2 && model->qk_norm; k++)
        out[k] = dt_add_norm(it->tape, out[k], model->head_dim, false);
    for (int k = 0; k < 2 && model->rope; k++)
        out[k] = dt_add_rope(it->tape, out[k]);
    /* A copy of the values lets the merged result go, once the other two have been rotated. */
    if (merges && model->rope)
        out[2] = dt_add_concatenation(it->tape, out[2], NULL, key_features);
}

static dt_value *add_expansion(layer *it, dt_value *latent, bool is_normalized, int64_t features)
{
    if (is_normalized)
        latent = dt_add_norm(it->tape, latent, latent->columns, false);
    return add_product(it, latent, (dt_linear){.style = DT_COLUMN, .features = features})->out;
}

/* Every tensor-parallel rank has the whole of the two matrices that compress. */
static void add_latent_projections(layer *it, dt_value *input, dt_value *out[3])
{
    dt_tape *tape = it->tape;
    const dt_decoder *model = it->model;
    int64_t heads = model->heads / it->run->tp;
    int64_t plain = heads * model->qk_nope_head_dim;
    int64_t rotated = heads * model->qk_rope_head_dim;
    int64_t values = heads * model->v_head_dim;

    dt_value *x = input;
    if (model->q_lora_rank)
        x = add_product(it, input,
                        (dt_linear){.features = model->q_lora_rank, .has_bias = model->qkv_bias})
                ->out;
    x = add_expansion(it, x, model->q_lora_rank > 0, plain + rotated);
    dt_value *queries = dt_add_split(tape, x, (int64_t[]){plain, rotated, 0})->out;
    out[0] = dt_add_concatenation(tape, queries, dt_add_rope(tape, queries + 1), plain + rotated);

    const int64_t compressed[] = {model->kv_lora_rank, model->qk_rope_head_dim, 0};
    x = add_product(
            it, input,
            (dt_linear){.features = compressed[0] + compressed[1], .has_bias = model->qkv_bias})
            ->out;
    dt_value *latent = dt_add_split(tape, x, compressed)->out;
    x = add_expansion(it, latent, true, plain + values);
    dt_value *keys = dt_add_split(tape, x, (int64_t[]){plain, values, 0})->out;
    out[1] = dt_add_concatenation(tape, keys, dt_add_rope(tape, latent + 1), plain + rotated);
    out[2] = dt_add_concatenation(tape, keys + 1, NULL, values);
    for (int k = 0; k < 2 && model->qk_norm; k++)
        out[k] = dt_add_norm(tape, out[k], model->head_dim, false);
}

static dt_value *add_attention(layer *it, dt_value *input)
{
    dt_tape *tape = it->tape;
    const dt_training *run = it->run;
    dt_value *in[3];
    bool is_latent = it->model->kv_lora_rank > 0;
    (is_latent ? add_latent_projections : add_projections)(it, input, in);
    int64_t heads = it->model->heads / run->tp;
    int64_t key_heads = dt_training_key_heads(run);

    /* An all-to-all trades heads for positions, and another trades them back. */
    int64_t ranks = run->cp_exchange == DT_CP_ALL_TO_ALL ? run->cp : 1;
    for (int k = 0; k < 3 && ranks > 1; k++)
        in[k] = dt_add_all_to_all(tape, in[k], DT_MESH_CP, in[k]->rows * ranks);
    dt_module *core = dt_add_attention(tape, in[0], in[1], in[2], heads / ranks, key_heads / ranks);
    if (run->recompute == DT_RECOMPUTE_ATTENTION)
        core->checkpoint = tape->unit_count;
    core->out[0].is_kept = it->keeps_some && run->attention != DT_ATTENTION_UNFUSED;
    dt_value *x = core->out;
    if (ranks > 1)
        x = dt_add_all_to_all(tape, x, DT_MESH_CP, x->rows / ranks);
    const dt_linear output = {
        .style = DT_ROW, .features = it->model->hidden, .has_bias = it->model->bias};
    return add_product(it, x, output)->out;
}

static dt_value *add_layer(dt_tape *tape, dt_value *x, dt_stage_contents stage, int64_t index)
{
    const dt_training *run = tape->run;
    const dt_decoder *model = &run->model;
    const int64_t number = stage.first_layer + index;
    char name[32];
    (void)snprintf(name, sizeof name, "layers.%" PRId64, number);
    dt_tape_add_unit(tape, name)->is_layer = true;
    layer it = {tape, run, model, .keeps_some = run->recompute == DT_RECOMPUTE_SELECTIVE_OP};
    bool is_covered = !run->recompute_layers || index < run->recompute_layers;
    bool is_checkpointed = (run->recompute == DT_RECOMPUTE_FULL && is_covered) || it.keeps_some ||
                           (run->recompute == DT_RECOMPUTE_SELECTIVE_LAYER && number % 2 == 1);
    tape->checkpoint = is_checkpointed ? tape->unit_count : 0;

    dt_value *branch = add_attention(&it, dt_add_norm(tape, x, model->hidden, model->layer_norm));
    x = dt_add_sum(tape, x, branch, model->dropout);
    branch = dt_add_norm(tape, x, model->hidden, model->layer_norm);
    branch = index >= stage.dense_layers ? add_experts(&it, branch)
                                         : add_mlp(&it, branch, model->ffn, 0);
    x = dt_add_sum(tape, x, branch, model->dropout);
    tape->checkpoint = 0;
    return x;
}

static int64_t local_vocabulary(const dt_training *run)
{
    int64_t multiple = dt_framework_of(run)->vocabulary_multiple;
    return (run->model.vocab + multiple * run->tp - 1) / (multiple * run->tp) * multiple;
}

/* A matrix that another stage has a copy of is reduced by itself, so that the two can be summed. */
static dt_weight *add_vocabulary_matrix(dt_tape *tape)
{
    const dt_training *run = tape->run;
    return dt_tape_add_weight(
        tape, run->model.tied && run->pp > 1,
        dt_matrix(tape->builder.half, local_vocabulary(run), run->model.hidden));
}

static int64_t tokens_between_layers(const dt_training *run)
{
    return run->microbatch * run->seq_len / run->cp / (run->sequence_parallel ? run->tp : 1);
}

void dt_add_decoder(dt_tape *tape, dt_stage_contents contents)
{
    const dt_training *run = tape->run;
    const dt_decoder *model = &run->model;
    tape->input = (dt_value){.rows = tokens_between_layers(run), .columns = model->hidden};
    dt_value *x = &tape->input;
    dt_weight *matrix = NULL;
    if ((tape->has_embedding = contents.has_embedding)) {
        tape->input.rows = run->microbatch * run->seq_len / run->cp;
        (void)dt_tape_add_unit(tape, "embedding");
        x = dt_add_embedding(tape, x, matrix = add_vocabulary_matrix(tape));
    }
    for (int64_t k = 0; k < contents.dense_layers + contents.expert_layers; k++)
        x = add_layer(tape, x, contents, k);
    if (contents.has_head) {
        bool shares_unit = matrix && (model->tied || tape->framework->has_root_unit);
        tape->unit = shares_unit ? tape->units : dt_tape_add_unit(tape, "head");
        x = dt_add_norm(tape, x, model->hidden, model->layer_norm);
        const dt_linear head = {.style = DT_COLUMN,
                                .features = local_vocabulary(run),
                                .is_wide = true,
                                .weight =
                                    matrix && model->tied ? matrix : add_vocabulary_matrix(tape)};
        x = dt_add_loss(tape, dt_add_linear(tape, x, head)->out);
    }
    tape->output = x;
}

int64_t dt_training_message_bytes(const dt_training *run)
{
    bool is_share = run->sequence_parallel || dt_framework_of(run)->scatters_messages;
    int64_t bytes = 2 * run->microbatch * run->seq_len / run->cp * run->model.hidden;
    return is_share ? bytes / run->tp : bytes;
}

int64_t dt_training_embedding_elements(const dt_training *run)
{
    return local_vocabulary(run) * run->model.hidden;
}

double dt_training_model_flops(const dt_training *run)
{
    const dt_decoder *model = &run->model;
    int64_t looked_up = model->tied ? 0 : model->vocab * model->hidden;
    double multiplied = (double)(dt_decoder_parameters(model, 0).active - looked_up);
    int64_t features = model->kv_lora_rank
                           ? model->qk_nope_head_dim + model->qk_rope_head_dim + model->v_head_dim
                           : 2 * model->head_dim;
    double attended = (double)(model->layers * model->heads * features) * (double)run->seq_len / 2;
    return 6 * (multiplied + attended) * (double)run->global_batch * (double)run->seq_len;
}
