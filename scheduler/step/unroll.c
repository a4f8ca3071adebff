#include "scheduler/step/unroll.h"

#include "scheduler/step/runs.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The template's node or the prototype that has a node's cost. */
typedef struct {
    const dt_costs *costs;
    uint32_t node;
    uint8_t phase;
    bool accumulates;
} source;

typedef struct {
    const dt_outline *outline;
    const dt_step_layout *layout;
    uint32_t rank;
    dt_composer composer;
    /* By stage and node of its template: the node that stands for it, and the same or DT_NONE if it
     * is left out. */
    uint32_t **copies, **listed;
    uint32_t *group_map;
    source *sources; /* by node */
    dt_unrolled_rank *out;
    dt_arena scratch;
} joiner;

static dt_label label_phase(uint32_t stage, dt_phase phase, const char *microbatch)
{
    static const char *const names[] = {"UNSHARD", "ZERO_GRAD", "RECV_F", "F", "SEND_F",
                                        "RECV_B",  "I",         "SEND_B", "W", "REDUCE_GRAD"};
    dt_label label;
    (void)snprintf(label.text, sizeof label.text, "%" PRIu32 "%s%.10s", stage, names[phase],
                   dt_phase_runs_once(phase) ? "" : microbatch);
    return label;
}

dt_label dt_phase_label(uint32_t stage, dt_phase phase, uint32_t microbatch)
{
    char number[16];
    (void)snprintf(number, sizeof number, "%" PRIu32, microbatch);
    return label_phase(stage, phase, number);
}

/* A name from the stage's graphs must not seem to hold the microbatch's number. */
static dt_node_name unmarked(const char *text)
{
    dt_node_name name = dt_name_node("%.1000s", text);
    for (char *mark; (mark = strstr(name.text, DT_MICROBATCH_MARK));)
        *mark = '_';
    return name;
}

static const dt_template *template_of(const joiner *u, uint32_t stage)
{
    return u->outline->variants[stage]->template;
}

static uint32_t note(const joiner *u, uint32_t node, source from)
{
    if (node != DT_NONE)
        u->sources[node] = from;
    return node;
}

static bool is_tied(const joiner *u, uint32_t stage, uint32_t parameter)
{
    const dt_job_settings *settings = &u->layout->stages->settings;
    return dt_settings_tie(settings, (dt_tie_member){stage, parameter});
}

static dt_node_name name_message(const joiner *u, const dt_step_action *action, uint32_t port)
{
    dt_peer with = dt_step_layout_peer(u->layout, action->stage, action->phase);
    const dt_stage_graphs *late = &u->layout->stages->items[with.boundary + 1];
    return dt_name_node("%" PRIu32 "to%" PRIu32 "." DT_MICROBATCH_MARK ".%s",
                        with.boundary + !with.is_forward, with.boundary + with.is_forward,
                        late->forward->nodes[late->inputs.items[port].value].name);
}

static dt_node_name name_node(const joiner *u, const dt_step_action *action, uint32_t i)
{
    const dt_template *template = template_of(u, action->stage);
    const dt_template_node *it = &template->nodes[i];
    const dt_node *node = &template->graph->nodes[i];
    uint32_t s = action->stage;
    if (it->role == DT_ROLE_PARAMETER)
        return dt_name_node("%" PRIu32 ".%s", s, unmarked(it->name).text);
    if (it->role == DT_ROLE_DATA || it->role == DT_ROLE_LOSS)
        return dt_name_node("%" PRIu32 ".%s." DT_MICROBATCH_MARK, s, unmarked(it->name).text);
    if (it->role == DT_ROLE_GRADIENT && !is_tied(u, s, it->port))
        return dt_name_node("%" PRIu32 ".%s.grad", s, unmarked(it->name).text);
    if (it->role == DT_ROLE_MESSAGE)
        return name_message(u, action, it->port);
    if (node->awaits != DT_NONE && template->nodes[node->awaits].role == DT_ROLE_MESSAGE) {
        uint32_t message = u->copies[s][node->awaits];
        return dt_name_node("%s.wait", u->composer.graph->nodes[message].name);
    }
    return dt_name_node("%s.%s", label_phase(s, it->phase, DT_MICROBATCH_MARK).text,
                        unmarked(node->name).text);
}

