/* A planned step's figures: its model flops utilisation (MFU), where each rank's time and memory
 * go, and the JSON that lists them. */
#include "api/step/step.h"
#include "scheduler/step/unroll.h"

const dt_figure_name dt_share_names[DT_SHARE_COUNT] = {
    {"flops_us", "the model's flops at the peak rate"},
    {"other_compute_us", "the rest of compute"},
    {"exposed_collectives_us", "waiting for a microbatch's collectives"},
    {"exposed_once_us", "waiting for the step's gathers and reductions"},
    {"host_us", "waiting for the host's launches"},
    {"bubble_us", "waiting for other stages"},
};

static uint32_t rank_count(const dt_planned_step *job)
{
    return job->step.job.rank_count;
}

static int64_t step_ns(const dt_planned_step *job)
{
    return job->step.plan.whole->score.step_ns;
}

/* One GPU's flops in a step, summed over the stages of `rank`, or over all stages for DT_NONE. With
 * `only_narrow`, only products in 16-bit and smaller types count. */
static double counted_flops(const dt_planned_step *job, uint32_t rank, bool only_narrow)
{
    double flops = 0;
    for (uint32_t s = 0; s < job->stages.count; s++) {
        const dt_hoisting *it = &job->step.search.caches[s].hoisting;
        if (rank == DT_NONE || dt_step_layout_rank(job->step.outline->layout, s) == rank)
            flops += only_narrow ? it->narrow_flops : it->flops;
    }
    return flops * job->stages.pipeline->microbatch_count;
}

static double model_flops(const dt_planned_step *job)
{
    double given = job->stages.settings.model_flops;
    return given > 0 ? given : counted_flops(job, DT_NONE, false) * job->step.search.width;
}

/* The peak rate for the dtype that most matrix products use, or 0 without a data sheet. */
static double peak_flops_per_s(const dt_planned_step *job)
{
    const dt_device *device = &job->device;
    if (!job->has_device)
        return 0;
    if (2 * counted_flops(job, DT_NONE, true) >= counted_flops(job, DT_NONE, false))
        return 1e12 * device->tflops_16bit;
    return 1e12 * (device->matmul_tf32 ? device->tflops_tf32 : device->tflops_fp32);
}

double dt_planned_step_mfu(const dt_planned_step *job)
{
    double gpus = (double)rank_count(job) * job->step.search.width;
    return model_flops(job) / (peak_flops_per_s(job) * gpus * 1e-9 * (double)step_ns(job));
}

static dt_time_shares break_down(const dt_planned_step *job, uint32_t rank)
{
    dt_step_times times = job->step.times[rank];
    double share = counted_flops(job, rank, false) / counted_flops(job, DT_NONE, false);
    double ideal_ns = share * dt_planned_step_mfu(job) * rank_count(job) * (double)step_ns(job);
    int64_t flops_ns = !(ideal_ns > 0) || !job->has_device   ? 0
                       : ideal_ns < (double)times.compute_ns ? (int64_t)ideal_ns
                                                             : times.compute_ns;
    return (dt_time_shares){{flops_ns, times.compute_ns - flops_ns, times.collectives_ns,
                             times.once_ns, times.host_ns, times.bubble_ns}};
}

dt_time_shares dt_planned_step_mean_shares(const dt_planned_step *job)
{
    dt_time_shares sum = {{0}};
    for (uint32_t r = 0; r < rank_count(job); r++) {
        dt_time_shares own = break_down(job, r);
        for (int k = 0; k < DT_BUBBLE_SHARE; k++)
            sum.ns[k] += own.ns[k];
    }
    sum.ns[DT_BUBBLE_SHARE] = step_ns(job);
    for (int k = 0; k < DT_BUBBLE_SHARE; k++)
        sum.ns[DT_BUBBLE_SHARE] -= sum.ns[k] /= dt_max(rank_count(job), 1);
    return sum;
}

dt_rank_memory dt_planned_step_memory(const dt_planned_step *job, uint32_t rank)
{
    const dt_outline *outline = job->step.outline;
    dt_rank_memory it = {.peak = dt_step_peak_bytes(&job->step, rank),
                         .optimizer = outline->layout->optimizer_bytes[rank]};
    for (uint32_t s = 0; s < job->stages.count; s++) {
        const dt_variant *variant = outline->variants[s];
        if (dt_step_layout_rank(outline->layout, s) != rank)
            continue;
        it.parameters += variant->parameter_bytes;
        it.gathered += variant->bodies[false][DT_PHASE_GATHER].segments->rest_net_bytes;
        it.gradients += variant->bodies[false][DT_PHASE_ZERO].segments->rest_net_bytes;
    }
    return it;
}

static void write_breakdown(const dt_planned_step *job, dt_time_shares it, dt_writer *writer)
{
    dt_write_object(writer, "breakdown");
    for (int k = 0; k < DT_SHARE_COUNT; k++)
        if (dt_planned_step_has_share(job, k))
            dt_write_us(writer, dt_share_names[k].key, it.ns[k]);
    dt_write_object_end(writer);
}

