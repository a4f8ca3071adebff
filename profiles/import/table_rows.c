#include "profiles/import/table_rows.h"

#include "core/graph/dtype.h"
#include "core/graph/operator_table.h"
#include "core/io/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

enum { MAX_NAME_BYTES = 255, MAX_RANKS = 1 << 24, MAX_OPERANDS = 3 };
#define MAX_EXTENT (INT64_C(1) << 40)
#define MAX_ELEMENTS (INT64_C(1) << 52)
#define REQUIRED INT64_MIN

const char *dt_column_name(dt_column column)
{
    static const char *const names[DT_COLUMN_COUNT] = {
        [DT_COLUMN_DEVICE] = "device",
        [DT_COLUMN_SYSTEM] = "system",
        [DT_COLUMN_SOURCE] = "source",
        [DT_COLUMN_DTYPE] = "dtype",
        [DT_COLUMN_TIME_US] = "time_us",
        [DT_COLUMN_BATCH] = "batch",
        [DT_COLUMN_M] = "m",
        [DT_COLUMN_N] = "n",
        [DT_COLUMN_K] = "k",
        [DT_COLUMN_HEADS] = "heads",
        [DT_COLUMN_KV_HEADS] = "kv_heads",
        [DT_COLUMN_SEQ] = "seq",
        [DT_COLUMN_HEAD_DIM] = "head_dim",
        [DT_COLUMN_CAUSAL] = "causal",
        [DT_COLUMN_OP] = "op",
        [DT_COLUMN_ROWS] = "rows",
        [DT_COLUMN_COLS] = "cols",
        [DT_COLUMN_BYTES] = "bytes",
        [DT_COLUMN_COLLECTIVE] = "collective",
        [DT_COLUMN_RANKS] = "ranks",
        [DT_COLUMN_HOSTS] = "hosts",
    };
    return names[column];
}

static bool is_among(const char *text, const char *const *words)
{
    while (*words && strcasecmp(text, *words) != 0)
        words++;
    return *words != NULL;
}

dt_column dt_column_of_alias(const char *name)
{
    static const char *const aliases[DT_COLUMN_COUNT][7] = {
        [DT_COLUMN_DEVICE] = {"device_name", "gpu_name", "gpu_model"},
        [DT_COLUMN_SYSTEM] = {"cluster"},
        [DT_COLUMN_DTYPE] = {"data_type", "datatype"},
        [DT_COLUMN_BATCH] = {"batch_size", "batchsize", "batch_count", "bs", "bsz"},
        [DT_COLUMN_HEADS] = {"num_heads", "n_heads", "nheads", "q_heads", "num_q_heads"},
        [DT_COLUMN_KV_HEADS] = {"num_kv_heads", "n_kv_heads", "num_key_value_heads", "heads_kv"},
        [DT_COLUMN_SEQ] = {"seq_len", "seqlen", "seq_length", "sequence_length"},
        [DT_COLUMN_HEAD_DIM] = {"headdim", "head_size"},
        [DT_COLUMN_CAUSAL] = {"is_causal"},
        [DT_COLUMN_BYTES] = {"size_bytes", "num_bytes", "nbytes"},
        [DT_COLUMN_RANKS] = {"num_ranks", "n_ranks", "nranks", "group_size"},
        [DT_COLUMN_HOSTS] = {"num_hosts", "nodes", "num_nodes", "nnodes"},
    };
    dt_column column = 0;
    while (column < DT_COLUMN_COUNT && !is_among(name, aliases[column]))
        column++;
    return column;
}

const char *dt_column_wants_unit(dt_column column, const char *unit)
{
    static const char *const times[] = {"s",       "sec",  "secs",        "seconds", "min",
                                        "minutes", "ms",   "msec",        "millis",  "milliseconds",
                                        "ns",      "nsec", "nanoseconds", "cycles",  NULL};
    static const char *const sizes[] = {"kb",     "kib",       "mb",        "mib",       "gb",
                                        "gib",    "kilobytes", "megabytes", "gigabytes", "kbytes",
                                        "mbytes", "gbytes",    "bits",      "elements",  NULL};
    static const char *const multiples[] = {"k", "m", "g", "ki", "thousands", "millions", NULL};
    const bool is_multiple = is_among(unit, multiples) && strcmp(unit, dt_column_name(column)) != 0;
    if (column == DT_COLUMN_TIME_US)
        return is_multiple || is_among(unit, times) ? "microseconds" : NULL;
    if (column == DT_COLUMN_BYTES)
        return is_multiple || is_among(unit, sizes) ? "bytes" : NULL;
    return is_multiple ? "plain numbers" : NULL;
}

