#include "cli/table.h"

#include "cli/print.h"
#include "core/base/statistics.h"
#include "core/io/csv.h"
#include "core/io/text.h"

#include <math.h>
#include <stdlib.h>
#include <unistd.h>

enum { LONG_TEXT_BYTES = 96, SHOWN_BYTES = LONG_TEXT_BYTES + 1 };

/* A cell as people read it, with units and without endless names. It may lie in `room`. */
static const char *show(const char *cell, bool is_heading, char room[SHOWN_BYTES])
{
    const char *text = cell + 1;
    if (*cell == DT_CELL_UNKNOWN)
        return "unknown";
    if (*cell == DT_CELL_BOOL)
        return *text == 't' ? "yes" : "no";
    if (*cell == DT_CELL_TIME && is_heading)
        (void)snprintf(room, SHOWN_BYTES, "%.*s", (int)(strlen(text) - strlen("_us")), text);
    else if (*cell == DT_CELL_TIME)
        (void)snprintf(room, SHOWN_BYTES, "%s%s", *text == '-' ? "-" : "",
                       dt_label_time(dt_nearest(1000 * fabs(strtod(text, NULL)))).text);
    else if (*cell == DT_CELL_BYTES)
        (void)snprintf(room, SHOWN_BYTES, "%s", dt_label_bytes(strtoll(text, NULL, 10)).text);
    else if (*cell == DT_CELL_LONG_TEXT && strlen(text) > LONG_TEXT_BYTES)
        memcpy(room + dt_make_utf8(memcpy(room, text, LONG_TEXT_BYTES - 3), LONG_TEXT_BYTES - 3),
               "...", sizeof "...");
    else
        return text;
    return room;
}

typedef struct {
    int width;
    bool has_numbers;
} column_shape;

static void print_cell(const char *text, column_shape shape, bool is_last)
{
    if (shape.has_numbers)
        printf("%*s", shape.width - widen_for(0, text), "");
    print_text(text, shape.has_numbers || is_last ? 0 : shape.width);
    printf(is_last ? "\n" : "  ");
}

dt_status print_for_people(const dt_rows *rows, dt_error *err)
{
    size_t columns = rows->headings.count;
    column_shape *shapes = calloc(columns, sizeof *shapes);
    if (!shapes)
        return DT_NO_MEMORY(err);
    char room[SHOWN_BYTES];
    const dt_cells *lists[] = {&rows->headings, &rows->cells};
    for (size_t k = 0; k < DT_COUNT(lists); k++) {
        const char *cell = lists[k]->bytes;
        for (size_t i = 0; i < lists[k]->count; i++, cell = dt_cell_after(cell)) {
            column_shape *shape = &shapes[i % columns];
            shape->width = widen_for(shape->width, show(cell, k == 0, room));
            shape->has_numbers |= k > 0 && *cell >= DT_CELL_NUMBER;
        }
    }
    for (size_t k = 0; k < DT_COUNT(lists); k++) {
        const char *cell = lists[k]->bytes;
        for (size_t i = 0; i < lists[k]->count; i++, cell = dt_cell_after(cell))
            print_cell(show(cell, k == 0, room), shapes[i % columns], (i + 1) % columns == 0);
    }
    free(shapes);
    return DT_OK;
}

static void put_bytes(void *context, const char *bytes, size_t length)
{
    (void)fwrite(bytes, 1, length, context);
}

static void show_bytes(void *context, const char *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++) {
        const size_t control = dt_control_length(bytes + i, length - i);
        (void)putc(control ? '?' : bytes[i], context);
        i += control > 1;
    }
}

/* A file or a program gets each name exactly, and a terminal gets no control characters. */
static void print_csv(const dt_cells *list, size_t columns)
{
    dt_csv_sink *sink = isatty(STDOUT_FILENO) ? show_bytes : put_bytes;
    const char *cell = list->bytes;
    for (size_t i = 0; i < list->count; i++, cell = dt_cell_after(cell)) {
        dt_csv_write_cell(cell + 1, sink, stdout);
        (void)putchar((i + 1) % columns ? ',' : '\n');
    }
}

static dt_status print_all(const dt_rows *rows, const cli_arguments *arguments, dt_error *err)
{
    DT_TRY(dt_rows_status(rows, err));
    if (arguments->values[FLAG_JSON])
        return print_as_json(dt_rows_write, rows, err);
    if (arguments->values[FLAG_CSV]) {
        print_csv(&rows->headings, rows->headings.count);
        print_csv(&rows->cells, rows->headings.count);
    } else {
        DT_TRY(print_for_people(rows, err));
    }
    const char *note = rows->notes.bytes;
    for (size_t k = 0; k < rows->notes.count; k++, note = dt_cell_after(note)) {
        if (arguments->values[FLAG_CSV]) {
            dt_error aside;
            (void)DT_FAIL(&aside, DT_OK, "note: %s", note + 1);
            print_error(&aside);
        } else {
            printf("%s", k ? "" : "\n");
            print_text(note + 1, 0);
            printf("\n");
        }
    }
    return DT_OK;
}

dt_status print_rows(dt_rows *rows, const cli_arguments *arguments, dt_status status, dt_error *err)
{
    if (status == DT_OK)
        status = print_all(rows, arguments, err);
    dt_rows_free(rows);
    return status;
}
