#include "core/training/fields.h"

#include "core/base/spelling.h"
#include "core/io/csv_table.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define AT(member) offsetof(dt_training, member)

typedef struct {
    const char *other, *ours;
} synonym;

/* These are accepted wherever `ours` is. They are spelt as squeezed() leaves them. */
static const synonym other_words[] = {
    {"torchtitan", "fsdp2"}, {"megatronlm", "megatron"},  {"megatroncore", "megatron"},
    {"p2p", "ring"},         {"a2a", "all-to-all"},       {"ulysses", "all-to-all"},
    {"interleaved", "1f1b"}, {"interleaved1f1b", "1f1b"}, {"1f1binterleaved", "1f1b"},
    {"compile", "compiled"}, {"flash3", "cudnn"},         {"adamw", "adam"},
    {"bfloat16", "bf16"},    {"float16", "fp16"},         {"float8", "fp8"},
    {"float32", "fp32"},
};

/* Headings that can mean only one field. */
static const synonym same_names[] = {
    {"tensorparallel", "tp"},        {"tensormodelparallel", "tp"},
    {"contextparallel", "cp"},       {"pipelineparallel", "pp"},
    {"pipelinemodelparallel", "pp"}, {"expertparallel", "ep"},
    {"expertmodelparallel", "ep"},   {"experttensorparallel", "expert_tp"},
    {"zerostage", "zero"},           {"gpuspernode", "gpus_per_host"},
    {"sequencelength", "seq_len"},   {"activationcheckpointing", "recompute"},
};

/* Other tools' names for fields are only suggested, as they may not mean quite the same. */
static const synonym other_names[] = {
    {"hiddenlayers", "layers"},  {"dmodel", "hidden"},        {"intermediate", "ffn"},
    {"ffnhidden", "ffn"},        {"attentionheads", "heads"}, {"keyvalueheads", "kv_heads"},
    {"querygroups", "kv_heads"}, {"gpu", "device"},           {"world", "gpus"},
    {"dp", "dp_shard"},          {"fsdp", "dp_shard"},        {"dataparallel", "dp_shard"},
    {"etp", "expert_tp"},        {"vpp", "virtual_stages"},   {"sp", "sequence_parallel"},
    {"seq", "seq_len"},          {"sequence", "seq_len"},     {"mbs", "microbatch"},
    {"gbs", "global_batch"},     {"batch", "global_batch"},   {"dtype", "precision"},
};

/* In lower case and without separators. */
static dt_label squeezed(const char *text)
{
    dt_label label = dt_heading_name(text);
    char *end = label.text;
    for (const char *at = label.text; *at; at++)
        if (*at != '_')
            *end++ = *at;
    *end = '\0';
    return label;
}

static bool is_spelt(const char *known, const dt_label *typed)
{
    const char *at = typed->text;
    for (; *known; known++)
        if (*known != '_' && *known != '-' && *known != *at++)
            return false;
    return !*at;
}

const dt_run_field *dt_run_field_find(const char *name)
{
    const dt_label typed = squeezed(name);
    for (size_t i = 0; i < DT_RUN_FIELD_COUNT; i++)
        if (is_spelt(dt_run_fields[i].name, &typed))
            return &dt_run_fields[i];
    return NULL;
}

const dt_run_field *dt_run_field_of_heading(const char *heading)
{
    static const char *const ends[] = {"", "size", "degree", "ism"};
    for (size_t k = 0; k < DT_COUNT(ends); k++) {
        dt_label name = squeezed(heading);
        const size_t length = strlen(name.text), cut = strlen(ends[k]);
        if (length < cut || strcmp(name.text + length - cut, ends[k]) != 0)
            continue;
        name.text[length - cut] = '\0';
        const dt_run_field *field = dt_run_field_find(name.text);
        if (field && (!cut || field->kind == DT_TAKES_WHOLE)) /* "model_size" is no model */
            return field;
        for (size_t i = 0; i < DT_COUNT(same_names); i++)
            if (is_spelt(same_names[i].other, &name))
                return dt_run_field_find(same_names[i].ours);
    }
    return NULL;
}

/* "num_layers" is about layers, and "tp_size" about tp. */
static dt_label subject_of(const char *name)
{
    static const char *const starts[] = {"num_", "n_", "number_of_"};
    static const char *const ends[] = {"_size", "_degree", "_length", "_count",
                                       "_dim",  "_type",   "_name"};
    dt_label label = dt_heading_name(name);
    char *subject = label.text;
    for (size_t i = 0; i < DT_COUNT(starts); i++)
        if (strncmp(subject, starts[i], strlen(starts[i])) == 0)
            subject += strlen(starts[i]);
    char *last_word = strrchr(subject, '_');
    for (size_t i = 0; last_word && i < DT_COUNT(ends); i++)
        if (strcmp(last_word, ends[i]) == 0)
            *last_word = '\0';
    return squeezed(subject);
}

