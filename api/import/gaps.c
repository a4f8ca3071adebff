/* The warnings on what a file lacks, and on what the import could not use. */
#include "api/import/report.h"
#include "estimator/calibration/calibration.h"
#include "estimator/hardware/hardware.h"
#include "profiles/import/training_runs.h"

#include <inttypes.h>
#include <stdio.h>

static void note_count(dt_import_report *report, int64_t count, const char *what)
{
    char text[160];
    (void)snprintf(text, sizeof text, "%s: %" PRId64 "; they are counted, but are no cost", what,
                   count);
    if (count > 0)
        dt_import_report_note(report, text);
}

/* The words are the same for all ranks of a job, so that they make one warning. */
static void note_cuda_graphs(dt_import_report *report, const dt_trace_summary *trace)
{
    if (trace->graph_launches == 0)
        return;
    bool is_most = trace->graph_ns > (trace->kernel_ns - trace->nccl_ns) / 2;
    char text[512];
    (void)snprintf(text, sizeof text,
                   "%s of the work ran in CUDA graphs, which hide its operators, so it gives no "
                   "costs; record a few steps without them: compile without "
                   "mode=\"reduce-overhead\" (for \"max-autotune\", use "
                   "\"max-autotune-no-cudagraphs\"), or give torchtitan "
                   "--training.disable_cuda_graphs. The costs also hold with CUDA graphs on",
                   is_most ? "most" : "some");
    dt_import_report_note(report, text);
}

/* The runs are kept all the same, since a later release may know the device. */
static void note_unknown_devices(dt_import_report *report, const dt_batch *batch)
{
    for (size_t i = 0; i < batch->recordings.count && batch->training_runs.count; i++) {
        dt_device device;
        dt_error why;
        if (dt_device_load(dt_batch_spell(batch, batch->recordings.items[i].device), &device,
                           &why) == DT_OK)
            continue;
        dt_error_prefix(&why, "some runs cannot be predicted, and so correct nothing");
        dt_import_report_note(report, why.message);
        return;
    }
}

static void note_unknown_networks(dt_import_report *report, const dt_batch *batch)
{
    dt_arena arena = {0};
    for (size_t i = 0; i < batch->training_runs.count; i++) {
        const char *settings = dt_batch_spell(batch, batch->training_runs.items[i].settings);
        dt_training run;
        dt_network network;
        dt_error why;
        dt_arena_reset(&arena);
        if (dt_training_from_settings(settings, &arena, &run, NULL) != DT_OK ||
            !run.cluster.network || dt_network_load(run.cluster.network, &network, &why) == DT_OK)
            continue;
        dt_error_prefix(&why, "some runs correct nothing, unless their network is a system whose "
                              "collectives the database has measured");
        dt_import_report_note(report, why.message);
        break;
    }
    dt_arena_free(&arena);
}

/* Says why a trace gave fewer costs than it seems to hold. */
static void note_lost_time(dt_import_report *report, const dt_profile *profile)
{
    const dt_trace_summary *trace = &profile->trace;
    const dt_batch *batch = &profile->batch;
    char text[320];
    if (profile->kind == DT_PROFILE_KINETO && trace->kernels == 0 && !batch->operators.count)
        dt_import_report_note(report,
                              "no kernels were recorded, so there are no costs; record with "
                              "ProfilerActivity.CUDA, or give --device CPU if the job ran there");
    if (trace->shares_correlations)
        dt_import_report_note(report,
                              "several processes or threads share correlation ids, so their "
                              "kernels cannot be told apart and give no costs; if traces "
                              "were merged, import each rank's own file");
    /* In tenths, so that the ranks of a job make few warnings. */
    const int tenths =
        (int)(10 * (double)trace->uncosted_ns / (double)dt_max(trace->compute_ns, 1));
    (void)snprintf(
        text, sizeof text,
        "%s%d%% of the compute time gives no costs, since no operator launched it or its "
        "call was not recorded whole; 'dovetail costs top --by kernel' shows all of it",
        tenths < 10 ? "at least " : "", 10 * tenths);
    if (tenths > 0 && trace->graph_ns < trace->uncosted_ns / 2 && !trace->shares_correlations)
        dt_import_report_note(report, text);
    size_t unsized = 0;
    for (size_t i = 0; i < batch->collectives.count; i++)
        unsized += batch->collectives.items[i].bytes == DT_UNKNOWN;
    (void)snprintf(
        text, sizeof text,
        "%s of the collectives have no recorded size, so they are counted but give no costs",
        unsized == batch->collectives.count ? "all" : "some");
    if (unsized > 0)
        dt_import_report_remark(report, text);
}

