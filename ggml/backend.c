/* A ggml back end with one device and one operation. The device is an accelerator that works in the CPU's
 * buffers, so ggml's scheduler prefers it wherever it can serve, and copies nothing. */
#include <string.h>

#include "attention.h"
#include "ggml-backend-impl.h"

#define NAME "Fovea"
#define DESCRIPTION "Fovea's attention on the CPU"

/* ---- A back end: the state of one context ---- */

typedef struct {
    struct ggml_backend backend;
    int threads; /* 0, which means all, until the program sets it */
    fv_scratch scratch;
} instance;

static const char *backend_name(ggml_backend_t backend) {
    (void)backend;
    return NAME;
}

static void free_backend(ggml_backend_t backend) {
    instance *self = backend->context;
    free_scratch(&self->scratch);
    free(self);
}

static void set_threads(ggml_backend_t backend, int threads) {
    ((instance *)backend->context)->threads = threads;
}

/* The scheduler leaves such nodes among those that it hands to any back end. */
static bool computes_nothing(const struct ggml_tensor *op) {
    return op->op == GGML_OP_NONE || op->op == GGML_OP_VIEW || op->op == GGML_OP_RESHAPE ||
           op->op == GGML_OP_PERMUTE || op->op == GGML_OP_TRANSPOSE;
}

static enum ggml_status compute_graph(ggml_backend_t backend, struct ggml_cgraph *graph) {
    instance *self = backend->context;
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        const struct ggml_tensor *op = ggml_graph_node(graph, i);
        if (computes_nothing(op) || ggml_is_empty(op) || !(op->flags & GGML_TENSOR_FLAG_COMPUTE)) continue;
        if (!fv_ggml_serves(op)) return GGML_STATUS_FAILED;
        enum ggml_status status = fv_ggml_attend(op, self->threads, &self->scratch);
        if (status != GGML_STATUS_SUCCESS) return status;
    }
    return GGML_STATUS_SUCCESS;
}

/* ---- The device ---- */

static const char *device_name(ggml_backend_dev_t device) {
    (void)device;
    return NAME;
}

static const char *device_description(ggml_backend_dev_t device) {
    (void)device;
    return DESCRIPTION;
}

static void device_memory(ggml_backend_dev_t device, size_t *free_bytes, size_t *total_bytes) {
    (void)device;
    *free_bytes = *total_bytes = 0; /* it has none of its own */
}

static enum ggml_backend_dev_type device_type(ggml_backend_dev_t device) {
    (void)device;
    return GGML_BACKEND_DEVICE_TYPE_ACCEL;
}

static void device_properties(ggml_backend_dev_t device, struct ggml_backend_dev_props *properties) {
    *properties = (struct ggml_backend_dev_props){
        .name = NAME, .description = DESCRIPTION, .type = device_type(device)};
}

static ggml_backend_t make_backend(ggml_backend_dev_t device, const char *options) {
    static ggml_guid guid = {0x6b, 0x1f, 0xd2, 0x47, 0x93, 0x0e, 0x4c, 0x85,
                             0xa7, 0x3c, 0x58, 0xe1, 0x0d, 0xb6, 0x72, 0xf9};
    (void)options;
    instance *self = calloc(1, sizeof *self);
    if (!self) return NULL;
    self->backend = (struct ggml_backend){
        .guid = &guid,
        .iface = {.get_name = backend_name, .free = free_backend, .graph_compute = compute_graph},
        .device = device,
        .context = self,
    };
    return &self->backend;
}

static ggml_backend_buffer_type_t buffer_type(ggml_backend_dev_t device) {
    (void)device;
    return ggml_backend_cpu_buffer_type();
}

static bool supports_op(ggml_backend_dev_t device, const struct ggml_tensor *op) {
    (void)device;
    return computes_nothing(op) || fv_ggml_serves(op);
}

static bool supports_buffer_type(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) {
    (void)device;
    return ggml_backend_buft_is_host(type);
}

/* ---- The registry's entry ---- */

static struct ggml_backend_reg registration;

static struct ggml_backend_device only_device = {
    .iface = {.get_name = device_name,
              .get_description = device_description,
              .get_memory = device_memory,
              .get_type = device_type,
              .get_props = device_properties,
              .init_backend = make_backend,
              .get_buffer_type = buffer_type,
              .supports_op = supports_op,
              .supports_buft = supports_buffer_type},
    .reg = &registration,
};

static const char *registration_name(ggml_backend_reg_t reg) {
    (void)reg;
    return NAME;
}

static size_t count_devices(ggml_backend_reg_t reg) {
    (void)reg;
    return 1;
}

static ggml_backend_dev_t find_device(ggml_backend_reg_t reg, size_t index) {
    (void)reg;
    return index == 0 ? &only_device : NULL;
}

static void *find_function(ggml_backend_reg_t reg, const char *name) {
    (void)reg;
    return strcmp(name, "ggml_backend_set_n_threads") == 0 ? (void *)set_threads : NULL;
}

static struct ggml_backend_reg registration = {
    .api_version = GGML_BACKEND_API_VERSION,
    .iface = {.get_name = registration_name,
              .get_device_count = count_devices,
              .get_device = find_device,
              .get_proc_address = find_function},
};

/* What ggml looks for in a library that it loads. */
FOVEA_API ggml_backend_reg_t ggml_backend_init(void) {
    return &registration;
}
