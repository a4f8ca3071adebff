/* Shared links and slowed compute: by hand, against a clock that ticks, and the search's promises.
 */
#include "scheduler/analysis/diagnose.h"
#include "tests/scheduler/fixture.h"
#include "tests/support/random_graph.h"

enum { MAX_NODES = 64, TICK_NS = 20 };

/* Moves the group "tp" onto the network, beside "dp". `wire_percents` is by group. */
static scheduled contended(dt_graph *graph, const int *wire_percents, int slowdown_percent)
{
    scheduled s = {.graph = graph};
    graph->groups[1].hosts = 2;
    assert_ok(dt_estimate(graph, NULL, &s.costs, &s.err), s.err);
    int64_t *wire_ns = DT_NEW(&s.costs->arena, int64_t, graph->node_count);
    for (uint32_t i = 0; wire_ns && i < graph->node_count; i++)
        if (graph->nodes[i].group != DT_NONE)
            wire_ns[i] = s.costs->node_ns[i] * wire_percents[graph->nodes[i].group] / 100;
    s.costs->contention = (dt_contention){(int64_t)slowdown_percent * 10000, wire_ns};
    return s;
}

#define TWO_SENDS KEPT("x", 1) SEND_ON("dp", "a", "x", 100, 1) SEND_ON("tp", "b", "x", 40, 1)

static const struct {
    const char *name, *nodes, *order;
    int wire_percents[2], slowdown_percent;
    int64_t step_us, exposed_us;
} cases[] = {
    {"both at half speed until 80, then 60 alone", TWO_SENDS END, "a b", {100, 100}, 0, 140, 140},
    {"pure latency takes no share", TWO_SENDS END, "a b", {100, 0}, 0, 100, 100},
    {"b is done before a needs the link", TWO_SENDS END, "a b", {60, 100}, 0, 100, 100},
    {"b needs the link for 10", TWO_SENDS END, "a b", {100, 25}, 0, 110, 110},
    {"b is awaited at 80, then 70 of compute",
     TWO_SENDS WAIT("w", "b") WORK("c", "'w'", 70, 1) END,
     "a b w c",
     {100, 100},
     0,
     150,
     80},
    {"a later issue slows an earlier one",
     TWO_SENDS WORK("c", "'x'", 90, 1) WAIT("w", "a") WORK("d", "'w'", 50, 1) END,
     "a c b w d",
     {100, 100},
     0,
     160,
     20},
    {"all of the compute is slowed",
     TWO_SENDS WORK("c", "'x'", 50, 1) END,
     "a b c",
     {0, 0},
     150,
     100,
     25},
    {"50 of it is done in the first 100",
     TWO_SENDS WORK("c", "'x'", 80, 1) END,
     "a b c",
     {0, 0},
     200,
     130,
     0},
    {"70 of it is done in the first 140",
     TWO_SENDS WORK("c", "'x'", 80, 1) END,
     "a b c",
     {100, 100},
     200,
     150,
     0},
    {"nothing runs beside it",
     TWO_SENDS WORK("c", "'x'", 80, 1) END,
     "c a b",
     {0, 0},
     200,
     180,
     100},
};

START_TEST(steps_match_hand_calculation)
{
    scheduled s = contended(make_graph(cases[_i].nodes, ""), cases[_i].wire_percents,
                            cases[_i].slowdown_percent);
    uint32_t order[MAX_NODES];
    size_t length = parse_order(s.graph, cases[_i].order, order);
    assert_ok(dt_check(s.graph, s.costs, NULL, order, length, &s.plan, &s.err), s.err);
    ck_assert_msg(s.plan->score.step_ns == cases[_i].step_us * 1000, "%s: got %" PRId64,
                  cases[_i].name, s.plan->score.step_ns);
    ck_assert_int_eq(s.plan->score.exposed_ns, cases[_i].exposed_us * 1000);
    release(&s);
}
END_TEST

typedef struct {
    const dt_plan *plan;
    double left_ns[MAX_NODES];
    uint32_t position;
} ticker;

/* The first collective of the group that has been issued and has not ended. */
static uint32_t running_on(const ticker *t, uint32_t group)
{
    for (uint32_t position = 0; position < t->position; position++) {
        uint32_t i = t->plan->order[position];
        if (t->plan->graph->nodes[i].group == group && t->left_ns[i] > 0)
            return i;
    }
    return DT_NONE;
}

static bool has_ended(const ticker *t, uint32_t collective)
{
    uint32_t running = running_on(t, t->plan->graph->nodes[collective].group);
    for (const uint32_t *i = t->plan->order; *i != running; i++)
        if (*i == collective)
            return true;
    return false;
}

/* The compute node that can run now, after passing those that are done. */
static uint32_t computing(ticker *t)
{
    for (; t->position < t->plan->length; t->position++) {
        uint32_t i = t->plan->order[t->position];
        const dt_node *node = &t->plan->graph->nodes[i];
        if (node->awaits != DT_NONE && !has_ended(t, node->awaits))
            return DT_NONE;
        if (node->group == DT_NONE && t->left_ns[i] > 0)
            return i;
    }
    return DT_NONE;
}

