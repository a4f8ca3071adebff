#include "scheduler/bucket/costs.h"

#include "core/base/statistics.h"
#include "core/graph/graph_compose.h"

#include <math.h>
#include <stdlib.h>

enum { COPY_SAMPLES = 64 };

static dt_status price(const dt_bucket_costs *pricing, const dt_graph *graph, uint32_t node,
                       dt_price *out, dt_error *err)
{
    return pricing->pricer->price(pricing->pricer->context, graph, node, out, err);
}

static uint32_t curve_of(const dt_bucket_model *model, const dt_member *member)
{
    return model->graph->nodes[member->node].group * DT_BUCKET_KINDS + member->kind;
}

static int by_curve_and_size(const void *left, const void *right)
{
    const dt_anchor *a = left;
    const dt_anchor *b = right;
    int order = dt_compare(a->curve, b->curve);
    order = order ? order : dt_compare(a->bytes, b->bytes);
    order = order ? order : dt_compare(a->cost_ns, b->cost_ns);
    return order ? order : dt_compare(a->estimate_ns, b->estimate_ns);
}

/* Keeps the median of each size. */
static dt_status find_anchors(dt_bucket_costs *pricing, dt_error *err)
{
    const dt_bucket_model *model = pricing->model;
    dt_anchor *all = pricing->anchors;
    for (uint32_t k = 0; k < model->member_count; k++) {
        const dt_member *member = &model->members[k];
        dt_price estimate;
        DT_TRY(price(pricing, model->graph, member->node, &estimate, err));
        all[k] = (dt_anchor){curve_of(model, member), member->bytes,
                             pricing->costs->node_ns[member->node], estimate.time_ns};
    }
    qsort(all, model->member_count, sizeof *all, by_curve_and_size);
    for (uint32_t first = 0, end = 0; first < model->member_count; first = end) {
        while (end < model->member_count && all[end].curve == all[first].curve &&
               all[end].bytes == all[first].bytes)
            end++;
        all[pricing->anchor_count++] = all[first + (end - first) / 2];
    }
    return DT_OK;
}

static bool streams_through_memory(const dt_bucket_costs *pricing, uint32_t node)
{
    const dt_graph *graph = pricing->model->graph;
    dt_op_kind kind = dt_node_kind(graph, &graph->nodes[node]);
    return pricing->costs->node_ns[node] > 0 && (kind == DT_OP_COPY || kind == DT_OP_ELEMENTWISE);
}

/* How much slower the graph's copies are than estimated. It is never below 1, since a profile of
 * fused kernels says little about a lone copy. */
static dt_status find_copy_factor(dt_bucket_costs *pricing, dt_error *err)
{
    const dt_graph *graph = pricing->model->graph;
    uint32_t count = 0;
    for (uint32_t i = 0; i < graph->node_count; i++)
        count += streams_through_memory(pricing, i);
    double cost_ns = 0;
    double estimate_ns = 0;
    for (uint32_t i = 0, seen = 0; i < graph->node_count; i++) {
        if (!streams_through_memory(pricing, i) || seen++ % (count / COPY_SAMPLES + 1) != 0)
            continue;
        dt_price estimate;
        DT_TRY(price(pricing, graph, i, &estimate, err));
        cost_ns += estimate.time_ns > 0 ? (double)pricing->costs->node_ns[i] : 0;
        estimate_ns += (double)estimate.time_ns;
    }
    pricing->copy_factor = cost_ns > estimate_ns ? cost_ns / estimate_ns : 1;
    return DT_OK;
}

dt_status dt_bucket_costs_init(const dt_bucket_model *model, const dt_costs *costs,
                               const dt_pricer *pricer, dt_arena *arena, dt_bucket_costs *out,
                               dt_error *err)
{
    *out = (dt_bucket_costs){.model = model,
                             .costs = costs,
                             .pricer = pricer,
                             .anchors = DT_NEW(arena, dt_anchor, model->member_count)};
    if (!out->anchors)
        return DT_NO_MEMORY(err);
    DT_TRY(find_anchors(out, err));
    return find_copy_factor(out, err);
}

/* The line through two anchors, with their estimates as the measure of size. */
static double along(const dt_anchor *low, const dt_anchor *high, int64_t estimate_ns)
{
    if (high->estimate_ns <= low->estimate_ns)
        return (double)dt_max(low->cost_ns, high->cost_ns);
    return (double)low->cost_ns + (double)(high->cost_ns - low->cost_ns) *
                                      (double)(estimate_ns - low->estimate_ns) /
                                      (double)(high->estimate_ns - low->estimate_ns);
}

