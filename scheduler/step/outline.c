#include "scheduler/step/outline.h"

#include "scheduler/pipeline/lower.h"
#include "scheduler/pipeline/schedule.h"

#include <string.h>

/* The pipeline's search has one limit for all ranks, so it gets bytes as shares of each rank's. */
#define WHOLE_ROOM (INT64_C(1) << 30)
enum { MAX_SEARCHES = 3 };

typedef struct {
    dt_outline *outline;
    dt_timetable_request request;
    dt_pipeline pipeline; /* with times */
    bool *is_fused;       /* by stage and microbatch */
    uint32_t action_count;
    dt_arena scratch;
} builder;

bool dt_step_layout_suits(const dt_step_layout *layout, const dt_named_schedule *schedule)
{
    return schedule->shape == DT_ONE_STAGE_EACH
               ? layout->is_consecutive
               : dt_pipeline_has_shape(&layout->pipeline, schedule->shape);
}

typedef struct {
    int64_t persistent_bytes, activation_bytes, weight_grad_bytes;
    int64_t transient_bytes; /* above the activations, while a phase runs */
} stage_bytes;

static stage_bytes measure_bytes(const dt_variant *variant, uint32_t microbatches)
{
    stage_bytes it = {variant->parameter_bytes + variant->data_bytes * microbatches, 0, 0, 0};
    int64_t live_bytes = 0;
    for (dt_phase phase = 0; phase < DT_PHASE_REDUCE; phase++) {
        const dt_segment *whole = variant->bodies[false][phase].segments;
        if (dt_phase_runs_once(phase)) {
            it.persistent_bytes += whole->rest_net_bytes;
            continue;
        }
        it.transient_bytes = dt_max(it.transient_bytes, live_bytes + whole->rest_peak_bytes);
        live_bytes += whole->rest_net_bytes;
        if (phase == DT_PHASE_SEND_F)
            it.activation_bytes = live_bytes;
        if (phase == DT_PHASE_SEND_B)
            it.weight_grad_bytes = live_bytes;
    }
    /* In the pipeline's model only F takes memory, so it is charged with what I leaves too. */
    it.activation_bytes = dt_max(it.activation_bytes, it.weight_grad_bytes);
    it.transient_bytes -= it.activation_bytes;
    return it;
}

dt_rank_room dt_rank_room_find(const dt_step_layout *layout, const dt_variant *const *variants,
                               uint32_t rank, int64_t cap_bytes)
{
    const dt_pipeline *pipeline = &layout->pipeline;
    dt_rank_room it = {cap_bytes - layout->optimizer_bytes[rank], 0};
    int64_t transient_bytes = 0;
    for (uint32_t s = 0; s < pipeline->stage_count; s++) {
        if (dt_step_layout_rank(layout, s) != rank)
            continue;
        stage_bytes own = measure_bytes(variants[s], pipeline->microbatch_count);
        int64_t later = (int64_t)(pipeline->stage_count - s) * pipeline->rank_count;
        it.room_bytes -= own.persistent_bytes;
        it.steady_bytes += own.activation_bytes *
                           dt_min((later + pipeline->stage_count - 1) / pipeline->stage_count,
                                  pipeline->microbatch_count);
        transient_bytes = dt_max(transient_bytes, own.transient_bytes);
    }
    it.room_bytes -= transient_bytes;
    return it;
}

static int64_t time_of(const dt_phase_body *body, dt_timetable_request request)
{
    int64_t exposed_ns = body->order.alone_ns - body->compute_ns;
    return body->compute_ns + exposed_ns / 100 * request.exposed_percent;
}

void dt_outline_time_stages(const dt_outline *outline, dt_timetable_request request,
                            dt_pipeline *pipeline)
{
    const dt_step_layout *layout = outline->layout;
    int64_t forwards_ns = 0;
    for (uint32_t s = 0; s < pipeline->stage_count; s++) {
        const dt_variant *variant = outline->variants[s];
        dt_stage *stage = &pipeline->stages[s];
        stage->forward_ns = time_of(&variant->bodies[false][DT_PHASE_FORWARD], request);
        stage->input_ns = time_of(&variant->bodies[false][DT_PHASE_INPUT], request);
        stage->weight_ns = time_of(&variant->bodies[false][DT_PHASE_WEIGHT], request);
        stage->backward_ns = request.splits_all
                                 ? stage->input_ns + stage->weight_ns
                                 : time_of(&variant->bodies[true][DT_PHASE_INPUT], request);
        dt_peer next = dt_step_layout_peer(layout, s, DT_PHASE_SEND_F);
        int64_t transfer_ns = 0;
        for (uint32_t p = 0; next.pp_group != DT_NONE && p < layout->stages->items[s].outputs.count;
             p++)
            transfer_ns += layout->costs->node_ns[dt_step_layout_prototype(layout, next, p)];
        pipeline->transfer_ns = dt_max(pipeline->transfer_ns, transfer_ns);
        forwards_ns += stage->forward_ns;
    }
    pipeline->transfer_ns +=
        forwards_ns / dt_max(pipeline->stage_count, 1) / 100 * request.delay_percent;
}

