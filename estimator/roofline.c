/* The time of work on one device: a launch, then arithmetic and memory traffic that overlap in
 * part. Left out: fusion, alignment, and a host that launches too slowly to keep the device busy.
 * The constants were fitted over all built-in devices, except those marked as assumed. */
#include "estimator/model.h"

#include <math.h>

/* Streaming kernels. */
static const double CACHED_BYTES = 3e6; /* of a kernel's traffic, what never reaches memory */
static const double NARROW_ROW_ELEMENTS = 2048;
static const double NARROW_NORM_RATE = 0.79; /* shares of the streaming rate */
static const double WIDE_NORM_RATE = 0.67;   /* a wide row is read twice */
static const double SHORT_TYPE_NORM_RATE = 0.6;
static const double PLAIN_EFFICIENCY = 0.5; /* assumed: no multiply-adds */

/* Products. */
static const struct {
    double m, n;
} tiles[] = {{128, 256}, {256, 128}, {192, 128}, {128, 192}, {128, 128},
             {128, 64},  {64, 128},  {64, 64},   {32, 64}};
enum { MOST_SPLITS = 16 };
static const double SPLIT_US = 4.5;   /* to add up the parts of a split inner dimension */
static const double LAST_WAVE = 0.38; /* the share of a last wave's idle units that is lost */
static const double TILE_SETUP = 144; /* in steps of the inner dimension */
static const double FP32_TILE_SETUP = 22;
static const double FP32_TILE_EDGE = 67;
static const double BOOST_US = 880;             /* how long a raised clock lasts */
static const double PRODUCT_MEMORY_RATE = 0.87; /* share of the streaming rate */
static const double UNTILED_EFFICIENCY = 0.25;  /* assumed */

/* Attention. */
static const double BLOCK_QUERIES = 128;
static const double USUAL_FEATURES = 128; /* where a device's attention_efficiency applies */
static const double LAST_BLOCK = 0.49;    /* the share of the longest block that runs alone */
static const double KEY_VALUE_REREADS = 2.8;

/* The host; all assumed. */
static const double HOST_OPERATOR_US = 2;
static const double HOST_GB_PER_S = 10;
static const double HOST_LINK_EFFICIENCY = 0.8;

typedef struct {
    double flops_per_us;
    bool has_matrix_units;
} peak;

static double larger(double a, double b)
{
    return a > b ? a : b;
}

static double smaller(double a, double b)
{
    return a < b ? a : b;
}

/* Two rounded maxima: the first overlaps its terms less than the second. */
static double norm2(double a, double b)
{
    return sqrt(a * a + b * b);
}

static double norm4(double a, double b)
{
    return sqrt(norm2(a * a, b * b));
}

static dt_limiter largest_term(double launch_us, double compute_us, double memory_us)
{
    if (launch_us > larger(compute_us, memory_us))
        return DT_LIMITER_LAUNCH;
    return compute_us > memory_us ? DT_LIMITER_COMPUTE : DT_LIMITER_MEMORY;
}

static double streaming_us(const dt_device *device, double bytes)
{
    return bytes / (dt_bytes_per_us(device->memory_gb_per_s) * device->memory_efficiency);
}

static double plain_flops_per_us(const dt_device *device, const dt_dtype *dtype)
{
    bool is_double = dtype && dtype->is_float && dtype->value_bits == 64;
    return 1e6 * (is_double ? device->tflops_fp64 : device->tflops_fp32);
}

/* By default PyTorch allows TF32 in convolutions, but not in matrix products. */
static peak product_peak(const dt_device *device, const dt_work *work)
{
    int bits = work->dtype->value_bits;
    if (bits <= 16) {
        double narrow = bits == 8 ? device->tflops_8bit : device->tflops_4bit;
        return (peak){1e6 * (bits == 16 ? device->tflops_16bit : narrow), true};
    }
    bool allows_tf32 = device->matmul_tf32 || work->kind == DT_OP_CONVOLUTION;
    if (bits == 32 && work->dtype->is_float && allows_tf32)
        return (peak){1e6 * device->tflops_tf32, true};
    return (peak){plain_flops_per_us(device, work->dtype), false};
}

static double norm_rate(const dt_work *work)
{
    double rate = work->row_elements <= NARROW_ROW_ELEMENTS ? NARROW_NORM_RATE : WIDE_NORM_RATE;
    return work->dtype->item_bytes < 4 ? rate * SHORT_TYPE_NORM_RATE : rate;
}

/* Bandwidth ramps up with size, as the launch comes to matter less. */
static dt_timing stream_time(const dt_device *device, const dt_work *work)
{
    double memory_us = larger(streaming_us(device, work->bytes - CACHED_BYTES),
                              work->bytes / dt_bytes_per_us(device->memory_gb_per_s));
    if (work->kind == DT_OP_NORMALIZATION && work->dtype)
        memory_us /= norm_rate(work);
    double compute_us = work->flops / (plain_flops_per_us(device, work->dtype) * PLAIN_EFFICIENCY);
    return (dt_timing){work->kernels * norm2(device->launch_us, larger(compute_us, memory_us)),
                       largest_term(device->launch_us, compute_us, memory_us)};
}

/* The best over tile shapes and splits of the inner dimension, as a library would choose. Tiles
 * are padded, and run in waves of one per compute unit. */
