#include "scheduler/step/interleave.h"

#include <string.h>

/* An action's progress. Its segments are the tasks of its rank's program from `first_task` on. */
typedef struct cursor {
    const dt_step_action *action;
    const dt_segment *segment; /* the next one */
    uint32_t issued, count, first_task, rank;
    uint32_t first_message;   /* numbers its messages among all, for the clock */
    struct cursor *next;      /* in its row; finished ones are dropped as they are met */
    struct cursor **siblings; /* by phase, of its stage and microbatch; NULL if that is empty */
    struct cursor *previous;  /* the microbatch before, if this one may not overtake it */
    struct cursor *peer;      /* the other end of its messages */
    struct cursor *partner;   /* the other action of its pair, if they take turns */
    bool is_remote, must_follow_whole, has_turn;
} cursor;

/* By task of one rank. */
typedef struct {
    dt_task *items;
    int64_t *wire_ns;
    uint32_t *instance_of;
    dt_host_launch *launches; /* NULL unless the cuts are coarse */
} task_arrays;

typedef struct {
    cursor *head;
    task_arrays tasks;
    uint32_t *order, *last_on_stream;
    int64_t cap_bytes, live_bytes;
    int64_t running_bytes; /* above those, while its latest segment computes */
    bool is_computing, keeps_sender_waiting;
} rank_state;

typedef struct {
    const dt_outline *outline;
    dt_interleave_policy policy;
    cursor *cursors;
    rank_state *ranks;
    dt_program *programs;
    uint32_t *member_counts;
    dt_timer *timer;
    dt_interleaving *out;
    uint32_t message_count;
    bool is_coarse;
} interleaver;

/* The action that adds a microbatch's gradients to the accumulators. */
static cursor *adder_of(cursor *const *siblings)
{
    bool is_fused = siblings[DT_PHASE_INPUT] && siblings[DT_PHASE_INPUT]->action->is_fused;
    return siblings[is_fused ? DT_PHASE_INPUT : DT_PHASE_WEIGHT];
}

/* Microbatches add their gradients in order, so that every schedule rounds alike. */
static void relate(const interleaver *w, cursor *c)
{
    const dt_step_action *action = c->action;
    uint32_t microbatches = w->outline->layout->pipeline.microbatch_count;
    if (dt_phase_sends(action->phase) || dt_phase_receives(action->phase)) {
        dt_peer with = dt_step_layout_peer(w->outline->layout, action->stage, action->phase);
        ptrdiff_t distance = ((ptrdiff_t)with.stage - action->stage) * microbatches;
        c->peer = c->siblings[distance * DT_PHASE_COUNT + with.phase];
        c->is_remote = with.pp_group != DT_NONE;
    }
    if (!dt_phase_computes(action->phase) || action->microbatch == 0)
        return;
    cursor *const *before = c->siblings - DT_PHASE_COUNT;
    c->must_follow_whole = action->body->writes_parameter;
    if (c == adder_of(c->siblings))
        c->previous = adder_of(before);
    else if (c->must_follow_whole)
        c->previous = before[action->phase];
    c->must_follow_whole |= c->previous && c->previous->action->body != action->body;
}

/* An empty forward is not in the row, and then the backward runs alone. */
static void find_partner(cursor *backward)
{
    cursor *c = backward->next;
    while (c && !dt_phase_computes(c->action->phase))
        c = c->next;
    if (!c || c->action->phase != DT_PHASE_FORWARD)
        return;
    backward->partner = c;
    backward->has_turn = true;
    c->partner = backward;
}

