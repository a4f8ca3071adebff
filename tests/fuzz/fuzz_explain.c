/* Any bytes as the choices that build a trace of up to three ranks. */
#include "api/explain/explain.h"
#include "tests/fuzz/harness.h"

#include <stdio.h>
#include <stdlib.h>

enum { CHOICES = 5, MAX_EVENTS = 400, EVENT_BYTES = 640 };

static const struct {
    const char *category, *name;
} kinds[] = {
    {"kernel", "gemm"},
    {"kernel", "ncclDevKernel_AllReduce"},
    {"kernel", "ncclDevKernel_AllGather"},
    {"gpu_memcpy", "Memcpy DtoH (Device -> Pageable)"},
    {"cuda_runtime", "cudaStreamSynchronize"},
    {"cuda_runtime", "cudaDeviceSynchronize"},
    {"user_annotation", "ProfilerStep#1"},
    {"user_annotation", "enumerate(DataLoader)"},
    {"user_annotation", "Optimizer.step#SGD"},
    {"user_annotation", "gloo:all_reduce"},
    {"cpu_op", "c10d::allreduce_"},
    {"cpu_op", "aten::mm"},
};
enum { DEVICE_KINDS = 4 };

static int write_event(char *text, const char *category, const char *name, int start, int length,
                       int place, int number)
{
    return sprintf(text,
                   "{\"ph\":\"X\",\"cat\":\"%s\",\"name\":\"%s\",\"pid\":1,\"tid\":%d,\"ts\":%d,"
                   "\"dur\":%d,\"args\":{\"device\":%d,\"stream\":%d,\"correlation\":%d}},",
                   category, name, place % 3, start, length, place % 3, place / 3 % 3, number);
}

/* A third of the traces have no work on a device. */
static size_t write_trace(const uint8_t *data, size_t size, char *text)
{
    char *at = text + sprintf(text, "{\"traceEvents\":[");
    const size_t first_kind = size % 3 ? 0 : DEVICE_KINDS;
    for (int k = 0; size >= CHOICES && k < MAX_EVENTS; k++, data += CHOICES, size -= CHOICES) {
        const size_t kind = first_kind + data[0] % (DT_COUNT(kinds) - first_kind);
        const int start = 1000 + 20 * data[1], length = data[2] * data[2] / 16;
        at += write_event(at, kinds[kind].category, kinds[kind].name, start, length, data[3], k);
        if (kind < DEVICE_KINDS && data[4] < 240)
            at += write_event(at, "cuda_runtime", "cudaLaunchKernel", start + 20 - 4 * data[4],
                              data[3] > 200 ? 5 * data[4] + length : 3, data[3], k);
    }
    return (size_t)(at - text + sprintf(at, "{}]}"));
}

static void check_explanation(const dt_explanation *it)
{
    const dt_recorded_job *job = &it->run.job;
    for (const dt_recorded_rank *rank = job->ranks; rank < job->ranks + job->rank_count; rank++) {
        for (const dt_recorded_step *step = rank->steps; step < rank->steps + rank->step_count;
             step++) {
            int64_t sum_ns = 0;
            for (int part = 0; part < DT_PART_COUNT; part++) {
                REQUIRE(step->parts_ns[part] >= 0);
                sum_ns += step->parts_ns[part];
            }
            REQUIRE(sum_ns == step->end_ns - step->start_ns);
        }
    }
    for (const dt_replayed_change *tried = it->usual; tried < it->usual + DT_TRY_COUNT; tried++)
        REQUIRE(tried->withheld || (0 <= tried->low_ns && tried->low_ns <= tried->step_ns &&
                                    tried->step_ns <= tried->high_ns));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static char text[MAX_EVENTS * EVENT_BYTES];
    const char *path = fuzz_write_input((const uint8_t *)text, write_trace(data, size, text));
    dt_explanation *it = calloc(1, sizeof *it);
    dt_error err;
    REQUIRE(it);
    const dt_explain_task task = {{&path, 1}, .options = dt_options_or_defaults(NULL)};
    if (fuzz_accepted(dt_explanation_make(&task, it, &err), &err))
        check_explanation(it);
    dt_explanation_free(it);
    free(it);
    return 0;
}
