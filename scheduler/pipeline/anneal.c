/* A pipeline has many critical paths at once, so hardly any one change shortens the step. Paths are
 * therefore compared by a smooth maximum, the blur, which rewards a change for each path that it
 * shortens. The blur fades as the search goes on. */
#include "scheduler/pipeline/anneal.h"

enum { WORK_PER_ACTION = 5, TIDY_SWEEPS = 6 };

/* In units of a typical pass. Twice this noise destroys a good order's pattern for good. */
#define FIRST_BLUR 1.0
#define LAST_BLUR 0.05
#define FIRST_NOISE 0.1

typedef struct {
    const dt_pipeline_model *model;
    dt_random *random;
    double noise_ns; /* the mean loss that a change may bring */
} annealer;

/* Cuts a small random number off a supply of bits. */
static uint32_t take_below(uint64_t *bits, uint32_t bound)
{
    uint32_t byte = *bits & 0xFF;
    *bits >>= 8;
    return byte * bound >> 8;
}

/* Turns the B at one end of `old` into two halves, one at each end. */
static bool split(const dt_pipeline_model *model, const dt_stretch *old, bool from_back,
                  bool reversed, dt_stretch *changed)
{
    uint32_t type = old->types[from_back ? old->count - 1 : 0], s = dt_action_type_stage(type);
    const dt_stage *stage = &model->pipeline->stages[s];
    if (dt_action_type_kind(type) != DT_BACKWARD || stage->backward_ns <= stage->input_ns)
        return false;
    changed->count = old->count + 1;
    for (uint32_t i = 1; i < old->count; i++)
        changed->types[i] = old->types[i - from_back];
    changed->types[0] = dt_backward_half(s, reversed, false);
    changed->types[old->count] = dt_backward_half(s, reversed, true);
    return true;
}

static bool has_halves_at_ends(const dt_stretch *stretch, bool reversed)
{
    uint32_t s = dt_action_type_stage(stretch->types[0]);
    return stretch->types[0] == dt_backward_half(s, reversed, false) &&
           stretch->types[stretch->count - 1] == dt_backward_half(s, reversed, true);
}

static bool propose(const dt_pipeline_model *model, const dt_stretch *old, bool reversed,
                    uint64_t *bits, dt_stretch *changed)
{
    if (model->fusing_pays) {
        uint32_t draw = take_below(bits, 8);
        if (has_halves_at_ends(old, reversed) && draw < 6 &&
            dt_fusing_pays(&model->pipeline->stages[dt_action_type_stage(old->types[0])])) {
            dt_stretch_fuse(old, draw % 2, changed);
            return true;
        }
        if ((draw < 2 || old->count == 1) && split(model, old, draw % 2, reversed, changed))
            return true;
    }
    if (old->count < 2)
        return false;
    dt_stretch_rotate(old, 1 + take_below(bits, old->count - 1), changed);
    return true;
}

static void try_change(void *context, dt_sweep *sweep, uint32_t rank, bool reversed)
{
    const annealer *a = context;
    uint64_t bits = dt_random_below(a->random, UINT64_C(1) << 63);
    uint32_t count = 2 + take_below(&bits, 1 + take_below(&bits, DT_WIDEST_STRETCH - 1));
    if (a->model->fusing_pays && take_below(&bits, 8) == 0)
        count = 1;
    dt_stretch old, changed;
    dt_sweep_peek(sweep, rank, count, &old);
    if (!propose(a->model, &old, reversed, &bits, &changed) ||
        !dt_sweep_allows(sweep, rank, &changed))
        return;
    double loss_ns = dt_sweep_measure(sweep, rank, old.count, &changed) -
                     dt_sweep_measure(sweep, rank, old.count, &old);
    double luck = take_below(&bits, 256) / 256.0;
    if (loss_ns <= 5 * (luck * luck) * (luck * luck) * a->noise_ns)
        dt_sweep_replace(sweep, rank, old.count, &changed);
}

