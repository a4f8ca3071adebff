/* From events to operator and collective samples. */
#include "tests/profiles/kineto_fixture.h"

#include "core/base/sort_in_place.h"
#include "profiles/trace/capture.h"

/* clang-format off */
static const struct {
    const char *name, *events, *operators;
} operator_cases[] = {
    {"the innermost owns, and operators around it include",
     OP("autograd::engine::evaluate_function: ConvBackward0", 0, 90, "") MARK("step", 1, 88, "")
     OP("aten::convolution", 5, 60, "") OP("aten::cudnn_convolution", 8, 30, "")
     RUN("a", 10, 3) RUN("b", 20, 4.5) RUN("bias", 50, 1),
     "aten.convolution 8500 1000\naten.cudnn_convolution 7500 7500\n"},
    {"a wrapper that launches work itself",
     OP("CompiledFunction", 0, 50, "") RUN("triton", 10, 3) OP("aten::mm", 15, 20, "") RUN("b", 20, 4),
     "CompiledFunction 7000 3000\naten.mm 4000 4000\n"},
    {"an operator called again inside itself",
     OP("aten::mm", 0, 50, "") OP("PythonSubclass", 1, 40, "") OP("aten::mm", 5, 20, "") RUN("a", 10, 3),
     "aten.mm 3000 3000\n"},
    {"ranges of equal times nest by their ids",
     OP("aten::fill_", 5, 20, "'External id':2") OP("aten::zero_", 5, 20, "'External id':1") RUN("a", 10, 3),
     "aten.zero_ 3000 0\naten.fill_ 3000 3000\n"},
    {"neighbours that overlap by rounding",
     OP("aten::neg", 0, 21, "") OP("aten::abs", 20, 9, "") RUN("a", 10, 3) RUN("b", 20, 4),
     "aten.neg 3000 3000\naten.abs 4000 4000\n"},
    {"another thread's operator is not around the launch",
     EVENT("cpu_op", "aten::mm", 2, 0, 50, "") RUN("a", 10, 3), ""},
    {"the launch wins over the external id",
     OP("aten::neg", 0, 20, "'External id':1") OP("aten::abs", 30, 9, "'External id':2") LAUNCH(5, 10)
     WORK("kernel", "a", 5, 100, 3, ",'External id':2"),
     "aten.neg 3000 3000\n"},
    {"the external id serves without a launch",
     OP("aten::abs", 30, 9, "'External id':2") WORK("kernel", "a", 5, 100, 3, ",'External id':2"),
     "aten.abs 3000 3000\n"},
    {"but not where it repeats the correlation",
     OP("aten::abs", 30, 9, "'External id':5") WORK("kernel", "a", 5, 100, 3, ",'External id':5"), ""},
    {"a correlation that is used again later",
     OP("aten::neg", 0, 9, "") LAUNCH(1, 5) KERNEL("a", 1, 20, 3)
     OP("aten::abs", 50, 9, "") LAUNCH(1, 55) KERNEL("b", 1, 70, 4),
     "aten.neg 3000 3000\naten.abs 4000 4000\n"},
    {"or by another thread",
     OP("aten::neg", 0, 9, "") LAUNCH(1, 5) KERNEL("a", 1, 20, 3) KERNEL("b", 1, 21, 4)
     EVENT("cuda_runtime", "cudaLaunchKernel", 2, 6, 2, "'correlation':1"), ""},
    {"a driver's launch, and a call of unknown name",
     OP("aten::mm", 0, 50, "") EVENT("cuda_driver", "cuLaunchKernelEx", 1, 5, 2, "'correlation':1")
     CALL("INVALID", 2, 10) KERNEL("a", 1, 100, 3) KERNEL("b", 2, 110, 4),
     "aten.mm 7000 7000\n"},
    {"the spelling of 2021",
     EVENT("Operator", "Optimizer.step#SGD.step", 1, 0, 99, "") EVENT("Operator", "aten::add_", 1, 0, 20, "")
     EVENT("Runtime", "cudaLaunchKernel", 1, 5, 2, "'correlation':1") RUN("loose", 50, 1)
     EVENT("Kernel", "a", "stream 7", 100, 3, "'device':0,'correlation':1,'external id':2"),
     "aten.add_ 3000 3000\n"},
    {"fills and copies within the device count, and transfers do not",
     OP("aten::copy_", 0, 50, "") CALL("cudaMemsetAsync", 1, 5) CALL("cudaMemcpyAsync", 2, 10)
     CALL("cudaMemcpyAsync", 3, 15) WORK("gpu_memset", "Memset (Device)", 1, 100, 1, "")
     WORK("gpu_memcpy", "Memcpy DtoD (Device -> Device)", 2, 110, 2, "")
     WORK("gpu_memcpy", "Memcpy HtoD (Pinned -> Device)", 3, 120, 4, ""),
     "aten.copy_ 3000 3000\n"},
    {"communication never counts",
     OP("vllm::all_reduce", 0, 90, "") RUN("ncclDevKernel_Generic", 10, 5)
     RUN("void multimem_all_reduce_kernel<8>()", 20, 5) RUN("scale", 30, 1),
     "vllm.all_reduce 1000 1000\n"},
    {"a kernel of length 0 spoils the calls around it, and no others",
     OP("aten::linear", 0, 60, "") OP("aten::mm", 5, 20, "") RUN("a", 10, 3) RUN("b", 15, 0)
     OP("aten::add_", 30, 20, "") RUN("c", 40, 2),
     "aten.add_ 2000 2000\n"},
    {"so does a launch whose kernel is missing",
     OP("aten::linear", 0, 60, "") OP("aten::mm", 5, 20, "") RUN("a", 10, 3) OP("aten::add_", 30, 20, "")
     LAUNCH(40, 40),
     "aten.mm 3000 3000\n"},
    {"a fill of no bytes leaves no work",
     OP("aten::nll_loss", 0, 60, "") CALL("cudaMemsetAsync", 5, 5) RUN("a", 10, 3),
     "aten.nll_loss 3000 3000\n"},
    {"a copy may be missing after the last kernel",
     OP("aten::sort", 0, 60, "") RUN("a", 10, 3) CALL("cudaMemcpyAsync", 20, 20), ""},
    {"a call that lasts until the recording stops",
     EVENT("Trace", "PyTorch Profiler (0)", 0, 0, 50, "") OP("aten::mm", 5, 45, "") RUN("a", 10, 3), ""},
    {"a graph owns its kernels, unless the trace ends with them",
     OP("Graphed", 0, 9, "") CALL("cudaGraphLaunch", 1, 5) KERNEL("a", 1, 100, 3) KERNEL("b", 1, 110, 4)
     OP("Graphed", 10, 9, "") CALL("cudaGraphLaunch", 2, 15) KERNEL("a", 2, 200, 3),
     "Graphed 7000 7000\n"},
    {"a touch is not running beside",
     RUN("nccl", 10, 21) OP("aten::neg", 19, 5, "") RUN("a", 20, 4) OP("aten::abs", 29, 5, "") RUN("b", 30, 20),
     "aten.neg 4000 4000 beside\naten.abs 20000 20000\n"},
    {"devices keep apart, and the busiest is first",
     OP("aten::neg", 0, 9, "") LAUNCH(1, 5) EVENT("kernel", "a", 7, 1010, 3, "'device':1,'correlation':1")
     OP("aten::abs", 10, 20, "") RUN("nccl", 11, 2) RUN("b", 20, 4),
     "aten.neg 3000 3000 on 1\naten.abs 4000 4000\n"},
    {"a call on two devices is no cost of either",
     OP("aten::copy_", 0, 50, "") LAUNCH(1, 5) EVENT("kernel", "a", 7, 99, 3, "'device':1,'correlation':1")
     RUN("b", 20, 4), ""},
};

