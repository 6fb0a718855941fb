/* The machine, workers, devices and pools. */
#include "binding/binding.h"

#include <errno.h>
#include <stdlib.h>

#include "base/os.h"
#include "memory/workers.h"

typedef struct pinned_pool {
    fo_pool *pool;
    fo_device *device;
    bool pinned;
} pinned_pool;

typedef struct mapping {
    fo_device *device;
    uint64_t address, nbytes;
} mapping;

static void destroy_mapping(void *object)
{
    mapping *self = object;
    fo_device_unmap(self->device, self->address, self->nbytes);
    free(self);
}

static void destroy_workers(void *workers)
{
    fo_workers_destroy(workers);
}

static void destroy_device(void *device)
{
    fo_device_close(device);
}

static void destroy_pool(void *object)
{
    pinned_pool *self = object;
    if (self->pinned)
        fo_device_unpin(self->device, self->pool);
    fo_pool_destroy(self->pool);
    free(self);
}

static const fo_py_kind fo_py_topology = {"fastoffload.Topology", free};
static const fo_py_kind fo_py_workers = {"fastoffload.Workers", destroy_workers};
static const fo_py_kind fo_py_device = {"fastoffload.Device", destroy_device};
static const fo_py_kind fo_py_mapping = {"fastoffload.Mapping", destroy_mapping};
static const fo_py_kind fo_py_pool = {"fastoffload.Pool", destroy_pool};

int fo_py_to_workers(PyObject *capsule, void *out)
{
    *(fo_workers **)out = fo_py_unwrap(capsule, &fo_py_workers);
    return *(fo_workers **)out != NULL;
}

int fo_py_to_device(PyObject *capsule, void *out)
{
    *(fo_device **)out = fo_py_unwrap(capsule, &fo_py_device);
    return *(fo_device **)out != NULL;
}

int fo_py_to_pool(PyObject *capsule, void *out)
{
    pinned_pool *self = fo_py_unwrap(capsule, &fo_py_pool);
    if (self)
        *(fo_pool **)out = self->pool;
    return self != NULL;
}

int fo_py_to_optional_pool(PyObject *capsule, void *out)
{
    return capsule == Py_None || fo_py_to_pool(capsule, out);
}

static PyObject *read_limits(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *root = NULL;
    if (!PyArg_ParseTuple(args, "|z", &root))
        return NULL;
    fo_limits limits = {0};
    fo_report report = {0};
    if (!fo_py_check(fo_limits_read(&limits, root, &report), &report))
        return NULL;
    return Py_BuildValue("KKI", (unsigned long long)limits.total_nbytes,
                         (unsigned long long)limits.available_nbytes, limits.cpu_quota);
}

static PyObject *detect_topology(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    fo_topology *topology = malloc(sizeof *topology);
    if (!topology)
        return PyErr_NoMemory();
    fo_report report = {0};
    int rc = fo_topology_detect(topology, &report);
    if (rc < 0) {
        free(topology);
        topology = NULL;
    }
    return fo_py_wrap(rc, &report, &fo_py_topology, topology, NULL);
}

static PyObject *cpu_count(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    fo_topology *topology = fo_py_unwrap(capsule, &fo_py_topology);
    return topology ? PyLong_FromUnsignedLong(fo_topology_cpu_count(topology)) : NULL;
}

static PyObject *place(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *capsule = NULL;
    int near_node = 0;
    unsigned long long nbytes = 0;
    if (!PyArg_ParseTuple(args, "OiK", &capsule, &near_node, &nbytes))
        return NULL;
    fo_topology *topology = fo_py_unwrap(capsule, &fo_py_topology);
    return topology ? PyLong_FromLong(fo_topology_place(topology, near_node, nbytes)) : NULL;
}

static PyObject *create_workers(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *capsule = NULL;
    unsigned count = 0;
    if (!PyArg_ParseTuple(args, "OI", &capsule, &count))
        return NULL;
    fo_topology *topology = fo_py_unwrap(capsule, &fo_py_topology);
    if (!topology)
        return NULL;
    fo_workers *workers = NULL;
    fo_report report = {0};
    int rc = fo_workers_create(&workers, topology, count, &report);
    return fo_py_wrap(rc, &report, &fo_py_workers, workers, NULL);
}

static PyObject *worker_nodes(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    fo_workers *workers = fo_py_unwrap(capsule, &fo_py_workers);
    PyObject *nodes = workers ? PyList_New(fo_workers_count(workers)) : NULL;
    for (unsigned i = 0; nodes && i < fo_workers_count(workers); i++) {
        PyObject *node = PyLong_FromLong(fo_workers_node(workers, i));
        if (!node || PyList_SetItem(nodes, i, node) < 0)
            Py_CLEAR(nodes);
    }
    return nodes;
}

static PyObject *open_device(PyObject *Py_UNUSED(module), PyObject *args)
{
    int ordinal = 0;
    if (!PyArg_ParseTuple(args, "i", &ordinal))
        return NULL;
    fo_device *device = NULL;
    fo_report report = {0};
    int rc = 0;
    WITHOUT_GIL(rc = fo_device_open(&device, ordinal, &report));
    return fo_py_wrap(rc, &report, &fo_py_device, device, NULL);
}

