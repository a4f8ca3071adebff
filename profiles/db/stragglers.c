/* An instance ends on all its ranks together, so a shorter sample means a later arrival. That needs
 * no common clock. */
#include "profiles/db/stragglers.h"

#include "core/base/number.h"
#include "core/base/statistics.h"
#include "profiles/db/connection.h"
#include "profiles/db/listing.h"
#include "profiles/trace/capture.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Some rank is always last. A straggler is much later than its peers, by enough to matter. */
static const double TIMES_AS_LATE = 3;
static const double LEAST_SHARE_OF_BUSY = 0.02;
static const double SLOW_COMPUTE_RATIO = 1.1;

typedef struct {
    size_t rank; /* an index */
    int64_t time_ns;
} arrival;

typedef struct {
    dt_database *database;
    DT_VECTOR(dt_rank_delay) ranks;
    DT_VECTOR(arrival) arrivals; /* at one instance, the last first */
    double busy_ns;              /* the most that any rank spent in kernels */
} finder;

static const char *keep_text(sqlite3_stmt *row, int column, dt_arena *arena)
{
    const char *text = dt_sql_text(row, column);
    return text ? dt_arena_text(arena, text, strlen(text)) : NULL;
}

static void add_rank(finder *f, sqlite3_stmt *row, dt_arena *arena)
{
    const int64_t member = dt_sql_integer(row, 0);
    const dt_rank_delay rank = {.rank = member < 0 ? DT_UNKNOWN : member,
                                .member = member,
                                .label = member < 0 ? keep_text(row, 4, arena) : NULL,
                                .host = keep_text(row, 1, arena)};
    DT_SQL_APPEND(f->database, f->ranks, rank);
}

/* A communication kernel's time includes waiting, which would make the slowest rank look fast. */
static void read_ranks(finder *f, int64_t run_id, dt_arena *arena)
{
    sqlite3_stmt *rows =
        dt_sql(f->database,
               "SELECT " DT_MEMBER_SQL ", host, iif(launched_by IS '" DT_COLLECTIVE_LAUNCHER
               "', NULL, name), "
               "total_ns, coalesce(source, path) FROM files f JOIN recordings r ON file_id = f.id "
               "LEFT JOIN kernel_totals ON recording_id = r.id WHERE run_id = ? AND " DT_MEMBER_SQL
               " NOT NULL "
               "ORDER BY 1, host IS NULL, host",
               "i", run_id);
    double busy_ns = 0;
    while (dt_sql_row(f->database, rows)) {
        size_t count = f->ranks.count;
        if (count == 0 || f->ranks.items[count - 1].member != dt_sql_integer(rows, 0)) {
            add_rank(f, rows, arena);
            busy_ns = 0;
        }
        const char *kernel = dt_sql_text(rows, 2);
        double total_ns = sqlite3_column_double(rows, 3);
        if (f->ranks.count > 0 && kernel && dt_kernel_kind_of(kernel) == DT_WORK_COMPUTE)
            f->ranks.items[f->ranks.count - 1].compute_ns += total_ns;
        busy_ns += total_ns;
        f->busy_ns = fmax(f->busy_ns, busy_ns);
    }
}

static int by_rank(const void *left, const void *right)
{
    return dt_compare(((const dt_rank_delay *)left)->member,
                      ((const dt_rank_delay *)right)->member);
}

/* Of two ranks in the middle, the earlier counts as the median, so that a pair has a straggler. */
static void finish_instance(finder *f)
{
    const arrival *arrivals = f->arrivals.items;
    size_t count = f->arrivals.count;
    size_t middle = count / 2;
    for (size_t i = 0; i < count; i++) {
        dt_rank_delay *rank = &f->ranks.items[arrivals[i].rank];
        double time_ns = (double)arrivals[i].time_ns;
        rank->collectives++;
        rank->times_last += arrivals[i].time_ns == arrivals[0].time_ns &&
                            arrivals[0].time_ns < arrivals[count - 1].time_ns;
        rank->late_ns += fmax(0, (double)arrivals[middle].time_ns - time_ns);
        rank->waited_ns += time_ns - (double)arrivals[0].time_ns;
    }
    f->arrivals.count = 0;
}

