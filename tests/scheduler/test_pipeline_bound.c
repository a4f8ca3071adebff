#include "scheduler/pipeline/exact.h"
#include "scheduler/pipeline/policy.h"
#include "tests/scheduler/pipeline_brute_force.h"

enum { BATCHES = 8 };

static int64_t bound_of(test_case *c)
{
    dt_pipeline pipeline = pipeline_of(c);
    dt_error err = {0};
    int64_t bound_ns = -1;
    assert_ok(dt_pipeline_bound(&pipeline, c->limit_bytes, &bound_ns, &err), err);
    return bound_ns;
}

static const struct {
    const char *name, *ranks;
    uint32_t microbatches;
    dt_stage each;
    int64_t transfer_ns, limit_bytes, bound_ns;
} cases[] = {
    {"one rank never idles", "0", 5, {0, 2, 3, 4, 7, 1, 1}, 9, 1, 45},
    {"and fuses if that is cheaper", "0", 5, {0, 2, 3, 4, 5, 1, 1}, 9, 1, 35},
    {"but not if it is dearer", "0", 5, {0, 2, 3, 4, 9, 1, 1}, 9, 1, 45},
    {"one microbatch is a chain", "012", 1, {0, 2, 3, 4, 7, 1, 1}, 1, 1, 6 + 9 + 4 + 4},
    {"the last rank starts late", "0123", 8, {0, 1, 1, 1, 2, 1, 1}, 0, NO_LIMIT, 3 + 24},
    /* Zero Bubble's ZB-H1: a bubble of (p - 1)(F + I - W). */
    {"memory for p microbatches", "0123", 8, {0, 3, 3, 2, 5, 2, 1}, 0, 8, 64 + 3 * 4},
    {"memory for one", "01", 3, {0, 2, 3, 4, 7, 1, 1}, 1, 1, (4 + 6 + 2 + 4) * INT64_C(3)},
    {"a B as cheap as an I drains like 1F1B",
     "0123",
     16,
     {0, 1, 2, 2, 2, 1, 1},
     0,
     NO_LIMIT,
     48 + 9},
    /* The last rank starts at 10. Of the 18 after its last backward, Ws save 8 in each 20. */
    {"split Ws fill the drain at a loss",
     "01",
     2,
     {0, 10, 10, 20, 18, 1, 1},
     0,
     NO_LIMIT,
     10 + 56 + 11},
    {"nothing costs anything", "0110", 3, {0}, 0, 0, 0},
};

START_TEST(bound_matches_hand_calculation)
{
    test_case c = even_case(cases[_i].ranks, cases[_i].microbatches, cases[_i].each,
                            cases[_i].transfer_ns, cases[_i].limit_bytes);
    int64_t got_ns = bound_of(&c);
    ck_assert_msg(got_ns == cases[_i].bound_ns, "%s: got %" PRId64, cases[_i].name, got_ns);
}
END_TEST

START_TEST(a_limit_that_nothing_fits_gets_the_least_that_would)
{
    test_case c = even_case("0110", 4, (dt_stage){0, 1, 1, 1, 2, 100, 50}, 0, 229);
    c.stages[2].activation_bytes = 130;
    dt_pipeline pipeline = pipeline_of(&c);
    dt_error err = {0};
    int64_t bound_ns = 0;
    ck_assert_int_eq(dt_pipeline_bound(&pipeline, 229, &bound_ns, &err), DT_ERR_INFEASIBLE);
    assert_contains(err.message, "230 bytes");
    assert_contains(err.message, "rank 1");
}
END_TEST

START_TEST(the_least_limit_is_exact)
{
    dt_random random = {1};
    for (int i = 0; i < 40; i++) {
        test_case c = tiny_case(&random);
        dt_pipeline pipeline = pipeline_of(&c);
        ck_assert_int_eq(dt_pipeline_least_limit(&pipeline, &c.limit_bytes, NULL, NULL), DT_OK);
        ck_assert_int_lt(brute_force_step_ns(&c), INT64_MAX);
        c.limit_bytes--;
        ck_assert_int_eq(brute_force_step_ns(&c), INT64_MAX);
    }
}
END_TEST

/* Branch and bound from nothing. Unless `uses_windows`, it knows nothing of the bound's arguments.
 */
