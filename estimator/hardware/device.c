/* The built-in devices, and the fields of a device file. To add a device, add a row like H800's:
 * dense data-sheet peaks, then its architecture's kernels. docs/internals/estimator.md says how the
 * rest were fitted. */
#include "estimator/hardware/hardware_file.h"

#include <stdio.h>
#include <string.h>

/* clang-format off */
#define ID(name, aliases, summary) .id = {name, (name), (aliases), (summary)}
#define TILES(edge, padding, last_wave, split, boosted, memory_rate) \
    .tuning.tiles = {(edge), 147, (padding), (last_wave)}, .tuning.split_us = (split), \
    .tuning.boost = (boosted), .tuning.product_memory_rate = (memory_rate)
#define FP32(efficiency, edge) \
    .tuning.fp32_efficiency = (efficiency), .tuning.fp32_tiles = {(edge), 21, 1, 0.38}
#define MISALIGNED(arithmetic, memory) \
    .tuning.misaligned_slowdown = (arithmetic), .tuning.misaligned_memory_slowdown = (memory)
#define CONVOLUTIONS(rate, channels, reordering) \
    .tuning.convolution_rate = (rate), .tuning.least_channels = (channels), \
    .tuning.reordering_us = (reordering)
#define ATTENTION(efficiency, setup_us, softmax, setup_keys, last) \
    .attention_efficiency = (efficiency), .tuning.attention_setup_us = (setup_us), \
    .tuning.softmax_features = (softmax), .tuning.block_setup_keys = (setup_keys), \
    .tuning.last_block = (last)
/* Forward and backward, in the order of dt_sdpa_kernel. */
#define ATTENTION_RATES(...) .tuning.attention_rates = {__VA_ARGS__}
#define STREAMING(efficiency, cached) \
    .memory_efficiency = (efficiency), .tuning.cached_bytes = (cached)
#define ELEMENTS(plain, indexed, transposing, block) \
    .tuning.plain_efficiency = (plain), .tuning.indexed_elements_per_us = (indexed), \
    .tuning.transposing_slowdown = (transposing), .tuning.block_elements_per_us = (block)
#define ROWS(rate, cached, norm_us, sum_us) \
    .tuning.row_rate = (rate), .tuning.cached_row_bytes = (cached), \
    .tuning.norm_row_us = (norm_us), .tuning.softmax_sum_us = (sum_us)
#define FITTED .tuning.is_fitted = true

/* How the kernel libraries behave: on every device, and then on each architecture. */
#define COMMON(launch, float16) \
    .launch_us = (launch), .tuning.float16_slowdown = (float16), .sync_us = 10, \
    .tuning.sustained_narrow_rate = 0.82, \
    .tuning.transposed_slowdown = 1.04, .tuning.boost_us = 1280, .tuning.key_value_rereads = 2.8, \
    .tuning.gated_rate = 0.59, .tuning.gated_last_wave = 0.47
/* For what nobody measured: round figures near the middle of the fitted ones. */
#define UNFITTED_PRODUCTS \
    .matmul_efficiency = 0.7, TILES(45, 1, 0.38, 4.5, 0.1, 0.87), FP32(0.8, 67), \
    MISALIGNED(3, 2), CONVOLUTIONS(0.8, 32, 10), ATTENTION(0.55, 6, 60, 200, 0.49), \
    ATTENTION_RATES({1, 1}, {1, 1}, {1, 1}, {1, 1})
#define UNFITTED_KERNELS \
    COMMON(3, 1), UNFITTED_PRODUCTS, \
    STREAMING(0.9, 3e6), ELEMENTS(0.2, 2000, 3, 1000), ROWS(0.9, 8000, 0.5, 1)
#define VOLTA_KERNELS \
    COMMON(4, 1), UNFITTED_PRODUCTS, \
    STREAMING(0.9, 1.4e6), ELEMENTS(0.5, 2000, 3, 1000), ROWS(0.96, 4300, 0.77, 0.97)
#define AMPERE_COMMON \
    COMMON(4.1, 1.09), .matmul_efficiency = 0.803, TILES(25.6, 0.84, 0.33, 2.8, 0.07, 0.835), \
    FP32(0.865, 81), MISALIGNED(2.5, 2), CONVOLUTIONS(0.8, 32, 12), \
    ATTENTION(0.657, 5.9, 40, 80, 0.8), \
    ATTENTION_RATES({1, 0.9}, {0.85, 0.75}, {1, 0.9}, {0.55, 0.4}), \
    ELEMENTS(0.48, 2090, 3, 1000), ROWS(0.97, 8600, 0.36, 0.64)
