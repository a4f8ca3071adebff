/* A duration for each node of one graph, and where each came from. */
#ifndef DT_CORE_GRAPH_COSTS_H
#define DT_CORE_GRAPH_COSTS_H

#include "core/base/options.h"
#include "core/graph/contention.h"
#include "core/io/json_write.h"

typedef enum {
    DT_ORIGIN_MODELLED, /* as is an input's cost, which is always 0 */
    DT_ORIGIN_GIVEN,
    DT_ORIGIN_MISSING,  /* no "cost_us" under DT_COSTS_GIVEN */
    DT_ORIGIN_MEASURED, /* the database holds this very call */
    DT_ORIGIN_FITTED    /* the model, calibrated by measurements of other calls */
} dt_origin;
enum { DT_ORIGIN_COUNT = DT_ORIGIN_FITTED + 1 };

enum { DT_MAX_COST_NOTES = 6 };

/* How certain a cost is. Zeroed for one that is given or missing. */
typedef struct {
    int64_t low_ns, high_ns; /* a 90% interval */
    int64_t samples;         /* if measured; if fitted, the distinct shapes that were fitted to */
} dt_spread;

struct dt_pricer;

/* Lets a rewrite cost the nodes that it adds with the estimator that made the other costs. */
typedef struct dt_cost_maker {
    /* NULL if no estimator made the costs. It uses `options` if both fields below are NULL. */
    dt_status (*open_pricer)(const struct dt_cost_maker *maker, const dt_options *options,
                             struct dt_pricer *out, dt_error *err);
    const void *estimator;     /* NULL unless it outlives the costs */
    const dt_options *options; /* those that the estimator was opened with */
} dt_cost_maker;

struct dt_costs {
    uint32_t node_count;
    int64_t *node_ns;   /* 0 for inputs; the sum is at most DT_MAX_TOTAL_NS */
    uint8_t *origins;   /* by node, a dt_origin */
    uint8_t *limiters;  /* by node, a dt_limiter */
    dt_spread *spreads; /* by node */
    dt_cost_source source;
    dt_contention contention;
    /* Counts of nodes other than inputs. */
    uint32_t given_count;
    uint32_t measured_count;
    uint32_t fitted_count;
    uint32_t modelled_count;
    uint32_t missing_count; /* had no "cost_us" under DT_COSTS_GIVEN, and so cost 0 */
    uint32_t unknown_count; /* modelled by their bytes alone */
    const char *device_name, *network_name;
    const char *notes[DT_MAX_COST_NOTES]; /* sentences on which measurements were used */
    uint32_t note_count;
    bool lacks_database; /* the options name a file that does not exist */
    dt_cost_maker maker;
    dt_arena arena;
};

static inline uint32_t dt_costs_estimated_count(const dt_costs *costs)
{
    return costs->measured_count + costs->fitted_count + costs->modelled_count;
}

/* All costs 0 and all names NULL. */
dt_status dt_costs_new(uint32_t node_count, dt_costs **out, dt_error *err);
/* The member that counts the nodes of this origin. */
uint32_t *dt_costs_count_of(dt_costs *costs, dt_origin origin);

/* Makes costs for a graph whose nodes are copies of those of others. */
typedef struct {
    dt_costs *out;
    int64_t *wire_ns;
    int64_t total_ns;
} dt_cost_gatherer;

/* The costs borrow their source, hardware and notes from `like`, and have its slowdown. */
dt_status dt_costs_gather_start(const dt_costs *like, uint32_t node_count, dt_cost_gatherer *it,
                                dt_error *err);
/* Gives node `to` the cost of node `node` of `from`. */
dt_status dt_costs_gather(dt_cost_gatherer *it, uint32_t to, const dt_costs *from, uint32_t node,
                          dt_error *err);

/* Writes where the costs came from, as the member "costs" of the open object. */
void dt_costs_write(const dt_costs *costs, dt_writer *writer);

#endif