static dt_status refuse_cell(const dt_row_reader *reader, dt_column column, const char *wanted,
                             dt_error *err)
{
    const char *cell = reader->cells[column];
    if (!*cell)
        return DT_BAD_INPUT(err, "%s is missing", dt_column_name(column));
    return DT_BAD_INPUT(err, "%s is \"%.40s\", but must be %s", dt_column_name(column), cell,
                        wanted);
}

static dt_status read_count(dt_row_reader *reader, dt_column column, int64_t least, int64_t most,
                            int64_t fallback, int64_t *out, dt_error *err)
{
    const char *cell = reader->cells[column];
    *out = fallback;
    if (!*cell && fallback != REQUIRED)
        return DT_OK;
    dt_decimal value;
    bool exact = false;
    if (dt_cell_number(&reader->style, cell, reader->line, true, &value) &&
        dt_decimal_scale(value, 1, out, &exact) && exact && *out >= least && *out <= most)
        return DT_OK;
    char wanted[80];
    (void)snprintf(wanted, sizeof wanted, "a whole number from %" PRId64 " to %" PRId64, least,
                   most);
    return refuse_cell(reader, column, wanted, err);
}

static dt_status read_extent(dt_row_reader *reader, dt_column column, int64_t fallback,
                             int64_t *out, dt_error *err)
{
    return read_count(reader, column, 1, MAX_EXTENT, fallback, out, err);
}

static dt_status read_time(dt_row_reader *reader, int64_t *time_ns, dt_error *err)
{
    dt_decimal value;
    if (dt_cell_number(&reader->style, reader->cells[DT_COLUMN_TIME_US], reader->line, false,
                       &value) &&
        !value.negative && dt_decimal_scale(value, 1000, time_ns, NULL) &&
        *time_ns <= DT_MAX_SAMPLE_NS)
        return DT_OK;
    return refuse_cell(reader, DT_COLUMN_TIME_US, "a number of microseconds from 0 to 1e11", err);
}

static dt_status read_name(dt_row_reader *reader, dt_column column, const char *hint, dt_text *out,
                           dt_error *err)
{
    const char *cell = reader->cells[column];
    const size_t length = strlen(cell);
    if (length > MAX_NAME_BYTES)
        return DT_BAD_INPUT(err, "%s is longer than the limit of %d bytes", dt_column_name(column),
                            MAX_NAME_BYTES);
    if (!dt_is_utf8(cell, length))
        return DT_BAD_INPUT(err, "%s is not UTF-8; save the file as CSV UTF-8",
                            dt_column_name(column));
    *out = dt_batch_text(reader->batch, length ? cell : hint);
    return DT_OK;
}

