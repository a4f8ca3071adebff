#include "api/layout/layout.h"

#include "cli/commands/training_run.h"
#include "cli/print.h"
#include "cli/table.h"

#include <inttypes.h>

enum { OWN_TRAINER, OWN_TOP, OWN_MEMORY_LIMIT, OWN_SCHEDULE_FILE, OWN_SLOWDOWN, OWN_COUNT };

static const cli_flag_row own_flags[OWN_COUNT] = {
    [OWN_TRAINER] = {"trainer", "NAME",
                     "megatron, torchtitan or train_step: offer only what it\n"
                     "runs, with its settings; or none (default: the framework's)",
                     0, FLAG_IS_OPTION},
    [OWN_TOP] = {"top", "N", "how many layouts to list (default: 5)", 0, FLAG_IS_OPTION},
    [OWN_MEMORY_LIMIT] = {"memory-limit", "SIZE",
                          "the most that a GPU may allocate, such as 70GiB; or -10%\n"
                          "to leave that share of its memory spare",
                          0, FLAG_IS_OPTION},
    [OWN_SCHEDULE_FILE] = {"schedule-file", "FILE.csv",
                           "write the best layout's pipeline schedule, for torchtitan", 0,
                           FLAG_IS_PATH_OPTION},
    [OWN_SLOWDOWN] = RUN_SLOWDOWN_FLAG,
};

/* The table has the main choices, and the best's flags have them all. */
static const struct {
    dt_choice choice;
    const char *heading;
} columns[] = {
    {DT_CHOOSE_DP_SHARD, "shard"},
    {DT_CHOOSE_DP_REPLICATE, "replicas"},
    {DT_CHOOSE_ZERO, "zero"},
    {DT_CHOOSE_TP, "tp"},
    {DT_CHOOSE_CP, "cp"},
    {DT_CHOOSE_EP, "ep"},
    {DT_CHOOSE_PP, "pp"},
    {DT_CHOOSE_VIRTUAL_STAGES, "virtual"},
    {DT_CHOOSE_MICROBATCH, "microbatch"},
};

/* Three columns are always shown, and any other if it is ever above 1. */
static bool is_shown(const dt_layouts *it, const dt_listed_layout *layouts, size_t count,
                     dt_choice choice)
{
    bool is_above =
        choice == DT_CHOOSE_ZERO || choice == DT_CHOOSE_TP || choice == DT_CHOOSE_MICROBATCH;
    for (size_t k = 0; k < count; k++)
        is_above |= dt_run_field_number(it->request.space.fields[choice], &layouts[k].run) > 1;
    return is_above;
}

static void add_row(const dt_layouts *it, const dt_listed_layout *layouts, size_t count,
                    size_t index, dt_rows *rows)
{
    const dt_training *run = &layouts[index].run;
    const dt_prediction *prediction = &layouts[index].prediction;
    const dt_run_field *const *fields = it->request.space.fields;
    dt_label text, buffer;
    (void)snprintf(text.text, sizeof text.text, "%zu%s", index + 1,
                   layouts[index].is_indistinguishable ? " ~" : "");
    dt_rows_text(rows, text.text);
    for (size_t k = 0; k < DT_COUNT(columns); k++)
        if (is_shown(it, layouts, count, columns[k].choice))
            dt_rows_integer(rows, dt_run_field_number(fields[columns[k].choice], run));
    if (run->recompute_layers)
        (void)snprintf(text.text, sizeof text.text, "%" PRId64 " layer%s", run->recompute_layers,
                       run->recompute_layers == 1 ? "" : "s");
    dt_rows_text(rows, run->recompute_layers
                           ? text.text
                           : dt_run_field_text(fields[DT_CHOOSE_RECOMPUTE], run, &buffer));
    const dt_run_figures figures = dt_run_figures_of(run, prediction);
    dt_rows_real(rows, 1e-9 * (double)prediction->step_ns, 3);
    dt_rows_real(rows, figures.tokens_per_s, 0);
    dt_rows_real(rows, 100 * figures.mfu, 1);
    dt_rows_bytes(rows, prediction->allocated_bytes);
}

