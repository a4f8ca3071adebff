#include "scheduler/analysis/analysis.h"

static dt_status simulate_graph(const dt_plan *plan, bool is_input, dt_arena *arena,
                                dt_simulation *out, dt_error *err)
{
    dt_simulator simulator;
    dt_status status = dt_simulator_init(plan->graph, plan->costs, &simulator, err);
    if (status == DT_OK) {
        const uint32_t *order = is_input ? simulator.own_order : plan->order;
        out->orders[0] = dt_arena_copy(arena, order, plan->length * sizeof *order);
        out->timelines = DT_NEW(arena, dt_timeline, 1);
        status = arena->failed ? DT_NO_MEMORY(err)
                               : dt_simulate(&simulator, order, arena, out->timelines, err);
    }
    dt_simulator_free(&simulator);
    return status;
}

dt_status dt_simulation_init(const dt_plan *plan, bool is_input, dt_arena *arena,
                             dt_simulation *out, dt_error *err)
{
    const dt_job_plan *job = plan->job;
    uint32_t count = job ? job->part_count : 1;
    *out = (dt_simulation){plan, count, DT_NEW(arena, uint32_t *, count), NULL};
    if (!out->orders)
        return DT_NO_MEMORY(err);
    if (!job)
        return simulate_graph(plan, is_input, arena, out, err);
    out->timelines = is_input ? job->input_timelines : job->timelines;
    for (uint32_t c = 0; c < count; c++)
        out->orders[c] = is_input                  ? job->parts[c].input_order
                         : out->timelines[c].timed ? out->timelines[c].timed->order
                                                   : job->parts[c].plan->order;
    return DT_OK;
}

/* Ranks that share a graph may name its groups differently, so a job's communicator decides. */
const char *dt_stream_name(const dt_plan *plan, uint32_t rank_class, uint32_t stream)
{
    if (stream == 0 || !plan->job)
        return stream ? plan->graph->groups[stream - 1].name : "compute";
    const dt_job *job = plan->job->job;
    const dt_rank *rank = &job->ranks[plan->job->parts[rank_class].first_rank];
    return job->communicators[rank->communicators[stream - 1]].group.name;
}

dt_place dt_simulation_last_member(const dt_simulation *simulation, dt_place place)
{
    const dt_job_plan *job = simulation->plan->job;
    if (!job)
        return place;
    const dt_timed_copies *timed = simulation->timelines[place.rank].timed;
    uint32_t instance =
        (timed ? timed->instance_of : job->parts[place.rank].instance_of)[place.node];
    for (uint32_t k = 0; instance != DT_NONE && k < job->member_counts[instance]; k++) {
        dt_place member = job->members[instance][k];
        if (dt_simulation_event(simulation, member)->start_ns >
            dt_simulation_event(simulation, place)->start_ns)
            place = member;
    }
    return place;
}

uint32_t *dt_stream_predecessors(const dt_simulation *simulation, uint32_t rank_class,
                                 dt_arena *arena)
{
    const dt_plan *plan = dt_class_plan(simulation->plan, rank_class);
    const uint32_t *order = simulation->orders[rank_class];
    uint32_t *previous = DT_NEW(arena, uint32_t, dt_simulation_size(simulation, rank_class));
    uint32_t last[DT_MAX_GROUPS + 1];
    for (uint32_t stream = 0; stream <= plan->graph->group_count; stream++)
        last[stream] = DT_NONE;
    for (uint32_t position = 0; previous && position < dt_simulation_length(simulation, rank_class);
         position++) {
        uint32_t stream =
            dt_simulation_task(simulation, (dt_place){rank_class, order[position]}).stream;
        previous[order[position]] = last[stream];
        last[stream] = order[position];
    }
    return previous;
}

/* A job's classes come out numbered as its plan's parts, since those are the tags. */
static dt_status open_rank_classes(dt_analysis *analysis, dt_error *err)
{
    const dt_plan *plan = analysis->plan;
    const dt_job *job = plan->job ? plan->job->job : NULL;
    const dt_kind *kinds = job ? job->kinds : &(dt_kind){plan->graph, plan->costs};
    uint32_t count = job ? job->kind_count : 1;
    dt_arena *arena = &analysis->arena;
    analysis->models = DT_NEW(arena, dt_kind_model, count);
    if (!analysis->models)
        return DT_NO_MEMORY(err);
    analysis->model_count = count;
    for (uint32_t k = 0; k < count; k++)
        DT_TRY(dt_kind_model_init(&kinds[k], true, &analysis->models[k], err));
    if (job)
        return dt_rank_classes_build(job, analysis->models, plan->job->part_of, arena,
                                     &analysis->rank_classes, err);
    const dt_rank_class only = {.model = analysis->models};
    analysis->rank_classes = (dt_rank_classes){.items = dt_arena_copy(arena, &only, sizeof only),
                                               .count = 1,
                                               .class_of = DT_NEW(arena, uint32_t, 1)};
    return arena->failed ? DT_NO_MEMORY(err) : DT_OK;
}

dt_status dt_analysis_init(const dt_plan *plan, dt_analysis *analysis, dt_error *err)
{
    *analysis = (dt_analysis){.plan = plan};
    dt_arena *arena = &analysis->arena;
    DT_TRY(open_rank_classes(analysis, err));
    DT_TRY(dt_simulation_init(plan, true, arena, &analysis->before, err));
    return dt_simulation_init(plan, false, arena, &analysis->after, err);
}

void dt_analysis_free(dt_analysis *analysis)
{
    for (uint32_t k = 0; k < analysis->model_count; k++)
        dt_simulator_free(&analysis->models[k].simulator);
    dt_arena_free(&analysis->arena);
    *analysis = (dt_analysis){0};
}
