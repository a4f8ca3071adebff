/* core/io reads and writes files, and knows their syntax but not what they mean.
 *
 * Every reader takes its bytes from a dt_input, which this header declares. It gives a file or a
 * pipe in chunks of UTF-8, even if that was saved gzipped, with a byte-order mark, or as UTF-16.
 * json.h and csv.h parse those chunks, and csv_cells.h reads a spreadsheet's numbers.
 *
 * Every writer puts its bytes into a dt_output (output.h). json_write.h writes JSON to one, and
 * chrome_trace.h writes timelines through that. text.h keeps both sides to valid UTF-8.
 *
 * Readers' messages leave out the path, which the caller puts in front. */
#ifndef DT_CORE_IO_INPUT_H
#define DT_CORE_IO_INPUT_H

#include "core/base/error.h"

#include <stdbool.h>

typedef struct dt_input dt_input;

typedef struct {
    const char *bytes; /* valid until the next chunk is taken */
    size_t length;     /* 0 at the end of the file */
} dt_chunk;

bool dt_chunk_holds(dt_chunk chunk, const char *text);

/* So that a small file cannot keep a reader busy for long, a gzip file is refused once it has
 * unpacked to more than 16 MiB, and to more than 100 times its size. Traces reach about 30. */
dt_status dt_input_open(const char *path, dt_input **out, dt_error *err);
/* The same for UTF-8 text in memory, which must outlive the input. */
dt_status dt_input_open_text(const char *text, size_t length, dt_input **out, dt_error *err);
/* A file may hold 4 GiB of text. A reader that keeps little of it in memory can allow more. */
void dt_input_set_limit(dt_input *input, int limit_gib);
/* For a format that rightly repeats itself, and whose reader limits how often. */
void dt_input_allow_any_ratio(dt_input *input);
dt_status dt_input_next(dt_input *input, dt_chunk *out, dt_error *err);
/* Shows the next chunk without taking it. */
dt_status dt_input_peek(dt_input *input, dt_chunk *out, dt_error *err);
/* Lets the input be rewound once; nothing may have been read yet. A pipe cannot be read twice, so
 * what it gives until then is held in memory. */
void dt_input_allow_rewind(dt_input *input);
void dt_input_rewind(dt_input *input);
void dt_input_close(dt_input *input);

#endif
