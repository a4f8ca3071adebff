#include "core/pipeline/layers.h"

#include "core/io/csv.h"
#include "core/io/csv_cells.h"
#include "core/io/csv_table.h"
#include "core/io/name_list.h"
#include "core/pipeline/pipeline_files.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define LAYERS_FORMAT "dovetail-layers"
#define NO_COLUMN SIZE_MAX

enum { LAYERS_VERSION = 1, MAX_HEADING_BYTES = 64 };
enum { FIELD_NAME = DT_STAGE_COST_COUNT, FIELD_REPEATS, FIELD_COUNT };

static dt_status add_layers(dt_layers *layers, const char *name, dt_stage costs, int64_t repeats,
                            dt_error *err)
{
    if (repeats > DT_MAX_LAYERS - (int64_t)layers->count)
        return DT_BAD_INPUT(err, "a model has at most %d layers", DT_MAX_LAYERS);
    name = name && *name ? dt_arena_text(&layers->arena, name, strlen(name)) : NULL;
    for (; repeats > 0; repeats--, layers->count++) {
        layers->costs[layers->count] = costs;
        layers->names[layers->count] = name;
    }
    return layers->arena.failed ? DT_NO_MEMORY(err) : DT_OK;
}

static dt_status read_json_layer(const dt_json *item, dt_layers *layers, dt_error *err)
{
    dt_stage costs;
    int64_t repeats = 1;
    DT_TRY(dt_stage_from_json(item, &costs, err));
    DT_TRY(dt_pipeline_read_whole(item, "count", 0, DT_MAX_LAYERS, &repeats, err));
    return add_layers(layers, dt_json_string(dt_json_get(item, "name")), costs, repeats, err);
}

static dt_status read_json(dt_input *input, dt_layers *layers, dt_error *err)
{
    dt_json root;
    DT_TRY(dt_json_read(input, NULL, &layers->arena, &root, err));
    DT_TRY(dt_json_check_format(&root, LAYERS_FORMAT, LAYERS_VERSION, err));
    const dt_json *list = dt_json_get(&root, "layers");
    if (!dt_json_is(list, DT_JSON_ARRAY))
        return DT_BAD_INPUT(err, "\"layers\" must be a list, but is %s", dt_json_describe(list));
    const char *known[DT_STAGE_COST_COUNT + 3] = {"name", "count"};
    memcpy(known + 2, dt_stage_cost_keys, sizeof dt_stage_cost_keys);
    for (uint32_t k = 0; k < list->count; k++) {
        dt_status status = read_json_layer(&list->items[k], layers, err);
        if (status != DT_OK) {
            dt_error_prefix(err, "layers[%" PRIu32 "]", k);
            return status;
        }
        const char *key = layers->notes[0] ? NULL : dt_first_unknown_field(&list->items[k], known);
        if (key) {
            dt_name_list unknown = {0};
            dt_name_list_add(&unknown, key);
            layers->notes[0] = dt_name_list_note(
                &unknown, "A field is not understood, and changes nothing: ", &layers->arena);
        }
    }
    return DT_OK;
}

/* A heading is one of these words, then a unit; only its letters count. */
static const struct {
    const char *word;
    int field;
} headings[] = {
    {"forward", DT_COST_FORWARD},
    {"fwd", DT_COST_FORWARD},
    {"f", DT_COST_FORWARD},
    {"backwardinput", DT_COST_INPUT},
    {"bwdinput", DT_COST_INPUT},
    {"inputgrad", DT_COST_INPUT},
    {"dgrad", DT_COST_INPUT},
    {"i", DT_COST_INPUT},
    {"backwardweight", DT_COST_WEIGHT},
    {"bwdweight", DT_COST_WEIGHT},
    {"weightgrad", DT_COST_WEIGHT},
    {"wgrad", DT_COST_WEIGHT},
    {"w", DT_COST_WEIGHT},
    {"backward", DT_COST_BACKWARD},
    {"bwd", DT_COST_BACKWARD},
    {"b", DT_COST_BACKWARD},
    {"activation", DT_COST_ACTIVATION},
    {"activations", DT_COST_ACTIVATION},
    {"act", DT_COST_ACTIVATION},
    {"weightgrad", DT_COST_WEIGHT_GRAD},
    {"name", FIELD_NAME},
    {"layer", FIELD_NAME},
    {"layername", FIELD_NAME},
    {"count", FIELD_REPEATS},
    {"repeat", FIELD_REPEATS},
    {"repeats", FIELD_REPEATS},
    {"numlayers", FIELD_REPEATS},
    {"nlayers", FIELD_REPEATS},
    {"numberoflayers", FIELD_REPEATS},
    {"layercount", FIELD_REPEATS},
};

