#include "scheduler/overlap/tasks.h"

#include "scheduler/sim/precedence.h"

enum { MAX_IMPLIED_CHECKS = 16 };

typedef struct {
    const dt_simulator *simulator;
    dt_tasks *tasks;
    const uint32_t *start;
    uint32_t last_transfer; /* DT_NONE unless transfers are fixed */
    int64_t *wire_ns;
    dt_link *links;
    dt_lists needs;      /* by node */
    uint32_t *task_of;   /* by node; DT_NONE for inputs and for what only inputs lead to */
    uint32_t *listed_by; /* by task: the last node that listed it, plus one */
    uint32_t *stream_of; /* by group; 0 until it is used */
} task_builder;

static bool is_weightless(const dt_simulator *simulator, uint32_t index)
{
    const dt_graph *graph = simulator->graph;
    const dt_node *node = &graph->nodes[index];
    if (simulator->node_ns[index] > 0 || node->group != DT_NONE || node->awaits != DT_NONE)
        return false;
    DT_EACH (s, simulator->uses, index)
        if (graph->storages[*s].owner == index && graph->storages[*s].size_bytes > 0)
            return false;
    return true;
}

/* The one of `needed` that directly follows all the others, or DT_NONE. */
static uint32_t last_of(const task_builder *builder, uint32_t node, const uint32_t *needed,
                        uint32_t count)
{
    uint32_t last = needed[0];
    for (uint32_t k = 1; k < count; k++)
        last = needed[k] > last ? needed[k] : last;
    uint32_t implied = 1;
    if (count > 1 && dt_lists_length(builder->tasks->before, last) <= MAX_IMPLIED_CHECKS)
        DT_EACH (earlier, builder->tasks->before, last)
            implied += builder->listed_by[*earlier] == node + 1;
    return implied == count ? last : DT_NONE;
}

/* The caller has already written the task's dependencies, behind those of the task before. */
static uint32_t add_task(dt_tasks *tasks, dt_task task, uint32_t needed_count)
{
    tasks->before.starts[tasks->count + 1] = tasks->before.starts[tasks->count] + needed_count;
    tasks->items[tasks->count] = task;
    return tasks->count++;
}

static uint32_t add_transfer(task_builder *builder, uint32_t index, uint32_t needed_count)
{
    const dt_simulator *simulator = builder->simulator;
    dt_tasks *tasks = builder->tasks;
    uint32_t group = simulator->graph->nodes[index].group;
    if (!builder->stream_of[group]) {
        builder->links[tasks->stream_count] = simulator->links[group + 1];
        builder->stream_of[group] = tasks->stream_count++;
    }
    if (builder->wire_ns)
        builder->wire_ns[tasks->count] = simulator->contention.wire_ns[index];
    if (tasks->has_fixed_transfers)
        builder->last_transfer = tasks->count;
    dt_task task = simulator->items[index];
    task.stream = builder->stream_of[group];
    return add_task(tasks, task, needed_count);
}

static uint32_t place_node(task_builder *builder, uint32_t index)
{
    dt_tasks *tasks = builder->tasks;
    uint32_t *needed = tasks->before.items + tasks->before.starts[tasks->count];
    uint32_t count = 0;
    DT_EACH (need, builder->needs, index) {
        uint32_t task = builder->task_of[*need];
        if (task != DT_NONE && builder->listed_by[task] != index + 1) {
            builder->listed_by[task] = index + 1;
            needed[count++] = task;
        }
    }
    if (is_weightless(builder->simulator, index)) {
        uint32_t host = count ? last_of(builder, index, needed, count) : DT_NONE;
        if (count == 0 || host != DT_NONE)
            return host;
    }

    const dt_node *node = &builder->simulator->graph->nodes[index];
    int64_t cost_ns = builder->simulator->node_ns[index];
    if (node->group == DT_NONE) {
        uint32_t awaits = node->awaits == DT_NONE ? DT_NONE : builder->task_of[node->awaits];
        return add_task(tasks, (dt_task){.compute_ns = cost_ns, .awaits = awaits}, count);
    }
    if (builder->last_transfer != DT_NONE &&
        builder->listed_by[builder->last_transfer] != index + 1)
        needed[count++] = builder->last_transfer;
    return add_transfer(builder, index, count);
}

