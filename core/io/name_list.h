/* Names for a note, as "a, b, c and 4 more". However many there are, the note stays short. */
#ifndef DT_CORE_IO_NAME_LIST_H
#define DT_CORE_IO_NAME_LIST_H

#include "core/base/arena.h"

/* Starts zeroed. */
typedef struct {
    char text[280];
    size_t left_out;
} dt_name_list;

/* How a note on a table's columns starts. */
#define DT_UNKNOWN_COLUMNS "These columns are not understood, and change nothing: "

void dt_name_list_add(dt_name_list *list, const char *name);
/* `start`, the names and a full stop. NULL if there are none, or if the arena failed. */
const char *dt_name_list_note(const dt_name_list *list, const char *start, dt_arena *arena);

#endif
