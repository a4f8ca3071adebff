#include "api/step/calibration.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

/* Sums of times, for the factor between them. */
typedef struct {
    double measured_ns, estimated_ns;
} ratio;

typedef struct {
    const dt_json *names;
    int64_t ns;
} timed_piece;

typedef struct {
    const char *group;
    int64_t estimated_ns, ns;
} timed_collective;

typedef struct dt_measured_stage {
    const dt_step_calibration *whole;
    dt_hoisting hoisting;
    dt_template extremes[2]; /* with nothing hoisted and with all, so every name is in one */
    timed_piece *pieces;
    timed_collective *collectives;
    uint32_t piece_count, collective_count;
    ratio compute;
    int64_t *message_ns; /* by output; 0 if it was not measured */
} measured_stage;

static void add_to(ratio *it, double measured_ns, double estimated_ns)
{
    it->measured_ns += measured_ns;
    it->estimated_ns += estimated_ns;
}

static uint32_t find_node(const dt_graph *graph, const dt_json *name)
{
    return dt_names_find(&graph->node_names, name->text, name->count);
}

/* NULL if the stage has no such node. */
static const dt_template *find_template(const measured_stage *stage, const dt_json *name,
                                        uint32_t *node)
{
    for (const dt_template *it = stage->extremes; it < stage->extremes + 2; it++)
        if ((*node = find_node(it->graph, name)) != DT_NONE)
            return it;
    return NULL;
}

/* Takes each node's estimate from `costs` if `graph` has that node. */
static double estimate_piece(const measured_stage *stage, timed_piece piece, const dt_graph *graph,
                             const dt_costs *costs)
{
    double total_ns = 0;
    for (const dt_json *name = piece.names->items; name < piece.names->items + piece.names->count;
         name++) {
        uint32_t i = find_node(graph, name);
        const dt_costs *own = i == DT_NONE ? find_template(stage, name, &i)->costs : costs;
        total_ns += (double)own->node_ns[i];
    }
    return total_ns;
}

static void set_cost(dt_costs *costs, uint32_t i, double time_ns, dt_origin origin)
{
    int64_t ns = llround(fmin(time_ns, (double)DT_MAX_STAGE_NS));
    int64_t *wire_ns = (int64_t *)costs->contention.wire_ns;
    if (wire_ns && wire_ns[i] > 0)
        wire_ns[i] = (int64_t)((double)wire_ns[i] / (double)costs->node_ns[i] * (double)ns);
    --*dt_costs_count_of(costs, costs->origins[i]);
    ++*dt_costs_count_of(costs, origin);
    costs->node_ns[i] = ns;
    costs->origins[i] = (uint8_t)origin;
    costs->spreads[i] = (dt_spread){0};
}

static ratio ratio_for_collective(const measured_stage *stage, const char *group,
                                  int64_t estimated_ns)
{
    ratio alike = {0};
    ratio all = {0};
    for (const timed_collective *it = stage->collectives;
         it < stage->collectives + stage->collective_count; it++) {
        if (strcmp(it->group, group) != 0)
            continue;
        add_to(&all, (double)it->ns, (double)it->estimated_ns);
        if (it->estimated_ns == estimated_ns)
            add_to(&alike, (double)it->ns, (double)it->estimated_ns);
    }
    return alike.estimated_ns > 0 ? alike : all;
}

/* By node. */
typedef struct {
    double total_ns;
    uint32_t count;
} shares;

static void share_pieces(const measured_stage *stage, const dt_graph *graph, const dt_costs *costs,
                         shares *of)
{
    for (const timed_piece *it = stage->pieces; it < stage->pieces + stage->piece_count; it++) {
        double estimated_ns = estimate_piece(stage, *it, graph, costs);
        for (uint32_t k = 0; k < it->names->count; k++) {
            uint32_t i = find_node(graph, &it->names->items[k]);
            if (i == DT_NONE || (estimated_ns == 0 && graph->nodes[i].group == DT_NONE))
                continue;
            of[i].count++;
            of[i].total_ns +=
                (double)it->ns * (estimated_ns > 0 ? (double)costs->node_ns[i] / estimated_ns : 1);
        }
    }
}

