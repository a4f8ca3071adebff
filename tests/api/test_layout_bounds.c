/* A bound that is above its prediction could hide the best layout from the search. */
#include "tests/api/layout_runs.h"

#ifndef SEED_COUNT /* a longer run takes CPPFLAGS=-DSEED_COUNT=20000 */
#define SEED_COUNT 120
#endif

static void expect_below(const test_run *it, const char *name, dt_layout_searcher *searcher,
                         dt_layout_bound bound, const dt_found_layout *predicted)
{
    const int64_t step_ns = dt_predictor_step_ns(&searcher->predictor, (int64_t)bound.step_ns);
    if (step_ns > predicted->step_ns || bound.allocated_bytes > (double)predicted->allocated_bytes)
        ck_abort_msg("%s has %.4f of the step and %.4f of the memory for %s", name,
                     (double)step_ns / (double)predicted->step_ns,
                     bound.allocated_bytes / (double)predicted->allocated_bytes, it->text);
}

START_TEST(no_bound_passes_its_prediction)
{
    const test_run it = random_layout((uint64_t)_i);
    dt_error err;
    dt_layout_searcher searcher;
    open_searcher(&it.run, &searcher);
    dt_found_layout predicted;
    assert_ok(dt_layout_predict(&searcher, &it.run, &predicted, &err), err);

    dt_unit_bounds bounds;
    assert_ok(dt_unit_bounds_make(&searcher.bounder, &it.run, true, &bounds, &err), err);
    expect_below(&it, "the whole", &searcher, dt_layout_bound_of(&it.run, &bounds), &predicted);
    dt_layout_bound bound = {0, 0};
    assert_ok(dt_simulated_step_bound(&it.run, &bounds, &bound.step_ns, &err), err);
    expect_below(&it, "the simulation", &searcher, bound, &predicted);

    dt_training open = it.run;
    open.overlap_grad_reduce = open.overlap_param_gather = false;
    open.dp_shard = open.zero ? dt_training_data_ranks(&it.run) : 1;
    open.dp_replicate = dt_training_data_ranks(&it.run) / open.dp_shard;
    assert_ok(dt_unit_bounds_make(&searcher.bounder, &open, false, &bounds, &err), err);
    expect_below(&it, "any sharding", &searcher, dt_layout_bound_of(&open, &bounds), &predicted);

    open.recompute = DT_RECOMPUTE_NONE;
    open.recompute_layers = 0;
    assert_ok(dt_unit_bounds_make(&searcher.bounder, &open, false, &bounds, &err), err);
    bound.step_ns = dt_balanced_step_ns(&open, &bounds);
    expect_below(&it, "any stages", &searcher, bound, &predicted);

    assert_ok(dt_shape_bound(&searcher.bounder, &open, &bound, &err), err);
    expect_below(&it, "the shape", &searcher, bound, &predicted);
    dt_layout_searcher_close(&searcher);
}
END_TEST

/* A loose bound would leave the search right, but slow. */
START_TEST(a_usual_pipeline_is_bounded_closely)
{
    const test_run it = make_run("layers=16 hidden=8192 ffn=28672 heads=64 kv_heads=8 vocab=128256 "
                                 "seq_len=8192 framework=megatron gpus=64 tp=4 pp=4 zero=1 "
                                 "sequence_parallel=1 global_batch=128 virtual_stages=2");
    dt_error err;
    dt_layout_searcher searcher;
    open_searcher(&it.run, &searcher);
    dt_found_layout predicted;
    dt_unit_bounds bounds;
    assert_ok(dt_layout_predict(&searcher, &it.run, &predicted, &err), err);
    assert_ok(dt_unit_bounds_make(&searcher.bounder, &it.run, true, &bounds, &err), err);
    const dt_layout_bound bound = dt_layout_bound_of(&it.run, &bounds);
    ck_assert_double_gt((double)dt_predictor_step_ns(&searcher.predictor, (int64_t)bound.step_ns),
                        0.97 * (double)predicted.step_ns);
    ck_assert_double_gt(bound.allocated_bytes, 0.93 * (double)predicted.allocated_bytes);
    dt_layout_searcher_close(&searcher);
}
END_TEST

START_TEST(alike_stages_are_counted_up_to_the_first_that_differs)
{
    const test_run it = random_layout((uint64_t)_i);
    const int64_t stages = dt_training_stage_count(&it.run);
    for (int64_t stage = 0; stage < stages; stage++) {
        const dt_stage_contents own = dt_training_stage(&it.run, stage);
        int64_t end = stage + 1;
        for (; stage > 0 && end < stages - 1; end++) {
            const dt_stage_contents next = dt_training_stage(&it.run, end);
            if (next.dense_layers != own.dense_layers || next.expert_layers != own.expert_layers)
                break;
        }
        expect(&it, dt_training_alike_stages(&it.run, stage) == end - stage);
    }
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("layout bounds");
    TCase *tcase = tcase_create("all");
    tcase_add_loop_test(tcase, no_bound_passes_its_prediction, 0, SEED_COUNT);
    tcase_add_test(tcase, a_usual_pipeline_is_bounded_closely);
    tcase_add_loop_test(tcase, alike_stages_are_counted_up_to_the_first_that_differs, 0, 60);
    suite_add_tcase(suite, tcase);
    return suite;
}
