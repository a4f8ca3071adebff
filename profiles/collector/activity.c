#include "profiles/collector/activity.h"

#include "profiles/collector/log.h"
#include "profiles/trace/capture.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum {
    /* The least that CUPTI suggests. It holds a buffer back until its last kernel has ended, so
     * this bounds what a kill loses. */
    BUFFER_BYTES = 1 << 20,
    MAX_CALLBACK_IDS = 2048, /* a later CUPTI has more than these headers know */
};

typedef char *demangler(const char *name, char *room, size_t *length, int *status);

static struct {
    uint8_t launch_kinds[2][MAX_CALLBACK_IDS]; /* the driver's, then the runtime's; 0 for neither */
    const char *waits[2][MAX_CALLBACK_IDS];    /* likewise, the names of those that synchronise */
    demangler *demangle;
    pthread_mutex_t decoding; /* guards what follows */
    dt_names kernel_names;
    uint64_t dropped, untimed;
    bool has_complained;
} state = {.decoding = PTHREAD_MUTEX_INITIALIZER};

const char *dt_cupti_result_name(CUptiResult result)
{
    const char *name = NULL;
    return cuptiGetResultString(result, &name) == CUPTI_SUCCESS && name ? name : "an unknown error";
}

/* A name is looked up by its text, since its address may be reused once a module is unloaded. */
static uint32_t number_kernel(const char *name)
{
    uint32_t known = state.kernel_names.count;
    uint32_t number = dt_names_add(&state.kernel_names, name, strlen(name));
    if (number == known) {
        bool is_mangled = state.demangle && strncmp(name, "_Z", 2) == 0;
        char *plain = is_mangled ? state.demangle(name, NULL, NULL, NULL) : NULL;
        dt_log_add(DT_CUPTI_NAME, NULL, 0, plain ? plain : name);
        free(plain);
    }
    return number;
}

static void log_work(dt_cupti_kind kind, uint64_t start_ns, uint64_t end_ns, uint32_t correlation,
                     uint32_t device, uint32_t stream, uint64_t detail, bool is_within_device)
{
    if (start_ns == CUPTI_TIMESTAMP_UNKNOWN || end_ns < start_ns) {
        state.untimed++;
        return;
    }
    const uint64_t numbers[] = {start_ns, end_ns - start_ns, correlation,         device,
                                detail,   is_within_device,  (uint64_t)stream + 1};
    dt_log_add(kind, numbers, DT_COUNT(numbers), NULL);
}

#define LOG_WORK(kind, it, detail, is_within_device)                                               \
    log_work((kind), (it)->start, (it)->end, (it)->correlationId, (it)->deviceId, (it)->streamId,  \
             (detail), (is_within_device))

static void log_kernel(const CUpti_ActivityKernel10 *kernel)
{
    uint32_t name = number_kernel(kernel->name ? kernel->name : "unnamed");
    if (name == DT_NONE)
        state.dropped++;
    else
        LOG_WORK(DT_CUPTI_KERNEL, kernel, name, false);
}

/* A call that failed has started nothing. */
static void log_launch(const CUpti_ActivityAPI *call)
{
    bool is_runtime = call->kind == CUPTI_ACTIVITY_KIND_RUNTIME;
    if (call->cbid >= MAX_CALLBACK_IDS || call->returnValue || !call->start ||
        call->end < call->start)
        return;
    const uint8_t kind = state.launch_kinds[is_runtime][call->cbid];
    const char *wait = state.waits[is_runtime][call->cbid];
    if (kind || wait)
        DT_LOG(kind ? DT_CUPTI_LAUNCH : DT_CUPTI_WAIT, wait, call->start, call->end - call->start,
               call->correlationId, call->threadId, kind);
}

/* Later releases only add fields at the end of these records. */
static void log_activity(const CUpti_Activity *record)
{
    const CUpti_ActivityMemcpy6 *copy = (const void *)record;
    const CUpti_ActivityMemcpyPtoP4 *peer_copy = (const void *)record;
    const CUpti_ActivityMemset4 *fill = (const void *)record;
    switch (record->kind) {
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL:
        log_kernel((const void *)record);
        break;
    case CUPTI_ACTIVITY_KIND_MEMCPY:
        LOG_WORK(DT_CUPTI_COPY, copy, copy->bytes,
                 copy->copyKind == CUPTI_ACTIVITY_MEMCPY_KIND_DTOD);
        break;
    case CUPTI_ACTIVITY_KIND_MEMCPY2:
        LOG_WORK(DT_CUPTI_COPY, peer_copy, peer_copy->bytes, false);
        break;
    case CUPTI_ACTIVITY_KIND_MEMSET:
        LOG_WORK(DT_CUPTI_FILL, fill, fill->bytes, false);
        break;
    case CUPTI_ACTIVITY_KIND_RUNTIME:
    case CUPTI_ACTIVITY_KIND_DRIVER:
        log_launch((const void *)record);
        break;
    default:
        break;
    }
}

/* The iterator strides by the sizes of the library that is loaded, which may be a later one. */
static void decode(uint8_t *buffer, size_t valid_bytes)
{
    CUpti_Activity *record = NULL;
    CUptiResult result;
    while ((result = cuptiActivityGetNextRecord(buffer, valid_bytes, &record)) == CUPTI_SUCCESS)
        log_activity(record);
    if (result != CUPTI_ERROR_MAX_LIMIT_REACHED && !state.has_complained) {
        dt_log_trouble("records were dropped, since CUPTI cannot read on in a buffer (%s)",
                       dt_cupti_result_name(result));
        state.has_complained = true;
    }
    if (state.dropped || state.untimed)
        DT_LOG(DT_CUPTI_LOST, NULL, state.dropped, state.untimed);
    state.dropped = state.untimed = 0;
}

