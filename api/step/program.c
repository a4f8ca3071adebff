/* A planned step as a program for a runtime that has the stages' graphs itself, as PyTorch has. It
 * lists each stage's template and pieces once, and for each rank the order in which to call them.
 * docs/internals/training.md describes the JSON. */
#include "api/step/step.h"

#include "scheduler/rewrite/effects.h"

/* The runtime has the stage as it was traced, before any recomputation was added. */
static dt_traced_node trace_back(const dt_planned_step *job, uint32_t s, bool is_backward,
                                 uint32_t i)
{
    const dt_stage_graphs *stage = &job->stages.items[s];
    if (job->recomputed.stages && job->recomputed.stages[s].graphs.stage.forward)
        return job->recomputed.stages[s].graphs.origins[is_backward][i];
    return (dt_traced_node){is_backward ? stage->backward : stage->forward, i};
}

/* By node of the stage's joint graph. A saved tensor is the forward's. NULL when out of memory. */
static dt_traced_node *list_origins(const dt_planned_step *job, uint32_t s, dt_arena *arena)
{
    const dt_stage_graphs *stage = &job->stages.items[s];
    const dt_split_graphs *split = &job->step.search.caches[s].hoisting.split;
    dt_traced_node *origins = DT_NEW(arena, dt_traced_node, split->joint->node_count);
    for (uint32_t i = 0; origins && i < stage->backward->node_count; i++)
        origins[split->from_backward[i]] = trace_back(job, s, true, i);
    for (uint32_t i = 0; origins && i < stage->forward->node_count; i++)
        origins[split->from_forward[i]] = trace_back(job, s, false, i);
    return origins;
}

static bool is_temporary(const dt_graph *graph, uint32_t i)
{
    const dt_node *node = &graph->nodes[i];
    bool found = false;
    for (const dt_tensor *it = node->outputs; it < node->outputs + node->output_count; it++) {
        if (it->storage == DT_NONE)
            continue;
        if (!graph->storages[it->storage].is_temporary)
            return false;
        found = true;
    }
    return found;
}

static void write_arguments(dt_traced_node origin, dt_writer *writer)
{
    const dt_node *node = &origin.graph->nodes[origin.node];
    dt_write_array(writer, "arguments");
    for (uint32_t k = 0; k < node->input_count; k++)
        dt_write_string(writer, NULL, origin.graph->nodes[node->needs[k]].name);
    dt_write_array_end(writer);
}

static void write_node(const dt_planned_step *job, uint32_t s, uint32_t i, dt_traced_node origin,
                       dt_writer *writer)
{
    static const char *const roles[] = {
        [DT_ROLE_PLAIN] = "plain",      [DT_ROLE_PARAMETER] = "parameter", [DT_ROLE_DATA] = "data",
        [DT_ROLE_LOSS] = "loss",        [DT_ROLE_MESSAGE] = "message",     [DT_ROLE_ADD] = "add",
        [DT_ROLE_GRADIENT] = "gradient"};
    const dt_template *template = job->step.outline->variants[s]->template;
    const dt_template_node *it = &template->nodes[i];
    const dt_node *node = &template->graph->nodes[i];
    const dt_tensor *result = dt_node_tensor(node);
    dt_write_object(writer, NULL);
    dt_write_string(writer, "name", node->name);
    dt_write_string(writer, "role", roles[it->role]);
    dt_write_string(writer, "graph",
                    origin.graph == trace_back(job, s, false, 0).graph ? "forward" : "backward");
    dt_write_string(writer, "origin", origin.graph->nodes[origin.node].name);
    dt_write_bool(writer, "once", dt_phase_runs_once(it->phase));
    dt_write_bool(writer, "temporary", is_temporary(template->graph, i));
    dt_write_array(writer, "inputs");
    for (uint32_t k = 0; k < node->input_count; k++)
        dt_write_integer(writer, NULL, node->needs[k]);
    dt_write_array_end(writer);
    if (it->is_traced) {
        write_arguments(origin, writer);
    } else {
        dt_write_string(writer, "op", dt_node_op_name(template->graph, node));
        dt_write_string(writer, "dtype", result ? result->dtype->name : NULL);
        dt_write_bool(writer, "contiguous", !result || !result->stride);
    }
    if (it->role == DT_ROLE_GRADIENT)
        dt_write_string(writer, "parameter", it->name);
    if (it->role == DT_ROLE_MESSAGE) {
        dt_write_integer(writer, "peer",
                         dt_step_layout_peer(job->step.outline->layout, s, it->phase).stage);
        dt_write_integer(writer, "port", it->port);
    }
    dt_write_object_end(writer);
}

