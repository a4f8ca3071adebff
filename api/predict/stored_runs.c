/* Reads the database's measured runs. Rows with the same settings become one run, and a reading
 * that stands in several rows counts once, so a table may be imported again after it has grown. */
#include "api/predict/clusters.h"

#include "core/base/statistics.h"
#include "estimator/models/stage_graph.h"
#include "profiles/db/lookup.h"
#include "profiles/import/training_runs.h"

#include <stdlib.h>
#include <string.h>

/* A table that is imported whenever it grows repeats its rows many times. */
enum { MAX_ROWS = 50 * DT_MAX_STORED_RUNS };

typedef struct {
    uint32_t run;
    dt_measured_figure figure;
    int64_t value;
} reading;

typedef struct {
    dt_stored_runs *stored;
    dt_names settings; /* numbered as the runs are */
    DT_VECTOR(reading) readings;
} run_loader;

static const char *keep(dt_stored_runs *stored, const char *text)
{
    return dt_arena_text(&stored->arena, text, strlen(text));
}

/* Built-in hardware gets its own name in place of an alias, so that runs can be seen to agree. */
static dt_status describe(dt_stored_runs *stored, dt_stored_run *it, dt_error *err)
{
    DT_TRY(dt_training_from_settings(it->settings, &stored->arena, &it->run, err));
    dt_cluster *cluster = &it->run.cluster;
    if (cluster->device && dt_device_find(cluster->device))
        cluster->device = dt_device_find(cluster->device)->id.name;
    if (cluster->network && dt_network_find(cluster->network))
        cluster->network = dt_network_find(cluster->network)->id.name;
    dt_cluster_identity identity;
    DT_TRY(dt_cluster_identify(cluster, &identity, err));
    it->cluster = identity;
    it->canonical = dt_training_canonical(&it->run);
    it->site = dt_site_of_run(&it->canonical);
    return DT_OK;
}

static bool add_run(dt_stored_runs *stored, const char *settings)
{
    dt_stored_run run = {.settings = keep(stored, settings)};
    dt_error why;
    const dt_status status = run.settings ? describe(stored, &run, &why) : DT_ERR_NOMEM;
    if (status == DT_ERR_NOMEM)
        return false;
    run.fault = status == DT_OK ? NULL : keep(stored, why.message);
    return !stored->arena.failed && DT_APPEND(stored->runs, run);
}

static bool add_reading(run_loader *l, uint32_t run, dt_measured_figure figure, int64_t value)
{
    return value <= 0 || DT_APPEND(l->readings, (reading){run, figure, value});
}

/* False when out of memory. */
static bool add_row(run_loader *l, const dt_training_row *row)
{
    const uint32_t run = dt_names_add(&l->settings, row->settings, strlen(row->settings));
    if (run == DT_NONE || (run == l->stored->runs.count && !add_run(l->stored, row->settings)))
        return false;
    const char *kind = row->peak_kind ? row->peak_kind : "";
    return add_reading(l, run, DT_RUN_STEP, row->step_ns) &&
           add_reading(l, run, DT_RUN_ALLOCATED,
                       strcmp(kind, "allocated") == 0 ? row->peak_bytes : 0) &&
           add_reading(l, run, DT_RUN_RESERVED,
                       strcmp(kind, "reserved") == 0 ? row->peak_bytes : 0);
}

static int compare_series(const reading *a, const reading *b)
{
    return a->run != b->run ? dt_compare(a->run, b->run) : dt_compare(a->figure, b->figure);
}

static int compare_readings(const void *left, const void *right)
{
    const reading *a = left, *b = right;
    return compare_series(a, b) ? compare_series(a, b) : dt_compare(a->value, b->value);
}

static void take_medians(run_loader *l)
{
    reading *all = l->readings.items;
    size_t count = 0;
    if (l->readings.count > 0)
        qsort(all, l->readings.count, sizeof *all, compare_readings);
    for (size_t i = 0; i < l->readings.count; i++)
        if (count == 0 || compare_readings(&all[count - 1], &all[i]) != 0)
            all[count++] = all[i];
    for (size_t start = 0, end = 0; start < count; start = end) {
        while (end < count && compare_series(&all[start], &all[end]) == 0)
            end++;
        dt_stored_run *run = &l->stored->runs.items[all[start].run];
        const int64_t low = all[(start + end - 1) / 2].value, high = all[(start + end) / 2].value;
        run->measured[all[start].figure] = low + (high - low) / 2;
        run->has_repeats |= end - start > 1;
    }
}

static dt_status read_rows(run_loader *l, dt_database *database, dt_error *err)
{
    dt_lookup lookup = dt_lookup_training_runs(database);
    dt_training_row row;
    for (size_t rows = 0; dt_lookup_next_training_run(&lookup, &row); rows++) {
        l->stored->is_cut_short = rows == MAX_ROWS || l->stored->runs.count == DT_MAX_STORED_RUNS;
        if (l->stored->is_cut_short)
            break;
        if (!add_row(l, &row))
            return DT_NO_MEMORY(err);
    }
    take_medians(l);
    return dt_lookup_status(database, err);
}

dt_status dt_stored_runs_read(dt_database *database, dt_stored_runs *out, dt_error *err)
{
    run_loader l = {.stored = out};
    dt_status status = read_rows(&l, database, err);
    dt_names_free(&l.settings);
    free(l.readings.items);
    return status;
}

void dt_stored_runs_free(dt_stored_runs *stored)
{
    free(stored->runs.items);
    dt_arena_free(&stored->arena);
    *stored = (dt_stored_runs){0};
}
