/* Times a graph's distinct nodes one at a time, each in memory of its own. All ranks time the same
 * node at once, as they would run it, and take every decision from figures that they share. */
#include "api/profile/calls.h"
#include "api/profile/profile.h"
#include "api/profile/samples.h"
#include "api/profile/sweep.h"
#include "core/graph/work.h"
#include "core/ranks/pack.h"
#include "executor/plugin.h"
#include "executor/run/session.h"
#include "profiles/import/cupti_format.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    WARM_UPS = 2, /* one will do if it takes ENOUGH_NS */
    /* A device's speed drifts over seconds, with its heat and its neighbours. So each call is
     * visited in several passes, and its median is not that of one moment. */
    PASSES = 4,
    FEWEST_REPEATS = 2, /* in one pass */
    MOST_REPEATS = 5,
    ENOUGH_NS = 3 * 1000 * 1000, /* of repeats in one pass */
    /* A series of the sweep ends with the first call that takes this long. Matrix products and
     * collectives take most of a step's time, so their series get the longer limit. */
    LONG_STREAM_NS = 2 * 1000 * 1000,
    LONG_CALL_NS = 15 * 1000 * 1000,
};

typedef struct {
    const dt_options *options;
    dt_run_settings settings;
    dt_progress *progress;
    void *context;
    dt_world *world;
    bool is_sweep;
    const dt_backend_ops *ops;
    dt_error passed_over, timing_fault;
    dt_graph *graph;
    dt_lowered_graph lowered;
    dt_group_plan groups;
    dt_call_list calls;
    dt_runtime runtime;
    dt_batch batch;
    dt_tag_time *node_times;
    int64_t *by_rank; /* what the ranks shared last */
    dt_arena arena;
} profiler;

static dt_status read_settings(const dt_options *options, dt_run_settings *out, dt_error *err)
{
    static const char *const names[] = {"backend", "slow-link", "timeout"};
    *out = dt_run_settings_default();
    for (size_t k = 0; k < DT_COUNT(names); k++) {
        const char *value = dt_options_text(options, names[k]);
        dt_error fault;
        if (value && dt_run_settings_set(out, names[k], value, &fault) != DT_OK)
            return DT_BAD_INPUT(err, "--%s", fault.message);
    }
    return dt_check_name_option(options, "run", err);
}

dt_status dt_profiling_check(const dt_options *options, int64_t *timeout_ns, dt_error *err)
{
    dt_run_settings settings;
    DT_TRY(read_settings(options, &settings, err));
    *timeout_ns = settings.timeout_ns;
    return DT_OK;
}

static dt_status share(profiler *p, const char *purpose, int64_t own, dt_error *err)
{
    return dt_world_all_gather(p->world, purpose, &own, sizeof own, p->by_rank, err);
}

static int64_t largest_shared(const profiler *p)
{
    int64_t largest = p->by_rank[0];
    for (int rank = 1; rank < p->world->size; rank++)
        largest = dt_max(largest, p->by_rank[rank]);
    return largest;
}

static dt_status choose_backend(profiler *p, dt_error *err)
{
    const dt_run_settings *settings = &p->settings;
    const char *name = settings->backend;
    if (settings->link_bytes_per_s && name && strcmp(name, "host") != 0)
        return DT_BAD_INPUT(err, "--slow-link needs the host backend");
    return dt_runtime_choose(settings->link_bytes_per_s ? "host" : name, &p->ops, &p->passed_over,
                             err);
}

static dt_status compare_ranks(profiler *p, dt_error *err)
{
    if (p->world->size == 1)
        return DT_OK;
    dt_packer packer = {0};
    dt_pack_graph(&packer, p->graph);
    dt_pack_text(&packer, p->ops->name);
    dt_pack_number(&packer, p->settings.link_bytes_per_s);
    dt_pack_number(&packer, p->settings.link_latency_ns);
    dt_digest digest = dt_digest_start();
    dt_digest_bytes(&digest, packer.bytes, packer.length);
    free(packer.bytes);
    if (packer.failed)
        return DT_NO_MEMORY(err);
    DT_TRY(share(p, "comparing graphs", (int64_t)(digest.low >> 1), err));
    for (int rank = 1; rank < p->world->size; rank++)
        if (p->by_rank[rank] != p->by_rank[0])
            return DT_BAD_INPUT(err, "rank %d and rank 0 differ in their graph, backend or link",
                                rank);
    return DT_OK;
}

