/* Predicts each row of a table of runs. All rows are checked first, so that a mistake in the last
 * does not cost the time of all the others. */
#include "api/predict/predict.h"
#include "api/predict/predictor.h"
#include "core/base/statistics.h"
#include "core/training/run_table.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

/* The most characters that the file's own columns take in the compact table. */
enum { COMPACT_WIDTH = 56 };

typedef struct {
    int64_t first_line;
    size_t row_count;
} note_use;

/* How measured runs corrected one figure, in the rows where they did. */
typedef struct {
    uint32_t row_count;
    int least_percent, most_percent;
} correction_range;

typedef struct {
    dt_finished_run described;
    int64_t step_ns, reserved_bytes;
    dt_predicted_row row;
    dt_run_figures figures;
    bool knows_fit, fits;
    bool was_measured; /* the step is the database's */
} row_result;

typedef struct {
    const dt_options *options;
    const dt_draft *defaults;
    bool is_compact;
    dt_run_table table;
    DT_VECTOR(row_result) results; /* one for each row */
    const row_result *fastest;     /* of those that fit; or NULL */
    bool *is_shown;                /* by column of the file */
    bool shows_field[DT_RUN_FIELD_COUNT];
    dt_database *database;
    dt_corrector *corrector;
    dt_names hardware; /* the devices and networks that have been checked */
    dt_names notes;
    DT_VECTOR(note_use) note_uses;
    DT_VECTOR(int64_t) errors_ppm; /* the sizes of the measured rows' errors */
    correction_range steps, peaks;
    uint32_t known_count; /* of the rows whose own steps are in the database */
    dt_rows *rows;
    dt_arena arena;
} table_predictor;

static dt_status check_hardware(table_predictor *p, const dt_training *run, dt_error *err)
{
    const dt_cluster *cluster = &run->cluster;
    char key[1024];
    (void)snprintf(key, sizeof key, "%d %d %s\n%s", cluster->power_w > 0, run->precision == DT_FP8,
                   cluster->device ? cluster->device : "",
                   cluster->network ? cluster->network : "");
    if (dt_names_find(&p->hardware, key, strlen(key)) != DT_NONE)
        return DT_OK;
    dt_predictor predictor;
    dt_status status = dt_predictor_open(run, p->options, p->database, &predictor, err);
    dt_predictor_close(&predictor);
    if (status == DT_OK)
        (void)dt_names_add(&p->hardware, key, strlen(key));
    return status;
}

static dt_status check_row(void *context, const dt_run_row *row, dt_error *err)
{
    table_predictor *p = context;
    dt_draft draft = *p->defaults;
    dt_draft_overlay(&draft, &row->draft);
    row_result it = {0};
    DT_TRY(dt_draft_finish(&draft, &p->arena, &it.described, err));
    DT_TRY(check_hardware(p, &it.described.run, err));
    return DT_APPEND(p->results, it) ? DT_OK : DT_NO_MEMORY(err);
}

static bool is_added_column(const char *heading)
{
    for (size_t k = 0; k < DT_COUNT(dt_predicted_columns); k++)
        if (strcasecmp(heading, dt_predicted_columns[k].name) == 0)
            return true;
    return false;
}

/* The width that a column takes if it tells rows apart, and otherwise 0. */
static size_t telling_width(const dt_run_table *table, size_t column)
{
    size_t width = strlen(table->headings[column]);
    bool varies = false;
    for (const dt_run_row *row = table->rows; row < table->rows + table->row_count; row++) {
        varies |= strcmp(row->cells[column], table->rows->cells[column]) != 0;
        if (strlen(row->cells[column]) > width)
            width = strlen(row->cells[column]);
    }
    return varies ? width + strlen("  ") : 0;
}

/* Empty if the field does not bear on the run. */
static const char *field_text(const row_result *it, size_t field, dt_label *buffer)
{
    const dt_run_field *of = &dt_run_fields[field];
    const char *text = dt_run_field_text(of, &it->described.run, buffer);
    return text && dt_run_field_applies(of, &it->described.run) ? text : "";
}

/* The same for a field that was assumed in some row, which no cell of the file shows. */
static size_t assumed_width(const table_predictor *p, size_t field)
{
    size_t width = strlen(dt_run_fields[field].name);
    bool is_assumed = false, varies = false;
    dt_label buffer, other;
    const char *first = "";
    for (const row_result *it = p->results.items; it < p->results.items + p->results.count; it++) {
        const char *text = field_text(it, field, *first ? &other : &buffer);
        first = *first ? first : text;
        is_assumed |= it->described.origins[field] == DT_ASSUMED;
        varies |= *text && strcmp(first, text) != 0;
        if (strlen(text) > width)
            width = strlen(text);
    }
    return is_assumed && varies ? width + strlen("  ") : 0;
}

