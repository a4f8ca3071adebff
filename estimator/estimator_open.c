/* Decides which device and network are meant, and which measurements apply to them. Measurements of
 * different GPU models or networks are never mixed. */
#include "estimator/evidence.h"

#include "core/io/named_file.h"
#include "core/io/text.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    dt_estimator *estimator;
    dt_evidence *evidence;
    dt_device_list all;
    bool is_device_file;
} chooser;

typedef struct {
    char text[200];
} name_list;

static void list_name(name_list *list, const char *name)
{
    const size_t room = sizeof list->text - sizeof ", ...";
    size_t used = strlen(list->text);
    if (used + strlen(name) + sizeof ", ''" <= room)
        (void)sprintf(list->text + used, "%s'%s'", used ? ", " : "", name);
    else if (used == 0 || list->text[used - 1] != '.')
        (void)sprintf(list->text + used, "%s...", used ? ", " : "");
}

static name_list list_devices(dt_device_list devices)
{
    name_list list = {""};
    for (size_t i = 0; i < devices.count; i++)
        list_name(&list, devices.items[i].name);
    return list;
}

static name_list list_systems(const dt_calibration *calibration)
{
    name_list list = {""};
    for (size_t i = 0; i < calibration->family_count; i++)
        if (calibration->families[i].system[0])
            list_name(&list, calibration->families[i].system);
    return list;
}

DT_PRINTF(2, 3) static const char *keep(chooser *c, const char *format, ...)
{
    char text[400];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    return dt_arena_text(&c->estimator->arena, text, dt_make_utf8(text, strlen(text)));
}

/* NULL unless all the named devices are one GPU model. */
static const char *only_named_device(dt_device_list all)
{
    const char *only = NULL;
    for (size_t i = 0; i < all.count; i++) {
        const char *name = all.items[i].name;
        if (dt_is_same_device(name, DT_UNNAMED_DEVICE))
            continue;
        if (only && !dt_is_same_device(only, name))
            return NULL;
        only = only ? only : name;
    }
    return only;
}

/* A name in the database wins over a file of that name, as a built-in does. */
static dt_status load_device(chooser *c, const char *name, dt_error *err)
{
    dt_estimator *it = c->estimator;
    dt_evidence *evidence = c->evidence;
    if (name && !dt_device_find(name))
        evidence->devices = dt_devices_named(c->all, name, &evidence->arena);
    if (evidence->devices.count > 0) {
        it->device = *dt_device_blank();
        it->device_name = keep(c, "%s", evidence->devices.items[0].name);
        return DT_OK;
    }
    dt_status status = dt_device_load(name, &it->device, err);
    if (status != DT_OK && c->all.count > 0 && !dt_names_a_file(name))
        dt_error_append(err, ", or import measurements of it; the database has %s",
                        list_devices(c->all).text);
    DT_TRY(status);
    it->has_device = true;
    it->device_name = keep(c, "%s", it->device.id.name);
    c->is_device_file = name && !dt_device_find(name);
    evidence->devices = dt_devices_named(c->all, it->device.id.name, &evidence->arena);
    return DT_OK;
}

static dt_status choose_device(chooser *c, const char *name, dt_error *err)
{
    dt_estimator *it = c->estimator;
    dt_evidence *evidence = c->evidence;
    const char *only = name ? NULL : only_named_device(c->all);
    const char *meant = dt_device_meant(c->all, name, true);
    DT_TRY(load_device(c, only ? only : meant, err));
    if (meant != name)
        it->device_note =
            keep(c, "The costs are for %.80s, which the database has measured.", meant);
    else if (only)
        it->device_note = keep(c,
                               "The costs are for %.80s, the only device that the database names; "
                               "--device chooses another.",
                               it->device_name);
    else if (c->all.count > 0 && evidence->devices.count == 0)
        it->device_note =
            keep(c, "The database has no measurements of %.80s, but --device may name %s.",
                 it->device_name, list_devices(c->all).text);
    else if (c->all.count > 0 && !name)
        it->device_note = keep(
            c,
            "The costs are for %.80s, the default; the database has %s, which --device may name.",
            it->device_name, list_devices(c->all).text);
    DT_TRY(dt_calibration_load(evidence->database, evidence->devices, &evidence->arena,
                               &evidence->calibration, err));
    /* The stored fits start from the built-in's figures, not from this file's. */
    for (size_t i = 0; c->is_device_file && i < evidence->calibration.family_count; i++)
        evidence->calibration.families[i].is_fitted = false;
    it->contention.measured_slowdown_millionths = evidence->calibration.slowdown_millionths;
    return DT_OK;
}

