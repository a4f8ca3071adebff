/* Splits JSON into tokens, for json_read.c. Comments count as spaces.
 *
 * A graph is millions of short tokens, and yajl's parser would be a large part of the time of
 * `dovetail schedule`. So the commonest tokens are found inline, and all others by one call. */
#ifndef DT_CORE_IO_JSON_TOKENS_H
#define DT_CORE_IO_JSON_TOKENS_H

#include "core/io/input.h"

#include <stdint.h>
#include <string.h>

/* A bracket, a comma or a colon is its own character. */
typedef enum {
    DT_TOKEN_END,
    DT_TOKEN_FAULT,    /* text that is no token; `fault` says why */
    DT_TOKEN_NOT_READ, /* the input failed; `status` and `err` say why */
    DT_TOKEN_NULL,
    DT_TOKEN_FALSE,
    DT_TOKEN_TRUE,
    DT_TOKEN_NUMBER,
    DT_TOKEN_STRING,
} dt_token_kind;

/* So many bytes may be read from the start of any token's text. */
enum { DT_TOKEN_PADDING = 32 };

/* It starts zeroed, but for `input` or `unread`, and `err`. */
typedef struct {
    char *at, *end;  /* what is left of the window, which NULs follow */
    dt_chunk text;   /* of the last number or string, without escapes; valid until the next token */
    dt_input *input; /* or NULL, to read `unread` */
    dt_chunk unread;
    char *window;
    size_t capacity;
    int64_t read_bytes, newline_count;
    bool has_begun, is_at_end; /* a token has been taken; the input has no more chunks */
    const char *fault;
    dt_status status;
    dt_error *err;
} dt_tokens;

/* Takes any token. After a fault, `at` is the place to report. */
int dt_tokens_take_any(dt_tokens *tokens);
/* Where `at` is in the input, or how much of it was read if the last token was none. */
int64_t dt_tokens_offset(const dt_tokens *tokens);
void dt_tokens_free(dt_tokens *tokens);

/* Goes to the first quote, backslash, control character or byte beyond ASCII, eight bytes at a
 * time. A subtraction borrows only from such a byte on, so the first mark is a true one. */
static inline char *dt_skip_plain_text(char *at)
{
    const uint64_t ones = UINT64_MAX / 0xFF;
    for (;; at += sizeof(uint64_t)) {
        uint64_t word;
        memcpy(&word, at, sizeof word);
#if __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
        word = __builtin_bswap64(word);
#endif
        uint64_t marks = ((word ^ ones * '"') - ones) | ((word ^ ones * '\\') - ones) |
                         (word - ones * ' ') | word;
        if (marks & ones * 0x80)
            return at + __builtin_ctzll(marks & ones * 0x80) / 8;
    }
}

/* Takes the next token if it is `mark`, and follows at once. */
static inline bool dt_tokens_skip(dt_tokens *tokens, char mark)
{
    if (*tokens->at != mark)
        return false;
    tokens->at++;
    return true;
}

/* dt_tokens_take_any() must have taken the first token. */
__attribute__((always_inline)) static inline int dt_tokens_take(dt_tokens *tokens)
{
    while (*tokens->at == ' ')
        tokens->at++;
    char *first = tokens->at, *at = first + 1;
    if (*first == '"') {
        at = dt_skip_plain_text(at);
        if (*at == '"') {
            tokens->text = (dt_chunk){first + 1, (size_t)(at - first - 1)};
            tokens->at = at + 1;
            return DT_TOKEN_STRING;
        }
    } else if (*first >= '0' && *first <= '9') {
        while (*first != '0' && *at >= '0' && *at <= '9')
            at++;
        if (*at == ',' || *at == ']' || *at == '}') {
            tokens->text = (dt_chunk){first, (size_t)(at - first)};
            tokens->at = at;
            return DT_TOKEN_NUMBER;
        }
    } else if (*first == '[' || *first == '{' || *first == ']' || *first == '}') {
        tokens->at = at;
        return *first;
    }
    return dt_tokens_take_any(tokens);
}

#endif
