/* cli/ is the `dovetail` program. It turns arguments into calls of api/, and prints the results. It
 * also does what a library must not: read the environment, catch signals and start processes.
 *
 * main.c lists the commands and runs one. Each is a cli_command in commands/ or report/, whose
 * table of flags arguments.c uses both to parse and to print help. print.h and table.h format the
 * output, files.c saves output files, and launch.h starts the ranks of a run. */
#ifndef DT_CLI_COMMAND_H
#define DT_CLI_COMMAND_H

#include "api/api.h"
#include "core/training/fields.h"

typedef enum {
    FLAG_COSTS,
    FLAG_DEVICE,
    FLAG_SUSTAINED,
    FLAG_NETWORK,
    FLAG_DB,
    FLAG_REQUIRE_MEASURED,
    FLAG_ALIGN,
    FLAG_KERNELS,
    FLAG_FUSION,
    FLAG_LINKS,
    FLAG_OVERLAP_SLOWDOWN,
    FLAG_MEMORY_LIMIT,
    FLAG_EFFORT,
    FLAG_OUTPUT,
    FLAG_ORDER,
    FLAG_TRACE,
    FLAG_BUCKET,
    FLAG_GRAPH,
    FLAG_CSV,
    FLAG_JSON,
    FLAG_HELP,
    FLAG_COUNT
} cli_flag;

#define FLAG_BIT(flag) (1U << (flag))
#define COST_FLAGS                                                                                 \
    (FLAG_BIT(FLAG_COSTS) | FLAG_BIT(FLAG_DEVICE) | FLAG_BIT(FLAG_NETWORK) | FLAG_BIT(FLAG_DB) |   \
     FLAG_BIT(FLAG_REQUIRE_MEASURED) | FLAG_BIT(FLAG_ALIGN) | FLAG_BIT(FLAG_KERNELS) |             \
     FLAG_BIT(FLAG_SUSTAINED))
#define CONTENTION_FLAGS (FLAG_BIT(FLAG_LINKS) | FLAG_BIT(FLAG_OVERLAP_SLOWDOWN))

enum { MAX_OWN_FLAGS = 24 };

typedef enum {
    FLAG_IS_TEXT,       /* the command reads it */
    FLAG_IS_OPTION,     /* passed to dt_options_set(); as "true" if it takes no value */
    FLAG_IS_FILTER,     /* likewise, but an empty value stands for no filter */
    FLAG_IS_LIST,       /* likewise, but it may be repeated: its values are joined by commas */
    FLAG_IS_PATH,       /* the command reads it, and it must look like a file's name */
    FLAG_IS_PATH_OPTION /* such a name, passed to dt_options_set() */
} cli_flag_use;

typedef struct {
    const char *name;
    const char *value; /* as the help shows it; NULL if it takes none */
    const char *help;
    char letter;
    cli_flag_use use;
} cli_flag_row;

typedef struct {
    const struct cli_command *command;
    const char *values[FLAG_COUNT];         /* NULL if not given; "" for a flag without a value */
    const char *own[MAX_OWN_FLAGS];         /* likewise, numbered as the command's `own_flags` */
    const char *fields[DT_RUN_FIELD_COUNT]; /* numbered as dt_run_fields; NULL if not given */
    dt_options *options; /* the flags that the library reads, and the default database */
    char **operands;
    int operand_count;
} cli_arguments;

typedef struct cli_command {
    const char *name;     /* "costs top" for a subcommand */
    const char *operands; /* as the usage line shows them */
    int min_operands, max_operands;
    unsigned flags; /* of the shared ones, besides --json and --help */
    const cli_flag_row *own_flags;
    int own_flag_count;
    bool takes_run_fields; /* each field of a training run is a flag */
    const char *summary;
    const char *description;
    const char *examples;
    /* Optional. Refuses flags that are malformed or do not go together, as bad usage. */
    dt_status (*check_usage)(const cli_arguments *arguments, dt_error *err);
    dt_status (*run)(const cli_arguments *arguments, dt_error *err);
} cli_command;

extern const cli_command schedule_command, estimate_command, check_command, devices_command,
    pipeline_command, import_command, costs_runs_command, costs_top_command, costs_get_command,
    costs_diff_command, costs_stragglers_command, costs_predict_command, costs_sql_command,
    costs_merge_command, costs_forget_command;
extern const cli_command run_plan_command, profile_command, report_command, explain_command;
extern const cli_command split_command, multiplex_command, plan_command, predict_command,
    layout_command;

/* `argv[0]` is the command's name. DT_ERR_INPUT means bad usage. With --help the rest is not
 * checked. Free `arguments->options` whatever the status. */
dt_status parse_arguments(const cli_command *command, int argc, char **argv,
                          cli_arguments *arguments, dt_error *err);
void print_command_help(const cli_command *command);

enum { FIELD_GROUP_COUNT = DT_OF_STEP + 1 };
extern const char *const field_group_titles[FIELD_GROUP_COUNT];

/* The operands as the library takes a list of paths. */
static inline dt_paths operand_paths(const cli_arguments *arguments)
{
    return (dt_paths){(const char *const *)arguments->operands, (size_t)arguments->operand_count};
}

dt_status save_files(dt_files *files, dt_error *err);
/* Saves the files, and then prints their result: with `write` for --json, else with `print`. */
typedef void result_printer(const void *result, const cli_arguments *arguments);
dt_status present(const cli_arguments *arguments, dt_files *files, dt_result_writer *write,
                  result_printer *print, dt_error *err);

#endif
