/* Tells the kernels that communicate from those that compute: by their names, and failing that by
 * the call that launched them. A kernel that fuses a matrix product with a transfer is compute. */
#include "profiles/trace/capture_steps.h"

#include <stdlib.h>
#include <string.h>

/* A library's mark may stand anywhere in a name, even in the type of an argument. */
static const struct {
    const char *mark;
    dt_work_kind kind;
} libraries[] = {
    {"ncclKernel", DT_WORK_NCCL},
    {"ncclDevKernel", DT_WORK_NCCL},
    {"ncclSymk", DT_WORK_NCCL},
    {"rccl_main_kernel", DT_WORK_NCCL},
    {"rcclGenericKernel", DT_WORK_NCCL},
    {"mscclKernel", DT_WORK_NCCL},
    {"oneccl_", DT_WORK_NCCL},
    {"deep_ep::", DT_WORK_OTHER_COMMUNICATION},
    {"hybrid_ep::", DT_WORK_OTHER_COMMUNICATION},
    {"dpsk::ep::", DT_WORK_OTHER_COMMUNICATION}, /* DeepEP in DeepSeek's own traces */
    {"mscclpp::", DT_WORK_OTHER_COMMUNICATION},
    {"nvshmem", DT_WORK_OTHER_COMMUNICATION},
    {"rocshmem", DT_WORK_OTHER_COMMUNICATION},
    {"quickreduce", DT_WORK_OTHER_COMMUNICATION},
    {"userbuffers_", DT_WORK_OTHER_COMMUNICATION}, /* Transformer Engine's */
    {"multimem_", DT_WORK_OTHER_COMMUNICATION},
    {"cross_device_reduce", DT_WORK_OTHER_COMMUNICATION}, /* vLLM's, SGLang's and AITER's */
};

static const char *const collective_words[] = {"allreduce", "allgather", "reducescatter",
                                               "alltoall",  "all2all",   NULL};
/* Inductor names a fused kernel after its neighbours, and a warp or a block may reduce alone. */
static const char *const compute_words[] = {"triton",  "gemm", "matmul",         "copyin",
                                            "copyout", "warp", "blockallreduce", NULL};

static bool is_upper(char c)
{
    return c >= 'A' && c <= 'Z';
}

static bool is_letter(char c)
{
    return is_upper(c) || (c >= 'a' && c <= 'z');
}

/* Letter case and underscores do not count. */
static bool starts_with_word(const char *text, const char *word)
{
    for (; *word; text++)
        if (*text != '_' && (*text | 0x20) != *word++)
            return false;
    return true;
}

/* Looks at the function's own name, outside its template arguments and parameters. */
static bool has_any_word(const char *name, const char *const *words)
{
    int depth = 0;
    for (const char *at = name; *at; at++) {
        depth += (*at == '<' || *at == '(') - (*at == '>' || *at == ')');
        const bool starts_word =
            depth == 0 && is_letter(*at) && (at == name || !is_letter(at[-1]) || is_upper(*at));
        for (const char *const *word = words; starts_word && *word; word++)
            if (starts_with_word(at, *word))
                return true;
    }
    return false;
}

dt_work_kind dt_kernel_kind_of(const char *name)
{
    if (strncmp(name, "nccl", 4) == 0)
        return DT_WORK_NCCL;
    for (size_t i = 0; i < DT_COUNT(libraries); i++)
        if (strstr(name, libraries[i].mark))
            return libraries[i].kind;
    return has_any_word(name, collective_words) && !has_any_word(name, compute_words)
               ? DT_WORK_OTHER_COMMUNICATION
               : DT_WORK_COMPUTE;
}

dt_work_kind dt_capture_kernel_kind(dt_capture *capture, dt_text name)
{
    while (capture->kernel_kinds.count <= name && !capture->raw.failed)
        capture->raw.failed = !DT_APPEND(capture->kernel_kinds, 0);
    if (!name || capture->raw.failed)
        return DT_WORK_COMPUTE;
    uint8_t *known = &capture->kernel_kinds.items[name];
    if (!*known)
        *known = (uint8_t)(1 + dt_kernel_kind_of(dt_batch_spell(&capture->raw, name)));
    return (dt_work_kind)(*known - 1);
}

static bool describes_collective(const dt_capture *capture, uint32_t range)
{
    return range != DT_NONE && (capture->ranges.items[range].kind == DT_RANGE_COLLECTIVE ||
                                capture->ranges.items[range].kind == DT_RANGE_MESSAGE);
}

static bool may_be_collective(const dt_capture *capture, const dt_device_work *work)
{
    return dt_work_is_kernel(work) && work->kind != DT_WORK_NCCL &&
           describes_collective(capture, work->range);
}

bool dt_capture_find_collectives(dt_capture *capture, dt_batch *batch)
{
    dt_device_work *work = capture->work.items;
    size_t first = 0;
    while (first < capture->work.count && !may_be_collective(capture, &work[first]))
        first++;
    if (first == capture->work.count)
        return false;
    /* A call that has a kernel of NCCL's may launch others beside it, such as a check for NaNs. */
    bool *has_kernel = calloc(capture->ranges.count, sizeof *has_kernel);
    batch->failed |= !has_kernel;
    for (size_t i = 0; has_kernel && i < capture->work.count; i++)
        for (uint32_t at = work[i].range;
             work[i].kind == DT_WORK_NCCL && describes_collective(capture, at) && !has_kernel[at];
             at = capture->ranges.items[at].parent)
            has_kernel[at] = true;
    bool found = false;
    for (size_t i = first; has_kernel && i < capture->work.count; i++) {
        if (may_be_collective(capture, &work[i]) && !has_kernel[work[i].range]) {
            work[i].kind = DT_WORK_NCCL;
            found = true;
        }
    }
    free(has_kernel);
    return found;
}
