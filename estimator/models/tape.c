#include "estimator/models/tape.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>

/* The largest layer, with latent attention and experts, has about 40 modules and 30 weights. */
enum { MOST_LAYER_MODULES = 48, OTHER_UNITS = 2 };

bool dt_tape_reserve(dt_tape *tape, int64_t layers)
{
    size_t units = (size_t)layers + OTHER_UNITS;
    tape->modules = DT_NEW(&tape->arena, dt_module, units * MOST_LAYER_MODULES);
    tape->units = DT_NEW(&tape->arena, dt_unit, units);
    for (size_t k = 0; tape->units && k < 2 * units; k++)
        tape->units[k / 2].parts[k % 2] = (dt_flat_weights){
            .weights = DT_NEW(&tape->arena, dt_weight, DT_MOST_FLAT_WEIGHTS),
            .shard = DT_NONE,
            .gathering = DT_NONE,
            .unreduced = DT_NONE,
            .scattering = DT_NONE,
            .summing = DT_NONE,
            .reduced = DT_NONE,
        };
    return !tape->arena.failed;
}

dt_unit *dt_tape_add_unit(dt_tape *tape, const char *name)
{
    dt_unit *unit = tape->unit = &tape->units[tape->unit_count++];
    (void)snprintf(unit->name, sizeof unit->name, "%s", name);
    unit->first = tape->module_count;
    return unit;
}

dt_weight *dt_tape_add_weight(dt_tape *tape, int part, dt_tensor_type shape)
{
    dt_flat_weights *flat = &tape->unit->parts[part];
    flat->elements += dt_type_elements(shape);
    assert(flat->count < DT_MOST_FLAT_WEIGHTS);
    flat->weights[flat->count] =
        (dt_weight){.shape = shape, .node = DT_NONE, .accumulator = DT_NONE, .gradient = DT_NONE};
    return &flat->weights[flat->count++];
}

dt_module *dt_tape_add_module(dt_tape *tape, const dt_module_rules *rules, dt_value *input,
                              int64_t rows, int64_t columns)
{
    assert(tape->module_count < tape->unit_count * MOST_LAYER_MODULES);
    tape->unit->last = tape->module_count;
    dt_module *module = &tape->modules[tape->module_count++];
    *module = (dt_module){.rules = rules,
                          .unit = tape->unit,
                          .in = {input},
                          .out = {{.rows = rows, .columns = columns}},
                          .checkpoint = tape->checkpoint};
    return module;
}

void dt_module_save(dt_module *module, dt_value *value)
{
    dt_value **slot = module->saves;
    while (*slot)
        slot++;
    *slot = value;
    value->is_saved = true;
}

void dt_value_add_gradient(dt_tape *tape, dt_value *value, uint32_t node)
{
    dt_builder *b = &tape->builder;
    if (value->gradient != DT_NONE)
        node = dt_emit_like(b, "aten.add.Tensor", DT_NODES(value->gradient, node));
    value->gradient = tape->run->kernels == DT_COMPILED ? node : dt_node_stored(b, node);
}

static void set_gradient(dt_weight *weight, uint32_t node)
{
    weight->gradient = node;
    if (weight->accumulator != DT_NONE)
        weight->accumulator = node;
}

void dt_weight_take_gradient(dt_tape *tape, dt_weight *weight, uint32_t node)
{
    dt_builder *b = &tape->builder;
    if (weight->accumulator != DT_NONE)
        node = dt_emit_in_place(b, "aten.add_.Tensor", DT_NODES(weight->accumulator, node));
    else if (weight->gradient != DT_NONE) /* autograd sums a tied weight's two into a third */
        node = dt_emit_like(b, "aten.add.Tensor", DT_NODES(weight->gradient, node));
    set_gradient(weight, dt_node_stored(b, node));
}

