/* The file that the collector appends to, one for each process.
 *
 * After the mark come records: a byte for the kind, a byte for the count of numbers, the numbers,
 * the length of a text, and the text. A number is unsigned, in seven bits a byte from the lowest,
 * with the top bit set in all bytes but the last. Readers skip the kinds and the further numbers
 * that they do not know, and take missing numbers for 0. Times are nanoseconds since 1970. */
#ifndef DT_PROFILES_IMPORT_CUPTI_FORMAT_H
#define DT_PROFILES_IMPORT_CUPTI_FORMAT_H

#define DT_CUPTI_MARK "dovetail-cupti\n"
/* Names the folder to record in. */
#define DT_CUPTI_FOLDER_VARIABLE "DOVETAIL_RECORD_FOLDER"

enum { DT_CUPTI_VERSION = 1, DT_CUPTI_MAX_NUMBERS = 16, DT_CUPTI_MAX_TEXT_BYTES = 1 << 16 };

/* Each kind's numbers, then its text. A number marked + is one too high, and 0 if not known. */
typedef enum {
    DT_CUPTI_PROCESS = 1, /* version, pid, rank+, ranks, ranks on this host; the host's name */
    DT_CUPTI_VERSIONS,    /* of CUPTI, of the driver, of NCCL */
    DT_CUPTI_DEVICE,      /* ordinal; name */
    DT_CUPTI_NAME,        /* a kernel's name; they are numbered from 0 as they come */
    DT_CUPTI_KERNEL,      /* start, length, correlation, device, name, 0, stream+ */
    DT_CUPTI_COPY,        /* start, length, correlation, device, bytes, 1 if within it, stream+ */
    DT_CUPTI_FILL,        /* start, length, correlation, device, bytes, 0, stream+ */
    DT_CUPTI_LAUNCH,      /* start, length, correlation, thread, dt_cupti_launch_kind */
    DT_CUPTI_PUSH,        /* the numbers below; the NVTX range's name */
    DT_CUPTI_POP,         /* the numbers below */
    DT_CUPTI_LOST,        /* more records that were dropped, and more that never got their times */
    DT_CUPTI_TROUBLE,     /* a sentence on what the collector could not do */
    DT_CUPTI_END,
    DT_CUPTI_WAIT, /* start, length, correlation, thread; a call such as cudaStreamSynchronize */
} dt_cupti_kind;

typedef enum {
    DT_CUPTI_MOVES_MEMORY = 1,
    DT_CUPTI_RUNS_KERNEL,
    DT_CUPTI_RUNS_GRAPH
} dt_cupti_launch_kind;

/* The numbers of a push or a pop. From the communicator on they are NCCL's payload, and all but
 * the communicator's hash are stored one too high, so that 0 means not known. */
enum {
    DT_NVTX_TIME,
    DT_NVTX_THREAD,
    DT_NVTX_DOMAIN,
    DT_NVTX_COMMUNICATOR,
    DT_NVTX_BYTES,
    DT_NVTX_RANKS,
    DT_NVTX_RANK,
    DT_NVTX_DEVICE,
    DT_NVTX_NUMBERS
};

#endif
