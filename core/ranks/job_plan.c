/* Writes a job's plan and its orders. */
#include "core/ranks/job_plan.h"

#include "core/ranks/pack.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_RANGE_BYTES = sizeof ",65535-65535", MAX_HEADING_BYTES = 80 };

static void free_own(dt_job_plan *plan)
{
    for (uint32_t p = 0; p < plan->part_count; p++)
        dt_plan_free(plan->parts[p].plan);
    dt_plan_free(plan->whole);
    dt_arena_free(&plan->arena);
}

void dt_job_plan_free(dt_job_plan *plan)
{
    if (plan->unbucketed)
        free_own(plan->unbucketed);
    free_own(plan);
    if (plan->own_job)
        dt_job_free(plan->own_job);
    free(plan->own_job);
    *plan = (dt_job_plan){0};
}

/* Lists from rank `*next` on, as far as fits, and leaves there the first one that did not. */
static size_t list_some_ranks(const uint32_t *labels, uint32_t count, uint32_t wanted,
                              uint32_t *next, char *text, size_t size)
{
    size_t used = 0;
    text[0] = '\0';
    for (; *next < count; ++*next) {
        if (labels[*next] != wanted)
            continue;
        if (used + MAX_RANGE_BYTES > size)
            break;
        uint32_t first = *next;
        while (*next + 1 < count && labels[*next + 1] == wanted)
            ++*next;
        used += (size_t)snprintf(text + used, size - used, "%s%" PRIu32, used ? "," : "", first);
        if (*next > first)
            used += (size_t)snprintf(text + used, size - used, "-%" PRIu32, *next);
    }
    return used;
}

void dt_job_list_ranks(const uint32_t *labels, uint32_t count, uint32_t wanted, char *text,
                       size_t size)
{
    uint32_t next = 0;
    size_t used = list_some_ranks(labels, count, wanted, &next, text, size - sizeof ",...");
    if (next < count)
        (void)snprintf(text + used, size - used, ",...");
}

typedef void describe_part(dt_packer *packer, const dt_job *job, const dt_job_part *part);

static void pack_order_names(dt_packer *packer, const dt_job *job, const dt_job_part *part)
{
    (void)job;
    for (uint32_t position = 0; position < part->plan->length; position++)
        dt_pack_text(packer, part->plan->graph->nodes[part->plan->order[position]].name);
}

static void pack_plan(dt_packer *packer, const dt_job *job, const dt_job_part *part)
{
    dt_pack_number(packer, job->ranks[part->first_rank].kind);
    dt_pack_number(packer, part->plan->limit_bytes);
    for (uint32_t position = 0; position < part->plan->length; position++)
        dt_pack_number(packer, part->plan->order[position]);
}

/* By rank: a number for each description, in the order of appearance. NULL when out of memory. */
static uint32_t *number_ranks(const dt_job_plan *plan, describe_part *describe)
{
    uint32_t *numbers = calloc(plan->job->rank_count, sizeof *numbers);
    dt_packer packer = {0};
    dt_names seen = {0};
    for (uint32_t r = 0; numbers && r < plan->job->rank_count; r++) {
        const dt_job_part *part = &plan->parts[plan->part_of[r]];
        if (part->first_rank == r)
            describe(&packer, plan->job, part);
        numbers[r] =
            part->first_rank == r ? dt_pack_intern(&packer, &seen) : numbers[part->first_rank];
        if (numbers[r] == DT_NONE) {
            free(numbers);
            numbers = NULL;
        }
    }
    free(packer.bytes);
    dt_names_free(&seen);
    return numbers;
}

static void write_communicators(const dt_job *job, dt_writer *writer)
{
    dt_write_array(writer, "communicators");
    for (uint32_t c = 0; c < job->communicator_count; c++) {
        const dt_group *group = &job->communicators[c].group;
        dt_write_line(writer);
        dt_write_object(writer, NULL);
        dt_write_string(writer, "name", group->name);
        dt_write_integer(writer, "size", group->size);
        dt_group_write_members(group, writer);
        dt_write_object_end(writer);
    }
    dt_write_array_end(writer);
}