static void place_nodes(task_builder *builder)
{
    const dt_graph *graph = builder->simulator->graph;
    dt_tasks *tasks = builder->tasks;
    for (uint32_t i = 0; i < graph->node_count; i++)
        builder->task_of[i] = DT_NONE;
    for (uint32_t position = 0; position < builder->simulator->order_length; position++)
        builder->task_of[builder->start[position]] = place_node(builder, builder->start[position]);
    /* The step ends when every stream does, as if the missing waits came last. */
    for (uint32_t i = 0; i < graph->node_count; i++) {
        if (graph->nodes[i].group == DT_NONE || graph->nodes[i].is_awaited)
            continue;
        tasks->before.items[tasks->before.starts[tasks->count]] = builder->task_of[i];
        add_task(tasks, (dt_task){.awaits = builder->task_of[i]}, 1);
    }
}

static void list_nodes(const task_builder *builder, dt_arena *arena, dt_arena *scratch)
{
    uint32_t length = builder->simulator->order_length;
    dt_tasks *tasks = builder->tasks;
    uint32_t *task_at = DT_NEW(scratch, uint32_t, length);
    if (scratch->failed)
        return;
    for (uint32_t position = 0; position < length; position++) {
        uint32_t task = builder->task_of[builder->start[position]];
        task_at[position] = task == DT_NONE ? tasks->count : task;
    }
    tasks->nodes = dt_lists_group(arena, task_at, length, tasks->count + 1);
    for (uint32_t k = 0; !arena->failed && k < length; k++)
        tasks->nodes.items[k] = builder->start[tasks->nodes.items[k]];
}

/* Buffers are numbered as storages are. Those that no order can affect get no users. */
static void list_buffers(const dt_simulator *simulator, dt_tasks *tasks, dt_arena *arena,
                         dt_arena *scratch)
{
    const dt_graph *graph = simulator->graph;
    tasks->buffer_count = graph->storage_count;
    tasks->buffers = DT_NEW(arena, dt_buffer, graph->storage_count);
    tasks->uses = (dt_lists){DT_NEW(arena, uint32_t, (size_t)tasks->count + 1),
                             DT_NEW(arena, uint32_t, simulator->uses.starts[graph->node_count])};
    uint32_t *listed_by = DT_NEW(scratch, uint32_t, graph->storage_count);
    if (arena->failed || scratch->failed)
        return;
    uint32_t count = 0;
    for (uint32_t task = 0; task <= tasks->count; task++) {
        DT_EACH (node, tasks->nodes, task) {
            DT_EACH (s, simulator->uses, *node) {
                const dt_storage *storage = &graph->storages[*s];
                bool matters = !storage->is_kept || storage->owner == *node;
                if (matters && storage->size_bytes && listed_by[*s] != task + 1 &&
                    task < tasks->count)
                    tasks->uses.items[count++] = *s;
                listed_by[*s] = task + 1;
            }
        }
        tasks->uses.starts[task + (task < tasks->count)] = count;
    }
    tasks->users = dt_lists_invert(arena, tasks->uses, tasks->count, tasks->buffer_count);
    for (uint32_t s = 0; !arena->failed && s < graph->storage_count; s++) {
        const dt_storage *storage = &graph->storages[s];
        bool is_kept = storage->is_kept || !listed_by[s];
        bool is_gone_before_tasks = !is_kept && dt_lists_length(tasks->users, s) == 0;
        bool is_given = graph->nodes[storage->owner].is_input && !is_gone_before_tasks;
        tasks->buffers[s] =
            (dt_buffer){storage->size_bytes, is_given, is_kept, dt_lists_length(tasks->users, s)};
        tasks->start_bytes += is_given ? storage->size_bytes : 0;
        tasks->end_bytes += is_kept ? storage->size_bytes : 0;
    }
}

