/* What each trainer's file provides, and the tools that it has for that. */
#ifndef DT_API_TRAINERS_ADAPTER_H
#define DT_API_TRAINERS_ADAPTER_H

#include "api/trainers/trainer.h"
#include "core/io/output.h"
#include "estimator/models/stage_graph.h"

typedef struct {
    bool refuses;
    const char *field;  /* the one to change */
    const char *reason; /* a clause, in which "it" is the trainer */
} dt_trainer_rule;

/* The first that refuses the run, or else one that does not. */
dt_trainer_rule dt_first_refusal(const dt_trainer_rule *rules, size_t count);

/* Whether each replica of the sharded weights has all the experts. */
static inline bool dt_experts_fit_replica(const dt_training *run)
{
    return dt_training_shards(run) * (run->tp / run->expert_tp) % run->ep == 0;
}

static inline int64_t dt_stage_layer_count(const dt_training *run, int64_t stage)
{
    const dt_stage_contents contents = dt_training_stage(run, stage);
    return contents.dense_layers + contents.expert_layers;
}

static inline bool dt_recomputes_some_layers(const dt_training *run)
{
    return run->recompute_layers && run->recompute_layers < dt_training_most_layers(run);
}

typedef DT_VECTOR(const char *) dt_setting_texts;

/* Settings while they are written. Running out of memory is noticed at the end. */
typedef struct {
    const dt_training *run;
    const char *schedule_path;
    int64_t memory_limit_bytes;
    bool names_schedule_file;
    dt_output *text;
    dt_setting_texts arguments, notes;
    dt_arena *arena;
} dt_settings_writer;

DT_PRINTF(2, 3) void dt_settings_print(dt_settings_writer *writer, const char *format, ...);
/* Adds a line of a shell command: flags and their values, with one space between each two. */
DT_PRINTF(2, 3) void dt_settings_flags(dt_settings_writer *writer, const char *format, ...);
DT_PRINTF(2, 3) void dt_settings_note(dt_settings_writer *writer, const char *format, ...);

typedef struct {
    dt_framework_kind framework;
    dt_trainer_rule (*find_refusal)(const dt_training *run);
    void (*write)(dt_settings_writer *writer);
} dt_trainer_adapter;

extern const dt_trainer_adapter dt_megatron_adapter, dt_torchtitan_adapter, dt_train_step_adapter;

#endif
