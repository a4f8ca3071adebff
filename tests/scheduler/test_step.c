/* What every planned step must satisfy, on seeded jobs. The later ones have coarse cuts. */
#include "core/plan/plan.h"
#include "scheduler/ranks/job.h"
#include "scheduler/step/trials.h"
#include "tests/scheduler/step_jobs.h"

enum { FINE_SEEDS = 40, SEEDS = 70, MOST_STAGES = 6 };

/* The second rank starts after a gather and a product, and computes 12 products. Its last W hides
 * the first rank's, and then only a reduction is left. */
START_TEST(the_plan_of_two_stages_is_the_best_possible)
{
    test_job job;
    const stage_spec spec = {1, 100, 10, .reduce_us = 30};
    load_job((stage_spec[]){spec, spec}, 2, "'microbatches':4", &job);
    assert_ok(dt_step_plan(&job.step, &job.err), job.err);
    ck_assert_int_eq(job.step.plan.whole->score.step_ns, (110 + 12 * 100 + 30) * (int64_t)US);
    ck_assert_int_eq(job.step.times[1].compute_ns, 12 * (100 * (int64_t)US));
    free_job(&job);
}
END_TEST

static int random_us(uint64_t *state)
{
    static const int choices[] = {0, 5, 20, 100, 400};
    return choices[random_below(state, DT_COUNT(choices))];
}

/* Returns the time that the products of one microbatch take. */
static int64_t plan_random_job(uint64_t seed, bool is_compact, test_job *job)
{
    static const char *const limits[] = {"+0%", "+10%", "+50%", "+1000%"};
    uint64_t state = seed;
    uint32_t ranks = 1 + random_below(&state, 3);
    int count = (int)(ranks + random_below(&state, ranks + 1));
    bool is_coarse = seed >= FINE_SEEDS;
    stage_spec specs[MOST_STAGES] = {0};
    int64_t products_ns = 0;
    for (int s = 0; s < count; s++) {
        specs[s].layers = 1 + (int)random_below(&state, is_coarse && seed % 3 == 0 ? 16 : 3);
        specs[s].product_us = random_us(&state);
        specs[s].gather_us = random_us(&state);
        specs[s].reduce_us = random_us(&state);
        specs[s].tp_us = random_us(&state);
        specs[s].is_frozen = is_coarse && seed % 7 == 0;
        int products = specs[s].is_frozen ? specs[s].layers : 3 * specs[s].layers - (s == 0);
        products_ns += (int64_t)products * specs[s].product_us * US;
    }
    long_text settings = {0};
    append(&settings, "'ranks':%" PRIu32 ",'microbatches':%" PRIu32, ranks,
           1 + random_below(&state, 6));
    if (count > 1 && !specs->is_frozen && random_below(&state, 2))
        append(&settings, ",'tied':[['0.w0','%d.w0']]", count - 1);
    load_job(specs, count, settings.text, job);
    const char *limit = limits[random_below(&state, DT_COUNT(limits))];
    assert_ok(dt_options_set(job->options, "memory-limit", limit, &job->err), job->err);
    /* Hill climbing takes the most time, so only a few jobs get it. */
    assert_ok(
        dt_options_set(job->options, "effort", seed % (is_coarse ? 10 : 4) ? "0" : "1", &job->err),
        job->err);
    job->step.is_compact = is_compact;
    job->step.search.is_coarse = is_coarse;
    job->step.search.host = (dt_host_model){random_us(&state) * (int64_t)US, 3 * (int64_t)US,
                                            random_us(&state) * (int64_t)US, US, seed % 5 == 0};
    assert_ok(dt_step_plan(&job->step, &job->err), job->err);
    return products_ns;
}

static char *plan_text(const dt_job_plan *plan)
{
    dt_error err;
    char *text = NULL;
    dt_output *output = dt_output_to_memory();
    ck_assert_ptr_nonnull(output);
    assert_ok(dt_output_take_text(output, dt_job_plan_write(plan, output, &err), &text, &err), err);
    return text;
}

static void assert_same_score(dt_score a, dt_score b)
{
    ck_assert_int_eq(a.step_ns, b.step_ns);
    ck_assert_int_eq(a.exposed_ns, b.exposed_ns);
    ck_assert_int_eq(a.peak_bytes, b.peak_bytes);
}

static void assert_same_figures(const dt_step *unrolled, const dt_step *compact)
{
    for (uint32_t r = 0; r < unrolled->job.rank_count; r++) {
        const dt_plan *a = unrolled->plan.parts[unrolled->plan.part_of[r]].plan;
        const dt_plan *b = compact->plan.parts[compact->plan.part_of[r]].plan;
        assert_same_score(a->score, b->score);
        assert_same_score(a->original, b->original);
        ck_assert_uint_eq(dt_plan_node_count(a), dt_plan_node_count(b));
        ck_assert_mem_eq(&unrolled->times[r], &compact->times[r], sizeof(dt_step_times));
        /* The validator finds the simulator's peak, to the byte. */
        int64_t peak_bytes = b->score.peak_bytes;
        ck_assert_int_eq(dt_validate_compact(b->graph, b->repetition, peak_bytes, NULL, NULL),
                         DT_OK);
        ck_assert_int_eq(dt_validate_compact(b->graph, b->repetition, peak_bytes - 1, NULL, NULL),
                         DT_ERR_INFEASIBLE);
    }
    ck_assert_int_le(compact->plan.whole->lower_bound_ns, compact->plan.whole->score.step_ns);
}

