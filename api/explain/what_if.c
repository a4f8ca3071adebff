/* Replays a run with changes. A prediction is the measured step times the ratio of two replays,
 * which cancels most of the replay's own error. Its range spans the assumptions about waits that
 * the trace does not show, and allows for the time that the replay cannot explain. */
#include "api/explain/explain.h"
#include "core/base/statistics.h"

#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

enum { MOST_UNEXPLAINED_PERCENT = 10, MOST_FACTOR = 1000 * 1000 };

typedef struct {
    char name[sizeof((dt_replayed_change *)0)->name], device[sizeof((dt_replayed_change *)0)->name];
    dt_replay_change change;
} proposal;

static const char *const usual_tries[DT_TRY_COUNT] = {
    [DT_TRY_HOST] = "host=0",           [DT_TRY_LOADER] = "loader=0",  [DT_TRY_SYNC] = "sync=0",
    [DT_TRY_STRAGGLER] = "straggler=0", [DT_TRY_FREE_LINK] = "link=0", [DT_TRY_LINK] = "link=2x",
    [DT_TRY_COMPUTE] = "compute=2x",
};

/* "2x" is twice as fast, and "0" takes no time. */
static dt_status parse_speed(const char *key, const char *value, double *factor, dt_error *err)
{
    dt_decimal number;
    const char *unit = dt_decimal_parse(value, &number);
    const double speed = unit ? dt_decimal_double(number) : -1;
    const bool is_ratio = unit && strcasecmp(unit, "x") == 0;
    if (unit && !*unit && speed == 0)
        *factor = 0;
    else if (is_ratio && speed >= 0.001 && speed <= MOST_FACTOR)
        *factor /= speed;
    else
        return DT_BAD_INPUT(err,
                            "expected a speed from 0.001x to 1000000x, such as %s=2x, or %s=0 for "
                            "no time at all",
                            key, key);
    return DT_OK;
}

static dt_status parse_term(char *term, proposal *out, dt_error *err)
{
    dt_replay_change *change = &out->change;
    const struct {
        const char *key;
        double *factor;
        bool *drops;
    } keys[] = {
        {"link", &change->link, NULL},        {"compute", &change->compute, NULL},
        {"host", &change->host, NULL},        {"loader", &change->loader, NULL},
        {"sync", NULL, &change->drops_syncs}, {"straggler", NULL, &change->drops_waiting},
    };
    char *value = strchr(term, '=');
    if (value)
        *value++ = '\0';
    if (value && *value && strcasecmp(term, "device") == 0 && !out->device[0]) {
        (void)snprintf(out->device, sizeof out->device, "%s", value);
        return DT_OK;
    }
    for (size_t k = 0; value && k < DT_COUNT(keys); k++) {
        if (strcasecmp(term, keys[k].key) != 0)
            continue;
        if (keys[k].factor)
            return parse_speed(keys[k].key, value, keys[k].factor, err);
        *keys[k].drops = true;
        return strcmp(value, "0") == 0 ? DT_OK : DT_BAD_INPUT(err, "expected %s=0", keys[k].key);
    }
    return DT_BAD_INPUT(err, "expected link=2x, compute=2x, host=0, loader=0, sync=0, straggler=0 "
                             "or one device=NAME, or several of them joined by +");
}

/* Takes the text up to the next comma, and leaves `*text` NULL after the last. */
static dt_status take_proposal(const char **text, proposal *out, dt_error *err)
{
    const char *start = *text + strspn(*text, " ");
    const size_t length = strcspn(start, ",");
    *text = start[length] ? start + length + 1 : NULL;
    *out = (proposal){.change = DT_NO_CHANGE};
    if (length >= sizeof out->name)
        return DT_BAD_INPUT(err, "--what-if: a change is longer than %zu characters",
                            sizeof out->name - 1);
    char terms[sizeof out->name] = "";
    memcpy(out->name, start, length);
    memcpy(terms, start, length);
    for (char *term = terms, *next; term; term = next) {
        next = strchr(term, '+');
        if (next)
            *next++ = '\0';
        if (parse_term(term, out, err) != DT_OK) {
            dt_error_prefix(err, "--what-if '%s'", out->name);
            return DT_ERR_INPUT;
        }
    }
    return DT_OK;
}

