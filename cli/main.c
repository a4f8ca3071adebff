#include "cli/command.h"
#include "cli/print.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

enum { EXIT_OK, EXIT_BAD_INPUT, EXIT_BAD_USAGE };

static const cli_command *const commands[] = {&schedule_command, &estimate_command, &check_command,
                                              &devices_command};

static void print_help(FILE *stream)
{
    (void)fputs("Usage: dovetail COMMAND [OPTIONS]\n\n"
                "Reorders a training graph so that communication hides behind compute.\n\n"
                "Commands:\n",
                stream);
    for (size_t k = 0; k < DT_COUNT(commands); k++)
        (void)fprintf(stream, "  %-10s%s\n", commands[k]->name, commands[k]->summary);
    (void)fputs("\nExample:\n"
                "  dovetail schedule examples/transformer_fsdp_tp.json.gz --memory-limit +10%\n\n"
                "See 'dovetail COMMAND --help' for more, and 'dovetail --version'.\n"
                "Exit status: 0 success, 1 bad input or an impossible request, 2 bad usage.\n",
                stream);
}

static const cli_command *find_command(const char *name)
{
    for (size_t k = 0; k < DT_COUNT(commands); k++)
        if (strcmp(name, commands[k]->name) == 0)
            return commands[k];
    return NULL;
}

static int run_command(const cli_command *command, int argc, char **argv, dt_error *err)
{
    cli_arguments arguments;
    int exit_status = EXIT_OK;
    dt_status status = parse_arguments(command, argc, argv, &arguments, err);
    if (status != DT_OK) {
        dt_error_append(err, "\nSee 'dovetail %s --help'.", command->name);
        exit_status = status == DT_ERR_INPUT ? EXIT_BAD_USAGE : EXIT_BAD_INPUT;
    } else if (arguments.values[FLAG_HELP]) {
        print_command_help(command);
    } else if (command->run(&arguments, err) != DT_OK) {
        exit_status = EXIT_BAD_INPUT;
    }
    dt_options_free(arguments.options);
    return exit_status;
}

static int run(int argc, char **argv, dt_error *err)
{
    const char *word = argv[1];
    const cli_command *command = find_command(word);
    if (command)
        return run_command(command, argc - 1, argv + 1, err);
    if (strcmp(word, "--version") == 0) {
        printf("dovetail %s\n", dt_version());
        return EXIT_OK;
    }
    if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0) {
        if (argc == 2) {
            print_help(stdout);
            return EXIT_OK;
        }
        word = argv[2];
        command = find_command(word);
    }
    if (!command) {
        (void)DT_BAD_INPUT(err, "unknown command '%s'%s\nSee 'dovetail --help'.", word,
                           word[0] == '-' ? "; options go after the command" : "");
        return EXIT_BAD_USAGE;
    }
    print_command_help(command);
    return EXIT_OK;
}

/* Each stage frees its scratch memory and the next asks for as much again. Handing it back to the
 * kernel in between costs a page fault for every page. */
static void keep_freed_memory(void)
{
#ifdef __GLIBC__
    (void)mallopt(M_MMAP_THRESHOLD, 32 << 20);
    (void)mallopt(M_TRIM_THRESHOLD, 256 << 20);
    (void)mallopt(M_TOP_PAD, 4 << 20);
#endif
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        print_help(stderr);
        return EXIT_BAD_USAGE;
    }
    keep_freed_memory();
    (void)signal(SIGXFSZ, SIG_IGN); /* so that a write fails, and its file is removed */
    dt_error err = {0};
    int exit_status = run(argc, argv, &err);
    if (exit_status == EXIT_OK && (fflush(stdout) != 0 || ferror(stdout))) {
        (void)dt_output_error("standard output", errno, &err);
        exit_status = EXIT_BAD_INPUT;
    }
    if (exit_status != EXIT_OK)
        print_error(&err);
    return exit_status;
}
