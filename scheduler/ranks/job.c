#include "scheduler/ranks/job.h"

#include "core/ranks/pack.h"
#include "scheduler/overlap/reorder.h"
#include "scheduler/ranks/collective_order.h"
#include "scheduler/ranks/cross_rank_bound.h"
#include "scheduler/ranks/job_search.h"
#include "scheduler/sim/compact.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    dt_job *job;
    dt_job_plan *plan;
    const dt_host_launch *const *launches; /* by graph; NULL for hosts that are never late */
    dt_kind_model *models;
    dt_rank_classes classes; /* by kind alone; the plan's also differ by order and limit */
    uint32_t **inputs;       /* by rank class: the input orders, made to agree */
    /* By rank. Orders have no inputs. */
    uint32_t **orders;
    int64_t *limit_bytes;
    dt_early_read *early_reads;
    uint32_t *tags;
    dt_packer packer;
    dt_names tag_keys;
    dt_arena arena;
} planner;

static const dt_simulator *simulator_of(const planner *p, uint32_t r)
{
    return &p->models[p->job->ranks[r].kind].simulator;
}

static dt_status prepare(planner *p, const dt_options *options, bool is_cautious, dt_error *err)
{
    dt_job *job = p->job;
    DT_TRY(dt_job_match(job, err));
    DT_TRY(dt_job_align(job, options->alignment, err));
    p->models = DT_NEW(&p->arena, dt_kind_model, job->kind_count);
    p->orders = DT_NEW(&p->arena, uint32_t *, job->rank_count);
    p->limit_bytes = DT_NEW(&p->arena, int64_t, job->rank_count);
    p->early_reads = DT_NEW(&p->arena, dt_early_read, job->rank_count);
    p->tags = DT_NEW(&p->arena, uint32_t, job->rank_count);
    if (p->arena.failed)
        return DT_NO_MEMORY(err);
    for (uint32_t k = 0; k < job->kind_count; k++)
        DT_TRY(dt_kind_model_init(&job->kinds[k], is_cautious, &p->models[k], err));
    for (uint32_t r = 0; r < job->rank_count; r++) {
        p->tags[r] = job->ranks[r].kind;
        p->early_reads[r].reader = DT_NONE;
        if (p->launches)
            p->models[p->tags[r]].simulator.launches = p->launches[job->ranks[r].graph_index];
    }
    return dt_rank_classes_build(job, p->models, p->tags, &p->arena, &p->classes, err);
}

static dt_status unify_inputs(planner *p, dt_error *err)
{
    uint32_t **own = DT_NEW(&p->arena, uint32_t *, p->classes.count);
    p->inputs = dt_rank_classes_new_orders(&p->classes, &p->plan->arena);
    if (p->arena.failed || p->plan->arena.failed)
        return DT_NO_MEMORY(err);
    for (uint32_t c = 0; c < p->classes.count; c++)
        own[c] = dt_class_simulator(&p->classes, c)->own_order;
    DT_TRY(dt_unify_collective_order(&p->classes, own, 0, p->inputs, err));
    p->plan->inputs_agree = true;
    for (uint32_t c = 0; c < p->classes.count; c++)
        p->plan->inputs_agree &=
            memcmp(own[c], p->inputs[c],
                   dt_class_simulator(&p->classes, c)->order_length * sizeof *own[c]) == 0;
    return DT_OK;
}

static dt_compact_rank compact_rank(const dt_rank_classes *classes, uint32_t c)
{
    const dt_rank_class *it = &classes->items[c];
    return (dt_compact_rank){&it->model->simulator, dt_job_repetition(classes->job, it->rank),
                             it->instance_of};
}

static dt_status find_input_peak(const planner *p, uint32_t c, int64_t *out, dt_error *err)
{
    const dt_compact_rank rank = compact_rank(&p->classes, c);
    if (rank.repetition)
        return dt_compact_peak(&rank, true, out, err);
    dt_score own;
    dt_score agreed = {0};
    DT_TRY(dt_simulate_score(rank.simulator, rank.simulator->own_order, &own, err));
    if (!p->plan->inputs_agree)
        DT_TRY(dt_simulate_score(rank.simulator, p->inputs[c], &agreed, err));
    *out = dt_max(own.peak_bytes, agreed.peak_bytes);
    return DT_OK;
}

