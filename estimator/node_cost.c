#include "estimator/node_cost.h"

#include "core/base/keys.h"
#include "core/base/statistics.h"
#include "core/graph/fusion.h"
#include "core/graph/operator_arguments.h"
#include "estimator/evidence.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static const char *collective_name(const dt_operator *op)
{
    if (!op || op->rule != DT_RULE_COLLECTIVE)
        return NULL;
    return op->pattern == DT_ALL_TO_ALL ? "all_to_all" : dt_collective_name(op->name);
}

static dt_collective_call collective_of(const dt_graph *graph, const dt_node *node,
                                        const dt_work *work)
{
    const dt_group *group = &graph->groups[node->group];
    dt_collective_call call = {.name = collective_name(graph->operators[node->op]),
                               .pattern = work->pattern,
                               .dtype = work->dtype ? work->dtype->name : NULL,
                               .bytes = work->bytes,
                               .ranks = group->size,
                               .hosts = group->hosts,
                               .domains = group->domains};
    for (uint32_t k = 0; k < graph->group_count; k++)
        call.needs_span |=
            graph->groups[k].size == group->size && graph->groups[k].hosts != group->hosts;
    return call;
}

/* The key under which a cost is cached: all that it depends on, as a text without NULs. */
typedef struct {
    char bytes[1024];
    size_t length;
    bool is_cut;
} call_key;

static void put_number(call_key *key, uint64_t number)
{
    key->is_cut |= key->length + DT_KEY_BYTES_PER_NUMBER >= sizeof key->bytes;
    if (!key->is_cut)
        key->length += dt_spell_numbers(&(int64_t){(int64_t)number}, 1, key->bytes + key->length);
}

static void put_text(call_key *key, const char *text)
{
    size_t length = text ? strlen(text) : 0;
    put_number(key, length);
    key->is_cut |= key->length + length > sizeof key->bytes;
    if (key->is_cut || length == 0)
        return;
    memcpy(key->bytes + key->length, text, length);
    key->length += length;
}

static void put_real(call_key *key, double value)
{
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    put_number(key, bits);
}

static void put_tensor(call_key *key, const dt_tensor *tensor)
{
    put_text(key, tensor->dtype->name);
    put_number(key, 2U * tensor->rank + (tensor->stride != NULL));
    for (uint32_t d = 0; d < tensor->rank; d++) {
        put_number(key, (uint64_t)tensor->shape[d]);
        if (tensor->stride)
            put_number(key, (uint64_t)tensor->stride[d]);
    }
}

/* NOLINTNEXTLINE(misc-no-recursion): the reader of JSON limits the depth */
static void put_value(call_key *key, const dt_json *value)
{
    put_text(key, value->key);
    put_number(key, value->type);
    if (value->type == DT_JSON_NUMBER || value->type == DT_JSON_STRING) {
        put_text(key, value->text);
    } else if (value->type == DT_JSON_ARRAY || value->type == DT_JSON_OBJECT) {
        put_number(key, value->count);
        for (uint32_t k = 0; k < value->count && !key->is_cut; k++)
            put_value(key, &value->items[k]);
    }
}

static void put_call(call_key *key, const dt_invocation *call)
{
    put_real(key, call->work.flops);
    put_real(key, call->work.bytes);
    put_number(key, call->work.sync);
    put_number(key, 2U * call->operand_count + (call->result != NULL));
    for (uint32_t k = 0; k < call->operand_count && !key->is_cut; k++)
        put_tensor(key, &call->operands[k]);
    if (call->result)
        put_tensor(key, call->result);
    if (call->attrs)
        put_value(key, call->attrs);
}

static void put_collective(call_key *key, const dt_collective_call *call)
{
    put_text(key, call->dtype);
    put_real(key, call->bytes);
    put_number(key, (uint64_t)call->ranks);
    put_number(key, (uint64_t)call->domains);
    put_number(key, 2 * (uint64_t)call->hosts + call->needs_span);
}

static dt_status remember(dt_evidence *evidence, const call_key *key, dt_cost cost, dt_error *err)
{
    if (!DT_APPEND(evidence->known_costs, cost))
        return DT_NO_MEMORY(err);
    if (dt_names_add(&evidence->known_calls, key->bytes, key->length) == DT_NONE) {
        evidence->known_costs.count--;
        return DT_NO_MEMORY(err);
    }
    return DT_OK;
}

static dt_invocation invocation_of_kernel(const dt_graph *graph, const dt_fused_part *part)
{
    return (dt_invocation){.name = "fused",
                           .op = dt_operator_or_unknown(NULL),
                           .work = graph->fusion->kernels[part->kernel].work,
                           .has_work = true};
}

