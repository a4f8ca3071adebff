/* A whole step against closed forms, and what holds for the prediction of any run. */
#include "api/predict/whole_step.h"
#include "tests/estimator/runs.h"

enum { SEED_COUNT = 30, MOST_STAGES = 8 };
#define F INT64_C(1000)
#define B INT64_C(2000)
enum { RESIDENT = 500, ACTIVATION = 10, SCRATCH = 3, CACHED = 7 };

#define SMALL "layers=8 hidden=256 ffn=512 heads=4 vocab=1024 seq_len=128 "

/* The bubbles and the microbatches in flight are those of Narayanan et al. 2021, section 2.2. */
static const struct {
    const char *run;
    int64_t message_ns, gather_ns, reduce_ns, update_ns, pair_saving_ns;
    int64_t step_ns, in_flight;
} steps[] = {
    {SMALL "global_batch=5", .step_ns = 5 * (F + B), 1},
    {SMALL "pp=4 global_batch=8", .step_ns = (8 + 3) * (F + B), 4},
    {SMALL "pp=4 global_batch=2", .step_ns = (2 + 3) * (F + B), 2},
    {SMALL "pp=4 global_batch=8 schedule=gpipe", .step_ns = (8 + 3) * (F + B), 8},
    {SMALL "pp=4 global_batch=8 virtual_stages=2", .step_ns = (2 * 8 + 3) * (F + B), 2 * 4 + 3},
    /* A blocking message lengthens each forward and each backward. */
    {SMALL "pp=4 global_batch=8", 50, .step_ns = (8 + 3) * (F + 50 + B + 50), 4},
    /* The first rank starts first and ends last, so all that it does once a step is exposed. */
    {SMALL "pp=4 global_batch=8", 0, 300, 200, 70, .step_ns = (8 + 3) * (F + B) + 570, 4},
    /* All but the first forward and the last backward are in pairs. */
    {SMALL "global_batch=5", .pair_saving_ns = 400, 5 * (F + B) - 1600, 2},
};

static int64_t sum(const int64_t *values, size_t count)
{
    int64_t total = 0;
    for (size_t k = 0; k < count; k++)
        total += values[k];
    return total;
}

START_TEST(equal_stages_match_the_closed_forms)
{
    const test_run it = make_run(steps[_i].run);
    dt_simulated_stage stage = {
        .times = {{F + steps[_i].gather_ns, B, F, B + steps[_i].reduce_ns, steps[_i].update_ns},
                  .pair_saving_ns = steps[_i].pair_saving_ns},
        .resident_bytes = {RESIDENT},
        .peak_bytes = {RESIDENT, [DT_MEMORY_ACTIVATIONS] = ACTIVATION + SCRATCH},
        .activation_bytes = ACTIVATION,
        .cached_bytes = CACHED};
    const dt_simulated_stage *list[MOST_STAGES];
    const dt_stage_times *times[MOST_STAGES];
    for (int s = 0; s < MOST_STAGES; s++) {
        list[s] = &stage;
        times[s] = &stage.times;
    }
    const dt_step_stages stages = {&it.run, list, times, steps[_i].message_ns,
                                   .blocks_on_messages = true};
    const dt_named_schedule *schedule =
        steps[_i].pair_saving_ns ? &dt_paired_schedule : dt_own_schedule(&it.run);
    dt_error err;
    dt_whole_step step;
    assert_ok(dt_whole_step_simulate(&stages, schedule, &step, &err), err);
    ck_assert_int_eq(step.step_ns, steps[_i].step_ns);
    ck_assert_int_eq(step.allocated_bytes,
                     it.run.virtual_stages * RESIDENT + steps[_i].in_flight * ACTIVATION + SCRATCH);
    ck_assert_int_eq(step.reserved_bytes, step.allocated_bytes + CACHED);
}
END_TEST

static dt_prediction predict(const test_run *it, bool wants_plan)
{
    dt_error err;
    dt_prediction prediction;
    ck_assert_msg(dt_prediction_make(&it->run, NULL, NULL, wants_plan, &prediction, &err) == DT_OK,
                  "%s for %s", err.message, it->text);
    return prediction;
}

START_TEST(any_prediction_adds_up)
{
    const test_run it = random_run((uint64_t)_i + 1000);
    const dt_prediction p = predict(&it, true), again = predict(&it, true);
    for (int kind = 0; kind < DT_TIME_KIND_COUNT; kind++)
        expect(&it, p.times_ns[kind] >= 0 && p.times_ns[kind] == again.times_ns[kind]);
    for (int kind = 0; kind < DT_MEMORY_KIND_COUNT; kind++)
        expect(&it, p.memory_bytes[kind] >= 0 && p.memory_bytes[kind] == again.memory_bytes[kind]);
    expect(&it, sum(p.times_ns, DT_TIME_KIND_COUNT) == p.step_ns);
    expect(&it, sum(p.memory_bytes, DT_MEMORY_KIND_COUNT) == p.allocated_bytes);
    expect(&it, p.reserved_bytes >= p.allocated_bytes && p.reserved_bytes == again.reserved_bytes);
    expect(&it, p.planned_step_ns <= p.step_ns && p.planned_step_ns == again.planned_step_ns);
    /* No order beats the fastest rate of the matrix units. */
    expect(&it,
           (double)p.planned_step_ns * 1e3 * p.device.tflops_8bit * (double)it.run.cluster.gpus >
               p.model_flops);
}
END_TEST

