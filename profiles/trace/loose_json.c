#include "profiles/trace/loose_json.h"

#include "core/base/arena.h"
#include "core/base/number.h"
#include "core/io/text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
    MAX_DEPTH = 64,
    MAX_PIECE_MIB = 32,
    WINDOW_BYTES = 256 * 1024,
    LOOK_AHEAD_BYTES = 64 * 1024, /* a fault nearer to the window's end may be for lack of text */
};

static bool fail(dt_scan *scan, const char *at, const char *fault)
{
    if (!scan->fault) {
        scan->fault = fault;
        scan->fault_at = at;
    }
    scan->at = scan->end;
    return false;
}

dt_scan dt_scan_of(dt_chunk value)
{
    const char *start = value.length ? value.bytes : "";
    return (dt_scan){.at = start, .end = start + value.length};
}

static const char *skip_comment(const char *at, const char *end)
{
    if (end - at < 2 || (at[1] != '/' && at[1] != '*'))
        return at;
    bool is_block = at[1] == '*';
    for (const char *last = at + 2 + is_block; last < end; last++)
        if (is_block ? last[-1] == '*' && *last == '/' : *last == '\n')
            return last + 1;
    return end;
}

static inline const char *skip_spaces(const char *at, const char *end)
{
    while (at < end && (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t'))
        at++;
    return at;
}

static char peek_past_comments(dt_scan *scan)
{
    while (scan->at < scan->end && *scan->at == '/') {
        const char *after = skip_comment(scan->at, scan->end);
        if (after == scan->at)
            break;
        scan->at = skip_spaces(after, scan->end);
    }
    return (char)(scan->at < scan->end ? *scan->at : 0);
}

static inline char peek(dt_scan *scan)
{
    scan->at = skip_spaces(scan->at, scan->end);
    if (scan->at < scan->end && *scan->at != '/')
        return *scan->at;
    return peek_past_comments(scan);
}

char dt_scan_peek(dt_scan *scan)
{
    return peek(scan);
}

bool dt_scan_enter(dt_scan *scan, char bracket)
{
    if (peek(scan) != bracket)
        return false;
    scan->at++;
    scan->wants_comma = false;
    return true;
}

static inline bool advance(dt_scan *scan, char closer)
{
    char next = peek(scan);
    if (next == ',' && scan->wants_comma) {
        scan->at++;
        scan->wants_comma = false;
        next = peek(scan);
    }
    if (next == closer) {
        scan->at++;
        scan->wants_comma = true;
        return false;
    }
    if (scan->wants_comma || next == 0 || next == ',')
        return fail(scan, scan->at,
                    scan->wants_comma ? "a comma or a closing bracket should be here"
                                      : "a value should be here");
    return true;
}

bool dt_scan_item(dt_scan *scan)
{
    return advance(scan, ']');
}

static inline bool skip_string(dt_scan *scan)
{
    for (const char *at = scan->at + 1; (at = memchr(at, '"', (size_t)(scan->end - at))); at++) {
        const char *run = at;
        while (run[-1] == '\\')
            run--;
        if ((at - run) % 2 == 0) {
            scan->at = at + 1;
            return true;
        }
    }
    return fail(scan, scan->end, "a string has no end");
}

bool dt_scan_member(dt_scan *scan, dt_chunk *key)
{
    if (!advance(scan, '}'))
        return false;
    const char *start = scan->at;
    if (*start != '"')
        return fail(scan, start, "a name in quotes should be here");
    if (!skip_string(scan))
        return false;
    *key = (dt_chunk){start + 1, (size_t)(scan->at - start) - 2};
    if (peek(scan) != ':')
        return fail(scan, scan->at, "a colon should be here");
    scan->at++;
    return true;
}

static inline bool is_digit(char c)
{
    return c >= '0' && c <= '9';
}

static bool is_letter(char c)
{
    return (c | 0x20) >= 'a' && (c | 0x20) <= 'z';
}

/* A number or a bare word. */
static void skip_word(dt_scan *scan)
{
    static const char *const words[] = {"true", "false", "null", "inf", "infinity", "nan", "n/a"};
    const char *start = scan->at + (*scan->at == '-');
    const char *at = start;
    while (at < scan->end &&
           (is_digit(*at) || *at == '.' || (*at | 0x20) == 'e' || *at == '-' || *at == '+'))
        at++;
    bool is_sound = at > start && is_digit(*start);
    if (!is_sound) {
        while (at < scan->end && (is_letter(*at) || (*at == '/' && at == start + 1)))
            at++;
        for (size_t i = 0; i < DT_COUNT(words) && !is_sound; i++)
            is_sound = dt_scan_is((dt_chunk){start, (size_t)(at - start)}, words[i]);
    }
    if (is_sound && at < scan->end)
        scan->at = at;
    else
        (void)fail(scan, at == scan->end ? at : scan->at, "a value should be here");
}

static inline void skip_scalar(dt_scan *scan, char first)
{
    scan->wants_comma = true;
    if (first == '"')
        (void)skip_string(scan);
    else if (first == 0)
        (void)fail(scan, scan->at, "a value should be here");
    else if (first != ',' && first != '}') /* else the member has no value */
        skip_word(scan);
}

static void skip_container(dt_scan *scan)
{
    uint64_t objects = 0; /* a bit for each open container, the innermost lowest */
    int depth = 0;
    do {
        char first = peek(scan);
        if (first != '{' && first != '[') {
            skip_scalar(scan, first);
        } else if (depth++ < MAX_DEPTH) {
            objects = objects << 1 | (first == '{');
            (void)dt_scan_enter(scan, first);
        } else {
            (void)fail(scan, scan->at, "nested deeper than the limit of 64");
        }
        dt_chunk key;
        for (; depth > 0 && !(objects & 1 ? dt_scan_member(scan, &key) : advance(scan, ']'));
             depth--)
            objects >>= 1;
    } while (depth > 0);
}

dt_chunk dt_scan_value(dt_scan *scan)
{
    char first = peek(scan);
    const char *start = scan->at;
    if (first == '{' || first == '[')
        skip_container(scan);
    else
        skip_scalar(scan, first);
    dt_chunk value = {start, (size_t)(scan->at - start)};
    if (scan->fault || (first == 'n' && dt_scan_is(value, "null")))
        value.length = 0;
    return value;
}

dt_chunk dt_scan_unquote(dt_chunk value)
{
    if (value.length >= 2 && value.bytes[0] == '"')
        return (dt_chunk){value.bytes + 1, value.length - 2};
    return value;
}

size_t dt_scan_decode(dt_chunk value, char *out)
{
    dt_chunk text = dt_scan_unquote(value);
    char *end = out;
    for (size_t i = 0; i < text.length;) {
        if (text.bytes[i] == '\\') {
            i += dt_decode_escape(text.bytes + i, text.length - i, &end);
        } else {
            *end++ = (char)(text.bytes[i] ? text.bytes[i] : '?');
            i++;
        }
    }
    return (size_t)(end - out);
}

bool dt_scan_number(dt_chunk value, int shift, int64_t *out)
{
    /* A scanned number is followed by a byte that ends it. */
    dt_chunk text = dt_scan_unquote(value);
    dt_decimal number;
    if (text.length == 0 || dt_decimal_parse(text.bytes, &number) != text.bytes + text.length)
        return false;
    number.exponent += shift;
    return dt_decimal_scale(number, 1, out, NULL);
}

bool dt_scan_is(dt_chunk text, const char *word)
{
    return text.length == strlen(word) && strncasecmp(text.bytes, word, text.length) == 0;
}

int64_t dt_scan_offset(const dt_scan_file *file, const char *at)
{
    return file->window_offset_bytes + (at - file->window);
}

/* Drops the text before the current piece, and at least doubles what is left. */
static dt_status refill(dt_scan_file *file, dt_error *err)
{
    size_t length = 0;
    if (file->window) {
        length = (size_t)(file->scan.end - file->scan.at);
        file->window_offset_bytes = dt_scan_offset(file, file->scan.at);
        memmove(file->window, file->scan.at, length);
    }
    file->is_piece_too_long = length >= (size_t)MAX_PIECE_MIB << 20;
    if (file->is_piece_too_long)
        return DT_BAD_INPUT(err, "byte %" PRId64 ": a value is longer than the limit of %d MiB",
                            file->window_offset_bytes, MAX_PIECE_MIB);
    int64_t wanted = dt_min(dt_max(2 * (int64_t)length, WINDOW_BYTES), MAX_PIECE_MIB << 20);
    while ((int64_t)length < wanted && !file->is_at_end) {
        dt_chunk chunk;
        DT_TRY(dt_input_next(file->input, &chunk, err));
        if (!DT_RESERVE(file->window, file->capacity, length + chunk.length + 1))
            return DT_NO_MEMORY(err);
        memcpy(file->window + length, chunk.bytes, chunk.length);
        length += chunk.length;
        file->window[length] = '\0';
        file->is_at_end = chunk.length == 0;
    }
    file->scan.at = file->window;
    file->scan.end = file->window + length;
    return DT_OK;
}

dt_status dt_scan_piece(dt_scan_file *file, void (*take)(dt_scan *scan, void *context),
                        void *context, dt_error *err)
{
    if (!file->window)
        DT_TRY(refill(file, err));
    for (;;) {
        dt_scan scan = file->scan;
        take(&scan, context);
        bool is_short = scan.fault ? scan.end - scan.fault_at < LOOK_AHEAD_BYTES
                                   : scan.end - scan.at < 2; /* half a comment mark, perhaps */
        if (is_short && !file->is_at_end) {
            DT_TRY(refill(file, err));
            continue;
        }
        if (!scan.fault) {
            file->scan = scan;
            return DT_OK;
        }
        int64_t offset = dt_scan_offset(file, scan.fault_at);
        if (scan.fault_at == scan.end)
            return DT_BAD_INPUT(err, "byte %" PRId64 ": the file is cut off", offset);
        return DT_BAD_INPUT(err, "byte %" PRId64 ": not valid JSON (%s)", offset, scan.fault);
    }
}

void dt_scan_file_free(dt_scan_file *file)
{
    free(file->window);
    *file = (dt_scan_file){0};
}