/* On one rank a message is one copy, with no send and no waits. */
static bool is_local_message(const joiner *u, uint32_t stage, uint32_t i)
{
    const dt_template_node *it = i == DT_NONE ? NULL : &template_of(u, stage)->nodes[i];
    return it && it->role == DT_ROLE_MESSAGE &&
           dt_step_layout_peer(u->layout, stage, it->phase).pp_group == DT_NONE;
}

static bool is_left_out(const joiner *u, uint32_t stage, uint32_t i)
{
    const dt_template *template = template_of(u, stage);
    return is_local_message(u, stage, template->graph->nodes[i].awaits) ||
           (dt_phase_sends(template->nodes[i].phase) && is_local_message(u, stage, i));
}

static uint32_t copy_across(joiner *u, const dt_step_action *action, uint32_t i, dt_peer with)
{
    const dt_template *own = template_of(u, action->stage);
    const dt_template *other = template_of(u, with.stage);
    const uint32_t *sends = u->outline->variants[with.stage]->bodies[false][with.phase].order.nodes;
    while (other->nodes[*sends].port != own->nodes[i].port)
        sends++;
    const dt_node *send = &other->graph->nodes[*sends];
    const uint32_t *copies = u->copies[with.stage];
    const dt_new_node clone = {
        DT_CLONE_OP, {copies[send->needs[0]]}, 1, .layout = own->graph->nodes[i].outputs};
    uint32_t copy = dt_compose_add(&u->composer, &clone, name_node(u, action, i).text);
    for (uint32_t k = 1; k < send->need_count; k++)
        dt_compose_after(&u->composer, copy, &copies[send->needs[k]], 1);
    return copy;
}

static uint32_t copy_node(joiner *u, const dt_step_action *action, uint32_t i)
{
    const dt_template *template = template_of(u, action->stage);
    const dt_template_node *it = &template->nodes[i];
    const uint32_t *copies = u->copies[action->stage];
    if (is_left_out(u, action->stage, i))
        return copies[template->graph->nodes[i].needs[0]];
    source from = {template->costs, i, it->phase, it->role == DT_ROLE_ADD};
    if (it->role == DT_ROLE_MESSAGE) {
        dt_peer with = dt_step_layout_peer(u->layout, action->stage, action->phase);
        from = (source){u->layout->costs, dt_step_layout_prototype(u->layout, with, it->port),
                        it->phase, false};
        if (with.pp_group == DT_NONE)
            return note(u, copy_across(u, action, i, with), from);
        u->group_map[u->layout->stages->group_count] =
            dt_step_layout_group(u->layout, u->rank, with.pp_group);
    }
    uint32_t copy = dt_compose_copy(&u->composer, template->graph, i, copies, u->group_map,
                                    name_node(u, action, i).text);
    if (it->role == DT_ROLE_LOSS ||
        (it->role == DT_ROLE_GRADIENT && !is_tied(u, action->stage, it->port)))
        dt_compose_mark_result(&u->composer, copy);
    return note(u, copy, from);
}

static void emit(joiner *u, const dt_step_action *action, uint32_t i)
{
    if (u->composer.failure.status != DT_OK)
        return;
    uint32_t copy = u->copies[action->stage][i] = copy_node(u, action, i);
    u->listed[action->stage][i] = is_left_out(u, action->stage, i) ? DT_NONE : copy;
}

/* Takes the first microbatch, and what runs once. */
static void emit_actions(joiner *u, const dt_interleaving *it)
{
    for (uint32_t at = it->starts[u->rank]; at < it->starts[u->rank + 1]; at++) {
        const dt_step_action *action = &it->outline->actions[it->entries[at].action];
        if (action->microbatch > 0 && !dt_phase_runs_once(action->phase))
            continue;
        const dt_segment *segment = &action->body->segments[it->entries[at].segment];
        for (uint32_t k = segment->first; k < segment[1].first; k++)
            emit(u, action, action->body->order.nodes[k]);
    }
}

static void emit_inputs(joiner *u, uint32_t stage)
{
    const dt_graph *graph = template_of(u, stage)->graph;
    for (uint32_t i = 0; i < graph->node_count; i++)
        if (graph->nodes[i].is_input)
            emit(u, &(dt_step_action){.stage = stage}, i);
}

