#include "scheduler/pipeline/anneal.h"
#include "scheduler/pipeline/policy.h"
#include "tests/scheduler/pipeline_brute_force.h"

enum { BATCHES = 4 };

typedef struct {
    int64_t step_ns, bound_ns, peak_bytes;
    uint32_t fused_count;
    uint64_t digest; /* of the order */
} outcome;

/* Fails the test unless the result is valid, fits, and is as fast as it is said to be. */
static outcome search_from(test_case c, int effort, const char *seed_rows)
{
    dt_pipeline pipeline = pipeline_of(&c);
    dt_arena arena = {0};
    dt_timetable seed = timetable_of(seed_rows ? seed_rows : "", &arena);
    dt_search_request request = {c.limit_bytes, effort, &seed, seed_rows != NULL};
    dt_pipeline_found found = {0};
    dt_error err = {0};
    if (dt_pipeline_search(&pipeline, &request, &arena, &found, &err) != DT_OK) {
        ck_abort_msg("%s", err.message);
        abort();
    }
    dt_pipeline_run run = must_run(&pipeline, &found.timetable, &arena);
    ck_assert_int_eq(run.step_ns, found.step_ns);
    ck_assert_int_le(found.bound_ns, found.step_ns);
    outcome got = {found.step_ns, found.bound_ns, run.peak_bytes, 0, 0};
    for (uint32_t a = 0; a < found.timetable.starts[pipeline.rank_count]; a++) {
        dt_action action = found.timetable.actions[a];
        got.fused_count += action.kind == DT_BACKWARD;
        got.digest = got.digest * 1000003 + dt_action_type_of(action.stage, action.kind);
    }
    dt_arena_free(&arena);
    return got;
}

static outcome search(test_case c, int effort)
{
    return search_from(c, effort, NULL);
}

static const struct {
    const char *name, *ranks;
    uint32_t microbatches;
    dt_stage each;
    int64_t transfer_ns, limit_bytes, step_ns;
} optima[] = {
    {"one rank", "0", 2, {0, 10, 11, 9, 20, 2, 1}, 5, 2, 60},
    {"one microbatch", "0123", 1, {0, 2, 3, 4, 7, 1, 1}, 1, 1, 8 + 12 + 4 + 6},
    {"fewer microbatches than ranks", "0123", 2, {0, 1, 1, 1, 2, 1, 1}, 0, NO_LIMIT, 4 + 2 + 4 + 1},
    {"a count that the ranks do not divide", "012", 7, {0, 1, 1, 1, 2, 1, 1}, 0, NO_LIMIT, 2 + 21},
    {"memory for p microbatches", "0123", 8, {0, 3, 3, 2, 5, 2, 1}, 0, 8, 64 + 3 * 4},
    {"memory for one", "01", 3, {0, 2, 3, 4, 7, 1, 1}, 1, 1, 48},
    {"a V idles only until its last rank starts",
     "01233210",
     8,
     {0, 1, 1, 1, 2, 2, 1},
     0,
     16,
     3 + 48},
    {"so does a loop with room", "01230123", 8, {0, 1, 1, 1, 2, 2, 1}, 0, NO_LIMIT, 3 + 48},
    {"every stage on one rank", "0000", 5, {0, 1, 2, 3, 5, 1, 1}, 7, 4, 120},
    {"nothing costs anything", "0110", 3, {0}, 0, 0, 0},
    /* A trip takes 30, and the next may begin after 20, when stage 2 frees its byte. */
    {"only transfers cost", "0101", 3, {0, 0, 0, 0, 0, 1, 1}, 5, 2, 20 + 20 + 30},
};

START_TEST(finds_and_proves_a_known_optimum)
{
    outcome got = search(even_case(optima[_i].ranks, optima[_i].microbatches, optima[_i].each,
                                   optima[_i].transfer_ns, optima[_i].limit_bytes),
                         1);
    ck_assert_msg(got.step_ns == optima[_i].step_ns && got.bound_ns == got.step_ns,
                  "%s: step %" PRId64 ", bound %" PRId64, optima[_i].name, got.step_ns,
                  got.bound_ns);
}
END_TEST

START_TEST(fuses_everything_when_that_is_far_cheaper)
{
    outcome got = search(even_case("0123", 16, (dt_stage){0, 10, 20, 20, 20, 1, 1}, 0, 4), 1);
    ck_assert_int_eq(got.step_ns, (16 + 3) * INT64_C(30));
    ck_assert_uint_eq(got.fused_count, 64);
}
END_TEST

START_TEST(fuses_nothing_when_that_is_dearer)
{
    outcome got = search(even_case("0123", 8, (dt_stage){0, 1, 1, 1, 3, 1, 1}, 0, NO_LIMIT), 1);
    ck_assert_int_eq(got.step_ns, 3 + 24);
    ck_assert_uint_eq(got.fused_count, 0);
}
END_TEST

