/* Builds the graph of one pipeline stage of a training run from the run's sizes, with its nodes in
 * the order in which the framework issues them. See docs/internals/prediction.md.
 *
 * decoder.c lists the stage's modules on a tape (tape.h), and modules.h says how each kind runs
 * forward and backward, in nodes that builder.h emits. data_parallel.h gathers the weights and
 * reduces their gradients around them. frameworks.h holds each framework's habits. */
#ifndef DT_ESTIMATOR_MODELS_STAGE_GRAPH_H
#define DT_ESTIMATOR_MODELS_STAGE_GRAPH_H

#include "core/pipeline/stages.h"
#include "core/training/training.h"
#include "estimator/hardware/hardware.h"

/* What time is spent on. A wait has the kind of its collective. */
typedef enum {
    DT_TIME_PRODUCTS,
    DT_TIME_ATTENTION,
    DT_TIME_OTHER_KERNELS,
    DT_TIME_RECOMPUTATION,
    DT_TIME_OPTIMIZER,
    DT_TIME_TP, /* from here on, compute is idle */
    DT_TIME_CP,
    DT_TIME_EP,
    DT_TIME_DP,
    DT_TIME_PIPELINE, /* its bubble and its messages */
    DT_TIME_HOST,     /* the host has not yet launched the next kernel */
    DT_TIME_STRAGGLERS,
    DT_TIME_KIND_COUNT
} dt_time_kind;

typedef enum {
    DT_MEMORY_PARAMETERS,
    DT_MEMORY_GRADIENTS,
    DT_MEMORY_OPTIMIZER,
    DT_MEMORY_ACTIVATIONS,
    /* Gathered parameters, gradients on their way into a reduction, and libraries' own buffers. */
    DT_MEMORY_BUFFERS,
    DT_MEMORY_KIND_COUNT
} dt_memory_kind;

/* PyTorch's allocator keeps a pool of memory for each stream that allocates. */
typedef enum { DT_POOL_COMPUTE, DT_POOL_GATHER, DT_POOL_REDUCE, DT_POOL_COUNT } dt_pool;

typedef struct {
    uint8_t time, memory, pool; /* a dt_time_kind, a dt_memory_kind and a dt_pool */
    bool is_weight_gradient;
} dt_node_purpose;

/* The parts of a short step, of two microbatches. A longer step repeats the second and the third.
 * With one microbatch, those two are empty. */
typedef enum {
    DT_FIRST_FORWARD, /* with whatever is gathered once a step */
    DT_USUAL_BACKWARD,
    DT_USUAL_FORWARD,
    DT_LAST_BACKWARD, /* with whatever is reduced once a step */
    DT_UPDATE,
    DT_STEP_PART_COUNT
} dt_step_part;

/* Stages with equal contents have equal graphs, but for the layers' numbers. */
typedef struct {
    int64_t first_layer, dense_layers, expert_layers;
    bool has_embedding, has_head;
} dt_stage_contents;

/* The stages whose layers the run does not fix share the rest evenly. Of those, the last stage and
 * then the first get fewer. */
dt_stage_contents dt_training_stage(const dt_training *run, int64_t stage);
/* How many stages in a row, from this one on, differ only in their layers' numbers. */
int64_t dt_training_alike_stages(const dt_training *run, int64_t stage);
/* The most layers that any stage has. */
int64_t dt_training_most_layers(const dt_training *run);
/* One of the descriptions of this run, the same for all of them: it spells out the layers at the
 * ends, and settles each field that has no bearing. */
dt_training dt_training_canonical(const dt_training *run);

/* The weights that one GPU computes with, before data parallelism shards them. */
typedef struct {
    int64_t dense, expert; /* the second are those that `ep` divides */
    int64_t narrow;        /* of either kind: the factors of products in 8 bits */
} dt_weight_elements;

dt_status dt_stage_weight_elements(const dt_training *run, const dt_network *network,
                                   dt_stage_contents contents, dt_weight_elements *out,
                                   dt_error *err);

typedef enum {
    DT_MESH_TP,
    DT_MESH_CP,
    DT_MESH_EP,
    DT_MESH_SHARD,
    DT_MESH_REPLICATE,
    DT_MESH_EXPERT_SHARD,
    DT_MESH_EXPERT_REPLICATE,
    DT_MESH_COUNT
} dt_mesh_dimension;

/* The slowest group along one dimension. The run's `gpus_per_host` must be set. */
dt_group dt_training_group(const dt_training *run, const dt_network *network,
                           dt_mesh_dimension dimension);

/* What one GPU sends to the next stage for a microbatch. */
int64_t dt_training_message_bytes(const dt_training *run);
/* The size of the embedding that one GPU holds, with the vocabulary's padding. */
int64_t dt_training_embedding_elements(const dt_training *run);
/* Of the products and the causal attention of one step on all GPUs, without recomputation. */
double dt_training_model_flops(const dt_training *run);

typedef struct {
    dt_graph *graph;
    dt_node_purpose *purposes; /* by node */
    /* The node that ends each part. No valid order moves another node past it. */
    uint32_t ends[DT_STEP_PART_COUNT];
} dt_short_step;

/* The run's `gpus_per_host` must be set. Free the result whatever the status. */
dt_status dt_short_step_build(const dt_training *run, const dt_network *network,
                              dt_stage_contents contents, dt_short_step *out, dt_error *err);
/* The same as a plan may have it: each unit or bucket is gathered and reduced by itself, and only
 * once a step. */
dt_status dt_hoisted_step_build(const dt_training *run, const dt_network *network,
                                dt_stage_contents contents, dt_short_step *out, dt_error *err);
/* Lets an order mix the usual backward with the usual forward, which is of another microbatch. */
dt_status dt_short_step_pair(dt_short_step *step, dt_error *err);
void dt_short_step_free(dt_short_step *step);

/* One microbatch with all its gathers and reductions, as a file of stages wants it. */
typedef struct {
    dt_graph *joint; /* the other two borrow from it */
    dt_graph *forward, *backward;
    /* Nodes of `joint`, whose names the other two keep. DT_NONE for what the stage lacks. */
    dt_port input, output, tied;
    uint32_t data[2]; /* tokens and targets */
    dt_ports parameters;
} dt_job_stage;

/* As for dt_short_step_build(), `gpus_per_host` must be set, and the result freed in any case. */
dt_status dt_job_stage_build(const dt_training *run, const dt_network *network,
                             dt_stage_contents contents, dt_job_stage *out, dt_error *err);
void dt_job_stage_free(dt_job_stage *stage);

#endif