/* A relative or unset limit starts from the higher peak of the input order, before or after it was
 * made to agree. */
static dt_status find_limits(planner *p, bool is_unset_unlimited, dt_error *err)
{
    int64_t *peak_bytes = DT_NEW(&p->arena, int64_t, p->classes.count);
    if (!peak_bytes)
        return DT_NO_MEMORY(err);
    bool needs_peaks = !is_unset_unlimited;
    for (const dt_rank *it = p->job->ranks; it < p->job->ranks + p->job->rank_count; it++)
        needs_peaks |= it->limit.limit_kind == DT_LIMIT_PERCENT;
    for (uint32_t c = 0; needs_peaks && c < p->classes.count; c++)
        DT_TRY(find_input_peak(p, c, &peak_bytes[c], err));
    for (uint32_t r = 0; r < p->job->rank_count; r++) {
        int64_t own_bytes = peak_bytes[p->classes.class_of[r]];
        p->limit_bytes[r] = dt_options_limit_bytes(&p->job->ranks[r].limit, own_bytes,
                                                   is_unset_unlimited ? DT_UNLIMITED : own_bytes);
    }
    return DT_OK;
}

/* Ranks get one tag if they share a rank class, an order and a limit. */
static dt_status tag_ranks(planner *p, dt_error *err)
{
    for (uint32_t r = 0; r < p->job->rank_count; r++) {
        uint32_t first = p->classes.items[p->classes.class_of[r]].rank;
        if (r > first && p->orders[r] == p->orders[first] &&
            p->limit_bytes[r] == p->limit_bytes[first]) {
            p->tags[r] = p->tags[first];
            continue;
        }
        dt_pack_number(&p->packer, first);
        dt_pack_number(&p->packer, p->limit_bytes[r]);
        for (uint32_t position = 0; position < simulator_of(p, r)->order_length; position++)
            dt_pack_number(&p->packer, p->orders[r][position]);
        p->tags[r] = dt_pack_intern(&p->packer, &p->tag_keys);
        if (p->tags[r] == DT_NONE)
            return DT_NO_MEMORY(err);
    }
    return DT_OK;
}

static dt_status validate_rank(const planner *p, uint32_t r, const uint32_t *order, size_t length,
                               int64_t limit_bytes, dt_early_read *early_read, dt_error *err)
{
    const dt_simulator *simulator = simulator_of(p, r);
    const dt_repetition *repetition = dt_job_repetition(p->job, r);
    dt_status status =
        repetition ? dt_validate_compact(simulator->graph, repetition, limit_bytes, early_read, err)
                   : dt_validate(simulator->graph, order, length, limit_bytes, early_read, err);
    dt_score score;
    if (status == DT_ERR_INFEASIBLE && !repetition &&
        dt_simulate_score(simulator, order, &score, NULL) == DT_OK)
        status = dt_refuse_limit(simulator, order, score.peak_bytes, limit_bytes,
                                 "the order's peak", err);
    const dt_compact_rank compact = compact_rank(&p->classes, p->classes.class_of[r]);
    if (status == DT_ERR_INFEASIBLE && repetition &&
        dt_compact_peak(&compact, false, &score.peak_bytes, NULL) == DT_OK)
        dt_error_append(err, ", and the order's peak is %" PRId64 " bytes (%s)", score.peak_bytes,
                        dt_label_bytes(score.peak_bytes).text);
    if (status != DT_OK)
        dt_error_prefix(err, "%s", dt_job_label_rank(p->job, r).text);
    return status;
}

/* Ranks with one tag are alike, so only the first is checked. */
static dt_status validate_ranks(const planner *p, bool allows_early_reads, dt_error *err)
{
    for (uint32_t r = 0, tag = 0; r < p->job->rank_count; r++) {
        if (p->tags[r] != tag)
            continue;
        tag++;
        DT_TRY(validate_rank(p, r, p->orders[r], simulator_of(p, r)->order_length,
                             p->limit_bytes[r], allows_early_reads ? &p->early_reads[r] : NULL,
                             err));
    }
    return DT_OK;
}

