/* What a database's measurements say about a device.
 *
 * A graph's node and a measured call both become a dt_invocation, and matching.c looks for a
 * measurement of the same call. For other calls, gather.c sorts the measurements into families of
 * similar workloads. In each, fit.c fits the model's constants, and neighbours.c corrects the
 * remaining error. calibration_store.c keeps the fits in the database. */
#ifndef DT_ESTIMATOR_CALIBRATION_CALIBRATION_H
#define DT_ESTIMATOR_CALIBRATION_CALIBRATION_H

#include "estimator/calibration/family.h"
#include "estimator/calibration/matching.h"

/* Fits each device whose measurements have changed, and keeps the result in the database so that
 * readers need not. Call it just before dt_database_commit(). */
dt_status dt_calibration_refresh(dt_database *database, dt_error *err);

/* The database's devices, allocated in `arena`. */
dt_status dt_devices_read(dt_database *database, dt_arena *arena, dt_device_list *out,
                          dt_error *err);
/* Whether two names mean one GPU model: as aliases of a built-in, or as spellings of one name. */
bool dt_is_same_device(const char *first, const char *second);
/* Those of `all` that are the GPU model `name`. Empty when out of memory. */
dt_device_list dt_devices_named(dt_device_list all, const char *name, dt_arena *arena);
/* A name that is neither built in nor a file may be a part of one stored model's name. Returns that
 * name, or else `name`, which may be NULL. With `in_whole_words`, "A10" does not find an A100. */
const char *dt_device_meant(dt_device_list all, const char *name, bool in_whole_words);

typedef struct {
    dt_family *families; /* by class, width and system */
    size_t family_count;
    int64_t slowdown_millionths; /* of compute beside a collective; 0 unless it is clear */
} dt_calibration;

/* `devices` are one GPU model. Takes the stored calibration if that is current. If not, the
 * families come unfitted. Allocates in `arena`. */
dt_status dt_calibration_load(dt_database *database, dt_device_list devices, dt_arena *arena,
                              dt_calibration *out, dt_error *err);

/* NULL if there is none. */
dt_family *dt_calibration_family(const dt_calibration *calibration, dt_class class, int bits,
                                 const char *system);

/* What the stored fit of a family starts from. `device` is the built-in, or NULL if there is none:
 * then the start is a guess from the measurements themselves. */
dt_machine dt_calibration_start(const dt_calibration *calibration, const dt_family *family,
                                const dt_device *device);

/* Reads a device's measurements into unfitted families. Allocates in `arena`. */
dt_status dt_gather(dt_database *database, dt_device_list devices, dt_arena *arena,
                    dt_calibration *out, dt_error *err);

/* A fitted calibration as bytes for the database's `fits` table, the same on every machine. NULL
 * when out of memory; else the caller frees the result. */
void *dt_calibration_encode(const dt_calibration *calibration, dt_device_list devices,
                            size_t *size_bytes);

/* False if the bytes are damaged, or are of another model or of other revisions of the devices.
 * Allocates in `arena`. */
bool dt_calibration_decode(const void *bytes, size_t size_bytes, dt_device_list devices,
                           dt_arena *arena, dt_calibration *out);

/* A hash of all that is stored of a workload. Never negative. */
int64_t dt_workload_identity(const dt_workload *workload);

#endif
