#include "profiles/import/nccl_log.h"

#include "profiles/import/nccl_tables.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PROGRESS_LINES = 16384 };

/* A test that was built without MPI runs once in each process, and the copies print into one log.
 * Then rank 0 is listed several times, or else the test starts again and its rows come in sets. */
static int64_t count_copies(const dt_nccl_reader *reader)
{
    const int64_t by_rows = reader->rowless.line ? reader->table.first_size_rows : 0;
    return dt_max(1, dt_max(reader->test.first_ranks, by_rows));
}

/* The end of a long list of ranks still shows how many there were. */
static void count_ranks(dt_nccl_reader *reader)
{
    dt_nccl_preamble *test = &reader->test;
    const int64_t lists = dt_max(test->first_ranks, 1);
    if (test->listed_ranks == lists * (test->last_rank + 1)) {
        test->ranks = test->group_ranks / lists;
        test->hosts = (test->group_hosts.count + lists - 1) / lists;
    } else if (test->ends_in_rank && test->group == 0 && test->group_ranks == test->listed_ranks &&
               !reader->request->hints.ranks) {
        test->ranks = test->last_rank + 1;
    }
}

static void warn_of_cut(dt_nccl_reader *reader, int64_t line, int64_t end_line, int64_t rows)
{
    if (!reader->first_cut_line)
        reader->first_cut_line = end_line;
    dt_nccl_warn(reader->request, line,
                 "this test is cut off at line %" PRId64 " after %" PRId64
                 " row%s, and is left out; whole tables are kept",
                 end_line, rows, rows == 1 ? "" : "s");
}

static void settle_rowless(dt_nccl_reader *reader, bool was_a_copy)
{
    if (reader->rowless.line && !was_a_copy)
        warn_of_cut(reader, reader->rowless.line, reader->rowless.end_line, 0);
    reader->rowless.line = 0;
}

static dt_status keep_copies(dt_nccl_reader *reader, dt_error *err)
{
    const int64_t copies = count_copies(reader);
    settle_rowless(reader, copies > 1);
    count_ranks(reader);
    DT_TRY(dt_nccl_keep_table(reader, err));
    const dt_nccl_table *table = &reader->table.figures;
    if (copies > 1)
        dt_nccl_warn(reader->request, table->line,
                     "%" PRId64 " copies of the test ran apart, each on %" PRId64
                     " rank%s, so nothing between them was measured; to measure that, build "
                     "nccl-tests with MPI=1 and start it with that MPI's launcher",
                     copies, table->stored.ranks, table->stored.ranks == 1 ? "" : "s");
    return DT_OK;
}

/* Decides whether a table without its closing lines lacks rows too. People often leave those lines
 * out when they copy a table. */
static bool is_cut_off(const dt_nccl_reader *reader)
{
    const dt_nccl_preamble *test = &reader->test;
    const int64_t last_bytes = reader->table.last_bytes;
    if (reader->table.row_is_unfinished)
        return true;
    if (!test->max_bytes || !test->step)
        return false;
    return test->step_is_factor ? last_bytes <= test->max_bytes / test->step
                                : last_bytes + test->step <= test->max_bytes;
}

static dt_status refuse_row(int64_t line, dt_error *err)
{
    return DT_BAD_INPUT(err, "line %" PRId64 ": the row does not fit the table's columns", line);
}

static dt_status end_test(dt_nccl_reader *reader, dt_error *err)
{
    const dt_nccl_open_table *table = &reader->table;
    const int64_t line = table->is_open ? table->figures.line : reader->test.line;
    dt_status status = DT_OK;
    if (table->closing_lines && table->row_is_unfinished)
        return refuse_row(table->row.line, err);
    if (table->figures.rows > 0 && (table->closing_lines || !is_cut_off(reader))) {
        status = keep_copies(reader, err);
    } else if (table->figures.rows > 0) {
        reader->batch->collectives.count = table->first_sample;
        settle_rowless(reader, false);
        warn_of_cut(reader, line, reader->line.number, table->figures.rows);
    } else if (line) {
        reader->rowless.line = reader->rowless.line ? reader->rowless.line : line;
        reader->rowless.end_line = reader->line.number;
    }
    dt_nccl_forget_test(reader);
    return status;
}

