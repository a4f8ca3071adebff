/* The orders here list copies, as in repetition.h. In an ordinary graph, those are its nodes. */
#include "core/plan/validate.h"

#include "core/base/number.h"

#include <inttypes.h>

typedef struct {
    const dt_graph *graph;
    const dt_repetition *repetition; /* NULL for an ordinary graph */
    const uint32_t *order;
    size_t length;
    uint32_t *place; /* by copy, from 1; 0 for inputs */
    dt_arena *arena;
} checker;

static const dt_node *node_of(const checker *c, uint32_t copy)
{
    return &c->graph->nodes[dt_copy_node(c->repetition, copy)];
}

static dt_node_name name_of(const checker *c, uint32_t copy)
{
    return dt_copy_name(c->graph, c->repetition, copy);
}

/* The graph's own order. */
static uint32_t own_length(const checker *c)
{
    return c->repetition ? c->repetition->input_order.length : c->graph->node_count;
}

static uint32_t own_copy(const checker *c, uint32_t position)
{
    return c->repetition ? c->repetition->input_order.copies[position] : position;
}

/* The copy of a storage that `user` has to do with. */
static size_t storage_for(const checker *c, uint32_t user, uint32_t storage)
{
    return dt_storage_copy(c->graph, c->repetition, storage,
                           dt_copy_microbatch(c->repetition, user));
}

static dt_status check_none_missing(const checker *c, dt_error *err)
{
    uint32_t missing_count = 0;
    uint32_t missing = DT_NONE;
    for (uint32_t m = c->repetition ? c->repetition->microbatch_count : 1; m-- > 0;)
        for (uint32_t i = c->graph->node_count; i-- > 0;) {
            uint32_t copy = dt_copy_of(c->repetition, i, m);
            if (c->graph->nodes[i].is_input) {
                c->place[copy] = 0;
            } else if (!c->place[copy] && m < dt_copy_count(c->repetition, i)) {
                missing = copy;
                missing_count++;
            }
        }
    if (missing_count == 0)
        return DT_OK;
    dt_status status =
        DT_BAD_INPUT(err, "node '%s' is missing from the order", name_of(c, missing).text);
    if (missing_count > 1)
        dt_error_append(err, ", with %" PRIu32 " more", missing_count - 1);
    return status;
}

static dt_status check_membership(const checker *c, dt_error *err)
{
    for (size_t position = 0; position < c->length; position++) {
        uint32_t i = c->order[position];
        if (dt_copy_node(c->repetition, i) >= c->graph->node_count)
            return DT_BAD_INPUT(err,
                                "entry %zu of the order is node %" PRIu32 ", but the graph "
                                "has %" PRIu32,
                                position + 1, i, c->graph->node_count);
        if (c->place[i])
            return DT_BAD_INPUT(err,
                                "node '%s' is repeated: entries %" PRIu32 " and %zu of the order",
                                name_of(c, i).text, c->place[i], position + 1);
        c->place[i] = (uint32_t)position + 1;
    }
    return check_none_missing(c, err);
}

static dt_status check_dependencies(const checker *c, dt_error *err)
{
    for (size_t position = 0; position < c->length; position++) {
        uint32_t i = c->order[position];
        const dt_node *node = node_of(c, i);
        for (uint32_t k = 0; k < node->need_count; k++) {
            uint32_t need = dt_copy_target(c->graph, c->repetition, i, node->needs[k]);
            if (c->place[need] > position)
                return DT_BAD_INPUT(
                    err, "node '%s' (entry %zu) comes before '%s' (entry %" PRIu32 "), which it %s",
                    name_of(c, i).text, position + 1, name_of(c, need).text, c->place[need],
                    k < node->input_count ? "reads" : "must follow");
        }
    }
    return DT_OK;
}

/* Walks the graph's own order, with the last fence and the latest-placed communication so far. */
static dt_status check_fences(const checker *c, dt_error *err)
{
    uint32_t fence = DT_NONE;
    uint32_t latest = DT_NONE;
    for (uint32_t position = 0; position < own_length(c); position++) {
        uint32_t i = own_copy(c, position);
        const dt_node *node = node_of(c, i);
        if (!node->is_fence && node->group == DT_NONE && node->awaits == DT_NONE)
            continue;
        uint32_t rival = node->is_fence ? latest : fence;
        if (rival != DT_NONE && c->place[rival] > c->place[i])
            return DT_BAD_INPUT(
                err,
                "node '%s' has moved in front of '%s'; '%s' may have hidden effects, "
                "such as a barrier, so it keeps its place among the collectives",
                name_of(c, i).text, name_of(c, rival).text,
                name_of(c, node->is_fence ? i : rival).text);
        if (latest == DT_NONE || c->place[i] > c->place[latest])
            latest = i;
        fence = node->is_fence ? i : fence;
    }
    return DT_OK;
}

