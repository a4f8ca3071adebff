#include "api/rows.h"

#include "core/base/number.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_BYTES = 1 << 30, NOTE_BYTES = 1024 };

dt_status dt_rows_status(const dt_rows *rows, dt_error *err)
{
    if (rows->is_too_large)
        return DT_BAD_INPUT(err, "the result is larger than the limit of 1 GiB");
    return rows->is_out_of_memory ? DT_NO_MEMORY(err) : DT_OK;
}

static void append(dt_rows *rows, dt_cells *list, dt_cell_kind kind, const char *text,
                   size_t length)
{
    rows->is_too_large |= list->length + length > MAX_BYTES;
    if (dt_rows_status(rows, NULL) != DT_OK)
        return;
    rows->is_out_of_memory = !DT_RESERVE(list->bytes, list->capacity, list->length + length + 2);
    if (rows->is_out_of_memory)
        return;
    list->bytes[list->length] = (char)kind;
    memcpy(list->bytes + list->length + 1, text, length);
    list->bytes[list->length + length + 1] = '\0';
    list->length += length + 2;
    list->count++;
}

static void add_cell(dt_rows *rows, dt_cell_kind kind, const char *text)
{
    append(rows, &rows->cells, text ? kind : DT_CELL_EMPTY, text ? text : "",
           text ? strlen(text) : 0);
}

static void add_whole(dt_rows *rows, dt_cell_kind kind, int64_t value, bool is_known)
{
    dt_label label;
    (void)snprintf(label.text, sizeof label.text, "%" PRId64, value);
    add_cell(rows, kind, is_known ? label.text : NULL);
}

void dt_rows_column(dt_rows *rows, const char *name)
{
    append(rows, &rows->headings, DT_CELL_TEXT, name, strlen(name));
}

void dt_rows_columns(dt_rows *rows, const char *names)
{
    while (*names) {
        size_t length = strcspn(names, " ");
        bool is_time = length > 3 && strncmp(names + length - 3, "_us", 3) == 0;
        append(rows, &rows->headings, is_time ? DT_CELL_TIME : DT_CELL_TEXT, names, length);
        names += length + (names[length] == ' ');
    }
}

void dt_rows_text(dt_rows *rows, const char *text)
{
    add_cell(rows, DT_CELL_TEXT, text);
}

void dt_rows_long_text(dt_rows *rows, const char *text)
{
    add_cell(rows, DT_CELL_LONG_TEXT, text);
}

void dt_rows_integer(dt_rows *rows, int64_t value)
{
    add_whole(rows, DT_CELL_NUMBER, value, true);
}

void dt_rows_count(dt_rows *rows, int64_t value)
{
    add_whole(rows, DT_CELL_NUMBER, value, value >= 0);
}

void dt_rows_bytes(dt_rows *rows, int64_t size_bytes)
{
    add_whole(rows, DT_CELL_BYTES, size_bytes, size_bytes >= 0);
}

void dt_rows_time(dt_rows *rows, int64_t time_ns)
{
    char text[sizeof(dt_label) + 1];
    (void)snprintf(text, sizeof text, "%s%s", time_ns < 0 ? "-" : "",
                   dt_label_us(time_ns < 0 ? -dt_max(time_ns, -INT64_MAX) : time_ns).text);
    add_cell(rows, DT_CELL_TIME, text);
}

void dt_rows_real(dt_rows *rows, double value, int decimals)
{
    char text[512];
    if (decimals < 0)
        (void)snprintf(text, sizeof text, "%.15g", value);
    else
        (void)snprintf(text, sizeof text, "%.*f", decimals, value);
    char *comma = strchr(text, ','); /* the decimal mark of the caller's locale */
    if (comma)
        *comma = '.';
    add_cell(rows, DT_CELL_NUMBER, isfinite(value) ? text : NULL);
}

void dt_rows_unknown(dt_rows *rows)
{
    add_cell(rows, DT_CELL_UNKNOWN, "");
}

void dt_rows_bool(dt_rows *rows, bool value)
{
    add_cell(rows, DT_CELL_BOOL, value ? "true" : "false");
}

void dt_rows_note(dt_rows *rows, const char *format, ...)
{
    char text[NOTE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    append(rows, &rows->notes, DT_CELL_TEXT, text, strlen(text));
}

static void write_cell(dt_writer *writer, const char *key, const char *cell)
{
    const char *text = cell + 1;
    if (*cell >= DT_CELL_NUMBER)
        dt_write_value(
            writer, key,
            &(dt_json){.text = text, .count = (uint32_t)strlen(text), .type = DT_JSON_NUMBER});
    else if (*cell == DT_CELL_BOOL)
        dt_write_bool(writer, key, *text == 't');
    else
        dt_write_string(writer, key, *cell <= DT_CELL_UNKNOWN ? NULL : text);
}

void dt_rows_write_list(const dt_rows *rows, dt_writer *writer)
{
    dt_write_array(writer, rows->key);
    const char *cell = rows->cells.bytes;
    for (size_t done = 0; done < rows->cells.count; done += rows->headings.count) {
        dt_write_line(writer);
        dt_write_object(writer, NULL);
        const char *heading = rows->headings.bytes;
        for (size_t k = 0; k < rows->headings.count; k++) {
            write_cell(writer, heading + 1, cell);
            heading = dt_cell_after(heading);
            cell = dt_cell_after(cell);
        }
        dt_write_object_end(writer);
    }
    dt_write_array_end(writer);
}

void dt_rows_write(const void *result, dt_writer *writer)
{
    const dt_rows *rows = result;
    dt_rows_write_list(rows, writer);
    dt_write_array(writer, "notes");
    const char *cell = rows->notes.bytes;
    for (size_t k = 0; k < rows->notes.count; k++, cell = dt_cell_after(cell))
        dt_write_string(writer, NULL, cell + 1);
    dt_write_array_end(writer);
}

void dt_rows_free(dt_rows *rows)
{
    free(rows->headings.bytes);
    free(rows->cells.bytes);
    free(rows->notes.bytes);
}