int64_t dt_anneal(const dt_pipeline_model *model, dt_sweep *sweep, double heat, int64_t work,
                  int64_t goal_ns, dt_random *random, dt_action_order *order)
{
    int64_t sweep_work = WORK_PER_ACTION * (int64_t)dt_order_start(model, model->rank_count);
    double typical_ns = (double)model->typical_ns;
    annealer a = {model, random, 0};
    order->step_ns = dt_sweep_load(sweep, order, FIRST_BLUR * typical_ns);
    int64_t done = sweep_work / 2;
    for (; done < work && order->step_ns > goal_ns; done += sweep_work) {
        double left = heat * (1 - (double)done / (double)work);
        a.noise_ns = FIRST_NOISE * left * left * typical_ns;
        double blur = LAST_BLUR + (FIRST_BLUR - LAST_BLUR) * left * left;
        int64_t step_ns = dt_sweep_run(sweep, blur * typical_ns, try_change, &a);
        if (step_ns < order->step_ns) {
            dt_sweep_store(sweep, order);
            order->step_ns = step_ns;
        }
    }
    return done;
}

typedef struct {
    const dt_pipeline_model *model;
    double step_ns;
    bool fuses;
} tidier;

static bool try_within_step(const tidier *t, dt_sweep *sweep, uint32_t rank, uint32_t replaced,
                            dt_stretch *changed)
{
    if (!dt_sweep_allows(sweep, rank, changed) ||
        dt_sweep_measure(sweep, rank, replaced, changed) > t->step_ns)
        return false;
    dt_sweep_replace(sweep, rank, replaced, changed);
    return true;
}

/* The B goes where the I was, so that the W's memory is freed no later. */
static bool try_fusing(const tidier *t, dt_sweep *sweep, uint32_t rank, bool reversed)
{
    uint32_t next = dt_sweep_next(sweep, rank), s = dt_action_type_stage(next);
    const dt_stage *stage = &t->model->pipeline->stages[s];
    if (next != dt_backward_half(s, reversed, false) ||
        stage->backward_ns > stage->input_ns + stage->weight_ns)
        return false;
    dt_stretch old, changed;
    dt_sweep_peek(sweep, rank, DT_WIDEST_STRETCH, &old);
    uint32_t most = old.count;
    for (old.count = 2; old.count <= most; old.count++)
        if (has_halves_at_ends(&old, reversed)) {
            dt_stretch_fuse(&old, reversed, &changed);
            return try_within_step(t, sweep, rank, old.count, &changed);
        }
    return false;
}

static void tidy_next(void *context, dt_sweep *sweep, uint32_t rank, bool reversed)
{
    const tidier *t = context;
    if (t->fuses && try_fusing(t, sweep, rank, reversed))
        return;
    dt_stretch old, changed;
    dt_sweep_peek(sweep, rank, 2, &old);
    if (old.count < 2)
        return;
    bool first_takes = dt_action_type_kind(old.types[reversed]) == DT_FORWARD;
    bool second_frees = dt_action_type_kind(old.types[!reversed]) != DT_FORWARD;
    if (first_takes && second_frees) {
        dt_stretch_rotate(&old, 1, &changed);
        try_within_step(t, sweep, rank, 2, &changed);
    }
}

void dt_tidy(const dt_pipeline_model *model, dt_sweep *sweep, dt_action_order *order)
{
    order->step_ns = dt_sweep_load(sweep, order, 0);
    for (int i = 0; i < TIDY_SWEEPS; i++) {
        tidier t = {model, (double)order->step_ns, i >= 2};
        int64_t step_ns = dt_sweep_run(sweep, 0, tidy_next, &t);
        if (step_ns > order->step_ns) /* beyond 2^53 ns, lengths are rounded */
            return;
        dt_sweep_store(sweep, order);
        order->step_ns = step_ns;
    }
}
