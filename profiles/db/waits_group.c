/* A new member is first matched against the group's longest list alone. If all its calls are there,
 * with the same sizes, it joins their instances, and no other member is read or written. Otherwise
 * the whole group is matched again. */
#include "profiles/db/waits_group.h"

#include "core/base/number.h"
#include "profiles/db/connection.h"
#include "profiles/db/match.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    int64_t recording_id, samples, device_id;
    uint32_t origin; /* equal for one device and system, which share their summaries */
} member;

typedef struct {
    const member *member;
    int64_t position, transfer_id;
    uint32_t collective; /* in `names` */
    dt_match match;      /* as stored */
    bool is_uniform;     /* its instance's samples all have one transfer and origin */
} stored_sample;

typedef struct {
    uint32_t collective;
    int64_t device_id;
    double change_ns;
} wait_change;

typedef struct {
    size_t first; /* 1 + the index of its first sample, or 0 */
    bool is_mixed;
} instance;

typedef struct {
    dt_database *database;
    const dt_traced_group *group;
    DT_VECTOR(member) members; /* by rank */
    DT_VECTOR(dt_match_sample) samples;
    DT_VECTOR(stored_sample) stored;
    DT_VECTOR(wait_change) changes;
    dt_match *matches;   /* for each sample */
    instance *instances; /* by their numbers in `matches` */
    dt_names names, keys;
    dt_arena arena;
} matcher;

static uint32_t number_of_name(matcher *m, const char *text)
{
    const uint32_t name = dt_names_add(&m->names, text ? text : "", text ? strlen(text) : 0);
    if (name == DT_NONE)
        dt_sql_out_of_memory(m->database);
    return name;
}

/* Gives equal numbers to equal triples. */
static uint32_t number_of(matcher *m, uint32_t name, int64_t first, int64_t second)
{
    char key[64];
    int length = snprintf(key, sizeof key, "%" PRIu32 " %" PRId64 " %" PRId64, name, first, second);
    uint32_t number = dt_names_add(&m->keys, key, (size_t)length);
    if (number == DT_NONE)
        dt_sql_out_of_memory(m->database);
    return number;
}

static void list_members(matcher *m)
{
    sqlite3_stmt *rows = dt_sql(
        m->database,
        "SELECT recording_id, samples, device_id, system FROM group_members g "
        "CROSS JOIN recordings r ON r.id = recording_id CROSS JOIN files f ON f.id = file_id "
        "WHERE g.run_id = ? AND window_number = ? AND group_name = ? AND samples > 0 "
        "ORDER BY rank, start_ns, digest, r.id",
        "iit", m->group->run_id, m->group->window, m->group->name);
    while (dt_sql_row(m->database, rows)) {
        const int64_t device_id = dt_sql_integer(rows, 2);
        const member it = {dt_sql_integer(rows, 0), dt_sql_integer(rows, 1), device_id,
                           number_of(m, number_of_name(m, dt_sql_text(rows, 3)), device_id, 0)};
        DT_SQL_APPEND(m->database, m->members, it);
    }
}

