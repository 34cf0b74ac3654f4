/* The fields of the channel's types, and how each is made. Those that C takes on trust are read-only. */
#include "native.h"

/* The slots and the spec of a type whose references are all in `members`. */
#define DEFINE_TYPE(Type, spec, members, ...)                                                                          \
    static int Type##_traverse(PyObject *self, visitproc visit, void *arg) {                                           \
        return visit_members(self, members, visit, arg);                                                               \
    }                                                                                                                  \
    static int Type##_clear(PyObject *self) { return clear_members(self, members); }                                   \
    static void Type##_dealloc(PyObject *self) { dealloc_cleared(self, Type##_clear); }                                \
    static PyType_Slot Type##_slots[] = {{Py_tp_traverse, Type##_traverse}, {Py_tp_clear, Type##_clear},               \
                                         {Py_tp_dealloc, Type##_dealloc},   {Py_tp_members, members},                  \
                                         __VA_ARGS__,                       {0}};                                      \
    PyType_Spec spec = {"tensorlink._channel.native." #Type, sizeof(Type), 0,                                          \
                        Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_BASETYPE, Type##_slots}

static bool is_new(const void *field) {
    if (field) {
        PyErr_SetString(PyExc_TypeError, "it has been initialised already");
    }
    return !field;
}

/* Ledger */

/* Whether a call without the lock may go ahead. */
bool is_free(const Ledger *ledger) {
    return !ledger->locked && PyObject_Size(ledger->urgent) == 0;
}

static int Ledger_init(Ledger *ledger, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    bool is_made = PyArg_ParseTuple(arguments, "") && is_new(ledger->urgent) &&
                   (ledger->urgent = PyObject_CallNoArgs(DequeType)) && (ledger->starved = PyDict_New()) &&
                   (ledger->repaid = PyDict_New()) && (ledger->owing = PyDict_New()) && (ledger->owed = PyDict_New());
    return is_made ? 0 : -1;
}

static PyObject *Ledger_next_number(Ledger *ledger, PyObject *Py_UNUSED(nothing)) {
    return PyLong_FromLongLong(++ledger->number);
}

static PyMemberDef ledger_members[] = {
    MEMBER(Ledger, urgent, T_OBJECT, READONLY), MEMBER(Ledger, starved, T_OBJECT, READONLY),
    MEMBER(Ledger, repaid, T_OBJECT, READONLY), MEMBER(Ledger, owing, T_OBJECT, READONLY),
    MEMBER(Ledger, owed, T_OBJECT, READONLY),   MEMBER(Ledger, parse_layout, T_OBJECT, 0),
    MEMBER(Ledger, check_payload, T_OBJECT, 0), MEMBER(Ledger, on_owing, T_OBJECT, 0),
    MEMBER(Ledger, locked, T_BOOL, 0),          MEMBER(Ledger, driven, T_BOOL, 0),
    MEMBER(Ledger, patience, T_DOUBLE, 0),      MEMBER(Ledger, limit, T_DOUBLE, 0),
    MEMBER(Ledger, threshold, T_DOUBLE, 0),     MEMBER(Ledger, total, T_LONGLONG, 0),
    MEMBER(Ledger, reads, T_LONGLONG, 0),       MEMBER(Ledger, waits, T_LONGLONG, 0),
    {0},
};
static PyMethodDef ledger_methods[] = {{"next_number", METHOD(Ledger_next_number), METH_NOARGS, NULL}, {0}};
DEFINE_TYPE(Ledger, ledger_spec, ledger_members, {Py_tp_init, Ledger_init}, {Py_tp_methods, ledger_methods});

/* Counts */

void count(Counts *counts, long long moment, PyObject *route, long long messages, long long bytes, long long wire) {
    if (route != counts->route && route != Py_None) {
        PyObject *old = counts->route;
        counts->route = Py_NewRef(route);
        Py_XDECREF(old);
    }
    counts->used = moment;
    counts->messages += messages;
    counts->bytes += bytes;
    counts->wire_bytes += wire;
}

bool count_arrival(PyObject *counts, long long moment, const Message *message) {
    long long bytes = 0, wire = 0;
    int has_cuda = 0;
    if (!as_type(counts, CountsType) ||
        (message->layout != Py_None &&
         (!number_of(message->layout, name_nbytes, &bytes) || !number_of(message->layout, name_size, &wire) ||
          (has_cuda = truth_of(message->layout, name_has_cuda)) < 0))) {
        return false;
    }
    count((Counts *)counts, moment, has_cuda ? message->peer->device_route : message->peer->route, 1, bytes, wire);
    return true;
}

static PyObject *Counts_add(Counts *counts, PyObject *arguments) {
    long long moment, messages, bytes, wire;
    PyObject *route;
    if (!PyArg_ParseTuple(arguments, "LOLLL", &moment, &route, &messages, &bytes, &wire)) {
        return NULL;
    }
    count(counts, moment, route, messages, bytes, wire);
    return Py_NewRef(Py_None);
}

static PyMemberDef counts_members[] = {
    MEMBER(Counts, route, T_OBJECT, READONLY),   MEMBER(Counts, messages, T_LONGLONG, READONLY),
    MEMBER(Counts, bytes, T_LONGLONG, READONLY), MEMBER(Counts, wire_bytes, T_LONGLONG, READONLY),
    MEMBER(Counts, used, T_LONGLONG, READONLY),  {0},
};
static PyMethodDef counts_methods[] = {{"add", METHOD(Counts_add), METH_VARARGS, NULL}, {0}};
DEFINE_TYPE(Counts, counts_spec, counts_members, {Py_tp_methods, counts_methods});

/* Message. One that was read from a wire leaves its payload where it lies, so that it can be copied straight to where
 * it is wanted. It moves out when anybody asks for the payload itself, or when its ring is read on. */

Message *new_message(Channel *peer, unsigned long long id, int wants, PyObject *layout, PyObject *payload) {
    Message *message = (Message *)PyType_GenericAlloc(MessageType, 0);
    if (message) {
        message->peer = (Channel *)Py_NewRef((PyObject *)peer);
        message->id = id;
        message->wants = wants;
        message->layout = Py_NewRef(layout);
        message->payload = Py_XNewRef(payload);
    }
    return message;
}

static void leave_wire(Message *message) {
    Ring *ring = message->ring;
    if (ring) {
        message->ring = NULL;
        ring_release(ring, message->place.at + message->size);
        Py_DECREF((PyObject *)ring);
    }
    if (message->has_part) {
        message->has_part = false;
        zmq.msg_close(&message->part);
    }
}

/* It makes an `Inline` without its `__init__`, which is Python code. */
bool move_out(Message *message) {
    int collects = PyGC_Disable();
    PyObject *data = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)message->size);
    PyObject *size = data ? PyLong_FromSize_t(message->size) : NULL;
    PyObject *payload = size ? PyType_GenericAlloc((PyTypeObject *)InlineType, 0) : NULL;
    if (payload && set(payload, name_size, size) && set(payload, name_inline, data) &&
        set(payload, name_device, Py_None)) {
        Cursor place = message->place;
        get(&place, PyBytes_AsString(data), message->size);
        message->payload = Py_NewRef(payload);
        leave_wire(message);
    }
    Py_XDECREF(payload);
    Py_XDECREF(size);
    Py_XDECREF(data);
    if (collects) {
        PyGC_Enable();
    }
    return message->payload;
}

