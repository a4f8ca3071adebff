/* docs/reference/database.md explains each column. SQLite parses the whole schema whenever it
 * opens the file, so it is kept small. */
#include "profiles/db/schema.h"

#include "profiles/db/connection.h"

/* NOLINTBEGIN(bugprone-suspicious-missing-comma) */
static const char *const statements[] = {
    /* What was imported. A forgotten run's number is not given to another. */
    "CREATE TABLE runs (\n"
    "  id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE,\n"
    "  named_by_user INTEGER NOT NULL)",

    "CREATE TABLE files (\n"
    "  id INTEGER PRIMARY KEY, run_id INTEGER NOT NULL REFERENCES runs, path TEXT NOT NULL,\n"
    "  format TEXT NOT NULL, digest TEXT NOT NULL UNIQUE, imported_at TEXT NOT NULL)",
    "CREATE INDEX files_by_run ON files (run_id)",

    "CREATE TABLE devices (\n"
    "  id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE COLLATE NOCASE,\n"
    "  revision INTEGER NOT NULL DEFAULT 0)",

    "CREATE TABLE recordings (\n"
    "  id INTEGER PRIMARY KEY, file_id INTEGER NOT NULL REFERENCES files,\n"
    "  device_id INTEGER NOT NULL REFERENCES devices, system TEXT, source TEXT, host TEXT,\n"
    "  versions TEXT, rank INTEGER, world_size INTEGER, start_ns INTEGER, end_ns INTEGER,\n"
    "  operator_count INTEGER NOT NULL, collective_count INTEGER NOT NULL)",
    "CREATE INDEX recordings_by_file ON recordings (file_id)",

    /* What was timed. To keep rows unique, '' and -1 stand for "not recorded" in these two. */
    "CREATE TABLE signatures (\n"
    "  id INTEGER PRIMARY KEY, operator TEXT NOT NULL, shapes TEXT NOT NULL,\n"
    "  dtypes TEXT NOT NULL, strides TEXT NOT NULL, arguments TEXT NOT NULL,\n"
    "  UNIQUE (operator, shapes, dtypes, strides, arguments))",

    "CREATE TABLE transfers (\n"
    "  id INTEGER PRIMARY KEY, collective TEXT NOT NULL, ranks INTEGER NOT NULL,\n"
    "  hosts INTEGER NOT NULL, bytes INTEGER NOT NULL, dtype TEXT NOT NULL,\n"
    "  UNIQUE (collective, ranks, hosts, bytes, dtype))",

    /* The measurements. */
    "CREATE TABLE operator_samples (\n"
    "  recording_id INTEGER NOT NULL REFERENCES recordings, position INTEGER NOT NULL,\n"
    "  signature_id INTEGER NOT NULL REFERENCES signatures, start_ns INTEGER,\n"
    "  time_ns INTEGER NOT NULL, own_ns INTEGER NOT NULL, beside_communication INTEGER,\n"
    "  PRIMARY KEY (recording_id, position)) WITHOUT ROWID",
    "CREATE INDEX operator_samples_by_signature\n"
    "  ON operator_samples (signature_id, recording_id, position, time_ns, beside_communication)",

    "CREATE TABLE collective_samples (\n"
    "  recording_id INTEGER NOT NULL REFERENCES recordings, position INTEGER NOT NULL,\n"
    "  transfer_id INTEGER NOT NULL REFERENCES transfers, group_name TEXT, sequence INTEGER,\n"
    "  start_ns INTEGER, time_ns INTEGER NOT NULL, beside_compute INTEGER,\n"
    "  in_place INTEGER NOT NULL, instance INTEGER, ranks_matched INTEGER NOT NULL,\n"
    "  net_ns INTEGER NOT NULL, PRIMARY KEY (recording_id, position)) WITHOUT ROWID",

    "CREATE TABLE kernel_totals (\n"
    "  recording_id INTEGER NOT NULL REFERENCES recordings, position INTEGER NOT NULL,\n"
    "  name TEXT NOT NULL, launched_by TEXT, calls INTEGER NOT NULL,\n"
    "  empty_calls INTEGER NOT NULL, total_ns INTEGER NOT NULL,\n"
    "  PRIMARY KEY (recording_id, position))",

    /* Derived from the above at each commit, so that no query has to read the samples. */
    "CREATE TABLE operator_summaries (\n"
    "  signature_id INTEGER NOT NULL, device_id INTEGER NOT NULL, samples INTEGER NOT NULL,\n"
    "  recordings INTEGER NOT NULL, median_ns INTEGER NOT NULL, slowest_ns INTEGER NOT NULL,\n"
    "  low_ns INTEGER NOT NULL, high_ns INTEGER NOT NULL, alone_samples INTEGER NOT NULL,\n"
    "  alone_ns INTEGER, beside_samples INTEGER NOT NULL, beside_ns INTEGER,\n"
    "  PRIMARY KEY (signature_id, device_id)) WITHOUT ROWID",

    "CREATE TABLE collective_summaries (\n"
    "  transfer_id INTEGER NOT NULL, device_id INTEGER NOT NULL, system TEXT NOT NULL,\n"
    "  samples INTEGER NOT NULL, wait_free INTEGER NOT NULL, cost_ns INTEGER NOT NULL,\n"
    "  low_ns INTEGER NOT NULL, high_ns INTEGER NOT NULL,\n"
    "  PRIMARY KEY (transfer_id, device_id, system)) WITHOUT ROWID",

    "CREATE TABLE run_totals (\n"
    "  kind TEXT NOT NULL, name TEXT NOT NULL, run_id INTEGER NOT NULL,\n"
    "  device_id INTEGER NOT NULL, calls INTEGER NOT NULL, total_ns REAL NOT NULL,\n"
    "  wait_ns REAL NOT NULL, PRIMARY KEY (kind, name, run_id, device_id)) WITHOUT ROWID",

    "CREATE TABLE fits (name TEXT PRIMARY KEY, value BLOB NOT NULL)",

    /* For people's own queries: names instead of numbers, microseconds, NULL where unknown. */
    "CREATE VIEW ranks AS SELECT\n"
    "  r.id AS recording_id, u.id AS run_id, u.name AS run, f.path AS file, f.format,\n"
    "  d.name AS device, r.system, r.source, r.host, r.rank, r.world_size, r.versions\n"
    "FROM recordings r JOIN files f ON f.id = r.file_id JOIN runs u ON u.id = f.run_id\n"
    "JOIN devices d ON d.id = r.device_id",

    "CREATE VIEW operators AS SELECT\n"
    "  run, rank, device, versions, operator, nullif(shapes, '') AS shapes,\n"
    "  nullif(strides, '') AS strides, nullif(dtypes, '') AS dtypes,\n"
    "  nullif(arguments, '') AS arguments, time_ns / 1e3 AS time_us, own_ns / 1e3 AS own_us,\n"
    "  beside_communication, start_ns, source\n"
    "FROM operator_samples JOIN ranks USING (recording_id)\n"
    "JOIN signatures s ON s.id = signature_id",

    "CREATE VIEW kernels AS SELECT\n"
    "  run, rank, device, name AS kernel, launched_by AS operator, calls, empty_calls,\n"
    "  total_ns / 1e3 AS total_us\n"
    "FROM kernel_totals JOIN ranks USING (recording_id)",

    "CREATE VIEW operator_costs AS SELECT\n"
    "  d.name AS device, operator, nullif(shapes, '') AS shapes, nullif(strides, '') AS strides,\n"
    "  nullif(dtypes, '') AS dtypes, nullif(arguments, '') AS arguments, samples,\n"
    "  median_ns / 1e3 AS time_us, slowest_ns / 1e3 AS slowest_us, low_ns / 1e3 AS low_us,\n"
    "  high_ns / 1e3 AS high_us, alone_ns / 1e3 AS alone_us, beside_ns / 1e3 AS beside_us\n"
    "FROM operator_summaries JOIN signatures s ON s.id = signature_id\n"
    "JOIN devices d ON d.id = device_id",

    "CREATE VIEW collective_costs AS SELECT\n"
    "  d.name AS device, nullif(system, '') AS system, collective, nullif(bytes, -1) AS bytes,\n"
    "  nullif(ranks, -1) AS ranks, nullif(hosts, -1) AS hosts, nullif(dtype, '') AS dtype,\n"
    "  samples, cost_ns / 1e3 AS time_us, low_ns / 1e3 AS low_us, high_ns / 1e3 AS high_us,\n"
    "  wait_free\n"
    "FROM collective_summaries JOIN transfers t ON t.id = transfer_id\n"
    "JOIN devices d ON d.id = device_id",
};
/* NOLINTEND(bugprone-suspicious-missing-comma) */