/* For schedules with one stage on each rank: a rank's consecutive stages count as one. */
static dt_status build_consecutive(builder *b, const dt_named_schedule *schedule, dt_timetable *out,
                                   dt_error *err)
{
    uint32_t ranks = b->pipeline.rank_count;
    dt_pipeline merged = b->pipeline;
    merged.stage_count = ranks;
    merged.stages = DT_NEW(&b->scratch, dt_stage, ranks);
    uint32_t *first = DT_NEW(&b->scratch, uint32_t, (size_t)ranks + 1);
    *out = (dt_timetable){DT_NEW(&b->scratch, dt_action,
                                 (size_t)3 * b->pipeline.stage_count * merged.microbatch_count),
                          DT_NEW(&b->scratch, uint32_t, (size_t)ranks + 1)};
    if (b->scratch.failed)
        return DT_NO_MEMORY(err);
    for (uint32_t s = 0; s < b->pipeline.stage_count; s++) {
        uint32_t rank = b->pipeline.stages[s].rank;
        merged.stages[rank].rank = rank;
        first[rank + 1] = s + 1;
    }
    dt_timetable coarse;
    DT_TRY(dt_named_build(schedule, &merged, &b->scratch, &coarse, err));
    for (uint32_t r = 0, count = 0; r < ranks; out->starts[++r] = count)
        for (uint32_t at = coarse.starts[r]; at < coarse.starts[r + 1]; at++)
            for (uint32_t k = 0; k < first[r + 1] - first[r]; k++) {
                dt_action action = coarse.actions[at];
                action.stage = action.kind == DT_FORWARD ? first[r] + k : first[r + 1] - 1 - k;
                out->actions[count++] = action;
            }
    return DT_OK;
}

/* One microbatch after another, with nothing in parallel. */
static dt_status build_serial(const dt_pipeline *pipeline, dt_arena *arena, dt_timetable *out,
                              dt_error *err)
{
    uint32_t stages = pipeline->stage_count;
    dt_timetable serial = {
        DT_NEW(arena, dt_action, (size_t)2 * stages * pipeline->microbatch_count),
        DT_NEW(arena, uint32_t, (size_t)pipeline->rank_count + 1)};
    if (arena->failed)
        return DT_NO_MEMORY(err);
    uint32_t count = 0;
    for (uint32_t rank = 0; rank < pipeline->rank_count; serial.starts[++rank] = count)
        for (uint32_t k = 0; k < pipeline->microbatch_count; k++)
            for (uint32_t step = 0; step < 2 * stages; step++) {
                uint32_t s = step < stages ? step : 2 * stages - 1 - step;
                if (pipeline->stages[s].rank == rank)
                    serial.actions[count++] =
                        (dt_action){s, k, step < stages ? DT_FORWARD : DT_BACKWARD, false};
            }
    *out = serial;
    return DT_OK;
}

/* A pair's backward frees memory as its forward takes it, so the row's peak is nearest to the truth
 * with the backward first. */
static void put_backwards_first(dt_timetable *timetable, uint32_t ranks)
{
    for (uint32_t at = 0; at < timetable->starts[ranks]; at++) {
        dt_action *pair = &timetable->actions[at];
        if (!pair->joins_next)
            continue;
        const dt_action forward = {pair->stage, pair->microbatch, DT_FORWARD, false};
        pair[0] = (dt_action){pair[1].stage, pair[1].microbatch, DT_BACKWARD, true};
        pair[1] = forward;
    }
}

static int64_t share_of(int64_t size_bytes, int64_t room_bytes)
{
    double share = (double)size_bytes / (double)dt_max(room_bytes, 1);
    return share > 1 ? WHOLE_ROOM + 1 : (int64_t)(share * (double)WHOLE_ROOM);
}

static dt_status copy_timetable(dt_timetable *it, uint32_t ranks, dt_arena *arena, dt_error *err)
{
    *it = (dt_timetable){dt_arena_copy(arena, it->actions, it->starts[ranks] * sizeof(dt_action)),
                         dt_arena_copy(arena, it->starts, ((size_t)ranks + 1) * sizeof(uint32_t))};
    return arena->failed ? DT_NO_MEMORY(err) : DT_OK;
}

