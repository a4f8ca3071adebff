/* A plan is a validated order of one graph, with its simulated step, peak and lower bound.
 *
 * validate.h checks an order, and order.h reads and writes one by itself. A plan's file is a
 * graph's (graph_write.h) with the order and the figures added, so it stands alone. pricer.h is how
 * a rewrite asks for the costs of new nodes. A plan for several ranks is in core/ranks/job_plan.h,
 * and repetition.h is the compact form of a step with many microbatches. */
#ifndef DT_CORE_PLAN_PLAN_H
#define DT_CORE_PLAN_PLAN_H

#include "core/graph/costs.h"
#include "core/graph/graph.h"
#include "core/io/json_write.h"
#include "core/plan/validate.h"

#define DT_UNLIMITED INT64_MAX

typedef struct {
    int64_t step_ns, exposed_ns, peak_bytes;
} dt_score;

/* A faster order that was found over the memory limit. Both 0 if there is none. */
typedef struct {
    int64_t step_ns, peak_bytes;
} dt_with_more_memory;

/* The collectives that bucketing merged. */
typedef struct {
    uint32_t count;
    const uint32_t *merged;  /* by bucket: its node */
    const uint32_t *starts;  /* by bucket, and one more: its place in `members` */
    const uint32_t *members; /* nodes of the unbucketed graph */
} dt_plan_buckets;

struct dt_plan {
    const dt_graph *graph;
    const dt_costs *costs;
    /* NULL unless this is part of a compact job. The graph is then a template, and `order` is
     * empty. */
    const dt_repetition *repetition;
    dt_score score;
    dt_score original; /* of the graph's own order */
    int64_t lower_bound_ns;
    int64_t limit_bytes;
    bool bound_needs_limit; /* an order over the limit may beat the lower bound */
    dt_with_more_memory with_more_memory;
    dt_early_read early_host_read; /* only an order from elsewhere can have one */
    /* Set only where the plan stands for a whole job in a report: see job_plan.h. */
    const struct dt_job_plan *job;
    dt_costs *own_costs; /* `costs`, if they were made for this plan and are freed with it */
    /* Set where the graph was bucketed. `original` is then of the unbucketed graph. */
    dt_plan *unbucketed;
    dt_plan_buckets buckets;
    dt_graph *own_graph; /* `graph`, if it is freed with this plan; so is `unbucketed` then */
    uint32_t length;
    uint32_t order[]; /* without inputs */
};

/* These two count each copy of a template's node. */
static inline uint32_t dt_plan_node_count(const dt_plan *plan)
{
    return plan->repetition ? plan->repetition->node_count : plan->graph->node_count;
}

static inline uint32_t dt_plan_collective_count(const dt_plan *plan)
{
    return plan->repetition ? plan->repetition->collective_count : plan->graph->collective_count;
}

static inline dt_node_name dt_plan_copy_name(const dt_plan *plan, uint32_t copy)
{
    return dt_copy_name(plan->graph, plan->repetition, copy);
}

dt_status dt_plan_new(const dt_graph *graph, const dt_costs *costs, uint32_t length, dt_plan **out,
                      dt_error *err);

/* Turns the validator's verdict on dovetail's own result into DT_ERR_INTERNAL. */
dt_status dt_blame_scheduler(dt_status verdict, dt_error *err);

/* Writes the plan with its graph and costs, so that the file stands alone. */
void dt_plan_write(const dt_plan *plan, dt_output *output);
/* Writes only the figures, as members of the open object. */
void dt_plan_write_figures(const dt_plan *plan, dt_writer *writer);
/* The same without "costs". */
void dt_plan_write_scores(const dt_plan *plan, dt_writer *writer);
/* Writes the members of a plan file. A part of a job's plan has no figures and no group members. */
void dt_plan_write_fields(const dt_plan *plan, bool stands_alone, dt_writer *writer);
void dt_group_write_members(const dt_group *group, dt_writer *writer);

#endif