/* A name goes into JSON as it is, so it holds nothing that would need an escape. */
static dt_status read_dtype(const dt_row_reader *reader, const char **out, dt_error *err)
{
    const char *cell = reader->cells[DT_COLUMN_DTYPE];
    const size_t length =
        strspn(cell, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.:/+");
    if (length == 0 || length > 32 || cell[length])
        return refuse_cell(reader, DT_COLUMN_DTYPE, "a type such as bf16 or float32", err);
    *out = dt_dtype_canonical_name(cell);
    return DT_OK;
}

typedef struct {
    int count, dimensions;
    int64_t shapes[MAX_OPERANDS][4];
} operand_list;

static dt_status spell_operands(dt_row_reader *reader, const operand_list *operands,
                                dt_signature *signature, dt_error *err)
{
    const char *dtype = NULL;
    DT_TRY(read_dtype(reader, &dtype, err));
    char shapes[256], dtypes[128]; /* room for the most operands, extents and letters */
    char *shape_end = shapes, *dtype_end = dtypes;
    for (int i = 0; i < operands->count; i++) {
        dtype_end += sprintf(dtype_end, "%c\"%s\"", i ? ',' : '[', dtype);
        *shape_end++ = i ? ',' : '[';
        int64_t elements = 1;
        for (int d = 0; d < operands->dimensions; d++) {
            const int64_t extent = operands->shapes[i][d];
            if (extent > MAX_ELEMENTS / elements)
                return DT_BAD_INPUT(err, "a tensor has more than the limit of 2^52 elements");
            elements *= extent;
            shape_end += sprintf(shape_end, "%c%" PRId64, d ? ',' : '[', extent);
        }
        *shape_end++ = ']';
    }
    *shape_end++ = *dtype_end++ = ']';
    signature->shapes = dt_batch_span(reader->batch, shapes, (size_t)(shape_end - shapes));
    signature->dtypes = dt_batch_span(reader->batch, dtypes, (size_t)(dtype_end - dtypes));
    return DT_OK;
}

static dt_status read_matmul(dt_row_reader *reader, dt_signature *signature, dt_error *err)
{
    int64_t batch, m, n, k;
    DT_TRY(read_extent(reader, DT_COLUMN_BATCH, 1, &batch, err));
    DT_TRY(read_extent(reader, DT_COLUMN_M, REQUIRED, &m, err));
    DT_TRY(read_extent(reader, DT_COLUMN_N, REQUIRED, &n, err));
    DT_TRY(read_extent(reader, DT_COLUMN_K, REQUIRED, &k, err));
    const operand_list plain = {2, 2, {{m, k}, {k, n}}};
    const operand_list batched = {2, 3, {{batch, m, k}, {batch, k, n}}};
    signature->name = dt_batch_text(reader->batch, batch > 1 ? "aten.bmm" : "aten.mm");
    return spell_operands(reader, batch > 1 ? &batched : &plain, signature, err);
}

static dt_status read_attention(dt_row_reader *reader, dt_signature *signature, dt_error *err)
{
    static const char *const yes[] = {"1", "1.0", "true", "yes", NULL};
    static const char *const no[] = {"", "0", "0.0", "false", "no", NULL};
    int64_t batch, heads, kv_heads, seq, head_dim;
    DT_TRY(read_extent(reader, DT_COLUMN_BATCH, 1, &batch, err));
    DT_TRY(read_extent(reader, DT_COLUMN_HEADS, REQUIRED, &heads, err));
    DT_TRY(read_extent(reader, DT_COLUMN_KV_HEADS, heads, &kv_heads, err));
    DT_TRY(read_extent(reader, DT_COLUMN_SEQ, REQUIRED, &seq, err));
    DT_TRY(read_extent(reader, DT_COLUMN_HEAD_DIM, REQUIRED, &head_dim, err));
    const bool is_causal = is_among(reader->cells[DT_COLUMN_CAUSAL], yes);
    if (!is_causal && !is_among(reader->cells[DT_COLUMN_CAUSAL], no))
        return refuse_cell(reader, DT_COLUMN_CAUSAL, "1, 0, true or false", err);
    const operand_list operands = {3,
                                   4,
                                   {{batch, heads, seq, head_dim},
                                    {batch, kv_heads, seq, head_dim},
                                    {batch, kv_heads, seq, head_dim}}};
    signature->name = dt_batch_text(reader->batch, "aten.scaled_dot_product_attention");
    signature->arguments =
        dt_batch_text(reader->batch, is_causal ? "{\"is_causal\":true}" : "{\"is_causal\":false}");
    return spell_operands(reader, &operands, signature, err);
}

/* The operator table's "silu*" is there for silu and silu_backward, and must not claim silu_mul. */
static bool is_aten(const char *name)
{
    const dt_operator *op = dt_operator_find(name);
    if (!op)
        return false;
    const size_t stem = strcspn(op->name, "*");
    const char *rest = name + strlen("aten.") + stem;
    return !op->name[stem] || op->name[stem - 1] == '_' || !*rest || strcmp(rest, "_") == 0 ||
           strcmp(rest, "_backward") == 0;
}

/* Returns the name in lower case, without namespace or overload. It points into `name`. */
static const char *spell_as_aten(const char *written, char name[MAX_NAME_BYTES + sizeof "aten."])
{
    if (strncasecmp(written, "aten::", 6) == 0)
        written += 6;
    else if (strncasecmp(written, "aten.", 5) == 0)
        written += 5;
    char *const bare = stpcpy(name, "aten.");
    char *end = bare;
    for (; *written && *written != '.'; written++)
        *end++ = (char)(*written >= 'A' && *written <= 'Z' ? *written | 0x20 : *written);
    *end = '\0';
    return bare;
}

static bool takes_two_operands(const char *name, const char *bare)
{
    const dt_operator *op = dt_operator_find(is_aten(name) ? name : bare);
    const char *last = strrchr(bare, '_');
    return (op && op->is_binary) ||
           (last && (strcmp(last, "_mul") == 0 || strcmp(last, "_backward") == 0));
}

static dt_status read_elementwise(dt_row_reader *reader, dt_signature *signature, dt_error *err)
{
    int64_t rows, cols, bytes;
    DT_TRY(read_name(reader, DT_COLUMN_OP, NULL, &signature->name, err));
    if (!*reader->cells[DT_COLUMN_OP])
        return refuse_cell(reader, DT_COLUMN_OP, "a name", err);
    DT_TRY(read_extent(reader, DT_COLUMN_ROWS, REQUIRED, &rows, err));
    DT_TRY(read_extent(reader, DT_COLUMN_COLS, REQUIRED, &cols, err));
    char name[MAX_NAME_BYTES + sizeof "aten."];
    const char *bare = spell_as_aten(reader->cells[DT_COLUMN_OP], name);
    if (is_aten(name))
        signature->name = dt_batch_text(reader->batch, name);
    const operand_list operands = {
        takes_two_operands(name, bare) ? 2 : 1, 2, {{rows, cols}, {rows, cols}}};
    DT_TRY(spell_operands(reader, &operands, signature, err));

    const dt_dtype *dtype = dt_dtype_find_alias(reader->cells[DT_COLUMN_DTYPE]);
    const int64_t usual = dtype ? rows * cols * dtype->item_bytes * (operands.count + 1) : REQUIRED;
    DT_TRY(read_count(reader, DT_COLUMN_BYTES, 1, MAX_ELEMENTS, usual, &bytes, err));
    char arguments[40];
    (void)snprintf(arguments, sizeof arguments, "{\"bytes\":%" PRId64 "}", bytes);
    signature->arguments = dt_batch_text(reader->batch, arguments);
    return DT_OK;
}

static dt_status read_group(dt_row_reader *reader, dt_collective_sample *sample, dt_error *err)
{
    const dt_import_hints *hints = reader->hints;
    int64_t ranks, hosts;
    if (!*reader->cells[DT_COLUMN_RANKS] && !hints->ranks)
        return DT_BAD_INPUT(err, "ranks is missing%s", reader->wants_times ? "; give --ranks" : "");
    DT_TRY(read_count(reader, DT_COLUMN_RANKS, 1, MAX_RANKS, hints->ranks, &ranks, err));
    int64_t hinted = hints->hosts ? dt_min(hints->hosts, ranks) : DT_UNKNOWN;
    if (!hints->hosts && hints->ranks_per_host)
        hinted = (ranks - 1) / hints->ranks_per_host + 1;
    DT_TRY(read_count(reader, DT_COLUMN_HOSTS, 1, ranks, hinted, &hosts, err));
    sample->ranks = (int32_t)ranks;
    sample->hosts = (int32_t)hosts;
    return DT_OK;
}

static dt_status read_collective(dt_row_reader *reader, dt_collective_sample *sample, dt_error *err)
{
    sample->start_ns = sample->sequence = DT_UNKNOWN;
    DT_TRY(read_name(reader, DT_COLUMN_COLLECTIVE, reader->hints->collective, &sample->collective,
                     err));
    DT_TRY(dt_batch_status(reader->batch, err));
    if (!sample->collective)
        return refuse_cell(reader, DT_COLUMN_COLLECTIVE, "a name", err);
    const char *known = dt_collective_name(dt_batch_spell(reader->batch, sample->collective));
    if (known)
        sample->collective = dt_batch_text(reader->batch, known);
    const char *dtype = NULL;
    if (*reader->cells[DT_COLUMN_DTYPE])
        DT_TRY(read_dtype(reader, &dtype, err));
    sample->dtype = dt_batch_text(reader->batch, dtype);
    DT_TRY(read_count(reader, DT_COLUMN_BYTES, 0, MAX_ELEMENTS, REQUIRED, &sample->bytes, err));
    return read_group(reader, sample, err);
}

dt_status dt_table_row_read(dt_row_reader *reader, dt_table_row *row, dt_error *err)
{
    DT_TRY(read_name(reader, DT_COLUMN_DEVICE, reader->hints->device, &row->device, err));
    DT_TRY(read_name(reader, DT_COLUMN_SYSTEM, reader->hints->system, &row->system, err));
    DT_TRY(read_name(reader, DT_COLUMN_SOURCE, NULL, &row->source, err));
    row->time_ns = DT_UNKNOWN;
    if (reader->wants_times)
        DT_TRY(read_time(reader, &row->time_ns, err));
    switch (row->layout) {
    case DT_TABLE_MATMUL:
        return read_matmul(reader, &row->signature, err);
    case DT_TABLE_ATTENTION:
        return read_attention(reader, &row->signature, err);
    case DT_TABLE_ELEMENTWISE:
        return read_elementwise(reader, &row->signature, err);
    default:
        row->collective.time_ns = row->time_ns;
        return read_collective(reader, &row->collective, err);
    }
}
