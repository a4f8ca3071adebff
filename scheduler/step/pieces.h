/* Under coarse cuts, a segment of compute is a piece: one call of a compiled function. Views and
 * fusion's temporaries are made again in each piece that reads them, so a segment of only those is
 * none. Nor is one of eager nodes, which run one by one. */
#ifndef DT_SCHEDULER_STEP_PIECES_H
#define DT_SCHEDULER_STEP_PIECES_H

#include "scheduler/step/outline.h"

/* What the host spends on a segment that has these nodes. It is all spent before the segment
 * starts, which is too cautious only while the host is not ahead. */
dt_host_launch dt_segment_launch(const dt_template *template, const dt_host_model *host,
                                 const uint32_t *nodes, uint32_t count);

typedef struct {
    int64_t calls;     /* in a step */
    uint32_t distinct; /* by their operators, attributes, tensors, wiring and outputs */
} dt_piece_counts;

dt_status dt_pieces_count(const dt_outline *outline, uint32_t rank, dt_piece_counts *out,
                          dt_error *err);

#endif
