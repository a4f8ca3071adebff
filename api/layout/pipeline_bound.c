/* Bounds a whole layout by adding its units' bounds up into stages, and those into ranks. */
#include "api/layout/bounds.h"

#include "api/predict/whole_step.h"
#include "estimator/analytic/roofline.h"
#include "scheduler/pipeline/simulate.h"

#include <math.h>

/* Neighbouring units can share a kernel, which their own bounds do not see. */
static const double TIME_MARGIN = 0.998;

typedef struct {
    int64_t of[DT_UNIT_KIND_COUNT];
    dt_unit_kind last;
} unit_counts;

/* What one stage needs at least. */
typedef struct {
    double gpu_ns, host_ns; /* of a usual forward and backward */
    double passes_ns[DT_PASS_COUNT];
    double path_ns;   /* that they add to a microbatch's trip, with its messages */
    double turn_ns;   /* for which they hold up the rank */
    double once_ns;   /* what the first forward and the last backward take beyond that */
    double hidden_ns; /* the most of this that the rank's stage before it can hide */
    double update_ns;
    double state_bytes, saved_bytes, transient_bytes;
} stage_bound;

static stage_bound lesser_bound(stage_bound a, stage_bound b)
{
    return (stage_bound){.path_ns = fmin(a.path_ns, b.path_ns),
                         .turn_ns = fmin(a.turn_ns, b.turn_ns),
                         .once_ns = fmin(a.once_ns, b.once_ns),
                         .hidden_ns = fmax(a.hidden_ns, b.hidden_ns),
                         .update_ns = a.update_ns,
                         .state_bytes = a.state_bytes,
                         .saved_bytes = fmin(a.saved_bytes, b.saved_bytes),
                         .transient_bytes = fmin(a.transient_bytes, b.transient_bytes)};
}

/* Of the `count` layers from the stage's `index`-th on. */
static int64_t checkpointed(const dt_training *run, dt_stage_contents stage, int64_t index,
                            int64_t count)
{
    const int64_t first = stage.first_layer + index;
    if (run->recompute == DT_RECOMPUTE_SELECTIVE_LAYER)
        return (first + count) / 2 - first / 2;
    if (run->recompute_layers)
        return dt_min(dt_max(run->recompute_layers - index, 0), count);
    return run->recompute == DT_RECOMPUTE_NONE ? 0 : count;
}

static unit_counts count_units(const dt_training *run, dt_stage_contents stage)
{
    const int64_t dense = checkpointed(run, stage, 0, stage.dense_layers);
    const int64_t expert = checkpointed(run, stage, stage.dense_layers, stage.expert_layers);
    const int64_t layers = stage.dense_layers + stage.expert_layers;
    unit_counts it = {{stage.dense_layers - dense, dense, stage.expert_layers - expert, expert,
                       stage.has_embedding, stage.has_head},
                      stage.has_head ? DT_HEAD_UNIT : DT_EMBEDDING_UNIT};
    if (layers && !stage.has_head)
        it.last = (stage.expert_layers ? DT_EXPERT_LAYER : DT_DENSE_LAYER) +
                  (dt_unit_kind)checkpointed(run, stage, layers - 1, 1);
    return it;
}

static dt_pass_bound add_up_pass(const dt_unit_bounds *bounds, const unit_counts *counts, int pass)
{
    dt_pass_bound sum = {0};
    for (int kind = 0; kind < DT_UNIT_KIND_COUNT; kind++) {
        if (!counts->of[kind])
            continue;
        const dt_pass_bound *unit = &bounds->units[kind].passes[pass];
        const double count = (double)counts->of[kind];
        sum.gpu_ns += count * unit->gpu_ns;
        sum.waits_ns += count * unit->waits_ns;
        sum.host_ns += count * unit->host_ns;
        sum.exposed_ns += count * unit->exposed_ns;
        for (int stream = 0; stream < DT_DATA_STREAM_COUNT; stream++)
            sum.data_ns[stream] += count * unit->data_ns[stream];
    }
    return sum;
}

static double busiest_stream_ns(const dt_pass_bound *pass)
{
    double most_ns = 0;
    for (int stream = 0; stream < DT_DATA_STREAM_COUNT; stream++)
        most_ns = dt_larger(most_ns, pass->data_ns[stream]);
    return most_ns;
}

