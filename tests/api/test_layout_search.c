/* The search against a prediction of every layout, in spaces that are small enough for that. */
#include "tests/api/layout_runs.h"

#ifndef SEED_COUNT /* a longer run takes CPPFLAGS=-DSEED_COUNT=500 */
#define SEED_COUNT 8
#endif

enum { FEWEST_LAYOUTS = 40, MOST_LAYOUTS = 600, OPEN_CHOICES = 7, WANTED = 3 };

typedef struct {
    const dt_layout_space *space;
    dt_found_layout *all;
    size_t count;
} census;

/* Tries every number up to a limit for each choice, and leaves the judging to the checks. */
/* NOLINTNEXTLINE(misc-no-recursion) */
static void list_all(census *it, dt_choice choice, dt_training run)
{
    const dt_layout_space *space = it->space;
    const int64_t ranks = run.tp * run.cp * run.pp * dt_training_data_ranks(&run);
    if (run.cluster.gpus % (run.tp * run.cp * run.pp) || run.cluster.gpus % run.ep ||
        run.expert_tp > run.tp || run.global_batch % run.microbatch ||
        run.pp * run.virtual_stages > run.model.layers + 2)
        return;
    if (choice == DT_CHOOSE_OVERLAP_GRAD_REDUCE &&
        (ranks != run.cluster.gpus || (run.zero == 0 && run.dp_shard > 1) ||
         (run.tp == 1 && (run.sequence_parallel || run.async_tp))))
        return;
    if (choice == DT_CHOICE_COUNT) {
        if (dt_layout_space_admits(space, &run))
            it->all[it->count++].run = run;
        return;
    }
    const dt_run_field *field = space->fields[choice];
    int64_t least = field->least, most = dt_min(field->most, 16);
    if (field->words)
        for (most = 0; field->words[most + 1];)
            most++;
    least -= choice >= DT_CHOOSE_FIRST_STAGE_LAYERS; /* for a field that is left out */
    most = choice >= DT_CHOOSE_FIRST_STAGE_LAYERS ? run.model.layers : most;
    for (int64_t value = least; value <= most && it->count < MOST_LAYOUTS; value++) {
        const bool is_off =
            run.tp == 1 && field->kind == DT_TAKES_SWITCH && choice <= DT_CHOOSE_ASYNC_TP;
        dt_run_field_set_number(field, value, &run);
        if (is_off ? value == 0 : dt_layout_space_allows(space, choice, value))
            list_all(it, choice + 1, run);
    }
}

/* Fixes all but a few choices as a random run has them. */
static void draw_space(const test_run *it, uint64_t seed, dt_layout_space *space)
{
    dt_layout_space_init(space);
    bool is_open[DT_CHOICE_COUNT] = {[DT_CHOOSE_DP_SHARD] = true, [DT_CHOOSE_DP_REPLICATE] = true};
    for (int k = 0; k < OPEN_CHOICES; k++)
        is_open[random_below(&seed, DT_CHOICE_COUNT)] = true;
    is_open[DT_CHOOSE_ASYNC_TP] = false;
    is_open[DT_CHOOSE_EXPERT_TP] |= is_open[DT_CHOOSE_TP];
    is_open[DT_CHOOSE_PP] |= it->run.pp == 1 && seed % 2;
    for (dt_choice choice = 0; choice < DT_CHOICE_COUNT; choice++) {
        const int64_t value = dt_run_field_number(space->fields[choice], &it->run);
        if (!is_open[choice] && value >= space->fields[choice]->least)
            dt_layout_space_fix(space, choice, value);
    }
    dt_training *base = &space->base;
    *base = it->run;
    base->tp = base->cp = base->pp = base->ep = base->expert_tp = base->virtual_stages = 1;
    base->sequence_parallel = base->async_tp = false;
    base->overlap_grad_reduce = base->overlap_param_gather = false;
    base->cp_exchange = DT_CP_RING;
    base->schedule = DT_1F1B;
    base->recompute = DT_RECOMPUTE_NONE;
    base->recompute_layers = 0;
    base->microbatch = 1;
    space->trainer = it->run.framework == DT_MEGATRON ? DT_TRAINER_MEGATRON : DT_TRAINER_TORCHTITAN;
    space->has_trainer = dt_trainer_check(space->trainer, &it->run, NULL) == DT_OK;
}

static test_run small_layout(uint64_t seed)
{
    for (seed *= 1000;; seed++) {
        const test_run it = random_layout(seed);
        if (it.run.cluster.gpus <= 8 && it.run.model.layers <= 5 && it.run.global_batch <= 16)
            return it;
    }
}

