#include "api/summary.h"

#include "core/plan/graph_write.h"
#include "scheduler/analysis/trace.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { MAX_NAMED_STRAGGLERS = 8 };

static void add_straggler_note(dt_notes *notes, const dt_job *job)
{
    char list[16 * MAX_NAMED_STRAGGLERS] = "";
    size_t used = 0;
    uint32_t count = 0;
    for (uint32_t r = 0; r < job->rank_count; r++)
        if (job->ranks[r].is_straggler && count++ < MAX_NAMED_STRAGGLERS)
            used += (size_t)snprintf(list + used, sizeof list - used, "%srank %" PRIu32,
                                     used ? ", " : "", r);
    if (count)
        dt_notes_add(
            notes,
            "The given costs show %" PRIu32 " straggler%s: %s%s. The figures are for aligned "
            "costs.",
            count, dt_plural(count), list, count > MAX_NAMED_STRAGGLERS ? " and others" : "");
}

static bool communicates_without_group(const dt_graph *graph, const dt_node *node)
{
    return dt_node_lacks_group(graph, node) && !strstr(dt_node_op_name(graph, node), "wait_tensor");
}

static void add_ungrouped_note(dt_notes *notes, const dt_job *job)
{
    for (const dt_rank_graph *shape = job->graphs; shape < job->graphs + job->graph_count;
         shape++) {
        const dt_graph *graph = shape->graph;
        for (const dt_node *node = graph->nodes; node < graph->nodes + graph->node_count; node++) {
            if (!communicates_without_group(graph, node))
                continue;
            dt_notes_add(
                notes,
                "Node '%.100s' communicates but has no \"group\". Nothing is proved about such "
                "nodes, so the job may still hang.",
                node->name);
            return;
        }
    }
}

static void add_job_notes(dt_notes *notes, const dt_plan *plan)
{
    const dt_job *job = plan->job->job;
    add_ungrouped_note(notes, job);
    add_straggler_note(notes, job);
    if (!plan->job->inputs_agree)
        dt_notes_add(notes,
                     "The input orders disagree on the collectives, and would hang or mix up "
                     "data. Their figures are for those orders made to agree.");
    const dt_group *partial = NULL;
    const dt_group *several = NULL;
    for (uint32_t c = job->communicator_count; c-- > 0;) {
        const dt_communicator *it = &job->communicators[c];
        partial = it->rank_count < it->group.size ? &it->group : partial;
        several = it->rank_count > it->group.size && it->group.size > 1 ? &it->group : several;
    }
    if (partial)
        dt_notes_add(notes,
                     "Not all members of group '%.100s' were given. Nothing is proved about the "
                     "others: each must use the order of an equal rank that was.",
                     partial->name);
    if (several)
        dt_notes_add(
            notes,
            "More ranks have group '%.100s' than its size, so they all count as meeting at its "
            "collectives. \"members\" tells its communicators apart.",
            several->name);
}

typedef struct {
    uint32_t count;
    const char *first;
} node_tally;

/* Nodes are tallied from the last to the first. */
static void tally_if(bool applies, const dt_node *node, node_tally *tally)
{
    if (applies)
        *tally = (node_tally){tally->count + 1, node->name};
}

static void add_graph_notes(dt_notes *notes, const dt_graph *graph)
{
    node_tally fences = {0};
    node_tally ungrouped = {0};
    node_tally unawaited = {0};
    for (uint32_t i = graph->node_count; i-- > 0;) {
        const dt_node *node = &graph->nodes[i];
        tally_if(node->is_fence, node, &fences);
        tally_if(dt_node_lacks_group(graph, node), node, &ungrouped);
        tally_if(node->group != DT_NONE && !node->is_awaited && !node->is_fence, node, &unawaited);
    }
    dt_notes_add_fusion(notes, graph);
    if (graph->collective_count == 0)
        dt_notes_add(notes, "The graph has no collectives, so there was nothing to overlap.");
    else if (fences.count)
        dt_notes_add(notes,
                     "No collective moves past %" PRIu32 " node%s that may have hidden effects, "
                     "starting with '%.100s'.",
                     fences.count, dt_plural(fences.count), fences.first);
    if (ungrouped.count)
        dt_notes_add(notes,
                     "%" PRIu32 " communication node%s without a \"group\" counted as compute, "
                     "starting with '%.100s'.",
                     ungrouped.count, dt_plural(ungrouped.count), ungrouped.first);
    if (unawaited.count)
        dt_notes_add(notes,
                     "Nothing stalls for %" PRIu32 " collective%s without a wait, starting with "
                     "'%.100s'.",
                     unawaited.count, dt_plural(unawaited.count), unawaited.first);
}

static void add_bucket_note(dt_notes *notes, const dt_plan *plan)
{
    const dt_plan_buckets *buckets = &plan->buckets;
    if (buckets->count)
        dt_notes_add(notes, "Bucketing merged %" PRIu32 " collectives into %" PRIu32 "%s.",
                     buckets->starts[buckets->count], buckets->count,
                     plan->job ? " on the busiest rank" : "");
    else if (!plan->unbucketed)
        dt_notes_add(notes, "No buckets were found that shorten the step within the memory limit.");
}

dt_status dt_summarise(const dt_plan *plan, const dt_options *options, dt_summary *summary,
                       dt_error *err)
{
    const dt_graph *graph = plan->graph;
    dt_notes *notes = &summary->notes;
    summary->plan = plan;
    summary->tried_buckets = options->bucket;
    if (plan->job)
        add_job_notes(notes, plan);
    add_graph_notes(notes, graph);
    if (options->bucket)
        add_bucket_note(notes, plan);
    dt_notes_add_costs(notes, plan->costs, options);
    if (plan->early_host_read.reader != DT_NONE)
        dt_notes_add(
            notes,
            "'%.100s' now reads the non-blocking copy '%.100s' before the host has waited for "
            "the device, and may get stale values.",
            dt_plan_copy_name(plan, plan->early_host_read.reader).text,
            dt_plan_copy_name(plan, plan->early_host_read.copy).text);
    return dt_diagnose(plan, &summary->diagnosis, err);
}

dt_status dt_summary_write_file(const void *summary, size_t which, dt_output *output, dt_error *err)
{
    const dt_summary *it = summary;
    const dt_plan *plan = it->plan;
    if (which == DT_TRACE_FILE)
        return dt_plan_write_trace(plan, it->title, output, err);
    if (plan->job)
        return (which == DT_PLAN_FILE ? dt_job_plan_write : dt_job_plan_write_orders)(plan->job,
                                                                                      output, err);
    if (which == DT_ORDER_FILE)
        return dt_order_write(plan->graph, plan->order, plan->length, output, err);
    if (which == DT_GRAPH_FILE)
        dt_graph_write(plan->graph, plan->costs, output);
    else
        dt_plan_write(plan, output);
    return DT_OK;
}
