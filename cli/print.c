#include "cli/print.h"

#include "core/io/text.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAX_COLUMN_WIDTH = 56 };

static int text_width(const char *text)
{
    int width = 0;
    for (; *text; text++)
        width += ((unsigned char)*text & 0xC0) != 0x80;
    return width;
}

static void put_safely(const char *bytes, bool keeps_lines, FILE *stream)
{
    char *text = strdup(bytes);
    if (text)
        (void)dt_make_utf8(text, strlen(text));
    for (const char *at = text ? text : "out of memory"; *at; at++) {
        const size_t control = keeps_lines && *at == '\n' ? 0 : dt_control_length(at, 2);
        (void)putc(control ? '?' : *at, stream);
        at += control > 1;
    }
    free(text);
}

void print_text(const char *text, int width)
{
    put_safely(text, false, stdout);
    printf("%*s", (int)dt_max(0, width - text_width(text)), "");
}

int widen_for(int width, const char *text)
{
    return (int)dt_max(width, dt_min(text_width(text), MAX_COLUMN_WIDTH));
}

void print_wrapped(const char *text, int column, int indent, int width)
{
    for (; *text; column = 0) {
        int length = (int)strcspn(text, "\n");
        for (int end = width - indent; length > width - indent && end > 0; end--)
            if (text[end] == ' ')
                length = end;
        printf("%*s%.*s\n", (int)dt_max(indent - column, column > 0), "", length, text);
        text += length + (text[length] != '\0');
    }
}

void print_notes(const dt_notes *notes)
{
    for (int k = 0; k < notes->count; k++) {
        printf("Note: ");
        print_text(notes->texts[k], 0);
        printf("\n");
    }
}

void print_error(const dt_error *err)
{
    (void)fputs("dovetail: ", stderr);
    put_safely(err->message, true, stderr);
    (void)fputs("\n", stderr);
}

static void print_count(uint32_t count, const char *origin, const char **separator)
{
    if (count == 0)
        return;
    printf("%s%" PRIu32 " %s", *separator, count, origin);
    *separator = ", ";
}

void print_cost_origin(const dt_costs *costs)
{
    const char *separator = "";
    printf("Costs: ");
    if (costs->given_count || !dt_costs_estimated_count(costs)) {
        printf("%" PRIu32 " given", costs->given_count);
        separator = ", ";
    }
    print_count(costs->measured_count, "measured", &separator);
    print_count(costs->fitted_count, "fitted", &separator);
    print_count(costs->modelled_count, "modelled", &separator);
    if (dt_costs_estimated_count(costs)) {
        printf(" for ");
        print_text(costs->device_name, 0);
        printf(" on ");
        print_text(costs->network_name, 0);
    }
    print_count(costs->missing_count, "missing", &separator);
    printf(".");
}

static double share_of(const int64_t *by_origin_ns, dt_origin origin)
{
    int64_t total_ns = 0;
    for (int k = 0; k < DT_ORIGIN_COUNT; k++)
        total_ns += by_origin_ns[k];
    return total_ns > 0 ? (double)by_origin_ns[origin] / (double)total_ns : 0;
}

void print_shares(const dt_costs *costs, const int64_t *by_origin_ns, const char *whole)
{
    if (costs->measured_count || costs->fitted_count)
        printf("Of %s, %.1f%% is measured and %.1f%% fitted to measurements.\n", whole,
               100 * share_of(by_origin_ns, DT_ORIGIN_MEASURED),
               100 * share_of(by_origin_ns, DT_ORIGIN_FITTED));
}

void write_shares(const int64_t *by_origin_ns, dt_writer *writer)
{
    dt_write_double(writer, "measured_share", share_of(by_origin_ns, DT_ORIGIN_MEASURED));
    dt_write_double(writer, "fitted_share", share_of(by_origin_ns, DT_ORIGIN_FITTED));
}

dt_status print_as_json(dt_result_writer *write, const void *result, dt_error *err)
{
    dt_output *output = NULL;
    DT_TRY(dt_output_attach(STDOUT_FILENO, "standard output", &output, err));
    dt_writer writer;
    dt_write_start(&writer, output);
    write(result, &writer);
    dt_write_finish(&writer);
    dt_status status = dt_output_commit(output, err);
    dt_output_free(output);
    return status;
}
