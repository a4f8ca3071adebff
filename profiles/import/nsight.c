/* Reads work, launches and devices from the tables of an export. The layout follows NVIDIA's
 * schema reference and public schema dumps, and has not been checked against a real export. */
#include "profiles/import/nsight.h"

#include "profiles/import/nsight_export.h"

#include <string.h>

enum { COPY_WITHIN_DEVICE = 8 }; /* CUPTI_ACTIVITY_MEMCPY_KIND_DTOD */

static const char KERNELS[] = "CUPTI_ACTIVITY_KIND_KERNEL";
static const char COPIES[] = "CUPTI_ACTIVITY_KIND_MEMCPY";
static const char FILLS[] = "CUPTI_ACTIVITY_KIND_MEMSET";

static bool is_export(dt_export *file)
{
    static const char *const tables[] = {KERNELS, "NVTX_EVENTS", "TARGET_INFO_GPU",
                                         "META_DATA_EXPORT", "EXPORT_META_DATA"};
    bool has_any = false;
    for (size_t i = 0; i < DT_COUNT(tables); i++)
        has_any |= dt_export_has(file, tables[i], NULL);
    return has_any && dt_export_has(file, "StringIds", "id, value");
}

/* Correlation ids count within a process. */
static int64_t correlation_of(sqlite3_stmt *rows, int global_id_column, int column)
{
    int64_t id = dt_export_count(rows, column);
    if (id == DT_UNKNOWN)
        return DT_UNKNOWN;
    return dt_export_process(rows, global_id_column) << 32 | (id & UINT32_MAX);
}

static dt_text keep_column(dt_batch *batch, sqlite3_stmt *rows, int column)
{
    const char *text = dt_export_text(rows, column);
    return dt_batch_text(batch, text);
}

/* `detail` is a kernel's name, or a copy's kind. */
static void read_work(dt_export *file, const char *table, const char *detail, const char *join)
{
    dt_capture *capture = &file->capture;
    sqlite3_stmt *rows = dt_export_query(
        file, table, "SELECT start, [end], %s, %s, %s, %s, %s FROM %s %s",
        dt_export_column(file, table, "globalPid"), dt_export_column(file, table, "deviceId"),
        dt_export_column(file, table, "correlationId"), detail,
        dt_export_column(file, table, "streamId"), table, join);
    while (dt_export_row(file, rows)) {
        dt_device_work work = {
            .correlation = correlation_of(rows, 2, 4),
            .message = DT_NONE,
            .device = dt_capture_add_device(capture, dt_export_process(rows, 2),
                                            dt_export_count(rows, 3)),
            .kind = DT_WORK_MEMORY,
        };
        work.stream = dt_capture_stream(capture, work.device, dt_export_count(rows, 6));
        work.start_ns = dt_export_time(file, rows, 0);
        work.end_ns = dt_export_time(file, rows, 1);
        if (table == KERNELS) {
            work.name = keep_column(&capture->raw, rows, 5);
            work.kind = (uint8_t)dt_capture_kernel_kind(capture, work.name);
        } else if (table == COPIES && dt_export_count(rows, 5) != COPY_WITHIN_DEVICE) {
            work.kind = DT_WORK_TRANSFER;
        }
        dt_capture_add_work(capture, &work);
    }
}

static void read_launches(dt_export *file, const char *table)
{
    sqlite3_stmt *rows =
        dt_export_query(file, table,
                        "SELECT start, [end], globalTid, correlationId, value FROM %s "
                        "LEFT JOIN StringIds ON StringIds.id = %s",
                        table, dt_export_column(file, table, "nameId"));
    while (dt_export_row(file, rows)) {
        dt_mark mark = dt_mark_of_call(dt_export_text(rows, 4));
        mark.start_ns = dt_export_time(file, rows, 0);
        mark.end_ns = dt_export_time(file, rows, 1);
        dt_launch launch = {
            .correlation = correlation_of(rows, 2, 3),
            .thread = dt_export_thread(file, rows, 2),
            .kind = (uint8_t)dt_call_kind_of(dt_export_text(rows, 4)),
        };
        dt_capture_add_call(&file->capture, launch, mark);
    }
}

/* A process numbers only the devices that it sees; the machine's own number leads to the name. */
static void name_devices(dt_export *file, dt_batch *batch)
{
    dt_capture *capture = &file->capture;
    if (!dt_export_has(file, "TARGET_INFO_GPU", "id, name"))
        return;
    sqlite3_stmt *rows =
        dt_export_query(file, "TARGET_INFO_GPU", "SELECT id, name FROM TARGET_INFO_GPU");
    for (; dt_export_row(file, rows); capture->ranks_per_host++)
        for (size_t i = 0; i < capture->devices.count; i++) {
            dt_capture_device *device = &capture->devices.items[i];
            if (!device->recording.device || device->number == dt_export_count(rows, 0))
                device->recording.device = keep_column(batch, rows, 1);
        }
    if (capture->ranks_per_host == 1)
        capture->ranks_per_host = 0; /* a container may show only one */

    if (!dt_export_has(file, "TARGET_INFO_CUDA_DEVICE", "pid, cudaId, gpuId"))
        return;
    rows = dt_export_query(file, "TARGET_INFO_CUDA_DEVICE",
                           "SELECT seen.pid, seen.cudaId, gpu.name FROM TARGET_INFO_CUDA_DEVICE "
                           "seen JOIN TARGET_INFO_GPU gpu ON gpu.id = seen.gpuId");
    while (dt_export_row(file, rows))
        for (size_t i = 0; i < capture->devices.count; i++) {
            dt_capture_device *device = &capture->devices.items[i];
            if ((device->process & 0xFFFFFF) == dt_export_count(rows, 0) &&
                device->number == dt_export_count(rows, 1))
                device->recording.device = keep_column(batch, rows, 2);
        }
}

