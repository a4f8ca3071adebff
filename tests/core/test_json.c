#include "core/io/json_write.h"
#include "tests/core/shorthand.h"

#include <math.h>

static dt_arena arena;
static dt_json root;
static dt_error err;

static void free_document(void)
{
    dt_arena_free(&arena);
}

static dt_status parse(const char *text, const dt_json_stream *stream)
{
    dt_input *input = NULL;
    assert_ok(dt_input_open(write_json("in.json", text).text, &input, &err), err);
    dt_status status = dt_json_read(input, stream, &arena, &root, &err);
    dt_input_close(input);
    return status;
}

static dt_status parse_and_free(char *text)
{
    dt_status status = parse(text, NULL);
    free(text);
    return status;
}

static const struct {
    const char *text;
    bool is_integer, is_double;
    int64_t integer;
    double number;
    const char *description;
} value_cases[] = {
    {"8", true, true, 8, 8, "8"},
    {"-8.0", true, true, -8, -8, "-8.0"},
    {"1e3", true, true, 1000, 1000, "1e3"},
    {"0.25", false, true, 0, 0.25, "0.25"},
    {"1e19", false, true, 0, 1e19, "1e19"},
    {"1e999", false, false, 0, 0, "1e999"},
    {"'8'", false, false, 0, 0, "a string"},
    {"true", false, false, 0, 0, "true"},
    {"null", false, false, 0, 0, "null"},
    {"[8]", false, false, 0, 0, "a list"},
    {"{}", false, false, 0, 0, "an object"},
};

START_TEST(values_convert_only_to_what_they_are)
{
    assert_ok(parse(value_cases[_i].text, NULL), err);
    int64_t integer = 0;
    double number = 0;
    ck_assert(dt_json_integer(&root, &integer) == value_cases[_i].is_integer);
    ck_assert(dt_json_double(&root, &number) == value_cases[_i].is_double);
    ck_assert_int_eq(integer, value_cases[_i].integer);
    ck_assert_double_eq(number, value_cases[_i].number);
    ck_assert_str_eq(dt_json_describe(&root), value_cases[_i].description);
}
END_TEST

START_TEST(members_are_found_by_their_last_key)
{
    assert_ok(parse("{'a':'first', /* note */ 'a':'\\u00e9\\ud83d\\ude00\\n',\r\n"
                    "'none':null, // note\n'nul':'x\\u0000y'}",
                    NULL),
              err);
    ck_assert_pstr_eq(dt_json_string(dt_json_get(&root, "a")), "\u00E9\U0001F600\n");
    ck_assert_ptr_eq(dt_json_get(&root, "A"), dt_json_get(&root, "a"));
    ck_assert_ptr_null(dt_json_get(&root, "none"));
    ck_assert_ptr_null(dt_json_string(dt_json_get(&root, "nul")));
    ck_assert_ptr_null(dt_json_get(dt_json_get(&root, "absent"), "a"));
}
END_TEST

static const struct {
    const char *text, *place, *cause;
} broken_cases[] = {
    {"", "line 1", "empty or not JSON"},
    {" \n ", "line 2", "empty or not JSON"},
    {"{'a':[1,\n2", "line 2, byte 10: at \"a\"", "cut off"},
    {"{'a':1,\n\n'b':}", "line 3", "not valid JSON"},
    {"{'a':1,}", "line 1", "not valid JSON"},
    {"{} {}", "line 1", "not valid JSON"},
    {"{'a':'caf\xE9'}", "at \"a\"", "not valid JSON"},
    {"{'a' 1}", "byte 6", "(a colon should be here)"},
    {"[1 2]", "byte 4", "(a comma or ] should be here)"},
    {"[01]", "byte 3", "(a comma or ] should be here)"},
    {"{a:1}", "byte 2", "no such character outside quotes"},
    {"[1,]", "byte 4", "(a value should be here)"},
    {"[-]", "byte 2", "minus sign"},
    {"[1.]", "byte 3", "decimal point"},
    {"[1e+]", "byte 4", "exponent"},
    {"[nul]", "byte 4", "true, false and null"},
    {"['C:\\data']", "byte 5", "backslash"},
    {"['\\u12g4']", "byte 6", "four hexadecimal digits"},
    {"['a\nb']", "line 1, byte 3", "line break"},
    {"[/ 1]", "byte 3", "a comment starts with"},
    {"[/* a\nb */ 1, /* c\n", "line 3", "cut off"},
    {"{'a':12", "at \"a\"", "cut off"},
    {"{} tru", "byte 6", "empty or not JSON"},
    {"{'a':NaN}", "at \"a\"", "not finite"},
    {"{'a':Infinity}", "at \"a\"", "not finite"},
    {"{'a':-Infinity}", "at \"a\"", "not finite"},
};

