/* Reduces the samples of operators to their summaries. */
#ifndef DT_PROFILES_DB_OPERATOR_COSTS_H
#define DT_PROFILES_DB_OPERATOR_COSTS_H

#include "profiles/db/database.h"

enum { DT_LOW_PERCENT = 5, DT_HIGH_PERCENT = 95 };
/* Up to so many recordings, summaries are simply made afresh. */
enum { DT_FEW_RECORDINGS = 8 };

/* `ids` rise. A failure shows in dt_sql_status(). */
void dt_summarise_signatures(dt_database *database, const int64_t *ids, size_t count);

#endif