static void print_table(const dt_layouts *it, const dt_listed_layout *layouts, size_t count)
{
    dt_rows rows = {0};
    dt_rows_column(&rows, "#");
    for (size_t k = 0; k < DT_COUNT(columns); k++)
        if (is_shown(it, layouts, count, columns[k].choice))
            dt_rows_column(&rows, columns[k].heading);
    dt_rows_columns(&rows, "recompute step_s tokens/s MFU% allocated");
    for (size_t k = 0; k < count; k++)
        add_row(it, layouts, count, k, &rows);
    if (dt_rows_status(&rows, NULL) == DT_OK)
        (void)print_for_people(&rows, NULL);
    dt_rows_free(&rows);
}

static void print_loss(const char *name, int64_t step_ns, int64_t best_ns, const char *why)
{
    printf("  %-20s", name);
    if (step_ns)
        printf("%5.1f%% slower: ", 100 * ((double)step_ns / (double)best_ns - 1));
    printf("%s\n", why);
}

static void print_losses(const dt_layouts *it)
{
    const int64_t best_ns = it->layouts->prediction.step_ns;
    if (it->count > 1 && it->layouts[1].is_indistinguishable)
        printf("~ is within %d%% of the best, which is too close to call. --json has each one's "
               "settings.\n",
               DT_RESOLUTION_PERCENT);
    if (it->count > 1)
        printf("\nWhere the others lose the most:\n");
    for (size_t k = 1; k < it->count; k++) {
        dt_label name;
        (void)snprintf(name.text, sizeof name.text, "#%zu", k + 1);
        print_loss(name.text, it->layouts[k].prediction.step_ns, best_ns,
                   it->layouts[k].loses_because);
    }
    if (it->alternative_count)
        printf("\nWith one change to #1, its other degrees kept, and the rest chosen anew:\n");
    for (const dt_layout_alternative *other = it->alternatives;
         other < it->alternatives + it->alternative_count; other++)
        print_loss(other->change.text, other->fits ? other->layout.step_ns : 0, best_ns,
                   other->loses_because);
}

static void print_settings(const dt_layouts *it, const dt_listed_layout *best)
{
    const dt_layout_space *space = &it->request.space;
    dt_finished_run chosen = {.run = best->run};
    for (dt_choice choice = 0; choice < DT_CHOICE_COUNT; choice++)
        chosen.origins[space->fields[choice] - dt_run_fields] = DT_IMPLIED;
    const dt_run_field *gpus = dt_run_field_find("gpus"),
                       *batch = dt_run_field_find("global_batch");
    if (best == it->on_fewest_gpus)
        chosen.origins[gpus - dt_run_fields] = DT_IMPLIED;
    if (it->described.origins[batch - dt_run_fields] == DT_ASSUMED)
        chosen.origins[batch - dt_run_fields] = DT_IMPLIED;
    printf("\n");
    print_run_flags("#1 as further flags of 'predict':", &chosen);
    if (!space->has_trainer)
        return;
    printf("\n#1 as settings of %s:\n\n", dt_trainer_names[space->trainer]);
    printf("%s", best->settings.text);
    for (uint32_t k = 0; k < best->settings.note_count; k++) {
        printf("%s", k ? "" : "\n");
        print_wrapped(best->settings.notes[k], 0, 0, PAGE_WIDTH);
    }
}

typedef struct {
    char text[128];
} phrase;

/* What the search was held to, besides the choices. */
static phrase label_scope(const dt_layouts *it)
{
    const dt_layout_space *space = &it->request.space;
    const char *limit = dt_options_text(it->options, "memory-limit");
    phrase scope;
    (void)snprintf(
        scope.text, sizeof scope.text, "%s%s%sthat fit%s%.40s", space->has_trainer ? "for " : "",
        space->has_trainer ? dt_trainer_names[space->trainer] : "", space->has_trainer ? " " : "",
        limit ? " the memory limit of " : "", limit ? limit : "");
    return scope;
}

