/* What a cell means: numbers as spreadsheets in any country write them. */
#ifndef DT_CORE_IO_CSV_CELLS_H
#define DT_CORE_IO_CSV_CELLS_H

#include "core/base/error.h"
#include "core/base/number.h"

/* "1,234" may be a fraction or a thousand, so this collects which decimal mark a file has used so
 * far. It starts zeroed, but for `separator`. */
typedef struct {
    char separator;
    bool has_decimal_point, has_decimal_comma;
    bool has_ungrouped_thousands, has_small_whole_amount; /* such as 4096, and 150 for a time */
    struct {
        int64_t line; /* 0 if there is none */
        dt_label text;
    } doubtful[2]; /* the first number like 1.234, and like 1,234, that was read as a fraction */
} dt_number_style;

/* False if `text` is no number. `is_count` says that a fraction would make no sense. */
bool dt_cell_number(dt_number_style *style, const char *text, int64_t line, bool is_count,
                    dt_decimal *out);
/* At the end of the file: fails if a number could have been read in another way. */
dt_status dt_number_style_check(const dt_number_style *style, dt_error *err);

#endif
