#include "scheduler/overlap/memory_guard.h"

#include "core/base/number.h"

#include <string.h>

/* What a run of remaining tasks does to memory, relative to its start. */
struct dt_memory_change {
    int64_t change_bytes;
    int64_t rise_bytes;
};

/* A buffer's users, as a range of `user_positions`. The last of them has not run yet. */
struct dt_user_span {
    uint32_t first, end;
    bool is_live;
};

void dt_memory_guard_init(dt_memory_guard *guard, const dt_tasks *tasks, dt_arena *arena)
{
    uint32_t leaf_count = 1;
    while (leaf_count < tasks->count)
        leaf_count *= 2;
    *guard = (dt_memory_guard){
        .position = DT_NEW(arena, uint32_t, tasks->count),
        .is_taken = DT_NEW(arena, bool, tasks->count),
        .spans = DT_NEW(arena, struct dt_user_span, tasks->buffer_count),
        .user_positions = DT_NEW(arena, uint32_t, tasks->uses.starts[tasks->count]),
        .profile = DT_NEW(arena, struct dt_memory_change, (size_t)leaf_count * 2),
        .leaf_count = leaf_count,
    };
}

static struct dt_memory_change join(struct dt_memory_change first, struct dt_memory_change second)
{
    return (struct dt_memory_change){
        first.change_bytes + second.change_bytes,
        dt_max(first.rise_bytes, first.change_bytes + second.rise_bytes)};
}

void dt_memory_guard_start(dt_memory_guard *guard, const dt_tasks *tasks, const uint32_t *reference)
{
    guard->tasks = tasks;
    guard->reference = reference;
    guard->front = 0;
    guard->live_bytes = guard->peak_bytes = tasks->start_bytes;
    memset(guard->is_taken, 0, tasks->count * sizeof(bool));
    for (uint32_t b = 0; b < tasks->buffer_count; b++)
        guard->spans[b] = (struct dt_user_span){tasks->users.starts[b], tasks->users.starts[b],
                                                tasks->buffers[b].is_live_at_start};
    struct dt_memory_change *leaves = guard->profile + guard->leaf_count;
    for (uint32_t position = 0; position < tasks->count; position++) {
        guard->position[reference[position]] = position;
        int64_t allocated_bytes = 0;
        int64_t freed_bytes = 0;
        DT_EACH (b, tasks->uses, reference[position]) {
            struct dt_user_span *span = &guard->spans[*b];
            const dt_buffer *buffer = &tasks->buffers[*b];
            allocated_bytes += span->end == span->first && !span->is_live ? buffer->size_bytes : 0;
            guard->user_positions[span->end++] = position;
            bool is_last = span->end == tasks->users.starts[*b + 1] && !buffer->is_live_at_end;
            freed_bytes += is_last ? buffer->size_bytes : 0;
        }
        leaves[position] =
            (struct dt_memory_change){allocated_bytes - freed_bytes, allocated_bytes};
    }
    for (size_t at = guard->leaf_count - 1; at > 0; at--)
        guard->profile[at] = join(guard->profile[2 * at], guard->profile[2 * at + 1]);
}

/* Tree entries that reach before the front are never read, so they are not kept up. */
static void adjust(dt_memory_guard *guard, uint32_t position, int64_t allocated_bytes,
                   int64_t freed_bytes)
{
    size_t at = (size_t)guard->leaf_count + position;
    guard->profile[at].change_bytes += allocated_bytes - freed_bytes;
    guard->profile[at].rise_bytes += allocated_bytes;
    for (uint32_t mask = ~UINT32_C(1); at > 1 && (position & mask) >= guard->front; mask <<= 1) {
        at /= 2;
        guard->profile[at] = join(guard->profile[2 * at], guard->profile[2 * at + 1]);
    }
}

/* The largest tree entry that starts at `position` and stays before `end`, and its width. */
static size_t entry_from(const dt_memory_guard *guard, uint32_t position, uint32_t end,
                         uint32_t *width)
{
    int aligned = __builtin_ctz(position | guard->leaf_count);
    int fitting = 31 - __builtin_clz(end - position);
    int level = aligned < fitting ? aligned : fitting;
    *width = UINT32_C(1) << level;
    return ((size_t)guard->leaf_count + position) >> level;
}

static int64_t rise_before(const dt_memory_guard *guard, uint32_t end)
{
    struct dt_memory_change total = {0, 0};
    for (uint32_t position = guard->front, width; position < end; position += width)
        total = join(total, guard->profile[entry_from(guard, position, end, &width)]);
    return total.rise_bytes;
}

/* The last position before `end` that rises above `free_bytes`. There must be one. */
static uint32_t last_overflow(const dt_memory_guard *guard, uint32_t end, int64_t free_bytes)
{
    const struct dt_memory_change *profile = guard->profile;
    size_t found = guard->leaf_count;
    int64_t found_free_bytes = 0;
    for (uint32_t position = guard->front, width; position < end; position += width) {
        size_t at = entry_from(guard, position, end, &width);
        if (profile[at].rise_bytes > free_bytes) {
            found = at;
            found_free_bytes = free_bytes;
        }
        free_bytes -= profile[at].change_bytes;
    }
    while (found < guard->leaf_count) {
        found *= 2;
        if (profile[found + 1].rise_bytes > found_free_bytes - profile[found].change_bytes)
            found_free_bytes -= profile[found++].change_bytes;
    }
    return (uint32_t)(found - guard->leaf_count);
}