const char *dt_run_field_meant(const char *name)
{
    enum { MIN_LETTERS = 5 }; /* a shorter name is one slip away from many a real word */
    const dt_label subject = subject_of(name);
    const dt_run_field *field = dt_run_field_of_heading(subject.text);
    if (field)
        return field->name;
    for (size_t i = 0; i < DT_COUNT(other_names); i++)
        if (is_spelt(other_names[i].other, &subject))
            return other_names[i].ours;
    for (field = dt_run_fields; field < dt_run_fields + DT_RUN_FIELD_COUNT; field++) {
        const dt_label known = squeezed(field->name);
        if (strlen(field->name) >= MIN_LETTERS &&
            (dt_is_within_one_slip(known.text, squeezed(name).text) ||
             dt_is_within_one_slip(known.text, subject.text)))
            return field->name;
    }
    return NULL;
}

/* Any member's value, which is moved to and from a run by its bytes. */
typedef union {
    int64_t whole;
    double real;
    bool is_on;
    int word;
    const dt_dtype *dtype;
    const char *text;
} field_value;

static const size_t value_bytes[] = {
    [DT_TAKES_WHOLE] = sizeof(int64_t), [DT_TAKES_REAL] = sizeof(double),
    [DT_TAKES_SWITCH] = sizeof(bool),   [DT_TAKES_WORD] = sizeof(int),
    [DT_TAKES_DTYPE] = sizeof(void *),  [DT_TAKES_TEXT] = sizeof(void *),
};

static field_value value_of(const dt_run_field *field, const dt_training *run)
{
    field_value value = {0};
    memcpy(&value, (const char *)run + field->offset, value_bytes[field->kind]);
    return value;
}

static void store(const dt_run_field *field, field_value value, dt_training *run)
{
    memcpy((char *)run + field->offset, &value, value_bytes[field->kind]);
}

void dt_run_field_copy(const dt_run_field *field, const dt_training *from, dt_training *to)
{
    store(field, value_of(field, from), to);
}

int64_t dt_run_field_number(const dt_run_field *field, const dt_training *run)
{
    const void *member = (const char *)run + field->offset;
    return field->kind == DT_TAKES_WHOLE    ? *(const int64_t *)member
           : field->kind == DT_TAKES_SWITCH ? *(const bool *)member
                                            : *(const int *)member;
}

void dt_run_field_set_number(const dt_run_field *field, int64_t number, dt_training *run)
{
    store(field,
          field->kind == DT_TAKES_WHOLE    ? (field_value){.whole = number}
          : field->kind == DT_TAKES_SWITCH ? (field_value){.is_on = number != 0}
                                           : (field_value){.word = (int)number},
          run);
}

static bool parse_whole(const dt_run_field *field, const dt_decimal *number, int64_t *out)
{
    bool is_exact = false;
    return number && dt_decimal_scale(*number, 1, out, &is_exact) && is_exact &&
           *out >= field->least && *out <= field->most;
}

static bool parse_switch(const dt_run_field *field, const char *text, const dt_decimal *number,
                         bool *out)
{
    static const char *const words[] = {"false", "true", "no", "yes", "off", "on"};
    const dt_label typed = squeezed(text);
    int64_t choice = 0;
    if (!parse_whole(field, number, &choice))
        while (choice < (int64_t)DT_COUNT(words) && !is_spelt(words[choice], &typed))
            choice++;
    *out = choice % 2;
    return choice < (int64_t)DT_COUNT(words);
}

static bool parse_word(const dt_run_field *field, const char *text, int *out)
{
    dt_label typed = squeezed(text);
    for (size_t i = 0; i < DT_COUNT(other_words); i++)
        if (is_spelt(other_words[i].other, &typed))
            typed = squeezed(other_words[i].ours);
    for (*out = 0; field->words[*out]; ++*out)
        if (is_spelt(field->words[*out], &typed))
            return true;
    return false;
}

