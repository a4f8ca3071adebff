/* Sets the mean steps of two runs against each other: part by part, and operator by operator. */
#include "api/explain/explain.h"
#include "core/base/heap.h"
#include "core/base/statistics.h"

#include <stdlib.h>

enum { MAX_OPERATOR_CHANGES = 10 };

typedef struct {
    double times_ns[2]; /* in a step: before, and after */
    bool is_compute;
} pair;

typedef struct {
    dt_names names;
    DT_VECTOR(pair) pairs;
    bool failed;
} comparison;

static void add_row(dt_rows *rows, const char *name, int64_t before_ns, int64_t after_ns)
{
    dt_rows_long_text(rows, name);
    dt_rows_time(rows, before_ns);
    dt_rows_time(rows, after_ns);
    dt_rows_time(rows, after_ns - before_ns);
}

/* Where either run cannot tell waiting from transferring, both count them as one. */
static void compare_parts(dt_explanation *it)
{
    dt_step_breakdown sides[2] = {it->run.mean, it->after.mean};
    const bool joins_waiting = sides[0].is_wait_unknown || sides[1].is_wait_unknown;
    for (int side = 0; side < 2 && joins_waiting; side++)
        sides[side].parts_ns[DT_PART_TRANSFER] += sides[side].parts_ns[DT_PART_WAITING];
    const int64_t sign = sides[1].step_ns >= sides[0].step_ns ? 1 : -1;
    dt_ranked items[DT_PART_COUNT];
    dt_heap order = {items, 0};
    for (uint32_t part = 0; part < DT_PART_COUNT; part++)
        if (part != DT_PART_WAITING || !joins_waiting)
            dt_heap_push(&order, sign * (sides[0].parts_ns[part] - sides[1].parts_ns[part]), part);
    it->top_part = (dt_time_part)order.items[0].task;
    it->top_part_change_ns = -sign * order.items[0].key;
    dt_rows *rows = &it->tables[DT_TABLE_CHANGES];
    dt_rows_columns(rows, "part before_us after_us change_us");
    while (order.count > 0) {
        const uint32_t part = dt_heap_pop(&order).task;
        add_row(rows, dt_time_part_names[part].label, sides[0].parts_ns[part],
                sides[1].parts_ns[part]);
        it->opposite_part = (dt_time_part)part;
        it->opposite_change_ns = sides[1].parts_ns[part] - sides[0].parts_ns[part];
    }
}

/* A kernel goes by its operator's name if it has one. */
static const char *name_of(const dt_job_trace *trace, const dt_rank_trace *rank,
                           const dt_traced_work *work)
{
    if (work->kind == DT_TRACED_COLLECTIVE)
        return dt_job_trace_spell(trace, rank->collectives.items[work->detail].name);
    const dt_traced_kernel *kernel = &trace->kernels.items[work->detail];
    return dt_job_trace_spell(
        trace, kernel->op == DT_NONE ? kernel->name : trace->operators.items[kernel->op].name);
}

static void add_work(comparison *c, const char *name, const dt_traced_work *work, int side,
                     double steps)
{
    name = name ? name : "unnamed";
    const uint32_t number = dt_names_add(&c->names, name, strlen(name));
    c->failed |= number == DT_NONE || (number == c->pairs.count && !DT_APPEND(c->pairs, (pair){0}));
    if (c->failed)
        return;
    c->pairs.items[number].times_ns[side] += (double)dt_traced_ns(work) / steps;
    c->pairs.items[number].is_compute |= work->kind == DT_TRACED_COMPUTE;
}

static void add_run(comparison *c, const dt_recorded_job *job, int side)
{
    for (const dt_recorded_rank *rank = job->ranks; rank < job->ranks + job->rank_count; rank++) {
        for (uint32_t k = 0; k < rank->step_count; k++) {
            const dt_recorded_step *step = &rank->steps[k];
            for (uint32_t i = dt_step_work(rank, k); i < step->work_end && step->is_counted; i++) {
                const dt_traced_work *work = &rank->trace->work.items[i];
                if (work->end_ns > rank->steps[0].start_ns)
                    add_work(c, name_of(&job->trace, rank->trace, work), work, side,
                             job->counted_steps);
            }
        }
    }
}

static void compare_operators(dt_explanation *it)
{
    comparison c = {0};
    add_run(&c, &it->run.job, 0);
    add_run(&c, &it->after.job, 1);
    dt_heap order = {DT_NEW(&it->arena, dt_ranked, c.pairs.count), 0};
    it->arena.failed |= c.failed;
    for (uint32_t k = 0; k < c.pairs.count && !it->arena.failed; k++) {
        const double *times_ns = c.pairs.items[k].times_ns;
        const int64_t change_ns = dt_nearest(times_ns[1] - times_ns[0]);
        if (change_ns)
            dt_heap_push(&order, -llabs(change_ns), k);
    }
    dt_rows *rows = &it->tables[DT_TABLE_OPERATOR_CHANGES];
    dt_rows_columns(rows, "operator before_us after_us change_us");
    for (int k = 0; k < MAX_OPERATOR_CHANGES && order.count > 0 && c.pairs.items; k++) {
        const uint32_t next = dt_heap_pop(&order).task;
        const pair *times = &c.pairs.items[next];
        const char *name = c.names.texts[next];
        add_row(rows, name, dt_nearest(times->times_ns[0]), dt_nearest(times->times_ns[1]));
        if (!it->top_change && times->is_compute &&
            (times->times_ns[1] > times->times_ns[0]) == (it->top_part_change_ns > 0))
            it->top_change = dt_arena_text(&it->arena, name, strlen(name));
    }
    dt_names_free(&c.names);
    free(c.pairs.items);
}

void dt_explain_compare(dt_explanation *it)
{
    compare_parts(it);
    compare_operators(it);
}
