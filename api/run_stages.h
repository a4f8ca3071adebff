/* Turns a file of stages into the job that `dovetail run` runs. The scheduler knows only the
 * pipeline's ranks; here each of them becomes `width` consecutive processes. */
#ifndef DT_API_RUN_STAGES_H
#define DT_API_RUN_STAGES_H

#include "executor/backend.h"
#include "scheduler/step/step.h"

/* `schedule` is a schedule's name, a CSV file, or NULL for `auto`. Each of the job's ranks gets its
 * order under that schedule; its input order runs one microbatch at a time. `step` starts zeroed.
 * The job borrows from it and from `stages`, so free them last, whatever the status. */
dt_status dt_stages_unroll(dt_stages *stages, const char *schedule, uint32_t world_size,
                           const dt_coster *coster, dt_step *step, dt_job *job, dt_error *err);

/* Refuses a number of processes for each rank that does not divide into the stages' groups. */
dt_status dt_stages_check_width(dt_stages *stages, uint32_t width, dt_error *err);

/* The communicators that the stages' groups form among the processes of one pipeline rank. */
typedef struct {
    const dt_backend_group *communicators;
    uint32_t *communicator_of; /* by group, and then by process */
} dt_step_mesh;

dt_status dt_step_mesh_find(const dt_step *step, dt_arena *arena, dt_step_mesh *out, dt_error *err);

/* Gives the groups of one process's unrolled graph, in the graph's order and with their members,
 * which `arena` owns. A process exchanges messages with those at its place in the other ranks. */
dt_status dt_step_list_groups(const dt_step *step, const dt_step_mesh *mesh, uint32_t process,
                              dt_arena *arena, dt_group *out, dt_error *err);

#endif