static void write_ranks(const dt_job *job, const uint32_t *entry_of, dt_writer *writer)
{
    dt_write_array(writer, "ranks");
    for (uint32_t r = 0; r < job->rank_count; r++) {
        const dt_rank *rank = &job->ranks[r];
        const dt_graph *graph = dt_job_graph(job, rank);
        dt_write_line(writer);
        dt_write_object(writer, NULL);
        dt_write_integer(writer, "plan", entry_of[r]);
        dt_write_object(writer, "groups");
        for (uint32_t k = 0; k < graph->group_count; k++)
            dt_write_integer(writer, graph->groups[k].name, rank->communicators[k]);
        dt_write_object_end(writer);
        dt_write_object_end(writer);
    }
    dt_write_array_end(writer);
}

dt_status dt_job_plan_write(const dt_job_plan *plan, dt_output *output, dt_error *err)
{
    return dt_job_plan_write_with(plan, NULL, NULL, output, err);
}

dt_status dt_job_plan_write_with(const dt_job_plan *plan, dt_member_writer *add,
                                 const void *context, dt_output *output, dt_error *err)
{
    uint32_t *entry_of = number_ranks(plan, pack_plan);
    if (!entry_of)
        return DT_NO_MEMORY(err);
    dt_writer writer;
    dt_write_start(&writer, output);
    dt_write_string(&writer, "format", DT_JOB_PLAN_FORMAT);
    dt_write_integer(&writer, "version",
                     plan->whole->repetition ? DT_COMPACT_JOB_PLAN_VERSION : DT_JOB_PLAN_VERSION);
    dt_plan_write_figures(plan->whole, &writer);
    if (add)
        add(context, &writer);
    write_communicators(plan->job, &writer);
    write_ranks(plan->job, entry_of, &writer);
    dt_write_array(&writer, "plans");
    for (uint32_t r = 0, written = 0; r < plan->job->rank_count; r++) {
        if (entry_of[r] != written)
            continue;
        written++;
        dt_write_line(&writer);
        dt_write_object(&writer, NULL);
        dt_plan_write_fields(plan->parts[plan->part_of[r]].plan, false, &writer);
        dt_write_object_end(&writer);
    }
    dt_write_array_end(&writer);
    dt_write_finish(&writer);
    free(entry_of);
    return DT_OK;
}

static void write_heading(const uint32_t *order_of, uint32_t count, uint32_t first,
                          dt_output *output)
{
    for (uint32_t next = first; next < count;) {
        char ranks[MAX_HEADING_BYTES];
        (void)list_some_ranks(order_of, count, order_of[first], &next, ranks, sizeof ranks);
        dt_output_text(output, DT_ORDER_HEADING);
        dt_output_text(output, ranks);
        dt_output_text(output, "\n");
    }
}

dt_status dt_job_plan_write_orders(const dt_job_plan *plan, dt_output *output, dt_error *err)
{
    uint32_t count = plan->job->rank_count;
    uint32_t *order_of = number_ranks(plan, pack_order_names);
    if (!order_of)
        return DT_NO_MEMORY(err);
    bool differ = false;
    for (uint32_t r = 0; r < count; r++)
        differ |= order_of[r] > 0;
    dt_status status = DT_OK;
    for (uint32_t r = 0, written = 0; r < count && status == DT_OK; r++) {
        if (order_of[r] != written)
            continue;
        written++;
        if (differ)
            write_heading(order_of, count, r, output);
        const dt_plan *own = plan->parts[plan->part_of[r]].plan;
        status = dt_order_write(own->graph, own->order, own->length, output, err);
        if (differ && own->length == 0) /* or the next heading would continue this one */
            dt_output_text(output, "# nothing to run\n");
    }
    free(order_of);
    return status;
}