/* A product adds to a tensor in place as addmm, or else through its out= argument. */
static uint32_t accumulate(dt_builder *b, uint32_t sum, const char *op, const uint32_t factors[2])
{
    if (strcmp(op, "aten.mm.default") == 0)
        return dt_emit_in_place(b, "aten.addmm_.default", DT_NODES(sum, factors[0], factors[1]));
    uint32_t node = dt_emit_op(b, op, dt_type_of(b, sum), DT_NODES(factors[0], factors[1], sum));
    return dt_node_in_place_of(b, node, sum);
}

void dt_weight_add_gradient(dt_tape *tape, dt_weight *weight, const char *op, dt_node_list inputs,
                            bool is_product)
{
    dt_builder *b = &tape->builder;
    const dt_node_purpose before = b->purpose;
    b->purpose.time = is_product ? DT_TIME_PRODUCTS : DT_TIME_OTHER_KERNELS;
    b->purpose.memory = DT_MEMORY_GRADIENTS;
    b->purpose.is_weight_gradient = true;
    if (is_product && weight->accumulator != DT_NONE)
        set_gradient(weight, accumulate(b, weight->accumulator, op, inputs.nodes));
    else
        dt_weight_take_gradient(tape, weight, dt_emit_op(b, op, weight->shape, inputs));
    b->purpose = before;
}

static void set_scope(dt_tape *tape, const dt_module *module)
{
    dt_builder *b = &tape->builder;
    b->scope = module->unit->name;
    b->may_fuse = dt_tape_fuses(tape) && module->unit->is_layer;
    b->purpose = (dt_node_purpose){.time = tape->is_recomputing ? DT_TIME_RECOMPUTATION
                                                                : DT_TIME_OTHER_KERNELS,
                                   .memory = DT_MEMORY_ACTIVATIONS};
}

/* A compiler fuses across modules, and stores only what the backward reads. */
static void run_forward(dt_tape *tape, dt_module *module)
{
    set_scope(tape, module);
    module->rules->forward(tape, module);
    bool is_dropped = module->checkpoint && !tape->is_recomputing;
    for (dt_value *value = module->out; value < module->out + DT_MODULE_OUTPUTS; value++)
        if (tape->run->kernels != DT_COMPILED || (value->is_saved && !is_dropped))
            (void)dt_node_stored(&tape->builder, value->node);
}

static void call_hook(dt_tape *tape, void (*hook)(dt_tape *, dt_unit *), dt_unit *unit)
{
    tape->builder.scope = unit->name;
    tape->builder.may_fuse = false;
    hook(tape, unit);
}

static uint32_t receive(dt_tape *tape, const char *name, dt_tensor_type shape)
{
    dt_builder *b = &tape->builder;
    b->scope = "stage";
    b->may_fuse = false;
    b->purpose = (dt_node_purpose){.time = DT_TIME_OTHER_KERNELS, .memory = DT_MEMORY_ACTIVATIONS};
    if (tape->style == DT_FOR_JOB)
        return dt_node_transient(b, dt_emit_input(b, name, shape, DT_MEMORY_ACTIVATIONS));
    return dt_emit_op(b, "aten.empty.memory_format", shape, (dt_node_list){0});
}

void dt_tape_forward(dt_tape *tape)
{
    dt_builder *b = &tape->builder;
    tape->is_backward = false;
    tape->input.gradient = DT_NONE;
    tape->input.node =
        tape->has_embedding
            ? receive(tape, "tokens", dt_flat(b->index, tape->input.rows))
            : receive(tape, "input", dt_matrix(b->half, tape->input.rows, tape->input.columns));
    tape->targets.node = tape->targets.rows
                             ? receive(tape, "targets", dt_flat(b->index, tape->targets.rows))
                             : DT_NONE;
    for (uint32_t k = 0; k < tape->module_count; k++) {
        dt_module *module = &tape->modules[k];
        for (dt_value *value = module->out; value < module->out + DT_MODULE_OUTPUTS; value++)
            value->node = value->gradient = DT_NONE;
        if (k == module->unit->first)
            call_hook(tape, tape->hooks->enter, module->unit);
        run_forward(tape, module);
        if (k == module->unit->last) {
            (void)dt_node_stored(b, module->out[0].node);
            call_hook(tape, tape->hooks->leave, module->unit);
        }
    }
}

