/* A pipeline whose stages are forward and backward graphs, and how their tensors connect.
 * docs/reference/formats.md describes the file. */
#ifndef DT_CORE_PIPELINE_STAGES_H
#define DT_CORE_PIPELINE_STAGES_H

#include "core/graph/graph.h"
#include "core/pipeline/pipeline.h"

#define DT_STAGES_FORMAT "dovetail-stages"
enum { DT_STAGES_VERSION = 1 };

/* A tensor that enters or leaves a stage, with its gradient. */
typedef struct {
    uint32_t value;    /* a node of the forward graph */
    uint32_t gradient; /* a node of the backward graph, or DT_NONE */
} dt_port;

typedef struct {
    dt_port *items;
    uint32_t count;
} dt_ports;

typedef struct {
    dt_graph *forward, *backward;
    dt_ports inputs;     /* from the stage before; a gradient only if that stage takes it */
    dt_ports outputs;    /* to the next stage; their gradients are inputs of the backward graph */
    dt_ports data;       /* the other inputs that each microbatch has its own of */
    dt_ports parameters; /* all remaining inputs */
    /* By node of the backward graph. */
    uint32_t *saved_as; /* for an input, the forward node that it stands for; else DT_NONE */
    bool *is_constant;  /* an input that is neither saved nor a gradient */
} dt_stage_graphs;

typedef struct {
    uint32_t stage, parameter; /* an index into that stage's `parameters` */
} dt_tie_member;

/* Copies of one parameter, which each get the sum of their gradients. */
typedef struct {
    dt_tie_member *members;
    uint32_t count;
} dt_tie;

/* The job around the pipeline. `dovetail run` reads only `gpus_per_host` and the ties. */
typedef struct {
    const char *name, *device, *network; /* NULL if not given */
    const char *unknown_field;           /* the first; NULL if none */
    int64_t gpus;                        /* 0 if not given */
    int64_t gpus_per_host;
    int64_t hosts_per_domain; /* from the network, not the file; up to 1, each host is a domain */
    int64_t memory_bytes;     /* -1 if not given */
    double optimizer_bytes_per_parameter;
    double model_flops;          /* 0 if not given */
    int64_t slowdown_millionths; /* likewise */
    bool sustained, has_placement, has_gpus_per_host;
    dt_tie *ties;
    uint32_t tie_count;
} dt_job_settings;

/* Starts zeroed. */
typedef struct {
    dt_pipeline *pipeline; /* without costs */
    dt_stage_graphs *items;
    uint32_t count;
    dt_job_settings settings;
    dt_group *groups; /* of all the graphs; those of one name are one */
    uint32_t group_count;
    bool has_fences;
    dt_arena arena;
} dt_stages;

/* Graphs are found relative to `path`. Messages leave that path out. Free the stages whatever the
 * status. */
dt_status dt_stages_read(dt_input *input, const char *path, dt_stages *out, dt_error *err);
void dt_stages_free(dt_stages *stages);

/* Whether a parameter is tied to another. */
bool dt_settings_tie(const dt_job_settings *settings, dt_tie_member member);
/* The graphs' nodes times the microbatches. */
int64_t dt_stages_step_nodes(const dt_stages *stages);
/* Whether the stages times the microbatches reach 1,024. */
static inline bool dt_stages_are_long(const dt_stages *stages)
{
    return (int64_t)stages->count * stages->pipeline->microbatch_count >= 1024;
}

/* The most microbatches that `plan` takes, if the stages' graphs have so many nodes together. */
int64_t dt_most_planned_microbatches(int64_t node_count);
/* Refuses a step that is too large to unroll. The reader leaves this to its caller, who may first
 * change the microbatches. */
dt_status dt_stages_check_size(const dt_stages *stages, dt_error *err);
/* The index in `groups` of one of a stage's groups. */
uint32_t dt_stages_find_group(const dt_stages *stages, const char *name);
/* A path that the file at `path` gives. NULL when out of memory. */
const char *dt_stages_locate(const char *path, const char *name, dt_arena *arena);

/* For the reader, once it has all stages. */
dt_status dt_stages_read_settings(const dt_json *root, dt_stages *stages, dt_error *err);

/* For the reader: finds one stage's ports, then checks two neighbours against each other. */
dt_status dt_stage_connect(const dt_json *entry, dt_stage_graphs *stage, dt_arena *arena,
                           dt_error *err);
dt_status dt_stage_join(const dt_stage_graphs *before, dt_stage_graphs *stage, dt_error *err);

#endif
