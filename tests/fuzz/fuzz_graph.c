/* Any bytes as a graph file. Whatever loads is scheduled too. */
#include "tests/fuzz/harness.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    dt_graph *graph = NULL;
    dt_error err;
    if (fuzz_accepted(dt_graph_load(fuzz_write_input(data, size), &graph, &err), &err))
        fuzz_schedule(graph, size);
    dt_graph_free(graph);
    return 0;
}