static PyObject *Message_payload(Message *message, void *Py_UNUSED(closure)) {
    if ((message->ring || message->has_part) && !move_out(message)) {
        return NULL;
    }
    return Py_NewRef(message->payload ? message->payload : Py_None);
}

/* Where the payload's bytes are, if it came inside its frame. */
static bool find_bytes(Message *message, Cursor *cursor, size_t *size) {
    if (message->ring || message->has_part) {
        *cursor = message->place;
        *size = message->size;
        return true;
    }
    Span data;
    PyObject *bytes = PyObject_GetAttr(message->payload ? message->payload : Py_None, name_inline);
    bool is_inline = bytes && bytes != Py_None && as_span(bytes, &data);
    if (is_inline) {
        *cursor = (Cursor){(unsigned char *)data.data, UINT64_MAX, 0};
        *size = (size_t)data.size;
    }
    Py_XDECREF(bytes); /* the payload holds it */
    return is_inline;
}

static PyObject *Message_is_inline(Message *message, void *Py_UNUSED(closure)) {
    return as_bool(find_bytes(message, &(Cursor){0}, &(size_t){0}));
}

bool copy_out(Message *message, void *to, size_t start, size_t count) {
    Cursor cursor;
    size_t size;
    if (PyErr_Occurred() || !find_bytes(message, &cursor, &size) || !to || start > size || count > size - start) {
        return !PyErr_Occurred() && PyErr_Format(PyExc_ValueError, "no address, or bytes outside an inline payload");
    }
    cursor.at += start;
    get(&cursor, to, count);
    return true;
}

