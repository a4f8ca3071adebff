/* dovetail: an overlap scheduler and runtime estimator for distributed GPU training.
 *
 * Load a graph, cost its nodes with dt_estimate(), then order them with dt_schedule().
 *
 * No function prints, exits or keeps global state. A function that fails returns a status, fills
 * `err` (which may be NULL) and leaves its outputs alone. Every _free function accepts NULL.
 * Threads may share any handle but dt_options, dt_cost_model and dt_run: no other ever changes. */
#ifndef DOVETAIL_H
#define DOVETAIL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define DT_VERSION "0.1.0"
#define DT_API __attribute__((visibility("default")))

typedef enum {
    DT_OK,
    DT_ERR_INPUT,      /* a malformed file, order or option */
    DT_ERR_IO,         /* a file could not be read or written */
    DT_ERR_NOMEM,      /* this process ran out of memory */
    DT_ERR_INFEASIBLE, /* the memory limit was not met */
    DT_ERR_INTERNAL    /* the validator rejected dovetail's own result: please report it */
} dt_status;

typedef struct {
    dt_status status;
    const char *file; /* where dovetail detected it, for bug reports */
    int line;
    char message[2048]; /* what went wrong, in the user's terms */
} dt_error;

typedef struct dt_options dt_options;
typedef struct dt_graph dt_graph;
typedef struct dt_costs dt_costs;
typedef struct dt_plan dt_plan;

/* The version of the library that was loaded, which may be newer than DT_VERSION. */
DT_API const char *dt_version(void);

/* Options have the names and values of the command's flags: "costs", "device", "network", "db",
 * "sustained" and "require-measured" ("true" or "false"), "align", "kernels", "links",
 * "overlap-slowdown", "memory-limit", "effort", "bucket" (likewise), "schedule" and "pytorch". "db"
 * is a path: the library reads no environment, and has no default database. dt_plan_step() and the
 * other commands take further flags. Values are copied, and cannot be unset. Where a function takes
 * options, NULL stands for the defaults. */
DT_API dt_status dt_options_new(dt_options **out, dt_error *err);
DT_API dt_status dt_options_set(dt_options *options, const char *name, const char *value,
                                dt_error *err);
DT_API void dt_options_free(dt_options *options);

/* Reads a graph, or the graph inside a plan, gzipped or not. Nodes are numbered from 0 in the
 * file's order, inputs included. A name lives as long as its graph; it is NULL past the end. */
DT_API dt_status dt_graph_load(const char *path, dt_graph **out, dt_error *err);
/* The same from JSON text in memory. Messages call it `name`. */
DT_API dt_status dt_graph_parse(const char *text, size_t length, const char *name, dt_graph **out,
                                dt_error *err);
/* Overrides the file's "fusion": whether a compiler fuses the graph's elementwise work. Call it
 * before the graph is shared or costed. After a failure the graph can only be freed. */
DT_API dt_status dt_graph_set_fusion(dt_graph *graph, int is_fused, dt_error *err);
DT_API size_t dt_graph_node_count(const dt_graph *graph);
DT_API const char *dt_graph_node_name(const dt_graph *graph, size_t node);
DT_API void dt_graph_free(dt_graph *graph);

typedef enum {
    DT_TRAIT_TRUSTED = 1,  /* it has no effect but those that its schema and these traits state */
    DT_TRAIT_BLOCKING = 2, /* it communicates in the group that it names, and waits for that */
    DT_TRAIT_PRODUCT = 4,  /* a matrix product or a convolution */
    DT_TRAIT_CHECK = 8,    /* it returns nothing, yet does nothing that a collective depends on */
    DT_TRAIT_SIZE_QUERY = 16,    /* it reads a tensor's sizes or strides, and not its values */
    DT_TRAIT_TRANSFER = 32,      /* it may copy between the device and the host */
    DT_TRAIT_OFFLOAD = 64,       /* it starts such a copy, which runs until it is waited for */
    DT_TRAIT_HIDDEN_VIEW = 128,  /* it aliases its first argument, and its schema does not say so */
    DT_TRAIT_HIDDEN_WRITE = 256, /* it writes its first argument, and its schema does not say so */
    DT_TRAIT_OPAQUE = 512        /* it runs code that the graph does not show */
} dt_trait;

