#include "profiles/db/store.h"

#include "profiles/db/connection.h"
#include "profiles/db/fingerprint.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LEAST_SAMPLES_FREED = 50000 };

typedef struct {
    int64_t id, device_id;
    int64_t operator_count, collective_count, kernel_count; /* stored so far */
} stored_recording;

/* The calls and the time of one name, within one recording. */
typedef struct {
    uint32_t recording;
    int64_t calls;
    double total_ns;
} running_total;

typedef struct {
    dt_database *database;
    dt_batch *batch;
    int64_t run_id;
    stored_recording *recordings;
    int64_t *signature_ids; /* 0 until stored */
    running_total *totals;  /* by text */
} storer;

static const char *spell(const storer *s, dt_text text)
{
    return dt_batch_spell(s->batch, text);
}

static int64_t insert(dt_database *database, sqlite3_stmt *statement)
{
    dt_sql_run(database, statement);
    return sqlite3_last_insert_rowid(database->handle);
}

static int64_t device_id(const storer *s, dt_text device)
{
    const char *name = device ? spell(s, device) : DT_UNNAMED_DEVICE;
    int64_t id = dt_sql_value(
        s->database, dt_sql(s->database, "SELECT id FROM devices WHERE name = ?", "t", name), 0);
    return id ? id
              : insert(s->database,
                       dt_sql(s->database, "INSERT INTO devices (name) VALUES (?)", "t", name));
}

static void store_recordings(const storer *s, int64_t file_id)
{
    for (size_t i = 0; i < s->batch->recordings.count; i++) {
        const dt_recording *it = &s->batch->recordings.items[i];
        stored_recording *stored = &s->recordings[i];
        stored->device_id = device_id(s, it->device);
        stored->id = insert(s->database,
                            dt_sql(s->database,
                                   "INSERT INTO recordings VALUES (NULL,?,?,?,?,?,?,?,?,?,?,0,0)",
                                   "iittttuuuu", file_id, stored->device_id, spell(s, it->system),
                                   spell(s, it->source), spell(s, it->host), spell(s, it->versions),
                                   it->rank, it->world_size, it->start_ns, it->end_ns));
        if (!s->database->first_unsummarised)
            s->database->first_unsummarised = stored->id;
    }
}

static int64_t signature_id(const storer *s, uint32_t number)
{
    static const char find[] = "SELECT id FROM signatures WHERE operator = ? AND shapes = ? AND "
                               "dtypes = ? AND strides = ? AND arguments = ?";
    static const char add[] = "INSERT OR IGNORE INTO signatures VALUES (NULL,?,?,?,?,?)";
    int64_t *id = &s->signature_ids[number];
    if (*id)
        return *id;
    const dt_signature *it = &s->batch->signatures.items[number];
    const char *parts[] = {spell(s, it->name), spell(s, it->shapes), spell(s, it->dtypes),
                           spell(s, it->strides), spell(s, it->arguments)};
    *id = insert(s->database, dt_sql(s->database, add, "eeeee", parts[0], parts[1], parts[2],
                                     parts[3], parts[4]));
    if (sqlite3_changes(s->database->handle) == 0)
        *id = dt_sql_value(
            s->database,
            dt_sql(s->database, find, "eeeee", parts[0], parts[1], parts[2], parts[3], parts[4]),
            0);
    dt_sql_note_stale(s->database, &s->database->stale_signatures, *id);
    return *id;
}

static void add_to_run_total(const storer *s, const char *kind, dt_text name,
                             const running_total *total)
{
    dt_sql_run(s->database,
               dt_sql(s->database,
                      "INSERT INTO run_totals VALUES (?1,?2,?3,?4,?5,?6,0) "
                      "ON CONFLICT (kind, name, run_id, device_id) "
                      "DO UPDATE SET calls = calls + ?5, total_ns = total_ns + ?6",
                      "teiiid", kind, spell(s, name), s->run_id,
                      s->recordings[total->recording].device_id, total->calls, total->total_ns));
}

static void count_call(const storer *s, const char *kind, dt_text name, uint32_t recording,
                       int64_t time_ns)
{
    running_total *total = &s->totals[name];
    if (total->calls && total->recording != recording) {
        add_to_run_total(s, kind, name, total);
        *total = (running_total){0};
    }
    total->recording = recording;
    total->calls++;
    total->total_ns += (double)time_ns;
}

