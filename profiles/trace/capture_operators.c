/* Sums each operator call's work into a sample. Ranges are visited from last to first, so that a
 * range comes after all those inside it, and the capture shrinks while the batch grows. */
#include "core/base/number.h"
#include "core/base/sort_in_place.h"
#include "profiles/trace/capture_steps.h"

#include <stdlib.h>

enum { RELEASE_EVERY = 64 * 1024, MAX_MARKS_AROUND_LAUNCH = 16 };

/* The work found so far inside a range. */
typedef struct {
    uint32_t range;
    int32_t device; /* or DT_UNKNOWN */
    int64_t start_ns, time_ns, own_ns, overlap_ns;
    int64_t own_compute_ns; /* without fills and copies */
    dt_text inner_name;     /* of the last operator with work directly inside it */
    bool is_spoiled;        /* the time is not the whole call's, or not one device's */
} tally;

typedef struct {
    dt_capture *capture;
    dt_batch *batch;
    dt_trace_summary *summary;
    uint32_t *signatures; /* for each raw one: 1 + its number in the batch, or 0 */
    dt_text *names;       /* for each raw text: its canonical name in the batch, or 0 */
    dt_names total_keys;  /* numbered as the batch's kernel totals */
    DT_VECTOR(tally) open;
    bool saw_call, saw_shapes;
} emitter;

static bool is_call(const dt_range *range)
{
    return range->kind == DT_RANGE_OPERATOR || range->kind == DT_RANGE_WRAPPER;
}

static dt_text name_of(emitter *e, const dt_range *range)
{
    dt_text raw = e->capture->raw.signatures.items[range->detail].name;
    if (!e->names[raw])
        e->names[raw] = dt_canonical_name(&e->capture->raw, raw, e->batch);
    return e->names[raw];
}

/* Steps out of the ranges that only describe a collective. */
static uint32_t call_around(const dt_range *ranges, uint32_t range)
{
    for (int i = 0; i < MAX_MARKS_AROUND_LAUNCH && range != DT_NONE; i++) {
        if (is_call(&ranges[range]))
            return range;
        range = ranges[range].parent;
    }
    return DT_NONE;
}

static void add_to_total(emitter *e, const dt_device_work *work)
{
    dt_text launched_by = 0;
    if (work->range == DT_NONE)
        e->summary->unattributed_kernels++;
    else
        launched_by = name_of(e, &e->capture->ranges.items[work->range]);
    if (work->kind == DT_WORK_NCCL &&
        dt_capture_kernel_kind(e->capture, work->name) == DT_WORK_COMPUTE)
        launched_by = dt_batch_text(e->batch, DT_COLLECTIVE_LAUNCHER);

    const uint32_t parts[] = {work->device, work->name, launched_by};
    char key[DT_COUNT(parts) * 8];
    for (size_t i = 0; i < sizeof key; i++)
        key[i] = (char)('a' + (parts[i / 8] >> i % 8 * 4 & 15));
    uint32_t number = dt_names_add(&e->total_keys, key, sizeof key);
    e->batch->failed |= number == DT_NONE;
    if (number == e->batch->kernels.count) {
        const char *name = dt_batch_spell(&e->capture->raw, work->name);
        dt_kernel_total total = {.recording = work->device,
                                 .name = dt_batch_text(e->batch, name ? name : "unnamed"),
                                 .launched_by = launched_by};
        dt_batch_add_kernel(e->batch, &total);
    }
    if (e->batch->failed)
        return;
    dt_kernel_total *total = &e->batch->kernels.items[number];
    total->calls++;
    total->empty_calls += dt_work_ns(work) == 0;
    total->total_ns += dt_work_ns(work);
}

/* Totals every kernel, and keeps only the work that counts in an operator's time. */
static void total_kernels(emitter *e)
{
    dt_capture *capture = e->capture;
    size_t kept = 0;
    for (size_t i = 0; i < capture->work.count; i++) {
        dt_device_work work = capture->work.items[i];
        work.range = call_around(capture->ranges.items, work.range);
        if (dt_work_is_kernel(&work))
            add_to_total(e, &work);
        e->summary->compute_ns += work.kind == DT_WORK_COMPUTE ? dt_work_ns(&work) : 0;
        if (work.range != DT_NONE && (work.kind == DT_WORK_COMPUTE || work.kind == DT_WORK_MEMORY))
            capture->work.items[kept++] = work;
    }
    capture->work.count = kept;
    e->summary->uncosted_ns = e->summary->compute_ns;
}

static tally empty_tally(uint32_t range)
{
    return (tally){.range = range, .device = DT_UNKNOWN, .start_ns = INT64_MAX};
}

static void absorb(tally *sum, const tally *part)
{
    sum->is_spoiled |= part->is_spoiled;
    if (part->device == DT_UNKNOWN)
        return;
    sum->is_spoiled |= sum->device != DT_UNKNOWN && sum->device != part->device;
    sum->device = part->device;
    sum->start_ns = dt_min(sum->start_ns, part->start_ns);
    sum->time_ns += part->time_ns;
    sum->overlap_ns += part->overlap_ns;
}

