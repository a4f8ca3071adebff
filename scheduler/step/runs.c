#include "scheduler/step/runs.h"

#include <stdlib.h>

typedef struct {
    const dt_rank_template *template;
    DT_VECTOR(uint32_t) nodes, starts; /* of the sequences */
    DT_VECTOR(dt_order_action) actions;
    DT_VECTOR(dt_order_run) runs;
    /* These hold numbers in the order, plus one. */
    uint32_t (*sequence_of)[2][DT_PHASE_COUNT]; /* by stage and body */
    uint32_t *action_of;                        /* by action of the rank's row */
    bool failed;
} lister;

static uint32_t end_sequence(lister *l)
{
    l->failed |= !DT_APPEND(l->starts, (uint32_t)l->nodes.count);
    return (uint32_t)l->starts.count - 1;
}

static uint32_t start_action(lister *l, uint32_t sequence, uint32_t microbatch)
{
    const dt_order_action action = {sequence - 1, microbatch};
    l->failed |= !DT_APPEND(l->actions, action);
    return (uint32_t)l->actions.count;
}

static void add_run(lister *l, uint32_t action, uint32_t count)
{
    const dt_order_run run = {action - 1, count};
    if (l->runs.count > 0 && l->runs.items[l->runs.count - 1].action == run.action)
        l->runs.items[l->runs.count - 1].count += count;
    else
        l->failed |= !DT_APPEND(l->runs, run);
}

static uint32_t find_sequence(lister *l, const dt_step_action *action)
{
    bool is_fused = action->is_fused && action->phase == DT_PHASE_INPUT;
    uint32_t *known = &l->sequence_of[action->stage][is_fused][action->phase];
    if (*known)
        return *known;
    for (uint32_t k = 0; k < action->body->order.count; k++) {
        uint32_t node = l->template->nodes[action->stage][action->body->order.nodes[k]];
        l->failed |= node != DT_NONE && !DT_APPEND(l->nodes, node);
    }
    return *known = end_sequence(l);
}

static void list(lister *l, const dt_interleaving *it)
{
    const dt_rank_template *template = l->template;
    for (uint32_t at = it->starts[template->rank]; at < it->starts[template->rank + 1]; at++) {
        const dt_step_action *action = &it->outline->actions[it->entries[at].action];
        const dt_segment *segment = &action->body->segments[it->entries[at].segment];
        uint32_t count = 0;
        for (uint32_t k = segment->first; k < segment[1].first; k++)
            count += template->nodes[action->stage][action->body->order.nodes[k]] != DT_NONE;
        if (count == 0)
            continue;
        uint32_t *number =
            &l->action_of[it->entries[at].action - it->outline->starts[template->rank]];
        if (!*number)
            *number = start_action(l, find_sequence(l, action), action->microbatch);
        add_run(l, *number, count);
    }
    for (uint32_t i = template->first_tie; i < template->node_count; i++)
        l->failed |= !DT_APPEND(l->nodes, i);
    if (template->first_tie < template->node_count)
        add_run(l, start_action(l, end_sequence(l), 0), template->node_count - template->first_tie);
}

#define MOVE(arena, vector) move_to(arena, (vector).items, (vector).count * sizeof *(vector).items)

static void *move_to(dt_arena *arena, void *items, size_t size)
{
    void *copy = dt_arena_copy(arena, items, size);
    free(items);
    return copy;
}

dt_compact_order dt_step_list_runs(const dt_interleaving *it, const dt_rank_template *template,
                                   dt_arena *arena)
{
    const dt_outline *outline = it->outline;
    dt_arena scratch = {0};
    lister l = {.template = template};
    l.sequence_of =
        dt_arena_array(&scratch, outline->layout->pipeline.stage_count, sizeof *l.sequence_of);
    l.action_of = DT_NEW(&scratch, uint32_t,
                         outline->starts[template->rank + 1] - outline->starts[template->rank]);
    (void)end_sequence(&l);
    if (!scratch.failed)
        list(&l, it);
    arena->failed |= l.failed || scratch.failed;
    dt_arena_free(&scratch);
    return (dt_compact_order){.sequences = {MOVE(arena, l.starts), MOVE(arena, l.nodes)},
                              .actions = MOVE(arena, l.actions),
                              .runs = MOVE(arena, l.runs),
                              .sequence_count = (uint32_t)l.starts.count - 1,
                              .action_count = (uint32_t)l.actions.count,
                              .run_count = (uint32_t)l.runs.count};
}

void dt_step_list_launches(const dt_interleaving *it, const dt_rank_template *template,
                           const dt_repetition *repetition, dt_host_launch *launches)
{
    for (uint32_t at = it->starts[template->rank]; at < it->starts[template->rank + 1]; at++) {
        const dt_step_action *action = &it->outline->actions[it->entries[at].action];
        const dt_segment *segment = &action->body->segments[it->entries[at].segment];
        uint32_t node = DT_NONE;
        for (uint32_t k = segment->first; k < segment[1].first && node == DT_NONE; k++)
            node = template->nodes[action->stage][action->body->order.nodes[k]];
        if (node != DT_NONE)
            launches[dt_copy_of(repetition, node, action->microbatch)] = it->launches[at];
    }
}
