/* A predicted run's figures: its interval, its throughput, what to change if it does not fit, and
 * the JSON that lists them. */
#include "api/predict/predict.h"
#include "core/base/statistics.h"

#include <math.h>
#include <stdio.h>

const dt_figure_name dt_time_names[DT_TIME_KIND_COUNT] = {
    [DT_TIME_PRODUCTS] = {"products_us", "matrix products"},
    [DT_TIME_ATTENTION] = {"attention_us", "attention"},
    [DT_TIME_OTHER_KERNELS] = {"other_kernels_us", "other kernels"},
    [DT_TIME_RECOMPUTATION] = {"recomputation_us", "recomputation"},
    [DT_TIME_OPTIMIZER] = {"optimizer_us", "the optimizer"},
    [DT_TIME_TP] = {"exposed_tp_us", "waiting for tensor-parallel collectives"},
    [DT_TIME_CP] = {"exposed_cp_us", "waiting for context-parallel exchanges"},
    [DT_TIME_EP] = {"exposed_ep_us", "waiting for the experts' exchanges"},
    [DT_TIME_DP] = {"exposed_dp_us", "waiting for data-parallel collectives"},
    [DT_TIME_PIPELINE] = {"bubble_us", "waiting for other pipeline stages"},
    [DT_TIME_HOST] = {"host_us", "waiting for the host's launches"},
    [DT_TIME_STRAGGLERS] = {"stragglers_us", "waiting for slower GPUs"},
};

const dt_figure_name dt_memory_names[DT_MEMORY_KIND_COUNT] = {
    [DT_MEMORY_PARAMETERS] = {"parameter_bytes", "parameters"},
    [DT_MEMORY_GRADIENTS] = {"gradient_bytes", "gradients"},
    [DT_MEMORY_OPTIMIZER] = {"optimizer_bytes", "the optimizer's state"},
    [DT_MEMORY_ACTIVATIONS] = {"activation_bytes", "activations"},
    [DT_MEMORY_BUFFERS] = {"buffer_bytes", "buffers, such as gathered weights"},
};

dt_run_figures dt_run_figures_of(const dt_training *run, const dt_prediction *prediction)
{
    double step_ns = (double)prediction->step_ns;
    double gpus = (double)run->cluster.gpus;
    double tokens_per_s = 1e9 * (double)run->global_batch * (double)run->seq_len / step_ns;
    double peak = 1e12 * prediction->device.tflops_16bit;
    return (dt_run_figures){
        .low_ns = dt_nearest(step_ns / prediction->spread),
        .high_ns = dt_nearest(step_ns * prediction->spread),
        .tokens_per_s = tokens_per_s,
        .tokens_per_s_per_gpu = tokens_per_s / gpus,
        .peak_flops_per_s = peak,
        .mfu = prediction->model_flops / (peak * gpus * 1e-9 * step_ns),
    };
}

const dt_predicted_column dt_predicted_columns[] = {
    {"predicted_step_s", 6},
    {"predicted_allocated_gib", 3},
    {"predicted_reserved_gib", 3},
    {"predicted_low_s", 6},
    {"predicted_high_s", 6},
    {"predicted_mfu", 4},
    {"predicted_tokens_per_s_per_gpu", 1},
    {"predicted_fits", 0},
};

dt_predicted_row dt_predicted_row_of(const dt_training *run, const dt_prediction *prediction)
{
    const dt_run_figures figures = dt_run_figures_of(run, prediction);
    dt_predicted_row row = {
        {1e-9 * (double)prediction->step_ns, (double)prediction->allocated_bytes / (1 << 30),
         (double)prediction->reserved_bytes / (1 << 30), 1e-9 * (double)figures.low_ns,
         1e-9 * (double)figures.high_ns, figures.mfu, figures.tokens_per_s_per_gpu}};
    for (int k = 0; k < DT_PREDICTED_NUMBER_COUNT; k++) {
        double scale = 1;
        for (int digit = 0; digit < dt_predicted_columns[k].decimals; digit++)
            scale *= 10;
        row.numbers[k] = nearbyint(row.numbers[k] * scale) / scale;
    }
    return row;
}