/* The least that a pass's gathers or reductions slow its compute, unless another collective does
 * already. */
static double slowed_ns(const dt_unit_bounds *bounds, const dt_pass_bound *pass, double data_ns)
{
    return dt_larger(data_ns - pass->waits_ns, 0) * bounds->lost_share;
}

static void add_pass(const dt_training *run, const dt_unit_bounds *bounds,
                     const unit_counts *counts, int direction, stage_bound *it)
{
    const dt_pass_bound pass = add_up_pass(bounds, counts, direction);
    const double data_ns = busiest_stream_ns(&pass);
    const double beside_ns =
        dt_larger(data_ns - pass.gpu_ns,
                  pass.exposed_ns + slowed_ns(bounds, &pass, data_ns - pass.exposed_ns));
    const dt_data_timing timing = bounds->timings[direction];
    const double once_ns = timing == DT_ONCE_EXPOSED  ? dt_larger(data_ns, pass.exposed_ns)
                           : timing == DT_ONCE_BESIDE ? beside_ns
                                                      : 0;
    it->once_ns += once_ns;
    if (timing == DT_ONCE_BESIDE && dt_training_has_flat_buffers(run))
        it->hidden_ns +=
            once_ns - dt_larger(once_ns * bounds->lost_share, slowed_ns(bounds, &pass, data_ns));

    /* A blocking message takes the host's lead, and a lone microbatch may launch in a wait. */
    const double usual_ns = pass.gpu_ns + (timing == DT_EACH_MICROBATCH ? beside_ns : 0);
    const double host_ns = dt_training_microbatches(run) > 1 ? pass.host_ns : 0;
    it->gpu_ns += usual_ns;
    it->host_ns += host_ns;
    it->path_ns += it->passes_ns[direction] =
        dt_training_blocks_on_messages(run) ? dt_larger(usual_ns, host_ns) : usual_ns;
}

static stage_bound bound_stage(const dt_training *run, const dt_unit_bounds *bounds, int64_t stage)
{
    const unit_counts counts = count_units(run, dt_training_stage(run, stage));
    stage_bound it = {.transient_bytes = bounds->units[counts.last].transient_bytes};
    double gradient_bytes = 0;
    for (int kind = 0; kind < DT_UNIT_KIND_COUNT; kind++) {
        if (!counts.of[kind])
            continue;
        it.update_ns += (double)counts.of[kind] * bounds->units[kind].update_ns;
        it.transient_bytes += (double)counts.of[kind] * bounds->units[kind].gathered_bytes;
        gradient_bytes += (double)counts.of[kind] * bounds->units[kind].gradient_bytes;
        it.state_bytes += (double)counts.of[kind] * bounds->units[kind].state_bytes;
        it.saved_bytes += (double)counts.of[kind] * bounds->units[kind].saved_bytes;
    }
    it.transient_bytes = dt_larger(it.transient_bytes, gradient_bytes - it.saved_bytes);
    for (int direction = 0; direction < DT_PASS_COUNT; direction++)
        add_pass(run, bounds, &counts, direction, &it);
    it.turn_ns = dt_larger(it.path_ns, it.host_ns);
    /* The host's delay may vanish in the wait for a gather or a reduction. */
    it.once_ns -= it.turn_ns - it.gpu_ns;
    it.path_ns += 2 * bounds->message_ns;
    it.turn_ns += dt_training_blocks_on_messages(run) ? 2 * bounds->message_ns : 0;
    return it;
}

/* What a stage of the first rank adds before and after the pipeline. Nothing hides the first's. */
static double outside_ns(const stage_bound *it, bool is_first)
{
    return it->once_ns - (is_first ? 0 : it->hidden_ns) + it->update_ns;
}

/* The forwards that a rank has run when its warm-up ends, as in scheduler/pipeline/named.c. They
 * take `group` microbatches through each of its stages in turn. */
typedef struct {
    int64_t group, rounds, rest;
} warm_up;

