/* Most rows here move 4,000,000 bytes in 100 us, which is 40 GB/s. On 4 ranks the bus bandwidth is
 * 1.5 times that for all-reduce, and 0.75 times for the sharded collectives. */
#include "tests/profiles/text_profile.h"

#define RESULTS(check) "time algbw busbw " check " time algbw busbw " check "\n# (B) (elements)\n"
#define HEADER "# size count type redop root " RESULTS("#wrong")
#define OLD_HEADER(labels) "# size count type " labels " " RESULTS("error")
#define TWICE(result) " " result " " result "\n"
#define ALL_REDUCE_ROW "4000000 1000000 float sum -1" TWICE("100.0 40.00 60.00 0")
#define FOOTER "# Out of bounds values : 0 OK\n# Avg bus bandwidth : 60\n"
#define SIZES "# nThread 1 nGpus 1 minBytes 2000000 maxBytes 4000000 step: 2(factor) iters: 20\n"
#define RANK(rank, group, host)                                                                    \
    "#  Rank " #rank " Group " #group " Pid 7 on " #host " device 0 [0x10] Big GPU\n"
#define FOUR_RANKS RANK(0, 0, a) RANK(1, 0, a) RANK(2, 0, b) RANK(3, 0, b)
#define FIRST_ROW "2000000 500000 float sum -1 50.00 40.00 60.00 0 50.00 40.00 60.00 0\n"
#define START "# Collective test starting: all_reduce_perf\n" SIZES FOUR_RANKS HEADER
#define WHOLE START FIRST_ROW ALL_REDUCE_ROW FOOTER

#define RCCL_ROW(name, in_place, time)                                                             \
    "{\"name\":\"" name                                                                            \
    "\",\"nodes\":2,\"ranks\":4,\"gpusPerRank\":4,\"size\":8,\"type\":\"float\","                  \
    "\"inPlace\":" #in_place ",\"time\":" #time "}"

static const dt_import_hints no_hints = {0};

START_TEST(a_row_gives_two_samples_with_all_that_the_log_says)
{
    const text_profile got = read_text_profile(
        "# nccl-tests version 2.17.6 nccl-headers=22705 nccl-library=22807\n" START
        "0 0 float sum -1 0.30 0.00 0.00 0 0.30 0.00 0.00 0\n"
        "4000000 2000000 half sum -1 100.0 40.00 60.00 0 80.00 50.00 75.00 0\n" FOOTER,
        (dt_import_hints){.device = "unused", .system = "lab"});
#define SETTING                                                                                    \
    "Big GPU lab {\"nccl\":\"2.28.7\",\"nccl-tests\":\"2.17.6\"} all_reduce float16 4/2 "
    ck_assert_str_eq(got.samples,
                     SETTING "4000000B 100000ns\n" SETTING "4000000B 80000ns in place\n");
    ck_assert_str_eq(got.warnings, "");
}
END_TEST

