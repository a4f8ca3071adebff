/* A scanner for JSON as Kineto really writes it. It copies nothing, and hands out values as text.
 *
 * It is not core/io/json.h because released versions of Kineto write things that JSON forbids:
 * control bytes, broken UTF-8 and lone backslashes in strings, `inf`, `nan` and `N/A` as numbers,
 * and members without a value. Commas before a closing bracket and comments pass too. */
#ifndef DT_PROFILES_TRACE_LOOSE_JSON_H
#define DT_PROFILES_TRACE_LOOSE_JSON_H

#include "core/io/input.h"

#include <stdbool.h>

/* After a fault, `at` is `end` and every call does nothing. */
typedef struct {
    const char *at, *end;
    bool wants_comma;
    const char *fault, *fault_at;
} dt_scan;

/* A scan of a value that an earlier scan handed out. */
dt_scan dt_scan_of(dt_chunk value);
/* The next byte that is no space; 0 at the end. */
char dt_scan_peek(dt_scan *scan);
/* Enters the next value if it starts with `bracket`. */
bool dt_scan_enter(dt_scan *scan, char bracket);
/* These two move to the next value of the open list or object. At its end they leave it. */
bool dt_scan_item(dt_scan *scan);
bool dt_scan_member(dt_scan *scan, dt_chunk *key);
/* Takes the next value: its text, with its quotes or brackets. Empty for null. */
dt_chunk dt_scan_value(dt_scan *scan);

/* A string's text with its escapes; any other value as it is. */
dt_chunk dt_scan_unquote(dt_chunk value);
/* Writes a value's text without escapes or NULs. Returns its length, at most the value's. */
size_t dt_scan_decode(dt_chunk value, char *out);
/* The number, quoted or not, times 10^`shift` and rounded. False if it is none or does not fit. */
bool dt_scan_number(dt_chunk value, int shift, int64_t *out);
/* Whether the text is `word`, in any letter case. */
bool dt_scan_is(dt_chunk text, const char *word);

/* Scans a file in pieces, such as events, and holds little more than one. It starts zeroed, but
 * for `input`. */
typedef struct {
    dt_input *input;
    dt_scan scan;
    char *window;
    size_t capacity;
    int64_t window_offset_bytes;
    bool is_at_end, is_piece_too_long;
} dt_scan_file;

/* Lets `take` scan the next piece, whose text stays valid until the next call. `take` is called
 * again if it ran out of text, so it must only note what it sees. */
dt_status dt_scan_piece(dt_scan_file *file, void (*take)(dt_scan *scan, void *context),
                        void *context, dt_error *err);
/* Where a byte of the current piece lies in the file's text. */
int64_t dt_scan_offset(const dt_scan_file *file, const char *at);
void dt_scan_file_free(dt_scan_file *file);

#endif
