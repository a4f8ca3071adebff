/* Reads the top-level members of a Kineto trace, in any order. kineto_event.c reads the events. */
#include "profiles/import/kineto.h"

#include "core/base/number.h"
#include "profiles/import/kineto_event.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_TRACE_GIB = 64, PROGRESS_BYTES = 4 << 20, MAX_VERSION_BYTES = 40 };

#define YEAR_2001_NS INT64_C(1000000000000000000)

typedef enum { AS_WRITTEN, AS_CUDA, AS_HIP } version_form;

static const struct {
    const char *key, *name;
    version_form form;
} version_keys[] = {
    {"cuda_runtime_version", "cuda", AS_CUDA},    {"cuda_driver_version", "cuda_driver", AS_CUDA},
    {"cupti_version", "cupti", AS_WRITTEN},       {"hip_runtime_version", "hip", AS_HIP},
    {"hip_driver_version", "hip_driver", AS_HIP}, {"roctracer_version", "roctracer", AS_WRITTEN},
    {"nccl_version", "nccl", AS_WRITTEN},         {"torch_version", "torch", AS_WRITTEN},
};

typedef struct {
    const dt_import_request *request;
    dt_batch *batch;
    dt_scan_file file;
    dt_capture capture;
    dt_kineto_events events;
    bool has_events, has_kineto_key, is_other_json;

    /* The piece last scanned outside the events. */
    char next;
    bool has_member, is_event_list;
    dt_chunk key, value;

    dt_recording recording;
    char versions[DT_COUNT(version_keys)][MAX_VERSION_BYTES];
    dt_text devices, groups; /* as written, in the capture's `raw` */
} reader;

static void take_opening(dt_scan *scan, void *context)
{
    reader *r = context;
    r->next = dt_scan_peek(scan);
    if (r->next == '{' || r->next == '[')
        (void)dt_scan_enter(scan, r->next);
}

static void take_member(dt_scan *scan, void *context)
{
    reader *r = context;
    r->has_member = dt_scan_member(scan, &r->key);
    r->is_event_list =
        r->has_member && dt_scan_is(r->key, "traceEvents") && dt_scan_enter(scan, '[');
    if (r->has_member && !r->is_event_list)
        r->value = dt_scan_value(scan);
}

static void take_spaces(dt_scan *scan, void *context)
{
    (void)context;
    (void)dt_scan_peek(scan);
}

static dt_status fail_at(const reader *r, const char *at, dt_status status, dt_error *err)
{
    if (status == DT_ERR_INPUT)
        dt_error_prefix(err, "byte %" PRId64, dt_scan_offset(&r->file, at));
    return status;
}

static bool looks_like_trace(const reader *r)
{
    return r->events.saw_known_event || (r->has_events && r->has_kineto_key);
}

static dt_status read_events(reader *r, bool is_bare, dt_error *err)
{
    r->has_events = true;
    for (int64_t reported = 0;;) {
        DT_TRY(dt_scan_piece(&r->file, dt_kineto_scan_event, &r->events, err));
        const char *start = r->events.start;
        if (!start)
            return DT_OK;
        r->is_other_json = is_bare && *start != '{' && !looks_like_trace(r);
        DT_TRY(fail_at(r, start, dt_kineto_add_event(&r->events, err), err));
        int64_t offset = dt_scan_offset(&r->file, start);
        if (r->request->progress && offset - reported >= PROGRESS_BYTES) {
            DT_TRY(r->request->progress(r->request->context, offset, err));
            reported = offset;
        }
    }
}

static void spell_version(dt_chunk value, version_form form, char out[MAX_VERSION_BYTES])
{
    int64_t number = form == AS_WRITTEN || value.bytes[0] == '"' ? 0 : dt_kineto_count(value);
    if (form == AS_CUDA && number >= 1000) {
        (void)snprintf(out, MAX_VERSION_BYTES, "%" PRId64 ".%d", number / 1000,
                       (int)(number % 1000 / 10));
    } else if (form == AS_HIP && number >= 10000000) {
        (void)snprintf(out, MAX_VERSION_BYTES, "%" PRId64 ".%d.%d", number / 10000000,
                       (int)(number / 100000 % 100), (int)(number % 100000));
    } else {
        dt_chunk text = dt_scan_unquote(value);
        size_t length = 0;
        for (size_t i = 0; i < text.length && length + 1 < MAX_VERSION_BYTES; i++)
            if (text.bytes[i] > ' ' && text.bytes[i] <= '~' && !strchr("\"\\", text.bytes[i]))
                out[length++] = text.bytes[i];
        out[length] = '\0';
    }
}

