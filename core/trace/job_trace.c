#include "core/trace/job_trace.h"

#include "core/base/number.h"
#include "core/base/sort_in_place.h"
#include "core/io/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static uint32_t add_name(dt_job_trace *job, dt_names *names, const char *text)
{
    const uint32_t number = job->failed ? DT_NONE : dt_names_add(names, text, strlen(text));
    job->failed |= number == DT_NONE;
    return number;
}

uint32_t dt_job_trace_text(dt_job_trace *job, const char *text)
{
    return text ? add_name(job, &job->texts, text) : DT_NONE;
}

uint32_t dt_job_trace_operator(dt_job_trace *job, dt_traced_operator op)
{
    char key[48];
    (void)snprintf(key, sizeof key, "%x %x %x %x %x", op.name, op.shapes, op.dtypes, op.strides,
                   op.arguments);
    const uint32_t number = add_name(job, &job->operator_keys, key);
    if (number == job->operators.count)
        job->failed |= !DT_APPEND(job->operators, op) || !DT_APPEND(job->call_counts, 0);
    return job->failed ? DT_NONE : number;
}

uint32_t dt_job_trace_kernel(dt_job_trace *job, dt_traced_kernel kernel)
{
    char key[24];
    (void)snprintf(key, sizeof key, "%x %x", kernel.name, kernel.op);
    const uint32_t number = add_name(job, &job->kernel_keys, key);
    if (number == job->kernels.count)
        job->failed |= !DT_APPEND(job->kernels, kernel);
    return job->failed ? DT_NONE : number;
}

dt_function_name dt_function_of(const char *kernel)
{
    static const char unnamed[] = "(anonymous namespace)::";
    dt_function_name out = {""};
    kernel += strncmp(kernel, "void ", strlen("void ")) == 0 ? strlen("void ") : 0;
    for (size_t length = 0; *kernel && length + 1 < sizeof out.text;) {
        if (strncmp(kernel, unnamed, strlen(unnamed)) == 0)
            kernel += strlen(unnamed);
        else if (length > 0 && (*kernel == '<' || *kernel == '('))
            break;
        else
            out.text[length++] = *kernel++;
    }
    out.text[dt_make_utf8(out.text, strlen(out.text))] = '\0';
    return out;
}

static bool work_starts_before(const void *left, const void *right)
{
    const dt_traced_work *a = left, *b = right;
    if (a->start_ns != b->start_ns)
        return a->start_ns < b->start_ns;
    return a->call_ns != b->call_ns ? a->call_ns < b->call_ns : a->end_ns < b->end_ns;
}

static bool work_is_called_before(const void *left, const void *right)
{
    const dt_traced_work *a = left, *b = right;
    return a->call_ns != b->call_ns ? a->call_ns < b->call_ns : work_starts_before(a, b);
}

/* Work from before the first recorded call was queued with the work before it, if it starts at once
 * after that. `work` is in the order of its starts. */
static void date_backlog(dt_traced_work *work, size_t count)
{
    int64_t first_call_ns = INT64_MAX, queued_ns = 0, busy_until_ns = INT64_MIN;
    for (size_t i = 0; i < count; i++)
        if (!(work[i].traits & DT_LAUNCH_UNSEEN))
            first_call_ns = dt_min(first_call_ns, work[i].call_ns);
    for (dt_traced_work *it = work; it < work + count && first_call_ns != INT64_MAX; it++) {
        if (!(it->traits & DT_LAUNCH_UNSEEN) || it->call_ns > first_call_ns)
            continue;
        if (it->start_ns - DT_USUAL_DELAY_NS > busy_until_ns)
            queued_ns = it->call_ns;
        it->call_ns = it->return_ns = dt_min(it->call_ns, queued_ns);
        busy_until_ns = dt_max(busy_until_ns, it->end_ns);
    }
}

bool dt_rank_trace_order(dt_rank_trace *rank)
{
    dt_traced_work *work = rank->work.items;
    int64_t next_call_ns[DT_MAX_TRACED_STREAMS];
    for (size_t k = 0; k < DT_COUNT(next_call_ns); k++)
        next_call_ns[k] = INT64_MAX;
    dt_sort_in_place(work, rank->work.count, sizeof *work, work_starts_before);
    date_backlog(work, rank->work.count);
    /* Two threads may race for a stream, and then the order on the device is the true one. */
    for (size_t i = rank->work.count; i-- > 0;)
        work[i].call_ns = next_call_ns[work[i].stream] =
            dt_min(work[i].call_ns, next_call_ns[work[i].stream]);
    dt_sort_in_place(work, rank->work.count, sizeof *work, work_is_called_before);

    dt_traced_collective *ordered = calloc(rank->collectives.count + 1, sizeof *ordered);
    if (!ordered)
        return false;
    for (uint32_t i = 0, count = 0; i < rank->work.count; i++) {
        if (work[i].kind != DT_TRACED_COLLECTIVE)
            continue;
        ordered[count] = rank->collectives.items[work[i].detail];
        ordered[count].work = i;
        work[i].detail = count++;
    }
    free(rank->collectives.items);
    rank->collectives.items = ordered;
    rank->collectives.capacity = rank->collectives.count;
    return true;
}

void dt_rank_trace_free(dt_rank_trace *rank)
{
    free(rank->work.items);
    free(rank->collectives.items);
    free(rank->spans.items);
}

void dt_job_trace_free(dt_job_trace *job)
{
    for (size_t r = 0; r < job->ranks.count; r++)
        dt_rank_trace_free(&job->ranks.items[r]);
    free(job->ranks.items);
    free(job->kernels.items);
    free(job->operators.items);
    free(job->call_counts.items);
    dt_names_free(&job->texts);
    dt_names_free(&job->kernel_keys);
    dt_names_free(&job->operator_keys);
    *job = (dt_job_trace){0};
}
