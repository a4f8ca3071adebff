#include "core/operators.h"

#include "core/error.h"

#include <string.h>

struct dt_operator {
    const char *prefix;
    dt_op_kind kind;
};

static const dt_operator table[] = {
    {"input", DT_OP_INPUT},
    {"getitem", DT_OP_GETITEM},
    {"_c10d_functional.wait_tensor.default", DT_OP_WAIT},
    {"_c10d_functional.", DT_OP_COLLECTIVE},
    {"scalar.", DT_OP_SCALAR},
    {"aten.sym_size.", DT_OP_SCALAR},
    {"aten._assert_scalar.", DT_OP_SCALAR},
    {"aten._local_scalar_dense.", DT_OP_HOST_READ},
};

const dt_operator *dt_operator_find(const char *name)
{
    for (size_t i = 0; i < DT_COUNT(table); i++)
        if (strncmp(name, table[i].prefix, strlen(table[i].prefix)) == 0)
            return &table[i];
    return NULL;
}

dt_op_kind dt_operator_kind(const dt_operator *op)
{
    return op ? op->kind : DT_OP_UNKNOWN;
}
