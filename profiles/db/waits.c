#include "profiles/db/waits.h"

#include "core/base/number.h"
#include "profiles/db/connection.h"
#include "profiles/db/operator_costs.h"
#include "profiles/db/waits_group.h"

#include <math.h>
#include <stdlib.h>

typedef struct {
    int64_t id, rank, start_ns;
    int64_t window, stored_window; /* the latter is DT_UNKNOWN until it has been matched */
} recording;

typedef struct {
    dt_database *database;
    int64_t id;
    DT_VECTOR(recording) recordings; /* by rank, then by time */
} traced_run;

/* How many recordings from `first` on have its rank. One that has no rank stands alone. */
static size_t count_of_rank(const traced_run *run, size_t first)
{
    const recording *all = run->recordings.items;
    size_t end = first + 1;
    while (end < run->recordings.count && all[first].rank != DT_UNKNOWN &&
           all[end].rank == all[first].rank)
        end++;
    return end - first;
}

static double distance_ns(const recording *a, const recording *b)
{
    return fabs((double)a->start_ns - (double)b->start_ns);
}

/* A run may hold several traces of each rank, one for each profiling window: every rank's first
 * belong together, and so on. Where a rank lacks some, only the clock says which those are. */
static void find_windows(traced_run *run)
{
    recording *all = run->recordings.items;
    const recording *reference = all;
    size_t reference_count = 0;
    for (size_t first = 0; first < run->recordings.count; first += count_of_rank(run, first)) {
        if (count_of_rank(run, first) > reference_count) {
            reference = &all[first];
            reference_count = count_of_rank(run, first);
        }
    }
    for (size_t at = 0; at < run->recordings.count;) {
        for (size_t left = count_of_rank(run, at), window = 0; left > 0; left--, window++, at++) {
            while (window + left < reference_count &&
                   distance_ns(&all[at], &reference[window + 1]) <
                       distance_ns(&all[at], &reference[window]))
                window++;
            all[at].window = (int64_t)window;
        }
    }
}

static void list_recordings(traced_run *run)
{
    sqlite3_stmt *rows =
        dt_sql(run->database,
               "SELECT r.id, rank, start_ns, (SELECT window_number FROM group_members WHERE "
               "recording_id = r.id) FROM recordings r JOIN files f ON f.id = file_id "
               "WHERE run_id = ? AND collective_count > 0 AND start_ns IS NOT NULL "
               "ORDER BY rank, start_ns, digest, r.id",
               "i", run->id);
    while (dt_sql_row(run->database, rows)) {
        const recording it = {dt_sql_integer(rows, 0), dt_sql_integer(rows, 1),
                              dt_sql_integer(rows, 2), 0, dt_sql_integer(rows, 3)};
        DT_SQL_APPEND(run->database, run->recordings, it);
    }
}

/* A run from before version 3 has no stored windows. */
static bool can_keep_matches(const traced_run *run)
{
    size_t matched = 0;
    for (size_t i = 0; i < run->recordings.count; i++) {
        const recording *it = &run->recordings.items[i];
        if (it->stored_window != DT_UNKNOWN && it->stored_window != it->window)
            return false;
        matched += it->stored_window != DT_UNKNOWN;
    }
    return matched >= DT_FEW_RECORDINGS;
}

static void forget_matches(traced_run *run)
{
#define MATCHED " WHERE instance NOT NULL AND recording_id IN " DT_RECORDINGS_OF_RUN_SQL
    static const char *const changes[] = {
        ("UPDATE collective_samples SET instance = NULL, is_repeat = 0, ranks_matched = 1, "
         "net_ns = time_ns" MATCHED),
        "UPDATE run_totals SET wait_ns = 0 WHERE kind = 'collective' AND run_id = ?1",
        "DELETE FROM collective_instances WHERE run_id = ?1",
        "DELETE FROM group_members WHERE run_id = ?1",
    };
    dt_database *database = run->database;
    dt_sql_collect(database,
                   dt_sql(database, "SELECT DISTINCT transfer_id FROM collective_samples" MATCHED,
                          "i", run->id),
                   &database->stale_transfers);
    for (size_t i = 0; i < DT_COUNT(changes); i++)
        dt_sql_run(database, dt_sql(database, changes[i], "i", run->id));
    for (size_t i = 0; i < run->recordings.count; i++)
        run->recordings.items[i].stored_window = DT_UNKNOWN;
#undef MATCHED
}

/* Enters each new recording in its groups. Returns the lowest of their ids. */
static int64_t add_members(const traced_run *run)
{
    int64_t first_id = INT64_MAX;
    for (size_t i = 0; i < run->recordings.count; i++) {
        const recording *it = &run->recordings.items[i];
        if (it->stored_window != DT_UNKNOWN)
            continue;
        first_id = dt_min(first_id, it->id);
        dt_sql_run(run->database,
                   dt_sql(run->database,
                          "INSERT INTO group_members SELECT ?1, coalesce(group_name, ''), ?2, ?3, "
                          "sum(" DT_MATCHABLE_SQL ") FROM collective_samples c CROSS JOIN "
                          "transfers t ON t.id = transfer_id WHERE recording_id = ?1 GROUP BY 2",
                          "iii", it->id, run->id, it->window));
    }
    return first_id;
}

static void match_groups(traced_run *run)
{
    find_windows(run);
    if (!can_keep_matches(run))
        forget_matches(run);
    dt_traced_group group = {.run_id = run->id, .first_new_member = add_members(run)};
    sqlite3_stmt *rows = dt_sql(run->database,
                                "SELECT DISTINCT window_number, group_name FROM group_members "
                                "WHERE run_id = ? AND recording_id >= ? ORDER BY 1, 2",
                                "ii", run->id, group.first_new_member);
    while (dt_sql_row(run->database, rows)) {
        group.window = dt_sql_integer(rows, 0);
        group.name = dt_sql_text(rows, 1) ? dt_sql_text(rows, 1) : "";
        dt_waits_match_group(run->database, &group);
    }
}

void dt_waits_remove(dt_database *database, int64_t run_id)
{
    traced_run run = {.database = database, .id = run_id};
    list_recordings(&run);
    if (run.recordings.count > 1) /* alone, it has nothing to be matched with */
        match_groups(&run);
    free(run.recordings.items);
}