void dt_activity_count_dropped(void)
{
    size_t dropped = 0;
    if (cuptiActivityGetNumDroppedRecords(NULL, 0, &dropped) == CUPTI_SUCCESS && dropped)
        DT_LOG(DT_CUPTI_LOST, NULL, dropped);
}

/* Without a buffer, CUPTI drops records and counts them. */
static void CUPTIAPI give_buffer(uint8_t **buffer, size_t *size_bytes, size_t *most_records)
{
    *buffer = dt_log_is_open() ? malloc(BUFFER_BYTES) : NULL;
    *size_bytes = *buffer ? BUFFER_BYTES : 0;
    *most_records = 0;
}

static void CUPTIAPI take_buffer(CUcontext context, uint32_t stream, uint8_t *buffer,
                                 size_t size_bytes, size_t valid_bytes)
{
    (void)context, (void)stream, (void)size_bytes;
    if (dt_log_is_open() && buffer && valid_bytes > 0) {
        (void)pthread_mutex_lock(&state.decoding);
        decode(buffer, valid_bytes);
        (void)pthread_mutex_unlock(&state.decoding);
        dt_log_write();
    }
    free(buffer);
}

static void classify_calls(CUpti_CallbackDomain domain, uint8_t *kinds, const char **waits)
{
    static const uint8_t in_file[] = {[DT_CALL_MEMORY] = DT_CUPTI_MOVES_MEMORY,
                                      [DT_CALL_LAUNCH] = DT_CUPTI_RUNS_KERNEL,
                                      [DT_CALL_GRAPH_LAUNCH] = DT_CUPTI_RUNS_GRAPH};
    for (uint32_t id = 1; id < MAX_CALLBACK_IDS; id++) {
        const char *name = NULL;
        if (cuptiGetCallbackName(domain, id, &name) != CUPTI_SUCCESS || !name)
            continue;
        kinds[id] = in_file[dt_call_kind_of(name)];
        waits[id] = strstr(name, "Synchronize") ? name : NULL;
    }
}

/* A program makes many calls for each launch, and tracing them is most of the cost to its threads.
 * If CUPTI refuses, their records are only ignored. */
static void silence_other_calls(void)
{
    for (uint32_t id = 1; id < CUPTI_DRIVER_TRACE_CBID_SIZE; id++)
        if (!state.launch_kinds[0][id] && !state.waits[0][id])
            (void)cuptiActivityEnableDriverApi(id, 0);
    for (uint32_t id = 1; id < CUPTI_RUNTIME_TRACE_CBID_SIZE; id++)
        if (!state.launch_kinds[1][id] && !state.waits[1][id])
            (void)cuptiActivityEnableRuntimeApi(id, 0);
}

/* The C++ library is opened this late so that it is the program's own, if it has one. */
static void find_demangler(void)
{
    void *library = dlopen("libstdc++.so.6", RTLD_LAZY | RTLD_LOCAL);
    void *symbol = library ? dlsym(library, "__cxa_demangle") : NULL;
    memcpy((void *)&state.demangle, (const void *)&symbol, sizeof symbol);
}

CUptiResult dt_activity_start(const char **call)
{
    /* Not CUPTI_ACTIVITY_KIND_KERNEL, which runs kernels one at a time. NCCL launches through the
     * driver. */
    static const CUpti_ActivityKind kinds[] = {
        CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY,
        CUPTI_ACTIVITY_KIND_MEMCPY2,           CUPTI_ACTIVITY_KIND_MEMSET,
        CUPTI_ACTIVITY_KIND_RUNTIME,           CUPTI_ACTIVITY_KIND_DRIVER};
    find_demangler();
    classify_calls(CUPTI_CB_DOMAIN_DRIVER_API, state.launch_kinds[0], state.waits[0]);
    classify_calls(CUPTI_CB_DOMAIN_RUNTIME_API, state.launch_kinds[1], state.waits[1]);
    *call = "cuptiSetThreadIdType";
    CUptiResult result = cuptiSetThreadIdType(CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM);
    if (result != CUPTI_SUCCESS)
        return result;
    /* A non-blocking communicator launches from a new thread each time, which would each take a
     * buffer. */
    (void)cuptiActivitySetAttribute(CUPTI_ACTIVITY_ATTR_PER_THREAD_ACTIVITY_BUFFER,
                                    &(size_t){sizeof(uint8_t)}, &(uint8_t){0});
    *call = "cuptiActivityRegisterCallbacks";
    result = cuptiActivityRegisterCallbacks(give_buffer, take_buffer);
    for (size_t k = 0; result == CUPTI_SUCCESS && k < DT_COUNT(kinds); k++) {
        *call = "cuptiActivityEnable";
        result = cuptiActivityEnable(kinds[k]);
        for (size_t enabled = 0; result != CUPTI_SUCCESS && enabled < k; enabled++)
            (void)cuptiActivityDisable(kinds[enabled]);
    }
    if (result == CUPTI_SUCCESS)
        silence_other_calls();
    return result;
}
