/* The searches keep faster state of their own. This checks it against the simulator. */
#include "core/base/heap.h"
#include "core/base/tournament.h"
#include "scheduler/overlap/candidate.h"
#include "scheduler/overlap/cut.h"
#include "scheduler/overlap/jackson.h"
#include "scheduler/overlap/memory_guard.h"
#include "scheduler/overlap/min_peak.h"
#include "scheduler/overlap/sweep.h"
#include "scheduler/overlap/tight.h"
#include "tests/scheduler/fixture.h"
#include "tests/support/random_graph.h"

enum { NODES = 70, MAX_TASKS = 2 * NODES, SEEDS = 60 };

typedef struct {
    scheduled s;
    dt_simulator simulator;
    dt_tasks directions[2];
    dt_arena arena;
} problem;

static void set_up_graph(problem *p, dt_graph *graph)
{
    *p = (problem){.s = schedule_graph(graph, NULL, "0")};
    dt_error *err = &p->s.err;
    assert_ok(dt_simulator_init(p->s.graph, p->s.costs, &p->simulator, err), *err);
    assert_ok(dt_tasks_build(&p->simulator, (dt_task_rules){.is_cautious = true}, &p->arena,
                             &p->directions[0], err),
              *err);
    assert_ok(dt_tasks_mirror(&p->directions[0], &p->arena, &p->directions[1], err), *err);
}

static void set_up(problem *p, uint64_t seed)
{
    set_up_graph(p, random_graph(seed, NODES));
}

static void tear_down(problem *p)
{
    dt_arena_free(&p->arena);
    dt_simulator_free(&p->simulator);
    release(&p->s);
}

static uint32_t some_ready_task(const dt_tasks *tasks, const bool *is_taken, uint64_t *seed)
{
    for (uint32_t t = random_below(seed, tasks->count);; t = (t + 1) % tasks->count) {
        bool is_ready = !is_taken[t];
        DT_EACH (earlier, tasks->before, t)
            is_ready = is_ready && is_taken[*earlier];
        if (is_ready)
            return t;
    }
}

static void shuffle(const dt_tasks *tasks, uint64_t *seed, uint32_t *order)
{
    bool is_taken[MAX_TASKS] = {0};
    for (uint32_t position = 0; position < tasks->count; position++) {
        order[position] = some_ready_task(tasks, is_taken, seed);
        is_taken[order[position]] = true;
    }
}

START_TEST(any_order_of_tasks_scores_as_its_nodes_do)
{
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        problem p;
        set_up(&p, seed);
        const dt_tasks *tasks = &p.directions[0];
        dt_scorer scorer = dt_scorer_new(tasks, &p.arena);
        uint32_t order[MAX_TASKS];
        uint32_t nodes[MAX_TASKS];
        shuffle(tasks, &(uint64_t){seed}, order);
        dt_tasks_expand(tasks, order, nodes);
        assert_ok(
            dt_validate(p.s.graph, nodes, p.simulator.order_length, DT_UNLIMITED, NULL, &p.s.err),
            p.s.err);
        dt_score score;
        assert_ok(dt_simulate_score(&p.simulator, nodes, &score, &p.s.err), p.s.err);
        ck_assert_int_eq(dt_max(dt_scorer_peak(&scorer, order), p.simulator.input_bytes),
                         score.peak_bytes);
        ck_assert_int_eq(dt_scorer_step(&scorer, order), score.step_ns);
        tear_down(&p);
    }
}
END_TEST

/* The peak of the taken tasks, then `next`, then the rest of the reference. */
static int64_t peak_if_taken(const dt_scorer *scorer, const dt_memory_guard *guard,
                             const uint32_t *taken, uint32_t taken_count, uint32_t next)
{
    uint32_t order[MAX_TASKS];
    uint32_t length = taken_count;
    memcpy(order, taken, taken_count * sizeof *order);
    order[length++] = next;
    for (uint32_t position = 0; position < scorer->tasks->count; position++) {
        uint32_t t = guard->reference[position];
        if (t != next && !guard->is_taken[t])
            order[length++] = t;
    }
    return dt_scorer_peak(scorer, order);
}

