/* This folder works out costs from a GPU trace, whichever profiler recorded it. A trace holds
 * ranges (an operator's span on a host thread), launches (calls such as cudaLaunchKernel), and work
 * (kernels, copies and fills on a device). A reader adds those to a dt_capture in any order.
 *
 * dt_capture_finish() then runs the steps of capture_steps.h. They follow each kernel back through
 * its launch to its operator, and put a sample for each call into a batch. nvtx.h and loose_json.h
 * help the readers to decode NVTX labels and Kineto's JSON.
 *
 * A request may ask for a job's trace (core/trace/job_trace.h) instead of samples. Only then does
 * the capture also keep marks and streams.
 *
 * A large trace has millions of these records, so they are kept small. */
#ifndef DT_PROFILES_TRACE_CAPTURE_H
#define DT_PROFILES_TRACE_CAPTURE_H

#include "core/io/input.h"
#include "profiles/importer.h"

enum { DT_MAX_CAPTURE_DEVICES = 1024, DT_MAX_CAPTURE_EVENTS = 1000 * 1000 * 1000 };
/* No time lies further from 0, so that any two can be added. */
#define DT_MAX_CAPTURE_NS INT64_C(4000000000000000000)

typedef enum {
    DT_RANGE_IGNORED,    /* a user's annotation, or a view that never launches anything */
    DT_RANGE_OPERATOR,   /* such as aten::mm */
    DT_RANGE_WRAPPER,    /* such as an autograd node: it counts only if it launches work itself */
    DT_RANGE_COLLECTIVE, /* the nccl:all_reduce around a launch */
    DT_RANGE_MESSAGE,    /* a call whose arguments were recorded as a dt_traced_message */
} dt_range_kind;

typedef struct {
    int64_t start_ns, end_ns;
    uint32_t external_id; /* rises as ranges open; 0 if none */
    uint32_t detail;      /* a message's number for DT_RANGE_MESSAGE, else a signature's in `raw` */
    uint32_t parent;      /* set when finishing */
    uint16_t thread;
    uint8_t kind;
    bool is_incomplete; /* some of its work may not have been recorded */
} dt_range;

typedef enum {
    DT_CALL_OTHER,  /* may still own work: profilers do not know every call's name */
    DT_CALL_MEMORY, /* a copy or a fill, which leaves no work if it is of no bytes */
    DT_CALL_LAUNCH,
    DT_CALL_GRAPH_LAUNCH,
} dt_call_kind;

/* A call of the CUDA runtime or driver. */
typedef struct {
    int64_t middle_ns;
    int64_t correlation; /* shared with its work: a process, then 32 bits that rise within it */
    uint32_t range;      /* set when finishing */
    uint16_t thread;
    uint8_t kind;
} dt_launch;

typedef enum {
    DT_WORK_COMPUTE,
    DT_WORK_NCCL, /* a kernel of NCCL's, or of a library in its place, such as RCCL or oneCCL */
    DT_WORK_OTHER_COMMUNICATION, /* a kernel outside those, such as DeepEP's or a custom all-reduce
                                  */
    DT_WORK_MEMORY,              /* a fill, or a copy within the device */
    DT_WORK_TRANSFER,            /* a copy to or from elsewhere */
} dt_work_kind;

typedef struct {
    int64_t start_ns, end_ns;
    int64_t correlation; /* or DT_UNKNOWN */
    dt_text name;        /* in `raw` */
    union {
        uint32_t external_id; /* of the range that launched it, or 0 */
        uint32_t range;       /* that range, once it has been found; or DT_NONE */
    };
    uint32_t message; /* of an NCCL kernel */
    uint16_t device;
    uint8_t kind;
    union {
        uint8_t stream;  /* from dt_capture_stream(), for a job's trace */
        uint8_t overlap; /* else set when finishing: 255ths in which communication meets compute */
    };
} dt_device_work;

typedef enum {
    DT_MARK_NONE,
    DT_MARK_CALL,     /* that may launch work; its `kind` is a dt_call_kind */
    DT_MARK_SPAN,     /* its `kind` is a dt_span_kind */
    DT_MARK_OWN_STEP, /* a user's "step 12", which counts if the profiler marked no steps */
} dt_mark_role;

/* A span of a host thread that a job's trace needs. */
typedef struct {
    int64_t start_ns, end_ns;
    int64_t number; /* of a step, or a call's correlation */
    uint16_t thread;
    uint8_t role, kind;
} dt_mark;

/* Final only once the capture is linked, since the call that launched a kernel may decide it. */
static inline bool dt_work_communicates(const dt_device_work *work)
{
    return work->kind == DT_WORK_NCCL || work->kind == DT_WORK_OTHER_COMMUNICATION;
}

