/* The wire of a ZeroMQ link: one connection of a socket. It also takes the chunks of the link's large payloads. */
#include "native.h"

#define MAX_IDENTITY_BYTES 255

/* What comes before each frame: its size, and its payload's. */
enum { SIZES_BYTES = sizeof(uint32_t) + sizeof(uint64_t) };

typedef struct {
    Wire wire; /* its owner is the socket */
    Chunks chunks;
    unsigned long long sent_directly;
    bool has_lent; /* in the call that is about to finish */
    Span identity;
    char identity_bytes[MAX_IDENTITY_BYTES];
} Line;

static Socket *socket_of(Wire *wire) {
    return (Socket *)wire->owner;
}

static bool reserve(Wire *wire, Draft *draft) {
    Line *line = (Line *)wire;
    draft->is_apart = draft->payload_size >= WORTH_LENDING;
    size_t size = SIZES_BYTES + draft->frame_size + (draft->is_apart ? 0 : draft->payload_size);
    if (draft->is_apart && !(draft->lone.data && chunks_find_room(&line->chunks, size + draft->payload_size, false))) {
        return false;
    }
    if (zmq.msg_init_size(&draft->parts[0], size) < 0) {
        return false;
    }
    draft->part_count = 1;
    line->chunks.sent += size;
    if (draft->is_apart && !chunks_wrap(&line->chunks, &draft->parts[1], draft->lone, true)) {
        return false;
    }
    draft->part_count += draft->is_apart;
    draft->cursor = (Cursor){zmq.msg_data(&draft->parts[0]), UINT64_MAX, 0};
    put(&draft->cursor, &(uint32_t){(uint32_t)draft->frame_size}, sizeof(uint32_t));
    put(&draft->cursor, &(uint64_t){draft->payload_size}, sizeof(uint64_t));
    return true;
}

static void publish(Wire *wire, Draft *draft) {
    Line *line = (Line *)wire;
    line->sent_directly += draft->payload_size;
    line->has_lent = draft->is_apart;
    socket_send(socket_of(wire), line->identity, &draft->parts[0], draft->is_apart ? &draft->parts[1] : NULL);
    draft->part_count = 0;
}

static Sighting peek(Wire *wire, Packet *packet, Cursor *cursor) {
    Socket *socket = socket_of(wire);
    Sighting sighting = socket_peek(socket, ((Line *)wire)->identity);
    size_t size = sighting == WHOLE ? zmq.msg_size(&socket->body) : 0;
    if (size < SIZES_BYTES) {
        return sighting == NOTHING ? NOTHING : FOR_THE_LINK;
    }
    uint64_t payload_size;
    *cursor = (Cursor){zmq.msg_data(&socket->body), UINT64_MAX, 0};
    get(cursor, &packet->frame_size, sizeof(uint32_t));
    get(cursor, &payload_size, sizeof payload_size);
    packet->payload_size = (uint32_t)payload_size;
    bool is_apart = zmq.msg_more(&socket->body);
    bool fits = size == SIZES_BYTES + (uint64_t)packet->frame_size + (is_apart ? 0 : payload_size);
    return fits && payload_size <= CHUNK_BYTES && (payload_size || !is_apart) ? WHOLE : FOR_THE_LINK;
}

/* The message takes over ZeroMQ's own buffer. */
static bool hand_over(Wire *wire, Message *message) {
    Socket *socket = socket_of(wire);
    bool is_apart = zmq.msg_more(&socket->body);
    if (!(message->has_part = socket_take(socket, is_apart ? message->size : 0, &message->part))) {
        return false;
    }
    message->place = (Cursor){zmq.msg_data(&message->part), UINT64_MAX, is_apart ? 0 : message->place.at};
    return true;
}

/* The client's lock is free during the wait. If the connection ends, the loop closes it, which returns the loan. */
static bool finish(Wire *wire) {
    Line *line = (Line *)wire;
    bool has_lent = line->has_lent;
    Chunks ours = line->chunks; /* without the loans that other threads go on to make */
    line->has_lent = false;
    PyObject *socket = Py_XNewRef(wire->owner);
    bool has_worked = !socket || socket_report((Socket *)socket);
    Py_XDECREF(socket);
    while (has_lent && !chunks_await_loans(&ours, 1)) {
    }
    return has_worked;
}

static const Wiring wiring = {CHUNK_BYTES, reserve, publish, peek, hand_over, socket_spin, finish};