#define AMPERE_KERNELS AMPERE_COMMON, STREAMING(0.88, 3.2e6)
#define AMPERE_40GB_KERNELS AMPERE_COMMON, STREAMING(0.87, 1.5e6)
#define HOPPER_STREAMS ELEMENTS(0.084, 2850, 3, 1200), ROWS(0.79, 12000, 0.29, 1.2)
#define HOPPER_COMMON \
    COMMON(2.5, 1.09), FP32(0.75, 14), MISALIGNED(4, 2.5), CONVOLUTIONS(0.8, 64, 7.5), \
    ATTENTION_RATES({1, 0.9}, {1, 0.82}, {0.62, 0.56}, {0.3, 0.22}), \
    STREAMING(0.93, 2e7), HOPPER_STREAMS
#define HOPPER_KERNELS \
    HOPPER_COMMON, .matmul_efficiency = 0.747, \
    TILES(46, 0.74, 0.215, 4.4, 0.1, 0.892), ATTENTION(0.603, 4.8, 28, 259, 0.21)
#define H200_KERNELS \
    HOPPER_COMMON, .matmul_efficiency = 0.653, \
    TILES(39, 0.23, 0.07, 4.5, 0.2, 0.866), ATTENTION(0.606, 4.6, 25, 280, 0.25)
#define BLACKWELL_KERNELS \
    COMMON(1.9, 1.09), .matmul_efficiency = 0.593, TILES(63, 0.62, 0.08, 6.5, 0.2, 0.864), \
    FP32(0.75, 14), MISALIGNED(8, 4), CONVOLUTIONS(0.8, 64, 6), \
    ATTENTION(0.553, 5.3, 54, 360, 0.77), \
    ATTENTION_RATES({1, 0.95}, {1.14, 0.95}, {0.31, 0.28}, {0.15, 0.11}), \
    STREAMING(0.92, 2e7), HOPPER_STREAMS
#define CDNA3_KERNELS \
    COMMON(4.6, 1), .matmul_efficiency = 0.456, TILES(45, 1, 0.38, 4.5, 0, 0.87), \
    .tuning.least_batched_tile = 128 * 256, FP32(0.6, 67), MISALIGNED(1.3, 1.3), \
    CONVOLUTIONS(0.7, 11, 31), ATTENTION(0.4, 6, 40, 550, 0.49), \
    ATTENTION_RATES({1, 0.7}, {1, 0.7}, {0.72, 0.5}, {0.72, 0.5}), \
    STREAMING(0.74, 3e6), ELEMENTS(0.04, 2420, 6, 770), ROWS(0.79, 8000, 0.77, 1.6)

/* The board's usual power limit, and the share of the matrix units' rate that is left at it. */
#define POWER(watts, efficiency) .power_w = (watts), .sustained_efficiency = (efficiency)

/* The data sheets of chips that several devices have. */
#define VOLTA(half, single) \
    .compute_units = 80, .memory_gb = 16, .has_32gb_part = true, \
    .memory_gb_per_s = 900, .host_link_gb_per_s = 16, \
    .tflops_4bit = (half), .tflops_8bit = (half), .tflops_16bit = (half), \
    .tflops_tf32 = (single), .tflops_fp32 = (single), .tflops_fp64 = (single) / 2, \
    .lacks_fp8 = true
#define AMPERE \
    .compute_units = 108, .host_link_gb_per_s = 32, \
    .tflops_4bit = 624, .tflops_8bit = 624, .tflops_16bit = 312, \
    .tflops_tf32 = 156, .tflops_fp32 = 19.5, .tflops_fp64 = 19.5, .lacks_fp8 = true
#define HOPPER \
    .compute_units = 132, .host_link_gb_per_s = 64, \
    .tflops_4bit = 1979, .tflops_8bit = 1979, .tflops_16bit = 989, \
    .tflops_tf32 = 495, .tflops_fp32 = 67, .tflops_fp64 = 67
