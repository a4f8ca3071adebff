/* The steps of dt_capture_finish(), in their order. Lack of memory shows in the batch's status. */
#ifndef DT_PROFILES_TRACE_CAPTURE_STEPS_H
#define DT_PROFILES_TRACE_CAPTURE_STEPS_H

#include "core/graph/dtype.h"
#include "profiles/trace/capture.h"

/* Sets each work's `overlap`, and the summary's exposed time. */
void dt_capture_measure_overlap(dt_capture *capture, dt_batch *batch, dt_trace_summary *summary);
/* Sets each range's `parent` and each work's `range`, frees the launches, and leaves the work in
 * the order in which it was issued. Work whose launch was not recorded loses its correlation. */
void dt_capture_link(dt_capture *capture, dt_batch *batch, dt_trace_summary *summary);
void dt_capture_sort_by_issue(dt_capture *capture);
/* Makes DT_WORK_NCCL of the kernels that a collective's call launched, whatever their names.
 * Returns whether there were any, which outdates the overlap. */
bool dt_capture_find_collectives(dt_capture *capture, dt_batch *batch);
void dt_capture_emit_collectives(dt_capture *capture, const dt_import_hints *hints,
                                 dt_batch *batch);
/* Does nothing unless the trace has no work, and the hints say that its device is the CPU. */
void dt_capture_add_host_work(dt_capture *capture, const dt_import_hints *hints, dt_batch *batch);
/* Adds operator samples and kernel totals, and frees ranges and work as it goes. */
void dt_capture_emit_operators(dt_capture *capture, dt_batch *batch, dt_trace_summary *summary);

/* For a job's trace, this takes the place of the last two. */
dt_status dt_capture_add_to_job(dt_capture *capture, const dt_import_request *request,
                                dt_batch *batch, dt_error *err);

/* The steps share the helpers below. By then, each work's `device` is its recording's number. */

/* A large array leaps to a size that malloc() maps by itself. Below that size, each growth leaves a
 * hole in the heap, whereas pages that are never touched cost nothing. */
static inline size_t dt_large_room(size_t count, size_t item_size)
{
    const size_t large_bytes = 1 << 20, mapped_bytes = 32 << 20;
    const size_t size = count * item_size;
    return size > large_bytes && size < mapped_bytes ? mapped_bytes / item_size : count;
}

/* Makes room for the next item in a vector that may grow large. False when out of memory. */
#define DT_RESERVE_NEXT(vector)                                                                    \
    ((vector).count < (vector).capacity ||                                                         \
     DT_RESERVE((vector).items, (vector).capacity,                                                 \
                dt_large_room((vector).count + 1, sizeof *(vector).items)))

static inline bool dt_work_is_kernel(const dt_device_work *work)
{
    return work->kind < DT_WORK_MEMORY;
}

static inline int64_t dt_work_ns(const dt_device_work *work)
{
    return work->end_ns - work->start_ns;
}

/* How long a compute kernel ran beside communication, or the other way round. */
static inline int64_t dt_work_overlap_ns(const dt_device_work *work)
{
    return (dt_work_ns(work) * work->overlap + UINT8_MAX / 2) / UINT8_MAX;
}

/* Up to a tenth of the time, as when a kernel starts just before another ends, does not count. */
static inline int8_t dt_ran_beside(int64_t overlap_ns, int64_t time_ns)
{
    return (int8_t)(overlap_ns > time_ns / 10);
}

/* "aten.mm" for "aten::mm.out". A name that is no operator's stays as it is. */
dt_text dt_canonical_name(const dt_batch *raw, dt_text name, dt_batch *batch);
/* The number in `batch` of a raw signature, in the forms that batch.h describes. */
uint32_t dt_canonical_signature(const dt_batch *raw, uint32_t signature, dt_batch *batch);

typedef struct {
    int64_t elements;      /* or DT_UNKNOWN */
    const dt_dtype *dtype; /* or NULL */
} dt_argument_size;

/* The size of one argument of a raw signature: a tensor, or a list of them. */
dt_argument_size dt_measure_argument(const dt_batch *raw, uint32_t signature, int position);

#endif
