#include "scheduler/ranks/rank_classes.h"

#include "core/base/random.h"
#include "core/base/union_find.h"
#include "core/ranks/pack.h"
#include "scheduler/sim/precedence.h"

#include <stdlib.h>
#include <string.h>

/* The step is at most the sum of all rank classes' costs, slowed, and must not overflow. */
#define MAX_JOB_NS (100 * DT_MAX_TOTAL_NS)

typedef struct {
    const dt_job *job;
    uint64_t *surroundings; /* by rank: a hash of its partners' tags */
    uint32_t *seen_at;      /* by tag: the last instance that had it, plus one */
    uint32_t *parent;       /* by instance of the job: joins those that one rank class stands for */
    uint32_t *number;       /* likewise: the rank classes' instance, plus one */
    uint32_t *last_class;   /* by instance of the rank classes, plus one */
    dt_packer packer;
} class_builder;

dt_status dt_kind_model_init(const dt_kind *kind, bool is_cautious, dt_kind_model *model,
                             dt_error *err)
{
    DT_TRY(dt_simulator_init(kind->graph, kind->costs, &model->simulator, err));
    dt_arena *arena = &model->simulator.arena;
    model->costs = kind->costs;
    model->needs = dt_precedence_list(&model->simulator, is_cautious, arena);
    model->reaches = DT_NEW(arena, dt_reach, kind->graph->node_count);
    if (arena->failed)
        return DT_NO_MEMORY(err);
    return dt_lower_bound(&model->simulator, &model->bound_ns, model->reaches, err);
}

static uint64_t mix(uint64_t a, uint64_t b)
{
    return dt_random_below(&(dt_random){a + (b << 32)}, UINT64_MAX);
}

/* Hashes the tags of each rank's partners. A channel's first instance stands for all of them. */
static void survey(class_builder *b, const uint32_t *tags)
{
    const dt_job *job = b->job;
    memset(b->surroundings, 0, job->rank_count * sizeof *b->surroundings);
    memset(b->seen_at, 0, job->rank_count * sizeof *b->seen_at);
    for (uint32_t m = 0; m < job->instance_count; m++) {
        const dt_instance *instance = &job->instances[m];
        if (m > 0 && instance[-1].channel == instance->channel)
            continue;
        uint64_t partners = 0;
        for (uint32_t k = 0; k < instance->count; k++) {
            uint32_t tag = tags[instance->places[k].rank];
            partners += b->seen_at[tag] == m + 1 ? 0 : mix(tag, 0);
            b->seen_at[tag] = m + 1;
        }
        for (uint32_t k = 0; k < instance->count; k++)
            b->surroundings[instance->places[k].rank] += mix(partners, instance->places[k].node);
    }
}

/* Splits classes until all the ranks of each have partners in the same classes. They are numbered
 * in the order of their first ranks. */
static dt_status refine(class_builder *b, dt_rank_classes *classes, dt_error *err)
{
    for (uint32_t before = DT_NONE; classes->count != before;) {
        before = classes->count;
        survey(b, classes->class_of);
        dt_names seen = {0};
        bool failed = false;
        for (uint32_t r = 0; r < b->job->rank_count; r++) {
            dt_pack_number(&b->packer, classes->class_of[r]);
            dt_pack_number(&b->packer, (int64_t)(b->surroundings[r] >> 1));
            classes->class_of[r] = dt_pack_intern(&b->packer, &seen);
            failed |= classes->class_of[r] == DT_NONE;
        }
        classes->count = seen.count;
        dt_names_free(&seen);
        if (failed)
            return DT_NO_MEMORY(err);
    }
    return DT_OK;
}

static void join_instances(const class_builder *b, const dt_rank_classes *classes)
{
    const dt_job *job = b->job;
    for (uint32_t m = 0; m < job->instance_count; m++)
        b->number[m] = b->last_class[m] = 0;
    dt_sets_start(b->parent, job->instance_count);
    for (uint32_t r = 0; r < job->rank_count; r++) {
        const dt_rank *first = &job->ranks[classes->items[classes->class_of[r]].rank];
        for (uint32_t k = 0; k < dt_job_graph(job, first)->collective_count; k++)
            dt_sets_join(b->parent, job->ranks[r].instance_of[k], first->instance_of[k]);
    }
}

