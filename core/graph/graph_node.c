/* Reads one node of a graph file. */
#include "core/graph/graph_build.h"

#include "core/base/number.h"
#include "core/graph/origins.h"
#include "core/io/text.h"

#include <inttypes.h>
#include <string.h>

/* The fields of a node and of a tensor, in the order in which dovetail writes them. */
enum { NAME, OP, INPUTS, AFTER, OUTPUTS, ATTRS, GROUP, KEEP, EAGER, STORED, COST, ORIGIN, WIRE };
static const char *const node_keys[] = {
    [NAME] = "name",       [OP] = "op",         [INPUTS] = "inputs", [AFTER] = "after",
    [OUTPUTS] = "outputs", [ATTRS] = "attrs",   [GROUP] = "group",   [KEEP] = "keep",
    [EAGER] = "eager",     [STORED] = "stored", [COST] = "cost_us",  [ORIGIN] = "cost_origin",
    [WIRE] = "wire_us"};
enum { DTYPE, SHAPE, STRIDE, VIEW_OF, BYTES };
static const char *const tensor_keys[] = {[DTYPE] = "dtype",
                                          [SHAPE] = "shape",
                                          [STRIDE] = "stride",
                                          [VIEW_OF] = "view_of",
                                          [BYTES] = "bytes"};

static dt_status wrong_type(const char *field, const char *wanted, const dt_json *found,
                            dt_error *err)
{
    return DT_BAD_INPUT(err, "\"%s\" must be %s, but is %s", field, wanted,
                        dt_json_describe(found));
}

static dt_status check_name(const char *field, const dt_json *value, dt_error *err)
{
    if (!dt_json_is(value, DT_JSON_STRING))
        return wrong_type(field, "a string", value, err);
    if (value->count == 0 || value->count > DT_MAX_NAME_BYTES)
        return DT_BAD_INPUT(err, "\"%s\" must have 1 to %d bytes, but has %" PRIu32, field,
                            DT_MAX_NAME_BYTES, value->count);
    if (!dt_json_string(value) || !dt_is_utf8(value->text, value->count))
        return DT_BAD_INPUT(err, "\"%s\" holds a NUL or is not valid UTF-8", field);
    return DT_OK;
}

static dt_status add_name(dt_names *names, const char *field, const dt_json *value, uint32_t *out,
                          dt_error *err)
{
    DT_TRY(check_name(field, value, err));
    *out = dt_names_add(names, value->text, value->count);
    return *out == DT_NONE ? DT_NO_MEMORY(err) : DT_OK;
}

static dt_status refer(dt_graph_builder *builder, const char *name, size_t length, uint32_t *out,
                       dt_error *err)
{
    *out = dt_names_find(&builder->graph->node_names, name, length);
    if (*out != DT_NONE)
        return DT_OK;
    uint32_t number = dt_names_add(&builder->unresolved_names, name, length);
    *out = DT_UNRESOLVED | number;
    return number == DT_NONE ? DT_NO_MEMORY(err) : DT_OK;
}

static dt_status list_length(const dt_json *list, uint32_t *out, dt_error *err)
{
    if (list && list->type != DT_JSON_ARRAY)
        return wrong_type(list->key, "a list", list, err);
    *out = list ? list->count : 0;
    return DT_OK;
}

static dt_status read_references(dt_graph_builder *builder, const dt_json *list, uint32_t *out,
                                 dt_error *err)
{
    for (uint32_t i = 0; list && i < list->count; i++) {
        const dt_json *name = &list->items[i];
        if (!dt_json_string(name))
            return DT_BAD_INPUT(err, "\"%s\" must list node names, but holds %s", list->key,
                                dt_json_describe(name));
        DT_TRY(refer(builder, name->text, name->count, &out[i], err));
    }
    return DT_OK;
}

