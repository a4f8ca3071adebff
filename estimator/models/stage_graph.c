#include "estimator/models/stage_graph.h"

#include "estimator/models/data_parallel.h"
#include "estimator/models/modules.h"

#include <stdlib.h>

/* False when out of memory. The tape must be finished either way. */
static bool start_tape(dt_tape *tape, const dt_training *run, const dt_network *network,
                       dt_stage_contents contents, dt_step_style style)
{
    *tape = (dt_tape){.run = run, .framework = dt_framework_of(run), .style = style};
    bool is_flat = dt_training_has_flat_buffers(run) && style != DT_FOR_JOB;
    tape->hooks = is_flat ? &dt_flat_buffer_hooks : &dt_fsdp_hooks;
    dt_builder_start(&tape->builder, run, network, dt_training_shards(run));
    if (!dt_tape_reserve(tape, contents.dense_layers + contents.expert_layers))
        return false;
    dt_add_decoder(tape, contents);
    tape->hooks->start_step(tape);
    return !tape->arena.failed;
}

static dt_status finish_tape(dt_tape *tape, dt_graph **graph, dt_node_purpose **purposes,
                             dt_error *err)
{
    if (tape->arena.failed)
        (void)DT_NO_MEMORY(&tape->builder.composer.failure);
    dt_arena_free(&tape->arena);
    return dt_builder_finish(&tape->builder, graph, purposes, err);
}

dt_status dt_stage_weight_elements(const dt_training *run, const dt_network *network,
                                   dt_stage_contents contents, dt_weight_elements *out,
                                   dt_error *err)
{
    dt_tape tape;
    *out = (dt_weight_elements){0};
    const bool has_started = start_tape(&tape, run, network, contents, DT_FOR_JOB);
    for (uint32_t k = 0; has_started && k < tape.unit_count; k++)
        DT_EACH_PART(part, &tape.units[k])
        {
            for (const dt_weight *it = part->weights; it < part->weights + part->count; it++) {
                const int64_t elements = dt_type_elements(it->shape);
                *(part->has_experts ? &out->expert : &out->dense) += elements;
                out->narrow += it->is_narrow ? elements : 0;
            }
        }
    dt_short_step unused = {0};
    const dt_status status = finish_tape(&tape, &unused.graph, &unused.purposes, err);
    dt_short_step_free(&unused);
    return status;
}

static void emit_short_step(dt_tape *tape, uint32_t ends[DT_STEP_PART_COUNT])
{
    dt_builder *b = &tape->builder;
    bool repeats = dt_training_microbatches(tape->run) > 1;
    for (int part = 0; part < DT_STEP_PART_COUNT; part++) {
        tape->is_last_microbatch = part == DT_LAST_BACKWARD;
        if (part == DT_FIRST_FORWARD || (part == DT_USUAL_FORWARD && repeats)) {
            dt_tape_forward(tape);
        } else if (part == DT_LAST_BACKWARD || (part == DT_USUAL_BACKWARD && repeats)) {
            (void)dt_tape_backward(tape);
            b->purpose =
                (dt_node_purpose){.time = DT_TIME_OTHER_KERNELS, .memory = DT_MEMORY_ACTIVATIONS};
            dt_emit_metrics(tape);
        } else if (part == DT_UPDATE) {
            b->purpose =
                (dt_node_purpose){.time = DT_TIME_OPTIMIZER, .memory = DT_MEMORY_GRADIENTS};
            tape->hooks->update(tape);
        }
        b->scope = "step";
        ends[part] = dt_emit_part_end(b);
    }
}

static dt_status build_step(const dt_training *run, const dt_network *network,
                            dt_stage_contents contents, dt_step_style style, dt_short_step *out,
                            dt_error *err)
{
    dt_tape tape;
    *out = (dt_short_step){0};
    if (start_tape(&tape, run, network, contents, style))
        emit_short_step(&tape, out->ends);
    return finish_tape(&tape, &out->graph, &out->purposes, err);
}

dt_status dt_short_step_build(const dt_training *run, const dt_network *network,
                              dt_stage_contents contents, dt_short_step *out, dt_error *err)
{
    return build_step(run, network, contents, DT_AS_FRAMEWORK, out, err);
}

dt_status dt_hoisted_step_build(const dt_training *run, const dt_network *network,
                                dt_stage_contents contents, dt_short_step *out, dt_error *err)
{
    dt_training bucketed = *run;
    bucketed.overlap_grad_reduce = bucketed.overlap_param_gather = true;
    return build_step(&bucketed, network, contents, DT_HOISTED, out, err);
}

/* The end of a part needs the end before it, and then each node between the two. */
dt_status dt_short_step_pair(dt_short_step *step, dt_error *err)
{
    uint32_t first = step->ends[DT_FIRST_FORWARD], last = step->ends[DT_USUAL_FORWARD];
    dt_node *end = &step->graph->nodes[last];
    uint32_t *needs = DT_NEW(&step->graph->arena, uint32_t, last - first);
    if (!needs)
        return DT_NO_MEMORY(err);
    for (uint32_t i = first; i < last; i++)
        needs[i - first] = i;
    end->needs = needs;
    end->need_count = last - first;
    step->graph->nodes[step->ends[DT_USUAL_BACKWARD]].need_count = 1;
    return DT_OK;
}