static bool send_chunks(Line *line, const Span *header, Span rest, bool may_lend) {
    line->chunks.sent += header ? (uint64_t)header->size : 0; /* with its layout, it can outweigh the payload */
    while (rest.size && line->wire.owner) {
        Span chunk = {rest.data, Py_MIN(rest.size, (Py_ssize_t)CHUNK_BYTES)};
        size_t size = (size_t)chunk.size;
        bool lends = may_lend && size >= WORTH_LENDING && chunks_find_room(&line->chunks, size, true);
        Part first, body;
        if (!line->wire.owner) {
            break;
        }
        if (!chunks_wrap(&line->chunks, &body, chunk, lends)) {
            return PyErr_NoMemory();
        }
        if (header && zmq.msg_init_size(&first, (size_t)header->size) < 0) {
            zmq.msg_close(&body);
            return PyErr_NoMemory();
        }
        if (header) {
            memcpy(zmq.msg_data(&first), header->data, (size_t)header->size);
        }
        socket_send(socket_of(&line->wire), line->identity, header ? &first : &body, header ? &body : NULL);
        header = NULL;
        rest = (Span){rest.data + chunk.size, rest.size - chunk.size};
    }
    return true;
}

/* send_chunks(header, data, may_lend) */
static PyObject *Line_send_chunks(Line *line, PyObject *arguments) {
    PyObject *given;
    Span header;
    Py_buffer view;
    int may_lend;
    if (!PyArg_ParseTuple(arguments, "Oy*p", &given, &view, &may_lend)) {
        return NULL;
    }
    bool has_worked = (given == Py_None || as_span(given, &header)) &&
                      send_chunks(line, given == Py_None ? NULL : &header, (Span){view.buf, view.len}, may_lend);
    PyBuffer_Release(&view);
    return as_none(has_worked);
}

static PyObject *Line_await_loans(Line *line, PyObject *limit) {
    double seconds = PyFloat_AsDouble(limit);
    if (PyErr_Occurred()) {
        return NULL;
    }
    return PyBool_FromLong(chunks_await_loans(&line->chunks, seconds > 0 ? Py_MIN(seconds, 1) : 0));
}

static PyObject *Line_close(Line *line, PyObject *Py_UNUSED(nothing)) {
    Py_CLEAR(line->wire.owner);
    return Py_NewRef(Py_None);
}

static void Line_dealloc(PyObject *self) {
    chunks_close(&((Line *)self)->chunks);
    wire_dealloc(self);
}

static PyObject *Line_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    unsigned long long unsent_limit;
    PyObject *socket, *given;
    Span identity;
    int fd;
    if (!PyArg_ParseTuple(arguments, "O!OiK", SocketType, &socket, &given, &fd, &unsent_limit) ||
        !as_span(given, &identity)) {
        return NULL;
    }
    if (identity.size > MAX_IDENTITY_BYTES) {
        return PyErr_Format(PyExc_ValueError, "not one of ZeroMQ's identities");
    }
    Line *line = (Line *)new_wire(type, &wiring, socket);
    if (!line || !chunks_open(&line->chunks, fd, unsent_limit)) {
        Py_XDECREF((PyObject *)line);
        return PyErr_NoMemory();
    }
    line->identity = (Span){memcpy(line->identity_bytes, identity.data, (size_t)identity.size), identity.size};
    return (PyObject *)line;
}

static PyMethodDef methods[] = {
    {"send_chunks", METHOD(Line_send_chunks), METH_VARARGS, NULL},
    {"await_loans", METHOD(Line_await_loans), METH_O, NULL},
    {"close", METHOD(Line_close), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    WIRE_MEMBERS,
    MEMBER(Line, sent_directly, T_ULONGLONG, 0),
    {"sent", T_ULONGLONG, offsetof(Line, chunks.sent), 0, NULL},
    {"last_loan_end", T_ULONGLONG, offsetof(Line, chunks.last_loan_end), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, Line_new},     {Py_tp_dealloc, Line_dealloc}, {Py_tp_traverse, wire_traverse},
    {Py_tp_clear, wire_clear}, {Py_tp_methods, methods},      {Py_tp_members, members},
    {0},
};

PyType_Spec line_spec = {"tensorlink._channel.native.Line", sizeof(Line), 0, Py_TPFLAGS_HAVE_GC, slots};