START_TEST(more_recomputation_takes_no_more_memory)
{
    test_run it = random_run((uint64_t)_i + 2000);
    it.run.model.layers = 4 * it.run.pp * it.run.virtual_stages;
    int64_t bytes[DT_RECOMPUTE_SELECTIVE_LAYER + 1];
    for (dt_recompute k = 0; k < DT_COUNT(bytes); k++) {
        it.run.recompute = k;
        bytes[k] = predict(&it, false).allocated_bytes;
    }
    for (dt_recompute k = 0; k < DT_COUNT(bytes); k++)
        ck_assert_msg(bytes[k] <= bytes[DT_RECOMPUTE_NONE] && bytes[k] >= bytes[DT_RECOMPUTE_FULL],
                      "kind %d takes %" PRId64 ", none %" PRId64 " and full %" PRId64 " for %s", k,
                      bytes[k], bytes[DT_RECOMPUTE_NONE], bytes[DT_RECOMPUTE_FULL], it.text);
}
END_TEST

#define LARGE "layers=4 hidden=8192 ffn=16384 heads=64 vocab=1024 seq_len=8192 framework=megatron "

/* In the forward, each collective of tensor parallelism is on the one path through the layers. */
START_TEST(only_another_microbatch_hides_a_chain_of_collectives)
{
    const test_run one = make_run(LARGE "tp=8 sequence_parallel=0 global_batch=1");
    const test_run many = make_run(LARGE "tp=8 sequence_parallel=0 global_batch=16");
    const dt_prediction alone = predict(&one, true), paired = predict(&many, true);
    ck_assert_int_lt(alone.step_ns - alone.planned_step_ns, alone.times_ns[DT_TIME_TP] / 10);
    ck_assert_int_gt(paired.step_ns - paired.planned_step_ns, paired.times_ns[DT_TIME_TP] / 10);
}
END_TEST

/* Each stage reduces on its own links, so the stages' reductions must not add up. */
START_TEST(a_lone_microbatch_does_not_wait_for_other_stages_reductions)
{
    const test_run it =
        make_run(LARGE "gpus=64 pp=4 global_batch=16 seq_len=128 zero=0 host_network_gbit=50");
    const dt_prediction p = predict(&it, false);
    ck_assert_int_lt(p.times_ns[DT_TIME_PIPELINE], p.times_ns[DT_TIME_DP]);
}
END_TEST

START_TEST(a_ring_past_the_limit_is_refused)
{
    dt_error err;
    test_run it;
    ck_assert_int_eq(try_run(SMALL "layers=17 cp=1024 seq_len=4096", &it, &err), DT_ERR_INPUT);
    assert_contains(err.message, "layers 17 x cp 1024 is more than a ring's limit of 16384");
}
END_TEST

#define ONE_LAYER_STAGES LARGE "layers=8 gpus=32 pp=2 virtual_stages=4 zero=1 global_batch=32 "

/* Each stage is one bucket, so only its rank's other stages can hide it. Three of a rank's four are
 * hidden, but for what they slow the compute beside them. */
START_TEST(megatron_overlaps_a_virtual_stage_with_the_one_before_it)
{
    static const char *const runs[] = {ONE_LAYER_STAGES, ONE_LAYER_STAGES "overlap_grad_reduce=1",
                                       ONE_LAYER_STAGES "overlap_param_gather=1"};
    double waits_ns[DT_COUNT(runs)];
    for (size_t k = 0; k < DT_COUNT(runs); k++) {
        const test_run it = make_run(runs[k]);
        waits_ns[k] = (double)predict(&it, false).times_ns[DT_TIME_DP];
    }
    const test_run any = make_run(SMALL);
    dt_error err;
    dt_predictor predictor;
    assert_ok(dt_predictor_open(&any.run, NULL, NULL, &predictor, &err), err);
    const double hidden = 0.75 / predictor.load.overlap_slowdown;
    dt_predictor_close(&predictor);
    /* The gradients, in fp32, are two thirds of the bytes. */
    ck_assert_double_eq_tol(waits_ns[1] / waits_ns[0], 1 - hidden * 2 / 3, 0.03);
    ck_assert_double_eq_tol(waits_ns[2] / waits_ns[0], 1 - hidden, 0.03);
}
END_TEST

