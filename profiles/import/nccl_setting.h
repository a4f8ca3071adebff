/* Settles what an nccl-tests table measured: the log's words count first, then what the columns
 * prove, then the user's hints. Nothing is guessed. */
#ifndef DT_PROFILES_IMPORT_NCCL_SETTING_H
#define DT_PROFILES_IMPORT_NCCL_SETTING_H

#include "profiles/import/nccl_infer.h"
#include "profiles/import/nccl_log.h"

/* Fills in `table->stored`, or names the flag that is needed. Messages leave out the line. */
dt_status dt_nccl_settle(const dt_nccl_evidence *evidence, const dt_import_request *request,
                         dt_nccl_table *table, dt_error *err);

/* Passes a sentence about `line`, which may be 0, to the request's `warn`. */
DT_PRINTF(3, 4)
void dt_nccl_warn(const dt_import_request *request, int64_t line, const char *format, ...);

#endif
