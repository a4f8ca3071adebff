/* profiles/ turns what profilers and benchmarks measured into costs that can be looked up. A reader
 * in import/ turns one file into a batch; the readers of GPU traces do so by way of trace/, and
 * collector/ records such a trace itself. db/ then stores the batch and summarises it.
 *
 * A batch is all that one file measured, held in memory. The database stores it whole, so a file
 * that fails half way adds nothing. */
#ifndef DT_PROFILES_BATCH_H
#define DT_PROFILES_BATCH_H

#include "core/base/error.h"
#include "core/base/names.h"

enum { DT_UNKNOWN = -1, DT_MAX_BATCH_SAMPLES = 50 * 1000 * 1000 };
/* No measured time is longer: about 28 hours. */
#define DT_MAX_SAMPLE_NS (INT64_C(100000) * 1000000000)

/* Texts in a batch are numbers from dt_batch_text(). 0 stands for "not recorded". */
typedef uint32_t dt_text;

/* A recording is one device's part of a file. A trace of one GPU has one, and a table has one for
 * each device, system and source. Integers are DT_UNKNOWN where the file does not say. */
typedef struct {
    dt_text device; /* as the file spells it */
    dt_text system; /* the machine or cluster, which decides the network */
    dt_text source; /* who or what measured it */
    dt_text host;
    dt_text versions; /* a JSON object, such as {"cuda":"12.4","nccl":"2.22.3"} */
    int64_t rank, world_size;
    int64_t start_ns, end_ns; /* since 1970; ranks that overlap in time make one run */
} dt_recording;

/* An operator with its arguments. Equal calls have equal texts: JSON here has no spaces. The three
 * lists have an entry for each tensor argument, with lists of tensors flattened. */
typedef struct {
    dt_text name;    /* "aten.mm": '.' after the namespace, and no overload */
    dt_text shapes;  /* [[64,32],[32,8]] */
    dt_text strides; /* [[32,1],[1,32]] */
    dt_text dtypes; /* ["bfloat16","bfloat16"], under the names of core/graph/dtype.h where known */
    dt_text arguments; /* a trace's: ["","1","True"], one for each argument, tensors included;
                          a table's: an object, such as {"is_causal":true} or {"bytes":4096} */
} dt_signature;

/* One call of an operator, which took more than no time. */
typedef struct {
    int64_t start_ns; /* of its first kernel, since 1970, or DT_UNKNOWN */
    int64_t time_ns;  /* of all kernels launched inside the call */
    int64_t own_ns;   /* of those that no operator inside it launched; may be 0 */
    uint32_t recording, signature;
    int8_t beside_communication; /* 1, 0 or DT_UNKNOWN */
} dt_operator_sample;

/* One call of a collective. A recording's samples come in the order in which they were issued. */
typedef struct {
    int64_t start_ns;     /* since 1970; DT_UNKNOWN for a benchmark, whose time holds no waiting */
    int64_t time_ns;      /* above 0 */
    int64_t bytes;        /* the whole buffer, as nccl-tests counts it, or DT_UNKNOWN */
    int64_t sequence;     /* the library's own count within the group, or DT_UNKNOWN */
    int32_t ranks, hosts; /* or DT_UNKNOWN */
    uint32_t recording;
    dt_text collective; /* from dt_collective_name() where that knows it, else as written */
    dt_text dtype;
    dt_text group;         /* the same on all members of one communicator, and on no others */
    int8_t beside_compute; /* 1, 0 or DT_UNKNOWN */
    bool in_place;         /* nccl-tests' second column, which costs do not use */
} dt_collective_sample;

/* Stands for the operator of a kernel that communicates, though its name does not show it. */
#define DT_COLLECTIVE_LAUNCHER "record_param_comms"

/* All launches of one kernel by one operator. */
typedef struct {
    uint32_t recording;
    dt_text name;
    dt_text launched_by; /* as a signature's name */
    int64_t calls;       /* with those of length 0 */
    int64_t empty_calls;
    int64_t total_ns;
} dt_kernel_total;

/* A whole training run. Its recording has its device, and its cluster's name as the system. */
typedef struct {
    uint32_t recording;
    dt_text model;               /* only a label */
    dt_text settings;            /* a JSON object of the other fields of core/training/fields.h */
    dt_text peak_kind;           /* "allocated" or "reserved" */
    int64_t step_ns, peak_bytes; /* above 0, or DT_UNKNOWN */
} dt_training_sample;

/* Starts zeroed. `failed` stays set once memory ran out; dt_batch_status() reports it. */
typedef struct {
    const char *format; /* "kineto", "nsight", "nccl-tests", "table" or "training-runs" */
    DT_VECTOR(dt_recording) recordings;
    DT_VECTOR(dt_signature) signatures; /* all different */
    DT_VECTOR(dt_operator_sample) operators;
    DT_VECTOR(dt_collective_sample) collectives;
    DT_VECTOR(dt_kernel_total) kernels;
    DT_VECTOR(dt_training_sample) training_runs;
    dt_names texts, signature_keys;
    bool failed;
} dt_batch;

/* Returns 0 for NULL or an empty text. The text is copied up to its first NUL, if it holds one,
 * with
 * '?' for bytes that are not UTF-8. */
dt_text dt_batch_span(dt_batch *batch, const char *text, size_t length);
dt_text dt_batch_text(dt_batch *batch, const char *text);
/* NULL for 0. */
const char *dt_batch_spell(const dt_batch *batch, dt_text text);

/* A recording of which nothing is known. */
dt_recording dt_recording_blank(void);
/* The number of a table's recording for this device, system and source, which is added if it is
 * new. `origins` starts zeroed, and remembers the recordings of one batch. */
uint32_t dt_batch_find_recording(dt_batch *batch, dt_names *origins, dt_text device, dt_text system,
                                 dt_text source);
/* These two return the item's number. */
uint32_t dt_batch_add_recording(dt_batch *batch, const dt_recording *recording);
uint32_t dt_batch_add_signature(dt_batch *batch, const dt_signature *signature);
void dt_batch_add_operator(dt_batch *batch, const dt_operator_sample *sample);
void dt_batch_add_collective(dt_batch *batch, const dt_collective_sample *sample);
void dt_batch_add_kernel(dt_batch *batch, const dt_kernel_total *total);
void dt_batch_add_training_run(dt_batch *batch, const dt_training_sample *sample);

/* Its calls of operators and collectives, and its training runs. */
int64_t dt_batch_measurements(const dt_batch *batch);

/* Fails if memory ran out, or if there are too many samples. It is cheap enough for each row. */
dt_status dt_batch_status(const dt_batch *batch, dt_error *err);
void dt_batch_free(dt_batch *batch);

/* One spelling for the many that libraries use: "all_reduce" for "AllReduce", "allreduce_coalesced"
 * or "nccl:all_reduce". The others are all_gather, reduce_scatter, all_to_all, broadcast, reduce,
 * gather, scatter, send, recv, send_recv and barrier. NULL if it is none of them. */
const char *dt_collective_name(const char *spelling);

#endif
