/* The figures of the ranks that share one timeline. */
#include "api/report/report.h"

#include "api/report/tally.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>

enum { COLLECTIVES_LISTED = 100, TENSORS_LISTED = 8, OPERATORS_LISTED = 8 };

typedef struct {
    int64_t exposed_ns;
    const dt_stall *longest;
} exposure;

typedef struct {
    const dt_report *report;
    uint32_t rank_class;
    const dt_graph *graph;
    const dt_timeline *timeline;
    exposure *exposures; /* by node */
    dt_writer *writer;
    dt_arena scratch;
} rank_class_writer;

static int64_t length_ns(const dt_stall *stall)
{
    return stall ? stall->end_ns - stall->start_ns : 0;
}

static void write_ranks(const rank_class_writer *w)
{
    const dt_rank_classes *rank_classes = &w->report->analysis.rank_classes;
    char ranks[64];
    uint32_t width = dt_job_width(rank_classes->job);
    uint32_t first = rank_classes->items[w->rank_class].rank * width;
    if (width > 1)
        (void)snprintf(ranks, sizeof ranks, "%" PRIu32 "-%" PRIu32, first, first + width - 1);
    else
        dt_job_list_ranks(rank_classes->class_of,
                          rank_classes->job ? rank_classes->job->rank_count : 1, w->rank_class,
                          ranks, sizeof ranks);
    dt_write_string(w->writer, "ranks", ranks);
    int64_t depth = 0;
    if (rank_classes->job &&
        dt_json_integer(dt_json_get(dt_report_step(w->report), "pipeline_ranks"), &depth) &&
        depth > 0 && rank_classes->job->rank_count % depth == 0)
        dt_write_integer(w->writer, "pipeline_rank",
                         rank_classes->items[w->rank_class].rank /
                             (rank_classes->job->rank_count / depth));
    dt_write_integer(w->writer, "nodes", w->graph->node_count);
    dt_write_integer(w->writer, "collectives", w->graph->collective_count);
    dt_write_limit(w->writer, "memory_limit_bytes",
                   dt_class_plan(w->report->analysis.plan, w->rank_class)->limit_bytes);
}

/* The three times add up to the job's step. */
static void write_simulation(const rank_class_writer *w, const char *key,
                             const dt_simulation *simulation, dt_stalls stalls, int64_t job_step_ns)
{
    dt_score score = simulation->timelines[w->rank_class].score;
    int64_t for_peers_ns = 0;
    for (uint32_t k = 0; k < stalls.count; k++)
        for_peers_ns += stalls.items[k].reason == DT_STALL_PEERS ? length_ns(&stalls.items[k]) : 0;
    dt_write_object(w->writer, key);
    dt_write_us(w->writer, "compute_us", score.step_ns - score.exposed_ns);
    dt_write_us(w->writer, "communication_us", score.exposed_ns - for_peers_ns);
    dt_write_us(w->writer, "other_ranks_us", for_peers_ns + job_step_ns - score.step_ns);
    dt_write_integer(w->writer, "peak_bytes", score.peak_bytes);
    dt_write_object_end(w->writer);
}

static void write_groups(rank_class_writer *w)
{
    struct load {
        int64_t count, cost_ns, exposed_ns;
    } *loads = DT_NEW(&w->scratch, struct load, w->graph->group_count);
    for (uint32_t i = 0; loads && i < w->graph->node_count; i++) {
        if (w->graph->nodes[i].group == DT_NONE)
            continue;
        struct load *load = &loads[w->graph->nodes[i].group];
        load->count++;
        load->cost_ns += dt_report_costs(w->report, w->rank_class)->node_ns[i];
        load->exposed_ns += w->exposures[i].exposed_ns;
    }
    dt_write_array(w->writer, "groups");
    for (uint32_t k = 0; loads && k < w->graph->group_count; k++) {
        if (!loads[k].count)
            continue;
        dt_write_object(w->writer, NULL);
        dt_write_string(w->writer, "name",
                        dt_stream_name(w->report->analysis.plan, w->rank_class, k + 1));
        dt_write_integer(w->writer, "size", w->graph->groups[k].size);
        dt_write_integer(w->writer, "hosts", w->graph->groups[k].hosts);
        dt_write_integer(w->writer, "collectives", loads[k].count);
        dt_write_us(w->writer, "cost_us", loads[k].cost_ns);
        dt_write_us(w->writer, "exposed_us", loads[k].exposed_ns);
        dt_write_object_end(w->writer);
    }
    dt_write_array_end(w->writer);
}

static void write_exposure(const rank_class_writer *w, uint32_t i)
{
    const dt_node *node = &w->graph->nodes[i];
    const dt_stall *stall = w->exposures[i].longest;
    dt_write_object(w->writer, NULL);
    dt_write_string(w->writer, "name", node->name);
    dt_write_string(w->writer, "op", dt_node_op_name(w->graph, node));
    dt_write_string(w->writer, "group",
                    dt_stream_name(w->report->analysis.plan, w->rank_class, dt_node_stream(node)));
    dt_write_us(w->writer, "cost_us", dt_report_costs(w->report, w->rank_class)->node_ns[i]);
    dt_write_us(w->writer, "exposed_us", w->exposures[i].exposed_ns);
    dt_write_string(w->writer, "reason", dt_stall_reason_name(stall->reason));
    if (stall->reason == DT_STALL_PEERS)
        dt_write_integer(w->writer, "late_lane", stall->witness);
    else if (stall->witness != DT_NONE)
        dt_write_string(w->writer, "witness", w->graph->nodes[stall->witness].name);
    if (stall->reason == DT_STALL_MEMORY)
        dt_write_integer(w->writer, "lacking_bytes", stall->lacking_bytes);
    dt_write_object_end(w->writer);
}