static dt_status prepare(profiler *p, const char *path, dt_error *err)
{
    dt_rank_map map;
    DT_TRY(dt_map_ranks(p->world, &p->arena, &map, err));
    DT_TRY(choose_backend(p, err));
    DT_TRY(path ? dt_graph_load(path, &p->graph, err) : dt_build_sweep(&map, &p->graph, err));
    DT_TRY(dt_graph_set_fusion(p->graph, false, err)); /* the executor runs each node alone */
    DT_TRY(dt_lower_graph(p->graph, &p->lowered, err));
    p->groups = dt_plan_groups(p->graph, &map, (uint32_t)p->world->rank, &p->arena);
    p->node_times = DT_NEW(&p->arena, dt_tag_time, p->graph->node_count);
    p->by_rank = DT_NEW(&p->arena, int64_t, map.size);
    if (p->arena.failed)
        return DT_NO_MEMORY(err);
    DT_TRY(compare_ranks(p, err));
    return dt_list_calls(p->graph, &p->lowered, &p->groups, &p->calls, err);
}

static dt_status open_backend(profiler *p, dt_error *err)
{
    const dt_run_settings *settings = &p->settings;
    const dt_backend_config config = {p->world, p->groups.communicators, p->groups.count,
                                      settings->link_bytes_per_s, settings->link_latency_ns};
    DT_TRY(dt_runtime_open(p->ops, &config, &p->runtime, err));
    const dt_recording recording = dt_describe_recording(
        &p->batch, p->world, p->runtime.identity.device, p->runtime.identity.versions, settings);
    (void)dt_batch_add_recording(&p->batch, &recording);
    return dt_batch_status(&p->batch, err);
}

/* A sweep skips no calls, but opens the database too, so that a bad file fails before it. */
static dt_status consult_database(profiler *p, dt_error *err)
{
    const dt_recording *recording = p->batch.recordings.items;
    dt_database *database = NULL;
    DT_TRY(dt_database_open(p->options->database, DT_DATABASE_READ, &database, err));
    dt_status status =
        p->is_sweep ? DT_OK
                    : dt_mark_stored_calls(&p->calls, database, p->runtime.identity.device,
                                           dt_batch_spell(&p->batch, recording->system), err);
    dt_database_close(database);
    return status;
}

/* Only rank 0 reads the database, so it decides for all. */
static dt_status agree_to_time(profiler *p, const dt_distinct_call *call, bool *out, dt_error *err)
{
    DT_TRY(share(p, "choosing a node", call->state == DT_CALL_WANTED, err));
    *out = p->by_rank[0];
    return DT_OK;
}

/* Leaves `*out` NULL on all ranks if any has no room for the node, or cannot run it alone. */
static dt_status open_session(profiler *p, dt_distinct_call *call, dt_session **out, dt_error *err)
{
    const dt_assignment assignment = {.graph = p->graph,
                                      .lowered = &p->lowered,
                                      .order = &call->node,
                                      .length = 1,
                                      .communicator_of = p->groups.communicator_of};
    dt_error fault = {.message = "another rank cannot run it"};
    dt_status status = dt_session_new(&p->runtime, &assignment, 0, out, &fault);
    if (status != DT_OK && status != DT_ERR_INPUT && status != DT_ERR_INFEASIBLE) {
        *err = fault;
        return status;
    }
    DT_TRY(share(p, "preparing a node", status != DT_OK, err));
    if (largest_shared(p)) {
        dt_refuse_call(&p->calls, call, "%s", fault.message);
        dt_session_free(*out);
        *out = NULL;
    }
    return DT_OK;
}

/* Every member of a collective but the last to arrive has waited, so the shortest time counts. */
static void keep_sample(profiler *p, uint32_t node, int64_t started_ns)
{
    uint32_t group = p->graph->nodes[node].group;
    dt_node_sample sample = {.start_ns = started_ns, .time_ns = p->by_rank[p->world->rank]};
    dt_recording *recording = p->batch.recordings.items;
    if (recording->start_ns == DT_UNKNOWN)
        recording->start_ns = started_ns;
    recording->end_ns = started_ns + sample.time_ns;
    if (group != DT_NONE) {
        const dt_backend_group *own = &p->groups.communicators[p->groups.communicator_of[group]];
        if (own->members[0] != (uint32_t)p->world->rank)
            return;
        sample.start_ns = DT_UNKNOWN;
        for (uint32_t k = 0; k < own->size; k++)
            sample.time_ns = dt_min(sample.time_ns, p->by_rank[own->members[k]]);
    }
    dt_add_node_sample(&p->batch, p->graph, node, &sample);
}

