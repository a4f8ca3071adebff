/* What the readers of profiles share. Each turns one file into a batch and touches no database.
 * Their messages name the line or the byte, and leave the path to the caller. */
#ifndef DT_PROFILES_IMPORTER_H
#define DT_PROFILES_IMPORTER_H

#include "core/trace/job_trace.h"
#include "profiles/batch.h"

/* What the user says about a file. It fills in what the file leaves out. */
typedef struct {
    const char *device, *system, *collective; /* or NULL */
    int64_t ranks, hosts, ranks_per_host;     /* or 0 */
} dt_import_hints;

/* A trace's kernels, as the file lists them. "NCCL" includes RCCL, oneCCL and their like. */
typedef struct {
    int64_t kernels, kernel_ns, nccl_kernels, nccl_ns;
    int64_t exposed_nccl_ns; /* while an NCCL kernel runs and no other does */
    int64_t empty_kernels;   /* of length 0 */
    int64_t unattributed_kernels;
    int64_t compute_ns, uncosted_ns;  /* of compute kernels, and of those in no operator's sample */
    bool shares_correlations;         /* between threads, as where traces were merged */
    int64_t graph_launches, graph_ns; /* of CUDA graphs, and the time of the kernels in them */
    bool lacks_shapes;                /* operators launched kernels, and none has shapes */
    bool is_not_a_trace; /* after a failure: the file is of another kind, rather than broken */
} dt_trace_summary;

typedef struct {
    const char *path;
    dt_import_hints hints;
    /* Called now and then with the uncompressed bytes read so far; a failure ends the reading.
     * May be NULL. */
    dt_status (*progress)(void *context, int64_t read_bytes, dt_error *err);
    /* A sentence for the user that is no reason to refuse the file. May be NULL. */
    void (*warn)(void *context, const char *text);
    void *context;
    /* If not NULL, a GPU trace adds its ranks to this, and its batch is of no use. */
    dt_job_trace *job;
} dt_import_request;

#endif
