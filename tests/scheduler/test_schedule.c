#include "scheduler/analysis/diagnose.h"
#include "tests/scheduler/fixture.h"

#define ROOMY "+10000%"
#define BARRIER(fields) NODE("barrier", "other_library.barrier", fields)

/* A weight of 100 bytes, gathered in `gather` us and used for 30 us. */
#define LAYER(k, input, gather)                                                                    \
    SEND("g" #k, "x", gather, 100) WAIT("w" #k, "g" #k) WORK("y" #k, "'w" #k "'," input, 30, 1)
#define FOUR_LAYERS(gather)                                                                        \
    KEPT("x", 1)                                                                                   \
    LAYER(1, "'x'", gather)                                                                        \
    LAYER(2, "'y1'", gather) LAYER(3, "'y2'", gather) LAYER(4, "'y3'", gather) END
/* 50 us of communication that the 30 us of `a` could hide. */
#define HIDEABLE(between)                                                                          \
    KEPT("x", 1)                                                                                   \
    WORK("a", "'x'", 30, 1)                                                                        \
    between SEND("c", "x", 50, 1) WAIT("w", "c") WORK("z", "'a','w'", 5, 1) END
/* A weight gradient that takes `compute` us to find and `reduce` us to send. */
#define GRADIENT(k, compute, reduce)                                                               \
    WORK("d" #k, "'x'", compute, 1) SEND("r" #k, "d" #k, reduce, 1) WAIT("v" #k, "r" #k)

static const struct {
    const char *name, *nodes, *limit;
    int64_t step_us, bound_us;
} cases[] = {
    {"compute hides a collective", HIDEABLE(""), NULL, 50 + 5, 55},
    {"only the first gather is exposed", FOUR_LAYERS(10), ROOMY, 10 + 4 * 30, 130},
    {"room for one weight allows no prefetch", FOUR_LAYERS(10), NULL, 160, 130},
    {"room for two is enough", FOUR_LAYERS(10), "203", 130, 130},
    {"one byte less allows only the first", FOUR_LAYERS(10), "202", 4 * (10 + 30) - 10, 130},
    {"slow gathers leave the last product exposed", FOUR_LAYERS(50), ROOMY, 4 * 50 + 30, 230},
    /* Johnson's order is 2, 3, 1. Each stream alone would allow only 75. */
    {"gradients follow Johnson's rule",
     KEPT("x", 1) GRADIENT(1, 30, 5) GRADIENT(2, 10, 15) GRADIENT(3, 30, 40) END, ROOMY,
     10 + 30 + 40 + 5, 85},
    {"a weight gradient is put off to hide a collective on the critical path",
     KEPT("x", 1) WORK("dw", "'x'", 20, 1) WORK("dx", "'x'", 10, 1) SEND_ON("tp", "c", "dx", 20, 1)
         WAIT("w", "c") WORK("z", "'w'", 10, 1) END,
     ROOMY, 40, 40},
    {"the bound sees each of a collective's waits",
     KEPT("x", 1) WORK("a", "'x'", 5, 1) SEND("c", "a", 20, 1) WAIT("first", "c")
         WAIT("second", "c") WORK("z", "'second'", 6, 1) END,
     ROOMY, 31, 31},
    {"compute may pass a fence", HIDEABLE(BARRIER("'cost_us':0")), ROOMY, 55, 55},
    {"a collective may not", HIDEABLE(BARRIER(READS("a") "'outputs':[]")), ROOMY, 85, 85},
    {"a result that is no tensor makes a fence too",
     HIDEABLE(BARRIER(READS("a") "'outputs':[null]")), ROOMY, 85, 85},
    {"a check on sizes does not",
     HIDEABLE(NODE("n", "aten._assert_scalar.default", READS("a") "'outputs':[null]")), ROOMY, 55,
     55},
    {"a wait may not pass a fence",
     KEPT("x", 1) SEND("c", "x", 50, 1) WAIT("w", "c") BARRIER(COSTS(30) "'outputs':[]") END, ROOMY,
     80, 80},
};

START_TEST(step_and_bound_match_hand_calculation)
{
    scheduled s = must_schedule(make_graph(cases[_i].nodes, ""), cases[_i].limit);
    ck_assert_msg(s.plan->score.step_ns == cases[_i].step_us * 1000 &&
                      s.plan->lower_bound_ns == cases[_i].bound_us * 1000,
                  "%s: step %" PRId64 ", bound %" PRId64, cases[_i].name, s.plan->score.step_ns,
                  s.plan->lower_bound_ns);
    release(&s);
}
END_TEST

START_TEST(memory_that_gains_nothing_is_left_unused)
{
    scheduled s = must_schedule(make_graph(FOUR_LAYERS(10), ""), ROOMY);
    ck_assert_int_eq(s.plan->score.peak_bytes, 1 + 2 * 100 + 2);
    release(&s);
}
END_TEST

/* Forward and backward under FSDP. Every collective but the first fits behind a product. */
static dt_graph *sharded_step(int layers)
{
    char *nodes = NULL;
    size_t length = 0;
    FILE *text = open_memstream(&nodes, &length);
    ck_assert_ptr_nonnull(text);
    (void)fputs(KEPT("x", 1) INPUT("f0", 20), text);
    for (int k = 1; k <= layers; k++)
        (void)fprintf(
            text, SEND("g%d", "x", 80, 100) WAIT("w%d", "g%d") WORK("f%d", "'f%d','w%d'", 100, 20),
            k, k, k, k, k, k - 1, k);
    (void)fprintf(text, WORK("dx%d", "'f%d'", 0, 20), layers + 1, layers);
    for (int k = layers; k >= 1; k--) {
        (void)fprintf(text, SEND("h%d", "x", 80, 100) WAIT("v%d", "h%d"), k, k, k, k);
        (void)fprintf(text, WORK("dw%d", "'dx%d','f%d'", 100, 100), k, k + 1, k - 1);
        (void)fprintf(text, WORK("dx%d", "'dx%d','v%d'", 100, 20), k, k + 1, k);
        (void)fprintf(text, SEND("r%d", "dw%d", 80, 12) WAIT("u%d", "r%d"), k, k, k, k, k);
    }
    (void)fputs(END, text);
    ck_assert_int_eq(fclose(text), 0);
    dt_graph *graph = make_graph(nodes, "");
    free(nodes);
    return graph;
}

START_TEST(a_deep_model_does_not_prefetch_more_than_it_needs)
{
    scheduled s = must_schedule(sharded_step(64), ROOMY);
    ck_assert_int_eq(s.plan->score.step_ns, INT64_C(1000) * (80 + 64 * 3 * 100));
    /* One weight and one gradient in flight, and a weight to spare. */
    ck_assert_int_le(s.plan->score.peak_bytes, s.plan->original.peak_bytes + 300);
    release(&s);
}
END_TEST

/* On the given costs `b` alone hides the collective, and `a` could go on either side of it. */
START_TEST(a_collective_gets_all_the_slack_that_is_free)
{
    scheduled s =
        must_schedule(make_graph(KEPT("x", 1) WORK("a", "'x'", 30, 1) SEND("c", "x", 10, 1)
                                     WORK("b", "'a'", 30, 1) WAIT("w", "c") WORK("d", "'b'", 30, 1)
                                         WORK("z", "'d','w'", 1, 50) END,
                                 ""),
                      NULL);
    ck_assert_uint_lt(position_of(&s, "c"), position_of(&s, "a"));
    ck_assert_uint_gt(position_of(&s, "w"), position_of(&s, "d"));
    release(&s);
}
END_TEST

/* `b` hides the collective exactly, so any delay shows. Starting it before `a` costs 100 bytes. */
START_TEST(spare_memory_buys_slack)
{
    scheduled s =
        must_schedule(make_graph(KEPT("x", 1) WORK("a", "'x'", 30, 200) WORK("t", "'a'", 1, 1)
                                     SEND("c", "x", 30, 100) WORK("b", "'t'", 30, 1) WAIT("w", "c")
                                         WORK("z", "'b','w'", 1, 1) END,
                                 ""),
                      _i ? ROOMY : NULL);
    ck_assert_int_eq(s.plan->score.step_ns, 62000);
    ck_assert_int_eq(position_of(&s, "c") < position_of(&s, "a"), _i);
    release(&s);
}
END_TEST

START_TEST(memory_is_blamed_only_when_more_would_help)
{
    scheduled s = must_schedule(make_graph(FOUR_LAYERS(10), ""), _i ? ROOMY : NULL);
    dt_diagnosis diagnosis;
    assert_ok(dt_diagnose(s.plan, &diagnosis, &s.err), s.err);
    ck_assert_int_eq(diagnosis.is_limited_by_memory, !_i);
    ck_assert_int_eq(s.plan->with_more_memory.step_ns, _i ? 0 : 130000);
    ck_assert_int_eq(s.plan->with_more_memory.peak_bytes > s.plan->limit_bytes, !_i);
    release(&s);
}
END_TEST

/* The gather takes 50, and only `mm` can run meanwhile. Its result does not fit beside `use`. */
START_TEST(the_bound_counts_what_cannot_fit_before_the_peak)
{
    scheduled s =
        must_schedule(make_graph(KEPT("x", 1) SEND("c", "x", 50, 10) WAIT("w", "c")
                                     WORK("use", "'w'", 5, 100) WORK("t", "'use'", 1, 1)
                                         WORK("mm", "'x'", 40, 20) WORK("z", "'t','mm'", 1, 1) END,
                                 ""),
                      _i ? ROOMY : NULL);
    ck_assert_int_eq(s.plan->score.step_ns, _i ? 57000 : 97000);
    ck_assert_int_eq(s.plan->lower_bound_ns, s.plan->score.step_ns);
    ck_assert_int_eq(s.plan->bound_needs_limit, !_i);
    release(&s);
}
END_TEST

#define TWO_BIG_TEMPORARIES                                                                        \
    KEPT("x", 1)                                                                                   \
    WORK("big1", "'x'", 1, 100)                                                                    \
    WORK("big2", "'x'", 1, 90) WORK("sum1", "'big1'", 1, 2) WORK("sum2", "'big2'", 1, 2) END

START_TEST(a_graph_without_collectives_keeps_its_order)
{
    scheduled s = must_schedule(make_graph(TWO_BIG_TEMPORARIES, "'sum1','sum2'"), ROOMY);
    for (uint32_t position = 0; position < s.plan->length; position++)
        ck_assert_uint_eq(s.plan->order[position], position + 1);
    release(&s);
}
END_TEST

START_TEST(a_lower_limit_gets_a_lower_peak)
{
    scheduled s = must_schedule(make_graph(TWO_BIG_TEMPORARIES, "'sum1','sum2'"), "103");
    ck_assert_int_eq(s.plan->original.peak_bytes, 1 + 100 + 90 + 2);
    ck_assert_int_eq(s.plan->score.peak_bytes, 1 + 100 + 2);
    release(&s);
}
END_TEST

START_TEST(an_impossible_limit_names_the_smallest_peak_and_its_tensors)
{
    scheduled s = schedule_graph(make_graph(TWO_BIG_TEMPORARIES, "'sum1','sum2'"), "102", NULL);
    ck_assert_int_eq(s.status, DT_ERR_INFEASIBLE);
    ck_assert_ptr_null(s.plan);
    assert_contains(s.err.message, "the smallest peak found is 103 bytes");
    assert_contains(s.err.message, "at node 'sum1'");
    assert_contains(s.err.message, "100 B  big1  int8[100], intermediate");
    assert_contains(s.err.message, "2 B  sum1  int8[2], graph output");
    ck_assert_ptr_null(strstr(s.err.message, "big2"));
    release(&s);
}
END_TEST

#define TO_HOST(name, input, attrs)                                                                \
    NODE(name, "prims.device_put.default",                                                         \
         READS(input) "'attrs':{" attrs "},'outputs':[{'dtype':'int64','shape':[],'bytes':0}]")

#define READ_AFTER_BLOCKING_COPY                                                                   \
    WORK("slow", "'x'", 50, 1)                                                                     \
    TO_HOST("blocking", "slow", "")                                                                \
    NODE("size", "aten._local_scalar_dense.default", READS("early") "'outputs':[null]")            \
    SEND("c", "size", 50, 1) WAIT("w", "c") END

/* Reading `early` at once would let the collective hide behind `slow`, with a stale size. */
static const char *const non_blocking_copies[] = {
    KEPT("x", 1) TO_HOST("early", "x", "'non_blocking':true") READ_AFTER_BLOCKING_COPY,
    KEPT("x", 1) NODE("pinned", "input", "'outputs':[{'dtype':'int8','shape':[1],'bytes':0}]")
        NODE("early", "aten.copy_.default",
             "'inputs':['pinned','x'],'attrs':{'non_blocking':true}," VIEWS("pinned"))
            READ_AFTER_BLOCKING_COPY,
};

START_TEST(a_non_blocking_copy_is_read_only_after_the_host_has_waited)
{
    scheduled s = must_schedule(make_graph(non_blocking_copies[_i], ""), ROOMY);
    ck_assert_uint_lt(position_of(&s, "early"), position_of(&s, "blocking"));
    ck_assert_uint_lt(position_of(&s, "blocking"), position_of(&s, "size"));
    ck_assert_int_eq(s.plan->lower_bound_ns, 50000); /* other tools' orders may ignore the rule */
    uint32_t hasty[6];
    size_t length = parse_order(s.graph, "early size c slow blocking w", hasty);
    ck_assert_int_eq(dt_validate(s.graph, hasty, length, DT_UNLIMITED, NULL, NULL), DT_ERR_INPUT);
    release(&s);
}
END_TEST

Suite *test_suite(void)
{
    TCase *tcase = tcase_create("schedule");
    ADD_ROWS(tcase, step_and_bound_match_hand_calculation, cases);
    tcase_add_test(tcase, memory_that_gains_nothing_is_left_unused);
    tcase_add_test(tcase, a_deep_model_does_not_prefetch_more_than_it_needs);
    tcase_add_test(tcase, a_collective_gets_all_the_slack_that_is_free);
    tcase_add_loop_test(tcase, spare_memory_buys_slack, 0, 2);
    tcase_add_loop_test(tcase, the_bound_counts_what_cannot_fit_before_the_peak, 0, 2);
    tcase_add_loop_test(tcase, memory_is_blamed_only_when_more_would_help, 0, 2);
    tcase_add_test(tcase, a_graph_without_collectives_keeps_its_order);
    tcase_add_test(tcase, a_lower_limit_gets_a_lower_peak);
    tcase_add_test(tcase, an_impossible_limit_names_the_smallest_peak_and_its_tensors);
    ADD_ROWS(tcase, a_non_blocking_copy_is_read_only_after_the_host_has_waited,
             non_blocking_copies);
    return suite_of("schedule", tcase);
}
