/* Lists the findings as rows, which the JSON, the terminal and the page all show. */
#include "api/explain/explain.h"
#include "core/base/heap.h"
#include "core/base/statistics.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

const dt_figure_name dt_time_part_names[DT_PART_COUNT] = {
    [DT_PART_COMPUTE] = {"compute_us", "compute"},
    [DT_PART_TRANSFER] = {"transfer_us", "exposed communication"},
    [DT_PART_WAITING] = {"waiting_us", "waiting for a later rank"},
    [DT_PART_COPIES] = {"copies_us", "copies"},
    [DT_PART_LOADER] = {"idle_loader_us", "idle: the data loader"},
    [DT_PART_SYNC] = {"idle_sync_us", "idle: after a synchronisation"},
    [DT_PART_HOST] = {"idle_host_us", "idle: the host's launches"},
    [DT_PART_UNKNOWN] = {"idle_unknown_us", "idle: cause unknown"},
};

dt_step_breakdown dt_breakdown_of(const dt_recorded_step *step)
{
    dt_step_breakdown it = {step->end_ns - step->start_ns,
                            .is_wait_unknown = step->is_wait_unknown};
    memcpy(it.parts_ns, step->parts_ns, sizeof it.parts_ns);
    return it;
}

dt_step_breakdown dt_mean_step(const dt_recorded_rank *ranks, uint32_t count)
{
    double sums_ns[DT_PART_COUNT] = {0}, steps = 0;
    dt_step_breakdown mean = {0};
    for (const dt_recorded_rank *rank = ranks; rank < ranks + count; rank++) {
        for (const dt_recorded_step *it = rank->steps; it < rank->steps + rank->step_count; it++) {
            for (int part = 0; part < DT_PART_COUNT && it->is_counted; part++)
                sums_ns[part] += (double)it->parts_ns[part];
            steps += it->is_counted;
            mean.is_wait_unknown |= it->is_counted && it->is_wait_unknown;
        }
    }
    for (int part = 0; part < DT_PART_COUNT; part++)
        mean.step_ns += mean.parts_ns[part] = dt_nearest(sums_ns[part] / steps);
    mean.is_wait_unknown &= mean.parts_ns[DT_PART_WAITING] == 0;
    return mean;
}

static void add_time(dt_rows *rows, bool is_known, int64_t time_ns)
{
    if (is_known)
        dt_rows_time(rows, time_ns);
    else
        dt_rows_unknown(rows);
}

static void list_steps(dt_explanation *it)
{
    const dt_recorded_job *job = &it->run.job;
    dt_rows *rows = &it->tables[DT_TABLE_STEPS];
    dt_rows_columns(rows, "rank step step_us exposed_communication_us");
    for (int part = 0; part < DT_PART_COUNT; part++)
        dt_rows_columns(rows, dt_time_part_names[part].key);
    dt_rows_columns(rows, "replayed_us in_means");
    const int64_t *replayed_ns = it->replayed_ns[DT_ASSUME_LIKELY];
    size_t count = 0;
    for (const dt_recorded_rank *rank = job->ranks; rank < job->ranks + job->rank_count; rank++) {
        for (const dt_recorded_step *step = rank->steps; step < rank->steps + rank->step_count;
             step++) {
            dt_rows_integer(rows, rank->trace->rank);
            dt_rows_count(rows, step->number);
            dt_rows_time(rows, step->end_ns - step->start_ns);
            dt_rows_time(rows, step->parts_ns[DT_PART_TRANSFER] + step->parts_ns[DT_PART_WAITING]);
            for (int part = 0; part < DT_PART_COUNT; part++)
                add_time(rows, part != DT_PART_WAITING || !step->is_wait_unknown,
                         step->parts_ns[part]);
            add_time(rows, replayed_ns && step < rank->steps + rank->replayed_count,
                     replayed_ns ? replayed_ns[count++] : 0);
            dt_rows_bool(rows, step->is_counted);
        }
    }
}