static void read_arrivals(finder *f, int64_t run_id)
{
    sqlite3_stmt *rows = dt_sql(f->database,
                                "SELECT instance, " DT_MEMBER_SQL ", time_ns FROM files f "
                                "CROSS JOIN recordings r ON file_id = f.id "
                                "CROSS JOIN collective_samples ON recording_id = r.id "
                                "WHERE run_id = ? AND instance IS NOT NULL ORDER BY 1, 3, 2",
                                "i", run_id);
    int64_t instance = DT_UNKNOWN;
    while (dt_sql_row(f->database, rows)) {
        if (dt_sql_integer(rows, 0) != instance)
            finish_instance(f);
        instance = dt_sql_integer(rows, 0);
        const dt_rank_delay key = {.member = dt_sql_integer(rows, 1)};
        const dt_rank_delay *rank =
            bsearch(&key, f->ranks.items, f->ranks.count, sizeof key, by_rank);
        if (rank)
            DT_SQL_APPEND(f->database, f->arrivals,
                          ((arrival){(size_t)(rank - f->ranks.items), dt_sql_integer(rows, 2)}));
    }
    finish_instance(f);
}

/* The median of the sorted values without one that equals `own`. There are at least two. */
static double median_of_others(const int64_t *sorted, size_t count, int64_t own)
{
    size_t low = (count - 2) / 2;
    size_t high = (count - 1) / 2;
    return ((double)sorted[low + (sorted[low] >= own)] +
            (double)sorted[high + (sorted[high] >= own)]) /
           2;
}

static void judge(finder *f, int64_t *late_ns, int64_t *compute_ns)
{
    size_t count = f->ranks.count;
    for (size_t i = 0; i < count; i++) {
        late_ns[i] = dt_nearest(f->ranks.items[i].late_ns);
        compute_ns[i] = dt_nearest(f->ranks.items[i].compute_ns);
    }
    dt_sort_integers(late_ns, count);
    dt_sort_integers(compute_ns, count);
    for (size_t i = 0; i < count; i++) {
        dt_rank_delay *rank = &f->ranks.items[i];
        double usual_late_ns = median_of_others(late_ns, count, dt_nearest(rank->late_ns));
        double usual_ns = median_of_others(compute_ns, count, dt_nearest(rank->compute_ns));
        double least_ns = LEAST_SHARE_OF_BUSY * f->busy_ns;
        rank->compute_ratio = usual_ns > 0 ? rank->compute_ns / usual_ns : NAN;
        bool is_late = rank->late_ns > fmax(least_ns, TIMES_AS_LATE * usual_late_ns);
        bool is_slow =
            rank->compute_ratio >= SLOW_COMPUTE_RATIO && rank->compute_ns - usual_ns > least_ns;
        /* Where arrivals are known, a slow rank that nobody waits for does no harm. */
        rank->is_straggler = rank->collectives ? is_late : is_slow;
    }
}

static int by_lateness(const void *left, const void *right)
{
    const dt_rank_delay *a = left;
    const dt_rank_delay *b = right;
    int order = dt_compare(b->is_straggler, a->is_straggler);
    order = order ? order : dt_compare(dt_nearest(b->late_ns), dt_nearest(a->late_ns));
    return order ? order : by_rank(a, b);
}

static dt_status find(finder *f, int64_t run_id, dt_arena *arena, dt_rank_delay **out,
                      dt_error *err)
{
    read_ranks(f, run_id, arena);
    DT_TRY(dt_sql_status(f->database, err));
    if (f->ranks.count < 2)
        return DT_BAD_INPUT(err,
                            "%s: stragglers show only in traces of two or more ranks, and this run "
                            "has %zu; import a job's traces with one --run NAME to join them",
                            dt_database_path(f->database), f->ranks.count);
    read_arrivals(f, run_id);
    int64_t *late_ns = DT_NEW(arena, int64_t, f->ranks.count);
    int64_t *compute_ns = DT_NEW(arena, int64_t, f->ranks.count);
    if (arena->failed)
        return DT_NO_MEMORY(err);
    judge(f, late_ns, compute_ns);
    qsort(f->ranks.items, f->ranks.count, sizeof *f->ranks.items, by_lateness);
    *out = dt_arena_copy(arena, f->ranks.items, f->ranks.count * sizeof *f->ranks.items);
    return arena->failed ? DT_NO_MEMORY(err) : dt_sql_status(f->database, err);
}

dt_status dt_stragglers_find(dt_database *database, int64_t run_id, dt_arena *arena,
                             dt_rank_delay **out, size_t *count, dt_error *err)
{
    finder f = {.database = database};
    dt_status status = find(&f, run_id, arena, out, err);
    *count = status == DT_OK ? f.ranks.count : 0;
    free(f.ranks.items);
    free(f.arrivals.items);
    return status;
}
