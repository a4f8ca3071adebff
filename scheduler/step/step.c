#include "scheduler/step/step.h"

#include "core/graph/graph_compose.h"
#include "scheduler/analysis/analysis.h"
#include "scheduler/overlap/reorder.h"
#include "scheduler/ranks/job.h"
#include "scheduler/step/unroll.h"

#include <inttypes.h>

/* A graph lists its nodes in the order of `reference`, which the plan is compared with. A fence
 * would pin the nodes to that order, so with fences the plan's own order is listed. */
static dt_status interleave(dt_step *step, dt_interleave_policy policy, dt_error *err)
{
    dt_step_search *search = &step->search;
    step->planned = search->confirmed;
    if (step->planned.outline != step->outline || !dt_is_same_policy(step->planned.policy, policy))
        DT_TRY(dt_interleave(step->outline, policy, search->cap_bytes, &search->arena,
                             &step->planned, err));
    step->listed = step->planned;
    if (search->stages->has_fences)
        return DT_OK;
    return (step->is_compact ? dt_interleave_untimed : dt_interleave)(
        &step->reference, DT_IN_TURN, DT_NO_CAP, &search->arena, &step->listed, err);
}

/* The job lacks the other members of the stages' own groups, so they count as never late. */
static dt_status join_groups(dt_step *step, uint32_t r, dt_rank *rank, dt_error *err)
{
    dt_job *job = &step->job;
    const dt_step_layout *layout = step->outline->layout;
    const dt_graph *graph = dt_job_graph(job, rank);
    uint32_t *next = rank->communicators = DT_NEW(&job->arena, uint32_t, graph->group_count);
    if (!next)
        return DT_NO_MEMORY(err);
    for (uint32_t k = 0; k < layout->stages->group_count; k++) {
        dt_group group = graph->groups[k];
        dt_node_name name = dt_name_node("%" PRIu32 " %s", r, group.name);
        group.name = name.text;
        DT_TRY(dt_job_join(job, &group, next++, err));
    }
    DT_EACH (k, layout->pp_groups_of, r) {
        dt_group group = layout->pp_groups[*k].group;
        group.members = layout->pp_groups[*k].ranks;
        DT_TRY(dt_job_join(job, &group, next++, err));
    }
    return DT_OK;
}

static dt_status add_rank(dt_step *step, uint32_t r, const uint8_t **phases,
                          const dt_host_launch **launches, dt_error *err)
{
    dt_job *job = &step->job;
    dt_unrolled_rank it;
    dt_status status = (step->is_compact ? dt_step_join : dt_step_unroll)(
        &step->listed, &step->planned, r, &job->arena, &it, err);
    if (status != DT_OK) {
        dt_costs_free(it.costs);
        dt_graph_free(it.graph);
        return status;
    }
    DT_TRY(dt_job_add_graph(job, it.graph, it.costs, err));
    job->graphs[r].repetition = it.repetition;
    *phases = it.phases;
    *launches = it.launches;
    dt_rank rank = {.graph_index = r, .order = it.order, .order_length = it.length};
    int64_t cap_bytes = step->search.cap_bytes;
    if (cap_bytes != DT_NO_CAP)
        rank.limit =
            (dt_options){.limit_kind = DT_LIMIT_BYTES,
                         .limit_bytes = cap_bytes - step->outline->layout->optimizer_bytes[r]};
    DT_TRY(dt_job_copy_costs(job, it.costs, &rank, err));
    DT_TRY(join_groups(step, r, &rank, err));
    return dt_job_add_rank(job, &rank, err);
}

static dt_step_times break_down(const dt_simulation *simulation, uint32_t c, const uint8_t *phases)
{
    const dt_plan *plan = dt_class_plan(simulation->plan, c);
    dt_step_times it = {.compute_ns = plan->score.step_ns - plan->score.exposed_ns};
    int64_t free_ns = 0;
    for (uint32_t position = 0; position < dt_simulation_length(simulation, c); position++) {
        const dt_place at = {c, simulation->orders[c][position]};
        const dt_task task = dt_simulation_task(simulation, at);
        const dt_event *event = dt_simulation_event(simulation, at);
        /* Only a late host keeps the compute stream from going straight on to the next node. */
        it.host_ns += event->issue_ns - free_ns;
        free_ns = task.stream ? event->issue_ns : event->end_ns;
        if (task.awaits == DT_NONE)
            continue;
        uint32_t awaited = dt_simulation_node(simulation, (dt_place){c, task.awaits});
        dt_phase phase = phases[awaited];
        int64_t stall_ns = event->start_ns - event->issue_ns;
        if (dt_phase_computes(phase))
            it.collectives_ns += stall_ns;
        else if (dt_phase_runs_once(phase))
            it.once_ns += stall_ns;
        else if (phase == DT_PHASE_COUNT) /* the rest is a wait for the last rank to end */
            it.once_ns += dt_min(stall_ns, plan->costs->node_ns[awaited]);
    }
    it.bubble_ns = simulation->plan->score.step_ns - it.host_ns - it.compute_ns -
                   it.collectives_ns - it.once_ns;
    return it;
}

