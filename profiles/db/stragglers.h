/* Finds the ranks that keep the others waiting. */
#ifndef DT_PROFILES_DB_STRAGGLERS_H
#define DT_PROFILES_DB_STRAGGLERS_H

#include "profiles/db/database.h"

typedef struct {
    int64_t rank;         /* or DT_UNKNOWN */
    int64_t member;       /* the rank; if that is unknown, minus the recording's id */
    const char *label;    /* for one without a rank: its process, or else its file */
    const char *host;     /* may be NULL */
    int64_t collectives;  /* that were matched with another rank's */
    int64_t times_last;   /* to arrive */
    double late_ns;       /* behind the median rank, summed over its collectives */
    double waited_ns;     /* for the last rank, likewise */
    double compute_ns;    /* in kernels other than NCCL's */
    double compute_ratio; /* to the median of the other ranks; not finite if that is 0 */
    bool is_straggler;
} dt_rank_delay;

/* The latest rank comes first. */
dt_status dt_stragglers_find(dt_database *database, int64_t run_id, dt_arena *arena,
                             dt_rank_delay **out, size_t *count, dt_error *err);

#endif
