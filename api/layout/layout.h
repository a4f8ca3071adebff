/* `dovetail layout` and dt_choose_layout(): the fastest layouts of a run that fit, with their
 * trainer's settings. See docs/guides/layout.md, and docs/internals/layout.md for the search.
 *
 * request.c turns flags into a space of layouts (space.h), which search.h searches with the bounds
 * of bounds.h. layout.c puts the answer together, alternatives.c compares the
 * best with its neighbours, and layout_json.c writes it. */
#ifndef DT_API_LAYOUT_LAYOUT_H
#define DT_API_LAYOUT_LAYOUT_H

#include "api/layout/search.h"
#include "api/predict/predict.h"

/* Layouts whose steps differ by less were measured in the other order too often to be ranked. The
 * benchmarks give the counts. */
enum { DT_RESOLUTION_PERCENT = 5 };

typedef struct {
    dt_draft draft; /* all that is no choice */
    dt_layout_space space;
    bool has_own_trainer; /* the user named it, or asked for its schedule file */
    int64_t top;
} dt_layout_request;

/* `texts` is numbered as dt_run_fields, with NULL for a field that was not given. The request
 * borrows them. Its space has no `base` yet. */
dt_status dt_layout_request_read(const char *const *texts, const dt_options *options,
                                 dt_layout_request *out, dt_error *err);
/* Describes the run, with every choice still open. */
dt_status dt_layout_request_describe(const dt_layout_request *request, dt_arena *arena,
                                     dt_finished_run *out, dt_error *err);
/* Moves such a run to another number of GPUs. */
void dt_layout_request_resize(const dt_layout_request *request, int64_t gpus, dt_training *run);

typedef struct {
    dt_training run;
    dt_prediction prediction;
    bool is_indistinguishable;    /* from the best, which is itself not */
    const char *loses_because;    /* a phrase; NULL for the best */
    dt_trainer_settings settings; /* zeroed without a trainer */
} dt_listed_layout;

typedef struct {
    dt_label change; /* such as "tp 8" */
    dt_found_layout layout;
    bool fits;
    const char *loses_because;
} dt_layout_alternative;

enum { DT_MAX_ALTERNATIVES = 16 };

/* Starts zeroed, and must not move. */
typedef struct {
    dt_layout_request request;
    dt_finished_run described; /* the fields that are no choices */
    dt_listed_layout *layouts; /* best first */
    size_t count;
    dt_layout_alternative alternatives[DT_MAX_ALTERNATIVES];
    size_t alternative_count;
    /* If none fits: the best on the fewest GPUs on which one does. NULL if there is none. */
    dt_listed_layout *on_fewest_gpus;
    int64_t predictions; /* how many whole layouts the searches predicted */
    dt_notes notes;
    dt_files files; /* the best's schedule, if it was asked for */

    const dt_options *options;
    dt_database *database;
    dt_corrector *corrector;
    dt_layout_searcher searcher;
    dt_arena arena;
} dt_layouts;

/* The result borrows the texts and the options. Free it whatever the status. */
dt_status dt_layouts_make(const char *const *texts, const dt_options *options, dt_layouts *out,
                          dt_error *err);
void dt_layouts_free(dt_layouts *it);
/* Writes what --json prints. */
dt_result_writer dt_layouts_write;

/* Fills `alternatives`. Each search may do as much work as `allowance`. */
dt_status dt_layouts_compare(dt_layouts *it, const dt_found_layout *best, int64_t allowance,
                             dt_error *err);
/* Where the most of a slower layout's further time goes, as a phrase. NULL when out of memory. */
const char *dt_layout_loss(const dt_found_layout *slower, const dt_found_layout *best,
                           dt_arena *arena);

#endif
