/* The results of nccl-tests as JSON, which is an object with one test, and those of rccl-tests,
 * which is a list of rows that each name their test and no device. */
#include "core/io/json.h"
#include "profiles/import/nccl_tables.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* `otherwise` unless the member is a whole number from 0 to `most`. */
static int64_t count_of(const dt_json *object, const char *key, int64_t most, int64_t otherwise)
{
    int64_t count = 0;
    return dt_json_integer(dt_json_get(object, key), &count) && count >= 0 && count <= most
               ? count
               : otherwise;
}

static int64_t ranks_of(const dt_json *object, const char *key)
{
    return count_of(object, key, DT_NCCL_MAX_RANKS, 1);
}

static const char *text_of(const dt_json *object, const char *key)
{
    const char *text = dt_json_string(dt_json_get(object, key));
    return text ? text : "";
}

/* The number may be quoted. `*out` is 0 if there is none. */
static bool read_decimal(const dt_json *object, const char *key, dt_decimal *out)
{
    const dt_json *value = dt_json_get(object, key);
    const char *end = dt_json_is(value, DT_JSON_NUMBER) || dt_json_string(value)
                          ? dt_decimal_parse(value->text, out)
                          : NULL;
    const bool is_read = end && !*end && !out->negative;
    if (!is_read)
        *out = (dt_decimal){0};
    return is_read;
}

static dt_status read_result(const dt_json *object, const char *wrong_key, dt_nccl_result *out,
                             dt_error *err)
{
    dt_decimal time_us, wrong;
    if (!read_decimal(object, "time", &time_us) ||
        !dt_decimal_scale(time_us, 1000, &out->time_ns, NULL) || out->time_ns > DT_MAX_SAMPLE_NS)
        return DT_BAD_INPUT(err,
                            "\"time\" must be a number of microseconds from 0 to 1e11, but is %s",
                            dt_json_describe(dt_json_get(object, "time")));
    out->is_wrong = read_decimal(object, wrong_key, &wrong) && wrong.digits > 0;
    (void)read_decimal(object, "alg_bw", &out->algorithm_gb_per_s);
    (void)read_decimal(object, "bus_bw", &out->bus_gb_per_s);
    return DT_OK;
}

static dt_status start_row(const dt_json *item, dt_nccl_row *row, dt_error *err)
{
    const int64_t most = INT64_C(1) << 60;
    *row = (dt_nccl_row){.bytes = count_of(item, "size", most, DT_UNKNOWN),
                         .count = count_of(item, "count", most, 0),
                         .result_count = 1};
    (void)snprintf(row->dtype, sizeof row->dtype, "%s", text_of(item, "type"));
    if (row->bytes == DT_UNKNOWN)
        return DT_BAD_INPUT(err, "\"size\" must be a number of bytes, but is %s",
                            dt_json_describe(dt_json_get(item, "size")));
    return DT_OK;
}

static dt_status in_row(uint32_t index, dt_status status, dt_error *err)
{
    if (status != DT_OK)
        dt_error_prefix(err, "result %" PRIu32, index + 1);
    return status;
}

static dt_status read_nccl_row(dt_nccl_reader *reader, const dt_json *item, dt_error *err)
{
    const dt_json *apart = dt_json_get(item, "out_of_place"),
                  *in_place = dt_json_get(item, "in_place");
    dt_nccl_row *row = &reader->table.row;
    DT_TRY(start_row(item, row, err));
    if (apart || !in_place)
        DT_TRY(read_result(apart, "nwrong", &row->results[0], err));
    if (in_place)
        DT_TRY(read_result(in_place, "nwrong", &row->results[row->result_count++], err));
    return dt_nccl_add_row(reader, err);
}

/* The list may have only the first GPU of each process. */
static dt_status read_devices(dt_nccl_reader *reader, const dt_json *config, dt_error *err)
{
    const dt_json *devices = dt_json_get(config, "devices");
    for (uint32_t i = 0; dt_json_is(devices, DT_JSON_ARRAY) && i < devices->count; i++) {
        const dt_json *it = &devices->items[i];
        DT_TRY(dt_nccl_add_rank(reader, count_of(it, "rank", INT64_MAX, i),
                                count_of(it, "group", INT64_MAX, 0), text_of(it, "hostname"),
                                text_of(it, "device_info"), err));
    }
    dt_nccl_preamble *test = &reader->test;
    const int64_t each = ranks_of(config, "nthreads") * ranks_of(config, "ngpus");
    if (each < 1 || test->group_ranks > DT_NCCL_MAX_RANKS / each)
        return DT_BAD_INPUT(err, "a test has from 1 to %d ranks", DT_NCCL_MAX_RANKS);
    const bool lists_all = test->listed_ranks == test->last_rank + 1 && test->listed_ranks >= each;
    test->ranks = test->group_ranks * (lists_all ? 1 : each);
    test->hosts = test->group_hosts.count;
    return DT_OK;
}