/* Adds "To PURPOSE, try A, B or C." of the remedies that are not NULL. The last never is. */
static void add_remedies(dt_memory_advice *advice, const char *purpose, const char *const *remedies,
                         size_t count)
{
    size_t length = strlen(advice->text);
    length += (size_t)snprintf(advice->text + length, sizeof advice->text - length, "%sTo %s, try",
                               length ? " " : "", purpose);
    bool is_first = true;
    for (size_t k = 0; k < count && length < sizeof advice->text; k++) {
        if (!remedies[k])
            continue;
        bool is_last = k + 1 == count;
        const char *joint = is_last ? " or " : ", ";
        length += (size_t)snprintf(advice->text + length, sizeof advice->text - length, "%s%s%s",
                                   is_first ? " " : joint, remedies[k], is_last ? "." : "");
        is_first = false;
    }
}

/* Those of --tp and one other degree that can grow, or NULL. */
static const char *larger_degrees(const dt_training *run, dt_degree other, bool keeps_gpus,
                                  char room[64])
{
    const bool has_tp = dt_training_can_raise(run, DT_DEGREE_TP, keeps_gpus);
    const bool has_other = dt_training_can_raise(run, other, keeps_gpus);
    const char *flag = other == DT_DEGREE_CP ? "--cp" : "--pp";
    (void)snprintf(room, 64, "%sa larger %s%s%s", keeps_gpus ? "" : "more GPUs with ",
                   has_tp ? "--tp" : "", has_tp && has_other ? " or " : "", has_other ? flag : "");
    return has_tp || has_other ? room : NULL;
}

static const char *more_recomputation(const dt_training *run)
{
    if (run->recompute_layers)
        return "more --recompute-layers";
    return run->recompute != DT_RECOMPUTE_FULL ? "--recompute full" : NULL;
}

dt_memory_advice dt_advise_on_memory(const dt_training *run, const dt_prediction *prediction)
{
    dt_memory_advice advice = {""};
    if (!prediction->device_bytes || prediction->fits)
        return advice;
    char rooms[2][64];
    const char *splits_tokens = larger_degrees(run, DT_DEGREE_CP, true, rooms[0]);
    if (!splits_tokens)
        splits_tokens = larger_degrees(run, DT_DEGREE_CP, false, rooms[0]);
    const char *splits_model = run->zero == 3 && run->pp == 1
                                   ? "more GPUs"
                                   : larger_degrees(run, DT_DEGREE_PP, false, rooms[1]);
    const char *const for_activations[] = {
        run->microbatch > 1 ? "a smaller --microbatch" : NULL,
        more_recomputation(run),
        run->attention == DT_ATTENTION_UNFUSED ? "--attention flash" : NULL,
        run->tp > 1 && !run->sequence_parallel ? "--sequence-parallel" : NULL,
        run->pp > 1 && run->schedule == DT_GPIPE ? "--schedule 1f1b" : NULL,
        splits_tokens ? splits_tokens : "a shorter --seq-len",
    };
    int64_t ranks = dt_training_data_ranks(run) * run->cp;
    /* A pipeline keeps its stages gathered, so there only what the optimizer updates is sharded. */
    int64_t best_zero = run->pp == 1 ? 3 : run->framework == DT_MEGATRON ? 1 : 2;
    const char *const for_state[] = {
        ranks > 1 && run->zero < best_zero ? "a higher --zero" : NULL,
        run->zero > 0 && dt_training_shards(run) < ranks ? "a smaller --dp-replicate" : NULL,
        run->model.experts > run->ep && ranks > run->ep ? "a larger --ep" : NULL,
        splits_model ? splits_model : "a device with more memory",
    };
    /* Shrinking what takes under a quarter of the memory is unlikely to be enough. */
    int64_t activations = prediction->memory_bytes[DT_MEMORY_ACTIVATIONS];
    int64_t quarter = prediction->allocated_bytes / 4;
    if (activations >= quarter)
        add_remedies(&advice, "keep fewer activations", for_activations, DT_COUNT(for_activations));
    if (prediction->allocated_bytes - activations >= quarter)
        add_remedies(&advice, "keep less of the model on each GPU", for_state, DT_COUNT(for_state));
    return advice;
}

void dt_write_assumed(const dt_finished_run *it, dt_writer *writer)
{
    dt_write_array(writer, "assumed");
    for (size_t k = 0; k < DT_RUN_FIELD_COUNT; k++)
        if (it->origins[k] == DT_ASSUMED)
            dt_write_string(writer, NULL, dt_run_fields[k].name);
    dt_write_array_end(writer);
}

