/* Each node gets a key, which counts the slots of all blocks, and the order is sorted by those. A
 * gather may go to a block before the first, so that its casts are the same piece in every layer.
 */
#include "scheduler/step/coarse.h"

#include "scheduler/step/blocks.h"

/* Keys start so far up that they stay positive. 0 stands for no key. */
#define FIRST_BLOCK (INT64_C(1) << 40)
#define UNREAD INT64_MAX

typedef struct {
    dt_blocks blocks;
    int64_t *keys; /* by node */
    int64_t depth; /* how many blocks of compute a gather or a reduction runs beside */
} placer;

static int64_t key_in(uint32_t block, dt_block_slot slot)
{
    return (FIRST_BLOCK + block) * DT_SLOT_COUNT + slot;
}

static int64_t last_key_until(int64_t key, dt_block_slot slot)
{
    return key - (key - slot) % DT_SLOT_COUNT;
}

static int64_t first_key_from(int64_t key, dt_block_slot slot)
{
    return last_key_until(key + DT_SLOT_COUNT - 1, slot);
}

/* An anchor that its block's collective does not need, such as a weight's gradient, goes behind it.
 * So even a microbatch that runs alone has work between that collective and its wait. */
static void find_late_anchors(const dt_blocks *it, dt_arena *scratch)
{
    uint32_t *needed_in = DT_NEW(scratch, uint32_t, it->template->graph->node_count);
    uint32_t ending = 0; /* the latest block seen to have a collective, plus one */
    for (uint32_t at = it->order->count; needed_in && at-- > 0;) {
        uint32_t i = it->order->nodes[at];
        dt_block_node *own = &it->nodes[i];
        if (own->slot == DT_SLOT_BLOCKING)
            ending = needed_in[i] = own->block + 1;
        if (own->block + 1 != ending)
            continue;
        if (needed_in[i] == ending)
            DT_EACH (need, it->needs, i)
                needed_in[*need] = ending;
        else if (own->is_anchor)
            own->slot = DT_SLOT_LATE;
    }
}

/* Gives each node the key that it would like. Views, waits and gathers go by their first reader. */
static void place_by_readers(const placer *p)
{
    const dt_blocks *it = &p->blocks;
    for (uint32_t at = 0; at < it->order->count; at++)
        p->keys[it->order->nodes[at]] = UNREAD;
    for (uint32_t at = it->order->count; at-- > 0;) {
        uint32_t i = it->order->nodes[at];
        const dt_block_node *own = &it->nodes[i];
        bool is_early = own->slot <= DT_SLOT_GATHERS || own->slot == DT_SLOT_WAITS;
        if (!own->floats)
            p->keys[i] = is_early && p->keys[i] != UNREAD ? last_key_until(p->keys[i], own->slot)
                                                          : key_in(own->block, own->slot);
        if (own->slot == DT_SLOT_GATHERS)
            p->keys[i] -= p->depth * DT_SLOT_COUNT;
        DT_EACH (need, it->needs, i)
            p->keys[*need] = dt_min(p->keys[*need], p->keys[i]);
    }
}

/* Moves each node down to the first slot of its kind that follows all that it needs. */
static void place_by_needs(const placer *p)
{
    const dt_blocks *it = &p->blocks;
    const dt_graph *graph = it->template->graph;
    for (uint32_t at = 0; at < it->order->count; at++) {
        uint32_t i = it->order->nodes[at];
        const dt_block_node *own = &it->nodes[i];
        int64_t least = 0;
        DT_EACH (need, it->needs, i)
            least = dt_max(least, p->keys[*need]);
        bool is_item = dt_node_kind(graph, &graph->nodes[i]) == DT_OP_GETITEM;
        if (own->floats && (p->keys[i] == UNREAD || (is_item && least)))
            p->keys[i] = least ? least : key_in(own->block, DT_SLOT_COMPUTE);
        else if (own->slot == DT_SLOT_REDUCED)
            p->keys[i] = first_key_from(least, own->slot) + p->depth * DT_SLOT_COUNT;
        else if (least > p->keys[i])
            p->keys[i] = own->floats || (own->slot == DT_SLOT_COMPUTE &&
                                         least % DT_SLOT_COUNT == DT_SLOT_LATE)
                             ? least
                             : first_key_from(least, own->slot);
    }
}

/* Besides each slot, a run of eager nodes is a piece, and one starts where the host must wait. */
static void open_pieces(const placer *p, const dt_phase_order *order, bool *opens_piece)
{
    const dt_graph *graph = p->blocks.template->graph;
    const dt_node *last = NULL; /* the open piece's last node that is no view */
    for (uint32_t at = 0; at < order->count; at++) {
        uint32_t i = order->nodes[at];
        const dt_node *node = &graph->nodes[i];
        bool floats = p->blocks.nodes[i].floats;
        opens_piece[at] = dt_node_host_sync(graph, i) == DT_SYNC_BLOCKING ||
                          (last && (p->keys[i] != p->keys[order->nodes[at - 1]] ||
                                    (!floats && node->is_eager != last->is_eager)));
        if (opens_piece[at] || !floats)
            last = floats || node->group != DT_NONE || node->awaits != DT_NONE ? NULL : node;
    }
}

static int64_t depth_for(dt_phase phase, dt_order_rules rules)
{
    if (rules.style == DT_ORDER_MIN_PEAK)
        return 0;
    if (dt_phase_runs_once(phase))
        return 2;
    if (rules.style == DT_ORDER_TRACED)
        return 0;
    return rules.style == DT_ORDER_MORE_MEMORY ? 2 + rules.grain : 1;
}

void dt_coarse_order(const dt_template *template, dt_phase phase, dt_order_rules rules,
                     dt_lists needs, dt_arena *arena, dt_arena *scratch, dt_phase_order *order)
{
    uint32_t node_count = template->graph->node_count;
    const placer p = {{template, order, phase, needs, DT_NEW(scratch, dt_block_node, node_count)},
                      DT_NEW(scratch, int64_t, node_count),
                      depth_for(phase, rules)};
    bool *opens_piece = DT_NEW(arena, bool, order->count);
    if (!scratch->failed)
        dt_blocks_find(&p.blocks, rules.grain, scratch);
    if (scratch->failed || arena->failed)
        return;
    if (p.depth > 0)
        find_late_anchors(&p.blocks, scratch);
    place_by_readers(&p);
    place_by_needs(&p);
    dt_phase_order_sort(order, p.keys, scratch);
    open_pieces(&p, order, opens_piece);
    order->opens_piece = opens_piece;
}