static int64_t share_ns(int64_t whole_ns, double share)
{
    return whole_ns > DT_MAX_TOTAL_NS ? whole_ns : llround((double)whole_ns * share);
}

/* A kernel's time is shared among its nodes by the bytes that each adds. */
static dt_status cost_fused_part(const dt_estimator *estimator, const dt_graph *graph,
                                 const dt_fused_part *part, dt_cost *out, dt_error *err)
{
    *out = (dt_cost){0};
    if (part->bytes == 0)
        return DT_OK;
    const dt_invocation kernel = invocation_of_kernel(graph, part);
    DT_TRY(dt_estimator_cost_call(estimator, &kernel, out, err));
    double share = part->bytes / kernel.work.bytes;
    out->time_ns = share_ns(out->time_ns, share);
    out->spread.low_ns = share_ns(out->spread.low_ns, share);
    out->spread.high_ns = share_ns(out->spread.high_ns, share);
    return DT_OK;
}

/* The product is cut into a piece for each rank, and each piece's transfer runs beside another's
 * arithmetic. So one piece of the shorter of the two is left over. */
static int64_t combined_ns(const dt_inner_collectives *inner, int64_t product_ns,
                           int64_t collective_ns)
{
    double product = (double)product_ns;
    double network = (double)collective_ns * inner->count;
    double total = fmax(product, network) + fmin(product, network) / (double)inner->ranks;
    return (int64_t)round(fmin(total, (double)DT_MAX_TOTAL_NS + 1));
}

/* Adds the time on the network of an operator that communicates inside, and so holds up the compute
 * stream. Symmetric memory is taken to be as fast as the network's ordinary collectives. */
static dt_status add_blocking_cost(const dt_estimator *estimator, const dt_graph *graph,
                                   uint32_t node, dt_cost *cost, dt_error *err)
{
    const dt_inner_collectives inner = dt_node_inner_collectives(graph, &graph->nodes[node]);
    if (inner.count == 0 || cost->origin == DT_ORIGIN_MEASURED)
        return DT_OK;
    /* The call is left unnamed, so that it does not match a measurement of NCCL's collective. */
    const dt_collective_call call = {.pattern = inner.pattern,
                                     .dtype = inner.dtype->name,
                                     .bytes = inner.bytes,
                                     .ranks = inner.ranks,
                                     .hosts = inner.hosts};
    dt_cost network;
    DT_TRY(dt_estimator_cost_collective(estimator, &call, &network, err));

    /* A collective's own time covers its reads and writes. */
    bool has_product = dt_node_kind(graph, &graph->nodes[node]) == DT_OP_MATMUL;
    const dt_cost product = has_product ? *cost : (dt_cost){.origin = network.origin};
    if (product.origin == DT_ORIGIN_MISSING || network.origin == DT_ORIGIN_MISSING) {
        *cost = (dt_cost){.origin = DT_ORIGIN_MISSING};
        return DT_OK;
    }
    *cost = product.time_ns > network.time_ns ? product : network;
    cost->time_ns = combined_ns(&inner, product.time_ns, network.time_ns);
    cost->spread.low_ns = combined_ns(&inner, product.spread.low_ns, network.spread.low_ns);
    cost->spread.high_ns = combined_ns(&inner, product.spread.high_ns, network.spread.high_ns);
    return DT_OK;
}

dt_status dt_node_cost(const dt_estimator *estimator, const dt_graph *graph, uint32_t node,
                       dt_arena *arena, dt_cost *out, bool *is_unknown, dt_error *err)
{
    if (dt_node_fused_part(graph, node))
        return cost_fused_part(estimator, graph, dt_node_fused_part(graph, node), out, err);
    const dt_node *it = &graph->nodes[node];
    dt_evidence *evidence = estimator->evidence;
    dt_invocation call = {.op = dt_operator_or_unknown(graph->operators[it->op]),
                          .work = dt_node_work(graph, node),
                          .has_work = true};
    bool is_collective = it->group != DT_NONE && !call.work.is_transfer;
    dt_collective_call collective = {0};
    if (is_collective)
        collective = collective_of(graph, it, &call.work);
    *is_unknown = call.work.is_unknown;

    call_key key;
    key.length = 0;
    key.is_cut = !evidence || call.work.kernels == 0;
    if (!key.is_cut) {
        call = dt_invocation_of_node(graph, node, &call.work, arena);
        if (arena->failed)
            return DT_NO_MEMORY(err);
        put_number(&key, is_collective);
        put_text(&key, dt_node_op_name(graph, it));
        if (is_collective)
            put_collective(&key, &collective);
        else
            put_call(&key, &call);
    }
    bool is_kept = evidence && !key.is_cut;
    uint32_t known =
        is_kept ? dt_names_find(&evidence->known_calls, key.bytes, key.length) : DT_NONE;
    if (known != DT_NONE) {
        *out = evidence->known_costs.items[known];
        return DT_OK;
    }
    DT_TRY(is_collective ? dt_estimator_cost_collective(estimator, &collective, out, err)
                         : dt_estimator_cost_call(estimator, &call, out, err));
    DT_TRY(add_blocking_cost(estimator, graph, node, out, err));
    return is_kept ? remember(evidence, &key, *out, err) : DT_OK;
}

