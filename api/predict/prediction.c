/* Makes a prediction of a simulated step. It adds what no graph has, which is the host's time
 * between steps, the wait for the slowest GPU and the runtime's memory, and then the interval and
 * notes. */
#include "api/predict/gain.h"

#include "core/training/models.h"

#include <math.h>
#include <string.h>

/* What CUDA's context and each of NCCL's communicators hold outside the allocator; assumed. */
static const int64_t CONTEXT_BYTES = INT64_C(768) << 20;
static const int64_t COMMUNICATOR_BYTES = INT64_C(256) << 20;

/* The half-widths of a 90% interval, each as a share of the time that it applies to. The first is
 * from the fitted runs. The others are assumed. */
static const double STEP_DOUBT = 0.10;
static const double UNFITTED_DEVICE_DOUBT = 0.25;
static const double FEW_TIMINGS_DOUBT = 0.15;
static const double IDLE_DOUBT = 0.5;   /* while the GPU waits for the network or the host */
static const double EXPERT_DOUBT = 0.1; /* since routing is never even */

/* Ranks wait for the slowest. The largest of n normal draws is about sqrt(2 ln n) deviations above
 * their mean. The logarithm is linear between powers of two, so that all machines agree on it. */
static int64_t straggling_ns(const dt_predictor *predictor, int64_t step_ns)
{
    static const double LN_2 = 0.6931471805599453;
    int exponent = 0;
    double fraction = frexp((double)predictor->run.cluster.gpus, &exponent);
    double deviations = sqrt(2 * LN_2 * (exponent + 2 * fraction - 2));
    return llround((double)step_ns * predictor->load.speed_spread * deviations);
}

static int64_t between_steps_ns(const dt_predictor *predictor)
{
    return llround(1000 * predictor->host.step_us);
}

int64_t dt_predictor_step_ns(const dt_predictor *predictor, int64_t simulated_ns)
{
    return simulated_ns + between_steps_ns(predictor) + straggling_ns(predictor, simulated_ns);
}

int64_t dt_runtime_bytes(int64_t communicators)
{
    return CONTEXT_BYTES + communicators * COMMUNICATOR_BYTES;
}

static double find_spread(const dt_step_stages *stages, const dt_prediction *it)
{
    const dt_training *run = stages->run;
    const int64_t *times_ns = it->times_ns;
    /* The rest of the wait for other stages is the schedule's bubble, which is not in doubt. */
    double messages_ns = 2 * (double)stages->message_ns *
                         (double)(run->virtual_stages * dt_training_microbatches(run));
    double idle = (fmin(messages_ns, (double)times_ns[DT_TIME_PIPELINE]) +
                   (double)(times_ns[DT_TIME_TP] + times_ns[DT_TIME_CP] + times_ns[DT_TIME_EP] +
                            times_ns[DT_TIME_DP] + times_ns[DT_TIME_HOST])) /
                  (double)it->step_ns;
    const double doubts[] = {
        STEP_DOUBT,
        it->device.tuning.is_fitted ? 0 : UNFITTED_DEVICE_DOUBT,
        it->device.tuning.has_few_timings ? FEW_TIMINGS_DOUBT : 0,
        IDLE_DOUBT * idle * (it->network.is_fitted ? 1 : 2),
        run->model.experts ? EXPERT_DOUBT : 0,
    };
    double variance = 0;
    for (size_t k = 0; k < DT_COUNT(doubts); k++)
        variance += doubts[k] * doubts[k];
    return 1 + sqrt(variance);
}

void dt_prediction_judge_fit(dt_prediction *it)
{
    it->fits = it->allocated_bytes <= dt_prediction_room_bytes(it);
    if (it->fits)
        it->reserved_bytes = dt_min(it->reserved_bytes, dt_prediction_room_bytes(it));
}

static void set_memory(const dt_step_stages *stages, const dt_whole_step *step, dt_prediction *it)
{
    const dt_training *run = stages->run;
    memcpy(it->memory_bytes, step->memory_bytes, sizeof it->memory_bytes);
    it->allocated_bytes = step->allocated_bytes;
    it->reserved_bytes = step->reserved_bytes;
    it->runtime_bytes = dt_runtime_bytes(stages->distinct->group_count + (run->pp > 1));
    it->device_bytes = dt_device_memory_bytes(&it->device);
    dt_prediction_judge_fit(it);
}

static void note_costs(const dt_step_stages *stages, dt_prediction *it)
{
    for (uint32_t s = 0; s < stages->distinct_count; s++) {
        const dt_costs *costs = stages->distinct[s].costs;
        for (uint32_t k = 0; k < costs->note_count; k++)
            dt_notes_add_once(&it->notes, costs->notes[k]);
        if (costs->measured_count + costs->fitted_count > 0)
            dt_notes_add_once(&it->notes,
                              "The database's measurements gave some of the nodes' costs.");
    }
    if (!it->device.tuning.is_fitted)
        dt_notes_add(&it->notes,
                     "No timings of the %s were fitted, so its costs rest on its data sheet.",
                     it->device.id.name);
    if (it->device.tuning.has_few_timings)
        dt_notes_add(&it->notes, "The costs of the %s rest on few timings, and on no whole run.",
                     it->device.id.name);
}