static dt_status cost_template(void *context, const dt_graph *graph, dt_costs **out, dt_error *err)
{
    const measured_stage *stage = context;
    const dt_coster *estimates = stage->whole->estimates;
    DT_TRY(estimates->cost(estimates->context, graph, out, err));
    dt_costs *costs = *out;
    shares *of = DT_NEW(&costs->arena, shares, graph->node_count);
    if (!of)
        return DT_NO_MEMORY(err);
    share_pieces(stage, graph, costs, of);
    for (uint32_t i = 0; i < graph->node_count; i++) {
        const dt_node *node = &graph->nodes[i];
        ratio like =
            node->group == DT_NONE
                ? stage->compute
                : ratio_for_collective(stage, graph->groups[node->group].name, costs->node_ns[i]);
        if (of[i].count > 0 && !node->is_input)
            set_cost(costs, i, of[i].total_ns / of[i].count, DT_ORIGIN_MEASURED);
        else if (like.estimated_ns > 0 && costs->node_ns[i] > 0)
            set_cost(costs, i, (double)costs->node_ns[i] * like.measured_ns / like.estimated_ns,
                     DT_ORIGIN_FITTED);
    }
    return DT_OK;
}

/* A copy between stages of one rank is compute. */
static dt_status cost_layout(void *context, const dt_graph *graph, dt_costs **out, dt_error *err)
{
    const dt_step_calibration *it = context;
    DT_TRY(it->estimates->cost(it->estimates->context, graph, out, err));
    for (uint32_t s = 0, first = 0; s + 1 < it->stages->count; s++)
        for (uint32_t p = 0; p < it->stages->items[s].outputs.count;
             p++, first += DT_PROTOTYPES_PER_PORT)
            for (uint32_t i = first; i < first + DT_PROTOTYPES_PER_PORT; i++)
                if (graph->nodes[i].group != DT_NONE && it->measured[s].message_ns[p] > 0)
                    set_cost(*out, i, (double)it->measured[s].message_ns[p], DT_ORIGIN_MEASURED);
    return DT_OK;
}

static dt_status read_whole(const dt_json *object, const char *key, int64_t end, int64_t *out,
                            dt_error *err)
{
    if (dt_json_integer(dt_json_get(object, key), out) && *out >= 0 && *out < end)
        return DT_OK;
    return DT_BAD_INPUT(err, "\"%s\" must be a whole number from 0 and below %" PRId64, key, end);
}

static dt_status read_piece(dt_step_calibration *it, const dt_json *item, dt_error *err)
{
    int64_t s = 0;
    timed_piece piece = {dt_json_get(item, "nodes"), 0};
    DT_TRY(read_whole(item, "stage", it->stages->count, &s, err));
    DT_TRY(read_whole(item, "ns", DT_MAX_STAGE_NS, &piece.ns, err));
    if (!dt_json_is(piece.names, DT_JSON_ARRAY) || piece.names->count == 0)
        return DT_BAD_INPUT(err, "\"nodes\" must be a list of names");
    measured_stage *stage = &it->measured[s];
    const char *group = NULL;
    for (const dt_json *name = piece.names->items; name < piece.names->items + piece.names->count;
         name++) {
        uint32_t i = DT_NONE;
        if (!dt_json_string(name))
            return DT_BAD_INPUT(err, "\"nodes\" must be a list of names");
        const dt_template *holder = find_template(stage, name, &i);
        if (!holder)
            return DT_BAD_INPUT(err, "stage %" PRId64 " has no node '%.200s'", s, name->text);
        if (holder->graph->nodes[i].group == DT_NONE)
            continue;
        if (piece.names->count > 1)
            return DT_BAD_INPUT(err, "the collective '%.200s' must be a piece alone", name->text);
        group = holder->graph->groups[holder->graph->nodes[i].group].name;
    }
    double estimated_ns =
        estimate_piece(stage, piece, stage->extremes->graph, stage->extremes->costs);
    stage->pieces[stage->piece_count++] = piece;
    if (group)
        stage->collectives[stage->collective_count++] =
            (timed_collective){group, (int64_t)estimated_ns, piece.ns};
    else if (estimated_ns > 0)
        add_to(&stage->compute, (double)piece.ns, estimated_ns);
    return DT_OK;
}

