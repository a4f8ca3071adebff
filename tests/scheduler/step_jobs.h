/* Jobs for the step planner whose layers are y = x * w, with w sharded as under FSDP.
 *
 *   forward:  gK = all_gather(wK), yK = x * gK
 *   backward: hK = all_gather(wK), dwK = dy * x, rK = reduce_scatter(dwK), dxK = dy * hK
 *
 * Every unsharded tensor has 4000 bytes. Costs are given, so the planner's own nodes take no time.
 */
#ifndef DT_TESTS_SCHEDULER_STEP_JOBS_H
#define DT_TESTS_SCHEDULER_STEP_JOBS_H

#include "scheduler/step/step.h"
#include "tests/core/shorthand.h"

#include <stdarg.h>

enum { TENSOR_BYTES = 4000, US = 1000 };

typedef struct {
    int layers, product_us, gather_us, reduce_us;
    int tp_us; /* if not 0, each layer all-reduces yK as mK, and its incoming gradient as dmK */
    bool is_frozen; /* its backward is empty */
} stage_spec;

typedef struct {
    char text[32768];
} long_text;

DT_PRINTF(2, 3) static inline void append(long_text *to, const char *format, ...)
{
    size_t length = strlen(to->text);
    va_list arguments;
    va_start(arguments, format);
    int added = vsnprintf(to->text + length, sizeof to->text - length, format, arguments);
    va_end(arguments);
    if (length + (size_t)added >= sizeof to->text)
        abort();
}

static inline dt_label numbered(const char *stem, int k)
{
    dt_label label;
    (void)snprintf(label.text, sizeof label.text, "%s%d", stem, k);
    return label;
}

#define FLOATS "'outputs':[{'dtype':'float32','shape':[%d]"

static inline dt_label add_input(long_text *nodes, dt_label name, bool is_shard)
{
    append(nodes, "{'name':'%s','op':'input','keep':%s," FLOATS "}]},", name.text,
           is_shard ? "true" : "false", is_shard ? 500 : 1000);
    return name;
}

static inline dt_label add_product(long_text *nodes, dt_label name, dt_label a, dt_label b, int us)
{
    append(nodes,
           "{'name':'%s','op':'aten.mul.Tensor','inputs':['%s','%s'],'cost_us':%d," FLOATS "}]},",
           name.text, a.text, b.text, us, 1000);
    return name;
}

/* Returns the name of its wait. */
static inline dt_label add_collective(long_text *nodes, const char *op, dt_label name,
                                      dt_label input, int us)
{
    int size = strstr(op, "scatter") ? 500 : 1000;
    append(nodes,
           "{'name':'%s','op':'_c10d_functional.%s.default','inputs':['%s'],'group':'%s',"
           "'cost_us':%d," FLOATS "}]},",
           name.text, op, input.text, strcmp(op, "all_reduce") ? "dp" : "tp", us, size);
    dt_label wait;
    (void)snprintf(wait.text, sizeof wait.text, "%.16s.wait", name.text);
    append(nodes,
           "{'name':'%s','op':'" WAIT_TENSOR "','inputs':['%s'],'cost_us':0," FLOATS
           ",'view_of':'%s'}]},",
           wait.text, name.text, size, name.text);
    return wait;
}

/* Both lists end in a comma. */
static inline void write_graph(dt_label file, const long_text *nodes, const long_text *outputs)
{
    long_text graph = {0};
    append(&graph,
           "{'format':'dovetail-graph','version':1,'nodes':[%.*s],'outputs':[%.*s],"
           "'groups':{'dp':{'size':2,'hosts':2},'tp':{'size':2,'hosts':1}}}",
           (int)strlen(nodes->text) - 1, nodes->text, (int)strlen(outputs->text) - 1,
           outputs->text);
    (void)write_json(file.text, graph.text);
}

/* `values` gets the input of each layer, and then the stage's output. */
static inline void write_forward(int s, stage_spec spec, dt_label *values)
{
    long_text nodes = {0};
    long_text outputs = {0};
    values[0] = add_input(&nodes, (dt_label){"x"}, false);
    for (int k = 0; k < spec.layers; k++) {
        dt_label w = add_input(&nodes, numbered("w", k), true);
        w = add_collective(&nodes, "all_gather_into_tensor", numbered("g", k), w, spec.gather_us);
        dt_label y = add_product(&nodes, numbered("y", k), values[k], w, spec.product_us);
        values[k + 1] =
            spec.tp_us ? add_collective(&nodes, "all_reduce", numbered("m", k), y, spec.tp_us) : y;
        append(&outputs, "'%s',", values[k + 1].text);
    }
    write_graph(numbered("f", s), &nodes, &outputs);
}