static PyObject *device_node(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    fo_device *device = fo_py_unwrap(capsule, &fo_py_device);
    return device ? PyLong_FromLong(fo_device_node(device)) : NULL;
}

static PyObject *create_pool(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_ssize_t nbytes = 0;
    int node = 0;
    PyObject *workers_capsule = NULL;
    PyObject *device_capsule = NULL;
    int fd = -1;
    if (!PyArg_ParseTuple(args, "niOO|i", &nbytes, &node, &workers_capsule, &device_capsule, &fd))
        return NULL;
    fo_workers *workers =
        workers_capsule == Py_None ? NULL : fo_py_unwrap(workers_capsule, &fo_py_workers);
    fo_device *device = PyErr_Occurred() ? NULL : fo_py_unwrap(device_capsule, &fo_py_device);
    if (!device)
        return NULL;
    pinned_pool *self = calloc(1, sizeof *self);
    if (!self)
        return PyErr_NoMemory();
    fo_report report = {0};
    int rc = 0;
    self->device = device;
    WITHOUT_GIL(rc = fd < 0
                         ? fo_pool_create(&self->pool, (size_t)nbytes, node, workers, &report)
                         : fo_pool_share(&self->pool, fd, (size_t)nbytes, node, workers, &report));
    if (rc < 0) {
        free(self);
        self = NULL;
    }
    return fo_py_wrap(rc, &report, &fo_py_pool, self, device_capsule);
}

/* Pythons built against an old C library, as conda's are, lack os.memfd_create. */
static PyObject *create_memfd(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *label = NULL;
    if (!PyArg_ParseTuple(args, "s", &label))
        return NULL;
    int fd = fo_os_create_memfd(label, 0);
    errno = -fd;
    return fd < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(fd);
}

static PyObject *share_device_memory(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_device *device = NULL;
    uint64_t nbytes = 0;
    if (!PyArg_ParseTuple(args, "O&O&", fo_py_to_device, &device, fo_py_to_u64, &nbytes))
        return NULL;
    fo_report report = {0};
    int fd = -1;
    int rc = 0;
    WITHOUT_GIL(rc = fo_device_share(device, &fd, nbytes, &report));
    return fo_py_check(rc, &report) ? PyLong_FromLong(fd) : NULL;
}

static PyObject *map_device_memory(PyObject *Py_UNUSED(module), PyObject *args)
{
    mapping made = {0};
    PyObject *file = NULL;
    if (!PyArg_ParseTuple(args, "O&OO&", fo_py_to_device, &made.device, &file, fo_py_to_u64,
                          &made.nbytes))
        return NULL;
    int fd = PyObject_AsFileDescriptor(file);
    if (fd < 0)
        return NULL;
    mapping *self = malloc(sizeof *self);
    if (!self)
        return PyErr_NoMemory();
    fo_report report = {0};
    int rc = 0;
    WITHOUT_GIL(rc = fo_device_map(made.device, &made.address, fd, made.nbytes, &report));
    *self = made;
    if (rc < 0) {
        free(self);
        self = NULL;
    }
    PyObject *capsule = fo_py_wrap(rc, &report, &fo_py_mapping, self, PyTuple_GetItem(args, 0));
    return capsule ? Py_BuildValue("NK", capsule, (unsigned long long)made.address) : NULL;
}

static PyObject *pin_pool(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    pinned_pool *self = fo_py_unwrap(capsule, &fo_py_pool);
    if (!self)
        return NULL;
    fo_report report = {0};
    bool pinned = false;
    if (!self->pinned)
        WITHOUT_GIL(pinned = fo_device_pin(self->device, self->pool, &report));
    self->pinned |= pinned;
    size_t nbytes = self->pinned ? fo_pool_nbytes(self->pool) : 0;
    return fo_py_check(0, &report) ? PyLong_FromSize_t(nbytes) : NULL;
}

static PyObject *unpin_pool(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    pinned_pool *self = fo_py_unwrap(capsule, &fo_py_pool);
    if (!self)
        return NULL;
    if (self->pinned)
        fo_device_unpin(self->device, self->pool);
    self->pinned = false;
    return Py_NewRef(Py_None);
}

static PyObject *pool_base(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    fo_pool *pool = NULL;
    return fo_py_to_pool(capsule, (void *)&pool) ? PyLong_FromVoidPtr(fo_pool_base(pool)) : NULL;
}

PyMethodDef fo_py_resource_methods[] = {
    {"read_limits", read_limits, METH_VARARGS, NULL},
    {"detect_topology", detect_topology, METH_NOARGS, NULL},
    {"cpu_count", cpu_count, METH_O, NULL},
    {"place", place, METH_VARARGS, NULL},
    {"create_workers", create_workers, METH_VARARGS, NULL},
    {"worker_nodes", worker_nodes, METH_O, NULL},
    {"open_device", open_device, METH_VARARGS, NULL},
    {"device_node", device_node, METH_O, NULL},
    {"create_pool", create_pool, METH_VARARGS, NULL},
    {"create_memfd", create_memfd, METH_VARARGS, NULL},
    {"share_device_memory", share_device_memory, METH_VARARGS, NULL},
    {"map_device_memory", map_device_memory, METH_VARARGS, NULL},
    {"pin_pool", pin_pool, METH_O, NULL},
    {"unpin_pool", unpin_pool, METH_O, NULL},
    {"pool_base", pool_base, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
