/* A collective's traced time includes the wait for the last rank to arrive. This takes that out
 * for the collectives of one run. */
#ifndef DT_PROFILES_DB_WAITS_H
#define DT_PROFILES_DB_WAITS_H

#include "profiles/db/database.h"

/* Sets each sample's instance, each instance's net time and the run's total waits, and notes the
 * transfers whose summaries that outdates. A failure shows in dt_sql_status(). */
void dt_waits_remove(dt_database *database, int64_t run_id);

#endif
