/* A variant is a template whose phases are ordered and cut into segments. A rank may switch to
 * another phase only between segments. A storage is always freed by the same segment, which waits
 * for its other users, so a segment's effect on memory does not depend on how phases interleave. */
#ifndef DT_SCHEDULER_STEP_VARIANT_H
#define DT_SCHEDULER_STEP_VARIANT_H

#include "scheduler/step/orders.h"

/* What the host spends on each call under coarse cuts. */
typedef struct {
    int64_t piece_ns, kernel_ns, collective_ns, wait_ns;
    bool is_in_line; /* the host computes too, so it never runs ahead */
} dt_host_model;

/* Either one collective, or compute that may start with a wait. */
typedef struct {
    /* The interleaver reads the first few at every choice, so they lie together. */
    int64_t peak_bytes, net_bytes; /* at most and at its end, above what was live before */
    int64_t rest_peak_bytes, rest_net_bytes; /* the same from here to the body's end */
    int64_t lead_ns;        /* compute until the next collective; INT64_MAX if there is none */
    uint32_t lead_stream;   /* of that collective */
    uint32_t first;         /* its first node's place in the phase's order */
    uint16_t needed_phases; /* a bit for each entry of `needs` that this segment raises */
    uint8_t awaited_phase;
    bool awaits_tokens;             /* it starts with the wait for an all-to-all of experts */
    uint32_t needs[DT_PHASE_COUNT]; /* how many segments of each other phase must come first */
    dt_task task; /* `awaits` is a segment of this body, or of the one of `awaited_phase` */
    int64_t wire_ns;
    dt_host_launch launch; /* zero unless the cuts are coarse */
} dt_segment;

/* One phase's nodes and segments. The first segment's `rest_` figures describe all of it. */
typedef struct {
    dt_phase_order order;
    dt_segment *segments; /* with an empty one behind the last */
    uint32_t count;
    uint32_t message_count; /* so many of its first segments send or receive */
    int64_t compute_ns;
    bool writes_parameter; /* if so, two microbatches must not overlap in it */
} dt_phase_body;

/* A stage at one level of hoisting, and in one style of order. */
typedef struct {
    const dt_template *template;
    dt_phase_body bodies[2][DT_PHASE_COUNT]; /* first with I and W apart, then fused */
    int64_t parameter_bytes, data_bytes;     /* the data of one microbatch */
    bool is_coarse;
} dt_variant;

dt_status dt_variant_build(const dt_template *template, dt_order_rules rules,
                           const dt_host_model *host, dt_arena *arena, dt_variant *out,
                           dt_error *err);

#endif
