/* Devices and networks: the constants of the analytical model. A built-in one is a row in device.c
 * or network.c. A user's own is a JSON file, which hardware_file.c reads into the same struct. The
 * fields have the names and units of those files (docs/reference/formats.md). */
#ifndef DT_ESTIMATOR_HARDWARE_HARDWARE_H
#define DT_ESTIMATOR_HARDWARE_HARDWARE_H

#include "core/graph/graph.h"
#include "core/graph/operator_table.h"
#include "core/io/json_write.h"

#define DT_DEFAULT_DEVICE "H100"
#define DT_DEVICE_FORMAT "dovetail-device"
#define DT_NETWORK_FORMAT "dovetail-network"
enum { DT_HARDWARE_VERSION = 1, DT_HARDWARE_NAME_BYTES = 64 };

typedef struct {
    char name[DT_HARDWARE_NAME_BYTES];
    const char *base;    /* the built-in row that it is or starts from; NULL if there is none */
    const char *aliases; /* separated by ", "; "" for a file's */
    const char *summary; /* likewise "" */
} dt_identity;

/* How products are cut into tiles. */
typedef struct {
    double edge;        /* small tiles reload their factors: see product.c */
    double setup_steps; /* starting a tile costs as much as this many steps along k */
    double padding;     /* the share of a tile's padding that is lost */
    double last_wave;   /* likewise of a last wave's idle units */
} dt_tiling;

/* How a device's kernel libraries behave. Files cannot set these, so the model is free to change.
 * A name that ends in "rate" is a share of the plain kernel's rate. */
typedef struct {
    /* Products and convolutions. */
    dt_tiling tiles, fp32_tiles; /* on the matrix units, and off them */
    double fp32_efficiency;      /* of products that do not run on matrix units */
    double float16_slowdown;     /* against bfloat16 */
    double
        sustained_narrow_rate;  /* under load, the efficiency of 8 and 4 bits against that of 16 */
    double transposed_slowdown; /* where the first factor is transposed */
    double misaligned_slowdown, misaligned_memory_slowdown; /* with loads of 2 bytes */
    double least_batched_tile; /* in elements: the library has no smaller one for a batch */
    double split_us;           /* to add up the parts of a split inner dimension */
    double boost, boost_us; /* the share of time that a raised clock saves, and how long it lasts */
    double product_memory_rate;
    double convolution_rate;
    double least_channels; /* to which a few odd channels are padded */
    double reordering_us;  /* to launch the kernels that move the channels last and back */

    /* Streaming kernels. */
    double cached_bytes;            /* of a kernel's traffic, what never reaches memory */
    double plain_efficiency;        /* of an eager kernel's arithmetic, as the table counts it */
    double indexed_elements_per_us; /* for one compute unit */
    double transposing_slowdown;    /* against that */
    double gated_rate, gated_last_wave;
    double row_rate;              /* of the memory traffic of reductions, norms and softmax */
    double cached_row_bytes;      /* the widest row of a norm that stays in the cache */
    double norm_row_us;           /* of a compute unit, for each row */
    double softmax_sum_us;        /* likewise, for each sum over a wide row */
    double block_elements_per_us; /* for a block that goes through a channel alone */

    /* Attention. */
    double key_value_rereads;
    double attention_setup_us; /* beyond the launch */
    double softmax_features;   /* the softmax costs as much as this many features per head */
    double block_setup_keys;   /* starting a block of queries costs as much as this many keys */
    double last_block;         /* the share of the longest block that runs alone */
    /* Each library's share of the device's attention_efficiency: forward, then backward. */
    double attention_rates[DT_SDPA_KERNEL_COUNT][2];
    bool is_fitted;       /* to published timings of this device */
    bool has_few_timings; /* those are only the calls of a few programs */
} dt_tuning;

typedef struct {
    dt_identity id;
    char network[DT_HARDWARE_NAME_BYTES]; /* the built-in network that it defaults to */
    double compute_units;
    double memory_gb, power_w; /* 0 if not known */
    double memory_gb_per_s, host_link_gb_per_s;
    double tflops_4bit, tflops_8bit, tflops_16bit, tflops_tf32, tflops_fp32, tflops_fp64;
    double memory_efficiency, matmul_efficiency, attention_efficiency;
    double sustained_efficiency; /* the share of their rate that the matrix units keep at power_w */
    double launch_us, sync_us;
    bool matmul_tf32;
    bool lacks_fp8;             /* any rate of 8 bits is that of integers; files cannot set it */
    bool has_32gb_part;         /* that differs in nothing else, and has "32GB" in its name */
    double usable_memory_share; /* 0 for what CUDA leaves of HBM; files cannot set it */
    bool sustained;             /* it runs at its power limit, as in training, and not from idle */
    dt_tuning tuning;
} dt_device;

typedef struct {
    dt_identity id;
    double gpus_per_host;    /* in the usual machine; a group states its own hosts */
    double hosts_per_domain; /* that the links join, as in an NVL72 rack; usually 1 */
    double link_gb_per_s, link_efficiency, link_latency_us; /* within a domain */
    double nic_gb_per_s, nics_per_host, nic_latency_us;     /* between domains */
    double nic_message_us; /* to post a message, which limits how many a rank sends a second */
    double launch_us;
    double mesh_devices; /* 0 when the links meet in a switch */
    bool switch_reduction;
    double pair_efficiency; /* two ranks cannot fill a switched link; not set by files */
    double pipeline_fill;   /* these two set the time to fill the pipeline; likewise */
    double fill_latency_us;
    bool is_fitted; /* to published timings */
} dt_network;

/* The built-in rows, in the order to list them; NULL past the last. */
const dt_device *dt_device_builtin(size_t index);
const dt_network *dt_network_builtin(size_t index);

/* The built-in with this name or alias, or NULL. */
const dt_device *dt_device_find(const char *name);
const dt_network *dt_network_find(const char *name);
/* Letter case, spaces, '-' and '_' do not matter. */
bool dt_hardware_is_same_name(const char *first, const char *second);

/* What a file without a base starts from: round efficiencies, and no peak or bandwidth. */
const dt_device *dt_device_blank(void);
const dt_network *dt_network_blank(void);

/* Takes a built-in's name or alias, or else a file's path. NULL gives the default device. */
dt_status dt_device_load(const char *name, dt_device *out, dt_error *err);
dt_status dt_network_load(const char *name, dt_network *out, dt_error *err);

/* The memory that the driver reports to a program, or 0 if not known. It follows `memory_gb`, which
 * is the size on the data sheet: an H100 of "80 GB" has 79.1 GiB. */
int64_t dt_device_memory_bytes(const dt_device *device);

/* A group without a name, whose `size` ranks are every `stride`-th GPU of a job that fills its
 * hosts and their domains in order. */
dt_group dt_network_group(const dt_network *network, int64_t gpus_per_host, int64_t size,
                          int64_t stride);
/* A group's hosts, but on a network of racks no fewer than can hold its ranks. Groups that do not
 * state their hosts get one for each 8 ranks, which would put too many ranks in a rack. */
int64_t dt_network_hosts(const dt_network *network, const dt_group *group);
/* The NVLink domains that a group spans. If it does not say, its hosts are taken to be adjacent. */
int64_t dt_network_domains(const dt_network *network, const dt_group *group);

/* Write the members of a file into an object that is open. Loading it gives the same costs. */
void dt_device_write(dt_writer *writer, const dt_device *device);
void dt_network_write(dt_writer *writer, const dt_network *network);

#endif
