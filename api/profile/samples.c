#include "api/profile/samples.h"

#include "api/costs/changes.h"
#include "core/io/json_write.h"
#include "core/ranks/pack.h"
#include "estimator/calibration/matching.h"
#include "executor/tensors/tensor.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

dt_recording dt_describe_recording(dt_batch *batch, const dt_world *world, const char *device,
                                   const char *versions, const dt_run_settings *settings)
{
    char host[256] = "";
    char system[96] = "";
    (void)gethostname(host, sizeof host - 1);
    if (settings->link_bytes_per_s)
        (void)snprintf(system, sizeof system, "slow-link-%g,%s",
                       (double)settings->link_bytes_per_s / 1e9,
                       dt_label_us(settings->link_latency_ns).text);
    dt_recording recording = dt_recording_blank();
    recording.device = dt_batch_text(batch, device);
    recording.system = dt_batch_text(batch, system);
    recording.host = dt_batch_text(batch, host);
    recording.versions = dt_batch_text(batch, versions);
    recording.rank = world->rank;
    recording.world_size = world->size;
    return recording;
}

static dt_signature signature_of(dt_batch *batch, const dt_invocation *call, dt_arena *arena)
{
    uint32_t count = call->operand_count;
    dt_tensor *strides = DT_NEW(arena, dt_tensor, count);
    dt_json *dtypes = DT_NEW(arena, dt_json, count);
    for (uint32_t k = 0; k < count && !arena->failed; k++) {
        const dt_tensor *operand = &call->operands[k];
        const char *name = operand->dtype->name;
        int64_t *steps = DT_NEW(arena, int64_t, operand->rank);
        if (steps)
            dt_tensor_strides(operand, steps);
        strides[k] = (dt_tensor){.shape = steps, .rank = operand->rank};
        dtypes[k] =
            (dt_json){.type = DT_JSON_STRING, .text = name, .count = (uint32_t)strlen(name)};
    }
    if (arena->failed)
        return (dt_signature){0};
    const dt_json list = {.type = DT_JSON_ARRAY, .items = dtypes, .count = count};
    return (dt_signature){
        .name = dt_batch_text(batch, call->name),
        .shapes = dt_batch_text(batch, dt_spell_shapes(call->operands, count, arena)),
        .strides = dt_batch_text(batch, dt_spell_shapes(strides, count, arena)),
        .dtypes = dt_batch_text(batch, dt_json_spell(arena, &list)),
        .arguments = dt_batch_text(batch, call->attrs ? dt_json_spell(arena, call->attrs) : "{}"),
    };
}

static void add_collective(dt_batch *batch, const dt_graph *graph, const dt_node *node,
                           const dt_work *work, const dt_node_sample *sample)
{
    const dt_operator *op = graph->operators[node->op];
    const dt_group *group = &graph->groups[node->group];
    if (!op || op->rule != DT_RULE_COLLECTIVE || group->size == 1)
        return;
    const char *name = op->pattern == DT_ALL_TO_ALL ? "all_to_all" : dt_collective_name(op->name);
    const dt_collective_sample added = {
        .start_ns = sample->start_ns,
        .time_ns = sample->time_ns,
        .bytes = (int64_t)work->bytes,
        .sequence = DT_UNKNOWN,
        .ranks = (int32_t)group->size,
        .hosts = (int32_t)group->hosts,
        .recording = sample->recording,
        .collective = dt_batch_text(batch, name ? name : op->name),
        .dtype = dt_batch_text(batch, work->dtype ? work->dtype->name : NULL),
        .group = dt_batch_text(batch, sample->group),
        .beside_compute = sample->is_overlapped,
    };
    dt_batch_add_collective(batch, &added);
}

void dt_add_node_sample(dt_batch *batch, const dt_graph *graph, uint32_t node,
                        const dt_node_sample *sample)
{
    const dt_work work = dt_node_work(graph, node);
    if (sample->time_ns <= 0 || sample->time_ns > DT_MAX_SAMPLE_NS)
        return;
    if (graph->nodes[node].group != DT_NONE) {
        add_collective(batch, graph, &graph->nodes[node], &work, sample);
        return;
    }
    if (work.kernels == 0 || work.is_transfer || work.is_on_host)
        return;
    dt_arena arena = {0};
    const dt_invocation call = dt_invocation_of_node(graph, node, &work, &arena);
    const dt_signature signature = signature_of(batch, &call, &arena);
    batch->failed |= arena.failed;
    dt_arena_free(&arena);
    dt_batch_add_operator(batch, &(dt_operator_sample){sample->start_ns, sample->time_ns,
                                                       sample->time_ns, sample->recording,
                                                       dt_batch_add_signature(batch, &signature),
                                                       sample->is_overlapped});
}

