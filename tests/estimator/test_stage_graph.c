/* The graphs that are built from sizes: Megatron's rules by hand, and what holds for any run. */
#include "core/graph/fusion.h"
#include "core/plan/validate.h"
#include "core/training/models.h"
#include "estimator/models/stage_graph.h"
#include "scheduler/rewrite/effects.h"
#include "tests/estimator/runs.h"

#include <math.h>

enum { SEED_COUNT = 100 };

#define SMALL "layers=2 hidden=256 ffn=512 heads=4 vocab=1024 seq_len=128 "

static dt_short_step build(const test_run *it, int64_t stage)
{
    dt_error err;
    dt_short_step step;
    ck_assert_msg(dt_short_step_build(&it->run, dt_network_builtin(0),
                                      dt_training_stage(&it->run, stage), &step, &err) == DT_OK,
                  "%s for %s", err.message, it->text);
    return step;
}

static const struct {
    const char *run;
    int64_t dense[4], sparse[4];
} partitions[] = {
    {SMALL "layers=8 pp=4", {2, 2, 2, 2}, {0}},
    {SMALL "layers=9 pp=4", {2, 3, 2, 2}, {0}},
    {SMALL "layers=10 pp=2 virtual_stages=2", {2, 3, 3, 2}, {0}},
    {SMALL "layers=11 pp=4", {3, 3, 3, 2}, {0}},
    {SMALL "layers=9 pp=4 first_stage_layers=0 last_stage_layers=4", {0, 3, 2, 4}, {0}},
    {SMALL "layers=9 pp=4 first_stage_layers=1", {1, 3, 3, 2}, {0}},
    {SMALL "layers=9 pp=4 last_stage_layers=1", {2, 3, 3, 1}, {0}},
    {SMALL "layers=8 pp=4 experts=4 dense_layers=3", {2, 1, 0, 0}, {0, 1, 2, 2}},
};

START_TEST(the_ends_of_a_pipeline_get_the_fewest_layers)
{
    const test_run it = make_run(partitions[_i].run);
    for (int64_t s = 0, first = 0; s < 4; s++) {
        const dt_stage_contents contents = dt_training_stage(&it.run, s);
        expect(&it, contents.first_layer == first);
        expect(&it, contents.dense_layers == partitions[_i].dense[s]);
        expect(&it, contents.expert_layers == partitions[_i].sparse[s]);
        expect(&it, contents.has_embedding == (s == 0) && contents.has_head == (s == 3));
        first += contents.dense_layers + contents.expert_layers;
    }
}
END_TEST

#define MEGATRON_TP SMALL "framework=megatron tp=2 "
/* A layer has 4 x 2048^2 + 3 x 2048 x 4096 + 2 x 2048 = 41,947,136 parameters. The embedding and
 * the head have 2,097,152 each, and the last norm 2,048. */
#define MEGATRON_DP SMALL "framework=megatron layers=4 hidden=2048 ffn=4096 "
#define PARAMETERS 171984896.0
#define ACTIVATION (128 * 256 * 2.0)