START_TEST(broken_text_is_refused_with_its_place)
{
    ck_assert_int_eq(parse(broken_cases[_i].text, NULL), DT_ERR_INPUT);
    assert_contains(err.message, broken_cases[_i].place);
    assert_contains(err.message, broken_cases[_i].cause);
}
END_TEST

START_TEST(nesting_is_limited_to_64)
{
    char *closers = repeat("", "]", 64, "");
    assert_ok(parse_and_free(repeat("", "[", 64, closers)), err);
    ck_assert_int_eq(parse_and_free(repeat("", "[", 65, closers)), DT_ERR_INPUT);
    assert_contains(err.message, "deeper than the limit of 64");
    free(closers);
}
END_TEST

START_TEST(a_string_may_span_chunks)
{
    assert_ok(parse_and_free(repeat("['", "abc", 100000, "']")), err);
    ck_assert_uint_eq(root.items[0].count, 300000);
}
END_TEST

/* The first chunk of 64 KiB ends before each byte of the list in turn. */
START_TEST(any_token_may_span_chunks)
{
    static const char list[] =
        "[-12.5e+3,100,true,/* a */'\\ud83d\\ude00\xC3\xA9\\n',//\n{'k':null}]";
    for (size_t before = 0; before < sizeof list; before++) {
        assert_ok(parse_and_free(repeat("", " ", 65536 - before, list)), err);
        ck_assert_uint_eq(root.count, 5);
        ck_assert_str_eq(root.items[0].text, "-12.5e+3");
        ck_assert_str_eq(root.items[1].text, "100");
        ck_assert_int_eq(root.items[2].type, DT_JSON_TRUE);
        ck_assert_str_eq(root.items[3].text, "\U0001F600\u00E9\n");
        ck_assert_str_eq(root.items[4].items[0].key, "k");
    }
}
END_TEST

START_TEST(half_a_surrogate_pair_is_a_question_mark)
{
    assert_ok(parse("'a\\ud83db'", NULL), err);
    ck_assert_str_eq(root.text, "a?b");
}
END_TEST

START_TEST(several_members_are_found_as_one_is)
{
    static const char *const keys[] = {"op", "outputs", "name", "keep"};
    static const char *const texts[] = {"{'op':1,'outputs':2,'name':3}", "{'keep':1,'x':2,'op':3}",
                                        "{'op':1,'OP':2,'Name':3,'NAME':4}",
                                        "{'op':1,'op':null,'keep':2,'keep':3}", "[1]"};
    for (size_t i = 0; i < DT_COUNT(texts); i++) {
        assert_ok(parse(texts[i], NULL), err);
        const dt_json *found[DT_COUNT(keys)];
        dt_json_get_all(&root, keys, DT_COUNT(keys), found);
        for (size_t k = 0; k < DT_COUNT(keys); k++)
            ck_assert_ptr_eq(found[k], dt_json_get(&root, keys[k]));
    }
}
END_TEST

START_TEST(an_endless_gap_is_refused)
{
    ck_assert_int_eq(parse_and_free(repeat("[", "        ", (5 << 20) / 8, "]")), DT_ERR_INPUT);
    assert_contains(err.message, "limit of 4 MiB");
}
END_TEST

static dt_status add_up(void *context, const dt_json *value, dt_error *failure)
{
    int64_t number = 0;
    if (!dt_json_integer(dt_json_get(value, "n"), &number))
        return DT_BAD_INPUT(failure, "no number");
    *(int64_t *)context += number;
    return DT_OK;
}

START_TEST(only_the_top_level_list_is_streamed)
{
    int64_t sum = 0;
    const dt_json_stream stream = {"rows", add_up, &sum, NULL};
    assert_ok(parse("{'a':{'rows':[{'n':100}]},'rows':[{'n':1,'rows':[7]},{'n':20}],'z':'last'}",
                    &stream),
              err);
    ck_assert_int_eq(sum, 21);
    ck_assert_uint_eq(dt_json_get(&root, "rows")->count, 0);
    ck_assert_uint_eq(dt_json_get(dt_json_get(&root, "a"), "rows")->count, 1);
    ck_assert_pstr_eq(dt_json_string(dt_json_get(&root, "z")), "last");
    ck_assert_int_eq(parse("{'rows':[{}]}", &stream), DT_ERR_INPUT);
    ck_assert_str_eq(err.message, "no number");
}
END_TEST