static dt_status read_row(dt_nccl_reader *reader, bool *is_row, dt_error *err)
{
    dt_nccl_open_table *table = &reader->table;
    dt_nccl_row started;
    dt_row_state state = dt_nccl_row_start(&reader->line, &table->columns, &started);
    if (state == DT_ROW_DAMAGED)
        return refuse_row(reader->line.number, err);
    if (state == DT_ROW_READ && table->row_is_unfinished)
        return refuse_row(table->row.line, err);
    if (state == DT_ROW_READ)
        table->row = started;
    else if (table->row_is_unfinished)
        state = dt_nccl_row_continue(&reader->line, &table->columns, &table->row);
    *is_row = state == DT_ROW_READ;
    if (!*is_row)
        return DT_OK;
    table->row_is_unfinished = table->row.result_count < table->columns.result_count;
    return table->row_is_unfinished ? DT_OK : dt_nccl_add_row(reader, err);
}

/* Called for each line of a preamble. The first one ends the test before it. */
static dt_status start_test(dt_nccl_reader *reader, dt_error *err)
{
    if (reader->table.is_open)
        DT_TRY(end_test(reader, err));
    if (!reader->test.line)
        reader->test.line = reader->line.number;
    return DT_OK;
}

static dt_status start_table(dt_nccl_reader *reader, const dt_nccl_columns *columns, dt_error *err)
{
    /* Each copy of a test prints the header. */
    if (reader->table.is_open && reader->table.figures.rows == 0)
        return DT_OK;
    DT_TRY(start_test(reader, err));
    return dt_nccl_start_table(reader, columns, err);
}

/* 0 if the line lacks it. */
static int64_t number_after(const dt_line *line, const char *phrase)
{
    const int at = dt_line_find(line, phrase);
    int64_t number = 0;
    return at && dt_word_whole(dt_line_word(line, at), &number) ? number : 0;
}

/* Digits and dots only, so that it needs no escape in JSON. */
static dt_label leading_version(const char *text)
{
    dt_label version = {""};
    const size_t length = strspn(text, "0123456789.");
    if (length < sizeof version.text)
        memcpy(version.text, text, length);
    return version;
}

/* "# nccl-tests version 2.17.6 nccl-headers=22807 nccl-library=22807" */
static void read_tests_version(dt_nccl_preamble *test, const dt_line *line, int at)
{
    static const char key[] = "nccl-library=";
    test->tests_version = leading_version(dt_line_word(line, at));
    for (int64_t code; at < line->count; at++)
        if (strncmp(line->words[at], key, strlen(key)) == 0 &&
            dt_word_whole(line->words[at] + strlen(key), &code))
            dt_nccl_set_version(test, code);
}

/* "NCCL version 2.9.9+cuda11.2" */
static void read_library_version(dt_nccl_preamble *test, const char *word)
{
    const char *cuda = strstr(word, "+cuda");
    if (leading_version(word).text[0])
        test->library_version = leading_version(word);
    if (cuda)
        test->cuda_version = leading_version(cuda + strlen("+cuda"));
}

/* "# nThread 1 nGpus 8 minBytes 8 maxBytes 1024 step: 2(factor) ..." */
static void read_sizes(dt_nccl_preamble *test, const dt_line *line)
{
    dt_decimal step = {0};
    const char *unit = dt_decimal_parse(dt_line_word(line, dt_line_find(line, "step:")), &step);
    test->max_bytes = number_after(line, "maxBytes");
    test->step_is_factor = unit && strcmp(unit, "(factor)") == 0;
    if (!unit || !dt_decimal_scale(step, 1, &test->step, NULL) || test->step < 0 ||
        test->step >> 60)
        test->step = 0;
}

/* "#  Rank  0 Group  0 Pid 383231 on host0 device  0 [0000:c3:00] NVIDIA H100 80GB HBM3" */
static dt_status read_rank(dt_nccl_reader *reader, int host_at, dt_error *err)
{
    const dt_line *line = &reader->line;
    char device[DT_LINE_BYTES + 1] = "";
    char *end = device;
    int at = host_at + 3;
    for (at += dt_line_word(line, at)[0] == '['; at < line->count; at++)
        end = stpcpy(stpcpy(end, end > device ? " " : ""), line->words[at]);
    reader->test.ends_in_rank = true;
    return dt_nccl_add_rank(reader, number_after(line, "Rank"), number_after(line, "Group"),
                            line->words[host_at], device, err);
}

