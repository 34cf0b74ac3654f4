/* Values whose layout is known, and plain: dicts, lists and tuples of host tensors, numbers and constants.
 *
 * The rules are in _values/, whose walk has made the layout. This only recognises another value with the same one, and
 * builds one from a payload. It reaches torch through Python's attributes, as that walk does.
 */
#include "native.h"

enum { MAX_NUMBERS = 64, NUMBER_BYTES = 8 };

static PyObject *TensorType, *ParameterType, *DenseSpecType, *NumberSpecType, *FlattenedType;

/* know_values(Tensor, Parameter, DenseSpec, NumberSpec, Flattened) */
FAST(know_values) {
    PyObject **types[] = {&TensorType, &ParameterType, &DenseSpecType, &NumberSpecType, &FlattenedType};
    bool has_all = takes(given, 5);
    for (int i = 0; has_all && i < 5; i++) {
        has_all = (*types[i] = Py_XNewRef(as_type(arguments[i], &PyType_Type)));
    }
    (void)self;
    return as_none(has_all);
}

static bool is_a(PyObject *object, PyObject *type) {
    return (PyObject *)Py_TYPE(object) == type;
}

/* These take their results over, and are false for NULL. */

static bool is(PyObject *result, PyObject *expected) {
    Py_XDECREF(result);
    return result && result == expected;
}

static bool as_number(PyObject *result, long long *number) {
    *number = result ? PyLong_AsLongLong(result) : -1;
    Py_XDECREF(result);
    return *number >= 0;
}

static bool add(PyObject *list, PyObject *result) {
    bool has_worked = result && PyList_Append(list, result) == 0;
    Py_XDECREF(result);
    return has_worked;
}

static PyObject *ask(PyObject *object, PyObject *method) {
    return PyObject_CallMethodObjArgs(object, method, NULL);
}

static bool is_an_int(PyObject *number_spec) {
    return truth_of(number_spec, name_is_int) > 0;
}

/* Recognising */

typedef struct {
    bool tracks_gradients;
    PyObject *parts, *trainable;
    PyObject *addresses; /* a set, from the second tensor on */
    union {
        long long whole;
        double real;
    } numbers[MAX_NUMBERS];
    int number_count;
} Match;

static bool is_equal(PyObject *first, PyObject *second) {
    return Py_TYPE(first) == Py_TYPE(second) && PyObject_RichCompareBool(first, second, Py_EQ) > 0;
}

static bool has_same(PyObject *tensor, PyObject *spec, PyObject *name) {
    PyObject *ours = PyObject_GetAttr(spec, name), *its = ours ? PyObject_GetAttr(tensor, name) : NULL;
    bool is_same = its && PyObject_RichCompareBool(ours, its, Py_EQ) > 0;
    Py_XDECREF(ours);
    Py_XDECREF(its);
    return is_same;
}

/* The storage may have been freed or shrunk. One that torch did not allocate is left to the walk. */
static bool is_backed(PyObject *tensor, long long address, long long size) {
    PyObject *storage = ask(tensor, name_untyped_storage);
    long long start, length;
    bool is_all_there = storage && as_number(ask(storage, name_data_ptr), &start) && start && start <= address &&
                        as_number(ask(storage, name_nbytes), &length) && address - start <= length - size &&
                        is(ask(storage, name_resizable), Py_True);
    Py_XDECREF(storage);
    return is_all_there;
}

/* Tensors that share their elements have another layout. */
static bool is_new_address(Match *match, PyObject *address) {
    if (!PyList_Size(match->parts)) {
        return true;
    }
    if (!match->addresses && (!(match->addresses = PySet_New(NULL)) ||
                              PySet_Add(match->addresses, PyTuple_GetItem(PyList_GetItem(match->parts, 0), 1)) < 0)) {
        return false;
    }
    return !PySet_Contains(match->addresses, address) && PySet_Add(match->addresses, address) == 0;
}

static bool add_part(Match *match, PyObject *owner, PyObject *address, long long offset, long long size) {
    PyObject *start = PyLong_FromLongLong(offset), *length = PyLong_FromLongLong(size);
    bool has_worked = start && length && add(match->parts, PyTuple_Pack(5, owner, address, start, length, Py_False));
    Py_XDECREF(start);
    Py_XDECREF(length);
    return has_worked;
}

