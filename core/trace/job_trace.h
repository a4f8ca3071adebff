/* What the ranks of a recorded job did, and when: each device's work with the call that launched
 * it, and the few spans of the host that bear on a step. profiles/ fills it from traces, one file
 * at a time, and scheduler/replay/ works out what it means.
 *
 * All ranks are in memory at once, so it leaves out the operators' own spans, and the ranks share
 * their texts. Each rank's times count from an origin of its own. */
#ifndef DT_CORE_TRACE_JOB_TRACE_H
#define DT_CORE_TRACE_JOB_TRACE_H

#include "core/base/names.h"

enum { DT_MAX_TRACED_STREAMS = 256 }; /* of one rank */

/* The longest that a launch, or a hand-over between streams, takes without another cause. */
enum { DT_USUAL_DELAY_NS = 50000 };

typedef enum { DT_TRACED_COMPUTE, DT_TRACED_COLLECTIVE, DT_TRACED_COPY } dt_traced_kind;

typedef enum {
    DT_LAUNCH_UNSEEN = 1,    /* its call was not recorded, and lies no later than `call_ns` */
    DT_LAUNCH_MAY_BLOCK = 2, /* a copy whose call may wait for it, as from pageable memory */
    DT_LAUNCH_OF_GRAPH = 4,
    DT_LAUNCH_HELD = 8, /* by a full queue, as scheduler/replay/ finds out */
} dt_launch_trait;

/* A kernel, a copy or a fill. Without a GPU: an operator, or a collective on one of gloo's threads.
 */
typedef struct {
    int64_t start_ns, end_ns;
    int64_t call_ns, return_ns; /* of the call that launched it */
    uint32_t detail;            /* a collective's number in its rank, else a kernel's in the job */
    uint8_t stream, kind, traits;
} dt_traced_work;

/* Texts are numbers in the job's `texts`, or DT_NONE. Other numbers are negative if not known. */
typedef struct {
    int64_t bytes; /* the whole buffer, as nccl-tests counts it */
    int64_t sequence, ranks;
    uint32_t name, group;
    uint32_t work;
} dt_traced_collective;

/* An operator with its arguments, in the forms of profiles/batch.h. */
typedef struct {
    uint32_t name, shapes, dtypes, strides, arguments;
} dt_traced_operator;

/* A kernel's name, with the operator that launched it or DT_NONE. */
typedef struct {
    uint32_t name, op;
} dt_traced_kernel;

typedef enum {
    DT_SPAN_STEP,
    DT_SPAN_LOADER,
    DT_SPAN_OPTIMIZER,
    DT_SPAN_STREAM_SYNC, /* this and the kinds after it are calls that may wait for the device */
    DT_SPAN_EVENT_SYNC,
    DT_SPAN_DEVICE_SYNC,
    DT_SPAN_FREE,
} dt_span_kind;

typedef struct {
    int64_t start_ns, end_ns;
    int64_t number; /* of a step */
    dt_span_kind kind;
} dt_host_span;

typedef struct {
    int64_t rank, world_size; /* negative if the trace does not say */
    uint32_t path, device;    /* texts */
    bool is_on_host;          /* no GPU work was recorded */
    bool has_python_calls;    /* the profiler traced them, which slows the host */
    uint32_t stream_count;
    DT_VECTOR(dt_traced_work) work; /* in the order of their calls, which each stream keeps */
    DT_VECTOR(dt_traced_collective) collectives; /* likewise */
    DT_VECTOR(dt_host_span) spans;               /* by start */
} dt_rank_trace;

/* Starts zeroed. `failed` stays set once memory ran out. */
typedef struct {
    DT_VECTOR(dt_rank_trace) ranks;
    DT_VECTOR(dt_traced_kernel) kernels;
    DT_VECTOR(dt_traced_operator) operators;
    DT_VECTOR(int64_t) call_counts; /* by operator, over all ranks */
    dt_names texts, kernel_keys, operator_keys;
    bool failed;
} dt_job_trace;

/* These give equal things equal numbers. The first returns DT_NONE for NULL. */
uint32_t dt_job_trace_text(dt_job_trace *job, const char *text);
uint32_t dt_job_trace_operator(dt_job_trace *job, dt_traced_operator op);
uint32_t dt_job_trace_kernel(dt_job_trace *job, dt_traced_kernel kernel);

/* NULL for DT_NONE. */
static inline const char *dt_job_trace_spell(const dt_job_trace *job, uint32_t text)
{
    return text == DT_NONE ? NULL : job->texts.texts[text];
}

typedef struct {
    char text[120];
} dt_function_name;

/* A kernel's name without its type, template arguments and parameters. */
dt_function_name dt_function_of(const char *kernel);

/* Puts work and collectives that were added in any order into theirs. False when out of memory. */
bool dt_rank_trace_order(dt_rank_trace *rank);
void dt_rank_trace_free(dt_rank_trace *rank);
void dt_job_trace_free(dt_job_trace *job);

#endif
