#include "scheduler/replay/late_ranks.h"

#include "core/base/heap.h"
#include "core/base/statistics.h"

typedef enum { START, COMPUTE, LOADER, HOST, FIGURE_COUNT } figure;

/* Means for a counted step. */
typedef struct {
    double steps, step_ns, awaited_ns, waiting_ns;
    double figures_ns[FIGURE_COUNT];
} rank_means;

typedef struct {
    double waited_ns; /* by all members */
    uint32_t member_count, last_rank;
} arrival;

typedef struct {
    double calls, time_ns;
} kernel_total;

/* On the ranks' common clock. Work from before the recording does not count. */
static int64_t first_launch_ns(const dt_recorded_rank *rank, uint32_t step)
{
    for (uint32_t i = dt_step_work(rank, step); i < rank->steps[step].work_end; i++) {
        const dt_traced_work *it = &rank->trace->work.items[i];
        if (!(it->traits & DT_LAUNCH_UNSEEN) && it->start_ns >= rank->steps[step].start_ns)
            return it->start_ns + rank->offset_ns;
    }
    return rank->steps[step].start_ns + rank->offset_ns;
}

/* Starts can only be compared over the steps that all ranks have. */
static rank_means take_means(const dt_recorded_rank *rank, int64_t first_step, int64_t last_step)
{
    rank_means it = {0};
    double starts = 0;
    for (uint32_t k = 0; k < rank->step_count; k++) {
        const dt_recorded_step *step = &rank->steps[k];
        if (!step->is_counted)
            continue;
        it.steps++;
        it.step_ns += (double)(step->end_ns - step->start_ns);
        it.waiting_ns += (double)step->parts_ns[DT_PART_WAITING];
        it.figures_ns[COMPUTE] += (double)step->parts_ns[DT_PART_COMPUTE];
        it.figures_ns[LOADER] += (double)step->parts_ns[DT_PART_LOADER];
        it.figures_ns[HOST] +=
            (double)(step->parts_ns[DT_PART_HOST] + step->parts_ns[DT_PART_SYNC]);
        if (step->number >= first_step && step->number <= last_step) {
            it.figures_ns[START] += (double)first_launch_ns(rank, k);
            starts++;
        }
    }
    it.step_ns /= it.steps;
    it.waiting_ns /= it.steps;
    for (int k = 0; k < FIGURE_COUNT; k++)
        it.figures_ns[k] /= k != START ? it.steps : starts > 0 ? starts : 1;
    return it;
}

static void take_all_means(const dt_recorded_job *job, rank_means *means)
{
    int64_t first_step = INT64_MIN, last_step = INT64_MAX;
    for (const dt_recorded_rank *it = job->ranks; it < job->ranks + job->rank_count; it++) {
        first_step = dt_max(first_step, it->steps[0].number);
        last_step = dt_min(last_step, it->steps[it->step_count - 1].number);
    }
    for (uint32_t r = 0; r < job->rank_count; r++)
        means[r] = take_means(&job->ranks[r], first_step, last_step);
}

/* A receive waits for its stage's turn, which is nobody's fault. */
static void blame_arrivals(const dt_recorded_job *job, arrival *arrivals, rank_means *means)
{
    for (uint32_t r = 0; r < job->rank_count; r++) {
        const dt_recorded_rank *rank = &job->ranks[r];
        for (size_t c = 0; c < rank->trace->collectives.count; c++) {
            const dt_recorded_collective *own = &rank->collectives[c];
            if (own->instance == DT_NONE || own->is_pairwise)
                continue;
            const uint32_t work = rank->trace->collectives.items[c].work;
            const int64_t waited_ns = dt_traced_ns(&rank->trace->work.items[work]) - own->net_ns;
            arrival *it = &arrivals[own->instance];
            it->member_count++;
            it->waited_ns += dt_is_counted(rank, own->step) ? (double)waited_ns : 0;
            it->last_rank = waited_ns == 0 ? r : it->last_rank;
        }
    }
    for (const arrival *it = arrivals; it < arrivals + job->instance_count; it++)
        if (it->member_count > 1)
            means[it->last_rank].awaited_ns +=
                it->waited_ns / (it->member_count - 1) / means[it->last_rank].steps;
}

/* The median among the other ranks, by one figure. `order` has room for all ranks twice. */
static uint32_t typical_rank(const dt_recorded_job *job, const rank_means *means, uint32_t except,
                             figure which, dt_ranked *order)
{
    uint32_t count = 0;
    for (uint32_t r = 0; r < job->rank_count; r++)
        if (r != except)
            order[count++] = (dt_ranked){dt_nearest(means[r].figures_ns[which]), r};
    dt_ranked_sort(order, order + count, count);
    return order[(count - 1) / 2].task;
}

