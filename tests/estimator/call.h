/* A graph of one call, written so briefly that a table can hold it. */
#ifndef DT_TESTS_ESTIMATOR_CALL_H
#define DT_TESTS_ESTIMATOR_CALL_H

#include "tests/support/support.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* `inputs` and `outputs` are tensors with spaces between them, such as "float32[4,8]". A tensor may
 * go on with its strides ("/[0,1]"), "@host", or "=2" for a view of input 2. "-" is not a tensor.
 * `rest` is NULL, or more members of the node, as for write_json(). */
typedef struct {
    const char *op, *inputs, *outputs, *rest;
} call;

typedef struct {
    char text[8192];
} call_text;

DT_PRINTF(2, 3) static inline void append(call_text *json, const char *format, ...)
{
    size_t used = strlen(json->text);
    va_list arguments;
    va_start(arguments, format);
    int added = vsnprintf(json->text + used, sizeof json->text - used, format, arguments);
    va_end(arguments);
    ck_assert(added >= 0 && (size_t)added < sizeof json->text - used);
}

static inline const char *append_list(call_text *json, const char *key, const char *at)
{
    size_t length = strcspn(at, "]");
    append(json, ",'%s':%.*s]", key, (int)length, at);
    return at + length + strspn(at + length, "]");
}

/* Returns the start of the next tensor. */
static inline const char *append_tensor(call_text *json, const char *at)
{
    if (*at == '-') {
        append(json, "null");
    } else {
        int length = (int)strcspn(at, "[");
        append(json, "{'dtype':'%.*s'", length, at);
        at = append_list(json, "shape", at + length);
        if (*at == '/')
            at = append_list(json, "stride", at + strspn(at, "/"));
        if (*at == '@')
            append(json, ",'bytes':0");
        if (*at == '=')
            append(json, ",'view_of':'x%c'", at[1]);
        append(json, "}");
    }
    at += strcspn(at, " ");
    return at + strspn(at, " ");
}

/* The call is the graph's last node, and is named "y". */
static inline dt_graph *make_call(call it)
{
    call_text json = {""};
    int count = 0;
    for (const char *at = it.inputs; *at; count++) {
        append(&json, "{'name':'x%d','op':'input','outputs':[", count);
        at = append_tensor(&json, at);
        append(&json, "]},");
    }
    append(&json, "{'name':'y','op':'%s','inputs':[", it.op);
    for (int k = 0; k < count; k++)
        append(&json, "%s'x%d'", k > 0 ? "," : "", k);
    append(&json, "],'outputs':[");
    for (const char *at = it.outputs; *at;) {
        at = append_tensor(&json, at);
        append(&json, "%s", *at ? "," : "");
    }
    append(&json, "]%s%s}", it.rest ? "," : "", it.rest ? it.rest : "");
    return make_graph(json.text, "");
}

#endif
