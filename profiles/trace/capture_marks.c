/* What a job's trace needs beyond what costs do: the host's steps, loader and synchronisations,
 * the whole span of each launch, and the streams. */
#include "profiles/trace/capture_steps.h"

#include <string.h>
#include <strings.h>

static bool starts_with(dt_chunk text, const char *word)
{
    return text.length >= strlen(word) && strncasecmp(text.bytes, word, strlen(word)) == 0;
}

/* The number that ends a label such as "step 12", from `at` on; or DT_UNKNOWN. */
static int64_t step_number(dt_chunk label, size_t at)
{
    enum { MAX_DIGITS = 18 };
    while (at < label.length && label.bytes[at] && strchr(" #_:=", label.bytes[at]))
        at++;
    int64_t number = at < label.length && label.length - at <= MAX_DIGITS ? 0 : DT_UNKNOWN;
    for (; at < label.length && number != DT_UNKNOWN; at++) {
        const char c = label.bytes[at];
        number = c >= '0' && c <= '9' ? 10 * number + (c - '0') : DT_UNKNOWN;
    }
    return number;
}

bool dt_marks_host_collective(const char *name, size_t length)
{
    return length > strlen("gloo:") && memcmp(name, "gloo:", strlen("gloo:")) == 0 &&
           name[strlen("gloo:")] != ':';
}

dt_mark dt_mark_of_label(dt_chunk label)
{
    static const char *const steps[] = {"ProfilerStep", "step", "iteration", "iter"};
    /* emit_nvtx() appends ", op_id = 7" and the like. */
    const char *comma = memchr(label.bytes, ',', label.length);
    label.length = comma ? (size_t)(comma - label.bytes) : label.length;
    for (size_t i = 0; i < DT_COUNT(steps); i++) {
        const int64_t number =
            starts_with(label, steps[i]) ? step_number(label, strlen(steps[i])) : DT_UNKNOWN;
        if (number != DT_UNKNOWN)
            return (dt_mark){.number = number, .role = i ? DT_MARK_OWN_STEP : DT_MARK_SPAN};
    }
    if (starts_with(label, "enumerate(DataLoader)") || starts_with(label, "enumerate(DataPipe)"))
        return (dt_mark){.role = DT_MARK_SPAN, .kind = DT_SPAN_LOADER};
    if (starts_with(label, "Optimizer.step#"))
        return (dt_mark){.role = DT_MARK_SPAN, .kind = DT_SPAN_OPTIMIZER};
    return (dt_mark){.role = DT_MARK_NONE};
}

dt_mark dt_mark_of_call(const char *name)
{
    static const struct {
        const char *part;
        dt_span_kind kind;
    } waits[] = {
        {"StreamSynchronize", DT_SPAN_STREAM_SYNC},
        {"EventSynchronize", DT_SPAN_EVENT_SYNC},
        {"Synchronize", DT_SPAN_DEVICE_SYNC},
        {"Free", DT_SPAN_FREE},
    };
    for (size_t i = 0; i < DT_COUNT(waits) && !strstr(name, "Async"); i++)
        if (strstr(name, waits[i].part))
            return (dt_mark){.role = DT_MARK_SPAN, .kind = (uint8_t)waits[i].kind};
    return (dt_mark){.role = DT_MARK_CALL, .kind = (uint8_t)dt_call_kind_of(name)};
}

void dt_capture_add_mark(dt_capture *capture, const dt_mark *mark)
{
    const bool is_sound =
        mark->end_ns >= mark->start_ns && mark->end_ns - mark->start_ns <= DT_MAX_SAMPLE_NS;
    if (!capture->is_for_job || mark->role == DT_MARK_NONE || !is_sound)
        return;
    if (capture->marks.count == DT_MAX_CAPTURE_EVENTS)
        capture->exceeded_limit = "1,000,000,000 events of one kind";
    else
        capture->raw.failed |=
            !DT_RESERVE_NEXT(capture->marks) || !DT_APPEND(capture->marks, *mark);
}

void dt_capture_add_call(dt_capture *capture, dt_launch launch, dt_mark mark)
{
    if (launch.correlation != DT_UNKNOWN) {
        launch.middle_ns =
            mark.start_ns + (mark.end_ns > mark.start_ns ? mark.end_ns - mark.start_ns : 0) / 2;
        dt_capture_add_launch(capture, &launch);
    }
    mark.number = launch.correlation;
    mark.thread = launch.thread;
    dt_capture_add_mark(capture, &mark);
}

uint8_t dt_capture_stream(dt_capture *capture, uint16_t device, int64_t id)
{
    if (!capture->is_for_job || device >= capture->devices.count)
        return 0;
    dt_capture_device *it = &capture->devices.items[device];
    for (size_t i = 0; i < it->streams.count; i++)
        if (it->streams.items[i] == id)
            return (uint8_t)i;
    if (it->streams.count == DT_MAX_TRACED_STREAMS) {
        capture->has_excess_streams = true;
        return DT_MAX_TRACED_STREAMS - 1;
    }
    capture->raw.failed |= !DT_APPEND(it->streams, id);
    return (uint8_t)(it->streams.count - 1);
}
