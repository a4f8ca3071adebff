#include "core/io/csv_cells.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { MAX_NUMBER_BYTES = 63 };
static const char digits[] = "0123456789";

/* Spaces of three widths, and the apostrophe, can only separate thousands. */
static size_t gap_length(const char *text)
{
    static const char *const gaps[] = {" ", "'", "\xC2\xA0", "\xE2\x80\xAF"};
    for (size_t i = 0; i < DT_COUNT(gaps); i++)
        if (strncmp(text, gaps[i], strlen(gaps[i])) == 0)
            return strlen(gaps[i]);
    return 0;
}

/* Reads `text` with `mark` before its fraction, and any other mark between its thousands. */
static bool read_with_mark(const char *text, char mark, dt_decimal *out)
{
    char plain[MAX_NUMBER_BYTES + 1];
    if (strlen(text) > MAX_NUMBER_BYTES)
        return false;
    size_t used = strspn(text, digits);
    const bool may_group = used >= 1 && used <= 3 && *text != '0';
    memcpy(plain, text, used);
    text += used;
    while (may_group) {
        size_t gap = *text == (mark == '.' ? ',' : '.') ? 1 : gap_length(text);
        if (!gap || strspn(text + gap, digits) != 3)
            break;
        memcpy(plain + used, text + gap, 3);
        used += 3;
        text += gap + 3;
    }
    if (*text == '.' && mark != '.')
        return false;
    memcpy(plain + used, text, strlen(text) + 1);
    if (*text == mark)
        plain[used] = '.';
    const char *end = dt_decimal_parse(plain, out);
    return end && !*end;
}

static bool is_whole(dt_decimal value)
{
    int64_t scaled;
    bool exact = false;
    return dt_decimal_scale(value, 1, &scaled, &exact) && exact;
}

/* Whether the one mark in a number like 1,234 starts a fraction. Where only later rows can tell,
 * it is taken to, and the doubt is kept for the end of the file. */
static bool starts_fraction(dt_number_style *style, const char *text, int64_t line, bool is_count,
                            dt_decimal as_fraction)
{
    const bool is_comma = strchr(text, ',') != NULL;
    if (style->has_decimal_point != style->has_decimal_comma)
        return is_comma == style->has_decimal_comma;
    if (is_count && is_comma && (style->separator == ',' || !is_whole(as_fraction)))
        return false;
    if (is_count && style->separator != ',' && !is_whole(as_fraction))
        return false;
    if (!style->doubtful[is_comma].line) {
        style->doubtful[is_comma].line = line;
        (void)snprintf(style->doubtful[is_comma].text.text, sizeof(dt_label), "%s", text);
    }
    return true;
}

bool dt_cell_number(dt_number_style *style, const char *text, int64_t line, bool is_count,
                    dt_decimal *out)
{
    text += *text == '+';
    dt_decimal with_point = {0}, with_comma = {0};
    bool is_point = read_with_mark(text, '.', &with_point);
    if (!strpbrk(text, ".,")) {
        const bool is_large = strspn(text, digits) > 3;
        style->has_ungrouped_thousands |= is_large;
        style->has_small_whole_amount |= !is_count && !is_large;
        *out = with_point;
        return is_point;
    }
    const bool is_comma = read_with_mark(text, ',', &with_comma);
    if (is_point && is_comma) {
        const bool has_point = strchr(text, '.') != NULL;
        is_point = has_point == starts_fraction(style, text, line, is_count,
                                                has_point ? with_point : with_comma);
    } else {
        style->has_decimal_point |= is_point;
        style->has_decimal_comma |= is_comma;
    }
    *out = is_point ? with_point : with_comma;
    return is_point || is_comma;
}

dt_status dt_number_style_check(const dt_number_style *style, dt_error *err)
{
    /* A comma always needs proof. A point does between semicolons, which spreadsheets write where
     * it separates thousands, unless the numbers look as if a program had printed them. */
    const bool may_group = style->separator == ';' && !style->has_decimal_point &&
                           (!style->has_ungrouped_thousands || style->has_small_whole_amount);
    const bool is_unsettled[] = {style->has_decimal_comma || may_group,
                                 style->has_decimal_point || !style->has_decimal_comma};
    for (size_t i = 0; i < DT_COUNT(is_unsettled); i++)
        if (style->doubtful[i].line && is_unsettled[i])
            return DT_BAD_INPUT(err,
                                "line %" PRId64 ": \"%s\" could be a fraction or thousands; save "
                                "numbers with a decimal point and without a thousands separator%s",
                                style->doubtful[i].line, style->doubtful[i].text.text,
                                i == 0 && may_group ? ", and with commas between the cells" : "");
    return DT_OK;
}