static size_t batch_field(void)
{
    return (size_t)(dt_run_field_find("global_batch") - dt_run_fields);
}

/* The output of an earlier prediction gets new figures, not a second column of them. */
static void add_all_columns(table_predictor *p)
{
    for (size_t k = 0; k < p->table.column_count; k++)
        if ((p->is_shown[k] = !is_added_column(p->table.headings[k])))
            dt_rows_column(p->rows, p->table.headings[k]);
    for (size_t k = 0; k < DT_COUNT(dt_predicted_columns); k++)
        dt_rows_column(p->rows, dt_predicted_columns[k].name);
}

/* The first column is taken for a label, whatever its heading. A batch that differs is shown even
 * if there is no room, since the steps mislead without it. */
static void add_compact_columns(table_predictor *p)
{
    dt_rows_column(p->rows, "line");
    size_t taken = 0;
    for (size_t k = 0; k < p->table.column_count; k++) {
        const char *heading = p->table.headings[k];
        const dt_run_field *field = p->table.fields[k];
        size_t assumed = field ? assumed_width(p, (size_t)(field - dt_run_fields)) : 0;
        bool describes = field || (k == 0 && !is_added_column(heading));
        size_t width = assumed ? assumed : describes ? telling_width(&p->table, k) : 0;
        taken += width;
        if (taken > width && taken > COMPACT_WIDTH)
            break;
        if (assumed)
            p->shows_field[field - dt_run_fields] = true;
        else if ((p->is_shown[k] = width > 0))
            dt_rows_column(p->rows, heading);
    }
    for (size_t k = 0; k < DT_RUN_FIELD_COUNT; k++) {
        size_t width = p->shows_field[k] ? 0 : assumed_width(p, k);
        if (width && (taken + width <= COMPACT_WIDTH || k == batch_field())) {
            taken += width;
            p->shows_field[k] = true;
        }
        if (p->shows_field[k])
            dt_rows_column(p->rows, dt_run_fields[k].name);
    }
    dt_rows_columns(p->rows, "step_s low_s high_s tokens/s/GPU MFU% reserved fits");
    if (p->table.has_step_column)
        dt_rows_columns(p->rows, "measured_s error%");
}

static void add_seconds(dt_rows *rows, int64_t time_ns, int decimals)
{
    dt_rows_real(rows, time_ns ? 1e-9 * (double)time_ns : NAN, decimals);
}

static void add_fits(dt_rows *rows, const row_result *it)
{
    if (it->knows_fit)
        dt_rows_bool(rows, it->fits);
    else
        dt_rows_text(rows, NULL);
}

static void add_all_figures(dt_rows *rows, const row_result *it)
{
    for (int k = 0; k < DT_PREDICTED_NUMBER_COUNT; k++)
        dt_rows_real(rows, it->row.numbers[k], dt_predicted_columns[k].decimals);
    add_fits(rows, it);
}

static void add_compact_figures(dt_rows *rows, const row_result *it, bool is_fastest)
{
    add_seconds(rows, it->step_ns, 3);
    add_seconds(rows, it->figures.low_ns, 3);
    add_seconds(rows, it->figures.high_ns, 3);
    dt_rows_real(rows, it->figures.tokens_per_s_per_gpu, 0);
    dt_rows_real(rows, 100 * it->figures.mfu, 1);
    dt_rows_bytes(rows, it->reserved_bytes);
    if (is_fastest)
        dt_rows_text(rows, "yes *");
    else
        add_fits(rows, it);
}

/* A step from the database is no prediction, and so has no error. */
static dt_status add_error(table_predictor *p, const row_result *it, int64_t measured_ns,
                           dt_error *err)
{
    bool has_error = measured_ns && !it->was_measured;
    double error = has_error ? (double)it->step_ns / (double)measured_ns - 1 : NAN;
    add_seconds(p->rows, measured_ns, 3);
    dt_rows_real(p->rows, 100 * error, 1);
    if (has_error && !DT_APPEND(p->errors_ppm, dt_nearest(DT_MILLION * fabs(error))))
        return DT_NO_MEMORY(err);
    return DT_OK;
}

