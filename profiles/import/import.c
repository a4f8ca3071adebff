#include "profiles/import/import.h"

#include "core/io/chrome_trace.h"
#include "core/training/run_table.h"
#include "profiles/import/cupti.h"
#include "profiles/import/kineto.h"
#include "profiles/import/nsight.h"
#include "profiles/import/training_runs.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

static const char sqlite_mark[] = "SQLite format 3"; /* with its NUL */

/* Takes the next character that is no space; 0 if there is none. */
static char take_visible(dt_chunk *text)
{
    while (text->length > 0) {
        const char c = *text->bytes++;
        text->length--;
        if (!c || !strchr(" \t\r\n", c))
            return c;
    }
    return 0;
}

/* A launcher's prefix, such as "[1,0]<stdout>:", starts with a bracket too. */
static bool starts_like_json(dt_chunk text)
{
    const char first = take_visible(&text), second = take_visible(&text);
    if (first == '/')
        return second == '*' || second == '/';
    return first == '{' || (first == '[' && (!second || second == '{' || second == ']'));
}

static bool starts_like_runs(dt_chunk start)
{
    dt_input *text = NULL;
    const bool is_runs = dt_input_open_text(start.bytes, start.length, &text, NULL) == DT_OK &&
                         dt_is_run_table(text);
    dt_input_close(text);
    return is_runs;
}

static dt_profile_kind sniff(dt_chunk start)
{
    if (start.length >= sizeof sqlite_mark &&
        memcmp(start.bytes, sqlite_mark, sizeof sqlite_mark) == 0)
        return DT_PROFILE_NSIGHT;
    if (dt_cupti_starts(start))
        return DT_PROFILE_CUPTI;
    if (starts_like_json(start))
        return !dt_starts_like_trace(start) && (dt_chunk_holds(start, "\"minimum_bytes\"") ||
                                                dt_chunk_holds(start, "\"inPlace\""))
                   ? DT_PROFILE_NCCL_JSON
                   : DT_PROFILE_KINETO;
    if (dt_chunk_holds(start, "(elements)") || dt_chunk_holds(start, " nThread ") ||
        dt_chunk_holds(start, " NCCL INFO ") || dt_chunk_holds(start, "# nccl-tests version"))
        return DT_PROFILE_NCCL_LOG;
    return DT_PROFILE_TABLE;
}

static bool can_reopen(const char *path)
{
    struct stat file;
    return stat(path, &file) == 0 && S_ISREG(file.st_mode);
}

/* SQLite reads the file itself, and can neither unpack it nor wait on a pipe. */
static bool is_plain_database(const char *path)
{
    char start[sizeof sqlite_mark] = "";
    FILE *file = can_reopen(path) ? fopen(path, "rbe") : NULL;
    if (!file)
        return false;
    const size_t length = fread(start, 1, sizeof start, file);
    (void)fclose(file);
    return length == sizeof start && memcmp(start, sqlite_mark, sizeof start) == 0;
}

static dt_status read_as(dt_profile_kind kind, dt_input *input, const dt_import_request *request,
                         dt_profile *out, dt_error *err)
{
    dt_status status;
    switch (kind) {
    case DT_PROFILE_KINETO:
        status = dt_kineto_read(input, request, &out->batch, &out->trace, err);
        break;
    case DT_PROFILE_NSIGHT:
        status = is_plain_database(request->path)
                     ? dt_nsight_read(request, &out->batch, &out->trace, err)
                     : DT_BAD_INPUT(err, "an SQLite file cannot be read gzipped or from a pipe; "
                                         "save it as a plain file");
        break;
    case DT_PROFILE_CUPTI:
        status = dt_cupti_read(input, request, &out->batch, &out->trace, err);
        break;
    case DT_PROFILE_NCCL_LOG:
        status = dt_nccl_log_read(input, request, &out->batch, &out->log, err);
        break;
    case DT_PROFILE_NCCL_JSON:
        status = dt_nccl_json_read(input, request, &out->batch, &out->log, err);
        break;
    case DT_PROFILE_TRAINING_RUNS:
        status =
            dt_training_runs_read(input, request, &out->batch, &out->table.is_not_a_table, err);
        break;
    default:
        status = dt_table_read(input, request, &out->batch, &out->table, err);
        if (out->table.is_not_a_table)
            dt_error_append(
                err,
                "; nor is it a trace, an nccl-tests log, or a table of training runs with step_s");
    }
    const bool is_other =
        out->trace.is_not_a_trace || out->log.is_not_a_log || out->table.is_not_a_table;
    out->kind = status != DT_OK && is_other ? DT_PROFILE_NONE : kind;
    return status;
}

