#include "core/training/config.h"

#include "core/io/json.h"
#include "core/io/name_list.h"
#include "core/training/config_keys.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

enum { MAX_CONFIG_MIB = 16, MAX_KEYS = 4096 };

typedef struct {
    const dt_json *object;
    const dt_config_type *type;
    bool is_read[MAX_KEYS]; /* of each member of `object` */
    dt_training run;        /* only its model, which the table of fields reads into */
    dt_name_list uncounted;
} config_reader;

/* Marks the key as understood. Returns NULL if it is absent, but not if it is null. */
static const dt_json *take(config_reader *config, const char *key)
{
    const dt_json *found = NULL;
    for (uint32_t i = 0; i < config->object->count; i++)
        if (strcasecmp(config->object->items[i].key, key) == 0) {
            config->is_read[i] = true;
            found = &config->object->items[i];
        }
    return found;
}

static bool is_on(const dt_json *value)
{
    double number = 0;
    if (!value || value->type == DT_JSON_NULL || value->type == DT_JSON_FALSE)
        return false;
    if (dt_json_double(value, &number))
        return number != 0;
    return value->type == DT_JSON_TRUE || value->count > 0;
}

/* These two leave `*out` alone if the key is absent. Null is 0 or false. */
static dt_status take_whole(config_reader *config, const char *key, int64_t most, int64_t *out,
                            dt_error *err)
{
    const dt_json *value = take(config, key);
    if (dt_json_is(value, DT_JSON_NULL))
        *out = 0;
    else if (value && (!dt_json_integer(value, out) || *out < 0 || *out > most))
        return DT_BAD_INPUT(err, "\"%s\" must be a whole number up to %" PRId64 ", not %.40s", key,
                            most, dt_json_describe(value));
    return DT_OK;
}

static dt_status take_switch(config_reader *config, const char *key, bool *out, dt_error *err)
{
    const dt_json *value = take(config, key);
    if (value && value->type > DT_JSON_NUMBER)
        return DT_BAD_INPUT(err, "\"%s\" must be true or false, not %.40s", key,
                            dt_json_describe(value));
    *out = value ? is_on(value) : *out;
    return DT_OK;
}

static dt_status read_sizes(config_reader *config, dt_error *err)
{
    for (const dt_config_size *size = dt_config_sizes; size->field; size++) {
        if ((size->traits & config->type->traits) != size->traits)
            continue;
        const dt_run_field *field = dt_run_field_find(size->field);
        int64_t *member = (int64_t *)(void *)((char *)&config->run + field->offset);
        for (size_t i = 0; i < DT_COUNT(size->keys) && size->keys[i]; i++)
            DT_TRY(take_whole(config, size->keys[i], field->most, member, err));
        if (!*member && size->is_required)
            return DT_BAD_INPUT(err, "\"%s\" is missing or 0, and a model of type %s needs it",
                                size->keys[0], config->type->name);
    }
    dt_decoder *model = &config->run.model;
    if (model->gated && !model->ffn)
        return DT_BAD_INPUT(
            err, "\"intermediate_size\" is missing or 0, and a model of type %s needs it",
            config->type->name);
    if (!model->ffn)
        model->ffn = 4 * model->hidden;
    if (model->kv_heads == model->heads || model->kv_lora_rank)
        model->kv_heads = 0; /* it follows `heads`, even if a flag changes those */
    if (model->kv_lora_rank)
        model->head_dim = 0; /* Transformers saves the rotary part under that key */
    return DT_OK;
}

static dt_status read_biases(config_reader *config, dt_error *err)
{
    dt_decoder *model = &config->run.model;
    bool on_attention = false, on_ffn = false;
    DT_TRY(take_switch(config, "qkv_bias", &model->qkv_bias, err));
    DT_TRY(take_switch(config, "attention_bias", &on_attention, err));
    DT_TRY(take_switch(config, "mlp_bias", &on_ffn, err));
    model->qkv_bias |= on_attention;
    model->bias |= on_attention && on_ffn;
    if (on_attention && !model->bias && !(config->type->traits & DT_CONFIG_GLM))
        dt_name_list_add(&config->uncounted, "attention_bias on the output projection");
    if (on_ffn && !model->bias)
        dt_name_list_add(&config->uncounted, "mlp_bias");
    return DT_OK;
}

/* A dt_decoder has dropout in both places or in neither. */
static void read_dropout(config_reader *config)
{
    const char *on_scores =
        config->type->traits & DT_CONFIG_GPT2 ? "attn_pdrop" : "attention_dropout";
    const char *const keys[] = {on_scores, "resid_pdrop"};
    bool has[2];
    for (size_t i = 0; i < DT_COUNT(keys); i++) {
        const dt_json *value = take(config, keys[i]);
        has[i] = value ? is_on(value) : config->run.model.dropout;
    }
    config->run.model.dropout = has[0] && has[1];
    if (has[0] != has[1])
        dt_name_list_add(&config->uncounted, keys[has[1]]);
}