static dt_status add_row(table_predictor *p, size_t index, dt_error *err)
{
    const dt_run_row *row = &p->table.rows[index];
    const row_result *it = &p->results.items[index];
    if (p->is_compact)
        dt_rows_integer(p->rows, row->line);
    for (size_t k = 0; k < p->table.column_count; k++)
        if (p->is_shown[k])
            dt_rows_text(p->rows, row->cells[k]);
    dt_label buffer;
    for (size_t k = 0; k < DT_RUN_FIELD_COUNT; k++)
        if (p->shows_field[k])
            dt_rows_text(p->rows, field_text(it, k, &buffer));
    if (p->is_compact)
        add_compact_figures(p->rows, it, it == p->fastest);
    else
        add_all_figures(p->rows, it);
    return p->is_compact && p->table.has_step_column ? add_error(p, it, row->step_ns, err) : DT_OK;
}

static dt_status keep_note(table_predictor *p, const char *text, int64_t line, dt_error *err)
{
    uint32_t note = dt_names_add(&p->notes, text, strlen(text));
    if (note == DT_NONE ||
        (note == p->note_uses.count && !DT_APPEND(p->note_uses, (note_use){line, 0})))
        return DT_NO_MEMORY(err);
    p->note_uses.items[note].row_count++;
    return DT_OK;
}

static void widen_range(correction_range *range, double factor)
{
    int percent = dt_percent_change(factor);
    bool is_first = range->row_count++ == 0;
    if (is_first || percent < range->least_percent)
        range->least_percent = percent;
    if (is_first || percent > range->most_percent)
        range->most_percent = percent;
}

static void keep_correction(table_predictor *p, const dt_run_correction *correction)
{
    if (correction->step_runs)
        widen_range(&p->steps, correction->step_factor);
    if (correction->peak_runs)
        widen_range(&p->peaks, correction->reserved_factor);
    p->known_count += correction->was_measured;
}

static dt_status predict_row(table_predictor *p, size_t index, dt_error *err)
{
    const dt_run_row *row = &p->table.rows[index];
    row_result *result = &p->results.items[index];
    dt_finished_run *it = &result->described;
    dt_prediction prediction;
    dt_run_correction correction;
    DT_TRY(dt_corrector_predict(p->corrector, it, false, &prediction, &correction, err));
    DT_TRY(dt_assume_hardware(&prediction, &p->arena, it, err));
    keep_correction(p, &correction);
    for (int k = 0; k < prediction.notes.count; k++)
        DT_TRY(keep_note(p, prediction.notes.texts[k], row->line, err));
    for (int k = 0; k < it->note_count; k++)
        DT_TRY(keep_note(p, it->notes[k], row->line, err));
    result->step_ns = prediction.step_ns;
    result->row = dt_predicted_row_of(&it->run, &prediction);
    result->reserved_bytes = prediction.reserved_bytes;
    result->figures = dt_run_figures_of(&it->run, &prediction);
    result->knows_fit = prediction.device_bytes > 0;
    result->fits = result->knows_fit && prediction.fits;
    result->was_measured = correction.was_measured;
    double best = p->fastest ? p->fastest->figures.tokens_per_s_per_gpu : 0;
    if (result->fits && result->figures.tokens_per_s_per_gpu > best && p->results.count > 1)
        p->fastest = result;
    return DT_OK;
}

/* The value that was assumed for a field: "(by row)" if there are several, and NULL if none. */
static const char *assumed_value(const table_predictor *p, size_t field, dt_label *buffer)
{
    const char *first = NULL;
    for (size_t row = 0; row < p->results.count; row++) {
        const dt_finished_run *it = &p->results.items[row].described;
        if (it->origins[field] != DT_ASSUMED)
            continue;
        dt_label other;
        const char *text =
            dt_run_field_text(&dt_run_fields[field], &it->run, first ? &other : buffer);
        if (first && text && strcmp(first, text) != 0)
            return "(by row)";
        first = first ? first : text;
    }
    return first;
}

static void note_assumptions(table_predictor *p)
{
    char list[900] = "";
    size_t length = 0;
    for (size_t k = 0; k < DT_RUN_FIELD_COUNT && length < sizeof list; k++) {
        dt_label buffer;
        const char *value = assumed_value(p, k, &buffer);
        if (value)
            length += (size_t)snprintf(list + length, sizeof list - length, "%s%s %s",
                                       length ? ", " : "", dt_run_fields[k].name, value);
    }
    if (length)
        dt_rows_note(p->rows, "Assumed where neither a row nor a flag says: %s.", list);
}

static void note_unused_defaults(table_predictor *p)
{
    for (size_t k = 0; k < DT_RUN_FIELD_COUNT; k++) {
        bool is_unused = p->defaults->origins[k] != DT_NOT_SAID;
        for (size_t row = 0; is_unused && row < p->table.row_count; row++)
            is_unused = p->table.rows[row].draft.origins[k] != DT_NOT_SAID;
        if (is_unused)
            dt_rows_note(p->rows, "--%s was not used, because every row has its own %s.",
                         dt_run_fields[k].flag, dt_run_fields[k].name);
    }
}

