/* The network has a vertex for each task whose side is open, and one for each buffer that several
 * of them would free together. The source feeds a vertex with what it saves, a vertex drains to the
 * sink with what it costs, and unlimited arcs lead to what it needs. The flow is Dinic's. */
#include "scheduler/overlap/cut.h"

#include "core/base/number.h"

#include <string.h>

enum { MAX_VISITS_PER_ARC = 64 }; /* which keeps the cost linear */
enum { SOURCE, SINK, FIRST_TASK };
#define UNLIMITED_ARC (INT64_MAX / 2)

/* Arcs come in pairs: the reverse of arc `a` is `a ^ 1`. The first pair stands for no arc. */
typedef struct {
    uint32_t to, next;
    int64_t room;
} arc;

struct dt_network {
    uint32_t vertex_count, arc_count;
    arc *arcs;
    int64_t *costs;                    /* by vertex, as are the rest */
    uint32_t *first_arc, *current_arc; /* the second is where the search for a path goes on */
    uint32_t *levels;                  /* 0 for a vertex that was not reached */
    uint32_t *queue;                   /* also the path */
    int64_t visits_left;
};
typedef struct dt_network network;

dt_cut dt_cut_new(const dt_tasks *tasks, dt_arena *arena)
{
    size_t vertices = FIRST_TASK + (size_t)tasks->count + tasks->buffer_count;
    size_t pairs = vertices + tasks->before.starts[tasks->count] + tasks->uses.starts[tasks->count];
    const network empty = {
        .arcs = DT_NEW(arena, arc, 2 * pairs),
        .costs = DT_NEW(arena, int64_t, vertices),
        .first_arc = DT_NEW(arena, uint32_t, vertices),
        .current_arc = DT_NEW(arena, uint32_t, vertices),
        .levels = DT_NEW(arena, uint32_t, vertices),
        .queue = DT_NEW(arena, uint32_t, vertices),
    };
    return (dt_cut){.tasks = tasks,
                    .sides = DT_NEW(arena, uint8_t, tasks->count),
                    .network = dt_arena_copy(arena, &empty, sizeof empty)};
}

void dt_cut_start(dt_cut *cut, uint32_t pivot)
{
    const dt_tasks *tasks = cut->tasks;
    uint8_t *sides = memset(cut->sides, DT_EITHER_SIDE, tasks->count);
    cut->pivot = pivot;
    sides[pivot] = DT_AFTER_PIVOT;
    for (uint32_t t = pivot; t < tasks->count; t++)
        if (sides[t])
            DT_EACH (later, tasks->after, t)
                sides[*later] = DT_AFTER_PIVOT;
    for (uint32_t t = pivot + 1; t-- > 0;)
        if (sides[t])
            DT_EACH (earlier, tasks->before, t)
                sides[*earlier] = DT_BEFORE_PIVOT;
}

static void add_arc(network *n, uint32_t from, uint32_t to, int64_t room)
{
    n->arcs[n->arc_count] = (arc){to, n->first_arc[from], room};
    n->first_arc[from] = n->arc_count++;
    n->arcs[n->arc_count] = (arc){from, n->first_arc[to], 0};
    n->first_arc[to] = n->arc_count++;
}

/* Returns what the buffer adds if no task with an open side comes before the pivot. */
static int64_t add_buffer(const dt_cut *cut, uint32_t b, int64_t size)
{
    network *n = cut->network;
    const dt_tasks *tasks = cut->tasks;
    const dt_buffer *buffer = &tasks->buffers[b];
    if (dt_lists_length(tasks->users, b) == 0)
        return buffer->is_live_at_start ? size : 0;
    uint32_t maker = tasks->users.items[tasks->users.starts[b]];
    bool is_made =
        buffer->is_live_at_start || maker == cut->pivot || cut->sides[maker] == DT_BEFORE_PIVOT;
    if (!is_made)
        n->costs[FIRST_TASK + maker] += size;
    bool is_held = buffer->is_live_at_end;
    uint32_t open_count = 0;
    uint32_t freer = 0;
    DT_EACH (user, tasks->users, b) {
        is_held |= cut->sides[*user] == DT_AFTER_PIVOT;
        open_count += !cut->sides[*user];
        freer = cut->sides[*user] ? freer : FIRST_TASK + *user;
    }
    if (!is_held && open_count == 0)
        return 0;
    if (!is_held && open_count > 1) {
        freer = n->vertex_count++;
        n->costs[freer] = n->first_arc[freer] = 0;
        DT_EACH (user, tasks->users, b)
            if (!cut->sides[*user])
                add_arc(n, freer, FIRST_TASK + *user, UNLIMITED_ARC);
    }
    if (!is_held)
        n->costs[freer] -= size;
    return is_made ? size : 0;
}

/* Returns the total if every saving could be had at no cost. */
static int64_t build_network(const dt_cut *cut, int64_t scale, const int64_t *prices)
{
    network *n = cut->network;
    const dt_tasks *tasks = cut->tasks;
    n->vertex_count = FIRST_TASK + tasks->count;
    n->arc_count = 2;
    memset(n->costs, 0, n->vertex_count * sizeof *n->costs);
    memset(n->first_arc, 0, n->vertex_count * sizeof *n->first_arc);
    int64_t total = 0;
    for (uint32_t b = 0; b < tasks->buffer_count; b++)
        total += add_buffer(cut, b, tasks->buffers[b].size_bytes * scale);
    for (uint32_t v = FIRST_TASK; v < n->vertex_count; v++) {
        uint32_t t = v - FIRST_TASK;
        if (t < tasks->count) {
            if (cut->sides[t])
                continue;
            n->costs[v] += prices ? prices[t] : 0;
            DT_EACH (earlier, tasks->before, t)
                if (!cut->sides[*earlier])
                    add_arc(n, v, FIRST_TASK + *earlier, UNLIMITED_ARC);
        }
        if (n->costs[v] > 0)
            add_arc(n, v, SINK, n->costs[v]);
        if (n->costs[v] < 0)
            add_arc(n, SOURCE, v, -n->costs[v]);
        total += dt_min(n->costs[v], 0);
    }
    return total;
}

