#include "profiles/import/cupti_ranges.h"

#include "core/base/statistics.h"
#include "profiles/trace/nvtx.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_OPEN_RANGES = 4096, MAX_COMMUNICATORS = 4096 };

typedef struct {
    dt_range range;
    dt_mark mark;
    uint64_t domain;
    bool is_nccl_call;
} open_range;

typedef struct dt_nvtx_thread {
    DT_VECTOR(open_range) open;
    dt_nccl_calls calls;
} nvtx_thread;

static nvtx_thread *find_thread(dt_nvtx_pairing *p, uint16_t number)
{
    while (p->threads.count <= number)
        if (!DT_APPEND(p->threads, (nvtx_thread){0})) {
            p->capture->raw.failed = true;
            return NULL;
        }
    return &p->threads.items[number];
}

static int64_t payload_value(const dt_cupti_record *record, int field, int64_t most)
{
    uint64_t value = record->numbers[field];
    return value > 0 && value <= (uint64_t)most ? (int64_t)value - 1 : DT_UNKNOWN;
}

static dt_nccl_communicator *find_communicator(const dt_nvtx_pairing *p, uint64_t hash)
{
    for (size_t k = 0; k < p->communicators.count; k++)
        if (p->communicators.items[k].hash == hash)
            return &p->communicators.items[k];
    return NULL;
}

/* The calls that create a communicator say so on their pop, and those that end it on their push. */
static void note_communicator(dt_nvtx_pairing *p, const dt_cupti_record *record)
{
    const dt_nccl_communicator it = {record->numbers[DT_NVTX_COMMUNICATOR],
                                     payload_value(record, DT_NVTX_RANKS, INT32_MAX),
                                     payload_value(record, DT_NVTX_RANK, INT32_MAX),
                                     payload_value(record, DT_NVTX_DEVICE, INT32_MAX)};
    if (it.rank < 0 || it.rank >= it.ranks || !it.hash || find_communicator(p, it.hash) ||
        p->communicators.count == MAX_COMMUNICATORS)
        return;
    p->capture->raw.failed |= !DT_APPEND(p->communicators, it);
}

void dt_nvtx_push(dt_nvtx_pairing *pairing, uint16_t thread, const dt_cupti_record *record)
{
    nvtx_thread *it = find_thread(pairing, thread);
    if (!it)
        return;
    /* A program that never pops is no reason to refuse its file, so the oldest half goes. */
    if (it->open.count == MAX_OPEN_RANGES) {
        it->open.count /= 2;
        memcpy(it->open.items, it->open.items + it->open.count,
               it->open.count * sizeof(open_range));
    }
    if (!DT_RESERVE(it->open.items, it->open.capacity, it->open.count + 1)) {
        pairing->capture->raw.failed = true;
        return;
    }
    open_range *added = &it->open.items[it->open.count++];
    const char *label = record->text;
    *added = (open_range){
        .range = {.start_ns = (int64_t)record->numbers[DT_NVTX_TIME], .thread = thread},
        .mark = dt_mark_of_label((dt_chunk){label, strlen(label)}),
        .domain = record->numbers[DT_NVTX_DOMAIN],
        .is_nccl_call = strncmp(label, "nccl", 4) == 0 && label[4] >= 'A' && label[4] <= 'Z',
    };
    note_communicator(pairing, record);
    dt_batch *raw = &pairing->capture->raw;
    if (added->is_nccl_call)
        dt_nccl_calls_add(&it->calls, label + strlen("nccl"),
                          dt_nccl_name_communicator(raw, record->numbers[DT_NVTX_COMMUNICATOR]),
                          payload_value(record, DT_NVTX_BYTES, DT_MAX_NCCL_CALL_BYTES));
    else
        (void)dt_nvtx_read_operator(raw, label, &added->range);
}

/* Each domain has a stack of its own. A pop finds none if its push came before CUDA started. */
void dt_nvtx_pop(dt_nvtx_pairing *pairing, uint16_t thread, const dt_cupti_record *record)
{
    note_communicator(pairing, record);
    nvtx_thread *it = find_thread(pairing, thread);
    size_t above = it ? it->open.count : 0;
    while (above > 0 && it->open.items[above - 1].domain != record->numbers[DT_NVTX_DOMAIN])
        above--;
    if (above == 0)
        return;
    open_range *slot = &it->open.items[above - 1];
    open_range ended = *slot;
    memmove(slot, slot + 1, (it->open.count-- - above) * sizeof *slot);
    ended.range.end_ns = (int64_t)record->numbers[DT_NVTX_TIME];
    ended.mark.start_ns = ended.range.start_ns;
    ended.mark.end_ns = ended.range.end_ns;
    ended.mark.thread = thread;
    dt_capture_add_mark(pairing->capture, &ended.mark);
    dt_traced_message message;
    if (ended.is_nccl_call && dt_nccl_calls_take(&it->calls, &pairing->capture->raw, &message)) {
        ended.range.kind = DT_RANGE_MESSAGE;
        ended.range.detail = dt_capture_add_message(pairing->capture, &message);
    }
    dt_capture_add_range(pairing->capture, &ended.range);
}

