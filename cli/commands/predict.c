#include "api/predict/predict.h"

#include "cli/commands/training_run.h"
#include "cli/print.h"
#include "cli/table.h"

#include <inttypes.h>
#include <math.h>
#include <strings.h>

enum { OWN_TABLE, OWN_JOB, OWN_LIST_MODELS, OWN_SLOWDOWN, OWN_COUNT };
enum { LABEL_WIDTH = 42 };

static const cli_flag_row own_flags[OWN_COUNT] = {
    [OWN_TABLE] = {"table", "RUNS.csv",
                   "predict each row; the flags above give the values\nthat a row leaves out", 0,
                   FLAG_IS_PATH_OPTION},
    [OWN_JOB] = {"job", "FOLDER", "write the run's graphs and job.json, for 'plan'", 0,
                 FLAG_IS_PATH_OPTION},
    [OWN_LIST_MODELS] = {"list-models", NULL, "list the named models", 0, FLAG_IS_TEXT},
    [OWN_SLOWDOWN] = RUN_SLOWDOWN_FLAG,
};

/* Two or three decimals are as many as a prediction deserves. */
static dt_label label_step(int64_t time_ns)
{
    dt_label label;
    if (time_ns >= 1000000000)
        (void)snprintf(label.text, sizeof label.text, "%.2f s", 1e-9 * (double)time_ns);
    else
        (void)snprintf(label.text, sizeof label.text, "%.*f ms", time_ns < 10000000 ? 2 : 1,
                       1e-6 * (double)time_ns);
    return label;
}

static dt_label label_count(double count)
{
    dt_label label;
    if (count >= 1e9)
        (void)snprintf(label.text, sizeof label.text, "%.2f billion", count / 1e9);
    else if (count >= 1e6)
        (void)snprintf(label.text, sizeof label.text, "%.2f million", count / 1e6);
    else
        (void)snprintf(label.text, sizeof label.text, "%.*f", count < 100, count);
    return label;
}

static void print_description(const dt_predicted_run *it)
{
    const dt_training *run = &it->described.run;
    const dt_prediction *prediction = &it->prediction;
    print_text(run->name ? run->name : "The model", 0);
    printf(" has %s parameters", label_count(prediction->parameters).text);
    if (prediction->active_parameters < prediction->parameters)
        printf(", of which a token uses %s", label_count(prediction->active_parameters).text);
    printf(".\nIt runs on %" PRId64 " x ", run->cluster.gpus);
    print_text(prediction->device.id.name, 0);
    printf(" and the network ");
    print_text(prediction->network.id.name, 0);
    int64_t microbatches = dt_training_microbatches(run);
    printf(", with %" PRId64 " microbatch%s in a step.\n\n", microbatches,
           microbatches == 1 ? "" : "es");
    for (int group = 0; group < FIELD_GROUP_COUNT; group++)
        print_run_fields(&it->described, field_group_titles[group], group);
    print_run_fields(&it->described, "Assumed", -1);
}

static void print_time(const dt_training *run, const dt_prediction *prediction)
{
    dt_run_figures figures = dt_run_figures_of(run, prediction);
    double step_ns = (double)prediction->step_ns;
    printf("\n%-16s %14s   the 90%% interval is %s to %s\n", "predicted step",
           label_step(prediction->step_ns).text, label_step(figures.low_ns).text,
           label_step(figures.high_ns).text);
    printf("%-16s %14s   %s for each GPU\n", "tokens a second",
           label_count(figures.tokens_per_s).text, label_count(figures.tokens_per_s_per_gpu).text);
    if (isfinite(figures.mfu))
        printf("%-16s %13.1f%%   of the dense 16-bit peak, %.0f TFLOP/s\n", "MFU",
               100 * figures.mfu, 1e-12 * figures.peak_flops_per_s);
    if (prediction->planned_step_ns) {
        double gain = step_ns / (double)prediction->planned_step_ns;
        printf("%-16s %14s   simulated: ", "dovetail's plan",
               label_step(prediction->planned_step_ns).text);
        if (gain >= 1.005)
            printf("%.2f times as fast as the framework's order\n", gain);
        else
            printf("no faster than the framework's order\n");
    }
    printf("\nThe %s time goes to:\n", run->pp > 1 ? "busiest pipeline rank's" : "step's");
    for (int k = 0; k < DT_TIME_KIND_COUNT; k++)
        if (prediction->times_ns[k])
            printf("  %-*s %11s %5.1f%%\n", LABEL_WIDTH, dt_time_names[k].label,
                   label_step(prediction->times_ns[k]).text,
                   100 * (double)prediction->times_ns[k] / step_ns);
}

static void print_size(int indent, const char *label, int64_t size_bytes)
{
    printf("  %*s%-*s %11s\n", indent, "", LABEL_WIDTH - indent, label,
           dt_label_bytes(size_bytes).text);
}

static void print_memory(const dt_training *run, const dt_prediction *prediction)
{
    printf("\nThe fullest GPU's memory, at its peak:\n");
    print_size(0, "allocated", prediction->allocated_bytes);
    for (int k = 0; k < DT_MEMORY_KIND_COUNT; k++)
        print_size(2, dt_memory_names[k].label, prediction->memory_bytes[k]);
    print_size(0, "reserved, with the allocator's cache", prediction->reserved_bytes);
    print_size(0, "the driver and NCCL, besides", prediction->runtime_bytes);
    if (!prediction->device_bytes) {
        printf("The device's memory size is not known; give --memory-gb.\n");
        return;
    }
    printf("The run %s in the device's %s.\n", prediction->fits ? "fits" : "does not fit",
           dt_label_bytes(prediction->device_bytes).text);
    print_wrapped(dt_advise_on_memory(run, prediction).text, 0, 0, PAGE_WIDTH);
}

