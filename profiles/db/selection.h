/* From what a user typed to a run or a device. A refusal lists what the database has. */
#ifndef DT_PROFILES_DB_SELECTION_H
#define DT_PROFILES_DB_SELECTION_H

#include "profiles/db/database.h"

typedef struct {
    int64_t run_id;    /* DT_UNKNOWN for any */
    char devices[256]; /* their ids, as in ",3,5,"; empty for any */
} dt_selection;

/* The condition that a column's device is among those of a parameter. */
#define DT_AMONG_SQL(column, devices)                                                              \
    "(" devices " = '' OR instr(" devices ", ',' || " column " || ','))"

void dt_selection_add_device(dt_selection *selection, int64_t device_id);

/* A run is NULL for any, or its name, its number, or "#" and its number. A device is
 * its name or a part that only one name has, in any letter case. */
dt_status dt_select_run(dt_database *database, const char *text, int64_t *out, dt_error *err);
dt_status dt_select_device(dt_database *database, const char *text, dt_selection *out,
                           dt_error *err);
/* A run, or else a device; "device:" in front means a device only. */
dt_status dt_select_either(dt_database *database, const char *text, dt_selection *out,
                           dt_error *err);

#endif