/* A stage's pieces are numbered through all its bodies, first those with I and W apart. */
enum { BODY_COUNT = 2 * DT_PHASE_COUNT };

static const dt_phase_body *body_at(const dt_variant *variant, int number)
{
    return &variant->bodies[number / DT_PHASE_COUNT][number % DT_PHASE_COUNT];
}

static uint32_t first_piece(const dt_variant *variant, const dt_phase_body *body)
{
    uint32_t count = 0;
    for (int k = 0; k < BODY_COUNT && body_at(variant, k) != body; k++)
        count += body_at(variant, k)->count;
    return count;
}

static void write_pieces(const dt_phase_body *body, dt_writer *writer)
{
    for (const dt_segment *it = body->segments; it < body->segments + body->count; it++) {
        dt_write_array(writer, NULL);
        for (uint32_t at = it->first; at < it[1].first; at++)
            dt_write_integer(writer, NULL, body->order.nodes[at]);
        dt_write_array_end(writer);
    }
}

static void write_stage(const dt_planned_step *job, uint32_t s, const dt_traced_node *origins,
                        dt_writer *writer)
{
    const dt_variant *variant = job->step.outline->variants[s];
    dt_write_object(writer, NULL);
    dt_write_array(writer, "nodes");
    for (uint32_t i = 0; i < variant->template->graph->node_count; i++)
        write_node(job, s, i, origins[variant->template->nodes[i].origin], writer);
    dt_write_array_end(writer);
    dt_write_array(writer, "pieces");
    for (int k = 0; k < BODY_COUNT; k++)
        write_pieces(body_at(variant, k), writer);
    dt_write_array_end(writer);
    dt_write_object_end(writer);
}

static void write_order(const dt_interleaving *planned, uint32_t rank, dt_writer *writer)
{
    dt_write_array(writer, NULL);
    for (uint32_t at = planned->starts[rank]; at < planned->starts[rank + 1]; at++) {
        const dt_step_action *action = &planned->outline->actions[planned->entries[at].action];
        uint32_t first = first_piece(planned->outline->variants[action->stage], action->body);
        const int64_t call[] = {action->stage, action->microbatch,
                                first + planned->entries[at].segment};
        dt_write_integers(writer, NULL, call, DT_COUNT(call));
    }
    dt_write_array_end(writer);
}

typedef struct {
    dt_planned_step job;      /* first, since the files' result points to it */
    dt_traced_node **origins; /* by stage */
    dt_arena arena;
} training;

static void write_training(const void *result, dt_writer *writer)
{
    const training *it = result;
    dt_planned_step_write(&it->job, writer);
    dt_write_object(writer, "program");
    dt_write_array(writer, "stages");
    for (uint32_t s = 0; s < it->job.stages.count; s++)
        write_stage(&it->job, s, it->origins[s], writer);
    dt_write_array_end(writer);
    dt_write_array(writer, "orders");
    for (uint32_t r = 0; r < it->job.step.job.rank_count; r++)
        write_order(&it->job.step.planned, r, writer);
    dt_write_array_end(writer);
    dt_write_object_end(writer);
}

static dt_status plan(const char *job_path, const dt_options *options, training *it, char **json,
                      dt_error *err)
{
    DT_TRY(dt_planned_step_check_options(options, err));
    if (it->job.measurements && dt_option_is_on(options, "recompute"))
        return DT_BAD_INPUT(err, "measured times cannot be used with recompute, since another "
                                 "choice has other pieces");
    DT_TRY(dt_planned_step_make(job_path, options, &it->job, err));
    const dt_stages *stages = &it->job.stages;
    it->origins = DT_NEW(&it->arena, dt_traced_node *, stages->count);
    for (uint32_t s = 0; it->origins && s < stages->count; s++)
        it->origins[s] = list_origins(&it->job, s, &it->arena);
    if (it->arena.failed)
        return DT_NO_MEMORY(err);
    return dt_deliver(&it->job.files, write_training, json, err);
}

dt_status dt_plan_training(const char *job_path, const char *measurements,
                           const dt_options *options, char **json, dt_error *err)
{
    training it = {.job = {.measurements = measurements, .is_for_training = true}};
    dt_status status = plan(job_path, dt_options_or_defaults(options), &it, json, err);
    dt_arena_free(&it.arena);
    dt_planned_step_free(&it.job);
    return status;
}
