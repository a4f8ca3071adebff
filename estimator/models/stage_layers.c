/* Which of a run's layers each pipeline stage has. */
#include "estimator/models/stage_graph.h"

/* `stage` may be one past the last. */
static int64_t layers_before(const dt_training *run, int64_t stage)
{
    const int64_t stages = dt_training_stage_count(run), layers = run->model.layers;
    if (stage == 0 || stage == stages)
        return stage ? layers : 0;
    const bool fixes_first = run->first_stage_layers != DT_EVEN_SHARE;
    const bool fixes_last = run->last_stage_layers != DT_EVEN_SHARE;
    const int64_t first = fixes_first ? run->first_stage_layers : 0;
    const int64_t shared = layers - first - (fixes_last ? run->last_stage_layers : 0);
    const int64_t sharing = dt_max(stages - fixes_first - fixes_last, 1);
    const int64_t index = stage - fixes_first, spare = shared % sharing;
    /* The spare layers go to consecutive stages, which leave out the first if they can. */
    const int64_t first_larger = !fixes_first && spare + !fixes_last < sharing ? 1 : 0;
    return first + index * (shared / sharing) + dt_min(dt_max(index - first_larger, 0), spare);
}

dt_stage_contents dt_training_stage(const dt_training *run, int64_t stage)
{
    const dt_decoder *model = &run->model;
    int64_t stages = dt_training_stage_count(run);
    int64_t first = layers_before(run, stage), count = layers_before(run, stage + 1) - first;
    int64_t dense = model->experts ? dt_min(dt_max(model->dense_layers - first, 0), count) : count;
    return (dt_stage_contents){first, dense, count - dense, stage == 0, stage == stages - 1};
}

int64_t dt_training_alike_stages(const dt_training *run, int64_t stage)
{
    const int64_t last = dt_training_stage_count(run) - 1;
    const dt_stage_contents own = dt_training_stage(run, stage);
    if (stage == 0 || stage == last || (own.dense_layers && own.expert_layers))
        return 1;
    /* Those that follow have as many layers, and then one fewer. */
    const int64_t layers = own.dense_layers + own.expert_layers;
    const int64_t count =
        layers_before(run, last) - own.first_layer - (layers - 1) * (last - stage);
    return own.dense_layers && run->model.experts
               ? dt_min(count, (run->model.dense_layers - own.first_layer) / layers)
               : count;
}

int64_t dt_training_most_layers(const dt_training *run)
{
    const int64_t stages = dt_training_stage_count(run);
    const int64_t fullest[] = {0, dt_min(1, stages - 1), stages - 1};
    int64_t most = 0;
    for (size_t k = 0; k < DT_COUNT(fullest); k++) {
        const dt_stage_contents stage = dt_training_stage(run, fullest[k]);
        most = dt_max(most, stage.dense_layers + stage.expert_layers);
    }
    return most;
}

dt_training dt_training_canonical(const dt_training *run)
{
    dt_training it = *run;
    const int64_t stages = dt_training_stage_count(run), shards = dt_training_shards(run);
    const bool has_copies = dt_training_data_ranks(run) * run->cp > 1;
    if (run->pp > 1) {
        it.first_stage_layers = layers_before(run, 1);
        it.last_stage_layers = run->model.layers - layers_before(run, stages - 1);
    }
    if (run->recompute_layers >= dt_training_most_layers(run))
        it.recompute_layers = 0;
    it.dp_shard = dt_max(shards / run->cp, 1);
    it.dp_replicate = dt_training_data_ranks(run) / it.dp_shard;
    /* Below zero 2, Megatron keeps flat buffers even if it has nothing to shard. */
    if (shards == 1)
        it.zero = run->framework == DT_MEGATRON && run->zero < 2 ? 0 : 3;
    if (run->pp > 1 && it.zero == 2)
        it.zero = 3;
    it.overlap_grad_reduce &= has_copies && it.zero < 2;
    it.overlap_param_gather &= it.zero == 1;
    it.cp_exchange = run->cp > 1 ? run->cp_exchange : DT_CP_RING;
    it.schedule = run->pp > 1 ? run->schedule : DT_1F1B;
    return it;
}
