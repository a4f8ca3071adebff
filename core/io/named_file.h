/* A device or a network is given by a name, or by the path of a file. This tells the two apart. */
#ifndef DT_CORE_IO_NAMED_FILE_H
#define DT_CORE_IO_NAMED_FILE_H

#include <stdbool.h>

/* True if the name looks like a path, or if one of dovetail's files is at `path`, which is where
 * the name would lead. So a log or a folder that is named "H100" never hides that device. */
bool dt_names_a_file_at(const char *name, const char *path);

static inline bool dt_names_a_file(const char *name)
{
    return dt_names_a_file_at(name, name);
}

#endif
