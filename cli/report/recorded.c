/* The page of `dovetail explain`: its figures, and each rank's timeline on their common clock. */
#include "cli/report/page.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

/* The timelines of further ranks are left out, to keep the page small enough to send. */
enum { MAX_DRAWN_WORK = 400000 };

extern const unsigned char explain_script[]; /* by page.mk */

static const page_tone part_tones[DT_PART_COUNT] = {
    [DT_PART_COMPUTE] = TONE_MATMUL,   [DT_PART_TRANSFER] = TONE_COLLECTIVE,
    [DT_PART_WAITING] = TONE_PEERS,    [DT_PART_COPIES] = TONE_COMPUTE,
    [DT_PART_LOADER] = TONE_ATTENTION, [DT_PART_SYNC] = TONE_STALL,
    [DT_PART_HOST] = TONE_IDLE,        [DT_PART_UNKNOWN] = TONE_UNKNOWN,
};

typedef struct {
    const dt_job_trace *trace;
    const dt_recorded_rank *rank;
    int64_t origin_ns;
    DT_VECTOR(page_slice) slices;
    dt_names names; /* an item is a number in this, or a part, or a step */
    bool failed;
    dt_writer *writer;
} drawing;

static void add_slice(drawing *d, int64_t start_ns, int64_t end_ns, uint32_t item, page_tone tone)
{
    const dt_recorded_rank *rank = d->rank;
    const int64_t shift_ns = rank->offset_ns - d->origin_ns;
    page_slice slice = {dt_max(start_ns, rank->steps[0].start_ns) + shift_ns,
                        dt_min(end_ns, rank->steps[rank->step_count - 1].end_ns) + shift_ns, item,
                        tone};
    if (d->slices.items && d->slices.count > 0) /* the chart needs a row's slices not to overlap */
        slice.start_ns = dt_max(slice.start_ns, d->slices.items[d->slices.count - 1].end_ns);
    if (slice.end_ns > slice.start_ns)
        d->failed |= !DT_APPEND(d->slices, slice);
}

static void write_row(drawing *d, const char *key)
{
    page_write_slices(d->writer, key, d->slices.items, d->slices.count);
    d->slices.count = 0;
}

static void add_part(void *context, const dt_step_slice *slice)
{
    drawing *d = context;
    page_slice *last = d->slices.count ? &d->slices.items[d->slices.count - 1] : NULL;
    if (last && last->item == slice->part)
        last->end_ns += slice->end_ns - slice->start_ns;
    else
        add_slice(d, slice->start_ns, slice->end_ns, slice->part, part_tones[slice->part]);
}

/* "operator\nkernel", or only one of them. */
static uint32_t name_item(drawing *d, uint32_t title, uint32_t detail)
{
    char text[400];
    const char *first = dt_job_trace_spell(d->trace, title);
    const char *second = dt_job_trace_spell(d->trace, detail);
    (void)snprintf(text, sizeof text, "%.100s%s%.290s", first ? first : "",
                   first && second ? "\n" : "", second ? second : "");
    const uint32_t item = dt_names_add(&d->names, text, strlen(text));
    d->failed |= item == DT_NONE;
    return item;
}

static void add_work(drawing *d, const dt_traced_work *work)
{
    if (work->kind == DT_TRACED_COLLECTIVE) {
        const uint32_t item =
            name_item(d, d->rank->trace->collectives.items[work->detail].name, DT_NONE);
        const int64_t arrived_ns = work->end_ns - d->rank->collectives[work->detail].net_ns;
        add_slice(d, work->start_ns, arrived_ns, item, TONE_PEERS);
        add_slice(d, arrived_ns, work->end_ns, item, TONE_COLLECTIVE);
        return;
    }
    const dt_traced_kernel *kernel = &d->trace->kernels.items[work->detail];
    const uint32_t op =
        kernel->op == DT_NONE ? DT_NONE : d->trace->operators.items[kernel->op].name;
    add_slice(d, work->start_ns, work->end_ns, name_item(d, op, kernel->name),
              part_tones[work->kind == DT_TRACED_COPY ? DT_PART_COPIES : DT_PART_COMPUTE]);
}

