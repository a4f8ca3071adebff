#include "scheduler/recompute/recompute.h"
#include "scheduler/rewrite/split.h"
#include "tests/scheduler/stage_machine.h"

static dt_status cost_as_given(void *context, const dt_graph *graph, dt_costs **out, dt_error *err)
{
    (void)context;
    DT_TRY(dt_costs_new(graph->node_count, out, err));
    for (uint32_t i = 0; i < graph->node_count; i++)
        (*out)->node_ns[i] = graph->nodes[i].is_input ? 0 : dt_max(graph->nodes[i].given_ns, 0);
    return DT_OK;
}

static const dt_coster given_costs = {cost_as_given, NULL};

typedef struct {
    uint64_t y, gradients[PARAMETER_COUNT + 1], parameters[PARAMETER_COUNT];
    uint64_t generator, fences;
} outcome;

static uint64_t value_of(const scope *in, const dt_graph *graph, uint32_t node)
{
    return node == DT_NONE ? 0 : *find_cell(in, graph->nodes[node].name);
}

/* The backward gets only what `saved_as` promises. */
static outcome run_stage(const dt_stage_graphs *stage, dt_random *shuffle)
{
    const dt_graph *forward = stage->forward;
    const dt_graph *backward = stage->backward;
    machine m = {.shuffle = shuffle, .frees = shuffle};
    scope first = {0};
    scope second = {0};
    outcome result = {0};
    for (uint32_t k = 0; k <= X; k++)
        bind_value(&m, &first, forward->nodes[k].name, scramble(k, 3));
    run_graph(&m, forward, &first);
    result.y = value_of(&first, forward, stage->outputs.items->value);
    bind_value(&m, &second, backward->nodes[stage->outputs.items->gradient].name, scramble(0, 5));
    for (uint32_t i = 0; i < backward->node_count; i++)
        if (stage->saved_as[i] != DT_NONE)
            bind_cell(&second, backward->nodes[i].name,
                      find_cell(&first, forward->nodes[stage->saved_as[i]].name));
    run_graph(&m, backward, &second);
    result.gradients[X] = value_of(&second, backward, stage->inputs.items->gradient);
    for (uint32_t k = 0; k < PARAMETER_COUNT; k++) {
        result.gradients[k] = value_of(&second, backward, stage->parameters.items[k].gradient);
        result.parameters[k] = *first.cells[k];
    }
    result.generator = m.generator;
    result.fences = m.fences;
    dt_arena_free(&m.arena);
    return result;
}

static void assert_keeps_results(const dt_sketch *sketch, uint64_t seed, dt_rewritten_stage *out)
{
    dt_error err;
    dt_split_graphs split = {0};
    assert_ok(dt_recompute_rewrite(sketch, false, out, &err), err);
    const outcome wanted = run_stage(sketch->model->stage, NULL);
    const outcome got = run_stage(&out->stage, &(dt_random){seed});
    ck_assert_msg(memcmp(&wanted, &got, sizeof got) == 0, "seed %" PRIu64, seed);
    assert_ok(dt_split_stage(&out->stage, (dt_split_rules){0}, &split, &err), err);
    dt_split_free(&split);
}

/* Flips open roots at random. Returns how many nodes that compute or gather have a copy. */
static uint32_t choose_at_random(dt_recomputer *it, dt_random *random)
{
    bool choice[MAX_STEPS];
    uint32_t count = it->model.forward_count;
    uint32_t copies = 0;
    for (uint32_t i = 0; i < count; i++)
        choice[i] =
            it->model.nodes[i].is_open ? dt_random_below(random, 4) > 0 : it->model.given[i];
    dt_sketch_choice(&it->sketch, choice);
    for (uint32_t i = 0; i < count; i++)
        copies += it->model.nodes[i].root == i && it->sketch.position[count + i] != DT_NONE;
    return copies;
}