/* A word may stand before the unit, as in "forward time (ms)" and "activation memory (MiB)". */
static const char *after_quantity(const char *letters)
{
    static const char *const words[] = {"time", "latency", "duration", "memory", "mem", "size"};
    for (size_t k = 0; k < DT_COUNT(words); k++)
        if (strncasecmp(letters, words[k], strlen(words[k])) == 0)
            return letters + strlen(words[k]);
    return letters;
}

/* In nanoseconds or bytes; 0 if `word` is no unit of the field. */
static int64_t unit_of(int field, const char *word)
{
    static const struct {
        const char *word;
        bool is_time;
        int64_t size;
    } units[] = {
        {"ns", true, 1},         {"us", true, 1000},      {"ms", true, 1000000},
        {"s", true, 1000000000}, {"bytes", false, 1},     {"b", false, 1},
        {"kib", false, 1 << 10}, {"mib", false, 1 << 20}, {"gib", false, 1 << 30},
        {"kb", false, 1000},     {"mb", false, 1000000},  {"gb", false, 1000000000},
    };
    if (field >= DT_STAGE_COST_COUNT)
        return !*word;
    bool is_time = field < DT_COST_ACTIVATION;
    word = after_quantity(word);
    for (size_t k = 0; k < DT_COUNT(units); k++)
        if (units[k].is_time == is_time && strcasecmp(word, units[k].word) == 0)
            return units[k].size;
    return 0;
}

static void keep_letters(const char *text, char letters[MAX_HEADING_BYTES])
{
    size_t length = 0;
    for (; *text && length + 1 < MAX_HEADING_BYTES; text++) {
        bool is_micro = *text == '\xB5' || *text == '\xBC'; /* the last byte of µ, as micro or mu */
        if (is_micro)
            letters[length++] = 'u';
        else if ((*text >= 'a' && *text <= 'z') || (*text >= 'A' && *text <= 'Z'))
            letters[length++] = *text;
    }
    letters[length] = '\0';
}

typedef struct {
    size_t columns[FIELD_COUNT];
    int64_t units[FIELD_COUNT];
    const char *titles[FIELD_COUNT];
    size_t width;
    dt_number_style style;
    dt_name_list unknown;
    /* The rows so far, as they stand and times their counts. */
    int64_t rows, sums_ns[2][2], total_line;
} layer_table;

static dt_status read_heading(const char *title, size_t column, layer_table *table, dt_arena *arena,
                              dt_error *err)
{
    char letters[MAX_HEADING_BYTES];
    keep_letters(title, letters);
    bool lacks_unit = false;
    for (size_t k = 0; k < DT_COUNT(headings); k++) {
        size_t length = strlen(headings[k].word);
        int field = headings[k].field;
        if (strncasecmp(letters, headings[k].word, length) != 0)
            continue;
        int64_t unit = unit_of(field, letters + length);
        lacks_unit |= !letters[length] && length > 1;
        if (!unit)
            continue;
        if (table->columns[field] != NO_COLUMN && field != FIELD_NAME)
            return DT_BAD_INPUT(err, "the columns '%.60s' and '%.60s' give the same thing",
                                table->titles[field], title);
        table->columns[field] = column;
        table->units[field] = unit;
        table->titles[field] = dt_arena_text(arena, title, strnlen(title, MAX_HEADING_BYTES));
        return arena->failed ? DT_NO_MEMORY(err) : DT_OK;
    }
    if (lacks_unit)
        return DT_BAD_INPUT(
            err,
            "the column '%.60s' needs a unit, as in forward_us, forward (ms) or activation_mib",
            title);
    if (*title && strncasecmp(title, "note", 4) != 0 && strncasecmp(title, "comment", 7) != 0)
        dt_name_list_add(&table->unknown, title);
    return DT_OK;
}

