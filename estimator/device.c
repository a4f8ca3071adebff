/* The built-in devices, and the fields of a device file. Peaks are dense data-sheet figures.
 * docs/estimator.md says which of the other constants were fitted, and to what. */
#include "estimator/hardware_file.h"

#include <stdio.h>

/* For a device that nobody measured: round figures near the middle of the fitted ones. */
#define UNFITTED                                                                                   \
    .memory_efficiency = 0.9, .matmul_efficiency = 0.7, .attention_efficiency = 0.55,              \
    .launch_us = 3, .sync_us = 10, .tuning = {0.8, 45, 0.1, 6, 60, 200}

/* clang-format off */
#define ID(name, aliases, summary) .id = {name, (name), (aliases), (summary)}
#define AMPERE \
    .network = "dgx-a100", .compute_units = 108, .host_link_gb_per_s = 32, \
    .tflops_4bit = 624, .tflops_8bit = 624, .tflops_16bit = 312, \
    .tflops_tf32 = 156, .tflops_fp32 = 19.5, .tflops_fp64 = 19.5, \
    .memory_efficiency = 0.88, .matmul_efficiency = 0.78, .attention_efficiency = 0.64, \
    .launch_us = 3.7, .sync_us = 10, .tuning = {0.855, 26, 0.065, 7.1, 40, 82}
#define HOPPER \
    .network = "dgx-h100", .compute_units = 132, .host_link_gb_per_s = 64, \
    .tflops_4bit = 1979, .tflops_8bit = 1979, .tflops_16bit = 989, \
    .tflops_tf32 = 495, .tflops_fp32 = 67, .tflops_fp64 = 67, \
    .memory_efficiency = 0.93, .attention_efficiency = 0.605, .sync_us = 10

static const dt_device devices[] = {
    {ID("A100", "A100-SXM, A100-80GB, A100-SXM4-80GB, NVIDIA A100-SXM4-80GB",
        "NVIDIA A100 SXM4 80 GB"),
     AMPERE, .memory_gb_per_s = 2039},
    {ID("A100-40GB", "A100-SXM4-40GB, A100-PCIE-40GB, NVIDIA A100-SXM4-40GB, NVIDIA A100-PCIE-40GB",
        "NVIDIA A100 40 GB"),
     AMPERE, .memory_gb_per_s = 1555},
    {ID("H100", "H100-SXM, H100-SXM5, H100-80GB, NVIDIA H100 80GB HBM3", "NVIDIA H100 SXM5 80 GB"),
     HOPPER, .memory_gb_per_s = 3350, .matmul_efficiency = 0.74,
     .launch_us = 2.3, .tuning = {0.75, 48, 0.08, 4.8, 53, 234}},
    {ID("H200", "H200-SXM, NVIDIA H200", "NVIDIA H200 SXM 141 GB"),
     HOPPER, .memory_gb_per_s = 4800, .matmul_efficiency = 0.68,
     .launch_us = 2.5, .tuning = {0.75, 43, 0.22, 4.4, 53, 255}},
    {ID("B200", "B200-SXM, NVIDIA B200", "NVIDIA B200 (HGX) 180 GB"),
     .network = "dgx-b200", .compute_units = 148,
     .memory_gb_per_s = 7700, .host_link_gb_per_s = 64,
     .tflops_4bit = 9000, .tflops_8bit = 4500, .tflops_16bit = 2250,
     .tflops_tf32 = 1100, .tflops_fp32 = 75, .tflops_fp64 = 37,
     .memory_efficiency = 0.92, .matmul_efficiency = 0.64, .attention_efficiency = 0.515,
     .launch_us = 1.9, .sync_us = 10, .tuning = {0.75, 70, 0.15, 6.6, 108, 316}},
    {ID("MI300X", "AMD MI300X, AMD Instinct MI300X", "AMD Instinct MI300X 192 GB, data sheet only"),
     .network = "mi300x-platform", .compute_units = 304,
     .memory_gb_per_s = 5300, .host_link_gb_per_s = 64,
     .tflops_4bit = 2615, .tflops_8bit = 2615, .tflops_16bit = 1307,
     .tflops_tf32 = 654, .tflops_fp32 = 163, .tflops_fp64 = 163, UNFITTED},
};
/* clang-format on */

static const dt_device blank_device = {
    .network = "dgx-h100", .compute_units = 128, .host_link_gb_per_s = 32, UNFITTED};

/* The ranges refuse a figure in the wrong unit, such as bytes for gigabytes. */
static const dt_field fields[] = {
    DT_FIELD(dt_device, tflops_16bit, NUMBER, 0.001, 1e6, true),
    DT_FIELD(dt_device, tflops_8bit, NUMBER, 0.001, 1e6, false),
    DT_FIELD(dt_device, tflops_4bit, NUMBER, 0.001, 1e6, false),
    DT_FIELD(dt_device, tflops_tf32, NUMBER, 0.001, 1e6, false),
    DT_FIELD(dt_device, tflops_fp32, NUMBER, 0.001, 1e6, true),
    DT_FIELD(dt_device, tflops_fp64, NUMBER, 0.001, 1e6, false),
    DT_FIELD(dt_device, memory_gb_per_s, NUMBER, 0.1, 1e8, true),
    DT_FIELD(dt_device, host_link_gb_per_s, NUMBER, 0.1, 1e6, false),
    DT_FIELD(dt_device, compute_units, WHOLE, 1, 1e6, false),
    DT_FIELD(dt_device, matmul_efficiency, NUMBER, 0.001, 1, false),
    DT_FIELD(dt_device, attention_efficiency, NUMBER, 0.001, 1, false),
    DT_FIELD(dt_device, memory_efficiency, NUMBER, 0.001, 1, false),
    DT_FIELD(dt_device, launch_us, NUMBER, 0, 1e6, false),
    DT_FIELD(dt_device, sync_us, NUMBER, 0, 1e6, false),
    DT_FIELD(dt_device, matmul_tf32, FLAG, 0, 0, false),
};

/* A type without a peak of its own runs at the rate of its neighbour. */
static void default_peak(double *peak, double neighbour)
{
    if (*peak == 0)
        *peak = neighbour;
}

static dt_status finish_device(const dt_json *root, void *value, dt_error *err)
{
    dt_device *device = value;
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

dt_status dt_device_load(const char *name, dt_device *out, dt_error *err)
{
    dt_device device;
    DT_TRY(dt_hardware_load(&device_type, name ? name : "H100", &device, err));
    *out = device;
    return DT_OK;
}

void dt_device_write(dt_writer *writer, const dt_device *device)
{
    dt_hardware_write(&device_type, writer, device);
    dt_write_line(writer);
    dt_write_string(writer, "network", device->network);
}
