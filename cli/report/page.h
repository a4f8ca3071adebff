/* `dovetail report` and its page, which shows the findings of api/report. report.c is the command.
 * html.c fills in the page's template, with the chart data from tracks.c (timelines) and pipeline.c
 * (the pipeline chart); slices.c packs that data. The scripts in page/ format and draw it, but work
 * out no figure. `dovetail explain` shares the template and the chart, and recorded.c has its data.
 */
#ifndef DT_CLI_REPORT_PAGE_H
#define DT_CLI_REPORT_PAGE_H

#include "api/explain/explain.h"
#include "api/report/report.h"

/* What colours a slice. page/tracks.js lists them in the same order. */
typedef enum {
    TONE_MATMUL,
    TONE_ATTENTION,
    TONE_COMPUTE,
    TONE_COLLECTIVE,
    TONE_STALL,
    TONE_PEERS,
    TONE_FORWARD,
    TONE_BACKWARD,
    TONE_WEIGHTS,
    TONE_ONCE,
    TONE_IDLE,
    TONE_UNKNOWN
} page_tone;

typedef struct {
    int64_t start_ns, end_ns;
    uint32_t item; /* a node or an action; for a bubble, the rank class that is late */
    page_tone tone;
} page_slice;

/* Writes a row of a chart, in the order of time, as columns of small numbers that compress well. */
void page_write_slices(dt_writer *writer, const char *key, const page_slice *slices, size_t count);
void page_write_texts(dt_writer *writer, const char *key, const dt_names *texts);

typedef struct {
    const char *command, *title;
    const dt_notes *conclusions; /* the first is the headline */
    const unsigned char *script;
    dt_result_writer *write_figures; /* of `result`, for that script */
    const void *result;
} page_contents;

dt_status page_write(const page_contents *contents, dt_output *output, dt_error *err);
/* The writers for a dt_files whose result is a dt_explanation, or a dt_report. */
dt_status page_write_explanation(const void *result, size_t which, dt_output *output,
                                 dt_error *err);
dt_status page_write_html(const void *result, size_t which, dt_output *output, dt_error *err);
/* Writes what only the charts need, as members of the open object. */
void page_write_tracks(const dt_report *report, dt_writer *writer);
/* The actions of a plan from `dovetail plan`, as the member "pipeline". */
void page_write_pipeline(const dt_report *report, dt_writer *writer);

#endif
