#include "profiles/import/table.h"

#include "core/io/csv_table.h"
#include "core/io/name_list.h"
#include "profiles/import/table_rows.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { PROGRESS_ROWS = 4096 };
#define COLUMN(name) (1U << DT_COLUMN_##name)

/* The columns by which each layout is known. */
static const struct {
    const char *name;
    unsigned columns;
    unsigned defaulted_columns, other_columns; /* that its rows use too */
} layouts[DT_TABLE_LAYOUT_COUNT] = {
    [DT_TABLE_MATMUL] = {"matmul", COLUMN(M) | COLUMN(N) | COLUMN(K), COLUMN(BATCH), 0},
    [DT_TABLE_ATTENTION] = {"attention", COLUMN(HEADS) | COLUMN(SEQ) | COLUMN(HEAD_DIM),
                            COLUMN(BATCH) | COLUMN(KV_HEADS) | COLUMN(CAUSAL), 0},
    [DT_TABLE_ELEMENTWISE] = {"elementwise", COLUMN(OP) | COLUMN(ROWS) | COLUMN(COLS), 0,
                              COLUMN(BYTES)},
    [DT_TABLE_COLLECTIVE] = {"collective", COLUMN(COLLECTIVE) | COLUMN(BYTES), 0,
                             COLUMN(RANKS) | COLUMN(HOSTS)},
};

struct dt_table {
    dt_csv *csv;
    dt_csv_row header;
    const char **padded; /* a row, cut or filled to the header's width */
    dt_arena arena;
    size_t places[DT_COLUMN_COUNT];
    unsigned columns, repeated_columns, layouts, used_layouts; /* as sets of bits */
    bool is_recognised;
    dt_row_reader reader;
};

const char *dt_table_layout_name(dt_table_layout layout)
{
    return layouts[layout].name;
}

/* Returns DT_COLUMN_COUNT if unknown. */
static dt_column find_column(const char *heading, bool *is_alias)
{
    const dt_label name = dt_heading_name(heading);
    dt_column column = 0;
    while (column < DT_COLUMN_COUNT && strcmp(name.text, dt_column_name(column)) != 0)
        column++;
    *is_alias = column == DT_COLUMN_COUNT;
    return *is_alias ? dt_column_of_alias(name.text) : column;
}

static unsigned layouts_within(unsigned columns)
{
    unsigned found = 0;
    for (int layout = 0; layout < DT_TABLE_LAYOUT_COUNT; layout++)
        found |= (unsigned)((columns & layouts[layout].columns) == layouts[layout].columns)
                 << layout;
    return found;
}

/* A column's own name goes before another name for it, whose column then changes nothing. */
static void try_as_header(dt_table *table, const dt_csv_row *row)
{
    unsigned named = 0;
    table->columns = table->repeated_columns = 0;
    for (size_t i = 0; i < row->count && i < (size_t)2 * DT_MAX_TABLE_COLUMNS; i++) {
        bool is_alias = false;
        const dt_column column = find_column(row->cells[i], &is_alias);
        if (column == DT_COLUMN_COUNT || (is_alias && table->columns & 1U << column))
            continue;
        table->repeated_columns |= named & 1U << column;
        named |= (unsigned)!is_alias << column;
        table->columns |= 1U << column;
        table->places[column] = i;
    }
    table->layouts = layouts_within(table->columns);
    if (!table->layouts && table->reader.hints->collective)
        table->layouts = layouts_within(table->columns | COLUMN(COLLECTIVE));
}

static dt_status keep_header(dt_table *table, const dt_csv_row *row, dt_error *err)
{
    if (table->reader.wants_times && !(table->columns & COLUMN(TIME_US)))
        return DT_BAD_INPUT(err,
                            "line %" PRId64 ": not a table of measurements: it has no "
                            "time_us column",
                            row->line);
    table->is_recognised = true;
    if (table->repeated_columns)
        return DT_BAD_INPUT(err, "line %" PRId64 ": two columns are named %s", row->line,
                            dt_column_name((dt_column)__builtin_ctz(table->repeated_columns)));
    if (row->count > DT_MAX_TABLE_COLUMNS)
        return DT_BAD_INPUT(err, "line %" PRId64 ": a table may have at most %d columns", row->line,
                            DT_MAX_TABLE_COLUMNS);
    table->header = dt_csv_row_copy(&table->arena, row);
    table->padded = DT_NEW(&table->arena, const char *, row->count);
    return table->arena.failed ? DT_NO_MEMORY(err) : DT_OK;
}

static dt_status find_header(dt_table *table, dt_error *err)
{
    for (int titles = 0; titles <= DT_MAX_TITLE_ROWS;) {
        dt_csv_row row;
        const dt_status status = dt_csv_next(table->csv, &row, err);
        if (status == DT_ERR_INPUT)
            dt_error_prefix(err, "not a table of measurements");
        DT_TRY(status);
        if (row.count == 0)
            break;
        if (row.is_blank)
            continue;
        titles++;
        try_as_header(table, &row);
        if (table->layouts)
            return keep_header(table, &row, err);
    }
    return DT_BAD_INPUT(err,
                        "not a table of measurements; its header would have %sm, n and k; or "
                        "heads, seq and head_dim; or op, rows and cols; or collective and bytes",
                        table->reader.wants_times ? "time_us and: " : "");
}