static void write_description(const dt_finished_run *it, dt_writer *writer)
{
    dt_write_object(writer, "run");
    for (size_t k = 0; k < DT_RUN_FIELD_COUNT; k++)
        dt_run_field_write(&dt_run_fields[k], &it->run, writer);
    dt_write_object_end(writer);
    dt_write_line(writer);
    dt_write_assumed(it, writer);
}

static void write_time(const dt_training *run, const dt_prediction *prediction, dt_writer *writer)
{
    dt_run_figures figures = dt_run_figures_of(run, prediction);
    dt_write_line(writer);
    dt_write_us(writer, "step_us", prediction->step_ns);
    dt_write_us(writer, "low_us", figures.low_ns);
    dt_write_us(writer, "high_us", figures.high_ns);
    if (prediction->planned_step_ns)
        dt_write_us(writer, "planned_step_us", prediction->planned_step_ns);
    else
        dt_write_string(writer, "planned_step_us", NULL);
    dt_write_line(writer);
    dt_write_double(writer, "tokens_per_s", figures.tokens_per_s);
    dt_write_double(writer, "tokens_per_s_per_gpu", figures.tokens_per_s_per_gpu);
    dt_write_double(writer, "mfu", figures.mfu);
    dt_write_double(writer, "model_flops", prediction->model_flops);
    dt_write_double(writer, "peak_flops_per_s", figures.peak_flops_per_s);
    dt_write_line(writer);
    dt_write_object(writer, "breakdown");
    for (int k = 0; k < DT_TIME_KIND_COUNT; k++)
        dt_write_us(writer, dt_time_names[k].key, prediction->times_ns[k]);
    dt_write_object_end(writer);
}

static void write_memory(const dt_training *run, const dt_prediction *prediction, dt_writer *writer)
{
    dt_write_line(writer);
    dt_write_object(writer, "memory");
    for (int k = 0; k < DT_MEMORY_KIND_COUNT; k++)
        dt_write_integer(writer, dt_memory_names[k].key, prediction->memory_bytes[k]);
    dt_write_object_end(writer);
    dt_write_line(writer);
    dt_write_integer(writer, "allocated_bytes", prediction->allocated_bytes);
    dt_write_integer(writer, "reserved_bytes", prediction->reserved_bytes);
    dt_write_integer(writer, "runtime_bytes", prediction->runtime_bytes);
    if (prediction->device_bytes) {
        dt_write_integer(writer, "device_bytes", prediction->device_bytes);
        dt_write_bool(writer, "fits", prediction->fits);
    } else {
        dt_write_string(writer, "device_bytes", NULL);
        dt_write_string(writer, "fits", NULL);
    }
    dt_memory_advice advice = dt_advise_on_memory(run, prediction);
    dt_write_string(writer, "advice", *advice.text ? advice.text : NULL);
}

static void write_correction(const dt_run_correction *correction, dt_writer *writer)
{
    dt_write_line(writer);
    dt_write_object(writer, "correction");
    dt_write_integer(writer, "step_runs", correction->step_runs);
    dt_write_integer(writer, "peak_runs", correction->peak_runs);
    dt_write_double(writer, "step_factor", correction->step_factor);
    dt_write_double(writer, "allocated_factor", correction->allocated_factor);
    dt_write_double(writer, "reserved_factor", correction->reserved_factor);
    dt_write_object_end(writer);
}

void dt_predicted_run_write(const void *result, dt_writer *writer)
{
    const dt_predicted_run *it = result;
    const dt_training *run = &it->described.run;
    const dt_prediction *prediction = &it->prediction;
    write_description(&it->described, writer);
    dt_write_line(writer);
    dt_write_string(writer, "device", prediction->device.id.name);
    dt_write_string(writer, "network", prediction->network.id.name);
    dt_write_integer(writer, "parameters", dt_nearest(prediction->parameters));
    dt_write_integer(writer, "active_parameters", dt_nearest(prediction->active_parameters));
    dt_write_integer(writer, "microbatches", dt_training_microbatches(run));
    write_time(run, prediction, writer);
    write_memory(run, prediction, writer);
    write_correction(&it->correction, writer);
    dt_write_line(writer);
    dt_write_string(writer, "job", it->job_path);
    dt_notes_write(&prediction->notes, writer);
}
