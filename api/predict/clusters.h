/* The database's measured runs, and which of them are of the cluster that a prediction is for.
 *
 * A cluster is its name and its device. Without a name, it is its device, the figures in which that
 * departs from the usual part, its hosts' size and its network. stored_runs.c reads the runs, and
 * clusters.c chooses among them. */
#ifndef DT_API_PREDICT_CLUSTERS_H
#define DT_API_PREDICT_CLUSTERS_H

#include "api/notes.h"
#include "core/training/draft.h"
#include "estimator/calibration/whole_runs.h"
#include "estimator/hardware/hardware.h"

/* Reading more would take longer than a prediction may. */
enum { DT_MAX_STORED_RUNS = 2000 };

typedef enum {
    DT_RUN_STEP,
    DT_RUN_ALLOCATED,
    DT_RUN_RESERVED,
    DT_MEASURED_COUNT
} dt_measured_figure;

/* A cluster with the device's and the network's own figures where it has none. */
typedef struct {
    dt_cluster figures;
    char device[DT_HARDWARE_NAME_BYTES], network[DT_HARDWARE_NAME_BYTES];
    bool has_any_network_speed; /* it is one host, and does not say what joins it to others */
} dt_cluster_identity;

/* Hardware that does not load keeps the name that it was given: a network may be a system that the
 * database has measured. Fills `out` even if it fails, which it does only for a file. */
dt_status dt_cluster_identify(const dt_cluster *cluster, dt_cluster_identity *out, dt_error *err);

/* A run that was measured once or more. */
typedef struct {
    const char *settings;
    dt_training run, canonical;
    dt_cluster_identity cluster; /* zeroed if the settings or the hardware cannot be read */
    dt_site site;
    int64_t measured[DT_MEASURED_COUNT]; /* medians; 0 for none */
    bool has_repeats;                    /* some figure has readings that differ */
    const char *fault;                   /* why it cannot be predicted, or NULL */
    bool is_predicted;                   /* this and the rest are the caller's */
    int64_t predicted[DT_MEASURED_COUNT];
    double spread;
    int64_t work;
} dt_stored_run;

/* Starts zeroed. */
typedef struct {
    DT_VECTOR(dt_stored_run) runs;
    bool is_cut_short; /* only the newest were read */
    dt_arena arena;
} dt_stored_runs;

dt_status dt_stored_runs_read(dt_database *database, dt_stored_runs *out, dt_error *err);
void dt_stored_runs_free(dt_stored_runs *stored);

/* Puts the runs of `run`'s cluster into `found`, which has room for all, and returns their number.
 * Where `run` leaves its cluster open and the measured runs settle it, it is completed first. Adds
 * at most three notes, on that and on the runs that were passed over. */
size_t dt_stored_runs_find(dt_stored_runs *stored, dt_finished_run *run, dt_stored_run **found,
                           dt_notes *notes);

#endif