static dt_status read_needs(dt_graph_builder *builder, const dt_json *inputs, const dt_json *after,
                            dt_node *node, dt_error *err)
{
    DT_TRY(list_length(inputs, &node->input_count, err));
    DT_TRY(list_length(after, &node->need_count, err));
    node->need_count += node->input_count;
    builder->edge_count += node->need_count;
    if (builder->edge_count > DT_MAX_EDGES)
        return DT_BAD_INPUT(err, "the graph has more than the limit of %d edges", DT_MAX_EDGES);
    node->needs = DT_NEW(&builder->graph->arena, uint32_t, node->need_count);
    if (!node->needs)
        return DT_NO_MEMORY(err);
    DT_TRY(read_references(builder, inputs, node->needs, err));
    return read_references(builder, after, node->needs + node->input_count, err);
}

static dt_status read_size(const char *field, const dt_json *value, int64_t *out, dt_error *err)
{
    double approximate = 0;
    if (dt_json_integer(value, out) && *out >= 0 && *out <= DT_MAX_TOTAL_BYTES)
        return DT_OK;
    if (dt_json_double(value, &approximate) && approximate >= (double)DT_MAX_TOTAL_BYTES)
        return DT_BAD_INPUT(err, "the size overflows: \"%s\" holds %s, and the limit is 2^60",
                            field, dt_json_describe(value));
    return DT_BAD_INPUT(err, "\"%s\" takes whole numbers that are not negative, but holds %s",
                        field, dt_json_describe(value));
}

static dt_status read_dimensions(dt_arena *arena, const char *field, const dt_json *list,
                                 const int64_t **out, dt_error *err)
{
    if (!dt_json_is(list, DT_JSON_ARRAY))
        return wrong_type(field, "a list of sizes", list, err);
    if (list->count > DT_MAX_DIMENSIONS)
        return DT_BAD_INPUT(err, "\"%s\" has more than the limit of %d dimensions", field,
                            DT_MAX_DIMENSIONS);
    int64_t *sizes = DT_NEW(arena, int64_t, list->count);
    if (!sizes)
        return DT_NO_MEMORY(err);
    for (uint32_t d = 0; d < list->count; d++)
        DT_TRY(read_size(field, &list->items[d], &sizes[d], err));
    *out = sizes;
    return DT_OK;
}

static dt_status read_layout(dt_arena *arena, const dt_json *const *fields, dt_tensor *tensor,
                             dt_error *err)
{
    const dt_json *shape = fields[SHAPE];
    DT_TRY(read_dimensions(arena, "shape", shape, &tensor->shape, err));
    tensor->rank = shape->count;
    /* Zeros are skipped so that the product of any of the dimensions fits. */
    int64_t size_bytes = tensor->dtype->item_bytes;
    for (uint32_t d = 0; d < tensor->rank; d++)
        if (__builtin_mul_overflow(size_bytes, dt_max(tensor->shape[d], 1), &size_bytes) ||
            size_bytes > DT_MAX_TOTAL_BYTES)
            return DT_BAD_INPUT(err, "the size overflows: the shape needs more than 2^60 bytes");

    const dt_json *stride = fields[STRIDE];
    if (stride)
        DT_TRY(read_dimensions(arena, "stride", stride, &tensor->stride, err));
    if (stride && stride->count != tensor->rank)
        return DT_BAD_INPUT(err, "\"stride\" has %" PRIu32 " entries but \"shape\" has %" PRIu32,
                            stride->count, tensor->rank);
    const dt_json *bytes = fields[BYTES];
    return bytes ? read_size("bytes", bytes, &tensor->stated_bytes, err) : DT_OK;
}

static dt_status read_view(dt_graph_builder *builder, const dt_json *value, dt_tensor *tensor,
                           dt_error *err)
{
    const char *text = dt_json_string(value);
    if (!text)
        return wrong_type("view_of", "a node's name", value, err);
    size_t length = strcspn(text, ":");
    if (text[length] == ':') {
        const char *digits = text + length + 1;
        size_t count = strspn(digits, "0123456789");
        if (count == 0 || count > 9 || digits[count] != '\0')
            return DT_BAD_INPUT(err, "\"view_of\" must be NODE or NODE:NUMBER, but is '%s'", text);
        for (size_t i = 0; i < count; i++)
            tensor->view_of_output = tensor->view_of_output * 10 + (uint32_t)(digits[i] - '0');
    }
    return refer(builder, text, length, &tensor->view_of, err);
}

