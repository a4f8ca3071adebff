#include "core/base/options.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const dt_options defaults = {.costs = DT_COSTS_AUTO, .effort = DT_DEFAULT_EFFORT};
static const char *const cost_source_names[] = {"auto", "given", "model"};

const dt_options *dt_options_or_defaults(const dt_options *options)
{
    return options ? options : &defaults;
}

const char *dt_cost_source_name(dt_cost_source source)
{
    return cost_source_names[source];
}

static dt_status choose(const char *value, const char *const *words, size_t count, size_t *choice,
                        dt_error *err)
{
    for (*choice = 0; *choice < count; ++*choice)
        if (strcasecmp(value, words[*choice]) == 0)
            return DT_OK;
    dt_status status = DT_BAD_INPUT(err, "expected %s", words[0]);
    for (size_t i = 1; i < count; i++)
        dt_error_append(err, "%s%s", i + 1 < count ? ", " : " or ", words[i]);
    return status;
}

static dt_status set_costs(dt_options *options, const char *value, dt_error *err)
{
    size_t choice = 0;
    DT_TRY(choose(value, cost_source_names, DT_COUNT(cost_source_names), &choice, err));
    options->costs = (dt_cost_source)choice;
    return DT_OK;
}

static dt_status set_switch(bool *field, const char *value, dt_error *err)
{
    static const char *const words[] = {"false", "true"};
    size_t choice = 0;
    DT_TRY(choose(value, words, DT_COUNT(words), &choice, err));
    *field = choice;
    return DT_OK;
}

static dt_status check_switch(dt_options *options, const char *value, dt_error *err)
{
    (void)options;
    return set_switch(&(bool){false}, value, err);
}

static dt_status check_cuts(dt_options *options, const char *value, dt_error *err)
{
    static const char *const words[] = {"fine", "coarse"};
    (void)options;
    return choose(value, words, DT_COUNT(words), &(size_t){0}, err);
}

static dt_status check_form(dt_options *options, const char *value, dt_error *err)
{
    static const char *const words[] = {"auto", "unrolled", "compact"};
    (void)options;
    return choose(value, words, DT_COUNT(words), &(size_t){0}, err);
}

/* "-" does not mean standard output, and must not become a file of that name. */
static dt_status check_output(dt_options *options, const char *value, dt_error *err)
{
    (void)options;
    return *value && *value != '-' ? DT_OK : DT_BAD_INPUT(err, "expected a file's name");
}

static dt_status set_require_measured(dt_options *options, const char *value, dt_error *err)
{
    return set_switch(&options->require_measured, value, err);
}

static dt_status set_sustained(dt_options *options, const char *value, dt_error *err)
{
    return set_switch(&options->sustained, value, err);
}

static dt_status set_bucket(dt_options *options, const char *value, dt_error *err)
{
    return set_switch(&options->bucket, value, err);
}

static dt_status set_alignment(dt_options *options, const char *value, dt_error *err)
{
    static const char *const words[] = {"median", "max"};
    size_t choice = 0;
    DT_TRY(choose(value, words, DT_COUNT(words), &choice, err));
    options->alignment = (dt_alignment)choice;
    return DT_OK;
}

static dt_status set_kernels(dt_options *options, const char *value, dt_error *err)
{
    static const char *const words[] = {"any", "pytorch"};
    size_t choice = 0;
    DT_TRY(choose(value, words, DT_COUNT(words), &choice, err));
    options->kernels = (dt_kernel_source)choice;
    return DT_OK;
}

static dt_status set_links(dt_options *options, const char *value, dt_error *err)
{
    static const char *const words[] = {"auto", "shared", "separate"};
    size_t choice = 0;
    DT_TRY(choose(value, words, DT_COUNT(words), &choice, err));
    options->links = (dt_link_sharing)choice;
    return DT_OK;
}

static dt_status set_slowdown(dt_options *options, const char *value, dt_error *err)
{
    int64_t millionths = 0;
    if (strcasecmp(value, "auto") != 0) {
        dt_decimal factor;
        const char *rest = dt_decimal_parse(value, &factor);
        if (!rest || *rest || !dt_decimal_scale(factor, DT_MILLION, &millionths, NULL) ||
            millionths < DT_MILLION || millionths > (int64_t)DT_MAX_SLOWDOWN * DT_MILLION)
            return DT_BAD_INPUT(err, "expected auto, or a factor from 1 to %d such as 1.15",
                                DT_MAX_SLOWDOWN);
    }
    options->slowdown_millionths = millionths;
    return DT_OK;
}

static dt_status replace_text(char **field, const char *value, dt_error *err)
{
    char *copy = strdup(value);
    if (!copy)
        return DT_NO_MEMORY(err);
    free(*field);
    *field = copy;
    return DT_OK;
}