/* PyTorch's checkpoint stops running again once the last module that saves anything has saved. */
static const dt_module *last_to_save(const dt_module *first, const dt_module *last)
{
    while (last > first && !last->saves[0])
        last--;
    return last;
}

/* Only a compiler can see that a kept result is never read. */
static void hold_kept(dt_tape *tape, const dt_module *module)
{
    for (const dt_value *value = module->out; value < module->out + DT_MODULE_OUTPUTS; value++)
        if (value->is_kept && tape->run->kernels != DT_COMPILED)
            dt_emit_hold(&tape->builder, value->node);
}

/* Runs again the modules from `first` to `last`. A compiler leaves out all whose results no
 * backward among them reads. */
static void recompute(dt_tape *tape, dt_module *first, dt_module *last)
{
    const dt_module *stop = tape->run->kernels == DT_COMPILED ? first : last_to_save(first, last);
    for (dt_module *module = first; module <= last; module++) {
        for (dt_value *value = module->out; value < module->out + DT_MODULE_OUTPUTS; value++)
            value->is_needed = module < stop && value->columns > 0;
        for (dt_value **saved = module->saves; *saved; saved++)
            (*saved)->is_needed = true;
    }
    for (size_t k = (size_t)(last - first) + 1; k-- > 0;) {
        dt_module *module = first + k;
        module->is_due = tape->framework->recomputes_all && !module->out[0].is_kept;
        for (dt_value *value = module->out; value < module->out + DT_MODULE_OUTPUTS; value++)
            module->is_due |= value->is_needed && !value->is_kept;
        for (int j = 0; module->is_due && j < DT_MODULE_INPUTS && module->in[j]; j++)
            module->in[j]->is_needed = true;
    }
    tape->is_recomputing = true;
    for (dt_module *module = first; module <= last; module++) {
        if (module->is_due)
            run_forward(tape, module);
        hold_kept(tape, module);
    }
    tape->is_recomputing = false;
}

/* A checkpoint has its input, and what it kept but did not get to, until its backward ends. */
static void release_checkpoint(dt_tape *tape, const dt_module *first, const dt_module *last)
{
    if (tape->run->kernels != DT_COMPILED)
        dt_emit_hold(&tape->builder, first->in[0]->node);
    for (const dt_module *module = last_to_save(first, last); module <= last; module++)
        hold_kept(tape, module);
}

uint32_t dt_tape_backward(dt_tape *tape)
{
    dt_builder *b = &tape->builder;
    tape->is_backward = true;
    uint32_t received = receive(tape, "output_gradient", dt_type_of(b, tape->output->node));
    tape->output->gradient = received;
    const dt_value *result =
        tape->targets.rows ? tape->modules[tape->module_count - 1].in[0] : tape->output;
    const uint32_t ends[] = {tape->input.node, result->node};
    dt_module *first = NULL, *last = NULL; /* of the latest checkpoint */
    for (uint32_t k = tape->module_count; k-- > 0;) {
        dt_module *module = &tape->modules[k];
        if (k == module->unit->last)
            call_hook(tape, tape->hooks->enter, module->unit);
        if (module->checkpoint && (!last || last->checkpoint != module->checkpoint)) {
            first = last = module;
            while (first > tape->modules && first[-1].checkpoint == module->checkpoint)
                first--;
            recompute(tape, first, last);
        }
        set_scope(tape, module);
        module->rules->backward(tape, module);
        if (module == first)
            release_checkpoint(tape, first, last);
        if (k == module->unit->first) {
            (void)dt_node_stored(b, module->in[0]->gradient);
            call_hook(tape, tape->hooks->leave, module->unit);
        }
    }
    b->scope = "step";
    b->may_fuse = false;
    for (int k = 0; k < 2 && tape->run->pp > 1 && tape->framework->holds_stage_ends; k++)
        dt_emit_hold(b, ends[k]);
    tape->hooks->end_backward(tape);
    return received;
}
