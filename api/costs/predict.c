/* Estimates each row of a CSV table, which may name several devices and systems. */
#include "api/costs/answers.h"
#include "estimator/estimator.h"
#include "profiles/import/table.h"

#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

enum { KEPT_ESTIMATORS = 32 };

static const char *const added_columns[] = {"estimate_us", "low_us", "high_us", "samples",
                                            "origin"};

typedef struct {
    dt_estimator estimator;
    dt_text device, system;
} hardware;

typedef struct {
    const dt_options *options;
    dt_database *database;
    dt_batch texts;
    dt_rows *rows;
    size_t added_count;
    bool *is_replaced; /* by column of the input */
    hardware kept[KEPT_ESTIMATORS];
    size_t opened_count;
    dt_names notes;
    dt_arena scratch;
} predictor;

static void note_once(predictor *p, const char *text)
{
    uint32_t count = p->notes.count;
    if (text && dt_names_add(&p->notes, text, strlen(text)) >= count)
        dt_rows_note(p->rows, "%s", text);
}

/* A system that a flag names must exist; one in a column may be only a label. */
static dt_status find_estimator(predictor *p, const dt_table_row *row, const dt_estimator **out,
                                dt_error *err)
{
    dt_text system = row->layout == DT_TABLE_COLLECTIVE ? row->system : 0;
    for (size_t i = 0; i < p->opened_count && i < KEPT_ESTIMATORS; i++)
        if (p->kept[i].device == row->device && p->kept[i].system == system) {
            *out = &p->kept[i].estimator;
            return DT_OK;
        }
    hardware *slot = &p->kept[p->opened_count++ % KEPT_ESTIMATORS];
    dt_estimator_free(&slot->estimator);
    dt_hardware_request wanted = {dt_batch_spell(&p->texts, row->device),
                                  dt_batch_spell(&p->texts, system), system != 0};
    if (!system && row->layout == DT_TABLE_COLLECTIVE)
        wanted.network = p->options->network;
    DT_TRY(dt_estimator_open(p->options, p->database, wanted, &slot->estimator, err));
    slot->device = row->device;
    slot->system = system;
    note_once(p, slot->estimator.device_note);
    if (row->layout == DT_TABLE_COLLECTIVE)
        note_once(p, slot->estimator.network_note);
    *out = &slot->estimator;
    return DT_OK;
}

static dt_status cost_row(predictor *p, const dt_table_row *row, dt_cost *out, dt_error *err)
{
    const dt_batch *texts = &p->texts;
    const dt_estimator *estimator = NULL;
    DT_TRY(find_estimator(p, row, &estimator, err));
    if (row->layout == DT_TABLE_COLLECTIVE) {
        const dt_collective_sample *it = &row->collective;
        const char *name = dt_batch_spell(texts, it->collective);
        if (!dt_collective_name(name))
            return DT_BAD_INPUT(err, "unknown collective '%s'", name);
        const dt_collective_call call = dt_collective_named(name, dt_batch_spell(texts, it->dtype),
                                                            it->bytes, it->ranks, it->hosts);
        return dt_estimator_cost_alone(estimator, NULL, &call, out, err);
    }
    const dt_signature *it = &row->signature;
    const dt_call_texts spelt = {dt_batch_spell(texts, it->name), dt_batch_spell(texts, it->shapes),
                                 dt_batch_spell(texts, it->dtypes), NULL,
                                 dt_batch_spell(texts, it->arguments)};
    dt_invocation call;
    dt_arena_reset(&p->scratch);
    if (!dt_invocation_parse(&spelt, &p->scratch, &call))
        return p->scratch.failed ? DT_NO_MEMORY(err) : DT_BAD_INPUT(err, "a tensor is too large");
    return dt_estimator_cost_alone(estimator, &call, NULL, out, err);
}

/* The output of an earlier prediction gets new figures, not a second column of them. */
static dt_status add_columns(predictor *p, const dt_csv_row *header, dt_error *err)
{
    p->is_replaced = calloc(header->count, sizeof *p->is_replaced);
    if (!p->is_replaced)
        return DT_NO_MEMORY(err);
    for (size_t i = 0; i < header->count; i++) {
        for (size_t k = 0; k < p->added_count; k++)
            p->is_replaced[i] |= strcasecmp(header->cells[i], added_columns[k]) == 0;
        if (!p->is_replaced[i])
            dt_rows_column(p->rows, header->cells[i]);
    }
    for (size_t k = 0; k < p->added_count; k++)
        dt_rows_column(p->rows, added_columns[k]);
    return DT_OK;
}

static void add_row(predictor *p, const dt_csv_row *row, dt_cost cost)
{
    for (size_t i = 0; i < row->count; i++)
        if (!p->is_replaced[i])
            dt_rows_text(p->rows, row->cells[i]);
    dt_rows_time(p->rows, cost.time_ns);
    if (p->added_count == 1)
        return;
    dt_rows_time(p->rows, cost.spread.low_ns);
    dt_rows_time(p->rows, cost.spread.high_ns);
    dt_rows_integer(p->rows, cost.spread.samples);
    dt_rows_text(p->rows, dt_origin_name(cost.origin));
}

static dt_status predict_rows(predictor *p, dt_table *table, dt_error *err)
{
    DT_TRY(add_columns(p, dt_table_header(table), err));
    while (dt_rows_status(p->rows, NULL) == DT_OK) {
        dt_table_row row;
        DT_TRY(dt_table_next(table, &row, err));
        DT_TRY(dt_batch_status(&p->texts, err));
        if (row.csv.count == 0)
            break;
        dt_cost cost;
        dt_status status = cost_row(p, &row, &cost, err);
        if (status != DT_OK) {
            dt_error_prefix(err, "line %" PRId64, row.csv.line);
            return status;
        }
        add_row(p, &row.csv, cost);
    }
    /* Other columns are simply passed on, unless one may have been meant for a default. */
    const char *defaults = dt_table_note_defaults(table);
    if (defaults) {
        note_once(p, dt_table_note_skipped(table));
        note_once(p, defaults);
    }
    return DT_OK;
}

static dt_status predict_file(predictor *p, const char *path, dt_error *err)
{
    const dt_import_hints hints = {.device = p->options->device};
    dt_input *input = NULL;
    dt_table *table = NULL;
    dt_status status = dt_input_open(path, &input, err);
    if (status == DT_OK)
        status = dt_table_open(input, &hints, &p->texts, false, &table, err);
    if (status == DT_OK)
        status = predict_rows(p, table, err);
    if (status != DT_OK)
        dt_error_prefix(err, "%s", path);
    dt_table_close(table);
    dt_input_close(input);
    return status;
}

dt_status dt_answer_predict(const dt_query_request *request, dt_database *database, dt_rows *rows,
                            dt_error *err)
{
    bool has_spread = request->is_for_json || dt_option_is_on(request->options, "spread");
    predictor p = {.options = request->options,
                   .database = database,
                   .rows = rows,
                   .added_count = has_spread ? DT_COUNT(added_columns) : 1};
    note_once(&p, dt_missing_database_note(!dt_database_exists(database), request->options));
    dt_status status = predict_file(&p, request->operands[0], err);
    for (size_t i = 0; i < KEPT_ESTIMATORS; i++)
        dt_estimator_free(&p.kept[i].estimator);
    dt_batch_free(&p.texts);
    dt_names_free(&p.notes);
    dt_arena_free(&p.scratch);
    free(p.is_replaced);
    return status;
}
