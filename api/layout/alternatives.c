/* The layouts that someone would try in place of the best, and why they lose. Each differs from it
 * in one choice, keeps its other degrees, and is otherwise the best that can be found. */
#include "api/layout/layout.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

const char *dt_layout_loss(const dt_found_layout *slower, const dt_found_layout *best,
                           dt_arena *arena)
{
    int worst = 0;
    for (int kind = 1; kind < DT_TIME_KIND_COUNT; kind++)
        if (slower->times_ns[kind] - best->times_ns[kind] >
            slower->times_ns[worst] - best->times_ns[worst])
            worst = kind;
    const int64_t more_ns = slower->times_ns[worst] - best->times_ns[worst];
    char text[160] = "it is as fast";
    if (slower->step_ns > best->step_ns)
        (void)snprintf(text, sizeof text, "%" PRId64 " ms more %s%s", (more_ns + 999999) / 1000000,
                       worst < DT_TIME_TP ? "for " : "", dt_time_names[worst].label);
    return dt_arena_text(arena, text, strlen(text));
}

typedef struct {
    dt_layouts *layouts;
    const dt_found_layout *best;
    int64_t allowance;
    dt_layout_space space; /* of the alternative in hand */
    dt_training plain;     /* its possible layout that is most like the best */
    int likeness;          /* -1 while there is none */
} comparison;

static dt_status keep_most_alike(void *context, const dt_training *run, dt_error *err)
{
    (void)err;
    comparison *it = context;
    int likeness = 0;
    for (dt_choice choice = 0; choice <= DT_CHOOSE_VIRTUAL_STAGES; choice++)
        likeness += dt_run_field_number(it->space.fields[choice], run) ==
                    dt_run_field_number(it->space.fields[choice], &it->best->run);
    dt_training alike = *run;
    for (dt_choice choice = DT_CHOOSE_FIRST_STAGE_LAYERS; choice < DT_CHOICE_COUNT; choice++)
        if (it->space.listed[choice].count)
            dt_run_field_copy(it->space.fields[choice], &it->best->run, &alike);
    if (likeness > it->likeness && dt_layout_space_admits(&it->space, &alike)) {
        it->likeness = likeness;
        it->plain = alike;
    }
    return DT_OK;
}

/* With none that fits, the one that is most like the best shows how much memory is missing. */
static dt_status describe_misfit(comparison *it, dt_layout_alternative *out, bool *exists,
                                 dt_error *err)
{
    it->likeness = -1;
    DT_TRY(dt_layout_space_walk(&it->space, DT_CHOOSE_TP, DT_CHOOSE_VIRTUAL_STAGES, &it->space.base,
                                (dt_layout_visitor){keep_most_alike, it}, err));
    if (it->likeness < 0)
        return DT_OK;
    DT_TRY(dt_layout_predict(&it->layouts->searcher, &it->plain, &out->layout, err));
    *exists = out->layout.allocated_bytes > out->layout.room_bytes;
    char text[200];
    (void)snprintf(text, sizeof text, "none fits; the nearest to the best needs %s of %s",
                   dt_label_bytes(out->layout.allocated_bytes).text,
                   dt_label_bytes(out->layout.room_bytes).text);
    out->loses_because = dt_arena_text(&it->layouts->arena, text, strlen(text));
    return DT_OK;
}

/* Sets `*exists` if the user's flags and the trainer allow such a layout. */
static dt_status try_change(comparison *it, dt_choice choice, int64_t value, bool *exists,
                            dt_error *err)
{
    dt_layouts *layouts = it->layouts;
    it->space = layouts->request.space;
    const dt_run_field *field = it->space.fields[choice];
    *exists = false;
    if (value == dt_run_field_number(field, &it->best->run) ||
        !dt_layout_space_allows(&it->space, choice, value))
        return DT_OK;
    for (dt_choice degree = DT_CHOOSE_TP; degree <= DT_CHOOSE_EP; degree++)
        dt_layout_space_fix(&it->space, degree,
                            dt_run_field_number(it->space.fields[degree], &it->best->run));
    dt_layout_space_fix(&it->space, choice, value);
    if (!dt_layout_space_can_finish(&it->space, DT_CHOOSE_TP, &it->space.base, NULL))
        return DT_OK;

    dt_found_layout found;
    dt_layout_search search = {&found, 1, layouts->searcher.predictor.work + it->allowance,
                               it->best->step_ns, .count = 0};
    DT_TRY(dt_layouts_search(&layouts->searcher, &it->space, &search, err));
    dt_layout_alternative *out = &layouts->alternatives[layouts->alternative_count];
    /* What a search that stopped has found stands only if it is known to be nearly the best. */
    if (search.is_cut_short &&
        (!search.count ||
         100 * found.step_ns > (100 + DT_RESOLUTION_PERCENT) * search.unsearched_ns))
        return DT_OK;
    if (search.count) {
        *exists = true;
        *out = (dt_layout_alternative){
            .layout = found, .fits = true, dt_layout_loss(&found, it->best, &layouts->arena)};
    } else {
        DT_TRY(describe_misfit(it, out, exists, err));
    }
    dt_label buffer;
    (void)snprintf(out->change.text, sizeof out->change.text, "%s %.20s", field->flag,
                   dt_layout_space_text(&it->space, choice, value, &buffer));
    layouts->alternative_count += *exists;
    return DT_OK;
}

/* The nearest possible value in each direction, up to four times as far as the best's. */
static dt_status try_neighbours(comparison *it, dt_choice choice, dt_error *err)
{
    enum { REACH = 4 };
    const dt_run_field *field = it->layouts->request.space.fields[choice];
    const int64_t own = dt_run_field_number(field, &it->best->run);
    bool exists = false;
    for (int64_t value = own - 1; !exists && REACH * value >= own; value--)
        DT_TRY(try_change(it, choice, value, &exists, err));
    exists = false;
    for (int64_t value = own + 1; !exists && value <= dt_min(REACH * own, field->most); value++)
        DT_TRY(try_change(it, choice, value, &exists, err));
    return DT_OK;
}

dt_status dt_layouts_compare(dt_layouts *it, const dt_found_layout *best, int64_t allowance,
                             dt_error *err)
{
    static const dt_choice sizes[] = {DT_CHOOSE_TP, DT_CHOOSE_CP, DT_CHOOSE_PP, DT_CHOOSE_EP,
                                      DT_CHOOSE_MICROBATCH};
    comparison compared = {it, best, allowance, .likeness = -1};
    for (size_t k = 0; k < DT_COUNT(sizes); k++)
        DT_TRY(try_neighbours(&compared, sizes[k], err));
    bool unused = false;
    DT_TRY(try_change(&compared, DT_CHOOSE_VIRTUAL_STAGES, 1, &unused, err));
    DT_TRY(try_change(&compared, DT_CHOOSE_RECOMPUTE, DT_RECOMPUTE_NONE, &unused, err));
    return it->arena.failed ? DT_NO_MEMORY(err) : DT_OK;
}