static void note_flag(dt_import_report *report, const char *flag, bool is_unused)
{
    char text[96];
    (void)snprintf(text, sizeof text, "--%s is not used: the file says otherwise", flag);
    if (is_unused)
        dt_import_report_note(report, text);
}

/* The readers of logs and of training runs have more to say about the other flags. */
static void note_unused_flags(dt_import_report *report, const dt_profile *profile)
{
    const dt_import_hints *hints = report->hints;
    const dt_batch *batch = &profile->batch;
    if (batch->training_runs.count || dt_batch_measurements(batch) == 0)
        return;
    bool has_device = !hints->device, has_system = !hints->system;
    for (size_t i = 0; i < batch->recordings.count; i++) {
        const char *device = dt_batch_spell(batch, batch->recordings.items[i].device);
        const char *system = dt_batch_spell(batch, batch->recordings.items[i].system);
        has_device = has_device || !device || dt_is_same_device(device, hints->device);
        has_system = has_system || !system || dt_hardware_is_same_name(system, hints->system);
    }
    note_flag(report, "device", !has_device);
    note_flag(report, "system", !has_system);
    if (profile->kind != DT_PROFILE_TABLE || batch->collectives.count == 0)
        return;
    bool has_name = !hints->collective, has_ranks = !hints->ranks, has_hosts = !hints->hosts;
    for (size_t i = 0; i < batch->collectives.count; i++) {
        const dt_collective_sample *it = &batch->collectives.items[i];
        has_name =
            has_name || strcmp(dt_batch_spell(batch, it->collective), hints->collective) == 0;
        has_ranks |= it->ranks == hints->ranks;
        has_hosts |= it->hosts == dt_min(hints->hosts, it->ranks);
    }
    note_flag(report, "collective", !has_name);
    note_flag(report, "ranks", !has_ranks);
    note_flag(report, "hosts", !has_hosts);
}

static void note_placeholder(dt_import_report *report, const char *device)
{
    char text[320];
    (void)snprintf(text, sizeof text,
                   "\"%.60s\" names no model, so different chips may be pooled under it; to name "
                   "the device, forget the run and import again with --device",
                   device);
    dt_import_report_note(report, text);
}

void dt_import_report_note_gaps(dt_import_report *report, const dt_profile *profile)
{
    const dt_batch *batch = &profile->batch;
    const bool is_trace = profile->kind == DT_PROFILE_KINETO ||
                          profile->kind == DT_PROFILE_NSIGHT || profile->kind == DT_PROFILE_CUPTI;
    bool lacks_device = false, lacks_hosts = false;
    for (size_t i = 0; i < batch->recordings.count; i++)
        lacks_device |= !batch->recordings.items[i].device;
    for (size_t i = 0; i < batch->collectives.count && !is_trace; i++)
        lacks_hosts |= batch->collectives.items[i].hosts == DT_UNKNOWN;
    if (profile->trace.lacks_shapes)
        dt_import_report_note(
            report, profile->kind == DT_PROFILE_KINETO
                        ? "no shapes were recorded, so operators cannot be matched to a graph; "
                          "record with torch.profiler.profile(record_shapes=True)"
                        : "no shapes were recorded, so operators cannot be matched to a graph; "
                          "record inside torch.autograd.profiler.emit_nvtx(record_shapes=True)");
    note_cuda_graphs(report, &profile->trace);
    note_lost_time(report, profile);
    note_unused_flags(report, profile);
    if (profile->table.defaults)
        dt_import_report_remark(report, dt_batch_spell(batch, profile->table.defaults));
    if (profile->placeholder)
        note_placeholder(report, profile->placeholder);
    note_unknown_devices(report, batch);
    note_unknown_networks(report, batch);
    note_count(report, profile->trace.empty_kernels, "kernels of length 0");
    note_count(report, profile->table.empty_rows, "rows with a time or size of 0");
    if (lacks_device && (!is_trace || profile->trace.kernels > 0))
        dt_import_report_note(
            report, "no device is named, so the times are stored under \"" DT_UNNAMED_DEVICE
                    "\"; to name it, forget the run and import again with --device");
    if (lacks_hosts)
        dt_import_report_note(report,
                              "the number of hosts is not stated; to set it, forget the run and "
                              "import again with --hosts or --ranks-per-host");
}
