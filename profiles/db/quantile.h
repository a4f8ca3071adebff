/* Follows one quantile of a growing set exactly, without keeping the set. It keeps the values near
 * the quantile, and only counts those below and above them. If the quantile moves past what was
 * kept, the caller starts again from all the values. */
#ifndef DT_PROFILES_DB_QUANTILE_H
#define DT_PROFILES_DB_QUANTILE_H

#include "profiles/db/connection.h"

/* Starts zeroed. The caller frees `near.items`. */
typedef struct {
    int64_t below, above;
    int64_t least, most; /* of the values kept; they count only where some were left out */
    dt_ids near;
} dt_quantile;

void dt_quantile_clear(dt_quantile *quantile);
/* False when out of memory. */
bool dt_quantile_add(dt_quantile *quantile, int64_t value);
int64_t dt_quantile_count(const dt_quantile *quantile);
/* As dt_percentile(), or dt_median() for 50. DT_UNKNOWN if there are no values, or if the quantile
 * is not among those kept. */
int64_t dt_quantile_find(dt_quantile *quantile, int percent);

/* After dt_quantile_find() has succeeded: appends the values within `reach` places of the quantile,
 * and the counts, as text. */
void dt_quantile_write(const dt_quantile *quantile, int percent, int64_t reach, sqlite3_str *text);
/* Reads one into a cleared quantile, and moves `*text` past it. False if it is damaged. */
bool dt_quantile_read(dt_quantile *quantile, const char **text);

#endif