#define HOPPER_NVL \
    .compute_units = 132, .host_link_gb_per_s = 64, \
    .tflops_4bit = 1671, .tflops_8bit = 1671, .tflops_16bit = 835, \
    .tflops_tf32 = 418, .tflops_fp32 = 60, .tflops_fp64 = 60
#define GRACE_BLACKWELL \
    .compute_units = 152, .memory_gb_per_s = 8000, .host_link_gb_per_s = 225, \
    .tflops_8bit = 5000, .tflops_16bit = 2500, .tflops_tf32 = 1250, .tflops_fp32 = 80
/* Its matrix units are too slow to reach the power limit or to wait for their operands. */
#define H20 \
    .compute_units = 78, .host_link_gb_per_s = 64, \
    .tflops_4bit = 296, .tflops_8bit = 296, .tflops_16bit = 148, \
    .tflops_tf32 = 74, .tflops_fp32 = 44, .tflops_fp64 = 1, POWER(500, 1), HOPPER_KERNELS, \
    .matmul_efficiency = 0.96, .attention_efficiency = 0.88, \
    .tuning.boost = 0, .tuning.float16_slowdown = 1
#define ROCM_MEMORY .usable_memory_share = 0.999

/* A row may override what a macro before it has set. */
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Woverride-init"
static const dt_device devices[] = {
    {ID("A100", "A100-SXM, A100-80GB, A100-SXM4-80GB, NVIDIA A100-SXM4-80GB",
        "NVIDIA A100 SXM4 80 GB"),
     .network = "dgx-a100", AMPERE, .memory_gb = 80, .memory_gb_per_s = 2039,
     POWER(400, 0.985), AMPERE_KERNELS, FITTED},
    {ID("A100-40GB", "A100-SXM4-40GB, NVIDIA A100-SXM4-40GB", "NVIDIA A100 SXM4 40 GB"),
     .network = "dgx-a100", AMPERE, .memory_gb = 40, .memory_gb_per_s = 1555,
     POWER(400, 0.905), AMPERE_40GB_KERNELS, FITTED},
    {ID("H100", "H100-SXM, H100-SXM5, H100-80GB, H100 80GB HBM3, NVIDIA H100 80GB HBM3",
        "NVIDIA H100 SXM5 80 GB"),
     .network = "dgx-h100", HOPPER, .memory_gb = 80, .memory_gb_per_s = 3350,
     POWER(700, 0.785), HOPPER_KERNELS, FITTED},
    {ID("H200", "H200-SXM, NVIDIA H200", "NVIDIA H200 SXM 141 GB"),
     .network = "dgx-h100", HOPPER, .memory_gb = 141, .memory_gb_per_s = 4800,
     POWER(700, 0.9), H200_KERNELS, FITTED},
    {ID("B200", "B200-SXM, NVIDIA B200", "NVIDIA B200 (HGX) 180 GB"),
     .network = "dgx-b200", .compute_units = 148,
     .memory_gb = 180, .memory_gb_per_s = 7700, .host_link_gb_per_s = 64,
     .tflops_4bit = 9000, .tflops_8bit = 4500, .tflops_16bit = 2250,
     .tflops_tf32 = 1100, .tflops_fp32 = 75, .tflops_fp64 = 37,
     POWER(1000, 0.77), BLACKWELL_KERNELS, FITTED},
    {ID("MI300X", "AMD MI300X, AMD Instinct MI300X", "AMD Instinct MI300X 192 GB"),
     .network = "mi300x-platform", .compute_units = 304,
     .memory_gb = 192, ROCM_MEMORY, .memory_gb_per_s = 5300, .host_link_gb_per_s = 64,
     .tflops_4bit = 2615, .tflops_8bit = 2615, .tflops_16bit = 1307,
     .tflops_tf32 = 654, .tflops_fp32 = 163, .tflops_fp64 = 163,
     POWER(750, 0.9), CDNA3_KERNELS, FITTED, .tuning.has_few_timings = true},
    {ID("A100-PCIE-40GB", "NVIDIA A100-PCIE-40GB", "NVIDIA A100 PCIe 40 GB"),
     .network = "pcie4-server", AMPERE, .memory_gb = 40, .memory_gb_per_s = 1555,
     POWER(250, 0.85), AMPERE_40GB_KERNELS, FITTED},
    {ID("V100", "V100-SXM2, V100-SXM2-16GB, V100-SXM2-32GB, Tesla V100-SXM2-16GB, "
        "Tesla V100-SXM2-32GB, Tesla V100-DGXS-16GB, Tesla V100-DGXS-32GB", "NVIDIA V100 SXM2"),
     .network = "dgx-v100", VOLTA(125, 15.7), POWER(300, 0.9), VOLTA_KERNELS},
    {ID("V100-PCIE", "V100-PCIE-16GB, V100-PCIE-32GB, Tesla V100-PCIE-16GB, Tesla V100-PCIE-32GB",
        "NVIDIA V100 PCIe"),
     .network = "pcie3-server", VOLTA(112, 14.0), POWER(250, 0.9), VOLTA_KERNELS},

    {ID("GB200", "NVIDIA GB200", "NVIDIA GB200 (NVL72) 186 GB"),
     .network = "gb200-nvl72", GRACE_BLACKWELL, .memory_gb = 186,
     .tflops_4bit = 10000, .tflops_fp64 = 40, POWER(1200, 0.77), BLACKWELL_KERNELS},
    {ID("GB300", "NVIDIA GB300", "NVIDIA GB300 (NVL72) 279 GB"),
     .network = "gb300-nvl72", GRACE_BLACKWELL, .memory_gb = 279,
     .tflops_4bit = 15000, .tflops_fp64 = 1.3, POWER(1400, 0.82), BLACKWELL_KERNELS},
    {ID("B300", "B300-SXM, NVIDIA B300, NVIDIA B300 SXM6, NVIDIA B300 SXM6 AC",
        "NVIDIA B300 (HGX) 270 GB"),
     .network = "dgx-b300", .compute_units = 148,
     .memory_gb = 270, .memory_gb_per_s = 7700, .host_link_gb_per_s = 128,
     .tflops_4bit = 14000, .tflops_8bit = 4500, .tflops_16bit = 2250,
     .tflops_tf32 = 1100, .tflops_fp32 = 75, .tflops_fp64 = 1.2,
     POWER(1100, 0.82), BLACKWELL_KERNELS},
    {ID("GH200", "GH200-96GB, NVIDIA GH200, NVIDIA GH200 96GB HBM3, NVIDIA GH200 120GB, "
        "NVIDIA GH200 480GB", "NVIDIA GH200 96 GB"),
     .network = "gh200-server", HOPPER, .host_link_gb_per_s = 450,
     .memory_gb = 96, .memory_gb_per_s = 4000, POWER(700, 0.785), HOPPER_KERNELS},
    {ID("GH200-144GB", "NVIDIA GH200 144G HBM3e", "NVIDIA GH200 144 GB"),
     .network = "gh200-server", HOPPER, .host_link_gb_per_s = 450,
     .memory_gb = 144, .memory_gb_per_s = 4900, POWER(900, 0.85), HOPPER_KERNELS},
    {ID("H800", "H800-SXM, NVIDIA H800", "NVIDIA H800 SXM5 80 GB"),
     .network = "hgx-h800", HOPPER, .tflops_fp64 = 1, .memory_gb = 80, .memory_gb_per_s = 3350,
     POWER(700, 0.785), HOPPER_KERNELS},
    {ID("H20", "H20-96GB, NVIDIA H20", "NVIDIA H20 96 GB"),
     .network = "hgx-h20", H20, .memory_gb = 96, .memory_gb_per_s = 4000},
    {ID("H20-3e", "H20-141GB, NVIDIA H20-3e", "NVIDIA H20 141 GB"),
     .network = "hgx-h20", H20, .memory_gb = 141, .memory_gb_per_s = 4800},
    {ID("H200-NVL", "NVIDIA H200 NVL", "NVIDIA H200 NVL 141 GB"),
     .network = "pcie5-server", HOPPER_NVL, .memory_gb = 141, .memory_gb_per_s = 4800,
     POWER(600, 0.9), H200_KERNELS},
    /* These two cards reach their power limit even in a short product. */
    {ID("H100-NVL", "NVIDIA H100 NVL", "NVIDIA H100 NVL 94 GB"),
     .network = "pcie5-server", HOPPER_NVL, .memory_gb = 94, .memory_gb_per_s = 3900,
     POWER(400, 0.785), HOPPER_KERNELS, .matmul_efficiency = 0.66},
    {ID("H100-PCIE", "H100-PCIE-80GB, NVIDIA H100 PCIe", "NVIDIA H100 PCIe 80 GB"),
     .network = "pcie5-server", .compute_units = 114,
     .memory_gb = 80, .memory_gb_per_s = 2000, .host_link_gb_per_s = 64,
     .tflops_4bit = 1513, .tflops_8bit = 1513, .tflops_16bit = 756,
     .tflops_tf32 = 378, .tflops_fp32 = 51, .tflops_fp64 = 51,
     POWER(350, 0.785), HOPPER_KERNELS, .matmul_efficiency = 0.66},
    {ID("A100-PCIE-80GB", "A100 80GB PCIe, NVIDIA A100 80GB PCIe", "NVIDIA A100 PCIe 80 GB"),
     .network = "pcie4-server", AMPERE, .memory_gb = 80, .memory_gb_per_s = 1935,
     POWER(300, 0.88), AMPERE_KERNELS},
    /* Its error correction takes a sixteenth of its memory. */
    {ID("L40S", "NVIDIA L40S", "NVIDIA L40S 48 GB"),
     .network = "pcie4-server", .compute_units = 142,
     .memory_gb = 48, .usable_memory_share = 0.925, .memory_gb_per_s = 864,
     .host_link_gb_per_s = 32, .tflops_4bit = 733, .tflops_8bit = 733, .tflops_16bit = 362,
     .tflops_tf32 = 183, .tflops_fp32 = 91.6, .tflops_fp64 = 1.4,
     POWER(350, 0.85), AMPERE_KERNELS,
     .matmul_efficiency = 0.7, .attention_efficiency = 0.55, .tuning.fp32_efficiency = 0.55},
    {ID("MI325X", "AMD MI325X, AMD Instinct MI325X, AMD Instinct MI325X VF, "
        "AMD Instinct MI325X OAM", "AMD Instinct MI325X 256 GB"),
     .network = "mi300x-platform", .compute_units = 304,
     .memory_gb = 256, ROCM_MEMORY, .memory_gb_per_s = 6000, .host_link_gb_per_s = 64,
     .tflops_4bit = 2615, .tflops_8bit = 2615, .tflops_16bit = 1307,
     .tflops_tf32 = 654, .tflops_fp32 = 163, .tflops_fp64 = 163,
     POWER(1000, 1), CDNA3_KERNELS, .matmul_efficiency = 0.58},
    {ID("MI355X", "AMD MI355X, AMD Instinct MI355X, AMD Instinct MI355X VF, "
        "AMD Instinct MI355X OAM", "AMD Instinct MI355X 288 GB"),
     .network = "mi355x-platform", .compute_units = 256,
     .memory_gb = 288, ROCM_MEMORY, .memory_gb_per_s = 8000, .host_link_gb_per_s = 64,
     .tflops_4bit = 10066, .tflops_8bit = 5033, .tflops_16bit = 2517,
     .tflops_tf32 = 157, .tflops_fp32 = 157, .tflops_fp64 = 79,
     POWER(1400, 0.88), CDNA3_KERNELS, .matmul_efficiency = 0.58},
};
#pragma GCC diagnostic pop
/* clang-format on */