static void list_what_ifs(dt_explanation *it)
{
    const dt_replayed_change *tried = it->asked_count ? it->asked : it->usual;
    const int64_t measured_ns = it->run.mean.step_ns;
    dt_ranked items[DT_MAX_ASKED_WHAT_IFS];
    dt_heap best = {items, 0};
    for (uint32_t k = 0; k < (it->asked_count ? it->asked_count : DT_TRY_COUNT); k++)
        if (tried[k].name[0])
            dt_heap_push(&best, tried[k].withheld ? INT64_MAX : tried[k].step_ns, k);
    dt_rows *rows = &it->tables[DT_TABLE_WHAT_IFS];
    dt_rows_columns(rows, "change step_us low_us high_us median_step_us gain least_gain most_gain "
                          "withheld");
    while (best.count > 0) {
        const dt_replayed_change *next = it->shown[it->shown_count++] =
            &tried[dt_heap_pop(&best).task];
        const int64_t times_ns[] = {next->step_ns, next->low_ns, next->high_ns, next->median_ns};
        const int64_t steps_ns[] = {next->step_ns, next->high_ns, next->low_ns};
        dt_rows_text(rows, next->name);
        for (size_t k = 0; k < DT_COUNT(times_ns); k++)
            add_time(rows, !next->withheld, times_ns[k]);
        for (size_t k = 0; k < DT_COUNT(steps_ns); k++)
            dt_rows_real(
                rows,
                next->withheld ? NAN : dt_percent(measured_ns - steps_ns[k], measured_ns) / 100, 4);
        dt_rows_text(rows, next->withheld);
    }
}

/* All calls of one collective in one group, over the counted steps of all ranks. */
typedef struct {
    const dt_traced_collective *first;
    double calls, time_ns, exposed_ns, waiting_ns;
    double sized_calls, bytes, bus_bytes, sized_net_ns;
    bool knows_waiting;
} collective_total;

static void add_call(collective_total *sum, const dt_job_trace *trace, const dt_recorded_rank *rank,
                     size_t c)
{
    const dt_traced_collective *call = &rank->trace->collectives.items[c];
    const dt_recorded_collective *own = &rank->collectives[c];
    const int64_t time_ns = dt_traced_ns(&rank->trace->work.items[call->work]);
    sum->calls++;
    sum->time_ns += (double)time_ns;
    sum->exposed_ns += (double)own->exposed_ns;
    sum->waiting_ns += (double)(time_ns - own->net_ns);
    sum->knows_waiting |= own->instance != DT_NONE || own->is_complete;
    if (call->bytes < 0)
        return;
    sum->sized_calls++;
    sum->bytes += (double)call->bytes;
    sum->bus_bytes += dt_bus_bytes(trace, call);
    sum->sized_net_ns += (double)own->solo_ns;
}

static void add_collective_row(dt_explanation *it, const collective_total *sum)
{
    const dt_job_trace *trace = &it->run.job.trace;
    const double steps = it->run.job.counted_steps;
    dt_rows *rows = &it->tables[DT_TABLE_COLLECTIVES];
    if (sum->first->group != DT_NONE)
        dt_rows_text(rows, dt_job_trace_spell(trace, sum->first->group));
    else
        dt_rows_unknown(rows);
    dt_rows_long_text(rows, dt_job_trace_spell(trace, sum->first->name));
    if (sum->first->ranks >= 0)
        dt_rows_count(rows, sum->first->ranks);
    else
        dt_rows_unknown(rows);
    dt_rows_real(rows, sum->calls / steps, 1);
    dt_rows_time(rows, dt_nearest(sum->exposed_ns / steps));
    dt_rows_time(rows, dt_nearest(sum->time_ns / steps));
    add_time(rows, sum->knows_waiting, dt_nearest(sum->waiting_ns / steps));
    if (sum->sized_calls > 0 && sum->sized_net_ns > 0) {
        dt_rows_bytes(rows, dt_nearest(sum->bytes / sum->sized_calls));
        dt_rows_real(rows, sum->bus_bytes / sum->sized_net_ns, 3);
    } else {
        dt_rows_unknown(rows);
        dt_rows_unknown(rows);
    }
}