/* bf16 and FlashAttention need Ampere, as does TF32, so a chip without the last has none of them.
 */
static void note_old_device(const dt_training *run, dt_prediction *it)
{
    const dt_device *device = &it->device;
    if (!device->lacks_fp8 || device->tflops_tf32 > device->tflops_fp32)
        return;
    if (run->precision == DT_BF16)
        dt_notes_add(&it->notes,
                     "The %s has no products in bf16, so they are costed as with --precision fp16.",
                     device->id.name);
    if (run->attention != DT_ATTENTION_UNFUSED)
        dt_notes_add(&it->notes,
                     "FlashAttention does not run on the %s. Unless the run has another fused "
                     "kernel, give --attention unfused.",
                     device->id.name);
}

static bool has_experts_across_network(const dt_graph *graph)
{
    for (const dt_group *it = graph->groups; it < graph->groups + graph->group_count; it++)
        if (strcmp(it->name, "ep") == 0)
            return dt_group_link(it) == DT_NETWORK_LINK;
    return false;
}

static void note_layout(const dt_step_stages *stages, dt_notes *notes)
{
    const dt_training *run = stages->run;
    if (run->model.experts)
        dt_notes_add(notes, "Every expert is taken to get an equal share of the tokens. "
                            "Uneven routing takes more time and memory.");
    if (has_experts_across_network(stages->distinct->step.graph))
        dt_notes_add(notes, "Tokens cross the network to their experts in plain all-to-alls, which "
                            "nothing hides. A run with DeepEP or overlapped exchanges is faster.");
    if (run->model.layers % stages->count && run->first_stage_layers == DT_EVEN_SHARE &&
        run->last_stage_layers == DT_EVEN_SHARE)
        dt_notes_add(notes, "The stages cannot have equally many layers. The spare ones are taken "
                            "to go to the middle stages, and then to the first.");
    if (run->zero < 2 || dt_training_shards(run) == 1)
        return;
    if (run->framework == DT_MEGATRON)
        dt_notes_add(notes,
                     "With zero 2 or 3, Megatron is taken to gather and reduce as FSDP does, "
                     "whatever its overlap flags say.");
    if (run->pp > 1)
        dt_notes_add(notes, "A pipeline keeps each stage's weights and gradients whole during the "
                            "step, so zero 2 and 3 are alike.");
}

static dt_status predict(dt_predictor *predictor, dt_step_stages *stages, bool wants_plan,
                         dt_prediction *it, dt_error *err)
{
    const dt_training *run = &predictor->run;
    dt_whole_step step;
    DT_TRY(dt_step_stages_simulate(predictor, false, stages, err));
    DT_TRY(dt_whole_step_simulate(stages, dt_own_schedule(run), &step, err));

    const dt_parameter_count count = dt_decoder_parameters(&run->model, run->seq_len);
    *it = (dt_prediction){.parameters = (double)count.total,
                          .active_parameters = (double)count.active,
                          .model_flops = dt_training_model_flops(run),
                          .device = predictor->estimator.device,
                          .network = predictor->estimator.network};
    memcpy(it->times_ns, step.times_ns, sizeof it->times_ns);
    it->times_ns[DT_TIME_HOST] += between_steps_ns(predictor);
    it->times_ns[DT_TIME_STRAGGLERS] = straggling_ns(predictor, step.step_ns);
    it->step_ns = dt_predictor_step_ns(predictor, step.step_ns);
    it->spread = find_spread(stages, it);
    set_memory(stages, &step, it);
    /* The pipeline's simulator takes a dozen microbatches through a stage in the time of a node. */
    predictor->work += stages->count * dt_training_microbatches(run) / 12;
    it->work = predictor->work;
    if (predictor->cache)
        return DT_OK;
    note_costs(stages, it);
    note_old_device(run, it);
    note_layout(stages, &it->notes);
    if (!wants_plan)
        return DT_OK;
    int64_t planned_ns = 0;
    DT_TRY(dt_whole_step_improve(predictor, stages, &step, dt_prediction_room_bytes(it),
                                 &planned_ns, &it->notes, err));
    it->planned_step_ns = dt_predictor_step_ns(predictor, planned_ns);
    return DT_OK;
}

dt_status dt_predictor_run(dt_predictor *predictor, bool wants_plan, dt_prediction *out,
                           dt_error *err)
{
    dt_step_stages stages = {0};
    dt_status status = predict(predictor, &stages, wants_plan, out, err);
    dt_step_stages_free(&stages);
    return status;
}
