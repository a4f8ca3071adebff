#include "api/predict/known_stages.h"

#include <stdlib.h>

/* A stage's graph does not depend on the pipeline's schedule or on the other stages. */
static size_t spell_stage(const dt_predictor *predictor, dt_stage_contents contents, char *key)
{
    const dt_training *run = &predictor->run;
    const int64_t layers = contents.dense_layers + contents.expert_layers;
    const int64_t traits[] = {
        contents.dense_layers,
        contents.expert_layers,
        contents.has_embedding,
        contents.has_head,
        run->recompute == DT_RECOMPUTE_SELECTIVE_LAYER ? contents.first_layer % 2 : 0,
        layers ? run->recompute : DT_RECOMPUTE_NONE,
        run->recompute_layers < layers ? run->recompute_layers : 0,
        run->dp_shard,
        run->dp_replicate,
        run->tp,
        run->cp,
        run->pp > 1,
        run->ep,
        run->expert_tp,
        run->zero,
        run->sequence_parallel,
        run->async_tp,
        run->overlap_grad_reduce,
        run->overlap_param_gather,
        run->cp_exchange,
        run->microbatch,
        dt_predictor_reach(predictor),
        dt_training_microbatches(run) > 1,
        dt_training_blocks_on_messages(run),
    };
    return dt_spell_numbers(traits, DT_COUNT(traits), key);
}

dt_status dt_known_stages_get(dt_known_stages *cache, dt_predictor *predictor,
                              dt_stage_contents contents, dt_simulated_stage *out, dt_error *err)
{
    char key[DT_MAX_KEY_BYTES];
    const size_t length = spell_stage(predictor, contents, key);
    uint32_t known = dt_names_find(&cache->keys, key, length);
    if (known == DT_NONE) {
        dt_simulated_stage stage = {0};
        const dt_status status = dt_stage_simulate(predictor, contents, false, &stage, err);
        dt_simulated_stage_free(&stage);
        DT_TRY(status);
        stage.costs = NULL;
        stage.simulator = (dt_simulator){0};
        if (!DT_APPEND(cache->stages, stage) ||
            (known = dt_names_add(&cache->keys, key, length)) == DT_NONE)
            return DT_NO_MEMORY(err);
    }
    *out = cache->stages.items[known];
    out->contents = contents;
    return DT_OK;
}

void dt_known_stages_free(dt_known_stages *cache)
{
    dt_names_free(&cache->keys);
    free(cache->stages.items);
}