static bool parse(const dt_run_field *field, const char *text, const dt_decimal *number,
                  field_value *out)
{
    switch (field->kind) {
    case DT_TAKES_WHOLE:
        return parse_whole(field, number, &out->whole);
    case DT_TAKES_REAL:
        out->real = number ? dt_decimal_double(*number) : 0;
        return out->real >= (double)field->least && out->real <= (double)field->most;
    case DT_TAKES_SWITCH:
        return parse_switch(field, text, number, &out->is_on);
    case DT_TAKES_WORD:
        return parse_word(field, text, &out->word);
    case DT_TAKES_DTYPE:
        if (!parse_word(field, text, &out->word))
            return false;
        out->dtype = dt_dtype_find_alias(field->words[out->word]);
        return true;
    default:
        out->text = text;
        return true;
    }
}

dt_status dt_run_field_parse(const dt_run_field *field, const char *text, const dt_decimal *number,
                             dt_training *run, dt_error *err)
{
    field_value value = {0};
    if (parse(field, text, number, &value)) {
        store(field, value, run);
        return DT_OK;
    }
    dt_status status = DT_BAD_INPUT(err, "expected ");
    if (field->kind == DT_TAKES_SWITCH)
        dt_error_append(err, "true or false, or 1 or 0");
    else if (!field->words)
        dt_error_append(err, "a %snumber from %" PRId64 " to %" PRId64,
                        field->kind == DT_TAKES_WHOLE ? "whole " : "", field->least, field->most);
    for (const char *const *word = field->words; word && *word; word++)
        dt_error_append(err, "%s%s", word == field->words ? "" : word[1] ? ", " : " or ", *word);
    dt_error_append(err, ", not '%.100s'", text);
    return status;
}

const char *dt_run_field_text(const dt_run_field *field, const dt_training *run, dt_label *buffer)
{
    const field_value value = value_of(field, run);
    switch (field->kind) {
    case DT_TAKES_WHOLE:
        (void)snprintf(buffer->text, sizeof buffer->text, "%" PRId64, value.whole);
        return value.whole < field->least ? NULL : buffer->text;
    case DT_TAKES_REAL:
        (void)snprintf(buffer->text, sizeof buffer->text, "%.15g", value.real);
        if (strchr(buffer->text, ',')) /* the locale's decimal mark */
            buffer->text[strcspn(buffer->text, ",")] = '.';
        return value.real > 0 ? buffer->text : NULL;
    case DT_TAKES_SWITCH:
        return value.is_on ? "true" : "false";
    case DT_TAKES_WORD:
        return field->words[value.word];
    case DT_TAKES_DTYPE:
        for (const char *const *word = field->words; *word; word++)
            if (dt_dtype_find_alias(*word) == value.dtype)
                return *word;
        return NULL;
    default:
        return value.text;
    }
}

void dt_run_field_write(const dt_run_field *field, const dt_training *run, dt_writer *writer)
{
    dt_label buffer;
    const char *text = dt_run_field_text(field, run, &buffer);
    if (field->kind == DT_TAKES_SWITCH)
        dt_write_bool(writer, field->name, value_of(field, run).is_on);
    else if (text && (field->kind == DT_TAKES_WHOLE || field->kind == DT_TAKES_REAL))
        dt_write_value(writer, field->name, &(dt_json){.text = text, .type = DT_JSON_NUMBER});
    else
        dt_write_string(writer, field->name, text);
}

bool dt_run_field_applies(const dt_run_field *field, const dt_training *run)
{
    const dt_decoder *model = &run->model;
    dt_label buffer;
    switch (field->offset) {
    case AT(model.ffn):
        return !model->experts || model->dense_layers;
    case AT(model.kv_heads):
    case AT(model.head_dim):
        return !model->kv_lora_rank;
    case AT(model.experts):
    case AT(model.top_k):
    case AT(model.expert_ffn):
    case AT(model.shared_expert_ffn):
    case AT(model.dense_layers):
    case AT(ep):
        return model->experts > 0;
    case AT(model.q_lora_rank):
    case AT(model.kv_lora_rank):
    case AT(model.qk_nope_head_dim):
    case AT(model.qk_rope_head_dim):
    case AT(model.v_head_dim):
        return model->kv_lora_rank > 0;
    case AT(expert_tp):
        return run->ep > 1 && run->tp > 1;
    case AT(virtual_stages):
    case AT(schedule):
        return run->pp > 1;
    case AT(zero):
        return dt_training_data_ranks(run) * run->cp > 1;
    case AT(sequence_parallel):
    case AT(async_tp):
        return run->tp > 1;
    case AT(overlap_grad_reduce):
        return run->framework == DT_MEGATRON && dt_training_data_ranks(run) * run->cp > 1;
    case AT(overlap_param_gather):
        return run->framework == DT_MEGATRON && dt_training_shards(run) > 1;
    case AT(cp_exchange):
        return run->cp > 1;
    default:
        return dt_run_field_text(field, run, &buffer) != NULL;
    }
}
