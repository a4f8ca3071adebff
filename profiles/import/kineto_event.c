#include "profiles/import/kineto_event.h"

#include "core/base/number.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { MAX_BROKEN_NAME_BYTES = 32 * 1024 };

typedef enum {
    PHASE,
    CATEGORY,
    NAME,
    PROCESS,
    THREAD,
    START,
    LENGTH,
    ARGUMENTS, /* the fields after this one are inside it */
    EXTERNAL_ID,
    CORRELATION,
    DEVICE,
    STREAM,
    DIMS,
    STRIDES,
    TYPES,
    VALUES,
    COLLECTIVE,
    IN_COUNT,
    OUT_COUNT,
    DTYPE,
    GROUP_SIZE,
    GROUP_NAME,
    GROUP_RANKS,
    SEQUENCE,
    NO_FIELD
} field;

_Static_assert((int)NO_FIELD == (int)DT_KINETO_FIELDS, "every field has a place");

#define WORD(text)                                                                                 \
    {                                                                                              \
        (text), sizeof(text) - 1                                                                   \
    }

static const dt_chunk keys[NO_FIELD] = {
    [PHASE] = WORD("ph"),
    [CATEGORY] = WORD("cat"),
    [NAME] = WORD("name"),
    [PROCESS] = WORD("pid"),
    [THREAD] = WORD("tid"),
    [START] = WORD("ts"),
    [LENGTH] = WORD("dur"),
    [ARGUMENTS] = WORD("args"),
    [EXTERNAL_ID] = WORD("External id"),
    [CORRELATION] = WORD("correlation"),
    [DEVICE] = WORD("device"),
    [STREAM] = WORD("stream"),
    [DIMS] = WORD("Input Dims"),
    [STRIDES] = WORD("Input Strides"),
    [TYPES] = WORD("Input type"),
    [VALUES] = WORD("Concrete Inputs"),
    [COLLECTIVE] = WORD("Collective name"),
    [IN_COUNT] = WORD("In msg nelems"),
    [OUT_COUNT] = WORD("Out msg nelems"),
    [DTYPE] = WORD("dtype"),
    [GROUP_SIZE] = WORD("Group size"),
    [GROUP_NAME] = WORD("Process Group Name"),
    [GROUP_RANKS] = WORD("Process Group Ranks"),
    [SEQUENCE] = WORD("Seq"),
};

typedef enum { OPERATOR, ANNOTATION, CALL, KERNEL, COPY, FILL, WINDOW, OTHER } category;

static const struct {
    dt_chunk word;
    category meaning;
} categories[] = {
    {WORD("cpu_op"), OPERATOR},  {WORD("cuda_runtime"), CALL},
    {WORD("kernel"), KERNEL},    {WORD("Operator"), OPERATOR},
    {WORD("Runtime"), CALL},     {WORD("cuda_driver"), CALL},
    {WORD("gpu_memcpy"), COPY},  {WORD("Memcpy"), COPY},
    {WORD("gpu_memset"), FILL},  {WORD("Memset"), FILL},
    {WORD("Trace"), WINDOW},     {WORD("user_annotation"), ANNOTATION},
    {WORD("xpu_runtime"), CALL},
};

struct dt_kineto_name {
    dt_text text;
    uint8_t as_range, as_call;
    bool is_copy_within_device;
    dt_mark as_mark; /* of a call */
};

static inline bool same_word(dt_chunk text, dt_chunk word)
{
    if (text.length != word.length)
        return false;
    for (size_t i = 0; i < word.length; i++)
        if (text.bytes[i] != word.bytes[i])
            return strncasecmp(text.bytes, word.bytes, word.length) == 0;
    return true;
}

/* Hashes a key that is not empty, ignoring its letter case. */
static inline uint8_t hash_key(dt_chunk key)
{
    return (uint8_t)(key.length * 29 + (size_t)(key.bytes[0] | 0x20) * 7 +
                     (size_t)(key.bytes[key.length - 1] | 0x20));
}

static inline field find_field(const dt_kineto_events *events, dt_chunk key)
{
    if (key.length == 0)
        return NO_FIELD;
    for (uint8_t slot = hash_key(key); events->key_slots[slot]; slot++)
        if (same_word(key, keys[events->key_slots[slot] - 1]))
            return (field)(events->key_slots[slot] - 1);
    return NO_FIELD;
}