/* The value of one entry in a table of names and values, or 0. */
static dt_text read_setting(dt_export *file, const char *table, const char *name, dt_batch *batch)
{
    dt_text value = 0;
    if (!dt_export_has(file, table, "name, value"))
        return 0;
    sqlite3_stmt *rows = dt_export_query(
        file, table, "SELECT value FROM %s WHERE name LIKE '%s' LIMIT 1", table, name);
    while (dt_export_row(file, rows))
        value = keep_column(batch, rows, 0);
    return value;
}

static dt_text read_versions(dt_export *file, dt_batch *batch)
{
    dt_batch *raw = &file->capture.raw;
    dt_text version = read_setting(file, "META_DATA_EXPORT", "EXPORT_PRODUCT_VERSION", raw);
    if (!version)
        version = read_setting(file, "EXPORT_META_DATA", "EXPORT_PRODUCT_VERSION", raw);
    const char *written = version ? dt_batch_spell(raw, version) : "";
    int length = (int)strspn(written, "0123456789.");
    if (length == 0 || length > 32)
        return 0;
    char text[64];
    (void)sqlite3_snprintf(sizeof text, text, "{\"nsight\":\"%.*s\"}", length, written);
    return dt_batch_text(batch, text);
}

static void describe_session(dt_export *file, dt_batch *batch)
{
    static const char start[] = "TARGET_INFO_SESSION_START_TIME";
    dt_capture *capture = &file->capture;
    if (capture->devices.count == 0)
        (void)dt_capture_add_device(capture, 0, DT_UNKNOWN);
    dt_text host = read_setting(file, "TARGET_INFO_SYSTEM_ENV", "Hostname", batch);
    dt_text versions = read_versions(file, batch);
    for (size_t i = 0; i < capture->devices.count; i++) {
        capture->devices.items[i].recording.host = host;
        capture->devices.items[i].recording.versions = versions;
    }
    name_devices(file, batch);

    sqlite3_stmt *rows = dt_export_query(file, start, "SELECT %s FROM %s LIMIT 1",
                                         dt_export_column(file, start, "utcEpochNs"), start);
    while (dt_export_row(file, rows))
        if (dt_export_count(rows, 0) != DT_UNKNOWN)
            capture->base_ns = dt_export_time(file, rows, 0);
}

/* Without NCCL's ranges an export has no ranks, and people must still tell its processes apart. */
static void name_processes(dt_capture *capture, dt_batch *batch)
{
    for (size_t i = 0; i < capture->devices.count && capture->devices.count > 1; i++) {
        dt_capture_device *device = &capture->devices.items[i];
        char text[80];
        (void)sqlite3_snprintf(sizeof text, text, "process %lld on device %lld",
                               (long long)(device->process & 0xFFFFFF), (long long)device->number);
        if (device->recording.rank == DT_UNKNOWN)
            device->recording.source = dt_batch_text(batch, text);
    }
}

static void read_tables(dt_export *file, dt_batch *batch)
{
    read_work(file, KERNELS, "value",
              dt_export_has(file, KERNELS, "demangledName")
                  ? "LEFT JOIN StringIds ON StringIds.id = demangledName"
                  : "LEFT JOIN StringIds ON StringIds.id = shortName");
    read_work(file, COPIES, dt_export_column(file, COPIES, "copyKind"), "");
    read_work(file, FILLS, "NULL", "");
    read_launches(file, "CUPTI_ACTIVITY_KIND_RUNTIME");
    describe_session(file, batch);
    dt_export_read_ranges(file);
    name_processes(&file->capture, batch);
}

/* An export made with --lazy=false has every table, even those that it has nothing for. */
static bool has_rows(dt_export *file, const char *table)
{
    bool has_any = false;
    sqlite3_stmt *rows = dt_export_query(file, table, "SELECT 1 FROM %s LIMIT 1", table);
    while (dt_export_row(file, rows))
        has_any = true;
    return has_any;
}

static void warn_of_gaps(dt_export *file, const dt_import_request *request)
{
    if (!request->warn)
        return;
    if (has_rows(file, "CUPTI_ACTIVITY_KIND_GRAPH_TRACE"))
        request->warn(request->context, "the kernels inside CUDA graphs were not recorded; "
                                        "profile with --cuda-graph-trace=node");
    else if (!has_rows(file, KERNELS))
        request->warn(request->context, "no kernels were recorded; profile with --trace=cuda,nvtx");
}

dt_status dt_nsight_read(const dt_import_request *request, dt_batch *batch,
                         dt_trace_summary *summary, dt_error *err)
{
    *summary = (dt_trace_summary){0};
    batch->format = "nsight";
    dt_export file;
    dt_export_open(&file, request->path, err);
    file.capture.is_for_job = request->job != NULL;
    summary->is_not_a_trace = !is_export(&file) && file.status == DT_OK;
    if (summary->is_not_a_trace)
        file.status = DT_BAD_INPUT(err, "this SQLite file is not an export of Nsight Systems");
    read_tables(&file, batch);
    warn_of_gaps(&file, request);
    dt_status status = file.status == DT_OK
                           ? dt_capture_finish(&file.capture, request, batch, summary, err)
                           : file.status;
    dt_export_close(&file);
    return status;
}