static const struct {
    const char *text, *first_sample;
    dt_import_hints hints;
} setting_cases[] = {
    {HEADER ALL_REDUCE_ROW, "all_reduce float32 4/-1 ", {0}},
    {HEADER ALL_REDUCE_ROW, "X1 all_reduce float32 4/2 ", {.device = "X1", .ranks_per_host = 2}},
    {HEADER "4000000 250000 float sum -1" TWICE("100.0 40.00 30.00 0"),
     "reduce_scatter float32 4/",
     {0}},
    {HEADER "4000000 250000 float none -1" TWICE("100.0 40.00 30.00 0"),
     "all_gather float32 4/",
     {0}},
    {HEADER "4000000 250000 float none -1 100.0 40.00 30.00 0 100.0 40.00 30.00 N/A\n",
     "all_to_all float32 4/",
     {0}},
    {HEADER "4000000 1000000 float sum -1" TWICE("100.0 40.00 40.00 0"),
     "all_reduce float32 2/",
     {0}},
    {HEADER "4000000 1000000 float sum -1 100.0 40.00 40.00 0 100.0 40.00 40.00 N/A\n",
     "send_recv float32 6/",
     {.ranks = 6}},
    {HEADER "4000000 1000000 float sum -1" TWICE("100.0 40.00 40.00 N/A"),
     "send_recv float32 6/",
     {.ranks = 6}},
    {HEADER "4000000 1000000 float sum 0" TWICE("100.0 40.00 40.00 0"),
     "reduce float32 6/3 ",
     {.hosts = 3, .ranks_per_host = 2}},
    {HEADER "4000000 250000 float none 0" TWICE("100.0 40.00 30.00 0"),
     "scatter float32 4/",
     {.collective = "scatter"}},
    {HEADER "8 2 float sum -1" TWICE("100.0 0.00 0.00 0"),
     "all_reduce float32 9/",
     {.collective = "all_reduce", .ranks = 9}},
    {OLD_HEADER("") "4000000 250000 float" TWICE("100.0 40.00 30.00 N/A"),
     "all_gather float32 4/",
     {0}},
    {OLD_HEADER("redop") "4000000 250000 float" TWICE("100.0 40.00 30.00 N/A"),
     "all_to_all float32 4/",
     {0}},
    {FOUR_RANKS OLD_HEADER("root") "4000000 1000000 float 0" TWICE("100.0 40.00 40.00 1e-07"),
     "Big GPU broadcast float32 4/2 ",
     {0}},
    {"NCCL version 2.9.9+cuda11.2\n" HEADER ALL_REDUCE_ROW,
     "{\"cuda\":\"11.2\",\"nccl\":\"2.9.9\"} all_reduce",
     {0}},
    {"# Collective test starting: hypercube_perf\n" FOUR_RANKS HEADER ALL_REDUCE_ROW,
     "Big GPU hypercube float32 4/2 ",
     {0}},
    /* Two groups of two, and lists that were shortened at the end and in the middle. */
    {RANK(0, 0, a) RANK(1, 1, a) RANK(2, 0, b) RANK(3, 1, b) HEADER
     "4000000 1000000 float sum -1" TWICE("100.0 40.00 40.00 0"),
     "Big GPU all_reduce float32 2/2 ",
     {0}},
    {RANK(0, 0, a) RANK(1, 0, a) "...\n" HEADER ALL_REDUCE_ROW,
     "Big GPU all_reduce float32 4/-1 ",
     {0}},
    {RANK(0, 0, a) "...\n" RANK(3, 0, b) HEADER ALL_REDUCE_ROW,
     "Big GPU all_reduce float32 4/-1 ",
     {0}},
    /* The bandwidths fit any large group, and the last rank says which. */
    {RANK(999, 0, z) "#\n" HEADER "4000000 1000000 float sum -1" TWICE("100.0 40.00 79.92 0"),
     "Big GPU all_reduce float32 1000/-1 ",
     {0}},
    /* JSON of two processes with two GPUs each, and of rccl-tests with MPI. */
    {"{\"args\":[\"/bin/all_gather_perf\"],\"nccl_version\":22807,\"config\":{\"ngpus\":2,"
     "\"minimum_bytes\":8,\"devices\":[{\"rank\":0,\"hostname\":\"a\",\"device_info\":\"X\"},"
     "{\"rank\":2,\"hostname\":\"b\",\"device_info\":\"X\"}]},\"results\":[{\"size\":8,"
     "\"type\":\"half\",\"out_of_place\":{\"time\":2.5,\"alg_bw\":\"nan\"}}]}",
     "X {\"nccl\":\"2.28.7\"} all_gather float16 4/2 8B 2500ns\n",
     {0}},
    {"[" RCCL_ROW("AllReduce", 0, 3) "," RCCL_ROW("AllReduce", 1, 2) "," RCCL_ROW("Broadcast", 0,
                                                                                  1) "]",
     "all_reduce float32 16/2 8B 3000ns\nall_reduce float32 16/2 8B 2000ns in place\n"
     "broadcast float32 16/2 8B 1000ns\n",
     {0}},
};

START_TEST(columns_and_hints_fill_in_what_a_log_leaves_out)
{
    const text_profile got = read_text_profile(setting_cases[_i].text, setting_cases[_i].hints);
    const char *wanted = setting_cases[_i].first_sample;
    assert_ok(got.status, got.err);
    ck_assert_msg(strncmp(got.samples, wanted, strlen(wanted)) == 0, "read %s", got.samples);
    ck_assert_str_eq(got.warnings, "");
}
END_TEST