void dt_kineto_events_init(dt_kineto_events *events, dt_capture *capture)
{
    *events = (dt_kineto_events){.capture = capture};
    for (size_t i = 0; i < NO_FIELD; i++) {
        uint8_t slot = hash_key(keys[i]);
        while (events->key_slots[slot])
            slot++;
        events->key_slots[slot] = (uint8_t)(i + 1);
    }
}

void dt_kineto_events_free(dt_kineto_events *events)
{
    dt_names_free(&events->written_names);
    free(events->names.items);
}

static void note(dt_kineto_events *events, field which, dt_chunk value)
{
    events->fields[which] = value;
    events->present |= 1U << which;
}

static dt_chunk get(const dt_kineto_events *events, field which)
{
    return events->present >> which & 1 ? events->fields[which] : (dt_chunk){"", 0};
}

/* Old versions of Kineto leave quotes in names unescaped. Such a name ends where "pid" follows. */
static dt_chunk take_broken_name(dt_scan *scan)
{
    if (dt_scan_peek(scan) != '"')
        return dt_scan_value(scan);
    const char *start = scan->at;
    const char *end = start + dt_min(scan->end - start, MAX_BROKEN_NAME_BYTES);
    for (const char *at = start + 1; end - at > 5 && memcmp(at, "\"ph\":", 5) != 0; at++) {
        dt_scan rest = {.at = at + 1, .end = end, .wants_comma = true};
        dt_chunk key;
        if (memcmp(at, "\",", 2) == 0 && dt_scan_member(&rest, &key) && dt_scan_is(key, "pid")) {
            scan->at = at + 1;
            scan->wants_comma = true;
            return (dt_chunk){start, (size_t)(scan->at - start)};
        }
    }
    return dt_scan_value(scan);
}

static void scan_arguments(dt_kineto_events *events, dt_scan *scan)
{
    for (dt_chunk key; dt_scan_member(scan, &key);) {
        field which = find_field(events, key);
        dt_chunk value = dt_scan_value(scan);
        if (which > ARGUMENTS && which != NO_FIELD)
            note(events, which, value);
    }
}

static void scan_fields(dt_kineto_events *events, dt_scan *scan, bool name_is_broken)
{
    events->present = 0;
    for (dt_chunk key; dt_scan_member(scan, &key);) {
        field which = find_field(events, key);
        if (which == ARGUMENTS && dt_scan_enter(scan, '{'))
            scan_arguments(events, scan);
        else if (which == NAME && name_is_broken)
            note(events, which, take_broken_name(scan));
        else if (which < ARGUMENTS)
            note(events, which, dt_scan_value(scan));
        else
            (void)dt_scan_value(scan);
    }
}

void dt_kineto_scan_event(dt_scan *scan, void *context)
{
    dt_kineto_events *events = context;
    events->start = dt_scan_item(scan) ? scan->at : NULL;
    if (!events->start || !dt_scan_enter(scan, '{'))
        return;
    dt_scan again = *scan;
    scan_fields(events, scan, false);
    if (!scan->fault || !get(events, PHASE).length)
        return;
    scan_fields(events, &again, true);
    if (!again.fault || again.fault_at == again.end)
        *scan = again;
}

dt_text dt_kineto_text(dt_batch *batch, dt_chunk value)
{
    char small[256];
    char *decoded = value.length <= sizeof small ? small : malloc(value.length);
    batch->failed |= !decoded;
    dt_text text = decoded ? dt_batch_span(batch, decoded, dt_scan_decode(value, decoded)) : 0;
    if (decoded != small)
        free(decoded);
    return text;
}

int64_t dt_kineto_count(dt_chunk value)
{
    int64_t count = 0;
    return dt_scan_number(value, 0, &count) && count >= 0 ? count : DT_UNKNOWN;
}

/* NULL when out of memory. */
static const struct dt_kineto_name *look_up_name(dt_kineto_events *events)
{
    dt_chunk value = get(events, NAME);
    uint32_t number =
        dt_names_add(&events->written_names, value.bytes, strnlen(value.bytes, value.length));
    if (number < events->names.count)
        return &events->names.items[number];
    if (number == DT_NONE || !DT_RESERVE(events->names.items, events->names.capacity, number + 1))
        return NULL;
    dt_text text = dt_kineto_text(&events->capture->raw, value);
    const char *name = text ? dt_batch_spell(&events->capture->raw, text) : "";
    events->names.items[events->names.count++] = (struct dt_kineto_name){
        .text = text,
        .as_range = (uint8_t)dt_range_kind_of(name),
        .as_call = (uint8_t)dt_call_kind_of(name),
        .is_copy_within_device = strstr(name, "DtoD") != NULL,
        .as_mark = dt_mark_of_call(name),
    };
    return &events->names.items[number];
}