/* The second round starts from graphs that recompute already. */
START_TEST(any_choice_in_any_order_computes_what_the_stage_did)
{
    uint32_t copies = 0;
    for (uint64_t seed = 0; seed < 300; seed++) {
        random_stage stage;
        make_stage(seed, &stage);
        dt_random random = {seed};
        dt_rewritten_stage rewritten[2] = {0};
        for (int round = 0; round < 2; round++) {
            dt_recomputer it = {.coster = &given_costs, .is_quick = true};
            dt_error err;
            assert_ok(dt_recomputer_open(&it, round ? &rewritten[0].stage : &stage.graphs,
                                         (dt_recompute_rules){.in_flight = (int64_t)seed % 3},
                                         &err),
                      err);
            copies += choose_at_random(&it, &random);
            assert_keeps_results(&it.sketch, seed, &rewritten[round]);
            dt_recomputer_free(&it);
        }
        dt_rewritten_stage_free(&rewritten[1]);
        dt_rewritten_stage_free(&rewritten[0]);
        free_stage(&stage);
    }
    ck_assert_uint_gt(copies, 600);
}
END_TEST

START_TEST(the_least_peak_that_is_named_fits_as_a_cap)
{
    uint32_t lowered = 0;
    for (uint64_t seed = 0; seed < 150; seed++) {
        random_stage stage;
        make_stage(seed, &stage);
        dt_recomputer it = {.coster = &given_costs, .is_quick = true};
        dt_recompute_figures least;
        dt_recompute_figures again;
        dt_rewritten_stage rewritten = {0};
        bool choice[MAX_STEPS];
        dt_error err;
        assert_ok(
            dt_recomputer_open(&it, &stage.graphs, (dt_recompute_rules){.in_flight = 3}, &err),
            err);
        assert_ok(dt_recomputer_choose(&it, 0, choice, &least, &err), err);
        assert_ok(dt_recomputer_choose(&it, least.peak_bytes, choice, &again, &err), err);
        ck_assert_int_le(least.peak_bytes, it.given.peak_bytes);
        ck_assert_msg(again.peak_bytes <= least.peak_bytes, "seed %" PRIu64, seed);
        assert_keeps_results(&it.sketch, seed, &rewritten);
        lowered += least.saved_bytes < it.given.saved_bytes;
        dt_rewritten_stage_free(&rewritten);
        dt_recomputer_free(&it);
        free_stage(&stage);
    }
    ck_assert_uint_gt(lowered, 50);
}
END_TEST

/* The forward saves a, b and w, of 100 bytes each, which it makes from its input of 10 bytes in 5,
 * 1 and 2 us. The backward's first kernel takes 200 bytes while they wait, beside that input and
 * the 1 byte each of y, dy and its result: 512 bytes in all. Then it reads them one by one. */