static const struct {
    const char *name, *operator_name, *arguments, *signature;
} signature_cases[] = {
    {"tensors only", "aten::addmm.out",
     "'Input Dims':[[8], [4, 2], [2, 8], [], []],'Input Strides':[[1], [2, 1], [1, 2], [], []],"
     "'Input type':['c10::BFloat16','c10::Half','float','Scalar',''],'Concrete Inputs':['','','','[1, 1]','']",
     "aten.addmm [[8],[4,2],[2,8]] [[1],[2,1],[1,2]] ['bfloat16','float16','float32'] ['','','','[1,1]','']\n"},
    {"a tensor of no dimensions, and the numbers of 2021", "aten::add_",
     "'Input Dims':[[],[],[],[]],'Input type':['long int','double','Int','Bool']",
     "aten.add_ [[],[]] - ['int64','float64'] -\n"},
    {"a list of tensors", "aten::cat",
     "'Input Dims':[[[1,2],[3,2]],[]],'Input Strides':[[[2,1],[1,3]],[]],'Input type':['TensorList','Scalar']",
     "aten.cat [[1,2],[3,2]] [[2,1],[1,3]] ['',''] -\n"},
    {"a list whose members were left out", "aten::_foreach_mul_",
     "'Input Dims':[[],[4]],'Input type':['TensorList','float']", "aten._foreach_mul_ - - - -\n"},
    {"no tensors", "aten::zeros", "'Input Dims':[[]],'Input type':['ScalarList']", "aten.zeros [] - [] -\n"},
    {"a type of the future", "_C::quantize", "'Input Dims':[[4],[4]],'Input type':['c10::Float8_e4m3fn','c10::Float3']",
     "_C.quantize [[4],[4]] - ['float8_e4m3fn','c10::Float3'] -\n"},
    {"sizes that are no numbers", "aten::neg", "'Input Dims':[['s0']],'Input type':['float']", "aten.neg - - - -\n"},
    {"no shapes", "aten::neg", "", "aten.neg - - - -\n"},
};

