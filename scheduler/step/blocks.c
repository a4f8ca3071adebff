#include "scheduler/step/blocks.h"

#include "core/graph/operator_arguments.h"
#include "core/graph/work.h"
#include "scheduler/rewrite/effects.h"

/* The most anchors in a block, by grain. A decoder's layer has 5 to 12 in its forward, and twice as
 * many in its backward. A W that runs apart from I is there to fill stalls, so it is cut finer. */
static const uint32_t most_anchors[DT_GRAIN_COUNT] = {12, 5, 2, 1};
static const uint32_t most_weight_anchors[DT_GRAIN_COUNT] = {4, 2, 1, 1};

/* A tensor that is held across more anchors than this says nothing about where a layer ends. */
enum { NEARBY_ANCHORS = 24 };

/* The best place to cut between an anchor and the next. */
typedef struct {
    uint32_t at; /* the position that would start a block */
    int64_t crossing_bytes;
    double flops, bytes; /* of the anchor */
} gap;

static const dt_node *node_at(const dt_blocks *it, uint32_t at)
{
    return &it->template->graph->nodes[it->order->nodes[at]];
}

static dt_block_node *label_at(const dt_blocks *it, uint32_t at)
{
    return &it->nodes[it->order->nodes[at]];
}

static dt_block_slot slot_of(const dt_blocks *it, uint32_t i, bool has_fence)
{
    const dt_node *node = &it->template->graph->nodes[i];
    const dt_template_node *role = &it->template->nodes[i];
    if (node->awaits != DT_NONE)
        return it->nodes[node->awaits].slot == DT_SLOT_REDUCTIONS ? DT_SLOT_REDUCED : DT_SLOT_WAITS;
    if (node->group == DT_NONE)
        return it->nodes[i].is_reduced ? DT_SLOT_SUMS : DT_SLOT_COMPUTE;
    if (has_fence)
        return DT_SLOT_BLOCKING;
    if (dt_phase_runs_once(it->phase) || role->is_reduction)
        return DT_SLOT_REDUCTIONS;
    return role->is_gather ? DT_SLOT_GATHERS : DT_SLOT_BLOCKING;
}

static void find_slots(const dt_blocks *it)
{
    const dt_graph *graph = it->template->graph;
    bool has_fence = false;
    for (uint32_t at = 0; at < it->order->count; at++)
        has_fence |= node_at(it, at)->is_fence;
    for (uint32_t at = 0; at < it->order->count; at++) {
        const dt_node *node = node_at(it, at);
        dt_block_node *own = label_at(it, at);
        for (uint32_t k = 0; k < node->input_count; k++)
            own->is_reduced |= it->nodes[node->needs[k]].is_reduced ||
                               it->nodes[node->needs[k]].slot == DT_SLOT_REDUCTIONS;
        own->slot = (uint8_t)slot_of(it, it->order->nodes[at], has_fence);
        dt_op_kind kind = dt_node_kind(graph, node);
        own->floats = node->awaits == DT_NONE &&
                      (dt_node_is_view(graph, node) || kind == DT_OP_GETITEM || kind == DT_OP_WAIT);
    }
    for (uint32_t at = it->order->count; at-- > 0;) {
        const dt_node *node = node_at(it, at);
        uint8_t slot = label_at(it, at)->slot;
        for (uint32_t k = 0; slot <= DT_SLOT_GATHERS && k < node->input_count; k++)
            if (it->nodes[node->needs[k]].slot == DT_SLOT_COMPUTE)
                it->nodes[node->needs[k]].slot = DT_SLOT_CASTS;
    }
}

/* An unknown operator may be a kernel as heavy as a product. A phase that runs once has only
 * collectives to measure it by. Where there is none of these, all compute counts. */
static void find_anchors(const dt_blocks *it)
{
    bool has_anchor = false;
    for (uint32_t at = 0; at < it->order->count; at++) {
        dt_block_node *own = label_at(it, at);
        dt_work work = dt_node_work(it->template->graph, it->order->nodes[at]);
        own->is_anchor =
            dt_phase_runs_once(it->phase)
                ? own->slot == DT_SLOT_REDUCTIONS && !own->is_reduced
                : own->slot == DT_SLOT_COMPUTE && (dt_work_has_products(&work) || work.is_unknown);
        has_anchor |= own->is_anchor;
    }
    for (uint32_t at = 0; !has_anchor && at < it->order->count; at++)
        label_at(it, at)->is_anchor =
            label_at(it, at)->slot == DT_SLOT_COMPUTE && !label_at(it, at)->floats;
}

/* By position: whether the node is the first to need a wait that is not for a gather. */
static const bool *find_first_readers(const dt_blocks *it, dt_arena *scratch)
{
    uint32_t count = it->order->count;
    bool *is_first = DT_NEW(scratch, bool, count);
    /* By node: how far before the end its first reader is; 0 if it has none. */
    uint32_t *lead = DT_NEW(scratch, uint32_t, it->template->graph->node_count);
    for (uint32_t at = count; !scratch->failed && at-- > 0;) {
        uint32_t i = it->order->nodes[at];
        bool is_wait = it->nodes[i].slot == DT_SLOT_WAITS;
        if (is_wait && lead[i] && !it->template->nodes[i].is_gather)
            is_first[count - lead[i]] = true;
        DT_EACH (need, it->needs, i)
            lead[*need] = (uint32_t)dt_max(lead[*need],
                                           is_wait || it->nodes[i].floats ? lead[i] : count - at);
    }
    return is_first;
}

/* A wait moves down to its first reader, and so gets a block of its own if an anchor lies between.
 */
