/* Reads the traces of one run, a file at a time, and gives each of its devices a rank. */
#include "api/explain/explain.h"
#include "api/import/walk.h"
#include "core/base/sort_in_place.h"
#include "core/base/statistics.h"
#include "profiles/import/import.h"

#include <inttypes.h>
#include <stdio.h>

enum { MAX_WARNINGS = 5 };

/* All ranks' files tend to earn the same warnings. */
typedef struct {
    char text[200];
    const char *path, *last_path;
    size_t other_files;
} warning;

typedef struct {
    dt_explained_run *run;
    const char *path; /* of the file at hand */
    warning warnings[MAX_WARNINGS];
    size_t warning_count, unlisted_count;
} loader;

static void warn(void *context, const char *text)
{
    loader *l = context;
    for (warning *it = l->warnings; it < l->warnings + l->warning_count; it++) {
        if (strncmp(it->text, text, sizeof it->text - 1) == 0) {
            it->other_files += it->last_path != l->path;
            it->last_path = l->path;
            return;
        }
    }
    l->unlisted_count += l->warning_count == MAX_WARNINGS;
    if (l->warning_count == MAX_WARNINGS)
        return;
    warning *added = &l->warnings[l->warning_count++];
    *added = (warning){.path = l->path, .last_path = l->path};
    (void)snprintf(added->text, sizeof added->text, "%s", text);
}

static void note_warnings(const loader *l, const char *prefix, dt_notes *notes)
{
    for (const warning *it = l->warnings; it < l->warnings + l->warning_count; it++) {
        char others[48] = "";
        if (it->other_files)
            (void)snprintf(others, sizeof others, " and %zu more", it->other_files);
        const size_t length = strlen(it->path), shown = 140;
        dt_notes_add(notes, "%s%s%s%s: %s.", prefix, length > shown ? "..." : "",
                     it->path + (length > shown ? length - shown : 0), others, it->text);
    }
    if (l->unlisted_count)
        dt_notes_add(notes, "%s%zu more warnings about the files are not shown.", prefix,
                     l->unlisted_count);
}

/* A rank may touch other devices than its own, which is the file's first. */
static void drop_side_devices(loader *l, size_t first)
{
    dt_job_trace *trace = &l->run->job.trace;
    size_t kept = first + 1;
    for (size_t r = kept; r < trace->ranks.count; r++) {
        dt_rank_trace *it = &trace->ranks.items[r];
        if (it->rank < 0 || it->rank != trace->ranks.items[first].rank) {
            trace->ranks.items[kept++] = *it;
            continue;
        }
        warn(l, "the rank uses several devices, and only the one with the most kernels is shown");
        dt_rank_trace_free(it);
    }
    trace->ranks.count = kept;
}

static dt_status read_file(loader *l, const dt_found_file *file, dt_error *err)
{
    if (file->folder_errno)
        return DT_SYSTEM_FAILURE(err, file->folder_errno, "cannot list the folder");
    dt_job_trace *trace = &l->run->job.trace;
    const size_t first = trace->ranks.count;
    const dt_import_request request = {
        .path = file->path, .warn = warn, .context = l, .job = trace};
    dt_profile profile;
    const dt_status status = dt_profile_read(&request, &profile, err);
    const dt_profile_kind kind = profile.kind;
    const bool is_merged = profile.trace.shares_correlations;
    dt_profile_free(&profile);
    const bool is_trace =
        kind == DT_PROFILE_KINETO || kind == DT_PROFILE_NSIGHT || kind == DT_PROFILE_CUPTI;
    if (is_trace || kind == DT_PROFILE_UNREADABLE || status == DT_ERR_NOMEM)
        DT_TRY(status);
    if (is_merged)
        return DT_BAD_INPUT(err,
                            "this joins the traces of several processes, whose launches cannot "
                            "be told apart; give each rank's own file");
    const char *extension = strrchr(file->path, '.');
    if (!is_trace && file->is_named && extension && strcmp(extension, ".nsys-rep") == 0)
        return DT_BAD_INPUT(err, "export it first: nsys export --type sqlite --include-blobs=true");
    if (trace->ranks.count > first)
        drop_side_devices(l, first);
    else if (!file->is_named)
        warn(l, is_trace ? "skipped, as it holds neither kernels nor operators"
                         : "skipped, as it is no trace");
    else if (is_trace)
        return DT_BAD_INPUT(err, "the trace holds neither kernels nor operators");
    else
        return DT_BAD_INPUT(err, "this is no trace of the PyTorch profiler, export of Nsight "
                                 "Systems or recording of 'dovetail profile'");
    return DT_OK;
}