/* Encodes a batch if there is a packer, and else decodes one, so that one list of fields serves
 * both directions. */
typedef struct {
    dt_batch *batch;
    dt_packer *packer;
    dt_unpacker unpacker;
    dt_arena arena;
} batch_codec;

static int64_t code(batch_codec *c, int64_t value)
{
    if (!c->packer)
        return dt_unpack_number(&c->unpacker);
    dt_pack_number(c->packer, value);
    return value;
}

static void code_text(batch_codec *c, dt_text *text)
{
    if (c->packer)
        dt_pack_text(c->packer, *text ? dt_batch_spell(c->batch, *text) : "");
    else
        *text = dt_batch_text(c->batch, dt_unpack_text(&c->unpacker, &c->arena));
}

static uint32_t code_recording(batch_codec *c)
{
    dt_recording it = c->batch->recordings.items[0];
    dt_text *const texts[] = {&it.device, &it.system, &it.source, &it.host, &it.versions};
    for (size_t k = 0; k < DT_COUNT(texts); k++)
        code_text(c, texts[k]);
    it.rank = code(c, it.rank);
    it.start_ns = code(c, it.start_ns);
    it.end_ns = code(c, it.end_ns);
    return c->packer ? 0 : dt_batch_add_recording(c->batch, &it);
}

static void code_operators(batch_codec *c, uint32_t recording)
{
    dt_batch *batch = c->batch;
    size_t signature_count = (size_t)code(c, (int64_t)batch->signatures.count);
    uint32_t *numbers = DT_NEW(&c->arena, uint32_t, signature_count);
    for (size_t k = 0; numbers && k < signature_count; k++) {
        dt_signature it = c->packer ? batch->signatures.items[k] : (dt_signature){0};
        dt_text *const texts[] = {&it.name, &it.shapes, &it.strides, &it.dtypes, &it.arguments};
        for (size_t j = 0; j < DT_COUNT(texts); j++)
            code_text(c, texts[j]);
        numbers[k] = dt_batch_add_signature(batch, &it);
    }
    for (int64_t k = 0, count = code(c, (int64_t)batch->operators.count); numbers && k < count;
         k++) {
        dt_operator_sample it = c->packer ? batch->operators.items[k] : (dt_operator_sample){0};
        it.start_ns = code(c, it.start_ns);
        it.own_ns = it.time_ns = code(c, it.time_ns);
        it.signature = numbers[code(c, it.signature)];
        it.beside_communication = (int8_t)code(c, it.beside_communication);
        it.recording = recording;
        if (!c->packer)
            dt_batch_add_operator(batch, &it);
    }
}

static void code_collectives(batch_codec *c, uint32_t recording)
{
    dt_batch *batch = c->batch;
    for (int64_t k = 0, count = code(c, (int64_t)batch->collectives.count); k < count; k++) {
        dt_collective_sample it =
            c->packer ? batch->collectives.items[k] : (dt_collective_sample){0};
        it.start_ns = code(c, it.start_ns);
        it.time_ns = code(c, it.time_ns);
        it.bytes = code(c, it.bytes);
        it.sequence = code(c, it.sequence);
        it.ranks = (int32_t)code(c, it.ranks);
        it.hosts = (int32_t)code(c, it.hosts);
        code_text(c, &it.collective);
        code_text(c, &it.dtype);
        code_text(c, &it.group);
        it.beside_compute = (int8_t)code(c, it.beside_compute);
        it.recording = recording;
        if (!c->packer)
            dt_batch_add_collective(batch, &it);
    }
}

static void code_batch(batch_codec *c)
{
    uint32_t recording = code_recording(c);
    code_operators(c, recording);
    code_collectives(c, recording);
}

static dt_status gather_packed(dt_world *world, const dt_packer *packer, batch_codec *c,
                               dt_error *err)
{
    size_t rank_count = (size_t)world->size;
    size_t *lengths = DT_NEW(&c->arena, size_t, rank_count);
    if (!lengths || packer->failed)
        return DT_NO_MEMORY(err);
    DT_TRY(dt_world_all_gather(world, "counting measurements", &packer->length, sizeof(size_t),
                               lengths, err));
    size_t longest = 0;
    for (size_t r = 0; r < rank_count; r++)
        longest = lengths[r] > longest ? lengths[r] : longest;
    if (longest > DT_WORLD_MAX_GATHER_BYTES / rank_count)
        return DT_OK;
    char *own = DT_NEW(&c->arena, char, longest);
    char *all = DT_NEW(&c->arena, char, longest *rank_count);
    if (!own || !all)
        return DT_NO_MEMORY(err);
    memcpy(own, packer->bytes, packer->length);
    DT_TRY(dt_world_all_gather(world, "gathering measurements", own, longest, all, err));
    for (size_t r = 1; world->rank == 0 && r < rank_count; r++) {
        c->unpacker = (dt_unpacker){all + r * longest, all + r * longest + lengths[r]};
        code_batch(c);
    }
    return c->arena.failed ? DT_NO_MEMORY(err) : dt_batch_status(c->batch, err);
}

