/* Promises that hold on every graph, checked on seeded random ones. */
#include "scheduler/analysis/diagnose.h"
#include "tests/scheduler/fixture.h"
#include "tests/support/random_graph.h"

static const char *const limits[] = {NULL, "+5%", "+10000%", "-5%", "-20%"};

START_TEST(every_order_is_valid_within_its_limit_and_no_slower)
{
    for (uint64_t seed = (uint64_t)_i; seed < 300; seed += DT_COUNT(limits)) {
        uint32_t size = 2U << seed / DT_COUNT(limits) % 10;
        scheduled s = schedule_graph(random_graph(seed, size), limits[_i], seed % 7 ? NULL : "0");
        bool may_fail = limits[_i] && limits[_i][0] == '-';
        ck_assert_msg(s.plan || (may_fail && s.status == DT_ERR_INFEASIBLE), "seed %" PRIu64 ": %s",
                      seed, s.err.message);
        if (s.plan) {
            const dt_plan *plan = s.plan;
            assert_ok(
                dt_validate(s.graph, plan->order, plan->length, plan->limit_bytes, NULL, &s.err),
                s.err);
            ck_assert_int_le(plan->score.peak_bytes, plan->limit_bytes);
            ck_assert_int_le(plan->lower_bound_ns, plan->score.step_ns);
            ck_assert(may_fail || plan->score.step_ns <= plan->original.step_ns);
        }
        release(&s);
    }
}
END_TEST

START_TEST(the_validator_and_the_simulator_agree_on_the_peak)
{
    for (uint64_t seed = 0; seed < 100; seed++) {
        scheduled s = schedule_graph(random_graph(seed, 60), "+20%", "0");
        ck_assert_ptr_nonnull(s.plan);
        const dt_plan *plan = s.plan;
        for (int64_t less = 0; less <= 1; less++)
            ck_assert_int_eq(dt_validate(s.graph, plan->order, plan->length,
                                         plan->score.peak_bytes - less, NULL, NULL),
                             less ? DT_ERR_INFEASIBLE : DT_OK);
        release(&s);
    }
}
END_TEST

START_TEST(the_critical_path_is_as_long_as_the_step)
{
    for (uint64_t seed = 0; seed < 100; seed++) {
        scheduled s = schedule_graph(random_graph(seed, 60), NULL, "0");
        ck_assert_ptr_nonnull(s.plan);
        dt_diagnosis diagnosis;
        assert_ok(dt_diagnose(s.plan, &diagnosis, &s.err), s.err);
        int64_t path_ns = 0;
        for (uint32_t stream = 0; stream <= s.graph->group_count; stream++)
            path_ns += diagnosis.streams[stream].critical_ns;
        ck_assert_int_eq(path_ns, s.plan->score.step_ns);
        release(&s);
    }
}
END_TEST

/* The search is a heuristic, so it is held to a share of the optima; the bound to all of them. */
START_TEST(the_bound_never_exceeds_the_optimum_and_the_search_mostly_finds_it)
{
    enum { GRAPHS = 500 };
    int optimal_count = 0;
    int tight_count = 0;
    for (uint64_t seed = 0; seed < GRAPHS; seed++) {
        scheduled s = must_schedule(random_graph(seed, 5 + seed % 4), NULL);
        optima best = exhaustive_optima(s.graph, s.costs, s.plan->limit_bytes);
        ck_assert_msg(s.plan->lower_bound_ns <= best.step_within_limit_ns, "seed %" PRIu64, seed);
        ck_assert_int_ge(s.plan->score.step_ns, best.step_within_limit_ns);
        optimal_count += s.plan->score.step_ns == best.step_within_limit_ns;
        tight_count += s.plan->lower_bound_ns >= best.step_ns;
        release(&s);
    }
    ck_assert_int_ge(optimal_count, GRAPHS * 99 / 100);
    ck_assert_int_ge(tight_count, GRAPHS * 95 / 100);
}
END_TEST

/* From the least limit that any order meets, up to the peak of the fastest order. */
START_TEST(the_bound_holds_within_any_limit_and_often_shows_what_it_costs)
{
    int costly_count = 0;
    int raised_count = 0;
    for (uint64_t seed = 0; seed < 300; seed++) {
        uint32_t size = 5 + (uint32_t)(seed % 3);
        scheduled roomy = schedule_graph(random_graph(seed, size), "+10000%", "0");
        int64_t least_bytes = exhaustive_optima(roomy.graph, roomy.costs, 0).peak_bytes;
        int64_t spare_bytes = roomy.plan->score.peak_bytes - least_bytes;
        for (int thirds = 0; thirds < 3 && spare_bytes > 0; thirds++) {
            char limit[32];
            (void)snprintf(limit, sizeof limit, "%" PRId64, least_bytes + spare_bytes * thirds / 3);
            scheduled s = schedule_graph(random_graph(seed, size), limit, "0");
            assert_ok(s.status, s.err);
            optima best = exhaustive_optima(s.graph, s.costs, s.plan->limit_bytes);
            ck_assert_msg(s.plan->lower_bound_ns <= best.step_within_limit_ns, "seed %" PRIu64,
                          seed);
            costly_count += best.step_within_limit_ns > best.step_ns;
            raised_count += s.plan->lower_bound_ns > best.step_ns;
            release(&s);
        }
        release(&roomy);
    }
    ck_assert_int_gt(raised_count, costly_count / 4);
}
END_TEST