static bool match_tensor(Match *match, PyObject *spec, PyObject *tensor) {
    if (!(is_a(tensor, TensorType) || is_a(tensor, ParameterType)) || !has_same(tensor, spec, name_dtype) ||
        !has_same(tensor, spec, name_shape) || !is(PyObject_GetAttr(tensor, name_is_cpu), Py_True)) {
        return false;
    }
    int trains = match->tracks_gradients ? truth_of(tensor, name_requires_grad) : 0;
    PyObject *address = trains >= 0 && trains == truth_of(spec, name_requires_grad) ? ask(tensor, name_data_ptr) : NULL;
    long long at, offset, size;
    bool fits = address && as_number(Py_NewRef(address), &at) && is(ask(tensor, name_is_contiguous), Py_True) &&
                is(ask(tensor, name_is_neg), Py_False) && number_of(spec, name_offset, &offset) &&
                number_of(spec, name_nbytes, &size) && is_backed(tensor, at, size) && is_new_address(match, address) &&
                add_part(match, tensor, address, offset, size) && (!trains || !PyList_Append(match->trainable, tensor));
    Py_XDECREF(address);
    return fits;
}

static bool match_number(Match *match, PyObject *spec, PyObject *number) {
    int overflows = 0, index = match->number_count++;
    if (index >= MAX_NUMBERS || !is_a(number, (PyObject *)(is_an_int(spec) ? &PyLong_Type : &PyFloat_Type))) {
        return false;
    }
    if (PyLong_CheckExact(number)) {
        match->numbers[index].whole = PyLong_AsLongLongAndOverflow(number, &overflows);
    } else {
        match->numbers[index].real = PyFloat_AsDouble(number);
    }
    return !overflows;
}

/* Each item is held while it is looked at, since a torch function mode may run any code. */
static bool match_node(Match *match, PyObject *node, PyObject *value) {
    if (is_a(node, DenseSpecType) || is_a(node, NumberSpecType)) {
        return (is_a(node, DenseSpecType) ? match_tensor : match_number)(match, node, value);
    }
    if (Py_TYPE(node) != Py_TYPE(value) || PyFloat_CheckExact(node)) { /* 0.0 would pass for -0.0 */
        return false;
    }
    bool is_dict = PyDict_CheckExact(node), is_list = PyList_CheckExact(node);
    if (!is_dict && !is_list && !PyTuple_CheckExact(node)) {
        return is_equal(node, value);
    }
    Py_ssize_t count = PyObject_Size(node), ours = 0, its = 0;
    bool fits = count == PyObject_Size(value);
    for (Py_ssize_t i = 0; fits && i < count; i++) {
        PyObject *key, *child, *its_key, *item = NULL;
        if (!is_dict) {
            child = is_list ? PyList_GetItem(node, i) : PyTuple_GetItem(node, i);
            item = is_list ? PyList_GetItem(value, i) : PyTuple_GetItem(value, i);
        } else if (!PyDict_Next(node, &ours, &key, &child) || !PyDict_Next(value, &its, &its_key, &item) ||
                   !is_equal(key, its_key)) {
            return false;
        }
        Py_XINCREF(item);
        fits = item && match_node(match, child, item);
        Py_XDECREF(item);
    }
    return fits;
}

static bool copy_field(PyObject *to, PyObject *name, PyObject *from, PyObject *its_name) {
    PyObject *value = PyObject_GetAttr(from, its_name);
    bool has_worked = set(to, name, value);
    Py_XDECREF(value);
    return has_worked;
}

static bool add_numbers(Match *match, PyObject *layout) {
    long long end, size = NUMBER_BYTES * match->number_count;
    PyObject *bytes = PyBytes_FromStringAndSize((char *)match->numbers, size), *none = PyLong_FromLong(0);
    bool has_worked = bytes && number_of(layout, name_size, &end) && add_part(match, bytes, none, end - size, size);
    Py_XDECREF(bytes);
    Py_XDECREF(none);
    return has_worked;
}

static PyObject *flattened_as(PyObject *layout, PyObject *value, bool tracks_gradients) {
    Match match; /* without clearing its numbers */
    match.tracks_gradients = tracks_gradients, match.number_count = 0, match.addresses = NULL;
    match.parts = PyList_New(0), match.trainable = PyList_New(0);
    PyObject *skeleton = match.parts && match.trainable ? PyObject_GetAttr(layout, name_skeleton) : NULL, *flat = NULL;
    if (skeleton && match_node(&match, skeleton, value) && (!match.number_count || add_numbers(&match, layout)) &&
        (flat = PyType_GenericAlloc((PyTypeObject *)FlattenedType, 0)) &&
        !(copy_field(flat, name_layout, layout, name_data) && copy_field(flat, name_nbytes, layout, name_nbytes) &&
          copy_field(flat, name_host_size, layout, name_size) && set(flat, name_parts, match.parts) &&
          set(flat, name_trainable, match.trainable) && set(flat, name_device, Py_None))) {
        Py_CLEAR(flat);
    }
    Py_XDECREF(skeleton);
    Py_XDECREF(match.parts);
    Py_XDECREF(match.trainable);
    Py_XDECREF(match.addresses);
    return flat;
}

