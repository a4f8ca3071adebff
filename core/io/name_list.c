#include "core/io/name_list.h"

#include "core/io/text.h"

#include <stdio.h>
#include <string.h>

enum { MAX_NAME_BYTES = 60, MAX_NOTE_BYTES = 400 };

void dt_name_list_add(dt_name_list *list, const char *name)
{
    const size_t used = strlen(list->text);
    char *end = list->text + used;
    if (used + strlen(", ") + strnlen(name, MAX_NAME_BYTES) >= sizeof list->text) {
        list->left_out++;
        return;
    }
    (void)snprintf(end, sizeof list->text - used, "%s%.*s", used ? ", " : "", MAX_NAME_BYTES, name);
    end[dt_make_utf8(end, strlen(end))] = '\0';
}

const char *dt_name_list_note(const dt_name_list *list, const char *start, dt_arena *arena)
{
    char note[MAX_NOTE_BYTES];
    if (!list->text[0])
        return NULL;
    if (list->left_out)
        (void)snprintf(note, sizeof note, "%s%s and %zu more.", start, list->text, list->left_out);
    else
        (void)snprintf(note, sizeof note, "%s%s.", start, list->text);
    return dt_arena_text(arena, note, strlen(note));
}
