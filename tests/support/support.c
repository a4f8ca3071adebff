#include "tests/support/support.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char scratch_folder[] = "/tmp/dovetail-test-XXXXXX";

test_path scratch_path(const char *name)
{
    test_path path;
    (void)snprintf(path.text, sizeof path.text, "%s/%s", scratch_folder, name);
    return path;
}

test_path write_bytes(const char *name, const void *bytes, size_t length)
{
    test_path path = scratch_path(name);
    (void)remove(path.text); /* truncating makes some file systems wait for the disk */
    FILE *file = fopen(path.text, "wb");
    ck_assert_ptr_nonnull(file);
    ck_assert_uint_eq(fwrite(bytes, 1, length, file), length);
    ck_assert_int_eq(fclose(file), 0);
    return path;
}

test_path write_json(const char *name, const char *text)
{
    char *json = strdup(text);
    ck_assert_ptr_nonnull(json);
    for (char *quote = json; (quote = strchr(quote, '\''));)
        *quote = '"';
    test_path path = write_bytes(name, json, strlen(json));
    free(json);
    return path;
}

dt_status try_graph(const char *nodes, const char *outputs, dt_graph **out, dt_error *err)
{
    size_t size = strlen(nodes) + strlen(outputs) + 256;
    char *text = malloc(size);
    ck_assert_ptr_nonnull(text);
    (void)snprintf(text, size,
                   "{'format':'dovetail-graph','version':1,'groups':{'dp':{'size':16,'hosts':2},"
                   "'tp':{'size':8,'hosts':1}},'nodes':[%s],'outputs':[%s]}",
                   nodes, outputs);
    test_path path = write_json("graph.json", text);
    free(text);
    return dt_graph_load(path.text, out, err);
}

dt_graph *make_graph(const char *nodes, const char *outputs)
{
    dt_graph *graph = NULL;
    dt_error err = {0};
    assert_ok(try_graph(nodes, outputs, &graph, &err), err);
    return graph;
}

uint32_t node_named(const dt_graph *graph, const char *name)
{
    uint32_t node = dt_names_find(&graph->node_names, name, strlen(name));
    ck_assert_msg(node != DT_NONE, "no node is named %s", name);
    return node;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *walk)
{
    (void)status;
    (void)type;
    (void)walk;
    return remove(path);
}

int main(void)
{
    if (!mkdtemp(scratch_folder)) {
        perror(scratch_folder);
        return EXIT_FAILURE;
    }
    /* Tests are not timed: this only ends one that hangs. */
    (void)setenv("CK_DEFAULT_TIMEOUT", "300", 0);
    SRunner *runner = srunner_create(test_suite());
    srunner_run_all(runner, CK_ENV);
    int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    (void)nftw(scratch_folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