static warm_up warm_up_of(const dt_training *run, int64_t rank)
{
    const int64_t microbatches = dt_training_microbatches(run), below = run->pp - 1 - rank;
    const int64_t chunks = run->virtual_stages;
    if (run->pp > 1 && run->schedule == DT_GPIPE)
        return (warm_up){microbatches, 1, 0};
    if (chunks == 1)
        return (warm_up){1, dt_min(below + 1, microbatches), 0};
    const int64_t group = microbatches / dt_max(microbatches / run->pp, 1);
    const int64_t turns = dt_min((chunks - 1) * group + 2 * below + 1, chunks * microbatches);
    return (warm_up){group, turns / (chunks * group), turns % (chunks * group)};
}

/* The microbatches that the rank's stages from `first` to before `end` then hold in all. */
static int64_t in_flight(warm_up it, int64_t first, int64_t end)
{
    return it.rounds * it.group * (end - first) + dt_min(it.rest, end * it.group) -
           dt_min(it.rest, first * it.group);
}

/* Consecutive stages with equal bounds. */
typedef struct {
    stage_bound bound;
    int64_t end_chunk, end_rank; /* of the stage after them */
} stage_range;

/* The ends, two sizes between them, and the change from dense layers to experts make seven. */
enum { MAX_RANGES = 8 };

static size_t list_ranges(const dt_training *run, const dt_unit_bounds *bounds, stage_range *out)
{
    size_t count = 0;
    for (int64_t stage = 0, end = 0; stage < dt_training_stage_count(run); stage = end) {
        end = stage + dt_training_alike_stages(run, stage);
        stage_bound bound = bound_stage(run, bounds, stage);
        /* Every second stage of an odd size has one checkpoint more. */
        if (run->recompute == DT_RECOMPUTE_SELECTIVE_LAYER && end > stage + 1)
            bound = lesser_bound(bound, bound_stage(run, bounds, stage + 1));
        out[count++] = (stage_range){bound, end / run->pp, end % run->pp};
    }
    return count;
}

/* A rank starts once a microbatch has come down to it, does all its work, and then the last
 * microbatch goes back up. The first rank's gathers, reductions and update are outside that. */
dt_layout_bound dt_layout_bound_of(const dt_training *run, const dt_unit_bounds *bounds)
{
    stage_range ranges[MAX_RANGES];
    const size_t count = list_ranges(run, bounds, ranges);
    const double microbatches = (double)dt_training_microbatches(run);
    double above_ns = 0, trip_ns = -2 * bounds->message_ns, longest_ns = 0, fullest_bytes = 0;
    double ends_ns = 0;
    for (int64_t rank = 0; rank < run->pp; rank++) {
        const warm_up held = warm_up_of(run, rank);
        double turns_ns = 0, first_ns = 0, bytes = 0, transient_bytes = 0;
        int64_t chunk = 0;
        for (const stage_range *it = ranges; it < ranges + count; it++) {
            const int64_t end = it->end_chunk + (rank < it->end_rank);
            if (end == chunk)
                continue;
            const double stages = (double)(end - chunk);
            first_ns = chunk ? first_ns : it->bound.path_ns;
            trip_ns += stages * it->bound.path_ns;
            turns_ns += stages * it->bound.turn_ns;
            ends_ns += rank ? 0 : stages * outside_ns(&it->bound, chunk == 0);
            bytes += stages * it->bound.state_bytes +
                     (double)in_flight(held, chunk, end) * it->bound.saved_bytes;
            transient_bytes = dt_larger(transient_bytes, it->bound.transient_bytes);
            chunk = end;
        }
        longest_ns = dt_larger(longest_ns, above_ns + microbatches * turns_ns);
        above_ns += first_ns;
        fullest_bytes = dt_larger(fullest_bytes, bytes + transient_bytes);
    }
    return (dt_layout_bound){TIME_MARGIN * (dt_larger(longest_ns, trip_ns) + ends_ns),
                             fullest_bytes};
}

/* `ends_ns` gets what the first rank does once a step. */
static void describe_stages(const dt_training *run, const dt_unit_bounds *bounds,
                            dt_pipeline *pipeline, double *ends_ns)
{
    const int64_t blocked_ns =
        dt_training_blocks_on_messages(run) ? (int64_t)bounds->message_ns : 0;
    pipeline->transfer_ns = (int64_t)bounds->message_ns - blocked_ns;
    for (uint32_t s = 0; s < pipeline->stage_count; s++) {
        const stage_bound it = bound_stage(run, bounds, s);
        pipeline->stages[s] =
            (dt_stage){.rank = s % pipeline->rank_count,
                       .forward_ns = (int64_t)it.passes_ns[DT_FORWARD_PASS] + blocked_ns,
                       .backward_ns = (int64_t)it.passes_ns[DT_BACKWARD_PASS] + blocked_ns};
        if (pipeline->stages[s].rank == 0)
            *ends_ns += outside_ns(&it, s == 0);
    }
}