/* False if one class would be at both ends of a send, as in a ring of equal ranks. */
static bool number_instances(const class_builder *b, dt_rank_classes *classes)
{
    const dt_job *job = b->job;
    classes->instance_count = 0;
    for (uint32_t c = 0; c < classes->count; c++) {
        const dt_rank *rank = &job->ranks[classes->items[c].rank];
        const dt_rank_graph *shared = &job->graphs[rank->graph_index];
        for (uint32_t k = 0; k < shared->graph->collective_count; k++) {
            uint32_t *number = &b->number[dt_set_root(b->parent, rank->instance_of[k])];
            *number = *number ? *number : ++classes->instance_count;
            if (b->last_class[*number - 1] == c + 1)
                return false;
            b->last_class[*number - 1] = c + 1;
            classes->items[c].instance_of[shared->collectives[k]] = *number - 1;
        }
    }
    return true;
}

static dt_status open_classes(const dt_kind_model *models, dt_rank_classes *classes,
                              dt_arena *arena, dt_error *err)
{
    const dt_job *job = classes->job;
    int64_t total_ns = 0;
    int64_t copies = 0;
    classes->items = DT_NEW(arena, dt_rank_class, classes->count);
    for (uint32_t r = 0, c = 0; !arena->failed && r < job->rank_count; r++) {
        if (classes->class_of[r] != c)
            continue;
        const dt_kind_model *model = &models[job->ranks[r].kind];
        uint32_t node_count = model->simulator.graph->node_count;
        classes->items[c++] = (dt_rank_class){r, model, DT_NEW(arena, uint32_t, node_count)};
        const dt_repetition *repetition = dt_job_repetition(job, r);
        for (uint32_t i = 0; i < node_count; i++) {
            int64_t count = dt_copy_count(repetition, i);
            if (model->simulator.node_ns[i] > (MAX_JOB_NS - total_ns) / count)
                return DT_BAD_INPUT(err,
                                    "the time overflows: the ranks' costs pass 1e14 us in all");
            total_ns += model->simulator.node_ns[i] * count;
        }
        copies += repetition ? (int64_t)node_count * repetition->microbatch_count : 0;
        if (copies > DT_MAX_COPIES)
            return DT_BAD_INPUT(err,
                                "the nodes times the microbatches, over the ranks that behave "
                                "differently, pass the limit of %d",
                                DT_MAX_COPIES);
    }
    return arena->failed ? DT_NO_MEMORY(err) : DT_OK;
}

static void note_members(dt_rank_classes *classes)
{
    for (uint32_t c = 0; c < classes->count; c++) {
        const dt_rank_graph *shared =
            &classes->job->graphs[classes->job->ranks[classes->items[c].rank].graph_index];
        for (uint32_t k = 0; k < shared->graph->collective_count; k++) {
            uint32_t m = classes->items[c].instance_of[shared->collectives[k]];
            if (classes->members[m])
                classes->members[m][classes->member_counts[m]] =
                    (dt_place){c, shared->collectives[k]};
            classes->member_counts[m]++;
        }
    }
}

static dt_status list_members(dt_rank_classes *classes, dt_arena *arena, dt_error *err)
{
    classes->member_counts = DT_NEW(arena, uint32_t, classes->instance_count);
    classes->members = DT_NEW(arena, dt_place *, classes->instance_count);
    if (arena->failed)
        return DT_NO_MEMORY(err);
    note_members(classes);
    for (uint32_t m = 0; m < classes->instance_count; m++) {
        classes->members[m] = DT_NEW(arena, dt_place, classes->member_counts[m]);
        classes->member_counts[m] = 0;
    }
    if (arena->failed)
        return DT_NO_MEMORY(err);
    note_members(classes);
    return DT_OK;
}

/* Whether each of the job's instances has all the rank classes of the one that stands for it. Only
 * then do the rank classes wait, and deadlock, exactly as the ranks do. */
static bool is_exact(const class_builder *b, const dt_rank_classes *classes)
{
    const dt_job *job = b->job;
    memset(b->seen_at, 0, job->rank_count * sizeof *b->seen_at);
    for (uint32_t m = 0; m < job->instance_count; m++) {
        uint32_t count = 0;
        for (uint32_t k = 0; k < job->instances[m].count; k++) {
            uint32_t c = classes->class_of[job->instances[m].places[k].rank];
            count += b->seen_at[c] != m + 1;
            b->seen_at[c] = m + 1;
        }
        if (count != classes->member_counts[b->number[dt_set_root(b->parent, m)] - 1])
            return false;
    }
    return true;
}

