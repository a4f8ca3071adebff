#include "api/predict/clusters.h"

#include "core/io/named_file.h"

#include <stdio.h>

enum { NAME, NETWORK, NETWORK_SPEED, HOST_SIZE, DEVICE, MEMORY, BANDWIDTH, POWER, TRAIT_COUNT };
#define TRAIT(trait) (1U << (trait))

static const dt_run_field *field_of(int trait)
{
    static const char *const names[TRAIT_COUNT] = {
        "cluster", "network",   "host_network_gbit", "gpus_per_host",
        "device",  "memory_gb", "memory_gb_per_s",   "power_w"};
    return dt_run_field_find(names[trait]);
}

static bool is_one_host(const dt_cluster *cluster)
{
    return cluster->gpus <= cluster->gpus_per_host;
}

static double said_or(double said, double usual)
{
    return said > 0 ? said : usual;
}

dt_status dt_cluster_identify(const dt_cluster *cluster, dt_cluster_identity *out, dt_error *err)
{
    const char *name = cluster->device ? cluster->device : DT_DEFAULT_DEVICE;
    dt_device device = *dt_device_blank();
    dt_network network = *dt_network_blank();
    const dt_status device_status = dt_device_load(name, &device, err);
    const char *network_name = cluster->network ? cluster->network : device.network;
    const dt_status network_status =
        dt_network_load(network_name, &network, device_status == DT_OK ? err : NULL);
    *out = (dt_cluster_identity){.figures = *cluster};
    (void)snprintf(out->device, sizeof out->device, "%s",
                   device_status == DT_OK ? device.id.name : name);
    (void)snprintf(out->network, sizeof out->network, "%s",
                   network_status == DT_OK ? network.id.name : network_name);
    if (cluster->gpus_per_host == 0)
        out->figures.gpus_per_host = (int64_t)network.gpus_per_host;
    out->has_any_network_speed = is_one_host(&out->figures) && !(cluster->host_network_gbit > 0);
    out->figures.memory_gb = said_or(cluster->memory_gb, device.memory_gb);
    out->figures.memory_gb_per_s = said_or(cluster->memory_gb_per_s, device.memory_gb_per_s);
    out->figures.power_w = said_or(cluster->power_w, device.power_w);
    out->figures.host_network_gbit =
        said_or(cluster->host_network_gbit, 8 * network.nic_gb_per_s * network.nics_per_host);
    if (device_status != DT_OK)
        return dt_names_a_file(name) ? device_status : DT_OK;
    return dt_names_a_file(network_name) ? network_status : DT_OK;
}

static bool is_same_name(const char *a, const char *b)
{
    return a && b ? dt_hardware_is_same_name(a, b) : a == b;
}

/* A run on one host may have used only some of its GPUs. */
static bool can_share_hosts(const dt_cluster *a, const dt_cluster *b)
{
    return a->gpus_per_host == b->gpus_per_host ||
           (is_one_host(a) && a->gpus <= b->gpus_per_host) ||
           (is_one_host(b) && b->gpus <= a->gpus_per_host);
}

/* The traits that make `stored` another cluster than `asked`. */
static unsigned differences(const dt_cluster_identity *asked, const dt_cluster_identity *stored)
{
    const dt_cluster *a = &asked->figures, *b = &stored->figures;
    const bool differs[TRAIT_COUNT] = {
        [NAME] = !is_same_name(a->name, b->name),
        [NETWORK] = !is_same_name(asked->network, stored->network),
        [NETWORK_SPEED] = a->host_network_gbit != b->host_network_gbit &&
                          !asked->has_any_network_speed && !stored->has_any_network_speed,
        [HOST_SIZE] = !can_share_hosts(a, b),
        [DEVICE] = !is_same_name(asked->device, stored->device),
        [MEMORY] = a->memory_gb != b->memory_gb,
        [BANDWIDTH] = a->memory_gb_per_s != b->memory_gb_per_s,
        [POWER] = a->power_w != b->power_w,
    };
    unsigned traits = 0;
    for (int trait = 0; trait < TRAIT_COUNT; trait++)
        traits |= differs[trait] ? TRAIT(trait) : 0;
    /* Figures add nothing to a name, or to a difference of device. */
    const bool needs_figures = !a->name && !differs[DEVICE];
    return needs_figures ? traits : traits & (TRAIT(NAME) | TRAIT(DEVICE));
}

/* Those that differ only in `open` traits. */
static size_t gather(dt_stored_runs *stored, const dt_cluster *cluster, unsigned open,
                     dt_stored_run **found)
{
    dt_cluster_identity asked;
    (void)dt_cluster_identify(cluster, &asked, NULL);
    size_t count = 0;
    for (size_t i = 0; i < stored->runs.count; i++) {
        dt_stored_run *it = &stored->runs.items[i];
        if (it->cluster.device[0] && !(differences(&asked, &it->cluster) & ~open))
            found[count++] = it;
    }
    return count;
}

