#include "core/io/json_write.h"

#include "core/base/number.h"
#include "core/io/text.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <yajl/yajl_gen.h>

/* yajl escapes only the control characters below the space. */
__attribute__((noinline)) static void print_escaped(dt_output *output, const char *text,
                                                    size_t length)
{
    size_t start = 0;
    for (size_t at = 0; at < length; at++) {
        const size_t control =
            (unsigned char)text[at] < 0x7F ? 0 : dt_control_length(text + at, length - at);
        if (!control)
            continue;
        char escape[sizeof "\\u0000"];
        (void)snprintf(escape, sizeof escape, "\\u%04X", (unsigned char)text[at + control - 1]);
        dt_output_write(output, text + start, at - start);
        dt_output_write(output, escape, strlen(escape));
        start = at + control;
    }
    dt_output_write(output, text + start, length - start);
}

static void print(void *context, const char *text, size_t length)
{
    dt_writer *writer = context;
    if (writer->wants_line && text[0] != ',') {
        dt_output_write(writer->output, "\n", 1);
        writer->wants_line = false;
    }
    for (size_t at = 0; at < length; at++)
        if ((unsigned char)text[at] >= 0x7F) {
            print_escaped(writer->output, text, length);
            return;
        }
    dt_output_write(writer->output, text, length);
}

static void put_text(dt_writer *writer, const char *text, size_t length)
{
    char *mended = NULL;
    if (!dt_is_utf8(text, length)) {
        mended = malloc(length);
        if (!mended) {
            dt_output_fail(writer->output, ENOMEM);
            return;
        }
        (void)dt_make_utf8(memcpy(mended, text, length), length);
        text = mended;
    }
    (void)yajl_gen_string(writer->generator, (const unsigned char *)text, length);
    free(mended);
}

/* Writes the key, if any. False if the writer could not be started. */
static bool begin(dt_writer *writer, const char *key)
{
    if (writer->generator && key)
        put_text(writer, key, strlen(key));
    return writer->generator != NULL;
}

static void put_literal(dt_writer *writer, const char *key, const char *text)
{
    if (begin(writer, key))
        (void)yajl_gen_number(writer->generator, text, strlen(text));
}

static void start(dt_writer *writer, dt_output *output)
{
    *writer = (dt_writer){.generator = output ? yajl_gen_alloc(NULL) : NULL, .output = output};
    if (writer->generator)
        (void)yajl_gen_config(writer->generator, yajl_gen_print_callback, print, writer);
    else if (output)
        dt_output_fail(output, ENOMEM);
}

static void stop(dt_writer *writer)
{
    if (writer->generator)
        yajl_gen_free(writer->generator);
    writer->generator = NULL;
}

void dt_write_start(dt_writer *writer, dt_output *output)
{
    start(writer, output);
    dt_write_object(writer, NULL);
}

void dt_write_finish(dt_writer *writer)
{
    dt_write_object_end(writer);
    dt_output_write(writer->output, "\n", 1);
    stop(writer);
}

void dt_write_start_text(dt_writer *writer)
{
    start(writer, dt_output_to_memory());
}

const char *dt_write_finish_text(dt_writer *writer, dt_arena *arena)
{
    stop(writer);
    char *text = NULL;
    if (writer->output)
        (void)dt_output_take_text(writer->output, DT_OK, &text, NULL);
    arena->failed |= !text;
    const char *kept = text ? dt_arena_text(arena, text, strlen(text)) : NULL;
    free(text);
    return kept;
}

void dt_write_object(dt_writer *writer, const char *key)
{
    if (begin(writer, key))
        (void)yajl_gen_map_open(writer->generator);
}

void dt_write_object_end(dt_writer *writer)
{
    if (begin(writer, NULL))
        (void)yajl_gen_map_close(writer->generator);
}

void dt_write_array(dt_writer *writer, const char *key)
{
    if (begin(writer, key))
        (void)yajl_gen_array_open(writer->generator);
}

void dt_write_array_end(dt_writer *writer)
{
    if (begin(writer, NULL))
        (void)yajl_gen_array_close(writer->generator);
}

void dt_write_line(dt_writer *writer)
{
    writer->wants_line = true;
}

void dt_write_string(dt_writer *writer, const char *key, const char *text)
{
    if (!text)
        put_literal(writer, key, "null");
    else if (begin(writer, key))
        put_text(writer, text, strlen(text));
}

/* yajl_gen_integer() calls sprintf(), which is slow enough to show in an import. */
void dt_write_integer(dt_writer *writer, const char *key, int64_t value)
{
    char text[24] = "", *at = text + sizeof text - 1;
    for (uint64_t rest = value < 0 ? -(uint64_t)value : (uint64_t)value; rest || !*at; rest /= 10)
        *--at = (char)('0' + rest % 10);
    if (value < 0)
        *--at = '-';
    put_literal(writer, key, at);
}

void dt_write_limit(dt_writer *writer, const char *key, int64_t value)
{
    if (value == INT64_MAX)
        dt_write_string(writer, key, NULL);
    else
        dt_write_integer(writer, key, value);
}

void dt_write_integers(dt_writer *writer, const char *key, const int64_t *values, size_t count)
{
    dt_write_array(writer, key);
    for (size_t k = 0; k < count; k++)
        dt_write_integer(writer, NULL, values[k]);
    dt_write_array_end(writer);
}

void dt_write_us(dt_writer *writer, const char *key, int64_t time_ns)
{
    put_literal(writer, key, dt_label_us(time_ns).text);
}

void dt_write_double(dt_writer *writer, const char *key, double value)
{
    char text[40] = "null";
    if (isfinite(value))
        (void)snprintf(text, sizeof text, "%.15g", value);
    char *comma = strchr(text, ','); /* the locale's decimal mark */
    if (comma)
        *comma = '.';
    put_literal(writer, key, text);
}

void dt_write_bool(dt_writer *writer, const char *key, bool value)
{
    put_literal(writer, key, value ? "true" : "false");
}

/* NOLINTNEXTLINE(misc-no-recursion): the reader limits the depth */
void dt_write_value(dt_writer *writer, const char *key, const dt_json *value)
{
    switch (value->type) {
    case DT_JSON_STRING:
        if (begin(writer, key))
            put_text(writer, value->text, value->count);
        break;
    case DT_JSON_NUMBER:
        put_literal(writer, key, value->text);
        break;
    case DT_JSON_ARRAY:
    case DT_JSON_OBJECT:
        (value->type == DT_JSON_ARRAY ? dt_write_array : dt_write_object)(writer, key);
        for (uint32_t i = 0; i < value->count; i++)
            dt_write_value(writer, value->items[i].key, &value->items[i]);
        (value->type == DT_JSON_ARRAY ? dt_write_array_end : dt_write_object_end)(writer);
        break;
    default:
        put_literal(writer, key, dt_json_describe(value));
    }
}

const char *dt_json_spell(dt_arena *arena, const dt_json *value)
{
    dt_writer writer;
    dt_write_start_text(&writer);
    dt_write_value(&writer, NULL, value);
    return dt_write_finish_text(&writer, arena);
}