static void write_rank(drawing *d)
{
    const dt_recorded_rank *rank = d->rank;
    const dt_rank_trace *trace = rank->trace;
    dt_write_object(d->writer, NULL);
    dt_write_integer(d->writer, "rank", trace->rank);
    for (uint32_t k = 0; k < rank->step_count; k++)
        add_slice(d, rank->steps[k].start_ns, rank->steps[k].end_ns, k, TONE_ONCE);
    write_row(d, "steps");
    dt_arena scratch = {0};
    dt_visit_slices(rank, add_part, d, &scratch);
    d->failed |= scratch.failed;
    dt_arena_free(&scratch);
    write_row(d, "parts");
    dt_write_array(d->writer, "streams");
    for (uint32_t stream = 0; stream < trace->stream_count; stream++) {
        for (size_t i = 0; i < trace->work.count; i++)
            if (trace->work.items[i].stream == stream)
                add_work(d, &trace->work.items[i]);
        write_row(d, NULL);
    }
    dt_write_array_end(d->writer);
    dt_write_object_end(d->writer);
}

static bool is_late(const dt_explanation *it, uint32_t r)
{
    for (uint32_t k = 0; k < it->run.late.count; k++)
        if (it->run.late.items[k].rank == r)
            return true;
    return false;
}

static void write_figures(const void *result, dt_writer *writer)
{
    const dt_explanation *it = result;
    const dt_recorded_job *job = &it->run.job;
    drawing d = {&job->trace, .origin_ns = INT64_MAX, .writer = writer};
    for (const dt_recorded_rank *rank = job->ranks; rank < job->ranks + job->rank_count; rank++)
        d.origin_ns = dt_min(d.origin_ns, rank->steps[0].start_ns + rank->offset_ns);
    dt_explanation_write(it, writer);
    dt_write_string(writer, "dovetail", dt_version());
    dt_write_array(writer, "part_names");
    for (int part = 0; part < DT_PART_COUNT; part++) {
        dt_write_object(writer, NULL);
        dt_write_string(writer, "key", dt_time_part_names[part].key);
        dt_write_string(writer, "label", dt_time_part_names[part].label);
        dt_write_integer(writer, "tone", part_tones[part]);
        dt_write_object_end(writer);
    }
    dt_write_array_end(writer);
    dt_write_array(writer, "drawings");
    size_t drawn = 0;
    for (uint32_t r = 0; r < job->rank_count; r++) {
        d.rank = &job->ranks[r];
        if (r > 0 && !is_late(it, r) && drawn + d.rank->trace->work.count > MAX_DRAWN_WORK)
            continue;
        drawn += d.rank->trace->work.count;
        write_rank(&d);
    }
    dt_write_array_end(writer);
    page_write_texts(writer, "names", &d.names);
    if (d.failed)
        dt_output_fail(writer->output, ENOMEM);
    dt_names_free(&d.names);
    free(d.slices.items);
}

dt_status page_write_explanation(const void *result, size_t which, dt_output *output, dt_error *err)
{
    (void)which;
    const dt_explanation *it = result;
    const dt_job_trace *trace = &it->run.job.trace;
    const char *path = dt_job_trace_spell(trace, trace->ranks.items[0].path);
    const char *slash = strrchr(path, '/');
    char title[300];
    const int length = snprintf(title, sizeof title, "%.250s", slash ? slash + 1 : path);
    if (trace->ranks.count > 1)
        (void)snprintf(title + length, sizeof title - (size_t)length, " (%zu ranks)",
                       trace->ranks.count);
    const page_contents contents = {"explain",      title,         &it->conclusions,
                                    explain_script, write_figures, it};
    return page_write(&contents, output, err);
}
