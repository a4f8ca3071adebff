/* Sets the recorded kernels against the built-in model: to find those that are slow for their
 * shapes, and to scale them to another device. The cost database is not used, since it may hold
 * these very kernels. */
#include "api/explain/explain.h"
#include "core/base/heap.h"
#include "core/base/statistics.h"
#include "estimator/estimator.h"

enum { MAX_SLOW_KERNELS = 10, LEAST_SHARE = 2000 /* of a step, for a loss to be listed */ };
/* The model misses single kernels, and the ratio of two devices, by about this share. */
#define MODEL_ERROR 0.2

typedef struct {
    double calls, time_ns;
} total;

/* Leaves `*is_known` false if the traces name no one built-in device, and the options none. */
static dt_status find_device(const dt_explanation *it, const dt_options *options, dt_device *out,
                             bool *is_known, dt_error *err)
{
    const dt_job_trace *trace = &it->run.job.trace;
    const dt_device *common = NULL;
    for (size_t r = 0; r < trace->ranks.count; r++) {
        const char *name = dt_job_trace_spell(trace, trace->ranks.items[r].device);
        const dt_device *own = name ? dt_device_find(name) : NULL;
        common = r == 0 || own == common ? own : NULL;
    }
    *is_known = common || options->device;
    if (options->device)
        return dt_device_load(options->device, out, err);
    if (common)
        *out = *common;
    return DT_OK;
}

/* By kernel, over the whole recording. NULL when out of memory. */
static total *total_kernels(const dt_job_trace *trace, dt_arena *arena)
{
    total *totals = DT_NEW(arena, total, trace->kernels.count);
    for (size_t r = 0; totals && r < trace->ranks.count; r++) {
        const dt_rank_trace *rank = &trace->ranks.items[r];
        for (const dt_traced_work *it = rank->work.items; it < rank->work.items + rank->work.count;
             it++) {
            if (it->kind != DT_TRACED_COMPUTE)
                continue;
            totals[it->detail].calls++;
            totals[it->detail].time_ns += (double)dt_traced_ns(it);
        }
    }
    return totals;
}

/* False unless the model knows the operator's work. `scratch` is reset. */
static bool parse_operator(const dt_job_trace *trace, uint32_t number, dt_arena *scratch,
                           dt_invocation *out)
{
    const dt_traced_operator *op = &trace->operators.items[number];
    const dt_call_texts texts = {
        dt_job_trace_spell(trace, op->name), dt_job_trace_spell(trace, op->shapes),
        dt_job_trace_spell(trace, op->dtypes), dt_job_trace_spell(trace, op->strides),
        dt_job_trace_spell(trace, op->arguments)};
    dt_arena_reset(scratch);
    return texts.name && texts.shapes && dt_invocation_parse(&texts, scratch, out) &&
           out->has_work && !out->work.is_unknown && out->work.kernels > 0 &&
           out->work.kind != DT_OP_COLLECTIVE && out->work.sync == DT_SYNC_NONE &&
           !out->work.is_transfer;
}

/* By operator: one call's time, or 0 if the model does not know it. NULL when out of memory. */
static double *model_operators(dt_explanation *it, const dt_device *device)
{
    const dt_job_trace *trace = &it->run.job.trace;
    double *times_ns = DT_NEW(&it->arena, double, trace->operators.count);
    dt_arena scratch = {0};
    dt_invocation call;
    for (uint32_t k = 0; times_ns && k < trace->operators.count; k++)
        if (parse_operator(trace, k, &scratch, &call))
            times_ns[k] = 1000 * dt_roofline_time(device, &call.work).time_us;
    it->arena.failed |= scratch.failed;
    dt_arena_free(&scratch);
    return times_ns;
}

typedef struct {
    double time_ns, longest_ns;
    uint32_t longest; /* of its kernels */
} operator_total;

static void add_slow_row(dt_explanation *it, uint32_t op, operator_total sum, double modelled_ns,
                         int64_t lost_ns)
{
    const dt_job_trace *trace = &it->run.job.trace;
    const double calls = (double)trace->call_counts.items[op];
    dt_rows *rows = &it->tables[DT_TABLE_SLOW_KERNELS];
    dt_arena scratch = {0};
    dt_invocation call;
    if (parse_operator(trace, op, &scratch, &call)) {
        dt_rows_time(rows, lost_ns);
        dt_rows_real(rows, calls / (double)it->run.step_count, 1);
        dt_rows_time(rows, dt_nearest(sum.time_ns / calls));
        dt_rows_time(rows, dt_nearest(modelled_ns));
        dt_rows_long_text(rows, dt_invocation_label(&call).text);
        const char *kernel = dt_job_trace_spell(trace, trace->kernels.items[sum.longest].name);
        dt_rows_long_text(rows, dt_function_of(kernel).text);
    }
    it->arena.failed |= scratch.failed;
    dt_arena_free(&scratch);
}

