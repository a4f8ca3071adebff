#include "scheduler/step/variant.h"

#include "scheduler/rewrite/effects.h"
#include "scheduler/step/pieces.h"

#include <string.h>

/* Compute is merged into segments no longer than their phase divided by this. */
enum { GRAINS_PER_PHASE = 128 };

typedef struct {
    const dt_template *template;
    const dt_host_model *host;
    bool is_fused;
    dt_phase_body *bodies;
    const uint8_t *free_phases;
    dt_lists users, writes;
    uint32_t *segment_of; /* by node */
    uint32_t *last_user;  /* by storage, within the phase that frees it */
} cutter;

static dt_phase phase_at(const cutter *c, uint32_t node)
{
    return dt_template_phase(c->template, node, c->is_fused);
}

static void need(const cutter *c, dt_phase phase, uint32_t node, uint32_t *needs)
{
    dt_phase other = phase_at(c, node);
    if (other != phase && !c->template->graph->nodes[node].is_input)
        needs[other] = (uint32_t)dt_max(needs[other], c->segment_of[node] + 1);
}

/* A node as a segment of its own. `needs` has those of the phase so far. */
static dt_segment describe(const cutter *c, dt_phase phase, uint32_t i, uint32_t *needs)
{
    const dt_template *it = c->template;
    const dt_node *node = &it->graph->nodes[i];
    dt_segment segment = {.task = it->simulator.items[i]};
    if (node->group != DT_NONE && it->costs->contention.wire_ns)
        segment.wire_ns = it->costs->contention.wire_ns[i];
    if (node->awaits != DT_NONE) {
        segment.task.awaits = c->segment_of[node->awaits];
        segment.awaited_phase = (uint8_t)phase_at(c, node->awaits);
        segment.awaits_tokens = it->nodes[node->awaits].moves_tokens;
        need(c, phase, node->awaits, needs);
    }
    for (uint32_t k = 0; k < node->need_count; k++)
        need(c, phase, node->needs[k], needs);
    DT_EACH (s, it->simulator.uses, i) {
        const dt_storage *storage = &it->graph->storages[*s];
        segment.peak_bytes += storage->owner == i ? storage->size_bytes : 0;
        if (c->free_phases[*s] != phase || c->last_user[*s] != i)
            continue;
        segment.net_bytes -= storage->size_bytes;
        DT_EACH (user, c->users, *s)
            need(c, phase, *user, needs);
    }
    segment.net_bytes += segment.peak_bytes;
    return segment;
}

static bool can_merge(const dt_phase_body *body, const dt_segment *last, const dt_segment *next)
{
    if (last->task.stream || next->task.stream || next->task.awaits != DT_NONE)
        return false;
    if (body->order.opens_piece)
        return !body->order.opens_piece[next->first];
    /* A segment waits for other phases only at its start, which may be a few views early. */
    bool takes_needs = !next->needed_phases || (last->task.compute_ns == 0 && last->net_bytes >= 0);
    return takes_needs &&
           (!last->task.compute_ns || !next->task.compute_ns ||
            last->task.compute_ns + next->task.compute_ns <= body->compute_ns / GRAINS_PER_PHASE);
}

static void merge(dt_segment *last, const dt_segment *next)
{
    last->task.compute_ns += next->task.compute_ns;
    last->peak_bytes = dt_max(last->peak_bytes, last->net_bytes + next->peak_bytes);
    last->net_bytes += next->net_bytes;
    last->needed_phases |= next->needed_phases;
    memcpy(last->needs, next->needs, sizeof last->needs);
}

static void look_ahead(dt_phase_body *body)
{
    body->segments[body->count] = (dt_segment){.first = body->order.count, .lead_ns = INT64_MAX};
    for (dt_segment *segment = body->segments + body->count; segment-- > body->segments;) {
        const dt_segment *next = segment + 1;
        segment->rest_peak_bytes =
            dt_max(segment->peak_bytes, segment->net_bytes + next->rest_peak_bytes);
        segment->rest_net_bytes = segment->net_bytes + next->rest_net_bytes;
        segment->lead_stream = segment->task.stream ? segment->task.stream : next->lead_stream;
        if (!segment->task.stream)
            segment->lead_ns =
                next->lead_stream ? segment->task.compute_ns + next->lead_ns : INT64_MAX;
    }
}

