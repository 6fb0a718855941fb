/* Memory and streams, which are named by their owners and never by a bare address. */
#include "binding/binding.h"

#include "base/util.h"

/* Python caches a class's attributes only under interned names, and every gradient is asked. */
typedef struct member {
    const char *text;
    PyObject *name;
} member;

static PyObject *get(PyObject *object, member *wanted)
{
    if (!wanted->name)
        wanted->name = PyUnicode_InternFromString(wanted->text);
    return wanted->name ? PyObject_GetAttr(object, wanted->name) : NULL;
}

static PyObject *call(PyObject *object, member *wanted)
{
    PyObject *method = get(object, wanted);
    PyObject *result = method ? PyObject_CallNoArgs(method) : NULL;
    Py_XDECREF(method);
    return result;
}

static struct {
    member data_ptr, is_contiguous, is_cpu, nbytes, untyped_storage;
} members = {{"data_ptr", NULL},
             {"is_contiguous", NULL},
             {"is_cpu", NULL},
             {"nbytes", NULL},
             {"untyped_storage", NULL}};

/* Whether `object` is of a class of `module`. If that was never imported, it cannot be. */
static bool is_instance(PyObject *object, const char *module, const char *name)
{
    PyObject *loaded = PyDict_GetItemString(PyImport_GetModuleDict(), module);
    PyObject *kind = loaded ? PyObject_GetAttrString(loaded, name) : NULL;
    bool found = kind && PyType_Check(kind) && PyObject_TypeCheck(object, (PyTypeObject *)kind);
    Py_XDECREF(kind);
    PyErr_Clear();
    return found;
}

int fo_py_to_u64(PyObject *number, void *out)
{
    *(uint64_t *)out = PyLong_AsUnsignedLongLong(number);
    return !PyErr_Occurred();
}

/* Takes over `number`, which is NULL after an error. */
static bool take_u64(PyObject *number, uint64_t *out)
{
    bool converted = number && fo_py_to_u64(number, out);
    Py_XDECREF(number);
    return converted;
}

/* A storage can be shrunk under its tensor. */
static bool is_backed(PyObject *tensor, const fo_py_memory *memory)
{
    uint64_t start = 0;
    uint64_t nbytes = 0;
    PyObject *storage = call(tensor, &members.untyped_storage);
    bool known = storage && take_u64(call(storage, &members.data_ptr), &start) &&
                 take_u64(call(storage, &members.nbytes), &nbytes);
    Py_XDECREF(storage);
    return known && start && memory->address >= start && memory->nbytes <= nbytes &&
           memory->address - start <= nbytes - memory->nbytes;
}

static bool describe_tensor(PyObject *tensor, fo_py_memory *out)
{
    uint64_t contiguous = 0;
    uint64_t in_ram = 0;
    if (!take_u64(call(tensor, &members.is_contiguous), &contiguous) ||
        !take_u64(call(tensor, &members.data_ptr), &out->address) ||
        !take_u64(get(tensor, &members.nbytes), &out->nbytes) ||
        !take_u64(get(tensor, &members.is_cpu), &in_ram))
        return false;
    out->in_ram = in_ram;
    if (contiguous && (!out->nbytes || is_backed(tensor, out)))
        return true;
    PyErr_SetString(PyExc_ValueError, "the tensor is not contiguous, or has no memory");
    return false;
}

static bool describe(PyObject *owner, fo_py_memory *out)
{
    if (is_instance(owner, "torch", "Tensor"))
        return describe_tensor(owner, out);
    if (!PyCapsule_CheckExact(owner)) {
        PyErr_Format(PyExc_TypeError, "expected a tensor or a pool, not a %R", Py_TYPE(owner));
        return false;
    }
    fo_pool *pool = NULL;
    if (!fo_py_to_pool(owner, (void *)&pool))
        return false;
    *out = (fo_py_memory){(uintptr_t)fo_pool_base(pool), fo_pool_nbytes(pool), true};
    return true;
}

int fo_py_to_memory(PyObject *object, void *out)
{
    fo_py_memory *memory = out;
    *memory = (fo_py_memory){.in_ram = true};
    uint64_t offset = 0;
    if (object == Py_None)
        return 1;
    if (PyTuple_Check(object) && !PyArg_ParseTuple(object, "OO&", &object, fo_py_to_u64, &offset))
        return 0;
    if (!describe(object, memory))
        return 0;
    offset = fo_min(offset, memory->nbytes);
    memory->address += offset;
    memory->nbytes -= offset;
    return 1;
}

bool fo_py_has_room(const fo_py_memory *memory, uint64_t count, size_t size, bool in_ram)
{
    if (in_ram && !memory->in_ram)
        PyErr_SetString(PyExc_ValueError, "the tensor is not in RAM, and the CPU must reach it");
    else if (count > memory->nbytes / size)
        PyErr_Format(PyExc_ValueError, "%llu bytes cannot hold %llu elements of %zu",
                     (unsigned long long)memory->nbytes, (unsigned long long)count, size);
    return !PyErr_Occurred();
}

int fo_py_to_stream(PyObject *stream, void *out)
{
    uint64_t handle = 0;
    if (stream != Py_None && !is_instance(stream, "torch.cuda", "Stream")) {
        PyErr_Format(PyExc_TypeError, "expected a CUDA stream or None, not a %R", Py_TYPE(stream));
        return 0;
    }
    if (stream != Py_None && !take_u64(PyObject_GetAttrString(stream, "cuda_stream"), &handle))
        return 0;
    *(void **)out = fo_pointer(handle);
    return 1;
}
