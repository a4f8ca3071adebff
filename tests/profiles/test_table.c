#include "tests/profiles/text_profile.h"

#define MATMULS "dtype,m,n,k,time_us\n"
#define MM "aten.mm [[2,4],[4,3]] [\"bfloat16\",\"bfloat16\"] "
#define THREE_HALVES "[\"float16\",\"float16\",\"float16\"] "

static const struct {
    const char *text, *samples;
    dt_import_hints hints;
} reading_cases[] = {
    {MATMULS "bf16,2,3,4,1.5\n", MM "1500ns\n", {0}},
    {"Run of May 3, second try\n\nTime "
     "(\xC2\xB5s);K;Split;N;M;DType\n1,5;4;test;3;2;torch.bfloat16",
     MM "1500ns\n",
     {0}},
    {"device,system,batch," MATMULS "X1,lab,5,float,2,3,4,2e3\n,,,BF16,2.0,3,4,0.0014\n",
     "X1 lab aten.bmm [[5,2,4],[5,4,3]] [\"float32\",\"float32\"] 2000000ns\nX2 " MM "1ns\n",
     {.device = "X2"}},
    {MATMULS ",,,,us\nbf16,2,3,4,1\n# again\n" MATMULS "bf16,2,3,4,2,,\nbf16,2,3,4,0\n```\n",
     MM "1000ns\n" MM "2000ns\n",
     {0}},
    {MATMULS "nvfp4,2,3,4,1\n", "aten.mm [[2,4],[4,3]] [\"nvfp4\",\"nvfp4\"] 1000ns\n", {0}},

    {"dtype,batch,heads,kv_heads,seq,head_dim,causal,time_us\nhalf,2,8,4,16,64,TRUE,1\n",
     "aten.scaled_dot_product_attention [[2,8,16,64],[2,4,16,64],[2,4,16,64]] " THREE_HALVES
     "{\"is_causal\":true} 1000ns\n",
     {0}},
    {"dtype,batch_size,num_heads,num_kv_heads,seq_len,head_dim,is_causal,time_us\nhalf,2,8,4,16,64,"
     "1,1\n",
     "aten.scaled_dot_product_attention [[2,8,16,64],[2,4,16,64],[2,4,16,64]] " THREE_HALVES
     "{\"is_causal\":true} 1000ns\n",
     {0}},
    {"batch_size,batch," MATMULS "7,1,bf16,2,3,4,1\n", MM "1000ns\n", {0}},
    {"dtype,heads,seq,Head Dim,time_us\nfp16,8,16,64,1\n",
     "aten.scaled_dot_product_attention [[1,8,16,64],[1,8,16,64],[1,8,16,64]] " THREE_HALVES
     "{\"is_causal\":false} 1000ns\n",
     {0}},

    {"dtype,op,rows,cols,bytes,time_us\nfp32,Add,2,5,,1\nfp8,aten::gelu,2,5,,1\n"
     "fp16,silu_mul,2,5,,1\nfp16,rms_norm,2,5,77,1\n",
     "aten.add [[2,5],[2,5]] [\"float32\",\"float32\"] {\"bytes\":120} 1000ns\n"
     "aten.gelu [[2,5]] [\"float8_e4m3fn\"] {\"bytes\":20} 1000ns\n"
     "silu_mul [[2,5],[2,5]] [\"float16\",\"float16\"] {\"bytes\":60} 1000ns\n"
     "aten.rms_norm [[2,5]] [\"float16\"] {\"bytes\":77} 1000ns\n",
     {0}},

    {"collective,ranks,hosts,bytes,dtype,time_us\nAllReduce,8,2,1024,fp16,9\nalltoall,4,,64,,9\n"
     "all_gather,4,1,0,,9\n",
     "all_reduce float16 8/2 1024B 9000ns\nall_to_all 4/-1 64B 9000ns\n",
     {0}},
    {"bytes,time_us\n64,9\n",
     "broadcast 12/2 64B 9000ns\n",
     {.collective = "broadcast", .ranks = 12, .ranks_per_host = 8}},
    {"collective,ranks,bytes," MATMULS ",,,bf16,2,3,4,1\nreduce,2,8,,,,,1\n",
     MM "1000ns\nreduce 2/-1 8B 1000ns\n",
     {0}},

    /* Another row, before or after, says what a comma means. */
    {"dtype;m;n;k;time_us\nbf16;2;3;4;1,234\nbf16;2;3;4;1,5\nbf16;2;3;4;1.234\n",
     MM "1234ns\n" MM "1500ns\n" MM "1234000ns\n",
     {0}},
    {MATMULS "bf16,2,3,4,\"1,234.5\"\nbf16,2,3,4,\"1,234\"\nbf16,2,3,4,1.234\n",
     MM "1234500ns\n" MM "1234000ns\n" MM "1234ns\n",
     {0}},
    {"collective,ranks,bytes,time_us\nreduce,2,\"4,096\",1 000\n",
     "reduce 2/-1 4096B 1000000ns\n",
     {0}},
};

START_TEST(rows_become_samples)
{
    const text_profile got = read_text_profile(reading_cases[_i].text, reading_cases[_i].hints);
    assert_ok(got.status, got.err);
    ck_assert_str_eq(got.samples, reading_cases[_i].samples);
}
END_TEST