static const dt_schema_addition additions[] = {
    {2, "TABLE", "training_samples",
     "(\n"
     "  recording_id INTEGER NOT NULL REFERENCES recordings, position INTEGER NOT NULL,\n"
     "  model TEXT, settings TEXT NOT NULL, step_ns INTEGER, peak_bytes INTEGER, peak_kind TEXT,\n"
     "  PRIMARY KEY (recording_id, position))",
     NULL},

    {2, "VIEW", "training_runs",
     "AS SELECT\n"
     "  run, device, system AS cluster, model, settings, step_ns / 1e9 AS step_s,\n"
     "  peak_bytes / 1073741824.0 AS peak_gib, peak_kind\n"
     "FROM training_samples JOIN ranks USING (recording_id)",
     NULL},

    /* These let one more rank's trace join a run without touching the other ranks' samples. An
     * instance is uniform if all its samples have one transfer, device and system; all but one of
     * them are then repeats, which summaries pass over. */
    {3, "TABLE", "collective_instances",
     "(\n"
     "  run_id INTEGER NOT NULL, instance INTEGER NOT NULL, ranks_matched INTEGER NOT NULL,\n"
     "  net_ns INTEGER NOT NULL, is_uniform INTEGER NOT NULL,\n"
     "  PRIMARY KEY (run_id, instance)) WITHOUT ROWID",
     "ALTER TABLE collective_samples ADD is_repeat INTEGER NOT NULL DEFAULT 0;\n"
     "DROP INDEX IF EXISTS collective_samples_by_transfer;\n"
     "CREATE INDEX collective_samples_by_transfer ON collective_samples (transfer_id, is_repeat)"},

    {3, "TABLE", "group_members",
     "(\n"
     "  recording_id INTEGER NOT NULL, group_name TEXT NOT NULL, run_id INTEGER NOT NULL,\n"
     "  window_number INTEGER NOT NULL, samples INTEGER NOT NULL,\n"
     "  PRIMARY KEY (recording_id, group_name),\n"
     "  UNIQUE (run_id, window_number, group_name, recording_id)) WITHOUT ROWID",
     NULL},

    {3, "TABLE", "operator_quantiles",
     "(\n"
     "  signature_id INTEGER NOT NULL, device_id INTEGER NOT NULL, is_all_beside INTEGER NOT "
     "NULL,\n"
     "  neighbours TEXT NOT NULL, PRIMARY KEY (signature_id, device_id))",
     NULL},

    {3, "VIEW", "collectives",
     "AS SELECT\n"
     "  run, rank, device, system, versions, collective, nullif(bytes, -1) AS bytes,\n"
     "  nullif(t.ranks, -1) AS ranks, nullif(hosts, -1) AS hosts, nullif(dtype, '') AS dtype,\n"
     "  group_name, time_ns / 1e3 AS time_us,\n"
     "  CASE WHEN start_ns IS NULL OR c.instance NOT NULL OR t.ranks = 1\n"
     "  THEN (time_ns - " DT_NET_NS_SQL ") / 1e3 END AS wait_us,\n"
     "  " DT_NET_NS_SQL " / 1e3 AS net_us, c.instance AS instance,\n"
     "  " DT_RANKS_MATCHED_SQL " AS ranks_matched,\n"
     "  beside_compute, in_place, start_ns, source\n"
     "FROM collective_samples c JOIN ranks f USING (recording_id)\n"
     "JOIN transfers t ON t.id = transfer_id\n" DT_JOIN_INSTANCES_SQL,
     "DROP VIEW IF EXISTS collectives"},
};

const dt_schema_addition *dt_schema_added(size_t index)
{
    return index < DT_COUNT(additions) ? &additions[index] : NULL;
}

const char *dt_schema_statement(size_t index)
{
    return index < DT_COUNT(statements) ? statements[index] : NULL;
}
