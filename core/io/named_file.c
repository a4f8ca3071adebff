#include "core/io/named_file.h"

#include "core/io/json.h"

#include <string.h>
#include <sys/stat.h>

bool dt_names_a_file_at(const char *name, const char *path)
{
    if (strchr(name, '/') || strstr(name, ".json"))
        return true;
    struct stat file;
    dt_input *input = NULL;
    if (stat(path, &file) != 0 || !S_ISREG(file.st_mode) || dt_input_open(path, &input, NULL))
        return false;
    const dt_label format = dt_json_find_format(input);
    dt_input_close(input);
    return strncmp(format.text, "dovetail-", strlen("dovetail-")) == 0;
}
