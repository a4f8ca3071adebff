#include "cli/command.h"
#include "cli/print.h"
#include "cli/progress.h"
#include "cli/report/page.h"
#include "cli/table.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>

enum { OWN_WHAT_IF, OWN_AGAINST, OWN_DEVICE, OWN_OUTPUT, OWN_COUNT };
enum { MAX_STEP_ROWS = 24, LINE_WIDTH = 100 };

static const cli_flag_row own_flags[OWN_COUNT] = {
    [OWN_WHAT_IF] = {"what-if", "CHANGE",
                     "predict this instead of the usual changes: link=2x,\n"
                     "compute=2x, host=0, loader=0, sync=0, straggler=0 or\n"
                     "device=B200; 2x is twice as fast and 0 takes no time.\n"
                     "Join changes with +, and repeat the flag to compare them",
                     0, FLAG_IS_LIST},
    [OWN_AGAINST] = {"against", "TRACE|FOLDER", "a later run: say what changed", 0,
                     FLAG_IS_PATH_OPTION},
    [OWN_DEVICE] = {"device", "NAME|FILE",
                    "the device that ran the job, for its model\n(default: what the traces say)", 0,
                    FLAG_IS_OPTION},
    [OWN_OUTPUT] = {"output", "PAGE", "write a page with the timelines, in HTML", 'o',
                    FLAG_IS_PATH},
};

static dt_status check_usage(const cli_arguments *arguments, dt_error *err)
{
    return dt_explain_check(arguments->options, err);
}

/* A sentence may hold users' text, so each word is printed as such. */
static void print_sentence(const char *bullet, const char *text)
{
    const int indent = printf("%s", bullet);
    for (int column = indent; *text; text += strspn(text, " ")) {
        char word[sizeof((dt_notes *)0)->texts[0]];
        const int length = snprintf(word, sizeof word, "%.*s", (int)strcspn(text, " "), text);
        if (column > indent && column + 1 + length > LINE_WIDTH)
            column = printf("\n%*s", indent, "") - 1;
        column += printf("%s", column > indent ? " " : "") + length;
        print_text(word, 0);
        text += length;
    }
    printf("\n");
}

static void print_parts(const dt_explained_run *run)
{
    printf("\nWhere the step goes (mean of %" PRIu32 " step%s on %" PRIu32 " rank%s)\n",
           run->job.counted_steps, dt_plural(run->job.counted_steps), run->job.rank_count,
           dt_plural(run->job.rank_count));
    for (int part = 0; part < DT_PART_COUNT; part++) {
        const int64_t time_ns = run->mean.parts_ns[part];
        printf("%-30s", dt_time_part_names[part].label);
        if (part == DT_PART_WAITING && run->mean.is_wait_unknown)
            printf("%12s\n", "unknown");
        else
            printf("%12s%7.1f%%\n", dt_label_time(time_ns).text,
                   dt_percent(time_ns, run->mean.step_ns));
    }
}

static void print_times(int64_t rank, const char *step, dt_step_breakdown times)
{
    printf("%4" PRId64 " %6s %9.3f", rank, step, (double)times.step_ns / 1e6);
    for (int part = 0; part < DT_PART_COUNT; part++) {
        if (part == DT_PART_WAITING && times.is_wait_unknown)
            printf(" %9s", "unknown");
        else
            printf(" %9.3f", (double)times.parts_ns[part] / 1e6);
    }
    printf("\n");
}

/* Many steps are shown as each rank's mean. */
static void print_steps(const dt_explained_run *run)
{
    const dt_recorded_job *job = &run->job;
    const bool shows_means = run->step_count > MAX_STEP_ROWS && job->rank_count > 1;
    printf("\nSteps, in ms\nrank   step     total   compute  transfer   waiting    copies    loader"
           "      sync      host   unknown\n");
    size_t rows = 0;
    for (const dt_recorded_rank *rank = job->ranks; rank < job->ranks + job->rank_count; rank++) {
        for (uint32_t k = 0; k < (shows_means ? 1 : rank->step_count) && rows++ < MAX_STEP_ROWS;
             k++) {
            dt_label step = {"all"};
            if (rank->steps[k].number >= 0)
                (void)snprintf(step.text, sizeof step.text, "%" PRId64, rank->steps[k].number);
            print_times(rank->trace->rank, shows_means ? "mean" : step.text,
                        shows_means ? dt_mean_step(rank, 1) : dt_breakdown_of(&rank->steps[k]));
        }
    }
    if (run->step_count > MAX_STEP_ROWS)
        printf("--json and the page have all %zu steps.\n", run->step_count);
}