START_TEST(a_list_in_each_element_is_streamed_too)
{
    int64_t outer_sum = 0;
    int64_t inner_sum = 0;
    const dt_json_stream cells = {"cells", add_up, &inner_sum, NULL};
    const dt_json_stream rows = {"rows", add_up, &outer_sum, &cells};
    assert_ok(parse("{'cells':[{'n':1000}],'rows':[{'n':1,'cells':[{'n':10,'cells':[0]},{'n':20}]},"
                    "{'cells':[{'n':30}],'n':2},{'n':4}]}",
                    &rows),
              err);
    ck_assert_int_eq(outer_sum, 7);
    ck_assert_int_eq(inner_sum, 60);
    ck_assert_int_eq(parse("{'rows':[{'n':1},{'cells':[{'n':1},{'name':'b','n':?", &rows),
                     DT_ERR_INPUT);
    assert_contains(err.message, "rows[1]: cells[1] 'b': at \"n\"");
}
END_TEST

static void start_document(dt_writer *writer)
{
    dt_output *output = NULL;
    assert_ok(dt_output_open(scratch_path("out.json").text, &output, &err), err);
    dt_write_start(writer, output);
}

static void assert_document_is(dt_writer *writer, const char *wanted)
{
    dt_write_finish(writer);
    assert_ok(dt_output_commit(writer->output, &err), err);
    dt_output_free(writer->output);
    char *json = read_file(write_json("wanted.json", wanted).text, NULL);
    assert_file_holds(scratch_path("out.json").text, json);
    free(json);
}

START_TEST(the_writer_spells_each_kind_of_value)
{
    dt_writer writer;
    start_document(&writer);
    dt_write_string(&writer, "a\"b", "\\ \n \x1B \u00E9 \xFF\xC3");
    dt_write_array(&writer, "list");
    dt_write_integer(&writer, NULL, INT64_MAX);
    dt_write_integers(&writer, NULL, (int64_t[]){0, -10, INT64_MIN}, 3);
    dt_write_us(&writer, NULL, 1500);
    dt_write_line(&writer);
    dt_write_double(&writer, NULL, 0.1);
    dt_write_double(&writer, NULL, (double)INFINITY);
    dt_write_bool(&writer, NULL, false);
    dt_write_string(&writer, NULL, NULL);
    dt_write_array_end(&writer);
    assert_document_is(
        &writer,
        "{'a\\'b':'\\\\ \\n \\u001B \u00E9 ?\?',"
        "'list':[9223372036854775807,[0,-10,-9223372036854775808],1.5,\n0.1,null,false,null]}\n");
}
END_TEST

START_TEST(text_in_memory_is_read_and_written_without_a_file)
{
    static const char text[] = "[ [64, 32], \"a b\", {\"x\": 1.50} ] and more";
    dt_arena own = {0};
    dt_json value;
    ck_assert_int_eq(dt_json_parse(text, strlen(text), &own, &value, NULL), DT_ERR_INPUT);
    assert_ok(dt_json_parse(text, strlen(text) - strlen("and more"), &own, &value, &err), err);
    ck_assert_str_eq(dt_json_spell(&own, &value), "[[64,32],\"a b\",{\"x\":1.50}]");
    dt_arena_free(&own);
}
END_TEST

START_TEST(a_copied_value_is_written_as_it_was_read)
{
#define VALUE "{'n':[1.50,1e400,-0],'s':'x\\u0000y','e':[{},[]],'t':true,'f':false,'z':null}"
    assert_ok(parse(VALUE, NULL), err);
    dt_arena other = {0};
    dt_json copy = dt_json_copy(&other, &root);
    free_document();
    dt_writer writer;
    start_document(&writer);
    dt_write_value(&writer, "v", &copy);
    assert_document_is(&writer, "{'v':" VALUE "}\n");
    dt_arena_free(&other);
}
END_TEST

Suite *test_suite(void)
{
    TCase *tcase = tcase_create("all");
    tcase_add_checked_fixture(tcase, NULL, free_document);
    ADD_ROWS(tcase, values_convert_only_to_what_they_are, value_cases);
    tcase_add_test(tcase, members_are_found_by_their_last_key);
    ADD_ROWS(tcase, broken_text_is_refused_with_its_place, broken_cases);
    tcase_add_test(tcase, nesting_is_limited_to_64);
    tcase_add_test(tcase, a_string_may_span_chunks);
    tcase_add_test(tcase, any_token_may_span_chunks);
    tcase_add_test(tcase, half_a_surrogate_pair_is_a_question_mark);
    tcase_add_test(tcase, several_members_are_found_as_one_is);
    tcase_add_test(tcase, an_endless_gap_is_refused);
    tcase_add_test(tcase, only_the_top_level_list_is_streamed);
    tcase_add_test(tcase, a_list_in_each_element_is_streamed_too);
    tcase_add_test(tcase, the_writer_spells_each_kind_of_value);
    tcase_add_test(tcase, text_in_memory_is_read_and_written_without_a_file);
    tcase_add_test(tcase, a_copied_value_is_written_as_it_was_read);
    return suite_of("json", tcase);
}