/* Either a call of NCCL, or the launch of one of its kernels. */
typedef struct {
    int64_t key;   /* its time; but a kernel's correlation until its launch is found */
    uint32_t item; /* a message, or a piece of work */
    enum { CALL, KERNEL, LAUNCH_IN_CALL, LAUNCH_APART } kind;
} nccl_event;

static int by_key(const void *left, const void *right)
{
    const nccl_event *a = left, *b = right;
    return a->key != b->key     ? dt_compare(a->key, b->key)
           : a->kind != b->kind ? dt_compare(a->kind, b->kind)
                                : dt_compare(a->item, b->item);
}

static int by_key_alone(const void *left, const void *right)
{
    return dt_compare(((const nccl_event *)left)->key, ((const nccl_event *)right)->key);
}

static bool is_nccl_kernel(const dt_device_work *work)
{
    return work->kind == DT_WORK_NCCL;
}

/* `events` has room for each kernel twice, and for each call. Returns the first that is in use. */
static nccl_event *list_events(const dt_capture *capture, nccl_event *events, size_t *count)
{
    size_t kernels = 0;
    for (uint32_t k = 0; k < capture->work.count; k++)
        if (is_nccl_kernel(&capture->work.items[k]))
            events[kernels++] = (nccl_event){capture->work.items[k].correlation, k, KERNEL};
    qsort(events, kernels, sizeof *events, by_key);
    nccl_event *found = events + kernels;
    for (size_t k = 0; k < capture->launches.count; k++) {
        const dt_launch *launch = &capture->launches.items[k];
        nccl_event *kernel = bsearch(&(nccl_event){.key = launch->correlation}, events, kernels,
                                     sizeof *events, by_key_alone);
        if (!kernel || kernel->kind != KERNEL || launch->kind != DT_CALL_LAUNCH)
            continue;
        kernel->kind = launch->thread == DT_UNMARKED_THREAD ? LAUNCH_APART : LAUNCH_IN_CALL;
        found[(*count)++] = (nccl_event){launch->middle_ns, kernel->item, kernel->kind};
    }
    for (size_t k = 0; k < capture->ranges.count; k++) {
        const dt_range *range = &capture->ranges.items[k];
        if (range->kind == DT_RANGE_MESSAGE && capture->messages.items[range->detail].ranks != 1)
            found[(*count)++] = (nccl_event){range->start_ns, range->detail, CALL};
    }
    qsort(found, *count, sizeof *found, by_key);
    return found;
}

/* A non-blocking communicator launches from a thread of NCCL's, after the call has returned. Such
 * launches may overtake each other, so one is given its call only if no other call is waiting. */
static void join_late_launches(dt_capture *capture)
{
    size_t room = 1, count = 0, waiting = 0;
    for (size_t k = 0; k < capture->work.count; k++)
        room += is_nccl_kernel(&capture->work.items[k]) ? 2 : 0;
    for (size_t k = 0; k < capture->ranges.count; k++)
        room += capture->ranges.items[k].kind == DT_RANGE_MESSAGE;
    nccl_event *events = calloc(room, sizeof *events);
    capture->raw.failed |= !events;
    const nccl_event *it = events ? list_events(capture, events, &count) : NULL;
    for (uint32_t only_message = DT_NONE; it && count-- > 0; it++) {
        if (it->kind == LAUNCH_APART)
            capture->work.items[it->item].message = only_message;
        only_message = it->kind == CALL && waiting == 0 ? it->item : DT_NONE;
        waiting = it->kind == CALL ? waiting + 1 : waiting - (waiting > 0);
    }
    free(events);
}

/* A non-blocking communicator tells its hash and its ranks together only when it is destroyed. */
void dt_nvtx_finish(dt_nvtx_pairing *pairing)
{
    dt_capture *capture = pairing->capture;
    for (size_t k = 0; k < capture->messages.count; k++) {
        dt_traced_message *message = &capture->messages.items[k];
        const char *group = dt_batch_spell(&capture->raw, message->group);
        const dt_nccl_communicator *known =
            group ? find_communicator(pairing, strtoull(group, NULL, 16)) : NULL;
        message->ranks = known ? known->ranks : DT_UNKNOWN;
    }
    join_late_launches(capture);
}

void dt_nvtx_free(dt_nvtx_pairing *pairing)
{
    for (size_t k = 0; k < pairing->threads.count; k++)
        free(pairing->threads.items[k].open.items);
    free(pairing->threads.items);
    free(pairing->communicators.items);
}
