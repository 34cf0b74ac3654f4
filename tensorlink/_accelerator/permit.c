/* The protocol's leave to move messages on one key without it, until somebody takes the lock.
 *
 * A call first makes the objects that it needs, because that may run the garbage collector and so any Python code.
 * From its last check until the message has moved it runs none, and keeps the GIL. No thread and no signal handler
 * can therefore see a message that has moved and is not in the journal.
 */

#include "native.h"

#define MAX_JOURNAL_ENTRIES 1024

typedef struct {
    PyObject_HEAD
    Gate *gate;
    unsigned long long era;
    Channel *channel;
    PyObject *packed_key;
    Span key;
    PyObject *receipts; /* the list of those that the peer is due */
    PyObject *terms;    /* stands for this permit in the journal */
    double credit;
} Permit;

static bool holds(const Permit *permit) {
    const Gate *gate = permit->gate;
    return gate && gate->era == permit->era && !(gate->era & 1) && permit->channel->owner &&
           PyList_Size(gate->journal) < MAX_JOURNAL_ENTRIES && PyList_Size(permit->receipts) < MAX_RECEIPTS &&
           PyObject_Size(gate->urgent) == 0;
}

static bool has_count(Py_ssize_t count, Py_ssize_t expected) {
    if (count != expected) {
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", expected, count);
    }
    return count == expected;
}

static bool as_memory(PyObject *address, PyObject *size, Span *span) {
    span->data = PyLong_AsVoidPtr(address);
    span->size = span->data ? PyLong_AsSsize_t(size) : 0;
    if (span->size <= 0 && !PyErr_Occurred()) {
        PyErr_SetString(PyExc_ValueError, "a payload needs an address and a size");
    }
    return span->size > 0;
}

/* False if one is not what `packet_write` can write, which takes a peer that makes up its ids. */
static bool get_receipts(PyObject *list, uint64_t *receipts) {
    for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
        receipts[i] = PyLong_AsUnsignedLongLong(PyList_GetItem(list, i));
        if (PyErr_Occurred()) {
            PyErr_Clear();
            return false;
        }
    }
    return true;
}

static void drop_last(PyObject *list) {
    PyList_SetSlice(list, PyList_Size(list) - 1, PyList_Size(list), NULL); /* shortening a list cannot fail */
}

static PyObject *finished(Permit *permit, PyObject *result) {
    Channel *channel = (Channel *)Py_XNewRef((PyObject *)permit->channel);
    if (result && channel && !channel->does->finish(channel)) {
        Py_CLEAR(result);
    }
    Py_XDECREF((PyObject *)channel);
    return result;
}

static PyObject *send_entry(Permit *permit, PyObject *entry, double cost, Outgoing *message) {
    Gate *gate = permit->gate;
    if (!holds(permit) || gate->spent > permit->credit || !get_receipts(permit->receipts, message->receipts)) {
        Py_RETURN_FALSE;
    }
    message->key = permit->key;
    message->is_apart = false;
    message->receipt_count = PyList_Size(permit->receipts);
    if (PyList_Append(gate->journal, entry) < 0) {
        return NULL;
    }
    if (!permit->channel->does->send(permit->channel, message)) {
        drop_last(gate->journal);
        Py_RETURN_FALSE;
    }
    gate->spent += cost;
    PyList_SetSlice(permit->receipts, 0, message->receipt_count, NULL);
    Py_RETURN_TRUE;
}

/* send(id, cost, layout, address, size) */
static PyObject *Permit_send(Permit *permit, PyObject *const *arguments, Py_ssize_t count) {
    Outgoing message;
    if (!has_count(count, 5) || !as_span(arguments[2], &message.layout) ||
        !as_memory(arguments[3], arguments[4], &message.payload)) {
        return NULL;
    }
    message.id = PyLong_AsUnsignedLongLong(arguments[0]);
    double cost = PyErr_Occurred() ? 0 : PyLong_AsDouble(arguments[1]);
    if (PyErr_Occurred()) {
        return NULL;
    }
    if (!permit->terms) {
        Py_RETURN_FALSE;
    }
    PyObject *entry = PyTuple_Pack(4, permit->terms, arguments[4], arguments[0], arguments[1]);
    PyObject *result = entry ? send_entry(permit, entry, cost, &message) : NULL;
    Py_XDECREF(entry);
    return finished(permit, result);
}

static PyObject *entry_for(const Permit *permit, const Incoming *message, PyObject *size) {
    PyObject *receipts = PyTuple_New(message->receipt_count);
    for (Py_ssize_t i = 0; receipts && i < message->receipt_count; i++) {
        PyObject *receipt = PyLong_FromUnsignedLongLong(message->receipts[i]);
        if (!receipt || PyTuple_SetItem(receipts, i, receipt) < 0) {
            Py_CLEAR(receipts);
        }
    }
    PyObject *entry = receipts ? PyTuple_Pack(3, permit->terms, size, receipts) : NULL;
    Py_XDECREF(receipts);
    return entry;
}