static const struct {
    const char *run, *scope;
    dt_pattern pattern;
    int count;
    double bytes;
} collectives[] = {
    /* Each block sums its result in the forward, and its input's gradient in the backward. */
    {MEGATRON_TP "sequence_parallel=0", "layers.1.", DT_ALL_REDUCE, 4, 4 * ACTIVATION},
    {MEGATRON_TP "sequence_parallel=0", "layers.1.", DT_ALL_GATHER, 0, 0},
    {MEGATRON_TP "sequence_parallel=0 recompute=full", "layers.1.", DT_ALL_REDUCE, 6,
     6 * ACTIVATION},
    /* Each sum becomes a pair, and the backward gathers each block's input again. */
    {MEGATRON_TP "sequence_parallel=1", "layers.1.", DT_ALL_REDUCE, 0, 0},
    {MEGATRON_TP "sequence_parallel=1", "layers.1.", DT_REDUCE_SCATTER, 4, 4 * ACTIVATION},
    {MEGATRON_TP "sequence_parallel=1", "layers.1.", DT_ALL_GATHER, 6, 6 * ACTIVATION},
    /* Ranks that share a key head exchange 6 heads of 64 features, once each way. */
    {MEGATRON_TP "kv_heads=1", "layers.1.", DT_ALL_GATHER, 1, 1.5 * ACTIVATION},
    {MEGATRON_TP "kv_heads=1", "layers.1.", DT_REDUCE_SCATTER, 1, 1.5 * ACTIVATION},
    /* With whole experts only attention gathers. Each rank sends half of the tokens to two experts
     * each, there and back in both passes, after four counts. */
    {MEGATRON_TP "experts=4 ep=2", "layers.1.", DT_ALL_GATHER, 3, 3 * ACTIVATION},
    {MEGATRON_TP "experts=4 ep=2", "layers.1.", DT_ALL_TO_ALL, 5, 4 * ACTIVATION + 4 * 8},
    /* Once a step, whatever the microbatches. */
    {MEGATRON_DP "gpus=4 zero=0 global_batch=16", "", DT_ALL_REDUCE, 1, 4 * PARAMETERS},
    {MEGATRON_DP "gpus=4 zero=1 global_batch=16", "", DT_REDUCE_SCATTER, 1, 4 * PARAMETERS},
    {MEGATRON_DP "gpus=4 zero=1 global_batch=16", "", DT_ALL_GATHER, 1, 2 * PARAMETERS},
    /* A layer fills a bucket of 40 million, and the embedding is left over. */
    {MEGATRON_DP "gpus=4 zero=1 overlap_param_gather=1", "", DT_REDUCE_SCATTER, 5, 4 * PARAMETERS},
    {MEGATRON_DP "gpus=4 zero=1 overlap_param_gather=1", "", DT_ALL_GATHER, 5, 2 * PARAMETERS},
    /* A bucket of 64 million takes two. */
    {MEGATRON_DP "gpus=64 zero=0 overlap_grad_reduce=1", "", DT_ALL_REDUCE, 3, 4 * PARAMETERS},
};

START_TEST(megatrons_collectives_match_a_count_by_hand)
{
    const test_run it = make_run(collectives[_i].run);
    dt_short_step step = build(&it, 0);
    int count = 0;
    double bytes = 0;
    for (uint32_t i = 0; i < step.graph->node_count; i++) {
        const dt_node *node = &step.graph->nodes[i];
        if (dt_node_moves(step.graph, node, collectives[_i].pattern) &&
            strncmp(node->name, collectives[_i].scope, strlen(collectives[_i].scope)) == 0) {
            count++;
            bytes += dt_node_work(step.graph, i).bytes;
        }
    }
    ck_assert_msg(count == collectives[_i].count && bytes == collectives[_i].bytes,
                  "%d of %.0f bytes for %s", count, bytes, it.text);
    dt_short_step_free(&step);
}
END_TEST

static const struct {
    const char *run;
    double bytes;
} messages[] = {
    {SMALL "pp=2 tp=2 sequence_parallel=1", ACTIVATION / 2},
    {SMALL "pp=2 tp=2 sequence_parallel=0", ACTIVATION},
    {MEGATRON_TP "pp=2 sequence_parallel=0", ACTIVATION / 2},
};

START_TEST(only_megatron_scatters_a_replicated_message)
{
    const test_run it = make_run(messages[_i].run);
    ck_assert_double_eq((double)dt_training_message_bytes(&it.run), messages[_i].bytes);
}
END_TEST