static dt_status read_tensor(dt_graph_builder *builder, const dt_json *value, dt_tensor *tensor,
                             dt_error *err)
{
    *tensor = (dt_tensor){.stated_bytes = -1, .view_of = DT_NONE, .storage = DT_NONE};
    if (value->type == DT_JSON_NULL)
        return DT_OK;
    if (value->type != DT_JSON_OBJECT)
        return DT_BAD_INPUT(err, "must be an object or null, but is %s", dt_json_describe(value));
    const dt_json *fields[DT_COUNT(tensor_keys)];
    dt_json_get_all(value, tensor_keys, DT_COUNT(tensor_keys), fields);
    const dt_json *dtype = fields[DTYPE];
    if (!dt_json_string(dtype))
        return wrong_type("dtype", "a name such as \"bfloat16\"", dtype, err);
    tensor->dtype = dt_dtype_find(dtype->text);
    if (!tensor->dtype)
        return DT_BAD_INPUT(err, "unknown dtype '%s'; use PyTorch's name, such as bfloat16",
                            dtype->text);
    DT_TRY(read_layout(&builder->graph->arena, fields, tensor, err));
    return fields[VIEW_OF] ? read_view(builder, fields[VIEW_OF], tensor, err) : DT_OK;
}

static dt_status read_outputs(dt_graph_builder *builder, const dt_json *list, dt_node *node,
                              dt_error *err)
{
    DT_TRY(list_length(list, &node->output_count, err));
    builder->tensor_count += node->output_count;
    if (builder->tensor_count > DT_MAX_TENSORS)
        return DT_BAD_INPUT(err, "the graph has more than the limit of %d outputs", DT_MAX_TENSORS);
    node->outputs = DT_NEW(&builder->graph->arena, dt_tensor, node->output_count);
    if (!node->outputs)
        return DT_NO_MEMORY(err);
    for (uint32_t k = 0; list && k < list->count; k++) {
        dt_status status = read_tensor(builder, &list->items[k], &node->outputs[k], err);
        if (status != DT_OK) {
            dt_error_prefix(err, "output %" PRIu32, k);
            return status;
        }
    }
    return DT_OK;
}

static dt_status read_cost(const char *field, const dt_json *value, int64_t *cost_ns, dt_error *err)
{
    dt_decimal cost_us;
    if (!dt_json_is(value, DT_JSON_NUMBER) || !dt_decimal_parse(value->text, &cost_us))
        return wrong_type(field, "a finite number", value, err);
    if (cost_us.negative)
        return DT_BAD_INPUT(err, "\"%s\" is negative: %s", field, dt_json_describe(value));
    if (!dt_decimal_scale(cost_us, 1000, cost_ns, NULL) || *cost_ns > DT_MAX_TOTAL_NS)
        return DT_BAD_INPUT(err, "\"%s\" is %s: not finite, or over the limit of 1e12", field,
                            dt_json_describe(value));
    return DT_OK;
}

static void read_wire(dt_graph_builder *builder, const dt_json *value, dt_node *node)
{
    dt_error *fault = builder->wire_fault.status == DT_OK ? &builder->wire_fault : NULL;
    if (read_cost("wire_us", value, &node->given_wire_ns, fault) == DT_OK)
        return;
    node->given_wire_ns = -1;
    dt_error_prefix(fault, "node '%s'", node->name);
}

static dt_status read_attrs(dt_arena *arena, const dt_json *value, dt_node *node, dt_error *err)
{
    if (value->type != DT_JSON_OBJECT)
        return wrong_type("attrs", "an object", value, err);
    dt_json unnamed = *value;
    unnamed.key = NULL;
    dt_json copy = dt_json_copy(arena, &unnamed);
    node->attrs = dt_arena_copy(arena, &copy, sizeof copy);
    return arena->failed ? DT_NO_MEMORY(err) : DT_OK;
}