static dt_status search(builder *b, const int64_t *rooms_bytes, dt_timetable *out, dt_error *err)
{
    dt_pipeline *pipeline = &b->pipeline;
    for (uint32_t s = 0; s < pipeline->stage_count; s++) {
        dt_stage *stage = &pipeline->stages[s];
        stage_bytes own = measure_bytes(b->outline->variants[s], pipeline->microbatch_count);
        stage->activation_bytes = share_of(own.activation_bytes, rooms_bytes[stage->rank]);
        stage->weight_grad_bytes = share_of(own.weight_grad_bytes, rooms_bytes[stage->rank]);
    }
    /* What more effort would gain here, interleaving gains anyway. */
    const dt_pipeline_goal goal = {DT_SCHEDULE_AUTO, WHOLE_ROOM, 0};
    dt_pipeline_plan *plan = NULL;
    dt_status status = dt_pipeline_plan_find(pipeline, goal, &plan, err);
    if (status == DT_ERR_INFEASIBLE)
        return build_serial(pipeline, &b->scratch, out, err);
    DT_TRY(status);
    *out = plan->timetable;
    status = copy_timetable(out, pipeline->rank_count, &b->scratch, err);
    dt_pipeline_plan_free(plan);
    return status;
}

/* Renumbers the microbatches so that each stage takes them in order, as its accumulators need. They
 * are all alike, so nothing is delayed. A backward stays fused unless an earlier W is due. */
static dt_status put_in_order(builder *b, dt_timetable *timetable, dt_error *err)
{
    uint32_t ranks = b->pipeline.rank_count;
    uint32_t(*done)[DT_BACKWARD] =
        dt_arena_array(&b->scratch, b->pipeline.stage_count, sizeof *done);
    dt_timetable out = {DT_NEW(&b->scratch, dt_action, (size_t)2 * timetable->starts[ranks]),
                        DT_NEW(&b->scratch, uint32_t, (size_t)ranks + 1)};
    if (b->scratch.failed)
        return DT_NO_MEMORY(err);
    for (uint32_t r = 0, count = 0; r < ranks; out.starts[++r] = count)
        for (uint32_t at = timetable->starts[r]; at < timetable->starts[r + 1]; at++) {
            uint32_t s = timetable->actions[at].stage;
            uint8_t kind = timetable->actions[at].kind;
            if (kind == DT_BACKWARD) {
                uint32_t k = done[s][DT_INPUT_GRAD]++;
                bool fuses = !b->request.splits_all && k == done[s][DT_WEIGHT_GRAD];
                b->is_fused[(size_t)s * b->pipeline.microbatch_count + k] = fuses;
                bool opens_pair = fuses && b->request.source == DT_TIMETABLE_PAIRED &&
                                  timetable->actions[at].joins_next;
                out.actions[count++] =
                    (dt_action){s, k, fuses ? DT_BACKWARD : DT_INPUT_GRAD, opens_pair};
                done[s][DT_WEIGHT_GRAD] += fuses;
                if (fuses)
                    continue;
                kind = DT_WEIGHT_GRAD;
            }
            out.actions[count++] = (dt_action){s, done[s][kind]++, kind, false};
        }
    *timetable = out;
    return DT_OK;
}

static void append(builder *b, uint32_t stage, uint32_t microbatch, dt_phase phase)
{
    bool is_fused = b->is_fused[(size_t)stage * b->pipeline.microbatch_count + microbatch];
    const dt_phase_body *body = &b->outline->variants[stage]->bodies[is_fused][phase];
    if (body->count > 0)
        b->outline->actions[b->action_count++] =
            (dt_step_action){body, stage, microbatch, (uint8_t)phase, is_fused, false};
}

/* Between stages of one rank, the receive is a copy, and the send only frees the original. */
static void hand_over(builder *b, dt_action action, dt_phase phase)
{
    if (action.stage == (phase == DT_PHASE_SEND_F ? b->pipeline.stage_count - 1 : 0))
        return;
    dt_peer with = dt_step_layout_peer(b->outline->layout, action.stage, phase);
    if (with.pp_group != DT_NONE)
        return;
    append(b, with.stage, action.microbatch, with.phase);
    append(b, action.stage, action.microbatch, phase);
}

