/* A model's costs layer by layer, from JSON or CSV. docs/reference/formats.md gives the formats. */
#ifndef DT_CORE_PIPELINE_LAYERS_H
#define DT_CORE_PIPELINE_LAYERS_H

#include "core/pipeline/pipeline.h"

enum { DT_MAX_LAYERS = 4096 };

typedef struct {
    dt_stage *costs;    /* in model order, with repeats written out */
    const char **names; /* each may be NULL */
    uint32_t count;
    const char *notes[2]; /* on what was skipped, and on a row that may be a total; may be NULL */
    dt_arena arena;
} dt_layers;

/* All layers together are within the limits of one stage. Free `out->arena` in any case. */
dt_status dt_layers_read(const char *path, dt_layers *out, dt_error *err);

#endif
