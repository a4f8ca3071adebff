#include "scheduler/recompute/recompute.h"

#include "core/base/digest.h"
#include "scheduler/overlap/bound.h"
#include "scheduler/overlap/reorder.h"

#include <string.h>

enum {
    MOST_TRIALS = 24,      /* for each list of moves */
    FIRST_STRIDE = 16,     /* the first change of the target is this part of what is allocated */
    HALVINGS = 5,          /* of that stride */
    LEAST_GAIN_PART = 200, /* of the step, for which graphs that fit as they are get changed */
};

typedef struct {
    dt_digest choice;
    dt_recompute_figures figures;
} trial;

typedef struct {
    dt_recomputer *it;
    int64_t cap_bytes;
    bool *choice, *scratch, *best_choice;
    dt_recompute_figures best;
    trial trials[DT_RECOMPUTE_PRICINGS * (MOST_TRIALS + 2) + 1];
    uint32_t trial_count;
} search;

/* A limit of DT_UNLIMITED leaves the graph in its own order. */
static dt_status order_graph(const dt_recomputer *it, const dt_simulator *simulator,
                             int64_t limit_bytes, dt_arena *arena, dt_score *out, dt_error *err)
{
    dt_reorder_goal goal = {.start = simulator->own_order,
                            .steps = DT_NO_SLACK,
                            .limit_bytes = limit_bytes,
                            .effort = it->effort,
                            .is_quick = it->is_quick};
    DT_TRY(dt_simulate_score(simulator, goal.start, &goal.start_score, err));
    *out = goal.start_score;
    if (limit_bytes == DT_UNLIMITED)
        return DT_OK;
    uint32_t *order = DT_NEW(arena, uint32_t, simulator->order_length);
    if (!order)
        return DT_NO_MEMORY(err);
    DT_TRY(dt_lower_bound(simulator, &goal.bound_ns, NULL, err));
    return dt_reorder(simulator, &goal, order, out, NULL, err);
}

/* Adds a graph to the figures. `outside_bytes` are live beside it. */
static dt_status judge_graph(const dt_recomputer *it, const dt_graph *graph, int64_t cap_bytes,
                             int64_t outside_bytes, dt_recompute_figures *figures, dt_error *err)
{
    dt_costs *costs = NULL;
    dt_simulator simulator = {0};
    dt_score score = {0};
    outside_bytes = dt_recompute_total_bytes(&it->model, outside_bytes, figures->saved_bytes);
    int64_t limit_bytes =
        cap_bytes == DT_UNLIMITED ? cap_bytes : dt_max(cap_bytes - outside_bytes, 0);
    dt_status status = it->coster->cost(it->coster->context, graph, &costs, err);
    if (status == DT_OK)
        status = dt_simulator_init(graph, costs, &simulator, err);
    if (status == DT_OK)
        status = order_graph(it, &simulator, limit_bytes, &simulator.arena, &score, err);
    figures->step_ns += score.step_ns;
    figures->compute_ns += score.step_ns - score.exposed_ns;
    figures->peak_bytes = dt_max(figures->peak_bytes, score.peak_bytes + outside_bytes);
    dt_simulator_free(&simulator);
    dt_costs_free(costs);
    return status;
}

static dt_status judge(dt_recomputer *it, bool *choice, int64_t cap_bytes,
                       dt_recompute_figures *out, dt_error *err)
{
    const dt_graph *forward = it->model.stage->forward;
    dt_sketch_choice(&it->sketch, choice);
    *out = (dt_recompute_figures){.saved_bytes = it->sketch.saved_bytes};
    for (uint32_t i = 0; i < forward->node_count; i++) {
        if (it->sketch.position[forward->node_count + i] == DT_NONE)
            continue;
        dt_op_kind kind = dt_node_kind(forward, &forward->nodes[i]);
        out->products +=
            kind == DT_OP_MATMUL || kind == DT_OP_CONVOLUTION || kind == DT_OP_ATTENTION;
        out->gathers += it->model.nodes[i].is_collective;
    }
    dt_rewritten_stage both = {0};
    dt_status status = dt_recompute_rewrite(&it->sketch, it->model.rules.in_flight > 0, &both, err);
    if (status == DT_OK)
        status = judge_graph(it, both.stage.forward, cap_bytes, 0, out, err);
    if (status == DT_OK)
        status = judge_graph(it, both.stage.backward, cap_bytes, both.outside_bytes, out, err);
    dt_rewritten_stage_free(&both);
    return status;
}

