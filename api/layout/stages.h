/* The last choices of a layout: its schedule, its virtual stages, the layers on each, and how many
 * of them are recomputed. Each way is bounded from its units' bounds, and none is simulated. */
#ifndef DT_API_LAYOUT_STAGES_H
#define DT_API_LAYOUT_STAGES_H

#include "api/layout/bounds.h"
#include "api/layout/space.h"

typedef struct dt_stage_scan {
    const dt_layout_space *space;
    const dt_unit_bounds *bounds;
    dt_layout_bound limit; /* the visitor may lower its step */
    dt_status (*visit)(struct dt_stage_scan *scan, const dt_training *run, dt_layout_bound bound,
                       dt_error *err);
    void *context;
    int64_t bounded; /* how many layouts */
} dt_stage_scan;

/* Visits each valid layout whose bounds are within the limit, where `run` has the earlier choices.
 * Of those that differ only in `recompute_layers`, it visits the one that recomputes least. */
dt_status dt_stages_scan(dt_stage_scan *scan, const dt_training *run, dt_error *err);

/* Raises `recompute_layers` to its next value. False if there is none. */
bool dt_recompute_more(const dt_layout_space *space, dt_training *run);

#endif
