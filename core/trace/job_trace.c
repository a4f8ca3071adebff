#include "core/trace/job_trace.h"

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
