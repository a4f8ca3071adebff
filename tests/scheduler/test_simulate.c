#include "scheduler/analysis/diagnose.h"
#include "tests/scheduler/fixture.h"

/* Each graph runs in its own order. */
static const struct {
    const char *name, *nodes, *outputs;
    int64_t step_us, exposed_us, peak_bytes;
} cases[] = {
    {"a node holds its input and output at once",
     INPUT("x", 10) WORK("a", "'x'", 5, 20) WORK("b", "'a'", 7, 40) END, "'b'", 12, 0, 20 + 40},
    {"a kept input is never freed",
     KEPT("x", 10) WORK("a", "'x'", 5, 20) WORK("b", "'a'", 7, 40) END, "'b'", 12, 0, 10 + 20 + 40},
    {"nor is an input that nothing reads",
     INPUT("x", 1) INPUT("idle", 100) WORK("a", "'x'", 1, 2) WORK("b", "'a'", 1, 4) END, "", 2, 0,
     100 + 2 + 4},
    {"an output that nothing reads is freed at once",
     KEPT("x", 1) WORK("a", "'x'", 1, 50) WORK("b", "'x'", 1, 30) END, "", 2, 0, 1 + 50},
    {"a view keeps its base alive",
     INPUT("x", 10) NODE("v", "aten.t.default", READS("x") VIEWS("x")) WORK("a", "", 1, 20)
         WORK("b", "'v'", 1, 1) END,
     "", 2, 0, 10 + 20},
    {"a wait stalls compute",
     KEPT("x", 1) SEND("c", "x", 50, 8) WAIT("w", "c") WORK("a", "'x'", 30, 1) END, "", 80, 50, 9},
    {"compute hides a collective",
     KEPT("x", 1) SEND("c", "x", 50, 8) WORK("a", "'x'", 30, 1) WAIT("w", "c") END, "", 50, 20, 10},
    {"a collective holds its input until its wait",
     INPUT("x", 100) SEND("c", "x", 5, 1) WORK("a", "", 9, 10) WAIT("w", "c") END, "", 9, 0, 111},
    {"one group's collectives queue",
     KEPT("x", 1) SEND("c", "x", 50, 0) SEND("d", "x", 20, 0) WAIT("w", "d") WORK("a", "'x'", 1, 0)
         END,
     "", 71, 70, 1},
    {"two groups run side by side",
     KEPT("x", 1) SEND("c", "x", 50, 0) SEND_ON("tp", "d", "x", 20, 0) WAIT("w", "d")
         WORK("a", "'x'", 1, 0) END,
     "", 50, 49, 1},
    {"a collective without a wait keeps its buffers",
     INPUT("x", 100) SEND("c", "x", 5, 10) WORK("a", "", 1, 1) END, "", 5, 4, 111},
    {"only waits stall",
     KEPT("x", 1) SEND("c", "x", 50, 0)
         NODE("n", "aten.sym_size.int", READS("c") "'outputs':[null]") WORK("a", "'n'", 60, 0)
             WAIT("w", "c") END,
     "", 60, 0, 1},
    {"a wait looks through getitem",
     KEPT("x", 1) SEND("c", "x", 50, 0) NODE("g", "getitem", READS("c") VIEWS("c")) WAIT("w", "g")
         WORK("a", "'x'", 1, 0) END,
     "", 51, 50, 1},
    {"inputs alone", INPUT("x", 7) END, "", 0, 0, 7},
};

START_TEST(own_order_matches_hand_calculation)
{
    scheduled s = must_schedule(make_graph(cases[_i].nodes, cases[_i].outputs), NULL);
    dt_score got = s.plan->original;
    ck_assert_msg(got.step_ns == cases[_i].step_us * 1000 &&
                      got.exposed_ns == cases[_i].exposed_us * 1000 &&
                      got.peak_bytes == cases[_i].peak_bytes,
                  "%s: step %" PRId64 ", exposed %" PRId64 ", peak %" PRId64, cases[_i].name,
                  got.step_ns, got.exposed_ns, got.peak_bytes);
    release(&s);
}
END_TEST

/* Compute runs a in 0-10 and b in 10-15, and then stalls. The dp stream runs c in 10-50 and d in
 * 50-60. Then z runs in 60-63, and e, on tp, in 63-70 with nothing to hide behind. */
START_TEST(diagnosis_shares_out_the_critical_path_and_the_stalls)
{
    scheduled s = must_schedule(
        make_graph(KEPT("x", 1) WORK("a", "'x'", 10, 1) SEND("c", "a", 40, 1) SEND("d", "a", 10, 1)
                       WORK("b", "'x'", 5, 1) WAIT("wd", "d") WAIT("wc", "c")
                           WORK("z", "'wc','wd','b'", 3, 1) SEND_ON("tp", "e", "z", 7, 1) END,
                   ""),
        NULL);
    uint32_t order[8];
    dt_plan *plan = NULL;
    size_t length = parse_order(s.graph, "a c d b wd wc z e", order);
    assert_ok(dt_check(s.graph, s.costs, NULL, order, length, &plan, &s.err), s.err);
    dt_diagnosis diagnosis;
    assert_ok(dt_diagnose(plan, &diagnosis, &s.err), s.err);

    ck_assert_int_eq(diagnosis.streams[0].busy_ns, 18000);
    ck_assert_int_eq(diagnosis.streams[0].critical_ns, 13000);
    ck_assert_int_eq(diagnosis.streams[1].critical_ns, 50000);
    ck_assert_int_eq(diagnosis.streams[2].critical_ns, 7000);
    ck_assert_uint_eq(diagnosis.limiting_stream, 1);
    ck_assert_uint_eq(diagnosis.exposure_count, 3);
    const dt_exposure wanted[] = {{node_named(s.graph, "c"), .exposed_ns = 35000},
                                  {node_named(s.graph, "d"), .exposed_ns = 10000},
                                  {node_named(s.graph, "e"), .exposed_ns = 7000}};
    for (size_t k = 0; k < DT_COUNT(wanted); k++) {
        ck_assert_uint_eq(diagnosis.exposures[k].node, wanted[k].node);
        ck_assert_int_eq(diagnosis.exposures[k].exposed_ns, wanted[k].exposed_ns);
    }
    dt_plan_free(plan);
    release(&s);
}
END_TEST

Suite *test_suite(void)
{
    TCase *tcase = tcase_create("simulate");
    ADD_ROWS(tcase, own_order_matches_hand_calculation, cases);
    tcase_add_test(tcase, diagnosis_shares_out_the_critical_path_and_the_stalls);
    return suite_of("simulate", tcase);
}