/* Compute that feeds collectives on two streams, or the reverse: where the knapsack bound binds. */
static dt_graph *random_flow_shop(uint64_t seed, bool is_backward)
{
    char nodes[4096] = KEPT("x", 1);
    for (int k = 0; k < (is_backward ? 4 : 3); k++) {
        char *end = nodes + strlen(nodes);
        size_t room = sizeof nodes - (size_t)(end - nodes);
        uint32_t compute_us = 1 + random_below(&seed, 30);
        uint32_t transfer_us = 1 + random_below(&seed, 50);
        const char *group = random_below(&seed, 4) ? "dp" : "tp";
        int earlier = k ? (int)random_below(&seed, (uint32_t)k) : 0;
        char parent[16] = "x";
        if (k && random_below(&seed, 2))
            (void)snprintf(parent, sizeof parent, "a%d", earlier);
        if (is_backward)
            (void)snprintf(
                end, room,
                NODE("a%d", "f", READS("%s") "'cost_us':%u," OWNS(1))
                    NODE("c%d", ALL_REDUCE, READS("a%d") "'group':'%s','cost_us':%u," OWNS(1)),
                k, parent, compute_us, k, k, group, transfer_us);
        else
            (void)snprintf(end, room,
                           NODE("c%d", ALL_REDUCE, READS("x") "'group':'%s','cost_us':%u," OWNS(1))
                               WAIT("w%d", "c%d")
                                   NODE("a%d", "f", "'inputs':['w%d','%s'],'cost_us':%u," OWNS(1)),
                           k, group, transfer_us, k, k, k, k, k, parent, compute_us);
    }
    nodes[strlen(nodes) - 1] = '\0';
    return make_graph(nodes, "");
}

START_TEST(the_bound_never_exceeds_the_optimum_of_a_flow_shop)
{
    for (uint64_t seed = 0; seed < 400; seed++) {
        scheduled s = must_schedule(random_flow_shop(seed, seed % 2), "+10000%");
        optima best = exhaustive_optima(s.graph, s.costs, DT_UNLIMITED);
        ck_assert_msg(s.plan->lower_bound_ns <= best.step_ns, "seed %" PRIu64, seed);
        release(&s);
    }
}
END_TEST

START_TEST(the_smallest_peak_of_a_small_graph_is_reached)
{
    for (uint64_t seed = 0; seed < 200; seed++) {
        scheduled first = schedule_graph(random_graph(seed, 8), NULL, "0");
        char limit[32];
        (void)snprintf(limit, sizeof limit, "%" PRId64,
                       exhaustive_optima(first.graph, first.costs, 0).peak_bytes);
        scheduled tight = must_schedule(random_graph(seed, 8), limit);
        release(&first);
        release(&tight);
    }
}
END_TEST

START_TEST(the_peak_that_a_refusal_names_can_be_asked_for)
{
    const char *words = "the smallest peak found is ";
    for (uint64_t seed = 0; seed < 6; seed++) {
        scheduled refused = schedule_graph(random_graph(seed, 100), "0", NULL);
        const char *found = strstr(refused.err.message, words);
        ck_assert_ptr_nonnull(found);
        char limit[32];
        (void)snprintf(limit, sizeof limit, "%lld", strtoll(found + strlen(words), NULL, 10));
        scheduled met = must_schedule(random_graph(seed, 100), limit);
        release(&refused);
        release(&met);
    }
}
END_TEST

START_TEST(plan_files_are_identical_from_run_to_run)
{
    for (uint64_t seed = 0; seed < 10; seed++) {
        char *texts[2];
        scheduled runs[2]; /* both alive, so that their addresses differ */
        for (int run = 0; run < 2; run++) {
            runs[run] = must_schedule(random_graph(seed, 200), "+5%");
            test_path path = scratch_path(run ? "second.json" : "first.json");
            assert_ok(dt_plan_save(runs[run].plan, path.text, &runs[run].err), runs[run].err);
            texts[run] = read_file(path.text, NULL);
        }
        ck_assert(strcmp(texts[0], texts[1]) == 0);
        for (int run = 0; run < 2; run++) {
            free(texts[run]);
            release(&runs[run]);
        }
    }
}
END_TEST

Suite *test_suite(void)
{
    TCase *tcase = tcase_create("properties");
    ADD_ROWS(tcase, every_order_is_valid_within_its_limit_and_no_slower, limits);
    tcase_add_test(tcase, the_validator_and_the_simulator_agree_on_the_peak);
    tcase_add_test(tcase, the_critical_path_is_as_long_as_the_step);
    tcase_add_test(tcase, the_bound_never_exceeds_the_optimum_and_the_search_mostly_finds_it);
    tcase_add_test(tcase, the_bound_holds_within_any_limit_and_often_shows_what_it_costs);
    tcase_add_test(tcase, the_bound_never_exceeds_the_optimum_of_a_flow_shop);
    tcase_add_test(tcase, the_smallest_peak_of_a_small_graph_is_reached);
    tcase_add_test(tcase, the_peak_that_a_refusal_names_can_be_asked_for);
    tcase_add_test(tcase, plan_files_are_identical_from_run_to_run);
    return suite_of("properties", tcase);
}