/* NULL when out of memory. */
static kernel_total *total_kernels(const dt_recorded_job *job, uint32_t r, dt_arena *scratch)
{
    const dt_recorded_rank *rank = &job->ranks[r];
    kernel_total *totals = DT_NEW(scratch, kernel_total, job->trace.kernels.count);
    for (uint32_t k = 0; totals && k < rank->step_count; k++) {
        for (uint32_t i = dt_step_work(rank, k); i < rank->steps[k].work_end; i++) {
            const dt_traced_work *it = &rank->trace->work.items[i];
            if (it->kind != DT_TRACED_COMPUTE || !rank->steps[k].is_counted)
                continue;
            totals[it->detail].calls++;
            totals[it->detail].time_ns += (double)dt_traced_ns(it);
        }
    }
    return totals;
}

/* How much longer a rank takes in all for the kernels that its peer also runs. */
static double slowness_ns(const dt_recorded_job *job, uint32_t r, uint32_t peer, dt_arena *scratch)
{
    const kernel_total *own = total_kernels(job, r, scratch);
    const kernel_total *other = total_kernels(job, peer, scratch);
    double sum_ns = 0;
    for (size_t k = 0; own && other && k < job->trace.kernels.count; k++)
        if (other[k].calls > 0)
            sum_ns += own[k].time_ns - own[k].calls * other[k].time_ns / other[k].calls;
    return sum_ns;
}

static dt_late_rank compare(const dt_recorded_job *job, const rank_means *means, uint32_t r,
                            dt_ranked *order, dt_arena *scratch)
{
    int64_t more_ns[FIGURE_COUNT];
    uint32_t peers[FIGURE_COUNT];
    for (int k = 0; k < FIGURE_COUNT; k++) {
        peers[k] = typical_rank(job, means, r, (figure)k, order);
        more_ns[k] = dt_nearest(means[r].figures_ns[k] - means[peers[k]].figures_ns[k]);
    }
    const uint32_t peer = peers[COMPUTE];
    const int64_t slower_ns = dt_nearest(slowness_ns(job, r, peer, scratch) / means[r].steps);
    dt_late_rank it = {
        r,
        dt_nearest(means[r].awaited_ns),
        {more_ns[START], slower_ns, more_ns[COMPUTE] - slower_ns, more_ns[LOADER], more_ns[HOST]},
        DT_LATE_START};
    for (int k = 1; k < DT_LATE_CAUSE_COUNT; k++)
        if (it.excess_ns[k] > it.excess_ns[it.cause])
            it.cause = (dt_late_cause)k;
    /* A late start shows as the host's idle time too, and the loader may be its reason. */
    if (it.cause == DT_LATE_HOST && 2 * more_ns[START] > more_ns[HOST])
        it.cause = DT_LATE_START;
    if (it.cause == DT_LATE_START && 2 * more_ns[LOADER] > more_ns[START])
        it.cause = DT_LATE_LOADER;
    /* Many collectives may each wait out the same lag, so a cause can be far smaller than that. */
    if (it.excess_ns[it.cause] < dt_min(it.awaited_ns / 4, dt_nearest(means[r].step_ns / 100)))
        it.cause = DT_LATE_CAUSE_COUNT;
    return it;
}

/* A rank stands out if it is awaited for 2% of a step, and half as long again as the mean rank.
 * Without a cause, it is worth naming only if as much waiting is exposed. */
static void pick(const dt_recorded_job *job, rank_means *means, dt_ranked *order,
                 dt_late_ranks *out, dt_arena *scratch)
{
    double mean_awaited_ns = 0, exposed_ns = 0;
    for (uint32_t r = 0; r < job->rank_count; r++) {
        mean_awaited_ns += means[r].awaited_ns / job->rank_count;
        exposed_ns += means[r].waiting_ns / job->rank_count;
    }
    for (int k = 0; k < DT_MAX_LATE_RANKS; k++) {
        uint32_t worst = 0;
        for (uint32_t r = 1; r < job->rank_count; r++)
            worst = means[r].awaited_ns > means[worst].awaited_ns ? r : worst;
        const double awaited_ns = means[worst].awaited_ns, least_ns = 0.02 * means[worst].step_ns;
        if (awaited_ns <= least_ns || awaited_ns < 1.5 * mean_awaited_ns)
            return;
        const dt_late_rank late = compare(job, means, worst, order, scratch);
        if (late.cause != DT_LATE_CAUSE_COUNT || exposed_ns > least_ns)
            out->items[out->count++] = late;
        means[worst].awaited_ns = 0;
    }
}

dt_status dt_find_late_ranks(const dt_recorded_job *job, dt_late_ranks *out, dt_error *err)
{
    *out = (dt_late_ranks){0};
    dt_arena scratch = {0};
    rank_means *means = DT_NEW(&scratch, rank_means, job->rank_count);
    arrival *arrivals = DT_NEW(&scratch, arrival, job->instance_count);
    dt_ranked *order = DT_NEW(&scratch, dt_ranked, 2 * (size_t)job->rank_count);
    if (!scratch.failed && job->rank_count > 1) {
        take_all_means(job, means);
        blame_arrivals(job, arrivals, means);
        pick(job, means, order, out, &scratch);
    }
    const bool failed = scratch.failed;
    dt_arena_free(&scratch);
    return failed ? DT_NO_MEMORY(err) : DT_OK;
}
