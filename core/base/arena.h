/* Memory. An arena holds many objects that are freed together; a vector is an array that grows. */
#ifndef DT_CORE_BASE_ARENA_H
#define DT_CORE_BASE_ARENA_H

#include <stdbool.h>
#include <stddef.h>

/* Starts zeroed. `failed` stays set, so a run of allocations needs one check at its end. */
typedef struct {
    struct dt_arena_block *blocks;
    char *next;
    size_t room;
    bool failed;
} dt_arena;

/* Returns zeroed memory, aligned for 64-bit values. NULL means failure, even if `count` is 0. */
void *dt_arena_array(dt_arena *arena, size_t count, size_t item_size);
#define DT_NEW(arena, type, count) ((type *)dt_arena_array((arena), (count), sizeof(type)))

void *dt_arena_copy(dt_arena *arena, const void *bytes, size_t size);
/* A copy of `length` bytes with a terminating NUL. */
char *dt_arena_text(dt_arena *arena, const char *text, size_t length);

/* Takes `size` bytes, not zeroed, without a call. Until the next object is taken, `room` bytes may
 * be written there, which is a multiple of 8 and at least `size`. Returns NULL, which is no
 * failure, if the current block lacks that room. */
static inline void *dt_arena_take_short(dt_arena *arena, size_t size, size_t room)
{
    if (room >= arena->room)
        return NULL;
    void *object = arena->next;
    size_t padded = (size + 7) & ~(size_t)7;
    arena->next += padded;
    arena->room -= padded;
    return object;
}

/* Forgets every object but keeps a block for the next ones. */
void dt_arena_reset(dt_arena *arena);
void dt_arena_free(dt_arena *arena);

/* A growable array. It starts zeroed, and its owner calls free() on `items`. */
#define DT_VECTOR(type)                                                                            \
    struct {                                                                                       \
        type *items; /* NOLINT(bugprone-macro-parentheses) */                                      \
        size_t count, capacity;                                                                    \
    }

/* These two are false when out of memory, and then change nothing. They evaluate all arguments but
 * the item more than once. The first makes room for `count` items in any malloc'ed array. */
#define DT_RESERVE(items, capacity, count)                                                         \
    (((items) && (size_t)(count) <= (capacity)) ||                                                 \
     ((items) = dt_reserve((items), &(capacity), (count), sizeof *(items)),                        \
      (items) && (size_t)(count) <= (capacity)))
#define DT_APPEND(vector, ...)                                                                     \
    (DT_RESERVE((vector).items, (vector).capacity, (vector).count + 1) &&                          \
     ((vector).items[(vector).count++] = (__VA_ARGS__), true))
/* For DT_RESERVE. Returns `items` as it is if memory runs out. */
void *dt_reserve(void *items, size_t *capacity, size_t count, size_t item_size);

#endif