/* Any row without a column of forward times is a title. */
static dt_status read_header(const dt_csv_row *row, layer_table *table, dt_arena *arena,
                             dt_error *err)
{
    for (size_t field = 0; field < FIELD_COUNT; field++)
        table->columns[field] = NO_COLUMN;
    table->unknown = (dt_name_list){0};
    for (size_t column = 0; column < row->count; column++)
        DT_TRY(read_heading(row->cells[column], column, table, arena, err));
    table->width = table->columns[DT_COST_FORWARD] == NO_COLUMN ? 0 : row->count;
    return DT_OK;
}

static const char *cell_of(const layer_table *table, const dt_csv_row *row, int field)
{
    return table->columns[field] < row->count ? row->cells[table->columns[field]] : "";
}

static dt_status read_repeats(layer_table *table, const dt_csv_row *row, int64_t *repeats,
                              dt_error *err)
{
    const char *text = cell_of(table, row, FIELD_REPEATS);
    dt_decimal number;
    bool exact = false;
    if (*text && (!dt_cell_number(&table->style, text, row->line, true, &number) ||
                  !dt_decimal_scale(number, 1, repeats, &exact) || !exact || *repeats < 0))
        return DT_BAD_INPUT(err, "%s must be a whole number, but is %.40s",
                            table->titles[FIELD_REPEATS], text);
    return DT_OK;
}

/* "Grand Total" and "Sum of all layers:" are, but not "loss_sum". */
static bool is_sum(const char *label)
{
    enum { SUM_WORDS = 5 };
    static const char *const words[] = {"total", "totals", "subtotal", "sum",    "overall", "grand",
                                        "sub",   "of",     "all",      "layers", "model"};
    dt_label name = dt_heading_name(label);
    bool says_sum = false;
    char *rest = NULL;
    for (const char *word = strtok_r(name.text, "_:*", &rest); word;
         word = strtok_r(NULL, "_:*", &rest)) {
        size_t k = 0;
        while (k < DT_COUNT(words) && strcmp(word, words[k]) != 0)
            k++;
        if (k == DT_COUNT(words))
            return false;
        says_sum |= k < SUM_WORDS;
    }
    return says_sum;
}

/* A total may have any label or none. But a layer may equal the sum too, so it is only noted. */
static void watch_for_total(layer_table *table, dt_stage stage, int64_t repeats, int64_t line)
{
    table->total_line = 0;
    for (size_t k = 0; k < DT_COUNT(table->sums_ns); k++) {
        int64_t *sums_ns = table->sums_ns[k];
        if (table->rows >= 2 && sums_ns[0] == stage.forward_ns && sums_ns[1] == stage.backward_ns)
            table->total_line = line;
        sums_ns[0] = dt_min(sums_ns[0] + stage.forward_ns * (k ? repeats : 1), INT64_MAX / 2);
        sums_ns[1] = dt_min(sums_ns[1] + stage.backward_ns * (k ? repeats : 1), INT64_MAX / 2);
    }
    table->rows++;
}

static dt_status read_csv_layer(layer_table *table, const dt_csv_row *row, dt_layers *layers,
                                dt_error *err)
{
    const char *name = cell_of(table, row, FIELD_NAME);
    bool repeats_header =
        strcmp(cell_of(table, row, DT_COST_FORWARD), table->titles[DT_COST_FORWARD]) == 0;
    if (repeats_header || is_sum(name) || is_sum(row->cells[0]) || row->cells[0][0] == '#')
        return DT_OK;
    for (size_t column = table->width; column < row->count; column++)
        if (*row->cells[column])
            return DT_BAD_INPUT(err, "the row has more cells than the header's %zu", table->width);
    if (row->is_unended && row->count < table->width)
        return DT_BAD_INPUT(err, "the file ends in the middle of a row");
    int64_t costs[DT_STAGE_COST_COUNT];
    for (dt_stage_cost cost = 0; cost < DT_STAGE_COST_COUNT; cost++) {
        dt_written_cost written = {table->titles[cost], cell_of(table, row, (int)cost),
                                   .unit = table->units[cost]};
        costs[cost] = -1;
        if (!*written.text)
            continue;
        bool is_whole = written.unit == 1;
        written.is_number =
            dt_cell_number(&table->style, written.text, row->line, is_whole, &written.number);
        DT_TRY(dt_stage_cost_read(cost, written, &costs[cost], err));
    }
    dt_stage stage;
    int64_t repeats = 1;
    DT_TRY(dt_stage_from_costs(costs, &stage, err));
    DT_TRY(read_repeats(table, row, &repeats, err));
    DT_TRY(add_layers(layers, name, stage, repeats, err));
    watch_for_total(table, stage, repeats, row->line);
    return DT_OK;
}