/* Each side of an all-to-all has its own size, so only some sizes must agree. */
static void read_member(matcher *m, const member *it, uint32_t number)
{
    sqlite3_stmt *rows =
        dt_sql(m->database,
               "SELECT position, transfer_id, c.instance, coalesce(i.ranks_matched, 1), "
               "coalesce(i.net_ns, time_ns), is_uniform, collective, ranks, "
               "CASE WHEN collective IN ('all_reduce', 'broadcast', 'reduce') THEN bytes END, "
               "sequence, start_ns, time_ns "
               "FROM collective_samples c CROSS JOIN transfers t ON t.id = transfer_id "
               "LEFT JOIN collective_instances i ON run_id = ?1 AND i.instance = c.instance "
               "WHERE recording_id = ?2 AND coalesce(group_name, '') = ?3 AND " DT_MATCHABLE_SQL
               " ORDER BY position",
               "iit", m->group->run_id, it->recording_id, m->group->name);
    while (dt_sql_row(m->database, rows)) {
        const stored_sample stored = {
            .member = it,
            .position = dt_sql_integer(rows, 0),
            .transfer_id = dt_sql_integer(rows, 1),
            .match = {dt_sql_integer(rows, 2), dt_sql_integer(rows, 3), dt_sql_integer(rows, 4)},
            .is_uniform = sqlite3_column_int(rows, 5),
            .collective = number_of_name(m, dt_sql_text(rows, 6)),
        };
        /* Sequence numbers count within a group, so they mean nothing without its name. */
        const dt_match_sample sample = {
            .member = number,
            .kind =
                number_of(m, stored.collective, dt_sql_integer(rows, 7), dt_sql_integer(rows, 8)),
            .sequence = *m->group->name ? dt_sql_integer(rows, 9) : DT_UNKNOWN,
            .start_ns = dt_sql_integer(rows, 10),
            .time_ns = dt_sql_integer(rows, 11),
        };
        DT_SQL_APPEND(m->database, m->stored, stored);
        DT_SQL_APPEND(m->database, m->samples, sample);
    }
}

/* Matches the samples that were read. False after a failure. */
static bool match_samples(matcher *m)
{
    m->matches = DT_NEW(&m->arena, dt_match, m->samples.count + 1);
    m->instances = DT_NEW(&m->arena, instance, m->samples.count + 1);
    if (m->arena.failed ||
        dt_match_collectives(m->samples.items, m->samples.count, m->matches, NULL))
        dt_sql_out_of_memory(m->database);
    if (dt_sql_status(m->database, NULL) != DT_OK)
        return false;
    for (size_t i = 0; i < m->stored.count; i++) {
        if (m->matches[i].instance == DT_UNKNOWN)
            continue;
        instance *its = &m->instances[m->matches[i].instance];
        its->first = its->first ? its->first : i + 1;
        const stored_sample *it = &m->stored.items[i], *first = &m->stored.items[its->first - 1];
        its->is_mixed |=
            it->transfer_id != first->transfer_id || it->member->origin != first->member->origin;
    }
    return true;
}

static void add_wait(matcher *m, const stored_sample *it, double change_ns)
{
    for (wait_change *c = m->changes.items; c && c < m->changes.items + m->changes.count; c++) {
        if (c->collective == it->collective && c->device_id == it->member->device_id) {
            c->change_ns += change_ns;
            return;
        }
    }
    DT_SQL_APPEND(m->database, m->changes,
                  ((wait_change){it->collective, it->member->device_id, change_ns}));
}

static void write_sample(matcher *m, const stored_sample *it, dt_match match, bool is_repeat)
{
    dt_database *database = m->database;
    dt_sql_run(database, dt_sql(database,
                                "UPDATE collective_samples SET instance = ?, is_repeat = ? "
                                "WHERE recording_id = ? AND position = ?",
                                "uiii", match.instance, (int64_t)is_repeat,
                                it->member->recording_id, it->position));
    dt_sql_note_stale(database, &database->stale_transfers, it->transfer_id);
    add_wait(m, it, (double)it->match.net_ns - (double)match.net_ns);
}

static void write_instance(matcher *m, dt_match match, bool is_uniform)
{
    dt_sql_run(m->database,
               dt_sql(m->database, "REPLACE INTO collective_instances VALUES (?,?,?,?,?)", "iiiii",
                      m->group->run_id, match.instance, match.ranks_matched, match.net_ns,
                      (int64_t)is_uniform));
}

/* The reference's samples come first, and there are `known` of them. */
static bool can_join(const matcher *m, size_t known)
{
    for (size_t i = known; i < m->stored.count; i++) {
        const int64_t number = m->matches[i].instance;
        const instance *its = number == DT_UNKNOWN ? NULL : &m->instances[number];
        if (!its || its->is_mixed || its->first > known ||
            !m->stored.items[its->first - 1].is_uniform)
            return false;
    }
    return true;
}

