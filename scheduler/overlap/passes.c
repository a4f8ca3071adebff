#include "scheduler/overlap/passes.h"

#include "core/base/number.h"

enum { CONTENTION_ROUNDS = 2 };

dt_searcher dt_searcher_new(const dt_tasks *tasks, const dt_tasks *mirror, dt_arena *arena)
{
    uint32_t count = tasks->count;
    dt_searcher s = {
        .tasks = tasks,
        .mirror = mirror,
        .forwards = tasks,
        .backwards = mirror,
        .dispatcher = dt_dispatcher_new(tasks, arena),
        .urgency = dt_urgency_new(tasks, arena),
        .best.order = DT_NEW(arena, uint32_t, count),
        .latest.order = DT_NEW(arena, uint32_t, count),
        .min_peak.order = DT_NEW(arena, uint32_t, count),
        .start = DT_NEW(arena, uint32_t, count),
        .other = DT_NEW(arena, uint32_t, count),
        .guide = DT_NEW(arena, uint32_t, count),
        .reference = DT_NEW(arena, uint32_t, count),
        .result = DT_NEW(arena, uint32_t, count),
        .scorer = dt_scorer_new(tasks, arena),
    };
    for (uint32_t t = 0; s.start && t < count; t++)
        s.start[t] = t;
    return s;
}

void dt_pass_run(dt_searcher *s, dt_pass settings, int64_t limit_bytes)
{
    const dt_tasks *tasks = settings.backwards ? s->backwards : s->forwards;
    const uint32_t *const sources[] = {s->latest.order, s->start, s->min_peak.order, s->best.order,
                                       s->other};
    dt_tasks_orient(tasks, sources[settings.guide], s->guide);
    dt_tasks_orient(tasks, sources[settings.reference], s->reference);
    dt_urgency_from_order(&s->urgency, tasks, s->guide, settings.queues,
                          settings.jitters ? &s->random : NULL);
    if (settings.opening_share)
        dt_urgency_open_with_short_transfers(&s->urgency, tasks, settings.opening_share,
                                             settings.opens_with_other_streams);
    const dt_policy policy = {
        .reference = s->reference,
        .tail_ns = s->urgency.tail_ns,
        .limit_bytes = limit_bytes,
        .filler_limit_bytes =
            settings.saves_memory_for_transfers ? s->min_peak.peak_bytes : limit_bytes,
        .is_just_in_time = settings.is_just_in_time,
        .compute_patience = DT_FULL_PATIENCE - settings.compute_impatience,
        .transfer_patience = DT_FULL_PATIENCE - settings.transfer_impatience,
    };
    dt_dispatch_result result = dt_dispatch(s->dispatcher, tasks, &policy, s->result);
    dt_tasks_orient(tasks, s->result, s->latest.order);
    s->latest.peak_bytes = result.peak_bytes;
    s->latest.step_ns = dt_scorer_step(&s->scorer, s->latest.order);
    s->met_limit |= result.met_limit;
    dt_candidate_keep_better(s->tasks, &s->latest, s->limit_bytes, &s->best);
}

void dt_passes_run(dt_searcher *s, const dt_pass *passes, size_t count)
{
    for (size_t k = 0; k < count && dt_searcher_gap_ns(s) > 0; k++)
        dt_pass_run(s, passes[k], s->limit_bytes);
}

static dt_pass random_pass(dt_random *random)
{
    static const dt_pass_source references[] = {DT_FROM_BEST, DT_FROM_MIN_PEAK};
    dt_pass settings = {.guide = DT_FROM_BEST};
    settings.backwards = dt_random_below(random, 2);
    settings.reference = references[dt_random_below(random, DT_COUNT(references))];
    settings.opening_share = (int)dt_max(0, (int64_t)dt_random_below(random, 16) - 7);
    settings.compute_impatience = 4 * (int)dt_random_below(random, 3);
    settings.transfer_impatience = 4 * (int)dt_random_below(random, 3);
    settings.queues = (dt_queues)dt_random_below(random, 3);
    settings.saves_memory_for_transfers =
        settings.reference == DT_FROM_MIN_PEAK && dt_random_below(random, 4) > 0;
    settings.is_just_in_time = dt_random_below(random, 3) == 0;
    settings.jitters = dt_random_below(random, 4) > 0;
    return settings;
}

/* A pass gives spare memory to whichever task asks first. Holding some back from one pass leaves it
 * for the next to spend better. */
void dt_passes_run_random(dt_searcher *s)
{
    dt_pass settings = random_pass(&s->random);
    int64_t limit_bytes = s->limit_bytes;
    if (settings.reference == DT_FROM_MIN_PEAK && s->met_limit && dt_random_below(&s->random, 2))
        limit_bytes -=
            (int64_t)dt_random_below(&s->random, (uint64_t)(limit_bytes - s->min_peak.peak_bytes));
    dt_pass_run(s, settings, limit_bytes);
    dt_pass_run(s,
                (dt_pass){.backwards = !settings.backwards,
                          .compute_impatience = settings.compute_impatience},
                s->limit_bytes);
}

static const dt_pass contention_passes[] = {
    {.guide = DT_FROM_BEST, .reference = DT_FROM_MIN_PEAK},
    {.backwards = true, .reference = DT_FROM_MIN_PEAK, .opening_share = 8},
    {.opening_share = 8},
};

static void adjust_for_contention(dt_searcher *s, bool takes_turns, dt_task *items)
{
    const dt_tasks *tasks = s->tasks;
    uint32_t stream_of_link[DT_LINK_COUNT] = {0};
    for (uint32_t stream = 1; stream < tasks->stream_count; stream++)
        stream_of_link[tasks->links[stream]] = stream;
    (void)dt_scorer_step(&s->scorer, s->best.order);
    for (uint32_t t = 0; t < tasks->count; t++) {
        const dt_event *event = &s->scorer.program->events[t];
        dt_task *task = &items[t];
        *task = tasks->items[t];
        if (!task->stream)
            task->compute_ns = event->end_ns - event->start_ns;
        else if (!takes_turns)
            task->transfer_ns = event->end_ns - event->start_ns;
        else if (tasks->contention.wire_ns[t] > task->transfer_ns / 2)
            task->stream = stream_of_link[tasks->links[task->stream]];
    }
}

dt_status dt_passes_allow_for_contention(dt_searcher *s, dt_arena *arena, dt_error *err)
{
    dt_tasks forwards = *s->tasks;
    dt_tasks backwards;
    forwards.forward_items = forwards.items = DT_NEW(arena, dt_task, forwards.count);
    dt_status status = arena->failed ? DT_NO_MEMORY(err) : DT_OK;
    s->forwards = &forwards;
    s->backwards = &backwards;
    for (int round = 0; status == DT_OK && round < CONTENTION_ROUNDS && dt_searcher_gap_ns(s) > 0;
         round++) {
        adjust_for_contention(s, round % 2 == 0 && forwards.contention.wire_ns, forwards.items);
        status = dt_tasks_mirror(&forwards, arena, &backwards, err);
        if (status == DT_OK)
            dt_passes_run(s, contention_passes, DT_COUNT(contention_passes));
    }
    s->forwards = s->tasks;
    s->backwards = s->mirror;
    return status;
}