static dt_status read_nccl(dt_nccl_reader *reader, const dt_json *root, dt_error *err)
{
    const dt_json *words = dt_json_get(root, "args"), *results = dt_json_get(root, "results");
    if (!dt_json_is(results, DT_JSON_ARRAY) || results->count == 0)
        return DT_BAD_INPUT(err, "the test has no \"results\"");
    const char *program =
        dt_json_is(words, DT_JSON_ARRAY) && words->count ? dt_json_string(words->items) : NULL;
    program = program && strrchr(program, '/') ? strrchr(program, '/') + 1 : program;
    const char *suffix = program ? strstr(program, "_perf") : NULL;
    if (suffix)
        reader->test.collective = dt_nccl_keep_text(reader, program, (size_t)(suffix - program));
    dt_nccl_set_version(&reader->test, count_of(root, "nccl_version", INT64_MAX, 0));
    DT_TRY(read_devices(reader, dt_json_get(root, "config"), err));
    const dt_nccl_columns columns = {
        .has_cpu_time = dt_json_get(dt_json_get(results->items, "in_place"), "cpu_time") != NULL};
    DT_TRY(dt_nccl_start_table(reader, &columns, err));
    for (uint32_t i = 0; i < results->count; i++)
        DT_TRY(in_row(i, read_nccl_row(reader, &results->items[i], err), err));
    return dt_nccl_keep_table(reader, err);
}

/* A build without MPI gives "gpus", which are on one host. Another setting starts another table. */
static dt_status choose_rccl_table(dt_nccl_reader *reader, const dt_json *item, dt_error *err)
{
    const char *name = text_of(item, "name");
    name = dt_nccl_keep_text(reader, name, strlen(name));
    const bool is_alone = dt_json_get(item, "gpus") != NULL;
    const int64_t ranks =
        is_alone ? count_of(item, "gpus", DT_NCCL_MAX_RANKS, 0)
                 : count_of(item, "ranks", DT_NCCL_MAX_RANKS, 0) * ranks_of(item, "gpusPerRank");
    const int64_t hosts = count_of(item, "nodes", ranks, is_alone);
    dt_nccl_preamble *test = &reader->test;
    if (ranks > DT_NCCL_MAX_RANKS)
        return DT_BAD_INPUT(err, "a test may have at most %d ranks", DT_NCCL_MAX_RANKS);
    if (reader->table.is_open && test->collective == name && test->ranks == ranks &&
        test->hosts == hosts)
        return DT_OK;
    if (reader->table.is_open)
        DT_TRY(dt_nccl_keep_table(reader, err));
    *test = (dt_nccl_preamble){.collective = name, .ranks = ranks, .hosts = hosts};
    return dt_nccl_start_table(reader, &(dt_nccl_columns){0}, err);
}

static bool is_in_place(const dt_json *item)
{
    return count_of(item, "inPlace", 1, 0) == 1;
}

/* Takes an out-of-place result together with the in-place one that follows it. */
static dt_status read_rccl_row(dt_nccl_reader *reader, const dt_json *list, uint32_t *at,
                               dt_error *err)
{
    const dt_json *item = &list->items[*at];
    dt_nccl_row *row = &reader->table.row;
    DT_TRY(choose_rccl_table(reader, item, err));
    DT_TRY(start_row(item, row, err));
    if (!is_in_place(item)) {
        DT_TRY(read_result(item, "#wrong", &row->results[0], err));
        if (*at + 1 < list->count && is_in_place(item + 1) &&
            count_of(item + 1, "size", INT64_MAX, DT_UNKNOWN) == row->bytes)
            item = &list->items[++*at];
    }
    if (is_in_place(item))
        DT_TRY(read_result(item, "#wrong", &row->results[row->result_count++], err));
    return dt_nccl_add_row(reader, err);
}

static dt_status read_rccl(dt_nccl_reader *reader, const dt_json *list, dt_error *err)
{
    for (uint32_t i = 0; i < list->count; i++) {
        const dt_status status = read_rccl_row(reader, list, &i, err);
        DT_TRY(in_row(i, status, err));
    }
    return dt_nccl_keep_table(reader, err);
}

dt_status dt_nccl_json_read(dt_input *input, const dt_import_request *request, dt_batch *batch,
                            dt_nccl_summary *summary, dt_error *err)
{
    dt_nccl_reader reader = {.request = request, .batch = batch, .summary = summary};
    *summary = (dt_nccl_summary){0};
    batch->format = "nccl-tests";
    dt_arena arena = {0};
    dt_json root;
    dt_status status = dt_json_read(input, NULL, &arena, &root, err);
    if (status == DT_OK && dt_json_get(dt_json_get(&root, "config"), "minimum_bytes")) {
        status = read_nccl(&reader, &root, err);
    } else if (status == DT_OK && root.type == DT_JSON_ARRAY && root.count > 0 &&
               dt_json_get(root.items, "inPlace")) {
        status = read_rccl(&reader, &root, err);
    } else if (status == DT_OK) {
        summary->is_not_a_log = true;
        status = DT_BAD_INPUT(err, "this JSON is neither a trace nor the results of nccl-tests");
    }
    dt_nccl_forget_test(&reader);
    dt_arena_free(&arena);
    return status;
}
