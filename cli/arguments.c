/* One table of flags serves both parsing and help. */
#include "cli/command.h"
#include "cli/launch.h"
#include "cli/print.h"
#include "core/training/draft.h"

#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_LONG_CODE = 256, HELP_INDENT = 30, HELP_WIDTH = 96 };
enum { MAX_FLAGS = DT_RUN_FIELD_COUNT + MAX_OWN_FLAGS + FLAG_COUNT };

static const cli_flag_row shared_flags[FLAG_COUNT] = {
    [FLAG_COSTS] = {"costs", "auto|given|model",
                    "given: each node's cost_us, or 0; model: estimate\n"
                    "every node; auto (default): estimate those without",
                    0, FLAG_IS_OPTION},
    [FLAG_DEVICE] = {"device", "NAME|FILE",
                     "the accelerator to estimate for (default: the\n"
                     "database's only one, else H100); see 'dovetail devices'",
                     0, FLAG_IS_OPTION},
    [FLAG_SUSTAINED] = {"sustained", NULL,
                        "estimate for a device at its power limit, as in\n"
                        "training (default: for an idle one)",
                        0, FLAG_IS_OPTION},
    [FLAG_NETWORK] = {"network", "NAME|FILE",
                      "the network, or a system in the database\n(default: the device's usual one)",
                      0, FLAG_IS_OPTION},
    [FLAG_DB] = {"db", "FILE|none",
                 "the cost database (default: $DOVETAIL_DB, else\n"
                 "~/.local/share/dovetail/costs.db)",
                 0, FLAG_IS_PATH_OPTION},
    [FLAG_REQUIRE_MEASURED] = {"require-measured", NULL,
                               "use only measurements, or list those that are missing", 0,
                               FLAG_IS_OPTION},
    [FLAG_ALIGN] = {"align", "median|max",
                    "the compute cost to take where ranks differ\n(default: median)", 0,
                    FLAG_IS_OPTION},
    [FLAG_KERNELS] = {"kernels", "any|pytorch",
                      "pytorch: leave out the times of dovetail's own kernels,\n"
                      "and fill a device's gaps from the H100 (default: any)",
                      0, FLAG_IS_OPTION},
    [FLAG_FUSION] = {"fusion", "true|false",
                     "whether a compiler fuses elementwise work, as\n"
                     "torch.compile does (default: what the graph says)",
                     0, FLAG_IS_OPTION},
    [FLAG_LINKS] = {"links", "MODE",
                    "shared: groups on one link slow each other; separate:\n"
                    "they do not; auto (default): shared if estimated",
                    0, FLAG_IS_OPTION},
    [FLAG_OVERLAP_SLOWDOWN] = {"overlap-slowdown", "FACTOR",
                               "how much longer compute takes beside a collective\n"
                               "(default: auto, what the database shows, else 1)",
                               0, FLAG_IS_OPTION},
    [FLAG_MEMORY_LIMIT] = {"memory-limit", "SIZE",
                           "bytes, a size such as 40GiB, or a change to the\n"
                           "input order's peak such as +25% or -5%",
                           0, FLAG_IS_OPTION},
    [FLAG_EFFORT] = {"effort", "N", "how long to search, 0 to 10000, or quick (default: 1)", 0,
                     FLAG_IS_OPTION},
    [FLAG_OUTPUT] = {"output", "PLAN", "write the plan: graph, costs and order in one file", 'o',
                     FLAG_IS_PATH_OPTION},
    [FLAG_ORDER] = {"order", "FILE", "write the order, one node name per line", 0, FLAG_IS_PATH},
    [FLAG_TRACE] = {"trace", "FILE", "write the timelines before and after, for Perfetto", 0,
                    FLAG_IS_PATH_OPTION},
    [FLAG_BUCKET] = {"bucket", NULL, "also merge collectives, where that shortens the step", 0,
                     FLAG_IS_OPTION},
    [FLAG_GRAPH] = {"graph", "FILE", "write the graph that the order is of, with its costs", 0,
                    FLAG_IS_PATH},
    [FLAG_CSV] = {"csv", NULL, "print CSV instead of a table", 0, FLAG_IS_TEXT},
    [FLAG_JSON] = {"json", NULL, "print JSON instead of a table", 0, FLAG_IS_TEXT},
    [FLAG_HELP] = {"help", NULL, "print this help", 'h', FLAG_IS_TEXT},
};

const char *const field_group_titles[FIELD_GROUP_COUNT] = {[DT_OF_MODEL] = "Model",
                                                           [DT_OF_CLUSTER] = "Cluster",
                                                           [DT_OF_LAYOUT] = "Layout",
                                                           [DT_OF_STEP] = "Step"};

/* The flags that one command accepts, and where their values go. The first `field_count` are a
 * run's fields, and then come its own. */
typedef struct {
    cli_flag_row rows[MAX_FLAGS];
    const char **values[MAX_FLAGS];
    int count, field_count;
} flag_list;

