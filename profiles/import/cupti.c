#include "profiles/import/cupti.h"

#include "core/base/number.h"
#include "profiles/import/cupti_ranges.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { START, LENGTH, CORRELATION, PLACE, DETAIL, IS_WITHIN_DEVICE, STREAM };
enum { MAX_RANKS = 1 << 24, MAX_FILE_GIB = 1024, PROGRESS_BYTES = 1 << 22 };

typedef struct {
    dt_text text; /* in `raw` */
    dt_work_kind kind;
} kernel_name;

typedef struct {
    const dt_import_request *request;
    dt_batch *batch;
    dt_capture capture;
    dt_nvtx_pairing pairing;
    dt_cupti_record record;
    DT_VECTOR(kernel_name) names;
    dt_text device_names[DT_MAX_CAPTURE_DEVICES];
    dt_recording process; /* what its devices have in common */
    uint64_t dropped, untimed;
    dt_text trouble; /* the first, in `raw` */
    bool has_process, has_ended;
} reader;

bool dt_cupti_starts(dt_chunk start)
{
    const size_t length = strlen(DT_CUPTI_MARK);
    return start.length >= length && memcmp(start.bytes, DT_CUPTI_MARK, length) == 0;
}

DT_PRINTF(2, 3) static void warn(const reader *r, const char *format, ...)
{
    char text[400];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (r->request->warn)
        r->request->warn(r->request->context, text);
}

static dt_status read_process(reader *r, dt_error *err)
{
    const uint64_t *numbers = r->record.numbers;
    if (r->has_process || r->record.kind != DT_CUPTI_PROCESS)
        return DT_BAD_INPUT(err, "the file is damaged: it must describe one process, at its start");
    if (numbers[0] != DT_CUPTI_VERSION)
        return DT_BAD_INPUT(err, "the file is of version %" PRIu64 ", and this release reads %d",
                            numbers[0], DT_CUPTI_VERSION);
    r->has_process = true;
    r->process.host = dt_batch_text(r->batch, r->record.text);
    if (numbers[2] > 0 && numbers[2] <= numbers[3] && numbers[3] <= MAX_RANKS) {
        r->process.rank = (int64_t)numbers[2] - 1;
        r->process.world_size = (int64_t)numbers[3];
        r->capture.ranks_per_host = numbers[4] <= numbers[3] ? (int64_t)numbers[4] : 0;
    }
    return DT_OK;
}

static void read_versions(reader *r)
{
    const uint64_t cupti = r->record.numbers[0], driver = r->record.numbers[1];
    const uint64_t nccl = r->record.numbers[2];
    char text[200];
    char *at = text + sprintf(text, "{\"cupti\":\"%" PRIu64 "\"", cupti);
    if (driver)
        at += sprintf(at, ",\"driver\":\"%" PRIu64 ".%" PRIu64 "\"", driver / 1000,
                      driver % 1000 / 10);
    if (nccl)
        at += sprintf(at, ",\"nccl\":\"%" PRIu64 ".%" PRIu64 ".%" PRIu64 "\"", nccl / 10000,
                      nccl / 100 % 100, nccl % 100);
    (void)stpcpy(at, "}");
    r->process.versions = dt_batch_text(r->batch, text);
}

static dt_status read_name(reader *r, dt_error *err)
{
    const kernel_name name = {dt_batch_text(&r->capture.raw, r->record.text),
                              dt_kernel_kind_of(r->record.text)};
    return DT_APPEND(r->names, name) ? DT_OK : DT_NO_MEMORY(err);
}

/* Threads without ranges need not be told apart, and NCCL may start one for every launch. A range
 * reaches the file before the launches inside it. */
static uint16_t number_thread(reader *r, uint64_t id, bool has_ranges)
{
    char key[24];
    size_t length = (size_t)snprintf(key, sizeof key, "%" PRIu64, id);
    if (!has_ranges && dt_names_find(&r->capture.threads, key, length) == DT_NONE)
        return DT_UNMARKED_THREAD;
    return dt_capture_thread(&r->capture, key, length);
}

static dt_status check_time(uint64_t start_ns, uint64_t length_ns, dt_error *err)
{
    if (start_ns > DT_MAX_CAPTURE_NS || length_ns > DT_MAX_CAPTURE_NS - start_ns)
        return DT_BAD_INPUT(err, "the file is damaged: a time is out of range");
    return DT_OK;
}