static dt_status validate_together(const planner *p, dt_error *err)
{
    return dt_job_validate(p->job, (const uint32_t *const *)p->orders, err);
}

static dt_status add_part(planner *p, const dt_rank_class *rank_class, dt_error *err)
{
    const dt_timeline *before = &p->plan->input_timelines[p->plan->part_count];
    const dt_timeline *after = &p->plan->timelines[p->plan->part_count];
    const dt_simulator *simulator = &rank_class->model->simulator;
    const dt_repetition *repetition = dt_job_repetition(p->job, rank_class->rank);
    dt_plan *plan = NULL;
    DT_TRY(dt_plan_new(simulator->graph, rank_class->model->costs,
                       repetition ? 0 : simulator->order_length, &plan, err));
    plan->repetition = repetition;
    memcpy(plan->order, p->orders[rank_class->rank], plan->length * sizeof *plan->order);
    plan->score = after->score;
    plan->original = before->score;
    plan->lower_bound_ns = repetition ? 0 : rank_class->model->bound_ns;
    for (uint32_t i = 0; repetition && i < simulator->graph->node_count; i++)
        plan->lower_bound_ns += simulator->items[i].compute_ns * dt_copy_count(repetition, i);
    plan->limit_bytes = p->limit_bytes[rank_class->rank];
    plan->early_host_read = p->early_reads[rank_class->rank];
    p->plan->parts[p->plan->part_count++] = (dt_job_part){
        .plan = plan,
        .first_rank = rank_class->rank,
        .input_order = p->inputs[p->classes.class_of[rank_class->rank]],
        .instance_of = rank_class->instance_of,
    };
    return DT_OK;
}

static int64_t compute_ns(dt_score score)
{
    return score.step_ns - score.exposed_ns;
}

static dt_score combine(dt_score a, dt_score b)
{
    int64_t step_ns = dt_max(a.step_ns, b.step_ns);
    return (dt_score){step_ns, step_ns - dt_max(compute_ns(a), compute_ns(b)),
                      dt_max(a.peak_bytes, b.peak_bytes)};
}

static dt_status sum_up(dt_job_plan *plan, int64_t bound_ns, dt_error *err)
{
    const dt_job_part *busiest = plan->parts;
    for (const dt_job_part *part = plan->parts; part < plan->parts + plan->part_count; part++)
        if (compute_ns(part->plan->score) > compute_ns(busiest->plan->score))
            busiest = part;
    const dt_plan *own = busiest->plan;
    DT_TRY(dt_plan_new(own->graph, own->costs, own->length, &plan->whole, err));
    dt_plan *whole = memcpy(plan->whole, own, sizeof *own + own->length * sizeof *own->order);
    for (uint32_t k = 0; k < plan->part_count; k++) {
        whole->score = combine(whole->score, plan->parts[k].plan->score);
        whole->original = combine(whole->original, plan->parts[k].plan->original);
        whole->limit_bytes = dt_max(whole->limit_bytes, plan->parts[k].plan->limit_bytes);
    }
    whole->lower_bound_ns = bound_ns;
    whole->job = plan;
    plan->busiest_rank = busiest->first_rank;
    return DT_OK;
}

/* Only the scores of the input orders are kept, since the events take most of the memory. */
static dt_status simulate_compact(planner *p, const dt_rank_classes *classes, dt_error *err)
{
    dt_job_plan *plan = p->plan;
    dt_compact_rank *ranks = DT_NEW(&p->arena, dt_compact_rank, classes->count);
    plan->input_timelines = DT_NEW(&plan->arena, dt_timeline, classes->count);
    if (!ranks || !plan->input_timelines)
        return DT_NO_MEMORY(err);
    for (uint32_t c = 0; c < classes->count; c++)
        ranks[c] = compact_rank(classes, c);
    const dt_compact_job job = {ranks, classes->count, classes->member_counts,
                                classes->instance_count};
    dt_arena scratch = {0};
    dt_compact_run run;
    dt_status status = dt_simulate_compact(&job, true, &scratch, &run, err);
    for (uint32_t c = 0; status == DT_OK && c < classes->count; c++)
        plan->input_timelines[c].score = run.timelines[c].score;
    dt_arena_free(&scratch);
    DT_TRY(status);
    DT_TRY(dt_simulate_compact(&job, false, &plan->arena, &run, err));
    plan->timelines = run.timelines;
    plan->member_counts = run.member_counts;
    plan->members = run.members;
    return DT_OK;
}

