/* Any bytes as a file of stages, beside two fixed graphs. Whatever loads must unroll, and be
 * planned or refused. */
#include "tests/fuzz/harness.h"

#include "api/run_stages.h"

#include <string.h>

enum { MOST_STAGE_RUNS = 256 };

static dt_status estimate(void *context, const dt_graph *graph, dt_costs **out, dt_error *err)
{
    return dt_estimate(graph, context, out, err);
}

static void unroll_each_rank(dt_stages *stages)
{
    dt_error err;
    dt_options options = {.effort = 0};
    dt_step step = {0};
    dt_job job = {0};
    (void)fuzz_accepted(dt_stages_unroll(stages, NULL, stages->pipeline->rank_count,
                                         &(dt_coster){estimate, &options}, &step, &job, &err),
                        &err);
    dt_job_free(&job);
    dt_step_free(&step);
}

static void plan_step(const dt_stages *stages, bool is_coarse)
{
    dt_error err;
    dt_options options = {.effort = 0};
    const dt_coster coster = {estimate, &options};
    int64_t cap_bytes = stages->settings.memory_bytes;
    dt_step step = {.search = {stages, &coster, 1, cap_bytes < 0 ? DT_NO_CAP : cap_bytes,
                               .options = &options, .is_coarse = is_coarse}};
    (void)fuzz_accepted(dt_step_plan(&step, &err), &err);
    dt_step_free(&step);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    /* Plain text without a slash or an escape can name no file outside that folder. */
    if (size == 0 || data[0] != '{' || memchr(data, '/', size) || memchr(data, '\\', size))
        return 0;
    dt_error err;
    dt_input *input = NULL;
    dt_stages stages = {0};
    REQUIRE_OK(dt_input_open(fuzz_write_input(data, size), &input, &err), err);
    if (fuzz_accepted(dt_stages_read(input, "tests/fuzz/stage_graphs/stages.json", &stages, &err),
                      &err) &&
        (uint64_t)stages.count * stages.pipeline->microbatch_count <= MOST_STAGE_RUNS) {
        unroll_each_rank(&stages);
        plan_step(&stages, size % 2);
    }
    dt_input_close(input);
    dt_stages_free(&stages);
    return 0;
}