/* The weight, its gradient, and a share of the fp32 copy with the optimizer's states. */
static const struct {
    const char *run;
    double bytes;
} states[] = {
    {MEGATRON_DP "gpus=4 zero=0", 2 + 4 + 12},
    {MEGATRON_DP "gpus=4 zero=1", 2 + 4 + 12 / 4.0},
    {MEGATRON_DP "gpus=4 zero=1 reduce_precision=bf16", 2 + 2 + 12 / 4.0},
    {MEGATRON_DP "gpus=8 zero=1 optimizer=sgd", 2 + 4 + 4 / 8.0},
};

START_TEST(megatron_keeps_its_documented_bytes_for_a_parameter)
{
    const test_run it = make_run(states[_i].run);
    dt_short_step step = build(&it, 0);
    double bytes = 0;
    for (uint32_t s = 0; s < step.graph->storage_count; s++) {
        const dt_storage *storage = &step.graph->storages[s];
        if (step.graph->nodes[storage->owner].is_input &&
            step.purposes[storage->owner].memory <= DT_MEMORY_OPTIMIZER)
            bytes += (double)storage->size_bytes;
    }
    ck_assert_double_eq(bytes, states[_i].bytes * PARAMETERS);
    dt_short_step_free(&step);
}
END_TEST

static const dt_tensor *operand(const dt_graph *graph, const dt_node *node, uint32_t k)
{
    return graph->nodes[node->needs[k]].outputs;
}

static int64_t from_end(const dt_tensor *tensor, uint32_t k)
{
    return tensor->shape[tensor->rank - k];
}

static void check_product(const test_run *it, const dt_graph *graph, const dt_node *node)
{
    const char *op = dt_node_op_name(graph, node);
    uint32_t first = strstr(op, "addmm") != NULL;
    const dt_tensor *left = operand(graph, node, first), *right = operand(graph, node, first + 1);
    const dt_tensor *result = &node->outputs[node->output_count - 1];
    int64_t rows = from_end(left, 2);
    rows = strstr(op, "all_gather") ? rows * it->run.tp : rows;
    rows = strstr(op, "reduce_scatter") ? rows / it->run.tp : rows;
    expect(it, from_end(left, 1) == from_end(right, 2));
    expect(it, from_end(result, 2) == rows && from_end(result, 1) == from_end(right, 1));
}

static void check_sizes(const test_run *it, const dt_graph *graph, uint32_t i)
{
    const dt_node *node = &graph->nodes[i];
    const dt_work work = dt_node_work(graph, i);
    expect(it, node->is_input || (graph->operators[node->op] && !work.is_unknown));
    const dt_tensor *result = dt_node_tensor(node);
    int64_t elements = result ? dt_tensor_elements(result) : 1;
    expect(it, elements > 0);
    if (result && result->view_of != DT_NONE)
        expect(it, elements * result->dtype->item_bytes <=
                       graph->storages[result->storage].unfused_bytes);
    if (work.kind == DT_OP_MATMUL)
        check_product(it, graph, node);
    if (work.kind == DT_OP_COLLECTIVE) {
        int64_t ranks = graph->groups[node->group].size;
        expect(it, elements * (work.pattern == DT_REDUCE_SCATTER ? ranks : 1) ==
                       dt_tensor_elements(operand(graph, node, 0)) *
                           (work.pattern == DT_ALL_GATHER ? ranks : 1));
    }
    if (strcmp(dt_node_op_name(graph, node), "aten.add.Tensor") == 0)
        expect(it, dt_tensor_elements(operand(graph, node, 0)) == elements &&
                       dt_tensor_elements(operand(graph, node, 1)) == elements);
}

static void check_own_order(const test_run *it, const dt_graph *graph, dt_arena *arena)
{
    uint32_t *order = DT_NEW(arena, uint32_t, graph->node_count);
    size_t length = 0;
    for (uint32_t i = 0; i < graph->node_count; i++) {
        check_sizes(it, graph, i);
        if (!graph->nodes[i].is_input)
            order[length++] = i;
    }
    expect(it, dt_validate(graph, order, length, INT64_MAX, NULL, NULL) == DT_OK);
}

