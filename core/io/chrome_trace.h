/* Writes timelines in Chrome's trace format, which Perfetto opens. A process is drawn as a group of
 * rows, and each of its threads as one row. */
#ifndef DT_CORE_IO_CHROME_TRACE_H
#define DT_CORE_IO_CHROME_TRACE_H

#include "core/io/json_write.h"

/* Perfetto takes id 0 for the idle task, and wants thread ids to differ between processes. */
typedef struct {
    dt_writer *writer; /* inside the array "traceEvents" */
    int64_t process, thread;
} dt_trace_row;

/* An event's one argument: `text`, or `number` if that is NULL. */
typedef struct {
    const char *key, *text;
    int64_t number;
} dt_trace_argument;

/* `what` is one of the format's names: "process_name", "thread_name" or "process_sort_index". */
void dt_trace_metadata(dt_trace_row row, const char *what, dt_trace_argument value);
void dt_trace_slice(dt_trace_row row, const char *name, const char *category, int64_t start_ns,
                    int64_t duration_ns, dt_trace_argument detail);
/* Sets the process's memory counter from this time on. */
void dt_trace_memory(dt_trace_row row, int64_t time_ns, int64_t size_bytes);

/* Whether a file that starts so is such a trace, as PyTorch's profiler writes. */
static inline bool dt_starts_like_trace(dt_chunk start)
{
    return dt_chunk_holds(start, "\"traceEvents\"") ||
           dt_chunk_holds(start, "\"deviceProperties\"");
}

#endif