static dt_status set_text(char **field, const char *value, dt_error *err)
{
    return *value ? replace_text(field, value, err)
                  : DT_BAD_INPUT(err, "expected a name or a file");
}

static dt_status set_device(dt_options *options, const char *value, dt_error *err)
{
    return set_text(&options->device, value, err);
}

static dt_status set_network(dt_options *options, const char *value, dt_error *err)
{
    return set_text(&options->network, value, err);
}

static dt_status set_database(dt_options *options, const char *value, dt_error *err)
{
    if (strcmp(value, "none") != 0)
        return set_text(&options->database, value, err);
    free(options->database);
    options->database = NULL;
    return DT_OK;
}

static dt_status set_schedule(dt_options *options, const char *value, dt_error *err)
{
    return set_text(&options->schedule, value, err);
}

/* 0 if the unit is unknown. "40G" is refused: tools disagree on what it means. */
static int64_t unit_bytes(const char *unit)
{
    static const char *const binary[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    static const char *const decimal[] = {"", "kB", "MB", "GB", "TB"};
    int64_t power_of_1000 = 1;
    for (size_t i = 0; i < DT_COUNT(binary); i++, power_of_1000 *= 1000) {
        if (strcasecmp(unit, binary[i]) == 0)
            return INT64_C(1) << (10 * i);
        if (strcasecmp(unit, decimal[i]) == 0)
            return power_of_1000;
    }
    return 0;
}

static dt_status set_memory_limit(dt_options *options, const char *value, dt_error *err)
{
    bool has_sign = value[0] == '+' || value[0] == '-';
    dt_decimal amount;
    const char *unit = dt_decimal_parse(value + (value[0] == '+' && value[1] != '-'), &amount);
    if (unit)
        unit += strspn(unit, " ");
    if (unit && has_sign && strcmp(unit, "%") == 0 && dt_decimal_double(amount) > -100) {
        options->limit_kind = DT_LIMIT_PERCENT;
        options->limit_percent = amount;
        return DT_OK;
    }
    if (unit && !has_sign && strlen(unit) == 1 && strchr("kKmMgGtT", *unit))
        return DT_BAD_INPUT(
            err, "the unit is ambiguous; write %siB or %sB, for powers of 1024 or of 1000", value,
            value);
    if (!unit || has_sign || !unit_bytes(unit))
        return DT_BAD_INPUT(err, "expected bytes, a size such as 40GiB or 40GB, or a change to the "
                                 "input order's peak such as +25%% or -10%%");
    if (!dt_decimal_scale(amount, unit_bytes(unit), &options->limit_bytes, NULL))
        return DT_BAD_INPUT(err, "the size overflows");
    options->limit_kind = DT_LIMIT_BYTES;
    return DT_OK;
}

/* Takes what torch.__version__ gives, such as 2.16.0+cu132. */
static dt_status set_pytorch(dt_options *options, const char *value, dt_error *err)
{
    enum { FIRST_MINOR_WITH_WAITS = 15 };
    const char *digits = "0123456789";
    const char *dot = value + strspn(value, digits);
    if (dot == value || *dot != '.' || !strspn(dot + 1, digits))
        return DT_BAD_INPUT(err, "expected a release of PyTorch, such as 2.16");
    long major = strtol(value, NULL, 10);
    options->pytorch_needs_waits =
        major > 2 || (major == 2 && strtol(dot + 1, NULL, 10) >= FIRST_MINOR_WITH_WAITS);
    return DT_OK;
}

static dt_status set_effort(dt_options *options, const char *value, dt_error *err)
{
    bool is_quick = strcasecmp(value, "quick") == 0;
    int64_t effort = 1;
    if (!is_quick && dt_parse_whole(value, 0, DT_MAX_EFFORT, &effort, NULL) != DT_OK)
        return DT_BAD_INPUT(err, "expected a whole number from 0 to %d, or quick", DT_MAX_EFFORT);
    options->effort = (int)effort;
    options->is_quick = is_quick;
    return DT_OK;
}

static dt_status set_fusion(dt_options *options, const char *value, dt_error *err)
{
    return set_switch(&options->is_fused, value, err);
}

static dt_status set_default_database(dt_options *options, const char *value, dt_error *err)
{
    return dt_options_text(options, "db") ? DT_OK : set_database(options, value, err);
}

/* An option without a setter is only kept as text, for the function that reads it to parse. */
static const struct {
    const char *name;
    dt_status (*set)(dt_options *options, const char *value, dt_error *err);
} setters[] = {
    {"costs", set_costs},
    {"device", set_device},
    {"sustained", set_sustained},
    {"network", set_network},
    {"memory-limit", set_memory_limit},
    {"effort", set_effort},
    {"db", set_database},
    {"default-db", set_default_database},
    {"require-measured", set_require_measured},
    {"align", set_alignment},
    {"kernels", set_kernels},
    {"links", set_links},
    {"overlap-slowdown", set_slowdown},
    {"schedule", set_schedule},
    {"pytorch", set_pytorch},
    {"bucket", set_bucket},
    {"fusion", set_fusion},
    /* Of dt_import() and dt_query(), and of profiling. */
    {"run", NULL},
    {"system", NULL},
    {"collective", NULL},
    {"ranks", NULL},
    {"hosts", NULL},
    {"ranks-per-host", NULL},
    {"timeout", NULL},
    {"limit", NULL},
    {"by", NULL},
    {"dtype", NULL},
    {"bytes", NULL},
    {"spread", check_switch},
    {"backend", NULL},
    {"slow-link", NULL},
    /* Of dt_plan_step(), dt_split() and dt_multiplex(). */
    {"output", check_output},
    {"trace", check_output},
    {"microbatches", NULL},
    {"cuts", check_cuts},
    {"form", check_form},
    {"stage", NULL},
    {"input-gradients", NULL},
    {"parameters", NULL},
    {"data", NULL},
    {"compare", check_switch},
    {"recompute", check_switch},
    {"no-gather", check_switch},
    {"no-weight", check_switch},
    {"no-reduce", check_switch},
    {"forward-first", check_switch},
    /* Of dt_explain(). */
    {"what-if", NULL},
    {"against", NULL},
    /* Of dt_predict(). */
    {"table", check_output},
    {"job", check_output},
    /* Of dt_choose_layout(). */
    {"top", NULL},
    {"trainer", NULL},
    {"schedule-file", check_output},
};

dt_status dt_options_new(dt_options **out, dt_error *err)
{
    dt_options *options = malloc(sizeof *options);
    char **texts = calloc(DT_COUNT(setters), sizeof *texts);
    if (!options || !texts) {
        free(options);
        free(texts);
        return DT_NO_MEMORY(err);
    }
    *options = defaults;
    options->texts = texts;
    *out = options;
    return DT_OK;
}

dt_status dt_options_set(dt_options *options, const char *name, const char *value, dt_error *err)
{
    for (size_t i = 0; i < DT_COUNT(setters); i++) {
        if (strcmp(name, setters[i].name) != 0)
            continue;
        dt_status status = setters[i].set ? setters[i].set(options, value, err) : DT_OK;
        if (status == DT_OK)
            return options->texts ? replace_text(&options->texts[i], value, err) : DT_OK;
        dt_error_prefix(err, "%s '%s'", name, value);
        return status;
    }
    return DT_BAD_INPUT(err, "unknown option '%s'", name);
}

const char *dt_options_text(const dt_options *options, const char *name)
{
    for (size_t i = 0; options->texts && i < DT_COUNT(setters); i++)
        if (strcmp(name, setters[i].name) == 0)
            return options->texts[i];
    return NULL;
}

dt_status dt_options_check_known(const dt_options *options, const char *const *names, dt_error *err)
{
    for (size_t i = 0; options->texts && i < DT_COUNT(setters); i++) {
        bool is_known = !options->texts[i] || setters[i].set == set_default_database;
        for (const char *const *name = names; *name && !is_known; name++)
            is_known = strcmp(*name, setters[i].name) == 0;
        if (!is_known)
            return DT_BAD_INPUT(err, "unknown option '--%s'", setters[i].name);
    }
    return DT_OK;
}

void dt_options_free(dt_options *options)
{
    if (!options)
        return;
    for (size_t i = 0; i < DT_COUNT(setters); i++)
        free(options->texts[i]);
    free(options->texts);
    free(options->device);
    free(options->network);
    free(options->database);
    free(options->schedule);
    free(options);
}

int64_t dt_options_limit_bytes(const dt_options *options, int64_t input_peak_bytes,
                               int64_t unset_bytes)
{
    if (options->limit_kind != DT_LIMIT_PERCENT)
        return options->limit_kind == DT_LIMIT_BYTES ? options->limit_bytes : unset_bytes;
    /* Worked in parts per billion and rounded down, so the limit is never above what was asked. */
    const int64_t billion = 1000000000;
    int64_t change = 0;
    if (!dt_decimal_scale(options->limit_percent, billion / 100, &change, NULL))
        return INT64_MAX;
    __extension__ __int128 limit = input_peak_bytes;
    limit = (limit * billion + limit * change) / billion;
    return limit < INT64_MAX ? (int64_t)limit : INT64_MAX;
}

dt_status dt_option_whole(const char *name, const char *value, int64_t least, int64_t most,
                          int64_t *out, dt_error *err)
{
    if (value && dt_parse_whole(value, least, most, out, NULL) != DT_OK)
        return DT_BAD_INPUT(err, "--%s '%s': expected a whole number from %" PRId64 " to %" PRId64,
                            name, value, least, most);
    return DT_OK;
}