static int64_t ticked_step_ns(const dt_plan *plan, double slowdown)
{
    ticker t = {.plan = plan};
    for (uint32_t i = 0; i < plan->graph->node_count; i++)
        t.left_ns[i] = (double)plan->costs->node_ns[i];
    for (int64_t now_ns = 0;; now_ns += TICK_NS) {
        uint32_t compute = computing(&t);
        const uint32_t running[] = {running_on(&t, 0), running_on(&t, 1)};
        bool is_busy = running[0] != DT_NONE || running[1] != DT_NONE;
        if (compute == DT_NONE && !is_busy)
            return now_ns;
        int wire_count = 0;
        for (int k = 0; k < 2; k++)
            wire_count +=
                running[k] != DT_NONE &&
                t.left_ns[running[k]] <= (double)plan->costs->contention.wire_ns[running[k]];
        for (int k = 0; k < 2; k++)
            if (running[k] != DT_NONE)
                t.left_ns[running[k]] -= wire_count == 2 ? TICK_NS / 2.0 : TICK_NS;
        if (compute != DT_NONE)
            t.left_ns[compute] -= is_busy ? TICK_NS / slowdown : TICK_NS;
    }
}

static scheduled schedule_contended(uint64_t seed, uint32_t size)
{
    const int wire_percents[] = {100 - (int)(seed % 3) * 30, 100 - (int)(seed % 2) * 50};
    scheduled s = contended(random_graph(seed, size), wire_percents, seed % 5 < 2 ? 0 : 130);
    assert_ok(dt_schedule(s.graph, s.costs, NULL, &s.plan, &s.err), s.err);
    return s;
}

START_TEST(the_simulator_agrees_with_a_clock_that_ticks)
{
    for (uint64_t seed = 0; seed < 60; seed++) {
        scheduled s = schedule_contended(seed, 30);
        int64_t ticked_ns =
            ticked_step_ns(s.plan, s.costs->contention.slowdown_millionths ? 1.3 : 1);
        ck_assert_msg(llabs(ticked_ns - s.plan->score.step_ns) <= (int64_t)30 * TICK_NS,
                      "seed %" PRIu64 ": %" PRId64 " and %" PRId64, seed, ticked_ns,
                      s.plan->score.step_ns);
        ck_assert_int_le(s.plan->score.step_ns, s.plan->original.step_ns);
        dt_diagnosis diagnosis;
        assert_ok(dt_diagnose(s.plan, &diagnosis, &s.err), s.err);
        const dt_stream_load *loads = diagnosis.streams;
        ck_assert_int_eq(loads[0].critical_ns + loads[1].critical_ns + loads[2].critical_ns,
                         s.plan->score.step_ns);
        ck_assert_int_eq(loads[0].busy_ns + s.plan->score.exposed_ns, s.plan->score.step_ns);
        release(&s);
    }
}
END_TEST

START_TEST(the_bound_holds_and_the_search_mostly_finds_the_optimum)
{
    enum { GRAPHS = 300 };
    int optimal_count = 0;
    for (uint64_t seed = 0; seed < GRAPHS; seed++) {
        scheduled s = schedule_contended(seed, 5 + seed % 4);
        optima best = exhaustive_optima(s.graph, s.costs, s.plan->limit_bytes);
        ck_assert_msg(s.plan->lower_bound_ns <= best.step_within_limit_ns, "seed %" PRIu64, seed);
        optimal_count += s.plan->score.step_ns <= best.step_within_limit_ns + 2; /* rounding */
        release(&s);
    }
    ck_assert_int_ge(optimal_count, GRAPHS * 97 / 100);
}
END_TEST

START_TEST(the_search_keeps_a_link_clear_for_an_urgent_collective)
{
    /* Issued together, b is awaited at 80. With a held back, at 40; a then hides behind c. */
    const char *nodes = TWO_SENDS WAIT("w", "b") WORK("c", "'w'", 200, 1) END;
    scheduled s = contended(make_graph(nodes, ""), (const int[]){100, 100}, 0);
    assert_ok(dt_schedule(s.graph, s.costs, NULL, &s.plan, &s.err), s.err);
    ck_assert_int_eq(s.plan->original.step_ns, 280000);
    ck_assert_int_eq(s.plan->score.step_ns, 240000);
    release(&s);
}
END_TEST

Suite *test_suite(void)
{
    TCase *tcase = tcase_create("contention");
    ADD_ROWS(tcase, steps_match_hand_calculation, cases);
    tcase_add_test(tcase, the_simulator_agrees_with_a_clock_that_ticks);
    tcase_add_test(tcase, the_bound_holds_and_the_search_mostly_finds_the_optimum);
    tcase_add_test(tcase, the_search_keeps_a_link_clear_for_an_urgent_collective);
    return suite_of("contention", tcase);
}