static PyObject *take_message(Permit *permit, const Incoming *message, PyObject *size, void *to, PyObject *taken,
                              PyObject *proof) {
    unsigned long long takes = permit->gate->takes;
    PyObject *entry = entry_for(permit, message, size);
    PyObject *id = entry ? PyLong_FromUnsignedLongLong(message->id) : NULL;
    bool has_taken = false;
    if (id && holds(permit) && permit->gate->takes == takes) {
        PyObject *lists[] = {permit->gate->journal, permit->receipts, taken}, *items[] = {entry, id, proof};
        int noted = 0;
        while (noted < 3 && PyList_Append(lists[noted], items[noted]) == 0) {
            noted++;
        }
        has_taken = noted == 3 && permit->channel->does->take(permit->channel, message, to);
        while (!has_taken && noted) {
            drop_last(lists[--noted]);
        }
        permit->channel->taken += has_taken;
        permit->gate->takes += has_taken;
    }
    Py_XDECREF(id);
    Py_XDECREF(entry);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(has_taken);
}

/* take(layout, address, size, patience, taken, proof) */
static PyObject *Permit_take(Permit *permit, PyObject *const *arguments, Py_ssize_t count) {
    Span layout, payload;
    if (!has_count(count, 6) || !as_span(arguments[0], &layout) || !as_memory(arguments[1], arguments[2], &payload)) {
        return NULL;
    }
    double patience = PyFloat_AsDouble(arguments[3]);
    if (PyErr_Occurred()) {
        return NULL;
    }
    if (patience > 0 && holds(permit)) {
        permit->gate->sleeps += patience > LONGEST_SPIN;
        permit->channel->does->spin(permit->channel, patience);
    }
    Window packet;
    Incoming message;
    if (!holds(permit) || !permit->channel->does->peek(permit->channel, &packet) ||
        !packet_read(packet, permit->key, &message)) {
        return finished(permit, Py_NewRef(Py_False));
    }
    if (message.layout_size != layout.size || memcmp(message.layout, layout.data, (size_t)layout.size)) {
        return finished(permit, PyBytes_FromStringAndSize(message.layout, message.layout_size));
    }
    if (message.payload_size != (uint64_t)payload.size) {
        return finished(permit, Py_NewRef(Py_False));
    }
    void *to = (void *)payload.data;
    return finished(permit, take_message(permit, &message, arguments[2], to, arguments[4], arguments[5]));
}

static PyObject *Permit_holds(Permit *permit, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(holds(permit));
}

static int Permit_traverse(Permit *permit, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)permit));
    Py_VISIT((PyObject *)permit->gate);
    Py_VISIT((PyObject *)permit->channel);
    Py_VISIT(permit->receipts);
    Py_VISIT(permit->terms);
    return 0;
}

static int Permit_clear(Permit *permit) {
    Py_CLEAR(permit->gate); /* first, so that it no longer holds */
    Py_CLEAR(permit->channel);
    Py_CLEAR(permit->packed_key);
    Py_CLEAR(permit->receipts);
    Py_CLEAR(permit->terms);
    return 0;
}

static PyObject *Permit_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *gate, *channel, *packed_key, *receipts, *terms;
    unsigned long long era;
    double credit;
    Span key;
    if (!PyArg_ParseTuple(arguments, "O!KOOO!Od", GateType, &gate, &era, &channel, &packed_key, &PyList_Type, &receipts,
                          &terms, &credit) ||
        !as_span(packed_key, &key)) {
        return NULL;
    }
    if (!Py_IS_TYPE(channel, RingType) && !Py_IS_TYPE(channel, LineType)) {
        PyErr_SetString(PyExc_TypeError, "a permit needs a Ring or a Line");
        return NULL;
    }
    Permit *permit = (Permit *)PyType_GenericAlloc(type, 0);
    if (permit) {
        permit->gate = (Gate *)Py_NewRef(gate);
        permit->era = era;
        permit->channel = (Channel *)Py_NewRef(channel);
        permit->packed_key = Py_NewRef(packed_key);
        permit->key = key;
        permit->receipts = Py_NewRef(receipts);
        permit->terms = Py_NewRef(terms);
        permit->credit = credit;
    }
    return (PyObject *)permit;
}

static PyMethodDef methods[] = {
    {"send", METHOD(Permit_send), METH_FASTCALL, NULL},
    {"take", METHOD(Permit_take), METH_FASTCALL, NULL},
    {0},
};

static PyMemberDef members[] = {{"terms", T_OBJECT_EX, offsetof(Permit, terms), READONLY, NULL}, {0}};
static PyGetSetDef properties[] = {{"holds", (getter)Permit_holds, NULL, NULL, NULL}, {0}};

static PyType_Slot slots[] = {
    {Py_tp_new, Permit_new},     {Py_tp_dealloc, dealloc_cleared}, {Py_tp_traverse, Permit_traverse},
    {Py_tp_clear, Permit_clear}, {Py_tp_methods, methods},         {Py_tp_members, members},
    {Py_tp_getset, properties},  {0},
};

PyType_Spec permit_spec = {"tensorlink._accelerator.native.Permit", sizeof(Permit), 0, Py_TPFLAGS_HAVE_GC, slots};
