#include "core/io/json.h"

#include "core/base/number.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <strings.h>

enum { ASCII_CASE_BIT = 0x20, SAFE_DIGITS = 18 };

static bool starts_alike(const char *a, const char *b)
{
    return (*a | ASCII_CASE_BIT) == (*b | ASCII_CASE_BIT);
}

const dt_json *dt_json_get(const dt_json *object, const char *key)
{
    if (!dt_json_is(object, DT_JSON_OBJECT))
        return NULL;
    const dt_json *found = NULL;
    for (uint32_t i = object->count; i-- > 0;) {
        const dt_json *member = &object->items[i];
        if (!starts_alike(member->key, key))
            continue;
        if (strcmp(member->key, key) == 0) {
            found = member;
            break;
        }
        if (!found && strcasecmp(member->key, key) == 0)
            found = member;
    }
    return dt_json_is(found, DT_JSON_NULL) ? NULL : found;
}

/* Looks from `first` on, and then from the start. Returns `count` if it is none of them. */
static size_t find_key(const char *key, const char *const *keys, size_t count, size_t first)
{
    for (size_t k = first; k < count; k++)
        if (*keys[k] == *key && strcmp(keys[k], key) == 0)
            return k;
    for (size_t k = 0; k < first; k++)
        if (*keys[k] == *key && strcmp(keys[k], key) == 0)
            return k;
    return count;
}

void dt_json_get_all(const dt_json *object, const char *const *keys, size_t count,
                     const dt_json **out)
{
    for (size_t k = 0; k < count; k++)
        out[k] = NULL;
    size_t next = 0;
    bool has_other_case = false;
    for (uint32_t i = 0; dt_json_is(object, DT_JSON_OBJECT) && i < object->count; i++) {
        const dt_json *member = &object->items[i];
        size_t found = find_key(member->key, keys, count, next);
        if (found < count) {
            out[found] = member->type == DT_JSON_NULL ? NULL : member;
            next = found + 1;
            continue;
        }
        for (size_t k = 0; k < count; k++)
            has_other_case |=
                starts_alike(keys[k], member->key) && strcasecmp(keys[k], member->key) == 0;
    }
    for (size_t k = 0; has_other_case && k < count; k++)
        out[k] = dt_json_get(object, keys[k]);
}

const char *dt_json_string(const dt_json *value)
{
    bool is_text = dt_json_is(value, DT_JSON_STRING) && strlen(value->text) == value->count;
    return is_text ? value->text : NULL;
}

bool dt_json_integer(const dt_json *value, int64_t *out)
{
    if (!dt_json_is(value, DT_JSON_NUMBER))
        return false;
    /* Nearly all are a few digits and nothing else. */
    int64_t number = 0;
    const char *at = value->text;
    for (; *at >= '0' && *at <= '9' && at - value->text < SAFE_DIGITS; at++)
        number = number * 10 + (*at - '0');
    if (*at || at == value->text)
        return dt_parse_whole(value->text, INT64_MIN, INT64_MAX, out, NULL) == DT_OK;
    *out = number;
    return true;
}

bool dt_json_double(const dt_json *value, double *out)
{
    dt_decimal decimal;
    if (!dt_json_is(value, DT_JSON_NUMBER) || !dt_decimal_parse(value->text, &decimal))
        return false;
    double number = dt_decimal_double(decimal);
    if (!isfinite(number))
        return false;
    *out = number;
    return true;
}

const char *dt_json_describe(const dt_json *value)
{
    if (!value)
        return "missing";
    switch (value->type) {
    case DT_JSON_NULL:
        return "null";
    case DT_JSON_FALSE:
        return "false";
    case DT_JSON_TRUE:
        return "true";
    case DT_JSON_NUMBER:
        return value->count <= 40 ? value->text : "a very long number";
    case DT_JSON_STRING:
        return dt_json_string(value) ? "a string" : "a string with a NUL character in it";
    case DT_JSON_ARRAY:
        return "a list";
    default:
        return "an object";
    }
}

/* For a file that was given in the wrong place. */
static const char *advise_on(const char *format)
{
    static const struct {
        const char *format, *advice;
    } uses[] = {
        {"dovetail-graph", "; 'dovetail schedule' takes a graph"},
        {"dovetail-plan", "; 'dovetail check', 'run' and 'report' take a plan"},
        {"dovetail-job-plan", "; 'dovetail check', 'run' and 'report' take a plan"},
        {"dovetail-stages", "; 'dovetail plan' takes a job, and makes a plan of it"},
        {"dovetail-pipeline", "; 'dovetail pipeline' takes a pipeline case"},
        {"dovetail-layers", "; give it to 'dovetail pipeline' as --layers"},
        {"dovetail-device", "; give it as --device"},
        {"dovetail-network", "; give it as --network"},
    };
    for (size_t k = 0; k < DT_COUNT(uses); k++)
        if (strcasecmp(format, uses[k].format) == 0)
            return uses[k].advice;
    return "";
}

dt_status dt_json_check_format(const dt_json *root, const char *format, int newest_version,
                               dt_error *err)
{
    const char *found = dt_json_string(dt_json_get(root, "format"));
    if (!found)
        return DT_BAD_INPUT(err, "not a %s file: it lacks \"format\": \"%s\"", format, format);
    if (strcasecmp(found, format) != 0)
        return DT_BAD_INPUT(err, "not a %s file: its format is '%s'%s", format, found,
                            advise_on(found));
    const dt_json *field = dt_json_get(root, "version");
    int64_t version = 0;
    if (!dt_json_integer(field, &version) || version < 1)
        return DT_BAD_INPUT(err, "\"version\" must be a whole number from 1, but is %s",
                            dt_json_describe(field));
    if (version > newest_version)
        return DT_BAD_INPUT(err,
                            "%s version %" PRId64 " is newer than version %d, which this release "
                            "reads; upgrade dovetail",
                            format, version, newest_version);
    return DT_OK;
}

/* NOLINTNEXTLINE(misc-no-recursion): the reader limits the depth */
dt_json dt_json_copy(dt_arena *arena, const dt_json *value)
{
    dt_json copy = *value;
    if (value->key)
        copy.key = dt_arena_text(arena, value->key, strlen(value->key));
    if (value->type == DT_JSON_NUMBER || value->type == DT_JSON_STRING) {
        copy.text = dt_arena_text(arena, value->text, value->count);
    } else if (value->type == DT_JSON_ARRAY || value->type == DT_JSON_OBJECT) {
        dt_json *items = DT_NEW(arena, dt_json, value->count);
        for (uint32_t i = 0; items && i < value->count; i++)
            items[i] = dt_json_copy(arena, &value->items[i]);
        copy.items = items;
    }
    return copy;
}