/* copy_to(address, start, end) */
static FAST(Message_copy_to) {
    void *to = takes(given, 3) ? PyLong_AsVoidPtr(arguments[0]) : NULL;
    size_t start = PyErr_Occurred() ? 0 : PyLong_AsSize_t(arguments[1]);
    size_t end = PyErr_Occurred() ? 0 : PyLong_AsSize_t(arguments[2]);
    Message *message = (Message *)self;
    return as_bool(!PyErr_Occurred() && find_bytes(message, &(Cursor){0}, &(size_t){0}) &&
                   copy_out(message, to, start, end - start));
}

/* tail(size) */
static PyObject *Message_tail(Message *message, PyObject *argument) {
    Cursor cursor;
    size_t size, wanted = PyLong_AsSize_t(argument);
    if (PyErr_Occurred() || !find_bytes(message, &cursor, &size)) {
        return as_none(!PyErr_Occurred());
    }
    wanted = Py_MIN(wanted, size);
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)wanted);
    if (bytes) {
        cursor.at += size - wanted;
        get(&cursor, PyBytes_AsString(bytes), wanted);
    }
    return bytes;
}

static PyObject *Message_new(PyTypeObject *Py_UNUSED(type), PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    long long number;
    unsigned long long id;
    int wants;
    PyObject *peer, *layout, *payload;
    if (!PyArg_ParseTuple(arguments, "LO!KiOO", &number, ChannelType, &peer, &id, &wants, &layout, &payload)) {
        return NULL;
    }
    Message *message = new_message((Channel *)peer, id, wants, layout, payload);
    if (message) {
        message->number = number;
    }
    return (PyObject *)message;
}

static PyMemberDef message_members[] = {
    MEMBER(Message, peer, T_OBJECT, READONLY),  MEMBER(Message, layout, T_OBJECT, READONLY),
    MEMBER(Message, number, T_LONGLONG, 0),     MEMBER(Message, id, T_ULONGLONG, READONLY),
    MEMBER(Message, wants, T_INT, 0),           MEMBER(Message, is_ack_due, T_BOOL, 0),
    {0},
};

/* The ring is left out, so that the collector never closes one that has a resident. */
static int Message_traverse(Message *message, visitproc visit, void *arg) {
    Py_VISIT(message->payload);
    return visit_members((PyObject *)message, message_members, visit, arg);
}

static int Message_clear(PyObject *self) {
    leave_wire((Message *)self);
    Py_CLEAR(((Message *)self)->payload);
    return clear_members(self, message_members);
}

static void Message_dealloc(PyObject *self) {
    dealloc_cleared(self, Message_clear);
}

