#include "core/io/input.h"

#include "core/base/arena.h"

#include <errno.h>
#include <iconv.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

enum { CHUNK_BYTES = 64 * 1024, DEFAULT_LIMIT_GIB = 4 };
enum { MAX_GZIP_RATIO = 100, ANY_RATIO_BYTES = 16 << 20 };

struct dt_input {
    gzFile file;   /* NULL for text in memory */
    dt_chunk text; /* that text, or what a pipe gave before it was rewound */
    size_t text_used;
    bool is_holding, lost_text;
    DT_VECTOR(char) held; /* what a pipe has given so far */
    int64_t total_bytes;
    int limit_gib;
    bool allows_any_ratio;
    bool is_utf16;
    iconv_t from_utf16;
    size_t carried; /* the start of a UTF-16 character, left in `raw` for the next read */
    bool is_peeked;
    bool has_first_chunk; /* nothing else has been read, so a rewind need not read it again */
    dt_chunk chunk;
    char raw[CHUNK_BYTES];
    char converted[CHUNK_BYTES * 3 / 2];
};

bool dt_chunk_holds(dt_chunk chunk, const char *text)
{
    const size_t length = strlen(text);
    for (size_t at = 0; at + length <= chunk.length; at++)
        if (chunk.bytes[at] == *text && memcmp(chunk.bytes + at, text, length) == 0)
            return true;
    return false;
}

dt_status dt_input_open(const char *path, dt_input **out, dt_error *err)
{
    dt_input *input = calloc(1, sizeof *input);
    if (!input)
        return DT_NO_MEMORY(err);
    input->file = gzopen(path, "rbe");
    if (!input->file) {
        int code = errno;
        free(input);
        dt_status status = DT_FAIL(err, DT_ERR_IO, "cannot open");
        dt_error_append_errno(err, code);
        return status;
    }
    (void)gzbuffer(input->file, CHUNK_BYTES / 2); /* lets zlib inflate straight into `raw` */
    input->limit_gib = DEFAULT_LIMIT_GIB;
    *out = input;
    return DT_OK;
}

dt_status dt_input_open_text(const char *text, size_t length, dt_input **out, dt_error *err)
{
    dt_input *input = calloc(1, sizeof *input);
    if (!input)
        return DT_NO_MEMORY(err);
    input->text = (dt_chunk){text, length};
    input->limit_gib = DEFAULT_LIMIT_GIB;
    *out = input;
    return DT_OK;
}

void dt_input_set_limit(dt_input *input, int limit_gib)
{
    input->limit_gib = limit_gib;
}

void dt_input_allow_any_ratio(dt_input *input)
{
    input->allows_any_ratio = true;
}

void dt_input_allow_rewind(dt_input *input)
{
    input->is_holding = input->file && gzrewind(input->file) != 0;
}

void dt_input_rewind(dt_input *input)
{
    if (input->has_first_chunk) {
        input->is_peeked = true;
        input->is_holding = false;
        return;
    }
    if (input->is_holding) {
        input->text = (dt_chunk){input->held.items, input->held.count};
    } else if (input->file) {
        gzclearerr(input->file); /* zlib does not rewind after an error */
        (void)gzrewind(input->file);
    }
    if (input->is_utf16)
        (void)iconv_close(input->from_utf16);
    input->is_holding = input->is_utf16 = input->is_peeked = false;
    input->text_used = input->carried = 0;
    input->total_bytes = 0;
}

static int read_bytes(dt_input *input, char *bytes, size_t room)
{
    size_t left = input->text.length - input->text_used;
    if (left > 0) {
        size_t length = left < room ? left : room;
        memcpy(bytes, input->text.bytes + input->text_used, length);
        input->text_used += length;
        return (int)length;
    }
    int got = input->file ? gzread(input->file, bytes, (unsigned)room) : 0;
    if (got > 0 && input->is_holding) {
        size_t count = input->held.count + (size_t)got;
        input->lost_text |= !DT_RESERVE(input->held.items, input->held.capacity, count);
        if (!input->lost_text)
            memcpy(input->held.items + input->held.count, bytes, (size_t)got);
        input->held.count = input->lost_text ? 0 : count;
    }
    return got;
}