static const dt_device blank_device = {.network = "dgx-h100",
                                       .compute_units = 128,
                                       .host_link_gb_per_s = 32,
                                       POWER(0, 0.9),
                                       UNFITTED_KERNELS};

/* The ranges refuse a figure in the wrong unit, such as bytes for gigabytes. */
static const dt_field fields[] = {
    DT_FIELD(dt_device, tflops_16bit, NUMBER, 0.001, 1e6, REQUIRED),
    DT_FIELD(dt_device, tflops_8bit, NUMBER, 0.001, 1e6, OPTIONAL),
    DT_FIELD(dt_device, tflops_4bit, NUMBER, 0.001, 1e6, OPTIONAL),
    DT_FIELD(dt_device, tflops_tf32, NUMBER, 0.001, 1e6, OPTIONAL),
    DT_FIELD(dt_device, tflops_fp32, NUMBER, 0.001, 1e6, REQUIRED),
    DT_FIELD(dt_device, tflops_fp64, NUMBER, 0.001, 1e6, OPTIONAL),
    DT_FIELD(dt_device, memory_gb, NUMBER, 0, 1e6, ADDED),
    DT_FIELD(dt_device, memory_gb_per_s, NUMBER, 0.1, 1e8, REQUIRED),
    DT_FIELD(dt_device, host_link_gb_per_s, NUMBER, 0.1, 1e6, OPTIONAL),
    DT_FIELD(dt_device, compute_units, WHOLE, 1, 1e6, OPTIONAL),
    DT_FIELD(dt_device, matmul_efficiency, NUMBER, 0.001, 1, OPTIONAL),
    DT_FIELD(dt_device, attention_efficiency, NUMBER, 0.001, 1, OPTIONAL),
    DT_FIELD(dt_device, memory_efficiency, NUMBER, 0.001, 1, OPTIONAL),
    DT_FIELD(dt_device, power_w, NUMBER, 0, 1e5, ADDED),
    DT_FIELD(dt_device, sustained_efficiency, NUMBER, 0.001, 1, ADDED),
    DT_FIELD(dt_device, sustained, FLAG, 0, 0, ADDED),
    DT_FIELD(dt_device, launch_us, NUMBER, 0, 1e6, OPTIONAL),
    DT_FIELD(dt_device, sync_us, NUMBER, 0, 1e6, OPTIONAL),
    DT_FIELD(dt_device, matmul_tf32, FLAG, 0, 0, OPTIONAL),
};

