/* Any bytes as a device file and as a network file. Whatever loads costs one fixed graph. */
#include "tests/fuzz/harness.h"

static void estimate_with(const char *option, const char *path)
{
    const dt_graph *graph = fuzz_fixed_graph();
    dt_options *options = NULL;
    dt_costs *costs = NULL;
    dt_error err;
    REQUIRE_OK(dt_options_new(&options, &err), err);
    REQUIRE_OK(dt_options_set(options, "costs", "model", &err), err);
    REQUIRE_OK(dt_options_set(options, option, path, &err), err);
    if (fuzz_accepted(dt_estimate(graph, options, &costs, &err), &err)) {
        for (size_t node = 0; node < dt_graph_node_count(graph); node++) {
            int64_t cost_ns = dt_costs_node_ns(costs, node);
            REQUIRE(cost_ns >= 0 && cost_ns <= DT_MAX_TOTAL_NS);
        }
    }
    dt_costs_free(costs);
    dt_options_free(options);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    const char *path = fuzz_write_input(data, size);
    estimate_with("device", path);
    estimate_with("network", path);
    return 0;
}
