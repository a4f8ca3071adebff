#include "scheduler/pipeline/bound.h"

#include "core/base/number.h"
#include "scheduler/pipeline/relax.h"

#include <inttypes.h>
#include <stdlib.h>

int64_t dt_stages_activation_bytes(const dt_stage *stages, size_t count)
{
    int64_t total_bytes = 0;
    for (size_t k = 0; k < count; k++)
        total_bytes += stages[k].activation_bytes;
    return total_bytes;
}

dt_status dt_pipeline_least_limit(const dt_pipeline *pipeline, int64_t *limit_bytes,
                                  uint32_t *fullest_rank, dt_error *err)
{
    int64_t *held_bytes = calloc(pipeline->rank_count, sizeof *held_bytes);
    if (!held_bytes)
        return DT_NO_MEMORY(err);
    for (uint32_t s = 0; s < pipeline->stage_count; s++)
        held_bytes[pipeline->stages[s].rank] += pipeline->stages[s].activation_bytes;
    uint32_t fullest = 0;
    for (uint32_t rank = 1; rank < pipeline->rank_count; rank++)
        if (held_bytes[rank] > held_bytes[fullest])
            fullest = rank;
    *limit_bytes = held_bytes[fullest];
    if (fullest_rank)
        *fullest_rank = fullest;
    free(held_bytes);
    return DT_OK;
}

dt_status dt_pipeline_check_limit(const dt_pipeline *pipeline, int64_t limit_bytes, dt_error *err)
{
    int64_t least_bytes = 0;
    uint32_t rank = 0;
    DT_TRY(dt_pipeline_least_limit(pipeline, &least_bytes, &rank, err));
    if (limit_bytes < least_bytes)
        return DT_FAIL(err, DT_ERR_INFEASIBLE,
                       "no schedule fits in %" PRId64 " bytes: the least limit is %" PRId64
                       " bytes (%s), which one microbatch holds on rank %u",
                       limit_bytes, least_bytes, dt_label_bytes(least_bytes).text, rank);
    return DT_OK;
}

dt_status dt_pipeline_bound(const dt_pipeline *pipeline, int64_t limit_bytes, int64_t *bound_ns,
                            dt_error *err)
{
    DT_TRY(dt_pipeline_check_limit(pipeline, limit_bytes, err));
    dt_arena arena = {0};
    dt_pipeline_model model = dt_pipeline_model_make(pipeline, limit_bytes, &arena);
    dt_windows windows = arena.failed ? (dt_windows){0} : dt_windows_make(&model, &arena);
    dt_status status = arena.failed ? DT_NO_MEMORY(err) : DT_OK;
    if (status == DT_OK)
        *bound_ns = windows.bound_ns;
    dt_arena_free(&arena);
    return status;
}
