/* Writes a run as a job for `plan` and `report`: each stage's two graphs, any hardware that has no
 * name, and the file that names them. */
#include "api/predict/job_folder.h"
#include "api/predict/predictor.h"

#include "core/base/statistics.h"
#include "core/io/named_file.h"
#include "core/plan/graph_write.h"
#include "core/ranks/job.h"

#include <inttypes.h>
#include <stdio.h>

typedef struct {
    const dt_predictor *predictor;
    const dt_prediction *prediction;
    dt_network unloaded; /* the network before the cluster's own figures */
    dt_job_folder folder;
    dt_writer job;
    char tied[2][192];
    int64_t node_count; /* of one microbatch, in all stages */
} job_writer;

static dt_status close_file(dt_output *output, dt_status status, dt_error *err)
{
    if (status == DT_OK)
        status = dt_output_commit(output, err);
    dt_output_free(output);
    return status;
}

static dt_status write_graph(job_writer *it, const char *pass, int64_t stage, const dt_graph *graph,
                             dt_error *err)
{
    char name[64];
    (void)snprintf(name, sizeof name, "%s%d.json.gz", pass, (int)stage);
    dt_output *output = NULL;
    DT_TRY(dt_job_folder_add(&it->folder, name, &output, err));
    dt_graph_write(graph, NULL, output);
    dt_write_string(&it->job, pass, name);
    it->node_count += graph->node_count;
    return close_file(output, DT_OK, err);
}

static void write_names(dt_writer *writer, const char *key, const dt_graph *graph,
                        const uint32_t *nodes, uint32_t count)
{
    dt_write_array(writer, key);
    for (uint32_t k = 0; k < count; k++)
        if (nodes[k] != DT_NONE)
            dt_write_string(writer, NULL, graph->nodes[nodes[k]].name);
    dt_write_array_end(writer);
}

static void write_port(dt_writer *writer, const dt_graph *graph, dt_port port)
{
    if (port.value != DT_NONE)
        dt_write_string(writer, graph->nodes[port.value].name, graph->nodes[port.gradient].name);
}

static dt_status write_stage(job_writer *it, int64_t number, const dt_job_stage *stage,
                             dt_error *err)
{
    dt_writer *job = &it->job;
    const dt_graph *joint = stage->joint;
    dt_write_line(job);
    dt_write_object(job, NULL);
    DT_TRY(write_graph(it, "forward", number, stage->forward, err));
    DT_TRY(write_graph(it, "backward", number, stage->backward, err));
    write_names(job, "inputs", joint, &stage->input.value, 1);
    write_names(job, "data", joint, stage->data, DT_COUNT(stage->data));
    write_names(job, "outputs", joint, &stage->output.value, 1);
    dt_write_object(job, "output_gradients");
    write_port(job, joint, stage->output);
    dt_write_object_end(job);
    dt_write_object(job, "gradients");
    write_port(job, joint, stage->input);
    for (uint32_t k = 0; k < stage->parameters.count; k++)
        write_port(job, joint, stage->parameters.items[k]);
    dt_write_object_end(job);
    dt_write_object_end(job);
    if (stage->tied.value != DT_NONE)
        (void)snprintf(it->tied[number > 0], sizeof it->tied[0], "%d.%s", (int)number,
                       joint->nodes[stage->tied.value].name);
    return DT_OK;
}

static dt_status write_stages(job_writer *it, dt_error *err)
{
    const dt_training *run = &it->predictor->run;
    dt_status status = DT_OK;
    dt_write_array(&it->job, "stages");
    for (int64_t s = 0; s < dt_training_stage_count(run) && status == DT_OK; s++) {
        dt_job_stage stage;
        status = dt_job_stage_build(run, &it->predictor->estimator.network,
                                    dt_training_stage(run, s), &stage, err);
        if (status == DT_OK)
            status = write_stage(it, s, &stage, err);
        dt_job_stage_free(&stage);
    }
    dt_write_array_end(&it->job);
    return status;
}

static dt_status write_hardware_file(job_writer *it, bool is_device, dt_error *err)
{
    const dt_estimator *estimator = &it->predictor->estimator;
    const char *name = is_device ? "device.json" : "network.json";
    dt_output *output = NULL;
    DT_TRY(dt_job_folder_add(&it->folder, name, &output, err));
    dt_writer writer;
    dt_write_start(&writer, output);
    if (is_device)
        dt_device_write(&writer, &estimator->device);
    else
        dt_network_write(&writer, &estimator->network);
    dt_write_finish(&writer);
    dt_write_string(&it->job, is_device ? "device" : "network", name);
    return close_file(output, DT_OK, err);
}

/* Hardware goes by its name where it can, since a database's fits apply only to that. */
static dt_status write_hardware(job_writer *it, dt_error *err)
{
    const dt_cluster *cluster = &it->predictor->run.cluster;
    const dt_estimator *estimator = &it->predictor->estimator;
    if (cluster->memory_gb_per_s > 0 || cluster->power_w > 0 ||
        (cluster->device && !dt_device_find(cluster->device)))
        DT_TRY(write_hardware_file(it, true, err));
    else
        dt_write_string(&it->job, "device", estimator->device_name);

    const dt_network *now = &estimator->network, *before = &it->unloaded;
    const char *name = cluster->network;
    if (now->gpus_per_host != before->gpus_per_host ||
        now->nics_per_host != before->nics_per_host || now->nic_gb_per_s != before->nic_gb_per_s ||
        (name && !dt_network_find(name) && dt_names_a_file(name)))
        return write_hardware_file(it, false, err);
    if (name)
        dt_write_string(&it->job, "network", name);
    return DT_OK;
}