/* Searches breadth first along arcs with more than `spare` room, or against them from the sink. */
static void find_levels(network *n, uint32_t from, int64_t spare)
{
    memset(n->levels, 0, n->vertex_count * sizeof *n->levels);
    n->levels[n->queue[0] = from] = 1;
    for (uint32_t done = 0, count = 1; done < count; done++) {
        uint32_t v = n->queue[done];
        n->current_arc[v] = n->first_arc[v];
        for (uint32_t a = n->first_arc[v]; a; a = n->arcs[a].next, n->visits_left--) {
            uint32_t to = n->arcs[a].to;
            if (!n->levels[to] && n->arcs[a ^ (from == SINK)].room > spare) {
                n->levels[to] = n->levels[v] + 1;
                n->queue[count++] = to;
            }
        }
    }
}

static int64_t fill_path(network *n, uint32_t length)
{
    int64_t flow = INT64_MAX;
    for (uint32_t k = 0; k < length; k++)
        flow = dt_min(flow, n->arcs[n->queue[k]].room);
    for (uint32_t k = 0; k < length; k++) {
        n->arcs[n->queue[k]].room -= flow;
        n->arcs[n->queue[k] ^ 1].room += flow;
    }
    return flow;
}

/* Fills the paths that climb one level at a time. Their last arc may be to the sink from any level,
 * so that one call serves short and long paths alike. */
static int64_t fill_paths(network *n)
{
    int64_t flow = 0;
    for (uint32_t v = SOURCE, length = 0; n->visits_left-- > 0;) {
        const arc *next = &n->arcs[n->current_arc[v]];
        if (v == SINK) {
            flow += fill_path(n, length);
            v = SOURCE;
            length = 0;
        } else if (next->room > 0 && (next->to == SINK || n->levels[next->to] > n->levels[v])) {
            n->queue[length++] = n->current_arc[v];
            v = next->to;
        } else if (n->current_arc[v]) {
            n->current_arc[v] = next->next;
        } else if (length > 0) {
            v = n->arcs[n->queue[--length] ^ 1].to;
            n->current_arc[v] = n->arcs[n->current_arc[v]].next;
        } else {
            break;
        }
    }
    return flow;
}

int64_t dt_cut_least(dt_cut *cut, int64_t scale, const int64_t *prices)
{
    network *n = cut->network;
    int64_t least = build_network(cut, scale, prices);
    n->visits_left = MAX_VISITS_PER_ARC * (int64_t)n->arc_count;
    for (find_levels(n, SOURCE, 0); n->levels[SINK] && n->visits_left > 0;
         find_levels(n, SOURCE, 0))
        least += fill_paths(n);
    return least;
}

bool dt_cut_is_before(const dt_cut *cut, uint32_t task)
{
    return cut->sides[task] ? cut->sides[task] == DT_BEFORE_PIVOT
                            : cut->network->levels[FIRST_TASK + task] > 0;
}

/* A cut's value is the flow plus the room that is left in the arcs which it crosses. */
void dt_cut_fix_sides(dt_cut *cut, int64_t spare)
{
    for (uint32_t from = SOURCE; from <= SINK; from++) {
        find_levels(cut->network, from, spare);
        for (uint32_t t = 0; t < cut->tasks->count; t++)
            if (!cut->sides[t] && cut->network->levels[FIRST_TASK + t])
                cut->sides[t] = from == SOURCE ? DT_BEFORE_PIVOT : DT_AFTER_PIVOT;
    }
}

void dt_cut_apply(const dt_cut *cut, const uint32_t *from, uint32_t *to)
{
    enum { STAYS, IS_NEEDED, MOVES_UP, MOVES_DOWN };
    const dt_tasks *tasks = cut->tasks;
    uint32_t *marks = memset(cut->network->queue, STAYS, tasks->count * sizeof *marks);
    uint32_t block_at = 0;
    uint32_t pivot_at = 0;
    for (uint32_t position = tasks->count; position-- > 0;) {
        uint32_t t = from[position];
        pivot_at = t == cut->pivot ? position + 1 : pivot_at;
        if (pivot_at && marks[t] == IS_NEEDED && !block_at)
            block_at = position + 1;
        bool is_before = dt_cut_is_before(cut, t);
        marks[t] = !is_before ? MOVES_DOWN : pivot_at ? STAYS : MOVES_UP;
        if (marks[t] == MOVES_UP)
            DT_EACH (earlier, tasks->before, t)
                marks[*earlier] = IS_NEEDED;
    }
    const struct {
        uint32_t mark, first, end;
    } parts[] = {{STAYS, 0, block_at},          {MOVES_UP, pivot_at, tasks->count},
                 {STAYS, block_at, pivot_at},   {MOVES_DOWN, pivot_at - 1, pivot_at},
                 {MOVES_DOWN, 0, pivot_at - 1}, {MOVES_DOWN, pivot_at, tasks->count}};
    for (size_t k = 0; k < DT_COUNT(parts); k++)
        for (uint32_t position = parts[k].first; position < parts[k].end; position++)
            if (marks[from[position]] == parts[k].mark)
                *to++ = from[position];
}
