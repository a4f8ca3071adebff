/* The steps of dt_draft_finish(), and what they share. Only this folder includes it. */
#ifndef DT_CORE_TRAINING_FINISH_H
#define DT_CORE_TRAINING_FINISH_H

#include "core/training/draft.h"

/* Fills in each field that is still not said. Fails where there is no default to give. */
dt_status dt_fill_model(dt_finished_run *finished, dt_error *err);
dt_status dt_fill_layout(dt_finished_run *finished, bool is_interleaved, dt_error *err);
/* Refuses degrees whose product is not `gpus`. It needs only the model, the framework and the
 * degrees. */
dt_status dt_training_check_gpus(const dt_training *run, dt_error *err);

/* No real step has 2^28 tokens, but a count of tokens times `seq_len` nearly always does. */
static inline bool dt_batch_seems_tokens(const dt_training *run)
{
    return run->global_batch > (INT64_C(1) << 28) / run->seq_len;
}

/* `member` points into `finished->run`. */
dt_field_origin *dt_origin_of(dt_finished_run *finished, const void *member);
/* `note` is not copied, and NULL adds nothing. */
void dt_finished_note(dt_finished_run *finished, const char *note);

#endif
