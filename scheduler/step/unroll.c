#include "scheduler/step/unroll.h"

#include "core/graph/graph_compose.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The template's node or the prototype that has an unrolled node's cost. */
typedef struct {
    const dt_costs *costs;
    uint32_t node;
    uint8_t phase;
} source;

typedef struct {
    const dt_outline *outline;
    const dt_layout *layout;
    uint32_t rank, microbatch_count;
    dt_composer composer;
    uint32_t **copies; /* by stage, then microbatch and node of its template */
    uint32_t *group_map;
    source *sources; /* by node */
    dt_unrolled_rank *out;
    dt_arena scratch;
} unroller;

dt_label dt_phase_label(uint32_t stage, dt_phase phase, uint32_t microbatch)
{
    static const char *const names[] = {"UNSHARD", "ZERO_GRAD", "RECV_F", "F", "SEND_F",
                                        "RECV_B",  "I",         "SEND_B", "W", "REDUCE_GRAD"};
    dt_label label;
    (void)snprintf(label.text, sizeof label.text,
                   dt_phase_runs_once(phase) ? "%" PRIu32 "%s" : "%" PRIu32 "%s%" PRIu32, stage,
                   names[phase], microbatch);
    return label;
}

static const dt_template *template_of(const unroller *u, uint32_t stage)
{
    return u->outline->variants[stage]->template;
}

static uint32_t *copies_of(const unroller *u, uint32_t stage, uint32_t microbatch)
{
    return u->copies[stage] + (size_t)microbatch * template_of(u, stage)->graph->node_count;
}

static uint32_t note(const unroller *u, uint32_t node, source from)
{
    if (node != DT_NONE)
        u->sources[node] = from;
    return node;
}

static bool is_tied(const unroller *u, uint32_t stage, uint32_t parameter)
{
    const dt_job_settings *settings = &u->layout->stages->settings;
    return dt_settings_tie(settings, (dt_tie_member){stage, parameter});
}

static dt_node_name name_message(const unroller *u, const dt_step_action *action, uint32_t port)
{
    dt_peer with = dt_layout_peer(u->layout, action->stage, action->phase);
    const dt_stage_graphs *late = &u->layout->stages->items[with.boundary + 1];
    return dt_name_node("%" PRIu32 "to%" PRIu32 ".%" PRIu32 ".%s", with.boundary + !with.is_forward,
                        with.boundary + with.is_forward, action->microbatch,
                        late->forward->nodes[late->inputs.items[port].value].name);
}

static dt_node_name name_node(const unroller *u, const dt_step_action *action, uint32_t i)
{
    const dt_template *template = template_of(u, action->stage);
    const dt_template_node *it = &template->nodes[i];
    const dt_node *node = &template->graph->nodes[i];
    uint32_t s = action->stage;
    if (it->role == DT_ROLE_PARAMETER)
        return dt_name_node("%" PRIu32 ".%s", s, it->name);
    if (it->role == DT_ROLE_DATA || it->role == DT_ROLE_LOSS)
        return dt_name_node("%" PRIu32 ".%s.%" PRIu32, s, it->name, action->microbatch);
    if (it->role == DT_ROLE_GRADIENT && !is_tied(u, s, it->port))
        return dt_name_node("%" PRIu32 ".%s.grad", s, it->name);
    if (it->role == DT_ROLE_MESSAGE)
        return name_message(u, action, it->port);
    if (node->awaits != DT_NONE && template->nodes[node->awaits].role == DT_ROLE_MESSAGE) {
        uint32_t message = copies_of(u, s, action->microbatch)[node->awaits];
        return dt_name_node("%s.wait", u->composer.graph->nodes[message].name);
    }
    return dt_name_node("%s.%s", dt_phase_label(s, it->phase, action->microbatch).text, node->name);
}

/* On one rank a message is one copy, with no send and no waits. */
static bool is_local_message(const unroller *u, uint32_t stage, uint32_t i)
{
    const dt_template_node *it = i == DT_NONE ? NULL : &template_of(u, stage)->nodes[i];
    return it && it->role == DT_ROLE_MESSAGE &&
           dt_layout_peer(u->layout, stage, it->phase).pp_group == DT_NONE;
}

static bool is_left_out(const unroller *u, uint32_t stage, uint32_t i)
{
    const dt_template *template = template_of(u, stage);
    return is_local_message(u, stage, template->graph->nodes[i].awaits) ||
           (dt_phase_sends(template->nodes[i].phase) && is_local_message(u, stage, i));
}