static void cut(const cutter *c, dt_phase phase, dt_segment *segments)
{
    const dt_template *it = c->template;
    dt_phase_body *body = &c->bodies[phase];
    const dt_phase_order order = body->order;
    for (const uint32_t *i = order.nodes; i < order.nodes + order.count; i++) {
        body->compute_ns += it->simulator.items[*i].compute_ns;
        body->message_count += it->nodes[*i].role == DT_ROLE_MESSAGE;
        DT_EACH (s, it->simulator.uses, *i)
            c->last_user[*s] = *i;
        DT_EACH (s, c->writes, *i)
            body->writes_parameter |=
                it->nodes[it->graph->storages[*s].owner].role == DT_ROLE_PARAMETER;
    }
    body->segments = segments;
    uint32_t needs[DT_PHASE_COUNT] = {0};
    for (uint32_t at = 0; at < order.count; at++) {
        dt_segment *last = body->count ? &segments[body->count - 1] : NULL;
        dt_segment next = describe(c, phase, order.nodes[at], needs);
        next.first = at;
        memcpy(next.needs, needs, sizeof needs);
        for (int other = 0; other < DT_PHASE_COUNT; other++)
            if (needs[other] > (last ? last->needs[other] : 0))
                next.needed_phases |= (uint16_t)(1U << other);
        if (last && can_merge(body, last, &next))
            merge(last, &next);
        else
            segments[body->count++] = next;
        c->segment_of[order.nodes[at]] = body->count - 1;
    }
    look_ahead(body);
    for (dt_segment *each = segments; order.opens_piece && each < segments + body->count; each++)
        each->launch =
            dt_segment_launch(it, c->host, order.nodes + each->first, each[1].first - each->first);
}

static dt_status cut_all(dt_variant *variant, const dt_host_model *host, bool is_fused,
                         dt_arena *arena, dt_arena *scratch, dt_error *err)
{
    const dt_template *it = variant->template;
    const dt_graph *graph = it->graph;
    const cutter c = {
        it,
        host,
        is_fused,
        variant->bodies[is_fused],
        dt_template_free_phases(it, is_fused, scratch),
        dt_lists_invert(scratch, it->simulator.uses, graph->node_count, graph->storage_count),
        dt_list_writes(graph, scratch),
        DT_NEW(scratch, uint32_t, graph->node_count),
        DT_NEW(scratch, uint32_t, graph->storage_count),
    };
    dt_segment *segments = DT_NEW(scratch, dt_segment, (size_t)graph->node_count + 1);
    for (dt_phase phase = 0; phase < DT_PHASE_COUNT && !scratch->failed; phase++) {
        cut(&c, phase, segments);
        c.bodies[phase].segments =
            dt_arena_copy(arena, segments, ((size_t)c.bodies[phase].count + 1) * sizeof *segments);
    }
    return scratch->failed || arena->failed ? DT_NO_MEMORY(err) : DT_OK;
}

dt_status dt_variant_build(const dt_template *template, dt_order_rules rules,
                           const dt_host_model *host, dt_arena *arena, dt_variant *out,
                           dt_error *err)
{
    *out = (dt_variant){.template = template, .is_coarse = rules.is_coarse};
    const dt_graph *graph = template->graph;
    for (const dt_storage *it = graph->storages; it < graph->storages + graph->storage_count;
         it++) {
        dt_role role = template->nodes[it->owner].role;
        out->parameter_bytes += role == DT_ROLE_PARAMETER ? it->size_bytes : 0;
        out->data_bytes += role == DT_ROLE_DATA ? it->size_bytes : 0;
    }
    for (dt_phase phase = 0; phase < DT_PHASE_COUNT; phase++) {
        DT_TRY(dt_phase_order_find(template, phase, false, rules, arena,
                                   &out->bodies[false][phase].order, err));
        if (phase != DT_PHASE_WEIGHT)
            out->bodies[true][phase].order = out->bodies[false][phase].order;
    }
    DT_TRY(dt_phase_order_find(template, DT_PHASE_INPUT, true, rules, arena,
                               &out->bodies[true][DT_PHASE_INPUT].order, err));
    dt_arena scratch = {0};
    dt_status status = cut_all(out, host, false, arena, &scratch, err);
    if (status == DT_OK)
        status = cut_all(out, host, true, arena, &scratch, err);
    dt_arena_free(&scratch);
    return status;
}
