#include "core/plan/order.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { MAX_LINE_BYTES = 4 * DT_MAX_NAME_BYTES, MAX_LINES = 4 * DT_MAX_NODES };

static dt_status append(dt_order *order, uint32_t node, dt_error *err)
{
    if (!DT_RESERVE(order->nodes, order->capacity, order->length + 1))
        return DT_NO_MEMORY(err);
    order->nodes[order->length++] = node;
    return DT_OK;
}

dt_status dt_order_read_limit(const dt_json *root, int64_t *limit_bytes, dt_error *err)
{
    const dt_json *limit = dt_json_get(root, "memory_limit_bytes");
    *limit_bytes = -1;
    if (limit && (!dt_json_integer(limit, limit_bytes) || *limit_bytes < 0))
        return DT_BAD_INPUT(err, "\"memory_limit_bytes\" must be a number of bytes, but is %s",
                            dt_json_describe(limit));
    return DT_OK;
}

dt_status dt_order_from_json(const dt_json *root, const dt_graph *graph, dt_order *order,
                             dt_error *err)
{
    const char *format = dt_json_string(dt_json_get(root, "format"));
    if (format && strcasecmp(format, DT_GRAPH_FORMAT) == 0)
        return DT_BAD_INPUT(err, "this is a graph, not an order or a plan; give GRAPH ORDER, or a "
                                 "plan from 'dovetail schedule -o'");
    if (format)
        DT_TRY(dt_json_check_format(root, DT_PLAN_FORMAT, DT_PLAN_VERSION, err));
    order->is_from_plan = format != NULL;
    DT_TRY(dt_order_read_limit(root, &order->limit_bytes, err));
    const dt_json *list = dt_json_is(root, DT_JSON_ARRAY) ? root : dt_json_get(root, "order");
    if (!dt_json_is(list, DT_JSON_ARRAY))
        return DT_BAD_INPUT(err, "\"order\" must be a list of node names, but is %s",
                            dt_json_describe(list));
    for (uint32_t k = 0; k < list->count; k++) {
        const dt_json *name = &list->items[k];
        if (!dt_json_string(name))
            return DT_BAD_INPUT(err, "order[%" PRIu32 "]: must be a node's name, but is %s", k,
                                dt_json_describe(name));
        uint32_t node = dt_names_find(&graph->node_names, name->text, name->count);
        if (node == DT_NONE)
            return DT_BAD_INPUT(err, "order[%" PRIu32 "]: unknown node '%s'", k, name->text);
        DT_TRY(append(order, node, err));
    }
    return DT_OK;
}

typedef struct {
    const char *text;
    size_t length;
} span;

static span trim(span line, const char *unwanted)
{
    while (line.length && strchr(unwanted, line.text[line.length - 1]))
        line.length--;
    for (; line.length && strchr(unwanted, line.text[0]); line.length--)
        line.text++;
    return line;
}

/* A spreadsheet leaves quotes and empty cells around a name, which this trims from `line`. The
 * exact name is tried first. */
static uint32_t find_node(span *line, const dt_graph *graph)
{
    static const char *const paddings[] = {"", " \t", " \t,;\""};
    uint32_t node = DT_NONE;
    for (size_t k = 0; k < DT_COUNT(paddings) && node == DT_NONE; k++) {
        *line = trim(*line, paddings[k]);
        node = dt_names_find(&graph->node_names, line->text, line->length);
    }
    return node;
}

typedef struct {
    uint32_t rank; /* DT_NONE if headings are only comments */
    bool is_in_heading, is_skipping;
} section;

static uint64_t take_number(span *text)
{
    uint64_t number = 0;
    for (; text->length && *text->text >= '0' && *text->text <= '9'; text->length--)
        number = (number > DT_NONE ? DT_NONE : number * 10) + (uint64_t)(*text->text++ - '0');
    return number;
}

/* False unless the line is a heading. One may go on over several lines. */
static bool read_heading(span line, section *current)
{
    size_t length = strlen(DT_ORDER_HEADING);
    line = trim(line, " \t,;\"");
    if (line.length <= length || strncasecmp(line.text, DT_ORDER_HEADING, length) != 0)
        return false;
    bool is_listed = false;
    for (span list = {line.text + length, line.length - length}; list.length > 0;) {
        size_t before = list.length;
        uint64_t first = take_number(&list);
        uint64_t last = first;
        if (list.length == before)
            return false;
        if (list.length > 1 && *list.text == '-') {
            list = (span){list.text + 1, list.length - 1};
            last = take_number(&list);
        }
        is_listed |= first <= current->rank && current->rank <= last;
        list = trim(list, " \t,;");
    }
    current->is_skipping = !is_listed && (current->is_skipping || !current->is_in_heading);
    current->is_in_heading = true;
    return true;
}