dt_status dt_explain_check(const dt_options *options, dt_error *err)
{
    proposal unused;
    int count = 0;
    for (const char *text = dt_options_text(options, "what-if"); text; count++)
        DT_TRY(take_proposal(&text, &unused, err));
    return count <= DT_MAX_ASKED_WHAT_IFS
               ? DT_OK
               : DT_BAD_INPUT(err, "--what-if: more than %d changes", DT_MAX_ASKED_WHAT_IFS);
}

/* The mean of the counted steps of ranks from `first` to before `end`, of all that `steps_ns` has.
 */
static double mean_of(const dt_recorded_job *job, const int64_t *steps_ns, uint32_t first,
                      uint32_t end)
{
    double sum_ns = 0, count = 0;
    for (uint32_t r = 0; r < end; steps_ns += job->ranks[r++].step_count) {
        for (uint32_t k = 0; r >= first && k < job->ranks[r].replayed_count; k++) {
            sum_ns += job->ranks[r].steps[k].is_counted ? (double)steps_ns[k] : 0;
            count += job->ranks[r].steps[k].is_counted;
        }
    }
    return sum_ns / count;
}

static void judge_replay(dt_explanation *it)
{
    const dt_recorded_job *job = &it->run.job;
    bool sees_launches = true, has_graphs = false;
    for (const dt_recorded_rank *rank = job->ranks; rank < job->ranks + job->rank_count; rank++) {
        sees_launches &= rank->sees_launches;
        for (size_t i = 0; i < rank->trace->work.count; i++)
            has_graphs |= rank->trace->work.items[i].traits & DT_LAUNCH_OF_GRAPH;
    }
    const int64_t unknown_ns = it->run.mean.parts_ns[DT_PART_UNKNOWN];
    const double percent = dt_percent(it->unexplained_ns, it->run.mean.step_ns);
    if (!sees_launches)
        (void)snprintf(
            it->refusal, sizeof it->refusal,
            "the trace has no launches, so nothing says why its kernels start when they do");
    else if (percent > MOST_UNEXPLAINED_PERCENT && 2 * unknown_ns > it->unexplained_ns)
        (void)snprintf(it->refusal, sizeof it->refusal,
                       "for %.0f%% of a step the GPU has work to do, yet the trace shows nothing "
                       "running; %s",
                       dt_percent(unknown_ns, it->run.mean.step_ns),
                       has_graphs
                           ? "the profiler may have missed kernels inside the CUDA graphs"
                           : "the trace may have been sampled or filtered, or another process "
                             "shares the GPU");
    else if (percent > MOST_UNEXPLAINED_PERCENT)
        (void)snprintf(it->refusal, sizeof it->refusal,
                       "an unchanged replay misses the measured steps by %.0f%%, so the job waits "
                       "for something that the trace does not show",
                       percent);
}

