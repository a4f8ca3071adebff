/* Between table.c, which finds the columns, and table_rows.c, which gives a row its meaning. */
#ifndef DT_PROFILES_IMPORT_TABLE_ROWS_H
#define DT_PROFILES_IMPORT_TABLE_ROWS_H

#include "core/io/csv_cells.h"
#include "profiles/import/table.h"

typedef enum {
    DT_COLUMN_DEVICE,
    DT_COLUMN_SYSTEM,
    DT_COLUMN_SOURCE,
    DT_COLUMN_DTYPE,
    DT_COLUMN_TIME_US,
    DT_COLUMN_BATCH,
    DT_COLUMN_M,
    DT_COLUMN_N,
    DT_COLUMN_K,
    DT_COLUMN_HEADS,
    DT_COLUMN_KV_HEADS,
    DT_COLUMN_SEQ,
    DT_COLUMN_HEAD_DIM,
    DT_COLUMN_CAUSAL,
    DT_COLUMN_OP,
    DT_COLUMN_ROWS,
    DT_COLUMN_COLS,
    DT_COLUMN_BYTES,
    DT_COLUMN_COLLECTIVE,
    DT_COLUMN_RANKS,
    DT_COLUMN_HOSTS,
    DT_COLUMN_COUNT
} dt_column;

const char *dt_column_name(dt_column column);
/* These two take texts from dt_heading_name(). The first returns DT_COLUMN_COUNT if unknown. The
 * second returns the column's own unit if `unit` is another, and else NULL. */
dt_column dt_column_of_alias(const char *name);
const char *dt_column_wants_unit(dt_column column, const char *unit);

typedef struct {
    const char *cells[DT_COLUMN_COUNT]; /* "" where the table has no such column */
    int64_t line;
    bool wants_times;
    const dt_import_hints *hints;
    dt_batch *batch;
    dt_number_style style;
} dt_row_reader;

/* Fills in the rest of `row`, whose layout is set. Messages leave out the line. */
dt_status dt_table_row_read(dt_row_reader *reader, dt_table_row *row, dt_error *err);

#endif
