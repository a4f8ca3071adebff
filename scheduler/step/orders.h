/* Orders the nodes of one phase as if no other phase ran: with the overlap scheduler, or for coarse
 * cuts by the rules of coarse.h. */
#ifndef DT_SCHEDULER_STEP_ORDERS_H
#define DT_SCHEDULER_STEP_ORDERS_H

#include "scheduler/step/template.h"

/* How much memory a phase may spend on hiding its own collectives. */
typedef enum {
    DT_ORDER_TRACED,    /* the order is left alone */
    DT_ORDER_MIN_PEAK,  /* as little as can be found */
    DT_ORDER_SAME_PEAK, /* the traced order's peak */
    DT_ORDER_MORE_MEMORY,
    DT_ORDER_LATE_WEIGHTS, /* as traced, but weight gradients run behind the next tokens sent */
    DT_ORDER_STYLE_COUNT
} dt_order_style;

static inline bool dt_order_is_searched(dt_order_style style)
{
    return style != DT_ORDER_TRACED && style != DT_ORDER_LATE_WEIGHTS;
}

/* Coarse cuts come in several grains. The first leaves a layer in one piece. */
enum { DT_GRAIN_COUNT = 4 };

typedef struct {
    dt_order_style style;
    int effort;
    bool is_coarse;
    int grain;
} dt_order_rules;

typedef struct {
    uint32_t *nodes;
    uint32_t count;
    int64_t alone_ns;        /* how long F, I or W takes by itself, with its inputs on time */
    const bool *opens_piece; /* by position; NULL unless the cuts are coarse */
} dt_phase_order;

/* `keys` is by node. Nodes of one key keep their order. Check `scratch->failed` afterwards. */
void dt_phase_order_sort(dt_phase_order *order, const int64_t *keys, dt_arena *scratch);

/* In a fused backward, DT_PHASE_INPUT also has the nodes of DT_PHASE_WEIGHT. */
static inline dt_phase dt_template_phase(const dt_template *it, uint32_t node, bool is_fused)
{
    dt_phase phase = it->nodes[node].phase;
    return is_fused && phase == DT_PHASE_WEIGHT ? DT_PHASE_INPUT : phase;
}

/* By storage, the phase that frees it, or DT_PHASE_COUNT. NULL when out of memory. */
uint8_t *dt_template_free_phases(const dt_template *it, bool is_fused, dt_arena *arena);

dt_status dt_phase_order_find(const dt_template *it, dt_phase phase, bool is_fused,
                              dt_order_rules rules, dt_arena *arena, dt_phase_order *out,
                              dt_error *err);

#endif
