/* The wire of a ZeroMQ link: the packets among its stream's records, on whichever connection it has now.
 *
 * _links/zmq/stream.py has the rules, and owns the counts, the keys and the records that are kept. The cipher lets
 * other threads run, so the client's lock is held around it.
 */
#include "native.h"

enum { MAX_IDENTITY_BYTES = 255, PACKET = 0, RECORDS_FOR_A_KEY = 1 << 16, TAG_BYTES = 16, NONCE_BYTES = 12 };
enum { HEAD_BYTES = 1 + sizeof(uint64_t), SIZES_BYTES = sizeof(uint32_t) + sizeof(uint64_t) };

/* Record: memory that ZeroMQ and a stream share, so that keeping it for a replay takes no second copy. */

static PyObject *new_record(size_t size) {
    Record *record = (Record *)PyType_GenericAlloc(RecordType, 0);
    if (record && zmq.msg_init_size(&record->part, size) < 0) {
        zmq.msg_init(&record->part);
        Py_DECREF((PyObject *)record);
        return PyErr_NoMemory();
    }
    return (PyObject *)record;
}

static PyObject *Record_new(PyTypeObject *Py_UNUSED(type), PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "n", &size)) {
        return NULL;
    }
    return zmq.send && size >= 0 ? new_record((size_t)size)
                                 : PyErr_Format(PyExc_ValueError, "it needs load_zmq(), and a size");
}

static Py_ssize_t Record_length(Record *record) {
    return (Py_ssize_t)zmq.msg_size(&record->part);
}

static int Record_buffer(Record *record, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)record, zmq.msg_data(&record->part), Record_length(record), 0, flags);
}

static void Record_dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    zmq.msg_close(&((Record *)self)->part);
    PyObject_Free(self);
    Py_DECREF((PyObject *)type);
}

static PyType_Slot record_slots[] = {
    {Py_tp_new, Record_new},       {Py_tp_dealloc, Record_dealloc}, {Py_sq_length, Record_length},
    {Py_bf_getbuffer, Record_buffer}, {0},
};

PyType_Spec record_spec = {"tensorlink._channel.native.Record", sizeof(Record), 0, 0, record_slots};

/* Line */

typedef struct {
    Wire wire; /* its owner is the socket */
    PyObject *stream, *acquire, *release;
    Ledger *ledger;
    char is_sealed, has_failed;
    Part opened; /* the body of the sealed record that `peek` has shown */
    uint64_t ack;
    Span identity;
    char identity_bytes[MAX_IDENTITY_BYTES];
} Line;

static Socket *socket_of(Wire *wire) {
    return (Socket *)wire->owner;
}

static size_t overhead(const Line *line) {
    return HEAD_BYTES + (line->is_sealed ? TAG_BYTES : 0);
}

static bool set_number(PyObject *object, PyObject *name, long long number) {
    PyObject *value = PyLong_FromLongLong(number);
    bool has_worked = set(object, name, value);
    Py_XDECREF(value);
    return has_worked;
}

static bool lock(Line *line) {
    PyObject *result = PyObject_CallFunctionObjArgs(line->acquire, Py_False, NULL);
    Py_XDECREF(result);
    line->ledger->locked |= result == Py_True;
    return result == Py_True;
}

static void unlock(Line *line) {
    PyObject *kind, *error, *traceback;
    PyErr_Fetch(&kind, &error, &traceback);
    line->ledger->locked = false;
    Py_XDECREF(PyObject_CallNoArgs(line->release));
    PyErr_Restore(kind, error, traceback);
}

static PyObject *view_of(void *data, size_t size, int access) {
    return PyMemoryView_FromMemory(data, (Py_ssize_t)size, access);
}

/* Seal or open the record of that number. */
static bool transform(Line *line, PyObject *how, long long number, char *head, Span from, void *to, size_t size) {
    char nonce[NONCE_BYTES] = {0};
    memcpy(nonce, &number, sizeof number);
    PyObject *cipher = PyObject_GetAttr(line->stream, how);
    PyObject *result = cipher ? PyObject_CallFunction(cipher, "NNNN", PyBytes_FromStringAndSize(nonce, NONCE_BYTES),
                                                      view_of((char *)from.data, (size_t)from.size, PyBUF_READ),
                                                      PyBytes_FromStringAndSize(head, HEAD_BYTES),
                                                      view_of(to, size, PyBUF_WRITE))
                              : NULL;
    Py_XDECREF(cipher);
    Py_XDECREF(result);
    return result;
}

/* False for a record with which a key begins, since Python derives that. */
static bool next_number(Line *line, PyObject *count, long long *number) {
    return number_of(line->stream, count, number) && (!line->is_sealed || *number % RECORDS_FOR_A_KEY);
}

