/* Any bytes as a job's plan. Whatever loads is checked and scheduled, and the schedule must score
 * the same once saved and read back. */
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

/* The step, or -1 if the file is refused. */
static int64_t checked_step_ns(const char *path)
{
    dt_job job = {0};
    dt_job_plan plan = {0};
    dt_error err;
    int64_t step_ns = -1;
    if (fuzz_accepted(read_job(path, &job, &err), &err) &&
        fuzz_accepted(dt_job_check(&job, NULL, &plan, &err), &err)) {
        step_ns = plan.whole->score.step_ns;
        REQUIRE(plan.whole->lower_bound_ns <= step_ns);
    }
    dt_job_plan_free(&plan);
    dt_job_free(&job);
    return step_ns;
}

static void check_schedule(const dt_job_plan *plan)
{
    dt_output *output = NULL;
    dt_error err;
    REQUIRE_OK(dt_output_open(fuzz_input_path(), &output, &err), err);
    REQUIRE_OK(dt_job_plan_write(plan, output, &err), err);
    REQUIRE_OK(dt_output_commit(output, &err), err);
    dt_output_free(output);
    REQUIRE(checked_step_ns(fuzz_input_path()) == plan->whole->score.step_ns);
}

/* A compact job is unrolled, unless that would take the fuzzer too long. */
static bool is_ordinary(dt_job *job)
{
    enum { MOST_NODES = 2000 };
    dt_error err;
    for (uint32_t g = 0; dt_job_is_compact(job) && g < job->graph_count; g++)
        if (job->graphs[g].repetition->node_count > MOST_NODES)
            return false;
    return !dt_job_is_compact(job) || fuzz_accepted(dt_job_unroll(job, &err), &err);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const char *path = fuzz_write_input(data, size);
    dt_input *input = NULL;
    if (dt_input_open(path, &input, NULL) == DT_OK)
        (void)dt_json_find_format(input);
    dt_input_close(input);
    (void)checked_step_ns(path);
    dt_job job = {0};
    dt_job_plan plan = {0};
    dt_error err;
    if (read_job(path, &job, NULL) == DT_OK && is_ordinary(&job) &&
        fuzz_accepted(dt_job_schedule(&job, NULL, &plan, &err), &err))
        check_schedule(&plan);
    dt_job_plan_free(&plan);
    dt_job_free(&job);
    return 0;
}
