/* Coarse cuts: the pieces, the host's time, and the overlap. test_step.c has the seeded jobs. */
#include "tests/scheduler/step_jobs.h"

static test_job job;

static void load(const stage_spec *specs, int count, const char *settings, const char *effort)
{
    load_job(specs, count, settings, &job);
    assert_ok(dt_options_set(job.options, "effort", effort, &job.err), job.err);
    job.step.search.is_coarse = true;
}

static int64_t plan_us(void)
{
    assert_ok(dt_step_plan(&job.step, &job.err), job.err);
    return job.step.plan.whole->score.step_ns / US;
}

static void tear_down(void)
{
    free_job(&job);
}

/* The names of a body's nodes, with a bar between segments. */
static long_text spell(dt_phase phase, dt_order_style style, int grain)
{
    dt_step_search *search = &job.step.search;
    dt_outline traced;
    assert_ok(dt_step_search_skip(search, &traced, &job.err), job.err);
    const dt_template *template = traced.variants[0]->template;
    dt_variant variant;
    assert_ok(dt_variant_build(template, (dt_order_rules){style, 0, true, grain}, &search->host,
                               &search->arena, &variant, &job.err),
              job.err);
    const dt_phase_body *body = &variant.bodies[true][phase];
    long_text text = {0};
    for (const dt_segment *it = body->segments; it < body->segments + body->count; it++)
        for (uint32_t at = it->first; at < it[1].first; at++)
            append(&text, "%s%s",
                   at == 0           ? ""
                   : at == it->first ? " | "
                                     : " ",
                   template->graph->nodes[body->order.nodes[at]].name);
    return text;
}

static const struct {
    int layers, tp_us;
    dt_phase phase;
    dt_order_style style;
    int grain;
    const char *want;
} orders[] = {
    /* A short run is one piece, and its gathers go before it. */
    {2, 0, DT_PHASE_FORWARD, DT_ORDER_TRACED, 0, "g0 | g1 | g0.wait | g1.wait y0 y1 y1.out"},
    /* Each gather runs beside the layer before. */
    {3, 0, DT_PHASE_FORWARD, DT_ORDER_SAME_PEAK, 3,
     "g0 | g1 | g0.wait y0 | g2 | g1.wait y1 | g2.wait y2 | y2.out"},
    {2, 9, DT_PHASE_FORWARD, DT_ORDER_TRACED, 0,
     "g0 | g0.wait y0 | m0 | g1 | m0.wait | g1.wait y1 | m1 | m1.wait m1.wait.out"},
    /* A weight's gradient runs beside the next all-reduce, and is reduced beside the next layer. */
    {2, 9, DT_PHASE_INPUT, DT_ORDER_SAME_PEAK, 0,
     "h1 | dy | dm1 | h1.wait | dm1.wait dx1 | dm0 | dw1 | r1 | dm0.wait dw0 | r0 | r1.wait "
     "r1.wait.add | r0.wait r0.wait.add"},
};

START_TEST(collectives_move_to_the_cuts)
{
    const stage_spec spec = {orders[_i].layers, 100, 10, 30, .tp_us = orders[_i].tp_us};
    load(&spec, 1, "'microbatches':1", "0");
    long_text got = spell(orders[_i].phase, orders[_i].style, orders[_i].grain);
    ck_assert_str_eq(got.text, orders[_i].want);
}
END_TEST

START_TEST(more_layers_add_calls_but_no_distinct_pieces)
{
    dt_piece_counts counts[2];
    for (int k = 0; k < 2; k++) {
        if (k > 0)
            free_job(&job);
        load(&(stage_spec){14 + 4 * k, 100, 10, 30, .tp_us = 50 * _i}, 1, "'microbatches':2", "0");
        (void)plan_us();
        counts[k] = job.step.pieces[0];
    }
    ck_assert_int_gt(counts[1].calls, counts[0].calls);
    ck_assert_uint_eq(counts[1].distinct, counts[0].distinct);
    ck_assert_uint_le(counts[1].distinct, 10);
}
END_TEST

/* One layer with a free gather and reduction. The fewest pieces are three: one that zeroes the
 * gradient, and a forward and a backward of 100 us each. */
static const struct {
    dt_host_model host;
    int64_t want_us, want_host_us;
} hosts[] = {
    {{0}, 200, 0},
    /* Only the first launch shows. */
    {{.piece_ns = 10000}, 210, 10},
    {{.kernel_ns = 10000}, 210, 10},
    /* Nothing hides a CPU's. */
    {{.piece_ns = 10000, .is_in_line = true}, 230, 30},
    {{.collective_ns = 7000, .wait_ns = 1000, .is_in_line = true}, 216, 16},
    /* The last piece starts when the host has launched all three. */
    {{.piece_ns = 1000000}, 3100, 2900},
};

