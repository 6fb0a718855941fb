/* Capsules, errors and lists. */
#include "binding/binding.h"

#include <errno.h>
#include <unistd.h>

typedef struct handle {
    const fo_py_kind *kind;
    PyObject *borrowed;
    pid_t owner;
} handle;

static void destroy_capsule(PyObject *capsule)
{
    handle *self = PyCapsule_GetContext(capsule);
    void *object = PyCapsule_GetPointer(capsule, self->kind->name);
    /* A forked child has neither the threads nor the memory, and shares the files. */
    if (self->owner == getpid())
        WITHOUT_GIL(self->kind->destroy(object));
    Py_XDECREF(self->borrowed);
    PyMem_Free(self);
}

static bool tell_python(const char *function, const char *text)
{
    PyObject *errors = PyImport_ImportModule("fastoffload.errors");
    PyObject *result =
        errors ? PyObject_CallMethod(errors, function, "N", PyUnicode_DecodeFSDefault(text)) : NULL;
    Py_XDECREF(errors);
    Py_XDECREF(result);
    return result != NULL;
}

PyObject *fo_py_wrap(int rc, const fo_report *report, const fo_py_kind *kind, void *object,
                     PyObject *borrowed)
{
    if (rc < 0) {
        bool too_large = rc == -ENOSPC || rc == -ENOMEM;
        tell_python(too_large ? "_raise_budget_error" : "_raise_engine_error", report->error);
        return NULL;
    }
    handle *self = fo_py_check(0, report) ? PyMem_Malloc(sizeof *self) : NULL;
    PyObject *capsule = self ? PyCapsule_New(object, kind->name, destroy_capsule) : NULL;
    if (!capsule) {
        PyMem_Free(self);
        kind->destroy(object);
        return PyErr_Occurred() ? NULL : PyErr_NoMemory();
    }
    *self = (handle){.kind = kind, .borrowed = Py_XNewRef(borrowed), .owner = getpid()};
    PyCapsule_SetContext(capsule, self);
    return capsule;
}

bool fo_py_check(int rc, const fo_report *report)
{
    if (report->fallbacks[0] && !tell_python("_warn_fallbacks", report->fallbacks))
        return false;
    if (rc < 0)
        tell_python("_raise_engine_error", report->error);
    return rc >= 0;
}

void *fo_py_unwrap(PyObject *capsule, const fo_py_kind *kind)
{
    if (!PyCapsule_IsValid(capsule, kind->name)) {
        PyErr_Format(PyExc_TypeError, "expected a %s, not %R", kind->name, capsule);
        return NULL;
    }
    if (((handle *)PyCapsule_GetContext(capsule))->owner != getpid()) {
        tell_python("_raise_engine_error",
                    "offloaded tensors cannot be used in a forked process, such as a DataLoader "
                    "worker, which does not inherit them; give it a copy made before the fork");
        return NULL;
    }
    return PyCapsule_GetPointer(capsule, kind->name);
}

bool fo_py_is_tuple(PyObject *object)
{
    if (!PyTuple_Check(object))
        PyErr_Format(PyExc_TypeError, "expected a tuple, not a %R", Py_TYPE(object));
    return !PyErr_Occurred();
}

void *fo_py_to_array(PyObject *list, size_t size, int (*convert)(PyObject *, void *), size_t *count)
{
    PyObject *items = PySequence_Tuple(list);
    if (!items)
        return NULL;
    *count = (size_t)PyTuple_Size(items);
    char *array = PyMem_Calloc(*count + 1, size);
    if (!array)
        PyErr_NoMemory();
    for (size_t i = 0; array && i < *count; i++) {
        if (!convert(PyTuple_GetItem(items, (Py_ssize_t)i), array + i * size)) {
            PyMem_Free(array);
            array = NULL;
        }
    }
    Py_DECREF(items);
    return array;
}
