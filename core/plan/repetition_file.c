/* Reads and writes the members that a template's plan has in place of "order". A run names its
 * action by how far back that started, which is a small number however long the step is. */
#include "core/plan/repetition.h"

#include <inttypes.h>

static dt_status get_list(const dt_json *object, const char *key, const dt_json **out,
                          dt_error *err)
{
    *out = dt_json_get(object, key);
    if (dt_json_is(*out, DT_JSON_ARRAY))
        return DT_OK;
    return DT_BAD_INPUT(err, "\"%s\" must be a list, but is %s", key, dt_json_describe(*out));
}

static dt_status get_pairs(const dt_json *object, const char *key, const dt_json **out,
                           dt_error *err)
{
    DT_TRY(get_list(object, key, out, err));
    return (*out)->count % 2 ? DT_BAD_INPUT(err, "\"%s\" must hold pairs of numbers", key) : DT_OK;
}

/* Reads item `k` of the list `key`, which is `what` and below `end`. */
static dt_status read_below(const dt_json *list, const char *key, uint32_t k, const char *what,
                            uint32_t end, uint32_t *out, dt_error *err)
{
    int64_t value = 0;
    if (!dt_json_integer(&list->items[k], &value) || value < 0 || value >= end)
        return DT_BAD_INPUT(err, "%s[%" PRIu32 "]: expected %s below %" PRIu32 ", but found %s",
                            key, k, what, end, dt_json_describe(&list->items[k]));
    *out = (uint32_t)value;
    return DT_OK;
}

static dt_status read_sequence(const dt_json *list, const dt_graph *graph, uint32_t *nodes,
                               dt_error *err)
{
    for (uint32_t k = 0; k < list->count; k++) {
        DT_TRY(read_below(list, "nodes", k, "a node's index", graph->node_count, &nodes[k], err));
        if (graph->nodes[nodes[k]].is_input)
            return DT_BAD_INPUT(err, "node '%s' is an input, which no order lists",
                                graph->nodes[nodes[k]].name);
    }
    return DT_OK;
}

static dt_status read_sequences(const dt_json *object, const dt_graph *graph, dt_arena *arena,
                                dt_compact_order *out, dt_error *err)
{
    const dt_json *list = NULL;
    DT_TRY(get_list(object, "sequences", &list, err));
    uint32_t *starts = DT_NEW(arena, uint32_t, (size_t)list->count + 1);
    if (!starts)
        return DT_NO_MEMORY(err);
    for (uint32_t k = 0; k < list->count; k++) {
        if (!dt_json_is(&list->items[k], DT_JSON_ARRAY))
            return DT_BAD_INPUT(err, "sequences[%" PRIu32 "] must be a list, but is %s", k,
                                dt_json_describe(&list->items[k]));
        starts[k + 1] = starts[k] + list->items[k].count;
    }
    out->sequences = (dt_lists){starts, DT_NEW(arena, uint32_t, starts[list->count])};
    out->sequence_count = list->count;
    dt_status status = out->sequences.items ? DT_OK : DT_NO_MEMORY(err);
    for (uint32_t k = 0; k < list->count && status == DT_OK; k++) {
        status = read_sequence(&list->items[k], graph, out->sequences.items + starts[k], err);
        if (status != DT_OK)
            dt_error_prefix(err, "sequences[%" PRIu32 "]", k);
    }
    return status;
}

static dt_status read_actions(const dt_json *object, uint32_t microbatches, dt_arena *arena,
                              dt_compact_order *out, dt_error *err)
{
    const dt_json *list = NULL;
    DT_TRY(get_pairs(object, "actions", &list, err));
    out->action_count = list->count / 2;
    if (!(out->actions = DT_NEW(arena, dt_order_action, out->action_count)))
        return DT_NO_MEMORY(err);
    for (uint32_t k = 0; k < list->count; k += 2) {
        dt_order_action *it = &out->actions[k / 2];
        DT_TRY(read_below(list, "actions", k, "a sequence's index", out->sequence_count,
                          &it->sequence, err));
        DT_TRY(read_below(list, "actions", k + 1, "a microbatch's number", microbatches,
                          &it->microbatch, err));
    }
    return DT_OK;
}

static dt_status read_runs(const dt_json *object, dt_arena *arena, dt_compact_order *out,
                           dt_error *err)
{
    const dt_json *list = NULL;
    DT_TRY(get_pairs(object, "runs", &list, err));
    out->run_count = list->count / 2;
    if (!(out->runs = DT_NEW(arena, dt_order_run, out->run_count)))
        return DT_NO_MEMORY(err);
    for (uint32_t k = 0, started = 0, back = 0; k < list->count; k += 2) {
        dt_order_run *it = &out->runs[k / 2];
        DT_TRY(read_below(list, "runs", k, "a distance back", started + 1, &back, err));
        DT_TRY(read_below(list, "runs", k + 1, "a count", DT_MAX_COPIES, &it->count, err));
        it->action = started - back;
        if (back == 0 && started++ == out->action_count)
            return DT_BAD_INPUT(err, "runs[%" PRIu32 "]: there is no further action to start", k);
    }
    return DT_OK;
}

