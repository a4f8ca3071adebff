#include "estimator/calibration/calibration.h"

#include "core/base/statistics.h"
#include "core/io/named_file.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

dt_status dt_devices_read(dt_database *database, dt_arena *arena, dt_device_list *out,
                          dt_error *err)
{
    size_t room = 0;
    dt_stored_device device;
    for (dt_lookup all = dt_lookup_devices(database); dt_lookup_next_device(&all, &device);)
        room++;
    dt_stored_device *items = DT_NEW(arena, dt_stored_device, room);
    size_t count = 0;
    dt_lookup all = dt_lookup_devices(database);
    while (items && dt_lookup_next_device(&all, &device) && count < room) {
        device.name = dt_arena_text(arena, device.name, strlen(device.name));
        items[count++] = device;
    }
    if (arena->failed)
        return DT_NO_MEMORY(err);
    *out = (dt_device_list){items, count};
    return dt_lookup_status(database, err);
}

bool dt_is_same_device(const char *first, const char *second)
{
    if (dt_hardware_is_same_name(first, second))
        return true;
    const dt_device *builtin = dt_device_find(first);
    return builtin && builtin == dt_device_find(second);
}

dt_device_list dt_devices_named(dt_device_list all, const char *name, dt_arena *arena)
{
    dt_stored_device *items = DT_NEW(arena, dt_stored_device, all.count);
    size_t count = 0;
    for (size_t i = 0; items && i < all.count; i++)
        if (dt_is_same_device(name, all.items[i].name))
            items[count++] = all.items[i];
    return (dt_device_list){items, count};
}

static bool is_alphanumeric(char c)
{
    return (c >= '0' && c <= '9') || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z');
}

static bool has_part(const char *stored, const char *name, bool in_whole_words)
{
    const size_t length = strlen(name);
    for (const char *at = stored; *at; at++)
        if (strncasecmp(at, name, length) == 0 &&
            !(in_whole_words &&
              ((at > stored && is_alphanumeric(at[-1])) || is_alphanumeric(at[length]))))
            return true;
    return false;
}

const char *dt_device_meant(dt_device_list all, const char *name, bool in_whole_words)
{
    if (!name || !*name || dt_device_find(name) || dt_names_a_file(name))
        return name;
    const char *meant = NULL;
    for (size_t i = 0; i < all.count; i++) {
        const char *stored = all.items[i].name;
        if (dt_is_same_device(name, stored))
            return name;
        if (has_part(stored, name, in_whole_words))
            meant = !meant || dt_is_same_device(meant, stored) ? stored : name;
    }
    return meant ? meant : name;
}

/* A calibration is stored under the first of the device's names. */
static bool load_stored(dt_database *database, dt_device_list devices, dt_arena *arena,
                        dt_calibration *out)
{
    size_t size_bytes = 0;
    const void *bytes = dt_lookup_fit(database, devices.items[0].name, &size_bytes);
    return dt_calibration_decode(bytes, size_bytes, devices, arena, out);
}

dt_status dt_calibration_load(dt_database *database, dt_device_list devices, dt_arena *arena,
                              dt_calibration *out, dt_error *err)
{
    *out = (dt_calibration){0};
    if (devices.count == 0 || load_stored(database, devices, arena, out))
        return DT_OK;
    return dt_gather(database, devices, arena, out, err);
}

dt_family *dt_calibration_family(const dt_calibration *calibration, dt_class class, int bits,
                                 const char *system)
{
    for (size_t i = 0; i < calibration->family_count; i++) {
        dt_family *family = &calibration->families[i];
        if (family->class == class && family->bits == bits && strcmp(family->system, system) == 0)
            return family;
    }
    return NULL;
}

typedef enum { FLOPS, BYTES, CALLS } quantity;

/* The 95th percentile of a family's flops, bytes or calls per microsecond. */
static double best_rate(const dt_family *family, quantity of)
{
    int64_t rates[DT_MAX_FAMILY_POINTS];
    const double resolution = 1e6;
    for (size_t i = 0; i < family->count; i++) {
        const dt_work *work = &family->points[i].workload.work;
        const double amounts[] = {[FLOPS] = work->flops, [BYTES] = work->bytes, [CALLS] = 1};
        double rate = amounts[of] * 1e3 / (double)family->points[i].median_ns;
        rates[i] = (int64_t)fmin(fmax(rate * resolution, 1), 1e18);
    }
    return (double)dt_percentile(rates, family->count, 95) / resolution;
}

/* The fastest measurements are taken to be near the peaks. What they leave open follows from
 * proportions that accelerators have in common. */
