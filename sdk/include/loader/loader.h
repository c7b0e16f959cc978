/* libloader takes a checkpoint from disk to memory in the layout that an engine wants.
 *
 *     options -> ldr_open -> model -> ldr_plan_new -> plan -> ldr_load -> weights
 *
 * ERRORS. A call that can fail returns a status and, unless `error` is NULL, fills it. Its
 * outputs are then NULL and it holds nothing. The library never prints, exits or handles signals.
 *
 * OWNERSHIP. Each handle is freed by its own _free, which accepts NULL. Handles keep alive what
 * they need, so free them in any order. A const pointer that a handle gives out is valid until
 * that handle is freed.
 *
 * THREADS. There is no initialisation. Options may not be changed while another thread uses
 * them; every other handle may be used from several threads at once. A process may fork while no
 * call is running; GPU memory is then not usable in the child. */
#ifndef LOADER_LOADER_H
#define LOADER_LOADER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define LDR_API __attribute__((visibility("default")))

/* The library's release, as "MAJOR.MINOR.PATCH". */
LDR_API const char *ldr_version(void);

/* ---- Errors ---- */

/* Later releases may add statuses: treat any but LDR_OK as a failure. */
typedef enum ldr_status {
    LDR_OK = 0,
    LDR_ERROR_USAGE = 1,     /* an argument, an option or the configuration is wrong */
    LDR_ERROR_NOT_FOUND = 2, /* the model, the adapter or one of their files is missing */
    LDR_ERROR_MODEL = 3,     /* it is damaged or incomplete, or cannot be loaded as asked */
    LDR_ERROR_IO = 4,        /* a read, a write or a connection failed */
    LDR_ERROR_MEMORY = 5,    /* it does not fit, or an allocation failed */
    LDR_ERROR_DEVICE = 6,    /* a GPU or its driver is absent or failed */
    LDR_ERROR_DENIED = 7,    /* a file lies outside every `root` */
    LDR_ERROR_CANCELLED = 8  /* the progress callback asked to stop */
} ldr_status;

typedef struct ldr_error {
    ldr_status status;
    char message[4092]; /* UTF-8 for people; the wording may change */
} ldr_error;

/* ---- Reports ---- */

/* A tree of keys and values. Later releases add keys and remove none. A path joins keys and list
 * positions with dots: "model.layers", "devices.0.bytes". A getter gives `fallback` if the path
 * is absent or holds another type; ldr_info_int reads a boolean as 0 or 1. */
typedef struct ldr_info ldr_info;

LDR_API int64_t ldr_info_int(const ldr_info *info, const char *path, int64_t fallback);
LDR_API double ldr_info_real(const ldr_info *info, const char *path, double fallback);
LDR_API const char *ldr_info_text(const ldr_info *info, const char *path, const char *fallback);
/* The whole tree as one JSON object. */
LDR_API const char *ldr_info_json(const ldr_info *info);
/* Only for a report that a call gave through a non-const pointer. */
LDR_API void ldr_info_free(ldr_info *info);

/* ---- Options ---- */

typedef struct ldr_options ldr_options;
typedef void (*ldr_warning_fn)(void *context, const char *message);

LDR_API ldr_status ldr_options_new(ldr_options **options, ldr_error *error);
/* Sets what the command line's --KEY VALUE sets; - and _ in a key are the same, and a switch takes
 * "true" or "false". A statement that disagrees with an earlier one is an error that names both,
 * and leaves the options as they were. Both strings are copied. */
LDR_API ldr_status ldr_options_set(ldr_options *options, const char *key, const char *value,
                                   ldr_error *error);
/* Reports warnings as they arise, in calls on these options and on what is opened with them, on
 * the thread that runs the call. They are also listed under "warnings" in the reports. */
LDR_API void ldr_options_on_warning(ldr_options *options, ldr_warning_fn warn, void *context);
/* The settings in force, and where each came from. */
LDR_API ldr_status ldr_options_report(const ldr_options *options, ldr_info **report,
                                      ldr_error *error);
LDR_API void ldr_options_free(ldr_options *options);

/* ---- Tensors ---- */

#define LDR_HOST (-1) /* as a device: host memory. Other devices are CUDA ordinals. */

/* Row-major and contiguous. Only the library makes these, and later releases may add fields. */
typedef struct ldr_tensor {
    const char *name;
    const char *dtype; /* as safetensors spells it: "F16", "BF16", "F32", "I64", ... */
    const int64_t *shape;
    int32_t ndim;
    int32_t rank; /* the parallel rank that holds it; 0 if the model is not split */
    uint64_t bytes;
    const struct ldr_tensor *alias_of; /* for a tied head, the tensor whose memory it shares */
    void *data;     /* in weights: on `device`, aligned to 256 bytes; otherwise NULL */
    int32_t device; /* in a plan or in weights; otherwise LDR_HOST */
} ldr_tensor;

