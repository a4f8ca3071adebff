/* Converts the ways in which PyTorch's profilers write an operator's name and arguments to the one
 * form that profiles/batch.h describes. */
#include "core/graph/operators.h"
#include "core/io/json_write.h"
#include "profiles/trace/capture_steps.h"
#include "profiles/trace/loose_json.h"

#include <stdlib.h>
#include <string.h>

static size_t identifier_length(const char *text)
{
    return strspn(text, "abcdefghijklmnopqrstuvwxyz_ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789");
}

/* The length of "space::name" if the text is that, with or without ".overload"; else 0. */
static size_t operator_length(const char *text)
{
    size_t space = identifier_length(text);
    if (space == 0 || strncmp(text + space, "::", 2) != 0)
        return 0;
    size_t length = space + 2 + identifier_length(text + space + 2);
    const char *rest = text + length;
    if (*rest == '.')
        rest += 1 + identifier_length(rest + 1);
    return length > space + 2 && *rest == '\0' ? length : 0;
}

/* The backends of torch.distributed that run on a device are named nccl, xccl, hccl and so on. */
bool dt_marks_collective(const char *name, size_t length)
{
    return length > strlen("nccl:") && memcmp(name + 1, "ccl:", strlen("ccl:")) == 0;
}

dt_range_kind dt_range_kind_of(const char *name)
{
    if (operator_length(name))
        return dt_operator_never_launches(name) ? DT_RANGE_IGNORED : DT_RANGE_OPERATOR;
    if (dt_marks_collective(name, strlen(name)))
        return DT_RANGE_COLLECTIVE;
    if (strcmp(name, "record_param_comms") == 0)
        return DT_RANGE_MESSAGE;
    /* Old traces list ProfilerStep#5, Optimizer.step#SGD.step and the like as operators. */
    return !*name || strchr(name, '#') ? DT_RANGE_IGNORED : DT_RANGE_WRAPPER;
}

static void start_list(dt_writer *list)
{
    dt_write_start_text(list);
    dt_write_array(list, NULL);
}

/* Leaves out spaces, so that equal calls have equal texts. What is not plain ASCII becomes '?'. */
static void put_string(dt_writer *list, dt_chunk content, dt_arena *arena)
{
    char *text = DT_NEW(arena, char, content.length + 1);
    for (size_t i = 0, length = 0; text && i < content.length; i++) {
        char c = content.bytes[i];
        if (c != ' ')
            text[length++] = (char)(c > ' ' && c <= '~' && c != '"' && c != '\\' ? c : '?');
    }
    dt_write_string(list, NULL, text);
}

static dt_text finish_list(dt_writer *list, bool is_wanted, dt_arena *arena, dt_batch *batch)
{
    dt_write_array_end(list);
    const char *text = dt_write_finish_text(list, arena);
    return is_wanted ? dt_batch_text(batch, text) : 0;
}

dt_text dt_canonical_name(const dt_batch *raw, dt_text name, dt_batch *batch)
{
    const char *written = dt_batch_spell(raw, name);
    size_t length = written ? operator_length(written) : 0;
    if (length == 0)
        return dt_batch_text(batch, written);
    size_t space = identifier_length(written);
    char *text = strndup(written, length);
    batch->failed |= !text;
    if (text) {
        text[space] = '.';
        memcpy(text + space + 1, written + space + 2, length - space - 2);
    }
    dt_text number = dt_batch_span(batch, text, length - 1);
    free(text);
    return number;
}

/* A scan inside the list that the text holds; of nothing, if it holds none. */
static dt_scan scan_list(dt_chunk text)
{
    dt_scan scan = dt_scan_of(text);
    return dt_scan_enter(&scan, '[') ? scan : dt_scan_of((dt_chunk){0});
}

static dt_scan scan_raw_list(const dt_batch *raw, dt_text text)
{
    const char *written = dt_batch_spell(raw, text);
    return scan_list((dt_chunk){written, written ? strlen(written) : 0});
}

/* Empty past the end. */
static dt_chunk next_item(dt_scan *list)
{
    return dt_scan_item(list) ? dt_scan_value(list) : (dt_chunk){"", 0};
}

static bool is_nested(dt_chunk dims)
{
    dt_scan list = scan_list(dims);
    return dt_scan_peek(&list) == '[';
}

static bool is_empty(dt_chunk dims)
{
    dt_scan list = scan_list(dims);
    return !dt_scan_item(&list);
}

/* Adds one tensor's list of numbers to `text`, and returns their product, or
 * DT_UNKNOWN if it is no such list. */
static int64_t put_numbers(dt_writer *text, dt_chunk dims)
{
    int64_t product = dims.length > 0 && dims.bytes[0] == '[' ? 1 : DT_UNKNOWN;
    dt_write_array(text, NULL);
    for (dt_scan list = scan_list(dims); product != DT_UNKNOWN && dt_scan_item(&list);) {
        int64_t number = 0;
        if (!dt_scan_number(dt_scan_value(&list), 0, &number) || number < 0)
            product = DT_UNKNOWN;
        else if (__builtin_mul_overflow(product, number, &product))
            product = INT64_MAX;
        dt_write_integer(text, NULL, number);
    }
    dt_write_array_end(text);
    return product;
}

