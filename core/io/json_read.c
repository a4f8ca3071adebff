/* Builds JSON values from tokens, within limits on depth and size. */
#include "core/io/json.h"

#include "core/io/json_tokens.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
    MAX_DEPTH = 64,
    MAX_HELD_VALUES = 16 * 1000 * 1000,
    MAX_STREAMS = 2,
    DEPTH_PER_STREAM = 2, /* an object, and the array in it */
};

typedef struct {
    size_t first; /* where this container's items start on the stack */
    const char *key;
} open_container;

/* The document, or the current element of a streamed array. */
typedef struct {
    dt_arena *arena;
    size_t value_count;
    const dt_json_stream *stream; /* for an array in it, or NULL */
    bool has_streamed;
    size_t streamed_count;
} scope;

typedef struct {
    dt_tokens tokens;
    dt_label *format; /* if not NULL, the reader only looks for this, and keeps no values */

    scope scopes[MAX_STREAMS + 1];
    dt_arena elements[MAX_STREAMS]; /* for the scopes but the first */
    int level;                      /* the streamed arrays that are open */
    scope *scope;                   /* that of this level */

    open_container open[MAX_DEPTH];
    int depth;
    const char *key;          /* of the value to come */
    DT_VECTOR(dt_json) stack; /* finished items of the open containers */

    bool failed_in_element; /* then the message has its place already */
    dt_status status;
    dt_error *err;
} reader;

/* The functions that return bool are false if reading is to stop. `status` then says why. */
static bool stop(reader *r, dt_status status)
{
    r->status = status;
    return false;
}

static bool is_between_elements(const reader *r)
{
    return r->level > 0 && r->depth == DEPTH_PER_STREAM * r->level;
}

static bool hand_over(reader *r, const dt_json *value)
{
    scope *element = r->scope, *outer = element - 1;
    r->status = outer->stream->element(outer->stream->context, value, r->err);
    r->failed_in_element = r->status != DT_OK;
    outer->streamed_count++;
    *element = (scope){.arena = element->arena, .stream = element->stream};
    dt_arena_reset(element->arena);
    return r->status == DT_OK;
}

static bool look_for_format(reader *r, const dt_json *value)
{
    const char *text = r->depth == 1 ? dt_json_string(value) : NULL;
    if (text && value->key && strcasecmp(value->key, "format") == 0 &&
        strncasecmp(text, "dovetail-", strlen("dovetail-")) == 0) {
        for (size_t k = 0; text[k] && k + 1 < sizeof r->format->text; k++)
            r->format->text[k] =
                (char)(text[k] >= 'A' && text[k] <= 'Z' ? text[k] - 'A' + 'a' : text[k]);
        return false;
    }
    dt_arena_reset(r->scope->arena);
    return true;
}

/* Takes a finished value. `content` is its text or its items, and NULL if memory ran out. */
__attribute__((always_inline)) static inline bool add(reader *r, dt_json_type type,
                                                      const void *content, size_t count)
{
    const char *key = r->key;
    r->key = NULL;
    if (type >= DT_JSON_NUMBER && !content)
        return stop(r, DT_NO_MEMORY(r->err));
    if (r->format || is_between_elements(r)) {
        const dt_json value = {key, {content}, (uint32_t)count, type};
        return r->format ? look_for_format(r, &value) : hand_over(r, &value);
    }
    if (++r->scope->value_count > MAX_HELD_VALUES)
        return stop(r, DT_BAD_INPUT(r->err, "more than the limit of %d values", MAX_HELD_VALUES));
    return DT_APPEND(r->stack, (dt_json){key, {content}, (uint32_t)count, type}) ||
           stop(r, DT_NO_MEMORY(r->err));
}

/* Most texts are short, and a copy of a fixed size takes no call. */
static inline const char *keep_text(reader *r)
{
    const dt_chunk text = r->tokens.text;
    char *copy = text.length < DT_TOKEN_PADDING
                     ? dt_arena_take_short(r->scope->arena, text.length + 1, DT_TOKEN_PADDING)
                     : NULL;
    if (!copy)
        return dt_arena_text(r->scope->arena, text.bytes, text.length);
    memcpy(copy, text.bytes, DT_TOKEN_PADDING);
    copy[text.length] = '\0';
    return copy;
}