/* Where a span would end without its last remaining user. */
static uint32_t end_without_last(const dt_memory_guard *guard, const struct dt_user_span *span)
{
    uint32_t end = span->end - 1;
    while (end > span->first && guard->is_taken[guard->reference[guard->user_positions[end - 1]]])
        end--;
    return end;
}

typedef struct {
    int64_t allocated_bytes, freed_bytes; /* by the task, if it runs now */
    bool affects_others;                  /* it takes over an allocation or hands on a release */
} effect;

/* Taking a task out of turn can change which task allocates or frees a buffer. With `sign` 1 this
 * makes those changes in the tree, with -1 it undoes them, and with 0 it only reports the
 * effect. */
static inline effect shift(dt_memory_guard *guard, uint32_t task, int64_t sign)
{
    const dt_tasks *tasks = guard->tasks;
    uint32_t position = guard->position[task];
    effect result = {0, 0, false};
    DT_EACH (b, tasks->uses, task) {
        const struct dt_user_span *span = &guard->spans[*b];
        int64_t size_bytes = tasks->buffers[*b].size_bytes;
        if (!span->is_live) {
            result.allocated_bytes += size_bytes;
            uint32_t first = guard->user_positions[span->first];
            result.affects_others |= first != position;
            if (sign && first != position)
                adjust(guard, first, -sign * size_bytes, 0);
        }
        if (guard->user_positions[span->end - 1] != position || tasks->buffers[*b].is_live_at_end)
            continue;
        uint32_t end = end_without_last(guard, span);
        result.freed_bytes += end == span->first ? size_bytes : 0;
        result.affects_others |= end != span->first;
        if (sign && end != span->first)
            adjust(guard, guard->user_positions[end - 1], 0, sign * size_bytes);
    }
    return result;
}

int64_t dt_memory_guard_planned_peak(const dt_memory_guard *guard)
{
    return dt_max(guard->peak_bytes, guard->live_bytes + rise_before(guard, guard->tasks->count));
}

int64_t dt_memory_guard_planned_change(const dt_memory_guard *guard, uint32_t task)
{
    return guard->profile[guard->leaf_count + guard->position[task]].change_bytes;
}

int64_t dt_memory_guard_change(dt_memory_guard *guard, uint32_t task)
{
    effect result = shift(guard, task, 0);
    return result.allocated_bytes - result.freed_bytes;
}

static void commit(dt_memory_guard *guard, uint32_t task, effect result)
{
    const dt_tasks *tasks = guard->tasks;
    uint32_t position = guard->position[task];
    DT_EACH (b, tasks->uses, task) {
        struct dt_user_span *span = &guard->spans[*b];
        span->is_live = true;
        if (guard->user_positions[span->end - 1] == position)
            span->end = end_without_last(guard, span);
    }
    guard->peak_bytes = dt_max(guard->peak_bytes, guard->live_bytes + result.allocated_bytes);
    guard->live_bytes += result.allocated_bytes - result.freed_bytes;
    guard->is_taken[task] = true;
    while (guard->front < tasks->count && guard->is_taken[guard->reference[guard->front]])
        guard->front++;
    struct dt_memory_change leaf = guard->profile[guard->leaf_count + position];
    if (position > guard->front && (leaf.change_bytes || leaf.rise_bytes))
        adjust(guard, position, -leaf.rise_bytes, leaf.change_bytes - leaf.rise_bytes);
}

bool dt_memory_guard_take(dt_memory_guard *guard, uint32_t task, int64_t limit_bytes,
                          uint32_t *blocker)
{
    uint32_t position = guard->position[task];
    if (position == guard->front) {
        struct dt_memory_change leaf = guard->profile[guard->leaf_count + position];
        commit(guard, task, (effect){leaf.rise_bytes, leaf.rise_bytes - leaf.change_bytes, false});
        return true;
    }
    effect result = shift(guard, task, 0);
    if (result.allocated_bytes == 0) {
        if (result.affects_others)
            shift(guard, task, 1);
        commit(guard, task, result);
        return true;
    }
    *blocker = DT_NONE;
    if (guard->live_bytes + result.allocated_bytes > limit_bytes)
        return false;
    if (result.affects_others)
        shift(guard, task, 1);
    int64_t free_bytes =
        limit_bytes - (guard->live_bytes + result.allocated_bytes - result.freed_bytes);
    if (result.allocated_bytes <= result.freed_bytes ||
        rise_before(guard, position) <= free_bytes) {
        commit(guard, task, result);
        return true;
    }
    uint32_t overflow = last_overflow(guard, position, free_bytes);
    while (guard->is_taken[guard->reference[overflow]])
        overflow--; /* the task that left memory this high */
    *blocker = guard->reference[overflow];
    if (result.affects_others)
        shift(guard, task, -1);
    return false;
}