static int64_t fastest_ns(const census *it, int64_t limit_bytes, const dt_training *degrees)
{
    int64_t best_ns = INT64_MAX;
    for (const dt_found_layout *at = it->all; at < it->all + it->count; at++)
        if (at->allocated_bytes <= dt_min(limit_bytes, at->room_bytes) &&
            (!degrees || (at->run.tp == degrees->tp && at->run.cp == degrees->cp &&
                          at->run.pp == degrees->pp && at->run.ep == degrees->ep)))
            best_ns = dt_min(best_ns, at->step_ns);
    return best_ns;
}

static void expect_best(const test_run *it, const census *all, dt_layout_searcher *searcher,
                        int64_t limit_bytes)
{
    dt_error err;
    searcher->predictor.options.limit_kind = DT_LIMIT_BYTES;
    searcher->predictor.options.limit_bytes = limit_bytes;
    dt_found_layout found[WANTED];
    dt_layout_search search = {found, WANTED, INT64_MAX, .count = 0};
    assert_ok(dt_layouts_search(searcher, all->space, &search, &err), err);
    const int64_t best_ns = fastest_ns(all, limit_bytes, NULL);
    if ((search.count ? found->step_ns : INT64_MAX) != best_ns)
        ck_abort_msg("found %" PRId64 " ns, not %" PRId64 ", within %" PRId64 " bytes for %s",
                     search.count ? found->step_ns : 0, best_ns, limit_bytes, it->text);
    for (size_t k = 1; k < search.count; k++) {
        expect(it, found[k].step_ns >= found[k - 1].step_ns);
        expect(it, found[k].allocated_bytes <= limit_bytes);
        expect(it, (double)found[k].step_ns <=
                       1.0151 * (double)fastest_ns(all, limit_bytes, &found[k].run));
    }
    search = (dt_layout_search){found, 0, INT64_MAX, .count = 0};
    assert_ok(dt_layouts_search(searcher, all->space, &search, &err), err);
    expect(it, (search.count > 0) == (best_ns < INT64_MAX));
}

/* The limits are where one more layout stops fitting: the fastest's own memory, less a byte. */
START_TEST(the_best_is_that_of_all_layouts)
{
    test_run it;
    dt_layout_space space;
    census all = {&space, calloc(MOST_LAYOUTS, sizeof *all.all), 0};
    for (uint64_t seed = 1000 * (uint64_t)_i;
         all.count < FEWEST_LAYOUTS || all.count == MOST_LAYOUTS; seed++) {
        it = small_layout(seed);
        draw_space(&it, seed, &space);
        all.count = 0;
        list_all(&all, 0, space.base);
    }
    dt_error err;
    dt_layout_searcher searcher;
    open_searcher(&it.run, &searcher);
    for (size_t k = 0; k < all.count; k++) {
        const dt_training run = all.all[k].run;
        expect(&it, dt_layout_predict(&searcher, &run, &all.all[k], &err) == DT_OK);
    }
    int64_t limit_bytes = INT64_C(1) << 40, least_bytes = INT64_MAX;
    for (size_t k = 0; k < all.count; k++)
        least_bytes = dt_min(least_bytes, all.all[k].allocated_bytes);
    for (int round = 0; round < 2; round++) {
        expect_best(&it, &all, &searcher, limit_bytes);
        const int64_t best_ns = fastest_ns(&all, limit_bytes, NULL);
        for (size_t k = 0; k < all.count; k++)
            if (all.all[k].step_ns == best_ns)
                limit_bytes = dt_min(limit_bytes, all.all[k].allocated_bytes - 1);
    }
    expect_best(&it, &all, &searcher, least_bytes + least_bytes / 8);
    expect_best(&it, &all, &searcher, least_bytes);
    expect_best(&it, &all, &searcher, least_bytes - 1);

    /* The census shared its stages too, so some of it is predicted afresh. */
    for (size_t k = 0; k < all.count; k += all.count / 8 + 1) {
        dt_prediction afresh;
        assert_ok(dt_prediction_make(&all.all[k].run, NULL, NULL, false, &afresh, &err), err);
        expect(&it, afresh.step_ns == all.all[k].step_ns);
        expect(&it, afresh.allocated_bytes == all.all[k].allocated_bytes);
    }
    free(all.all);
    dt_layout_searcher_close(&searcher);
}
END_TEST

Suite *test_suite(void)
{
    Suite *suite = suite_create("layout search");
    TCase *tcase = tcase_create("all");
    tcase_set_timeout(tcase, 120);
    tcase_add_loop_test(tcase, the_best_is_that_of_all_layouts, 0, SEED_COUNT);
    suite_add_tcase(suite, tcase);
    return suite;
}