static uint32_t copy_across(unroller *u, const dt_step_action *action, uint32_t i, dt_peer with)
{
    const dt_template *own = template_of(u, action->stage);
    const dt_template *other = template_of(u, with.stage);
    const uint32_t *sends = u->outline->variants[with.stage]->bodies[false][with.phase].order.nodes;
    while (other->nodes[*sends].port != own->nodes[i].port)
        sends++;
    const dt_node *send = &other->graph->nodes[*sends];
    const uint32_t *copies = copies_of(u, with.stage, action->microbatch);
    const dt_new_node clone = {
        DT_CLONE_OP, {copies[send->needs[0]]}, 1, .layout = own->graph->nodes[i].outputs};
    uint32_t copy = dt_compose_add(&u->composer, &clone, name_node(u, action, i).text);
    for (uint32_t k = 1; k < send->need_count; k++)
        dt_compose_after(&u->composer, copy, &copies[send->needs[k]], 1);
    return copy;
}

static uint32_t copy_node(unroller *u, const dt_step_action *action, uint32_t i)
{
    const dt_template *template = template_of(u, action->stage);
    const dt_template_node *it = &template->nodes[i];
    const uint32_t *copies = copies_of(u, action->stage, action->microbatch);
    if (is_left_out(u, action->stage, i))
        return copies[template->graph->nodes[i].needs[0]];
    source from = {template->costs, i, it->phase};
    if (it->role == DT_ROLE_MESSAGE) {
        dt_peer with = dt_layout_peer(u->layout, action->stage, action->phase);
        from =
            (source){u->layout->costs, dt_layout_prototype(u->layout, with, it->port), it->phase};
        if (with.pp_group == DT_NONE)
            return note(u, copy_across(u, action, i, with), from);
        u->group_map[u->layout->stages->group_count] =
            dt_layout_group(u->layout, u->rank, with.pp_group);
    }
    uint32_t copy = dt_compose_copy(&u->composer, template->graph, i, copies, u->group_map,
                                    name_node(u, action, i).text);
    if (it->role == DT_ROLE_LOSS ||
        (it->role == DT_ROLE_GRADIENT && !is_tied(u, action->stage, it->port)))
        dt_compose_mark_result(&u->composer, copy);
    return note(u, copy, from);
}

static void emit(unroller *u, const dt_step_action *action, uint32_t i)
{
    if (u->composer.failure.status != DT_OK)
        return;
    const dt_template *template = template_of(u, action->stage);
    uint32_t copy = copy_node(u, action, i);
    copies_of(u, action->stage, action->microbatch)[i] = copy;
    for (uint32_t k = 0; dt_phase_runs_once(template->nodes[i].phase) && k < u->microbatch_count;
         k++)
        copies_of(u, action->stage, k)[i] = copy;
    if (template->nodes[i].role == DT_ROLE_ADD && action->microbatch + 1 < u->microbatch_count)
        copies_of(u, action->stage, action->microbatch + 1)[template->graph->nodes[i].needs[0]] =
            copy;
}

static void list_in_order(unroller *u, const dt_step_action *action, uint32_t i)
{
    if (!is_left_out(u, action->stage, i))
        u->out->order[u->out->length++] = copies_of(u, action->stage, action->microbatch)[i];
}

static void each_node(unroller *u, const dt_interleaving *it,
                      void (*visit)(unroller *, const dt_step_action *, uint32_t))
{
    for (uint32_t at = it->starts[u->rank]; at < it->starts[u->rank + 1]; at++) {
        const dt_step_action *action = &it->outline->actions[it->entries[at].action];
        const dt_segment *segment = &action->body->segments[it->entries[at].segment];
        uint32_t position = u->out->length;
        for (uint32_t k = segment->first; k < segment[1].first; k++)
            visit(u, action, action->body->order.nodes[k]);
        if (it->launches && position < u->out->length)
            u->out->launches[u->out->order[position]] = it->launches[at];
    }
}

static void emit_inputs(unroller *u, uint32_t stage)
{
    const dt_template *template = template_of(u, stage);
    for (uint32_t i = 0; i < template->graph->node_count; i++) {
        uint32_t count = template->nodes[i].role == DT_ROLE_DATA ? u->microbatch_count : 1;
        for (uint32_t k = 0; template->graph->nodes[i].is_input && k < count; k++)
            emit(u, &(dt_step_action){.stage = stage, .microbatch = k}, i);
    }
}