static uint16_t thread_of(const dt_kineto_events *events)
{
    char key[128];
    size_t length = 0;
    for (field which = PROCESS; which <= THREAD; which++) {
        dt_chunk part = dt_scan_unquote(get(events, which));
        size_t kept = part.length < sizeof key / 2 ? part.length : sizeof key / 2 - 1;
        memcpy(key + length, part.bytes, kept);
        length += kept;
        key[length++] = '/';
    }
    return dt_capture_thread(events->capture, key, length);
}

static uint32_t add_message(const dt_kineto_events *events)
{
    dt_batch *raw = &events->capture->raw;
    dt_traced_message message = dt_message_blank();
    message.in_count = dt_kineto_count(get(events, IN_COUNT));
    if (message.in_count != DT_UNKNOWN)
        message.out_count = dt_kineto_count(get(events, OUT_COUNT));
    message.ranks = dt_kineto_count(get(events, GROUP_SIZE));
    message.sequence = dt_kineto_count(get(events, SEQUENCE));
    message.stream = dt_kineto_count(get(events, STREAM));
    message.name = dt_kineto_text(raw, get(events, COLLECTIVE));
    message.dtype = dt_kineto_text(raw, get(events, DTYPE));
    message.group = dt_kineto_text(raw, get(events, GROUP_NAME));
    message.members = dt_kineto_text(raw, get(events, GROUP_RANKS));
    return dt_capture_add_message(events->capture, &message);
}

static dt_text raw_text(const dt_kineto_events *events, field which)
{
    dt_chunk value = get(events, which);
    return dt_batch_span(&events->capture->raw, value.bytes, value.length);
}

static uint32_t external_id(const dt_kineto_events *events)
{
    return (uint32_t)dt_max(dt_kineto_count(get(events, EXTERNAL_ID)), 0);
}

typedef struct {
    category meaning;
    int64_t start_ns, end_ns;
    struct dt_kineto_name name;
} timed_event;

static void add_range(const dt_kineto_events *events, const timed_event *event)
{
    dt_range range = {
        .start_ns = event->start_ns, .end_ns = event->end_ns, .kind = event->name.as_range};
    if (range.kind != DT_RANGE_IGNORED) {
        range.thread = thread_of(events);
        range.external_id = external_id(events);
    }
    if (range.kind == DT_RANGE_MESSAGE) {
        range.detail = add_message(events);
    } else if (range.kind != DT_RANGE_IGNORED) {
        dt_signature signature = {.name = event->name.text};
        signature.shapes = raw_text(events, DIMS);
        signature.strides = raw_text(events, STRIDES);
        signature.dtypes = raw_text(events, TYPES);
        signature.arguments = raw_text(events, VALUES);
        range.detail = dt_batch_add_signature(&events->capture->raw, &signature);
    }
    dt_capture_add_range(events->capture, &range);
}

static void add_launch(const dt_kineto_events *events, const timed_event *event)
{
    dt_launch launch = {
        .correlation = dt_kineto_count(get(events, CORRELATION)),
        .thread = thread_of(events),
        .kind = event->name.as_call,
    };
    dt_mark mark = event->name.as_mark;
    mark.start_ns = event->start_ns;
    mark.end_ns = event->end_ns;
    dt_capture_add_call(events->capture, launch, mark);
}

static void add_mark(const dt_kineto_events *events, const timed_event *event)
{
    dt_mark mark = dt_mark_of_label(dt_scan_unquote(get(events, NAME)));
    if (mark.role == DT_MARK_NONE)
        return;
    mark.start_ns = event->start_ns;
    mark.end_ns = event->end_ns;
    mark.thread = thread_of(events);
    dt_capture_add_mark(events->capture, &mark);
}