static dt_status read_message(dt_step_calibration *it, const dt_json *item, dt_error *err)
{
    int64_t s = 0;
    int64_t port = 0;
    DT_TRY(read_whole(item, "stage", it->stages->count - 1, &s, err));
    DT_TRY(read_whole(item, "port", it->stages->items[s].outputs.count, &port, err));
    return read_whole(item, "ns", DT_MAX_STAGE_NS, &it->measured[s].message_ns[port], err);
}

static dt_status read_list(dt_step_calibration *it, const dt_json *root, const char *key,
                           dt_status (*read)(dt_step_calibration *, const dt_json *, dt_error *),
                           dt_error *err)
{
    const dt_json *list = dt_json_get(root, key);
    if (list && list->type != DT_JSON_ARRAY)
        return DT_BAD_INPUT(err, "\"%s\" must be a list", key);
    for (uint32_t k = 0; list && k < list->count; k++) {
        dt_status status = read(it, &list->items[k], err);
        if (status != DT_OK) {
            dt_error_prefix(err, "%s[%" PRIu32 "]", key, k);
            return status;
        }
    }
    return DT_OK;
}

static dt_status start_stage(dt_step_calibration *it, uint32_t s, uint32_t most_pieces,
                             dt_error *err)
{
    measured_stage *stage = &it->measured[s];
    stage->whole = it;
    stage->pieces = DT_NEW(&it->arena, timed_piece, most_pieces);
    stage->collectives = DT_NEW(&it->arena, timed_collective, most_pieces);
    stage->message_ns = DT_NEW(&it->arena, int64_t, it->stages->items[s].outputs.count);
    it->template_costers[s] = (dt_coster){cost_template, stage};
    if (it->arena.failed)
        return DT_NO_MEMORY(err);
    DT_TRY(dt_hoisting_find(&it->stages->items[s], it->estimates, &stage->hoisting, err));
    for (int k = 0; k < 2; k++)
        DT_TRY(dt_template_build(it->stages, s, &stage->hoisting, k ? DT_HOIST_ALL : DT_HOIST_NONE,
                                 it->estimates, &stage->extremes[k], err));
    return DT_OK;
}

/* A stage whose compute was not measured is scaled as the others were. */
static void fill_in_stages(const dt_step_calibration *it)
{
    ratio all = {0};
    for (const measured_stage *each = it->measured; each < it->measured + it->stages->count; each++)
        add_to(&all, each->compute.measured_ns, each->compute.estimated_ns);
    for (measured_stage *each = it->measured; each < it->measured + it->stages->count; each++)
        each->compute = each->compute.estimated_ns > 0 ? each->compute : all;
}

static dt_status read_measurements(dt_step_calibration *it, const char *text, dt_error *err)
{
    dt_json root;
    DT_TRY(dt_json_parse(text, strlen(text), &it->arena, &root, err));
    if (root.type != DT_JSON_OBJECT)
        return DT_BAD_INPUT(err, "expected an object with \"pieces\" and \"messages\"");
    const dt_json *pieces = dt_json_get(&root, "pieces");
    for (uint32_t s = 0; s < it->stages->count; s++)
        DT_TRY(start_stage(it, s, pieces ? pieces->count : 0, err));
    DT_TRY(read_list(it, &root, "pieces", read_piece, err));
    fill_in_stages(it);
    return read_list(it, &root, "messages", read_message, err);
}

dt_status dt_step_calibrate(const char *measurements, dt_step_search *search,
                            dt_step_calibration *it, dt_error *err)
{
    it->stages = search->stages;
    it->estimates = search->coster;
    it->measured = DT_NEW(&it->arena, measured_stage, it->stages->count);
    it->template_costers = DT_NEW(&it->arena, dt_coster, it->stages->count);
    it->layout_coster = (dt_coster){cost_layout, it};
    if (it->arena.failed)
        return DT_NO_MEMORY(err);
    dt_status status = read_measurements(it, measurements, err);
    if (status != DT_OK) {
        dt_error_prefix(err, "the measurements");
        return status;
    }
    search->template_costers = it->template_costers;
    search->layout_coster = &it->layout_coster;
    return DT_OK;
}

void dt_step_calibration_free(dt_step_calibration *it)
{
    for (uint32_t s = 0; it->measured && s < it->stages->count; s++) {
        dt_template_free(&it->measured[s].extremes[0]);
        dt_template_free(&it->measured[s].extremes[1]);
        dt_split_free(&it->measured[s].hoisting.split);
    }
    dt_arena_free(&it->arena);
}
