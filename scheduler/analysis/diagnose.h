/* A short answer to why a plan's step is as long as it is. For a job, it describes the rank with
 * the most compute, but its critical path is that of the whole job. */
#ifndef DT_SCHEDULER_ANALYSIS_DIAGNOSE_H
#define DT_SCHEDULER_ANALYSIS_DIAGNOSE_H

#include "scheduler/sim/simulate.h"

typedef struct {
    const char *name; /* borrowed from the plan */
    int64_t busy_ns;
    int64_t critical_ns; /* the part of the critical path on streams of this name, on any rank */
    uint32_t collective_count;
} dt_stream_load;

typedef struct {
    uint32_t node, copy; /* these differ only in a compact plan */
    int64_t exposed_ns;  /* how long compute stalled for it, or had already finished */
} dt_exposure;

enum { DT_MAX_EXPOSURES = 5 };

typedef struct {
    /* The rank's streams, numbered as by dt_node_stream(), and then any groups on the critical path
     * that only other ranks have. */
    dt_stream_load streams[DT_MAX_GROUPS + 2];
    uint32_t stream_count;
    int64_t critical_by_origin_ns[DT_ORIGIN_COUNT]; /* the same path, by its costs' origins */
    uint32_t limiting_stream;                       /* has most of the critical path */
    bool is_limited_by_memory;                      /* a clearly faster order needs more */
    dt_exposure exposures[DT_MAX_EXPOSURES];        /* the longest first */
    uint32_t exposure_count;
} dt_diagnosis;

dt_status dt_diagnose(const dt_plan *plan, dt_diagnosis *out, dt_error *err);

#endif