/* `plan` counts only tensors, so the runtime and the allocator's cache get their room first. A run
 * that is too large has a cache to match, of which only a device's worth counts. */
static int64_t tensor_room_bytes(const dt_prediction *it)
{
    const int64_t room_bytes = dt_max(dt_prediction_room_bytes(it), 0);
    if (it->reserved_bytes <= room_bytes)
        return room_bytes - (it->reserved_bytes - it->allocated_bytes);
    return dt_nearest((double)room_bytes * (double)it->allocated_bytes /
                      (double)it->reserved_bytes);
}

/* A job's peak can be some per cent above the framework's, as its graphs are not quite the same. */
bool dt_job_may_not_fit(const dt_prediction *prediction)
{
    return prediction->device_bytes > 0 &&
           prediction->allocated_bytes > tensor_room_bytes(prediction) / 10 * 9;
}

static void write_settings(job_writer *it)
{
    const dt_training *run = &it->predictor->run;
    dt_writer *job = &it->job;
    dt_write_string(job, "format", DT_STAGES_FORMAT);
    dt_write_integer(job, "version", DT_STAGES_VERSION);
    if (run->name)
        dt_write_string(job, "name", run->name);
    dt_write_integer(job, "ranks", run->pp);
    dt_write_integer(job, "microbatches", dt_training_microbatches(run));
    dt_write_integer(job, "gpus", run->cluster.gpus);
    dt_write_integer(job, "gpus_per_host", run->cluster.gpus_per_host);
    int copy_bytes = dt_training_has_flat_buffers(run) ? 4 : 0; /* of the weights, in fp32 */
    dt_write_integer(job, "optimizer_bytes_per_parameter",
                     INT64_C(4) * dt_training_optimizer_states(run) + copy_bytes);
    dt_write_double(job, "model_flops", dt_training_model_flops(run));
    dt_write_bool(job, "sustained", true);
    int64_t slowdown_millionths = it->predictor->estimator.contention.slowdown_millionths;
    if (slowdown_millionths)
        dt_write_double(job, "overlap_slowdown", (double)slowdown_millionths / DT_MILLION);
    if (it->prediction->device_bytes > 0)
        dt_write_integer(job, "memory_bytes", tensor_room_bytes(it->prediction));
}

static dt_status write_members(job_writer *it, dt_error *err)
{
    write_settings(it);
    DT_TRY(write_hardware(it, err));
    DT_TRY(write_stages(it, err));
    if (!it->tied[0][0])
        return DT_OK;
    dt_write_line(&it->job);
    dt_write_array(&it->job, "tied");
    dt_write_array(&it->job, NULL);
    dt_write_string(&it->job, NULL, it->tied[0]);
    dt_write_string(&it->job, NULL, it->tied[1]);
    dt_write_array_end(&it->job);
    dt_write_array_end(&it->job);
    return DT_OK;
}

static void add_notes(const job_writer *it, dt_notes *notes)
{
    const dt_training *run = &it->predictor->run;
    int64_t most = dt_most_planned_microbatches(it->node_count);
    if (run->cluster.gpus > DT_MAX_RANKS)
        dt_notes_add(notes,
                     "'plan' will refuse the job, since it takes at most %d GPUs. Write the job of "
                     "a run with fewer data-parallel ranks.",
                     DT_MAX_RANKS);
    else if (dt_training_microbatches(run) > most)
        dt_notes_add(
            notes,
            "'plan' will refuse the job as it is, since its %" PRId64 " nodes times %" PRId64
            " microbatches pass its limit. Give 'plan' --microbatches %" PRId64 " or fewer.",
            it->node_count, dt_training_microbatches(run), most);
    if (dt_job_may_not_fit(it->prediction))
        dt_notes_add(notes,
                     "The job may not fit in its memory limit. With --memory-limit +0%%, 'plan' "
                     "takes the job's own peak as the limit, even if the device has less.");
    dt_notes_add(
        notes,
        "The job leaves out the optimizer's step, the host, stragglers and any correction by "
        "measured runs. It gathers, reduces and adds up gradients in every microbatch unless "
        "'plan' hoists that. So the step that 'plan' reports can be shorter or longer than "
        "either of the steps here.");
}

static dt_status write_job(job_writer *it, const char *folder, dt_error *err)
{
    dt_output *output = NULL;
    DT_TRY(dt_job_folder_open(folder, &it->folder, err));
    DT_TRY(dt_job_folder_add(&it->folder, DT_JOB_FILE, &output, err));
    dt_write_start(&it->job, output);
    dt_status status = write_members(it, err);
    dt_write_finish(&it->job);
    DT_TRY(close_file(output, status, err));
    const dt_cluster *cluster = &it->predictor->run.cluster;
    const char *const inputs[] = {cluster->device, cluster->network,
                                  it->predictor->options.database};
    return dt_job_folder_commit(&it->folder, (dt_paths){inputs, DT_COUNT(inputs)}, err);
}

dt_status dt_training_write_job(const dt_training *run, const dt_options *options,
                                dt_database *database, const char *folder,
                                dt_prediction *prediction, dt_error *err)
{
    dt_predictor predictor;
    job_writer it = {.predictor = &predictor, .prediction = prediction};
    dt_status status = dt_predictor_open(run, options, database, &predictor, err);
    if (status == DT_OK) {
        it.unloaded = predictor.estimator.network;
        dt_predictor_load(&predictor);
        status = write_job(&it, folder, err);
    }
    if (status == DT_OK)
        add_notes(&it, &prediction->notes);
    dt_job_folder_close(&it.folder);
    dt_predictor_close(&predictor);
    return status;
}
