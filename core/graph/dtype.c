#include "core/graph/dtype.h"

#include "core/base/error.h"

#include <string.h>
#include <strings.h>

#define WHOLE(bytes) (bytes), 8 * (bytes), false, false
#define REAL(bytes) (bytes), 8 * (bytes), true, false
#define COMPLEX(bytes) (bytes), 4 * (bytes), true, true

/* Searches are linear, so the commonest come first. A real type comes before its complex one. */
static const dt_dtype dtypes[] = {
    {"bfloat16", REAL(2), DT_BFLOAT16, 15, "BF16", {"bf16"}},
    {"float32", REAL(4), DT_FLOAT32, 6, "F32", {"float", "fp32", "f32"}},
    {"int64", WHOLE(8), DT_INT64, 4, "I64", {"long", "long int", "long long", "__int64"}},
    {"float16", REAL(2), DT_FLOAT16, 5, "F16", {"half", "fp16", "f16"}},
    {"complex64", COMPLEX(8), DT_FLOAT32, 9, "C64", {"complex<float>", "complexfloat"}},
    {"int32", WHOLE(4), DT_INT32, 3, "I32", {"int"}},
    {"bool", WHOLE(1), DT_BOOL, 11, "BOOL", {0}},
    {"float64", REAL(8), DT_FLOAT64, 7, "F64", {"double", "fp64", "f64"}},
    {"int8", WHOLE(1), DT_INT8, 1, "I8", {"char", "signed char"}},
    {"uint8", WHOLE(1), DT_UINT8, 0, "U8", {"byte", "unsigned char"}},
    {"int16", WHOLE(2), DT_INT16, 2, "I16", {"short", "short int"}},
    {"uint16", WHOLE(2), DT_NO_TYPE, -1, "U16", {"unsigned short", "short unsigned int"}},
    {"uint32", WHOLE(4), DT_NO_TYPE, -1, "U32", {"unsigned int"}},
    {"uint64", WHOLE(8), DT_NO_TYPE, -1, "U64", {"unsigned long", "long unsigned int"}},
    {"complex32", COMPLEX(4), DT_FLOAT16, 8, NULL, {"complex<c10::Half>", "complexhalf"}},
    {"complex128", COMPLEX(16), DT_FLOAT64, 10, NULL, {"complex<double>", "complexdouble"}},
    {"float8_e4m3fn", REAL(1), DT_NO_TYPE, 24, "F8_E4M3", {"fp8", "float8", "fp8_e4m3", "f8e4m3"}},
    {"float8_e5m2", REAL(1), DT_NO_TYPE, 23, "F8_E5M2", {"fp8_e5m2", "f8e5m2"}},
    {"float8_e4m3fnuz", REAL(1), DT_NO_TYPE, 26, NULL, {0}},
    {"float8_e5m2fnuz", REAL(1), DT_NO_TYPE, 25, NULL, {0}},
    {"float8_e8m0fnu", REAL(1), DT_NO_TYPE, -1, "F8_E8M0", {0}},
    {"float4_e2m1fn_x2", 1, 4, true, false, DT_NO_TYPE, -1, NULL, {0}},
};

static const char *without_torch(const char *name)
{
    return strncasecmp(name, "torch.", strlen("torch.")) == 0 ? name + strlen("torch.") : name;
}

const dt_dtype *dt_dtype_find(const char *name)
{
    for (const dt_dtype *it = dtypes; it < dtypes + DT_COUNT(dtypes); it++)
        if (*it->name == *name && strcmp(it->name, name) == 0)
            return it;
    name = without_torch(name);
    for (const dt_dtype *it = dtypes; it < dtypes + DT_COUNT(dtypes); it++)
        if (strcasecmp(it->name, name) == 0)
            return it;
    return NULL;
}

const dt_dtype *dt_dtype_find_alias(const char *spelling)
{
    const char *space = strstr(spelling, "c10::"); /* on Windows, after "struct " */
    const char *name = space ? space + strlen("c10::") : without_torch(spelling);
    for (const dt_dtype *it = dtypes; it < dtypes + DT_COUNT(dtypes); it++) {
        if (strcasecmp(it->name, name) == 0)
            return it;
        for (size_t k = 0; k < DT_COUNT(it->aliases) && it->aliases[k]; k++)
            if (strcasecmp(it->aliases[k], name) == 0)
                return it;
    }
    return NULL;
}

const dt_dtype *dt_dtype_of_safetensors(const char *name)
{
    for (const dt_dtype *it = dtypes; it < dtypes + DT_COUNT(dtypes); it++)
        if (it->safetensors_name && strcmp(it->safetensors_name, name) == 0)
            return it;
    return NULL;
}

const dt_dtype *dt_dtype_of_scalar_type(int64_t number)
{
    for (const dt_dtype *it = dtypes; it < dtypes + DT_COUNT(dtypes); it++)
        if (number >= 0 && it->scalar_type == number)
            return it;
    return NULL;
}

const dt_dtype *dt_dtype_of_type(dt_type type)
{
    for (const dt_dtype *it = dtypes; it < dtypes + DT_COUNT(dtypes); it++)
        if (type != DT_NO_TYPE && it->type == type)
            return it;
    return NULL;
}

const char *dt_dtype_canonical_name(const char *spelling)
{
    const dt_dtype *dtype = dt_dtype_find_alias(spelling);
    return dtype ? dtype->name : spelling;
}
