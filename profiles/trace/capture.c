#include "profiles/trace/capture.h"

#include "core/base/number.h"
#include "profiles/trace/capture_steps.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ADD_EVENT(capture, vector, item)                                                           \
    do {                                                                                           \
        if ((capture)->vector.count == DT_MAX_CAPTURE_EVENTS)                                      \
            (capture)->exceeded_limit = "1,000,000,000 events of one kind";                        \
        else if (!DT_RESERVE_NEXT((capture)->vector) || !DT_APPEND((capture)->vector, *(item)))    \
            (capture)->raw.failed = true;                                                          \
    } while (0)

void dt_capture_init(dt_capture *capture)
{
    *capture = (dt_capture){.first_ns = INT64_MAX, .last_ns = INT64_MIN, .stop_ns = INT64_MAX};
}

void dt_capture_free(dt_capture *capture)
{
    dt_batch_free(&capture->raw);
    free(capture->ranges.items);
    free(capture->launches.items);
    free(capture->work.items);
    free(capture->messages.items);
    free(capture->marks.items);
    for (size_t i = 0; i < capture->devices.count; i++)
        free(capture->devices.items[i].streams.items);
    free(capture->devices.items);
    free(capture->kernel_kinds.items);
    dt_names_free(&capture->threads);
    dt_capture_init(capture);
}

dt_call_kind dt_call_kind_of(const char *name)
{
    if (strstr(name, "GraphLaunch"))
        return DT_CALL_GRAPH_LAUNCH;
    if (strstr(name, "Graph") || strstr(name, "HostFunc"))
        return DT_CALL_OTHER;
    if (strstr(name, "Launch"))
        return DT_CALL_LAUNCH;
    return strstr(name, "Memcpy") || strstr(name, "Memset") ? DT_CALL_MEMORY : DT_CALL_OTHER;
}

dt_traced_message dt_message_blank(void)
{
    return (dt_traced_message){.in_count = DT_UNKNOWN,
                               .out_count = DT_UNKNOWN,
                               .ranks = DT_UNKNOWN,
                               .hosts = DT_UNKNOWN,
                               .sequence = DT_UNKNOWN,
                               .stream = DT_UNKNOWN};
}

uint16_t dt_capture_thread(dt_capture *capture, const char *key, size_t length)
{
    uint32_t number = dt_names_add(&capture->threads, key, strnlen(key, length));
    capture->raw.failed |= number == DT_NONE;
    if (number > UINT16_MAX && number != DT_NONE)
        capture->exceeded_limit = "65,536 threads";
    return (uint16_t)number;
}

uint16_t dt_capture_add_device(dt_capture *capture, int64_t process, int64_t number)
{
    size_t count = capture->devices.count;
    for (size_t i = 0; i < count; i++)
        if (capture->devices.items[i].process == process &&
            capture->devices.items[i].number == number)
            return (uint16_t)i;
    dt_capture_device device = {process, number, .recording = dt_recording_blank()};
    if (count == DT_MAX_CAPTURE_DEVICES)
        capture->exceeded_limit = "1,024 devices";
    else
        ADD_EVENT(capture, devices, &device);
    return (uint16_t)count;
}

uint32_t dt_capture_add_message(dt_capture *capture, const dt_traced_message *message)
{
    /* Each step repeats the messages of the last, so most are stored already. */
    uint64_t hash = ((uint64_t)message->in_count + ((uint64_t)message->stream << 20) +
                     ((uint64_t)message->name << 30) + ((uint64_t)message->group << 40)) *
                    UINT64_C(0x9E3779B97F4A7C15);
    uint32_t *recent = &capture->recent_messages[hash >> 56];
    if (*recent >= capture->messages.count ||
        memcmp(&capture->messages.items[*recent], message, sizeof *message) != 0) {
        *recent = (uint32_t)capture->messages.count;
        ADD_EVENT(capture, messages, message);
    }
    return *recent;
}

void dt_capture_cover(dt_capture *capture, int64_t start_ns, int64_t end_ns)
{
    /* A time that was not collected is 0, and makes its event seem to last for decades. */
    if (end_ns <= start_ns || end_ns - start_ns > DT_MAX_SAMPLE_NS)
        return;
    capture->first_ns = dt_min(capture->first_ns, start_ns);
    capture->last_ns = dt_max(capture->last_ns, end_ns);
}

void dt_capture_add_range(dt_capture *capture, const dt_range *range)
{
    dt_capture_cover(capture, range->start_ns, range->end_ns);
    if (range->kind != DT_RANGE_IGNORED && range->end_ns > range->start_ns)
        ADD_EVENT(capture, ranges, range);
}

void dt_capture_add_launch(dt_capture *capture, const dt_launch *launch)
{
    ADD_EVENT(capture, launches, launch);
}

void dt_capture_add_work(dt_capture *capture, const dt_device_work *work)
{
    dt_device_work kept = *work;
    if (dt_work_ns(work) < 0 || dt_work_ns(work) > DT_MAX_SAMPLE_NS) {
        capture->implausible_work++;
        kept.end_ns = kept.start_ns;
    }
    if (capture->work_ns > DT_MAX_CAPTURE_NS) {
        capture->exceeded_limit = "126 years of work on devices";
        return;
    }
    capture->work_ns += dt_work_ns(&kept);
    dt_capture_cover(capture, kept.start_ns, kept.end_ns);
    ADD_EVENT(capture, work, &kept);
}