static const struct {
    const char *text, *message;
} broken_cases[] = {
    {MATMULS, "line 1: no rows follow the header"},
    {"m," MATMULS "2,bf16,2,3,4,1\n", "line 1: two columns are named m"},
    {MATMULS "bf16,2,3,4,1\n\nbf16,2,3",
     "line 4: the row has 3 cells and the header 5; the file is cut"},
    {MATMULS "bf16,2,3,4,1,5\n", "line 2: the row has 6 cells and the header 5"},
    {MATMULS "bf16,2,3,4,\n", "line 2: time_us is missing"},
    {MATMULS "bf16,2,3,4,nan\n", "line 2: time_us is \"nan\""},
    {MATMULS "bf16,2,3,4,-1\n", "line 2: time_us is \"-1\""},
    {MATMULS "bf16,2,3,4,1e12\n", "line 2: time_us is \"1e12\""},
    {MATMULS "bf16,0,3,4,1\n", "line 2: m is \"0\", but must be a whole number from 1"},
    {MATMULS "bf16,2,1.125,4,1\n", "line 2: n is \"1.125\""},
    {MATMULS "bf16,1e9,3,1e9,1\n", "line 2: a tensor has more than the limit"},
    {MATMULS "b\\f,2,3,4,1\n", "line 2: dtype is \"b\\f\""},
    {"m,n,k,time_us\n2,3,4,1\n", "line 2: dtype is missing"},
    {"device," MATMULS "caf\xE9,bf16,2,3,4,1\n", "line 2: device is not UTF-8"},
    {"dtype,heads,seq,head_dim,causal,time_us\nfp16,8,16,64,2,1\n", "line 2: causal is \"2\""},
    {"dtype,op,rows,cols,time_us\nodd,add,2,2,1\n", "line 2: bytes is missing"},
    {"collective,ranks,bytes,time_us\n,,[MiB],us\nreduce,2,8,1\n",
     "line 2: bytes is in bytes, not [MiB]"},
    {MATMULS ",,,thousands,\nbf16,2,3,4,1\n", "line 2: k is in plain numbers, not thousands"},
    {"collective,bytes,time_us\nreduce,8,1\n", "line 2: ranks is missing; give --ranks"},
    {"collective,ranks,hosts,bytes,time_us\nreduce,2,3,8,1\n", "line 2: hosts is \"3\""},
    {"collective,ranks,bytes," MATMULS "reduce,2,8,bf16,2,3,4,1\n",
     "line 2: the row fills the columns of more"},
    {"dtype;m;n;k;time_us\nbf16;2;3;4;1,234\n",
     "line 2: \"1,234\" could be a fraction or thousands"},
    {"dtype;m;n;k;time_us\nbf16;2;3;4;1.234\nbf16;2;3;4;1,5\n", "line 2: \"1.234\" could be"},
};

START_TEST(a_broken_table_names_the_line_and_the_cause)
{
    const text_profile got = read_text_profile(broken_cases[_i].text, (dt_import_hints){0});
    ck_assert_int_eq(got.status, DT_ERR_INPUT);
    ck_assert_int_eq(got.kind, DT_PROFILE_TABLE);
    assert_contains(got.err.message, broken_cases[_i].message);
}
END_TEST

static const char *const other_files[] = {
    "device,sms,dram_gb_per_s\nX1,108,1555\n",
    "file,collective,ranks,rows,max_bytes,sum_time_us\na.log,all_reduce,8,34,64,1.5\n",
    "dtype,m,n,k\nbf16,2,3,4\n",
    "# Notes\n\"Unclosed, as prose may be.\n",
};

START_TEST(other_text_is_not_mistaken_for_a_table)
{
    const text_profile got = read_text_profile(other_files[_i], (dt_import_hints){0});
    ck_assert_int_eq(got.status, DT_ERR_INPUT);
    ck_assert_int_eq(got.kind, DT_PROFILE_NONE);
    assert_contains(got.err.message, "not a table of measurements");
}
END_TEST

START_TEST(rows_can_be_read_without_times_and_keep_their_cells)
{
    const char text[] = "M,n,k,dtype,time_us,note\n2,3,4,bf16,unknown\n";
    const dt_import_hints hints = {0};
    dt_batch batch = {0};
    dt_input *input = NULL;
    dt_table *table = NULL;
    dt_table_row row;
    dt_error err = {0};
    assert_ok(dt_input_open(write_bytes("rows.csv", text, strlen(text)).text, &input, &err), err);
    assert_ok(dt_table_open(input, &hints, &batch, false, &table, &err), err);
    assert_ok(dt_table_next(table, &row, &err), err);
    ck_assert_str_eq(dt_table_header(table)->cells[0], "M");
    ck_assert_uint_eq(row.csv.count, 6);
    ck_assert_str_eq(row.csv.cells[4], "unknown");
    ck_assert_str_eq(row.csv.cells[5], "");
    ck_assert_int_eq(row.time_ns, DT_UNKNOWN);
    ck_assert_str_eq(dt_batch_spell(&batch, row.signature.shapes), "[[2,4],[4,3]]");
    assert_ok(dt_table_next(table, &row, &err), err);
    ck_assert_uint_eq(row.csv.count, 0);
    dt_table_close(table);
    dt_input_close(input);
    dt_batch_free(&batch);
}
END_TEST

Suite *test_suite(void)
{
    TCase *tcase = tcase_create("all");
    ADD_ROWS(tcase, rows_become_samples, reading_cases);
    ADD_ROWS(tcase, a_broken_table_names_the_line_and_the_cause, broken_cases);
    ADD_ROWS(tcase, other_text_is_not_mistaken_for_a_table, other_files);
    tcase_add_test(tcase, rows_can_be_read_without_times_and_keep_their_cells);
    return suite_of("table", tcase);
}
