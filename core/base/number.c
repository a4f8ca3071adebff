#include "core/base/number.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

__extension__ typedef unsigned __int128 wide_uint;

enum { MAX_EXPONENT = 100000000 }; /* far past any double, and safe to add to */

static bool is_digit(char c)
{
    return c >= '0' && c <= '9';
}

static const char *read_digits(const char *text, bool fraction, dt_decimal *value)
{
    for (; is_digit(*text); text++) {
        if (value->digits < UINT64_C(1000000000000000000)) {
            value->digits = value->digits * 10 + (uint64_t)(*text - '0');
            value->exponent -= fraction;
        } else {
            value->exponent += !fraction;
        }
    }
    return text;
}

static const char *read_exponent(const char *text, dt_decimal *value)
{
    if (*text != 'e' && *text != 'E')
        return text;
    const char *at = text + 1 + (text[1] == '+' || text[1] == '-');
    if (!is_digit(*at))
        return text;
    int exponent = 0;
    for (; is_digit(*at); at++)
        exponent = exponent < MAX_EXPONENT ? exponent * 10 + (*at - '0') : exponent;
    value->exponent += text[1] == '-' ? -exponent : exponent;
    return at;
}

const char *dt_decimal_parse(const char *text, dt_decimal *out)
{
    dt_decimal value = {.negative = *text == '-'};
    text += value.negative;
    if (!is_digit(*text) && !(*text == '.' && is_digit(text[1])))
        return NULL;
    text = read_digits(text, false, &value);
    if (*text == '.')
        text = read_digits(text + 1, true, &value);
    text = read_exponent(text, &value);
    if (value.digits == 0)
        value = (dt_decimal){0};
    *out = value;
    return text;
}

bool dt_decimal_scale(dt_decimal value, int64_t factor, int64_t *out, bool *exact)
{
    wide_uint scaled = (wide_uint)value.digits * (uint64_t)factor;
    bool whole = true;
    unsigned last_dropped = 0;
    for (int e = value.exponent; e > 0 && scaled && scaled <= INT64_MAX; e--)
        scaled *= 10;
    for (int e = value.exponent; e < 0 && (scaled || last_dropped); e++) {
        last_dropped = (unsigned)(scaled % 10);
        whole = whole && last_dropped == 0;
        scaled /= 10;
    }
    scaled += last_dropped >= 5;
    if (scaled > INT64_MAX)
        return false;
    *out = value.negative ? -(int64_t)scaled : (int64_t)scaled;
    if (exact)
        *exact = whole;
    return true;
}

double dt_decimal_double(dt_decimal value)
{
    char text[48]; /* no decimal point, so the locale does not matter */
    (void)snprintf(text, sizeof text, "%s%" PRIu64 "e%d", value.negative ? "-" : "", value.digits,
                   value.exponent);
    return strtod(text, NULL);
}

dt_status dt_parse_whole(const char *text, int64_t least, int64_t most, int64_t *out, dt_error *err)
{
    dt_decimal decimal;
    const char *rest = dt_decimal_parse(text, &decimal);
    int64_t whole = 0;
    bool is_exact = false;
    if (!rest || *rest || !dt_decimal_scale(decimal, 1, &whole, &is_exact) || !is_exact ||
        whole < least || whole > most)
        return DT_BAD_INPUT(err,
                            "expected a whole number from %" PRId64 " to %" PRId64 ", not '%.100s'",
                            least, most, text);
    *out = whole;
    return DT_OK;
}

/* A plan has a time for each node, so snprintf() would show in the time to write one. */
dt_label dt_label_us(int64_t time_ns)
{
    char text[sizeof(dt_label)] = "", *at = text + sizeof text - 1;
    uint64_t rest = time_ns < 0 ? -(uint64_t)time_ns : (uint64_t)time_ns;
    for (int place = -3; rest || place <= 0; place++, rest /= 10) {
        if (place == 0 && *at)
            *--at = '.';
        if (place >= 0 || *at || rest % 10)
            *--at = (char)('0' + rest % 10);
    }
    if (time_ns < 0)
        *--at = '-';
    dt_label label;
    memcpy(label.text, at, (size_t)(text + sizeof text - at));
    return label;
}

static dt_label label_in_unit(int64_t amount, int64_t unit, int decimals, const char *unit_name)
{
    unsigned scale = 1;
    for (int i = 0; i < decimals; i++)
        scale *= 10;
    wide_uint rounded = ((wide_uint)amount * scale + (uint64_t)unit / 2) / (uint64_t)unit;
    dt_label label;
    (void)snprintf(label.text, sizeof label.text, "%" PRIu64 "%s%.*u %s",
                   (uint64_t)(rounded / scale), decimals ? "." : "", decimals,
                   (unsigned)(rounded % scale), unit_name);
    return label;
}

dt_label dt_label_time(int64_t time_ns)
{
    if (time_ns < 1000000)
        return label_in_unit(time_ns, 1000, time_ns && time_ns < 1000 ? 3 : 1, "us");
    return label_in_unit(time_ns, 1000000, 3, "ms");
}

dt_label dt_label_bytes(int64_t size_bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    int power = 0;
    while (power < 6 && size_bytes >> (10 * (power + 1)) > 0)
        power++;
    return label_in_unit(size_bytes, INT64_C(1) << (10 * power), power ? 2 : 0, units[power]);
}
