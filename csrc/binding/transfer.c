/* Direct transfers between swap and the caller's memory, past the pipeline. */
#include "binding/binding.h"

static PyObject *transfer(PyObject *args, bool write)
{
    PyObject *capsule = NULL;
    PyObject *address = NULL;
    Py_ssize_t nbytes = 0;
    unsigned long long offset = 0;
    if (!PyArg_ParseTuple(args, "OOnK", &capsule, &address, &nbytes, &offset))
        return NULL;
    fo_swap *swap = fo_py_unwrap(capsule, &fo_py_swap);
    if (!swap)
        return NULL;
    void *buffer = PyLong_AsVoidPtr(address);
    if (PyErr_Occurred())
        return NULL;
    fo_report report = {0};
    int rc = 0;
    WITHOUT_GIL(rc = write ? fo_swap_write(swap, buffer, (size_t)nbytes, offset, &report)
                           : fo_swap_read(swap, buffer, (size_t)nbytes, offset, &report));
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

PyMethodDef fo_py_transfer_methods[] = {
    {"swap_read", swap_read, METH_VARARGS, NULL},
    {"swap_write", swap_write, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