static dt_status read_work(reader *r, dt_error *err)
{
    const uint64_t *numbers = r->record.numbers;
    const bool is_kernel = r->record.kind == DT_CUPTI_KERNEL;
    DT_TRY(check_time(numbers[START], numbers[LENGTH], err));
    if (numbers[PLACE] >= DT_MAX_CAPTURE_DEVICES ||
        (is_kernel && numbers[DETAIL] >= r->names.count))
        return DT_BAD_INPUT(err, "the file is damaged: there is no such device or kernel");
    dt_device_work work = {
        .start_ns = (int64_t)numbers[START],
        .end_ns = (int64_t)(numbers[START] + numbers[LENGTH]),
        .correlation = (uint32_t)numbers[CORRELATION],
        .message = DT_NONE,
        .device = dt_capture_add_device(&r->capture, 0, (int64_t)numbers[PLACE]),
        .kind = r->record.kind == DT_CUPTI_COPY && !numbers[IS_WITHIN_DEVICE] ? DT_WORK_TRANSFER
                                                                              : DT_WORK_MEMORY,
    };
    if (is_kernel) {
        work.name = r->names.items[numbers[DETAIL]].text;
        work.kind = (uint8_t)r->names.items[numbers[DETAIL]].kind;
    }
    /* Without streams, each kind of work is taken to have its own. */
    work.stream = dt_capture_stream(&r->capture, work.device,
                                    numbers[STREAM] ? (int64_t)(uint32_t)numbers[STREAM]
                                                    : -(int64_t)dt_work_communicates(&work));
    dt_capture_add_work(&r->capture, &work);
    return DT_OK;
}

static dt_status read_launch(reader *r, dt_error *err)
{
    static const uint8_t kinds[] = {
        DT_CALL_OTHER, [DT_CUPTI_MOVES_MEMORY] = DT_CALL_MEMORY,
        [DT_CUPTI_RUNS_KERNEL] = DT_CALL_LAUNCH, [DT_CUPTI_RUNS_GRAPH] = DT_CALL_GRAPH_LAUNCH};
    const uint64_t *numbers = r->record.numbers;
    DT_TRY(check_time(numbers[START], numbers[LENGTH], err));
    const dt_launch launch = {
        .correlation = (uint32_t)numbers[CORRELATION],
        .thread = number_thread(r, numbers[PLACE], false),
        .kind = kinds[numbers[DETAIL] < DT_COUNT(kinds) ? numbers[DETAIL] : 0],
    };
    dt_capture_add_call(&r->capture, launch,
                        (dt_mark){(int64_t)numbers[START],
                                  (int64_t)(numbers[START] + numbers[LENGTH]), .role = DT_MARK_CALL,
                                  .kind = launch.kind});
    return DT_OK;
}

static dt_status read_wait(reader *r, dt_error *err)
{
    const uint64_t *numbers = r->record.numbers;
    DT_TRY(check_time(numbers[START], numbers[LENGTH], err));
    dt_mark mark = dt_mark_of_call(r->record.text);
    mark.start_ns = (int64_t)numbers[START];
    mark.end_ns = (int64_t)(numbers[START] + numbers[LENGTH]);
    mark.thread = number_thread(r, numbers[PLACE], false);
    if (mark.role == DT_MARK_SPAN)
        dt_capture_add_mark(&r->capture, &mark);
    return DT_OK;
}

static dt_status read_record(reader *r, dt_error *err)
{
    const dt_cupti_record *record = &r->record;
    const uint64_t *numbers = record->numbers;
    switch (r->has_process ? record->kind : DT_CUPTI_PROCESS) {
    case DT_CUPTI_PROCESS:
        return read_process(r, err);
    case DT_CUPTI_NAME:
        return read_name(r, err);
    case DT_CUPTI_KERNEL:
    case DT_CUPTI_COPY:
    case DT_CUPTI_FILL:
        return read_work(r, err);
    case DT_CUPTI_LAUNCH:
        return read_launch(r, err);
    case DT_CUPTI_WAIT:
        return read_wait(r, err);
    case DT_CUPTI_PUSH:
    case DT_CUPTI_POP:
        DT_TRY(check_time(numbers[DT_NVTX_TIME], 0, err));
        (record->kind == DT_CUPTI_PUSH ? dt_nvtx_push : dt_nvtx_pop)(
            &r->pairing, number_thread(r, numbers[DT_NVTX_THREAD], true), record);
        break;
    case DT_CUPTI_VERSIONS:
        read_versions(r);
        break;
    case DT_CUPTI_DEVICE:
        if (numbers[0] < DT_MAX_CAPTURE_DEVICES)
            r->device_names[numbers[0]] = dt_batch_text(r->batch, record->text);
        break;
    case DT_CUPTI_LOST:
        r->dropped += numbers[0];
        r->untimed += numbers[1];
        break;
    case DT_CUPTI_TROUBLE:
        r->trouble = r->trouble ? r->trouble : dt_batch_text(&r->capture.raw, record->text);
        break;
    default:
        r->has_ended |= record->kind == DT_CUPTI_END;
    }
    return DT_OK;
}