static void take_own_work(dt_capture *capture, tally *sum)
{
    for (; capture->work.count > 0; capture->work.count--) {
        const dt_device_work *work = &capture->work.items[capture->work.count - 1];
        if (work->range != sum->range)
            break;
        absorb(sum, &(tally){.device = work->device,
                             .start_ns = work->start_ns,
                             .time_ns = dt_work_ns(work),
                             .overlap_ns = dt_work_overlap_ns(work),
                             .is_spoiled = dt_work_ns(work) == 0});
        sum->own_ns += dt_work_ns(work);
        sum->own_compute_ns += work->kind == DT_WORK_COMPUTE ? dt_work_ns(work) : 0;
    }
}

static void add_sample(emitter *e, const dt_range *range, const tally *sum)
{
    const dt_batch *raw = &e->capture->raw;
    if (!e->signatures[range->detail])
        e->signatures[range->detail] = 1 + dt_canonical_signature(raw, range->detail, e->batch);
    dt_operator_sample sample = {
        .start_ns = e->capture->base_ns + sum->start_ns,
        .time_ns = sum->time_ns,
        .own_ns = sum->own_ns,
        .recording = (uint32_t)sum->device,
        .signature = e->signatures[range->detail] - 1,
        .beside_communication = dt_ran_beside(sum->overlap_ns, sum->time_ns),
    };
    e->summary->uncosted_ns -= sum->own_compute_ns;
    (void)DT_RESERVE_NEXT(e->batch->operators);
    dt_batch_add_operator(e->batch, &sample);
}

static void finish_call(emitter *e, const dt_range *range, tally *sum)
{
    e->saw_call = true;
    e->saw_shapes |= e->capture->raw.signatures.items[range->detail].shapes != 0;
    /* Autocast and tensor subclasses call an operator again, with the arguments that really ran. */
    bool is_outer_call = range->kind == DT_RANGE_WRAPPER || sum->inner_name == name_of(e, range);
    if (!sum->is_spoiled && sum->time_ns <= DT_MAX_SAMPLE_NS && (sum->own_ns || !is_outer_call))
        add_sample(e, range, sum);
    if (range->kind == DT_RANGE_OPERATOR)
        sum->inner_name = name_of(e, range);
}

static void pass_to_parent(emitter *e, uint32_t parent, const tally *sum)
{
    if (e->open.count == 0 || e->open.items[e->open.count - 1].range != parent) {
        if (!DT_APPEND(e->open, empty_tally(parent))) {
            e->batch->failed = true;
            return;
        }
    }
    tally *outer = &e->open.items[e->open.count - 1];
    absorb(outer, sum);
    if (!outer->inner_name)
        outer->inner_name = sum->inner_name;
}

static void visit(emitter *e, uint32_t index)
{
    const dt_range *range = &e->capture->ranges.items[index];
    bool is_open = e->open.count > 0 && e->open.items[e->open.count - 1].range == index;
    tally sum = is_open ? e->open.items[--e->open.count] : empty_tally(index);
    sum.is_spoiled |= range->is_incomplete;
    take_own_work(e->capture, &sum);
    if (is_call(range) && sum.time_ns > 0)
        finish_call(e, range, &sum);
    if (range->parent != DT_NONE && (sum.time_ns > 0 || sum.is_spoiled))
        pass_to_parent(e, range->parent, &sum);
}

static void *shrink(void *items, size_t *capacity, size_t count, size_t item_size)
{
    void *smaller = count < *capacity ? realloc(items, (count + 1) * item_size) : NULL;
    if (!smaller)
        return items;
    *capacity = count + 1;
    return smaller;
}

static bool range_is_before(const void *a, const void *b)
{
    return ((const dt_device_work *)a)->range < ((const dt_device_work *)b)->range;
}

static void visit_all(emitter *e)
{
    dt_capture *c = e->capture;
    dt_sort_in_place(c->work.items, c->work.count, sizeof *c->work.items, range_is_before);
    while (c->ranges.count > 0 && !e->batch->failed) {
        visit(e, (uint32_t)--c->ranges.count);
        if (c->ranges.count % RELEASE_EVERY == 0) {
            c->ranges.items =
                shrink(c->ranges.items, &c->ranges.capacity, c->ranges.count, sizeof(dt_range));
            c->work.items =
                shrink(c->work.items, &c->work.capacity, c->work.count, sizeof(dt_device_work));
        }
    }
    dt_operator_sample *samples = e->batch->operators.items;
    for (size_t low = 0, high = e->batch->operators.count; low + 1 < high; low++, high--) {
        dt_operator_sample held = samples[low];
        samples[low] = samples[high - 1];
        samples[high - 1] = held;
    }
}

void dt_capture_emit_operators(dt_capture *capture, dt_batch *batch, dt_trace_summary *summary)
{
    emitter e = {.capture = capture, .batch = batch, .summary = summary};
    e.signatures = calloc(capture->raw.signatures.count + 1, sizeof *e.signatures);
    e.names = calloc((size_t)capture->raw.texts.count + 1, sizeof *e.names);
    if (e.signatures && e.names) {
        total_kernels(&e);
        visit_all(&e);
        summary->lacks_shapes = e.saw_call && !e.saw_shapes;
    } else {
        batch->failed = true;
    }
    free(e.signatures);
    free(e.names);
    free(e.open.items);
    dt_names_free(&e.total_keys);
}