/* All fused takes 3 x 28, and all split at least 10 + 2 x 40. Splitting only the second stage's
 * last backward costs that rank 12 more, but lets the first stage's last B start 8 sooner. */
START_TEST(fuses_some_and_splits_others)
{
    test_case c = even_case("01", 2, (dt_stage){0, 10, 10, 20, 18, 1, 1}, 0, NO_LIMIT);
    outcome got = search(c, 1);
    ck_assert_int_eq(got.step_ns, 10 + 28 + 10 + 10 + 20);
    ck_assert_uint_eq(got.fused_count, 3);
}
END_TEST

START_TEST(fuses_where_splitting_gains_nothing)
{
    outcome alone = search(even_case("000", 9, (dt_stage){0, 3, 2, 4, 6, 5, 2}, 0, NO_LIMIT), 1);
    ck_assert_uint_eq(alone.fused_count, 27);
    outcome no_weight = search(even_case("0123", 9, (dt_stage){0, 1, 2, 0, 2, 1, 1}, 0, 4), 1);
    ck_assert_uint_eq(no_weight.fused_count, 36);
}
END_TEST

/* As ZB-H2 does, the first rank must fill the time until its first I with forwards. It may idle
 * for as long as the last rank does, 3, and so needs 7 - 3 of them. */
START_TEST(takes_no_more_memory_than_its_speed_needs)
{
    outcome got = search(even_case("0123", 32, (dt_stage){0, 1, 1, 1, 2, 10, 10}, 0, NO_LIMIT), 1);
    ck_assert_int_eq(got.step_ns, 3 + 96);
    ck_assert_int_eq(got.peak_bytes, 40);
}
END_TEST

/* Orders that run every forward early are fast here too, and the easiest to find. */
START_TEST(a_lower_limit_does_not_give_the_same_step)
{
    test_case c =
        even_case("0123456701234567", 128, (dt_stage){0, 360, 400, 320, 720, 8, 4}, 3, NO_LIMIT);
    c.stages[0].forward_ns = 270;
    outcome unlimited = search(c, 1);
    ck_assert_int_eq(unlimited.step_ns, unlimited.bound_ns);
    c.limit_bytes = unlimited.peak_bytes * 10 / 11;
    ck_assert_int_gt(search(c, 1).step_ns, unlimited.step_ns);
}
END_TEST

START_TEST(takes_a_seed_that_fits_and_passes_over_one_that_does_not)
{
    static const char gpipe[] = "0F0 0F1 0F2 0B2 0B1 0B0 | 1F0 1F1 1F2&1B1 1B2 1B0";
    test_case c = even_case("01", 3, (dt_stage){0, 2, 3, 4, 7, 1, 1}, 1, 1);
    ck_assert_int_eq(search_from(c, 0, gpipe).step_ns, 48);
    c.limit_bytes = 3;
    ck_assert_int_le(search_from(c, 0, gpipe).step_ns, 3 + 6 + 21 + 1 + 7);
}
END_TEST

/* The seed is the search's own result at a higher effort, which effort 0 alone falls short of. */
START_TEST(is_never_slower_than_a_seed)
{
    test_case c = even_case("0123456776543210", 24, (dt_stage){0, 93, 81, 57, 138, 8, 3}, 6, 64);
    dt_pipeline pipeline = pipeline_of(&c);
    dt_arena arena = {0};
    dt_pipeline_found seed = {0}, got = {0};
    dt_search_request request = {c.limit_bytes, 1, NULL, 0};
    ck_assert_int_eq(dt_pipeline_search(&pipeline, &request, &arena, &seed, NULL), DT_OK);
    ck_assert_int_lt(seed.step_ns, search(c, 0).step_ns);
    request = (dt_search_request){c.limit_bytes, 0, &seed.timetable, 1};
    ck_assert_int_eq(dt_pipeline_search(&pipeline, &request, &arena, &got, NULL), DT_OK);
    ck_assert_int_le(must_run(&pipeline, &got.timetable, &arena).step_ns, seed.step_ns);
    dt_arena_free(&arena);
}
END_TEST

START_TEST(refuses_a_limit_that_nothing_fits)
{
    test_case c = even_case("0110", 4, (dt_stage){0, 1, 1, 1, 2, 100, 50}, 0, 199);
    dt_pipeline pipeline = pipeline_of(&c);
    dt_search_request request = {.limit_bytes = c.limit_bytes, .effort = 1};
    dt_arena arena = {0};
    dt_pipeline_found found;
    dt_error err = {0};
    ck_assert_int_eq(dt_pipeline_search(&pipeline, &request, &arena, &found, &err),
                     DT_ERR_INFEASIBLE);
    assert_contains(err.message, "200 bytes");
    dt_arena_free(&arena);
}
END_TEST