/* The system of exactly this name, or else one of another spelling or alias. */
static dt_family *find_system(const dt_calibration *calibration, const char *name)
{
    dt_family *found = dt_calibration_family(calibration, DT_CLASS_COLLECTIVE, 0, name);
    const dt_network *builtin = dt_network_find(name);
    for (size_t i = 0; !found && i < calibration->family_count; i++) {
        const char *system = calibration->families[i].system;
        if (*system && (dt_hardware_is_same_name(system, name) ||
                        (builtin && builtin == dt_network_find(system))))
            found = &calibration->families[i];
    }
    return found;
}

static void use_network(chooser *c, const dt_network *network)
{
    c->estimator->has_network = network != NULL;
    c->estimator->network = network ? *network : *dt_network_blank();
    c->estimator->network_name = keep(c, "%s", network ? network->id.name : "an unknown network");
}

static void use_system(chooser *c, dt_family *system, dt_device_list devices,
                       const dt_device *device)
{
    if (dt_network_find(system->system))
        use_network(c, dt_network_find(system->system));
    c->estimator->network_name =
        keep(c, "%s", system->system[0] ? system->system : "the measured network");
    c->evidence->system = system;
    c->evidence->system_devices = devices;
    c->evidence->system_start = dt_calibration_start(NULL, system, device);
    c->evidence->is_system_a_guess = !device;
}

static void use_own_system(chooser *c, dt_family *system)
{
    const dt_estimator *it = c->estimator;
    use_system(c, system, c->evidence->devices, it->has_device ? &it->device : NULL);
}

/* Leaves `evidence->system` NULL if there is no such system. */
static dt_status use_named_system(chooser *c, const char *name, dt_error *err)
{
    dt_evidence *evidence = c->evidence;
    dt_family *system = find_system(&evidence->calibration, name);
    if (system) {
        use_own_system(c, system);
        return DT_OK;
    }
    dt_device_list unnamed = dt_devices_named(c->all, DT_UNNAMED_DEVICE, &evidence->arena);
    dt_calibration calibration;
    DT_TRY(dt_calibration_load(evidence->database, unnamed, &evidence->arena, &calibration, err));
    system = find_system(&calibration, name);
    if (system)
        use_system(c, system, unnamed, NULL);
    return DT_OK;
}

/* Among several systems, prefer the unnamed one: it comes from traces of the user's own job. */
static void choose_default_network(chooser *c)
{
    dt_estimator *it = c->estimator;
    const dt_calibration *calibration = &c->evidence->calibration;
    size_t count = 0;
    while (count < calibration->family_count &&
           calibration->families[calibration->family_count - 1 - count].class ==
               DT_CLASS_COLLECTIVE)
        count++;
    if (count == 0)
        return;
    dt_family *system = count == 1 ? &calibration->families[calibration->family_count - 1]
                                   : dt_calibration_family(calibration, DT_CLASS_COLLECTIVE, 0, "");
    if (!system && it->has_network)
        system = find_system(calibration, it->network.id.name);
    if (system)
        use_own_system(c, system);
    if (count == 1 && system && system->system[0])
        it->network_note = keep(c,
                                "Collectives are for '%.80s', the only system measured with this "
                                "device; --network chooses another.",
                                system->system);
    else if (count > 1)
        it->network_note =
            keep(c, "Collectives are for %.80s%s; --network may name the measured systems %s.",
                 system && !system->system[0] ? "the measurements that name no system"
                                              : it->network_name,
                 system ? "" : ", without measurements", list_systems(calibration).text);
}

