/* Adds a linked capture to a job's trace, as one rank for each device. A trace without work on a
 * device is of a job on CPUs: its operators are its compute, and gloo's ranges its collectives. */
#include "core/base/number.h"
#include "core/base/sort_in_place.h"
#include "profiles/trace/capture_steps.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    dt_capture *capture;
    dt_batch *batch;
    dt_job_trace *job;
    int64_t origin_ns;
    bool has_strays;
    size_t call_count;   /* the marks start with the calls, by correlation */
    uint32_t *operators; /* for each raw signature: 1 + its number in the job, or 0 */
    bool *is_counted;    /* by range: its call is in the job's count */
    bool *is_own;        /* by thread: it launches on the device at hand */
    dt_rank_trace rank;
} builder;

/* Such a time was not collected. The others are then small enough to add up. */
static bool is_stray(builder *b, int64_t start_ns, int64_t end_ns)
{
    const bool is = llabs(start_ns - b->origin_ns) > DT_MAX_SAMPLE_NS ||
                    llabs(end_ns - b->origin_ns) > DT_MAX_SAMPLE_NS;
    b->has_strays |= is;
    return is;
}

static uint32_t text_of(builder *b, const dt_batch *batch, dt_text text)
{
    return dt_job_trace_text(b->job, dt_batch_spell(batch, text));
}

static const char *name_of(const builder *b, const dt_range *range)
{
    const dt_batch *raw = &b->capture->raw;
    return range->kind == DT_RANGE_MESSAGE
               ? ""
               : dt_batch_spell(raw, raw->signatures.items[range->detail].name);
}

static uint32_t count_operator(builder *b, uint32_t index)
{
    const dt_range *range = index == DT_NONE ? NULL : &b->capture->ranges.items[index];
    if (!range || range->kind == DT_RANGE_MESSAGE)
        return DT_NONE;
    uint32_t *known = &b->operators[range->detail];
    if (!*known) {
        const uint32_t number = dt_canonical_signature(&b->capture->raw, range->detail, b->batch);
        if (b->batch->failed)
            return DT_NONE;
        const dt_signature *it = &b->batch->signatures.items[number];
        dt_traced_operator op = {.name = text_of(b, b->batch, it->name)};
        op.shapes = text_of(b, b->batch, it->shapes);
        op.dtypes = text_of(b, b->batch, it->dtypes);
        op.strides = text_of(b, b->batch, it->strides);
        op.arguments = text_of(b, b->batch, it->arguments);
        *known = 1 + dt_job_trace_operator(b->job, op);
    }
    if (*known && !b->is_counted[index])
        b->job->call_counts.items[*known - 1]++;
    b->is_counted[index] = true;
    return *known - 1;
}

static uint32_t add_kernel(builder *b, const char *name, uint32_t range)
{
    dt_traced_kernel kernel = {.name = dt_job_trace_text(b->job, name)};
    kernel.op = count_operator(b, range);
    return dt_job_trace_kernel(b->job, kernel);
}

/* Takes times as the capture has them. `collective` is NULL for other work. */
static void add_work(builder *b, dt_traced_work work, const dt_traced_collective *collective)
{
    work.start_ns -= b->origin_ns;
    work.end_ns -= b->origin_ns;
    work.call_ns -= b->origin_ns;
    work.return_ns -= b->origin_ns;
    if (collective) {
        work.kind = DT_TRACED_COLLECTIVE;
        work.detail = (uint32_t)b->rank.collectives.count;
        b->job->failed |= !DT_APPEND(b->rank.collectives, *collective);
    }
    b->rank.stream_count = (uint32_t)dt_max(b->rank.stream_count, work.stream + 1);
    b->job->failed |= !DT_APPEND(b->rank.work, work);
}

static bool mark_comes_before(const void *left, const void *right)
{
    const dt_mark *a = left, *b = right;
    if ((a->role == DT_MARK_CALL) != (b->role == DT_MARK_CALL))
        return a->role == DT_MARK_CALL;
    if (a->role == DT_MARK_CALL && a->number != b->number)
        return a->number < b->number;
    return a->start_ns != b->start_ns ? a->start_ns < b->start_ns : a->end_ns > b->end_ns;
}

/* The runtime's call comes before the driver's inside it. NULL if there is none. */
static const dt_mark *find_call(builder *b, int64_t correlation)
{
    const dt_mark *marks = b->capture->marks.items;
    size_t low = 0;
    for (size_t high = b->call_count; low < high;) {
        const size_t middle = low + (high - low) / 2;
        if (marks[middle].number < correlation)
            low = middle + 1;
        else
            high = middle;
    }
    const bool is_found =
        correlation != DT_UNKNOWN && low < b->call_count && marks[low].number == correlation;
    return is_found && !is_stray(b, marks[low].start_ns, marks[low].end_ns) ? &marks[low] : NULL;
}