/* What fits beats what does not. Then the shorter step wins, or the lower peak. */
static bool is_better(const search *s, const dt_recompute_figures *a, const dt_recompute_figures *b)
{
    int64_t over_a = dt_max(a->peak_bytes - s->cap_bytes, 0);
    int64_t over_b = dt_max(b->peak_bytes - s->cap_bytes, 0);
    if (over_a != over_b)
        return over_a < over_b;
    return a->step_ns != b->step_ns ? a->step_ns < b->step_ns : a->compute_ns < b->compute_ns;
}

/* Judges the search's `choice`, unless that was done before. */
static dt_status try_choice(search *s, dt_recompute_figures *out, dt_error *err)
{
    size_t size = s->it->model.forward_count * sizeof(bool);
    dt_digest digest = dt_digest_start();
    dt_digest_bytes(&digest, s->choice, size);
    for (const trial *it = s->trials; it < s->trials + s->trial_count; it++)
        if (it->choice.high == digest.high && it->choice.low == digest.low) {
            *out = it->figures;
            return DT_OK;
        }
    DT_TRY(judge(s->it, s->choice, s->cap_bytes, out, err));
    if (s->trial_count == 0 || is_better(s, out, &s->best)) {
        s->best = *out;
        memcpy(s->best_choice, s->choice, size);
    }
    s->trials[s->trial_count++] = (trial){digest, *out};
    return DT_OK;
}

static dt_status try_target(search *s, const dt_recompute_moves *moves, int64_t target_bytes,
                            dt_recompute_figures *out, dt_error *err)
{
    dt_recompute_moves_choose(moves, target_bytes, &s->it->sketch, s->choice, s->scratch);
    return try_choice(s, out, err);
}

/* A sketch may be over the cap and still be ordered to fit, or fit and leave no room to prefetch.
 * So the target for its peak moves down and up from the cap, in strides that halve. At effort
 * 0, the first that fits is taken. */
static dt_status search_targets(search *s, const dt_recompute_moves *moves, dt_error *err)
{
    const dt_recomputer *it = s->it;
    int64_t most_bytes = moves->moves.items[0].peak_bytes;
    int64_t least_bytes = moves->moves.items[moves->moves.count - 1].peak_bytes;
    int64_t target_bytes = dt_max(dt_min(s->cap_bytes, most_bytes), least_bytes);
    int64_t stride_bytes = (target_bytes - it->lasting_bytes) / FIRST_STRIDE;
    int64_t least_stride_bytes = stride_bytes >> HALVINGS;
    dt_recompute_figures best;
    dt_recompute_figures found;
    DT_TRY(try_target(s, moves, target_bytes, &best, err));
    for (int count = 0, way = -1, misses = 0; count < MOST_TRIALS; count++) {
        bool fits = best.peak_bytes <= s->cap_bytes;
        if (stride_bytes <= least_stride_bytes || (fits && it->effort == 0) ||
            (!fits && target_bytes == least_bytes))
            break;
        int64_t next_bytes =
            dt_max(dt_min(target_bytes + way * stride_bytes, most_bytes), least_bytes);
        DT_TRY(try_target(s, moves, next_bytes, &found, err));
        if (is_better(s, &found, &best)) {
            best = found;
            target_bytes = next_bytes;
            misses = 1; /* the way back is known to be worse */
            continue;
        }
        way = -way;
        if (++misses == 2) {
            stride_bytes /= 2;
            misses = 0;
        }
    }
    return best.peak_bytes > s->cap_bytes ? try_target(s, moves, least_bytes, &found, err) : DT_OK;
}

