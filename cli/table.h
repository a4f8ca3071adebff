/* Rows on standard output: a table for people, CSV, or JSON. */
#ifndef DT_CLI_TABLE_H
#define DT_CLI_TABLE_H

#include "api/rows.h"
#include "cli/command.h"

/* Prints the rows as --json and --csv say if `status` is DT_OK, frees them, and returns the first
 * failure. Beside CSV, the notes go to standard error. */
dt_status print_rows(dt_rows *rows, const cli_arguments *arguments, dt_status status,
                     dt_error *err);
/* Only the table. */
dt_status print_for_people(const dt_rows *rows, dt_error *err);

#endif
