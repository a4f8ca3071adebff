#include "scheduler/replay/recorded_job.h"

#include <stdlib.h>

static void add_slice(void *context, const dt_step_slice *slice)
{
    dt_recorded_rank *rank = context;
    const int64_t length_ns = slice->end_ns - slice->start_ns;
    rank->steps[slice->step].parts_ns[slice->part] += length_ns;
    const bool is_collective = slice->part == DT_PART_TRANSFER || slice->part == DT_PART_WAITING;
    if (is_collective && rank->steps[slice->step].is_counted)
        rank->collectives[rank->trace->work.items[slice->work].detail].exposed_ns += length_ns;
}

/* A replay holds all its tasks in memory: some for each collective, edge and wait. */
static void limit_replays(dt_recorded_job *job)
{
    const double most_tasks = 4e6;
    double tasks = 0;
    for (const dt_recorded_rank *it = job->ranks; it < job->ranks + job->rank_count; it++)
        tasks += (double)(3 * it->trace->collectives.count + it->edges.count + 4 * it->waits.count);
    const double share = tasks > most_tasks ? most_tasks / tasks : 1;
    for (dt_recorded_rank *it = job->ranks; it < job->ranks + job->rank_count; it++) {
        uint32_t first_counted = 0;
        while (!it->steps[first_counted].is_counted)
            first_counted++;
        it->replayed_count = (uint32_t)dt_max((int64_t)(share * it->step_count), first_counted + 1);
    }
}

dt_status dt_recorded_job_study(dt_recorded_job *job, dt_error *err)
{
    job->ranks = DT_NEW(&job->arena, dt_recorded_rank, job->trace.ranks.count);
    if (!job->ranks)
        return DT_NO_MEMORY(err);
    job->rank_count = (uint32_t)job->trace.ranks.count;
    for (uint32_t r = 0; r < job->rank_count; r++) {
        dt_recorded_rank *rank = &job->ranks[r];
        rank->trace = &job->trace.ranks.items[r];
        for (size_t i = 0; i < rank->trace->work.count && !rank->sees_launches; i++)
            rank->sees_launches = !(rank->trace->work.items[i].traits & DT_LAUNCH_UNSEEN);
    }
    dt_arena scratch = {0};
    dt_find_steps(job);
    if (!job->arena.failed)
        dt_match_instances(job, &scratch);
    for (uint32_t r = 0; r < job->rank_count && !job->arena.failed && !scratch.failed; r++) {
        dt_arena_reset(&scratch);
        if (dt_infer_dependencies(&job->ranks[r], &job->trace, &scratch))
            dt_visit_slices(&job->ranks[r], add_slice, &job->ranks[r], &scratch);
        else
            job->arena.failed = true;
    }
    const bool failed = job->arena.failed || scratch.failed;
    dt_arena_free(&scratch);
    if (!failed)
        limit_replays(job);
    return failed ? DT_NO_MEMORY(err) : DT_OK;
}

void dt_recorded_job_free(dt_recorded_job *job)
{
    for (uint32_t r = 0; r < job->rank_count; r++) {
        free(job->ranks[r].edges.items);
        free(job->ranks[r].waits.items);
    }
    dt_job_trace_free(&job->trace);
    dt_arena_free(&job->arena);
}