static bool reserve(Wire *wire, Draft *draft) {
    Line *line = (Line *)wire;
    size_t size = SIZES_BYTES + draft->frame_size + draft->payload_size;
    if (!next_number(line, name_sent, &draft->number) || !(draft->record = new_record(size + overhead(line)))) {
        return false;
    }
    draft->cursor = (Cursor){zmq.msg_data(&((Record *)draft->record)->part), UINT64_MAX, HEAD_BYTES};
    if (line->is_sealed) {
        if (!(draft->plain = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)size)) || !lock(line)) {
            return false;
        }
        draft->locker = Py_NewRef((PyObject *)line);
        draft->cursor = (Cursor){(unsigned char *)PyBytes_AsString(draft->plain), UINT64_MAX, 0};
    }
    put(&draft->cursor, &(uint32_t){(uint32_t)draft->frame_size}, sizeof(uint32_t));
    put(&draft->cursor, &(uint64_t){draft->payload_size}, sizeof(uint64_t));
    return true;
}

void drop_draft(Draft *draft) {
    if (draft->locker) {
        unlock((Line *)draft->locker);
    }
    Py_XDECREF(draft->locker);
    Py_XDECREF(draft->plain);
    Py_XDECREF(draft->record);
}

static bool call_on_kept(Line *line, PyObject *method, PyObject *argument) {
    PyObject *kept = PyObject_GetAttr(line->stream, name_kept);
    PyObject *result = kept ? PyObject_CallMethodObjArgs(kept, method, argument, NULL) : NULL;
    Py_XDECREF(kept);
    Py_XDECREF(result);
    return result;
}

/* The channel has counted the frame, or will not see it again, so the link cannot go on. */
static bool fail(Line *line) {
    line->has_failed = true;
    Py_CLEAR(line->wire.owner);
    return false;
}

static bool publish(Wire *wire, Draft *draft) {
    Line *line = (Line *)wire;
    Part *part = &((Record *)draft->record)->part;
    char *head = zmq.msg_data(part);
    long long received;
    Span plain;
    if (!number_of(line->stream, name_received, &received)) {
        return fail(line);
    }
    head[0] = PACKET;
    memcpy(head + 1, &received, sizeof received);
    if ((draft->plain && !(as_span(draft->plain, &plain) &&
                           transform(line, name_seal, draft->number, head, plain, head + HEAD_BYTES,
                                     (size_t)plain.size + TAG_BYTES))) ||
        !call_on_kept(line, name_append, draft->record) || !set_number(line->stream, name_sent, draft->number + 1) ||
        !set_number(line->stream, name_owed, 0)) {
        return fail(line);
    }
    socket_send(socket_of(wire), line->identity, part);
    return true;
}

/* A record that does not open is left for Python, which ends its connection. */
static bool open_record(Line *line, long long number, char *head, size_t size) {
    zmq.msg_close(&line->opened);
    if (zmq.msg_init_size(&line->opened, size) < 0) {
        zmq.msg_init(&line->opened);
        return false;
    }
    if (!lock(line)) {
        return false;
    }
    Span sealed = {head + HEAD_BYTES, (Py_ssize_t)(size + TAG_BYTES)};
    bool has_opened = transform(line, name_open, number, head, sealed, zmq.msg_data(&line->opened), size);
    unlock(line);
    PyErr_Clear();
    return has_opened;
}

static Sighting peek(Wire *wire, Packet *packet, Cursor *cursor) {
    Line *line = (Line *)wire;
    Socket *socket = socket_of(wire);
    Sighting sighting = socket_peek(socket, line->identity);
    if (sighting != WHOLE) {
        return sighting;
    }
    size_t size = zmq.msg_size(&socket->body) - overhead(line); /* which is huge if the record is too short */
    char *head = zmq.msg_data(&socket->body);
    long long number, sent;
    if (size < SIZES_BYTES || size > 2 * CHUNK_BYTES || zmq.msg_more(&socket->body) || head[0] != PACKET ||
        !next_number(line, name_received, &number) || !number_of(line->stream, name_sent, &sent)) {
        return FOR_THE_LINK;
    }
    memcpy(&line->ack, head + 1, sizeof line->ack);
    if (line->ack > (uint64_t)sent || (line->is_sealed && !open_record(line, number, head, size))) {
        return FOR_THE_LINK;
    }
    uint64_t payload_size;
    *cursor = line->is_sealed ? (Cursor){zmq.msg_data(&line->opened), UINT64_MAX, 0}
                              : (Cursor){(unsigned char *)head, UINT64_MAX, HEAD_BYTES};
    get(cursor, &packet->frame_size, sizeof(uint32_t));
    get(cursor, &payload_size, sizeof payload_size);
    packet->payload_size = (uint32_t)payload_size;
    bool fits = payload_size <= CHUNK_BYTES && size == SIZES_BYTES + packet->frame_size + payload_size;
    return fits ? WHOLE : FOR_THE_LINK;
}