static bool lists(const dt_json *list, int64_t layer)
{
    int64_t item = 0;
    for (uint32_t i = 0; i < list->count; i++)
        if (dt_json_integer(&list->items[i], &item) && item == layer)
            return true;
    return false;
}

/* DeepSeek's and Qwen's rules for which layers have experts. Dense ones are moved to the front. */
static dt_status read_dense_layers(config_reader *config, dt_error *err)
{
    dt_decoder *model = &config->run.model;
    int64_t frequency = 1, step = 1;
    DT_TRY(take_whole(config, "moe_layer_freq", INT32_MAX, &frequency, err));
    DT_TRY(take_whole(config, "decoder_sparse_step", INT32_MAX, &step, err));
    const dt_json *listed = take(config, "mlp_only_layers");
    if (is_on(listed) && (listed->type != DT_JSON_ARRAY || listed->count > model->layers))
        return DT_BAD_INPUT(err, "\"mlp_only_layers\" must list some of the layers' numbers");
    int64_t dense = 0;
    bool is_moved = false;
    for (int64_t layer = 0; layer < model->layers; layer++)
        if (layer < model->dense_layers || layer % dt_max(frequency, 1) ||
            (layer + 1) % dt_max(step, 1) || (is_on(listed) && lists(listed, layer)))
            is_moved |= dense++ != layer;
    model->dense_layers = dense;
    if (is_moved)
        dt_name_list_add(&config->uncounted, "the places of the dense layers (they are put first)");
    return DT_OK;
}

static dt_status read_experts(config_reader *config, dt_error *err)
{
    dt_decoder *model = &config->run.model;
    if (!model->expert_ffn)
        model->expert_ffn = model->ffn;
    int64_t shared = config->type->shared_experts, groups = 0, chosen_groups = 0;
    const int64_t most = dt_run_field_find("shared_expert_ffn")->most / model->expert_ffn;
    DT_TRY(take_whole(config, "n_shared_experts", most, &shared, err));
    if (model->shared_expert_ffn)
        dt_name_list_add(&config->uncounted, "the shared expert's gate");
    else
        model->shared_expert_ffn = dt_min(shared, most) * model->expert_ffn;
    DT_TRY(take_whole(config, "n_group", INT32_MAX, &groups, err));
    DT_TRY(take_whole(config, "topk_group", INT32_MAX, &chosen_groups, err));
    if (chosen_groups && chosen_groups < groups)
        dt_name_list_add(&config->uncounted,
                         "routing that is limited to groups of experts (topk_group)");
    return read_dense_layers(config, err);
}

static dt_status read_window(config_reader *config, int64_t *window, dt_error *err)
{
    bool is_used = !(config->type->traits & DT_CONFIG_QWEN);
    *window = config->type->window;
    DT_TRY(take_whole(config, "sliding_window", INT32_MAX, window, err));
    DT_TRY(take_switch(config, "use_sliding_window", &is_used, err));
    const dt_json *kinds = take(config, "layer_types");
    if (is_on(kinds) && kinds->type != DT_JSON_ARRAY)
        return DT_BAD_INPUT(err, "\"layer_types\" must be a list, not %.40s",
                            dt_json_describe(kinds));
    is_used &= !is_on(kinds);
    for (uint32_t i = 0; is_on(kinds) && i < kinds->count; i++) {
        const char *kind = dt_json_string(&kinds->items[i]);
        if (kind && strcmp(kind, "sliding_attention") == 0)
            is_used = true;
        else if (!kind || strcmp(kind, "full_attention") != 0)
            return DT_BAD_INPUT(err,
                                "\"layer_types\" has %.40s, but only full_attention and "
                                "sliding_attention are understood",
                                kind ? kind : dt_json_describe(&kinds->items[i]));
    }
    *window *= is_used;
    return DT_OK;
}

/* The variants of GELU and SiLU are costed alike. */
static bool is_usual_activation(const char *name)
{
    return strncasecmp(name, "gelu", strlen("gelu")) == 0 || strcasecmp(name, "silu") == 0 ||
           strcasecmp(name, "swish") == 0;
}

static dt_status read_extras(config_reader *config, dt_error *err)
{
    for (const dt_config_extra *extra = dt_config_extras; extra->key; extra++) {
        if (!is_on(take(config, extra->key)))
            continue;
        if (!extra->note)
            return DT_BAD_INPUT(err,
                                "\"%s\" is set, but only a decoder that stands alone is understood",
                                extra->key);
        dt_name_list_add(&config->uncounted, extra->note);
    }
    const char *activation = dt_json_string(
        take(config, config->run.model.gated ? "hidden_act" : "activation_function"));
    if (activation && !is_usual_activation(activation))
        dt_name_list_add(&config->uncounted,
                         "the activation function (it is costed as the usual one)");
    const dt_json *classes = take(config, "architectures");
    const char *first = dt_json_is(classes, DT_JSON_ARRAY) && classes->count
                            ? dt_json_string(classes->items)
                            : NULL;
    if (first && !strstr(first, "CausalLM") && !strstr(first, "LMHead"))
        dt_name_list_add(&config->uncounted, "its own head (a language model's is counted)");
    return DT_OK;
}