/* The arguments of one call of a collective, as far as the trace has them. Texts are in `raw`, and
 * numbers are DT_UNKNOWN where not known. */
typedef struct {
    /* Elements, or bytes if `dtype` is DT_BYTE_COUNT. `out_count` alone is one rank's share. */
    int64_t in_count, out_count;
    int64_t ranks, hosts, sequence;
    int64_t stream; /* where it stands for the group if that has no name */
    dt_text name, dtype, group;
    dt_text members; /* the group's ranks: "[0, 1]", or "[0, 8, ..., 120]" */
} dt_traced_message;

#define DT_BYTE_COUNT "byte count"

typedef struct {
    int64_t process, number;
    dt_recording recording; /* with texts of the final batch; the times are set when finishing */
    DT_VECTOR(int64_t) streams;
} dt_capture_device;

typedef struct {
    /* Texts and signatures as the profiler wrote them. A signature's `dtypes` is "Input type". */
    dt_batch raw;
    DT_VECTOR(dt_range) ranges;
    DT_VECTOR(dt_launch) launches;
    DT_VECTOR(dt_device_work) work;
    DT_VECTOR(dt_traced_message) messages;
    DT_VECTOR(dt_capture_device) devices; /* at least one when finishing */

    DT_VECTOR(dt_mark) marks;
    bool is_for_job, has_excess_streams; /* a reader sets the first, from its request */
    bool has_python_calls;               /* the profiler traced them, which slows the host */

    int64_t base_ns;           /* from 1970 to the events' time 0 */
    int64_t first_ns, last_ns; /* of all events; the first is the greater while there are none */
    int64_t stop_ns;           /* when recording stopped, if that is known */
    int64_t ranks_per_host;    /* or 0 */

    dt_names threads;
    DT_VECTOR(uint8_t) kernel_kinds; /* for each raw text: 1 + its dt_work_kind, or 0 */
    uint32_t recent_messages[256];
    int64_t work_ns, implausible_work;
    const char *exceeded_limit;
} dt_capture;

void dt_capture_init(dt_capture *capture);
void dt_capture_free(dt_capture *capture);

/* What a name means. A kernel is never DT_WORK_MEMORY or DT_WORK_TRANSFER. */
dt_range_kind dt_range_kind_of(const char *name);
bool dt_marks_collective(const char *name, size_t length);      /* as "nccl:all_reduce" does */
bool dt_marks_host_collective(const char *name, size_t length); /* "gloo:all_reduce" */
dt_call_kind dt_call_kind_of(const char *name);
dt_mark dt_mark_of_label(dt_chunk label); /* these two leave out the times and the thread */
dt_mark dt_mark_of_call(const char *name);
dt_work_kind dt_kernel_kind_of(const char *name);
/* The same for a name in `raw`, which is worked out only once. */
dt_work_kind dt_capture_kernel_kind(dt_capture *capture, dt_text name);

dt_traced_message dt_message_blank(void);

/* These return a number for the records. A failure shows in dt_capture_status(). */
uint16_t dt_capture_thread(dt_capture *capture, const char *key, size_t length);
uint16_t dt_capture_add_device(dt_capture *capture, int64_t process, int64_t number);
uint8_t dt_capture_stream(dt_capture *capture, uint16_t device, int64_t id);
uint32_t dt_capture_add_message(dt_capture *capture, const dt_traced_message *message);

/* Times lie within DT_MAX_CAPTURE_NS of 0. dt_capture_cover() only widens the span of the trace.
 * Work of an impossible length gets length 0. */
void dt_capture_cover(dt_capture *capture, int64_t start_ns, int64_t end_ns);
void dt_capture_add_range(dt_capture *capture, const dt_range *range);
void dt_capture_add_launch(dt_capture *capture, const dt_launch *launch);
void dt_capture_add_mark(dt_capture *capture, const dt_mark *mark);
/* Adds a call as a launch, whose time it takes from `mark`, and as that mark. */
void dt_capture_add_call(dt_capture *capture, dt_launch launch, dt_mark mark);
void dt_capture_add_work(dt_capture *capture, const dt_device_work *work);
dt_status dt_capture_status(const dt_capture *capture, dt_error *err);

/* Adds a recording for each device, the one with the most kernels first, and all measurements.
 * The capture can then only be freed. */
dt_status dt_capture_finish(dt_capture *capture, const dt_import_request *request, dt_batch *batch,
                            dt_trace_summary *summary, dt_error *err);

#endif
