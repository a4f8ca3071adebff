#include "core/training/run_table.h"

#include "core/base/spelling.h"
#include "core/io/csv_cells.h"
#include "core/io/csv_table.h"
#include "core/io/name_list.h"
#include "core/io/named_file.h"
#include "core/training/config.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

enum { MAX_TABLE_MIB = 16, MAX_CELLS = 1 << 22, MAX_STEP_S = 1000000, MAX_PEAK_GIB = 4096 };
enum { MAX_LISTED_FAULTS = 5, MAX_COUNTED_FAULTS = 100 };

/* A column is a field, by its number, or one of these. */
enum { STEP_S = DT_RUN_FIELD_COUNT, PEAK_GIB, PEAK_KIND, UNUSED, UNKNOWN };
static const char *const measured_names[] = {"step_s", "peak_gib", "peak_kind"};

typedef struct {
    const char *path;
    bool wants_measured;
    dt_row_visitor visitor;
    DT_VECTOR(dt_csv_row) lines; /* all that are not blank */
    const dt_csv_row *header;
    int *columns;
    bool has[UNKNOWN + 1];
    dt_number_style style;
    dt_run_table table;
} table_reader;

static const char *name_of(int column)
{
    return column < STEP_S ? dt_run_fields[column].name : measured_names[column - STEP_S];
}

static int find_column(const char *heading)
{
    static const char *const unused[] = {"id", "split", "sweep", "source", "calculon_step_s"};
    const dt_label name = dt_heading_name(heading);
    for (int column = STEP_S; column < UNUSED; column++)
        if (strcmp(name.text, name_of(column)) == 0)
            return column;
    for (size_t i = 0; i < DT_COUNT(unused); i++)
        if (strcmp(name.text, unused[i]) == 0)
            return UNUSED;
    if (strncmp(name.text, "predicted_", strlen("predicted_")) == 0)
        return UNUSED;
    const dt_run_field *field = dt_run_field_of_heading(heading);
    return field ? (int)(field - dt_run_fields) : UNKNOWN;
}

typedef struct {
    int fields, known;
    bool has_model, has_step, has_kernel_time;
} heading_counts;

static heading_counts count_headings(const dt_csv_row *row)
{
    heading_counts counts = {0};
    for (size_t i = 0; i < row->count && i < DT_MAX_TABLE_COLUMNS; i++) {
        const int column = find_column(row->cells[i]);
        const dt_label name = dt_heading_name(row->cells[i]);
        counts.fields += column < STEP_S;
        counts.known += column != UNKNOWN;
        counts.has_step |= column == STEP_S;
        counts.has_model |= strcmp(name.text, "model") == 0 || strcmp(name.text, "layers") == 0;
        counts.has_kernel_time |= strcmp(name.text, "time_us") == 0;
    }
    return counts;
}

static bool is_header_of_runs(const dt_csv_row *row)
{
    const heading_counts counts = count_headings(row);
    return !counts.has_kernel_time &&
           (counts.has_step ? counts.fields >= 1 : counts.has_model && counts.fields >= 3);
}

bool dt_is_run_table(dt_input *input)
{
    dt_input_allow_rewind(input);
    dt_csv *csv = NULL;
    dt_csv_row row;
    bool is_table = false;
    if (dt_csv_open(input, &csv, NULL) == DT_OK)
        for (int titles = 0; !is_table && titles <= DT_MAX_TITLE_ROWS &&
                             dt_csv_bytes_read(csv) <= (int64_t)MAX_TABLE_MIB << 20 &&
                             dt_csv_next(csv, &row, NULL) == DT_OK && row.count;
             titles += !row.is_blank)
            is_table = is_header_of_runs(&row);
    dt_csv_close(csv);
    dt_input_rewind(input);
    return is_table;
}

static dt_status too_many_runs(dt_error *err)
{
    return DT_BAD_INPUT(err, "a table may hold at most %d runs; split it", DT_MAX_TABLE_RUNS);
}