/* The tensors of a model, a plan or weights: rank by rank, in the same order in all three. */
typedef struct ldr_tensors ldr_tensors;

#define LDR_FIRST_RANK (-1) /* as a rank: the lowest that this process holds */

LDR_API size_t ldr_tensors_count(const ldr_tensors *tensors);
/* Both give NULL if there is no such tensor. */
LDR_API const ldr_tensor *ldr_tensors_at(const ldr_tensors *tensors, size_t index);
LDR_API const ldr_tensor *ldr_tensors_find(const ldr_tensors *tensors, int32_t rank,
                                           const char *name);

/* ---- Opening: reads headers, and neither weights nor devices ---- */

typedef struct ldr_model ldr_model;

/* Finds the model, picks its plugin and checks every name and shape. `options` may be NULL, and is
 * copied. A folder with only a configuration opens, for ldr_plan_new and ldr_summary. */
LDR_API ldr_status ldr_open(const char *path, const ldr_options *options, ldr_model **model,
                            ldr_error *error);
/* "plugin", "layout", "tensors", "bytes", and under "model" what an engine needs to run it. */
LDR_API const ldr_info *ldr_model_info(const ldr_model *model);
LDR_API const ldr_tensors *ldr_model_tensors(const ldr_model *model);
/* The parameter table. */
LDR_API ldr_status ldr_summary(const ldr_model *model, ldr_info **summary, ldr_error *error);
LDR_API void ldr_model_free(ldr_model *model);

/* ---- Planning: gives each tensor a device ---- */

typedef struct ldr_plan ldr_plan;

/* Places the model by the `max_memory` option, or else by the memory that is free now. */
LDR_API ldr_status ldr_plan_new(const ldr_model *model, ldr_plan **plan, ldr_error *error);
/* The model's report, with "devices" and "device_map". */
LDR_API const ldr_info *ldr_plan_info(const ldr_plan *plan);
LDR_API const ldr_tensors *ldr_plan_tensors(const ldr_plan *plan);
LDR_API void ldr_plan_free(ldr_plan *plan);

/* ---- Loading ---- */

typedef struct ldr_weights ldr_weights;

/* Called on the thread that runs the call: at the start, at the end, and at least ten times a
 * second between, with bytes done and in all. Return false to cancel. It may always be NULL. */
typedef bool (*ldr_progress_fn)(void *context, uint64_t done, uint64_t total);

/* Allocates and fills every tensor, or none. On return no GPU work is pending. */
LDR_API ldr_status ldr_load(const ldr_plan *plan, ldr_progress_fn progress, void *context,
                            ldr_weights **weights, ldr_error *error);

/* Receives the weights, which it then owns, or NULL and an error that lasts for the call. */
typedef void (*ldr_done_fn)(void *context, ldr_weights *weights, const ldr_error *error);

/* Runs ldr_load on a new thread. If this returns LDR_OK, that thread calls `done` once, last. */
LDR_API ldr_status ldr_load_async(const ldr_plan *plan, ldr_progress_fn progress, ldr_done_fn done,
                                  void *context, ldr_error *error);

/* The plan's report, with "bytes_read", "seconds" and "profile". */
LDR_API const ldr_info *ldr_weights_info(const ldr_weights *weights);
LDR_API const ldr_tensors *ldr_weights_tensors(const ldr_weights *weights);
LDR_API void ldr_weights_free(ldr_weights *weights);

/* Memory of the caller's for one tensor, aligned to its element size. */
typedef struct ldr_destination {
    const ldr_tensor *tensor; /* from ldr_model_tensors */
    void *data;
    uint64_t bytes; /* must equal the tensor's */
    int64_t device;
} ldr_destination;

/* Fills the caller's memory, and reads only what those tensors need. No GPU work may be pending
 * on it. After a failure its contents are undefined. `report` may be NULL. */
LDR_API ldr_status ldr_load_into(const ldr_model *model, const ldr_destination *destinations,
                                 size_t count, ldr_progress_fn progress, void *context,
                                 ldr_info **report, ldr_error *error);

/* A copy from a strided view of a tensor to a strided view of the caller's memory:
 *
 *     data[sum(index * data_strides)] = tensor[offset + sum(index * strides)]
 *
 * Offsets and strides are never negative. They count elements, or bytes for a dtype that packs
 * several elements together. Zero it first: later releases may add fields at the end. */
typedef struct ldr_slice_copy {
    const ldr_tensor *tensor;
    int64_t offset;
    int64_t ndim;                                  /* at most 32 */
    const int64_t *shape, *strides, *data_strides; /* `ndim` of each */
    const char *dtype; /* NULL for the tensor's; a float may become "F16", "BF16" or "F32" */
    void *data;        /* aligned to its element size */
    uint64_t bytes;    /* how many there are from `data` on */
    int64_t device;
} ldr_slice_copy;