static bool build(const dt_simulator *simulator, dt_task_rules rules, dt_arena *arena,
                  dt_arena *scratch, dt_tasks *tasks)
{
    const dt_graph *graph = simulator->graph;
    task_builder builder = {
        .simulator = simulator,
        .tasks = tasks,
        .start = rules.start ? rules.start : simulator->own_order,
        .last_transfer = DT_NONE,
        .needs = dt_precedence_list(simulator, rules.is_cautious, scratch),
    };
    dt_lists stated =
        rules.is_cautious ? dt_precedence_list(simulator, false, scratch) : builder.needs;
    if (scratch->failed)
        return false;
    tasks->is_cautious = builder.needs.starts[graph->node_count] > stated.starts[graph->node_count];
    size_t most_tasks = (size_t)simulator->order_length + graph->collective_count;
    size_t most_edges =
        (size_t)builder.needs.starts[graph->node_count] + 2 * (size_t)graph->collective_count;
    builder.task_of = DT_NEW(scratch, uint32_t, graph->node_count);
    builder.listed_by = DT_NEW(scratch, uint32_t, most_tasks);
    builder.stream_of = DT_NEW(scratch, uint32_t, graph->group_count);
    tasks->links = builder.links = DT_NEW(arena, dt_link, (size_t)graph->group_count + 1);
    if (simulator->contention.wire_ns)
        tasks->contention.wire_ns = builder.wire_ns = DT_NEW(arena, int64_t, most_tasks);
    tasks->items = DT_NEW(arena, dt_task, most_tasks);
    tasks->before =
        (dt_lists){DT_NEW(arena, uint32_t, most_tasks + 1), DT_NEW(arena, uint32_t, most_edges)};
    if (arena->failed || scratch->failed)
        return false;
    tasks->forward_items = tasks->items;
    place_nodes(&builder);
    tasks->after = dt_lists_invert(arena, tasks->before, tasks->count, tasks->count);
    list_nodes(&builder, arena, scratch);
    if (!arena->failed && !scratch->failed)
        list_buffers(simulator, tasks, arena, scratch);
    return !arena->failed && !scratch->failed;
}

dt_status dt_tasks_build(const dt_simulator *simulator, dt_task_rules rules, dt_arena *arena,
                         dt_tasks *out, dt_error *err)
{
    dt_arena scratch = {0};
    dt_tasks tasks = {
        .transfer_count = simulator->graph->collective_count,
        .stream_count = 1,
        .contention.slowdown_millionths = simulator->contention.slowdown_millionths,
        .has_fixed_transfers = rules.fixes_transfers,
    };
    bool built = build(simulator, rules, arena, &scratch, &tasks);
    dt_arena_free(&scratch);
    if (!built)
        return DT_NO_MEMORY(err);
    *out = tasks;
    return DT_OK;
}

dt_status dt_tasks_mirror(const dt_tasks *tasks, dt_arena *arena, dt_tasks *out, dt_error *err)
{
    dt_tasks mirror = *tasks;
    mirror.items = DT_NEW(arena, dt_task, tasks->count);
    mirror.buffers = DT_NEW(arena, dt_buffer, tasks->buffer_count);
    if (arena->failed)
        return DT_NO_MEMORY(err);
    mirror.is_mirror = true;
    mirror.before = tasks->after;
    mirror.after = tasks->before;
    mirror.start_bytes = tasks->end_bytes;
    mirror.end_bytes = tasks->start_bytes;
    for (uint32_t b = 0; b < tasks->buffer_count; b++) {
        const dt_buffer *buffer = &tasks->buffers[b];
        mirror.buffers[b] = (dt_buffer){buffer->size_bytes, buffer->is_live_at_end,
                                        buffer->is_live_at_start, buffer->user_count};
    }
    /* A transfer's first wait starts it in the mirror; further waits only lose a constraint. */
    for (uint32_t t = 0; t < tasks->count; t++) {
        const dt_task *task = &tasks->items[t];
        mirror.items[t] = (dt_task){.compute_ns = task->compute_ns, .awaits = DT_NONE};
        if (task->awaits == DT_NONE || mirror.items[task->awaits].awaits != DT_NONE)
            continue;
        mirror.items[task->awaits].awaits = t;
        mirror.items[t].transfer_ns = tasks->items[task->awaits].transfer_ns;
        mirror.items[t].stream = tasks->items[task->awaits].stream;
    }
    *out = mirror;
    return DT_OK;
}

void dt_tasks_orient(const dt_tasks *tasks, const uint32_t *from, uint32_t *to)
{
    for (uint32_t position = 0; position < tasks->count; position++)
        to[position] = from[dt_tasks_natural(tasks, position)];
}

void dt_tasks_expand(const dt_tasks *tasks, const uint32_t *order, uint32_t *node_order)
{
    DT_EACH (node, tasks->nodes, tasks->count)
        *node_order++ = *node;
    for (uint32_t position = 0; position < tasks->count; position++)
        DT_EACH (node, tasks->nodes, order[position])
            *node_order++ = *node;
}
