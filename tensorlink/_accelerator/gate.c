/* Wraps the client's lock, and begins a new era whenever that is taken or released.
 *
 * The protocol's state changes only under the lock. So what was read of it in an era without the lock stays true for
 * the rest of that era. No Python code can come between the change of the lock and that of the era.
 */

#include "native.h"

static PyObject *Gate_acquire(Gate *gate, PyObject *arguments, PyObject *keywords) {
    PyObject *result = PyObject_Call(gate->acquire, arguments, keywords);
    if (result == Py_True) {
        gate->era = (gate->era + 1) | 1;
        gate->spent = 0;
    }
    return result;
}

static PyObject *Gate_release(Gate *gate, PyObject *Py_UNUSED(nothing)) {
    PyObject *result = PyObject_CallNoArgs(gate->release);
    if (result) {
        gate->era = (gate->era | 1) + 1;
    }
    return result;
}

static int Gate_traverse(Gate *gate, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)gate));
    Py_VISIT(gate->acquire);
    Py_VISIT(gate->release);
    Py_VISIT(gate->urgent);
    Py_VISIT(gate->journal);
    return 0;
}

static int Gate_clear(Gate *gate) {
    gate->era |= 1;
    Py_CLEAR(gate->acquire);
    Py_CLEAR(gate->release);
    Py_CLEAR(gate->urgent);
    Py_CLEAR(gate->journal);
    return 0;
}

static PyObject *Gate_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *acquire, *release, *urgent, *journal;
    if (!PyArg_ParseTuple(arguments, "OOOO!", &acquire, &release, &urgent, &PyList_Type, &journal)) {
        return NULL;
    }
    Gate *gate = (Gate *)PyType_GenericAlloc(type, 0);
    if (gate) {
        gate->acquire = Py_NewRef(acquire);
        gate->release = Py_NewRef(release);
        gate->urgent = Py_NewRef(urgent);
        gate->journal = Py_NewRef(journal);
    }
    return (PyObject *)gate;
}

static PyMethodDef methods[] = {
    {"acquire", METHOD(Gate_acquire), METH_VARARGS | METH_KEYWORDS, NULL},
    {"release", METHOD(Gate_release), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"era", T_ULONGLONG, offsetof(Gate, era), READONLY, NULL},
    {"takes", T_ULONGLONG, offsetof(Gate, takes), READONLY, NULL},
    {"sleeps", T_ULONGLONG, offsetof(Gate, sleeps), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, Gate_new},
    {Py_tp_dealloc, dealloc_cleared},
    {Py_tp_traverse, Gate_traverse},
    {Py_tp_clear, Gate_clear},
    {Py_tp_methods, methods},
    {Py_tp_members, members},
    {0},
};

PyType_Spec gate_spec = {"tensorlink._accelerator.native.Gate", sizeof(Gate), 0, Py_TPFLAGS_HAVE_GC, slots};
