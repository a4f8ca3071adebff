/* A result as rows of named columns, with notes. The library writes it as JSON, and the command
 * prints it as a table or as CSV.
 *
 * All cells are kept until the end: a failure must print no half of a result, and a slow reader of
 * the output must not keep the database locked. */
#ifndef DT_API_ROWS_H
#define DT_API_ROWS_H

#include "core/io/json_write.h"

#include <string.h>

/* A cell's text is what CSV shows. Its kind lets a table show it better. */
typedef enum {
    DT_CELL_EMPTY,
    DT_CELL_UNKNOWN, /* empty too, but a table says so */
    DT_CELL_TEXT,
    DT_CELL_LONG_TEXT, /* such as a kernel's name, which can fill a screen */
    DT_CELL_BOOL,
    DT_CELL_NUMBER, /* this and the kinds after it are numbers */
    DT_CELL_BYTES,
    DT_CELL_TIME /* in microseconds; or a heading that ends in "_us" */
} dt_cell_kind;

/* Cells lie one after another: a byte for the kind, the text, a NUL. */
typedef struct {
    char *bytes;
    size_t length, capacity, count;
} dt_cells;

static inline const char *dt_cell_after(const char *cell)
{
    return cell + strlen(cell + 1) + 2;
}

/* Starts zeroed but for `key`. A failure sticks, and dt_rows_status() reports it. */
typedef struct {
    const char *key; /* of the list of rows in JSON */
    dt_cells headings, cells, notes;
    bool is_out_of_memory, is_too_large;
} dt_rows;

/* Columns come before any cell. The second function takes names separated by spaces. */
void dt_rows_column(dt_rows *rows, const char *name);
void dt_rows_columns(dt_rows *rows, const char *names);

/* Cells fill the rows from left to right. NULL, and a number that is not finite, are empty. */
void dt_rows_text(dt_rows *rows, const char *text);
void dt_rows_long_text(dt_rows *rows, const char *text);
void dt_rows_integer(dt_rows *rows, int64_t value);
void dt_rows_count(dt_rows *rows, int64_t value);      /* empty if negative */
void dt_rows_bytes(dt_rows *rows, int64_t size_bytes); /* likewise */
void dt_rows_time(dt_rows *rows, int64_t time_ns);
/* With `decimals` below 0, as many digits as it takes. */
void dt_rows_real(dt_rows *rows, double value, int decimals);
void dt_rows_unknown(dt_rows *rows);
void dt_rows_bool(dt_rows *rows, bool value);
DT_PRINTF(2, 3) void dt_rows_note(dt_rows *rows, const char *format, ...);

dt_status dt_rows_status(const dt_rows *rows, dt_error *err);
/* A dt_result_writer for a dt_rows: it writes the rows and the "notes". */
void dt_rows_write(const void *result, dt_writer *writer);
void dt_rows_write_list(const dt_rows *rows, dt_writer *writer); /* without the notes */
void dt_rows_free(dt_rows *rows);

#endif
