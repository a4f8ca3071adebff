#include "profiles/db/fingerprint.h"

#include <string.h>

/* The finaliser of SplitMix64. */
static uint64_t scramble(uint64_t bits)
{
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return bits ^ bits >> 31;
}

/* Rows are summed, so that their order does not matter. Each is scrambled first: FNV is nearly
 * linear in its last bytes, so two rows could otherwise swap their times unnoticed. */
static void add_term(dt_digest *sum, dt_digest start, const int64_t *values, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        start.low = scramble(start.low ^ (uint64_t)values[i]) + start.high;
        start.high = scramble(start.high + start.low);
    }
    sum->high += start.high;
    sum->low += start.low;
}

static dt_digest digest_texts(const dt_batch *batch, dt_digest digest, const dt_text *texts,
                              size_t count)
{
    for (size_t i = 0; i < count; i++)
        dt_digest_text(&digest, dt_batch_spell(batch, texts[i]));
    return digest;
}

static dt_digest sum_terms(const dt_batch *batch, dt_digest *recordings, dt_digest *signatures)
{
    dt_digest sum = {0, 0};
    for (size_t i = 0; i < batch->recordings.count; i++) {
        const dt_recording *it = &batch->recordings.items[i];
        /* An Nsight export's source only names a process, and older databases lack it. */
        const bool has_source = !batch->format || strcmp(batch->format, "nsight") != 0;
        const dt_text texts[] = {it->device, it->system, has_source ? it->source : 0, it->host};
        const int64_t values[] = {it->rank, it->world_size, it->start_ns, it->end_ns};
        recordings[i] = digest_texts(batch, dt_digest_start(), texts, DT_COUNT(texts));
        add_term(&sum, recordings[i], values, DT_COUNT(values));
    }
    for (size_t i = 0; i < batch->signatures.count; i++) {
        const dt_signature *it = &batch->signatures.items[i];
        const dt_text texts[] = {it->name, it->shapes, it->strides, it->dtypes, it->arguments};
        signatures[i] = digest_texts(batch, dt_digest_start(), texts, DT_COUNT(texts));
    }
    for (size_t i = 0; i < batch->operators.count; i++) {
        const dt_operator_sample *it = &batch->operators.items[i];
        const int64_t values[] = {(int64_t)recordings[it->recording].low, it->start_ns,
                                  it->time_ns};
        add_term(&sum, signatures[it->signature], values, DT_COUNT(values));
    }
    for (size_t i = 0; i < batch->collectives.count; i++) {
        const dt_collective_sample *it = &batch->collectives.items[i];
        const dt_text texts[] = {it->collective, it->dtype};
        const int64_t values[] = {it->start_ns, it->time_ns, it->bytes,
                                  it->ranks,    it->hosts,   it->in_place};
        add_term(&sum, digest_texts(batch, recordings[it->recording], texts, DT_COUNT(texts)),
                 values, DT_COUNT(values));
    }
    for (size_t i = 0; i < batch->kernels.count; i++) {
        const dt_kernel_total *it = &batch->kernels.items[i];
        const int64_t values[] = {it->calls, it->total_ns};
        add_term(&sum, digest_texts(batch, recordings[it->recording], &it->name, 1), values,
                 DT_COUNT(values));
    }
    for (size_t i = 0; i < batch->training_runs.count; i++) {
        const dt_training_sample *it = &batch->training_runs.items[i];
        const dt_text texts[] = {it->settings, it->peak_kind};
        const int64_t values[] = {it->step_ns, it->peak_bytes};
        add_term(&sum, digest_texts(batch, recordings[it->recording], texts, DT_COUNT(texts)),
                 values, DT_COUNT(values));
    }
    return sum;
}

dt_status dt_batch_fingerprint(const dt_batch *batch, dt_digest_hex *out, dt_error *err)
{
    dt_arena arena = {0};
    dt_digest *recordings = DT_NEW(&arena, dt_digest, batch->recordings.count);
    dt_digest *signatures = DT_NEW(&arena, dt_digest, batch->signatures.count);
    dt_status status = arena.failed ? DT_NO_MEMORY(err) : DT_OK;
    if (status == DT_OK)
        *out = dt_digest_label(sum_terms(batch, recordings, signatures));
    dt_arena_free(&arena);
    return status;
}