/* Without a cluster's name, a device that is given no figures means the usual part. */
static unsigned open_traits(const dt_finished_run *run)
{
    unsigned open = 0;
    for (int trait = 0; trait < (run->run.cluster.name ? TRAIT_COUNT : DEVICE); trait++)
        if (run->origins[field_of(trait) - dt_run_fields] != DT_SAID)
            open |= TRAIT(trait);
    return open;
}

/* What all of the runs say of a trait, or NULL. On hosts, only the runs that span several count, if
 * there are any. */
static const char *agreed_text(dt_stored_run *const *runs, size_t count, int trait,
                               dt_label *buffer)
{
    bool needs_hosts = false;
    for (size_t i = 0; i < count && (trait == NETWORK_SPEED || trait == HOST_SIZE); i++)
        needs_hosts |= !is_one_host(&runs[i]->cluster.figures);
    const dt_run_field *field = field_of(trait);
    const char *agreed = NULL;
    for (size_t i = 0; i < count; i++) {
        if (needs_hosts && is_one_host(&runs[i]->cluster.figures))
            continue;
        dt_label other;
        const char *text = dt_run_field_text(field, &runs[i]->run, agreed ? &other : buffer);
        if (!text || (agreed && !is_same_name(agreed, text)))
            return NULL;
        agreed = agreed ? agreed : text;
    }
    return agreed;
}

/* Sets each open trait on which the runs that may be meant agree, and lists those in `taken`. */
static void complete(dt_stored_runs *stored, dt_finished_run *run, dt_stored_run **room,
                     dt_error *taken)
{
    const unsigned open = open_traits(run);
    const size_t count = gather(stored, &run->run.cluster, open, room);
    for (int trait = 0; trait < TRAIT_COUNT; trait++) {
        const dt_run_field *field = field_of(trait);
        dt_label buffer;
        const char *text = open & TRAIT(trait) ? agreed_text(room, count, trait, &buffer) : NULL;
        dt_draft draft = {.run = run->run};
        if (!text || dt_draft_set(&draft, field->name, text, NULL) != DT_OK)
            continue;
        run->run = draft.run;
        run->origins[field - dt_run_fields] = DT_IMPLIED;
        dt_error_append(taken, " --%s %.80s", field->flag, text);
    }
}

/* Tells of the runs of this device or name that are of another cluster, by the most alike. */
static void note_others(const dt_stored_runs *stored, const dt_cluster *cluster, dt_notes *notes)
{
    dt_cluster_identity asked;
    (void)dt_cluster_identify(cluster, &asked, NULL);
    const dt_stored_run *nearest = NULL;
    unsigned least = 0;
    size_t count = 0;
    for (const dt_stored_run *it = stored->runs.items; it < stored->runs.items + stored->runs.count;
         it++) {
        const unsigned traits = differences(&asked, &it->cluster);
        const bool is_named = cluster->name && !(traits & TRAIT(NAME));
        if (it->fault || (traits & TRAIT(DEVICE) && cluster->device && !is_named))
            continue;
        if (count++ == 0 || __builtin_popcount(traits) < __builtin_popcount(least))
            nearest = it, least = traits;
    }
    if (!nearest)
        return;
    dt_error how = {0};
    for (int trait = 0; trait < TRAIT_COUNT; trait++) {
        dt_label buffer;
        const char *text = dt_run_field_text(field_of(trait), &nearest->run, &buffer);
        if (least & TRAIT(trait))
            dt_error_append(&how, "%s%s--%s%s%.60s", how.message[0] ? ", " : "", text ? "" : "no ",
                            field_of(trait)->flag, text ? " " : "", text ? text : "");
    }
    dt_notes_add(notes,
                 "The database's measured runs are of another cluster, so none was used; the most "
                 "alike has %.280s.",
                 how.message);
}

/* A run whose settings or hardware cannot be read may have been of any cluster. */
static void note_unreadable(const dt_stored_runs *stored, dt_notes *notes)
{
    const char *fault = NULL;
    uint32_t count = 0;
    for (size_t i = 0; i < stored->runs.count; i++) {
        const dt_stored_run *it = &stored->runs.items[i];
        if (!it->cluster.device[0] && count++ == 0)
            fault = it->fault;
    }
    if (count)
        dt_notes_add(notes,
                     "%u measured run%s can no longer be predicted, and went unused: %.300s.",
                     count, dt_plural(count), fault);
    if (stored->is_cut_short)
        dt_notes_add(notes, "Of the database's measured runs, only the newest %d were read.",
                     DT_MAX_STORED_RUNS);
}

size_t dt_stored_runs_find(dt_stored_runs *stored, dt_finished_run *run, dt_stored_run **found,
                           dt_notes *notes)
{
    size_t count = gather(stored, &run->run.cluster, 0, found);
    if (count == 0 || run->run.cluster.name) {
        dt_finished_run completed = *run;
        dt_error taken = {0};
        complete(stored, &completed, found, &taken);
        count = gather(stored, &completed.run.cluster, 0, found);
        if (count > 0 && taken.message[0]) {
            *run = completed;
            dt_notes_add(notes, "Taken from the cluster's measured runs:%.340s.", taken.message);
        }
    }
    if (count == 0)
        note_others(stored, &run->run.cluster, notes);
    note_unreadable(stored, notes);
    return count;
}
