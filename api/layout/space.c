#include "api/layout/space.h"

#include <stdio.h>
#include <string.h>

/* No number up to DT_MAX_STEP_TOKENS has over 1,008 divisors, and no range is longer. */
enum { MAX_VALUES = 1026 };

typedef struct {
    int64_t values[MAX_VALUES];
    size_t count;
} value_list;

void dt_layout_space_init(dt_layout_space *space)
{
    static const char *const names[DT_CHOICE_COUNT] = {
        [DT_CHOOSE_TP] = "tp",
        [DT_CHOOSE_CP] = "cp",
        [DT_CHOOSE_PP] = "pp",
        [DT_CHOOSE_EP] = "ep",
        [DT_CHOOSE_EXPERT_TP] = "expert_tp",
        [DT_CHOOSE_CP_EXCHANGE] = "cp_exchange",
        [DT_CHOOSE_SEQUENCE_PARALLEL] = "sequence_parallel",
        [DT_CHOOSE_ASYNC_TP] = "async_tp",
        [DT_CHOOSE_ZERO] = "zero",
        [DT_CHOOSE_MICROBATCH] = "microbatch",
        [DT_CHOOSE_RECOMPUTE] = "recompute",
        [DT_CHOOSE_DP_SHARD] = "dp_shard",
        [DT_CHOOSE_DP_REPLICATE] = "dp_replicate",
        [DT_CHOOSE_OVERLAP_GRAD_REDUCE] = "overlap_grad_reduce",
        [DT_CHOOSE_OVERLAP_PARAM_GATHER] = "overlap_param_gather",
        [DT_CHOOSE_SCHEDULE] = "schedule",
        [DT_CHOOSE_VIRTUAL_STAGES] = "virtual_stages",
        [DT_CHOOSE_FIRST_STAGE_LAYERS] = "first_stage_layers",
        [DT_CHOOSE_LAST_STAGE_LAYERS] = "last_stage_layers",
        [DT_CHOOSE_RECOMPUTE_LAYERS] = "recompute_layers",
    };
    *space = (dt_layout_space){0};
    for (int choice = 0; choice < DT_CHOICE_COUNT; choice++)
        space->fields[choice] = dt_run_field_find(names[choice]);
}

dt_choice dt_layout_space_choice(const dt_layout_space *space, const dt_run_field *field)
{
    dt_choice choice = 0;
    while (choice < DT_CHOICE_COUNT && space->fields[choice] != field)
        choice++;
    return choice;
}

dt_status dt_layout_space_narrow(dt_layout_space *space, dt_choice choice, const char *text,
                                 dt_error *err)
{
    const dt_run_field *field = space->fields[choice];
    dt_listed_values *listed = &space->listed[choice];
    bool has_plain_1f1b = false, has_interleaved = false;
    listed->count = 0;
    for (const char *at = text;; at += strcspn(at, ",") + 1) {
        char item[128];
        at += strspn(at, " ");
        (void)snprintf(item, sizeof item, "%.*s", (int)dt_min((int64_t)strcspn(at, ","), 127), at);
        for (size_t end = strlen(item); end && item[end - 1] == ' '; end--)
            item[end - 1] = '\0';
        if (!*item || listed->count == DT_MAX_LISTED_VALUES)
            return DT_BAD_INPUT(err, "%s: expected up to %d values between commas, not '%.100s'",
                                field->name, DT_MAX_LISTED_VALUES, text);
        dt_draft draft = {0};
        DT_TRY(dt_draft_set(&draft, field->name, item, err));
        listed->values[listed->count++] = dt_run_field_number(field, &draft.run);
        has_interleaved |= draft.is_interleaved;
        has_plain_1f1b |= !draft.is_interleaved && draft.run.schedule == DT_1F1B;
        if (!strchr(at, ','))
            break;
    }
    if (choice == DT_CHOOSE_SCHEDULE)
        space->must_interleave = has_interleaved && !has_plain_1f1b;
    return DT_OK;
}

void dt_layout_space_fix(dt_layout_space *space, dt_choice choice, int64_t value)
{
    space->listed[choice] = (dt_listed_values){{value}, 1};
}

bool dt_layout_space_allows(const dt_layout_space *space, dt_choice choice, int64_t value)
{
    const dt_listed_values *listed = &space->listed[choice];
    for (size_t k = 0; k < listed->count; k++)
        if (listed->values[k] == value)
            return true;
    return listed->count == 0;
}

