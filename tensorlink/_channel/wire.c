/* What rings and lines share. */
#include "native.h"

static size_t before_the_wrap(const Cursor *cursor, size_t size) {
    uint64_t after_the_first = cursor->mask - (cursor->at & cursor->mask);
    return size <= after_the_first ? size : after_the_first + 1;
}

void get(Cursor *cursor, void *to, size_t size) {
    size_t first = before_the_wrap(cursor, size);
    memcpy(to, cursor->bytes + (cursor->at & cursor->mask), first);
    if (first < size) {
        memcpy((char *)to + first, cursor->bytes, size - first);
    }
    cursor->at += size;
}

void put(Cursor *cursor, const void *from, size_t size) {
    size_t first = before_the_wrap(cursor, size);
    memcpy(cursor->bytes + (cursor->at & cursor->mask), from, first);
    if (first < size) {
        memcpy(cursor->bytes, (const char *)from + first, size - first);
    }
    cursor->at += size;
}

Wire *new_wire(PyTypeObject *type, const Wiring *does, PyObject *owner) {
    Wire *wire = (Wire *)PyType_GenericAlloc(type, 0);
    if (wire) {
        wire->does = does;
        wire->owner = Py_XNewRef(owner);
        if (!(wire->before_writing = PyList_New(0)) || !(wire->before_reading = PyList_New(0))) {
            Py_CLEAR(wire);
        }
    }
    return wire;
}

/* NULL for anything else, such as None. */
Wire *open_wire(PyObject *object) {
    bool is_wire = object && (Py_IS_TYPE(object, RingType) || Py_IS_TYPE(object, LineType));
    return is_wire && ((Wire *)object)->owner ? (Wire *)object : NULL;
}

bool are_empty(PyObject *queues) {
    for (Py_ssize_t i = 0; i < PyList_Size(queues); i++) {
        if (PyObject_Size(PyList_GetItem(queues, i))) {
            return false;
        }
    }
    return true;
}

/* The end of a call that may have used the wire. */
PyObject *finished(PyObject *object, PyObject *result) {
    Wire *wire = (Wire *)Py_XNewRef((PyObject *)(result ? open_wire(object) : NULL));
    if (wire && wire->does->finish && !wire->does->finish(wire)) {
        Py_CLEAR(result);
    }
    Py_XDECREF((PyObject *)wire);
    return result;
}

static PyMemberDef members[] = {WIRE_MEMBERS, {0}};

int wire_traverse(PyObject *self, visitproc visit, void *arg) {
    return visit_members(self, members, visit, arg);
}

int wire_clear(PyObject *self) {
    return clear_members(self, members);
}

void wire_dealloc(PyObject *self) {
    dealloc_cleared(self, wire_clear);
}