START_TEST(huge_figures_do_not_overflow)
{
    const int64_t long_ns = INT64_C(100000000000), many_bytes = INT64_C(1) << 42;
    dt_stage each = {0, long_ns, long_ns - 1, long_ns - 2, long_ns + 3, many_bytes, many_bytes - 1};
    search(even_case("0123456776543210", 4096, each, long_ns, 7 * many_bytes), 0);
    each = (dt_stage){0, 1, long_ns, 1, long_ns, many_bytes, 1};
    search(even_case("010", 64, each, 0, INT64_MAX - 1), 0);
}
END_TEST

START_TEST(solves_tiny_cases_as_brute_force_does)
{
    dt_random random = {(uint64_t)_i + 100};
    for (int i = 0; i < 40; i++) {
        test_case c = tiny_case(&random);
        outcome got = search(c, 1);
        ck_assert_msg(got.step_ns == brute_force_step_ns(&c) && got.bound_ns == got.step_ns,
                      "case %d", i);
    }
}
END_TEST

START_TEST(always_fits_and_repeats_itself)
{
    dt_random random = {(uint64_t)_i};
    for (uint32_t i = 0; i < 32; i++) {
        test_case c = random_case(&random, 1 + i % MOST_TEST_STAGES, 1 + i % 13);
        dt_pipeline pipeline = pipeline_of(&c);
        if (i % 3 == 0)
            dt_pipeline_least_limit(&pipeline, &c.limit_bytes, NULL, NULL);
        ck_assert_uint_eq(search(c, 0).digest, search(c, 0).digest);
    }
}
END_TEST

static void assert_step_is_true(const dt_pipeline_model *model, const dt_action_order *order,
                                dt_arena *arena)
{
    dt_timetable table = dt_action_order_timetable(model, order, arena);
    ck_assert_int_eq(must_run(model->pipeline, &table, arena).step_ns, order->step_ns);
}

START_TEST(each_phase_agrees_with_the_simulator_and_loses_nothing)
{
    dt_random random = {(uint64_t)_i};
    for (uint32_t i = 0; i < 50; i++) {
        test_case c = random_case(&random, 1 + i % 11, 1 + i % 14);
        dt_pipeline pipeline = pipeline_of(&c);
        dt_arena arena = {0};
        dt_pipeline_model model = dt_pipeline_model_make(&pipeline, c.limit_bytes, &arena);
        dt_windows windows = dt_windows_make(&model, &arena);
        dt_sweep *sweep = dt_sweep_make(&model, &arena);
        dt_action_order order = dt_action_order_make(&model, &arena);
        dt_tune(dt_tuner_make(&model, &windows, &arena), NULL, 0, 0, &random, &order);
        assert_step_is_true(&model, &order, &arena);

        int64_t step_ns = order.step_ns;
        dt_anneal(&model, sweep, 1, 50000, 0, &random, &order);
        assert_step_is_true(&model, &order, &arena);
        ck_assert_int_le(order.step_ns, step_ns);

        step_ns = order.step_ns;
        int64_t peak_bytes = dt_action_order_peak_bytes(&model, &order);
        dt_tidy(&model, sweep, &order);
        assert_step_is_true(&model, &order, &arena);
        ck_assert_int_le(order.step_ns, step_ns);
        ck_assert_int_le(dt_action_order_peak_bytes(&model, &order), peak_bytes);
        dt_arena_free(&arena);
    }
}
END_TEST

Suite *test_suite(void)
{
    TCase *tcase = tcase_create("pipeline search");
    tcase_set_timeout(tcase, 120);
    ADD_ROWS(tcase, finds_and_proves_a_known_optimum, optima);
    tcase_add_test(tcase, fuses_everything_when_that_is_far_cheaper);
    tcase_add_test(tcase, fuses_nothing_when_that_is_dearer);
    tcase_add_test(tcase, fuses_some_and_splits_others);
    tcase_add_test(tcase, fuses_where_splitting_gains_nothing);
    tcase_add_test(tcase, takes_no_more_memory_than_its_speed_needs);
    tcase_add_test(tcase, a_lower_limit_does_not_give_the_same_step);
    tcase_add_test(tcase, takes_a_seed_that_fits_and_passes_over_one_that_does_not);
    tcase_add_test(tcase, is_never_slower_than_a_seed);
    tcase_add_test(tcase, refuses_a_limit_that_nothing_fits);
    tcase_add_test(tcase, huge_figures_do_not_overflow);
    tcase_add_loop_test(tcase, solves_tiny_cases_as_brute_force_does, 0, BATCHES);
    tcase_add_loop_test(tcase, always_fits_and_repeats_itself, 0, BATCHES);
    tcase_add_loop_test(tcase, each_phase_agrees_with_the_simulator_and_loses_nothing, 0, BATCHES);
    return suite_of("pipeline search", tcase);
}