START_TEST(guard_allows_exactly_the_moves_that_fit)
{
    int refusal_count = 0;
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        problem p;
        set_up(&p, seed);
        const dt_tasks *tasks = &p.directions[_i];
        dt_scorer scorer = dt_scorer_new(tasks, &p.arena);
        uint32_t reference[MAX_TASKS];
        uint32_t taken[MAX_TASKS];
        uint64_t state = seed;
        shuffle(tasks, &state, reference);
        int64_t limit_bytes = dt_scorer_peak(&scorer, reference) + (int64_t)seed % 8;
        dt_memory_guard guard;
        dt_memory_guard_init(&guard, tasks, &p.arena);
        dt_memory_guard_start(&guard, tasks, reference);
        for (uint32_t count = 0, blocker; count < tasks->count;) {
            uint32_t t = some_ready_task(tasks, guard.is_taken, &state);
            bool fits = peak_if_taken(&scorer, &guard, taken, count, t) <= limit_bytes;
            ck_assert_int_eq(dt_memory_guard_take(&guard, t, limit_bytes, &blocker), fits);
            ck_assert(fits || blocker == DT_NONE || !guard.is_taken[blocker]);
            taken[count] = t;
            count += fits;
            refusal_count += !fits;
        }
        ck_assert_int_eq(guard.peak_bytes, dt_scorer_peak(&scorer, taken));
        tear_down(&p);
    }
    ck_assert_int_gt(refusal_count, SEEDS);
}
END_TEST

START_TEST(the_sort_is_stable_and_agrees_with_the_heap)
{
    enum { MOST = 300 };
    for (uint64_t count = 0, seed = 1; count < MOST; count += 7) {
        dt_ranked items[MOST];
        dt_ranked spare[MOST];
        dt_ranked heap_items[MOST];
        dt_heap heap = {heap_items, 0};
        for (uint32_t k = 0; k < count; k++) {
            items[k] = (dt_ranked){(int64_t)random_below(&seed, 40) - 20, k};
            dt_heap_push(&heap, items[k].key, k);
        }
        dt_ranked_sort(items, spare, (uint32_t)count);
        for (uint32_t k = 0; k < count; k++) {
            ck_assert(k == 0 || items[k - 1].key <= items[k].key);
            ck_assert_uint_eq(items[k].task, dt_heap_pop(&heap).task);
        }
    }
}
END_TEST

START_TEST(the_tournament_finds_the_earliest_of_any_times)
{
    enum { MOST = 9 };
    const int64_t choices_ns[] = {0, 1, DT_NEVER - 2, DT_NEVER - 1, DT_NEVER};
    dt_arena arena = {0};
    for (uint64_t count = 1, seed = 1; count <= MOST; count++) {
        dt_tournament tree = dt_tournament_new(count, &arena);
        int64_t times_ns[MOST];
        for (uint32_t k = 0; k < count; k++)
            times_ns[k] = DT_NEVER;
        for (int change = 0; change < 200; change++) {
            uint32_t entry = random_below(&seed, (uint32_t)count), lowest = 0;
            times_ns[entry] = choices_ns[random_below(&seed, DT_COUNT(choices_ns))];
            dt_tournament_set(&tree, entry, times_ns[entry]);
            for (uint32_t k = 1; k < count; k++)
                lowest = times_ns[k] < times_ns[lowest] ? k : lowest;
            ck_assert_int_eq(dt_tournament_first_ns(&tree), times_ns[lowest]);
            if (!dt_tournament_first(&tree, &entry))
                continue;
            ck_assert_int_eq(times_ns[entry], times_ns[lowest]);
            ck_assert(entry == lowest || (count & (count - 1)) != 0);
        }
    }
    dt_arena_free(&arena);
}
END_TEST

START_TEST(jacksons_rule_interrupts_for_a_longer_tail)
{
    dt_arena arena = {0};
    dt_jackson jackson = dt_jackson_new(2, &arena);
    /* The one released at 2 runs until 5 and ends at 15. The other resumes, and ends at 13 + 4. */
    dt_jackson_add(&jackson, 2, 3, 10);
    dt_jackson_add(&jackson, 0, 10, 4);
    ck_assert_int_eq(dt_jackson_run(&jackson), 17);
    dt_jackson_add(&jackson, 0, 1, 1);
    dt_jackson_add(&jackson, 5, 0, 6); /* it takes no time, but its tail counts */
    ck_assert_int_eq(dt_jackson_run(&jackson), 11);
    dt_arena_free(&arena);
}
END_TEST