/* Simulates the validated orders, and adds a part to the plan for each class of tagged ranks. */
static dt_status score(planner *p, dt_error *err)
{
    dt_job_plan *plan = p->plan;
    dt_rank_classes classes;
    DT_TRY(dt_rank_classes_build(p->job, p->models, p->tags, &plan->arena, &classes, err));
    uint32_t **inputs = DT_NEW(&p->arena, uint32_t *, classes.count);
    uint32_t **orders = DT_NEW(&p->arena, uint32_t *, classes.count);
    plan->parts = DT_NEW(&plan->arena, dt_job_part, classes.count);
    plan->part_of = classes.class_of;
    plan->member_counts = classes.member_counts;
    plan->members = classes.members;
    if (p->arena.failed || plan->arena.failed)
        return DT_NO_MEMORY(err);
    for (uint32_t c = 0; c < classes.count; c++) {
        inputs[c] = p->inputs[p->classes.class_of[classes.items[c].rank]];
        orders[c] = p->orders[classes.items[c].rank];
    }
    if (dt_job_is_compact(p->job)) {
        DT_TRY(simulate_compact(p, &classes, err));
    } else {
        DT_TRY(
            dt_rank_classes_simulate(&classes, inputs, &plan->arena, &plan->input_timelines, err));
        DT_TRY(dt_rank_classes_simulate(&classes, orders, &plan->arena, &plan->timelines, err));
    }
    for (uint32_t c = 0; c < classes.count; c++)
        DT_TRY(add_part(p, &classes.items[c], err));
    /* A template's own bound heeds its fences, which stand elsewhere in the whole step. */
    int64_t bound_ns = dt_job_is_compact(p->job) ? 0 : dt_rank_classes_lower_bound(&classes);
    DT_TRY(dt_cross_rank_bound(&classes, orders, &bound_ns, err));
    return sum_up(plan, bound_ns, err);
}

static dt_status schedule(planner *p, const dt_options *options, dt_error *err)
{
    DT_TRY(prepare(p, options, true, err));
    DT_TRY(unify_inputs(p, err));
    DT_TRY(find_limits(p, false, err));
    int64_t *limit_bytes = DT_NEW(&p->arena, int64_t, p->classes.count);
    uint32_t **orders = dt_rank_classes_new_orders(&p->classes, &p->arena);
    if (p->arena.failed)
        return DT_NO_MEMORY(err);
    for (uint32_t r = 0; r < p->job->rank_count; r++) {
        uint32_t c = p->classes.class_of[r];
        limit_bytes[c] = p->classes.items[c].rank == r ? p->limit_bytes[r]
                                                       : dt_min(limit_bytes[c], p->limit_bytes[r]);
        p->orders[r] = orders[c];
    }
    const dt_job_goal goal = {&p->classes, p->inputs, limit_bytes, options->effort};
    dt_with_more_memory with_more_memory = {0};
    DT_TRY(dt_job_search(&goal, orders, &with_more_memory, err));
    DT_TRY(tag_ranks(p, err));
    DT_TRY(dt_blame_scheduler(validate_ranks(p, false, err), err));
    DT_TRY(dt_blame_scheduler(validate_together(p, err), err));
    DT_TRY(score(p, err));
    p->plan->whole->with_more_memory = with_more_memory;
    return DT_OK;
}