dt_status dt_graph_read_switch(const char *field, const dt_json *value, bool *out, dt_error *err)
{
    *out = dt_json_is(value, DT_JSON_TRUE);
    if (value && !*out && value->type != DT_JSON_FALSE)
        return wrong_type(field, "true or false", value, err);
    return DT_OK;
}

static dt_status read_fields(dt_graph_builder *builder, const dt_json *const *fields, dt_node *node,
                             dt_error *err)
{
    dt_graph *graph = builder->graph;
    DT_TRY(add_name(&graph->op_names, "op", fields[OP], &node->op, err));
    DT_TRY(read_needs(builder, fields[INPUTS], fields[AFTER], node, err));
    DT_TRY(read_outputs(builder, fields[OUTPUTS], node, err));
    if (fields[GROUP])
        DT_TRY(add_name(&builder->group_names, "group", fields[GROUP], &node->group, err));
    if (fields[COST]) {
        DT_TRY(read_cost("cost_us", fields[COST], &node->given_ns, err));
        dt_node_read_origin(fields[ORIGIN], node);
    }
    if (node->group != DT_NONE && fields[WIRE])
        read_wire(builder, fields[WIRE], node);
    if (fields[ATTRS])
        DT_TRY(read_attrs(&graph->arena, fields[ATTRS], node, err));
    node->is_stored = dt_json_is(fields[STORED], DT_JSON_TRUE);
    node->is_eager = dt_json_is(fields[EAGER], DT_JSON_TRUE);
    return dt_graph_read_switch("keep", fields[KEEP], &node->keep, err);
}

/* Appends a node that has only its name. */
static dt_status start_node(dt_graph_builder *builder, const dt_json *value,
                            const dt_json *given_name, dt_error *err)
{
    dt_graph *graph = builder->graph;
    if (value->type != DT_JSON_OBJECT)
        return DT_BAD_INPUT(err, "must be an object, but is %s", dt_json_describe(value));
    if (graph->node_count == DT_MAX_NODES)
        return DT_BAD_INPUT(err, "the graph has more than the limit of %d nodes", DT_MAX_NODES);
    uint32_t number = DT_NONE;
    DT_TRY(add_name(&graph->node_names, "name", given_name, &number, err));
    const char *name = graph->node_names.texts[number];
    if (number < graph->node_count)
        return DT_BAD_INPUT(err,
                            "the name '%s' is repeated: it is defined twice, first as "
                            "nodes[%" PRIu32 "]",
                            name, number);
    if (strchr(name, ':'))
        return DT_BAD_INPUT(err, "the name '%s' holds ':', which \"view_of\" reserves", name);
    if (!DT_RESERVE(graph->nodes, builder->node_capacity, number + 1))
        return DT_NO_MEMORY(err);
    graph->nodes[graph->node_count++] = (dt_node){
        .name = name, .given_ns = -1, .given_wire_ns = -1, .group = DT_NONE, .awaits = DT_NONE};
    return DT_OK;
}

dt_status dt_graph_add_node(dt_graph_builder *builder, const dt_json *value, dt_error *err)
{
    uint32_t index = builder->graph->node_count;
    const dt_json *fields[DT_COUNT(node_keys)];
    dt_json_get_all(value, node_keys, DT_COUNT(node_keys), fields);
    dt_status status = start_node(builder, value, fields[NAME], err);
    if (status != DT_OK) {
        dt_error_prefix(err, "nodes[%" PRIu32 "]", index);
        return status;
    }
    dt_node *node = &builder->graph->nodes[index];
    status = read_fields(builder, fields, node, err);
    for (uint32_t k = 0; status == DT_OK && k < node->need_count; k++)
        if (node->needs[k] == index)
            status = DT_BAD_INPUT(err, "a cycle: '%s' -> '%s'", node->name, node->name);
    if (status != DT_OK)
        dt_error_prefix(err, "node '%s'", node->name);
    return status;
}