static void note_range(dt_rows *rows, const char *figure, correction_range range)
{
    char upper[32] = "";
    if (range.most_percent > range.least_percent)
        (void)snprintf(upper, sizeof upper, " to %+d%%", range.most_percent);
    if (range.row_count)
        dt_rows_note(rows, "Measured runs correct the %s of %u row%s, by %+d%%%s.", figure,
                     range.row_count, dt_plural(range.row_count), range.least_percent, upper);
}

static void add_notes(table_predictor *p)
{
    if (p->is_compact && p->fastest)
        dt_rows_note(p->rows, "* is the fastest row that fits, in tokens a second for each GPU.");
    if (assumed_width(p, batch_field()))
        dt_rows_note(p->rows, "The rows have different batches, so compare their throughput and "
                              "not their steps, or give --global-batch.");
    size_t measured = p->errors_ppm.count;
    if (measured)
        dt_rows_note(p->rows, "The median error is %.1f%%, on %zu measured row%s.",
                     100 * (double)dt_median(p->errors_ppm.items, measured) / DT_MILLION, measured,
                     dt_plural((uint32_t)measured));
    note_range(p->rows, "step", p->steps);
    note_range(p->rows, "reserved memory", p->peaks);
    if (p->known_count)
        dt_rows_note(
            p->rows, "The step of %u row%s is the database's measurement of that very run%s.",
            p->known_count, dt_plural(p->known_count),
            p->is_compact && p->table.has_step_column ? ", and has no error; --db none predicts it"
                                                      : "");
    const char *missing = dt_missing_database_note(!dt_database_exists(p->database), p->options);
    if (missing && dt_names_find(&p->notes, missing, strlen(missing)) == DT_NONE)
        dt_rows_note(p->rows, "%s", missing);
    if (p->table.note)
        dt_rows_note(p->rows, "%s", p->table.note);
    if (dt_options_text(p->options, "effort"))
        dt_rows_note(p->rows, "--effort was not used, because a table's runs are not planned.");
    note_unused_defaults(p);
    note_assumptions(p);
    for (size_t k = 0; k < p->note_uses.count; k++) {
        note_use use = p->note_uses.items[k];
        if (use.row_count >= p->table.row_count)
            dt_rows_note(p->rows, "%s", p->notes.texts[k]);
        else if (use.row_count == 1)
            dt_rows_note(p->rows, "Line %" PRId64 ": %s", use.first_line, p->notes.texts[k]);
        else
            dt_rows_note(p->rows, "Line %" PRId64 " and %zu more: %s", use.first_line,
                         use.row_count - 1, p->notes.texts[k]);
    }
}

static dt_status at_row(const table_predictor *p, size_t row, dt_status status, dt_error *err)
{
    if (status != DT_OK)
        dt_error_prefix(err, "%s: line %" PRId64, dt_options_text(p->options, "table"),
                        p->table.rows[row].line);
    return status;
}

static dt_status predict_rows(table_predictor *p, dt_error *err)
{
    DT_TRY(dt_database_open(p->options->database, DT_DATABASE_READ, &p->database, err));
    DT_TRY(dt_run_table_load(dt_options_text(p->options, "table"), p->is_compact,
                             (dt_row_visitor){check_row, p}, &p->table, err));
    p->is_shown = DT_NEW(&p->arena, bool, p->table.column_count);
    if (!p->is_shown)
        return DT_NO_MEMORY(err);
    DT_TRY(dt_corrector_open(p->options, p->database, &p->corrector, err));
    for (size_t row = 0; row < p->results.count; row++)
        DT_TRY(at_row(p, row, predict_row(p, row, err), err));
    (p->is_compact ? add_compact_columns : add_all_columns)(p);
    for (size_t row = 0; row < p->results.count; row++)
        DT_TRY(add_row(p, row, err));
    add_notes(p);
    return dt_rows_status(p->rows, err);
}

dt_status dt_predict_table(const dt_draft *defaults, const dt_options *options, bool is_compact,
                           dt_rows *out, dt_error *err)
{
    table_predictor p = {
        .options = options, .defaults = defaults, .is_compact = is_compact, .rows = out};
    out->key = "rows";
    dt_status status = predict_rows(&p, err);
    dt_corrector_close(p.corrector);
    dt_database_close(p.database);
    dt_names_free(&p.hardware);
    dt_names_free(&p.notes);
    free(p.results.items);
    free(p.note_uses.items);
    free(p.errors_ppm.items);
    dt_arena_free(&p.arena);
    dt_run_table_free(&p.table);
    return status;
}