/* Finds each node's ancestors as a row of bits. A write must be ordered against every other use. */
static void check_writes(const test_run *it, const dt_graph *graph, dt_arena *arena)
{
    size_t width = graph->node_count / 64 + 1;
    uint64_t *ancestors = DT_NEW(arena, uint64_t, width * graph->node_count);
    uint32_t *users = DT_NEW(arena, uint32_t, 64 * (size_t)graph->node_count);
    uint32_t *storages = DT_NEW(arena, uint32_t, 64 * (size_t)graph->node_count);
    uint32_t use_count = 0;
    for (uint32_t i = 0; i < graph->node_count; i++) {
        const dt_node *node = &graph->nodes[i];
        ancestors[i * width + i / 64] = UINT64_C(1) << i % 64;
        for (uint32_t k = 0; k < node->need_count; k++)
            for (size_t word = 0; word <= node->needs[k] / 64; word++)
                ancestors[i * width + word] |= ancestors[node->needs[k] * width + word];
        const dt_node *call = node->awaits == DT_NONE ? node : &graph->nodes[node->awaits];
        for (uint32_t k = 0; k < call->input_count && dt_node_touches_data(graph, i); k++) {
            users[use_count] = i;
            storages[use_count++] = operand(graph, call, k)->storage;
        }
    }
    const dt_lists uses = dt_lists_group(arena, storages, use_count, graph->storage_count);
    const dt_lists writes = dt_list_writes(graph, arena);
    for (uint32_t i = 0; i < graph->node_count; i++)
        DT_EACH (s, writes, i)
            DT_EACH (use, uses, *s) {
                size_t early = (size_t)dt_min(i, users[*use]),
                       late = (size_t)dt_max(i, users[*use]);
                expect(it, ancestors[late * width + early / 64] >> early % 64 & 1);
            }
}

START_TEST(any_runs_graphs_are_consistent)
{
    const test_run it = random_run((uint64_t)_i);
    int64_t stage = _i % (it.run.pp * it.run.virtual_stages);
    dt_short_step step = build(&it, stage);
    dt_error err;
    dt_job_stage job;
    assert_ok(dt_job_stage_build(&it.run, dt_network_builtin(0), dt_training_stage(&it.run, stage),
                                 &job, &err),
              err);
    assert_ok(dt_short_step_pair(&step, &err), err);
    const dt_graph *graphs[] = {step.graph, job.forward, job.backward};
    dt_arena arena = {0};
    for (size_t k = 0; k < DT_COUNT(graphs); k++) {
        check_own_order(&it, graphs[k], &arena);
        check_writes(&it, graphs[k], &arena);
    }
    dt_arena_free(&arena);
    dt_job_stage_free(&job);
    dt_short_step_free(&step);
}
END_TEST

static double count_weights(const test_run *it, const dt_job_stage *job)
{
    const dt_graph *graph = job->joint;
    int64_t expert_ranks = it->run.ep * it->run.expert_tp;
    for (const dt_group *group = graph->groups; group < graph->groups + graph->group_count; group++)
        expert_ranks *= strcmp(group->name, "expert_shard") == 0 ? group->size : 1;
    int64_t count = 0;
    for (uint32_t k = 0; k < job->parameters.count; k++) {
        const dt_node *node = &graph->nodes[job->parameters.items[k].value];
        count += dt_tensor_elements(node->outputs) *
                 (strstr(node->name, ".experts") ? expert_ranks
                                                 : it->run.tp * dt_training_shards(&it->run));
    }
    return (double)count;
}

/* The matrices that each tensor-parallel rank has whole: routers, and those that compress. */
static double count_whole_matrices(const dt_decoder *model)
{
    int64_t routers = (model->layers - model->dense_layers) * model->experts;
    int64_t latents = model->q_lora_rank + model->kv_lora_rank + model->qk_rope_head_dim;
    return (double)((routers + model->layers * latents) * model->hidden);
}