#define JOB(world, more)                                                                           \
    "'deviceProperties':[{'id':0},{'id':1},{'id':2},{'id':3}],"                                    \
    "'distributedInfo':{'rank':1,'world_size':" #world more "},"
#define SIZES(name, in, out, ranks, members)                                                       \
    "'Collective name':'" name "','In msg nelems':" #in ",'Out msg nelems':" #out                  \
    ",'dtype':'BFloat16','Group size':" #ranks ",'Process Group Name':'5','Process Group Ranks':'" members "'"
#define NCCL(id, ts, arguments) WORK("kernel", "ncclDevKernel_Generic", id, ts, 9, "," arguments)
#define FLOATS(dims) "'Input Dims':[" dims "],'Input type':['float','float']"

static const struct {
    const char *name, *head, *events;
    dt_import_hints hints;
    const char *collectives;
} collective_cases[] = {
    {"a gather counts the whole buffer", JOB(16, ""),
     NCCL(1, 100, SIZES("_allgather_base", 10, 40, 4, "[1, 2, 3, 4]") ",'Seq':7"), {0},
     "all_gather 80 bfloat16 4/2 5 from rank 1 #7 9000\n"},
    {"a shortened list of ranks", JOB(128, ""),
     NCCL(1, 100, SIZES("_reduce_scatter_base", 640, 10, 64, "[1, 3, 5, ..., 127]")), {0},
     "reduce_scatter 1280 bfloat16 64/32 5 from rank 1 #-1 9000\n"},
    {"an uneven one, which the list of groups has whole",
     JOB(16, ",'pg_config':[{'pg_name':'5','ranks':[0, 1, 2, 9]}]"),
     NCCL(1, 100, SIZES("allreduce", 10, 10, 4, "[0, 1, ..., 9]")), {0},
     "all_reduce 20 bfloat16 4/2 5 #-1 9000\n"},
    {"the user knows the hosts better", JOB(16, ""),
     NCCL(1, 100, SIZES("allreduce", 10, 10, 16, "[]")), {.ranks_per_host = 2},
     "all_reduce 20 bfloat16 16/8 5 #-1 9000\n"},
    {"the user knows the group", JOB(16, ""), RUN("ncclKernel_Broadcast_RING", 10, 3), {.ranks = 4, .hosts = 2},
     "broadcast -1 - 4/2 - #-1 3000\n"},
    {"one visible device says nothing of hosts", "'deviceProperties':[{'id':0}],'distributedInfo':{'world_size':2},",
     NCCL(1, 100, SIZES("allreduce", 10, 10, 2, "[0, 1]")), {0}, "all_reduce 20 bfloat16 2/-1 5 #-1 9000\n"},
    {"a send is between two", JOB(4, ""), NCCL(1, 100, SIZES("send", 10, 10, 4, "[]")), {0},
     "send 20 bfloat16 2/1 5 #-1 9000\n"},
    {"arguments around the launch, and two kernels of one call", JOB(4, ""),
     OP("record_param_comms", 0, 60, SIZES("broadcast", 10, 10, 4, "[]")) MARK("nccl:broadcast", 5, 50, "")
     RUN("ncclDevKernel_Generic", 10, 4) RUN("ncclDevKernel_Generic", 20, 5) KERNEL("a", 99, 1020, 5), {0},
     "broadcast 20 bfloat16 4/1 5 #-1 9000 beside\n"},
    {"an old trace with one group, in the order of issue", JOB(8, ""),
     MARK("nccl:all_reduce", 0, 9, FLOATS("[5,2]")) LAUNCH(1, 5) KERNEL("ncclKernel_SendRecv_RING", 1, 2000, 3)
     MARK("nccl:all_to_all", 10, 20, FLOATS("[16]")) RUN("ncclKernel_SendRecv_RING", 20, 4), {0},
     "all_reduce 40 float32 8/2 world #-1 3000\nall_to_all 64 float32 8/2 world #-1 4000\n"},
    {"an old trace with two: shapes tell the size of one", JOB(8, ""),
     OP("c10d::_allgather_base_", 0, 19, FLOATS("[20],[5]")) MARK("nccl:_all_gather_base", 5, 10, FLOATS("[5]"))
     RUN("nccl", 10, 3) MARK("nccl:all_reduce", 19, 9, FLOATS("[1]")) RUN("nccl", 20, 4)
     MARK("nccl:all_reduce", 30, 9, FLOATS("[2]")) LAUNCH(31, 31)
     EVENT("kernel", "nccl", 8, 2000, 5, "'device':0,'stream':8,'correlation':31"), {0},
     "all_gather 80 float32 4/-1 - #-1 3000\nall_reduce 4 float32 4/-1 - #-1 4000\n"
     "all_reduce 8 float32 -1/-1 - #-1 5000\n"},
    {"only some kernel names hold", JOB(8, ""),
     RUN("ncclDevKernel_AllReduce_Sum_f32", 10, 3) RUN("ncclKernel_SendRecv_RING", 20, 4), {0},
     "all_reduce -1 - -1/-1 - #-1 3000\nunknown -1 - -1/-1 - #-1 4000\n"},
    {"a library that only the call around its kernel shows", JOB(4, ""),
     OP("record_param_comms", 0, 30, SIZES("allreduce", 10, 10, 4, "[]")) MARK("xccl:all_reduce", 5, 20, "")
     RUN("ring_step<4>", 10, 6) KERNEL("a", 99, 1010, 5), {0}, "all_reduce 20 bfloat16 4/1 5 #-1 6000 beside\n"},
    {"another kernel in a call of NCCL's is no part of it", JOB(4, ""),
     OP("record_param_comms", 0, 60, SIZES("allreduce", 10, 10, 4, "[]")) RUN("checkForNaN", 10, 2)
     MARK("nccl:all_reduce", 15, 20, "") RUN("nccl", 20, 5), {0}, "all_reduce 20 bfloat16 4/1 5 #-1 5000\n"},
    {"batches of sends and receives", JOB(4, ""),
     OP("record_param_comms", 0, 2, SIZES("send", 10, 10, 2, "[0, 1]"))
     OP("record_param_comms", 3, 2, SIZES("send", 5, 5, 2, "[0, 1]"))
     OP("record_param_comms", 6, 2, SIZES("recv", 15, 15, 2, "[0, 1]")) MARK("nccl:coalesced", 9, 9, "") RUN("nccl", 10, 3)
     OP("record_param_comms", 20, 2, SIZES("recv", 4, 4, 2, "[0, 1]")) MARK("nccl:coalesced", 29, 9, "") RUN("nccl", 30, 4), {0},
     "send_recv 30 bfloat16 2/1 5 #-1 3000\nrecv 8 bfloat16 2/1 5 #-1 4000\n"},
    {"launched before the recording, or of length 0", JOB(8, ""),
     KERNEL("ncclDevKernel_Generic", 1, 100, 3) MARK("nccl:all_reduce", 0, 20, "") RUN("nccl", 10, 0), {0}, ""},
};

