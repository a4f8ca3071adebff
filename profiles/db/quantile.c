#include "profiles/db/quantile.h"

#include "core/base/number.h"
#include "core/base/statistics.h"

#include <stdlib.h>

void dt_quantile_clear(dt_quantile *quantile)
{
    quantile->below = quantile->above = 0;
    quantile->near.count = 0;
}

bool dt_quantile_add(dt_quantile *quantile, int64_t value)
{
    if (quantile->below > 0 && value < quantile->least)
        quantile->below++;
    else if (quantile->above > 0 && value > quantile->most)
        quantile->above++;
    else
        return DT_APPEND(quantile->near, value);
    return true;
}

int64_t dt_quantile_count(const dt_quantile *quantile)
{
    return quantile->below + (int64_t)quantile->near.count + quantile->above;
}

/* Among the values kept. For a median, this is the lower of the middle two. */
static int64_t place_of(const dt_quantile *quantile, int percent)
{
    return (dt_quantile_count(quantile) * percent + 99) / 100 - 1 - quantile->below;
}

int64_t dt_quantile_find(dt_quantile *quantile, int percent)
{
    const int64_t low = place_of(quantile, percent);
    const int64_t high = low + (percent == 50 && dt_quantile_count(quantile) % 2 == 0);
    if (low < 0 || high >= (int64_t)quantile->near.count)
        return DT_UNKNOWN;
    dt_sort_integers(quantile->near.items, quantile->near.count);
    return dt_median(quantile->near.items + low, (size_t)(high - low + 1));
}

/* Each value is written as its distance from the one before, which is short. */
void dt_quantile_write(const dt_quantile *quantile, int percent, int64_t reach, sqlite3_str *text)
{
    const int64_t place = place_of(quantile, percent);
    const int64_t first = dt_max(0, place - reach);
    const int64_t end = dt_min((int64_t)quantile->near.count, place + reach + 2);
    const long long below = quantile->below + first, kept = end - first;
    const long long above = dt_quantile_count(quantile) - below - kept;
    sqlite3_str_appendf(text, "%lld %lld %lld ", below, above, kept);
    const int64_t *values = quantile->near.items;
    for (int64_t i = first; i < end; i++) {
        const long long step = values[i] - (i > first ? values[i - 1] : 0);
        sqlite3_str_appendf(text, "%lld ", step);
    }
}

static bool read_number(const char **text, int64_t *out)
{
    char *end = NULL;
    *out = strtoll(*text, &end, 10);
    const bool is_read = end != *text && *out >= 0 && *out <= DT_MAX_SAMPLE_NS;
    *text = end;
    return is_read;
}

bool dt_quantile_read(dt_quantile *quantile, const char **text)
{
    int64_t count = 0;
    if (!read_number(text, &quantile->below) || !read_number(text, &quantile->above) ||
        !read_number(text, &count))
        return false;
    quantile->least = quantile->most = 0;
    for (int64_t i = 0, step = 0; i < count; i++) {
        if (!read_number(text, &step) || (quantile->most += step) > DT_MAX_SAMPLE_NS ||
            !DT_APPEND(quantile->near, quantile->most))
            return false;
        quantile->least = quantile->near.items[0];
    }
    return true;
}