static void write_exposures(rank_class_writer *w)
{
    dt_write_object(w->writer, "reasons_us");
    for (int reason = 0; reason < DT_STALL_REASON_COUNT; reason++)
        dt_write_us(w->writer, dt_stall_reason_name((dt_stall_reason)reason),
                    w->report->rank_classes[w->rank_class].reason_ns[reason]);
    dt_write_object_end(w->writer);
    dt_heap worst = {DT_NEW(&w->scratch, dt_ranked, w->graph->collective_count), 0};
    for (uint32_t i = 0; worst.items && i < w->graph->node_count; i++)
        if (w->exposures[i].longest)
            dt_heap_push(&worst, -w->exposures[i].exposed_ns, i);
    dt_write_integer(w->writer, "exposed_collectives", worst.count);
    dt_write_array(w->writer, "most_exposed");
    for (int listed = 0; listed < COLLECTIVES_LISTED && worst.count; listed++)
        write_exposure(w, dt_heap_pop(&worst).task);
    dt_write_array_end(w->writer);
}

typedef enum { BY_ROLE, BY_OPERATOR, BY_ACTION } grouping;

static void write_peak_by(const rank_class_writer *w, const dt_heap *live, grouping by)
{
    static const char *const keys[] = {"roles", "operators", "actions"};
    dt_tally tally = {0};
    for (uint32_t k = 0; k < live->count; k++) {
        uint32_t s = live->items[k].task;
        const dt_node *owner = &w->graph->nodes[w->graph->storages[s].owner];
        const dt_label kind = dt_action_prefix_kind(owner->name);
        const char *const names[] = {dt_role_name(dt_role_of(w->graph, w->timeline, s)),
                                     dt_node_op_name(w->graph, owner),
                                     owner->is_input ? "input" : kind.text};
        dt_tally_add(&tally, names[by], w->graph->storages[s].size_bytes, 0);
    }
    dt_tally_write(&tally, (dt_tally_format){keys[by], "bytes", NULL, OPERATORS_LISTED}, w->writer);
}

static void write_tensor(const rank_class_writer *w, uint32_t s)
{
    const dt_storage *storage = &w->graph->storages[s];
    const dt_node *owner = &w->graph->nodes[storage->owner];
    dt_write_object(w->writer, NULL);
    dt_write_string(w->writer, "name", owner->name);
    dt_write_string(w->writer, "tensor",
                    dt_label_tensor(&owner->outputs[dt_storage_output(w->graph, s)]).text);
    dt_write_string(w->writer, "role", dt_role_name(dt_role_of(w->graph, w->timeline, s)));
    dt_write_integer(w->writer, "bytes", storage->size_bytes);
    dt_write_object_end(w->writer);
}

static void write_peak(rank_class_writer *w)
{
    const uint32_t *order = w->report->analysis.after.orders[w->rank_class];
    uint32_t position = w->timeline->peak_position;
    dt_heap live = dt_peak_storages(dt_analysis_simulator(&w->report->analysis, w->rank_class),
                                    order, w->timeline, &w->scratch);
    dt_write_object(w->writer, "peak");
    dt_write_string(w->writer, "node",
                    position == DT_NONE ? NULL : w->graph->nodes[order[position]].name);
    dt_write_us(w->writer, "at_us",
                position == DT_NONE ? 0 : w->timeline->events[order[position]].issue_ns);
    write_peak_by(w, &live, BY_ROLE);
    write_peak_by(w, &live, BY_OPERATOR);
    if (dt_report_step(w->report))
        write_peak_by(w, &live, BY_ACTION);
    dt_write_array(w->writer, "tensors");
    for (int listed = 0; listed < TENSORS_LISTED && live.count; listed++)
        write_tensor(w, dt_heap_pop(&live).task);
    dt_write_array_end(w->writer);
    dt_write_object_end(w->writer);
}

void dt_report_write_rank_class(const dt_report *report, uint32_t rank_class, dt_writer *writer)
{
    const dt_analysis *analysis = &report->analysis;
    const dt_class_stalls *found = &report->rank_classes[rank_class];
    rank_class_writer w = {.report = report,
                           .rank_class = rank_class,
                           .graph = dt_report_graph(report, rank_class),
                           .timeline = &analysis->after.timelines[rank_class],
                           .writer = writer};
    w.exposures = DT_NEW(&w.scratch, exposure, w.graph->node_count);
    if (!w.exposures) {
        dt_output_fail(writer->output, ENOMEM);
        return;
    }
    for (uint32_t k = 0; k < found->after.count; k++) {
        const dt_stall *stall = &found->after.items[k];
        exposure *sum = &w.exposures[stall->collective];
        sum->exposed_ns += length_ns(stall);
        sum->longest = length_ns(stall) > length_ns(sum->longest) ? stall : sum->longest;
    }
    write_ranks(&w);
    write_simulation(&w, "before", &analysis->before, found->before,
                     analysis->plan->original.step_ns);
    write_simulation(&w, "after", &analysis->after, found->after, analysis->plan->score.step_ns);
    write_groups(&w);
    write_exposures(&w);
    write_peak(&w);
    if (w.scratch.failed)
        dt_output_fail(writer->output, ENOMEM);
    dt_arena_free(&w.scratch);
}
