/* The tables and views of the cost database. */
#ifndef DT_PROFILES_DB_SCHEMA_H
#define DT_PROFILES_DB_SCHEMA_H

#include <stddef.h>

/* SQLite's application_id ("dvtl") and user_version. */
enum { DT_DATABASE_ID = 0x6476746c, DT_DATABASE_VERSION = 3 };

/* The statements of version 1 that still hold, in turn; NULL past the last. */
const char *dt_schema_statement(size_t index);

/* What readers use of a later version are tables and views that it adds or replaces, so a reader of
 * an older file can make do with temporary ones. The tables are then empty. */
typedef struct {
    int version;      /* the first that has it */
    const char *kind; /* "TABLE" or "VIEW" */
    const char *name, *definition;
    const char *preparation; /* statements that first change the file itself, or NULL */
} dt_schema_addition;

/* In turn; NULL past the last. */
const dt_schema_addition *dt_schema_added(size_t index);

#endif
