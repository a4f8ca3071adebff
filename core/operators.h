/* The operator table: what each operator is, and how to count its work. */
#ifndef DT_CORE_OPERATORS_H
#define DT_CORE_OPERATORS_H

typedef enum {
    DT_OP_UNKNOWN,
    DT_OP_INPUT,
    DT_OP_GETITEM,
    DT_OP_VIEW,
    DT_OP_SCALAR,    /* arithmetic or a check on sizes: no tensor results and no hidden effects */
    DT_OP_HOST_READ, /* gives a tensor's value to the host */
    DT_OP_COLLECTIVE,
    DT_OP_WAIT,
} dt_op_kind;

typedef struct dt_operator dt_operator;

/* NULL if the table has no row for this name. */
const dt_operator *dt_operator_find(const char *name);
/* DT_OP_UNKNOWN for NULL. */
dt_op_kind dt_operator_kind(const dt_operator *op);

#endif