static void print_layouts(const void *result, const cli_arguments *arguments)
{
    (void)arguments;
    const dt_layouts *it = result;
    const dt_training *run = &it->described.run;
    const dt_estimator *estimator = &it->searcher.predictor.estimator;
    print_text(run->name ? run->name : "The model", 0);
    printf(" on %" PRId64 " x ", run->cluster.gpus);
    print_text(estimator->device.id.name, 0);
    printf(" and the network ");
    print_text(estimator->network.id.name, 0);
    printf(", with %" PRId64 " sequence%s of %" PRId64 " tokens in a step.\n", run->global_batch,
           run->global_batch == 1 ? "" : "s", run->seq_len);
    print_run_fields(&it->described, "Assumed", -1);
    if (it->count) {
        printf("\nThe fastest layouts %s, as predicted:\n", label_scope(it).text);
        print_table(it, it->layouts, it->count);
        print_losses(it);
        print_settings(it, it->layouts);
    } else if (it->on_fewest_gpus) {
        printf("\nThere are no layouts %s.\nThe fewest GPUs on which there is one are %" PRId64
               ":\n",
               label_scope(it).text, it->on_fewest_gpus->run.cluster.gpus);
        print_table(it, it->on_fewest_gpus, 1);
        print_settings(it, it->on_fewest_gpus);
    } else {
        printf("\nThere are no layouts %s.\n", label_scope(it).text);
    }
    printf("%s", it->notes.count ? "\n" : "");
    print_notes(&it->notes);
}

static dt_status check_usage(const cli_arguments *arguments, dt_error *err)
{
    const char *texts[DT_RUN_FIELD_COUNT];
    DT_TRY(read_run_texts(arguments, texts, err));
    dt_layout_request request;
    return dt_layout_request_read(texts, arguments->options, &request, err);
}

static dt_status run(const cli_arguments *arguments, dt_error *err)
{
    const char *texts[DT_RUN_FIELD_COUNT];
    DT_TRY(read_run_texts(arguments, texts, err));
    dt_layouts it = {0};
    dt_status status = dt_layouts_make(texts, arguments->options, &it, err);
    if (status == DT_OK)
        status = present(arguments, &it.files, dt_layouts_write, print_layouts, err);
    dt_layouts_free(&it);
    return status;
}

const cli_command layout_command = {
    .name = "layout",
    .operands = "[MODEL|config.json]",
    .max_operands = 1,
    .flags = FLAG_BIT(FLAG_DB) | FLAG_BIT(FLAG_LINKS) | FLAG_BIT(FLAG_EFFORT),
    .own_flags = own_flags,
    .own_flag_count = OWN_COUNT,
    .takes_run_fields = true,
    .summary = "choose the parallelism, microbatch and checkpointing that fit",
    .description =
        "Finds the fastest layouts of a training run that fit in memory, as 'predict' sees\n"
        "them, and prints the best as settings for its trainer. If none fits, it gives the\n"
        "fewest GPUs on which one would.\n"
        "\n"
        "It chooses --microbatch, --recompute, --recompute-layers, and the flags under Layout\n"
        "but --framework and --async-tp. Give any of these to fix it, or a list such as\n"
        "--tp 4,8 to narrow it. The other flags describe the run, as in 'predict'.\n",
    .examples =
        "  dovetail layout llama3-8b --gpus 16 --seq-len 8192 --global-batch 128 --pp 1 --cp 1\n"
        "  dovetail layout llama3-70b --gpus 512 --device H100 --seq-len 8192 "
        "--global-batch 1024 --framework megatron --tp 4,8 --cp 1\n",
    .check_usage = check_usage,
    .run = run,
};
