/* What a command is, and what it is handed. */
#ifndef DT_CLI_COMMAND_H
#define DT_CLI_COMMAND_H

#include "core/options.h"

typedef enum {
    FLAG_COSTS,
    FLAG_DEVICE,
    FLAG_NETWORK,
    FLAG_MEMORY_LIMIT,
    FLAG_EFFORT,
    FLAG_OUTPUT,
    FLAG_ORDER,
    FLAG_TRACE,
    FLAG_JSON,
    FLAG_HELP,
    FLAG_COUNT
} cli_flag;

#define FLAG_BIT(flag) (1U << (flag))
#define COST_FLAGS (FLAG_BIT(FLAG_COSTS) | FLAG_BIT(FLAG_DEVICE) | FLAG_BIT(FLAG_NETWORK))

typedef struct {
    const char *values[FLAG_COUNT]; /* NULL if not given; "" for a flag without a value */
    dt_options *options;            /* the flags that the library reads */
    char **operands;
    int operand_count;
} cli_arguments;

typedef struct {
    const char *name;
    const char *operands; /* as the usage line shows them */
    int min_operands, max_operands;
    unsigned flags; /* besides --json and --help */
    const char *summary;
    const char *description;
    const char *examples;
    dt_status (*run)(const cli_arguments *arguments, dt_error *err);
} cli_command;

extern const cli_command schedule_command, estimate_command, check_command, devices_command;

/* `argv[0]` is the command's name. DT_ERR_INPUT means bad usage. With --help the rest is not
 * checked. Free `arguments->options` whatever the status. */
dt_status parse_arguments(const cli_command *command, int argc, char **argv,
                          cli_arguments *arguments, dt_error *err);
void print_command_help(const cli_command *command);

#endif