static void print_what_ifs(const dt_explanation *it)
{
    const int64_t step_ns = it->run.mean.step_ns;
    int width = widen_for(0, "change");
    for (uint32_t k = 0; k < it->shown_count; k++)
        width = widen_for(width, it->shown[k]->name);
    printf("\nWhat would help (simulated)\n%-*s%12s%9s   %s\n", width, "change", "step", "gain",
           "range of the gain");
    for (uint32_t k = 0; k < it->shown_count; k++) {
        const dt_replayed_change *next = it->shown[k];
        print_text(next->name, width);
        if (next->withheld)
            printf("  withheld: %s\n", next->withheld);
        else
            printf("%12s%8.1f%%   %.1f to %.1f%%\n", dt_label_time(next->step_ns).text,
                   dt_percent(step_ns - next->step_ns, step_ns),
                   dt_percent(step_ns - next->high_ns, step_ns),
                   dt_percent(step_ns - next->low_ns, step_ns));
    }
}

static void print_table(const dt_explanation *it, dt_explain_table which, const char *heading)
{
    if (it->tables[which].cells.count == 0)
        return;
    printf("\n%s\n", heading);
    dt_error err;
    if (print_for_people(&it->tables[which], &err) != DT_OK)
        print_error(&err);
}

static void print_explanation(const void *result, const cli_arguments *arguments)
{
    const dt_explanation *it = result;
    for (int k = 0; k < it->conclusions.count; k++)
        print_sentence(k ? "- " : "", it->conclusions.texts[k]);
    print_table(it, DT_TABLE_CHANGES, "What changed in a step");
    print_table(it, DT_TABLE_OPERATOR_CHANGES, "The operators and collectives that changed most");
    if (it->after.job.rank_count)
        printf("\nThe rest is about the run before the change.\n");
    print_parts(&it->run);
    if (!it->refusal[0] || it->asked_count)
        print_what_ifs(it);
    print_steps(&it->run);
    print_table(it, DT_TABLE_COLLECTIVES, "Collectives, in a step of one rank");
    print_table(it, DT_TABLE_LATE_RANKS, "Late ranks, against a typical one");
    print_table(it, DT_TABLE_SLOW_KERNELS, "Kernels slower than the model, by time lost in a step");
    printf("%s", it->notes.count ? "\n" : "");
    for (int k = 0; k < it->notes.count; k++)
        print_sentence("", it->notes.texts[k]);
    if (!arguments->own[OWN_OUTPUT])
        printf("\nAdd -o report.html for a page with the timelines.\n");
}

static dt_status run(const cli_arguments *arguments, dt_error *err)
{
    dt_explanation *it = calloc(1, sizeof *it);
    if (!it)
        return DT_NO_MEMORY(err);
    dt_files files = {{arguments->own[OWN_OUTPUT]}, page_write_explanation, .result = it};
    progress_line progress = start_progress();
    const dt_explain_task task = {operand_paths(arguments), arguments->options, &files,
                                  show_progress, &progress};
    dt_status status = dt_explanation_make(&task, it, err);
    clear_progress(&progress);
    if (status == DT_OK)
        status = present(arguments, &files, dt_explanation_write, print_explanation, err);
    dt_explanation_free(it);
    free(it);
    return status;
}

const cli_command explain_command = {
    .name = "explain",
    .operands = "TRACE|FOLDER...",
    .min_operands = 1,
    .max_operands = INT_MAX,
    .own_flags = own_flags,
    .own_flag_count = OWN_COUNT,
    .summary = "say where a recorded step's time goes, and what would help",
    .description =
        "Reads the traces of one run: from the PyTorch profiler, Nsight Systems (as SQLite) or\n"
        "'dovetail profile', of all its ranks or only some. It says what limits the job, breaks\n"
        "each step down, finds late ranks and slow kernels, and replays all ranks together to\n"
        "rank changes by their gain.\n",
    .examples = "  dovetail explain run/ -o report.html\n"
                "  dovetail explain run/ --what-if link=2x --what-if device=B200+link=2x\n"
                "  dovetail explain run/ --against later_run/\n",
    .check_usage = check_usage,
    .run = run,
};