static int compare_samples(const void *left, const void *right)
{
    const dt_collective_sample *a = left, *b = right;
    if (a->recording != b->recording)
        return a->recording < b->recording ? -1 : 1;
    return (a->start_ns > b->start_ns) - (a->start_ns < b->start_ns);
}

static bool sample_comes_before(const void *a, const void *b)
{
    return compare_samples(a, b) < 0;
}

/* A kernel that no sample describes goes by its own name. */
static dt_traced_collective describe_collective(builder *b, const dt_device_work *work)
{
    const dt_collective_sample key = {.start_ns = b->capture->base_ns + work->start_ns,
                                      .recording = work->device};
    const dt_collective_sample *it =
        b->batch->collectives.count
            ? bsearch(&key, b->batch->collectives.items, b->batch->collectives.count, sizeof key,
                      compare_samples)
            : NULL;
    if (!it) {
        const char *kernel = dt_batch_spell(&b->capture->raw, work->name);
        const uint32_t name =
            dt_job_trace_text(b->job, dt_function_of(kernel ? kernel : "unnamed").text);
        return (dt_traced_collective){DT_UNKNOWN, DT_UNKNOWN, DT_UNKNOWN, name, DT_NONE, 0};
    }
    const uint32_t name = text_of(b, b->batch, it->collective);
    return (dt_traced_collective){
        it->bytes, it->sequence, it->ranks, name, text_of(b, b->batch, it->group), 0};
}

/* `work` has its times and its launch. */
static void add_launched(builder *b, const dt_device_work *it, dt_traced_work work)
{
    if (dt_work_communicates(it)) {
        const dt_traced_collective collective = describe_collective(b, it);
        add_work(b, work, &collective);
        return;
    }
    const char *name = dt_batch_spell(&b->capture->raw, it->name);
    if (it->kind == DT_WORK_COMPUTE) {
        work.detail = add_kernel(b, name ? name : "unnamed", it->range);
    } else {
        work.kind = DT_TRACED_COPY;
        work.detail = add_kernel(b, name ? name : "copy or fill", DT_NONE);
    }
    if (it->kind == DT_WORK_TRANSFER && !(name && strstr(name, "Pinned")))
        work.traits |= DT_LAUNCH_MAY_BLOCK;
    add_work(b, work, NULL);
}

/* Goes backwards through the order of issue, so that work whose call was not recorded can be placed
 * no later than the call after it. */
static void add_device_work(builder *b, uint16_t device)
{
    const dt_capture *capture = b->capture;
    int64_t next_call_ns = INT64_MAX;
    for (size_t i = capture->work.count; i-- > 0 && !b->job->failed;) {
        const dt_device_work *it = &capture->work.items[i];
        if (it->device != device || is_stray(b, it->start_ns, it->end_ns))
            continue;
        const dt_mark *call = find_call(b, it->correlation);
        dt_traced_work work = {it->start_ns, it->end_ns, .stream = it->stream};
        work.call_ns = next_call_ns = call ? call->start_ns : dt_min(next_call_ns, it->start_ns);
        work.return_ns = call ? call->end_ns : work.call_ns;
        work.traits = !call                                ? DT_LAUNCH_UNSEEN
                      : call->kind == DT_CALL_GRAPH_LAUNCH ? DT_LAUNCH_OF_GRAPH
                                                           : 0;
        if (call)
            b->is_own[call->thread] = true;
        add_launched(b, it, work);
    }
}

static void add_spans(builder *b, bool takes_any_step)
{
    const dt_capture *capture = b->capture;
    bool has_profiler_steps = false;
    for (size_t i = b->call_count; i < capture->marks.count; i++)
        has_profiler_steps |= capture->marks.items[i].role == DT_MARK_SPAN &&
                              capture->marks.items[i].kind == DT_SPAN_STEP;
    for (size_t i = b->call_count; i < capture->marks.count; i++) {
        const dt_mark *it = &capture->marks.items[i];
        const bool is_own = b->is_own[it->thread] || (takes_any_step && it->kind == DT_SPAN_STEP);
        if (!is_own || (it->role == DT_MARK_OWN_STEP && has_profiler_steps) ||
            is_stray(b, it->start_ns, it->end_ns))
            continue;
        const dt_host_span span = {it->start_ns - b->origin_ns, it->end_ns - b->origin_ns,
                                   it->number, it->kind};
        b->job->failed |= !DT_APPEND(b->rank.spans, span);
    }
}

/* Jobs on CPUs. */

