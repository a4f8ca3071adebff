#include "api/trainers/adapter.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* Characters that mean nothing to a shell. */
#define PLAIN "abcdefghijklmnopqrstuvwxyz0123456789-_."

dt_trainer_rule dt_first_refusal(const dt_trainer_rule *rules, size_t count)
{
    const dt_trainer_rule *rule = rules;
    while (rule + 1 < rules + count && !rule->refuses)
        rule++;
    return *rule;
}

/* NULL when out of memory. */
DT_PRINTF(2, 0) static char *formatted(dt_arena *arena, const char *format, va_list values)
{
    va_list copy;
    va_copy(copy, values);
    const size_t size = (size_t)vsnprintf(NULL, 0, format, copy) + 1;
    va_end(copy);
    char *text = DT_NEW(arena, char, size);
    if (text)
        (void)vsnprintf(text, size, format, values);
    return text;
}

void dt_settings_print(dt_settings_writer *writer, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    const char *text = formatted(writer->arena, format, values);
    va_end(values);
    if (text)
        dt_output_text(writer->text, text);
}

void dt_settings_flags(dt_settings_writer *writer, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    char *line = formatted(writer->arena, format, values), *rest = NULL;
    va_end(values);
    if (!line)
        return;
    const char *gap = writer->arguments.count ? " \\\n" : "";
    for (char *word = strtok_r(line, " ", &rest); word; word = strtok_r(NULL, " ", &rest)) {
        const char *quote = word[strspn(word, PLAIN)] ? "'" : "";
        dt_settings_print(writer, "%s%s%s%s", gap, quote, word, quote);
        writer->arena->failed |= !DT_APPEND(writer->arguments, word);
        gap = " ";
    }
}

void dt_settings_note(dt_settings_writer *writer, const char *format, ...)
{
    va_list values;
    va_start(values, format);
    const char *note = formatted(writer->arena, format, values);
    va_end(values);
    writer->arena->failed |= !DT_APPEND(writer->notes, note);
}
