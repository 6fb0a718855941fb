/* Telling that no entry of many dicts has changed, without touching any of their values. */
#include "binding/binding.h"

/* Equal for as long as each dict has the same objects under the same keys. The caller keeps those
 * objects alive, so that no other can take the address of one. */
static PyObject *hash_identities(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *tables = NULL;
    if (!PyArg_ParseTuple(args, "O!", &PyList_Type, &tables))
        return NULL;
    const uint64_t odd = UINT64_C(0x9e3779b97f4a7c15);
    uint64_t hash = 0;
    Py_ssize_t count = PyList_Size(tables);
    for (Py_ssize_t i = 0; i < count; i++) {
        PyObject *key = NULL;
        PyObject *value = NULL;
        Py_ssize_t at = 0;
        while (PyDict_Next(PyList_GetItem(tables, i), &at, &key, &value)) {
            hash = (hash ^ (uintptr_t)key ^ (uint64_t)i) * odd;
            hash = (hash ^ (hash >> 32) ^ (uintptr_t)value) * odd;
        }
    }
    return PyLong_FromUnsignedLongLong(hash);
}

PyMethodDef fo_py_table_methods[] = {
    {"hash_identities", hash_identities, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