static void append_action(builder *b, dt_action action)
{
    static const dt_phase phases[DT_ACTION_KIND_COUNT] = {[DT_FORWARD] = DT_PHASE_FORWARD,
                                                          [DT_INPUT_GRAD] = DT_PHASE_INPUT,
                                                          [DT_WEIGHT_GRAD] = DT_PHASE_WEIGHT,
                                                          [DT_BACKWARD] = DT_PHASE_INPUT,
                                                          [DT_SEND_FORWARD] = DT_PHASE_SEND_F,
                                                          [DT_SEND_BACKWARD] = DT_PHASE_SEND_B,
                                                          [DT_RECEIVE_FORWARD] = DT_PHASE_RECEIVE_F,
                                                          [DT_RECEIVE_BACKWARD] =
                                                              DT_PHASE_RECEIVE_B,
                                                          [DT_UNSHARD] = DT_PHASE_GATHER,
                                                          [DT_REDUCE_GRAD] = DT_PHASE_REDUCE};
    if (action.kind == DT_RESHARD)
        return;
    if (action.kind == DT_REDUCE_GRAD)
        action.microbatch = b->pipeline.microbatch_count - 1;
    if ((action.kind == DT_WEIGHT_GRAD || action.kind == DT_BACKWARD) && action.microbatch == 0)
        append(b, action.stage, 0, DT_PHASE_ZERO);
    dt_phase phase = phases[action.kind];
    uint32_t at = b->action_count;
    append(b, action.stage, action.microbatch, phase);
    if (at < b->action_count)
        b->outline->actions[at].opens_pair = action.joins_next;
    if (phase == DT_PHASE_FORWARD || phase == DT_PHASE_INPUT)
        hand_over(b, action, phase + 1);
}

static void find_peaks(const builder *b)
{
    dt_outline *outline = b->outline;
    memcpy(outline->input_bytes, outline->layout->optimizer_bytes,
           b->pipeline.rank_count * sizeof *outline->input_bytes);
    for (uint32_t s = 0; s < b->pipeline.stage_count; s++)
        outline->input_bytes[b->pipeline.stages[s].rank] +=
            outline->variants[s]->parameter_bytes +
            outline->variants[s]->data_bytes * b->pipeline.microbatch_count;
    for (uint32_t r = 0; r < b->pipeline.rank_count; r++) {
        int64_t live_bytes = outline->peak_bytes[r] = outline->input_bytes[r];
        for (uint32_t at = outline->starts[r]; at < outline->starts[r + 1]; at++) {
            const dt_segment *whole = outline->actions[at].body->segments;
            outline->peak_bytes[r] =
                dt_max(outline->peak_bytes[r], live_bytes + whole->rest_peak_bytes);
            live_bytes += whole->rest_net_bytes;
        }
    }
}

/* The times that a search was told are not those to compare its timetable by. */
static dt_status estimate_untuned(builder *b, const dt_timetable *timetable, dt_error *err)
{
    dt_pipeline pipeline = b->outline->layout->pipeline;
    pipeline.stages =
        dt_arena_copy(&b->scratch, pipeline.stages, pipeline.stage_count * sizeof(dt_stage));
    if (!pipeline.stages)
        return DT_NO_MEMORY(err);
    dt_timetable_request request = dt_timetable_from(b->request.source);
    request.splits_all = b->request.splits_all;
    dt_outline_time_stages(b->outline, request, &pipeline);
    dt_pipeline_run run;
    DT_TRY(dt_pipeline_simulate(&pipeline, timetable, &b->scratch, &run, err));
    b->outline->estimate_ns = run.step_ns;
    return DT_OK;
}

static dt_status lay_rows(builder *b, dt_timetable timetable, dt_error *err)
{
    memset(b->is_fused, 0, (size_t)b->pipeline.stage_count * b->pipeline.microbatch_count);
    DT_TRY(put_in_order(b, &timetable, err));
    dt_pipeline_run run;
    dt_timetable lowered;
    DT_TRY(dt_pipeline_simulate(&b->pipeline, &timetable, &b->scratch, &run, err));
    DT_TRY(dt_timetable_lower(&b->pipeline, &timetable, &run, &b->scratch, &lowered, err));
    b->action_count = 0;
    for (uint32_t r = 0; r < b->pipeline.rank_count; b->outline->starts[++r] = b->action_count)
        for (uint32_t at = lowered.starts[r]; at < lowered.starts[r + 1]; at++)
            append_action(b, lowered.actions[at]);
    find_peaks(b);
    b->outline->timetable = timetable;
    b->outline->estimate_ns = run.step_ns;
    bool is_tuned = b->request.exposed_percent != 100 || b->request.delay_percent != 0;
    return is_tuned ? estimate_untuned(b, &timetable, err) : DT_OK;
}