const char *dt_layout_space_text(const dt_layout_space *space, dt_choice choice, int64_t value,
                                 dt_label *buffer)
{
    dt_training run = {0};
    dt_run_field_set_number(space->fields[choice], value, &run);
    return dt_run_field_text(space->fields[choice], &run, buffer);
}

void dt_layout_space_choose(const dt_layout_space *space, dt_choice choice, int64_t value,
                            dt_training *run)
{
    dt_run_field_set_number(space->fields[choice], value, run);
    const int64_t data_ranks = run->cluster.gpus / (run->tp * run->cp * run->pp);
    if (choice == DT_CHOOSE_TP)
        run->expert_tp = value;
    if (choice <= DT_CHOOSE_ZERO)
        run->dp_shard = run->zero ? data_ranks : 1;
    if (choice <= DT_CHOOSE_DP_SHARD)
        run->dp_replicate = data_ranks / dt_max(run->dp_shard, 1);
    /* More stages than layers are possible only if the two at the ends have none. */
    if (choice <= DT_CHOOSE_VIRTUAL_STAGES)
        run->first_stage_layers = run->last_stage_layers =
            dt_training_stage_count(run) > run->model.layers ? 0 : DT_EVEN_SHARE;
}

static void add_range(value_list *list, int64_t least, int64_t most)
{
    for (int64_t value = least; value <= most; value++)
        list->values[list->count++] = value;
}

static void add_divisors(value_list *list, int64_t whole, int64_t most)
{
    for (int64_t value = 1; value <= most && value * value <= whole; value++)
        if (whole % value == 0)
            list->values[list->count++] = value;
    for (size_t k = list->count; k-- > 0 && list->count < MAX_VALUES;)
        if (whole / list->values[k] <= most && whole / list->values[k] != list->values[k])
            list->values[list->count++] = whole / list->values[k];
}

/* What the user listed is tried even if it does not divide the model, so that a refusal says so. */
static void add_degrees(value_list *list, const dt_layout_space *space, dt_choice choice,
                        int64_t ranks, int64_t size)
{
    add_divisors(list, space->listed[choice].count ? ranks : dt_gcd(ranks, size),
                 space->fields[choice]->most);
}

/* Without dp_shard, the replicas shard instead, which is the same as if they were dp_shard. */
static void add_shards(value_list *list, const dt_layout_space *space, const dt_training *run)
{
    const int64_t data_ranks = dt_training_data_ranks(run);
    const bool is_asked_for =
        space->listed[DT_CHOOSE_DP_SHARD].count || space->listed[DT_CHOOSE_DP_REPLICATE].count;
    const bool repeats = (run->zero == 1 || run->framework == DT_MEGATRON) && data_ranks > 1;
    value_list divisors = {.count = 0};
    add_divisors(&divisors, run->zero ? data_ranks : 1, data_ranks);
    for (size_t k = divisors.count; k-- > (repeats && run->zero && !is_asked_for);)
        list->values[list->count++] = divisors.values[k];
}