static bool is_gloo(const builder *b, const dt_range *range)
{
    return dt_marks_host_collective(name_of(b, range), strlen(name_of(b, range)));
}

/* The range's only argument is the collective's input. It does not name its group. */
static dt_traced_collective describe_gloo(builder *b, const dt_range *range)
{
    enum { MAX_BITS = 48 };
    const char *known = dt_collective_name(name_of(b, range));
    const char *name = known ? known : name_of(b, range) + strlen("gloo:");
    const dt_argument_size input = dt_measure_argument(&b->capture->raw, range->detail, 0);
    const int64_t shards = strcmp(name, "all_gather") == 0 ? b->rank.world_size : 1;
    const bool has_size = input.dtype && input.elements >= 0 && shards > 0 &&
                          input.elements < (INT64_C(1) << MAX_BITS) / shards;
    const int64_t bytes = has_size ? input.elements * shards * input.dtype->item_bytes : DT_UNKNOWN;
    return (dt_traced_collective){
        bytes, DT_UNKNOWN, b->rank.world_size, dt_job_trace_text(b->job, name), DT_NONE, 0};
}

static bool range_starts_before(const void *left, const void *right)
{
    const dt_range *a = left, *b = right;
    return a->start_ns != b->start_ns ? a->start_ns < b->start_ns : a->thread < b->thread;
}

/* `ranges` are gloo's and c10d's operators, by start. A collective that had to queue for its thread
 * comes from the oldest call that is left, and any other from the latest. */
static void add_gloo_work(builder *b, const dt_range *ranges, size_t count)
{
    enum { QUEUED_NS = 200000 };
    int64_t idle_since_ns[DT_MAX_TRACED_STREAMS] = {0};
    size_t oldest = 0, latest = SIZE_MAX;
    (void)dt_capture_stream(b->capture, 0, DT_UNKNOWN); /* the first is for compute */
    for (size_t i = 0; i < count; i++) {
        const dt_range *it = &ranges[i];
        if (!is_gloo(b, it)) {
            latest = i;
            continue;
        }
        const uint8_t stream = dt_capture_stream(b->capture, 0, it->thread);
        while (oldest < i && is_gloo(b, &ranges[oldest]))
            oldest++;
        const bool has_queued =
            oldest < i && idle_since_ns[stream] && it->start_ns - idle_since_ns[stream] < QUEUED_NS;
        const size_t call = has_queued ? oldest : latest == SIZE_MAX ? i : latest;
        oldest = call + 1 > oldest ? call + 1 : oldest;
        idle_since_ns[stream] = it->end_ns;
        const dt_traced_collective collective = describe_gloo(b, it);
        add_work(b,
                 (dt_traced_work){it->start_ns, it->end_ns, ranges[call].start_ns,
                                  ranges[call].start_ns, .stream = stream},
                 &collective);
    }
}

/* A loader that runs in the training process has operators of its own. */
static bool is_loading(const builder *b, const dt_range *range, size_t *next)
{
    const dt_host_span *spans = b->rank.spans.items;
    while (*next < b->rank.spans.count && (spans[*next].kind != DT_SPAN_LOADER ||
                                           spans[*next].end_ns <= range->start_ns - b->origin_ns))
        ++*next;
    return *next < b->rank.spans.count && spans[*next].start_ns <= range->start_ns - b->origin_ns;
}

/* An operator of c10d only starts a collective, or waits for one. */
static void add_host_work(builder *b)
{
    const dt_capture *capture = b->capture;
    DT_VECTOR(dt_range) communication = {0};
    int64_t covered_ns = 0;
    size_t next_span = 0;
    for (uint32_t i = 0; i < capture->ranges.count && !b->job->failed; i++) {
        const dt_range *it = &capture->ranges.items[i];
        if (i == 0 || it->thread != it[-1].thread) {
            covered_ns = INT64_MIN;
            next_span = 0;
        }
        const char *name = name_of(b, it);
        if (is_stray(b, it->start_ns, it->end_ns))
            continue;
        if (is_gloo(b, it) || strncmp(name, "c10d::", strlen("c10d::")) == 0)
            b->job->failed |= !DT_APPEND(communication, *it);
        if (is_gloo(b, it))
            covered_ns = dt_max(covered_ns, it->end_ns);
        if (it->kind != DT_RANGE_OPERATOR || it->start_ns < covered_ns || strstr(name, "c10d") ||
            is_loading(b, it, &next_span))
            continue;
        covered_ns = it->end_ns;
        add_work(b,
                 (dt_traced_work){it->start_ns, it->end_ns, it->start_ns, it->start_ns,
                                  .detail = add_kernel(b, name, i)},
                 NULL);
    }
    dt_sort_in_place(communication.items, communication.count, sizeof(dt_range),
                     range_starts_before);
    add_gloo_work(b, communication.items, communication.count);
    free(communication.items);
}

