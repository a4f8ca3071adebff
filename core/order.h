/* Order files: one node name to a line, or JSON with an "order" list, as a plan has. */
#ifndef DT_CORE_ORDER_H
#define DT_CORE_ORDER_H

#include "core/graph.h"
#include "core/output.h"

/* Node numbers as the file lists them, not yet validated. Starts zeroed. */
typedef struct {
    uint32_t *nodes;
    size_t length, capacity;
    int64_t limit_bytes; /* a plan's memory limit, or -1 */
} dt_order;

/* Free the order whatever the status. */
dt_status dt_order_read(const char *path, const dt_graph *graph, dt_order *order, dt_error *err);
/* The same from a document that has been read. The message leaves out the path. */
dt_status dt_order_from_json(const dt_json *root, const dt_graph *graph, dt_order *order,
                             dt_error *err);
void dt_order_free(dt_order *order);

/* Fails, before writing anything, if a name would not read back from a line. */
dt_status dt_order_write(const dt_graph *graph, const uint32_t *nodes, size_t length,
                         dt_output *output, dt_error *err);

#endif