static void list_flags(const cli_command *command, cli_arguments *arguments, flag_list *list)
{
    static const char *const field_values[] = {
        [DT_TAKES_WHOLE] = "N",   [DT_TAKES_REAL] = "X",     [DT_TAKES_SWITCH] = "[0|1]",
        [DT_TAKES_WORD] = "WORD", [DT_TAKES_DTYPE] = "TYPE", [DT_TAKES_TEXT] = "NAME"};
    list->field_count = command->takes_run_fields ? DT_RUN_FIELD_COUNT : 0;
    for (list->count = 0; list->count < list->field_count; list->count++) {
        const dt_run_field *field = &dt_run_fields[list->count];
        list->rows[list->count] =
            (cli_flag_row){field->flag, field_values[field->kind], field->help, 0, FLAG_IS_TEXT};
        list->values[list->count] = &arguments->fields[list->count];
    }
    for (int k = 0; k < command->own_flag_count; k++) {
        list->rows[list->count] = command->own_flags[k];
        list->values[list->count++] = &arguments->own[k];
    }
    for (int flag = 0; flag < FLAG_COUNT; flag++) {
        if ((command->flags | FLAG_BIT(FLAG_JSON) | FLAG_BIT(FLAG_HELP)) & FLAG_BIT(flag)) {
            list->rows[list->count] = shared_flags[flag];
            list->values[list->count++] = &arguments->values[flag];
        }
    }
}

/* `words` are the values that it may have, or NULL. */
static void print_flag_help(const cli_flag_row *flag, const char *const *words)
{
    char help[1024];
    size_t length = (size_t)snprintf(help, sizeof help, "%s", flag->help);
    for (size_t k = 0; words && words[k] && length < sizeof help; k++)
        length += (size_t)snprintf(help + length, sizeof help - length, "%s%s", k ? " | " : "\n",
                                   words[k]);
    int column = flag->letter ? printf("  -%c, ", flag->letter) : printf("  ");
    column += printf("--%s %s", flag->name, flag->value ? flag->value : "");
    print_wrapped(help, column, HELP_INDENT, HELP_WIDTH);
}

void print_command_help(const cli_command *command)
{
    printf("Usage: dovetail %s %s%s[OPTIONS]\n\n%s", command->name, command->operands,
           *command->operands ? " " : "", command->description);
    cli_arguments unused;
    flag_list list;
    list_flags(command, &unused, &list);
    for (int k = 0; k < list.field_count; k++) {
        if (k == 0 || dt_run_fields[k].group != dt_run_fields[k - 1].group)
            printf("\n%s:\n", field_group_titles[dt_run_fields[k].group]);
        print_flag_help(&list.rows[k], dt_run_fields[k].words);
    }
    printf("\nOptions:\n");
    for (int k = list.field_count; k < list.count; k++)
        print_flag_help(&list.rows[k], NULL);
    printf("\nExamples:\n%s", command->examples);
}

static int flag_of_code(const flag_list *list, int code)
{
    for (int k = 0; k < list->count; k++)
        if (code == FIRST_LONG_CODE + k || (code && code == list->rows[k].letter))
            return k;
    return -1;
}

static dt_status refuse_flag(const flag_list *list, int code, const char *word, dt_error *err)
{
    int flag = flag_of_code(list, optopt);
    if (flag >= 0 && (code == ':' || optopt >= FIRST_LONG_CODE))
        return DT_BAD_INPUT(err, "--%s %s", list->rows[flag].name,
                            code == ':' ? "needs a value" : "takes no value");
    if (optopt)
        return DT_BAD_INPUT(err, "unknown option '-%c'", optopt);
    dt_status status = DT_BAD_INPUT(err, "unknown option '%s'", word);
    char name[64];
    word += strspn(word, "-");
    (void)snprintf(name, sizeof name, "%.*s", (int)strcspn(word, "="), word);
    const char *meant = list->field_count ? dt_run_field_meant(name) : NULL;
    if (meant)
        dt_error_append(err, "; did you mean --%s?", dt_run_field_find(meant)->flag);
    /* What `import` calls a system, `predict` calls a cluster. */
    const char *twin = strcmp(name, "system") == 0    ? "cluster"
                       : strcmp(name, "cluster") == 0 ? "system"
                                                      : "";
    for (int k = 0; k < list->count; k++)
        if (strcmp(list->rows[k].name, twin) == 0)
            dt_error_append(err, "; did you mean --%s?", twin);
    return status;
}

static bool is_switch(const flag_list *list, int flag)
{
    return flag < list->field_count && dt_run_fields[flag].kind == DT_TAKES_SWITCH;
}

/* A run's switch stands alone, as in Megatron, or takes the value that its column would have. */
static const char *take_switch(const dt_run_field *field, int argc, char **argv)
{
    if (optarg)
        return optarg;
    const char *next = optind < argc ? argv[optind] : "";
    bool has_value = *next && (!next[strspn(next, "0123456789")] ||
                               dt_draft_set(&(dt_draft){0}, field->name, next, NULL) == DT_OK);
    return has_value ? argv[optind++] : "true";
}

