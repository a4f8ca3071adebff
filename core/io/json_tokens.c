/* A token that runs into the window's end is looked at afresh once more text has been added. */
#include "core/io/json_tokens.h"

#include "core/base/arena.h"
#include "core/io/text.h"

#include <stdlib.h>

enum { MAX_TOKEN_MIB = 4 };

/* Besides the tokens, the functions below return these. */
enum { UNFINISHED = -1, COMMENT = -2 };

static int fail(dt_tokens *tokens, char *at, const char *fault)
{
    tokens->at = at;
    tokens->fault = fault;
    return DT_TOKEN_FAULT;
}

/* For a byte that does not belong at `at`, which may be the NUL at the window's end. */
static int refuse(dt_tokens *tokens, char *at, const char *fault)
{
    return at == tokens->end ? UNFINISHED : fail(tokens, at, fault);
}

static int finish(dt_tokens *tokens, char *end, int token)
{
    tokens->text = (dt_chunk){tokens->at, (size_t)(end - tokens->at)};
    tokens->at = end;
    return token;
}

static int take_word(dt_tokens *tokens, const char *word, int token)
{
    char *at = tokens->at;
    for (; *word; word++, at++)
        if (*at != *word)
            return refuse(tokens, at, "the only words without quotes are true, false and null");
    return finish(tokens, at, token);
}

static bool skip_digits(char **at)
{
    const char *first = *at;
    while (**at >= '0' && **at <= '9')
        ++*at;
    return *at > first;
}

static int take_number(dt_tokens *tokens)
{
    char *at = tokens->at + (*tokens->at == '-');
    if (*at == '0')
        at++;
    else if (!skip_digits(&at))
        return refuse(tokens, at, "a digit should follow the minus sign");
    if (*at == '.') {
        at++;
        if (!skip_digits(&at))
            return refuse(tokens, at, "a digit should follow the decimal point");
    }
    if (*at == 'e' || *at == 'E') {
        at += at[1] == '+' || at[1] == '-' ? 2 : 1;
        if (!skip_digits(&at))
            return refuse(tokens, at, "a digit should follow the exponent's e");
    }
    /* A number at the end of the input may be cut off, unless it is the whole document. */
    bool may_go_on = at == tokens->end && (!tokens->is_at_end || tokens->has_begun);
    return may_go_on ? UNFINISHED : finish(tokens, at, DT_TOKEN_NUMBER);
}

static int skip_comment(dt_tokens *tokens)
{
    char *at = tokens->at + 1;
    if (*at != '/' && *at != '*')
        return at == tokens->end ? UNFINISHED
                                 : fail(tokens, at + 1, "a comment starts with // or /*");
    const bool is_block = *at == '*';
    int64_t newline_count = 0;
    for (at++; at < tokens->end; at++) {
        newline_count += *at == '\n';
        if (is_block ? at[0] == '*' && at[1] == '/' : *at == '\n') {
            tokens->newline_count += newline_count;
            return finish(tokens, at + 1 + is_block, COMMENT);
        }
    }
    return UNFINISHED;
}

/* Moves `*at` past an escape, or returns why it cannot. */
static const char *skip_escape(char **at)
{
    const char letter = *++*at;
    if (!letter || !strchr("\"\\/bfnrtu", letter))
        return "a backslash in a string should be doubled";
    ++*at;
    for (int digits = letter == 'u' ? 4 : 0; digits > 0; digits--, ++*at)
        if (!**at || !strchr("0123456789abcdefABCDEF", **at))
            return "four hexadecimal digits should follow \\u";
    return NULL;
}

/* Checks only the form of the bytes. Those who keep a text check its characters, with text.h. */
static bool skip_character(char **at)
{
    const unsigned lead = (unsigned char)**at;
    if (lead < 0xC0 || lead >= 0xF8)
        return false;
    for (int trailing = 1 + (lead >= 0xE0) + (lead >= 0xF0); trailing > 0; trailing--)
        if (((unsigned char)*++*at & 0xC0) != 0x80)
            return false;
    ++*at;
    return true;
}

/* In place. The first half of a surrogate pair becomes a question mark if it is alone. */
static size_t unescape(char *text, size_t length)
{
    char *out = text;
    for (size_t at = 0; at < length;) {
        char *start = out;
        if (text[at] != '\\') {
            *out++ = text[at++];
        } else if (strncmp(text + at, "\\u0000", strlen("\\u0000")) == 0) {
            *out++ = '\0';
            at += strlen("\\u0000");
        } else {
            at += dt_decode_escape(text + at, length - at, &out);
            if ((unsigned char)start[0] == 0xED && ((unsigned char)start[1] & 0xF0) == 0xA0) {
                *start = '?';
                out = start + 1;
            }
        }
    }
    return (size_t)(out - text);
}