static void start_cursors(interleaver *w, cursor **table)
{
    const dt_outline *outline = w->outline;
    const dt_pipeline *pipeline = &outline->layout->pipeline;
    for (uint32_t r = 0, total = 0; r < pipeline->rank_count; w->out->starts[++r] = total) {
        cursor **link = &w->ranks[r].head;
        for (uint32_t at = outline->starts[r]; at < outline->starts[r + 1]; at++) {
            const dt_step_action *action = &outline->actions[at];
            cursor **stage =
                table + (size_t)action->stage * pipeline->microbatch_count * DT_PHASE_COUNT;
            cursor *c = *link = &w->cursors[at];
            *c = (cursor){action,
                          action->body->segments,
                          0,
                          action->body->count,
                          total - w->out->starts[r],
                          r,
                          w->message_count,
                          .siblings = stage + (size_t)action->microbatch * DT_PHASE_COUNT};
            c->siblings[action->phase] = c;
            for (size_t k = 0; dt_phase_runs_once(action->phase) && k < pipeline->microbatch_count;
                 k++)
                stage[k * DT_PHASE_COUNT + action->phase] = c;
            total += c->count;
            w->message_count += action->body->message_count;
            link = &c->next;
        }
    }
    for (uint32_t at = 0; at < outline->starts[pipeline->rank_count]; at++) {
        relate(w, &w->cursors[at]);
        if (w->policy.takes_turns && outline->actions[at].opens_pair)
            find_partner(&w->cursors[at]);
    }
}

static void cost_messages(const interleaver *w, const cursor *c, task_arrays to)
{
    const dt_step_layout *layout = w->outline->layout;
    const dt_step_action *action = c->action;
    const dt_template *template = w->outline->variants[action->stage]->template;
    dt_peer with = dt_step_layout_peer(layout, action->stage, action->phase);
    const cursor *sender = dt_phase_sends(action->phase) ? c : c->peer;
    for (uint32_t k = 0, task = c->first_task; k < action->body->message_count; k++, task++) {
        uint32_t port = template->nodes[action->body->order.nodes[k]].port;
        uint32_t prototype = dt_step_layout_prototype(layout, with, port);
        int64_t cost_ns = layout->costs->node_ns[prototype];
        to.items[task] = (dt_task){sender == c ? 0 : cost_ns, 0, 0, DT_NONE};
        if (!c->is_remote)
            continue;
        to.items[task] = (dt_task){
            0, cost_ns, dt_step_layout_group(layout, c->rank, with.pp_group) + 1, DT_NONE};
        const int64_t *wire_ns = layout->costs->contention.wire_ns;
        to.wire_ns[task] = wire_ns ? wire_ns[prototype] : 0;
        to.instance_of[task] = sender->first_message + k;
        w->member_counts[to.instance_of[task]] = 2;
    }
}

static void list_tasks(const interleaver *w, const cursor *c, task_arrays to)
{
    for (uint32_t k = 0, task = c->first_task; k < c->count; k++, task++) {
        const dt_segment *segment = &c->segment[k];
        to.items[task] = segment->task;
        to.wire_ns[task] = segment->wire_ns;
        if (to.launches && (!c->peer || c->is_remote))
            to.launches[task] = segment->launch;
        to.instance_of[task] = DT_NONE;
        if (segment->task.awaits == DT_NONE)
            continue;
        const cursor *awaited = c->siblings[segment->awaited_phase];
        to.items[task].awaits = awaited->peer && !awaited->is_remote
                                    ? DT_NONE
                                    : awaited->first_task + segment->task.awaits;
    }
    if (c->peer)
        cost_messages(w, c, to);
}

static void start_rank(const interleaver *w, uint32_t r, int64_t cap_bytes, dt_arena *scratch)
{
    const dt_step_layout *layout = w->outline->layout;
    const dt_stages *stages = layout->stages;
    uint32_t count = w->out->starts[r + 1] - w->out->starts[r];
    uint32_t stream_count = 1 + stages->group_count + dt_lists_length(layout->pp_groups_of, r);
    const task_arrays to = {DT_NEW(scratch, dt_task, count), DT_NEW(scratch, int64_t, count),
                            DT_NEW(scratch, uint32_t, count),
                            w->is_coarse ? DT_NEW(scratch, dt_host_launch, count) : NULL};
    dt_link *links = DT_NEW(scratch, dt_link, stream_count);
    rank_state *rank = &w->ranks[r];
    rank->tasks = to;
    rank->order = DT_NEW(scratch, uint32_t, count);
    rank->last_on_stream = DT_NEW(scratch, uint32_t, stream_count);
    rank->cap_bytes =
        cap_bytes - (cap_bytes - w->outline->peak_bytes[r]) / 100 * (100 - w->policy.spare_percent);
    rank->live_bytes = w->outline->input_bytes[r];
    w->out->peak_bytes = dt_max(w->out->peak_bytes, rank->live_bytes);
    w->programs[r] = (dt_program){.items = to.items,
                                  .order = rank->order,
                                  .item_count = count,
                                  .stream_count = stream_count,
                                  .wire_ns = to.wire_ns,
                                  .links = links,
                                  .slowdown_millionths = dt_outline_slowdown(w->outline),
                                  .instance_of = to.instance_of,
                                  .launches = to.launches,
                                  .events = DT_NEW(scratch, dt_event, count)};
    if (scratch->failed)
        return;
    memset(rank->last_on_stream, 0xff, stream_count * sizeof *rank->last_on_stream);
    for (uint32_t k = 0; k < stages->group_count; k++)
        *++links = dt_group_link(&stages->groups[k]);
    DT_EACH (pp_group, layout->pp_groups_of, r)
        *++links = dt_group_link(&layout->pp_groups[*pp_group].group);
    for (const cursor *c = rank->head; c; c = c->next)
        list_tasks(w, c, to);
}

