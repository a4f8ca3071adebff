/* Any bytes as an nccl-tests log, or its JSON. Only the tables that are kept leave samples. */
#include "profiles/import/nccl_log.h"
#include "tests/fuzz/profile_check.h"

#include <stdlib.h>

static void check_warning(void *context, const char *text)
{
    (void)context;
    REQUIRE(*text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    dt_import_request request = fuzz_request(data, size);
    request.warn = check_warning;
    dt_input *input = NULL;
    dt_batch batch = {0};
    dt_nccl_summary summary;
    dt_error err;
    REQUIRE_OK(dt_input_open(request.path, &input, &err), err);
    const bool is_json =
        size > 0 && (data[0] == '{' || (size > 1 && data[0] == '[' && data[1] == '{'));
    if (fuzz_accepted((is_json ? dt_nccl_json_read : dt_nccl_log_read)(input, &request, &batch,
                                                                       &summary, &err),
                      &err)) {
        int64_t rows = 0;
        for (size_t i = 0; i < summary.tables.count; i++)
            rows += summary.tables.items[i].rows - summary.tables.items[i].zero_byte_rows;
        REQUIRE(summary.tables.count > 0 && summary.tables.count == batch.recordings.count);
        REQUIRE((int64_t)batch.collectives.count <= 2 * rows);
        fuzz_check_benchmark(&batch);
    }
    free(summary.tables.items);
    dt_batch_free(&batch);
    dt_input_close(input);
    return 0;
}
