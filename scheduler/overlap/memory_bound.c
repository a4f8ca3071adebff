/* The most work that fits before the pivot is a knapsack problem with dependencies. Giving time a
 * price in bytes turns it into a minimum cut (cut.h), and every price gives a valid bound. */
#include "scheduler/overlap/memory_bound.h"

#include "core/base/number.h"
#include "scheduler/overlap/cut.h"
#include "scheduler/overlap/knapsack_bound.h"

#include <math.h>

enum {
    NEGLIGIBLE_GAIN = 1000, /* one part in this many of the step */
    PRICE_TRIES = 5,
    MAX_SCALE = 1 << 20, /* bytes are scaled up, so that rounding a price loses little */
};

typedef struct {
    dt_bound *bound;
    dt_cut cut;
    int64_t limit_bytes, spare_bytes; /* the second is what the pivot can leave at most */
    int64_t scale;
    int64_t *work_ns; /* by task: what it could give the stream to do before the pivot */
    int64_t *prices;
} pivot_search;

/* What one stream does in the time before the pivot, in one direction. */
typedef struct {
    int64_t length_ns;        /* of that time */
    int64_t total_ns;         /* all the stream's work */
    int64_t sure_ns, open_ns; /* of tasks that are before the pivot, and of those that may be */
} opening;

static opening find_opening(pivot_search *s, const dt_bound_view *view, uint32_t stream)
{
    const dt_task *items = view->tasks.items;
    uint32_t pivot = s->cut.pivot;
    dt_side before = view->tasks.is_mirror ? DT_AFTER_PIVOT : DT_BEFORE_PIVOT;
    opening it = {.length_ns = view->head_ns[pivot] + (stream ? items[pivot].compute_ns : 0)};
    for (uint32_t t = 0; t < view->tasks.count; t++) {
        int64_t own_ns = !stream                     ? items[t].compute_ns
                         : items[t].stream == stream ? items[t].transfer_ns
                                                     : 0;
        int64_t release_ns = view->head_ns[t] + (stream ? items[t].compute_ns : 0);
        int64_t work_ns = dt_max(0, dt_min(own_ns, it.length_ns - release_ns));
        it.total_ns += own_ns;
        it.sure_ns += s->cut.sides[t] == before ? work_ns : 0;
        it.open_ns += s->work_ns[t] = s->cut.sides[t] ? 0 : work_ns;
    }
    return it;
}

/* At most this much of the open work fits, as `price` for each nanosecond shows. */
static double most_work_at(pivot_search *s, bool is_mirror, double price, int64_t *taken_ns)
{
    uint32_t count = s->cut.tasks->count;
    int64_t total = 0;
    for (uint32_t t = 0; t < count; t++) {
        int64_t worth = (int64_t)ceil(price * (double)s->work_ns[t]);
        s->prices[t] = is_mirror ? worth : -worth;
        total += is_mirror ? worth : 0;
    }
    int64_t most = s->limit_bytes * s->scale + total - dt_cut_least(&s->cut, s->scale, s->prices);
    *taken_ns = 0;
    for (uint32_t t = 0; t < count; t++)
        *taken_ns += dt_cut_is_before(&s->cut, t) != is_mirror ? s->work_ns[t] : 0;
    return (double)most / price;
}

/* The best price is the one at which the best set just fills the memory. The search for it ends if
 * a set that fits has `enough_ns` of work. */
static int64_t most_work_ns(pivot_search *s, bool is_mirror, int64_t open_ns, int64_t enough_ns)
{
    double most_ns = (double)open_ns;
    double highest = (double)DT_MAX_TOTAL_BYTES / 2 / (most_ns + 1);
    double price = (double)((s->spare_bytes + 1) * s->scale) / (double)enough_ns;
    double factor = 8;
    bool last_fit = false;
    for (int k = 0; k < PRICE_TRIES && most_ns > 0; k++) {
        price = fmin(price, highest);
        int64_t taken_ns;
        double bound_ns = most_work_at(s, is_mirror, price, &taken_ns);
        most_ns = fmin(most_ns, bound_ns);
        bool fits = bound_ns >= (double)taken_ns;
        if (fits && taken_ns >= dt_min(enough_ns, open_ns))
            break;
        factor = k > 0 && fits != last_fit ? 1 + factor / 5 : factor;
        price = fits ? price * factor : price / factor;
        last_fit = fits;
    }
    return (int64_t)(fmax(0, most_ns) * (1 + 1e-9)); /* work comes in whole nanoseconds */
}