/* Check `arena->failed` afterwards. */
static void start(interleaver *w, int64_t cap_bytes, dt_arena *arena)
{
    const dt_pipeline *pipeline = &w->outline->layout->pipeline;
    uint32_t ranks = pipeline->rank_count;
    size_t runs = (size_t)pipeline->stage_count * pipeline->microbatch_count;
    cursor **table = DT_NEW(arena, cursor *, runs * DT_PHASE_COUNT);
    w->cursors = DT_NEW(arena, cursor, w->outline->starts[ranks]);
    w->ranks = DT_NEW(arena, rank_state, ranks);
    w->programs = DT_NEW(arena, dt_program, ranks);
    *w->out = (dt_interleaving){w->outline, w->policy,
                                .starts = DT_NEW(arena, uint32_t, (size_t)ranks + 1)};
    if (arena->failed)
        return;
    start_cursors(w, table);
    w->out->segment_count = w->out->starts[ranks];
    w->member_counts = DT_NEW(arena, uint32_t, w->message_count);
    for (uint32_t r = 0; r < ranks && !arena->failed; r++)
        start_rank(w, r, cap_bytes, arena);
    if (!arena->failed)
        w->timer = dt_timer_new(w->programs, ranks, w->member_counts, w->message_count, arena);
}

static bool has_ended(const interleaver *w, uint32_t rank, uint32_t task)
{
    return task == DT_NONE || w->programs[rank].events[task].end_ns != INT64_MAX;
}

static bool is_finished(const cursor *c)
{
    return !c || c->issued == c->count;
}

static bool has_needs(const interleaver *w, const cursor *c, const dt_segment *segment)
{
    bool sends_early = dt_phase_sends(c->action->phase) && !w->outline->layout->stages->has_fences;
    for (unsigned phases = segment->needed_phases; phases; phases &= phases - 1) {
        int phase = __builtin_ctz(phases);
        const cursor *other = c->siblings[phase];
        if (other->issued <
            (w->policy.waits_for_whole && !sends_early ? other->count : segment->needs[phase]))
            return false;
    }
    return true;
}

static bool has_all_to_send(const interleaver *w, const cursor *sender)
{
    const dt_phase_body *body = sender->action->body;
    for (uint32_t k = 0; k < body->message_count; k++)
        if (!has_needs(w, sender, &body->segments[k]))
            return false;
    return true;
}

static bool can_start(const interleaver *w, const cursor *c)
{
    dt_phase phase = c->action->phase;
    if (dt_phase_receives(phase))
        return !c->is_remote && has_all_to_send(w, c->peer);
    if (dt_phase_sends(phase))
        return c->is_remote ? has_all_to_send(w, c) : is_finished(c->peer);
    return (phase != DT_PHASE_INPUT && phase != DT_PHASE_WEIGHT) ||
           (is_finished(c->siblings[DT_PHASE_FORWARD]) &&
            is_finished(c->siblings[DT_PHASE_SEND_F]));
}

static bool is_ready(const interleaver *w, const cursor *c)
{
    if ((c->issued == 0 && !can_start(w, c)) || !has_needs(w, c, c->segment))
        return false;
    if (!is_finished(c->previous) && (c->must_follow_whole || c->previous->issued <= c->issued))
        return false;
    return has_ended(w, c->rank, w->programs[c->rank].items[c->first_task + c->issued].awaits);
}