static dt_status open_table(dt_input *input, const dt_row_reader *reader, dt_table **out,
                            bool *is_not_a_table, dt_error *err)
{
    dt_table *table = calloc(1, sizeof *table);
    if (!table)
        return DT_NO_MEMORY(err);
    table->reader = *reader;
    dt_status status = dt_csv_open(input, &table->csv, err);
    if (status == DT_OK)
        status = find_header(table, err);
    if (status != DT_OK) {
        *is_not_a_table = status == DT_ERR_INPUT && !table->is_recognised;
        dt_table_close(table);
        return status;
    }
    table->reader.style.separator = dt_csv_separator(table->csv);
    *out = table;
    return DT_OK;
}

dt_status dt_table_open(dt_input *input, const dt_import_hints *hints, dt_batch *batch,
                        bool wants_times, dt_table **out, dt_error *err)
{
    const dt_row_reader reader = {.wants_times = wants_times, .hints = hints, .batch = batch};
    bool is_not_a_table;
    return open_table(input, &reader, out, &is_not_a_table, err);
}

const dt_csv_row *dt_table_header(const dt_table *table)
{
    return &table->header;
}

static bool repeats_header(const dt_table *table, const dt_csv_row *row)
{
    bool is_alias = false;
    for (dt_column column = 0; column < DT_COLUMN_COUNT; column++)
        if (table->columns & 1U << column &&
            (table->places[column] >= row->count ||
             find_column(row->cells[table->places[column]], &is_alias) != column))
            return false;
    return true;
}

static dt_status check_units(const dt_table *table, const dt_csv_row *units, dt_error *err)
{
    for (dt_column column = 0; column < DT_COLUMN_COUNT; column++) {
        if (!(table->columns & 1U << column) || table->places[column] >= units->count ||
            (column == DT_COLUMN_TIME_US && !table->reader.wants_times))
            continue;
        const char *unit = units->cells[table->places[column]];
        const char *wanted = dt_column_wants_unit(column, dt_heading_name(unit).text);
        if (wanted)
            return DT_BAD_INPUT(err, "line %" PRId64 ": %s is in %s, not %.40s", units->line,
                                dt_column_name(column), wanted, unit);
    }
    return DT_OK;
}

/* A header may hold several layouts. Then the cells that a row fills say which it has. */
static dt_status read_row(dt_table *table, dt_table_row *row, dt_error *err)
{
    DT_TRY(dt_csv_fit_to_header(&table->header, table->padded, &row->csv, err));
    unsigned filled = 0;
    for (dt_column column = 0; column < DT_COLUMN_COUNT; column++) {
        const char *cell =
            table->columns & 1U << column ? row->csv.cells[table->places[column]] : "";
        table->reader.cells[column] = cell;
        filled |= (unsigned)(*cell != '\0') << column;
    }
    const unsigned fitting =
        __builtin_popcount(table->layouts) == 1 ? table->layouts : layouts_within(filled);
    if (__builtin_popcount(fitting) != 1)
        return DT_BAD_INPUT(err, "the row fills the columns of %s of the header's layouts",
                            fitting ? "more than one" : "none");
    row->layout = (dt_table_layout)__builtin_ctz(fitting);
    table->used_layouts |= fitting;
    table->reader.line = row->csv.line;
    DT_TRY(dt_table_row_read(&table->reader, row, err));
    return dt_batch_status(table->reader.batch, err);
}

dt_status dt_table_next(dt_table *table, dt_table_row *out, dt_error *err)
{
    dt_table_row row = {0};
    do {
        DT_TRY(dt_csv_next(table->csv, &row.csv, err));
        if (dt_csv_gives_units(&table->header, &row.csv) && !repeats_header(table, &row.csv))
            DT_TRY(check_units(table, &row.csv, err));
    } while (row.csv.count > 0 &&
             (row.csv.is_blank || dt_csv_is_comment(&table->header, &row.csv) ||
              repeats_header(table, &row.csv) || dt_csv_gives_units(&table->header, &row.csv)));
    if (row.csv.count == 0) {
        DT_TRY(dt_number_style_check(&table->reader.style, err));
    } else {
        dt_status status = read_row(table, &row, err);
        if (status != DT_OK) {
            dt_error_prefix(err, "line %" PRId64, row.csv.line);
            return status;
        }
    }
    *out = row;
    return DT_OK;
}

/* Labels, and figures that follow from the time, say nothing about what was measured. */
static bool is_label(const char *heading)
{
    static const char *const labels[] = {"",      "id",    "split",      "holdout",
                                         "note",  "notes", "comment",    "tflops",
                                         "algbw", "busbw", "estimate_us"};
    for (size_t i = 0; i < DT_COUNT(labels); i++)
        if (strcmp(*heading ? dt_heading_name(heading).text : "", labels[i]) == 0)
            return i > 0 || !*heading;
    return false;
}