/* Runs the copies as one load, and reads only what they need. `tensors` are those of a model in the
 * raw layout, or of weights in host memory. `slice_size` is sizeof(ldr_slice_copy).
 *
 * A view that leaves its tensor or its memory, or a byte that would be written twice, gives
 * LDR_ERROR_USAGE before anything is written. After another failure the views are undefined. No GPU
 * work may be pending on them. Of `options`, only those that steer a run count, such as `threads`
 * and `allow_overflow`; NULL takes a model's own. `report` may be NULL; it has "bytes_read",
 * "seconds" and "profile". */
LDR_API ldr_status ldr_load_slices(const ldr_tensors *tensors, const ldr_options *options,
                                   const ldr_slice_copy *slices, size_t count, size_t slice_size,
                                   ldr_progress_fn progress, void *context, ldr_info **report,
                                   ldr_error *error);

/* ---- Files ---- */

/* Writes what a load would hold to the folder `out`, in bounded memory. `report` may be NULL. */
LDR_API ldr_status ldr_export(const ldr_model *model, const char *out, ldr_progress_fn progress,
                              void *context, ldr_info **report, ldr_error *error);

/* Reads every stored byte, checks stored checksums, and counts NaN and infinity. Findings are no
 * failure of the call: they are in the report, whose "ok" is then false. */
LDR_API ldr_status ldr_verify(const char *path, const ldr_options *options,
                              ldr_progress_fn progress, void *context, ldr_info **report,
                              ldr_error *error);

/* ---- Sharing: weights that another process holds ---- */

/* Has the `loader serve` at the socket that the `server` option names load the model, unless it
 * holds it already, and maps the result without a copy: host memory copy-on-write, GPU memory
 * read-only. The server keeps the model until the weights are freed or this process ends, and the
 * weights stay valid whatever happens to the server. Their report is the load's, with this call's
 * "seconds" and "bytes_read", and with "server". With the `name` option, `path` is NULL, and the
 * weights are those that the server holds under that name now. */
LDR_API ldr_status ldr_attach(const char *path, const ldr_options *options,
                              ldr_progress_fn progress, void *context, ldr_weights **weights,
                              ldr_error *error);

/* For servers: sends weights that were loaded with the `shareable` option over a connected Unix
 * socket, as the last step of ldr_attach at its other end. It waits while the socket is full, up
 * to the socket's SO_SNDTIMEO, and leaves it open. */
LDR_API ldr_status ldr_weights_share(const ldr_weights *weights, int connection, ldr_error *error);
/* The same, in a protocol that the client offered as loader-attach/N. The call above speaks 1. In
 * 2, what is sent does not grow with the number of tensors. */
LDR_API ldr_status ldr_weights_share_by(const ldr_weights *weights, int connection, int protocol,
                                        ldr_error *error);

/* As ldr_export, from attached or shareable weights. Of `options`, which may be NULL, only those of
 * exports count. */
LDR_API ldr_status ldr_weights_export(const ldr_weights *weights, const ldr_options *options,
                                      const char *out, ldr_progress_fn progress, void *context,
                                      ldr_info **report, ldr_error *error);

/* For servers: a text that records each file, folder and plugin that opening a model looked at.
 * While it holds, opening with the same path and options would give the same model. It is NULL
 * without the `shareable` option, and where a change could go unseen, as to remote files or ones
 * just written. */
LDR_API const char *ldr_model_stamp(const ldr_model *model);
/* Looks at each of them again, and reads none. False for NULL. */
LDR_API bool ldr_stamp_holds(const char *stamp);

/* For servers: lists under "devices" those that the options name or default to, each with its "id",
 * its "uuid" if it is a GPU, and the "budget" that it has now once its "reserve" is taken off. The
 * host is listed too, unless `max_memory` leaves it out. */
LDR_API ldr_status ldr_devices(const ldr_options *options, ldr_info **report, ldr_error *error);

/* ---- Plugins ---- */

/* Lists the plugins that ldr_open would find now, and the files that it would skip. */
LDR_API ldr_status ldr_plugins(const ldr_options *options, ldr_info **report, ldr_error *error);

/* Checks the plugin file at `path` on small models that it generates under TMPDIR, and against
 * `model` unless that is NULL. Faults are no failure of the call: the report has "ok", "checks",
 * "warnings", the roles left "unjudged", and the names that are "missing" from the model or
 * "unused". The file is loaded into this process, so call this in a child if it might crash. */
LDR_API ldr_status ldr_plugin_check(const char *path, const char *model, const ldr_options *options,
                                    ldr_info **report, ldr_error *error);

#ifdef __cplusplus
}
#endif
#endif