/* The layers have four shapes of matrix: 3 + 1 + 4 + 2 times hidden x hidden, of 16 bits. */
START_TEST(a_ranks_stages_share_their_blank_gradients)
{
    const test_run it = make_run(ONE_LAYER_STAGES);
    ck_assert_int_eq(predict(&it, false).memory_bytes[DT_MEMORY_BUFFERS],
                     INT64_C(10) * 8192 * 8192 * 2);
}
END_TEST

/* An NVL72 rack has 72 GPUs with a card each, however they are counted into hosts. */
START_TEST(larger_hosts_make_no_larger_rack)
{
    static const int64_t hosts[][2] = {{2, 18}, {4, 18}, {8, 9}, {72, 1}};
    test_run it = make_run(SMALL);
    it.run.cluster.device = "GB200";
    for (size_t k = 0; k < DT_COUNT(hosts); k++) {
        it.run.cluster.gpus_per_host = hosts[k][0];
        const dt_network network = predict(&it, false).network;
        ck_assert_double_eq(network.hosts_per_domain, (double)hosts[k][1]);
        ck_assert_double_eq(network.nic_gb_per_s, 50);
    }
}
END_TEST

/* Of the groups of three on hosts of eight, the third lies across two. On hosts of six, none does.
 */
START_TEST(a_group_that_straddles_two_hosts_holds_up_all)
{
    test_run it = make_run(LARGE "hidden=6144 ffn=24576 heads=48 gpus=24 tp=3");
    const int64_t straddling_ns = predict(&it, false).times_ns[DT_TIME_TP];
    it.run.cluster.gpus_per_host = 6;
    ck_assert_int_gt(straddling_ns, 3 * predict(&it, false).times_ns[DT_TIME_TP]);
}
END_TEST

/* A long gather gives the host a lead, which a thousand microbatches use up. */
START_TEST(no_step_is_shorter_than_its_launches)
{
    test_run it = make_run(SMALL "framework=megatron gpus=16 zero=1 global_batch=16000");
    const int64_t quick_ns = predict(&it, false).step_ns;
    it.run.cluster.host_network_gbit = 1;
    ck_assert_int_gt(predict(&it, false).step_ns, quick_ns);
}
END_TEST

static dt_prediction on_slow_network(const char *text)
{
    test_run it = make_run(text);
    it.run.cluster.host_network_gbit = 8;
    return predict(&it, false);
}

/* Each GPU has 0.125 GB/s. The embedding's gradient has 134 MB, and an eighth of that once reduced.
 */
START_TEST(fsdp_sums_only_the_shards_of_a_tied_gradient)
{
    const dt_prediction apart = on_slow_network(SMALL "vocab=131072 gpus=16 pp=2 tied=0");
    const dt_prediction tied = on_slow_network(SMALL "vocab=131072 gpus=16 pp=2 tied=1");
    double added_s = 1e-9 * (double)(tied.step_ns - apart.step_ns);
    ck_assert_double_eq_tol(added_s, 0.134 / 8 / 0.125, 0.05);
}
END_TEST

START_TEST(slow_messages_widen_the_interval)
{
    const dt_prediction it = on_slow_network(LARGE "tp=8 pp=2 global_batch=16");
    ck_assert_int_gt(it.times_ns[DT_TIME_PIPELINE], it.step_ns * 3 / 4);
    ck_assert_double_gt(it.spread, 1.3);
}
END_TEST

Suite *test_suite(void)
{
    TCase *tcase = tcase_create("prediction");
    ADD_ROWS(tcase, equal_stages_match_the_closed_forms, steps);
    tcase_add_loop_test(tcase, any_prediction_adds_up, 0, SEED_COUNT);
    tcase_add_loop_test(tcase, more_recomputation_takes_no_more_memory, 0, SEED_COUNT / 3);
    tcase_add_test(tcase, only_another_microbatch_hides_a_chain_of_collectives);
    tcase_add_test(tcase, a_lone_microbatch_does_not_wait_for_other_stages_reductions);
    tcase_add_test(tcase, a_ring_past_the_limit_is_refused);
    tcase_add_test(tcase, megatron_overlaps_a_virtual_stage_with_the_one_before_it);
    tcase_add_test(tcase, a_ranks_stages_share_their_blank_gradients);
    tcase_add_test(tcase, larger_hosts_make_no_larger_rack);
    tcase_add_test(tcase, a_group_that_straddles_two_hosts_holds_up_all);
    tcase_add_test(tcase, no_step_is_shorter_than_its_launches);
    tcase_add_test(tcase, fsdp_sums_only_the_shards_of_a_tied_gradient);
    tcase_add_test(tcase, slow_messages_widen_the_interval);
    return suite_of("prediction", tcase);
}