static const struct {
    const char *name;
    dt_work_kind kind;
} kernel_cases[] = {
    {"void rcclGenericKernel<2, true>(Storage<4096ul>)", DT_WORK_NCCL},
    {"oneccl_allreduce_small<half, 8>", DT_WORK_NCCL},
    {"void dpsk::ep::internode::combine<8>(int4*)", DT_WORK_OTHER_COMMUNICATION},
    {"kuserbuffers_pushsend(int*, int*)", DT_WORK_OTHER_COMMUNICATION},
    {"void (anonymous namespace)::two_shot_all_reduce_kernel<float>()", DT_WORK_OTHER_COMMUNICATION},
    {"void tensorrt_llm::kernels::oneShotAllReduceKernel<half, 8>(Params)", DT_WORK_OTHER_COMMUNICATION},
    {"my_alltoallv", DT_WORK_OTHER_COMMUNICATION},
    {"triton_poi_fused_all_gather_into_tensor_mul_3", DT_WORK_COMPUTE},
    {"all_gather_matmul_kernel", DT_WORK_COMPUTE},
    {"small_reduce_kernel", DT_WORK_COMPUTE},
    {"void softmax<WarpSum, AllReduce<4>>(AllGather*)", DT_WORK_COMPUTE},
    {"all_", DT_WORK_COMPUTE},
};