/* So that it can be pasted into a shell. */
static void print_quoted(const char *path)
{
    static const char plain[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+,-./_";
    const char *quote = path[strspn(path, plain)] ? "'" : "";
    printf("%s", quote);
    while (*path) {
        char piece[4096];
        int length = (int)dt_min((int64_t)strcspn(path, "'"), sizeof piece - 1);
        (void)snprintf(piece, sizeof piece, "%.*s", length, path);
        print_text(piece, 0);
        for (path += length; *path == '\''; path++)
            printf("'\\''");
    }
    printf("%s", quote);
}

static void print_run(const dt_predicted_run *it)
{
    print_description(it);
    print_time(&it->described.run, &it->prediction);
    print_memory(&it->described.run, &it->prediction);
    printf("%s", it->prediction.notes.count ? "\n" : "");
    print_notes(&it->prediction.notes);
    if (it->job_path) {
        printf(
            "\nThe job has been written. To plan it and explain the plan, run:\n  dovetail plan ");
        print_quoted(it->job_path);
        printf("%s -o plan.json && dovetail report plan.json -o report.html\n",
               dt_job_may_not_fit(&it->prediction) ? " --memory-limit +0%" : "");
    }
}

static dt_status read_draft(const cli_arguments *arguments, dt_draft *draft, dt_error *err)
{
    const char *texts[DT_RUN_FIELD_COUNT];
    DT_TRY(read_run_texts(arguments, texts, err));
    return dt_draft_read(texts, draft, err);
}

static dt_status check_usage(const cli_arguments *arguments, dt_error *err)
{
    dt_draft draft;
    DT_TRY(read_draft(arguments, &draft, err));
    DT_TRY(dt_predict_check_options(arguments->options, err));
    const char *suffix = draft.run.name ? strrchr(draft.run.name, '.') : NULL;
    if (suffix && strcasecmp(suffix, ".csv") == 0)
        return DT_BAD_INPUT(err, "'%s' is no model; a table of runs goes after --table",
                            draft.run.name);
    bool has_run = false;
    for (size_t k = 0; k < DT_RUN_FIELD_COUNT; k++)
        has_run |= draft.origins[k] != DT_NOT_SAID;
    if (arguments->own[OWN_LIST_MODELS])
        return has_run || arguments->own[OWN_TABLE] || arguments->own[OWN_JOB]
                   ? DT_BAD_INPUT(err, "--list-models does not go with a run or a table")
                   : DT_OK;
    if (!has_run && !arguments->own[OWN_TABLE])
        return DT_BAD_INPUT(err, "expected a model's name, a config.json, a model's sizes as "
                                 "flags, or --table RUNS.csv");
    if (arguments->values[FLAG_CSV] && !arguments->own[OWN_TABLE])
        return DT_BAD_INPUT(err, "--csv goes with --table; one run is printed as text or --json");
    return DT_OK;
}

static dt_status run(const cli_arguments *arguments, dt_error *err)
{
    dt_draft draft;
    DT_TRY(read_draft(arguments, &draft, err));
    dt_rows rows = {0};
    if (arguments->own[OWN_LIST_MODELS])
        return print_rows(&rows, arguments, dt_list_models(&rows, err), err);
    if (arguments->own[OWN_TABLE]) {
        bool is_compact = !arguments->values[FLAG_CSV] && !arguments->values[FLAG_JSON];
        dt_status status = dt_predict_table(&draft, arguments->options, is_compact, &rows, err);
        return print_rows(&rows, arguments, status, err);
    }
    dt_predicted_run it = {0};
    dt_status status = dt_predicted_run_make(&draft, arguments->options, &it, err);
    if (status == DT_OK && arguments->values[FLAG_JSON])
        status = print_as_json(dt_predicted_run_write, &it, err);
    else if (status == DT_OK)
        print_run(&it);
    dt_predicted_run_free(&it);
    return status;
}

const cli_command predict_command = {
    .name = "predict",
    .operands = "[MODEL|config.json]",
    .max_operands = 1,
    .flags = FLAG_BIT(FLAG_DB) | FLAG_BIT(FLAG_LINKS) | FLAG_BIT(FLAG_EFFORT) | FLAG_BIT(FLAG_CSV),
    .own_flags = own_flags,
    .own_flag_count = OWN_COUNT,
    .takes_run_fields = true,
    .summary = "predict a training run's step and memory from its sizes",
    .description =
        "Predicts the step time, throughput and peak memory of training a decoder, in the\n"
        "order in which its framework would run it. It needs no PyTorch and no GPU.\n"
        "\n"
        "MODEL is one of the names that --list-models prints, or a Hugging Face config.json.\n"
        "Flags change its sizes, or give them all. The flags of the four groups below are also\n"
        "the columns of a table, and the output lists the values that were assumed.\n",
    .examples = "  dovetail predict llama3-70b --gpus 256 --device H100 --tp 8 --seq-len 8192 "
                "--global-batch 512 --recompute full\n"
                "  dovetail predict examples/config.json --gpus 8 --seq-len 4096 --job my-job\n"
                "  dovetail predict --table examples/layouts.csv --device B200\n"
                "  dovetail predict --list-models\n",
    .check_usage = check_usage,
    .run = run,
};
