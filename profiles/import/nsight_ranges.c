/* NVTX ranges: those of torch.autograd.profiler.emit_nvtx(), and NCCL's own around its calls. */
#include "profiles/import/nsight_export.h"
#include "profiles/trace/nvtx.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { START, END, THREAD, NAME, JSON_PAYLOAD, BINARY_PAYLOAD };
enum { PAYLOAD_HEADER_BYTES = 32 }; /* domain, schema, size and offset, of 64 bits each */

static const char EVENTS[] = "NVTX_EVENTS";
static const char FIELDS[] = "NVTX_PAYLOAD_SCHEMA_ENTRIES";

/* Ranges that were pushed and popped (type 59), and whose name passes `filter`. */
static sqlite3_stmt *query_ranges(dt_export *file, const char *filter)
{
    char json[96] = "NULL";
    (void)snprintf(json, sizeof json, "coalesce(%s, (SELECT value FROM StringIds WHERE id = %s))",
                   dt_export_column(file, EVENTS, "jsonText"),
                   dt_export_column(file, EVENTS, "jsonTextId"));
    return dt_export_query(
        file, EVENTS,
        "SELECT start, [end], globalTid, coalesce(%s, value) AS label, %s, %s FROM NVTX_EVENTS "
        "LEFT JOIN StringIds ON StringIds.id = %s "
        "WHERE coalesce(%s, 59) = 59 AND [end] IS NOT NULL AND label %s",
        dt_export_column(file, EVENTS, "text"), json, dt_export_column(file, EVENTS, "binaryData"),
        dt_export_column(file, EVENTS, "textId"), dt_export_column(file, EVENTS, "eventType"),
        filter);
}

static void add_range(dt_export *file, sqlite3_stmt *rows, dt_range_kind kind, uint32_t detail)
{
    dt_range range = {.detail = detail, .kind = (uint8_t)kind};
    range.start_ns = dt_export_time(file, rows, START);
    range.end_ns = dt_export_time(file, rows, END);
    range.thread = dt_export_thread(file, rows, THREAD);
    dt_capture_add_range(&file->capture, &range);
}

static void add_mark(dt_export *file, sqlite3_stmt *rows)
{
    const char *label = dt_export_text(rows, NAME);
    dt_mark mark = dt_mark_of_label((dt_chunk){label, strlen(label)});
    if (!file->capture.is_for_job || mark.role == DT_MARK_NONE)
        return;
    mark.start_ns = dt_export_time(file, rows, START);
    mark.end_ns = dt_export_time(file, rows, END);
    mark.thread = dt_export_thread(file, rows, THREAD);
    dt_capture_add_mark(&file->capture, &mark);
}

typedef struct {
    int64_t ranks, ranks_seen;
} communicator;

typedef struct {
    dt_export *file;
    sqlite3_stmt *find_field;
    DT_VECTOR(communicator) communicators; /* by the raw text of their hash */
    int64_t thread;
    dt_nccl_calls calls;
} nccl_reader;

static uint64_t little_endian(const unsigned char *bytes, size_t count)
{
    uint64_t value = 0;
    while (count-- > 0)
        value = value << 8 | bytes[count];
    return value;
}

static bool read_binary_field(nccl_reader *r, sqlite3_stmt *rows, const char *name, size_t width,
                              uint64_t *out)
{
    const unsigned char *blob = sqlite3_column_blob(rows, BINARY_PAYLOAD);
    uint64_t length = (uint64_t)sqlite3_column_bytes(rows, BINARY_PAYLOAD);
    if (!blob || length < PAYLOAD_HEADER_BYTES || !r->find_field)
        return false;
    (void)sqlite3_reset(r->find_field);
    (void)sqlite3_bind_int64(r->find_field, 1, (int64_t)(little_endian(blob, 8) & INT64_MAX));
    (void)sqlite3_bind_int64(r->find_field, 2, (int64_t)(little_endian(blob + 8, 8) & INT64_MAX));
    (void)sqlite3_bind_text(r->find_field, 3, name, -1, SQLITE_STATIC);
    if (sqlite3_step(r->find_field) != SQLITE_ROW)
        return false;
    uint64_t payload = little_endian(blob + 24, 8);
    uint64_t field = (uint64_t)sqlite3_column_int64(r->find_field, 0);
    if (payload > length || field > length || payload + field + width > length)
        return false;
    *out = little_endian(blob + payload + field, width);
    return true;
}

/* A field of the range's payload, which an export has as JSON, as bytes, or not at all. */
static bool read_field(nccl_reader *r, sqlite3_stmt *rows, const char *name, size_t width,
                       uint64_t *out)
{
    char key[48];
    (void)snprintf(key, sizeof key, "\"%s\"", name);
    const char *value = strstr(dt_export_text(rows, JSON_PAYLOAD), key);
    if (!value)
        return read_binary_field(r, rows, name, width, out);
    value += strlen(key);
    value += strspn(value, " :\"");
    *out = strtoull(value, NULL, strncmp(value, "0x", 2) == 0 ? 16 : 10);
    return isdigit((unsigned char)*value);
}