static void add_values(value_list *list, const dt_layout_space *space, dt_choice choice,
                       const dt_training *run)
{
    const int64_t gpus = run->cluster.gpus, data_ranks = dt_training_data_ranks(run);
    const int64_t most = space->fields[choice]->most, most_stages = run->model.layers + 2;
    const bool is_listed = space->listed[choice].count > 0;
    switch (choice) {
    case DT_CHOOSE_TP:
        add_degrees(list, space, choice, gpus, run->model.heads);
        break;
    case DT_CHOOSE_CP:
        add_degrees(list, space, choice, gpus / run->tp, run->seq_len);
        break;
    case DT_CHOOSE_PP:
        add_divisors(list, gpus / run->tp / run->cp, is_listed ? most : dt_min(most, most_stages));
        break;
    case DT_CHOOSE_EP:
        add_degrees(list, space, choice, gpus / run->pp, dt_max(run->model.experts, 1));
        break;
    case DT_CHOOSE_EXPERT_TP:
        add_range(list, run->tp, run->tp);
        add_range(list, 1, run->tp > 1 && run->ep > 1);
        break;
    case DT_CHOOSE_ASYNC_TP: /* it needs more of a cluster than its sizes tell */
        add_range(list, 0, is_listed);
        break;
    case DT_CHOOSE_ZERO:
        for (int64_t zero = most; zero >= 0; zero--)
            add_range(list, zero, zero);
        break;
    case DT_CHOOSE_MICROBATCH:
        if (run->global_batch % data_ranks == 0)
            add_divisors(list, run->global_batch / data_ranks, most);
        break;
    case DT_CHOOSE_RECOMPUTE:
        if (space->listed[DT_CHOOSE_RECOMPUTE_LAYERS].count &&
            dt_layout_space_allows(space, choice, DT_RECOMPUTE_FULL))
            add_range(list, DT_RECOMPUTE_FULL, DT_RECOMPUTE_FULL);
        else
            add_range(list, DT_RECOMPUTE_NONE, DT_RECOMPUTE_SELECTIVE_LAYER);
        break;
    case DT_CHOOSE_DP_SHARD:
        add_shards(list, space, run);
        break;
    case DT_CHOOSE_DP_REPLICATE:
        add_range(list, run->dp_replicate, run->dp_replicate);
        break;
    case DT_CHOOSE_OVERLAP_GRAD_REDUCE:
    case DT_CHOOSE_OVERLAP_PARAM_GATHER:
        add_range(list, 1, run->framework == DT_MEGATRON || is_listed);
        add_range(list, 0, 0);
        break;
    case DT_CHOOSE_VIRTUAL_STAGES:
        add_range(list, space->must_interleave && run->schedule == DT_1F1B ? 2 : 1,
                  is_listed     ? most
                  : run->pp > 1 ? dt_min(most, most_stages / run->pp)
                                : 1);
        break;
    default: /* a switch, or a choice of two words */
        add_range(list, 0, 1);
    }
}

/* A choice that changes nothing in this run is made once, whatever the user listed for others. */
static bool is_moot(dt_choice choice, const dt_training *run)
{
    switch (choice) {
    case DT_CHOOSE_CP_EXCHANGE:
        return run->cp == 1;
    case DT_CHOOSE_SEQUENCE_PARALLEL:
    case DT_CHOOSE_ASYNC_TP:
        return run->tp == 1;
    case DT_CHOOSE_SCHEDULE:
        return run->pp == 1;
    default:
        return false;
    }
}

typedef struct {
    const dt_layout_space *space;
    dt_choice last;
    dt_layout_visitor visitor;
    /* If not NULL, the walk only has to meet some run that is admitted, and ends once this is set.
     */
    const bool *is_found;
} walk;

/* Another sharding than the plainest, or a third stage on a rank, makes no refused run possible.
 * But more stages may have so few layers that a given number of recomputed ones is all. */
static bool adds_nothing(const dt_layout_space *space, dt_choice choice, int64_t value)
{
    bool is_listed = space->listed[choice].count > 0;
    if (choice == DT_CHOOSE_VIRTUAL_STAGES)
        return value > 2 && !is_listed && !space->listed[DT_CHOOSE_RECOMPUTE_LAYERS].count;
    for (dt_choice other = DT_CHOOSE_DP_SHARD; other < DT_CHOOSE_SCHEDULE; other++)
        is_listed |= space->listed[other].count > 0;
    return choice >= DT_CHOOSE_DP_SHARD && choice < DT_CHOOSE_SCHEDULE && !is_listed;
}

/* NOLINTNEXTLINE(misc-no-recursion): it goes one level down for each choice. */
static dt_status walk_from(const walk *it, dt_choice choice, const dt_training *run, dt_error *err)
{
    if (choice > it->last)
        return it->visitor.visit(it->visitor.context, run, err);
    if (is_moot(choice, run) || (it->is_found && adds_nothing(it->space, choice, 0)))
        return walk_from(it, choice + 1, run, err);
    value_list list;
    list.count = 0;
    add_values(&list, it->space, choice, run);
    for (size_t k = 0; k < list.count && !(it->is_found && *it->is_found); k++) {
        if (it->is_found && adds_nothing(it->space, choice, list.values[k]))
            break;
        if (!dt_layout_space_allows(it->space, choice, list.values[k]))
            continue;
        dt_training chosen = *run;
        dt_layout_space_choose(it->space, choice, list.values[k], &chosen);
        DT_TRY(walk_from(it, choice + 1, &chosen, err));
    }
    return DT_OK;
}