static dt_status replay_unchanged(dt_explanation *it, dt_error *err)
{
    const dt_recorded_job *job = &it->run.job;
    it->unexplained_ns = it->run.mean.parts_ns[DT_PART_UNKNOWN];
    for (int k = 0; k < DT_ASSUMPTION_COUNT; k++) {
        int64_t *steps_ns = it->replayed_ns[k] = DT_NEW(&it->arena, int64_t, it->run.step_count);
        dt_error why;
        const dt_status status =
            steps_ns ? dt_replay(job, &DT_NO_CHANGE, (dt_assumption)k, steps_ns, &why)
                     : DT_ERR_NOMEM;
        if (status == DT_OK)
            continue;
        if (status != DT_ERR_INFEASIBLE)
            return DT_NO_MEMORY(err);
        (void)snprintf(it->refusal, sizeof it->refusal, "%.300s", why.message);
        memset((void *)it->replayed_ns, 0, sizeof it->replayed_ns);
        it->unexplained_ns = it->run.mean.step_ns;
        return DT_OK;
    }
    const int64_t *replayed_ns = it->replayed_ns[DT_ASSUME_LIKELY];
    it->replayed_mean_ns = dt_nearest(mean_of(job, replayed_ns, 0, job->rank_count));
    double error_ns = 0, count = 0;
    for (const dt_recorded_rank *rank = job->ranks; rank < job->ranks + job->rank_count;
         replayed_ns += rank++->step_count) {
        for (uint32_t k = 0; k < rank->replayed_count; k++) {
            const int64_t off_ns = replayed_ns[k] - dt_breakdown_of(&rank->steps[k]).step_ns;
            error_ns += rank->steps[k].is_counted ? (double)llabs(off_ns) : 0;
            count += rank->steps[k].is_counted;
        }
    }
    it->error_ns = dt_nearest(error_ns / count);
    if (count < job->counted_steps)
        dt_notes_add(
            &it->notes, "To bound its memory, the replay takes only a rank's first %u step%s.",
            (unsigned)job->ranks[0].replayed_count, dt_plural(job->ranks[0].replayed_count));
    it->unexplained_ns = dt_max(it->unexplained_ns, it->error_ns);
    judge_replay(it);
    return DT_OK;
}

/* Without waiting, the ranks' steps differ. A job without stragglers is as fast as its median rank,
 * at best as its fastest, and at worst as their mean. */
static double job_step_ns(const dt_recorded_job *job, const dt_replay_change *change,
                          dt_assumption assumption, const int64_t *steps_ns, int64_t *room)
{
    if (!change->drops_waiting || assumption == DT_ASSUME_WORST)
        return mean_of(job, steps_ns, 0, job->rank_count);
    for (uint32_t r = 0; r < job->rank_count; r++)
        room[r] = dt_nearest(mean_of(job, steps_ns, r, r + 1));
    return (double)dt_percentile(room, job->rank_count, assumption == DT_ASSUME_BEST ? 1 : 50);
}

/* Each step is scaled by its own ratio. */
static int64_t median_step_ns(const dt_explanation *it, const int64_t *steps_ns, int64_t *room)
{
    const dt_recorded_job *job = &it->run.job;
    const int64_t *unchanged_ns = it->replayed_ns[DT_ASSUME_LIKELY];
    size_t count = 0;
    for (const dt_recorded_rank *rank = job->ranks; rank < job->ranks + job->rank_count; rank++)
        for (uint32_t k = 0; k < rank->step_count; k++, steps_ns++, unchanged_ns++)
            if (rank->steps[k].is_counted && k < rank->replayed_count)
                room[count++] = dt_nearest((double)dt_breakdown_of(&rank->steps[k]).step_ns *
                                           (double)*steps_ns / (double)dt_max(*unchanged_ns, 1));
    return dt_median(room, count);
}