/* Saves the plan, and gives the text of what is read back and unrolled. */
static char *reread(const dt_step *step)
{
    dt_error err;
    dt_job job = {0};
    dt_job_plan plan = {0};
    dt_input *input = NULL;
    char *text = plan_text(&step->plan);
    assert_ok(dt_input_open_text(text, strlen(text), &input, &err), err);
    assert_ok(dt_job_plan_read(input, "plan", step->search.coster, &job, &err), err);
    dt_input_close(input);
    free(text);
    ck_assert(dt_job_is_compact(&job) == step->is_compact);
    if (step->is_compact)
        assert_ok(dt_job_unroll(&job, &err), err);
    job.keeps_costs = true;
    assert_ok(dt_job_check(&job, NULL, &plan, &err), err);
    text = plan_text(&plan);
    dt_job_plan_free(&plan);
    dt_job_free(&job);
    return text;
}

static void assert_unrolls_to(const dt_step *compact, const dt_step *unrolled)
{
    char *first = reread(compact);
    char *second = reread(unrolled);
    ck_assert_msg(strcmp(first, second) == 0, "the two forms of a job hold different plans");
    free(first);
    free(second);
}

START_TEST(a_plan_is_valid_within_its_cap_and_beats_its_baselines)
{
    test_job job;
    int64_t products_ns = plan_random_job((uint64_t)_i, false, &job);
    const dt_step *step = &job.step;
    const uint32_t *orders[MOST_STAGES];
    int64_t step_ns = step->plan.whole->score.step_ns;
    int64_t compute_ns = 0;
    for (uint32_t r = 0; r < step->job.rank_count; r++) {
        const dt_plan *own = step->plan.parts[step->plan.part_of[r]].plan;
        dt_plan *checked = NULL;
        assert_ok(
            dt_check(own->graph, own->costs, NULL, own->order, own->length, &checked, &job.err),
            job.err);
        dt_plan_free(checked);
        orders[r] = own->order;
        ck_assert_int_le(dt_step_peak_bytes(step, r), step->search.cap_bytes);
        ck_assert_int_ge(step->times[r].bubble_ns, 0);
        compute_ns += step->times[r].compute_ns;
    }
    assert_ok(dt_job_validate(&step->job, orders, &job.err), job.err);
    ck_assert_int_eq(compute_ns, products_ns * job.stages.pipeline->microbatch_count);
    ck_assert_int_ge(step_ns, step->plan.whole->lower_bound_ns);
    /* The interleaver's time for the plan is the simulator's. */
    ck_assert_int_eq(step_ns, step->search.baselines[DT_BASELINE_MULTIPLEXED].step_ns);
    ck_assert(step->search.baselines[DT_BASELINE_1F1B].fits);
    for (int k = 0; k < DT_BASELINE_COUNT; k++)
        if (step->search.baselines[k].fits)
            ck_assert_int_le(step_ns, step->search.baselines[k].step_ns);

    test_job again;
    (void)plan_random_job((uint64_t)_i, true, &again);
    assert_same_figures(step, &again.step);
    assert_unrolls_to(&again.step, step);
    free_job(&again);
    free_job(&job);
}
END_TEST

/* Two ranks of two stages, with enough nodes for the search to take samples. */
START_TEST(a_long_step_is_searched_on_samples_and_confirmed_in_full)
{
    const stage_spec spec = {12, 100, 30, 40, 0, false};
    test_job job;
    load_job((stage_spec[]){spec, spec, spec, spec}, 4, "'ranks':2,'microbatches':701", &job);
    ck_assert_uint_eq(dt_sample_microbatches(&job.stages), 33);
    job.step.is_compact = true;
    assert_ok(dt_step_plan(&job.step, &job.err), job.err);
    const dt_step_outcome *rows = job.step.search.baselines;
    int64_t step_ns = job.step.plan.whole->score.step_ns;
    ck_assert_int_eq(step_ns, rows[DT_BASELINE_MULTIPLEXED].step_ns);
    for (int k = 0; k < DT_BASELINE_COUNT; k++)
        ck_assert(!rows[k].fits || step_ns <= rows[k].step_ns);
    ck_assert(!rows[DT_BASELINE_OVERLAPPED].is_sampled);
    /* The second rank computes 24 layers of three products each, and is hardly ever idle. */
    int64_t compute_ns = (int64_t)701 * 24 * 300 * US;
    ck_assert_int_ge(job.step.plan.whole->lower_bound_ns, compute_ns);
    ck_assert_int_le(step_ns, compute_ns + compute_ns / 100);
    /* Under 1F1B nothing overlaps, so each layer adds two gathers and a reduction. */
    ck_assert(rows[DT_BASELINE_1F1B].is_sampled);
    ck_assert_double_eq_tol((double)rows[DT_BASELINE_1F1B].step_ns, 702.0 * 24 * 400 * US,
                            1000.0 * US);
    free_job(&job);
}
END_TEST

Suite *test_suite(void)
{
    TCase *tcase = tcase_create("step");
    tcase_add_test(tcase, the_plan_of_two_stages_is_the_best_possible);
    tcase_add_loop_test(tcase, a_plan_is_valid_within_its_cap_and_beats_its_baselines, 0, SEEDS);
    tcase_add_test(tcase, a_long_step_is_searched_on_samples_and_confirmed_in_full);
    return suite_of("step", tcase);
}
