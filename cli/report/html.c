/* Fills in the page's template. The figures go in as deflated JSON in base64, which is small and
 * holds nothing that a browser could take for markup. */
#include "cli/report/page.h"

#include "core/io/text.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

/* From the files in page/, by page.mk. */
extern const unsigned char page_template[], page_style[], page_script[];

enum { LINE_BYTES = 3 * 4096, COMPRESSION_LEVEL = 4 };

static void write_base64(const unsigned char *bytes, size_t length, dt_output *output)
{
    static const char digits[] = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    for (size_t at = 0; at < length; at += 3) {
        size_t taken = length - at < 3 ? length - at : 3;
        uint32_t bits = 0;
        char group[] = "====";
        for (size_t k = 0; k < taken; k++)
            bits |= (uint32_t)bytes[at + k] << (16 - 8 * k);
        for (size_t k = 0; k <= taken; k++)
            group[k] = digits[bits >> (18 - 6 * k) & 63];
        dt_output_text(output, group);
    }
    dt_output_text(output, "\n");
}

static dt_status write_data(const page_contents *contents, dt_output *output, dt_error *err)
{
    char *json = NULL;
    DT_TRY(dt_result_text(contents->write_figures, contents->result, &json, err));
    uLong length = strlen(json), size = compressBound(length);
    Bytef *packed = malloc(size);
    bool is_packed =
        packed && compress2(packed, &size, (const Bytef *)json, length, COMPRESSION_LEVEL) == Z_OK;
    for (size_t at = 0; is_packed && at < size; at += LINE_BYTES)
        write_base64(packed + at, size - at < LINE_BYTES ? size - at : LINE_BYTES, output);
    free(packed);
    free(json);
    return is_packed ? DT_OK : DT_NO_MEMORY(err);
}

/* For the text of an element. Control characters, and bytes that are not UTF-8, become '?'. In
 * prose, a number stays on one line with its unit. */
static void write_escaped(const char *bytes, bool is_prose, dt_output *output)
{
    char *text = strdup(bytes);
    if (text)
        (void)dt_make_utf8(text, strlen(text));
    else
        dt_output_fail(output, ENOMEM);
    for (size_t at = 0; text && text[at]; at++) {
        if ((unsigned char)text[at] < ' ')
            dt_output_text(output, "?");
        else if (is_prose && text[at] == ' ' && at > 0 && strchr("0123456789", text[at - 1]))
            dt_output_text(output, "&nbsp;");
        else if (strchr("<>&", text[at]))
            dt_output_text(output, text[at] == '&' ? "&amp;" : text[at] == '<' ? "&lt;" : "&gt;");
        else
            dt_output_write(output, text + at, 1);
    }
    free(text);
}

static void write_conclusions(const dt_notes *conclusions, dt_output *output)
{
    for (int k = 1; k < conclusions->count; k++) {
        dt_output_text(output, "<li>");
        write_escaped(conclusions->texts[k], true, output);
        dt_output_text(output, "</li>\n");
    }
}

static bool is_field(const char *field, const char *name)
{
    return strncmp(field, name, strlen(name)) == 0;
}

dt_status page_write(const page_contents *contents, dt_output *output, dt_error *err)
{
    const char *rest = (const char *)page_template;
    for (const char *field; (field = strstr(rest, "{{")); rest = strstr(field, "}}") + 2) {
        dt_output_write(output, rest, (size_t)(field - rest));
        if (is_field(field, "{{title}}"))
            write_escaped(contents->title, false, output);
        else if (is_field(field, "{{command}}"))
            dt_output_text(output, contents->command);
        else if (is_field(field, "{{headline}}"))
            write_escaped(contents->conclusions->texts[0], true, output);
        else if (is_field(field, "{{conclusions}}"))
            write_conclusions(contents->conclusions, output);
        else if (is_field(field, "{{data}}"))
            DT_TRY(write_data(contents, output, err));
        else
            dt_output_text(output, (const char *)(is_field(field, "{{style}}") ? page_style
                                                                               : contents->script));
    }
    dt_output_text(output, rest);
    return DT_OK;
}

static void write_figures(const void *report, dt_writer *writer)
{
    dt_report_write_summary(report, writer);
    page_write_tracks(report, writer);
}

dt_status page_write_html(const void *result, size_t which, dt_output *output, dt_error *err)
{
    (void)which;
    const dt_report *report = result;
    const page_contents contents = {"report",    dt_report_title(report), &report->conclusions,
                                    page_script, write_figures,           report};
    return page_write(&contents, output, err);
}