/* Validates the rank's order but for its memory, and drops the inputs from it. */
static dt_status take_order(planner *p, uint32_t r, dt_error *err)
{
    const dt_rank *rank = &p->job->ranks[r];
    const dt_simulator *simulator = simulator_of(p, r);
    uint32_t first = p->classes.items[p->classes.class_of[r]].rank;
    const dt_rank *twin = &p->job->ranks[first];
    if (!rank->order || (r > first && rank->order == twin->order)) {
        p->orders[r] = rank->order ? p->orders[first] : simulator->own_order;
        return DT_OK;
    }
    dt_early_read allowed;
    DT_TRY(validate_rank(p, r, rank->order, rank->order_length, DT_UNLIMITED, &allowed, err));
    p->orders[r] = DT_NEW(&p->arena, uint32_t, simulator->order_length);
    if (!p->orders[r])
        return DT_NO_MEMORY(err);
    for (size_t position = 0, kept = 0; position < rank->order_length; position++)
        if (!simulator->graph->nodes[rank->order[position]].is_input)
            p->orders[r][kept++] = rank->order[position];
    return DT_OK;
}

/* The templates' own orders, made to agree, stand in for the ranks' where only a sequence of the
 * nodes is needed: to tell rank classes apart, and to find the lower bound. */
static dt_status check_compact(planner *p, dt_error *err)
{
    const dt_job *job = p->job;
    for (uint32_t c = 0; c < p->classes.count; c++) {
        const dt_compact_rank rank = compact_rank(&p->classes, c);
        dt_status status = dt_validate_input_order(rank.simulator->graph, rank.repetition, err);
        if (status != DT_OK) {
            dt_error_prefix(err, "%s", dt_job_label_rank(job, p->classes.items[c].rank).text);
            return status;
        }
    }
    DT_TRY(unify_inputs(p, err));
    p->plan->inputs_agree = true;
    for (uint32_t r = 0; r < job->rank_count; r++)
        p->orders[r] = p->inputs[p->classes.class_of[r]];
    DT_TRY(find_limits(p, true, err));
    DT_TRY(tag_ranks(p, err));
    DT_TRY(validate_ranks(p, true, err));
    DT_TRY(dt_job_validate_compact(job, false, err));
    DT_TRY(dt_job_validate_compact(job, true, err));
    return score(p, err);
}

static dt_status check(planner *p, const dt_options *options, dt_error *err)
{
    DT_TRY(prepare(p, options, false, err));
    if (dt_job_is_compact(p->job))
        return check_compact(p, err);
    for (uint32_t r = 0; r < p->job->rank_count; r++)
        DT_TRY(take_order(p, r, err));
    DT_TRY(validate_together(p, err));
    DT_TRY(unify_inputs(p, err));
    DT_TRY(find_limits(p, true, err));
    DT_TRY(tag_ranks(p, err));
    DT_TRY(validate_ranks(p, true, err));
    return score(p, err);
}

static dt_status finish(planner *p, dt_status status)
{
    for (uint32_t k = 0; p->models && k < p->job->kind_count; k++)
        dt_simulator_free(&p->models[k].simulator);
    free(p->packer.bytes);
    dt_names_free(&p->tag_keys);
    dt_arena_free(&p->arena);
    return status;
}

dt_status dt_job_schedule(dt_job *job, const dt_options *options, dt_job_plan *plan, dt_error *err)
{
    *plan = (dt_job_plan){.job = job};
    planner p = {.job = job, .plan = plan};
    return finish(&p, schedule(&p, dt_options_or_defaults(options), err));
}

dt_status dt_job_check(dt_job *job, const dt_options *options, dt_job_plan *plan, dt_error *err)
{
    *plan = (dt_job_plan){.job = job};
    planner p = {.job = job, .plan = plan};
    return finish(&p, check(&p, dt_options_or_defaults(options), err));
}

dt_status dt_job_check_with_hosts(dt_job *job, const dt_host_launch *const *launches,
                                  dt_job_plan *plan, dt_error *err)
{
    *plan = (dt_job_plan){.job = job};
    planner p = {.job = job, .plan = plan, .launches = launches};
    return finish(&p, check(&p, dt_options_or_defaults(NULL), err));
}