static dt_status read_line(span line, const dt_graph *graph, section *current, dt_order *order,
                           dt_error *err)
{
    if (memchr(line.text, '\0', line.length))
        return DT_BAD_INPUT(err, "this is not a text file, or is UTF-16 without a byte-order mark");
    uint32_t node = find_node(&line, graph);
    if (node == DT_NONE && current->rank != DT_NONE && read_heading(line, current))
        return DT_OK;
    current->is_in_heading &= line.length == 0;
    if (current->is_skipping)
        return DT_OK;
    if (node != DT_NONE)
        return append(order, node, err);
    if (line.length == 0 || line.text[0] == '#')
        return DT_OK;
    return DT_BAD_INPUT(err, "unknown node '%.*s'%s", (int)line.length, line.text,
                        order->length ? "" : "; an order has one name a line, and no heading");
}

static dt_status read_lines(dt_input *input, const dt_graph *graph, section current,
                            dt_order *order, int64_t *line_number, dt_error *err)
{
    char line[MAX_LINE_BYTES];
    size_t length = 0;
    char previous = '\0';
    for (dt_chunk chunk = {"", 1}; chunk.length > 0;) {
        DT_TRY(dt_input_next(input, &chunk, err));
        for (size_t at = 0; at < chunk.length; previous = chunk.bytes[at++]) {
            char c = chunk.bytes[at];
            if (c != '\n' && c != '\r') {
                if (length == sizeof line)
                    return DT_BAD_INPUT(err, "longer than the limit of %d bytes", MAX_LINE_BYTES);
                line[length++] = c;
            } else if (c == '\r' || previous != '\r') {
                DT_TRY(read_line((span){line, length}, graph, &current, order, err));
                length = 0;
                if (++*line_number > MAX_LINES)
                    return DT_BAD_INPUT(err, "more than the limit of %d lines", MAX_LINES);
            }
        }
    }
    return read_line((span){line, length}, graph, &current, order, err);
}

/* A node's name may start with a bracket too, so the first line is looked up. */
static bool is_json(dt_chunk start, const dt_graph *graph)
{
    span text = trim((span){start.bytes, start.length}, "\r\n");
    span line = {text.text, 0};
    while (line.length < text.length && !strchr("\r\n", text.text[line.length]))
        line.length++;
    text = trim(text, " \t\r\n");
    return text.length > 0 && strchr("{[", text.text[0]) && find_node(&line, graph) == DT_NONE;
}

static dt_status skip_node(void *context, const dt_json *value, dt_error *err)
{
    (void)context;
    (void)value;
    (void)err;
    return DT_OK;
}

static dt_status read_order(dt_input *input, const dt_graph *graph, uint32_t rank, dt_order *order,
                            dt_error *err)
{
    dt_chunk start;
    DT_TRY(dt_input_peek(input, &start, err));
    dt_status status;
    if (is_json(start, graph)) {
        const dt_json_stream nodes = {.key = "nodes", .element = skip_node};
        dt_arena arena = {0};
        dt_json root;
        status = dt_json_read(input, &nodes, &arena, &root, err);
        if (status == DT_OK)
            status = dt_order_from_json(&root, graph, order, err);
        dt_arena_free(&arena);
        return status;
    }
    int64_t line_number = 1;
    order->limit_bytes = -1;
    status = read_lines(input, graph, (section){.rank = rank}, order, &line_number, err);
    if (status != DT_OK)
        dt_error_prefix(err, "line %" PRId64, line_number);
    return status;
}

dt_status dt_order_read(const char *path, const dt_graph *graph, dt_order *order, dt_error *err)
{
    return dt_order_read_rank(path, graph, DT_NONE, order, err);
}

dt_status dt_order_read_rank(const char *path, const dt_graph *graph, uint32_t rank,
                             dt_order *order, dt_error *err)
{
    dt_input *input = NULL;
    dt_status status = dt_input_open(path, &input, err);
    if (status == DT_OK)
        status = read_order(input, graph, rank, order, err);
    dt_input_close(input);
    if (status != DT_OK)
        dt_error_prefix(err, "%s", path);
    return status;
}

void dt_order_free(dt_order *order)
{
    free(order->nodes);
    *order = (dt_order){0};
}

dt_status dt_order_write(const dt_graph *graph, const uint32_t *nodes, size_t length,
                         dt_output *output, dt_error *err)
{
    for (size_t position = 0; position < length; position++)
        if (strpbrk(graph->nodes[nodes[position]].name, "\r\n"))
            return DT_BAD_INPUT(err,
                                "%s: nodes[%" PRIu32 "]: a name with a line break cannot go in an "
                                "order file; write a plan instead",
                                graph->path, nodes[position]);
    for (size_t position = 0; position < length; position++) {
        dt_output_text(output, graph->nodes[nodes[position]].name);
        dt_output_text(output, "\n");
    }
    return DT_OK;
}