typedef struct {
    const char *label;
    int64_t total_ns;
    uint32_t nodes, first;
} gap;

static int by_cost(const void *left, const void *right)
{
    const gap *a = left;
    const gap *b = right;
    int order = dt_compare(b->total_ns, a->total_ns);
    return order ? order : dt_compare(a->first, b->first);
}

/* False for a node that runs no kernel, involves the host, or is a collective of one rank. */
static bool label_if_timeable(const dt_graph *graph, uint32_t node, dt_arena *arena,
                              dt_call_label *out)
{
    const dt_node *it = &graph->nodes[node];
    const dt_work work = dt_node_work(graph, node);
    const dt_fused_part *part = dt_node_fused_part(graph, node);
    if (work.kernels == 0 || work.sync != DT_SYNC_NONE || (part && part->bytes == 0))
        return false;
    if (part) {
        const dt_work kernel = invocation_of_kernel(graph, part).work;
        (void)snprintf(out->text, sizeof out->text, "a fused %s kernel of %.0f bytes",
                       dt_op_kind_name(kernel.kind), kernel.bytes);
        return true;
    }
    const dt_invocation call = dt_invocation_of_node(graph, node, &work, arena);
    if (arena->failed)
        return false;
    if (it->group == DT_NONE) {
        *out = dt_invocation_label(&call);
        return true;
    }
    const dt_collective_call collective = collective_of(graph, it, &work);
    (void)snprintf(out->text, sizeof out->text,
                   "%.64s of %.0f bytes, %" PRId64 " ranks on %" PRId64 " host%s",
                   collective.name ? collective.name : call.name, collective.bytes,
                   collective.ranks, collective.hosts, collective.hosts == 1 ? "" : "s");
    return collective.ranks > 1;
}

static dt_status list_gaps(const dt_graph *graph, const dt_costs *costs, gap *gaps, uint32_t count,
                           dt_error *err)
{
    const size_t room = sizeof err->message - sizeof(dt_call_label) - 200;
    qsort(gaps, count, sizeof *gaps, by_cost);
    dt_status status =
        DT_BAD_INPUT(err,
                     "%s: --require-measured: %" PRIu32 " distinct call%s no measurement for %.80s "
                     "on %.80s; the most costly first:",
                     graph->path, count, count == 1 ? " has" : "s have", costs->device_name,
                     costs->network_name);
    uint32_t k = 0;
    for (; k < count && err && strlen(err->message) < room; k++) {
        dt_error_append(err, "\n  %s: %" PRIu32 " node%s", gaps[k].label, gaps[k].nodes,
                        gaps[k].nodes == 1 ? "" : "s");
        if (gaps[k].total_ns > 0)
            dt_error_append(err, ", about %s", dt_label_time(gaps[k].total_ns).text);
    }
    if (k < count)
        dt_error_append(err,
                        "\n  and %" PRIu32 " more, which 'dovetail estimate --costs model' shows",
                        count - k);
    return status;
}

dt_status dt_require_measured(const dt_graph *graph, const dt_costs *costs, dt_error *err)
{
    dt_arena arena = {0};
    dt_names labels = {0};
    gap *gaps = DT_NEW(&arena, gap, graph->node_count);
    bool failed = !gaps;
    for (uint32_t i = 0; i < graph->node_count && !failed; i++) {
        dt_call_label label;
        if (costs->origins[i] == DT_ORIGIN_MEASURED || !label_if_timeable(graph, i, &arena, &label))
            continue;
        uint32_t k = dt_names_add(&labels, label.text, strlen(label.text));
        failed = k == DT_NONE;
        if (!failed)
            gaps[k] =
                (gap){labels.texts[k], gaps[k].total_ns + costs->node_ns[i], gaps[k].nodes + 1, k};
    }
    dt_status status = DT_OK;
    if (failed || arena.failed)
        status = DT_NO_MEMORY(err);
    else if (labels.count > 0)
        status = list_gaps(graph, costs, gaps, labels.count, err);
    dt_names_free(&labels);
    dt_arena_free(&arena);
    return status;
}
