/* How much of each piece of work ran beside the other kind on its device: compute beside
 * communication, and communication beside compute. */
#include "core/base/number.h"
#include "core/base/sort_in_place.h"
#include "profiles/trace/capture_steps.h"

#include <stdlib.h>

enum {
    COMPUTE = 1 << DT_WORK_COMPUTE,
    NCCL = 1 << DT_WORK_NCCL,
    COMMUNICATION = NCCL | 1 << DT_WORK_OTHER_COMMUNICATION,
    KERNELS = COMPUTE | COMMUNICATION,
};

/* One device's work, by start. */
typedef struct {
    dt_device_work *first, *end;
} timeline;

static bool is_of(const dt_device_work *work, unsigned kinds)
{
    return (kinds >> work->kind & 1) && dt_work_ns(work) > 0;
}

/* The time in which any work of these kinds runs. */
static int64_t busy_ns(timeline line, unsigned kinds)
{
    int64_t total_ns = 0, reached_ns = INT64_MIN;
    for (const dt_device_work *work = line.first; work < line.end; work++) {
        if (!is_of(work, kinds) || work->end_ns <= reached_ns)
            continue;
        total_ns += work->end_ns - dt_max(work->start_ns, reached_ns);
        reached_ns = work->end_ns;
    }
    return total_ns;
}

typedef struct {
    int64_t start_ns, end_ns;
    int64_t earlier_ns; /* the summed length of the stretches before this one */
} stretch;

/* Stretches in which some kind of work runs without a gap. */
typedef struct {
    stretch *items;
    size_t count, capacity;
} cover;

static int64_t covered_until_ns(const cover *busy, int64_t time_ns)
{
    size_t low = 0, high = busy->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (busy->items[middle].start_ns <= time_ns)
            low = middle + 1;
        else
            high = middle;
    }
    if (low == 0)
        return 0;
    const stretch *last = &busy->items[low - 1];
    return last->earlier_ns + (dt_min(time_ns, last->end_ns) - last->start_ns);
}

static bool extend(cover *busy, const dt_device_work *work)
{
    stretch *last = busy->count ? &busy->items[busy->count - 1] : NULL;
    if (last && work->start_ns <= last->end_ns) {
        last->end_ns = dt_max(last->end_ns, work->end_ns);
        return true;
    }
    int64_t earlier_ns = last ? last->earlier_ns + (last->end_ns - last->start_ns) : 0;
    return DT_RESERVE_NEXT(*busy) &&
           DT_APPEND(*busy, (stretch){work->start_ns, work->end_ns, earlier_ns});
}

/* Sets `overlap` on work of `kinds`, against the work of `others`. With `only_marked`, others that
 * are known to overlap nothing take no memory. */
static bool mark(timeline line, unsigned kinds, unsigned others, bool only_marked)
{
    cover busy = {0};
    bool has_memory = true;
    for (const dt_device_work *work = line.first; work < line.end && has_memory; work++)
        if (is_of(work, others) && (work->overlap || !only_marked))
            has_memory = extend(&busy, work);
    for (dt_device_work *work = line.first; work < line.end && busy.count; work++) {
        if (!is_of(work, kinds))
            continue;
        int64_t shared_ns =
            covered_until_ns(&busy, work->end_ns) - covered_until_ns(&busy, work->start_ns);
        /* Rounded up, so that 0 means none at all. */
        work->overlap =
            (uint8_t)((shared_ns * UINT8_MAX + dt_work_ns(work) - 1) / dt_work_ns(work));
    }
    free(busy.items);
    return has_memory;
}

static bool starts_before(const void *left, const void *right)
{
    const dt_device_work *a = left, *b = right;
    return a->device != b->device ? a->device < b->device : a->start_ns < b->start_ns;
}

void dt_capture_measure_overlap(dt_capture *capture, dt_batch *batch, dt_trace_summary *summary)
{
    dt_device_work *work = capture->work.items;
    size_t count = capture->work.count;
    dt_sort_in_place(work, count, sizeof *work, starts_before);
    summary->exposed_nccl_ns = 0;
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && work[end].device == work[first].device)
            work[end++].overlap = 0;
        timeline line = {work + first, work + end};
        summary->exposed_nccl_ns += busy_ns(line, KERNELS) - busy_ns(line, KERNELS & ~NCCL);
        batch->failed |= !mark(line, COMPUTE | 1 << DT_WORK_MEMORY, COMMUNICATION, false) ||
                         !mark(line, COMMUNICATION, COMPUTE, true);
    }
}
