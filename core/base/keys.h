/* Numbers as a key for dt_names, whose texts may hold no NUL. */
#ifndef DT_CORE_BASE_KEYS_H
#define DT_CORE_BASE_KEYS_H

#include <stddef.h>
#include <stdint.h>

enum { DT_KEY_BYTES_PER_NUMBER = 11 };

/* Returns the key's length. Six bits go in each byte, and the other two tell whether more follow.
 */
static inline size_t dt_spell_numbers(const int64_t *numbers, size_t count, char *key)
{
    size_t length = 0;
    for (size_t k = 0; k < count; k++) {
        uint64_t number = (uint64_t)numbers[k];
        for (; number >= 64; number >>= 6)
            key[length++] = (char)(128 | (number & 63));
        key[length++] = (char)(64 | number);
    }
    return length;
}

#endif
