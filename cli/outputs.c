#include "cli/report.h"

#include "core/order.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

static const cli_flag output_flags[] = {FLAG_OUTPUT, FLAG_ORDER, FLAG_TRACE};

static bool is_same_entry(const char *a, const char *b, mode_t type)
{
    struct stat first;
    struct stat second;
    return stat(a, &first) == 0 && stat(b, &second) == 0 && (first.st_mode & S_IFMT) == type &&
           first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

/* Returns the last part of the path. */
static const char *split_folder(const char *path, char *folder, size_t size)
{
    const char *slash = strrchr(path, '/');
    (void)snprintf(folder, size, "%.*s.", slash ? (int)(slash + 1 - path) : 0, path);
    return slash ? slash + 1 : path;
}

static bool is_same_file(const char *a, const char *b)
{
    struct stat existing;
    if (stat(a, &existing) == 0)
        return is_same_entry(a, b, S_IFREG);
    char folder_a[4096];
    char folder_b[4096];
    return strcmp(split_folder(a, folder_a, sizeof folder_a),
                  split_folder(b, folder_b, sizeof folder_b)) == 0 &&
           is_same_entry(folder_a, folder_b, S_IFDIR);
}

dt_status check_output_paths(const cli_arguments *arguments, dt_error *err)
{
    for (size_t k = 0; k < DT_COUNT(output_flags); k++) {
        const char *path = arguments->values[output_flags[k]];
        for (int operand = 0; path && operand < arguments->operand_count; operand++)
            if (is_same_entry(path, arguments->operands[operand], S_IFREG))
                return DT_BAD_INPUT(err, "%s: this output would overwrite the input", path);
        for (size_t earlier = 0; path && earlier < k; earlier++) {
            const char *other = arguments->values[output_flags[earlier]];
            if (other && is_same_file(path, other))
                return DT_BAD_INPUT(err, "%s: two outputs cannot go to one file", path);
        }
    }
    return DT_OK;
}

static dt_status write_output(const dt_plan *plan, const char *title, cli_flag flag,
                              const char *path, dt_output **output, dt_error *err)
{
    DT_TRY(dt_output_open(path, output, err));
    if (flag == FLAG_OUTPUT)
        dt_plan_write(plan, *output);
    else if (flag == FLAG_ORDER)
        DT_TRY(dt_order_write(plan->graph, plan->order, plan->length, *output, err));
    else
        DT_TRY(write_trace(plan, title, *output, err));
    return dt_output_finish(*output, err);
}

dt_status save_outputs(const dt_plan *plan, const char *title, const cli_arguments *arguments,
                       dt_error *err)
{
    dt_output *outputs[DT_COUNT(output_flags)] = {0};
    dt_status status = DT_OK;
    for (size_t k = 0; k < DT_COUNT(output_flags) && status == DT_OK; k++) {
        const char *path = arguments->values[output_flags[k]];
        if (path)
            status = write_output(plan, title, output_flags[k], path, &outputs[k], err);
    }
    for (size_t k = 0; k < DT_COUNT(output_flags); k++) {
        if (outputs[k] && status == DT_OK)
            status = dt_output_commit(outputs[k], err);
        dt_output_free(outputs[k]);
    }
    return status;
}