/* A type without a peak of its own runs at the rate of its neighbour. */
static void default_peak(double *peak, double neighbour)
{
    if (*peak == 0)
        *peak = neighbour;
}

/* Both sizes of a V100 are one row, so that they share their measurements. */
static void size_by_name(dt_device *device, const char *name)
{
    if (device->has_32gb_part && name && strstr(name, "32"))
        device->memory_gb = 32;
}

static dt_status finish_device(const dt_json *root, void *value, dt_error *err)
{
    dt_device *device = value;
    if (!dt_json_get(root, "memory_gb"))
        size_by_name(device, dt_json_string(dt_json_get(root, "base")));
    default_peak(&device->tflops_8bit, device->tflops_16bit);
    default_peak(&device->tflops_4bit, device->tflops_8bit);
    default_peak(&device->tflops_tf32, device->tflops_fp32);
    default_peak(&device->tflops_fp64, device->tflops_fp32);
    const dt_json *member = dt_json_get(root, "network");
    if (!member)
        return DT_OK;
    const dt_identity *network = NULL;
    DT_TRY(dt_hardware_refer(dt_network_type(), member, &network, err));
    (void)snprintf(device->network, sizeof device->network, "%s", network->name);
    return DT_OK;
}

static const dt_hardware_type device_type = {
    .noun = "device",
    .format = DT_DEVICE_FORMAT,
    .size = sizeof(dt_device),
    .rows = devices,
    .row_count = DT_COUNT(devices),
    .blank = &blank_device,
    .fields = fields,
    .field_count = DT_COUNT(fields),
    .extra_key = "network",
    .finish = finish_device,
};