/* The node of the template for a member's gradient. */
static uint32_t gradient_of(const unroller *u, dt_tie_member member)
{
    const dt_template_node *nodes = template_of(u, member.stage)->nodes;
    uint32_t i = template_of(u, member.stage)->graph->node_count - 1;
    while (nodes[i].role != DT_ROLE_GRADIENT || nodes[i].port != member.parameter)
        i--;
    return i;
}

/* Adds a node that works in place on its first input. Without a prototype, it takes no time. */
static uint32_t add_tie_node(unroller *u, dt_new_node node, uint32_t prototype, const char *name)
{
    node.is_view = true;
    node.op =
        node.op ? node.op
                : dt_node_op_name(u->layout->prototypes, &u->layout->prototypes->nodes[prototype]);
    uint32_t added = dt_compose_add(&u->composer, &node, name);
    if (added != DT_NONE && prototype != DT_NONE)
        u->composer.graph->nodes[added].attrs = u->layout->prototypes->nodes[prototype].attrs;
    return note(
        u, added,
        (source){prototype == DT_NONE ? NULL : u->layout->costs, prototype, DT_PHASE_COUNT});
}

/* Adds this rank's copies of a tied gradient, all-reduces the sum, and writes it back to each. */
static void emit_tie(unroller *u, uint32_t t)
{
    const dt_tie *tie = &u->layout->stages->settings.ties[t];
    const dt_tie_link *link = &u->layout->ties[t];
    const dt_tie_member *first = NULL;
    uint32_t sum = DT_NONE;
    for (const dt_tie_member *it = tie->members; it < tie->members + tie->count; it++) {
        if (dt_layout_rank(u->layout, it->stage) != u->rank)
            continue;
        uint32_t own = copies_of(u, it->stage, 0)[gradient_of(u, *it)];
        dt_node_name name =
            dt_name_node("%" PRIu32 "TIE.%" PRIu32 ".add", it->stage, it->parameter);
        sum = first ? add_tie_node(u, (dt_new_node){NULL, {sum, own}, .input_count = 2}, link->add,
                                   name.text)
                    : own;
        first = first ? first : it;
    }
    if (first && link->pp_group != DT_NONE) {
        const dt_new_node reduce = {NULL,
                                    {sum},
                                    1,
                                    .has_group = true,
                                    .group = dt_layout_group(u->layout, u->rank, link->pp_group)};
        dt_node_name name =
            dt_name_node("%" PRIu32 "TIE.%" PRIu32, tie->members->stage, tie->members->parameter);
        sum = add_tie_node(u, reduce, link->reduce, name.text);
        sum = add_tie_node(u, (dt_new_node){DT_WAIT_OP, {sum}, .input_count = 1}, DT_NONE,
                           dt_name_node("%s.wait", name.text).text);
    }
    for (const dt_tie_member *it = first; it && it < tie->members + tie->count; it++) {
        if (dt_layout_rank(u->layout, it->stage) != u->rank)
            continue;
        uint32_t i = gradient_of(u, *it);
        const dt_new_node alias = {DT_ALIAS_OP, {sum}, .input_count = 1};
        const dt_new_node copy = {NULL, {copies_of(u, it->stage, 0)[i], sum}, .input_count = 2};
        dt_node_name name = dt_name_node("%" PRIu32 ".%s.grad", it->stage,
                                         template_of(u, it->stage)->nodes[i].name);
        dt_compose_mark_result(&u->composer,
                               add_tie_node(u, it == first ? alias : copy,
                                            it == first ? DT_NONE : link->copy, name.text));
    }
}