static dt_device guess_device(const dt_calibration *calibration, const dt_family *family)
{
    const double matrix_flops_per_byte = 250;
    const double plain_flops_per_byte = 15;
    dt_device device = *dt_device_blank();
    device.tuning.tiles.padding = 0.7;
    device.tuning.tiles.last_wave = 0.15; /* the number of units is not known */
    device.tuning.float16_slowdown = 1.09;
    device.launch_us = fmin(device.launch_us, 0.8 / best_rate(family, CALLS));
    double bytes_per_us = 0;
    for (size_t i = 0; i < calibration->family_count; i++)
        if (calibration->families[i].class != DT_CLASS_COLLECTIVE)
            bytes_per_us = fmax(bytes_per_us, best_rate(&calibration->families[i], BYTES) / 0.75);
    double peak = plain_flops_per_byte * bytes_per_us;
    if (family->bits > 0) {
        bool is_attention = family->class >= DT_CLASS_ATTENTION;
        peak = best_rate(family, FLOPS) /
               (is_attention ? device.attention_efficiency : device.matmul_efficiency);
        double balance = family->bits > 16 ? plain_flops_per_byte : matrix_flops_per_byte;
        bytes_per_us = fmax(bytes_per_us, peak / balance / 4);
    }
    device.memory_gb_per_s = bytes_per_us / 1e3;
    device.tflops_4bit = device.tflops_8bit = device.tflops_16bit = device.tflops_tf32 = peak / 1e6;
    if (family->bits > 0 && family->bits <= 16)
        peak *= plain_flops_per_byte / matrix_flops_per_byte;
    device.tflops_fp32 = device.tflops_fp64 = peak / 1e6;
    return device;
}

static dt_network guess_network(const dt_family *family)
{
    dt_network network = *dt_network_blank();
    network.link_gb_per_s = 2 * best_rate(family, BYTES) / 1e3;
    network.nic_gb_per_s = network.link_gb_per_s / network.nics_per_host;
    network.pipeline_fill = 1.1;
    network.fill_latency_us = 9.5;
    return network;
}

dt_machine dt_calibration_start(const dt_calibration *calibration, const dt_family *family,
                                const dt_device *device)
{
    if (family->class != DT_CLASS_COLLECTIVE) {
        dt_machine start = {.device = device ? *device : guess_device(calibration, family)};
        /* Measurements already hold the effect of the load that they were taken under. */
        start.device.sustained = false;
        return start;
    }
    const dt_network *network = dt_network_find(family->system);
    if (!network && device)
        network = dt_network_find(device->network);
    return (dt_machine){.network = network ? *network : guess_network(family)};
}

static dt_status refresh_part(dt_database *database, dt_device_list devices, dt_arena *arena,
                              dt_error *err)
{
    dt_calibration calibration = {0};
    if (load_stored(database, devices, arena, &calibration))
        return DT_OK;
    DT_TRY(dt_gather(database, devices, arena, &calibration, err));
    const dt_device *device = dt_device_find(devices.items[0].name);
    for (size_t i = 0; i < calibration.family_count; i++) {
        dt_family *family = &calibration.families[i];
        const dt_machine start = dt_calibration_start(&calibration, family, device);
        dt_family_fit(family, &start, !device);
    }
    size_t size_bytes = 0;
    void *bytes = dt_calibration_encode(&calibration, devices, &size_bytes);
    if (!bytes)
        return DT_NO_MEMORY(err);
    dt_store_fit(database, devices.items[0].name, bytes, size_bytes);
    free(bytes);
    return dt_lookup_status(database, err);
}

static dt_status refresh_parts(dt_database *database, dt_error *err)
{
    dt_arena lasting = {0};
    dt_device_list all = {0};
    dt_status status = dt_devices_read(database, &lasting, &all, err);
    for (size_t i = 0; status == DT_OK && i < all.count; i++) {
        dt_arena arena = {0};
        dt_device_list part = dt_devices_named(all, all.items[i].name, &arena);
        if (part.count == 0)
            status = DT_NO_MEMORY(err);
        else if (part.items[0].id == all.items[i].id)
            status = refresh_part(database, part, &arena, err);
        dt_arena_free(&arena);
    }
    dt_arena_free(&lasting);
    return status;
}

dt_status dt_calibration_refresh(dt_database *database, dt_error *err)
{
    if (!dt_database_has_changes(database))
        return DT_OK;
    DT_TRY(dt_database_summarise(database, err));
    dt_status status = DT_OK;
    if (dt_lookup_hide_own_times(database, true))
        status = refresh_parts(database, err);
    (void)dt_lookup_hide_own_times(database, false);
    return status == DT_OK ? refresh_parts(database, err) : status;
}
