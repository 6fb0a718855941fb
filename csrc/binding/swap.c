/* Swap, its view, and direct transfers that go past the pipeline. */
#include "binding/binding.h"

#include "base/util.h"

static void destroy_swap(void *swap)
{
    fo_swap_close(swap);
}

static const fo_py_kind swap_kind = {"fastoffload.Swap", destroy_swap};

int fo_py_to_swap(PyObject *capsule, void *out)
{
    *(fo_swap **)out = fo_py_unwrap(capsule, &swap_kind);
    return *(fo_swap **)out != NULL;
}

static int to_path(PyObject *bytes, void *out)
{
    return PyBytes_AsStringAndSize(bytes, out, NULL) == 0;
}

static int to_descriptor(PyObject *file, void *out)
{
    *(int *)out = PyObject_AsFileDescriptor(file);
    return *(int *)out >= 0;
}

static PyObject *open_swap(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *dirs = NULL;
    PyObject *files = NULL;
    unsigned long long nbytes = 0;
    Py_ssize_t block_nbytes = 0;
    int backend = 0;
    fo_swap_options options = {0};
    /* A tuple, so that the paths cannot be freed while the GIL is released. */
    if (!PyArg_ParseTuple(args, "O!KnIiO&O!|O&", &PyTuple_Type, &dirs, &nbytes, &block_nbytes,
                          &options.queue_depth, &backend, fo_py_to_pool, &options.buffers,
                          &PyTuple_Type, &files, fo_py_to_optional_pool, &options.checksums))
        return NULL;
    size_t count = 0;
    size_t file_count = 0;
    void *paths = fo_py_to_array(dirs, sizeof(char *), to_path, &count);
    int *fds = paths ? fo_py_to_array(files, sizeof(int), to_descriptor, &file_count) : NULL;
    if (fds && file_count && file_count != count)
        PyErr_Format(PyExc_ValueError, "%zu files for %zu directories", file_count, count);
    if (PyErr_Occurred()) {
        PyMem_Free(fds);
        PyMem_Free(paths);
        return NULL;
    }
    options.fds = file_count ? fds : NULL;
    options.dirs = (const char *const *)paths;
    options.dir_count = (unsigned)count;
    options.nbytes = nbytes;
    options.block_nbytes = (size_t)block_nbytes;
    options.backend = (fo_io_backend)backend;
    fo_swap *swap = NULL;
    fo_report report = {0};
    int rc = 0;
    WITHOUT_GIL(rc = fo_swap_open(&swap, &options, &report));
    PyMem_Free(fds);
    PyMem_Free(paths);
    return fo_py_wrap(rc, &report, &swap_kind, swap, args);
}

static PyObject *swap_view(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    fo_swap *swap = fo_py_unwrap(capsule, &swap_kind);
    return swap ? PyLong_FromVoidPtr(fo_swap_view(swap)) : NULL;
}

static PyObject *swap_backend(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    fo_swap *swap = fo_py_unwrap(capsule, &swap_kind);
    return swap ? PyUnicode_FromString(fo_swap_backend_name(swap)) : NULL;
}

static PyObject *sync_swap_view(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    fo_swap *swap = fo_py_unwrap(capsule, &swap_kind);
    if (!swap)
        return NULL;
    fo_report report = {0};
    int rc = 0;
    WITHOUT_GIL(rc = fo_swap_sync_view(swap, &report));
    return fo_py_check(rc, &report) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *scan_view(PyObject *args, int (*scan)(fo_swap *, size_t, uint64_t, fo_report *))
{
    fo_swap *swap = NULL;
    uint64_t nbytes = 0;
    uint64_t offset = 0;
    if (!PyArg_ParseTuple(args, "O&O&O&", fo_py_to_swap, &swap, fo_py_to_u64, &nbytes, fo_py_to_u64,
                          &offset))
        return NULL;
    fo_report report = {0};
    int rc = 0;
    WITHOUT_GIL(rc = scan(swap, nbytes, offset, &report));
    return fo_py_check(rc, &report) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *verify_swap_view(PyObject *Py_UNUSED(module), PyObject *args)
{
    return scan_view(args, fo_swap_verify_view);
}

static PyObject *seal_swap_view(PyObject *Py_UNUSED(module), PyObject *args)
{
    return scan_view(args, fo_swap_seal_view);
}

static PyObject *transfer(PyObject *args, bool write)
{
    fo_swap *swap = NULL;
    fo_py_memory memory = {0};
    uint64_t offset = 0;
    if (!PyArg_ParseTuple(args, "O&O&O&", fo_py_to_swap, &swap, fo_py_to_memory, &memory,
                          fo_py_to_u64, &offset) ||
        !fo_py_has_room(&memory, 0, 1, true))
        return NULL;
    void *buffer = fo_pointer(memory.address);
    fo_report report = {0};
    int rc = 0;
    WITHOUT_GIL(rc = write ? fo_swap_write(swap, buffer, memory.nbytes, offset, &report)
                           : fo_swap_read(swap, buffer, memory.nbytes, offset, &report));
    return fo_py_check(rc, &report) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *swap_read(PyObject *Py_UNUSED(module), PyObject *args)
{
    return transfer(args, false);
}

static PyObject *swap_write(PyObject *Py_UNUSED(module), PyObject *args)
{
    return transfer(args, true);
}

PyMethodDef fo_py_swap_methods[] = {
    {"open_swap", open_swap, METH_VARARGS, NULL},
    {"swap_backend", swap_backend, METH_O, NULL},
    {"swap_view", swap_view, METH_O, NULL},
    {"sync_swap_view", sync_swap_view, METH_O, NULL},
    {"verify_swap_view", verify_swap_view, METH_VARARGS, NULL},
    {"seal_swap_view", seal_swap_view, METH_VARARGS, NULL},
    {"swap_read", swap_read, METH_VARARGS, NULL},
    {"swap_write", swap_write, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