static int take_string(dt_tokens *tokens)
{
    char *first = tokens->at + 1, *at = first;
    while (*(at = dt_skip_plain_text(at)) != '"') {
        if (*at == '\\') {
            const char *fault = skip_escape(&at);
            if (fault)
                return refuse(tokens, at, fault);
        } else if ((unsigned char)*at < ' ') {
            return refuse(tokens, at, "a string holds a line break or another control character");
        } else if (!skip_character(&at)) {
            return at == tokens->end ? UNFINISHED : fail(tokens, at + 1, "a string is not UTF-8");
        }
    }
    tokens->text = (dt_chunk){first, unescape(first, (size_t)(at - first))};
    tokens->at = at + 1;
    return DT_TOKEN_STRING;
}

static int take_from_window(dt_tokens *tokens)
{
    char *at = tokens->at;
    for (; *at == ' ' || (*at >= '\t' && *at <= '\r'); at++)
        tokens->newline_count += *at == '\n';
    tokens->at = at;
    switch (*at) {
    case '{':
    case '}':
    case '[':
    case ']':
    case ',':
    case ':':
        return finish(tokens, at + 1, *at);
    case '"':
        return take_string(tokens);
    case 'n':
        return take_word(tokens, "null", DT_TOKEN_NULL);
    case 'f':
        return take_word(tokens, "false", DT_TOKEN_FALSE);
    case 't':
        return take_word(tokens, "true", DT_TOKEN_TRUE);
    case '/':
        return skip_comment(tokens);
    default:
        if (*at == '-' || (*at >= '0' && *at <= '9'))
            return take_number(tokens);
        return at == tokens->end
                   ? UNFINISHED
                   : fail(tokens, at + 1, "JSON has no such character outside quotes");
    }
}

/* Drops what has been taken, and adds the input's next chunk. */
static dt_status refill(dt_tokens *tokens, size_t *added)
{
    dt_chunk chunk = tokens->unread;
    tokens->unread.length = 0;
    if (tokens->input)
        DT_TRY(dt_input_next(tokens->input, &chunk, tokens->err));
    tokens->read_bytes += (int64_t)chunk.length;
    tokens->is_at_end = chunk.length == 0;
    size_t kept = 0;
    if (tokens->window) {
        kept = (size_t)(tokens->end - tokens->at);
        memmove(tokens->window, tokens->at, kept);
    }
    *added = chunk.length;
    if (!DT_RESERVE(tokens->window, tokens->capacity, kept + chunk.length + DT_TOKEN_PADDING))
        return DT_NO_MEMORY(tokens->err);
    if (chunk.length)
        memcpy(tokens->window + kept, chunk.bytes, chunk.length);
    tokens->at = tokens->window;
    tokens->end = tokens->window + kept + chunk.length;
    memset(tokens->end, 0, DT_TOKEN_PADDING);
    return DT_OK;
}

/* A comment or a string that the input leaves open counts as its end. */
static int reach_end(dt_tokens *tokens)
{
    const char *at = tokens->at;
    bool is_end = at == tokens->end || *at == '"' || (*at == '/' && at[1]);
    for (; tokens->at < tokens->end; tokens->at++)
        tokens->newline_count += *tokens->at == '\n';
    return is_end ? DT_TOKEN_END : fail(tokens, tokens->end, "the text is cut off");
}

int dt_tokens_take_any(dt_tokens *tokens)
{
    for (size_t awaited_bytes = 0, added = 0;; awaited_bytes += added) {
        int token = tokens->window ? take_from_window(tokens) : UNFINISHED;
        added = 0;
        if (token >= 0) {
            tokens->has_begun = true;
            return token;
        }
        if (token == COMMENT)
            continue;
        if (tokens->is_at_end)
            return reach_end(tokens);
        if (tokens->input && awaited_bytes > (size_t)MAX_TOKEN_MIB << 20)
            tokens->status = DT_BAD_INPUT(
                tokens->err, "a value or a gap is longer than the limit of %d MiB", MAX_TOKEN_MIB);
        else
            tokens->status = refill(tokens, &added);
        if (tokens->status != DT_OK) {
            tokens->at = tokens->end;
            return DT_TOKEN_NOT_READ;
        }
    }
}

int64_t dt_tokens_offset(const dt_tokens *tokens)
{
    return tokens->read_bytes - (tokens->window ? tokens->end - tokens->at : 0);
}

void dt_tokens_free(dt_tokens *tokens)
{
    free(tokens->window);
}