static void cut_at_collectives(const dt_blocks *it, const bool *needs_wait, bool *starts_block)
{
    bool has_ended = false;
    bool has_anchor = false;
    for (uint32_t at = 0; at < it->order->count; at++) {
        const dt_block_node *own = label_at(it, at);
        bool computes = own->slot == DT_SLOT_COMPUTE && !own->floats;
        starts_block[at] = needs_wait[at] ? has_ended || has_anchor : has_ended && computes;
        has_ended = (has_ended && !starts_block[at]) || own->slot == DT_SLOT_BLOCKING;
        has_anchor = (has_anchor && !starts_block[at]) || own->is_anchor;
    }
}

/* By position: how the bytes that are in use on both sides of a cut change there. */
static const int64_t *find_crossings(const dt_blocks *it, dt_arena *scratch)
{
    const dt_graph *graph = it->template->graph;
    int64_t *changes = DT_NEW(scratch, int64_t, (size_t)it->order->count + 1);
    struct {
        uint32_t after, anchors; /* the position behind its last use, and the anchors until then */
    } *uses = dt_arena_array(scratch, graph->storage_count, sizeof *uses);
    for (uint32_t at = 0, anchors = 0; !scratch->failed && at < it->order->count; at++) {
        const dt_node *node = node_at(it, at);
        anchors += label_at(it, at)->is_anchor;
        dt_operands walk = {.graph = graph, .node = node};
        for (uint32_t k = 0; !label_at(it, at)->floats; k++) {
            const dt_tensor *used =
                k < node->output_count ? &node->outputs[k] : dt_operands_next(&walk);
            if (!used)
                break;
            uint32_t s = used->storage;
            if (s == DT_NONE)
                continue;
            if (uses[s].after && anchors - uses[s].anchors <= NEARBY_ANCHORS) {
                changes[uses[s].after] += graph->storages[s].unfused_bytes;
                changes[at + 1] -= graph->storages[s].unfused_bytes;
            }
            uses[s].after = at + 1;
            uses[s].anchors = anchors;
        }
    }
    return changes;
}

/* Lists one gap for each anchor. One that already has a cut, or ends the phase, is at DT_NONE. */
static uint32_t list_gaps(const dt_blocks *it, const int64_t *changes, const bool *starts_block,
                          gap *gaps)
{
    uint32_t count = 0;
    int64_t crossing_bytes = 0;
    for (uint32_t at = 0; at < it->order->count; at++) {
        crossing_bytes += changes[at];
        gap *last = count ? &gaps[count - 1] : NULL;
        if (last && last->at != DT_NONE &&
            (starts_block[at] || crossing_bytes < last->crossing_bytes)) {
            last->at = starts_block[at] ? DT_NONE : at;
            last->crossing_bytes = crossing_bytes;
        }
        if (label_at(it, at)->is_anchor) {
            dt_work work = dt_node_work(it->template->graph, it->order->nodes[at]);
            gaps[count++] = (gap){at, INT64_MAX, work.flops, work.bytes};
        }
    }
    if (count)
        gaps[count - 1].at = DT_NONE;
    return count;
}

static bool is_better(const gap *a, const gap *b)
{
    if (a->crossing_bytes != b->crossing_bytes)
        return a->crossing_bytes < b->crossing_bytes;
    return a->flops != b->flops ? a->flops > b->flops : a->bytes > b->bytes;
}

/* A run that is too long is cut at its best gap and at all that equal it, one in each layer. */
static void cut_long_runs(gap *gaps, uint32_t count, uint32_t most, bool *starts_block)
{
    for (gap *first = gaps; first < gaps + count;) {
        gap best = *first;
        gap *last = first;
        for (; last->at != DT_NONE; last++)
            best = is_better(last, &best) ? *last : best;
        if (last - first < most) {
            first = last + 1;
            continue;
        }
        for (gap *each = first; each < last; each++)
            if (!is_better(&best, each)) {
                starts_block[each->at] = true;
                each->at = DT_NONE;
            }
    }
}

/* The first stage has no input gradient, so its W is a whole backward, as is a fused one. */
static uint32_t limit_for(const dt_blocks *it, int grain)
{
    if (!dt_phase_computes(it->phase))
        return most_anchors[0];
    uint32_t backward_count = 0;
    for (uint32_t i = 0; i < it->template->graph->node_count; i++)
        backward_count += dt_template_phase(it->template, i, true) == DT_PHASE_INPUT &&
                          it->template->graph->nodes[i].input_count > 0;
    for (uint32_t at = 0; at < it->order->count; at++)
        backward_count -= node_at(it, at)->input_count > 0;
    if (it->phase != DT_PHASE_FORWARD && backward_count == 0)
        return 2 * most_anchors[grain];
    return it->phase == DT_PHASE_WEIGHT ? most_weight_anchors[grain] : most_anchors[grain];
}

void dt_blocks_find(const dt_blocks *it, int grain, dt_arena *scratch)
{
    uint32_t count = it->order->count;
    find_slots(it);
    find_anchors(it);
    const bool *needs_wait = find_first_readers(it, scratch);
    const int64_t *changes = find_crossings(it, scratch);
    bool *starts_block = DT_NEW(scratch, bool, count);
    gap *gaps = DT_NEW(scratch, gap, count);
    if (scratch->failed)
        return;
    cut_at_collectives(it, needs_wait, starts_block);
    cut_long_runs(gaps, list_gaps(it, changes, starts_block, gaps), limit_for(it, grain),
                  starts_block);
    for (uint32_t at = 0, block = 0; at < count; at++)
        label_at(it, at)->block = block += starts_block[at];
}