dt_status dt_capture_status(const dt_capture *capture, dt_error *err)
{
    if (capture->exceeded_limit)
        return DT_BAD_INPUT(err, "more than the limit of %s", capture->exceeded_limit);
    return capture->raw.failed ? DT_NO_MEMORY(err) : DT_OK;
}

static void count_kernels(const dt_capture *capture, dt_trace_summary *summary)
{
    for (size_t i = 0; i < capture->work.count; i++) {
        const dt_device_work *work = &capture->work.items[i];
        if (!dt_work_is_kernel(work))
            continue;
        summary->kernels++;
        summary->kernel_ns += dt_work_ns(work);
        summary->empty_kernels += dt_work_ns(work) == 0;
        if (work->kind == DT_WORK_NCCL) {
            summary->nccl_kernels++;
            summary->nccl_ns += dt_work_ns(work);
        }
    }
}

typedef struct {
    int64_t kernels;
    const dt_capture_device *device;
} device_load;

static int compare_loads(const void *left, const void *right)
{
    const device_load *a = left, *b = right;
    if (a->kernels != b->kernels)
        return a->kernels > b->kernels ? -1 : 1;
    if (a->device->process != b->device->process)
        return a->device->process < b->device->process ? -1 : 1;
    return (a->device->number > b->device->number) - (a->device->number < b->device->number);
}

/* Also renumbers the work's devices as their recordings. */
static void add_recordings(dt_capture *capture, const dt_import_hints *hints, dt_batch *batch)
{
    device_load loads[DT_MAX_CAPTURE_DEVICES] = {{0}};
    uint16_t recordings[DT_MAX_CAPTURE_DEVICES] = {0};
    for (size_t i = 0; i < capture->devices.count; i++)
        loads[i].device = &capture->devices.items[i];
    for (size_t i = 0; i < capture->work.count; i++)
        loads[capture->work.items[i].device].kernels += dt_work_is_kernel(&capture->work.items[i]);
    qsort(loads, capture->devices.count, sizeof *loads, compare_loads);

    for (size_t i = 0; i < capture->devices.count; i++) {
        dt_recording recording = loads[i].device->recording;
        if (!recording.device)
            recording.device = dt_batch_text(batch, hints->device);
        recording.system = dt_batch_text(batch, hints->system);
        if (capture->first_ns <= capture->last_ns) {
            recording.start_ns = capture->base_ns + capture->first_ns;
            recording.end_ns = capture->base_ns + capture->last_ns;
        }
        recordings[loads[i].device - capture->devices.items] =
            (uint16_t)dt_batch_add_recording(batch, &recording);
    }
    for (size_t i = 0; i < capture->work.count; i++)
        capture->work.items[i].device = recordings[capture->work.items[i].device];
}

static dt_status add_samples(dt_capture *capture, const dt_import_request *request, dt_batch *batch,
                             dt_trace_summary *summary, dt_error *err)
{
    dt_capture_measure_overlap(capture, batch, summary);
    dt_capture_link(capture, batch, summary);
    if (!batch->failed && dt_capture_find_collectives(capture, batch)) {
        dt_capture_measure_overlap(capture, batch, summary);
        dt_capture_sort_by_issue(capture);
    }
    count_kernels(capture, summary);
    DT_TRY(dt_batch_status(batch, err));
    dt_capture_emit_collectives(capture, &request->hints, batch);
    dt_capture_add_host_work(capture, &request->hints, batch);
    DT_TRY(dt_capture_status(capture, err));
    dt_capture_emit_operators(capture, batch, summary);
    return DT_OK;
}

static dt_status add_ranks(dt_capture *capture, const dt_import_request *request, dt_batch *batch,
                           dt_trace_summary *summary, dt_error *err)
{
    dt_capture_link(capture, batch, summary);
    DT_TRY(dt_batch_status(batch, err));
    (void)dt_capture_find_collectives(capture, batch);
    dt_capture_emit_collectives(capture, &request->hints, batch);
    DT_TRY(dt_batch_status(batch, err));
    return dt_capture_add_to_job(capture, request, batch, err);
}

dt_status dt_capture_finish(dt_capture *capture, const dt_import_request *request, dt_batch *batch,
                            dt_trace_summary *summary, dt_error *err)
{
    DT_TRY(dt_capture_status(capture, err));
    /* A negative time could be taken for DT_UNKNOWN. */
    if (capture->first_ns < -capture->base_ns)
        capture->base_ns = -capture->first_ns;
    add_recordings(capture, &request->hints, batch);
    DT_TRY(dt_batch_status(batch, err));

    DT_TRY((request->job ? add_ranks : add_samples)(capture, request, batch, summary, err));

    if (capture->implausible_work && request->warn) {
        char text[128];
        (void)snprintf(text, sizeof text,
                       "kernels or copies with a negative or impossible length count as length 0 "
                       "(%" PRId64 " of them)",
                       capture->implausible_work);
        request->warn(request->context, text);
    }
    return dt_batch_status(batch, err);
}