static dt_status extend_list(dt_options *options, const char *name, const char *value,
                             dt_error *err)
{
    const char *earlier = dt_options_text(options, name);
    if (!earlier)
        return dt_options_set(options, name, value, err);
    const size_t size = strlen(earlier) + strlen(value) + sizeof ",";
    char *joined = malloc(size);
    if (!joined)
        return DT_NO_MEMORY(err);
    (void)snprintf(joined, size, "%s,%s", earlier, value);
    const dt_status status = dt_options_set(options, name, joined, err);
    free(joined);
    return status;
}

static dt_status read_flags(const flag_list *list, int argc, char **argv, dt_options *options,
                            dt_error *err)
{
    struct option long_options[MAX_FLAGS + DT_RUN_FIELD_COUNT + 1] = {0};
    char letters[2 * MAX_FLAGS + 2] = ":";
    size_t letter_count = 1;
    for (int k = 0; k < list->count; k++) {
        const cli_flag_row *flag = &list->rows[k];
        int argument = flag->value ? required_argument : no_argument;
        long_options[k] =
            (struct option){flag->name, is_switch(list, k) ? optional_argument : argument, NULL,
                            FIRST_LONG_CODE + k};
        if (flag->letter)
            letters[letter_count++] = flag->letter;
        if (flag->letter && flag->value)
            letters[letter_count++] = ':';
    }
    /* A field may also be spelt as its column is, with underscores. */
    for (int k = 0; k < list->field_count; k++) {
        long_options[list->count + k] = long_options[k];
        long_options[list->count + k].name = dt_run_fields[k].name;
    }
    for (int code; (code = getopt_long(argc, argv, letters, long_options, NULL)) != -1;) {
        int flag = flag_of_code(list, code);
        if (flag < 0)
            return refuse_flag(list, code, argv[optind - 1], err);
        if (list->rows[flag].use == FLAG_IS_LIST)
            DT_TRY(extend_list(options, list->rows[flag].name, optarg, err));
        if (is_switch(list, flag))
            *list->values[flag] = take_switch(&dt_run_fields[flag], argc, argv);
        else
            *list->values[flag] = list->rows[flag].value ? optarg : "";
    }
    return DT_OK;
}

static dt_status take_value(const cli_flag_row *flag, const char *value, dt_options *options,
                            dt_error *err)
{
    /* In "-o --json" the file's name was forgotten. It must not create a file named "--json". */
    bool is_path = flag->use == FLAG_IS_PATH || flag->use == FLAG_IS_PATH_OPTION;
    if (is_path && (value[0] == '\0' || value[0] == '-'))
        return DT_BAD_INPUT(err, "--%s needs a file's name, not '%s'%s", flag->name, value,
                            strcmp(value, "-") == 0 ? "; standard output is /dev/stdout" : "");
    if (flag->use == FLAG_IS_OPTION || flag->use == FLAG_IS_PATH_OPTION ||
        (flag->use == FLAG_IS_FILTER && *value))
        return dt_options_set(options, flag->name, flag->value ? value : "true", err);
    return DT_OK;
}

/* The library reads no environment variables: they could differ between the ranks of a job. */
static dt_status set_default_database(dt_options *options, dt_error *err)
{
    const char *named = read_variable("DOVETAIL_DB");
    if (named)
        return dt_options_set(options, "default-db", named, err);
    const char *data = read_variable("XDG_DATA_HOME");
    const char *folder = data ? data : read_variable("HOME");
    char path[PATH_MAX];
    if (!folder || snprintf(path, sizeof path, "%s%s/dovetail/costs.db", folder,
                            data ? "" : "/.local/share") >= (int)sizeof path)
        return DT_OK;
    return dt_options_set(options, "default-db", path, err);
}

dt_status parse_arguments(const cli_command *command, int argc, char **argv,
                          cli_arguments *arguments, dt_error *err)
{
    *arguments = (cli_arguments){.command = command};
    flag_list list;
    list_flags(command, arguments, &list);
    DT_TRY(dt_options_new(&arguments->options, err));
    DT_TRY(read_flags(&list, argc, argv, arguments->options, err));
    arguments->operands = argv + optind;
    arguments->operand_count = argc - optind;
    if (arguments->values[FLAG_HELP])
        return DT_OK;
    if (arguments->operand_count < command->min_operands)
        return DT_BAD_INPUT(err, "expected %s", command->operands);
    if (arguments->operand_count > command->max_operands)
        return DT_BAD_INPUT(err, "unexpected argument '%s'",
                            arguments->operands[command->max_operands]);
    if (arguments->values[FLAG_CSV] && arguments->values[FLAG_JSON])
        return DT_BAD_INPUT(err, "--csv and --json do not go together");
    if (command->flags & FLAG_BIT(FLAG_DB))
        DT_TRY(set_default_database(arguments->options, err));
    for (int k = 0; k < list.count; k++)
        if (*list.values[k])
            DT_TRY(take_value(&list.rows[k], *list.values[k], arguments->options, err));
    return command->check_usage ? command->check_usage(arguments, err) : DT_OK;
}
