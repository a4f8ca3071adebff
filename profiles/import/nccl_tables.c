#include "profiles/import/nccl_tables.h"

#include "core/graph/dtype.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

enum { MAX_NAME_BYTES = 255 };

static dt_status fail_at(int64_t line, dt_status status, dt_error *err)
{
    if (status != DT_OK && line)
        dt_error_prefix(err, "line %" PRId64, line);
    return status;
}

const char *dt_nccl_keep_text(dt_nccl_reader *reader, const char *text, size_t length)
{
    length = length < MAX_NAME_BYTES ? length : MAX_NAME_BYTES;
    return dt_batch_spell(reader->batch, dt_batch_span(reader->batch, text, length));
}

void dt_nccl_forget_test(dt_nccl_reader *reader)
{
    dt_names_free(&reader->test.group_hosts);
    reader->test = (dt_nccl_preamble){0};
    reader->table = (dt_nccl_open_table){0};
}

static dt_text spell_versions(dt_nccl_reader *reader)
{
    const dt_nccl_preamble *test = &reader->test;
    const char *const keys[] = {"cuda", "nccl", "nccl-tests"};
    const dt_label *values[] = {&test->cuda_version, &test->library_version, &test->tests_version};
    char json[DT_COUNT(keys) * (sizeof(dt_label) + 20)];
    char *end = json;
    for (size_t i = 0; i < DT_COUNT(keys); i++)
        if (values[i]->text[0])
            end +=
                sprintf(end, "%c\"%s\":\"%s\"", end == json ? '{' : ',', keys[i], values[i]->text);
    if (end > json)
        *end++ = '}';
    return dt_batch_span(reader->batch, json, (size_t)(end - json));
}

static void describe_samples(dt_nccl_reader *reader, const dt_nccl_setting *setting)
{
    dt_batch *batch = reader->batch;
    dt_recording recording = dt_recording_blank();
    recording.device = dt_batch_text(batch, setting->device);
    recording.system = dt_batch_text(batch, reader->request->hints.system);
    recording.source = dt_batch_text(batch, "nccl-tests");
    recording.versions = spell_versions(reader);
    recording.world_size = setting->ranks;
    const uint32_t number = dt_batch_add_recording(batch, &recording);
    const dt_text collective = dt_batch_text(batch, setting->collective);
    for (size_t i = reader->table.first_sample; i < batch->collectives.count; i++) {
        dt_collective_sample *sample = &batch->collectives.items[i];
        sample->recording = number;
        sample->collective = collective;
        sample->ranks = (int32_t)setting->ranks;
        sample->hosts = setting->hosts ? (int32_t)setting->hosts : DT_UNKNOWN;
        sample->dtype = sample->dtype ? sample->dtype : reader->table.dtype;
    }
}

dt_status dt_nccl_keep_table(dt_nccl_reader *reader, dt_error *err)
{
    const dt_nccl_preamble *test = &reader->test;
    dt_nccl_table *table = &reader->table.figures;
    table->stated = (dt_nccl_setting){test->collective, test->device, test->ranks, test->hosts};
    DT_TRY(fail_at(table->line,
                   dt_nccl_settle(&reader->table.evidence, reader->request, table, err), err));
    describe_samples(reader, &table->stored);
    if (table->wrong_rows)
        dt_nccl_warn(reader->request, table->line,
                     "%" PRId64 " of the table's rows failed validation (#wrong): the data arrived "
                     "damaged, so distrust their times",
                     table->wrong_rows);
    if (test->has_mixed_devices)
        dt_nccl_warn(reader->request, table->line,
                     "the ranks have different devices; the table is stored under the first");
    dt_nccl_summary *summary = reader->summary;
    if (!DT_APPEND(summary->tables, *table))
        return DT_NO_MEMORY(err);
    return dt_batch_status(reader->batch, err);
}

static void add_samples(dt_nccl_reader *reader, const dt_nccl_row *row)
{
    const dt_text dtype = dt_batch_text(reader->batch, dt_dtype_canonical_name(row->dtype));
    reader->table.dtype = dtype ? dtype : reader->table.dtype;
    for (int i = 0; i < row->result_count && row->bytes > 0; i++)
        if (row->results[i].time_ns > 0)
            dt_batch_add_collective(reader->batch,
                                    &(dt_collective_sample){.start_ns = DT_UNKNOWN,
                                                            .time_ns = row->results[i].time_ns,
                                                            .bytes = row->bytes,
                                                            .sequence = DT_UNKNOWN,
                                                            .dtype = reader->table.dtype,
                                                            .in_place = i == 1});
}

