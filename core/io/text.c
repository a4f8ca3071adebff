#include "core/io/text.h"

#include <errno.h>
#include <iconv.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { LAST_ASCII = 0x7F, LAST_CODE_POINT = 0x10FFFF };

static inline size_t ascii_length(const char *bytes, size_t length)
{
    size_t at = 0;
    for (uint64_t word; at + sizeof word <= length; at += sizeof word) {
        memcpy(&word, bytes + at, sizeof word);
        if (word & UINT64_C(0x8080808080808080))
            break;
    }
    while (at < length && (unsigned char)bytes[at] <= LAST_ASCII)
        at++;
    return at;
}

/* Returns whether all is valid. `mended` is NULL, or `bytes` again if they may be changed. The
 * conversion to wchar_t is built into the C library, so a static program has it too. */
static bool decode(const char *bytes, size_t length, char *mended, size_t *whole_length)
{
    size_t at = ascii_length(bytes, length);
    *whole_length = length;
    if (at == length)
        return true;
    iconv_t decoder = iconv_open("WCHAR_T", "UTF-8");
    const bool is_open = (intptr_t)decoder != -1;
    bool is_valid = true;
    while (at < length) {
        wchar_t codes[64];
        char *from = (char *)bytes + at, *to = (char *)codes;
        size_t left = length - at, room = sizeof codes;
        if (is_open)
            (void)iconv(decoder, &from, &left, &to, &room);
        /* iconv also takes numbers past the last code point, so stop in front of the first. */
        const wchar_t *code = codes;
        for (; (const char *)code < to && *code <= LAST_CODE_POINT; code++)
            at += 1U + (*code > LAST_ASCII) + (*code > 0x7FF) + (*code > 0xFFFF);
        if (code > codes)
            continue;
        if (room == sizeof codes && errno == EINVAL && at < *whole_length)
            *whole_length = at;
        if (mended)
            mended[at] = '?';
        is_valid = false;
        at++;
    }
    if (is_open)
        (void)iconv_close(decoder);
    return is_valid;
}

bool dt_is_utf8(const char *bytes, size_t length)
{
    return ascii_length(bytes, length) == length || decode(bytes, length, NULL, &length);
}

size_t dt_make_utf8(char *bytes, size_t length)
{
    (void)decode(bytes, length, bytes, &length);
    return length;
}

/* The code of the \uXXXX that `text` starts with, or 0. */
static uint32_t escaped_unit(const char *text, size_t length)
{
    if (length < 6 || text[0] != '\\' || text[1] != 'u')
        return 0;
    char digits[5] = "";
    memcpy(digits, text + 2, 4);
    return strspn(digits, "0123456789abcdefABCDEF") == 4 ? (uint32_t)strtoul(digits, NULL, 16) : 0;
}

static char *put_utf8(char *out, uint32_t code)
{
    static const unsigned char leads[] = {0, 0xC0, 0xE0, 0xF0};
    int trailing = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    *out++ = (char)(leads[trailing] | code >> 6 * trailing);
    while (trailing-- > 0)
        *out++ = (char)(0x80 | (code >> 6 * trailing & 0x3F));
    return out;
}

size_t dt_decode_escape(const char *text, size_t length, char **out)
{
    static const char letters[] = "\"\\/bfnrt";
    static const char meanings[] = "\"\\/\b\f\n\r\t";
    uint32_t unit = escaped_unit(text, length);
    if (unit) {
        uint32_t low = escaped_unit(text + 6, length - 6);
        bool is_pair = (unit & 0xFC00) == 0xD800 && (low & 0xFC00) == 0xDC00;
        *out = put_utf8(*out, is_pair ? 0x10000 + ((unit & 0x3FF) << 10 | (low & 0x3FF)) : unit);
        return is_pair ? 12 : 6;
    }
    const char *letter = length > 1 && text[1] ? strchr(letters, text[1]) : NULL;
    *(*out)++ = (char)(letter ? meanings[letter - letters] : '\\');
    return letter ? 2 : 1;
}
