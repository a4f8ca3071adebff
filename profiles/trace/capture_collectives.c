/* Turns NCCL's kernels into collective samples. A kernel says little about itself and its name
 * misleads, so what it did is gathered from its arguments and from the ranges around its launch. */
#include "core/base/number.h"
#include "core/base/sort_in_place.h"
#include "profiles/trace/capture_steps.h"
#include "profiles/trace/nvtx.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_RANGES_ASKED = 8,
    MAX_RANGES_IN_BATCH = 256,
    MAX_GROUP_RANKS = 1 << 20,
    MAX_STREAMS = 256
};
#define MAX_MESSAGE_BYTES (INT64_C(1) << 50)

/* One call of a collective. */
typedef struct {
    dt_traced_message message; /* its `name` and `dtype` are in the two fields below */
    const char *name;
    const dt_dtype *dtype;
    int64_t item_bytes; /* or 0 */
    uint32_t range;     /* the innermost that describes it, or DT_NONE */
} call;

/* Where a group's ranks are. */
typedef struct {
    int64_t first_rank, hosts; /* or DT_UNKNOWN */
    bool is_worked_out;
} placement;

/* Traces before 2024 name no groups, but there each group has a stream of its own. */
typedef struct {
    int64_t stream, ranks;
    uint16_t device;
} group_stream;

typedef struct {
    const dt_capture *capture;
    const dt_import_hints *hints;
    dt_batch *batch;
    placement *placements; /* for each raw text, as a list of members */
    group_stream streams[MAX_STREAMS];
    size_t stream_count;
} emitter;

static void fill(int64_t *known, int64_t offered)
{
    if (*known < 0)
        *known = offered;
}

static int64_t times(int64_t a, int64_t b)
{
    return a >= 0 && b > 0 && a <= MAX_MESSAGE_BYTES / b ? a * b : DT_UNKNOWN;
}

static bool is(const char *name, const char *word)
{
    return name && strcmp(name, word) == 0;
}

/* NCCL sees an all-to-all as sends and receives; the caller knows better. */
static void offer_name(call *c, const char *written)
{
    if (!written)
        return;
    const char *known = dt_collective_name(written);
    const char *colon = strrchr(written, ':');
    if (known && (!c->name || !dt_collective_name(c->name) || is(c->name, "send_recv")))
        c->name = known;
    else if (!c->name)
        c->name = colon && colon[1] ? colon + 1 : written;
}

static void offer_counts(call *c, int64_t in_count, int64_t out_count, int64_t item_bytes)
{
    if (c->item_bytes || !item_bytes || (in_count < 0 && out_count < 0))
        return;
    c->message.in_count = in_count;
    c->message.out_count = out_count;
    c->item_bytes = item_bytes;
}

static void offer_message(const dt_batch *raw, const dt_traced_message *message, call *c)
{
    offer_name(c, dt_batch_spell(raw, message->name));
    const char *type = dt_batch_spell(raw, message->dtype);
    const dt_dtype *dtype = type ? dt_dtype_find_alias(type) : NULL;
    c->dtype = c->dtype ? c->dtype : dtype;
    offer_counts(c, message->in_count, message->out_count,
                 dtype ? dtype->item_bytes : is(type, DT_BYTE_COUNT));
    if (message->ranks > 0 && message->ranks <= MAX_GROUP_RANKS)
        fill(&c->message.ranks, message->ranks);
    fill(&c->message.hosts, message->hosts);
    fill(&c->message.sequence, message->sequence);
    fill(&c->message.stream, message->stream);
    c->message.group = c->message.group ? c->message.group : message->group;
    c->message.members = c->message.members ? c->message.members : message->members;
}

/* The only argument of a range such as nccl:all_reduce is the collective's input. */
static void offer_annotation(const dt_batch *raw, uint32_t signature, call *c)
{
    offer_name(c, dt_batch_spell(raw, raw->signatures.items[signature].name));
    dt_argument_size input = dt_measure_argument(raw, signature, 0);
    c->dtype = c->dtype ? c->dtype : input.dtype;
    offer_counts(c, input.elements, DT_UNKNOWN, input.dtype ? input.dtype->item_bytes : 0);
}