static void issue(interleaver *w, cursor *c)
{
    rank_state *rank = &w->ranks[c->rank];
    dt_program *program = &w->programs[c->rank];
    uint32_t task = c->first_task + c->issued++;
    const dt_task *item = &program->items[task];
    const dt_segment *segment = c->segment++;
    if (c->partner && c->segment->awaits_tokens) {
        c->has_turn = false;
        c->partner->has_turn = true;
    }
    /* A receive may be posted while its rank computes. It is ordered before that compute. */
    uint32_t at = program->length++;
    if (rank->is_computing) {
        rank->order[at] = rank->order[at - 1];
        at--;
    }
    rank->order[at] = task;
    w->out->peak_bytes =
        dt_max(w->out->peak_bytes, rank->live_bytes + rank->running_bytes + segment->peak_bytes);
    rank->live_bytes += segment->net_bytes;
    if (item->stream) {
        rank->last_on_stream[item->stream] = task;
    } else if (item->compute_ns) {
        rank->is_computing = true;
        rank->running_bytes = segment->peak_bytes - segment->net_bytes;
    }
    if (item->stream || item->compute_ns)
        dt_timer_begin(w->timer, c->rank, task);
}

static bool has_room_to_receive(const interleaver *w, const cursor *receiver)
{
    const rank_state *rank = &w->ranks[receiver->rank];
    int64_t level_bytes = rank->live_bytes + receiver->segment->rest_net_bytes;
    bool fits = level_bytes + rank->running_bytes <= rank->cap_bytes;
    for (const cursor *c = rank->head; fits && c != receiver; c = c->next) {
        fits = level_bytes + c->segment->rest_peak_bytes <= rank->cap_bytes;
        level_bytes += c->segment->rest_net_bytes;
    }
    return fits;
}

static bool is_posting(const cursor *c)
{
    return c->is_remote && c->issued == 0;
}

/* Lower goes first. Messages and hoisted collectives have 0, so they start as soon as they can. */
static int urgency_of(const interleaver *w, const cursor *c)
{
    static const int by_preference[][DT_PHASE_COUNT] = {
        [DT_IN_ROW_ORDER] = {[DT_PHASE_ZERO] = 2,
                             [DT_PHASE_FORWARD] = 2,
                             [DT_PHASE_INPUT] = 2,
                             [DT_PHASE_WEIGHT] = 2},
        [DT_WEIGHTS_LAST] = {[DT_PHASE_ZERO] = 4,
                             [DT_PHASE_FORWARD] = 2,
                             [DT_PHASE_INPUT] = 2,
                             [DT_PHASE_WEIGHT] = 4},
        [DT_INPUTS_FIRST] = {[DT_PHASE_ZERO] = 4,
                             [DT_PHASE_FORWARD] = 3,
                             [DT_PHASE_INPUT] = 2,
                             [DT_PHASE_WEIGHT] = 4},
        [DT_FORWARDS_FIRST] = {[DT_PHASE_ZERO] = 4,
                               [DT_PHASE_FORWARD] = 2,
                               [DT_PHASE_INPUT] = 3,
                               [DT_PHASE_WEIGHT] = 4},
    };
    int urgency = by_preference[w->policy.preference][c->action->phase];
    /* A piece's collectives follow it at once, so that the next piece of any action hides them. */
    if (w->is_coarse && c->issued > 0 && c->segment->lead_ns == 0)
        return 0;
    bool feeds_idle_stream =
        urgency > 0 && c->segment->lead_ns <= w->policy.eager_ns &&
        has_ended(w, c->rank, w->ranks[c->rank].last_on_stream[c->segment->lead_stream]);
    return feeds_idle_stream ? 1 : urgency;
}

static bool can_go(interleaver *w, const cursor *c)
{
    if (!is_ready(w, c))
        return false;
    if (is_posting(c) && !has_room_to_receive(w, c->peer)) {
        w->ranks[c->peer->rank].keeps_sender_waiting = true;
        return false;
    }
    return true;
}

/* The most urgent action that can go on and leaves room for those ahead of it, or NULL. A
 * backward whose turn is over still goes on if its partner has no room. */