static dt_status refuse_network(chooser *c, const char *name, dt_error *err)
{
    name_list systems = list_systems(&c->evidence->calibration);
    if (c->all.count > 0 && !dt_names_a_file(name))
        dt_error_append(err, ", or a system that was measured with %.80s%s%s",
                        c->estimator->device_name, systems.text[0] ? ": " : "", systems.text);
    return DT_ERR_INPUT;
}

static dt_status choose_named_network(chooser *c, dt_hardware_request request, dt_error *err)
{
    dt_estimator *it = c->estimator;
    dt_evidence *evidence = c->evidence;
    DT_TRY(use_named_system(c, request.network, err));
    if (evidence->system)
        return DT_OK;
    bool is_builtin = dt_network_find(request.network);
    if (request.accepts_any_network && !is_builtin && !dt_names_a_file(request.network)) {
        it->network_note = keep(c,
                                "The system '%.80s' is neither built in nor measured with %.80s, "
                                "so the device's usual network, %s, stands in.",
                                request.network, it->device_name, it->network_name);
        return DT_OK;
    }
    dt_network network;
    dt_status status = dt_network_load(request.network, &network, err);
    if (status != DT_OK)
        return status == DT_ERR_INPUT ? refuse_network(c, request.network, err) : status;
    if (!is_builtin)
        DT_TRY(use_named_system(c, network.id.name, err));
    use_network(c, &network);
    if (evidence->system) {
        evidence->system_start.network = network;
        evidence->system->is_fitted = evidence->is_system_a_guess = false;
    } else if (dt_calibration_family(&evidence->calibration, DT_CLASS_COLLECTIVE, 0, "")) {
        it->network_note = keep(c,
                                "Measured collectives that name no system were not used for %s; "
                                "leave out --network, or import them with --system.",
                                it->network_name);
    }
    return DT_OK;
}

static void free_evidence(dt_evidence *evidence)
{
    if (!evidence)
        return;
    dt_names_free(&evidence->known_calls);
    free(evidence->known_costs.items);
    free(evidence->fused.kernels.items);
    dt_arena_free(&evidence->arena);
    dt_arena_free(&evidence->scratch);
    free(evidence);
}

/* A training job is better served by a rough cost than by none. */
static void use_stand_in(chooser *c)
{
    dt_estimator *it = c->estimator;
    it->stand_in = dt_device_find(DT_DEFAULT_DEVICE);
    use_network(c, dt_network_find(it->stand_in->network));
    it->network.is_fitted = false;
    it->device_note = keep(c,
                           "The costs are for %.80s, which has no data sheet. Work that its "
                           "measurements say nothing about is costed as on the %s.",
                           it->device_name, it->stand_in->id.name);
}

static dt_status choose(dt_estimator *it, dt_hardware_request request, bool is_for_pytorch,
                        dt_error *err)
{
    dt_evidence *evidence = it->evidence;
    chooser c = {.estimator = it, .evidence = evidence};
    if (evidence->database) {
        (void)dt_lookup_hide_own_times(evidence->database, is_for_pytorch);
        DT_TRY(dt_devices_read(evidence->database, &evidence->arena, &c.all, err));
    }
    DT_TRY(choose_device(&c, request.device, err));
    use_network(&c, it->has_device ? dt_network_find(it->device.network) : NULL);
    if (is_for_pytorch && !it->has_device && !it->arena.failed)
        use_stand_in(&c);
    if (it->arena.failed)
        return DT_NO_MEMORY(err);
    if (request.network)
        DT_TRY(choose_named_network(&c, request, err));
    else
        choose_default_network(&c);
    if (it->arena.failed || evidence->arena.failed)
        return DT_NO_MEMORY(err);
    if (evidence->devices.count == 0 && !evidence->system) {
        free_evidence(evidence);
        it->evidence = NULL;
    }
    return DT_OK;
}