/* Two of c10d's operators take a shard and the whole, which tells the size of the group. */
static void offer_operator(const dt_batch *raw, uint32_t signature, call *c)
{
    const char *name = dt_batch_spell(raw, raw->signatures.items[signature].name);
    if (strncmp(name, "c10d::", strlen("c10d::")) != 0)
        return;
    offer_name(c, name);
    if (c->message.ranks > 0 ||
        (!is(name, "c10d::_allgather_base_") && !is(name, "c10d::_reduce_scatter_base_")))
        return;
    int64_t output = dt_measure_argument(raw, signature, 0).elements;
    int64_t input = dt_measure_argument(raw, signature, 1).elements;
    int64_t shard = dt_min(input, output), whole = dt_max(input, output);
    if (shard > 0 && whole % shard == 0 && whole / shard <= MAX_GROUP_RANKS)
        c->message.ranks = whole / shard;
}

/* Some builds of NCCL run every collective in a kernel named SendRecv or Generic, so only other
 * kernel names can be believed. */
static void offer_kernel_name(const char *kernel, call *c)
{
    const char *underscore = kernel ? strchr(kernel, '_') : NULL;
    char word[16] = "";
    (void)snprintf(word, sizeof word, "%s", underscore ? underscore : "");
    const char *known = dt_collective_name(word);
    if (known && !is(known, "send_recv") && !is(c->name, "send_recv"))
        offer_name(c, known);
}

/* batch_isend_irecv() records each send and receive, and launches them all afterwards under the
 * name "coalesced". They are the calls since the thread's last collective. */
static void offer_batched_calls(const dt_capture *capture, call *c)
{
    const dt_range *ranges = capture->ranges.items;
    dt_nccl_calls calls = {0};
    call last = {0};
    for (uint32_t at = c->range; at-- > 0 && ranges[at].thread == ranges[c->range].thread &&
                                 ranges[at].kind != DT_RANGE_COLLECTIVE;) {
        if (c->range - at > MAX_RANGES_IN_BATCH)
            break;
        call one = {.message = dt_message_blank()};
        if (ranges[at].kind == DT_RANGE_MESSAGE)
            offer_message(&capture->raw, &capture->messages.items[ranges[at].detail], &one);
        if (!is(one.name, "send") && !is(one.name, "recv"))
            continue;
        const int64_t count = dt_max(one.message.in_count, one.message.out_count);
        dt_nccl_calls_add(&calls, one.name, one.message.group, times(count, one.item_bytes));
        last = one;
    }
    if (!calls.name || calls.is_mixed)
        return;
    const int64_t bytes = is(calls.name, "recv") ? calls.received_bytes : calls.sent_bytes;
    *c = (call){last.message, calls.name, last.dtype, 1, c->range};
    c->message.in_count = c->message.out_count = calls.lacks_bytes ? DT_UNKNOWN : bytes;
}

/* False for other work, and for a kernel from before the recording of which nothing is known. */
static bool describe(const dt_capture *capture, const dt_device_work *work, call *c)
{
    if (work->kind != DT_WORK_NCCL)
        return false;
    const dt_batch *raw = &capture->raw;
    *c = (call){.message = dt_message_blank(), .range = DT_NONE};
    if (work->message < capture->messages.count)
        offer_message(raw, &capture->messages.items[work->message], c);
    uint32_t at = work->range;
    for (int i = 0; i < MAX_RANGES_ASKED && at != DT_NONE; i++) {
        const dt_range *range = &capture->ranges.items[at];
        if (range->kind == DT_RANGE_MESSAGE) {
            offer_message(raw, &capture->messages.items[range->detail], c);
        } else if (range->kind == DT_RANGE_COLLECTIVE) {
            offer_annotation(raw, range->detail, c);
        } else {
            offer_operator(raw, range->detail, c);
            break;
        }
        c->range = c->range == DT_NONE ? at : c->range;
        at = range->parent;
    }
    if (is(c->name, "coalesced") && c->range != DT_NONE)
        offer_batched_calls(capture, c);
    if (!c->name && work->correlation == DT_UNKNOWN)
        return false;
    offer_kernel_name(dt_batch_spell(raw, work->name), c);
    return true;
}

static group_stream *find_stream(emitter *e, uint16_t device, int64_t stream)
{
    for (size_t i = 0; i < e->stream_count; i++)
        if (e->streams[i].device == device && e->streams[i].stream == stream)
            return &e->streams[i];
    if (e->stream_count == MAX_STREAMS)
        return NULL;
    e->streams[e->stream_count] = (group_stream){stream, DT_UNKNOWN, device};
    return &e->streams[e->stream_count++];
}

