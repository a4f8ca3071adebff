#include "estimator/hardware/hardware_file.h"

#include "core/base/spelling.h"
#include "core/io/named_file.h"
#include "core/io/text.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

static const dt_identity *row_at(const dt_hardware_type *type, size_t index)
{
    return (const void *)((const char *)type->rows + index * type->size);
}

/* tolower() would depend on the locale. */
static int folded(char letter)
{
    return letter >= 'A' && letter <= 'Z' ? letter - 'A' + 'a' : letter;
}

/* `known` ends at `separator` or a NUL. */
static bool starts_list(const char *known, char separator, const char *name)
{
    for (;; known++, name++) {
        known += strspn(known, " -_");
        name += strspn(name, " -_");
        if (*known == separator || *known == '\0')
            return *name == '\0';
        if (folded(*known) != folded(*name))
            return false;
    }
}

bool dt_hardware_is_same_name(const char *first, const char *second)
{
    return starts_list(first, '\0', second);
}

static bool answers_to(const dt_identity *row, const char *name)
{
    for (const char *alias = row->aliases; *alias; alias += *alias == ',') {
        if (starts_list(alias, ',', name))
            return true;
        alias += strcspn(alias, ",");
    }
    return dt_hardware_is_same_name(row->name, name);
}

const dt_identity *dt_hardware_find(const dt_hardware_type *type, const char *name)
{
    for (size_t i = 0; i < type->row_count; i++)
        if (answers_to(row_at(type, i), name))
            return row_at(type, i);
    return NULL;
}

static dt_status refuse_name(const dt_hardware_type *type, const char *name, dt_error *err)
{
    dt_status status =
        DT_BAD_INPUT(err, "unknown %s '%s'; the built-in ones are", type->noun, name);
    for (size_t i = 0; i < type->row_count; i++)
        dt_error_append(err, "%s %s", i > 0 ? "," : "", row_at(type, i)->name);
    return status;
}

dt_status dt_hardware_refer(const dt_hardware_type *type, const dt_json *member,
                            const dt_identity **out, dt_error *err)
{
    if (!dt_json_string(member))
        return DT_BAD_INPUT(err, "\"%s\" must be the name of a built-in %s, but is %s", member->key,
                            type->noun, dt_json_describe(member));
    *out = dt_hardware_find(type, member->text);
    if (*out)
        return DT_OK;
    (void)refuse_name(type, member->text, err);
    dt_error_prefix(err, "\"%s\"", member->key);
    return DT_ERR_INPUT;
}

static dt_status read_field(const dt_field *field, const dt_json *member, void *value,
                            dt_error *err)
{
    char *target = (char *)value + field->offset;
    if (field->type == DT_FIELD_FLAG) {
        bool flag = member->type == DT_JSON_TRUE;
        if (!flag && member->type != DT_JSON_FALSE)
            return DT_BAD_INPUT(err, "\"%s\" must be true or false, but is %s", field->key,
                                dt_json_describe(member));
        memcpy(target, &flag, sizeof flag);
        return DT_OK;
    }
    double number = 0;
    bool is_whole = field->type == DT_FIELD_WHOLE;
    if (!dt_json_double(member, &number) || number < field->least || number > field->most ||
        (is_whole && number != floor(number)))
        return DT_BAD_INPUT(err, "\"%s\" must be a %snumber from %.15g to %.15g, but is %s",
                            field->key, is_whole ? "whole " : "", field->least, field->most,
                            dt_json_describe(member));
    memcpy(target, &number, sizeof number);
    return DT_OK;
}

static dt_status read_fields(const dt_hardware_type *type, const dt_json *root, void *value,
                             dt_error *err)
{
    bool has_base = dt_json_get(root, "base") != NULL;
    for (size_t i = 0; i < type->field_count; i++) {
        const dt_field *field = &type->fields[i];
        const dt_json *member = dt_json_get(root, field->key);
        if (member)
            DT_TRY(read_field(field, member, value, err));
        else if (field->use == DT_FIELD_REQUIRED && !has_base)
            return DT_BAD_INPUT(err,
                                "\"%s\" is missing; give it, or a built-in %s as \"base\" to take "
                                "it from",
                                field->key, type->noun);
    }
    return DT_OK;
}

/* NULL past the last key that has an effect on costs. */
static const char *key_at(const dt_hardware_type *type, size_t index)
{
    if (index <= type->field_count)
        return index == 0 ? "base" : type->fields[index - 1].key;
    return index == type->field_count + 1 ? type->extra_key : NULL;
}

