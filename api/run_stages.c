#include "api/run_stages.h"

#include "core/pipeline/pipeline_files.h"
#include "executor/run/part.h"
#include "scheduler/pipeline/schedule.h"
#include "scheduler/step/unroll.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

/* `schedule` is taken for a file unless it is a schedule's name, or could be a misspelt one. */
static dt_status find_schedule(const dt_pipeline *pipeline, const char *schedule,
                               dt_pipeline_plan **out, dt_error *err)
{
    dt_pipeline_goal goal = {.limit_bytes = pipeline->limit_bytes, .effort = DT_DEFAULT_EFFORT};
    dt_status status = dt_pipeline_schedule_find(schedule, &goal.schedule, err);
    if (status == DT_OK)
        return dt_pipeline_plan_find(pipeline, goal, out, err);
    if (!schedule || (!strpbrk(schedule, "./") && access(schedule, F_OK) != 0))
        return status;
    dt_schedule_file file;
    dt_timetable_facts facts;
    status = dt_schedule_file_read(schedule, pipeline, &file, err);
    if (status == DT_OK)
        status = dt_pipeline_plan_check(pipeline, &file.timetable, file.cells, goal.limit_bytes,
                                        &facts, out, err);
    if (status != DT_OK)
        dt_error_prefix(err, "%s", schedule);
    dt_arena_free(&file.arena);
    return status;
}

/* Says who is in each of the stages' groups with process `index`, counting within its rank. */
static dt_status deal(const dt_stages *stages, uint32_t index, uint32_t width, dt_arena *arena,
                      dt_part *out, dt_error *err)
{
    const dt_graph mesh = {.groups = stages->groups, .group_count = stages->group_count};
    const dt_costs no_costs = {0};
    const dt_plan no_work = {.graph = &mesh, .costs = &no_costs};
    dt_status status = dt_part_of_plan(&no_work, index, width, arena, out, err);
    if (status != DT_OK)
        dt_error_prefix(err, "within each of the pipeline's ranks");
    return status;
}

dt_status dt_stages_check_width(dt_stages *stages, uint32_t width, dt_error *err)
{
    dt_part part;
    return deal(stages, 0, width, &stages->arena, &part, err);
}

dt_status dt_step_mesh_find(const dt_step *step, dt_arena *arena, dt_step_mesh *out, dt_error *err)
{
    const dt_stages *stages = step->outline->layout->stages;
    uint32_t width = step->search.width;
    dt_part part;
    DT_TRY(deal(stages, 0, width, arena, &part, err));
    *out = (dt_step_mesh){part.communicators,
                          DT_NEW(arena, uint32_t, (size_t)stages->group_count * width)};
    if (!out->communicator_of)
        return DT_NO_MEMORY(err);
    /* The communicators are listed group by group, and those of each hold every process once. */
    for (size_t c = 0, dealt = 0; c < part.communicator_count;
         dealt += part.communicators[c++].size)
        for (uint32_t j = 0; j < part.communicators[c].size; j++)
            out->communicator_of[dealt / width * width + part.communicators[c].members[j]] =
                (uint32_t)c;
    return DT_OK;
}

dt_status dt_step_list_groups(const dt_step *step, const dt_step_mesh *mesh, uint32_t process,
                              dt_arena *arena, dt_group *out, dt_error *err)
{
    const dt_step_layout *layout = step->outline->layout;
    uint32_t width = step->search.width;
    uint32_t rank = process / width;
    uint32_t index = process % width;
    for (size_t k = 0; k < layout->stages->group_count; k++) {
        const dt_backend_group *dealt =
            &mesh->communicators[mesh->communicator_of[k * width + index]];
        uint32_t *members = DT_NEW(arena, uint32_t, dealt->size);
        for (uint32_t j = 0; members && j < dealt->size; j++)
            members[j] = rank * width + dealt->members[j];
        *out = layout->stages->groups[k];
        out++->members = members;
    }
    DT_EACH (k, layout->pp_groups_of, rank) {
        const dt_pp_group *it = &layout->pp_groups[*k];
        uint32_t *members = DT_NEW(arena, uint32_t, (size_t)it->group.size);
        for (int64_t j = 0; members && j < it->group.size; j++)
            members[j] = it->ranks[j] * width + index;
        *out = it->group;
        out++->members = members;
    }
    return arena->failed ? DT_NO_MEMORY(err) : DT_OK;
}

/* The whole graph is costed again, since only it shows which groups share a link. */
static dt_status add_process(const dt_step *step, const dt_step_mesh *mesh, uint32_t process,
                             dt_job *job, dt_error *err)
{
    dt_unrolled_rank it;
    dt_status status = dt_step_unroll(&step->listed, &step->planned, process / step->search.width,
                                      &job->arena, &it, err);
    dt_costs_free(it.costs);
    if (status == DT_OK)
        status = dt_step_list_groups(step, mesh, process, &job->arena, it.graph->groups, err);
    if (status != DT_OK) {
        dt_graph_free(it.graph);
        return status;
    }
    dt_rank rank;
    DT_TRY(dt_job_adopt(job, it.graph, step->search.coster, &rank, err));
    rank.path = NULL;
    DT_TRY(dt_job_set_order(
        job, &(dt_order){.nodes = it.order, .length = it.length, .limit_bytes = -1}, &rank, err));
    return dt_job_add_rank(job, &rank, err);
}

/* Where the graphs describe one group differently, the first description holds. */
static void unify_groups(const dt_stages *stages, const dt_graph *graph)
{
    for (uint32_t k = 0; k < graph->group_count; k++)
        graph->groups[k] = stages->groups[dt_stages_find_group(stages, graph->groups[k].name)];
}

dt_status dt_stages_unroll(dt_stages *stages, const char *schedule, uint32_t world_size,
                           const dt_coster *coster, dt_step *step, dt_job *job, dt_error *err)
{
    dt_pipeline *pipeline = stages->pipeline;
    if (world_size % pipeline->rank_count != 0)
        return DT_BAD_INPUT(err,
                            "the pipeline has %" PRIu32 " ranks, but %" PRIu32
                            " process%s started; "
                            "start that many, or a multiple, with --ranks or a launcher",
                            pipeline->rank_count, world_size, world_size == 1 ? "" : "es");
    for (uint32_t s = 0; s < stages->count; s++) {
        unify_groups(stages, stages->items[s].forward);
        unify_groups(stages, stages->items[s].backward);
    }
    step->search = (dt_step_search){stages, coster, world_size / pipeline->rank_count, DT_NO_CAP,
                                    .options = dt_options_or_defaults(NULL)};
    DT_TRY(dt_step_measure(step, pipeline, err));
    dt_pipeline_plan *plan = NULL;
    DT_TRY(find_schedule(pipeline, schedule, &plan, err));
    dt_status status = dt_step_follow(step, &plan->timetable, err);
    dt_pipeline_plan_free(plan);
    DT_TRY(status);
    dt_step_mesh mesh;
    DT_TRY(dt_step_mesh_find(step, &job->arena, &mesh, err));
    for (uint32_t k = 0; k < world_size; k++)
        DT_TRY(add_process(step, &mesh, k, job, err));
    return DT_OK;
}