/* zlib cannot tell how much it has taken from a pipe. */
static bool unpacks_too_far(const dt_input *input)
{
    if (!input->file || input->allows_any_ratio || input->total_bytes <= ANY_RATIO_BYTES)
        return false;
    const int64_t packed_bytes = gzoffset(input->file);
    return packed_bytes >= 0 && input->total_bytes / MAX_GZIP_RATIO > packed_bytes;
}

static dt_status read_raw(dt_input *input, size_t *length, dt_error *err)
{
    int got = read_bytes(input, input->raw + input->carried, CHUNK_BYTES - input->carried);
    int code = errno;
    int cause = Z_OK;
    if (got <= 0 && input->file)
        (void)gzerror(input->file, &cause);
    if (cause == Z_ERRNO) {
        dt_status status = DT_FAIL(err, DT_ERR_IO, "cannot read");
        dt_error_append_errno(err, code);
        return status;
    }
    if (cause == Z_MEM_ERROR || input->lost_text)
        return DT_NO_MEMORY(err);
    if (cause != Z_OK)
        return DT_BAD_INPUT(err, "the gzip data is %s after %" PRId64 " bytes of text",
                            cause == Z_BUF_ERROR ? "cut off" : "damaged", input->total_bytes);
    input->total_bytes += got;
    if (input->total_bytes > (int64_t)input->limit_gib << 30)
        return DT_BAD_INPUT(err, "the file is larger than the limit of %d GiB", input->limit_gib);
    if (unpacks_too_far(input))
        return DT_BAD_INPUT(err,
                            "the gzip data unpacks to more than the limit of %d times its size; "
                            "if it really is so repetitive, unpack it first",
                            MAX_GZIP_RATIO);
    if (got == 0 && input->carried)
        return DT_BAD_INPUT(err, "the UTF-16 text is cut off inside a character");
    *length = input->carried + (size_t)got;
    return DT_OK;
}

static dt_status convert_utf16(dt_input *input, size_t length, dt_error *err)
{
    char *from = input->raw;
    char *to = input->converted;
    size_t room = sizeof input->converted;
    if (iconv(input->from_utf16, &from, &length, &to, &room) == (size_t)-1 && errno != EINVAL)
        return DT_BAD_INPUT(err, "byte %" PRId64 " is not valid UTF-16",
                            input->total_bytes - (int64_t)length);
    memmove(input->raw, from, length);
    input->carried = length;
    input->chunk = (dt_chunk){input->converted, (size_t)(to - input->converted)};
    return DT_OK;
}

static bool starts_with(dt_chunk chunk, const char *mark)
{
    return chunk.length >= strlen(mark) && memcmp(chunk.bytes, mark, strlen(mark)) == 0;
}

static dt_status read_byte_order_mark(dt_input *input, dt_error *err)
{
    if (starts_with(input->chunk, "\xEF\xBB\xBF")) {
        input->chunk.bytes += 3;
        input->chunk.length -= 3;
    } else if (starts_with(input->chunk, "\xFF\xFE") || starts_with(input->chunk, "\xFE\xFF")) {
        input->from_utf16 = iconv_open("UTF-8", "UTF-16");
        if ((intptr_t)input->from_utf16 == -1)
            return DT_BAD_INPUT(err, "this system cannot read UTF-16; save the file as UTF-8");
        input->is_utf16 = true;
    }
    return DT_OK;
}

dt_status dt_input_peek(dt_input *input, dt_chunk *out, dt_error *err)
{
    while (!input->is_peeked) {
        bool is_first = input->total_bytes == 0;
        size_t length = 0;
        input->has_first_chunk = false;
        DT_TRY(read_raw(input, &length, err));
        input->chunk = (dt_chunk){input->raw, length};
        if (is_first)
            DT_TRY(read_byte_order_mark(input, err));
        if (input->is_utf16)
            DT_TRY(convert_utf16(input, length, err));
        input->is_peeked = input->chunk.length > 0 || length == 0;
        input->has_first_chunk = is_first && input->is_peeked;
    }
    *out = input->chunk;
    return DT_OK;
}

dt_status dt_input_next(dt_input *input, dt_chunk *out, dt_error *err)
{
    DT_TRY(dt_input_peek(input, out, err));
    input->is_peeked = false;
    return DT_OK;
}

void dt_input_close(dt_input *input)
{
    if (!input)
        return;
    if (input->is_utf16)
        (void)iconv_close(input->from_utf16);
    if (input->file)
        (void)gzclose(input->file);
    free(input->held.items);
    free(input);
}