/* The start of a text file can mislead: a job may print megabytes before its first test. If the
 * other reader does not know the file either, the first one's verdict stands. */
static dt_status read_again_as(dt_profile_kind kind, const dt_import_request *request,
                               dt_profile *out, dt_error *err)
{
    dt_profile_free(out);
    dt_input *input = NULL;
    dt_error second = {0};
    if (dt_input_open(request->path, &input, &second) != DT_OK)
        return DT_ERR_INPUT;
    const dt_status status = read_as(kind, input, request, out, &second);
    dt_input_close(input);
    if (status != DT_OK && out->kind != DT_PROFILE_NONE && err)
        *err = second;
    return status;
}

static dt_status read_sniffed(dt_input *input, const dt_import_request *request, dt_profile *out,
                              dt_error *err)
{
    dt_chunk start;
    DT_TRY(dt_input_peek(input, &start, err));
    const dt_profile_kind kind = sniff(start);
    if (start.length == 0) {
        out->kind = DT_PROFILE_NONE;
        return DT_BAD_INPUT(err, "the file is empty");
    }
    const bool is_text = (kind == DT_PROFILE_TABLE || kind == DT_PROFILE_NCCL_LOG) &&
                         !memchr(start.bytes, 0, start.length);
    if (is_text && kind == DT_PROFILE_TABLE && starts_like_runs(start))
        return read_as(DT_PROFILE_TRAINING_RUNS, input, request, out, err);
    dt_status status = read_as(kind, input, request, out, err);
    if (out->kind != DT_PROFILE_NONE || !is_text || !can_reopen(request->path))
        return status;
    return read_again_as(kind == DT_PROFILE_TABLE ? DT_PROFILE_NCCL_LOG : DT_PROFILE_TABLE, request,
                         out, err);
}

/* What drivers call a chip that they do not know. */
static bool is_placeholder(const char *device)
{
    static const char *const names[] = {"AMD Radeon Graphics", "AMD Radeon(TM) Graphics",
                                        "Radeon Graphics",     "NVIDIA Graphics Device",
                                        "Graphics Device",     "unknown"};
    for (size_t i = 0; device && i < DT_COUNT(names); i++)
        if (strcasecmp(device, names[i]) == 0)
            return true;
    /* Or they give its PCI number. */
    return device &&
           (strncmp(device, "Intel(R) Graphics [0x", strlen("Intel(R) Graphics [0x")) == 0 ||
            (strncmp(device, "Device ", strlen("Device ")) == 0 &&
             strspn(device + strlen("Device "), "0123456789abcdef") == 4));
}

/* The user's name for the device wins over a placeholder, under which chips would be pooled. */
static dt_status replace_placeholders(const dt_import_hints *hints, dt_profile *out, dt_error *err)
{
    dt_batch *batch = &out->batch;
    for (size_t i = 0; i < batch->recordings.count && !batch->training_runs.count; i++) {
        dt_text *device = &batch->recordings.items[i].device;
        if (!is_placeholder(dt_batch_spell(batch, *device)))
            continue;
        if (hints->device)
            *device = dt_batch_text(batch, hints->device);
        else
            out->placeholder = dt_batch_spell(batch, *device);
    }
    for (size_t i = 0; i < out->log.tables.count && hints->device; i++)
        if (is_placeholder(out->log.tables.items[i].stored.device))
            out->log.tables.items[i].stored.device = hints->device;
    return dt_batch_status(batch, err);
}

dt_status dt_profile_read(const dt_import_request *request, dt_profile *out, dt_error *err)
{
    *out = (dt_profile){.kind = DT_PROFILE_UNREADABLE};
    dt_input *input = NULL;
    DT_TRY(dt_input_open(request->path, &input, err));
    dt_status status = read_sniffed(input, request, out, err);
    dt_input_close(input);
    return status == DT_OK ? replace_placeholders(&request->hints, out, err) : status;
}

void dt_profile_free(dt_profile *profile)
{
    dt_batch_free(&profile->batch);
    free(profile->log.tables.items);
    *profile = (dt_profile){0};
}
