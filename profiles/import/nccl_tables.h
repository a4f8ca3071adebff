/* Collects the tables of nccl-tests into a batch, for the readers of its text and of its JSON. */
#ifndef DT_PROFILES_IMPORT_NCCL_TABLES_H
#define DT_PROFILES_IMPORT_NCCL_TABLES_H

#include "profiles/import/nccl_setting.h"

/* What a test says above its table. */
typedef struct {
    int64_t line; /* where it starts; 0 if there is none */
    const char *collective, *device;
    dt_label tests_version, library_version, cuda_version;
    int64_t max_bytes, step; /* 0 where not stated */
    bool step_is_factor;
    int64_t ranks, hosts; /* of one copy of the test; 0 where not stated */

    /* The list of ranks, which has rank 0 once for each copy of the test. */
    int64_t listed_ranks, first_ranks, last_rank, group, group_ranks;
    dt_names group_hosts;
    bool has_mixed_devices, ends_in_rank;
} dt_nccl_preamble;

typedef struct {
    bool is_open;
    dt_nccl_columns columns;
    dt_nccl_table figures;
    dt_nccl_evidence evidence;
    size_t first_sample;
    dt_nccl_row row;
    bool row_is_unfinished;
    int64_t last_bytes;
    int64_t first_bytes, first_size_rows, closing_lines;
    dt_text dtype; /* of the last row that had one */
} dt_nccl_open_table;

/* The last three members are for text, and stay zeroed for JSON, whose lines are all 0. */
typedef struct {
    const dt_import_request *request;
    dt_batch *batch;
    dt_nccl_summary *summary;
    dt_nccl_preamble test;
    dt_nccl_open_table table;
    int64_t table_count;
    dt_line line;
    int64_t first_cut_line; /* 0 while nothing was cut off */
    struct {
        int64_t line, end_line; /* 0 if there is none */
    } rowless;                  /* a test that was cut off, unless the next is a copy of it */
} dt_nccl_reader;

/* A copy that lasts as long as the batch. */
const char *dt_nccl_keep_text(dt_nccl_reader *reader, const char *text, size_t length);
/* Sets the library's version from its code, such as 22807. */
void dt_nccl_set_version(dt_nccl_preamble *test, int64_t code);
/* Under NCCL_TESTS_SPLIT, the table is about the first rank's group. */
dt_status dt_nccl_add_rank(dt_nccl_reader *reader, int64_t rank, int64_t group, const char *host,
                           const char *device, dt_error *err);
dt_status dt_nccl_start_table(dt_nccl_reader *reader, const dt_nccl_columns *columns,
                              dt_error *err);
/* Adds `table.row`. */
dt_status dt_nccl_add_row(dt_nccl_reader *reader, dt_error *err);
/* Makes a recording of the open table. */
dt_status dt_nccl_keep_table(dt_nccl_reader *reader, dt_error *err);
void dt_nccl_forget_test(dt_nccl_reader *reader);

#endif