/* The open work that would leave the bound about as it is. Idle compute adds to what the knapsack
 * bound finds at the other end of the step, so there any amount may help. */
static int64_t enough_work_ns(const pivot_search *s, opening it, uint32_t stream)
{
    int64_t step_ns = s->bound->step_ns;
    int64_t known_idle_ns = stream ? step_ns - it.total_ns : 0;
    return it.length_ns - it.sure_ns - known_idle_ns - step_ns / NEGLIGIBLE_GAIN;
}

static dt_status try_pivot(pivot_search *s, uint32_t pivot, dt_error *err)
{
    dt_bound *bound = s->bound;
    dt_cut_start(&s->cut, pivot);
    s->spare_bytes = s->limit_bytes - dt_cut_least(&s->cut, 1, NULL);
    if (s->spare_bytes < 0)
        return DT_OK;
    dt_cut_fix_sides(&s->cut, s->spare_bytes);
    for (const dt_bound_view *view = bound->views; view < bound->views + 2; view++) {
        for (uint32_t stream = 0; stream < view->tasks.stream_count; stream++) {
            opening it = find_opening(s, view, stream);
            int64_t enough_ns = enough_work_ns(s, it, stream);
            if (enough_ns <= 0)
                continue;
            int64_t idle_ns = it.length_ns - it.sure_ns -
                              most_work_ns(s, view->tasks.is_mirror, it.open_ns, enough_ns);
            bound->step_ns = dt_max(bound->step_ns, it.total_ns + idle_ns);
            if (stream == 0 && idle_ns > 0)
                DT_TRY(dt_knapsack_bound(view, (dt_known_idle){it.length_ns, it.total_ns + idle_ns},
                                         &bound->step_ns, err));
        }
    }
    return DT_OK;
}

static uint32_t task_at_own_peak(const dt_tasks *tasks, uint32_t *users_seen)
{
    uint32_t peak_task = 0;
    int64_t peak_bytes = 0;
    int64_t live_bytes = tasks->start_bytes;
    for (uint32_t t = 0; t < tasks->count; t++) {
        int64_t during_bytes = dt_tasks_use_buffers(tasks, t, users_seen, &live_bytes);
        peak_task = during_bytes > peak_bytes ? t : peak_task;
        peak_bytes = dt_max(peak_bytes, during_bytes);
    }
    return peak_task;
}

/* The pivots are the task at the peak of the graph's own order, and the one with most bytes. */
static dt_status try_pivots(pivot_search *s, dt_arena *arena, dt_error *err)
{
    const dt_tasks *tasks = s->cut.tasks;
    uint32_t *users_seen = DT_NEW(arena, uint32_t, tasks->buffer_count);
    if (arena->failed)
        return DT_NO_MEMORY(err);
    uint32_t peak = task_at_own_peak(tasks, users_seen);
    uint32_t largest = peak;
    int64_t largest_bytes = dt_tasks_own_bytes(tasks, peak);
    for (uint32_t t = 0; t < tasks->count; t++) {
        int64_t own_bytes = dt_tasks_own_bytes(tasks, t);
        largest = own_bytes > largest_bytes ? t : largest;
        largest_bytes = dt_max(largest_bytes, own_bytes);
    }
    DT_TRY(try_pivot(s, peak, err));
    return largest == peak ? DT_OK : try_pivot(s, largest, err);
}

dt_status dt_bound_raise_by_memory(dt_bound *bound, int64_t limit_bytes, int64_t known_step_ns,
                                   dt_error *err)
{
    const dt_tasks *tasks = &bound->views[0].tasks;
    int64_t total_bytes = 0;
    for (uint32_t b = 0; b < tasks->buffer_count; b++)
        total_bytes += tasks->buffers[b].size_bytes;
    if (known_step_ns - bound->step_ns <= bound->step_ns / NEGLIGIBLE_GAIN ||
        limit_bytes >= total_bytes)
        return DT_OK;
    dt_arena arena = {0};
    pivot_search s = {
        .bound = bound,
        .cut = dt_cut_new(tasks, &arena),
        .limit_bytes = limit_bytes,
        .scale = dt_min(MAX_SCALE, dt_max(1, DT_MAX_TOTAL_BYTES / (total_bytes + 1))),
        .work_ns = DT_NEW(&arena, int64_t, tasks->count),
        .prices = DT_NEW(&arena, int64_t, tasks->count),
    };
    dt_status status = try_pivots(&s, &arena, err);
    dt_arena_free(&arena);
    return status;
}