static bool count_record(Line *line, size_t size) {
    long long sent, received, owed;
    PyObject *kept = PyObject_GetAttr(line->stream, name_kept);
    bool has_worked = kept && number_of(line->stream, name_sent, &sent) &&
                      number_of(line->stream, name_received, &received) && number_of(line->stream, name_owed, &owed);
    while (has_worked && PyObject_Size(kept) > sent - (long long)line->ack) {
        has_worked = PySequence_DelItem(kept, 0) == 0;
    }
    Py_XDECREF(kept);
    return has_worked && set_number(line->stream, name_owed, owed + (long long)size) &&
           set_number(line->stream, name_received, received + 1);
}

/* The message takes over the buffer that its payload lies in. */
static bool hand_over(Wire *wire, Message *message) {
    Line *line = (Line *)wire;
    Socket *socket = socket_of(wire);
    if (!count_record(line, zmq.msg_size(&socket->body) - overhead(line))) {
        return false;
    }
    zmq.msg_init(&message->part);
    zmq.msg_move(&message->part, line->is_sealed ? &line->opened : &socket->body);
    message->has_part = true;
    message->place.bytes = zmq.msg_data(&message->part);
    socket_pass(socket);
    return true;
}

static bool finish(Wire *wire) {
    PyObject *socket = Py_NewRef(wire->owner);
    bool has_worked = socket_report((Socket *)socket);
    Py_DECREF(socket);
    return has_worked;
}

static const Wiring wiring = {CHUNK_BYTES, reserve, publish, peek, hand_over, socket_spin, finish};

/* attach(socket, identity) */
static FAST(Line_attach) {
    Line *line = (Line *)self;
    Span identity;
    if (!takes(given, 2) || !as_type(arguments[0], SocketType) || !as_span(arguments[1], &identity)) {
        return NULL;
    }
    if (identity.size > MAX_IDENTITY_BYTES || line->wire.owner) {
        return PyErr_Format(PyExc_ValueError, "not one of ZeroMQ's identities, or it has a connection");
    }
    line->identity = (Span){memcpy(line->identity_bytes, identity.data, (size_t)identity.size), identity.size};
    line->wire.owner = line->has_failed ? NULL : Py_NewRef(arguments[0]);
    return Py_NewRef(Py_None);
}

static PyObject *Line_close(Line *line, PyObject *Py_UNUSED(nothing)) {
    Py_CLEAR(line->wire.owner);
    return Py_NewRef(Py_None);
}

static PyMemberDef members[] = {
    WIRE_MEMBERS,
    MEMBER(Line, stream, T_OBJECT, READONLY),
    MEMBER(Line, ledger, T_OBJECT, READONLY),
    MEMBER(Line, acquire, T_OBJECT, READONLY),
    MEMBER(Line, release, T_OBJECT, READONLY),
    MEMBER(Line, has_failed, T_BOOL, READONLY),
    {0},
};

static int Line_traverse(PyObject *self, visitproc visit, void *arg) {
    return visit_members(self, members, visit, arg);
}

static int Line_clear(PyObject *self) {
    return clear_members(self, members);
}

static void Line_dealloc(PyObject *self) {
    zmq.msg_close(&((Line *)self)->opened);
    dealloc_cleared(self, Line_clear);
}

static PyObject *Line_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *stream, *ledger, *acquire, *release;
    if (!PyArg_ParseTuple(arguments, "OO!OO", &stream, LedgerType, &ledger, &acquire, &release)) {
        return NULL;
    }
    int is_sealed = zmq.send ? truth_of(stream, name_secret) : (PyErr_Format(PyExc_ValueError, "no libzmq"), -1);
    Line *line = is_sealed < 0 ? NULL : (Line *)new_wire(type, &wiring, NULL);
    if (line) {
        zmq.msg_init(&line->opened);
        line->is_sealed = (char)is_sealed;
        line->stream = Py_NewRef(stream);
        line->ledger = (Ledger *)Py_NewRef(ledger);
        line->acquire = Py_NewRef(acquire);
        line->release = Py_NewRef(release);
    }
    return (PyObject *)line;
}

static PyMethodDef methods[] = {FAST_METHOD(Line, attach), {"close", METHOD(Line_close), METH_NOARGS, NULL}, {0}};

static PyType_Slot slots[] = {
    {Py_tp_new, Line_new},     {Py_tp_dealloc, Line_dealloc}, {Py_tp_traverse, Line_traverse},
    {Py_tp_clear, Line_clear}, {Py_tp_methods, methods},      {Py_tp_members, members},
    {0},
};

PyType_Spec line_spec = {"tensorlink._channel.native.Line", sizeof(Line), 0, Py_TPFLAGS_HAVE_GC, slots};
