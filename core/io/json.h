/* JSON values as read from a file, and typed access to them. */
#ifndef DT_CORE_IO_JSON_H
#define DT_CORE_IO_JSON_H

#include "core/base/arena.h"
#include "core/base/number.h"
#include "core/io/input.h"

typedef enum {
    DT_JSON_NULL,
    DT_JSON_FALSE,
    DT_JSON_TRUE,
    DT_JSON_NUMBER,
    DT_JSON_STRING,
    DT_JSON_ARRAY,
    DT_JSON_OBJECT
} dt_json_type;

typedef struct dt_json {
    const char *key; /* NULL unless this is a member of an object */
    union {
        const char *text; /* of a string or a number */
        const struct dt_json *items;
    };
    uint32_t count; /* bytes of text, or items */
    dt_json_type type;
} dt_json;

/* Has `element` called for each item of the top-level array named `key` as it is read, so that a
 * graph's nodes are never all in memory as JSON. The array is empty in the result, and an item is
 * valid only during the call. */
typedef struct dt_json_stream {
    const char *key;
    dt_status (*element)(void *context, const dt_json *value, dt_error *err);
    void *context;
    const struct dt_json_stream *inner; /* streams an array inside each item, or is NULL */
} dt_json_stream;

/* Reads one document into `arena`. `stream` may be NULL. Messages leave out the file's path. */
dt_status dt_json_read(dt_input *input, const dt_json_stream *stream, dt_arena *arena, dt_json *out,
                       dt_error *err);
/* The same for a text in memory. Its top-level keys may be names, so a NUL in one is refused. */
dt_status dt_json_parse(const char *text, size_t length, dt_arena *arena, dt_json *out,
                        dt_error *err);

/* Checks a document's "format", and that its "version" is between 1 and `newest_version`. */
dt_status dt_json_check_format(const dt_json *root, const char *format, int newest_version,
                               dt_error *err);

/* Finds out which kind of dovetail file a newly opened input is, and rewinds it. Returns its
 * "format" in lower case, or "" if it has none; the reader that follows reports any fault. It reads
 * only as far as that key, which comes before the long lists both as dovetail writes them and when
 * sorted. */
dt_label dt_json_find_format(dt_input *input);

/* The functions below accept NULL for a value that is absent. */

/* An object's member, or NULL if it is absent or null. The last of equal keys counts. A key in
 * another letter case serves if there is no exact one. */
const dt_json *dt_json_get(const dt_json *object, const char *key);
/* dt_json_get() for each key. It is fastest if the members come in the keys' order. */
void dt_json_get_all(const dt_json *object, const char *const *keys, size_t count,
                     const dt_json **out);
/* A string's text. NULL for anything else, and for a string that holds a NUL. */
const char *dt_json_string(const dt_json *value);
/* False unless the value is a whole number that fits; 8.0 and 1e3 are whole. */
bool dt_json_integer(const dt_json *value, int64_t *out);
/* False unless the value is a finite number. */
bool dt_json_double(const dt_json *value, double *out);
/* For messages: a number's text, else the kind of value, such as "a list". */
const char *dt_json_describe(const dt_json *value);

static inline bool dt_json_is(const dt_json *value, dt_json_type type)
{
    return value && value->type == type;
}

/* A deep copy. Check `arena->failed` afterwards. */
dt_json dt_json_copy(dt_arena *arena, const dt_json *value);

#endif