typedef struct {
    int64_t tensors, elements; /* both DT_UNKNOWN if the text is not sound */
} extent;

/* The same for a tensor or a list of tensors. */
static extent put_tensors(dt_writer *text, dt_chunk dims)
{
    bool is_list = is_nested(dims);
    dt_scan list = scan_list(dims);
    extent sum = {0};
    while (is_list ? dt_scan_item(&list) : sum.tensors == 0) {
        int64_t elements = put_numbers(text, is_list ? dt_scan_value(&list) : dims);
        if (elements == DT_UNKNOWN)
            return (extent){DT_UNKNOWN, DT_UNKNOWN};
        sum.tensors++;
        if (__builtin_add_overflow(sum.elements, elements, &sum.elements))
            sum.elements = INT64_MAX;
    }
    return sum;
}

/* The dtype that an entry of "Input type" names. "int" is a tensor's and "Int" a number's. */
static const dt_dtype *tensor_dtype(dt_chunk type)
{
    char name[48] = "";
    if (type.length == 0 || type.length >= sizeof name ||
        (type.bytes[0] >= 'A' && type.bytes[0] <= 'Z'))
        return NULL;
    memcpy(name, type.bytes, type.length);
    return dt_dtype_find_alias(name);
}

typedef struct {
    dt_writer shapes, strides, dtypes;
    dt_arena *arena;
    int64_t tensors;
    bool lacks_shapes, lacks_strides, has_opaque_list;
} tensor_lists;

static void add_argument(tensor_lists *lists, dt_chunk dims, dt_chunk strides, dt_chunk type)
{
    const dt_dtype *dtype = tensor_dtype(type);
    if (!dtype && is_empty(dims)) {
        /* Old versions leave out the members of every list, and new ones those of long lists. */
        lists->lacks_shapes |= dt_scan_is(type, "TensorList");
        lists->has_opaque_list |= dt_scan_is(type, "GenericList");
        return;
    }
    int64_t tensors = put_tensors(&lists->shapes, dims).tensors;
    lists->lacks_shapes |= tensors == DT_UNKNOWN;
    lists->lacks_strides |= put_tensors(&lists->strides, strides).tensors != tensors ||
                            is_empty(strides) != is_empty(dims);
    if (dtype)
        type = (dt_chunk){dtype->name, strlen(dtype->name)};
    else if (is_nested(dims))
        type.length = 0;
    for (int64_t i = 0; i < tensors; i++, lists->tensors++)
        put_string(&lists->dtypes, type, lists->arena);
}

static void convert_tensors(const dt_batch *raw, const dt_signature *written, dt_batch *batch,
                            dt_arena *arena, dt_signature *out)
{
    tensor_lists lists = {.arena = arena};
    start_list(&lists.shapes);
    start_list(&lists.strides);
    start_list(&lists.dtypes);
    dt_scan dims = scan_raw_list(raw, written->shapes);
    dt_scan strides = scan_raw_list(raw, written->strides);
    dt_scan types = scan_raw_list(raw, written->dtypes);
    while (dt_scan_item(&dims))
        add_argument(&lists, dt_scan_value(&dims), next_item(&strides),
                     dt_scan_unquote(next_item(&types)));
    /* Calls whose shapes are partly missing must not pass for equal calls. */
    bool has_shapes =
        !dims.fault && !lists.lacks_shapes && (lists.tensors > 0 || !lists.has_opaque_list);
    out->shapes = finish_list(&lists.shapes, has_shapes, arena, batch);
    out->strides = finish_list(
        &lists.strides, has_shapes && written->strides && !lists.lacks_strides, arena, batch);
    out->dtypes = finish_list(&lists.dtypes, has_shapes && written->dtypes, arena, batch);
}

uint32_t dt_canonical_signature(const dt_batch *raw, uint32_t signature, dt_batch *batch)
{
    const dt_signature *written = &raw->signatures.items[signature];
    dt_signature out = {.name = dt_canonical_name(raw, written->name, batch)};
    dt_arena arena = {0};
    if (written->shapes)
        convert_tensors(raw, written, batch, &arena, &out);
    if (written->arguments) {
        dt_writer text;
        start_list(&text);
        dt_scan list = scan_raw_list(raw, written->arguments);
        while (dt_scan_item(&list))
            put_string(&text, dt_scan_unquote(dt_scan_value(&list)), &arena);
        out.arguments = finish_list(&text, !list.fault, &arena, batch);
    }
    batch->failed |= arena.failed;
    dt_arena_free(&arena);
    return dt_batch_add_signature(batch, &out);
}

dt_argument_size dt_measure_argument(const dt_batch *raw, uint32_t signature, int position)
{
    const dt_signature *written = &raw->signatures.items[signature];
    dt_scan all_dims = scan_raw_list(raw, written->shapes);
    dt_scan all_types = scan_raw_list(raw, written->dtypes);
    dt_chunk dims = {0}, type = {0};
    for (int i = 0; i <= position; i++) {
        dims = next_item(&all_dims);
        type = dt_scan_unquote(next_item(&all_types));
    }
    const dt_dtype *dtype = tensor_dtype(type);
    if (!dtype && is_empty(dims))
        return (dt_argument_size){DT_UNKNOWN, NULL};
    return (dt_argument_size){put_tensors(&(dt_writer){0}, dims).elements, dtype};
}