static dt_status read_order(const dt_json *plan, const char *key, const dt_graph *graph,
                            uint32_t microbatches, dt_arena *arena, dt_compact_order *out,
                            dt_error *err)
{
    const dt_json *object = dt_json_get(plan, key);
    if (!dt_json_is(object, DT_JSON_OBJECT))
        return DT_BAD_INPUT(err, "\"%s\" must be an object, but is %s", key,
                            dt_json_describe(object));
    dt_status status = read_sequences(object, graph, arena, out, err);
    if (status == DT_OK)
        status = read_actions(object, microbatches, arena, out, err);
    if (status == DT_OK)
        status = read_runs(object, arena, out, err);
    if (status != DT_OK)
        dt_error_prefix(err, "%s", key);
    return status;
}

static dt_status read_accumulators(const dt_json *plan, const dt_graph *graph, dt_repetition *it,
                                   dt_error *err)
{
    const dt_json *list = NULL;
    DT_TRY(get_list(plan, "accumulators", &list, err));
    for (uint32_t k = 0, node = 0; k < list->count; k++) {
        DT_TRY(
            read_below(list, "accumulators", k, "a node's index", graph->node_count, &node, err));
        it->kinds[node] = DT_ACCUMULATES;
    }
    return DT_OK;
}

dt_status dt_repetition_read(const dt_json *plan, dt_graph *graph, int64_t *room, dt_arena *arena,
                             dt_repetition **out, dt_error *err)
{
    const dt_json *field = dt_json_get(plan, "microbatches");
    int64_t count = 0;
    if (!dt_json_integer(field, &count) || count < 1)
        return DT_BAD_INPUT(err, "\"microbatches\" must be a whole number from 1, but is %s",
                            dt_json_describe(field));
    dt_repetition *it = NULL;
    DT_TRY(dt_repetition_start(graph, count, arena, &it, err));
    if ((*room -= count * graph->node_count) < 0)
        return DT_BAD_INPUT(err, "the plans' nodes times the microbatches pass the limit of %d",
                            DT_MAX_COPIES);
    DT_TRY(read_accumulators(plan, graph, it, err));
    DT_TRY(read_order(plan, "compact_order", graph, it->microbatch_count, arena, &it->order, err));
    DT_TRY(read_order(plan, "compact_input_order", graph, it->microbatch_count, arena,
                      &it->input_order, err));
    /* This keeps a tiny file from asking for much memory. */
    if (count > dt_max(it->input_order.action_count, 1))
        return DT_BAD_INPUT(err, "there are %" PRId64 " microbatches, but only %" PRIu32 " actions",
                            count, it->input_order.action_count);
    DT_TRY(dt_repetition_finish(graph, it, arena, err));
    *out = it;
    return DT_OK;
}

static void write_order(const char *key, const dt_compact_order *order, dt_writer *writer)
{
    dt_write_line(writer);
    dt_write_object(writer, key);
    dt_write_array(writer, "sequences");
    for (uint32_t k = 0; k < order->sequence_count; k++) {
        dt_write_array(writer, NULL);
        DT_EACH (node, order->sequences, k)
            dt_write_integer(writer, NULL, *node);
        dt_write_array_end(writer);
    }
    dt_write_array_end(writer);
    dt_write_line(writer);
    dt_write_array(writer, "actions");
    for (uint32_t k = 0; k < order->action_count; k++) {
        dt_write_integer(writer, NULL, order->actions[k].sequence);
        dt_write_integer(writer, NULL, order->actions[k].microbatch);
    }
    dt_write_array_end(writer);
    dt_write_line(writer);
    dt_write_array(writer, "runs");
    for (uint32_t k = 0, started = 0; k < order->run_count; k++) {
        dt_write_integer(writer, NULL, started - order->runs[k].action);
        dt_write_integer(writer, NULL, order->runs[k].count);
        started += order->runs[k].action == started;
    }
    dt_write_array_end(writer);
    dt_write_object_end(writer);
}

void dt_repetition_write(const dt_graph *graph, const dt_repetition *it, dt_writer *writer)
{
    dt_write_integer(writer, "microbatches", it->microbatch_count);
    dt_write_array(writer, "accumulators");
    for (uint32_t i = 0; i < graph->node_count; i++)
        if (it->kinds[i] == DT_ACCUMULATES)
            dt_write_integer(writer, NULL, i);
    dt_write_array_end(writer);
    write_order("compact_order", &it->order, writer);
    write_order("compact_input_order", &it->input_order, writer);
}