static const char overlapping_kernels[] =
    OP("aten::mm", 5, 20, "") RUN("gemm", 10, 5.001) RUN("gemm", 20, 0) KERNEL("ncclA", 1, 1012, 10)
    KERNEL("ncclB", 2, 1016, 14) KERNEL("multimem_all_reduce_kernel", 3, 1028, 5)
    WORK("gpu_memset", "Memset", 4, 1020, 5, "") WORK("gpu_user_annotation", "nccl:all_reduce", 5, 1012, 10, "");
/* clang-format on */

START_TEST(work_goes_to_its_operators)
{
    trace_text got = read_events(operator_cases[_i].events);
    assert_lines(operator_cases[_i].name, got.operators, operator_cases[_i].operators);
}
END_TEST

START_TEST(signatures_have_one_form)
{
    char events[1024];
    (void)snprintf(events, sizeof events, OP("%s", 0, 50, "%s") RUN("a", 10, 3),
                   signature_cases[_i].operator_name, signature_cases[_i].arguments);
    trace_text got = read_events(events);
    assert_lines(signature_cases[_i].name, got.signatures, signature_cases[_i].signature);
    ck_assert(got.summary.lacks_shapes == !*signature_cases[_i].arguments);
}
END_TEST

START_TEST(collectives_are_described)
{
    trace_text got = read_trace(collective_cases[_i].head, collective_cases[_i].events,
                                collective_cases[_i].hints);
    assert_lines(collective_cases[_i].name, got.collectives, collective_cases[_i].collectives);
}
END_TEST

START_TEST(names_tell_communication)
{
    ck_assert_msg(dt_kernel_kind_of(kernel_cases[_i].name) == kernel_cases[_i].kind, "%s",
                  kernel_cases[_i].name);
}
END_TEST

START_TEST(kernels_are_counted)
{
    trace_text got = read_events(overlapping_kernels);
    ck_assert_int_eq(got.summary.kernels, 5);
    ck_assert_int_eq(got.summary.kernel_ns, 5001 + 10000 + 14000 + 5000);
    ck_assert_int_eq(got.summary.nccl_kernels, 2);
    ck_assert_int_eq(got.summary.nccl_ns, 24000);
    ck_assert_int_eq(got.summary.exposed_nccl_ns, 1028000 - 1015001);
    ck_assert_int_eq(got.summary.empty_kernels, 1);
    ck_assert_int_eq(got.summary.unattributed_kernels, 3);
    assert_contains(got.kernels, "gemm aten.mm 2 1 5001\n");
    assert_contains(got.kernels, "ncclB - 1 0 14000\n");
}
END_TEST

