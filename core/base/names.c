#include "core/base/names.h"

#include <stdlib.h>
#include <string.h>

struct dt_name_slot {
    uint32_t hash;
    uint32_t number_plus_one; /* 0 marks an empty slot */
};

static inline uint32_t hash_text(const char *text, size_t length)
{
    const uint64_t golden_ratio = 0x9E3779B97F4A7C15U;
    uint64_t hash = length;
    for (; length >= 8; text += 8, length -= 8) {
        uint64_t word;
        memcpy(&word, text, 8);
        hash = (hash ^ word) * golden_ratio;
        hash ^= hash >> 32;
    }
    /* What is left is read as two pieces that may overlap. */
    uint64_t rest = 0;
    if (length >= 4) {
        uint32_t front, back;
        memcpy(&front, text, 4);
        memcpy(&back, text + length - 4, 4);
        rest = (uint64_t)front << 32 | back;
    }
    for (size_t i = 0; length < 4 && i < length; i++)
        rest = rest << 8 | (unsigned char)text[i];
    return (uint32_t)(((hash ^ rest) * golden_ratio) >> 32);
}

/* The slot that holds the name, or the empty one where it belongs. */
static inline struct dt_name_slot *probe(const dt_names *names, const char *text, size_t length,
                                         uint32_t hash)
{
    for (uint32_t at = hash;; at++) {
        struct dt_name_slot *slot = &names->slots[at & names->slot_mask];
        if (!slot->number_plus_one)
            return slot;
        if (slot->hash != hash)
            continue;
        const char *held = names->texts[slot->number_plus_one - 1];
        if (strncmp(held, text, length) == 0 && held[length] == '\0')
            return slot;
    }
}

static bool grow_slots(dt_names *names)
{
    uint32_t mask = names->slots ? names->slot_mask * 2 + 1 : 255;
    struct dt_name_slot *slots = calloc((size_t)mask + 1, sizeof *slots);
    if (!slots)
        return false;
    for (uint32_t old = 0; names->slots && old <= names->slot_mask; old++) {
        if (!names->slots[old].number_plus_one)
            continue;
        uint32_t at = names->slots[old].hash;
        while (slots[at & mask].number_plus_one)
            at++;
        slots[at & mask] = names->slots[old];
    }
    free(names->slots);
    names->slots = slots;
    names->slot_mask = mask;
    return true;
}

uint32_t dt_names_add(dt_names *names, const char *text, size_t length)
{
    if (names->count >= names->slot_mask / 2 && !grow_slots(names))
        return DT_NONE;
    uint32_t hash = hash_text(text, length);
    struct dt_name_slot *slot = probe(names, text, length, hash);
    if (slot->number_plus_one)
        return slot->number_plus_one - 1;

    if (!DT_RESERVE(names->texts, names->text_capacity, names->count + 1))
        return DT_NONE;
    names->texts[names->count] = dt_arena_text(&names->arena, text, length);
    if (!names->texts[names->count])
        return DT_NONE;
    *slot = (struct dt_name_slot){hash, ++names->count};
    return names->count - 1;
}

uint32_t dt_names_find(const dt_names *names, const char *text, size_t length)
{
    if (!names->slots)
        return DT_NONE;
    const struct dt_name_slot *slot = probe(names, text, length, hash_text(text, length));
    return slot->number_plus_one ? slot->number_plus_one - 1 : DT_NONE;
}

void dt_names_free(dt_names *names)
{
    free(names->texts);
    free(names->slots);
    dt_arena_free(&names->arena);
    *names = (dt_names){0};
}
