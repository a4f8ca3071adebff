/* Order files: one node name to a line, or JSON with an "order" list, as a plan has. */
#ifndef DT_CORE_PLAN_ORDER_H
#define DT_CORE_PLAN_ORDER_H

#include "core/graph/graph.h"
#include "core/io/output.h"

/* In the orders of a job, this and a list such as "0-3,8" says whose the next names are. */
#define DT_ORDER_HEADING "# ranks "

/* Node numbers as the file lists them, not yet validated. Starts zeroed. */
typedef struct {
    uint32_t *nodes;
    size_t length, capacity;
    int64_t limit_bytes; /* a plan's memory limit, or -1 */
    bool is_from_plan;
} dt_order;

/* Free the order whatever the status. */
dt_status dt_order_read(const char *path, const dt_graph *graph, dt_order *order, dt_error *err);
/* The same for one rank of a job: names under a heading that leaves it out are skipped. */
dt_status dt_order_read_rank(const char *path, const dt_graph *graph, uint32_t rank,
                             dt_order *order, dt_error *err);
/* The same from a document that has been read. The message leaves out the path. */
dt_status dt_order_from_json(const dt_json *root, const dt_graph *graph, dt_order *order,
                             dt_error *err);
void dt_order_free(dt_order *order);

/* Fails, before writing anything, if a name would not read back from a line. */
dt_status dt_order_write(const dt_graph *graph, const uint32_t *nodes, size_t length,
                         dt_output *output, dt_error *err);

/* A plan's "memory_limit_bytes", or -1. */
dt_status dt_order_read_limit(const dt_json *root, int64_t *limit_bytes, dt_error *err);

#endif