dt_status dt_layout_space_walk(const dt_layout_space *space, dt_choice first, dt_choice last,
                               const dt_training *run, dt_layout_visitor visitor, dt_error *err)
{
    return walk_from(&(walk){space, last, visitor, NULL}, first, run, err);
}

bool dt_layout_space_admits(const dt_layout_space *space, const dt_training *run)
{
    return (!space->has_trainer || dt_trainer_check(space->trainer, run, NULL) == DT_OK) &&
           dt_training_check(run, NULL) == DT_OK;
}

enum { MAX_REFUSALS = 16, MAX_COUNTED_RUNS = 20000 };

typedef struct {
    const dt_layout_space *space;
    bool is_found, wants_refusals;
    struct {
        dt_error error;
        int count;
    } refusals[MAX_REFUSALS];
    int counted_runs;
} finisher;

/* The refusal that the user's flags cause applies to every run, and one that a choice causes does
 * not. Refusals are told apart by their first words, since the rest has the run's numbers. */
static void count_refusal(finisher *it, const dt_training *run)
{
    dt_error error;
    const bool is_possible = dt_training_check(run, &error) == DT_OK;
    if (is_possible != it->space->has_trainer)
        return;
    if (is_possible)
        (void)dt_trainer_check(it->space->trainer, run, &error);
    it->counted_runs++;
    const size_t length = strcspn(error.message, ":0123456789");
    for (int k = 0; k < MAX_REFUSALS; k++) {
        if (it->refusals[k].count == 0)
            it->refusals[k].error = error;
        if (strncmp(it->refusals[k].error.message, error.message, length) == 0) {
            it->refusals[k].count++;
            return;
        }
    }
}

static size_t ways(const dt_listed_values *listed)
{
    return listed->count ? listed->count : 1;
}

/* The ends that the user listed are tried with each other, and else with the least that can do. */
static void choose_ends(const dt_layout_space *space, size_t pair, dt_training *run)
{
    const dt_listed_values *firsts = &space->listed[DT_CHOOSE_FIRST_STAGE_LAYERS];
    const dt_listed_values *lasts = &space->listed[DT_CHOOSE_LAST_STAGE_LAYERS];
    const int64_t first = firsts->values[pair % ways(firsts)];
    const int64_t last = lasts->values[pair / ways(firsts)];
    const int64_t rest =
        dt_training_stage_count(run) == 2 ? dt_max(run->model.layers - first - last, 0) : 0;
    if (firsts->count || lasts->count) {
        run->first_stage_layers = firsts->count ? first : rest;
        run->last_stage_layers = lasts->count ? last : rest;
    }
}

static dt_status try_to_finish(void *context, const dt_training *plain, dt_error *err)
{
    (void)err;
    finisher *it = context;
    const dt_listed_values *listed = it->space->listed;
    const dt_listed_values *counts = &listed[DT_CHOOSE_RECOMPUTE_LAYERS];
    const size_t pairs =
        ways(&listed[DT_CHOOSE_FIRST_STAGE_LAYERS]) * ways(&listed[DT_CHOOSE_LAST_STAGE_LAYERS]);
    dt_training run = *plain;
    /* Whoever takes a number of recomputed layers takes any larger one. */
    for (size_t k = 0; k < counts->count; k++)
        run.recompute_layers = dt_max(run.recompute_layers, counts->values[k]);
    for (size_t pair = 0; pair < pairs && !it->is_found; pair++) {
        choose_ends(it->space, pair, &run);
        it->is_found = dt_layout_space_admits(it->space, &run);
        if (!it->is_found && it->wants_refusals && it->counted_runs < MAX_COUNTED_RUNS)
            count_refusal(it, &run);
    }
    return DT_OK;
}

bool dt_layout_space_can_finish(const dt_layout_space *space, dt_choice first,
                                const dt_training *run, dt_error *why)
{
    finisher it = {space, .wants_refusals = why != NULL};
    const walk brief = {space, DT_CHOOSE_VIRTUAL_STAGES, {try_to_finish, &it}, &it.is_found};
    (void)walk_from(&brief, first, run, NULL);
    int commonest = 0;
    for (int k = 1; k < MAX_REFUSALS; k++)
        commonest = it.refusals[k].count > it.refusals[commonest].count ? k : commonest;
    if (why)
        *why = it.refusals[commonest].error;
    return it.is_found;
}
