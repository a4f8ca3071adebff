#define _DEFAULT_SOURCE /* NOLINT: for sbrk() and madvise() */
#include "cli/command.h"
#include "cli/print.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#ifdef __GLIBC__
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

enum { EXIT_OK, EXIT_BAD_INPUT, EXIT_BAD_USAGE, EXIT_FIRST_DETAILED = 10 };

static const cli_command *const commands[] = {
    &explain_command,       &predict_command,   &layout_command,      &schedule_command,
    &estimate_command,      &check_command,     &pipeline_command,    &split_command,
    &multiplex_command,     &plan_command,      &report_command,      &run_plan_command,
    &profile_command,       &devices_command,   &import_command,      &costs_runs_command,
    &costs_top_command,     &costs_get_command, &costs_diff_command,  &costs_stragglers_command,
    &costs_predict_command, &costs_sql_command, &costs_merge_command, &costs_forget_command,
};

/* What follows `word` in a command's name: "" for the whole name, NULL if it starts otherwise. */
static const char *after_word(const cli_command *command, const char *word)
{
    size_t length = strlen(word);
    if (strncmp(command->name, word, length) != 0)
        return NULL;
    const char *rest = command->name + length;
    return *rest == ' ' ? rest + 1 : *rest ? NULL : rest;
}

/* With `family`, only the commands whose names start with that word. */
static void print_help(const char *family, FILE *stream)
{
    (void)fprintf(stream, "Usage: dovetail %s%sCOMMAND [OPTIONS]\n\n%sCommands:\n",
                  family ? family : "", family ? " " : "",
                  family ? ""
                         : "Schedules training so that communication hides behind compute.\n\n");
    for (size_t k = 0; k < DT_COUNT(commands); k++) {
        const char *name = family ? after_word(commands[k], family) : commands[k]->name;
        if (name)
            (void)fprintf(stream, "  %-18s%s\n", name, commands[k]->summary);
    }
    if (family) {
        (void)fprintf(stream, "\nSee 'dovetail %s COMMAND --help' for more.\n", family);
        return;
    }
    (void)fputs("\nExample:\n"
                "  dovetail schedule examples/transformer_fsdp_tp.json.gz --memory-limit +10%\n\n"
                "See 'dovetail COMMAND --help' for more, and 'dovetail --version'.\n"
                "Exit status: 0 success, 1 bad input or an impossible request, 2 bad usage.\n",
                stream);
}

/* `words` ends with NULL. `*is_family` says whether the first word needs a second. */
static const cli_command *find_command(char **words, bool *is_family)
{
    *is_family = false;
    for (size_t k = 0; k < DT_COUNT(commands); k++) {
        const char *rest = after_word(commands[k], words[0]);
        *is_family |= rest && *rest;
        if (rest && (!*rest || (words[1] && strcmp(rest, words[1]) == 0)))
            return commands[k];
    }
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

static bool asks_for_help(const char *word)
{
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0;
}

static int run(int argc, char **argv, dt_error *err)
{
    if (strcmp(argv[1], "--version") == 0) {
        printf("dovetail %s\n", dt_version());
        return EXIT_OK;
    }
    bool wants_help = asks_for_help(argv[1]);
    char **words = argv + 1 + wants_help;
    if (!words[0]) {
        print_help(NULL, stdout);
        return EXIT_OK;
    }
    bool is_family = false;
    const cli_command *command = find_command(words, &is_family);
    if (command && !wants_help)
        return run_command(command, argc - 1 - is_family, words + is_family, err);
    if (command) {
        print_command_help(command);
        return EXIT_OK;
    }
    if (is_family && (words[1] ? asks_for_help(words[1]) : wants_help)) {
        print_help(words[0], stdout);
        return EXIT_OK;
    }
    if (is_family && !words[1]) {
        print_help(words[0], stderr);
        (void)DT_BAD_INPUT(err, "'%s' needs one of these commands", words[0]);
        return EXIT_BAD_USAGE;
    }
    const char *word = words[is_family];
    (void)DT_BAD_INPUT(err, "unknown command '%s'%s\nSee 'dovetail %s%s--help'.", word,
                       word[0] == '-' ? "; options go after the command" : "",
                       is_family ? words[0] : "", is_family ? " " : "");
    return EXIT_BAD_USAGE;
}

/* Taking memory a small page at a time is a tenth of the time to schedule a graph, so the start of
 * the heap is asked for in huge pages. The kernel may decline. */
static void start_heap_in_huge_pages(void)
{
#if defined __GLIBC__ && defined MADV_HUGEPAGE
    enum { HUGE_PAGE_BYTES = 2 << 20, LEAD_BYTES = 64 << 10, STRETCH_BYTES = 16 << 20 };
    /* malloc() writes to the heap's first page at once, so the first huge one comes behind that. */
    (void)sbrk((intptr_t)(-((uintptr_t)sbrk(0) + LEAD_BYTES) % HUGE_PAGE_BYTES));
    char *start = (char *)sbrk(0) + LEAD_BYTES;
    void *volatile stretch = malloc(STRETCH_BYTES);
    if ((char *)sbrk(0) > start)
        (void)madvise(start, (size_t)((char *)sbrk(0) - start), MADV_HUGEPAGE);
    free(stretch);
#endif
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

/* The Python package asks for the dt_status, to choose an exception. Programs that this one starts
 * are not to inherit the request. */
static bool take_request_for_status(void)
{
    static const char name[] = "DOVETAIL_DETAILED_EXIT";
    return getenv(name) && unsetenv(name) == 0;
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        print_help(NULL, stderr);
        return EXIT_BAD_USAGE;
    }
    keep_freed_memory();
    start_heap_in_huge_pages();
    (void)signal(SIGXFSZ, SIG_IGN); /* so that a write fails, and its file is removed */
    bool tells_status = take_request_for_status();
    dt_error err = {0};
    int exit_status = run(argc, argv, &err);
    if (exit_status == EXIT_OK && (fflush(stdout) != 0 || ferror(stdout))) {
        (void)dt_output_error("standard output", errno, &err);
        exit_status = EXIT_BAD_INPUT;
    }
    if (exit_status != EXIT_OK)
        print_error(&err);
    if (exit_status != EXIT_OK && tells_status)
        return EXIT_FIRST_DETAILED + (int)err.status;
    return exit_status;
}
