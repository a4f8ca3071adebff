/* Reads a text as a profile, and spells out its samples for comparison. */
#ifndef DT_TESTS_PROFILES_TEXT_PROFILE_H
#define DT_TESTS_PROFILES_TEXT_PROFILE_H

#include "profiles/import/import.h"
#include "tests/core/shorthand.h"

#include <inttypes.h>

typedef struct {
    dt_status status;
    dt_profile_kind kind;
    dt_error err;
    char samples[4096];  /* a line each */
    char warnings[1024]; /* likewise */
} text_profile;

static inline void keep_warning(void *context, const char *text)
{
    char *warnings = ((text_profile *)context)->warnings;
    const size_t used = strlen(warnings);
    (void)snprintf(warnings + used, sizeof((text_profile *)NULL)->warnings - used, "%s\n", text);
}

static inline void show_texts(FILE *stream, const dt_batch *batch, const dt_text *texts, int count)
{
    for (int i = 0; i < count; i++)
        if (texts[i])
            (void)fprintf(stream, "%s ", dt_batch_spell(batch, texts[i]));
}

static inline void show_recording(FILE *stream, const dt_batch *batch, uint32_t number)
{
    const dt_recording *from = &batch->recordings.items[number];
    show_texts(stream, batch, (dt_text[]){from->device, from->system, from->versions}, 3);
}

static inline void show_samples(FILE *stream, const dt_batch *batch)
{
    for (size_t i = 0; i < batch->operators.count; i++) {
        const dt_operator_sample *sample = &batch->operators.items[i];
        const dt_signature *call = &batch->signatures.items[sample->signature];
        show_recording(stream, batch, sample->recording);
        show_texts(
            stream, batch,
            (dt_text[]){call->name, call->shapes, call->strides, call->dtypes, call->arguments}, 5);
        (void)fprintf(stream, "%" PRId64 "ns\n", sample->time_ns);
    }
    for (size_t i = 0; i < batch->collectives.count; i++) {
        const dt_collective_sample *sample = &batch->collectives.items[i];
        show_recording(stream, batch, sample->recording);
        show_texts(stream, batch, (dt_text[]){sample->collective, sample->dtype}, 2);
        (void)fprintf(stream, "%d/%d %" PRId64 "B %" PRId64 "ns%s\n", sample->ranks, sample->hosts,
                      sample->bytes, sample->time_ns, sample->in_place ? " in place" : "");
    }
}

static inline text_profile read_text_profile(const char *text, dt_import_hints hints)
{
    text_profile result = {0};
    const test_path path = write_bytes("profile", text, strlen(text));
    const dt_import_request request = {path.text, hints, .warn = keep_warning, .context = &result};
    dt_profile profile;
    result.status = dt_profile_read(&request, &profile, &result.err);
    result.kind = profile.kind;
    FILE *stream = fmemopen(result.samples, sizeof result.samples - 1, "w");
    if (result.status == DT_OK)
        show_samples(stream, &profile.batch);
    (void)fclose(stream);
    dt_profile_free(&profile);
    return result;
}

#endif