const dt_device *dt_device_builtin(size_t index)
{
    return index < DT_COUNT(devices) ? &devices[index] : NULL;
}

const dt_device *dt_device_find(const char *name)
{
    return (const dt_device *)dt_hardware_find(&device_type, name);
}

const dt_device *dt_device_blank(void)
{
    return &blank_device;
}

/* A data sheet's "GB" of memory are GiB, of which NVIDIA's driver keeps a little for itself. */
int64_t dt_device_memory_bytes(const dt_device *device)
{
    const double left_share = 0.993;
    const double kept_gib = 0.3;
    double gib = device->usable_memory_share > 0 ? device->memory_gb * device->usable_memory_share
                                                 : device->memory_gb * left_share - kept_gib;
    return gib > 0 ? (int64_t)(gib * 0x1p30) : (int64_t)(device->memory_gb * 0x1p30);
}

dt_status dt_device_load(const char *name, dt_device *out, dt_error *err)
{
    dt_device device;
    DT_TRY(dt_hardware_load(&device_type, name ? name : DT_DEFAULT_DEVICE, &device, err));
    if (name && dt_device_find(name))
        size_by_name(&device, name);
    *out = device;
    return DT_OK;
}

void dt_device_write(dt_writer *writer, const dt_device *device)
{
    dt_hardware_write(&device_type, writer, device);
    dt_write_line(writer);
    dt_write_string(writer, "network", device->network);
}
