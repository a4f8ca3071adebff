#include "scheduler/ranks/cross_rank_bound.h"

#include "core/base/number.h"
#include "scheduler/overlap/jackson.h"

typedef struct {
    int64_t *head_ns, *tail_ns; /* by node: before and after its turn on the compute stream */
    uint32_t visited;
} class_paths;

typedef struct {
    int64_t head_ns, transfer_ns, tail_ns;
    uint32_t arrivals;
} instance_paths;

typedef struct {
    const dt_rank_classes *classes;
    class_paths *paths;
    instance_paths *instances;
    dt_place *visits; /* each comes after all that it depends on, on any rank class */
    size_t visit_count;
} path_finder;

/* False if the node waits for an instance that some rank class has not reached. */
static bool find_head(path_finder *r, dt_place at)
{
    const dt_rank_class *rank_class = &r->classes->items[at.rank];
    const dt_task *items = rank_class->model->simulator.items;
    const dt_node *node = &rank_class->model->simulator.graph->nodes[at.node];
    int64_t *head_ns = r->paths[at.rank].head_ns;
    if (node->awaits != DT_NONE) {
        uint32_t m = rank_class->instance_of[node->awaits];
        if (r->instances[m].arrivals < r->classes->member_counts[m])
            return false;
        head_ns[at.node] = r->instances[m].head_ns + r->instances[m].transfer_ns;
    }
    for (const uint32_t *need = node->needs; need < node->needs + node->need_count; need++)
        head_ns[at.node] = dt_max(head_ns[at.node], head_ns[*need] + items[*need].compute_ns);
    if (node->group != DT_NONE) {
        instance_paths *instance = &r->instances[rank_class->instance_of[at.node]];
        instance->head_ns = dt_max(instance->head_ns, head_ns[at.node]);
        instance->transfer_ns = dt_max(instance->transfer_ns, items[at.node].transfer_ns);
        instance->arrivals++;
    }
    return true;
}

static void find_heads(path_finder *r, uint32_t *const *orders)
{
    for (size_t before = SIZE_MAX; before != r->visit_count;) {
        before = r->visit_count;
        for (uint32_t c = 0; c < r->classes->count; c++) {
            uint32_t length = dt_class_simulator(r->classes, c)->order_length;
            uint32_t *next = &r->paths[c].visited;
            while (*next < length && find_head(r, (dt_place){c, orders[c][*next]}))
                r->visits[r->visit_count++] = (dt_place){c, orders[c][(*next)++]};
        }
    }
}

static const dt_repetition *repetition_of(const dt_rank_classes *classes, uint32_t c)
{
    return dt_job_repetition(classes->job, classes->items[c].rank);
}

/* A node that runs once follows only the last copy of one that repeats, unless that accumulates. */
static bool follows_all_copies(const dt_repetition *it, uint32_t node, uint32_t need)
{
    return !it || it->kinds[node] != DT_RUNS_ONCE || it->kinds[need] != DT_REPEATS;
}

static void pass_tail_back(path_finder *r, dt_place at)
{
    const dt_rank_class *rank_class = &r->classes->items[at.rank];
    const dt_node *node = &rank_class->model->simulator.graph->nodes[at.node];
    int64_t *tail_ns = r->paths[at.rank].tail_ns;
    if (node->group != DT_NONE) {
        const instance_paths *instance = &r->instances[rank_class->instance_of[at.node]];
        tail_ns[at.node] = dt_max(tail_ns[at.node], instance->transfer_ns + instance->tail_ns);
    }
    int64_t rest_ns = rank_class->model->simulator.items[at.node].compute_ns + tail_ns[at.node];
    if (node->awaits != DT_NONE) {
        instance_paths *instance = &r->instances[rank_class->instance_of[node->awaits]];
        instance->tail_ns = dt_max(instance->tail_ns, rest_ns);
    }
    for (const uint32_t *need = node->needs; need < node->needs + node->need_count; need++)
        if (follows_all_copies(repetition_of(r->classes, at.rank), at.node, *need))
            tail_ns[*need] = dt_max(tail_ns[*need], rest_ns);
}

/* Jackson's rule on one stream. All the copies of a template's node have its head and its tail. */
static int64_t bound_stream(const path_finder *r, uint32_t c, uint32_t stream, dt_jackson *jackson)
{
    const dt_simulator *simulator = dt_class_simulator(r->classes, c);
    for (uint32_t i = 0; i < simulator->graph->node_count; i++) {
        const dt_task *task = &simulator->items[i];
        int64_t count = dt_copy_count(repetition_of(r->classes, c), i);
        const instance_paths *instance = &r->instances[r->classes->items[c].instance_of[i]];
        if (stream == 0)
            dt_jackson_add(jackson, r->paths[c].head_ns[i], task->compute_ns * count,
                           r->paths[c].tail_ns[i]);
        else if (task->stream == stream)
            dt_jackson_add(jackson, instance->head_ns, task->transfer_ns * count,
                           instance->tail_ns);
    }
    return dt_jackson_run(jackson);
}

static dt_status bound(const dt_rank_classes *classes, uint32_t *const *orders, dt_arena *arena,
                       int64_t *bound_ns, dt_error *err)
{
    path_finder r = {.classes = classes,
                     .paths = DT_NEW(arena, class_paths, classes->count),
                     .instances = DT_NEW(arena, instance_paths, classes->instance_count)};
    size_t all_nodes = 0;
    uint32_t most_nodes = 0;
    for (uint32_t c = 0; r.paths && c < classes->count; c++) {
        uint32_t count = dt_class_simulator(classes, c)->graph->node_count;
        r.paths[c].head_ns = DT_NEW(arena, int64_t, count);
        r.paths[c].tail_ns = DT_NEW(arena, int64_t, count);
        all_nodes += count;
        most_nodes = count > most_nodes ? count : most_nodes;
    }
    r.visits = DT_NEW(arena, dt_place, all_nodes);
    dt_jackson jackson = dt_jackson_new(most_nodes, arena);
    if (!r.paths || arena->failed)
        return DT_NO_MEMORY(err);

    find_heads(&r, orders);
    while (r.visit_count)
        pass_tail_back(&r, r.visits[--r.visit_count]);
    for (uint32_t c = 0; c < classes->count; c++) {
        /* An ordinary rank's own bound has covered its groups' streams. */
        uint32_t last =
            repetition_of(classes, c) ? dt_class_simulator(classes, c)->graph->group_count : 0;
        for (uint32_t stream = 0; stream <= last; stream++)
            *bound_ns = dt_max(*bound_ns, bound_stream(&r, c, stream, &jackson));
    }
    for (const instance_paths *it = r.instances; it < r.instances + classes->instance_count; it++)
        *bound_ns = dt_max(*bound_ns, it->head_ns + it->transfer_ns + it->tail_ns);
    return DT_OK;
}

dt_status dt_cross_rank_bound(const dt_rank_classes *classes, uint32_t *const *orders,
                              int64_t *bound_ns, dt_error *err)
{
    if (classes->count == 1 && !repetition_of(classes, 0)) /* its own bound is at least as high */
        return DT_OK;
    dt_arena arena = {0};
    dt_status status = bound(classes, orders, &arena, bound_ns, err);
    dt_arena_free(&arena);
    return status;
}