dt_status dt_simulated_step_bound(const dt_training *run, const dt_unit_bounds *bounds,
                                  double *step_ns, dt_error *err)
{
    dt_pipeline pipeline = {.rank_count = (uint32_t)run->pp,
                            .stage_count = (uint32_t)dt_training_stage_count(run),
                            .microbatch_count = (uint32_t)dt_training_microbatches(run)};
    if (!(pipeline.stages = DT_NEW(&pipeline.arena, dt_stage, pipeline.stage_count)))
        return DT_NO_MEMORY(err);
    double ends_ns = 0;
    describe_stages(run, bounds, &pipeline, &ends_ns);
    dt_timetable timetable;
    dt_pipeline_run result;
    dt_status status =
        dt_named_build(dt_own_schedule(run), &pipeline, &pipeline.arena, &timetable, err);
    if (status == DT_OK)
        status = dt_pipeline_simulate(&pipeline, &timetable, &pipeline.arena, &result, err);
    if (status == DT_OK)
        *step_ns = TIME_MARGIN * ((double)result.step_ns + ends_ns);
    dt_arena_free(&pipeline.arena);
    return status;
}

double dt_shared_step_ns(const dt_training *run, double gpu_ns, double host_ns)
{
    /* One microbatch may be launched while its rank waits for a gather or a reduction. */
    const double microbatches = (double)dt_training_microbatches(run), ranks = (double)run->pp;
    return fmax(gpu_ns * fmax(microbatches, ranks), host_ns * (microbatches - 1)) / ranks;
}

double dt_balanced_step_ns(const dt_training *run, const dt_unit_bounds *bounds)
{
    dt_training whole = *run;
    whole.pp = whole.virtual_stages = 1;
    const stage_bound all = bound_stage(&whole, bounds, 0);
    return TIME_MARGIN * dt_shared_step_ns(run, all.gpu_ns, all.host_ns);
}

/* All layers are taken to be as cheap as the cheapest of the model's main kind, and its few others
 * to be free. */
int64_t dt_rank_capacity(const dt_training *run, const dt_unit_bounds *bounds, int64_t rank,
                         dt_layout_bound limit)
{
    const dt_unit_bound *units = bounds->units;
    const dt_unit_bound *plain = &units[run->model.experts ? DT_EXPERT_LAYER : DT_DENSE_LAYER];
    const bool has_plain =
        run->recompute != DT_RECOMPUTE_ATTENTION && run->recompute != DT_RECOMPUTE_SELECTIVE_OP;
    const double held =
        (double)in_flight(warm_up_of(run, rank), run->virtual_stages - 1, run->virtual_stages);
    double layer_ns = INFINITY, layer_bytes = INFINITY;
    for (const dt_unit_bound *it = plain + !has_plain;
         it <= plain + (run->recompute != DT_RECOMPUTE_NONE); it++) {
        layer_ns = fmin(layer_ns, it->passes[0].gpu_ns + it->passes[1].gpu_ns);
        layer_bytes = fmin(layer_bytes, it->state_bytes + held * it->saved_bytes);
    }
    double turn_ns = limit.step_ns / TIME_MARGIN / (double)dt_training_microbatches(run);
    double room_bytes = limit.allocated_bytes;
    if (rank == 0 || rank == run->pp - 1) {
        const dt_unit_bound *end = &units[rank ? DT_HEAD_UNIT : DT_EMBEDDING_UNIT];
        turn_ns -= end->passes[0].gpu_ns + end->passes[1].gpu_ns;
        room_bytes -= end->state_bytes + end->saved_bytes + end->transient_bytes;
    }
    const double most = fmin(turn_ns / layer_ns, room_bytes / layer_bytes);
    const int64_t others = run->model.experts ? run->model.dense_layers : 0;
    return most < 0 ? -1 : (int64_t)fmin(most, (double)run->model.layers) + others;
}
