/* What `dovetail explain` finds out about a recorded run. load.c reads the traces, and has
 * scheduler/replay/ study them. what_if.c replays the run with changes, and model.c sets its
 * kernels against the estimator's model. tables.c lists the findings, compare.c sets them against
 * another run's, and conclude.c puts them into sentences. cli/report makes the page from all this.
 */
#ifndef DT_API_EXPLAIN_EXPLAIN_H
#define DT_API_EXPLAIN_EXPLAIN_H

#include "api/import/import.h"
#include "scheduler/replay/late_ranks.h"
#include "scheduler/replay/replay.h"

enum { DT_MAX_ASKED_WHAT_IFS = 16 };

/* The parts add up to the step. */
typedef struct {
    int64_t step_ns;
    int64_t parts_ns[DT_PART_COUNT];
    bool is_wait_unknown;
} dt_step_breakdown;

typedef struct {
    dt_recorded_job job;
    dt_step_breakdown mean; /* of the counted steps of all ranks */
    int64_t median_ns;
    int64_t world_size; /* negative if not known */
    size_t step_count;  /* of all ranks, counted or not */
    dt_late_ranks late;
} dt_explained_run;

/* The changes that are always tried, because the conclusions rest on them. */
typedef enum {
    DT_TRY_HOST,
    DT_TRY_LOADER,
    DT_TRY_SYNC,
    DT_TRY_STRAGGLER,
    DT_TRY_FREE_LINK,
    DT_TRY_LINK,
    DT_TRY_COMPUTE,
    DT_TRY_COUNT
} dt_usual_try;

typedef struct {
    char name[200];       /* as --what-if takes it; "" if it was not tried */
    const char *withheld; /* why it has no figures; or NULL */
    int64_t step_ns, low_ns, high_ns, median_ns;
} dt_replayed_change;

typedef enum {
    DT_TABLE_WHAT_IFS,
    DT_TABLE_CHANGES,
    DT_TABLE_OPERATOR_CHANGES,
    DT_TABLE_COLLECTIVES,
    DT_TABLE_LATE_RANKS,
    DT_TABLE_SLOW_KERNELS,
    DT_TABLE_STEPS,
    DT_EXPLAIN_TABLE_COUNT
} dt_explain_table;

typedef struct {
    dt_explained_run run, after; /* the second has no ranks without the option "against" */

    int64_t *replayed_ns[DT_ASSUMPTION_COUNT]; /* every step, unchanged; NULL if that failed */
    int64_t replayed_mean_ns, error_ns, unexplained_ns; /* for a counted step */
    char refusal[320];                                  /* why no what-if can be trusted, or "" */
    dt_replayed_change usual[DT_TRY_COUNT], asked[DT_MAX_ASKED_WHAT_IFS];
    /* The asked ones, or else the usual ones, with the greatest gain first. */
    const dt_replayed_change *shown[DT_MAX_ASKED_WHAT_IFS];
    uint32_t asked_count, shown_count;

    const char *top_collective;  /* the most exposed, or NULL */
    int64_t pairwise_exposed_ns; /* of sends and receives, in a step */
    bool lacks_members;          /* of some collective */
    bool lacks_shapes;
    const char *limit; /* a word for what limits the job */

    /* What changed most, in the direction of the whole step. */
    dt_time_part top_part, opposite_part; /* the latter changed most the other way */
    int64_t top_part_change_ns, opposite_change_ns;
    const char *top_change; /* an operator, or NULL */

    dt_rows tables[DT_EXPLAIN_TABLE_COUNT];
    dt_notes conclusions, notes;
    dt_arena arena;
} dt_explanation;

typedef struct {
    dt_paths paths;
    const dt_options *options;
    const dt_files *outputs; /* to check against every input; or NULL */
    dt_progress *progress;   /* or NULL */
    void *context;
} dt_explain_task;

/* Finds the faults of usage in the options, without opening any file. */
dt_status dt_explain_check(const dt_options *options, dt_error *err);
/* `out` starts zeroed. Free it whatever the status. */
dt_status dt_explanation_make(const dt_explain_task *task, dt_explanation *out, dt_error *err);
void dt_explanation_free(dt_explanation *explanation);
void dt_explanation_write(const void *explanation, dt_writer *writer);

/* By dt_time_part. A key is a member of the JSON's steps. */
extern const dt_figure_name dt_time_part_names[DT_PART_COUNT];

dt_step_breakdown dt_breakdown_of(const dt_recorded_step *step);
/* Over the counted steps of `count` ranks. */
dt_step_breakdown dt_mean_step(const dt_recorded_rank *ranks, uint32_t count);

/* The stages of dt_explanation_make(), in their order. `prefix` goes before each note. */
dt_status dt_explain_load(const dt_explain_task *task, const char *prefix, dt_explained_run *out,
                          dt_notes *notes, dt_error *err);
dt_status dt_explain_what_ifs(dt_explanation *it, const dt_options *options, dt_error *err);
dt_status dt_explain_slow_kernels(dt_explanation *it, const dt_options *options, dt_error *err);
void dt_explain_tabulate(dt_explanation *it);
void dt_explain_compare(dt_explanation *it);
void dt_explain_conclude(dt_explanation *it);

/* Gives `change` each kernel's time on another device against its recorded one, or else sets
 * `*withheld`. */
dt_status dt_explain_change_device(dt_explanation *it, const dt_options *options, const char *name,
                                   dt_replay_change *change, const char **withheld, dt_error *err);

static inline double dt_percent(int64_t part, int64_t whole)
{
    return 100 * (double)part / (double)dt_max(whole, 1);
}

#endif
