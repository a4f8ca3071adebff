/* One table of flags serves both parsing and help. */
#include "cli/command.h"

#include <getopt.h>
#include <stdio.h>
#include <string.h>

enum { FIRST_LONG_CODE = 256, HELP_INDENT = 30 };

static const struct {
    const char *name;
    const char *value; /* NULL if it takes none */
    const char *help;
    char letter;
    bool is_library_option;
} flags[FLAG_COUNT] = {
    [FLAG_COSTS] = {"costs", "auto|given|model",
                    "given: each node's cost_us, or 0; model: estimate\n"
                    "every node; auto (default): estimate those without",
                    0, true},
    [FLAG_DEVICE] = {"device", "NAME|FILE",
                     "the accelerator to estimate for (default: H100);\nsee 'dovetail devices'", 0,
                     true},
    [FLAG_NETWORK] = {"network", "NAME|FILE", "the network (default: the device's usual one)", 0,
                      true},
    [FLAG_MEMORY_LIMIT] = {"memory-limit", "SIZE",
                           "bytes, a size such as 40GiB, or a change to the\n"
                           "input order's peak such as +25% or -5%",
                           0, true},
    [FLAG_EFFORT] = {"effort", "N", "how long to search, from 0 to 10000 (default: 1)", 0, true},
    [FLAG_OUTPUT] = {"output", "PLAN", "write the plan: graph, costs and order in one file", 'o',
                     false},
    [FLAG_ORDER] = {"order", "FILE", "write the order, one node name per line", 0, false},
    [FLAG_TRACE] = {"trace", "FILE", "write the timelines before and after, for Perfetto", 0,
                    false},
    [FLAG_JSON] = {"json", NULL, "print JSON instead of a table", 0, false},
    [FLAG_HELP] = {"help", NULL, "print this help", 'h', false},
};

static bool accepts(const cli_command *command, int flag)
{
    return (command->flags | FLAG_BIT(FLAG_JSON) | FLAG_BIT(FLAG_HELP)) & FLAG_BIT(flag);
}

void print_command_help(const cli_command *command)
{
    printf("Usage: dovetail %s %s%s[OPTIONS]\n\n%s\nOptions:\n", command->name, command->operands,
           *command->operands ? " " : "", command->description);
    for (int flag = 0; flag < FLAG_COUNT; flag++) {
        if (!accepts(command, flag))
            continue;
        int column = flags[flag].letter ? printf("  -%c, ", flags[flag].letter) : printf("  ");
        column += printf("--%s %s", flags[flag].name, flags[flag].value ? flags[flag].value : "");
        for (const char *line = flags[flag].help; *line; column = 0) {
            int length = (int)strcspn(line, "\n");
            printf("%*s%.*s\n", HELP_INDENT - column, "", length, line);
            line += length + (line[length] == '\n');
        }
    }
    printf("\nExamples:\n%s", command->examples);
}

static int flag_of_code(int code)
{
    for (int flag = 0; flag < FLAG_COUNT; flag++)
        if (code == FIRST_LONG_CODE + flag || (code && code == flags[flag].letter))
            return flag;
    return -1;
}

static dt_status refuse_flag(int code, const char *word, dt_error *err)
{
    int flag = flag_of_code(optopt);
    if (flag >= 0 && (code == ':' || optopt >= FIRST_LONG_CODE))
        return DT_BAD_INPUT(err, "--%s %s", flags[flag].name,
                            code == ':' ? "needs a value" : "takes no value");
    if (optopt)
        return DT_BAD_INPUT(err, "unknown option '-%c'", optopt);
    return DT_BAD_INPUT(err, "unknown option '%s'", word);
}

static dt_status read_flags(const cli_command *command, int argc, char **argv,
                            cli_arguments *arguments, dt_error *err)
{
    struct option long_options[FLAG_COUNT + 1] = {0};
    char letters[2 * FLAG_COUNT + 2] = ":";
    size_t option_count = 0;
    size_t letter_count = 1;
    for (int flag = 0; flag < FLAG_COUNT; flag++) {
        if (!accepts(command, flag))
            continue;
        long_options[option_count++] =
            (struct option){flags[flag].name, flags[flag].value ? required_argument : no_argument,
                            NULL, FIRST_LONG_CODE + flag};
        if (flags[flag].letter)
            letters[letter_count++] = flags[flag].letter;
        if (flags[flag].letter && flags[flag].value)
            letters[letter_count++] = ':';
    }
    for (int code; (code = getopt_long(argc, argv, letters, long_options, NULL)) != -1;) {
        int flag = flag_of_code(code);
        if (flag < 0)
            return refuse_flag(code, argv[optind - 1], err);
        arguments->values[flag] = flags[flag].value ? optarg : "";
    }
    arguments->operands = argv + optind;
    arguments->operand_count = argc - optind;
    return DT_OK;
}

static dt_status take_value(int flag, const char *value, dt_options *options, dt_error *err)
{
    if (flags[flag].is_library_option)
        return dt_options_set(options, flags[flag].name, value, err);
    /* The rest name outputs. "-o --json" has lost its file, and should not create one. */
    if (value[0] == '\0' || value[0] == '-')
        return DT_BAD_INPUT(err, "--%s needs a file's name, not '%s'%s", flags[flag].name, value,
                            strcmp(value, "-") == 0 ? "; standard output is /dev/stdout" : "");
    return DT_OK;
}

dt_status parse_arguments(const cli_command *command, int argc, char **argv,
                          cli_arguments *arguments, dt_error *err)
{
    *arguments = (cli_arguments){0};
    DT_TRY(read_flags(command, argc, argv, arguments, err));
    if (arguments->values[FLAG_HELP])
        return DT_OK;
    if (arguments->operand_count < command->min_operands)
        return DT_BAD_INPUT(err, "expected %s", command->operands);
    if (arguments->operand_count > command->max_operands)
        return DT_BAD_INPUT(err, "unexpected argument '%s'",
                            arguments->operands[command->max_operands]);
    DT_TRY(dt_options_new(&arguments->options, err));
    for (int flag = 0; flag < FLAG_COUNT; flag++)
        if (arguments->values[flag] && flags[flag].value)
            DT_TRY(take_value(flag, arguments->values[flag], arguments->options, err));
    return DT_OK;
}
