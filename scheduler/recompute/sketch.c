#include "scheduler/recompute/sketch.h"

#include <string.h>

dt_sketch dt_sketch_new(const dt_recompute_model *model, dt_arena *arena)
{
    return (dt_sketch){.model = model,
                       .order = DT_NEW(arena, uint32_t, model->count),
                       .position = DT_NEW(arena, uint32_t, model->count),
                       .end = DT_NEW(arena, uint32_t, model->count),
                       .first_user = DT_NEW(arena, uint32_t, model->forward_count),
                       .next_place = DT_NEW(arena, uint32_t, model->count),
                       .change_bytes = DT_NEW(arena, int64_t, (size_t)model->count + 1)};
}

static void need_inputs(dt_sketch *sketch, uint32_t node, uint32_t user)
{
    DT_EACH (input, sketch->model->inputs, node)
        if (*input < sketch->model->forward_count && user < sketch->first_user[*input])
            sketch->first_user[*input] = user;
}

static void place(dt_sketch *sketch, uint32_t node, uint32_t position)
{
    sketch->order[position] = node;
    sketch->position[node] = position;
}

static void find_order(dt_sketch *sketch, bool *choice)
{
    const dt_recompute_model *model = sketch->model;
    uint32_t count = model->forward_count;
    uint32_t first = dt_recompute_first_backward(model);
    memset(sketch->first_user, 0xff, count * sizeof(uint32_t));
    memset(sketch->position + count, 0xff, (model->count - count) * sizeof(uint32_t));
    memset(sketch->next_place + first, 0, (model->count - first) * sizeof(uint32_t));
    for (uint32_t i = first; i < model->count; i++)
        need_inputs(sketch, i, i);
    for (uint32_t i = count; i-- > 0;) {
        uint32_t user = sketch->first_user[i];
        if (user == DT_NONE) {
            choice[i] &= !model->nodes[i].is_open;
        } else if (dt_recompute_repeats(model, choice, i)) {
            need_inputs(sketch, i, user);
            sketch->next_place[user]++;
        }
    }
    uint32_t length = count;
    for (uint32_t i = first; i < model->count; i++) {
        uint32_t copies = sketch->next_place[i];
        sketch->next_place[i] = length;
        length += copies;
        if (i == model->count - 1 || model->stands_for[i - first] == DT_NONE)
            place(sketch, i, length++);
    }
    sketch->length = length;
    for (uint32_t i = 0; i < count; i++) {
        place(sketch, i, i);
        if (sketch->first_user[i] != DT_NONE && dt_recompute_repeats(model, choice, i))
            place(sketch, count + i, sketch->next_place[sketch->first_user[i]]++);
    }
}

static void extend(dt_sketch *sketch, uint32_t node, uint32_t end)
{
    if (sketch->end[node] == DT_NONE || sketch->end[node] < end)
        sketch->end[node] = end;
}

/* The nodes after this position have been visited, so all its readers are known. */
static void visit(dt_sketch *sketch, uint32_t position)
{
    const dt_recompute_model *model = sketch->model;
    uint32_t count = model->forward_count;
    uint32_t node = sketch->order[position];
    const dt_recompute_node *it = &model->nodes[node];
    bool is_forward = node < count;
    if (it->is_lasting || it->is_result)
        extend(sketch, node, it->is_lasting ? sketch->length - 1 : count - 1);
    if (sketch->end[node] == DT_NONE && it->is_optional)
        return;
    extend(sketch, node, position);
    uint32_t end = sketch->end[node];
    bool is_saved = is_forward && end >= count;
    bool is_stored = !it->is_temporary || is_saved;
    DT_EACH (input, model->inputs, node) {
        bool is_copy = !is_forward && *input < count && sketch->position[count + *input] != DT_NONE;
        extend(sketch, is_copy ? count + *input : *input,
               it->is_alias || !is_stored ? end : position);
    }
    if (is_stored) {
        bool is_input = is_forward && model->stage->forward->nodes[node].is_input;
        sketch->change_bytes[is_input ? 0 : position] += it->bytes;
        sketch->change_bytes[end + 1] -= it->bytes;
    }
    if (is_saved && !it->is_lasting)
        sketch->saved_bytes += it->bytes;
    if (!is_forward)
        sketch->busy_ns[it->link] += it->time_ns;
    if (!is_forward && it->is_collective)
        sketch->collectives = (sketch->collectives ^ node) * UINT64_C(0x100000001b3);
}

void dt_sketch_choice(dt_sketch *sketch, bool *choice)
{
    find_order(sketch, choice);
    memset(sketch->end, 0xff, sketch->model->count * sizeof(uint32_t));
    memset(sketch->change_bytes, 0, ((size_t)sketch->length + 1) * sizeof(int64_t));
    memset(sketch->busy_ns, 0, sizeof sketch->busy_ns);
    sketch->saved_bytes = sketch->peak_bytes = 0;
    sketch->collectives = sketch->peak_position = 0;
    for (uint32_t position = sketch->length; position-- > 0;)
        visit(sketch, position);
    int64_t live_bytes = 0;
    for (uint32_t position = 0; position < sketch->length; position++) {
        live_bytes += sketch->change_bytes[position];
        if (live_bytes > sketch->peak_bytes) {
            sketch->peak_bytes = live_bytes;
            sketch->peak_position = position;
        }
    }
    sketch->peak_bytes =
        dt_recompute_total_bytes(sketch->model, sketch->peak_bytes, sketch->saved_bytes);
}