START_TEST(the_host_takes_its_time)
{
    load(&(stage_spec){.layers = 1, .product_us = 100}, 1, "'microbatches':1", "0");
    job.step.search.host = hosts[_i].host;
    ck_assert_int_eq(plan_us(), hosts[_i].want_us);
    ck_assert_int_eq(job.step.times[0].host_ns, hosts[_i].want_host_us * US);
}
END_TEST

/* Four microbatches compute for 4 x 23 x 100 us, and all-reduce for three quarters of that. */
START_TEST(microbatches_hide_each_others_all_reduces)
{
    load(&(stage_spec){8, 100, .tp_us = 108}, 1, "'microbatches':4", "1");
    ck_assert_int_le(plan_us(), 9200 * 103 / 100);
}
END_TEST

/* A host this slow hides any order's stalls, so only caution asks for overlap. */
START_TEST(all_reduces_that_seem_cheap_are_still_hidden)
{
    load(&(stage_spec){3, 100, .tp_us = 1}, 1, "'microbatches':4", "1");
    job.step.search.host.piece_ns = 1000000;
    (void)plan_us();
    const dt_plan *plan = job.step.plan.whole;
    const dt_node *nodes = plan->graph->nodes;
    int count = 0;
    int hidden_count = 0;
    for (uint32_t at = 0; at < plan->length; at++) {
        uint32_t awaited = nodes[plan->order[at]].awaits;
        if (awaited == DT_NONE || plan->costs->node_ns[awaited] == 0)
            continue;
        uint32_t before = at;
        while (plan->order[--before] != awaited && plan->costs->node_ns[plan->order[before]] <= US)
            continue;
        count++;
        hidden_count += plan->order[before] != awaited;
    }
    ck_assert_int_eq(count, 24);
    ck_assert_int_ge(hidden_count, 20);
}
END_TEST

/* The second stage is the slower, so it could receive all that the first has to send. */
START_TEST(an_evaluation_holds_few_messages)
{
    const stage_spec specs[] = {{1, 100, .is_frozen = true}, {3, 100, .is_frozen = true}};
    load(specs, 2, "'microbatches':40", _i ? "1" : "0");
    ck_assert_int_eq(plan_us(), 100 + 40 * 300);
    /* Each microbatch's data stays on the first rank, and its result on the second. */
    for (uint32_t r = 0; r < 2; r++)
        ck_assert_int_le(dt_step_peak_bytes(&job.step, r), (int64_t)(40 + 10) * TENSOR_BYTES);
}
END_TEST

/* y = (x * w) * w, with a read by the host and two eager nodes between the products. */
START_TEST(eager_nodes_are_no_piece_and_a_read_stops_the_host)
{
    load(&(stage_spec){1, .is_frozen = true}, 1, "'microbatches':1", "0");
    free_job(&job);
    long_text nodes = {0};
    dt_label x = add_input(&nodes, (dt_label){"x"}, false);
    dt_label w = add_input(&nodes, (dt_label){"w0"}, true);
    (void)add_product(&nodes, (dt_label){"a"}, x, w, 100);
    append(&nodes, "{'name':'n','op':'aten._local_scalar_dense.default','inputs':['a'],"
                   "'eager':true,'cost_us':0,'outputs':[]},");
    append(&nodes,
           "{'name':'b','op':'aten.mul.Tensor','inputs':['a','n'],'eager':true,'cost_us':50," FLOATS
           "}]},",
           1000);
    (void)add_product(&nodes, (dt_label){"y0"}, (dt_label){"b"}, w, 100);
    write_graph(numbered("f", 0), &nodes, &(long_text){"'y0',"});
    read_job(scratch_path("job.json"), &job);
    job.step.search.is_coarse = true;
    job.step.search.host = (dt_host_model){.piece_ns = 20000, .kernel_ns = 5000};
    /* The host is late for the first piece, and again for b. */
    ck_assert_int_eq(plan_us(), 25 + 100 + 5 + 50 + 100);
    ck_assert_int_eq(job.step.pieces[0].calls, 2);
}
END_TEST

Suite *test_suite(void)
{
    TCase *tcase = tcase_create("step_coarse");
    tcase_add_checked_fixture(tcase, NULL, tear_down);
    tcase_add_loop_test(tcase, collectives_move_to_the_cuts, 0, DT_COUNT(orders));
    tcase_add_loop_test(tcase, more_layers_add_calls_but_no_distinct_pieces, 0, 2);
    tcase_add_loop_test(tcase, the_host_takes_its_time, 0, DT_COUNT(hosts));
    tcase_add_test(tcase, microbatches_hide_each_others_all_reduces);
    tcase_add_test(tcase, all_reduces_that_seem_cheap_are_still_hidden);
    tcase_add_loop_test(tcase, an_evaluation_holds_few_messages, 0, 2);
    tcase_add_test(tcase, eager_nodes_are_no_piece_and_a_read_stops_the_host);
    return suite_of("step_coarse", tcase);
}
