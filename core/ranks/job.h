/* A job is all the ranks of one training run. Ranks that run the same graph share one copy of it.
 *
 * Add the ranks in order, then call dt_job_match(), which finds the calls on different ranks that
 * are one collective (match.c, channels.h), and dt_job_align(), which gives corresponding nodes one
 * cost (align.c, slots.h). job_plan.h holds orders for all ranks, and validate.c proves them free
 * of deadlock. exchange.h builds a job from ranks that are running, in the encoding of pack.h.
 *
 * In a compact job every graph is a template. Its collectives are matched as they stand, and each
 * instance then stands for one in each microbatch. unroll.c makes such a job an ordinary one. */
#ifndef DT_CORE_RANKS_JOB_H
#define DT_CORE_RANKS_JOB_H

#include "core/plan/repetition.h"

enum { DT_MAX_RANKS = 65536 };

/* A graph that some ranks have, apart from its costs and what they call its groups. */
typedef struct {
    dt_graph *graph;
    dt_costs *costs;                 /* its first rank's */
    uint32_t *collectives;           /* nodes, in the input order */
    uint32_t *ordinal_of;            /* by node: a collective's place in that list */
    const dt_repetition *repetition; /* NULL unless the job is compact; it has the ranks' orders */
} dt_rank_graph;

typedef struct {
    dt_group group;
    uint32_t *ranks; /* those of its members that the job has, ascending */
    uint32_t rank_count;
} dt_communicator;

typedef struct {
    const char *path; /* for messages; NULL if the rank has no file of its own */
    uint32_t graph_index;
    uint32_t *communicators; /* by group of its graph */
    const int64_t *node_ns;  /* before alignment */
    const uint8_t *origins;
    int64_t slowdown_millionths;
    dt_options limit;      /* only the memory limit is read */
    const uint32_t *order; /* one to check, not yet validated; NULL for the input order */
    size_t order_length;

    uint32_t *instance_of; /* by ordinal, once matched */

    /* Set by alignment. Ranks of one kind have the same graph and costs. */
    uint32_t kind;
    int64_t slower_ns;       /* how much longer its given compute is than the median rank's */
    int64_t kept_waiting_ns; /* how long others waited for it, by their costs */
    bool is_straggler;
} dt_rank;

typedef struct {
    uint32_t rank, node;
} dt_place;

/* A collective instance: one collective on all its ranks, or a send with its receive. */
typedef struct {
    const dt_place *places; /* by ascending rank */
    uint32_t count;
    uint32_t channel;   /* NCCL pairs the calls on one channel by their position */
    uint32_t signature; /* equal for calls that it cannot tell apart */
} dt_instance;

typedef struct {
    const dt_graph *graph;
    const dt_costs *costs;
} dt_kind;

/* Starts zeroed. */
typedef struct {
    dt_rank *ranks;
    dt_rank_graph *graphs;
    dt_rank_graph *templates; /* those that `graphs` borrow from, if they were unrolled */
    dt_communicator *communicators;
    dt_instance *instances;
    dt_kind *kinds;
    uint32_t rank_count, graph_count, communicator_count, instance_count, kind_count;
    uint32_t template_count;
    uint32_t width; /* after dt_job_narrow(); else 0 */
    size_t rank_capacity, graph_capacity, communicator_capacity, instance_capacity;
    /* What the file of a whole pipelined step records, or NULL: its description and two figures. */
    const dt_json *step, *step_us, *original_step_us;
    bool keeps_costs; /* alignment changes none: the ranks run different stages of a pipeline */
    dt_names graph_keys, communicator_keys;
    dt_arena arena;
} dt_job;

/* How the caller costs a graph. */
typedef struct {
    dt_status (*cost)(void *context, const dt_graph *graph, dt_costs **out, dt_error *err);
    void *context;
} dt_coster;

/* Takes over the graph, whatever the status, and describes a rank that runs it. The graph itself
 * may be freed at once: use dt_job_graph(). */
dt_status dt_job_adopt(dt_job *job, dt_graph *graph, const dt_coster *coster, dt_rank *out,
                       dt_error *err);
/* The same, but leaves the rank's communicators to the caller. */
dt_status dt_job_adopt_unjoined(dt_job *job, dt_graph *graph, const dt_coster *coster, dt_rank *out,
                                dt_error *err);
/* For a caller that tells graphs apart by itself, and so does not adopt any. Takes over both. */
dt_status dt_job_add_graph(dt_job *job, dt_graph *graph, dt_costs *costs, dt_error *err);
/* The first borrows the costs, and the second copies them. */
void dt_rank_use_costs(const dt_costs *costs, dt_rank *rank);
dt_status dt_job_copy_costs(dt_job *job, const dt_costs *costs, dt_rank *rank, dt_error *err);
/* Finds the communicator that a group stands for, or adds it. */
dt_status dt_job_join(dt_job *job, const dt_group *group, uint32_t *out, dt_error *err);
/* What the rank points to must live as long as the job. */
dt_status dt_job_add_rank(dt_job *job, const dt_rank *rank, dt_error *err);

/* Keeps the first of every `width` ranks to stand for them, and forgets the matching. The caller
 * has found that they behave alike. */
void dt_job_narrow(dt_job *job, uint32_t width);
/* For a compact job that is not matched. Refuses one over DT_MAX_UNROLLED_NODES. */
dt_status dt_job_unroll(dt_job *job, dt_error *err);

/* Finds the instances, or names the first collectives that have no counterpart. */
dt_status dt_job_match(dt_job *job, dt_error *err);
/* Gives corresponding nodes one cost, sorts the ranks into kinds, and marks stragglers. */
dt_status dt_job_align(dt_job *job, dt_alignment alignment, dt_error *err);

/* Proves that no rank can wait for ever, even if each collective blocks until all its members have
 * issued it, and that calls are paired as their graphs mean. `orders` is by rank, and each has
 * passed dt_validate(). It shares no logic with the scheduler. */
dt_status dt_job_validate(const dt_job *job, const uint32_t *const *orders, dt_error *err);
/* The same for a compact job's own orders, or its input orders. */
dt_status dt_job_validate_compact(const dt_job *job, bool is_input, dt_error *err);

void dt_job_free(dt_job *job);

/* How many consecutive processes each rank stands for. */
static inline uint32_t dt_job_width(const dt_job *job)
{
    return job && job->width ? job->width : 1;
}

static inline bool dt_job_is_compact(const dt_job *job)
{
    return job->graph_count > 0 && job->graphs[0].repetition;
}

static inline const dt_repetition *dt_job_repetition(const dt_job *job, uint32_t rank)
{
    return job->graphs[job->ranks[rank].graph_index].repetition;
}

static inline const dt_graph *dt_job_graph(const dt_job *job, const dt_rank *rank)
{
    return job->graphs[rank->graph_index].graph;
}

static inline uint32_t dt_job_instance_at(const dt_job *job, dt_place place)
{
    const dt_rank *rank = &job->ranks[place.rank];
    return rank->instance_of[job->graphs[rank->graph_index].ordinal_of[place.node]];
}

typedef struct {
    char text[320];
} dt_job_label;

dt_job_label dt_job_label_rank(const dt_job *job, uint32_t rank);        /* "rank 1 (b.json)" */
dt_job_label dt_job_label_collective(const dt_job *job, dt_place place); /* "'x' on group 'dp'" */

#endif
