/* Branch and bound over a space of layouts. The partial layout with the least bound is taken next,
 * and gets either a better bound or its next choices. Only whole layouts are predicted, and the
 * search ends when no bound is below the steps that it has found. */
#ifndef DT_API_LAYOUT_SEARCH_H
#define DT_API_LAYOUT_SEARCH_H

#include "api/layout/stages.h"
#include "api/predict/correction.h"

/* What the searches for one model on one cluster share. It must not move. */
typedef struct {
    dt_predictor predictor;
    dt_known_stages cache;
    dt_bounder bounder;
    dt_corrector *corrector;
    dt_least_correction least;
    int64_t predictions; /* so far */
} dt_layout_searcher;

/* The run gives the model and the cluster. Close the searcher whatever the status. */
dt_status dt_layout_searcher_open(const dt_training *run, const dt_options *options,
                                  dt_database *database, dt_corrector *corrector,
                                  dt_layout_searcher *out, dt_error *err);
void dt_layout_searcher_close(dt_layout_searcher *searcher);

typedef struct {
    dt_training run;
    int64_t step_ns, times_ns[DT_TIME_KIND_COUNT];
    int64_t allocated_bytes, room_bytes; /* the second is what the memory limit leaves for them */
} dt_found_layout;

/* As `dovetail predict` would, with its correction. */
dt_status dt_layout_predict(dt_layout_searcher *searcher, const dt_training *run,
                            dt_found_layout *out, dt_error *err);

typedef struct {
    dt_found_layout *found; /* has room for those that are wanted, and at least one */
    size_t wanted;          /* how many to find; with 0, it stops at the first that fits */
    int64_t work_limit;     /* as dt_predictor counts work */
    int64_t known_best_ns;  /* in a larger space that has been searched; or 0 */

    size_t count; /* of the fastest that fit, best first; no two have the same tp, cp, pp and ep */
    bool is_cut_short;     /* by the limit of work */
    int64_t unsearched_ns; /* if so, no layout that was left has a shorter step */
} dt_layout_search;

/* Fills in the rest of `result`, whose first four members the caller sets. */
dt_status dt_layouts_search(dt_layout_searcher *searcher, const dt_layout_space *space,
                            dt_layout_search *result, dt_error *err);

#endif