static double tiled_us(const dt_device *device, const dt_product *product, peak rate)
{
    const dt_tuning *tuning = &device->tuning;
    double efficiency = rate.has_matrix_units ? device->matmul_efficiency : tuning->fp32_efficiency;
    double edge = rate.has_matrix_units ? tuning->tile_edge : FP32_TILE_EDGE;
    double setup = rate.has_matrix_units ? TILE_SETUP : FP32_TILE_SETUP;
    double unit_flops_per_us = rate.flops_per_us * efficiency / device->compute_units;
    double best_us = INFINITY;
    for (size_t i = 0; i < DT_COUNT(tiles); i++) {
        double m = tiles[i].m;
        double n = tiles[i].n;
        /* Loads per flop go with 1/m + 1/n. The first tile is the measure of the others. */
        double slowdown = 1 + edge * (1 / m + 1 / n - 1 / tiles[0].m - 1 / tiles[0].n);
        double step_us = 2 * m * n * slowdown / unit_flops_per_us;
        double waves =
            product->batch * ceil(product->m / m) * ceil(product->n / n) / device->compute_units;
        double steps = product->k;
        for (int splits = 1; splits <= MOST_SPLITS; splits *= 2) {
            double paid_waves = LAST_WAVE * ceil(waves) + (1 - LAST_WAVE) * larger(waves, 1);
            double extra_us = splits > 1 ? SPLIT_US : 0;
            best_us = smaller(best_us, paid_waves * (steps + setup) * step_us + extra_us);
            waves *= 2;
            steps /= 2;
        }
    }
    if (rate.has_matrix_units)
        best_us *= 1 - tuning->boost * BOOST_US / (best_us + BOOST_US);
    return best_us;
}

static dt_timing product_time(const dt_device *device, const dt_work *work)
{
    peak rate = product_peak(device, work);
    /* Depthwise convolutions and outer products would leave every tile nearly empty. */
    double untiled_us =
        work->flops / (plain_flops_per_us(device, work->dtype) * UNTILED_EFFICIENCY);
    double compute_us = larger(smaller(tiled_us(device, &work->product, rate), untiled_us),
                               work->flops / rate.flops_per_us);
    double memory_us = streaming_us(device, work->bytes) / PRODUCT_MEMORY_RATE;
    return (dt_timing){device->launch_us + norm4(compute_us, memory_us),
                       largest_term(device->launch_us, compute_us, memory_us)};
}

/* A fused kernel: each compute unit takes a block of one head's queries through its keys. */
static dt_timing attention_time(const dt_device *device, const dt_work *work)
{
    const dt_attention *shape = &work->attention;
    const dt_tuning *tuning = &device->tuning;
    peak rate = product_peak(device, work);
    double softmax_slowdown = (1 + tuning->softmax_features / shape->features) /
                              (1 + tuning->softmax_features / USUAL_FEATURES);
    double unit_flops_per_us =
        rate.flops_per_us * device->attention_efficiency / device->compute_units;
    double pair_flops = work->flops / (shape->heads * shape->pairs);
    double key_us = BLOCK_QUERIES * pair_flops * softmax_slowdown / unit_flops_per_us;

    double mean_keys = shape->pairs / shape->queries;
    double mean_block_us = (mean_keys + tuning->block_setup_keys) * key_us;
    double longest_block_us =
        (smaller(2 * mean_keys, shape->keys) + tuning->block_setup_keys) * key_us;
    double waves = shape->heads * ceil(shape->queries / BLOCK_QUERIES) / device->compute_units;
    double compute_us = larger(waves * mean_block_us + LAST_BLOCK * longest_block_us,
                               larger(longest_block_us, work->flops / rate.flops_per_us));
    double memory_us =
        streaming_us(device, work->bytes + KEY_VALUE_REREADS * shape->key_value_bytes);
    double launch_us = device->launch_us + tuning->attention_setup_us;
    return (dt_timing){launch_us + norm2(compute_us, memory_us),
                       largest_term(launch_us, compute_us, memory_us)};
}

static dt_timing kernel_time(const dt_device *device, const dt_work *work)
{
    if (work->kernels == 0)
        return (dt_timing){0, DT_LIMITER_NONE};
    if (work->flops > 0 && (work->kind == DT_OP_MATMUL || work->kind == DT_OP_CONVOLUTION))
        return product_time(device, work);
    if (work->flops > 0 && work->kind == DT_OP_ATTENTION)
        return attention_time(device, work);
    return stream_time(device, work);
}

/* The device idles while the host works, and from the end of a wait until the next launch. */
dt_timing dt_roofline_time(const dt_device *device, const dt_work *work)
{
    if (work->is_on_host)
        return (dt_timing){HOST_OPERATOR_US + work->bytes / dt_bytes_per_us(HOST_GB_PER_S),
                           DT_LIMITER_HOST};
    dt_timing timing = kernel_time(device, work);
    if (!work->is_transfer && work->sync == DT_SYNC_NONE)
        return timing;
    /* Every wait fetches something, if only one value or the size of a result. */
    timing.time_us += device->launch_us;
    if (work->is_transfer)
        timing.time_us +=
            work->bytes / (dt_bytes_per_us(device->host_link_gb_per_s) * HOST_LINK_EFFICIENCY);
    if (work->sync == DT_SYNC_BLOCKING)
        timing.time_us += device->sync_us;
    timing.limiter = DT_LIMITER_HOST;
    return timing;
}
