#include "tests/core/shorthand.h"

#define ITEM(name, input) NODE(name, "getitem", READS(input) VIEWS(input))

/* Every graph here starts with the input "x". */
static dt_graph *graph_behind_x(const char *nodes, const char *outputs)
{
    char *all = repeat(INPUT("x", 1), nodes, 1, END);
    dt_graph *graph = make_graph(all, outputs);
    free(all);
    return graph;
}

static const struct {
    const char *nodes;
    const char *awaited; /* by "w" */
} await_cases[] = {
    {REDUCE("c", "x", 1) WAIT("w", "c"), "c"},
    {REDUCE("c", "x", 1) ITEM("i", "c") ITEM("j", "i") WAIT("w", "j"), "c"},
    {REDUCE("c", "x", 1) WAIT("first", "c") WAIT("w", "c"), "c"},
    {REDUCE("c", "x", 1) WAIT("first", "c") WAIT("w", "first"), NULL},
    {REDUCE("c", "x", 1) NODE("v", "aten.t.default", READS("c") VIEWS("c")) WAIT("w", "v"), NULL},
    {REDUCE("c", "x", 1) NEG("w", "c", 1), NULL},
    {WAIT("w", "x"), NULL},
};

START_TEST(a_wait_looks_through_getitem_alone)
{
    dt_graph *graph = graph_behind_x(await_cases[_i].nodes, "");
    uint32_t awaited = graph->nodes[node_named(graph, "w")].awaits;
    ck_assert_pstr_eq(dt_graph_node_name(graph, awaited), await_cases[_i].awaited);
    dt_graph_free(graph);
}
END_TEST

static const struct {
    const char *node;
    bool is_fence;
} fence_cases[] = {
    {"{'name':'n','op':'mylib.barrier.default'},", true},
    {NODE("n", "mylib.send.default", READS("x") "'outputs':[]"), true},
    {NODE("n", "mylib.send.default", READS("x") "'outputs':[null]"), true},
    {NODE("n", ALL_REDUCE, READS("x") OWNS(1)), true}, /* it has no group */
    {NODE("n", "mylib.barrier.default", "'group':'dp'"), true},
    {NODE("n", "mylib.kernel.default", READS("x") OWNS(1)), false},
    {NODE("n", "aten.sym_size.int", READS("x") "'outputs':[null]"), false},
    {NODE("n", "scalar.mul", "'outputs':[null]"), false},
    {NODE("n", "aten._local_scalar_dense.default", READS("x") "'outputs':[null]"), false},
    {NODE("n", "getitem", READS("x") "'outputs':[null]"), false},
    {"{'name':'n','op':'input'},", false},
    {REDUCE("n", "x", 1), false},
};

START_TEST(a_node_that_is_there_for_its_effects_is_a_fence)
{
    dt_graph *graph = graph_behind_x(fence_cases[_i].node, "");
    ck_assert(graph->nodes[1].is_fence == fence_cases[_i].is_fence);
    dt_graph_free(graph);
}
END_TEST

static const struct {
    const char *nodes, *outputs;
    const char *kept; /* the owners, whose names are single letters */
} kept_cases[] = {
    {NEG("a", "x", 1) NEG("b", "a", 1), "", ""},
    {NEG("a", "x", 1) NEG("b", "a", 1), "'b'", "b"},
    {NEG("a", "x", 1) ITEM("v", "a"), "'v'", "a"},
    {NODE("p", "input", "'keep':true," OWNS(1)) NEG("a", "p", 1), "", "p"},
    {NODE("p", "input", "'keep':true," VIEWS("x")), "", "x"},
    {NEG("a", "x", 1) REDUCE("c", "a", 1) WAIT("w", "c"), "", ""},
    {NEG("a", "x", 1) REDUCE("c", "a", 1) WAIT("w", "c"), "'w'", "c"},
    {NEG("a", "x", 1) REDUCE("c", "a", 1), "", "ac"}, /* it may outlive the graph */
};

START_TEST(storages_that_outlive_the_graph_are_kept)
{
    dt_graph *graph = graph_behind_x(kept_cases[_i].nodes, kept_cases[_i].outputs);
    char kept[8] = "";
    for (uint32_t s = 0; s < graph->storage_count; s++)
        if (graph->storages[s].is_kept)
            kept[strlen(kept)] = graph->nodes[graph->storages[s].owner].name[0];
    ck_assert_str_eq(kept, kept_cases[_i].kept);
    dt_graph_free(graph);
}
END_TEST

static const struct {
    const char *tensor;
    int64_t size_bytes;
    bool is_on_host;
} size_cases[] = {
    {"'dtype':'bfloat16','shape':[3,5]", 30, false},
    {"'dtype':'complex128','shape':[]", 16, false},
    {"'dtype':'float8_e4m3fn','shape':[7]", 7, false},
    {"'dtype':'int64','shape':[4,0]", 0, false},
    {"'dtype':'int64','shape':[4],'stride':[0]", 32, false},
    {"'dtype':'int64','shape':[4],'stride':[0],'bytes':8", 8, false},
    {"'dtype':'int64','shape':[4],'bytes':0", 0, true},
};

START_TEST(a_storage_is_dense_unless_its_size_is_stated)
{
    char *node = repeat("{'name':'a','op':'f','outputs':[{", size_cases[_i].tensor, 1, "}]}");
    dt_graph *graph = make_graph(node, "");
    ck_assert_int_eq(graph->storages[0].size_bytes, size_cases[_i].size_bytes);
    ck_assert(graph->storages[0].is_on_host == size_cases[_i].is_on_host);
    dt_graph_free(graph);
    free(node);
}
END_TEST

START_TEST(views_lead_back_to_the_output_that_allocated)
{
    dt_graph *graph = graph_behind_x(
        NODE("m", "f",
             "'outputs':[null,{'dtype':'int8','shape':[2]},{'dtype':'int8','shape':[3]},"
             "{'dtype':'int8','shape':[1],'view_of':'m:1'}]")
            NODE("v", "getitem", READS("m") VIEWS("m:2")) ITEM("u", "v"),
        "");
    ck_assert_uint_eq(graph->storage_count, 3);
    ck_assert_uint_eq(graph->nodes[1].outputs[0].storage, DT_NONE);
    ck_assert_uint_eq(graph->nodes[1].outputs[3].storage, 1);
    ck_assert_uint_eq(graph->nodes[node_named(graph, "u")].outputs[0].storage, 2);
    ck_assert_uint_eq(graph->storages[2].owner, 1);
    dt_graph_free(graph);
}
END_TEST

Suite *test_suite(void)
{
    TCase *tcase = tcase_create("all");
    ADD_ROWS(tcase, a_wait_looks_through_getitem_alone, await_cases);
    ADD_ROWS(tcase, a_node_that_is_there_for_its_effects_is_a_fence, fence_cases);
    ADD_ROWS(tcase, storages_that_outlive_the_graph_are_kept, kept_cases);
    ADD_ROWS(tcase, a_storage_is_dense_unless_its_size_is_stated, size_cases);
    tcase_add_test(tcase, views_lead_back_to_the_output_that_allocated);
    return suite_of("graph_derive", tcase);
}
