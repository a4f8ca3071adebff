/* Any bytes as a job's plan. Whatever loads is checked and scheduled, and the schedule must score
 * the same once saved and read back. A compact plan must score the same once unrolled. */
#include "tests/fuzz/harness.h"

#include "scheduler/ranks/job.h"

static dt_status cost_graph(void *options, const dt_graph *graph, dt_costs **out, dt_error *err)
{
    return dt_estimate(graph, options, out, err);
}

static dt_status read_job(const char *path, dt_job *job, dt_error *err)
{
    dt_input *input = NULL;
    dt_status status = dt_input_open(path, &input, err);
    if (status == DT_OK)
        status = dt_job_plan_read(input, path, &(dt_coster){cost_graph, NULL}, job, err);
    dt_input_close(input);
    return status;
}

/* Unrolling a large compact job would take the fuzzer too long. */
static bool is_small(const dt_job *job)
{
    enum { MOST_NODES = 2000 };
    for (uint32_t g = 0; dt_job_is_compact(job) && g < job->graph_count; g++)
        if (job->graphs[g].repetition->node_count > MOST_NODES)
            return false;
    return true;
}

static bool make_ordinary(dt_job *job)
{
    dt_error err;
    return !dt_job_is_compact(job) ||
           (is_small(job) && fuzz_accepted(dt_job_unroll(job, &err), &err));
}

/* Its step is -1 if the file is refused. A small compact job can be unrolled first. */
static dt_score checked_score(const char *path, bool unrolls)
{
    dt_job job = {0};
    dt_job_plan plan = {0};
    dt_error err;
    dt_score score = {.step_ns = -1};
    if (fuzz_accepted(read_job(path, &job, &err), &err) &&
        (!unrolls || !is_small(&job) || make_ordinary(&job)) &&
        fuzz_accepted(dt_job_check(&job, NULL, &plan, &err), &err)) {
        score = plan.whole->score;
        REQUIRE(plan.whole->lower_bound_ns <= score.step_ns);
    }
    dt_job_plan_free(&plan);
    dt_job_free(&job);
    return score;
}

static void check_both_forms(const char *path)
{
    const dt_score own = checked_score(path, false);
    if (own.step_ns < 0)
        return;
    const dt_score unrolled = checked_score(path, true);
    REQUIRE(unrolled.step_ns == own.step_ns && unrolled.peak_bytes == own.peak_bytes);
}

static void check_schedule(const dt_job_plan *plan)
{
    dt_output *output = NULL;
    dt_error err;
    REQUIRE_OK(dt_output_open(fuzz_input_path(), &output, &err), err);
    REQUIRE_OK(dt_job_plan_write(plan, output, &err), err);
    REQUIRE_OK(dt_output_commit(output, &err), err);
    dt_output_free(output);
    REQUIRE(checked_score(fuzz_input_path(), false).step_ns == plan->whole->score.step_ns);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const char *path = fuzz_write_input(data, size);
    dt_input *input = NULL;
    if (dt_input_open(path, &input, NULL) == DT_OK)
        (void)dt_json_find_format(input);
    dt_input_close(input);
    check_both_forms(path);
    dt_job job = {0};
    dt_job_plan plan = {0};
    dt_error err;
    bool is_read = read_job(path, &job, NULL) == DT_OK && make_ordinary(&job);
    job.keeps_costs = false; /* as in the file that is saved, which is of no whole step */
    if (is_read && fuzz_accepted(dt_job_schedule(&job, NULL, &plan, &err), &err))
        check_schedule(&plan);
    dt_job_plan_free(&plan);
    dt_job_free(&job);
    return 0;
}