/* The sum of the traits of an operator such as "aten.mm.default"; 0 if nothing is known of it. */
DT_API unsigned dt_operator_traits(const char *op);

/* Costs every node. Reads the options "costs", "device", "network", "db", "require-measured",
 * "sustained", "align", "kernels", "links" and "overlap-slowdown". */
DT_API dt_status dt_estimate(const dt_graph *graph, const dt_options *options, dt_costs **out,
                             dt_error *err);
/* Returns -1 past the last node. */
DT_API int64_t dt_costs_node_ns(const dt_costs *costs, size_t node);
/* "given", "measured", "fitted", "modelled" or "missing"; NULL past the last node. */
DT_API const char *dt_costs_node_origin(const dt_costs *costs, size_t node);
DT_API void dt_costs_free(dt_costs *costs);

/* dt_estimate() for many graphs. The options and the database are read once: later imports neither
 * wait for the model nor change its costs. One thread may use it at a time. Free its costs first.
 */
typedef struct dt_cost_model dt_cost_model;
DT_API dt_status dt_cost_model_new(const dt_options *options, dt_cost_model **out, dt_error *err);
DT_API dt_status dt_cost_model_estimate(dt_cost_model *model, const dt_graph *graph, dt_costs **out,
                                        dt_error *err);
DT_API void dt_cost_model_free(dt_cost_model *model);

/* Finds a fast order within the memory limit. Reads the options "memory-limit" and "effort".
 * Equal arguments give equal plans on every machine. If no order is found that fits, returns
 * DT_ERR_INFEASIBLE, and the message gives the smallest peak found and its largest tensors.
 * The plan borrows `graph` and `costs`: free it first.
 *
 * With the option "bucket" it also merges collectives where that is faster, and the plan may be of
 * a new graph. New nodes are estimated as `costs` were, which may open their database again. */
DT_API dt_status dt_schedule(const dt_graph *graph, const dt_costs *costs,
                             const dt_options *options, dt_plan **out, dt_error *err);

/* Gathers `size` bytes from each rank into `all`, in rank order, as MPI_Allgather does. `size` is
 * the same on all ranks, and never 0. Returns 0 on success. */
typedef int (*dt_all_gather)(void *context, const void *mine, void *all, size_t size);

/* dt_schedule() for one rank of a live job, whose graphs and costs may differ. It aligns the costs
 * and gives the ranks orders that cannot deadlock. Steps and the bound are the whole job's.
 *
 * Every rank must call it, with NULL for a `graph` or `costs` that it could not get. Whatever fails
 * on any rank, all make the same calls to `all_gather` and return the same status; only a rank
 * whose `all_gather` fails returns DT_ERR_IO at once. "memory-limit" may differ between ranks, but
 * "effort", "align", "links", "overlap-slowdown" and "bucket" may not. */
DT_API dt_status dt_schedule_ranks(const dt_graph *graph, const dt_costs *costs,
                                   const dt_options *options, size_t rank, size_t ranks,
                                   dt_all_gather all_gather, void *context, dt_plan **out,
                                   dt_error *err);

/* Validates and scores any order of node numbers; inputs may be left out. Memory is unlimited
 * unless the option "memory-limit" is set. The plan borrows `graph` and `costs`. */
DT_API dt_status dt_check(const dt_graph *graph, const dt_costs *costs, const dt_options *options,
                          const uint32_t *order, size_t length, dt_plan **out, dt_error *err);

/* All times are simulated. */
typedef enum {
    DT_STEP_NS,
    DT_EXPOSED_NS, /* the step less all compute */
    DT_PEAK_BYTES,
    DT_LOWER_BOUND_NS,     /* no valid order that fits is faster */
    DT_MEMORY_LIMIT_BYTES, /* INT64_MAX when there is none */
    DT_ORIGINAL_STEP_NS,   /* of the graph's own order, as are the next two */
    DT_ORIGINAL_EXPOSED_NS,
    DT_ORIGINAL_PEAK_BYTES
} dt_figure;