/* The first stage's input is data, and so has no gradient. */
static inline void write_backward(int s, stage_spec spec, const dt_label *values)
{
    long_text nodes = {0};
    long_text outputs = {0};
    dt_label dy = add_input(&nodes, (dt_label){"dy"}, false);
    for (int k = spec.layers; k-- > 0;) {
        dt_label w = add_input(&nodes, numbered("w", k), true);
        if (s > 0 || k > 0)
            w = add_collective(&nodes, "all_gather_into_tensor", numbered("h", k), w,
                               spec.gather_us);
        if (spec.tp_us)
            dy = add_collective(&nodes, "all_reduce", numbered("dm", k), dy, spec.tp_us);
        dt_label x = add_input(&nodes, values[k], false);
        dt_label dw = add_product(&nodes, numbered("dw", k), dy, x, spec.product_us);
        dw = add_collective(&nodes, "reduce_scatter_tensor", numbered("r", k), dw, spec.reduce_us);
        append(&outputs, "'%s',", dw.text);
        if (s > 0 || k > 0)
            dy = add_product(&nodes, numbered("dx", k), dy, w, spec.product_us);
    }
    append(&outputs, "%s", s > 0 ? "'dx0'," : "");
    write_graph(numbered("b", s), &nodes, &outputs);
}

static inline void write_stage(int s, stage_spec spec, long_text *file)
{
    dt_label values[20];
    ck_assert_uint_lt((size_t)spec.layers, DT_COUNT(values));
    write_forward(s, spec, values);
    const char *y = values[spec.layers].text;
    if (spec.is_frozen)
        write_graph(numbered("b", s), &(long_text){","}, &(long_text){","});
    else
        write_backward(s, spec, values);
    append(file,
           "%s{'forward':'f%d','backward':'b%d','%s':['x'],'outputs':['%s'],"
           "'output_gradients':{'%s':%s},'gradients':{'x':%s",
           s ? "," : "", s, s, s ? "inputs" : "data", y, y, spec.is_frozen ? "null" : "'dy'",
           s && !spec.is_frozen ? "'dx0'" : "null");
    for (int k = 0; k < spec.layers; k++)
        append(file, spec.is_frozen ? ",'w%d':null" : ",'w%d':'r%d.wait'", k, k);
    append(file, "}}");
}

typedef struct {
    dt_stages stages;
    dt_options *options;
    dt_coster coster;
    dt_step step; /* has its inputs, with no cap */
    dt_error err;
} test_job;

static inline dt_status estimate(void *options, const dt_graph *graph, dt_costs **out,
                                 dt_error *err)
{
    return dt_estimate(graph, options, out, err);
}

/* Each rank is four processes. */
static inline void read_job(test_path path, test_job *job)
{
    *job = (test_job){0};
    dt_input *input = NULL;
    assert_ok(dt_input_open(path.text, &input, &job->err), job->err);
    assert_ok(dt_stages_read(input, path.text, &job->stages, &job->err), job->err);
    dt_input_close(input);
    assert_ok(dt_options_new(&job->options, &job->err), job->err);
    assert_ok(dt_options_set(job->options, "costs", "given", &job->err), job->err);
    assert_ok(dt_options_set(job->options, "effort", "0", &job->err), job->err);
    job->coster = (dt_coster){estimate, job->options};
    job->step.search =
        (dt_step_search){&job->stages, &job->coster, 4, DT_NO_CAP, .options = job->options};
}

/* `settings` has further members of the file of stages. */
static inline void load_job(const stage_spec *specs, int count, const char *settings, test_job *job)
{
    long_text file = {0};
    append(&file, "{'format':'dovetail-stages','version':1,%s,'stages':[", settings);
    for (int s = 0; s < count; s++)
        write_stage(s, specs[s], &file);
    append(&file, "]}");
    read_job(write_json("job.json", file.text), job);
}

static inline void free_job(test_job *job)
{
    dt_step_free(&job->step);
    dt_stages_free(&job->stages);
    dt_options_free(job->options);
}

#endif