static bool may_gather_again(const dt_recompute_model *model)
{
    for (uint32_t i = 0; i < model->forward_count; i++)
        if (model->nodes[i].is_open && model->nodes[i].is_collective)
            return true;
    return false;
}

static bool is_worth_it(int64_t step_ns, int64_t given_ns)
{
    return step_ns < given_ns - given_ns / LEAST_GAIN_PART;
}

static dt_status run(search *s, dt_error *err)
{
    static const int overlaps[DT_RECOMPUTE_PRICINGS] = {0, 2, 8};
    dt_recomputer *it = s->it;
    size_t size = it->model.forward_count * sizeof(bool);
    dt_recompute_figures given;
    dt_recompute_figures unlimited;
    memcpy(s->choice, it->model.given, size);
    DT_TRY(try_choice(s, &given, err));
    bool fits = given.peak_bytes <= s->cap_bytes;
    if (fits) {
        DT_TRY(judge(it, s->choice, 4 * DT_MAX_TOTAL_BYTES, &unlimited, err));
        if (!is_worth_it(unlimited.step_ns, given.step_ns))
            return DT_OK;
    }
    for (int k = 0; k < (may_gather_again(&it->model) ? DT_RECOMPUTE_PRICINGS : 1); k++) {
        it->moves[k].overlap = overlaps[k];
        if (it->moves[k].moves.count == 0)
            DT_TRY(dt_recompute_moves_find(&it->sketch, &it->moves[k], err));
        DT_TRY(search_targets(s, &it->moves[k], err));
    }
    if (fits && !is_worth_it(s->best.step_ns, given.step_ns)) {
        s->best = given;
        memcpy(s->best_choice, it->model.given, size);
    }
    return DT_OK;
}

dt_status dt_recomputer_choose(dt_recomputer *it, int64_t cap_bytes, bool *choice,
                               dt_recompute_figures *out, dt_error *err)
{
    dt_arena arena = {0};
    search s = {.it = it,
                .cap_bytes = dt_min(cap_bytes, 4 * DT_MAX_TOTAL_BYTES),
                .choice = DT_NEW(&arena, bool, it->model.forward_count),
                .scratch = DT_NEW(&arena, bool, it->model.forward_count),
                .best_choice = choice};
    dt_status status = arena.failed ? DT_NO_MEMORY(err) : run(&s, err);
    dt_arena_free(&arena);
    DT_TRY(status);
    dt_sketch_choice(&it->sketch, choice);
    *out = s.best;
    return DT_OK;
}

bool dt_recomputer_changes(const dt_recomputer *it, const bool *choice)
{
    return memcmp(choice, it->model.given, it->model.forward_count * sizeof *choice) != 0;
}

dt_status dt_recomputer_open(dt_recomputer *it, const dt_stage_graphs *stage,
                             dt_recompute_rules rules, dt_error *err)
{
    dt_recompute_model *model = &it->model;
    DT_TRY(dt_recompute_model_build(stage, rules, it->coster, model, err));
    it->sketch = dt_sketch_new(model, &model->arena);
    if (model->arena.failed)
        return DT_NO_MEMORY(err);
    for (uint32_t k = 0; k < stage->parameters.count; k++)
        it->lasting_bytes += model->nodes[stage->parameters.items[k].value].bytes;
    return judge(it, model->given, DT_UNLIMITED, &it->given, err);
}

void dt_recomputer_free(dt_recomputer *it)
{
    for (int k = 0; k < DT_RECOMPUTE_PRICINGS; k++)
        dt_recompute_moves_free(&it->moves[k]);
    dt_arena_free(&it->model.arena);
}