/* Returns -1 for a figure that this version does not know. */
DT_API int64_t dt_plan_figure(const dt_plan *plan, dt_figure figure);
/* The node numbers in the order to issue them, without inputs. The plan owns the array. */
DT_API const uint32_t *dt_plan_order(const dt_plan *plan, size_t *length);
/* The graph that those numbers refer to: the given one, or a bucketed one that the plan owns. */
DT_API const dt_graph *dt_plan_graph(const dt_plan *plan);
/* The collectives of the given graph that became one, for `bucket` from 0. NULL past the last. */
DT_API const uint32_t *dt_plan_bucket(const dt_plan *plan, size_t bucket, size_t *length);
/* Writes a plan file, gzipped if `path` ends in ".gz". On failure an existing file is intact. */
DT_API dt_status dt_plan_save(const dt_plan *plan, const char *path, dt_error *err);
/* Likewise the timelines of the graph's own order and of the plan's, as Chrome trace JSON. */
DT_API dt_status dt_plan_save_trace(const dt_plan *plan, const char *path, dt_error *err);
DT_API void dt_plan_free(dt_plan *plan);

/* Pipelines. */
typedef struct dt_pipeline dt_pipeline;
typedef struct dt_pipeline_plan dt_pipeline_plan;

/* Fills `stage_ranks` with the rank of each stage. `placement` is "loop", "v", "consecutive", or
 * one rank for each stage, as in "0,1,1,0". */
DT_API dt_status dt_pipeline_place(const char *placement, size_t ranks, size_t stages,
                                   uint32_t *stage_ranks, dt_error *err);
DT_API dt_status dt_pipeline_load(const char *path, dt_pipeline **out, dt_error *err);
DT_API void dt_pipeline_free(dt_pipeline *pipeline);

/* Orders every rank's work. Reads the options "schedule", "memory-limit", "effort" and "pytorch".
 * If nothing fits, returns DT_ERR_INFEASIBLE, and the message gives the least limit that would. The
 * plan borrows `pipeline`. */
DT_API dt_status dt_pipeline_schedule(const dt_pipeline *pipeline, const dt_options *options,
                                      dt_pipeline_plan **out, dt_error *err);
/* Knows DT_STEP_NS, DT_PEAK_BYTES, DT_LOWER_BOUND_NS and DT_MEMORY_LIMIT_BYTES; else -1. */
DT_API int64_t dt_pipeline_plan_figure(const dt_pipeline_plan *plan, dt_figure figure);
/* Writes PyTorch's CSV; with sends and receives if `lowered` is not 0. */
DT_API dt_status dt_pipeline_plan_save(const dt_pipeline_plan *plan, int lowered, const char *path,
                                       dt_error *err);
DT_API void dt_pipeline_plan_free(dt_pipeline_plan *plan);

/* The commands of these names. Each takes that command's operands, and its flags as options ("true"
 * for one without a value), and refuses other options. It writes the same output files, all or
 * none, and gives what the command prints with --json. Free that text with dt_text_free(). */
DT_API dt_status dt_plan_step(const char *job_path, const dt_options *options, char **json,
                              dt_error *err);
DT_API dt_status dt_split(const char *path, const dt_options *options, char **json, dt_error *err);
DT_API dt_status dt_multiplex(const char *forward_path, const char *backward_path,
                              const dt_options *options, char **json, dt_error *err);
/* `dovetail predict`. The flags that describe the run are `fields`, such as "model=llama3-8b",
 * "device=H100" and "seq_len=8192". The other flags, "table" among them, are options. */
DT_API dt_status dt_predict(const char *const *fields, size_t count, const dt_options *options,
                            char **json, dt_error *err);
/* `dovetail layout`, likewise. A field that it chooses may be a list, such as "tp=4,8". */
DT_API dt_status dt_choose_layout(const char *const *fields, size_t count,
                                  const dt_options *options, char **json, dt_error *err);
