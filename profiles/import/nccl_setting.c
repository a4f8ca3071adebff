#include "profiles/import/nccl_setting.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void dt_nccl_warn(const dt_import_request *request, int64_t line, const char *format, ...)
{
    if (!request->warn)
        return;
    char text[512];
    const int used = line ? snprintf(text, sizeof text, "line %" PRId64 ": ", line) : 0;
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text + used, sizeof text - (size_t)used, format, arguments);
    va_end(arguments);
    request->warn(request->context, text);
}

static const char *spell_collective(const char *written)
{
    const char *known = written ? dt_collective_name(written) : NULL;
    return known ? known : written;
}

static void explain_collective(const dt_nccl_candidates *fitting, const char *hint, dt_error *err)
{
    for (int i = 0; i < fitting->count; i++)
        dt_error_append(err, "%s%s", i ? " or " : ", and the columns fit ",
                        fitting->collectives[i]);
    if (hint)
        dt_error_append(err, ", but not %s", hint);
    dt_error_append(err, "; give --collective");
}

static dt_status settle_collective(const dt_nccl_evidence *evidence, const dt_import_hints *hints,
                                   dt_nccl_setting *setting, dt_error *err)
{
    const char *hint = spell_collective(hints->collective);
    dt_nccl_candidates fitting = dt_nccl_candidates_find(evidence, NULL, setting->ranks);
    if (fitting.count > 1 && !setting->ranks &&
        dt_nccl_candidates_find(evidence, hint, hints->ranks).count > 0)
        fitting = dt_nccl_candidates_find(evidence, hint, hints->ranks);
    if (fitting.count == 1)
        setting->collective = fitting.collectives[0];
    else if (!fitting.count || dt_nccl_candidates_find(evidence, hint, setting->ranks).count)
        setting->collective = hint;
    if (setting->collective)
        return DT_OK;
    dt_status status = DT_BAD_INPUT(err, "the log does not name the collective");
    explain_collective(&fitting, hint, err);
    return status;
}

static dt_status settle_ranks(const dt_nccl_evidence *evidence, const dt_import_hints *hints,
                              dt_nccl_setting *setting, dt_error *err)
{
    const dt_nccl_candidates fitting = dt_nccl_candidates_find(evidence, setting->collective, 0);
    const int64_t hint = hints->ranks ? hints->ranks : hints->hosts * hints->ranks_per_host;
    if (fitting.count && fitting.least_ranks == fitting.most_ranks)
        setting->ranks = fitting.least_ranks;
    else if (!hint || hint > DT_NCCL_MAX_RANKS)
        return DT_BAD_INPUT(err, "the log does not list its ranks; give --ranks");
    else if (fitting.count && (hint < fitting.least_ranks || hint > fitting.most_ranks))
        return DT_BAD_INPUT(err,
                            "the bandwidths show %" PRId64 " to %" PRId64 " ranks, not %" PRId64
                            "; check --ranks",
                            fitting.least_ranks, fitting.most_ranks, hint);
    else
        setting->ranks = hint;
    return DT_OK;
}

static void warn_of_unused_hints(const dt_import_request *request, const dt_nccl_table *table)
{
    const dt_import_hints *hints = &request->hints;
    const dt_nccl_setting *stored = &table->stored;
    if (hints->collective && strcmp(spell_collective(hints->collective), stored->collective) != 0)
        dt_nccl_warn(request, table->line, "--collective is not used: the table shows %s",
                     stored->collective);
    if (hints->ranks && hints->ranks != stored->ranks)
        dt_nccl_warn(request, table->line, "--ranks is not used: the table shows %" PRId64,
                     stored->ranks);
    if (hints->hosts && hints->hosts != stored->hosts)
        dt_nccl_warn(request, table->line, "--hosts is not used: the log shows %" PRId64,
                     stored->hosts);
}

dt_status dt_nccl_settle(const dt_nccl_evidence *evidence, const dt_import_request *request,
                         dt_nccl_table *table, dt_error *err)
{
    const dt_import_hints *hints = &request->hints;
    dt_nccl_setting setting = table->stated;
    setting.collective = spell_collective(setting.collective);
    const dt_nccl_candidates any = dt_nccl_candidates_find(evidence, setting.collective, 0);
    if (any.count && any.least_ranks > setting.ranks)
        setting.ranks = setting.hosts = 0; /* someone shortened the list of devices */
    if (!setting.collective)
        DT_TRY(settle_collective(evidence, hints, &setting, err));
    if (!setting.ranks)
        DT_TRY(settle_ranks(evidence, hints, &setting, err));
    if (!setting.hosts)
        setting.hosts = setting.ranks == 1 ? 1 : hints->hosts;
    if (!setting.hosts && hints->ranks_per_host)
        setting.hosts = (setting.ranks - 1) / hints->ranks_per_host + 1;
    if (setting.hosts > setting.ranks)
        return DT_BAD_INPUT(err, "--hosts is more than the table's %" PRId64 " ranks",
                            setting.ranks);
    if (!setting.device)
        setting.device = hints->device;
    table->stored = setting;
    warn_of_unused_hints(request, table);
    return DT_OK;
}
