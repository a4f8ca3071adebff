#include "core/io/output.h"

#include "core/base/arena.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

enum { MAX_TEMPORARY_NAMES = 1000, BATCH_BYTES = 64 * 1024 };

struct dt_output {
    gzFile file;
    DT_VECTOR(char) text; /* what zlib has yet to get; all of an output in memory */
    char *name;           /* as the user gave it; NULL in memory, where there is no `file` */
    char *target;         /* with symbolic links followed */
    char *temporary;      /* NULL when writing in place, and once renamed */
    int failure;          /* the first errno value */
};

dt_status dt_output_error(const char *name, int code, dt_error *err)
{
    dt_status status = DT_FAIL(err, DT_ERR_IO, "%s: cannot write", name);
    dt_error_append_errno(err, code);
    return status;
}

/* Returns a descriptor, or -1 with errno set. */
static int create_beside_target(dt_output *output, const struct stat *replaced)
{
    output->target = replaced ? realpath(output->name, NULL) : strdup(output->name);
    if (!output->target)
        return -1;
    const char *slash = strrchr(output->target, '/');
    int folder_length = slash ? (int)(slash + 1 - output->target) : 0;
    size_t size = (size_t)folder_length + 64;
    char *temporary = malloc(size);
    int descriptor = -1;
    for (int attempt = 0; temporary && descriptor < 0 && attempt < MAX_TEMPORARY_NAMES; attempt++) {
        (void)snprintf(temporary, size, "%.*s.dovetail-%ld-%d.tmp", folder_length, output->target,
                       (long)getpid(), attempt);
        descriptor = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        if (descriptor < 0 && errno != EEXIST)
            break;
    }
    if (descriptor < 0) {
        free(temporary);
        return -1;
    }
    output->temporary = temporary;
    if (replaced)
        (void)fchmod(descriptor, replaced->st_mode & 0777);
    return descriptor;
}

/* The open descriptor that a path such as /dev/stdout stands for, or -1. */
static int named_descriptor(const char *path)
{
    if (strcmp(path, "/dev/stdout") == 0)
        return STDOUT_FILENO;
    if (strcmp(path, "/dev/stderr") == 0)
        return STDERR_FILENO;
    static const char *const folders[] = {"/dev/fd/", "/proc/self/fd/"};
    for (size_t k = 0; k < DT_COUNT(folders); k++) {
        if (strncmp(path, folders[k], strlen(folders[k])) != 0)
            continue;
        const char *digits = path + strlen(folders[k]);
        size_t count = strspn(digits, "0123456789");
        if (count > 0 && count < 10 && digits[count] == '\0')
            return (int)strtol(digits, NULL, 10);
    }
    return -1;
}

static int open_path(dt_output *output)
{
    /* Opening it anew would give a second position in the file, and the two would collide. */
    int descriptor = named_descriptor(output->name);
    if (descriptor >= 0)
        return fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
    struct stat existing;
    if (stat(output->name, &existing) != 0)
        return errno == ENOENT ? create_beside_target(output, NULL) : -1;
    if (!S_ISREG(existing.st_mode))
        return open(output->name, O_WRONLY | O_APPEND | O_CLOEXEC);
    /* Renaming would replace a write-protected file too. */
    return access(output->name, W_OK) == 0 ? create_beside_target(output, &existing) : -1;
}

static bool ends_in_gz(const char *path)
{
    size_t length = strlen(path);
    return length > 3 && strcmp(path + length - 3, ".gz") == 0;
}

/* A negative `attached` means that `name` is a path to open. */
static dt_status start(const char *name, int attached, dt_output **out, dt_error *err)
{
    dt_output *output = calloc(1, sizeof *output);
    if (output)
        output->name = strdup(name);
    if (!output || !output->name) {
        free(output);
        return DT_NO_MEMORY(err);
    }
    int descriptor = attached < 0 ? open_path(output) : fcntl(attached, F_DUPFD_CLOEXEC, 0);
    if (descriptor >= 0)
        output->file = gzdopen(descriptor, ends_in_gz(name) ? "wb" : "wbT");
    if (!output->file) {
        dt_status status = dt_output_error(name, errno, err);
        if (descriptor >= 0)
            (void)close(descriptor);
        dt_output_free(output);
        return status;
    }
    (void)gzbuffer(output->file, BATCH_BYTES);
    *out = output;
    return DT_OK;
}

dt_status dt_output_open(const char *path, dt_output **out, dt_error *err)
{
    return *path ? start(path, -1, out, err) : DT_BAD_INPUT(err, "an output's path is empty");
}

dt_status dt_output_attach(int descriptor, const char *name, dt_output **out, dt_error *err)
{
    return start(name, descriptor, out, err);
}

dt_output *dt_output_to_memory(void)
{
    return calloc(1, sizeof(dt_output));
}

dt_status dt_output_take_text(dt_output *output, dt_status status, char **out, dt_error *err)
{
    if (status == DT_OK && (output->failure || !DT_APPEND(output->text, '\0')))
        status = DT_NO_MEMORY(err);
    if (status == DT_OK) {
        *out = output->text.items;
        output->text.items = NULL;
    }
    dt_output_free(output);
    return status;
}

void dt_text_free(char *text)
{
    free(text);
}

const char *dt_output_temporary(const dt_output *output)
{
    return output->temporary;
}

void dt_output_fail(dt_output *output, int errno_code)
{
    if (!output->failure)
        output->failure = errno_code ? errno_code : EIO;
}

/* Writers give a few bytes at a time, and a call to zlib for each would double their time. */
static void pass_on(dt_output *output)
{
    size_t length = output->text.count;
    if (length && !output->failure &&
        gzfwrite(output->text.items, 1, length, output->file) != length)
        dt_output_fail(output, errno);
    output->text.count = 0;
}

void dt_output_write(dt_output *output, const char *bytes, size_t length)
{
    if (!length || output->failure)
        return;
    if (!DT_RESERVE(output->text.items, output->text.capacity, output->text.count + length)) {
        dt_output_fail(output, ENOMEM);
        return;
    }
    if (length == 1)
        output->text.items[output->text.count] = *bytes;
    else
        memcpy(output->text.items + output->text.count, bytes, length);
    output->text.count += length;
    if (output->file && output->text.count >= BATCH_BYTES)
        pass_on(output);
}

void dt_output_text(dt_output *output, const char *text)
{
    dt_output_write(output, text, strlen(text));
}

dt_status dt_output_finish(dt_output *output, dt_error *err)
{
    if (output->file)
        pass_on(output);
    if (output->file && gzclose(output->file) != Z_OK)
        dt_output_fail(output, errno);
    output->file = NULL;
    return output->failure ? dt_output_error(output->name, output->failure, err) : DT_OK;
}

dt_status dt_output_commit(dt_output *output, dt_error *err)
{
    DT_TRY(dt_output_finish(output, err));
    if (output->temporary && rename(output->temporary, output->target) != 0)
        return dt_output_error(output->name, errno, err);
    free(output->temporary);
    output->temporary = NULL;
    return DT_OK;
}

void dt_output_free(dt_output *output)
{
    if (!output)
        return;
    if (output->file) {
        pass_on(output);
        (void)gzclose(output->file);
    }
    free(output->text.items);
    if (output->temporary)
        (void)unlink(output->temporary);
    free(output->temporary);
    free(output->target);
    free(output->name);
    free(output);
}
