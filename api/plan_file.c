/* The plan was made and checked for one process of each rank. Its file lists them all. */
#include "api/plan_file.h"

#include "api/run_stages.h"

static dt_status add_process(const dt_step *step, const dt_step_mesh *mesh, uint32_t process,
                             dt_job *wide, dt_arena *scratch, dt_error *err)
{
    dt_rank rank = step->job.ranks[process / step->search.width];
    uint32_t count = dt_job_graph(wide, &rank)->group_count;
    dt_arena_reset(scratch);
    dt_group *groups = DT_NEW(scratch, dt_group, count);
    rank.communicators = DT_NEW(&wide->arena, uint32_t, count);
    if (!groups || !rank.communicators)
        return DT_NO_MEMORY(err);
    DT_TRY(dt_step_list_groups(step, mesh, process, scratch, groups, err));
    for (uint32_t k = 0; k < count; k++)
        DT_TRY(dt_job_join(wide, &groups[k], &rank.communicators[k], err));
    return dt_job_add_rank(wide, &rank, err);
}

static dt_status widen(const dt_step *step, dt_job *wide, dt_arena *scratch, dt_job_plan *out,
                       dt_error *err)
{
    uint32_t width = step->search.width;
    uint32_t count = step->job.rank_count * width;
    const dt_job_plan *narrow = &step->plan;
    dt_job_plan plan = *narrow;
    plan.job = wide;
    plan.parts = dt_arena_copy(&wide->arena, plan.parts, plan.part_count * sizeof *plan.parts);
    plan.part_of = DT_NEW(&wide->arena, uint32_t, count);
    if (wide->arena.failed)
        return DT_NO_MEMORY(err);
    dt_step_mesh mesh;
    DT_TRY(dt_step_mesh_find(step, &wide->arena, &mesh, err));
    for (uint32_t k = 0; k < plan.part_count; k++)
        plan.parts[k].first_rank *= width;
    for (uint32_t k = 0; k < count; k++) {
        plan.part_of[k] = narrow->part_of[k / width];
        DT_TRY(add_process(step, &mesh, k, wide, scratch, err));
    }
    *out = plan;
    return DT_OK;
}

dt_status dt_step_write_plan(const dt_step *step, dt_member_writer *add_members,
                             const void *context, dt_output *output, dt_error *err)
{
    dt_job wide = {.graphs = step->job.graphs};
    dt_arena scratch = {0};
    dt_job_plan plan;
    dt_status status = widen(step, &wide, &scratch, &plan, err);
    if (status == DT_OK)
        status = dt_job_plan_write_with(&plan, add_members, context, output, err);
    dt_arena_free(&scratch);
    wide.graphs = NULL;
    dt_job_free(&wide);
    return status;
}