static bool open_value(reader *r, dt_json_type type)
{
    if (r->depth == MAX_DEPTH)
        return stop(r, DT_BAD_INPUT(r->err, "nested deeper than the limit of %d", MAX_DEPTH));
    r->open[r->depth++] = (open_container){r->stack.count, r->key};
    scope *own = r->scope;
    if (own->stream && r->depth == DEPTH_PER_STREAM * (r->level + 1) && type == DT_JSON_ARRAY &&
        r->key && strcasecmp(r->key, own->stream->key) == 0) {
        if (own->has_streamed)
            return stop(r, DT_BAD_INPUT(r->err, "this list is given twice"));
        own->has_streamed = true;
        r->scope = &r->scopes[++r->level];
    }
    r->key = NULL;
    return true;
}

static bool close_value(reader *r, dt_json_type type)
{
    if (is_between_elements(r))
        r->scope = &r->scopes[--r->level];
    open_container closed = r->open[--r->depth];
    size_t count = r->stack.count - closed.first;
    const dt_json *items = dt_arena_copy(
        r->scope->arena, count ? &r->stack.items[closed.first] : NULL, count * sizeof *items);
    r->stack.count = closed.first;
    r->key = closed.key;
    return add(r, type, items, count);
}

/* Python writes these words for non-finite numbers, though JSON has none. */
static bool stopped_at_non_finite(const dt_tokens *tokens)
{
    for (const char *at = tokens->at - (tokens->at > tokens->window); at <= tokens->at; at++)
        if (strncmp(at, "NaN", 3) == 0 || strncmp(at, "Inf", 3) == 0)
            return true;
    return false;
}

/* For a token that is not the one `wanted`. */
static bool refuse(reader *r, int token, const char *wanted)
{
    const dt_tokens *tokens = &r->tokens;
    if (token == DT_TOKEN_NOT_READ)
        return stop(r, tokens->status);
    if (tokens->is_at_end)
        return stop(r, DT_BAD_INPUT(r->err, r->depth > 0 ? "the file is cut off"
                                                         : "the file is empty or not JSON"));
    if (stopped_at_non_finite(tokens))
        return stop(
            r, DT_BAD_INPUT(r->err, "the number is not finite: NaN and Infinity are not allowed"));
    if (token == DT_TOKEN_FAULT)
        return stop(r, DT_BAD_INPUT(r->err, "not valid JSON (%s)", tokens->fault));
    return stop(r, DT_BAD_INPUT(r->err, "not valid JSON (%s should be here)", wanted));
}

static inline int take_mark(reader *r, char likely)
{
    return dt_tokens_skip(&r->tokens, likely) ? likely : dt_tokens_take(&r->tokens);
}

static inline bool read_key(reader *r, int token)
{
    if (token != DT_TOKEN_STRING)
        return refuse(r, token, "a name in double quotes");
    if (!r->tokens.input && r->depth == 1 &&
        memchr(r->tokens.text.bytes, '\0', r->tokens.text.length))
        return stop(r, DT_BAD_INPUT(r->err, "a key holds a NUL"));
    r->key = keep_text(r);
    if (!r->key)
        return stop(r, DT_NO_MEMORY(r->err));
    token = take_mark(r, ':');
    return token == ':' || refuse(r, token, "a colon");
}

// NOLINTBEGIN(misc-no-recursion): open_value() limits the depth
static bool read_container(reader *r, dt_json_type type);

/* Reads the value that starts with `token`. */
__attribute__((always_inline)) static inline bool read_value(reader *r, int token)
{
    if (token == DT_TOKEN_STRING || token == DT_TOKEN_NUMBER) {
        dt_json_type type = token == DT_TOKEN_STRING ? DT_JSON_STRING : DT_JSON_NUMBER;
        return add(r, type, keep_text(r), r->tokens.text.length);
    }
    if (token == '[' || token == '{')
        return read_container(r, token == '[' ? DT_JSON_ARRAY : DT_JSON_OBJECT);
    if (token == DT_TOKEN_TRUE || token == DT_TOKEN_FALSE)
        return add(r, token == DT_TOKEN_TRUE ? DT_JSON_TRUE : DT_JSON_FALSE, NULL, 0);
    return token == DT_TOKEN_NULL ? add(r, DT_JSON_NULL, NULL, 0) : refuse(r, token, "a value");
}