static void assert_valid(problem *p, const uint32_t *order, int64_t limit_bytes)
{
    uint32_t nodes[MAX_TASKS];
    dt_tasks_expand(&p->directions[0], order, nodes);
    limit_bytes = dt_max(limit_bytes, p->simulator.input_bytes);
    assert_ok(
        dt_validate(p->s.graph, nodes, p->simulator.order_length, limit_bytes, NULL, &p->s.err),
        p->s.err);
}

static int64_t live_bytes_at(const dt_tasks *tasks, const uint32_t *order, uint32_t pivot,
                             dt_arena *arena)
{
    uint32_t *users_seen = DT_NEW(arena, uint32_t, tasks->buffer_count);
    int64_t live_bytes = tasks->start_bytes;
    while (*order != pivot)
        (void)dt_tasks_use_buffers(tasks, *order++, users_seen, &live_bytes);
    return dt_tasks_use_buffers(tasks, pivot, users_seen, &live_bytes);
}

START_TEST(the_best_cut_is_reached_and_no_order_holds_less)
{
    for (uint64_t seed = 0, state = 0; seed < SEEDS; seed++) {
        problem p;
        set_up(&p, seed);
        const dt_tasks *tasks = &p.directions[0];
        dt_cut cut = dt_cut_new(tasks, &p.arena);
        for (uint32_t pivot = 0; pivot < tasks->count; pivot++) {
            uint32_t order[MAX_TASKS];
            uint32_t best[MAX_TASKS];
            shuffle(tasks, &state, order);
            dt_cut_start(&cut, pivot);
            int64_t least_bytes = dt_cut_least(&cut, 1, NULL);
            dt_cut_apply(&cut, order, best);
            assert_valid(&p, best, DT_UNLIMITED);
            ck_assert_int_eq(live_bytes_at(tasks, best, pivot, &p.arena), least_bytes);
            ck_assert_int_ge(live_bytes_at(tasks, order, pivot, &p.arena), least_bytes);
        }
        tear_down(&p);
    }
}
END_TEST

/* The all-reduce holds 20 bytes while it runs, and 10 before and after. The peak is at `big`. */
START_TEST(straightening_brings_back_an_all_reduce_from_behind_the_peak)
{
    problem p;
    set_up_graph(&p, make_graph(KEPT("x", 1) WORK("dw", "'x'", 1, 10) SEND("c", "dw", 5, 10)
                                    WAIT("w", "c") WORK("big", "'x'", 9, 100)
                                        WORK("t", "'big'", 1, 1) WORK("z", "'w','t'", 1, 50) END,
                                ""));
    uint32_t order[] = {0, 3, 4, 1, 2, 5};
    ck_assert_uint_eq(p.directions[0].count, DT_COUNT(order));
    assert_ok(dt_min_peak_straighten(&p.directions[0], order, &p.s.err), p.s.err);
    for (uint32_t position = 0; position < DT_COUNT(order); position++)
        ck_assert_uint_eq(order[position], position);
    tear_down(&p);
}
END_TEST

START_TEST(straightening_never_raises_the_peak)
{
    for (uint64_t seed = 0, state = 0; seed < SEEDS; seed++) {
        problem p;
        set_up(&p, seed);
        dt_scorer scorer = dt_scorer_new(&p.directions[0], &p.arena);
        for (int k = 0; k < 20; k++) {
            uint32_t order[MAX_TASKS];
            shuffle(&p.directions[0], &state, order);
            int64_t peak_bytes = dt_scorer_peak(&scorer, order);
            assert_ok(dt_min_peak_straighten(&p.directions[0], order, &p.s.err), p.s.err);
            assert_valid(&p, order, peak_bytes);
        }
        tear_down(&p);
    }
}
END_TEST

/* `big` peaks at 202 bytes, and each gradient that was reduced before it adds 10. */
static const struct {
    int64_t limit_bytes;
    uint32_t order[7];
} splices[] = {
    {211, {4, 5, 0, 1, 2, 3, 6}},
    {212, {0, 1, 4, 5, 2, 3, 6}},
    {222, {0, 1, 2, 3, 4, 5, 6}},
};

