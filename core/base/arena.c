#include "core/base/arena.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Under AddressSanitizer each object is its own block, so that overruns are seen. */
#ifdef DT_SANITIZE
enum { BLOCK_BYTES = 0 };
#else
enum { BLOCK_BYTES = 64 * 1024 };
#endif
enum { ALIGNMENT = 8 };

struct dt_arena_block {
    struct dt_arena_block *older;
    char bytes[];
};

__attribute__((noinline)) static void *take_from_new_block(dt_arena *arena, size_t size,
                                                           size_t padded)
{
    bool shared = padded + 1 <= BLOCK_BYTES / 4;
    struct dt_arena_block *block = malloc(sizeof *block + (shared ? BLOCK_BYTES : size));
    if (!block) {
        arena->failed = true;
        return NULL;
    }
    /* The block being filled stays first in the list. */
    struct dt_arena_block **link = shared || !arena->next ? &arena->blocks : &arena->blocks->older;
    block->older = *link;
    *link = block;
    if (shared) {
        arena->next = block->bytes + padded;
        arena->room = BLOCK_BYTES - padded;
    }
    return block->bytes;
}

static inline void *take(dt_arena *arena, size_t size)
{
    size_t padded = (size + ALIGNMENT - 1) & ~(size_t)(ALIGNMENT - 1);
    void *object = dt_arena_take_short(arena, size, padded);
    return object ? object : take_from_new_block(arena, size, padded);
}

void *dt_arena_array(dt_arena *arena, size_t count, size_t item_size)
{
    size_t size;
    if (__builtin_mul_overflow(count, item_size, &size) || size > SIZE_MAX / 2) {
        arena->failed = true;
        return NULL;
    }
    void *object = take(arena, size);
    return object ? memset(object, 0, size) : NULL;
}

void *dt_arena_copy(dt_arena *arena, const void *bytes, size_t size)
{
    void *object = take(arena, size);
    return object && size ? memcpy(object, bytes, size) : object;
}

char *dt_arena_text(dt_arena *arena, const char *text, size_t length)
{
    char *copy = take(arena, length + 1);
    if (!copy)
        return NULL;
    memcpy(copy, text, length);
    copy[length] = '\0';
    return copy;
}

static void free_blocks(struct dt_arena_block *block)
{
    while (block) {
        struct dt_arena_block *older = block->older;
        free(block);
        block = older;
    }
}

void dt_arena_reset(dt_arena *arena)
{
    if (!arena->next) {
        dt_arena_free(arena);
        return;
    }
    free_blocks(arena->blocks->older);
    arena->blocks->older = NULL;
    arena->next = arena->blocks->bytes;
    arena->room = BLOCK_BYTES;
}

void dt_arena_free(dt_arena *arena)
{
    free_blocks(arena->blocks);
    *arena = (dt_arena){0};
}

void *dt_reserve(void *items, size_t *capacity, size_t count, size_t item_size)
{
    size_t wanted = count + count / 2 + 64;
    void *grown = count < SIZE_MAX / 4 / item_size ? realloc(items, wanted * item_size) : NULL;
    if (grown)
        *capacity = wanted;
    return grown ? grown : items;
}