static void write_rank(const dt_planned_step *job, uint32_t r, dt_writer *writer)
{
    const dt_outline *outline = job->step.outline;
    dt_rank_memory bytes = dt_planned_step_memory(job, r);
    dt_write_line(writer);
    dt_write_object(writer, NULL);
    dt_write_integer(writer, "rank", r);
    dt_write_array(writer, "stages");
    for (uint32_t s = 0; s < job->stages.count; s++)
        if (dt_step_layout_rank(outline->layout, s) == r)
            dt_write_integer(writer, NULL, s);
    dt_write_array_end(writer);
    dt_write_integer(writer, "peak_bytes", bytes.peak);
    dt_write_integer(writer, "parameter_bytes", bytes.parameters);
    dt_write_integer(writer, "optimizer_bytes", bytes.optimizer);
    dt_write_integer(writer, "gathered_bytes", bytes.gathered);
    dt_write_integer(writer, "gradient_bytes", bytes.gradients);
    if (job->step.search.is_coarse) {
        dt_write_integer(writer, "pieces", job->step.pieces[r].calls);
        dt_write_integer(writer, "distinct_pieces", job->step.pieces[r].distinct);
    }
    write_breakdown(job, break_down(job, r), writer);
    dt_write_array(writer, "actions");
    for (const dt_step_action *it = outline->actions + outline->starts[r];
         it < outline->actions + outline->starts[r + 1]; it++) {
        dt_write_string(writer, NULL, dt_phase_label(it->stage, it->phase, it->microbatch).text);
        if (it->is_fused && it->phase == DT_PHASE_INPUT)
            dt_write_string(writer, NULL,
                            dt_phase_label(it->stage, DT_PHASE_WEIGHT, it->microbatch).text);
    }
    dt_write_array_end(writer);
    dt_write_object_end(writer);
}

static void write_baseline(const dt_step_outcome *it, dt_baseline baseline, dt_writer *writer)
{
    dt_write_line(writer);
    dt_write_object(writer, NULL);
    dt_write_string(writer, "key", dt_baseline_names[baseline].key);
    dt_write_string(writer, "label", dt_baseline_names[baseline].label);
    dt_write_string(writer, "schedule", it->outline ? it->outline->schedule : NULL);
    dt_write_string(writer, "placement", it->outline ? it->outline->layout->name : NULL);
    if (it->outline) {
        dt_write_us(writer, "step_us", it->step_ns);
        dt_write_integer(writer, "peak_bytes", it->peak_bytes);
    } else {
        dt_write_string(writer, "step_us", NULL);
        dt_write_string(writer, "peak_bytes", NULL);
    }
    dt_write_bool(writer, "fits", it->fits);
    dt_write_bool(writer, "estimated", it->is_sampled);
    dt_write_object_end(writer);
}

static void write_best_existing(dt_best_existing it, dt_writer *writer)
{
    dt_write_string(writer, "baseline", it.key ? it.name : NULL);
    dt_write_string(writer, "baseline_key", it.key);
    if (it.key)
        dt_write_us(writer, "baseline_step_us", it.step_ns);
    else
        dt_write_string(writer, "baseline_step_us", NULL);
}

void dt_planned_step_write(const void *result, dt_writer *writer)
{
    const dt_planned_step *job = result;
    const dt_step *step = &job->step;
    const dt_step_layout *layout = step->outline->layout;
    dt_write_string(writer, "name", job->stages.settings.name);
    dt_write_us(writer, "step_us", step_ns(job));
    dt_write_us(writer, "lower_bound_us", step->plan.whole->lower_bound_ns);
    write_best_existing(dt_planned_step_best_existing(job), writer);
    dt_write_double(writer, "mfu", dt_planned_step_mfu(job));
    dt_write_double(writer, "model_flops", model_flops(job));
    dt_write_double(writer, "peak_flops_per_s", peak_flops_per_s(job));
    dt_write_integer(writer, "gpus", (int64_t)rank_count(job) * step->search.width);
    dt_write_integer(writer, "pipeline_ranks", rank_count(job));
    dt_write_integer(writer, "microbatches", layout->pipeline.microbatch_count);
    dt_write_string(writer, "placement", layout->name);
    dt_write_array(writer, "stage_to_rank");
    for (uint32_t s = 0; s < job->stages.count; s++)
        dt_write_integer(writer, NULL, dt_step_layout_rank(layout, s));
    dt_write_array_end(writer);
    dt_write_string(writer, "schedule", step->outline->schedule);
    int64_t cap_bytes = step->search.cap_bytes;
    dt_write_limit(writer, "memory_bytes", cap_bytes == DT_NO_CAP ? INT64_MAX : cap_bytes);
    dt_write_integer(writer, "peak_bytes",
                     step->search.baselines[DT_BASELINE_MULTIPLEXED].peak_bytes);
    dt_write_string(writer, "device", step->plan.whole->costs->device_name);
    dt_write_string(writer, "network", step->plan.whole->costs->network_name);
    dt_write_bool(writer, "simulated", true);
    write_breakdown(job, dt_planned_step_mean_shares(job), writer);
    dt_write_array(writer, "ranks");
    for (uint32_t r = 0; r < rank_count(job); r++)
        write_rank(job, r, writer);
    dt_write_array_end(writer);
    dt_write_array(writer, "comparison");
    for (dt_baseline baseline = 0; baseline < DT_BASELINE_COUNT; baseline++)
        if (dt_step_search_offers(&step->search, baseline))
            write_baseline(&step->search.baselines[baseline], baseline, writer);
    dt_write_array_end(writer);
    dt_recomputed_job_write(&job->recomputed, writer);
    dt_notes_write(&job->notes, writer);
}