/* `*shortest_ns` is the slowest rank's time in the best repeat. */
static dt_status repeat(profiler *p, dt_session *session, uint32_t node, int64_t *shortest_ns,
                        dt_error *err)
{
    int64_t total_ns = 0;
    *shortest_ns = INT64_MAX;
    for (int count = -WARM_UPS;
         count < FEWEST_REPEATS || (count < MOST_REPEATS && total_ns < ENOUGH_NS); count++) {
        dt_step_time step;
        DT_TRY(dt_session_step(session, &step, p->node_times, err));
        DT_TRY(share(p, "comparing times", p->node_times[node].busy_ns, err));
        if (count < 0) {
            count = largest_shared(p) < ENOUGH_NS ? count : -1;
            continue;
        }
        keep_sample(p, node, step.started_ns);
        total_ns += largest_shared(p);
        *shortest_ns = dt_min(*shortest_ns, largest_shared(p));
    }
    return DT_OK;
}

static dt_status time_call(profiler *p, dt_distinct_call *call, int64_t *time_ns, dt_error *err)
{
    dt_session *session = NULL;
    dt_status status = open_session(p, call, &session, err);
    if (status == DT_OK && session)
        status = repeat(p, session, call->node, time_ns, err);
    if (session && dt_session_timing_fault(session))
        (void)DT_FAIL(&p->timing_fault, DT_ERR_IO, "%s", dt_session_timing_fault(session));
    if (status == DT_OK && session && *time_ns > 0)
        call->state = DT_CALL_TIMED;
    else if (status == DT_OK && session)
        dt_refuse_call(&p->calls, call, "the backend runs no kernel for it");
    if (status != DT_OK) {
        dt_error_prefix(err, "%s: node '%s'", p->graph->path, p->graph->nodes[call->node].name);
        dt_runtime_fail(&p->runtime, err);
    }
    dt_session_free(session);
    return status;
}

static bool ends_series(const profiler *p, uint32_t node, int64_t time_ns)
{
    const dt_work work = dt_node_work(p->graph, node);
    bool goes_further = dt_work_has_products(&work) || work.kind == DT_OP_COLLECTIVE;
    return p->is_sweep && time_ns >= (goes_further ? LONG_CALL_NS : LONG_STREAM_NS);
}

static void show_pass(const profiler *p, int pass, uint32_t call)
{
    if (p->world->rank == 0)
        p->progress(p->context, false, "Timing call %" PRIu32 " of %" PRIu32 ", pass %d of %d",
                    call + 1, p->calls.count, pass + 1, PASSES);
}

static dt_status time_calls_again(profiler *p, dt_error *err)
{
    for (int pass = 1; pass < PASSES; pass++) {
        for (uint32_t k = 0; k < p->calls.count; k++) {
            int64_t time_ns = 0;
            show_pass(p, pass, k);
            if (p->calls.items[k].state == DT_CALL_TIMED)
                DT_TRY(time_call(p, &p->calls.items[k], &time_ns, err));
        }
    }
    return DT_OK;
}

static dt_status time_calls(profiler *p, dt_error *err)
{
    const dt_node *ended = NULL;
    for (uint32_t k = 0; k < p->calls.count; k++) {
        dt_distinct_call *call = &p->calls.items[k];
        const dt_node *node = &p->graph->nodes[call->node];
        bool is_wanted = false;
        int64_t time_ns = 0;
        if (ended && dt_in_same_series(ended, node))
            continue;
        DT_TRY(agree_to_time(p, call, &is_wanted, err));
        show_pass(p, 0, k);
        if (is_wanted)
            DT_TRY(time_call(p, call, &time_ns, err));
        ended = ends_series(p, call->node, time_ns) ? node : NULL;
    }
    return time_calls_again(p, err);
}