/* The choice behind dovetail.torch.tune_fsdp(): FSDP2's settings for a step that was measured. Both
 * texts are JSON (docs/internals/prediction.md). The only option is "memory-limit". */
DT_API dt_status dt_tune_fsdp(const char *measurements, const dt_options *options, char **json,
                              dt_error *err);
/* The choice behind dovetail.torch.enable(recompute=True): which of the forward's nodes the
 * backward should make again, to meet "memory-limit". It also reads the options of dt_estimate(),
 * and "effort". `rules` is JSON or NULL, and the result is JSON (docs/internals/rewrites.md). */
DT_API dt_status dt_choose_recomputation(const dt_graph *forward, const dt_graph *backward,
                                         const char *rules, const dt_options *options, char **json,
                                         dt_error *err);
/* The plan behind dovetail.torch.train_step(): what dt_plan_step() gives, and under "program" how
 * to run it. `measurements` is JSON, or NULL (docs/internals/training.md). */
DT_API dt_status dt_plan_training(const char *job_path, const char *measurements,
                                  const dt_options *options, char **json, dt_error *err);
/* `dovetail explain`, of traces and folders. The options are "what-if", "against" and "device".
 * Only the command writes the page. */
DT_API dt_status dt_explain(const char *const *paths, size_t count, const dt_options *options,
                            char **json, dt_error *err);
DT_API void dt_text_free(char *text);
/* Adds files and folders to the database, and gives a line of JSON for each trace or table. A bad
 * file fails the call after the others were added. The option "timeout" is in seconds: when they
 * run out, nothing is added and the status is DT_ERR_IO. It does not interrupt a blocked read. */
DT_API dt_status dt_import(const char *const *paths, size_t count, const dt_options *options,
                           char **json, dt_error *err);
/* `name` is "devices" or a command of `dovetail costs`: "runs", "top", "get", "predict", "diff",
 * "stragglers", "sql", "merge" or "forget". */
DT_API dt_status dt_query(const char *name, const char *const *operands, size_t count,
                          const dt_options *options, char **json, dt_error *err);

/* Running. A dt_run holds settings, operators and its last figures, and belongs to one thread.
 * Backends are plug-ins, which start threads and stay loaded. */
typedef struct dt_run dt_run;

typedef struct {
    void *data;        /* the first element, in the backend's memory; NULL if there is none */
    const char *dtype; /* such as "float32"; NULL for a value that is no tensor */
    size_t dimensions;
    const int64_t *shape, *stride; /* in elements */
} dt_array;

typedef struct {
    const char *node;                 /* its name */
    const char *attrs;                /* a JSON object */
    const dt_array *inputs, *outputs; /* an input that has several results gives each of them */
    size_t input_count, output_count;
    void *stream; /* the cudaStream_t to enqueue on; NULL on the host, where the work is done now */
} dt_operator_call;

/* May be called on another thread. It writes only its outputs. Not 0 fails the run. */
typedef int dt_operator_function(void *context, const dt_operator_call *call);

DT_API dt_status dt_run_new(dt_run **out, dt_error *err);
/* Settings have the names and values of the flags of `dovetail run`, with "true" for a flag that
 * takes none. In a job of several ranks each also sets "rank", "ranks" and "job", a name that no
 * other running job has; and if they span hosts, "local-rank" and rank 0's "host" and "port". */
DT_API dt_status dt_run_set(dt_run *run, const char *name, const char *value, dt_error *err);
/* Nodes whose "op" is `op` will call the function, even if dovetail has that operator too. */
DT_API dt_status dt_run_register(dt_run *run, const char *op, dt_operator_function *function,
                                 void *context, dt_error *err);
/* Every rank calls it with the same plan. If one fails, all do, within the timeout. */
DT_API dt_status dt_run_plan(dt_run *run, const dt_plan *plan, dt_error *err);
/* The measured step, exposed time and peak; the original ones after "compare". Otherwise -1. */
DT_API int64_t dt_run_figure(const dt_run *run, dt_figure figure);
DT_API void dt_run_free(dt_run *run);

#ifdef __cplusplus
}
#endif

#endif