/* The pipeline's model of memory is coarse, so a rank that comes out too full is given less. */
static dt_status fill_searched(builder *b, int64_t cap_bytes, dt_error *err)
{
    const dt_outline *outline = b->outline;
    int64_t *rooms_bytes = DT_NEW(&b->scratch, int64_t, b->pipeline.rank_count);
    if (!rooms_bytes)
        return DT_NO_MEMORY(err);
    for (uint32_t r = 0; r < b->pipeline.rank_count; r++)
        rooms_bytes[r] =
            dt_rank_room_find(outline->layout, outline->variants, r, cap_bytes).room_bytes / 100 *
            b->request.room_percent;
    for (int round = 0;
         round == 0 || (round < MAX_SEARCHES && dt_outline_peak(outline) > cap_bytes); round++) {
        for (uint32_t r = 0; round > 0 && r < b->pipeline.rank_count; r++)
            if (outline->peak_bytes[r] > cap_bytes)
                rooms_bytes[r] -= outline->peak_bytes[r] - cap_bytes + rooms_bytes[r] / 16 * round;
        dt_timetable timetable;
        DT_TRY(search(b, rooms_bytes, &timetable, err));
        DT_TRY(lay_rows(b, timetable, err));
    }
    return DT_OK;
}

static dt_status fill(builder *b, int64_t cap_bytes, dt_error *err)
{
    dt_outline_time_stages(b->outline, b->request, &b->pipeline);
    DT_TRY(dt_pipeline_check(&b->pipeline, err));
    if (b->request.given)
        return lay_rows(b, *b->request.given, err);
    b->outline->schedule = b->request.source == DT_TIMETABLE_SERIAL ? "serial" : "auto";
    if (b->request.source == DT_TIMETABLE_SEARCHED)
        return fill_searched(b, cap_bytes, err);
    dt_timetable timetable;
    if (b->request.source == DT_TIMETABLE_SERIAL) {
        DT_TRY(build_serial(&b->pipeline, &b->scratch, &timetable, err));
        return lay_rows(b, timetable, err);
    }
    bool is_paired = b->request.source == DT_TIMETABLE_PAIRED;
    const dt_named_schedule *named =
        is_paired ? &dt_paired_schedule : &dt_named_schedules[b->request.source];
    b->outline->schedule = named->name;
    DT_TRY(named->shape == DT_ONE_STAGE_EACH
               ? build_consecutive(b, named, &timetable, err)
               : dt_named_build(named, &b->pipeline, &b->scratch, &timetable, err));
    if (is_paired)
        put_backwards_first(&timetable, b->pipeline.rank_count);
    return lay_rows(b, timetable, err);
}

dt_status dt_outline_fill(dt_outline *outline, dt_timetable_request request, int64_t cap_bytes,
                          dt_arena *arena, dt_error *err)
{
    builder b = {outline, request, .pipeline = outline->layout->pipeline};
    size_t stages = b.pipeline.stage_count;
    size_t runs = stages * b.pipeline.microbatch_count;
    b.pipeline.stages = dt_arena_copy(&b.scratch, b.pipeline.stages, stages * sizeof(dt_stage));
    b.is_fused = DT_NEW(&b.scratch, bool, runs);
    outline->actions = DT_NEW(arena, dt_step_action, runs * (DT_PHASE_COUNT - 3) + stages * 3);
    outline->starts = DT_NEW(arena, uint32_t, (size_t)b.pipeline.rank_count + 1);
    outline->input_bytes = DT_NEW(arena, int64_t, b.pipeline.rank_count);
    outline->peak_bytes = DT_NEW(arena, int64_t, b.pipeline.rank_count);
    dt_status status =
        b.scratch.failed || arena->failed ? DT_NO_MEMORY(err) : fill(&b, cap_bytes, err);
    if (status == DT_OK)
        status = copy_timetable(&outline->timetable, b.pipeline.rank_count, arena, err);
    dt_arena_free(&b.scratch);
    return status;
}

int64_t dt_outline_peak(const dt_outline *outline)
{
    int64_t peak_bytes = 0;
    for (uint32_t r = 0; r < outline->layout->pipeline.rank_count; r++)
        peak_bytes = dt_max(peak_bytes, outline->peak_bytes[r]);
    return peak_bytes;
}

int64_t dt_outline_slowdown(const dt_outline *outline)
{
    int64_t millionths = 0;
    for (uint32_t s = 0; s < outline->layout->pipeline.stage_count; s++)
        millionths = dt_max(millionths,
                            outline->variants[s]->template->costs->contention.slowdown_millionths);
    return millionths;
}