dt_status dt_gather_batches(dt_world *world, dt_batch *batch, dt_error *err)
{
    DT_TRY(dt_batch_status(batch, err));
    dt_packer packer = {0};
    batch_codec c = {.batch = batch, .packer = &packer};
    code_batch(&c);
    c.packer = NULL;
    dt_status status = gather_packed(world, &packer, &c, err);
    free(packer.bytes);
    dt_arena_free(&c.arena);
    return status;
}

/* How long the node ran beside collectives, or beside compute if it is one. Streams run in the
 * order of issue, so only a collective issued before a compute node can overlap it. */
static int64_t *find_overlaps(const dt_part *part, const uint32_t *order, const dt_tag_time *times,
                              dt_arena *arena)
{
    int64_t *overlap_ns = DT_NEW(arena, int64_t, part->graph->node_count);
    uint32_t *running = DT_NEW(arena, uint32_t, part->graph->collective_count);
    for (uint32_t at = 0, count = 0; !arena->failed && at < part->length; at++) {
        uint32_t i = order[at];
        if (part->graph->nodes[i].group != DT_NONE) {
            running[count++] = i;
            continue;
        }
        for (uint32_t k = count; times[i].busy_ns && k-- > 0;) {
            const dt_tag_time *other = &times[running[k]];
            int64_t shared_ns = dt_max(0, dt_min(times[i].end_ns, other->end_ns) -
                                              dt_max(times[i].start_ns, other->start_ns));
            overlap_ns[i] += shared_ns;
            overlap_ns[running[k]] += shared_ns;
            if (other->end_ns <= times[i].start_ns)
                running[k] = running[--count];
        }
    }
    return arena->failed ? NULL : overlap_ns;
}

static void add_step(dt_batch *batch, const dt_part *part, const dt_run_result *result,
                     uint32_t step)
{
    const dt_graph *graph = part->graph;
    const dt_tag_time *times = result->plan.node_times + (size_t)step * graph->node_count;
    dt_arena arena = {0};
    const int64_t *overlap_ns = find_overlaps(part, part->order, times, &arena);
    batch->failed |= !overlap_ns;
    for (uint32_t at = 0; overlap_ns && at < part->length; at++) {
        uint32_t i = part->order[at];
        char group[160] = "";
        if (graph->nodes[i].group != DT_NONE) {
            uint32_t c = part->communicator_of[graph->nodes[i].group];
            (void)snprintf(group, sizeof group, "%.100s#%" PRIu32, part->communicators[c].name, c);
        }
        /* As for imported traces, a tenth of its time must overlap. */
        int8_t is_overlapped = (int8_t)(overlap_ns[i] > times[i].busy_ns / 10);
        const dt_node_sample sample = {0, result->plan.started_ns[step] + times[i].start_ns,
                                       times[i].busy_ns, is_overlapped, group};
        if (!result->is_stand_in[i])
            dt_add_node_sample(batch, graph, i, &sample);
    }
    dt_arena_free(&arena);
}

dt_status dt_store_batch(const char *path, dt_batch *batch, const char *source,
                         const char *run_name, dt_stored *out, dt_error *err)
{
    if (batch->operators.count + batch->collectives.count == 0)
        return DT_OK;
    dt_database *database = NULL;
    DT_TRY(dt_database_open(path, DT_DATABASE_WRITE, &database, err));
    dt_status status = dt_database_add(database, batch, source, run_name, out, err);
    if (status == DT_OK)
        status = dt_commit_changes(database, err);
    dt_database_close(database);
    return status;
}

dt_status dt_store_run(const char *database, dt_world *world, const dt_part *part,
                       const dt_run_settings *settings, const dt_run_result *result, dt_stored *out,
                       dt_error *err)
{
    const dt_measurement *measured = &result->plan;
    dt_batch batch = {.format = DT_OWN_FORMAT};
    dt_recording recording =
        dt_describe_recording(&batch, world, result->device, result->versions, settings);
    recording.start_ns = measured->started_ns[0];
    recording.end_ns = measured->started_ns[measured->timed_steps - 1] + measured->slowest_ns;
    (void)dt_batch_add_recording(&batch, &recording);
    for (uint32_t step = 0; step < measured->timed_steps; step++)
        add_step(&batch, part, result, step);
    dt_status status = dt_gather_batches(world, &batch, err);
    if (status == DT_OK && world->rank == 0)
        status = dt_store_batch(database, &batch, part->graph->path, NULL, out, err);
    dt_batch_free(&batch);
    return status;
}