int64_t dt_step_peak_bytes(const dt_step *step, uint32_t rank)
{
    return step->outline->layout->optimizer_bytes[rank] +
           step->plan.parts[step->plan.part_of[rank]].plan->score.peak_bytes;
}

dt_status dt_step_plan(dt_step *step, dt_error *err)
{
    uint32_t ranks = step->search.stages->pipeline->rank_count;
    dt_step_outcome *best = &step->search.baselines[DT_BASELINE_MULTIPLEXED];
    DT_TRY(dt_step_search_run(&step->search, err));
    step->outline = best->outline;
    DT_TRY(dt_step_search_reference(&step->search, &step->reference, err));
    dt_step_search_keep(&step->search, DT_BASELINE_MULTIPLEXED);
    DT_TRY(interleave(step, best->policy, err));
    const uint8_t **phases = DT_NEW(&step->job.arena, const uint8_t *, ranks);
    step->times = DT_NEW(&step->job.arena, dt_step_times, ranks);
    step->pieces = DT_NEW(&step->job.arena, dt_piece_counts, ranks);
    const dt_host_launch **launches = DT_NEW(&step->job.arena, const dt_host_launch *, ranks);
    if (step->job.arena.failed)
        return DT_NO_MEMORY(err);
    step->job.keeps_costs = true;
    for (uint32_t r = 0; r < ranks; r++)
        DT_TRY(add_rank(step, r, &phases[r], &launches[r], err));
    DT_TRY(
        dt_blame_scheduler(dt_job_check_with_hosts(&step->job, launches, &step->plan, err), err));
    /* The interleaver overestimates memory, so the simulator's peak replaces its figure. */
    best->peak_bytes = 0;
    dt_simulation simulation;
    DT_TRY(dt_simulation_init(step->plan.whole, false, &step->job.arena, &simulation, err));
    for (uint32_t r = 0; r < ranks; r++) {
        step->times[r] = break_down(&simulation, step->plan.part_of[r], phases[r]);
        if (step->search.is_coarse)
            DT_TRY(dt_pieces_count(step->outline, r, &step->pieces[r], err));
        best->peak_bytes = dt_max(best->peak_bytes, dt_step_peak_bytes(step, r));
    }
    return DT_OK;
}

dt_status dt_step_measure(dt_step *step, dt_pipeline *pipeline, dt_error *err)
{
    DT_TRY(dt_step_search_skip(&step->search, &step->traced, err));
    dt_outline_time_stages(&step->traced, dt_timetable_from(DT_TIMETABLE_SERIAL), pipeline);
    for (uint32_t s = 0; s < pipeline->stage_count; s++) {
        const dt_split_graphs *split = &step->search.caches[s].hoisting.split;
        pipeline->stages[s].weight_grad_bytes = split->between_bytes;
        /* In the pipeline's model only F takes memory, so it is charged with what I leaves too. */
        pipeline->stages[s].activation_bytes = dt_max(split->saved_bytes, split->between_bytes);
    }
    return dt_pipeline_check(pipeline, err);
}

dt_status dt_step_follow(dt_step *step, const dt_timetable *timetable, dt_error *err)
{
    dt_timetable_request request = dt_timetable_from(DT_TIMETABLE_SERIAL);
    step->reference = step->traced;
    DT_TRY(dt_outline_fill(&step->reference, request, DT_NO_CAP, &step->search.arena, err));
    request.given = timetable;
    DT_TRY(dt_outline_fill(&step->traced, request, DT_NO_CAP, &step->search.arena, err));
    step->outline = &step->traced;
    return interleave(step, DT_IN_TURN, err);
}

void dt_step_free(dt_step *step)
{
    dt_job_plan_free(&step->plan);
    dt_job_free(&step->job);
    dt_step_search_free(&step->search);
}