static dt_status store(profiler *p, dt_stored *out, dt_error *err)
{
    return dt_store_batch(p->options->database, &p->batch, p->graph->path,
                          dt_options_text(p->options, "run"), out, err);
}

static const char *keep_text(dt_profiled *out, const char *text)
{
    return text ? dt_arena_text(&out->arena, text, strlen(text)) : NULL;
}

static dt_status conclude(profiler *p, dt_profiled *out, dt_error *err)
{
    dt_stored stored = {0};
    if (p->calls.arena.failed)
        return DT_NO_MEMORY(err);
    DT_TRY(store(p, &stored, err));
    out->backend = p->ops->name;
    out->device = keep_text(out, p->runtime.identity.device);
    out->passed_over = keep_text(out, p->passed_over.status ? p->passed_over.message : NULL);
    out->timing_fault = keep_text(out, p->timing_fault.status ? p->timing_fault.message : NULL);
    out->run = keep_text(out, stored.is_new ? stored.run_name : NULL);
    out->untimed = DT_NEW(&out->arena, dt_untimed_call, p->calls.count);
    for (uint32_t k = 0; out->untimed && k < p->calls.count; k++) {
        const dt_distinct_call *call = &p->calls.items[k];
        const dt_node *node = &p->graph->nodes[call->node];
        out->timed += call->state == DT_CALL_TIMED;
        out->already_stored += call->state == DT_CALL_STORED;
        if (call->state == DT_CALL_REFUSED)
            out->untimed[out->untimed_count++] = (dt_untimed_call){
                keep_text(out, node->name), keep_text(out, dt_node_op_name(p->graph, node)),
                keep_text(out, call->reason), call->node_count};
    }
    return out->arena.failed ? DT_NO_MEMORY(err) : DT_OK;
}

static dt_status profile(profiler *p, const char *path, dt_profiled *out, dt_error *err)
{
    bool leads = p->world->rank == 0;
    DT_TRY(read_settings(p->options, &p->settings, err));
    DT_TRY(prepare(p, path, err));
    DT_TRY(open_backend(p, err));
    if (leads)
        DT_TRY(consult_database(p, err));
    dt_status status = time_calls(p, err);
    if (status == DT_OK)
        status = dt_gather_batches(p->world, &p->batch, err);
    if (status == DT_OK)
        return leads ? conclude(p, out, err) : DT_OK;
    dt_runtime_fail(&p->runtime, err);
    dt_stored stored = {0};
    if (leads && dt_batch_status(&p->batch, NULL) == DT_OK && store(p, &stored, NULL) == DT_OK &&
        stored.is_new)
        dt_error_append(err, "\nThe times until then were stored.");
    return status;
}

dt_status dt_profile_nodes(dt_world *world, const char *path, const dt_options *options,
                           dt_progress *progress, void *context, dt_profiled *out, dt_error *err)
{
    profiler p = {.options = options,
                  .progress = progress,
                  .context = context,
                  .world = world,
                  .is_sweep = !path,
                  .batch = {.format = DT_OWN_FORMAT}};
    p.runtime.config.world = world;
    out->rank = world->rank;
    out->ranks = world->size;
    dt_status status = profile(&p, path, out, err);
    if (status != DT_OK)
        dt_runtime_fail(&p.runtime, err);
    if (status != DT_OK && world->rank > 0) {
        dt_error first = {0};
        dt_error_prefix(err, "rank %d", world->rank);
        out->is_told_by_rank_0 =
            dt_world_poll(world, &first) != DT_OK && strstr(first.message, " failed: ");
    }
    dt_runtime_close(&p.runtime);
    dt_batch_free(&p.batch);
    dt_arena_free(&p.calls.arena);
    dt_lowered_graph_free(&p.lowered);
    dt_graph_free(p.graph);
    dt_arena_free(&p.arena);
    dt_world_leave(p.world);
    return status;
}

dt_status dt_collector_find(const dt_options *options, dt_collector *out, dt_error *err)
{
    out->folder_variable = DT_CUPTI_FOLDER_VARIABLE;
    DT_TRY(dt_plugin_find("collector", out->path, sizeof out->path, err));
    dt_database *database = NULL;
    DT_TRY(dt_database_open(options->database, DT_DATABASE_READ, &database, err));
    dt_database_close(database);
    return DT_OK;
}