/* Whether `key` differs from a known one by one slip, or starts with the same word. */
static bool resembles(const dt_hardware_type *type, size_t index, const char *key)
{
    const char *known = key_at(type, index);
    const bool is_added =
        index > 0 && index <= type->field_count && type->fields[index - 1].use == DT_FIELD_ADDED;
    return dt_hardware_is_same_name(known, key) || dt_is_within_one_slip(known, key) ||
           (!is_added && strncasecmp(known, key, strcspn(known, "_") + 1) == 0);
}

/* Unknown members are ignored, but a misspelt one would silently leave its default in force. */
static dt_status check_spelling(const dt_hardware_type *type, const char *key, dt_error *err)
{
    for (size_t i = 0; key_at(type, i); i++)
        if (strcasecmp(key_at(type, i), key) == 0)
            return DT_OK;
    dt_status status = DT_OK;
    for (size_t i = 0; key_at(type, i); i++) {
        const char *known = key_at(type, i);
        if (!resembles(type, i, key))
            continue;
        if (status == DT_OK)
            status = DT_BAD_INPUT(err, "unknown field \"%s\"; did you mean \"%s\"", key, known);
        else
            dt_error_append(err, " or \"%s\"", known);
    }
    if (status != DT_OK)
        dt_error_append(err, "?");
    return status;
}

/* A name is only a label, so a long one is cut short. */
static dt_status read_name(const dt_json *root, const char *path, dt_identity *id, dt_error *err)
{
    const dt_json *member = dt_json_get(root, "name");
    const char *name = dt_json_string(member);
    if (member && !name)
        return DT_BAD_INPUT(err, "\"name\" must be a string without NULs, but is %s",
                            dt_json_describe(member));
    if (!name || name[0] == '\0')
        name = strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
    (void)snprintf(id->name, sizeof id->name, "%s", name);
    id->name[dt_make_utf8(id->name, strlen(id->name))] = '\0';
    id->aliases = id->summary = "";
    return DT_OK;
}

static dt_status read_document(const dt_hardware_type *type, const dt_json *root, const char *path,
                               void *value, dt_error *err)
{
    DT_TRY(dt_json_check_format(root, type->format, DT_HARDWARE_VERSION, err));
    for (uint32_t i = 0; i < root->count; i++)
        DT_TRY(check_spelling(type, root->items[i].key, err));
    const dt_identity *base = type->blank;
    if (dt_json_get(root, "base"))
        DT_TRY(dt_hardware_refer(type, dt_json_get(root, "base"), &base, err));
    memcpy(value, base, type->size);
    DT_TRY(read_name(root, path, value, err));
    DT_TRY(read_fields(type, root, value, err));
    return type->finish ? type->finish(root, value, err) : DT_OK;
}

static dt_status read_file(const dt_hardware_type *type, const char *path, void *value,
                           dt_error *err)
{
    dt_input *input = NULL;
    dt_arena document = {0};
    dt_json root;
    dt_status status = dt_input_open(path, &input, err);
    if (status == DT_OK)
        status = dt_json_read(input, NULL, &document, &root, err);
    if (status == DT_OK)
        status = read_document(type, &root, path, value, err);
    dt_input_close(input);
    dt_arena_free(&document);
    if (status != DT_OK)
        dt_error_prefix(err, "%s", path);
    return status;
}

dt_status dt_hardware_load(const dt_hardware_type *type, const char *name, void *value,
                           dt_error *err)
{
    const dt_identity *row = dt_hardware_find(type, name);
    if (row) {
        memcpy(value, row, type->size);
        return DT_OK;
    }
    if (dt_names_a_file(name))
        return read_file(type, name, value, err);
    dt_status status = refuse_name(type, name, err);
    dt_error_append(err, "; for any other, give the path of a %s file", type->format);
    return status;
}

void dt_hardware_write(const dt_hardware_type *type, dt_writer *writer, const void *value)
{
    const dt_identity *id = value;
    dt_write_string(writer, "format", type->format);
    dt_write_integer(writer, "version", DT_HARDWARE_VERSION);
    dt_write_line(writer);
    dt_write_string(writer, "name", id->name);
    if (id->base)
        dt_write_string(writer, "base", id->base);
    for (size_t i = 0; i < type->field_count; i++) {
        const dt_field *field = &type->fields[i];
        const void *source = (const char *)value + field->offset;
        dt_write_line(writer);
        if (field->type == DT_FIELD_FLAG)
            dt_write_bool(writer, field->key, *(const bool *)source);
        else
            dt_write_double(writer, field->key, *(const double *)source);
    }
}