/* The first anchor that is not below this size on this curve, or the end of the curve. */
static const dt_anchor *anchor_from(const dt_bucket_costs *pricing, uint32_t curve, int64_t bytes)
{
    const dt_anchor wanted = {curve, bytes, -1, -1};
    uint32_t low = 0;
    for (uint32_t high = pricing->anchor_count; low < high;) {
        uint32_t middle = low + (high - low) / 2;
        if (by_curve_and_size(&pricing->anchors[middle], &wanted) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return &pricing->anchors[low];
}

/* Past the largest anchor, the cost grows as the estimate does, or as the anchors have so far,
 * whichever is more. */
static int64_t anchored_ns(const dt_bucket_costs *pricing, const dt_member *member, int64_t bytes,
                           int64_t estimate_ns)
{
    uint32_t curve = curve_of(pricing->model, member);
    const dt_anchor *first = anchor_from(pricing, curve, 0);
    const dt_anchor *last = anchor_from(pricing, curve + 1, 0) - 1;
    const dt_anchor *above = anchor_from(pricing, curve, bytes);
    if (above == first)
        return first->cost_ns;
    if (above <= last && above->cost_ns == above->estimate_ns &&
        above[-1].cost_ns == above[-1].estimate_ns)
        return estimate_ns;
    if (above <= last)
        return dt_nearest(
            fmin(fmax(along(above - 1, above, estimate_ns), (double)above[-1].cost_ns),
                 (double)dt_max(above[-1].cost_ns, above->cost_ns)));
    double last_ns = (double)last->cost_ns;
    double as_estimated_ns = last_ns * (double)estimate_ns / (double)dt_max(last->estimate_ns, 1);
    double as_so_far_ns =
        fmin(along(first, last, estimate_ns), last_ns * (double)bytes / (double)last->bytes);
    return dt_nearest(fmax(as_estimated_ns, as_so_far_ns));
}

static int64_t copy_ns(const dt_bucket_costs *pricing, dt_price estimate)
{
    return dt_nearest((double)estimate.time_ns * pricing->copy_factor);
}

enum { PROBE_WHOLE, PROBE_SHARE, PROBE_COPY, PROBE_COLLECTIVE };

static dt_status make_probe(const dt_graph *graph, const dt_member *member, int64_t width,
                            dt_graph **out, dt_error *err)
{
    const dt_node *like = &graph->nodes[member->node];
    dt_composer composer;
    dt_compose_start(&composer, graph->path, &graph->groups[like->group], 1);
    int64_t rows = member->kind == DT_BUCKET_REDUCE ? 1 : graph->groups[like->group].size;
    const dt_dtype *dtype = like->outputs->dtype;
    const dt_tensor whole = dt_compose_tensor(&composer, dtype, (const int64_t[]){rows, width}, 2);
    const dt_tensor share = dt_compose_tensor(&composer, dtype, (const int64_t[]){1, width}, 2);
    bool gathers = member->kind == DT_BUCKET_GATHER;
    (void)dt_compose_add(&composer, &(dt_new_node){.op = "input", .layout = &whole}, "whole");
    (void)dt_compose_add(&composer, &(dt_new_node){.op = "input", .layout = &share}, "share");
    const dt_new_node copy = {
        .op = "aten.clone.default", .inputs = {PROBE_WHOLE}, .input_count = 1};
    (void)dt_compose_add(&composer, &copy, "copy");
    const dt_new_node collective = {.op = dt_node_op_name(graph, like),
                                    .inputs = {gathers ? PROBE_SHARE : PROBE_WHOLE},
                                    .input_count = 1,
                                    .layout = gathers ? &whole : &share,
                                    .has_group = true};
    (void)dt_compose_add(&composer, &collective, "collective");
    return dt_compose_finish(&composer, out, err);
}

dt_status dt_bucket_costs_estimate(const dt_bucket_costs *pricing, const dt_member *member,
                                   int64_t width, dt_bucket_estimate *out, dt_error *err)
{
    dt_graph *probe = NULL;
    dt_price copy;
    dt_price collective;
    DT_TRY(make_probe(pricing->model->graph, member, width, &probe, err));
    dt_status status = price(pricing, probe, PROBE_COPY, &copy, err);
    if (status == DT_OK)
        status = price(pricing, probe, PROBE_COLLECTIVE, &collective, err);
    dt_graph_free(probe);
    DT_TRY(status);
    int64_t bytes = member->bytes / member->width * width;
    bool is_known = copy.origin != DT_ORIGIN_MISSING && collective.origin != DT_ORIGIN_MISSING;
    *out = (dt_bucket_estimate){is_known ? anchored_ns(pricing, member, bytes, collective.time_ns)
                                         : -1,
                                copy_ns(pricing, copy)};
    return DT_OK;
}

/* A cost that is not the estimate itself has no interval of its own. */
static void record(dt_costs *costs, uint32_t node, dt_price estimate, int64_t cost_ns)
{
    double factor = estimate.time_ns > 0 ? (double)cost_ns / (double)estimate.time_ns : 1;
    bool is_adjusted = cost_ns != estimate.time_ns;
    costs->node_ns[node] = cost_ns;
    costs->origins[node] = (uint8_t)(is_adjusted ? DT_ORIGIN_MODELLED : estimate.origin);
    costs->limiters[node] = estimate.limiter;
    costs->spreads[node] = (dt_spread){dt_nearest((double)estimate.spread.low_ns * factor),
                                       dt_nearest((double)estimate.spread.high_ns * factor),
                                       is_adjusted ? 0 : estimate.spread.samples};
}

/* A bucket takes no less than its longest member, and needs the link as long as all of them do. */
static dt_status cost_bucket(const dt_bucket_costs *pricing, const dt_bucketed *bucketed,
                             uint32_t bucket, dt_costs *costs, int64_t *wire_ns, dt_error *err)
{
    uint32_t merged = bucketed->merged[bucket];
    int64_t bytes = 0;
    int64_t longest_ns = 0;
    int64_t all_wire_ns = 0;
    DT_EACH (node, bucketed->buckets.lists, bucket) {
        bytes += dt_member_at(pricing->model, *node)->bytes;
        longest_ns = dt_max(longest_ns, pricing->costs->node_ns[*node]);
        all_wire_ns += wire_ns ? pricing->costs->contention.wire_ns[*node] : 0;
    }
    dt_price estimate;
    DT_TRY(price(pricing, bucketed->graph, merged, &estimate, err));
    const dt_member *first = dt_bucket_first(pricing->model, bucketed->buckets, bucket);
    record(costs, merged, estimate,
           dt_max(longest_ns, anchored_ns(pricing, first, bytes, estimate.time_ns)));
    if (wire_ns)
        wire_ns[merged] = dt_min(all_wire_ns, costs->node_ns[merged]);
    return DT_OK;
}

static dt_status count_up(const dt_graph *graph, dt_costs *costs, dt_error *err)
{
    for (int origin = 0; origin < DT_ORIGIN_COUNT; origin++)
        *dt_costs_count_of(costs, (dt_origin)origin) = 0;
    int64_t total_ns = 0;
    for (uint32_t i = 0; i < graph->node_count; i++) {
        *dt_costs_count_of(costs, costs->origins[i]) += !graph->nodes[i].is_input;
        if (costs->node_ns[i] > DT_MAX_TOTAL_NS - total_ns)
            return DT_BAD_INPUT(err, "once bucketed, the graph's costs pass the limit of 1e12 us");
        total_ns += costs->node_ns[i];
    }
    return DT_OK;
}

static dt_status fill_costs(const dt_bucket_costs *pricing, const dt_bucketed *bucketed,
                            dt_costs *costs, dt_error *err)
{
    const dt_costs *old = pricing->costs;
    const dt_graph *graph = bucketed->graph;
    int64_t *wire_ns =
        old->contention.wire_ns ? DT_NEW(&costs->arena, int64_t, graph->node_count) : NULL;
    costs->contention.wire_ns = wire_ns;
    if (costs->arena.failed)
        return DT_NO_MEMORY(err);
    for (uint32_t i = 0; i < graph->node_count; i++) {
        uint32_t source = bucketed->source_of[i];
        dt_price estimate;
        if (source != DT_NONE) {
            estimate = (dt_price){old->node_ns[source], old->spreads[source], old->origins[source],
                                  old->limiters[source]};
            record(costs, i, estimate, estimate.time_ns);
            if (wire_ns)
                wire_ns[i] = old->contention.wire_ns[source];
        } else if (dt_node_kind(graph, &graph->nodes[i]) == DT_OP_COPY) {
            DT_TRY(price(pricing, graph, i, &estimate, err));
            record(costs, i, estimate, copy_ns(pricing, estimate));
        }
    }
    for (uint32_t b = 0; b < bucketed->buckets.count; b++)
        DT_TRY(cost_bucket(pricing, bucketed, b, costs, wire_ns, err));
    return count_up(graph, costs, err);
}

dt_status dt_bucket_costs_of_graph(const dt_bucket_costs *pricing, const dt_bucketed *bucketed,
                                   dt_costs **out, dt_error *err)
{
    dt_costs *costs = NULL;
    DT_TRY(dt_costs_new(bucketed->graph->node_count, &costs, err));
    const dt_costs blank = *costs;
    *costs = *pricing->costs;
    costs->node_count = blank.node_count;
    costs->node_ns = blank.node_ns;
    costs->origins = blank.origins;
    costs->limiters = blank.limiters;
    costs->spreads = blank.spreads;
    costs->arena = blank.arena;
    dt_status status = fill_costs(pricing, bucketed, costs, err);
    if (status == DT_OK)
        *out = costs;
    else
        dt_costs_free(costs);
    return status;
}

dt_status dt_bucket_rewrite_with_costs(const dt_bucket_costs *pricing, dt_buckets buckets,
                                       dt_bucketed *out, dt_costs **costs, dt_error *err)
{
    DT_TRY(dt_bucket_rewrite(pricing->model, buckets, out, err));
    dt_status status = dt_bucket_costs_of_graph(pricing, out, costs, err);
    if (status != DT_OK) {
        dt_graph_free(out->graph);
        out->graph = NULL;
    }
    return status;
}