static PyGetSetDef message_properties[] = {
    {"payload", (getter)Message_payload, NULL, NULL, NULL},
    {"is_inline", (getter)Message_is_inline, NULL, NULL, NULL},
    {0},
};
static PyMethodDef message_methods[] = {
    FAST_METHOD(Message, copy_to), {"tail", METHOD(Message_tail), METH_O, NULL}, {0},
};
static PyType_Slot message_slots[] = {
    {Py_tp_new, Message_new},         {Py_tp_traverse, Message_traverse}, {Py_tp_clear, Message_clear},
    {Py_tp_dealloc, Message_dealloc}, {Py_tp_members, message_members},   {Py_tp_getset, message_properties},
    {Py_tp_methods, message_methods}, {0},
};
PyType_Spec message_spec = {"tensorlink._channel.native.Message", sizeof(Message), 0, Py_TPFLAGS_HAVE_GC,
                            message_slots};

/* Outlet and Inlet */

void charge(Outlet *outlet, long long messages, long long cost) {
    outlet->unread += messages;
    outlet->unread_bytes += cost;
    outlet->ledger->total += cost;
}

static PyObject *Outlet_charge(Outlet *outlet, PyObject *arguments) {
    long long messages, cost;
    if (!PyArg_ParseTuple(arguments, "LL", &messages, &cost)) {
        return NULL;
    }
    charge(outlet, messages, cost);
    return Py_NewRef(Py_None);
}

static bool init_end(PyObject *arguments, Ledger **ledger, PyObject **key, Counts **counts) {
    PyObject *given_ledger, *given_key;
    if (!PyArg_ParseTuple(arguments, "O!U", LedgerType, &given_ledger, &given_key) || !is_new(*ledger)) {
        return false;
    }
    *ledger = (Ledger *)Py_NewRef(given_ledger);
    *key = Py_NewRef(given_key);
    return (*counts = (Counts *)PyType_GenericAlloc(CountsType, 0));
}

static int Outlet_init(Outlet *outlet, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    bool is_made = init_end(arguments, &outlet->ledger, &outlet->key, &outlet->counts) &&
                   (outlet->blocked = PyObject_CallNoArgs(DequeType));
    return is_made ? 0 : -1;
}

static int Inlet_init(Inlet *inlet, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    bool is_made = init_end(arguments, &inlet->ledger, &inlet->key, &inlet->counts) &&
                   (inlet->messages = PyObject_CallNoArgs(DequeType)) &&
                   (inlet->receives = PyObject_CallNoArgs(DequeType));
    return is_made ? 0 : -1;
}

static PyMemberDef outlet_members[] = {
    MEMBER(Outlet, ledger, T_OBJECT, READONLY),   MEMBER(Outlet, key, T_OBJECT, READONLY),
    MEMBER(Outlet, peer, T_OBJECT, 0),            MEMBER(Outlet, failure, T_OBJECT, 0),
    MEMBER(Outlet, blocked, T_OBJECT, READONLY),  MEMBER(Outlet, counts, T_OBJECT, READONLY),
    MEMBER(Outlet, admitted, T_LONGLONG, 0),
    MEMBER(Outlet, unread, T_LONGLONG, READONLY), MEMBER(Outlet, unread_bytes, T_LONGLONG, READONLY),
    MEMBER(Outlet, used, T_LONGLONG, 0),          {0},
};
static PyMethodDef outlet_methods[] = {
    FAST_METHOD(Outlet, send), FAST_METHOD(Outlet, try_send), {"charge", METHOD(Outlet_charge), METH_VARARGS, NULL},
    {0},
};
DEFINE_TYPE(Outlet, outlet_spec, outlet_members, {Py_tp_init, Outlet_init}, {Py_tp_methods, outlet_methods});