static dt_status read_lines(dt_csv *csv, table_reader *reader, dt_error *err)
{
    reader->style.separator = dt_csv_separator(csv);
    for (size_t cells = 0;;) {
        dt_csv_row row;
        DT_TRY(dt_csv_next(csv, &row, err));
        if (!row.count)
            return DT_OK;
        if (dt_csv_bytes_read(csv) > (int64_t)MAX_TABLE_MIB << 20)
            return DT_BAD_INPUT(err, "a table of runs may hold at most %d MiB; split it",
                                MAX_TABLE_MIB);
        if (row.is_blank)
            continue;
        cells += row.count;
        if (cells > MAX_CELLS)
            return DT_BAD_INPUT(err, "a table of runs may hold at most %d cells", MAX_CELLS);
        if (reader->lines.count > (size_t)2 * DT_MAX_TABLE_RUNS) /* some may be comments */
            return too_many_runs(err);
        if (!DT_APPEND(reader->lines, dt_csv_row_copy(&reader->table.arena, &row)) ||
            reader->table.arena.failed)
            return DT_NO_MEMORY(err);
    }
}

/* The header is the row with the most known headings, as a title may hold one or two as well. */
static dt_status find_header(table_reader *reader, dt_error *err)
{
    int most = 0;
    for (size_t i = 0; i < reader->lines.count && i <= DT_MAX_TITLE_ROWS; i++) {
        const heading_counts counts = count_headings(&reader->lines.items[i]);
        if (counts.fields && counts.known > most) {
            most = counts.known;
            reader->header = &reader->lines.items[i];
        }
    }
    if (!reader->header)
        return DT_BAD_INPUT(
            err, "%s; a table of runs has a header with columns such as model, gpus and seq_len",
            reader->lines.count ? "found no header" : "the file is empty");
    return DT_OK;
}

/* A misspelt heading would leave a default in force, unless the right one is there too. */
static dt_status check_spelling(const table_reader *reader, const char *heading, dt_error *err)
{
    const char *meant = dt_run_field_meant(heading);
    for (int column = STEP_S; !meant && reader->wants_measured && column < UNUSED; column++)
        if (dt_is_within_one_slip(name_of(column), dt_heading_name(heading).text))
            meant = name_of(column);
    if (meant && !reader->has[find_column(meant)])
        return DT_BAD_INPUT(
            err, "unknown column '%.100s'; did you mean %s? If not, give it another name", heading,
            meant);
    return DT_OK;
}

/* A field's own name goes before another name for it, whose column then changes nothing. */
static dt_status assign_columns(table_reader *reader, dt_error *err)
{
    const dt_csv_row *header = reader->header;
    for (int others = 0; others <= 1; others++) {
        for (size_t i = 0; i < header->count; i++) {
            int column = find_column(header->cells[i]);
            if (others != (column < STEP_S && !dt_run_field_find(header->cells[i])))
                continue;
            if (column < UNUSED && reader->has[column] && !others)
                return DT_BAD_INPUT(err, "two columns are named %s", name_of(column));
            if (others && reader->has[column])
                column = UNKNOWN;
            reader->has[column] = true;
            reader->columns[i] = column;
            reader->table.fields[i] = column < STEP_S ? &dt_run_fields[column] : NULL;
        }
    }
    return DT_OK;
}

static dt_status read_header(table_reader *reader, dt_error *err)
{
    const dt_csv_row *header = reader->header;
    dt_run_table *table = &reader->table;
    if (header->count > DT_MAX_TABLE_COLUMNS || header->count * reader->lines.count > MAX_CELLS)
        return DT_BAD_INPUT(err, "a table may have at most %d columns and %d cells",
                            DT_MAX_TABLE_COLUMNS, MAX_CELLS);
    reader->columns = DT_NEW(&table->arena, int, header->count);
    table->fields = DT_NEW(&table->arena, const dt_run_field *, header->count);
    if (!reader->columns || !table->fields)
        return DT_NO_MEMORY(err);
    DT_TRY(assign_columns(reader, err));
    dt_name_list unknown = {0};
    for (size_t i = 0; i < header->count; i++) {
        bool is_used = *header->cells[i];
        for (const dt_csv_row *row = header + 1;
             !is_used && row < reader->lines.items + reader->lines.count; row++)
            is_used = i < row->count && *row->cells[i];
        if (reader->columns[i] != UNKNOWN || !is_used)
            continue;
        DT_TRY(check_spelling(reader, header->cells[i], err));
        dt_name_list_add(&unknown, *header->cells[i] ? header->cells[i] : "one without a heading");
    }
    table->headings = header->cells;
    table->column_count = header->count;
    table->has_step_column = reader->has[STEP_S];
    table->note = dt_name_list_note(&unknown, DT_UNKNOWN_COLUMNS, &table->arena);
    return DT_OK;
}