static dt_status read_csv(dt_csv *csv, dt_layers *layers, dt_error *err)
{
    layer_table table = {.style.separator = dt_csv_separator(csv)};
    for (;;) {
        dt_csv_row row;
        DT_TRY(dt_csv_next(csv, &row, err));
        if (!row.count)
            break;
        if (row.is_blank)
            continue;
        dt_status status = table.width ? read_csv_layer(&table, &row, layers, err)
                                       : read_header(&row, &table, &layers->arena, err);
        if (status != DT_OK) {
            DT_TRY(dt_number_style_check(&table.style, err)); /* the likelier cause */
            dt_error_prefix(err, "line %" PRId64, row.line);
            return status;
        }
    }
    if (!table.width)
        return DT_BAD_INPUT(err,
                            "found no header with a column such as forward_us or forward (ms)");
    layers->notes[0] = dt_name_list_note(&table.unknown, DT_UNKNOWN_COLUMNS, &layers->arena);
    char note[160];
    const int length = snprintf(note, sizeof note,
                                "Line %" PRId64 " is the sum of the rows above it, and counts as "
                                "layers; if it is a total, name it Total.",
                                table.total_line);
    if (table.total_line)
        layers->notes[1] = dt_arena_text(&layers->arena, note, (size_t)length);
    return dt_number_style_check(&table.style, err);
}

static dt_status check_totals(const dt_layers *layers, dt_error *err)
{
    int64_t total_ns = 0;
    int64_t total_bytes = 0;
    for (const dt_stage *layer = layers->costs; layer < layers->costs + layers->count; layer++) {
        total_ns +=
            layer->forward_ns + dt_max(layer->input_ns + layer->weight_ns, layer->backward_ns);
        total_bytes += layer->activation_bytes;
    }
    if (!layers->count)
        return DT_BAD_INPUT(err, "it lists no layers");
    if (total_ns > DT_MAX_STAGE_NS || total_bytes > DT_MAX_STAGE_BYTES)
        return DT_BAD_INPUT(err, "the layers add up to %s and %s, past the limit of %s or of %s",
                            dt_label_time(total_ns).text, dt_label_bytes(total_bytes).text,
                            dt_label_time(DT_MAX_STAGE_NS).text,
                            dt_label_bytes(DT_MAX_STAGE_BYTES).text);
    return DT_OK;
}

static dt_status read_layers(dt_input *input, dt_layers *layers, dt_error *err)
{
    layers->costs = DT_NEW(&layers->arena, dt_stage, DT_MAX_LAYERS);
    layers->names = DT_NEW(&layers->arena, const char *, DT_MAX_LAYERS);
    if (layers->arena.failed)
        return DT_NO_MEMORY(err);
    dt_chunk start;
    DT_TRY(dt_input_peek(input, &start, err));
    size_t at = 0;
    while (at < start.length && strchr(" \t\r\n", start.bytes[at]))
        at++;
    if (at < start.length && strchr("{[/", start.bytes[at]))
        return read_json(input, layers, err);
    dt_csv *csv = NULL;
    DT_TRY(dt_csv_open(input, &csv, err));
    dt_status status = read_csv(csv, layers, err);
    dt_csv_close(csv);
    return status;
}

dt_status dt_layers_read(const char *path, dt_layers *out, dt_error *err)
{
    *out = (dt_layers){0};
    dt_input *input = NULL;
    dt_status status = dt_input_open(path, &input, err);
    if (status == DT_OK)
        status = read_layers(input, out, err);
    if (status == DT_OK)
        status = check_totals(out, err);
    dt_input_close(input);
    if (status != DT_OK)
        dt_error_prefix(err, "%s", path);
    return status;
}