static void finish_counting(const storer *s, const char *kind)
{
    for (dt_text name = 0; name <= s->batch->texts.count; name++) {
        if (s->totals[name].calls)
            add_to_run_total(s, kind, name, &s->totals[name]);
        s->totals[name] = (running_total){0};
    }
}

/* The database's changes grow in memory until the commit, so a large batch shrinks to make room. */
static void free_first_operators(dt_batch *batch, size_t stored, size_t left)
{
    dt_operator_sample *items = batch->operators.items;
    memmove(items, items + stored, left * sizeof *items);
    items = realloc(items, left * sizeof *items);
    batch->operators.items = items ? items : batch->operators.items;
    batch->operators.capacity = left;
}

static void store_operators(const storer *s)
{
    const size_t count = s->batch->operators.count;
    for (size_t i = 0, freed = 0; i < count; i++) {
        if (i - freed > LEAST_SAMPLES_FREED && i - freed > count / 8) {
            free_first_operators(s->batch, i - freed, count - i);
            freed = i;
        }
        const dt_operator_sample *it = &s->batch->operators.items[i - freed];
        stored_recording *recording = &s->recordings[it->recording];
        dt_sql_run(s->database,
                   dt_sql(s->database, "INSERT INTO operator_samples VALUES (?,?,?,?,?,?,?)",
                          "iiiuiiu", recording->id, recording->operator_count++,
                          signature_id(s, it->signature), it->start_ns, it->time_ns, it->own_ns,
                          (int64_t)it->beside_communication));
        if (it->own_ns > 0)
            count_call(s, "operator", s->batch->signatures.items[it->signature].name, it->recording,
                       it->own_ns);
    }
    finish_counting(s, "operator");
}

static int64_t transfer_id(const storer *s, const dt_collective_sample *it)
{
    static const char find[] = "SELECT id FROM transfers WHERE collective = ? AND ranks = ? AND "
                               "hosts = ? AND bytes = ? AND dtype = ?";
    static const char add[] = "INSERT INTO transfers VALUES (NULL,?,?,?,?,?)";
    const char *name = spell(s, it->collective);
    const char *dtype = spell(s, it->dtype);
    int64_t ranks = it->ranks;
    int64_t hosts = it->hosts;
    int64_t id = dt_sql_value(
        s->database, dt_sql(s->database, find, "eiiie", name, ranks, hosts, it->bytes, dtype), 0);
    return id ? id
              : insert(s->database,
                       dt_sql(s->database, add, "eiiie", name, ranks, hosts, it->bytes, dtype));
}

/* Each starts out unmatched, with all of its time as the net time. */
static void store_collectives(const storer *s)
{
    for (size_t i = 0; i < s->batch->collectives.count; i++) {
        const dt_collective_sample *it = &s->batch->collectives.items[i];
        stored_recording *recording = &s->recordings[it->recording];
        int64_t transfer = transfer_id(s, it);
        dt_sql_note_stale(s->database, &s->database->stale_transfers, transfer);
        dt_sql_run(s->database,
                   dt_sql(s->database,
                          "INSERT INTO collective_samples VALUES (?,?,?,?,?,?,?7,?,?,NULL,1,?7,0)",
                          "iiituuiui", recording->id, recording->collective_count++, transfer,
                          spell(s, it->group), it->sequence, it->start_ns, it->time_ns,
                          (int64_t)it->beside_compute, (int64_t)it->in_place));
        if (!it->in_place)
            count_call(s, "collective", it->collective, it->recording, it->time_ns);
    }
    finish_counting(s, "collective");
}

static void store_kernels(const storer *s)
{
    for (size_t i = 0; i < s->batch->kernels.count; i++) {
        const dt_kernel_total *it = &s->batch->kernels.items[i];
        stored_recording *recording = &s->recordings[it->recording];
        dt_sql_run(s->database,
                   dt_sql(s->database, "INSERT INTO kernel_totals VALUES (?,?,?,?,?,?,?)",
                          "iietiii", recording->id, recording->kernel_count++, spell(s, it->name),
                          spell(s, it->launched_by), it->calls, it->empty_calls, it->total_ns));
        add_to_run_total(s, "kernel", it->name,
                         &(running_total){it->recording, it->calls, (double)it->total_ns});
    }
}