static void list_slow_kernels(dt_explanation *it, const dt_device *device)
{
    const dt_job_trace *trace = &it->run.job.trace;
    const total *kernels = total_kernels(trace, &it->arena);
    const double *modelled_ns = model_operators(it, device);
    operator_total *sums = DT_NEW(&it->arena, operator_total, trace->operators.count);
    dt_heap slowest = {DT_NEW(&it->arena, dt_ranked, trace->operators.count), 0};
    if (it->arena.failed)
        return;
    double all_ns = 0, judged_ns = 0;
    for (uint32_t k = 0; k < trace->kernels.count; k++) {
        const uint32_t op = trace->kernels.items[k].op;
        all_ns += kernels[k].time_ns;
        if (op == DT_NONE || modelled_ns[op] <= 0)
            continue;
        judged_ns += kernels[k].time_ns;
        sums[op].time_ns += kernels[k].time_ns;
        if (kernels[k].time_ns > sums[op].longest_ns)
            sums[op] = (operator_total){sums[op].time_ns, kernels[k].time_ns, k};
    }
    for (uint32_t op = 0; op < trace->operators.count; op++) {
        const double expected_ns = modelled_ns[op] * (double)trace->call_counts.items[op];
        if (sums[op].time_ns > (1 + MODEL_ERROR) * expected_ns)
            dt_heap_push(&slowest,
                         -dt_nearest((sums[op].time_ns - expected_ns) / (double)it->run.step_count),
                         op);
    }
    for (int k = 0; k < MAX_SLOW_KERNELS && slowest.count > 0; k++) {
        const dt_ranked next = dt_heap_pop(&slowest);
        if (-next.key >= it->run.mean.step_ns / LEAST_SHARE)
            add_slow_row(it, next.task, sums[next.task], modelled_ns[next.task], -next.key);
    }
    if (judged_ns < 0.9 * all_ns)
        dt_notes_add(&it->notes,
                     "Only %.0f%% of the kernels' time could be set against the model of the %s. "
                     "The rest has no operator that it knows with all its arguments.",
                     100 * judged_ns / all_ns, device->id.name);
}

dt_status dt_explain_slow_kernels(dt_explanation *it, const dt_options *options, dt_error *err)
{
    const dt_job_trace *trace = &it->run.job.trace;
    dt_device device;
    bool is_known = false;
    DT_TRY(find_device(it, options, &device, &is_known, err));
    dt_rows_columns(&it->tables[DT_TABLE_SLOW_KERNELS],
                    "lost_us calls time_us modelled_us operator kernel");
    it->lacks_shapes = true;
    for (size_t k = 0; k < trace->operators.count; k++)
        it->lacks_shapes &= trace->operators.items[k].shapes == DT_NONE;
    if (trace->ranks.items[0].is_on_host && !is_known)
        return DT_OK;
    if (it->lacks_shapes)
        dt_notes_add(&it->notes,
                     "The trace has no shapes, so slow kernels cannot be found. Profile "
                     "with record_shapes=True.");
    else if (!is_known)
        dt_notes_add(&it->notes, "The traces do not name one device that dovetail knows, so slow "
                                 "kernels cannot be found. Name it with --device.");
    else
        list_slow_kernels(it, &device);
    return DT_OK;
}

/* Without shapes, a kernel lies somewhere between the ratios of memory and of matrix units. */
static void guess_factors(const dt_device *from, const dt_device *to, total kernel,
                          double factors[DT_ASSUMPTION_COUNT])
{
    const double memory = from->memory_gb_per_s / to->memory_gb_per_s;
    const double flops = from->tflops_16bit / to->tflops_16bit;
    const double launches_ns = 1000 * from->launch_us * kernel.calls;
    const double fixed = kernel.time_ns > launches_ns ? launches_ns / kernel.time_ns : 1;
    factors[DT_ASSUME_WORST] = fixed + (1 - fixed) * (memory > flops ? memory : flops);
    factors[DT_ASSUME_BEST] = fixed + (1 - fixed) * (memory > flops ? flops : memory);
    factors[DT_ASSUME_LIKELY] = (factors[DT_ASSUME_WORST] + factors[DT_ASSUME_BEST]) / 2;
}

dt_status dt_explain_change_device(dt_explanation *it, const dt_options *options, const char *name,
                                   dt_replay_change *change, const char **withheld, dt_error *err)
{
    const dt_job_trace *trace = &it->run.job.trace;
    dt_device from, to;
    bool is_known = false;
    DT_TRY(dt_device_load(name, &to, err));
    DT_TRY(find_device(it, options, &from, &is_known, err));
    if (!is_known) {
        *withheld = "the recorded device is not known; name it with --device";
        return DT_OK;
    }
    const total *kernels = total_kernels(trace, &it->arena);
    const double *before_ns = model_operators(it, &from), *after_ns = model_operators(it, &to);
    double *all = DT_NEW(&it->arena, double, DT_ASSUMPTION_COUNT * trace->kernels.count);
    if (it->arena.failed)
        return DT_NO_MEMORY(err);
    const double doubt = strcmp(from.id.name, to.id.name) == 0 ? 0 : MODEL_ERROR;
    const double widening[DT_ASSUMPTION_COUNT] = {1 + doubt, 1, 1 - doubt};
    for (size_t k = 0; k < trace->kernels.count; k++) {
        const uint32_t op = trace->kernels.items[k].op;
        const bool is_modelled = op != DT_NONE && before_ns[op] > 0;
        double guesses[DT_ASSUMPTION_COUNT];
        guess_factors(&from, &to, kernels[k], guesses);
        for (size_t a = 0; a < DT_ASSUMPTION_COUNT; a++)
            all[a * trace->kernels.count + k] =
                widening[a] * (is_modelled ? after_ns[op] / before_ns[op] : guesses[a]);
    }
    for (size_t a = 0; a < DT_ASSUMPTION_COUNT; a++)
        change->kernels[a] = all + a * trace->kernels.count;
    dt_notes_add_once(&it->notes, "Another device changes only the kernels' times. Join it with a "
                                  "change of the link, as in device=B200+link=2x.");
    return DT_OK;
}
