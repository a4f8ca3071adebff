/* Cuts each rank's trace into steps, and chooses those that count in means. */
#include "scheduler/replay/recorded_job.h"

/* A mark inside another, as of a microbatch, is no step of its own. */
static void take_marks(dt_recorded_rank *rank)
{
    const dt_rank_trace *trace = rank->trace;
    for (size_t i = 0; i < trace->spans.count; i++) {
        const dt_host_span *span = &trace->spans.items[i];
        const bool is_inside =
            rank->step_count && span->end_ns <= rank->steps[rank->step_count - 1].host_end_ns;
        if (span->kind == DT_SPAN_STEP && !is_inside)
            rank->steps[rank->step_count++] = (dt_recorded_step){
                .number = span->number, .start_ns = span->start_ns, .host_end_ns = span->end_ns};
    }
}

static void take_whole_recording(dt_recorded_rank *rank)
{
    const dt_rank_trace *trace = rank->trace;
    dt_recorded_step step = {.number = -1, .start_ns = INT64_MAX, .host_end_ns = INT64_MIN};
    for (size_t i = 0; i < trace->work.count; i++) {
        const dt_traced_work *work = &trace->work.items[i];
        step.start_ns = dt_min(step.start_ns, dt_min(work->call_ns, work->start_ns));
        step.host_end_ns = dt_max(step.host_end_ns, work->call_ns);
    }
    if (trace->spans.count > 0)
        step.start_ns = dt_min(step.start_ns, trace->spans.items[0].start_ns);
    rank->steps[rank->step_count++] = step;
}

/* Numbers alone may skip, as where they count samples, so a long pause must come with that. */
static bool follows_gap(const dt_recorded_step *step, const dt_recorded_step *before)
{
    return step->number > before->number + 1 &&
           step->start_ns - before->end_ns > (step->host_end_ns - step->start_ns) / 2;
}

static void find_ends(dt_recorded_rank *rank)
{
    const dt_rank_trace *trace = rank->trace;
    int64_t end_ns = rank->steps[0].start_ns;
    uint32_t next = 0;
    for (uint32_t k = 0; k < rank->step_count; k++) {
        dt_recorded_step *step = &rank->steps[k];
        step->follows_gap = k > 0 && follows_gap(step, step - 1);
        step->start_ns = end_ns;
        end_ns = dt_max(end_ns, step->host_end_ns);
        for (; next < trace->work.count &&
               (step->number < 0 || trace->work.items[next].call_ns < step->host_end_ns);
             next++)
            end_ns = dt_max(end_ns, trace->work.items[next].end_ns);
        step->end_ns = end_ns;
        step->work_end = next;
    }
}

/* A host that is ahead of its device starts the first mark while the step before still runs. That
 * shows as work, launched before the mark or the recording, that goes on for long after it. */
static bool has_backlog(const dt_recorded_rank *rank)
{
    enum { LEAST_SHARE = 20, MANY = 16 };
    const dt_recorded_step *first = &rank->steps[0];
    int64_t busy_ns = 0, end_ns = first->start_ns;
    for (uint32_t i = 0, count = 0; i < first->work_end; i++) {
        const dt_traced_work *work = &rank->trace->work.items[i];
        if (work->call_ns >= first->start_ns && !(work->traits & DT_LAUNCH_UNSEEN))
            return (count >= MANY ? end_ns - first->start_ns : busy_ns) >
                   (first->end_ns - first->start_ns) / LEAST_SHARE;
        count += work->end_ns > first->start_ns;
        busy_ns += dt_max(work->end_ns - dt_max(work->start_ns, end_ns), 0);
        end_ns = dt_max(end_ns, work->end_ns);
    }
    return false;
}

static uint32_t count_steps(dt_recorded_rank *rank, bool skips_first)
{
    uint32_t count = 0;
    for (uint32_t k = skips_first; k < rank->step_count; k++) {
        dt_recorded_step *step = &rank->steps[k];
        const uint32_t first = dt_step_work(rank, k);
        step->follows_gap &= first > 0; /* so that some step is left to count */
        count += step->is_counted = step->work_end > first && !step->follows_gap;
    }
    return count;
}

void dt_find_steps(dt_recorded_job *job)
{
    bool all_have_more = true;
    for (uint32_t r = 0; r < job->rank_count; r++) {
        dt_recorded_rank *rank = &job->ranks[r];
        size_t room = 1;
        for (size_t i = 0; i < rank->trace->spans.count; i++)
            room += rank->trace->spans.items[i].kind == DT_SPAN_STEP;
        rank->steps = DT_NEW(&job->arena, dt_recorded_step, room);
        if (!rank->steps)
            return;
        take_marks(rank);
        /* Marks that all precede the work are of no use. */
        if (rank->step_count &&
            rank->steps[rank->step_count - 1].host_end_ns <= rank->trace->work.items[0].call_ns)
            rank->step_count = 0;
        if (rank->step_count == 0)
            take_whole_recording(rank);
        find_ends(rank);
        job->has_backlog |= has_backlog(rank);
        all_have_more &= count_steps(rank, true) > 0;
    }
    job->has_backlog &= all_have_more;
    for (uint32_t r = 0; r < job->rank_count; r++)
        job->counted_steps += count_steps(&job->ranks[r], job->has_backlog);
}