static dt_status gather_costs(const unroller *u, dt_error *err)
{
    const dt_graph *graph = u->out->graph;
    DT_TRY(dt_costs_new(graph->node_count, &u->out->costs, err));
    dt_costs *costs = u->out->costs;
    const dt_costs *like = template_of(u, 0)->costs;
    int64_t *wire_ns = DT_NEW(&costs->arena, int64_t, graph->node_count);
    if (!wire_ns)
        return DT_NO_MEMORY(err);
    uint32_t counts[DT_ORIGIN_COUNT] = {0};
    int64_t total_ns = 0;
    bool shares_links = false;
    for (uint32_t i = 0; i < graph->node_count; i++) {
        source from = u->sources[i];
        u->out->phases[i] = from.phase;
        if (!from.costs || graph->nodes[i].is_input)
            continue;
        if ((total_ns += costs->node_ns[i] = from.costs->node_ns[from.node]) > DT_MAX_TOTAL_NS)
            return DT_BAD_INPUT(err, "the time overflows: a rank's costs pass 1e12 us");
        costs->limiters[i] = from.costs->limiters[from.node];
        costs->spreads[i] = from.costs->spreads[from.node];
        counts[costs->origins[i] = from.costs->origins[from.node]]++;
        wire_ns[i] = from.costs->contention.wire_ns ? from.costs->contention.wire_ns[from.node] : 0;
        shares_links |= wire_ns[i] > 0;
    }
    costs->contention =
        (dt_contention){dt_outline_slowdown(u->outline), shares_links ? wire_ns : NULL};
    costs->source = like->source;
    costs->device_name = like->device_name;
    costs->network_name = like->network_name;
    costs->given_count = counts[DT_ORIGIN_GIVEN];
    costs->measured_count = counts[DT_ORIGIN_MEASURED];
    costs->fitted_count = counts[DT_ORIGIN_FITTED];
    costs->modelled_count = counts[DT_ORIGIN_MODELLED];
    costs->missing_count = counts[DT_ORIGIN_MISSING];
    return DT_OK;
}

/* Returns the most nodes that the graph can have. */
static size_t start(unroller *u)
{
    const dt_stages *stages = u->layout->stages;
    size_t most = 0;
    for (uint32_t t = 0; t < stages->settings.tie_count; t++)
        most += 2 * (size_t)stages->settings.ties[t].count + 2;
    u->copies = DT_NEW(&u->scratch, uint32_t *, stages->count);
    for (uint32_t s = 0; u->copies && s < stages->count; s++) {
        size_t count = (size_t)template_of(u, s)->graph->node_count * u->microbatch_count;
        if (dt_layout_rank(u->layout, s) != u->rank)
            continue;
        most += count;
        if ((u->copies[s] = DT_NEW(&u->scratch, uint32_t, count)))
            memset(u->copies[s], 0xff, count * sizeof(uint32_t));
    }
    u->sources = DT_NEW(&u->scratch, source, most);
    u->group_map = DT_NEW(&u->scratch, uint32_t, (size_t)stages->group_count + 1);
    dt_group *groups =
        DT_NEW(&u->scratch, dt_group, stages->group_count + u->layout->pp_group_count);
    uint32_t count = 0;
    for (; !u->scratch.failed && count < stages->group_count; count++) {
        u->group_map[count] = count;
        groups[count] = stages->groups[count];
        groups[count].members = NULL;
    }
    DT_EACH (pp_group, u->layout->pp_groups_of, u->rank)
        if (groups)
            groups[count++] = u->layout->pp_groups[*pp_group].group;
    dt_compose_start(&u->composer, stages->pipeline->path, groups, count);
    return most;
}

static dt_status unroll(unroller *u, const dt_interleaving *listed, const dt_interleaving *planned,
                        dt_arena *arena, dt_error *err)
{
    size_t most = start(u);
    u->out->order = DT_NEW(arena, uint32_t, most);
    u->out->phases = DT_NEW(arena, uint8_t, most);
    u->out->launches = planned->launches ? DT_NEW(arena, dt_host_launch, most) : NULL;
    if (u->scratch.failed || arena->failed)
        (void)DT_NO_MEMORY(&u->composer.failure);
    for (uint32_t s = 0; s < u->layout->stages->count; s++)
        if (dt_layout_rank(u->layout, s) == u->rank)
            emit_inputs(u, s);
    each_node(u, listed, emit);
    uint32_t first_tie = u->composer.graph ? u->composer.graph->node_count : 0;
    for (uint32_t t = 0;
         t < u->layout->stages->settings.tie_count && u->composer.failure.status == DT_OK; t++)
        emit_tie(u, t);
    DT_TRY(dt_compose_finish(&u->composer, &u->out->graph, err));
    each_node(u, planned, list_in_order);
    for (uint32_t i = first_tie; i < u->out->graph->node_count; i++)
        u->out->order[u->out->length++] = i;
    return gather_costs(u, err);
}

dt_status dt_step_unroll(const dt_interleaving *listed, const dt_interleaving *planned,
                         uint32_t rank, dt_arena *arena, dt_unrolled_rank *out, dt_error *err)
{
    const dt_layout *layout = listed->outline->layout;
    *out = (dt_unrolled_rank){0};
    unroller u = {listed->outline, layout, rank, layout->pipeline.microbatch_count, .out = out};
    dt_status status = unroll(&u, listed, planned, arena, err);
    dt_arena_free(&u.scratch);
    return status;
}