static dt_status read_records(reader *r, dt_input *input, dt_error *err)
{
    dt_cupti_stream stream = {.input = input};
    dt_input_set_limit(input, MAX_FILE_GIB);
    for (int64_t shown_bytes = 0;;) {
        dt_status status = dt_cupti_next(&stream, &r->record, err);
        if (status == DT_OK && r->record.kind == 0)
            break;
        if (status == DT_OK)
            status = read_record(r, err);
        if (status == DT_OK)
            status = dt_capture_status(&r->capture, err);
        if (status != DT_OK) {
            dt_error_prefix(err, "byte %" PRId64, r->record.offset_bytes);
            return status;
        }
        if (r->request->progress && stream.offset_bytes >= shown_bytes + PROGRESS_BYTES)
            DT_TRY(
                r->request->progress(r->request->context, shown_bytes = stream.offset_bytes, err));
    }
    if (!r->has_process)
        return DT_BAD_INPUT(err, "byte %" PRId64 ": the file is cut off before its first record",
                            stream.offset_bytes);
    if (stream.is_cut_off)
        warn(r, "the file is cut off inside a record; the whole ones before it were kept");
    else if (!r->has_ended)
        warn(r, "the process was killed or is still running, so its last records are missing");
    return DT_OK;
}

/* Launches reach the file later than ranges do, so a file that is cut off may lack the last ones.
 * A range that outlasts its thread's last launch would then seem cheaper than it was. */
static void doubt_last_ranges(dt_capture *capture)
{
    int64_t *last_ns = calloc((size_t)capture->threads.count + 1, sizeof *last_ns);
    capture->raw.failed |= !last_ns;
    for (size_t k = 0; last_ns && k < capture->launches.count; k++) {
        const dt_launch *launch = &capture->launches.items[k];
        last_ns[launch->thread] = dt_max(last_ns[launch->thread], launch->middle_ns);
    }
    for (size_t k = 0; last_ns && k < capture->ranges.count; k++) {
        dt_range *range = &capture->ranges.items[k];
        range->is_incomplete |= range->end_ns > last_ns[range->thread];
    }
    free(last_ns);
}

/* Where no launcher says more, a device's largest communicator is taken for the whole job. */
static void describe_device(const reader *r, dt_capture_device *device)
{
    dt_recording *recording = &device->recording;
    *recording = r->process;
    recording->device = r->device_names[device->number];
    for (size_t k = 0; k < r->pairing.communicators.count; k++) {
        const dt_nccl_communicator *it = &r->pairing.communicators.items[k];
        if (it->device == device->number && it->ranks > recording->world_size) {
            recording->rank = it->rank;
            recording->world_size = it->ranks;
        }
    }
}

static dt_status finish(reader *r, dt_trace_summary *summary, dt_error *err)
{
    dt_capture *capture = &r->capture;
    const char *trouble = dt_batch_spell(&capture->raw, r->trouble);
    if (trouble && capture->work.count == 0)
        return DT_BAD_INPUT(err, "%.300s", trouble);
    if (trouble)
        warn(r, "%s", trouble);
    if (r->dropped)
        warn(r, "CUPTI dropped records, so some operators may seem too short (%" PRIu64 " of them)",
             r->dropped);
    if (r->untimed)
        warn(r, "kernels or copies that never got their times are left out (%" PRIu64 " of them)",
             r->untimed);
    dt_nvtx_finish(&r->pairing);
    if (!r->has_ended)
        doubt_last_ranges(capture);
    if (capture->devices.count == 0) {
        r->process.rank = r->process.world_size = DT_UNKNOWN; /* it may be a rank's helper */
        (void)dt_capture_add_device(capture, 0, 0);
    }
    for (size_t k = 0; k < capture->devices.count; k++)
        describe_device(r, &capture->devices.items[k]);
    if (capture->devices.count &&
        capture->devices.items->recording.world_size != r->process.world_size)
        capture->ranks_per_host = 0;
    return dt_capture_finish(capture, r->request, r->batch, summary, err);
}

dt_status dt_cupti_read(dt_input *input, const dt_import_request *request, dt_batch *batch,
                        dt_trace_summary *summary, dt_error *err)
{
    *summary = (dt_trace_summary){0};
    batch->format = "cupti";
    reader *r = calloc(1, sizeof *r);
    if (!r)
        return DT_NO_MEMORY(err);
    r->request = request;
    r->batch = batch;
    r->process = dt_recording_blank();
    r->pairing.capture = &r->capture;
    dt_capture_init(&r->capture);
    r->capture.is_for_job = request->job != NULL;
    (void)dt_capture_thread(&r->capture, "unmarked", strlen("unmarked"));
    dt_status status = read_records(r, input, err);
    if (status == DT_OK)
        status = finish(r, summary, err);
    dt_nvtx_free(&r->pairing);
    dt_capture_free(&r->capture);
    free(r->names.items);
    free(r);
    return status;
}