dt_status dt_estimator_open(const dt_options *options, dt_database *database,
                            dt_hardware_request request, dt_estimator *out, dt_error *err)
{
    options = dt_options_or_defaults(options);
    if (options->require_measured && options->costs == DT_COSTS_GIVEN)
        return DT_BAD_INPUT(err, "--require-measured takes costs from the database, and --costs "
                                 "given takes them from the graph; choose one");
    dt_estimator estimator = {
        .source = options->require_measured ? DT_COSTS_MODEL : options->costs,
        .requires_measured = options->require_measured,
        .contention = {.links = options->links,
                       .slowdown_millionths = options->slowdown_millionths},
        .evidence = calloc(1, sizeof(dt_evidence)),
        .lacks_database = database && !dt_database_exists(database),
    };
    if (!estimator.evidence)
        return DT_NO_MEMORY(err);
    estimator.evidence->database = database;
    estimator.evidence->alignment = options->alignment;
    dt_status status = choose(&estimator, request, options->kernels == DT_KERNELS_PYTORCH, err);
    estimator.device.sustained |= options->sustained;
    if (status == DT_OK)
        *out = estimator;
    else
        dt_estimator_free(&estimator);
    return status;
}

/* Leaves no fallback if the named network was measured only with the database's own device. */
static dt_status open_fallback(const dt_options *options, dt_estimator *it, dt_error *err)
{
    dt_estimator *fallback = DT_NEW(&it->arena, dt_estimator, 1);
    dt_device usual;
    if (!fallback)
        return DT_NO_MEMORY(err);
    DT_TRY(dt_device_load(NULL, &usual, err));
    const dt_hardware_request request = {.device = usual.id.name, .network = options->network};
    dt_status status = dt_estimator_open(options, it->evidence->database, request, fallback, err);
    if (status != DT_OK)
        return status == DT_ERR_INPUT ? DT_OK : status;
    it->fallback = fallback;
    fallback->device_note = keep(
        &(chooser){.estimator = it},
        "The costs are for %.80s, the default: the database's only device, '%.80s', has no data "
        "sheet, and its measurements do not cover this graph. --device may name a device file for "
        "it.",
        fallback->device_name, it->device_name);
    return it->arena.failed ? DT_NO_MEMORY(err) : DT_OK;
}

static dt_status init(const dt_options *options, bool freezes, dt_estimator *out, dt_error *err)
{
    options = dt_options_or_defaults(options);
    dt_database *database = NULL;
    if (options->database && options->costs != DT_COSTS_GIVEN)
        DT_TRY(dt_database_open(options->database, DT_DATABASE_READ, &database, err));
    const dt_hardware_request request = {.device = options->device, .network = options->network};
    dt_estimator it = {0};
    dt_status status = database && freezes ? dt_database_freeze(database, err) : DT_OK;
    if (status == DT_OK)
        status = dt_estimator_open(options, database, request, &it, err);
    if (it.evidence)
        it.own_database = database;
    else
        dt_database_close(database);
    if (it.evidence && !it.has_device && !it.stand_in && !options->device && !it.requires_measured)
        status = open_fallback(options, &it, err);
    if (status == DT_OK)
        *out = it;
    else
        dt_estimator_free(&it);
    return status;
}

dt_status dt_estimator_init(const dt_options *options, dt_estimator *out, dt_error *err)
{
    return init(options, false, out, err);
}

dt_status dt_estimator_init_frozen(const dt_options *options, dt_estimator *out, dt_error *err)
{
    return init(options, true, out, err);
}

void dt_estimator_free(dt_estimator *estimator)
{
    if (estimator->fallback) {
        free_evidence(estimator->fallback->evidence);
        dt_arena_free(&estimator->fallback->arena);
    }
    free_evidence(estimator->evidence);
    dt_database_close(estimator->own_database);
    dt_arena_free(&estimator->arena);
    *estimator = (dt_estimator){0};
}