static int64_t read_count(nccl_reader *r, sqlite3_stmt *rows, const char *name, size_t width)
{
    uint64_t value = 0;
    bool is_known = read_field(r, rows, name, width, &value);
    return is_known && value < (width == 4 ? INT32_MAX : DT_MAX_NCCL_CALL_BYTES) ? (int64_t)value
                                                                                 : DT_UNKNOWN;
}

static dt_text read_communicator(nccl_reader *r, sqlite3_stmt *rows)
{
    uint64_t hash = 0;
    bool is_known = read_field(r, rows, "NCCL communicator ID", 8, &hash);
    return dt_nccl_name_communicator(&r->file->capture.raw, is_known ? hash : 0);
}

static void note_communicator(nccl_reader *r, dt_text hash, int64_t ranks)
{
    if (!DT_RESERVE(r->communicators.items, r->communicators.capacity, hash + 1)) {
        r->file->capture.raw.failed = true;
        return;
    }
    while (r->communicators.count <= hash)
        r->communicators.items[r->communicators.count++] = (communicator){DT_UNKNOWN, 0};
    r->communicators.items[hash].ranks = ranks;
    r->communicators.items[hash].ranks_seen++;
}

/* A process's largest communicator is taken for the whole job. */
static void read_initialisation(nccl_reader *r, sqlite3_stmt *rows)
{
    int64_t ranks = read_count(r, rows, "No. of ranks", 4);
    int64_t rank = read_count(r, rows, "Rank", 4);
    int64_t number = read_count(r, rows, "CUDA device", 4);
    dt_text hash = read_communicator(r, rows);
    if (hash && ranks > 0)
        note_communicator(r, hash, ranks);
    dt_capture *capture = &r->file->capture;
    for (size_t i = 0; i < capture->devices.count && rank >= 0 && rank < ranks; i++) {
        dt_capture_device *device = &capture->devices.items[i];
        if (device->process == dt_export_process(rows, THREAD) &&
            (number == DT_UNKNOWN || number == device->number) &&
            ranks > device->recording.world_size) {
            device->recording.rank = rank;
            device->recording.world_size = ranks;
        }
    }
}

/* If two devices have one rank, their communicators were not the whole job. */
static void drop_doubtful_ranks(dt_capture *capture)
{
    dt_capture_device *devices = capture->devices.items;
    bool is_doubtful = false;
    for (size_t i = 0; i < capture->devices.count; i++)
        for (size_t j = 0; j < i && devices[i].recording.rank != DT_UNKNOWN; j++)
            is_doubtful |= devices[i].recording.rank == devices[j].recording.rank;
    for (size_t i = 0; i < capture->devices.count && is_doubtful; i++)
        devices[i].recording.rank = devices[i].recording.world_size = DT_UNKNOWN;
}

static void read_call(nccl_reader *r, sqlite3_stmt *rows)
{
    if (r->thread != sqlite3_column_int64(rows, THREAD)) {
        r->thread = sqlite3_column_int64(rows, THREAD);
        r->calls = (dt_nccl_calls){0};
    }
    dt_text hash = read_communicator(r, rows);
    int64_t bytes = read_count(r, rows, "Message size [bytes]", 8);
    dt_nccl_calls_add(&r->calls, dt_export_text(rows, NAME) + strlen("nccl"), hash, bytes);
    dt_traced_message message;
    if (!dt_nccl_calls_take(&r->calls, &r->file->capture.raw, &message))
        return;
    if (message.group && message.group < r->communicators.count) {
        communicator known = r->communicators.items[message.group];
        message.ranks = known.ranks;
        message.hosts =
            known.ranks_seen == known.ranks ? 1 : DT_UNKNOWN; /* an export covers one host */
    }
    add_range(r->file, rows, DT_RANGE_MESSAGE, dt_capture_add_message(&r->file->capture, &message));
}

void dt_export_read_ranges(dt_export *file)
{
    nccl_reader r = {.file = file};
    if (dt_export_has(file, FIELDS, "domainId, schemaId, name, [offset]"))
        r.find_field = dt_export_query(
            file, FIELDS,
            "SELECT [offset] FROM %s WHERE domainId = ? AND schemaId = ? AND name = ?", FIELDS);
    sqlite3_stmt *rows = query_ranges(file, "GLOB 'ncclComm*'");
    while (dt_export_row(file, rows))
        read_initialisation(&r, rows);
    drop_doubtful_ranks(&file->capture);
    rows = query_ranges(file, "GLOB 'nccl[A-Z]*' ORDER BY globalTid, start");
    while (dt_export_row(file, rows))
        if (strlen(dt_export_text(rows, NAME)) > strlen("nccl"))
            read_call(&r, rows);
    (void)sqlite3_finalize(r.find_field);
    free(r.communicators.items);

    rows = query_ranges(file, "NOT GLOB 'nccl[A-Z]*'");
    for (dt_range range = {0}; dt_export_row(file, rows);) {
        add_mark(file, rows);
        if (dt_nvtx_read_operator(&file->capture.raw, dt_export_text(rows, NAME), &range))
            add_range(file, rows, range.kind, range.detail);
    }
}