/* False if streams do not stand for groups in this trace. */
static bool survey_streams(emitter *e)
{
    for (size_t i = 0; i < e->capture->work.count; i++) {
        const dt_device_work *work = &e->capture->work.items[i];
        call c;
        if (!describe(e->capture, work, &c))
            continue;
        if (c.message.group || c.message.stream == DT_UNKNOWN)
            return false;
        group_stream *stream = find_stream(e, work->device, c.message.stream);
        if (stream && c.message.ranks > 0) /* 0 marks a stream that groups of two sizes share */
            stream->ranks = stream->ranks == DT_UNKNOWN || stream->ranks == c.message.ranks
                                ? c.message.ranks
                                : 0;
    }
    return true;
}

static void infer_ranks(emitter *e, uint16_t device, int64_t world_size, call *c)
{
    const group_stream *stream = e->stream_count ? find_stream(e, device, c->message.stream) : NULL;
    if (stream && stream->ranks > 0)
        fill(&c->message.ranks, stream->ranks);
    if (e->hints->ranks > 0 && e->hints->ranks <= MAX_GROUP_RANKS)
        fill(&c->message.ranks, e->hints->ranks);
    /* A job that uses one group only, and marks its calls, uses the default one. */
    if (stream && e->stream_count == 1 && stream->ranks != 0 && c->range != DT_NONE &&
        world_size > 0 && world_size <= MAX_GROUP_RANKS)
        fill(&c->message.ranks, world_size);
}

static int64_t ranks_per_host(const emitter *e, int64_t world_size)
{
    if (e->hints->ranks_per_host > 0)
        return e->hints->ranks_per_host;
    int64_t ranks = e->hints->ranks > 0 ? e->hints->ranks : world_size;
    if (e->hints->hosts > 0 && ranks > 0)
        return (ranks - 1) / e->hints->hosts + 1;
    return e->capture->ranks_per_host;
}

/* Reads `count` ranks. PyTorch shortens a long list with "...", which can be undone if the ranks
 * are evenly spaced. */
static bool read_members(const char *text, int64_t count, int64_t *members)
{
    const char *dots = strstr(text, "...");
    int64_t found = 0;
    for (char *end = NULL; *(text += strcspn(text, "0123456789")); text = end) {
        int64_t rank = strtoll(text, &end, 10);
        if (found == count || rank > INT32_MAX)
            return false;
        if (dots && text > dots) {
            int64_t step = found >= 2 ? members[1] - members[0] : 0;
            bool is_even = step > 0 && rank == members[0] + (count - 1) * step;
            for (int64_t i = 0; i < count && is_even; i++) {
                is_even = i >= found || members[i] == members[0] + i * step;
                members[i] = members[0] + i * step;
            }
            return is_even;
        }
        members[found++] = rank;
    }
    return found == count;
}

static bool is_lower(const void *a, const void *b)
{
    return *(const int64_t *)a < *(const int64_t *)b;
}

static placement place_members(emitter *e, const char *text, int64_t count, int64_t per_host)
{
    placement place = {DT_UNKNOWN, DT_UNKNOWN, true};
    const char *digits = text + strcspn(text, "0123456789");
    if (*digits)
        place.first_rank = strtoll(digits, NULL, 10);
    int64_t *members = count > 0 && per_host > 0 ? malloc((size_t)count * sizeof *members) : NULL;
    e->batch->failed |= count > 0 && per_host > 0 && !members;
    if (members && read_members(text, count, members)) {
        dt_sort_in_place(members, (size_t)count, sizeof *members, is_lower);
        place.hosts = 1;
        for (int64_t i = 1; i < count; i++)
            place.hosts += members[i] / per_host != members[i - 1] / per_host;
    }
    free(members);
    return place;
}

static placement place_group(emitter *e, const dt_traced_message *message, int64_t world_size)
{
    int64_t per_host = ranks_per_host(e, world_size);
    placement place = {DT_UNKNOWN, DT_UNKNOWN, true};
    if (world_size > 0 && message->ranks == world_size) {
        place.first_rank = 0;
        place.hosts = per_host > 0 ? (world_size - 1) / per_host + 1 : DT_UNKNOWN;
    } else if (message->members) {
        placement *known = &e->placements[message->members];
        if (!known->is_worked_out)
            *known = place_members(e, dt_batch_spell(&e->capture->raw, message->members),
                                   message->ranks, per_host);
        place = *known;
    }
    if (message->ranks == 1 || (per_host > 0 && world_size > 0 && world_size <= per_host))
        place.hosts = 1;
    if (message->hosts > 0)
        place.hosts = message->hosts;
    if (e->hints->hosts > 0 && message->ranks == e->hints->ranks)
        fill(&place.hosts, e->hints->hosts);
    if (message->ranks > 0)
        place.hosts = dt_min(place.hosts, message->ranks);
    return place;
}