void dt_short_step_free(dt_short_step *step)
{
    dt_graph_free(step->graph);
    free(step->purposes);
    *step = (dt_short_step){0};
}

/* Returns the first node of the backward. */
static uint32_t emit_microbatch(dt_tape *tape, dt_job_stage *out)
{
    dt_composer *composer = &tape->builder.composer;
    tape->is_last_microbatch = true;
    dt_tape_forward(tape);
    out->output.value = tape->output->node; /* before a checkpoint gives it again */
    out->output.gradient = dt_tape_backward(tape);
    out->input = out->tied = (dt_port){DT_NONE, DT_NONE};
    out->data[0] = tape->has_embedding ? tape->input.node : DT_NONE;
    out->data[1] = tape->targets.node;
    if (!tape->has_embedding)
        out->input = (dt_port){tape->input.node, tape->input.gradient};
    if (composer->failure.status != DT_OK ||
        !(out->parameters.items =
              DT_NEW(&composer->graph->arena, dt_port, 2 * (size_t)tape->unit_count)))
        return DT_NONE;
    for (dt_unit *unit = tape->units; unit < tape->units + tape->unit_count; unit++) {
        DT_EACH_PART(part, unit)
        {
            const dt_port port = {part->shard, part->reduced};
            out->parameters.items[out->parameters.count++] = port;
            out->tied = part > unit->parts && !unit->is_layer ? port : out->tied;
        }
    }
    return out->output.gradient;
}

/* Gives the backward an input for each node of the forward that it reads. */
static void hand_over(const dt_graph *joint, uint32_t cut, dt_composer *forward,
                      dt_composer *backward, uint32_t *map)
{
    for (uint32_t i = 0; i < cut; i++)
        map[i] = DT_LEFT_OUT;
    for (const dt_node *node = joint->nodes + cut; node < joint->nodes + joint->node_count; node++)
        for (uint32_t k = 0; k < node->input_count; k++) {
            uint32_t saved = node->needs[k];
            if (saved >= cut || map[saved] != DT_LEFT_OUT)
                continue;
            dt_tensor tensor = joint->nodes[saved].outputs[0];
            tensor.view_of = DT_NONE;
            const dt_node_spec spec = {.op = "input", .outputs = &tensor, .output_count = 1};
            map[saved] = dt_compose_node(backward, &spec, joint->nodes[saved].name);
            dt_compose_mark_result(forward, saved);
        }
}

static dt_status cut_in_two(dt_job_stage *stage, uint32_t cut, dt_error *err)
{
    dt_graph *joint = stage->joint;
    uint32_t *map = DT_NEW(&joint->arena, uint32_t, joint->node_count);
    if (!map)
        return DT_NO_MEMORY(err);
    dt_composer forward, backward;
    dt_compose_start(&forward, joint->path, joint->groups, joint->group_count);
    dt_compose_start(&backward, joint->path, joint->groups, joint->group_count);
    for (uint32_t i = 0; i < cut; i++)
        map[i] = dt_compose_copy(&forward, joint, i, map, NULL, joint->nodes[i].name);
    dt_compose_mark_result(&forward, stage->output.value);
    hand_over(joint, cut, &forward, &backward, map);
    for (uint32_t i = cut; i < joint->node_count; i++)
        map[i] = dt_compose_copy(&backward, joint, i, map, NULL, joint->nodes[i].name);
    if (stage->input.gradient != DT_NONE)
        dt_compose_mark_result(&backward, map[stage->input.gradient]);
    for (uint32_t k = 0; k < stage->parameters.count; k++)
        dt_compose_mark_result(&backward, map[stage->parameters.items[k].gradient]);
    dt_status status = dt_compose_finish(&forward, &stage->forward, err);
    dt_status other = dt_compose_finish(&backward, &stage->backward, err);
    return other != DT_OK ? other : status;
}

dt_status dt_job_stage_build(const dt_training *run, const dt_network *network,
                             dt_stage_contents contents, dt_job_stage *out, dt_error *err)
{
    dt_tape tape;
    *out = (dt_job_stage){0};
    uint32_t cut =
        start_tape(&tape, run, network, contents, DT_FOR_JOB) ? emit_microbatch(&tape, out) : 0;
    dt_builder_list_members(&tape.builder);
    dt_node_purpose *purposes = NULL;
    dt_status status = finish_tape(&tape, &out->joint, &purposes, err);
    free(purposes);
    return status == DT_OK ? cut_in_two(out, cut, err) : status;
}

void dt_job_stage_free(dt_job_stage *stage)
{
    dt_graph_free(stage->forward);
    dt_graph_free(stage->backward);
    dt_graph_free(stage->joint);
    *stage = (dt_job_stage){0};
}