/* Whole ranks. */

static bool is_one_process(const dt_capture *capture)
{
    for (size_t i = 1; i < capture->devices.count; i++)
        if (capture->devices.items[i].process != capture->devices.items[0].process)
            return false;
    return true;
}

static void add_rank(builder *b, uint16_t device, const char *path)
{
    const dt_capture *capture = b->capture;
    const dt_recording recording = b->batch->recordings.items[device];
    b->rank = (dt_rank_trace){recording.rank, recording.world_size,
                              .is_on_host = capture->work.count == 0};
    b->rank.has_python_calls = capture->has_python_calls;
    b->rank.path = dt_job_trace_text(b->job, path);
    b->rank.device = b->rank.is_on_host ? DT_NONE : text_of(b, b->batch, recording.device);
    memset(b->is_own, b->rank.is_on_host, capture->threads.count);
    size_t count = 0;
    for (size_t i = 0; i < capture->work.count; i++)
        count += capture->work.items[i].device == device;
    b->rank.work.items = calloc(count + 1, sizeof(dt_traced_work)); /* with no room to spare */
    b->rank.work.capacity = b->rank.work.items ? count + 1 : 0;

    add_device_work(b, device);
    add_spans(b, is_one_process(capture));
    if (b->rank.is_on_host)
        add_host_work(b);
    b->job->failed = b->job->failed || !dt_rank_trace_order(&b->rank);
    if (b->rank.work.count > 0 && !b->job->failed && DT_APPEND(b->job->ranks, b->rank))
        return;
    b->job->failed |= b->rank.work.count > 0;
    dt_rank_trace_free(&b->rank);
}

static void warn(const dt_import_request *request, bool is_due, const char *text)
{
    if (is_due && request->warn)
        request->warn(request->context, text);
}

/* Then the job ran on a GPU, and its operators must not pass for compute. */
static bool lacks_launched_kernels(const dt_capture *capture)
{
    for (size_t i = 0; i < capture->marks.count && capture->work.count == 0; i++)
        if (capture->marks.items[i].role == DT_MARK_CALL &&
            capture->marks.items[i].kind >= DT_CALL_LAUNCH)
            return true;
    return false;
}

dt_status dt_capture_add_to_job(dt_capture *capture, const dt_import_request *request,
                                dt_batch *batch, dt_error *err)
{
    if (lacks_launched_kernels(capture))
        return DT_BAD_INPUT(
            err,
            "kernels were launched, but none was recorded; the profiler could not trace the GPU");
    builder b = {
        .capture = capture,
        .batch = batch,
        .job = request->job,
        .operators = calloc(capture->raw.signatures.count + 1, sizeof *b.operators),
        .is_counted = calloc(capture->ranges.count + 1, sizeof *b.is_counted),
        .is_own = calloc((size_t)capture->threads.count + 1, sizeof *b.is_own),
    };
    b.job->failed |= !b.operators || !b.is_counted || !b.is_own;
    if (capture->work.count > 0)
        b.origin_ns = capture->work.items[capture->work.count / 2].start_ns;
    else if (capture->ranges.count > 0)
        b.origin_ns = capture->ranges.items[capture->ranges.count / 2].start_ns;
    dt_sort_in_place(capture->marks.items, capture->marks.count, sizeof(dt_mark),
                     mark_comes_before);
    while (b.call_count < capture->marks.count &&
           capture->marks.items[b.call_count].role == DT_MARK_CALL)
        b.call_count++;
    dt_sort_in_place(batch->collectives.items, batch->collectives.count,
                     sizeof(dt_collective_sample), sample_comes_before);
    for (uint16_t device = 0; device < batch->recordings.count && !b.job->failed; device++)
        add_rank(&b, device, request->path);
    free(b.operators);
    free(b.is_counted);
    free(b.is_own);

    bool has_gloo = false;
    for (size_t i = 0; i < capture->ranges.count && capture->work.count > 0; i++)
        has_gloo |= is_gloo(&b, &capture->ranges.items[i]);
    warn(request, has_gloo, "beside a GPU's work, gloo's collectives count as the host's time");
    warn(request, capture->has_python_calls,
         "Python's calls were traced (with_stack), which slows the host");
    warn(request, b.has_strays, "events more than 27 hours away from the others are left out");
    warn(request, capture->has_excess_streams, "a device's streams after the 255th count as one");
    return b.job->failed ? DT_NO_MEMORY(err) : dt_batch_status(batch, err);
}
