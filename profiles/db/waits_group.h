/* Matches the collectives of one process group in one profiling window, for waits.c. */
#ifndef DT_PROFILES_DB_WAITS_GROUP_H
#define DT_PROFILES_DB_WAITS_GROUP_H

#include "profiles/db/database.h"

/* Sends and receives involve only two members, so they are not matched. */
#define DT_MATCHABLE_SQL "(c.start_ns NOT NULL AND collective NOT IN ('send', 'recv', 'send_recv'))"

typedef struct {
    int64_t run_id, window;
    const char *name;         /* "" if the traces name none */
    int64_t first_new_member; /* the recordings with lower ids were matched before */
} dt_traced_group;

/* Brings the group's samples and instances, and the run's total waits, up to date. */
void dt_waits_match_group(dt_database *database, const dt_traced_group *group);

#endif