/* If tags do not capture the job's symmetry, each rank gets its own rank class. */
static dt_status build(class_builder *b, const dt_kind_model *models, dt_arena *arena,
                       dt_rank_classes *classes, dt_error *err)
{
    DT_TRY(refine(b, classes, err));
    for (;;) {
        DT_TRY(open_classes(models, classes, arena, err));
        join_instances(b, classes);
        if (number_instances(b, classes)) {
            DT_TRY(list_members(classes, arena, err));
            if (is_exact(b, classes))
                return DT_OK;
        }
        for (classes->count = 0; classes->count < b->job->rank_count; classes->count++)
            classes->class_of[classes->count] = classes->count;
    }
}

dt_status dt_rank_classes_build(const dt_job *job, const dt_kind_model *models,
                                const uint32_t *tags, dt_arena *arena, dt_rank_classes *out,
                                dt_error *err)
{
    dt_arena scratch = {0};
    class_builder b = {
        .job = job,
        .surroundings = DT_NEW(&scratch, uint64_t, job->rank_count),
        .seen_at = DT_NEW(&scratch, uint32_t, job->rank_count),
        .parent = DT_NEW(&scratch, uint32_t, job->instance_count),
        .number = DT_NEW(&scratch, uint32_t, job->instance_count),
        .last_class = DT_NEW(&scratch, uint32_t, job->instance_count),
    };
    *out = (dt_rank_classes){
        .job = job, .class_of = dt_arena_copy(arena, tags, job->rank_count * sizeof *tags)};
    dt_status status =
        scratch.failed || arena->failed ? DT_NO_MEMORY(err) : build(&b, models, arena, out, err);
    free(b.packer.bytes);
    dt_arena_free(&scratch);
    return status;
}

uint32_t **dt_rank_classes_new_orders(const dt_rank_classes *classes, dt_arena *arena)
{
    uint32_t **orders = DT_NEW(arena, uint32_t *, classes->count);
    for (uint32_t c = 0; orders && c < classes->count; c++)
        orders[c] = DT_NEW(arena, uint32_t, dt_class_simulator(classes, c)->order_length);
    return orders;
}

void dt_rank_classes_copy_orders(const dt_rank_classes *classes, uint32_t *const *from,
                                 uint32_t *const *to)
{
    for (uint32_t c = 0; c < classes->count; c++)
        memcpy(to[c], from[c], dt_class_simulator(classes, c)->order_length * sizeof *to[c]);
}

dt_status dt_rank_classes_simulate(const dt_rank_classes *classes, uint32_t *const *orders,
                                   dt_arena *arena, dt_timeline **out, dt_error *err)
{
    dt_participant *ranks = DT_NEW(arena, dt_participant, classes->count);
    *out = DT_NEW(arena, dt_timeline, classes->count);
    if (arena->failed)
        return DT_NO_MEMORY(err);
    for (uint32_t c = 0; c < classes->count; c++)
        ranks[c] = (dt_participant){&classes->items[c].model->simulator, orders[c],
                                    classes->items[c].instance_of};
    return dt_simulate_together(ranks, classes->count, classes->member_counts,
                                classes->instance_count, arena, *out, err);
}

/* Other ranks can only delay a rank, so its own bound holds. Also, what any member must do before a
 * collective comes before what any other must do after it. */
int64_t dt_rank_classes_lower_bound(const dt_rank_classes *classes)
{
    int64_t bound_ns = 0;
    for (uint32_t c = 0; c < classes->count; c++)
        bound_ns = dt_max(bound_ns, classes->items[c].model->bound_ns);
    for (uint32_t m = 0; m < classes->instance_count; m++) {
        dt_reach most = {0};
        for (uint32_t k = 0; k < classes->member_counts[m]; k++) {
            dt_place place = classes->members[m][k];
            dt_reach reach = classes->items[place.rank].model->reaches[place.node];
            most = (dt_reach){dt_max(most.end_ns, reach.end_ns),
                              dt_max(most.after_ns, reach.after_ns)};
        }
        bound_ns = dt_max(bound_ns, most.end_ns + most.after_ns);
    }
    return bound_ns;
}