/* The node of the template for a member's gradient. */
static uint32_t gradient_of(const joiner *u, dt_tie_member member)
{
    const dt_template_node *nodes = template_of(u, member.stage)->nodes;
    uint32_t i = template_of(u, member.stage)->graph->node_count - 1;
    while (nodes[i].role != DT_ROLE_GRADIENT || nodes[i].port != member.parameter)
        i--;
    return i;
}

/* Adds a node that works in place on its first input. Without a prototype, it takes no time. */
static uint32_t add_tie_node(joiner *u, dt_new_node node, uint32_t prototype, const char *name)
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
        (source){prototype == DT_NONE ? NULL : u->layout->costs, prototype, DT_PHASE_COUNT, false});
}

/* Adds this rank's copies of a tied gradient, all-reduces the sum, and writes it back to each. */
static void emit_tie(joiner *u, uint32_t t)
{
    const dt_tie *tie = &u->layout->stages->settings.ties[t];
    const dt_tie_link *link = &u->layout->ties[t];
    const dt_tie_member *first = NULL;
    uint32_t sum = DT_NONE;
    for (const dt_tie_member *it = tie->members; it < tie->members + tie->count; it++) {
        if (dt_step_layout_rank(u->layout, it->stage) != u->rank)
            continue;
        uint32_t own = u->copies[it->stage][gradient_of(u, *it)];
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
                                    .group =
                                        dt_step_layout_group(u->layout, u->rank, link->pp_group)};
        dt_node_name name =
            dt_name_node("%" PRIu32 "TIE.%" PRIu32, tie->members->stage, tie->members->parameter);
        sum = add_tie_node(u, reduce, link->reduce, name.text);
        sum = add_tie_node(u, (dt_new_node){DT_WAIT_OP, {sum}, .input_count = 1}, DT_NONE,
                           dt_name_node("%s.wait", name.text).text);
    }
    for (const dt_tie_member *it = first; it && it < tie->members + tie->count; it++) {
        if (dt_step_layout_rank(u->layout, it->stage) != u->rank)
            continue;
        uint32_t i = gradient_of(u, *it);
        const dt_new_node alias = {DT_ALIAS_OP, {sum}, .input_count = 1};
        const dt_new_node copy = {NULL, {u->copies[it->stage][i], sum}, .input_count = 2};
        dt_node_name name = dt_name_node("%" PRIu32 ".%s.grad", it->stage,
                                         unmarked(template_of(u, it->stage)->nodes[i].name).text);
        dt_compose_mark_result(&u->composer,
                               add_tie_node(u, it == first ? alias : copy,
                                            it == first ? DT_NONE : link->copy, name.text));
    }
}

static dt_status gather_costs(const joiner *u, dt_error *err)
{
    const dt_graph *graph = u->out->graph;
    const dt_costs *first = template_of(u, 0)->costs;
    const dt_costs like = {.source = first->source,
                           .contention.slowdown_millionths = dt_outline_slowdown(u->outline),
                           .device_name = first->device_name,
                           .network_name = first->network_name};
    dt_cost_gatherer costs;
    DT_TRY(dt_costs_gather_start(&like, graph->node_count, &costs, err));
    u->out->costs = costs.out;
    for (uint32_t i = 0; i < graph->node_count; i++) {
        source from = u->sources[i];
        u->out->phases[i] = from.phase;
        if (from.costs && !graph->nodes[i].is_input)
            DT_TRY(dt_costs_gather(&costs, i, from.costs, from.node, err));
    }
    return DT_OK;
}