dt_status dt_nccl_add_row(dt_nccl_reader *reader, dt_error *err)
{
    dt_nccl_open_table *table = &reader->table;
    const dt_nccl_row *row = &table->row;
    dt_nccl_table *figures = &table->figures;
    if (figures->rows++ == 0 || row->bytes > figures->max_bytes) {
        figures->max_bytes = row->bytes;
        figures->time_at_max_ns = row->results[0].time_ns;
    }
    figures->zero_byte_rows += row->bytes == 0;
    figures->wrong_rows += row->results[0].is_wrong || row->results[1].is_wrong;
    figures->total_ns += row->results[0].time_ns;
    figures->in_place_total_ns =
        row->result_count > 1 ? figures->in_place_total_ns + row->results[1].time_ns : DT_UNKNOWN;
    if (dt_max(figures->total_ns, figures->in_place_total_ns) > INT64_MAX / 2)
        return fail_at(row->line, DT_BAD_INPUT(err, "the times add up to more than a century"),
                       err);
    if (!figures->dtype)
        figures->dtype = dt_nccl_keep_text(reader, row->dtype, strlen(row->dtype));
    table->first_bytes = figures->rows == 1 ? row->bytes : table->first_bytes;
    table->first_size_rows += row->bytes == table->first_bytes;
    table->last_bytes = row->bytes;
    dt_nccl_evidence_add(&table->evidence, &table->columns, row);
    add_samples(reader, row);
    return dt_batch_status(reader->batch, err);
}

void dt_nccl_set_version(dt_nccl_preamble *test, int64_t code)
{
    const int major_unit = code < 10000 ? 1000 : 10000; /* the code gained a digit in NCCL 2.9 */
    if (code > 0 && code <= 9999999)
        (void)snprintf(test->library_version.text, sizeof(dt_label), "%d.%d.%d",
                       (int)code / major_unit, (int)code % major_unit / 100, (int)code % 100);
}

dt_status dt_nccl_add_rank(dt_nccl_reader *reader, int64_t rank, int64_t group, const char *host,
                           const char *device, dt_error *err)
{
    dt_nccl_preamble *test = &reader->test;
    if (rank >= DT_NCCL_MAX_RANKS)
        return fail_at(reader->line.number,
                       DT_BAD_INPUT(err, "a test may have at most %d ranks", DT_NCCL_MAX_RANKS),
                       err);
    if (test->listed_ranks++ == 0)
        test->group = group;
    test->first_ranks += rank == 0;
    test->last_rank = dt_max(test->last_rank, rank);
    if (group != test->group)
        return DT_OK;
    test->group_ranks++;
    device = dt_nccl_keep_text(reader, device, strlen(device));
    test->device = test->device ? test->device : device;
    test->has_mixed_devices |= device && device != test->device;
    return dt_names_add(&test->group_hosts, host, strlen(host)) == DT_NONE ? DT_NO_MEMORY(err)
                                                                           : DT_OK;
}

dt_status dt_nccl_start_table(dt_nccl_reader *reader, const dt_nccl_columns *columns, dt_error *err)
{
    const int64_t line = reader->line.number;
    if (columns->has_cpu_time)
        return fail_at(line,
                       DT_BAD_INPUT(err, "cputime is the time to launch a collective, not its "
                                         "cost; run the test without --report_cputime"),
                       err);
    if (reader->table_count == DT_NCCL_MAX_TABLES)
        return fail_at(
            line, DT_BAD_INPUT(err, "a log may hold at most %d tables", DT_NCCL_MAX_TABLES), err);
    reader->table = (dt_nccl_open_table){.is_open = true,
                                         .columns = *columns,
                                         .figures = {.number = reader->table_count++, .line = line},
                                         .evidence = dt_nccl_evidence_blank(),
                                         .first_sample = reader->batch->collectives.count};
    return DT_OK;
}