const char *dt_table_note_skipped(dt_table *table)
{
    unsigned used =
        COLUMN(DEVICE) | COLUMN(SYSTEM) | COLUMN(SOURCE) | COLUMN(DTYPE) | COLUMN(TIME_US);
    for (int k = 0; k < DT_TABLE_LAYOUT_COUNT; k++)
        if (table->layouts >> k & 1 || table->used_layouts >> k & 1)
            used |= layouts[k].columns | layouts[k].defaulted_columns | layouts[k].other_columns;
    dt_name_list skipped = {0};
    for (size_t i = 0; i < table->header.count; i++) {
        bool is_alias = false;
        const dt_column column = find_column(table->header.cells[i], &is_alias);
        if (!(used >> column & 1 && table->places[column] == i) &&
            !is_label(table->header.cells[i]))
            dt_name_list_add(&skipped, table->header.cells[i]);
    }
    return dt_name_list_note(&skipped, DT_UNKNOWN_COLUMNS, &table->arena);
}

const char *dt_table_note_defaults(dt_table *table)
{
    static const char *const defaults[DT_COLUMN_COUNT] = {[DT_COLUMN_BATCH] = "batch is 1",
                                                          [DT_COLUMN_KV_HEADS] =
                                                              "kv_heads is heads",
                                                          [DT_COLUMN_CAUSAL] = "causal is 0"};
    unsigned lacking = 0;
    for (int k = 0; k < DT_TABLE_LAYOUT_COUNT; k++)
        lacking |=
            table->used_layouts >> k & 1 ? layouts[k].defaulted_columns & ~table->columns : 0;
    /* M, N and K are a whole product, unless another column may be its batch. */
    if (!(table->used_layouts >> DT_TABLE_ATTENTION & 1) && !dt_table_note_skipped(table))
        return NULL;
    dt_name_list taken = {0};
    for (dt_column column = 0; column < DT_COLUMN_COUNT; column++)
        if (lacking >> column & 1)
            dt_name_list_add(&taken, defaults[column]);
    return dt_name_list_note(&taken, "For lack of a column, it is assumed that ", &table->arena);
}

void dt_table_close(dt_table *table)
{
    if (!table)
        return;
    dt_csv_close(table->csv);
    dt_arena_free(&table->arena);
    free(table);
}

static void add_row(dt_batch *batch, dt_names *origins, dt_table_row *row)
{
    const uint32_t recording =
        dt_batch_find_recording(batch, origins, row->device, row->system, row->source);
    if (row->layout == DT_TABLE_COLLECTIVE) {
        row->collective.recording = recording;
        dt_batch_add_collective(batch, &row->collective);
        return;
    }
    dt_batch_add_operator(
        batch, &(dt_operator_sample){.start_ns = DT_UNKNOWN,
                                     .time_ns = row->time_ns,
                                     .own_ns = row->time_ns,
                                     .recording = recording,
                                     .signature = dt_batch_add_signature(batch, &row->signature)});
}

static dt_status read_rows(dt_table *table, const dt_import_request *request, dt_names *origins,
                           dt_table_summary *summary, dt_error *err)
{
    dt_batch *batch = table->reader.batch;
    for (int64_t rows = 0;; rows++) {
        dt_table_row row;
        DT_TRY(dt_table_next(table, &row, err));
        if (row.csv.count == 0 && rows == 0)
            return DT_BAD_INPUT(err, "line %" PRId64 ": no rows follow the header",
                                table->header.line);
        if (row.csv.count == 0)
            return dt_batch_status(batch, err);
        summary->rows[row.layout]++;
        if (row.time_ns == 0 || (row.layout == DT_TABLE_COLLECTIVE && row.collective.bytes == 0))
            summary->empty_rows++;
        else
            add_row(batch, origins, &row);
        if (request->progress && rows % PROGRESS_ROWS == 0)
            DT_TRY(request->progress(request->context, dt_csv_bytes_read(table->csv), err));
    }
}

dt_status dt_table_read(dt_input *input, const dt_import_request *request, dt_batch *batch,
                        dt_table_summary *summary, dt_error *err)
{
    const dt_row_reader reader = {.wants_times = true, .hints = &request->hints, .batch = batch};
    *summary = (dt_table_summary){0};
    batch->format = "table";
    dt_table *table = NULL;
    DT_TRY(open_table(input, &reader, &table, &summary->is_not_a_table, err));
    dt_names origins = {0};
    dt_status status = read_rows(table, request, &origins, summary, err);
    const char *skipped = status == DT_OK ? dt_table_note_skipped(table) : NULL;
    if (skipped && request->warn)
        request->warn(request->context, skipped);
    if (status == DT_OK)
        summary->defaults = dt_batch_text(batch, dt_table_note_defaults(table));
    dt_names_free(&origins);
    dt_table_close(table);
    return status;
}