START_TEST(any_run_has_its_models_weights)
{
    const test_run it = random_run((uint64_t)_i);
    const dt_decoder *model = &it.run.model;
    double built = 0;
    for (int64_t s = 0; s < it.run.pp * it.run.virtual_stages; s++) {
        dt_error err;
        dt_job_stage job;
        assert_ok(dt_job_stage_build(&it.run, dt_network_builtin(0), dt_training_stage(&it.run, s),
                                     &job, &err),
                  err);
        built += count_weights(&it, &job);
        dt_job_stage_free(&job);
    }
    double others = (double)(it.run.tp - 1);
    double positions = model->rope ? 0 : (double)(it.run.seq_len * model->hidden);
    double wanted = (double)dt_decoder_parameters(model, it.run.seq_len).total +
                    others * (count_whole_matrices(model) + positions) +
                    (model->tied && it.run.pp > 1 ? (double)(model->vocab * model->hidden) : 0);
    /* Norms and some biases are repeated too, and each flat tensor is padded for its shards. */
    double vectors = (double)((model->layers + 1) * (8 + model->experts) * model->hidden);
    double padding = (double)(2 * (model->layers + 2) * it.run.cluster.gpus);
    expect(&it, built >= wanted && built <= wanted + others * vectors + padding);
}
END_TEST

START_TEST(any_run_does_its_models_flops)
{
    const test_run it = random_run((uint64_t)_i);
    const dt_training *run = &it.run;
    const dt_decoder *model = &run->model;
    double products = 0, attention = 0;
    for (int64_t s = 0; s < run->pp * run->virtual_stages; s++) {
        dt_short_step step = build(&it, s);
        for (uint32_t i = 0; i < step.graph->node_count; i++) {
            const dt_work work = dt_node_work(step.graph, i);
            double flops = dt_work_has_products(&work) ? work.flops : 0;
            products += step.purposes[i].time == DT_TIME_PRODUCTS ? flops : 0;
            attention += step.purposes[i].time == DT_TIME_ATTENTION ? flops : 0;
        }
        dt_short_step_free(&step);
    }
    int64_t microbatches = dt_training_microbatches(run);
    double copies =
        (double)(run->cluster.gpus * microbatches) / (double)run->pp / (microbatches > 1 ? 2 : 1);
    /* Separate products skip no masked score. A fused backward computes the scores again. */
    double keys = (double)model->head_dim;
    double both = keys + (model->kv_lora_rank ? (double)model->v_head_dim : keys);
    attention *= run->attention == DT_ATTENTION_UNFUSED ? 0.5 : 3 * both / (3 * both + keys);
    double repeated =
        run->sequence_parallel ? 0 : (double)(run->tp - 1) * count_whole_matrices(model);
    double built =
        copies * (products + attention) - 6 * repeated * (double)(run->global_batch * run->seq_len);
    /* The model's flops also count the norms and biases. */
    expect(&it, fabs(built / dt_training_model_flops(run) - 1) < 0.003);
}
END_TEST

Suite *test_suite(void)
{
    TCase *tcase = tcase_create("stage graph");
    ADD_ROWS(tcase, the_ends_of_a_pipeline_get_the_fewest_layers, partitions);
    ADD_ROWS(tcase, megatrons_collectives_match_a_count_by_hand, collectives);
    ADD_ROWS(tcase, only_megatron_scatters_a_replicated_message, messages);
    ADD_ROWS(tcase, megatron_keeps_its_documented_bytes_for_a_parameter, states);
    tcase_add_loop_test(tcase, any_runs_graphs_are_consistent, 0, SEED_COUNT);
    tcase_add_loop_test(tcase, any_run_has_its_models_weights, 0, SEED_COUNT);
    tcase_add_loop_test(tcase, any_run_does_its_models_flops, 0, SEED_COUNT);
    return suite_of("stage graph", tcase);
}