static const struct {
    const char *text, *message;
    dt_import_hints hints;
} refusal_cases[] = {
    {HEADER "4000000 250000 float none -1" TWICE("100.0 40.00 30.00 N/A"),
     "line 1: the log does not name the collective, and the columns fit all_gather or all_to_all; "
     "give --collective",
     {0}},
    {HEADER "4000000 250000 float none 0" TWICE("100.0 40.00 30.00 0"),
     "fit gather or scatter, but not reduce",
     {.collective = "reduce"}},
    {HEADER "4000000 250000 float none -1" TWICE("100.0 30.00 30.00 0"),
     "collective; give --collective",
     {0}},
    {HEADER "4000000 1000000 float none 0" TWICE("100.0 40.00 40.00 0"),
     "line 1: the log does not list its ranks; give --ranks",
     {0}},
    /* 0.07 over 0.04 is at least 1.44, which takes 4 ranks. */
    {HEADER "4000 1000 float sum -1" TWICE("100.0 0.04 0.07 0"),
     "show 4 to 16777216 ranks, not 3",
     {.ranks = 3}},
    {HEADER ALL_REDUCE_ROW, "--hosts is more than the table's 4 ranks", {.hosts = 5}},
    {START FIRST_ROW, "line 9: the log is cut off, and holds no whole table", {0}},
    {SIZES "Test CUDA failure\n", "line 2: the log is cut off", {0}},
    {HEADER ALL_REDUCE_ROW "4000000 1000000 float sum -1 100.0 40.",
     "line 4: the log is cut off",
     {0}},
    {HEADER ALL_REDUCE_ROW "40000", "line 4: the log is cut off", {0}},
    {HEADER "4000000 1000000 float sum -1 oops 40.00 60.00 0\n" ALL_REDUCE_ROW,
     "line 3: the row does not fit",
     {0}},
    {WHOLE HEADER "4000000 1000000 float sum -1 100.0 40.00 60.00 0\n" FOOTER,
     "line 15: the row does not fit",
     {0}},
    {HEADER "4x" ALL_REDUCE_ROW, "line 3: the row does not fit", {0}},
    {"# size count type redop root cputime algbw busbw #wrong\n",
     "line 1: cputime is the time to launch",
     {0}},
};

START_TEST(nothing_is_guessed_and_a_fault_names_its_line)
{
    const text_profile got = read_text_profile(refusal_cases[_i].text, refusal_cases[_i].hints);
    ck_assert_int_eq(got.status, DT_ERR_INPUT);
    ck_assert_int_eq(got.kind, DT_PROFILE_NCCL_LOG);
    assert_contains(got.err.message, refusal_cases[_i].message);
}
END_TEST

static const struct {
    const char *text, *warning;
    dt_import_hints hints;
} warning_cases[] = {
    {WHOLE START, "line 19: this test is cut off at line 20 after 0 rows", {0}},
    {START FIRST_ROW WHOLE, "line 7: this test is cut off at line 10 after 1 row,", {0}},
    {"# Collective test starting: gather_perf\n" SIZES RANK(0, 0, z) WHOLE,
     "line 1: this test is cut off",
     {0}},
    {START FIRST_ROW "4000000 1000000 float sum -1" TWICE("100.0 40.00 60.00 12"),
     "line 7: 1 of the table's rows failed validation",
     {0}},
    {WHOLE, "--collective is not used: the table shows all_reduce", {.collective = "reduce"}},
    {WHOLE, "--ranks is not used: the table shows 4", {.ranks = 8}},
};

START_TEST(whole_tables_are_kept_despite_a_warning)
{
    const text_profile got = read_text_profile(warning_cases[_i].text, warning_cases[_i].hints);
    assert_ok(got.status, got.err);
    ck_assert_str_eq(got.samples, read_text_profile(WHOLE, no_hints).samples);
    assert_contains(got.warnings, warning_cases[_i].warning);
}
END_TEST

#define NAME "# Collective test starting: all_reduce_perf\n"
#define HOST(host) RANK(0, 0, host) RANK(1, 0, host) RANK(2, 0, host) RANK(3, 0, host)
static const char *const starts_of_two_copies[] = {
    NAME NAME SIZES SIZES HOST(a) HOST(b) HEADER HEADER FIRST_ROW FIRST_ROW,
    NAME SIZES HOST(a) NAME SIZES HOST(b) HEADER HEADER FIRST_ROW FIRST_ROW,
    NAME SIZES HOST(a) HEADER NAME SIZES HOST(b) HEADER FIRST_ROW FIRST_ROW,
    SIZES SIZES HOST(a) HOST(b) HEADER FIRST_ROW FIRST_ROW,
};

START_TEST(copies_of_a_test_without_mpi_each_ran_on_one_host)
{
    char text[4096];
    (void)snprintf(text, sizeof text, "%s" ALL_REDUCE_ROW FOOTER ALL_REDUCE_ROW FOOTER,
                   starts_of_two_copies[_i]);
    const text_profile got = read_text_profile(text, (dt_import_hints){.hosts = 2});
    assert_ok(got.status, got.err);
#define PAIR(size)                                                                                 \
    "Big GPU all_reduce float32 4/1 " size "\nBig GPU all_reduce float32 4/1 " size " in place\n"
    ck_assert_str_eq(got.samples, PAIR("2000000B 50000ns") PAIR("2000000B 50000ns")
                                      PAIR("4000000B 100000ns") PAIR("4000000B 100000ns"));
    assert_contains(got.warnings, "2 copies of the test ran apart, each on 4 ranks");
    ck_assert_ptr_null(strstr(got.warnings, "cut off"));
}
END_TEST