/* By copy, for each non-blocking copy to the host: the first position behind it in the order at
 * which the host waits. NULL when out of memory. */
static uint32_t *find_completions(const checker *c, const uint8_t *syncs, bool in_own_order)
{
    uint32_t *completion = DT_NEW(c->arena, uint32_t, dt_copy_span(c->graph, c->repetition));
    uint32_t next = DT_NONE;
    for (uint32_t position = in_own_order ? own_length(c) : (uint32_t)c->length;
         completion && position-- > 0;) {
        uint32_t i = in_own_order ? own_copy(c, position) : c->order[position];
        completion[i] = next;
        if (syncs[dt_copy_node(c->repetition, i)] == DT_SYNC_BLOCKING)
            next = position;
    }
    return completion;
}

/* By node, a dt_host_sync. NULL if no node is a non-blocking copy, or when out of memory. */
static const uint8_t *list_syncs(const checker *c)
{
    uint8_t *syncs = DT_NEW(c->arena, uint8_t, c->graph->node_count);
    bool has_copy = false;
    for (uint32_t i = 0; syncs && i < c->graph->node_count; i++) {
        dt_host_sync sync = dt_node_host_sync(c->graph, i);
        bool may_block = c->graph->nodes[i].is_fence && sync != DT_SYNC_ASYNC_COPY;
        syncs[i] = (uint8_t)(may_block ? DT_SYNC_BLOCKING : sync);
        has_copy |= sync == DT_SYNC_ASYNC_COPY;
    }
    return has_copy ? syncs : NULL;
}

static dt_early_read find_early_read(const checker *c)
{
    const dt_graph *graph = c->graph;
    const uint8_t *syncs = list_syncs(c);
    if (!syncs)
        return (dt_early_read){DT_NONE, DT_NONE};
    const uint32_t *was_completed_at = find_completions(c, syncs, true);
    const uint32_t *is_completed_at = find_completions(c, syncs, false);
    uint32_t *last_copy_into = /* plus one */
        DT_NEW(c->arena, uint32_t, dt_storage_span(graph, c->repetition));
    for (uint32_t position = 0; !c->arena->failed && position < own_length(c); position++) {
        uint32_t i = own_copy(c, position);
        const dt_node *node = node_of(c, i);
        /* A view that allocates is a copy, and reads like any other node. */
        bool only_views = dt_node_kind(graph, node) == DT_OP_VIEW &&
                          (node->output_count == 0 || node->outputs[0].view_of != DT_NONE);
        for (uint32_t k = 0; k < node->input_count && !only_views; k++) {
            const dt_node *input = &graph->nodes[node->needs[k]];
            uint32_t storage = input->output_count ? input->outputs[0].storage : DT_NONE;
            uint32_t copy =
                storage == DT_NONE ? DT_NONE : last_copy_into[storage_for(c, i, storage)] - 1;
            if (copy != DT_NONE && was_completed_at[copy] < position &&
                is_completed_at[copy] >= c->place[i])
                return (dt_early_read){i, copy};
        }
        if (syncs[dt_copy_node(c->repetition, i)] == DT_SYNC_ASYNC_COPY)
            last_copy_into[storage_for(c, i, node->outputs[0].storage)] = i + 1;
    }
    return (dt_early_read){DT_NONE, DT_NONE};
}

static void extend(uint32_t *last_place, uint32_t place)
{
    *last_place = place > *last_place ? place : *last_place;
}

/* A temporary's sources are needed for as long as it is. */
static void note_use(const checker *c, uint32_t user, uint32_t s, uint32_t *last_place)
{
    const dt_storage *storage = &c->graph->storages[s];
    extend(&last_place[storage_for(c, user, s)], c->place[user]);
    for (uint32_t k = 0; k < storage->source_count; k++)
        extend(&last_place[storage_for(c, user, storage->sources[k].storage)], c->place[user]);
}

static void note_reads(const checker *c, const dt_node *reader, uint32_t user, uint32_t *last_place)
{
    for (uint32_t k = 0; k < reader->input_count; k++) {
        const dt_node *input = &c->graph->nodes[reader->needs[k]];
        for (uint32_t output = 0; output < input->holder_count; output++)
            if (input->outputs[output].storage != DT_NONE)
                note_use(c, user, input->outputs[output].storage, last_place);
    }
}