static void add_work(const dt_kineto_events *events, const timed_event *event)
{
    int64_t device = dt_kineto_count(get(events, DEVICE));
    if (device == DT_UNKNOWN)
        device = dt_kineto_count(get(events, PROCESS));
    dt_device_work work = {
        .start_ns = event->start_ns,
        .end_ns = event->end_ns,
        .correlation = dt_kineto_count(get(events, CORRELATION)),
        .name = event->name.text,
        .external_id = external_id(events),
        .message = DT_NONE,
        .device = dt_capture_add_device(events->capture, 0, device),
        .kind = (uint8_t)dt_capture_kernel_kind(events->capture, event->name.text),
    };
    if (events->capture->is_for_job) {
        const int64_t stream = dt_kineto_count(get(events, STREAM));
        work.stream =
            dt_capture_stream(events->capture, work.device,
                              stream == DT_UNKNOWN ? dt_kineto_count(get(events, THREAD)) : stream);
    }
    if (event->meaning != KERNEL)
        work.kind = event->meaning == FILL || event->name.is_copy_within_device ? DT_WORK_MEMORY
                                                                                : DT_WORK_TRANSFER;
    /* Some versions give the correlation as the external id, which may by chance be another
     * operator's. */
    if (work.external_id == work.correlation)
        work.external_id = 0;
    if (work.kind == DT_WORK_NCCL)
        work.message = add_message(events);
    dt_capture_add_work(events->capture, &work);
}

static category category_of(const dt_kineto_events *events)
{
    if (!same_word(dt_scan_unquote(get(events, PHASE)), (dt_chunk)WORD("X")))
        return OTHER;
    dt_chunk word = dt_scan_unquote(get(events, CATEGORY));
    for (size_t i = 0; i < DT_COUNT(categories); i++)
        if (same_word(word, categories[i].word))
            return categories[i].meaning;
    events->capture->has_python_calls |= same_word(word, (dt_chunk)WORD("python_function"));
    return OTHER;
}

static dt_status read_times(const dt_kineto_events *events, timed_event *event, dt_error *err)
{
    int64_t length_ns = 0;
    if (!dt_scan_number(get(events, START), 3, &event->start_ns) ||
        llabs(event->start_ns) >= DT_MAX_CAPTURE_NS)
        return DT_BAD_INPUT(err, "the event's \"ts\" is missing or is no time in microseconds");
    dt_chunk length = dt_scan_unquote(get(events, LENGTH));
    dt_decimal huge;
    if (!dt_scan_number(length, 3, &length_ns)) {
        /* An end before the start comes out as nearly 2^64 where it was computed unsigned. */
        if (length.length == 0 ||
            dt_decimal_parse(length.bytes, &huge) != length.bytes + length.length)
            return DT_BAD_INPUT(err, "the event's \"dur\" is missing or is no number");
        length_ns = -1;
    }
    bool fits = length_ns >= 0 && length_ns <= DT_MAX_CAPTURE_NS - event->start_ns;
    event->end_ns = event->start_ns + (fits ? length_ns : -1);
    return DT_OK;
}

/* Users' own annotations may each have another name, so those names are not kept. */
static bool marks_collective(const dt_kineto_events *events)
{
    const dt_chunk name = dt_scan_unquote(get(events, NAME));
    return dt_marks_collective(name.bytes, name.length) ||
           (events->capture->is_for_job && dt_marks_host_collective(name.bytes, name.length));
}

dt_status dt_kineto_add_event(dt_kineto_events *events, dt_error *err)
{
    if (*events->start != '{')
        return DT_BAD_INPUT(err, "an event should be an object");
    timed_event event = {.meaning = category_of(events)};
    if (event.meaning == OTHER)
        return DT_OK;
    events->saw_known_event = true;
    DT_TRY(read_times(events, &event, err));
    if (events->capture->is_for_job && (event.meaning == ANNOTATION || event.meaning == OPERATOR))
        add_mark(events, &event);
    if (event.meaning == ANNOTATION && !marks_collective(events)) {
        dt_capture_cover(events->capture, event.start_ns, event.end_ns);
        return DT_OK;
    }
    const struct dt_kineto_name *name = look_up_name(events);
    if (!name)
        return DT_NO_MEMORY(err);
    event.name = *name;

    dt_capture *capture = events->capture;
    if (event.meaning == OPERATOR || event.meaning == ANNOTATION) {
        add_range(events, &event);
    } else if (event.meaning == CALL) {
        add_launch(events, &event);
    } else if (event.meaning != WINDOW) {
        add_work(events, &event);
    } else if (event.end_ns > event.start_ns) {
        dt_capture_cover(capture, event.start_ns, event.end_ns);
        capture->stop_ns =
            capture->stop_ns == INT64_MAX ? event.end_ns : dt_max(capture->stop_ns, event.end_ns);
    }
    return dt_capture_status(capture, err);
}
