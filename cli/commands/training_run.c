#include "cli/commands/training_run.h"

#include "cli/print.h"

#include <string.h>

enum { TITLE_WIDTH = 9 };

dt_status read_run_texts(const cli_arguments *arguments, const char *texts[DT_RUN_FIELD_COUNT],
                         dt_error *err)
{
    if (arguments->operand_count && arguments->fields[0])
        return DT_BAD_INPUT(err, "unexpected argument '%s', since --model names the model",
                            arguments->operands[0]);
    for (size_t k = 0; k < DT_RUN_FIELD_COUNT; k++) {
        texts[k] =
            k == 0 && arguments->operand_count ? arguments->operands[0] : arguments->fields[k];
        if (texts[k] && !*texts[k])
            return DT_BAD_INPUT(err, "--%s needs a value", dt_run_fields[k].flag);
    }
    return DT_OK;
}

/* Whether to print a field under its group. The absence of a feature goes without saying, and the
 * first lines have the names. */
static bool is_worth_printing(const dt_run_field *field, dt_field_origin origin, const char *text)
{
    if (origin == DT_ASSUMED || field == dt_run_fields)
        return false;
    bool is_absent = strcmp(text, "false") == 0 || strcmp(text, "0") == 0 ||
                     (field->group == DT_OF_LAYOUT && strcmp(text, "1") == 0);
    return origin == DT_SAID || !is_absent;
}

void print_run_fields(const dt_finished_run *it, const char *title, int group)
{
    int column = 0;
    for (size_t k = 0; k < DT_RUN_FIELD_COUNT; k++) {
        const dt_run_field *field = &dt_run_fields[k];
        dt_label buffer;
        const char *text = dt_run_field_text(field, &it->run, &buffer);
        if (!text || !dt_run_field_applies(field, &it->run))
            continue;
        if (group < 0
                ? it->origins[k] != DT_ASSUMED
                : (int)field->group != group || !is_worth_printing(field, it->origins[k], text))
            continue;
        bool is_bare = field->kind == DT_TAKES_SWITCH && strcmp(text, "true") == 0;
        int width = (int)strlen(field->flag) + (is_bare ? 0 : 1 + widen_for(0, text));
        if (column == 0)
            column = printf("%-*s", TITLE_WIDTH, title);
        else if (column + width + 3 > PAGE_WIDTH)
            column = printf(",\n%*s", TITLE_WIDTH, "") - 2;
        else
            column += printf(", ");
        printf("%s%s", field->flag, is_bare ? "" : " ");
        print_text(is_bare ? "" : text, 0);
        column += width;
    }
    printf("%s", column ? "\n" : "");
}

/* With one data-parallel rank, these still decide how the weights are held. */
static bool changes_prediction(const dt_run_field *field, const dt_training *run)
{
    return dt_run_field_applies(field, run) || field->offset == offsetof(dt_training, zero) ||
           (field->kind == DT_TAKES_SWITCH && dt_run_field_number(field, run));
}

void print_run_flags(const char *title, const dt_finished_run *it)
{
    printf("%s\n", title);
    int column = printf(" ");
    for (size_t k = 0; k < DT_RUN_FIELD_COUNT; k++) {
        const dt_run_field *field = &dt_run_fields[k];
        dt_label buffer;
        const char *text = dt_run_field_text(field, &it->run, &buffer);
        if (it->origins[k] == DT_NOT_SAID || !text || !changes_prediction(field, &it->run))
            continue;
        if (column + (int)(strlen(field->flag) + strlen(text) + sizeof " --  \\") > PAGE_WIDTH)
            column = printf(" \\\n ") - (int)strlen(" \\\n");
        column += printf(" --%s %s", field->flag, text);
    }
    printf("\n");
}