#define TIMED(name, op, inputs, us, fields)                                                        \
    NODE(name, op, "'inputs':[" inputs "],'cost_us':" #us "," fields)
#define KEPT(name, size) NODE(name, "input", "'keep':true," OWNS(size))
#define MM "aten.mm.default"
#define FORWARD(b_op)                                                                              \
    KEPT("x", 10)                                                                                  \
    TIMED("a", MM, "'x','x'", 5, OWNS(100))                                                        \
    TIMED("b", b_op, "'x'", 1, OWNS(100))                                                          \
    TIMED("g", ALL_GATHER, "'x'", 2, "'group':'dp'," OWNS(100))                                    \
    WAIT("w", "g") TIMED("y", MM, "'a','b','w'", 1, OWNS(1)) END
#define BACKWARD                                                                                   \
    INPUT("a", 100)                                                                                \
    INPUT("b", 100)                                                                                \
    NODE("w", "input", "'outputs':[{'dtype':'int8','shape':[1],'bytes':100}]")                     \
    INPUT("dy", 1)                                                                                 \
    TIMED("wide", MM, "'dy'", 1, OWNS(200))                                                        \
    TIMED("d0", MM, "'wide'", 1, OWNS(1))                                                          \
    TIMED("da", MM, "'d0','a'", 3, OWNS(1))                                                        \
    TIMED("db", MM, "'da','b'", 3, OWNS(1)) TIMED("dw", MM, "'db','w'", 3, OWNS(1)) END
#define NEGATE "aten.neg.default"

static const struct {
    const char *forward, *limit, *rules;
    const char *wanted; /* how the result ends */
    const char *figure; /* and a part of it */
} rows[] = {
    {FORWARD(NEGATE), "512", "", "[]", "\"peak_bytes\":512"},
    /* The gather runs beside the products, and so costs nothing. */
    {FORWARD(NEGATE), "511", "", "[\"g\",\"w\"]", "\"step_us\":18,"},
    {FORWARD(NEGATE), "511", ",'keeps_collectives':true", "[\"b\"]", "\"step_us\":19,"},
    {FORWARD(NEGATE), "411", "", "[\"b\",\"g\",\"w\"]", "\"step_us\":19,"},
    {FORWARD(NEGATE), "411", ",'saved':['b']", "[\"a\",\"g\",\"w\"]", "\"step_us\":23,"},
    {FORWARD(NEGATE), "512", ",'recomputed':['a']", "[\"a\"]", "\"products\":1"},
    {FORWARD(NEGATE), "512", ",'start':['b']", "[\"b\"]", "\"changed\":false"},
    {FORWARD("aten.rand_like.default"), "411", "", "[\"a\",\"g\",\"w\"]", "\"fits\":true"},
    {FORWARD("mylib.op.default"), "411", "", "[\"a\",\"g\",\"w\"]", "\"fits\":true"},
    {FORWARD("aten.native_batch_norm.default"), "411", "", "[\"a\",\"g\",\"w\"]", "\"fits\":true"},
    /* The forward itself holds all three, with x and y. */
    {FORWARD(NEGATE), "310", "", "[\"a\",\"b\",\"g\",\"w\"]", "\"fits\":false"},
    {FORWARD(NEGATE), "310", "", "[\"a\",\"b\",\"g\",\"w\"]", "\"peak_bytes\":311"},
};

static dt_status choose(const char *nodes, const char *limit, const char *rules, char **json,
                        dt_error *err)
{
    dt_graph *forward = make_graph(nodes, "'y','a','b','w'");
    dt_graph *backward = make_graph(BACKWARD, "'dw'");
    dt_options *options = NULL;
    char text[200];
    (void)snprintf(text, sizeof text, "{'outputs':['y']%s}", rules);
    for (char *c = text; (c = strchr(c, '\''));)
        *c = '"';
    ck_assert_int_eq(dt_options_new(&options, NULL), DT_OK);
    ck_assert_int_eq(dt_options_set(options, "memory-limit", limit, NULL), DT_OK);
    ck_assert_int_eq(dt_options_set(options, "costs", "given", NULL), DT_OK);
    dt_status status = dt_choose_recomputation(forward, backward, text, options, json, err);
    dt_options_free(options);
    dt_graph_free(forward);
    dt_graph_free(backward);
    return status;
}

START_TEST(the_cheapest_tensors_that_may_be_repeated_go_first)
{
    char *json = NULL;
    char wanted[80];
    dt_error err;
    assert_ok(choose(rows[_i].forward, rows[_i].limit, rows[_i].rules, &json, &err), err);
    (void)snprintf(wanted, sizeof wanted, "\"recomputed\":%s", rows[_i].wanted);
    ck_assert_msg(strstr(json, wanted) && strstr(json, rows[_i].figure), "%s", json);
    dt_text_free(json);
}
END_TEST

START_TEST(rules_that_name_no_node_are_refused)
{
    char *json = NULL;
    dt_error err;
    ck_assert_int_eq(choose(FORWARD(NEGATE), "512", ",'saved':['z']", &json, &err), DT_ERR_INPUT);
    ck_assert_ptr_nonnull(strstr(err.message, "\"saved\": 'z' is not a node of"));
    ck_assert_int_eq(choose(FORWARD(NEGATE), "512", ",'start':'a'", &json, &err), DT_ERR_INPUT);
    ck_assert_ptr_nonnull(strstr(err.message, "\"start\" must be a list of names"));
}
END_TEST

Suite *test_suite(void)
{
    TCase *tcase = tcase_create("recompute");
    tcase_add_test(tcase, any_choice_in_any_order_computes_what_the_stage_did);
    tcase_add_test(tcase, the_least_peak_that_is_named_fits_as_a_cap);
    ADD_ROWS(tcase, the_cheapest_tensors_that_may_be_repeated_go_first, rows);
    tcase_add_test(tcase, rules_that_name_no_node_are_refused);
    return suite_of("recompute", tcase);
}
