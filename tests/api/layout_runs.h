/* Random runs with all that a search over layouts varies, both where the host limits the step and
 * where the GPU does. */
#ifndef DT_TESTS_API_LAYOUT_RUNS_H
#define DT_TESTS_API_LAYOUT_RUNS_H

#include "api/layout/search.h"
#include "tests/estimator/runs.h"

#include <inttypes.h>
#include <stdlib.h>

static inline test_run random_layout(uint64_t seed)
{
    static const char *const sizes[] = {"",
                                        "hidden=4096 ffn=16384 heads=32 vocab=65536 seq_len=8192",
                                        "hidden=8192 ffn=8192 seq_len=512"};
    const test_run plain = random_run(seed);
    for (uint64_t state = seed + 1;;) {
        char text[sizeof plain.text];
        int length = snprintf(text, sizeof text, "%.700s %s layers=%d", plain.text,
                              sizes[random_below(&state, DT_COUNT(sizes))],
                              2 + (int)random_below(&state, 12));
        const char *const names[] = {"virtual_stages", "first_stage_layers", "last_stage_layers",
                                     "recompute_layers"};
        const bool applies[] = {plain.run.pp > 1, plain.run.pp > 1, plain.run.pp > 1,
                                plain.run.recompute == DT_RECOMPUTE_FULL};
        for (size_t k = 0; k < DT_COUNT(names); k++)
            if (applies[k] && random_below(&state, 2))
                length += snprintf(text + length, sizeof text - (size_t)length, " %s=%d", names[k],
                                   (k % 3 == 0) + (int)random_below(&state, 4));
        dt_error err;
        test_run it;
        if (try_run(text, &it, &err) == DT_OK)
            return it;
    }
}

static inline void open_searcher(const dt_training *run, dt_layout_searcher *out)
{
    dt_error err;
    assert_ok(dt_layout_searcher_open(run, NULL, NULL, NULL, out, &err), err);
}

#endif