static void note_version(reader *r, dt_chunk key, dt_chunk value)
{
    for (size_t i = 0; i < DT_COUNT(version_keys); i++)
        if (value.length > 0 && dt_scan_is(key, version_keys[i].key))
            spell_version(value, version_keys[i].form, r->versions[i]);
}

static dt_text versions_text(const reader *r)
{
    char text[DT_COUNT(version_keys) * (MAX_VERSION_BYTES + 24)];
    size_t length = 0;
    for (size_t i = 0; i < DT_COUNT(version_keys); i++)
        if (r->versions[i][0])
            length += (size_t)snprintf(text + length, sizeof text - length, "%c\"%s\":\"%s\"",
                                       length ? ',' : '{', version_keys[i].name, r->versions[i]);
    if (length > 0)
        text[length++] = '}';
    return dt_batch_span(r->batch, text, length);
}

static int64_t rank_count(dt_chunk value)
{
    int64_t count = dt_kineto_count(value);
    return count <= INT32_MAX ? count : DT_UNKNOWN;
}

static void read_distributed_info(reader *r, dt_chunk info)
{
    dt_scan scan = dt_scan_of(info);
    if (!dt_scan_enter(&scan, '{'))
        return;
    for (dt_chunk key; dt_scan_member(&scan, &key);) {
        dt_chunk value = dt_scan_value(&scan);
        if (dt_scan_is(key, "rank"))
            r->recording.rank = rank_count(value);
        else if (dt_scan_is(key, "world_size"))
            r->recording.world_size = rank_count(value);
        else if (dt_scan_is(key, "pg_config"))
            r->groups = dt_batch_span(&r->capture.raw, value.bytes, value.length);
        else
            note_version(r, key, value);
    }
}

static dt_status read_member(reader *r, dt_error *err)
{
    dt_chunk key = r->key, value = r->value;
    if (dt_scan_is(key, "traceEvents")) {
        if (r->has_events || !r->is_event_list)
            return fail_at(r, key.bytes,
                           DT_BAD_INPUT(err, "\"traceEvents\" should be given once, and be a list"),
                           err);
        return read_events(r, false, err);
    }
    if (dt_scan_is(key, "baseTimeNanoseconds") && value.length > 0) {
        r->capture.base_ns = dt_kineto_count(value);
        if (r->capture.base_ns < 0 || r->capture.base_ns > DT_MAX_CAPTURE_NS)
            return fail_at(r, value.bytes,
                           DT_BAD_INPUT(err, "\"baseTimeNanoseconds\" is no time since 1970"), err);
    } else if (dt_scan_is(key, "schemaVersion")) {
        r->has_kineto_key = true;
    } else if (dt_scan_is(key, "deviceProperties")) {
        r->has_kineto_key = true;
        r->devices = dt_batch_span(&r->capture.raw, value.bytes, value.length);
    } else if (dt_scan_is(key, "distributedInfo")) {
        read_distributed_info(r, value);
    } else if (dt_scan_is(key, "host_name")) {
        r->recording.host = dt_kineto_text(r->batch, value);
    } else {
        note_version(r, key, value);
    }
    return DT_OK;
}

static dt_status read_document(reader *r, dt_error *err)
{
    DT_TRY(dt_scan_piece(&r->file, take_opening, r, err));
    if (r->next == '[')
        DT_TRY(read_events(r, true, err));
    for (bool has_member = r->next == '{'; has_member;) {
        DT_TRY(dt_scan_piece(&r->file, take_member, r, err));
        has_member = r->has_member;
        if (has_member)
            DT_TRY(read_member(r, err));
    }
    r->is_other_json = !looks_like_trace(r);
    if (r->is_other_json)
        return DT_OK;
    DT_TRY(dt_scan_piece(&r->file, take_spaces, NULL, err));
    if (r->file.scan.at < r->file.scan.end)
        return fail_at(r, r->file.scan.at, DT_BAD_INPUT(err, "text follows the end of the trace"),
                       err);
    return DT_OK;
}