static bool read_container(reader *r, dt_json_type type)
{
    if (!open_value(r, type))
        return false;
    const int closer = type == DT_JSON_ARRAY ? ']' : '}';
    int token = dt_tokens_take(&r->tokens);
    if (token == closer)
        return close_value(r, type);
    for (;; token = dt_tokens_take(&r->tokens)) {
        if (type == DT_JSON_OBJECT) {
            if (!read_key(r, token))
                return false;
            token = dt_tokens_take(&r->tokens);
        }
        if (!read_value(r, token))
            return false;
        token = take_mark(r, ',');
        if (token == closer)
            return close_value(r, type);
        if (token != ',')
            return refuse(r, token, closer == ']' ? "a comma or ]" : "a comma or }");
    }
}
// NOLINTEND(misc-no-recursion)

/* The "name" of the streamed element being read, if it has come by yet. */
static const char *element_name(const reader *r)
{
    if (r->level == 0 || is_between_elements(r))
        return NULL;
    int array_depth = DEPTH_PER_STREAM * r->level;
    const open_container *element = &r->open[array_depth];
    size_t end = r->depth > array_depth + 1 ? element[1].first : r->stack.count;
    for (size_t i = element->first; i < end; i++)
        if (r->stack.items[i].key && strcasecmp(r->stack.items[i].key, "name") == 0)
            return dt_json_string(&r->stack.items[i]);
    return NULL;
}

static void prefix_place(const reader *r)
{
    int field_depth = DEPTH_PER_STREAM * r->level + 1;
    const char *field = r->depth > field_depth ? r->open[field_depth].key : r->key;
    const char *name = element_name(r);
    if (field)
        dt_error_prefix(r->err, "at \"%.200s\"", field);
    for (int level = r->level; level-- > 0; name = NULL) {
        const scope *it = &r->scopes[level];
        if (name)
            dt_error_prefix(r->err, "%s[%zu] '%.200s'", it->stream->key, it->streamed_count, name);
        else
            dt_error_prefix(r->err, "%s[%zu]", it->stream->key, it->streamed_count);
    }
    dt_error_prefix(r->err, "line %" PRId64 ", byte %" PRId64, r->tokens.newline_count + 1,
                    dt_tokens_offset(&r->tokens));
}

static bool read_all(reader *r)
{
    if (!read_value(r, dt_tokens_take_any(&r->tokens)))
        return false;
    int token = dt_tokens_take_any(&r->tokens);
    return token == DT_TOKEN_END || refuse(r, token, "the end of the file");
}

static dt_status read_document(reader *r, const dt_json_stream *stream, dt_arena *arena,
                               dt_json *out)
{
    r->scopes[0] = (scope){.arena = arena, .stream = stream};
    r->scopes[1] = (scope){.arena = &r->elements[0], .stream = stream ? stream->inner : NULL};
    r->scopes[2] = (scope){.arena = &r->elements[1]};
    r->scope = r->scopes;
    r->tokens.err = r->err;

    if (read_all(r) && !r->format)
        *out = r->stack.items[0];
    else if (r->status == DT_ERR_INPUT && r->err && !r->failed_in_element)
        prefix_place(r);
    dt_tokens_free(&r->tokens);
    free(r->stack.items);
    for (size_t k = 0; k < MAX_STREAMS; k++)
        dt_arena_free(&r->elements[k]);
    return r->status;
}

dt_status dt_json_read(dt_input *input, const dt_json_stream *stream, dt_arena *arena, dt_json *out,
                       dt_error *err)
{
    return read_document(&(reader){.tokens.input = input, .err = err}, stream, arena, out);
}

dt_status dt_json_parse(const char *text, size_t length, dt_arena *arena, dt_json *out,
                        dt_error *err)
{
    return read_document(&(reader){.tokens.unread = {text, length}, .err = err}, NULL, arena, out);
}

dt_label dt_json_find_format(dt_input *input)
{
    dt_label format = {""};
    dt_arena arena = {0};
    dt_json unused;
    dt_input_allow_rewind(input);
    (void)read_document(&(reader){.tokens.input = input, .format = &format}, NULL, &arena, &unused);
    dt_input_rewind(input);
    dt_arena_free(&arena);
    return format;
}