typedef struct {
    dt_names keys;
    DT_VECTOR(collective_total) sums;
    double pairwise_ns;
} collective_totals;

static bool total_rank(dt_explanation *it, const dt_recorded_rank *rank, collective_totals *all)
{
    for (size_t c = 0; c < rank->trace->collectives.count; c++) {
        const dt_traced_collective *call = &rank->trace->collectives.items[c];
        const dt_recorded_collective *own = &rank->collectives[c];
        if (!dt_is_counted(rank, own->step))
            continue;
        char key[48];
        const int length =
            snprintf(key, sizeof key, "%x %x %" PRId64, call->group, call->name, call->ranks);
        const uint32_t number = dt_names_add(&all->keys, key, (size_t)length);
        if (number == DT_NONE ||
            (number == all->sums.count && !DT_APPEND(all->sums, (collective_total){.first = call})))
            return false;
        add_call(&all->sums.items[number], &it->run.job.trace, rank, c);
        all->pairwise_ns += own->is_pairwise ? (double)own->exposed_ns : 0;
        if (call->bytes < 0)
            dt_notes_add_once(&it->notes, "Some collectives have no recorded size, so a link's "
                                          "speed may bear on all of their time or on none.");
        it->lacks_members |= !own->is_complete;
    }
    return true;
}

static void list_collectives(dt_explanation *it)
{
    const dt_recorded_job *job = &it->run.job;
    dt_rows_columns(
        &it->tables[DT_TABLE_COLLECTIVES],
        "group collective ranks calls exposed_us time_us waiting_us bytes bus_gb_per_s");
    collective_totals all = {0};
    for (uint32_t r = 0; r < job->rank_count && !it->arena.failed; r++)
        it->arena.failed = !total_rank(it, &job->ranks[r], &all);
    it->pairwise_exposed_ns = dt_nearest(all.pairwise_ns / job->counted_steps);
    dt_heap order = {DT_NEW(&it->arena, dt_ranked, all.sums.count), 0};
    for (uint32_t k = 0; order.items && k < all.sums.count; k++)
        dt_heap_push(&order, -dt_nearest(all.sums.items[k].exposed_ns), k);
    while (order.count > 0 && all.sums.items) {
        const collective_total *sum = &all.sums.items[dt_heap_pop(&order).task];
        if (!it->top_collective)
            it->top_collective = dt_job_trace_spell(&job->trace, sum->first->name);
        add_collective_row(it, sum);
    }
    dt_names_free(&all.keys);
    free(all.sums.items);
}

static void list_late_ranks(dt_explanation *it)
{
    static const char *const causes[DT_LATE_CAUSE_COUNT + 1] = {
        "starts late", "computes slower", "has more work", "data loader", "slower host", "unknown"};
    dt_rows *rows = &it->tables[DT_TABLE_LATE_RANKS];
    dt_rows_columns(rows, "rank cause awaited_us later_start_us slower_us more_work_us loader_us "
                          "host_us");
    for (const dt_late_rank *late = it->run.late.items;
         late < it->run.late.items + it->run.late.count; late++) {
        dt_rows_integer(rows, it->run.job.ranks[late->rank].trace->rank);
        dt_rows_text(rows, causes[late->cause]);
        dt_rows_time(rows, late->awaited_ns);
        for (int k = 0; k < DT_LATE_CAUSE_COUNT; k++)
            dt_rows_time(rows, late->excess_ns[k]);
    }
}

void dt_explain_tabulate(dt_explanation *it)
{
    list_steps(it);
    list_what_ifs(it);
    list_collectives(it);
    list_late_ranks(it);
}