/* Each storage covers a range of places; the peak is the most bytes that cover any one. */
static dt_status check_memory(const checker *c, int64_t limit_bytes, dt_error *err)
{
    const dt_graph *graph = c->graph;
    uint32_t *last_place = DT_NEW(c->arena, uint32_t, dt_storage_span(graph, c->repetition));
    int64_t *change_bytes = DT_NEW(c->arena, int64_t, c->length + 2);
    if (c->arena->failed)
        return DT_NO_MEMORY(err);
    for (const uint32_t *i = c->order; i < c->order + c->length; i++) {
        const dt_node *node = node_of(c, *i);
        note_reads(c, node, *i, last_place);
        if (node->awaits != DT_NONE)
            note_reads(c, &graph->nodes[node->awaits], *i, last_place);
    }
    for (uint32_t s = 0; s < graph->storage_count; s++)
        for (uint32_t m = 0; m < dt_copy_count(c->repetition, graph->storages[s].owner); m++)
            note_use(c, dt_copy_of(c->repetition, graph->storages[s].owner, m), s, last_place);
    for (uint32_t s = 0; s < graph->storage_count; s++) {
        const dt_storage *storage = &graph->storages[s];
        for (uint32_t m = 0; m < dt_copy_count(c->repetition, storage->owner); m++) {
            uint32_t owner = dt_copy_of(c->repetition, storage->owner, m);
            uint32_t last = last_place[storage_for(c, owner, s)];
            change_bytes[c->place[owner]] += storage->size_bytes;
            if (!storage->is_kept && last > 0)
                change_bytes[last + 1] -= storage->size_bytes;
        }
    }
    int64_t live_bytes = 0;
    for (size_t place = 0; place <= c->length; place++) {
        live_bytes += change_bytes[place];
        if (live_bytes <= limit_bytes)
            continue;
        dt_status status =
            DT_FAIL(err, DT_ERR_INFEASIBLE,
                    "%" PRId64 " bytes are live at entry %zu, over the limit of %" PRId64,
                    live_bytes, place, limit_bytes);
        if (c->repetition && place > 0)
            dt_error_append(err, "; that is node '%s'", name_of(c, c->order[place - 1]).text);
        return status;
    }
    return DT_OK;
}

static dt_status check_sequence(checker *c, dt_error *err)
{
    c->place = DT_NEW(c->arena, uint32_t, dt_copy_span(c->graph, c->repetition));
    if (!c->place)
        return DT_NO_MEMORY(err);
    DT_TRY(check_membership(c, err));
    return check_dependencies(c, err);
}

static dt_status check_all(checker *c, int64_t limit_bytes, dt_early_read *early_read,
                           dt_error *err)
{
    DT_TRY(check_sequence(c, err));
    DT_TRY(check_fences(c, err));
    dt_early_read found = find_early_read(c);
    if (early_read)
        *early_read = found;
    else if (found.reader != DT_NONE)
        return DT_BAD_INPUT(err, "node '%s' reads the non-blocking copy '%s' before it is complete",
                            name_of(c, found.reader).text, name_of(c, found.copy).text);
    return check_memory(c, limit_bytes, err);
}

static dt_status validate(checker c, int64_t limit_bytes, dt_early_read *early_read, dt_error *err)
{
    dt_arena arena = {0};
    c.arena = &arena;
    dt_status status = check_all(&c, limit_bytes, early_read, err);
    dt_arena_free(&arena);
    return status;
}

dt_status dt_validate(const dt_graph *graph, const uint32_t *order, size_t length,
                      int64_t limit_bytes, dt_early_read *early_read, dt_error *err)
{
    return validate((checker){graph, .order = order, .length = length}, limit_bytes, early_read,
                    err);
}

dt_status dt_validate_compact(const dt_graph *graph, const dt_repetition *repetition,
                              int64_t limit_bytes, dt_early_read *early_read, dt_error *err)
{
    const dt_compact_order *order = &repetition->order;
    return validate((checker){graph, repetition, order->copies, .length = order->length},
                    limit_bytes, early_read, err);
}

dt_status dt_validate_input_order(const dt_graph *graph, const dt_repetition *repetition,
                                  dt_error *err)
{
    dt_arena arena = {0};
    const dt_compact_order *order = &repetition->input_order;
    checker c = {graph, repetition, order->copies, order->length, .arena = &arena};
    dt_status status = check_sequence(&c, err);
    dt_arena_free(&arena);
    if (status != DT_OK)
        dt_error_prefix(err, "the input order");
    return status;
}
