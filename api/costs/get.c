/* Lists the measurements that fit the question. If there are none and the question is complete,
 * the estimator answers it. */
#include "api/costs/answers.h"
#include "estimator/calibration/calibration.h"
#include "estimator/estimator.h"
#include "profiles/db/lookup.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

enum { MAX_CALL_TEXT = 4096 };

typedef struct {
    char text[MAX_CALL_TEXT];
    size_t length;
} call_text;

/* The operands that name a call, spelt as the database has them. */
typedef struct {
    call_text name, shapes, dtypes, arguments;
    int shape_count, argument_count;
    bool has_dtype;
} typed_call;

static const char LETTERS[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789";

/* A text that is too long ends up with the length MAX_CALL_TEXT. */
DT_PRINTF(2, 3) static void append(call_text *to, const char *format, ...)
{
    if (to->length == MAX_CALL_TEXT)
        return;
    va_list arguments;
    va_start(arguments, format);
    int added = vsnprintf(to->text + to->length, MAX_CALL_TEXT - to->length, format, arguments);
    va_end(arguments);
    to->length = (size_t)dt_min((int64_t)to->length + added, MAX_CALL_TEXT);
}

/* Gives the name in core/graph/dtype.h for "bf16" and the like. */
static dt_status read_dtype(const char *spelling, const char **out, dt_error *err)
{
    const dt_dtype *dtype = dt_dtype_find_alias(spelling);
    if (!dtype)
        return DT_BAD_INPUT(err, "unknown type '%s'; expected one such as bf16 or float32",
                            spelling);
    *out = dtype->name;
    return DT_OK;
}

/* "aten::mm", "aten.mm.default" and "mm" are all "aten.mm". */
static void read_name(const char *written, call_text *name)
{
    size_t length = strcspn(written, ".:");
    const char *rest = written + length + strspn(written + length, ".:");
    if (*rest && length == strspn(written, LETTERS)) {
        append(name, "%.*s.%.*s", (int)length, written, (int)strcspn(rest, "."), rest);
        return;
    }
    append(name, "aten.%s", written);
    if (dt_operator_find(written) || !dt_operator_find(name->text)) {
        name->length = 0;
        append(name, "%s", written);
    }
}

static dt_status read_shape(const char *written, const char *dtype, typed_call *call, dt_error *err)
{
    const char *comma = call->shape_count++ ? "," : "";
    append(&call->dtypes, "%s\"%s\"", comma, dtype);
    append(&call->shapes, "%s[", comma);
    const char *at = strcmp(written, "scalar") == 0 ? "" : written + (*written == '[');
    for (comma = ""; *at && strcmp(at, "]") != 0; comma = ",") {
        size_t digits = strspn(at, "0123456789");
        const char *next = at + digits + strspn(at + digits, "xX, ");
        bool dangles = !*next && next != at + digits;
        if (digits == 0 || digits > 18 || (digits > 1 && *at == '0') || dangles)
            return DT_BAD_INPUT(err,
                                "'%s': expected a shape such as 4096x1024, a type such as bf16, or "
                                "an argument such as dim=0",
                                written);
        append(&call->shapes, "%s%.*s", comma, (int)digits, at);
        at = next;
    }
    append(&call->shapes, "]");
    return DT_OK;
}

static dt_status read_argument(const char *written, typed_call *call, dt_error *err)
{
    int length = (int)strspn(written, LETTERS);
    const char *value = written + length + 1;
    bool is_word = *value > '9' && !value[strspn(value, LETTERS)];
    if (length == 0 || written[length] != '=' || !*value ||
        (!is_word && value[strspn(value, "0123456789-+.e,[] ")]))
        return DT_BAD_INPUT(err,
                            "'%s': expected an argument such as dim=0, stride=2,2 or "
                            "is_causal=true",
                            written);
    append(&call->arguments, "%s\"%.*s\":", call->argument_count++ ? "," : "", length, written);
    if (strcmp(value, "true") == 0 || strcmp(value, "True") == 0)
        append(&call->arguments, "true");
    else if (strcmp(value, "false") == 0 || strcmp(value, "False") == 0)
        append(&call->arguments, "false");
    else if (is_word)
        append(&call->arguments, "\"%s\"", dt_dtype_canonical_name(value));
    else
        append(&call->arguments, strchr(value, ',') && *value != '[' ? "[%s]" : "%s", value);
    return DT_OK;
}

/* Reads an operator, then types, shapes and arguments. `dtype`, or else bfloat16, applies until an
 * operand names another type. */
static dt_status read_typed_call(const dt_query_request *request, const char *dtype,
                                 typed_call *out, dt_error *err)
{
    *out = (typed_call){.has_dtype = dtype != NULL};
    DT_TRY(read_dtype(dtype ? dtype : "bfloat16", &dtype, err));
    read_name(request->operands[0], &out->name);
    append(&out->shapes, "[");
    append(&out->dtypes, "[");
    append(&out->arguments, "{");
    for (size_t k = 1; k < request->count; k++) {
        const char *word = request->operands[k];
        if (strchr(word, '='))
            DT_TRY(read_argument(word, out, err));
        else if (read_dtype(word, &dtype, NULL) == DT_OK)
            out->has_dtype = true;
        else
            DT_TRY(read_shape(word, dtype, out, err));
    }
    if (out->shape_count == 0 && out->has_dtype)
        append(&out->dtypes, "\"%s\"", dtype);
    append(&out->shapes, "]");
    append(&out->dtypes, "]");
    append(&out->arguments, "}");
    const call_text *const texts[] = {&out->name, &out->shapes, &out->dtypes, &out->arguments};
    for (size_t i = 0; i < DT_COUNT(texts); i++)
        if (texts[i]->length == MAX_CALL_TEXT)
            return DT_BAD_INPUT(err, "the call is longer than the limit of %d bytes",
                                MAX_CALL_TEXT);
    if (out->shape_count == 0 && out->argument_count > 0)
        return DT_BAD_INPUT(err, "arguments such as dim=0 go with shapes");
    return DT_OK;
}

typedef struct {
    const dt_query_request *request;
    const char *collective;      /* NULL for an operator */
    const char *dtype;           /* of a collective; may be NULL */
    int64_t bytes, ranks, hosts; /* or DT_UNKNOWN */
    typed_call call;

    dt_database *database;
    dt_rows *rows;
    dt_device_list devices;
    int64_t row_count;
    dt_arena arena;
} question;

static dt_status read_size(const char *value, int64_t *out, dt_error *err)
{
    dt_options sized = {0};
    if (!value)
        return DT_OK;
    if (dt_options_set(&sized, "memory-limit", value, NULL) != DT_OK ||
        sized.limit_kind != DT_LIMIT_BYTES)
        return DT_BAD_INPUT(err, "--bytes '%s': expected bytes, or a size such as 64MiB or 64MB",
                            value);
    *out = sized.limit_bytes;
    return DT_OK;
}

static dt_status read_question(const dt_query_request *request, question *q, dt_error *err)
{
    const char *dtype = dt_options_text(request->options, "dtype");
    const char *bytes = dt_options_text(request->options, "bytes");
    const char *ranks = dt_options_text(request->options, "ranks");
    const char *hosts = dt_options_text(request->options, "hosts");
    const char *name = request->operands[0];
    *q = (question){
        .request = request, .bytes = DT_UNKNOWN, .ranks = DT_UNKNOWN, .hosts = DT_UNKNOWN};
    if (request->count == 1 && !strchr(name, '.') && !strstr(name, "::"))
        q->collective = dt_collective_name(name);
    if (!q->collective && (bytes || ranks || hosts))
        return DT_BAD_INPUT(err, "--bytes, --ranks and --hosts go with the name of a collective "
                                 "alone, such as all_reduce");
    if (!q->collective)
        return read_typed_call(request, dtype, &q->call, err);
    DT_TRY(read_size(bytes, &q->bytes, err));
    DT_TRY(dt_option_whole("ranks", ranks, 1, DT_MAX_GROUP_SIZE, &q->ranks, err));
    DT_TRY(dt_option_whole("hosts", hosts, 1, q->ranks > 0 ? q->ranks : DT_MAX_GROUP_SIZE,
                           &q->hosts, err));
    return dtype ? read_dtype(dtype, &q->dtype, err) : DT_OK;
}

dt_status dt_check_get(const dt_query_request *request, dt_error *err)
{
    question q;
    return read_question(request, &q, err);
}

/* The device's name, or NULL if --device rules it out. */
static const char *wanted_device(const question *q, int64_t id)
{
    for (size_t i = 0; i < q->devices.count; i++)
        if (q->devices.items[i].id == id)
            return q->devices.items[i].name;
    return NULL;
}

static void add_cost(question *q, dt_cost cost, const char *device)
{
    dt_rows_time(q->rows, cost.time_ns);
    dt_rows_time(q->rows, cost.spread.low_ns);
    dt_rows_time(q->rows, cost.spread.high_ns);
    dt_rows_integer(q->rows, cost.spread.samples);
    dt_rows_text(q->rows, dt_origin_name(cost.origin));
    dt_rows_text(q->rows, device);
}

static void add_call(question *q, dt_cost cost, const char *device, const dt_call_texts *call)
{
    add_cost(q, cost, device);
    const char *const cells[] = {call->name, call->shapes, call->dtypes, call->strides,
                                 call->arguments};
    for (size_t i = 0; i < DT_COUNT(cells); i++)
        dt_rows_long_text(q->rows, cells[i]);
}

static void add_transfer(question *q, dt_cost cost, const char *device,
                         const dt_measured_transfer *transfer)
{
    add_cost(q, cost, device);
    dt_rows_text(q->rows, *transfer->system ? transfer->system : NULL);
    dt_rows_text(q->rows, transfer->collective);
    dt_rows_bytes(q->rows, transfer->bytes);
    dt_rows_count(q->rows, transfer->ranks);
    dt_rows_count(q->rows, transfer->hosts);
    dt_rows_text(q->rows, transfer->dtype);
    dt_rows_bool(q->rows, !transfer->is_wait_free);
}

/* Only the start must match, because PyTorch may pass a number as one more tensor. */
static bool has_wanted_types(const typed_call *wanted, const char *dtypes)
{
    return !wanted->has_dtype ||
           (dtypes && strncmp(dtypes, wanted->dtypes.text, wanted->dtypes.length - 1) == 0);
}

static void list_calls(question *q, const char *shapes)
{
    dt_lookup lookup = dt_lookup_calls(q->database, q->call.name.text, shapes);
    for (dt_measured_call row;
         q->row_count <= q->request->limit && dt_lookup_next_call(&lookup, &row);) {
        const char *device = wanted_device(q, row.device_id);
        if (device && has_wanted_types(&q->call, row.call.dtypes) &&
            q->row_count++ < q->request->limit)
            add_call(q, dt_measured_cost(row.times, q->request->options->alignment), device,
                     &row.call);
    }
}

static void list_transfers(question *q)
{
    const char *network = q->request->options->network;
    dt_lookup lookup = dt_lookup_transfers(q->database, q->collective, q->ranks, q->bytes);
    for (dt_measured_transfer row;
         q->row_count <= q->request->limit && dt_lookup_next_transfer(&lookup, &row);) {
        const char *device = wanted_device(q, row.device_id);
        if (device && (q->hosts < 0 || row.hosts == q->hosts) &&
            (!network || dt_hardware_is_same_name(network, row.system)) &&
            (!q->dtype || (row.dtype && strcmp(row.dtype, q->dtype) == 0)) &&
            q->row_count++ < q->request->limit)
            add_transfer(q, dt_measured_cost(row.times, DT_ALIGN_MEDIAN), device, &row);
    }
}

static dt_status estimate_call(question *q, const dt_estimator *estimator, dt_error *err)
{
    const typed_call *typed = &q->call;
    dt_call_texts texts = {typed->name.text, typed->shapes.text, typed->dtypes.text, NULL,
                           typed->arguments.text};
    dt_invocation call;
    dt_cost cost;
    if (!dt_invocation_parse(&texts, &q->arena, &call) || !call.has_arguments)
        return q->arena.failed
                   ? DT_NO_MEMORY(err)
                   : DT_BAD_INPUT(err, "a tensor is too large, or an argument is no number");
    DT_TRY(dt_estimator_cost_alone(estimator, &call, NULL, &cost, err));
    texts.arguments = typed->argument_count ? texts.arguments : NULL;
    add_call(q, cost, estimator->device_name, &texts);
    return DT_OK;
}

static dt_status estimate_transfer(question *q, const dt_estimator *estimator, dt_error *err)
{
    const dt_collective_call call =
        dt_collective_named(q->collective, q->dtype, q->bytes, q->ranks, q->hosts);
    dt_cost cost;
    DT_TRY(dt_estimator_cost_alone(estimator, NULL, &call, &cost, err));
    add_transfer(q, cost, estimator->device_name,
                 &(dt_measured_transfer){.collective = call.name,
                                         .dtype = call.dtype,
                                         .system = estimator->network_name,
                                         .bytes = q->bytes,
                                         .ranks = call.ranks,
                                         .hosts = call.hosts,
                                         .is_wait_free = !cost.may_hold_waiting});
    if (estimator->network_note)
        dt_rows_note(q->rows, "%s", estimator->network_note);
    return DT_OK;
}

static dt_status estimate(question *q, const char *device, dt_error *err)
{
    const dt_options *options = q->request->options;
    const dt_hardware_request hardware = {.device = device, .network = options->network};
    dt_estimator estimator;
    DT_TRY(dt_estimator_open(options, q->database, hardware, &estimator, err));
    if (estimator.device_note)
        dt_rows_note(q->rows, "%s", estimator.device_note);
    dt_status status =
        q->collective ? estimate_transfer(q, &estimator, err) : estimate_call(q, &estimator, err);
    dt_estimator_free(&estimator);
    return status;
}

static dt_status answer(question *q, dt_error *err)
{
    DT_TRY(dt_devices_read(q->database, &q->arena, &q->devices, err));
    const char *device = dt_device_meant(q->devices, q->request->options->device, false);
    if (device)
        q->devices = dt_devices_named(q->devices, device, &q->arena);
    if (q->arena.failed)
        return DT_NO_MEMORY(err);
    dt_rows_columns(q->rows, "time_us low_us high_us samples origin device");
    dt_rows_columns(q->rows, q->collective
                                 ? "system collective bytes ranks hosts dtype with_waiting"
                                 : "operator shapes dtypes strides arguments");
    bool is_complete = q->collective ? q->bytes >= 0 && q->ranks > 0 : q->call.shape_count > 0;
    if (q->devices.count > 0 && q->collective)
        list_transfers(q);
    else if (q->devices.count > 0 && q->call.argument_count == 0)
        list_calls(q, is_complete ? q->call.shapes.text : NULL);
    DT_TRY(dt_lookup_status(q->database, err));
    if (q->row_count == 0 && is_complete)
        return estimate(q, device, err);
    if (q->row_count > q->request->limit)
        dt_rows_note(q->rows, "Showing the first %" PRId64 " rows; --limit 0 shows all.",
                     q->request->limit);
    if (q->row_count == 0)
        dt_rows_note(q->rows, "No such %s was measured%s; give %s for an estimate.",
                     q->collective ? q->collective : q->call.name.text,
                     q->collective ? "" : " with its shapes",
                     q->collective ? "--bytes and --ranks" : "shapes");
    return DT_OK;
}

dt_status dt_answer_get(const dt_query_request *request, dt_database *database, dt_rows *rows,
                        dt_error *err)
{
    question q;
    DT_TRY(read_question(request, &q, err));
    q.database = database;
    q.rows = rows;
    dt_status status = answer(&q, err);
    dt_arena_free(&q.arena);
    return status;
}