START_TEST(a_log_cut_at_any_byte_gives_whole_tables_or_nothing)
{
    const text_profile whole = read_text_profile(WHOLE, no_hints);
    char text[] = WHOLE;
    const size_t last_result = strlen(START FIRST_ROW ALL_REDUCE_ROW) - 1;
    for (size_t length = strlen(text); length > 0; text[--length] = '\0') {
        const text_profile got = read_text_profile(text, no_hints);
        ck_assert_int_eq(got.status, length >= last_result ? DT_OK : DT_ERR_INPUT);
        ck_assert_str_eq(got.samples, length >= last_result ? whole.samples : "");
    }
}
END_TEST

/* A '|' marks where nccl-tests may have paused in a row. */
static const char pieces[] =
    START "2000000 500000 float sum -1| 50.00 40.00 60.00 0| 50.00 40.00 60.00 0|\n"
          "4000000 1000000 float sum -1| 100.0 40.00 60.00 0| 100.0 40.00 60.00 0|\n" FOOTER;

START_TEST(prefixes_and_other_output_change_nothing)
{
    static const char *const prefixes[] = {"", "0: ", "[1,0]<stdout>:", "2025-01-02T03:04:05.678Z ",
                                           "[pod/job-0] \033[32m"};
    static const char *const noises[] = {"a:25:25 [0] NCCL INFO Launch mode Parallel",
                                         "10-0-0-1:7:9 [2] NCCL INFO 2 2 internal 1.5 2.5 3.5 0",
                                         "libfabric: warn: 3 retries"};
    uint64_t seed = (uint64_t)_i;
    const char *prefix = prefixes[(size_t)_i % DT_COUNT(prefixes)];
    char *text = NULL;
    size_t size = 0;
    FILE *stream = open_memstream(&text, &size);
    (void)fputs(prefix, stream);
    for (const char *at = pieces; *at; at++) {
        if (*at != '|')
            (void)fprintf(stream, "%c%s", *at, *at == '\n' ? prefix : "");
        if ((*at == '|' || *at == '\n') && random_below(&seed, 2))
            (void)fprintf(stream, "%s\r\n%s", noises[random_below(&seed, DT_COUNT(noises))],
                          prefix);
    }
    (void)fclose(stream);
    const text_profile got = read_text_profile(text, no_hints);
    assert_ok(got.status, got.err);
    ck_assert_str_eq(got.samples, read_text_profile(WHOLE, no_hints).samples);
    ck_assert_str_eq(got.warnings, "");
    free(text);
}
END_TEST

START_TEST(a_table_is_found_after_much_else)
{
    enum { OTHER_BYTES = 200 * 1000 };
    static char text[OTHER_BYTES + sizeof WHOLE];
    for (size_t i = 0; i < OTHER_BYTES; i++)
        text[i] = i % 50 == 49 ? '\n' : 'x';
    memcpy(text + OTHER_BYTES, WHOLE, sizeof WHOLE);
    assert_contains(read_text_profile(text, no_hints).samples, "all_reduce float32 4/2 4000000B");
}
END_TEST

Suite *test_suite(void)
{
    TCase *tcase = tcase_create("all");
    tcase_set_timeout(tcase, 60);
    tcase_add_test(tcase, a_row_gives_two_samples_with_all_that_the_log_says);
    ADD_ROWS(tcase, columns_and_hints_fill_in_what_a_log_leaves_out, setting_cases);
    ADD_ROWS(tcase, nothing_is_guessed_and_a_fault_names_its_line, refusal_cases);
    ADD_ROWS(tcase, whole_tables_are_kept_despite_a_warning, warning_cases);
    ADD_ROWS(tcase, copies_of_a_test_without_mpi_each_ran_on_one_host, starts_of_two_copies);
    tcase_add_test(tcase, a_log_cut_at_any_byte_gives_whole_tables_or_nothing);
    tcase_add_loop_test(tcase, prefixes_and_other_output_change_nothing, 0, 40);
    tcase_add_test(tcase, a_table_is_found_after_much_else);
    return suite_of("nccl_log", tcase);
}
