/* CSV tables of measured times, in the four layouts that docs/reference/formats.md describes. */
#ifndef DT_PROFILES_IMPORT_TABLE_H
#define DT_PROFILES_IMPORT_TABLE_H

#include "core/io/csv.h"
#include "profiles/importer.h"

typedef enum {
    DT_TABLE_MATMUL,
    DT_TABLE_ATTENTION,
    DT_TABLE_ELEMENTWISE,
    DT_TABLE_COLLECTIVE,
    DT_TABLE_LAYOUT_COUNT
} dt_table_layout;

/* "matmul", "attention", "elementwise" or "collective". */
const char *dt_table_layout_name(dt_table_layout layout);

typedef struct {
    dt_csv_row csv; /* as many cells as the header has; none at the end of the table */
    dt_table_layout layout;
    dt_text device, system, source;  /* 0 where neither the row nor a hint says */
    int64_t time_ns;                 /* may be 0; DT_UNKNOWN unless times are wanted */
    dt_signature signature;          /* unless the layout is DT_TABLE_COLLECTIVE */
    dt_collective_sample collective; /* if it is; without `recording` */
} dt_table_row;

typedef struct dt_table dt_table;

/* Reads up to the header. Texts go to `batch`, which gets nothing else. The first three arguments
 * stay the caller's and must outlive the table. Without `wants_times`, time_us is not read. */
dt_status dt_table_open(dt_input *input, const dt_import_hints *hints, dt_batch *batch,
                        bool wants_times, dt_table **out, dt_error *err);
/* As the file spells it. Valid until the table is closed. */
const dt_csv_row *dt_table_header(const dt_table *table);
/* Passes over blank rows, comments, a row of units and repeats of the header. */
dt_status dt_table_next(dt_table *table, dt_table_row *out, dt_error *err);
/* After the last row: a sentence on the columns that were not read, and one on the defaults that
 * were taken. NULL if there is nothing to say; valid until the table is closed. */
const char *dt_table_note_skipped(dt_table *table);
const char *dt_table_note_defaults(dt_table *table);
void dt_table_close(dt_table *table);

typedef struct {
    int64_t rows[DT_TABLE_LAYOUT_COUNT];
    int64_t empty_rows;  /* of those: no time or no bytes, and so no cost */
    dt_text defaults;    /* dt_table_note_defaults() */
    bool is_not_a_table; /* after a failure: the file is of another kind, rather than broken */
} dt_table_summary;

/* All rows, as one recording for each device, system and source. */
dt_status dt_table_read(dt_input *input, const dt_import_request *request, dt_batch *batch,
                        dt_table_summary *summary, dt_error *err);

#endif