static cursor *choose(interleaver *w, rank_state *rank)
{
    cursor *best = NULL;
    cursor *out_of_turn = NULL;
    int best_urgency = INT32_MAX;
    int64_t level_bytes = rank->live_bytes; /* what is live once the actions so far have ended */
    int64_t spare_bytes = INT64_MAX;        /* the least memory that those leave free */
    uint32_t open_count = 0;
    for (cursor **link = &rank->head, *c; (c = *link) && best_urgency > 0;) {
        if (is_finished(c)) {
            *link = c->next;
            continue;
        }
        dt_phase phase = c->action->phase;
        if (dt_phase_computes(phase) && open_count == w->policy.window)
            break;
        bool has_room = c->segment->net_bytes <= spare_bytes &&
                        rank->live_bytes + c->segment->peak_bytes <= rank->cap_bytes;
        bool is_paired = !is_finished(c->partner);
        int urgency = has_room ? urgency_of(w, c) : INT32_MAX;
        if (urgency < best_urgency && can_go(w, c)) {
            if (is_paired && !c->has_turn) {
                out_of_turn = c;
            } else {
                best = c;
                best_urgency = urgency;
            }
        } else if (is_paired && !has_room && !best) {
            best = out_of_turn;
        }
        open_count += dt_phase_computes(phase) && !(is_paired && c->action->opens_pair) &&
                      (phase != DT_PHASE_WEIGHT || w->policy.preference == DT_IN_ROW_ORDER);
        spare_bytes =
            dt_min(spare_bytes, rank->cap_bytes - level_bytes - c->segment->rest_peak_bytes);
        level_bytes += c->segment->rest_net_bytes;
        link = &c->next;
    }
    return best;
}

static void take_turn(interleaver *w, uint32_t r)
{
    rank_state *rank = &w->ranks[r];
    bool has_issued = rank->is_computing;
    rank->is_computing = false;
    rank->running_bytes = 0;
    for (cursor *c; !rank->is_computing && (c = choose(w, rank)); has_issued = true) {
        if (!is_posting(c)) {
            issue(w, c);
            continue;
        }
        while (!is_finished(c->peer)) {
            issue(w, c);
            issue(w, c->peer);
        }
        dt_timer_wake(w->timer, c->peer->rank);
    }
    if (!has_issued || !rank->keeps_sender_waiting)
        return;
    rank->keeps_sender_waiting = false;
    const dt_step_layout *layout = w->outline->layout;
    DT_EACH (pp_group, layout->pp_groups_of, r)
        for (int64_t k = 0; k < layout->pp_groups[*pp_group].group.size; k++)
            dt_timer_wake(w->timer, layout->pp_groups[*pp_group].ranks[k]);
}

static void scale_transfers(const interleaver *w, int64_t factor, int64_t divisor)
{
    for (uint32_t r = 0; factor != divisor && r < w->outline->layout->pipeline.rank_count; r++) {
        const task_arrays *it = &w->ranks[r].tasks;
        for (uint32_t task = 0; task < w->programs[r].item_count; task++) {
            it->items[task].transfer_ns = it->items[task].transfer_ns / divisor * factor;
            it->wire_ns[task] = it->wire_ns[task] / divisor * factor;
        }
    }
}

static int64_t time_under_stress(const interleaver *w)
{
    scale_transfers(w, w->policy.stress, 1);
    for (uint32_t r = 0; r < w->outline->layout->pipeline.rank_count; r++)
        w->programs[r].launches = NULL;
    return dt_timer_run(w->timer);
}

/* Simulates the finished orders again, since a rank with a fixed order starts some tasks sooner. */
static dt_status score(const interleaver *w, dt_arena *scratch, dt_error *err)
{
    uint32_t ranks = w->outline->layout->pipeline.rank_count;
    int64_t *ends_ns = DT_NEW(scratch, int64_t, ranks);
    if (!ends_ns)
        return DT_NO_MEMORY(err);
    (void)dt_timer_run(w->timer);
    for (uint32_t r = 0; r < ranks; r++)
        ends_ns[r] = dt_program_score(&w->programs[r]).step_ns;
    dt_step_layout_add_ties(w->outline->layout, ends_ns);
    for (uint32_t r = 0; r < ranks; r++)
        w->out->step_ns = dt_max(w->out->step_ns, ends_ns[r]);
    w->out->stressed_ns = w->policy.stress > 1 ? time_under_stress(w) : 0;
    return DT_OK;
}