static dt_status read_files(loader *l, const dt_file_list *list, const dt_explain_task *task,
                            dt_error *err)
{
    for (size_t k = 0; k < list->files.count; k++) {
        const dt_found_file *file = &list->files.items[k];
        const size_t rank_count = l->run->job.trace.ranks.count;
        if (task->progress)
            task->progress(task->context, false, "Reading file %zu of %zu", k + 1,
                           list->files.count);
        l->path = file->path;
        const dt_status status = read_file(l, file, err);
        if (status != DT_OK) {
            dt_error_prefix(err, "%s", file->path);
            return status;
        }
        /* An earlier page may lie in the folder and be replaced, but a trace may not. */
        if (task->outputs && l->run->job.trace.ranks.count > rank_count)
            DT_TRY(dt_files_check(task->outputs, (dt_paths){&file->path, 1}, task->options, err));
    }
    return DT_OK;
}

static bool rank_comes_before(const void *left, const void *right)
{
    const dt_rank_trace *a = left, *b = right;
    return a->rank != b->rank ? a->rank < b->rank : a->path < b->path;
}

/* `advice` is for files that cannot be of one run. */
static dt_status number_ranks(dt_explained_run *run, const char *prefix, const char *advice,
                              dt_notes *notes, dt_error *err)
{
    dt_job_trace *trace = &run->job.trace;
    dt_rank_trace *ranks = trace->ranks.items;
    int64_t last = -1;
    for (size_t r = 0; r < trace->ranks.count; r++)
        last = dt_max(last, ranks[r].rank);
    const int64_t last_stated = last;
    for (size_t r = 0; r < trace->ranks.count; r++)
        ranks[r].rank = ranks[r].rank < 0 ? ++last : ranks[r].rank;
    if (last > last_stated && trace->ranks.count > 1)
        dt_notes_add(notes,
                     "%sDevices whose traces state no rank are taken for ranks %" PRId64
                     " and up of one job, in the order of their files. To compare two runs, use "
                     "--against.",
                     prefix, last_stated + 1);
    dt_sort_in_place(ranks, trace->ranks.count, sizeof *ranks, rank_comes_before);
    run->world_size = ranks[0].world_size;
    for (const dt_rank_trace *it = ranks + 1; it < ranks + trace->ranks.count; it++) {
        const char *path = dt_job_trace_spell(trace, it->path);
        const char *other = dt_job_trace_spell(trace, it[-1].path);
        if (it->rank == it[-1].rank)
            return DT_BAD_INPUT(err,
                                "%s and %s are both of rank %" PRId64 "; give one trace for each "
                                "rank, or %s",
                                other, path, it->rank, advice);
        if (it->world_size > 0 && run->world_size > 0 && it->world_size != run->world_size)
            return DT_BAD_INPUT(
                err, "%s is of a job of %" PRId64 " ranks, but %s of one of %" PRId64 "; %s", other,
                run->world_size, path, it->world_size, advice);
        run->world_size = dt_max(run->world_size, it->world_size);
    }
    return DT_OK;
}