/* Returns the most nodes that the graph can have. */
static size_t start(joiner *u)
{
    const dt_stages *stages = u->layout->stages;
    size_t most = 0;
    for (uint32_t t = 0; t < stages->settings.tie_count; t++)
        most += 2 * (size_t)stages->settings.ties[t].count + 2;
    u->copies = DT_NEW(&u->scratch, uint32_t *, stages->count);
    u->listed = DT_NEW(&u->scratch, uint32_t *, stages->count);
    for (uint32_t s = 0; !u->scratch.failed && s < stages->count; s++) {
        size_t count = template_of(u, s)->graph->node_count;
        if (dt_step_layout_rank(u->layout, s) != u->rank)
            continue;
        most += count;
        u->listed[s] = DT_NEW(&u->scratch, uint32_t, count);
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

static dt_status add_orders(const joiner *u, const dt_interleaving *listed,
                            const dt_interleaving *planned, uint32_t first_tie, dt_arena *arena,
                            dt_error *err)
{
    dt_graph *graph = u->out->graph;
    const dt_rank_template template = {u->rank, u->listed, first_tie, graph->node_count};
    dt_repetition *it = NULL;
    DT_TRY(dt_repetition_start(graph, u->layout->pipeline.microbatch_count, arena, &it, err));
    for (uint32_t i = 0; i < graph->node_count; i++)
        if (u->sources[i].accumulates)
            it->kinds[i] = DT_ACCUMULATES;
    it->input_order = dt_step_list_runs(listed, &template, arena);
    it->order = dt_step_list_runs(planned, &template, arena);
    if (planned->launches)
        u->out->launches = DT_NEW(arena, dt_host_launch, dt_copy_span(graph, it));
    if (arena->failed)
        return DT_NO_MEMORY(err);
    if (planned->launches)
        dt_step_list_launches(planned, &template, it, u->out->launches);
    u->out->repetition = it;
    return dt_repetition_finish(graph, it, arena, err);
}

static dt_status join(joiner *u, const dt_interleaving *listed, const dt_interleaving *planned,
                      dt_arena *arena, dt_error *err)
{
    u->out->phases = DT_NEW(arena, uint8_t, start(u));
    if (u->scratch.failed || arena->failed)
        (void)DT_NO_MEMORY(&u->composer.failure);
    for (uint32_t s = 0; s < u->layout->stages->count; s++)
        if (dt_step_layout_rank(u->layout, s) == u->rank)
            emit_inputs(u, s);
    emit_actions(u, listed);
    uint32_t first_tie = u->composer.graph ? u->composer.graph->node_count : 0;
    for (uint32_t t = 0;
         t < u->layout->stages->settings.tie_count && u->composer.failure.status == DT_OK; t++)
        emit_tie(u, t);
    DT_TRY(dt_compose_finish(&u->composer, &u->out->graph, err));
    DT_TRY(gather_costs(u, err));
    return add_orders(u, listed, planned, first_tie, arena, err);
}

dt_status dt_step_join(const dt_interleaving *listed, const dt_interleaving *planned, uint32_t rank,
                       dt_arena *arena, dt_unrolled_rank *out, dt_error *err)
{
    *out = (dt_unrolled_rank){0};
    joiner u = {listed->outline, listed->outline->layout, rank, .out = out};
    dt_status status = join(&u, listed, planned, arena, err);
    dt_arena_free(&u.scratch);
    return status;
}

static dt_status unroll(const dt_unrolled_rank *compact, dt_arena *arena, dt_unrolled_rank *out,
                        dt_error *err)
{
    const dt_repetition *repetition = compact->repetition;
    dt_unrolled it;
    dt_status status =
        dt_repetition_unroll(compact->graph, compact->costs, repetition, arena, &it, err);
    *out = (dt_unrolled_rank){it.graph, it.costs, .order = it.order, .length = it.length};
    DT_TRY(status);
    out->phases = DT_NEW(arena, uint8_t, it.graph->node_count);
    if (compact->launches)
        out->launches = DT_NEW(arena, dt_host_launch, it.graph->node_count);
    for (uint32_t i = 0; !arena->failed && i < it.graph->node_count; i++) {
        out->phases[i] = compact->phases[dt_copy_node(repetition, it.copies[i])];
        if (compact->launches)
            out->launches[i] = compact->launches[it.copies[i]];
    }
    return arena->failed ? DT_NO_MEMORY(err) : DT_OK;
}

/* What the unrolled graph borrows, the rank's template has itself borrowed from the stages'. */
dt_status dt_step_unroll(const dt_interleaving *listed, const dt_interleaving *planned,
                         uint32_t rank, dt_arena *arena, dt_unrolled_rank *out, dt_error *err)
{
    dt_arena scratch = {0};
    dt_unrolled_rank compact;
    *out = (dt_unrolled_rank){0};
    dt_status status = dt_step_join(listed, planned, rank, &scratch, &compact, err);
    if (status == DT_OK)
        status = unroll(&compact, arena, out, err);
    dt_costs_free(compact.costs);
    dt_graph_free(compact.graph);
    dt_arena_free(&scratch);
    return status;
}