static dt_status find_type(const dt_json *object, const dt_config_type **out, dt_error *err)
{
    const char *name = dt_json_string(dt_json_get(object, "model_type"));
    if (!name)
        return DT_BAD_INPUT(
            err, "it has no \"model_type\", so it is not a Hugging Face model's config.json");
    for (*out = dt_config_types; (*out)->name; ++*out)
        if (strcasecmp(name, (*out)->name) == 0)
            return DT_OK;
    dt_status status =
        DT_BAD_INPUT(err, "a model of type '%.60s' is not understood; the known types are", name);
    for (const dt_config_type *type = dt_config_types; type->name; type++)
        dt_error_append(err, "%s %s", type == dt_config_types ? "" : ",", type->name);
    dt_error_append(err, ". If it is close to one of those, give its sizes in place of the file");
    return status;
}

static dt_status read_model(const dt_json *root, dt_arena *arena, dt_model *out, dt_error *err)
{
    const dt_json *text = dt_json_get(root, "text_config");
    config_reader config = {.object = text ? text : root};
    if (config.object->type != DT_JSON_OBJECT || config.object->count > MAX_KEYS)
        return DT_BAD_INPUT(err, "expected a JSON object of at most %d keys", MAX_KEYS);
    DT_TRY(find_type(config.object, &config.type, err));
    dt_decoder *model = &config.run.model;
    *model = config.type->defaults;
    if (text) {
        dt_name_list_add(&config.uncounted, "all outside text_config (such as a vision tower)");
        model->tied |= is_on(dt_json_get(root, "tie_word_embeddings"));
    }
    DT_TRY(read_sizes(&config, err));
    DT_TRY(take_switch(&config, "tie_word_embeddings", &model->tied, err));
    DT_TRY(read_biases(&config, err));
    read_dropout(&config);
    if (config.type->traits & DT_CONFIG_GLM)
        DT_TRY(take_switch(&config, "use_qk_norm", &model->qk_norm, err));
    if (config.type->traits & DT_CONFIG_GPT2)
        DT_TRY(take_whole(&config, "n_positions", dt_run_field_find("seq_len")->most,
                          &out->positions, err));
    if (model->experts)
        DT_TRY(read_experts(&config, err));
    DT_TRY(read_window(&config, &out->window, err));
    DT_TRY(read_extras(&config, err));

    dt_name_list unknown = {0};
    for (uint32_t i = 0; i < config.object->count; i++) {
        const dt_json *member = &config.object->items[i];
        if (!config.is_read[i] && member->type != DT_JSON_NULL &&
            !dt_config_key_is_free(member->key))
            dt_name_list_add(&unknown, member->key);
    }
    out->sizes = *model;
    out->notes[0] = dt_name_list_note(&config.uncounted, "Not counted for this model: ", arena);
    out->notes[1] = dt_name_list_note(
        &unknown, "These keys of the model's file are not understood, and not counted: ", arena);
    return arena->failed ? DT_NO_MEMORY(err) : DT_OK;
}

/* Returns `path`, or the config.json in it if it is a folder. `file` stays zeroed if there is none.
 */
static const char *file_of(const char *path, char joined[PATH_MAX], struct stat *file)
{
    if (stat(path, file) == 0 && !S_ISDIR(file->st_mode))
        return path;
    const bool is_folder = S_ISDIR(file->st_mode);
    *file = (struct stat){0};
    if (!is_folder || snprintf(joined, PATH_MAX, "%s%sconfig.json", path,
                               path[strlen(path) - 1] == '/' ? "" : "/") >= PATH_MAX)
        return path;
    (void)stat(joined, file);
    return joined;
}

bool dt_config_exists(const char *path)
{
    char joined[PATH_MAX];
    struct stat file = {0};
    (void)file_of(path, joined, &file);
    return file.st_mode != 0;
}

dt_status dt_config_load(const char *path, dt_arena *arena, dt_model *out, dt_error *err)
{
    char joined[PATH_MAX];
    struct stat file = {0};
    const char *file_path = file_of(path, joined, &file);
    dt_model model = {.name = path};
    dt_arena scratch = {0};
    dt_input *input = NULL;
    dt_json root;
    dt_status status =
        file.st_size > (off_t)MAX_CONFIG_MIB << 20
            ? DT_BAD_INPUT(err, "a config.json may hold at most %d MiB", MAX_CONFIG_MIB)
            : dt_input_open(file_path, &input, err);
    if (status == DT_OK)
        status = dt_json_read(input, NULL, &scratch, &root, err);
    if (status == DT_OK)
        status = read_model(&root, arena, &model, err);
    if (status == DT_OK)
        *out = model;
    else
        dt_error_prefix(err, "%s", file_path);
    dt_input_close(input);
    dt_arena_free(&scratch);
    return status;
}