static dt_status take_figures(dt_explained_run *run, dt_error *err)
{
    dt_recorded_job *job = &run->job;
    int64_t *steps_ns = DT_NEW(&job->arena, int64_t, job->counted_steps);
    if (!steps_ns)
        return DT_NO_MEMORY(err);
    size_t count = 0;
    for (const dt_recorded_rank *it = job->ranks; it < job->ranks + job->rank_count; it++) {
        run->step_count += it->step_count;
        for (uint32_t k = 0; k < it->step_count; k++)
            if (it->steps[k].is_counted)
                steps_ns[count++] = it->steps[k].end_ns - it->steps[k].start_ns;
    }
    run->median_ns = dt_median(steps_ns, count);
    run->mean = dt_mean_step(job->ranks, job->rank_count);
    if (run->mean.step_ns == 0)
        return DT_BAD_INPUT(err, "%s: the steps take no time",
                            dt_job_trace_spell(&job->trace, job->ranks[0].trace->path));
    return DT_OK;
}

static void note_limits(const dt_explained_run *run, const char *prefix, dt_notes *notes)
{
    const dt_recorded_job *job = &run->job;
    bool lacks_marks = false, is_on_host = false;
    int64_t first_step = INT64_MIN, last_step = INT64_MAX; /* that all ranks have */
    for (const dt_recorded_rank *it = job->ranks; it < job->ranks + job->rank_count; it++) {
        lacks_marks |= it->steps[0].number < 0;
        is_on_host |= it->trace->is_on_host;
        int64_t least = INT64_MAX, most = INT64_MIN;
        for (uint32_t k = 0; k < it->step_count; k++) {
            least = dt_min(least, it->steps[k].number);
            most = dt_max(most, it->steps[k].number);
        }
        first_step = dt_max(first_step, least);
        last_step = dt_min(last_step, most);
    }
    if (!lacks_marks && first_step > last_step)
        dt_notes_add(notes,
                     "%sThe ranks have no step in common, so their traces may be of different runs "
                     "or profiling windows.",
                     prefix);
    if (lacks_marks)
        dt_notes_add(notes,
                     "%sThere are no step marks, so the whole recording counts as one step. Call "
                     "the profiler's step(), or name NVTX ranges 'step 1', 'step 2' and so on.",
                     prefix);
    if (is_on_host)
        dt_notes_add(notes,
                     "%sNo work on a GPU was recorded, so operators on the CPU count as compute, "
                     "and the time between them as the host's. If the job has a GPU, record its "
                     "activity too.",
                     prefix);
    if (job->has_backlog)
        dt_notes_add(
            notes, "%sThe first step also holds work from before its mark, so means leave it out.",
            prefix);
    if (job->counted_steps + (job->has_backlog ? job->rank_count : 0) < run->step_count)
        dt_notes_add(notes,
                     "%sMeans leave out the steps in which nothing was launched, and those that "
                     "hold the time of steps that were not recorded.",
                     prefix);
}

dt_status dt_explain_load(const dt_explain_task *task, const char *prefix, dt_explained_run *out,
                          dt_notes *notes, dt_error *err)
{
    const dt_paths paths = task->paths;
    if (paths.count == 0)
        return DT_BAD_INPUT(err, "expected a trace, or a folder of them");
    loader l = {.run = out};
    dt_file_list list = {0};
    dt_status status = dt_list_files(paths.items, paths.count, &list, err);
    if (status == DT_OK)
        status = read_files(&l, &list, task, err);
    note_warnings(&l, prefix, notes);
    dt_file_list_free(&list);
    DT_TRY(status);
    if (out->job.trace.ranks.count == 0)
        return DT_BAD_INPUT(err, "%s holds no trace with kernels or operators", paths.items[0]);
    const char *advice = dt_options_text(task->options, "against")
                             ? "put each run in a folder, since --against takes only one path"
                             : "compare two runs with --against";
    DT_TRY(number_ranks(out, prefix, advice, notes, err));
    DT_TRY(dt_recorded_job_study(&out->job, err));
    DT_TRY(take_figures(out, err));
    note_limits(out, prefix, notes);
    return dt_find_late_ranks(&out->job, &out->late, err);
}