/* Groups that were split off together may share a name, but not their first rank. */
static dt_text group_text(emitter *e, const dt_traced_message *message, int64_t world_size,
                          int64_t first_rank)
{
    const char *name = dt_batch_spell(&e->capture->raw, message->group);
    if (!name)
        return world_size > 0 && message->ranks == world_size ? dt_batch_text(e->batch, "world")
                                                              : 0;
    if (!message->members || first_rank <= 0)
        return dt_batch_text(e->batch, name);
    char text[256];
    (void)snprintf(text, sizeof text, "%.200s from rank %" PRId64, name, first_rank);
    return dt_batch_text(e->batch, text);
}

static int64_t whole_buffer_bytes(const call *c)
{
    const dt_traced_message *m = &c->message;
    int64_t count = m->in_count;
    if (!c->name || !dt_collective_name(c->name))
        return DT_UNKNOWN;
    if (is(c->name, "all_gather") || is(c->name, "gather"))
        count = m->out_count > m->in_count ? m->out_count : times(m->in_count, m->ranks);
    else if (is(c->name, "recv"))
        count = dt_max(m->in_count, m->out_count);
    else if (is(c->name, "scatter") || m->in_count == DT_UNKNOWN)
        count = times(m->out_count, m->ranks);
    return times(count, c->item_bytes);
}

static dt_collective_sample sample_of(emitter *e, const dt_device_work *work, call *c)
{
    int64_t world_size = e->batch->recordings.items[work->device].world_size;
    infer_ranks(e, work->device, world_size, c);
    placement place = place_group(e, &c->message, world_size);
    dt_collective_sample sample = {
        .start_ns = e->capture->base_ns + work->start_ns,
        .bytes = whole_buffer_bytes(c),
        .sequence = c->message.sequence,
        .ranks = (int32_t)c->message.ranks,
        .hosts = (int32_t)dt_min(place.hosts, MAX_GROUP_RANKS),
        .recording = work->device,
        .collective = dt_batch_text(e->batch, c->name ? c->name : "unknown"),
        .dtype = dt_batch_text(e->batch, c->dtype ? c->dtype->name : NULL),
        .group = group_text(e, &c->message, world_size, place.first_rank),
    };
    if ((is(c->name, "send") || is(c->name, "recv")) && sample.ranks != 2) {
        sample.ranks = 2;
        sample.hosts = sample.hosts == 1 ? 1 : DT_UNKNOWN;
        sample.sequence = DT_UNKNOWN;
    }
    return sample;
}

/* Adds the call that starts with the kernel at `index`, and returns the index past it. */
static size_t add_call(emitter *e, size_t index, call *c)
{
    const dt_capture *capture = e->capture;
    const dt_device_work *first = &capture->work.items[index];
    dt_collective_sample sample = sample_of(e, first, c);
    bool is_spoiled = c->range != DT_NONE && capture->ranges.items[c->range].is_incomplete;
    int64_t overlap_ns = 0;
    for (const dt_device_work *work = first; index < capture->work.count; index++, work++) {
        if (work != first &&
            (c->range == DT_NONE || work->range != first->range || work->device != first->device))
            break;
        if (work->kind != first->kind)
            continue;
        is_spoiled |= dt_work_ns(work) == 0;
        sample.time_ns += dt_work_ns(work);
        overlap_ns += dt_work_overlap_ns(work);
    }
    sample.beside_compute = dt_ran_beside(overlap_ns, sample.time_ns);
    (void)DT_RESERVE_NEXT(e->batch->collectives);
    if (!is_spoiled && sample.time_ns <= DT_MAX_SAMPLE_NS)
        dt_batch_add_collective(e->batch, &sample);
    return index;
}

void dt_capture_emit_collectives(dt_capture *capture, const dt_import_hints *hints, dt_batch *batch)
{
    emitter e = {.capture = capture, .hints = hints, .batch = batch};
    e.placements = calloc((size_t)capture->raw.texts.count + 1, sizeof *e.placements);
    batch->failed |= !e.placements;
    if (!survey_streams(&e))
        e.stream_count = 0;
    for (size_t i = 0; i < capture->work.count && !batch->failed;) {
        call c;
        i = describe(capture, &capture->work.items[i], &c) ? add_call(&e, i, &c) : i + 1;
    }
    free(e.placements);
}
