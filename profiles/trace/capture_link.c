/* Finds the range that each piece of work came from: the innermost one around its launch, else the
 * one with its external id. Clocks are as coarse as a microsecond and neighbours may seem to
 * overlap, so a launch or a range is placed by its middle. */
#include "core/base/sort_in_place.h"
#include "profiles/trace/capture_steps.h"

#include <stdlib.h>

/* A range comes before those inside it. */
static bool range_opens_before(const void *left, const void *right)
{
    const dt_range *a = left, *b = right;
    if (a->thread != b->thread)
        return a->thread < b->thread;
    if (a->start_ns != b->start_ns)
        return a->start_ns < b->start_ns;
    return a->end_ns != b->end_ns ? a->end_ns > b->end_ns : a->external_id < b->external_id;
}

static bool launch_comes_before(const void *left, const void *right)
{
    const dt_launch *a = left, *b = right;
    return a->thread != b->thread ? a->thread < b->thread : a->middle_ns < b->middle_ns;
}

static bool launch_is_issued_before(const void *left, const void *right)
{
    const dt_launch *a = left, *b = right;
    return a->correlation != b->correlation ? a->correlation < b->correlation
                                            : a->middle_ns < b->middle_ns;
}

static bool work_is_issued_before(const void *left, const void *right)
{
    const dt_device_work *a = left, *b = right;
    return a->correlation != b->correlation ? a->correlation < b->correlation
                                            : a->start_ns < b->start_ns;
}

void dt_capture_sort_by_issue(dt_capture *capture)
{
    dt_sort_in_place(capture->work.items, capture->work.count, sizeof(dt_device_work),
                     work_is_issued_before);
}

/* The innermost of `open` and the ranges around it that has not ended. */
static uint32_t still_open(const dt_range *ranges, uint32_t open, uint16_t thread, int64_t time_ns)
{
    while (open != DT_NONE && (ranges[open].thread != thread || ranges[open].end_ns <= time_ns))
        open = ranges[open].parent;
    return open;
}

static void nest_ranges(dt_capture *capture)
{
    dt_range *ranges = capture->ranges.items;
    dt_sort_in_place(ranges, capture->ranges.count, sizeof *ranges, range_opens_before);
    for (uint32_t i = 0; i < capture->ranges.count; i++) {
        dt_range *range = &ranges[i];
        int64_t middle_ns = range->start_ns + (range->end_ns - range->start_ns) / 2;
        range->parent = still_open(ranges, i > 0 ? i - 1 : DT_NONE, range->thread, middle_ns);
        range->is_incomplete |= range->end_ns >= capture->stop_ns;
    }
}

static void place_launches(dt_capture *capture)
{
    const dt_range *ranges = capture->ranges.items;
    dt_launch *launches = capture->launches.items;
    dt_sort_in_place(launches, capture->launches.count, sizeof *launches, launch_comes_before);
    uint32_t next = 0, open = DT_NONE;
    for (size_t i = 0; i < capture->launches.count; i++) {
        dt_launch *launch = &launches[i];
        while (next < capture->ranges.count &&
               (ranges[next].thread != launch->thread ? ranges[next].thread < launch->thread
                                                      : ranges[next].start_ns <= launch->middle_ns))
            open = next++;
        launch->range = open = still_open(ranges, open, launch->thread, launch->middle_ns);
    }
}

static void mark_incomplete(dt_capture *capture, uint32_t range)
{
    if (range != DT_NONE)
        capture->ranges.items[range].is_incomplete = true;
}

/* Work whose launch was not recorded. Each item has an external id in its high half, and the work's
 * index in its low half. */
typedef struct {
    uint64_t *items;
    size_t count, capacity;
    bool failed;
} orphans;

static void add_orphan(orphans *list, uint32_t external_id, size_t work)
{
    list->failed |=
        !DT_RESERVE_NEXT(*list) || !DT_APPEND(*list, (uint64_t)external_id << 32 | work);
}

static bool is_less(const void *a, const void *b)
{
    return *(const uint64_t *)a < *(const uint64_t *)b;
}

static void adopt_orphans(dt_capture *capture, const orphans *list)
{
    dt_sort_in_place(list->items, list->count, sizeof *list->items, is_less);
    for (uint32_t range = 0; range < capture->ranges.count && list->count; range++) {
        uint64_t id = capture->ranges.items[range].external_id;
        size_t low = 0, high = list->count;
        while (low < high) {
            size_t middle = low + (high - low) / 2;
            if (list->items[middle] >> 32 < id)
                low = middle + 1;
            else
                high = middle;
        }
        for (; low < list->count && list->items[low] >> 32 == id; low++) {
            dt_device_work *work = &capture->work.items[(uint32_t)list->items[low]];
            if (work->range != DT_NONE)
                break; /* an earlier range has the same id */
            work->range = range;
        }
    }
}