static void list_rank_entries(const interleaver *w, uint32_t r, dt_segment_ref *by_task)
{
    const dt_program *program = &w->programs[r];
    const dt_host_launch *launches = w->ranks[r].tasks.launches;
    for (uint32_t at = w->outline->starts[r], task = 0; at < w->outline->starts[r + 1]; at++)
        for (uint32_t k = 0; k < w->cursors[at].count; k++)
            by_task[task++] = (dt_segment_ref){at, k};
    for (uint32_t at = 0; at < program->length; at++) {
        w->out->entries[w->out->starts[r] + at] = by_task[program->order[at]];
        if (launches)
            w->out->launches[w->out->starts[r] + at] = launches[program->order[at]];
    }
}

static dt_status list_entries(const interleaver *w, dt_arena *arena, dt_arena *scratch,
                              dt_error *err)
{
    dt_interleaving *out = w->out;
    uint32_t ranks = w->outline->layout->pipeline.rank_count;
    uint32_t longest = 0;
    for (uint32_t r = 0; r < ranks; r++)
        longest = (uint32_t)dt_max(longest, w->programs[r].length);
    dt_segment_ref *by_task = DT_NEW(scratch, dt_segment_ref, longest);
    out->starts = dt_arena_copy(arena, out->starts, ((size_t)ranks + 1) * sizeof *out->starts);
    out->entries = DT_NEW(arena, dt_segment_ref, out->segment_count);
    out->launches = w->is_coarse ? DT_NEW(arena, dt_host_launch, out->segment_count) : NULL;
    if (!by_task || arena->failed)
        return DT_NO_MEMORY(err);
    for (uint32_t r = 0; r < ranks; r++)
        list_rank_entries(w, r, by_task);
    return DT_OK;
}

static dt_status run(interleaver *w, int64_t cap_bytes, dt_arena *scratch, dt_error *err)
{
    start(w, cap_bytes, scratch);
    if (scratch->failed)
        return DT_NO_MEMORY(err);
    scale_transfers(w, w->policy.stretch, 1);
    dt_timer_open(w->timer);
    for (uint32_t r; (r = dt_timer_next_idle(w->timer)) != DT_NONE;)
        take_turn(w, r);
    scale_transfers(w, 1, w->policy.stretch);
    for (uint32_t r = 0; r < w->outline->layout->pipeline.rank_count; r++)
        if (w->programs[r].length < w->programs[r].item_count)
            return DT_FAIL(err, DT_ERR_INTERNAL, "the step got stuck; this is a bug in dovetail");
    return DT_OK;
}

static dt_status interleave(interleaver w, int64_t cap_bytes, bool is_timed, dt_arena *arena,
                            dt_error *err)
{
    dt_arena scratch = {0};
    w.is_coarse = w.outline->variants[0]->is_coarse;
    dt_status status = run(&w, cap_bytes, &scratch, err);
    if (status == DT_OK && is_timed)
        status = score(&w, &scratch, err);
    if (status == DT_OK && arena)
        status = list_entries(&w, arena, &scratch, err);
    else
        w.out->starts = NULL;
    dt_arena_free(&scratch);
    return status;
}

dt_status dt_interleave(const dt_outline *outline, dt_interleave_policy policy, int64_t cap_bytes,
                        dt_arena *arena, dt_interleaving *out, dt_error *err)
{
    return interleave((interleaver){outline, policy, .out = out}, cap_bytes, true, arena, err);
}

dt_status dt_interleave_untimed(const dt_outline *outline, dt_interleave_policy policy,
                                int64_t cap_bytes, dt_arena *arena, dt_interleaving *out,
                                dt_error *err)
{
    return interleave((interleaver){outline, policy, .out = out}, cap_bytes, false, arena, err);
}

bool dt_is_same_policy(dt_interleave_policy a, dt_interleave_policy b)
{
    return a.window == b.window && a.waits_for_whole == b.waits_for_whole &&
           a.preference == b.preference && a.eager_ns == b.eager_ns &&
           a.spare_percent == b.spare_percent && a.takes_turns == b.takes_turns &&
           a.stretch == b.stretch && a.stress == b.stress;
}
