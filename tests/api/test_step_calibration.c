/* Measured times in a step's plan, on the jobs of step_jobs.h. */
#include "api/step/calibration.h"
#include "tests/scheduler/step_jobs.h"

static test_job job;
static dt_step_calibration calibration;

/* Two ranks, each with two layers. Products take 100 us, gathers 10 us and reductions 30 us. */
static dt_status calibrate(const char *measurements)
{
    const stage_spec spec = {2, 100, 10, .reduce_us = 30};
    load_job((stage_spec[]){spec, spec}, 2, "'microbatches':2", &job);
    job.step.search.is_coarse = true;
    long_text text = {0};
    append(&text, "%s", measurements);
    for (char *quote = text.text; (quote = strchr(quote, '\''));)
        *quote = '"';
    calibration = (dt_step_calibration){0};
    return dt_step_calibrate(text.text, &job.step.search, &calibration, &job.err);
}

static void tear_down(void)
{
    dt_step_calibration_free(&calibration);
    free_job(&job);
}

#define PIECE(stage, nodes, us) "{'stage':" #stage ",'nodes':[" nodes "],'ns':" #us "000}"
#define PIECES(list) "{'pieces':[" list "]}"

static const struct {
    const char *name, *measurements;
    uint32_t stage;
    const char *node;
    int64_t want_us;
} costs[] = {
    {"nothing is measured", "{}", 1, "y0", 100},
    {"a piece is shared", PIECES(PIECE(1, "'g0.wait','y0','y1'", 600)), 1, "y1", 300},
    {"a wait gets no share", PIECES(PIECE(1, "'g0.wait','y0'", 600)), 1, "g0.wait", 0},
    {"nor does it alone", PIECES(PIECE(1, "'g0.wait'", 600)), 1, "g0.wait", 0},
    {"two shares give their mean", PIECES(PIECE(1, "'y0','y1'", 600) "," PIECE(1, "'y0'", 100)), 1,
     "y0", 200},
    {"other compute follows its stage",
     PIECES(PIECE(0, "'y0'", 900) "," PIECE(1, "'y0'", 100) "," PIECE(1, "'y1'", 300)), 1, "dx0",
     200},
    {"another stage follows all", PIECES(PIECE(0, "'y0'", 900)), 1, "dx0", 900},
    {"compute leaves collectives alone", PIECES(PIECE(1, "'y0'", 900)), 1, "g0", 10},
    {"a collective follows its like", PIECES(PIECE(1, "'g0'", 50) "," PIECE(1, "'r0'", 30)), 1,
     "h1", 50},
    {"or else its group", PIECES(PIECE(1, "'g0'", 50)), 1, "r1", 150},
};

START_TEST(measured_times_are_spread_over_the_nodes)
{
    assert_ok(calibrate(costs[_i].measurements), job.err);
    assert_ok(dt_step_search_run(&job.step.search, &job.err), job.err);
    const dt_template *it = &job.step.search.caches[costs[_i].stage].templates[DT_HOIST_NONE];
    int64_t got_ns = it->costs->node_ns[node_named(it->graph, costs[_i].node)];
    ck_assert_msg(got_ns == costs[_i].want_us * US, "%s: got %" PRId64, costs[_i].name, got_ns);
}
END_TEST

/* The first stage has five products, and the second six. */
START_TEST(the_plan_has_the_measured_times)
{
    assert_ok(calibrate("{'pieces':[" PIECE(0, "'y0'", 300) "," PIECE(
                  1, "'y0'", 200) "],"
                                  "'messages':[{'stage':0,'port':0,'ns':7000}]}"),
              job.err);
    assert_ok(dt_step_plan(&job.step, &job.err), job.err);
    ck_assert_int_eq(job.step.times[0].compute_ns, (int64_t)2 * 5 * 300 * US);
    ck_assert_int_eq(job.step.times[1].compute_ns, (int64_t)2 * 6 * 200 * US);
    const dt_rank_graph *first = job.step.job.graphs;
    ck_assert_int_eq(first->costs->node_ns[node_named(first->graph, "0to1.1.x")], 7000);
    ck_assert_int_eq(first->costs->node_ns[node_named(first->graph, "1to0.1.x")], 7000);
}
END_TEST

static const struct {
    const char *measurements, *message;
} faults[] = {
    {"[]", "the measurements: expected an object"},
    {"{'pieces':3}", "\"pieces\" must be a list"},
    {PIECES(PIECE(2, "'y0'", 1)), "pieces[0]: \"stage\" must be a whole number"},
    {PIECES(PIECE(0, "'y0'", -1)), "pieces[0]: \"ns\" must be a whole number"},
    {PIECES(PIECE(0, "", 1)), "\"nodes\" must be a list of names"},
    {PIECES(PIECE(0, "7", 1)), "\"nodes\" must be a list of names"},
    {PIECES(PIECE(0, "'y0'", 1) "," PIECE(1, "'z'", 1)), "pieces[1]: stage 1 has no node 'z'"},
    {PIECES(PIECE(0, "'y0','g0'", 1)), "the collective 'g0' must be a piece alone"},
    {"{'messages':[{'stage':1,'port':0,'ns':1}]}", "messages[0]: \"stage\""},
    {"{'messages':[{'stage':0,'port':1,'ns':1}]}", "messages[0]: \"port\""},
};

START_TEST(bad_measurements_are_refused)
{
    ck_assert_int_eq(calibrate(faults[_i].measurements), DT_ERR_INPUT);
    ck_assert_msg(strstr(job.err.message, faults[_i].message), "%s", job.err.message);
}
END_TEST

Suite *test_suite(void)
{
    TCase *tcase = tcase_create("calibration");
    tcase_add_checked_fixture(tcase, NULL, tear_down);
    tcase_add_loop_test(tcase, measured_times_are_spread_over_the_nodes, 0, DT_COUNT(costs));
    tcase_add_test(tcase, the_plan_has_the_measured_times);
    tcase_add_loop_test(tcase, bad_measurements_are_refused, 0, DT_COUNT(faults));
    return suite_of("calibration", tcase);
}
