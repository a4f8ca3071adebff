/* Turns a compact job into an ordinary one, for those who need every node. */
#include "core/plan/plan.h"
#include "core/ranks/job.h"

#include <inttypes.h>

/* Matching an ordinary job takes memory for each collective of each rank. */
enum { MAX_CALLS = 128 * 1000 * 1000 };

void dt_job_narrow(dt_job *job, uint32_t width)
{
    job->width = width;
    job->rank_count /= width;
    for (size_t r = 0; r < job->rank_count; r++)
        job->ranks[r] = job->ranks[r * width];
    for (uint32_t c = 0; c < job->communicator_count; c++) {
        dt_communicator *it = &job->communicators[c];
        *it = (dt_communicator){.group = it->group};
        it->group.members = width > 1 ? NULL : it->group.members;
    }
    job->instance_count = job->kind_count = 0;
}

static dt_status check_calls(const dt_job *job, dt_error *err)
{
    int64_t count = 0;
    for (uint32_t r = 0; r < job->rank_count; r++)
        count += dt_job_repetition(job, r)->collective_count;
    if (count <= MAX_CALLS)
        return DT_OK;
    return DT_BAD_INPUT(err,
                        "this needs every collective of every GPU, and those %" PRId64 " pass the "
                        "limit of %d; 'dovetail check' and 'dovetail report' take the plan without "
                        "traces, or plan the job again with fewer --microbatches",
                        count, MAX_CALLS);
}

static dt_status check_size(const dt_job *job, dt_error *err)
{
    int64_t count = 0;
    for (uint32_t g = 0; g < job->graph_count; g++)
        count += job->graphs[g].repetition->node_count;
    if (count <= DT_MAX_UNROLLED_NODES)
        return DT_OK;
    return DT_BAD_INPUT(err,
                        "this needs every node of the step, and its %" PRId64 " pass the limit of "
                        "%d; 'dovetail check' takes the plan as it is, or plan the job again with "
                        "--microbatches %" PRId64 " or fewer",
                        count, DT_MAX_UNROLLED_NODES,
                        (int64_t)job->graphs[0].repetition->microbatch_count *
                            DT_MAX_UNROLLED_NODES / count);
}

static dt_status add_unrolled(dt_job *job, uint32_t g, dt_unrolled *out, dt_error *err)
{
    const dt_rank_graph *template = &job->templates[g];
    dt_status status = dt_validate_input_order(template->graph, template->repetition, err);
    if (status == DT_OK)
        status = dt_repetition_unroll(template->graph, template->costs, template->repetition,
                                      &job->arena, out, err);
    if (status == DT_OK)
        return dt_job_add_graph(job, out->graph, out->costs, err);
    dt_costs_free(out->costs);
    dt_graph_free(out->graph);
    dt_error_prefix(err, "plans[%" PRIu32 "]", g);
    return status;
}

dt_status dt_job_unroll(dt_job *job, dt_error *err)
{
    DT_TRY(check_size(job, err));
    DT_TRY(check_calls(job, err));
    dt_unrolled *unrolled = DT_NEW(&job->arena, dt_unrolled, job->graph_count);
    if (!unrolled)
        return DT_NO_MEMORY(err);
    job->templates = job->graphs;
    job->template_count = job->graph_count;
    job->graphs = NULL;
    job->graph_capacity = job->graph_count = 0;
    for (uint32_t g = 0; g < job->template_count; g++)
        DT_TRY(add_unrolled(job, g, &unrolled[g], err));
    for (dt_rank *rank = job->ranks; rank < job->ranks + job->rank_count; rank++) {
        const dt_unrolled *own = &unrolled[rank->graph_index];
        dt_rank_use_costs(own->costs, rank);
        rank->order = own->order;
        rank->order_length = own->length;
    }
    return DT_OK;
}