/* What spreadsheets, R and pandas write for a missing value. */
static bool is_missing(const char *cell)
{
    static const char *const marks[] = {"", "-", "NA", "N/A", "#N/A", "NaN", "null"};
    for (size_t i = 0; i < DT_COUNT(marks); i++)
        if (strcasecmp(cell, marks[i]) == 0)
            return true;
    return false;
}

/* A file that a table names travels with the table. */
static const char *beside_table(table_reader *reader, int column, const char *name)
{
    const size_t offset = dt_run_fields[column].offset;
    const char *slash = reader->path ? strrchr(reader->path, '/') : NULL;
    char joined[PATH_MAX];
    if (!slash || *name == '/' || offset == offsetof(dt_training, cluster.name) ||
        snprintf(joined, sizeof joined, "%.*s/%s", (int)(slash - reader->path), reader->path,
                 name) >= PATH_MAX)
        return name;
    const bool is_there =
        offset == offsetof(dt_training, name)
            ? dt_config_exists(joined) && (strchr(name, '/') || !dt_model_find(name))
            : dt_names_a_file_at(name, joined) && access(joined, F_OK) == 0;
    const char *copy =
        is_there ? dt_arena_text(&reader->table.arena, joined, strlen(joined)) : NULL;
    return copy ? copy : name;
}

static dt_status read_field(table_reader *reader, int column, const char *cell, dt_run_row *row,
                            dt_error *err)
{
    const dt_run_field *field = &dt_run_fields[column];
    dt_decimal number;
    if (field->kind == DT_TAKES_TEXT)
        return dt_draft_set_field(&row->draft, field, beside_table(reader, column, cell), NULL,
                                  err);
    const bool is_number = !field->words && dt_cell_number(&reader->style, cell, row->line,
                                                           field->kind != DT_TAKES_REAL, &number);
    return dt_draft_set_field(&row->draft, field, cell, is_number ? &number : NULL, err);
}

static dt_status read_measured(table_reader *reader, int column, const char *cell, dt_run_row *row,
                               dt_error *err)
{
    if (column == PEAK_KIND) {
        row->peak_kind = strcasecmp(cell, "allocated") == 0  ? DT_PEAK_ALLOCATED
                         : strcasecmp(cell, "reserved") == 0 ? DT_PEAK_RESERVED
                                                             : DT_PEAK_NOT_SAID;
        return row->peak_kind
                   ? DT_OK
                   : DT_BAD_INPUT(err, "peak_kind: expected allocated or reserved, not '%.100s'",
                                  cell);
    }
    const int64_t unit = column == STEP_S ? 1000000000 : INT64_C(1) << 30;
    const int most = column == STEP_S ? MAX_STEP_S : MAX_PEAK_GIB;
    int64_t *out = column == STEP_S ? &row->step_ns : &row->peak_bytes;
    dt_decimal number;
    if (!dt_cell_number(&reader->style, cell, row->line, false, &number) ||
        !dt_decimal_scale(number, unit, out, NULL) || *out <= 0 || *out > most * unit)
        return DT_BAD_INPUT(err, "%s: expected a number above 0 and up to %d, not '%.100s'",
                            name_of(column), most, cell);
    return DT_OK;
}

static dt_status read_row(table_reader *reader, dt_csv_row line, dt_run_row *row, dt_error *err)
{
    const char **cells = DT_NEW(&reader->table.arena, const char *, reader->header->count);
    if (!cells)
        return DT_NO_MEMORY(err);
    DT_TRY(dt_csv_fit_to_header(reader->header, cells, &line, err));
    *row = (dt_run_row){.line = line.line, .cells = cells};
    for (size_t i = 0; i < line.count; i++) {
        const int column = reader->columns[i];
        if (column >= UNUSED || is_missing(cells[i]))
            continue;
        if (column < STEP_S)
            DT_TRY(read_field(reader, column, cells[i], row, err));
        else if (reader->wants_measured)
            DT_TRY(read_measured(reader, column, cells[i], row, err));
    }
    return reader->visitor.visit ? reader->visitor.visit(reader->visitor.context, row, err) : DT_OK;
}

static bool repeats_header(const table_reader *reader, const dt_csv_row *line)
{
    for (size_t i = 0; i < reader->header->count; i++)
        if (reader->columns[i] < UNUSED &&
            (i >= line->count || find_column(line->cells[i]) != reader->columns[i]))
            return false;
    return true;
}