/* Where traces of several processes were joined, nothing says which launch a correlation means. */
static void forget_shared_correlations(dt_capture *capture, dt_trace_summary *summary)
{
    dt_launch *launches = capture->launches.items;
    for (size_t first = 0, end = 0; first < capture->launches.count; first = end) {
        bool is_shared = false;
        for (; end < capture->launches.count &&
               launches[end].correlation == launches[first].correlation;
             end++)
            is_shared |= launches[end].thread != launches[first].thread;
        summary->shares_correlations |= is_shared;
        for (size_t i = first; i < end && is_shared; i++) {
            mark_incomplete(capture, launches[i].range);
            launches[i].range = DT_NONE;
        }
    }
}

/* The launches of one call. There are two if the trace shows a runtime call and its driver call. */
typedef struct {
    int64_t correlation;
    int64_t reused_ns; /* when another call took the same correlation */
    uint32_t range;
    dt_call_kind kind;
} launch_set;

static launch_set take_launches(const dt_capture *capture, size_t *next)
{
    const dt_launch *first = &capture->launches.items[*next];
    launch_set set = {first->correlation, INT64_MAX, first->range, DT_CALL_OTHER};
    for (; *next < capture->launches.count; ++*next) {
        const dt_launch *launch = &capture->launches.items[*next];
        if (launch->correlation != set.correlation)
            break;
        if (launch->range != set.range) {
            set.reused_ns = launch->middle_ns;
            break;
        }
        set.kind = launch->kind > set.kind ? (dt_call_kind)launch->kind : set.kind;
    }
    return set;
}

static void assign(dt_capture *capture, size_t index, uint32_t range, orphans *list)
{
    dt_device_work *work = &capture->work.items[index];
    if (range == DT_NONE && work->external_id)
        add_orphan(list, work->external_id, index);
    work->range = range;
}

static void match_launches(dt_capture *capture, orphans *list, dt_trace_summary *summary)
{
    dt_device_work *work = capture->work.items;
    size_t count = capture->work.count;
    int64_t last_start_ns[DT_MAX_CAPTURE_DEVICES];
    for (size_t i = 0; i < count; i++)
        last_start_ns[work[i].device] = work[i].start_ns; /* they are still sorted by start */
    dt_capture_sort_by_issue(capture);
    dt_sort_in_place(capture->launches.items, capture->launches.count, sizeof(dt_launch),
                     launch_is_issued_before);
    forget_shared_correlations(capture, summary);

    for (size_t at = 0, next = 0; at < count || next < capture->launches.count;) {
        if (at < count && (next == capture->launches.count ||
                           work[at].correlation < capture->launches.items[next].correlation)) {
            work[at].correlation = DT_UNKNOWN;
            assign(capture, at++, DT_NONE, list);
            continue;
        }
        launch_set set = take_launches(capture, &next);
        bool is_after_all_work = at == count || work[at].correlation >> 32 != set.correlation >> 32;
        bool lacks_work = set.kind >= (is_after_all_work ? DT_CALL_MEMORY : DT_CALL_LAUNCH);
        bool is_graph = set.kind == DT_CALL_GRAPH_LAUNCH;
        summary->graph_launches += is_graph;
        bool may_go_on = false; /* nothing says how many kernels a graph has */
        for (; at < count && work[at].correlation == set.correlation &&
               work[at].end_ns < set.reused_ns;
             at++) {
            lacks_work = false;
            if (is_graph && dt_work_is_kernel(&work[at]))
                summary->graph_ns += dt_work_ns(&work[at]);
            may_go_on |= is_graph && work[at].start_ns == last_start_ns[work[at].device];
            assign(capture, at, set.range, list);
        }
        if (lacks_work || may_go_on)
            mark_incomplete(capture, set.range);
    }
}

void dt_capture_link(dt_capture *capture, dt_batch *batch, dt_trace_summary *summary)
{
    orphans list = {0};
    nest_ranges(capture);
    place_launches(capture);
    match_launches(capture, &list, summary);
    free(capture->launches.items);
    capture->launches.items = NULL;
    capture->launches.count = capture->launches.capacity = 0;
    adopt_orphans(capture, &list);
    batch->failed |= list.failed;
    free(list.items);
}