static uint32_t draw(uint32_t *state, uint32_t limit)
{
    *state = *state * 1664525 + 1013904223;
    return (*state >> 8) % limit;
}

START_TEST(exposed_time_equals_a_count_of_each_microsecond)
{
    uint32_t state = (uint32_t)_i;
    bool runs[2][400] = {{false}};
    char events[8192] = "";
    for (int i = 0; i < 40; i++) {
        uint32_t is_nccl = draw(&state, 2), start = draw(&state, 380), length = draw(&state, 20);
        PRINT(events, "{'ph':'X','cat':'kernel','name':'%s','ts':%u,'dur':%u},",
              is_nccl ? "nccl" : "gemm", start, length);
        memset(&runs[is_nccl][start], true, length);
    }
    int64_t exposed_ns = 0;
    for (int us = 0; us < 400; us++)
        exposed_ns += runs[1][us] && !runs[0][us] ? 1000 : 0;
    ck_assert_int_eq(read_events(events).summary.exposed_nccl_ns, exposed_ns);
}
END_TEST

static bool is_smaller(const void *a, const void *b)
{
    return *(const uint64_t *)a < *(const uint64_t *)b;
}

START_TEST(sorting_orders_and_keeps_every_item)
{
    uint32_t state = (uint32_t)_i;
    uint64_t items[2000];
    int counts[1000] = {0};
    size_t count = draw(&state, 2000);
    uint32_t kinds = _i % 2 ? 3 : 1000;
    for (size_t i = 0; i < count; i++)
        counts[items[i] = draw(&state, kinds)]++;
    dt_sort_in_place(items, count, sizeof *items, is_smaller);
    for (size_t i = 0; i < count; i++)
        if ((i > 0 && items[i] < items[i - 1]) || --counts[items[i]] < 0)
            ck_abort_msg("item %zu is out of place", i);
}
END_TEST

/* clang-format off */
#define CPU_STEP                                                                                   \
    OP("CompiledFunction", 0, 90, "") OP("aten::linear", 5, 30, "") OP("aten::mm", 10, 20, "")     \
    OP("my::layer", 40, 40, "") OP("aten::neg", 41, 2, "")                                         \
    OP("_c10d_functional::wait_tensor", 50, 25, "")
static const struct {
    const char *name, *device, *events, *operators;
} host_cases[] = {
    {"own lengths, but none that holds a wait", "CPU", CPU_STEP,
     "aten.linear 30000 10000\naten.mm 20000 20000\naten.neg 2000 2000\n"},
    {"no device is named", NULL, CPU_STEP, ""},
    {"an accelerator is named", "H100", CPU_STEP, ""},
    {"the trace has kernels", "cpu", OP("aten::mm", 5, 20, "") RUN("a", 10, 3),
     "aten.mm 3000 3000\n"},
};
/* clang-format on */

START_TEST(on_the_cpu_an_operator_is_its_own_kernel)
{
    const dt_import_hints hints = {.device = host_cases[_i].device};
    trace_text got = read_trace("", host_cases[_i].events, hints);
    assert_lines(host_cases[_i].name, got.operators, host_cases[_i].operators);
}
END_TEST

Suite *test_suite(void)
{
    TCase *all = tcase_create("all");
    tcase_add_loop_test(all, work_goes_to_its_operators, 0, DT_COUNT(operator_cases));
    tcase_add_loop_test(all, signatures_have_one_form, 0, DT_COUNT(signature_cases));
    tcase_add_loop_test(all, collectives_are_described, 0, DT_COUNT(collective_cases));
    tcase_add_loop_test(all, on_the_cpu_an_operator_is_its_own_kernel, 0, DT_COUNT(host_cases));
    tcase_add_loop_test(all, names_tell_communication, 0, DT_COUNT(kernel_cases));
    tcase_add_test(all, kernels_are_counted);
    tcase_add_loop_test(all, exposed_time_equals_a_count_of_each_microsecond, 0, 20);
    tcase_add_loop_test(all, sorting_orders_and_keeps_every_item, 0, 20);
    Suite *suite = suite_create("kineto attribution");
    suite_add_tcase(suite, all);
    return suite;
}
