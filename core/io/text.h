/* Bytes as text. Paths, arguments and profilers' names may hold any bytes, but what dovetail stores
 * and writes is always UTF-8. */
#ifndef DT_CORE_IO_TEXT_H
#define DT_CORE_IO_TEXT_H

#include <stdbool.h>
#include <stddef.h>

bool dt_is_utf8(const char *bytes, size_t length);
/* Puts '?' in place of each byte that is no part of a character. Returns the length without a last
 * character that is incomplete, which is where a text that was cut short should end. */
size_t dt_make_utf8(char *bytes, size_t length);

/* The bytes of the control character that starts this text, which is not empty; else 0. A terminal
 * may take such a character for a command. */
static inline size_t dt_control_length(const char *bytes, size_t length)
{
    const unsigned char *at = (const unsigned char *)bytes;
    if (at[0] == 0xC2)
        return length > 1 && at[1] >= 0x80 && at[1] < 0xA0 ? 2 : 0;
    return at[0] < ' ' || at[0] == 0x7F;
}

/* Writes the meaning of the JSON escape that `text` starts with to `*out`, and moves that on.
 * Returns the number of bytes read, which is no less. A backslash that starts no escape stands for
 * itself, and so does that of an escaped NUL. */
size_t dt_decode_escape(const char *text, size_t length, char **out);

#endif