static dt_status predict(dt_explanation *it, const dt_replay_change *change,
                         dt_replayed_change *out, dt_error *err)
{
    const dt_recorded_job *job = &it->run.job;
    const int64_t measured_ns = it->run.mean.step_ns;
    int64_t *steps_ns = DT_NEW(&it->arena, int64_t, 2 * it->run.step_count);
    if (!steps_ns)
        return DT_NO_MEMORY(err);
    int64_t *room = steps_ns + it->run.step_count;
    out->low_ns = INT64_MAX;
    for (int k = 0; k < DT_ASSUMPTION_COUNT; k++) {
        const dt_status status = dt_replay(job, change, (dt_assumption)k, steps_ns, err);
        if (status == DT_ERR_INFEASIBLE)
            out->withheld = "the changed run cannot be simulated";
        if (status != DT_OK)
            return out->withheld ? DT_OK : status;
        const double unchanged_ns = mean_of(job, it->replayed_ns[k], 0, job->rank_count);
        const double changed_ns = job_step_ns(job, change, (dt_assumption)k, steps_ns, room);
        const int64_t step_ns =
            dt_nearest((double)measured_ns * (unchanged_ns > 0 ? changed_ns / unchanged_ns : 1));
        out->low_ns = dt_min(out->low_ns, step_ns);
        out->high_ns = dt_max(out->high_ns, step_ns);
        if (k == DT_ASSUME_LIKELY) {
            out->step_ns = step_ns;
            out->median_ns = median_step_ns(it, steps_ns, room);
        }
    }
    /* Whatever the replay cannot explain may absorb as much of the change. */
    if (out->high_ns < measured_ns)
        out->high_ns = dt_min(out->high_ns + it->unexplained_ns, measured_ns);
    if (out->low_ns > measured_ns)
        out->low_ns = dt_max(out->low_ns - it->unexplained_ns, measured_ns);
    return DT_OK;
}

typedef struct {
    bool has_collectives, has_instances, has_syncs, has_loader;
} contents;

static contents survey(const dt_recorded_job *job)
{
    contents it = {0};
    for (const dt_recorded_rank *rank = job->ranks; rank < job->ranks + job->rank_count; rank++) {
        it.has_collectives |= rank->trace->collectives.count > 0;
        for (size_t c = 0; c < rank->trace->collectives.count; c++)
            it.has_instances |= rank->collectives[c].instance != DT_NONE;
        for (size_t k = 0; k < rank->waits.count; k++)
            it.has_syncs |=
                rank->waits.items[k].is_sync &&
                rank->waits.items[k].start_ns < rank->steps[rank->step_count - 1].host_end_ns;
        for (size_t k = 0; k < rank->trace->spans.count; k++)
            it.has_loader |= rank->trace->spans.items[k].kind == DT_SPAN_LOADER;
    }
    return it;
}

static dt_status try_next(dt_explanation *it, const dt_options *options, contents found,
                          const char **text, dt_replayed_change *out, dt_error *err)
{
    proposal wanted;
    DT_TRY(take_proposal(text, &wanted, err));
    memcpy(out->name, wanted.name, sizeof out->name);
    if (wanted.device[0])
        DT_TRY(dt_explain_change_device(it, options, wanted.device, &wanted.change, &out->withheld,
                                        err));
    if (it->refusal[0])
        out->withheld = "the run cannot be replayed";
    else if (wanted.change.drops_waiting && !found.has_instances)
        out->withheld = "it needs the traces of two ranks that share a collective";
    else if (wanted.change.loader != 1 && !found.has_loader)
        out->withheld = "the trace does not show a DataLoader";
    return out->withheld ? DT_OK : predict(it, &wanted.change, out, err);
}

dt_status dt_explain_what_ifs(dt_explanation *it, const dt_options *options, dt_error *err)
{
    DT_TRY(replay_unchanged(it, err));
    const contents found = survey(&it->run.job);
    const bool applies[DT_TRY_COUNT] = {
        [DT_TRY_HOST] = true,
        [DT_TRY_LOADER] = found.has_loader,
        [DT_TRY_SYNC] = found.has_syncs,
        [DT_TRY_STRAGGLER] = found.has_instances,
        [DT_TRY_FREE_LINK] = found.has_collectives,
        [DT_TRY_LINK] = found.has_collectives,
        [DT_TRY_COMPUTE] = true,
    };
    for (int k = 0; k < DT_TRY_COUNT; k++) {
        const char *text = usual_tries[k];
        if (applies[k])
            DT_TRY(try_next(it, options, found, &text, &it->usual[k], err));
    }
    for (const char *text = dt_options_text(options, "what-if"); text;)
        DT_TRY(try_next(it, options, found, &text, &it->asked[it->asked_count++], err));
    return DT_OK;
}