static PyMemberDef inlet_members[] = {
    MEMBER(Inlet, ledger, T_OBJECT, READONLY),   MEMBER(Inlet, key, T_OBJECT, READONLY),
    MEMBER(Inlet, peer, T_OBJECT, 0),            MEMBER(Inlet, messages, T_OBJECT, READONLY),
    MEMBER(Inlet, receives, T_OBJECT, READONLY), MEMBER(Inlet, counts, T_OBJECT, READONLY),
    MEMBER(Inlet, is_open, T_BOOL, 0),           MEMBER(Inlet, used, T_LONGLONG, 0),
    {0},
};
static PyMethodDef inlet_methods[] = {
    FAST_METHOD(Inlet, post), FAST_METHOD(Inlet, try_post), FAST_METHOD(Inlet, peek),
    FAST_METHOD(Inlet, take), FAST_METHOD(Inlet, try_take), {0},
};
DEFINE_TYPE(Inlet, inlet_spec, inlet_members, {Py_tp_init, Inlet_init}, {Py_tp_methods, inlet_methods});

/* Channel */

static PyObject *new_table(void) {
    PyObject *table = PyList_New(TABLE_SIZE);
    for (Py_ssize_t i = 0; table && i < TABLE_SIZE; i++) {
        PyList_SetItem(table, i, Py_NewRef(Py_None));
    }
    return table;
}

static int Channel_init(Channel *channel, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *ledger, *link;
    if (!PyArg_ParseTuple(arguments, "O!O", LedgerType, &ledger, &link) || !is_new(channel->ledger)) {
        return -1;
    }
    channel->ledger = (Ledger *)Py_NewRef(ledger);
    channel->link = Py_NewRef(link);
    channel->is_open = true;
    bool is_made = (channel->route = PyObject_GetAttr(link, name_route)) &&
                   (channel->device_route = PyObject_GetAttr(link, name_device_route)) &&
                   (channel->acks = PyList_New(0)) && (channel->unread = PyDict_New()) &&
                   (channel->awaited = PyDict_New()) && (channel->inlets = new_table()) &&
                   (channel->key_numbers = PyDict_New()) && (channel->layout_numbers = PyDict_New()) &&
                   (channel->keys = new_table()) && (channel->layouts = new_table());
    return is_made ? 0 : -1;
}

#define PRIVATE(name) {"_" #name, T_OBJECT, offsetof(Channel, name), READONLY, NULL}

static PyMemberDef channel_members[] = {
    MEMBER(Channel, ledger, T_OBJECT, READONLY),       MEMBER(Channel, link, T_OBJECT, READONLY),
    MEMBER(Channel, wire, T_OBJECT, 0),                MEMBER(Channel, route, T_OBJECT, READONLY),
    MEMBER(Channel, device_route, T_OBJECT, READONLY), MEMBER(Channel, acks, T_OBJECT, READONLY),
    MEMBER(Channel, unread, T_OBJECT, READONLY),       MEMBER(Channel, awaited, T_OBJECT, READONLY),
    MEMBER(Channel, inlets, T_OBJECT, READONLY),       MEMBER(Channel, is_open, T_BOOL, 0),
    MEMBER(Channel, is_self, T_BOOL, 0),               MEMBER(Channel, is_hurried, T_BOOL, 0),
    MEMBER(Channel, sent, T_ULONGLONG, READONLY),      MEMBER(Channel, received, T_ULONGLONG, READONLY),
    MEMBER(Channel, held, T_ULONGLONG, READONLY),      MEMBER(Channel, last_data, T_ULONGLONG, READONLY),
    PRIVATE(key_numbers), PRIVATE(layout_numbers), PRIVATE(keys), PRIVATE(layouts), {0},
};
static PyMethodDef channel_methods[] = {
    FAST_METHOD(Channel, transmit),  FAST_METHOD(Channel, reply),   FAST_METHOD(Channel, try_reply),
    FAST_METHOD(Channel, wait),      FAST_METHOD(Channel, control), FAST_METHOD(Channel, ack),
    FAST_METHOD(Channel, send_acks), FAST_METHOD(Channel, feed),    {0},
};
DEFINE_TYPE(Channel, channel_spec, channel_members, {Py_tp_init, Channel_init}, {Py_tp_methods, channel_methods});