/* False if it wrote nothing, and the whole group must be matched. */
static bool join_new_members(matcher *m)
{
    const member *members = m->members.items, *reference = NULL;
    for (size_t k = 0; k < m->members.count; k++)
        if (members[k].recording_id < m->group->first_new_member &&
            (!reference || members[k].samples > reference->samples))
            reference = &members[k];
    if (!reference)
        return false;
    read_member(m, reference, 0);
    const size_t known = m->stored.count;
    for (size_t k = 0; k < m->members.count; k++)
        if (members[k].recording_id >= m->group->first_new_member)
            read_member(m, &members[k], (uint32_t)k + 1);
    if (!match_samples(m) || !can_join(m, known))
        return false;
    for (size_t i = 0; i < m->stored.count; i++) {
        const dt_match *found = &m->matches[i];
        if (found->instance == DT_UNKNOWN)
            continue;
        const stored_sample *first = &m->stored.items[m->instances[found->instance].first - 1];
        const dt_match was = first->match;
        const dt_match joined = {was.instance, was.ranks_matched + found->ranks_matched - 1,
                                 dt_min(was.net_ns, found->net_ns)};
        if (i >= known) {
            write_sample(m, &m->stored.items[i], joined, true);
        } else {
            write_instance(m, joined, true);
            add_wait(m, first,
                     (double)was.ranks_matched * ((double)was.net_ns - (double)joined.net_ns));
        }
    }
    return true;
}

static void match_all_members(matcher *m)
{
    dt_database *database = m->database;
    m->samples.count = m->stored.count = 0;
    for (size_t k = 0; k < m->members.count; k++)
        read_member(m, &m->members.items[k], (uint32_t)k);
    if (!match_samples(m))
        return;
    const int64_t first_free = dt_sql_value(
        database,
        dt_sql(database, "SELECT max(instance) + 1 FROM collective_instances WHERE run_id = ?", "i",
               m->group->run_id),
        0);
    for (size_t i = 0; i < m->stored.count; i++) {
        const stored_sample *it = &m->stored.items[i];
        if (it->match.instance != DT_UNKNOWN)
            dt_sql_run(database,
                       dt_sql(database,
                              "DELETE FROM collective_instances WHERE run_id = ? AND instance = ?",
                              "ii", m->group->run_id, it->match.instance));
        dt_match match = m->matches[i];
        const instance *its = match.instance == DT_UNKNOWN ? NULL : &m->instances[match.instance];
        match.instance += its ? first_free : 0;
        if (its && its->first == i + 1)
            write_instance(m, match, !its->is_mixed);
        if (its || it->match.instance != DT_UNKNOWN)
            write_sample(m, it, match, its && !its->is_mixed && its->first != i + 1);
    }
}

void dt_waits_match_group(dt_database *database, const dt_traced_group *group)
{
    matcher m = {.database = database, .group = group};
    list_members(&m);
    if (m.members.count > 1 && !join_new_members(&m))
        match_all_members(&m);
    for (size_t i = 0; i < m.changes.count && dt_sql_status(database, NULL) == DT_OK; i++) {
        const wait_change *it = &m.changes.items[i];
        dt_sql_run(database, dt_sql(database,
                                    "UPDATE run_totals SET wait_ns = wait_ns + ? WHERE kind = "
                                    "'collective' AND name = ? AND run_id = ? AND device_id = ?",
                                    "dtii", it->change_ns, m.names.texts[it->collective],
                                    group->run_id, it->device_id));
    }
    free(m.members.items);
    free(m.samples.items);
    free(m.stored.items);
    free(m.changes.items);
    dt_names_free(&m.names);
    dt_names_free(&m.keys);
    dt_arena_free(&m.arena);
}
