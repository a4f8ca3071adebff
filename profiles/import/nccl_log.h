/* What nccl-tests and rccl-tests print: any number of tables, each a test over many sizes. */
#ifndef DT_PROFILES_IMPORT_NCCL_LOG_H
#define DT_PROFILES_IMPORT_NCCL_LOG_H

#include "core/io/input.h"
#include "profiles/importer.h"

enum { DT_NCCL_MAX_TABLES = 100000 };

/* What was tested, and where. NULL and 0 stand for "not known". */
typedef struct {
    const char *collective, *device;
    int64_t ranks, hosts;
} dt_nccl_setting;

typedef struct {
    int64_t number, line;   /* among all of the log's tables, from 0; of its header, or 0 */
    dt_nccl_setting stated; /* as the log spells it */
    dt_nccl_setting stored; /* with what the columns prove and the hints add */
    const char *dtype;      /* of the first row, as the log spells it */
    int64_t rows, zero_byte_rows, wrong_rows, max_bytes;
    int64_t time_at_max_ns, total_ns, in_place_total_ns; /* the last may be DT_UNKNOWN */
} dt_nccl_table;

/* Free `tables.items` whatever the status. The texts belong to the batch or the hints. */
typedef struct {
    DT_VECTOR(dt_nccl_table) tables; /* those that were kept */
    bool is_not_a_log; /* after a failure: the file is of another kind, rather than broken */
} dt_nccl_summary;

/* Each whole table becomes a recording. One that is cut off is left out with a warning, unless no
 * other is whole: then the log is refused. */
dt_status dt_nccl_log_read(dt_input *input, const dt_import_request *request, dt_batch *batch,
                           dt_nccl_summary *summary, dt_error *err);

/* The same for the JSON of nccl-tests' -J, and of rccl-tests' -Z json. */
dt_status dt_nccl_json_read(dt_input *input, const dt_import_request *request, dt_batch *batch,
                            dt_nccl_summary *summary, dt_error *err);

#endif