/* 0 unless the line lists a rank. */
static int find_host(const dt_line *line)
{
    const int pid = dt_line_find(line, "Rank") ? dt_line_find(line, "Pid") : 0;
    return pid && strcmp(dt_line_word(line, pid + 1), "on") == 0 &&
                   strcmp(dt_line_word(line, pid + 3), "device") == 0
               ? pid + 2
               : 0;
}

/* A test that fails to start prints some of its preamble, which the next one must not inherit. */
static dt_status restart_test(dt_nccl_reader *reader, bool is_repeated, dt_error *err)
{
    if (is_repeated)
        DT_TRY(end_test(reader, err));
    return start_test(reader, err);
}

static dt_status read_preamble(dt_nccl_reader *reader, dt_error *err)
{
    const dt_line *line = &reader->line;
    dt_nccl_preamble *test = &reader->test;
    const int version = dt_line_find(line, "nccl-tests version");
    const int name = dt_line_find(line, "Collective test starting:");
    const int host = find_host(line);
    if (version && dt_line_find(line, "#")) {
        DT_TRY(restart_test(reader, test->line != 0, err));
        read_tests_version(test, line, version);
    } else if (name) {
        const char *word = dt_line_word(line, name), *suffix = strstr(word, "_perf");
        DT_TRY(restart_test(reader, test->collective || test->max_bytes, err));
        test->collective =
            dt_nccl_keep_text(reader, word, suffix ? (size_t)(suffix - word) : strlen(word));
    } else if (number_after(line, "nThread") && number_after(line, "nGpus")) {
        DT_TRY(restart_test(reader, test->listed_ranks > 0, err));
        read_sizes(test, line);
    } else if (host) {
        DT_TRY(start_test(reader, err));
        DT_TRY(read_rank(reader, host, err));
    } else if (number_after(line, "Reducing maxBytes to")) {
        test->max_bytes = number_after(line, "Reducing maxBytes to");
    } else if (!reader->table.is_open && !dt_line_find(line, "#")) {
        test->ends_in_rank = false; /* such as "...", where more ranks may have stood */
    }
    return dt_batch_status(reader->batch, err);
}

static dt_status read_line(dt_nccl_reader *reader, dt_error *err)
{
    const dt_line *line = &reader->line;
    if (reader->table.is_open) {
        bool is_row = false;
        DT_TRY(read_row(reader, &is_row, err));
        if (is_row)
            return DT_OK;
    }
    if (dt_line_find(line, "NCCL") &&
        !dt_line_find(line, "#")) { /* the library's own output, which can be most of a log */
        const int version = dt_line_find(line, "NCCL version");
        if (version)
            read_library_version(&reader->test, dt_line_word(line, version));
        return DT_OK;
    }
    if (reader->table.is_open &&
        (dt_line_find(line, "Out of bounds values") ||
         (!reader->table.closing_lines && dt_line_find(line, "Avg bus bandwidth"))))
        return ++reader->table.closing_lines < count_copies(reader) ? DT_OK : end_test(reader, err);
    dt_nccl_columns columns;
    if (dt_nccl_header_read(line, &columns))
        return start_table(reader, &columns, err);
    return read_preamble(reader, err);
}

static dt_status read_log(dt_nccl_reader *reader, dt_error *err)
{
    const dt_import_request *request = reader->request;
    for (;;) {
        DT_TRY(dt_line_next(&reader->line, err));
        if (reader->line.is_at_end)
            break;
        if (reader->line.count > 0)
            DT_TRY(read_line(reader, err));
        if (request->progress && reader->line.number % PROGRESS_LINES == 0)
            DT_TRY(request->progress(request->context, reader->line.read_bytes, err));
    }
    DT_TRY(end_test(reader, err));
    settle_rowless(reader, false);
    if (reader->summary->tables.count > 0)
        return DT_OK;
    if (reader->first_cut_line)
        return DT_BAD_INPUT(err, "line %" PRId64 ": the log is cut off, and holds no whole table",
                            reader->first_cut_line);
    reader->summary->is_not_a_log = true;
    return DT_BAD_INPUT(err, "not an nccl-tests log: it has no table of sizes and times");
}

dt_status dt_nccl_log_read(dt_input *input, const dt_import_request *request, dt_batch *batch,
                           dt_nccl_summary *summary, dt_error *err)
{
    dt_nccl_reader reader = {
        .request = request, .batch = batch, .summary = summary, .line.input = input};
    *summary = (dt_nccl_summary){0};
    batch->format = "nccl-tests";
    dt_status status = read_log(&reader, err);
    dt_nccl_forget_test(&reader);
    return status;
}