/* Only the unit that a heading ends in counts, so that "ms" under step_s is refused. */
static bool gives_units(const table_reader *reader, const dt_csv_row *line)
{
    bool has_unit = false;
    if (!dt_csv_gives_units(reader->header, line))
        return false;
    for (size_t i = 0; i < line->count && i < reader->header->count; i++) {
        if (reader->columns[i] >= UNUSED || is_missing(line->cells[i]))
            continue;
        const char *unit = strrchr(name_of(reader->columns[i]), '_');
        if (!unit || strcmp(unit + 1, dt_heading_name(line->cells[i]).text) != 0)
            return false;
        has_unit = true;
    }
    return has_unit;
}

typedef struct {
    int count, listed;
    dt_error first, list;
} row_faults;

/* A fault that many rows share is listed once, to leave room for the others. */
static void add_fault(row_faults *faults, int64_t line, dt_error why)
{
    const bool is_new = !strstr(faults->list.message, why.message);
    dt_error_prefix(&why, "line %" PRId64, line);
    if (faults->count++ == 0)
        faults->first = why;
    if (is_new && faults->listed < MAX_LISTED_FAULTS) {
        dt_error_append(&faults->list, "\n  %s", why.message);
        faults->listed++;
    }
}

static dt_status refuse_rows(const row_faults *faults, dt_error *err)
{
    if (faults->count == 1)
        return DT_FAIL(err, faults->first.status, "%s", faults->first.message);
    return DT_FAIL(err, faults->first.status, "%d%s rows are bad%s:%s", faults->count,
                   faults->count == MAX_COUNTED_FAULTS ? " or more" : "",
                   faults->listed < faults->count ? ", among them" : "", faults->list.message);
}

static dt_status read_rows(table_reader *reader, dt_error *err)
{
    dt_run_table *table = &reader->table;
    const dt_csv_row *end = reader->lines.items + reader->lines.count;
    table->rows = DT_NEW(&table->arena, dt_run_row, reader->lines.count);
    if (!table->rows)
        return DT_NO_MEMORY(err);
    row_faults faults = {0};
    for (const dt_csv_row *line = reader->header + 1;
         line < end && faults.count < MAX_COUNTED_FAULTS; line++) {
        if (dt_csv_is_comment(reader->header, line) || repeats_header(reader, line) ||
            gives_units(reader, line))
            continue;
        if (table->row_count == DT_MAX_TABLE_RUNS)
            return too_many_runs(err);
        dt_error why;
        dt_status status = read_row(reader, *line, &table->rows[table->row_count++], &why);
        if (status == DT_ERR_NOMEM)
            return DT_NO_MEMORY(err);
        if (status != DT_OK)
            add_fault(&faults, line->line, why);
    }
    if (faults.count)
        return refuse_rows(&faults, err);
    if (!table->row_count)
        return DT_BAD_INPUT(err, "line %" PRId64 ": no rows follow the header",
                            reader->header->line);
    DT_TRY(dt_number_style_check(&reader->style, err));
    return table->arena.failed ? DT_NO_MEMORY(err) : DT_OK;
}

static dt_status read_table(dt_csv *csv, table_reader *reader, dt_error *err)
{
    DT_TRY(read_lines(csv, reader, err));
    DT_TRY(find_header(reader, err));
    dt_status status = read_header(reader, err);
    if (status == DT_OK)
        return read_rows(reader, err);
    dt_error_prefix(err, "line %" PRId64, reader->header->line);
    return status;
}

dt_status dt_run_table_read(dt_input *input, const char *path, bool wants_measured,
                            dt_row_visitor visitor, dt_run_table *out, dt_error *err)
{
    table_reader reader = {.path = path, .wants_measured = wants_measured, .visitor = visitor};
    dt_csv *csv = NULL;
    DT_TRY(dt_csv_open(input, &csv, err));
    dt_status status = read_table(csv, &reader, err);
    dt_csv_close(csv);
    free(reader.lines.items);
    if (status == DT_OK)
        *out = reader.table;
    else
        dt_run_table_free(&reader.table);
    return status;
}

dt_status dt_run_table_load(const char *path, bool wants_measured, dt_row_visitor visitor,
                            dt_run_table *out, dt_error *err)
{
    dt_input *input = NULL;
    dt_status status = dt_input_open(path, &input, err);
    if (status == DT_OK)
        status = dt_run_table_read(input, path, wants_measured, visitor, out, err);
    dt_input_close(input);
    if (status != DT_OK)
        dt_error_prefix(err, "%s", path);
    return status;
}

void dt_run_table_free(dt_run_table *table)
{
    if (!table)
        return;
    dt_arena_free(&table->arena);
    *table = (dt_run_table){0};
}