static void store_training_runs(const storer *s)
{
    for (size_t i = 0; i < s->batch->training_runs.count; i++) {
        const dt_training_sample *it = &s->batch->training_runs.items[i];
        dt_sql_run(s->database,
                   dt_sql(s->database, "INSERT INTO training_samples VALUES (?,?,?,?,?,?,?)",
                          "iiteuut", s->recordings[it->recording].id, (int64_t)i,
                          spell(s, it->model), spell(s, it->settings), it->step_ns, it->peak_bytes,
                          spell(s, it->peak_kind)));
    }
}

static void store_contents(const storer *s, const dt_file_entry *file)
{
    dt_database *database = s->database;
    int64_t file_id = insert(database, dt_sql(database,
                                              "INSERT INTO files VALUES (NULL, ?, ?, ?, ?, "
                                              "coalesce(?, strftime('%Y-%m-%dT%H:%M:%SZ', 'now')))",
                                              "ieett", s->run_id, file->path, s->batch->format,
                                              file->digest, file->imported_at));
    store_recordings(s, file_id);
    store_operators(s);
    store_collectives(s);
    store_kernels(s);
    store_training_runs(s);
    for (size_t i = 0; i < s->batch->recordings.count; i++)
        dt_sql_run(database, dt_sql(database,
                                    "UPDATE recordings SET operator_count = ?, "
                                    "collective_count = ? WHERE id = ?",
                                    "iii", s->recordings[i].operator_count,
                                    s->recordings[i].collective_count, s->recordings[i].id));
    dt_sql_note_stale(database, &database->stale_runs, s->run_id);
    database->has_changes = true;
}

static int64_t store_new(dt_database *database, dt_batch *batch, const dt_file_entry *file,
                         const dt_run_target *run)
{
    dt_arena arena = {0};
    const storer s = {
        .database = database,
        .batch = batch,
        .run_id = dt_run_choose(database, batch, run),
        .recordings = DT_NEW(&arena, stored_recording, batch->recordings.count),
        .signature_ids = DT_NEW(&arena, int64_t, batch->signatures.count),
        .totals = DT_NEW(&arena, running_total, (size_t)batch->texts.count + 1),
    };
    if (arena.failed)
        dt_sql_out_of_memory(database);
    else
        store_contents(&s, file);
    dt_arena_free(&arena);
    return s.run_id;
}

dt_status dt_store(dt_database *database, dt_batch *batch, const dt_file_entry *file,
                   const dt_run_target *run, dt_stored *out, dt_error *err)
{
    DT_TRY(dt_batch_status(batch, err));
    DT_TRY(dt_database_begin(database, err));
    dt_stored stored = {0};
    stored.run_id = dt_sql_value(
        database, dt_sql(database, "SELECT run_id FROM files WHERE digest = ?", "t", file->digest),
        DT_UNKNOWN);
    stored.is_new = stored.run_id == DT_UNKNOWN;
    if (stored.is_new)
        stored.run_id = store_new(database, batch, file, run);
    sqlite3_stmt *name = dt_sql(database, "SELECT name FROM runs WHERE id = ?", "i", stored.run_id);
    while (dt_sql_row(database, name))
        if (dt_sql_text(name, 0))
            (void)snprintf(stored.run_name, sizeof stored.run_name, "%s", dt_sql_text(name, 0));
    DT_TRY(dt_sql_status(database, err));
    *out = stored;
    return DT_OK;
}

dt_status dt_database_add(dt_database *database, dt_batch *batch, const char *path,
                          const char *run_name, dt_stored *out, dt_error *err)
{
    if (run_name && (!*run_name || strlen(run_name) > DT_MAX_RUN_NAME_BYTES))
        return DT_BAD_INPUT(err, "a run's name has from 1 to %d bytes", DT_MAX_RUN_NAME_BYTES);
    DT_TRY(dt_batch_status(batch, err));
    dt_digest_hex digest;
    DT_TRY(dt_batch_fingerprint(batch, &digest, err));
    char *full_path = realpath(path, NULL);
    const dt_file_entry file = {full_path ? full_path : path, digest.text, NULL};
    char suggestion[DT_MAX_RUN_NAME_BYTES + 1];
    dt_run_suggest_name(file.path, suggestion);
    const dt_run_target run = {DT_UNKNOWN, run_name ? run_name : suggestion, run_name != NULL};
    dt_status status = dt_store(database, batch, &file, &run, out, err);
    free(full_path);
    return status;
}