/* recognise(layouts, value, tracks_gradients) */
FAST(recognise) {
    PyObject *layouts = takes(given, 3) ? as_type(arguments[0], &PyList_Type) : NULL, *flat = NULL;
    for (Py_ssize_t i = 0; layouts && !flat && !PyErr_Occurred() && i < PyList_Size(layouts); i++) {
        PyObject *layout = Py_NewRef(PyList_GetItem(layouts, i));
        flat = PyBytes_CheckExact(layout) ? NULL : flattened_as(layout, arguments[1], arguments[2] == Py_True);
        Py_DECREF(layout);
    }
    if (PyErr_ExceptionMatches(PyExc_RuntimeError)) { /* the tensor is sparse, nested or transformed */
        PyErr_Clear();
    }
    (void)self;
    return flat || PyErr_Occurred() ? flat : Py_NewRef(Py_None);
}

/* Assembling */

typedef struct {
    Message *message;
    PyObject *blanks;
    Py_ssize_t next;
} Assembly;

static PyObject *assemble_leaf(Assembly *assembly, PyObject *spec) {
    long long offset, size, whole;
    double real;
    if (!number_of(spec, name_offset, &offset)) {
        return NULL;
    }
    if (is_a(spec, NumberSpecType)) {
        bool is_int = is_an_int(spec);
        if (!copy_out(assembly->message, is_int ? (void *)&whole : &real, (size_t)offset, NUMBER_BYTES)) {
            return NULL;
        }
        return is_int ? PyLong_FromLongLong(whole) : PyFloat_FromDouble(real);
    }
    PyObject *blank = PyList_GetItem(assembly->blanks, assembly->next++);
    PyObject *address = blank ? PyTuple_GetItem(blank, 1) : NULL;
    void *to = address ? PyLong_AsVoidPtr(address) : NULL;
    bool is_filled = !PyErr_Occurred() && number_of(spec, name_nbytes, &size) &&
                     copy_out(assembly->message, to, (size_t)offset, (size_t)size);
    return is_filled ? Py_NewRef(PyTuple_GetItem(blank, 0)) : NULL;
}

static PyObject *assemble_node(Assembly *assembly, PyObject *node) {
    if (is_a(node, DenseSpecType) || is_a(node, NumberSpecType)) {
        return assemble_leaf(assembly, node);
    }
    bool is_dict = PyDict_CheckExact(node), is_list = PyList_CheckExact(node);
    if (!is_dict && !is_list && !PyTuple_CheckExact(node)) {
        return Py_NewRef(node);
    }
    Py_ssize_t count = PyObject_Size(node), place = 0;
    PyObject *made = is_dict ? PyDict_New() : is_list ? PyList_New(count) : PyTuple_New(count);
    for (Py_ssize_t i = 0; made && i < count; i++) {
        PyObject *key = NULL, *child = NULL;
        if (is_dict) {
            PyDict_Next(node, &place, &key, &child);
        } else {
            child = is_list ? PyList_GetItem(node, i) : PyTuple_GetItem(node, i);
        }
        PyObject *item = assemble_node(assembly, child);
        if (!item || (is_dict ? PyDict_SetItem(made, key, item)
                              : (is_list ? PyList_SetItem : PyTuple_SetItem)(made, i, Py_NewRef(item))) < 0) {
            Py_CLEAR(made);
        }
        Py_XDECREF(item);
    }
    return made;
}

/* assemble(message, blanks) */
FAST(assemble) {
    Message *message = takes(given, 2) ? as_type(arguments[0], MessageType) : NULL;
    PyObject *skeleton = message ? PyObject_GetAttr(message->layout, name_skeleton) : NULL;
    int collects = PyGC_Disable(); /* a finalizer could come upon a list or a tuple that is half filled */
    PyObject *value = skeleton ? assemble_node(&(Assembly){message, arguments[1], 0}, skeleton) : NULL;
    if (collects) {
        PyGC_Enable();
    }
    Py_XDECREF(skeleton);
    (void)self;
    return value;
}