START_TEST(a_splice_brings_back_as_many_gradients_as_fit_once_reduced)
{
    problem p;
    set_up_graph(&p, make_graph(KEPT("x", 1) WORK("dw1", "'x'", 1, 100) WORK("r1", "'dw1'", 1, 10)
                                    WORK("dw2", "'x'", 1, 100) WORK("r2", "'dw2'", 1, 10)
                                        WORK("big", "'x'", 1, 200) WORK("t", "'big'", 1, 1)
                                            WORK("z", "'r1','r2','t'", 1, 1) END,
                                ""));
    uint32_t order[DT_COUNT(splices[0].order)];
    assert_ok(dt_splice_own_order(&p.directions[0], &p.directions[1], splices[_i].limit_bytes,
                                  splices[0].order, order, &p.s.err),
              p.s.err);
    ck_assert_mem_eq(order, splices[_i].order, sizeof order);
    tear_down(&p);
}
END_TEST

START_TEST(a_splice_stays_within_its_limit)
{
    for (uint64_t seed = 0, state = 0; seed < SEEDS; seed++) {
        problem p;
        set_up(&p, seed);
        dt_scorer scorer = dt_scorer_new(&p.directions[0], &p.arena);
        for (int k = 0; k < 20; k++) {
            uint32_t order[MAX_TASKS];
            uint32_t spliced[MAX_TASKS];
            shuffle(&p.directions[0], &state, order);
            int64_t peak_bytes = dt_scorer_peak(&scorer, order);
            assert_ok(dt_splice_own_order(&p.directions[0], &p.directions[1], peak_bytes, order,
                                          spliced, &p.s.err),
                      p.s.err);
            assert_valid(&p, spliced, peak_bytes);
        }
        tear_down(&p);
    }
}
END_TEST

START_TEST(a_sweep_stays_within_its_limit_and_mostly_gains)
{
    int gain_count = 0;
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        problem p;
        set_up(&p, seed);
        const dt_tasks *tasks = &p.directions[_i];
        dt_scorer scorer = dt_scorer_new(&p.directions[0], &p.arena);
        uint32_t order[MAX_TASKS];
        uint32_t oriented[MAX_TASKS];
        shuffle(&p.directions[0], &(uint64_t){seed}, order);
        int64_t step_ns = dt_scorer_step(&scorer, order);
        const dt_sweep_rules rules = {.limit_bytes = dt_scorer_peak(&scorer, order)};
        dt_tasks_orient(tasks, order, oriented);
        dt_sweep(dt_sweeper_new(tasks, &p.arena), tasks, rules, oriented);
        dt_tasks_orient(tasks, oriented, order);
        assert_valid(&p, order, rules.limit_bytes);
        gain_count += dt_scorer_step(&scorer, order) < step_ns;
        tear_down(&p);
    }
    ck_assert_int_ge(gain_count, SEEDS * 3 / 4);
}
END_TEST

Suite *test_suite(void)
{
    TCase *tcase = tcase_create("tasks");
    tcase_add_test(tcase, any_order_of_tasks_scores_as_its_nodes_do);
    tcase_add_loop_test(tcase, guard_allows_exactly_the_moves_that_fit, 0, 2);
    tcase_add_test(tcase, the_best_cut_is_reached_and_no_order_holds_less);
    tcase_add_test(tcase, straightening_brings_back_an_all_reduce_from_behind_the_peak);
    tcase_add_test(tcase, straightening_never_raises_the_peak);
    tcase_add_loop_test(tcase, a_splice_brings_back_as_many_gradients_as_fit_once_reduced, 0,
                        DT_COUNT(splices));
    tcase_add_test(tcase, a_splice_stays_within_its_limit);
    tcase_add_loop_test(tcase, a_sweep_stays_within_its_limit_and_mostly_gains, 0, 2);
    tcase_add_test(tcase, the_sort_is_stable_and_agrees_with_the_heap);
    tcase_add_test(tcase, the_tournament_finds_the_earliest_of_any_times);
    tcase_add_test(tcase, jacksons_rule_interrupts_for_a_longer_tail);
    return suite_of("tasks", tcase);
}