static int64_t exact_step_ns(test_case *c, bool uses_windows)
{
    dt_pipeline pipeline = pipeline_of(c);
    dt_arena arena = {0};
    dt_pipeline_model model = dt_pipeline_model_make(&pipeline, c->limit_bytes, &arena);
    dt_windows windows = dt_windows_make(&model, &arena);
    dt_in_flight in_flight[2 * MOST_TEST_STAGES];
    if (!uses_windows) {
        for (uint32_t pass = 0; pass < model.pass_count; pass++)
            in_flight[pass] = (dt_in_flight){.capacity = c->microbatch_count};
        int64_t *zeros = DT_NEW(&arena, int64_t, dt_visit(&model, 0, c->microbatch_count));
        windows = (dt_windows){zeros, zeros, in_flight, 0};
    }
    dt_action_order order = dt_action_order_make(&model, &arena);
    dt_exact_task task = {.work = INT64_C(1) << 26, .goal_ns = -1};
    dt_error err = {0};
    assert_ok(dt_exact_solve(&model, &windows, &task, &order, &err), err);
    ck_assert(task.exhausted);
    dt_timetable table = dt_action_order_timetable(&model, &order, &arena);
    ck_assert_int_eq(must_run(&pipeline, &table, &arena).step_ns, order.step_ns);
    dt_arena_free(&arena);
    return order.step_ns;
}

START_TEST(bound_and_exact_search_agree_with_brute_force)
{
    dt_random random = {(uint64_t)_i};
    for (int i = 0; i < 40; i++) {
        test_case c = tiny_case(&random);
        int64_t best_ns = brute_force_step_ns(&c);
        ck_assert_msg(bound_of(&c) <= best_ns, "case %d: the bound is too high", i);
        ck_assert_msg(exact_step_ns(&c, true) == best_ns, "case %d", i);
        ck_assert_msg(exact_step_ns(&c, false) == best_ns, "case %d, without windows", i);
    }
}
END_TEST

START_TEST(the_bound_holds_beyond_brute_force)
{
    dt_random random = {(uint64_t)_i};
    for (uint32_t i = 0; i < 30; i++) {
        uint32_t stage_count = 2 + i % 3;
        test_case c = random_case(&random, stage_count, 12 / stage_count);
        int64_t best_ns = exact_step_ns(&c, false);
        ck_assert_msg(bound_of(&c) <= best_ns, "case %u: the bound is too high", i);
        ck_assert_msg(exact_step_ns(&c, true) == best_ns, "case %u", i);
    }
}
END_TEST

static void assert_within_windows(const dt_pipeline_model *model, const dt_windows *windows,
                                  const dt_action_order *order, dt_arena *arena)
{
    dt_timetable table = dt_action_order_timetable(model, order, arena);
    dt_pipeline_run run = must_run(model->pipeline, &table, arena);
    bool is_within = windows->bound_ns <= run.step_ns;
    for (uint32_t a = 0; a < table.starts[model->rank_count]; a++) {
        dt_action action = table.actions[a];
        uint32_t pass = model->types[dt_action_type_of(action.stage, action.kind)].pass;
        if (pass == DT_NO_PASS)
            continue;
        size_t visit = dt_visit(model, pass, action.microbatch);
        is_within &= run.starts_ns[a] >= windows->heads_ns[visit];
        is_within &=
            run.starts_ns[a] + model->passes[pass].ns + windows->tails_ns[visit] <= run.step_ns;
    }
    ck_assert(is_within);
}

START_TEST(every_action_of_a_good_schedule_is_within_its_window)
{
    dt_random random = {(uint64_t)_i};
    for (uint32_t i = 0; i < 60; i++) {
        test_case c = random_case(&random, 1 + i % 12, 1 + i % 17);
        dt_pipeline pipeline = pipeline_of(&c);
        dt_arena arena = {0};
        dt_pipeline_model model = dt_pipeline_model_make(&pipeline, c.limit_bytes, &arena);
        dt_windows windows = dt_windows_make(&model, &arena);
        dt_action_order order = dt_action_order_make(&model, &arena);
        dt_tune(dt_tuner_make(&model, &windows, &arena), NULL, 50000, windows.bound_ns, &random,
                &order);
        assert_within_windows(&model, &windows, &order, &arena);
        dt_arena_free(&arena);
    }
}
END_TEST

Suite *test_suite(void)
{
    TCase *tcase = tcase_create("pipeline bound");
    tcase_set_timeout(tcase, 120);
    ADD_ROWS(tcase, bound_matches_hand_calculation, cases);
    tcase_add_test(tcase, a_limit_that_nothing_fits_gets_the_least_that_would);
    tcase_add_test(tcase, the_least_limit_is_exact);
    tcase_add_loop_test(tcase, bound_and_exact_search_agree_with_brute_force, 0, BATCHES);
    tcase_add_loop_test(tcase, the_bound_holds_beyond_brute_force, 0, BATCHES);
    tcase_add_loop_test(tcase, every_action_of_a_good_schedule_is_within_its_window, 0, BATCHES);
    return suite_of("pipeline bound", tcase);
}