/* A scan inside a list that was kept for later; of nothing, if there is none. */
static dt_scan scan_kept_list(const reader *r, dt_text text)
{
    const char *written = dt_batch_spell(&r->capture.raw, text);
    dt_scan scan = dt_scan_of((dt_chunk){written, written ? strlen(written) : 0});
    return dt_scan_enter(&scan, '[') ? scan : dt_scan_of((dt_chunk){0});
}

static dt_chunk member_of(dt_chunk object, const char *name)
{
    dt_scan scan = dt_scan_of(object);
    bool is_object = dt_scan_enter(&scan, '{');
    for (dt_chunk key; is_object && dt_scan_member(&scan, &key);) {
        dt_chunk value = dt_scan_value(&scan);
        if (dt_scan_is(key, name))
            return value;
    }
    return (dt_chunk){"", 0};
}

static void describe_devices(reader *r)
{
    dt_capture *capture = &r->capture;
    if (capture->devices.count == 0)
        (void)dt_capture_add_device(capture, 0, DT_UNKNOWN);
    r->recording.versions = versions_text(r);
    for (size_t i = 0; i < capture->devices.count; i++)
        capture->devices.items[i].recording = r->recording;

    /* AMD numbers its devices after the CPUs, so the first entry stands in for a missing one. */
    int64_t listed = 0;
    for (dt_scan list = scan_kept_list(r, r->devices); dt_scan_item(&list); listed++) {
        dt_chunk entry = dt_scan_value(&list);
        int64_t id = dt_kineto_count(member_of(entry, "id"));
        for (size_t i = 0; i < capture->devices.count; i++)
            if (listed == 0 || capture->devices.items[i].number == (id < 0 ? listed : id))
                capture->devices.items[i].recording.device =
                    dt_kineto_text(r->batch, member_of(entry, "name"));
    }
    /* A process that sees one device has probably been shown only its own. */
    capture->ranks_per_host = listed > 1 ? listed : 0;
}

/* Events shorten a long list of ranks, and the list of groups has it whole. */
static void complete_groups(reader *r)
{
    dt_batch *raw = &r->capture.raw;
    size_t name_count = (size_t)raw->texts.count + 1;
    dt_text *members = calloc(name_count, sizeof *members);
    raw->failed |= !members;
    if (!members)
        return;
    for (dt_scan list = scan_kept_list(r, r->groups); dt_scan_item(&list);) {
        dt_chunk entry = dt_scan_value(&list);
        dt_text name = dt_kineto_text(raw, member_of(entry, "pg_name"));
        dt_chunk ranks = member_of(entry, "ranks");
        if (name && name < name_count && ranks.length > strlen("[]"))
            members[name] = dt_batch_span(raw, ranks.bytes, ranks.length);
    }
    for (size_t i = 0; i < r->capture.messages.count; i++) {
        dt_traced_message *message = &r->capture.messages.items[i];
        if (members[message->group])
            message->members = members[message->group];
    }
    free(members);
}

static dt_status read_trace(reader *r, dt_trace_summary *summary, dt_error *err)
{
    dt_status status = read_document(r, err);
    summary->is_not_a_trace =
        r->is_other_json || (r->file.is_piece_too_long && !looks_like_trace(r));
    if (summary->is_not_a_trace)
        return DT_BAD_INPUT(err, "this JSON is not a trace of the PyTorch profiler");
    DT_TRY(status);
    dt_scan_file_free(&r->file);
    describe_devices(r);
    complete_groups(r);
    if (r->capture.first_ns >= dt_max(r->capture.base_ns, YEAR_2001_NS))
        r->capture.base_ns = 0; /* the times count from 1970 already */
    return dt_capture_finish(&r->capture, r->request, r->batch, summary, err);
}

dt_status dt_kineto_read(dt_input *input, const dt_import_request *request, dt_batch *batch,
                         dt_trace_summary *summary, dt_error *err)
{
    *summary = (dt_trace_summary){0};
    batch->format = "kineto";
    dt_input_set_limit(input, MAX_TRACE_GIB);
    reader r = {
        .request = request, .batch = batch, .file.input = input, .recording = dt_recording_blank()};
    dt_capture_init(&r.capture);
    r.capture.is_for_job = request->job != NULL;
    dt_kineto_events_init(&r.events, &r.capture);
    dt_status status = read_trace(&r, summary, err);
    dt_kineto_events_free(&r.events);
    dt_capture_free(&r.capture);
    dt_scan_file_free(&r.file);
    return status;
}
